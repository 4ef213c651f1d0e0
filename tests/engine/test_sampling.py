import numpy as np

from separa._engine.sampling import select_subsample


def test_subsample_of_small_data_keeps_all_rows():
    assert select_subsample(np.eye(3), 3).tolist() == [0, 1, 2]


def test_subsample_invariant_to_row_order_relabeling_and_dtype(rng):
    X, y = rng.integers(4, size=(3000, 3)).astype(float), rng.integers(2, size=3000)
    order = rng.permutation(3000)
    indices = select_subsample(X, 200, y)
    permuted_indices = order[select_subsample(X[order].astype(np.float32), 200, 1 - y[order])]
    table = np.column_stack([X, y])
    assert len(set(indices)) == 200
    assert sorted(table[indices].tolist()) == sorted(table[permuted_indices].tolist())


def test_subsample_draws_duplicates_proportionally():
    X = np.repeat([[0.0], [1.0]], [9000, 3000], axis=0)
    assert abs(X[select_subsample(X, 2000)].mean() - 0.25) < 0.04
