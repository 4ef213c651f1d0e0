"""The k-nearest-neighbor vote: posteriors, predictions and leave-one-out accuracy.

All references at the k-th distance share the remaining ranks equally. Among classes with equal
votes, the one with the nearest neighbor wins. Probabilities are thus invariant to the row order
and to relabeling.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from separa._engine.neighbor_search.index import ExclusionGroups, NeighborSearch, ReferenceLabels
from separa._engine.neighbor_search.reductions import NeighborHeaps
from separa._jit.compiler import Array, jit_entry_point, jit_helper
from separa._runtime.arrays import FloatArray, IntArray

# Votes within this ratio differ only by summation order.
_VOTE_TIE_RATIO = 1 - 1e-13
_VOTE_TIE_BREAK_FACTOR = 1 + 2.0**-49


class VoteBuffer(NamedTuple):
    """Scratch arrays for one query: its neighbors' classes, and each one's vote and distance."""

    classes: Array
    votes: Array
    nearest: Array


@jit_helper
def _list_neighbor_classes(heaps: NeighborHeaps, query: int, buffer: VoteBuffer) -> int:
    """List the classes of a query's neighbors and their minimum distances; return the count."""
    distances, indices = heaps.distances[query], heaps.indices[query]
    tied = heaps.tied_weights[query]
    for label in range(len(tied)):
        buffer.nearest[label] = distances[len(distances) - 1] if tied[label] > 0 else math.nan
    for rank in range(len(distances) - 1, -1, -1):
        if indices[rank] < len(heaps.labels) and heaps.weights[indices[rank]] > 0:
            buffer.nearest[heaps.labels[indices[rank]]] = distances[rank]
    count = 0
    for label in range(len(tied)):
        buffer.classes[count] = label
        count += not math.isnan(buffer.nearest[label])
    return count


@jit_helper(forceinline=True)
def _compute_distance_weight(distance: float, closest: float, by_distance: bool) -> float:
    """Return 1 / distance, scaled by ``closest`` against overflow; 0 beside an exact match."""
    return closest / distance if by_distance and distance > closest else 1.0


@jit_helper
def _accumulate_votes(
    heaps: NeighborHeaps, query: int, k: int, by_distance: bool, buffer: VoteBuffer, count: int
) -> float:
    """Sum the votes of the first ``k`` ranks and break ties; return the winning vote."""
    distances, indices, votes = heaps.distances[query], heaps.indices[query], buffer.votes
    classes, kth_distance, closest = buffer.classes[:count], distances[k - 1], math.inf
    for i in range(count):
        votes[classes[i]] = 0.0
        closest = buffer.nearest[classes[i]] if buffer.nearest[classes[i]] < closest else closest

    first_tied, stop_tied = k - 1, k
    while first_tied and distances[first_tied - 1] == kth_distance:
        first_tied -= 1
    while stop_tied < len(distances) and distances[stop_tied] == kth_distance:
        stop_tied += 1
    n_unlisted = heaps.tied_counts[query] if stop_tied == len(distances) else 0
    tie_fraction = (k - first_tied) / (stop_tied - first_tied + n_unlisted)

    for rank in range(stop_tied):
        index = indices[rank]
        if index < len(heaps.labels):
            distance_weight = _compute_distance_weight(distances[rank], closest, by_distance)
            vote = heaps.weights[index] * distance_weight
            votes[heaps.labels[index]] += vote if rank < first_tied else vote * tie_fraction
    best = tie_weight = 0.0
    if n_unlisted:
        tie_weight = tie_fraction * _compute_distance_weight(kth_distance, closest, by_distance)
    for i in range(count):
        votes[classes[i]] += heaps.tied_weights[query, classes[i]] * tie_weight
        best = votes[classes[i]] if votes[classes[i]] > best else best
    return _break_vote_ties(buffer, classes, best)


@jit_helper(forceinline=True)
def _break_vote_ties(buffer: VoteBuffer, classes: Array, best: float) -> float:
    """Equalize tied top votes, increase those of the nearest classes, and return the maximum."""
    nearest, farthest = math.inf, 0.0
    for i in range(len(classes)):
        if buffer.votes[classes[i]] >= best * _VOTE_TIE_RATIO:
            distance = buffer.nearest[classes[i]]
            nearest = distance if distance < nearest else nearest
            farthest = distance if distance > farthest else farthest
    winning_vote = best * _VOTE_TIE_BREAK_FACTOR if nearest < farthest else best
    for i in range(len(classes)):
        if buffer.votes[classes[i]] >= best * _VOTE_TIE_RATIO:
            is_nearest = buffer.nearest[classes[i]] == nearest
            buffer.votes[classes[i]] = winning_vote if is_nearest else best
    return winning_vote


@jit_entry_point
def fill_class_votes(
    heaps: NeighborHeaps, by_distance: bool, buffer: VoteBuffer, votes: Array
) -> None:
    """Fill the zeroed ``votes``, of shape (n_queries, n_classes)."""
    for query in range(len(votes)):
        count = _list_neighbor_classes(heaps, query, buffer)
        _accumulate_votes(heaps, query, heaps.distances.shape[1], by_distance, buffer, count)
        for i in range(count):
            votes[query, buffer.classes[i]] = buffer.votes[buffer.classes[i]]


@jit_entry_point
def fill_accuracy_contributions(
    heaps: NeighborHeaps, by_distance: bool, buffer: VoteBuffer, y_true: Array, contributions: Array
) -> None:
    """Set the zeroed ``contributions[query, k - 1]`` to 1 / n_winners where ``y_true`` wins."""
    for query in range(len(y_true)):
        count = _list_neighbor_classes(heaps, query, buffer)
        if math.isnan(buffer.nearest[y_true[query]]):
            continue
        for k in range(1, contributions.shape[1] + 1):
            best = _accumulate_votes(heaps, query, k, by_distance, buffer, count)
            if best > 0 and buffer.votes[y_true[query]] == best:
                n_winners = 0
                for i in range(count):
                    n_winners += buffer.votes[buffer.classes[i]] == best
                contributions[query, k - 1] = 1 / n_winners


# Maps search distances to those whose inverses weight the votes. None gives uniform weights.
VoteWeighting = Callable[[FloatArray], FloatArray] | None


def compute_knn_probabilities(
    index: NeighborSearch,
    queries: FloatArray | None,
    k: int,
    references: ReferenceLabels,
    weighting: VoteWeighting = None,
    groups: ExclusionGroups | None = None,
) -> FloatArray:
    """Return each class's fraction of each query's vote; all zeros where no neighbor has weight."""
    vote, shape = partial(_compute_vote_fractions, weighting), (references.n_classes,)
    return index.map_nearest(queries, k, vote, shape, groups=groups, reference_labels=references)


def predict_knn_classes(
    index: NeighborSearch,
    queries: FloatArray,
    k: int,
    references: ReferenceLabels,
    weighting: VoteWeighting = None,
) -> IntArray:
    """Return the argmax of the vote, without a matrix of all queries by all classes."""
    vote = partial(_find_winning_classes, weighting)
    return index.map_nearest(queries, k, vote, (), np.intp, reference_labels=references)


def compute_knn_loo_accuracies(
    index: NeighborSearch,
    queries: FloatArray,
    groups: ExclusionGroups,
    max_k: int,
    references: ReferenceLabels,
    weighting: VoteWeighting = None,
) -> FloatArray:
    """Return the weighted leave-one-out accuracy for k = 1 to ``max_k``, from one search.

    ``groups`` holds the indices of ``queries`` among the references, and those of all references.
    """
    y_true, weights = references.labels[groups[0]], references.weights[groups[0]]
    contributions = np.zeros((len(queries), max_k))

    def store_block(rows: IntArray, heaps: NeighborHeaps) -> None:
        block, buffer = np.zeros((len(rows), max_k)), _allocate_vote_buffer(references.n_classes)
        heaps = _apply_vote_weighting(heaps, weighting)
        fill_accuracy_contributions(heaps, weighting is not None, buffer, y_true[rows], block)
        contributions[rows] = block

    index.visit_nearest(queries, max_k, store_block, reference_labels=references, groups=groups)
    return np.einsum("i,ik->k", weights, contributions) / (weights.sum() or 1)


def _compute_class_votes(weighting: VoteWeighting, heaps: NeighborHeaps) -> FloatArray:
    votes = np.zeros(heaps.tied_weights.shape)
    heaps, buffer = _apply_vote_weighting(heaps, weighting), _allocate_vote_buffer(votes.shape[1])
    fill_class_votes(heaps, weighting is not None, buffer, votes)
    return votes


def _compute_vote_fractions(weighting: VoteWeighting, heaps: NeighborHeaps) -> FloatArray:
    votes = _compute_class_votes(weighting, heaps)
    totals = votes.sum(axis=1, keepdims=True)
    return votes / np.where(totals > 0, totals, 1)


def _find_winning_classes(weighting: VoteWeighting, heaps: NeighborHeaps) -> IntArray:
    return _compute_class_votes(weighting, heaps).argmax(axis=1)


def _apply_vote_weighting(heaps: NeighborHeaps, weighting: VoteWeighting) -> NeighborHeaps:
    return heaps if weighting is None else heaps._replace(distances=weighting(heaps.distances))


def _allocate_vote_buffer(n_classes: int) -> VoteBuffer:
    return VoteBuffer(np.empty(n_classes, np.uintp), np.zeros(n_classes), np.empty(n_classes))
