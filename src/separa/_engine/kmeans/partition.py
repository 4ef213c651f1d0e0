"""A k-means partition and its passes, with k-means++ seeding, bisection and coreset sampling."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from separa._engine.distances.tile import accumulate_tile, add_squared_difference, allocate_panels
from separa._engine.kmeans.loops import (
    ASSIGN_PASS,
    HARTIGAN_PASS,
    JOIN_COST,
    LEAVE_GAIN,
    LLOYD_PASS,
    MOVE_MARGIN,
    TARGET_CLUSTER,
    TRANSPOSE_BLOCK_COLUMNS,
    ClusterArrays,
    KMeansData,
    estimate_lloyd_inertia,
    fill_kmeans_data,
    fill_move_table,
    prepare_centroids,
    run_kmeans_passes,
    sum_squared_errors,
)
from separa._engine.sampling import take_strided_rows
from separa._jit.compiler import Array, as_readonly_array, jit_entry_point, jit_helper
from separa._jit.cpu_features import TILE_QUERIES
from separa._jit.simd import get_lane_count, load, minimum, store, sum_lanes
from separa._runtime.arrays import FloatArray, IntArray
from separa._runtime.threads import map_threads, split_range

_CLUSTER_SPLIT_ITERATIONS = 3
# Weights are multiples of this, so that their sums are exact.
_CORESET_WEIGHT_STEP = 1 / 16
# Dividing by a smaller inertia may overflow, and then more rows are sampled than the buffers hold.
_MIN_CORESET_INERTIA = 1e-280
# In samples × clusters × features: the work that amortizes a thread, and that of one seeding call.
_KMEANS_BLOCK_WORK, _SEEDING_CALL_WORK = 2e7, 1e9
_KMEANS_FILL_BLOCK_SIZE = 1 << 19
# From this many samples, those nearest to a cluster boundary get additional passes.
_MIN_BOUNDARY_PASS_SAMPLES, _BOUNDARY_SAMPLE_FRACTION, _MAX_BOUNDARY_PASSES = 2000, 1 / 8, 24

RandomGenerator = np.random.Generator | np.random.RandomState


@jit_helper
def _sample_weighted_index(weights: Array, fraction: float) -> tuple[int, float]:
    """Return the index where the cumulative weight passes ``fraction``, and the offset into it."""
    total = 0.0
    for i in range(len(weights)):
        total += weights[i]
    remainder, index = fraction * total, 0
    for i in range(len(weights)):
        if weights[i] > 0:
            index = i
            remainder -= weights[i]
            if remainder < 0:
                break
    return index, 1 + remainder / weights[index]


@jit_helper(forceinline=True)
def _store_trial(squares: Array, sums: Array, trial: int, panel: int, values: Any) -> None:
    store(squares[trial], panel * get_lane_count(squares), values)
    sums[trial, panel] = sum_lanes(values)


@jit_entry_point
def seed_centroids(
    data: KMeansData,
    uniforms: Array,
    trials: Array,
    squares: Array,
    sums: Array,
    best: int,
    seeds: Array,
) -> int:
    """Run greedy k-means++: each seed is the best of a few trials sampled by squared distance.

    Row ``best`` of ``squares`` holds each sample's weighted squared distance to its nearest seed so
    far, and that of ``sums`` each panel's total; the other rows are scratch space. ``best`` is -1
    before the first seed, and its new value is returned. ``uniforms`` has shape
    (n_seeds, n_trials), is uniform on [0, 1), and is overwritten.
    """
    panels, n_lanes = data.panels, get_lane_count(data.panels)
    for seed in range(len(seeds)):
        is_first = best < 0
        if is_first:
            best = 0
            for panel in range(len(panels)):
                _store_trial(squares, sums, best, panel, load(data.weights, panel * n_lanes))
        for trial in range(len(trials)):
            # Both steps use one random number, so that the row does not depend on the lane count.
            panel, remainder = _sample_weighted_index(sums[best], uniforms[seed, trial])
            start = panel * n_lanes
            lane, _ = _sample_weighted_index(squares[best, start : start + n_lanes], remainder)
            uniforms[seed, trial] = start + lane
            for j in range(trials.shape[1]):
                trials[trial, j] = data.rows[start + lane, j]
        for panel in range(len(panels)):
            weights = load(data.weights, panel * n_lanes)
            nearest = load(squares[best], panel * n_lanes) + (math.inf if is_first else 0.0)
            for trial in range(0, len(trials), TILE_QUERIES):
                a, b, c, d = accumulate_tile(add_squared_difference, panels, panel, trials, trial)
                _store_trial(squares, sums, trial, panel, minimum(a * weights, nearest))
                _store_trial(squares, sums, trial + 1, panel, minimum(b * weights, nearest))
                _store_trial(squares, sums, trial + 2, panel, minimum(c * weights, nearest))
                _store_trial(squares, sums, trial + 3, panel, minimum(d * weights, nearest))
        min_total = math.inf
        for trial in range(len(trials)):
            total = 0.0
            for panel in range(len(panels)):
                total += sums[trial, panel]
            if total < min_total:
                min_total, best = total, trial
        for j in range(seeds.shape[1]):
            seeds[seed, j] = data.rows[int(uniforms[seed, best]), j]
    return best


@jit_entry_point(fastmath={"reassoc", "contract"})
def bisect_clusters(
    data: KMeansData, clusters: ClusterArrays, directions: Array, sums: Array, counts: Array
) -> None:
    """Split each cluster by a hyperplane through its mean, normal to a high-variance direction.

    ``sums`` and ``counts`` must be zero. They receive the summed offsets from the mean, and the
    total weight, on one side of the hyperplane.
    """
    means = clusters.means
    for i in range(len(data.rows)):
        cluster = np.uint64(clusters.labels[i])
        if counts[cluster] == 0:
            counts[cluster] = 1
            for j in range(sums.shape[1]):
                sums[cluster, j] = data.rows[i, j] - means[cluster, j]
    for _ in range(_CLUSTER_SPLIT_ITERATIONS):
        for k in range(len(means)):
            counts[k] = 0
            for j in range(sums.shape[1]):
                directions[k, j], sums[k, j] = sums[k, j], 0.0
        for i in range(len(data.rows)):
            row, cluster = data.rows[i], np.uint64(clusters.labels[i])
            mean, direction, total = means[cluster], directions[cluster], sums[cluster]
            projection = 0.0
            for j in range(len(row)):
                projection += (row[j] - mean[j]) * direction[j]
            side_weight = np.float64(data.weights[i]) * (projection > 0)
            counts[cluster] += side_weight
            for j in range(len(row)):
                total[j] += side_weight * (row[j] - mean[j])


@jit_entry_point
def sample_coreset(
    squares: Array,
    nearest: Array,
    weights: Array,
    uniforms: Array,
    rates: Array,
    indices: Array,
    new_weights: Array,
) -> int:
    """Sample fewer than ``len(uniforms)`` rows, and divide their weights by their probabilities.

    Each row has a ``nearest`` approximate mean, at the squared distance in ``squares``. A third of
    the probability is proportional to weight, a third to weighted squared distance, and a third is
    divided equally among the means. ``rates`` has a zero for each mean, and ``uniforms`` is uniform
    on [0, 1). Returns the number of rows sampled.
    """
    total, total_weight, n_per_term = 0.0, 0.0, (len(uniforms) - 2) / 3
    for i in range(len(squares)):
        total += np.float64(squares[i]) * weights[i]
        rates[np.uint64(nearest[i])] += weights[i]
    for cluster in range(len(rates)):
        total_weight += rates[cluster]
    for cluster in range(len(rates)):
        rates[cluster] = n_per_term / total_weight + n_per_term / (len(rates) * rates[cluster])
    slope = n_per_term / total if total > _MIN_CORESET_INERTIA else 0.0
    # Stratified sampling: one row from each stratum whose probabilities sum to 1.
    n_sampled, stratum, cumulative = 0, 0, 0.0
    for i in range(len(squares)):
        rate = slope * squares[i] + rates[np.uint64(nearest[i])]
        if rate * weights[i] >= 1:
            indices[n_sampled], new_weights[n_sampled] = i, weights[i]
            n_sampled += 1
            continue
        cumulative += rate * weights[i]
        while cumulative > stratum + uniforms[np.uint64(stratum)]:
            n_steps = int(1 / (rate * _CORESET_WEIGHT_STEP) + 0.5)
            indices[n_sampled], new_weights[n_sampled] = i, _CORESET_WEIGHT_STEP * n_steps
            n_sampled, stratum = n_sampled + 1, stratum + 1
    return n_sampled


def build_kmeans_data(
    X: FloatArray,
    dtype: DTypeLike,
    indices: IntArray | None = None,
    weights: FloatArray | float = 1.0,
    *,
    center: FloatArray | float = 0.0,
    scale: float = 1.0,
) -> KMeansData:
    """Pack ``(X[indices] - center) * scale``, whose squares must fit ``dtype``, for the passes."""
    X, indices = as_readonly_array(X), np.arange(len(X)) if indices is None else indices
    n, d = len(indices), X.shape[1]
    panels, origin, buffer = allocate_panels(n, d, dtype), np.zeros(d + 8), np.empty(n * d + 8)
    norms, lane_weights = np.zeros((2, panels.size // d), dtype)
    origin[:d], lane_weights[:n], buffer[n * d :] = center, weights, 0
    data = KMeansData(buffer[: n * d].reshape(n, d), panels, norms, lane_weights)

    def fill_panels(part: slice) -> None:
        # Eight values are stored at once, which overruns a column of four lanes.
        block = np.zeros((TRANSPOSE_BLOCK_COLUMNS + 1, panels.shape[2]), dtype)
        fill_kmeans_data(X, indices, origin, scale, data, block, part.start, part.stop)

    map_threads(fill_panels, split_range(len(panels), _KMEANS_FILL_BLOCK_SIZE // panels[0].size))
    return data


class KMeansState:
    """Each sample's cluster, and each cluster's mean and weight. No cluster is ever empty.

    ``assign_samples`` or ``copy_labels_from`` initializes it, or resets it.
    """

    def __init__(self, data: KMeansData, n_clusters: int) -> None:
        self.data, self.n_passes, self.is_converged = data, 0, False
        (self.n_rows, d), dtype = data.rows.shape, data.panels.dtype
        n_positions, n_queries = len(data.weights), -(-n_clusters // TILE_QUERIES) * TILE_QUERIES
        self._clusters = ClusterArrays(
            labels=np.zeros(n_positions, dtype),
            means=np.zeros((n_clusters, -(-d // 8) * 8)),
            counts=np.zeros(n_clusters),
            previous_means=np.zeros((n_clusters, d)),
            queries=np.zeros((n_queries, d), dtype),
            factors=np.empty((2, n_clusters), dtype),
            move_table=np.empty((4, n_positions), dtype),
        )
        self.means = self._clusters.means[:, :d]
        panel_work = n_queries * d * data.panels.shape[2]
        self._blocks = split_range(len(data.panels), int(_KMEANS_BLOCK_WORK / panel_work))

    @property
    def labels(self) -> IntArray:
        return self._clusters.labels[: self.n_rows].astype(np.intp)

    def compute_inertia(self) -> float:
        """Return the sum of squared distances to the cluster means."""
        return float(sum_squared_errors(self.data, self._clusters))

    def estimate_inertia(self) -> float:
        """Return the inertia to the tile's precision. Valid only just after a Lloyd pass."""
        return float(estimate_lloyd_inertia(self.data, self._clusters))

    def assign_samples(self, means: FloatArray) -> None:
        """Assign each sample to the nearest of ``means``. This counts as the first pass."""
        self.means[:], self.n_passes, self.is_converged = means, 0, False
        self._run_passes(ASSIGN_PASS, 1)

    def copy_labels_from(self, other: KMeansState) -> None:
        """Copy the labels of the same samples in other coordinates."""
        table, self.n_passes, self.is_converged = self._clusters.move_table, other.n_passes, False
        table[TARGET_CLUSTER, : self.n_rows] = other.labels
        run_kmeans_passes(self.data, self._clusters, ASSIGN_PASS, 0.0, 0, 1, True)

    def find_nearest_centroids(self, means: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return each sample's squared distance to its nearest mean, and that mean's index."""
        self.means[:] = means
        self._compute_move_costs(ASSIGN_PASS, 0.0)
        table = self._clusters.move_table
        return table[JOIN_COST, : self.n_rows], table[TARGET_CLUSTER, : self.n_rows]

    def score_centroids(self, means: FloatArray) -> float:
        """Return the inertia that ``means`` would have, without assigning the samples."""
        squares, _ = self.find_nearest_centroids(means)
        return float(np.einsum("i,i", squares, self.data.weights[: self.n_rows]))

    def run_lloyd_passes(self, last_pass: int, momentum: float = 0.0, max_moves: int = 0) -> None:
        """Run batch k-means until a pass moves at most ``max_moves`` samples."""
        self._run_passes(LLOYD_PASS, last_pass, momentum, max_moves)

    def run_hartigan_passes(self, last_pass: int) -> None:
        """Move single samples until no move lowers the inertia, which sets ``is_converged``."""
        if self.n_rows < _MIN_BOUNDARY_PASS_SAMPLES:
            self.is_converged = self.is_converged or self._run_passes(HARTIGAN_PASS, last_pass)
        while self.n_passes < last_pass and not self.is_converged:
            self.is_converged = self._run_passes(HARTIGAN_PASS, self.n_passes + 1)
            if not self.is_converged:
                self._refine_boundary_samples()

    def compute_removal_costs(self) -> tuple[FloatArray, IntArray]:
        """Return the inertia added by removing each cluster, and each sample's next cluster."""
        self._compute_move_costs(LLOYD_PASS, 0.0)
        self.n_passes += 1
        table = self._clusters.move_table[:, : self.n_rows]
        increases = (table[JOIN_COST] - table[LEAVE_GAIN]) * self.data.weights[: self.n_rows]
        costs = np.bincount(self.labels, increases, len(self.means))
        return costs, table[TARGET_CLUSTER].astype(np.intp)

    def compute_split_gains(self) -> tuple[FloatArray, FloatArray]:
        """Return the inertia saved by bisecting each cluster, and the means of the halves."""
        counts = self._clusters.counts
        sums, sizes = np.zeros((2, *self.means.shape)), np.zeros((2, len(counts)))
        bisect_clusters(self.data, self._clusters, sums[1], sums[0], sizes[0])
        sums[1], sizes[1] = -sums[0], counts - sizes[0]
        steps = sums / np.maximum(sizes, 1)[:, :, None]
        return np.vecdot(sums[0], steps[0] - steps[1]), self.means + steps

    def _run_passes(
        self, pass_type: int, last_pass: int, momentum: float = 0.0, max_moves: int = 0
    ) -> bool:
        """Return whether a pass made at most ``max_moves`` moves. Small inputs take one call."""
        is_parallel, is_done = len(self._blocks) > 1, False
        while self.n_passes < last_pass and not is_done:
            if is_parallel:
                self._compute_move_costs(pass_type, momentum)
            max_passes = 1 if is_parallel else last_pass - self.n_passes
            n_passes, is_done = run_kmeans_passes(
                self.data, self._clusters, pass_type, momentum, max_moves, max_passes, is_parallel
            )
            self.n_passes += n_passes
        return is_done

    def _compute_move_costs(self, pass_type: int, momentum: float) -> None:
        prepare_centroids(self._clusters, pass_type, momentum)
        fill = partial(fill_move_table, self.data, self._clusters, pass_type)
        map_threads(lambda part: fill(part.start, part.stop), self._blocks)

    def _refine_boundary_samples(self) -> None:
        """Run more passes on samples with small margins, because each move shifts two means."""
        clusters, data = self._clusters, self.data
        margins = clusters.move_table[MOVE_MARGIN, : self.n_rows]
        subsample = np.sort(take_strided_rows(margins, 1000))
        threshold = subsample[int(_BOUNDARY_SAMPLE_FRACTION * len(subsample))]
        indices = np.flatnonzero(margins <= threshold)
        data = build_kmeans_data(data.rows, margins.dtype, indices, data.weights[indices])
        boundary = KMeansState(data, len(self.means))
        shared = boundary._clusters._replace(means=clusters.means, counts=clusters.counts)
        shared.labels[: len(indices)] = clusters.labels[indices]
        boundary._clusters = shared
        boundary._run_passes(HARTIGAN_PASS, _MAX_BOUNDARY_PASSES)
        clusters.labels[indices] = shared.labels[: len(indices)]


class KMeansPlusPlusSeeder:
    """A callable that returns new greedy k-means++ seeds at each call."""

    def __init__(self, data: KMeansData, n_clusters: int, rng: RandomGenerator) -> None:
        (n, d), panels = data.rows.shape, data.panels
        n_trials = math.ceil((2 + math.log(n_clusters)) / TILE_QUERIES) * TILE_QUERIES
        self._data, self._rng, self._shape = data, rng, (n_clusters, n_trials)
        self._parts = split_range(n_clusters, int(_SEEDING_CALL_WORK / (n * n_trials * d)))
        self._workspace = (
            np.empty((n_trials, d), panels.dtype),
            np.empty((n_trials, len(data.weights)), panels.dtype),
            np.empty((n_trials, len(panels))),
        )

    def __call__(self) -> FloatArray:
        uniforms, best = self._rng.random(self._shape), -1
        seeds = np.empty((len(uniforms), self._data.rows.shape[1]))
        for part in self._parts:
            best = seed_centroids(self._data, uniforms[part], *self._workspace, best, seeds[part])
        return seeds
