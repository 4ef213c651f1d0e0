"""The k-means solver, which minimizes the inertia Σ ‖x − mean of x's cluster‖².

Restarts run on reduced data, which has nearly the same inertia for any partition: coresets of the
rows if they are many, or coordinates in the row space if the features are.
"""

import math
from dataclasses import dataclass
from itertools import compress, pairwise
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import spstrf
lazy from scipy.spatial.distance import cdist

from separa._engine.kmeans.loops import KMeansData
from separa._engine.kmeans.partition import (
    KMeansPlusPlusSeeder,
    KMeansState,
    RandomGenerator,
    build_kmeans_data,
    sample_coreset,
)
from separa._engine.sampling import estimate_column_medians
from separa._engine.scatter.statistics import sum_block_products
from separa._runtime import progress
from separa._runtime.arrays import FloatArray, IntArray
from separa._runtime.threads import limit_blas_threads, split_range

# The size of the smallest coreset, per cluster and at minimum, and the ratio of successive sizes.
_CORESET_ROWS_PER_CLUSTER, _MIN_CORESET_ROWS, _CORESET_GROWTH_FACTOR = 160, 1024, 6
# A coreset must be this many times smaller than the data to amortize its construction.
_MIN_CORESET_REDUCTION = 3
_GRAM_BLOCK_COLUMNS = 2048
# Relative to the largest squared row norm.
_GRAM_RANK_TOLERANCE = 2e-6
_MAX_KMEANS_STARTS = 10
# In samples × clusters × features, for all default starts together.
_MAX_INITIALIZATION_WORK = 2e7
# Below this ratio of inertia to summed squared row norms, float32 cannot resolve the clusters.
_MIN_FLOAT32_INERTIA_RATIO = 1e-9
_LLOYD_MOMENTUM, _MIN_LLOYD_CLUSTER_SIZE = 0.98, 100
_MAX_START_PASSES, _MAX_FINAL_PASSES = 10, 100
_MAX_RELOCATION_PASSES, _MAX_RELOCATION_TRIALS = 5, 10
# Once a smaller fraction of the samples moves, passes over boundary samples alone are faster.
_LLOYD_STOP_FRACTION = 1 / 300
# Starts whose means differ by less, in squared distance over inertia per sample, share a minimum.
_DUPLICATE_START_TOLERANCE = 0.02
_MAX_REFINED_STARTS, _MAX_REFINEMENT_PASSES = 3, 4
# A removal's cost is computed before the other means adapt, which recovers most of it.
_REMOVAL_COST_FRACTION = 0.25
_INERTIA_KEY = attrgetter("inertia")


def build_coresets(state: KMeansState, rng: RandomGenerator) -> list[KMeansData]:
    """Return coresets of increasing size, or none for few rows. ``state`` is used as a workspace.

    Approximate means identify outliers and small groups. Those rows get higher probabilities and
    lower weights, so that no group that needs its own mean is missed.
    """
    data, k = state.data, len(state.means)
    sizes, size = [], max(_CORESET_ROWS_PER_CLUSTER * k, _MIN_CORESET_ROWS)
    while _MIN_CORESET_REDUCTION * size <= state.n_rows:
        sizes.append(size)
        size *= _CORESET_GROWTH_FACTOR
    if not sizes:
        return []
    dtype, strided = data.panels.dtype, np.arange(0, state.n_rows, 4 * state.n_rows // sizes[0])
    seeder = KMeansPlusPlusSeeder(build_kmeans_data(data.rows, dtype, strided), k, rng)
    squares, nearest = state.find_nearest_centroids(seeder())
    coresets = []
    for size in reversed(sizes):
        indices, weights = np.empty(size, np.intp), np.empty(size)
        inputs = squares, nearest, data.weights, rng.random(size)
        indices = indices[: sample_coreset(*inputs, np.zeros(k), indices, weights)]
        data = build_kmeans_data(data.rows, dtype, indices, weights[: len(indices)])
        squares, nearest = squares[indices], nearest[indices]
        coresets.append(data)
    return coresets[::-1]


def should_reduce_to_row_space(n: int, d: int, k: int) -> bool:
    """Return whether n coordinates are far fewer than d, and cheaper to find than a few starts."""
    return 2 * n < d and n <= 64 * (k + 4)


def reduce_to_row_space(data: KMeansData) -> tuple[KMeansData, float]:
    """Express the n rows in at most n coordinates, by factoring their Gram matrix in float32.

    Also returns the inertia below which the reduced data is too imprecise.
    """
    n, d = data.rows.shape

    def compute_block_gram(columns: slice) -> FloatArray:
        block = np.hstack(list(data.panels[:, columns]))[:, :n]
        return block.T @ block

    with limit_blas_threads():
        gram = sum_block_products(compute_block_gram, split_range(d, _GRAM_BLOCK_COLUMNS), n)
        tolerance = _GRAM_RANK_TOLERANCE * gram.diagonal().max()
        factor, pivots, rank, _ = spstrf(gram.T, tol=tolerance)
    rows = np.triu(factor[: max(rank, 1)]).T
    return build_kmeans_data(rows, np.float32, pivots.argsort()), 100 * n * tolerance


@dataclass(frozen=True)
class KMeansResult:
    """A k-means solution. ``converged`` means that no single-sample move lowers ``inertia``."""

    labels: IntArray
    means: FloatArray
    inertia: float
    n_passes: int
    converged: bool


def run_kmeans(
    X: FloatArray,
    n_clusters: int,
    rng: RandomGenerator,
    *,
    initial_means: FloatArray | None = None,
    n_starts: int | None = None,
    max_passes: int = 1000,
) -> KMeansResult:
    """Cluster finite rows, ending with Hartigan's single-sample moves. No cluster is empty.

    Parameters
    ----------
    initial_means : ndarray of shape (n_clusters, n_features), optional
        Means from which Lloyd passes and then Hartigan passes descend to a local minimum.
    n_starts : int, optional
        The number of k-means++ starts otherwise: by default ten, or fewer if they are expensive.
    max_passes : int
        The maximum number of passes over the samples from one start.
    """
    if not 1 <= n_clusters <= len(X):
        raise ValueError(
            f"Expected 1 <= n_clusters <= n_samples, got n_clusters={n_clusters}, "
            f"n_samples={len(X)}. Use fewer clusters or more samples."
        )
    with progress.track_task("Clustering"):
        data, center, scale = _build_centered_data(X)
        for dtype in (np.float32, np.float64):
            if dtype is np.float64:
                data = build_kmeans_data(data.rows, dtype)
            state = KMeansState(data, n_clusters)
            if initial_means is None:
                _search_centroids(state, rng, n_starts, max_passes // 2)
            else:
                with np.errstate(over="ignore"):  # clipping keeps the tile's squares finite
                    state.assign_samples(np.clip((initial_means - center) / scale, -1e15, 1e15))
                state.run_lloyd_passes(max_passes // 2)
            state.run_hartigan_passes(max_passes)
            inertia = state.compute_inertia()
            total_square = np.einsum("i,i", data.norms, data.norms)
            if not 0 < inertia < _MIN_FLOAT32_INERTIA_RATIO * total_square:
                break
    means = state.means * scale + center
    return KMeansResult(state.labels, means, inertia * scale**2, state.n_passes, state.is_converged)


def _build_centered_data(X: FloatArray) -> tuple[KMeansData, FloatArray, float]:
    """Center the rows and scale them for float32. Return the data, the center and the scale."""
    center = estimate_column_medians(X, 5)
    data = build_kmeans_data(X, np.float32, center=center)
    if 1e-3 < data.norms.max() < 1e9:
        return data, center, 1.0
    extent = max(data.rows.max(), -data.rows.min())
    if extent > 1e150:
        raise ValueError(
            "X is too large to square in float64: expected centered values of at most 1e150, "
            f"got {extent:.3g}. Divide X by a constant."
        )
    scale = 2.0 ** max(math.frexp(extent)[1], -1000)  # scaling by a power of two is exact
    return build_kmeans_data(X, np.float32, center=center, scale=1 / scale), center, scale


class _KMeansStart(NamedTuple):
    """The current solution of one start."""

    inertia: float
    means: FloatArray
    n_passes: int


def _search_centroids(
    state: KMeansState, rng: RandomGenerator, n_starts: int | None, last_pass: int
) -> None:
    """Bring ``state`` near a good local minimum, searching mostly on reduced data."""
    data, k = state.data, len(state.means)
    n, d = data.rows.shape
    if data.panels.dtype == np.float32 and should_reduce_to_row_space(n, d, k):
        reduced_data, min_inertia = reduce_to_row_space(data)
        reduced = KMeansState(reduced_data, k)
        _search_centroids(reduced, rng, n_starts, last_pass)
        if reduced.compute_inertia() > min_inertia:
            state.copy_labels_from(reduced)
            return
    levels = [*(KMeansState(coreset, k) for coreset in build_coresets(state, rng)), state]
    first = levels[0]
    n_affordable = int(_MAX_INITIALIZATION_WORK / (first.data.rows.size * k))
    n_starts = n_starts or min(max(n_affordable, 1), _MAX_KMEANS_STARTS)
    seeder, max_passes = KMeansPlusPlusSeeder(first.data, k, rng), min(_MAX_START_PASSES, last_pass)
    starts = [_run_start(first, seeder(), max_passes) for _ in range(n_starts)]
    starts.append(_relocate_centroids(first, min(starts, key=_INERTIA_KEY), last_pass))
    max_passes = min(_MAX_REFINEMENT_PASSES, last_pass)
    for smaller, larger in pairwise(levels):
        starts = _deduplicate_starts(starts, state.n_rows)
        starts = _select_top_starts(starts, smaller.n_rows, larger)
        starts = [_run_start(larger, start.means, max_passes) for start in starts]
    _resume_start(state, min(reversed(starts), key=_INERTIA_KEY))
    _reduce_inertia(state, min(state.n_passes + _MAX_FINAL_PASSES, last_pass))


def _run_start(state: KMeansState, means: FloatArray, last_pass: int) -> _KMeansStart:
    state.assign_samples(means)
    used_lloyd = _reduce_inertia(state, last_pass) and state.n_passes > 1
    inertia = state.estimate_inertia() if used_lloyd else state.compute_inertia()
    return _KMeansStart(inertia, state.means.copy(), state.n_passes)


def _resume_start(state: KMeansState, start: _KMeansStart) -> None:
    if not (state.means == start.means).all():
        state.assign_samples(start.means)
    state.n_passes = start.n_passes


def _deduplicate_starts(starts: list[_KMeansStart], n_rows: int) -> list[_KMeansStart]:
    """Keep only the best of starts whose means nearly coincide."""
    starts = sorted(starts, key=_INERTIA_KEY)
    distinct, tolerance = [], _DUPLICATE_START_TOLERANCE * starts[0].inertia / n_rows
    while starts:
        best, *starts = starts
        distinct.append(best)
        if starts:
            other_means = np.concatenate([start.means for start in starts])
            squares = cdist(best.means, other_means, "sqeuclidean")
            distances = squares.min(axis=0).reshape(len(starts), -1).mean(axis=1)
            starts = list(compress(starts, distances > tolerance))
    return distinct


def _select_top_starts(
    starts: list[_KMeansStart], coreset_size: int, scorer: KMeansState
) -> list[_KMeansStart]:
    """Return the starts whose means, fitted on ``coreset_size`` rows, score best on ``scorer``."""
    if len(starts) == 1:
        return starts
    scored = [start._replace(inertia=scorer.score_centroids(start.means)) for start in starts]
    best, *others = sorted(scored, key=_INERTIA_KEY)
    # Fitting k means to n rows adds about k / n to the inertia, which further passes may recover.
    max_inertia = best.inertia * (1 + len(best.means) / coreset_size)
    return [best, *(start for start in others if start.inertia < max_inertia)][:_MAX_REFINED_STARTS]


def _relocate_centroids(state: KMeansState, best: _KMeansStart, last_pass: int) -> _KMeansStart:
    """Move the means that are cheapest to remove to the clusters that gain most from a split.

    Single-sample moves cannot do this: two means in one group of samples never leave it.
    """
    n_moves, moves, n_passes = len(best.means) // 2, None, best.n_passes
    for _ in range(_MAX_RELOCATION_TRIALS):
        if not n_moves or n_passes + _MAX_RELOCATION_PASSES >= last_pass:
            break
        if moves is None:
            _resume_start(state, best)
            moves, n_passes = _propose_relocations(state), n_passes + 1
        to_remove, to_split, halves = moves
        if not (n_moves := min(n_moves, len(to_remove))):
            break
        means = best.means.copy()
        means[to_remove[:n_moves]], means[to_split[:n_moves]] = halves[:, to_split[:n_moves]]
        trial = _run_start(state, means, _MAX_RELOCATION_PASSES)
        n_passes += trial.n_passes
        if trial.inertia < best.inertia * (1 - 1e-6):
            best, moves, n_moves = trial, None, 2 * n_moves
        else:
            n_moves //= 2
    return best._replace(n_passes=n_passes)


def _propose_relocations(state: KMeansState) -> tuple[list[int], list[int], FloatArray]:
    """Return the clusters to remove and to split, best first, and the means of all halves."""
    labels = state.labels
    costs, next_clusters = state.compute_removal_costs()
    gains, halves = state.compute_split_gains()
    used: set[int] = set()
    to_remove, to_split = [], []
    by_cost = (cluster for cluster in np.argsort(costs).tolist() if cluster not in used)
    for split in np.argsort(-gains).tolist():
        if split in used:
            continue
        used.add(split)
        removed = next(by_cost, None)
        if removed is None or gains[split] <= _REMOVAL_COST_FRACTION * costs[removed]:
            break
        # The cluster that inherits most of the samples must be kept.
        used |= {removed, int(np.bincount(next_clusters[labels == removed]).argmax())}
        to_remove.append(removed)
        to_split.append(split)
    return to_remove, to_split, halves


def _reduce_inertia(state: KMeansState, last_pass: int) -> bool:
    """Run Lloyd passes on large clusters, else Hartigan passes. Return True for the former."""
    if state.n_rows > _MIN_LLOYD_CLUSTER_SIZE * len(state.means):
        state.run_lloyd_passes(last_pass, _LLOYD_MOMENTUM, int(_LLOYD_STOP_FRACTION * state.n_rows))
        return True
    state.run_hartigan_passes(last_pass)
    return False
