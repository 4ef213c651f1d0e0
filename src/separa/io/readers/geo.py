"""GEO series matrix files: rows of sample metadata above a matrix of probes by samples."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from separa._runtime.arguments import format_argument
from separa._runtime.text import format_quoted_list
from separa.io.readers.table import ReaderOptions, SourceTable, TextRow, make_column_names
from separa.preprocessing.identifier_rules import has_identifier_name
from separa.preprocessing.value_parsing import is_missing_number, is_number, normalize_text

_GEO_SAMPLE_PREFIX = "!sample_"
_GEO_TABLE_BEGIN_MARKER = "!series_matrix_table_begin"


def format_empty_geo_message() -> str:
    """Return the error message for a series matrix that has only metadata."""
    return (
        "The GEO series matrix holds no measurements, as is usual for sequencing data. Read the "
        f"series' supplementary table of counts, and set {format_argument('labels')}."
    )


def is_geo_metadata(text: str) -> bool:
    """Return whether a line, or its first field, starts a GEO metadata row."""
    return text.lstrip('" ').lower().startswith((_GEO_SAMPLE_PREFIX, "!series_"))


def is_geo_table_begin(row: TextRow) -> bool:
    """Return whether ``row`` is the marker above the matrix."""
    return bool(row) and row[0].lower() == _GEO_TABLE_BEGIN_MARKER


def add_geo_metadata(
    table: SourceTable, metadata: Sequence[TextRow], options: ReaderOptions
) -> SourceTable:
    """Append the samples' characteristics as columns, which are not features by default.

    The label is the only characteristic whose values are repeated words, if there is just one.
    """
    fields = _parse_geo_characteristics(metadata)
    candidates = [name for name, values in fields.items() if _is_class_characteristic(values)]
    textual = [name for name in candidates if not all(map(is_number, fields[name].values()))]
    candidates = textual or candidates
    expected = set(map(normalize_text, options.expected_columns))
    for tag, *values in metadata:
        name = tag[len(_GEO_SAMPLE_PREFIX) :] if tag.lower().startswith(_GEO_SAMPLE_PREFIX) else ""
        if requested := [key for key in (name, tag, tag[1:]) if normalize_text(key) in expected]:
            fields.setdefault(requested[0], dict(enumerate(values, 2)))
    width = len(table.column_names)
    names = make_column_names([*table.column_names, *fields])
    added = dict(zip(fields, names[width:], strict=True))

    def read_frames(text_indices: set[int], read_all: bool) -> Iterator[pd.DataFrame]:
        for frame in table.read_frames({j for j in text_indices if j < width}, read_all):
            columns = {
                index: np.array([values.get(number, "") for number in frame.index], dtype=object)
                for index, values in enumerate(fields.values(), width)
            }
            yield pd.concat([frame, pd.DataFrame(columns, frame.index)], axis=1)

    if len(fields) > 1 and not options.is_prediction:
        table.notes.append(
            f"The sample characteristics are {format_quoted_list(added.values(), 20)}. Set "
            f"{format_argument('target')} to choose the labels. The others are features only if "
            f"named in {format_argument('keep')}."
        )
    extended = replace(table, column_names=names, read_frames=read_frames)
    extended.label_index = names.index(added[candidates[0]]) if len(candidates) == 1 else None
    extended.identifiers = [*table.identifiers, *filter(has_identifier_name, added.values())]
    extended.ignored = [name for name in added.values() if not has_identifier_name(name)]
    return extended


def _parse_geo_characteristics(metadata: Sequence[TextRow]) -> dict[str, dict[int, str]]:
    """Map each characteristic to its values by column number.

    Values are matched by key, not by row, since a sample that lacks one has the rest shifted up.
    """
    fields: dict[str, dict[int, str]] = {}
    rows = [row for row in metadata if row[0].lower().startswith("!sample_characteristics")]
    for row_index, row in enumerate(rows, 1):
        channel = "" if row[0].lower().endswith("ch1") else f" {row[0].rpartition('_')[2]}"
        for number, text in enumerate(row[1:], 2):
            key, colon, value = text.partition(":")
            if not colon:
                key, value = f"characteristics {row_index}", text
            if text:
                name = key.strip() + channel
                name = next((known for known in fields if known.lower() == name.lower()), name)
                fields.setdefault(name, {})[number] = value.strip()
    return fields


def _is_class_characteristic(values: dict[int, str]) -> bool:
    counts = Counter(value for value in values.values() if not is_missing_number(value))
    return 2 <= len(counts) <= counts.total() / 2
