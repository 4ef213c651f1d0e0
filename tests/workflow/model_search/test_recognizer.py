import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.datasets import load_wine, make_moons
from sklearn.model_selection import train_test_split

import separa
from separa import Recognizer
from separa._engine.calibration import LogLossScorer
from separa._engine.rbf.training_set import RBFTrainingSet, build_training_set
from separa.classifiers.rbf.tuning import RBFHyperparameters, RBFTrial
from separa.workflow.model_search.candidates import (
    GaussianCandidate,
    KNNCandidate,
    ParzenCandidate,
    RBFCandidate,
    run_probe_trial,
)
from separa.workflow.model_search.protocol import Representation, Trial, compute_logits
from separa.workflow.model_search.reductions import FeatureSelection, LDAProjection
from separa.workflow.model_search.search import ModelSearch, compute_ensemble_weights

HINGE_TRIAL = RBFTrial(RBFHyperparameters("none", "gaussian", 0.7, 0.15, loss="hinge"), None)


def split_in_half(X, y):
    return train_test_split(X, y, test_size=0.5, stratify=y, random_state=0)


def build_search(X, y, groups=None):
    samples = build_training_set(X, y, y.max() + 1, np.random.RandomState(0), groups=groups)
    return ModelSearch(samples, np.arange(X.shape[1]))


@pytest.fixture(scope="module")
def wine():
    X, X_test, y, y_test = split_in_half(*load_wine(return_X_y=True))
    return Recognizer().fit(X, y), X, y, X_test, y_test


@pytest.fixture
def table(rng):
    """Split a table whose class depends only on the alloy and length columns."""
    alloy, length = rng.choice(["brass", "steel", "tin", "zinc"], 240), rng.normal(size=240)
    frame = pd.DataFrame({"id": [f"P{i:04}" for i in range(240)], "alloy": alloy})
    frame["length"] = 1000 * length
    frame[["mass", "gloss", "ripple"]] = rng.lognormal(size=(240, 3))
    frame.loc[::7, "mass"] = np.nan
    return split_in_half(
        frame, np.where(np.isin(alloy, ["tin", "zinc"]) ^ (length > 0), "good", "bad")
    )


def test_accuracy_with_unscaled_columns(wine):
    model, _, _, X_test, y_test = wine
    assert model.score(X_test, y_test) > 0.95


def test_predict_proba_invariant_to_refit_row_order_and_relabeling(wine, rng):
    model, X, y, X_test, _ = wine
    expected = model.predict_proba(X_test)
    assert_array_equal(Recognizer().fit(X, y).predict_proba(X_test), expected)
    order = rng.permutation(len(X))
    renamed = Recognizer().fit(X[order], np.array(["z", "y", "x"])[y[order]])
    assert_allclose(renamed.predict_proba(X_test)[:, ::-1], expected, atol=1e-3)


def test_predict_proba_independent_of_batch(wine):
    model, _, _, X_test, _ = wine
    assert_allclose(model.predict_proba(X_test[3:4])[0], model.predict_proba(X_test)[3], atol=1e-12)


def test_summary_names_models_and_runner_up(wine):
    model, X, y, _, _ = wine
    assert model.summary_.count("\n- ") == len(model.models_) > 1
    single = Recognizer(max_models=1).fit(X, y)
    assert len(single.models_) == 1
    chosen, runner_up, *_ = single.summary_.splitlines()
    assert chosen.startswith("Chose a")
    assert re.match(r"Runner-up \((not )?significantly worse\): a", runner_up)
    assert "%" not in model.summary_ + single.summary_


def test_predict_proba_approximates_true_posterior(rng):
    X, queries = rng.normal(size=(400, 3)), rng.normal(size=(2000, 3))
    y = rng.random(400) < expit(2 * X[:, 0] - 2)
    errors = Recognizer().fit(X, y).predict_proba(queries)[:, 1] - expit(2 * queries[:, 0] - 2)
    assert np.abs(errors).mean() < 0.05


def test_confidence_is_low_on_noise(rng):
    model = Recognizer().fit(rng.normal(size=(60, 1500)), np.arange(60) % 2)
    assert model.predict_proba(rng.normal(size=(200, 1500))).max(axis=1).mean() < 0.62


@pytest.mark.parametrize(
    "representation",
    [FeatureSelection("filter", 10), FeatureSelection("weights", 10), LDAProjection("standard")],
)
def test_supervised_representation_does_not_leak_labels(rng, representation):
    search = build_search(rng.normal(size=(60, 1000)), np.arange(60) % 2)
    assert run_probe_trial(search.get_folds(representation)).score.loss > 0.85 * np.log(2)


def test_groups_are_held_out_together(rng):
    groups = np.arange(120) // 4
    X, y = rng.normal(size=(30, 20))[groups] + 0.05 * rng.normal(size=(120, 20)), groups % 2
    X_perturbed = X + 0.05 * rng.normal(size=X.shape)
    assert Recognizer().fit(X, y, groups=False).predict_proba(X_perturbed).max(axis=1).mean() > 0.95
    assert (
        Recognizer().fit(X, y, groups=groups).predict_proba(X_perturbed).max(axis=1).mean() < 0.85
    )


@pytest.mark.parametrize("candidate_type", [KNNCandidate, ParzenCandidate])
def test_local_candidate_score_matches_leave_one_out_refitting(rng, candidate_type):
    search = build_search(rng.normal(size=(30, 2)), np.arange(30) % 2)
    folds, y = search.folds, search.folds.samples.y_encoded
    X = folds.tuner.get_distance_caches("standard")[0].X_transformed.astype(np.float64)
    _, candidate, score = folds.run_trial(candidate_type("standard").get_grid(folds)[-1])
    model = candidate.fit_estimator(replace(folds.samples, X=X, row_indices=np.arange(30)), "cpu")
    logits = [
        compute_logits(model.fit(X[is_train], y[is_train]), X[[row]])[0]
        for row, is_train in enumerate(~np.eye(30, dtype=bool))
    ]
    expected = search.scorer.calibrate_logits(np.array(logits))
    assert_allclose(score.probabilities, expected.probabilities, atol=1e-4)


@pytest.mark.parametrize("n_neighbors", [1, 3, 9])
def test_knn_logits_match_classifier_with_ties_weights_and_groups(rng, n_neighbors):
    # Symmetric integer coordinates stay exact after centering, so many distances tie.
    X = rng.integers(-2, 3, size=(32, 3)).astype(float)
    X, y, groups = np.vstack([X, -X]), rng.integers(3, size=64), np.arange(64) // 2
    samples = RBFTrainingSet(X, np.arange(64), y, rng.uniform(0.5, 2, 64), groups, 3, True)
    folds = ModelSearch(samples, np.arange(3)).folds
    candidate, samples = KNNCandidate("none", n_neighbors), folds.samples
    logits = candidate.compute_out_of_fold_logits(folds)
    for group in range(32):
        is_held_out = samples.group_ids == group
        model = candidate.fit_estimator(samples[~is_held_out], "cpu")
        assert_allclose(logits[is_held_out], compute_logits(model, samples[is_held_out].get_rows()))


def test_ensemble_is_used_only_if_it_lowers_loss(rng):
    y = np.arange(400) % 2
    scorer = LogLossScorer(y, np.ones(400), 2)

    def count_models(*signals):
        logits = [signal * np.eye(2)[y] + rng.normal(size=(400, 2)) for signal in signals]
        scores = sorted(map(scorer.calibrate_logits, logits), key=lambda score: score.loss)
        return len(compute_ensemble_weights(scores, scorer))

    assert count_models(1, 1, 1) > 1
    assert count_models(2, 0, 0) == 1


def test_interacting_features_are_found_among_noise(rng):
    X = rng.normal(size=(700, 40))
    X, X_test, y, y_test = split_in_half(X, X[:, 3] * X[:, 17] > 0)
    assert Recognizer().fit(X, y).score(X_test, y_test) > 0.9


def test_informative_columns_are_found_in_wide_data(rng):
    y = np.arange(120) % 2
    X = rng.normal(size=(120, 3000))
    X[:, :6] += 2 * y[:, None]
    X, X_test, y, y_test = split_in_half(X, y)
    assert Recognizer().fit(X, y).score(X_test, y_test) > 0.93
    limited = Recognizer(max_features=3).fit(X, y)
    assert set(limited.columns_) < set(range(6))


def test_data_frame_with_missing_values_categories_and_identifiers(table):
    X, X_test, y, y_test = table
    model = Recognizer().fit(X, y)
    assert 0 not in model.columns_
    assert model.score(X_test, y_test) > 0.9
    X_unseen = X_test[:2].assign(alloy=["lead", None], length=np.nan)
    assert_allclose(model.predict_proba(X_unseen).sum(axis=1), 1)


def test_max_features_counts_input_columns_and_survives_saving(table, tmp_path):
    X, X_test, y, y_test = table
    model = Recognizer(max_features=2).fit(X, y)
    assert list(X.columns[model.columns_]) == ["alloy", "length"]
    assert "2 of the 6 columns" in model.summary_
    assert model.score(X_test, y_test) > 0.9
    separa.save(model, tmp_path / "model.separa")
    loaded = separa.load(tmp_path / "model.separa")
    assert_array_equal(
        loaded.predict_proba(X_test[["length", "alloy"]]), model.predict_proba(X_test)
    )
    assert loaded.summary_ == model.summary_


@pytest.mark.parametrize(
    ("representation", "candidate"),
    [
        (Representation(), KNNCandidate("range", 3)),
        (Representation(), ParzenCandidate("standard", 0.2)),
        (FeatureSelection("scatter", 4), GaussianCandidate("arcsinh", "quadratic")),
        (LDAProjection("standard"), RBFCandidate("none", HINGE_TRIAL)),
    ],
)
def test_every_candidate_type_is_fitted_described_and_saved(
    wine, monkeypatch, tmp_path, representation, candidate
):
    def find_top_trials(search, _):
        return search.retune_trials([Trial(representation, candidate, None)])

    _, X, y, X_test, y_test = wine
    monkeypatch.setattr(ModelSearch, "find_top_trials", find_top_trials)
    separa.save(Recognizer().fit(X, y), tmp_path / "model.separa")
    model = separa.load(tmp_path / "model.separa")
    assert model.score(X_test, y_test) > 0.9
    assert model.summary_.startswith("Chose ")


def test_rare_and_singleton_classes_are_predicted():
    X, y = make_moons(150, noise=0.1, random_state=0)
    X, y = np.vstack([X, [[4, 4], [4.1, 4], [4, 4.1], [-4, -4]]]), np.r_[y, 2, 2, 2, 3]
    assert_array_equal(Recognizer().fit(X, y).predict([[4.05, 4.05], [-4, -4]]), [2, 3])


def test_summary_reports_no_comparison_with_one_sample_per_class():
    model = Recognizer().fit(np.eye(3), list("abc"))
    assert list(model.predict(np.eye(3) + 0.1)) == list("abc")
    assert "not a comparison" in model.summary_


def test_zero_weight_class_has_zero_probability(wine):
    _, X, y, X_test, _ = wine
    assert not Recognizer().fit(X, y, y != 1).predict_proba(X_test)[:, 1].any()


@pytest.mark.parametrize(
    "transform", [lambda X: X + 1.7e9, lambda X: X * 1e200, lambda X: X * 1e-200]
)
def test_accuracy_invariant_to_offset_scale_and_constant_columns(transform):
    X, y = make_moons(160, noise=0.1, random_state=0)
    X, X_test, y, y_test = split_in_half(transform(np.column_stack([X, X[:, 0], np.ones(160)])), y)
    model = Recognizer().fit(X, y)
    assert model.score(X_test, y_test) > 0.95
    assert_allclose(model.predict_proba(np.full((1, 4), 1e308)).sum(), 1)


@pytest.mark.parametrize(
    ("y", "groups", "message"),
    [
        ([0, 0, 0], None, "class"),
        ([0, 1, 1], [1, 2], "one for each of 3 rows"),
        ([0, 1, 1], [1, 2, None], "no group"),
    ],
)
def test_invalid_input_raises(y, groups, message):
    with pytest.raises(ValueError, match=message):
        Recognizer().fit(np.eye(3), y, groups=groups)
