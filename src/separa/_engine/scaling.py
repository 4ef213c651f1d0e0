"""Feature scaling for distance-based methods."""

from dataclasses import dataclass, replace

import numpy as np

from separa._runtime.arrays import FloatArray

SCALINGS = ("standard", "arcsinh", "range", "none")

# Unscaled data above this range, or below its inverse, gets one common factor, so that squares
# neither overflow nor underflow.
_MAX_UNSCALED_RANGE = 2.0**20
# Ratio of a Gaussian's standard deviation to its median absolute deviation.
_MAD_TO_STD = 1.4826


@dataclass(frozen=True)
class FeatureTransform:
    """A feature scaling followed by a low-rank linear metric.

    It maps x to s + (s A' × axis_scale_factors) A, where s = f((x - offsets) × scales) × weights.
    f is arcsinh for that scaling and otherwise the identity. A is `components`, whose few rows are
    orthonormal.
    """

    scaling: str
    offsets: FloatArray
    scales: FloatArray
    weights: FloatArray
    components: FloatArray
    axis_scale_factors: FloatArray

    def __call__(self, X: FloatArray) -> FloatArray:
        # A distant query may overflow. It is then near no center, which is correct.
        with np.errstate(over="ignore", invalid="ignore"):
            scaled = X - self.offsets
            scaled *= self.scales
            if self.scaling == "arcsinh":
                np.arcsinh(scaled, out=scaled)
            scaled *= self.weights
            return scale_along_components(scaled, self.components, self.axis_scale_factors)


def scale_along_components(X: FloatArray, basis: FloatArray, factors: FloatArray) -> FloatArray:
    """Scale `X` by ``1 + factors`` along the orthonormal rows of `basis`."""
    if not len(basis):
        return X
    basis = basis.astype(X.dtype, copy=False)
    return X + (X @ basis.T * factors.astype(X.dtype)) @ basis


def fit_scaling(X: FloatArray, scaling: str) -> FeatureTransform:
    """Fit one of `SCALINGS` to `X`. All but "none" map a constant column to 0."""
    n_features = X.shape[1]
    ones, no_metric = np.ones(n_features), (np.empty((0, n_features)), np.empty(0))
    minima, maxima = X.min(axis=0).astype(np.float64), X.max(axis=0).astype(np.float64)
    half_ranges = maxima / 2 - minima / 2
    if scaling == "none":
        extent = half_ranges.max()
        is_safe = extent == 0 or 1 / _MAX_UNSCALED_RANGE < extent < _MAX_UNSCALED_RANGE
        factor = 1.0 if is_safe else 2.0 ** -np.clip(np.frexp(extent)[1], -1000, 1000)
        return FeatureTransform(scaling, np.zeros(n_features), ones * factor, ones, *no_metric)
    if scaling == "arcsinh":
        medians, robust_stds = _compute_robust_statistics(X)
        robust = FeatureTransform(scaling, medians, _invert_or_zero(robust_stds), ones, *no_metric)
        return replace(robust, weights=_compute_inverse_stds(robust(X)))
    # "standard" starts from values in [-1, 1], whose squares neither overflow nor underflow.
    scales = _invert_or_zero(half_ranges)
    transform = FeatureTransform(scaling, minima + half_ranges, scales, ones, *no_metric)
    if scaling == "standard":
        return replace(transform, scales=scales * _compute_inverse_stds(transform(X)))
    return transform


def _compute_robust_statistics(X: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return each column's median, and its standard deviation as estimated from the MAD.

    The MAD ignores values equal to the median, so that it is nonzero for a sparse column.
    """
    columns = np.array(X.T, np.float64, order="C")
    columns.sort()
    medians = columns[:, len(X) // 2].copy()
    deviations = np.abs(columns / 2 - medians[:, None] / 2)
    deviations.sort()
    mad_indices = len(X) - 1 - np.count_nonzero(deviations, axis=1) // 2
    with np.errstate(over="ignore"):
        return medians, 2 * _MAD_TO_STD * deviations[np.arange(len(medians)), mad_indices]


def _compute_inverse_stds(X: FloatArray) -> FloatArray:
    return _invert_or_zero(np.nan_to_num(X.std(axis=0)))


def _invert_or_zero(values: FloatArray) -> FloatArray:
    return np.divide(1, values, np.zeros(len(values)), where=values > 1e-300)
