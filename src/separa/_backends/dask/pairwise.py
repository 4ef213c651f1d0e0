"""Pairwise reductions of queries against partitioned references.

A query has three steps, each a layer of tasks: prepare each partition of the queries, reduce it
against every partition of the references, and finalize the merged state. No task waits for another.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from separa._backends.dask.arrays import PartitionedArray, copy_without_graph
from separa._backends.dask.inputs import DaskInput, map_blocks, slice_rows
from separa._backends.dask.tasks import TaskList, make_constant_tasks, map_cartesian_product
from separa._runtime import progress
from separa._runtime.arrays import FloatArray
from separa._runtime.threads import split_range

# Arrays, or partitioned arrays, with a row for each query.
QueryArrays = tuple[Any, ...]

_MAX_REDUCTION_STATE_BYTES = 1 << 26


class PairwiseReduction(NamedTuple):
    """``finalize`` of the merged ``initialize(queries, *partitions)`` over all of ``sources``.

    The queries, the states and the result are all `QueryArrays`.
    """

    sources: tuple[PartitionedArray, ...]
    initialize: Callable[..., QueryArrays]
    merge: Callable[[Any, Any], QueryArrays]
    finalize: Callable[[Any], QueryArrays] = tuple

    def make_example_state(self, queries: QueryArrays) -> QueryArrays:
        """Return a state with the right dtypes, without a cluster."""
        return self.initialize(queries, *(source.example for source in self.sources))


@dataclass(eq=False)
class IndexShard[Index]:
    """The index that a worker keeps for one partition, and the global index of its first row."""

    index: Index
    row_offset: int
    n_bytes: int

    def __sizeof__(self) -> int:
        # The scheduler runs a task where its largest inputs are, so only the queries are sent.
        return self.n_bytes


def reduce_pairs(reduction: PairwiseReduction, *queries: Any) -> QueryArrays:
    """Run the reduction: immediately for queries in memory, and lazily for partitioned ones."""
    if not isinstance(queries[0], PartitionedArray):
        state = reduction.make_example_state(slice_rows(slice(1), queries))
        tasks, sizes = make_constant_tasks([queries]), [len(queries[0])]
        with progress.track_task("Processing partitions"):
            return _build_reduction_tasks(reduction, tasks, sizes, state).compute()[0]
    packed = _pack_partitioned_arrays(queries)
    state = reduction.make_example_state(packed.example)
    tasks = _build_reduction_tasks(reduction, packed.partitions, packed.sizes.tolist(), state)
    results = PartitionedArray(tasks, packed.sizes, reduction.finalize(state))
    return tuple(results.map(itemgetter(i)) for i in range(len(results.example)))


def build_query_tasks[Reduced](
    X: DaskInput,
    prepare: Callable[[Any], object],
    reduce: Callable[[Any], Reduced],
    finalize: Callable[[Reduced], object],
) -> DaskInput:
    """Return ``finalize(reduce(prepare(X)))`` for each partition of X, lazily."""
    queries = map_blocks(copy_without_graph(prepare), X)
    padded = queries.chunks.map(partial(_replace_empty_partition, queries.example))
    # As objects, because known sizes must stay integers beside NaN.
    reduced = reduce(PartitionedArray(padded, np.array(X.sizes, object), queries.example))
    results = build_finalize_tasks(finalize, reduced)
    row_slices = queries.chunks.map(len).map(slice)
    return results._replace(chunks=row_slices.map(slice_rows, results.chunks))


def build_finalize_tasks(finalize: Callable[[Any], object], reduced: Any) -> DaskInput:
    """Apply ``finalize`` lazily to a `PartitionedArray`, or to a tuple of them."""
    if isinstance(reduced, tuple):
        reduced = _pack_partitioned_arrays(reduced)
    source = DaskInput(reduced.partitions, reduced.sizes.tolist(), reduced.example)
    return map_blocks(copy_without_graph(finalize), source)


def merge_top_k(
    first: QueryArrays, second: QueryArrays, n_keys: int
) -> tuple[QueryArrays, QueryArrays]:
    """Merge two k-lists for each query by their first ``n_keys`` arrays.

    Return the best k entries, and the other k.
    """
    pooled = [np.hstack(pair) for pair in zip(first, second, strict=True)]
    kept, dropped = (
        tuple(np.take_along_axis(array, ranks, 1) for array in pooled)
        for ranks in np.hsplit(np.lexsort(pooled[:n_keys][::-1]), 2)
    )
    return kept, dropped


def _build_reduction_tasks(
    reduction: PairwiseReduction, queries: TaskList, sizes: Sequence[float], state: QueryArrays
) -> TaskList:
    max_rows = max(1, _MAX_REDUCTION_STATE_BYTES // sum(array.nbytes for array in state))
    blocks = [split_range(int(n), max_rows) if n > max_rows else [slice(None)] for n in sizes]
    if is_split := any(len(slices) > 1 for slices in blocks):
        partition_indices = [i for i, slices in enumerate(blocks) for _ in slices]
        row_slices = make_constant_tasks(rows for slices in blocks for rows in slices)
        queries = row_slices.map(slice_rows, queries[partition_indices])
    sources = [source.partitions for source in reduction.sources]
    states = map_cartesian_product(reduction.initialize, [queries], sources)
    results = states.reduce_tree(reduction.merge, len(queries)).map(reduction.finalize)
    return results.map_groups(_concatenate_query_arrays, map(len, blocks)) if is_split else results


def _replace_empty_partition(example: FloatArray, queries: FloatArray) -> FloatArray:
    """Substitute the example row for an empty partition, which no index accepts."""
    return queries if len(queries) else example


def _pack_partitioned_arrays(arrays: Sequence[PartitionedArray]) -> PartitionedArray:
    return arrays[0].map(_pack_query_arrays, *arrays[1:])


def _pack_query_arrays(*arrays: object) -> QueryArrays:
    return arrays


def _concatenate_query_arrays(*blocks: QueryArrays) -> QueryArrays:
    return tuple(map(np.concatenate, zip(*blocks, strict=True)))
