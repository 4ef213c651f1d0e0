"""Log densities and class posteriors from kernel sums, for several bandwidths at once.

Each query uses the fastest summation algorithm first, and falls back to a slower one only if its
error bound is too large. The last, direct differences in float64, defines the result.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from separa._engine.distances.dense import split_queries
from separa._engine.distances.metrics import check_feature_count
from separa._engine.kernel_density.kernels import DENSITY_KERNELS
from separa._engine.kernel_density.summation import (
    ClassBlocks,
    DirectSummation,
    ExpandedSummation,
    KernelReferences,
    KernelSumState,
    Summation,
)
from separa._engine.scatter.statistics import split_indices_by_class
from separa._runtime.arrays import BoolArray, FloatArray, IntArray
from separa._runtime.threads import map_threads

# Maps a state and its distance error bounds to the results and a mask of accurate rows.
KernelSumFinalizer = Callable[[KernelSumState, FloatArray], tuple[FloatArray, BoolArray]]

# A tenth of the guaranteed error is reserved for the exponential and the summation.
_KERNEL_SUM_TOLERANCES: dict[type, float] = {np.float32: 9e-5, np.float64: 9e-10}
_NEAREST_DISTANCE_TOLERANCE = 0.01
_MIN_EXPANDED_FEATURES = 7
_QUERIES_PER_BOX = 64
_EMPTY_GROUP_IDS: IntArray = np.empty(0, np.intp)
_UNIT_FACTORS = np.ones(1)
# These scale any finite difference, divided by any bandwidth, so that its square is finite.
_OVERFLOW_SCALE_FACTORS = (2.0**-500, 2.0**-1000)
# With a smaller weight on the nearest reference, the sum could underflow.
_MIN_REFERENCE_WEIGHT = 1e-250


class KernelSumIndex:
    """A kernel centered on each row of ``X``.

    Parameters
    ----------
    X : ndarray of shape (n_references, n_features)
        Finite values, which must not be modified afterwards.
    bandwidths : ndarray of shape (n_features,)
    kernel : str
        A key of ``DENSITY_KERNELS``.
    weights : ndarray of shape (n_references,), optional
        Positive weights.
    labels : ndarray of shape (n_references,), optional
        Class indices below ``n_classes``.
    n_classes : int, default=1
    groups : ndarray of shape (n_references,), optional
        Group ids. A held-out reference excludes the references of its group.

    Examples
    --------
    >>> index = KernelSumIndex(np.zeros((1, 1)), np.ones(1), "gaussian")
    >>> np.exp(index.compute_log_densities(np.zeros((1, 1)))).round(4).tolist()
    [[0.3989]]
    """

    def __init__(
        self,
        X: FloatArray,
        bandwidths: FloatArray,
        kernel: str,
        weights: FloatArray | None = None,
        labels: IntArray | None = None,
        n_classes: int = 1,
        groups: IntArray | None = None,
    ) -> None:
        self._arguments = X, bandwidths, kernel, weights, labels, n_classes, groups
        members: list[IntArray] = [np.arange(len(X))]
        if labels is not None:
            members = split_indices_by_class(labels, n_classes)
        if weights is None:
            weights = np.ones(len(X))
        else:
            weights = np.maximum(weights / weights.max(), _MIN_REFERENCE_WEIGHT)
        self.references = KernelReferences(
            DENSITY_KERNELS[kernel], bandwidths, X, weights, members, groups
        )
        self._summations: dict[tuple[type, type], Summation] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # Panels depend on the processor, so they are not pickled.
        return KernelSumIndex, self._arguments

    def copy_with_groups(self, groups: IntArray) -> KernelSumIndex:
        """Return an index of the same references with the given ``groups``."""
        return type(self)(*self._arguments[:-1], groups)

    def compute_log_densities(
        self,
        queries: FloatArray | None,
        factors: FloatArray = _UNIT_FACTORS,
        *,
        held_out_indices: IntArray | None = None,
        tolerance: float | None = None,
    ) -> FloatArray:
        """Compute the log density at each query.

        Parameters
        ----------
        queries : ndarray of shape (n_queries, n_features) or None
        factors : ndarray of shape (n_factors,), default=[1.0]
            Multiples of the bandwidths.
        held_out_indices : ndarray of shape (n_queries,), optional
            The references that are the queries if ``queries`` is None. Excluded references still
            count in the total weight.
        tolerance : float, optional
            The maximum error, relative to ``max(1, abs(result))``. The default depends on dtype.

        Returns
        -------
        ndarray of shape (n_queries, n_factors)
        """
        kernel, bandwidths = self.references.kernel, self.references.bandwidths
        log_normalizers = (
            math.log(self.references.weights.sum())
            + kernel.compute_log_volume(len(bandwidths))
            + np.log(bandwidths).sum()
            + len(bandwidths) * np.log(factors)
        )
        max_error = tolerance or _KERNEL_SUM_TOLERANCES[self._choose_dtype(queries)]

        def finalize_sums(
            state: KernelSumState, errors: FloatArray
        ) -> tuple[FloatArray, BoolArray]:
            sums, log_factors = state.finalize()
            logs = np.log(sums.sum(axis=2)) + log_factors - log_normalizers
            is_accurate = errors / state.decay_scales <= max_error * np.maximum(1, np.abs(logs))
            return logs, is_accurate.all(axis=1)

        shape = (len(factors),)
        return self._run_summations(
            queries, held_out_indices, factors, finalize_sums, max_error, shape
        )

    def compute_posteriors(
        self,
        queries: FloatArray | None,
        factors: FloatArray = _UNIT_FACTORS,
        *,
        held_out_indices: IntArray | None = None,
        tolerance: float | None = None,
        mergeable: bool = False,
    ) -> tuple[FloatArray, FloatArray]:
        """Compute the class posteriors at each query.

        Parameters
        ----------
        queries : ndarray of shape (n_queries, n_features) or None
        factors : ndarray of shape (n_factors,), default=[1.0]
            Multiples of the bandwidths.
        held_out_indices : ndarray of shape (n_queries,), optional
            The references that are the queries if ``queries`` is None.
        tolerance : float, optional
            The maximum error of a posterior. The default depends on dtype.
        mergeable : bool, default=False
            Whether ``log_totals`` must be as accurate, to merge the results of several indexes.

        Returns
        -------
        posteriors : ndarray of shape (n_queries, n_factors, n_classes)
            All 0 for a query outside the support of every kernel.
        log_totals : ndarray of shape (n_queries, n_factors)
            The logarithm of the normalizer: the sum of kernel values times weights, with the
            maximum weight scaled to 1.
        """
        max_error = tolerance or _KERNEL_SUM_TOLERANCES[self._choose_dtype(queries)]

        def finalize_sums(
            state: KernelSumState, errors: FloatArray
        ) -> tuple[FloatArray, BoolArray]:
            sums, log_factors = state.finalize()
            totals = sums.sum(axis=2, keepdims=True)
            posteriors = sums / np.where(totals > 0, totals, 1)
            # Errors of e in the logarithms move a posterior p by about 2ep(1 - p).
            errors, best = errors / state.decay_scales, posteriors.max(axis=2)
            is_accurate = (errors < 0.1) & (2 * errors * (1 - best) <= max_error)
            if mergeable:
                is_accurate &= errors <= max_error
            results = np.concatenate([posteriors, np.log(totals) + log_factors[:, :, None]], axis=2)
            return results, is_accurate.all(axis=1)

        shape = (len(factors), len(self.references.class_members) + 1)
        results = self._run_summations(
            queries, held_out_indices, factors, finalize_sums, max_error, shape
        )
        return results[:, :, :-1], results[:, :, -1]

    def estimate_nearest_distances(self, held_out_indices: IntArray) -> FloatArray:
        """Estimate each held-out reference's minimum scaled distance, to about 1%."""

        def finalize_sums(
            state: KernelSumState, errors: FloatArray
        ) -> tuple[FloatArray, BoolArray]:
            min_distances = state.min_distances.min(axis=1)
            return min_distances, errors[:, 0] < min_distances * _NEAREST_DISTANCE_TOLERANCE

        return self._run_summations(
            None, held_out_indices, _UNIT_FACTORS, finalize_sums, _NEAREST_DISTANCE_TOLERANCE, ()
        )

    def _choose_dtype(self, queries: FloatArray | None) -> type:
        is_float32 = self.references.X.dtype == np.float32
        is_float32 = is_float32 and (queries is None or queries.dtype == np.float32)
        return np.float32 if is_float32 else np.float64

    def _plan_summations(
        self, precision: type, factors: FloatArray, max_error: float
    ) -> list[tuple[type, type]]:
        """Return the (algorithm, dtype) pairs to try, fastest first."""
        references, last = self.references, (DirectSummation, np.float64)
        if not references.kernel.has_infinite_support:  # the support's boundary needs float64
            return [last]
        sizes = np.concatenate([references.bandwidths, factors, [references.weights.min()]])
        fits_float32 = 1e-9 < sizes.min() <= sizes.max() < 1e9 and len(references.X) < 2**24
        # With thousands of features, float32 rounding alone would exceed max_error.
        is_precise_enough = len(references.bandwidths) * 2.0**-24 < max_error
        use_float32 = precision is np.float32 and fits_float32 and is_precise_enough
        types = [np.float32] if use_float32 else []
        if references.kernel.power == 2 and len(references.bandwidths) >= _MIN_EXPANDED_FEATURES:
            return [*((ExpandedSummation, dtype) for dtype in [*types, np.float64]), last]
        return [*((DirectSummation, dtype) for dtype in types), last]

    def _get_summation(self, algorithm: type, dtype: type) -> Summation:
        # No lock is needed: concurrent threads may each build one, but all give equal results.
        if (algorithm, dtype) not in self._summations:
            references, members = self.references, self.references.class_members
            blocks = ClassBlocks(references.X, members, references.bandwidths, dtype)
            with np.errstate(over="ignore", invalid="ignore"):
                self._summations[algorithm, dtype] = algorithm(references, blocks, dtype)
        return self._summations[algorithm, dtype]

    def _run_summations(
        self,
        queries: FloatArray | None,
        held_out_indices: IntArray | None,
        factors: FloatArray,
        finalize: KernelSumFinalizer,
        max_error: float,
        shape: tuple[int, ...],
    ) -> FloatArray:
        references, groups = self.references, _EMPTY_GROUP_IDS
        plan = self._plan_summations(self._choose_dtype(queries), factors, max_error)
        if queries is None:
            assert references.groups is not None
            queries, groups = references.X[held_out_indices], references.groups[held_out_indices]
        check_feature_count(queries, len(references.bandwidths))
        results = np.empty((len(queries), *shape))

        def run_block(
            summation: Summation, is_last: bool, shrink: float, rows: IntArray
        ) -> IntArray:
            """Store the results of ``rows``; return those that need another attempt."""
            with np.errstate(all="ignore"):
                query_groups = groups[rows] if len(groups) else groups
                state, errors = summation.compute_sums(queries[rows], query_groups, factors, shrink)
                results[rows], is_accurate = finalize(state, errors)
            if is_last:
                is_accurate[:] = True
            has_overflow = ~np.isfinite(state.min_distances.min(axis=1))
            return rows[(references.kernel.has_infinite_support & has_overflow) | ~is_accurate]

        pending: Any = np.arange(len(queries))
        attempts = [(entry, 1.0) for entry in plan]
        attempts += [(plan[-1], shrink) for shrink in _OVERFLOW_SCALE_FACTORS]
        for (algorithm, dtype), shrink in attempts:
            if not len(pending):
                break
            summation = self._get_summation(algorithm, dtype)
            parts = self._plan_query_blocks(summation, queries, pending, len(factors))
            run = partial(run_block, summation, (algorithm, dtype) == plan[-1], shrink)
            pending = np.concatenate(map_threads(run, parts, title="Summing kernels"))
        return results

    def _plan_query_blocks(
        self, summation: Summation, queries: FloatArray, rows: IntArray, n_factors: int
    ) -> list[IntArray]:
        assert isinstance(summation, DirectSummation)
        blocks = summation.class_blocks
        if blocks.has_boxes:
            if len(rows) > _QUERIES_PER_BOX:
                rows = rows[blocks.compute_spatial_order(queries[rows], _QUERIES_PER_BOX)]
            return np.split(rows, range(_QUERIES_PER_BOX, len(rows), _QUERIES_PER_BOX))
        n_features, n_classes = queries.shape[1], len(self.references.class_members)
        work = len(blocks.order) * (n_features + 12 * n_factors)
        state_bytes = 32 * (n_features + n_factors * n_classes)
        return [rows[part] for part in split_queries(len(rows), work, state_bytes)]
