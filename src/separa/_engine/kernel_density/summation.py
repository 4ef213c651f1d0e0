"""Weighted sums of kernel values by query, bandwidth and class, with bounds on their error.

The scaled distances (kernels.py) from four queries to a block of references stay in the L1 cache
while every bandwidth reads them, so many bandwidths cost one pass over the distances.
`DirectSummation` and `ExpandedSummation` differ in how they compute those distances.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from separa._engine.distances.dense import pack_centered_panels, pack_panels, pad_to_tiles
from separa._engine.distances.tile import accumulate_tile, allocate_panels, get_panel_width
from separa._engine.kernel_density.kernels import DensityKernelSpec, make_coordinate_dtype
from separa._engine.neighbor_search.tree import build_kd_tree
from separa._engine.sampling import estimate_column_medians
from separa._jit.compiler import Array, as_readonly_array, jit_entry_point, jit_helper
from separa._jit.cpu_features import PANEL_BYTES, TILE_QUERIES
from separa._jit.simd import (
    absolute,
    get_lane_count,
    load,
    make_zero_vector,
    minimum,
    multiply_add,
    reduce_min,
    select_less_equal,
    store,
    sum_lanes,
)
from separa._runtime.arrays import FloatArray, IntArray

# A block's panels stay in the L2 cache, and four queries' scaled distances in L1.
_CLASS_BLOCK_BYTES, _SCALED_DISTANCE_BYTES = 1 << 19, 1 << 12
# Bounding boxes prune blocks only among many references in few dimensions.
_MIN_BOXED_ROWS, _MAX_BOXED_FEATURES = 16_384, 6
_ROWS_PER_BOX = 512
# Terms below 2 ** -56 of the total do not change it in float64.
_NEGLIGIBLE_LOG2_DECAY = 56
_MAX_CENTER_ROWS, _MIN_CENTER_ROWS, _CENTER_SAMPLE_VALUES = 101, 9, 20_000


class PackedReferences(NamedTuple):
    """References in panels, with a weight and a group id per lane, all of one float type.

    ``squared_norms`` is used only with the step `add_product`, and is empty otherwise.
    """

    panels: Array
    squared_norms: Array
    weights: Array
    groups: Array


@jit_helper(forceinline=True)
def add_product(totals: Any, references: Any, query: Any) -> Any:
    return multiply_add(references, query, totals)


@cache
def compile_kernel_sum(step: Any, finalize: Any, profile: Any, has_infinite_support: bool) -> Any:
    """Compile a loop that accumulates ``min_distances`` and ``sums`` over ``blocks``.

    Each block is (first panel, stop panel, class). A query skips the references of its group,
    unless ``groups`` is empty. With infinite support, sums are relative to the kernel value at the
    minimum distance, and blocks more than ``max_decay`` scales beyond it are skipped.
    """
    adds_norms = step is add_product

    @jit_entry_point
    def sum_kernels(
        packed: PackedReferences,
        blocks: Array,
        queries: Array,
        groups: Array,
        scales: Array,
        max_decay: float,
        distances: Array,
        min_distances: Array,
        sums: Array,
    ) -> None:
        width, stride = get_lane_count(distances), distances.shape[1]
        for block in range(len(blocks)):
            first_panel, label = blocks[block, 0], blocks[block, 2]
            start, size = first_panel * width, (blocks[block, 1] - first_panel) * width
            for first in range(0, len(min_distances), TILE_QUERIES):
                for i in range(0, size, width):
                    panel = first_panel + i // width
                    a, b, c, d = accumulate_tile(step, packed.panels, panel, queries, first)
                    if adds_norms:
                        norms = load(packed.squared_norms, start + i)
                        a, b, c, d = a + norms, b + norms, c + norms, d + norms
                    store(distances, i, finalize(a))
                    store(distances, i + stride, finalize(b))
                    store(distances, i + 2 * stride, finalize(c))
                    store(distances, i + 3 * stride, finalize(d))

                for query in range(first, min(first + TILE_QUERIES, len(min_distances))):
                    row = (query - first) * stride
                    if len(groups):
                        group = groups[query]
                        _mask_group_distances(distances, row, size, packed.groups, start, group)
                    nearest = _find_min_distance(distances, row, size)
                    previous = min_distances[query, label]
                    if nearest == math.inf:
                        continue
                    shift = min_distances[query, label] = min(nearest, previous)
                    for k in range(len(scales)):
                        scale = scales[k]
                        if nearest > (shift + max_decay * scale if has_infinite_support else scale):
                            continue
                        if has_infinite_support and nearest < previous:
                            sums[query, k, label] *= math.exp2((nearest - previous) / scale)
                        totals = make_zero_vector(distances)
                        for i in range(0, size, width):
                            values = profile(load(distances, row + i), shift, scale)
                            totals = multiply_add(values, load(packed.weights, start + i), totals)
                        sums[query, k, label] += sum_lanes(totals)

    return sum_kernels


@jit_helper(forceinline=True)
def _mask_group_distances(
    distances: Array, row: int, size: int, groups: Array, start: int, group: float
) -> None:
    """Set the distances to the references of ``group`` to infinity."""
    for i in range(0, size, get_lane_count(distances)):
        differences = absolute(load(groups, start + i) - group)
        masked = select_less_equal(differences, 0.0, math.inf, load(distances, row + i))
        store(distances, row + i, masked)


@jit_helper(forceinline=True)
def _find_min_distance(distances: Array, row: int, size: int) -> float:
    minima = make_zero_vector(distances) + math.inf
    for i in range(0, size, get_lane_count(distances)):
        minima = minimum(load(distances, row + i), minima)
    return reduce_min(minima)


class ClassBlocks:
    """An ordering of the references into blocks of one class, each made of full panels.

    Parameters
    ----------
    X : ndarray of shape (n_references, n_features)
    members : list of ndarray
        The row indices of each class.
    bandwidths : ndarray of shape (n_features,)
    dtype : type
        The panels' float type.

    Attributes
    ----------
    order, valid_mask : ndarray of shape (n_positions,)
        The reference at each position, and False where it is repeated as padding.
    table : ndarray of shape (n_blocks, 3)
        Each block's first panel, stop panel and class.
    has_boxes : bool
        Whether each block is a leaf of a k-d tree, with the bounding box ``low`` to ``high``.
    """

    def __init__(
        self, X: FloatArray, members: list[IntArray], bandwidths: FloatArray, dtype: type
    ) -> None:
        self.bandwidths, width = bandwidths, get_panel_width(dtype)
        self.has_boxes = len(X) >= _MIN_BOXED_ROWS and len(bandwidths) <= _MAX_BOXED_FEATURES
        max_bytes = min(_CLASS_BLOCK_BYTES // len(bandwidths), _SCALED_DISTANCE_BYTES)
        size = _ROWS_PER_BOX if self.has_boxes else max(1, max_bytes // PANEL_BYTES) * width
        orders, starts, labels, n_filled = [], [], [], 0
        for label, indices in enumerate(members):
            offsets = np.arange(0, len(indices), size)
            if self.has_boxes and len(indices) > _ROWS_PER_BOX:
                indices = indices[self.compute_spatial_order(X.take(indices, axis=0), size)]
            orders += [indices, indices[-1:].repeat(-len(indices) % width)]
            starts.append(n_filled + offsets)
            labels.append(np.full(len(offsets), label))
            n_filled += len(indices) + len(orders[-1])
        self.order = np.concatenate(orders)
        self.valid_mask = np.repeat([True, False] * len(members), [len(part) for part in orders])
        edges = np.concatenate([*starts, [n_filled]])
        panels = edges // width
        table = np.column_stack([panels[:-1], panels[1:], np.concatenate(labels)])
        self.table = as_readonly_array(table)
        self.max_block_rows = int(np.diff(edges).max())
        if self.has_boxes:
            ordered = X.take(self.order, axis=0)
            self.low = np.minimum.reduceat(ordered, edges[:-1]).T.astype(np.float64, order="C")
            self.high = np.maximum.reduceat(ordered, edges[:-1]).T.astype(np.float64, order="C")

    def compute_spatial_order(self, X: FloatArray, size: int) -> IntArray:
        """Order rows so that each run of ``size``, a multiple of 64, is spatially compact."""
        with np.errstate(over="ignore"):
            points = ((X - X[0]) / self.bandwidths).clip(-1e30, 1e30)
        return build_kd_tree(points.astype(np.float32), 2.0, size).order[: len(X)]

    def find_relevant_blocks(
        self, queries: FloatArray, kernel: DensityKernelSpec, factor: float, max_decay: float
    ) -> IntArray:
        """Return the rows of ``table`` that matter at bandwidths × ``factor``, nearest first."""
        if not self.has_boxes:
            return self.table
        bandwidths = self.bandwidths[:, None] * factor
        query_low, query_high = queries.min(0)[:, None], queries.max(0)[:, None]
        below, above = self.low - query_high, query_low - self.high
        separations = np.maximum(np.maximum(below, above), 0) / bandwidths
        if not kernel.has_infinite_support:
            return as_readonly_array(self.table[separations.max(axis=0) <= 1])
        extents = np.maximum(self.high - query_low, query_high - self.low)
        lower = np.square(separations).sum(axis=0) ** (kernel.power / 2)
        upper = np.square(extents / bandwidths).sum(axis=0) ** (kernel.power / 2)
        # A block of duplicates may be excluded entirely, so it gives no upper bound.
        upper[(self.low == self.high).all(axis=0)] = np.inf
        labels = self.table[:, 2]
        nearest = np.full(labels[-1] + 1, np.inf)
        np.minimum.at(nearest, labels, upper)
        limits = nearest[labels] * (1 + 1e-12) + max_decay * kernel.compute_scales(np.ones(1))
        kept = np.flatnonzero(lower <= limits)
        return as_readonly_array(self.table[kept[lower[kept].argsort()]])


@dataclass(frozen=True)
class KernelSumState:
    """Partial kernel sums. The states of disjoint sets of references can be merged.

    Attributes
    ----------
    min_distances : ndarray of shape (n_queries, n_classes)
        The minimum scaled distance so far.
    sums : ndarray of shape (n_queries, n_factors, n_classes)
        Weighted kernel values; with infinite support, relative to the value at ``min_distances``.
    decay_scales : ndarray of shape (n_factors,)
        The scaled distance over which the kernel halves; infinite for a finite support.
    """

    min_distances: FloatArray
    sums: FloatArray
    decay_scales: FloatArray

    def merge(self, other: KernelSumState) -> KernelSumState:
        """Return the state of both sets of references."""
        shifts = np.minimum(self.min_distances, other.min_distances)
        sums = self._rescale_sums(shifts) + other._rescale_sums(shifts)
        return KernelSumState(shifts, sums, self.decay_scales)

    def finalize(self) -> tuple[FloatArray, FloatArray]:
        """Return the class sums, and the logarithm of a common factor, which could underflow."""
        shifts = self.min_distances.min(axis=1, keepdims=True)
        return self._rescale_sums(shifts), -math.log(2) * self._compute_log2_decay(shifts)[:, :, 0]

    def _rescale_sums(self, shifts: FloatArray) -> FloatArray:
        with np.errstate(invalid="ignore"):
            return self.sums * np.exp2(-self._compute_log2_decay(self.min_distances - shifts))

    def _compute_log2_decay(self, distances: FloatArray) -> FloatArray:
        # NaN results from infinite distances, whose sums are 0.
        with np.errstate(over="ignore", invalid="ignore"):
            return np.fmax(distances[:, None] / self.decay_scales[:, None], 0)


@dataclass(frozen=True)
class KernelReferences:
    """A kernel centered on each row of ``X``. ``class_members`` lists each class's rows."""

    kernel: DensityKernelSpec
    bandwidths: FloatArray
    X: FloatArray
    weights: FloatArray
    class_members: list[IntArray]
    groups: IntArray | None

    @cached_property
    def center(self) -> FloatArray:
        """A robust center of the rows."""
        n_rows = max(_MIN_CENTER_ROWS, _CENTER_SAMPLE_VALUES // len(self.bandwidths))
        return estimate_column_medians(self.X, min(_MAX_CENTER_ROWS, n_rows))


class Summation:
    """An algorithm that computes a `KernelSumState` in ``dtype``, with a rounding error bound."""

    def __init__(self, references: KernelReferences, dtype: type) -> None:
        self.references, self.dtype = references, dtype
        # This many decay scales beyond the nearest reference, all others together weigh less.
        self.log2_weight_ratio = math.log2(references.weights.sum() / references.weights.min())
        rounding = float(np.finfo(dtype).eps / 2 + np.finfo(np.float64).eps)
        self.relative_error = (len(references.bandwidths) + 8) * rounding

    def compute_sums(
        self, queries: FloatArray, groups: IntArray, factors: FloatArray, shrink: float = 1.0
    ) -> tuple[KernelSumState, FloatArray]:
        """Sum the kernels at each query.

        Parameters
        ----------
        queries : ndarray of shape (n_queries, n_features)
        groups : ndarray of shape (n_queries,) or (0,)
            The group that each query excludes, if any.
        factors : ndarray of shape (n_factors,)
            Multiples of the bandwidths.
        shrink : float, default=1.0
            A factor on all differences, below 1 where their squares would overflow.

        Returns
        -------
        state : KernelSumState
        errors : ndarray of shape (n_queries, n_factors)
            A bound on the error of the scaled distances.
        """
        raise NotImplementedError

    def _compute_kernel_scales(self, factors: FloatArray, shrink: float) -> FloatArray:
        kernel = self.references.kernel
        scales = kernel.compute_scales(factors)
        return np.maximum(scales * shrink**kernel.power, 2.0**-1020) if shrink < 1 else scales

    def _make_state(
        self, min_distances: FloatArray, sums: FloatArray, scales: FloatArray
    ) -> KernelSumState:
        is_decaying = self.references.kernel.has_infinite_support
        return KernelSumState(min_distances, sums, scales if is_decaying else scales + np.inf)

    def _compute_cutoff_distances(self, state: KernelSumState) -> FloatArray:
        """Return the distances beyond which kernel values decay faster than their errors grow."""
        nearest = np.maximum(state.min_distances.min(axis=1, keepdims=True), 0)
        return nearest + (self.log2_weight_ratio + 8) * state.decay_scales

    def _bound_expanded_errors(
        self, state: KernelSumState, norms: FloatArray, radius: float
    ) -> FloatArray:
        """Bound the error from the queries' ``norms`` and the references' maximum, ``radius``."""
        radii = np.minimum(radius, norms + np.sqrt(self._compute_cutoff_distances(state)))
        overflows = ~((norms + radius) ** 2 < np.finfo(self.dtype).max / 4)
        return np.where(overflows, np.inf, self.relative_error * (norms + radii) ** 2)


class DirectSummation(Summation):
    """Summation by direct differences, whose error is relative regardless of the data's offset."""

    def __init__(self, references: KernelReferences, blocks: ClassBlocks, dtype: type) -> None:
        super().__init__(references, dtype)
        self.class_blocks = blocks
        weights = references.weights[blocks.order] * blocks.valid_mask
        groups = [] if references.groups is None else references.groups[blocks.order]
        parts = (*self._pack_references(), weights, groups)
        self.packed = PackedReferences(*(as_readonly_array(part, dtype) for part in parts))

    def _pack_references(self) -> tuple[FloatArray, FloatArray]:
        return pack_panels(self.references.X, self.dtype, self.class_blocks.order), np.empty(0)

    def compute_sums(
        self, queries: FloatArray, groups: IntArray, factors: FloatArray, shrink: float = 1.0
    ) -> tuple[KernelSumState, FloatArray]:
        kernel, bandwidths = self.references.kernel, self.references.bandwidths
        coordinates = np.empty(queries.shape, make_coordinate_dtype(self.dtype))
        coordinates["value"], coordinates["scale"] = queries, shrink / bandwidths
        coordinates["half_width"] = bandwidths * factors.min() / 2
        state = self._accumulate_state(kernel.step, coordinates, queries, groups, factors, shrink)
        return state, self.relative_error * self._compute_cutoff_distances(state)

    def _accumulate_state(
        self,
        step: Any,
        coordinates: NDArray[Any],
        queries: FloatArray,
        groups: IntArray,
        factors: FloatArray,
        shrink: float = 1.0,
    ) -> KernelSumState:
        kernel, max_decay = self.references.kernel, self.log2_weight_ratio + _NEGLIGIBLE_LOG2_DECAY
        max_factor = float(factors.max())
        blocks = self.class_blocks.find_relevant_blocks(queries, kernel, max_factor, max_decay)
        scales = self._compute_kernel_scales(factors, shrink)
        min_distances = np.full((len(queries), len(self.references.class_members)), np.inf)
        sums = np.zeros((len(queries), len(scales), min_distances.shape[1]))
        distances = allocate_panels(TILE_QUERIES * self.class_blocks.max_block_rows, 1, self.dtype)
        compile_kernel_sum(step, kernel.finalize, kernel.profile, kernel.has_infinite_support)(
            self.packed,
            blocks,
            pad_to_tiles(coordinates),
            as_readonly_array(groups, self.dtype),
            as_readonly_array(scales),
            max_decay,
            distances.reshape(TILE_QUERIES, -1),
            min_distances,
            sums,
        )
        return self._make_state(min_distances, sums, scales)


class ExpandedSummation(DirectSummation):
    """Summation by ‖q‖² - 2q·r + ‖r‖² around a center, in a third of the operations.

    The error grows with the distance from the center, as (‖q‖ + ‖r‖)².
    """

    def _pack_references(self) -> tuple[FloatArray, FloatArray]:
        X, order = self.references.X, self.class_blocks.order
        center, scales = self.references.center, 1 / self.references.bandwidths
        panels, squared_norms = pack_centered_panels(X, self.dtype, order, center, scales)
        self.radius = math.sqrt(squared_norms.max())
        return panels, squared_norms.ravel()

    def compute_sums(
        self, queries: FloatArray, groups: IntArray, factors: FloatArray, shrink: float = 1.0
    ) -> tuple[KernelSumState, FloatArray]:
        scaled = queries - self.references.center
        scaled *= 1 / self.references.bandwidths
        squared_norms = np.vecdot(scaled, scaled)[:, None]
        points = np.multiply(scaled, -2, out=np.empty(queries.shape, self.dtype))
        state = self._accumulate_state(add_product, points, queries, groups, factors)
        state.min_distances[:] += squared_norms
        return state, self._bound_expanded_errors(state, np.sqrt(squared_norms), self.radius)
