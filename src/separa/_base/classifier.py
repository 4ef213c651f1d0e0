"""The base of every classifier: class priors, misclassification costs and rejection."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin
lazy import pandas as pd

from separa._backends.dask.arrays import sum_class_weights
from separa._backends.dask.inputs import DaskInput
from separa._base.constraints import (
    ARRAY,
    MAPPING,
    NONE,
    Constraint,
    RealRange,
    StringOptions,
    fitted,
    parameter,
)
from separa._base.dispatch import dispatch_accuracy, dispatch_query, run_query
from separa._base.estimator import Estimator, IndexEstimator, estimator
from separa._base.validation import check_weights, convert_string_dtype
from separa._runtime.arguments import format_argument
from separa._runtime.arrays import BoolArray, FloatArray, IntArray, LabelArray

# Probabilities under the model's own priors, and a mask of the rows where the method abstains.
type Posteriors = tuple[FloatArray, BoolArray | None]

_LABEL_CONSTRAINT = Constraint("a string or a number", np.isscalar)


@estimator
class Classifier(ClassifierMixin, Estimator):
    """The conversion of a subclass's posteriors to probabilities and decisions.

    Parameters
    ----------
    priors : "uniform", array-like of shape (n_classes,) or dict, optional
        The class priors in deployment, if they differ from those of the training set.
    costs : array-like of shape (n_classes, n_classes), optional
        ``costs[i, j]`` is the cost of predicting class j when the true class is i, in the order
        of ``classes_`` or by a data frame's labels. ``predict`` then minimizes the expected cost.
    reject_label : str or number, optional
        The prediction where the classifier abstains, or where the highest probability is below
        ``reject_threshold``. Without it, ``predict`` always returns a class.
    reject_threshold : float in [0, 1], optional
        The minimum probability to accept. Requires ``reject_label``.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted labels.
    class_shares_ : ndarray of shape (n_classes,)
        Each class's fraction of the training weight.
    """

    _: KW_ONLY
    priors: Any = parameter(None, NONE, StringOptions("uniform"), ARRAY, MAPPING)
    costs: ArrayLike | None = parameter(None, NONE, ARRAY)
    reject_label: Any = parameter(None, NONE, _LABEL_CONSTRAINT)
    reject_threshold: float | None = parameter(None, NONE, RealRange(0, 1))

    classes_: LabelArray = fitted("label", "c")
    class_shares_: FloatArray = fitted("float", "c")

    @dispatch_query
    def predict_proba(self, X: ArrayLike) -> FloatArray:
        """Estimate the class probabilities of each sample.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            The samples. A Dask array or data frame gives a lazy Dask array.

        Returns
        -------
        ndarray of shape (n_queries, n_classes)
            The probabilities under ``priors``, in the order of ``classes_``.
        """
        return self._query_posteriors(X, self._get_probabilities)

    @dispatch_query
    def predict(self, X: ArrayLike) -> LabelArray:
        """Predict the class of each sample.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            The samples. A Dask array or data frame gives a lazy Dask array.

        Returns
        -------
        ndarray of shape (n_queries,)
            The most probable class or, with ``costs``, the class of minimum expected cost. A
            rejected sample has ``reject_label``.
        """
        if self.costs is None and self.reject_label is None and not isinstance(X, DaskInput):
            X = self._validate_predict_input(X)
            return self._get_output_labels()[self._predict_class_indices(X)]
        return self._query_posteriors(X, self._choose_labels)

    @dispatch_accuracy
    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Compute the accuracy of `predict`. A rejected sample counts as an error.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The test samples.
        y : array-like of shape (n_samples,)
            Their true labels.
        sample_weight : array-like of shape (n_samples,), optional
            Their non-negative weights.

        Returns
        -------
        float
            The weighted fraction of correct predictions.
        """
        if self.reject_label is None:
            return super().score(X, convert_string_dtype(y), sample_weight)
        # scikit-learn's metrics raise for a string reject label among numbers.
        is_correct = self.predict(X).astype(object) == np.asarray(y, dtype=object).ravel()
        return float(np.average(is_correct, weights=check_weights(sample_weight, len(is_correct))))

    def _fit_classes(
        self, X: ArrayLike, y: ArrayLike | None, sample_weight: ArrayLike | None = None
    ) -> tuple[FloatArray, IntArray, FloatArray | None]:
        """Validate all input and learn the classes. Return X, encoded labels and weights."""
        X, self.classes_, y_encoded = self._validate_labeled_input(X, y)
        weights = check_weights(sample_weight, len(X))
        totals = sum_class_weights(y_encoded, weights)
        self.class_shares_ = totals / totals.sum()
        # Invalid decision parameters should raise now, not in `predict`.
        self._get_requested_priors()
        self._get_cost_matrix()
        self._get_output_labels()
        return X, y_encoded, weights

    def _compute_posteriors(self, X: FloatArray) -> Posteriors:
        """Compute the posteriors of validated rows, under `_get_model_priors`."""
        raise NotImplementedError

    def _query_posteriors[Result](self, X: Any, finalize: Callable[[Posteriors], Result]) -> Result:
        """Validate X, and apply ``finalize`` to its posteriors."""
        return finalize(self._compute_posteriors(self._validate_predict_input(X)))

    def _predict_class_indices(self, X: FloatArray) -> IntArray:
        """Return the argmax of `predict_proba`. A subclass may compute it more directly."""
        return self._apply_priors(self._compute_posteriors(X)[0]).argmax(axis=1)

    def _get_probabilities(self, posteriors: Posteriors) -> FloatArray:
        return self._apply_priors(posteriors[0])

    def _choose_labels(self, posteriors: Posteriors) -> LabelArray:
        probabilities, abstains = self._apply_priors(posteriors[0]), posteriors[1]
        if (costs := self._get_cost_matrix()) is None:
            indices = probabilities.argmax(axis=1)
        else:
            indices = (probabilities @ costs).argmin(axis=1)
        if self.reject_label is not None:
            if self.reject_threshold is not None:
                indices[probabilities.max(axis=1) < self.reject_threshold] = len(self.classes_)
            if abstains is not None:
                indices[abstains] = len(self.classes_)
        return self._get_output_labels()[indices]

    def _get_model_priors(self) -> FloatArray:
        """Return the priors that `_compute_posteriors` assumes."""
        return self.class_shares_

    def _mask_zero_prior_classes(self, weights: FloatArray) -> FloatArray:
        """Zero the weight of each class whose prior is 0: it could make the others underflow."""
        priors = self._get_requested_priors()
        return weights if priors is None or not weights @ priors else weights * (priors > 0)

    def _apply_priors(self, posteriors: FloatArray) -> FloatArray:
        """Convert posteriors under the model's priors to those under ``priors``."""
        if (priors := self._get_requested_priors()) is None:
            return posteriors
        assumed = self._get_model_priors()
        joint = posteriors * np.divide(priors, assumed, np.zeros(len(priors)), where=assumed > 0)
        joint[~joint.any(axis=1)] = priors
        return joint / joint.sum(axis=1, keepdims=True)

    def _get_requested_priors(self) -> FloatArray | None:
        return None if self.priors is None else resolve_priors(self.priors, self.classes_)

    def _get_cost_matrix(self) -> FloatArray | None:
        return None if self.costs is None else resolve_costs(self.costs, self.classes_)

    def _get_output_labels(self) -> LabelArray:
        """Return the classes, then the reject label, in a dtype that converts none of them."""
        classes, label = self.classes_, self.reject_label
        if label is None:
            if self.reject_threshold is not None:
                threshold, required = map(format_argument, ("reject_threshold", "reject_label"))
                raise ValueError(f"{threshold} needs a {required} for the rejected samples.")
            return classes
        if label in classes.tolist():
            argument = format_argument("reject_label", label)
            raise ValueError(f"{argument} is one of the classes; choose another label.")
        if np.asarray(label).dtype.kind == classes.dtype.kind:
            return np.append(classes, label)
        return np.array([*classes.tolist(), label], dtype=object)


@estimator
class IndexClassifier(Classifier, IndexEstimator):
    """A classifier whose posteriors come from one index query, in the steps of `run_query`."""

    def _reduce_queries(self, queries: FloatArray) -> Any:
        """Pass the queries to the index, and return its result unchanged: it may be lazy."""
        raise NotImplementedError

    def _finalize_posteriors(self, reduced: Any) -> Posteriors:
        """Convert a result of `_reduce_queries` to posteriors."""
        raise NotImplementedError

    def _compute_posteriors(self, X: FloatArray) -> Posteriors:
        return self._finalize_posteriors(self._reduce_queries(self._transform_for_metric(X)))

    def _query_posteriors[Result](self, X: Any, finalize: Callable[[Posteriors], Result]) -> Result:
        finalize_query = partial(_compose_steps, self._finalize_posteriors, finalize)
        return run_query(X, self._validate_queries, self._reduce_queries, finalize_query)


def resolve_priors(priors: Any, classes: LabelArray) -> FloatArray:
    """Convert the ``priors`` parameter to the normalized prior of each of ``classes``."""
    values = priors
    if isinstance(priors, str):
        values = np.ones(len(classes))
    elif hasattr(priors, "keys"):  # a dict or a pandas Series
        if set(priors.keys()) != set(classes.tolist()):
            raise ValueError(
                f"{format_argument('priors')} must name exactly the classes {classes.tolist()}; "
                f"got {list(priors.keys())}."
            )
        values = [priors[label] for label in classes.tolist()]
    values = np.asarray(values, dtype=np.float64)
    if values.shape != classes.shape or not (values.min() >= 0 and 0 < values.sum() < np.inf):
        raise ValueError(
            f"{format_argument('priors')} must be {len(classes)} numbers, one for each class in "
            f"sorted order, none negative and not all zero; got {priors!r}."
        )
    return values / values.sum()


def resolve_costs(costs: Any, classes: LabelArray) -> FloatArray:
    """Return the cost matrix, with a row for each true class and a column for each prediction."""
    n_classes = len(classes)
    if hasattr(costs, "columns"):
        costs = _align_cost_frame(costs, classes.tolist())
    matrix = np.asarray(costs, dtype=np.float64)
    if matrix.shape != (n_classes, n_classes) or not np.isfinite(matrix).all():
        raise ValueError(
            f"{format_argument('costs')} must be a finite {n_classes} × {n_classes} matrix, a row "
            f"for each true class and a column for each prediction; got shape {matrix.shape}."
        )
    return matrix


def is_argmax_classifier(model: object) -> bool:
    """Test whether ``predict`` is the argmax of ``predict_proba``, which saves a second pass."""
    if not isinstance(model, Classifier) or type(model).predict is not Classifier.predict:
        return False
    return model.costs is None and model.reject_label is None


def has_encoded_classes(model: object, n_classes: int) -> bool:
    """Test whether ``model`` is a `Classifier` whose labels are in ``range(n_classes)``."""
    if not isinstance(model, Classifier) or model.classes_.dtype.kind != "i":
        return False
    return bool(np.isin(model.classes_, np.arange(n_classes)).all())


def _align_cost_frame(frame: Any, classes: list[Any]) -> Any:
    axes = {"index": getattr(frame, "index", ()), "columns": frame.columns}
    if all(isinstance(a, pd.RangeIndex) and set(classes).isdisjoint(a) for a in axes.values()):
        return frame  # unlabeled, as pd.DataFrame(matrix) is
    for name, labels in axes.items():
        if len(labels) != len(classes) or set(labels) != set(classes):
            raise ValueError(
                f"The {name} of costs must be the classes {classes}, in any order; got "
                f"{list(labels)}. Correct the labels, or pass an array in the order of the classes."
            )
    return frame.reindex(index=classes, columns=classes)


def _compose_steps[Result](
    first: Callable[[Any], Posteriors], second: Callable[[Posteriors], Result], reduced: Any
) -> Result:
    return second(first(reduced))
