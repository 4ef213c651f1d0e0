"""Selection of an RBF network's scaling, metric, kernel, bandwidth and ridge by validation.

With a fixed metric, leave-one-out is exact. A learned metric would bias it optimistically, so each
fold gets a metric learned without it, and only that fold's leave-one-out outputs are scored.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from separa._engine.calibration import CalibratedScore, convert_scores_to_logits
from separa._engine.rbf.layer import RBF_KERNELS
from separa._engine.rbf.metric_learning import (
    EXPONENTIAL_RELATIVE_BANDWIDTH,
    RBF_METRICS,
    RBF_SOLVERS,
    DistanceCache,
    center_as_float32,
)
from separa._engine.rbf.training_set import RBFTrainingSet, ValidationFolds
from separa._engine.scaling import SCALINGS, fit_scaling
from separa._runtime.arrays import FloatArray
from separa._runtime.threads import limit_blas_threads, map_threads

_RIDGE_GRID = (0.0002, 0.001, 0.005, 0.03, 0.15, 0.7, 3.0)
# Bandwidths are relative to the mean pairwise distance.
_BANDWIDTH_GRIDS = {
    "gaussian": tuple(0.7 * 1.7**step for step in range(-6, 4)),
    "exponential": (EXPONENTIAL_RELATIVE_BANDWIDTH,),
    "manhattan": tuple(EXPONENTIAL_RELATIVE_BANDWIDTH / divisor for divisor in (16, 4, 1)),
}
_INITIAL_GAUSSIAN_BANDWIDTH, _INITIAL_RIDGE = 0.7, 0.15
# Steps in the (bandwidth, ridge) grid. A wider kernel needs less ridge, so diagonal steps matter.
_GRID_STEPS = ((0, -1), (-1, 0), (1, -1), (0, 1), (-1, 1), (1, 0))
# A tuned starting point needs fewer steps, and more rows never need more smoothing.
_REFINEMENT_GRID_STEPS, _RETUNING_GRID_STEPS = _GRID_STEPS[:4], _GRID_STEPS[:3]
_MAX_METRIC_ITERATIONS = 6
# On less data, threads only contend for the GIL.
_MIN_PARALLEL_ROWS, _MIN_PARALLEL_VALUES = 300, 10**5
_RETUNING_ROWS = 3000
# The hinge loss needs one solve for each class, and a center at every sample.
_MAX_HINGE_CLASSES, _MAX_HINGE_TARGETS, _MAX_HINGE_ROWS = 12, 10_000, 8000
# With this many features each contributes so little that univariate weights are worth a trial.
_MIN_FISHER_METRIC_FEATURES = 100
# A first trial with this multiple of the best loss is not tuned further.
_PRUNING_LOSS_RATIO = 1.5
# The search stops at a loss below this fraction of the class priors' loss.
_EARLY_STOPPING_LOSS_RATIO = 0.01


class RBFHyperparameters(NamedTuple):
    """The hyperparameters of a network with a center at each sample."""

    scaling: str
    kernel: str
    relative_bandwidth: float
    ridge: float
    metric: str = "fixed"
    n_metric_iterations: int = 0
    metric_ridge: float = 0.0
    loss: str = "squared"


@dataclass(frozen=True)
class RBFSearchSpace:
    """The values to search. A `bandwidth` is fixed, and is in scaled units rather than relative."""

    scalings: Sequence[str] = SCALINGS
    kernels: Sequence[str] = tuple(RBF_KERNELS)
    metrics: Sequence[str] = RBF_METRICS
    losses: Sequence[str] = tuple(RBF_SOLVERS)
    ridges: Sequence[float] = _RIDGE_GRID
    bandwidth: float | None = None


class RBFTrial(NamedTuple):
    """Hyperparameters and their validation score."""

    hyperparameters: RBFHyperparameters
    score: CalibratedScore


class _Scored(Protocol):
    @property
    def score(self) -> CalibratedScore: ...


def sort_trials[Trial: _Scored](trials: Sequence[Trial]) -> list[Trial]:
    """Sort trials by log loss. Those that differ only by rounding keep their order."""
    return sorted(trials, key=lambda trial: round(trial.score.loss, 5))


def get_best_trial[Trial: _Scored](trials: Sequence[Trial]) -> Trial:
    """Return the first trial with the lowest log loss."""
    return sort_trials(trials)[0]


def get_tuning_sample_sizes(samples: RBFTrainingSet) -> list[int]:
    """Return the subsample size for the search and, for large data, that for retuning."""
    n_features = samples.X.shape[1]
    size = max(800 if n_features < 100 else 1600, min(5 * samples.n_classes, _RETUNING_ROWS))
    if len(samples) <= size + 200:
        return [len(samples)]
    return [size] if len(samples) <= 1.5 * _RETUNING_ROWS else [size, _RETUNING_ROWS]


def tune_rbf_hyperparameters(samples: RBFTrainingSet, search_space: RBFSearchSpace) -> RBFTrial:
    """Search `search_space` on a subsample, retune the two best if needed, and return the best."""
    first_size, *retuning_sizes = get_tuning_sample_sizes(samples)
    tuner = RBFTuner(ValidationFolds(samples.take_subset(first_size)), search_space)
    trials, jobs = tuner.start_search()
    trials = sort_trials(trials + [trial for batch in tuner.run_jobs(jobs) for trial in batch])
    for size in retuning_sizes:
        tuner = RBFTuner(ValidationFolds(samples.take_subset(size)), search_space)
        retune = tuner.retune_hyperparameters
        trials = tuner.run_jobs([partial(retune, params) for params, _ in trials[:2]])
    return get_best_trial(trials)


class RBFTuner:
    """A hyperparameter search whose trials share scaled rows, metrics and distances.

    Parameters
    ----------
    folds : ValidationFolds
    search_space : RBFSearchSpace
    views : list of (ndarray, slice), optional
        Pairs of all the folds' rows and the slice that is scored on them. After a supervised
        transform, pass one view for each fold, from a transform fitted without that fold.
    """

    def __init__(
        self,
        folds: ValidationFolds,
        search_space: RBFSearchSpace,
        views: list[tuple[FloatArray, slice]] | None = None,
    ) -> None:
        self.folds, self.search_space = folds, search_space
        self.views = views or [(folds.samples.get_rows(), folds.validation_slice)]
        self.n_features = self.views[0][0].shape[1]
        self._caches: dict[tuple[str, str, int, float], list[DistanceCache]] = {}
        self._trials: dict[RBFHyperparameters, RBFTrial] = {}

    def start_search(self) -> tuple[list[RBFTrial], list[Callable[[], list[RBFTrial]]]]:
        """Tune the fixed-metric networks; return their trials, and jobs that tune the others."""
        space = self.search_space
        self.run_jobs([partial(self._precompute_distances, scaling) for scaling in space.scalings])
        # The exponential kernel does best under a learned metric, so it is tried there.
        kernels = [kernel for kernel in space.kernels if kernel != "exponential"] or space.kernels
        baselines = self.run_jobs([partial(self.tune_fixed_metric, kernel) for kernel in kernels])
        best = get_best_trial(baselines)
        metrics = [metric for metric in space.metrics if metric != "fixed"]
        if len(metrics) > 1 and self.n_features < _MIN_FISHER_METRIC_FEATURES:
            metrics.remove("fisher")
        jobs: list[Callable[[], list[RBFTrial]]]
        jobs = [partial(self._tune_learned_metric, metric, baselines, best) for metric in metrics]
        if "fixed" not in space.metrics:
            return [], jobs
        if best.score.loss < _EARLY_STOPPING_LOSS_RATIO * self.folds.scorer.compute_baseline_loss():
            return baselines, []
        if len(space.losses) > 1 and self._should_try_hinge():
            hinge = baselines[0].hyperparameters._replace(loss="hinge")
            jobs.insert(1, lambda: [self._refine_unless_pruned(hinge, best)])
        return baselines, jobs

    def run_jobs[Result](self, jobs: Sequence[Callable[[], Result]]) -> list[Result]:
        """Run independent jobs, in threads if the data is large enough to benefit."""
        X = self.views[0][0]
        with limit_blas_threads():
            if len(X) < _MIN_PARALLEL_ROWS and X.size < _MIN_PARALLEL_VALUES:
                return [job() for job in jobs]
            return map_threads(operator.call, jobs)

    def get_initial_hyperparameters(self, kernel: str, scaling: str) -> RBFHyperparameters:
        """Return the starting point of a local search."""
        space, bandwidth = self.search_space, EXPONENTIAL_RELATIVE_BANDWIDTH
        if kernel == "gaussian":
            bandwidth = _INITIAL_GAUSSIAN_BANDWIDTH
        ridge = _INITIAL_RIDGE if _INITIAL_RIDGE in space.ridges else space.ridges[0]
        return RBFHyperparameters(scaling, kernel, bandwidth, ridge, loss=space.losses[0])

    def tune_fixed_metric(self, kernel: str) -> RBFTrial:
        """Tune the scaling, bandwidth and ridge for `kernel`, without metric learning."""
        scalings = self.search_space.scalings
        scaling = "arcsinh" if kernel == "manhattan" and "arcsinh" in scalings else scalings[0]
        params = self.get_initial_hyperparameters(kernel, scaling)
        if kernel == "manhattan":
            return self.run_local_search(params)
        if kernel == "gaussian":
            params = self.run_local_search(params).hyperparameters
        trials = [self.run_trial(params._replace(scaling=scaling)) for scaling in scalings]
        return self.run_local_search(get_best_trial(trials).hyperparameters)

    def retune_hyperparameters(self, params: RBFHyperparameters) -> RBFTrial:
        """Retune hyperparameters that were selected on fewer rows."""
        return self.run_local_search(params, _RETUNING_GRID_STEPS)

    def run_local_search(
        self, params: RBFHyperparameters, steps: Sequence[tuple[int, int]] = _GRID_STEPS
    ) -> RBFTrial:
        """Step through the grid of bandwidths and ridges while the loss falls by 0.5% or more."""
        bandwidths, ridges = _BANDWIDTH_GRIDS[params.kernel], self.search_space.ridges
        if self.search_space.bandwidth is not None:
            bandwidths = (params.relative_bandwidth,)
        best = self.run_trial(params)
        while True:
            row = bandwidths.index(best.hyperparameters.relative_bandwidth)
            column = ridges.index(best.hyperparameters.ridge)
            for step in steps:
                i, j = row + step[0], column + step[1]
                if 0 <= i < len(bandwidths) and 0 <= j < len(ridges):
                    neighbor = params._replace(relative_bandwidth=bandwidths[i], ridge=ridges[j])
                    if (trial := self.run_trial(neighbor)).score.loss < 0.995 * best.score.loss:
                        best, steps = trial, [step, *(other for other in steps if other != step)]
                        break
            else:
                return best

    def run_trial(self, params: RBFHyperparameters) -> RBFTrial:
        """Score `params` by leave-group-out outputs. The result is cached."""
        if params not in self._trials:
            scaling, kernel, bandwidth, ridge, metric, n_iter, metric_ridge, loss = params
            outputs = []
            for cache in self.get_distance_caches(scaling, metric, n_iter, metric_ridge):
                if self.search_space.bandwidth is not None:
                    bandwidth = self.search_space.bandwidth / cache.get_distances(kernel)[1]
                outputs.append(cache.compute_held_out_outputs(kernel, bandwidth, ridge, loss))
            logits = convert_scores_to_logits(np.concatenate(outputs))
            self._trials[params] = RBFTrial(params, self.folds.scorer.calibrate_logits(logits))
        return self._trials[params]

    def get_distance_caches(
        self, scaling: str, metric: str = "fixed", n_iter: int = 0, ridge: float = 0.0
    ) -> list[DistanceCache]:
        """Return one cache for each view or, under a learned metric, for each fold."""
        key = (scaling, metric, n_iter, ridge)
        if key not in self._caches:
            if n_iter == 0:
                self._caches[key] = [self._build_cache(X, fold, scaling) for X, fold in self.views]
            else:
                if n_iter == 1:
                    caches = self._build_fold_caches(scaling, metric)
                else:
                    caches = self.get_distance_caches(scaling, metric, n_iter - 1, ridge)
                self._caches[key] = [cache.run_metric_iteration(metric, ridge) for cache in caches]
        return self._caches[key]

    def _should_try_hinge(self) -> bool:
        samples = self.folds.samples
        return (
            samples.n_classes <= min(_MAX_HINGE_CLASSES, _MAX_HINGE_TARGETS / len(samples))
            and len(samples.X) <= _MAX_HINGE_ROWS
            # Its leave-one-out is optimistic for an inactive sample whose group stays active.
            and not samples.is_grouped
        )

    def _refine_unless_pruned(self, params: RBFHyperparameters, best: RBFTrial) -> RBFTrial:
        trial = self.run_trial(params)
        is_pruned = trial.score.loss > _PRUNING_LOSS_RATIO * best.score.loss
        return trial if is_pruned else self.run_local_search(params, _REFINEMENT_GRID_STEPS)

    def _tune_learned_metric(
        self, metric: str, baselines: list[RBFTrial], best: RBFTrial
    ) -> list[RBFTrial]:
        """Return the top trials under `metric`, starting from the fixed-metric `baselines`."""
        refine, ridges = self._refine_unless_pruned, self.search_space.ridges
        params = baselines[0].hyperparameters._replace(metric=metric, n_metric_iterations=1)
        if metric in ("fisher", "whitened"):
            return [refine(params, best)]
        # The exponential kernel, which learns the metric, needs less ridge than a smooth one.
        ridge = ridges[max(min(2, len(ridges) - 1), ridges.index(params.ridge) - 1)]
        params = params._replace(metric_ridge=ridge)
        if "exponential" not in self.search_space.kernels:
            return [refine(self._tune_metric_iterations(params).hyperparameters, best)]
        exponential = self._tune_metric_iterations(
            params._replace(
                kernel="exponential", relative_bandwidth=EXPONENTIAL_RELATIVE_BANDWIDTH, ridge=ridge
            )
        )
        n_iter = exponential.hyperparameters.n_metric_iterations
        params = params._replace(n_metric_iterations=n_iter)
        trial = get_best_trial([exponential, refine(params, get_best_trial([exponential, best]))])
        trials = [refine(trial.hyperparameters, best) if trial is exponential else trial]
        is_narrow = self.n_features < _MIN_FISHER_METRIC_FEATURES
        if metric == "weighted" and len(baselines) > 1 and is_narrow:
            _, kernel, bandwidth, ridge, *_ = baselines[1].hyperparameters
            params = params._replace(kernel=kernel, relative_bandwidth=bandwidth, ridge=ridge)
            trials.append(refine(params, best))
        return trials

    def _tune_metric_iterations(self, params: RBFHyperparameters) -> RBFTrial:
        """Add metric learning iterations while each lowers the loss significantly."""
        is_better, best = self.folds.scorer.is_significantly_better, self.run_trial(params)
        fixed = params._replace(metric="fixed", n_metric_iterations=0, metric_ridge=0.0)
        previous = self.run_trial(fixed)
        for n_iter in range(params.n_metric_iterations + 1, _MAX_METRIC_ITERATIONS + 1):
            if not is_better(best.score, previous.score):
                break
            previous, trial = best, self.run_trial(params._replace(n_metric_iterations=n_iter))
            if is_better(trial.score, best.score, margin=1):
                best = trial
        return best

    def _precompute_distances(self, scaling: str) -> None:
        for cache in self.get_distance_caches(scaling):
            cache.get_distances("gaussian")

    def _build_cache(self, X: FloatArray, fold: slice, scaling: str) -> DistanceCache:
        order = self.folds.get_split_order(fold)
        X_scaled = center_as_float32(fit_scaling(X, scaling)(X))
        return DistanceCache(X_scaled[order], self.folds.samples[order], fold.stop - fold.start)

    def _build_fold_caches(self, scaling: str, metric: str) -> list[DistanceCache]:
        caches = self.get_distance_caches(scaling)
        if metric in ("full", "whitened") and list(self.search_space.kernels) != ["manhattan"]:
            caches = [cache.project_to_row_space() for cache in caches]
        if len(caches) == len(self.folds.fold_slices):
            return caches
        return [
            caches[0].reorder_rows(self.folds.get_split_order(fold), fold.stop - fold.start)
            for fold in self.folds.fold_slices
        ]
