"""Inference of sample groups, which must stay on one side of every split.

The evidence is an identifier column, the stem of an id or file name, a subdirectory, or a cluster
of near-duplicates. An unnecessary group costs little accuracy; a missed one biases the estimate.
"""

import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
lazy import pyarrow as pa
lazy import pyarrow.compute as pc

from separa._engine.near_duplicates import sample_row_indices
from separa._runtime.arguments import format_argument
from separa._runtime.arrays import BoolArray, IntArray, LabelArray
from separa._runtime.text import format_count
from separa.preprocessing.identifier_rules import (
    DATE_FINDING,
    MIN_CROSSED_GROUPS,
    ColumnFinding,
    has_identifier_name,
)
from separa.preprocessing.label_dependence import get_level_examples, is_nested_in_classes
from separa.preprocessing.value_parsing import MISSING_TEXTS, convert_to_numbers, convert_to_string

_GROUPING_SAMPLE_ROWS, _MAX_ID_FIELDS, _REFERENCE_COLUMN_COUNT = 1000, 8, 3
_ID_FIELD_REGEX, _ID_SEPARATOR_REGEX = "[^-_ .]+", "[-_ .]+"
# Stems that end inside a field or count from the end: up to the first number, before the only
# number, and without the last field.
_STEM_PREFIX_PATTERNS = (
    r"^(?P<stem>\D*\d+)(?P<remainder>.*)$",
    r"^(?P<stem>\D+)(?P<remainder>\d+)$",
    rf"^(?P<stem>.+)(?P<remainder>[-_ .]{_ID_FIELD_REGEX})$",
)
_LAST_FIELD_PATTERN = rf"^(?P<remainder>.*[-_ .])(?P<stem>{_ID_FIELD_REGEX})$"


class Grouping(NamedTuple):
    """The group of each sample, and the evidence for the groups.

    Attributes
    ----------
    groups : ndarray of shape (n_samples,)
        The group labels.
    description : str
        A plural noun phrase for the samples of one group. Empty for groups that the user gave.
    column : column name or None
        The identifier column that defines the groups, if there is one.
    """

    groups: LabelArray
    description: str
    column: Any = None

    def format_note(self) -> str:
        """Return the note that reports the grouping and how to disable it."""
        subject = self.description[0].upper() + self.description[1:]
        return (
            f"{subject} stay in one fold ({format_count(len(pd.unique(self.groups)), 'group')}). "
            f"To split them, use {format_argument('groups', False)}."
        )


class _GroupingCandidate(NamedTuple):
    """A possible grouping. It is crossed if its values recur in several classes."""

    grouping: Grouping
    levels: IntArray
    is_crossed: bool


class AttachedGrouping(tuple):
    """The value of ``X.attrs["groups"]``: the grouping that the reader found for a frame or images.

    It is a tuple of text so that pandas can still compare and serialize the attrs.
    """

    grouping: Grouping
    reference: pd.DataFrame

    def __deepcopy__(self, memo: object) -> AttachedGrouping:
        return self


def attach_grouping(X: Any, grouping: Grouping) -> None:
    """Record the groups on a frame or on images, which lack the column that they came from."""
    attached = AttachedGrouping([grouping.description])
    X.attrs = {**X.attrs, "groups": attached}
    attached.grouping = grouping
    attached.reference = _get_reference_table(X).iloc[:, :_REFERENCE_COLUMN_COUNT].copy()


def find_column_groups(
    frame: pd.DataFrame, findings: Mapping[Any, ColumnFinding], y: IntArray
) -> Grouping | None:
    """Return the grouping by the values or stems of a column with a finding, or of the index."""
    columns = {name: (frame[name], finding) for name, finding in findings.items()}
    if any(frame.index.names) or frame.index.dtype.kind == "O":
        for level, name in enumerate(frame.index.names):
            values = pd.Series(frame.index.get_level_values(level))
            columns.setdefault(name or "index", (values, ColumnFinding("it is the index")))
    candidates = (_list_column_candidates(name, *pair, y) for name, pair in columns.items())
    return _choose_grouping(chain.from_iterable(candidates), y)


def find_path_groups(paths: Sequence[str], y: IntArray) -> Grouping | None:
    """Return the grouping by subdirectory or by the stem of the file name."""
    parts = [path.split("/") for path in paths]
    candidates: list[_GroupingCandidate] = []
    description = "images in the same subdirectory"
    for depth in range(max(map(len, parts)) - 1):
        names = pd.Series([part[depth] if depth < len(part) - 1 else "" for part in parts])
        name_levels = _factorize_ids(names)[0]
        if not has_multigroup_classes(name_levels, y):
            if names[names != ""].nunique() > 1:  # the class directories: ignore those above
                candidates.clear()
            continue
        is_crossed = not is_nested_in_classes(name_levels, y, 0)
        directories = pd.Series(["/".join(part[: depth + 1]) for part in parts]).where(names != "")
        # A name that occurs in one class only is one subject, whatever its parent directory.
        levels, values = _factorize_ids(directories if is_crossed else names)
        if len(values) >= MIN_CROSSED_GROUPS or is_nested_in_classes(levels, y, 0):
            grouping = Grouping(_format_group_names(values, levels), description)
            candidates.append(_GroupingCandidate(grouping, levels, is_crossed))
    stems = pd.Series([part[-1].rpartition(".")[0] for part in parts])
    description = "images whose names have the same stem"
    levels, values = _factorize_ids(stems)
    if is_nested_in_classes(levels, y, 1.5):
        grouping = Grouping(_format_group_names(values, levels), description)
        candidates.append(_GroupingCandidate(grouping, levels, False))
    return _choose_grouping([*candidates, *_list_stem_candidates(stems, y, description)], y)


def _list_column_candidates(
    name: Any, column: pd.Series, finding: ColumnFinding, y: IntArray
) -> Iterator[_GroupingCandidate]:
    stem_description = f"rows whose {name!r} has the same stem"
    if finding.stem_divisor:
        stems = pd.Series(convert_to_numbers(column) // finding.stem_divisor)
        levels, values = _factorize_ids(stems)
        grouping = Grouping(_format_group_names(values, levels), stem_description)
        yield _GroupingCandidate(grouping, levels, not is_nested_in_classes(levels, y, 0))
        return
    levels, values = _factorize_ids(column)
    is_present = levels < len(values)
    if is_present[0] and len(values) == is_present.sum() <= len(y) / 2:
        # A spreadsheet exports a merged cell as one value above empty cells.
        runs = is_present.cumsum() - 1
        levels = runs if is_nested_in_classes(runs, y, tolerance=0) else levels
    is_named = has_identifier_name(name) or finding.min_crossed_groups < np.inf
    min_crossed = min(finding.min_crossed_groups, MIN_CROSSED_GROUPS if is_named else np.inf)
    if len(y) - levels.max() - 1 >= (1 if is_named else len(y) / 10):
        is_nested = is_nested_in_classes(levels, y, 0 if is_named else 4)
        if is_nested or len(values) >= min_crossed:
            description = f"rows with the same {name!r}"
            grouping = Grouping(_format_group_names(values, levels), description, name)
            yield _GroupingCandidate(grouping, levels, not is_nested)
    if column.dtype.kind == "O" and finding != DATE_FINDING:
        yield from _list_stem_candidates(column, y, stem_description)


def _list_stem_patterns(ids: Any) -> Iterator[tuple[str, bool]]:
    """Yield each stem pattern, and whether it is a prefix. Only a prefix may span classes."""
    field_counts = 1 + pc.count_substring_regex(ids, _ID_SEPARATOR_REGEX).fill_null(0).to_numpy()
    field_count = field_counts.max()
    yield from ((pattern, True) for pattern in _STEM_PREFIX_PATTERNS[: 2 + (field_count > 1)])
    if field_count > 1:
        yield _LAST_FIELD_PATTERN, False
    are_aligned = (field_counts == field_count).mean() >= 0.9
    for index in range(min(field_count, _MAX_ID_FIELDS) - 1 if are_aligned else 0):
        previous_fields = f"(?:{_ID_FIELD_REGEX}{_ID_SEPARATOR_REGEX}){{{index}}}"
        yield f"^(?P<stem>{previous_fields}{_ID_FIELD_REGEX})(?P<remainder>.*)$", True
        if index:
            yield f"^(?P<remainder>{previous_fields})(?P<stem>{_ID_FIELD_REGEX})", False


def _list_stem_candidates(
    ids: pd.Series, y: IntArray, description: str
) -> Iterator[_GroupingCandidate]:
    sampled = sample_row_indices(len(y), _GROUPING_SAMPLE_ROWS)
    sample = pa.array(ids.take(sampled).astype("str"))
    seen = [sample]
    for pattern, is_prefix in _list_stem_patterns(sample):
        # A sample shows cheaply that a pattern removes nothing, or that its stems are not groups.
        stems, remainders = _split_ids(sample, pattern)
        if any(map(stems.equals, seen)) or (stem_count := len(pc.unique(stems))) < 3:
            continue
        seen.append(stems)
        is_decisive = len(sampled) < len(y) and stem_count < 0.9 * len(sampled)
        if is_decisive and _find_stem_levels(stems, remainders, y[sampled], is_prefix) is None:
            continue
        stems, remainders = _split_ids(pa.array(ids.astype("str")), pattern)
        if (levels := _find_stem_levels(stems, remainders, y, is_prefix)) is not None:
            names = stems.to_pandas().take(get_level_examples(levels, np.arange(len(y)))).fillna("")
            is_crossed = not is_nested_in_classes(pd.factorize(names)[0][levels], y, 0)
            names = names.mask(names.duplicated(), names + " in row " + names.index.astype(str))
            example = str(names.iloc[np.bincount(levels).argmax()])[:60]
            groups = names.to_numpy(dtype=object)[levels]
            grouping = Grouping(groups, f"{description}, such as {example!r},")
            yield _GroupingCandidate(grouping, levels, is_crossed)


def _split_ids(ids: Any, pattern: str) -> tuple[Any, Any]:
    """Return each id's stem and remainder. An id that does not match is its own stem."""
    matches = pc.extract_regex(ids, pattern)
    stems, remainders = (pc.struct_field(matches, name) for name in ("stem", "remainder"))
    return pc.coalesce(stems, ids), remainders.fill_null("")


def _find_stem_levels(stems: Any, remainders: Any, y: IntArray, may_cross: bool) -> IntArray | None:
    """Return each row's group if the stems behave as subjects, and None otherwise."""
    stems, remainders = stems.to_pandas(), remainders.to_pandas()
    levels, values = _factorize_ids(stems)
    if not len(values):
        return None
    are_numbered = all(re.search(r"\d", stem) for stem in values[:_GROUPING_SAMPLE_ROWS])
    has_many_stems = len(values) >= MIN_CROSSED_GROUPS
    if is_nested_in_classes(levels, y, 1.5):
        if not (are_numbered or has_many_stems) or not has_multigroup_classes(levels, y):
            return None
        # A stem that all samples of a class have is the name of that class.
        is_class_name = _find_single_group_classes(levels, y)[y]
        return pd.factorize(np.where(is_class_name, -1 - np.arange(len(y)), levels))[0]
    # Stems in several classes are subjects only if the remainder is a recurring replicate number.
    if not (are_numbered and may_cross):
        return None
    if remainders.nunique() > len(y) / 3 or (remainders == "").mean() > 0.95:
        return None
    if has_many_stems:
        return levels
    is_renumbered = (stems + remainders).duplicated().mean() > 0.25  # separately in each class
    return pd.factorize(levels * (y.max() + 1) + y)[0] if is_renumbered else None


def _choose_grouping(candidates: Iterable[_GroupingCandidate], y: IntArray) -> Grouping | None:
    """Return the candidate that most likely names the subjects."""

    def compute_rank(candidate: _GroupingCandidate) -> tuple[int, int]:
        group_count = int(candidate.levels.max()) + 1
        has_few_groups = group_count < MIN_CROSSED_GROUPS
        if group_count > 0.9 * len(y):
            return 3, group_count
        # Of crossed factors, subjects have more values than replicates or magnifications.
        if candidate.is_crossed:
            return 4 if has_few_groups else 2, -group_count
        return (1, -group_count) if has_few_groups else (0, group_count)

    nontrivial = (candidate for candidate in candidates if candidate.levels.max() + 1 < len(y))
    valid = [candidate for candidate in nontrivial if has_multigroup_classes(candidate.levels, y)]
    return min(valid, key=compute_rank).grouping if valid else None


def has_multigroup_classes(levels: IntArray, y: IntArray) -> bool:
    """Return whether most classes have several groups. A class in one group cannot be split."""
    return bool(_find_single_group_classes(levels, y).mean() < 0.5)


def _find_single_group_classes(levels: IntArray, y: IntArray) -> BoolArray:
    """Return a mask of the classes that have several samples, all in one group."""
    is_multigroup = np.bincount(y, levels != get_level_examples(y, levels)[y]) > 0
    return ~is_multigroup & (np.bincount(y) > 1)


def _factorize_ids(column: pd.Series) -> tuple[IntArray, Any]:
    """Return each row's level and the distinct ids. A row without an id has a level of its own."""
    ids = column.mask(column.isin(MISSING_TEXTS)) if column.dtype.kind == "O" else column
    levels, values = pd.factorize(ids)
    is_missing = levels < 0
    levels[is_missing] = len(values) + np.arange(is_missing.sum())
    return levels, values


def _format_group_names(ids: Any, levels: IntArray) -> LabelArray:
    """Return each row's id as text, so that it can be compared with a test set's."""
    groups = np.array([*map(convert_to_string, ids), ""], object)[np.minimum(levels, len(ids))]
    unnamed = np.flatnonzero(levels >= len(ids))
    groups[unnamed] = [f"training row {index}" for index in unnamed]
    return groups


def _get_reference_table(X: Any) -> pd.DataFrame:
    """Return the frame itself, or the images' paths."""
    return pd.DataFrame({"path": X.paths}, X.paths) if hasattr(X, "paths") else X


def get_attached_grouping(X: Any, should_warn: bool) -> Grouping | None:
    """Return the reader's grouping for the rows of X, if its index still refers to those rows."""
    attached = getattr(X, "attrs", {}).get("groups")
    if not isinstance(attached, AttachedGrouping):
        return None
    table, reference = _get_reference_table(X), attached.reference
    rows = reference.index.get_indexer(table.index)
    sampled = sample_row_indices(len(rows), _GROUPING_SAMPLE_ROWS)
    # Ranks survive a scaling of the columns, but not a renumbering of the rows.
    for name in reference.columns.intersection(table.columns) if rows.min() >= 0 else ():
        expected = pd.factorize(reference[name].iloc[rows[sampled]], sort=True)[0]
        actual = pd.factorize(table[name].iloc[sampled], sort=True)[0]
        if (expected.any() or name == reference.columns[-1]) and np.array_equal(expected, actual):
            return attached.grouping._replace(groups=attached.grouping.groups[rows])
    if should_warn:
        warnings.warn(
            "read_dataset found groups, but X no longer has its index and first columns. Pass "
            f"{format_argument('groups')} in the current row order, or "
            f"use {format_argument('groups', False)}.",
            stacklevel=2,
        )
    return None
