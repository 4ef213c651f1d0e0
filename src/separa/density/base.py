"""The base of the density estimators."""

from typing import Any

from numpy.typing import ArrayLike
from sklearn.base import DensityMixin

from separa._base.dispatch import dispatch_sum
from separa._runtime.arrays import FloatArray


class DensityEstimator(DensityMixin):
    """A density estimator. A subclass implements `score_samples`."""

    def score_samples(self, X: ArrayLike) -> FloatArray:
        """Compute the log density of each row of X."""
        raise NotImplementedError

    @dispatch_sum
    def score(self, X: ArrayLike, y: Any = None) -> float:
        """Compute the total log likelihood of X.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            The samples.
        y : None
            Ignored.

        Returns
        -------
        float
            The sum of `score_samples`.
        """
        return float(self.score_samples(X).sum())
