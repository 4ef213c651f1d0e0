"""The Fisher score, and its F test with a correction for samples correlated within groups."""

from dataclasses import KW_ONLY
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy import sparse
lazy from scipy.special import chdtri, fdtrc, fdtri

from separa._backends.protocol import DaskRequirement
from separa._base.constraints import NONE, RealRange, parameter
from separa._base.estimator import estimator
from separa._engine.duplicates import rank_within_groups
from separa._engine.scatter.statistics import Scatter, compute_scatter
from separa._runtime.arrays import BoolArray, FloatArray, IntArray
from separa.selection.base import N_FEATURES_CONSTRAINTS, Selector
from separa.selection.criteria.base import argsort_stable
from separa.selection.validation import prepare_groups

# The level at which a design effect above 1 shows that the groups limit the degrees of freedom.
_DESIGN_EFFECT_LEVEL = 0.1
_FALSE_DISCOVERY_RATE = 0.05


class DesignEffects(NamedTuple):
    """Each feature's variance inflation (at least 1), and its F test's denominator df."""

    inflations: FloatArray
    degrees_of_freedom: FloatArray


def compute_design_effects(
    X: FloatArray, y_encoded: IntArray, groups: IntArray | None, scatter: Scatter
) -> DesignEffects | None:
    """Compare the cluster-robust variance of the class means with that of independent rows.

    For equal groups that each lie in one class, the corrected test is the F test of the group
    means. An offset that all classes of a group share, such as a batch effect, cancels. Return
    None if no class has replicates within a group, or if no class has a second group.
    """
    if groups is None:
        return None
    row_count, class_count = len(X), len(scatter.counts)
    # A cell of the group × class table holds the replicates of one class in one group.
    cells, cell_ids = np.unique(groups * class_count + y_encoded, return_inverse=True)
    if len(cells) in (row_count, class_count):
        return None
    cell_groups, cell_classes = np.divmod(cells, class_count)
    cell_sums = _sum_rows_by_label(scatter.compute_deviations(X, y_encoded), cell_ids)
    group_sums = _sum_rows_by_label(cell_sums, cell_groups)
    # Both are row_count times the expected diagonal of Sb under the null hypothesis.
    robust = np.einsum("i,ij,ij->j", 1 / scatter.counts[cell_classes], cell_sums, cell_sums)
    robust -= np.einsum("ij,ij->j", group_sums, group_sums) / row_count
    robust *= len(cells) / (len(cells) - class_count)
    row_df = row_count - class_count
    independent = scatter.sum_squares.sum(axis=0) * (class_count - 1) / row_df
    inflations = np.divide(robust, independent, np.ones(len(robust)), where=independent > 0)
    group_df = min(len(cells) - class_count, (len(np.unique(cell_groups)) - 1) * (class_count - 1))
    is_inflated = inflations * group_df > chdtri(group_df, _DESIGN_EFFECT_LEVEL)
    return DesignEffects(np.maximum(inflations, 1), np.where(is_inflated, group_df, row_df))


def sample_independent_rows(
    X: FloatArray, y_encoded: IntArray, groups: IntArray | None
) -> IntArray | slice:
    """Subsample each group's rows of each class, by the features' median design effect."""
    if groups is None:
        return slice(None)
    scatter = compute_scatter(X, y_encoded, covariance_type="diagonal")
    effects = compute_design_effects(X, y_encoded, groups, scatter)
    is_varying = scatter.sum_squares.any(axis=0)
    if effects is None or not is_varying.any():
        return slice(None)
    cell_ids = np.unique(groups * len(scatter.counts) + y_encoded, return_inverse=True)[1]
    quotas = np.rint(np.bincount(cell_ids) / np.median(effects.inflations[is_varying]))
    return np.flatnonzero(rank_within_groups(cell_ids) < np.maximum(quotas, 1)[cell_ids])


def _sum_rows_by_label(X: FloatArray, labels: IntArray) -> FloatArray:
    return sparse.csr_array((np.ones(len(X)), (labels, np.arange(len(X))))) @ X


class FisherRanking(NamedTuple):
    """Each feature's Sb_jj / Sw_jj: 0 if constant, and infinite if it varies only between classes.

    ``order`` sorts the features by descending score, with constants last. Scores that are equal up
    to rounding are sorted by index.
    """

    scores: FloatArray
    is_varying: BoolArray
    order: IntArray


def rank_by_fisher_score(between: FloatArray, within: FloatArray) -> FisherRanking:
    """Rank the features, given the diagonals of Sb and Sw."""
    is_varying = between + within > 0
    with np.errstate(all="ignore"):
        scores = np.divide(between, within, np.zeros(len(within)), where=between > 0)
        mantissas, exponents = np.frexp(scores)
        rounded = np.ldexp(np.rint(mantissas * 1e11) / -1e11, exponents)
    return FisherRanking(scores, is_varying, argsort_stable(np.where(is_varying, rounded, np.inf)))


def compute_fisher_ranking(scatter: Scatter) -> FisherRanking:
    """Rank the features, given their per-class statistics."""
    between, within = scatter.compute_between_variances(), scatter.compute_within_variances()
    return rank_by_fisher_score(between, within)


def count_relevant_features(scatter: Scatter, ranking: FisherRanking) -> int:
    """Count the features that pass the F test at a 5% false discovery rate (Benjamini-Hochberg)."""
    negated = -ranking.scores[ranking.is_varying]
    negated.sort()
    between_df = len(scatter.counts) - 1
    within_df = float(scatter.counts.sum()) - len(scatter.counts)
    n_relevant = len(negated)
    if not within_df:
        return n_relevant
    # A score that fails at one rank fails at every stricter one, so ranks can be skipped.
    while n_relevant:
        level = _FALSE_DISCOVERY_RATE * n_relevant / len(negated)
        critical_score = fdtri(between_df, within_df, 1 - level) * between_df / within_df
        n_passing = int(negated.searchsorted(-critical_score, side="right"))
        if n_passing >= n_relevant:
            break
        n_relevant = n_passing
    return n_relevant


def find_relevant_features(
    scatter: Scatter, ranking: FisherRanking, effects: DesignEffects | None
) -> IntArray:
    """Return the features that pass the F test, corrected by ``effects``, by descending score."""
    if effects is None:
        return ranking.order[: count_relevant_features(scatter, ranking)]
    features = ranking.order[: np.count_nonzero(ranking.is_varying)]
    between_df = len(scatter.counts) - 1
    statistics = ranking.scores * (scatter.counts.sum() - len(scatter.counts)) / between_df
    p_values = fdtrc(between_df, effects.degrees_of_freedom, statistics / effects.inflations)
    ascending = np.sort(p_values[features])
    levels = _FALSE_DISCOVERY_RATE * np.arange(1, len(features) + 1) / max(len(features), 1)
    return features[p_values[features] <= ascending[ascending <= levels].max(initial=-1)]


@estimator
class FisherSelector(Selector):
    """Univariate feature selection by the Fisher score.

    Each feature is scored independently, so duplicates of a good feature are all kept. The score is
    invariant to the scale and offset of a feature.

    Parameters
    ----------
    n_features : int or "auto", default "auto"
        The number of features to keep. "auto" keeps those that reach ``threshold``. Without a
        threshold, it keeps those that pass the F test at a false discovery rate of 5%, or the best
        feature if none does.
    threshold : float, optional
        The minimum score to keep, even if that leaves fewer than ``n_features``.

    Attributes
    ----------
    selected_ : ndarray of shape (n_selected,)
        The indices of the selected columns, by descending score.
    scores_ : ndarray of shape (n_features_in_,)
        The Fisher score of each feature.
    reasons_ : ndarray of shape (n_features_in_,)
        The status of each feature: "kept", "surplus" (relevant, but beyond ``n_features``),
        "irrelevant" or "constant".
    redundant_with_, similarity_ : ndarray of shape (n_features_in_,)
        All -1 and all 0, because this selector does not test for redundancy.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The feature names seen in `fit`, if X had string column names.

    See Also
    --------
    LayeredSelector : Also removes redundant features.
    SubsetSelector : Scores features jointly.

    Notes
    -----
    The score of feature j is the ratio of its between-class to its within-class variance. For n
    samples in c classes, it is proportional to the F statistic of one-way ANOVA::

        J = Sb_jj / Sw_jj,  F = J (n - c) / (c - 1)

    The Benjamini-Hochberg procedure controls the false discovery rate. With groups, F is divided by
    the design effect: the cluster-robust variance of the class means over that of independent
    samples.

    References
    ----------
    Y. Benjamini and Y. Hochberg, "Controlling the false discovery rate: a practical and powerful
    approach to multiple testing", Journal of the Royal Statistical Society B, 1995.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from separa import FisherSelector
    >>> selector = FisherSelector(2).fit(*load_iris(return_X_y=True))
    >>> selector.selected_.tolist()
    [2, 3]
    >>> selector.scores_.round(1).tolist()
    [1.6, 0.7, 16.1, 13.1]
    """

    n_features: int | str = parameter("auto", *N_FEATURES_CONSTRAINTS)
    _: KW_ONLY
    threshold: float | None = parameter(None, NONE, RealRange(0))

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Score the features, and select the best.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The training samples.
        y : array-like of shape (n_samples,)
            The class labels.
        groups : array-like of shape (n_samples,) or False, optional
            Group ids. The F test does not count the replicates in a group as independent samples.
            By default, near-duplicate samples form groups; False disables that.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        X, y_encoded = self._validate_selection_input(X, y)
        n_requested = self._resolve_n_features(self.n_features)
        is_tested = self.threshold is None and not n_requested
        group_ids = prepare_groups(
            groups, X, y_encoded, requires_holdout=False, infer_groups=is_tested
        )
        scatter = self._backend.compute_scatter(X, y_encoded, covariance_type="diagonal")
        scores, is_varying, order = ranking = compute_fisher_ranking(scatter)
        if self.threshold is None:
            effects = compute_design_effects(X, y_encoded, group_ids, scatter)
            relevant = find_relevant_features(scatter, ranking, effects)
            kept = relevant if len(relevant) and not n_requested else order[: n_requested or 1]
        else:
            relevant = order[: np.count_nonzero(is_varying & (scores >= self.threshold))]
            kept = relevant[:n_requested]
        self._set_selection(kept, scores, "irrelevant", is_varying)
        self.reasons_[relevant[self.reasons_[relevant] != "kept"]] = "surplus"
        self._build_derived_state()
        return self

    def _get_dask_requirements(self) -> DaskRequirement:
        return "diagonal"
