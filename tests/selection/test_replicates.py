"""The filters' significance tests on rows that are correlated within groups."""

import numpy as np
import pytest

from separa import FCBFSelector, FisherSelector, LayeredSelector


def make_replicates(rng, group_count=40, replicate_count=6):
    """Return 300 features of which only the first is informative; each group has one class."""
    groups = np.arange(group_count).repeat(replicate_count)
    X = rng.normal(size=(group_count, 300))[groups] + 0.1 * rng.normal(size=(len(groups), 300))
    X[:, 0] += 3 * (groups % 2)
    return X, groups % 2, groups


@pytest.mark.parametrize("selector", [FisherSelector(), LayeredSelector()], ids=repr)
def test_replicates_do_not_make_noise_relevant(rng, selector):
    X, y, groups = make_replicates(rng)
    relevant = np.flatnonzero(selector.fit(X, y, groups).reasons_ != "irrelevant")
    assert 0 in relevant
    assert len(relevant) <= 3


def test_f_test_with_equal_groups_matches_f_test_of_group_means(rng):
    X, y, groups = make_replicates(rng)
    X[:, :60] += y[:, None]
    expected = FisherSelector().fit(X.reshape(40, 6, -1).mean(axis=1), y[::6]).get_support()
    assert 10 < expected.sum() < 60
    assert FisherSelector().fit(X, y, groups).get_support().tolist() == expected.tolist()


def test_replicates_within_paired_groups_do_not_make_noise_relevant(rng):
    X, y, replicate_ids = make_replicates(rng)
    assert len(FisherSelector().fit(X, y, replicate_ids // 2).selected_) <= 3


@pytest.mark.parametrize("batch_count", [1, 2, 3, 10])
@pytest.mark.parametrize("selector", [FisherSelector(), FCBFSelector()], ids=repr)
def test_batches_that_span_classes_keep_true_predictors(rng, selector, batch_count):
    y, batches = np.arange(1200) % 2, np.arange(1200) * batch_count // 1200
    X = rng.normal(size=(1200, 20)) + 0.5 * rng.normal(size=(batch_count, 20))[batches]
    X[:, :5] += y[:, None]
    assert selector.fit(X, y, batches).get_support()[:5].sum() >= 4


def test_fcbf_rejects_cuts_in_replicated_noise(rng):
    X, y, groups = make_replicates(rng)
    selector = FCBFSelector().fit(X, y, groups)
    assert selector.selected_[0] == 0
    assert np.count_nonzero(selector.cut_counts_) < 30
