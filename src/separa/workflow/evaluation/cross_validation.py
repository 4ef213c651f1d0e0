"""Estimate a classifier's accuracy on new data."""

from dataclasses import replace
from typing import Any

from numpy.typing import ArrayLike
from sklearn.pipeline import Pipeline

from separa._base.constraints import FRACTION, check_value
from separa._runtime.text import format_percent, format_percent_range, format_quoted_list
from separa.workflow.evaluation.data import remove_columns
from separa.workflow.evaluation.results import Evaluation, GroundTruth
from separa.workflow.evaluation.runner import (
    check_classifier,
    compute_fold_predictions,
    is_pairwise,
)
from separa.workflow.evaluation.splits import SplitPlan, make_split_plan

# If more columns than this each separate the classes, the cause is not leakage.
_MAX_SEPARATING_COLUMNS = 3


def evaluate(
    estimator: Any,
    X: Any,
    y: Any,
    *,
    cv: Any = None,
    holdout: float | None = None,
    test: tuple[Any, ...] | None = None,
    groups: ArrayLike | None = None,
    repeats: int = 1,
    level: float = 0.95,
    name: str | None = None,
    n_jobs: int | None = None,
    random_state: Any = 0,
) -> Evaluation:
    """Estimate a classifier's accuracy by cross-validation, a holdout or a test set.

    A clone is fitted for each split, so every step in it (scaling, selection, model search) sees
    only training samples.

    Parameters
    ----------
    estimator : classifier or Pipeline
        Any classifier with scikit-learn's interface. It is not modified.
    X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
        The samples, or a sequence of n_samples images.
    y : array-like of shape (n_samples,)
        Class labels: strings or numbers. A class may have a single sample.
    cv : int, splitter or iterable of (train, test) indices, default=5
        The number of stratified folds, or custom splits.
    holdout : float in (0, 1), optional
        Test on this stratified fraction of the samples instead of cross-validating.
    test : (X_test, y_test) or (X_test, y_test, groups_test), optional
        Train on all of X and test on this set instead of cross-validating.
    groups : array-like of shape (n_samples,) or False, optional
        The patient, specimen or batch of each sample. No group is on both sides of a split,
        confidence intervals treat groups as the independent observations, and inner steps that
        take groups receive them. By default they are inferred from X; False disables that.
    repeats : int, default=1
        The number of times that the folds or the holdout are drawn.
    level : float in (0, 1), default=0.95
        The confidence level of the intervals.
    name : str, optional
        The name of the estimator in summaries and reports.
    n_jobs : int, optional
        The number of processes that run splits. separa's estimators already use every core.
    random_state : int, RandomState or None, default=0
        The seed of the splits.

    Returns
    -------
    Evaluation
        Accuracy and balanced accuracy with confidence intervals, the majority-class baseline,
        per-class metrics, the confusion matrix, the error-reject curve and the misclassified rows.

    See Also
    --------
    compare : Test several classifiers on the same splits.

    Notes
    -----
    Three rules guard against data leakage, and the result's ``notes`` report which applied.
    Duplicate rows stay on one side of a split, unless the columns have such low cardinality that
    new data will repeat them too. A data frame's identifiers, times and recodings of y are not
    used as features. Unless ``groups`` is given, rows stay in one fold if they share an
    identifier, such as a patient's, or are near-duplicates.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from separa import GaussianClassifier, evaluate
    >>> result = evaluate(GaussianClassifier(), *load_wine(return_X_y=True))
    >>> result.accuracy_interval[0] > result.baseline
    True
    """
    check_classifier(estimator)
    check_value("level", level, FRACTION)
    plan = make_split_plan(
        [estimator],
        X,
        y,
        cv=cv,
        holdout=holdout,
        test=test,
        groups=groups,
        repeats=repeats,
        random_state=random_state,
    )
    name = name or get_estimator_name(estimator)
    predictions = compute_fold_predictions({name: estimator}, plan, n_jobs)[name]
    if isinstance(predictions, Exception):
        raise predictions
    result = Evaluation(name, GroundTruth(plan), predictions, level)
    _evaluate_without_separating_columns(result, estimator, plan, n_jobs)
    return result


def _evaluate_without_separating_columns(
    result: Evaluation, estimator: Any, plan: SplitPlan, n_jobs: int | None
) -> None:
    """Add the accuracy without the columns that each separate the classes, and may be leakage."""
    columns = plan.training.separating_columns
    if not 0 < len(columns) <= _MAX_SEPARATING_COLUMNS or is_pairwise(estimator):
        return
    if len(columns) == plan.training.X.shape[1]:
        return
    training, testing = (
        replace(data, X=remove_columns([estimator], data.X, columns))
        for data in (plan.training, plan.testing)
    )
    testing = testing if result.tested_given_set else training
    reduced = replace(plan, training=training, testing=testing)
    predictions = compute_fold_predictions({result.name: estimator}, reduced, n_jobs)[result.name]
    result.separating_columns = columns
    if isinstance(predictions, Exception):
        outcome = f"the model cannot be fitted ({predictions})"
    else:
        other = Evaluation(result.name, GroundTruth(reduced), predictions, result.level)
        result.accuracy_without = other.accuracy
        result.accuracy_without_interval = interval = other.accuracy_interval
        accuracy = f"{format_percent(other.accuracy)} ({format_percent_range(interval)})"
        outcome = f"the accuracy is {accuracy}"
    subject, pronoun = ("Column", "it") if len(columns) == 1 else ("Each of the columns", "them")
    note = (
        f"{subject} {format_quoted_list(columns)} alone separates all classes, which may be data "
        f"leakage from a time or a serial number. Without {pronoun} {outcome}."
    )
    result.notes.insert(len(plan.notes), note)


def get_estimator_name(estimator: Any) -> str:
    """Return the estimator's class name, or those of a pipeline's steps."""
    if not isinstance(estimator, Pipeline):
        return type(estimator).__name__
    steps = [step for _, step in estimator.steps if hasattr(step, "fit")]
    return " + ".join(map(get_estimator_name, steps))
