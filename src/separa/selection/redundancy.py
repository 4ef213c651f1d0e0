"""Removal of redundant features, by closest-pair elimination or by feature clustering."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_random_state

from separa._base.constraints import BOOLEAN, NONE, SEED, RealRange, StringOptions, parameter
from separa._base.estimator import estimator
from separa._engine.kmeans.partition import RandomGenerator
from separa._engine.kmeans.solver import run_kmeans
from separa._engine.scatter.eigen import compute_eigenpairs
from separa._jit.compiler import Array, as_readonly_array, jit_entry_point, jit_helper
from separa._jit.simd import absolute, count_trailing_zeros, get_lane_count, load, mask_not_greater
from separa._runtime import progress
from separa._runtime.arguments import format_argument
from separa._runtime.arrays import BoolArray, FloatArray, IntArray
from separa._runtime.threads import map_threads, split_range
from separa.selection.base import MIN_REDUNDANT_CORRELATION, N_FEATURES_CONSTRAINTS, Selector
from separa.selection.criteria.base import FeatureCovariances, compute_covariances
from separa.selection.fisher import rank_by_fisher_score


@jit_entry_point
def list_nearest_features(
    values: Array,
    sign: float,
    max_key: float,
    features: Array,
    columns: Array,
    active: Array,
    keys: Array,
    neighbors: Array,
) -> None:
    """List, for each row, the active columns with the smallest ``sign * |value|`` ≤ ``max_key``.

    The rows of ``values`` correspond to ``features`` and its columns to ``columns``. No feature
    lists itself. ``neighbors`` receives the features and ``keys`` their keys, by ascending key.
    Unused slots are left unchanged.
    """
    capacity = keys.shape[1]
    for i in range(len(values)):
        row, n_found, bound = values[i], 0, max_key
        for start in range(0, len(row), get_lane_count(row)):
            is_full = start + get_lane_count(row) <= len(row)
            mask = (1 << (len(row) - start)) - 1
            if is_full:
                mask = mask_not_greater(absolute(load(row, start)) * sign, bound)
            while mask:
                column = start + count_trailing_zeros(mask)
                mask &= mask - 1
                key, j = sign * abs(row[column]), columns[column]
                is_closer = key < bound or (key == bound and n_found < capacity)
                if is_closer and active[j] and j != features[i]:
                    slot = min(n_found, capacity - 1)
                    while slot and keys[i, slot - 1] > key:
                        keys[i, slot] = keys[i, slot - 1]
                        neighbors[i, slot] = neighbors[i, slot - 1]
                        slot -= 1
                    keys[i, slot], neighbors[i, slot] = key, j
                    n_found += 1
                    if n_found >= capacity:
                        bound = keys[i, capacity - 1]


@jit_helper
def _find_first_active(neighbors: Array, active: Array, excluded: int) -> int:
    """Return the first slot with an active feature other than ``excluded``, or -1."""
    for slot in range(len(neighbors)):
        if active[neighbors[slot]] and neighbors[slot] != excluded:
            return slot
    return -1


@jit_helper
def _update_tournament_tree(bounds: Array, winners: Array, node: int) -> None:
    left, right = winners[2 * node], winners[2 * node + 1]
    winners[node] = left if bounds[left] <= bounds[right] else right


@jit_helper
def _set_tournament_bound(bounds: Array, winners: Array, feature: int, bound: float) -> None:
    bounds[feature] = bound
    node = (len(bounds) + feature) // 2
    while node:
        _update_tournament_tree(bounds, winners, node)
        node //= 2


@jit_entry_point
def drop_closest_features(
    distances: Array,
    neighbors: Array,
    ranks: Array,
    limit: float,
    active: Array,
    bounds: Array,
    winners: Array,
    dropped: Array,
    dropped_distances: Array,
) -> tuple[int, bool]:
    """Drop one feature of the closest pair until ``dropped`` is full or none is within ``limit``.

    ``distances`` and ``neighbors`` list the nearest features of each feature. ``bounds``, whose
    length is a power of two, has a lower bound on each feature's nearest distance. ``winners`` is a
    tournament tree over ``bounds``, with its leaves initialized. ``ranks`` may be empty. Returns
    the number of dropped features, and whether an exhausted neighbor list stopped the loop early.
    """
    for node in range(len(bounds) - 1, 0, -1):
        _update_tournament_tree(bounds, winners, node)
    n_dropped = 0
    while n_dropped < len(dropped):
        i = winners[1]
        if bounds[i] > limit or bounds[i] == math.inf:
            break
        slot = _find_first_active(neighbors[i], active, i)
        if slot < 0:
            return n_dropped, True
        distance, j = distances[i, slot], neighbors[i, slot]
        if distance > bounds[i] or j < 0:
            _set_tournament_bound(bounds, winners, i, distance)
            continue
        if len(ranks):
            removed = i if ranks[i] > ranks[j] else j
        else:
            slot_i = _find_first_active(neighbors[i], active, j)
            slot_j = _find_first_active(neighbors[j], active, i)
            if slot_i < 0 or slot_j < 0:
                return n_dropped, True
            removed = i if distances[i, slot_i] < distances[j, slot_j] else j
            removed = max(i, j) if distances[i, slot_i] == distances[j, slot_j] else removed
        active[removed], dropped[n_dropped], dropped_distances[n_dropped] = False, removed, distance
        _set_tournament_bound(bounds, winners, removed, math.inf)
        n_dropped += 1
    return n_dropped, False


# A function of |r|, the variance a of the retained feature, and the variance b of the dropped one.
DissimilarityMeasure = Callable[[FloatArray, FloatArray | float, FloatArray | float], FloatArray]

_N_NEAREST_FEATURES = 32
_FEATURE_BATCH_SIZE = 128
# When fewer than this fraction of the compared columns are active, the columns are compacted.
_MIN_ACTIVE_FRACTION = 0.8
_MAX_CLUSTERED_FEATURES = 4000


def _compute_compression_index(
    r: FloatArray, a: FloatArray | float, b: FloatArray | float
) -> FloatArray:
    """Compute Mitra's index, the pair's smaller covariance eigenvalue, without cancellation."""
    total = np.maximum(a + b, np.finfo(np.float64).tiny)
    p, q = a / total, b / total
    return 2 * a * q * (1 - r * r) / (1 + np.sqrt((p - q) ** 2 + 4 * p * q * r * r))


DISSIMILARITY_MEASURES: dict[str, DissimilarityMeasure] = {
    "correlation": lambda r, a, b: 1 - r,
    "regression": lambda r, a, b: b * (1 - r * r),
    "compression": _compute_compression_index,
}
REDUNDANCY_METHODS = (*DISSIMILARITY_MEASURES, "cmeans")


class ClosestPairEliminator:
    """Greedy elimination of one feature from the closest remaining pair.

    Each feature stores only a short list of its nearest neighbors, so no d × d matrix is kept.

    Parameters
    ----------
    covariances : FeatureCovariances
        The source of the correlations.
    mask : ndarray of shape (n_features,)
        The features to compare. None of them may be constant.
    ranks : ndarray of shape (n_features,) or None
        The feature with the larger rank in a pair is dropped. If None, the one whose next neighbor
        is closer is dropped.
    limit : float
        The maximum dissimilarity of a pair.
    measure : callable, default 1 - |r|
        The dissimilarity measure.
    variances : ndarray of shape (n_features,), optional
        The variances for ``measure``. By default the features are standardized.
    """

    def __init__(
        self,
        covariances: FeatureCovariances,
        mask: BoolArray,
        ranks: IntArray | None,
        limit: float,
        measure: DissimilarityMeasure = DISSIMILARITY_MEASURES["correlation"],
        variances: FloatArray | None = None,
    ) -> None:
        self._covariances, self._ranks, self._limit = covariances, ranks, float(limit)
        self._measure, self._variances = measure, variances
        d = len(covariances.scales)
        # Short neighbor lists are padded with -1, which indexes this always-active sentinel.
        self._active = np.concatenate([mask, (True,)])
        self._distances = np.empty((d, _N_NEAREST_FEATURES))
        self._neighbors = np.full((d, _N_NEAREST_FEATURES), -1)

    def drop_features(self, max_dropped: int) -> tuple[IntArray, FloatArray]:
        """Drop up to ``max_dropped`` features; return them and their ascending dissimilarities."""
        features = self._active[:-1].nonzero()[0]
        self._set_compared_columns(features)
        self._update_neighbor_lists(features, "Comparing features")
        n_leaves = 2 ** len(self._distances).bit_length()
        bounds, winners = np.full(n_leaves, np.inf), np.arange(2 * n_leaves) % n_leaves
        bounds[features] = self._distances[features, 0]
        ranks = as_readonly_array([] if self._ranks is None else self._ranks, np.intp)
        state = self._distances, self._neighbors, ranks, self._limit, self._active, bounds, winners
        dropped, distances, n_total = np.empty(max_dropped, np.intp), np.empty(max_dropped), 0
        with progress.track_task("Dropping redundant features", max_dropped) as advance:
            while True:
                outputs = dropped[n_total:], distances[n_total:]
                n_dropped, is_exhausted = drop_closest_features(*state, *outputs)
                n_total += n_dropped
                advance(n_dropped)
                if not is_exhausted:
                    return dropped[:n_total], distances[:n_total]
                # Nearly exhausted lists are rebuilt too, because a larger batch costs little more.
                features = features[self._active[features]]
                if len(features) < _MIN_ACTIVE_FRACTION * len(self._columns):
                    del self._correlations  # it may hold a copy of X
                    self._set_compared_columns(features)
                n_active = self._active[self._neighbors[features]].sum(axis=1)
                self._update_neighbor_lists(features[n_active <= _N_NEAREST_FEATURES // 3])

    def _set_compared_columns(self, columns: IntArray) -> None:
        self._columns, self._correlations = columns, self._covariances.build_correlator(columns)

    def _update_neighbor_lists(self, features: IntArray, title: str | None = None) -> None:
        batches = [features[batch] for batch in split_range(len(features), _FEATURE_BATCH_SIZE)]
        map_threads(self._update_neighbor_batch, batches, title=title, uses_blas=True)

    def _update_neighbor_batch(self, features: IntArray) -> None:
        """List the nearest active neighbors of ``features``, by dissimilarity and then by index."""
        values, sign, max_key = self._correlations(features), -1.0, np.inf
        if self._variances is not None:
            query, reference = self._variances[features, None], self._variances[self._columns]
            if self._ranks is None:
                drops_query = query < reference
            else:
                drops_query = self._ranks[features, None] > self._ranks[self._columns]
            retained = np.where(drops_query, reference, query)
            dropped = np.where(drops_query, query, reference)
            values, sign = self._measure(np.minimum(np.abs(values), 1), retained, dropped), 1.0
        elif self._ranks is not None:
            max_key = self._limit - 1 + 1e-9  # no measure is less than 1 - |r|
        neighbors = np.full((len(features), _N_NEAREST_FEATURES), -1)
        distances: FloatArray = np.zeros(neighbors.shape)
        inputs = features, self._columns, self._active
        list_nearest_features(values, sign, max_key, *inputs, distances, neighbors)
        if self._variances is None:
            # Rounded so that exact duplicates tie, and the one with the lowest index is kept.
            distances = self._measure(np.minimum(-distances, 1), 1.0, 1.0).round(12)
        distances[neighbors < 0] = np.inf
        order = np.arange(len(features))[:, None], np.lexsort((neighbors, distances))
        self._distances[features], self._neighbors[features] = distances[order], neighbors[order]


def cluster_features(
    covariances: FeatureCovariances, n_clusters: int, ranks: IntArray | None, rng: RandomGenerator
) -> IntArray:
    """Cluster the non-constant features, and return one representative of each cluster.

    The matrix of squared correlations is factored as EE', and k-means clusters the rows of E. Their
    squared distances are 2 (1 - r²), so a feature and its negative coincide.
    """
    features = np.flatnonzero(covariances.scales)
    if n_clusters >= len(features):
        return features
    if len(features) > _MAX_CLUSTERED_FEATURES:
        raise ValueError(
            f"k-means feature clustering supports at most {_MAX_CLUSTERED_FEATURES:,} features; "
            f"got {len(features):,}. Use LayeredSelector(redundancy='cmeans'), or "
            f"{format_argument('method', 'correlation')}."
        )
    correlations = covariances.compute_correlations(features)[:, features]
    values, vectors = compute_eigenpairs(correlations**2)
    points = vectors[values > 0].T * np.sqrt(values[values > 0])
    ranks = None if ranks is None else ranks[features]
    return features[find_cluster_representatives(points, n_clusters, ranks, rng)]


def find_cluster_representatives(
    points: FloatArray, n_clusters: int, ranks: IntArray | None, rng: RandomGenerator
) -> IntArray:
    """Return each k-means cluster's row of lowest rank or, without ranks, nearest its centroid."""
    clustering = run_kmeans(points, n_clusters, rng)
    distances = ((points - clustering.means[clustering.labels]) ** 2).sum(axis=1).round(10)
    order = np.argsort(distances if ranks is None else ranks, kind="stable")
    return np.sort(order[np.unique(clustering.labels[order], return_index=True)[1]])


@estimator
class RedundancySelector(Selector):
    """Feature selection that keeps one feature from each group of correlated features.

    Class labels are optional.

    Parameters
    ----------
    n_features : int or "auto", default "auto"
        The number of features to keep. "auto" stops when no pair is within ``threshold``.
    method : {"correlation", "regression", "compression", "cmeans"}, default "correlation"
        The dissimilarity of two features (see Notes). "cmeans" clusters the features by 1 - r² with
        k-means, and keeps the one with the highest Fisher score or, without labels, the most
        central one of each cluster. With "auto", it forms as many clusters as "correlation" would
        keep features. It supports at most 4,000 features.
    threshold : float, optional
        The maximum dissimilarity of a redundant pair. It applies even if more than ``n_features``
        remain. With "auto", the default is the value at |r| = 0.9 for features of median variance.
    standardize : bool, default True
        Whether to scale each feature to unit variance. The three dissimilarities then order the
        pairs identically. If False, "regression" and "compression" are in squared feature units.
    random_state : int, RandomState or None, default 0
        The seed of the k-means initialization.

    Attributes
    ----------
    selected_ : ndarray of shape (n_selected,)
        The indices of the selected columns, by descending score.
    scores_ : ndarray of shape (n_features_in_,)
        The Fisher score of each feature; all 0 without labels.
    reasons_ : ndarray of shape (n_features_in_,)
        The status of each feature: "kept", "redundant" or "constant".
    redundant_with_ : ndarray of shape (n_features_in_,)
        The selected column that correlates most with each redundant feature; -1 for the others.
    similarity_ : ndarray of shape (n_features_in_,)
        The absolute correlation of each redundant feature with that column.
    n_features_in_ : int
        The number of features seen in ``fit``.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The column names, if X had string column names.

    See Also
    --------
    LayeredSelector : A relevance filter followed by this redundancy filter.
    PCASelector : Unsupervised selection by principal component loadings.

    Notes
    -----
    Constant features are dropped first. Then the closest pair repeatedly loses its member with the
    lower Fisher score or, without labels, the one whose next neighbor is closer. For correlation r,
    variance a of the retained feature and variance b of the dropped one, the dissimilarity is:

    - "correlation": 1 - |r|;
    - "regression": b (1 - r²), the mean squared error of predicting the dropped feature;
    - "compression": the smaller eigenvalue of the pair's covariance matrix, which is the maximal
      information compression index [1]_.

    References
    ----------
    .. [1] P. Mitra, C. A. Murthy and S. K. Pal, "Unsupervised feature selection using feature
       similarity", IEEE Transactions on Pattern Analysis and Machine Intelligence 24(3), 2002.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from separa import RedundancySelector
    >>> selector = RedundancySelector().fit(*load_iris(return_X_y=True))
    >>> selector.reasons_.tolist()
    ['kept', 'kept', 'kept', 'redundant']
    >>> selector.redundant_with_.tolist()
    [-1, -1, -1, 2]
    """

    n_features: int | str = parameter("auto", *N_FEATURES_CONSTRAINTS)
    _: KW_ONLY
    method: str = parameter("correlation", StringOptions(*REDUNDANCY_METHODS))
    threshold: float | None = parameter(None, NONE, RealRange(0))
    standardize: bool = parameter(True, BOOLEAN)
    random_state: Any = parameter(0, SEED)

    _needs_labels = False

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Compare the features, and drop the redundant ones.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The training samples.
        y : array-like of shape (n_samples,), optional
            The class labels. If given, the Fisher score decides which feature of a pair is kept.

        Returns
        -------
        self : RedundancySelector
            The fitted selector.
        """
        if y is None:
            X_checked = self._validate_fit_input(X)
            y_encoded: IntArray = np.zeros(len(X_checked), np.intp)
        else:
            X_checked, _, y_encoded = self._validate_labeled_input(X, y)
        n_selected = self._resolve_n_features(self.n_features)
        covariances = compute_covariances(X_checked, y_encoded)
        scores, _, order = rank_by_fisher_score(*covariances.diagonals)
        is_varying = covariances.is_varying
        ranks = order.argsort() if y_encoded.any() else None

        kept = is_varying.copy()
        if self.method != "cmeans" or n_selected is None or self.threshold is not None:
            kept[self._find_redundant_features(covariances, ranks, n_selected)] = False
            n_selected = max(n_selected or 1, int(kept.sum()))
        if self.method == "cmeans":
            rng = check_random_state(self.random_state)
            representatives = cluster_features(covariances, n_selected, ranks, rng)
            kept = np.isin(np.arange(len(kept)), representatives)
        # Constant features pad the selection if fewer than n_features vary.
        selected = order[kept[order] | ~is_varying[order]][:n_selected]
        self._set_selection(selected, scores, "surplus", is_varying)
        self._mark_correlated_redundant(covariances, 0)
        self._build_derived_state()
        return self

    def _find_redundant_features(
        self, covariances: FeatureCovariances, ranks: IntArray | None, n_selected: int | None
    ) -> IntArray:
        measure = DISSIMILARITY_MEASURES["correlation" if self.method == "cmeans" else self.method]
        variances, mask = np.add(*covariances.diagonals), covariances.is_varying
        max_dropped = int(mask.sum()) - (n_selected or 1)
        if max_dropped <= 0:
            return np.empty(0, np.intp)
        limit = np.inf if self.threshold is None else self.threshold
        if self.threshold is None and not n_selected:
            median = 1.0 if self.standardize else float(np.median(variances[mask]))
            limit = float(measure(np.array(MIN_REDUNDANT_CORRELATION), median, median))
        raw_variances = None if self.standardize else variances
        eliminator = ClosestPairEliminator(covariances, mask, ranks, limit, measure, raw_variances)
        return eliminator.drop_features(max_dropped)[0]
