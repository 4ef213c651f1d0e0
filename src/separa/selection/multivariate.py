"""Validation of a filter's subset against all features, and the multivariate fallback searches.

Subsets are compared by the cross-validated log loss of the best reference classifier: ridge LDA or
k-NN, each on every column of the subset. Throughout, ``y`` holds class indices.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from separa._engine.calibration import CalibratedScore, LogLossScorer, convert_scores_to_logits
from separa._engine.scaling import fit_scaling
from separa._engine.scatter.eigen import compute_factor_eigenpairs
from separa._runtime import progress
from separa._runtime.arrays import FloatArray, IntArray
from separa.selection.criteria.base import (
    CriterionData,
    CriterionOptions,
    WideCovariances,
    compute_covariances,
)
from separa.selection.criteria.registry import CRITERIA
from separa.selection.search.sequential import SearchProblem
from separa.selection.validation import (
    NestedSubsets,
    SelectionFold,
    compute_balancing_weights,
    compute_gaussian_scores,
    compute_neighbor_votes,
    list_subset_sizes,
    sample_folds,
    sample_stratified_rows,
)
lazy from separa._engine.rbf.metric_learning import center_as_float32, learn_metric
lazy from separa._engine.rbf.training_set import build_training_set

# As fractions of the mean within-class variance. Spectra need the smallest, genes the largest.
_REFERENCE_RIDGES = 10.0 ** np.arange(-7, 2)
# A Gaussian model's log odds beyond this are compressed, as one outlier would dominate the loss.
_MAX_LINEAR_LOG_ODDS = 3.0


def compute_reference_logits(
    fold: SelectionFold, columns: IntArray | None = None
) -> list[FloatArray]:
    """Compute the test samples' logits under LDA with each ridge, then under k-NN."""
    fold = fold if columns is None else fold.take_columns(columns)
    X, y = fold.get_training_data()
    covariances, queries = WideCovariances(X, y, per_class=False), fold.X[fold.test]
    data = CriterionData(covariances, X, y)
    votes = compute_neighbor_votes(data, np.arange(X.shape[1]), queries)

    variances, components = compute_factor_eigenpairs(covariances.factors[0])
    means, counts = covariances.means, covariances.scatter.counts
    points = np.vstack([(queries - covariances.mean) * covariances.scales, means])
    projected = points @ components.T
    projected_means = projected[len(queries) :]
    # Outside the span of the training rows, the covariance is the ridge alone.
    residual_products = points @ means.T - projected @ projected_means.T
    logits, log_priors = [], np.log(counts * compute_balancing_weights(counts))
    mean_variance = float(variances.sum()) / max(int(covariances.is_varying.sum()), 1)
    for ridge in _REFERENCE_RIDGES * max(mean_variance, 1e-3):
        products = projected @ (projected_means / (variances + ridge)).T + residual_products / ridge
        scores = products[: len(queries)] - products[len(queries) :].diagonal() / 2
        logits.append(compress_log_odds(scores + log_priors))
    return [*logits, convert_scores_to_logits(votes)]


def compress_log_odds(scores: FloatArray) -> FloatArray:
    """Convert Gaussian discriminant scores to logits with an arcsinh transform."""
    return np.arcsinh((scores - scores.max(axis=1, keepdims=True)) / _MAX_LINEAR_LOG_ODDS)


class FoldLossScorer:
    """Calibrated log loss over the test rows of all folds, with the classes weighted equally."""

    def __init__(self, folds: list[SelectionFold], groups: IntArray | None) -> None:
        self.folds, self._n_classes = folds, int(folds[0].y_encoded.max()) + 1
        indices = np.concatenate([fold.test for fold in folds])
        self._y = folds[0].y_encoded[indices]
        weights = compute_balancing_weights(np.bincount(self._y))[self._y]
        self._weights = weights / weights.sum()
        group_keys = indices if groups is None else groups[indices]
        self._group_ids = np.unique(group_keys, return_inverse=True)[1]
        self._scorer = LogLossScorer(self._y, self._weights, self._n_classes)

    def score_models(self, fold_logits: list[list[FloatArray]]) -> list[CalibratedScore]:
        """Score each model, given ``fold_logits[fold][model]`` over that fold's classes."""
        return [self._score_model(logits) for logits in zip(*fold_logits, strict=True)]

    def score_reference(self, fold_columns: list[IntArray] | None = None) -> CalibratedScore:
        """Score the best reference classifier on each fold's columns, by default on all."""
        logits = [
            compute_reference_logits(fold, fold_columns[index] if fold_columns else None)
            for index, fold in enumerate(self.folds)
        ]
        return min(self.score_models(logits), key=lambda score: score.loss)

    def score_priors(self) -> CalibratedScore:
        """Score the classifier that ignores the features."""
        priors = np.bincount(self._y, self._weights, self._n_classes)
        return self._scorer.calibrate_logits(np.tile(np.log(priors + 1e-12), (len(self._y), 1)))

    def compute_accuracy(self, score: CalibratedScore) -> float:
        """Compute the class-weighted accuracy of the probabilities in ``score``."""
        return float(self._weights @ (score.probabilities.argmax(axis=1) == self._y))

    def compute_standard_error(self, first: CalibratedScore, second: CalibratedScore) -> float:
        """Compute the standard error of the loss difference, treating groups as independent."""
        differences = first.losses - second.losses - (first.loss - second.loss)
        return float(np.linalg.norm(np.bincount(self._group_ids, self._weights * differences)))

    def _score_model(self, fold_logits: tuple[FloatArray, ...]) -> CalibratedScore:
        blocks = []
        for fold, logits in zip(self.folds, fold_logits, strict=True):
            # A class that is absent from the training rows ranks last.
            block = np.repeat(logits.min(axis=1, keepdims=True) - 1, self._n_classes, axis=1)
            block[:, fold.classes] = logits
            blocks.append(block)
        return self._scorer.calibrate_logits(np.vstack(blocks))


# In nats: about 10% more probability for the true class. Smaller gains keep the filter's subset.
_MIN_LOG_LOSS_GAIN = 0.1
_SIZE_LOSS_TOLERANCE = 0.01
# In standard errors. A needless search costs only time; a needless switch costs accuracy.
_SEARCH_MARGIN, _SWITCH_MARGIN, _SIZE_MARGIN = 1.0, 2.0, 0.5
_INITIAL_MAX_SUBSET_SIZE = 32
_MIN_TALL_ROWS = 100
_MAX_METRIC_RANKING_ROWS, _METRIC_ROUNDS, _METRIC_RIDGE = 1000, 4, 0.03


def rank_by_forward_search(X: FloatArray, y: IntArray, n_selected: int) -> IntArray:
    """Return up to ``n_selected`` columns from a forward search by J5, the most important first.

    Until a shared baseline is canceled, the first steps are nearly arbitrary. So the search
    continues past a small ``n_selected``, and backward elimination orders its result.
    """
    n_steps = max(n_selected, min(_INITIAL_MAX_SUBSET_SIZE, (len(X) - y.max()) // 3))
    columns = _rank_by_j5(X, y, "forward", n_steps)
    if not len(columns):
        return columns
    return columns[_rank_by_j5(X[:, columns], y, "backward", n_selected)]


def _rank_by_j5(X: FloatArray, y: IntArray, search: str, n_selected: int) -> IntArray:
    covariances = compute_covariances(X, y)
    criterion = CRITERIA["j5"].build_criterion(CriterionData(covariances), CriterionOptions())
    forced = np.empty(0, np.intp)
    problem = SearchProblem.from_allowed_features(
        criterion, covariances.duplicate_group_ids, forced, covariances.is_varying, None
    )
    return NestedSubsets(problem, search).select_features(n_selected)


def rank_by_learned_metric(X: FloatArray, y: IntArray, n_selected: int) -> IntArray:
    """Return up to ``n_selected`` columns by their weight in a recursive feature machine."""
    indices = sample_stratified_rows(y, _MAX_METRIC_RANKING_ROWS)
    X, y = X[indices], y[indices]
    X = fit_scaling(X, "standard")(X)
    samples = build_training_set(X, y, int(y.max()) + 1, np.random.RandomState(0))
    scaled = center_as_float32(samples.get_rows())
    metric = learn_metric(scaled, samples, "weighted", _METRIC_ROUNDS, _METRIC_RIDGE)
    columns = np.flatnonzero(scaled.any(axis=0))
    return columns[np.argsort(-metric.weights[columns], kind="stable")[:n_selected]]


class MultivariateSearch(NamedTuple):
    """A multivariate ranking, the classifier that scores its prefixes, and their limits."""

    title: str
    rank_columns: Callable[[FloatArray, IntArray, int], IntArray]
    compute_logits: Callable[[CriterionData, IntArray, FloatArray], FloatArray]
    max_size: int
    needs_tall_data: bool = False


def _compute_linear_logits(data: CriterionData, features: IntArray, X: FloatArray) -> FloatArray:
    # A ridge would hide the differences of highly correlated features, which the search exploits.
    return compress_log_odds(compute_gaussian_scores(data, features, X, ridge=0))


def _compute_knn_logits(data: CriterionData, features: IntArray, X: FloatArray) -> FloatArray:
    return convert_scores_to_logits(compute_neighbor_votes(data, features, X))


MULTIVARIATE_SEARCHES = {
    "forward": MultivariateSearch(
        "forward search by J5", rank_by_forward_search, _compute_linear_logits, 256
    ),
    # On small or wide data, a learned metric is only a noisier univariate ranking.
    "metric": MultivariateSearch(
        "a learned metric", rank_by_learned_metric, _compute_knn_logits, 32, needs_tall_data=True
    ),
}


class ValidatedSubset(NamedTuple):
    """A search's chosen subset size and its score, and the accuracy at every size tried."""

    search: str
    size: int
    score: CalibratedScore
    sizes: IntArray
    accuracies: FloatArray


class FilterValidator:
    """The cross-validated losses of a filter's subset and of all features.

    ``fold_columns`` has the columns that the filter chose on each fold's training rows.
    """

    def __init__(
        self, folds: list[SelectionFold], groups: IntArray | None, fold_columns: list[IntArray]
    ) -> None:
        self._scorer = FoldLossScorer(sample_folds(folds), groups)
        self.filter_score = self._scorer.score_reference(fold_columns)
        self.all_features_score = self._scorer.score_reference()

    def find_better_subset(self, min_size: int, max_size: int) -> ValidatedSubset | None:
        """Run each search while the best subset loses signal; return None if the filter is best."""
        best, best_score = None, self.filter_score
        for name in MULTIVARIATE_SEARCHES:
            if not self._has_lost_signal(best_score):
                break
            candidate = self._validate_search(name, min_size, max_size)
            if candidate and self._is_better(candidate.score, best_score, _SWITCH_MARGIN):
                best, best_score = candidate, candidate.score
        return best

    def _has_lost_signal(self, score: CalibratedScore) -> bool:
        # Among many noise features, the reference can miss an interaction just as the filter does.
        is_informative = self._is_better(score, self._scorer.score_priors(), _SEARCH_MARGIN)
        return not is_informative or self._is_better(self.all_features_score, score, _SEARCH_MARGIN)

    def _is_better(self, score: CalibratedScore, other: CalibratedScore, margin: float) -> bool:
        error = self._scorer.compute_standard_error(score, other)
        return other.loss - score.loss > max(margin * error, _MIN_LOG_LOSS_GAIN)

    def _validate_search(self, name: str, min_size: int, max_size: int) -> ValidatedSubset | None:
        search, scorer = MULTIVARIATE_SEARCHES[name], self._scorer
        # Beyond this size, the within-class scatter of a fold is singular.
        max_rank = min(len(fold.train) - len(fold.classes) for fold in scorer.folds)
        max_size = min(max_size, search.max_size, max_rank)
        is_tall = len(scorer.folds[0].train) >= max(_MIN_TALL_ROWS, scorer.folds[0].X.shape[1])
        if max_size < min_size or (search.needs_tall_data and not is_tall):
            return None
        all_sizes = list_subset_sizes(min_size, max_size)
        limit = max(min_size, _INITIAL_MAX_SUBSET_SIZE)
        with progress.track_task("Multivariate feature search") as advance:
            while True:
                sizes = [size for size in all_sizes if size <= limit]
                training_sets = (fold.get_training_data() for fold in scorer.folds)
                rankings = [search.rank_columns(X, y, sizes[-1]) for X, y in training_sets]
                if not all(map(len, rankings)):  # every feature is constant in some fold
                    return None
                logits = [
                    _compute_prefix_logits(search, fold.take_columns(ranking), sizes)
                    for fold, ranking in zip(scorer.folds, rankings, strict=True)
                ]
                scores = scorer.score_models(logits)
                index = self._choose_size(scores)
                advance(1)
                if limit >= max_size or sizes[index] <= 0.75 * limit:
                    break
                limit *= 3
        accuracies = np.array([scorer.compute_accuracy(score) for score in scores])
        score = scorer.score_reference([ranking[: sizes[index]] for ranking in rankings])
        return ValidatedSubset(name, sizes[index], score, np.array(sizes), accuracies)

    def _choose_size(self, scores: list[CalibratedScore]) -> int:
        """Return the index of the first score that is within the margin of the best."""
        best = min(scores, key=lambda score: score.loss)
        errors = np.array([self._scorer.compute_standard_error(score, best) for score in scores])
        losses = np.array([score.loss for score in scores])
        tolerances = np.maximum(_SIZE_MARGIN * errors, _SIZE_LOSS_TOLERANCE)
        return int((losses <= best.loss + tolerances).argmax())


def _compute_prefix_logits(
    search: MultivariateSearch, fold: SelectionFold, sizes: list[int]
) -> list[FloatArray]:
    """Compute the test rows' logits from the fold's first columns, for each of ``sizes``."""
    data, queries = fold.build_criterion_data(per_class=False), fold.X[fold.test]
    prefixes = (np.arange(min(size, fold.X.shape[1])) for size in sizes)
    return [search.compute_logits(data, prefix, queries[:, prefix]) for prefix in prefixes]
