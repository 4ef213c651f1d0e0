"""Selection criteria that are functions of scatter matrices.

``SumCriterion`` needs only their diagonals. Every criterion with an inverse or a determinant is a
formula in three kinds of term. For each of T covariance matrices A among the selected features,
they are ln det A, v'A⁻¹v for each of V vectors v, and tr(A⁻¹N) for each of B covariance matrices N.
``AdditionState`` updates the terms through a Cholesky factor as features are added, and
``RemovalState`` through the inverse as features are removed.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from separa._runtime.arrays import FloatArray, IntArray
from separa._runtime.threads import split_range
from separa.selection.criteria.base import (
    FeatureCovariances,
    FeatureSubset,
    SelectionCriterion,
    WideCovariances,
)

# As a fraction of a feature's within-class variance: just above rounding error.
_MIN_CRITERION_RIDGE = 1e-11
# A feature with zero within-class variance scores the inverse of this instead of infinity.
PERFECT_FEATURE_RIDGE = 1e-8
# Without it, a feature that is constant in one class would dominate the criterion.
_ZERO_VARIANCE_RIDGE = 1e-2


class ScatterTerms(NamedTuple):
    """The terms of m subsets of one size. Criteria without traces have B = 0."""

    log_dets: FloatArray  # (T, m)
    quadratic_forms: FloatArray  # (T, V, m)
    traces: FloatArray  # (T, B, m)
    n_features: int

    def extend_by_candidates(
        self, pivots: FloatArray, residuals: FloatArray, trace_pivots: FloatArray
    ) -> ScatterTerms:
        """Return the terms of one subset plus each of m candidates, given their residuals."""
        return ScatterTerms(
            self.log_dets + np.log(pivots),
            self.quadratic_forms + residuals * residuals / pivots[:, None],
            self.traces + trace_pivots / pivots[:, None] if self.traces.size else self.traces,
            self.n_features + 1,
        )


@dataclass(frozen=True)
class AdditionState:
    """The residuals of all d features after regression on the k selected ones, under each A."""

    terms: ScatterTerms
    min_pivots: FloatArray  # (d,): the ridge; a pivot falls below it only by rounding
    pivots: FloatArray  # (T, d): the residual variances under each A
    residuals: FloatArray  # (T, V, d): the residuals of the vectors
    factor: FloatArray  # (T, k, d): covariances with the selected residuals, of unit variance
    trace_pivots: FloatArray  # (T, B, d): the residual variances under each N
    directions: FloatArray  # (T, k, k): the selected residuals in terms of the selected features
    trace_rows: FloatArray  # (B, k, d): the selected rows of each N

    @classmethod
    def from_variances(
        cls, variances: FloatArray, vectors: FloatArray, N_diagonals: FloatArray, ridges: FloatArray
    ) -> AdditionState:
        """Build the state of the empty subset from the diagonals of each A and each N."""
        (T, V, d), B = vectors.shape, len(N_diagonals)
        terms = ScatterTerms(np.zeros((T, 1)), np.zeros((T, V, 1)), np.zeros((T, B, 1)), 0)
        trace_pivots = np.broadcast_to(N_diagonals, (T, B, d)) if B else np.empty((T, 0, d))
        empty = np.zeros((T, 0, d)), trace_pivots, np.zeros((T, 0, 0)), np.zeros((B, 0, d))
        return cls(terms, ridges, variances, vectors, *empty)

    def compute_addition_terms(self, candidates: IntArray) -> ScatterTerms:
        """Compute the terms after adding each of ``candidates``."""
        # Unlike fancy indexing, take keeps each row contiguous.
        pivots, trace_pivots = self.pivots.take(candidates, axis=1), self.trace_pivots
        if trace_pivots.size:
            trace_pivots = trace_pivots.take(candidates, axis=2)
        residuals = self.residuals.take(candidates, axis=2)
        return self.terms.extend_by_candidates(pivots, residuals, trace_pivots)

    def add_feature(
        self, features: IntArray, rows: FloatArray, trace_rows: FloatArray
    ) -> AdditionState:
        """Return the state after adding ``features[-1]``, given its row of each A and each N."""
        j = features[-1]
        pivot_stds = np.sqrt(self.pivots[:, j, None])
        loadings = self.factor[:, None, :, j]
        new_row = (rows - (loadings @ self.factor)[:, 0]) / pivot_stds
        # Rounding in a singular A must not explain more than a feature's residual variance.
        bound = np.sqrt(self.pivots)
        new_row = np.minimum(np.maximum(new_row, -bound), bound)
        trace_pivots, directions, all_rows = self.trace_pivots, self.directions, self.trace_rows
        if len(trace_rows):
            all_rows = np.concatenate([all_rows, trace_rows[:, None]], axis=1)
            direction = np.c_[-(loadings @ directions)[:, 0], np.ones(len(pivot_stds))] / pivot_stds
            products = np.tensordot(direction, all_rows, (1, 1))
            products -= products[..., features[:-1]] @ directions.mT @ self.factor
            self_term = trace_pivots[..., j, None] / pivot_stds[:, None] ** 2
            change = new_row[:, None] * (new_row[:, None] * self_term - 2 * products)
            trace_pivots = np.maximum(trace_pivots + change, 0)
            directions = np.pad(directions, ((0, 0), (0, 1), (0, 1)))
            directions[:, -1] = direction
        return AdditionState(
            self.compute_addition_terms(features[-1:]),
            self.min_pivots,
            np.maximum(self.pivots - new_row * new_row, self.min_pivots),
            self.residuals - self.residuals[..., j, None] * (new_row / pivot_stds)[:, None],
            np.concatenate([self.factor, new_row[:, None]], axis=1),
            trace_pivots,
            directions,
            all_rows,
        )


def solve_addition_terms(
    matrices: FloatArray, vectors: FloatArray, N: FloatArray, k: int, min_pivots: FloatArray
) -> ScatterTerms:
    """Compute the terms of the first k features plus each later one, by a single linear solve."""
    V = vectors.shape[1]
    block, cross_block, selected = matrices[:, :k, :k], matrices[:, :k, k:], vectors[..., :k]
    solved = np.linalg.solve(block, np.concatenate([selected.mT, cross_block], axis=2))
    slopes = solved[..., V:]
    pivots = matrices.diagonal(0, 1, 2)[:, k:] - (cross_block * slopes).sum(axis=1)
    traces = trace_pivots = np.zeros((len(matrices), 0, 1))
    if len(N):
        traces = np.einsum("tij,bij->tb", np.linalg.inv(block), N[:, :k, :k])[..., None]
        cross_terms = (N[:, :k, :k] @ slopes[:, None] - 2 * N[:, :k, k:]) * slopes[:, None]
        trace_pivots = np.maximum(N.diagonal(0, 1, 2)[:, k:] + cross_terms.sum(axis=2), 0)
    quadratics = (solved[..., :V].mT * selected).sum(axis=2, keepdims=True)
    terms = ScatterTerms(np.linalg.slogdet(block).logabsdet[:, None], quadratics, traces, k)
    residuals = vectors[..., k:] - selected @ slopes
    return terms.extend_by_candidates(np.maximum(pivots, min_pivots), residuals, trace_pivots)


@dataclass(frozen=True)
class RemovalState:
    """The inverse H = A⁻¹ among the k selected features, and its products with v and N."""

    terms: ScatterTerms
    inverse: FloatArray  # (T, k, k)
    solutions: FloatArray  # (T, V, k): Hv
    HNH: FloatArray  # (T, B, k, k): the product H N H for each N
    initial_diagonal: FloatArray  # (T, k): the diagonal of H at the last full inversion

    @classmethod
    def from_matrices(
        cls, matrices: FloatArray, vectors: FloatArray, trace_matrices: FloatArray
    ) -> RemovalState:
        """Build the state by inverting each of ``matrices``."""
        inverse = np.linalg.inv(matrices)
        inverse = (inverse + inverse.mT) / 2
        # Multiplying by the inverse of a nearly singular A is less accurate than solving.
        solutions = np.linalg.solve(matrices, vectors.mT).mT
        ratios = inverse[:, None] @ trace_matrices
        terms = ScatterTerms(
            np.linalg.slogdet(matrices).logabsdet[:, None],
            (solutions * vectors).sum(axis=2, keepdims=True),
            np.trace(ratios, axis1=2, axis2=3)[..., None],
            matrices.shape[1],
        )
        HNH = ratios @ inverse[:, None]
        return cls(terms, inverse, solutions, HNH, inverse.diagonal(0, 1, 2).copy())

    def compute_removal_terms(self, indices: IntArray | slice) -> ScatterTerms:
        """Compute the terms after removing the feature at each of ``indices``."""
        log_dets, quadratics, traces, k = self.terms
        diagonal = np.abs(self.inverse.diagonal(0, 1, 2)[:, indices])
        solutions = self.solutions[..., indices]
        if traces.size:
            traces = traces - self.HNH.diagonal(0, 2, 3)[..., indices] / diagonal[:, None]
        quadratics = quadratics - solutions * solutions / diagonal[:, None]
        return ScatterTerms(log_dets + np.log(diagonal), quadratics, traces, k - 1)

    def remove_feature(self, index: int) -> RemovalState | None:
        """Return the state without one feature, or None if cancellation makes it inaccurate."""
        kept = np.arange(self.terms.n_features - 1)
        kept[index:] += 1
        rows = self.inverse.take(kept, axis=1)
        column = rows[:, :, index]
        slopes = column / self.inverse[:, index, index, None]
        inverse = rows.take(kept, axis=2)
        inverse -= column[:, :, None] * slopes[:, None]
        initial_diagonal = self.initial_diagonal.take(kept, axis=1)
        HNH = self.HNH
        # HNH is quadratic in H, so it loses twice as many digits.
        if (inverse.diagonal(0, 1, 2) < (1e-2 if HNH.size else 1e-4) * initial_diagonal).any():
            return None
        if HNH.size:
            for _ in range(2):
                update = slopes[:, None, :, None] * HNH[:, :, index, None]
                HNH = (HNH.take(kept, axis=2) - update).mT
        update = self.solutions[..., index, None] * slopes[:, None]
        terms = self.compute_removal_terms(slice(index, index + 1))
        solutions = self.solutions.take(kept, axis=2) - update
        return RemovalState(terms, inverse, solutions, HNH, initial_diagonal)


@dataclass
class SumCriterion(SelectionCriterion):
    """A formula in the row sums of ``table``, of shape (n_terms, d), over the selected features."""

    table: FloatArray
    formula: Callable[[FloatArray], FloatArray]

    def score_subset(self, features: IntArray) -> float:
        return float(self.formula(self.table[:, features].sum(axis=1)))

    def score_additions(self, features: IntArray, candidates: IntArray) -> FloatArray:
        sums = self.table[:, features].sum(axis=1, keepdims=True)
        return self.formula(sums + self.table[:, candidates])

    def score_removals(self, features: IntArray, members: IntArray) -> FloatArray:
        # Subtracting a large-scale feature from the total would cancel catastrophically.
        padded = np.pad(self.table[:, features], ((0, 0), (1, 1)))
        sums = padded.cumsum(axis=1)[:, :-2] + padded[:, ::-1].cumsum(axis=1)[:, -3::-1]
        return self.formula(sums[:, find_member_indices(features, members)])


@dataclass
class ScatterCriterion(SelectionCriterion):
    """A formula in the terms of T matrices, each a weighted sum of covariance matrices.

    Attributes
    ----------
    covariances : FeatureCovariances
        The covariances of the standardized features.
    mixtures : ndarray of shape (T, n_classes) or (T, 2)
        The weights of the per-class covariances, or of Sw and Sb.
    vectors : ndarray of shape (T, V, d)
        The vectors of the quadratic forms.
    formula : callable
        Maps the terms of m subsets to their m values.
    ridge : float
        The fraction of each feature's within-class variance to add to every diagonal. It is fixed
        before the search and depends on no other feature, which preserves monotonicity.
    traces : bool
        Whether ``formula`` reads tr(A⁻¹N), with each covariance matrix as N.
    """

    covariances: FeatureCovariances
    mixtures: FloatArray
    vectors: FloatArray
    formula: Callable[[ScatterTerms], FloatArray]
    ridge: float
    traces: bool = False

    def __post_init__(self) -> None:
        variances = self.covariances.variances
        within = self.covariances.part_weights @ variances
        fractions = np.where(variances.all(axis=0), _MIN_CRITERION_RIDGE, _ZERO_VARIANCE_RIDGE)
        ridges = np.maximum(fractions, self.ridge) * within
        self._ridges = np.where(within > 1e-100, ridges, PERFECT_FEATURE_RIDGE)
        is_perfect = (within <= 1e-100) & self.covariances.is_varying
        self.perfect_features = frozenset(is_perfect.nonzero()[0])
        self._between = self.covariances.between_factor[: 0 if self.covariances.per_class else None]

    def create_subset(self, features: Iterable[int] = ()) -> ScatterSubset:
        return ScatterSubset(self, np.fromiter(features, np.intp))

    def score_subset(self, features: IntArray) -> float:
        return float(self.formula(self.compute_terms(features))[0])

    def score_additions(self, features: IntArray, candidates: IntArray) -> FloatArray:
        """Score a few candidates directly, without the state of a smaller subset."""
        k, combined = len(features), np.concatenate([features, candidates])
        parts, vectors, ridges = self._restrict_to_features(combined, reduced=False)
        system = self._build_linear_system(parts, ridges, slice(None), vectors)
        return self.formula(solve_addition_terms(*system, k, ridges[k:]))

    def compute_terms(self, features: IntArray) -> ScatterTerms:
        """Compute the terms of one subset directly, in batches of matrices."""
        parts, vectors, ridges = self._restrict_to_features(features, reduced=True)
        systems = (
            self._build_linear_system(parts, ridges, batch, vectors[batch])
            for batch in split_range(len(vectors), 2**22 // parts.size)
        )
        batches = [RemovalState.from_matrices(*system).terms for system in systems]
        log_dets, quadratics, traces, sizes = zip(*batches, strict=True)
        return ScatterTerms(np.vstack(log_dets), np.vstack(quadratics), np.vstack(traces), sizes[0])

    def build_removal_state(self, features: IntArray) -> RemovalState:
        parts, vectors, ridges = self._restrict_to_features(features, reduced=False)
        system = self._build_linear_system(parts, ridges, slice(None), vectors)
        return RemovalState.from_matrices(*system)

    @cached_property
    def initial_addition_state(self) -> AdditionState:
        """The addition state of the empty subset."""
        parts = self.covariances.variances
        if len(self._between):
            parts = np.concatenate([parts, (self._between**2).sum(axis=0, keepdims=True)])
        trace_parts = parts[: None if self.traces else 0] + self._ridges
        variances = self.mixtures @ parts + self._ridges
        return AdditionState.from_variances(variances, self.vectors, trace_parts, self._ridges)

    def update_addition_state(self, state: AdditionState, features: IntArray) -> AdditionState:
        """Return ``state`` after adding ``features[-1]``."""
        j = features[-1]
        parts = self.covariances.compute_rows(features[-1:])[:, 0]
        if len(self._between):
            parts = np.concatenate([parts, self._between[None, :, j] @ self._between])
        rows, trace_parts = self.mixtures @ parts, parts[: None if self.traces else 0]
        rows[:, j] += self._ridges[j]
        trace_parts[:, j] += self._ridges[j]
        return state.add_feature(features, rows, trace_parts)

    def estimate_step_seconds(self, size: int, n_candidates: int, removing: bool) -> float:
        seconds = 7e-5 * (1 + self.traces) + 2e-10 * self.estimate_memory_bytes(size, removing)
        if isinstance(self.covariances, WideCovariances) and not removing:
            seconds += 5e-10 * float(self.covariances.scatter.counts.sum()) * len(self._ridges)
        return seconds

    def estimate_memory_bytes(self, size: int, removing: bool) -> float:
        T, V, d = self.vectors.shape
        B = self.mixtures.shape[1] * self.traces
        return 24.0 * T * (size * (size * (1 + B) + V) if removing else d * (size + V + B))

    def _restrict_to_features(
        self, features: IntArray, reduced: bool
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the covariances, vectors and ridges restricted to ``features``.

        If ``reduced`` and the features outnumber the samples, they are projected on the span of the
        samples. Outside that span every matrix equals the ridge, which affects no criterion.
        """
        covariances, between = self.covariances, self._between[:, features]
        vectors, ridges = self.vectors[..., features], self._ridges[features]
        max_rank = covariances.scatter.counts.sum() + len(covariances.means)
        if reduced and isinstance(covariances, WideCovariances) and len(features) > max_rank:
            factors = [factor[:, features] for factor in covariances.factors]
            scales = 1 / np.sqrt(ridges)
            spanning = np.vstack([*factors, covariances.means[:, features]]) * scales
            basis = np.linalg.qr(spanning.T).Q * scales[:, None]
            parts = np.array([F.T @ F for F in (factor @ basis for factor in factors)])
            between, vectors, ridges = between @ basis, vectors @ basis, np.ones(basis.shape[1])
        else:
            parts = covariances.compute_submatrices(features)
        if len(between):
            parts = np.concatenate([parts, (between.T @ between)[None]])
        return parts, vectors, ridges

    def _build_linear_system(
        self, parts: FloatArray, ridges: FloatArray, batch: slice, vectors: FloatArray
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        mixed = self.mixtures[batch] @ parts.reshape(len(parts), -1)
        matrices = mixed.reshape(-1, *parts.shape[1:])
        # Where Sb is far larger than Sw, the ridge must not be lost to rounding.
        diagonal = np.einsum("tii->ti", matrices)
        diagonal += np.maximum(ridges, 1e-15 * diagonal)
        return matrices, vectors, parts[: None if self.traces else 0] + np.diag(ridges)


class ScatterSubset(FeatureSubset):
    """A subset with addition and removal states, derived lazily from its parent's if possible."""

    criterion: ScatterCriterion

    def __init__(
        self,
        criterion: ScatterCriterion,
        features: IntArray,
        addition: AdditionState | None = None,
        removal: RemovalState | None = None,
    ) -> None:
        super().__init__(criterion, features)
        # The addition state may cover only a prefix of the features.
        self._addition = addition or criterion.initial_addition_state
        self._removal = removal

    def score_additions(self, candidates: IntArray) -> FloatArray:
        for k in range(self._addition.terms.n_features, len(self)):
            prefix = self.features[: k + 1]
            self._addition = self.criterion.update_addition_state(self._addition, prefix)
        return self.criterion.formula(self._addition.compute_addition_terms(candidates))

    def score_removals(self, members: IntArray) -> FloatArray:
        if self._removal is None:
            self._removal = self.criterion.build_removal_state(self.features)
        terms = self._removal.compute_removal_terms(find_member_indices(self.features, members))
        return self.criterion.formula(terms)

    def add_feature(self, feature: int) -> ScatterSubset:
        features = np.concatenate([self.features, (feature,)])
        return ScatterSubset(self.criterion, features, self._addition)

    def remove_feature(self, feature: int) -> ScatterSubset:
        is_kept = self.features != feature
        removal = self._removal and self._removal.remove_feature(int(is_kept.argmin()))
        return ScatterSubset(self.criterion, self.features[is_kept], removal=removal)


def find_member_indices(features: IntArray, members: IntArray) -> IntArray:
    """Return the index in ``features`` of each of ``members``."""
    order = features.argsort()
    return order[features.searchsorted(members, sorter=order)]
