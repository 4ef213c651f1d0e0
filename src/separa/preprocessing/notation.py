"""Column notations, missing-value codes, and the conversions of data frames that use them.

A notation records how a column was written. A parsed frame holds numbers, and its ``attrs`` hold
the notations, so that ``TableEncoder`` learns the same from a parsed frame as from the text.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_array

from separa._base.validation import convert_to_pandas, is_all_finite
from separa._runtime.arrays import BoolArray, FloatArray, IntArray
from separa.preprocessing.value_parsing import (
    ParsedNumbers,
    check_no_infinity,
    factorize_texts,
    find_recurring_words,
    is_missing_number,
    is_numeric_column,
    normalize_token,
    parse_boolean,
    parse_numbers,
    substitute_tokens,
)


def convert_to_frame(X: Any) -> pd.DataFrame:
    """Return a table or array as a data frame. Raise if it is empty."""
    X = convert_to_pandas(X)
    if not isinstance(X, pd.DataFrame):
        return pd.DataFrame(check_array(X, dtype=None, ensure_all_finite=False), copy=False)
    if X.empty:
        raise ValueError(f"Expected X with at least one row and one column, got shape {X.shape}.")
    return X


def take_columns(frame: pd.DataFrame, indices: IntArray) -> pd.DataFrame:
    """Return the columns at the indices, without a copy if they are consecutive."""
    if not len(indices) or (indices[1:] - indices[:-1] != 1).any():
        return frame.take(indices, axis=1)
    return frame if len(indices) == frame.shape[1] else frame.iloc[:, indices[0] : indices[-1] + 1]


def get_numeric_mask(frame: pd.DataFrame) -> BoolArray:
    """Return a mask of the integer and float columns."""
    return np.array([dtype.kind in "iuf" for dtype in frame.dtypes.tolist()], dtype=bool)


def get_text_columns(frame: pd.DataFrame) -> list[Any]:
    """Return the names of the columns whose dtype is neither integer nor float."""
    return frame.columns[~get_numeric_mask(frame)].tolist()


def convert_to_matrix(frame: pd.DataFrame) -> tuple[FloatArray, bool] | None:
    """Return floats with NaN for missing values, and whether there are none; None for text."""
    dtypes = set(frame.dtypes.tolist())
    if any(dtype.kind not in "iuf" for dtype in dtypes):
        return None
    if all(isinstance(dtype, np.dtype) for dtype in dtypes):
        numbers = frame.to_numpy()
        if numbers.dtype != np.float32:
            numbers = numbers.astype(np.float64, copy=False)
    else:
        numbers = frame.to_numpy(np.float64, na_value=np.nan)
    with np.errstate(over="ignore", invalid="ignore"):
        if is_all_finite(numbers):
            return numbers, True
    check_no_infinity(numbers, frame.index, frame.columns.tolist())
    return numbers, False


# Missing-value codes are repeated digits, such as -999, far from a column's other values.
_MISSING_CODE_MAGNITUDES = [
    *(9.0, 99.0, 99.9, 99.99, 999.25),  # the last is the null value of well logs
    *(float(digit * n) for n in range(3, 11) for digit in "789"),
    *(float("9" * (n - 1) + digit) for n in range(3, 11) for digit in "78"),
    *(float("9" * n + fraction) for n in range(3, 11) for fraction in (".9", ".99", ".999")),
]
_MISSING_CODES = np.sort([*_MISSING_CODE_MAGNITUDES[1:], *np.negative(_MISSING_CODE_MAGNITUDES)])
# Shorter codes are also plausible measurements, so they must recur.
_MIN_UNAMBIGUOUS_MAGNITUDE = 700
# The minimum distance from the other values, in widths of their range.
_MIN_CODE_DISTANCE = 3
MIN_RECURRING_CODE_DISTANCE = 0.5
# A positive value in more rows than this is a level or a saturated reading, not a code.
_MAX_POSITIVE_CODE_FRACTION = 1 / 3


def has_code_digits(values: FloatArray) -> BoolArray:
    """Return a mask of the values that are written like a missing-value code."""
    codes = _MISSING_CODES.astype(np.result_type(values.dtype, np.float32), copy=False)
    return codes[np.searchsorted(codes[:-1], values)] == values


def find_missing_codes(values: FloatArray, extremes: FloatArray) -> list[float]:
    """Return the missing-value codes among one column's values.

    ``extremes`` has the minimums and the maximums of all numeric columns of the table.
    """
    is_candidate = has_code_digits(values)
    measured = values[~is_candidate & ~np.isnan(values)]
    if not len(measured) or measured.min() == measured.max():
        return []
    low, high = float(measured.min()), float(measured.max())
    codes, counts = np.unique(values[is_candidate], return_counts=True)
    is_code = (counts > 1) | _is_unambiguous_code(codes)
    codes = codes.astype(np.float64)  # differences of unsigned integers would wrap
    is_code &= _is_isolated_code(codes, (low, high), counts > 2)
    is_code &= ~_is_common_magnitude(codes, extremes)
    # In a heavy tail, values exceed the maximum as that exceeds the median; a single one by more.
    positives = np.sort(measured[measured > 0])
    tail_ratio = min(high / float(positives[(len(positives) - 1) // 2]), 1e10) if high > 0 else 0.0
    tail_limit = min(high, 1e10) * tail_ratio ** np.where(counts > 1, 1, 2)
    is_rare = counts <= max(2, _MAX_POSITIVE_CODE_FRACTION * len(values))
    return codes[is_code & ((codes < 0) | ((codes > tail_limit) & is_rare))].tolist()


def is_missing_code(
    values: FloatArray, columns: IntArray, extremes: FloatArray, known_codes: Collection[float]
) -> BoolArray:
    """Return a mask of the new values that are codes, given the training ``extremes``."""
    is_code = has_code_digits(values)
    if is_code.any():
        codes = values[is_code]
        is_known = np.isin(codes, list(known_codes))
        is_standard = _is_unambiguous_code(codes) & ((codes < 0) | (np.floor(codes) % 10 == 9))
        is_isolated = _is_isolated_code(codes, extremes[:, columns[is_code]], is_known)
        is_common = _is_common_magnitude(codes, extremes)
        is_code[is_code] = (is_known | is_standard) & is_isolated & ~is_common
    return is_code


def _is_unambiguous_code(codes: FloatArray) -> BoolArray:
    return (np.abs(codes) >= _MIN_UNAMBIGUOUS_MAGNITUDE) | (codes == -99)


def _is_isolated_code(
    codes: FloatArray, limits: FloatArray | tuple[float, float], is_recurring: BoolArray
) -> BoolArray:
    """Return a mask of the codes that are far from the range given by ``limits``."""
    minimum, maximum = limits
    distance = np.maximum(minimum - codes, codes - maximum)
    is_certain = is_recurring & (np.abs(codes) >= _MIN_UNAMBIGUOUS_MAGNITUDE)
    min_distance = np.where(is_certain, MIN_RECURRING_CODE_DISTANCE, _MIN_CODE_DISTANCE)
    is_far = (distance / min_distance > maximum - minimum) & (distance > np.abs(codes) / 2)
    return is_far | ((codes < 0) & (minimum >= 0))


def _is_common_magnitude(codes: FloatArray, extremes: FloatArray) -> BoolArray:
    """Return whether each code lies inside the range of many columns, as 99 does among pixels."""
    minimums, maximums = extremes[:, ~has_code_digits(extremes).any(axis=0)]
    distinct, indices = np.unique(codes, return_inverse=True)
    column_counts = ((minimums < distinct[:, None]) & (distinct[:, None] < maximums)).sum(axis=1)
    return column_counts[indices] >= np.clip(len(minimums) / 2, 8, 50)


@dataclass(frozen=True)
class Notation:
    """The notation of one column.

    Attributes
    ----------
    decimal
        The decimal mark of a column that was parsed from text, if it is known.
    percent_divisor
        The divisor of numbers with a percent sign: 100 or 1. 0 if most have no sign.
    is_grouped
        Whether the column's only marks were read as thousands separators, but are ambiguous.
    is_boolean
        Whether words such as yes and no were read as 1 and 0.
    is_declared
        Whether the file declares the categories, so that each is taken as written.
    token_values
        The number that represents each token. No measured value of the column equals it.
    bound_values
        The numbers that represent bounds such as ``<0.1``.
    missing_codes
        The numbers that were read as missing values.
    """

    decimal: str | None = None
    percent_divisor: int = 0
    is_grouped: bool = False
    is_boolean: bool = False
    is_declared: bool = False
    token_values: dict[str, float] = field(default_factory=dict)
    bound_values: list[float] = field(default_factory=list)
    missing_codes: list[float] = field(default_factory=list)

    @property
    def is_conversion_needed(self) -> bool:
        """Whether the parsed numbers may need conversion to a model's training notation."""
        has_tokens = self.token_values or self.bound_values
        return bool(has_tokens or self.percent_divisor or self.is_grouped or self.is_boolean)


DEFAULT_NOTATION = Notation()
# Assignment is faster for a few columns, but quadratic for many.
_MAX_ASSIGNED_COLUMNS = 8


class _SharedDict(dict):
    """A value for ``frame.attrs``, which pandas would otherwise deep-copy in every operation."""

    def __deepcopy__(self, memo: object) -> Self:
        return self


def get_notations(frame: pd.DataFrame) -> dict[Any, Notation]:
    """Return the recorded notations by column name."""
    stored = frame.attrs.get("notations", {})
    return {name: Notation(**fields) for name, fields in stored.items() if name in frame.columns}


def set_notations(frame: pd.DataFrame, notations: Mapping[Any, Notation]) -> None:
    """Record the notations as JSON values, since pandas writes ``attrs`` to Parquet files."""
    stored = {name: vars(entry) for name, entry in notations.items() if entry != DEFAULT_NOTATION}
    if stored or "notations" in frame.attrs:
        frame.attrs["notations"] = _SharedDict(stored)


def replace_columns(frame: pd.DataFrame, columns: Mapping[Any, Any]) -> pd.DataFrame:
    """Return the frame with new values in some columns, and the same ``attrs``."""
    if not columns:
        return frame
    if len(columns) <= _MAX_ASSIGNED_COLUMNS:
        result = frame.copy(deep=False)
        for name, values in columns.items():
            result[name] = values
        return result
    parts = [frame.drop(columns=list(columns)), pd.DataFrame(columns, frame.index)]
    result = pd.concat(parts, axis=1)[frame.columns]
    result.columns = frame.columns
    result.attrs = frame.attrs
    return result


def mask_missing_tokens(frame: pd.DataFrame, missing_tokens: Sequence[str]) -> pd.DataFrame:
    """Return the frame with nulls for the tokens, compared as text and as numbers."""
    if not len(missing_tokens):
        return frame
    keys = set(map(_normalize_missing_token, missing_tokens))
    numbers = [key for key in keys if isinstance(key, float)]
    is_numeric = get_numeric_mask(frame)
    numeric = frame.iloc[:, is_numeric]
    is_missing = np.isin(numeric.to_numpy(np.float64, na_value=np.nan), numbers)
    masked = {
        numeric.columns[index]: numeric.iloc[:, index].mask(is_missing[:, index]).array
        for index in np.flatnonzero(is_missing.any(axis=0))
    }
    for name, column in frame.iloc[:, ~is_numeric].items():
        texts, codes = factorize_texts(column)
        if any(is_token := [_normalize_missing_token(text) in keys for text in texts]):
            masked[name] = column.mask(np.array(is_token)[codes]).array
    return replace_columns(frame, masked)


def _normalize_missing_token(text: str) -> str | float:
    try:
        return float(text.replace(",", ".").replace("−", "-"))
    except ValueError:
        return text.strip().casefold()


def parse_number_columns(frame: pd.DataFrame, *, skip_invalid: bool = False) -> pd.DataFrame:
    """Return a training frame in which each column of numbers as text is parsed.

    With ``skip_invalid``, a column with an unparsable value stays text instead of raising.
    """
    names = [name for name in get_text_columns(frame) if is_numeric_column(frame[name])]
    if not names:
        return frame
    words = find_recurring_words(frame[name] for name in names)
    parsed, notations = {}, get_notations(frame)
    for name in names:
        try:
            parsed[name], notations[name] = parse_training_column(frame[name], None, words)
        except ValueError:
            if not skip_invalid:
                raise
    if parsed:
        set_notations(frame := replace_columns(frame, parsed), notations)
    return frame


def parse_training_column(
    column: pd.Series, decimal: str | None, words: Collection[str]
) -> tuple[FloatArray, Notation]:
    """Parse a column of numbers, in which ``words`` and the standard tokens may occur."""
    parsed = parse_numbers(column, decimal, words)
    if np.isnan(parsed.values).all():
        return parsed.values, DEFAULT_NOTATION
    return _split_values_and_notation(parsed, {})


def parse_new_column(
    column: pd.Series, decimal: str | None, words: Collection[str], trained: Notation
) -> tuple[FloatArray, Notation]:
    """Parse a column that was numeric in training, with the training values for its tokens."""
    if column.dtype.kind == "O":
        texts, codes = factorize_texts(column)
        present = [text for text in texts if not is_missing_number(text)]
        is_boolean = all(parse_boolean(text) is not None for text in present)
        is_boolean = is_boolean and not all(map(str.isdecimal, present))
        if is_boolean and not any(normalize_token(text) in words for text in present):
            values = np.array([parse_boolean(text) for text in texts], np.float64)
            return values[codes], Notation(is_boolean=True)
    parsed = parse_numbers(column, decimal, words, default_mark=trained.decimal or ".")
    return _split_values_and_notation(parsed, trained.token_values)


def _split_values_and_notation(
    parsed: ParsedNumbers, token_values: Mapping[str, float]
) -> tuple[FloatArray, Notation]:
    values, token_values = substitute_tokens(parsed, token_values)
    notation = Notation(parsed.decimal, parsed.percent_divisor, parsed.is_grouped)
    return values, replace(notation, token_values=token_values, bound_values=parsed.bound_values)
