"""Detection of the header and the first data row in the top rows of a text file or a sheet.

Multirow headers are supported: groups above repeated names, and Orange's types and flags.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice, pairwise

import numpy as np

from separa._runtime.arguments import format_argument
from separa._runtime.text import format_count, format_quoted_list
from separa.io.readers.dialect import has_only_decimal_literals
from separa.io.readers.labels import has_role_name
from separa.io.readers.table import (
    FrameReader,
    ReaderOptions,
    SourceTable,
    TextRow,
    describe_items,
    make_column_names,
)
from separa.preprocessing.identifier_rules import has_identifier_name
from separa.preprocessing.value_parsing import (
    is_missing_number,
    is_number,
    is_number_like,
    normalize_text,
)

MAX_LAYOUT_ROWS = 500
_MAX_INSPECTED_FIELDS = 1000
_MAX_HEADER_LEVELS = 4
_PANDAS_UNNAMED_COLUMN = re.compile(r"Unnamed: \d+(?:_level_\d+)?")
_ORANGE_TYPES = {
    **dict.fromkeys(("c", "continuous", "numeric", "n"), "c"),
    **dict.fromkeys(("d", "discrete", "categorical"), "d"),
    **dict.fromkeys(("s", "string", "text"), "s"),
    **dict.fromkeys(("t", "time"), "t"),
}
_ORANGE_FLAGS = {"class": "c", "meta": "m", "ignore": "i", "weight": "w"}
_ORANGE_PREFIX = re.compile(r"([cmiw]?[CDST]|[CDST]?[cmiw])#(\D.*|\d{3,}.*)")
_UNESCAPED_SPACE = re.compile(r"(?<!\\) +")


@dataclass
class DeclaredRoles:
    """The column indices to which a header gives a role."""

    label_index: int | None = None
    identifier_indices: list[int] = field(default_factory=list)
    ignored_indices: list[int] = field(default_factory=list)
    categorical_indices: list[int] = field(default_factory=list)


@dataclass
class TableLayout:
    """The column names of a table, and the index from 0 of its first data row."""

    data_start: int
    column_names: list[str]
    header_rows: list[TextRow]
    numeric_indices: list[int]
    blank_indices: set[int]
    notes: list[str]
    roles: DeclaredRoles = field(default_factory=DeclaredRoles)
    skipped_row_numbers: list[int] = field(default_factory=list)

    def make_table(self, read_frames: FrameReader, decimal: str | None) -> SourceTable:
        """Return the table with this layout whose values ``read_frames`` yields."""
        names, roles = self.column_names, self.roles
        table = SourceTable(names, read_frames, roles.label_index, self.blank_indices, decimal)
        table.identifiers = [names[j] for j in roles.identifier_indices]
        table.ignored = [names[j] for j in roles.ignored_indices]
        table.categorical = [names[j] for j in roles.categorical_indices]
        table.notes = self.notes
        return table

    def is_data_row(self, row: TextRow, number: int) -> bool:
        """Return False for an empty row, a comment, a footnote or a repeated header."""
        if not any(row):
            return False
        first = row[0]
        may_be_note = len(row) == 1 or self.numeric_indices[:1] == [0]
        is_isolated = len(self.column_names) > 2 and may_be_note and not any(row[1:])
        is_footnote = is_isolated and _is_text_field(first) and not _is_unsplit_row(first)
        is_comment = first.startswith("#") and (first[1:2] == " " or len(row) == 1)
        if is_footnote or is_comment or row in self.header_rows:
            self.skipped_row_numbers.append(number)
            return False
        return True

    def report_skipped_rows(self) -> None:
        """Add a note on the non-empty rows that `is_data_row` rejected."""
        skipped = sorted(self.skipped_row_numbers)
        self.notes += describe_items("Skipped", skipped, "row", "of comments or repeated headers")


def find_table_layout(rows: list[TextRow], options: ReaderOptions) -> TableLayout:
    """Detect the layout of a table from its top rows, given as stripped text."""
    filled = [i for i, row in enumerate(rows) if any(row)]
    if not filled:
        raise ValueError("The file is empty.")
    inspected = [i for i in filled if i + 1 >= (options.header or 0)] or filled
    detector = HeaderDetector(rows, inspected)
    notes = []
    header, start, roles = _find_orange_header(rows, inspected, options)
    if roles is not None:
        notes.append("Read the column types and roles from the Orange header.")
    elif options.header is None:
        header = detector.find_expected_header(options.expected_columns)
        if header is None:
            header = detector.infer_header()
            if header is not None and not any(map(_is_text_field, rows[header])):
                hint = f"Pass {format_argument('header', 0)} if they are data."
                notes.append(f"Read the numbers in row {header + 1} as column names. {hint}")
    elif options.header > len(rows):
        argument = format_argument("header", options.header)
        raise ValueError(f"{argument} is out of range: found {format_count(len(rows), 'row')}.")
    else:
        header = options.header - 1 if options.header else None

    start = start or detector.find_data_start(header)
    if start is None:
        raise ValueError("The file has a header but no rows of data.")
    header_indices = [] if header is None else [header]
    combined = None
    if roles is not None:
        header_indices = list(range(header or 0, start))
    elif header is not None and (found := _find_multirow_header(detector, header, start, options)):
        combined, header_indices, start = found
        row_numbers = format_quoted_list(i + 1 for i in header_indices)
        notes.append(f"Joined the names in rows {row_numbers}.")
    body = [row for row in rows[start:] if len(row) == detector.width]
    empty = {j for j in range(detector.width) if not any(row[j] for row in body)}
    headers = [""] * detector.width
    if header is not None:
        headers = _align_header_names(combined or rows[header], header, body, empty)
        if _is_count_column_name(rows[header][0], headers[0], body, options):
            headers[0] = rows[header][0]
    if roles is None:
        headers, roles = parse_orange_prefixes(headers, options.expected_columns)
    skipped = [i + 1 for i in filled if i < start and i not in header_indices]
    notes += describe_items("Skipped", skipped, "row", "above the data")
    if header is None and options.header is None:
        hint = f"Set {format_argument('header')} to its row number if there is one."
        notes.append(f"Found no header, so columns are numbered from 1. {hint}")
    blank = {j for j in empty if j < len(headers) and not headers[j]}
    header_rows = [rows[i] for i in header_indices if any(rows[i])]
    names = make_column_names(headers)
    return TableLayout(start, names, header_rows, detector.numeric_indices, blank, notes, roles)


def _find_orange_header(
    rows: list[TextRow], filled: list[int], options: ReaderOptions
) -> tuple[int | None, int | None, DeclaredRoles | None]:
    """Return the indices of the names and of the first data row, and the roles; or three Nones."""
    for index, following in pairwise(filled[: 2 if options.header else 7]):
        # The row of types or of flags may be empty, and empty rows may lie between the three.
        flags = next((i for i in filled if i > following), following)
        candidates = [(following, flags), (following, following + 1), (following - 1, following)]
        for type_index, flag_index in dict.fromkeys(candidates) if options.header != 0 else ():
            header_rows = [rows[index], rows[type_index], *rows[flag_index : flag_index + 1]]
            has_data = filled[-1] > flag_index > type_index > index
            if has_data and (roles := parse_orange_rows([*header_rows, rows[filled[-1]]])):
                return index, flag_index + 1, roles
    return None, None, None


def _find_multirow_header(
    detector: HeaderDetector, header: int, start: int, options: ReaderOptions
) -> tuple[TextRow, list[int], int] | None:
    """Return the joined names, the indices of their rows and the first data row's index."""
    rows, following = detector.rows, [i for i in detector.nonempty_rows if i >= start]
    above = [i for i in detector.nonempty_rows if i < header][-_MAX_HEADER_LEVELS + 1 :]
    below = [i for i in detector.nonempty_rows if header < i < start]
    if len(following) > 1 and is_repeated_sequence(rows[(below or [header])[-1]], rows[start]):
        below.append(following.pop(0))
    indices = [i for i in above if len(rows[i]) > 2 and any(rows[i][1:])]
    indices = [i for i in indices if not _is_comment_row(rows[i])]
    indices += [header, *below]
    if options.header or len(indices) == 1 or len(rows[header]) != detector.width:
        return None
    levels = [(rows[i] + [""] * detector.width)[: detector.width] for i in indices]
    primary = indices.index(header)
    names = combine_header_rows(levels, primary, detector.lower[-1], options.expected_columns)
    if names is None:
        return None
    # pandas writes the name of the index in a row of its own.
    index_row = rows[following[0]]
    if len(following) > 1 and index_row[0] and not any(index_row[1:]):
        names[0] = index_row[0]
        indices.append(following.pop(0))
    return names, indices, following[0]


def _is_count_column_name(
    raw_name: str, uncommented: str, body: list[TextRow], options: ReaderOptions
) -> bool:
    """Return whether the # in a first name such as "# cells" means "number of", not a comment."""
    if raw_name != f"# {uncommented}":
        return False
    expected = set(map(normalize_text, options.expected_columns))
    if normalize_text(raw_name) in expected or normalize_text(uncommented) in expected:
        return normalize_text(raw_name) in expected
    has_counts = all(row[0].isdecimal() or is_missing_number(row[0]) for row in body)
    return has_counts and not has_role_name(uncommented)


class HeaderDetector:
    """Classifier of the top rows by comparison with the lower half, which is assumed to be data."""

    def __init__(self, rows: list[TextRow], filled: list[int]) -> None:
        self.rows, self.nonempty_rows = rows, filled
        uncommented = [rows[i] for i in filled if not _is_comment_row(rows[i])]
        lower = uncommented[len(uncommented) // 2 :] or [rows[filled[-1]]]
        widths = Counter(map(len, lower))
        self.width = max(widths, key=lambda width: (widths[width], width))
        lower = [row for row in lower if len(row) == self.width]
        self.lower = lower[-max(3, _MAX_INSPECTED_FIELDS // self.width) :]
        self.median_count = float(np.median([sum(map(bool, row)) for row in self.lower]))
        self.numeric_indices = [
            j
            for j, values in enumerate(islice(zip(*self.lower, strict=True), _MAX_INSPECTED_FIELDS))
            if has_only_decimal_literals(values)
            or sum(map(is_number_like, values)) > sum(map(_is_text_field, values))
        ]
        self.dense_rows = [i for i in filled if sum(map(bool, rows[i])) > self.median_count / 2]
        candidates = (i for i in self.dense_rows if not _is_comment_row(rows[i]))
        numeric_rows = (i for i in candidates if self._compute_numeric_score(rows[i]) > 0)
        self.first_numeric = next(numeric_rows, None)

    def find_expected_header(self, expected_names: Sequence[str]) -> int | None:
        """Return the index of the row that holds the most ``expected_names``, or None."""
        expected = set(map(_normalize_header_name, expected_names))
        best, max_matches = None, 0
        for i in self.dense_rows:
            names = [*_strip_comment_marker(self.rows[i]), self.rows[i][0]]
            found = expected.intersection(map(_normalize_header_name, names))
            is_header = any(map(_is_text_field, found)) or len(found) >= max(3, len(expected) - 1)
            if is_header and len(found) > max_matches:
                best, max_matches = i, len(found)
            if i == self.first_numeric:
                break
        # "Target, class" in an export's metadata is not the header.
        return best if best is not None and len(self.rows[best]) >= self.width - 1 else None

    def infer_header(self) -> int | None:
        """Return the index of the header row, inferred from the content, or None."""
        if self.first_numeric is None:
            return self._find_text_table_header()
        if self._is_numeric_header(self.first_numeric):
            return self.first_numeric
        above = [i for i in self.dense_rows if i < self.first_numeric]
        above = [i for i in above if self._has_header_text(self.rows[i])]
        adjacent = [i for k, i in enumerate(above) if above[-1] - i == len(above) - 1 - k]

        def score_row(i: int) -> tuple[bool, int]:
            # Column names are distinct; the groups above them and the units below seldom are.
            row = _strip_comment_marker(self.rows[i])
            return len(row) == self.width, len({value for value in row if value[:1] not in "(["})

        best = max(adjacent, key=score_row, default=None)
        if best is not None and _is_comment_row(self.rows[best]) and not score_row(best)[0]:
            return None
        return best

    def find_data_start(self, header: int | None) -> int | None:
        """Return the index of the first data row below ``header``, or None."""
        for i in self.nonempty_rows:
            row = self.rows[i]
            if header is None:
                is_title = i not in self.dense_rows and not self._has_number(row)
                is_data = len(row) >= self.width or self._compute_numeric_score(row) > 0
                if is_data and not (is_title or _is_comment_row(row)):
                    return i
            elif i > header and not self._is_units_row(row, i - header):
                return i
        return None

    def _get_numeric_fields(self, row: TextRow) -> TextRow:
        return [row[j] for j in self.numeric_indices if j < len(row)]

    def _has_number(self, row: TextRow) -> bool:
        return any(map(is_number_like, self._get_numeric_fields(row)))

    def _compute_numeric_score(self, row: TextRow) -> int:
        """Return the count of numbers minus the count of words in the numeric columns."""
        values = self._get_numeric_fields(row)
        return sum(map(is_number_like, values)) - sum(map(_is_text_field, values))

    def _has_known_category(self, row: TextRow) -> bool:
        indices = range(min(len(row), self.width, _MAX_INSPECTED_FIELDS))
        return any(
            not is_missing_number(row[j])
            and sum(other[j : j + 1] == [row[j]] for other in self.rows) > 2
            for j in set(indices) - set(self.numeric_indices)
        )

    def _has_text(self, row: TextRow) -> bool:
        return any(map(_is_text_field, self._get_numeric_fields(row)))

    def _has_header_text(self, row: TextRow) -> bool:
        return self._has_text(row) and not self._has_known_category(row)

    def _is_units_row(self, row: TextRow, header_distance: int) -> bool:
        if header_distance > 3:
            return False
        is_rule = all(set(value) <= set("-=:") for value in row) and "---" in "".join(row)
        return is_rule or (self._has_header_text(row) and not self._has_number(row))

    def _is_numeric_header(self, i: int) -> bool:
        """Return whether a row of numbers names the columns, as wavelengths and 0, 1, 2 do."""
        row = self.rows[i]
        if self._has_known_category(row) or i == self.nonempty_rows[-1]:
            return False
        values, last = self._get_numeric_fields(row), self._get_numeric_fields(self.lower[-1])
        is_first = i == self.dense_rows[0]
        if is_first and not any(map(is_number, values)) and all(map(is_number, last)):
            return True  # 400nm, 410nm
        words = [value for value in row if _is_text_field(value)]
        if is_first and any(has_role_name(word) for word in words if len(word) > 1):
            return True
        score, n_numbers = _score_monotonicity(row), sum(map(is_number, row))
        if not is_first and n_numbers < 8:
            return False
        min_score = 1 if n_numbers >= 8 or self._has_text(row) else 2
        below = [self.rows[k] for k in self.nonempty_rows if k > i][:20]
        return score >= min_score and all(_score_monotonicity(other) < score for other in below)

    def _find_text_table_header(self) -> int | None:
        """Return the first row's index if its values seldom recur in their columns, or None."""
        i = self.dense_rows[0]
        row, below = self.rows[i], self.rows[i + 1 :]
        values = [(j, value) for j, value in enumerate(row) if value]
        recurring = sum(any(other[j : j + 1] == [value] for other in below) for j, value in values)
        return i if recurring <= len(row) // 4 else None


def _align_header_names(
    header: TextRow, header_index: int, body: list[TextRow], empty: set[int]
) -> TextRow:
    width = len(body[0]) if body else len(header)
    headers = _strip_comment_marker(header)
    n_used = max(set(range(width)) - empty, default=-1) + 1
    if len(headers) == n_used - 1 and len({row[0] for row in body}) == len(body) > 2:
        headers = ["", *headers]  # R writes no header for its row names
    if len(headers) < n_used or any(headers[width:]):
        raise ValueError(
            f"The header in row {header_index + 1} has {format_count(len(headers), 'name')}, but "
            f"the data rows have {format_count(width, 'field')}. Quote any field that contains the "
            f"separator, or set {format_argument('separator')} or {format_argument('header')} "
            "(0 for none)."
        )
    if not headers[0] and 0 not in empty:
        headers = ["Unnamed: 0", *headers[1:]]  # as pandas calls its saved index
    return (headers + [""] * width)[:width]


def _score_monotonicity(row: TextRow) -> int:
    """Return 2 if the row's numbers are evenly spaced, 1 if strictly monotonic, or else 0."""
    try:
        steps = np.diff([float(value.replace(",", ".")) for value in row if is_number(value)])
    except ValueError:
        return 0
    if len(steps) < 2 or not ((steps > 0).all() or (steps < 0).all()):
        return 0
    return 2 if np.allclose(steps, steps[0], rtol=1e-6, atol=0) else 1


def _normalize_header_name(name: str) -> str:
    """Return one key for names that differ in case, or in trailing zeros as 1800.250 does."""
    return normalize_text(re.sub(r"^(-?\d+)[.,](\d+?)0*$", r"\1.\2", name))


def _is_text_field(value: str) -> bool:
    return not (is_missing_number(value) or is_number_like(value))


def _is_unsplit_row(value: str) -> bool:
    """Return whether a field is a data row that was written with another separator."""
    parts = re.split(r"[\s,;|，；、]+", value)
    return sum(map(is_number, parts)) >= max(2, 0.6 * len(parts))


def _is_comment_row(row: TextRow) -> bool:
    return row[0].startswith(("# ", "% ", "// "))


def _strip_comment_marker(row: TextRow) -> TextRow:
    """Remove the "# " that NumPy writes before its header."""
    return [row[0].removeprefix("# "), *row[1:]] if row else row


def parse_orange_rows(rows: Sequence[TextRow]) -> DeclaredRoles | None:
    """Parse Orange's names, types and flags, if they are the first three of ``rows``."""
    if len(rows) < 4 or len(rows[0]) < 2:
        return None
    if any(value and " " not in value and value.lower() not in _ORANGE_TYPES for value in rows[1]):
        return None
    names = rows[0]
    types, flags = ((row + [""] * len(names))[: len(names)] for row in rows[1:3])
    has_types = any(value.lower() in _ORANGE_TYPES for value in types)
    if not has_types and "class" not in map(normalize_text, flags):
        return None
    # A discrete column may list its values in place of its type.
    kinds = [_ORANGE_TYPES.get(value.lower(), value and "d") for value in types]
    words = [filter(None, _UNESCAPED_SPACE.split(value.lower())) for value in flags]
    letters = ["".join(_ORANGE_FLAGS.get(w, w) for w in group if "=" not in w) for group in words]
    if any(letter not in ("", *_ORANGE_FLAGS.values()) for letter in letters):
        return None
    # Rows of single letters, such as c, d and m, may also be data.
    if all(flags) and all(len(value) == 1 for value in flags):
        return None
    for kind, value in zip(kinds, rows[-1], strict=False):
        if kind == "c" and value.isalpha() and len(value) == 1:
            return None
        # Units such as s and d look like types, but leave the column of labels without one.
        if not any(flags) and (not kind or (kind == "s" and is_number(value))):
            return None
    return _assign_orange_roles(names, kinds, letters)


def parse_orange_prefixes(
    headers: TextRow, expected: Sequence[str]
) -> tuple[TextRow, DeclaredRoles]:
    """Parse Orange's one-row header, in which ``cD#kind`` is a discrete class named ``kind``."""
    matches = [_ORANGE_PREFIX.fullmatch(name) if "#" in name else None for name in headers]
    if not any(matches):
        return headers, DeclaredRoles()
    names = [match[2] if match else name for match, name in zip(matches, headers, strict=True)]
    prefixes = [match[1] if match else "" for match in matches]
    kinds = [prefix.strip("cmiw").lower() for prefix in prefixes]
    flags = [prefix.strip("CDST") for prefix in prefixes]
    # Ordinary names such as C#m and S#101 have a type's letter too, but no flag.
    if not (any(flags) or all(matches) or set(expected) & (set(names) - set(headers))):
        return headers, DeclaredRoles()
    roles = _assign_orange_roles(names, kinds, flags)
    # A model that was trained on the names with their prefixes keeps them.
    return headers if set(expected) & (set(headers) - set(names)) else names, roles


def combine_header_rows(
    levels: Sequence[TextRow], primary: int, sample: TextRow, expected: Sequence[str]
) -> TextRow | None:
    """Join the rows of a header where ``levels[primary]`` alone does not name each column.

    A value of an upper row applies up to the next non-empty one. Return None if one row suffices,
    or if no combination gives distinct names: a title or a row of units does not. ``sample`` is a
    row of data.
    """
    levels = [["" if _PANDAS_UNNAMED_COLUMN.fullmatch(x) else x for x in row] for row in levels]
    single = levels[primary]
    keys = set(map(normalize_text, expected))
    single_names = make_column_names(single) if keys else []
    single_count = len(keys.intersection(map(normalize_text, single_names)))
    for last in range(primary, len(levels)):
        is_ambiguous = _has_duplicate_names(single) or _has_column_spans(single, levels[last])
        for first in range(min(primary, last - 1), -1, -1):
            names = _join_header_levels(levels[first : last + 1], primary - first, sample, keys)
            if names == single or _has_duplicate_names(names):
                continue
            # A model that was trained on the names of one row keeps them.
            gain = len(keys.intersection(map(normalize_text, names))) - single_count
            has_groups = last == primary and sum(map(bool, levels[first][1:])) > 1
            if gain > 0 or (gain == 0 and (is_ambiguous or has_groups)):
                return names
    return None


def is_repeated_sequence(upper: TextRow, lower: TextRow) -> bool:
    """Return whether ``lower`` repeats one sequence of numbers under each group in ``upper``."""
    if len(set(upper)) > len(upper) / 2 + 2:
        return False
    groups: dict[str, list[str]] = {}
    for group, value in zip(_fill_column_spans(upper), lower, strict=False):
        if group and is_number(value):
            groups.setdefault(group, []).append(value)
    sequences = [tuple(values) for values in groups.values() if len(values) > 1]
    return len(sequences) > 1 == len(set(sequences)) and not _has_duplicate_names(sequences[0])


def _assign_orange_roles(names: TextRow, kinds: TextRow, flags: TextRow) -> DeclaredRoles:
    roles = DeclaredRoles(label_index=flags.index("c") if flags.count("c") == 1 else None)
    for index, (name, kind, flag) in enumerate(zip(names, kinds, flags, strict=True)):
        if index == roles.label_index:
            continue
        if flag != "i" and (flag == "m" or kind == "s") and has_identifier_name(name):
            roles.identifier_indices.append(index)
        elif flag or kind == "s":
            roles.ignored_indices.append(index)
        elif kind == "d":
            roles.categorical_indices.append(index)
    return roles


def _has_duplicate_names(row: Sequence[str]) -> bool:
    filled = [value.casefold() for value in row if value]
    return len(set(filled)) < len(filled)


def _has_column_spans(upper: TextRow, lower: TextRow) -> bool:
    """Return whether at least two values of ``upper`` are empty above a name."""
    pairs = zip(upper[1:], lower[1:], strict=True)
    return sum(not above and not is_missing_number(below) for above, below in pairs) > 1


def _fill_column_spans(row: TextRow) -> TextRow:
    return list(accumulate(row, lambda previous, value: value or previous, initial=""))[1:]


def _join_header_levels(
    levels: Sequence[TextRow], primary: int, sample: TextRow, expected_keys: set[str]
) -> TextRow:
    """Prefix the names of the last row with their groups, in each group with a repeated name."""
    *upper, leaves = levels
    # A title spans every column, and so distinguishes none.
    spans = [_fill_column_spans(row) for row in upper if any(row[1:])]
    folded_counts = Counter(map(str.casefold, leaves))
    counts = {leaf: folded_counts[leaf.casefold()] for leaf in leaves}
    groups = list(zip(*spans, strict=True)) or [()] * len(leaves)
    ambiguous_groups = {groups[j] for j, leaf in enumerate(leaves) if leaf and counts[leaf] > 1}

    def get_name(index: int) -> str:
        leaf, name = leaves[index], levels[primary][index]
        if not leaf:
            return name or next((row[index] for row in reversed(upper) if row[index]), "")
        joined = " ".join(dict.fromkeys(filter(None, [*groups[index], leaf])))
        if normalize_text(joined) in expected_keys:
            return joined
        is_expected = normalize_text(leaf) in expected_keys
        if counts[leaf] == 1 and (has_role_name(leaf) or is_expected):
            return leaf
        if primary == len(upper):
            # Labels after the last group lie under its empty fields, but are not in it.
            is_text = not (is_number(sample[index]) or is_missing_number(sample[index]))
            is_outside = counts[leaf] == 1 and is_text
            return joined if groups[index] in ambiguous_groups and not is_outside else leaf
        # Below a name of one column, the lower row gives its unit.
        return joined if not name or _is_column_span_start(levels[primary], index) else name

    return list(map(get_name, range(len(leaves))))


def _is_column_span_start(row: TextRow, index: int) -> bool:
    neighbors = {*row[max(0, index - 1) : index], *row[index + 1 : index + 2]}
    return row[index] in neighbors or row[index + 1 : index + 2] == [""]
