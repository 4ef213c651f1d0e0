"""The common representation of all table formats, and the removal of summary rows."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from separa._runtime.arguments import format_argument
from separa._runtime.arrays import FloatArray
from separa._runtime.text import format_count, format_quoted_list
from separa.io.limits import check_column_count
from separa.preprocessing.value_parsing import (
    convert_to_numbers,
    convert_to_string,
    factorize_texts,
    is_numeric_column,
    normalize_text,
)

MAX_BATCH_VALUES = 2**20
_MAX_SUMMARY_ROWS = 8
_MAX_SUMMARY_CHECK_COLUMNS = 20
_SUMMARY_ROW_LABEL = re.compile(
    r"(?:grand )?(?:totals?|sum|mean|average|avg|median|min(?:imum)?|max(?:imum)?|count"
    r"|sd|std|st\.? ?dev|standard deviation|variance|合计|总计|平均值?|标准差)[:：]?"
)

TextRow = list[str]
FrameReader = Callable[[set[int], bool], Iterator[pd.DataFrame]]


@dataclass(frozen=True)
class ReaderOptions:
    """The format arguments of `read_dataset`, and what the caller expects of the file.

    Attributes
    ----------
    sheet, encoding, separator, decimal, header, transpose
        The user's arguments. None means that the value is detected.
    expected_columns : sequence of str
        Column names from the arguments or the model, which help to locate the header.
    expected_decimal : str or None
        The decimal mark of the training file.
    missing : sequence of str
        Additional missing-value tokens.
    is_prediction : bool
        Whether ``expected_columns`` lists every column that will be used.
    """

    sheet: str | int | None = None
    encoding: str | None = None
    separator: str | None = None
    decimal: str | None = None
    header: int | None = None
    expected_columns: Sequence[str] = ()
    expected_decimal: str | None = None
    transpose: bool | None = None
    missing: Sequence[str] = ()
    is_prediction: bool = False

    def __post_init__(self) -> None:
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError as error:
            message = f"{format_argument('encoding', self.encoding)} is not a known encoding."
            raise ValueError(message) from error
        if self.decimal not in (None, ".", ","):
            parameter = format_argument("decimal")
            raise ValueError(f"{parameter} must be '.' or ','; got {self.decimal!r}.")
        if self.header is not None and (type(self.header) is not int or self.header < 0):
            parameter = format_argument("header")
            raise ValueError(f"{parameter} must be a row number or 0 (none); got {self.header!r}.")


@dataclass
class SourceTable:
    """An open table whose values have not been read yet.

    Attributes
    ----------
    column_names : list of str
        A distinct name for each column.
    read_frames : callable
        ``read_frames(text_indices, read_all)``, to be called once. It yields frames indexed by row
        number in the file: one frame if ``read_all``, otherwise batches. The columns in
        ``text_indices`` are not converted to numbers.
    label_index : int or None
        The index of the label column, if the format defines one.
    blank_indices : set of int
        The indices of the columns that have neither a name nor a value in the first rows.
    decimal : str or None
        The decimal mark, if it is known.
    is_matrix : bool
        Whether the format stores a numeric feature matrix and, separately, the labels.
    is_sparse : bool
        Whether columns are identified by index, and an omitted index means zero.
    identifiers, ignored, categorical : list of str
        The names of the columns whose role the file's metadata declares.
    missing_tokens : sequence of str
        The user's additional missing-value tokens.
    notes : list of str
        Notes for the user. Reading appends to them.
    """

    column_names: list[str]
    read_frames: FrameReader
    label_index: int | None = None
    blank_indices: set[int] = field(default_factory=set)
    decimal: str | None = None
    is_matrix: bool = False
    is_sparse: bool = False
    identifiers: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    categorical: list[str] = field(default_factory=list)
    missing_tokens: Sequence[str] = ()
    notes: list[str] = field(default_factory=list)


def make_column_names(headers: Sequence[object]) -> list[str]:
    """Return distinct names: ``column 3`` for an empty one, ``size (2)`` for a duplicate."""
    check_column_count(len(headers))
    names: dict[str, None] = {}
    duplicate_counts: Counter[str] = Counter()
    for number, header in enumerate(headers, 1):
        name = base = " ".join(convert_to_string(header).split()) or f"column {number}"
        while name in names:
            duplicate_counts[base] += 1
            name = f"{base} ({duplicate_counts[base] + 1})"
        names[name] = None
    return list(names)


def set_row_numbers(frame: pd.DataFrame, start: int = 1) -> pd.DataFrame:
    """Number the rows of ``frame`` from ``start``, in place, and return it."""
    frame.index = pd.RangeIndex(start, start + len(frame))
    return frame


def describe_items(
    verb: str, items: Collection, noun: str, qualifier: str = "", max_items: int = 6
) -> list[str]:
    """Return a note such as "Skipped 2 rows above the data: 1, 2.", or none without ``items``."""
    summary = f"{verb} {format_count(len(items), noun)} {qualifier}".rstrip()
    return [f"{summary}: {format_quoted_list(items, max_items)}."] if len(items) else []


def drop_summary_rows_from_batches(
    batches: Iterable[pd.DataFrame], decimal: str | None, notes: list[str]
) -> Iterator[pd.DataFrame]:
    """Yield a table's batches without the summary rows at its end, checked against all rows."""
    pending, earlier_moments = None, None
    for batch in batches:
        if pending is not None and len(batch) <= _MAX_SUMMARY_ROWS + 3:  # summaries may span both
            batch = pd.concat([pending, batch]) if len(batch) else pending
        elif pending is not None:
            moments = _compute_column_moments(_parse_leading_columns(pending, decimal))
            earlier_moments = moments if earlier_moments is None else earlier_moments + moments
            yield pending
        pending = batch
    if pending is not None:
        yield drop_summary_rows_from_frame(pending, decimal, notes, earlier_moments)


def drop_summary_rows_from_frame(
    frame: pd.DataFrame,
    decimal: str | None,
    notes: list[str],
    earlier_moments: FloatArray | None = None,
) -> pd.DataFrame:
    """Return ``frame`` without trailing rows labeled Total, Mean or similar.

    "Max" may be a name and "average" a grade, so one of those rows must also hold the sums or means
    of the rows above it. ``earlier_moments`` summarizes the preceding batches.
    """
    text = frame.iloc[-_MAX_SUMMARY_ROWS:].select_dtypes(exclude="number")
    has_summary_label = np.zeros(len(text), dtype=bool)
    for name, column in text.items():
        for index, value in enumerate(column):
            if isinstance(value, str) and _SUMMARY_ROW_LABEL.fullmatch(normalize_text(value)):
                value_ids = factorize_texts(frame[name])[1]
                has_summary_label[index] |= np.sum(value_ids == value_ids[index - len(text)]) == 1
    end = len(frame) - int(np.cumprod(has_summary_label[::-1]).sum())
    if not 3 <= end < len(frame) or not _has_aggregate_row(frame, end, decimal, earlier_moments):
        return frame
    notes += describe_items("Skipped", frame.index[end:], "summary row", "(totals or means)")
    return frame.iloc[:end]


def _has_aggregate_row(
    frame: pd.DataFrame, end: int, decimal: str | None, earlier_moments: FloatArray | None
) -> bool:
    """Return whether a row from ``end`` on holds mostly the sums or means of the rows above."""
    numbers = _parse_leading_columns(frame, decimal)
    moments, below = _compute_column_moments(numbers[:end]), numbers[end:]
    counts, sums, squares = moments if earlier_moments is None else moments + earlier_moments
    with np.errstate(all="ignore"):
        means = sums / counts
        deviations = np.sqrt(np.maximum(0, squares - sums * means) / (counts - 1))
        is_sum = np.abs(below - sums) <= np.abs(sums) / 1000
        is_mean = np.abs(below - means) <= deviations / 20
    return bool(((is_sum | is_mean).sum(axis=1) > np.isfinite(below).sum(axis=1) / 2).any())


def _parse_leading_columns(frame: pd.DataFrame, decimal: str | None) -> FloatArray:
    """Return the first columns as numbers, with NaN throughout those that hold anything else."""
    columns = frame.iloc[:, :_MAX_SUMMARY_CHECK_COLUMNS]
    numbers = np.full(columns.shape, np.nan, order="F")
    for index, (_, column) in enumerate(columns.items()):
        # The first rows suffice to skip a column of ids or labels.
        if is_numeric_column(column.iloc[:100]):
            with suppress(ValueError):  # the summary label, or a typo that is reported later
                numbers[:, index] = convert_to_numbers(column, decimal)
    return numbers


def _compute_column_moments(numbers: FloatArray) -> FloatArray:
    """Return each column's count, sum and sum of squares, without missing values."""
    is_finite = np.isfinite(numbers)
    values = numbers if is_finite.all() else np.where(is_finite, numbers, 0)
    with np.errstate(over="ignore"):
        squares = np.einsum("ij,ij->j", values, values)
        return np.array([is_finite.sum(axis=0), values.sum(axis=0), squares])
