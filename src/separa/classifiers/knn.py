"""The k-nearest-neighbor (k-NN) classifier."""

from dataclasses import KW_ONLY
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from separa._backends.dask.arrays import (
    make_row_indices,
    make_uniform_weights,
    map_partitions,
    select_row_indices,
)
from separa._base.classifier import IndexClassifier, Posteriors
from separa._base.constraints import IntegerRange, StringOptions, fitted, parameter
from separa._base.estimator import estimator
from separa._base.neighbors import NeighborSearchEstimator
from separa._engine.neighbor_search.index import ReferenceLabels
from separa._engine.neighbor_search.votes import (
    VoteWeighting,
    compute_knn_loo_accuracies,
    compute_knn_probabilities,
    predict_knn_classes,
)
from separa._runtime.arrays import FloatArray, IntArray

_MAX_AUTO_NEIGHBORS = 40
_MAX_KNN_TUNING_ROWS = 10_000


@estimator
class KNNClassifier(IndexClassifier, NeighborSearchEstimator):
    """The k-nearest-neighbor (k-NN) classifier, with k selected by leave-one-out by default.

    Parameters
    ----------
    n_neighbors : int, "auto" or "sqrt", default="auto"
        k. "auto" selects the smallest k from 1 to 40 with the best leave-one-out accuracy, from one
        search; above 10,000 samples, 10,000 of them are held out in turn. "sqrt" is round(√n).
    weights : {"uniform", "distance"}, default="uniform"
        "distance" weights a vote by 1 / distance; samples equal to the query then vote alone.
    metric : str, default="minkowski"
        The distance: "euclidean", "manhattan", "chebyshev", "minkowski", "mahalanobis" (with the
        training covariance), "angle" (in radians) or "hamming" (a count, on values 0 and 1).
    p : float, default=2
        The exponent of the "minkowski" metric, at least 1. At 2, it is the Euclidean distance.
    search : {"exact", "nearest_group"}, default="exact"
        "nearest_group" is approximate: it searches only the nearest of ``n_groups`` groups of
        samples (an inverted file index).
    n_groups : int, optional
        The number of groups, √n_samples by default. Fewer groups give a higher recall.
    device : {"cpu", "cuda"}, default="cpu"
        "cuda" computes pairwise distances on an NVIDIA GPU, and needs PyTorch and Triton.
    priors : "uniform", array-like of shape (n_classes,) or dict, optional
        The class priors in deployment, if they differ from those that the model assumes.
    costs : array-like of shape (n_classes, n_classes), optional
        ``costs[i, j]`` is the cost of predicting class j when the true class is i, in the order of
        ``classes_``. `predict` then minimizes the expected cost.
    reject_label : str or number, optional
        The prediction for a rejected sample. Without it, `predict` always returns a class.
    reject_threshold : float in [0, 1], optional
        Reject a sample whose highest probability is below this. Requires ``reject_label``.

    Attributes
    ----------
    n_neighbors_ : int
        The k in use.
    leave_one_out_accuracies_ : ndarray of shape (n_tried,) or None
        For "auto", the accuracy at k = 1, 2, ... Its maximum is optimistically biased.
    recall_ : float
        The estimated fraction of true neighbors that are found; 1 for the exact search.
    representatives_ : ndarray of shape (n_groups, n_coordinates) or None
        The representative of each group. None for the exact search.
    references_ : array of shape (n_samples, n_coordinates)
        A copy of the training samples, transformed for the metric.
    centre_, whitening_ : ndarray or None
        For "mahalanobis", the origin of shape (n_features,) and the whitening matrix of shape
        (n_features, n_coordinates). None for the other metrics.
    labels_ : array of shape (n_samples,)
        The index in ``classes_`` of each stored sample's label.
    sample_weight_ : array of shape (n_samples,) or None
        The weights of the stored samples.
    classes_ : ndarray of shape (n_classes,)
        The sorted labels.
    class_shares_ : ndarray of shape (n_classes,)
        Each class's fraction of the training weight.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The feature names seen in `fit`, if X had string column names.

    See Also
    --------
    NearestNeighbors : The neighbor search alone.
    HartCondenser, WilsonEditor : Instance selection for this classifier.
    ParzenClassifier : A vote of all samples, weighted by a kernel.

    Notes
    -----
    P(class i | x) = kᵢ / k, where kᵢ of the k nearest training samples have class i.

    All samples tied at the k-th distance divide the remaining votes equally, and a tied vote goes
    to the class with the nearest neighbor. The probabilities are therefore invariant to row order
    and to relabeling.

    References
    ----------
    T. Cover and P. Hart, "Nearest neighbor pattern classification", 1967.

    Examples
    --------
    >>> model = KNNClassifier(3).fit([[0], [1], [2], [8], [9]], ["a", "a", "a", "b", "b"])
    >>> model.predict([[1], [7]]).tolist()
    ['a', 'b']
    >>> model.predict_proba([[7]]).round(2).tolist()
    [[0.33, 0.67]]
    """

    n_neighbors: int | str = parameter("auto", IntegerRange(1), StringOptions("auto", "sqrt"))
    _: KW_ONLY
    weights: str = parameter("uniform", StringOptions("uniform", "distance"))

    labels_: IntArray = fitted("int", "n", indexes="c")
    sample_weight_: FloatArray | None = fitted("float", "n", optional=True)
    n_neighbors_: int = fitted("int")
    leave_one_out_accuracies_: FloatArray | None = fitted("float", "tried", optional=True)

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Store the training samples, build the search index and select k.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The training samples.
        y : array-like of shape (n_samples,)
            Their labels.
        sample_weight : array-like of shape (n_samples,), optional
            Non-negative weights of the votes. Each sample still counts as one of the k neighbors.

        Returns
        -------
        self
            The fitted estimator.
        """
        X, self.labels_, self.sample_weight_ = self._fit_classes(X, y, sample_weight)
        self._fit_search(X)
        self._build_reference_labels()
        self.leave_one_out_accuracies_ = None
        if self.n_neighbors == "auto":
            self.n_neighbors_ = self._select_n_neighbors()
        elif self.n_neighbors == "sqrt":
            self.n_neighbors_ = round(len(X) ** 0.5)
        else:
            self.n_neighbors_ = int(self.n_neighbors)
        self._check_n_neighbors(self.n_neighbors_)
        self._fit_recall()
        return self

    def _build_derived_state(self) -> None:
        super()._build_derived_state()
        self._check_n_neighbors(self.n_neighbors_)
        self._build_reference_labels()

    def _build_reference_labels(self) -> None:
        if (weights := self.sample_weight_) is None:
            weights = make_uniform_weights(self.labels_)
        else:
            weights = map_partitions(partial(_divide_values, float(weights.max())), weights)
        self._reference_labels = ReferenceLabels(self.labels_, weights, len(self.classes_))

    def _select_n_neighbors(self) -> int:
        max_k = min(len(self.labels_) - 1, _MAX_AUTO_NEIGHBORS)
        if not max_k:
            return 1
        held_out = select_row_indices(self.references_, _MAX_KNN_TUNING_ROWS, self.labels_)
        queries, groups = self.references_[held_out], (held_out, make_row_indices(self.references_))
        accuracies = compute_knn_loo_accuracies(
            self._index, queries, groups, max_k, self._reference_labels, self._get_weighting()
        )
        self.leave_one_out_accuracies_ = accuracies
        # The tolerance keeps summation order from breaking ties.
        return int(np.argmax(accuracies >= accuracies.max() - 1e-11)) + 1

    def _get_default_n_neighbors(self) -> int:
        return self.n_neighbors_

    def _get_weighting(self) -> VoteWeighting:
        return self._metric.to_metric_distance if self.weights == "distance" else None

    def _reduce_queries(self, queries: FloatArray) -> FloatArray:
        k, weighting = self.n_neighbors_, self._get_weighting()
        return compute_knn_probabilities(self._index, queries, k, self._reference_labels, weighting)

    def _finalize_posteriors(self, fractions: FloatArray) -> Posteriors:
        if self.sample_weight_ is not None:  # all k neighbors may have zero weight
            fractions = np.where(fractions.any(axis=1)[:, None], fractions, self.class_shares_)
        return fractions, None

    def _predict_class_indices(self, X: FloatArray) -> IntArray:
        if self.priors is not None or self.sample_weight_ is not None:
            return super()._predict_class_indices(X)
        queries = self._transform_for_metric(X)
        k, weighting = self.n_neighbors_, self._get_weighting()
        return predict_knn_classes(self._index, queries, k, self._reference_labels, weighting)


def _divide_values(divisor: float, values: FloatArray) -> FloatArray:
    return values / divisor
