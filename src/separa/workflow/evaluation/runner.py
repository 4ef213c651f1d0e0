"""Fit a clone of each estimator on every split, and record its predictions.

Image features are extracted once, and common leading steps of pipelines are fitted once per split.
"""

import pickle
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass
from itertools import groupby, pairwise, takewhile
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn import get_config
from sklearn.base import clone
from sklearn.dummy import DummyClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags
from sklearn.utils.parallel import Parallel, delayed

from separa._base.classifier import is_argmax_classifier, resolve_costs, resolve_priors
from separa._runtime import progress
from separa._runtime.arrays import BoolArray, FloatArray, IntArray, LabelArray
from separa.images.hu import HuMoments
from separa.images.pixels import Pixels
from separa.preprocessing.ranges import suspend_input_checks
from separa.workflow.evaluation.data import take_samples
from separa.workflow.evaluation.splits import SplitPlan, get_group_keywords

type StepKeys = tuple[bytes, ...]
type _EstimatorBatch = dict[str, tuple[Any, StepKeys]]
type _Results = dict[str, FoldPredictions | Exception]


def restrict_to_classes(estimator: Any, classes: LabelArray, is_present: BoolArray) -> Any:
    """Return the estimator with nested priors and costs reduced to ``classes[is_present]``.

    The given estimator is not changed.
    """
    changes: dict[str, Any] = {}
    for key, value in estimator.get_params(deep=True).items():
        if value is None or isinstance(value, str):
            continue
        try:
            match key.rpartition("__")[2]:
                case "priors" | "class_prior":
                    priors = resolve_priors(value, classes)[is_present]
                    priors = priors if priors.any() else np.ones(len(priors))
                    changes[key] = priors / priors.sum()
                case "costs":
                    changes[key] = resolve_costs(value, classes)[np.ix_(is_present, is_present)]
        except TypeError, ValueError:
            # Either it is invalid, which fit reports, or a wrapper gives the step other classes.
            continue
    return clone(estimator).set_params(**changes) if changes else estimator


def check_not_frozen(name: str, estimator: Any) -> None:
    """Raise ValueError if ``estimator`` holds a frozen estimator that learns from labels.

    Frozen unsupervised steps, such as a scaler or an embedding, are accepted: they hold no labels.
    """
    for frozen in _walk_estimators(estimator):
        if not isinstance(frozen, FrozenEstimator):
            continue
        for inner in filter(_is_supervised, _walk_estimators(frozen.estimator)):
            raise ValueError(
                f"{name!r} holds a {type(inner).__name__} inside FrozenEstimator. It is not "
                "refitted for each split, so it may have learned the labels of the test rows. "
                "Pass rows that it was not fitted to as test=(X_test, y_test), or remove "
                "FrozenEstimator."
            )


def _walk_estimators(value: Any) -> Iterator[Any]:
    """Yield every nested estimator, including those in parameter grids and frozen estimators."""
    if hasattr(value, "get_params") and not isinstance(value, type):
        yield value
        value = value.get_params(deep=False)
    if isinstance(value, Mapping):
        value = list(value.values())
    for item in value if isinstance(value, list | tuple) else ():
        yield from _walk_estimators(item)


def _is_supervised(estimator: Any) -> bool:
    if not hasattr(estimator, "__sklearn_tags__"):
        return hasattr(estimator, "predict")
    tags = get_tags(estimator)
    # SelectKBest and its relatives score against y, though their tags call it optional.
    return tags.target_tags.required or hasattr(estimator, "score_func")


def has_image_feature_step(estimator: Any) -> bool:
    """Return whether a pipeline's first step computes features from each image independently."""
    return isinstance(estimator, Pipeline) and type(estimator[0]) in (HuMoments, Pixels)


class ImageFeatureCache:
    """The features of a plan's images under the most recently requested step.

    The step is still fitted to each split's training images. Its output is reused only while its
    fitted state is the same, so the result equals that of running it every time.
    """

    def __init__(self, plan: SplitPlan) -> None:
        self._plan, self._state, self._features = plan, "", (None, None)

    def compute_features(self, step: Any, train: IntArray) -> tuple[Any, Any]:
        """Return the features of all training images, and of all test images."""
        training, testing = self._plan.training.X, self._plan.testing.X
        step = clone(step).fit(take_samples(training, train))
        if (state := repr((type(step), vars(step)))) != self._state:
            features = step.transform(training)
            self._features = features, features if testing is training else step.transform(testing)
            self._state = state
        return self._features


@dataclass(frozen=True)
class TransformedSplit:
    """A split's training and test data after some steps, and the time that those steps took."""

    train: Any
    test: Any
    fit_seconds: float = 0
    predict_seconds: float = 0

    def copy(self) -> TransformedSplit:
        """Copy the data for a step that may overwrite its input."""
        train, test = (deepcopy(X) if hasattr(X, "shape") else X for X in (self.train, self.test))
        return TransformedSplit(train, test, self.fit_seconds, self.predict_seconds)


def find_shared_prefixes(estimators: Mapping[str, Any]) -> dict[str, StepKeys]:
    """Return the keys of the leading steps that each estimator shares with an adjacent one."""
    shared: dict[str, StepKeys] = dict.fromkeys(estimators, ())
    if len(estimators) > 1 and not get_config()["enable_metadata_routing"]:
        keys = {name: _compute_step_keys(estimator) for name, estimator in estimators.items()}
        for first, second in pairwise(keys):
            pairs = zip(keys[first], keys[second], strict=False)
            shared[second] = tuple(key for key, _ in takewhile(lambda p: p[0] == p[1], pairs))
            shared[first] = max(shared[first], shared[second], key=len)
    return shared


class PipelinePrefixCache:
    """One split's data after each step of the most recently requested pipeline prefix.

    ``get_fit_params`` returns the keywords that a step's ``fit`` needs besides X and y.
    """

    def __init__(
        self, start: TransformedSplit, y: Any, get_fit_params: Callable[[Any], dict[str, Any]]
    ) -> None:
        self._y, self._get_fit_params = y, get_fit_params
        self._stages: dict[StepKeys, TransformedSplit] = {(): start}

    def apply_prefix(self, pipeline: Any, keys: StepKeys) -> TransformedSplit:
        """Return the data after the pipeline's leading steps, which have the given keys."""
        self._stages = {k: stage for k, stage in self._stages.items() if k == keys[: len(k)]}
        for depth in range(len(self._stages) - 1, len(keys)):
            previous = self._stages[keys[:depth]]
            self._stages[keys[: depth + 1]] = self._apply_step(previous, pipeline[depth])
        return self._stages[keys].copy()

    def _apply_step(self, stage: TransformedSplit, step: Any) -> TransformedSplit:
        if not hasattr(step, "fit"):  # "passthrough"
            return stage
        stage, fit_params, step = stage.copy(), self._get_fit_params(step), clone(step)
        start = time.perf_counter()
        if hasattr(step, "fit_transform"):
            train = step.fit_transform(stage.train, self._y, **fit_params)
        else:
            train = step.fit(stage.train, self._y, **fit_params).transform(stage.train)
        fitted = time.perf_counter()
        test = step.transform(stage.test)
        predict_seconds = stage.predict_seconds + time.perf_counter() - fitted
        return TransformedSplit(train, test, stage.fit_seconds + fitted - start, predict_seconds)


def is_pairwise(estimator: Any) -> bool:
    """Return whether the columns of X are training samples, as with a precomputed kernel."""
    return hasattr(estimator, "__sklearn_tags__") and get_tags(estimator).input_tags.pairwise


def _compute_step_keys(estimator: Any) -> StepKeys:
    """Compute a key for each transformer, equal for steps with equal class and parameters."""
    if type(estimator) is not Pipeline or is_pairwise(estimator):
        return ()
    try:
        return tuple(pickle.dumps(clone(step, safe=False)) for _, step in estimator.steps[:-1])
    except pickle.PicklingError, AttributeError, TypeError:  # such as a lambda
        return ()


class _FitGroups(NamedTuple):
    values: LabelArray | None
    are_inferred: bool


@dataclass(frozen=True)
class FoldPredictions:
    """One estimator's predictions for a plan's test rows, concatenated over the splits.

    Attributes
    ----------
    y_pred : ndarray of shape (n_predictions,)
        Indices into the plan's classes, or ``n_classes`` for a rejected row.
    confidence : ndarray of shape (n_predictions,)
        The predicted class's probability, else its margin, else NaN.
    fit_seconds, predict_seconds : float
        Summed over the splits.
    """

    y_pred: IntArray
    confidence: FloatArray
    fit_seconds: float
    predict_seconds: float


def check_classifier(estimator: Any) -> None:
    """Raise ValueError unless ``estimator`` is an instance with a classifier's interface."""
    if isinstance(estimator, type):
        raise ValueError(f"Pass an estimator, not its class: {estimator.__name__}().")
    if missing := [m for m in ("fit", "predict", "get_params") if not hasattr(estimator, m)]:
        raise ValueError(
            "Expected a classifier, or a pipeline that ends in one, before X and y; got "
            f"{type(estimator).__name__}, which lacks {', '.join(missing)}."
        )
    kind = get_tags(estimator).estimator_type if hasattr(estimator, "__sklearn_tags__") else None
    if kind not in (None, "classifier"):
        raise ValueError(f"{type(estimator).__name__} is a {kind}; expected a classifier.")


def compute_fold_predictions(
    estimators: Mapping[str, Any], plan: SplitPlan, n_jobs: int | None
) -> _Results:
    """Fit and test each estimator on every split; return its predictions or its exception."""
    if plan.testing is plan.training:
        for name, estimator in estimators.items():
            check_not_frozen(name, estimator)
    keys, images = find_shared_prefixes(estimators), ImageFeatureCache(plan)
    title = f"Testing {next(iter(estimators))}" if len(estimators) == 1 else "Comparing"
    # Pipelines with a common first step run as one batch, so that they can share fitted steps.
    batches = groupby(estimators, lambda name: keys[name][:1] or name)
    results: _Results = {}
    with progress.track_task(title, len(estimators) * len(plan.test_indices)) as advance:
        for _, names in batches:
            batch = {name: (estimators[name], keys[name]) for name in names}
            results |= _run_estimator_batch(batch, plan, images, n_jobs, advance)
    return results


def _run_estimator_batch(
    batch: _EstimatorBatch,
    plan: SplitPlan,
    images: ImageFeatureCache,
    n_jobs: int | None,
    advance: Any,
) -> _Results:
    image_step, first_estimator = None, next(iter(batch.values()))[0]
    if has_image_feature_step(first_estimator):
        image_step = first_estimator[0]
        batch = {name: (model[1:], keys[1:]) for name, (model, keys) in batch.items()}
    y, classes = plan.training.y, plan.classes
    groups = _FitGroups(plan.training.groups, plan.training.inferred_grouping is not None)
    y_encoded, training_classes = plan.training.y_encoded, plan.training.classes
    completed: dict[str, list[FoldPredictions]] = {name: [] for name in batch}
    errors: dict[str, Exception] = {}

    # Folds come from one table, and image features have no units.
    check_input = plan.testing is not plan.training and image_step is None

    def iter_jobs() -> Iterator[Any]:
        for split in plan.iter_splits():
            is_present = np.bincount(y_encoded[split[0]], minlength=len(training_classes)) > 0
            X, X_test = plan.training.X, plan.testing.X
            remaining = {name: job for name, job in batch.items() if name not in errors}
            if not remaining:
                return
            if not is_present.all():
                remaining = {
                    name: (restrict_to_classes(model, training_classes, is_present), keys)
                    for name, (model, keys) in remaining.items()
                }
            if image_step is not None:
                X, X_test = images.compute_features(image_step, split[0])
            yield delayed(_run_split)(remaining, X, y, groups, X_test, split, classes, check_input)

    try:
        for results in Parallel(n_jobs, return_as="generator")(iter_jobs()):
            for name, result in results.items():
                if isinstance(result, Exception):
                    errors.setdefault(name, result)
                else:
                    completed[name].append(result)
            advance(len(batch))
    except Exception as error:  # from the images, or from a worker process
        return dict.fromkeys(batch, error)
    return {
        name: errors.get(name) or _concatenate_predictions(folds)
        for name, folds in completed.items()
    }


def _concatenate_predictions(folds: list[FoldPredictions]) -> FoldPredictions:
    return FoldPredictions(
        np.concatenate([fold.y_pred for fold in folds]),
        np.concatenate([fold.confidence for fold in folds]),
        sum(fold.fit_seconds for fold in folds),
        sum(fold.predict_seconds for fold in folds),
    )


def _run_split(
    batch: _EstimatorBatch,
    X: Any,
    y: LabelArray,
    groups: _FitGroups,
    X_test: Any,
    split: tuple[IntArray, IntArray],
    classes: LabelArray,
    check_input: bool,
) -> _Results:
    """Fit and test ``batch``. Encoders check ranges and warn only if ``check_input``."""
    train, test = split
    y, raw_split = y[train], TransformedSplit(take_samples(X, train), take_samples(X_test, test))

    def get_fit_params(step: Any) -> dict[str, Any]:
        if groups.values is None:
            return {}
        keywords = get_group_keywords(step, are_inferred=groups.are_inferred)
        return dict.fromkeys(keywords, groups.values[train])

    prefix_cache = PipelinePrefixCache(raw_split, y, get_fit_params)

    def fit_and_predict(estimator: Any, keys: StepKeys) -> FoldPredictions:
        data = raw_split
        if (y == y[0]).all():
            # Most classifiers reject a single class, although the prediction is trivial.
            estimator = DummyClassifier()
        elif len(batch) > 1:
            data, estimator = prefix_cache.apply_prefix(estimator, keys), estimator[len(keys) :]
        elif is_pairwise(estimator):
            kernels = [np.asarray(kernel)[:, train] for kernel in (data.train, data.test)]
            data = TransformedSplit(kernels[0], kernels[1])
        model, fit_params = clone(estimator), get_fit_params(estimator)
        start = time.perf_counter()
        model.fit(data.train, y, **fit_params)
        fitted = time.perf_counter()
        try:
            labels, confidence = _predict_with_confidence(model, data.test)
        except IndexError as error:  # scikit-learn's CategoricalNB on an unseen category
            raise ValueError(
                f"predict raised IndexError ({error}). If the model takes categories, one was "
                "not in the training rows: bin the values, or choose another classifier."
            ) from error
        predict_seconds = data.predict_seconds + time.perf_counter() - fitted
        fit_seconds = data.fit_seconds + fitted - start
        y_pred = _find_class_indices(labels, classes)
        return FoldPredictions(y_pred, confidence, fit_seconds, predict_seconds)

    results: _Results = {}
    with nullcontext() if check_input else suspend_input_checks():
        for name, job in batch.items():
            try:
                results[name] = fit_and_predict(*job)
            except Exception as error:  # the other estimators continue
                results[name] = error
    return results


def _predict_with_confidence(model: Any, X: Any) -> tuple[LabelArray, FloatArray]:
    """Return the predicted labels, and each one's probability or margin."""
    final_step = model
    while isinstance(final_step, Pipeline):
        final_step = final_step[-1]
    if is_argmax_classifier(final_step):
        probabilities = model.predict_proba(X)
        return model.classes_[probabilities.argmax(axis=1)], probabilities.max(axis=1)
    labels = np.asarray(model.predict(X)).ravel()
    if hasattr(model, "predict_proba"):
        probabilities = np.asarray(model.predict_proba(X))
        classes = np.asarray(getattr(model, "classes_", ()))
        # A rejected row gets the probability of the class that would have been predicted.
        choices = np.c_[probabilities[:, : len(classes)], probabilities.max(axis=1)]
        return labels, choices[np.arange(len(labels)), _find_class_indices(labels, classes)]
    if hasattr(model, "decision_function"):
        scores = np.asarray(model.decision_function(X)).reshape(len(labels), -1)
        if scores.shape[1] == 1:
            return labels, np.abs(scores[:, 0])
        if scores.shape[1] == len(getattr(model, "classes_", ())):
            scores = np.sort(scores, axis=1)
            return labels, scores[:, -1] - scores[:, -2]
    return labels, np.full(len(labels), np.nan)


def _find_class_indices(labels: LabelArray, classes: LabelArray) -> IntArray:
    """Return each label's index in ``classes``, or ``len(classes)`` if it is absent."""
    index_by_label = {label: index for index, label in enumerate(classes.tolist())}
    inverse, distinct = pd.factorize(labels, use_na_sentinel=False)
    indices = [index_by_label.get(label, len(index_by_label)) for label in distinct.tolist()]
    return np.array(indices)[inverse]
