"""The text and HTML that fitted estimators and results display."""

from collections.abc import Callable, Iterable
from functools import partial
from html import escape
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from separa._base.validation import get_input_names
from separa._runtime.arrays import IntArray
from separa._runtime.text import format_count, format_list, format_quoted_list

# Fitted attributes that are displayed by value, and by length.
_VALUE_ATTRIBUTES = (
    "size_",
    "n_components_",
    "n_neighbors_",
    "bandwidth_",
    "sigma_",
    "shrinkage_",
    "pooling_",
    "scaling_",
    "window_",
    "ridge_",
    "inertia_",
    "summary_",
)
_LENGTH_ATTRIBUTES = {
    "centers_": "centers",
    "cluster_centers_": "clusters",
    "radii_": "prototypes",
    "sample_indices_": "samples kept",
}


def get_fitted_values(model: Any) -> dict[str, Any]:
    """Return the values that ``fit`` chose, by display name; empty before ``fit``."""
    return {
        _LENGTH_ATTRIBUTES.get(name, name): len(value) if name in _LENGTH_ATTRIBUTES else value
        for name in (*_LENGTH_ATTRIBUTES, *_VALUE_ATTRIBUTES)
        if (value := getattr(model, name, None)) is not None
    }


def describe_columns(model: Any, indices: IntArray) -> dict[str, Any]:
    """Return the count and the names of the input columns at ``indices``, as a fitted value."""
    title = f"selected {len(indices):,} of {format_count(model.n_features_in_, 'column')}"
    return {title: format_quoted_list(get_input_names(model)[indices].tolist(), max_items=20)}


def format_fitted_values(model: Any) -> list[str]:
    """Return the lines that display the fitted values, with control characters escaped."""
    items = model._get_fitted_values().items()
    lines = "\n".join(f"{name}: {_format_fitted_value(v)}" for name, v in items).splitlines()
    return ["".join(c if c.isprintable() else repr(c)[1:-1] for c in line) for line in lines]


def format_html(lines: Iterable[str], table: Any = None) -> str:
    """Return a paragraph for each line, then the data frame ``table``. All text is escaped."""
    body = "".join(f"<p>{escape(line)}</p>" for line in lines)
    body += "" if table is None else table.round(4).to_html(escape=True, max_rows=60)
    # Without these classes, a notebook renders the text between two dollar signs as LaTeX.
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>' if body else ""


class FittedRepr:
    """A ``__repr__`` that appends the fitted values to scikit-learn's text.

    scikit-learn wraps long parameter lists only if ``type(model).__repr__`` is its own function,
    so this descriptor returns that function on class access.
    """

    def __get__(self, model: Any, owner: type | None = None) -> Callable[..., str]:
        return BaseEstimator.__repr__ if model is None else partial(_format_estimator, model)


def _format_estimator(model: Any, *args: Any, **kwargs: Any) -> str:
    constructor = BaseEstimator.__repr__(model, *args, **kwargs)
    return "\n  ".join([constructor, *format_fitted_values(model)])


def _format_fitted_value(value: Any) -> str:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list):
        return f"[{format_list(map(_format_fitted_value, value))}]"
    return f"{value:.4g}" if isinstance(value, float | np.floating) else str(value)
