"""The balanced k-d tree over the references, with its leaves encoded as filter panels."""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from separa._engine.distances.tile import allocate_panels, get_panel_width
from separa._engine.neighbor_search.filters import DISTANCE_FILTERS
from separa._jit.compiler import Array, as_readonly_array, jit_entry_point, jit_helper
from separa._runtime.arrays import FloatArray
from separa._runtime.threads import get_thread_count, map_threads, split_range

_SPLIT_SAMPLE_SIZE = 32
# Threads are faster from about this many coordinates.
_MIN_THREADED_TREE_VALUES = 50_000
_FAR_CLUSTER_SAMPLE_SIZE = 48
# Its multiples modulo 1 are evenly distributed, and do not alias with a periodic row order.
_INVERSE_GOLDEN_RATIO = (5**0.5 - 1) / 2


class KDTree(NamedTuple):
    """A k-d tree in preorder: a node's left child follows it, and a subtree is a range of nodes.

    A *position* is an index into ``order``.

    Attributes
    ----------
    n_rows : int
    leaf_size : int
        The number of rows in each leaf but the last; a multiple of the panel width.
    order : ndarray of shape (n_positions,)
        The reference at each position, padded to full panels.
    leaf_ranges : ndarray of shape (n_nodes, 2)
        Each node's leaves, as (start, stop).
    split_axes, split_values : ndarray of shape (n_nodes,)
        The coordinate and the value at which each node is split.
    low, high : ndarray of shape (n_nodes, n_features)
        Each node's bounding box.
    centers, leaf_scales : ndarray of shape (n_leaves, n_features) and (n_leaves,)
        The origin and the gain of each leaf's encoding.
    panels, scales, squared_norms : ndarray
        The results of the filter's ``encode_row`` for each position.
    """

    n_rows: int
    leaf_size: int
    order: Array
    leaf_ranges: Array
    split_axes: Array
    split_values: Array
    low: Array
    high: Array
    centers: Array
    leaf_scales: Array
    panels: Array
    scales: Array
    squared_norms: Array


@jit_helper(forceinline=True)
def get_right_child(leaf_ranges: Array, node: int) -> int:
    """Return a node's right child, which follows the left subtree's 2 * n_leaves - 1 nodes."""
    return node + 2 * (leaf_ranges[node + 1, 1] - leaf_ranges[node, 0])


@jit_helper(forceinline=True)
def get_leaf_offset(tree: KDTree, leaf: int) -> int:
    """Return the first position of ``leaf``, or ``n_rows`` for a leaf past the last."""
    stop = leaf * tree.leaf_size
    return stop if stop < tree.n_rows else tree.n_rows


@jit_entry_point
def split_nodes(
    tree: KDTree, points: Array, keys: Array, sums: Array, first_node: int, stop_node: int
) -> None:
    """Split a range of nodes, each at the median of its widest coordinate."""
    for node in range(first_node, stop_node):
        first, last = tree.leaf_ranges[node, 0], tree.leaf_ranges[node, 1]
        if last - first == 1:
            continue
        middle = (first + last + 1) // 2
        tree.leaf_ranges[node + 1, 0], tree.leaf_ranges[node + 1, 1] = first, middle
        right = get_right_child(tree.leaf_ranges, node)
        tree.leaf_ranges[right, 0], tree.leaf_ranges[right, 1] = middle, last

        start, stop = first * tree.leaf_size, get_leaf_offset(tree, last)
        rows, values = tree.order[start:stop], keys[start:stop]
        axis = _choose_split_axis(points, rows, sums)
        for i in range(len(rows)):
            values[i] = points[np.uint32(rows[i]), axis]
        tree.split_axes[node] = axis
        tree.split_values[node] = quickselect(values, rows, (middle - first) * tree.leaf_size)


@jit_helper
def _choose_split_axis(points: Array, rows: Array, sums: Array) -> int:
    """Return a sample's widest axis by absolute differences, which resist outliers."""
    for j in range(len(sums)):
        sums[j] = 0.0
    for i in range(_SPLIT_SAMPLE_SIZE):
        a = rows[i * len(rows) // (2 * _SPLIT_SAMPLE_SIZE)]
        b = rows[(i + _SPLIT_SAMPLE_SIZE) * len(rows) // (2 * _SPLIT_SAMPLE_SIZE)]
        c = rows[(i + 1) * len(rows) // (2 * _SPLIT_SAMPLE_SIZE)]
        for j in range(len(sums)):
            sums[j] += abs(points[a, j] - points[b, j]) + abs(points[a, j] - points[c, j])
    widest = 0
    for j in range(len(sums)):
        if sums[j] > sums[widest]:
            widest = j
    return widest


@jit_helper(forceinline=True)
def _select_min(a: float, b: float) -> float:
    return a if a < b else b


@jit_helper(forceinline=True)
def _select_max(a: float, b: float) -> float:
    return a if a > b else b


@jit_helper(forceinline=True)
def _select_median_of_three(a: float, b: float, c: float) -> float:
    low, high = (a, b) if a < b else (b, a)
    return low if c < low else high if c > high else c


@jit_helper
def quickselect(values: Array, rows: Array, rank: int) -> float:
    """Partition ``values`` and ``rows`` at ``rank``; return a value that separates the parts."""
    start, stop, seed = 0, len(values), 1
    while True:
        seed = (seed * 48271) % 2147483647  # random pivots, so no input order is a worst case
        third = (stop - start) // 3
        first = start + ((seed * third) >> 31)
        a, b, c = values[first], values[first + third], values[first + 2 * third]
        pivot = _select_median_of_three(a, b, c)
        boundary = start + _partition_by_pivot(values[start:stop], rows[start:stop], pivot, False)
        if boundary == start:
            boundary += _partition_by_pivot(values[start:stop], rows[start:stop], pivot, True)
            if boundary >= rank:
                return pivot
        if boundary == rank:
            return pivot
        start, stop = (boundary, stop) if boundary < rank else (start, boundary)


@jit_helper(forceinline=True)
def _partition_by_pivot(values: Array, rows: Array, pivot: float, include_equal: bool) -> int:
    """Move the values below ``pivot`` to the front without branching; return their count."""
    n_moved = np.uint64(0)
    for i in range(len(values)):
        value, row = values[i], rows[i]
        values[i], rows[i] = values[n_moved], rows[n_moved]
        values[n_moved], rows[n_moved] = value, row
        n_moved += np.uint64(value <= pivot if include_equal else value < pivot)
    return int(np.int64(n_moved))


@jit_helper
def _compute_leaf_geometry(tree: KDTree, points: Array, node: int, rows: Array) -> None:
    """Set a leaf's bounding box, center and scale."""
    low, high, leaf = tree.low[node], tree.high[node], tree.leaf_ranges[node, 0]
    for j in range(len(low)):
        low[j], high[j] = math.inf, -math.inf
    last = len(rows) - 1
    for i in range(0, len(rows), 4):  # four rows per iteration save most of the stores
        w, x = points[rows[i]], points[rows[min(i + 1, last)]]
        y, z = points[rows[min(i + 2, last)]], points[rows[min(i + 3, last)]]
        for j in range(len(low)):
            smallest = _select_min(_select_min(w[j], x[j]), _select_min(y[j], z[j]))
            low[j] = _select_min(smallest, low[j])
            largest = _select_max(_select_max(w[j], x[j]), _select_max(y[j], z[j]))
            high[j] = _select_max(largest, high[j])
    a, b, c = rows[len(rows) // 4], rows[len(rows) // 2], rows[3 * len(rows) // 4]
    extent = 1e-300
    for j in range(len(low)):
        # Unlike a mean, a median is robust to an outlier.
        tree.centers[leaf, j] = _select_median_of_three(points[a, j], points[b, j], points[c, j])
        extent = _select_max(high[j] - low[j], extent)
    tree.leaf_scales[leaf] = 1 / extent if extent < 1e300 else math.nan


@cache
def compile_leaf_packing(power: float) -> Any:
    """Compile a loop that encodes the leaves in a range of nodes, for the filter of ``power``.

    It first sets their boxes if ``set_geometry``, and fills only the panels in ``panel_range``.
    """
    encode = DISTANCE_FILTERS[power].encode_row

    @jit_entry_point
    def pack_leaves(
        tree: KDTree,
        points: Array,
        offsets: Array,
        quantized: Array,
        nodes: tuple[int, int],
        set_geometry: bool,
        panel_range: tuple[int, int],
    ) -> None:
        width = tree.panels.shape[2]
        for node in range(nodes[0], nodes[1]):
            leaf = tree.leaf_ranges[node, 0]
            if tree.leaf_ranges[node, 1] - leaf > 1:
                continue
            start, stop = leaf * tree.leaf_size, get_leaf_offset(tree, leaf + 1)
            if set_geometry:
                _compute_leaf_geometry(tree, points, node, tree.order[start:stop])
            panel, lane = max(start // width, panel_range[0]), 0
            for position in range(panel * width, min(stop, panel_range[1] * width)):
                row, gain = points[tree.order[position]], tree.leaf_scales[leaf]
                _, scale, squared_norm = encode(row, tree.centers[leaf], gain, offsets, quantized)
                tree.scales[position], tree.squared_norms[position] = scale, squared_norm
                for j in range(len(quantized)):
                    tree.panels[panel, j, lane] = quantized[j]
                panel, lane = (panel + 1, 0) if lane + 1 == width else (panel, lane + 1)

    return pack_leaves


@jit_entry_point
def merge_boxes(leaf_ranges: Array, low: Array, high: Array) -> None:
    """Set each internal node's bounding box to the union of its children's."""
    for node in range(len(leaf_ranges) - 1, -1, -1):
        if leaf_ranges[node, 1] - leaf_ranges[node, 0] > 1:
            a, b = node + 1, get_right_child(leaf_ranges, node)
            for j in range(low.shape[1]):
                low[node, j] = _select_min(low[a, j], low[b, j])
                high[node, j] = _select_max(high[a, j], high[b, j])


@jit_entry_point
def find_start_nodes(tree: KDTree, points: Array, min_rows: int, start_nodes: Array) -> None:
    """Find, for each point, the smallest node on its path with at least ``min_rows`` rows."""
    for i in range(len(points)):
        node = 0
        while tree.leaf_ranges[node, 1] - tree.leaf_ranges[node, 0] > 1:
            is_right = points[i, tree.split_axes[node]] >= tree.split_values[node]
            child = node + 1 + is_right * (get_right_child(tree.leaf_ranges, node) - node - 1)
            first, last = tree.leaf_ranges[child, 0], tree.leaf_ranges[child, 1]
            if get_leaf_offset(tree, last) - first * tree.leaf_size < min_rows:
                break
            node = child
        start_nodes[i] = node


def build_kd_tree(points: FloatArray, power: float, leaf_size: int | None = None) -> KDTree:
    """Build a k-d tree, using all threads.

    Parameters
    ----------
    points : ndarray of shape (n_rows, n_features)
    power : float
        The key in ``DISTANCE_FILTERS`` of the filter that encodes the leaves.
    leaf_size : int, optional
        A multiple of 64. By default it is chosen from the data.

    Returns
    -------
    KDTree
    """
    points = as_readonly_array(points)
    n_rows, n_features = points.shape
    tree = _allocate_kd_tree(n_rows, n_features, power, leaf_size or _choose_leaf_size(points))
    subtrees = _split_all_nodes(tree, points)
    n_panels, n_words, _ = tree.panels.shape

    def pack_nodes(nodes: tuple[int, int], panels: slice, set_geometry: bool) -> None:
        offsets = np.zeros(n_words * DISTANCE_FILTERS[power].features_per_word)
        quantized = np.empty(n_words, tree.panels.dtype)
        pack_leaves, panel_range = compile_leaf_packing(power), (panels.start, panels.stop)
        pack_leaves(tree, points, offsets, quantized, nodes, set_geometry, panel_range)

    if len(tree.leaf_ranges) == 1 and points.size > 4 * _MIN_THREADED_TREE_VALUES:
        # The only leaf is divided among the threads.
        pack_nodes(subtrees[0], slice(0, 0), set_geometry=True)
        parts = split_range(n_panels, -(-n_panels // get_thread_count()))
        map_threads(lambda part: pack_nodes(subtrees[0], part, set_geometry=False), parts)
    else:
        all_panels = slice(0, n_panels)
        map_threads(lambda nodes: pack_nodes(nodes, all_panels, set_geometry=True), subtrees)
    merge_boxes(tree.leaf_ranges, tree.low, tree.high)
    return tree


def _choose_leaf_size(points: FloatArray) -> int:
    # Small leaves where boxes prune well; large ones where encoding a query per leaf dominates.
    n_rows, n_features = points.shape
    default_size = 64 << min(6, (n_features - 1) // 2)
    # A query's start leaf costs several times any other, so it should be a small fraction of rows.
    balanced_size = get_panel_width(np.int32) * max(0.5, n_features / 64) * n_rows**0.5
    default_size = min(default_size, max(512, int(balanced_size) // 64 * 64))
    # In a leaf with several distant clusters, the quantization is too coarse to separate rows.
    small_size = 64 * (1 + n_rows // 4096)
    is_too_coarse = small_size < default_size and n_rows > 512 and _has_far_clusters(points)
    return small_size if is_too_coarse else default_size


def _has_far_clusters(points: FloatArray) -> bool:
    """Return whether most sampled rows are 200 times nearer to one row than to many others."""
    fractions = np.arange(_FAR_CLUSTER_SAMPLE_SIZE) * _INVERSE_GOLDEN_RATIO % 1
    sample = points[(fractions * len(points)).astype(np.intp), :: 1 + points.shape[1] // 64]
    with np.errstate(over="ignore"):
        distances = np.abs(sample[:8, None] - sample).max(axis=2)
    nearest = distances.min(axis=1, where=distances > 0, initial=np.inf)
    upper_quartiles = np.sort(distances)[:, -_FAR_CLUSTER_SAMPLE_SIZE // 4]
    return int(np.count_nonzero(nearest < upper_quartiles / 200)) > 4


def _split_all_nodes(tree: KDTree, points: FloatArray) -> list[tuple[int, int]]:
    """Split every node; return node ranges that cover the leaves, one per thread task."""
    subtrees = [(0, len(tree.leaf_ranges))]
    if len(tree.leaf_ranges) == 1:
        return subtrees
    keys = np.empty(len(points), points.dtype)

    def split_subtree(nodes: tuple[int, int]) -> None:
        split_nodes(tree, points, keys, np.empty(points.shape[1]), *nodes)

    n_tasks = 4 * get_thread_count() if points.size > _MIN_THREADED_TREE_VALUES else 1
    while len(subtrees) < min(n_tasks, len(tree.leaf_scales)):
        map_threads(split_subtree, [(root, root + 1) for root, _ in subtrees])
        subtrees = [part for nodes in subtrees for part in _get_child_ranges(tree, *nodes)]
    map_threads(split_subtree, subtrees)
    return subtrees


def _get_child_ranges(tree: KDTree, root: int, stop: int) -> list[tuple[int, int]]:
    if stop - root == 1:
        return [(root, stop)]
    right = root + 2 * int(tree.leaf_ranges[root + 1, 1] - tree.leaf_ranges[root, 0])
    return [(root + 1, right), (right, stop)]


def _allocate_kd_tree(n_rows: int, n_features: int, power: float, leaf_size: int) -> KDTree:
    if n_rows >= 2**31 - 64:
        raise ValueError(f"Expected under 2**31 - 64 references, got {n_rows:,}. Split the data.")
    n_words = -(-n_features // DISTANCE_FILTERS[power].features_per_word)
    panels = allocate_panels(n_rows, n_words, DISTANCE_FILTERS[power].quantized_dtype)
    n_positions = len(panels) * panels.shape[2]
    n_leaves = -(-n_rows // leaf_size)
    n_nodes = 2 * n_leaves - 1
    leaf_ranges = np.zeros((n_nodes, 2), np.int64)
    leaf_ranges[0, 1] = n_leaves
    return KDTree(
        n_rows=n_rows,
        leaf_size=leaf_size,
        order=np.arange(n_positions, dtype=np.int32),
        leaf_ranges=leaf_ranges,
        split_axes=np.zeros(n_nodes, np.uint32),
        split_values=np.zeros(n_nodes),
        low=np.empty((n_nodes, n_features)),
        high=np.empty((n_nodes, n_features)),
        centers=np.empty((n_leaves, n_features)),
        leaf_scales=np.empty(n_leaves),
        panels=panels,
        scales=np.zeros(n_positions, np.float32),
        squared_norms=np.zeros(n_positions, np.float32),
    )
