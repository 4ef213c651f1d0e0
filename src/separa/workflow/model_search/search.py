"""The model search: all candidates are scored on the same validation samples."""

from functools import partial

import numpy as np

from separa._engine.calibration import CalibratedScore, LogLossScorer, compute_softmax
from separa._engine.rbf.training_set import RBFTrainingSet, ValidationFolds
from separa._runtime import progress
from separa._runtime.arrays import FloatArray, IntArray
from separa.classifiers.rbf.tuning import get_best_trial, get_tuning_sample_sizes, sort_trials
from separa.workflow.model_search import registry
from separa.workflow.model_search.candidates import run_probe_trial
from separa.workflow.model_search.protocol import Representation, SearchFolds, Trial, apply_steps
from separa.workflow.model_search.reductions import propose_selections

# A model joins the ensemble if its weight is at least this fraction of the best one's.
_MIN_ENSEMBLE_WEIGHT = 0.1
# A loss that is higher by this many standard errors divides a weight by e.
_ENSEMBLE_TEMPERATURE = 0.8


class ModelSearch:
    """A search on one subsample. `sources` gives the input column of each encoded column."""

    def __init__(self, samples: RBFTrainingSet, sources: IntArray) -> None:
        self._splits, self._sources = ValidationFolds(samples), sources
        self.folds, self.scorer = SearchFolds(self._splits, Representation()), self._splits.scorer
        self._fold_cache = {self.folds.representation: self.folds}

    def find_top_trials(self, max_features: int | None) -> list[Trial]:
        """Return the top trials of each candidate type, sorted by log loss."""
        if max_features is not None:
            selections = propose_selections(len(self.folds.samples), max_features)
            probes = [run_probe_trial(self.get_folds(selection)) for selection in selections]
            return self._tune_candidates(self.get_folds(get_best_trial(probes).representation))
        trials = self._tune_candidates(self.folds)
        proposers = registry.REPRESENTATION_PROPOSERS
        proposals = [item for propose in proposers for item in propose(self.folds, trials)]
        for folds in map(self.get_folds, dict.fromkeys(proposals)):
            if self._is_better(run_probe_trial(folds), trials[0]):
                trials = sort_trials([*self._tune_candidates(folds), trials[0]])
        return trials

    def retune_trials(self, trials: list[Trial]) -> list[Trial]:
        """Retune trials from a search on fewer rows, and sort them by log loss."""

        def retune_trial(trial: Trial) -> Trial:
            return trial.candidate.tune(self.get_folds(trial.representation))

        return sort_trials(self.folds.tuner.run_jobs([partial(retune_trial, t) for t in trials]))

    def get_folds(self, representation: Representation) -> SearchFolds:
        """Return the folds under `representation`, which is fitted once without each fold."""
        if representation not in self._fold_cache:
            build_view = partial(self._build_fold_view, representation)
            jobs = [partial(build_view, fold) for fold in self._splits.fold_slices]
            views = self.folds.tuner.run_jobs(jobs)
            self._fold_cache[representation] = SearchFolds(self._splits, representation, views)
        return self._fold_cache[representation]

    def _tune_candidates(self, folds: SearchFolds) -> list[Trial]:
        jobs = [job for kind in registry.CANDIDATE_TYPES for job in kind.build_tuning_jobs(folds)]
        trials = sort_trials([trial for batch in folds.tuner.run_jobs(jobs) for trial in batch])
        kept = [trial for trial in trials if not trial.candidate.requires_significant_gain]
        optional = [trial for trial in trials if trial.candidate.requires_significant_gain]
        return [trial for trial in optional[:1] if self._is_better(trial, kept[0])] + kept

    def _is_better(self, trial: Trial, incumbent: Trial) -> bool:
        return self.scorer.is_significantly_better(trial.score, incumbent.score, margin=1)

    def _build_fold_view(
        self, representation: Representation, fold: slice
    ) -> tuple[FloatArray, slice]:
        X = self.folds.tuner.views[0][0]
        train = self.folds.samples[self._splits.get_train_indices(fold)]
        if (columns := representation.select_columns(train, self._sources)) is not None:
            return X[:, columns], fold
        return apply_steps(representation.fit_steps(train), X), fold


def search_models(
    samples: RBFTrainingSet, sources: IntArray, max_features: int | None
) -> tuple[list[Trial], LogLossScorer]:
    """Search models; return the trials sorted by log loss, and their scorer."""
    first_size, *retuning_sizes = get_tuning_sample_sizes(samples)
    with progress.track_task("Comparing models"), progress.use_display(None):
        search = ModelSearch(samples.take_subset(first_size), sources)
        trials = search.find_top_trials(max_features)
        for size in retuning_sizes:
            search = ModelSearch(samples.take_subset(size), sources)
            runners_up = [trial for trial in trials[1:] if trial.candidate.is_retuned_as_runner_up]
            trials = search.retune_trials([trials[0], *runners_up[:1]])
    return trials, search.scorer


def compute_ensemble_weights(scores: list[CalibratedScore], scorer: LogLossScorer) -> FloatArray:
    """Return weights for the first few `scores`, which must be sorted by log loss.

    There are several weights only if the ensemble has a lower loss than selecting one model.
    """
    losses = np.array([score.loss for score in scores])
    # sqrt(loss / n) approximates the standard error of a log loss.
    standard_error = np.sqrt(max(losses[0], 1e-12) / max(scorer.n_rows, 1))
    weights = np.exp((losses[0] - losses) / (_ENSEMBLE_TEMPERATURE * standard_error))
    weights = weights[weights >= _MIN_ENSEMBLE_WEIGHT]
    weights /= weights.sum()
    logs = np.log(np.maximum([score.probabilities for score in scores[: len(weights)]], 1e-300))
    ensemble_loss = scorer.compute_loss(compute_softmax(np.tensordot(weights, logs, 1), 1))
    return weights if ensemble_loss < scorer.estimate_selection_loss(scores) else np.ones(1)


def summarize_model_search(
    trials: list[Trial], weights: FloatArray, scorer: LogLossScorer, n_used: int, n_columns: int
) -> str:
    """Describe the selected models, the runner-up, the columns used and the validation set.

    The text gives no score: the best of many validation scores is optimistically biased.
    """
    n_models = len(weights)
    # A selection that all the named models share is described once.
    is_shared = len({trial.representation for trial in trials[: n_models + 1]}) == 1
    texts = [
        f"{candidate.describe()}, on {representation.describe(candidate.scaling)}"
        + ("" if is_shared else representation.describe_selection())
        for representation, candidate, _ in trials
    ]
    if n_models == 1:
        lines = [f"Chose {texts[0]}."]
    else:
        lines = [f"Chose an ensemble of {n_models} models, which scored better than selecting one:"]
        lines += [f"- {text} (weight {w:.2f})" for text, w in zip(texts, weights, strict=False)]
    if len(trials) > n_models:
        is_significant = scorer.is_significantly_better(trials[0].score, trials[n_models].score)
        comparison = "significantly worse" if is_significant else "not significantly worse"
        lines.append(f"Runner-up ({comparison}): {texts[n_models]}.")
    elif n_models > 1:
        lines.append("Runner-up: the first of these models alone.")
    columns = f"{'all' if n_used == n_columns else f'{n_used:,} of the'} {n_columns:,} columns"
    selection = trials[0].representation.describe_selection() if is_shared else ""
    lines.append(f"It uses {columns if n_columns > 1 else 'the only column'}{selection}.")
    lines.append(
        f"Candidates were compared by inner cross-validation on {scorer.n_rows:,} training samples."
        if scorer.n_rows
        else "No class has two independent samples, so this is a default, not a comparison."
    )
    return "\n".join(lines)
