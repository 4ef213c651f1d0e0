"""Unsupervised feature selection by the loadings on the principal components."""

from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import eigh, qr
from sklearn.utils import check_random_state

from separa._backends.protocol import DaskRequirement
from separa._base.constraints import (
    FRACTION,
    SEED,
    IntegerRange,
    StringOptions,
    check_value,
    fitted,
    parameter,
)
from separa._base.estimator import estimator
from separa._engine.scatter.eigen import compute_eigenpairs, compute_factor_eigenpairs
from separa._runtime import progress
from separa._runtime.arguments import format_argument
from separa._runtime.arrays import FloatArray, IntArray, LabelArray
from separa.selection.base import MIN_REDUNDANT_CORRELATION, N_FEATURES_CONSTRAINTS, Selector
from separa.selection.criteria.base import FeatureCovariances, WideCovariances, compute_covariances
from separa.selection.redundancy import find_cluster_representatives
from separa.selection.search.sequential import argmax_with_tolerance, find_duplicate_representatives

_MAX_ITERATED_B2_FEATURES = 1500


def select_by_b4(components: FloatArray, n_selected: int) -> IntArray:
    """Select the remaining feature of largest loading on each component (Jolliffe's B4)."""
    loadings, selected = np.abs(components[:n_selected]), np.empty(n_selected, np.intp)
    for rank in range(n_selected):
        selected[rank] = argmax_with_tolerance(loadings[rank % len(loadings)].round(9))
        loadings[:, selected[rank]] = -1
    return selected


def select_by_b2(correlations: FloatArray, n_selected: int, iterated: bool) -> IntArray:
    """Discard the feature of largest loading on each component, from the last (Jolliffe's B2)."""
    kept = np.arange(len(correlations))[::-1]  # a tie discards the highest index
    trailing = iter(() if iterated else compute_eigenpairs(correlations)[1][::-1])
    with progress.track_task("Discarding features", len(kept) - n_selected) as advance:
        while len(kept) > n_selected:
            if iterated:
                component = eigh(correlations[np.ix_(kept, kept)], subset_by_index=(0, 0))[1][:, 0]
            else:
                component = next(trailing)[kept]
            kept = np.delete(kept, argmax_with_tolerance(np.abs(component).round(9)))
            advance(1)
    return kept


def compute_loading_profiles(components: FloatArray, similarity: str) -> FloatArray:
    """Return a row for each feature, such that Euclidean distance follows ``similarity``."""
    profiles = np.abs(components.T)
    if similarity == "correlation":
        profiles = profiles - profiles.mean(axis=1, keepdims=True)
    if similarity != "euclidean":
        profiles = profiles / np.maximum(np.linalg.norm(profiles, axis=1, keepdims=True), 1e-9)
    return profiles


@estimator
class PCASelector(Selector):
    """Unsupervised selection of the original features that represent the principal components.

    The components are the eigenvectors of the correlation matrix, so the selection is invariant to
    the scale of each feature.

    Parameters
    ----------
    n_features : int or "auto", default "auto"
        The number of features to keep. "auto" keeps one for each leading component.
    method : {"pfa", "b4", "b2", "iterated_b2"}, default "pfa"
        The selection rule; see Notes.
    similarity : {"euclidean", "cosine", "correlation"}, default "euclidean"
        The measure by which "pfa" compares the loadings of two features.
    n_components : int or float in (0, 1), default 0.9
        The number of leading components, or the fraction of the variance that they must explain,
        with at most ``n_features`` of them. The rank of the data limits both.
    random_state : int, RandomState or None, default 0
        The seed for the initialization of the clustering in "pfa".

    Attributes
    ----------
    selected_ : ndarray of shape (n_selected,)
        The indices of the selected columns, by descending score or, for "b4", by component.
    scores_ : ndarray of shape (n_features_in_,)
        The fraction of each feature's variance that the leading components explain.
    reasons_ : ndarray of shape (n_features_in_,)
        The status of each feature: "kept", "redundant", "surplus" or "constant".
    redundant_with_ : ndarray of shape (n_features_in_,)
        The selected column that represents each redundant feature; -1 for the others. A dropped
        feature is redundant if its absolute correlation with a selected one is at least 0.9.
    similarity_ : ndarray of shape (n_features_in_,)
        The absolute correlation of each redundant feature with its representative.
    components_ : ndarray of shape (n_leading, n_features_in_)
        The loadings of the leading components.
    eigenvalues_ : ndarray of shape (n_leading,)
        Their eigenvalues.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The feature names seen in `fit`, if X had string column names.

    See Also
    --------
    PCA : Projects onto the components instead of selecting features.

    Notes
    -----
    The key feature of a component is the remaining feature with the largest absolute loading.

    - "pfa" (principal feature analysis) clusters the features by their absolute loadings on the
      leading components, and keeps the most central feature of each cluster.
    - "b4" keeps the key feature of each component, from the first.
    - "b2" discards the key feature of each component, from the last.
    - "iterated_b2" recomputes the components after each discard. It supports 1,500 features.

    References
    ----------
    I. T. Jolliffe, "Discarding variables in a principal component analysis. I: Artificial data",
    Applied Statistics, 1972.

    Y. Lu, I. Cohen, X. S. Zhou and Q. Tian, "Feature selection using principal feature analysis",
    ACM Multimedia, 2007.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from separa import PCASelector
    >>> selector = PCASelector(2, method="b4").fit(load_iris().data)
    >>> selector.selected_.tolist()
    [2, 1]
    """

    n_features: int | str = parameter("auto", *N_FEATURES_CONSTRAINTS)
    _: KW_ONLY
    method: str = parameter("pfa", StringOptions("pfa", "b4", "b2", "iterated_b2"))
    similarity: str = parameter("euclidean", StringOptions("euclidean", "cosine", "correlation"))
    n_components: int | float = parameter(0.9, IntegerRange(1), FRACTION)
    random_state: Any = parameter(0, SEED)

    components_: FloatArray = fitted("float", "q", "d")
    eigenvalues_: FloatArray = fitted("float", "q")

    _needs_labels = False

    @property
    def score_name(self) -> str:
        """The display name of ``scores_``."""
        return "fraction of variance in the leading components"

    def key_features(self, count: int = 3) -> LabelArray:
        """List the features with the largest absolute loadings on each leading component.

        Parameters
        ----------
        count : int, default 3
            The number of features for each component.

        Returns
        -------
        ndarray of shape (n_leading, min(count, n_features))
            The feature names, by descending absolute loading.
        """
        check_value("count", count, IntegerRange(1))
        names = self._get_feature_names()
        return names[np.argsort(-np.abs(self.components_).round(9), kind="stable")[:, :count]]

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Compute the principal components, and select the features that represent them.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The training samples.
        y : None
            Ignored.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        covariances = compute_covariances(self._validate_fit_input(X))
        n_selected, is_varying = self._resolve_n_features(self.n_features), covariances.is_varying
        features = np.flatnonzero(is_varying)
        if isinstance(covariances, WideCovariances):
            factor = covariances.factors[0].take(features, axis=1)
            values, components = compute_factor_eigenpairs(factor)
        else:
            correlations = covariances.compute_correlations(features)[:, features]
            values, components = compute_eigenpairs(correlations)
        # Smaller eigenvalues are rounding errors from duplicate or collinear columns.
        rank = np.count_nonzero(values > 1e-10)
        values, components = values[:rank], components[:rank]

        n_leading = min(int(self.n_components), len(values))
        if self.n_components < 1:
            min_variance = (self.n_components - 1e-12) * values.sum()
            n_insufficient = np.searchsorted(values.cumsum(), min_variance)
            n_leading = min(int(n_insufficient) + 1, n_selected or len(values), len(values))
        n_selected = n_selected or max(n_leading, 1)
        self.eigenvalues_ = values[:n_leading]
        self.components_ = np.zeros((n_leading, len(is_varying)))
        self.components_[:, features] = components[:n_leading]
        scores = self.eigenvalues_ @ self.components_**2

        if n_selected >= len(features):
            selected = np.argsort(~is_varying, kind="stable")[:n_selected]
        else:
            kept = self._select_features(covariances, features, components, n_leading, n_selected)
            selected = features[kept]
        if self.method != "b4":
            selected = selected[np.lexsort((selected, -scores[selected].round(9)))]
        self._set_selection(selected, scores, "surplus", is_varying)
        self._mark_correlated_redundant(covariances, MIN_REDUNDANT_CORRELATION)
        self._build_derived_state()
        return self

    def _get_dask_requirements(self) -> DaskRequirement:
        return "pooled"

    def _select_features(
        self,
        covariances: FeatureCovariances,
        features: IntArray,
        components: FloatArray,
        n_leading: int,
        n_selected: int,
    ) -> IntArray:
        """Return indices into ``features``, given all components with a positive eigenvalue."""
        # Use one feature of each group of duplicates, unless more are needed.
        distinct = find_duplicate_representatives(covariances.duplicate_group_ids[features])
        if n_selected >= len(distinct):
            duplicates = np.setdiff1d(np.arange(len(features)), distinct)
            return np.concatenate([distinct, duplicates])[:n_selected]
        components = components.take(distinct, axis=1)
        if self.method == "pfa":
            profiles = compute_loading_profiles(components[:n_leading], self.similarity)
            rng = check_random_state(self.random_state)
            return distinct[find_cluster_representatives(profiles, n_selected, None, rng)]
        if self.method == "b4":
            return distinct[select_by_b4(components, n_selected)]
        if len(components) < len(distinct):
            # Zero-variance components are arbitrary. Pivoting finds features that have none.
            pivots = qr(components, mode="r", pivoting=True)[1]
            distinct = distinct[np.sort(pivots[: max(n_selected, len(components))])]
        iterated = self.method == "iterated_b2"
        if iterated and len(distinct) > _MAX_ITERATED_B2_FEATURES:
            raise ValueError(
                f"'iterated_b2' supports at most {_MAX_ITERATED_B2_FEATURES:,} features; got "
                f"{len(distinct):,}, which need {len(distinct) - n_selected:,} eigenproblems. "
                f"Use {format_argument('method', 'b2')} or {format_argument('method', 'pfa')}."
            )
        correlations = covariances.compute_correlations(features[distinct])[:, features[distinct]]
        return distinct[select_by_b2(correlations, n_selected, iterated)]
