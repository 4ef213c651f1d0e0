"""Adding a classifier or a representation takes one class and one registry entry."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.preprocessing import FunctionTransformer

import separa
from separa import NearestMeanClassifier, Recognizer
from separa._engine.rbf.training_set import build_training_set
from separa.workflow.model_search import registry
from separa.workflow.model_search.candidates import GaussianCandidate
from separa.workflow.model_search.protocol import Candidate, Representation
from separa.workflow.model_search.reductions import LDAProjection
from separa.workflow.model_search.search import ModelSearch


class NearestMeanCandidate(Candidate):
    def fit_estimator(self, samples, device):
        return NearestMeanClassifier().fit(samples.get_rows(), samples.y_encoded, samples.weights)

    def describe(self):
        return "a nearest-mean classifier"


@dataclass(frozen=True)
class SineFeatures(Representation):
    frequency: float

    def fit_steps(self, samples):
        transformer = FunctionTransformer(lambda X: np.sin(self.frequency * X))
        return [("sine", transformer.fit(samples.get_rows()))]

    def describe(self, scaling):
        return f"the sines of frequency {self.frequency}"


@pytest.fixture
def extended_registry(monkeypatch):
    def propose_sines(folds, trials):
        return [SineFeatures(7), SineFeatures(1000)]

    proposers = [*registry.REPRESENTATION_PROPOSERS, propose_sines]
    monkeypatch.setattr(registry, "REPRESENTATION_PROPOSERS", proposers)
    candidate_types = [*registry.CANDIDATE_TYPES, NearestMeanCandidate]
    monkeypatch.setattr(registry, "CANDIDATE_TYPES", candidate_types)


@pytest.mark.usefixtures("extended_registry")
@pytest.mark.parametrize("max_features", [None, 25])
def test_added_candidate_is_selected_described_and_saved(rng, tmp_path, max_features):
    y = np.arange(600) % 3
    X = rng.normal(size=(600, 30)) + 0.5 * rng.normal(size=(3, 30))[y]
    model = Recognizer(max_features=max_features).fit(X[:60], y[:60])
    assert any(isinstance(pipeline[-1], NearestMeanClassifier) for pipeline in model.models_)
    assert "a nearest-mean classifier, on " in model.summary_
    assert model.score(X[60:], y[60:]) > 0.85
    separa.save(model, tmp_path / "model.separa")
    loaded = separa.load(tmp_path / "model.separa")
    assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))


@pytest.mark.usefixtures("extended_registry")
def test_added_representation_is_selected_by_validation(rng):
    X = rng.normal(size=(400, 3))
    y = np.sin(1000 * X).sum(axis=1) > 0
    model = Recognizer().fit(X[:150], y[:150])
    assert model.models_[0].steps[0][0] == "sine"
    assert ", on the sines of frequency 1000" in model.summary_
    assert model.score(X[150:], y[150:]) > 0.9
    assert "sines" not in Recognizer().fit(X[:150], X[:150, 0] > 0).summary_


@pytest.mark.parametrize("representation", [Representation(), LDAProjection("standard")])
def test_default_out_of_fold_logits_match_gaussian_refitting(rng, representation):
    y, groups = np.arange(90) % 3, np.arange(90) // 6
    X = rng.normal(size=(90, 4)) + np.eye(4)[y]
    samples = build_training_set(X, y, 3, np.random.RandomState(0), groups=groups)
    folds = ModelSearch(samples, np.arange(4)).get_folds(representation)
    candidate = GaussianCandidate("standard")
    expected = candidate.compute_out_of_fold_logits(folds)
    assert_allclose(Candidate.compute_out_of_fold_logits(candidate, folds), expected, atol=1e-5)


@pytest.mark.usefixtures("extended_registry")
@pytest.mark.parametrize(("y", "groups"), [([0, 1], None), ([0, 1, 2], None), ([0, 1], [0, 0])])
def test_added_candidate_accepts_folds_with_missing_classes(y, groups):
    X = np.eye(len(y))
    assert_array_equal(Recognizer().fit(X, y, groups=groups).predict(X), y)
