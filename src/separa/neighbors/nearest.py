"""Exact nearest-neighbor and radius search."""

from dataclasses import KW_ONLY
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from separa._base.constraints import IntegerRange, RealRange, parameter
from separa._base.dispatch import dispatch_query, run_query
from separa._base.estimator import estimator
from separa._base.neighbors import NeighborSearchEstimator
from separa._runtime.arrays import FloatArray, IntArray

type RadiusNeighbors = tuple[list[FloatArray], list[IntArray]]


@estimator
class NearestNeighbors(NeighborSearchEstimator):
    """An index that finds the training samples nearest to a query, or within a radius of it.

    Parameters
    ----------
    n_neighbors : int, default 5
        The default number of neighbors for `kneighbors`.
    radius : float, default 1
        The default radius for `radius_neighbors`.
    metric : str, default "minkowski"
        The distance: "euclidean", "manhattan", "chebyshev", "minkowski", "mahalanobis" (with the
        training covariance), "angle" (in radians) or "hamming" (a count, on values 0 and 1).
    p : float, default 2
        The exponent of the "minkowski" metric, at least 1. At 2, it is the Euclidean distance.
    search : {"exact", "nearest_group"}, default "exact"
        "nearest_group" makes `kneighbors` approximate: it searches only the nearest of
        ``n_groups`` groups of samples (an inverted file index).
    n_groups : int, optional
        The number of groups, √n_samples by default. Fewer groups give a higher recall.
    device : {"cpu", "cuda"}, default "cpu"
        "cuda" searches on an NVIDIA GPU, with the same results.

    Attributes
    ----------
    references_ : array of shape (n_samples, n_coordinates)
        A copy of the training samples, transformed for the metric.
    centre_, whitening_ : ndarray or None
        For "mahalanobis", the origin of shape (n_features,) and the whitening matrix of shape
        (n_features, n_coordinates). None for the other metrics.
    representatives_ : ndarray of shape (n_groups, n_coordinates) or None
        The representative of each group. None for the exact search.
    recall_ : float
        The estimated fraction of true neighbors that are found; 1 for the exact search.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The feature names seen in `fit`, if X had string column names.

    See Also
    --------
    KNNClassifier : Classification by a vote of the nearest neighbors.
    KNNDensity : Density estimation from the distance to the k-th neighbor.

    Notes
    -----
    The exact search returns the neighbors that direct float64 differences give, regardless of the
    data's offset and scale, the batch size and the number of threads.

    Examples
    --------
    >>> NearestNeighbors(2).fit([[0], [1], [3]]).kneighbors([[2.75]])
    (array([[0.25, 1.75]]), array([[2, 1]]))
    """

    n_neighbors: int = parameter(5, IntegerRange(1))
    _: KW_ONLY
    radius: float = parameter(1.0, RealRange(0))

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Store the training samples and build the search index.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The training samples.
        y : None
            Ignored.

        Returns
        -------
        self : NearestNeighbors
            The fitted estimator.
        """
        self._fit_search(self._validate_fit_input(X))
        self._fit_recall()
        return self

    def _get_default_n_neighbors(self) -> int:
        return self.n_neighbors

    @dispatch_query
    def radius_neighbors(
        self,
        X: ArrayLike | None = None,
        radius: ArrayLike | None = None,
        return_distance: bool = True,
    ) -> Any:
        """Find all training samples at a distance of at most ``radius``. This is always exact.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features), optional
            The queries. By default each training sample is a query, and is not its own neighbor.
        radius : float or array-like of shape (n_queries,), optional
            The search radius. The default is the estimator's ``radius``.
        return_distance : bool, default True
            If False, return only the indices.

        Returns
        -------
        distances, indices : object ndarrays of shape (n_queries,)
            One array per query, sorted by distance and then by index.
        """
        self._check_fitted()
        radii = np.asarray(self.radius if radius is None else radius, np.float64)
        prepare = partial(self._prepare_radius_queries, radii)
        finalize = partial(self._finalize_radius_neighbors, return_distance)
        return run_query(X, prepare, partial(self._search_radii, radii), finalize)

    def _prepare_radius_queries(self, radii: FloatArray, X: ArrayLike | None) -> FloatArray | None:
        queries = self._prepare_queries(X)
        n_queries = len(self.references_ if queries is None else queries)
        if radii.shape not in ((), (n_queries,)) or not (radii >= 0).all():
            actual = f"shape {radii.shape} and minimum {radii.min():g}" if radii.size > 1 else radii
            raise ValueError(
                f"radius must be a number >= 0, or an array of them of shape ({n_queries},); "
                f"got {actual}."
            )
        return queries

    def _search_radii(self, radii: FloatArray, queries: FloatArray | None) -> RadiusNeighbors:
        return self._index.find_within_radius(queries, self._metric.to_search_distance(radii))

    def _finalize_radius_neighbors(self, return_distance: bool, found: RadiusNeighbors) -> Any:
        distances = [self._metric.to_metric_distance(row) for row in found[0]]
        lists = [np.fromiter(column, object, len(distances)) for column in (distances, found[1])]
        return tuple(lists) if return_distance else lists[1]
