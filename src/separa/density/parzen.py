"""Kernel density estimation (KDE)."""

from operator import itemgetter
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_random_state

from separa._base.constraints import IntegerRange, check_value
from separa._base.dispatch import dispatch_query, run_query
from separa._base.estimator import estimator
from separa._base.kernel_density import ParzenEstimator
from separa._base.validation import check_weights
from separa._engine.kernel_density.bandwidth import LOO_LIKELIHOOD
from separa._runtime.arrays import FloatArray
from separa.density.base import DensityEstimator


@estimator
class ParzenDensity(DensityEstimator, ParzenEstimator):
    """The kernel density estimator (KDE), also known as the Parzen window estimator.

    Parameters
    ----------
    bandwidth : float, array of shape (n_features,), "auto", "scott" or "schedule", default="auto"
        h, in the data's units. "auto" is proportional to each feature's scale, and maximizes the
        leave-one-out likelihood. "scott" is s n^(-1/(d+4)), for each feature's standard deviation
        s. "schedule" is h₁ n^(-1/(2d)), which shrinks the kernel's volume as 1/√n.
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

    Attributes
    ----------
    bandwidth_ : ndarray of shape (n_features,)
        The h in use. A rule gives a constant feature the geometric mean of the other bandwidths.
    candidates_, leave_one_out_scores_ : ndarray of shape (n_tried,) or None
        For "auto", the bandwidths tried (the geometric mean over features), ascending, and the mean
        leave-one-out log density at each. A sample's duplicates are held out with it.
    leave_one_out_score_ : float or None
        The score of the selected bandwidth.
    references_ : array of shape (n_samples, n_features)
        A copy of the training samples of positive weight.
    sample_weight_ : array of shape (n_samples,) or None
        The weights of the stored samples.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The feature names seen in `fit`, if X had string column names.

    See Also
    --------
    KNNDensity : Density estimation from the distance to the k-th neighbor.
    ParzenClassifier : Bayes' rule on a kernel density estimate of each class.

    Notes
    -----
    p(x) = Σ wᵢ K((x - xᵢ) / h) / (Σ wᵢ Π hⱼ), for samples xᵢ with weights wᵢ.

    At any distance from the samples, the error of a log density is at most 1e-9 of max(1, |value|),
    or 1e-4 of it if samples and queries are both float32.

    References
    ----------
    E. Parzen, "On estimation of a probability density function and mode", 1962.

    Examples
    --------
    >>> import numpy as np
    >>> model = ParzenDensity(bandwidth=1).fit([[0], [2]])
    >>> np.exp(model.score_samples([[0], [1]])).round(3).tolist()
    [0.226, 0.242]
    >>> model.sample(5, random_state=0).shape
    (5, 1)
    """

    def fit(self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None) -> Self:
        """Store the training samples and select the bandwidth.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The training samples.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), optional
            Non-negative weights. An integer weight is equivalent to repeating the sample.

        Returns
        -------
        self
            The fitted estimator.
        """
        X = self._validate_fit_input(X)
        data = self._store_references(X, check_weights(sample_weight, len(X)))
        self._fit_bandwidth(data, LOO_LIKELIHOOD)
        self._build_derived_state()
        return self

    def _build_derived_state(self) -> None:
        self._build_index(self.bandwidth_, self.window)

    @dispatch_query
    def score_samples(self, X: ArrayLike) -> FloatArray:
        """Compute the log density of each sample.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            The samples. A Dask array or data frame gives a lazy Dask array.

        Returns
        -------
        ndarray of shape (n_queries,)
            The natural logarithm of the density; -inf outside the support of a bounded kernel.
        """
        self._check_fitted()
        finalize = itemgetter(np.s_[:, 0])
        return run_query(X, self._validate_queries, self._index.compute_log_densities, finalize)

    def sample(self, n_samples: int = 1, random_state: Any = None) -> FloatArray:
        """Draw random samples from the estimated density.

        Parameters
        ----------
        n_samples : int, default=1
            The number of samples.
        random_state : int, RandomState or None, default=None
            The seed or generator.

        Returns
        -------
        ndarray of shape (n_samples, n_features)
            The samples.
        """
        references = self._get_local_index("sample").references
        check_value("n_samples", n_samples, IntegerRange(0))
        rng = check_random_state(random_state)
        probabilities = references.weights / references.weights.sum()
        indices = rng.choice(len(references.X), n_samples, p=probabilities)
        offsets = references.kernel.draw_samples(rng, n_samples, self.n_features_in_)
        return np.asarray(references.X[indices] + offsets * references.bandwidths)
