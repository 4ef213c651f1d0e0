"""The exact neighbor index, which is the entry point of this package.

`NeighborIndex` builds a k-d tree (tree.py), splits the queries into blocks, and runs a traversal
(traversal.py) for each block in a thread. For high-dimensional data and many queries, the tree is
built on a few principal components, whose distance is a lower bound on the true one.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from separa._engine.distances.metrics import check_feature_count
from separa._engine.neighbor_search.filters import DISTANCE_FILTERS
from separa._engine.neighbor_search.reductions import (
    NeighborHeaps,
    PairBuffer,
    push_nearest,
    push_pair,
    sort_heaps,
)
from separa._engine.neighbor_search.traversal import (
    QueryBlock,
    allocate_leaf_workspace,
    allocate_traversal_workspace,
    compile_traversal,
)
from separa._engine.neighbor_search.tree import KDTree, build_kd_tree, find_start_nodes
from separa._engine.sampling import draw_random_indices
from separa._jit.compiler import as_readonly_array
from separa._runtime import progress
from separa._runtime.arrays import FloatArray, IntArray
from separa._runtime.threads import (
    compute_thread_block_size,
    limit_blas_threads,
    map_threads,
    split_range,
    split_range_balanced,
)

# The group id of each query and of each reference. A query skips the references of its group.
ExclusionGroups = tuple[IntArray, IntArray]
# Searches one block of queries: traverse(push, state, initial_bounds).
Traversal = Callable[[Any, Any, FloatArray], None]

_NO_GROUP = as_readonly_array([-1], np.int32)
_SEARCH_BLOCK_BYTES = 1 << 21
# In pairs times features: enough to amortize a thread, and little enough to respond to Ctrl-C.
_MIN_SEARCH_BLOCK_WORK, _MAX_SEARCH_BLOCK_WORK = 2e7, 2e10
_PAIRS_PER_INDEXED_ROW = 500

_PCA_BOUND_SAMPLE_ROWS = 1024
_N_PCA_PROBES = 48
_PCA_COMPONENT_GRID = (7, 15, 31, 47, 63, 95, 127, 159)
# The cost of a candidate's exact distance, relative to filtering it on all features.
_REFINE_COST = 100
_PCA_BLOCK_BYTES = 1 << 20
# Boxes along principal components still prune, however many components there are.
_PCA_LEAF_SIZE = 1024


@dataclass(frozen=True)
class PCABasis:
    """A ``center``, and orthonormal ``components`` of shape (n_features, n_components)."""

    center: FloatArray
    components: FloatArray

    @property
    def relative_error(self) -> float:
        """A bound on the rounding error of a row's projection, relative to its norm."""
        n_features, n_components = self.components.shape
        # The residual norm is the square root of a difference, hence the square root of the error.
        return float(np.sqrt(8 * (n_features + 8) * (n_components + 1) * np.finfo(np.float64).eps))

    def project_rows(self, rows: FloatArray) -> FloatArray:
        """Return each row's component scores, followed by the norm of its residual."""
        points = np.empty((len(rows), self.components.shape[1] + 1))

        def fill_block(part: slice) -> None:
            offsets = rows[part] - self.center
            leading = points[part, :-1] = offsets @ self.components
            residuals = np.vecdot(offsets, offsets) - np.vecdot(leading, leading)
            points[part, -1] = np.sqrt(np.maximum(residuals, 0))

        size = max(64, _PCA_BLOCK_BYTES // self.center.nbytes)
        with np.errstate(over="ignore", invalid="ignore"):
            map_threads(fill_block, split_range(len(rows), size), uses_blas=True)
        return points


def should_try_pca_bound(n_rows: int, n_features: int, n_queries: int) -> bool:
    """Return whether a search is large enough to amortize fitting a basis and projecting on it."""
    return n_features >= 96 and n_rows >= 4 * _PCA_BOUND_SAMPLE_ROWS and n_queries >= 1500


def fit_pca_basis(references: FloatArray) -> PCABasis | None:
    """Fit as many components as minimize the search cost; return None if the gain is small."""
    n_rows, n_features = references.shape
    selected = draw_random_indices(n_rows, 2 * _PCA_BOUND_SAMPLE_ROWS)
    center = np.median(references[selected[:33]], axis=0).astype(np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        sample = references[selected] - center
        norms = np.sqrt(np.vecdot(sample, sample))
    median_norm = np.median(norms)
    if not 1e-100 < median_norm <= norms.max() < 1e100:
        return None
    sample = (sample / np.maximum(norms, 2 * median_norm)[:, None]).astype(np.float32)
    sizes = [size for size in _PCA_COMPONENT_GRID if size < n_features / 3]
    with limit_blas_threads():
        components = _estimate_leading_components(sample[:_PCA_BOUND_SAMPLE_ROWS], sizes[-1])
        costs = _estimate_search_costs(sample[_PCA_BOUND_SAMPLE_ROWS:], components, sizes, n_rows)
        if min(costs) > 0.6 * n_features:
            return None
        components = components[:, : sizes[np.argmin(costs)]].astype(np.float64)
        return PCABasis(center, np.linalg.qr(components)[0])


def _estimate_leading_components(sample: FloatArray, n_components: int) -> FloatArray:
    """Estimate components by subspace iteration. Any orthonormal basis gives a valid bound."""
    components = np.linalg.qr(sample.T @ (sample @ sample[:n_components].T))[0]
    components = np.linalg.qr(sample.T @ (sample @ components))[0]
    scores = sample @ components
    return components @ np.linalg.eigh(scores.T @ scores)[1][:, ::-1]


def _estimate_search_costs(
    sample: FloatArray, components: FloatArray, sizes: list[int], n_rows: int
) -> list[float]:
    """Estimate each basis size's cost per pair, in features: the filter plus the refinement."""
    squared_norms = np.vecdot(sample, sample)
    scores = sample @ components

    def compute_probe_distances(rows: FloatArray) -> FloatArray:
        cross_terms = 2 * rows[:_N_PCA_PROBES] @ rows[_N_PCA_PROBES:].T
        return squared_norms[:_N_PCA_PROBES, None] + squared_norms[_N_PCA_PROBES:] - cross_terms

    nearest = compute_probe_distances(sample).min(axis=1, keepdims=True)
    # Among all references, neighbors are nearer than in the sample, so fewer pass the filter.
    density_factor = np.sqrt(len(sample) / n_rows)
    costs = []
    for size in sizes:
        leading = scores[:, :size]
        residuals = np.sqrt(np.maximum(squared_norms - np.vecdot(leading, leading), 0))
        lower_bounds = compute_probe_distances(np.column_stack([leading, residuals]))
        pass_rate = (lower_bounds < nearest).mean()
        costs.append(size + _REFINE_COST * sample.shape[1] * pass_rate * density_factor)
    return costs


class LocatedQueries(NamedTuple):
    """Queries in the tree's coordinates, with their rounding error bounds and start nodes."""

    points: FloatArray
    margins: FloatArray
    start_nodes: IntArray


@dataclass(frozen=True)
class IndexLayout:
    """A tree over the references' projections on ``basis``, or over the references themselves.

    The filter's distance is at most ``bound_factor`` times the true one, plus the query's margin.
    """

    tree: KDTree
    filter_power: float
    bound_factor: float
    basis: PCABasis | None = None
    is_pca_attempted: bool = False

    def locate_queries(self, queries: FloatArray, min_node_size: int) -> LocatedQueries:
        """Project the queries, and find their start nodes of at least ``min_node_size`` rows."""
        points, margins = queries, np.zeros(len(queries))
        if self.basis is not None:
            points = self.basis.project_rows(queries)
            with np.errstate(over="ignore", invalid="ignore"):
                norms = np.sqrt(np.vecdot(points, points))
                margins = 2.5 * self.basis.relative_error * norms + 1e-150
            has_overflow = ~np.isfinite(margins)
            points[has_overflow], margins[has_overflow] = 0, np.inf
        start_nodes = np.zeros(len(points), np.int32)

        def locate_block(part: slice) -> None:
            block = as_readonly_array(points[part], np.float64)
            find_start_nodes(self.tree, block, min_node_size, start_nodes[part])

        if len(self.tree.leaf_ranges) > 1:
            map_threads(locate_block, split_range(len(points), 2**16 // (points.shape[1] + 8)))
        return LocatedQueries(points, margins, start_nodes)


def build_index_layout(
    references: FloatArray, power: float, n_queries: int, current: IndexLayout | None
) -> IndexLayout:
    """Return the best layout for a total of ``n_queries``, which may be ``current``."""
    n_rows, n_features = references.shape
    filter_power, bound_factor = _choose_filter_power(power, n_features)
    try_pca = filter_power == 2 and should_try_pca_bound(n_rows, n_features, n_queries)
    if current and (current.is_pca_attempted or not try_pca):
        return current
    if try_pca and (basis := fit_pca_basis(references)):
        points = basis.project_rows(references)
        if -1e150 < points.min() <= points.max() < 1e150:
            tree = build_kd_tree(points, filter_power, _PCA_LEAF_SIZE)
            bound_factor *= 1 + basis.relative_error
            return IndexLayout(tree, filter_power, bound_factor, basis, is_pca_attempted=True)
    if current is None:
        current = IndexLayout(build_kd_tree(references, filter_power), filter_power, bound_factor)
    return replace(current, is_pca_attempted=True) if try_pca else current


def _choose_filter_power(power: float, n_features: int) -> tuple[float, float]:
    """Return the filter power nearest to ``power``, and the maximum ratio of their distances."""
    selected = 0.0 if power == 0 else 1.0 if power < 2 else 2.0 if power <= 4 else math.inf
    ratio = n_features ** max(0, 1 / selected - 1 / power) if power else 1
    # The tolerance covers float64 rounding, in the box tests and in the exact distance.
    return selected, ratio * (1 + 1e-12 + 1e-15 * n_features)


class ReferenceLabels(NamedTuple):
    """Each reference's class index and weight."""

    labels: IntArray
    weights: FloatArray
    n_classes: int

    def take_rows(self, rows: IntArray) -> ReferenceLabels:
        """Return the labels and weights of the references at ``rows``."""
        if not self.n_classes:
            return self
        return ReferenceLabels(self.labels[rows], self.weights[rows], self.n_classes)


NO_REFERENCE_LABELS = ReferenceLabels(
    as_readonly_array([], np.intp), as_readonly_array([], np.float64), 0
)


class NeighborSearch(Protocol):
    """The queries of a `NeighborIndex` that every backend supports."""

    power: float

    def find_nearest(self, queries: FloatArray | None, k: int) -> tuple[FloatArray, IntArray]: ...

    def map_nearest(
        self,
        queries: FloatArray | None,
        k: int,
        function: Callable[[NeighborHeaps], NDArray[Any]],
        row_shape: tuple[int, ...],
        dtype: DTypeLike = np.float64,
        *,
        groups: ExclusionGroups | None = None,
        reference_labels: ReferenceLabels,
    ) -> NDArray[Any]: ...

    def visit_nearest(
        self,
        queries: FloatArray,
        k: int,
        visit: Callable[[IntArray, NeighborHeaps], None],
        *,
        groups: ExclusionGroups | None = None,
        reference_labels: ReferenceLabels,
    ) -> None: ...

    def find_within_radius(
        self, queries: FloatArray | None, radii: ArrayLike
    ) -> tuple[list[FloatArray], list[IntArray]]: ...

    def compute_other_class_distances(self, labels: IntArray) -> FloatArray: ...


class NeighborIndex:
    """An exact nearest-neighbor index, built at the first search.

    In every method, ``queries=None`` makes each reference a query that excludes itself. With
    ``groups``, a query excludes the references of its group instead.

    Parameters
    ----------
    references : ndarray of shape (n_references, n_features)
        Finite values, which must not be modified afterwards.
    power : float, default=2.0
        The Minkowski power, or 0 for the Hamming distance on 32-bit words.

    Attributes
    ----------
    max_distance : float, default=inf
        The k-nearest searches ignore references beyond it. A lower value prunes more.

    Examples
    --------
    >>> index = NeighborIndex(np.array([[0.0], [1.0], [5.0]]))
    >>> [result.tolist() for result in index.find_nearest(np.array([[4.0]]), 2)]
    [[[1.0, 3.0]], [[2, 1]]]
    """

    max_distance = np.inf

    def __init__(self, references: FloatArray, power: float = 2.0) -> None:
        dtype = np.float32 if references.dtype == np.float32 else np.float64
        self.references = as_readonly_array(references, dtype)
        self.power = float(power)
        self._layout: IndexLayout | None = None
        self._queries_seen = 0

    def __reduce__(self) -> tuple[Any, ...]:
        # Panels depend on the processor, so they are not pickled.
        return NeighborIndex, (self.references, self.power)

    def find_nearest(
        self, queries: FloatArray | None, k: int, *, groups: ExclusionGroups | None = None
    ) -> tuple[FloatArray, IntArray]:
        """Find each query's ``k`` nearest references.

        Parameters
        ----------
        queries : ndarray of shape (n_queries, n_features) or None
        k : int
        groups : tuple of two ndarrays, optional
            The group ids of the queries and of the references.

        Returns
        -------
        distances, indices : ndarray of shape (n_queries, k)
            Sorted by distance, then index. If too few references are eligible, the remaining
            entries have the distance inf and the index n_references.
        """
        shape = (len(self.references if queries is None else queries), k)
        distances, indices = np.empty(shape), np.empty(shape, np.intp)

        def store_block(rows: IntArray, heaps: NeighborHeaps) -> None:
            distances[rows], indices[rows] = heaps.distances, heaps.indices

        self.visit_nearest(queries, k, store_block, groups=groups)
        return distances, indices

    def map_nearest(
        self,
        queries: FloatArray | None,
        k: int,
        function: Callable[[NeighborHeaps], NDArray[Any]],
        row_shape: tuple[int, ...],
        dtype: DTypeLike = np.float64,
        *,
        groups: ExclusionGroups | None = None,
        reference_labels: ReferenceLabels,
    ) -> NDArray[Any]:
        """Apply ``function`` to each block's sorted neighbors; return its row for each query."""
        result = np.empty((len(self.references if queries is None else queries), *row_shape), dtype)

        def store_block(rows: IntArray, heaps: NeighborHeaps) -> None:
            result[rows] = function(heaps)

        self.visit_nearest(
            queries, k, store_block, groups=groups, reference_labels=reference_labels
        )
        return result

    def visit_nearest(
        self,
        queries: FloatArray | None,
        k: int,
        visit: Callable[[IntArray, NeighborHeaps], None],
        *,
        groups: ExclusionGroups | None = None,
        reference_labels: ReferenceLabels = NO_REFERENCE_LABELS,
    ) -> None:
        """Call ``visit(rows, heaps)``, from any thread, with each block's sorted neighbors."""
        if k < 1:
            raise ValueError(f"Expected k >= 1, got k={k}.")
        labels = as_readonly_array(reference_labels.labels, np.intp)
        weights = as_readonly_array(reference_labels.weights, np.float64)

        def search_block(rows: IntArray, traverse: Traversal) -> None:
            heaps = NeighborHeaps(
                np.full((len(rows), k), np.inf),
                np.full((len(rows), k), len(self.references), np.intp),
                labels,
                weights,
                np.zeros(len(rows), np.intp),
                np.zeros((len(rows), reference_labels.n_classes)),
            )
            traverse(push_nearest, heaps, np.full(len(rows), self.max_distance))
            sort_heaps(heaps.distances, heaps.indices)
            visit(rows, heaps)

        state_bytes = 16 * k + 8 * reference_labels.n_classes
        self.reduce_neighbors(
            queries, search_block, groups=groups, min_node_size=2 * k, state_bytes=state_bytes
        )

    def find_within_radius(
        self, queries: FloatArray | None, radii: ArrayLike, *, groups: ExclusionGroups | None = None
    ) -> tuple[list[FloatArray], list[IntArray]]:
        """Return each query's distances and indices up to its radius, by distance, then index."""
        n_queries = len(self.references if queries is None else queries)
        bounds = np.broadcast_to(np.asarray(radii, np.float64), n_queries)
        distances: list[Any] = [None] * n_queries
        indices: list[Any] = [None] * n_queries

        def collect_pairs(rows: IntArray, traverse: Traversal, capacity: int) -> PairBuffer:
            query, index = np.empty((2, capacity), np.intp)
            pairs = PairBuffer(query, index, np.empty(capacity), np.zeros(1, np.intp))
            traverse(push_pair, pairs, bounds[rows])
            n_pairs = pairs.n_pairs[0]
            return pairs if n_pairs <= capacity else collect_pairs(rows, traverse, n_pairs)

        def search_block(rows: IntArray, traverse: Traversal) -> None:
            pairs = collect_pairs(rows, traverse, 128 * len(rows))
            query, index, distance = (column[: pairs.n_pairs[0]] for column in pairs[:3])
            order = np.lexsort((index, distance, query))
            index, distance = index[order], distance[order]
            stops = np.bincount(query, minlength=len(rows)).cumsum().tolist()
            for row, start, stop in zip(rows.tolist(), [0, *stops], stops, strict=False):
                distances[row], indices[row] = distance[start:stop], index[start:stop]

        self.reduce_neighbors(queries, search_block, groups=groups, state_bytes=128 * 24)
        return distances, indices

    def compute_other_class_distances(self, labels: IntArray) -> FloatArray:
        """Return each reference's distance to the nearest of another class, which must exist."""
        X, distances = self.references, np.empty(len(labels))
        # For a large class, indexing the other classes is cheaper than skipping its members.
        is_large = np.bincount(labels) ** 2 > _PAIRS_PER_INDEXED_ROW * len(X)
        for label in np.flatnonzero(is_large):
            is_member = labels == label
            others = type(self)(X.compress(~is_member, axis=0), self.power)
            distances[is_member] = others.find_nearest(X.compress(is_member, axis=0), 1)[0][:, 0]
        if (rest := ~is_large[labels]).any():
            distances[rest] = self.find_nearest(X[rest], 1, groups=(labels[rest], labels))[0][:, 0]
        return distances

    def reduce_neighbors(
        self,
        queries: FloatArray | None,
        search: Callable[[IntArray, Traversal], None],
        *,
        groups: ExclusionGroups | None = None,
        min_node_size: int = 1,
        state_bytes: int = 0,
    ) -> None:
        """Run a reduction over the neighbors of each block of queries.

        Parameters
        ----------
        queries : ndarray of shape (n_queries, n_features) or None
        search : callable
            ``search(rows, traverse)`` is called from any thread. It creates a state for those
            queries, calls ``traverse(push, state, bounds)``, and stores the results.
        groups : tuple of two ndarrays, optional
            The group ids of the queries and of the references.
        min_node_size : int, default=1
            2k if the reduction needs only the k nearest and their ties: a start node of that size
            gives a useful first bound.
        state_bytes : int, default=0
            The size of the state per query.
        """
        excludes_groups = queries is None or groups is not None
        queries, query_groups, given_groups = self._resolve_queries(queries, groups)
        layout = self._update_layout(len(queries))
        tree, order = layout.tree, layout.tree.order
        reference_groups = order if given_groups is None else given_groups.take(order, mode="clip")
        features_per_word = DISTANCE_FILTERS[layout.filter_power].features_per_word

        def search_block(start: int, located: LocatedQueries, local_rows: IntArray) -> None:
            rows = local_rows + start if start else local_rows
            block_queries = queries[rows].astype(np.float64, order="C", copy=False)

            def traverse(push: Any, state: Any, bounds: FloatArray) -> None:
                block = QueryBlock(
                    queries=block_queries,
                    points=block_queries if layout.basis is None else located.points[local_rows],
                    start_nodes=located.start_nodes[local_rows],
                    bounds=bounds,
                    n_required=min_node_size // 2,
                    bound_factor=layout.bound_factor,
                    margins=located.margins[local_rows],
                    excludes_groups=excludes_groups,
                    groups=query_groups[rows],
                    reference_groups=reference_groups,
                    references=self.references,
                    power=self.power,
                )
                workspace = allocate_traversal_workspace(tree, len(rows))
                scratch = allocate_leaf_workspace(tree, len(rows), features_per_word)
                compile_traversal(layout.filter_power, push)(tree, block, workspace, scratch, state)

            search(rows, traverse)
            advance(len(rows))

        block_rows = self._choose_block_size(len(queries), state_bytes)
        with progress.track_task("Searching for neighbors", len(queries)) as advance:
            # Queries are sorted in chunks, so that memory does not grow with their number.
            for chunk in split_range(len(queries), max(8192, len(self.references) // 10)):
                located = layout.locate_queries(queries[chunk], min_node_size)
                by_node = located.start_nodes.argsort()
                parts = [by_node[part] for part in split_range_balanced(len(by_node), block_rows)]
                map_threads(partial(search_block, chunk.start, located), parts)

    def _resolve_queries(
        self, queries: FloatArray | None, groups: ExclusionGroups | None
    ) -> tuple[FloatArray, IntArray, IntArray | None]:
        """Return the queries, their groups, and the references' groups (None for their indices)."""
        is_leave_one_out = queries is None
        queries = self.references if queries is None else queries
        check_feature_count(queries, self.references.shape[1])
        if groups is not None:
            return queries, np.asarray(groups[0], np.int32), np.asarray(groups[1], np.int32)
        if is_leave_one_out:
            return queries, np.arange(len(queries), dtype=np.int32), None
        return queries, np.ndarray(len(queries), np.int32, _NO_GROUP, strides=0), None

    def _update_layout(self, n_queries: int) -> IndexLayout:
        # No lock is needed: concurrent threads may each build a layout, but all give equal results.
        self._queries_seen += n_queries
        self._layout = layout = build_index_layout(
            self.references, self.power, self._queries_seen, self._layout
        )
        return layout

    def _choose_block_size(self, n_queries: int, state_bytes: int) -> int:
        size = self.references.size
        memory_limit = _SEARCH_BLOCK_BYTES / (12 * self.references.shape[1] + state_bytes + 1024)
        min_size = _MIN_SEARCH_BLOCK_WORK / (size + 20_000)
        thread_limit = compute_thread_block_size(n_queries, min_size)
        return int(max(4, min(memory_limit, thread_limit, max(_MAX_SEARCH_BLOCK_WORK / size, 32))))
