"""Labels files: tables that give the label of each id or file name, and the matching of ids."""

import re
import shutil
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from separa._runtime.arguments import format_argument
from separa._runtime.arrays import IntArray
from separa._runtime.text import format_count, format_quoted_list
from separa.io.readers.contents import convert_to_text_array, convert_to_text_frame
from separa.io.readers.images import Images
from separa.io.readers.labels import has_label_name
from separa.io.readers.sources import open_source
from separa.io.readers.table import ReaderOptions, SourceTable
from separa.io.readers.training_input import ColumnKey, find_column
from separa.preprocessing.identifier_rules import has_identifier_name, is_unnamed_column
from separa.preprocessing.value_parsing import factorize_texts, is_number, normalize_text

UNMATCHED_ID, AMBIGUOUS_ID = -1, -2

_LAST_EXTENSION = re.compile(r"(?<=[^./])\.[a-z][a-z0-9]{0,4}$")
_ALL_EXTENSIONS = re.compile(r"(?<=[^./])(?:\.[a-z][a-z0-9]{0,4})+$")
_INTEGER_ID = re.compile(r"0*(\d+)(?:\.0+)?")
_KEY_TYPE_SAMPLE_SIZE = 100
# Two columns that both count their rows match whatever the rows are.
_ROW_COUNTER_WEIGHT = 0.8
_MIN_SUBJECT_COUNT = 8


class UnmatchedIdsError(ValueError):
    """The labels file describes other data: none of its rows belongs to these ids."""


@dataclass(frozen=True)
class KeyPair:
    """The columns that hold the ids in the data and in the labels file, and how well they match."""

    data_column: str
    labels_column: str
    rank: tuple[bool, float, bool]
    alternative: str | None = None


@dataclass
class LabelsFile:
    """A labels file, which records the ids that a training set and a test set have used.

    Attributes
    ----------
    path : Path
        The path as the user gave it.
    frame : DataFrame of str
        All values, indexed by row number. Set by `load_table`.
    key, target : str or None
        The names of the id column and of the label column, once they are chosen.
    """

    path: Path
    frame: pd.DataFrame = field(init=False)
    key: str | None = field(default=None, init=False)
    target: str | None = field(default=None, init=False)
    _table: SourceTable | None = field(default=None, init=False)
    _used_ids: set[str] = field(default_factory=set, init=False)
    _has_repeated_ids: bool = field(default=False, init=False)

    def load_table(self, options: ReaderOptions, images: Images | None = None) -> None:
        """Read the file, unless it is already read. It may be stored among ``images``."""
        if self._table is not None:
            return
        options = replace(options, transpose=False)
        with _locate_labels_file(self.path, images) as path, self._add_path_to_errors():
            table, frame = _read_text_table(path, options)
            # A saved index has no name, and without numbers nothing else marks the header.
            is_empty = (frame.iloc[:1] == "").to_numpy().ravel().tolist()
            has_index_header = is_empty[:1] == [True] and sum(is_empty) == 1
            is_unnamed = all(map(is_unnamed_column, table.column_names))
            if has_index_header and is_unnamed and options.header is None:
                table, frame = _read_text_table(path, replace(options, header=int(frame.index[0])))
            self.frame = frame.loc[:, (frame != "").any()]
            if self.frame.shape[1] < 2:
                raise ValueError(
                    "Expected a column of ids and a column of labels, got "
                    f"{format_count(self.frame.shape[1], 'column')} with values."
                )
        self._table = table

    def find_column(self, column: ColumnKey, role: str, *, is_required: bool = False) -> str | None:
        """Return the name of a column given by name or number, or None if there is none."""
        assert self._table is not None
        try:
            with self._add_path_to_errors():
                name = find_column(self._table, column, role)
                if name not in self.frame:
                    raise ValueError(f"{format_argument(role)}: column {name!r} is empty.")
        except ValueError:
            if is_required:
                raise
            return None
        return name

    def find_key_pair(self, candidates: pd.DataFrame, key: str | None = None) -> KeyPair | None:
        """Return the best match between the data's ``candidates`` and this file's columns."""
        key = key or self.key
        names = [key] if key else [name for name in self.frame if name != self.target]
        data_columns = [KeyColumn.from_series(column) for _, column in candidates.items()]
        label_columns = [KeyColumn.from_series(self.frame[name]) for name in names]
        combinations = product(data_columns, label_columns)
        pairs = [KeyPair(a.name, b.name, rank_key_pair(a, b)) for a, b in combinations]
        best = max(pairs, key=lambda pair: pair.rank, default=None)
        if best is None or not any(best.rank[:2]):
            return None
        for pair in pairs:
            if pair is not best and pair.rank == best.rank:
                best_rows, rows = (self._find_rows(candidates, tied) for tied in (best, pair))
                if not np.array_equal(best_rows, rows):
                    alternative = f"{pair.data_column!r} with {pair.labels_column!r}"
                    return replace(best, alternative=alternative)
        return best

    def set_key(self, pair: KeyPair | None, examples: Sequence[str]) -> KeyPair:
        """Adopt ``pair``'s id column. ``examples`` are values of the data, for the error."""
        if pair is None:
            raise UnmatchedIdsError(
                f"No column of {self.path} matches the data's ids, such as "
                f"{format_quoted_list(examples, 3)}. Its first row holds "
                f"{format_quoted_list(self.frame.iloc[0])}. Write the same ids in both files."
            )
        if pair.alternative:
            raise ValueError(
                f"{self.path} can be joined by {pair.data_column!r} with {pair.labels_column!r}, "
                f"or by {pair.alternative}. Set {format_argument('id')} to the id column."
            )
        self.key = pair.labels_column
        return pair

    def choose_target(self, excluded: Sequence[str]) -> None:
        """Set ``target`` to the evident label column. It stays None if all are ``excluded``."""
        names = [name for name in self.frame if name not in (self.key, *excluded, "Unnamed: 0")]
        if self.target or not names:
            return
        repeated = [name for name in names if 2 * self.frame[name].nunique() <= len(self.frame)]
        non_identifiers = [name for name in repeated if not has_identifier_name(name)]
        for candidates in (names, list(filter(has_label_name, names)), non_identifiers):
            if len(candidates) == 1:
                self.target = candidates[0]
                return
        raise ValueError(
            f"Cannot infer the label column of {self.path}. Set {format_argument('target')} to "
            f"one of {format_quoted_list(names, 12)}."
        )

    def find_subject_columns(self) -> list[str]:
        """Return the columns that may identify subjects with several samples."""
        subject_columns = []
        class_count = self.frame[self.target].nunique() if self.target else 0
        for name in self.frame.columns.drop([self.key, self.target], errors="ignore"):
            rows = self.frame[self.frame[name] != ""]
            values = rows[name].unique()
            if not class_count < len(values) < len(rows):
                continue
            is_nested = self.target and rows.groupby(name)[self.target].nunique().max() == 1
            is_code = len(values) >= _MIN_SUBJECT_COUNT and not all(map(is_number, values))
            if has_identifier_name(name) or is_nested or is_code:
                subject_columns.append(name)
        return subject_columns

    def join_rows(
        self,
        ids: list[str],
        checked_columns: Sequence[str],
        *,
        prefix: str = "",
        optional_indices: Sequence[IntArray] = (),
    ) -> pd.DataFrame:
        """Return this file's row for each of the distinct ``ids``, without the id column.

        Rows with one id must agree in ``checked_columns``. ``prefix`` is the directory that the
        ids are relative to. Each of the ``optional_indices`` may be entirely absent from the
        file, and then gets empty values.
        """
        rows = self._merge_duplicate_rows(checked_columns)
        label_ids = rows.index.tolist()
        matches = match_ids([prefix + text for text in ids] if prefix else ids, label_ids)
        is_required = np.ones(len(ids), dtype=bool)
        for indices in optional_indices:
            is_required[indices] = (matches[indices] != UNMATCHED_ID).any()
        if ambiguous := [ids[i] for i in np.flatnonzero(matches == AMBIGUOUS_ID)]:
            raise ValueError(
                f"Column {self.key!r} of {self.path} does not identify "
                f"{format_quoted_list(ambiguous)} uniquely. Write each id as the data does, with "
                "its directory and extension."
            )
        if unmatched := [ids[i] for i in np.flatnonzero(is_required & (matches == UNMATCHED_ID))]:
            unused = rows.index.delete(matches[matches >= 0]).difference(list(self._used_ids))
            error_type = ValueError if (matches >= 0).any() else UnmatchedIdsError
            count, listing = format_count(len(unmatched), "id"), format_quoted_list(unused)
            detail = f"It has {listing}, which the data lacks. " if listing else ""
            raise error_type(
                f"Column {self.key!r} of {self.path} lacks {count} of the data: "
                f"{format_quoted_list(unmatched)}. {detail}Correct the ids, or add a row for each; "
                "an empty label excludes the sample."
            )
        self._record_used_ids([label_ids[i] for i in matches[matches >= 0]])
        return rows.reset_index(drop=True).reindex(matches, fill_value="").reset_index(drop=True)

    def allow_shared_ids(self) -> None:
        """Let a test set use the training set's ids, as they name subjects and not samples."""
        self._has_repeated_ids = True

    def check_all_ids_used(self) -> None:
        """Raise ValueError if a labeled id occurred in no data, which suggests a lost sample."""
        if not self._used_ids:
            return
        ids = self.frame[self.key]
        is_labeled = self.frame[self.target] != "" if self.target else True
        if len(unused := ids[is_labeled & (ids != "") & ~ids.isin(self._used_ids)]):
            raise ValueError(
                f"The data lacks {format_count(unused.nunique(), 'id')} of {self.path}, column "
                f"{self.key!r}: {format_quoted_list(unused.unique())} (first in row "
                f"{unused.index[0]}). Correct or remove those rows, or pass "
                f"{format_argument('allow_unused_labels', True)}."
            )

    def describe_join(self, data_column: str) -> str:
        """Return a note on the columns that were joined."""
        return f"Joined {self.path.name} by its column {self.key!r} and {data_column}."

    def _record_used_ids(self, ids: list[str]) -> None:
        if not self._has_repeated_ids and (shared := sorted(self._used_ids.intersection(ids))):
            raise UnmatchedIdsError(
                "The training set and the test set both have the ids "
                f"{format_quoted_list(shared)} of {self.path}."
            )
        self._used_ids.update(ids)

    def _merge_duplicate_rows(self, checked_columns: Sequence[str]) -> pd.DataFrame:
        """Return one row for each id, indexed by id."""
        rows = self.frame[self.frame[self.key] != ""]
        if rows[self.key].is_unique:
            return rows.set_index(self.key)
        rows = rows.mask(rows == "")
        for name in [name for name in checked_columns if name != self.key]:
            values = rows[name].map(normalize_text, na_action="ignore")
            value_counts = values.groupby(rows[self.key]).nunique()
            if len(conflicts := value_counts.index[value_counts > 1]):
                first = rows[rows[self.key] == conflicts[0]][name].dropna().drop_duplicates()
                raise ValueError(
                    f"Column {name!r} of {self.path} has conflicting values for "
                    f"{format_quoted_list(conflicts)}: {format_quoted_list(first)} in rows "
                    f"{format_quoted_list(first.index)}. Give each id one value."
                )
        return rows.groupby(self.key, sort=False).first().fillna("")

    def _find_rows(self, candidates: pd.DataFrame, pair: KeyPair) -> IntArray:
        """Return the first row of this file that each row of ``candidates`` would be joined to."""
        inverse, ids = pd.factorize(convert_to_text_array(candidates[pair.data_column]))
        label_ids = self.frame[pair.labels_column].drop_duplicates()
        matches = match_ids(ids.tolist(), label_ids.tolist())
        return np.where(matches >= 0, label_ids.index.to_numpy()[matches.clip(0)], -1)[inverse]

    @contextmanager
    def _add_path_to_errors(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(f"Labels file {self.path}: {error}") from error


def _read_text_table(path: Path, options: ReaderOptions) -> tuple[SourceTable, pd.DataFrame]:
    with open_source(path, options) as table:
        if not isinstance(table, SourceTable):
            raise ValueError("Expected a table, got images.")
        [frame] = table.read_frames(set(range(len(table.column_names))), True)
    frame.columns = pd.Index(table.column_names, dtype=object)
    return table, convert_to_text_frame(frame).set_axis(frame.index)


@contextmanager
def _locate_labels_file(path: Path, images: Images | None) -> Iterator[Path]:
    """Yield ``path`` if it exists, or else a copy of the file of that name among the images."""
    path = path.expanduser()
    members = []
    if images is not None and not path.exists():
        is_inside = path.absolute().is_relative_to(images.root)
        parts = (path.absolute().relative_to(images.root) if is_inside else path).parts
        paths = images.non_image_paths
        members = [name for name in paths if PurePosixPath(name).parts[-len(parts) :] == parts]
    if images is None or not members:
        yield path
        return
    if len(members) > 1 and (name := "/".join(parts)) in members:
        members = [name]
    if len(members) > 1:
        argument, matches = format_argument("labels", str(path)), format_quoted_list(members)
        raise ValueError(f"{argument} matches {matches}. Pass the full path of one.")
    with TemporaryDirectory() as directory:
        copy = Path(directory, path.name)
        with images.open_file(members[0]) as source, copy.open("wb") as destination:
            shutil.copyfileobj(source, destination)
        yield copy


def match_ids(data_ids: Sequence[str], label_ids: Sequence[str]) -> IntArray:
    """Return each data id's index in ``label_ids``, UNMATCHED_ID or AMBIGUOUS_ID.

    Both lists hold distinct ids. Letter case, leading directories, extensions and leading zeros
    are dropped in turn, and a shortened id matches only while it is unique on both sides.
    """
    matches = pd.Index(label_ids, dtype=object).get_indexer(pd.Index(data_ids, dtype=object))
    if (matches >= 0).all():
        return matches
    is_used = np.isin(np.arange(len(label_ids)), matches)
    data_texts, label_texts = (list(map(_normalize_id, ids)) for ids in (data_ids, label_ids))
    # In an id such as 12/2020, the part before the slash is not a directory.
    are_paths = any(map(_LAST_EXTENSION.search, [*data_texts, *label_texts]))
    depths = [max(text.count("/") for text in texts) + 1 for texts in (data_texts, label_texts)]
    suffix_lengths = range(min(depths), 0, -1) if are_paths else [max(depths)]
    variants: list[Callable[[str], str]] = [str, _strip_last_extension]
    shorteners = [*product(variants, variants), (_strip_all_extensions, _strip_all_extensions)]
    for length, (shorten_data, shorten_label) in product(suffix_lengths, shorteners):
        data_keys = [_get_trailing_components(shorten_data(text), length) for text in data_texts]
        label_keys = [_get_trailing_components(shorten_label(text), length) for text in label_texts]
        data_counts, label_counts = Counter(data_keys), Counter(label_keys)
        unused = {label_keys[index]: index for index in np.flatnonzero(~is_used)}
        for index in np.flatnonzero(matches < 0):
            if (key := data_keys[index]) not in unused:
                continue
            if data_counts[key] == label_counts[key] == 1:
                matches[index], is_used[unused[key]] = unused[key], True
            else:
                matches[index] = AMBIGUOUS_ID
        if (matches >= 0).all():
            break
    return matches


@dataclass(frozen=True)
class KeyColumn:
    """A column that may hold ids, summarized for comparison with another file's."""

    name: str
    keys: list[str]
    key_set: frozenset[str]
    row_counts: IntArray
    is_text: bool
    is_counter: bool

    @classmethod
    def from_series(cls, column: pd.Series) -> KeyColumn:
        """Summarize ``column`` by the shortest form of each distinct value."""
        texts, text_ids = factorize_texts(column)
        keys = list(map(_get_shortest_key, texts))
        first_keys = [keys[i] for i in text_ids[:_KEY_TYPE_SAMPLE_SIZE] if keys[i]]
        is_integer = all(map(str.isdecimal, first_keys))
        return cls(
            str(column.name),
            keys,
            frozenset(keys) - {""},
            np.bincount(text_ids),
            is_text=not all(map(is_number, first_keys)),
            is_counter=is_integer and set(np.diff(list(map(float, first_keys)))) == {1},
        )


def rank_key_pair(data: KeyColumn, labels: KeyColumn) -> tuple[bool, float, bool]:
    """Return a sort key that is greatest for the two columns that hold the same ids.

    The second element is the number of matching ids, weighted by the fraction of matching rows.
    """
    is_found = np.array([key in labels.key_set for key in data.keys], dtype=bool)
    row_fraction = data.row_counts[is_found].sum() / max(1, data.row_counts.sum())
    weight = _ROW_COUNTER_WEIGHT if data.is_counter and labels.is_counter else 1
    score = float(weight * row_fraction * min(is_found.sum(), len(labels.keys)))
    is_unnamed = data.name.startswith("Unnamed: ")
    has_same_name = normalize_text(data.name) == normalize_text(labels.name) and not is_unnamed
    # Numbers also match by coincidence, so an evident id wins even if some of its values are wrong.
    is_evident = 2 * len(labels.keys) > labels.row_counts.sum() and (
        (labels.is_text and (has_same_name or row_fraction > 0.5))
        or (has_same_name and has_identifier_name(data.name))
    )
    return bool(is_evident), score, has_same_name


def _get_shortest_key(text: str) -> str:
    if text.isascii() and text.isalnum() and text[0] != "0":  # the usual id has nothing to drop
        return text.lower()
    return _get_trailing_components(_strip_all_extensions(_normalize_id(text)), 1)


def _normalize_id(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().replace("\\", "/")


def _strip_last_extension(text: str) -> str:
    return _LAST_EXTENSION.sub("", text)


def _strip_all_extensions(text: str) -> str:
    return _ALL_EXTENSIONS.sub("", text)


def _get_trailing_components(text: str, length: int) -> str:
    """Return the last ``length`` path components. A spreadsheet drops an id's leading zeros."""
    *directories, name = text.split("/")[-length:]
    return "/".join([*directories, found[1] if (found := _INTEGER_ID.fullmatch(name)) else name])
