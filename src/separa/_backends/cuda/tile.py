"""A tile of queries against references, on tensor cores or from direct differences.

Tensor cores take quantized rows: offsets from a center, each row with its own scale.
"""

from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl

# The reductions of direct differences over the features.
SUM_OF_SQUARES, SUM_OF_ABSOLUTES, MAX_EXCESS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
# No error bound depends on whether a multiply and an add are fused, and fusing is faster.
FMA_OPTIONS = {"enable_fp_fusion": True}
# For direct differences: one query for each thread of four warps, and a few references.
DIRECT_TILE_CONFIG = {"QUERIES": 128, "REFERENCES": 16, "num_warps": 4} | FMA_OPTIONS

# Within these squared norms, scales and norms fit float32. Other rows are quantized to zeros.
_MIN_QUANTIZED_SQUARE, _MAX_QUANTIZED_SQUARE = tl.constexpr(1e-60), tl.constexpr(1e30)
# The largest norm that is safe from float16 overflow, and so the farthest from underflow.
_FLOAT16_QUANTIZED_NORM = tl.constexpr(2.0**14)
_QUANTIZE_TILE_VALUES, _MAX_QUANTIZE_DEPTH = 4096, 64


class QuantizationFormat(NamedTuple):
    """The type of the quantized values, and how many of them represent one coordinate."""

    dtype: torch.dtype
    n_parts: int = 1


FLOAT64_FORMAT = QuantizationFormat(torch.float64)
FLOAT16_FORMAT = QuantizationFormat(torch.float16)  # 11 bits per coordinate
SPLIT_FLOAT16_FORMAT = QuantizationFormat(torch.float16, 2)  # 22 bits


class QuantizedRows(NamedTuple):
    """Tensor-core operands: each row is its scale times the sum of its parts.

    ``values`` has shape (n_rows, n_parts, width), and is padded with zeros. Of two parts, the
    first is the rounding residual of the second.
    """

    values: torch.Tensor
    scales: torch.Tensor
    squared_norms: torch.Tensor

    def slice_rows(self, rows: slice) -> Self:
        return type(self)(*(tensor[rows] for tensor in self))


def _get_tile_depth(width: int, dtype: torch.dtype) -> int:
    """Return the columns per step of `compute_tile_products`. Rows are padded to a multiple."""
    return min(max(16, triton.next_power_of_2(width)), 128 // dtype.itemsize)


def get_product_tile_config(rows: QuantizedRows) -> dict[str, int]:
    """Return the constants and launch options of a kernel that calls `compute_tile_products`."""
    (_, n_parts, width), dtype = rows.values.shape, rows.values.dtype
    if dtype == torch.float64:
        tile = {"QUERIES": 64, "REFERENCES": 64, "num_warps": 4, "CACHED": False}
    elif n_parts * width <= 128:
        tile = {"QUERIES": 128, "REFERENCES": 128, "num_warps": 4, "num_stages": 2, "CACHED": True}
    else:
        tile = {"QUERIES": 128, "REFERENCES": 128, "num_warps": 8, "CACHED": False}
    layout = {"PARTS": n_parts, "WIDTH": width, "DEPTH": _get_tile_depth(width, dtype)}
    return tile | layout | FMA_OPTIONS


@triton.jit
def clamp_indices(indices: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """Repeat the last row of a partial tile, so that loads need no mask."""
    return tl.minimum(indices, stop - 1).to(tl.int64)


@triton.jit
def load_query_tile(
    queries: tl.tensor,
    query_ids: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    CACHED: tl.constexpr,
) -> tl.tuple:
    """Return the values for each step of the product if ``CACHED``, or else the first pointers."""
    pointers = queries + query_ids[:, None] * (PARTS * WIDTH) + tl.arange(0, DEPTH)[None, :]
    steps: tl.tuple = (tl.load(pointers) if CACHED else pointers,)
    if CACHED:
        for start in tl.static_range(DEPTH, PARTS * WIDTH, DEPTH):
            steps += (tl.load(pointers + start),)
    return steps


@triton.jit
def compute_tile_products(
    query_tile: tl.tuple,
    references: tl.tensor,
    reference_ids: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    CACHED: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Compute the dot products, of shape (queries, references), accumulating in ``DTYPE``.

    Operands are float16 or float64, because float32 would be truncated to TF32. Two parts give
    low × high, high × low and high × high, so that small terms are added to a small sum.
    """
    pointers = references + reference_ids[None, :] * (PARTS * WIDTH) + tl.arange(0, DEPTH)[:, None]
    totals = tl.zeros((query_tile[0].shape[0], reference_ids.shape[0]), DTYPE)
    if CACHED:
        # Triton prefetches only in the innermost loop, which is then the one over references.
        for term in tl.static_range(2 * PARTS - 1):
            for start in tl.static_range(0, WIDTH, DEPTH):
                left = query_tile[(start + WIDTH * (term > 0)) // DEPTH]
                right = tl.load(pointers + (start + WIDTH * (PARTS == 2 and term != 1)))
                totals = tl.dot(left, right, totals, out_dtype=DTYPE)
    else:
        for start in range(0, (2 * PARTS - 1) * WIDTH, DEPTH):
            left_start, right_start = start, start
            if PARTS == 2:
                left_start = start if start < 2 * WIDTH else start - WIDTH
                right_start = start + WIDTH if start < WIDTH else start - WIDTH
            left = tl.load(query_tile[0] + tl.multiple_of(left_start, DEPTH))
            right = tl.load(pointers + tl.multiple_of(right_start, DEPTH))
            totals = tl.dot(left, right, totals, out_dtype=DTYPE)
    return totals


@triton.jit
def compute_tile_distances(
    queries: tl.tensor,
    references: tl.tensor,
    scales: tl.tensor,
    half_bandwidths: tl.tensor,
    query_ids: tl.tensor,
    reference_ids: tl.tensor,
    n_queries: tl.tensor,
    n_references: tl.tensor,
    n_features: tl.tensor,
    REDUCTION: tl.constexpr,
) -> tl.tensor:
    """Reduce the differences of feature-major rows to a tile of shape (references, queries).

    `MAX_EXCESS` subtracts the feature's ``half_bandwidths`` from each absolute difference.
    Differences are then multiplied by the feature's ``scales``, unless that is None.
    """
    # Triton distributes the last axis over threads, so each thread reduces one query by itself.
    totals = tl.zeros((reference_ids.shape[0], query_ids.shape[0]), queries.dtype.element_ty)
    for feature in range(n_features):
        deltas = (
            tl.load(references + reference_ids)[:, None] - tl.load(queries + query_ids)[None, :]
        )
        if REDUCTION == MAX_EXCESS:
            deltas = tl.abs(deltas) - tl.load(half_bandwidths + feature)
        if scales is not None:
            deltas *= tl.load(scales + feature)
        if REDUCTION == SUM_OF_SQUARES:
            totals += deltas * deltas
        elif REDUCTION == SUM_OF_ABSOLUTES:
            totals += tl.abs(deltas)
        else:
            totals = tl.where(deltas > totals, deltas, totals)
        queries += n_queries
        references += n_references
    return totals


@triton.jit
def _load_scaled_offsets(
    pointers: tl.tensor, center: tl.tensor, factors: tl.tensor, features: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    values = tl.load(pointers + features, mask, 0.0).to(tl.float64)
    return (values - tl.load(center + features, mask, 0.0)) * tl.load(factors + features, mask, 0.0)


@triton.jit(do_not_specialize=["n_rows"])
def _quantize_rows_kernel(
    X: tl.tensor,
    center: tl.tensor,
    factors: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    squared_norms: tl.tensor,
    n_rows: tl.tensor,
    n_features: tl.tensor,
    width: tl.tensor,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    IS_FLOAT16: tl.constexpr = values.dtype.element_ty == tl.float16
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    row_ids, row_mask = clamp_indices(rows, n_rows), rows < n_rows
    inputs = X + row_ids[:, None] * n_features
    totals = tl.zeros((ROWS, DEPTH), tl.float64)
    for start in range(0, n_features, DEPTH):
        features = start + tl.arange(0, DEPTH)[None, :]
        offsets = _load_scaled_offsets(inputs, center, factors, features, features < n_features)
        totals += offsets * offsets
    square = tl.sum(totals, 1)
    scale = tl.full((ROWS,), 1, tl.float64)
    if IS_FLOAT16:
        fits = square < tl.full((ROWS,), _MAX_QUANTIZED_SQUARE, tl.float64)
        is_in_range = fits & (square > tl.full((ROWS,), _MIN_QUANTIZED_SQUARE, tl.float64))
        scale = tl.where(is_in_range, tl.sqrt(square) / _FLOAT16_QUANTIZED_NORM, 0.0)
        square = tl.where(fits, square, float("inf"))
        inverse_scale = 1 / scale
    tl.store(scales + row_ids, scale, row_mask)
    tl.store(squared_norms + row_ids, square, row_mask)

    for start in range(0, n_features, DEPTH):
        features = start + tl.arange(0, DEPTH)[None, :]
        high = _load_scaled_offsets(inputs, center, factors, features, features < n_features)
        if IS_FLOAT16:
            scaled = tl.where(is_in_range[:, None], high * inverse_scale[:, None], 0.0)
            high = scaled.to(tl.float32).to(tl.float16)
            low = (scaled - high.to(tl.float32)).to(tl.float32).to(tl.float16)
        outputs = values + row_ids[:, None] * (PARTS * width) + features
        mask = row_mask[:, None] & (features < n_features)
        if PARTS == 2:
            tl.store(outputs, low, mask)
        tl.store(outputs + (PARTS - 1) * width, high, mask)


def quantize_rows(
    X: torch.Tensor, center: torch.Tensor, factors: torch.Tensor, quantization: QuantizationFormat
) -> QuantizedRows:
    """Quantize ``(X - center) * factors``, which is computed in float64.

    In a float16 format, a row that is too long to quantize has an infinite squared norm.
    """
    (n_rows, n_features), (dtype, n_parts) = X.shape, quantization
    width = n_features + -n_features % _get_tile_depth(n_features, dtype)
    norm_dtype = torch.promote_types(dtype, torch.float32)
    scales, squared_norms = (X.new_empty(n_rows, dtype=norm_dtype) for _ in range(2))
    result = QuantizedRows(
        X.new_zeros((n_rows, n_parts, width), dtype=dtype), scales, squared_norms
    )
    depth = min(max(16, triton.next_power_of_2(n_features)), _MAX_QUANTIZE_DEPTH)
    tile = {"PARTS": n_parts, "ROWS": _QUANTIZE_TILE_VALUES // depth, "DEPTH": depth}
    _quantize_rows_kernel[(triton.cdiv(n_rows, tile["ROWS"]),)](
        X, center, factors, *result, n_rows, n_features, width, num_warps=8, **tile, **FMA_OPTIONS
    )
    return result
