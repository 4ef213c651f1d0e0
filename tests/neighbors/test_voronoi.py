from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import Delaunay
from scipy.spatial.distance import cdist

from oracles.editing import edit_by_proximity_graph, edit_voronoi
from separa import KNNClassifier, VoronoiEditor
from separa.neighbors import voronoi

GRAPHS = ["voronoi", "gabriel", "relative"]


def select_rows(X, y, **parameters):
    return VoronoiEditor(**parameters).fit(X, y).sample_indices_.tolist()


@pytest.fixture(params=["delaunay", "nnls"])
def each_algorithm(request, monkeypatch):
    if request.param == "nnls":
        monkeypatch.setattr(voronoi, "_find_delaunay_boundary", lambda points, labels: None)


def find_qhull_boundary(X, y):
    simplices = Delaunay(X).simplices
    return np.unique(simplices[np.ptp(y[simplices], axis=1) > 0]).tolist()


def make_slab_classes(rng, n, d):
    X = rng.standard_normal((n, d))
    return X, np.digitize(X[:, 0] + 0.1 * rng.standard_normal(n), [0.4, 1.3])


@pytest.mark.parametrize("d", [1, 2, 4, 6])
@pytest.mark.usefixtures("each_algorithm")
def test_voronoi_matches_linear_program(rng, d):
    X = rng.standard_normal((45, d)) * 0.6 ** np.arange(d)
    y = (X[:, 0] > np.sort(X[:, 0])[-5]).astype(int)
    expected = edit_voronoi(X, y)
    assert len(expected) < len(X)
    assert select_rows(X, y) == expected


@pytest.mark.parametrize(("n", "d"), [(6000, 2), (2500, 3), (700, 4), (250, 5)])
@pytest.mark.usefixtures("each_algorithm")
def test_voronoi_matches_qhull_in_general_position(rng, n, d):
    X, y = make_slab_classes(rng, n, d)
    assert select_rows(X, y) == find_qhull_boundary(X, y)


@given(st.integers(0, 10**6), st.integers(2, 3), st.integers(5, 900), st.sampled_from([1, 3, 50]))
def test_delaunay_boundary_matches_qhull(seed, d, n, df):
    rng = np.random.default_rng(seed)
    X, y = rng.standard_t(df, (n, d)) * 0.5 ** np.arange(d), rng.random(n) < 0.05
    X, y = np.arcsinh(X), y.astype(np.intp)
    assert sorted(voronoi._find_delaunay_boundary(X, y)) == find_qhull_boundary(X, y)


@pytest.mark.parametrize("kind", ["two skew lines", "a hub"])
def test_voronoi_matches_qhull_when_mesh_buffers_overflow(rng, kind):
    if kind == "a hub":
        X = rng.standard_normal((3000, 3))
        X *= (1 + 1e-3 * rng.random((3000, 1))) / np.linalg.norm(X, axis=1, keepdims=True)
        X[0], y = 0, np.arange(3000) == 0
    else:
        X, y = 1e-6 * rng.random((300, 3)), np.arange(300) < 150
        X[y, 0], X[~y, 1], X[~y, 2] = *rng.permutation(300).reshape(2, -1) / 300, 1
    assert select_rows(X, y) == find_qhull_boundary(X, y.astype(np.intp))


@pytest.mark.parametrize(("side", "d"), [(20, 2), (7, 3), (4, 4), (2, 7)])
@pytest.mark.parametrize(("step", "offset"), [(1, 0), (0.1, 3.3), (1, 1.7e9)])
def test_grid_cells_sharing_only_a_vertex_are_not_neighbors(side, d, step, offset):
    grid = np.array(list(product(range(side), repeat=d)), float)
    y = grid.sum(axis=1) > (side - 1) * d / 2
    is_boundary = ((cdist(grid, grid) == 1) & (y[:, None] != y)).any(axis=1)
    assert select_rows(grid * step + offset, y) == np.flatnonzero(is_boundary).tolist()


def test_cocircular_points_neighbor_only_adjacent_points():
    angles = np.arange(24) * np.pi / 12
    X = np.column_stack([np.cos(angles), np.sin(angles)])
    assert select_rows(X, np.arange(24) < 9) == [0, 8, 9, 23]


@pytest.mark.parametrize("graph", GRAPHS)
def test_collinear_points_keep_boundary_pair(graph):
    assert select_rows([(i, i) for i in range(6)], [0, 0, 0, 1, 1, 1], graph=graph) == [2, 3]


def test_voronoi_invariant_to_embedding_in_higher_dimension(rng):
    X, y = make_slab_classes(rng, 10_500, 2)
    basis = np.linalg.qr(rng.standard_normal((9, 2)))[0].T
    embedded = np.column_stack([X @ basis + 5, np.full(len(X), 1e12)])
    assert select_rows(embedded, y) == select_rows(X, y)


def test_simplex_vertices_are_all_neighbors(rng):
    assert len(select_rows(rng.standard_normal((30, 100)), np.arange(30) == 0)) == 30


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize(("scale", "offset"), [(1e-300, 0), (1e300, 0), (1, 2.0**30)])
def test_editing_invariant_to_scale_offset_and_row_order(rng, graph, scale, offset):
    X, y = make_slab_classes(rng, 300, 3)
    X, order = np.round(X * 2**16) / 2**16, rng.permutation(len(X))
    actual = select_rows(X[order] * scale + offset, y[order], graph=graph)
    assert sorted(order[actual]) == select_rows(X, y, graph=graph)


def assert_same_predictions(X, y, queries, **metric):
    edited = VoronoiEditor(**metric).fit_resample(X, y)
    expected = KNNClassifier(1, **metric).fit(X, y).predict(queries)
    np.testing.assert_array_equal(
        KNNClassifier(1, **metric).fit(*edited).predict(queries), expected
    )
    return len(edited[1])


@given(st.integers(0, 10**6), st.integers(1, 5), st.integers(2, 80))
def test_predictions_preserved_on_lattices_with_duplicates(seed, d, n):
    rng = np.random.default_rng(seed)
    X = rng.integers(0, 4, (n, d)).astype(float)
    y = (X[:, 0] + (rng.random(n) < 0.1) > 2).astype(int)
    y[:2] = 0, 1
    assert_same_predictions(X, y, 1.5 + rng.standard_cauchy((500, d)))


@pytest.mark.parametrize("kind", ["outlier", "far clusters", "thin", "near duplicates"])
@pytest.mark.usefixtures("each_algorithm")
def test_predictions_preserved_on_ill_conditioned_data(rng, kind):
    X, y = make_slab_classes(rng, 600, 3)
    if kind == "outlier":
        X[0] = 1e9
    elif kind == "far clusters":
        X[::2, 1] += 1e7
    elif kind == "thin":
        X *= [1, 1e-3, 1e3]
    else:
        X[::2] = X[1::2] + 1e-9 * X[::2]
        y[::2] = y[1::2]
    a, b = X[rng.integers(0, len(X), (2, 5000))]
    queries = a + (b - a) * rng.random((5000, 1)) ** 4 + 0.3 * rng.standard_normal((5000, 3))
    assert assert_same_predictions(X, y, queries) < len(X)


def test_predictions_preserved_with_angle_metric(rng):
    X, y = make_slab_classes(rng, 400, 3)
    assert assert_same_predictions(X, y, rng.standard_normal((3000, 3)), metric="angle") < 400


def test_mahalanobis_editing_invariant_to_linear_map(rng):
    X, y = make_slab_classes(rng, 300, 3)
    mapped = X @ [[1, 5, 0], [0, 100, 2], [3, 0, 0.1]]
    assert select_rows(mapped, y, metric="mahalanobis") == select_rows(X, y, metric="mahalanobis")


@pytest.mark.parametrize("graph", ["gabriel", "relative"])
@pytest.mark.parametrize(("n", "d"), [(3, 1), (400, 2), (400, 5), (200, 40)])
@pytest.mark.parametrize("on_lattice", [False, True])
def test_proximity_graphs_match_oracle(rng, graph, n, d, on_lattice):
    X, y = make_slab_classes(rng, n, d)
    y[:2] = 0, 1
    if on_lattice:
        X, first_indices = np.unique(np.round(4 * X), axis=0, return_index=True)
        y = y[first_indices]
    assert select_rows(X, y, graph=graph) == edit_by_proximity_graph(
        cdist(X, X, "sqeuclidean"), y, graph
    )


@pytest.mark.parametrize("graph", ["gabriel", "relative"])
@pytest.mark.parametrize("p", [1, 3, np.inf])
def test_proximity_graphs_match_oracle_with_minkowski_metric(rng, graph, p):
    X, y = make_slab_classes(rng, 300, 3)
    expected = edit_by_proximity_graph(cdist(X, X, "minkowski", p=p) ** 2, y, graph)
    assert select_rows(X, y, graph=graph, metric="minkowski", p=p) == expected


def test_relative_graph_matches_oracle_with_hamming_metric(rng):
    X = np.unique(rng.random((200, 10)) < 0.5, axis=0)
    y = X[:, :5].sum(axis=1) > 3
    expected = edit_by_proximity_graph(cdist(X, X, "hamming"), y, "relative")
    assert select_rows(X, y, graph="relative", metric="hamming") == expected


def test_kept_sets_are_nested(rng):
    X, y = make_slab_classes(rng, 1000, 3)
    kept = {graph: set(select_rows(X, y, graph=graph)) for graph in GRAPHS}
    assert kept["relative"] < kept["gabriel"] < kept["voronoi"]


@pytest.mark.parametrize("graph", GRAPHS)
def test_duplicate_rows_collapse_unless_labels_conflict(graph):
    X = [[-1], [-0.0], [0.0], [1], [1], [2]]
    assert select_rows(X, [0, 0, 0, 1, 1, 1], graph=graph) == [1, 3]
    assert select_rows(X, [0, 0, 0, 0, 1, 1], graph=graph) == [1, 3, 4, 5]
    assert select_rows(X, [0] * 6, graph=graph) == [0]
    assert select_rows([[7]] * 3, [0, 1, 1], graph=graph) == [0, 1, 2]


@pytest.mark.parametrize(("n", "d"), [(10_001, 4), (500_001, 1)])
def test_voronoi_rejects_too_many_samples(rng, n, d):
    message = rf"up to 10,000 .* n_samples={n:,}, n_features={d}\. Use graph='gabriel'"
    with pytest.raises(ValueError, match=message):
        select_rows(rng.random((n, d)), np.arange(n) % 2)


def test_voronoi_rejects_non_euclidean_metric():
    with pytest.raises(ValueError, match="requires a Euclidean metric; got metric='manhattan'"):
        select_rows([[0], [1]], [0, 1], metric="manhattan")
