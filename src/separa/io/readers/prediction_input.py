"""Reading a table for a fitted model: matching its columns to the schema, in batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from separa._runtime.arguments import format_argument
from separa._runtime.arrays import IntArray, LabelArray
from separa._runtime.text import format_count, format_quoted_list
from separa.io.readers.contents import (
    Dataset,
    convert_to_text_array,
    convert_to_text_frame,
    describe_missing_values,
    describe_notations,
    drop_unlabeled_rows,
    find_declared_columns,
    parse_prediction_features,
)
from separa.io.readers.labels import convert_to_label_array, read_labels
from separa.io.readers.schema import Schema
from separa.io.readers.table import SourceTable, drop_summary_rows_from_batches
from separa.io.readers.training_input import ColumnKey, find_column
from separa.preprocessing.identifier_rules import has_identifier_name, is_unnamed_column
from separa.preprocessing.notation import mask_missing_tokens


def read_prediction_table(
    table: SourceTable, schema: Schema, id: Sequence[ColumnKey], *, is_test_set: bool
) -> Iterator[Dataset]:
    """Yield batches with the schema's features, or one with all labeled rows if ``is_test_set``."""
    names, notes = table.column_names, table.notes
    found = locate_sparse_columns(table, schema) or schema.locate_columns(table)
    features = [found[name] for name in schema.features]
    target = found.get(schema.target) if schema.target else None
    if is_test_set and target is None:
        raise ValueError(f"The file lacks the labels, column {schema.target!r}.")
    group = [found[name] for name in schema.group if name in found and is_test_set]
    unused = sorted(set(range(len(names))) - {*features, *group, target} - table.blank_indices)
    ids = [names.index(find_column(table, column, "id")) for column in id]
    ids = ids or [found[name] for name in schema.ids if name in found]
    ids = ids or [j for j in unused if has_identifier_name(names[j])][:1]
    if ignored := [names[j] for j in unused if j not in ids]:
        notes.append(f"The model does not use {format_quoted_list(ignored)}.")
    text_indices = {*ids, *group, *(found[name] for name in schema.categorical)}
    text_indices |= set() if target is None else {target}

    n_rows, n_missing, batch = 0, pd.Series(0, schema.features), None
    row_counter = _SkippedRowCounter()
    token_notes: dict[str, None] = {}
    frames = table.read_frames(text_indices, is_test_set)
    for frame in drop_summary_rows_from_batches(frames, table.decimal, notes):
        if frame.empty:
            continue
        if batch is not None:  # delayed, so that the last one can carry the notes
            yield batch
        frame.columns = pd.Index(names, dtype=object)
        declared, y = find_declared_columns(frame, table), None
        if target is not None:
            is_declared = names[target] in declared
            y = read_labels(frame.iloc[:, target], [], schema.classes, is_declared=is_declared)
            if batch is None and target != table.label_index and is_unnamed_column(names[target]):
                _check_label_position(y, schema, names[target])
        row_counter.add_row_numbers(frame.index.to_numpy())
        if is_test_set and y is not None:
            frame, y = drop_unlabeled_rows(frame, y, str(schema.target), notes)
        X = frame.iloc[:, features].set_axis(pd.Index(schema.features, dtype=object), axis=1)
        X = mask_missing_tokens(X, [*schema.missing, *table.missing_tokens])
        if declared:
            declared = {name for name in schema.features if names[found[name]] in declared}
        X, batch_missing = parse_prediction_features(X, schema, declared, table.decimal)
        token_notes |= dict.fromkeys(describe_notations(X))
        n_rows, n_missing = n_rows + len(X), n_missing + batch_missing.to_numpy()
        labels = None if y is None else convert_to_label_array(y)
        groups = _convert_to_test_groups(frame.iloc[:, group[0]]) if group else None
        id_frame = convert_to_text_frame(frame.iloc[:, ids])
        batch = Dataset(X, labels, id_frame, groups, frame.index.to_numpy(), [], schema)
    if batch is None:
        raise ValueError("The file has no rows of data.")
    if row_counter.n_skipped and not (ids or is_test_set):
        notes.append(
            f"No line is written for {format_count(row_counter.n_skipped, 'row')} without data, "
            f"from row {row_counter.first_skipped}. Set {format_argument('id')} "
            "to match predictions to rows."
        )
    notes += [*token_notes, *describe_missing_values(n_missing)]
    yield replace(batch, notes=[f"Read {format_count(n_rows, 'row')}.", *notes])


@dataclass
class _SkippedRowCounter:
    """A counter of the skipped rows between data rows, which misalign predictions with the file."""

    last_row: int = 0
    first_skipped: int = 0
    n_skipped: int = 0

    def add_row_numbers(self, rows: IntArray) -> None:
        """Count the numbers that are missing before and among ``rows``."""
        skips = np.diff(rows, prepend=self.last_row or rows[0] - 1) - 1
        if skips.any() and not self.n_skipped:
            self.first_skipped = int((rows - skips)[skips > 0][0])
        self.last_row, self.n_skipped = int(rows[-1]), self.n_skipped + int(skips.sum())


def _convert_to_test_groups(column: pd.Series) -> LabelArray:
    """Return each row's group as a string. A row without one gets its own."""
    groups = convert_to_text_array(column)
    is_missing = groups == ""
    groups[is_missing] = [f"test row {number}" for number in column.index[is_missing]]
    return groups


def _check_label_position(labels: pd.Categorical, schema: Schema, name: str) -> None:
    """Raise if the column at the label's position holds no known class.

    A row with a leading id has the same length as one with a trailing label.
    """
    if len(labels.categories) > 1 and schema.classes and not labels.isin(schema.classes).any():
        raise ValueError(
            f"By position, {name} holds the labels, but {format_quoted_list(labels.categories, 3)} "
            "are not classes of the model. Remove the non-feature column, or add a header."
        )


def locate_sparse_columns(table: SourceTable, schema: Schema) -> dict[str, int] | None:
    """Match the indices of a libsvm file, which count from 0 or 1, to the schema's columns.

    Return each column's index in ``table``, or None unless both sides have only indices.
    """
    columns = [name for name in schema.columns if name != schema.target]
    names = [name for j, name in enumerate(table.column_names) if j != table.label_index]
    if not (table.is_sparse and columns and all(map(is_unnamed_column, [*columns, *names]))):
        return None
    if schema.target in schema.columns and columns != schema.features:
        return None
    positions = {int(name.split()[1]): j for j, name in enumerate(names)}
    training_base = 0 if columns[0] == "column 0" else 1
    base = _find_index_base(table, positions, len(columns), training_base)
    if base != training_base:
        table.notes.append(f"Read the feature indices as counting from {base}.")
    found = {name: positions[i] for i, name in enumerate(columns, base) if i in positions}
    if not found.keys() >= set(schema.features):
        return None
    boundary_indices = {positions[i] for i in (0, len(columns)) if i in positions}
    table.blank_indices |= boundary_indices - set(found.values())
    if schema.target is not None and table.label_index is not None:
        found[schema.target] = table.label_index
    return found


def _find_index_base(
    table: SourceTable, positions: dict[int, int], n_columns: int, default: int
) -> int:
    """Return 0 or 1. Only a file from 0 uses index 0, and only one from 1 uses ``n_columns``."""
    is_longer = max(positions) > n_columns and default == 0
    if is_longer or (0 if default else n_columns) not in positions:
        return default
    used: set[int] = set()
    for frame in table.read_frames(set(), False):  # in memory, so it can be read again
        used |= {i for i in (0, n_columns) if i in positions and frame.iloc[:, positions[i]].any()}
    if len(used) == 2 and default == 1:
        raise ValueError(
            f"The file uses the feature indices 0 and {n_columns}; the model expects {n_columns} "
            "features. Write the indices as in the training file."
        )
    return default if len(used) != 1 else int(n_columns in used)
