"""Reader for Weka's ARFF, dense or sparse. SciPy's lacks sparse rows, strings and Unicode."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from separa._runtime.text import format_count, format_quoted_list
from separa.io.limits import check_table_size
from separa.io.readers.labels import has_label_name
from separa.io.readers.table import SourceTable, make_column_names
from separa.preprocessing.value_parsing import convert_to_numbers

_ARFF_QUOTED_PATTERN = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ARFF_BEFORE_COMMENT = re.compile(rf"(?:{_ARFF_QUOTED_PATTERN}|[^%])*")
_ARFF_ATTRIBUTE = re.compile(
    rf"@attribute\s+({_ARFF_QUOTED_PATTERN}|[^\s{{]+)\s*(?:\{{(.*)\}}|(numeric|real|integer|string|date)\b.*)",
    re.IGNORECASE,
)
_ARFF_VALUE = re.compile(rf"{_ARFF_QUOTED_PATTERN}|[^,\s][^,]*")
_ARFF_TOKEN = re.compile(rf"{_ARFF_QUOTED_PATTERN}|\S+")
_ARFF_SPARSE_ENTRY = re.compile(rf"(\d{{1,9}})\s+({_ARFF_VALUE.pattern})")
_ARFF_ROW_WEIGHT = re.compile(r",\s*\{[\d. ]+\}$")

# Stands for the quoted value '?', since an unquoted ? is a missing value.
_LITERAL_QUESTION_MARK = "\0?"

# A nominal attribute's values, or the name of another type.
ArffAttributeType = list[str] | str


def open_arff(text: str) -> SourceTable:
    """Open ARFF text. The target is the attribute with a label name, or the last if nominal."""
    lines = _iter_arff_lines(text)
    names, types = _parse_arff_attributes(lines)
    rows = dict(lines)
    check_table_size(len(rows), len(names))
    # A value that a sparse row omits is zero, or the first nominal value.
    defaults = [t[0] if isinstance(t, list) else "0" if t == "real" else "?" for t in types]
    values = np.empty((len(rows), len(names)), dtype=object)
    for i, (number, line) in enumerate(rows.items()):
        line = _ARFF_ROW_WEIGHT.sub("", line) if line[-1] == "}" else line
        parse_row = _parse_sparse_row if line[0] == "{" else _parse_dense_row
        values[i] = parse_row(line, number, defaults)
    index = pd.Index(list(rows))
    columns = {
        name: _convert_arff_column(pd.Series(column, index, dtype=object, name=name), data_type)
        for name, data_type, column in zip(names, types, values.T, strict=True)
    }
    frame = pd.DataFrame(columns, index)
    named = [index for index, name in enumerate(names) if has_label_name(name)]
    labels = named or [len(names) - 1] * isinstance(types[-1], list)
    table = SourceTable(names, lambda *_: iter([frame]), labels[0] if len(labels) == 1 else None)
    table.categorical = [name for j, name in enumerate(names) if isinstance(types[j], list)]
    if any(line[-1] == "}" and _ARFF_ROW_WEIGHT.search(line) for line in rows.values()):
        table.notes.append("The sample weights in the file are ignored.")
    return table


def _iter_arff_lines(text: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(text.split("\n"), 1):
        if "%" in line and (before := _ARFF_BEFORE_COMMENT.match(line)):
            line = before[0]
        if line := line.strip():
            yield number, line


def _parse_arff_attributes(
    lines: Iterator[tuple[int, str]],
) -> tuple[list[str], list[ArffAttributeType]]:
    """Consume the lines up to @data, and return the attributes' names and types."""
    names: list[str] = []
    types: list[ArffAttributeType] = []
    for number, line in lines:
        if line.lower() == "@data" and names:
            return make_column_names(names), types
        if found := _ARFF_ATTRIBUTE.fullmatch(line):
            name, values, data_type = found.groups(default="")
            names.append(_unquote_arff_value(name))
            is_text = data_type.lower() in ("string", "date")
            types.append(_split_arff_values(values) or ("text" if is_text else "real"))
        elif not line.lower().startswith("@relation"):
            raise ValueError(
                f"Row {number} of the ARFF file, {line[:60]!r}, declares no numeric, nominal, "
                "string or date attribute. Correct it, or save the data as CSV."
            )
    raise ValueError("The ARFF file is truncated: it has no @data section.")


def _parse_dense_row(line: str, number: int, defaults: list[str]) -> list[str]:
    if len(values := _split_arff_values(line)) != len(defaults):
        raise ValueError(
            f"Row {number} has {format_count(len(values), 'value')}; expected {len(defaults)}. "
            "Write a missing value as ?, and quote any value that contains a comma."
        )
    return values


def _parse_sparse_row(line: str, number: int, defaults: list[str]) -> list[str]:
    pairs = _ARFF_SPARSE_ENTRY.findall(line[1:-1])
    entries = {int(index): _unquote_arff_value(value) for index, value in pairs}
    is_valid = line[-1] == "}" and not _ARFF_SPARSE_ENTRY.sub("", line[1:-1]).strip(", \t")
    if not is_valid or max(entries, default=0) >= len(defaults):
        raise ValueError(
            f"Row {number} is not a sparse row {{index value, ...}} of {len(defaults)} attributes."
        )
    values = defaults.copy()
    for index, value in entries.items():
        values[index] = value
    return values


def _split_arff_values(text: str) -> list[str]:
    values = (_ARFF_VALUE if "," in text else _ARFF_TOKEN).findall(text)
    return list(map(_unquote_arff_value if "'" in text or '"' in text else str.strip, values))


def _unquote_arff_value(value: str) -> str:
    value = value.strip()
    if value in ("'?'", '"?"'):
        return _LITERAL_QUESTION_MARK
    is_quoted = re.fullmatch(_ARFF_QUOTED_PATTERN, value)
    return re.sub(r"\\(.)", r"\1", value[1:-1]) if is_quoted else value


def _convert_arff_column(column: pd.Series, data_type: ArffAttributeType) -> Any:
    is_missing = column == "?"
    if not isinstance(data_type, list) or _LITERAL_QUESTION_MARK not in data_type:
        is_missing |= column == _LITERAL_QUESTION_MARK
    column = column.mask(column == _LITERAL_QUESTION_MARK, "?").mask(is_missing)
    if data_type == "real":
        try:
            return column.to_numpy(np.float64)
        except ValueError:
            return convert_to_numbers(column, ".")
    if not isinstance(data_type, list):
        return pd.Categorical(column)
    declared = list(dict.fromkeys(value.replace("\0", "") for value in data_type))
    if len(undeclared := column[~(column.isin(declared) | is_missing)]):
        raise ValueError(
            f"Row {undeclared.index[0]}, column {column.name!r}: {undeclared.iloc[0][:60]!r} is "
            f"not among the declared values, {format_quoted_list(declared)}."
        )
    return pd.Categorical(column, pd.Index(declared, dtype=object))
