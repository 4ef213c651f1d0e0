"""FisherSelector, FCBFSelector, RedundancySelector and LayeredSelector."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_iris
from sklearn.feature_selection import SelectFdr
from sklearn.model_selection import KFold

from oracles import selection as oracle
from separa import FCBFSelector, FisherSelector, LayeredSelector, RedundancySelector
from separa.selection.redundancy import REDUNDANCY_METHODS


def test_fisher_reference_values_on_iris():
    selector = FisherSelector(2).fit(*load_iris(return_X_y=True))
    assert selector.scores_ == pytest.approx([1.622646, 0.668844, 16.056615, 13.061322], abs=1e-6)
    assert selector.selected_.tolist() == [2, 3]
    assert selector.reasons_.tolist() == ["surplus", "surplus", "kept", "kept"]


@pytest.mark.parametrize("limit", [0.5, 0.9])
@pytest.mark.parametrize("n_duplicates", [1, 30, 150])
def test_layered_fixed_size_matches_redundancy_selector(rng, limit, n_duplicates):
    y = np.arange(80) % 2
    X = rng.standard_normal((80, 600 // n_duplicates)) + 1.5 * y[:, None]
    X = X.repeat(n_duplicates, axis=1)
    X += 0.2 * rng.standard_normal(X.shape)
    expected = RedundancySelector(threshold=1 - limit).fit(X, y).selected_[:6]
    actual = LayeredSelector(6, max_correlation=limit).fit(X, y).selected_
    assert actual[: len(expected)].tolist() == expected.tolist()


def test_fisher_ties_select_lowest_index(rng):
    y = np.arange(40) % 2
    X = np.tile(rng.standard_normal((40, 50)) + y[:, None] * (np.arange(50) == 7) * 9, 12)
    assert FisherSelector(12).fit(X, y).selected_.tolist() == list(range(7, 600, 50))


def test_fisher_scores_invariant_to_offset_and_infinite_for_perfect_feature():
    X = np.c_[np.array([0, 1, 2, 4, 5, 6]) + 1e9, np.repeat([0.1, 0.2], 3), np.full(6, 0.1)]
    selector = FisherSelector(1).fit(X, [0, 0, 0, 1, 1, 1])
    assert selector.scores_ == pytest.approx([6, np.inf, 0])
    assert selector.selected_ == 1


@pytest.mark.parametrize("strength", [0.5, 0.7, 1.5])
def test_fisher_support_matches_fdr_control_or_threshold(rng, strength):
    X, y = rng.standard_normal((90, 300)), np.arange(90) % 3
    X[:, :40] += strength * rng.random(40) * y[:, None]
    selector = FisherSelector().fit(X, y)
    assert (selector.get_support() == SelectFdr(alpha=0.05).fit(X, y).get_support()).all()
    support = FisherSelector(threshold=0.1).fit(X, y).get_support()
    assert (support == (selector.scores_ >= 0.1)).all()


def test_fcbf_reference_values_on_iris():
    selector = FCBFSelector().fit(*load_iris(return_X_y=True))
    expected = [(5.55, 6.15), (2.95, 3.35), (2.45, 4.75), (0.8, 1.75)]
    np.testing.assert_allclose(selector.cuts_, expected)
    assert selector.scores_ == pytest.approx([0.415556, 0.245274, 0.857187, 0.870521], abs=1e-6)
    assert selector.selected_.tolist() == [3, 2]
    assert selector.redundant_with_.tolist() == [3, 3, -1, -1]
    assert FCBFSelector(threshold=0.86).fit(*load_iris(return_X_y=True)).selected_.tolist() == [3]


def test_fcbf_does_not_treat_continuous_values_as_categories():
    noise = [0.11, 0.52, 0.33, 0.94, 0.15, 0.56, 0.37, 0.98]
    X, y = np.c_[noise, [0, 0.1, 0.2, 0.3, 10, 10.1, 10.2, 10.3]], np.repeat([0, 1], 4)
    assert FCBFSelector().fit(X, y).reasons_.tolist() == ["irrelevant", "kept"]
    assert FCBFSelector().fit(X[:, ::-1], y).reasons_.tolist() == ["kept", "irrelevant"]
    assert not FCBFSelector().fit(X[:, :1], y).get_support().any()


@given(st.integers(0, 10**6), st.integers(6, 60), st.integers(2, 5), st.sets(st.integers(0, 5)))
def test_fcbf_matches_oracle(seed, n, c, discrete):
    rng = np.random.default_rng(seed)
    y = rng.permutation(n) % c
    X = (rng.standard_normal((n, 6)) + rng.normal(0, 3, (c, 6))[y]).round()
    cuts = [[] if j in discrete else oracle.find_mdl_cuts(X[:, j], y) for j in range(6)]
    bins = [X[:, j] if j in discrete else np.searchsorted(cuts[j], X[:, j]) for j in range(6)]
    expected, relevance = oracle.select_fcbf(bins, y)
    selector = FCBFSelector(discrete=list(discrete)).fit(X, y)
    assert [actual.tolist() for actual in selector.cuts_] == cuts
    assert selector.scores_ == pytest.approx(relevance, abs=1e-9)
    assert selector.selected_.tolist() == expected


@pytest.mark.parametrize("method", ["correlation", "regression", "compression"])
@pytest.mark.parametrize("labeled", [True, False])
def test_closest_pair_elimination_matches_oracle(make_classes, method, labeled):
    X, y = make_classes(n=40, d=45)
    scores = FisherSelector().fit(X, y).scores_ if labeled else None
    selector = RedundancySelector(4, method=method, standardize=False)
    selector.fit(X, y if labeled else None)
    assert sorted(selector.selected_) == oracle.drop_closest_pairs(X, scores, method, 4)
    correlations = np.abs(np.corrcoef(X.T))[selector.selected_]
    dropped = ~selector.get_support()
    expected = selector.selected_[correlations.argmax(axis=0)]
    assert (selector.redundant_with_ == expected)[dropped].all()
    assert selector.similarity_[dropped] == pytest.approx(correlations.max(axis=0)[dropped])


@pytest.mark.parametrize("n_features", [4, "auto"])
@pytest.mark.parametrize(
    "selector",
    [RedundancySelector(method=method) for method in REDUNDANCY_METHODS]
    + [LayeredSelector(redundancy=method) for method in ("correlation", "cmeans", "fcbf")],
    ids=repr,
)
def test_selector_keeps_one_feature_per_signal(make_redundant_data, selector, n_features):
    for seed in range(3):
        X, y = make_redundant_data(seed)
        unlabeled = seed == 0 and isinstance(selector, RedundancySelector)
        selector.set_params(n_features=n_features).fit(X, None if unlabeled else y)
        assert sorted(selector.selected_ // 3) == [0, 1, 2, 3]
        dropped = np.flatnonzero(~selector.get_support())
        assert (selector.redundant_with_[dropped] // 3 == dropped // 3).all()


def test_redundancy_threshold_stops_elimination(make_redundant_data):
    X, _ = make_redundant_data(0)
    assert len(RedundancySelector(1, threshold=0.5).fit(X).selected_) == 4
    assert len(RedundancySelector(threshold=1e-6).fit(X).selected_) == 12


def test_cmeans_raises_above_max_features(rng):
    with pytest.raises(ValueError, match=r"at most 4,000.*LayeredSelector"):
        RedundancySelector(5, method="cmeans").fit(rng.random((5, 4001)))


@pytest.mark.parametrize("d", [10, 5000])
def test_layered_selects_signals_and_assigns_reasons(rng, d):
    X, y = rng.standard_normal((200, d)), np.arange(200) % 4
    X[:, 0] += 4 * (y % 2)
    X[:, 1] += 4 * (y // 2)
    X[:, 2], X[:, 3] = 0.4 * X[:, 2] - X[:, 0], 1
    selector = LayeredSelector().fit(X, y)
    assert selector.reasons_[:4].tolist() == ["kept", "kept", "redundant", "constant"]
    assert selector.redundant_with_[2] == 0
    assert np.mean(selector.reasons_[4:] == "irrelevant") > 0.8
    assert len(selector.selected_) == 2
    assert len(LayeredSelector(max_features=1).fit(X, y).selected_) == 1
    assert 2 not in LayeredSelector(7).fit(X, y).selected_


def test_layered_selects_features_of_nonlinear_boundary(rng):
    X = rng.standard_normal((1200, 30))
    corners = rng.choice([-1, 1], (1200, 2), p=[0.35, 0.65])  # weak univariate signal
    X[:, :2] += 2 * corners
    assert sorted(LayeredSelector().fit(X, corners.prod(axis=1)).selected_) == [0, 1]
    assert LayeredSelector(2).fit(X, corners.prod(axis=1)).validation_scores_ > 0.9


def test_layered_folds_do_not_split_groups(make_classes):
    X, y = make_classes()
    with pytest.raises(ValueError, match="both sides"):
        LayeredSelector(cv=KFold()).fit(X, y, groups=np.arange(90) % 7)
    assert len(LayeredSelector().fit(X, y, groups=np.arange(90) % 2).validation_scores_)


def test_redundancy_peak_memory_bounded_on_wide_data(rng, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")  # each thread also allocates a block
    X = rng.standard_normal((1500, 350)).repeat(3, axis=1) + rng.standard_normal((1500, 1050))
    RedundancySelector(20).fit(X[:9])  # excludes compilation from the peak
    tracemalloc.start()
    RedundancySelector(20).fit(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.7 * X.nbytes
