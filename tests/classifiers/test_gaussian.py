import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits, load_iris, load_wine
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from oracles.gaussian import compute_posteriors
from separa import GaussianClassifier
from separa._engine.scatter.statistics import compute_scatter
from separa.classifiers.gaussian.model import fit_gaussians_from_scatter
from separa.classifiers.gaussian.scores import GaussianScorer, apply_bayes_rule

parametrize_boundaries = pytest.mark.parametrize("boundary", ["linear", "quadratic"])


def make_classes(rng, n, d):
    y = rng.permutation(np.arange(n) % 4 % 3)
    X = rng.normal(size=(n, d)) * rng.uniform(0.3, 2, (3, d))[y] + y[:, None] / np.sqrt(d)
    return X + rng.normal(size=(n, 1)), y


@parametrize_boundaries
@pytest.mark.parametrize("strength", ["auto", 0.3])
@pytest.mark.parametrize(("n", "d"), [(90, 1), (90, 4), (24, 10), (24, 14), (12, 30)])
def test_predict_proba_matches_oracle(rng, boundary, strength, n, d):
    (X, y), queries = make_classes(rng, n, d), rng.normal(size=(9, d))
    model = GaussianClassifier(boundary=boundary, shrinkage=strength, pooling=strength).fit(X, y)
    if strength != "auto":
        assert model.shrinkage_ == strength
        assert_array_equal(model.pooling_, 1 if boundary == "linear" else strength)
    expected = compute_posteriors(X, y, queries, model.shrinkage_, model.pooling_)
    assert_allclose(model.predict_proba(queries), expected, rtol=1e-8)


def test_zero_shrinkage_matches_unregularized_lda_and_qda():
    X, y = load_iris(return_X_y=True)
    expected = LinearDiscriminantAnalysis(solver="lsqr").fit(X, y).predict_proba(X)
    assert_allclose(GaussianClassifier(shrinkage=0).fit(X, y).predict_proba(X), expected, atol=1e-8)
    quadratic = GaussianClassifier(boundary="quadratic", shrinkage=0, pooling=0).fit(X, y)
    assert_allclose(quadratic.predict_proba(X), compute_posteriors(X, y, X, 0, 0), atol=1e-8)


def test_shrinkage_and_pooling_decrease_with_sample_size(rng):
    X, y = make_classes(rng, 4000, 10)
    small, large = (GaussianClassifier(boundary="quadratic").fit(X[:n], y[:n]) for n in (20, 4000))
    assert large.shrinkage_ < 0.02 < 0.2 < small.shrinkage_
    assert large.pooling_.max() < 0.05 < 0.3 < small.pooling_.min()


def test_accuracy_on_digits_with_constant_and_sparse_features():
    X, y = load_digits(return_X_y=True)
    for boundary, min_accuracy in [("linear", 0.93), ("quadratic", 0.96)]:
        model = GaussianClassifier(boundary=boundary).fit(X[::2], y[::2])
        assert model.score(X[1::2], y[1::2]) > min_accuracy


def test_merged_scatter_gives_same_model(rng):
    X, y = make_classes(rng, 24, 10)
    first, second = (
        compute_scatter(X[rows], y[rows], 3, covariance_type="per_class") for rows in np.s_[:5, 5:]
    )
    scatter = first.merge(second)
    scorer = GaussianScorer(fit_gaussians_from_scatter(scatter, None, None), scatter.priors)
    expected = GaussianClassifier(boundary="quadratic").fit(X, y).predict_proba(X)
    assert_allclose(apply_bayes_rule(scorer.compute_log_likelihoods(X), scatter.priors), expected)


@parametrize_boundaries
def test_predict_proba_invariant_to_scale_offset_and_constant_features(boundary):
    X, y = load_wine(return_X_y=True)
    model = GaussianClassifier(boundary=boundary)
    expected = model.fit(X, y).predict_proba(X)
    for rows in (X * np.logspace(-90, 90, 13), X + 1e7, np.column_stack([X, 0 * y + 0.1])):
        assert_allclose(model.fit(rows, y).predict_proba(rows), expected, atol=1e-6)


@parametrize_boundaries
@pytest.mark.parametrize("shrinkage", ["auto", 0])
@pytest.mark.parametrize(
    "X", [[[0, 0], [0, 2], [0, 4], [1, 1], [1, 3], [1, 5]], [[2], [2], [7], [7]]]
)
def test_zero_variance_direction_separates_classes(boundary, shrinkage, X):
    y = np.repeat(["a", "b"], len(X) // 2)
    assert GaussianClassifier(boundary=boundary, shrinkage=shrinkage).fit(X, y).score(X, y) == 1


@parametrize_boundaries
@pytest.mark.parametrize("strength", ["auto", 0])
@given(arrays(float, st.tuples(st.integers(3, 9), st.integers(1, 9)), elements=st.integers(0, 2)))
def test_probabilities_sum_to_one_on_degenerate_data(boundary, strength, X):
    y = np.arange(len(X)) % 3
    model = GaussianClassifier(boundary=boundary, shrinkage=strength, pooling=strength).fit(X, y)
    assert_allclose(model.predict_proba(X + 1).sum(axis=1), 1)
    assert_allclose(model.leave_one_out_proba(X, y).sum(axis=1), 1)


@parametrize_boundaries
def test_distant_queries_are_classified_or_raise(boundary):
    model = GaussianClassifier(boundary=boundary).fit([[0], [0.1], [9], [9.1]], [0, 0, 1, 1])
    assert_array_equal(model.predict_proba([[-1e6], [1e6]]), np.eye(2))
    with pytest.raises(ValueError, match=r"Row 1 .* too far"):
        model.predict([[0], [1e308]])


@parametrize_boundaries
def test_sample_weights_equal_repeats_and_are_rescaled_if_fractional(rng, boundary):
    (X, y), weights = make_classes(rng, 60, 3), rng.integers(0, 4, 60)
    model = GaussianClassifier(boundary=boundary)
    expected = model.fit(X.repeat(weights, axis=0), y.repeat(weights)).predict_proba(X)
    assert_allclose(model.fit(X, y, weights).predict_proba(X), expected)
    expected = model.fit(X, y).predict_proba(X)
    assert_allclose(model.fit(X, y, np.full(60, 1 / 60)).predict_proba(X), expected)
    assert not model.fit(X, y, y != 1).predict_proba(X)[:, 1].any()


@parametrize_boundaries
@pytest.mark.parametrize(
    ("n", "d", "shrinkage", "tolerance"), [(40, 3, 0, 1e-8), (60, 80, 0.9, 0.05)]
)
def test_leave_one_out_matches_refitting(rng, boundary, n, d, shrinkage, tolerance):
    """Expect equality without shrinkage. The shrinkage target is updated only to first order."""
    X, y = make_classes(rng, n, d)
    pooling = 0.9 if shrinkage else 0.2
    model = GaussianClassifier(boundary=boundary, shrinkage=shrinkage, pooling=pooling).fit(X, y)
    refitted = [
        compute_posteriors(
            X[is_train], y[is_train], X[~is_train], shrinkage, model.pooling_, np.bincount(y)
        )[0]
        for is_train in ~np.eye(n, dtype=bool)
    ]
    assert_allclose(model.leave_one_out_proba(X, y), refitted, atol=tolerance)


def test_leave_one_out_accuracy_is_chance_on_noise(rng):
    y, model = np.arange(40) % 2, GaussianClassifier()
    results = [model.fit(X, y).leave_one_out_proba(X, y) for X in rng.normal(size=(40, 40, 1000))]
    assert np.mean(np.argmax(results, axis=2) == y) == pytest.approx(0.5, abs=0.05)


def test_leave_one_out_rejects_other_rows(rng):
    X, y = make_classes(rng, 30, 2)
    with pytest.raises(ValueError, match="rows and labels"):
        GaussianClassifier().fit(X, y).leave_one_out_proba(X[::-1], y)


def test_shrinkage_preserves_low_variance_directions(rng):
    y = np.arange(1200) % 2
    X = rng.normal(size=(1200, 30)) + 1e3 * rng.normal(size=(1200, 3)) @ rng.normal(size=(3, 30))
    X[:, 0] += 5 * y
    assert GaussianClassifier().fit(X[:600], y[:600]).score(X[600:], y[600:]) > 0.95
    assert GaussianClassifier(shrinkage=1e-3).fit(X[:600], y[:600]).score(X[600:], y[600:]) < 0.9


@parametrize_boundaries
def test_shrinkage_preserves_low_variance_directions_in_wide_data(rng, boundary):
    y = np.arange(180) % 3
    X = rng.normal(size=(180, 200)) + 2 * rng.normal(size=(3, 200))[y]
    X += 1e3 * rng.normal(size=(180, 3)) @ rng.normal(size=(3, 200))
    assert GaussianClassifier(boundary=boundary).fit(X[:90], y[:90]).score(X[90:], y[90:]) > 0.95


@pytest.mark.vectors
@parametrize_boundaries
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(("n", "d"), [(200, 3), (900, 70), (60, 131)])
def test_predictions_match_oracle_in_any_batch(rng, boundary, order, n, d):
    X, y = make_classes(rng, n, d)
    queries = np.asarray(X[:45] + rng.normal(size=(45, d)), order=order)
    model = GaussianClassifier(boundary=boundary, shrinkage=0.2, pooling=0.3).fit(X, y)
    expected = compute_posteriors(X, y, queries, 0.2, model.pooling_)
    actual = model.predict_proba(queries)
    assert_allclose(actual, expected, rtol=1e-7, atol=1e-200)
    assert_array_equal(model.predict(queries), expected.argmax(axis=1))
    assert_array_equal(model.predict_proba(queries[40:41]), actual[40:41])


@pytest.mark.vectors
@parametrize_boundaries
@pytest.mark.parametrize("priors", [None, "uniform", [0, 1, 5], [1, 0, 0]])
@pytest.mark.parametrize("last_weight", [0, 1])
def test_predict_is_argmax_of_predict_proba_at_ties(boundary, priors, last_weight):
    X, y = np.array([[-2], [0], [0], [2], [2], [4]]), np.array([0, 0, 1, 1, 2, 2])
    model = GaussianClassifier(boundary=boundary, pooling=0, priors=priors)
    model.fit(X, y, np.where(y == 2, last_weight, 1))
    for query in [-30, -1e-17, 0, 1e-17, 1e-16, 1e-8, 2, 2 + 4e-16, 2.5, 1e6]:
        assert model.predict([[query]]) == model.predict_proba([[query]]).argmax()
