"""The bases of the estimators that search for neighbors."""

import math
from dataclasses import KW_ONLY
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.sparse import csr_matrix

from separa._backends.dask.arrays import (
    MAX_SUBSAMPLE_ROWS,
    is_partitioned,
    map_partitions,
    persist_rows,
    select_row_indices,
)
from separa._backends.dask.inputs import is_dask
from separa._backends.protocol import DaskRequirement
from separa._base.constraints import (
    NONE,
    Constraint,
    IntegerRange,
    RealRange,
    StringOptions,
    check_value,
    fitted,
    parameter,
)
from separa._base.dispatch import dispatch_query, reject_dask, reject_dask_input, run_query
from separa._base.estimator import IndexEstimator, estimator
from separa._engine.distances.metrics import DISTANCE_METRICS, MetricSpec, whiten_rows
from separa._engine.neighbor_search.inverted_file import InvertedFileIndex, choose_representatives
from separa._engine.sampling import sort_rows_by_hash
from separa._engine.scatter.eigen import compute_whitening_matrix
from separa._runtime.arguments import format_argument
from separa._runtime.arrays import FloatArray, IntArray

_INFINITY = Constraint("infinity", lambda value: isinstance(value, float) and value == math.inf)


@estimator
class NeighborEstimator(IndexEstimator):
    """An estimator that keeps the training samples in the metric's coordinates, with an index.

    Parameters
    ----------
    metric : str, default="minkowski"
        "euclidean", "manhattan", "chebyshev", "minkowski", "mahalanobis" (by the training
        covariance), "angle" (in radians) or "hamming" (a count, on 0s and 1s).
    p : float, default=2
        The power of the "minkowski" metric, at least 1. At 2, it is the Euclidean distance.
    """

    _: KW_ONLY
    metric: str = parameter("minkowski", StringOptions(*DISTANCE_METRICS))
    p: float = parameter(2, RealRange(1), _INFINITY)

    references_: FloatArray = fitted("float", "n", "m")
    centre_: FloatArray | None = fitted("float", "d", optional=True)
    whitening_: FloatArray | None = fitted("float", "d", "m", optional=True)

    # Small integers are not converted until the metric prepares them.
    _dtypes = (np.float64, np.float32, np.bool_, np.uint8, np.int8, np.uint16, np.int16)

    def _fit_references(self, X: FloatArray) -> None:
        """Learn the metric and store the rows. `_build_derived_state` then builds ``_index``."""
        self._metric: MetricSpec = DISTANCE_METRICS[self.metric]
        self.centre_ = self.whitening_ = None
        if self._metric.needs_whitening:
            X = map_partitions(self._metric.prepare_rows, X)
            if is_partitioned(X):
                subsample = X[select_row_indices(X, MAX_SUBSAMPLE_ROWS)]
                matrix = compute_whitening_matrix(X, scatter=self._backend.compute_scatter(X))
            else:
                # The matrix's last digits break distance ties, so row order must not affect them.
                subsample, matrix = X, compute_whitening_matrix(sort_rows_by_hash(X))
            # A data value as the origin keeps the offsets exact.
            self.centre_ = np.quantile(subsample, 0.5, axis=0, method="lower").astype(np.float64)
            self.whitening_ = matrix if matrix.size else np.zeros((X.shape[1], 1))
        transformed = self._transform_for_metric(X)
        self.references_ = persist_rows(transformed, copy=transformed is X)

    def _build_derived_state(self) -> None:
        super()._build_derived_state()
        self._metric = metric = DISTANCE_METRICS[self.metric]
        if {self.centre_ is not None, self.whitening_ is not None} != {metric.needs_whitening}:
            raise ValueError(f"centre_ and whitening_ do not match metric={self.metric!r}.")
        if not self.references_.size:
            raise ValueError(f"references_ must not be empty; got shape={self.references_.shape}.")
        power = self.p if metric.power is None else metric.power
        if self.device == "cuda" and power != 2:
            raise ValueError(
                f"The GPU does not support {format_argument('metric', self.metric)}. Use "
                f"{format_argument('device', 'cpu')}, or one of euclidean, mahalanobis, angle, and "
                "minkowski with p=2."
            )
        self._index = self._backend.create_neighbor_index(self.references_, power)

    def _transform_for_metric(self, X: FloatArray) -> FloatArray:
        """Convert to the index's coordinates. ``_metric.to_metric_distance`` converts distances."""
        X = map_partitions(self._metric.prepare_rows, X)
        if self.centre_ is None or self.whitening_ is None:
            return X
        whiten = partial(whiten_rows, center=self.centre_, whitening=self.whitening_)
        return map_partitions(whiten, X)

    def _prepare_queries(self, X: ArrayLike | None) -> FloatArray | None:
        """Validate and transform X. None stays None, which makes a search leave-one-out."""
        self._check_fitted()
        return None if X is None else self._validate_queries(X)

    def _check_n_neighbors(self, k: int, *, leave_one_out: bool = False) -> None:
        n_samples = len(self.references_)
        if k > n_samples - leave_one_out:
            relation = "< n_samples for leave-one-out" if leave_one_out else "<= n_samples"
            raise ValueError(
                f"Expected n_neighbors {relation}, got n_neighbors={k}, n_samples = {n_samples}. "
                "Use fewer neighbors."
            )


@estimator
class NeighborSearchEstimator(NeighborEstimator):
    """An estimator with public neighbor queries, which are exact by default.

    Parameters
    ----------
    search : {"exact", "nearest_group"}, default="exact"
        "nearest_group" is approximate, like an inverted file index: it groups the samples by their
        nearest representative, and searches only the query's group. ``recall_`` then estimates the
        fraction of true neighbors that are found.
    n_groups : int, optional
        The number of groups; √n by default. Fewer give a higher recall.
    """

    _: KW_ONLY
    search: str = parameter("exact", StringOptions("exact", "nearest_group"))
    n_groups: int | None = parameter(None, NONE, IntegerRange(1))

    representatives_: FloatArray | None = fitted("float", "groups", "m", optional=True)
    recall_: float = fitted("float")

    @dispatch_query
    def kneighbors(
        self,
        X: ArrayLike | None = None,
        n_neighbors: int | None = None,
        return_distance: bool = True,
    ) -> Any:
        """Find the nearest training samples of each query.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features), optional
            The queries. By default each training sample is a query, and is not its own neighbor.
        n_neighbors : int, optional
            The number of neighbors; by default the estimator's own.
        return_distance : bool, default=True
            If False, return only the indices.

        Returns
        -------
        distances : ndarray of shape (n_queries, n_neighbors)
            Ascending in each row.
        indices : ndarray of shape (n_queries, n_neighbors)
            The neighbors' rows in the training set. Ties are in index order.

        See Also
        --------
        kneighbors_graph : The same result as a sparse matrix.
        """
        self._check_fitted()
        k = self._get_default_n_neighbors() if n_neighbors is None else n_neighbors
        check_value("n_neighbors", k, IntegerRange(1))
        self._check_n_neighbors(k, leave_one_out=X is None)
        search = partial(self._index.find_nearest, k=int(k))
        finalize = partial(self._finalize_neighbors, return_distance)
        return run_query(X, self._prepare_queries, search, finalize)

    @reject_dask
    def kneighbors_graph(
        self, X: ArrayLike | None = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> csr_matrix:
        """Build the sparse graph from each query to its nearest training samples.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features), optional
            The queries. By default each training sample is a query, and is not its own neighbor.
        n_neighbors : int, optional
            The number of neighbors; by default the estimator's own.
        mode : {"connectivity", "distance"}, default="connectivity"
            Whether an edge's weight is 1 or its distance.

        Returns
        -------
        csr_matrix of shape (n_queries, n_samples)
            The edge weights.

        See Also
        --------
        kneighbors : The same result as dense arrays.
        """
        mode = check_value("mode", mode, StringOptions("connectivity", "distance"))
        distances, indices = self.kneighbors(X, n_neighbors)
        if is_dask(indices):
            reject_dask_input("kneighbors_graph", "Use kneighbors, which returns Dask arrays.")
        values = distances.ravel() if mode == "distance" else np.ones(indices.size)
        starts = np.arange(len(indices) + 1) * indices.shape[1]
        return csr_matrix((values, indices.ravel(), starts), (len(indices), len(self.references_)))

    def _finalize_neighbors(self, return_distance: bool, found: tuple[FloatArray, IntArray]) -> Any:
        distances, indices = found
        return (self._metric.to_metric_distance(distances), indices) if return_distance else indices

    def _get_default_n_neighbors(self) -> int:
        raise NotImplementedError

    def _get_dask_requirements(self) -> DaskRequirement:
        if self.search != "exact":
            reject_dask_input(f"search={self.search!r}", "Use search='exact'.")
        return "references"

    def _fit_search(self, X: FloatArray) -> None:
        self._fit_references(X)
        self.representatives_ = None
        self._build_index()
        if self.search == "nearest_group":
            n_groups, power = self.n_groups or round(len(X) ** 0.5), self._index.power
            self.representatives_ = choose_representatives(self.references_, n_groups, power)
            self._build_index()

    def _fit_recall(self) -> None:
        self.recall_ = 1.0
        if isinstance(self._index, InvertedFileIndex):
            self.recall_ = self._index.estimate_recall(self._get_default_n_neighbors())

    def _build_index(self) -> None:
        super()._build_derived_state()
        if self.search != "exact" and self.device == "cuda":
            raise ValueError(
                f"The GPU does not support search={self.search!r}. Use search='exact', or "
                f"{format_argument('device', 'cpu')}."
            )
        if self.representatives_ is not None:
            power = self._index.power
            self._index = InvertedFileIndex(self.references_, power, self.representatives_)

    def _build_derived_state(self) -> None:
        self._build_index()
