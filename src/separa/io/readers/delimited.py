"""Reader for CSV, TSV and space-separated text, in blocks of lines.

Arrow parses each regular block. A block that Arrow rejects is parsed row by row, which finds the
comment, the unusual number or the ragged row, and its row number.
"""

import re
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, reduce
from io import StringIO
from itertools import chain, islice
from operator import itemgetter

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from separa._runtime.arguments import format_argument
from separa._runtime.arrays import IntArray
from separa._runtime.text import format_count
from separa._runtime.threads import get_thread_count, map_threads
from separa.io.limits import check_table_size
from separa.io.readers.dialect import (
    NULL_TOKENS,
    check_ambiguous_decimal_mark,
    convert_single_quotes,
    find_decimal_mark,
    find_separator,
    scan_decimal_mark,
    split_rows,
)
from separa.io.readers.geo import add_geo_metadata, format_empty_geo_message, is_geo_metadata
from separa.io.readers.header_detection import MAX_LAYOUT_ROWS, TableLayout, find_table_layout
from separa.io.readers.orientation import (
    TextGrid,
    format_transpose_hint,
    is_orientation_ambiguous,
    is_transposed_table,
    open_transposed,
    select_table_rows,
)
from separa.io.readers.table import ReaderOptions, SourceTable, TextRow, describe_items
from separa.preprocessing.value_parsing import is_missing_number, is_number

# Integers with leading zeros or many digits are identifiers, which a float would alter.
_FLOAT_LITERAL = re.compile(r"(?!0\d+$|\d{16,}$)[+-]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][+-]?\d+)?")
_GEO_TABLE_BEGIN_PATTERN = re.compile(r"!series_matrix_table_begin.*\n", re.IGNORECASE)
_GEO_TABLE_END_PATTERN = re.compile(r'\n"?!series_matrix_table_end', re.IGNORECASE)
_CSV_PREVIEW_FIELDS = 10_000
_MIN_ARROW_BLOCK_BYTES = 2**18  # Arrow is fastest on blocks that fit in the cache
_BLOCKS_PER_BATCH = 4
_BLOCKS_PER_THREAD = 16

# A block's fields, and the numbers of its rows in the file.
ParsedBlock = tuple[pa.Table, IntArray]
# A block's fields, and by row index the lines that may not be data.
RegularBlock = tuple[pa.Table, dict[int, str]]


def open_delimited(blocks: Iterator[str], size: int, options: ReaderOptions) -> SourceTable:
    """Open text given as blocks of complete lines. ``size`` is its length, or 0 if unknown."""
    head = next(blocks, "")
    if head.count("\n") < 10:
        head += "".join(islice(blocks, 9))
    first_lines = head[: 2**16].split("\n", 10)[:10]
    if options.transpose is not False and any(map(is_geo_metadata, first_lines)):
        return _open_geo_matrix(head, blocks, options)
    n_skipped = max(0, (options.header or 0) - 1)
    separator = find_separator(head.split("\n", n_skipped)[-1], options.separator)
    head = convert_single_quotes(head, separator)
    blocks = (convert_single_quotes(block, separator) for block in blocks)
    top, offsets = _split_top_rows(head, separator, n_skipped)

    # The blocks that the detection reads are kept, in case the table is not transposed.
    consumed: list[str] = []

    @cache
    def load_grid() -> TextGrid:
        consumed.extend(blocks)
        return _read_text_grid(top, offsets, [head, *consumed], separator, n_skipped)

    # A transposed frame has its labels in the last row.
    tail = head[max(offsets[-1], len(head) - 4 * offsets[-1] // max(1, len(top))) :]
    last_lines = filter(None, tail.split("\n")[1:])
    preview = [*top, *(row for line in last_lines for row in split_rows([line], separator))]
    if any(map(any, top)) and is_transposed_table(preview, load_grid, options):
        rows = load_grid().sample_rows()
        decimal = _find_text_decimal([row[1:] for row in rows[1:]], head, separator, options)
        table = open_transposed(load_grid(), decimal, options)
        skipped = [i + 1 for i in range(load_grid().row_numbers[0] - 1) if any(top[i])]
        table.notes[:0] = describe_items("Skipped", skipped, "row", "above the data")
        return table
    remaining: Iterator[str] = chain(consumed, blocks)

    layout = find_table_layout(top, options)
    if is_orientation_ambiguous(top, options):
        layout.notes.append(format_transpose_hint())
    start, width = layout.data_start, len(layout.column_names)
    sample = [row for row in top[start:] if len(row) == width and any(row)]
    decimal = _find_text_decimal(sample, head[offsets[start] :], separator, options)
    if decimal is None and separator == ";":
        remaining = check_ambiguous_decimal_mark(remaining, options.expected_decimal)
    last_rows = sample[-max(2, _CSV_PREVIEW_FIELDS // 10 // width) :]
    numeric = {
        j
        for j, fields in enumerate(zip(*last_rows, strict=True))
        if all(_FLOAT_LITERAL.fullmatch(field) or is_missing_number(field) for field in fields)
    }
    line_length = (offsets[-1] - offsets[start]) // (len(top) - start)
    data = _merge_text_blocks(chain([head[offsets[start] :]], remaining), line_length)

    def read_frames(text_indices: set[int], read_all: bool) -> Iterator[pd.DataFrame]:
        float_indices = numeric - text_indices
        parser = _DelimitedParser(layout, separator, decimal or ".", float_indices, line_length)
        if read_all:
            builder = TableBuilder(parser.schema, parser.decimal, size // max(1, line_length))
            for batch in parser.parse_blocks(data, _BLOCKS_PER_THREAD * get_thread_count()):
                builder.append_blocks(batch)
            yield builder.build_frame()
        else:
            for batch in parser.parse_blocks(data, _BLOCKS_PER_BATCH):
                n_rows = sum(len(block) for block, _ in batch)
                builder = TableBuilder(parser.schema, parser.decimal, n_rows)
                builder.append_blocks(batch)
                yield builder.build_frame()
        layout.report_skipped_rows()

    return layout.make_table(read_frames, decimal)


def _split_top_rows(text: str, separator: str, n_skipped: int) -> tuple[list[TextRow], list[int]]:
    """Return the rows that the layout is detected from, and the offset of each in ``text``."""
    source, top, offsets = StringIO(text), [], [0]
    field_count = 0
    for row in islice(split_rows(source, separator), n_skipped + MAX_LAYOUT_ROWS):
        top.append(row)
        offsets.append(source.tell())
        field_count += len(row) if len(top) > n_skipped else 0
        if field_count > _CSV_PREVIEW_FIELDS and len(top) >= n_skipped + 10:
            break
    return top, offsets


def _find_text_decimal(
    rows: list[TextRow], text: str, separator: str, options: ReaderOptions
) -> str | None:
    decimal = options.decimal or find_decimal_mark(rows, separator, options.expected_decimal)
    if decimal is None and separator == ";":
        return scan_decimal_mark(text, options.expected_decimal)
    return decimal


def _read_text_grid(
    top: list[TextRow],
    offsets: list[int],
    blocks: list[str],
    separator: str,
    n_skipped: int,
    row_offset: int = 0,
) -> TextGrid:
    """Read all rows as text, from the first full-width one. ``row_offset`` rows precede them."""
    selected = select_table_rows(top[n_skipped:])
    if not selected:
        parameter = format_argument("separator")
        raise ValueError(f"Expected a table of at least two columns. Set {parameter}.")
    index, header = next(iter(selected.items()))
    start = n_skipped + index + 1
    check_table_size(sum(block.count("\n") for block in blocks), len(header), bytes_per_value=32)
    names = list(map(str, range(len(header))))
    layout = TableLayout(row_offset + start, names, [header], [], set(), [])
    line_length = offsets[-1] // len(top)
    parser = _DelimitedParser(layout, separator, ".", set(), line_length)
    data = _merge_text_blocks(iter([blocks[0][offsets[start] :], *blocks[1:]]), line_length)
    parts = list(chain.from_iterable(parser.parse_blocks(data, get_thread_count())))
    tables = [TextGrid.from_rows([header], [0]).fields, *(table for table, _ in parts)]
    row_numbers = np.concatenate([[row_offset + start], *(numbers for _, numbers in parts)])
    return TextGrid(pa.concat_tables(tables), row_numbers)


def _open_geo_matrix(head: str, blocks: Iterator[str], options: ReaderOptions) -> SourceTable:
    text = "".join([head, *blocks])
    if (begin := _GEO_TABLE_BEGIN_PATTERN.search(text)) is None:
        raise ValueError("The GEO file has no line !series_matrix_table_begin above its matrix.")
    matrix = _GEO_TABLE_END_PATTERN.split(text[begin.end() :], maxsplit=1)[0]
    separator = find_separator(matrix[: 2**22], options.separator)
    metadata = [row for row in split_rows(StringIO(text[: begin.start()]), separator) if any(row)]
    top, offsets = _split_top_rows(matrix[: 2**22], separator, 0)
    if sum(map(any, top)) < 2:
        raise ValueError(format_empty_geo_message())
    grid = _read_text_grid(top, offsets, [matrix], separator, 0, text.count("\n", 0, begin.end()))
    values = [row[1:] for row in grid.sample_rows()[1:]]
    decimal = _find_text_decimal(values, "", separator, options)
    return add_geo_metadata(open_transposed(grid, decimal, options), metadata, options)


def _merge_text_blocks(blocks: Iterator[str], line_length: int) -> Iterator[str]:
    """Merge blocks that have few rows, since Arrow has a cost per column of each block."""
    for block in blocks:
        n_more = min(15, 200 * line_length // max(2**20, len(block)))
        yield "".join([block, *islice(blocks, n_more)])


class _DelimitedParser:
    """A parser of successive text blocks into Arrow tables and their row numbers."""

    def __init__(
        self, layout: TableLayout, separator: str, decimal: str, numeric: set[int], line_length: int
    ) -> None:
        self.layout, self.separator, self.decimal = layout, separator, decimal
        self.next_row = layout.data_start + 1
        names = layout.column_names
        self.types = {n: pa.float64() if j in numeric else pa.string() for j, n in enumerate(names)}
        self.schema = pa.schema(self.types)
        block_size = min(2**30, max(_MIN_ARROW_BLOCK_BYTES, 400 * line_length))
        self.arrow_options = (
            pa.csv.ReadOptions(column_names=names, block_size=block_size, use_threads=False),
            pa.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
        )
        # Matching null tokens takes a tenth of the time, so it starts when a block first fails.
        self.conversions = [
            pa.csv.ConvertOptions(
                column_types=self.types, null_values=nulls, decimal_point=decimal, check_utf8=False
            )
            for nulls in ([], NULL_TOKENS)
        ]

    def parse_blocks(self, blocks: Iterator[str], batch_size: int) -> Iterator[list[ParsedBlock]]:
        """Yield the parsed blocks in order, ``batch_size`` at a time."""
        queue, lock = enumerate(blocks), threading.Lock()

        def parse_next_block(_: int) -> tuple[int, RegularBlock | str] | None:
            with lock:  # one thread reads while the others parse
                index, text = next(queue, (0, None))
            return None if text is None else (index, self._parse_regular_block(text) or text)

        while results := list(filter(None, map_threads(parse_next_block, range(batch_size)))):
            yield [
                self._parse_rows(parsed)
                if isinstance(parsed, str)
                else self._filter_data_rows(*parsed)
                for _, parsed in sorted(results, key=itemgetter(0))
            ]

    def _parse_regular_block(self, text: str) -> RegularBlock | None:
        """Parse a block with Arrow. Return None if it must be parsed row by row."""
        has_quotes = '"' in text
        if self.separator == " ":
            if has_quotes:
                return None
            text = "\n".join(" ".join(line.split()) for line in text.split("\n"))
        elif has_quotes and " " in text and f'{self.separator} "' in text:
            return None
        encoded = text.encode()
        for conversion in self.conversions:
            with suppress(pa.ArrowInvalid):
                table = pa.csv.read_csv(pa.BufferReader(encoded), *self.arrow_options, conversion)
                break
            self.conversions = self.conversions[-1:]
        else:
            return None
        if has_quotes:
            n_lines = 1 + np.count_nonzero(np.frombuffer(encoded, np.uint8)[:-1] == ord("\n"))
            if len(table) != n_lines:
                return None
        indices = self._find_ambiguous_rows(table)
        lines = text.split("\n") if indices else []
        return table, {i: lines[i] for i in indices}

    def _find_ambiguous_rows(self, table: pa.Table) -> list[int]:
        """Return the indices of the rows that may be empty, comments or repeated headers.

        Arrow does not distinguish an empty row from a row of "?", or a comment from text.
        """
        numeric = [column for column in islice(table.itercolumns(), 4) if column.type == "double"]
        if not all(column.null_count for column in numeric):
            return []
        masks = [pc.is_null(column) for column in numeric]
        if table[0].type != "double":
            markers = pa.array(["", *(header[0] for header in self.layout.header_rows)])
            starts = pc.utf8_trim_whitespace(table[0])
            masks.append(pc.or_(pc.is_in(starts, markers), pc.starts_with(starts, "#")))
        return pc.indices_nonzero(reduce(pc.and_, masks)).to_pylist()

    def _filter_data_rows(self, table: pa.Table, ambiguous_lines: dict[int, str]) -> ParsedBlock:
        rows = np.arange(self.next_row, self.next_row + len(table))
        self.next_row += len(table)
        is_data = np.ones(len(rows), dtype=bool)
        for i, line in ambiguous_lines.items():
            fields = next(split_rows([line], self.separator)) if line else []
            is_data[i] = self.layout.is_data_row(fields, int(rows[i]))
        return (table, rows) if is_data.all() else (table.filter(is_data), rows[is_data])

    def _parse_rows(self, text: str) -> ParsedBlock:
        width, rows, row_numbers = len(self.types), [], []
        for row in split_rows(StringIO(text), self.separator):
            if self.layout.is_data_row(row, self.next_row):
                rows.append(self._normalize_row_length(row, width))
                row_numbers.append(self.next_row)
            self.next_row += 1
        fields = zip(*rows, strict=True) if rows else [()] * width
        columns = map(self._convert_column, fields, self.types.values(), strict=False)
        return pa.table(list(columns), self.layout.column_names), np.array(row_numbers, np.intp)

    def _normalize_row_length(self, row: list[str], width: int) -> list[str]:
        if "\n" in "".join(row) and any(self._has_embedded_rows(field, width) for field in row):
            raise ValueError(f"Row {self.next_row} opens a quote that it does not close.")
        if len(row) == width:
            return row
        if any(row[width:]) or not self.layout.blank_indices.issuperset(range(len(row), width)):
            raise ValueError(
                f"Row {self.next_row} has {format_count(len(row), 'field')}; expected {width}. "
                "Write a missing value as ? or an empty field, quote any field that contains the "
                f"separator {self.separator!r}, or set {format_argument('separator')}."
            )
        return (row + [""] * width)[:width]

    def _has_embedded_rows(self, field: str, width: int) -> bool:
        """Return whether an unclosed quote has merged data rows into this field."""
        lines = [line.split(self.separator) for line in field.split("\n")[1:]]
        rows = [fields for fields in lines if len(fields) == width > 1]
        if not (numeric := self.layout.numeric_indices):
            return len(rows) > 1
        return any(
            2 * sum(is_number(row[j].strip()) for j in numeric) > len(numeric) for row in rows
        )

    def _convert_column(self, fields: tuple[str, ...], dtype: pa.DataType) -> pa.Array:
        text = pa.array(fields, pa.string())
        if dtype == "double" and self.decimal == ".":
            with suppress(pa.ArrowInvalid):
                return pc.if_else(pc.is_in(text, pa.array(NULL_TOKENS)), None, text).cast(dtype)
        return text


class TableBuilder:
    """A frame under construction from parsed blocks, with one copy of the numbers.

    A numeric column becomes a text column if any block holds it as text.
    """

    def __init__(self, schema: pa.Schema, decimal: str, expected_rows: int) -> None:
        self.schema, self.decimal, self.n_rows = schema, decimal, 0
        is_numeric = np.array([dtype == pa.float64() for dtype in schema.types])
        self.numeric_indices = np.flatnonzero(is_numeric)
        self.text_indices = np.flatnonzero(~is_numeric)
        check_table_size(expected_rows, len(schema), bytes_per_value=8)
        # Spare capacity uses no memory until it is written.
        self.numbers = np.empty((len(self.numeric_indices), expected_rows * 9 // 8))
        # For each column, the text chunks by start row.
        self.text_chunks: dict[int, dict[int, pa.ChunkedArray]] = defaultdict(dict)
        self.row_numbers: list[IntArray] = [np.empty(0, np.intp)]

    def append_blocks(self, blocks: Sequence[ParsedBlock]) -> None:
        """Append the rows of ``blocks``, growing the numeric buffer if necessary."""
        positioned = []
        for table, row_numbers in blocks:
            if len(table):
                positioned.append((self.n_rows, self._extract_text_columns(table)))
                self.row_numbers.append(row_numbers)
                self.n_rows += len(table)
        if self.n_rows > self.numbers.shape[1]:
            check_table_size(self.n_rows, len(self.schema), bytes_per_value=12)
            previous = self.numbers
            self.numbers = np.empty((len(previous), self.n_rows * 3 // 2))
            self.numbers[:, : positioned[0][0]] = previous[:, : positioned[0][0]]
        if len(self.numeric_indices):
            map_threads(self._copy_numeric_block, positioned)

    def build_frame(self) -> pd.DataFrame:
        """Return all rows, indexed by row number, with the columns numbered from 0."""
        numbers = self.numbers[:, : self.n_rows]
        frame = pd.DataFrame(numbers.T, columns=self.numeric_indices, copy=False)
        if self.text_chunks:
            columns = pa.table({str(j): self._build_text_column(j) for j in self.text_chunks})
            text = columns.to_pandas().set_axis(list(self.text_chunks), axis=1)
            frame = pd.concat([frame.drop(columns=text.columns, errors="ignore"), text], axis=1)
        frame = frame.reindex(columns=range(len(self.schema)))
        frame.index = pd.Index(np.concatenate(self.row_numbers), copy=False)
        return frame

    def _extract_text_columns(self, table: pa.Table) -> pa.Table:
        """Store the text columns. Return the numeric ones, with nulls for any parsed as text."""
        for j in self.text_indices.tolist():
            self.text_chunks[j][self.n_rows] = table[j]
        if table.schema != self.schema:
            for j in self.numeric_indices.tolist():
                if table[j].type != pa.float64():
                    self.text_chunks[j][self.n_rows] = table[j]
                    table = table.set_column(j, self.schema[j], pa.nulls(len(table), pa.float64()))
        return table.select(self.numeric_indices.tolist())

    def _copy_numeric_block(self, part: tuple[int, pa.Table]) -> None:
        start, table = part
        for batch in table.to_batches():
            block = batch.to_tensor(null_to_nan=True, row_major=False).to_numpy()
            self.numbers[:, start : start + len(batch)] = block.T
            start += len(batch)

    def _build_text_column(self, j: int) -> pa.ChunkedArray:
        chunks, end = [], 0
        for start, text in [*self.text_chunks[j].items(), (self.n_rows, None)]:
            if start > end:
                numbers = self.numbers[np.searchsorted(self.numeric_indices, j), end:start]
                strings = pa.array(numbers, from_pandas=True).cast(pa.string())
                chunks.append(pc.replace_substring(strings, ".", self.decimal))
            if text is not None:
                chunks += text.chunks
                end = start + len(text)
        return pa.chunked_array(chunks, pa.string())
