"""Deterministic subsamples, chosen by the rows' values or by their indices."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from separa._engine.duplicates import apply_splitmix64, compute_row_hashes
from separa._runtime.arrays import FloatArray, IntArray


def select_subsample(X: FloatArray, size: int, y_encoded: IntArray | None = None) -> IntArray:
    """Select a pseudo-random subsample that is invariant to the row order and to relabeling.

    Parameters
    ----------
    X : ndarray of shape (n_samples, n_features)
    size : int
        The maximum number of rows.
    y_encoded : ndarray of shape (n_samples,), optional
        Class indices. Pass them if duplicate rows may differ in class.

    Returns
    -------
    ndarray of shape (min(size, n_samples),)
        Row indices, ascending.
    """
    if len(X) <= size:
        return np.arange(len(X))
    hashes = compute_row_hashes(X)
    if y_encoded is not None:
        class_hashes = np.zeros(y_encoded.max() + 1, np.uint64)
        np.add.at(class_hashes, y_encoded, hashes)
        hashes = apply_splitmix64(hashes + class_hashes[y_encoded])
    order = np.argsort(hashes)
    sorted_hashes = hashes[order]
    # Each duplicate of a row gets a separate random key.
    duplicate_ranks = np.arange(len(X)) - np.searchsorted(sorted_hashes, sorted_hashes)
    keys = apply_splitmix64(sorted_hashes + duplicate_ranks.astype(np.uint64))
    return np.sort(order[np.argpartition(keys, size)[:size]])


def draw_random_indices(n_rows: int, size: int) -> IntArray:
    """Draw ``size`` distinct indices below ``n_rows``, in random order, with a fixed seed."""
    return np.random.default_rng(0).choice(n_rows, size, replace=False)


def take_strided_rows(X: NDArray[Any], max_rows: int) -> NDArray[Any]:
    """Return a view of up to ``max_rows`` evenly spaced rows."""
    return X[:: -(-len(X) // max_rows)]


def estimate_column_medians(X: FloatArray, max_rows: int) -> FloatArray:
    """Estimate each column's median from up to ``max_rows`` rows, in float64.

    Unlike a mean, it is robust to outliers, and exact for a constant column.
    """
    sorted_values = np.sort(take_strided_rows(X, max_rows), axis=0)
    return sorted_values[len(sorted_values) // 2].astype(np.float64)


def sort_rows_by_hash(X: FloatArray) -> FloatArray:
    """Return the rows sorted by hash, so that sums over them are invariant to the row order."""
    return X[np.argsort(compute_row_hashes(X))]
