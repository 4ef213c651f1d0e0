from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from separa._engine.duplicates import compute_row_hashes, find_unique_rows, is_low_cardinality


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8])
def test_duplicate_ids_invariant_to_row_order_and_dtype(rng, dtype):
    X, order = rng.integers(3, size=(100_000, 6)), rng.permutation(100_000)
    first_indices, duplicate_ids = find_unique_rows(X * 1.0)
    assert sorted(first_indices) == sorted(np.unique(X, axis=0, return_index=True)[1])
    assert_array_equal(X[first_indices[duplicate_ids]], X)
    assert_array_equal(find_unique_rows(X[order].astype(dtype))[1], duplicate_ids[order])


def test_unique_rows_ignore_sign_of_zero_and_nan():
    X = np.array([[0.0, np.nan], [0, 1], [-0.0, -np.nan]])
    first_indices, duplicate_ids = find_unique_rows(X)
    assert first_indices[duplicate_ids].tolist() == [0, 1, 0]


def test_unique_rows_are_exact_despite_hash_collisions():
    # Flipping bits 63 and 31 changes only two bits of a column's term, so the changes can cancel.
    flips = np.array(list(product([0, 2**63 + 2**31], repeat=4)), np.uint64)
    X = (np.ones(4).view(np.uint64) ^ flips).view(np.float64)[:4]
    X = np.concatenate([X, 3 * X])
    assert len(np.unique(compute_row_hashes(X))) < len(X)
    assert len(find_unique_rows(X)[0]) == len(X)


@pytest.mark.parametrize(("levels", "n_features"), [(4, 5), (50, 1)])
def test_conflicting_classes_indicate_low_cardinality(rng, levels, n_features):
    X = rng.integers(levels, size=(500, n_features)).astype(float)
    duplicate_ids = find_unique_rows(X)[1]
    assert is_low_cardinality(X, duplicate_ids, rng.integers(2, size=500))
    assert not is_low_cardinality(X, duplicate_ids, duplicate_ids % 2)
    assert not is_low_cardinality(X, duplicate_ids)


def test_frequent_copies_of_continuous_rows_are_not_low_cardinality(rng):
    X, y = rng.normal(size=(50, 3)).repeat(8, axis=0), (np.arange(50) % 2).repeat(8)
    assert not is_low_cardinality(X, find_unique_rows(X)[1], y)
