"""Stratified, grouped fold assignment, for evaluation and for all inner cross-validation."""

from itertools import pairwise

import numpy as np
from scipy import sparse

from separa._runtime.arrays import FloatArray, IntArray

# This many groups are assigned greedily. The others are too small to unbalance the folds.
_MAX_GREEDY_GROUPS = 500
# The weight of a fold's size relative to its class counts: enough to break ties.
_FOLD_SIZE_WEIGHT = 0.05
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def assign_folds(
    y_encoded: IntArray,
    group_ids: IntArray | None,
    fractions: FloatArray,
    rng: np.random.RandomState | None = None,
) -> IntArray:
    """Assign rows to non-empty folds that each have about their fraction of every class.

    Unlike scikit-learn's splitters, it accepts classes of any size and is fast for a million
    groups.

    Parameters
    ----------
    y_encoded : ndarray of shape (n_samples,)
        Class indices.
    group_ids : ndarray of shape (n_samples,) or None
        Rows with equal ids get the same fold. With ``rng``, the ids must be consecutive from 0.
    fractions : ndarray of shape (n_folds,)
        The target sizes. They sum to 1, and there must be at least ``n_folds`` groups.
    rng : RandomState, optional
        Randomizes the assignment. Without it, the result depends on the row order but not on the
        numbering of classes or groups, and equal folds of ungrouped rows are those of
        scikit-learn's ``StratifiedKFold``.

    Returns
    -------
    ndarray of shape (n_samples,)
        Each row's fold index.

    Examples
    --------
    >>> assign_folds(np.array([0, 0, 1, 1]), None, np.array([0.5, 0.5])).tolist()
    [0, 1, 0, 1]
    """
    if group_ids is None:
        group_ids = np.arange(len(y_encoded))
    elif rng is None:
        group_ids = _renumber_by_first_occurrence(group_ids)
    if rng is None:
        y_encoded = _renumber_by_first_occurrence(y_encoded)
    if group_ids.max() + 1 == len(group_ids) and (fractions == fractions[0]).all():
        return _assign_rows(y_encoded, len(fractions), rng)
    return _assign_groups(y_encoded, group_ids, fractions, rng)[group_ids]


def _renumber_by_first_occurrence(ids: IntArray) -> IntArray:
    first_indices = np.full(ids.max() + 1, len(ids))
    np.minimum.at(first_indices, ids, np.arange(len(ids)))
    is_first = first_indices[ids] == np.arange(len(ids))
    return (is_first.cumsum() - 1)[first_indices[ids]]


def _assign_rows(y_encoded: IntArray, n_folds: int, rng: np.random.RandomState | None) -> IntArray:
    """Assign rows round-robin, so that fold sizes and class counts differ by at most 1."""
    n_rows = len(y_encoded)
    order = np.arange(n_rows) if rng is None else rng.permutation(n_rows)
    keys = y_encoded[order].astype(np.min_scalar_type(y_encoded.max()))  # enables radix sort
    order = order[np.argsort(keys, kind="stable")]
    slots = np.arange(n_rows) % n_folds
    if rng is None:
        # Adjacent rows are often correlated, so each fold takes a contiguous block of each class.
        slots = np.sort(y_encoded[order] * n_folds + slots) % n_folds
    folds = np.empty(n_rows, np.intp)
    folds[order] = slots
    return folds


def _assign_groups(
    y_encoded: IntArray,
    group_ids: IntArray,
    fractions: FloatArray,
    rng: np.random.RandomState | None,
) -> IntArray:
    """Return each group's fold index."""
    sizes, n_folds = np.bincount(group_ids), len(fractions)
    weights = np.bincount(group_ids, 1 / np.bincount(y_encoded)[y_encoded])
    # Groups with a large fraction of a class go first, so that small ones can restore the balance.
    if rng is None:
        order = np.argsort(-weights, kind="stable")
    else:
        order = np.argsort(-weights * rng.uniform(1, 2, len(sizes)))
    large, small = np.split(order, [max(_MAX_GREEDY_GROUPS, n_folds)])
    class_counts = sparse.csr_array((np.ones(len(group_ids)), (group_ids, y_encoded)))
    folds, group_classes = np.empty((2, len(sizes)), np.intp)
    folds[large] = _assign_groups_greedily(class_counts[large], fractions)

    group_classes[group_ids] = y_encoded
    small = small[np.lexsort((sizes[small], group_classes[small]))]
    # Multiples of the golden ratio are evenly distributed in any range, and so in every class.
    quantiles = np.arange(len(small)) * _GOLDEN_RATIO % 1
    folds[small] = np.searchsorted(fractions.cumsum()[:-1], quantiles, side="right")

    for empty_fold in np.flatnonzero(np.bincount(folds, minlength=n_folds) == 0):
        movable = np.flatnonzero(np.bincount(folds)[folds] > 1)
        folds[movable[weights[movable].argmin()]] = empty_fold
    return folds


def _assign_groups_greedily(class_counts: sparse.csr_array, fractions: FloatArray) -> list[int]:
    """Assign each group, a row of ``class_counts``, to the fold that most lacks its classes."""
    deficits = np.zeros((class_counts.shape[1], len(fractions)))
    size_deficits = np.zeros(len(fractions))
    folds = []
    for start, stop in pairwise(class_counts.indptr):
        classes, counts = class_counts.indices[start:stop], class_counts.data[start:stop]
        size = counts.sum()
        deficits[classes] += counts[:, None] * fractions
        size_deficits += size * fractions
        fold = int((counts @ deficits[classes] / size + _FOLD_SIZE_WEIGHT * size_deficits).argmax())
        deficits[classes, fold] -= counts
        size_deficits[fold] -= size
        folds.append(fold)
    return folds
