from functools import reduce

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from oracles import scatter as oracle
from separa._engine.scatter.statistics import Scatter, compute_scatter


def make_labeled_data(rng, n, d, c):
    y = rng.permutation(np.arange(n) % c)
    return rng.normal(size=(n, d)) + rng.normal(size=(c, d))[y], y


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(
    ("n", "d", "c"), [(7, 1, 7), (50, 3, 4), (20, 150, 2), (35000, 64, 5), (7001, 130, 3)]
)
def test_scatter_matrices_match_definitions(rng, n, d, c, order):
    X, y = make_labeled_data(rng, n, d, c)
    within, between = oracle.compute_within_scatter(X, y), oracle.compute_between_scatter(X, y)
    for covariance_type in ("pooled", "per_class"):
        scatter = compute_scatter(np.asarray(X, order=order), y, covariance_type=covariance_type)
        assert_allclose(scatter.mean, X.mean(axis=0), atol=1e-12)
        assert_allclose(scatter.compute_within_scatter(), within, atol=1e-12)
        assert_allclose(scatter.compute_total_scatter(), within + between, atol=1e-12)
        assert_allclose(scatter.compute_within_variances(), np.diag(within), atol=1e-12)
        assert_allclose(scatter.compute_between_variances(), np.diag(between), atol=1e-12)
    assert_allclose(
        scatter.compute_class_covariances()[1], oracle.compute_covariance(X[y == 1]), atol=1e-12
    )


def test_diagonal_scatter_covers_all_column_blocks(rng):
    X, y = make_labeled_data(rng, 6, 5001, 2)
    scatter = compute_scatter(X, y, covariance_type="diagonal")
    assert scatter.cross_products is None
    assert_allclose(scatter.sum_squares[1], 3 * X[y == 1].var(axis=0), atol=1e-12)


@given(
    st.integers(0, 99),
    st.sets(st.integers(1, 29), max_size=8),
    st.sampled_from(["pooled", "per_class"]),
)
def test_merged_scatters_match_full_data(seed, boundaries, covariance_type):
    rng = np.random.default_rng(seed)
    X, y = make_labeled_data(rng, 30, 3, 4)
    X += 1e9
    weights = rng.integers(0, 3, 30).astype(float)
    states = [
        compute_scatter(X[rows], y[rows], 4, weights=weights[rows], covariance_type=covariance_type)
        for rows in np.split(np.arange(30), sorted(boundaries))
    ]
    merged = reduce(Scatter.merge, states)
    repeated = np.repeat(np.arange(30), weights.astype(int))
    expected = compute_scatter(X[repeated] - 1e9, y[repeated], 4, covariance_type=covariance_type)
    assert_allclose(merged.cross_products, expected.cross_products, atol=1e-11)
    assert_allclose(merged.sum_squares, expected.sum_squares, atol=1e-11)
    assert_allclose(merged.compute_between_factor(), expected.compute_between_factor(), atol=1e-12)


@pytest.mark.parametrize("allow_float32", [False, True])
@pytest.mark.parametrize(("dtype", "offset"), [(np.float64, 1e15), (np.float32, 1e7)])
@pytest.mark.parametrize(("n", "d"), [(200, 3), (200, 130), (4500, 130)])
def test_scatter_accurate_with_large_offset(rng, dtype, offset, allow_float32, n, d):
    X, y = rng.integers(0, 9, (n, d)).astype(float), np.arange(n) % 3
    scatter = compute_scatter((X + offset).astype(dtype), y, allow_float32=allow_float32)
    assert_allclose(
        scatter.compute_total_scatter(),
        oracle.compute_covariance(X),
        atol=1e-5 if allow_float32 else 1e-12,
    )


@pytest.mark.parametrize("scale", [1e-25, 1e25])
@pytest.mark.parametrize("d", [2, 130])
def test_float32_products_neither_underflow_nor_overflow(rng, scale, d):
    X = (scale * rng.normal(size=(40, d))).astype(np.float32)
    assert_allclose(
        compute_scatter(X, allow_float32=True).compute_within_scatter(),
        oracle.compute_covariance(X),
        rtol=1e-6,
    )


def test_scatter_accepts_integer_input(rng):
    X = rng.integers(0, 9, (30, 3))
    assert_allclose(
        compute_scatter(X).compute_within_scatter(), oracle.compute_covariance(X), atol=1e-12
    )


def test_scatter_of_constant_columns_is_exactly_zero():
    X = np.column_stack([np.repeat([0.1, 0.2], 3), np.full(6, 0.7)])
    scatter = compute_scatter(X, np.repeat([0, 1], 3))
    assert not scatter.compute_within_scatter().any()
    assert_array_equal(scatter.compute_between_variances() > 0, [True, False])


def test_scatter_invariant_to_thread_count(rng, monkeypatch):
    X, y = make_labeled_data(rng, 40000, 60, 3)
    multithreaded = compute_scatter(X, y)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    single_threaded = compute_scatter(X, y)
    assert_array_equal(multithreaded.sum_squares, single_threaded.sum_squares)
    assert_array_equal(multithreaded.means, single_threaded.means)


def test_overflow_error_names_column():
    with pytest.raises(ValueError, match=r"column 1 .* too large"):
        compute_scatter(np.array([[0, 1e200], [1, -1e200]]))


@pytest.mark.vectors
@pytest.mark.parametrize("layout", ["C", "F", "strided"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("d", [1, 2, 7, 8, 13, 128, 129])
def test_weighted_scatter_matches_repeated_rows_in_any_layout(rng, layout, dtype, d):
    X, y = make_labeled_data(rng, 1101, d, 3)
    y[:300], weights = 0, rng.integers(0, 4, len(y))
    X = (
        X.astype(dtype).repeat(2, axis=1)[:, ::2]
        if layout == "strided"
        else X.astype(dtype, layout)
    )
    repeated, labels = X.repeat(weights, axis=0).astype(float), y.repeat(weights)
    scatter = compute_scatter(X, y, 4, weights=weights.astype(float), covariance_type="per_class")
    assert scatter.counts.tolist() == np.bincount(labels, minlength=4).tolist()
    for label in range(3):
        covariance = oracle.compute_covariance(repeated[labels == label])
        assert_allclose(scatter.means[label], repeated[labels == label].mean(axis=0), atol=1e-12)
        assert_allclose(scatter.compute_class_covariances()[label], covariance, atol=1e-12)
        assert_allclose(scatter.sum_squares[label] / scatter.counts[label], covariance.diagonal())
    assert not scatter.cross_products[3].any()
    assert_allclose(
        compute_scatter(X).compute_within_scatter(),
        oracle.compute_covariance(X.astype(float)),
        atol=1e-12,
    )
