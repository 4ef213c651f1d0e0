"""Reductions: how a search accumulates the pairs that it finds.

A reduction is a state and a compiled function ``push(state, query, index, distance, bound)``. It
is called for every reference within the query's bound, and returns the new bound, which never
increases.
"""

from functools import cache
from typing import Any, NamedTuple

from separa._engine.distances.metrics import compute_distance
from separa._jit.compiler import Array, jit_entry_point, jit_helper


class NeighborHeaps(NamedTuple):
    """Each query's k smallest (distance, index) pairs: a max-heap until `sort_heaps` is called.

    Attributes
    ----------
    distances, indices : ndarray of shape (n_queries, k)
    labels, weights : ndarray of shape (n_references,)
        Each reference's class index and weight. If they are empty, ties are not recorded.
    tied_counts : ndarray of shape (n_queries,)
        The number of references outside the heap that tie with its maximum.
    tied_weights : ndarray of shape (n_queries, n_classes)
        The total weight of those references.
    """

    distances: Array
    indices: Array
    labels: Array
    weights: Array
    tied_counts: Array
    tied_weights: Array


class PairBuffer(NamedTuple):
    """The pushed pairs, up to the buffer's capacity. ``n_pairs[0]`` also counts the overflow."""

    queries: Array
    indices: Array
    distances: Array
    n_pairs: Array


@jit_helper(forceinline=True)
def _is_closer_neighbor(
    distance: float, index: int, other_distance: float, other_index: int
) -> bool:
    return (distance < other_distance) | ((distance == other_distance) & (index < other_index))


@jit_helper(forceinline=True)
def _replace_heap_top(
    distances: Array, indices: Array, size: int, distance: float, index: int
) -> None:
    hole, child = 0, 1
    while child < size:
        sibling = child + (child + 1 < size)
        left, right = distances[child], distances[sibling]
        child += _is_closer_neighbor(left, indices[child], right, indices[sibling])
        if not _is_closer_neighbor(distance, index, distances[child], indices[child]):
            break
        distances[hole], indices[hole] = distances[child], indices[child]
        hole, child = child, 2 * child + 1
    distances[hole], indices[hole] = distance, index


@jit_helper(forceinline=True)
def push_nearest(
    state: NeighborHeaps, query: int, index: int, distance: float, bound: float
) -> float:
    """Push a reference onto the query's heap and record ties; return the new bound."""
    distances, indices = state.distances[query], state.indices[query]
    evicted, evicted_distance = int(index), distance
    if _is_closer_neighbor(distance, index, distances[0], indices[0]):
        evicted, evicted_distance = indices[0], distances[0]
        _replace_heap_top(distances, indices, len(distances), distance, index)
    if evicted < len(state.labels):
        if evicted_distance == distances[0]:
            state.tied_counts[query] += 1
            state.tied_weights[query, state.labels[evicted]] += state.weights[evicted]
        elif state.tied_counts[query]:
            state.tied_counts[query] = 0
            for label in range(state.tied_weights.shape[1]):
                state.tied_weights[query, label] = 0.0
    return distances[0] if distances[0] < bound else bound


@jit_entry_point
def sort_heaps(all_distances: Array, all_indices: Array) -> None:
    """Sort each row's heap in place, nearest first."""
    for query in range(len(all_distances)):
        distances, indices = all_distances[query], all_indices[query]
        for last in range(len(distances) - 1, 0, -1):
            distance, index = distances[last], indices[last]
            distances[last], indices[last] = distances[0], indices[0]
            _replace_heap_top(distances, indices, last, distance, index)


@jit_helper(forceinline=True)
def push_pair(state: PairBuffer, query: int, index: int, distance: float, bound: float) -> float:
    """Append a pair to the buffer; return the bound unchanged."""
    slot = state.n_pairs[0]
    if slot < len(state.indices):
        state.queries[slot], state.indices[slot], state.distances[slot] = query, index, distance
    state.n_pairs[0] = slot + 1
    return bound


@jit_entry_point
def fill_pair_distances(
    queries: Array,
    references: Array,
    power: float,
    query_indices: Array,
    indices: Array,
    query: Array,
    distances: Array,
) -> None:
    """Compute the exact distance of each pair. ``query`` is a scratch row of float64."""
    for pair in range(len(query_indices)):
        if pair == 0 or query_indices[pair] != query_indices[pair - 1]:
            for j in range(len(query)):
                query[j] = queries[query_indices[pair], j]
        distances[pair] = compute_distance(query, references[indices[pair]], power)


@cache
def compile_pair_reduction(push: Any) -> Any:
    """Compile a loop that pushes precomputed pairs as a traversal would, and updates the bounds."""

    @jit_entry_point
    def push_pairs(
        state: Any, query_indices: Array, indices: Array, distances: Array, bounds: Array
    ) -> None:
        for pair in range(len(query_indices)):
            query = query_indices[pair]
            if distances[pair] <= bounds[query]:
                bounds[query] = push(state, query, indices[pair], distances[pair], bounds[query])

    return push_pairs
