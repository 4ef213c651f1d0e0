"""Feature selection by searching for the subset that maximizes a separability criterion."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from functools import partial
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
lazy import pandas as pd

from separa._backends.dask.arrays import PartitionedArray
from separa._backends.protocol import DaskRequirement
from separa._base.constraints import (
    ARRAY,
    NONE,
    POSITIVE,
    IntegerRange,
    RealRange,
    StringOptions,
    fitted,
    parameter,
)
from separa._base.dispatch import reject_dask_input
from separa._base.estimator import estimator
from separa._base.validation import check_multiple_classes
from separa._engine.scatter.statistics import CovarianceType
from separa._runtime.arguments import format_argument
from separa._runtime.arrays import BoolArray, FloatArray, IntArray, LabelArray
from separa.selection.base import (
    MIN_REDUNDANT_CORRELATION,
    N_FEATURES_CONSTRAINTS,
    Selector,
    resolve_column_indices,
)
from separa.selection.class_separability import get_criterion_covariance_type
from separa.selection.criteria.base import (
    CriterionData,
    CriterionOptions,
    MergedCovariances,
    is_tall_data,
)
from separa.selection.criteria.registry import (
    CRITERIA,
    CRITERION_CONSTRAINTS,
    CRITERION_OPTION_CONSTRAINTS,
    CriterionSpec,
    compute_criterion_data,
    get_criterion_title,
    resolve_criterion_spec,
)
from separa.selection.search.optimal import run_branch_and_bound, run_exhaustive_search
from separa.selection.search.sequential import (
    SearchProblem,
    SearchResult,
    run_backward_search,
    run_floating_search,
    run_forward_search,
    run_individual_search,
)
from separa.selection.validation import (
    SELECTION_CV_CONSTRAINTS,
    BalancedAccuracyScorer,
    NestedSubsets,
    ScatterFold,
    SelectionFold,
    SubsetSizeScorer,
    build_holdout_fold,
    build_selection_folds,
    choose_subset_size,
    list_subset_sizes,
    prepare_groups,
    sample_holdout_indices,
    should_use_holdout,
)

SUBSET_SEARCHES: dict[str, Callable[[SearchProblem, int], SearchResult]] = {
    "individual": run_individual_search,
    "forward": run_forward_search,
    "backward": run_backward_search,
    "floating": run_floating_search,
    "branch_and_bound": run_branch_and_bound,
    "exhaustive": run_exhaustive_search,
}


def _get_validation_indices(cv: Any, n_rows: int) -> IntArray:
    """Return the rows that choosing a size needs in memory: the holdout, or all of a small set."""
    uses_holdout = should_use_holdout(cv, n_rows, None)
    return sample_holdout_indices(n_rows) if uses_holdout else np.arange(n_rows)


@estimator
class SubsetSelector(Selector):
    """Feature selection by a sequential or optimal search for the most separable subset.

    Constant features, and duplicates of an earlier feature up to scale and offset, are not
    searched. They are selected only if the other features are fewer than ``n_features``.

    Parameters
    ----------
    n_features : int or "auto", default "auto"
        The number of features to keep, counting ``include``. "auto" chooses it by cross-validation.
    criterion : str, classifier or callable, default "j2"
        A name from the Notes, a classifier whose cross-validated accuracy is the value, or a
        function ``criterion(X, y)`` that returns the value. Larger is better. Branch and bound
        accepts a function only if it has the attribute ``monotone = True``.
    search : str, default "forward"
        - "individual": the features with the best univariate values.
        - "forward": sequential forward selection (SFS), which adds the best feature at each step.
        - "backward": sequential backward selection (SBS), which removes the worst at each step.
        - "floating": sequential forward floating selection (SFFS), which also backtracks.
        - "branch_and_bound": the optimal subset, for a monotone criterion.
        - "exhaustive": the optimal subset, for any criterion.
    max_features : int, optional
        The maximum number of features that "auto" may keep.
    include, exclude : list of column names or indices, or boolean mask, optional
        The features that are always selected, and those that are never selected.
    cv : int, splitter or list of splits, default 5
        The cross-validation for "auto" and classifiers. An integer is a number of stratified folds,
        which keep groups together. Above 10,000 samples without groups, "auto" uses one holdout set
        of 5,000 instead.
    multiclass : {"sum", "min"}, default "sum"
        How "mahalanobis", "chernoff", "bhattacharyya" and "divergence" combine more than two
        classes: Σ P_i P_j J_ij over the pairs i < j with class priors P, or the minimum J_ij.
    s : float in (0, 1), default 0.5
        The exponent of "chernoff". Class 1 is the first in sorted order.
    ridge : float, default 0
        The fraction of each feature's within-class variance to add to the diagonal of each
        covariance. A tiny amount is always added, so that degenerate data gives finite values.
    n_neighbors : int, optional
        The number of neighbors for "knn". By default 5, or half the median class size if less.
    standardize : bool, default True
        Whether "knn" scales every feature to unit variance.
    n_bins : int, optional
        The number of equal-frequency bins for "entropy". By default the fourth root of n_samples,
        clipped to the range from 2 to 10.
    max_minutes : float, optional
        A search whose estimated time is longer raises an error before it starts. By default 10 for
        the two optimal searches, and 120 for the others.
    n_jobs : int, optional
        The number of processes that fit a classifier, or -1 for all cores. The built-in criteria
        always use all cores.

    Attributes
    ----------
    selected_ : ndarray of shape (n_selected,)
        The indices of the selected columns, in the order in which they were added.
    scores_ : ndarray of shape (n_features_in_,)
        The criterion value of each feature alone.
    reasons_ : ndarray of shape (n_features_in_,)
        The status of each feature: "kept", "redundant", "surplus", "constant" or "excluded".
    redundant_with_ : ndarray of shape (n_features_in_,)
        The selected column that represents each redundant feature; -1 for the others. A dropped
        feature is redundant if its absolute correlation with a selected one is at least 0.9.
    similarity_ : ndarray of shape (n_features_in_,)
        The absolute correlation of each redundant feature with its representative.
    criterion_value_ : float
        The criterion value of the selected subset.
    path_ : DataFrame of shape (n_steps, 5)
        The number, action, feature name, subset size and criterion value of each step. The optimal
        searches list their subset in forward order.
    path_features_, path_added_, path_sizes_, path_values_ : ndarray of shape (n_steps,)
        Each step's feature index, whether it was added, the subset size and the criterion value.
    n_evaluations_ : int
        The number of subsets scored, not counting those in the folds.
    validation_sizes_, validation_scores_ : ndarray of shape (n_sizes,)
        The sizes that "auto" tried, and their accuracies (balanced, if computed in folds). These
        determined the size, so they are optimistically biased.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The feature names seen in `fit`, if X had string column names.

    See Also
    --------
    separability : Computes a criterion for a fixed set of features.
    LayeredSelector : Filters for data with thousands of features.

    Notes
    -----
    Sw, Sb and St = Sw + Sb are the within-class, between-class and total scatter matrices of the d
    features. δ is the difference of two class means, C₁ and C₂ are the maximum-likelihood
    covariances of those classes, and M = (1 - s) C₁ + s C₂. The built-in criteria are:

    - "j1": tr St
    - "j2": tr(Sw⁻¹Sb)
    - "j3": ln(det Sb / det Sw), for fewer features than classes
    - "j4": tr Sb / tr Sw
    - "j5": ln(det St / det Sw)
    - "mahalanobis": δ'Sw⁻¹δ
    - "chernoff": s(1 - s) δ'M⁻¹δ / 2 + [ln det M - (1 - s) ln det C₁ - s ln det C₂] / 2
    - "bhattacharyya": "chernoff" at s = 1/2
    - "divergence": tr(C₁⁻¹C₂ + C₂⁻¹C₁) / 2 - d + δ'(C₁⁻¹ + C₂⁻¹)δ / 2
    - "entropy": H(class) - H(class | binned features), in bits
    - "knn": the leave-one-out accuracy of k nearest neighbors

    "auto" repeats the search in each fold of ``cv``, and chooses the smallest size within one
    standard error of the best validation accuracy. "knn" and classifiers are already
    cross-validated, so their own values decide. Each is the maximum over many subsets, so two
    standard errors are allowed.

    References
    ----------
    P. M. Narendra and K. Fukunaga, "A branch and bound algorithm for feature subset selection",
    IEEE Transactions on Computers, 1977.

    P. Pudil, J. Novovičová and J. Kittler, "Floating search methods in feature selection", Pattern
    Recognition Letters, 1994.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from separa import SubsetSelector
    >>> selector = SubsetSelector(2).fit(*load_iris(return_X_y=True))
    >>> selector.selected_.tolist()
    [2, 0]
    >>> selector.path_values_.round(1).tolist()
    [16.1, 23.4]
    """

    n_features: int | str = parameter("auto", *N_FEATURES_CONSTRAINTS)
    _: KW_ONLY
    criterion: Any = parameter("j2", *CRITERION_CONSTRAINTS)
    search: str = parameter("forward", StringOptions(*SUBSET_SEARCHES))
    max_features: int | None = parameter(None, NONE, IntegerRange(1))
    include: ArrayLike | None = parameter(None, NONE, ARRAY)
    exclude: ArrayLike | None = parameter(None, NONE, ARRAY)
    cv: Any = parameter(5, *SELECTION_CV_CONSTRAINTS)
    multiclass: str = parameter("sum", *CRITERION_OPTION_CONSTRAINTS["multiclass"])
    s: float = parameter(0.5, *CRITERION_OPTION_CONSTRAINTS["s"])
    ridge: float = parameter(0.0, *CRITERION_OPTION_CONSTRAINTS["ridge"])
    n_neighbors: int | None = parameter(None, *CRITERION_OPTION_CONSTRAINTS["n_neighbors"])
    standardize: bool = parameter(True, *CRITERION_OPTION_CONSTRAINTS["standardize"])
    n_bins: int | None = parameter(None, *CRITERION_OPTION_CONSTRAINTS["n_bins"])
    max_minutes: float | None = parameter(None, NONE, POSITIVE)
    n_jobs: int | None = parameter(None, NONE, IntegerRange(1), RealRange(-1, -1))

    criterion_value_: float = fitted("float")
    path_features_: IntArray = fitted("int", "steps", indexes="d")
    path_added_: BoolArray = fitted("bool", "steps")
    path_values_: FloatArray = fitted("float", "steps")
    n_evaluations_: int = fitted("int")
    validation_sizes_: IntArray = fitted("int", "v")
    validation_scores_: FloatArray = fitted("float", "v")

    @property
    def score_name(self) -> str:
        """The display name of ``scores_``, which is that of the criterion."""
        return get_criterion_title(self.criterion)

    @property
    def path_sizes_(self) -> IntArray:
        """The number of features after each step."""
        changes = np.where(self.path_added_, 1, -1)
        return len(self.selected_) - changes.sum() + changes.cumsum()

    @property
    def path_(self) -> pd.DataFrame:
        """A table of the steps: "step", "action", "feature", "n_features" and "value"."""
        names = self._get_feature_names()[self.path_features_]
        columns = {
            "step": np.arange(1, len(names) + 1),
            "action": np.where(self.path_added_, "add", "remove"),
            "feature": names,
            "n_features": self.path_sizes_,
            "value": self.path_values_,
        }
        return pd.DataFrame(columns)

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Search for the best subset of features.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The training samples.
        y : array-like of shape (n_samples,)
            The class labels.
        groups : array-like of shape (n_samples,) or False, optional
            Group ids. The samples of a group are held out together. By default, near-duplicate
            samples form groups; False disables that.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        X, classes, y_encoded = self._validate_labeled_input(X, y)
        check_multiple_classes(classes, "SubsetSelector")
        spec = resolve_criterion_spec(self.criterion, classes, self.cv, self.n_jobs)
        is_validated = spec.required_data == "rows" or self.n_features == "auto"
        group_ids = prepare_groups(groups, X, y_encoded, infer_groups=is_validated)
        if self.search == "branch_and_bound" and not spec.monotone:
            name = repr(self.criterion) if isinstance(self.criterion, str) else spec.title
            monotone = ", ".join(repr(key) for key, other in CRITERIA.items() if other.monotone)
            searches = (format_argument("search", s) for s in ("floating", "exhaustive"))
            raise ValueError(
                f"Branch and bound requires a monotone criterion, and {name} is not monotone. "
                f"Use {' or '.join(searches)}, or one of the criteria {monotone}."
            )
        size, allowed = self._resolve_n_features(self.n_features), self._compute_allowed_mask()
        data, folds = self._prepare_search_data(spec, X, y_encoded, group_ids)
        problem = self._build_problem(spec, data, allowed)
        self.validation_sizes_, self.validation_scores_ = np.empty(0, np.intp), np.empty(0)

        result = None
        if size is None and len(problem.candidate_pool):
            size, result = self._choose_size(spec, data, folds, problem, classes)
        size = size or max(1, len(problem.forced_features))
        if result is None and len(problem.all_features):
            result = SUBSET_SEARCHES[self.search](problem, min(size, len(problem.all_features)))
        result = result or SearchResult(problem.forced_features, 0.0, [])
        self._record_result(result, size, problem, data, allowed)
        self._build_derived_state()
        return self

    def _get_dask_requirements(self) -> DaskRequirement:
        if self.n_features == "auto" and not isinstance(self.cv, Integral):
            hint = f"Set {format_argument('cv')} or {format_argument('n_features')} to an integer."
            reject_dask_input("A splitter as cv", hint)
        return get_criterion_covariance_type(self.criterion)

    def _get_holdout_sampler(self) -> Callable[[int], IntArray] | None:
        return partial(_get_validation_indices, self.cv) if self.n_features == "auto" else None

    def _compute_allowed_mask(self) -> BoolArray:
        allowed = np.ones(self.n_features_in_, bool)
        forced = resolve_column_indices(self, "include", self.include)
        allowed[resolve_column_indices(self, "exclude", self.exclude)] = False
        n_requested = self._resolve_n_features(self.n_features)
        include, exclude = format_argument("include"), format_argument("exclude")
        if overlap := forced[~allowed[forced]].tolist():
            raise ValueError(f"{include} and {exclude} must be disjoint; both list {overlap}.")
        if len(forced) > (limit := n_requested or self.max_features or len(allowed)):
            raise ValueError(f"{include} must list at most {limit} feature(s); got {len(forced)}.")
        if (n_allowed := allowed.sum()) < (n_required := n_requested or 1):
            raise ValueError(
                f"{exclude} leaves {n_allowed} feature(s), but {n_required} must be selected. "
                f"Exclude fewer, or reduce {format_argument('n_features')}."
            )
        return allowed

    def _prepare_search_data(
        self, spec: CriterionSpec, X: FloatArray, y_encoded: IntArray, groups: IntArray | None
    ) -> tuple[CriterionData, list[SelectionFold]]:
        """Return the data that the criterion reads, and the folds that choose the size, if any."""
        if self.n_features != "auto" or spec.is_validated:
            return compute_criterion_data(spec, X, y_encoded, groups), []
        per_class = spec.required_data == "per_class"
        covariance_type: CovarianceType = "per_class" if per_class else "pooled"
        if isinstance(X, PartitionedArray) and not should_use_holdout(self.cv, len(X), groups):
            X, y_encoded, _ = X.held_out
        if (
            spec.required_data == covariance_type
            and should_use_holdout(self.cv, len(X), groups)
            and is_tall_data(X, int(y_encoded.max()) + 1 if per_class else 1)
        ):
            if isinstance(X, PartitionedArray):
                fold = ScatterFold(*X.held_out)
            else:
                fold = build_holdout_fold(X, y_encoded, covariance_type)
            scatter = fold.compute_full_scatter(covariance_type)
            return CriterionData(MergedCovariances(scatter)), [fold]
        data = compute_criterion_data(spec, X, y_encoded, groups)
        return data, build_selection_folds(self.cv, X, y_encoded, groups)

    def _build_problem(
        self, spec: CriterionSpec, data: CriterionData, allowed: BoolArray
    ) -> SearchProblem:
        options = {name: getattr(self, name) for name in CRITERION_OPTION_CONSTRAINTS}
        return SearchProblem.from_allowed_features(
            spec.build_criterion(data, CriterionOptions(**options)),
            data.covariances.duplicate_group_ids,
            resolve_column_indices(self, "include", self.include),
            allowed & data.covariances.is_varying,
            self.max_minutes,
        )

    def _choose_size(
        self,
        spec: CriterionSpec,
        data: CriterionData,
        folds: list[SelectionFold],
        problem: SearchProblem,
        classes: LabelArray,
    ) -> tuple[int, SearchResult | None]:
        """Return the subset size, and the search result if choosing the size has computed it."""
        n = round(data.covariances.scatter.counts.sum())
        min_size = max(1, len(problem.forced_features))
        max_size = min(len(problem.all_features), self.max_features or np.inf, n - len(classes))
        sizes = list_subset_sizes(min_size, int(min(max_size, problem.criterion.max_features)))
        if spec.is_validated:
            subsets = NestedSubsets(problem, self.search)
            # Steps are expensive, and their values are maxima, which rise steadily or not at all.
            size = self._validate_sizes(
                subsets.compute_score, sizes, n, n_standard_errors=2, n_iter_no_change=5
            )
            if self.search == "forward":
                return size, SearchResult.from_path(subsets.compute_path(size))
            return size, None
        if not folds:
            return min_size, None

        allowed = self._compute_allowed_mask()

        def build_fold_problem(fold_data: CriterionData, class_indices: IntArray) -> SearchProblem:
            fold_classes = classes[class_indices]
            fold_spec = resolve_criterion_spec(self.criterion, fold_classes, self.cv, self.n_jobs)
            return self._build_problem(fold_spec, fold_data, allowed)

        scorer = BalancedAccuracyScorer(folds)
        compute_accuracy = SubsetSizeScorer(
            folds, scorer, sizes, build_fold_problem, self.search, spec.required_data
        )
        return self._validate_sizes(compute_accuracy, sizes, scorer.n_effective_rows), None

    def _validate_sizes(self, *args: Any, **kwargs: Any) -> int:
        size, self.validation_sizes_, self.validation_scores_ = choose_subset_size(*args, **kwargs)
        return size

    def _record_result(
        self,
        result: SearchResult,
        size: int,
        problem: SearchProblem,
        data: CriterionData,
        allowed: BoolArray,
    ) -> None:
        covariances, (features, value, path) = data.covariances, result
        group_ids, is_varying = covariances.duplicate_group_ids, covariances.is_varying
        if len(features) < size:
            padding = np.setdiff1d(np.flatnonzero(allowed), features)
            padding = padding[np.argsort(~is_varying[padding], kind="stable")]
            padding = padding[: size - len(features)]
            problem.check_memory_available(size, removing=False)
            path = [*path, *problem.iterate_additions(padding, features)]
            features, value = np.concatenate([features, padding]), path[-1].value
        group_scores, searched = np.zeros(len(group_ids)), problem.all_features
        group_scores[group_ids[searched]] = problem.univariate_scores[searched]
        self._set_selection(features, group_scores[group_ids], "surplus", is_varying)
        self.reasons_[~allowed] = "excluded"
        self._mark_correlated_redundant(covariances, MIN_REDUNDANT_CORRELATION)
        self.criterion_value_, self.n_evaluations_ = float(value), problem.n_evaluations
        self.path_features_ = np.array([step.feature for step in path], np.intp)
        self.path_added_ = np.array([step.is_addition for step in path], bool)
        self.path_values_ = np.array([step.value for step in path], np.float64)
