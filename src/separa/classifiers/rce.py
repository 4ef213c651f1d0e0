"""The reduced Coulomb energy (RCE) network."""

from dataclasses import KW_ONLY
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from separa._backends.dask.arrays import make_uniform_weights, map_partitions, persist_rows
from separa._backends.protocol import DaskRequirement
from separa._base.classifier import IndexClassifier, Posteriors
from separa._base.constraints import NONE, POSITIVE, RealRange, fitted, parameter
from separa._base.dispatch import dispatch_query, run_query
from separa._base.estimator import estimator
from separa._base.neighbors import NeighborEstimator
from separa._engine.distances.metrics import MetricSpec
from separa._runtime.arguments import format_argument
from separa._runtime.arrays import FloatArray, IntArray, LabelArray

_RELATIVE_RADIUS_MARGIN = 1e-9
# Indexed by the number of classes that cover a query: 0, 1, or more.
_COVERAGE_STATUSES = np.array(["uncovered", "sure", "conflict"])


@estimator
class RCEClassifier(IndexClassifier, NeighborEstimator):
    """The reduced Coulomb energy (RCE) network, which can reject ambiguous and novel samples.

    Each training sample is the center of the largest ball that contains no sample of another class.

    Parameters
    ----------
    max_radius : float, optional
        The upper bound on every radius, in the metric's units. Required if y has only one class.
    epsilon : float, optional
        The margin ε, in the metric's units; by default 1e-9 of the distance.
    metric : str, default="minkowski"
        The distance: "euclidean", "manhattan", "chebyshev", "minkowski", "mahalanobis" (with the
        training covariance), "angle" (in radians) or "hamming" (a count, on values 0 and 1).
    p : float, default=2
        The exponent of the "minkowski" metric, at least 1. At 2, it is the Euclidean distance.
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
    radii_ : array of shape (n_samples,)
        The radius of each ball. It is 0 for duplicate rows with different labels.
    references_ : array of shape (n_samples, n_coordinates)
        A copy of the training samples, transformed for the metric.
    centre_, whitening_ : ndarray or None
        For "mahalanobis", the origin of shape (n_features,) and the whitening matrix of shape
        (n_features, n_coordinates). None for the other metrics.
    labels_ : array of shape (n_samples,)
        The index in ``classes_`` of each stored sample's label.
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
    KNNClassifier : A vote of a fixed number of neighbors.
    KNNDensity, ParzenDensity : Continuous scores for novelty detection.

    Notes
    -----
    rᵢ = max(0, min(max_radius, distance to the nearest sample of another class - ε)).

    A ball covers a query strictly inside it. The status from `predict_status` is "sure" if all
    covering balls have one class, "conflict" if they have several, and "uncovered" if there is
    none. With ``reject_label``, `predict` rejects every query that is not "sure". Otherwise a
    conflict goes to the class with the most covering balls, and an uncovered query to the class of
    its nearest sample.

    References
    ----------
    D. Reilly, L. Cooper and C. Elbaum, "A neural model for category learning", 1982.

    Examples
    --------
    >>> model = RCEClassifier(max_radius=1, reject_label="unknown").fit([[0], [3]], ["a", "b"])
    >>> model.predict([[0.5], [9]]).tolist()
    ['a', 'unknown']
    >>> model.predict_status([[0.5], [9]]).tolist()
    ['sure', 'uncovered']
    """

    _: KW_ONLY
    max_radius: float | None = parameter(None, NONE, POSITIVE)
    epsilon: float | None = parameter(None, NONE, RealRange(0))

    labels_: IntArray = fitted("int", "n", indexes="c")
    radii_: FloatArray = fitted("float", "n")

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Store the training samples and compute their radii.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The training samples.
        y : array-like of shape (n_samples,)
            Their labels.

        Returns
        -------
        self
            The fitted estimator.
        """
        X, self.labels_, _ = self._fit_classes(X, y)
        if len(self.classes_) == 1 and self.max_radius is None:
            raise ValueError(
                "y has only one class, so the radii are unbounded. Set "
                f"{format_argument('max_radius')}, or add samples of another class."
            )
        self._fit_references(X)
        super()._build_derived_state()
        max_radius = self.max_radius or np.finfo(np.float64).max
        if len(self.classes_) == 1:
            radii = map_partitions(partial(np.multiply, max_radius), make_uniform_weights(X))
        else:
            compute_radii = partial(_compute_rce_radii, self._metric, self.epsilon, max_radius)
            distances = self._index.compute_other_class_distances(self.labels_)
            radii = map_partitions(compute_radii, distances)
        self.radii_ = persist_rows(radii, copy=False)
        self._build_radius_coverage()
        return self

    def _get_dask_requirements(self) -> DaskRequirement:
        return "references"

    def _build_derived_state(self) -> None:
        super()._build_derived_state()
        self._build_radius_coverage()

    def _build_radius_coverage(self) -> None:
        radii = map_partitions(partial(_compute_inclusive_radii, self._metric), self.radii_)
        self._coverage = self._backend.create_radius_coverage(
            self._index, persist_rows(radii, copy=False), self.labels_, len(self.classes_)
        )

    @dispatch_query
    def predict_status(self, X: ArrayLike) -> LabelArray:
        """Report how many classes have a ball that covers each sample.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            The samples. A Dask array or data frame gives a lazy Dask array.

        Returns
        -------
        ndarray of shape (n_queries,)
            "sure" for one class, "conflict" for several, and "uncovered" for none.
        """
        return run_query(X, self._validate_queries, self._reduce_queries, _finalize_statuses)

    def _reduce_queries(self, queries: FloatArray) -> tuple[FloatArray, IntArray]:
        return self._coverage.compute_votes(queries)

    def _finalize_posteriors(self, votes: tuple[FloatArray, IntArray]) -> Posteriors:
        fractions, n_covering_classes = votes
        return fractions, n_covering_classes != 1


def _finalize_statuses(votes: tuple[FloatArray, IntArray]) -> LabelArray:
    return _COVERAGE_STATUSES.take(votes[1], mode="clip")


def _compute_rce_radii(
    metric: MetricSpec, epsilon: float | None, max_radius: float, search_distances: FloatArray
) -> FloatArray:
    distances = metric.to_metric_distance(search_distances)
    radii = distances * (1 - _RELATIVE_RADIUS_MARGIN) if epsilon is None else distances - epsilon
    return np.clip(radii, 0, max_radius)


def _compute_inclusive_radii(metric: MetricSpec, radii: FloatArray) -> FloatArray:
    """Convert open balls to closed ones, in search distance. An empty ball has radius -1."""
    inclusive_radii = np.nextafter(np.maximum(radii, 0), 0)
    return np.where(radii > 0, metric.to_search_distance(inclusive_radii), -1.0)
