"""Kernel sums over partitioned references, and the statistics for bandwidth selection."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from operator import add

import numpy as np

from separa._backends.dask.arrays import (
    MAX_SUBSAMPLE_ROWS,
    PartitionedArray,
    PartitionedWeights,
    Rows,
    fetch_rows,
    select_row_indices,
)
from separa._backends.dask.pairwise import IndexShard, PairwiseReduction, QueryArrays, reduce_pairs
from separa._backends.protocol import select_backend
from separa._engine.kernel_density.bandwidth import BandwidthData
from separa._engine.kernel_density.index import KernelSumIndex
from separa._engine.kernel_density.summation import KernelSumState
from separa._runtime.arrays import FloatArray, IntArray

# A partition's sum is at most its row count, so this offset minus the sum's logarithm is positive,
# like the scaled distances that `KernelSumState` merges.
_LOG_SUM_OFFSET = 64.0
_LOG_DECAY_SCALES = np.array([math.log(2)])

type KernelShard = IndexShard[KernelSumIndex]


class DaskKernelSumIndex:
    """The `KernelSums` with a `KernelSumIndex` for each partition, built once on a worker."""

    def __init__(
        self,
        X: PartitionedArray,
        bandwidths: FloatArray,
        kernel: str,
        weights: PartitionedArray | None,
        labels: PartitionedArray | None,
        n_classes: int,
    ) -> None:
        build_shard = partial(_build_kernel_sum_shard, bandwidths, kernel, n_classes)
        self._shards = X.map(build_shard, weights, labels).persist()
        log_totals, log_maxima = np.log(X.sizes), np.zeros(len(X.sizes))
        if weights is not None:
            summaries = weights.partitions.map(_summarize_log_weights).compute()
            log_totals, log_maxima = np.transpose(summaries)
        self._log_fractions = X.align_chunks(log_totals - np.logaddexp.reduce(log_totals))
        self._log_scales = X.align_chunks(log_maxima - log_maxima.max())

    def compute_log_densities(self, queries: Rows) -> FloatArray:
        sources = self._shards, self._log_fractions
        reduction = PairwiseReduction(sources, _compute_shard_densities, _merge_log_densities)
        return reduce_pairs(reduction, queries)[0]

    def compute_posteriors(self, queries: Rows) -> QueryArrays:
        sources = self._shards, self._log_scales
        steps = _compute_shard_class_sums, _merge_class_sums, _finalize_class_sums
        return reduce_pairs(PairwiseReduction(sources, *steps), queries)


@dataclass
class DaskBandwidthData:
    """The counterpart of `BandwidthData`: exact size and deviations, and a subsample for tuning."""

    X: PartitionedArray
    weights: PartitionedWeights | None
    labels: PartitionedArray | None
    n_classes: int

    @cached_property
    def effective_size(self) -> float:
        """The total weight if all weights are integers, and otherwise (Σw)² / Σw²."""
        if self.weights is None:
            return len(self.X)
        maximum, total = self.weights.max(), self.weights.sum()
        n_fractional, squares = self.weights.reduce(partial(_sum_weight_statistics, maximum), add)
        return (total / maximum) ** 2 / squares if n_fractional else total

    @cached_property
    def feature_stds(self) -> FloatArray:
        """Each feature's standard deviation, normalized by n."""
        backend = select_backend(self.X)
        scatter = backend.compute_scatter(self.X, weights=self.weights, covariance_type="diagonal")
        return np.sqrt(scatter.compute_total_variances())

    def fetch_subsample(self) -> tuple[BandwidthData, float]:
        """Return a subsample, and the factor that scales its best bandwidth to all the rows."""
        indices = select_row_indices(self.X, MAX_SUBSAMPLE_ROWS)
        X, weights, labels = fetch_rows(indices, self.X, self.weights, self.labels)
        factor = (len(X) / len(self.X)) ** (1 / (X.shape[1] + 4))
        return BandwidthData(X, weights, labels, self.n_classes), factor


def _summarize_log_weights(weights: FloatArray) -> tuple[float, float]:
    """Return the logarithms of the total and of the maximum."""
    log_maximum = math.log(weights.max())
    return math.log((weights / weights.max()).sum()) + log_maximum, log_maximum


def _build_kernel_sum_shard(
    bandwidths: FloatArray,
    kernel: str,
    n_classes: int,
    X: FloatArray,
    weights: FloatArray | None,
    labels: IntArray | None,
) -> KernelShard:
    index = KernelSumIndex(X, bandwidths, kernel, weights, labels, n_classes)
    index.compute_log_densities(X[:1])  # packs the panels once, for all the tasks that share them
    return IndexShard(index, 0, X.nbytes)


def _compute_shard_densities(
    queries: QueryArrays, shard: KernelShard, log_fraction: float
) -> QueryArrays:
    return (shard.index.compute_log_densities(queries[0]) + log_fraction,)


def _merge_log_densities(first: QueryArrays, second: QueryArrays) -> QueryArrays:
    return (np.logaddexp(first[0], second[0]),)


def _compute_shard_class_sums(
    queries: QueryArrays, shard: KernelShard, log_scale: float
) -> QueryArrays:
    posteriors, log_totals = shard.index.compute_posteriors(queries[0], mergeable=True)
    return _LOG_SUM_OFFSET - log_scale - log_totals, posteriors


def _merge_class_sums(first: QueryArrays, second: QueryArrays) -> QueryArrays:
    states = (KernelSumState(state[0], state[1], _LOG_DECAY_SCALES) for state in (first, second))
    merged = KernelSumState.merge(*states)
    return merged.min_distances, merged.sums


def _finalize_class_sums(state: QueryArrays) -> QueryArrays:
    min_distances, sums = state
    totals = sums.sum(axis=2)
    if (np.isinf(min_distances) & (totals > 0)).any():
        raise ValueError(
            "A query is so many bandwidths from every sample that the partitions' kernel sums "
            "cannot be compared. Use a larger bandwidth, or KNNClassifier."
        )
    with np.errstate(divide="ignore"):
        log_totals = np.log(totals) + _LOG_SUM_OFFSET - min_distances
    return sums / np.where(totals > 0, totals, 1)[:, :, None], log_totals


def _sum_weight_statistics(maximum: float, weights: FloatArray) -> FloatArray:
    """Return the count of non-integer weights, and the sum of the squared relative weights."""
    is_fractional = (weights != np.round(weights)) | (weights >= 2**53)
    return np.array([is_fractional.sum(), np.square(weights / maximum).sum()])
