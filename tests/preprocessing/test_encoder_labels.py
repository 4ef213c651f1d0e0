"""Estimators with an inner TableEncoder pass it the labels."""

import numpy as np
import pandas as pd
import pytest

from separa import FisherSelector, Recognizer
from separa.preprocessing.selected_columns import SelectedColumns


@pytest.mark.parametrize("model", [Recognizer(max_models=1), SelectedColumns(FisherSelector(2))])
def test_fit_drops_codes_that_each_lie_in_one_class(model):
    animals = np.repeat(np.arange(15), 4)
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 2)), columns=["a", "b"])
    X["animal"] = [f"M{animal + 1}" for animal in animals]
    assert 2 in model.fit(X, animals % 2).encoder_.dropped_
