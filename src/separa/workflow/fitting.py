"""Fitting the pipelines of `pipeline_builder` to data in memory."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from separa._runtime.arguments import format_argument
from separa._runtime.arrays import LabelArray
from separa._runtime.memory import check_memory_available
from separa._runtime.progress import track_task
from separa.preprocessing.column_encoding import MAX_CATEGORIES
from separa.workflow.evaluation.splits import get_group_keywords
from separa.workflow.group_inference import resolve_groups
lazy from separa._base.validation import encode_labels
lazy from separa._engine.scatter.statistics import compute_scatter
lazy from separa.selection.fisher import (
    compute_design_effects,
    compute_fisher_ranking,
    find_relevant_features,
)
lazy from separa.selection.validation import prepare_groups
lazy from separa.workflow.evaluation.selection_accuracy import SelectionAccuracy

# A fit allocates about two copies of the table: the scaled features and the neighbor index.
_FIT_MEMORY_FACTOR = 2


def check_fit_memory(X: Any) -> None:
    """Raise MemoryError for a data frame that is too large to fit a model to."""
    if not isinstance(X, pd.DataFrame):
        return
    dtypes = X.dtypes.tolist()
    n_features = sum(min(len(t.categories), MAX_CATEGORIES) if t.kind == "O" else 1 for t in dtypes)
    item_size = 4 if set(dtypes) == {np.dtype(np.float32)} else 8
    check_memory_available(
        _FIT_MEMORY_FACTOR * item_size * len(X) * n_features,
        f"Fitting {len(X):,} rows of {n_features:,} features",
        f"Use a sample of the rows, or exclude columns with {format_argument('ignore')}.",
    )


def resolve_fit_groups(
    X: Any, y: LabelArray | None, groups: LabelArray | None, report_note: Callable[[str], None]
) -> LabelArray | None:
    """Return the groups that ``evaluate`` would use, and describe inferred ones in a note."""
    if y is None:
        return groups
    grouping = resolve_groups(X, pd.factorize(y)[0], groups, None)
    if grouping and grouping.description:
        report_note(grouping.format_note())
    return grouping.groups if grouping else None


def fit_pipeline(
    pipeline: Pipeline,
    X: Any,
    y: LabelArray | None,
    groups: LabelArray | None,
    report_note: Callable[[str], None],
) -> None:
    """Fit ``pipeline`` in place, passing given or inferred groups to the steps that take them."""
    keywords = get_group_keywords(pipeline)
    groups = resolve_fit_groups(X, y, groups, report_note) if keywords else None
    with track_task("Fitting"):
        pipeline.fit(X, y, **dict.fromkeys([] if groups is None else keywords, groups))


def fit_selection_pipeline(
    pipeline: Pipeline, X: Any, y: LabelArray | None, groups: LabelArray | None
) -> pd.DataFrame:
    """Fit a pipeline that ends in a selector, and return the selector's input features.

    A categorical column in the selector's ``include`` or ``exclude`` is replaced by the names of
    all its one-hot features.
    """
    encoder, selector = pipeline[0], pipeline[-1]
    values = pipeline[:-1].fit_transform(X, y)
    names = encoder.get_feature_names_out()
    if isinstance(X, pd.DataFrame):
        sources = X.columns[encoder.sources_]
        for parameter in ("include", "exclude"):
            if isinstance(entries := getattr(selector, parameter, None), list):
                expanded = (names[sources == entry].tolist() or [entry] for entry in entries)
                setattr(selector, parameter, list(chain.from_iterable(expanded)))
    features = pd.DataFrame(values, columns=names, copy=False)
    keywords = {"groups": groups} if has_fit_parameter(selector, "groups") else {}
    selector.fit(features, y, **keywords)
    return features


def has_significant_signal(
    features: pd.DataFrame, y: Any, groups: LabelArray | None, accuracy: SelectionAccuracy | None
) -> bool:
    """Return whether the subset beats chance on held-out rows, or a feature passes the F test."""
    if accuracy:
        selected = accuracy.selected
        if selected.balanced_accuracy_interval[0] > 1 / len(selected.classes):
            return True
    X, y_encoded = features.to_numpy(), encode_labels(y, len(features))[1]
    scatter = compute_scatter(X, y_encoded, covariance_type="diagonal")
    group_ids = prepare_groups(groups, X, y_encoded, requires_holdout=False)
    effects = compute_design_effects(X, y_encoded, group_ids, scatter)
    return len(find_relevant_features(scatter, compute_fisher_ranking(scatter), effects)) > 0
