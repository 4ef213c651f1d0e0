"""Gabriel and relative neighborhood graphs, searched in a labeled tree."""

from typing import Any, NamedTuple

import numpy as np

from separa._engine.distances.metrics import compute_distance
from separa._engine.neighbor_search.tree import get_right_child
from separa._jit.compiler import Array, jit_entry_point, jit_helper


class LabeledTree(NamedTuple):
    """Distinct, labeled float64 points in the order of a k-d tree.

    A sample's *enemies* are the samples of other classes.

    Attributes
    ----------
    leaf_size, leaf_ranges, split_axes, split_values, low, high
        The k-d tree's fields of the same names.
    pure_labels
        Each node's class if it holds only one class, and otherwise -1.
    """

    points: Array
    labels: Array
    power: float
    leaf_size: int
    leaf_ranges: Array
    split_axes: Array
    split_values: Array
    low: Array
    high: Array
    pure_labels: Array


@jit_helper(forceinline=True)
def traverse_labeled_tree(
    prune: Any, visit: Any, tree: LabeledTree, state: Any, stack: Array, i: int, enemies_only: bool
) -> bool:
    """Call ``visit(tree, state, i, j)``, nearer leaves first, until it returns True.

    A node is skipped if ``prune(tree, state, i, node)`` is True. The search covers either the
    enemies of i or all other points.
    """
    label = tree.labels[i] if enemies_only else -2
    stack[0], depth = 0, 1
    while depth:
        depth -= 1
        node = stack[depth]
        if tree.pure_labels[node] == label or prune(tree, state, i, node):
            continue
        leaf = tree.leaf_ranges[node, 0]
        if tree.leaf_ranges[node, 1] - leaf > 1:
            near, far = node + 1, get_right_child(tree.leaf_ranges, node)
            if tree.points[i, tree.split_axes[node]] >= tree.split_values[node]:
                near, far = far, near
            stack[depth], stack[depth + 1] = far, near
            depth += 2
            continue
        start, stop = leaf * tree.leaf_size, (leaf + 1) * tree.leaf_size
        for j in range(start, stop if stop < len(tree.labels) else len(tree.labels)):
            if j != i and tree.labels[np.uint64(j)] != label and visit(tree, state, i, j):
                return True
    return False


@jit_helper(forceinline=True)
def clamp(value: float, low: float, high: float) -> float:
    return low if value < low else high if value > high else value


# A point l blocks the edge (i, j) if it lies inside the ball with that diameter (Gabriel), or is
# nearer to both ends than they are to each other (relative). A few points near i block nearly all
# of its edges to enemies, so these are tested first. The tree is searched only if none blocks.


# A point within rounding error of the region's boundary does not block, for scale invariance.
_BLOCKING_THRESHOLD = 1 - 1e-12
_BLOCKED_BOX_TOLERANCE = 1e-9
# Indices into ``EdgeTestState.ints`` and ``EdgeTestState.floats``.
_N_BLOCKERS, _LAST_BLOCKER, _EDGE_TARGET, _NEW_BLOCKER = range(4)
_COVERED_RADIUS, _EDGE_LENGTH, _BLOCKER_DISTANCE = range(3)


class EdgeTestState(NamedTuple):
    """The workspace for testing the edges of one sample at a time.

    Attributes
    ----------
    rows, lengths
        The candidate blockers found so far, and their distances from the sample.
    ints
        Their number, the last one that blocked, the enemy under test, and a new blocker.
    floats
        The radius within which all points are candidates, and the distances to the enemy and to
        the new blocker.
    """

    is_gabriel: bool
    rows: Array
    lengths: Array
    ints: Array
    floats: Array
    corners: Array
    stacks: Array


def create_edge_test_state(tree: LabeledTree, is_gabriel: bool) -> EdgeTestState:
    n, d = tree.points.shape
    rows, ints, stacks = np.empty(n, np.intp), np.zeros(4, np.intp), np.empty((2, 64), np.intp)
    return EdgeTestState(is_gabriel, rows, np.empty(n), ints, np.zeros(3), np.empty((2, d)), stacks)


@jit_helper
def _compute_distance_noinline(a: Array, b: Array, power: float) -> float:
    return compute_distance(a, b, power)


@jit_helper(forceinline=True)
def _is_edge_blocked(is_gabriel: bool, length_i: float, length_j: float, length_ij: float) -> bool:
    if is_gabriel:
        return (length_i / length_ij) ** 2 + (length_j / length_ij) ** 2 < _BLOCKING_THRESHOLD
    limit = _BLOCKING_THRESHOLD * length_ij
    return (length_i < limit) & (length_j < limit) & (length_j < _BLOCKING_THRESHOLD * length_ij)


@jit_helper
def _has_no_blocker(tree: LabeledTree, state: EdgeTestState, i: int, node: int) -> bool:
    point, target = tree.points[i], tree.points[state.ints[_EDGE_TARGET]]
    low, high, corners = tree.low[node], tree.high[node], state.corners
    for k in range(len(point)):
        corners[0, k] = clamp(point[k], low[k], high[k])
        corners[1, k] = clamp(target[k], low[k], high[k])
    length_i = _compute_distance_noinline(point, corners[0], tree.power)
    length_j = _compute_distance_noinline(target, corners[1], tree.power)
    if length_i >= state.floats[_BLOCKER_DISTANCE]:
        return True
    return not _is_edge_blocked(state.is_gabriel, length_i, length_j, state.floats[_EDGE_LENGTH])


@jit_helper(forceinline=True)
def _update_blocker(tree: LabeledTree, state: EdgeTestState, i: int, row: int) -> bool:
    """Record the blocker nearest to i, which will block the most edges."""
    length = compute_distance(tree.points[i], tree.points[row], tree.power)
    if length < state.floats[_BLOCKER_DISTANCE]:
        target = tree.points[state.ints[_EDGE_TARGET]]
        length_j = _compute_distance_noinline(target, tree.points[row], tree.power)
        if _is_edge_blocked(state.is_gabriel, length, length_j, state.floats[_EDGE_LENGTH]):
            state.ints[_NEW_BLOCKER], state.floats[_BLOCKER_DISTANCE] = row, length
    return False


@jit_helper
def _is_graph_neighbor(tree: LabeledTree, state: EdgeTestState, i: int, j: int) -> bool:
    ints, enemy = state.ints, tree.points[j]
    length_ij, slot = compute_distance(tree.points[i], enemy, tree.power), ints[_LAST_BLOCKER]
    for _ in range(ints[_N_BLOCKERS]):
        length_j = compute_distance(tree.points[state.rows[slot]], enemy, tree.power)
        if _is_edge_blocked(state.is_gabriel, state.lengths[slot], length_j, length_ij):
            ints[_LAST_BLOCKER] = slot
            return False
        slot = slot + 1 if slot + 1 < ints[_N_BLOCKERS] else 0
    ints[_EDGE_TARGET], ints[_NEW_BLOCKER] = j, -1
    state.floats[_EDGE_LENGTH] = state.floats[_BLOCKER_DISTANCE] = length_ij
    if length_ij > state.floats[_COVERED_RADIUS]:
        stack = state.stacks[1]
        traverse_labeled_tree(_has_no_blocker, _update_blocker, tree, state, stack, i, False)
    if ints[_NEW_BLOCKER] < 0:
        return True
    slot = ints[_LAST_BLOCKER] = ints[_N_BLOCKERS]
    state.rows[slot], state.lengths[slot] = ints[_NEW_BLOCKER], state.floats[_BLOCKER_DISTANCE]
    ints[_N_BLOCKERS] += 1
    return False


@jit_helper(fastmath={"reassoc", "contract"})
def _is_blocked_box(tree: LabeledTree, state: EdgeTestState, i: int, node: int) -> bool:
    """Return whether one blocker blocks a whole node. Euclidean blockers cover a half-space."""
    if tree.power != 2.0:
        return False
    point, low, high = tree.points[i], state.corners[0], state.corners[1]
    nearest = farthest = 0.0
    for k in range(len(point)):
        low[k], high[k] = tree.low[node, k] - point[k], tree.high[node, k] - point[k]
        nearest += clamp(0.0, low[k], high[k]) ** 2
        farthest += low[k] ** 2 + high[k] ** 2
    slot = state.ints[_LAST_BLOCKER]
    for _ in range(state.ints[_N_BLOCKERS]):
        blocker, square = tree.points[state.rows[slot]], state.lengths[slot] ** 2
        if square * (1 + _BLOCKED_BOX_TOLERANCE) < nearest:
            min_projection = 0.0
            for k in range(len(point)):
                step = blocker[k] - point[k]
                min_projection += step * (low[k] if step > 0 else high[k])
            threshold = square if state.is_gabriel else square / 2
            if min_projection > threshold + _BLOCKED_BOX_TOLERANCE * farthest + 1e-290:
                state.ints[_LAST_BLOCKER] = slot
                return True
        slot = slot + 1 if slot + 1 < state.ints[_N_BLOCKERS] else 0
    return False


@jit_entry_point
def mark_proximity_boundary(
    tree: LabeledTree,
    state: EdgeTestState,
    indices: Array,
    lengths: Array,
    neighbors: Array,
    enemies: Array,
    kept: Array,
) -> None:
    """Set ``kept`` for the samples in ``indices`` that have an unblocked edge to an enemy.

    ``neighbors`` and ``lengths`` hold their nearest neighbors and the distances to them.
    ``enemies`` holds each sample's nearest enemy, or -1 if that is unknown.
    """
    stack = state.stacks[0]
    for query in range(len(indices)):
        i, enemy, n_neighbors = indices[query], enemies[query], neighbors.shape[1]
        for k in range(n_neighbors):
            state.rows[k], state.lengths[k] = neighbors[query, k], lengths[query, k]
        state.ints[_N_BLOCKERS], state.ints[_LAST_BLOCKER] = n_neighbors, 0
        state.floats[_COVERED_RADIUS] = lengths[query, n_neighbors - 1]
        kept[i] = (enemy >= 0 and _is_graph_neighbor(tree, state, i, enemy)) or (
            traverse_labeled_tree(_is_blocked_box, _is_graph_neighbor, tree, state, stack, i, True)
        )
