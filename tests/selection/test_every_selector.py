"""Properties that every selector has."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.datasets import load_wine
from sklearn.model_selection import cross_val_score
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline

import separa
from separa import (
    FCBFSelector,
    FisherSelector,
    LayeredSelector,
    PCASelector,
    RedundancySelector,
    SubsetSelector,
)
from separa.selection.stability import selection_frequencies

DEDUPLICATING_SELECTORS = [
    SubsetSelector(),
    SubsetSelector(criterion="knn"),
    SubsetSelector(criterion="entropy", search="floating"),
    SubsetSelector(criterion="divergence", search="backward"),
    *(LayeredSelector(redundancy=method) for method in ("correlation", "cmeans", "fcbf")),
    *(RedundancySelector(method=method) for method in ("correlation", "compression", "cmeans")),
    *(PCASelector(method=method) for method in ("pfa", "b4", "b2", "iterated_b2")),
]
FIXED_SIZE_SELECTORS = [*DEDUPLICATING_SELECTORS, FisherSelector()]
ALL_SELECTORS = [*FIXED_SIZE_SELECTORS, FCBFSelector()]


def clone_with_size(selector, n_features):
    return clone(selector).set_params(n_features=n_features)


@pytest.mark.parametrize("selector", DEDUPLICATING_SELECTORS, ids=repr)
def test_duplicate_column_not_selected(duplicate_column_data, selector):
    selector = clone_with_size(selector, 2).fit(*duplicate_column_data)
    assert selector.get_support().tolist() == [True, False, True]


@pytest.mark.parametrize("selector", ALL_SELECTORS, ids=repr)
def test_explain_consistent_and_round_trips_through_model_file(selector, tmp_path):
    X, y = load_wine(return_X_y=True, as_frame=True)
    X, y = X.assign(constant=1.0, perfect=y), y.map(dict(enumerate("abc")))
    selector = clone(selector).fit(X, y)
    table = selector.explain()
    assert table.index[table["reason"] == "kept"].tolist() == X.columns[selector.selected_].tolist()
    assert table.loc["constant", "reason"] == "constant"
    redundant = table["reason"] == "redundant"
    assert (table.loc[table["redundant_with"][redundant], "reason"] == "kept").all()
    assert table["redundant_with"][~redundant].isna().all()
    separa.save(selector, tmp_path / "model")
    loaded = separa.load(tmp_path / "model").set_output(transform="pandas")
    pd.testing.assert_frame_equal(loaded.explain(), table)
    pd.testing.assert_frame_equal(loaded.transform(X), X.loc[:, selector.get_support()])


@pytest.mark.parametrize("selector", ALL_SELECTORS, ids=repr)
def test_selection_invariant_to_scale_offset_and_memory_layout(make_classes, rng, selector):
    X, y = make_classes(d=8)
    X = (X * 100).round()
    transformed = np.asfortranarray((X + 1e6) * 2.0 ** rng.integers(-40, 40, 8), np.float32)
    expected = clone(selector).fit(X, y).selected_
    assert clone(selector).fit(transformed, y).selected_.tolist() == expected.tolist()


@pytest.mark.parametrize("selector", FIXED_SIZE_SELECTORS, ids=repr)
def test_n_features_respected_on_degenerate_data(rng, selector):
    cases = [
        (np.ones((6, 4)), np.arange(6) % 2),
        (rng.random((2, 4)), [0, 1]),
        (rng.random((7, 30)), [0, 0, 0, 1, 1, 1, 2]),
        (rng.random((5, 4)), [0, 0, 0, 0, 1]),
        (np.c_[np.eye(6)[:, :1], np.zeros((6, 3))], np.arange(6) % 2),
        (np.tile(rng.random((3, 4)), (4, 1)), np.arange(12) % 2),
    ]
    for X, y in cases:
        assert len(clone(selector).fit(X, y).selected_) >= 1
        for n_features in (1, 3, 4):
            fitted = clone_with_size(selector, n_features).fit(X, y)
            assert fitted.transform(X).shape[1] == n_features
            assert not np.isnan(fitted.scores_).any()
    with pytest.raises(ValueError, match="n_features=5 is too many: X has 4"):
        clone_with_size(selector, 5).fit(X, y)


@pytest.mark.parametrize("selector", [FisherSelector(15), SubsetSelector(15)], ids=repr)
def test_selection_in_pipeline_does_not_leak(selector):
    model, y = make_pipeline(selector, GaussianNB()), np.arange(40) % 2
    noise_matrices = (np.random.default_rng(seed).standard_normal((40, 1000)) for seed in range(10))
    assert 0.4 < np.mean([cross_val_score(model, X, y) for X in noise_matrices]) < 0.6


@pytest.mark.parametrize(
    "selector", [SubsetSelector(), LayeredSelector(), FCBFSelector(), PCASelector(3)], ids=repr
)
def test_wide_data_allocates_no_square_matrix(rng, selector):
    X, y = rng.standard_normal((20, 12_000)), np.arange(20) % 2
    selector.fit(X[:, :300], y)  # excludes compilation from the peak
    tracemalloc.start()
    selector.fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12_000**2 * 8 / 20


@pytest.mark.parametrize("selector", [SubsetSelector(), LayeredSelector()], ids=repr)
def test_auto_size_keeps_features_of_rare_class(rng, selector):
    X, y = rng.standard_normal((6000, 20)), np.arange(6000) % 50 == 0
    X[:, :5] += 0.7 * y[:, None]  # the rare class's posterior stays below 0.5
    selected = set(selector.fit(X, y).selected_)
    assert len(selected) >= 4
    assert selected <= {0, 1, 2, 3, 4}


def test_selection_frequencies_separate_signal_from_noise(rng):
    X, y = rng.standard_normal((60, 200)), np.arange(60) % 2
    X[:, 5] += 3 * y
    frequencies = selection_frequencies(FisherSelector(5), X, y)
    assert frequencies[5] == 1
    assert frequencies.sum() == pytest.approx(5)
    assert np.count_nonzero(frequencies) > 8


def test_selection_frequencies_resample_entire_groups(rng):
    group_counts = []

    class RecordingSelector(LayeredSelector):
        def fit(self, X, y, groups=None):
            group_counts.append(np.bincount(groups, minlength=10))
            return super().fit(X, y, groups)

    groups = np.arange(60) % 10
    X, y = rng.random((60, 3)), groups % 2
    selection_frequencies(RecordingSelector(1), X, y, groups, n_resamples=3)
    assert [sorted(counts) for counts in group_counts] == [[0] * 2 + [6] * 8] * 3
