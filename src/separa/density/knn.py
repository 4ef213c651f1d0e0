"""k-nearest-neighbor density estimation, and its search for the k-th distance."""

import math
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from separa._backends.dask.arrays import (
    is_wide_matrix,
    make_single_class_labels,
    make_uniform_weights,
)
from separa._backends.protocol import DaskRequirement
from separa._base.constraints import IntegerRange, StringOptions, fitted, parameter
from separa._base.dispatch import dispatch_query, run_query
from separa._base.estimator import estimator
from separa._base.neighbors import NeighborEstimator
from separa._engine.distances.metrics import compute_log_hamming_volumes
from separa._engine.kernel_density.kernels import compute_log_ball_volume
from separa._engine.neighbor_search.index import NeighborIndex, ReferenceLabels, Traversal
from separa._engine.neighbor_search.reductions import NeighborHeaps
from separa._engine.neighbor_search.tree import quickselect
from separa._jit.compiler import Array, jit_helper
from separa._runtime.arguments import format_argument
from separa._runtime.arrays import FloatArray, IntArray
from separa.density.base import DensityEstimator


@estimator
class KNNDensity(DensityEstimator, NeighborEstimator):
    """The k-nearest-neighbor density estimator.

    Parameters
    ----------
    n_neighbors : int or "sqrt", default="sqrt"
        k. "sqrt" is round(√n), which makes the estimate consistent.
    metric : str, default="minkowski"
        The distance: "euclidean", "manhattan", "chebyshev", "minkowski", "mahalanobis" (with the
        training covariance), "angle" (in radians) or "hamming" (a count, on values 0 and 1).
    p : float, default=2
        The exponent of the "minkowski" metric, at least 1. At 2, it is the Euclidean distance.
    device : {"cpu", "cuda"}, default="cpu"
        "cuda" computes pairwise distances on an NVIDIA GPU, and needs PyTorch and Triton.

    Attributes
    ----------
    n_neighbors_ : int
        The k in use.
    log_unwhitening_ : float
        The log ratio of a volume in feature space to that in the whitened space; 0 unless the
        metric is "mahalanobis".
    references_ : array of shape (n_samples, n_coordinates)
        A copy of the training samples, transformed for the metric.
    centre_, whitening_ : ndarray or None
        For "mahalanobis", the origin of shape (n_features,) and the whitening matrix of shape
        (n_features, n_coordinates). None for the other metrics.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The feature names seen in `fit`, if X had string column names.

    See Also
    --------
    ParzenDensity : Kernel density estimation, which integrates to 1.
    KNNClassifier : Classification by a vote of the nearest neighbors.

    Notes
    -----
    p(x) = k / (n V), where V is the volume, under the metric, of the smallest ball around x that
    contains k of the n samples. The estimate does not integrate to 1, and is infinite where k
    samples equal the query.

    "angle" gives a density of directions, on the unit sphere. "hamming" gives the probability of a
    binary pattern: V counts patterns, and k includes all tied samples. If features are collinear,
    "mahalanobis" gives the density within the subspace that the samples span.

    References
    ----------
    D. Loftsgaarden and C. Quesenberry, "A nonparametric estimate of a multivariate density
    function", 1965.

    Examples
    --------
    >>> import numpy as np
    >>> model = KNNDensity(2).fit([[0], [1], [2], [3]])
    >>> np.exp(model.score_samples([[0.5], [7]])).round(2).tolist()
    [0.5, 0.05]
    """

    n_neighbors: int | str = parameter("sqrt", IntegerRange(1), StringOptions("sqrt"))

    n_neighbors_: int = fitted("int")
    log_unwhitening_: float = fitted("float")

    def fit(self, X: ArrayLike, y: Any = None) -> Self:
        """Store the training samples and build the search index.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The training samples.
        y : None
            Ignored.

        Returns
        -------
        self
            The fitted estimator.
        """
        X = self._validate_fit_input(X)
        self._fit_references(X)
        k = round(len(X) ** 0.5) if self.n_neighbors == "sqrt" else self.n_neighbors
        self.n_neighbors_ = int(k)
        self._build_derived_state()
        self.log_unwhitening_ = self._compute_log_volume_ratio(X)
        return self

    def _get_dask_requirements(self) -> DaskRequirement:
        return "references"

    def _build_derived_state(self) -> None:
        super()._build_derived_state()
        self._check_n_neighbors(self.n_neighbors_)
        if self.metric == "angle" and self.n_features_in_ < 2:
            raise ValueError(
                f"{format_argument('metric', 'angle')} needs at least two features for a density; "
                f"got n_features={self.n_features_in_}. Choose another metric."
            )

    def _compute_log_volume_ratio(self, X: FloatArray) -> float:
        """Compute the log ratio of a volume in feature space to that in the whitened space."""
        whitening = self.whitening_
        if whitening is None or not whitening.any():
            return 0.0
        if whitening.shape[0] == whitening.shape[1]:
            return -float(np.linalg.slogdet(whitening).logabsdet)
        if is_wide_matrix(X):
            whitened = self.references_ - self.references_.mean(axis=0)
            components = (X - X[0].astype(np.float64)).T @ whitened / len(X)
        else:
            components = self._backend.compute_scatter(X).compute_total_scatter() @ whitening
        return float(np.log(np.abs(np.linalg.qr(components).R.diagonal())).sum())

    @dispatch_query
    def score_samples(self, X: ArrayLike | None = None) -> FloatArray:
        """Compute the log density of each sample.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features), optional
            The samples. By default, the training samples, each scored leave-one-out.

        Returns
        -------
        ndarray of shape (n_queries,)
            The natural logarithm of the density.
        """
        self._check_fitted()
        self._check_n_neighbors(self.n_neighbors_, leave_one_out=X is None)
        finalize = partial(self._compute_log_densities, len(self.references_) - (X is None))
        return run_query(X, self._prepare_queries, self._find_balls, finalize)

    def _find_balls(self, queries: FloatArray | None) -> FloatArray:
        """Return a column of the balls' radii and, at least for "hamming", one of their counts."""
        index, k, X = self._index, self.n_neighbors_, self.references_
        if isinstance(index, NeighborIndex) and self.metric != "hamming":
            return find_kth_distances(index, queries, k)[:, None]
        labels = ReferenceLabels(make_single_class_labels(X), make_uniform_weights(X), 1)
        return index.map_nearest(queries, k, _measure_kth_balls, (2,), reference_labels=labels)

    def _compute_log_densities(self, n_samples: int, balls: FloatArray) -> FloatArray:
        radii = np.ascontiguousarray(balls[:, 0])
        if self.metric == "hamming":
            log_volumes = compute_log_hamming_volumes(radii, self.n_features_in_)
            return np.log(balls[:, 1] / n_samples) - log_volumes
        return math.log(self.n_neighbors_ / n_samples) - self._compute_log_volumes(radii)

    def _compute_log_volumes(self, radii: FloatArray) -> FloatArray:
        n_dimensions = self.references_.shape[1]
        if self._metric.compute_log_volumes:
            return self._metric.compute_log_volumes(radii, n_dimensions)
        log_unit_volume = compute_log_ball_volume(n_dimensions, self._index.power)
        with np.errstate(divide="ignore"):
            return log_unit_volume + self.log_unwhitening_ + n_dimensions * np.log(radii)


class KthDistanceState(NamedTuple):
    """The state of a search for only the k-th distance, far cheaper than a heap for large k.

    Each query has a buffer of more than k ``distances``, which include its k smallest. ``counts``
    is the length in use, and ``scratch`` is one row of workspace.
    """

    k: int
    distances: Array
    counts: Array
    scratch: Array


@jit_helper(forceinline=True)
def push_kth_distance(
    state: KthDistanceState, query: int, index: int, distance: float, bound: float
) -> float:
    """Append ``distance`` to the query's buffer, and return the new search bound."""
    if distance == bound:
        return bound
    state.distances[query, state.counts[query]] = distance
    state.counts[query] += 1
    count = state.counts[query]
    # Select the first bound after k + 1 distances, and later ones only when the buffer is full.
    if count <= state.k or (count < state.distances.shape[1] and bound < math.inf):
        return bound
    state.counts[query] = state.k
    return quickselect(state.distances[query, :count], state.scratch, state.k)


def find_kth_distances(index: NeighborIndex, queries: FloatArray | None, k: int) -> FloatArray:
    """Return each query's k-th distance. ``queries=None`` searches leave-one-out."""
    radii = np.empty(len(index.references if queries is None else queries))
    capacity = 2 * k

    def search_block(indices: IntArray, traverse: Traversal) -> None:
        distances = np.full((len(indices), capacity), np.inf)
        counts, scratch = np.zeros(len(indices), np.intp), np.empty(capacity, np.int32)
        state = KthDistanceState(k, distances, counts, scratch)
        traverse(push_kth_distance, state, np.full(len(indices), np.inf))
        distances.partition(k - 1)
        radii[indices] = distances[:, k - 1]

    index.reduce_neighbors(queries, search_block, min_node_size=capacity, state_bytes=8 * capacity)
    return radii


def _measure_kth_balls(heaps: NeighborHeaps) -> FloatArray:
    """Return columns of the k-th distance and the count within it, which exceeds k after ties."""
    # Only the example row of Dask input has fewer than k neighbors.
    radii = np.where(heaps.indices[:, -1] < len(heaps.labels), heaps.distances[:, -1], 0)
    return np.column_stack([radii, heaps.distances.shape[1] + heaps.tied_counts])
