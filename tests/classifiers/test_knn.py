import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.datasets import load_wine
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from oracles import neighbors as naive
from separa import KNNClassifier
from separa._engine.distances.metrics import DISTANCE_METRICS
from separa.classifiers import knn

SEEDS = st.integers(0, 10_000)


def make_tied_data(seed, n=150):
    """Draw points from a small lattice, so that most votes involve ties."""
    rng = np.random.default_rng(seed)
    return rng.integers(6, size=(n, 2)).astype(float), rng.permutation(n) % 3, rng


@given(SEEDS, st.integers(1, 150), st.booleans(), st.booleans())
def test_predict_proba_matches_exact_arithmetic(seed, k, is_weighted, by_distance):
    X, y, rng = make_tied_data(seed)
    weights = rng.uniform(0.1, 3, len(X)) if is_weighted else None
    queries = rng.integers(12, size=(8, 2)) / 2
    model = KNNClassifier(k, weights="distance" if by_distance else "uniform").fit(X, y, weights)
    for row, actual in zip(
        naive.compute_distances(queries, X), model.predict_proba(queries), strict=True
    ):
        votes = list(naive.count_votes(row, y, k, weights, by_distance).values())
        assert_allclose(actual, [float(vote / sum(votes)) for vote in votes], atol=1e-13)


@given(SEEDS, st.integers(1, 12))
def test_tied_votes_go_to_nearest_class(seed, k):
    X, y, rng = make_tied_data(seed, 30)
    queries = rng.integers(24, size=(30, 2)) / 4
    model = KNNClassifier(k).fit(X, y)
    expected = [
        naive.find_winning_labels(row, y, k)[0] for row in naive.compute_distances(queries, X)
    ]
    assert model.predict(queries).tolist() == expected
    assert model.predict_proba(queries).argmax(axis=1).tolist() == expected


@given(SEEDS)
def test_predict_proba_invariant_to_row_order_and_relabeling(seed):
    X, y, rng = make_tied_data(seed)
    order, queries = rng.permutation(len(X)), rng.integers(12, size=(30, 2)) / 2
    first = KNNClassifier().fit(X, y)
    second = KNNClassifier().fit(X[order], np.array(["c", "b", "a"])[y[order]])
    assert first.n_neighbors_ == second.n_neighbors_
    assert_allclose(
        first.predict_proba(queries), second.predict_proba(queries)[:, ::-1], atol=1e-15
    )


def test_subsampled_leave_one_out_invariant_to_row_order(monkeypatch):
    monkeypatch.setattr(knn, "_MAX_KNN_TUNING_ROWS", 60)
    X, y, rng = make_tied_data(1, 400)
    order = rng.permutation(len(X))
    first, second = KNNClassifier().fit(X, y), KNNClassifier().fit(X[order], 2 - y[order])
    assert_allclose(first.leave_one_out_accuracies_, second.leave_one_out_accuracies_)


@pytest.mark.parametrize("seed", range(2))
def test_auto_n_neighbors_maximizes_leave_one_out_accuracy(seed):
    X, y, _ = make_tied_data(seed, 50)
    model = KNNClassifier().fit(X, y)
    expected = [naive.compute_loo_accuracy(X, y, k) for k in range(1, 41)]
    assert_allclose(model.leave_one_out_accuracies_, expected)
    assert model.n_neighbors_ == np.argmax(np.round(expected, 9)) + 1


def test_sqrt_n_neighbors():
    assert KNNClassifier("sqrt").fit(*make_tied_data(0)[:2]).n_neighbors_ == 12


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_equidistant_neighbors_split_one_vote(order):
    model = KNNClassifier(1).fit(np.array([[-1], [1]])[order], np.array(["a", "b"])[order])
    assert model.predict_proba([[0]]).tolist() == [[0.5, 0.5]]


@pytest.mark.parametrize("labels", [["a", "b"], ["b", "a"]])
def test_nearest_neighbor_breaks_tied_vote(labels):
    assert KNNClassifier(2).fit([[0], [10]], labels).predict([[1]]).tolist() == labels[:1]


def test_sample_weights_scale_votes():
    model = KNNClassifier(3).fit([[0], [1], [2]], [0, 0, 1], sample_weight=[1, 1, 5])
    assert model.predict_proba([[1]])[0, 1] == pytest.approx(5 / 7)


def test_zero_weight_neighbors_give_class_priors():
    model = KNNClassifier(1).fit([[0], [1], [2]], [0, 0, 1], sample_weight=[0, 1, 3])
    assert model.predict_proba([[0]]).tolist() == [[0.25, 0.75]]


@pytest.mark.parametrize("scale", [1e-310, 1e300])
def test_distance_weights_invariant_to_scale(scale):
    model = KNNClassifier(2, weights="distance").fit(np.array([[1], [3]]) * scale, [0, 1])
    assert_allclose(model.predict_proba([[0]]), [[0.75, 0.25]])


def test_distance_weights_use_angle_metric():
    model = KNNClassifier(2, weights="distance", metric="angle").fit([[0, 1], [-1, 0]], [0, 1])
    assert_allclose(model.predict_proba([[1, 0]]), [[2 / 3, 1 / 3]])


@pytest.mark.parametrize("search", ["exact", "nearest_group"])
@pytest.mark.parametrize("metric", DISTANCE_METRICS)
def test_all_metrics_predict_string_labels(metric, search):
    X = np.repeat([[1, 0, 0], [0, 1, 1], [1, 1, 0]], 4, axis=0)
    y = np.repeat(["左", "b", "01"], 4)
    model = KNNClassifier(metric=metric, search=search).fit(X, y)
    assert model.predict(X).tolist() == y.tolist()


def test_fit_accepts_one_sample():
    assert KNNClassifier().fit([[1]], ["a"]).predict([[5]]).tolist() == ["a"]


def test_n_neighbors_above_n_samples_raises():
    with pytest.raises(ValueError, match=r"n_neighbors=3, n_samples = 2"):
        KNNClassifier(3).fit([[0], [1]], [0, 1])


@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_predict_proba_matches_sklearn_without_ties(rng, weights):
    X, y, queries = rng.normal(size=(400, 6)), rng.integers(4, size=400), rng.normal(size=(90, 6))
    expected = KNeighborsClassifier(7, weights=weights).fit(X, y).predict_proba(queries)
    assert_allclose(KNNClassifier(7, weights=weights).fit(X, y).predict_proba(queries), expected)


def test_grid_search_over_pipeline_accepts_data_frame():
    X, y = load_wine(return_X_y=True, as_frame=True)
    grid = {"knnclassifier__n_neighbors": [1, 5, "auto"], "knnclassifier__weights": ["distance"]}
    search = GridSearchCV(make_pipeline(StandardScaler(), KNNClassifier()), grid, cv=3).fit(X, y)
    assert search.cv_results_["mean_test_score"].min() > 0.9
