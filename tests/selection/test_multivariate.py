"""LayeredSelector's validation against all features, and the validation folds of selectors."""

import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import KFold

import separa
from separa import LayeredSelector
from separa.selection import multivariate
from separa.selection.multivariate import (
    _REFERENCE_RIDGES,
    compress_log_odds,
    compute_reference_logits,
)
from separa.selection.validation import (
    SelectionFold,
    build_selection_folds,
    compute_balancing_weights,
    sample_folds,
)


def make_spectra(rng, row_count):
    """Return three classes of small peaks on a far larger random baseline."""
    y, axis = np.arange(row_count) % 3, np.linspace(0, 1, 120)
    X = rng.normal(size=(row_count, 2)) @ np.array([np.full(120, 5), 3 * axis])
    X += 0.02 * rng.normal(size=X.shape)
    return X + 0.2 * np.exp(-(((axis - np.array([0.2, 0.5, 0.7])[y, None]) / 0.03) ** 2)), y


def score_on_new_spectra(selector, X, y, rng):
    queries, labels = make_spectra(rng, 600)
    classifier = LinearDiscriminantAnalysis().fit(selector.transform(X), y)
    return classifier.score(selector.transform(queries), labels)


@pytest.mark.parametrize("parameters", [{}, {"max_features": 6}, {"n_features": 5}], ids=str)
def test_baseline_drift_switches_to_forward_search(rng, parameters):
    X, y = make_spectra(rng, 150)
    selector = LayeredSelector(**parameters).fit(X, y)
    assert selector.search_ == "forward"
    assert selector.filter_loss_ > 2 * max(selector.all_features_loss_, selector.subset_loss_)
    assert len(selector.selected_) <= parameters.get("max_features", 30)
    assert len(selector.selected_) == parameters.get("n_features", len(selector.selected_))
    assert score_on_new_spectra(selector, X, y, rng) > 0.95


def test_multivariate_false_skips_validation(rng):
    X, y = make_spectra(rng, 150)
    selector = LayeredSelector(multivariate=False).fit(X, y)
    assert (selector.search_, selector.all_features_loss_) == ("filter", None)
    assert score_on_new_spectra(selector, X, y, rng) < 0.5


def test_suppressor_variable_is_selected(rng):
    X, y = rng.normal(size=(300, 30)), np.arange(300) % 2
    X[:, 7] = X[:, 3] + y + 0.2 * X[:, 7]
    assert sorted(LayeredSelector().fit(X, y).selected_[:2]) == [3, 7]


def test_xor_switches_to_the_learned_metric(rng):
    X = rng.normal(size=(400, 12))
    selector = LayeredSelector().fit(X, X[:, 4] * X[:, 9] > 0)
    assert (selector.search_, sorted(selector.selected_)) == ("metric", [4, 9])


@pytest.mark.parametrize("shift", [0, 1.5])
@pytest.mark.parametrize("seed", range(3))
def test_wide_independent_features_keep_the_filter(seed, shift):
    X, y = np.random.default_rng(seed).normal(size=(60, 1500)), np.arange(60) % 2
    X[:, :10] += shift * y[:, None]
    selector = LayeredSelector().fit(X, y)
    expected = LayeredSelector(multivariate=False).fit(X, y).selected_
    assert (selector.search_, selector.selected_.tolist()) == ("filter", expected.tolist())


def test_validation_holds_out_entire_groups(rng):
    groups = np.arange(180) // 6
    X = rng.normal(size=(30, 80))[groups] + 0.05 * rng.normal(size=(180, 80))
    y = groups % 2
    selector = LayeredSelector().fit(X, y, groups)
    assert min(selector.subset_loss_, selector.all_features_loss_) > 0.5


def test_search_pads_n_features_with_duplicates(rng):
    X, y = make_spectra(rng, 150)
    selector = LayeredSelector(9).fit(np.tile(X[:, [5, 24, 40, 59, 83, 110]], 12), y)
    assert len(selector.selected_) == 9
    assert len(set(selector.selected_ % 6)) == 6


def test_search_attributes_round_trip_through_model_file(rng, tmp_path):
    selector = LayeredSelector().fit(*make_spectra(rng, 90))
    separa.save(selector, tmp_path / "model")
    loaded = separa.load(tmp_path / "model")
    assert (loaded.search_, loaded.subset_loss_) == ("forward", selector.subset_loss_)


def test_recognizer_with_max_features_cancels_baseline_drift(rng):
    model = separa.Recognizer(max_features=5).fit(*make_spectra(rng, 120))
    assert model.score(*make_spectra(rng, 300)) > 0.95


def test_recognizer_skips_filter_validation(rng, monkeypatch):
    monkeypatch.setattr(multivariate.FilterValidator, "__init__", lambda *_: pytest.fail("checked"))
    X, y = rng.normal(size=(60, 6)), np.arange(60) % 2
    X[:, 0] += 6 * y
    assert separa.Recognizer(max_features=2).fit(X, y).score(X, y) > 0.9


@pytest.mark.parametrize("feature_count", [4, 70])
def test_reference_logits_match_direct_ridge_lda(rng, feature_count):
    X, y = rng.normal(size=(50, feature_count)), np.arange(50) % 3
    logits = compute_reference_logits(SelectionFold(X, y, np.arange(40), np.arange(40, 50)))
    X = (X - X[:40].mean(axis=0)) / X[:40].std(axis=0)
    means = np.array([X[:40][y[:40] == label].mean(axis=0) for label in range(3)])
    within, counts = np.cov((X[:40] - means[y[:40]]).T, bias=True), np.bincount(y[:40])
    for ridge, actual in zip(_REFERENCE_RIDGES, logits, strict=False):
        regularized = within + ridge * within.diagonal().mean() * np.eye(feature_count)
        weights = np.linalg.solve(regularized, means.T)
        scores = X[40:] @ weights - (means @ weights).diagonal() / 2
        expected = compress_log_odds(scores + np.log(counts * compute_balancing_weights(counts)))
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("as_list", [False, True])
def test_user_splits_are_all_used_beyond_5000_test_rows(as_list):
    X, y = np.zeros((18_000, 1)), np.arange(18_000) % 2
    folds = build_selection_folds(list(KFold(3).split(X)) if as_list else KFold(3), X, y, None)
    assert [len(fold.test) for fold in folds] == [6000] * 3


def test_sample_folds_bounds_rows_and_keeps_every_class():
    X, y = np.zeros((40_000, 1)), (np.arange(40_000) % 1000 == 0).astype(int)
    folds = sample_folds(build_selection_folds(KFold(4), X, y, None))
    assert [(len(fold.train), len(fold.test)) for fold in folds] == [(2000, 1250)] * 4
    assert [(y[fold.train].sum(), y[fold.test].sum()) for fold in folds] == [(30, 10)] * 4


def test_many_groups_give_stratified_disjoint_folds():
    groups = np.arange(3000) // 3
    y = (groups % 50 == 0).astype(int)
    folds = build_selection_folds(5, np.zeros((3000, 1)), y, groups)
    assert [(len(fold.test), y[fold.test].sum()) for fold in folds] == [(600, 12)] * 5
    assert not any(np.isin(groups[fold.test], groups[fold.train]).any() for fold in folds)
