"""Parsing, normalization and validation of class labels."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from separa._runtime.arguments import format_argument
from separa._runtime.arrays import LabelArray
from separa._runtime.text import format_count, format_quoted_list
from separa.preprocessing.identifier_rules import has_identifier_name
from separa.preprocessing.value_parsing import (
    MISSING_TEXTS,
    convert_to_categorical,
    convert_to_string,
    factorize_texts,
    find_label_variants,
    is_number,
    normalize_text,
)

_LABEL_COLUMN_NAMES = {"class", "classes", "label", "labels", "target", "targets", "类别", "标签"}
_MISSING_LABEL_TOKENS = frozenset({"", "?", "#N/A", "<NA>", "NaN", "nan"})
_INTEGER_LABEL = re.compile(r"[+-]?(?:0|[1-9]\d*)(?:\.0+|,00?)?")


def has_label_name(name: str) -> bool:
    """Return whether ``name`` is a conventional name for the label column."""
    return normalize_text(name) in _LABEL_COLUMN_NAMES


def has_role_name(name: str) -> bool:
    """Return whether ``name`` is a conventional name for a label or id column."""
    return has_label_name(name) or has_identifier_name(name)


def read_labels(
    column: pd.Series, notes: list[str], known: Sequence[str] = (), *, is_declared: bool = False
) -> pd.Categorical:
    """Return each label as written, or null where the field is empty, "?" or a form of NaN.

    Spellings of one integer (1, 1.0, +1, but not 01) are one class, and a variant of a ``known``
    class becomes that class. If the file declares the classes, only nulls are missing, and no two
    are merged.
    """
    if is_declared and not known:
        return convert_to_categorical(column, is_declared=True)
    texts, text_ids = factorize_texts(column)
    # NA is North America among words, and a missing value among class numbers.
    others = [text for text in texts if text not in MISSING_TEXTS]
    is_numeric = len(others) > 1 and all(map(_INTEGER_LABEL.fullmatch, others))
    tokens = MISSING_TEXTS if is_numeric else _MISSING_LABEL_TOKENS
    missing_tokens = {""} if is_declared else tokens - set(known)
    if ambiguous := sorted(MISSING_TEXTS.intersection(texts) - missing_tokens - set(known)):
        hint = "Leave the field empty for an unlabeled row."
        notes.append(f"Read {format_quoted_list(ambiguous)} as a class. {hint}")

    if known:
        known_by_key = {_normalize_label(label): label for label in known}
        variants = sorted(set(texts) - set(known))
        canonical = {text: known_by_key.get(_normalize_label(text), text) for text in variants}
    else:
        integers = sorted(filter(_INTEGER_LABEL.fullmatch, texts), key=lambda t: (-len(t), t))
        shortest = {_normalize_label(text): text for text in integers}
        canonical = find_label_variants(texts, np.bincount(text_ids))
        canonical |= {text: shortest[_normalize_label(text)] for text in integers}
    if merged := [f"{text!r} as {label!r}" for text, label in canonical.items() if text != label]:
        notes.append(f"Read the label {', '.join(merged[:6])}.")
    labels = [None if text in missing_tokens else canonical.get(text, text) for text in texts]
    classes = pd.Series(sorted({label for label in labels if label}), dtype=object)
    has_variant = classes.map(normalize_text).duplicated(keep=False)
    if similar := format_quoted_list(label for label in classes[has_variant] if len(label) > 2):
        notes.append(f"These classes differ only in spelling, and are not merged: {similar}.")
    return pd.Categorical(pd.Series(labels, dtype=object)).take(text_ids)


def _normalize_label(label: str) -> str:
    if _INTEGER_LABEL.fullmatch(text := convert_to_string(label)):
        digits = re.split("[.,]", text)[0].removeprefix("+")
        return "0" if digits == "-0" else digits
    return normalize_text(text)


def convert_to_label_array(labels: pd.Categorical) -> LabelArray:
    """Return the labels as an object array, with None for a missing label."""
    return np.array([*labels.categories, None], dtype=object)[labels.codes]


def check_discrete_labels(labels: pd.Categorical, name: str) -> None:
    """Raise if the labels are measurements or identifiers."""
    sizes = labels.value_counts()
    sizes.index = sizes.index.astype(object)
    n_classes, n_singletons = len(sizes), (sizes == 1).sum()
    values = pd.to_numeric(sizes.index.str.replace(",", "."), errors="coerce").to_numpy(float)
    reason = "they look like identifiers" if n_singletons > max(10, 0.9 * len(labels)) else None
    if sum(map(is_number, sizes.index)) > 0.9 * n_classes:
        if (np.nan_to_num(values) % 1).any():
            is_continuous = n_classes > 12 or n_singletons > max(2, n_classes / 2)
        else:
            # Class numbers start at 0 or 1 and are contiguous; ages and prices have sparse tails.
            is_numbering = values.min() <= 1 and np.ptp(values) < 1.1 * n_classes
            is_continuous = n_classes > 20 and n_singletons >= n_classes / 10 and not is_numbering
        if is_continuous:
            reason = "it is a continuous measurement"
    if reason:
        raise ValueError(
            f"The target {name!r} has {n_classes:,} distinct values in {len(labels):,} rows: "
            f"{reason}. Expected class labels. Set {format_argument('target')} to another column, "
            f"bin the values, or pass {format_argument('categorical', name)} if each is a class."
        )


def describe_classes(labels: LabelArray | pd.Categorical, source: str) -> str:
    """Return a note on the classes and their sizes. ``source`` says where they were found."""
    sizes = pd.Series(labels).value_counts().sort_index()
    summary = f"{format_count(len(sizes), 'class')} {source}"
    if len(sizes) > 10:
        size_range = " to ".join(f"{size:,}" for size in sorted({sizes.min(), sizes.max()}))
        return f"{summary}, of {size_range} each: {format_quoted_list(sizes.index)}."
    parts = ", ".join(f"{label[:60]!r} ({size:,})" for label, size in sizes.items())
    return f"{summary}: {parts}."
