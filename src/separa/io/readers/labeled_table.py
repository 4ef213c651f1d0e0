"""A table joined with the columns of a labels file."""

import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from separa._runtime.text import format_quoted_list
from separa.io.readers.contents import Dataset
from separa.io.readers.labels import has_label_name
from separa.io.readers.labels_file import KeyPair, LabelsFile
from separa.io.readers.prediction_input import read_prediction_table
from separa.io.readers.schema import Schema
from separa.io.readers.sources import open_source
from separa.io.readers.table import ReaderOptions, SourceTable, drop_summary_rows_from_frame
from separa.io.readers.training_input import (
    ColumnKey,
    ColumnRoles,
    find_column,
    get_named_columns,
    read_training_table,
)
from separa.preprocessing.identifier_rules import has_identifier_name
from separa.preprocessing.value_parsing import factorize_texts, normalize_text

_KEY_PREVIEW_ROWS = 5000
_MAX_KEY_CANDIDATES = 30


@dataclass(frozen=True)
class _KeyPreview:
    """The best id match that the first rows give in one orientation."""

    options: ReaderOptions
    pair: KeyPair | None
    example_ids: list[str]
    is_conclusive: bool


@contextmanager
def spool_stream(path: Path) -> Iterator[Path]:
    """Yield a path that can be opened several times: a copy, for standard input or a pipe."""
    if str(path) != "-" and (path.is_file() or path.is_dir()):
        yield path
        return
    with TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        stream = nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb")
        with stream as source, (copy := Path(directory, "data")).open("wb") as destination:
            shutil.copyfileobj(source, destination)
        yield copy


def read_labeled_table(
    path: Path, options: ReaderOptions, roles: ColumnRoles, labels: LabelsFile, require_labels: bool
) -> Dataset:
    """Read a training table whose labels, and perhaps groups, are in ``labels``."""
    target_names = get_named_columns(roles.target)
    labels.load_table(ReaderOptions(encoding=options.encoding, expected_columns=target_names))
    if roles.target:
        labels.target = labels.find_column(roles.target[0], "target")
    expected = [name for name in options.expected_columns if not labels.find_column(name, "target")]
    options = replace(options, expected_columns=expected)
    options, key = _find_join_key(path, options, roles.id, labels)
    with open_source(path, options) as table:
        assert isinstance(table, SourceTable)
        resolved = _resolve_roles(roles, table, labels)
        added = [name for name in labels.frame if name in {*resolved.group, *resolved.ignore}]
        added = [name for name in added if name not in table.column_names or name in resolved.group]
        added = [name for name in added if name != key]
        if not roles.target:
            labels.choose_target(added)
            resolved = replace(resolved, target=[labels.target] if labels.target else [])
        checked = [str(name) for name in (labels.target, *resolved.group) if name in labels.frame]
        subjects = [n for n in labels.find_subject_columns() if n not in table.column_names]
        added = list(dict.fromkeys([*added, *subjects, *filter(None, [labels.target])]))
        columns = {name: name for name in added}
        joined = _join_label_columns(table, key, labels, columns, checked)
        joined.identifiers = list(dict.fromkeys([key, *table.identifiers, *subjects]))
        data = read_training_table(joined, resolved, require_labels)
    if data.schema is not None:
        # New files have only the data's own columns.
        absent = set(added) - {*table.column_names, labels.target}
        data.schema.columns[:] = [name for name in data.schema.columns if name not in absent]
    return data


def read_labeled_test_set(
    path: Path, options: ReaderOptions, schema: Schema, ids: Sequence[ColumnKey], labels: LabelsFile
) -> Dataset:
    """Read a test table whose labels are in ``labels``."""
    target = str(schema.target)
    labels.load_table(ReaderOptions(encoding=options.encoding, expected_columns=[target]))
    labels.target = labels.target or labels.find_column(target, "target")
    options = replace(options, expected_columns=schema.features)
    options, key = _find_join_key(path, options, ids, labels)
    groups = {name: found for name in schema.group if (found := labels.find_column(name, "group"))}
    labels.choose_target(list(groups.values()))
    names = {found: name for name, found in groups.items() if found != labels.key}
    names |= {labels.target: target} if labels.target else {}
    with open_source(path, options) as table:
        assert isinstance(table, SourceTable)
        joined = _join_label_columns(table, key, labels, names, list(names))
        [data] = read_prediction_table(joined, schema, [key], is_test_set=True)
    return data


def _resolve_roles(roles: ColumnRoles, table: SourceTable, labels: LabelsFile) -> ColumnRoles:
    """Return ``roles`` by name. A number counts the data's columns, except for the target."""

    def resolve_column(column: ColumnKey, role: str) -> str:
        if role == "target" and labels.target:
            return labels.target
        if role == "group" and str(column).lower() == "none":
            return str(column)
        is_name = bool(get_named_columns([column]))
        in_labels = labels.find_column(column, role) if is_name else None
        if in_labels == labels.key:
            in_labels = None
        if in_labels and (role == "group" or in_labels == labels.target):
            return in_labels
        try:
            return find_column(table, column, role)
        except ValueError as error:
            if in_labels and role in ("ignore", "categorical"):
                return in_labels
            raise ValueError(
                f"{error} The columns of {labels.path}, which are never features, are "
                f"{format_quoted_list(labels.frame.columns, 12)}."
            ) from error

    items = roles.get_columns_by_role().items()
    return ColumnRoles(**{role: [resolve_column(c, role) for c in keys] for role, keys in items})


def _find_join_key(
    path: Path, options: ReaderOptions, ids: Sequence[ColumnKey], labels: LabelsFile
) -> tuple[ReaderOptions, str]:
    """Return the options with the orientation in which the ids match, and the data's id column."""
    previews, errors = [], []
    for transpose in (False, True) if options.transpose is None else (options.transpose,):
        oriented = replace(options, transpose=transpose)
        try:
            previews.append(_preview_table(path, oriented, ids, labels))
        except ValueError as error:
            errors.append(error)
            continue
        if previews[-1].is_conclusive:
            break
    matching = [preview for preview in previews if preview.pair]
    if errors and not matching and (not previews or previews[0].options.transpose):
        raise errors[0]
    best = max(matching, key=attrgetter("pair.rank"), default=previews[0])
    return best.options, labels.set_key(best.pair, best.example_ids).data_column


def _preview_table(
    path: Path, options: ReaderOptions, ids: Sequence[ColumnKey], labels: LabelsFile
) -> _KeyPreview:
    with open_source(path, options) as table:
        assert isinstance(table, SourceTable)
        indices = list(range(len(table.column_names)))
        named = [j for j in indices if has_identifier_name(table.column_names[j])]
        indices = [*named[:_MAX_KEY_CANDIDATES], *indices[:_MAX_KEY_CANDIDATES], indices[-1]]
        labels_key = None
        if ids:
            labels_key = labels.find_column(ids[0], "id") if get_named_columns(ids) else None
            with suppress(*[ValueError] if labels_key else []):
                indices = [table.column_names.index(find_column(table, ids[0], "id"))]
        indices = sorted(set(indices))
        frame = next(filter(len, table.read_frames(set(indices), False)), None)
    if frame is None:
        raise ValueError("The file has no rows of data.")
    candidates = frame.iloc[:_KEY_PREVIEW_ROWS, indices]
    candidates.columns = pd.Index([table.column_names[j] for j in indices], dtype=object)
    pair = labels.find_key_pair(candidates, labels_key)
    is_conclusive = bool(pair and pair.rank[0] and pair.rank[1] > 0)
    return _KeyPreview(options, pair, factorize_texts(candidates.iloc[:3, 0])[0], is_conclusive)


def _join_label_columns(
    table: SourceTable, key: str, labels: LabelsFile, columns: dict[str, str], checked: list[str]
) -> SourceTable:
    """Add columns of the labels file to ``table``, replacing any of the same name.

    ``columns`` maps their names to their new names. Duplicate ids must agree in ``checked``.
    """
    new_names = list(columns.values())
    if key in new_names:
        raise ValueError(
            f"{key!r} holds the data's ids, but other values in {labels.path}. Rename one column."
        )
    names = [*table.column_names, *(name for name in new_names if name not in table.column_names)]
    key_index = table.column_names.index(key)
    table.notes.append(labels.describe_join(f"the data's {key!r}"))
    # The data's own labels, which may be an older version of these, must not become a feature.
    old_targets = [
        name
        for j, name in enumerate(table.column_names)
        if labels.target and name not in (key, *new_names)
        if j == table.label_index
        or has_label_name(name)
        or normalize_text(name) == normalize_text(labels.target)
    ]
    if old_targets:
        dropped = format_quoted_list(old_targets)
        table.notes.append(f"Dropped {dropped}: the labels are in {labels.path.name}.")

    def read_frames(text_indices: set[int], read_all: bool) -> Iterator[pd.DataFrame]:
        data_indices = {j for j in text_indices if j < len(table.column_names)} | {key_index}
        # One batch, as a shortened id must be unique in the entire file.
        [frame] = table.read_frames(data_indices, True)
        frame.columns = pd.Index(table.column_names, dtype=object)
        frame = drop_summary_rows_from_frame(frame, table.decimal, table.notes)
        ids, id_indices = factorize_texts(frame[key])
        if "" in ids:
            row_number = frame.index[np.argmax(id_indices == ids.index(""))]
            raise ValueError(f"Row {row_number} has no id in column {key!r}. Add one.")
        rows = labels.join_rows(ids, checked)
        if len(ids) < len(frame):
            labels.allow_shared_ids()
        added = rows[list(columns)].set_axis(new_names, axis=1)
        added = added.take(id_indices).set_axis(frame.index)
        yield pd.concat([frame.drop(columns=new_names, errors="ignore"), added], axis=1)[names]

    joined = replace(table, column_names=names, read_frames=read_frames, is_matrix=False)
    joined.label_index = None if labels.target else table.label_index
    joined.ignored = [*table.ignored, *old_targets]
    return joined
