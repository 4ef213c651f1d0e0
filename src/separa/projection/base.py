"""The base classes of the linear projections, whose fitted state is a mean and eigenpairs."""

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags

from separa._backends.dask.arrays import is_wide_matrix
from separa._backends.protocol import DaskRequirement
from separa._base.constraints import FRACTION, NONE, IntegerRange, fitted, parameter
from separa._base.estimator import Estimator, estimator
from separa._base.validation import check_multiple_classes, check_weights
from separa._engine.row_panels import (
    allocate_workspace,
    fill_projected_rows,
    get_contiguous_view,
    map_panels,
)
from separa._engine.scatter.statistics import CovarianceType, Scatter
from separa._jit.compiler import as_readonly_array
from separa._runtime.arguments import format_argument
from separa._runtime.arrays import FloatArray, IntArray


def apply_projection(
    X: FloatArray, mean: FloatArray, components: FloatArray, dtype: DTypeLike = np.float64
) -> FloatArray:
    """Compute ``(X - mean) @ components.T``. Centering first loses no precision to an offset."""
    if not X.shape[1] == len(mean) == components.shape[1]:
        counts = f"{X.shape[1]}, {len(mean)} and {components.shape[1]}"
        raise ValueError(f"X, mean and components differ in their number of features: {counts}.")
    out = np.empty((len(X), len(components)), dtype)
    mean, components = as_readonly_array(mean, np.float64), as_readonly_array(components, dtype)

    def project_block(row_slice: slice) -> None:
        workspace = allocate_workspace(len(components), dtype)
        block = get_contiguous_view(X, row_slice)
        fill_projected_rows(*block, mean, components, workspace, out[row_slice])

    map_panels(project_block, len(X), components.size + 8 * X.shape[1])
    return out


def choose_covariance_type(X: FloatArray) -> CovarianceType:
    """Return "diagonal" for wide X, to avoid forming a d × d matrix, and otherwise "pooled"."""
    return "diagonal" if is_wide_matrix(X) else "pooled"


def check_n_components(n_requested: int, max_components: int, reason: str) -> int:
    """Return ``n_requested``, or raise ValueError if it exceeds ``max_components``."""
    if n_requested > max_components:
        argument = format_argument("n_components", n_requested)
        raise ValueError(f"{argument} is too many: {reason}. Use at most {max_components}.")
    return n_requested


@estimator
class Projection(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    """A linear map ``y = components_ @ (x - mean_)``.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The components, best first. The largest entry of each is positive.
    mean_ : ndarray of shape (n_features,)
        The mean of the training samples.
    eigenvalues_ : ndarray of shape (n_components,)
        The eigenvalue of each component.
    """

    components_: FloatArray = fitted("float", "k", "d")
    mean_: FloatArray = fitted("float", "d")
    eigenvalues_: FloatArray = fitted("float", "k")

    def transform(self, X: ArrayLike) -> FloatArray:
        """Project samples onto the components.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The samples. A Dask array or data frame gives a lazy result.

        Returns
        -------
        ndarray of shape (n_samples, n_components)
            The coordinates: float32 for float32 input, otherwise float64.
        """
        X = self._validate_predict_input(X)
        return apply_projection(X, self.mean_, self._get_transform_matrix(), X.dtype)

    @property
    def n_components_(self) -> int:
        """The number of components."""
        return len(self.components_)

    @property
    def _n_features_out(self) -> int:
        return self.n_components_

    def _get_transform_matrix(self) -> FloatArray:
        return self.components_

    def _is_supervised(self) -> bool:
        return False

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = self._is_supervised()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


@estimator
class ScatterProjection(Projection):
    """A projection whose ``n_components`` may be a fraction of the sum of the eigenvalues.

    Attributes
    ----------
    explained_variance_ratio_ : ndarray of shape (n_components,)
        Each eigenvalue's fraction of the sum of all eigenvalues, kept or not.
    """

    n_components: int | float | None = parameter(None, NONE, IntegerRange(1), FRACTION)

    explained_variance_ratio_: FloatArray = fitted("float", "k")

    @property
    def energy_kept_(self) -> float:
        """The kept eigenvalues' fraction of the sum of all eigenvalues."""
        return float(self.explained_variance_ratio_.sum())

    def _get_dask_requirements(self) -> DaskRequirement:
        return "pooled"

    def _resolve_n_components(self, values: FloatArray, max_components: int, reason: str) -> int:
        """Return the number of components to keep, given the eigenvalues in component order."""
        n_requested = self.n_components
        if n_requested is None:
            return max_components
        if n_requested < 1:
            n_insufficient = np.sum(values.cumsum() < (n_requested - 1e-12) * values.sum())
            return min(max_components, int(n_insufficient) + 1)
        return check_n_components(int(n_requested), max_components, reason)

    def _resolve_n_discriminants(self, values: FloatArray, n_classes: int) -> int:
        d = self.n_features_in_
        max_components = min(n_classes - 1, d)
        reason = f"{n_classes} classes and {d} feature(s) give {max_components} discriminant(s)"
        return self._resolve_n_components(values, max_components, reason)

    def _set_components(
        self, mean: FloatArray, values: FloatArray, components: FloatArray, trace: float
    ) -> None:
        self.mean_, self.eigenvalues_ = mean, values
        self.components_ = np.array(components, order="C")
        self.explained_variance_ratio_ = values / (trace or 1)

    def _set_discriminants(self, scatter: Scatter, values: FloatArray, vectors: FloatArray) -> None:
        n_kept = self._resolve_n_discriminants(values, len(scatter.counts))
        self._set_components(scatter.mean, values[:n_kept], vectors[:n_kept], float(values.sum()))

    def _compute_class_scatter(
        self, X: ArrayLike, y: ArrayLike | None, weights: ArrayLike | None, diagonal: bool = False
    ) -> tuple[Scatter, FloatArray, IntArray, FloatArray | None]:
        """Validate the input. Return its scatter, X, the encoded labels and the weights."""
        X, classes, y_encoded = self._validate_labeled_input(X, y)
        check_multiple_classes(classes, type(self).__name__)
        weights = check_weights(weights, len(X))
        covariance_type = "diagonal" if diagonal else choose_covariance_type(X)
        scatter = self._backend.compute_scatter(
            X, y_encoded, len(classes), weights=weights, covariance_type=covariance_type
        )
        return scatter, X, y_encoded, weights
