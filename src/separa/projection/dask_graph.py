"""The graph matrices of LPP and SULPP for Dask input. Each partition stores its rows' edges."""

from functools import partial
from operator import add, itemgetter
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from separa._backends.dask.arrays import make_row_indices, make_single_class_labels
from separa._backends.dask.neighbor_search import NO_NEIGHBOR, build_eager_index
from separa._backends.dask.pairwise import (
    IndexShard,
    PairwiseReduction,
    QueryArrays,
    merge_top_k,
    reduce_pairs,
)
from separa._backends.dask.tasks import map_cartesian_product
from separa._runtime.arrays import FloatArray, IntArray
from separa.projection.graph import (
    N_EXTRA_NEIGHBORS,
    Graph,
    HeatKernel,
    compute_graph_scatter,
    compute_self_loop_weights,
    compute_supervised_weights,
)

# The distance of an empty neighbor slot: above every real one, but finite for subtraction.
_MISSING_NEIGHBOR_DISTANCE = 1e300


class _PartitionEdges(NamedTuple):
    """A partition's samples, its first row id, and each sample's neighbor ids and edge weights."""

    X: FloatArray
    start: int
    targets: IntArray
    weights: FloatArray


def compute_dask_graph_scatter(
    y_encoded: Any, k: int, same_class_only: bool, X: Any, mean: FloatArray
) -> FloatArray:
    """Compute S_L and S_D, stacked, under LPP's graph or, with ``y_encoded``, SULPP's."""
    kernel, k = HeatKernel(X), min(k, len(X) - 1)
    labels = y_encoded or make_single_class_labels(X)
    group_ids = labels if same_class_only else make_single_class_labels(X)
    row_ids = make_row_indices(X)
    shards = X.map(partial(_index_candidate_groups, kernel), labels, group_ids, row_ids).persist()
    search = PairwiseReduction(
        (shards,),
        partial(_find_edge_candidates, k + N_EXTRA_NEIGHBORS),
        _merge_edge_candidates,
        partial(_select_edges, kernel, k),
    )
    neighbors = reduce_pairs(search, X, group_ids, row_ids)
    build_edges = partial(_build_partition_edges, y_encoded is not None)
    edges = X.map(build_edges, labels, row_ids, *neighbors).persist().partitions

    tiles = map_cartesian_product(partial(_compute_graph_tile, mean), [edges], [edges])
    tiles = tiles.reduce_tree(_add_graph_tiles, len(edges)).persist()
    total_degree, matrices = tiles.map(_sum_tile_degrees).reduce_tree(_add_graph_tiles).compute()[0]
    compute_loops = partial(_compute_self_loop_scatter, mean, total_degree / len(X))
    loops = X.partitions.map(compute_loops, tiles.map(itemgetter(0)))
    return matrices + loops.reduce_tree(add).compute()[0]


def _index_candidate_groups(
    kernel: HeatKernel, X: FloatArray, labels: IntArray, group_ids: IntArray, row_ids: IntArray
) -> IndexShard[dict[int, QueryArrays]]:
    """Build an index for each group of rows that may be neighbors, in tie-breaking order."""
    keys = kernel.compute_sort_keys(X)
    order = np.lexsort([labels, keys])
    indexes = {}
    for group_id in np.unique(group_ids).tolist():
        members = order[group_ids[order] == group_id]
        index = build_eager_index(X[members])
        indexes[group_id] = index, keys[members], labels[members], row_ids[members]
    return IndexShard(indexes, row_ids[0], X.nbytes)


def _find_edge_candidates(
    n_candidates: int, query_arrays: QueryArrays, shard: IndexShard[dict[int, QueryArrays]]
) -> QueryArrays:
    """Return the distances, keys, labels and row ids of each query's neighbors in ``shard``."""
    queries, group_ids, query_ids = query_arrays
    fill_values: QueryArrays = _MISSING_NEIGHBOR_DISTANCE, np.float32(0), 0, NO_NEIGHBOR
    state = [np.full((len(queries), n_candidates), fill_value) for fill_value in fill_values]
    for group_id, (index, *columns) in shard.index.items():
        if len(members := np.flatnonzero(group_ids == group_id)):
            groups = query_ids[members], columns[-1]
            distances, indices = index.find_nearest(queries[members], n_candidates, groups=groups)
            state[0][members] = np.minimum(distances, _MISSING_NEIGHBOR_DISTANCE)
            for out, column, fill_value in zip(state[1:], columns, fill_values[1:], strict=True):
                is_found = indices < len(column)
                out[members] = np.where(is_found, column.take(indices, mode="clip"), fill_value)
    return tuple(state)


def _merge_edge_candidates(first: QueryArrays, second: QueryArrays) -> QueryArrays:
    return merge_top_k(first, second, n_keys=4)[0]


def _select_edges(kernel: HeatKernel, k: int, state: QueryArrays) -> QueryArrays:
    distances, keys, labels, row_ids = state
    ranks = np.lexsort([row_ids, labels, keys]).argsort()
    columns = kernel.select_nearest_columns(distances, ranks, k)
    distances, _, labels, row_ids = (np.take_along_axis(array, columns, 1) for array in state)
    with np.errstate(over="ignore"):
        return kernel.compute_weights(distances), labels, row_ids


def _build_partition_edges(
    is_supervised: bool, X: FloatArray, labels: IntArray, row_ids: IntArray, *neighbors: Any
) -> _PartitionEdges:
    weights, target_labels, targets = neighbors
    if is_supervised:
        weights = compute_supervised_weights(weights, target_labels == labels[:, None])
    return _PartitionEdges(X, row_ids[0], targets, weights)


def _build_adjacency_block(source: _PartitionEdges, target: _PartitionEdges) -> sparse.csr_array:
    targets, shape = source.targets - target.start, (len(source.X), len(target.X))
    sources, slots = np.nonzero((targets >= 0) & (targets < shape[1]))
    edges = sources, targets[sources, slots]
    return sparse.csr_array((source.weights[sources, slots], edges), shape=shape)


def _compute_graph_tile(
    mean: FloatArray, left: _PartitionEdges, right: _PartitionEdges
) -> QueryArrays:
    """Compute what the edges to ``right`` add to the degrees of ``left``, and to S_L and S_D."""
    weights = _build_adjacency_block(left, right).maximum(_build_adjacency_block(right, left).T)
    zero_block = sparse.csr_array((len(left.X), len(left.X)))
    graph = Graph(sparse.csr_array(sparse.hstack([zero_block, weights], "csr")))
    return graph.degrees, compute_graph_scatter(graph, np.vstack([left.X, right.X]), mean)


def _add_graph_tiles(first: QueryArrays, second: QueryArrays) -> QueryArrays:
    return tuple(map(add, first, second, strict=False))


def _sum_tile_degrees(tile: QueryArrays) -> QueryArrays:
    return tile[0].sum(), tile[1]


def _compute_self_loop_scatter(
    mean: FloatArray, mean_degree: float, X: FloatArray, degrees: FloatArray
) -> FloatArray:
    loops = sparse.diags_array(compute_self_loop_weights(degrees, mean_degree), format="csr")
    return compute_graph_scatter(Graph(loops), X, mean)
