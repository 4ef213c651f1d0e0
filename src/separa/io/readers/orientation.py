"""Detection and reading of transposed tables, whose samples are columns and features are rows.

The criteria, strongest first: the expected names are in the first column; a row holds the class
labels; the first column is the axis of spectra that fill the other columns.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import median

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from separa._runtime.arguments import format_argument
from separa._runtime.arrays import FloatArray, IntArray
from separa._runtime.text import format_quoted_list
from separa.io.limits import check_table_size
from separa.io.readers.dialect import NULL_TOKENS, has_only_decimal_literals
from separa.io.readers.labels import has_label_name
from separa.io.readers.table import ReaderOptions, SourceTable, TextRow, make_column_names
from separa.preprocessing.identifier_rules import has_identifier_name, is_unnamed_column
from separa.preprocessing.value_parsing import (
    is_missing_number,
    is_number,
    is_number_like,
    normalize_text,
)

_MAX_HEADER_SCAN_ROWS = 12
_GRID_SAMPLE_ROWS = 60
_GRID_SAMPLE_COLUMNS = 40
_TRANSPOSE_HINT_ROWS = 25
_MIN_SPECTRAL_AXIS_LENGTH = 8
_MIN_TRANSPOSED_SAMPLES = 12
_TRANSPOSE_BLOCK_VALUES = 2**18
_FLOAT_PATTERN = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


@dataclass(frozen=True)
class TextGrid:
    """All fields of a table as text, with each row's number in the file."""

    fields: pa.Table
    row_numbers: IntArray

    def __len__(self) -> int:
        return len(self.fields)

    @classmethod
    def from_rows(cls, rows: Sequence[TextRow], row_numbers: Sequence[int]) -> TextGrid:
        """Build a grid from rows of equal length."""
        columns = [pa.array(column, pa.string()) for column in zip(*rows, strict=True)]
        return cls(pa.table(columns, list(map(str, range(len(columns))))), np.array(row_numbers))

    def get_rows(self, indices: Iterable[int]) -> list[TextRow]:
        """Return the stripped fields of the rows at ``indices``."""
        selected = self.fields.take(pa.array(indices, pa.int64()))
        rows = zip(*(column.to_pylist() for column in selected.itercolumns()), strict=True)
        return [[field.strip() for field in row] for row in rows]

    def get_column(self, index: int) -> list[str]:
        """Return the stripped fields of one column."""
        return [field.strip() for field in self.fields[index].to_pylist()]

    def sample_rows(self) -> list[TextRow]:
        """Return the first and last rows, and evenly spaced ones between them."""
        indices = np.arange(len(self))
        spaced = indices[:: max(1, len(self) // _GRID_SAMPLE_ROWS)]
        return self.get_rows(np.unique([*indices[:_MAX_HEADER_SCAN_ROWS], *spaced, *indices[-3:]]))


def select_table_rows(rows: Sequence[TextRow]) -> dict[int, TextRow]:
    """Return the rows from the first that spans the table, by index and with equal lengths."""
    filled = {index: row for index, row in enumerate(rows) if any(row)}
    lower = list(filled.values())[len(filled) // 2 :][-20:]
    if not lower:
        return {}
    width = max(Counter(map(len, lower)).items(), key=lambda item: item[::-1])[0]
    used_count = median(len(row) - row.count("") for row in lower)
    selected: dict[int, TextRow] = {}
    for index, row in filled.items():
        if not selected:
            is_comment = row[0].startswith("#") and len(row) != width
            if is_comment or 2 * sum(map(bool, row)) < used_count or not any(row[1:]):
                continue
            if len(row) == width - 1 > 1:  # R writes no header for its row names
                row = ["", *row]
        if len(row) >= width and not any(row[width:]):
            selected[index] = row[:width]
    return selected


def has_known_header(rows: Sequence[TextRow], options: ReaderOptions) -> bool:
    """Return whether one of the rows names a label or an expected column after its first field."""
    expected = set(options.expected_columns)
    return any(
        any(name in expected and not is_number(name) for name in row[1:])
        or any(map(has_label_name, row[1:2] + row[1:][-1:]))
        for row in filter(None, rows[:_MAX_HEADER_SCAN_ROWS])
    )


def is_transposed_table(
    rows: Sequence[TextRow], load_grid: Callable[[], TextGrid], options: ReaderOptions
) -> bool:
    """Return whether the samples are the columns.

    ``rows`` are the first rows of the file, and perhaps the last. ``load_grid`` reads all of it,
    and is called only if they are inconclusive.
    """
    if options.transpose is not None:
        return options.transpose
    if options.header == 0 or _has_samples_in_rows(rows, options):
        return False
    table = list(select_table_rows(rows[max(0, (options.header or 0) - 1) :]).values())
    if len(table) < 2 or not _has_row_names(table):
        return False
    expected = [name for name in options.expected_columns if not is_unnamed_column(name)]
    with suppress(ValueError):  # a malformed row, which the ordinary reader reports
        in_header, in_column = _count_name_matches(expected, table)
        if in_header or (in_column and not _has_row_counter(table)):
            return in_column > in_header
        if any(has_label_name(name) for name in table[0][1:][:1000]):
            return False
        if _has_class_row(table, expected):
            return True
        # The remaining criteria need expected names or an axis.
        has_axis = _has_spectral_axis(table)
        if not (expected or has_axis) or _has_class_column(table) or _has_row_counter(table):
            return False
        if expected and _is_text_row(table[0]):
            row_names = set(map(_normalize_axis_name, load_grid().get_column(0)))
            row_names -= {_normalize_axis_name(row[0]) for row in table}  # already counted
            if not row_names.isdisjoint(map(_normalize_axis_name, expected)):
                return True
        return has_axis and _has_similar_curves(table, load_grid().sample_rows())
    return False


def is_orientation_ambiguous(rows: Sequence[TextRow], options: ReaderOptions) -> bool:
    """Return whether a table without labels could equally be a matrix of features by samples."""
    is_determined = options.transpose is not None or options.is_prediction
    if is_determined or _has_samples_in_rows(rows, options):
        return False
    table = list(select_table_rows(rows).values())
    if len(table) < 4 or len(table[0]) < 4 or not _has_row_names(table):
        return False
    has_expected_names = any(_count_name_matches(options.expected_columns, table))
    if has_expected_names or any(map(has_label_name, table[0][1:1000])):
        return False
    if all(is_number(row[0]) for row in table[1:]):
        is_axis = _is_monotonic([row[0] for row in table[1:]])
        return is_axis and bool(table[0][0]) and _has_serial_names(table[0])
    is_serial = len(set(map(_remove_digits, table[0][1:]))) == 1 or _is_class_row(table[0][1:])
    table = table[:_TRANSPOSE_HINT_ROWS]
    return is_serial or not (_has_class_column(table) or _has_column_effects(table))


def format_transpose_hint() -> str:
    """Return the note for a table whose orientation is ambiguous."""
    argument = format_argument("transpose", True)
    return f"Read each row as a sample. If the samples are the columns, pass {argument}."


def _is_class_row(fields: Sequence[str]) -> bool:
    """Return whether the fields are words that repeat, as class labels do."""
    counts = Counter(field for field in fields if not is_missing_number(field))
    total = counts.total()
    is_repeated = 2 <= len(counts) <= total / 2 and total > len(fields) / 2
    return is_repeated and 2 * sum(n for field, n in counts.items() if is_number(field)) < total


def _is_monotonic(fields: Sequence[str]) -> bool:
    steps = np.diff([_parse_float(field) for field in fields])
    return len(steps) > 1 and bool((steps > 0).all() or (steps < 0).all())


def _parse_float(field: str) -> float:
    """Return the number under either decimal mark, or NaN."""
    try:
        return float(field.replace(",", "."))
    except ValueError:
        return np.nan


def _remove_digits(name: str) -> str:
    return re.sub(r"\d+", "", name)


def _normalize_axis_name(name: str) -> str | float:
    number = _parse_float(name)
    return number if np.isfinite(number) else normalize_text(name)


def _is_text_row(row: TextRow) -> bool:
    if has_only_decimal_literals(row[1:][-_GRID_SAMPLE_COLUMNS:]):
        return False
    fields = [field for field in row[1:][-_GRID_SAMPLE_COLUMNS:] if not is_missing_number(field)]
    return 2 * sum(map(is_number_like, fields)) < len(fields)


def _has_samples_in_rows(rows: Sequence[TextRow], options: ReaderOptions) -> bool:
    """Return whether the header or a few rows rule out a transposed table, as most do."""
    if has_known_header(rows, options):
        return True
    middle = [row for row in rows[len(rows) // 2 :][:12] if len(row) > 1 and any(row)]
    if len(middle) < 5 or options.expected_columns:
        return False
    if any(has_label_name(row[0]) for row in rows[1:_MAX_HEADER_SCAN_ROWS] if row):
        return False
    return not any(is_missing_number(row[-1]) or is_number_like(row[-1]) for row in middle)


def _has_row_names(table: list[TextRow]) -> bool:
    """Return whether the first column could name features: it is distinct, and not measured."""
    names = [row[0] for row in table[1 : _GRID_SAMPLE_ROWS + 1]]
    if len(set(names)) < 0.8 * len(names):
        return False
    numbers = names if has_only_decimal_literals(names) else list(filter(is_number, names))
    is_text_or_axis = len(numbers) < len(names) or _is_monotonic(numbers)
    return is_text_or_axis or not _is_text_row(["", table[0][0]])


def _has_row_counter(table: list[TextRow]) -> bool:
    numbers = [_parse_float(row[0]) for row in table[:_GRID_SAMPLE_ROWS] if row[0].isdecimal()]
    is_consecutive = len(numbers) > 1 and np.median(np.diff(numbers)) == 1
    return bool(is_consecutive and numbers[0] <= 1 and len(numbers) >= len(table[:20]) - 1)


def _count_name_matches(names: Sequence[str], table: list[TextRow]) -> tuple[int, int]:
    """Count the names in the best header row and in the first column, without the corner."""
    if not names:
        return 0, 0
    keys = set(map(_normalize_axis_name, names))
    headers = [table[0], *filter(_is_text_row, table[1:_MAX_HEADER_SCAN_ROWS])]
    in_header = max(len(keys.intersection(map(_normalize_axis_name, row[1:]))) for row in headers)
    # The first field of a second header row names a column, unless the row holds classes.
    row_names = [
        row[0]
        for index, row in enumerate(table)
        if index and (not _is_text_row(row) or _is_annotation_row(table, index))
    ]
    return in_header, len(keys.intersection(map(_normalize_axis_name, row_names)))


def _is_annotation_row(table: list[TextRow], index: int) -> bool:
    """Return whether a text row describes samples that the first row names."""
    if table[index][0] and has_identifier_name(table[0][0]):
        return True
    names = [name for name in table[0][1:] if name]
    is_grouped = 2 * len(set(names)) <= sum(map(bool, table[index][1:]))
    return not 0 < index < _MAX_HEADER_SCAN_ROWS or not is_grouped or not _is_text_row(table[0])


def _has_class_row(table: list[TextRow], expected: list[str]) -> bool:
    """Return whether some row holds the samples' classes."""
    is_corner_expected = normalize_text(table[0][0]) in map(normalize_text, expected)
    for index, row in enumerate(table):
        if len(set(row)) > len(row) // 2 + 5:  # too many distinct values for classes
            continue
        is_named = has_label_name(row[0]) or (is_corner_expected and not index)
        if not (is_named or _is_text_row(row[:8])):
            continue
        fields = [field for field in row[1:] if field]
        # Repeated names under a row of group names are a multi-row header.
        if not _is_annotation_row(table, index):
            continue
        is_repeated = 2 * len(set(fields)) <= len(fields) + 1
        if is_named and is_repeated and (index or not _has_class_column(table)):
            return True
        if not _is_class_row(fields) or _has_class_column(table) or _has_row_counter(table):
            continue
        has_axis = _has_spectral_axis(table)
        if has_axis and not index:
            return True
        # Units, or groups above the names, also repeat, but their columns differ in scale.
        has_samples = (has_axis and row[0]) or _has_sample_header(table, index)
        if has_samples and not _has_column_effects(table):
            return True
    return False


def _has_sample_header(table: list[TextRow], class_index: int) -> bool:
    """Return whether the header around a row of repeated words names samples, not features."""
    corner, *fields = table[class_index]
    if not corner or has_identifier_name(corner):
        return False
    names = [name for name in table[0 if class_index else 1][1:] if name]
    if class_index or _is_text_row(table[1]):
        is_distinct = 2 * len(set(names)) > len(names)
        is_sample_like = _has_serial_names(["", *names]) or len(names) >= _MIN_TRANSPOSED_SAMPLES
        return is_distinct and is_sample_like
    period = len(set(fields))
    return fields[period:] != fields[:-period]  # unlike area, width, area, width


def _get_data_rows(table: list[TextRow]) -> list[TextRow]:
    return [row for row in table[1:][-_GRID_SAMPLE_ROWS:] if not _is_text_row(row[:8] + row[-8:])]


def _sample_column_indices(width: int) -> list[int]:
    return sorted({*range(1, width, 1 + width // _GRID_SAMPLE_COLUMNS), width - 1})


def _has_class_column(table: list[TextRow]) -> bool:
    """Return whether a column holds text, or far fewer distinct numbers than the others."""
    rows = _get_data_rows(table)
    if len(rows) < 2:
        return True
    indices = _sample_column_indices(len(table[0]))
    columns = [[row[j] for row in rows if not is_missing_number(row[j])] for j in indices]
    columns = [column for column in columns if column]
    if not columns or any(not any(map(is_number_like, column)) for column in columns):
        return True
    level_counts = [len(set(column)) for column in columns]
    return bool(min(level_counts[0], level_counts[-1]) <= np.median(level_counts) / 4)


def _parse_sampled_matrix(table: list[TextRow]) -> FloatArray:
    """Return a sample of the numbers, without empty columns and incomplete rows."""
    indices = _sample_column_indices(len(table[0]))
    matrix = np.array([[_parse_float(row[j]) for j in indices] for row in _get_data_rows(table)])
    matrix = matrix.reshape(-1, len(indices))
    matrix = matrix[:, np.isfinite(matrix).sum(axis=0) > len(matrix) / 2]
    return matrix[np.isfinite(matrix).all(axis=1)]


def _has_column_effects(table: list[TextRow]) -> bool:
    """Return whether the columns differ in level more than the rows do, as features would."""
    matrix = _parse_sampled_matrix(table)
    if min(matrix.shape) < 2:
        return False
    row_variance, column_variance = (np.median(matrix, axis=axis).var() for axis in (1, 0))
    residuals = matrix - matrix.mean(axis=0) - matrix.mean(axis=1, keepdims=True) + matrix.mean()
    return bool(column_variance > max(row_variance, residuals.var()))


def _has_spectral_axis(table: list[TextRow]) -> bool:
    """Return whether the first column is evenly spaced, and not an id, a year or a time from 0."""
    fields = [row[0] for row in table[:_GRID_SAMPLE_ROWS] if is_number(row[0])]
    is_too_short = len(fields) < _MIN_SPECTRAL_AXIS_LENGTH
    if is_too_short or has_identifier_name(table[0][0]) or not _is_monotonic(fields):
        return False
    values = np.array([_parse_float(field) for field in fields])
    steps = np.abs(np.diff(values))
    step = np.median(steps)
    is_even = np.mean(np.abs(steps - step) <= step / 4) > 0.6 and steps[0] < 2 * step
    is_year = step == 1 and 1900 <= values[0] <= 2100 and not _has_serial_names(table[0])
    # With the axis in the header, the first column is a condition, such as a temperature.
    has_axis_header = _is_monotonic(table[0][1:]) and _parse_float(table[0][1]) > 1
    return bool(is_even and 2 * step < abs(values[0]) < 1e5 and not (is_year or has_axis_header))


def _has_serial_names(header: TextRow) -> bool:
    """Return whether most names repeat or differ only in their digits."""
    names = [name for name in header[1:][:1000] if name]
    return 2 * len(set(map(_remove_digits, names))) <= len(names)


def _has_similar_curves(top_rows: list[TextRow], sampled_rows: list[TextRow]) -> bool:
    """Return whether the columns are smooth and correlated, as spectra of one material are."""
    matrix = _parse_sampled_matrix(sampled_rows)
    steps = np.diff(_parse_sampled_matrix(top_rows), axis=0)
    is_too_small = len(matrix) < _MIN_SPECTRAL_AXIS_LENGTH or matrix.shape[1] < 3
    if is_too_small or not np.ptp(matrix, axis=0).all():
        return False
    # Between independent samples, the median step is about one standard deviation.
    if not steps.size or np.median(np.abs(steps)) > np.median(matrix.std(axis=0)) / 2:
        return False
    correlations = np.atleast_2d(np.corrcoef(matrix.T))[np.triu_indices(matrix.shape[1], 1)]
    return bool(np.quantile(correlations, 0.75) > 0.8)


def open_transposed(grid: TextGrid, decimal: str | None, options: ReaderOptions) -> SourceTable:
    """Open the grid with a sample for each column, numbered as the file's columns are."""
    check_table_size(grid.fields.num_columns, len(grid))
    sampled = grid.sample_rows()
    name_index, sample_indices, notes = _classify_grid_columns(sampled, grid)
    if not sample_indices:
        raise ValueError("Expected samples in the columns after the first, but they are empty.")
    fields = grid.fields.select(sample_indices)
    headers = [""] * len(grid) if name_index is None else grid.get_column(name_index)
    numbers, is_text = _parse_grid_numbers(fields, decimal)
    samples = TextGrid(fields, grid.row_numbers)

    word_indices = np.flatnonzero(is_text & np.isnan(numbers).all(axis=1)).tolist()[:100]
    text_rows = dict(zip(word_indices, samples.get_rows(word_indices), strict=True))
    class_rows = [index for index, row in text_rows.items() if _is_class_row(row)]
    # Above a row of classes, repeated names are subjects with replicates.
    if len(class_rows) > 1 and class_rows[0] == 0 and has_identifier_name(headers[0] or "id"):
        del class_rows[0]
    header_index = next((i for i in text_rows if i < 3 and i not in class_rows), None)
    expected = set(map(normalize_text, options.expected_columns))
    # Numeric ids may lie below the row of labels.
    is_named = has_label_name(headers[0]) or normalize_text(headers[0]) in expected
    is_label_first = 0 in class_rows or (is_named and 2 * len(set(numbers[0])) <= len(numbers[0]))
    first = int(is_label_first and len(grid) > 2)
    if options.header == 0:
        header_index = None
    elif header_index is None and _is_numeric_id_row(headers[first:], numbers[first]):
        header_index = first
    if header_index is not None and has_label_name(headers[header_index]):
        header_index = None  # the classes of a few samples need not repeat
    if header_index is not None:
        is_text[header_index] = True
        # The corner describes the first column, as "Wavenumber" does, or else the first row.
        corner = headers[header_index]
        if normalize_text(corner) not in expected and not has_identifier_name(corner):
            headers[header_index] = "sample"
    label = None
    is_outer = len(class_rows) == 1 and class_rows[0] in (0, 1, len(grid) - 1)
    if is_outer and not any(map(has_label_name, headers[:100] + headers[-100:])):
        label = class_rows[0]
        is_axis_name = label == 0 and header_index is None and _is_monotonic(headers[1:20])
        is_expected = normalize_text(headers[label]) in expected
        if not headers[label] or (is_axis_name and not is_expected):
            headers[label] = "class"
    names = make_column_names(headers)

    def read_frames(text_indices: set[int], read_all: bool) -> Iterator[pd.DataFrame]:
        indices = sorted({*text_indices, *np.flatnonzero(is_text).tolist()})
        frame = pd.DataFrame(numbers.T, copy=False)
        if indices:
            text = pd.DataFrame(np.array(samples.get_rows(indices), np.object_).T, columns=indices)
            frame = pd.concat([frame.drop(columns=indices), text], axis=1)[range(len(names))]
        yield frame.set_axis(np.array(sample_indices) + 1)

    hint = "" if options.transpose else f" Pass {format_argument('transpose', False)} to override."
    notes.append(f"Read each column as a sample, so row numbers refer to the file's columns.{hint}")
    ids = [] if header_index is None else [names[header_index]]
    return SourceTable(names, read_frames, label, decimal=decimal, identifiers=ids, notes=notes)


def _classify_grid_columns(
    rows: list[TextRow], grid: TextGrid
) -> tuple[int | None, list[int], list[str]]:
    """Return the index of the column of feature names, the samples' indices, and notes."""
    columns = list(zip(*rows, strict=True))
    used = [j for j, column in enumerate(columns) if any(column) or any(grid.get_column(j))]
    name_index = used.pop(0) if not _is_sample_column([columns[j] for j in used]) else None
    has_numbers = [any(map(is_number_like, columns[j][:0:-1])) for j in used]
    # Among columns of numbers, a column of words describes the features.
    text_columns = [j for j, is_numeric in zip(used, has_numbers, strict=True) if not is_numeric]
    counts = {j: sum(not is_missing_number(field) for field in columns[j]) for j in text_columns}
    descriptions = [j for j, count in counts.items() if count > len(rows) / 2]
    if not descriptions or not any(has_numbers):
        return name_index, used, []
    skipped = format_quoted_list(columns[j][0] or j + 1 for j in descriptions)
    note = f"Skipped the columns that describe the features: {skipped}."
    return name_index, [j for j in used if j not in descriptions], [note]


def _is_sample_column(columns: list[tuple[str, ...]]) -> bool:
    """Return whether the first column holds a sample's values, so that features have no names."""
    corner, *fields = columns[0]
    values = [field for field in fields if not is_missing_number(field)]
    numbers = list(filter(is_number, values))
    if not corner or 2 * len(numbers) <= len(values) or _is_monotonic(numbers):
        return False
    stems = {_remove_digits(column[0]) for column in columns[1:]}
    return is_number(corner) or _remove_digits(corner) in stems


def _is_numeric_id_row(headers: list[str], first_row: FloatArray) -> bool:
    """Return whether a first row of numbers identifies the samples."""
    if not any(headers):
        return False
    is_above_axis = not is_number(headers[0]) and sum(map(is_number, headers[1:5])) >= 3
    steps = set(np.diff(first_row).tolist())
    is_counter = len(first_row) > 3 and len(steps) == 1 and min(steps) >= 1
    is_unnamed = not headers[0] or headers[0].startswith("__index_level")
    return bool(is_unnamed or has_identifier_name(headers[0]) or is_above_axis or is_counter)


def _parse_grid_numbers(fields: pa.Table, decimal: str | None) -> tuple[FloatArray, np.ndarray]:
    """Return the fields as floats, and a mask of the rows in which some field is other text."""
    numbers = np.empty(fields.shape)
    is_text = np.zeros(len(fields), dtype=bool)
    step = max(16, _TRANSPOSE_BLOCK_VALUES // fields.num_columns)
    for start in range(0, len(fields), step):
        block, rows = fields.slice(start, step), slice(start, start + step)
        text = pa.concat_arrays([chunk for column in block.columns for chunk in column.chunks])
        if decimal == ",":  # a point then groups thousands, which the value parser handles
            text = pc.replace_substring(pc.replace_substring(text, ".", "_"), ",", ".")
        text = pc.if_else(pc.is_in(text, pa.array(NULL_TOKENS)), None, text)
        try:
            values = text.cast(pa.float64())
        except pa.ArrowInvalid:
            text = pc.utf8_trim_whitespace(text)
            is_valid = pc.match_substring_regex(text, _FLOAT_PATTERN).fill_null(True)
            is_text[rows] = ~np.asarray(is_valid).reshape(-1, len(block)).all(axis=0)
            values = pc.if_else(is_valid, text, None).cast(pa.float64())
        numbers[rows] = values.to_numpy(zero_copy_only=False).reshape(-1, len(block)).T
    return numbers, is_text
