"""The Gaussian Bayes classifier (LDA and QDA), and its closed-form leave-one-out."""

from dataclasses import KW_ONLY
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from separa._backends.protocol import DaskRequirement
from separa._base.classifier import Classifier
from separa._base.constraints import RealRange, StringOptions, fitted, parameter
from separa._base.dispatch import reject_dask
from separa._base.estimator import estimator
from separa._base.validation import check_multiple_classes, encode_labels
from separa._engine.scatter.statistics import compute_scatter
from separa._runtime.arrays import FloatArray, IntArray
from separa._runtime.threads import map_threads, split_range
from separa.classifiers.gaussian.model import GaussianModel, fit_gaussians
from separa.classifiers.gaussian.scores import GaussianScorer, apply_bayes_rule


@estimator
class GaussianClassifier(Classifier):
    """The LDA and QDA classifiers: Bayes' rule on Gaussian classes, with automatic shrinkage.

    The result is invariant to each feature's unit, and n_features may exceed n_samples.

    Parameters
    ----------
    boundary : {"linear", "quadratic"}, default="linear"
        "linear" is linear discriminant analysis (LDA): all classes have the pooled covariance.
        "quadratic" is quadratic discriminant analysis (QDA): each class has its own.
    shrinkage : "auto" or float in [0, 1], default="auto"
        γ, the shrinkage toward the diagonal. "auto" compares the sampling error of the correlations
        with their magnitude.
    pooling : "auto" or float in [0, 1], default="auto"
        βj, the shrinkage toward the pooled covariance, for "quadratic". "auto" compares the
        sampling error of each class's covariance with its distance from the pooled one.
    priors : "uniform", array-like of shape (n_classes,) or dict, optional
        The class priors in deployment, if they differ from those that the model assumes.
    costs : array-like of shape (n_classes, n_classes), optional
        ``costs[i, j]`` is the cost of predicting class j when the true class is i, in the order of
        ``classes_``. `predict` then minimizes the expected cost.
    reject_label : str or number, optional
        The prediction for a rejected sample. Without it, `predict` always returns a class.
    reject_threshold : float in [0, 1], optional
        Reject a sample whose highest probability is below this. Requires ``reject_label``.

    Attributes
    ----------
    means_ : ndarray of shape (n_classes, n_features)
        The class means.
    shrinkage_ : float
        The γ in use, at least 1e-10.
    pooling_ : ndarray of shape (n_classes,)
        The βj in use; 1 for "linear".
    scales_ : ndarray of shape (n_features,)
        Each feature's factor: 1 / its within-class standard deviation, or 0 if it is constant.
    axes_, variances_ : ndarray of shape (rank, n_features) and (rank,)
        The eigenvectors and nonzero eigenvalues of Sw, after that scaling.
    log_determinants_ : ndarray of shape (n_classes,)
        ln det Σj, up to a common constant.
    class_factors_ : ndarray of shape (n_factor_rows, rank)
        For "quadratic", the factor B of each class, stacked. In the basis ``axes_``, Σj⁻¹ is B'B if
        B is square (and lower triangular), and otherwise the shared terms' inverse minus B'B.
    class_ranks_ : ndarray of shape (n_classes,)
        The number of rows of each B.
    classes_ : ndarray of shape (n_classes,)
        The sorted labels.
    class_shares_ : ndarray of shape (n_classes,)
        Each class's fraction of the training weight.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The feature names seen in `fit`, if X had string column names.

    See Also
    --------
    LDA : Linear discriminant analysis for dimensionality reduction.
    NearestMeanClassifier : The case of equal priors and one spherical covariance.

    Notes
    -----
    The prediction is the class j, of prior Pj and mean mj, that maximizes

        ln Pj - ½ ln det Σj - ½ (x - mj)' Σj⁻¹ (x - mj),
        Σj = (1 - γ) [(1 - βj) Cj + βj Sw] + γ diag(Sw),

    where Cj is the class's covariance and Sw the pooled one, both divided by the sample count.
    ``shrinkage=0, pooling=0`` gives unregularized discriminant analysis, and
    ``shrinkage=1, pooling=1`` gives naive Bayes with shared variances.

    References
    ----------
    J. Friedman, "Regularized discriminant analysis", 1989.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> model = GaussianClassifier(shrinkage=0).fit(X, y)
    >>> model.score(X, y)
    0.98
    >>> model.leave_one_out_proba(X, y).shape
    (150, 3)
    """

    _: KW_ONLY
    boundary: str = parameter("linear", StringOptions("linear", "quadratic"))
    shrinkage: float | str = parameter("auto", StringOptions("auto"), RealRange(0, 1))
    pooling: float | str = parameter("auto", StringOptions("auto"), RealRange(0, 1))

    means_: FloatArray = fitted("float", "c", "d")
    scales_: FloatArray = fitted("float", "d")
    axes_: FloatArray = fitted("float", "r", "d")
    variances_: FloatArray = fitted("float", "r")
    shrinkage_: float = fitted("float")
    pooling_: FloatArray = fitted("float", "c")
    class_ranks_: IntArray = fitted("int", "c")
    class_factors_: FloatArray = fitted("float", "p", "r")
    log_determinants_: FloatArray = fitted("float", "c")

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Estimate the class means and the regularized covariances.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The training samples.
        y : array-like of shape (n_samples,)
            Their labels.
        sample_weight : array-like of shape (n_samples,), optional
            Non-negative weights. An integer weight is equivalent to repeating the sample.
            Weights with a mean below 1 are first scaled to a mean of 1.

        Returns
        -------
        self
            The fitted estimator.
        """
        X, y_encoded, weights = self._fit_classes(X, y, sample_weight)
        check_multiple_classes(self.classes_, "GaussianClassifier")
        shrinkage = None if isinstance(self.shrinkage, str) else self.shrinkage
        pooling = None if isinstance(self.pooling, str) else self.pooling
        if self.boundary == "linear":
            pooling = 1
        model = fit_gaussians(
            self._backend, X, y_encoded, len(self.classes_), weights, shrinkage, pooling
        )
        self.means_, self.scales_ = model.means, model.scales
        self.axes_, self.variances_ = model.components, model.variances
        self.shrinkage_, self.pooling_ = model.shrinkage, model.pooling
        self.class_ranks_, self.class_factors_ = model.class_ranks, model.class_factors
        self.log_determinants_ = model.log_determinants
        self._build_derived_state()
        return self

    @reject_dask
    def leave_one_out_proba(self, X: ArrayLike, y: ArrayLike) -> FloatArray:
        """Compute each training sample's leave-one-out class probabilities, in closed form.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The samples that were passed to `fit`, without ``sample_weight``.
        y : array-like of shape (n_samples,)
            Their labels.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The probabilities, in the order of ``classes_``.

        Notes
        -----
        The sample is removed from the means and the covariances exactly, and from the shrinkage
        target to first order. The priors, ``shrinkage_`` and ``pooling_`` stay as fitted.
        """
        X = self._validate_predict_input(X)
        classes, y_encoded = encode_labels(y, len(X))
        if not (np.array_equal(classes, self.classes_) and self._has_matching_means(X, y_encoded)):
            raise ValueError(
                "X and y must be the rows and labels of an unweighted fit; got different classes "
                "or class means."
            )
        log_likelihoods = compute_loo_log_likelihoods(self._scorer, X, y_encoded)
        return self._apply_priors(apply_bayes_rule(log_likelihoods, self._get_model_priors()))

    def _get_dask_requirements(self) -> DaskRequirement:
        return "pooled" if self.boundary == "linear" or self.pooling == 1 else "per_class"

    def _has_matching_means(self, X: FloatArray, y_encoded: IntArray) -> bool:
        scatter = compute_scatter(X, y_encoded, covariance_type="diagonal")
        std = np.sqrt(scatter.compute_total_variances())
        tolerance = 1e-6 * std + 1e-14 * np.abs(self.means_)
        return bool((np.abs(scatter.means - self.means_) <= tolerance).all())

    def _compute_posteriors(self, X: FloatArray) -> tuple[FloatArray, None]:
        log_likelihoods = self._scorer.compute_log_likelihoods(X)
        return apply_bayes_rule(log_likelihoods, self._get_model_priors()), None

    def _predict_class_indices(self, X: FloatArray) -> IntArray:
        log_priors = self._log_priors
        if (priors := self._get_requested_priors()) is not None:
            log_priors = _compute_log_priors(priors * (self.class_shares_ > 0))
        class_indices = self._scorer.predict_class_indices(X, log_priors)
        return super()._predict_class_indices(X) if class_indices is None else class_indices

    def _get_model_priors(self) -> FloatArray:
        return self._mask_zero_prior_classes(self.class_shares_)

    def _build_derived_state(self) -> None:
        model = GaussianModel(
            means=self.means_,
            scales=self.scales_,
            components=self.axes_,
            variances=self.variances_,
            shrinkage=self.shrinkage_,
            pooling=self.pooling_,
            class_ranks=self.class_ranks_,
            class_factors=self.class_factors_,
            log_determinants=self.log_determinants_,
        )
        if (n_rows := sum(model.class_ranks.tolist())) != len(model.class_factors):
            raise ValueError(f"class_factors_ needs {n_rows} rows; got {len(model.class_factors)}.")
        if not 0 < model.shrinkage <= 1:
            raise ValueError(f"shrinkage_ must be in (0, 1]; got {model.shrinkage}.")
        if (np.concatenate([model.variances, model.pooling, model.class_ranks]) < 0).any():
            raise ValueError("variances_, pooling_ and class_ranks_ must be non-negative.")
        self._scorer = GaussianScorer(model, self.class_shares_)
        self._log_priors = _compute_log_priors(self.class_shares_)


def _compute_log_priors(priors: FloatArray) -> FloatArray:
    with np.errstate(divide="ignore"):
        return np.log(priors)


def compute_loo_log_likelihoods(
    scorer: GaussianScorer, X: FloatArray, y_encoded: IntArray
) -> FloatArray:
    """Compute the leave-one-out ln p(x | j) of the training rows, of shape (n_samples, n_classes).

    A row is removed from its class's mean, and δδ' from the cross products, where δ is the row
    minus that mean. The shrinkage, the pooling and the divisors of the sums stay fixed.
    """
    counts = np.bincount(y_encoded)
    mean_distances = scorer.compute_squared_distances(scorer.model.means)
    mean_distances -= mean_distances.diagonal().copy()[:, None]

    def compute_block(rows: slice) -> FloatArray:
        return _compute_loo_block(scorer, X[rows], y_encoded[rows], counts, mean_distances)

    blocks = split_range(len(X), max(512, 2**17 // X.shape[1]))
    return np.concatenate(map_threads(compute_block, blocks, title="Leave-one-out", uses_blas=True))


def _compute_loo_block(
    scorer: GaussianScorer, X: FloatArray, y: IntArray, counts: IntArray, mean_distances: FloatArray
) -> FloatArray:
    model, true_class, n_samples = scorer.model, (np.arange(len(X)), y), counts.sum()
    # Removing a row from its class's mean multiplies δ by this factor.
    inflation = (counts / np.maximum(counts - 1, 1))[y, None]
    deviations = (X - model.means[y]) * model.scales
    projected = deviations @ model.components.T

    # Inner products under each Σj⁻¹: of δ with itself, of x - mean j with itself, and of the two.
    norms = np.empty((len(X), len(counts)))
    classes = range(len(counts) if scorer.is_quadratic else 1)
    norms[:] = np.column_stack([scorer.compute_squared_norms(projected, j) for j in classes])
    distances = scorer.compute_squared_distances(X)
    distances += (norms[true_class] - distances[true_class])[:, None]
    cross_terms = (distances + norms - mean_distances[y]) / 2
    cross_terms[true_class] *= inflation[:, 0]
    distances[true_class] *= inflation[:, 0] ** 2

    # Σj decreases by downdates * δδ', which the Sherman-Morrison formula inverts.
    downdates = np.tile(model.pooling / n_samples, (len(X), 1))
    downdates[true_class] += ((1 - model.pooling) / counts)[y]
    downdates *= (1 - model.shrinkage) * inflation
    determinant_ratios = np.maximum(1 - downdates * norms, 1e-14)
    gains = downdates * cross_terms / determinant_ratios
    distances += gains * cross_terms

    # The row must be removed from the shrinkage target diag(Sw) too, or 40 rows of 1,000 noise
    # features would score 60%. To first order, a distance grows by the decrease of each diagonal
    # entry times the square of that entry of Σ⁻¹(x - mean j). The pooled Σ approximates Σj, which
    # is close to it for large d.
    decreases = model.shrinkage * inflation / n_samples * deviations**2
    solved = (projected / model.compute_shared_variances(1)) @ model.components
    slopes, true_slopes = scorer.pooled_coefficients, scorer.pooled_coefficients[y]
    gains += 1
    gains[true_class] += inflation[:, 0] - 1
    weighted = decreases * solved
    correction = gains**2 * np.vecdot(weighted, solved)[:, None]
    correction += 2 * gains * (np.vecdot(weighted, true_slopes)[:, None] - weighted @ slopes.T)
    correction += decreases @ slopes.T**2 - 2 * (decreases * true_slopes) @ slopes.T
    distances += model.pooling.mean() * correction

    is_singleton = counts[y] == 1
    distances[is_singleton, y[is_singleton]] = np.inf
    return -0.5 * (distances + model.log_determinants + np.log(determinant_ratios))
