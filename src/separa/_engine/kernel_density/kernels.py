"""The density kernels (Parzen windows): each one's compiled profile, volume and sampler.

A kernel depends on a pair only through its *scaled distance*: the norm of u = (x - xᵢ) / h, or its
square, whichever is cheaper. A kernel *scale* is a bandwidth in the same units: the scaled distance
at the boundary of a finite support, or over which a kernel with infinite support halves.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from separa._jit.compiler import Array, jit_helper
from separa._jit.simd import (
    absolute,
    fast_exp2,
    finalize_identity,
    finalize_sqrt,
    maximum,
    multiply_add,
    select_less_equal,
)

# Rounding must not move a point on the support's boundary, where the kernel is 0, inside it.
_SUPPORT_EDGE_FACTOR = 1 - 2.0**-50


class DensityKernelSpec(NamedTuple):
    """A kernel K(u) with K(0) = 1, and its normalizing volume.

    Attributes
    ----------
    step, finalize
        The tile step, and the function that converts its totals to scaled distances.
    profile
        ``(distances, min_distance, scale)`` returns kernel values. With infinite support, they
        are relative to the value at ``min_distance``.
    has_infinite_support
        Whether K is positive everywhere.
    power
        Far from the origin, the scaled distance is a norm to this power.
    compute_scales
        Maps multiples of the bandwidth h to kernel scales.
    compute_log_volume, compute_std
        Map d to the logarithm of K's integral, and to one coordinate's standard deviation.
    draw_samples
        ``(rng, n, d)`` returns n points with a density proportional to K.
    """

    step: Any
    finalize: Any
    profile: Any
    has_infinite_support: bool
    power: int
    compute_scales: Callable[[Array], Array]
    compute_log_volume: Callable[[int], float]
    compute_std: Callable[[int], float]
    draw_samples: Callable[[np.random.RandomState, int, int], Array]


def compute_log_ball_volume(n_features: int, power: float = 2) -> float:
    """Compute the log volume of the unit ball of a Minkowski distance."""
    log_factor = math.log(2) + math.lgamma(1 + 1 / power)
    return n_features * log_factor - math.lgamma(1 + n_features / power)


@cache
def make_coordinate_dtype(dtype: Any) -> np.dtype[Any]:
    """Make the record type of a query's feature: its value, 1 / h, and half the minimum h."""
    return np.dtype([("value", dtype), ("scale", dtype), ("half_width", dtype)], align=True)


@jit_helper(forceinline=True)
def _add_scaled_square(totals: Any, references: Any, query: Any) -> Any:
    # Subtracting before scaling avoids cancellation when the data has a large offset.
    differences = (references - query.value) * query.scale
    return multiply_add(differences, differences, totals)


@jit_helper(forceinline=True)
def _update_max_excess(totals: Any, references: Any, query: Any) -> Any:
    # The distance outside the smallest cube. Its sign is exact, so that cube's faces are too.
    return maximum(totals, (absolute(references - query.value) - query.half_width) * query.scale)


@jit_helper(forceinline=True)
def _evaluate_exponential_profile(distances: Any, min_distance: float, scale: float) -> Any:
    return fast_exp2((distances - min_distance) * (-1 / scale))


@jit_helper(forceinline=True)
def _evaluate_linear_profile(distances: Any, min_distance: float, scale: float) -> Any:
    return maximum(multiply_add(distances, -1 / scale, 1.0), 0.0)


@jit_helper(forceinline=True)
def _evaluate_uniform_profile(distances: Any, min_distance: float, scale: float) -> Any:
    return select_less_equal(distances, scale, 1.0, 0.0)


def _sample_at_radii(rng: np.random.RandomState, radii: Array, n_features: int) -> Array:
    directions = rng.standard_normal((len(radii), n_features))
    return directions * (radii / np.linalg.norm(directions, axis=1))[:, None]


DENSITY_KERNELS = {
    "gaussian": DensityKernelSpec(
        _add_scaled_square,
        finalize_identity,
        _evaluate_exponential_profile,
        has_infinite_support=True,
        power=2,
        compute_scales=lambda factors: 2 * math.log(2) * factors**2,
        compute_log_volume=lambda d: d / 2 * math.log(2 * math.pi),
        compute_std=lambda d: 1.0,
        draw_samples=lambda rng, n, d: rng.standard_normal((n, d)),
    ),
    "hypercube": DensityKernelSpec(
        _update_max_excess,
        finalize_identity,
        _evaluate_uniform_profile,
        has_infinite_support=False,
        power=1,
        compute_scales=lambda factors: (factors - factors.min()) / 2,
        compute_log_volume=lambda d: 0.0,
        compute_std=lambda d: 12**-0.5,
        draw_samples=lambda rng, n, d: rng.uniform(-0.5, 0.5, (n, d)),
    ),
    "exponential": DensityKernelSpec(
        _add_scaled_square,
        finalize_sqrt,
        _evaluate_exponential_profile,
        has_infinite_support=True,
        power=1,
        compute_scales=lambda factors: math.log(2) * factors,
        compute_log_volume=lambda d: compute_log_ball_volume(d) + math.lgamma(d + 1),
        compute_std=lambda d: math.sqrt(d + 1),
        draw_samples=lambda rng, n, d: _sample_at_radii(rng, rng.gamma(d, size=n), d),
    ),
    "triangular": DensityKernelSpec(
        _add_scaled_square,
        finalize_sqrt,
        _evaluate_linear_profile,
        has_infinite_support=False,
        power=1,
        compute_scales=lambda factors: _SUPPORT_EDGE_FACTOR * factors,
        compute_log_volume=lambda d: compute_log_ball_volume(d) - math.log(d + 1),
        compute_std=lambda d: math.sqrt((d + 1) / ((d + 2) * (d + 3))),
        draw_samples=lambda rng, n, d: _sample_at_radii(rng, rng.beta(d, 2, n), d),
    ),
    "epanechnikov": DensityKernelSpec(
        _add_scaled_square,
        finalize_identity,
        _evaluate_linear_profile,
        has_infinite_support=False,
        power=2,
        compute_scales=lambda factors: _SUPPORT_EDGE_FACTOR * factors**2,
        compute_log_volume=lambda d: compute_log_ball_volume(d) + math.log(2 / (d + 2)),
        compute_std=lambda d: (d + 4) ** -0.5,
        draw_samples=lambda rng, n, d: _sample_at_radii(rng, np.sqrt(rng.beta(d / 2, 2, n)), d),
    ),
}
