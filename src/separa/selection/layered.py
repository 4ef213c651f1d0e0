"""The layered selector: a relevance filter, a redundancy filter, and validation of the subset."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from numpy.random import RandomState
from numpy.typing import ArrayLike
from sklearn.utils import check_random_state

from separa._base.constraints import (
    BOOLEAN,
    NONE,
    SEED,
    IntegerRange,
    RealRange,
    StringOptions,
    fitted,
    parameter,
)
from separa._base.estimator import estimator
from separa._engine.scatter.statistics import compute_scatter
from separa._runtime.arrays import BoolArray, FloatArray, IntArray
from separa.selection.base import MIN_REDUNDANT_CORRELATION, N_FEATURES_CONSTRAINTS, Selector
from separa.selection.criteria.base import CriterionData, compute_covariances
from separa.selection.criteria.entropy import discretize_by_mdl
from separa.selection.fcbf import run_fcbf
from separa.selection.fisher import (
    compute_design_effects,
    compute_fisher_ranking,
    find_relevant_features,
    rank_by_fisher_score,
)
from separa.selection.multivariate import MULTIVARIATE_SEARCHES, FilterValidator, ValidatedSubset
from separa.selection.redundancy import REDUNDANCY_METHODS, ClosestPairEliminator, cluster_features
from separa.selection.validation import (
    SELECTION_CV_CONSTRAINTS,
    BalancedAccuracyScorer,
    ProxyClassifier,
    SelectionFold,
    build_selection_folds,
    choose_subset_size,
    compute_accuracy_standard_error,
    list_subset_sizes,
    predict_gaussian_proxy,
    predict_knn_proxy,
    prepare_groups,
)

_CORRELATION_LIMITS = (MIN_REDUNDANT_CORRELATION, 0.8, 0.7, 0.6, 0.5)
# The subset size at which the two proxy classifiers are compared.
_PROXY_SUBSET_SIZE = 20
_MIN_COMPARED_FEATURES = 64


def _take_matrix_columns(X: FloatArray, columns: IntArray) -> FloatArray:
    # take is faster for C order, but would first copy a Fortran-ordered matrix.
    return X[:, columns] if X.flags.f_contiguous else X.take(columns, axis=1)


class _FilterLayers:
    """The relevance and redundancy filters, fitted to one set of samples with class indices y.

    The redundancy filter sees only ``columns``, the ``max_columns`` most relevant features. Arrays
    that are not of shape (n_features,) are indexed by position in ``columns``. If ``n_required`` is
    given, features that rank below that many passing ones may be left uncompared.
    """

    def __init__(
        self,
        X: FloatArray,
        y: IntArray,
        groups: IntArray | None,
        max_columns: int,
        min_limit: float,
        n_required: int | None,
    ) -> None:
        full = compute_covariances(X, y) if X.shape[1] <= max_columns else None
        scatter = full.scatter if full else compute_scatter(X, y, covariance_type="diagonal")
        ranking = rank_by_fisher_score(*full.diagonals) if full else compute_fisher_ranking(scatter)
        self.scores, self.is_varying, order = ranking
        effects = compute_design_effects(X, y, groups, scatter)
        self.relevant_columns = find_relevant_features(scatter, ranking, effects)
        self.columns = np.sort(order[:max_columns])
        self.ranks = np.argsort(order[:max_columns])
        self.is_eligible = np.isin(self.columns, self.relevant_columns)
        if not self.is_eligible.any():
            self.is_eligible = self.ranks == 0

        self.X, self.y = X if full else _take_matrix_columns(X, self.columns), y
        self.covariances = full or compute_covariances(self.X, y)
        self.data = CriterionData(self.covariances, self.X, y)
        # Each dropped feature's |r| with the better feature that replaced it; 2 for constants.
        self.drop_correlations = np.where(self.is_varying[self.columns], 0.0, 2.0)
        # Only better features can make a feature redundant, so the top ones are compared first.
        n_compared = max(4 * n_required, _MIN_COMPARED_FEATURES) if n_required else max_columns
        max_distance = 1 - min_limit + 1e-12
        while True:
            mask = self.covariances.is_varying & (self.ranks < n_compared)
            eliminator = ClosestPairEliminator(self.covariances, mask, self.ranks, max_distance)
            dropped, distances = eliminator.drop_features(len(self.columns))
            if n_compared >= len(self.columns) or mask.sum() - len(dropped) >= (n_required or 0):
                break
            n_compared *= 4
        self.drop_correlations[dropped] = 1 - distances

    def apply_redundancy_filter(self, method: str, limit: float, rng: RandomState) -> None:
        """Drop further features by FCBF or by k-means clustering."""
        if method == "fcbf":
            self.candidates = np.flatnonzero(self.get_passed_mask(limit))
            bins = discretize_by_mdl(self.X[:, self.candidates], self.y)[0]
            self.fcbf_result = run_fcbf(bins, self.y, 0)
            kept = self.fcbf_result.selected
        else:
            self.candidates = np.flatnonzero(self.is_eligible)
            covariances = compute_covariances(self.X[:, self.candidates], self.y)
            n_clusters = max(1, int(self.get_passed_mask(limit).sum()))
            kept = cluster_features(covariances, n_clusters, self.ranks[self.candidates], rng)
        self.is_eligible = np.isin(np.arange(len(self.columns)), self.candidates[kept])

    def get_passed_mask(self, limit: float) -> BoolArray:
        """Return the mask of the columns that pass both filters at the correlation ``limit``."""
        return self.is_eligible & (self.drop_correlations < limit)

    def select_features(self, limit: float, subset_size: int, exact: bool) -> IntArray:
        """Return the best passing features; if ``exact``, pad with others, near duplicates last."""
        passed = self.get_passed_mask(limit)
        is_near_duplicate = self.drop_correlations >= max(limit, MIN_REDUNDANT_CORRELATION)
        redundancy = np.where(is_near_duplicate, self.drop_correlations, 0)
        order = np.lexsort((self.ranks, redundancy, ~passed))
        return order[: subset_size if exact else min(subset_size, max(1, np.count_nonzero(passed)))]


@dataclass
class _LayerValidation:
    """The filters fitted to each fold's training samples, for scoring on its test samples."""

    folds: list[SelectionFold]
    layers: list[_FilterLayers]
    exact: bool
    scorer: BalancedAccuracyScorer

    def compute_accuracies(
        self, proxy: ProxyClassifier, limits: tuple[float, ...], size: int
    ) -> FloatArray:
        """Compute the balanced accuracy of ``size`` features under each of ``limits``."""
        accuracies = np.zeros(len(limits))
        for fold, layers in zip(self.folds, self.layers, strict=True):
            selections = (layers.select_features(limit, size, self.exact) for limit in limits)
            subsets = [tuple(features.tolist()) for features in selections]
            scores = {}
            for subset in set(subsets):
                features = np.array(subset)
                hits = fold.find_correct_predictions(proxy, layers.data, features, layers.columns)
                scores[subset] = self.scorer.compute_contribution(hits)
            accuracies += [scores[subset] for subset in subsets]
        return accuracies.round(12)  # rounding error must not break a tie between limits

    def choose_proxy_classifier(self, limit: float, subset_size: int) -> ProxyClassifier:
        """Return LDA, unless k-NN reduces its error by a quarter and by two standard errors."""
        linear = self.compute_accuracies(predict_gaussian_proxy, (limit,), subset_size)[0]
        margin = 2 * compute_accuracy_standard_error(linear, self.scorer.n_effective_rows)
        target = linear + max((1 - linear) / 4, margin)
        if target >= 1:
            return predict_gaussian_proxy
        knn = self.compute_accuracies(predict_knn_proxy, (limit,), subset_size)[0]
        return predict_knn_proxy if knn > target else predict_gaussian_proxy


@estimator
class LayeredSelector(Selector):
    """Feature selection by a relevance filter, a redundancy filter and cross-validation.

    Drops the irrelevant features, then the redundant ones, and keeps the best of the rest. If that
    subset loses signal, a multivariate search replaces it. No matrix of shape
    (n_features, n_features) is formed for wide data.

    Parameters
    ----------
    n_features : int or "auto", default "auto"
        The number of features to keep. "auto" selects the smallest subset within half a standard
        error of the best accuracy. If fewer than ``n_features`` pass the filters, the best of the
        others are added.
    max_features : int, optional
        The maximum number of features that "auto" may keep.
    redundancy : {"correlation", "regression", "compression", "cmeans", "fcbf"}
        The redundancy filter, by default "correlation". It sees standardized features, on which the
        first three are equivalent. "cmeans" clusters the features with k-means, and "fcbf" is the
        fast correlation-based filter.
    max_correlation : float in [0.01, 1], optional
        The absolute correlation from which the weaker of two features is redundant. By default it
        is 0.9 for "cmeans" and "fcbf", and otherwise chosen from 0.9, 0.8, 0.7, 0.6 and 0.5.
    max_relevant : int, default 1000
        The maximum number of features passed to the redundancy filter, unless ``n_features`` is
        larger.
    multivariate : bool, default True
        Whether to validate the subset, and to search if it loses signal. If False, only the filters
        run.
    cv : int, splitter or list of splits, default 5
        An integer gives stratified folds that keep each group together. Above 10,000 samples
        without groups, it gives one holdout set of 5,000 samples instead.
    random_state : int, RandomState or None, default 0
        The seed of the k-means initialization.

    Attributes
    ----------
    selected_ : ndarray of shape (n_selected,)
        The indices of the selected columns, the most important first.
    scores_ : ndarray of shape (n_features_in_,)
        The Fisher score of each feature.
    reasons_ : ndarray of shape (n_features_in_,)
        The status of each feature: "kept", "redundant", "surplus", "irrelevant" or "constant".
    redundant_with_ : ndarray of shape (n_features_in_,)
        The selected column that represents each redundant feature; -1 for the others.
    similarity_ : ndarray of shape (n_features_in_,)
        The absolute correlation of each redundant feature with its representative, or their
        symmetric uncertainty if FCBF dropped it.
    max_correlation_ : float
        The correlation limit that was used.
    validation_sizes_, validation_scores_ : ndarray of shape (n_sizes,)
        The subset sizes tried, and the balanced accuracy of each. The accuracies guided the
        selection, so they are optimistically biased.
    search_ : {"filter", "forward", "metric"}
        The method that selected the features. None in a model that was saved by version 0.2.0.
    filter_loss_, all_features_loss_, subset_loss_ : float or None
        The cross-validated log loss of the filter's subset, of all features, and of the selected
        subset. None if the subset was not validated. They are optimistically biased too.
    n_features_in_ : int
        The number of features seen in ``fit``.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The column names, if X had string column names.

    See Also
    --------
    FisherSelector : The relevance filter alone.
    RedundancySelector, FCBFSelector : The redundancy filters alone.
    SubsetSelector : Sequential and optimal subset searches.

    Notes
    -----
    The relevance filter is an ANOVA F test with false discovery rate control. The subset size and
    the correlation limit, unless given, are chosen by cross-validation, with both filters refitted
    in each fold. The proxy classifier is LDA, or k-NN if that is significantly more accurate.

    If all features have a significantly lower cross-validated log loss than the subset, or the
    subset is no better than chance, two multivariate searches run in the same folds: forward
    selection by J5, which suits spectra, then ranking by a learned metric, which detects
    interactions. A search replaces the filter only if its log loss is significantly lower.

    Examples
    --------
    >>> import numpy as np
    >>> from separa import LayeredSelector
    >>> X, y = np.random.default_rng(0).normal(size=(200, 50)), np.arange(200) % 2
    >>> X[:, 7] += 6 * y
    >>> LayeredSelector().fit(X, y).selected_.tolist()
    [7]
    """

    n_features: int | str = parameter("auto", *N_FEATURES_CONSTRAINTS)
    _: KW_ONLY
    max_features: int | None = parameter(None, NONE, IntegerRange(1))
    redundancy: str = parameter("correlation", StringOptions(*REDUNDANCY_METHODS, "fcbf"))
    max_correlation: float | None = parameter(None, NONE, RealRange(0.01, 1))
    max_relevant: int = parameter(1000, IntegerRange(1))
    multivariate: bool = parameter(True, BOOLEAN)
    cv: Any = parameter(5, *SELECTION_CV_CONSTRAINTS)
    random_state: Any = parameter(0, SEED)

    max_correlation_: float = fitted("float")
    validation_sizes_: IntArray = fitted("int", "v")
    validation_scores_: FloatArray = fitted("float", "v")
    search_: str | None = fitted("text", optional=True)
    filter_loss_: float | None = fitted("float", optional=True)
    all_features_loss_: float | None = fitted("float", optional=True)
    subset_loss_: float | None = fitted("float", optional=True)

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Filter the features, and validate the selected subset.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The training samples.
        y : array-like of shape (n_samples,)
            The class labels.
        groups : array-like of shape (n_samples,), optional
            Group ids. No group is split between folds, and the relevance test accounts for
            correlation within groups.

        Returns
        -------
        self : LayeredSelector
            The fitted selector.
        """
        X_checked, y_encoded = self._validate_selection_input(X, y)
        n_features = self._resolve_n_features(self.n_features)
        group_ids = prepare_groups(groups, X_checked, y_encoded)
        limits: tuple[float, ...] = _CORRELATION_LIMITS
        if self.max_correlation or self.redundancy in ("cmeans", "fcbf"):
            limits = (self.max_correlation or MIN_REDUNDANT_CORRELATION,)

        layers = self._fit_layers(X_checked, y_encoded, group_ids, limits)
        sizes = [n_features] if n_features else self._list_sizes(layers, limits[0])
        is_tuned = len(sizes) * len(limits) > 1
        is_checked = self.multivariate and (n_features or 1) < np.count_nonzero(layers.is_varying)
        folds, fold_layers = [], []
        if is_tuned or is_checked:
            folds = build_selection_folds(self.cv, X_checked, y_encoded, group_ids)
        for fold in folds:
            fold_groups = None if group_ids is None else group_ids[fold.train]
            fold_layers.append(self._fit_layers(*fold.get_training_data(), fold_groups, limits))
        limit, size = limits[0], sizes[-1]
        self.validation_sizes_, self.validation_scores_ = np.empty(0, np.intp), np.empty(0)
        if folds and is_tuned:
            scorer = BalancedAccuracyScorer(folds)
            validation = _LayerValidation(folds, fold_layers, bool(n_features), scorer)
            limit, size = self._tune_filter(validation, limits, sizes)
        self.max_correlation_ = float(limit)
        self.search_ = "filter"
        self.filter_loss_ = self.all_features_loss_ = self.subset_loss_ = None
        candidate = None
        if folds and is_checked:
            fold_columns = [
                part.columns[part.select_features(limit, size, bool(n_features))]
                for part in fold_layers
            ]
            candidate = self._check_filter(FilterValidator(folds, group_ids, fold_columns))
        if candidate:
            self._record_search(layers, candidate, X_checked, y_encoded)
        else:
            self._record_filter(layers, layers.select_features(limit, size, bool(n_features)))
        self._build_derived_state()
        return self

    def _list_sizes(self, layers: _FilterLayers, limit: float) -> list[int]:
        n_passed = max(1, int(layers.get_passed_mask(limit).sum()))
        return list_subset_sizes(1, min(n_passed, self.max_features or n_passed))

    def _tune_filter(
        self, validation: _LayerValidation, limits: tuple[float, ...], sizes: list[int]
    ) -> tuple[float, int]:
        """Choose the correlation limit and the subset size by cross-validation."""
        proxy = validation.choose_proxy_classifier(limits[0], min(sizes[-1], _PROXY_SUBSET_SIZE))
        best_limits = {}

        def score_size(size: int) -> float:
            accuracies = validation.compute_accuracies(proxy, limits, size)
            best_limits[size] = limits[accuracies.argmax()]
            return float(accuracies.max())

        # These features passed the relevance test, so the margin is smaller than in a search.
        size, self.validation_sizes_, self.validation_scores_ = choose_subset_size(
            score_size, sizes, validation.scorer.n_effective_rows, n_standard_errors=0.5
        )
        return best_limits[size], size

    def _check_filter(self, validator: FilterValidator) -> ValidatedSubset | None:
        n_requested = self._resolve_n_features(self.n_features)
        max_size = n_requested or min(self.max_features or self.n_features_in_, self.n_features_in_)
        candidate = validator.find_better_subset(n_requested or 1, max_size)
        self.filter_loss_ = validator.filter_score.loss
        self.all_features_loss_ = validator.all_features_score.loss
        self.subset_loss_ = candidate.score.loss if candidate else self.filter_loss_
        return candidate

    def _record_search(
        self, layers: _FilterLayers, candidate: ValidatedSubset, X: FloatArray, y: IntArray
    ) -> None:
        search = MULTIVARIATE_SEARCHES[candidate.search]
        columns = search.rank_columns(X, y, candidate.sizes[-1])[: candidate.size]
        # A search omits duplicate and constant features, so it can return fewer than n_features.
        if n_features := self._resolve_n_features(self.n_features):
            ranking = layers.select_features(self.max_correlation_, n_features, exact=True)
            padding = layers.columns[ranking]
            columns = np.concatenate([columns, padding[~np.isin(padding, columns)]])[:n_features]
        self.search_ = candidate.search
        self.validation_sizes_, self.validation_scores_ = candidate.sizes, candidate.accuracies
        # A search runs no univariate test, so it marks no feature as irrelevant.
        self._set_selection(columns, layers.scores, "surplus", layers.is_varying)
        self.max_correlation_ = self.max_correlation or MIN_REDUNDANT_CORRELATION
        self._mark_correlated_redundant(compute_covariances(X, y), self.max_correlation_)

    def _fit_layers(
        self, X: FloatArray, y: IntArray, groups: IntArray | None, limits: tuple[float, ...]
    ) -> _FilterLayers:
        n_requested = self._resolve_n_features(self.n_features)
        max_columns = max(self.max_relevant, n_requested or 0)
        if self.redundancy not in ("cmeans", "fcbf"):
            return _FilterLayers(X, y, groups, max_columns, limits[-1], n_requested)
        layers = _FilterLayers(X, y, groups, max_columns, limits[-1], None)
        rng = check_random_state(self.random_state)
        layers.apply_redundancy_filter(self.redundancy, limits[0], rng)
        return layers

    def _record_filter(self, layers: _FilterLayers, indices: IntArray) -> None:
        self._set_selection(layers.columns[indices], layers.scores, "irrelevant", layers.is_varying)
        relevant = layers.relevant_columns
        self.reasons_[relevant[self.reasons_[relevant] != "kept"]] = "surplus"
        if self.redundancy == "fcbf":
            columns, result = layers.columns[layers.candidates], layers.fcbf_result
            mask = (result.representatives >= 0) & (self.reasons_[columns] == "surplus")
            representatives = columns[result.representatives]
            mask &= self.reasons_[representatives] == "kept"
            self._mark_redundant(columns[mask], representatives[mask], result.similarities[mask])
        self._mark_correlated_redundant(layers.covariances, self.max_correlation_, layers.columns)
