"""Files in other notations and units, through fit, the model file and predict."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import dump_svmlight_file
from sklearn.pipeline import make_pipeline

from separa import KNNClassifier, TableEncoder, load, read_dataset, save

LABELS = np.array(["low", "high"] * 30)
IS_HIGH = LABELS == "high"
VALUES = (np.where(IS_HIGH, 52, 13) + 3 * np.sin(np.arange(60) ** 2)).round(2)


def fit_column(run_cli, values, *options):
    pd.DataFrame({"x": values, "label": LABELS}).to_csv("train.csv", index=False)
    result = run_cli("fit", "train.csv", "--classifier", "knn", "-o", "model", *options)
    assert result.exit_code == 0, result.stderr


def predict_column(run_cli, values, *options):
    pd.DataFrame({"id": range(len(values)), "x": values}).to_csv("new.csv", index=False)
    return run_cli("predict", "model", "new.csv", *options)


@pytest.mark.parametrize(
    ("training", "new"),
    [
        (VALUES, ["14%", "53%"]),
        (VALUES / 100, ["14%", "53%"]),
        ([f"{value}%" for value in VALUES], [14, 53]),
        ([f"{value}%" for value in VALUES], [0.14, 0.53]),
        (VALUES / 10, ["1,400", "5,300"]),
        (IS_HIGH, [0, 1]),
        (np.where(IS_HIGH, "yes", "no"), [0, 1]),
        (IS_HIGH.astype(int), ["False", "True"]),
        *[
            (np.where(IS_HIGH, VALUES.astype(str), token), [token, "53"])
            for token in ("<LOD", "<0.1", "n.d.", "none", "Undetermined", "negativ")
        ],
    ],
)
def test_notation_and_tokens_predict_alike(training, new, run_cli):
    fit_column(run_cli, training)
    expected = ["low", "high"]
    assert predict_column(run_cli, new).parse_csv()["prediction"].tolist() == expected
    for value, label in zip(new, expected, strict=True):
        assert predict_column(run_cli, [value]).parse_csv()["prediction"].tolist() == [label]
    assert load("model").predict(pd.DataFrame({"x": new})).tolist() == expected


def test_model_saved_from_arrays_converts_percentages(run_cli):
    save(make_pipeline(TableEncoder(), KNNClassifier()).fit(VALUES[:, None], LABELS), "model")
    Path("new.csv").write_text("14%\n53%\n")
    assert run_cli("predict", "model", "new.csv").parse_csv()["prediction"].tolist() == [
        "low",
        "high",
    ]


def test_separately_read_files_share_token_values(run_cli):
    fit_column(run_cli, np.where(IS_HIGH, VALUES.astype(str), "n.d."))
    Path("new.csv").write_text("x,label\nn.d.,low\n54,high\n53.5,high\n")
    encoded = load("model")[0].transform(read_dataset("new.csv").X)
    expected = load("model")[0].transform(read_dataset("train.csv").X)
    assert encoded[0].tolist() == expected[0].tolist()


def test_out_of_range_input_writes_no_file(run_cli):
    fit_column(run_cli, VALUES)
    result = predict_column(run_cli, VALUES * 60, "-o", "out.csv")
    assert result.exit_code == 1
    assert "--no-check-range" in result.stderr
    assert f"{VALUES.max() * 60:.6g}" in result.stderr
    assert {path.name for path in Path().iterdir()} == {"train.csv", "new.csv", "model"}
    assert predict_column(run_cli, VALUES * 60).stdout == ""
    assert len(predict_column(run_cli, VALUES * 60, "--no-check-range").parse_csv()) == 60


@pytest.mark.parametrize(("n_far_rows", "exit_code"), [(20, 0), (40, 1)])
def test_range_check_covers_all_batches(n_far_rows, exit_code, run_cli, monkeypatch):
    fit_column(run_cli, VALUES)
    monkeypatch.setattr("separa.io.readers.parquet.MAX_BATCH_VALUES", 10)
    pd.DataFrame({"x": VALUES * np.where(np.arange(60) < n_far_rows, 60, 1)}).to_parquet("new")
    assert run_cli("predict", "model", "new", "-o", "out.csv").exit_code == exit_code
    assert Path("out.csv").exists() == (exit_code == 0)


@pytest.mark.parametrize(
    ("token", "options"), [("-999", []), ("-1", ["--missing", "-1.0"]), ("x?", ["--missing", "X?"])]
)
def test_missing_tokens_are_saved_with_model(token, options, run_cli):
    fit_column(run_cli, [*VALUES[:-4], *[token] * 4], *options)
    expected = predict_column(run_cli, ["", 14], "--proba").parse_csv()
    assert predict_column(run_cli, [token, 14], "--proba").parse_csv().equals(expected)
    encoded = load("model")[0].transform(pd.DataFrame({"x": [token, 14]}))
    assert encoded[0, 0] == pytest.approx(np.median(VALUES[:-4]))


def test_wavenumber_headers_match_as_numbers(run_cli):
    frame = pd.DataFrame({"1800.250": VALUES, "1796.393": VALUES[::-1], "1792.500": 1 / VALUES})
    frame.assign(label=LABELS).to_csv("train.csv", index=False)
    run_cli("fit", "train.csv", "--classifier", "knn", "-o", "model")
    new = frame.iloc[:, ::-1].rename(columns=lambda name: name + "000")
    new.to_csv("new.csv", index=False)
    assert (
        run_cli("predict", "model", "new.csv").parse_csv()["prediction"].tolist() == LABELS.tolist()
    )


@pytest.mark.parametrize("training", ["train.npz", "base0", "base1", "train.csv"])
@pytest.mark.parametrize("new", ["base0", "base1"])
def test_libsvm_index_base_is_detected(training, new, run_cli):
    X, y = np.c_[VALUES, VALUES[::-1], 1 / VALUES], IS_HIGH.astype(int)
    np.savez("train.npz", X=X, y=y)
    pd.DataFrame(X, y).to_csv("train.csv", header=False)
    for base in (0, 1):
        dump_svmlight_file(X, y, f"base{base}", zero_based=base == 0)
    target = ["-t", "first"] if training == "train.csv" else []
    run_cli("fit", training, "--classifier", "knn", "-o", "model", *target)
    assert run_cli("predict", "model", new).parse_csv()["prediction"].tolist() == list(map(str, y))


def test_own_output_is_read_back_unchanged(run_cli):
    labels, ids = np.where(IS_HIGH, "+ve", "-ve"), [f"=s{index}" for index in range(60)]
    pd.DataFrame({"id": ids, "x": VALUES, "label": labels}).to_csv("train.csv", index=False)
    run_cli("fit", "train.csv", "--classifier", "knn", "-o", "model")
    run_cli("predict", "model", "train.csv", "--proba", "-o", "out.csv")
    data = read_dataset("out.csv", "prediction")
    assert data.y.tolist() == labels.tolist()
    assert data.ids["id"].tolist() == ids
    data = read_dataset("out.csv", "probability_+ve", categorical="probability_+ve")
    assert data.X["prediction"].tolist() == list(labels)
