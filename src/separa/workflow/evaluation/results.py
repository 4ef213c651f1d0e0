"""The result of an evaluation, and its confidence intervals."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
lazy from scipy.special import betaincinv

from separa._base.display import format_html
from separa._engine.scatter.statistics import split_indices_by_class
from separa._runtime.arrays import BoolArray, FloatArray, IntArray
from separa._runtime.text import (
    format_count,
    format_percent,
    format_percent_range,
    format_quoted_list,
)
from separa.workflow.evaluation.runner import FoldPredictions
from separa.workflow.evaluation.splits import SplitPlan

# In cross-validation row i helps to train the model that tests row j, and j the one that tests
# i. At its strongest, that dependence doubles the variance of independent rows.
FOLD_VARIANCE_FACTOR = 2.0
_MAX_REJECTION_CURVE_POINTS = 101


def compute_mean_interval(
    scores: FloatArray,
    weights: FloatArray,
    group_ids: IntArray,
    level: float,
    variance_factor: float = 1.0,
) -> tuple[float, float]:
    """Compute a confidence interval for a weighted mean of scores in [0, 1].

    Parameters
    ----------
    scores, weights, group_ids : ndarray of shape (n_samples,)
        Groups, not samples, are treated as independent.
    level : float
        The coverage probability.
    variance_factor : float, default=1.0
        The ratio of the variance to that of independent groups.

    Returns
    -------
    low, high : float

    Notes
    -----
    Each limit allows for one more group than was observed, scoring 0 for the lower limit and 1
    for the upper, so that a few error-free groups do not imply certainty. The limit is a quantile
    of the beta distribution with the mean and variance that randomly reweighting the groups would
    give. For equal weights, single-sample groups and binary scores, this is exactly the
    Clopper-Pearson interval.

    Examples
    --------
    >>> low, high = compute_mean_interval(np.ones(10), np.ones(10), np.arange(10), 0.95)
    >>> round(low, 3), high
    (0.692, 1.0)
    """
    weights = weights / weights.sum()
    group_weights = np.bincount(group_ids, weights)
    group_sums = np.bincount(group_ids, weights * scores)
    extra_weight = max(float(group_weights @ group_weights), float(weights.max()))
    fractions = np.append(group_weights, extra_weight) / (1 + extra_weight)

    def compute_lower_limit(sums: np.ndarray) -> float:
        terms = np.append(sums, 0) / (1 + extra_weight)
        mean = terms.sum()
        if mean < 1e-12:
            return 0.0
        variance = ((terms - mean * fractions) ** 2).sum() / (1 + fractions @ fractions)
        size = max(mean * (1 - mean) / variance - 1, 1) / variance_factor
        return float(betaincinv(mean * size, (1 - mean) * size, (1 - level) / 2))

    return compute_lower_limit(group_sums), 1 - compute_lower_limit(group_weights - group_sums)


def compute_difference_interval(
    differences: FloatArray,
    weights: FloatArray,
    group_ids: IntArray,
    level: float,
    variance_factor: float,
) -> tuple[float, float]:
    """Apply ``compute_mean_interval`` to paired differences of scores, which lie in [-1, 1]."""
    scores = (differences + 1) / 2
    low, high = compute_mean_interval(scores, weights, group_ids, level, variance_factor)
    return 2 * low - 1, 2 * high - 1


class GroundTruth:
    """The true classes that predictions are scored against. It retains no feature data.

    A row that is tested several times counts once: its score is its fraction of correct
    predictions.

    Attributes
    ----------
    row_indices, split_indices, y_true : ndarray of shape (n_predictions,)
        Each prediction's row, split and true class index.
    y_encoded, group_ids, is_overlapping : ndarray of shape (n_tested,)
        The plan's values for each row that is tested at least once.
    """

    def __init__(self, plan: SplitPlan) -> None:
        self.classes, self.protocol = plan.classes, plan.protocol
        self.noun = plan.testing.noun
        self.tested_given_set = plan.testing is not plan.training
        self.has_multiple_splits = len(plan.test_indices) > 1
        self.variance_factor = FOLD_VARIANCE_FACTOR if self.has_multiple_splits else 1.0
        y_train = np.searchsorted(self.classes, plan.training.classes)[plan.training.y_encoded]
        y_test = np.searchsorted(self.classes, plan.testing.classes)[plan.testing.y_encoded]
        self.row_indices = np.concatenate(plan.test_indices)
        split_sizes = [len(test) for test in plan.test_indices]
        self.split_indices = np.repeat(np.arange(len(split_sizes)), split_sizes)
        self.y_true = y_test[self.row_indices]
        self._test_counts = np.bincount(self.row_indices)
        self._tested_rows = tested = np.flatnonzero(self._test_counts)
        self.y_encoded, self.group_ids = y_test[tested], plan.group_ids[tested]
        self.is_overlapping = plan.is_overlapping[tested]
        self.class_sizes = np.bincount(self.y_encoded, minlength=len(self.classes))
        self.majority_class_index = int(np.bincount(y_train).argmax())

        self.notes = list(plan.notes)
        is_untrained = np.zeros(len(self.classes), bool)
        for train, test in plan.iter_splits():
            is_trained = np.bincount(y_train[train], minlength=len(self.classes)) > 0
            is_untrained[y_test[test]] |= ~is_trained[y_test[test]]
        if is_untrained.any():
            self.notes.append(
                "Some classes were absent from a split's training rows, so their test rows "
                f"count as errors: {format_quoted_list(self.classes[is_untrained].tolist())}."
            )
        if not self.class_sizes.all():
            untested = self.classes[self.class_sizes == 0].tolist()
            self.notes.append(f"Some classes have no test rows: {format_quoted_list(untested)}.")

    def compute_sample_scores(self, is_correct: BoolArray) -> FloatArray:
        """Compute each tested row's fraction of correct predictions."""
        tested = self._tested_rows
        return np.bincount(self.row_indices, is_correct)[tested] / self._test_counts[tested]

    def compute_weights(self, balanced: bool) -> FloatArray:
        """Compute weights under which all rows or, if ``balanced``, all classes count equally."""
        return 1 / self.class_sizes[self.y_encoded] if balanced else np.ones(len(self.y_encoded))

    def compute_interval(
        self, scores: FloatArray, weights: FloatArray, level: float
    ) -> tuple[float, float]:
        """Compute the confidence interval of the tested rows' weighted mean score."""
        return compute_mean_interval(scores, weights, self.group_ids, level, self.variance_factor)

    def compute_paired_interval(
        self, differences: FloatArray, weights: FloatArray, level: float
    ) -> tuple[float, float]:
        """Compute the confidence interval of the tested rows' weighted mean difference."""
        return compute_difference_interval(
            differences, weights, self.group_ids, level, self.variance_factor
        )


class Evaluation:
    """The result of ``evaluate``: one estimator's performance on held-out rows.

    A rejected row counts as an error. A row that was tested several times counts once, by its
    fraction of correct predictions, except in ``confusion``, ``rejection_curve`` and
    ``predictions``, which count predictions.

    Attributes
    ----------
    name : str
        The estimator's name.
    protocol : str
        A description of the splits.
    accuracy, balanced_accuracy : float
        The fraction of rows classified correctly, and the mean recall of the tested classes.
    accuracy_interval, balanced_accuracy_interval : (float, float)
        Confidence intervals at ``level``.
    level : float
        The confidence level.
    baseline : float
        The accuracy of always predicting ``baseline_class``.
    baseline_class : label
        The most frequent class in the training data.
    rejected : float
        The fraction of rows whose predicted label is not a class.
    classes : ndarray of shape (n_classes,)
        The sorted class labels.
    n_rows : int
        The number of tested rows.
    noun : {"row", "image"}
        The word for a sample in summaries.
    tested_given_set : bool
        Whether the tested rows are those of a given test set, and not of X.
    n_overlapping : int
        The number of tested rows that had a duplicate among their model's training rows.
    separating_columns : list
        The numeric columns that each separate all classes alone: names, or an array's indices.
    accuracy_without : float or None
        The accuracy on the same splits without ``separating_columns``, if there are any.
    accuracy_without_interval : (float, float) or None
        Its confidence interval.
    fit_seconds, predict_seconds : float
        Summed over the splits. Image features are extracted once, and not counted.
    notes : list of str
        Caveats about the data and the splits.

    See Also
    --------
    Comparison : The results of several estimators on the same splits.

    Notes
    -----
    On a holdout or test set of independent rows, ``accuracy_interval`` is the Clopper-Pearson
    interval. A group, or a set of duplicate rows, counts as one observation. With several splits
    the variance is doubled, because the splits share training rows.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from separa import GaussianClassifier, evaluate
    >>> result = evaluate(GaussianClassifier(), *load_wine(return_X_y=True))
    >>> result.n_rows, result.confusion.shape
    (178, (3, 3))
    """

    def __init__(
        self, name: str, truth: GroundTruth, predictions: FoldPredictions, level: float
    ) -> None:
        self._ground_truth, self._predictions = truth, predictions
        self._is_correct = predictions.y_pred == truth.y_true
        self._sample_scores = scores = truth.compute_sample_scores(self._is_correct)
        self.name, self.protocol, self.level = name, truth.protocol, level
        self.classes, self.n_rows, self.noun = truth.classes, len(scores), truth.noun
        self.tested_given_set = truth.tested_given_set
        self.fit_seconds = predictions.fit_seconds
        self.predict_seconds = predictions.predict_seconds

        self.accuracy = float(scores.mean())
        self.accuracy_interval = truth.compute_interval(scores, truth.compute_weights(False), level)
        weights = truth.compute_weights(balanced=True)
        self.balanced_accuracy = float(np.average(scores, weights=weights))
        self.balanced_accuracy_interval = truth.compute_interval(scores, weights, level)
        self.baseline_class = self.classes.tolist()[truth.majority_class_index]
        self.baseline = float(np.mean(truth.y_encoded == truth.majority_class_index))
        is_rejected = predictions.y_pred == len(self.classes)
        self.rejected = float(truth.compute_sample_scores(is_rejected).mean())

        self.separating_columns: list[Any] = []
        self.accuracy_without: float | None = None
        self.accuracy_without_interval: tuple[float, float] | None = None
        self.n_overlapping = int(truth.is_overlapping.sum())
        self.notes = list(truth.notes)
        if self.n_overlapping:
            note = (
                f"{self.n_overlapping:,} of {format_count(self.n_rows, 'test row')} had an "
                "identical training row, so the scores may be optimistically biased."
            )
            if len(others := scores[~truth.is_overlapping]):
                note += f" {name} scores {format_percent(float(others.mean()))} on the rest."
            self.notes.append(note)

    @cached_property
    def confusion(self) -> IntArray:
        """The confusion matrix, of shape (n_classes, n_classes), with a row for each true class.

        Rejected rows are counted in ``rejections`` instead.
        """
        n_classes = len(self.classes)
        indices = self._ground_truth.y_true * (n_classes + 1) + self._predictions.y_pred
        counts = np.bincount(indices, minlength=n_classes * (n_classes + 1))
        return counts.reshape(n_classes, -1)[:, :n_classes]

    @property
    def rejections(self) -> IntArray:
        """The number of rejections for each true class, of shape (n_classes,)."""
        is_rejected = self._predictions.y_pred == len(self.classes)
        return np.bincount(self._ground_truth.y_true[is_rejected], minlength=len(self.classes))

    @cached_property
    def per_class(self) -> pd.DataFrame:
        """Each class's row count, recall with its interval, precision, F1 and rejected fraction.

        A value is NaN if the class was never tested or, for precision, never predicted.
        """
        truth, y_pred, n_classes = self._ground_truth, self._predictions.y_pred, len(self.classes)

        def count_by_class(y: IntArray, mask: Any) -> Any:
            weights = mask / np.bincount(truth.row_indices)[truth.row_indices]
            return pd.Series(np.bincount(y, weights, n_classes + 1)[:n_classes])

        support, n_predicted = pd.Series(truth.class_sizes), count_by_class(y_pred, True)
        n_correct = count_by_class(truth.y_true, self._is_correct)
        limits = np.full((n_classes, 2), np.nan)
        for class_index, indices in enumerate(split_indices_by_class(truth.y_encoded, n_classes)):
            if len(indices):
                scores = self._sample_scores[indices]
                groups = pd.factorize(truth.group_ids[indices])[0]
                limits[class_index] = compute_mean_interval(
                    scores, np.ones(len(scores)), groups, self.level, truth.variance_factor
                )
        table = {
            "rows": support,
            "recall": n_correct / support,
            "recall_low": limits[:, 0],
            "recall_high": limits[:, 1],
            "precision": n_correct / n_predicted,
            "f1": 2 * n_correct / (support + n_predicted),
            "rejected": count_by_class(truth.y_true, y_pred == n_classes) / support,
        }
        return pd.DataFrame(table).set_axis(pd.Index(self.classes, name="class"))

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """All predictions, with the columns row (from 0), split, true, predicted and confidence.

        ``predicted`` is None for a rejected row. ``confidence`` is the predicted class's
        probability, else its margin over the second class, else NaN.
        """
        truth, predictions = self._ground_truth, self._predictions
        labels = np.array([*self.classes.tolist(), None], dtype=object)
        table = {
            "row": truth.row_indices,
            "split": truth.split_indices,
            "true": self.classes[truth.y_true],
            "predicted": pd.Series(labels[predictions.y_pred], dtype=object),
            "confidence": predictions.confidence,
        }
        return pd.DataFrame(table)

    @cached_property
    def missed(self) -> pd.DataFrame:
        """The misclassified and rejected rows: row, true, predicted, confidence and times.

        The most frequent and most confident errors come first. They may be mislabeled.
        """
        errors = self.predictions[~self._is_correct].drop(columns="split")
        errors["times"] = errors.groupby("row")["row"].transform("size")
        errors = errors.sort_values(["times", "confidence", "row"], ascending=[False, False, True])
        return errors.drop_duplicates("row").reset_index(drop=True)

    @cached_property
    def rejection_curve(self) -> pd.DataFrame:
        """The error rate of accepted predictions as the least confident are rejected.

        The columns are threshold (the minimum accepted confidence), rejected and error. There are
        at most 101 rows, and one if the estimator has neither probabilities nor margins.
        """
        is_accepted = self._predictions.y_pred < len(self.classes)
        confidence = self._predictions.confidence[is_accepted]
        if np.isnan(confidence).any():
            confidence = np.full(len(confidence), np.nan)
        order = np.argsort(confidence)
        thresholds, starts = np.unique(confidence[order], return_index=True)
        if len(starts) > _MAX_REJECTION_CURVE_POINTS:
            targets = np.linspace(0, starts[-1], _MAX_REJECTION_CURVE_POINTS)
            chosen = np.unique(np.searchsorted(starts, targets))
            thresholds, starts = thresholds[chosen], starts[chosen]
        n_accepted = len(order) - starts
        error = np.cumsum(~self._is_correct[is_accepted][order][::-1])[n_accepted - 1] / n_accepted
        rejected = 1 - n_accepted / len(is_accepted)
        return pd.DataFrame({"threshold": thresholds, "rejected": rejected, "error": error})

    @property
    def split_accuracies(self) -> Any:
        """Each split's accuracy. Splits share training rows, so their variance is biased low."""
        splits = self._ground_truth.split_indices
        return np.bincount(splits, self._is_correct) / np.bincount(splits)

    def summary(self) -> list[str]:
        """Describe the result in a list of sentences."""
        truth, chance = self._ground_truth, 1 / np.count_nonzero(self._ground_truth.class_sizes)
        gains = self._sample_scores - (truth.y_encoded == truth.majority_class_index)
        if truth.compute_paired_interval(gains, truth.compute_weights(False), self.level)[0] > 0:
            conclusion = "significantly better"
        elif self.balanced_accuracy_interval[0] > chance:
            conclusion = "significantly better in balanced accuracy only"
        else:
            conclusion = "not significantly better"
        kind = "cross-validated" if truth.has_multiple_splits else "test"
        overlap = f" ({self.n_overlapping:,} also in the training set)" * bool(self.n_overlapping)
        sentences = [
            f"{self.name} has a {kind} accuracy of {format_percent(self.accuracy)} "
            f"({self.level * 100:g}% CI {format_percent_range(self.accuracy_interval)}) on "
            f"{format_count(self.n_rows, self.noun)}{overlap}, by {self.protocol}.",
            "Its balanced accuracy, the mean recall of the classes, is "
            f"{format_percent(self.balanced_accuracy)} "
            f"({format_percent_range(self.balanced_accuracy_interval)}).",
            f"The majority-class baseline ({self.baseline_class!r}) is "
            f"{format_percent(self.baseline)}. The model is {conclusion}.",
        ]
        if self.rejected:
            sentences.append(f"It rejected {format_percent(self.rejected)}, which count as errors.")
        return sentences

    def to_dict(self) -> dict[str, Any]:
        """Return the results as built-in types, for ``json.dump``. NaN becomes None."""
        keys = (
            "name protocol level n_rows accuracy accuracy_interval balanced_accuracy "
            "balanced_accuracy_interval baseline baseline_class rejected n_overlapping "
            "separating_columns accuracy_without accuracy_without_interval "
            "fit_seconds predict_seconds notes"
        )
        return {key: getattr(self, key) for key in keys.split()} | {
            "split_accuracies": self.split_accuracies.tolist(),
            "classes": self.classes.tolist(),
            "confusion": self.confusion.tolist(),
            "rejections": self.rejections.tolist(),
            "per_class": convert_to_records(self.per_class.reset_index()),
            "rejection_curve": convert_to_records(self.rejection_curve),
            "missed": convert_to_records(self.missed),
        }

    def __repr__(self) -> str:
        return "\n".join([*self.summary(), *self.notes])

    def _repr_html_(self) -> str:
        return format_html([*self.summary(), *self.notes], self.per_class)


def convert_to_records(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Convert a table's rows to dicts, with None for NaN and infinity, which JSON lacks."""
    is_finite = table.notna() & ~table.isin([np.inf, -np.inf])
    return table.astype(object).where(is_finite, None).to_dict("records")
