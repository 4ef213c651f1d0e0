"""Name patterns and value patterns of identifiers, counters and timestamps.

In the rules for a numeric column, ``words`` is its normalized name, ``values`` are its finite
values, and ``y`` holds their class indices.
"""

import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from separa._runtime.arrays import FloatArray, IntArray
from separa.preprocessing.label_dependence import has_class_runs
from separa.preprocessing.value_parsing import normalize_text

# With fewer values that span the classes, a column is a site or a batch: the user's choice.
MIN_CROSSED_GROUPS = 8


class ColumnFinding(NamedTuple):
    """The reason why a column is not, or not only, a measurement.

    Attributes
    ----------
    reason : str
        A clause for messages, whose subject is the column.
    is_dropped : bool
        False for a possible measurement that also distinguishes subjects, such as their age.
    min_crossed_groups : float
        The number of distinct values from which the column defines groups that span classes.
    stem_divisor : int
        The divisor that removes the replicate digits from a number such as 41701, or 0.
    """

    reason: str
    is_dropped: bool = True
    min_crossed_groups: float = np.inf
    stem_divisor: int = 0


DATE_FINDING = ColumnFinding("it holds dates")
TIME_FINDING = ColumnFinding("it holds times")
ID_NAME_FINDING = ColumnFinding("its name is that of an identifier")
NUMERIC_ID_FINDING = ColumnFinding("its name and values are those of an identifier")
TARGET_RECODING_FINDING = ColumnFinding("it is a recoding of the target")
RUN_COUNTER_FINDING = ColumnFinding(
    "it numbers the rows in runs", min_crossed_groups=MIN_CROSSED_GROUPS
)
PER_CLASS_ID_FINDING = ColumnFinding("it numbers the subjects of each class", min_crossed_groups=3)
SUBJECT_ID_FINDING = ColumnFinding("it identifies subjects that each lie in one class")


# Common names of columns that are not measurements. They add to the evidence of the values.
ENTITY_WORD_REGEX = (
    "(?:sample|specimen|subject|patient|participant|case|record|row|item|obs|observation)"
)
ID_SUFFIX_REGEX = "(?:no|nr|num|number|#|n°|index|idx|name|code number)"
CERTAIN_ID_PATTERN = re.compile(
    rf"(?:.* )?(?:id|uid|uuid|guid|identifier)|id [a-z ]+|{ENTITY_WORD_REGEX}id|unnamed: \d+"
    rf"|index level \d+|{ENTITY_WORD_REGEX} ?{ID_SUFFIX_REGEX}|serial(?: {ID_SUFFIX_REGEX})?"
    r"|barcode|file ?(?:name|path)|.*(?:编号|序号|学号|编码)"
)
# These may also be measured: "no" is nitric oxide, and "case" may be upper or lower.
PROBABLE_ID_PATTERN = re.compile(
    rf"{ENTITY_WORD_REGEX}|{ID_SUFFIX_REGEX}|.* (?:no|nr|#)|key|file|path|level 0"
)
TIME_NAME_PATTERN = re.compile(
    r"(?:(?:elapsed |date ?)?time(?: ?stamp)?|elapsed|zeit|temps|tiempo|时间)"
    r"(?: ?[ (/\[][a-z]{1,7}[)\]]?)?"
)
DATE_NAME_PATTERN = re.compile(r"(?:.* )?date|.*日期")
COMMENT_NAME_PATTERN = re.compile(r"remarks?|comments?|notes?|备注")
_METADATA_PATTERNS = CERTAIN_ID_PATTERN, PROBABLE_ID_PATTERN, TIME_NAME_PATTERN, DATE_NAME_PATTERN
METADATA_NAME_PATTERN = re.compile("|".join(regex.pattern for regex in _METADATA_PATTERNS))
_UNNAMED_COLUMN_PATTERN = re.compile(r"column \d+")
_WORD_BREAK_PATTERN = re.compile(r"(?<=[a-z])(?=[A-Z])|[-.]")
# Present-day dates as spreadsheet or modified Julian days, MATLAB days and Julian days.
_DAY_NUMBER_RANGES = ((32e3, 66e3), (7.2e5, 7.5e5), (2.44e6, 2.48e6))


def has_identifier_name(name: Any) -> bool:
    """Return whether the name alone suggests an identifier."""
    words = normalize_column_name(name)
    return bool(CERTAIN_ID_PATTERN.fullmatch(words) or PROBABLE_ID_PATTERN.fullmatch(words))


def is_unnamed_column(name: Any) -> bool:
    """Return whether the name is one that the reader gives to a column without a header."""
    return bool(_UNNAMED_COLUMN_PATTERN.fullmatch(str(name)))


def normalize_column_name(name: Any) -> str:
    """Return the same words for SampleID, sample_id and Sample-Id."""
    return normalize_text(_WORD_BREAK_PATTERN.sub(" ", str(name)))


def find_replicate_divisor(values: FloatArray) -> int:
    """Return the divisor that leaves the subject of numbers such as 417.1 or 41701, or else 0."""
    for divisor in (1, 10, 100, 1000) if len(values) >= 12 else ():
        # Replicate numbers leave most of their digits unused, which a row counter does not.
        if any((part % divisor).max() > 0.65 * divisor for part in (values[:100], values)):
            continue
        suffixes = values % divisor * (10 if divisor == 1 else 1)
        suffix_count, stem_count = np.ptp(suffixes.round()) + 1, len(pd.unique(values // divisor))
        is_dense = suffix_count > 1 and 6 <= stem_count <= 1.5 * len(values) / suffix_count
        if is_dense and np.allclose(suffixes, suffixes.round()) and pd.Index(values).is_unique:
            return divisor
    return 0


def detect_time_column(
    words: str, values: FloatArray, y: IntArray | None, column_count: int
) -> ColumnFinding | None:
    """Return a finding if the values are dates, timestamps or elapsed times."""
    if 0 < np.count_nonzero(values == 0) <= len(values) / 10 and values.max() > 1e4:
        y, values = None if y is None else y[values != 0], values[values != 0]  # 0 is missing
    minimum, maximum, steps = values.min(), values.max(), np.diff(values)
    if TIME_NAME_PATTERN.fullmatch(words) and np.count_nonzero(steps) >= 8 and (steps >= 0).all():
        return TIME_FINDING
    if DATE_NAME_PATTERN.fullmatch(words) and minimum > 1e4:
        return DATE_FINDING
    if not _has_enough_values(values, column_count):
        return None
    if any(_is_compact_date_column(values // 100**power) for power in range(4) if minimum >= 19e6):
        return DATE_FINDING
    if any(1e9 * unit < minimum and maximum < 2.2e9 * unit for unit in (1, 1e3, 1e6, 1e9)):
        return TIME_FINDING if maximum < 1.25 * minimum else None  # Unix time
    is_day_number = any(low < minimum and maximum < high for low, high in _DAY_NUMBER_RANGES)
    if is_day_number and maximum - minimum < 2000 and y is not None and has_class_runs(values, y):
        return DATE_FINDING
    if not (steps > 0).all() or (values == np.rint(values)).all():
        return None
    # A table sorted by a measurement increases too, but neither evenly nor from zero.
    median_step = np.median(steps)
    is_regular = (np.abs(steps - median_step) <= median_step / 10).mean() >= 0.8
    is_uniform = abs(np.median(values) - maximum / 2) < maximum / 6
    is_elapsed = 0 <= minimum <= 5 * median_step and maximum > len(values) / 2 and is_uniform
    alternates = y is not None and y.max() < np.count_nonzero(np.diff(y))
    if is_regular or (y is not None and (is_elapsed or alternates) and has_class_runs(values, y)):
        return ColumnFinding("it increases like a timestamp")
    return None


def detect_counter_column(
    words: str, values: FloatArray, y: IntArray | None, column_count: int
) -> ColumnFinding | None:
    """Return a finding if the integer values are row numbers, run numbers or serial numbers."""
    steps = np.diff(values)
    is_probable_id = PROBABLE_ID_PATTERN.fullmatch(words) and is_mostly_distinct(values)
    if CERTAIN_ID_PATTERN.fullmatch(words) or is_probable_id:
        return NUMERIC_ID_FINDING
    if re.fullmatch(ENTITY_WORD_REGEX, words) and (steps >= 0).all():
        return RUN_COUNTER_FINDING
    if not _has_enough_values(values, column_count):
        return None
    if max((steps == 1).mean(), (steps == -1).mean()) >= 0.85:
        return ColumnFinding("it counts the rows")
    is_sorted_by_class = y is not None and np.count_nonzero(np.diff(y)) <= y.max()
    # Subjects may be numbered separately in each class.
    restarts = (steps < 0) & (np.diff(y) != 0) if y is not None and is_sorted_by_class else False
    if _is_run_counter(np.where(restarts, 1, steps)):
        return RUN_COUNTER_FINDING
    if _is_unique_id_column(values, column_count):
        return ColumnFinding("it numbers the rows")
    minimum, maximum = values.min(), values.max()
    if (steps > 0).all() or (steps < 0).all():
        is_serial = minimum >= 1e4 and maximum < 2 * minimum
        if is_serial or (steps == np.median(steps)).mean() >= 0.6 or is_sorted_by_class:
            return ColumnFinding("it is monotonic like a serial number")
    # Measurements with so many digits and so narrow a range are rare, and would repeat.
    is_narrow = minimum >= 1e4 and maximum < 1.25 * minimum
    if is_narrow and y is not None and pd.Index(values).is_unique and has_class_runs(values, y):
        return ColumnFinding("it holds serial numbers that follow the classes")
    return None


def _has_enough_values(values: FloatArray, column_count: int) -> bool:
    """Return whether there are enough values not to pass the order tests by chance."""
    return bool(len(values) >= 8 + np.log10(column_count))


def _is_compact_date_column(values: FloatArray) -> bool:
    """Return whether all values are dates such as 20240131."""
    if values.min() < 19e6 or values.max() > 21e6:
        return False
    months, days = np.divmod(values % 10_000, 100)
    return bool(((months >= 1) & (months <= 12) & (days >= 1) & (days <= 31)).all())


def _is_run_counter(steps: FloatArray) -> bool:
    """Return whether the steps are those of 1, 1, 2, 2, 3, 3: equally many replicates each."""
    if ((steps != 0) & (steps != 1)).any():
        return False
    runs = np.diff(np.flatnonzero(steps))
    return bool(len(runs) >= 8 and (runs == np.median(runs)).mean() >= 0.85)


def _is_unique_id_column(values: FloatArray, column_count: int) -> bool:
    """Return whether the values have too few duplicates for their density (birthday problem)."""
    levels = np.unique(values)
    duplicate_count = len(values) - len(levels)
    if not duplicate_count and np.ptp(levels) == len(levels) - 1:
        return True
    # By chance, equal pairs are half as common as pairs at any one small distance.
    close_pair_count = sum(np.count_nonzero(levels[k:] - levels[:-k] <= 3) for k in (1, 2, 3))
    return bool(close_pair_count / 6 > np.log(1e4 * column_count) + 5 * duplicate_count)


def is_mostly_distinct(values: Any, min_fraction: float = 0.9) -> bool:
    """Return whether the distinct values number at least ``min_fraction`` of all values."""
    return len(pd.unique(values)) >= min_fraction * len(values)
