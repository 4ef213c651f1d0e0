"""The Karhunen-Loève transform, and its most common case, principal component analysis."""

from dataclasses import KW_ONLY
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_array, check_is_fitted

from separa._backends.dask.arrays import count_effective_samples
from separa._backends.protocol import DaskRequirement
from separa._base.constraints import BOOLEAN, RealRange, StringOptions, fitted, parameter
from separa._base.dispatch import dispatch_rows
from separa._base.estimator import estimator
from separa._base.validation import check_weights
from separa._engine.scatter.eigen import (
    DEFAULT_RIDGE,
    FLOAT64_EPSILON,
    compute_factor_eigenpairs,
    compute_inverse_std,
    compute_nonzero_eigenpairs,
    compute_rounding_variances,
    find_tied_eigenvalues,
    normalize_signs,
    pad_eigenpairs,
    select_leading_eigenpairs,
)
from separa._engine.scatter.statistics import Scatter, should_use_float32
from separa._runtime.arrays import FloatArray, IntArray
from separa.projection.base import ScatterProjection, apply_projection, choose_covariance_type
from separa.projection.lda import compute_discriminant_components

# Above this ratio of squared mean to variance, C + mm' would lose the covariance C to rounding.
_MAX_MEAN_TO_VARIANCE_RATIO = 1e4


def compute_principal_components(
    scatter: Scatter,
    X: FloatArray,
    weights: FloatArray | None,
    n_components: int | None,
    *,
    center: bool,
) -> tuple[FloatArray, FloatArray]:
    """Compute the nonzero eigenpairs of the covariance or, without ``center``, of R = mean of xx'.

    Those after the first ``n_components`` may be omitted.
    """
    mean = None if center else scatter.mean
    is_far = mean is not None and (
        mean @ mean > _MAX_MEAN_TO_VARIANCE_RATIO * scatter.compute_within_variances().sum()
    )
    n_components = None if is_far else n_components
    if scatter.cross_products is not None:
        matrix = scatter.compute_within_scatter()
        if mean is not None and not is_far:
            matrix += mean[:, None] * mean
        values, components = compute_nonzero_eigenpairs(matrix, n_components)
    else:
        if center or is_far:
            factor = scatter.compute_deviations(X, weights=weights)
        else:
            factor = np.asarray(X, np.float64) if weights is None else X * np.sqrt(weights)[:, None]
        values, components = compute_factor_eigenpairs(factor, n_components)
        values = values / scatter.counts[0]
    if mean is not None and is_far:
        values, components = _add_mean_to_eigenpairs(values, components, mean)
    return values, components


def _add_mean_to_eigenpairs(
    values: FloatArray, components: FloatArray, mean: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Compute the eigenpairs of C + mm' from those of C, without squaring the mean m."""
    factor = np.vstack([mean, np.sqrt(values)[:, None] * components])
    _, singular_values, components = np.linalg.svd(factor, full_matrices=False)
    is_nonzero = singular_values > 32 * FLOAT64_EPSILON * singular_values[0]
    return singular_values[is_nonzero] ** 2, normalize_signs(components[is_nonzero])


def compute_between_eigenpairs(scatter: Scatter) -> tuple[FloatArray, FloatArray]:
    """Compute the nonzero eigenpairs of Sb."""
    values, components = compute_factor_eigenpairs(scatter.compute_between_factor())
    # Equal class means differ by rounding errors, in a direction that depends on row order.
    is_nonzero = values > (32 * FLOAT64_EPSILON) ** 2 * scatter.compute_total_variances().sum()
    return values[is_nonzero], components[is_nonzero]


def compute_within_eigenpairs(
    scatter: Scatter, X: FloatArray, y_encoded: IntArray, weights: FloatArray | None, ranking: str
) -> tuple[FloatArray, FloatArray]:
    """Compute the eigenpairs of Sw in the span of the data, ranked by u'Sb u / λ or by λ."""
    if scatter.cross_products is None:  # wide data
        factor = scatter.compute_deviations(X, y_encoded, weights) / np.sqrt(scatter.counts.sum())
        values, components = compute_factor_eigenpairs(factor)
    else:
        values, components = compute_nonzero_eigenpairs(scatter.compute_within_scatter())
    values, components = select_leading_eigenpairs(values, components, len(values))

    between = scatter.compute_between_factor()
    for tie in find_tied_eigenvalues(values):
        if tie.stop > tie.start + 1:
            eigenpairs = compute_factor_eigenpairs(between @ components[tie].T)
            rotation = select_leading_eigenpairs(*eigenpairs, tie.stop - tie.start)[1]
            components[tie] = rotation @ components[tie]
    loadings = between @ components.T
    # The residual of the means lies in the null space of Sw, so it separates the classes perfectly.
    residuals, separating = compute_factor_eigenpairs(between - loadings @ components)
    total_variance = scatter.compute_total_variances().sum()
    separating = separating[residuals > 32 * FLOAT64_EPSILON * total_variance]
    zeros = np.zeros(len(separating))
    if ranking == "class_means":
        scores = (loadings**2).sum(axis=0) / values
        order = np.argsort(-np.round(scores / (scores.max(initial=0) or 1), 12), kind="stable")
        values = np.concatenate([zeros, values[order]])
        components = np.vstack([separating, components[order]])
    else:
        values, components = np.concatenate([values, zeros]), np.vstack([components, separating])
    return values, normalize_signs(components)


@estimator
class OrthogonalProjection(ScatterProjection):
    """A projection onto orthonormal components, invertible up to the truncation error."""

    truncation_error_: float | None = fitted("float", optional=True)

    @available_if(lambda self: self._is_orthogonal())
    @dispatch_rows
    def inverse_transform(self, X: ArrayLike) -> FloatArray:
        """Reconstruct samples from their coordinates.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_components)
            The coordinates, as `transform` returns them.

        Returns
        -------
        ndarray of shape (n_samples, n_features)
            The reconstruction, without the variation along the dropped components.
        """
        check_is_fitted(self, "components_")
        coordinates = check_array(X, dtype=(np.float64, np.float32))
        if coordinates.shape[1] != self.n_components_:
            expected, actual = self.n_components_, coordinates.shape[1]
            raise ValueError(f"inverse_transform expects {expected} column(s); got {actual}.")
        reconstruction = coordinates @ self._get_inverse_matrix() + self.mean_
        return reconstruction.astype(coordinates.dtype, copy=False)

    def _is_orthogonal(self) -> bool:
        return True

    def _get_inverse_matrix(self) -> FloatArray:
        return self.components_

    def _resolve_n_principal_components(
        self, values: FloatArray, n_rows: int, weights: FloatArray | None
    ) -> int:
        n, d = count_effective_samples(n_rows, weights), self.n_features_in_
        reason = f"X has {n} sample(s) and {d} feature(s)"
        return self._resolve_n_components(values, min(n, d), reason)

    def _fit_principal_components(
        self, X: ArrayLike, sample_weight: ArrayLike | None, *, center: bool, whiten: bool = False
    ) -> None:
        X = self._validate_fit_input(X)
        weights = check_weights(sample_weight, len(X))
        n_requested = int(self.n_components or 0) or None  # a fraction needs all the eigenvalues
        use_float32 = center and not whiten and should_use_float32(X)
        scatter = self._backend.compute_scatter(
            X, weights=weights, covariance_type=choose_covariance_type(X), allow_float32=use_float32
        )
        values, components = compute_principal_components(
            scatter, X, weights, n_requested, center=center
        )
        n_components = self._resolve_n_principal_components(values, len(X), weights)
        kept, components = select_leading_eigenpairs(values, components, n_components)
        if whiten:
            kept[kept <= components**2 @ compute_rounding_variances(scatter, X.dtype)] = 0
        mean, energy = scatter.mean, float(scatter.sum_squares.sum() / scatter.counts[0])
        if not center:
            mean, energy = np.zeros(len(mean)), energy + float(mean @ mean)
        self._set_components(mean, kept, components, energy)
        # Add the eigenvalues that were not computed, unless their sum is a rounding error.
        residual = energy - values.sum()
        residual *= residual > 1e-13 * energy
        self.truncation_error_ = float(values[n_components:].sum() + residual)


@estimator
class PCA(OrthogonalProjection):
    """Principal component analysis: projection onto the orthonormal directions of maximum variance.

    Parameters
    ----------
    n_components : int or float in (0, 1), optional
        The number of components, or the fraction of the variance to keep. By default, and at most,
        min(n_samples, n_features).
    whiten : bool, default False
        Whether to scale each output to unit variance. A zero-variance component outputs zero.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The components u, by descending eigenvalue. The largest entry of each is positive.
    mean_ : ndarray of shape (n_features,)
        The mean of the training samples.
    eigenvalues_ : ndarray of shape (n_components,)
        The variance along each component.
    explained_variance_ratio_ : ndarray of shape (n_components,)
        Each eigenvalue's fraction of the sum of all eigenvalues, kept or not.
    energy_kept_ : float
        The sum of ``explained_variance_ratio_``.
    truncation_error_ : float
        The mean squared reconstruction error of the training samples, which is the sum of the
        dropped eigenvalues.
    n_components_ : int
        The number of components.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The feature names seen in `fit`, if X had string column names.

    See Also
    --------
    KLTransform : The same transform for other generating matrices.
    PCASelector : Selects original features by their loadings.

    Notes
    -----
    The components solve ``C u = λ u`` for the covariance matrix C. No other subspace of the same
    dimension has a smaller mean squared reconstruction error. C divides by n = n_samples, so the
    eigenvalues are (n - 1) / n times scikit-learn's. Standardize features of different units first.

    References
    ----------
    H. Hotelling, "Analysis of a complex of statistical variables into principal components",
    Journal of Educational Psychology, 1933.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from separa import PCA
    >>> pca = PCA(0.95).fit(load_iris().data)
    >>> pca.n_components_, round(pca.energy_kept_, 3)
    (2, 0.978)
    """

    _: KW_ONLY
    whiten: bool = parameter(False, BOOLEAN)

    def fit(self, X: ArrayLike, y: object = None, sample_weight: ArrayLike | None = None) -> Self:
        """Compute the principal components.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The training samples.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), optional
            Non-negative weights. A weight of 2 counts as two samples.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        self._fit_principal_components(X, sample_weight, center=True, whiten=self.whiten)
        return self

    def _get_dask_requirements(self) -> DaskRequirement:
        return "pooled" if self.whiten else "single"

    def _get_transform_matrix(self) -> FloatArray:
        if not self.whiten:
            return self.components_
        return self.components_ * compute_inverse_std(self.eigenvalues_)[:, None]

    def _get_inverse_matrix(self) -> FloatArray:
        if not self.whiten:
            return self.components_
        return self.components_ * np.sqrt(self.eigenvalues_)[:, None]


@estimator
class KLTransform(OrthogonalProjection):
    """The Karhunen-Loève transform: projection onto the eigenvectors of a generating matrix.

    Parameters
    ----------
    n_components : int or float in (0, 1), optional
        The number of components, or the fraction of the matrix's trace to keep. By default, and at
        most, min(n_samples, n_features); for "between" and "fisher", min(n_classes - 1,
        n_features).
    matrix : str, default "covariance"
        The generating matrix. The last three require labels.

        - "covariance" or "total": the total scatter St = Sw + Sb. This is `PCA`.
        - "autocorrelation": R = mean of xx'. The data is not centered.
        - "within": the within-class scatter Sw.
        - "between": the between-class scatter Sb.
        - "fisher": Sw⁻¹Sb. This is `LDA`. The components are not orthogonal, so there is no
          `inverse_transform`.
    ranking : {"class_means", "eigenvalue"}, default "class_means"
        For "within", whether to sort the components by descending u'Sb u / λ, or by descending λ.
    ridge : float, default 0.1
        For "fisher", adds ``ridge * tr(Sw) / n_samples`` to the diagonal of Sw, in standardized
        coordinates. The trace counts as at most 100 times what the median eigenvalue implies.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The components u, best first. The largest entry of each is positive.
    mean_ : ndarray of shape (n_features,)
        The mean of the training samples, or zero for "autocorrelation".
    eigenvalues_ : ndarray of shape (n_components,)
        The eigenvalue λ of each component.
    explained_variance_ratio_ : ndarray of shape (n_components,)
        Each eigenvalue's fraction of the sum of all eigenvalues, kept or not.
    energy_kept_ : float
        The sum of ``explained_variance_ratio_``.
    truncation_error_ : float or None
        The mean squared reconstruction error of the training samples. None for "fisher".
    n_components_ : int
        The number of components.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The feature names seen in `fit`, if X had string column names.

    See Also
    --------
    PCA : The transform of the covariance matrix, with optional whitening.
    LDA : The transform of Sw⁻¹Sb.

    Notes
    -----
    The components solve ``A u = λ u`` for the generating matrix A, and a sample x maps to
    ``components_ @ (x - mean_)``. For "within", Sb breaks ties between eigenvalues.

    References
    ----------
    P. A. Devijver and J. Kittler, "Pattern Recognition: A Statistical Approach", 1982.

    Examples
    --------
    >>> from separa import KLTransform
    >>> X = [[1, 1], [2, 2], [-1, -1], [-2, -2]]
    >>> transform = KLTransform(1, matrix="autocorrelation").fit(X)
    >>> transform.eigenvalues_.round(3).tolist(), transform.components_.round(3).tolist()
    ([5.0], [[0.707, 0.707]])
    """

    _: KW_ONLY
    matrix: str = parameter(
        "covariance",
        StringOptions("covariance", "autocorrelation", "within", "between", "total", "fisher"),
    )
    ranking: str = parameter("class_means", StringOptions("class_means", "eigenvalue"))
    ridge: float = parameter(DEFAULT_RIDGE, RealRange(0))

    def fit(
        self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Compute the eigenvectors of the generating matrix.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The training samples.
        y : array-like of shape (n_samples,), optional
            The class labels. Required for "within", "between" and "fisher", and otherwise ignored.
        sample_weight : array-like of shape (n_samples,), optional
            Non-negative weights. A weight of 2 counts as two samples.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        if not self._is_supervised():
            center = self.matrix != "autocorrelation"
            self._fit_principal_components(X, sample_weight, center=center)
            return self
        diagonal = self.matrix == "between"  # Sb needs only the class means
        scatter, X, y_encoded, weights = self._compute_class_scatter(X, y, sample_weight, diagonal)
        if self.matrix == "fisher":
            eigenpairs = compute_discriminant_components(scatter, X, y_encoded, weights, self.ridge)
            self._set_discriminants(scatter, *eigenpairs)
            self.truncation_error_ = None
            return self

        if self.matrix == "between":
            values, components = compute_between_eigenpairs(scatter)
            n_components = self._resolve_n_discriminants(values, len(scatter.counts))
            kept = select_leading_eigenpairs(values, components, n_components)
        else:
            values, components = compute_within_eigenpairs(
                scatter, X, y_encoded, weights, self.ranking
            )
            n_components = self._resolve_n_principal_components(values, len(X), weights)
            kept = pad_eigenpairs(values, components, n_components)
        self._set_components(scatter.mean, *kept, float(values.sum()))
        components = self.components_
        if scatter.cross_products is None:
            energies = (apply_projection(X, self.mean_, components) ** 2).sum(axis=1)
            energy = np.average(energies, weights=weights)
        else:
            energy = np.vdot(components @ scatter.compute_total_scatter(), components)
        self.truncation_error_ = max(0.0, float(scatter.compute_total_variances().sum() - energy))
        return self

    def _is_supervised(self) -> bool:
        return self.matrix in ("within", "between", "fisher")

    def _is_orthogonal(self) -> bool:
        return self.matrix != "fisher"
