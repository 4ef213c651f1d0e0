"""Named option values in any letter case, and suggestions for unknown ones."""

import numpy as np
import pandas as pd
import pytest

from separa import load
from separa.cli.app import run


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame(np.random.default_rng(0).integers(2, size=(60, 8))).add_prefix("Bit")
    frame["Label"] = np.where(frame.iloc[:, :3].sum(axis=1) > 1, "High", "Low")
    frame.to_csv("bits.csv", index=False)
    return frame


@pytest.mark.parametrize(
    "options",
    [
        "--classifier KNN --metric Hamming --device CPU",
        "--select Forward --set criterion=J5 --project LDA --scale Robust --classifier Gaussian",
    ],
)
def test_upper_case_values_fit_the_same_model(table, options):
    probabilities = []
    for index, text in enumerate((options, options.lower())):
        assert run(f"fit bits.csv -t Label -o {index}.separa {text}".split()) == 0
        probabilities.append(load(f"{index}.separa").predict_proba(table.drop(columns="Label")))
    np.testing.assert_array_equal(*probabilities)


@pytest.mark.usefixtures("table")
@pytest.mark.parametrize(
    ("command", "exit_code", "expected"),
    [
        ("evaluate --classifier qda", 2, "gaussian with --set boundary=quadratic"),
        ("select --method sffs", 2, "floating"),
        ("compare --scoring balnced", 2, "balanced"),
        ("compare -m qda", 1, "gaussian with --set boundary=quadratic"),
        ("evaluate --classifier knn --set n_neighbours=3", 1, "n_neighbors"),
        ("evaluate --metric euclidian", 1, "euclidean"),
    ],
)
def test_unknown_value_error_has_suggestion(capsys, command, exit_code, expected):
    assert run(f"{command} bits.csv -t Label".split()) == exit_code
    assert f"Did you mean {expected}?" in capsys.readouterr().err
