"""Encoding of new rows: numbers in the training notation, and categories as indicators."""

import sys
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from separa._runtime.arguments import format_argument
from separa._runtime.arrays import FloatArray, IntArray
from separa._runtime.text import format_quoted_list
from separa._runtime.threads import map_threads, split_range
from separa.preprocessing.notation import (
    DEFAULT_NOTATION,
    MIN_RECURRING_CODE_DISTANCE,
    Notation,
    is_missing_code,
)
from separa.preprocessing.ranges import ACTIVE_SESSION, RangeCheck, TrainingRanges
from separa.preprocessing.value_parsing import (
    MISSING_TEXTS,
    compute_token_value,
    convert_to_string,
    factorize_texts,
    format_decimal_hint,
    is_word_token,
    normalize_text,
    parse_boolean,
)

MAX_CATEGORIES = 100

# Values are plausible for a column if they exceed its training magnitudes by at most this factor.
_MAX_PLAUSIBLE_RATIO = 3
# A column with larger training values holds percentage points, not fractions.
_MAX_FRACTION_MAGNITUDE = 10
_EXTREMES_BLOCK_SIZE = 2**19


@dataclass(frozen=True)
class NumberConverter:
    """Converter and range check for the numeric columns that a model uses.

    Attributes
    ----------
    ranges : TrainingRanges
        The training statistics of the columns.
    notations : dict
        The training notations by column index, where they affect the conversion.
    missing_codes : list of float
        The missing-value codes of the training data.
    """

    ranges: TrainingRanges
    notations: dict[int, Notation]
    missing_codes: list[float]

    @cached_property
    def _inlier_limits(self) -> tuple[FloatArray, FloatArray]:
        """Finite limits between which no value is an outlier or a missing-value code."""
        low, high = self.ranges.minimums, self.ranges.maximums
        margin = high * MIN_RECURRING_CODE_DISTANCE - low * MIN_RECURRING_CODE_DISTANCE
        max_float = sys.float_info.max
        with np.errstate(over="ignore"):
            return (
                np.maximum(low - margin, np.where(low >= 0, low / 2, -max_float)),
                np.minimum(high + margin, np.where(high < 0, high / 2, max_float)),
            )

    def is_passthrough_row(self, numbers: FloatArray) -> bool:
        """Return whether a single row is finite, and needs neither a conversion nor a check."""
        lower, upper = self._inlier_limits
        is_inlier = (numbers[0] >= lower) & (numbers[0] <= upper)
        return not self.notations and np.count_nonzero(is_inlier) == len(lower)

    def convert_numbers(
        self, numbers: FloatArray, notations: Mapping[int, Notation], *, check_range: bool
    ) -> FloatArray:
        """Return the numbers in the training notation, or ``numbers`` itself if nothing changes.

        ``notations`` describe ``numbers``. NaN marks a missing value in the input and the result.
        """
        result, token_assignments = numbers, {}
        if indices := sorted({*notations, *self.notations}):
            result = numbers.astype(np.float64)
            for index in indices:
                notation = notations.get(index, DEFAULT_NOTATION)
                token_assignments[index] = self._convert_column(result[:, index], index, notation)

        ranges, (lower, upper) = self.ranges, self._inlier_limits
        extremes = _compute_column_extremes(result)
        columns = np.flatnonzero((extremes[0] < lower) | (extremes[1] > upper))
        if len(columns):
            subset = result[:, columns]
            rows, offsets = np.nonzero((subset < lower[columns]) | (subset > upper[columns]))
            values, columns = subset[rows, offsets], columns[offsets]
            limits = np.array([ranges.minimums, ranges.maximums])
            if (is_code := is_missing_code(values, columns, limits, self.missing_codes)).any():
                result = result.copy()
                result[rows[is_code], columns[is_code]] = np.nan
                extremes = _compute_column_extremes(result)
            columns = columns[~is_code & ranges.find_outliers(values, columns)]
        if check_range:
            self._check_range(result, extremes, columns)
        for index, assignments in token_assignments.items():
            for row_indices, value in assignments:
                result[row_indices, index] = value
        return result

    def _check_range(self, numbers: FloatArray, extremes: FloatArray, outliers: IntArray) -> None:
        """Check the batch, or add it to the session. ``outliers`` holds each outlier's column."""
        if (session := ACTIVE_SESSION.get()) is None:
            if RangeCheck.is_needed(len(numbers), outliers):
                range_check = RangeCheck(self.ranges)
                range_check.add_batch(numbers, extremes, outliers)
                range_check.check_columns()
        elif session.check_range:
            range_check = session.range_checks.setdefault(self.ranges, RangeCheck(self.ranges))
            range_check.add_batch(numbers, extremes, outliers)

    def _convert_column(
        self, values: FloatArray, index: int, notation: Notation
    ) -> list[tuple[IntArray, float | FloatArray]]:
        """Rescale ``values`` in place, with NaN for tokens. Return each token's rows and value."""
        trained, name = self.notations.get(index, DEFAULT_NOTATION), self.ranges.names[index]
        low, high = self.ranges.minimums[index], self.ranges.maximums[index]
        if notation.is_boolean and not {low, high} <= {0, 1}:
            raise ValueError(
                f"Column {name!r} holds boolean words; expected numbers, as its training range is "
                f"{low:.6g} to {high:.6g}. Correct the values."
            )
        assignments: list[tuple[IntArray, float | FloatArray]] = []
        # A frame that has lost its attrs still holds the training values of its tokens.
        for token, value in (notation.token_values or trained.token_values).items():
            if len(row_indices := np.flatnonzero(values == value)):
                values[row_indices] = np.nan
                assignments.append((row_indices, self._get_token_value(token, index)))
        bound_rows = np.flatnonzero(np.isin(values, notation.bound_values))
        if notation.is_grouped:
            is_grouped = np.abs(values) >= 1000
            values[is_grouped] /= self._choose_grouping_divisor(values[is_grouped], index, notation)
        if notation.percent_divisor != trained.percent_divisor:
            session = ACTIVE_SESSION.get()
            factors = session.percent_factors if session else {}
            if (key := (self.ranges, index, notation.percent_divisor)) in factors:
                values *= factors[key]
            elif np.nansum(np.abs(values)):
                factors[key] = self._choose_percent_factor(values, index, notation, trained)
                values *= factors[key]
        if len(bound_rows):
            # The range check skips bounds. <0.1 maps to the value of a training token like <LOD.
            bounds = values[bound_rows]
            for token, value in trained.token_values.items():
                if not is_word_token(token):
                    is_below = token.startswith("<")
                    bounds[(bounds < low) if is_below else (bounds > high)] = value
            assignments.append((bound_rows, bounds))
            values[bound_rows] = np.nan
        return assignments

    def _get_token_value(self, token: str, index: int) -> float:
        token_values = self.notations.get(index, DEFAULT_NOTATION).token_values
        if token in token_values:
            return token_values[token]
        ranges = self.ranges
        value = compute_token_value(token, ranges.minimums[index], ranges.maximums[index])
        if is_word_token(token) and ACTIVE_SESSION.get() is None:
            warnings.warn(
                f"Column {ranges.names[index]!r} did not have the token {token!r} in training; it "
                f"is encoded as {value:.6g}, outside the measured values.",
                stacklevel=2,
            )
        return value

    def _choose_grouping_divisor(self, values: FloatArray, index: int, notation: Notation) -> float:
        """Return 1000 if the training range shows that 5,500 is 5.5, or 1 if it is 5500."""
        fits_larger, fits_smaller = self._compare_scales(values, index, 1000)
        if fits_larger and fits_smaller and notation.decimal is None:
            raise ValueError(
                f"Column {self.ranges.names[index]!r} has values such as '{values[0]:,.0f}', whose "
                "mark may be a decimal mark or a thousands separator. Convert the column to "
                f"numbers, or {format_decimal_hint()}"
            )
        return 1000 if fits_smaller and not fits_larger else 1

    def _choose_percent_factor(
        self, values: FloatArray, index: int, notation: Notation, trained: Notation
    ) -> float:
        """Return the factor that converts values with or without % to the training scale."""
        if notation.percent_divisor and trained.percent_divisor:
            return notation.percent_divisor / trained.percent_divisor
        low, high = self.ranges.minimums[index], self.ranges.maximums[index]
        factor = notation.percent_divisor or 100 / trained.percent_divisor
        fits_larger, fits_smaller = self._compare_scales(values * factor, index, 100)
        if fits_larger != fits_smaller:
            return factor if fits_larger else factor / 100
        if notation.percent_divisor and max(-low, high) > _MAX_FRACTION_MAGNITUDE:
            return factor
        if fits_larger and (factor != 1 or np.nanmedian(np.abs(values)) > max(-low, high, 1)):
            raise ValueError(
                f"Column {self.ranges.names[index]!r} may hold fractions or percentage points: "
                f"both fit its training range, {low:.6g} to {high:.6g}. Write the values "
                f"{'with' if trained.percent_divisor else 'without'} a % sign, as in training."
            )
        return 1

    def _compare_scales(self, values: FloatArray, index: int, divisor: float) -> tuple[bool, bool]:
        """Return whether ``values``, and ``values / divisor``, are plausible for the column."""
        magnitudes = np.abs(values)
        if not len(magnitudes := magnitudes[magnitudes > 0]):
            return True, False
        low, high = self.ranges.minimums[index], self.ranges.maximums[index]
        fits_larger = np.quantile(magnitudes, 0.75) / _MAX_PLAUSIBLE_RATIO <= max(-low, high)
        fits_smaller = np.median(magnitudes) / divisor * _MAX_PLAUSIBLE_RATIO >= max(low, -high)
        return bool(fits_larger), bool(fits_smaller)


def _compute_column_extremes(numbers: FloatArray) -> FloatArray:
    """Return the minimums and maximums of the columns, NaN excluded."""

    def compute_block(rows: slice) -> FloatArray:
        return np.array([np.fmin.reduce(numbers[rows]), np.fmax.reduce(numbers[rows])])

    if numbers.size <= _EXTREMES_BLOCK_SIZE:
        return compute_block(slice(None))
    blocks = split_range(len(numbers), max(256, _EXTREMES_BLOCK_SIZE // numbers.shape[1]))
    minimums, maximums = np.array(map_threads(compute_block, blocks)).swapaxes(0, 1)
    return np.array([np.fmin.reduce(minimums), np.fmax.reduce(maximums)])


class CategoryEncoder:
    """One-hot encoder for one column, given its training categories and their frequencies.

    A model from a file of format 1 (``is_format_1``) supports neither boolean spellings nor
    declared categories.
    """

    def __init__(self, categories: list[str], frequencies: FloatArray, is_format_1: bool) -> None:
        self._indices = {convert_to_string(text): index for index, text in enumerate(categories)}
        self._frequencies, self._is_format_1 = frequencies, is_format_1
        # Of two categories, the second determines the first.
        self._first_output = int(len(categories) == 2)
        self.output_categories = categories[self._first_output :]

    def encode_column(
        self, column: pd.Series, notation: Notation, *, should_warn: bool, should_raise: bool
    ) -> FloatArray:
        """Return the indicator columns, with the frequencies for missing and unseen values.

        With ``should_raise``, booleans in a column of two non-boolean categories raise ValueError.
        """
        texts, codes = factorize_texts(column)
        indices, category_count = self._find_indices(texts, notation), len(self._frequencies)
        unseen = _select_unseen_categories(texts, indices)
        if should_raise and category_count == 2 and not self._is_format_1 and max(indices) < 0:
            self._check_not_boolean(unseen, column.name)
        # With MAX_CATEGORIES, the rarer training categories are not stored either.
        if should_warn and unseen and category_count < MAX_CATEGORIES:
            warnings.warn(
                f"Column {column.name!r} has unseen categories {format_quoted_list(unseen)}; "
                "they are treated as missing values.",
                stacklevel=2,
            )
        elif should_warn and not unseen and max(indices) < 0 and category_count > 1:
            warn_empty_columns([column.name])
        table = np.eye(category_count + 1, category_count)
        # With one category, such as a check mark, the information lies in its absence.
        table[-1] = self._frequencies * (category_count > 1)
        return table[indices, self._first_output :].take(codes, axis=0)

    def find_unseen_categories(self, column: pd.Series, notation: Notation) -> list[str]:
        """Return the column's categories that match no training category, sorted."""
        texts = factorize_texts(column)[0]
        return _select_unseen_categories(texts, self._find_indices(texts, notation))

    def _check_not_boolean(self, unseen: list[str], name: Any) -> None:
        if {parse_boolean(text) for text in unseen} == {True, False}:
            raise ValueError(
                f"Column {name!r} holds {format_quoted_list(unseen)}; expected its training "
                f"categories {format_quoted_list(self._indices)}. Convert the values to those, or "
                f"use {format_argument('check_range', False)} to treat them as missing."
            )

    def _find_indices(self, texts: list[str], notation: Notation) -> list[int]:
        """Return each text's index among the categories; -1 if it is missing or unseen."""
        exact = self._indices
        if exact.keys() >= set(texts):
            return [exact[text] for text in texts]
        normalized = {}
        if not notation.is_declared or self._is_format_1:
            normalized = {_normalize_category(text): index for text, index in exact.items()}
        booleans = {parse_boolean(text): index for text, index in exact.items()}
        if None in booleans or len(booleans) < len(self._frequencies) or self._is_format_1:
            booleans = {}

        def find_variant(text: str) -> int:
            if text in MISSING_TEXTS:
                return -1
            boolean_index = booleans.get(parse_boolean(normalize_text(text)), -1)
            return normalized.get(_normalize_category(text), boolean_index)

        return [exact[text] if text in exact else find_variant(text) for text in texts]


def warn_empty_columns(names: Iterable[Any]) -> None:
    """Warn that the named columns have no value."""
    message = f"Every value is missing in column {format_quoted_list(names)}"
    warnings.warn(f"{message}; the values are imputed from the training data.", stacklevel=2)


def _select_unseen_categories(texts: list[str], indices: list[int]) -> list[str]:
    pairs = zip(texts, indices, strict=True)
    return sorted(text for text, index in pairs if index < 0 and text not in MISSING_TEXTS)


def _normalize_category(category: str) -> str:
    """Normalize a category and strip leading zeros, since a spreadsheet saves 02 as 2."""
    normalized = normalize_text(category)
    return normalized.lstrip("0") if normalized.isdecimal() else normalized
