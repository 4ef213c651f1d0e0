"""Neighbor search and radius coverage over partitioned references."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from separa._backends.dask.arrays import (
    PartitionedArray,
    Rows,
    make_row_indices,
    make_uniform_weights,
    map_partitions,
)
from separa._backends.dask.pairwise import (
    IndexShard,
    PairwiseReduction,
    QueryArrays,
    merge_top_k,
    reduce_pairs,
)
from separa._engine.neighbor_search.index import (
    NO_REFERENCE_LABELS,
    ExclusionGroups,
    NeighborIndex,
    NeighborSearch,
    ReferenceLabels,
)
from separa._engine.neighbor_search.radius_coverage import RadiusCoverage, finalize_coverage_votes
from separa._engine.neighbor_search.reductions import NeighborHeaps
from separa._jit.compiler import as_readonly_array
from separa._runtime.arrays import FloatArray, IntArray

# The reference index in a slot that a small partition leaves empty.
NO_NEIGHBOR = np.iinfo(np.intp).max

type NeighborShard = IndexShard[NeighborIndex]


class PartialNeighbors(NamedTuple):
    """Sorted `NeighborHeaps` from some partitions, with the label and weight of each slot."""

    distances: FloatArray
    indices: IntArray
    labels: IntArray
    weights: FloatArray
    tied_counts: IntArray
    tied_weights: FloatArray

    def merge(self, other: PartialNeighbors) -> PartialNeighbors:
        """Keep the k nearest of both, and count the others that tie with the k-th."""
        kept, (distances, _, labels, weights) = merge_top_k(self[:4], other[:4], n_keys=2)
        kth_distances = kept[0][:, -1:]
        counts, tied_weights = np.zeros_like(self.tied_counts), np.zeros_like(self.tied_weights)
        if tied_weights.size:
            for side in (self, other):
                is_still_tied = side.distances[:, -1:] == kth_distances
                counts += side.tied_counts * is_still_tied[:, 0]
                tied_weights += side.tied_weights * is_still_tied
            rows, slots = np.nonzero((distances == kth_distances) & (labels >= 0))
            np.add.at(counts, rows, 1)
            np.add.at(tied_weights, (rows, labels[rows, slots]), weights[rows, slots])
        return PartialNeighbors._make((*kept, counts, tied_weights))

    def to_neighbor_heaps(self) -> NeighborHeaps:
        """Convert for a vote. The indices refer to the slots, since the references are remote."""
        slots = np.arange(self.indices.size).reshape(self.indices.shape)
        return NeighborHeaps(
            self.distances.copy(),
            np.where(self.indices == NO_NEIGHBOR, slots.size, slots),
            as_readonly_array(self.labels.ravel()),
            as_readonly_array(self.weights.ravel()),
            self.tied_counts.copy(),
            self.tied_weights.copy(),
        )


class DaskNeighborIndex:
    """The `NeighborSearch` with a `NeighborIndex` for each partition, built once on a worker.

    The references' labels, weights and groups are partitioned like them. If the queries are
    partitioned, or are None for leave-one-out, the results are lazy `PartitionedArray` objects.
    """

    def __init__(self, references: PartitionedArray, power: float) -> None:
        self.references, self.power = references, float(power)
        offsets = references.align_chunks(references.row_offsets)
        self.shards = references.map(partial(_build_neighbor_shard, self.power), offsets).persist()

    def find_nearest(self, queries: Rows | None, k: int) -> QueryArrays:
        return self._reduce_nearest(queries, k, attrgetter("distances", "indices"))

    def map_nearest(
        self,
        queries: Rows | None,
        k: int,
        function: Callable[[NeighborHeaps], NDArray[Any]],
        row_shape: tuple[int, ...],
        dtype: DTypeLike = np.float64,
        *,
        groups: ExclusionGroups | None = None,
        reference_labels: ReferenceLabels,
    ) -> Any:
        finalize = partial(_apply_to_heaps, function)
        return self._reduce_nearest(queries, k, finalize, groups, reference_labels)[0]

    def visit_nearest(
        self,
        queries: FloatArray,
        k: int,
        visit: Callable[[IntArray, NeighborHeaps], None],
        *,
        groups: ExclusionGroups | None = None,
        reference_labels: ReferenceLabels,
    ) -> None:
        state = self._reduce_nearest(queries, k, tuple, groups, reference_labels)
        visit(np.arange(len(queries)), PartialNeighbors(*state).to_neighbor_heaps())

    def find_within_radius(self, queries: Rows | None, radii: ArrayLike) -> QueryArrays:
        if queries is None:
            raise ValueError(
                "radius_neighbors needs X if the model was fitted on Dask input. Pass the training "
                "rows: each is then its own neighbor too."
            )
        search = PairwiseReduction((self.shards,), _find_radius_neighbors, _merge_radius_neighbors)
        return reduce_pairs(search, queries, map_partitions(partial(_repeat_radii, radii), queries))

    def compute_other_class_distances(self, labels: IntArray) -> Any:
        return self._reduce_nearest(self.references, 1, _finalize_distances, (labels, labels))[0]

    def _reduce_nearest(
        self,
        queries: Rows | None,
        k: int,
        finalize: Callable[[PartialNeighbors], QueryArrays],
        groups: QueryArrays | None = None,
        reference_labels: ReferenceLabels = NO_REFERENCE_LABELS,
    ) -> QueryArrays:
        if queries is None:
            queries, groups = self.references, (make_row_indices(self.references),) * 2
        groups, n_classes = groups or (), reference_labels.n_classes
        sources = (self.shards, *groups[1:], *(reference_labels[:2] if n_classes else ()))
        initialize = partial(_find_shard_neighbors, k, n_classes)
        reduction = PairwiseReduction(sources, initialize, PartialNeighbors.merge, finalize)
        return reduce_pairs(reduction, queries, *groups[:1])


class DaskRadiusCoverage:
    """A `RadiusCoverage` around the references of a `DaskNeighborIndex`."""

    def __init__(
        self,
        index: NeighborSearch,
        radii: PartitionedArray,
        labels: PartitionedArray,
        n_classes: int,
    ) -> None:
        assert isinstance(index, DaskNeighborIndex)
        initialize = partial(_compute_shard_coverage, n_classes)
        sources = (index.shards, radii, labels)
        self._reduction = PairwiseReduction(
            sources, initialize, _merge_coverage, _finalize_coverage
        )

    def compute_votes(self, queries: Rows) -> QueryArrays:
        return reduce_pairs(self._reduction, queries)


def build_eager_index(references: FloatArray, power: float = 2.0) -> NeighborIndex:
    """Build an index and its layout now, so that the tasks which share it do not each do so."""
    index = NeighborIndex(references, power)
    index.find_nearest(references[:1], 1)
    return index


def _build_neighbor_shard(power: float, references: FloatArray, offset: int) -> NeighborShard:
    return IndexShard(build_eager_index(references, power), offset, references.nbytes)


def _find_shard_neighbors(
    k: int, n_classes: int, queries: QueryArrays, shard: NeighborShard, *columns: Any
) -> PartialNeighbors:
    """Search one shard. ``columns`` are its groups, if any, then its labels and weights, if any."""
    groups = (queries[1], columns[0]) if len(queries) > 1 else None
    known = ReferenceLabels._make((*columns[-2:], n_classes)) if n_classes else NO_REFERENCE_LABELS
    n_queries = len(queries[0])
    distances, indices = np.empty((n_queries, k)), np.empty((n_queries, k), np.intp)
    counts, tied_weights = np.empty(n_queries, np.intp), np.empty((n_queries, n_classes))

    def store_block(rows: IntArray, heaps: NeighborHeaps) -> None:
        distances[rows], indices[rows] = heaps.distances, heaps.indices
        counts[rows], tied_weights[rows] = heaps.tied_counts, heaps.tied_weights

    shard.index.visit_nearest(queries[0], k, store_block, groups=groups, reference_labels=known)
    is_filled = indices < len(shard.index.references)
    labels, weights = np.full(indices.shape, -1), np.zeros(indices.shape)
    if n_classes:
        labels[is_filled], weights[is_filled] = (array[indices[is_filled]] for array in known[:2])
    indices = np.where(is_filled, indices + shard.row_offset, NO_NEIGHBOR)
    return PartialNeighbors(distances, indices, labels, weights, counts, tied_weights)


def _finalize_distances(neighbors: PartialNeighbors) -> QueryArrays:
    # Only the example row has no neighbor.
    return (np.where(neighbors.indices == NO_NEIGHBOR, 0, neighbors.distances)[:, 0],)


def _apply_to_heaps(
    function: Callable[[NeighborHeaps], NDArray[Any]], neighbors: PartialNeighbors
) -> QueryArrays:
    return (function(neighbors.to_neighbor_heaps()),)


def _repeat_radii(radii: ArrayLike, queries: FloatArray) -> FloatArray:
    return np.broadcast_to(radii, len(queries))


def _find_radius_neighbors(queries: QueryArrays, shard: NeighborShard) -> QueryArrays:
    distances, indices = shard.index.find_within_radius(*queries)
    global_indices = [local + shard.row_offset for local in indices]
    return _make_ragged_array(distances), _make_ragged_array(global_indices)


def _merge_radius_neighbors(first: QueryArrays, second: QueryArrays) -> QueryArrays:
    distances, indices = [], []
    for left, left_indices, right, right_indices in zip(*first, *second, strict=True):
        pooled = np.concatenate([left, right])
        order = pooled.argsort(kind="stable")  # ties stay in index order: the right's are greater
        distances.append(pooled[order])
        indices.append(np.concatenate([left_indices, right_indices])[order])
    return _make_ragged_array(distances), _make_ragged_array(indices)


def _make_ragged_array(arrays: list[Any]) -> NDArray[np.object_]:
    return np.fromiter(arrays, object, len(arrays))


def _compute_shard_coverage(
    n_classes: int, queries: QueryArrays, shard: NeighborShard, radii: FloatArray, labels: IntArray
) -> QueryArrays:
    weights = make_uniform_weights(labels)
    nearest = _find_shard_neighbors(1, n_classes, queries, shard, labels, weights)
    return *RadiusCoverage(shard.index, radii, labels, n_classes).count_hits(queries[0]), *nearest


def _merge_coverage(first: QueryArrays, second: QueryArrays) -> QueryArrays:
    nearest = PartialNeighbors(*first[2:]).merge(PartialNeighbors(*second[2:]))
    return first[0] + second[0], np.minimum(first[1], second[1]), *nearest


def _finalize_coverage(state: QueryArrays) -> QueryArrays:
    nearest = PartialNeighbors(*state[2:])
    votes = nearest.tied_weights + (nearest.labels == np.arange(nearest.tied_weights.shape[1]))
    return finalize_coverage_votes(votes, state[0].copy(), state[1].copy())
