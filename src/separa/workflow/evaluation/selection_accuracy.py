"""Compare the held-out accuracy of a feature selection with that of all features."""

from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.utils.validation import has_fit_parameter

from separa._base.validation import encode_labels
from separa._engine.calibration import DEFAULT_INVERSE_TEMPERATURE
from separa._runtime.arrays import LabelArray
from separa.selection.multivariate import FoldLossScorer, compute_reference_logits
from separa.selection.validation import (
    SelectionFold,
    build_selection_folds,
    compute_balancing_weights,
    prepare_groups,
    sample_folds,
    sample_reference_rows,
)
from separa.workflow.evaluation.cross_validation import evaluate
from separa.workflow.evaluation.results import Evaluation

# Beyond twice this many rows, this many are held out once, so the selector is refitted only once.
_SELECTION_HOLDOUT_ROWS = 5000
_N_REFERENCE_FOLDS = 5


class SelectionAccuracy(NamedTuple):
    """The evaluations with and without the selector, on the same splits."""

    selected: Evaluation
    all_features: Evaluation


def evaluate_selection(
    selector: Any,
    X: pd.DataFrame,
    y: ArrayLike,
    groups: ArrayLike | None = None,
    random_state: int = 0,
) -> SelectionAccuracy:
    """Evaluate a reference classifier on the selector's subset, and on all of X's columns.

    The selector and the choice of classifier are refitted on each split's training rows, so
    neither accuracy is optimistically biased.

    Parameters
    ----------
    selector : estimator
        A feature selector with ``get_support``. It is not modified.
    X : DataFrame of shape (n_samples, n_features)
        Numeric features.
    y : array-like of shape (n_samples,)
    groups : array-like of shape (n_samples,), optional
        No group is on both sides of a split.
    random_state : int, default=0
        The seed of the splits.

    Returns
    -------
    SelectionAccuracy
    """
    X = X.copy(deep=False)
    X.attrs["keep"] = X.columns.tolist()  # these are features already: none is an identifier
    holdout = _SELECTION_HOLDOUT_ROWS / len(X) if len(X) > 2 * _SELECTION_HOLDOUT_ROWS else None
    options: dict[str, Any] = {"groups": groups, "holdout": holdout, "random_state": random_state}
    return SelectionAccuracy(
        evaluate(_ReferenceClassifier(selector), X, y, name="the selected features", **options),
        evaluate(_ReferenceClassifier(None), X, y, name="all features", **options),
    )


class _ReferenceClassifier(ClassifierMixin, BaseEstimator):
    """An optional selector, then regularized LDA or k-NN, chosen by inner cross-validation."""

    def __init__(self, selector: Any) -> None:
        self.selector = selector

    def fit(self, X: pd.DataFrame, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        self.classes_, y_encoded = encode_labels(y, len(X))
        if groups is not None and len(pd.unique(np.asarray(groups))) < 2:
            groups = None  # a single training group cannot be split
        self.support_ = np.ones(X.shape[1], bool)
        if self.selector is not None:
            fit_params = {"groups": groups} if has_fit_parameter(self.selector, "groups") else {}
            self.support_ = clone(self.selector).fit(X, y, **fit_params).get_support()
        self.X_, self.y_encoded_ = X.to_numpy(np.float64)[:, self.support_], y_encoded
        self.model_index_, self.inverse_temperature_ = -1, DEFAULT_INVERSE_TEMPERATURE
        if self.support_.any():
            group_ids = prepare_groups(groups, self.X_, y_encoded, requires_holdout=False)
            folds = build_selection_folds(_N_REFERENCE_FOLDS, self.X_, y_encoded, group_ids)
            if folds := sample_folds(folds):
                logits = [compute_reference_logits(fold) for fold in folds]
                scores = FoldLossScorer(folds, group_ids).score_models(logits)
                self.model_index_ = int(np.argmin([score.loss for score in scores]))
                self.inverse_temperature_ = scores[self.model_index_].inverse_temperature
        return self

    def predict(self, X: pd.DataFrame) -> LabelArray:
        counts = np.bincount(self.y_encoded_)
        if not self.support_.any():
            return self.classes_[np.full(len(X), counts.argmax())]
        sample = sample_reference_rows(self.y_encoded_, self.X_.shape[1])
        X_stacked = np.vstack([self.X_[sample], X.to_numpy(np.float64)[:, self.support_]])
        train, test = np.split(np.arange(len(X_stacked)), [len(sample)])
        fold = SelectionFold(X_stacked, np.pad(self.y_encoded_[sample], (0, len(X))), train, test)
        logits = self.inverse_temperature_ * compute_reference_logits(fold)[self.model_index_]
        # The logits weight the classes equally; accuracy needs their actual frequencies.
        return self.classes_[(logits - np.log(compute_balancing_weights(counts))).argmax(axis=1)]
