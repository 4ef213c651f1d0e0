"""Instance selection: the base class, Wilson's editing and Hart's condensing."""

import math
import warnings
from dataclasses import KW_ONLY
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Tags, check_random_state

from separa._base.constraints import SEED, IntegerRange, fitted, parameter
from separa._base.estimator import estimator
from separa._base.neighbors import NeighborEstimator
from separa._base.validation import take_rows
from separa._engine.distances.metrics import compute_distance
from separa._engine.neighbor_search.index import NeighborIndex, ReferenceLabels, Traversal
from separa._engine.neighbor_search.reductions import NeighborHeaps, push_nearest
from separa._engine.neighbor_search.votes import compute_knn_probabilities
from separa._jit.compiler import Array, as_readonly_array, jit_entry_point
from separa._runtime import progress
from separa._runtime.arguments import format_argument
from separa._runtime.arrays import BoolArray, FloatArray, IntArray, LabelArray
from separa._runtime.text import format_count, format_quoted_list

# The fixed costs of a search: in distances per query, and in pairs × features per call.
_SEARCH_OVERHEAD, _MIN_SEARCH_WORK = 16, 1e6
# Twice the cost per batch, and twice the cost in distances of indexing one kept sample.
_BATCH_WORK, _INDEXING_OVERHEAD = 4e6, 32
_MIN_BATCH_SIZE = 256


@estimator
class Editor(NeighborEstimator):
    """The base of samplers in imbalanced-learn's sense. A subclass defines ``_select_samples``."""

    sample_indices_: IntArray = fitted("int", "n")

    _dask_hint = "KNNClassifier searches all the partitions without editing them."

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Select the samples to keep, and set ``sample_indices_``.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The training samples.
        y : array-like of shape (n_samples,)
            The class labels.

        Returns
        -------
        self : object
            The fitted editor.
        """
        X, classes, y_encoded = self._validate_labeled_input(X, y)
        self._fit_references(X)
        self._build_derived_state()
        self.sample_indices_ = np.flatnonzero(self._select_samples(X, classes, y_encoded))
        self.references_ = self.references_[self.sample_indices_]
        self._build_derived_state()
        return self

    def fit_resample(self, X: Any, y: Any) -> tuple[Any, Any]:
        """Fit the editor, and return the kept samples and their labels.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The training samples.
        y : array-like of shape (n_samples,)
            The class labels.

        Returns
        -------
        X_kept : array-like of shape (n_kept, n_features)
            The kept rows of X, in the type of X. A data frame keeps its index.
        y_kept : array-like of shape (n_kept,)
            Their labels, in the type of y.
        """
        kept = self.fit(X, y).sample_indices_
        return take_rows(X, kept), take_rows(y, kept)

    def _transform_for_metric(self, X: FloatArray) -> FloatArray:
        # A view avoids the defensive copy of X, which is needless because ``fit`` keeps a subset.
        return super()._transform_for_metric(X).view()

    def _select_samples(self, X: FloatArray, classes: LabelArray, y_encoded: IntArray) -> BoolArray:
        """Return a mask of the samples to keep. ``_index`` holds all the samples."""
        raise NotImplementedError

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags


@estimator
class WilsonEditor(Editor):
    """Wilson's editing (edited nearest neighbors), which removes misclassified samples.

    This removes mislabeled samples and smooths the decision boundary.

    Parameters
    ----------
    n_neighbors : int, default 3
        The number of neighbors that vote. It must be less than the number of samples.
    metric : str, default "minkowski"
        The distance: "euclidean", "manhattan", "chebyshev", "minkowski", "mahalanobis" (with the
        training covariance), "angle" (in radians) or "hamming" (a count, on values 0 and 1).
    p : float, default 2
        The exponent of the "minkowski" metric, at least 1. At 2, it is the Euclidean distance.
    device : {"cpu", "cuda"}, default "cpu"
        "cuda" runs the neighbor search on an NVIDIA GPU, with the same results.

    Attributes
    ----------
    sample_indices_ : ndarray of shape (n_kept,)
        The indices of the kept samples, in increasing order.
    references_ : ndarray of shape (n_kept, n_coordinates)
        The kept samples, transformed for the metric.
    centre_, whitening_ : ndarray or None
        For "mahalanobis", the origin of shape (n_features,) and the whitening matrix of shape
        (n_features, n_coordinates). None for the other metrics.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The feature names seen in `fit`, if X had string column names.

    See Also
    --------
    HartCondenser : Keeps a small subset that classifies the training set correctly.
    VoronoiEditor : Keeps the samples that define the decision boundary.

    Notes
    -----
    Each sample is classified by the vote of `KNNClassifier` among its ``n_neighbors`` nearest other
    samples. All misclassified samples are then removed at once, so neither row order nor label
    names affect the result. A sample is kept if its class is tied for first even after ties are
    broken by distance. Removing a whole class gives a warning, and removing every sample raises
    ValueError.

    References
    ----------
    D. L. Wilson, "Asymptotic properties of nearest neighbor rules using edited data", IEEE
    Transactions on Systems, Man, and Cybernetics, 1972.

    Examples
    --------
    >>> X = [[0], [1], [2], [3], [4], [10], [11], [12], [13]]
    >>> WilsonEditor().fit(X, [0, 0, 1, 0, 0, 1, 1, 1, 1]).sample_indices_
    array([0, 1, 3, 4, 5, 6, 7, 8])
    """

    n_neighbors: int = parameter(3, IntegerRange(1))

    def _select_samples(self, X: FloatArray, classes: LabelArray, y_encoded: IntArray) -> BoolArray:
        self._check_n_neighbors(self.n_neighbors, leave_one_out=True)
        labels = ReferenceLabels(y_encoded, np.ones(len(y_encoded)), len(classes))
        probabilities = compute_knn_probabilities(self._index, None, self.n_neighbors, labels)
        kept = probabilities[np.arange(len(y_encoded)), y_encoded] == probabilities.max(axis=1)
        if not kept.any():
            raise ValueError(
                f"All {len(X):,} samples are misclassified with n_neighbors={self.n_neighbors}, so "
                f"none would be kept. Change {format_argument('n_neighbors')} or "
                f"{format_argument('metric')}, or skip editing."
            )
        if lost := classes[np.bincount(y_encoded[kept], minlength=len(classes)) == 0].tolist():
            warnings.warn(
                f"Wilson editing removed every sample of {format_count(len(lost), 'class')}: "
                f"{format_quoted_list(lost)}. A smaller {format_argument('n_neighbors')} "
                "may keep a small class.",
                stacklevel=5,
            )
        return kept


class CondensingState(NamedTuple):
    """The kept samples in order of insertion, and how they classify each other sample.

    A sample has been compared with the first ``n_compared`` of ``store``. ``nearest_distances`` is
    its minimum distance to those, and ``is_correct`` whether all at that distance have its class.
    ``rows`` holds the stored samples in float64.
    """

    store: Array
    n_compared: Array
    nearest_distances: Array
    is_correct: Array
    rows: Array


@jit_entry_point
def store_misclassified_samples(
    X: Array, labels: Array, power: float, batch: Array, state: CondensingState, n_kept: int
) -> int:
    """Store each sample of ``batch`` that the store misclassifies, and return the new n_kept."""
    store, n_compared, nearest, all_correct, kept_rows = state
    for sample in batch:
        row, min_distance, is_correct = X[sample], nearest[sample], all_correct[sample]
        for slot in range(n_compared[sample], n_kept):
            distance = compute_distance(kept_rows[np.uint64(slot)], row, power)
            if distance <= min_distance:
                is_same_class = labels[store[slot]] == labels[sample]
                is_correct = is_same_class & (is_correct | (distance < min_distance))
                min_distance = distance
        n_compared[sample], nearest[sample], all_correct[sample] = n_kept, min_distance, is_correct
        if not is_correct:
            store[n_kept] = sample
            for j in range(len(row)):
                kept_rows[n_kept, j] = row[j]
            n_kept += 1
    return n_kept


@estimator
class HartCondenser(Editor):
    """Hart's condensing (condensed nearest neighbors), which keeps a consistent subset.

    The 1-nearest-neighbor rule on the kept samples classifies every training sample correctly.

    Parameters
    ----------
    metric : str, default "minkowski"
        The distance: "euclidean", "manhattan", "chebyshev", "minkowski", "mahalanobis" (with the
        training covariance), "angle" (in radians) or "hamming" (a count, on values 0 and 1).
    p : float, default 2
        The exponent of the "minkowski" metric, at least 1. At 2, it is the Euclidean distance.
    device : {"cpu", "cuda"}, default "cpu"
        Accepted for consistency with the other estimators. The computation always runs on the CPU.
    random_state : int or RandomState, optional
        Shuffles the order in which samples are visited. By default it is the row order.

    Attributes
    ----------
    sample_indices_ : ndarray of shape (n_kept,)
        The indices of the kept samples, in increasing order.
    references_ : ndarray of shape (n_kept, n_coordinates)
        The kept samples, transformed for the metric.
    centre_, whitening_ : ndarray or None
        For "mahalanobis", the origin of shape (n_features,) and the whitening matrix of shape
        (n_features, n_coordinates). None for the other metrics.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The feature names seen in `fit`, if X had string column names.

    See Also
    --------
    WilsonEditor : Removes mislabeled samples, which condensing would keep.
    VoronoiEditor : Preserves the decision boundary everywhere.

    Notes
    -----
    Starting from one sample, each pass keeps every sample that those kept so far misclassify, until
    a pass keeps none. A sample counts as correct only if all of its nearest kept samples have its
    class, so the result holds under any tie-breaking rule. Duplicate rows with different labels
    cannot all be classified correctly, and are all kept.

    References
    ----------
    P. E. Hart, "The condensed nearest neighbor rule", IEEE Transactions on Information Theory,
    1968.

    Examples
    --------
    >>> HartCondenser().fit_resample([[0], [1], [2], [10], [11]], [0, 0, 0, 1, 1])
    ([[0], [10]], [0, 1])
    """

    _: KW_ONLY
    random_state: int | np.random.RandomState | None = parameter(None, SEED)

    def _select_samples(self, X: FloatArray, classes: LabelArray, y_encoded: IntArray) -> BoolArray:
        order: IntArray = np.arange(len(X))
        if self.random_state is not None:
            order = check_random_state(self.random_state).permutation(len(X))
        assert isinstance(self._index, NeighborIndex)
        return condense_samples(self._index, y_encoded, order)


def condense_samples(index: NeighborIndex, labels: IntArray, order: IntArray) -> BoolArray:
    """Return a mask of the references that Hart's rule keeps when it visits them in ``order``.

    If many samples were kept since a batch was last visited, a neighbor search compares the batch
    with them. The sequential loop does the remaining comparisons.
    """
    X, (n, n_features) = index.references, index.references.shape
    store, n_compared = np.zeros((2, n), np.intp)
    distances, is_correct = np.full(n, np.inf), np.zeros(n, bool)
    state = CondensingState(store, n_compared, distances, is_correct, np.empty(X.shape))
    pair_work = n_features + 32
    n_kept, n_before, keep_rate = 0, -1, 1.0
    with progress.track_task("Condensing") as advance:
        while n_kept > n_before:
            n_before, position = n_kept, 0
            while position < len(order):
                # A batch costs a search and an index of the store. Its sequential part grows with
                # its size times the samples that it keeps. This size makes the two costs equal.
                fixed_cost = _BATCH_WORK / pair_work + _INDEXING_OVERHEAD * n_kept
                batch_size = max(int(math.sqrt(fixed_cost / keep_rate)), _MIN_BATCH_SIZE)
                batch, n_at_start = order[position : position + batch_size], n_kept
                prototypes = store[n_compared[batch].min() : n_kept]
                if (len(prototypes) - _SEARCH_OVERHEAD) * len(batch) * pair_work > _MIN_SEARCH_WORK:
                    _compare_with_added(index, labels, batch, prototypes, state)
                    n_compared[batch] = n_kept
                n_kept = store_misclassified_samples(X, labels, index.power, batch, state, n_kept)
                position += len(batch)
                keep_rate = max((n_kept - n_at_start) / len(batch), keep_rate / 4, 1 / n)
                advance(n_kept - n_at_start)
            order = order[is_correct[order]]
    return ~is_correct


def _compare_with_added(
    index: NeighborIndex, labels: IntArray, batch: IntArray, added: IntArray, state: CondensingState
) -> None:
    """Update the batch's ``nearest_distances`` and ``is_correct`` for the ``added`` samples."""
    store_labels = as_readonly_array(labels[added], np.intp)
    weights = as_readonly_array(np.ones(len(added)))
    n_classes, is_correct = int(store_labels.max()) + 1, state.is_correct

    def search(positions: IntArray, traverse: Traversal) -> None:
        samples, n_queries = batch[positions], len(positions)
        distances = np.full((n_queries, 1), np.inf)
        indices = np.full((n_queries, 1), len(added), np.intp)
        ties, class_ties = np.zeros(n_queries, np.intp), np.zeros((n_queries, n_classes))
        heaps = NeighborHeaps(distances, indices, store_labels, weights, ties, class_ties)
        traverse(push_nearest, heaps, state.nearest_distances[samples])
        found = np.flatnonzero(indices < len(added))
        samples, nearest = samples[found], distances[found, 0]
        predicted = store_labels[indices[found, 0]]
        agrees = (predicted == labels[samples]) & (class_ties[found, predicted] == ties[found])
        is_nearer = nearest < state.nearest_distances[samples]
        is_correct[samples] = agrees & (is_correct[samples] | is_nearer)
        state.nearest_distances[samples] = nearest

    with progress.use_display(None):
        store_index = NeighborIndex(index.references.take(added, axis=0), index.power)
        queries = index.references.take(batch, axis=0)
        store_index.reduce_neighbors(queries, search, min_node_size=2, state_bytes=8 * n_classes)
