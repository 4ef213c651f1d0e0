"""Yu and Liu's fast correlation-based filter (FCBF), with Fayyad and Irani's discretization."""

from dataclasses import KW_ONLY
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from separa._base.constraints import ARRAY, BOOLEAN, RealRange, fitted, parameter
from separa._base.estimator import estimator
from separa._runtime import progress
from separa._runtime.arrays import FloatArray, IntArray
from separa.selection.base import Selector, resolve_column_indices
from separa.selection.criteria.entropy import (
    BinnedFeatures,
    compute_entropy,
    discretize_by_frequency,
    discretize_by_mdl,
)
from separa.selection.fisher import sample_independent_rows
from separa.selection.validation import prepare_groups

# Symmetric uncertainties that agree to this many decimals are tied.
_UNCERTAINTY_DECIMALS = 11


class FCBFResult(NamedTuple):
    """The selected features by descending relevance, and three arrays of shape (n_features,)."""

    selected: IntArray
    relevances: FloatArray
    representatives: IntArray  # -1 unless redundant
    similarities: FloatArray


def run_fcbf(bins: IntArray, y_encoded: IntArray, threshold: float) -> FCBFResult:
    """Filter binned features, of shape (n_features, n_samples), by symmetric uncertainty."""
    d, binned = len(bins), BinnedFeatures(bins)
    pending = np.flatnonzero(bins.any(axis=1))
    entropies, relevances, similarities = np.zeros((3, d))
    entropies[pending] = binned.compute_joint_entropies(np.zeros_like(y_encoded), pending)

    def compute_uncertainties(cells: IntArray, entropy: float, features: IntArray) -> FloatArray:
        joint_entropies = binned.compute_joint_entropies(cells, features)
        return np.maximum(2 - 2 * joint_entropies / (entropy + entropies[features]), 0)

    relevances[pending] = compute_uncertainties(y_encoded, compute_entropy(y_encoded), pending)
    rounded = relevances.round(_UNCERTAINTY_DECIMALS)
    pending = pending[rounded[pending] > threshold]
    pending = pending[np.argsort(-rounded[pending], kind="stable")]
    selected, representatives = [], np.full(d, -1)
    with progress.track_task("Dropping redundant features", len(pending)) as advance:
        while len(pending):
            best, remaining = pending[0], pending[1:]
            uncertainties = compute_uncertainties(bins[best], entropies[best], remaining)
            redundant = uncertainties >= relevances[remaining] - 10.0**-_UNCERTAINTY_DECIMALS
            dropped = remaining[redundant]
            representatives[dropped], similarities[dropped] = best, uncertainties[redundant]
            selected.append(best)
            pending = remaining[~redundant]
            advance(1 + len(remaining) - len(pending))
    return FCBFResult(np.array(selected, np.intp), relevances, representatives, similarities)


@estimator
class FCBFSelector(Selector):
    """Feature selection by the fast correlation-based filter (FCBF).

    Keeps each relevant feature that no more relevant feature predicts as well as the class does.
    The data determine the number of selected features, which can be zero.

    Parameters
    ----------
    threshold : float in [0, 1], default 0
        A feature is relevant if its symmetric uncertainty with the class exceeds this value.
    discrete : bool, boolean mask, or list of column names or indices, default False
        The features that are categorical already, and are not discretized.

    Attributes
    ----------
    selected_ : ndarray of shape (n_selected,)
        The indices of the selected columns, by descending score.
    scores_ : ndarray of shape (n_features_in_,)
        The symmetric uncertainty of each feature with the class.
    reasons_ : ndarray of shape (n_features_in_,)
        The status of each feature: "kept", "redundant", "irrelevant" or "constant".
    redundant_with_ : ndarray of shape (n_features_in_,)
        The selected column that represents each redundant feature; -1 for the others.
    similarity_ : ndarray of shape (n_features_in_,)
        The symmetric uncertainty of each redundant feature with its representative.
    cuts_ : list of n_features_in_ arrays
        The cut points of each feature.
    cut_values_ : ndarray of shape (n_cuts,)
        The cut points of all features, concatenated.
    cut_counts_ : ndarray of shape (n_features_in_,)
        The number of cut points of each feature.
    n_features_in_ : int
        The number of features seen in ``fit``.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The column names, if X had string column names.

    See Also
    --------
    LayeredSelector : Relevance and redundancy filters with a cross-validated subset size.
    RedundancySelector : Redundancy removal by linear correlation.

    Notes
    -----
    Features are discretized by minimum description length (MDL) [2]_. If MDL accepts no cut in any
    feature, none is selected. The symmetric uncertainty of two variables with entropy H is::

        SU(a, b) = 2 [H(a) + H(b) - H(a, b)] / [H(a) + H(b)]

    The relevant features are visited by descending SU with the class. Each selected feature p
    removes every later feature q with SU(p, q) ≥ SU(q, class) [1]_.

    References
    ----------
    .. [1] L. Yu and H. Liu, "Feature selection for high-dimensional data: a fast correlation-based
       filter solution", ICML, 2003.
    .. [2] U. Fayyad and K. Irani, "Multi-interval discretization of continuous-valued attributes
       for classification learning", IJCAI, 1993.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from separa import FCBFSelector
    >>> selector = FCBFSelector().fit(*load_iris(return_X_y=True))
    >>> selector.selected_.tolist()
    [3, 2]
    >>> selector.reasons_.tolist()
    ['redundant', 'redundant', 'kept', 'kept']
    """

    _: KW_ONLY
    threshold: float = parameter(0.0, RealRange(0, 1))
    discrete: bool | ArrayLike = parameter(False, BOOLEAN, ARRAY)

    cut_values_: FloatArray = fitted("float", "cuts")
    cut_counts_: IntArray = fitted("int", "d")

    @property
    def score_name(self) -> str:
        """The display name of ``scores_``."""
        return "symmetric uncertainty"

    @property
    def cuts_(self) -> list[FloatArray]:
        """The cut points of each feature, as a list of ascending arrays."""
        return np.split(self.cut_values_, self.cut_counts_.cumsum()[:-1])

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Discretize the features, and select the relevant ones that are not redundant.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The training samples.
        y : array-like of shape (n_samples,)
            The class labels.
        groups : array-like of shape (n_samples,), optional
            Group ids. Replicates within a group are subsampled, because they would make MDL accept
            cuts in pure noise.

        Returns
        -------
        self : FCBFSelector
            The fitted selector.
        """
        X_checked, y_encoded = self._validate_selection_input(X, y)
        d, is_varying = X_checked.shape[1], (X_checked != X_checked[0]).any(axis=0)
        group_ids = prepare_groups(groups, X_checked, y_encoded, requires_holdout=False)
        independent = sample_independent_rows(X_checked, y_encoded, group_ids)
        X_checked, y_encoded = X_checked[independent], y_encoded[independent]
        discrete_spec = np.full(d, self.discrete) if np.ndim(self.discrete) == 0 else self.discrete
        discrete = resolve_column_indices(self, "discrete", discrete_spec)
        bins, self.cut_values_, self.cut_counts_ = discretize_by_mdl(X_checked, y_encoded, discrete)
        bins[discrete] = discretize_by_frequency(X_checked[:, discrete])
        result = run_fcbf(bins, y_encoded, self.threshold)
        self._set_selection(result.selected, result.relevances, "irrelevant", is_varying)
        dropped = np.flatnonzero(result.representatives >= 0)
        self._mark_redundant(dropped, result.representatives[dropped], result.similarities[dropped])
        self._build_derived_state()
        return self
