"""Readers for Parquet files, and for directories of them as one table.

In a directory, subdirectories named COLUMN=VALUE (Hive partitioning) add columns.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
lazy from pyarrow import dataset
lazy from pyarrow.parquet import ParquetFile

from separa._runtime.arguments import format_argument
from separa._runtime.text import format_quoted_list
from separa.io.limits import check_table_size
from separa.io.readers.images import is_hidden_path, is_image_name
from separa.io.readers.labels import has_label_name
from separa.io.readers.orientation import (
    TextGrid,
    has_known_header,
    is_transposed_table,
    open_transposed,
)
from separa.io.readers.table import (
    MAX_BATCH_VALUES,
    ReaderOptions,
    SourceTable,
    make_column_names,
    set_row_numbers,
)

DASK_INDEX_COLUMN = "__null_dask_index__"
# A Thrift header follows the magic number, whereas in a CSV header text follows "PAR1".
PARQUET_SIGNATURE = re.compile(rb"PAR1[\x00-\x08\x0e-\x1f]")
_PARQUET_PREVIEW_ROWS, _PARQUET_PREVIEW_VALUES = 50, 10_000

# Yields the rows: all in one table if its argument is True, and otherwise in batches.
ArrowBatchReader = Callable[[bool], Iterable[pa.Table | pa.RecordBatch]]


def open_parquet(file: IO[bytes], options: ReaderOptions) -> SourceTable:
    """Open one Parquet file."""
    try:
        stored = ParquetFile(file, pre_buffer=False, buffer_size=2**16)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"The Parquet file is corrupt or truncated: {error}") from error
    schema = stored.schema_arrow

    def read_parts(read_all: bool) -> Iterable[pa.Table | pa.RecordBatch]:
        if not read_all:
            return stored.iter_batches(max(1, MAX_BATCH_VALUES // len(schema)))
        check_table_size(stored.metadata.num_rows, len(schema))
        return [stored.read()]

    return _open_any_orientation(schema, read_parts, options)


def open_arrow(
    schema: pa.Schema,
    read_parts: ArrowBatchReader,
    first: int = 1,
    *,
    is_prediction: bool = False,
    expected_columns: Iterable[str] = (),
) -> SourceTable:
    """Open the table that ``read_parts`` yields, with rows numbered from ``first``.

    A column of lists or records is an error only if it would be a feature: at prediction if it
    is among ``expected_columns``, and in training unless it has another role.
    """
    names = make_column_names(schema.names)
    nested = [j for j, field in enumerate(schema) if pa.types.is_nested(field.type)]

    def read_frames(text_indices: set[int], read_all: bool) -> Iterator[pd.DataFrame]:
        for j in nested:
            if names[j] in expected_columns if is_prediction else j not in text_indices:
                raise ValueError(
                    f"Column {names[j]!r} holds lists or records. Give each value a column, or "
                    f"exclude the column from training with {format_argument('ignore', names[j])}."
                )
        row_number = first
        # With a missing value among them, long integers would be rounded to floats.
        integer_indices = [j for j in text_indices if pa.types.is_integer(schema[j].type)]
        for part in read_parts(read_all):
            for j in integer_indices:
                part = part.set_column(j, schema[j].name, part[j].cast(pa.string()))
            for j in nested:
                part = part.set_column(j, schema[j].name, pa.nulls(len(part), pa.string()))
            yield set_row_numbers(part.to_pandas(ignore_metadata=True), row_number)
            row_number += len(part)

    identifiers = [names[j] for j in _find_index_columns(schema) if not has_label_name(names[j])]
    return SourceTable(names, read_frames, identifiers=identifiers)


def _open_any_orientation(
    schema: pa.Schema, read_parts: ArrowBatchReader, options: ReaderOptions
) -> SourceTable:
    if transposed := _open_arrow_transposed(schema, read_parts, options):
        return transposed
    is_prediction, expected = options.is_prediction, options.expected_columns
    return open_arrow(schema, read_parts, is_prediction=is_prediction, expected_columns=expected)


def _open_arrow_transposed(
    schema: pa.Schema, read_parts: ArrowBatchReader, options: ReaderOptions
) -> SourceTable | None:
    """Open a table whose samples are its columns. Return None if they are its rows."""
    if options.transpose is False:
        return None
    if unsupported := [field for field in schema if not _is_castable_to_string(field.type)]:
        if options.transpose:
            raise ValueError(
                f"{format_argument('transpose', True)} requires numeric or text columns, but "
                f"{unsupported[0].name!r} has type {unsupported[0].type}."
            )
        return None
    if options.transpose is None and has_known_header([schema.names], options):
        return None
    # pandas stores the index, which names the features here, as the last column.
    order = list(dict.fromkeys([*_find_index_columns(schema), *range(len(schema))]))

    text_count = sum(not pa.types.is_primitive(schema[j].type) for j in order[1:])
    # Samples all have one type, whereas an ordinary table has text beside its numbers.
    if options.transpose is None and 0 < text_count < len(order) - 1:
        return None

    def convert_to_grid(part: pa.Table) -> TextGrid:
        columns = [
            pa.chunked_array([[schema[j].name], *part[j].cast(pa.string()).fill_null("").chunks])
            for j in order
        ]
        return TextGrid(pa.table(columns, list(map(str, order))), np.arange(len(part) + 1))

    @cache
    def load_grid() -> TextGrid:
        [part] = read_parts(True)
        return convert_to_grid(part)

    if options.transpose is None:
        row_count = min(_PARQUET_PREVIEW_ROWS, max(10, _PARQUET_PREVIEW_VALUES // len(schema)))
        first_part = next(iter(read_parts(False)), None)
        if first_part is None:
            return None
        preview = convert_to_grid(pa.table(first_part.slice(0, row_count)))
        if not is_transposed_table(preview.get_rows(range(len(preview))), load_grid, options):
            return None
    return open_transposed(load_grid(), ".", options)


def _is_castable_to_string(data_type: pa.DataType) -> bool:
    if pa.types.is_dictionary(data_type):
        data_type = data_type.value_type
    checks = (pa.types.is_primitive, pa.types.is_string, pa.types.is_large_string)
    return any(check(data_type) for check in checks)


def _find_index_columns(schema: pa.Schema) -> list[int]:
    """Return the indices of the columns in which pandas or Dask stored the frame's index."""
    declared = (schema.pandas_metadata or {}).get("index_columns", [])
    names = [*declared, DASK_INDEX_COLUMN]
    return [j for j, name in enumerate(schema.names) if name in names]


def is_parquet_directory(path: Path) -> bool:
    """Return whether the directory holds Parquet files and no images."""
    paths = []
    for parent, _, names in path.walk(follow_symlinks=False):
        if is_hidden_path(parent.relative_to(path).as_posix()):
            continue
        visible = [name for name in names if not is_hidden_path(name)]
        if any(is_image_name(name) or (parent / name).is_dir() for name in visible):
            return False
        paths += [parent / name for name in visible]
    return any(map(_has_parquet_signature, paths))


def open_parquet_directory(path: Path, options: ReaderOptions) -> SourceTable:
    """Open the Parquet files under ``path`` as one table."""
    fragments, schema = find_parquet_fragments(path)

    def read_parts(read_all: bool) -> Iterator[pa.Table | pa.RecordBatch]:
        if read_all:
            check_table_size(sum(fragment.metadata.num_rows for fragment in fragments), len(schema))
        tables = []
        for fragment in fragments:
            with add_path_to_errors(fragment.path):
                if read_all:
                    tables.append(fragment.to_table(schema))
                else:
                    batch_size = max(1, MAX_BATCH_VALUES // len(schema))
                    yield from fragment.to_batches(schema, batch_size=batch_size, batch_readahead=1)
        if read_all:
            yield pa.concat_tables(tables)

    return _open_any_orientation(schema, read_parts, options)


def find_parquet_fragments(path: Path, hint: str = "") -> tuple[list[Any], pa.Schema]:
    """Return the files that have rows, in natural order of their paths, and their common schema."""
    hint = hint or " The directory must hold Parquet files and nothing else."
    with add_path_to_errors(str(path), hint):
        inferred = dataset.dataset(path, format="parquet", partitioning="hive")
        stored_names = {name for f in inferred.get_fragments() for name in f.physical_schema.names}
        # Type inference would merge class=01 with class=1.
        partition_schema = pa.schema(
            field if field.name in stored_names else field.with_type(pa.string())
            for field in inferred.partitioning.schema
        )
        partitioning = dataset.partitioning(partition_schema, flavor="hive")
        fragments = dataset.dataset(path, format="parquet", partitioning=partitioning)
        fragments = [file for file in fragments.get_fragments() if file.metadata.num_rows]
    if not fragments:
        raise ValueError(f"{path} holds no Parquet file with any rows.")
    fragments.sort(key=lambda fragment: _get_natural_sort_key(fragment.path))
    return fragments, _unify_parquet_schemas(fragments, partition_schema)


@contextmanager
def add_path_to_errors(path: str, hint: str = "") -> Iterator[None]:
    """Re-raise read errors as ValueError, with ``path`` before the message and ``hint`` after."""
    try:
        yield
    except (ValueError, pa.ArrowException, OSError) as error:
        raise ValueError(f"{path}: {str(error).rstrip('.')}.{hint}") from error


def _has_parquet_signature(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(PARQUET_SIGNATURE.match(file.read(5)))


def _get_natural_sort_key(path: str) -> tuple[list[str | int], str]:
    parts = re.split(r"(\d+)", path)
    return [int(part) if part.isdecimal() else part for part in parts], path


def _unify_parquet_schemas(fragments: list[Any], partition_schema: pa.Schema) -> pa.Schema:
    """Merge the files' schemas: a column may hold integers in one and floats in another."""
    schemas = [fragment.physical_schema for fragment in fragments]
    for fragment, schema in zip(fragments, schemas, strict=True):
        if mismatched := sorted(set(schema.names) ^ set(schemas[0].names)):
            raise ValueError(
                f"{fragments[0].path} and {fragment.path} differ in their columns: "
                f"{format_quoted_list(mismatched)}. The directory must hold only one table."
            )
    decoded = [pa.schema(map(_decode_dictionary_field, schema)) for schema in schemas]
    added = pa.schema(field for field in partition_schema if field.name not in schemas[0].names)
    with add_path_to_errors(str(Path(fragments[0].path).parent)):
        common = pa.unify_schemas([*decoded, added], promote_options="permissive")
    # Dask's default index restarts in each file, so it does not identify a row of the directory.
    fields = [field for field in common if field.name != DASK_INDEX_COLUMN]
    return pa.schema(fields, schemas[0].metadata)


def _decode_dictionary_field(field: pa.Field) -> pa.Field:
    is_dictionary = pa.types.is_dictionary(field.type)
    return field.with_type(field.type.value_type) if is_dictionary else field
