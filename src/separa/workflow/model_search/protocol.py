"""The protocol between the model search and its classifiers and input representations.

To add a classifier, subclass `Candidate`; to add a representation, subclass `Representation`.
Then list it in `registry`. The search, the summary and `Recognizer` use only this protocol.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import singledispatch
from typing import ClassVar, NamedTuple, Self

import numpy as np
from sklearn.base import TransformerMixin

from separa._base.classifier import Classifier
from separa._engine.calibration import CalibratedScore, convert_posteriors_to_logits
from separa._engine.rbf.training_set import RBFTrainingSet, ValidationFolds
from separa._runtime.arrays import FloatArray, IntArray
from separa.classifiers.rbf.tuning import RBFSearchSpace, RBFTuner, get_best_trial

type PipelineSteps = list[tuple[str, TransformerMixin]]
type TuningJob = Callable[[], list[Trial]]

_SCALING_DESCRIPTIONS = {
    "standard": "standardized features",
    "arcsinh": "arcsinh-transformed features",
    "range": "min-max scaled features",
    "none": "unscaled features",
}


class Trial(NamedTuple):
    """A candidate on a representation, with the score of its out-of-fold logits."""

    representation: Representation
    candidate: Candidate
    score: CalibratedScore


@dataclass(frozen=True)
class Candidate(ABC):
    """A classifier with fixed hyperparameters, which are the fields of the subclass.

    A subclass must define `fit_estimator` and `describe`. It overrides `get_grid` to tune
    hyperparameters, and `compute_out_of_fold_logits` if a closed form is faster than refitting.

    Attributes
    ----------
    scaling : {"standard", "arcsinh", "range", "none"}
        Scaling of the classifier's input.
    scales_input : bool
        Whether the estimator applies `scaling` itself, so that its pipeline needs no scaler.
    requires_significant_gain : bool
        Whether the candidate is dropped unless it is better than all those without this flag by
        one standard error.
    is_retuned_as_runner_up : bool
        Whether it may be retuned on a larger subsample without having won on the first one.
    """

    scaling: str
    scales_input: ClassVar[bool] = False
    requires_significant_gain: ClassVar[bool] = False
    is_retuned_as_runner_up: ClassVar[bool] = False

    @abstractmethod
    def fit_estimator(self, samples: RBFTrainingSet, device: str) -> Classifier:
        """Fit a classifier to the encoded labels of `samples`.

        If it has a `sharpness_`, that replaces the inverse temperature found by the search.
        """

    @abstractmethod
    def describe(self) -> str:
        """Return a noun phrase for the summary, such as "a Parzen window classifier"."""

    def compute_out_of_fold_logits(self, folds: SearchFolds) -> FloatArray:
        """Return logits of shape (n_validation, n_classes), on the scale of `compute_logits`."""
        blocks = []
        for train, X_validation in folds.iterate_splits(self.scaling):
            block = np.zeros((len(X_validation), train.n_classes))
            if len(set(train.y_encoded)) > 1:
                model = self.fit_estimator(train, "cpu")
                logits = compute_logits(model, X_validation)
                block += logits.min(axis=1, keepdims=True)  # for classes that the fold lacks
                block[:, model.classes_] = logits
            blocks.append(block)
        return np.concatenate(blocks)

    def get_grid(self, folds: SearchFolds) -> Sequence[Self]:
        """Return the variants that `tune` compares. The first one wins a tie."""
        return [self]

    def tune(self, folds: SearchFolds) -> Trial:
        """Return the trial of the best variant of this candidate."""
        return get_best_trial([folds.run_trial(variant) for variant in self.get_grid(folds)])

    @classmethod
    def build_tuning_jobs(cls, folds: SearchFolds) -> list[TuningJob]:
        """Return independent jobs that yield this type's top trials. They may run in threads."""
        candidate = cls(folds.find_best_scaling())
        return [lambda: [candidate.tune(folds)]]


@singledispatch
def compute_logits(model: Classifier, X: FloatArray) -> FloatArray:
    """Return a fitted classifier's logits, of shape (n_samples, len(model.classes_)).

    A model file stores estimators, not candidates, so this dispatches on the estimator's type.
    Register a type whose `predict_proba` is not a density model's posterior.
    """
    return convert_posteriors_to_logits(model.predict_proba(X))


@dataclass(frozen=True)
class Representation:
    """An input representation. This base class is the identity.

    A subclass overrides either `select_columns` or `fit_steps`. Both may use the labels: the
    search calls them without each fold, and scores the result on that fold only.

    Attributes
    ----------
    probe_scaling : {"standard", "arcsinh", "range", "none"}
        Scaling for the one RBF network that decides whether the representation gets a full search.
    """

    probe_scaling: ClassVar[str] = "standard"

    def select_columns(self, samples: RBFTrainingSet, sources: IntArray) -> IntArray | None:
        """Return the sorted encoded columns to keep, or None for all.

        `sources` gives the input column of each encoded column.
        """
        return None

    def fit_steps(self, samples: RBFTrainingSet) -> PipelineSteps:
        """Return the fitted transformers that precede the classifier."""
        return []

    def get_search_space(self) -> RBFSearchSpace:
        """Return the RBF hyperparameters to search on this representation."""
        return RBFSearchSpace()

    def describe(self, scaling: str) -> str:
        """Return a noun phrase for the features that a classifier with this `scaling` receives."""
        return _SCALING_DESCRIPTIONS[scaling]

    def describe_selection(self) -> str:
        """Return a clause that says how the columns were selected, or "" if all are kept."""
        return ""


def apply_steps(steps: PipelineSteps, X: FloatArray) -> FloatArray:
    """Transform `X` by each fitted step in order."""
    for _, step in steps:
        X = np.asarray(step.transform(X))
    return X


class SearchFolds:
    """The validation folds under one representation, and the caches that candidates share.

    Parameters
    ----------
    folds : ValidationFolds
    representation : Representation
    views : list of (ndarray, slice), optional
        For each fold, all rows as transformed without that fold, and the fold's slice.
    """

    def __init__(
        self,
        folds: ValidationFolds,
        representation: Representation,
        views: list[tuple[FloatArray, slice]] | None = None,
    ) -> None:
        self.samples, self.scorer, self.representation = folds.samples, folds.scorer, representation
        self.tuner = RBFTuner(folds, representation.get_search_space(), views)

    def iterate_splits(self, scaling: str) -> Iterator[tuple[RBFTrainingSet, FloatArray]]:
        """Yield each fold's training set and validation rows, scaled, centered and in float32."""
        folds, caches = self.tuner.folds, self.tuner.get_distance_caches(scaling)
        for cache in caches:
            n_rows = len(cache.samples)
            samples = replace(cache.samples, X=cache.X_scaled, row_indices=np.arange(n_rows))
            for fold in folds.fold_slices if len(caches) == 1 else [slice(cache.n_train, n_rows)]:
                yield samples[folds.get_train_indices(fold)], cache.X_scaled[fold]

    def find_best_scaling(self) -> str:
        """Return the scaling of the best Gaussian RBF network, whose trials are cached."""
        return self.tuner.tune_fixed_metric("gaussian").hyperparameters.scaling

    def run_trial(self, candidate: Candidate) -> Trial:
        """Calibrate and score the out-of-fold logits of `candidate`."""
        score = self.scorer.calibrate_logits(candidate.compute_out_of_fold_logits(self))
        return Trial(self.representation, candidate, score)
