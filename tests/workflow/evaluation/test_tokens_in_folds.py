"""Tokens are determined on the whole table, before it is split."""

import numpy as np
import pandas as pd
from sklearn.pipeline import make_pipeline

from separa import KNNClassifier, TableEncoder, evaluate


def test_word_that_occurs_twice_is_a_token_in_every_fold(rng):
    y = np.arange(60) % 2
    X = pd.DataFrame({"x": rng.normal(9 + 9 * y).round(3).astype(str)})
    X.loc[[0, 2], "x"] = ["negativ", "Negativ"]
    assert evaluate(make_pipeline(TableEncoder(), KNNClassifier(3)), X, y).accuracy == 1
