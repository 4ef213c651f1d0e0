"""Metric learning for RBF networks, and the distances that trials under one metric share.

"weighted" and "full" scale up the directions along which a fitted network's outputs change: the
recursive feature machine of Radhakrishnan, Beaglehole, Pandit and Belkin. "fisher" weights each
feature by its Fisher score, and "whitened" scales down the directions of within-class variance.
"""

from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from separa._engine.rbf.layer import RBF_KERNELS, RBFLayer
from separa._engine.rbf.solvers import (
    MergedDuplicates,
    is_ridge_float32_safe,
    solve_kernel_ridge,
    solve_squared_hinge,
)
from separa._engine.rbf.training_set import RBFTrainingSet
from separa._engine.scaling import scale_along_components
from separa._engine.scatter.eigen import compute_factor_eigenpairs
from separa._runtime.arrays import FloatArray, IntArray

RBF_METRICS = ("fixed", "weighted", "full", "fisher", "whitened")
RBF_SOLVERS = {"squared": solve_kernel_ridge, "hinge": solve_squared_hinge}

EXPONENTIAL_RELATIVE_BANDWIDTH = 2.0
MAX_MEAN_DISTANCE_ROWS = 400
# Up to this size, float64 has a negligible cost.
_MAX_FLOAT64_KERNEL_ROWS = 200
_MAX_GRADIENT_ROWS = {"weighted": 1000, "full": 300}
_FEATURE_WEIGHT_EXPONENT = 0.7
_MIN_RBF_EXPONENT = -80
# Added to every eigenvalue of the full metric, as a fraction of their mean.
_METRIC_EIGENVALUE_FLOOR = 0.1
# Whitening barely changes variances below this fraction of their mean.
_METRIC_WHITENING_RIDGE = 0.3
_MAX_WHITENED_COMPONENTS, _MAX_WHITENING_SIZE = 300, 1000


class LearnedMetric(NamedTuple):
    """A linear map: multiplication by `weights`, then `scale_along_components`."""

    weights: FloatArray
    components: FloatArray
    axis_scale_factors: FloatArray

    @classmethod
    def from_weights(cls, weights: FloatArray) -> LearnedMetric:
        """Build a diagonal metric."""
        return cls(weights, np.empty((0, len(weights))), np.empty(0))


class DistanceCache:
    """Scaled rows under a metric, with the pairwise distances that all trials on them share.

    Parameters
    ----------
    X_scaled : float32 ndarray of shape (n_samples, n_features)
        The rows of `samples`, from `center_as_float32`.
    samples : RBFTrainingSet
    n_held_out : int
        Number of trailing samples whose labels metric learning must not use.
    metric : LearnedMetric, optional
        The identity by default.
    """

    def __init__(
        self,
        X_scaled: FloatArray,
        samples: RBFTrainingSet,
        n_held_out: int,
        metric: LearnedMetric | None = None,
    ) -> None:
        self.X_scaled, self.samples, self.n_held_out = X_scaled, samples, n_held_out
        self.n_train = len(samples) - n_held_out
        self.metric = metric or LearnedMetric.from_weights(np.ones(X_scaled.shape[1]))
        self.X_transformed = X_scaled
        if metric:
            X_weighted = X_scaled * metric.weights.astype(np.float32)
            self.X_transformed = scale_along_components(X_weighted, *metric[1:])
        self._distances: dict[str, tuple[FloatArray, float]] = {}

    def get_distances(self, kernel: str) -> tuple[FloatArray, float]:
        """Return the pairwise distances raised to the kernel's power, and the mean distance."""
        if kernel not in self._distances:
            if kernel == "exponential":
                distances = np.sqrt(self.get_distances("gaussian")[0])
            else:
                layer = RBFLayer(self.X_transformed, kernel, dtype=np.float32)
                distances = layer.compute_activations(self.X_transformed)
            self._distances[kernel] = distances, _average_distances(distances, kernel)
        return self._distances[kernel]

    def compute_kernel_matrix(
        self, kernel: str, bandwidth: float, n_rows: int | None = None, allow_float32: bool = True
    ) -> FloatArray:
        """Compute K for the first `n_rows` rows. `bandwidth` is relative to the mean distance."""
        (distances, mean_distance), spec = self.get_distances(kernel), RBF_KERNELS[kernel]
        use_float32 = allow_float32 and len(distances) > _MAX_FLOAT64_KERNEL_ROWS
        dtype = np.float32 if use_float32 else np.float64
        rate = dtype(spec.compute_decay_rates(bandwidth * mean_distance))
        exponents = distances[:n_rows, :n_rows] * rate
        # Subnormal results are slow. By the triangle inequality, no distance exceeds twice the
        # first row's largest.
        if 2**spec.power * float(distances[0].max()) * float(rate) < _MIN_RBF_EXPONENT:
            np.maximum(exponents, _MIN_RBF_EXPONENT, out=exponents)
        return np.exp(exponents, out=exponents)

    def compute_held_out_outputs(
        self, kernel: str, bandwidth: float, ridge: float, loss: str
    ) -> FloatArray:
        """Compute the held-out samples' leave-group-out outputs, for a relative `bandwidth`."""
        solve = RBF_SOLVERS[loss]
        if self.samples.duplicate_ids is None:
            build = partial(self.compute_kernel_matrix, kernel, bandwidth)
            return solve(build, self.samples, ridge, self.n_held_out)[1]
        duplicates, merged = self._merged_duplicates
        bandwidth *= self.get_distances(kernel)[1] / merged.get_distances(kernel)[1]
        is_safe = is_ridge_float32_safe(ridge, merged.samples.weights)
        build = partial(merged.compute_kernel_matrix, kernel, bandwidth, allow_float32=is_safe)
        weights, outputs = solve(build, merged.samples, ridge, merged.n_held_out)
        return duplicates.compute_held_out_outputs(weights, outputs, ridge)

    @cached_property
    def _merged_duplicates(self) -> tuple[MergedDuplicates, DistanceCache]:
        duplicates = MergedDuplicates(self.samples, self.n_held_out)
        X_merged = self.X_transformed[duplicates.kept_indices]
        return duplicates, DistanceCache(X_merged, duplicates.samples, duplicates.n_held_out)

    def reorder_rows(self, order: IntArray, n_held_out: int) -> DistanceCache:
        """Return a permuted cache that reuses the Euclidean distances. There must be no metric."""
        cache = DistanceCache(self.X_scaled[order], self.samples[order], n_held_out)
        distances, mean = self.get_distances("exponential")
        cache._distances["exponential"] = distances.take(order, axis=0).take(order, axis=1), mean
        return cache

    def project_to_row_space(self) -> DistanceCache:
        """Reduce wide data to n_samples coordinates, preserving Euclidean distances."""
        if self.X_scaled.shape[1] <= 2 * len(self.X_scaled):
            return self
        values, vectors = np.linalg.eigh(self.X_scaled @ self.X_scaled.T)
        X_projected = vectors * np.sqrt(np.maximum(values, 0))
        cache = DistanceCache(X_projected, self.samples, self.n_held_out)
        cache._distances["exponential"] = self.get_distances("exponential")
        return cache

    def run_metric_iteration(self, kind: str, ridge: float) -> DistanceCache:
        """Return the cache after one more iteration of metric learning."""
        if self.n_train < 2:
            return self
        if kind == "fisher":
            metric = self._learn_fisher_metric()
        elif kind == "whitened":
            metric = self._learn_whitening_metric()
        else:
            metric = self._learn_gradient_metric(kind, ridge)
        if metric is None:
            return self
        return DistanceCache(self.X_scaled, self.samples, self.n_held_out, metric)

    def _compute_class_scatter(self, n_rows: int) -> tuple[FloatArray, FloatArray]:
        """Return each feature's between-class scatter, and the rows minus their class means."""
        X, samples = self.X_scaled[:n_rows], self.samples[:n_rows]
        indicators = samples.build_targets().T.astype(np.float32)
        counts = indicators.sum(axis=1)
        means = indicators @ X / np.maximum(counts, 1)[:, None]
        return counts @ (means - counts @ means / n_rows) ** 2, X - means[samples.y_encoded]

    def _learn_fisher_metric(self) -> LearnedMetric | None:
        between, deviations = self._compute_class_scatter(self.n_train)
        if not between.any():
            return None
        within = np.einsum("ij,ij->j", deviations, deviations)
        # The last term keeps a nearly constant feature from scoring high by chance.
        scores = between / (within + 0.05 * np.mean(between + within, dtype=np.float64))
        return LearnedMetric.from_weights(scores / scores.max())

    def _learn_whitening_metric(self) -> LearnedMetric | None:
        n_rows, n_features = self.n_train, self.X_scaled.shape[1]
        if n_features > _MAX_WHITENING_SIZE:
            n_rows = min(n_rows, _MAX_WHITENING_SIZE)
        deviations = self._compute_class_scatter(n_rows)[1]
        values, components = compute_factor_eigenpairs(deviations.astype(np.float64))
        values = values[values > 1e-9 * values.sum()]  # the rest are float32 rounding errors
        if not len(values):
            return None
        stds = np.sqrt(1 + values / (_METRIC_WHITENING_RIDGE * values.mean()))
        residual_std = stds[_MAX_WHITENED_COMPONENTS] if len(stds) > _MAX_WHITENED_COMPONENTS else 1
        factors = residual_std / stds[:_MAX_WHITENED_COMPONENTS] - 1
        return LearnedMetric(np.ones(n_features), components[: len(factors)], factors)

    def _learn_gradient_metric(self, kind: str, ridge: float) -> LearnedMetric | None:
        gradients = self._compute_gradients(ridge, _MAX_GRADIENT_ROWS[kind])
        if not gradients.any():
            return None
        gradients /= np.abs(gradients).max()
        n_features = gradients.shape[1]
        if kind == "weighted":
            weights = np.sqrt(np.einsum("ij,ij->j", gradients, gradients), dtype=np.float64)
            # Of many features most are irrelevant, so a larger exponent suppresses them more.
            exponent = _FEATURE_WEIGHT_EXPONENT if n_features < 100 else 1
            return LearnedMetric.from_weights((weights / weights.max()) ** exponent)
        values, components = compute_factor_eigenpairs(gradients.astype(np.float64))
        floor = _METRIC_EIGENVALUE_FLOOR * values.sum() / min(n_features, len(self.samples))
        return LearnedMetric(np.ones(n_features), components, np.sqrt(1 + values / floor) - 1)

    def _compute_gradients(self, ridge: float, max_rows: int) -> FloatArray:
        """Compute, in scaled coordinates, the gradient of the outputs along each residual."""
        n_train, X = self.n_train, self.X_transformed
        kernel = self.compute_kernel_matrix("exponential", EXPONENTIAL_RELATIVE_BANDWIDTH, n_train)
        weights = solve_kernel_ridge(kernel.copy, self.samples[:n_train], ridge)[0][:-1]
        weights, subset = weights.astype(np.float32), slice(0, n_train, -(-n_train // max_rows))
        # A sample's weights are proportional to its residual.
        norms = np.linalg.norm(weights[subset], axis=1, keepdims=True)
        distances, mean_distance = self.get_distances("exponential")
        distances = distances[subset, :n_train]
        coefficients = (weights[subset] / (norms + 1e-30)) @ weights.T
        coefficients *= kernel[subset]
        coefficients /= np.where(distances > 1e-4 * mean_distance, distances, np.inf)
        gradients = coefficients.sum(axis=1, keepdims=True) * X[subset] - coefficients @ X[:n_train]
        feature_weights = self.metric.weights.astype(np.float32)
        return scale_along_components(gradients, *self.metric[1:]) * feature_weights


def learn_metric(
    X_scaled: FloatArray, samples: RBFTrainingSet, kind: str, n_iter: int, ridge: float
) -> LearnedMetric:
    """Learn a metric from all `samples`, whose rows from `center_as_float32` are `X_scaled`."""
    n, d = X_scaled.shape
    if kind == "full" and n_iter > 1 and d > 2 * n:
        # The components lie in the row space, so the iterations need only n coordinates.
        basis = compute_factor_eigenpairs(X_scaled.astype(np.float64))[1]
        basis = np.vstack([basis, np.zeros((n - len(basis), d))]).astype(np.float32)
        _, components, factors = learn_metric(X_scaled @ basis.T, samples, kind, n_iter, ridge)
        return LearnedMetric(np.ones(d), components.astype(np.float32) @ basis, factors)
    cache = DistanceCache(X_scaled, samples, n_held_out=0)
    for _ in range(n_iter):
        cache = cache.run_metric_iteration(kind, ridge)
    return cache.metric


def center_as_float32(X: FloatArray) -> FloatArray:
    """Center the columns and then round to float32, so that a large offset costs no precision."""
    centered = X - X[0]
    centered -= centered.mean(axis=0)
    return centered.astype(np.float32)


def estimate_mean_distance(X: FloatArray, kernel: str) -> float:
    """Estimate the mean pairwise distance, in the kernel's metric, from the first rows."""
    subset = X[:MAX_MEAN_DISTANCE_ROWS]
    return _average_distances(RBFLayer(subset, kernel).compute_activations(subset), kernel)


def _average_distances(distances: FloatArray, kernel: str) -> float:
    """Return the first rows' mean distance, given distances raised to the kernel's power."""
    block = distances[:MAX_MEAN_DISTANCE_ROWS, :MAX_MEAN_DISTANCE_ROWS]
    return float((np.sqrt(block) if RBF_KERNELS[kernel].power == 2 else block).mean()) or 1.0
