"""The class separability of a set of features."""

from itertools import combinations
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_array

from separa._backends.dask.inputs import is_dask, open_dask_input
from separa._base.constraints import check_value
from separa._base.dispatch import reject_dask_input
from separa._base.partitions import read_partitions
from separa._base.validation import check_multiple_classes, encode_labels
from separa._engine.scatter.statistics import CovarianceType
from separa._runtime import progress
from separa._runtime.arguments import format_argument
from separa._runtime.arrays import FloatArray, IntArray, LabelArray
from separa.selection.criteria.base import CriterionOptions
from separa.selection.criteria.registry import (
    CRITERIA,
    CRITERION_CONSTRAINTS,
    CRITERION_OPTION_CONSTRAINTS,
    compute_criterion_data,
    resolve_criterion_spec,
)
from separa.selection.search.sequential import check_criterion_defined
from separa.selection.validation import SELECTION_CV_CONSTRAINTS, prepare_groups


def get_criterion_covariance_type(criterion: Any) -> CovarianceType:
    """Return the covariance type that a criterion reads from Dask input. Raise if it reads rows."""
    supported = [name for name, spec in CRITERIA.items() if spec.required_data != "rows"]
    if not (isinstance(criterion, str) and criterion in supported):
        hint = f"Use one of {', '.join(supported)}."
        reject_dask_input(format_argument("criterion", criterion), hint)
    return cast(CovarianceType, CRITERIA[criterion].required_data)


def separability(
    X: ArrayLike,
    y: ArrayLike,
    criterion: Any = "j2",
    *,
    pairwise: bool = False,
    multiclass: str = "sum",
    s: float = 0.5,
    ridge: float = 0.0,
    n_neighbors: int | None = None,
    standardize: bool = True,
    n_bins: int | None = None,
    cv: Any = 5,
    groups: ArrayLike | None = None,
) -> Any:
    """Measure how well all the features of X jointly separate the classes. Larger is better.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features)
        The samples. Dask input requires a criterion that is computed from scatter matrices.
    y : array-like of shape (n_samples,)
        The class labels.
    criterion : str, classifier or callable, default "j2"
        A name from the Notes, a classifier whose cross-validated accuracy is the value, or a
        function ``criterion(X, y)`` that returns the value.
    pairwise : bool, default False
        Whether to measure each pair of classes. "mahalanobis" still pools Sw over all classes.
    multiclass : {"sum", "min"}, default "sum"
        How "mahalanobis", "chernoff", "bhattacharyya" and "divergence" combine more than two
        classes: Σ P_i P_j J_ij over the pairs i < j with class priors P, or the minimum J_ij.
    s : float in (0, 1), default 0.5
        The exponent of "chernoff". Class 1 is the first in sorted order.
    ridge : float, default 0
        The fraction of each feature's within-class variance to add to the diagonal of each
        covariance. A tiny amount is always added, so that degenerate data gives finite values.
    n_neighbors : int, optional
        The number of neighbors for "knn". By default 5, or half the median class size if less.
    standardize : bool, default True
        Whether "knn" scales every feature to unit variance.
    n_bins : int, optional
        The number of equal-frequency bins for "entropy". By default the fourth root of n_samples,
        clipped to the range from 2 to 10.
    cv : int, splitter or list of splits, default 5
        The cross-validation of a classifier. An integer is a number of stratified folds.
    groups : array-like of shape (n_samples,) or False, optional
        Group ids, for "knn" and classifiers. The samples of a group are held out together. By
        default, near-duplicate samples form groups; False disables that.

    Returns
    -------
    float, or ndarray of shape (n_classes, n_classes)
        The criterion value. With ``pairwise``, a symmetric matrix with a zero diagonal, in the
        sorted order of the classes.

    See Also
    --------
    SubsetSelector : Searches for the subset of features that maximizes a criterion.

    Notes
    -----
    Sw, Sb and St = Sw + Sb are the within-class, between-class and total scatter matrices of the d
    features. δ is the difference of two class means, C₁ and C₂ are the maximum-likelihood
    covariances of those classes, and M = (1 - s) C₁ + s C₂. The built-in criteria are:

    - "j1": tr St
    - "j2": tr(Sw⁻¹Sb)
    - "j3": ln(det Sb / det Sw), for fewer features than classes
    - "j4": tr Sb / tr Sw
    - "j5": ln(det St / det Sw)
    - "mahalanobis": δ'Sw⁻¹δ
    - "chernoff": s(1 - s) δ'M⁻¹δ / 2 + [ln det M - (1 - s) ln det C₁ - s ln det C₂] / 2
    - "bhattacharyya": "chernoff" at s = 1/2
    - "divergence": tr(C₁⁻¹C₂ + C₂⁻¹C₁) / 2 - d + δ'(C₁⁻¹ + C₂⁻¹)δ / 2
    - "entropy": H(class) - H(class | binned features), in bits
    - "knn": the leave-one-out accuracy of k nearest neighbors

    References
    ----------
    K. Fukunaga, "Introduction to Statistical Pattern Recognition", 2nd edition, 1990.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from separa import separability
    >>> X, y = load_iris(return_X_y=True)
    >>> round(float(separability(X, y)), 2)
    32.48
    >>> separability(X, y, "bhattacharyya", pairwise=True).shape
    (3, 3)
    """
    multiclass = check_value("multiclass", multiclass, *CRITERION_OPTION_CONSTRAINTS["multiclass"])
    options = CriterionOptions(multiclass, s, ridge, n_neighbors, standardize, n_bins)
    for name, value in vars(options).items():
        check_value(name, value, *CRITERION_OPTION_CONSTRAINTS[name])
    criterion = check_value("criterion", criterion, *CRITERION_CONSTRAINTS)
    check_value("cv", cv, *SELECTION_CV_CONSTRAINTS)
    if not is_dask(X):
        X_checked = check_array(X, dtype=(np.float64, np.float32), input_name="X")
    elif pairwise:
        reject_dask_input("separability with pairwise=True", "Pass two classes at a time.")
    else:
        source, covariance_type = open_dask_input(X), get_criterion_covariance_type(criterion)
        partitions: Any = read_partitions(source, y, None, covariance_type)
        X_checked, y = partitions[:2]
        groups = None  # no scatter criterion reads groups
    classes, y_encoded = encode_labels(y, len(X_checked))
    check_multiple_classes(classes, "separability")
    reads_rows = resolve_criterion_spec(criterion, classes, cv, None).required_data == "rows"
    group_ids = prepare_groups(groups, X_checked, y_encoded, infer_groups=reads_rows)
    features = np.arange(X_checked.shape[1])

    def score_rows(indices: IntArray | slice, labels: LabelArray, y_subset: IntArray) -> float:
        spec = resolve_criterion_spec(criterion, labels, cv, None)
        X_subset = X_checked[indices] if pairwise else X_checked
        subset_groups = None if group_ids is None else group_ids[indices]
        data = compute_criterion_data(spec, X_subset, y_subset, subset_groups)
        scorer = spec.build_criterion(data, options)
        check_criterion_defined(scorer, len(features))
        return scorer.score_subset(features)

    if not pairwise:
        return score_rows(slice(None), classes, y_encoded)
    pairs = list(combinations(range(len(classes)), 2))
    values: FloatArray = np.zeros((len(classes), len(classes)))
    if isinstance(criterion, str) and criterion == "mahalanobis":
        data = compute_criterion_data(CRITERIA[criterion], X_checked, y_encoded, None)
        pooled: Any = CRITERIA[criterion].build_criterion(data, options)
        values[tuple(np.transpose(pairs))] = pooled.compute_terms(features).quadratic_forms.ravel()
        return values + values.T
    with progress.track_task("Scoring class pairs", len(pairs)) as advance:
        for i, j in pairs:
            indices = np.flatnonzero((y_encoded == i) | (y_encoded == j))
            y_pair = (y_encoded[indices] == j).astype(np.intp)
            values[i, j] = score_rows(indices, classes[[i, j]], y_pair)
            advance(1)
    return values + values.T
