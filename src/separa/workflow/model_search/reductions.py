"""The built-in input representations: feature selection and LDA projection."""

from dataclasses import dataclass

import numpy as np

from separa._engine.rbf.metric_learning import center_as_float32, learn_metric
from separa._engine.rbf.training_set import RBFTrainingSet
from separa._engine.scaling import fit_scaling
from separa._runtime.arrays import IntArray
from separa.classifiers.rbf.tuning import RBFSearchSpace
from separa.preprocessing.selected_columns import ScaledColumns
from separa.projection.lda import LDA
from separa.workflow.model_search.candidates import RBFCandidate
from separa.workflow.model_search.protocol import PipelineSteps, Representation, SearchFolds, Trial
lazy from separa.selection.layered import LayeredSelector
lazy from separa.selection.multivariate import rank_by_forward_search
lazy from separa.selection.subset import SubsetSelector

_FEATURE_WEIGHT_ITERATIONS = 4
_FEATURE_WEIGHT_RIDGE = 0.03
# The k-NN search is expensive, so it selects few features from a pool of high-weight ones.
_MAX_KNN_FEATURES, _KNN_POOL_SIZE = 15, 30
# On fewer rows, a subset search mostly fits noise.
_MIN_REDUCTION_ROWS = 200
_FIXED_METRIC_SEARCH_SPACE = RBFSearchSpace(metrics=["fixed"], losses=["squared"])

_SELECTION_DESCRIPTIONS = {
    "filter": "Fisher score with a redundancy filter",
    "scatter": "forward selection with a scatter criterion",
    "weights": "learned feature weights",
    "neighbors": "forward selection with the k-NN criterion",
}


@dataclass(frozen=True)
class FeatureSelection(Representation):
    """A selection of input columns. A categorical column counts once.

    Attributes
    ----------
    method : {"filter", "scatter", "weights", "neighbors"}
    max_features : int
        Maximum number of input columns.
    replaces_metric : bool
        Whether the selection takes the role of metric learning, which is then skipped.
    """

    method: str
    max_features: int
    replaces_metric: bool = False

    def select_columns(self, samples: RBFTrainingSet, sources: IntArray) -> IntArray:
        ranking: IntArray = np.arange(len(sources))
        if len(set(samples.y_encoded)) > 1:
            # A categorical column may occupy several ranks.
            n_extra = min(len(sources) - len(set(sources)), 3 * self.max_features)
            ranking = self._rank_features(samples, min(self.max_features + n_extra, len(sources)))
        selected = list(dict.fromkeys(sources[ranking]))[: self.max_features]
        return np.flatnonzero(np.isin(sources, selected))

    def get_search_space(self) -> RBFSearchSpace:
        return _FIXED_METRIC_SEARCH_SPACE if self.replaces_metric else RBFSearchSpace()

    def describe_selection(self) -> str:
        return f", selected by {_SELECTION_DESCRIPTIONS[self.method]}"

    def _rank_features(self, samples: RBFTrainingSet, n_features: int) -> IntArray:
        X, y, group_ids = samples.get_rows(), samples.y_encoded, samples.group_ids
        X = fit_scaling(X, "standard")(X)
        if self.method == "filter":
            # The model search compares this filter with multivariate methods itself.
            selector = LayeredSelector(n_features, multivariate=False)
            has_groups = samples.is_grouped and np.ptp(group_ids) > 0
            return selector.fit(X, y, group_ids if has_groups else False).selected_
        if self.method == "scatter":
            columns = rank_by_forward_search(X, np.unique(y, return_inverse=True)[1], n_features)
            return columns if len(columns) else np.arange(n_features)  # every column is constant
        n_iter = _FEATURE_WEIGHT_ITERATIONS if self.method == "neighbors" else 1
        X_centered = center_as_float32(X)
        metric = learn_metric(X_centered, samples, "weighted", n_iter, _FEATURE_WEIGHT_RIDGE)
        ranking = np.argsort(-metric.weights, kind="stable")
        if self.method == "weights":
            return ranking
        pool = ranking[:_KNN_POOL_SIZE]
        search = SubsetSelector(criterion="knn", max_features=min(n_features, _MAX_KNN_FEATURES))
        return pool[search.fit(X[:, pool], y, group_ids).selected_]


@dataclass(frozen=True)
class LDAProjection(Representation):
    """The projection on the linear discriminants, after a scaling."""

    scaling: str
    probe_scaling = "none"

    def fit_steps(self, samples: RBFTrainingSet) -> PipelineSteps:
        scaler = ScaledColumns(scaling=self.scaling)
        X = scaler.fit_transform(samples.get_rows())
        return [("prepare", scaler), ("project", LDA().fit(X, samples.y_encoded))]

    def get_search_space(self) -> RBFSearchSpace:
        return _FIXED_METRIC_SEARCH_SPACE  # the projection takes the role of metric learning

    def describe(self, scaling: str) -> str:
        return f"the LDA projection of {super().describe(self.scaling)}"


def propose_reductions(folds: SearchFolds, trials: list[Trial]) -> list[Representation]:
    """Return a reduction for each of the two best trials that suggests many noise directions.

    The sign of that is an RBF network that gained from more than one metric learning iteration.
    """
    if folds.tuner.n_features <= 2 * _MAX_KNN_FEATURES or folds.scorer.n_rows < _MIN_REDUCTION_ROWS:
        return []
    candidates = [trial.candidate for trial in trials[:2]]
    networks = [item.trial.hyperparameters for item in candidates if isinstance(item, RBFCandidate)]
    selection = FeatureSelection("neighbors", _MAX_KNN_FEATURES, replaces_metric=True)
    return [
        selection if params.metric == "weighted" else LDAProjection(params.scaling)
        for params in networks
        if params.n_metric_iterations > 1
    ]


def propose_selections(n_samples: int, max_features: int) -> list[Representation]:
    """Return the selection methods that can choose `max_features` columns from `n_samples` rows."""
    methods = ["filter", "weights"]
    if 4 * max_features < n_samples:
        methods.append("scatter")
    if max_features <= _MAX_KNN_FEATURES:
        methods.append("neighbors")
    return [FeatureSelection(method, max_features) for method in methods]
