"""The stability of a feature selection under resampling."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone
from sklearn.utils.validation import has_fit_parameter

from separa._backends.dask.inputs import is_dask
from separa._base.constraints import IntegerRange, check_value
from separa._base.dispatch import reject_dask_input
from separa._base.validation import encode_labels, take_rows
from separa._engine.scatter.statistics import split_indices_by_class
from separa._runtime import progress
from separa._runtime.arrays import FloatArray
from separa.selection.validation import prepare_groups

_RESAMPLE_FRACTION = 0.8


def selection_frequencies(
    selector: Any,
    X: Any,
    y: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    *,
    n_resamples: int = 20,
    random_state: int | None = 0,
) -> FloatArray:
    """Compute the fraction of resamples in which each feature is selected.

    Parameters
    ----------
    selector : estimator
        A feature selector with ``get_support``. A clone is fitted to each resample.
    X : array-like of shape (n_samples, n_features)
        The samples.
    y : array-like of shape (n_samples,), optional
        The class labels, if the selector requires them.
    groups : array-like of shape (n_samples,) or False, optional
        Group ids. Groups are drawn whole, and passed to the selector if its ``fit`` accepts them.
        By default, near-duplicate samples form groups; False disables that.
    n_resamples : int, default 20
        The number of resamples.
    random_state : int or None, default 0
        The seed of the resampling.

    Returns
    -------
    ndarray of shape (n_features,)
        The selection frequencies, in [0, 1].

    Notes
    -----
    Each resample has 80% of the samples of every class, or 80% of the groups whose first sample is
    in that class. Sampling is without replacement, because a duplicated sample would be its own
    nearest neighbor.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from separa import FisherSelector
    >>> from separa.selection.stability import selection_frequencies
    >>> selection_frequencies(FisherSelector(2), *load_iris(return_X_y=True)).tolist()
    [0.0, 0.0, 1.0, 1.0]
    """
    check_value("n_resamples", n_resamples, IntegerRange(1))
    if is_dask(X):
        reject_dask_input("selection_frequencies", "Fit the selector on subsets of the partitions.")
    n_samples, rng = len(X), np.random.default_rng(random_state)
    y_encoded = np.zeros(n_samples, np.intp) if y is None else encode_labels(y, n_samples)[1]
    group_ids = prepare_groups(groups, np.asarray(X), y_encoded)
    passes_groups = group_ids is not None and has_fit_parameter(selector, "groups")
    group_ids = np.arange(n_samples) if group_ids is None else group_ids
    group_classes = y_encoded[np.unique(group_ids, return_index=True)[1]]
    strata = split_indices_by_class(group_classes, int(y_encoded.max()) + 1)
    masks = []
    with progress.track_task("Resampling", n_resamples) as advance:
        for _ in range(n_resamples):
            drawn = [rng.permutation(s)[: max(1, int(_RESAMPLE_FRACTION * len(s)))] for s in strata]
            indices = np.flatnonzero(np.isin(group_ids, np.concatenate(drawn)))
            fit_params = {"groups": group_ids[indices]} if passes_groups else {}
            labels = None if y is None else np.ravel(y)[indices]
            with progress.use_display(None):
                fitted = clone(selector).fit(take_rows(X, indices), labels, **fit_params)
            masks.append(fitted.get_support())
            advance(1)
    return np.mean(masks, axis=0)
