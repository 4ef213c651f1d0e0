import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.neighbors import NearestCentroid

from separa import NearestMeanClassifier


@pytest.mark.vectors
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(("d", "n_classes"), [(1, 2), (7, 3), (131, 5), (40, 100), (9, 150)])
def test_predict_matches_sklearn_and_predict_proba(rng, d, n_classes, order):
    X, y, queries = rng.normal(size=(300, d)), np.arange(300) % n_classes, rng.normal(size=(99, d))
    model, queries = NearestMeanClassifier().fit(X, y), np.asarray(queries, order=order)
    assert_array_equal(model.predict(queries), NearestCentroid().fit(X, y).predict(queries))
    assert_array_equal(model.predict(queries), model.predict_proba(queries).argmax(axis=1))


def test_predict_proba_assumes_spherical_classes_with_equal_priors():
    X, y = [[-1], [1], [-1], [1], [3], [5]], list("aaaabb")
    odds = np.exp(-0.5 * (3**2 - 1**2))
    assert_allclose(NearestMeanClassifier().fit(X, y).predict_proba([[1]])[0, 1], odds / (1 + odds))
    assert NearestMeanClassifier(priors=[1, 99]).fit(X, y).predict([[1]]) == ["b"]
    rejecting = NearestMeanClassifier(reject_label="?", reject_threshold=0.9).fit(X, y)
    assert rejecting.predict([[0], [2], [4]]).tolist() == ["a", "?", "b"]


def test_tie_is_split_in_either_row_order():
    for X, y in [([[-1], [1]], ["a", "b"]), ([[1], [-1]], ["b", "a"])]:
        assert_array_equal(NearestMeanClassifier().fit(X, y).predict_proba([[0]]), [[0.5, 0.5]])


@pytest.mark.parametrize("n_classes", [30, 150])
def test_predict_is_argmax_of_predict_proba_at_midpoints(rng, n_classes):
    means = rng.integers(0, 50, (n_classes, 3)) / 10
    model = NearestMeanClassifier().fit(
        np.vstack([means - 1, means + 1]), np.tile(range(n_classes), 2)
    )
    queries = ((means[:30, None] + means) / 2).reshape(-1, 3)
    assert_array_equal(model.predict(queries), model.predict_proba(queries).argmax(axis=1))


def test_predict_finds_nearest_mean_when_probabilities_overflow():
    model = NearestMeanClassifier().fit([[-1e150], [1e150]], ["a", "b"])
    assert model.predict([[1e160], [-1e160]]).tolist() == ["b", "a"]


def test_predictions_are_exact_with_large_offset_and_distant_query():
    model = NearestMeanClassifier().fit(1.7e9 + np.array([[0], [1], [3]]), list("abc"))
    queries = 1.7e9 + np.array([[2.01], [1.99], [1e9]])
    assert model.predict(queries).tolist() == ["c", "b", "c"]
    assert_array_equal(model.predict_proba(queries), np.eye(3)[[2, 1, 2]])


def test_sample_weights_shift_means_and_can_remove_class():
    model = NearestMeanClassifier().fit([[0], [4], [8], [9]], list("aabc"), [1, 3, 0, 1])
    assert model.means_[0] == 3
    assert model.predict([[0], [8]]).tolist() == ["a", "c"]
    assert not model.predict_proba([[0], [8]])[:, 1].any()
