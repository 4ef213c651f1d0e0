"""The base class of the feature selectors, which records why each feature was kept or dropped."""

from difflib import get_close_matches
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.feature_selection import SelectorMixin
from sklearn.utils.validation import check_is_fitted
lazy import pandas as pd

from separa._base.column_names import align_column_names
from separa._base.constraints import IntegerRange, StringOptions, fitted
from separa._base.dispatch import dispatch_rows
from separa._base.display import describe_columns
from separa._base.estimator import Estimator, estimator
from separa._base.validation import check_multiple_classes, get_input_names
from separa._runtime.arguments import format_argument
from separa._runtime.arrays import BoolArray, FloatArray, IntArray, LabelArray
from separa._runtime.threads import split_range
from separa.selection.criteria.base import FeatureCovariances

N_FEATURES_CONSTRAINTS = IntegerRange(1), StringOptions("auto")
SELECTION_REASONS = {
    "kept": "selected",
    "redundant": "similar to a selected feature",
    "surplus": "not needed given the selected features",
    "irrelevant": "below the relevance threshold",
    "constant": "zero variance",
    "excluded": "excluded by the user",
}
# The absolute correlation at which a selected feature makes another redundant.
MIN_REDUNDANT_CORRELATION = 0.9


def resolve_column_indices(selector: Any, parameter: str, columns: Any) -> IntArray:
    """Convert column names, indices or a boolean mask to distinct indices, in the given order."""
    if columns is None:
        return np.empty(0, np.intp)
    d, argument = selector.n_features_in_, format_argument(parameter)
    entries: list[Any] = [columns] if np.isscalar(columns) else list(columns)
    if entries and all(isinstance(entry, bool | np.bool_) for entry in entries):
        if len(entries) != d:
            raise ValueError(f"A mask as {argument} must have length {d}; got {len(entries)}.")
        return np.flatnonzero(entries)
    names = {name: j for j, name in enumerate(getattr(selector, "feature_names_in_", ()))}
    indices = []
    for entry in entries:
        if isinstance(entry, str):
            if entry not in names:
                hint = "Check the spelling" if names else "X has no column names, so use indices"
                if matches := get_close_matches(entry, names, n=1):
                    hint += f"; the nearest is {matches[0]!r}"
                raise ValueError(f"{argument} names {entry!r}, which is not a column. {hint}.")
            indices.append(names[entry])
        elif isinstance(entry, int | np.integer) and 0 <= entry < d:
            indices.append(int(entry))
        else:
            expected = f"column names, or indices from 0 to {d - 1}"
            raise ValueError(f"{argument} must contain {expected}; got {entry!r}.")
    return np.array(list(dict.fromkeys(indices)), np.intp)


@estimator
class Selector(SelectorMixin, Estimator):
    """A scikit-learn feature selector that records the status of each feature.

    Attributes
    ----------
    selected_ : ndarray of shape (n_selected,)
        The indices of the selected columns, by descending importance.
    scores_ : ndarray of shape (n_features_in_,)
        The univariate score of each feature, which ``score_name`` names.
    reasons_ : ndarray of shape (n_features_in_,)
        The status of each feature: "kept", "redundant", "surplus" (relevant, but not needed),
        "irrelevant", "constant" or "excluded".
    redundant_with_ : ndarray of shape (n_features_in_,)
        The selected column that represents each redundant feature; -1 for the others.
    similarity_ : ndarray of shape (n_features_in_,)
        The similarity in [0, 1] of each redundant feature to its representative: their absolute
        correlation or, for FCBF, their symmetric uncertainty.
    """

    selected_: IntArray = fitted("int", "m", indexes="d")
    scores_: FloatArray = fitted("float", "d")
    reasons_: LabelArray = fitted("text", "d")
    redundant_with_: IntArray = fitted("int", "d")
    similarity_: FloatArray = fitted("float", "d")

    _needs_labels = True
    _dask_hint = "Use FisherSelector, PCASelector or SubsetSelector."

    @property
    def score_name(self) -> str:
        """The display name of ``scores_``."""
        return "Fisher score"

    def transform(self, X: ArrayLike) -> Any:
        """Reduce X to the selected columns.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The samples.

        Returns
        -------
        array-like of shape (n_samples, n_selected)
            The selected columns, in their original order.
        """
        return super().transform(align_column_names(self, X))

    @dispatch_rows
    def inverse_transform(self, X: ArrayLike) -> Any:
        """Restore the original number of columns, with zeros in the dropped ones.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_selected)
            The selected columns, as `transform` returns them.

        Returns
        -------
        array-like of shape (n_samples, n_features)
            X with a column of zeros for each dropped feature.
        """
        return super().inverse_transform(X)

    def explain(self) -> pd.DataFrame:
        """Tabulate the score and the status of each feature.

        Returns
        -------
        DataFrame of shape (n_features, 4)
            The columns "score", "reason", "redundant_with" (a feature name) and "similarity",
            indexed by feature name. The selected features come first, in the order of
            ``selected_``, and then the others by descending score.
        """
        names = self._get_feature_names()
        by_score = np.argsort(-self.scores_, kind="stable")
        order = np.concatenate([self.selected_, by_score[~self.get_support()[by_score]]])
        is_redundant = self.redundant_with_ >= 0
        columns = {
            "score": self.scores_,
            "reason": self.reasons_,
            "redundant_with": np.where(is_redundant, names[self.redundant_with_], np.array(None)),
            "similarity": np.where(is_redundant, self.similarity_, np.nan),
        }
        return pd.DataFrame(columns, pd.Index(names, name="feature")).iloc[order]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = self._needs_labels
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _get_fitted_values(self) -> dict[str, Any]:
        return describe_columns(self, self.selected_) if hasattr(self, "selected_") else {}

    def _get_support_mask(self) -> BoolArray:
        check_is_fitted(self, "selected_")
        mask = np.zeros(self.n_features_in_, bool)
        mask[self.selected_] = True
        return mask

    def _get_feature_names(self) -> LabelArray:
        check_is_fitted(self, "selected_")
        return get_input_names(self)

    def _build_derived_state(self) -> None:
        if len(set(self.selected_.tolist())) != len(self.selected_):
            raise ValueError(f"selected_ must not contain duplicates; got {self.selected_}.")
        low, high, d = self.redundant_with_.min(), self.redundant_with_.max(), len(self.scores_)
        if not -1 <= low <= high < d:
            raise ValueError(f"redundant_with_ must be in [-1, {d - 1}]; got {low} to {high}.")

    def _validate_selection_input(
        self, X: ArrayLike, y: ArrayLike | None
    ) -> tuple[FloatArray, IntArray]:
        X, classes, y_encoded = self._validate_labeled_input(X, y)
        check_multiple_classes(classes, type(self).__name__)
        return X, y_encoded

    def _resolve_n_features(self, n_features: int | str) -> int | None:
        """Return the requested number of features, or None for "auto"."""
        if isinstance(n_features, str):
            return None
        if n_features > self.n_features_in_:
            argument, d = format_argument("n_features", n_features), self.n_features_in_
            raise ValueError(f"{argument} is too many: X has {d} feature(s). Use at most {d}.")
        return int(n_features)

    def _set_selection(
        self, selected: IntArray, scores: FloatArray, reason: str, is_varying: BoolArray
    ) -> None:
        """Store the selection. Each non-constant dropped feature gets the status ``reason``."""
        self.selected_, self.scores_ = np.asarray(selected, np.intp), scores
        self.reasons_ = np.array(["constant", reason], "U10").take(is_varying)
        self.reasons_[self.selected_] = "kept"
        self.redundant_with_ = np.full(len(scores), -1)
        self.similarity_ = np.zeros(len(scores))

    def _mark_redundant(
        self, features: IntArray, representatives: IntArray, similarities: FloatArray
    ) -> None:
        """Mark dropped features as redundant with their ``representatives``."""
        self.reasons_[features] = "redundant"
        self.redundant_with_[features] = representatives
        self.similarity_[features] = similarities

    def _mark_correlated_redundant(
        self,
        covariances: FeatureCovariances,
        min_correlation: float,
        columns: IntArray | None = None,
    ) -> None:
        """Mark as redundant each surplus feature that reaches ``min_correlation`` with a kept one.

        ``covariances`` covers ``columns`` (by default all), which are sorted and include the kept.
        """
        columns = np.arange(self.n_features_in_) if columns is None else columns
        kept = columns.searchsorted(self.selected_)
        best = np.full(len(columns), np.inf)  # finite for the features that earlier blocks marked
        block_size = 2**21 // (len(columns) * len(covariances.part_weights))
        for block in split_range(len(kept), block_size):
            correlations = np.abs(covariances.compute_correlations(kept[block]))
            correlations[:, kept] = -1
            maxima = correlations.max(axis=0)
            if not len(similar := (maxima >= min_correlation - 1e-12).nonzero()[0]):
                continue
            features, maxima = columns[similar], np.minimum(maxima[similar], 1)
            nearest = self.selected_[block][correlations.take(similar, axis=1).argmax(axis=0)]
            is_closer = (self.reasons_[features] == "surplus") | (maxima > best[similar])
            best[similar[is_closer]] = maxima[is_closer]
            self._mark_redundant(features[is_closer], nearest[is_closer], maxima[is_closer])
