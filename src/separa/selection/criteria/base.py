"""The criterion protocol of the subset searches, and the covariances that criteria read.

Tall data is reduced to scatter matrices. Wide data keeps its centered samples instead, and computes
only the requested rows of a covariance, so that no d × d matrix is formed.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from separa._backends.dask.arrays import PartitionedArray
from separa._backends.protocol import select_backend
from separa._engine.scatter.eigen import compute_inverse_std
from separa._engine.scatter.statistics import Scatter, compute_scatter, split_indices_by_class
from separa._runtime.arrays import FloatArray, IntArray

# Columns whose correlation is within this of ±1 are equal up to rounding, scale and offset.
_DUPLICATE_CORRELATION_TOLERANCE = 1e-10


class FeatureCovariances:
    """The covariances of d features in c classes, scaled to unit total variance (0 if constant).

    Attributes
    ----------
    per_class : bool
        Whether the *parts* are the c class covariances, or the single matrix Sw.
    part_weights : ndarray of shape (n_parts,)
        The weights with which the parts sum to Sw.
    between_factor, means : ndarray of shape (c, d)
        G with Sb = G'G, and the centered class means.
    variances : ndarray of shape (n_parts, d)
        The diagonal of each part.
    diagonals : tuple of two ndarrays of shape (d,)
        The diagonals of Sb and Sw, unscaled.
    """

    def __init__(self, scatter: Scatter, per_class: bool) -> None:
        self.scatter, self.per_class = scatter, per_class
        priors, means = scatter.priors, scatter.compute_centered_means()
        within = scatter.compute_within_variances()
        self.diagonals = priors @ means**2, within
        self.scales = compute_inverse_std(self.diagonals[0] + within)
        self.is_varying = self.scales > 0
        self.means = means * self.scales
        self.between_factor = np.sqrt(priors)[:, None] * self.means
        self.part_weights = priors if per_class else np.ones(1)
        variances = scatter.sum_squares / scatter.counts[:, None] if per_class else within[None]
        self.variances = variances * self.scales * self.scales

    @cached_property
    def mean(self) -> FloatArray:
        """The overall mean, unscaled."""
        return self.scatter.mean

    def compute_rows(self, features: IntArray) -> FloatArray:
        """Compute the rows of k ``features`` in each part, of shape (n_parts, k, d)."""
        raise NotImplementedError

    def compute_submatrices(self, features: IntArray) -> FloatArray:
        """Compute the submatrix of k ``features`` in each part, of shape (n_parts, k, k)."""
        raise NotImplementedError

    def _multiply_within_scatter(self, vector: FloatArray) -> FloatArray:
        raise NotImplementedError

    def _compute_within_entries(self, left: IntArray, right: IntArray) -> FloatArray:
        raise NotImplementedError

    def compute_correlations(self, features: IntArray) -> FloatArray:
        """Compute the correlations of k ``features`` with all, of shape (k, d); 0 for constants."""
        parts = self.compute_rows(features)
        result = np.tensordot(self.part_weights, parts, 1) if self.per_class else parts[0]
        if len(self.between_factor) > 1:
            result += self.between_factor[:, features].T @ self.between_factor
        return result

    def build_correlator(self, columns: IntArray) -> Callable[[IntArray], FloatArray]:
        """Return `compute_correlations` restricted to the sorted ``columns``, for repeated use."""
        return lambda features: self.compute_correlations(features).take(columns, axis=1)

    @cached_property
    def duplicate_group_ids(self) -> IntArray:
        """A group id for each feature, common to those that are equal up to scale and offset."""
        # Duplicates have equal or opposite products with any vector, so they sort together.
        probe, G = np.sin(np.arange(1.0, len(self.scales) + 1) ** 2), self.between_factor
        keys = np.abs(self._multiply_within_scatter(probe) + (G @ probe) @ G)
        order = argsort_stable(keys)
        keys = keys[order]
        close = (keys[1:] - keys[:-1] <= 1e-6 * keys[-1]).nonzero()[0]
        if not len(close):
            return np.arange(len(order))
        left, right = order[close], order[close + 1]
        between = np.einsum("ij,ij->j", G[:, left], G[:, right])
        correlations = np.abs(self._compute_within_entries(left, right) + between)
        is_group_start = np.ones(len(order), bool)
        is_group_start[close + 1] = correlations < 1 - _DUPLICATE_CORRELATION_TOLERANCE
        group_ids = np.empty(len(order), np.intp)
        group_ids[order] = is_group_start.cumsum() - 1
        return group_ids


class MergedCovariances(FeatureCovariances):
    """Covariances from pooled or per-class scatter matrices, computed by any backend."""

    def __init__(self, scatter: Scatter) -> None:
        assert scatter.cross_products is not None
        super().__init__(scatter, per_class=scatter.cross_products.ndim == 3)
        if self.per_class:
            parts = scatter.compute_class_covariances()
        else:
            parts = scatter.compute_within_scatter()[None]
        self.parts = parts * self.scales * self.scales[:, None]

    def compute_rows(self, features: IntArray) -> FloatArray:
        return self.parts.take(features, axis=1)

    def compute_submatrices(self, features: IntArray) -> FloatArray:
        return self.compute_rows(features).take(features, axis=2)

    def _multiply_within_scatter(self, vector: FloatArray) -> FloatArray:
        return self.part_weights @ (self.parts @ vector)

    def _compute_within_entries(self, left: IntArray, right: IntArray) -> FloatArray:
        return self.part_weights @ self.parts[:, left, right]


class WideCovariances(FeatureCovariances):
    """Covariances computed on demand from the samples. Part i is F'F for F = ``factors[i]``."""

    def __init__(self, X: FloatArray, y_encoded: IntArray, per_class: bool) -> None:
        X = np.ascontiguousarray(X)  # otherwise both passes over X would copy it
        super().__init__(compute_scatter(X, y_encoded, covariance_type="diagonal"), per_class)
        self._X, self._y_encoded = X, y_encoded

    @cached_property
    def factors(self) -> list[FloatArray]:
        X, y, n_classes = self._X, self._y_encoded, len(self.means)
        members = split_indices_by_class(y, n_classes) if self.per_class else [slice(None)]
        factors = [self.scatter.compute_deviations(X[indices], y[indices]) for indices in members]
        for factor in factors:
            factor *= self.scales / np.sqrt(len(factor))
        return factors

    def compute_rows(self, features: IntArray) -> FloatArray:
        result = np.empty((len(self.factors), len(features), len(self.scales)))
        for factor, part in zip(self.factors, result, strict=True):
            np.matmul(factor.take(features, axis=1).T, factor, out=part)
        return result

    def build_correlator(self, columns: IntArray) -> Callable[[IntArray], FloatArray]:
        sources, weights = [*self.factors, self.between_factor], [*self.part_weights, 1.0]
        factor, start = np.empty((sum(map(len, sources)), len(columns))), 0
        for source, weight in zip(sources, weights, strict=True):
            part, start = factor[start : start + len(source)], start + len(source)
            source.take(columns, axis=1, out=part, mode="clip")  # the default mode makes a copy
            part *= np.sqrt(weight)
        return lambda features: factor.take(columns.searchsorted(features), axis=1).T @ factor

    def compute_submatrices(self, features: IntArray) -> FloatArray:
        columns = (factor.take(features, axis=1) for factor in self.factors)
        return np.array([factor.T @ factor for factor in columns])

    def _multiply_within_scatter(self, vector: FloatArray) -> FloatArray:
        return self.part_weights @ np.array([(factor @ vector) @ factor for factor in self.factors])

    def _compute_within_entries(self, left: IntArray, right: IntArray) -> FloatArray:
        return self.part_weights @ np.array(
            [np.einsum("ij,ij->j", F.take(left, 1), F.take(right, 1)) for F in self.factors]
        )


def argsort_stable(keys: FloatArray) -> IntArray:
    """Compute a stable argsort. For many keys without ties, use the much faster unstable sort."""
    if len(keys) > 256:
        order = keys.argsort()
        ordered = keys[order]
        if (ordered[1:] != ordered[:-1]).all():
            return order
    return keys.argsort(kind="stable")


def is_tall_data(X: FloatArray, n_parts: int) -> bool:
    """Return whether ``n_parts`` d × d matrices are cheaper than the samples."""
    n, d = X.shape
    return isinstance(X, PartitionedArray) or (d <= 1024 and n_parts * d <= max(n, 256))


def compute_covariances(
    X: FloatArray, y_encoded: IntArray | None = None, per_class: bool = False
) -> FeatureCovariances:
    """Compute the cheaper representation. Every class from 0 to the last must have a sample."""
    n_parts = int(y_encoded.max()) + 1 if per_class and y_encoded is not None else 1
    if not is_tall_data(X, n_parts):
        labels = np.zeros(len(X), np.intp) if y_encoded is None else y_encoded
        return WideCovariances(X, labels, per_class)
    scatter = select_backend(X).compute_scatter(
        X, y_encoded, covariance_type="per_class" if per_class else "pooled"
    )
    return MergedCovariances(scatter)


@dataclass(frozen=True)
class CriterionData:
    """The labeled data that a criterion reads. Scatter criteria read only ``covariances``."""

    covariances: FeatureCovariances
    X: FloatArray = field(default_factory=lambda: np.empty((0, 0)))
    y_encoded: IntArray = field(default_factory=lambda: np.empty(0, np.intp))
    groups: IntArray | None = None


@dataclass(frozen=True)
class CriterionOptions:
    """The options of the built-in criteria, which `separability` documents."""

    multiclass: str = "sum"
    s: float = 0.5
    ridge: float = 0.0
    n_neighbors: int | None = None
    standardize: bool = True
    n_bins: int | None = None


class SelectionCriterion:
    """A criterion on one data set. Larger values are better.

    A subclass defines `score_subset`, and may override the other methods for speed.
    """

    max_features: float = math.inf  # the largest subset size at which the value is defined
    # Features whose exact value is infinite. Among many others, one could outscore them by chance.
    perfect_features: frozenset[int] = frozenset()

    def score_subset(self, features: IntArray) -> float:
        """Compute the value of a non-empty subset."""
        raise NotImplementedError

    def score_subsets(self, subsets: Iterable[IntArray]) -> FloatArray:
        """Compute the value of each of ``subsets``."""
        return np.array([self.score_subset(features) for features in subsets])

    def score_additions(self, features: IntArray, candidates: IntArray) -> FloatArray:
        """Compute the value after adding each one of ``candidates`` to ``features``."""
        return self.score_subsets(np.append(features, j) for j in candidates)

    def score_removals(self, features: IntArray, members: IntArray) -> FloatArray:
        """Compute the value after removing each one of ``members`` from at least 2 ``features``."""
        return self.score_subsets(features[features != j] for j in members)

    def create_subset(self, features: Iterable[int] = ()) -> FeatureSubset:
        """Create the initial state of a search."""
        return FeatureSubset(self, np.fromiter(features, np.intp))

    def estimate_step_seconds(self, size: int, n_candidates: int, removing: bool) -> float:
        """Estimate the time of one step from a cost model, so that time limits are reproducible."""
        return 2e-5 + 1e-8 * n_candidates

    def estimate_memory_bytes(self, size: int, removing: bool) -> float:
        """Estimate the memory of a subset's state, if it can greatly exceed that of the data."""
        return 0


class FeatureSubset:
    """An immutable search state, to which a search may backtrack.

    A subclass caches the values that make additions and removals cheap to score.
    """

    def __init__(self, criterion: SelectionCriterion, features: IntArray) -> None:
        self.criterion, self.features = criterion, features

    def __len__(self) -> int:
        return len(self.features)

    def score_additions(self, candidates: IntArray) -> FloatArray:
        return self.criterion.score_additions(self.features, candidates)

    def score_removals(self, members: IntArray) -> FloatArray:
        return self.criterion.score_removals(self.features, members)

    def add_feature(self, feature: int) -> FeatureSubset:
        return FeatureSubset(self.criterion, np.append(self.features, feature))

    def remove_feature(self, feature: int) -> FeatureSubset:
        return FeatureSubset(self.criterion, self.features[self.features != feature])
