"""The registry of built-in selection criteria, and adapters for a function or a classifier.

To add a criterion, write a builder function here and decorate it with ``@_register_criterion``.
"""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from joblib import Parallel, delayed
from sklearn.base import BaseEstimator, clone, is_regressor
from sklearn.exceptions import FitFailedWarning

from separa._base.constraints import (
    BOOLEAN,
    FRACTION,
    NONE,
    Constraint,
    IntegerRange,
    RealRange,
    StringOptions,
)
from separa._runtime.arguments import format_argument
from separa._runtime.arrays import FloatArray, IntArray, LabelArray
from separa.selection.criteria.base import (
    CriterionData,
    CriterionOptions,
    SelectionCriterion,
    compute_covariances,
)
from separa.selection.criteria.entropy import EntropyCriterion
from separa.selection.criteria.knn import KNNCriterion
from separa.selection.criteria.scatter import (
    PERFECT_FEATURE_RIDGE,
    ScatterCriterion,
    ScatterTerms,
    SumCriterion,
)
from separa.selection.validation import TrainTestIndices, build_selection_splits

CriterionBuilder = Callable[[CriterionData, CriterionOptions], SelectionCriterion]


@dataclass(frozen=True)
class CriterionSpec:
    """The properties of a selection criterion, independent of any data.

    ``CRITERIA`` maps the name of each built-in criterion to its specification.

    Attributes
    ----------
    build_criterion : callable
        Maps ``CriterionData`` and ``CriterionOptions`` to a ``SelectionCriterion``.
    title : str
        The display name of the criterion value.
    monotone : bool
        Whether adding a feature never decreases the value, as branch and bound requires.
    additive : bool
        Whether the value is the sum of the values of features that are independent within each
        class. For more than two classes, this assumes ``multiclass="sum"``.
    required_data : {"pooled", "per_class", "rows"}
        Whether the criterion needs the pooled scatter, the per-class scatter or the samples.
    is_validated : bool
        Whether the value is already an accuracy on held-out samples.

    Examples
    --------
    >>> from separa.selection.criteria import CRITERIA
    >>> CRITERIA["j2"].monotone, CRITERIA["j4"].monotone
    (True, False)
    """

    build_criterion: CriterionBuilder
    title: str
    monotone: bool = False
    additive: bool = False
    required_data: str = "pooled"
    is_validated: bool = False


CRITERIA: dict[str, CriterionSpec] = {}
# The weights of (Sw, Sb) that give Sw.
_WITHIN_ONLY = np.array([[1.0, 0.0]])


def _register_criterion(
    name: str, title: str, required_data: str = "pooled", **traits: bool
) -> Callable[[CriterionBuilder], CriterionBuilder]:
    def register(build: CriterionBuilder) -> CriterionBuilder:
        CRITERIA[name] = CriterionSpec(build, title, required_data=required_data, **traits)
        return build

    return register


@_register_criterion("j1", "J1 = tr St", monotone=True, additive=True)
def _build_j1(data: CriterionData, options: CriterionOptions) -> SelectionCriterion:
    variances = data.covariances.scatter.compute_total_variances()
    return SumCriterion(variances[None], lambda sums: sums[0])


@_register_criterion("j2", "J2 = tr(Sw⁻¹Sb)", monotone=True, additive=True)
def _build_j2(data: CriterionData, options: CriterionOptions) -> SelectionCriterion:
    def compute_score(terms: ScatterTerms) -> FloatArray:
        return terms.quadratic_forms[0].sum(axis=0)

    vectors = data.covariances.between_factor[None]
    return ScatterCriterion(data.covariances, _WITHIN_ONLY, vectors, compute_score, options.ridge)


@_register_criterion("j3", "J3 = ln(det Sb / det Sw)")
def _build_j3(data: CriterionData, options: CriterionOptions) -> SelectionCriterion:
    criterion = _build_determinant_ratio(data, options, numerator=[0, 1])
    criterion.max_features = len(data.covariances.means) - 1  # beyond it, det Sb is zero
    return criterion


@_register_criterion("j4", "J4 = tr Sb / tr Sw")
def _build_j4(data: CriterionData, options: CriterionOptions) -> SelectionCriterion:
    def compute_score(sums: FloatArray) -> FloatArray:
        between, within = sums
        min_within = np.maximum(PERFECT_FEATURE_RIDGE * between, np.finfo(np.float64).tiny)
        return between / np.where(within > 0, within, min_within)

    scatter = data.covariances.scatter
    table = np.array([scatter.compute_between_variances(), scatter.compute_within_variances()])
    return SumCriterion(table, compute_score)


@_register_criterion("j5", "ln J5 = ln(det St / det Sw)", monotone=True)
def _build_j5(data: CriterionData, options: CriterionOptions) -> SelectionCriterion:
    return _build_determinant_ratio(data, options, numerator=[1, 1])


@_register_criterion("mahalanobis", "squared Mahalanobis distance", monotone=True, additive=True)
def _build_mahalanobis(data: CriterionData, options: CriterionOptions) -> SelectionCriterion:
    i, j, aggregate = _prepare_class_pairs(data, options)

    def compute_score(terms: ScatterTerms) -> FloatArray:
        return aggregate(terms.quadratic_forms[0])

    differences = (data.covariances.means[i] - data.covariances.means[j])[None]
    return ScatterCriterion(
        data.covariances, _WITHIN_ONLY, differences, compute_score, options.ridge
    )


@_register_criterion("chernoff", "Chernoff distance", "per_class", monotone=True, additive=True)
def _build_chernoff(data: CriterionData, options: CriterionOptions) -> SelectionCriterion:
    i, j, aggregate = _prepare_class_pairs(data, options)
    means, s = data.covariances.means, options.s
    c = len(means)

    def compute_score(terms: ScatterTerms) -> FloatArray:
        per_class, mixed = terms.log_dets[:c], terms.log_dets[c:]
        mean_term = s * (1 - s) * terms.quadratic_forms[c:, 0]
        return aggregate(mean_term + mixed - (1 - s) * per_class[i] - s * per_class[j]) / 2

    identity = np.eye(c)
    mixtures = np.vstack([identity, (1 - s) * identity[i] + s * identity[j]])
    vectors = np.vstack([np.zeros_like(means), means[i] - means[j]])[:, None]
    return ScatterCriterion(data.covariances, mixtures, vectors, compute_score, options.ridge)


@_register_criterion(
    "bhattacharyya", "Bhattacharyya distance", "per_class", monotone=True, additive=True
)
def _build_bhattacharyya(data: CriterionData, options: CriterionOptions) -> SelectionCriterion:
    return _build_chernoff(data, replace(options, s=0.5))


@_register_criterion("divergence", "divergence", "per_class", monotone=True, additive=True)
def _build_divergence(data: CriterionData, options: CriterionOptions) -> SelectionCriterion:
    i, j, aggregate = _prepare_class_pairs(data, options)
    means = data.covariances.means

    def compute_score(terms: ScatterTerms) -> FloatArray:
        directed = terms.traces + terms.quadratic_forms
        return aggregate((directed[i, j] + directed[j, i]) / 2 - terms.n_features)

    mixtures, differences = np.eye(len(means)), means[:, None] - means
    return ScatterCriterion(
        data.covariances, mixtures, differences, compute_score, options.ridge, True
    )


@_register_criterion("entropy", "information about the class, in bits", "rows", monotone=True)
def _build_entropy(data: CriterionData, options: CriterionOptions) -> SelectionCriterion:
    return EntropyCriterion(data.X, data.y_encoded, options.n_bins)


@_register_criterion("knn", "leave-one-out k-NN accuracy", "rows", is_validated=True)
def _build_knn(data: CriterionData, options: CriterionOptions) -> SelectionCriterion:
    return KNNCriterion(data, options)


def _build_determinant_ratio(
    data: CriterionData, options: CriterionOptions, numerator: list[int]
) -> SelectionCriterion:
    """Build the criterion ln det(numerator[0] Sw + numerator[1] Sb) - ln det Sw."""

    def compute_score(terms: ScatterTerms) -> FloatArray:
        return terms.log_dets[0] - terms.log_dets[1]

    covariances = data.covariances
    no_vectors = np.zeros((2, 0, len(covariances.scales)))
    mixtures = np.vstack([numerator, _WITHIN_ONLY])
    return ScatterCriterion(covariances, mixtures, no_vectors, compute_score, options.ridge)


def _prepare_class_pairs(
    data: CriterionData, options: CriterionOptions
) -> tuple[IntArray, IntArray, Callable[[FloatArray], FloatArray]]:
    """Return the class pairs i < j, and a function that reduces (n_pairs, m) values to (m,)."""
    priors = data.covariances.scatter.priors
    i, j = np.triu_indices(len(priors), 1)
    if options.multiclass == "min" or len(i) == 1:
        return i, j, lambda values: values.min(axis=0)
    return i, j, (priors[i] * priors[j]).__matmul__


# These constraints must follow the registration of every built-in criterion.

CRITERION_CONSTRAINTS = (
    StringOptions(*CRITERIA),
    Constraint(
        "a scikit-learn classifier, or a function of (X, y)",
        lambda value: (
            not isinstance(value, type) and (_is_classifier_criterion(value) or callable(value))
        ),
    ),
)
CRITERION_OPTION_CONSTRAINTS = {
    "multiclass": (StringOptions("sum", "min"),),
    "s": (FRACTION,),
    "ridge": (RealRange(0),),
    "n_neighbors": (NONE, IntegerRange(1)),
    "standardize": (BOOLEAN,),
    "n_bins": (NONE, IntegerRange(2)),
}


def resolve_criterion_spec(
    criterion: Any, classes: LabelArray, cv: Any, n_jobs: int | None
) -> CriterionSpec:
    """Return the specification of a criterion name, a classifier or a function of (X, y)."""
    if isinstance(criterion, str):
        return CRITERIA[criterion]

    def build_criterion(data: CriterionData, _: CriterionOptions) -> SelectionCriterion:
        if _is_classifier_criterion(criterion):
            return ClassifierCriterion(criterion, data, classes, cv, n_jobs)
        return FunctionCriterion(criterion, data.X, classes[data.y_encoded])

    spec = CriterionSpec(build_criterion, get_criterion_title(criterion), required_data="rows")
    if _is_classifier_criterion(criterion):
        return replace(spec, is_validated=True)
    return replace(spec, monotone=bool(getattr(criterion, "monotone", False)))


def get_criterion_title(criterion: Any) -> str:
    """Return the display name of a criterion name, a classifier or a function."""
    if isinstance(criterion, str):
        return CRITERIA[criterion].title
    if _is_classifier_criterion(criterion):
        return f"cross-validated accuracy of {type(criterion).__name__}"
    return getattr(criterion, "__name__", "the criterion")


def compute_criterion_data(
    spec: CriterionSpec, X: FloatArray, y_encoded: IntArray, groups: IntArray | None
) -> CriterionData:
    """Compute the covariances that ``spec`` requires, and bundle them with the samples."""
    covariances = compute_covariances(X, y_encoded, spec.required_data == "per_class")
    return CriterionData(covariances, X, y_encoded, groups)


class FunctionCriterion(SelectionCriterion):
    """The value of ``function(X_subset, y)``, with the columns in their order in X."""

    def __init__(
        self, function: Callable[[FloatArray, LabelArray], float], X: FloatArray, y: LabelArray
    ) -> None:
        self._function, self._X, self._y = function, X, y

    def score_subset(self, features: IntArray) -> float:
        columns = np.sort(features)
        value = self._function(self._X[:, columns], self._y)
        if np.ndim(value) or value is None or not np.isfinite(value):
            raise ValueError(
                f"criterion must return one finite number; got {value!r} for columns "
                f"{columns.tolist()}."
            )
        return float(value)

    def estimate_step_seconds(self, size: int, n_candidates: int, removing: bool) -> float:
        return n_candidates * (5e-5 + 5e-9 * size * len(self._X))


class ClassifierCriterion(SelectionCriterion):
    """The mean cross-validated accuracy of a classifier, which is refitted for every subset."""

    def __init__(
        self, classifier: Any, data: CriterionData, classes: LabelArray, cv: Any, n_jobs: int | None
    ) -> None:
        self._classifier, self._X, self._y = classifier, data.X, classes[data.y_encoded]
        self._splits = build_selection_splits(cv, data.y_encoded, data.groups)
        self._n_jobs = n_jobs
        if not self._splits:
            raise ValueError(
                f"A classifier criterion requires cross-validation, but {len(self._X)} samples "
                "could not be split into folds. Provide more samples of each class, or use "
                f"{format_argument('criterion', 'j2')}."
            )

    def score_subset(self, features: IntArray) -> float:
        return float(self.score_subsets([features])[0])

    def estimate_step_seconds(self, size: int, n_candidates: int, removing: bool) -> float:
        return n_candidates * len(self._splits) * (2e-3 + 2e-8 * size * len(self._X))

    def score_subsets(self, subsets: Iterable[IntArray]) -> FloatArray:
        cross_validate = delayed(_cross_validate_accuracy)
        results = Parallel(self._n_jobs)(
            cross_validate(self._classifier, self._X[:, np.sort(subset)], self._y, self._splits)
            for subset in subsets
        )
        errors = [result for result in results if isinstance(result, Exception)]
        if len(errors) == len(results):
            raise errors[0]
        if errors:
            message = f"{len(errors)} subsets score 0 because the classifier failed: {errors[0]!r}"
            warnings.warn(message, FitFailedWarning, stacklevel=2)
        return np.array([0.0 if isinstance(result, Exception) else result for result in results])


def _cross_validate_accuracy(
    classifier: Any, X: FloatArray, y: LabelArray, splits: list[TrainTestIndices]
) -> float | Exception:
    accuracies = []
    for train, test in splits:
        if np.ptp(X[train], axis=0).any():
            try:
                predictions = clone(classifier).fit(X[train], y[train]).predict(X[test])
            except (ValueError, IndexError) as error:  # such as for a singular covariance
                return error
        else:  # constant training features: a rare value can occur in the test fold only
            labels, counts = np.unique(y[train], return_counts=True)
            predictions = labels[counts.argmax()]
        accuracies.append(np.mean(predictions == y[test]))
    return float(np.mean(accuracies))


def _is_classifier_criterion(value: Any) -> bool:
    # A regressor's predictions would match no label, so every subset would score 0.
    if isinstance(value, BaseEstimator) and is_regressor(value):
        return False
    return hasattr(value, "fit") and hasattr(value, "predict")
