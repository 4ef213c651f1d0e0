"""Coverage of queries by balls, when each reference has its own radius.

The search is reversed: the queries are indexed, and each reference searches them with its radius
as the bound.
"""

import threading
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from separa._engine.neighbor_search.index import NeighborIndex, ReferenceLabels, Traversal
from separa._engine.neighbor_search.reductions import NeighborHeaps
from separa._engine.sampling import draw_random_indices
from separa._jit.compiler import Array, jit_helper
from separa._runtime.arrays import FloatArray, IntArray
from separa._runtime.threads import split_range

_MAX_COVERAGE_ELEMENTS = 1 << 20
_MIN_PROBE_REFERENCES, _PROBE_SUBSAMPLE_RATIO = 512, 16
_NO_CLASS = -2
# A relative increment that breaks ties between equal counts, and is negligible otherwise.
_COVERAGE_TIE_BREAK = 1e-12


class CoverageState(NamedTuple):
    """The state of the coverage reduction.

    Attributes
    ----------
    labels : ndarray of shape (n_balls,)
        The class indices of the current block of balls.
    counts, min_distances : ndarray of shape (n_points, n_classes)
        The number of balls that cover each point, and the distance to their nearest center.
    """

    labels: Array
    counts: Array
    min_distances: Array


@jit_helper(forceinline=True)
def push_coverage_hit(
    state: CoverageState, ball: int, point: int, distance: float, bound: float
) -> float:
    """Record that ``ball`` covers ``point``; return the bound unchanged."""
    label = state.labels[ball]
    state.counts[point, label] += 1
    if distance < state.min_distances[point, label]:
        state.min_distances[point, label] = distance
    return bound


def finalize_coverage_votes(
    votes: FloatArray, counts: FloatArray, min_distances: FloatArray
) -> tuple[FloatArray, IntArray]:
    """Compute the results of `RadiusCoverage.compute_votes`, overwriting all three arguments.

    ``votes`` are the nearest-neighbor votes of uncovered queries; the others are from `count_hits`.
    """
    min_distances[counts < counts.max(axis=1, keepdims=True)] = np.inf
    counts *= 1 + _COVERAGE_TIE_BREAK * (min_distances == min_distances.min(axis=1, keepdims=True))
    n_covering = np.count_nonzero(counts, axis=1)
    votes[n_covering > 0] = counts[n_covering > 0]
    return votes / votes.sum(axis=1, keepdims=True), n_covering


class RadiusCoverage:
    """A closed ball around each reference.

    Parameters
    ----------
    index : NeighborIndex
        The balls' centers.
    radii : ndarray of shape (n_references,)
        A ball with a negative radius is empty.
    labels : ndarray of shape (n_references,)
        Class indices.
    n_classes : int
    """

    def __init__(
        self, index: NeighborIndex, radii: FloatArray, labels: IntArray, n_classes: int
    ) -> None:
        self.index, self.radii = index, radii
        self.reference_labels = ReferenceLabels(labels, np.ones(len(labels)), n_classes)

    def compute_votes(self, queries: FloatArray) -> tuple[FloatArray, IntArray]:
        """Count the balls that cover each of ``queries``, by class.

        Returns
        -------
        fractions : ndarray of shape (n_queries, n_classes)
            Each class's fraction of the covering balls; a tie goes to the class with the nearest
            center. For an uncovered query, the class fractions of its nearest references.
        n_covering : ndarray of shape (n_queries,)
            The number of classes with a covering ball.
        """
        parts = split_range(len(queries), _MAX_COVERAGE_ELEMENTS // self.reference_labels.n_classes)
        results = (self._compute_block_votes(queries[part]) for part in parts)
        fractions, n_covering = zip(*results, strict=True)
        return np.concatenate(fractions), np.concatenate(n_covering)

    def _compute_block_votes(self, queries: FloatArray) -> tuple[FloatArray, IntArray]:
        # Far inside a class, a query lies in thousands of its balls; finding one is sufficient.
        probed = self._probe_covering_classes(queries)
        counts, min_distances = self._count_hits_excluding(queries, probed)
        covered = np.flatnonzero(probed != _NO_CLASS)
        ambiguous = covered[counts[covered].any(axis=1)]
        counts[covered, probed[covered]] = 1
        if len(ambiguous):
            counts[ambiguous], min_distances[ambiguous] = self.count_hits(queries[ambiguous])
        votes = np.zeros(counts.shape)
        if (uncovered := ~counts.any(axis=1)).any():
            votes[uncovered] = self._count_nearest_votes(queries[uncovered])
        return finalize_coverage_votes(votes, counts, min_distances)

    def count_hits(self, queries: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return, by query and class, the count of covering balls and their minimum distance."""
        return self._count_hits_excluding(queries, np.full(len(queries), _NO_CLASS))

    @cached_property
    def _probe_subsample(self) -> tuple[IntArray, NeighborIndex]:
        """The indices of a random subsample of the references, and a search index of it."""
        n = len(self.radii)
        indices = draw_random_indices(n, n // _PROBE_SUBSAMPLE_RATIO)
        return indices, type(self.index)(self.index.references[indices], self.index.power)

    def _probe_covering_classes(self, queries: FloatArray) -> IntArray:
        """Return the class of the nearest probe if its ball covers the query, else _NO_CLASS."""
        if len(self.radii) < _MIN_PROBE_REFERENCES:
            return np.full(len(queries), _NO_CLASS)
        indices, probe_index = self._probe_subsample
        distances, probe_indices = probe_index.find_nearest(queries, 1)
        balls = indices[probe_indices[:, 0]]
        is_covered = distances[:, 0] <= self.radii[balls]
        return np.where(is_covered, self.reference_labels.labels[balls], _NO_CLASS)

    def _count_nearest_votes(self, queries: FloatArray) -> FloatArray:
        """Count, by class, the references at each query's minimum distance."""
        votes = np.empty((len(queries), self.reference_labels.n_classes))

        def store_block(rows: IntArray, heaps: NeighborHeaps) -> None:
            votes[rows] = heaps.tied_weights
            votes[rows, self.reference_labels.labels[heaps.indices[:, 0]]] += 1

        self.index.visit_nearest(queries, 1, store_block, reference_labels=self.reference_labels)
        return votes

    def _count_hits_excluding(
        self, queries: FloatArray, excluded: IntArray
    ) -> tuple[FloatArray, FloatArray]:
        """Compute `count_hits` without the balls of each query's excluded class."""
        labels, _, n_classes = self.reference_labels
        shape = len(queries), n_classes

        def create_state() -> tuple[FloatArray, FloatArray]:
            return np.zeros(shape), np.full(shape, np.inf)

        # Any ball may cover any query, so each thread has a separate state.
        states = {threading.get_ident(): create_state()}

        def search_block(rows: IntArray, traverse: Traversal) -> None:
            if (thread := threading.get_ident()) not in states:
                states[thread] = create_state()
            state = CoverageState(labels[rows], *states[thread])
            traverse(push_coverage_hit, state, self.radii[rows])

        query_index, groups = (type(self.index)(queries, self.index.power), (labels, excluded))
        query_index.reduce_neighbors(self.index.references, search_block, groups=groups)
        counts, min_distances = zip(*states.values(), strict=True)
        return reduce(np.add, counts), reduce(np.minimum, min_distances)
