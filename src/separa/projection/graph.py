"""The weighted neighbor graphs of LPP and SULPP, and the scatter matrices that they define."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from separa._backends.protocol import get_device_class, select_backend
from separa._engine.distances.dense import DenseIndex
from separa._engine.neighbor_search.index import NeighborIndex
from separa._engine.scatter.eigen import FLOAT64_EPSILON
from separa._engine.scatter.statistics import (
    center_rows,
    split_indices_by_class,
    split_row_blocks,
    sum_block_products,
)
from separa._jit.compiler import Array, as_readonly_array, jit_entry_point
from separa._runtime import progress
from separa._runtime.arrays import FloatArray, IntArray
from separa._runtime.threads import get_thread_count, map_threads
from separa.projection.base import apply_projection

# The neighbors to fetch beyond the k-th, to detect those that tie with it.
N_EXTRA_NEIGHBORS = 8

# The sources and targets of edges, and their distances or weights.
type _Edges = tuple[IntArray, IntArray, FloatArray]


@dataclass(frozen=True)
class Graph:
    """A weighted undirected graph over samples.

    Attributes
    ----------
    similarity : sparse array of shape (n_samples, n_samples)
        The symmetric weight matrix W. More similar samples have larger weights.
    """

    similarity: sparse.csr_array

    @property
    def degrees(self) -> FloatArray:
        """The diagonal of the degree matrix D: the row sums of W, of shape (n_samples,)."""
        return self.similarity.sum(axis=1)

    @property
    def laplacian(self) -> sparse.csr_array:
        """The sparse graph Laplacian L = D - W, of shape (n_samples, n_samples)."""
        return sparse.csr_array(sparse.diags_array(self.degrees) - self.similarity)


def build_heat_kernel_graph(X: FloatArray, k: int, device: str = "cpu") -> Graph:
    """Connect each sample to its k nearest neighbors, with weight e = exp(-‖xi - xj‖² / t)."""
    data = _GraphData(X, device)
    sources, targets, distances = data.find_nearest_edges(np.arange(len(X)), k)
    return _build_graph_from_edges(sources, targets, data.compute_weights(distances), len(X))


def build_supervised_graph(
    X: FloatArray, y_encoded: IntArray, k: int, edges: str, device: str = "cpu"
) -> Graph:
    """Connect each sample to k others, with weight e(1 + e) within a class and e(1 - e) across.

    ``edges`` selects the nearest samples of the same class ("classmates"), the nearest of any class
    ("nearest"), or those with the largest weights ("similar").
    """
    data = _GraphData(X, device, y_encoded)
    if edges == "nearest":
        edge_blocks = [data.find_nearest_edges(np.arange(len(X)), k)]
    else:
        class_indices = split_indices_by_class(y_encoded, int(y_encoded.max()) + 1)
        edge_blocks = data.find_same_class_edges(class_indices, k)
    sources, targets, distances = map(np.concatenate, zip(*edge_blocks, strict=True))
    same_class = y_encoded[sources] == y_encoded[targets]
    weights = compute_supervised_weights(data.compute_weights(distances), same_class)

    if edges == "similar":
        # e(1 - e) ≤ 1/4, so a same-class edge with a larger weight cannot be displaced.
        needs_search = np.bincount(sources, weights > 0.25, len(X)) < k
        is_final = ~needs_search[sources]
        edge_blocks = [(sources[is_final], targets[is_final], weights[is_final])]
        edge_blocks += data.find_most_similar_edges(np.flatnonzero(needs_search), y_encoded, k)
        sources, targets, weights = map(np.concatenate, zip(*edge_blocks, strict=True))
    return _build_graph_from_edges(sources, targets, weights, len(X))


def validate_graph(graph: Any, n_samples: int) -> Graph:
    """Validate and symmetrize a `Graph`, or a dense or sparse weight matrix."""
    weights = graph.similarity if isinstance(graph, Graph) else graph
    weights = sparse.csr_array(weights, dtype=np.float64)
    if weights.shape != (n_samples, n_samples):
        raise ValueError(f"graph must have shape {(n_samples, n_samples)}; got {weights.shape}.")
    weights.check_format(full_check=True)
    if len(invalid := weights.data[~np.isfinite(weights.data) | (weights.data < 0)]):
        raise ValueError(f"The weights in graph must be finite and non-negative; got {invalid[0]}.")
    return _build_symmetric_graph(weights)


def compute_supervised_weights(heat_weights: FloatArray, same_class: Any) -> FloatArray:
    """Convert heat kernel weights e to SULPP's: e(1 + e) within a class, and e(1 - e) across."""
    return heat_weights * (1 + np.where(same_class, heat_weights, -heat_weights))


def compute_self_loop_weights(degrees: FloatArray, mean_degree: float) -> FloatArray:
    """Compute the self-loop weights that keep D invertible if some samples are isolated."""
    return np.maximum((1e-6 * mean_degree or 1) - degrees, 0)


def _build_graph_from_edges(
    sources: IntArray, targets: IntArray, weights: FloatArray, n: int
) -> Graph:
    return _build_symmetric_graph(sparse.csr_array((weights, (sources, targets)), shape=(n, n)))


def _build_symmetric_graph(directed: sparse.csr_array) -> Graph:
    """Build the graph that has an edge if ``directed`` has it in either direction."""
    weights = directed.maximum(directed.T)
    degrees = weights.sum(axis=1)
    loops = compute_self_loop_weights(degrees, degrees.mean())
    return Graph(sparse.csr_array(weights + sparse.diags_array(loops) if loops.any() else weights))


class HeatKernel:
    """The heat kernel bandwidth t of a data set, and its rule for breaking distance ties."""

    def __init__(self, X: FloatArray) -> None:
        scatter = select_backend(X).compute_scatter(X, covariance_type="diagonal")
        self.mean = scatter.mean
        # The mean squared distance between distinct samples.
        self.bandwidth = 2 * float(scatter.sum_squares.sum()) / max(1, len(X) - 1)
        self.resolution = 4 * FLOAT64_EPSILON * float(np.linalg.norm(scatter.mean))
        check_nonzero_variance(self.bandwidth, len(X))

    def compute_weights(self, distances: FloatArray) -> FloatArray:
        return np.exp(-(distances**2) / self.bandwidth)

    def compute_sort_keys(self, X: FloatArray) -> FloatArray:
        """Project onto a direction aligned with no grid, for keys independent of row order."""
        direction = np.cos(np.arange(1.0, X.shape[1] + 1))[None] / np.sqrt(self.bandwidth)
        return apply_projection(X, self.mean, direction)[:, 0].astype(np.float32)

    def select_nearest_columns(self, distances: FloatArray, ranks: IntArray, k: int) -> IntArray:
        """Return the columns of the k nearest in each sorted row. ``ranks`` breaks ties."""
        cutoff = distances[:, k - 1, None]
        tolerance = self.compute_tie_tolerance(cutoff)
        return _select_lowest_cost_columns(distances, cutoff, tolerance, ranks, k)

    def compute_tie_tolerance(self, distances: FloatArray) -> FloatArray:
        """Compute the maximum difference at which another distance ties with each of these."""
        return 1e-10 * distances + np.minimum(self.resolution, 1e-5 * distances)


class _GraphData(HeatKernel):
    """In-memory samples, with tie-breaking ranks from their sort keys."""

    def __init__(self, X: FloatArray, device: str, y_encoded: IntArray | None = None) -> None:
        super().__init__(X)
        self.X, self.device, self.index_class = X, device, get_device_class(NeighborIndex, device)
        keys = self.compute_sort_keys(X)
        self.ranks = np.empty(len(X), np.intp)
        order = np.lexsort([keys] if y_encoded is None else [y_encoded, keys])
        self.ranks[order] = np.arange(len(X))

    def find_nearest_edges(self, members: IntArray, k: int) -> _Edges:
        """Find the edges from each member to its k nearest other members, or to all if fewer."""
        k = min(k, len(members) - 1)
        if k < 1:
            return members[:0], members[:0], np.empty(0)
        members = members[self.ranks[members].argsort()]
        n_fetched = min(k + N_EXTRA_NEIGHBORS, len(members) - 1)
        distances, neighbors = self.index_class(self.X[members]).find_nearest(None, n_fetched)
        if n_fetched > k:
            max_tied = distances[:, k - 1] + self.compute_tie_tolerance(distances[:, k - 1])
            if len(tied := np.flatnonzero(distances[:, k] <= max_tied)):
                columns = self.select_nearest_columns(distances[tied], neighbors[tied], k)
                distances[tied, :k] = distances[tied[:, None], columns]
                neighbors[tied, :k] = neighbors[tied[:, None], columns]
        return members.repeat(k), members[neighbors[:, :k]].ravel(), distances[:, :k].ravel()

    def find_same_class_edges(self, classes: list[IntArray], k: int) -> list[_Edges]:
        """Apply `find_nearest_edges` to the members of each class."""
        n, sizes = len(self.X), list(map(len, classes))
        with progress.track_task("Finding neighbors", n) as advance, progress.use_display(None):

            def find_class_edges(members: IntArray) -> _Edges:
                edges = self.find_nearest_edges(members, k)
                advance(len(members))
                return edges

            # The search of a large class is parallel, and tiny classes are GIL-bound.
            if self.device == "cpu" and 200 < max(sizes) <= min(4096, n / get_thread_count()):
                return map_threads(find_class_edges, classes, uses_blas=True)
            return list(map(find_class_edges, classes))

    def find_most_similar_edges(
        self, row_indices: IntArray, y_encoded: IntArray, k: int
    ) -> list[_Edges]:
        """Find the k edges of largest weight from each of ``row_indices``, by blocks of rows.

        Across classes, the weight peaks at an intermediate distance, which a neighbor search
        cannot find.
        """
        k = min(k, len(self.X) - 1)

        def find_block_edges(row_slice: slice, distances: FloatArray) -> _Edges:
            sources = row_indices[row_slice]
            same_class = y_encoded[sources, None] == y_encoded
            costs = -compute_supervised_weights(self.compute_weights(distances), same_class)
            costs[np.arange(len(sources)), sources] = np.inf
            cutoff = np.partition(costs, k - 1, axis=1)[:, k - 1, None]
            columns = _select_lowest_cost_columns(costs, cutoff, -1e-10 * cutoff, self.ranks, k)
            weights = -np.take_along_axis(costs, columns, 1)
            return sources.repeat(k), columns.ravel(), weights.ravel()

        index, queries = DenseIndex(self.X), self.X[row_indices]
        return index.reduce_distances(queries, find_block_edges, title="Comparing samples")


def _select_lowest_cost_columns(
    costs: FloatArray, cutoff: FloatArray, tolerance: FloatArray, ranks: IntArray, k: int
) -> IntArray:
    """Return the columns of each row's k lowest costs. ``ranks`` breaks ties at ``cutoff``."""
    tied_or_worse = np.where(costs > cutoff + tolerance, np.iinfo(np.intp).max, ranks)
    keys = np.where(costs < cutoff - tolerance, -1, tied_or_worse)
    return np.argpartition(keys, k - 1, axis=1)[:, :k]


def check_nonzero_variance(variance: float, n_samples: int) -> None:
    """Raise ValueError if all samples are equal."""
    if not variance > 0:
        raise ValueError(f"X must have nonzero variance; got {n_samples} sample(s), all equal.")


@jit_entry_point
def apply_laplacian(
    X: Array, first_row: int, indptr: Array, indices: Array, weights: Array, out: Array
) -> None:
    """Compute rows of (D - W) X as Σ_j w_ij (x_i - x_j), to avoid cancellation. W is in CSR."""
    for i in range(len(out)):
        row, total = X[first_row + i], out[i]
        for j in range(len(row)):
            total[j] = 0.0
        for edge in range(indptr[first_row + i], indptr[first_row + i + 1]):
            neighbor, weight = X[indices[edge]], weights[edge]
            for j in range(len(row)):
                total[j] += weight * (np.float64(row[j]) - np.float64(neighbor[j]))


def compute_graph_scatter(graph: Graph, X: FloatArray, mean: FloatArray) -> FloatArray:
    """Compute S_L and S_D, stacked. A graph over only the first rows gives their contribution."""
    X, W, sqrt_degrees = as_readonly_array(X), graph.similarity, np.sqrt(graph.degrees)
    indptr, indices = as_readonly_array(W.indptr, np.intp), as_readonly_array(W.indices, np.intp)
    weights = as_readonly_array(W.data)

    def compute_products(row_slice: slice) -> FloatArray:
        block = center_rows(X[row_slice], mean)
        differences = np.empty_like(block)
        apply_laplacian(X, row_slice.start, indptr, indices, weights, differences)
        laplacian_part = block.T @ differences
        block *= sqrt_degrees[row_slice, None]
        return np.array([laplacian_part, block.T @ block])

    blocks = split_row_blocks(len(sqrt_degrees), X.shape[1])
    return sum_block_products(compute_products, blocks, X.shape[1])
