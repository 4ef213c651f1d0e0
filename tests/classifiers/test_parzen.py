import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_wine
from sklearn.neighbors import KNeighborsClassifier

from oracles.density import KERNEL_NAMES, compute_pnn_posteriors, compute_posteriors
from separa import ParzenClassifier, PNNClassifier


def make_blobs(rng, n, d, n_classes=3):
    y = np.arange(n) % n_classes
    return rng.normal(size=(n, d)) + y[:, None] / d**0.5 * 2, y


@pytest.mark.parametrize("window", KERNEL_NAMES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-9), (np.float32, 1e-4)])
@pytest.mark.parametrize("d", [2, 12])
def test_predict_proba_matches_bayes_rule_oracle(rng, window, dtype, tolerance, d):
    X, y = make_blobs(rng, 200, d)
    X[100:] += 300
    X, y[0], weights = X.astype(dtype), 7, rng.uniform(0.1, 5, 200)
    queries = (X[::5] + rng.normal(size=(40, d)) * np.geomspace(0.1, 30, 40)[:, None]).astype(dtype)
    h = np.linspace(1, 2, d) * d**0.25
    model = ParzenClassifier(bandwidth=h, window=window).fit(X, y, weights)
    expected = compute_posteriors(X, y, queries, h, window, weights)
    assert_allclose(model.predict_proba(queries), expected, atol=tolerance)


@pytest.mark.parametrize("window", ["gaussian", "triangular"])
def test_leave_one_out_matches_oracle_on_large_low_dimensional_data(rng, window):
    X, y = make_blobs(rng, 17_000, 2)
    X[:2000], y[:3] = X[0], 5
    model = ParzenClassifier(bandwidth=0.03, window=window).fit(X, y)
    expected = compute_posteriors(X, y, X[::400], 0.03, window, exclude_duplicates=True)
    assert_allclose(model.leave_one_out_proba()[::400], expected, atol=1e-9)


def test_predict_is_correct_when_kernels_underflow():
    model = ParzenClassifier(bandwidth=1).fit([[0], [100]], ["a", "b"])
    assert model.predict([[70]]) == "b"
    assert model.predict_proba([[70]]).tolist() == [[0, 1]]


@pytest.mark.parametrize("h", [1e-4, 1e-200, 1e-300])
@pytest.mark.parametrize("d", [2, 9])
def test_tiny_bandwidth_matches_nearest_neighbor(rng, h, d):
    (X, y), queries = make_blobs(rng, 100, d), rng.normal(size=(50, d))
    expected = KNeighborsClassifier(1).fit(X, y).predict(queries)
    assert_array_equal(ParzenClassifier(bandwidth=h).fit(X, y).predict(queries), expected)


def test_uncovered_query_uses_priors_or_is_rejected():
    model = ParzenClassifier(bandwidth=1, window="hypercube").fit([[0], [1], [1]], ["a", "b", "b"])
    assert_allclose(model.predict_proba([[3]]), [[1 / 3, 2 / 3]])
    assert model.set_params(priors=[0.9, 0.1]).predict([[3]]) == "a"
    assert model.set_params(reject_label="?").predict([[0], [3]]).tolist() == ["a", "?"]


def test_zero_weight_class_has_zero_probability():
    model = ParzenClassifier().fit([[0], [1], [2], [3]], [0, 1, 2, 2], [1, 0, 1, 1])
    assert model.predict_proba([[1]])[0, 1] == 0


@pytest.mark.parametrize("window", KERNEL_NAMES)
def test_candidate_scores_match_leave_one_out_oracle(rng, window):
    X, y = make_blobs(rng, 61, 2)
    weights = rng.uniform(0.5, 2, 61)
    model = ParzenClassifier(window=window, candidates=[0.1, 0.4, 1.5, 5]).fit(X, y, weights)
    expected = [
        compute_posteriors(X, y, X, h, window, weights, exclude_duplicates=True)
        for h in model.candidates_
    ]
    accuracies = [np.average(p.argmax(axis=1) == y, weights=weights) for p in expected]
    assert_allclose(model.leave_one_out_scores_, accuracies)
    assert model.leave_one_out_score_ == pytest.approx(max(accuracies))
    selected_index = model.candidates_.tolist().index(model.bandwidth_[0])
    assert_allclose(model.leave_one_out_proba(), expected[selected_index], atol=1e-9)


@pytest.mark.parametrize("estimator_class", [ParzenClassifier, PNNClassifier])
def test_tuning_invariant_to_row_order_relabeling_and_scale(rng, estimator_class):
    X, y = make_blobs(rng, 90, 3)
    order = rng.permutation(90)
    expected = estimator_class().fit(X, y).predict_proba(X)
    transformed = estimator_class().fit(1000 * X[order], np.array(["z", "y", "x"])[y[order]])
    assert_allclose(transformed.predict_proba(1000 * X)[:, ::-1], expected, atol=1e-9)


def test_bandwidth_is_per_feature_for_mixed_units_and_isotropic_for_weak_noise(rng):
    assert ParzenClassifier().fit(*load_wine(return_X_y=True)).leave_one_out_score_ > 0.94
    X, y = make_blobs(rng, 150, 1)
    model = ParzenClassifier().fit(np.hstack([np.sin(4 * X), X, rng.random((150, 30)) / 100]), y)
    assert np.ptp(model.bandwidth_) == 0


def test_duplicates_do_not_collapse_bandwidth(rng):
    (X, y), (queries, y_test) = make_blobs(rng, 300, 2, 2), make_blobs(rng, 2000, 2, 2)
    original, replicated = (ParzenClassifier().fit(X.repeat(k, 0), y.repeat(k)) for k in (1, 3))
    assert replicated.score(queries, y_test) > original.score(queries, y_test) - 0.02
    assert replicated.leave_one_out_score_ <= original.leave_one_out_score_ + 1e-9


@pytest.mark.parametrize("d", [2, 6])
def test_low_cardinality_data_is_learned_from_duplicates(rng, d):
    X = rng.random((2000, d)) < 0.4
    parity = X.sum(axis=1) % 2
    assert ParzenClassifier().fit(X, parity).score(X, parity) == 1


@pytest.mark.parametrize("d", [3, 10])
def test_pnn_matches_oracle_and_parzen_on_unit_vectors(rng, d):
    (X, y), queries = make_blobs(rng, 80, d), rng.normal(size=(30, d))
    actual = PNNClassifier(sigma=0.4).fit(X, y).predict_proba(queries)
    assert_allclose(actual, compute_pnn_posteriors(X, y, queries, 0.4), atol=1e-9)
    X, queries = (rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in (X, queries))
    parzen = ParzenClassifier(bandwidth=0.4).fit(X, y)
    assert_allclose(actual, parzen.predict_proba(queries), atol=1e-9)


def test_pnn_resolves_tiny_angles():
    X, y = [[1, 1e-9], [1, 2e-9], [1, 5e-9], [1, 6e-9]], ["a", "a", "b", "b"]
    assert PNNClassifier().fit(X, y).predict([[2, 0], [2, 14e-9]]).tolist() == ["a", "b"]


def test_pnn_rejects_zero_vectors_without_keep_length():
    X, y = np.array([[0, 0], [1, 1], [5, 5], [6, 6]]), [0, 0, 1, 1]
    with pytest.raises(ValueError, match="all zeros"):
        PNNClassifier().fit(X, y)
    with pytest.raises(ValueError, match="all zeros"):
        PNNClassifier().fit(X + 1, y).predict(X)
    assert PNNClassifier(keep_length=True).fit(X, y).predict(X).tolist() == y
