"""Leave-one-out k-NN accuracy as a selection criterion.

Squared distances over the selected features are computed for a batch of queries, reused for every
candidate feature and discarded, so no n × n matrix is stored. A candidate changes each squared
distance by one term, and eight candidates are scored at a time, one per SIMD lane. References are
visited in approximate order of their distance without that term. The nearest therefore come early,
and when the term is added, the scan stops once that distance alone exceeds the k-th.

All references tied at the k-th distance share the remaining neighbor slots. A tied vote goes to the
class with the nearer neighbor, and a further tie scores a fraction, so row order has no effect.
"""

import math
from typing import Any

import numpy as np

from separa._engine.distances.dense import DenseIndex
from separa._jit.compiler import Array, as_readonly_array, jit_entry_point, jit_helper
from separa._jit.intrinsics import compare_less_equal, divide_lanes
from separa._jit.simd import load_eight, mask_not_greater, maximum, minimum, multiply_add, store
from separa._runtime.arguments import format_argument
from separa._runtime.arrays import FloatArray, IntArray
from separa._runtime.threads import map_threads, split_range
from separa.selection.criteria.base import CriterionData, CriterionOptions, SelectionCriterion

KNN_LANES = 8
N_DISTANCE_BUCKETS = 128

_KNN_LANE_MASK = 2**KNN_LANES - 1
# The relative tolerance for ties in squared distance; scale and row order affect its rounding.
_KNN_TIE_TOLERANCE = 1e-9
# A float64's exponent and next two bits: a bucket's minimum is at least 4/5 of its maximum.
_BUCKET_SHIFT = 50


@jit_entry_point
def bucket_sort_references(
    distances: Array,
    bits: Array,
    max_bits: int,
    queries: Array,
    groups: Array,
    starts: Array,
    orders: Array,
    ordered: Array,
    counts: Array,
) -> None:
    """Bucket-sort the references outside each query's group by distance.

    ``bits`` is ``distances`` viewed as int64, and ``max_bits`` is their upper bound viewed so.
    """
    lowest = (max_bits >> _BUCKET_SHIFT) - (N_DISTANCE_BUCKETS - 1)
    for q in range(len(queries)):
        query_group = groups[queries[q]]
        for bucket in range(N_DISTANCE_BUCKETS + 1):
            starts[bucket] = 0
        for r in range(len(groups)):
            bucket = min(max((bits[q, r] >> _BUCKET_SHIFT) - lowest, 0), N_DISTANCE_BUCKETS - 1)
            bucket = N_DISTANCE_BUCKETS if groups[r] == query_group else bucket
            orders[-1, r] = bucket
            starts[bucket] += 1
        total = 0
        for bucket in range(N_DISTANCE_BUCKETS + 1):
            starts[bucket], total = total, total + starts[bucket]
        counts[q] = starts[N_DISTANCE_BUCKETS]
        for r in range(len(groups)):
            bucket = orders[-1, r]
            slot = starts[bucket]
            starts[bucket] = slot + 1
            orders[q, slot], ordered[q, slot] = r, distances[q, r]


@jit_helper(forceinline=True)
def _add_candidate_distances(panel: Array, query: Any, row: int, sign: float, base: float) -> Any:
    difference = load_eight(panel, row * KNN_LANES) - query
    return multiply_add(difference * difference, sign, base)


@jit_helper(forceinline=True)
def _accumulate_lanes(array: Array, offset: int, values: Any) -> None:
    store(array, offset, load_eight(array, offset) + values)


@jit_helper(forceinline=True)
def _score_lane_votes(vote_table: Array, label: int, k: int) -> Any:
    """Return, per lane, 1 if the vote goes to ``label``, 0 if not, and a fraction if it is tied.

    ``vote_table[class]`` has the counts below and up to the k-th distance, and the min distance.
    """
    n_inside = n_within = wins = load_eight(vote_table, 0) * 0.0
    for other in range(len(vote_table)):
        n_inside = n_inside + load_eight(vote_table, 3 * other * KNN_LANES)
        n_within = n_within + load_eight(vote_table, (3 * other + 1) * KNN_LANES)
    # Neighbors tied at the k-th distance share the remaining slots. This scale keeps votes integer.
    tied_weight = (wins + k) - n_inside
    inside_weight = n_within - n_inside - tied_weight
    offset = 3 * label * KNN_LANES
    true_votes = load_eight(vote_table, offset) * inside_weight
    true_votes = true_votes + load_eight(vote_table, offset + KNN_LANES) * tied_weight
    true_nearest = load_eight(vote_table, offset + 2 * KNN_LANES)
    n_tied, wins = wins, wins + 1.0
    for other in range(len(vote_table)):
        offset = 3 * other * KNN_LANES
        votes = load_eight(vote_table, offset) * inside_weight
        votes = votes + load_eight(vote_table, offset + KNN_LANES) * tied_weight
        nearest = load_eight(vote_table, offset + 2 * KNN_LANES)
        not_nearer = compare_less_equal(true_nearest * (1 - _KNN_TIE_TOLERANCE), nearest)
        not_farther = compare_less_equal(nearest * (1 - _KNN_TIE_TOLERANCE), true_nearest)
        wins = wins * compare_less_equal(votes - not_nearer, true_votes - 1.0)
        n_tied = n_tied + compare_less_equal(true_votes, votes) * not_farther
    return divide_lanes(wins, maximum(n_tied, 1.0))


@jit_entry_point
def add_accuracy_contributions(
    panels: Array,
    sign: float,
    queries: Array,
    orders: Array,
    ordered: Array,
    counts: Array,
    bound: float,
    y: Array,
    nearest: Array,
    hits: Array,
    vote_table: Array,
    scores: Array,
) -> None:
    """Add each query's score under each candidate to ``scores``, of shape (n_panels, KNN_LANES).

    ``panels`` has the candidates in shape (n_panels, n, KNN_LANES). ``sign`` is 1 to add their term
    and -1 to remove it. ``bound`` is an upper bound on the squared distances in ``ordered``.
    Scratch: ``nearest`` (k, KNN_LANES), ``hits`` (n,), ``vote_table`` (n_classes, 3, KNN_LANES).
    """
    first_bucket = bound * 2.0 ** (2 - N_DISTANCE_BUCKETS // 4) + 1e-300
    for p in range(len(panels)):
        panel = panels[p]
        for q in range(len(queries)):
            k = min(len(nearest), counts[q])
            if k == 0:
                continue
            query = load_eight(panel, queries[q] * KNN_LANES)
            zero = query * 0.0
            limit = zero + math.inf
            for rank in range(k):
                store(nearest, rank * KNN_LANES, limit)
            kth, n_hits = limit, 0
            for i in range(counts[q]):
                base = ordered[q, i]
                distance = _add_candidate_distances(panel, query, orders[q, i], sign, base)
                if mask_not_greater(distance, limit):
                    hits[n_hits] = i
                    n_hits += 1
                    if mask_not_greater(kth, distance) == _KNN_LANE_MASK:
                        continue
                    for rank in range(k):
                        current = load_eight(nearest, rank * KNN_LANES)
                        kth = minimum(current, distance)
                        store(nearest, rank * KNN_LANES, kth)
                        distance = maximum(current, distance)
                    limit = kth * (1 + _KNN_TIE_TOLERANCE)
                elif (
                    i % 8 == 0
                    and sign > 0
                    and mask_not_greater(limit, 0.79 * base - first_bucket) == _KNN_LANE_MASK
                ):
                    break

            for label in range(len(vote_table)):
                store(vote_table, 3 * label * KNN_LANES, zero)
                store(vote_table, (3 * label + 1) * KNN_LANES, zero)
                store(vote_table, (3 * label + 2) * KNN_LANES, zero + math.inf)
            inner_limit = kth * (1 - _KNN_TIE_TOLERANCE) - 1e-300
            for hit in range(n_hits):
                i = hits[hit]
                distance = _add_candidate_distances(panel, query, orders[q, i], sign, ordered[q, i])
                offset = 3 * y[orders[q, i]] * KNN_LANES
                _accumulate_lanes(vote_table, offset, compare_less_equal(distance, inner_limit))
                offset += KNN_LANES
                _accumulate_lanes(vote_table, offset, compare_less_equal(distance, limit))
                offset += KNN_LANES
                store(vote_table, offset, minimum(load_eight(vote_table, offset), distance))
            score = _score_lane_votes(vote_table, y[queries[q]], k)
            _accumulate_lanes(scores, p * KNN_LANES, score)


def compute_candidate_accuracies(
    selected: FloatArray,
    candidates: FloatArray,
    y: IntArray,
    k: int,
    *,
    removing: bool = False,
    groups: IntArray | None = None,
) -> FloatArray:
    """Compute the leave-one-out accuracy after adding, or removing, each candidate feature.

    Parameters
    ----------
    selected : ndarray of shape (n_selected, n_samples)
        The selected features as float64 rows, scaled so that squares cannot overflow.
    candidates : ndarray of shape (n_candidates, n_samples)
        The candidate features, scaled likewise.
    y : ndarray of shape (n_samples,)
        The class indices.
    k : int
        The number of neighbors.
    removing : bool, default False
        Whether each candidate is removed from ``selected`` instead of added.
    groups : ndarray of shape (n_samples,), optional
        Group ids. A sample's entire group is left out with it.

    Returns
    -------
    ndarray of shape (n_candidates,)
    """
    n, n_classes = len(y), int(y.max()) + 1
    groups = as_readonly_array(np.arange(n) if groups is None else groups, np.intp)
    y, sign = as_readonly_array(y, np.intp), -1.0 if removing else 1.0
    X_selected = selected.T if len(selected) else np.zeros((n, 1))
    index, bound = DenseIndex(X_selected), (np.ptp(X_selected, axis=0) ** 2).sum()
    n_panels = -(-len(candidates) // KNN_LANES)
    padded = candidates.take(np.arange(n_panels * KNN_LANES), axis=0, mode="clip")
    panels = as_readonly_array(padded.reshape(n_panels, KNN_LANES, n).transpose(0, 2, 1))

    def score_batch(batch: slice) -> FloatArray:
        queries = as_readonly_array(np.arange(*batch.indices(n)), np.intp)
        distances = as_readonly_array(index.compute_distances(X_selected[batch], squared=True))
        orders = np.empty((len(queries) + 1, n), np.uint32)  # the last row is scratch
        buckets = orders, np.empty(distances.shape), np.empty(len(queries), np.intp)
        bits, starts = distances.view(np.int64), np.empty(N_DISTANCE_BUCKETS + 1, np.uint32)
        max_bits = bound.view(np.int64)
        bucket_sort_references(distances, bits, max_bits, queries, groups, starts, *buckets)
        nearest, vote_table = np.empty((min(k, n), KNN_LANES)), np.empty((n_classes, 3, KNN_LANES))
        scores = np.zeros((n_panels, KNN_LANES))
        scratch = nearest, np.empty(n, np.uint32), vote_table
        add_accuracy_contributions(panels, sign, queries, *buckets, bound, y, *scratch, scores)
        return scores.ravel()[: len(candidates)]

    batch_size = max(8, min(2**16 // n, 2**21 // (n * n_panels)))
    total = sum(map_threads(score_batch, split_range(n, batch_size)), np.zeros(len(candidates)))
    # Rounding error in the sum of fractional scores must not break a tie between candidates.
    return total.round(7) / n


def choose_n_neighbors(counts: FloatArray) -> int:
    """Return 5, or fewer if a class of median size could not win a leave-one-out vote."""
    return int(np.clip(np.median(counts) // 2, 1, 5))


class KNNCriterion(SelectionCriterion):
    """The Euclidean k-NN accuracy under leave-one-out, or leave-one-group-out with groups."""

    def __init__(self, data: CriterionData, options: CriterionOptions) -> None:
        self._X, self._y, self._groups = data.X, data.y_encoded, data.groups
        scatter, scales = data.covariances.scatter, data.covariances.scales
        # The origin is a sample, so that integer differences stay exact under any offset.
        self._origin = scatter.reference_points[0]
        min_scale = scales[scales > 0].min(initial=1.0)
        self._scales = scales if options.standardize else np.full(len(scales), min_scale)
        self._k = options.n_neighbors or choose_n_neighbors(scatter.counts)
        if self._k >= len(self._X):
            raise ValueError(
                f"Expected n_neighbors < n_samples for leave-one-out, got n_neighbors={self._k}, "
                f"n_samples = {len(self._X)}. Decrease {format_argument('n_neighbors')}."
            )

    def score_subset(self, features: IntArray) -> float:
        no_change = np.zeros((1, len(self._X)))
        return float(self._compute_accuracies(features, no_change, False)[0])

    def score_additions(self, features: IntArray, candidates: IntArray) -> FloatArray:
        return self._compute_accuracies(features, self._scale_columns(candidates), False)

    def score_removals(self, features: IntArray, members: IntArray) -> FloatArray:
        return self._compute_accuracies(features, self._scale_columns(members), True)

    def estimate_step_seconds(self, size: int, n_candidates: int, removing: bool) -> float:
        n = len(self._X)
        per_pair = 20 + size + n_candidates * (1 if removing else 0.3)
        return 1e-4 + 5e-11 * n * (n + 1000) * per_pair

    def _scale_columns(self, features: IntArray) -> FloatArray:
        centered = self._X.take(features, axis=1) - self._origin[features]
        return (centered * self._scales[features]).T

    def _compute_accuracies(
        self, features: IntArray, changes: FloatArray, removing: bool
    ) -> FloatArray:
        selected = self._scale_columns(features)
        return compute_candidate_accuracies(
            selected, changes, self._y, self._k, removing=removing, groups=self._groups
        )
