"""Candidate filters: low-precision scores that exclude references without an exact distance.

A filter encodes ``(row - center) * gain``, where the center and the gain (``KDTree.leaf_scales``)
belong to a leaf. It guarantees that a reference within ``radius`` of a query scores no more than
the query's threshold. A row that it cannot represent gets a NaN norm, and thus a NaN threshold,
which excludes nothing. The thresholds are derived in docs/derivations.md, "Neighbor search".
"""

import math
from typing import Any, NamedTuple

import numpy as np

from separa._engine.distances.tile import (
    add_absolute_difference,
    add_differing_bits,
    add_pair_products,
    update_max_difference,
)
from separa._jit.compiler import Array, jit_helper
from separa._jit.simd import cast_to_float32, load, multiply_add

# The norm of every quantized vector: its coordinates fit in int16, and dot products in int32.
INT16_QUANTIZED_NORM = 32000.0
_FLOAT32_UNIT_ROUNDOFF = 2.0**-24
# Scaled norms outside this range could overflow or underflow float32 when squared.
_MIN_FILTER_NORM, _MAX_FILTER_NORM = 1e-15, 1e15
_FILTER_FASTMATH_FLAGS = {"reassoc", "contract"}


class DistanceFilter(NamedTuple):
    """The compiled functions of one filter.

    Attributes
    ----------
    quantized_dtype, features_per_word
        The element type of the panels, and the number of features in one element.
    encode_row
        ``(row, center, gain, offsets, quantized)`` fills ``quantized``, and returns the row's norm,
        quantization scale and quantized squared norm. ``offsets`` is a zero-padded scratch row.
    step
        The tile step.
    compute_scores
        ``(totals, scales, squared_norms, position, query_scale)`` converts totals to scores.
    compute_threshold
        ``(radius, gain, norm, squared_norm, n_features)`` returns the maximum score of a reference
        within ``radius``.
    is_box_pruned
        ``(point, low, high, radius)`` returns whether the entire box is beyond ``radius``.
    """

    quantized_dtype: Any
    features_per_word: int
    encode_row: Any
    step: Any
    compute_scores: Any
    compute_threshold: Any
    is_box_pruned: Any


@jit_helper(fastmath=_FILTER_FASTMATH_FLAGS, forceinline=True)
def _sum_squares(values: Array) -> float:
    total = 0.0
    for j in range(len(values)):
        total += values[j] * values[j]
    return total


@jit_helper(forceinline=True)
def _fill_scaled_offsets(row: Array, center: Array, gain: float, offsets: Array) -> float:
    for j in range(len(row)):
        offsets[j] = (row[j] - center[j]) * gain
    norm = math.sqrt(_sum_squares(offsets))
    return norm if norm < _MAX_FILTER_NORM else math.nan


@jit_helper(forceinline=True)
def _encode_int16_pairs(
    row: Array, center: Array, gain: float, offsets: Array, quantized: Array
) -> Any:
    norm = _fill_scaled_offsets(row, center, gain, offsets)
    if not norm > _MIN_FILTER_NORM:
        for j in range(len(quantized)):
            quantized[j] = 0
        return norm, 0.0, 0.0
    factor, second_half, squared_norm = INT16_QUANTIZED_NORM / norm, offsets[len(quantized) :], 0
    for j in range(len(quantized)):
        low = np.int32(np.rint(offsets[j] * factor))
        high = np.int32(np.rint(second_half[j] * factor))
        quantized[j] = (low & 0xFFFF) | (high << 16)
        squared_norm += np.int32(low * low + high * high)  # type: ignore[assignment]
    scale = norm * (1 / INT16_QUANTIZED_NORM)
    return norm, scale, squared_norm * scale * scale


@jit_helper
def _encode_float32_row(
    row: Array, center: Array, gain: float, offsets: Array, quantized: Array
) -> Any:
    norm = _fill_scaled_offsets(row, center, gain, offsets)
    for j in range(len(quantized)):
        quantized[j] = offsets[j]
    return norm, 0.0, 0.0


@jit_helper
def _encode_bit_words(
    row: Array, center: Array, gain: float, offsets: Array, quantized: Array
) -> Any:
    for j in range(len(quantized)):
        quantized[j] = row[j]
    return 0.0, 0.0, 0.0


@jit_helper(forceinline=True)
def _compute_int16_scores(
    totals: Any, scales: Array, squared_norms: Array, position: int, scale: Any
) -> Any:
    products = cast_to_float32(totals) * load(scales, position)
    return multiply_add(products, scale, load(squared_norms, position))


@jit_helper(forceinline=True)
def _compute_float32_scores(
    totals: Any, scales: Array, squared_norms: Array, position: int, scale: Any
) -> Any:
    return totals


@jit_helper(forceinline=True)
def _compute_hamming_scores(
    totals: Any, scales: Array, squared_norms: Array, position: int, scale: Any
) -> Any:
    return cast_to_float32(totals)


@jit_helper(forceinline=True)
def _compute_int16_threshold(
    radius: float, gain: float, norm: float, squared_norm: float, n: int
) -> float:
    radius *= gain
    norm_sum = 2 * norm + radius
    quantization_error = math.sqrt(n) * (0.501 / INT16_QUANTIZED_NORM) * norm_sum
    padded = radius + quantization_error + 3 * _MIN_FILTER_NORM
    return padded**2 + 16 * _FLOAT32_UNIT_ROUNDOFF * (norm_sum + padded) ** 2 - squared_norm


@jit_helper(forceinline=True)
def _compute_float32_threshold(
    radius: float, gain: float, norm: float, squared_norm: float, n: int
) -> float:
    rounding = 4 * _FLOAT32_UNIT_ROUNDOFF * math.sqrt(n) * norm + n * _MIN_FILTER_NORM
    return (radius * gain + rounding) * (1 + 2 * (n + 4) * _FLOAT32_UNIT_ROUNDOFF)


@jit_helper(forceinline=True)
def _compute_hamming_threshold(
    radius: float, gain: float, norm: float, squared_norm: float, n: int
) -> float:
    return radius


@jit_helper(forceinline=True)
def _compute_interval_distance(point: float, low: float, high: float) -> float:
    nearest = low if point < low else point
    return abs(point - (high if nearest > high else nearest))


@jit_helper(fastmath=_FILTER_FASTMATH_FLAGS, forceinline=True)
def _is_euclidean_box_pruned(point: Array, low: Array, high: Array, radius: float) -> bool:
    total = 0.0
    for j in range(len(point)):
        total += _compute_interval_distance(point[j], low[j], high[j]) ** 2
    return (total > 1e-280) & ((total if total < 1e308 else 1e308) > radius * abs(radius))


@jit_helper(fastmath=_FILTER_FASTMATH_FLAGS, forceinline=True)
def _is_manhattan_box_pruned(point: Array, low: Array, high: Array, radius: float) -> bool:
    total = 0.0
    for j in range(len(point)):
        total += _compute_interval_distance(point[j], low[j], high[j])
    return total > radius


@jit_helper(forceinline=True)
def _is_chebyshev_box_pruned(point: Array, low: Array, high: Array, radius: float) -> bool:
    is_pruned = False
    for j in range(len(point)):
        is_pruned |= _compute_interval_distance(point[j], low[j], high[j]) > radius
    return is_pruned


@jit_helper(forceinline=True)
def _is_hamming_box_pruned(point: Array, low: Array, high: Array, radius: float) -> bool:
    n_differing = 0
    for j in range(len(point)):
        n_differing += _compute_interval_distance(point[j], low[j], high[j]) > 0
    return n_differing > radius


_FLOAT32_ENCODING = (np.float32, 1, _encode_float32_row)

# Keyed by the power of the Minkowski distance that each filter bounds.
DISTANCE_FILTERS = {
    0.0: DistanceFilter(
        np.int32,
        1,
        _encode_bit_words,
        add_differing_bits,
        _compute_hamming_scores,
        _compute_hamming_threshold,
        _is_hamming_box_pruned,
    ),
    1.0: DistanceFilter(
        *_FLOAT32_ENCODING,
        add_absolute_difference,
        _compute_float32_scores,
        _compute_float32_threshold,
        _is_manhattan_box_pruned,
    ),
    2.0: DistanceFilter(
        np.int32,
        2,
        _encode_int16_pairs,
        add_pair_products,
        _compute_int16_scores,
        _compute_int16_threshold,
        _is_euclidean_box_pruned,
    ),
    math.inf: DistanceFilter(
        *_FLOAT32_ENCODING,
        update_max_difference,
        _compute_float32_scores,
        _compute_float32_threshold,
        _is_chebyshev_box_pruned,
    ),
}
