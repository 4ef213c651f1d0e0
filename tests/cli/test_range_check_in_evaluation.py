"""The range check applies to a given test set, and never to folds."""

import numpy as np
import pandas as pd
import pytest
from sklearn.pipeline import make_pipeline

from separa import KNNClassifier, TableEncoder, evaluate

MODEL = make_pipeline(TableEncoder(), KNNClassifier(3))
LABELS = np.arange(60) % 2


@pytest.mark.filterwarnings("error::UserWarning")
def test_grouped_folds_neither_raise_nor_warn(rng):
    groups = np.arange(60) // 20
    X = pd.DataFrame({"x": rng.normal(9 + LABELS, 0.1) * 1000.0**groups})
    X["site"] = np.array(["north", "south", "west"])[groups]
    assert evaluate(MODEL, X, LABELS, groups=groups, cv=3).accuracy >= 0.5


def test_test_set_in_other_units_raises_unless_allowed(run_cli, wine):
    wine.assign(proline=wine["proline"] * 60).to_csv("new.csv", index=False)
    command = "evaluate", "wine.csv", "--classifier", "knn", "--test", "new.csv"
    assert "Column 'proline' is mostly far outside" in run_cli(*command).stderr
    assert run_cli(*command, "--no-check-range").exit_code == 0
    assert run_cli(*command, "--select", "fisher", "--no-check-range").exit_code == 0
