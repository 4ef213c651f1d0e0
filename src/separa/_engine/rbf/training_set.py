"""The shuffled, weighted training set of an RBF network, and its validation folds."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np

from separa._engine.calibration import LogLossScorer
from separa._engine.duplicates import find_unique_rows, is_low_cardinality, rank_within_groups
from separa._engine.folds import assign_folds
from separa._runtime.arrays import FloatArray, IntArray

# More validation rows than this add cost, but hardly change which model is chosen.
_TARGET_VALIDATION_ROWS = 1000


@dataclass(frozen=True)
class RBFTrainingSet:
    """A selection of the rows of ``X``, with their classes, weights and groups.

    Attributes
    ----------
    X : ndarray of shape (n_rows, n_features)
        All rows. Indexing the training set does not copy them.
    row_indices, y_encoded, weights, group_ids : ndarray of shape (n_samples,)
        Each sample's row in X, class index, weight and group. A group is held out as a whole.
    n_classes : int
    is_grouped : bool
        Whether the groups were given. Otherwise a group is a set of duplicate rows.
    duplicate_ids : ndarray of shape (n_samples,) or None
        If duplicates are held out one at a time, an id shared by equal rows of one class.
    """

    X: FloatArray
    row_indices: IntArray
    y_encoded: IntArray
    weights: FloatArray
    group_ids: IntArray
    n_classes: int
    is_grouped: bool = False
    duplicate_ids: IntArray | None = None

    def __len__(self) -> int:
        return len(self.row_indices)

    def __getitem__(self, indices: IntArray | slice) -> Self:
        names = ["row_indices", "y_encoded", "weights", "group_ids"]
        names += ["duplicate_ids"] * (self.duplicate_ids is not None)
        return replace(self, **{name: getattr(self, name)[indices] for name in names})

    def get_rows(self) -> FloatArray:
        """Return a copy of the samples' rows, of shape (n_samples, n_features)."""
        return self.X[self.row_indices]

    def build_targets(self) -> FloatArray:
        """Build the one-hot targets, of shape (n_samples, n_classes)."""
        targets = np.zeros((len(self), self.n_classes))
        targets[np.arange(len(self)), self.y_encoded] = 1
        return targets

    def build_scorer(self, training_set: RBFTrainingSet) -> LogLossScorer:
        """Build a scorer of these samples that ignores classes with one group in ``training_set``.

        Such a class cannot be learned while its group is held out.
        """
        y, group_ids = training_set.y_encoded, training_set.group_ids
        example_groups = np.zeros(self.n_classes, group_ids.dtype)
        example_groups[y] = group_ids
        is_learnable = np.bincount(y, group_ids != example_groups[y], self.n_classes) > 0
        weights = self.weights * is_learnable[self.y_encoded]
        return LogLossScorer(self.y_encoded, weights, self.n_classes)

    def take_subset(self, size: int) -> Self:
        """Return the first ``size`` samples, but with up to 10 of each class, however rare."""
        if size >= len(self):
            return self
        is_required = rank_within_groups(self.y_encoded) < min(10, size // (2 * self.n_classes))
        return self[np.sort(np.argsort(~is_required, kind="stable")[:size])]


def build_training_set(
    X: FloatArray,
    y_encoded: IntArray,
    n_classes: int,
    rng: np.random.RandomState,
    weights: FloatArray | None = None,
    groups: IntArray | None = None,
) -> RBFTrainingSet:
    """Merge duplicate rows into weights, and shuffle. The result is independent of the row order.

    A duplicate would leak a held-out row's class, so equal rows form a group unless ``groups`` is
    given. Duplicates in low-cardinality data are independent samples, and are not merged.

    Parameters
    ----------
    X : ndarray of shape (n_rows, n_features)
    y_encoded : ndarray of shape (n_rows,)
        Class indices below ``n_classes``.
    n_classes : int
    rng : RandomState
        The source of the shuffle.
    weights : ndarray of shape (n_rows,), optional
        Rows of weight 0 are dropped.
    groups : ndarray of shape (n_rows,), optional
        Non-negative group ids.

    Returns
    -------
    RBFTrainingSet
        Its weights have mean 1.
    """
    weights = np.ones(len(X)) if weights is None else weights / weights.max()
    indices = np.flatnonzero(weights)
    y, row_ids = y_encoded[indices], find_unique_rows(X)[1][indices]
    are_independent = is_low_cardinality(X if len(y) == len(X) else X[indices], row_ids, y)
    group_ids = row_ids if groups is None else groups[indices]
    # Duplicates of different classes are ordered by a checksum that is invariant to relabeling.
    class_checksums = np.bincount(y, row_ids + row_ids**2 % 1009, n_classes)
    order = np.lexsort((y, class_checksums[y], group_ids, row_ids))
    indices, group_ids = indices[order], group_ids[order]
    is_start = np.r_[True, np.diff([row_ids[order], group_ids, y[order]]).any(axis=0)]
    starts, duplicate_ids = np.flatnonzero(is_start), None
    if are_independent:
        starts = np.arange(len(indices))
        if groups is None:
            group_ids, duplicate_ids = starts, is_start.cumsum()
    weights = np.add.reduceat(weights[indices], starts)
    weights = np.maximum(weights / weights.mean(), 1e-12)
    kept, is_grouped = indices[starts], groups is not None
    samples = RBFTrainingSet(
        X, kept, y_encoded[kept], weights, group_ids[starts], n_classes, is_grouped, duplicate_ids
    )
    return samples[rng.permutation(len(kept))]


class ValidationFolds:
    """Stratified, grouped folds of a training set, which is sorted so that each fold is a slice.

    Parameters
    ----------
    samples : RBFTrainingSet

    Attributes
    ----------
    samples : RBFTrainingSet
        Sorted by fold.
    fold_slices : list of slice
        The folds that are scored: the last ones, as many as give about 1,000 samples.
    validation_slice : slice
        The union of those folds.
    scorer : LogLossScorer
        The scorer of ``samples[validation_slice]``.
    """

    def __init__(self, samples: RBFTrainingSet) -> None:
        n_folds = min(5 if len(samples) < 400 else 3, len(np.unique(samples.group_ids)))
        folds = assign_folds(samples.y_encoded, samples.group_ids, np.full(n_folds, 1 / n_folds))
        self.samples = samples[np.argsort(folds, kind="stable")]
        bounds = np.r_[0, np.bincount(folds).cumsum()]
        first = max(0, int(np.sum(len(samples) - bounds >= 0.95 * _TARGET_VALIDATION_ROWS)) - 1)
        self.fold_slices = [slice(start, stop) for start, stop in pairwise(bounds[first:])]
        self.validation_slice = slice(bounds[first], len(samples))
        self.scorer = self.samples[self.validation_slice].build_scorer(samples)

    def get_split_order(self, held_out: slice) -> IntArray:
        """Return all sample indices, with those of ``held_out`` last."""
        return np.r_[self.get_train_indices(held_out), held_out]

    def get_train_indices(self, held_out: slice) -> IntArray:
        """Return the sample indices outside ``held_out``."""
        return np.r_[: held_out.start, held_out.stop : len(self.samples)]
