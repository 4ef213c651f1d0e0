"""Cross-validation inside the selectors: folds, proxy classifiers and the subset size."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from numbers import Integral
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.model_selection import check_cv

from separa._base.constraints import Constraint, IntegerRange
from separa._base.validation import encode_groups
from separa._engine.duplicates import rank_within_groups
from separa._engine.folds import assign_folds
from separa._engine.near_duplicates import find_near_duplicates
from separa._engine.neighbor_search.index import NeighborIndex, ReferenceLabels
from separa._engine.neighbor_search.votes import compute_knn_probabilities
from separa._engine.sampling import draw_random_indices
from separa._engine.scatter.eigen import DEFAULT_RIDGE, compute_ridge_term
from separa._engine.scatter.statistics import CovarianceType, Scatter, compute_scatter
from separa._runtime import progress
from separa._runtime.arguments import format_argument
from separa._runtime.arrays import FloatArray, IntArray
from separa.selection.criteria.base import CriterionData, MergedCovariances, compute_covariances
from separa.selection.criteria.knn import choose_n_neighbors
from separa.selection.search.sequential import (
    SearchProblem,
    SearchStep,
    check_forward_search_cost,
    iterate_forward_steps,
    rank_by_univariate_score,
    run_backward_search,
)

# Learns from the training data's given features, and returns a class index for each row of X.
ProxyClassifier = Callable[[CriterionData, IntArray, FloatArray], IntArray]
TrainTestIndices = tuple[IntArray, IntArray]

SELECTION_CV_CONSTRAINTS = (
    IntegerRange(2),
    Constraint(
        "a splitter, or a list of (train, test) row indices",
        lambda value: isinstance(value, list | tuple) or hasattr(value, "get_n_splits"),
    ),
)

# More reference rows would hardly change how subsets compare.
_MAX_PROXY_REFERENCES = 5000
# A class with fewer rows is too noisy to get its full weight.
_MIN_BALANCED_CLASS_SIZE = 20
# More held-out rows than this would hardly change the chosen subset size.
_MAX_SELECTION_TEST_ROWS = 5000
# The reference classifiers factorize a matrix of order min(rows, features) in each fold.
_MAX_REFERENCE_ROWS, _MAX_REFERENCE_ORDER = 2000, 1000


def compute_balancing_weights(counts: FloatArray | IntArray) -> FloatArray:
    """Compute each class's sample weight, such that classes count equally.

    By unweighted accuracy, no feature would seem to help in detecting a rare class.
    """
    return 1 / np.maximum(counts, _MIN_BALANCED_CLASS_SIZE)


def predict_gaussian_proxy(data: CriterionData, features: IntArray, X: FloatArray) -> IntArray:
    """Classify by the highest Gaussian discriminant score."""
    return compute_gaussian_scores(data, features, X).argmax(axis=1)


def predict_knn_proxy(data: CriterionData, features: IntArray, X: FloatArray) -> IntArray:
    """Classify by the vote of the k nearest neighbors."""
    return compute_neighbor_votes(data, features, X).argmax(axis=1)


def compute_gaussian_scores(
    data: CriterionData, features: IntArray, X: FloatArray, ridge: float = DEFAULT_RIDGE
) -> FloatArray:
    """Compute linear discriminant scores, or quadratic ones if the covariances are per class."""
    covariances = data.covariances
    scatter, k = covariances.scatter, len(features)
    X = _standardize_features(data, features, X)
    means, submatrices = covariances.means[:, features], covariances.compute_submatrices(features)
    within = np.tensordot(covariances.part_weights, submatrices, 1)
    ridge_term = compute_ridge_term(within.trace(), float(scatter.counts.sum()), ridge)
    within += np.eye(k) * (ridge_term + 1e-8)
    if covariances.per_class:
        scores = np.empty((len(X), len(means)))
        for i, count in enumerate(scatter.counts):
            # A class with few rows for its features is shrunk toward the pooled covariance.
            factor = np.linalg.cholesky((count * submatrices[i] + k * within) / (count + k))
            residuals = (X - means[i]) @ np.linalg.inv(factor).T
            distances = np.einsum("ij,ij->i", residuals, residuals)
            scores[:, i] = -distances / 2 - np.log(factor.diagonal()).sum()
    else:
        weights = np.linalg.solve(within, means.T)
        scores = X @ weights - (weights.T * means).sum(axis=1) / 2
    return scores + np.log(scatter.counts * compute_balancing_weights(scatter.counts))


def compute_neighbor_votes(data: CriterionData, features: IntArray, X: FloatArray) -> FloatArray:
    """Compute each class's fraction of the k-NN vote, on standardized features."""
    counts, n = data.covariances.scatter.counts, len(data.X)
    sample = draw_random_indices(n, min(n, _MAX_PROXY_REFERENCES))
    index = NeighborIndex(_standardize_features(data, features, data.X[sample[:, None], features]))
    y = data.y_encoded[sample]
    labels = ReferenceLabels(y, compute_balancing_weights(counts)[y], len(counts))
    queries = _standardize_features(data, features, X)
    return compute_knn_probabilities(index, queries, choose_n_neighbors(counts), labels)


def _standardize_features(data: CriterionData, features: IntArray, X: FloatArray) -> FloatArray:
    covariances = data.covariances
    return (X - covariances.mean[features]) * covariances.scales[features]


def prepare_groups(
    groups: ArrayLike | None,
    X: FloatArray,
    y: IntArray,
    *,
    requires_holdout: bool = True,
    infer_groups: bool = True,
) -> IntArray | None:
    """Encode a selector's groups as integers from 0, or infer them from near-duplicate rows.

    Parameters
    ----------
    groups : array-like of shape (n_samples,), False or None
    X : ndarray of shape (n_samples, n_features)
    y : ndarray of shape (n_samples,)
        Class indices.
    requires_holdout : bool, default=True
        Whether to raise ValueError for a single group, which cannot be held out.
    infer_groups : bool, default=True
        Whether to infer groups if ``groups`` is None. Pass False if they would have no effect.

    Returns
    -------
    ndarray of shape (n_samples,) or None
    """
    if groups is None and infer_groups and isinstance(X, np.ndarray) and X.dtype.kind in "iuf":
        return find_near_duplicates(X, y)
    group_ids = encode_groups(groups, len(X))
    if requires_holdout and group_ids is not None and not group_ids.any():
        raise ValueError(
            "Expected at least 2 groups, but all rows are in one group, so none can be held out. "
            f"Omit {format_argument('groups')}."
        )
    return group_ids


def build_selection_splits(cv: Any, y: IntArray, groups: IntArray | None) -> list[TrainTestIndices]:
    """Build the splits that train on at least two classes. An integer ``cv`` is capped to fit."""
    if isinstance(cv, Integral):
        group_count = len(y) if groups is None else np.count_nonzero(np.bincount(groups))
        n_folds = min(int(cv), np.bincount(y).max(), group_count)
        folds = assign_folds(y, groups, np.full(n_folds, 1 / n_folds))
        splits = [(np.flatnonzero(folds != i), np.flatnonzero(folds == i)) for i in range(n_folds)]
    else:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The least populated class|The groups parameter")
            pairs = check_cv(cv).split(y, y, groups)
            splits = [(np.asarray(train), np.asarray(test)) for train, test in pairs]
        if groups is not None and any(np.isin(groups[i], groups[j]).any() for j, i in splits):
            raise ValueError(
                "cv puts rows of one group on both sides of a split. Pass a number of folds, or a "
                "splitter that takes groups, such as GroupKFold."
            )
    return [(train, test) for train, test in splits if len(test) and len(np.unique(y[train])) > 1]


@dataclass
class SelectionFold:
    """One split of X. Its training classes are renumbered, since a rare class may be absent."""

    X: FloatArray
    y_encoded: IntArray
    train: IntArray
    test: IntArray

    @cached_property
    def classes(self) -> IntArray:
        """The class indices that occur in the training rows."""
        return np.unique(self.y_encoded[self.train])

    def get_training_data(self) -> tuple[FloatArray, IntArray]:
        """Return the training rows, and their labels as indices into ``classes``."""
        return self.X[self.train], np.searchsorted(self.classes, self.y_encoded[self.train])

    def take_columns(self, columns: IntArray) -> SelectionFold:
        """Copy this split's rows of the given columns into a new fold."""
        indices = np.concatenate([self.train, self.test])
        train, test = np.split(np.arange(len(indices)), [len(self.train)])
        X = self.X[indices[:, None], columns]
        return SelectionFold(X, self.y_encoded[indices], train, test)

    def build_criterion_data(self, per_class: bool) -> CriterionData:
        """Compute the statistics of the training rows that criteria read."""
        X, y = self.get_training_data()
        return CriterionData(compute_covariances(X, y, per_class), X, y)

    def find_correct_predictions(
        self,
        predict: ProxyClassifier,
        data: CriterionData,
        features: IntArray,
        columns: IntArray | None = None,
    ) -> IntArray:
        """Return the class of each test row that ``predict`` classifies correctly on ``features``.

        ``data`` describes the training rows, restricted to X's ``columns`` if those are given.
        """
        X_test = self.X[self.test[:, None], features if columns is None else columns[features]]
        y_pred = self.classes[predict(data, features, X_test)]
        return y_pred[y_pred == self.y_encoded[self.test]]


class ScatterFold(SelectionFold):
    """The test rows, and only the ``scatter`` of the training rows, which takes one pass."""

    def __init__(self, X: FloatArray, y: IntArray, train_scatter: Scatter) -> None:
        super().__init__(X, y, np.empty(0, np.intp), np.arange(len(X)))
        self.scatter = train_scatter

    @cached_property
    def classes(self) -> IntArray:
        return np.flatnonzero(self.scatter.counts)

    def build_criterion_data(self, per_class: bool) -> CriterionData:
        return CriterionData(MergedCovariances(self.scatter.map_classes(itemgetter(self.classes))))

    def compute_full_scatter(self, covariance_type: CovarianceType) -> Scatter:
        """Compute the scatter of the training and test rows together."""
        n_classes = len(self.scatter.counts)
        test = compute_scatter(self.X, self.y_encoded, n_classes, covariance_type=covariance_type)
        return self.scatter.merge(test)


def should_use_holdout(cv: Any, n_rows: int, groups: IntArray | None) -> bool:
    """Return whether one split suffices: there are many rows, no groups and no custom splits."""
    return isinstance(cv, Integral) and groups is None and n_rows > 2 * _MAX_SELECTION_TEST_ROWS


def sample_holdout_indices(n_rows: int) -> IntArray:
    """Draw the holdout's test rows. They depend on no value or label, so are known in advance."""
    return np.sort(draw_random_indices(n_rows, _MAX_SELECTION_TEST_ROWS))


def build_holdout_fold(X: FloatArray, y: IntArray, covariance_type: CovarianceType) -> ScatterFold:
    """Build the holdout split for criteria that read only scatter matrices."""
    test, weights = sample_holdout_indices(len(X)), np.ones(len(X))
    weights[test] = 0
    scatter = compute_scatter(X, y, weights=weights, covariance_type=covariance_type)
    return ScatterFold(X[test], y[test], scatter)


def build_selection_folds(
    cv: Any, X: FloatArray, y: IntArray, groups: IntArray | None
) -> list[SelectionFold]:
    """Build all custom splits or, for an integer ``cv``, enough folds for 5,000 test rows."""
    if should_use_holdout(cv, len(X), groups):
        test = sample_holdout_indices(len(X))
        return [SelectionFold(X, y, np.delete(np.arange(len(X)), test), test)]
    folds: list[SelectionFold] = []
    for train, test in build_selection_splits(cv, y, groups):
        if not isinstance(cv, Integral):
            folds.append(SelectionFold(X, y, train, test))
        elif sum(len(fold.test) for fold in folds) < _MAX_SELECTION_TEST_ROWS:
            test = test[sample_stratified_rows(y[test], _MAX_SELECTION_TEST_ROWS)]
            folds.append(SelectionFold(X, y, train, test))
    return folds


def sample_folds(folds: list[SelectionFold]) -> list[SelectionFold]:
    """Subsample every fold's rows, so that the reference classifiers take bounded time."""
    test_count = max(1, _MAX_SELECTION_TEST_ROWS // len(folds))
    return [
        replace(
            fold,
            train=fold.train[sample_reference_rows(fold.y_encoded[fold.train], fold.X.shape[1])],
            test=fold.test[sample_stratified_rows(fold.y_encoded[fold.test], test_count)],
        )
        for fold in folds
    ]


def sample_reference_rows(y: IntArray, feature_count: int) -> IntArray:
    """Choose the training rows of a reference classifier."""
    is_wide = feature_count > _MAX_REFERENCE_ORDER
    return sample_stratified_rows(y, _MAX_REFERENCE_ORDER if is_wide else _MAX_REFERENCE_ROWS)


def sample_stratified_rows(y: IntArray, max_rows: int) -> IntArray:
    """Draw ascending row indices, equally many of each class while it has any, and every class."""
    if len(y) <= max_rows:
        return np.arange(len(y))
    shuffled = np.random.default_rng(0).permutation(len(y))
    ranks = rank_within_groups(y[shuffled])
    row_count = max(max_rows, np.count_nonzero(ranks == 0))
    return np.sort(shuffled[np.argsort(ranks, kind="stable")[:row_count]])


class BalancedAccuracyScorer:
    """The class-balanced accuracy over the test rows of all folds.

    ``n_effective_rows`` is the number of equally weighted rows that would give the same variance.
    """

    def __init__(self, folds: list[SelectionFold]) -> None:
        counts = np.bincount(np.concatenate([fold.y_encoded[fold.test] for fold in folds]))
        weights = compute_balancing_weights(counts)
        self._weights = weights / (counts @ weights)
        self.n_effective_rows = float(1 / (counts @ self._weights**2))

    def compute_contribution(self, correct_classes: IntArray) -> float:
        """Compute what one fold's correct predictions add to the accuracy."""
        return float(self._weights[correct_classes].sum())


def compute_accuracy_standard_error(accuracy: float, n_rows: float) -> float:
    """Compute the binomial standard error of an accuracy measured on ``n_rows`` rows."""
    # Add two errors and two successes, so that a perfect score is still uncertain.
    smoothed = (accuracy * n_rows + 2) / (n_rows + 4)
    return float(np.sqrt(smoothed * (1 - smoothed) / n_rows))


def list_subset_sizes(min_size: int, max_size: int) -> list[int]:
    """List every size up to 20, and then sizes in steps of about 10%."""
    sizes = [min_size]
    while sizes[-1] < max_size:
        sizes.append(min(max_size, sizes[-1] + max(1, sizes[-1] // 10)))
    return sizes


def choose_subset_size(
    compute_accuracy: Callable[[int], float],
    sizes: list[int],
    n_rows: float,
    *,
    n_standard_errors: float = 1.0,
    n_iter_no_change: int = 20,
) -> tuple[int, IntArray, FloatArray]:
    """Choose the smallest size whose accuracy is within ``n_standard_errors`` of the best.

    Parameters
    ----------
    compute_accuracy : callable
        Maps a size to its validation accuracy.
    sizes : list of int
        The candidates, in ascending order.
    n_rows : float
        The effective number of validation rows.
    n_standard_errors : float, default=1.0
    n_iter_no_change : int, default=20
        Stop once the size exceeds the chosen one by this many features, and by half.

    Returns
    -------
    chosen_size : int
    sizes, accuracies : ndarray of shape (n_tried,)
        The sizes that were tried, and their accuracies.
    """
    accuracies, chosen = np.empty(0), sizes[0]
    with progress.track_task("Choosing the number of features") as advance:
        for size in sizes:
            accuracies = np.append(accuracies, compute_accuracy(size))
            best = accuracies.max()
            tolerance = n_standard_errors * compute_accuracy_standard_error(best, n_rows)
            chosen = sizes[(accuracies >= best - tolerance).argmax()]
            advance(1)
            if size - chosen >= max(n_iter_no_change, chosen // 2):
                break
    return chosen, np.array(sizes[: len(accuracies)]), accuracies


class NestedSubsets:
    """A search's nested subsets of every size, computed on demand.

    Forward search substitutes for the searches whose subsets are not nested.
    """

    def __init__(self, problem: SearchProblem, search: str) -> None:
        self.problem, self._path = problem, list[SearchStep]()
        self._steps: Iterator[SearchStep]
        if search == "backward" and len(problem.all_features):
            last = run_backward_search(problem, max(1, len(problem.forced_features)))
            removed = [step.feature for step in reversed(last.path)]
            self._steps = problem.iterate_additions(np.array([*last.features, *removed]))
        elif search == "individual":
            self._steps = problem.iterate_additions(rank_by_univariate_score(problem))
        else:
            self._steps = iterate_forward_steps(problem)

    def compute_path(self, size: int) -> list[SearchStep]:
        """Return the steps up to ``size`` features, or as many as the search can take."""
        problem = self.problem
        size = int(min(size, problem.criterion.max_features))
        check_forward_search_cost(problem, size, len(problem.candidate_pool))
        self._path += islice(self._steps, max(0, size - len(self._path)))
        return self._path[:size]

    def compute_score(self, size: int) -> float:
        """Return the criterion's value for the subset of ``size`` features."""
        return self.compute_path(size)[-1].value

    def select_features(self, size: int) -> IntArray:
        """Return the subset of ``size`` features, in order of addition."""
        return np.array([step.feature for step in self.compute_path(size)], np.intp)


@dataclass
class SubsetSizeScorer:
    """The validation accuracy at each of ``sizes``, with the search repeated in every fold.

    Scatter criteria are scored by the Gaussian classifier that they assume, and others by k-NN.
    Only one fold is in memory at a time, so each pass goes well beyond the requested size.
    """

    folds: list[SelectionFold]
    scorer: BalancedAccuracyScorer
    sizes: list[int]
    build_problem: Callable[[CriterionData, IntArray], SearchProblem]
    search: str
    required_data: str
    _cache: dict[int, float] = field(default_factory=dict)

    def __call__(self, size: int) -> float:
        if size not in self._cache:
            max_size = np.inf if self.search == "backward" else max(2 * size, 30)
            sizes = [other for other in self.sizes if size <= other <= max_size]
            accuracies = np.sum([self._score_fold(fold, sizes) for fold in self.folds], axis=0)
            self._cache.update(zip(sizes, accuracies, strict=True))
        return self._cache[size]

    def _score_fold(self, fold: SelectionFold, sizes: list[int]) -> list[float]:
        if len(fold.classes) < 2:  # every subset gives the same predictions
            return [0.0] * len(sizes)
        data = fold.build_criterion_data(per_class=self.required_data == "per_class")
        subsets = NestedSubsets(self.build_problem(data, fold.classes), self.search)
        predict = predict_knn_proxy if self.required_data == "rows" else predict_gaussian_proxy
        accuracies = [0.0] * len(sizes)
        for index, features in enumerate(map(subsets.select_features, sizes)):
            if len(features):
                correct_classes = fold.find_correct_predictions(predict, data, features)
                accuracies[index] = self.scorer.compute_contribution(correct_classes)
        return accuracies
