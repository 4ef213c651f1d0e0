"""Training ranges of numeric columns, and the test for a column that arrives in other units."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import gammaln

from separa._runtime.arguments import format_argument
from separa._runtime.arrays import BoolArray, FloatArray, IntArray
from separa._runtime.text import format_count, format_quoted_list

# The accepted probability that a batch from the training distribution raises the error.
_RANGE_FALSE_ALARM_RATE = 0.01
# An outlier differs from the nearest training value by at least this factor, so a narrow range,
# such as that of a year or a density, tolerates drift.
_MIN_OUTLIER_RATIO = 1.5
_MIN_SCALE_RATIO = 10
_MIN_SCALE_VALUES = 20
_MIN_LOGARITHM_RATIO = 3
_MIN_RANGE_CLASS_SIZE = 10
_MAX_RANGE_SAMPLE_ROWS = 256
_MIN_WIDE_COLUMNS = 100


@dataclass(eq=False)
class TrainingRanges:
    """The training statistics of the numeric columns that a model uses.

    Attributes
    ----------
    names
        The column names, for messages.
    minimums, maximums, value_counts : arrays of shape (n_columns,)
    log_statistics : array of shape (n_columns, 3)
        The result of ``compute_log_statistics``.
    """

    names: Sequence[Any]
    minimums: FloatArray
    maximums: FloatArray
    value_counts: IntArray
    log_statistics: FloatArray

    def find_outliers(self, values: FloatArray, columns: IntArray) -> BoolArray:
        """Return a mask of the values that are far outside the range of their ``columns``."""
        low, high = self.minimums[columns], self.maximums[columns]
        with np.errstate(over="ignore"):
            width = high - low
            ratio = _MIN_OUTLIER_RATIO
            lower = np.minimum(low - width, np.minimum(low / ratio, low * ratio))
            upper = np.maximum(high / ratio, high * ratio)
            is_far = (values < lower) | (values > np.maximum(high + width, upper))
        # Division moves values toward zero, which may be less than one width away.
        is_shrunk = ((values > 0) & (values < low / 2)) | ((values < 0) & (values > high / 2))
        return (is_far | is_shrunk) & (width > 0)


def compute_log_statistics(numbers: FloatArray, y: Any) -> FloatArray:
    """Return three statistics of each column's log magnitudes, zeros and NaN excluded.

    They are the minimum and maximum class mean, and the standard deviation within classes. All are
    0 where they are unknown.
    """
    statistics = np.zeros((numbers.shape[1], 3))
    if y is None or len(numbers) < _MIN_SCALE_VALUES or np.asarray(y).size != len(numbers):
        return statistics
    labels = pd.factorize(np.asarray(y).ravel(), use_na_sentinel=False)[0]
    sizes, rows = np.bincount(labels), np.argsort(labels, kind="stable")
    if sizes[sizes < _MIN_RANGE_CLASS_SIZE].sum() > len(labels) / 10:  # unreliable class means
        return statistics
    ranks = np.arange(len(rows)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    rows = rows[ranks % np.repeat(1 + sizes // _MAX_RANGE_SAMPLE_ROWS, sizes) == 0]
    starts = np.flatnonzero(np.diff(labels[rows], prepend=-1))
    terms = _compute_log_terms(numbers[rows])
    counts, sums, squares = (np.add.reduceat(term, starts, dtype=np.float64) for term in terms)
    means = sums / np.maximum(counts, 1)
    degrees_of_freedom = np.maximum(counts - 1, 0).sum(axis=0)
    is_known = degrees_of_freedom >= _MIN_SCALE_VALUES
    variances = (squares - sums * means).sum(axis=0) / np.maximum(degrees_of_freedom, 1)
    min_means = means.min(axis=0, where=counts > 0, initial=np.inf)
    max_means = means.max(axis=0, where=counts > 0, initial=-np.inf)
    deviations = np.sqrt(np.maximum(variances, 0))
    statistics[is_known] = np.column_stack([min_means, max_means, deviations])[is_known]
    return statistics


def _compute_log_terms(numbers: FloatArray) -> tuple[BoolArray, FloatArray, FloatArray]:
    magnitudes = np.abs(numbers, dtype=np.float64)
    is_counted = magnitudes > 0
    logs = np.log(magnitudes, out=np.zeros_like(magnitudes), where=is_counted)
    return is_counted, logs, logs * logs


class RangeCheck:
    """Accumulator that compares new rows, batch by batch, with the training ranges."""

    def __init__(self, ranges: TrainingRanges) -> None:
        n_columns = len(ranges.minimums)
        self._ranges = ranges
        self._value_counts, self._outlier_counts = np.zeros((2, n_columns), np.intp)
        self._minimums, self._maximums = np.full((2, n_columns), np.nan)
        self._log_moments = np.zeros((3, n_columns))
        self._moments = np.zeros((2, n_columns))

    @staticmethod
    def is_needed(n_rows: int, outliers: IntArray) -> bool:
        """Return whether a single batch of this size and with these outliers could fail."""
        return n_rows >= _MIN_SCALE_VALUES or len(outliers) > 0

    def add_batch(self, numbers: FloatArray, extremes: FloatArray, outliers: IntArray) -> None:
        """Add rows with NaN for missing values. ``outliers`` holds each outlier's column."""
        self._value_counts += len(numbers) - np.count_nonzero(np.isnan(numbers), axis=0)
        self._outlier_counts += np.bincount(outliers, minlength=numbers.shape[1])
        self._minimums = np.fmin(self._minimums, extremes[0])
        self._maximums = np.fmax(self._maximums, extremes[1])
        stride = 1 + len(numbers) // (16 * _MAX_RANGE_SAMPLE_ROWS)
        sample = numbers[::stride].astype(np.float64)
        self._log_moments += [stride * terms.sum(axis=0) for terms in _compute_log_terms(sample)]
        with np.errstate(over="ignore", invalid="ignore"):
            self._moments += [stride * np.nansum(terms, axis=0) for terms in (sample, sample**2)]

    def check_columns(self) -> None:
        """Raise ValueError for a column in other units; warn if the rows are too few to tell."""
        is_mostly_outlying = 2 * self._outlier_counts > self._value_counts
        is_invalid = (is_mostly_outlying & self._is_significant()) | self._is_transformed()
        if is_invalid.any() and not self._is_local_variation(is_invalid):
            raise ValueError(
                f"{self._describe_columns(is_invalid)} Convert the values to the training units, "
                f"or use {format_argument('check_range', False)} to accept them unchanged."
            )
        if (is_reported := is_mostly_outlying | is_invalid).any():
            warnings.warn(f"{self._describe_columns(is_reported)} Check the units.", stacklevel=2)

    def _is_significant(self) -> BoolArray:
        """Return a mask of the columns whose outliers are too many to be chance."""
        # For any distribution, k of m new values exceed all of n training values with probability
        # C(m, k) / C(n + m, k).
        k, m, n = self._outlier_counts, self._value_counts, self._ranges.value_counts
        log_p = gammaln(m + 1) - gammaln(m - k + 1) + gammaln(n + m - k + 1) - gammaln(n + m + 1)
        # Ranks cannot exclude chance for a small training set, but a full order of magnitude can.
        low, high = self._ranges.minimums, self._ranges.maximums
        is_larger = self._minimums / _MIN_SCALE_RATIO > high
        is_smaller = (self._minimums > 0) & (self._maximums < low / _MIN_SCALE_RATIO)
        is_scaled = (low > high / 100) & (n >= _MIN_RANGE_CLASS_SIZE) & (is_larger | is_smaller)
        return (k > 1) & (is_scaled | (log_p < np.log(_RANGE_FALSE_ALARM_RATE / len(k))))

    def _is_local_variation(self, is_invalid: BoolArray) -> bool:
        """Return whether a few of many columns, such as pixels, have values usual in the rest."""
        if len(is_invalid) < _MIN_WIDE_COLUMNS or is_invalid.mean() > 0.1:
            return False
        low, high = np.median([self._ranges.minimums, self._ranges.maximums], axis=1)
        return bool(((self._maximums >= low / 2) & (self._minimums <= high))[is_invalid].all())

    def _is_transformed(self) -> BoolArray:
        """Return a mask of the columns that were rescaled or log-transformed within their range.

        A range from zero, or a very wide one, conceals such a transform. The magnitudes must differ
        from those of every class, and vary as the transformed training values would. Replicates of
        one extreme sample vary far less.
        """
        ranges = self._ranges
        min_mean, max_mean, deviation = ranges.log_statistics.T
        counts = np.maximum(self._log_moments[0], 1)
        log_mean, log_square = self._log_moments[1:] / counts
        shift = np.maximum(min_mean - log_mean, log_mean - max_mean)
        is_transformed = shift > np.maximum(np.log(_MIN_SCALE_RATIO), 2 * deviation)
        is_transformed &= log_square - log_mean**2 > (deviation / 2) ** 2

        is_smaller = min_mean - log_mean > np.maximum(np.log(_MIN_LOGARITHM_RATIO), deviation)
        max_deviation = 2 * deviation + max_mean - min_mean
        with np.errstate(over="ignore", invalid="ignore"):
            mean, square = self._moments / counts
            for log_base in np.log([2, np.e, 10]):
                offset = np.maximum(min_mean - mean * log_base, mean * log_base - max_mean)
                new_deviation = np.sqrt(square - mean**2) * log_base
                is_similar = (new_deviation > deviation / 2) & (new_deviation < max_deviation)
                is_transformed |= is_smaller & is_similar & (offset < deviation / 2)
        has_one_sign = (ranges.minimums >= 0) | (ranges.maximums <= 0)
        return is_transformed & has_one_sign & (counts >= _MIN_SCALE_VALUES) & (deviation > 0)

    def _describe_columns(self, is_reported: BoolArray) -> str:
        ranges = self._ranges
        index, *others = np.flatnonzero(is_reported).tolist()
        message = (
            f"Column {ranges.names[index]!r} is mostly far outside the usual training "
            f"values: training range {ranges.minimums[index]:.6g} to {ranges.maximums[index]:.6g}, "
            f"observed range {self._minimums[index]:.6g} to {self._maximums[index]:.6g}."
        )
        if others:
            names = format_quoted_list(ranges.names[other] for other in others)
            message += f" The same holds for {format_count(len(others), 'other column')}: {names}."
        return message


@dataclass
class InputSession:
    """The state that encoders share over the batches of one input.

    While it is active, encoders issue no warnings, and defer their range checks to
    ``check_columns``, so the result does not depend on the batch boundaries.
    """

    check_range: bool = True
    range_checks: dict[TrainingRanges, RangeCheck] = field(default_factory=dict)
    percent_factors: dict[Any, float] = field(default_factory=dict)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make this the session of the encoders that run in the ``with`` block."""
        token = ACTIVE_SESSION.set(self)
        try:
            yield
        finally:
            ACTIVE_SESSION.reset(token)

    def check_columns(self) -> None:
        """Run the deferred range checks on all batches so far."""
        for range_check in self.range_checks.values():
            range_check.check_columns()


ACTIVE_SESSION: ContextVar[InputSession | None] = ContextVar("input_session", default=None)


def suspend_input_checks() -> AbstractContextManager[None]:
    """Disable the range check and input warnings, as for folds that come from a single table."""
    return InputSession(check_range=False).activate()
