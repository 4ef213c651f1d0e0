"""Priors, costs, rejection and labels, tested on k-NN, whose posteriors are simple fractions."""

import numpy as np
import pandas as pd
import pytest

from separa import KNNClassifier

X = [[0], [1], [2], [3], [10]]
Y = ["a", "a", "a", "b", "b"]
QUERIES = [[0], [20]]  # with k = 3, P(a) is 1 and 1/3


def fit_knn(y=Y, **options):
    return KNNClassifier(3, **options).fit(X, y)


@pytest.mark.parametrize(
    "priors", [[0.9, 0.1], [9, 1], {"b": 0.1, "a": 0.9}, pd.Series({"b": 0.1, "a": 0.9})]
)
def test_priors_replace_the_class_frequencies(priors):
    model = fit_knn(priors=priors)
    joint = np.array([1 / 3 * 0.9 / 0.6, 2 / 3 * 0.1 / 0.4])
    np.testing.assert_allclose(model.predict_proba(QUERIES)[1], joint / joint.sum())
    assert model.predict(QUERIES).tolist() == ["a", "a"]


def test_uniform_priors_reweight_the_posteriors():
    np.testing.assert_allclose(fit_knn(priors="uniform").predict_proba(QUERIES)[1], [0.25, 0.75])


def test_zero_prior_gives_zero_probability():
    assert fit_knn(priors=[0, 1]).predict_proba(QUERIES).tolist() == [[0, 1], [0, 1]]


def test_costs_change_predictions_but_not_probabilities():
    model = fit_knn(costs=[[0, 3], [1, 0]])
    assert model.predict(QUERIES).tolist() == ["a", "a"]
    np.testing.assert_array_equal(model.predict_proba(QUERIES), fit_knn().predict_proba(QUERIES))


@pytest.mark.parametrize(
    ("y", "reject"),
    [
        (Y, "not sure"),
        (Y, -1),
        ([0, 0, 0, 1, 1], -1),
        ([0, 0, 0, 1, 1], "?"),
        (np.array([0, 0, 0, 1, 1], np.uint8), -1),
        ([False, False, False, True, True], -1),
    ],
)
def test_rejection_preserves_label_types(y, reject):
    model = fit_knn(y, reject_label=reject, reject_threshold=0.7)
    predictions = model.predict(QUERIES).tolist()
    assert predictions == [y[0], reject]
    assert [type(answer) for answer in predictions] == [type(np.array(y).tolist()[0]), type(reject)]
    assert model.score(QUERIES, [y[0], y[-1]]) == 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"priors": [1, 2, 3]}, "priors must be 2 numbers"),
        ({"priors": [-1, 2]}, "none negative"),
        ({"priors": {"a": 1}}, "name exactly the classes"),
        ({"costs": [[0, 1]]}, "2 × 2 matrix"),
        ({"reject_threshold": 0.5}, "needs a reject_label"),
        ({"reject_label": "a"}, "is one of the classes"),
    ],
)
def test_invalid_decision_parameters_raise_in_fit(options, message):
    with pytest.raises(ValueError, match=message):
        fit_knn(**options)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([0.5, 1, 2, 3, 4], "continuous"),
        ([0, 1, 0, 1, np.nan], "without a label"),
        (["a", "b", "a", "b", None], "without a label"),
        (["a", "b", "a", "b", np.nan], "without a label"),
        (pd.Series(["a", "b", "a", "b", None], dtype="string"), "without a label"),
        (Y[:4], "5 rows, y 4 labels"),
    ],
)
def test_invalid_labels_raise(y, message):
    with pytest.raises(ValueError, match=message):
        fit_knn(y)


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_pandas_string_labels_are_accepted(dtype):
    assert fit_knn(pd.Series(Y, dtype=dtype)).predict(QUERIES).tolist() == ["a", "b"]
