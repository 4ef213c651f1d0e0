"""The built-in candidates: RBF networks, Gaussian classifiers, k-NN and Parzen windows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from separa._engine.calibration import convert_posteriors_to_logits, convert_scores_to_logits
from separa._engine.neighbor_search.index import NeighborIndex, ReferenceLabels
from separa._engine.neighbor_search.votes import compute_knn_probabilities
from separa._engine.rbf.metric_learning import estimate_mean_distance
from separa._engine.rbf.training_set import RBFTrainingSet
from separa._runtime.arrays import FloatArray
from separa.classifiers.gaussian.classifier import GaussianClassifier
from separa.classifiers.knn import KNNClassifier
from separa.classifiers.parzen import ParzenClassifier
from separa.classifiers.rbf.classifier import RBFNetworkClassifier
from separa.classifiers.rbf.tuning import RBFTrial, get_best_trial, sort_trials
from separa.workflow.model_search.protocol import (
    Candidate,
    SearchFolds,
    Trial,
    TuningJob,
    compute_logits,
)

_MAX_QDA_FEATURES = 100
_N_NEIGHBORS_GRID = (1, 3, 5, 9, 15, 25)
_PARZEN_RELATIVE_BANDWIDTHS = (0.04, 0.09, 0.2)

_KERNEL_DESCRIPTIONS = {
    "gaussian": "Gaussian",
    "exponential": "exponential",
    "manhattan": "Manhattan",
}
_METRIC_DESCRIPTIONS = {
    "fixed": "",
    "weighted": " and learned feature weights",
    "full": " and a learned Mahalanobis metric",
    "fisher": " and Fisher score feature weights",
    "whitened": " and within-class whitening",
}


@dataclass(frozen=True)
class RBFCandidate(Candidate):
    """An RBF network. `RBFTuner` searches its hyperparameters with closed-form leave-one-out."""

    trial: RBFTrial
    scales_input = True
    is_retuned_as_runner_up = True

    @classmethod
    def build_tuning_jobs(cls, folds: SearchFolds) -> list[TuningJob]:
        def run_job(job: Callable[[], list[RBFTrial]]) -> list[Trial]:
            return [_convert_rbf_trial(folds, trial) for trial in job()]

        trials, jobs = folds.tuner.start_search()
        return [partial(run_job, job) for job in [trials.copy, *jobs]]

    def tune(self, folds: SearchFolds) -> Trial:
        trial = folds.tuner.retune_hyperparameters(self.trial.hyperparameters)
        return _convert_rbf_trial(folds, trial)

    def fit_estimator(self, samples: RBFTrainingSet, device: str) -> RBFNetworkClassifier:
        params = self.trial.hyperparameters
        return RBFNetworkClassifier(
            scaling=params.scaling,
            window=params.kernel,
            metric=params.metric,
            loss=params.loss,
            ridge=params.ridge,
            device=device,
        )._fit_with_hyperparameters(samples, self.trial)

    def describe(self) -> str:
        params = self.trial.hyperparameters
        kernel, metric = _KERNEL_DESCRIPTIONS[params.kernel], _METRIC_DESCRIPTIONS[params.metric]
        loss = " (squared hinge loss)" if params.loss == "hinge" else ""
        return f"an RBF network{loss} with {kernel} kernels{metric}"


def run_probe_trial(folds: SearchFolds) -> Trial:
    """Tune one Gaussian RBF network, as a cheap estimate of the representation's quality."""
    tuner = folds.tuner
    params = tuner.get_initial_hyperparameters("gaussian", folds.representation.probe_scaling)
    return _convert_rbf_trial(folds, tuner.run_jobs([partial(tuner.run_local_search, params)])[0])


def _convert_rbf_trial(folds: SearchFolds, trial: RBFTrial) -> Trial:
    candidate = RBFCandidate(trial.hyperparameters.scaling, trial)
    return Trial(folds.representation, candidate, trial.score)


@compute_logits.register
def _compute_rbf_logits(model: RBFNetworkClassifier, X: FloatArray) -> FloatArray:
    return model._compute_logits(X)[0]


@dataclass(frozen=True)
class GaussianCandidate(Candidate):
    """The LDA or QDA classifier."""

    boundary: str = "linear"

    @classmethod
    def build_tuning_jobs(cls, folds: SearchFolds) -> list[TuningJob]:
        def run_job() -> list[Trial]:
            linear = cls("standard").tune(folds)
            if folds.tuner.n_features > _MAX_QDA_FEATURES:
                return [linear]
            best, second = sort_trials([linear, cls("standard", "quadratic").tune(folds)])
            # Only a nonlinear scaling changes a Gaussian classifier.
            arcsinh = replace(best.candidate, scaling="arcsinh").tune(folds)
            return [get_best_trial([best, arcsinh]), second]

        return [run_job]

    def compute_out_of_fold_logits(self, folds: SearchFolds) -> FloatArray:
        """Use closed-form leave-one-out, or refit without each fold if the samples are grouped."""
        model, blocks = GaussianClassifier(boundary=self.boundary), []
        if not folds.samples.is_grouped and np.ptp(folds.samples.y_encoded):
            for cache in folds.tuner.get_distance_caches(self.scaling):
                X, y = cache.X_scaled, cache.samples.y_encoded
                posteriors = np.zeros((cache.n_held_out, cache.samples.n_classes))
                model.fit(X, y)
                posteriors[:, model.classes_] = model.leave_one_out_proba(X, y)[cache.n_train :]
                blocks.append(posteriors)
        else:
            for train, X in folds.iterate_splits(self.scaling):
                posteriors = np.zeros((len(X), train.n_classes))
                if len(set(train.y_encoded)) > 1:
                    model.fit(train.get_rows(), train.y_encoded)
                    posteriors[:, model.classes_] = model.predict_proba(X)
                blocks.append(posteriors)
        return convert_posteriors_to_logits(np.concatenate(blocks))

    def fit_estimator(self, samples: RBFTrainingSet, device: str) -> GaussianClassifier:
        model = GaussianClassifier(boundary=self.boundary)
        return model.fit(samples.get_rows(), samples.y_encoded, samples.weights)

    def describe(self) -> str:
        acronym = "LDA" if self.boundary == "linear" else "QDA"
        return f"a {self.boundary} Gaussian classifier ({acronym})"


@dataclass(frozen=True)
class KNNCandidate(Candidate):
    """The k-nearest-neighbor classifier."""

    n_neighbors: int = 1
    requires_significant_gain = True  # it seldom improves an ensemble that has an RBF network

    def get_grid(self, folds: SearchFolds) -> list[Self]:
        # Even the rarest class must be able to win a vote.
        min_class_size = int(np.unique(folds.samples.y_encoded, return_counts=True)[1].min())
        limit = min(2 * min_class_size, len(folds.samples) / 2)
        return [replace(self, n_neighbors=k) for k in _N_NEIGHBORS_GRID if k == 1 or k < limit]

    def compute_out_of_fold_logits(self, folds: SearchFolds) -> FloatArray:
        """Run the vote of `KNNClassifier`, excluding each validation sample's own group."""
        blocks = []
        for cache in folds.tuner.get_distance_caches(self.scaling):
            samples, index, k = cache.samples, NeighborIndex(cache.X_scaled), self.n_neighbors
            labels = ReferenceLabels(samples.y_encoded, samples.weights, samples.n_classes)
            queries = cache.X_scaled[cache.n_train :]
            groups = (samples.group_ids[cache.n_train :], samples.group_ids)
            blocks.append(compute_knn_probabilities(index, queries, k, labels, groups=groups))
        return convert_scores_to_logits(np.concatenate(blocks))

    def fit_estimator(self, samples: RBFTrainingSet, device: str) -> KNNClassifier:
        model = KNNClassifier(self.n_neighbors, device=device)
        return model.fit(samples.get_rows(), samples.y_encoded, samples.weights)

    def describe(self) -> str:
        return f"a k-nearest-neighbor classifier (k={self.n_neighbors})"


@dataclass(frozen=True)
class ParzenCandidate(Candidate):
    """The Parzen window classifier, with a bandwidth relative to the mean distance."""

    relative_bandwidth: float = _PARZEN_RELATIVE_BANDWIDTHS[0]
    requires_significant_gain = True  # it seldom improves an ensemble that has an RBF network

    def get_grid(self, folds: SearchFolds) -> list[Self]:
        return [replace(self, relative_bandwidth=value) for value in _PARZEN_RELATIVE_BANDWIDTHS]

    def compute_out_of_fold_logits(self, folds: SearchFolds) -> FloatArray:
        """Exclude each validation sample's own group from its kernel sums."""
        blocks = []
        for cache in folds.tuner.get_distance_caches(self.scaling):
            samples, (squares, mean_distance) = cache.samples, cache.get_distances("gaussian")
            is_same_group = samples.group_ids[cache.n_train :, None] == samples.group_ids
            squares = np.where(is_same_group, np.float32(1e30), squares[cache.n_train :])
            squares -= squares.min(axis=1, keepdims=True)
            scale = np.float32(2 * (self.relative_bandwidth * mean_distance) ** 2)
            votes = (samples.build_targets() * samples.weights[:, None]).astype(np.float32)
            sums = np.exp(np.minimum(squares, 50 * scale) / -scale) @ votes
            blocks.append(sums / sums.sum(axis=1, keepdims=True))
        return convert_scores_to_logits(np.concatenate(blocks))

    def fit_estimator(self, samples: RBFTrainingSet, device: str) -> ParzenClassifier:
        X = samples.get_rows()
        bandwidth = self.relative_bandwidth * estimate_mean_distance(X, "gaussian")
        model = ParzenClassifier(bandwidth=bandwidth, device=device)
        return model.fit(X, samples.y_encoded, samples.weights)

    def describe(self) -> str:
        return "a Parzen window classifier"


@compute_logits.register
def _compute_vote_logits(model: KNNClassifier | ParzenClassifier, X: FloatArray) -> FloatArray:
    return convert_scores_to_logits(model.predict_proba(X))
