"""Reader for xlsx, xls and ods workbooks.

Calamine reads the values. It omits hidden rows and columns, and the merged cells of ods files, so
those are parsed here.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from io import StringIO
from itertools import islice
from typing import IO
from xml.etree.ElementTree import Element, ParseError, fromstring, iterparse
from zipfile import ZipFile

import pandas as pd
from python_calamine import (
    CalamineError,
    CalamineWorkbook,
    MergedCellsNotSupported,
    SheetVisibleEnum,
)
lazy import xlrd

from separa._runtime.arguments import format_argument
from separa._runtime.memory import check_memory_available
from separa._runtime.text import format_quoted_list
from separa.io.limits import MAX_MEMBER_BYTES, MAX_SHEET_CELLS, check_compression_ratio, check_limit
from separa.io.readers import geo
from separa.io.readers.dialect import find_decimal_mark
from separa.io.readers.header_detection import MAX_LAYOUT_ROWS, find_table_layout
from separa.io.readers.orientation import (
    TextGrid,
    format_transpose_hint,
    is_orientation_ambiguous,
    is_transposed_table,
    open_transposed,
    select_table_rows,
)
from separa.io.readers.table import ReaderOptions, SourceTable, TextRow, describe_items
from separa.preprocessing.value_parsing import convert_to_string, normalize_text

_XML_CHUNK_BYTES = 2**22
_SHEET_PREVIEW_CELLS = 10_000
# A self-closing cell has a style and no value.
_XLSX_NONEMPTY_CELL = re.compile(rb' r="([A-Z]{1,7})(\d{1,10})"[^<>/]*>')
_ODS_TABLE_NAMESPACE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_XLSX_HIDDEN_TAG = re.compile(
    rb"""<(?:\w+:)?(row|col)\s([^<>]*\bhidden=["'](?:1|true)["'][^<>]*)>"""
)
_XLSX_INDEX_ATTRIBUTE = re.compile(rb"""\b(?:r|min|max)=["'](\d+)""")
_ODS_LAYOUT_ATTRIBUTE = re.compile(rb"visibility=|-spanned=")

# The first and the last cell of a merged range, as (row, column) from 0.
CellRange = tuple[tuple[int, int], tuple[int, int]]


@dataclass
class SheetMetadata:
    """The hidden and merged ranges of a sheet, as row and column indices from 0."""

    hidden_rows: list[range] = field(default_factory=list)
    hidden_columns: list[range] = field(default_factory=list)
    merged_cells: list[CellRange] = field(default_factory=list)


def open_sheet(file: IO[bytes], options: ReaderOptions) -> SourceTable:
    """Open the requested sheet, or else the first with a table that has the expected names."""
    try:
        book = CalamineWorkbook.from_filelike(file)
        hidden = [s.name for s in book.sheets_metadata if s.visible != SheetVisibleEnum.Visible]
        name, table = _select_sheet(book, file, hidden, options)
    except CalamineError as error:
        raise ValueError(f"The workbook is corrupt or password-protected: {error}") from error
    if options.sheet is None and len(book.sheet_names) > 1:
        parameter, choices = format_argument("sheet"), format_quoted_list(book.sheet_names)
        detail = f" Hidden: {format_quoted_list(hidden)}." if hidden else ""
        table.notes.append(f"Read sheet {name!r}. Set {parameter} to one of {choices}.{detail}")
    return table


def check_workbook_size(archive: ZipFile) -> None:
    """Raise if a sheet is too large. It is loaded as a dense grid up to its last used cell."""
    hint = "Delete the cells that are far from the table, or save the sheet as CSV."
    for member in archive.infolist():
        check_limit(member.file_size, MAX_MEMBER_BYTES, "A sheet's size in bytes", hint)
        check_compression_ratio(member.file_size, member.compress_size)
        if member.filename.startswith("xl/worksheets/") and member.filename.endswith(".xml"):
            with archive.open(member) as sheet:
                n_cells = _count_sheet_cells(sheet)
            check_limit(n_cells, MAX_SHEET_CELLS, "The number of cells in a sheet", hint)
            check_memory_available(64 * n_cells, "Reading the workbook", hint)


def _count_sheet_cells(sheet: IO[bytes]) -> int:
    """Return rows times columns in use. The declared size also counts formatted empty cells."""
    height, width, chunk = 0, 0, b""
    while next_chunk := sheet.read(_XML_CHUNK_BYTES):
        chunk = chunk[-200:] + next_chunk
        if found := _XLSX_NONEMPTY_CELL.findall(chunk):
            columns, rows = ({cell[k] for cell in found} for k in (0, 1))
            letters = max(columns, key=lambda letters: (len(letters), letters))[::-1]
            width = max(width, sum((letter - 64) * 26**k for k, letter in enumerate(letters)))
            height = max(height, *map(int, rows))
    return height * width


def _select_sheet(
    book: CalamineWorkbook, file: IO[bytes], hidden: list[str], options: ReaderOptions
) -> tuple[str, SourceTable]:
    expected = set(map(normalize_text, options.expected_columns))
    tables, errors = [], []
    names = _get_candidate_sheets(book.sheet_names, options.sheet)
    for name in [name for name in names if name not in hidden] or names:
        try:
            metadata = read_sheet_metadata(file, name)
            grid = _load_sheet_cells(book, name, metadata.merged_cells)
            notes = _remove_hidden_cells(grid, metadata, expected)
            table = _build_sheet_table(grid, options)
            table.notes += notes
        except ValueError as error:
            errors.append(error)
            continue
        names_found = expected.intersection(map(normalize_text, table.column_names))
        if names_found or (not expected and len(table.column_names) > 1):
            return name, table
        tables.append((name, table))
    if not tables:
        if hidden and options.sheet is None:
            parameter, choices = format_argument("sheet"), format_quoted_list(hidden)
            raise ValueError(f"{errors[0]} Set {parameter} to read a hidden sheet: {choices}.")
        raise errors[0]
    return tables[0]


def _get_candidate_sheets(names: list[str], sheet: str | int | None) -> list[str]:
    if sheet is None and names:
        return names
    if found := [name for name in names if normalize_text(name) == normalize_text(str(sheet))]:
        return found[:1]
    if str(sheet).isdecimal() and 1 <= int(str(sheet)) <= len(names):
        return [names[int(str(sheet)) - 1]]
    parameter, choices = format_argument("sheet"), format_quoted_list(names, 20)
    raise ValueError(f"There is no sheet {sheet!r}. Set {parameter} to one of {choices}.")


def _load_sheet_cells(
    book: CalamineWorkbook, name: str, merged_cells: list[CellRange]
) -> list[list]:
    """Return the cells from A1 on, with merged values repeated in the cells that they cover."""
    try:
        sheet = book.get_sheet_by_name(name, load_merged_cells=True)
        merged_cells = sheet.merged_cell_ranges
    except MergedCellsNotSupported:  # ods
        sheet = book.get_sheet_by_name(name, load_merged_cells=False)
    grid: list[list] = sheet.to_python(skip_empty_area=False)
    horizontal = Counter(top for (top, left), (_, right) in merged_cells if left < right)
    for (top, left), (bottom, right) in merged_cells:
        if top >= len(grid) or left >= len(grid[top]):
            continue
        # Several ranges in a row are groups of columns, whereas one is a title or a comment.
        value = grid[top][left]
        is_group = horizontal[top] > 1 and left and not _is_mixed_type_row(grid[top], left)
        if left == right or is_group:
            for row in grid[top : bottom + 1]:
                row[left : right + 1] = [value] * len(row[left : right + 1])
    return grid


def _is_mixed_type_row(row: list, merged_index: int) -> bool:
    """Return whether a row mixes numbers with the text in ``merged_index``, as data rows do."""
    return isinstance(row[merged_index], str) and any(isinstance(cell, float) for cell in row)


def _remove_hidden_cells(
    grid: list[list], metadata: SheetMetadata, expected: set[str]
) -> list[str]:
    """Empty the hidden rows, so that the others keep their numbers, and delete hidden columns.

    A hidden column that an argument or the model names is kept. Return notes on what was removed.
    """
    width = len(grid[0]) if grid else 0
    rows = {i for span in metadata.hidden_rows for i in range(len(grid))[span.start : span.stop]}
    nonempty = [i + 1 for i in sorted(rows) if any(cell != "" for cell in grid[i])]
    notes = describe_items("Skipped", nonempty, "hidden row")
    for index in rows:
        grid[index] = [""] * width
    columns = {j for span in metadata.hidden_columns for j in range(width)[span.start : span.stop]}
    removed = {}
    for index in sorted(columns):
        cells = list(islice((convert_to_string(row[index]) for row in grid if row[index] != ""), 5))
        if cells and expected.isdisjoint(map(normalize_text, cells)):
            removed[index] = cells[0]
    if removed:
        grid[:] = [[cell for j, cell in enumerate(row) if j not in removed] for row in grid]
    notes += describe_items("Skipped", removed.values(), "hidden column")
    return [f"{note} Unhide any that should be read." for note in notes]


def _open_transposed_sheet(
    grid: list[list], top: list[TextRow], options: ReaderOptions
) -> SourceTable | None:
    """Open a sheet whose samples are its columns. Return None if they are its rows."""
    offset, metadata = max(0, (options.header or 0) - 1), []
    begin = next((i for i, row in enumerate(top) if geo.is_geo_table_begin(row)), None)
    if begin is not None:
        offset, metadata = begin + 1, [row for row in top[:begin] if any(row)]
    sample = [list(map(_get_cell_text, row[1:101])) for row in grid[offset + 1 : len(top)][-50:]]
    decimal = options.decimal or find_decimal_mark(sample, "")

    @cache
    def load_grid() -> TextGrid:
        if not (selected := select_table_rows(top[offset:])):
            message = "Expected at least two columns."
            raise ValueError(geo.format_empty_geo_message() if metadata else message)
        start = offset + min(selected)
        rows = {
            number: _format_sheet_cells(row, decimal)
            for number, row in enumerate(grid[start:], start + 1)
            if any(cell != "" for cell in row)
            and not geo.is_geo_metadata(convert_to_string(row[0]))
        }
        return TextGrid.from_rows(list(rows.values()), list(rows))

    if metadata and options.transpose is not False:
        table = open_transposed(load_grid(), decimal, options)
        return geo.add_geo_metadata(table, metadata, options)
    row_count = offset + max(20, _SHEET_PREVIEW_CELLS // len(top[0]))
    last_rows = [list(map(convert_to_string, row)) for row in grid[row_count:][-3:]]
    if is_transposed_table([*top[:row_count], *last_rows], load_grid, options):
        return open_transposed(load_grid(), decimal, options)
    return None


def _get_cell_text(cell: object) -> str:
    return cell if isinstance(cell, str) else ""


def _build_sheet_table(grid: list[list], options: ReaderOptions) -> SourceTable:
    end = (options.header or 0) + MAX_LAYOUT_ROWS
    # Hidden rows are empty, and must not count toward the limit on inspected rows.
    filled = (i for i, row in enumerate(grid) if any(cell != "" for cell in row))
    end = max(islice(filled, end), default=0) + 1
    top = [[convert_to_string(cell) for cell in row] for row in grid[:end]]
    if any(map(any, top)) and (transposed := _open_transposed_sheet(grid, top, options)):
        return transposed
    layout = find_table_layout(top, options)
    if is_orientation_ambiguous(top, options):
        layout.notes.append(format_transpose_hint())
    text_rows = [list(map(_get_cell_text, row)) for row in grid[layout.data_start : end]]
    decimal = options.decimal or find_decimal_mark(text_rows, "")

    def read_frames(text_indices: set[int], read_all: bool) -> Iterator[pd.DataFrame]:
        rows = {
            number: row
            for number, row in enumerate(grid[layout.data_start :], layout.data_start + 1)
            if isinstance(row[0], float)
            or layout.is_data_row(list(map(convert_to_string, row)), number)
        }
        columns = zip(layout.column_names, zip(*rows.values(), strict=True), strict=False)
        values = {name: _convert_sheet_column(cells, decimal) for name, cells in columns}
        yield pd.DataFrame(values, list(rows))
        layout.report_skipped_rows()

    return layout.make_table(read_frames, decimal)


def _convert_sheet_column(cells: tuple, decimal: str | None) -> list:
    """Return the cells as numbers if all are numeric, or else as text with one decimal mark."""
    if all(type(cell) in (float, int) or cell == "" for cell in cells):
        return [float("nan") if cell == "" else cell for cell in cells]
    return _format_sheet_cells(cells, decimal)


def _format_sheet_cells(cells: Sequence, decimal: str | None) -> list[str]:
    pairs = zip(cells, map(convert_to_string, cells), strict=True)
    mark = decimal or "."
    return [text.replace(".", mark) if isinstance(cell, float) else text for cell, text in pairs]


def read_sheet_metadata(file: IO[bytes], sheet_name: str) -> SheetMetadata:
    """Read the hidden rows and columns of a sheet, and for ods also its merged cells."""
    file.seek(0)
    if file.read(2) != b"PK":
        return _read_xls_metadata(file, sheet_name)
    with ZipFile(file) as archive:
        try:
            if "content.xml" in archive.namelist():
                return _read_ods_metadata(archive, sheet_name)
            if "xl/workbook.xml" in archive.namelist():
                return _read_xlsx_metadata(archive, sheet_name)
        except (ParseError, KeyError) as error:
            raise ValueError(f"The workbook is corrupt: {error}") from error
    return SheetMetadata()


def _read_xls_metadata(file: IO[bytes], sheet_name: str) -> SheetMetadata:
    file.seek(0)
    try:
        book = xlrd.open_workbook(
            file_contents=file.read(),
            formatting_info=True,
            on_demand=True,
            logfile=StringIO(),
            ignore_workbook_corruption=True,
        )
        sheet = book.sheet_by_name(sheet_name)
    except (xlrd.XLRDError, xlrd.compdoc.CompDocError, AssertionError, IndexError) as error:
        raise ValueError(f"The workbook is corrupt: {error}. Save it again as xlsx.") from error
    rows, columns = (
        [range(index, index + 1) for index, info in mapping.items() if info.hidden]
        for mapping in (sheet.rowinfo_map, sheet.colinfo_map)
    )
    return SheetMetadata(rows, columns)


def _read_xml_chunks(archive: ZipFile, member: str) -> Iterator[bytes]:
    """Yield the member's XML in chunks that end with a complete tag."""
    with archive.open(member) as stream:
        remainder = b""
        while chunk := stream.read(_XML_CHUNK_BYTES):
            complete, bracket, remainder = (remainder + chunk).rpartition(b">")
            yield complete + bracket


def _read_xlsx_metadata(archive: ZipFile, sheet_name: str) -> SheetMetadata:
    sheets = fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
    attributes = {sheet.get("name"): sheet.attrib for sheet in sheets}[sheet_name]
    relationship_id = next(value for key, value in attributes.items() if key.endswith("}id"))
    relationships = fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = {item.get("Id"): item.attrib["Target"] for item in relationships}[relationship_id]
    member = "xl/" + target.removeprefix("/").removeprefix("xl/")
    member = {name.lower(): name for name in archive.namelist()}[member.lower()]
    metadata = SheetMetadata()
    for chunk in _read_xml_chunks(archive, member):
        for tag, text in _XLSX_HIDDEN_TAG.findall(chunk) if b"hidden=" in chunk else ():
            numbers = [int(number) for number in _XLSX_INDEX_ATTRIBUTE.findall(text)]
            ranges = metadata.hidden_rows if tag == b"row" else metadata.hidden_columns
            ranges += [range(min(numbers) - 1, max(numbers))] if numbers else []
    return metadata


def _read_ods_metadata(archive: ZipFile, sheet_name: str) -> SheetMetadata:
    metadata = SheetMetadata()
    if not any(map(_ODS_LAYOUT_ATTRIBUTE.search, _read_xml_chunks(archive, "content.xml"))):
        return metadata
    row_index = column_index = 0
    with archive.open("content.xml") as stream:
        for _, element in iterparse(stream):
            is_hidden = element.get(f"{_ODS_TABLE_NAMESPACE}visibility", "visible") != "visible"
            if element.tag == f"{_ODS_TABLE_NAMESPACE}table-column":
                stop = column_index + _get_ods_count(element, "columns-repeated")
                metadata.hidden_columns += [range(column_index, stop)] * is_hidden
                column_index = stop
            elif element.tag == f"{_ODS_TABLE_NAMESPACE}table-row":
                stop = row_index + _get_ods_count(element, "rows-repeated")
                metadata.hidden_rows += [range(row_index, stop)] * is_hidden
                metadata.merged_cells += _find_merged_cells(element, row_index)
                row_index = stop
                element.clear()
            elif element.tag == f"{_ODS_TABLE_NAMESPACE}table":
                if element.get(f"{_ODS_TABLE_NAMESPACE}name") == sheet_name:
                    break
                metadata, row_index, column_index = SheetMetadata(), 0, 0
    return metadata


def _find_merged_cells(row: Element, row_index: int) -> Iterator[CellRange]:
    column_index = 0
    for cell in row:
        height = _get_ods_count(cell, "rows-spanned")
        width = _get_ods_count(cell, "columns-spanned")
        if height * width > 1:
            yield (row_index, column_index), (row_index + height - 1, column_index + width - 1)
        column_index += _get_ods_count(cell, "columns-repeated")


def _get_ods_count(element: Element, attribute: str) -> int:
    return int(element.get(f"{_ODS_TABLE_NAMESPACE}number-{attribute}", 1))
