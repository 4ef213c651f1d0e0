"""Validation of values, labels, sample weights and groups, and access to tables of any type."""

import math
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_array, column_or_1d
lazy import pandas as pd

from separa._backends.dask.arrays import PartitionedLabels, PartitionedWeights
from separa._engine.near_duplicates import label_components
from separa._runtime.arrays import FloatArray, IntArray, LabelArray
from separa._runtime.threads import map_threads, split_range

_FINITE_CHECK_BLOCK_VALUES = 1 << 20


def encode_labels(y: ArrayLike, n_rows: int) -> tuple[LabelArray, IntArray]:
    """Validate y. Return the sorted classes, and the index of each label among them."""
    if isinstance(y, PartitionedLabels):
        return y.classes, cast(IntArray, y)
    y = convert_string_dtype(y)
    if isinstance(y, list | tuple) and len({isinstance(label, str) for label in y}) > 1:
        y = np.array(y, dtype=object)  # NumPy would convert a missing label to the string "nan"
    labels = y if type(y) is np.ndarray and y.ndim == 1 else column_or_1d(y, warn=True)
    if len(labels) != n_rows:
        raise ValueError(
            f"Found inconsistent numbers of samples: X has {n_rows} rows, y {len(labels)} labels."
        )
    if labels.dtype.kind == "c":
        raise ValueError("Complex data not supported as class labels.")
    if labels.dtype.kind == "f":
        if not np.isfinite(labels).all():
            raise ValueError("Input y contains NaN or infinity. Drop the rows without a label.")
        if (labels != np.round(labels)).any():
            raise ValueError(
                "Unknown label type: continuous. y has non-integer values, so it is a regression "
                "target. Bin the values, or pass them as strings if each is a class."
            )
    if labels.dtype != object:
        return np.unique(labels, return_inverse=True)
    distinct = set(labels)
    if not all(isinstance(label, str) for label in distinct):
        if all(isinstance(label, int | float | np.number | np.bool_) for label in distinct):
            return encode_labels(np.array(labels.tolist()), n_rows)
        raise ValueError(
            "Unknown label type: y mixes text with missing or other values. "
            "Drop the rows without a label, and make all labels text or all numbers."
        )
    # Sorting a million Python strings is far slower than looking them up.
    indices = {label: i for i, label in enumerate(sorted(distinct))}
    y_encoded = np.fromiter(map(indices.__getitem__, labels), np.intp, n_rows)
    return np.array(list(indices), dtype=object), y_encoded


def convert_string_dtype(y: ArrayLike) -> ArrayLike:
    """Convert NumPy's StringDType, which scikit-learn rejects, to objects. Return others as is."""
    return y.astype(object) if isinstance(y, np.ndarray) and y.dtype.kind == "T" else y


def check_multiple_classes(classes: LabelArray, estimator_name: str) -> None:
    """Raise ValueError if there are fewer than two classes."""
    if len(classes) < 2:
        raise ValueError(
            f"{estimator_name} needs at least two classes, but y holds only one class, "
            f"{classes.tolist()[0]!r}. Add samples of another class."
        )


def check_weights(sample_weight: ArrayLike | None, n_rows: int) -> FloatArray | None:
    """Return a float64 copy of the weights: one for each row, none negative, not all zero."""
    if sample_weight is None or isinstance(sample_weight, PartitionedWeights):
        return cast(FloatArray | None, sample_weight)
    if np.isscalar(sample_weight):
        sample_weight = np.full(n_rows, sample_weight)
    weights = check_array(
        sample_weight, ensure_2d=False, dtype=np.float64, copy=True, input_name="sample_weight"
    )
    if weights.shape != (n_rows,):
        raise ValueError(f"sample_weight has shape {weights.shape}; expected ({n_rows},).")
    if (weights < 0).any():
        raise ValueError(f"Negative values in sample_weight: expected >= 0, got {weights.min():g}.")
    if not weights.any():
        raise ValueError("Every sample weight is zero; give at least one a positive weight.")
    return weights


def check_groups(groups: ArrayLike, n_rows: int) -> LabelArray:
    """Return a copy of the groups: one for each row, none missing. False means row indices."""
    if groups is False:
        return np.arange(n_rows)
    # As objects, so that a list's NaN does not turn into the string "nan".
    names = np.array(groups, dtype=None if hasattr(groups, "dtype") else object)
    if names.shape != (n_rows,):
        raise ValueError(f"groups has shape {names.shape}; expected one for each of {n_rows} rows.")
    if (is_missing := pd.isna(names)).any():
        raise ValueError(
            f"Row {is_missing.argmax()} (counting from 0) has no group. Assign it to an existing "
            "group or to a new one."
        )
    return names


def encode_groups(groups: ArrayLike | None, n_rows: int) -> IntArray | None:
    """Return each row's index among the sorted groups, or None if no two rows share a group."""
    if groups is None:
        return None
    encoded, names = pd.factorize(check_groups(groups, n_rows), sort=True)
    return encoded if len(names) < n_rows else None


def merge_groups(*keys: Any) -> IntArray:
    """Label the connected components of the rows, where sharing any one key links two rows."""
    merged = pd.factorize(keys[0])[0]
    for key in keys[1:]:
        n_rows = len(merged)
        components = label_components(merged, n_rows + pd.factorize(key)[0], 2 * n_rows)
        merged = pd.factorize(components[merged])[0]
    return merged


def convert_to_pandas(X: Any) -> Any:
    """Convert an Arrow or Polars table to pandas, and check for duplicate column names."""
    if not hasattr(X, "iloc") and hasattr(X, "to_pandas"):
        X = X.to_pandas()
    if hasattr(X, "iloc") and X.ndim == 2 and X.columns.has_duplicates:
        raise ValueError(f"Two columns are named {X.columns[X.columns.duplicated()][0]!r}.")
    return X


def take_rows(table: Any, rows: IntArray) -> Any:
    """Take rows by index from an array, a list, or a pandas, Arrow or Polars table.

    The result has the type of ``table``.
    """
    if isinstance(table, list | tuple):
        return [table[row] for row in rows]
    # Arrow has no indexing by an array, and that of pandas means labels or columns.
    if hasattr(table, "iloc") or type(table).__module__.startswith("pyarrow"):
        return table.take(rows)
    return (table if hasattr(table, "shape") else np.asarray(table))[rows]


def get_input_names(model: Any) -> LabelArray:
    """Return the column names seen in ``fit``, or x0, x1, ... if there were none."""
    if hasattr(model, "feature_names_in_"):
        return model.feature_names_in_
    return np.array([f"x{j}" for j in range(model.n_features_in_)], dtype=object)


def is_all_finite(X: FloatArray) -> bool:
    """Test whether X has no NaN or infinity, in one pass without a temporary array.

    May return False for finite numbers whose sum overflows.
    """
    if X.dtype.kind != "f":
        return True
    if X.size <= _FINITE_CHECK_BLOCK_VALUES:
        return _has_finite_sum(X)
    X = X.T if X.flags.f_contiguous else X
    blocks = split_range(len(X), _FINITE_CHECK_BLOCK_VALUES // X.shape[1])
    return all(map_threads(_has_finite_sum, [X[rows] for rows in blocks]))


def _has_finite_sum(X: FloatArray) -> bool:
    return math.isfinite(np.einsum("ij->", X))
