"""Estimation of Gaussian classes, with covariance shrinkage that adapts to the sample size.

With each feature divided by its within-class standard deviation, class j has the covariance

    Σj = (1 - γ) [(1 - βj) Cj + βj Sw] + γ I.

γ is the shrinkage and βj the pooling; βj = 1 for all j gives linear boundaries. In the eigenbasis
of Sw, every term but Cj is diagonal, and the rank of Cj is below the class size, so no d × d matrix
is needed when d > n.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import lapack

from separa._backends.dask.arrays import PartitionedArray, count_effective_samples
from separa._backends.protocol import Backend
from separa._engine.scatter.eigen import (
    FLOAT64_EPSILON,
    compute_factor_eigenpairs,
    compute_inverse_std,
    compute_nonzero_eigenpairs,
)
from separa._engine.scatter.statistics import (
    CovarianceType,
    Scatter,
    compute_scatter,
    split_indices_by_class,
)
from separa._runtime.arrays import FloatArray, IntArray
from separa._runtime.threads import map_threads

# Relative to a feature's total variance. A direction with zero within-class variance then
# dominates the decision, but its distances stay finite.
MIN_RELATIVE_VARIANCE = 1e-10

# Maps a class index j to F with F'F = Cj, in standardized coordinates.
CovarianceFactorFunction = Callable[[int], FloatArray]


@dataclass(frozen=True)
class GaussianModel:
    """The parameters of Gaussian classes, as in the fitted attributes of `GaussianClassifier`."""

    means: FloatArray
    scales: FloatArray
    components: FloatArray
    variances: FloatArray
    shrinkage: float
    pooling: FloatArray
    class_ranks: IntArray
    class_factors: FloatArray
    log_determinants: FloatArray

    def compute_shared_variances(self, pooling: float | FloatArray) -> FloatArray:
        """Compute the part of Σj that is diagonal in the basis ``components``."""
        return (1 - self.shrinkage) * pooling * self.variances + self.shrinkage


def fit_gaussians(
    backend: Backend[NDArray[Any]],
    X: FloatArray,
    y: IntArray,
    n_classes: int,
    weights: FloatArray | None,
    shrinkage: float | None,
    pooling: float | None,
) -> GaussianModel:
    """Fit a model to X and encoded labels y; estimate ``shrinkage`` and ``pooling`` if None."""
    n_samples, n_features = X.shape
    total = count_effective_samples(n_samples, weights)
    is_partitioned = isinstance(X, PartitionedArray)
    if weights is not None and not is_partitioned:
        weights = weights * (total / weights.sum())
    if is_partitioned or n_samples >= n_features * (1 if pooling == 1 else n_classes):
        kind: CovarianceType = "pooled" if pooling == 1 else "per_class"
        scatter = backend.compute_scatter(X, y, n_classes, weights=weights, covariance_type=kind)
        scatter = scatter.rescale_weights(total) if is_partitioned else scatter
        return fit_gaussians_from_scatter(scatter, shrinkage, pooling)

    # The deviations of wide data are smaller than its scatter matrices.
    scatter = compute_scatter(X, y, n_classes, weights=weights, covariance_type="diagonal")
    scales = _compute_within_class_scales(scatter)
    deviations = scatter.compute_deviations(X, y, weights)
    deviations *= scales
    eigenvalues, components = compute_factor_eigenpairs(deviations)
    class_rows = split_indices_by_class(y, n_classes)

    def compute_factor(j: int) -> FloatArray:
        return deviations[class_rows[j]] / np.sqrt(scatter.counts[j])

    eigenpairs = eigenvalues / scatter.counts.sum(), components
    return _shrink_covariances(scatter, scales, *eigenpairs, compute_factor, shrinkage, pooling)


def fit_gaussians_from_scatter(
    scatter: Scatter, shrinkage: float | None, pooling: float | None
) -> GaussianModel:
    """Fit a model to scatter statistics, which must be per class unless ``pooling`` is 1."""
    scales = _compute_within_class_scales(scatter)
    scale_products = np.outer(scales, scales)

    def compute_factor(j: int) -> FloatArray:
        assert scatter.cross_products is not None
        covariance = scatter.cross_products[j] * scale_products / scatter.counts[j]
        upper, pivots, rank, _ = lapack.dpstrf(covariance)
        return np.triu(upper[:rank])[:, pivots.argsort()]

    eigenpairs = compute_nonzero_eigenpairs(scatter.compute_within_scatter() * scale_products)
    return _shrink_covariances(scatter, scales, *eigenpairs, compute_factor, shrinkage, pooling)


def _compute_within_class_scales(scatter: Scatter) -> FloatArray:
    min_variances = MIN_RELATIVE_VARIANCE * scatter.compute_total_variances()
    return compute_inverse_std(np.maximum(scatter.compute_within_variances(), min_variances))


def _shrink_covariances(
    scatter: Scatter,
    scales: FloatArray,
    variances: FloatArray,
    components: FloatArray,
    compute_factor: CovarianceFactorFunction,
    shrinkage: float | None,
    pooling: float | None,
) -> GaussianModel:
    counts = scatter.counts
    if shrinkage is None:
        dof = np.maximum(counts - 1, 0).sum()
        diagonal = scatter.compute_within_variances() * scales**2
        estimate = _estimate_gaussian_shrinkage(variances, diagonal, dof)
        shrinkage = min(estimate, _compute_max_shrinkage(variances, dof))
    linear = GaussianModel(
        scatter.means,
        scales,
        components,
        variances,
        max(float(shrinkage), MIN_RELATIVE_VARIANCE),
        np.ones(len(counts)),
        np.zeros(len(counts), np.intp),
        np.empty((0, len(components))),
        np.zeros(len(counts)),
    )
    if pooling == 1:
        return linear

    def fit_class(j: int) -> tuple[float, FloatArray, float]:
        rows = compute_factor(j) @ components.T if counts[j] else linear.class_factors
        beta = _estimate_pooling(rows, linear, counts, j) if pooling is None else pooling
        rows *= np.sqrt((1 - linear.shrinkage) * (1 - beta))
        diagonal = linear.compute_shared_variances(beta)
        return beta, *_compute_precision_factor(diagonal, rows[:0] if beta == 1 else rows)

    classes = range(len(counts))
    if len(components) < 64:  # too little work to amortize a thread
        results = list(map(fit_class, classes))
    else:
        results = map_threads(fit_class, classes, title="Fitting classes", uses_blas=True)
    betas, factors, log_determinants = zip(*results, strict=True)
    return replace(
        linear,
        pooling=np.array(betas, np.float64),
        class_ranks=np.array(list(map(len, factors))),
        class_factors=np.concatenate(factors),
        log_determinants=np.array(log_determinants),
    )


def _compute_precision_factor(diagonal: FloatArray, rows: FloatArray) -> tuple[FloatArray, float]:
    """Compute a factor B of the inverse of Σ = diag + rows'rows, and ln det Σ.

    If B is square, Σ⁻¹ = B'B. For low rank, B has the shape of ``rows``, and Σ⁻¹ = diag⁻¹ - B'B by
    the Woodbury identity.
    """
    std = np.sqrt(diagonal)
    whitened, is_low_rank = rows / std, 3 * len(rows) < 2 * len(diagonal)
    log_determinant = float(np.log(diagonal).sum())
    if not rows.size:
        return rows[:0], log_determinant
    gram = whitened @ whitened.T if is_low_rank else whitened.T @ whitened
    # The second term keeps the matrix positive definite if rounding error exceeds the identity.
    gram.flat[:: len(gram) + 1] += 1 + len(gram) * FLOAT64_EPSILON * gram.diagonal()
    lower = np.linalg.cholesky(gram)
    inverse = lapack.dtrtri(lower, lower=True)[0]
    log_determinant += 2 * np.log(lower.diagonal()).sum()
    return (inverse @ whitened if is_low_rank else inverse) / std, log_determinant


def _estimate_gaussian_shrinkage(
    eigenvalues: FloatArray, diagonal: FloatArray, dof: float
) -> float:
    """Estimate γ: the correlations' total sampling variance over their observed sum of squares.

    For Gaussian classes and ``dof`` degrees of freedom, this minimizes the expected squared error.
    """
    observed = eigenvalues @ eigenvalues - diagonal @ diagonal
    noise = float((observed + diagonal.sum() ** 2 - diagonal @ diagonal) / (dof + 1))
    return float(noise / observed) if observed > max(noise, 1e-9) else 1.0


def _compute_max_shrinkage(eigenvalues: FloatArray, dof: float) -> float:
    """Compute the γ that raises the median eigenvalue by as much as sampling can have lowered it.

    The squared error is insensitive to small eigenvalues. Among strongly correlated features, such
    as a spectrum's, those are the directions that separate the classes.
    """
    middle = eigenvalues[(len(eigenvalues) - 1) // 2 : len(eigenvalues) // 2 + 1]
    if not len(middle) or (median := float(middle.sum() / len(middle))) >= 1:
        return 1.0
    # The lower edge of the Marchenko-Pastur law. It approaches 0 as n_features approaches dof, and
    # would then allow any increase, so the factor is limited to 10.
    lower_edge = max(1 - (len(eigenvalues) / max(dof, 1)) ** 0.5, 0) ** 2
    return median * (1 / max(lower_edge, 0.1) - 1) / (1 - median)


def _estimate_pooling(
    factor: FloatArray, linear: GaussianModel, counts: FloatArray, j: int
) -> float:
    """Estimate βj: the sampling variance of the whitened Cj - Sw over its observed squared norm."""
    class_dofs = np.maximum(counts - 1, 0)
    dof = class_dofs[j]
    if not dof:
        return 1.0
    shared_variances = linear.compute_shared_variances(1)
    class_factor = factor * np.sqrt(counts[j] / dof / shared_variances)
    pooled = linear.variances / shared_variances * (counts.sum() / class_dofs.sum())
    diagonal = np.einsum("ij,ij->j", class_factor, class_factor)
    is_wide = len(class_factor) < len(shared_variances)
    gram = class_factor @ class_factor.T if is_wide else class_factor.T @ class_factor
    squared_norm = np.sum(gram**2)
    observed = squared_norm - 2 * diagonal @ pooled + pooled @ pooled
    noise = (1 - dof / class_dofs.sum()) * (squared_norm + diagonal.sum() ** 2) / (dof + 1)
    # The pooled matrix has at least the weight of one sample: a few rows can be close by chance.
    return float(max(noise / observed, 1 / (dof + 1))) if observed > max(noise, 1e-9) else 1.0
