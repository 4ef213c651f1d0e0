"""Approximate search by inverted file: a query searches its nearest representative's group."""

from collections.abc import Callable
from typing import Any

import numpy as np

from separa._engine.neighbor_search.index import (
    NO_REFERENCE_LABELS,
    ExclusionGroups,
    NeighborIndex,
    ReferenceLabels,
)
from separa._engine.neighbor_search.reductions import NeighborHeaps
from separa._engine.sampling import select_subsample
from separa._engine.scatter.statistics import compute_scatter, split_indices_by_class
from separa._runtime.arrays import FloatArray, IntArray
from separa._runtime.threads import map_threads

_SAMPLE_ROWS_PER_GROUP = 32
_N_CENTERING_ITERATIONS = 4
_N_RECALL_QUERIES = 500


class InvertedFileIndex(NeighborIndex):
    """An approximate index that partitions the references by their nearest representative.

    A query whose group has too few references for k neighbors is searched exactly.

    Parameters
    ----------
    references : ndarray of shape (n_references, n_features)
    power : float
        The Minkowski power, or 0 for the Hamming distance.
    representatives : ndarray of shape (n_groups, n_features)
    """

    def __init__(self, references: FloatArray, power: float, representatives: FloatArray) -> None:
        super().__init__(references, power)
        self._representatives = NeighborIndex(representatives, power)
        self._members = self._assign_to_groups(self.references)
        self._indexes = [NeighborIndex(self.references[rows], power) for rows in self._members]

    def __reduce__(self) -> tuple[Any, ...]:
        return InvertedFileIndex, (self.references, self.power, self._representatives.references)

    def visit_nearest(
        self,
        queries: FloatArray | None,
        k: int,
        visit: Callable[[IntArray, NeighborHeaps], None],
        *,
        groups: ExclusionGroups | None = None,
        reference_labels: ReferenceLabels = NO_REFERENCE_LABELS,
    ) -> None:
        all_indices = np.arange(len(self.references))
        if queries is None:
            queries, groups = self.references, groups or (all_indices, all_indices)
        query_indices = self._assign_to_groups(queries)

        def search_group(group: int) -> None:
            rows, members, index = query_indices[group], self._members[group], self._indexes[group]
            if len(members) < k + (groups is not None):
                members, index = all_indices, self

            def visit_renumbered(local_rows: IntArray, heaps: NeighborHeaps) -> None:
                indices = members[heaps.indices]
                labels, weights = reference_labels.labels, reference_labels.weights
                heaps = heaps._replace(indices=indices, labels=labels, weights=weights)
                visit(rows[local_rows], heaps)

            NeighborIndex.visit_nearest(
                index,
                queries[rows],
                k,
                visit_renumbered,
                groups=groups and (groups[0][rows], groups[1][members]),
                reference_labels=reference_labels.take_rows(members),
            )

        nonempty_groups = [group for group, rows in enumerate(query_indices) if len(rows)]
        map_threads(search_group, nonempty_groups, title="Searching the nearest groups")

    def estimate_recall(self, k: int) -> float:
        """Estimate the fraction of the true k neighbors found, by leave-one-out on a subsample."""
        k = min(k, len(self.references) - 1)
        if k < 1:
            return 1.0
        rows = select_subsample(self.references, _N_RECALL_QUERIES)
        queries, groups = self.references[rows], (rows, np.arange(len(self.references)))
        exact_index = NeighborIndex(self.references, self.power)
        radii = exact_index.find_nearest(queries, k, groups=groups)[0][:, -1:]
        return float((self.find_nearest(queries, k, groups=groups)[0] <= radii).mean())

    def _assign_to_groups(self, rows: FloatArray) -> list[IntArray]:
        nearest = self._representatives.find_nearest(rows, 1)[1][:, 0]
        return split_indices_by_class(nearest, len(self._representatives.references))


def choose_representatives(references: FloatArray, n_groups: int, power: float) -> FloatArray:
    """Sample rows and refine them by Lloyd iterations, except for bits, which have no mean."""
    sample = references[select_subsample(references, _SAMPLE_ROWS_PER_GROUP * n_groups)]
    representatives = np.unique(sample[select_subsample(sample, n_groups)], axis=0)
    for _ in range(_N_CENTERING_ITERATIONS if power else 0):
        nearest = NeighborIndex(representatives, power).find_nearest(sample, 1)[1][:, 0]
        group_ids = np.unique(nearest, return_inverse=True)[1]
        representatives = compute_scatter(sample, group_ids, covariance_type="diagonal").means
    return representatives
