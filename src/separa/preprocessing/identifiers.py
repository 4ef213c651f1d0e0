"""Detection of columns that are not measurements: identifiers, times and target recodings.

In a table sorted by class, a row number separates the classes perfectly: it leaks the target. The
rules test the values, so they hold in any language; a few common names only add evidence.
"""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from separa._engine.near_duplicates import sample_row_indices
from separa._runtime.arrays import BoolArray, FloatArray, IntArray
from separa.preprocessing import identifier_rules as rules
from separa.preprocessing.identifier_rules import ColumnFinding, normalize_column_name
from separa.preprocessing.label_dependence import (
    compute_impurity,
    get_level_examples,
    has_level_effects,
    has_shared_effects,
    is_function_of_class,
    is_nested_in_classes,
)
from separa.preprocessing.notation import get_numeric_mask
from separa.preprocessing.value_parsing import (
    MISSING_TEXTS,
    convert_to_numbers,
    convert_to_string,
    factorize_texts,
    is_numeric_column,
)

_MONTH_REGEX = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE_VALUE_PATTERN = re.compile(
    r"(?:\d{4}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2\d\d(?:\d\d)?|\d{4}年\d\d?月\d\d?日"
    rf"|\d\d?[- ]{_MONTH_REGEX}[- ]\d+|{_MONTH_REGEX} \d\d?, \d+)(?:[ T].*)?",
    re.IGNORECASE,
)
_SUBJECT_CODE_PATTERN = re.compile(r"\D*\d+[^\W\d]?")
_INSPECTION_HEAD_ROWS, _INSPECTION_SAMPLE_SIZE = 64, 96


class SharedColumnNames(tuple):
    """Names for ``frame.attrs``, which pandas would otherwise copy one by one at every step."""

    def __deepcopy__(self, memo: object) -> SharedColumnNames:
        return self


def find_identifiers(
    frame: pd.DataFrame, keep: Iterable[Any] = (), y: Any = None
) -> dict[Any, str]:
    """Return the reason for each column that must not be used as a feature, by column name."""
    return get_dropped_columns(inspect_columns(frame, keep, y))


def get_dropped_columns(findings: dict[Any, ColumnFinding]) -> dict[Any, str]:
    """Return the reason for each column that the findings drop."""
    return {name: finding.reason for name, finding in findings.items() if finding.is_dropped}


def has_suffixed_numbers(column: pd.Series) -> bool:
    """Return whether the first values start with integers, so they may be ids such as 4954A."""
    return all(re.fullmatch(r"\d+\w*", str(value).strip()) for value in column[:16].dropna())


def inspect_columns(
    frame: pd.DataFrame, keep: Iterable[Any] = (), y: Any = None
) -> dict[Any, ColumnFinding]:
    """Return a finding for each column that is not, or not only, a measurement.

    Columns in ``keep``, or in ``frame.attrs["keep"]``, are not inspected. Without the labels ``y``
    only the rules that need none apply.
    """
    kept = {*keep, *frame.attrs.get("keep", ())}
    if kept.issuperset(names := frame.columns.tolist()):
        return {}
    inspector = _ColumnInspector(frame, y)
    candidates = [index for index in inspector.screen_columns() if names[index] not in kept]
    findings = {names[i]: finding for i in candidates if (finding := inspector.inspect_column(i))}
    findings |= inspector.find_joint_findings()
    ordered_findings = {name: findings[name] for name in names if name in findings}
    return keep_sole_predictors(ordered_findings, len(names))


def keep_sole_predictors(
    findings: dict[Any, ColumnFinding], column_count: int
) -> dict[Any, ColumnFinding]:
    """Remove the findings on columns that determine the class, if no other column would remain."""
    if len(get_dropped_columns(findings)) < column_count:
        return findings
    withdrawn = rules.TARGET_RECODING_FINDING, rules.SUBJECT_ID_FINDING
    return {name: finding for name, finding in findings.items() if finding not in withdrawn}


class _ColumnInspector:
    """The detection rules and their shared state, for the columns of one table."""

    def __init__(self, frame: pd.DataFrame, y: Any) -> None:
        self.frame, self.y = frame, _encode_classes(y, len(frame))
        self.is_numeric = get_numeric_mask(frame)
        self.indicators: dict[Any, int] = {}
        self.serial_medians: dict[Any, float] = {}

    def screen_columns(self) -> list[int]:
        """Return the indices of the columns to inspect. A row sample excludes most others."""
        rows = np.arange(min(len(self.frame), _INSPECTION_HEAD_ROWS))
        sampled = sample_row_indices(len(self.frame), _INSPECTION_SAMPLE_SIZE)
        subset = self.frame.take(np.r_[rows, sampled])
        numbers = subset if self.is_numeric.all() else subset.iloc[:, self.is_numeric]
        head, sample = np.split(numbers.to_numpy(np.float64, na_value=np.nan), [len(rows)])
        with np.errstate(invalid="ignore"):
            is_integer = ((head == np.round(head)) | np.isnan(head)).all(axis=0)
            tie_counts = (np.diff(np.sort(head, axis=0), axis=0) == 0).sum(axis=0)
            steps = np.diff(head, axis=0)
            minimums = np.fmin.reduce(np.where(sample == 0, np.nan, sample), axis=0)
            maximums = np.fmax.reduce(sample, axis=0)
            fractions = np.fmax.reduce(head % 1, axis=0)
        is_counter = (steps == 1).sum(axis=0) > 3 * (steps < 0).sum(axis=0)
        is_candidate = (steps > 0).any(axis=0) & ~(steps < 0).any(axis=0)
        is_candidate |= is_integer & (is_counter | (tie_counts <= 0.15 * len(head)))
        is_candidate |= (minimums >= 1e4) & (maximums / 2.2 < minimums)
        is_candidate |= ~is_integer & (tie_counts == 0) & (fractions < 0.65) & (minimums > 1)
        if self.y is not None:
            is_candidate |= _screen_by_class(sample, self.y[sampled], is_integer & ~is_candidate)
        needs_inspection = ~self.is_numeric
        needs_inspection[self.is_numeric] = is_candidate
        names = map(normalize_column_name, self.frame.columns.tolist())
        has_metadata_name = [bool(rules.METADATA_NAME_PATTERN.fullmatch(name)) for name in names]
        return np.flatnonzero(needs_inspection | np.array(has_metadata_name, bool)).tolist()

    def inspect_column(self, index: int) -> ColumnFinding | None:
        """Return the finding for one column, whose values may still be text."""
        column = self.frame.iloc[:, index]
        finding = self._inspect_values(index, column)
        name_findings = None, rules.ID_NAME_FINDING, rules.NUMERIC_ID_FINDING
        if self.y is None or finding not in name_findings:
            return finding
        return self._inspect_crossed_codes(index, column, self.y, finding is not None) or finding

    def _inspect_crossed_codes(
        self, index: int, column: pd.Series, y: IntArray, is_named: bool
    ) -> ColumnFinding | None:
        """Find subject codes that span classes: they are reused, or a subject changed class."""
        head = np.asarray(column.array[:_INSPECTION_SAMPLE_SIZE], dtype=object).tolist()
        if len(set(head)) > 0.75 * len(head) and not column.is_monotonic_increasing:
            return None
        texts = map(convert_to_string, set(head))
        if not (is_named or all(map(_SUBJECT_CODE_PATTERN.fullmatch, texts))):
            return None
        levels = pd.factorize(column, use_na_sentinel=False)[0]
        pairs = pd.factorize(levels * (y.max() + 1) + y)[0]
        if levels.max() < 2 or not max(4, levels.max()) < pairs.max() < len(y) / 2:
            return None
        is_text = column.dtype.kind == "O"
        is_mostly_nested = levels.max() >= 7 and is_nested_in_classes(levels, y, tolerance=0.35)
        subjects = levels if is_mostly_nested else pairs
        is_numbering = (is_text or column.min() <= 1) and _is_balanced_or_contiguous(subjects)
        if not (is_named or is_numbering or (is_text and is_mostly_nested)):
            return None
        if not self._has_level_effects(index, pairs, np.ones(len(y), bool), y):
            return None
        if is_mostly_nested:
            return rules.SUBJECT_ID_FINDING._replace(min_crossed_groups=rules.MIN_CROSSED_GROUPS)
        columns, features = self._numeric_features
        is_batch = has_shared_effects(levels, y, features[:, columns != index])
        return None if is_batch else rules.PER_CLASS_ID_FINDING

    def _inspect_values(self, index: int, column: pd.Series) -> ColumnFinding | None:
        words = normalize_column_name(column.name)
        if not self.is_numeric[index] and rules.CERTAIN_ID_PATTERN.fullmatch(words):
            is_decimal = str(column.iloc[0]).isdecimal()
            return rules.NUMERIC_ID_FINDING if is_decimal else rules.ID_NAME_FINDING
        if not is_numeric_column(column):
            return self._inspect_text(index, words, column)
        try:
            values = convert_to_numbers(column)
        except ValueError:  # an id such as 4954A, or a typo that the caller reports
            return self._inspect_text(index, words, column, is_mostly_numeric=True)
        is_present = np.isfinite(values)
        values, y = values[is_present], None if self.y is None else self.y[is_present]
        if len(values) < 2:
            return None
        if divisor := rules.find_replicate_divisor(values):
            return ColumnFinding("it numbers subjects and their replicates", stem_divisor=divisor)
        column_count = self.frame.shape[1]
        if finding := rules.detect_time_column(words, values, y, column_count):
            return finding
        is_integer = not (values != np.rint(values)).any()
        if is_integer and (finding := rules.detect_counter_column(words, values, y, column_count)):
            return finding
        is_long = is_integer and len(values) >= 30 and values.min() >= 1e4
        if is_long and rules.is_unnamed_column(column.name) and rules.is_mostly_distinct(values):
            self.serial_medians[column.name] = float(np.median(values))
        if y is None:
            return None
        levels, distinct = pd.factorize(values, sort=True)
        if self._is_recoding(column.name, levels, is_present):
            return rules.TARGET_RECODING_FINDING
        if is_integer and _is_subject_candidate(levels, y):
            return self._inspect_subject_numbers(index, levels, distinct, is_present, y)
        return None

    def find_joint_findings(self) -> dict[Any, ColumnFinding]:
        """Return the findings that depend on what the other inspected columns showed."""
        findings = {}
        if self.y is not None and len(set(self.indicators.values())) >= max(2, int(self.y.max())):
            findings = dict.fromkeys(self.indicators, rules.TARGET_RECODING_FINDING)  # one-hot
        # Without a header the name is no evidence, but such measurements rarely occur alone.
        if len(self.serial_medians) == 1 and self.frame.shape[1] > 2:
            [(name, median)] = self.serial_medians.items()
            if median >= 1e5:
                findings[name] = ColumnFinding("it looks like serial numbers")
        return findings

    def _is_recoding(self, name: Any, levels: IntArray, is_present: BoolArray) -> bool:
        """Return whether levels and classes match one to one; record a class indicator."""
        assert self.y is not None
        y = self.y[is_present]
        if levels.max() == 0 or len(y) < 0.75 * len(self.y):  # a missing value is then a level
            y, present_levels, levels = self.y, levels, np.zeros(len(self.y), np.intp)
            levels[is_present] = present_levels + 1
        if levels.max() > y.max() or not is_function_of_class(levels, y, self.frame.shape[1]):
            return False
        present = np.flatnonzero(np.bincount(y))
        class_levels = get_level_examples(y, levels)[present]
        if levels.max() == 1 and (class_counts := np.bincount(class_levels)).min() == 1:
            self.indicators[name] = present[class_levels == class_counts.argmin()][0]
        return bool(levels.max() + 1 == len(present))

    def _inspect_subject_numbers(
        self, index: int, levels: IntArray, distinct: FloatArray, is_present: BoolArray, y: IntArray
    ) -> ColumnFinding | None:
        """Distinguish subject numbers from a thresholded measurement, which is also nested."""
        counts, classes = np.bincount(levels), get_level_examples(levels, y)
        # The most frequent value of a rating has far more rows than any subject has.
        is_even = counts.max() <= 6 * np.median(counts)
        is_replicated = is_even and self._has_level_effects(index, levels, is_present, y)
        is_sorted, is_balanced = (np.diff(levels) >= 0).all(), counts.min() == counts.max()
        class_changes = np.count_nonzero(np.diff(classes))
        is_scattered = class_changes >= 0.4 * len(classes) * compute_impurity(y)
        is_local = len(counts) >= 8 and _has_local_levels(levels)
        words = normalize_column_name(self.frame.columns[index])
        is_designed = is_sorted or is_balanced or re.search(f" {rules.ID_SUFFIX_REGEX}$", words)
        if not (is_replicated or (is_local and (is_scattered or is_designed))):
            return None
        is_consecutive = (np.diff(distinct) == 1).mean() >= 0.8
        # A numbering starts at 1, 101 or 1000; without other evidence, 110 to 149 may be measured.
        is_numbering = distinct[0] % 100 <= 1 and not 1900 <= distinct[0] <= 2100
        if is_replicated:
            is_numbering |= is_balanced or distinct[0] >= 100
        if (is_consecutive and is_numbering) or (is_sorted and is_replicated):
            return rules.SUBJECT_ID_FINDING
        if (is_scattered or is_replicated) and index == 0 and distinct[0] >= 100:
            return rules.SUBJECT_ID_FINDING
        if is_replicated or is_scattered:
            return rules.SUBJECT_ID_FINDING._replace(is_dropped=False)
        return None

    def _inspect_text(
        self, index: int, words: str, column: pd.Series, is_mostly_numeric: bool = False
    ) -> ColumnFinding | None:
        if rules.COMMENT_NAME_PATTERN.fullmatch(words):
            return ColumnFinding("it holds comments")
        texts, codes = factorize_texts(column)
        is_value = np.array([text not in MISSING_TEXTS for text in texts], dtype=bool)
        if not is_value.all():
            texts = [text for text in texts if text not in MISSING_TEXTS]
        if not texts:
            return None
        is_present = is_value[codes]
        levels = (is_value.cumsum() - 1)[codes[is_present]]
        if all(map(_DATE_VALUE_PATTERN.fullmatch, texts)):
            return rules.DATE_FINDING
        if is_mostly_numeric and not _has_varying_suffixes(texts):
            return None
        is_distinct = len(texts) >= 8 and len(texts) > len(levels) / 2
        if is_distinct and (not is_mostly_numeric or not any(map(str.isdecimal, texts))):
            return ColumnFinding("its text values are mostly distinct")
        if re.fullmatch(rules.ENTITY_WORD_REGEX, words) and len(texts) > 5:
            return rules.ID_NAME_FINDING
        if self.y is None:
            return None
        y = self.y[is_present]
        if len(texts) <= 3 * (y.max() + 1):
            caseless = pd.factorize(np.array([text.casefold() for text in texts], object))[0]
            variants = levels, caseless[levels]
            if any(self._is_recoding(column.name, variant, is_present) for variant in variants):
                return rules.TARGET_RECODING_FINDING
        may_be_unique = len(texts) >= max(8, 0.98 * len(y) / (y.max() + 1))
        if may_be_unique and rules.is_mostly_distinct(levels * (y.max() + 1) + y, 0.98):
            return ColumnFinding("its text values are nearly all distinct within a class")
        if not _is_subject_candidate(levels, y):
            return None
        # A true category has many rows, throughout the file, and does not shift most other columns.
        code_count = sum(bool(_SUBJECT_CODE_PATTERN.fullmatch(text)) for text in texts)
        are_codes = code_count >= 0.9 * len(texts)
        has_many_levels = len(texts) >= 12 and len(texts) ** 2 >= len(levels)
        are_names = has_many_levels and _is_balanced_or_contiguous(levels)
        if are_names or (are_codes and len(texts) >= 8 and _has_local_levels(levels)):
            return rules.SUBJECT_ID_FINDING
        is_possible = are_codes or len(texts) >= 8 or _has_local_levels(levels)
        if is_possible and self._has_level_effects(index, levels, is_present, y):
            return rules.SUBJECT_ID_FINDING
        return None

    def _has_level_effects(
        self, index: int, levels: IntArray, is_present: BoolArray, y: IntArray
    ) -> bool:
        columns, features = self._numeric_features
        return has_level_effects(levels, y, features[np.ix_(is_present, columns != index)])

    @cached_property
    def _numeric_features(self) -> tuple[IntArray, FloatArray]:
        columns = np.flatnonzero(self.is_numeric)
        columns = columns[:: 1 + len(columns) // _INSPECTION_SAMPLE_SIZE]
        return columns, self.frame.iloc[:, columns].to_numpy(np.float64, na_value=np.nan)


def _encode_classes(y: Any, row_count: int) -> IntArray | None:
    """Return class indices, or None unless y holds two or more classes and no missing value."""
    if y is None or len(labels := np.ravel(getattr(y, "codes", y))) != row_count:
        return None
    encoded, classes = pd.factorize(labels)
    return encoded if 1 < len(classes) < row_count and encoded.min() >= 0 else None


def _screen_by_class(sample: FloatArray, y: IntArray, is_integer: BoolArray) -> BoolArray:
    """Return a mask of the columns that the class determines, or whose integers determine it."""
    examples = sample[get_level_examples(y, np.arange(len(y)))[y]]
    is_candidate = ~((sample < examples) | (sample > examples)).any(axis=0)
    is_candidate &= (sample != sample[0]).any(axis=0)
    integers = sample[:, is_integer].T
    order = integers.argsort(axis=1)
    ordered = np.take_along_axis(integers, order, axis=1)
    is_tied = ordered[:, 1:] == ordered[:, :-1]
    conflicts = (is_tied & (np.diff(y[order], axis=1) != 0)).sum(axis=1)
    is_candidate[is_integer] |= conflicts <= is_tied.sum(axis=1) * compute_impurity(y) / 5
    return is_candidate


def _is_subject_candidate(levels: IntArray, y: IntArray) -> bool:
    level_count = levels.max() + 1
    return 6 <= level_count <= 0.75 * len(levels) and is_nested_in_classes(levels, y)


def _has_local_levels(levels: IntArray) -> bool:
    """Return whether each level has few rows, or its rows are contiguous."""
    level_count = int(levels.max()) + 1
    return bool(level_count**2 >= len(levels) or np.count_nonzero(np.diff(levels)) < level_count)


def _has_varying_suffixes(texts: list[str]) -> bool:
    """Return whether the texts are integers with varying suffixes, not numbers with one unit."""
    matches = [re.fullmatch(r"\d+(\w*)", text) for text in texts]
    return all(matches) and len({match[1] for match in matches if match}) > 1


def _is_balanced_or_contiguous(levels: IntArray) -> bool:
    """Return whether all levels have equally many rows, or the rows of each are contiguous."""
    is_balanced = np.ptp(np.bincount(levels)) == 0
    return bool(is_balanced or np.count_nonzero(np.diff(levels)) <= levels.max())
