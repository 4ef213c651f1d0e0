"""Find tight clusters of rows, such as the replicate measurements of one specimen.

A row's cluster ends at the rank where the distances to its nearest neighbors jump. A sample of the
rows decides whether the data has such clusters, so data without them costs no full search.
"""

from functools import lru_cache
from typing import Any

import numpy as np
from scipy import sparse
lazy from scipy.sparse.csgraph import connected_components

from separa._engine.neighbor_search.index import NeighborIndex
from separa._engine.sampling import draw_random_indices
from separa._jit.compiler import as_readonly_array
from separa._runtime.arrays import BoolArray, FloatArray, IntArray
from separa._runtime.threads import map_threads, split_range

MAX_CLUSTER_SIZE = 32
# With fewer clusters than this, they are more likely modes of the classes than specimens.
_MIN_CLUSTER_COUNT = 6
# The first sample decides most data; the second finds clusters that hold few of the rows.
_PROBE_SIZES, _SCALING_SAMPLE_SIZE = (64, 256), 500
# Ratios of consecutive neighbor distances: one that always ends a cluster, and the minimum.
_DECISIVE_DISTANCE_RATIO, _MIN_DISTANCE_RATIO = 2.5, 1.1
# In a smooth density, a jump's score has the standard exponential distribution.
_MIN_JUMP_SCORE, _MIN_MEDIAN_JUMP_SCORE = 7.0, 3.0
# In standard deviations: a difference between nearest neighbors that suggests replicates.
_MAX_REPLICATE_DIFFERENCE = 0.1
_CLUSTER_BLOCK_VALUES, _CONTINUITY_SAMPLE_SIZE, _MIN_PROJECTED_ROWS = 2**17, 64, 5000


def find_near_duplicates(
    X: FloatArray, y_encoded: IntArray, *, scale: bool = True
) -> IntArray | None:
    """Return each row's cluster id, or None if the rows show no replicate structure.

    Parameters
    ----------
    X : ndarray of shape (n_samples, n_features)
        NaN is replaced by the column's mean.
    y_encoded : ndarray of shape (n_samples,)
        Class indices. A cluster that holds much of its class is the class, not a specimen.
    scale : bool, default=True
        Whether to standardize the columns.

    Returns
    -------
    ndarray of shape (n_samples,) or None
        Consecutive ids from 0.
    """
    class_sizes = np.bincount(y_encoded)
    max_sizes = np.minimum(class_sizes // 2, np.clip(class_sizes // 4, 12, MAX_CLUSTER_SIZE))
    max_sizes = np.minimum(max_sizes, len(X) // _MIN_CLUSTER_COUNT)
    if max_sizes.max() < 2 or not X.shape[1]:
        return None
    search = _ClusterSearch(_standardize_columns(X, scale), max_sizes[y_encoded])
    probe = sample_row_indices(len(X), _PROBE_SIZES[0])
    distances, neighbors = search.find_neighbors(probe)
    if scale and (is_noisy := _find_noisy_columns(search.X, neighbors)).any():
        search = _ClusterSearch(search.X[:, ~is_noisy], search.max_sizes)
        distances, neighbors = search.find_neighbors(probe)
    for probe_size in _PROBE_SIZES:
        if len(probe) < min(probe_size, len(X)):
            probe = sample_row_indices(len(X), probe_size)
            distances, neighbors = search.find_neighbors(probe)
        search.calibrate_scores(distances)
        sizes = search.find_cluster_sizes(probe, distances)
        is_closed = search.find_closed_clusters(neighbors, sizes)
        if is_closed.sum() <= 1:
            break
        members, sizes = neighbors[is_closed], sizes[is_closed]
        if _has_replicates(y_encoded[members], sizes, len(probe)):
            return search.link_rows(members, sizes, distances[is_closed, sizes - 1])
    return None


@lru_cache(maxsize=8)
def sample_row_indices(row_count: int, sample_size: int) -> IntArray:
    """Return a fixed pseudo-random sample of the row indices, in random order."""
    return as_readonly_array(draw_random_indices(row_count, min(row_count, sample_size)))


def label_components(sources: IntArray, targets: IntArray, node_count: int) -> IntArray:
    """Return each node's connected component, given the two ends of every edge."""
    edges = sparse.coo_array(
        (np.ones(len(sources), bool), (sources, targets)), (node_count, node_count)
    )
    return connected_components(edges, directed=False)[1]


class _ClusterSearch:
    """Neighbor lists in which rank 0 is the row itself, and the clusters that they show."""

    def __init__(self, X: FloatArray, max_sizes: IntArray) -> None:
        self.X, self.max_sizes, self.index = X, max_sizes, NeighborIndex(X)
        self.n_neighbors = int(max_sizes.max()) + 1
        self.dimension, self.typical_size, self.typical_radius = 1.0, 1, 0.0

    def find_neighbors(self, row_indices: Any) -> tuple[FloatArray, IntArray]:
        """Return the rows' neighbor distances, clipped to the search radius, and indices."""
        distances, neighbors = self.index.find_nearest(self.X[row_indices], self.n_neighbors)
        return np.minimum(distances, self.index.max_distance), neighbors

    def calibrate_scores(self, distances: FloatArray) -> None:
        """Estimate the dimension m, and the cluster size if most rows have the same.

        The score m·r·log(d[r + 1] / d[r]) is exponential in a smooth density, with median log 2.
        """
        jumps = np.sort(_compute_log_jumps(distances), axis=0)
        ranks = np.arange(self.n_neighbors - 1)
        median_jumps = jumps[len(jumps) // 2]
        # Ties between distances make most jumps 0, so the scale comes from the others.
        if len(scores := (jumps * ranks)[jumps > 0]):
            self.dimension = np.log(2) / np.partition(scores, len(scores) // 2)[len(scores) // 2]
        rank = int((median_jumps * np.sqrt(ranks)).argmax())
        is_significant = self.dimension * rank * median_jumps[rank] >= _MIN_MEDIAN_JUMP_SCORE
        if is_significant and median_jumps[rank] >= np.log(_MIN_DISTANCE_RATIO) / 2:
            self.typical_size = rank + 1
            self.typical_radius = 2 * float(np.median(distances[:, rank]))

    def find_cluster_sizes(self, row_indices: Any, distances: FloatArray) -> IntArray:
        """Return the number of rows before each row's jump; 1 where there is none."""
        jumps, ranks = _compute_log_jumps(distances), np.arange(self.n_neighbors - 1)
        jumps[ranks >= self.max_sizes[row_indices, None]] = 0
        decisive_ranks = (ranks * (jumps >= np.log(_DECISIVE_DISTANCE_RATIO))).max(axis=1)
        best_ranks = (jumps * np.sqrt(ranks)).argmax(axis=1)
        best_jump = jumps[np.arange(len(jumps)), best_ranks]
        is_significant = self.dimension * best_ranks * best_jump >= _MIN_JUMP_SCORE
        best_ranks[~is_significant | (best_jump < np.log(_MIN_DISTANCE_RATIO))] = 0
        # Where replication is the design, a cluster that touches another has the typical size too.
        typical_sizes = (distances[:, : self.typical_size] <= self.typical_radius).sum(axis=1)
        typical_sizes[self.max_sizes[row_indices] < self.typical_size] = 1
        return np.maximum(
            typical_sizes, 1 + np.where(decisive_ranks > 0, decisive_ranks, best_ranks)
        )

    def find_closed_clusters(self, neighbors: IntArray, sizes: IntArray) -> BoolArray:
        """Return a mask of the rows whose farthest cluster member has the same cluster."""
        is_closed = sizes > 1
        if is_closed.sum() > 1:
            members, sizes = neighbors[is_closed, : sizes.max()], sizes[is_closed]
            farthest = members[np.arange(len(members)), sizes - 1]
            other_members = self.index.find_nearest(self.X[farthest], members.shape[1])[1]
            is_member = np.arange(members.shape[1]) < sizes[:, None]
            is_closed[is_closed] = ((members - other_members) * is_member).sum(axis=1) == 0
        return is_closed

    def link_rows(
        self, probe_neighbors: IntArray, probe_sizes: IntArray, radii: FloatArray
    ) -> IntArray | None:
        """Return the connected components of the pairs that lie in each other's clusters."""
        row_count = len(self.X)
        # The bound lets the search prune, and is far enough to show a decisive jump.
        self.index.max_distance = 1.5 * _DECISIVE_DISTANCE_RATIO * float(np.quantile(radii, 0.95))
        self.n_neighbors = min(self.n_neighbors, 2 * int(probe_sizes.max()) + 1)
        farthest = probe_neighbors[np.arange(len(probe_sizes)), probe_sizes - 1]
        distances, neighbors = self._find_all_neighbors(probe_neighbors[:, 0], farthest)
        sizes = self.find_cluster_sizes(slice(None), distances)
        is_member = (np.arange(self.n_neighbors) < sizes[:, None]) | (distances == 0)
        is_member &= neighbors < row_count
        is_edge = is_member & (neighbors > np.arange(row_count)[:, None])
        sources, targets = np.nonzero(is_edge)[0], neighbors[is_edge]
        is_mutual = (np.where(is_member, neighbors, -1)[targets] == sources[:, None]).any(axis=1)
        clusters = label_components(sources[is_mutual], targets[is_mutual], row_count)
        # A long chain is a continuum, such as a dense region, and not one specimen.
        is_chain = np.bincount(clusters)[clusters] > 2 * self.max_sizes.clip(1) - 1
        clusters[is_chain] = row_count + np.flatnonzero(is_chain)
        clusters = np.unique(clusters, return_inverse=True)[1]
        return clusters if clusters.max() + 1 < row_count else None

    def _find_all_neighbors(
        self, probe: IntArray, farthest: IntArray
    ) -> tuple[FloatArray, IntArray]:
        """Search a projection in which ``probe`` rows still find ``farthest``, else all columns.

        An exact search in many dimensions takes quadratic time, which tight clusters do not need.
        """
        row_count, column_count = self.X.shape
        for dimension in (4, 8, 16, 32) if row_count >= _MIN_PROJECTED_ROWS else ():
            if 2 * dimension > column_count:
                break
            basis = np.linalg.qr(np.random.default_rng(0).normal(size=(column_count, dimension)))[0]
            index = NeighborIndex(projected := self.X @ basis.astype(np.float32))
            offsets = projected[probe] - projected[farthest]
            index.max_distance = 2 * float(np.linalg.norm(offsets, axis=1).max())
            # Half the neighbors must suffice in the sample, so that all do in the rest.
            neighbors = index.find_nearest(projected[probe], self.n_neighbors // 2 + 1)[1]
            if (neighbors == farthest[:, None]).any(axis=1).mean() >= 0.97:
                return self._rerank_neighbors(index.find_nearest(projected, self.n_neighbors)[1])
        return self.find_neighbors(slice(None))

    def _rerank_neighbors(self, neighbors: IntArray) -> tuple[FloatArray, IntArray]:
        """Sort each row's candidate neighbors by their distance in all columns."""
        distances = np.empty(neighbors.shape)

        def rerank_block(block: slice) -> None:
            offsets = self.X.take(neighbors[block], axis=0, mode="clip") - self.X[block, None]
            squares = np.where(neighbors[block] < len(self.X), np.vecdot(offsets, offsets), np.inf)
            order = squares.argsort(axis=1)
            distances[block] = np.sqrt(np.take_along_axis(squares, order, axis=1))
            neighbors[block] = np.take_along_axis(neighbors[block], order, axis=1)

        block_size = 1 + _CLUSTER_BLOCK_VALUES // self.X.shape[1]
        map_threads(rerank_block, split_range(len(self.X), block_size))
        return np.minimum(distances, self.index.max_distance), neighbors


def _has_replicates(neighbor_classes: IntArray, sizes: IntArray, probe_size: int) -> bool:
    """Return whether most rows are clustered, or members agree in class more than neighbors."""
    if len(sizes) >= 0.7 * probe_size:
        return True
    indices = np.arange(len(sizes))
    inside_agrees = neighbor_classes[indices, sizes - 1] == neighbor_classes[:, 0]
    outside_agrees = neighbor_classes[indices, sizes] == neighbor_classes[:, 0]
    gains, losses = (inside_agrees > outside_agrees).sum(), (inside_agrees < outside_agrees).sum()
    is_significant = gains - losses > 3 * np.sqrt(gains + losses)  # McNemar's test
    return bool(is_significant and inside_agrees.mean() >= 0.9)


def _find_noisy_columns(X: FloatArray, neighbors: IntArray) -> BoolArray:
    """Return a mask of the few columns, such as a room temperature, in which replicates differ."""
    differences = np.abs(X[neighbors[:, 0]] - X[neighbors[:, 1]])
    medians = np.partition(differences, len(differences) // 2, axis=0)[len(differences) // 2]
    is_tight = (medians > 0) & (medians < _MAX_REPLICATE_DIFFERENCE)
    is_replicated = is_tight.sum() >= max(3, len(medians) / 2)
    return is_replicated & (medians > 3 * _MAX_REPLICATE_DIFFERENCE)


def _compute_log_jumps(distances: FloatArray) -> FloatArray:
    """Return log(d[r + 1] / d[r]), or 0 where d[r] is 0: identical rows have their own rule."""
    inner, outer = distances[:, :-1], distances[:, 1:]
    return np.log(np.divide(outer, inner, out=np.ones(inner.shape), where=inner > 0))


def _standardize_columns(X: FloatArray, scale: bool) -> FloatArray:
    """Return finite, centered float32 rows."""
    with np.errstate(all="ignore"):
        sample = X[sample_row_indices(len(X), _SCALING_SAMPLE_SIZE)].astype(np.float64)
        is_finite = np.isfinite(sample)
        counts = is_finite.sum(axis=0)
        means = np.where(is_finite, sample, 0).sum(axis=0) / counts
        stds = np.sqrt((np.where(is_finite, sample - means, 0) ** 2).sum(axis=0) / counts)
        factors = np.where(stds > 1e-13 * np.abs(means), 1 / stds, 0) if scale else 1
        # Replicates differ in their number, so discrete columns count only for lack of others.
        head = np.sort(sample[:_CONTINUITY_SAMPLE_SIZE], axis=0)
        is_continuous = (head[1:] > head[:-1]).sum(axis=0) >= min(12, len(head) // 2)
        if scale and is_continuous.sum() >= max(3, X.shape[1] / 2):
            factors = factors * is_continuous
        result = np.empty(X.shape, np.float32)

        def fill_block(block: slice) -> None:
            values = result[block]
            np.multiply(X[block] - means, factors, out=values, casting="same_kind")
            if not np.isfinite(values).all():
                values[~np.isfinite(values)] = 0

        map_threads(fill_block, split_range(len(X), max(64, _CLUSTER_BLOCK_VALUES // X.shape[1])))
    return result
