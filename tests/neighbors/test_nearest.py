import math
import pickle

import numpy as np
import pytest
from sklearn import neighbors

from oracles import neighbors as naive
from separa import NearestNeighbors

METRICS = ["euclidean", "manhattan", "chebyshev", "minkowski", "mahalanobis", "angle", "hamming"]


def make_samples(metric, rng, n):
    if metric == "hamming":
        return rng.integers(2, size=(n, 37))
    return rng.normal(size=(n, 5)) @ rng.normal(size=(5, 5)) + 1


def compute_all_distances(model, X):
    distances, indices = model.kneighbors(X, len(model.references_))
    return np.take_along_axis(distances, np.argsort(indices), axis=1)


@pytest.mark.parametrize("metric", METRICS)
def test_kneighbors_and_radius_neighbors_match_brute_force(rng, metric):
    queries, X = np.split(make_samples(metric, rng, 420), [20])
    model = NearestNeighbors(6, metric=metric, p=3).fit(X)
    expected_distances, expected = naive.find_nearest(
        naive.compute_distances(queries, X, metric, 3), 6
    )
    distances, indices = model.kneighbors(queries)
    np.testing.assert_array_equal(indices, expected)
    np.testing.assert_allclose(distances, expected_distances, rtol=1e-9)

    all_distances = compute_all_distances(model, queries)
    radius_distances, radius_indices = model.radius_neighbors(queries, distances[:, -1])
    for i in range(len(queries)):
        assert len(radius_indices[i]) == (all_distances[i] <= distances[i, -1]).sum()
        np.testing.assert_array_equal(radius_indices[i][:6], indices[i])
        np.testing.assert_array_equal(radius_distances[i][:6], distances[i])


@pytest.mark.parametrize("metric", METRICS)
def test_distances_satisfy_metric_axioms(rng, metric):
    X = make_samples(metric, rng, 40)
    matrix = compute_all_distances(NearestNeighbors(metric=metric, p=2.5).fit(X), X)
    np.testing.assert_array_equal(matrix, matrix.T)
    np.testing.assert_array_equal(matrix > 0, ~np.eye(40, dtype=bool))
    assert (matrix[:, None] <= matrix[:, :, None] + matrix[None] + 1e-12).all()


@pytest.mark.parametrize("metric", METRICS)
def test_kneighbors_invariant_to_batching(rng, metric):
    X = make_samples(metric, rng, 90)
    model = NearestNeighbors(3, metric=metric).fit(X)
    single_results = np.concatenate([model.kneighbors(row[None]) for row in X], axis=1)
    np.testing.assert_array_equal(single_results, model.kneighbors(np.asfortranarray(X)))


@pytest.mark.parametrize(
    ("X", "query", "options", "row", "distance"),
    [
        (1.7e9 + np.array([[0], [1], [3]]), [1.7e9 + 2.75], {}, 2, 0.25),
        ([[0, 0], [2, 0], [0, 20], [2, 20]], [2, 5], {"metric": "mahalanobis"}, 1, 0.5),
        ([[1, 2e-9], [1, 1e-9]], [1, 0], {"metric": "angle"}, 1, 1e-9),
        ([[3e200, 0], [2e200, 0]], [0, 0], {"metric": "minkowski", "p": 50}, 1, 2e200),
        ([[3e-200, 0], [2e-200, 0]], [0, 0], {"metric": "minkowski", "p": 50}, 1, 2e-200),
        ([[3, 0], [2, 2]], [0, 0], {"metric": "minkowski", "p": math.inf}, 1, 2),
        ([[0, 5, 0], [2, 5, 2]], [1.5, 5, 1.5], {"metric": "mahalanobis"}, 1, 0.5),
        ([[4, 5], [4, 5]], [1, 1], {"metric": "mahalanobis"}, 0, 0),
    ],
)
def test_kneighbors_matches_known_values(X, query, options, row, distance):
    distances, indices = NearestNeighbors(1, **options).fit(X).kneighbors([query])
    assert indices.tolist() == [[row]]
    assert distances[0, 0] == pytest.approx(distance, rel=1e-12, abs=0)


def test_leave_one_out_search_matches_scikit_learn(rng):
    X = rng.normal(size=(300, 4))
    model, baseline = NearestNeighbors(4).fit(X), neighbors.NearestNeighbors(n_neighbors=4).fit(X)
    np.testing.assert_allclose(model.kneighbors(), baseline.kneighbors())
    for mode in ("connectivity", "distance"):
        graphs = [index.kneighbors_graph(mode=mode).toarray() for index in (model, baseline)]
        np.testing.assert_allclose(*graphs)
    expected = baseline.radius_neighbors(sort_results=True)[1]
    actual = model.radius_neighbors(return_distance=False)
    assert [row.tolist() for row in actual] == [row.tolist() for row in expected]


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int16, np.int64, np.float16, np.float32])
@pytest.mark.parametrize("metric", METRICS)
def test_kneighbors_invariant_to_input_dtype(rng, dtype, metric):
    X = np.column_stack([rng.integers(2, size=(60, 9)), np.ones(60)])
    actual = NearestNeighbors(metric=metric).fit(X.astype(dtype)).kneighbors(X.astype(dtype))[0]
    expected = NearestNeighbors(metric=metric).fit(X).kneighbors(X)[0]
    np.testing.assert_allclose(actual, expected, rtol=1e-12)


def test_fit_copies_training_data(rng):
    X = rng.normal(size=(50, 3))
    queries, model = X.copy(), NearestNeighbors(1).fit(X)
    X[:] = 0
    assert model.kneighbors(queries, return_distance=False).ravel().tolist() == list(range(50))


@pytest.mark.parametrize(
    ("options", "X", "query", "message"),
    [
        ({"metric": "angle"}, [[1, 0]], [[1, 1], [0, 0]], "Row 1 .* all zeros"),
        ({"metric": "hamming"}, [[0, 1], [1, 2]], None, "row 1, column 1 .* holds 2"),
        ({"metric": "cosine"}, [[0]], None, "metric must be 'euclidean' or"),
        ({"p": 0.5}, [[0]], None, "p must be a number of at least 1"),
        ({"n_neighbors": 3}, [[0], [1]], [[0]], "n_neighbors=3, n_samples = 2"),
        ({"n_neighbors": 2}, [[0], [1]], None, "for leave-one-out"),
        ({}, [[0], [1]], [[np.nan]], "NaN"),
    ],
)
def test_invalid_input_raises_descriptive_error(options, X, query, message):
    with pytest.raises(ValueError, match=message):
        NearestNeighbors(**{"n_neighbors": 1} | options).fit(X).kneighbors(query)


@pytest.mark.parametrize("radius", [-1, np.nan, [1, 2, 3]])
def test_radius_neighbors_rejects_invalid_radius(radius):
    with pytest.raises(ValueError, match="radius must be"):
        NearestNeighbors().fit([[0], [1]]).radius_neighbors(radius=radius)


def test_nearest_group_handles_group_smaller_than_n_neighbors():
    model = NearestNeighbors(2, search="nearest_group").fit([[0], [5.5], [10]])
    model.representatives_ = np.array([[0.0], [10.0]])
    model._build_derived_state()
    assert model.kneighbors([[4.5]], return_distance=False).tolist() == [[1, 0]]
    assert model.kneighbors([[4.5]], 1, return_distance=False).tolist() == [[0]]


@pytest.mark.parametrize("metric", ["euclidean", "hamming"])
def test_nearest_group_recall_matches_estimate(rng, metric):
    queries, X = np.split(make_samples(metric, rng, 2600), [600])
    model = NearestNeighbors(4, metric=metric, search="nearest_group", n_groups=12).fit(X)
    distances, indices = model.kneighbors(queries)
    matrix = naive.compute_distances(queries, X, metric)
    np.testing.assert_allclose(distances, np.take_along_axis(matrix, indices, axis=1))
    recall = (distances <= np.sort(matrix)[:, 3:4]).mean()
    assert 0.3 < recall < 1
    assert model.recall_ == pytest.approx(recall, abs=0.06)
    assert (model.kneighbors()[1] != np.arange(len(X))[:, None]).all()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).kneighbors(queries)[1], indices)


def test_p_without_metric_matches_scikit_learn(rng):
    X = rng.normal(size=(40, 5))
    model, baseline = NearestNeighbors(3, p=1), neighbors.NearestNeighbors(n_neighbors=3, p=1)
    np.testing.assert_allclose(model.fit(X).kneighbors(), baseline.fit(X).kneighbors())
