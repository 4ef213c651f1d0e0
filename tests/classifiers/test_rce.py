import numpy as np
import pytest

from oracles.density import compute_rce_coverage
from separa import RCEClassifier

METRICS = ["euclidean", "manhattan", "chebyshev", "minkowski", "mahalanobis", "angle", "hamming"]


def assert_matches_oracle(X, y, queries, metric="euclidean", max_radius=None):
    model = RCEClassifier(metric=metric, p=3, max_radius=max_radius).fit(X, y)
    radii, counts = compute_rce_coverage(X, y, queries, metric, max_radius or np.inf)
    np.testing.assert_allclose(model.radii_, radii, rtol=1e-9)
    n_covering = np.count_nonzero(counts, axis=1)
    statuses = np.where(n_covering == 0, "uncovered", np.where(n_covering == 1, "sure", "conflict"))
    np.testing.assert_array_equal(model.predict_status(queries), statuses)
    covered_counts = counts[n_covering > 0]
    expected = covered_counts / covered_counts.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(model.predict_proba(queries)[n_covering > 0], expected, atol=1e-11)
    return model, set(statuses)


@pytest.mark.parametrize("metric", METRICS)
def test_radii_and_predictions_match_oracle(rng, metric):
    points = rng.normal(size=(700, 16 if metric == "hamming" else 3))
    y = np.array(["a", "b", "c"])[(points[:300, :3] + rng.normal(size=(300, 3)) / 3).argmax(axis=1)]
    X, queries = np.split(points > 0 if metric == "hamming" else points, [300])
    model, statuses = assert_matches_oracle(X, y, queries, metric)
    assert statuses == {"sure", "conflict", "uncovered"}
    has_ball = model.radii_ > 0
    assert (model.predict_status(X)[has_ball] == "sure").all()
    assert (model.predict(X)[has_ball] == y[has_ball]).all()


def test_large_lattice_with_max_radius_matches_oracle(rng):
    X, queries = rng.integers(40, size=(3000, 2)) + 1.7e9, rng.integers(50, size=(1500, 2)) + 1.7e9
    y = (X[:, 0] - 1.7e9 + rng.normal(size=3000)).clip(0, 29) // 10
    model, _ = assert_matches_oracle(X, y, queries, max_radius=3)
    assert {0, 3} <= set(model.radii_)


def test_uncovered_query_uses_nearest_sample_or_is_rejected():
    model = RCEClassifier(max_radius=1).fit([[0], [3]], ["a", "b"])
    queries = [[0.5], [9], [1]]
    assert model.predict_status(queries).tolist() == ["sure", "uncovered", "uncovered"]
    assert model.predict(queries).tolist() == ["a", "b", "a"]
    assert model.set_params(reject_label="?").predict(queries).tolist() == ["a", "?", "?"]


@pytest.mark.parametrize("labels", [["a", "b"], ["b", "a"]])
@pytest.mark.parametrize("max_radius", [None, 0.1])
def test_predictions_invariant_to_relabeling(labels, max_radius):
    model = RCEClassifier(max_radius=max_radius).fit([[-1], [1]], labels)
    assert model.predict([[-0.5], [0.5]]).tolist() == labels
    assert model.predict_proba([[0]]).tolist() == [[0.5, 0.5]]


def test_epsilon_reduces_all_radii():
    model = RCEClassifier(epsilon=1.5).fit([[0], [1], [4]], [0, 1, 0])
    assert model.radii_.tolist() == [0, 0, 1.5]


def test_conflicting_duplicates_have_zero_radius():
    model = RCEClassifier().fit([[0], [0], [5]], ["a", "b", "b"])
    assert model.radii_[:2].tolist() == [0, 0]
    assert model.predict_status([[0]]) == "uncovered"


def test_single_class_requires_max_radius():
    with pytest.raises(ValueError, match="max_radius"):
        RCEClassifier().fit([[0], [1]], [1, 1])
    model = RCEClassifier(max_radius=2, reject_label=-1).fit([[0], [1]], [1, 1])
    assert model.predict([[2.5], [3]]).tolist() == [1, -1]
