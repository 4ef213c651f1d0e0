"""`Dataset`, and the parsing steps that training and prediction share."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from separa._runtime.arguments import format_argument
from separa._runtime.arrays import FloatArray, IntArray, LabelArray
from separa._runtime.text import escape_control_characters, format_count, format_quoted_list
from separa._runtime.threads import map_threads, split_range
from separa.io.readers.images import Images
from separa.io.readers.schema import Schema
from separa.io.readers.table import SourceTable, describe_items
from separa.preprocessing.notation import (
    DEFAULT_NOTATION,
    Notation,
    find_missing_codes,
    get_notations,
    get_text_columns,
    has_code_digits,
    parse_new_column,
    parse_training_column,
    replace_columns,
    set_notations,
    take_columns,
)
from separa.preprocessing.value_parsing import (
    MISSING_TEXTS,
    check_no_infinity,
    convert_to_categorical,
    convert_to_string,
    factorize_texts,
    find_recurring_words,
)

_SCAN_BLOCK_VALUES = 2**19


@dataclass(frozen=True, eq=False)
class Dataset:
    """The features, labels and metadata that `read_dataset` returns.

    Attributes
    ----------
    X : DataFrame of shape (n_samples, n_features), or Images
        Numeric columns with NaN for missing values, and ``category`` columns; or a sequence of
        images that are decoded on access. A frame's ``attrs`` hold its columns' notations (tokens
        and missing-value codes), which `TableEncoder` learns.
    y : ndarray of str of shape (n_samples,), or None
        The class labels as written in the file.
    ids : DataFrame of str of shape (n_samples, n_id_columns)
        The id columns, if any, or each image's ``path``.
    groups : ndarray of shape (n_samples,), or None
        Each sample's group. Cross-validation keeps a group in one fold.
    rows : ndarray of int of shape (n_samples,)
        Each sample's row number in the file, from 1, as a spreadsheet shows it.
    notes : list of str
        Sentences on what was read, skipped or missing.
    schema : Schema or None
        The columns, for reading another file in the same way. None for images.

    See Also
    --------
    read_dataset : Read a file or a directory into a `Dataset`.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import separa
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "parts.csv")
    ...     _ = path.write_text("mass,class\\n1.5,a\\n2.1,b\\n1.2,a\\n2.4,b\\n")
    ...     data = separa.read_dataset(path, target="class")
    >>> data
    Dataset(X=(4, 1))
      Read 4 rows and 1 feature.
      2 classes in 'class': 'a' (2), 'b' (2).
    """

    X: pd.DataFrame | Images
    y: LabelArray | None
    ids: pd.DataFrame
    groups: LabelArray | None
    rows: IntArray
    notes: list[str]
    schema: Schema | None

    @property
    def is_images(self) -> bool:
        """Whether ``X`` holds images instead of a table."""
        return isinstance(self.X, Images)

    def __repr__(self) -> str:
        size = f"{len(self.X):,} images" if isinstance(self.X, Images) else f"X={self.X.shape}"
        return "\n  ".join([f"Dataset({size})", *map(escape_control_characters, self.notes)])


def find_declared_columns(frame: pd.DataFrame, table: SourceTable) -> set[str]:
    """Return the names of the columns whose categories the file itself lists."""
    return {n for n in table.categorical if n in frame.columns and frame[n].dtype == "category"}


def parse_training_features(
    frame: pd.DataFrame,
    categorical: Collection[str],
    declared: Collection[str],
    decimal: str | None,
) -> tuple[pd.DataFrame, pd.Series]:
    """Parse the columns into categories and numbers, and mask missing-value codes.

    Return the features, indexed from 0, and each column's missing-value count.
    """
    text_columns = get_text_columns(frame)
    words = find_recurring_words(frame[name] for name in text_columns if name not in categorical)
    converted: dict[str, Any] = {}
    notations = {}
    for name in dict.fromkeys([*text_columns, *categorical]):
        if name not in categorical:
            converted[name], notations[name] = parse_training_column(frame[name], decimal, words)
        elif name in frame.columns:
            converted[name] = convert_to_categorical(frame[name], is_declared=name in declared)
            notations[name] = Notation(is_declared=name in declared)
    frame = replace_columns(frame, converted)
    missing_counts, extremes = _scan_features(frame)
    masked, is_numeric = {}, ~np.isnan(extremes[0])
    for name in frame.columns[has_code_digits(extremes).any(axis=0)]:
        values, notation = frame[name].to_numpy(), notations.get(name, DEFAULT_NOTATION)
        is_measured = ~np.isin(values, list(notation.token_values.values()))
        if not (codes := find_missing_codes(values[is_measured], extremes[:, is_numeric])):
            continue
        masked[name] = np.where(np.isin(values, codes), np.nan, values)
        notations[name] = replace(notation, missing_codes=codes)
        missing_counts[name] = np.isnan(masked[name]).sum()
    frame = replace_columns(frame, masked).reset_index(drop=True)
    set_notations(frame, notations)
    return frame, missing_counts


def parse_prediction_features(
    frame: pd.DataFrame, schema: Schema, declared: Collection[str], decimal: str | None
) -> tuple[pd.DataFrame, pd.Series]:
    """Parse the columns as ``schema`` prescribes; return them and their missing-value counts."""
    trained, categorical = schema.get_notations(), set(schema.categorical)
    words = {token for notation in trained.values() for token in notation.token_values}
    converted: dict[str, Any] = {}
    notations = {}
    for name in dict.fromkeys([*get_text_columns(frame), *schema.categorical, *trained]):
        if name not in frame.columns:
            continue
        column, notation = frame[name], trained.get(name, DEFAULT_NOTATION)
        if name in categorical:
            # Spelling variants are left to the encoder, which knows the training categories.
            categories = convert_to_categorical(column, is_declared=True)
            if not (notation.is_declared or name in declared):
                missing_tokens = MISSING_TEXTS & set(categories.categories)
                categories = categories.remove_categories(missing_tokens)
            converted[name], notations[name] = categories, Notation(is_declared=name in declared)
        elif column.dtype.kind not in "iuf" or notation.missing_codes:
            values, notations[name] = parse_new_column(column, decimal, words, notation)
            converted[name] = np.where(np.isin(values, notation.missing_codes), np.nan, values)
    frame = replace_columns(frame, converted)
    missing_counts, frame = _scan_features(frame)[0], frame.reset_index(drop=True)
    set_notations(frame, notations)
    return frame, missing_counts


def describe_notations(features: pd.DataFrame) -> list[str]:
    """Return notes on the tokens and missing-value codes in the parsed columns."""
    notations, notes = get_notations(features), []
    if names := [name for name, notation in notations.items() if notation.token_values]:
        tokens = sorted({token for name in names for token in notations[name].token_values})
        notes.append(
            f"Read {format_quoted_list(tokens)} as outside the measured values of "
            f"{format_quoted_list(names)}. Set {format_argument('missing')} to any token that "
            "means a missing value."
        )
    if names := [name for name, notation in notations.items() if notation.missing_codes]:
        codes = sorted({code for name in names for code in notations[name].missing_codes})
        listing = format_quoted_list(map(convert_to_string, codes))
        notes.append(f"Read {listing} as missing in {format_quoted_list(names)}.")
    if names := [name for name, notation in notations.items() if notation.bound_values]:
        notes.append(f"Read <x as x/2, and >x as 1.1 x, in {format_quoted_list(names)}.")
    return notes


def convert_to_text_frame(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the values as strings, indexed from 0."""
    columns = {name: convert_to_text_array(column) for name, column in frame.items()}
    return pd.DataFrame(columns, pd.RangeIndex(len(frame)))


def convert_to_text_array(column: pd.Series) -> LabelArray:
    """Return the values as an object array of strings. A null is ""."""
    texts, text_ids = factorize_texts(column)
    return np.array(texts, dtype=object)[text_ids]


def drop_unlabeled_rows(
    frame: pd.DataFrame, labels: pd.Categorical, target: str, notes: list[str]
) -> tuple[pd.DataFrame, pd.Categorical]:
    """Return ``frame`` and ``labels`` without the unlabeled rows, and add a note on them."""
    is_missing = pd.isna(labels)
    if is_missing.all():
        raise ValueError(f"Column {target!r} holds no labels.")
    if not is_missing.any():
        return frame, labels
    if not is_missing[0] and is_missing.mean() > 0.5 and labels.value_counts().max() == 1:
        raise ValueError(
            f"Column {target!r} gives each class once, and is empty in the rows below it, such as "
            f"row {frame.index[is_missing][0]}. Write the class in every row."
        )
    notes += describe_items("Dropped", frame.index[is_missing], "row", "without a label")
    return frame[~is_missing], labels[~is_missing]


def _scan_features(features: pd.DataFrame) -> tuple[pd.Series, FloatArray]:
    """Return the missing-value counts, and the minimums and maximums: NaN for categories.

    Raise for infinity, which the same pass finds.
    """
    kinds = np.array([dtype.kind for dtype in features.dtypes.tolist()], dtype="U1")
    counts, extremes = np.zeros(len(kinds), np.intp), np.full((2, len(kinds)), np.nan)
    is_float, is_integer = kinds == "f", (kinds == "i") | (kinds == "u")
    for is_selected in (is_float, is_integer):
        if is_selected.any():
            numeric = take_columns(features, np.flatnonzero(is_selected))
            counts[is_selected], bounds = _scan_numeric_columns(numeric)
            # The float32 nearest to 999.9 is a code as well.
            extremes[:, is_selected] = np.where(
                has_code_digits(bounds), bounds.astype(np.float64).round(3), bounds
            )
    for index in np.flatnonzero(~(is_float | is_integer)):
        counts[index] = features.iloc[:, index].array.isna().sum()
    return pd.Series(counts, features.columns), extremes


def _scan_numeric_columns(frame: pd.DataFrame) -> tuple[IntArray, FloatArray]:
    """Return each column's missing-value count, and an array of its minimum and maximum."""
    numbers = frame.to_numpy()

    def scan_block(rows: slice) -> tuple[IntArray | int, FloatArray]:
        block = numbers[rows]
        if np.isfinite(extremes := np.array([block.min(axis=0), block.max(axis=0)])).all():
            return 0, extremes
        check_no_infinity(block, frame.index[rows], frame.columns)
        return np.isnan(block).sum(axis=0), np.array([np.fmin.reduce(block), np.fmax.reduce(block)])

    size = max(256, _SCAN_BLOCK_VALUES // numbers.shape[1])
    counts, extremes = zip(*map_threads(scan_block, split_range(len(numbers), size)), strict=True)
    stacked = np.concatenate(extremes)
    bounds = np.array([np.fmin.reduce(stacked), np.fmax.reduce(stacked)])
    return sum(counts, np.zeros(numbers.shape[1], np.intp)), bounds


def describe_missing_values(missing_counts: pd.Series) -> list[str]:
    """Return a note on the missing values, if any, naming the columns with the most first."""
    if not missing_counts.any():
        return []
    counts = missing_counts[missing_counts > 0].sort_values(ascending=False, kind="stable")
    total, names = format_count(counts.sum(), "missing value"), format_quoted_list(counts.index)
    return [f"{total} in {names}, to be imputed from the training data."]
