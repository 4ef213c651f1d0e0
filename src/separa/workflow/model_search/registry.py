"""The classifiers and input representations that `Recognizer` searches over."""

from collections.abc import Callable

from separa.workflow.model_search import candidates, reductions
from separa.workflow.model_search.protocol import Candidate, Representation, SearchFolds, Trial

# Of two trials with equal loss, the one whose type is listed first wins.
CANDIDATE_TYPES: list[type[Candidate]] = [
    candidates.RBFCandidate,
    candidates.GaussianCandidate,
    candidates.KNNCandidate,
    candidates.ParzenCandidate,
]

# Each takes the untransformed folds and their trials, best first, and returns the representations
# that are worth their cost on these data.
REPRESENTATION_PROPOSERS: list[Callable[[SearchFolds, list[Trial]], list[Representation]]] = [
    reductions.propose_reductions,
]
