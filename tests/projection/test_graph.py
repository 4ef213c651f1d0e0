import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.preprocessing import scale

from oracles import projection as oracle
from separa import LPP, SULPP

EDGES = ["classmates", "nearest", "similar"]


@pytest.mark.parametrize("k", [1, 4, 15, 99])
@pytest.mark.parametrize("edges", [*EDGES, None])
def test_graph_matches_oracle(rng, k, edges):
    X, y = rng.normal(size=(40, 3)), rng.permutation(np.repeat([0, 1, 2], [3, 12, 25]))
    if edges:
        graph = SULPP(n_neighbors=k, edges=edges).neighbor_graph(X, y)
        W = oracle.build_graph(X, k, y, edges)
    else:
        graph, W = LPP(n_neighbors=k).neighbor_graph(X), oracle.build_graph(X, k)
    assert_allclose(graph.similarity.toarray(), W)
    assert_allclose(graph.degrees, W.sum(axis=1))
    assert_allclose(graph.laplacian.toarray(), np.diag(W.sum(axis=1)) - W)


@pytest.mark.parametrize("edges", EDGES)
@pytest.mark.parametrize("preprocess", [np.asarray, scale, lambda X: X / 10 + 1e6])
def test_components_invariant_to_row_order_with_tied_distances(rng, edges, preprocess):
    X, y = rng.integers(0, 4, (120, 3)).astype(float), rng.integers(0, 2, 120)
    order, model = rng.permutation(120), SULPP(n_neighbors=5, edges=edges)
    first = model.fit(preprocess(X), y).components_
    assert_allclose(model.fit(preprocess(X[order]), y[order]).components_, first, rtol=1e-7)


def test_edge_count_bounded_with_duplicate_rows():
    X = np.repeat([[0.0], [1.0]], 500, axis=0)
    assert LPP(n_neighbors=3).neighbor_graph(X).similarity.nnz <= 2 * 3 * len(X)


def test_isolated_sample_has_self_loop():
    W = SULPP().neighbor_graph([[0], [1], [5]], ["a", "a", "b"]).similarity.toarray()
    assert W[2, 2] == pytest.approx(1e-6 * 2 * W[0, 1] / 3)


def test_custom_graph_accepts_dense_sparse_and_directed(rng):
    X = rng.normal(size=(20, 3))
    graph, expected = LPP(2, 4).neighbor_graph(X), LPP(2, 4).fit(X).components_
    for weights in (graph, graph.similarity.tocoo(), np.triu(graph.similarity.toarray())):
        assert_allclose(LPP(2).fit(X, graph=weights).components_, expected)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (np.ones((2, 2)), r"shape \(3, 3\)"),
        (-np.ones((3, 3)), "non-negative"),
        (np.full((3, 3), np.nan), "finite"),
    ],
)
def test_invalid_graph_raises(graph, message):
    with pytest.raises(ValueError, match=message):
        LPP().fit([[0], [1], [2]], graph=graph)


def test_graph_matches_oracle_with_parallel_class_searches(rng):
    X, y = rng.normal(size=(630, 3)), rng.permutation(np.arange(630) % 3)
    graph = SULPP(n_neighbors=4).neighbor_graph(X, y)
    assert_allclose(graph.similarity.toarray(), oracle.build_graph(X, 4, y))
