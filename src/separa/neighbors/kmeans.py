"""k-means clustering by Hartigan's method."""

import warnings
from dataclasses import KW_ONLY
from numbers import Integral
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array, check_random_state

from separa._base.constraints import ARRAY, SEED, IntegerRange, StringOptions, fitted, parameter
from separa._base.dispatch import dispatch_rows, dispatch_sum
from separa._base.estimator import Estimator, estimator
from separa._engine.distances.dense import compute_safe_distances
from separa._engine.kmeans.partition import RandomGenerator
from separa._engine.kmeans.solver import run_kmeans
from separa._engine.neighbor_search.index import NeighborIndex
from separa._runtime.arguments import format_argument
from separa._runtime.arrays import FloatArray, IntArray


@estimator
class CMeans(ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin, Estimator):
    """k-means clustering by Hartigan's method, known to textbooks as (hard) c-means.

    Parameters
    ----------
    n_clusters : int, default 8
        The number of clusters, from 1 to the number of samples. No cluster is empty.
    init : "k-means++" or array-like of shape (n_clusters, n_features), default "k-means++"
        The initial centers. Given centers descend to their local minimum. The best k-means++ start
        is also improved by moving redundant centers to clusters that gain from a split.
    n_init : int or "auto", default "auto"
        The number of k-means++ starts. "auto" is ten, falling to one with many clusters and
        features. With many samples, the starts run on a weighted subsample (a coreset).
    max_iter : int, default 1000
        The maximum number of passes over the samples.
    random_state : int or RandomState, optional
        The seed of the initialization and of the coresets.

    Attributes
    ----------
    cluster_centers_ : ndarray of shape (n_clusters, n_features)
        The mean of each cluster.
    labels_ : ndarray of shape (n_samples,)
        The cluster index of each training sample.
    inertia_ : float
        The sum of squared distances from the samples to their cluster centers, also written Je.
    n_iter_ : int
        The number of passes over all samples, from the best start.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The feature names seen in `fit`, if X had string column names.

    See Also
    --------
    sklearn.cluster.KMeans : Batch k-means by Lloyd's algorithm.

    Notes
    -----
    The inertia is Σ ‖x − mean of x's cluster‖². Removing x from cluster i, of size n_i and mean
    m_i, lowers it by n_i ‖x − m_i‖² / (n_i − 1). Adding x to cluster j raises it by
    n_j ‖x − m_j‖² / (n_j + 1). Samples move one at a time until no move lowers the inertia. Batch
    k-means would not change such a partition, but it stops at many that a single move improves.

    References
    ----------
    J. A. Hartigan, "Clustering Algorithms", Wiley, 1975.

    D. Arthur and S. Vassilvitskii, "k-means++: the advantages of careful seeding", SODA, 2007.

    Examples
    --------
    >>> model = CMeans(2, init=[[1], [3.5]]).fit([[0], [2], [3.5]])
    >>> model.labels_, model.inertia_
    (array([0, 1, 1]), 1.125)
    """

    n_clusters: int = parameter(8, IntegerRange(1))
    _: KW_ONLY
    init: str | ArrayLike = parameter("k-means++", StringOptions("k-means++"), ARRAY)
    n_init: int | str = parameter("auto", IntegerRange(1), StringOptions("auto"))
    max_iter: int = parameter(1000, IntegerRange(1))
    random_state: int | np.random.RandomState | None = parameter(None, SEED)

    cluster_centers_: FloatArray = fitted("float", "k", "d")
    labels_: IntArray = fitted("int", "n", indexes="k")
    inertia_: float = fitted("float")
    n_iter_: int = fitted("int")

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Cluster the samples.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The training samples.
        y : None
            Ignored.

        Returns
        -------
        self : CMeans
            The fitted estimator.
        """
        result = run_kmeans(
            self._validate_fit_input(X),
            self.n_clusters,
            self._create_random_generator(),
            initial_means=self._validate_initial_centroids(),
            n_starts=None if isinstance(self.n_init, str) else self.n_init,
            max_passes=self.max_iter,
        )
        self.cluster_centers_, self.labels_ = result.means, result.labels
        self.inertia_, self.n_iter_ = result.inertia, result.n_passes
        self._build_derived_state()
        if not result.converged:
            message = (
                f"k-means did not converge in max_iter={self.max_iter} passes. "
                f"Increase {format_argument('max_iter')}."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        elif result.inertia == 0 and (n := len(np.unique(result.means, axis=0))) < self.n_clusters:
            message = f"X has only {n} distinct rows, fewer than n_clusters={self.n_clusters}."
            warnings.warn(f"{message} Some centers coincide.", ConvergenceWarning, stacklevel=2)
        return self

    @dispatch_rows
    def predict(self, X: ArrayLike) -> IntArray:
        """Return the index of the nearest cluster center for each sample.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            The query samples.

        Returns
        -------
        labels : ndarray of shape (n_queries,)
            The cluster indices. A tie goes to the lowest index.
        """
        X_valid = self._validate_predict_input(X)
        return self._index.find_nearest(X_valid, 1)[1][:, 0]

    def transform(self, X: ArrayLike) -> FloatArray:
        """Compute the distance from each sample to each cluster center.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            The query samples.

        Returns
        -------
        distances : ndarray of shape (n_queries, n_clusters)
            The Euclidean distances.
        """
        return compute_safe_distances(self._validate_predict_input(X), self.cluster_centers_)

    @dispatch_sum
    def score(self, X: ArrayLike, y: object = None) -> float:
        """Compute the negative inertia of X, so that higher is better.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            The query samples.
        y : None
            Ignored.

        Returns
        -------
        score : float
            Minus the sum of squared distances to the nearest cluster centers.
        """
        X_valid = self._validate_predict_input(X)
        return -float(np.square(self._index.find_nearest(X_valid, 1)[0]).sum())

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)

    def _build_derived_state(self) -> None:
        if not self.cluster_centers_.size:
            raise ValueError("cluster_centers_ must not be empty.")
        self._index = NeighborIndex(self.cluster_centers_)

    def _create_random_generator(self) -> RandomGenerator:
        # Seeding a RandomState takes as long as clustering a small table.
        if isinstance(self.random_state, Integral):
            return np.random.default_rng(self.random_state)
        return check_random_state(self.random_state)

    def _validate_initial_centroids(self) -> FloatArray | None:
        if isinstance(self.init, str):
            return None
        means = check_array(self.init, dtype=np.float64, input_name="init")
        if means.shape != (self.n_clusters, self.n_features_in_):
            raise ValueError(
                "init must have shape (n_clusters, n_features) = "
                f"{(self.n_clusters, self.n_features_in_)}; got {means.shape}."
            )
        return means
