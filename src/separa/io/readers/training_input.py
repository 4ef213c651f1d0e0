"""Reading a training table: the role and the type of each column."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches

import numpy as np
import pandas as pd

from separa._runtime.arguments import format_argument
from separa._runtime.text import format_count, format_quoted_list
from separa.io.readers.contents import (
    Dataset,
    convert_to_text_array,
    convert_to_text_frame,
    describe_missing_values,
    describe_notations,
    drop_unlabeled_rows,
    find_declared_columns,
    parse_training_features,
)
from separa.io.readers.labels import (
    check_discrete_labels,
    convert_to_label_array,
    describe_classes,
    has_label_name,
    read_labels,
)
from separa.io.readers.schema import Schema
from separa.io.readers.table import SourceTable, describe_items, drop_summary_rows_from_frame
from separa.preprocessing.groups import Grouping, attach_grouping, find_column_groups
from separa.preprocessing.identifier_rules import (
    MIN_CROSSED_GROUPS,
    ColumnFinding,
    has_identifier_name,
    is_unnamed_column,
)
from separa.preprocessing.identifiers import (
    SharedColumnNames,
    find_identifiers,
    get_dropped_columns,
    has_suffixed_numbers,
    inspect_columns,
    keep_sole_predictors,
)
from separa.preprocessing.notation import get_notations, mask_missing_tokens, replace_columns
from separa.preprocessing.value_parsing import is_numeric_column, normalize_text

ColumnKey = str | int
NO_GROUPS = "none"


@dataclass(frozen=True)
class ColumnRoles:
    """The columns that the user specified, by role. Each role is a `read_dataset` parameter."""

    target: Sequence[ColumnKey] = ()
    id: Sequence[ColumnKey] = ()
    group: Sequence[ColumnKey] = ()
    ignore: Sequence[ColumnKey] = ()
    keep: Sequence[ColumnKey] = ()
    categorical: Sequence[ColumnKey] = ()

    def get_columns_by_role(self) -> dict[str, Sequence[ColumnKey]]:
        """Return each role's columns, in field order."""
        return dict(vars(self))

    def get_column_names(self) -> list[str]:
        """Return the columns that are given by name, which the header must contain."""
        return get_named_columns(column for columns in vars(self).values() for column in columns)

    def is_grouping_disabled(self, column_names: Sequence[str] = ()) -> bool:
        """Return whether the group is False or "none", and no column has that name."""
        is_none = any(key is False or normalize_text(str(key)) == NO_GROUPS for key in self.group)
        return is_none and NO_GROUPS not in map(normalize_text, column_names)


def get_named_columns(columns: Iterable[ColumnKey]) -> list[str]:
    """Return the keys that are names, and not numbers, "first", "last" or "none"."""
    names = [name for name in map(str, columns) if parse_position(name) is None]
    return [name for name in names if normalize_text(name) != NO_GROUPS]


def find_column(table: SourceTable, column: ColumnKey, role: str) -> str:
    """Return the name of a column given by name, signed number, "first" or "last".

    ``role`` is the parameter that messages name.
    """
    names, key = table.column_names, str(column).strip()
    matches = [name for name in names if normalize_text(name) == normalize_text(key)]
    if key in matches:
        matches = [key, *(name for name in names if name == f"{key} (2)")]
    argument = format_argument(role, column)
    if len(matches) > 1:
        raise ValueError(f"{argument} matches several columns. Pass the column's number.")
    if matches:
        return matches[0]
    nonblank = [name for j, name in enumerate(names) if j not in table.blank_indices]
    number = parse_position(key)
    if number and -len(nonblank) <= number <= len(names):
        counted = names if key.isdecimal() else nonblank
        name = counted[number - (number > 0)]
        if name != names[number - (number > 0)]:
            table.notes.append(f"{argument} is {name!r}: empty columns are not counted.")
        return name
    suggestions = get_close_matches(key, names[:5000], n=1)
    has_suggestion = suggestions and not is_unnamed_column(suggestions[0])
    hint = f"Did you mean {suggestions[0]!r}? " if has_suggestion else ""
    if len(names) == 1:
        parameter = format_argument("separator")
        hint = f"Each line was read as one field: set {parameter}, or unquote the lines. "
    raise ValueError(
        f"{format_argument(role)}: there is no column {key!r}. {hint}Pass a name or a number "
        f"from 1 to {len(names)}; the columns are {format_quoted_list(names, 12)}."
    )


def read_training_table(table: SourceTable, roles: ColumnRoles, require_labels: bool) -> Dataset:
    """Read ``table`` in full, and split it into features, labels, ids and groups."""
    names = table.column_names
    if is_ungrouped := roles.is_grouping_disabled(names):
        roles = replace(roles, group=())
    by_role = {
        role: [find_column(table, column, role) for column in columns]
        for role, columns in roles.get_columns_by_role().items()
    }
    assigned = {name for columns in by_role.values() for name in columns}
    for role, declared in {"id": table.identifiers, "ignore": table.ignored}.items():
        by_role[role] += [name for name in declared if name not in assigned]
    target = by_role["target"][0] if by_role["target"] else _find_default_target(table, by_role)
    non_features = {*by_role["id"], *by_role["group"], *by_role["ignore"]}
    if by_role["target"] and target in non_features:
        raise ValueError(f"{target!r} cannot be both the target and an id, a group or ignored.")
    text_names = {target, *non_features, *by_role["categorical"], *table.categorical}
    text_indices = {j for j, n in enumerate(names) if n in text_names or has_identifier_name(n)}
    [frame] = table.read_frames(text_indices, True)
    if frame.empty:
        raise ValueError("The file has no rows of data.")
    frame.columns = pd.Index(names, dtype=object)
    frame = drop_summary_rows_from_frame(frame, table.decimal, table.notes)
    if target is None:
        target = _find_only_text_column(frame, table, non_features | {*by_role["categorical"]})
    if target is None and require_labels:
        message = (
            f"Cannot infer the label column. Set {format_argument('target')} to a name, a number "
            f"from 1, 'first' or 'last'. The columns are {format_quoted_list(names, 12)}."
        )
        raise ValueError(" ".join([message, *table.notes]))

    notes, y = table.notes, None
    if target is not None:
        is_declared = target in find_declared_columns(frame, table)
        y = read_labels(frame[target], notes, is_declared=is_declared)
        frame, y = drop_unlabeled_rows(frame, y, target, notes)
        if target not in by_role["categorical"]:
            check_discrete_labels(y, target)

    candidates = [name for name in names if name != target and name not in non_features]
    X, findings = _prepare_training_features(frame[candidates], y, by_role, table)
    identifiers = sorted(get_dropped_columns(findings), key=has_identifier_name, reverse=True)
    ids = by_role["id"] or identifiers[:1]
    columns = [n for j, n in enumerate(names) if j not in table.blank_indices or n in X.columns]
    if table.is_matrix:
        del columns[-1]
    categorical = [name for name, dtype in X.dtypes.items() if dtype.kind == "O"]
    classes = [] if y is None else y.categories.tolist()
    grouping: Grouping | None = Grouping(np.arange(len(X)), "")
    if not is_ungrouped:
        grouping = _find_table_grouping(frame, y, by_role, findings)
    if grouping:
        attach_grouping(X, grouping)
        notes += [grouping.format_note()] if grouping.description else []
    group = [grouping.column] if grouping and grouping.column else []
    schema = Schema(list(X), categorical, target, ids, columns, classes, group, table.decimal)
    schema.missing = list(table.missing_tokens)
    schema.notations = {name: vars(notation) for name, notation in get_notations(X).items()}

    summary = [f"Read {format_count(len(X), 'row')} and {format_count(X.shape[1], 'feature')}."]
    if y is not None:
        summary.append(describe_classes(y, f"in {target!r}"))
    if categorical:
        summary.append(f"Categorical: {format_quoted_list(categorical)}.")
    labels = None if y is None else convert_to_label_array(y)
    id_frame, groups = convert_to_text_frame(frame[ids]), grouping.groups if grouping else None
    return Dataset(X, labels, id_frame, groups, frame.index.to_numpy(), summary + notes, schema)


def _prepare_training_features(
    X: pd.DataFrame, y: pd.Categorical | None, by_role: dict[str, list[str]], table: SourceTable
) -> tuple[pd.DataFrame, dict[str, ColumnFinding]]:
    """Return the parsed features without identifiers and empty columns, and the findings."""
    X = mask_missing_tokens(X, table.missing_tokens)
    keep = [name for name in by_role["keep"] + by_role["categorical"] if name in X.columns]
    # An id such as 4954A among numbers must be recognized before it is reported as a typo.
    texts = [name for name, dtype in X.dtypes.items() if dtype.kind == "O"]
    suspected = {n for n in texts if has_identifier_name(n) or has_suffixed_numbers(X[n])}
    findings = inspect_columns(X, {*X.columns} - (suspected - {*keep}), y) if suspected else {}
    # Zeros preserve the column order and avoid parsing the ids.
    placeholders = dict.fromkeys(get_dropped_columns(findings), 0)
    X = replace_columns(X, placeholders)
    categorical = {*by_role["categorical"], *table.categorical} - placeholders.keys()
    non_numeric = [name for name, dtype in X.dtypes.items() if dtype.kind not in "iuf"]
    categorical |= {name for name in non_numeric if not is_numeric_column(X[name])}
    declared = find_declared_columns(X, table)
    X, n_missing = parse_training_features(X, categorical, declared, table.decimal)
    empty = dict.fromkeys(n_missing.index[n_missing == len(X)])
    # Every column of a matrix is a feature, except for a leading row number.
    inspected = X.iloc[:, :1] if table.is_matrix else X
    findings |= inspect_columns(inspected, [*keep, *empty, *findings], y)
    findings = {name: findings[name] for name in X.columns if name in findings}
    findings = keep_sole_predictors(findings, X.shape[1] - len(empty.keys() - findings))
    n_unnamed = sum(map(is_unnamed_column, table.column_names))
    if 2 * n_unnamed < len(table.column_names) + len(table.blank_indices):
        is_sparse = (n_missing > len(X) / 2) & (n_missing < len(X))
        sparse = filter(is_unnamed_column, n_missing.index[is_sparse])
        finding = ColumnFinding("it has no header and few values")
        findings |= {name: finding for name in sparse if name not in keep}
    identifiers = get_dropped_columns(findings)
    for name, reason in list(identifiers.items())[:6]:
        hint = f"Pass {format_argument('keep', name)} to include it."
        table.notes.append(f"Excluded {name!r} from the features: {reason}. {hint}")
    if len(identifiers) > 6:
        table.notes.append(f"Also excluded {format_quoted_list(list(identifiers)[6:])}.")
    blank = {table.column_names[j] for j in table.blank_indices}
    table.notes += describe_items("Dropped", [n for n in empty if n not in blank], "empty column")
    if unused := [*identifiers, *empty]:
        X = X.drop(columns=unused)
    if X.shape[1] == 0:
        raise ValueError(" ".join(["The file has no feature columns.", *table.notes]))
    table.notes += describe_notations(X) + describe_missing_values(n_missing[X.columns])
    if table.missing_tokens:
        X.attrs["missing"] = list(table.missing_tokens)
    # TableEncoder must not repeat the identifier detection on a subset of the rows.
    X.attrs["keep"] = SharedColumnNames(X.columns)
    return X, findings


def _find_default_target(table: SourceTable, by_role: dict[str, list[str]]) -> str | None:
    if table.label_index is not None:
        return table.column_names[table.label_index]
    assigned = {name for names in by_role.values() for name in names}
    candidates = [n for n in table.column_names if has_label_name(n) and n not in assigned]
    return candidates[0] if len(candidates) == 1 else None


def _find_only_text_column(
    frame: pd.DataFrame, table: SourceTable, assigned: set[str]
) -> str | None:
    """Return the last column's name if it is the only categorical column, or else None."""
    assigned = assigned | set(filter(has_identifier_name, table.column_names))
    assigned |= {table.column_names[j] for j in table.blank_indices}
    names = [name for name in table.column_names if name not in assigned]
    text = mask_missing_tokens(frame[names].select_dtypes(exclude="number"), table.missing_tokens)
    categorical = [n for n in text if n in table.categorical or not is_numeric_column(text[n])]
    categorical = [name for name in categorical if name not in find_identifiers(text[[name]])]
    return names[-1] if categorical == names[-1:] and len(names) > 1 else None


def _find_table_grouping(
    frame: pd.DataFrame,
    y: pd.Categorical | None,
    by_role: dict[str, list[str]],
    findings: dict[str, ColumnFinding],
) -> Grouping | None:
    """Return the groups of the column that the user named, or else those inferred from ids."""
    if columns := by_role["group"]:
        groups = convert_to_text_array(frame[columns[0]])
        if (is_missing := groups == "").any():
            row = frame.index[is_missing.argmax()]
            raise ValueError(f"Row {row} has no group in column {columns[0]!r}. Add one.")
        return Grouping(groups, "", columns[0])
    if y is None:
        return None
    finding = ColumnFinding("it is declared an id", min_crossed_groups=MIN_CROSSED_GROUPS)
    declared = dict.fromkeys(by_role["id"], finding)
    return find_column_groups(frame, declared | findings, y.codes.astype(np.intp))


def parse_position(key: str) -> int | None:
    """Return the number that an integer, "first" (1) or "last" (-1) denotes, or else None."""
    if key.removeprefix("-").isdecimal():
        return int(key)
    return {"first": 1, "last": -1}.get(key.lower())
