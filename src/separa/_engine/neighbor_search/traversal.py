"""Tree traversal, and the filter-and-refine scan of a leaf.

A block of queries descends the k-d tree together. A query is dropped from a subtree whose box is
beyond its bound. At a leaf, a filter (filters.py) scores all references in low precision. The
candidates that pass get an exact distance, and are pushed to a reduction (reductions.py).
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from separa._engine.distances.metrics import compute_distance
from separa._engine.distances.tile import accumulate_tile
from separa._engine.neighbor_search.filters import DISTANCE_FILTERS
from separa._engine.neighbor_search.tree import KDTree, get_leaf_offset, get_right_child
from separa._jit.compiler import Array, jit_entry_point, jit_helper
from separa._jit.cpu_features import TILE_QUERIES
from separa._jit.simd import (
    count_bits,
    count_trailing_zeros,
    extract_lane,
    get_lane_count,
    load,
    make_zero_vector,
    mask_any_not_greater,
    mask_not_equal,
    mask_not_greater,
    minimum,
    select_or_infinity,
    store,
)

# The queries of a batch share each load of a panel, and their scores stay in the L2 cache.
_MAX_BATCH_QUERIES = 32
_MAX_FILTER_SCORE = float(np.finfo(np.float32).max)


class QueryBlock(NamedTuple):
    """Queries that are searched together, sorted by start node.

    Attributes
    ----------
    queries, points
        The queries in the original coordinates, and in the tree's.
    start_nodes
        The node that each query searches first, to get a tight bound early.
    bounds
        Each query's current search radius.
    n_required
        The number of nearest references that determine the bound; 0 if the bound is fixed.
    bound_factor, margins
        A reference within ``bound`` is within ``bound_factor * bound + margin`` for the filter.
    excludes_groups, groups, reference_groups
        Whether a query skips references of its group. ``reference_groups`` is in tree order.
    references, power
        The arguments of the exact distance.
    """

    queries: Array
    points: Array
    start_nodes: Array
    bounds: Array
    n_required: int
    bound_factor: float
    margins: Array
    excludes_groups: bool
    groups: Array
    reference_groups: Array
    references: Array
    power: float


class LeafWorkspace(NamedTuple):
    """The scratch arrays of `scan_leaf`. A slot is a query's index within a batch.

    Attributes
    ----------
    offsets, quantized, norms, squared_norms, scales, thresholds
        The filter's encoding of each slot's query, and its score threshold.
    n_candidates
        For each slot, the number of references that passed the filter.
    n_panels, positions, scores
        For each slot, the panels with candidates: their count, first positions and scores.
    candidates, distances
        The candidates that are being refined, and their exact distances.
    """

    offsets: Array
    quantized: Array
    norms: Array
    squared_norms: Array
    scales: Array
    thresholds: Array
    n_candidates: Array
    n_panels: Array
    positions: Array
    scores: Array
    candidates: Array
    distances: Array


def allocate_leaf_workspace(tree: KDTree, n_queries: int, features_per_word: int) -> LeafWorkspace:
    """Allocate the scratch arrays for a block of ``n_queries``."""
    n_panels, n_words, width = tree.panels.shape
    n_panels = min(n_panels, tree.leaf_size // width)
    n_rows = n_panels * width
    n_slots = min(_MAX_BATCH_QUERIES, -(-n_queries // TILE_QUERIES) * TILE_QUERIES)
    return LeafWorkspace(
        np.zeros(n_words * features_per_word),
        np.zeros((n_slots, n_words), tree.panels.dtype),
        np.empty(n_slots),
        np.empty(n_slots),
        np.zeros(n_slots, np.float32),
        np.empty(n_slots, np.float32),
        np.empty(n_slots, np.int64),
        np.empty(n_slots, np.int64),
        np.empty((n_slots, n_panels), np.int64),
        np.empty((n_slots, n_rows), np.float32),
        np.empty(n_rows + 1, np.uint32),
        np.empty(n_rows),
    )


@jit_helper(forceinline=True)
def compute_filter_radius(block: QueryBlock, query: int) -> float:
    """Convert the query's bound to a radius in the filter's distance."""
    return block.bound_factor * block.bounds[query] + block.margins[query]


@jit_helper(forceinline=True)
def _update_filter_threshold(
    threshold: Any, block: QueryBlock, scratch: LeafWorkspace, query: int, slot: int, gain: float
) -> None:
    norm, squared_norm = scratch.norms[slot], scratch.squared_norms[slot]
    radius, n_features = compute_filter_radius(block, query), block.points.shape[1]
    scratch.thresholds[slot] = threshold(radius, gain, norm, squared_norm, n_features)


@jit_helper(forceinline=True)
def scan_leaf(
    functions: Any,
    tree: KDTree,
    block: QueryBlock,
    scratch: LeafWorkspace,
    state: Any,
    leaf: int,
    active: Array,
) -> None:
    """Filter and refine a leaf's references for the ``active`` queries, in batches."""
    encode, step, score, threshold, push = functions
    gain, n_slots = tree.leaf_scales[leaf], len(scratch.n_panels)
    for start in range(0, len(active), n_slots):
        batch = active[start : start + n_slots]
        for slot in range(-(-len(batch) // TILE_QUERIES) * TILE_QUERIES):
            scratch.n_panels[slot], scratch.n_candidates[slot] = 0, 0
            scratch.thresholds[slot] = -math.inf
        for slot in range(len(batch)):
            point, center = block.points[batch[slot]], tree.centers[leaf]
            quantized = scratch.quantized[slot]
            norm, scale, squared_norm = encode(point, center, gain, scratch.offsets, quantized)
            scratch.norms[slot], scratch.squared_norms[slot] = norm, squared_norm
            scratch.scales[slot] = -2 * scale
            _update_filter_threshold(threshold, block, scratch, batch[slot], slot, gain)
        _filter_leaf(step, score, tree, scratch, leaf, len(batch))
        for slot in range(len(batch)):
            if scratch.n_panels[slot]:
                query = batch[slot]
                _refine_candidates(threshold, push, tree, block, scratch, state, query, slot, gain)


@jit_helper(forceinline=True)
def _filter_leaf(
    step: Any, score: Any, tree: KDTree, scratch: LeafWorkspace, leaf: int, n_slots: int
) -> None:
    width, scales, thresholds = get_lane_count(tree.scales), scratch.scales, scratch.thresholds
    for position in range(leaf * tree.leaf_size, get_leaf_offset(tree, leaf + 1), width):
        for group in range(-(-n_slots // TILE_QUERIES)):
            first, panel = group * TILE_QUERIES, position // width
            a, b, c, d = accumulate_tile(step, tree.panels, panel, scratch.quantized, first)
            a = score(a, tree.scales, tree.squared_norms, position, scales[first])
            b = score(b, tree.scales, tree.squared_norms, position, scales[first + 1])
            c = score(c, tree.scales, tree.squared_norms, position, scales[first + 2])
            d = score(d, tree.scales, tree.squared_norms, position, scales[first + 3])
            s, t = thresholds[first], thresholds[first + 1]
            u, v = thresholds[first + 2], thresholds[first + 3]
            if mask_any_not_greater(a, s, b, t, c, u, d, v):
                _store_candidate_scores(scratch, first, position, a, mask_not_greater(a, s))
                _store_candidate_scores(scratch, first + 1, position, b, mask_not_greater(b, t))
                _store_candidate_scores(scratch, first + 2, position, c, mask_not_greater(c, u))
                _store_candidate_scores(scratch, first + 3, position, d, mask_not_greater(d, v))


@jit_helper(forceinline=True)
def _store_candidate_scores(
    scratch: LeafWorkspace, slot: int, position: int, scores: Any, candidate_mask: int
) -> None:
    """Store a panel's scores. With no candidate the next panel overwrites them, saving a branch."""
    row = np.uint64(slot)
    count = scratch.n_panels[row]
    store(scratch.scores[row], count * get_lane_count(scratch.scores), scores)
    scratch.positions[row, np.uint64(count)] = position
    scratch.n_panels[row] = count + (candidate_mask != 0)
    scratch.n_candidates[row] += count_bits(candidate_mask)


@jit_helper(forceinline=True)
def _refine_candidates(
    threshold: Any,
    push: Any,
    tree: KDTree,
    block: QueryBlock,
    scratch: LeafWorkspace,
    state: Any,
    query: int,
    slot: int,
    gain: float,
) -> None:
    """Compute and push one query's exact distances, best scores first to tighten the bound."""
    scores, positions = scratch.scores[slot], scratch.positions[slot, : scratch.n_panels[slot]]
    cutoff = scratch.thresholds[slot]
    if block.n_required and scratch.n_candidates[slot] > 2 * block.n_required:
        for i in range(0 if block.excludes_groups else len(positions) - 1, len(positions)):
            offset = i * get_lane_count(scores)
            eligible = _get_eligible_mask(tree, block, query, positions[i])
            store(scores, offset, select_or_infinity(load(scores, offset), eligible))
        # With one extra candidate, the updated threshold usually falls below the cutoff.
        estimate = _estimate_score_cutoff(block.n_required + 1, scores, len(positions))
        cutoff = estimate if estimate < cutoff else cutoff
    last_cutoff = cutoff
    for is_second_pass in range(2):
        count = 0
        for i in range(len(positions)):
            values = load(scores, i * get_lane_count(scores))
            selected = mask_not_greater(values, cutoff)
            if is_second_pass:
                selected &= ~mask_not_greater(values, last_cutoff)
            if block.excludes_groups or i == len(positions) - 1:
                selected &= _get_eligible_mask(tree, block, query, positions[i])
            count = _append_set_bits(selected, positions[i], scratch.candidates, count)
        candidates = scratch.candidates[:count]
        # The distances are independent, so their memory loads overlap.
        for i in range(len(candidates)):
            candidates[i] = tree.order[candidates[i]]
            reference = block.references[candidates[i]]
            scratch.distances[i] = compute_distance(block.queries[query], reference, block.power)
        bound = block.bounds[query]
        for i in range(len(candidates)):
            if scratch.distances[i] <= bound:
                bound = push(state, query, candidates[i], scratch.distances[i], bound)
        block.bounds[query] = bound
        if not cutoff < scratch.thresholds[slot]:
            return
        _update_filter_threshold(threshold, block, scratch, query, slot, gain)
        if scratch.thresholds[slot] <= cutoff:
            return
        cutoff = scratch.thresholds[slot]


@jit_helper(forceinline=True)
def _get_eligible_mask(tree: KDTree, block: QueryBlock, query: int, start: int) -> int:
    """Return a bit mask of the panel's lanes that hold a reference of another group."""
    eligible = mask_not_equal(load(block.reference_groups, start), block.groups[query])
    return eligible & ((1 << (tree.n_rows - start)) - 1) if tree.n_rows - start < 64 else eligible


@jit_helper(forceinline=True)
def _estimate_score_cutoff(count: int, scores: Array, n_panels: int) -> Any:
    """Return a cutoff that admits ``count`` candidates and few more, or infinity.

    It affects only the order of refinement. Each lane's minimum over a set of panels is a distinct
    candidate; up to half of these minima are used.
    """
    width = get_lane_count(scores)
    n_sets = -(-2 * count // width)
    cutoff = np.float32(-math.inf)
    for first in range(n_sets):
        minima = make_zero_vector(scores) + math.inf
        for i in range(first, n_panels, n_sets):
            minima = minimum(load(scores, i * width), minima)
        score = _select_lane_by_rank(minima, -(-count // n_sets))
        cutoff = score if score > cutoff else cutoff
    return cutoff


@jit_helper(forceinline=True)
def _select_lane_by_rank(values: Any, rank: int) -> Any:
    """Return the ``rank``-th smallest lane, from 1, by branchless quickselect on bit masks."""
    undecided, selected = mask_not_greater(values, _MAX_FILTER_SCORE), np.float32(math.inf)
    while undecided:
        lane = count_trailing_zeros(undecided)
        pivot = extract_lane(values, lane)
        not_greater = mask_not_greater(values, pivot)
        has_rank = count_bits(not_greater) >= rank
        selected = pivot if has_rank else selected
        undecided &= not_greater ^ (1 << lane) if has_rank else ~not_greater
    return selected


@jit_helper(forceinline=True)
def _append_set_bits(bits: int, start: int, positions: Array, count: int) -> int:
    """Append ``start`` plus each set bit's index to ``positions[:count]``; return the new count."""
    # The first iteration runs even with no bit set, because a branch on that is unpredictable.
    while True:
        positions[np.uint64(count)] = start + count_trailing_zeros(bits)
        count += bits != 0
        bits &= bits - 1
        if not bits:
            return count


class TraversalWorkspace(NamedTuple):
    """The active queries at each level, and the stack of pending (node, level, n_active)."""

    active: Array
    stack: Array


def allocate_traversal_workspace(tree: KDTree, n_queries: int) -> TraversalWorkspace:
    """Allocate the traversal's scratch arrays for a block of ``n_queries``."""
    n_levels = len(tree.leaf_scales).bit_length() + 2
    return TraversalWorkspace(
        np.empty((n_levels, n_queries), np.uint32), np.empty((n_levels, 3), np.int64)
    )


@cache
def compile_traversal(power: float, push: Any) -> Any:
    """Compile the search of one block, for the filter of ``power`` and the reduction ``push``."""
    _, _, encode, step, score, threshold, is_box_pruned = DISTANCE_FILTERS[power]

    @jit_entry_point
    def traverse_tree(
        tree: KDTree,
        block: QueryBlock,
        workspace: TraversalWorkspace,
        scratch: LeafWorkspace,
        state: Any,
    ) -> None:
        # Each run of queries first searches its start node; then all queries search from the root.
        n_queries, start = len(block.start_nodes), 0
        while start <= n_queries:
            is_initial = start < n_queries
            stop = _find_start_node_end(block.start_nodes, start) if is_initial else n_queries
            first = start if is_initial else 0
            for i in range(stop - first):
                workspace.active[0, i] = first + i
            root = block.start_nodes[start] if is_initial else 0
            _push_node(workspace.stack, 0, root, 0, stop - first)
            start = stop if is_initial else n_queries + 1

            depth = 1
            while depth:
                depth -= 1
                node, level = workspace.stack[depth, 0], workspace.stack[depth, 1]
                inherited, active = workspace.active[level], workspace.active[level + 1]
                count, low, high = 0, tree.low[node], tree.high[node]
                leaf = tree.leaf_ranges[node, 0]
                n_leaves = tree.leaf_ranges[node, 1] - leaf
                for i in range(workspace.stack[depth, 2]):
                    query = active[count] = inherited[i]
                    # Skip the box test for an ancestor of the query's start node.
                    if not is_initial and 0 <= block.start_nodes[query] - node < 2 * n_leaves - 1:
                        count += block.start_nodes[query] != node
                    else:
                        point, radius = block.points[query], compute_filter_radius(block, query)
                        count += not is_box_pruned(point, low, high, radius)
                if not count:
                    continue
                if n_leaves == 1:
                    functions = encode, step, score, threshold, push
                    scan_leaf(functions, tree, block, scratch, state, leaf, active[:count])
                    continue
                near, far = node + 1, get_right_child(tree.leaf_ranges, node)
                axis = tree.split_axes[node]
                if block.points[active[count // 2], axis] >= tree.split_values[node]:
                    near, far = far, near
                _push_node(workspace.stack, depth, far, level + 1, count)
                _push_node(workspace.stack, depth + 1, near, level + 1, count)
                depth += 2

    return traverse_tree


@jit_helper(forceinline=True)
def _find_start_node_end(start_nodes: Array, start: int) -> int:
    stop = start + 1
    while stop < len(start_nodes) and start_nodes[stop] == start_nodes[start]:
        stop += 1
    return stop


@jit_helper(forceinline=True)
def _push_node(stack: Array, depth: int, node: int, level: int, count: int) -> None:
    stack[depth, 0], stack[depth, 1], stack[depth, 2] = node, level, count
