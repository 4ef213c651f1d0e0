"""Kernel density classifiers: the Parzen classifier and the probabilistic neural network."""

from dataclasses import KW_ONLY
from functools import partial
from typing import Self, cast

import numpy as np
from numpy.typing import ArrayLike

from separa._backends.dask.arrays import (
    MAX_SUBSAMPLE_ROWS,
    PartitionedArray,
    fetch_rows,
    map_partitions,
    select_row_indices,
)
from separa._backends.dask.kernel_density import DaskBandwidthData
from separa._base.classifier import IndexClassifier, Posteriors
from separa._base.constraints import BOOLEAN, POSITIVE, StringOptions, fitted, parameter
from separa._base.estimator import estimator
from separa._base.kernel_density import KernelEstimator, ParzenEstimator, check_bandwidths
from separa._engine.distances.metrics import normalize_rows
from separa._engine.duplicates import find_unique_rows
from separa._engine.kernel_density.bandwidth import LOO_ACCURACY, BandwidthData
from separa._runtime.arrays import FloatArray, IntArray


@estimator
class KernelDensityClassifier(IndexClassifier, KernelEstimator):
    """The base of classifiers that apply Bayes' rule to each class's kernel sum."""

    labels_: IntArray = fitted("int", "n", indexes="c")

    def _store_labeled_references(
        self, X: FloatArray, labels: IntArray, weights: FloatArray | None
    ) -> BandwidthData | DaskBandwidthData:
        data = self._store_references(X, weights, labels, len(self.classes_))
        self.labels_ = cast(IntArray, data.labels)
        return data

    def leave_one_out_proba(self) -> FloatArray:
        """Estimate each training sample's class probabilities without it and its duplicates.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            In training order, omitting samples of zero weight. The bandwidth stays as it was
            selected on all samples.
        """
        index = self._get_local_index("leave_one_out_proba")
        index = index.copy_with_groups(find_unique_rows(self.references_)[1])
        reduced = index.compute_posteriors(None, held_out_indices=np.arange(len(self.references_)))
        return self._get_probabilities(self._finalize_posteriors(reduced))

    def _reduce_queries(self, queries: FloatArray) -> tuple[FloatArray, FloatArray]:
        return self._index.compute_posteriors(queries)

    def _finalize_posteriors(self, reduced: tuple[FloatArray, FloatArray]) -> Posteriors:
        probabilities = reduced[0][:, 0]
        is_uncovered = np.asarray(~probabilities.any(axis=1))
        return np.where(is_uncovered[:, None], self.class_shares_, probabilities), is_uncovered


@estimator
class ParzenClassifier(KernelDensityClassifier, ParzenEstimator):
    """A Bayes classifier on kernel density estimates (KDE, Parzen windows) of the classes.

    Parameters
    ----------
    bandwidth : float, array of shape (n_features,), "auto", "scott" or "schedule", default="auto"
        h, in the data's units and common to all classes. "auto" maximizes the leave-one-out
        accuracy, over both one bandwidth for all features and bandwidths proportional to their
        scales. "scott" is s n^(-1/(d+4)), for each feature's standard deviation s. "schedule" is
        h₁ n^(-1/(2d)).
    window : str, default="gaussian"
        The kernel. K(u) is proportional to: "gaussian" exp(-‖u‖²/2); "exponential" exp(-‖u‖);
        "hypercube" 1 where every |uⱼ| ≤ 1/2; and, for ‖u‖ ≤ 1, "triangular" 1 - ‖u‖ or
        "epanechnikov" 1 - ‖u‖².
    candidates : array-like of shape (n_candidates,), optional
        The bandwidths that "auto" selects from, each common to all features.
    first_bandwidth : float or array-like of shape (n_features,), optional
        h₁ for "schedule"; by default each feature's standard deviation.
    device : {"cpu", "cuda"}, default="cpu"
        "cuda" computes pairwise distances on an NVIDIA GPU, and needs PyTorch and Triton.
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
    bandwidth_ : ndarray of shape (n_features,)
        The h in use.
    candidates_, leave_one_out_scores_ : ndarray of shape (n_tried,) or None
        For "auto", the bandwidths tried (the geometric mean over features), ascending, and the
        leave-one-out accuracy at each. A sample's duplicates are held out with it.
    leave_one_out_score_ : float or None
        The accuracy of the selected bandwidth. As a maximum, it is optimistically biased.
    references_ : array of shape (n_samples, n_features)
        A copy of the training samples of positive weight.
    labels_ : array of shape (n_samples,)
        The index in ``classes_`` of each stored sample's label.
    sample_weight_ : array of shape (n_samples,) or None
        The weights of the stored samples.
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
    ParzenDensity : The density estimate alone.
    PNNClassifier : The Gaussian case on rows of unit norm.

    Notes
    -----
    P(i | x) ∝ Pᵢ p(x | i), where Pᵢ is the prior and p(x | i) is the weighted mean of
    K((x - xⱼ) / h) / Π h over the samples xⱼ of class i.

    The Gaussian and exponential kernels give a decision at any distance. Outside the support of a
    bounded kernel, the probabilities are the priors, and `predict` returns ``reject_label`` if set.

    References
    ----------
    E. Parzen, "On estimation of a probability density function and mode", 1962.

    Examples
    --------
    >>> model = ParzenClassifier(bandwidth=1).fit([[0], [2]], ["a", "b"])
    >>> model.predict_proba([[0], [1]]).round(2).tolist()
    [[0.88, 0.12], [0.5, 0.5]]
    """

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Store the training samples and select the bandwidth.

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
        data = self._store_labeled_references(*self._fit_classes(X, y, sample_weight))
        self._fit_bandwidth(data, LOO_ACCURACY)
        self._build_derived_state()
        return self

    def _build_derived_state(self) -> None:
        self._build_index(self.bandwidth_, self.window, self.labels_, len(self.classes_))


@estimator
class PNNClassifier(KernelDensityClassifier):
    """The probabilistic neural network (PNN): a Gaussian kernel classifier on unit vectors.

    Parameters
    ----------
    sigma : float or "auto", default="auto"
        The bandwidth σ. "auto" maximizes the leave-one-out accuracy.
    keep_length : bool, default=False
        Append a constant coordinate before normalizing, so that rows that differ only in norm stay
        distinct, and rows of zeros are valid.
    candidates : array-like of shape (n_candidates,), optional
        The values of σ that "auto" selects from.
    device : {"cpu", "cuda"}, default="cpu"
        "cuda" computes pairwise distances on an NVIDIA GPU, and needs PyTorch and Triton.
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
    sigma_ : float
        The σ in use.
    constant_ : float or None
        The appended coordinate: the median norm of the nonzero training rows.
    candidates_, leave_one_out_scores_ : ndarray of shape (n_tried,) or None
        For "auto", the values of σ tried, ascending, and the leave-one-out accuracy at each. A
        sample's duplicates are held out with it.
    leave_one_out_score_ : float or None
        The accuracy of the selected σ. As a maximum, it is optimistically biased.
    references_ : array of shape (n_samples, n_features + keep_length)
        The pattern units' weights: the normalized training samples of positive weight.
    labels_ : array of shape (n_samples,)
        The index in ``classes_`` of each stored sample's label.
    sample_weight_ : array of shape (n_samples,) or None
        The weights of the stored samples.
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
    ParzenClassifier : Other kernels, without normalization.

    Notes
    -----
    The pattern unit of a normalized sample w outputs exp((w·x - 1) / σ²) for a normalized query x,
    and each class sums its units. This equals the Gaussian `ParzenClassifier` with h = σ on the
    normalized rows. Without ``keep_length``, only directions matter, and a row of zeros raises
    ValueError.

    References
    ----------
    D. Specht, "Probabilistic neural networks", 1990.

    Examples
    --------
    >>> model = PNNClassifier(sigma=0.5).fit([[1, 0], [0, 1]], ["a", "b"])
    >>> model.predict([[30, 10], [0.1, 0.3]]).tolist()
    ['a', 'b']
    """

    _: KW_ONLY
    sigma: float | str = parameter("auto", StringOptions("auto"), POSITIVE)
    keep_length: bool = parameter(False, BOOLEAN)

    sigma_: float = fitted("float")
    constant_: float | None = fitted("float", optional=True)

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Store the normalized training samples and select σ.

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
        X, labels, weights = self._fit_classes(X, y, sample_weight)
        self._check_parameter_applies("candidates", "sigma", "auto")
        self.constant_ = _compute_median_norm(X, weights) if self.keep_length else None
        data = self._store_labeled_references(self._transform_for_metric(X), labels, weights)
        if self.sigma == "auto":
            bandwidths = self._tune_bandwidth(data, "gaussian", LOO_ACCURACY, isotropic=True)
        else:
            bandwidths = check_bandwidths("sigma", self.sigma)
        self.sigma_ = float(bandwidths[0])
        self._build_derived_state()
        return self

    def _build_derived_state(self) -> None:
        bandwidths = np.full(self.n_features_in_ + (self.constant_ is not None), self.sigma_)
        self._build_index(bandwidths, "gaussian", self.labels_, len(self.classes_))

    def _transform_for_metric(self, X: FloatArray) -> FloatArray:
        return map_partitions(partial(_compute_pnn_patterns, self.constant_), X)


def _compute_pnn_patterns(constant: float | None, X: FloatArray) -> FloatArray:
    if constant is not None:
        X = np.column_stack([X, np.full(len(X), constant)])
    return normalize_rows(X)


def _compute_median_norm(X: FloatArray, weights: FloatArray | None) -> float:
    if isinstance(X, PartitionedArray):
        X, weights = fetch_rows(select_row_indices(X, MAX_SUBSAMPLE_ROWS), X, weights)
    max_abs = float(np.abs(X).max()) or 1.0
    norms = np.linalg.norm(X.astype(np.float64) / max_abs, axis=1)
    weights = (norms > 0) * (1.0 if weights is None else weights)
    if not weights.any():
        return 1.0
    return max_abs * float(np.quantile(norms, 0.5, weights=weights, method="inverted_cdf"))
