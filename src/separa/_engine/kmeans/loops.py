"""The compiled passes of Hartigan's k-means.

The distance tile proposes moves, and direct float64 distances confirm them. The panels hold the
samples and the means are the queries, so each lane tracks one sample's best cluster and nothing is
reduced across lanes.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from separa._engine.distances.metrics import compute_distance
from separa._engine.distances.tile import accumulate_tile, add_squared_difference
from separa._engine.row_panels import fill_centered_columns
from separa._jit.compiler import Array, jit_entry_point, jit_helper
from separa._jit.cpu_features import TILE_QUERIES
from separa._jit.intrinsics import where_equal, where_less
from separa._jit.simd import (
    count_trailing_zeros,
    get_lane_count,
    load,
    load_eight,
    make_zero_vector,
    mask_not_greater,
    minimum,
    multiply_add,
    sqrt,
    store,
    sum_lanes,
)

# The number of a panel's columns that are transposed at once, in a block that stays in cache.
TRANSPOSE_BLOCK_COLUMNS = 64
_ZERO_COLUMN_OFFSETS, _PANEL_ROW_INDICES = np.zeros(TRANSPOSE_BLOCK_COLUMNS), np.arange(64)
_EIGHT_LANE_INDICES = np.arange(8.0)

# Pass types: the initial assignment, batch moves, and single-sample moves.
ASSIGN_PASS, LLOYD_PASS, HARTIGAN_PASS = range(3)
# The rows of ``ClusterArrays.move_table``.
LEAVE_GAIN, JOIN_COST, TARGET_CLUSTER, MOVE_MARGIN = range(4)
# This applies to square roots of costs, so a move must gain a relative 1e-12.
_MIN_MOVE_GAIN = 5e-13
# Smaller gains, relative to a sample's norm, may be rounding errors of the means.
_CENTROID_ROUNDING_TOLERANCE = 1e-14


class KMeansData(NamedTuple):
    """The samples as float64 ``rows``, which decide every move, and as ``panels`` for the tile.

    Rows are read eight values at a time, so eight zeros follow the last row. ``norms`` and
    ``weights`` have the dtype of ``panels`` and one entry per lane.
    """

    rows: Array
    panels: Array
    norms: Array
    weights: Array


@jit_entry_point
def fill_kmeans_data(
    X: Array,
    indices: Array,
    center: Array,
    scale: float,
    data: KMeansData,
    block: Array,
    first: int,
    stop: int,
) -> None:
    """Write ``(X[indices] - center) * scale`` and its row norms, for panels first to stop.

    ``center`` has eight elements of padding. ``block`` is a zeroed buffer for part of one panel.
    """
    rows, panels, norms, _ = data
    (n, d), n_lanes = rows.shape, get_lane_count(panels)
    end = min(n, stop * n_lanes)
    for panel in range(first, stop):
        start, n_rows = panel * n_lanes, min(n_lanes, n - panel * n_lanes)
        for i in range(start, start + n_rows):
            source = indices[np.uint64(i)]
            # Full vectors overrun into the next row, which must exist and be written later.
            if (source + 1) * d + 8 <= X.size and (i + 1) * d + 8 <= end * d:
                for j in range(0, d, 8):
                    values = load_eight(X, source * d + j) - load_eight(center, j)
                    store(rows, i * d + j, values * scale)
            else:
                for j in range(d):
                    rows[i, j] = (X[source, j] - center[j]) * scale
        squares, lanes = make_zero_vector(panels), _PANEL_ROW_INDICES[:n_rows]
        for first_column in range(0, d, TRANSPOSE_BLOCK_COLUMNS):
            origin = _ZERO_COLUMN_OFFSETS[: min(TRANSPOSE_BLOCK_COLUMNS, d - first_column)]
            fill_centered_columns(rows, False, start, lanes, first_column, origin, block, n_lanes)
            for j in range(len(origin)):
                column = load(block, j * n_lanes)
                store(panels, (panel * d + first_column + j) * n_lanes, column)
                squares = multiply_add(column, column, squares)
        store(norms, start, sqrt(squares))
    for i in range(n, stop * n_lanes):
        norms[i] = 0


class ClusterArrays(NamedTuple):
    """A partition and the workspace of a pass. Arrays that the tile uses have the panels' dtype.

    Attributes
    ----------
    labels, means, counts
        Each lane's cluster, and each cluster's mean and total weight. The columns of ``means``
        are padded to a multiple of eight, with undefined values.
    previous_means
        The means at the previous pass.
    queries, factors
        The tile's query points, and each cluster's cost factors for leaving and for joining.
    move_table
        For each lane: the gain of leaving its cluster, the minimum cost of joining another, that
        other cluster, and the margin sqrt(cost) - sqrt(gain).
    """

    labels: Array
    means: Array
    counts: Array
    previous_means: Array
    queries: Array
    factors: Array
    move_table: Array


@jit_entry_point
def prepare_centroids(clusters: ClusterArrays, pass_type: int, momentum: float) -> None:
    """Set the queries and factors. ``momentum`` extrapolates each mean along its last step."""
    _, means, counts, previous_means, queries, factors, _ = clusters
    for cluster in range(len(means)):
        mean, previous, query = means[cluster], previous_means[cluster], queries[cluster]
        for j in range(len(query)):
            query[j] = mean[j] + momentum * (mean[j] - previous[j])
            previous[j] = mean[j]
        weight = counts[cluster]
        factors[0, cluster] = factors[1, cluster] = 1.0
        if pass_type == HARTIGAN_PASS:
            factors[0, cluster] = weight / (weight - 1) if weight > 1 else 0.0
            factors[1, cluster] = weight / (weight + 1)


@jit_helper(forceinline=True)
def _update_move_costs(state: Any, squares: Any, labels: Any, cluster: int, factors: Array) -> Any:
    if cluster >= factors.shape[1]:
        return state
    gains, min_costs, targets = state
    costs = where_equal(labels, cluster, math.inf, squares * factors[1, np.uint64(cluster)])
    return (
        where_equal(labels, cluster, squares * factors[0, np.uint64(cluster)], gains),
        minimum(costs, min_costs),
        where_less(costs, min_costs, cluster, targets),
    )


@jit_entry_point
def fill_move_table(
    data: KMeansData, clusters: ClusterArrays, pass_type: int, first: int, stop: int
) -> None:
    """Fill ``move_table`` for panels first to stop. Call ``prepare_centroids`` beforehand."""
    panels, queries, table = data.panels, clusters.queries, clusters.move_table
    n_positions, factors = table.shape[1], clusters.factors
    for panel in range(first, stop):
        position = panel * get_lane_count(panels)
        zeros = make_zero_vector(panels)
        labels = zeros - 1 if pass_type == ASSIGN_PASS else load(clusters.labels, position)
        state = zeros, zeros + math.inf, zeros
        for j in range(0, len(queries), TILE_QUERIES):
            a, b, c, d = accumulate_tile(add_squared_difference, panels, panel, queries, j)
            state = _update_move_costs(state, a, labels, j, factors)
            state = _update_move_costs(state, b, labels, j + 1, factors)
            state = _update_move_costs(state, c, labels, j + 2, factors)
            state = _update_move_costs(state, d, labels, j + 3, factors)
        store(table, LEAVE_GAIN * n_positions + position, state[0])
        store(table, JOIN_COST * n_positions + position, state[1])
        store(table, TARGET_CLUSTER * n_positions + position, state[2])


@jit_helper(forceinline=True)
def _update_centroid(clusters: ClusterArrays, cluster: int, row: Array, weight: float) -> None:
    """Add a row to a cluster, or remove it if ``weight`` is negative."""
    index = np.uint64(cluster)
    clusters.counts[index] += weight
    mean, fraction = clusters.means[index], weight / clusters.counts[index]
    for j in range(0, len(row), 8):
        previous = load_eight(mean, j)
        store(mean, j, previous + (load_eight(row, j) - previous) * fraction)


@jit_helper
def _move_sample(data: KMeansData, clusters: ClusterArrays, i: int, target: int) -> None:
    row, weight = data.rows[i], np.float64(data.weights[i])
    _update_centroid(clusters, int(clusters.labels[i]), row, -weight)
    _update_centroid(clusters, target, row, weight)
    clusters.labels[i] = target


@jit_helper(forceinline=True)
def _has_other_members(data: KMeansData, clusters: ClusterArrays, i: int) -> bool:
    return clusters.counts[np.uint64(clusters.labels[i])] > data.weights[i]


@jit_entry_point
def assign_initial_clusters(data: KMeansData, clusters: ClusterArrays) -> None:
    """Assign each sample to its target cluster. Empty clusters get the farthest movable sample."""
    labels, means, counts, previous_means, _, _, table = clusters
    for cluster in range(len(means)):
        counts[cluster] = 0
        for j in range(means.shape[1]):
            means[cluster, j] = 0
    for i in range(len(data.rows)):
        labels[i] = table[TARGET_CLUSTER, i]
        _update_centroid(clusters, int(labels[i]), data.rows[i], np.float64(data.weights[i]))
    for cluster in range(len(means)):
        if counts[cluster] == 0:
            farthest, max_cost = 0, -1.0
            for i in range(len(data.rows)):
                if table[JOIN_COST, i] > max_cost and _has_other_members(data, clusters, i):
                    farthest, max_cost = i, table[JOIN_COST, i]
            _move_sample(data, clusters, farthest, cluster)
    for cluster in range(len(means)):
        for j in range(previous_means.shape[1]):
            previous_means[cluster, j] = means[cluster, j]


@jit_helper(forceinline=True)
def _compute_sqrt_cost(clusters: ClusterArrays, cluster: int, row: Array, weight: float) -> float:
    """Return the square root of the change in a cluster's inertia, per unit of the row's weight."""
    total = clusters.counts[cluster]
    return compute_distance(row, clusters.means[cluster], 2.0) * math.sqrt(total / (total + weight))


@jit_helper(forceinline=True)
def _find_best_cluster(
    data: KMeansData, clusters: ClusterArrays, i: int, first: int, stop: int
) -> int:
    """Return the cluster in range(first, stop) where sample i lowers the inertia most, or -1."""
    row, source, weight = data.rows[i], int(clusters.labels[i]), np.float64(data.weights[i])
    gain = _compute_sqrt_cost(clusters, source, row, -weight)
    min_cost = gain * (1 - _MIN_MOVE_GAIN) - _CENTROID_ROUNDING_TOLERANCE * data.norms[i]
    target = -1
    for cluster in range(first, stop):
        if cluster == source:
            continue
        cost = _compute_sqrt_cost(clusters, cluster, row, weight)
        if cost < min_cost:
            min_cost, target = cost, cluster
    return target


@jit_helper
def _apply_proposed_moves(data: KMeansData, clusters: ClusterArrays, pass_type: int) -> int:
    """Apply the moves in ``move_table`` that leave no cluster empty, and return their number."""
    table, (n, d), n_moves = clusters.move_table, data.rows.shape, 0
    n_positions, limits = table.shape[1], np.finfo(table.dtype)
    error_factor, min_error = 1 + limits.eps * (d + 16), 4 * math.sqrt(d * limits.tiny)
    for position in range(0, n, get_lane_count(table)):
        gains, costs = load(table, position), load(table, JOIN_COST * n_positions + position)
        if pass_type == HARTIGAN_PASS:
            # The tile's rounding error may hide a gain, so samples within it are tested too.
            error = load(data.norms, position) * (8 * limits.eps) + min_error
            margins = sqrt(costs) - sqrt(gains) * error_factor - error
            store(table, MOVE_MARGIN * n_positions + position, margins)
            proposed = mask_not_greater(margins, 0.0)
        else:
            proposed = mask_not_greater(costs, gains) & ~mask_not_greater(gains, costs)
        while proposed:
            i = position + count_trailing_zeros(proposed)
            proposed &= proposed - 1
            if i >= n or not _has_other_members(data, clusters, i):
                continue
            target = int(table[TARGET_CLUSTER, i])
            if pass_type == HARTIGAN_PASS:
                # A pass proves convergence only if it has tested every cluster.
                first, stop = (target, target + 1) if n_moves else (0, len(clusters.means))
                target = _find_best_cluster(data, clusters, i, first, stop)
            else:
                table[LEAVE_GAIN, i] = table[JOIN_COST, i]
            if target >= 0:
                _move_sample(data, clusters, i, target)
                n_moves += 1
    return n_moves


@jit_entry_point
def run_kmeans_passes(
    data: KMeansData,
    clusters: ClusterArrays,
    pass_type: int,
    momentum: float,
    max_moves: int,
    max_passes: int,
    is_table_filled: bool,
) -> tuple[int, bool]:
    """Run passes; return their number, and whether the last made at most max_moves moves.

    ``is_table_filled`` means that the caller has filled ``move_table`` for the first pass.
    """
    for pass_index in range(max_passes):
        if pass_index or not is_table_filled:
            prepare_centroids(clusters, pass_type, momentum)
            fill_move_table(data, clusters, pass_type, np.intp(0), len(data.panels))
        if pass_type == ASSIGN_PASS:
            assign_initial_clusters(data, clusters)
        elif _apply_proposed_moves(data, clusters, pass_type) <= max_moves:
            return pass_index + 1, True
    return max_passes, False


@jit_entry_point
def estimate_lloyd_inertia(data: KMeansData, clusters: ClusterArrays) -> float:
    """Estimate the inertia after a Lloyd pass from its distances, to the tile's precision."""
    total = 0.0
    for position in range(0, len(data.weights), get_lane_count(data.weights)):
        total += sum_lanes(load(clusters.move_table, position) * load(data.weights, position))
    for cluster in range(len(clusters.means)):
        query = clusters.queries[cluster]
        distance = compute_distance(clusters.means[cluster, : len(query)], query, 2.0)
        total -= clusters.counts[cluster] * distance * distance
    return total


@jit_entry_point
def sum_squared_errors(data: KMeansData, clusters: ClusterArrays) -> float:
    rows, d = data.rows, data.rows.shape[1]
    last = (d - 1) // 8 * 8
    totals = tails = load_eight(rows, 0) * 0.0
    for i in range(len(rows)):
        row, mean = rows[i], clusters.means[np.uint64(clusters.labels[i])]
        for j in range(0, last, 8):
            errors = load_eight(row, j) - load_eight(mean, j)
            totals = multiply_add(errors * data.weights[i], errors, totals)
        errors = load_eight(row, last) - load_eight(mean, last)
        tails = multiply_add(errors * data.weights[i], errors, tails)
    return sum_lanes(totals + where_less(load_eight(_EIGHT_LANE_INDICES, 0), d - last, tails, 0.0))
