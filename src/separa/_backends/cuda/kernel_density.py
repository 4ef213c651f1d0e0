"""Kernel sums on a GPU, as a running log-sum-exp.

The summations and the choice among them are those of `separa._engine.kernel_density`, which
defines the terms. Distances are scaled by the bandwidths, and raised to the kernel's power.
"""

import math
from functools import reduce
from typing import NamedTuple, override

import numpy as np
import torch
import triton
import triton.language as tl

from separa._backends.cuda.memory import (
    DeviceShardCache,
    copy_to_device,
    copy_to_host,
    get_workspace_bytes,
    lock_device,
)
from separa._backends.cuda.tile import (
    DIRECT_TILE_CONFIG,
    FLOAT64_FORMAT,
    MAX_EXCESS,
    SPLIT_FLOAT16_FORMAT,
    SUM_OF_SQUARES,
    QuantizedRows,
    clamp_indices,
    compute_tile_distances,
    compute_tile_products,
    get_product_tile_config,
    load_query_tile,
    quantize_rows,
)
from separa._backends.protocol import CudaPickleMixin
from separa._engine.kernel_density.index import KernelSumIndex
from separa._engine.kernel_density.kernels import DENSITY_KERNELS, DensityKernelSpec
from separa._engine.kernel_density.summation import (
    ExpandedSummation,
    KernelReferences,
    KernelSumState,
    Summation,
)
from separa._jit.simd import compute_exp2_coefficients, finalize_identity, finalize_sqrt
from separa._runtime.arguments import format_argument
from separa._runtime.arrays import FloatArray, IntArray
from separa._runtime.threads import split_range

_EXPONENTIAL, _LINEAR, _UNIFORM = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
# The constant for each function of a `DensityKernelSpec`: its step, finalize and profile.
_CUDA_KERNEL_MODES = {
    DENSITY_KERNELS["gaussian"].step: SUM_OF_SQUARES.value,
    DENSITY_KERNELS["hypercube"].step: MAX_EXCESS.value,
    finalize_identity: False,
    finalize_sqrt: True,
    DENSITY_KERNELS["gaussian"].profile: _EXPONENTIAL.value,
    DENSITY_KERNELS["triangular"].profile: _LINEAR.value,
    DENSITY_KERNELS["hypercube"].profile: _UNIFORM.value,
}
_DIRECT_SUM_CONFIG = DIRECT_TILE_CONFIG | {"PARTS": 0, "WIDTH": 0, "DEPTH": 0, "CACHED": False}
_MAX_CLASS_SPLITS, _MIN_CLASS_SPLIT_ROWS = 64, 2048
_MAX_CUDA_SUM_ROWS = 1 << 15
_CUDA_EXP2_DEGREE = tl.constexpr(10)
_CUDA_EXP2_COEFFICIENTS = tl.constexpr(tuple(compute_exp2_coefficients(_CUDA_EXP2_DEGREE.value)))


class TransposedRows(NamedTuple):
    """Feature-major rows. Queries also carry each feature's 1/h and half its minimum bandwidth."""

    values: torch.Tensor
    scales: torch.Tensor | None = None
    half_bandwidths: torch.Tensor | None = None


class ClassSortedShard(NamedTuple):
    """References sorted by class: class c is ``class_offsets[c]:class_offsets[c + 1]``."""

    rows: QuantizedRows | TransposedRows
    weights: torch.Tensor
    groups: torch.Tensor | None
    class_offsets: torch.Tensor
    max_class_size: int


@triton.jit
def _compute_tile_exp2(powers: tl.tensor) -> tl.tensor:
    """Compute 2^x for x ≤ 0. Float64 uses the CPU's polynomial, as CUDA's exp2 has branches."""
    if powers.dtype == tl.float64:
        # Adding this rounds to an integer, and leaves its biased exponent in the lowest bits.
        rounder = tl.full((), 1.5 * 2.0**52 + 1023, tl.float64)
        rounded = powers + rounder
        fractions = powers - (rounded - rounder)
        values = tl.full(powers.shape, _CUDA_EXP2_COEFFICIENTS[0], tl.float64)
        for index in tl.static_range(1, _CUDA_EXP2_DEGREE + 1):
            values = values * fractions + tl.full((), _CUDA_EXP2_COEFFICIENTS[index], tl.float64)
        values *= (rounded.to(tl.int64, bitcast=True) << 52).to(tl.float64, bitcast=True)
        values = tl.where(powers > -1023.0, values, 0.0)
    else:
        values = tl.exp2(powers)
    return values


@triton.jit(do_not_specialize=["n_queries", "n_references", "n_features", "n_classes", "n_splits"])
def _sum_densities_kernel(
    queries: tl.tensor,
    query_scales: tl.tensor,
    half_bandwidths: tl.tensor,
    query_groups: tl.tensor,
    references: tl.tensor,
    reference_scales: tl.tensor,
    reference_squares: tl.tensor,
    reference_groups: tl.tensor,
    weights: tl.tensor,
    class_offsets: tl.tensor,
    scale_and_rate: tl.tensor,
    out_minima: tl.tensor,
    out_sums: tl.tensor,
    n_queries: tl.tensor,
    n_references: tl.tensor,
    n_features: tl.tensor,
    n_classes: tl.tensor,
    n_splits: tl.tensor,
    REDUCTION: tl.constexpr,
    SQRT: tl.constexpr,
    PROFILE: tl.constexpr,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    CACHED: tl.constexpr,
    QUERIES: tl.constexpr,
    REFERENCES: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = weights.dtype.element_ty
    # The axis of the references in a tile. WIDTH is 0 for direct differences.
    AXIS: tl.constexpr = 1 if WIDTH else 0
    n_tiles = tl.cdiv(n_queries, QUERIES)
    rows = tl.program_id(0) % n_tiles * QUERIES + tl.arange(0, QUERIES)
    task = tl.program_id(0) // n_tiles
    class_range = class_offsets + task % n_classes
    start, stop = tl.load(class_range), tl.load(class_range + 1)
    split_size = tl.cdiv(stop - start, n_splits * REFERENCES) * REFERENCES
    start += task // n_classes * split_size
    stop = tl.minimum(start + split_size, stop)

    query_ids = clamp_indices(rows, n_queries)
    kernel_scale, rate = tl.load(scale_and_rate), tl.load(scale_and_rate + 1)
    if WIDTH:
        query_tile = load_query_tile(queries, query_ids, PARTS, WIDTH, DEPTH, CACHED)
        row_scales = -2 * tl.load(query_scales + query_ids)
    if reference_groups is not None:
        row_groups = tl.expand_dims(tl.load(query_groups + query_ids), AXIS)
    minima = tl.full((QUERIES,), float("inf"), DTYPE)
    sums = tl.zeros((QUERIES,), tl.float64)

    for first in range(start, stop, REFERENCES):
        indices = first + tl.arange(0, REFERENCES)
        reference_ids = clamp_indices(indices, stop)
        if WIDTH:
            products = compute_tile_products(
                query_tile, references, reference_ids, PARTS, WIDTH, DEPTH, CACHED, DTYPE
            )
            if products.dtype != tl.float64:  # Float64 rows have a scale of 1.
                products *= tl.load(reference_scales + reference_ids)[None, :]
            distances = products * row_scales[:, None]
            distances += tl.load(reference_squares + reference_ids)[None, :]
        else:
            operands = queries, references, query_scales, half_bandwidths
            distances = compute_tile_distances(
                *operands, query_ids, reference_ids, n_queries, n_references, n_features, REDUCTION
            )
        if SQRT:
            distances = tl.sqrt(distances)
        if reference_groups is not None:
            tile_groups = tl.expand_dims(tl.load(reference_groups + reference_ids), 1 - AXIS)
            distances = tl.where(row_groups == tile_groups, float("inf"), distances)

        previous_minima = minima
        minima = tl.minimum(previous_minima, tl.min(distances, AXIS))
        if PROFILE == _EXPONENTIAL:
            # While all distances are infinite, any finite shift is valid.
            shift = tl.where(minima < float("inf"), minima, 0.0)
            # Rescale in float64, because the errors would accumulate over the tiles.
            sums *= _compute_tile_exp2(
                (previous_minima.to(tl.float64) - shift.to(tl.float64)) * rate
            )
            values = _compute_tile_exp2((distances - tl.expand_dims(shift, AXIS)) * rate.to(DTYPE))
        elif PROFILE == _LINEAR:
            values = tl.maximum(distances * rate + 1.0, 0.0)
        else:
            values = (distances <= kernel_scale).to(DTYPE)
        values *= tl.expand_dims(tl.load(weights + indices, indices < stop, 0.0), 1 - AXIS)
        sums += tl.sum(values, AXIS).to(tl.float64)

    offsets = task.to(tl.int64) * n_queries + rows
    tl.store(out_minima + offsets, minima.to(tl.float64), rows < n_queries)
    tl.store(out_sums + offsets, sums, rows < n_queries)


def compute_cuda_kernel_sums(
    queries: QuantizedRows | TransposedRows,
    query_groups: torch.Tensor | None,
    shard: ClassSortedShard,
    kernel: DensityKernelSpec,
    kernel_scale: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Compute the minimum distances and weighted kernel sums, of shape (n_classes, n_queries).

    With infinite support, sums are relative to the kernel's value at the minimum distance.
    Distances from quantized rows omit the query's squared norm.
    """
    functions = {"REDUCTION": kernel.step, "SQRT": kernel.finalize, "PROFILE": kernel.profile}
    modes = {name: _CUDA_KERNEL_MODES.get(function) for name, function in functions.items()}
    if None in modes.values():
        window, fallback = format_argument("window"), format_argument("device", "cpu")
        raise ValueError(f"The GPU does not support this {window}. Use another, or {fallback}.")
    if isinstance(queries, QuantizedRows):
        n_queries, n_features, tile = len(queries.values), 0, get_product_tile_config(queries)
        half_bandwidths, references = None, tuple(shard.rows)
    else:
        (n_features, n_queries), tile = queries.values.shape, _DIRECT_SUM_CONFIG
        half_bandwidths, references = queries.half_bandwidths, (shard.rows.values, None, None)
    # Each class is split among programs, in the same way for any batch of queries.
    n_classes = len(shard.class_offsets) - 1
    n_splits = min(triton.cdiv(shard.max_class_size, _MIN_CLASS_SPLIT_ROWS), _MAX_CLASS_SPLITS)
    scale_and_rate = copy_to_device([kernel_scale, -1 / kernel_scale])
    minima, sums = (scale_and_rate.new_empty((n_splits, n_classes, n_queries)) for _ in range(2))
    query_inputs = queries.values, queries.scales, half_bandwidths, query_groups
    groups = None if query_groups is None else shard.groups
    reference_inputs = *references, groups, shard.weights, shard.class_offsets
    sizes = n_queries, len(shard.weights), n_features, n_classes, n_splits
    _sum_densities_kernel[(triton.cdiv(n_queries, tile["QUERIES"]) * n_classes * n_splits,)](
        *query_inputs, *reference_inputs, scale_and_rate, minima, sums, *sizes, **modes, **tile
    )
    class_minima = minima.amin(0)
    if kernel.has_infinite_support:
        sums *= torch.exp2((minima - class_minima.nan_to_num(0.0, 0.0)) * scale_and_rate[1])
    return class_minima, sums.sum(0)


class CudaDirectSummation(Summation):
    """The summation that subtracts coordinates before it divides them by the bandwidths."""

    def __init__(self, references: KernelReferences, dtype: type) -> None:
        super().__init__(references, dtype)
        n_rows, row_bytes = len(references.X), 8 * len(references.bandwidths) + 160
        self._shards: DeviceShardCache[ClassSortedShard] = DeviceShardCache(n_rows, row_bytes)

    @override
    def compute_sums(
        self, queries: FloatArray, groups: IntArray, factors: FloatArray, shrink: float = 1.0
    ) -> tuple[KernelSumState, FloatArray]:
        """Return the state for the bandwidths times ``factors``, and its distances' error bound."""
        bandwidths = self.references.bandwidths
        with lock_device():
            columns = TransposedRows(
                copy_to_device(queries, self.dtype).T.contiguous(),
                copy_to_device(shrink / bandwidths, self.dtype),
                copy_to_device(bandwidths * factors.min() / 2, self.dtype),
            )
            state = self._sum_shards(columns, groups, self._compute_kernel_scales(factors, shrink))
        return state, self.relative_error * self._compute_cutoff_distances(state)

    def _sum_shards(
        self, queries: QuantizedRows | TransposedRows, groups: IntArray, scales: FloatArray
    ) -> KernelSumState:
        """Launch the kernel for each shard and kernel scale, and merge the states on the host."""
        query_groups = copy_to_device(groups, np.int32) if len(groups) else None
        kernel = self.references.kernel

        def sum_shard(shard: ClassSortedShard) -> KernelSumState:
            all_sums = []
            for scale in scales:
                minima, sums = compute_cuda_kernel_sums(queries, query_groups, shard, kernel, scale)
                all_sums.append(copy_to_host(sums.T))
            return self._make_state(copy_to_host(minima.T), np.stack(all_sums, axis=1), scales)

        shards = self._shards.iterate_shards(self._build_shard)
        return reduce(KernelSumState.merge, (sum_shard(shard) for _, shard in shards))

    def _build_shard(self, rows: slice) -> ClassSortedShard:
        references, groups = self.references, self.references.groups
        members = [
            indices[slice(*indices.searchsorted([rows.start, rows.stop]))]
            for indices in references.class_members
        ]
        sizes = list(map(len, members))
        order = slice(None)  # A single class is sorted already.
        if len(sizes) > 1:
            order = copy_to_device(np.concatenate(members)) - rows.start
        return ClassSortedShard(
            self._encode_references(copy_to_device(references.X[rows])[order]),
            copy_to_device(references.weights[rows], self.dtype)[order],
            None if groups is None else copy_to_device(groups[rows], np.int32)[order],
            copy_to_device(np.cumsum([0, *sizes]), np.int32),
            max(sizes),
        )

    def _encode_references(self, X: torch.Tensor) -> QuantizedRows | TransposedRows:
        return TransposedRows(X.T.to(getattr(torch, np.dtype(self.dtype).name)).contiguous())


class CudaExpandedSummation(CudaDirectSummation):
    """‖q‖² - 2q·r + ‖r‖² on tensor cores, in pairs of float16 for float32, or else in float64."""

    def __init__(self, references: KernelReferences, dtype: type) -> None:
        super().__init__(references, dtype)
        self._radius = 0.0
        self._center = copy_to_device(references.center)
        self._factors = copy_to_device(1 / references.bandwidths, np.float64)
        self._format = SPLIT_FLOAT16_FORMAT if dtype is np.float32 else FLOAT64_FORMAT
        if dtype is np.float32:
            self.relative_error = (1.6 * len(references.bandwidths) + 64) * 2.0**-24

    @override
    def compute_sums(
        self, queries: FloatArray, groups: IntArray, factors: FloatArray, shrink: float = 1.0
    ) -> tuple[KernelSumState, FloatArray]:
        """Return the state for the bandwidths times ``factors``, and its distances' error bound."""
        with lock_device():
            rows = quantize_rows(copy_to_device(queries), self._center, self._factors, self._format)
            state = self._sum_shards(rows, groups, self._compute_kernel_scales(factors, 1.0))
            squared_norms = copy_to_host(rows.squared_norms.double())[:, None]
        state.min_distances[:] += squared_norms
        return state, self._bound_expanded_errors(state, np.sqrt(squared_norms), self._radius)

    def _encode_references(self, X: torch.Tensor) -> QuantizedRows:
        """Quantize X, and extend the radius that contains the references."""
        rows = quantize_rows(X, self._center, self._factors, self._format)
        max_squared_norm = float(rows.squared_norms.nan_to_num(math.inf, math.inf).max())
        self._radius = max(self._radius, math.sqrt(max_squared_norm))
        return rows


class CudaKernelSumIndex(CudaPickleMixin, KernelSumIndex):
    """A `KernelSumIndex` that uploads its references at the first use of each summation."""

    @override
    def _get_summation(self, algorithm: type, dtype: type) -> Summation:
        cuda_class = (
            CudaExpandedSummation if algorithm is ExpandedSummation else CudaDirectSummation
        )
        with lock_device():
            if (algorithm, dtype) not in self._summations:
                self._summations[algorithm, dtype] = cuda_class(self.references, dtype)
        return self._summations[algorithm, dtype]

    @override
    def _plan_query_blocks(
        self, summation: Summation, queries: FloatArray, rows: IntArray, n_factors: int
    ) -> list[IntArray]:
        n_sums = len(self.references.class_members) * max(_MAX_CLASS_SPLITS, n_factors)
        query_bytes = 8 * (queries.shape[1] + 16 + n_sums)
        max_rows = min(get_workspace_bytes() // query_bytes, _MAX_CUDA_SUM_ROWS)
        return [rows[part] for part in split_range(len(rows), max_rows)]
