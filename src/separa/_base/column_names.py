"""Matching columns whose names are not strings, such as the wavenumbers of a spectrum.

scikit-learn reads such columns by position. Here the names become strings in
``feature_names_in_``, which a model file already stores. The default names 0 to d - 1 are not
stored there, so that output features are still called x0, x1, and so on.
"""

from collections.abc import Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np

from separa._runtime.arrays import FloatArray, IntArray

# Covers names that were rounded to six digits, or stored as float32.
_NUMERIC_NAME_TOLERANCE = 5e-6


def record_column_names(model: Any, X: Any) -> Any:
    """Return the input of ``fit`` with its column names as strings, unless they are the default."""
    vars(model).pop("_has_default_columns", None)
    if (names := _format_column_names(X)) is None:
        return X
    if _has_default_names(names):
        model._has_default_columns = True
        return X
    return X.set_axis(names, axis=1) if len(set(names)) == len(names) else X


def align_column_names(model: Any, X: Any) -> Any:
    """Return X with its non-string column names matched to those seen in ``fit``.

    If they differ, they are returned as strings, which scikit-learn's validation then reports.
    """
    if (names := _format_column_names(X)) is None:
        return X
    if not hasattr(model, "feature_names_in_"):
        return X if _has_default_names(names) else _align_to_default_columns(model, X, names)
    fitted_names = model.feature_names_in_.tolist()
    if names == fitted_names:
        return X.set_axis(fitted_names, axis=1)
    indices = {name: index for index, name in enumerate(names)}
    expected = [_normalize_column_name(name) for name in fitted_names]
    if sorted(names) == sorted(expected) and len(indices) == len(names):
        return X.iloc[:, [indices[name] for name in expected]].set_axis(fitted_names, axis=1)
    return X if _has_default_names(names) else X.set_axis(names, axis=1)


def _align_to_default_columns(model: Any, X: Any, names: list[str]) -> Any:
    if set(names) != set(map(str, range(len(names)))):
        return X
    if getattr(model, "_has_default_columns", False):
        return X.sort_index(axis=1)
    raise ValueError(
        f"X has the columns 0 to {len(names) - 1} in another order ({', '.join(names[:5])}"
        f"{', ...' * (len(names) > 5)}), and {type(model).__name__} has no feature names to match "
        "them to. Pass X.sort_index(axis=1), or X.to_numpy() if that is the order used in fit."
    )


def _format_column_names(X: Any) -> list[str] | None:
    """Return the names as strings; or None unless X is a pandas frame without string names."""
    if not (hasattr(X, "iloc") and X.ndim == 2) or X.columns.inferred_type == "string":
        return None
    names = X.columns.tolist()
    if X.columns.dtype.kind in "iu":
        return list(map(str, names))
    if any(isinstance(name, str) for name in names):
        return None
    return list(map(_normalize_column_name, names))


def _normalize_column_name(name: Any) -> str:
    """Return the same string for equal numbers, such as 400, 400.0 and "4e2"."""
    if isinstance(name, Real | str):
        with suppress(ValueError):
            number = float(name)
            return str(int(number) if number.is_integer() else number)
    return str(name)


def _has_default_names(names: list[str]) -> bool:
    return names == list(map(str, range(len(names))))


def match_numeric_names(expected: Sequence[Any], names: Sequence[Any]) -> IntArray:
    """Return the index of the name that is numerically equal to each expected one, or -1."""
    targets, numbers = _parse_numeric_names(expected), _parse_numeric_names(names)
    order = np.argsort(numbers)[: np.count_nonzero(~np.isnan(numbers))]
    if not len(order):
        return np.full(len(targets), -1)
    ordered = numbers[order]
    nearest = np.searchsorted(ordered[:-1] / 2 + ordered[1:] / 2, targets)
    distances = np.abs(ordered[nearest] - targets)
    spacings = np.diff(ordered, prepend=-np.inf, append=np.inf)
    spacing = np.minimum(spacings[nearest], spacings[nearest + 1])
    tolerances = np.minimum(_NUMERIC_NAME_TOLERANCE * abs(targets), np.minimum(spacing / 10, 0.1))
    indices = np.where((distances <= tolerances) & (spacing > 0), order[nearest], -1)
    is_shared = np.bincount(indices + 1)[indices + 1] > 1
    return np.where(is_shared, -1, indices)


def _parse_numeric_names(names: Sequence[Any]) -> FloatArray:
    numbers = np.full(len(names), np.nan)
    for index, name in enumerate(names):
        with suppress(ValueError):
            numbers[index] = float(str(name).replace(",", ".").replace("_", " "))
    return np.where(np.isfinite(numbers), numbers, np.nan)
