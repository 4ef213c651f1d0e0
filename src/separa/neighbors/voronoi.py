"""Instance selection by the Voronoi, Gabriel or relative neighborhood graph."""

import math
from dataclasses import KW_ONLY

import numpy as np

from separa._base.constraints import StringOptions, parameter
from separa._base.estimator import estimator
from separa._engine.duplicates import find_unique_rows
from separa._engine.neighbor_search.index import NeighborIndex
from separa._engine.neighbor_search.tree import build_kd_tree, merge_boxes
from separa._engine.sampling import estimate_column_medians, take_strided_rows
from separa._jit.compiler import as_readonly_array
from separa._runtime import progress
from separa._runtime.arguments import format_argument
from separa._runtime.arrays import BoolArray, FloatArray, IntArray, LabelArray
from separa._runtime.threads import map_threads, split_range
from separa.neighbors.delaunay import (
    create_delaunay_mesh,
    insert_delaunay_points,
    mark_mixed_simplices,
)
from separa.neighbors.editing import Editor
from separa.neighbors.proximity_graphs import (
    LabeledTree,
    create_edge_test_state,
    mark_proximity_boundary,
)
from separa.neighbors.voronoi_adjacency import create_voronoi_cell_state, mark_voronoi_boundary

_AFFINE_HULL_SAMPLE_ROWS = 256
_AFFINE_HULL_TOLERANCE = 1e-13
# With fewer points, every walk across the triangulation is short without sorting.
_MIN_SPATIAL_SORT_POINTS = 500
_DELAUNAY_BATCH_SIZE = 20_000
_MAX_VORONOI_ROWS, _MAX_VORONOI_ROWS_3D = 10_000, 500_000


def find_boundary_samples(
    X: FloatArray, y_encoded: IntArray, graph: str, power: float
) -> BoolArray:
    """Return a mask of the rows with a neighbor of another class, or of the first if one class.

    Duplicate rows form one site, which the first represents. If their labels differ they vote
    together, so the site counts as a class of its own and all of its rows are kept.
    """
    X = np.asarray(X, np.float64)
    first_indices, sites = find_unique_rows(X)
    labels = y_encoded[first_indices]
    is_mixed = np.zeros(len(first_indices), bool)
    is_mixed[sites[y_encoded != labels[sites]]] = True
    labels[is_mixed] = y_encoded.max() + 1 + np.arange(np.count_nonzero(is_mixed))
    kept = is_mixed[sites]
    if labels.min() == labels.max():
        kept[0] = True
        return kept
    points: FloatArray = X[first_indices]
    del X
    # Scaling by a power of two is exact, and keeps squares in range.
    np.ldexp(points, -math.frexp(max(points.max(), -points.min()))[1], out=points)
    if graph == "voronoi":
        points = project_to_affine_hull(points)
        if (boundary := _find_delaunay_boundary(points, labels)) is not None:
            kept[first_indices[boundary]] = True
            return kept
    tree, order = _build_labeled_tree(points, labels, power)
    del points
    kept[first_indices[order[_find_boundary_sites(tree, graph)]]] = True
    return kept


def project_to_affine_hull(points: FloatArray) -> FloatArray:
    """Return the points in coordinates of their affine hull, if a subsample shows it is smaller."""
    varies = (points != points[0]).any(axis=0)
    points = points if varies.all() or not varies.any() else points[:, varies]
    sample = take_strided_rows(points, _AFFINE_HULL_SAMPLE_ROWS)
    origin = estimate_column_medians(sample, _AFFINE_HULL_SAMPLE_ROWS)
    origin = sample[np.abs(sample - origin).sum(axis=1).argmin()]
    _, singular_values, basis = np.linalg.svd(sample - origin, full_matrices=False)
    basis = basis[singular_values > 10 * _AFFINE_HULL_TOLERANCE * singular_values[0]]
    if not 0 < len(basis) < min(points.shape[1], _AFFINE_HULL_SAMPLE_ROWS // 4):
        return points
    offsets = points - origin
    projected = offsets @ basis.T
    magnitudes = np.abs(offsets).max(axis=1)
    scales = magnitudes + np.median(magnitudes) + np.abs(origin).max()
    residuals = np.abs(offsets - projected @ basis).max(axis=1)
    return projected if (residuals <= _AFFINE_HULL_TOLERANCE * scales).all() else points


def _find_delaunay_boundary(points: FloatArray, labels: IntArray) -> IntArray | None:
    """Return the points on Delaunay edges between classes, or None unless generic in 2D or 3D."""
    n, d = points.shape
    if not (2 <= d <= 3 and n > d):
        return None
    order = np.arange(n)
    if n >= _MIN_SPATIAL_SORT_POINTS:
        order = build_kd_tree(points, 2.0, leaf_size=64).order[:n]
    # Inserting in rounds of increasing size, each covering all the data, keeps the cavities small.
    ranks = np.arange(1, n + 1)
    rounds = -np.bitwise_count(ranks ^ (ranks - 1)).view(np.int8) // 3
    order = order[np.argsort(rounds, kind="stable")]
    ordered, mesh = as_readonly_array(points.take(order, axis=0)), create_delaunay_mesh(n, d)
    with progress.track_task("Editing", n - d) as advance:
        for part in split_range(n - d, _DELAUNAY_BATCH_SIZE):
            if not insert_delaunay_points(ordered, mesh, d + part.start, d + part.stop):
                return None
            advance(part.stop - part.start)
    kept = np.zeros(n, bool)
    mark_mixed_simplices(mesh, d, labels[order], kept)
    return order[kept]


def _build_labeled_tree(
    points: FloatArray, labels: IntArray, power: float
) -> tuple[LabeledTree, IntArray]:
    """Return the tree, and the index of the point at each of its positions."""
    tree = build_kd_tree(points, 2.0, leaf_size=64)
    order = tree.order[: len(points)]
    labels = labels[order]
    min_labels, max_labels = np.empty((2, len(tree.leaf_ranges), 1))
    is_leaf = tree.leaf_ranges[:, 1] - tree.leaf_ranges[:, 0] == 1
    starts = tree.leaf_ranges[is_leaf, 0] * tree.leaf_size
    min_labels[is_leaf, 0] = np.minimum.reduceat(labels, starts)
    max_labels[is_leaf, 0] = np.maximum.reduceat(labels, starts)
    merge_boxes(tree.leaf_ranges, min_labels, max_labels)
    pure_labels = np.where(min_labels == max_labels, min_labels, -1).astype(np.intp).ravel()
    splits = tree.leaf_size, tree.leaf_ranges, tree.split_axes, tree.split_values
    nodes = *splits, tree.low, tree.high, pure_labels
    return LabeledTree(as_readonly_array(points[order]), labels, power, *nodes), order


def _find_boundary_sites(tree: LabeledTree, graph: str) -> BoolArray:
    n, d = tree.points.shape
    index, all_indices = NeighborIndex(tree.points, tree.power), np.arange(n)
    kept, nearest_enemies = np.zeros(n, bool), np.full(n, -1)
    # In high dimensions boxes prune little, but the nearest enemy decides most samples.
    if d > 3 and n > 2:
        nearest_enemies = index.find_nearest(None, 1, groups=(tree.labels, tree.labels))[1][:, 0]
        if graph != "relative" and tree.power == 2:
            is_edge = _has_empty_ball(index, nearest_enemies)
            kept[is_edge] = kept[nearest_enemies[is_edge]] = True
    undecided = np.flatnonzero(~kept)
    n_neighbors = min(n - 1, 6 * d, 32)

    def mark_block(part: slice) -> None:
        indices = undecided[part]
        queries, groups = tree.points[indices], (indices, all_indices)
        lengths, neighbors = index.find_nearest(queries, n_neighbors, groups=groups)
        is_enemy = tree.labels[neighbors] != tree.labels[indices, None]
        first_enemies = neighbors[np.arange(len(indices)), is_enemy.argmax(axis=1)]
        enemies = np.where(is_enemy.any(axis=1), first_enemies, nearest_enemies[indices])
        if graph == "voronoi":
            cell = create_voronoi_cell_state(tree)
            mark_voronoi_boundary(tree, cell, indices, neighbors, enemies, kept)
        else:
            state = create_edge_test_state(tree, graph == "gabriel")
            mark_proximity_boundary(tree, state, indices, lengths, neighbors, enemies, kept)

    map_threads(mark_block, split_range(len(undecided), 2048 if d <= 3 else 128), title="Editing")
    return kept


def _has_empty_ball(index: NeighborIndex, partners: IntArray) -> BoolArray:
    """Return whether no other point is in or near the ball spanned by a point and its partner."""
    points = index.references
    midpoints = (points + points[partners]) / 2
    distances, nearest = index.find_nearest(midpoints, 3)
    pairs = np.column_stack([np.arange(len(points)), partners])
    rounding = 1e-15 * math.sqrt(points.shape[1])
    are_nearest = (np.sort(nearest[:, :2]) == np.sort(pairs)).all(axis=1)
    return are_nearest & (distances[:, 2] > distances[:, 1] * (1 + 1e-9) + rounding)


@estimator
class VoronoiEditor(Editor):
    """Voronoi editing, which keeps exactly the samples that have a neighbor of another class.

    With the Voronoi graph, the 1-nearest-neighbor rule makes the same predictions everywhere, apart
    from ties. From about five dimensions, nearly every cell touches another class and few samples
    are removed. The other graphs keep fewer samples and have no size limit, but may move the
    decision boundary.

    Parameters
    ----------
    graph : {"voronoi", "gabriel", "relative"}, default "voronoi"
        The rule by which samples i and j are neighbors:

        - "voronoi": their Voronoi cells share a face. This supports up to 10,000 samples, or
          500,000 that span at most three dimensions.
        - "gabriel": no sample l has d(i, l)² + d(j, l)² < d(i, j)².
        - "relative": no sample l has max(d(i, l), d(j, l)) < d(i, j).
    metric : str, default "minkowski"
        The distance: "euclidean", "manhattan", "chebyshev", "minkowski", "mahalanobis" (with the
        training covariance), "angle" (in radians) or "hamming" (a count, on values 0 and 1).
    p : float, default 2
        The exponent of the "minkowski" metric, at least 1. At 2, it is the Euclidean distance.
    device : {"cpu", "cuda"}, default "cpu"
        Accepted for consistency with the other estimators. The computation always runs on the CPU.

    Attributes
    ----------
    sample_indices_ : ndarray of shape (n_kept,)
        The indices of the kept samples, in increasing order.
    references_ : ndarray of shape (n_kept, n_coordinates)
        The kept samples, transformed for the metric.
    centre_, whitening_ : ndarray or None
        For "mahalanobis", the origin of shape (n_features,) and the whitening matrix of shape
        (n_features, n_coordinates). None for the other metrics.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The feature names seen in `fit`, if X had string column names.

    See Also
    --------
    HartCondenser : Keeps fewer samples, and preserves only the training set's predictions.
    WilsonEditor : Removes mislabeled samples.

    Notes
    -----
    "voronoi" requires bisectors that are hyperplanes, which excludes "manhattan", "chebyshev" and
    "minkowski" with p ≠ 2. For "angle" and "hamming", the graph is the Euclidean graph of the unit
    vectors or of the bits, which have the same nearest neighbors.

    Of duplicate rows in one class, only the first can be kept. Duplicate rows with different labels
    are all kept, as are their neighbors. If there is only one class, one sample is kept.

    References
    ----------
    R. O. Duda, P. E. Hart and D. G. Stork, "Pattern Classification", 2nd edition, Wiley, 2001.

    Examples
    --------
    >>> X = [[0], [1], [2], [3], [4], [5]]
    >>> VoronoiEditor().fit(X, [0, 0, 0, 1, 1, 1]).sample_indices_
    array([2, 3])
    """

    _: KW_ONLY
    graph: str = parameter("voronoi", StringOptions("voronoi", "gabriel", "relative"))

    def _select_samples(self, X: FloatArray, classes: LabelArray, y_encoded: IntArray) -> BoolArray:
        assert isinstance(self._index, NeighborIndex)
        points, power = self._index.references, self._index.power
        if self.metric == "hamming":
            points, power = X, 2.0
        if self.graph == "voronoi":
            if power != 2:
                raise ValueError(
                    f"{format_argument('graph', 'voronoi')} requires a Euclidean metric; got "
                    f"{format_argument('metric', self.metric)} (p={power:g}). Use "
                    f"{format_argument('metric', 'euclidean')}, {_format_alternatives()}."
                )
            _check_voronoi_size(points)
        return find_boundary_samples(points, y_encoded, self.graph, power)


def _check_voronoi_size(points: FloatArray) -> None:
    n_samples, n_features = points.shape
    if n_samples <= _MAX_VORONOI_ROWS:
        return
    # Testing a subsample first rejects most data cheaply.
    hulls = (project_to_affine_hull(part.astype(np.float64)) for part in (points[::97], points))
    if n_samples > _MAX_VORONOI_ROWS_3D or any(hull.shape[1] > 3 for hull in hulls):
        raise ValueError(
            f"graph='voronoi' supports up to {_MAX_VORONOI_ROWS:,} samples, or "
            f"{_MAX_VORONOI_ROWS_3D:,} that span at most three dimensions; got "
            f"n_samples={n_samples:,}, n_features={n_features}. Use {_format_alternatives()}."
        )


def _format_alternatives() -> str:
    gabriel, relative = (format_argument("graph", name) for name in ("gabriel", "relative"))
    return f"{gabriel}, {relative} or Hart's condensing"
