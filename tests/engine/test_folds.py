import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy.stats.contingency import crosstab
from sklearn.model_selection import StratifiedKFold

from separa._engine.folds import assign_folds

SEEDS = st.none() | st.integers(0, 99)


def count_classes_by_fold(y, group_ids, fractions, seed=0):
    rng = None if seed is None else np.random.RandomState(seed)
    folds = assign_folds(y, group_ids, np.array(fractions), rng)
    return folds, crosstab(y, folds).count


@given(st.lists(st.integers(1, 30), min_size=5, max_size=12), st.integers(2, 5), SEEDS)
def test_ungrouped_folds_are_balanced_in_every_class(sizes, n_folds, seed):
    y = np.repeat(np.arange(len(sizes)), sizes)
    _, counts = count_classes_by_fold(y, np.arange(len(y)), [1 / n_folds] * n_folds, seed)
    assert counts.shape[1] == n_folds
    assert np.ptp(counts, axis=1).max() <= 1
    assert np.ptp(counts.sum(axis=0)) <= 1


@given(st.lists(st.integers(1, 200), min_size=4, max_size=30), SEEDS)
def test_folds_are_nonempty_and_split_no_group(sizes, seed):
    ids = np.repeat(np.arange(len(sizes)), sizes)
    for fractions in ([0.25] * 4, [0.99, 0.01], [0.01, 0.99]):
        folds, counts = count_classes_by_fold(np.arange(len(ids)) % 3, ids, fractions, seed)
        assert counts.shape[1] == len(fractions)
        assert (np.count_nonzero(crosstab(ids, folds).count, axis=1) == 1).all()


@pytest.mark.parametrize("seed", [0, None])
@pytest.mark.parametrize("size", [1, 3])
def test_folds_stratify_rare_class_of_large_table(size, seed):
    y = np.repeat([0, 1, 2], [20_000, 3_000, 5])
    group_ids = np.arange(len(y)).repeat(size)
    _, counts = count_classes_by_fold(y.repeat(size), group_ids, [0.2] * 5, seed)
    assert counts[2].tolist() == [size] * 5
    assert np.ptp(counts, axis=1).max() <= 6 * size


@pytest.mark.parametrize("class_size", [2, 10])
def test_holdout_has_requested_fraction_with_small_classes(class_size):
    y = np.arange(40).repeat(class_size)
    _, counts = count_classes_by_fold(y, np.arange(len(y)), [0.75, 0.25])
    assert counts[:, 1].sum() == pytest.approx(len(y) / 4, abs=3)
    assert counts[:, 0].min() >= 1


def test_unshuffled_folds_match_stratified_kfold(rng):
    y = rng.integers(4, size=103)
    folds = assign_folds(y, None, np.full(5, 0.2))
    for index, (_, expected) in enumerate(StratifiedKFold(5).split(y, y)):
        assert_array_equal(np.flatnonzero(folds == index), expected)


@pytest.mark.parametrize("group_count", [12, 900])
def test_unshuffled_folds_invariant_to_renumbering(rng, group_count):
    y, group_ids = rng.integers(4, size=2000), rng.integers(group_count, size=2000)
    renumbered = rng.permutation(9)[y], rng.permutation(5000)[group_ids]
    fractions = np.full(3, 1 / 3)
    assert_array_equal(assign_folds(*renumbered, fractions), assign_folds(y, group_ids, fractions))
