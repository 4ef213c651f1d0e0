"""Small edge cases, each tested on every estimator that could fail on it."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.linear_model import Ridge

from separa import (
    LDA,
    PCA,
    SULPP,
    FisherSelector,
    GaussianClassifier,
    KLTransform,
    KNNClassifier,
    NearestMeanClassifier,
    NearestNeighbors,
    ParzenClassifier,
    PNNClassifier,
    RBFNetworkClassifier,
    RCEClassifier,
    SubsetSelector,
    separability,
)

X, Y = load_iris(return_X_y=True)
QUADRATIC = GaussianClassifier(boundary="quadratic")
MEAN_BASED_CLASSIFIERS = [NearestMeanClassifier(), GaussianClassifier(), QUADRATIC]
CLASSIFIERS = [
    *MEAN_BASED_CLASSIFIERS,
    KNNClassifier(),
    KNNClassifier(metric="mahalanobis"),
    ParzenClassifier(),
    PNNClassifier(keep_length=True),
    RBFNetworkClassifier(),
    RCEClassifier(),
]
parametrize_classifiers = pytest.mark.parametrize("model", CLASSIFIERS, ids=repr)


@parametrize_classifiers
def test_two_sample_fit_invariant_to_row_order_and_labels(model):
    for step in (1, -1):
        midpoint_proba = (
            clone(model).fit([[-1], [1]][::step], ["a", "b"][::step]).predict_proba([[0]])
        )
        np.testing.assert_allclose(midpoint_proba, [[0.5, 0.5]], atol=1e-12)
        labels = ["a", "b"][::step]
        assert clone(model).fit([[0], [10]], labels).predict([[1]])[0] == labels[0]


@parametrize_classifiers
def test_predict_is_accurate_with_large_offset(model):
    fitted = clone(model).fit(1.7e9 + np.array([[0], [1], [3]]), [0, 1, 2])
    assert fitted.predict([[1.7e9 + 2.75]]).tolist() == [2]


@parametrize_classifiers
def test_predict_separates_zero_variance_classes(model):
    fitted = clone(model).fit([[2], [2], [7], [7]], [0, 0, 1, 1])
    assert fitted.predict([[2], [7]]).tolist() == [0, 1]


@pytest.mark.parametrize("estimator_class", [KNNClassifier, RCEClassifier])
def test_mahalanobis_ties_invariant_to_row_order(estimator_class):
    rng = np.random.default_rng(0)
    rows, queries = rng.integers(6, size=(40, 2)), rng.integers(11, size=(60, 2)) / 2
    labels = rng.integers(3, size=40)
    expected = estimator_class(metric="mahalanobis").fit(rows, labels).predict_proba(queries)
    for order in (rng.permutation(40) for _ in range(5)):
        shuffled = estimator_class(metric="mahalanobis").fit(rows[order], labels[order])
        np.testing.assert_allclose(shuffled.predict_proba(queries), expected, atol=1e-12)


@pytest.mark.parametrize("model", MEAN_BASED_CLASSIFIERS, ids=repr)
def test_zero_prior_does_not_underflow_other_posteriors(model):
    rows = [[0], [1], [300], [301], [100], [101]]
    fitted = clone(model).set_params(priors=[0, 1, 1]).fit(rows, list("aabbcc"))
    assert fitted.predict_proba([[0]]).tolist() == [[0, 0, 1]]


def test_costs_dataframe_is_aligned_by_label():
    costs = pd.DataFrame([[0, 1], [9, 0]], index=["ok", "bad"], columns=["ok", "bad"])
    model = KNNClassifier(3, costs=costs).fit([[0], [1], [2]], ["ok", "ok", "bad"])
    assert model.predict([[0]]).tolist() == ["bad"]


def test_failed_fit_preserves_state():
    model = KNNClassifier(5).fit(X, Y)
    expected = model.predict(X)
    with pytest.raises(ValueError, match="Expected n_neighbors <= n_samples"):
        model.fit(X[:3, :2], ["a", "b", "c"])
    np.testing.assert_array_equal(model.predict(X), expected)

    unfitted = LDA(3)
    with pytest.raises(ValueError, match="too many"):
        unfitted.fit(X, Y)
    with pytest.raises(ValueError, match="not fitted"):
        unfitted.transform(X)


def test_interrupted_fit_preserves_state():
    def raise_interrupt(rows, labels):
        raise KeyboardInterrupt

    selector = SubsetSelector(2).fit(X, Y)
    expected = selector.transform(X)
    with pytest.raises(KeyboardInterrupt):
        selector.set_params(criterion=raise_interrupt).fit(X[:, :3], Y)
    np.testing.assert_array_equal(selector.transform(X), expected)


@pytest.mark.parametrize(
    "model",
    [
        *MEAN_BASED_CLASSIFIERS,
        PCA(),
        LDA(),
        SULPP(),
        FisherSelector(),
        NearestNeighbors(metric="mahalanobis"),
    ],
    ids=repr,
)
def test_fit_raises_when_squares_underflow(model):
    with pytest.raises(ValueError, match="too small to square"):
        clone(model).fit(X * 1e-200, Y)


@pytest.mark.parametrize("value", ["north", pd.Timestamp("2020-01-01")])
def test_non_numeric_column_error_names_column(value):
    with pytest.raises(ValueError, match=r"Column 'site' does not hold numbers.*TableEncoder"):
        LDA().fit(pd.DataFrame(X, columns=list("abcd")).assign(site=value), Y)


@pytest.mark.parametrize("shape", [(50, 4), (6, 9)])
@pytest.mark.parametrize("offset", [1e3, 1e9])
def test_autocorrelation_eigenvalues_are_accurate_with_large_offset(shape, offset):
    rows = np.random.default_rng(0).normal(size=shape) + offset
    energies = np.linalg.svd(rows, compute_uv=False) ** 2 / len(rows)
    model = KLTransform(2, matrix="autocorrelation").fit(rows)
    np.testing.assert_allclose(model.eigenvalues_, energies[:2], rtol=1e-5)
    assert model.truncation_error_ == pytest.approx(energies[2:].sum(), rel=1e-5)


def test_between_scatter_of_equal_means_ignores_rounding_error():
    rows, labels = np.vstack([X[:7], X[6::-1]]), np.repeat([0, 1], 7)
    model = KLTransform(matrix="between").fit(rows, labels)
    assert model.eigenvalues_.tolist() == [0]
    assert model.components_.tolist() == [[1, 0, 0, 0]]


def test_lda_without_ridge_does_not_amplify_float32_rounding():
    a, labels = np.linspace(0, 5, 40), np.arange(40) // 10
    rows = np.column_stack([a, np.sin(a), a + np.sin(a)])
    rounded = LDA(ridge=0).fit((rows + 1000).astype(np.float32), labels)
    exact = LDA(ridge=0).fit(rows, labels)
    np.testing.assert_allclose(rounded.components_, exact.components_, atol=0.01)


def test_degenerate_criteria_raise():
    message = "n_neighbors < n_samples for leave-one-out, got n_neighbors=150"
    with pytest.raises(ValueError, match=message):
        separability(X, Y, "knn", n_neighbors=150)
    with pytest.raises(ValueError, match="a scikit-learn classifier"):
        SubsetSelector(2, criterion=Ridge()).fit(X, Y)
