"""Duplicate rows: their hashes, their sets, and whether they are copies or chance matches."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from separa._jit.compiler import Array, as_readonly_array, jit_entry_point
from separa._runtime.arrays import FloatArray, IntArray
from separa._runtime.threads import map_threads, split_range

_BLOCK_VALUES = 2**18
_NAN_BITS = 0x7FF8000000000000
# The thresholds of is_low_cardinality.
_MIN_MEAN_MULTIPLICITY, _MAX_CONFLICT_FRACTION, _MAX_NUMERIC_LEVELS = 5, 0.1, 32
_LEVEL_SAMPLE_SIZE = 2000


@jit_entry_point
def _fill_row_hashes(X: Array, multipliers: Array, hashes: Array) -> None:
    """Write each row's hash. It is independent of the dtype, a zero's sign and a NaN's bits."""
    for i in range(len(X)):
        total = np.uint64(0)
        for j in range(X.shape[1]):
            value = np.float64(np.float64(X[i, j]) + 0.0)
            bits = np.uint64(_NAN_BITS) if np.isnan(value) else value.view(np.uint64)
            bits = (bits ^ (bits >> np.uint64(32))) * multipliers[j]
            total += bits ^ (bits >> np.uint64(29))
        hashes[i] = total


def compute_row_hashes(X: NDArray[Any]) -> NDArray[np.uint64]:
    """Compute a 64-bit hash of each row of a numeric matrix. Equal values give equal hashes."""
    multipliers = apply_splitmix64(np.arange(X.shape[1], dtype=np.uint64)) | 1
    hashes = np.empty(len(X), np.uint64)
    dtype = np.float32 if X.dtype == np.float32 else np.float64

    def hash_block(block: slice) -> None:
        _fill_row_hashes(as_readonly_array(X[block], dtype), multipliers, hashes[block])

    map_threads(hash_block, _split_into_blocks(len(X), X.shape[1]))
    return apply_splitmix64(hashes)


def apply_splitmix64(values: NDArray[Any]) -> NDArray[np.uint64]:
    """Mix the bits of 64-bit integers with the SplitMix64 finalizer."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> 31)


def find_unique_rows(X: FloatArray) -> tuple[IntArray, IntArray]:
    """Find the sets of equal rows. They are matched by hash, and then verified by value.

    Parameters
    ----------
    X : ndarray of shape (n_samples, n_features)
        0.0 equals -0.0, and NaN equals NaN.

    Returns
    -------
    first_indices : ndarray of shape (n_unique,)
        The first row of each set.
    duplicate_ids : ndarray of shape (n_samples,)
        Each row's set. The numbering is independent of the row order.

    Examples
    --------
    >>> first_indices, duplicate_ids = find_unique_rows(np.array([[1.0], [2.0], [1.0]]))
    >>> first_indices[duplicate_ids].tolist()
    [0, 1, 0]
    """
    hashes = compute_row_hashes(X)
    _, first_indices, duplicate_ids = np.unique(hashes, return_index=True, return_inverse=True)
    if not _are_rows_equal(X, first_indices[duplicate_ids]):  # a hash collision
        values = np.add(np.where(np.isnan(X), np.nan, X), 0.0, dtype=np.float64, order="C")
        keys = values.view(f"V{values[0].nbytes}").ravel()
        return np.unique(keys, return_index=True, return_inverse=True)[1:]
    return first_indices, duplicate_ids


def _are_rows_equal(X: FloatArray, other_indices: IntArray) -> bool:
    """Return whether ``X[other_indices]`` equals X."""
    indices = np.flatnonzero(other_indices != np.arange(len(X)))
    for block in _split_into_blocks(len(indices), X.shape[1]):
        left, right = X[indices[block]], X[other_indices[indices[block]]]
        if not ((left == right) | (np.isnan(left) & np.isnan(right))).all():
            return False
    return True


def _split_into_blocks(n_rows: int, n_columns: int) -> list[slice]:
    return split_range(n_rows, 1 + _BLOCK_VALUES // max(1, n_columns))


def is_low_cardinality(
    X: NDArray[Any], duplicate_ids: IntArray, y_encoded: IntArray | None = None
) -> bool:
    """Return whether duplicates are chance matches of independent samples, and not copies.

    New data will then repeat the training rows too. Holding duplicates out together would test
    only on unseen combinations, and underestimate the accuracy.

    Parameters
    ----------
    X : ndarray of shape (n_samples, n_features)
        A numeric matrix.
    duplicate_ids : ndarray of shape (n_samples,)
        Non-negative integers that are equal for equal rows.
    y_encoded : ndarray of shape (n_samples,), optional
        Class indices, as further evidence: copies of a record would agree on its class. Omit them
        where a wrong True would bias a reported score.

    Returns
    -------
    bool

    Notes
    -----
    Duplicates are frequent if a distinct row occurs 5 times on average. If the classes conflict
    in several sets of duplicates, and in over a tenth of them, it suffices that duplicates are
    frequent or that the median column has fewer than ``sqrt(n_unique)`` levels. Otherwise they
    must be frequent, no numeric column may have over 32 levels, and a row must be expected to
    have a match if the columns were independent.
    """
    are_frequent = are_duplicates_frequent(duplicate_ids)
    if y_encoded is not None:
        counts = np.bincount(duplicate_ids)
        set_classes = np.empty(len(counts), np.intp)
        set_classes[duplicate_ids] = y_encoded
        n_conflicts = len(np.unique(duplicate_ids[y_encoded != set_classes[duplicate_ids]]))
        if n_conflicts > max(1, _MAX_CONFLICT_FRACTION * np.count_nonzero(counts > 1)):
            n_unique = int(np.count_nonzero(counts))
            return are_frequent or _estimate_median_levels(X, duplicate_ids) ** 2 < n_unique
    columns = ((np.unique(column, return_counts=True)[1], True) for column in X.T)
    return are_frequent and are_matches_expected(len(X), columns)


def are_duplicates_frequent(duplicate_ids: IntArray) -> bool:
    """Return whether a distinct row occurs at least 5 times on average."""
    n_unique = int(np.count_nonzero(np.bincount(duplicate_ids)))
    return len(duplicate_ids) >= _MIN_MEAN_MULTIPLICITY * n_unique


def _estimate_median_levels(X: NDArray[Any], duplicate_ids: IntArray) -> float:
    """Estimate the median number of levels, less 1, on a sample independent of the row order."""
    indices = np.argsort(duplicate_ids)[:: -(-len(X) // _LEVEL_SAMPLE_SIZE)]
    columns = np.sort(X[indices], axis=0)
    return float(np.median(np.count_nonzero(np.diff(columns, axis=0), axis=0)))


def are_matches_expected(n_rows: int, columns: Iterable[tuple[IntArray, bool]]) -> bool:
    """Return whether columns are discrete and, if independent, would give each row a match.

    ``columns`` yields each column's level counts, and whether it is numeric. It is consumed only
    until the result is known.
    """
    expected_matches = float(n_rows)
    for level_counts, is_numeric in columns:
        frequencies = level_counts / n_rows
        expected_matches *= float(frequencies @ frequencies)
        if expected_matches < 1 or (is_numeric and len(frequencies) > _MAX_NUMERIC_LEVELS):
            return False
    return True


def rank_within_groups(group_ids: IntArray) -> IntArray:
    """Count, for each row, the earlier rows with the same id."""
    order = np.argsort(group_ids, kind="stable")
    sorted_ids, ranks = group_ids[order], np.empty(len(group_ids), np.intp)
    ranks[order] = np.arange(len(group_ids)) - np.searchsorted(sorted_ids, sorted_ids)
    return ranks
