"""The distance metrics, and the exact distance that defines every search result.

Each metric is a Minkowski or Hamming distance between preprocessed rows. It is identified by its
Minkowski ``power``; power 0 is the Hamming distance on 32-bit words. `compute_distance` sums direct
float64 differences in a fixed order and without fused multiply-add, so a pair's distance is the
same on every processor and in every batch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from scipy.special import betainc, betaln, gammaln, hyp2f1

from separa._engine.kernel_density.kernels import compute_log_ball_volume
from separa._jit.compiler import Array, as_readonly_array, jit_entry_point, jit_helper
from separa._jit.simd import absolute, count_bits, load_eight, sum_lanes
from separa._runtime.arguments import format_argument
from separa._runtime.arrays import FloatArray
from separa._runtime.threads import map_threads, split_range

# Below this, a sum's terms may have lost digits to underflow.
_MIN_SAFE_SUM = 1e-280
_MIN_CAP_FRACTION = 1e-280
_NORMALIZE_BLOCK_VALUES = 1 << 16


def check_feature_count(queries: NDArray[Any], n_features: int) -> None:
    """Raise ValueError on a mismatch, which would make a compiled loop read out of bounds."""
    if queries.shape[1] != n_features:
        raise ValueError(
            "Queries and references differ in their number of features: "
            f"expected {n_features}, got {queries.shape[1]}."
        )


@jit_helper(forceinline=True)
def compute_distance(query: Array, reference: Array, power: float) -> float:
    """Compute the distance between a float64 query and a float32 or float64 reference."""
    if power == 2.0:
        total = _sum_differences(query, reference, True)
        if _MIN_SAFE_SUM < total < math.inf:
            return math.sqrt(total)
    return _compute_general_distance(query, reference, power)


@jit_helper(forceinline=True)
def _sum_differences(query: Array, reference: Array, squared: bool) -> float:
    n_vectorized = len(query) // 8 * 8
    total = 0.0
    if n_vectorized:
        totals = load_eight(query, 0) * 0.0
        for j in range(0, n_vectorized, 8):
            differences = load_eight(query, j) - load_eight(reference, j)
            totals = totals + (differences * differences if squared else absolute(differences))
        total = sum_lanes(totals)
    for j in range(n_vectorized, len(query)):
        difference = query[j] - reference[j]
        total += difference * difference if squared else abs(difference)
    return total


@jit_helper
def _compute_general_distance(query: Array, reference: Array, power: float) -> float:
    if power == 1.0:
        return _sum_differences(query, reference, False)
    if power == 0.0:
        n_bits = 0
        for j in range(len(query)):
            n_bits += count_bits((np.int64(query[j]) ^ np.int64(reference[j])) & 0xFFFFFFFF)
        return float(n_bits)
    max_abs = 0.0
    for j in range(len(query)):
        difference = abs(query[j] - reference[j])
        max_abs = difference if difference > max_abs else max_abs
    if power == math.inf or max_abs == 0.0 or max_abs == math.inf:
        return max_abs
    # Unscaled sums preserve exact ties, so scale only where the powers overflow or underflow.
    total = _sum_powers(query, reference, power, 1.0)
    if _MIN_SAFE_SUM < total < math.inf:
        return total ** (1 / power)
    return max_abs * _sum_powers(query, reference, power, max_abs) ** (1 / power)


@jit_helper
def _sum_powers(query: Array, reference: Array, power: float, scale: float) -> float:
    total = 0.0
    for j in range(len(query)):
        total += (abs(query[j] - reference[j]) / scale) ** power
    return total


@jit_entry_point
def multiply_centered_rows(X: Array, center: Array, matrix: Array, products: Array) -> None:
    """Add ``(X - center) @ matrix`` to ``products``. Unlike BLAS, it rounds alike in any batch."""
    for i in range(len(X)):
        for j in range(len(center)):
            weight = X[i, j] - center[j]
            for k in range(matrix.shape[1]):
                products[i, k] += weight * matrix[j, k]


def compute_log_cap_areas(chords: FloatArray, n_features: int) -> FloatArray:
    """Compute the log area of the unit sphere's cap within each chord length of a point."""
    a, sines = (n_features - 1) / 2, np.minimum(chords / 2, 1)
    # For uniformly distributed directions, sin²(angle / 2) has a beta distribution.
    squares = np.square(sines)
    fractions = betainc(a, a, squares)
    is_tiny = np.minimum(fractions, squares) < _MIN_CAP_FRACTION
    with np.errstate(divide="ignore"):
        logs, x = np.log(fractions), squares[is_tiny]
        leading = a * (2 * np.log(sines[is_tiny]) + np.log1p(-x)) - math.log(a) - betaln(a, a)
    logs[is_tiny] = leading + np.log(hyp2f1(1, 1 - a, 1 + a, x / (x - 1)) / (1 - x))
    return logs + math.log(n_features) + compute_log_ball_volume(n_features)


def compute_log_hamming_volumes(radii: FloatArray, n_bits: int) -> FloatArray:
    """Compute the log number of bit patterns within each Hamming radius of a pattern."""
    flips = np.arange(n_bits + 1)
    log_counts = gammaln(n_bits + 1) - gammaln(flips + 1) - gammaln(n_bits - flips + 1)
    return np.logaddexp.accumulate(log_counts)[radii.astype(np.intp)]


def _return_unchanged(values: Any) -> Any:
    return values


def _cast_rows_to_float(X: NDArray[Any]) -> FloatArray:
    """Cast non-float rows to float32, which is exact for 8-bit and 16-bit integers."""
    return X if X.dtype.kind == "f" else X.astype(np.float32)


@dataclass(frozen=True)
class MetricSpec:
    """The reduction of a metric to a distance that the neighbor search supports.

    Attributes
    ----------
    power : float or None
        The Minkowski power between prepared rows, 0 for Hamming, or None for the user's ``p``.
    prepare_rows : callable
        Maps each row, independently of the others, to the vector that is searched.
    needs_whitening : bool
        Whether rows are also whitened by the training covariance.
    to_metric_distance, to_search_distance : callable
        Convert search distances to the metric's, and back. Both are increasing.
    compute_log_volumes : callable or None
        Maps ``(radii, n_features)`` to log ball volumes, if prepared rows lie on a surface.
    """

    power: float | None
    prepare_rows: Callable[[NDArray[Any]], FloatArray] = _cast_rows_to_float
    needs_whitening: bool = False
    to_metric_distance: Callable[[Any], Any] = _return_unchanged
    to_search_distance: Callable[[Any], Any] = _return_unchanged
    compute_log_volumes: Callable[[FloatArray, int], FloatArray] | None = None


def normalize_rows(X: NDArray[Any]) -> FloatArray:
    """Scale each row to unit norm, in float64. Exact multiples of a row give the same result."""
    normalized, max_abs = np.empty(X.shape), np.empty(len(X))

    def fill_block(part: slice) -> None:
        block = normalized[part]
        block[:] = X[part]
        np.abs(block).max(axis=1, out=max_abs[part])
        if max_abs[part].all():
            block /= max_abs[part, None]
            block /= np.sqrt(np.square(block).sum(axis=1))[:, None]

    map_threads(fill_block, split_range(len(X), _NORMALIZE_BLOCK_VALUES // X.shape[1]))
    if not max_abs.all():
        raise ValueError(
            f"Row {np.argmin(max_abs)} (from 0) is all zeros, so its direction is undefined. "
            "Drop such rows, or add a constant column."
        )
    return normalized


def _pack_bits(X: NDArray[Any]) -> FloatArray:
    """Pack binary features into 32-bit words, stored as float64, which represents them exactly."""
    bits = X == 1
    if np.count_nonzero(bits) + np.count_nonzero(X == 0) < X.size:
        row, column = np.argwhere(~bits & (X != 0))[0]
        raise ValueError(
            f"The Hamming distance needs 0s and 1s, but row {row}, column {column} (from 0) holds "
            f"{X[row, column]:g}. Binarize the data, or change {format_argument('metric')}."
        )
    packed = np.zeros((len(X), -(-X.shape[1] // 32) * 4), np.uint8)
    packed[:, : -(-X.shape[1] // 8)] = np.packbits(bits, axis=1)
    return packed.view("<i4").astype(np.float64)


def _convert_chord_to_angle(chords: FloatArray) -> FloatArray:
    """Convert chords to angles. Unlike the arccosine of a dot product, it is accurate near 0."""
    return 2 * np.arcsin(np.minimum(chords / 2, 1))


def _convert_angle_to_chord(angles: FloatArray) -> FloatArray:
    """Return the longest chord whose angle is no greater, so that a radius stays inclusive."""
    chords = 2 * np.sin(np.minimum(angles, np.pi) / 2) * (1 + 2.0**-50)
    while (is_too_long := _convert_chord_to_angle(chords) > angles).any():
        chords = np.where(is_too_long, np.nextafter(chords, 0), chords)
    return np.where(angles < np.pi, chords, np.inf)


def whiten_rows(X: FloatArray, center: FloatArray, whitening: FloatArray) -> FloatArray:
    """Compute ``(X - center) @ whitening``, such that equal rows stay exactly equal."""
    whitened = np.zeros((len(X), whitening.shape[1]))
    center = as_readonly_array(center, np.float64)
    whitening = as_readonly_array(whitening, np.float64)

    def fill_block(part: slice) -> None:
        block = as_readonly_array(X[part], np.float64)
        multiply_centered_rows(block, center, whitening, whitened[part])

    map_threads(fill_block, split_range(len(X), 1 + 4_000_000 // whitening.size))
    if not np.isfinite(whitened).all():
        raise ValueError("Mahalanobis distances overflow float64. Check X for extreme values.")
    return whitened


DISTANCE_METRICS = {
    "euclidean": MetricSpec(2),
    "manhattan": MetricSpec(1),
    "chebyshev": MetricSpec(math.inf),
    "minkowski": MetricSpec(None),
    "mahalanobis": MetricSpec(2, needs_whitening=True),
    "angle": MetricSpec(
        2,
        normalize_rows,
        to_metric_distance=_convert_chord_to_angle,
        to_search_distance=_convert_angle_to_chord,
        compute_log_volumes=compute_log_cap_areas,
    ),
    "hamming": MetricSpec(0, _pack_bits),
}
