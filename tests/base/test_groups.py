import numpy as np
import pandas as pd
import pytest

from separa import GaussianClassifier, LayeredSelector, Recognizer, SubsetSelector, evaluate
from separa._base.validation import encode_groups


@pytest.mark.parametrize("container", [list, np.array, pd.Series, pd.Categorical])
@pytest.mark.parametrize("names", [[10, 9, 10, 2], ["c", "b", "c", "a"]])
def test_groups_are_encoded_in_sorted_order(container, names):
    assert encode_groups(container(names), 4).tolist() == [2, 1, 2, 0]


@pytest.mark.parametrize("missing", [None, float("nan")])
@pytest.mark.parametrize(
    "function",
    [
        SubsetSelector().fit,
        LayeredSelector().fit,
        Recognizer().fit,
        lambda X, y, groups: evaluate(GaussianClassifier(), X, y, groups=groups),
    ],
)
def test_missing_group_raises(function, missing):
    with pytest.raises(ValueError, match=r"Row 2 .* has no group"):
        function(np.eye(4), [0, 1, 0, 1], groups=["a", "b", missing, "b"])
