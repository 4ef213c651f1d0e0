"""The nearest-mean (minimum-distance) classifier."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from separa._backends.protocol import DaskRequirement
from separa._base.classifier import Classifier
from separa._base.constraints import fitted
from separa._base.estimator import estimator
from separa._base.validation import check_multiple_classes
from separa._engine.distances.dense import DenseIndex
from separa._engine.neighbor_search.index import NeighborIndex
from separa._engine.row_panels import allocate_workspace, get_contiguous_view, map_panels
from separa._runtime.arrays import FloatArray, IntArray
from separa.classifiers.gaussian.model import MIN_RELATIVE_VARIANCE
from separa.classifiers.gaussian.scores import (
    AMBIGUOUS_CLASS,
    apply_bayes_rule,
    assign_nearest_means,
)

# With more classes, the neighbor index's filter amortizes the cost of quantizing each query.
_MAX_DIRECT_SCAN_CLASSES = 100


@estimator
class NearestMeanClassifier(Classifier):
    """The nearest-mean (nearest-centroid) classifier, in Euclidean distance.

    Parameters
    ----------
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
    variance_ : float
        σ², the within-class variance averaged over the non-constant features.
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
    GaussianClassifier : With ``priors="uniform"``, the nearest mean in Mahalanobis distance.

    Notes
    -----
    This is Bayes' rule for spherical Gaussian classes with equal priors and a common variance:

        P(j | x) ∝ exp(-‖x - mⱼ‖² / 2σ²).

    The class sizes have no effect unless ``priors`` is set. The probabilities are overconfident if
    features are correlated. Standardize features of different units first.

    Examples
    --------
    >>> model = NearestMeanClassifier().fit([[0], [2], [8], [10]], ["a", "a", "b", "b"])
    >>> model.means_.tolist()
    [[1.0], [9.0]]
    >>> model.predict([[4], [6]]).tolist()
    ['a', 'b']
    """

    means_: FloatArray = fitted("float", "c", "d")
    variance_: float = fitted("float")

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Estimate the class means and the common variance.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The training samples.
        y : array-like of shape (n_samples,)
            Their labels.
        sample_weight : array-like of shape (n_samples,), optional
            Non-negative weights. An integer weight is equivalent to repeating the sample.

        Returns
        -------
        self
            The fitted estimator.
        """
        X, y_encoded, weights = self._fit_classes(X, y, sample_weight)
        check_multiple_classes(self.classes_, "NearestMeanClassifier")
        scatter = self._backend.compute_scatter(
            X, y_encoded, len(self.classes_), weights=weights, covariance_type="diagonal"
        )
        total_variances = scatter.compute_total_variances()
        min_variance = MIN_RELATIVE_VARIANCE * total_variances.sum()
        variance = scatter.compute_within_variances().sum() or min_variance
        self.means_ = scatter.means
        self.variance_ = float(variance / np.count_nonzero(total_variances)) if variance else 1.0
        self._build_derived_state()
        return self

    def _predict_class_indices(self, X: FloatArray) -> IntArray:
        if self.priors is not None:
            return super()._predict_class_indices(X)
        if len(self._active_classes) <= _MAX_DIRECT_SCAN_CLASSES:
            means, class_indices = self._active_index.references, np.empty(len(X), np.intp)

            def assign_panel(rows: slice) -> None:
                view, out = get_contiguous_view(X, rows), class_indices[rows]
                workspace = allocate_workspace(len(means), np.float64)
                assign_nearest_means(*view, means, 1 / self.variance_, workspace, out)

            map_panels(assign_panel, len(X), 2 * means.size + 8 * X.shape[1])
            if class_indices.min(initial=0) != AMBIGUOUS_CLASS:
                return self._active_classes[class_indices]
        return self._predict_indices_by_search(X)

    def _predict_indices_by_search(self, X: FloatArray) -> IntArray:
        distances, nearest = self._active_index.find_nearest(X, 2)
        class_indices = self._active_classes[nearest[:, 0]]
        with np.errstate(over="ignore"):
            first, second = np.square(distances.T) / self.variance_
            # Near-ties use the probabilities, which round differently, unless those overflow.
            is_tied = (second <= (1 + 1e-12) * first + 1e-9) & (first < 1e300)
        if is_tied.any():
            class_indices[is_tied] = super()._predict_class_indices(X[is_tied])
        return class_indices

    def _get_dask_requirements(self) -> DaskRequirement:
        return "diagonal"

    def _compute_posteriors(self, X: FloatArray) -> tuple[FloatArray, None]:
        log_likelihoods = np.empty((len(X), len(self.means_)))

        def write_log_likelihoods(rows: slice, squared_distances: FloatArray) -> None:
            with np.errstate(over="ignore"):
                np.multiply(squared_distances, -0.5 / self.variance_, out=log_likelihoods[rows])

        self._dense_index.reduce_distances(X, write_log_likelihoods, squared=True)
        return apply_bayes_rule(log_likelihoods, self._get_model_priors()), None

    def _get_model_priors(self) -> FloatArray:
        return self._mask_zero_prior_classes((self.class_shares_ > 0) / len(self._active_classes))

    def _build_derived_state(self) -> None:
        # A class whose rows all have zero weight has no mean.
        self._active_classes = np.flatnonzero(self.class_shares_ > 0)
        if not (self.variance_ > 0 and len(self._active_classes)):
            raise ValueError(
                "variance_ and at least one of class_shares_ must be positive; got "
                f"variance_={self.variance_}, class_shares_={self.class_shares_}."
            )
        self._active_index = NeighborIndex(self.means_[self._active_classes])
        self._dense_index = DenseIndex(self.means_)
