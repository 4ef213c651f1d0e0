"""Rank classifiers on the same splits, and test whether their differences are significant."""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import clone
lazy from scipy.stats import studentized_range

from separa._base.constraints import FRACTION, StringOptions, check_value
from separa._base.display import format_html
from separa._base.estimator import Estimator
from separa._runtime.text import (
    format_count,
    format_percent,
    format_percent_range,
    format_quoted_list,
)
from separa.workflow.evaluation.cross_validation import get_estimator_name
from separa.workflow.evaluation.results import Evaluation, GroundTruth, convert_to_records
from separa.workflow.evaluation.runner import check_classifier, compute_fold_predictions
from separa.workflow.evaluation.splits import make_split_plan
from separa.workflow.evaluation.sweep import deduplicate_names, expand_sweep


class Comparison:
    """The result of ``compare``: several estimators, tested on the same splits.

    Attributes
    ----------
    evaluations : dict of str to Evaluation
        In the order given. ``comparison[name]`` is short for ``evaluations[name]``.
    failures : dict of str to str
        The estimators that raised an exception, each with its message.
    scoring : {"accuracy", "balanced_accuracy"}
        The score by which estimators are ranked and compared.
    best : str
        The name with the highest score; the first given, if several tie.
    parameter : str or None
        The parameter that was swept.
    swept : dict of str to (str, object)
        For each swept candidate, its estimator's name and the parameter's value.
    protocol : str
        A description of the splits.
    level : float
        The confidence level.
    notes : list of str
        Caveats about the data and the splits, and the failures.

    See Also
    --------
    Evaluation : The result for one estimator.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from separa import GaussianClassifier, KNNClassifier, compare
    >>> result = compare([GaussianClassifier(), KNNClassifier(1)], *load_wine(return_X_y=True))
    >>> result.table["clearly_worse"].to_dict()
    {'GaussianClassifier': False, 'KNNClassifier': True}
    """

    def __init__(
        self,
        evaluations: dict[str, Evaluation],
        failures: dict[str, str],
        scoring: str,
        parameter: str | None,
        swept: dict[str, tuple[str, Any]],
    ) -> None:
        self.evaluations, self.failures, self.scoring = evaluations, failures, scoring
        self.parameter, self.swept = parameter, swept
        self._ranked = sorted(evaluations, key=lambda name: -round(self._get_score(name), 12))
        self.best = self._ranked[0]
        self.protocol, self.level = self[self.best].protocol, self[self.best].level
        self.notes = list(self[self.best].notes)
        self.notes += [f"{name} failed: {reason}" for name, reason in failures.items()]

    def __getitem__(self, name: str) -> Evaluation:
        return self.evaluations[name]

    def difference(self, first: str, second: str) -> tuple[float, tuple[float, float]]:
        """Compute the paired difference of two estimators' scores, with its confidence interval.

        Parameters
        ----------
        first, second : str
            Names in ``evaluations``.

        Returns
        -------
        difference : float
            The score of ``first`` minus that of ``second``.
        interval : (float, float)
            It is not corrected for multiple comparisons, so it holds only for a pair that was
            chosen before the results were seen.
        """
        return self._compute_difference(first, second, self.level)

    @cached_property
    def table(self) -> pd.DataFrame:
        """A data frame of scores, intervals, differences and times, with the best estimator first.

        ``difference`` is the score minus the best's. The best depends on the data, so the limits
        hold simultaneously for all pairs (Tukey's method): among any number of equal estimators,
        the probability that one is ``clearly_worse`` is at most ``1 - level``.
        """
        # Estimators that are correct on the same rows add no pair that could differ by chance.
        n_distinct = len({result._sample_scores.tobytes() for result in self.evaluations.values()})
        level = _compute_pairwise_level(self.level, n_distinct)
        rows = {}
        for name in self._ranked:
            result, row = self[name], dict[str, Any]()
            for key in ("accuracy", "balanced_accuracy"):
                low, high = getattr(result, f"{key}_interval")
                row |= {key: getattr(result, key), f"{key}_low": low, f"{key}_high": high}
            difference, (low, high) = self._compute_difference(name, self.best, level)
            rows[name] = row | {
                "difference": difference,
                "difference_low": low,
                "difference_high": high,
                "clearly_worse": high < 0,
                "fit_seconds": result.fit_seconds,
                "predict_seconds": result.predict_seconds,
            }
        return pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="name"))

    def summary(self) -> list[str]:
        """Describe the result in a list of sentences."""
        best, others = self[self.best], self.table.iloc[1:]
        sentences = [
            f"{self.best!r} has the highest {self.scoring.replace('_', ' ')}, "
            f"{format_percent(self._get_score(self.best))} ({self.level * 100:g}% CI "
            f"{format_percent_range(getattr(best, self.scoring + '_interval'))}), on "
            f"{format_count(best.n_rows, best.noun)} by {self.protocol}."
        ]
        if len(others):
            tied = others.index[~others["clearly_worse"]].tolist()
            sentences += [
                f"It is not significantly better than {format_quoted_list(tied)}."
                if tied
                else "It is significantly better than all others.",
                "The best score of a comparison is optimistically biased. For an unbiased "
                "estimate, evaluate that model on an independent test set.",
            ]
        return sentences

    def to_dict(self) -> dict[str, Any]:
        """Return the results as built-in types, for ``json.dump``."""
        results = convert_to_records(self.table.reset_index())
        for result in results:
            if result["name"] in self.swept:
                estimator_name, value = self.swept[result["name"]]
                value = value.item() if isinstance(value, np.generic) else value
                is_json_value = isinstance(value, str | int | None) or (
                    isinstance(value, float) and np.isfinite(value)
                )
                result["estimator"] = estimator_name
                result["value"] = value if is_json_value else repr(value)
        keys = "best scoring protocol level parameter failures notes"
        return {key: getattr(self, key) for key in keys.split()} | {
            "n_rows": self[self.best].n_rows,
            "baseline": self[self.best].baseline,
            "results": results,
        }

    def __repr__(self) -> str:
        return "\n".join([*self.summary(), self._get_display_table().to_string(), *self.notes])

    def _repr_html_(self) -> str:
        return format_html([*self.summary(), *self.notes], self._get_display_table())

    def _get_display_table(self) -> pd.DataFrame:
        columns = [self.scoring, "difference", "difference_low", "difference_high", "fit_seconds"]
        return self.table[columns].round(4)

    def _get_score(self, name: str) -> float:
        return float(getattr(self[name], self.scoring))

    def _compute_difference(
        self, first: str, second: str, level: float
    ) -> tuple[float, tuple[float, float]]:
        if first == second:
            return 0.0, (0.0, 0.0)
        truth = self[first]._ground_truth
        differences = self[first]._sample_scores - self[second]._sample_scores
        weights = truth.compute_weights(balanced=self.scoring == "balanced_accuracy")
        difference = float(np.average(differences, weights=weights))
        return difference, truth.compute_paired_interval(differences, weights, level)


def _compute_pairwise_level(level: float, n_estimators: int) -> float:
    """Return the level of each interval at which those of all pairs hold jointly at ``level``."""
    if n_estimators <= 2:
        return level
    # Half the range of normal scores is the argument of erf for the difference of two of them.
    return math.erf(studentized_range.ppf(level, n_estimators, np.inf) / 2)


def compare(
    estimators: Any,
    X: Any,
    y: Any,
    *,
    sweep: Mapping[str, Iterable[Any]] | None = None,
    scoring: str = "accuracy",
    cv: Any = None,
    holdout: float | None = None,
    test: tuple[Any, ...] | None = None,
    groups: ArrayLike | None = None,
    repeats: int = 1,
    level: float = 0.95,
    n_jobs: int | None = None,
    random_state: Any = 0,
) -> Comparison:
    """Test several classifiers on the same splits, and compare them by paired differences.

    An estimator that raises is listed in the result's ``failures``, and the others continue.
    Leading steps that adjacent pipelines have in common are fitted once for each split; their
    time counts for each pipeline.

    Parameters
    ----------
    estimators : dict of name to classifier, list of classifiers, or classifier
        Any classifiers with scikit-learn's interface. They are not modified.
    X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
        The samples, or a sequence of n_samples images.
    y : array-like of shape (n_samples,)
        Class labels: strings or numbers. A class may have a single sample.
    sweep : dict of one parameter name to its values, optional
        Test each estimator that has the parameter at every value, and the others once. In a
        pipeline, the step prefix may be omitted if only one step has the parameter.
    scoring : {"accuracy", "balanced_accuracy"}, default="accuracy"
        The score by which estimators are ranked and compared.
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
    n_jobs : int, optional
        The number of processes that run splits. separa's estimators already use every core.
    random_state : int, RandomState or None, default=0
        The seed of the splits.

    Returns
    -------
    Comparison
        A table of scores, times and paired differences with confidence intervals, and each
        estimator's full evaluation.

    See Also
    --------
    evaluate : Estimate the accuracy of one classifier.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from separa import GaussianClassifier, KNNClassifier, compare
    >>> models = {"gaussian": GaussianClassifier(), "knn": KNNClassifier()}
    >>> compare(models, *load_wine(return_X_y=True), sweep={"n_neighbors": [1, 5]}).best
    'gaussian'
    """
    check_value("level", level, FRACTION)
    scoring = check_value("scoring", scoring, StringOptions("accuracy", "balanced_accuracy"))
    candidates, parameter = _name_estimators(estimators), None
    swept: dict[str, tuple[str, Any]] = {}
    if sweep is not None:
        candidates, parameter, swept = _expand_sweep(candidates, sweep)
    plan = make_split_plan(
        list(candidates.values()),
        X,
        y,
        cv=cv,
        holdout=holdout,
        test=test,
        groups=groups,
        repeats=repeats,
        random_state=random_state,
    )
    truth, results = GroundTruth(plan), compute_fold_predictions(candidates, plan, n_jobs)
    errors = {name: error for name, error in results.items() if isinstance(error, Exception)}
    if len(errors) == len(results):
        raise next(iter(errors.values()))
    evaluations = {
        name: Evaluation(name, truth, predictions, level)
        for name, predictions in results.items()
        if not isinstance(predictions, Exception)
    }
    failures = {name: _format_failure(error) for name, error in errors.items()}
    return Comparison(evaluations, failures, scoring, parameter, swept)


def _format_failure(error: Exception) -> str:
    """Return the message, after the exception's type unless it reports invalid input."""
    return str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"


def _name_estimators(estimators: Any) -> dict[str, Any]:
    if isinstance(estimators, Mapping):
        pairs = list(estimators.items())
    else:
        items = estimators if isinstance(estimators, list | tuple) else [estimators]
        pairs = [
            item if isinstance(item, tuple) else (get_estimator_name(item), item) for item in items
        ]
    if not pairs:
        raise ValueError(
            "Expected at least 1 classifier in estimators; there is nothing to compare."
        )
    for _, estimator in pairs:
        check_classifier(estimator)
    names = deduplicate_names([str(name) for name, _ in pairs])
    return dict(zip(names, [estimator for _, estimator in pairs], strict=True))


def _expand_sweep(
    estimators: dict[str, Any], sweep: Any
) -> tuple[dict[str, Any], str, dict[str, tuple[str, Any]]]:
    """Return the candidates, the parameter's name, and each swept candidate's origin and value."""
    if not isinstance(sweep, Mapping) or len(sweep) != 1:
        raise ValueError(f"sweep must name one parameter, as in {{'p': [1, 2]}}; got {sweep!r}.")
    [(parameter, given)] = sweep.items()
    if isinstance(given, str) or not np.iterable(given) or not (values := list(given)):
        raise ValueError(f"sweep needs a list of values for {parameter}; got {given!r}.")
    # The repr of a fitted estimator has several lines, which do not belong in a label.
    values = [clone(value) if isinstance(value, Estimator) else value for value in values]
    factories, available = {}, set[str]()
    for name, estimator in estimators.items():
        parameters = estimator.get_params(deep=True)
        available.update(key.rpartition("__")[2] for key in parameters)
        nested_keys = [key for key in parameters if key.endswith(f"__{parameter}")]
        keys = [parameter] if parameter in parameters else nested_keys
        if len(keys) > 1:
            raise ValueError(f"{name} has several {parameter}; sweep one of: {', '.join(keys)}.")
        if keys:
            factories[name] = partial(_clone_with_parameter, estimator, keys[0])
    if not factories:
        names = ", ".join(sorted(available))
        raise ValueError(f"No estimator has a parameter {parameter!r}. They have: {names}.")
    candidates, swept = expand_sweep(estimators, parameter.rpartition("__")[2], values, factories)
    return candidates, parameter, swept


def _clone_with_parameter(estimator: Any, key: str, value: Any) -> Any:
    return clone(estimator).set_params(**{key: value})
