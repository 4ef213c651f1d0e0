"""Fisher's linear discriminant analysis: the solutions of Sb u = λ Sw u."""

from dataclasses import KW_ONLY
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from separa._backends.dask.arrays import count_effective_samples
from separa._base.constraints import RealRange, parameter
from separa._base.estimator import estimator
from separa._engine.scatter.eigen import (
    DEFAULT_RIDGE,
    FLOAT64_EPSILON,
    compute_eigenvalues,
    compute_factor_eigenpairs,
    compute_inverse_std,
    compute_nonzero_eigenpairs,
    compute_ridge_term,
    compute_rounding_variances,
    compute_trace_fraction,
    limit_solver_threads,
    normalize_signs,
    select_leading_eigenpairs,
    solve_lower_triangular,
)
from separa._engine.scatter.statistics import Scatter
from separa._runtime.arrays import FloatArray, IntArray
from separa.projection.base import ScatterProjection


def compute_discriminant_components(
    scatter: Scatter, X: FloatArray, y_encoded: IntArray, weights: FloatArray | None, ridge: float
) -> tuple[FloatArray, FloatArray]:
    """Solve Sb u = λ (Sw + ridge term) u in standardized coordinates.

    Return min(n_classes - 1, d) eigenvalues and components, normalized to
    u'(Sw + ridge term)u = 1. Components beyond the rank of the data are zero.
    """
    (n, d), n_classes = X.shape, len(scatter.counts)
    scales = compute_inverse_std(scatter.compute_total_variances())
    varying = np.flatnonzero(scales)
    scales = scales[varying]
    between = scatter.compute_between_factor()[:, varying] * scales
    trace = float(scatter.compute_within_variances()[varying] @ scales**2)

    basis = None
    if scatter.cross_products is None:  # wide data
        deviations = scatter.compute_deviations(X, y_encoded, weights).take(varying, axis=1)
        deviations *= scales / np.sqrt(scatter.counts.sum())
        _, basis = compute_factor_eigenpairs(np.vstack([deviations, between]))
        deviations = deviations @ basis.T
        within = deviations.T @ deviations
    else:
        unscaled = scatter.compute_within_scatter()[np.ix_(varying, varying)]
        within = unscaled * scales * scales[:, None]
        if not ridge:
            # Without a ridge, rounding errors in a null direction would be amplified.
            totals, basis = compute_nonzero_eigenpairs(within + between.T @ between)
            rounding = compute_rounding_variances(scatter, X.dtype)[varying]
            basis = basis[totals > (basis * scales) ** 2 @ rounding]
            within = basis @ within @ basis.T

    values = np.zeros(min(n_classes - 1, d))
    components = np.zeros((len(values), d))
    if rank := min(len(values), len(within)):
        if ridge and compute_trace_fraction(spectrum := compute_eigenvalues(within)) < 1:
            noise = compute_rounding_variances(scatter, X.dtype)[varying] * scales**2
            trace *= compute_trace_fraction(spectrum, noise.max())
        ridge_term = compute_ridge_term(trace, count_effective_samples(n, weights), ridge)
        # The lower bound gives a direction of zero within-class variance a finite length.
        within.flat[:: len(within) + 1] += max(ridge_term, 64 * FLOAT64_EPSILON * len(scales))
        between = between if basis is None else between @ basis.T
        with limit_solver_threads(max(len(within), min(n_classes, 100))):
            values[:rank], solutions = _solve_discriminant_eigenproblem(between, within, rank)
        components[:rank, varying] = (solutions if basis is None else solutions @ basis) * scales
    return values, normalize_signs(components)


def _solve_discriminant_eigenproblem(
    between: FloatArray, within: FloatArray, n_components: int
) -> tuple[FloatArray, FloatArray]:
    """Whiten Sw by its Cholesky factor, and return the principal components of the class means."""
    lower = np.linalg.cholesky(within)
    whitened = solve_lower_triangular(between, lower, transposed=True)
    # Forming Sb would lose the weaker components to rounding if one separates perfectly.
    _, singular_values, components = np.linalg.svd(whitened, full_matrices=False)
    is_nonzero = singular_values > 1e-12 * max(singular_values[0], 1)
    values, components = singular_values[is_nonzero] ** 2, components[is_nonzero]
    values, components = select_leading_eigenpairs(values, components, n_components)
    return values, solve_lower_triangular(components, lower)


@estimator
class LDA(ScatterProjection):
    """Fisher's linear discriminant analysis, for supervised dimensionality reduction.

    The components maximize the ratio of between-class to within-class variance. They are not
    orthogonal, and the projection is invariant to the scale of each feature.

    Parameters
    ----------
    n_components : int or float in (0, 1), optional
        The number of components, or the fraction of the sum of the eigenvalues to keep. By default,
        and at most, min(n_classes - 1, n_features).
    ridge : float, default 0.1
        Adds ``ridge * tr(Sw) / n_samples`` to the diagonal of Sw, in standardized coordinates. The
        trace counts as at most 100 times what the median eigenvalue implies, in case a few
        directions dominate it. 0 gives the unregularized method.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The components u, by descending eigenvalue. The largest entry of each is positive.
    mean_ : ndarray of shape (n_features,)
        The mean of the training samples.
    eigenvalues_ : ndarray of shape (n_components,)
        The ratio λ of between-class to within-class variance along each component.
    explained_variance_ratio_ : ndarray of shape (n_components,)
        Each eigenvalue's fraction of the sum of all eigenvalues, kept or not.
    energy_kept_ : float
        The sum of ``explained_variance_ratio_``.
    n_components_ : int
        The number of components.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The feature names seen in `fit`, if X had string column names.

    See Also
    --------
    GaussianClassifier : The LDA and QDA classifiers.
    SULPP : A supervised projection that is not limited to n_classes - 1 components.

    Notes
    -----
    With the between-class scatter matrix Sb and the regularized within-class scatter matrix Sw,
    each component solves::

        Sb u = λ Sw u,  u'Sw u = 1

    A direction that separates the classes with zero within-class variance comes first.

    References
    ----------
    R. A. Fisher, "The use of multiple measurements in taxonomic problems", Annals of Eugenics,
    1936.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from separa import LDA
    >>> X, y = load_iris(return_X_y=True)
    >>> lda = LDA().fit(X, y)
    >>> lda.transform(X).shape
    (150, 2)
    >>> lda.explained_variance_ratio_.round(2).tolist()
    [0.99, 0.01]
    """

    _: KW_ONLY
    ridge: float = parameter(DEFAULT_RIDGE, RealRange(0))

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Compute the discriminant components.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The training samples.
        y : array-like of shape (n_samples,)
            The class labels.
        sample_weight : array-like of shape (n_samples,), optional
            Non-negative weights. A weight of 2 counts as two samples.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        scatter, X, y_encoded, weights = self._compute_class_scatter(X, y, sample_weight)
        eigenpairs = compute_discriminant_components(scatter, X, y_encoded, weights, self.ridge)
        self._set_discriminants(scatter, *eigenpairs)
        return self

    def _is_supervised(self) -> bool:
        return True
