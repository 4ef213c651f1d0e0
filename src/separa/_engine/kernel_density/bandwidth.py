"""Bandwidth selection, by closed-form rule or by leave-one-out.

Leave-one-out maximizes the likelihood for a density, and the accuracy for a classifier. A row's
duplicates are held out with it; otherwise they would predict it perfectly, and the smallest
bandwidth would always win.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from separa._engine.duplicates import find_unique_rows
from separa._engine.kernel_density.index import KernelSumIndex
from separa._engine.kernel_density.kernels import DENSITY_KERNELS
from separa._engine.sampling import select_subsample
from separa._engine.scatter.statistics import compute_scatter
from separa._runtime.arrays import FloatArray, IntArray

# Leave-one-out uses all rows up to 10,000; beyond that fewer, but at least 2,000.
_MAX_BANDWIDTH_PAIRS, _MIN_BANDWIDTH_QUERIES = 10**8, 2000
# With thousands of classes, the posteriors of that many rows would exhaust the memory.
_MAX_LOO_POSTERIORS = 400_000
# A bound on the error of logarithms that suffices to rank bandwidths; real errors are far smaller.
_BANDWIDTH_RANKING_TOLERANCE = 1e-2
# The summation order must not break ties.
_BANDWIDTH_TIE_TOLERANCE = 1e-9
_ACCURACY_MARGIN_ROWS = 3.5
_INITIAL_BANDWIDTH_COUNT = 16
_N_BANDWIDTH_PROBES = 256
# Each refinement tries these fractions of the last step, around the best bandwidth.
_BANDWIDTH_REFINEMENT_STEPS = np.array([-3, -2, -1, 1, 2, 3]) / 4


class BandwidthStatistics(Protocol):
    """The statistics that the closed-form bandwidth rules need. They do not read the rows."""

    @property
    def effective_size(self) -> float: ...

    @property
    def feature_stds(self) -> FloatArray: ...


class BandwidthData:
    """The training data of a bandwidth search, with its cached statistics.

    Parameters
    ----------
    X : ndarray of shape (n_samples, n_features)
    weights : ndarray of shape (n_samples,) or None
        Positive weights. If all are integers, they count as repetitions of their rows; otherwise
        only their ratios matter.
    labels : ndarray of shape (n_samples,) or None
        Class indices below ``n_classes``.
    n_classes : int
    index_class : type, default=KernelSumIndex
        The backend that sums the kernels.
    """

    def __init__(
        self,
        X: FloatArray,
        weights: FloatArray | None,
        labels: IntArray | None,
        n_classes: int,
        index_class: type[KernelSumIndex] = KernelSumIndex,
    ) -> None:
        self.X, self.labels, self.n_classes, self.index_class = X, labels, n_classes, index_class
        # The weight of one observation; None unless the weights are counts.
        self.observation_weight: float | None = 1.0
        if weights is None:
            self.weights: FloatArray = np.ones(len(X))
        else:
            self.weights = weights / weights.max()
            are_counts = weights.max() < 2**53 and (weights == np.round(weights)).all()
            self.observation_weight = float(1 / weights.max()) if are_counts else None
        total = self.weights.sum()
        if self.observation_weight:
            self.effective_size = total / self.observation_weight
        else:
            self.effective_size = total**2 / np.square(self.weights).sum()

    @cached_property
    def feature_stds(self) -> FloatArray:
        """Each feature's standard deviation, over n; exactly 0 for a constant."""
        X = self.X
        exponents = np.frexp(np.maximum(X.max(axis=0), -X.min(axis=0)))[1]
        exponents[np.abs(exponents) < 200] = 0  # these can be squared without rescaling
        if exponents.any():
            X = np.ldexp(X, -exponents)
        scatter = compute_scatter(X, weights=self.weights, covariance_type="diagonal")
        return np.ldexp(np.sqrt(scatter.compute_total_variances()), exponents)

    @cached_property
    def _sorted_values(self) -> FloatArray:
        return np.sort(self.X[self.held_out_indices], axis=0).astype(np.float64)

    @cached_property
    def is_lattice(self) -> bool:
        """Whether the rows cover a quarter of all combinations of several features' levels."""
        values = self._sorted_values
        levels = 1 + np.count_nonzero(values[1:] != values[:-1], axis=0)
        is_multivariate = np.count_nonzero(levels > 1) > 1
        return bool(is_multivariate and np.log(levels).sum() < np.log(4.1 * len(values)))

    @cached_property
    def robust_stds(self) -> FloatArray:
        """``feature_stds``, capped at twice the 5% to 95% range so that outliers set no scale."""
        values = self._sorted_values
        n_trimmed = len(values) // 20
        with np.errstate(over="ignore"):
            limits = 2 * (values[-1 - n_trimmed] - values[n_trimmed])
        return np.where(limits > 0, np.minimum(self.feature_stds, limits), self.feature_stds)

    @cached_property
    def _duplicates(self) -> tuple[IntArray, IntArray]:
        return find_unique_rows(self.X)

    @property
    def duplicate_ids(self) -> IntArray:
        """An id for each row, equal for equal rows."""
        return self._duplicates[1]

    @cached_property
    def held_out_indices(self) -> IntArray:
        """The unique rows that leave-one-out evaluates, invariant to the row order."""
        unique_indices = self._duplicates[0]
        size = max(_MIN_BANDWIDTH_QUERIES, _MAX_BANDWIDTH_PAIRS // len(unique_indices))
        size = min(size, max(100, _MAX_LOO_POSTERIORS // self.n_classes))
        if size >= len(unique_indices):
            return unique_indices
        return unique_indices[select_subsample(self.X[unique_indices], size)]

    @cached_property
    def held_out_weights(self) -> FloatArray:
        """The total weight of each held-out row and its duplicates, by class."""
        slots = np.full(len(self.X), -1)
        slots[self.duplicate_ids[self.held_out_indices]] = np.arange(len(self.held_out_indices))
        slots = slots[self.duplicate_ids]
        is_held_out = slots >= 0
        flat_indices = slots * self.n_classes + (0 if self.labels is None else self.labels)
        totals = np.zeros(len(self.held_out_indices) * self.n_classes)
        np.add.at(totals, flat_indices[is_held_out], self.weights[is_held_out])
        return totals.reshape(-1, self.n_classes)


class BandwidthCriterion(NamedTuple):
    """A criterion that ranks bandwidths.

    Attributes
    ----------
    compute_statistics : callable
        ``(data, index, factors)`` returns a row of statistics for each factor.
    select_best : callable
        ``(data, statistics)`` returns the best row's index, and every row's score. Rows are sorted
        by bandwidth, and a tie goes to the largest.
    resolution : float
        The ratio between adjacent bandwidths at which refinement stops.
    tries_isotropic : bool
        Whether to try one bandwidth for all features, besides ones proportional to their stds.
    """

    compute_statistics: Callable[[BandwidthData, KernelSumIndex, FloatArray], FloatArray]
    select_best: Callable[[BandwidthData, FloatArray], tuple[int, FloatArray]]
    resolution: float
    tries_isotropic: bool


def _compute_loo_log_densities(
    data: BandwidthData, index: KernelSumIndex, factors: FloatArray
) -> FloatArray:
    indices, tolerance = data.held_out_indices, _BANDWIDTH_RANKING_TOLERANCE
    logs = index.compute_log_densities(None, factors, held_out_indices=indices, tolerance=tolerance)
    other_fractions = 1 - data.held_out_weights[:, 0] / data.weights.sum()
    return logs.T - np.log(np.maximum(other_fractions, np.finfo(float).eps))


def _select_by_likelihood(data: BandwidthData, logs: FloatArray) -> tuple[int, FloatArray]:
    # Without clipping, one outlier would increase the bandwidth until a kernel covers it.
    max_median = np.quantile(logs, 0.5, axis=1, method="higher").max()
    clipped = np.maximum(logs, max_median - 30 - 3 * data.X.shape[1])
    scores = np.average(clipped, axis=1, weights=data.held_out_weights[:, 0])
    return int(np.flatnonzero(scores >= scores.max() - _BANDWIDTH_TIE_TOLERANCE)[-1]), scores


def _compute_parzen_loo_scores(
    data: BandwidthData, index: KernelSumIndex, factors: FloatArray
) -> FloatArray:
    """Compute the accuracy without and with a row's duplicates, and the Brier score without."""
    all_posteriors, logs = index.compute_posteriors(
        None,
        factors,
        held_out_indices=data.held_out_indices,
        tolerance=_BANDWIDTH_RANKING_TOLERANCE,
    )
    priors = np.bincount(np.asarray(data.labels), data.weights, data.n_classes)
    all_posteriors[~all_posteriors.any(axis=2)] = priors / priors.sum()
    rows, y_true = np.nonzero(data.held_out_weights)
    weights, indices = data.held_out_weights[rows, y_true], np.arange(len(rows))
    posteriors = all_posteriors[rows]

    def compute_accuracy() -> FloatArray:
        thresholds = posteriors.max(axis=2, keepdims=True) * (1 - _BANDWIDTH_TIE_TOLERANCE)
        is_winner = posteriors >= thresholds
        return np.average(is_winner[indices, :, y_true] / is_winner.sum(axis=2), 0, weights)

    accuracy_without = compute_accuracy()
    brier = np.vecdot(posteriors, posteriors) - 2 * posteriors[indices, :, y_true] + 1
    if data.observation_weight:
        duplicate_weights = data.held_out_weights[rows]
        duplicate_weights[indices, y_true] -= data.observation_weight
        has_duplicates = duplicate_weights.sum(axis=1) > data.observation_weight / 2
        posteriors[has_duplicates] *= np.exp(logs[rows[has_duplicates], :, None])
        posteriors[has_duplicates] += duplicate_weights[has_duplicates, None]
    return np.column_stack([accuracy_without, compute_accuracy(), np.average(brier, 0, weights)])


def _select_by_accuracy(data: BandwidthData, statistics: FloatArray) -> tuple[int, FloatArray]:
    accuracy_without, accuracy_with, brier = statistics.T
    # In discrete data, new rows do match training rows, so the accuracy with duplicates decides.
    # Otherwise it decides only between bandwidths that differ by a few rows.
    margin = _ACCURACY_MARGIN_ROWS / len(data.held_out_indices)
    kept = accuracy_without >= accuracy_without.max() - margin
    if (accuracy_without != accuracy_with).any() and data.is_lattice:
        kept[:] = True
    for score in (accuracy_with, -brier):
        kept &= score >= score[kept].max() - _BANDWIDTH_TIE_TOLERANCE
    return int(np.flatnonzero(kept)[-1]), accuracy_without


LOO_LIKELIHOOD = BandwidthCriterion(
    _compute_loo_log_densities, _select_by_likelihood, 1.06, tries_isotropic=False
)
LOO_ACCURACY = BandwidthCriterion(
    _compute_parzen_loo_scores, _select_by_accuracy, 1.2, tries_isotropic=True
)


class BandwidthSelection(NamedTuple):
    """The result of a bandwidth selection.

    Attributes
    ----------
    bandwidths : ndarray of shape (n_features,)
    candidates, scores : ndarray of shape (n_candidates,) or None
        After a search, the bandwidths tried (the geometric mean over features) and their scores.
    score : float or None
        The score of ``bandwidths``.
    """

    bandwidths: FloatArray
    candidates: FloatArray | None = None
    scores: FloatArray | None = None
    score: float | None = None


def compute_scott_bandwidths(data: BandwidthStatistics) -> FloatArray:
    """Compute Scott's rule, h = s n^(-1/(d+4)), with each feature's std s taken over n - 1."""
    stds = _compute_corrected_stds(data)
    return stds * data.effective_size ** (-1 / (len(stds) + 4))


def compute_scheduled_bandwidths(
    data: BandwidthStatistics, first_bandwidths: FloatArray | None
) -> FloatArray:
    """Compute hₙ = h₁ n^(-1/(2d)), whose volume shrinks as 1/√n. By default h₁ is the std."""
    if first_bandwidths is None:
        first_bandwidths = _compute_corrected_stds(data)
    return first_bandwidths * data.effective_size ** (-1 / (2 * len(first_bandwidths)))


def _compute_corrected_stds(data: BandwidthStatistics) -> FloatArray:
    n = data.effective_size
    correction = np.sqrt(n / (n - 1)) if n > 1 else 1
    return _fill_zero_bandwidths(data.feature_stds * correction)


def _fill_zero_bandwidths(bandwidths: FloatArray) -> FloatArray:
    """Replace zeros by the geometric mean of the other bandwidths, or by 1 if all are zero."""
    return np.where(bandwidths > 0, bandwidths, _compute_geometric_mean(bandwidths[bandwidths > 0]))


def _compute_geometric_mean(values: FloatArray) -> float:
    return float(np.exp(np.log(values).sum() / max(1, len(values))))


def select_candidate_bandwidth(
    data: BandwidthData, kernel: str, criterion: BandwidthCriterion, candidates: FloatArray
) -> BandwidthSelection:
    """Select the best of the isotropic bandwidths ``candidates``, in one pass over the data."""
    candidates, ones = np.unique(candidates), np.ones(data.X.shape[1])
    if len(data.held_out_indices) < 2:
        return BandwidthSelection(candidates[-1] * ones)
    index = _build_kernel_sum_index(data, data.X, candidates[0] * ones, kernel)
    statistics = criterion.compute_statistics(data, index, candidates / candidates[0])
    best, scores = criterion.select_best(data, statistics)
    return BandwidthSelection(candidates[best] * ones, candidates, scores, float(scores[best]))


def search_bandwidths(
    data: BandwidthData, kernel: str, criterion: BandwidthCriterion, *, isotropic: bool
) -> BandwidthSelection:
    """Search bandwidths from well below the rows' spacing to well above their standard deviation.

    Parameters
    ----------
    data : BandwidthData
    kernel : str
        A key of ``DENSITY_KERNELS``.
    criterion : BandwidthCriterion
    isotropic : bool
        Whether all features must have the same bandwidth.

    Returns
    -------
    BandwidthSelection
    """
    is_varying = data.feature_stds > 0
    bandwidths = np.zeros(len(is_varying))
    if len(data.held_out_indices) < 2 or not is_varying.any():
        return BandwidthSelection(_fill_zero_bandwidths(bandwidths))
    # A constant feature would favor ever smaller bandwidths.
    X = data.X if is_varying.all() else data.X.compress(is_varying, axis=1)
    stds = data.robust_stds[is_varying]
    base_options = [] if isotropic else [stds]
    if isotropic or (criterion.tries_isotropic and stds.max() > 1.05 * stds.min()):
        base_options.append(np.full(len(stds), stds.max()))
    searches = [_search_bandwidth_scale(data, X, base, kernel, criterion) for base in base_options]
    best = criterion.select_best(data, np.array([statistics for _, statistics in searches]))[0]
    selection = searches[best][0]
    bandwidths[is_varying] = selection.bandwidths
    if np.ptp(selection.bandwidths) == 0:
        return selection._replace(bandwidths=np.full(len(bandwidths), selection.bandwidths[0]))
    return selection._replace(bandwidths=_fill_zero_bandwidths(bandwidths))


def _search_bandwidth_scale(
    data: BandwidthData, X: FloatArray, base: FloatArray, kernel: str, criterion: BandwidthCriterion
) -> tuple[BandwidthSelection, FloatArray]:
    """Return the best multiple of the bandwidths ``base``, and its statistics."""
    index = _build_kernel_sum_index(data, X, base, "gaussian")
    probes = data.held_out_indices[:_N_BANDWIDTH_PROBES]
    spacings = np.sqrt(index.estimate_nearest_distances(probes) / len(base))
    min_factor = np.clip(np.quantile(spacings, 0.25, method="lower") / 4, 1e-18, 1 / 4)
    min_factor = 2 ** np.round(np.log2(min_factor))  # rounded, so the probes seldom matter
    max_factor = 3 * len(base) ** 0.25  # squared distances differ by about √d
    if kernel != "gaussian":
        index = _build_kernel_sum_index(data, X, base, kernel)
    # Kernels of equal standard deviation smooth about equally.
    kernel_std = DENSITY_KERNELS[kernel].compute_std(len(base))
    factors = np.geomspace(min_factor, max_factor, _INITIAL_BANDWIDTH_COUNT) / kernel_std
    step = factors[1] / factors[0]
    statistics = criterion.compute_statistics(data, index, factors)
    best, scores = criterion.select_best(data, statistics)
    while step > criterion.resolution:
        new_factors, step = factors[best] * step**_BANDWIDTH_REFINEMENT_STEPS, step**0.25
        factors = np.concatenate([factors, new_factors])
        new_statistics = criterion.compute_statistics(data, index, new_factors)
        statistics = np.concatenate([statistics, new_statistics])
        order = factors.argsort()
        factors, statistics = factors[order], statistics[order]
        best, scores = criterion.select_best(data, statistics)
    candidates = factors * _compute_geometric_mean(base)
    selection = BandwidthSelection(factors[best] * base, candidates, scores, float(scores[best]))
    return selection, statistics[best]


def _build_kernel_sum_index(
    data: BandwidthData, X: FloatArray, bandwidths: FloatArray, kernel: str
) -> KernelSumIndex:
    return data.index_class(
        X, bandwidths, kernel, data.weights, data.labels, data.n_classes, data.duplicate_ids
    )
