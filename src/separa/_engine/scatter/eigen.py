"""The symmetric eigenproblem, with one convention each for rank, ridge, order and sign.

Eigenvalues are in descending order, and exactly zero where rounding could account for them.
Eigenvectors (components) are rows.
"""

from contextlib import AbstractContextManager, nullcontext

import numpy as np
from scipy.linalg import blas, eigh

from separa._engine.scatter.statistics import CovarianceType, Scatter, compute_scatter
from separa._runtime.arrays import FloatArray
from separa._runtime.threads import limit_blas_threads

FLOAT64_EPSILON = float(np.finfo(np.float64).eps)

# Magnitudes this close tie when a sign is chosen, because float32 data rounds by this much.
_SIGN_TIE_TOLERANCE = 1e-5
_EIGENVALUE_TIE_TOLERANCE = 1e-10

DEFAULT_RIDGE = 0.1
# The mean eigenvalue of a standardized scatter is a few times the median in most tables, and up to
# 50 times in images. Beyond this ratio, a few directions dominate the trace.
_MAX_EIGENVALUE_IMBALANCE = 100


def limit_solver_threads(size: int, threaded_size: int = 1200) -> AbstractContextManager[None]:
    """Limit BLAS to one thread for a factorization of medium ``size``.

    More threads would gain little, and they spin afterwards, taking cores from the next step. SciPy
    and NumPy have separate thread pools, which slow each other.
    """
    return limit_blas_threads() if 24 < size < threaded_size else nullcontext()


def compute_eigenpairs(matrix: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Compute all eigenvalues and unit eigenvectors of a positive semidefinite matrix."""
    with limit_solver_threads(len(matrix), threaded_size=500):
        return _normalize_eigenpairs(*np.linalg.eigh(matrix))


def compute_top_eigenpairs(matrix: FloatArray, n_pairs: int) -> tuple[FloatArray, FloatArray]:
    """Compute the ``n_pairs`` largest eigenpairs, from the lower triangle alone."""
    index_range = (len(matrix) - n_pairs, len(matrix) - 1)
    with limit_solver_threads(len(matrix)):
        values, vectors = eigh(matrix, subset_by_index=index_range, check_finite=False)
        if len(values) < n_pairs:  # bisection can omit eigenvalues that tie at the boundary
            values, vectors = (part[..., -n_pairs:] for part in np.linalg.eigh(matrix))
    return _normalize_eigenpairs(values, vectors)


def _normalize_eigenpairs(values: FloatArray, columns: FloatArray) -> tuple[FloatArray, FloatArray]:
    tolerance = _compute_rank_tolerance(values, len(columns))
    return np.where(values > tolerance, values, 0.0)[::-1], normalize_signs(columns.T[::-1])


def _compute_rank_tolerance(values: FloatArray, size: int) -> float:
    return FLOAT64_EPSILON * max(size, 32) * float(values.max(initial=0))


def compute_eigenvalues(matrix: FloatArray) -> FloatArray:
    """Compute the eigenvalues of a symmetric matrix, descending, without zeroing small ones."""
    with limit_solver_threads(len(matrix), threaded_size=500):
        return np.linalg.eigvalsh(matrix)[::-1]


def compute_nonzero_eigenpairs(
    matrix: FloatArray, n_pairs: int | None = None
) -> tuple[FloatArray, FloatArray]:
    """Compute the r nonzero eigenvalues, and their components of shape (r, d).

    With ``n_pairs``, pairs may be omitted after the first ``n_pairs`` and those tied with them.
    """
    if n_pairs and len(matrix) > max(128, 8 * n_pairs):
        values, components = compute_top_eigenpairs(matrix, n_pairs + 1)
        if values[-1] >= (1 - _EIGENVALUE_TIE_TOLERANCE) * values[-2] > 0:
            values, components = compute_eigenpairs(matrix)
    else:
        values, components = compute_eigenpairs(matrix)
    n_kept = np.count_nonzero(values)
    if n_pairs and n_pairs < n_kept:
        n_kept = next(tie.stop for tie in find_tied_eigenvalues(values) if tie.stop >= n_pairs)
    return values[:n_kept], components[:n_kept]


def compute_factor_eigenpairs(
    factor: FloatArray, n_pairs: int | None = None
) -> tuple[FloatArray, FloatArray]:
    """Compute the nonzero eigenpairs of F'F for F of shape (n, d), through FF' if d > n."""
    if factor.shape[1] <= len(factor):
        return compute_nonzero_eigenpairs(factor.T @ factor, n_pairs)
    values, components = compute_nonzero_eigenpairs(factor @ factor.T, n_pairs)
    components = (components / np.sqrt(values)[:, None]) @ factor
    if len(values) and values[-1] < 1e-5 * values[0]:
        # Rounding rotates a minor component toward the major ones, by ε times their ratio.
        components = np.linalg.inv(np.linalg.cholesky(components @ components.T)) @ components
    return values, normalize_signs(components)


def find_tied_eigenvalues(values: FloatArray) -> list[slice]:
    """Split descending eigenvalues into runs that are equal within rounding."""
    stops = ((values[1:] < (1 - _EIGENVALUE_TIE_TOLERANCE) * values[:-1]).nonzero()[0] + 1).tolist()
    return list(map(slice, [0, *stops], [*stops, len(values)], strict=True))


def select_leading_eigenpairs(
    values: FloatArray, components: FloatArray, n_pairs: int
) -> tuple[FloatArray, FloatArray]:
    """Return exactly ``n_pairs`` eigenpairs, given the nonzero ones.

    Tied eigenvalues have no unique basis, and rounding would choose one. The basis nearest the
    coordinate axes is used instead, so that the result is invariant to the row order.
    """
    selected = components[:n_pairs].copy()
    for tie in find_tied_eigenvalues(values):
        if tie.start < n_pairs and tie.stop > tie.start + 1:
            _fill_canonical_basis(selected[tie], components[tie], complement=False)
    return pad_eigenpairs(values, selected, n_pairs)


def pad_eigenpairs(
    values: FloatArray, components: FloatArray, n_pairs: int
) -> tuple[FloatArray, FloatArray]:
    """Return the first ``n_pairs`` eigenpairs, padded with null-space vectors if needed."""
    values, components = values[:n_pairs], components[:n_pairs]
    if len(components) == n_pairs:
        return values.copy(), components
    null_basis = np.empty((n_pairs - len(components), components.shape[1]))
    _fill_canonical_basis(null_basis, components, complement=True)
    return np.concatenate([values, np.zeros(len(null_basis))]), np.vstack([components, null_basis])


def _fill_canonical_basis(out: FloatArray, basis: FloatArray, *, complement: bool) -> None:
    """Orthonormalize the axes' projections on ``basis`` or its complement, longest first."""
    squared_norms = np.einsum("ij,ij->j", basis, basis)
    squared_norms = 1 - squared_norms if complement else squared_norms
    for i in range(len(out)):
        j = (squared_norms >= (1 - _SIGN_TIE_TOLERANCE) * squared_norms.max()).argmax()
        vector = basis[:, j] @ basis
        if complement:
            vector = np.eye(1, len(vector), j)[0] - vector
        vector -= out[:i, j] @ out[:i]
        out[i] = vector / np.linalg.norm(vector)
        squared_norms -= out[i] ** 2


def normalize_signs(components: FloatArray) -> FloatArray:
    """Make each row's largest entry positive: the first of those that tie within rounding."""
    if not components.size:
        return components
    magnitudes = np.abs(components)
    thresholds = (1 - _SIGN_TIE_TOLERANCE) * magnitudes.max(axis=1, keepdims=True)
    leading = (magnitudes >= thresholds).argmax(axis=1)
    signs = np.copysign(1.0, components[np.arange(len(components)), leading])
    return np.multiply(components, signs[:, None], out=magnitudes)


def solve_lower_triangular(
    rows: FloatArray, lower: FloatArray, *, transposed: bool = False
) -> FloatArray:
    """Compute rows @ L⁻¹, or rows @ L⁻ᵀ. LAPACK would wake every thread, however small L is."""
    return blas.dtrsm(1.0, lower, rows.T, lower=True, trans_a=not transposed).T


def compute_ridge_term(trace: float, n_samples: float, strength: float = DEFAULT_RIDGE) -> float:
    """Compute the term added to the diagonal of a scatter matrix before it is inverted."""
    return strength * trace / n_samples


def compute_trace_fraction(values: FloatArray, noise: float = 0.0) -> float:
    """Compute the fraction of the trace that scales the ridge, from sorted eigenvalues; usually 1.

    A ridge proportional to a few dominant directions would swamp all the others. Eigenvalues that
    rounding or ``noise`` could account for are ignored.
    """
    significant = values[values > max(noise, _compute_rank_tolerance(values, len(values)))]
    if not len(significant):
        return 1.0
    max_trace = _MAX_EIGENVALUE_IMBALANCE * significant[len(significant) // 2] * len(significant)
    return min(1.0, float(max_trace / significant.sum()))


def compute_inverse_std(variances: FloatArray) -> FloatArray:
    """Compute 1 / standard deviation for each column, or 0 for a constant one."""
    is_varying = variances > np.finfo(np.float64).tiny
    return is_varying / np.sqrt(np.where(is_varying, variances, 1))


def compute_rounding_variances(scatter: Scatter, dtype: np.dtype) -> FloatArray:
    """Bound the variance that storing the data as ``dtype`` added to each column."""
    variances = scatter.compute_total_variances()
    rounding = float(np.finfo(dtype).eps) ** 2 * (variances + scatter.mean**2)
    # Low-precision values, such as integers, may be exact, so cap the variance due to rounding.
    return np.minimum(rounding, 1e-4 * variances)


def compute_whitening_matrix(
    X: FloatArray, weights: FloatArray | None = None, *, scatter: Scatter | None = None
) -> FloatArray:
    """Compute W such that ``X @ W`` has the identity as its covariance (over n).

    Parameters
    ----------
    X : ndarray of shape (n_samples, n_features)
    weights : ndarray of shape (n_samples,), optional
    scatter : Scatter, optional
        The pooled scatter of X. If it is given, only the dtype of X is read.

    Returns
    -------
    ndarray of shape (n_features, rank)
        ‖(x - y) @ W‖ is the Mahalanobis distance. Directions of zero variance are dropped, so the
        rank may be below n_features, or 0. They are found in standardized coordinates, so the
        columns' units do not matter.
    """
    is_wide = scatter is None and X.shape[1] > len(X)
    covariance_type: CovarianceType = "diagonal" if is_wide else "pooled"
    scatter = scatter or compute_scatter(X, weights=weights, covariance_type=covariance_type)
    scales = compute_inverse_std(scatter.compute_within_variances())
    if is_wide:
        deviations = scatter.compute_deviations(X, weights=weights)
        factor = deviations * (scales / np.sqrt(scatter.counts[0]))
        values, components = compute_factor_eigenpairs(factor)
    else:
        values, components = compute_eigenpairs(
            scatter.compute_within_scatter() * scales * scales[:, None]
        )
    components = components * scales
    significant = values > components**2 @ compute_rounding_variances(scatter, X.dtype)
    return (components[significant] / np.sqrt(values[significant])[:, None]).T
