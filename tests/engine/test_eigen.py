import numpy as np
import pytest
from numpy.testing import assert_allclose

from oracles.scatter import compute_covariance
from separa._engine.scatter.eigen import (
    compute_eigenpairs,
    compute_factor_eigenpairs,
    compute_nonzero_eigenpairs,
    compute_whitening_matrix,
    normalize_signs,
)


def test_factor_eigenpairs_match_full_matrix(rng):
    factor = rng.normal(size=(6, 20))
    values, components = compute_eigenpairs(factor.T @ factor)
    assert not values[6:].any()
    gram_values, gram_components = compute_factor_eigenpairs(factor)
    assert_allclose(gram_values, values[:6])
    assert_allclose(gram_components, components[:6], atol=1e-12)


def test_factor_eigenvectors_orthonormal_when_ill_conditioned(rng):
    _, components = compute_factor_eigenpairs(rng.normal(size=(6, 20)) * np.r_[1e6, np.ones(19)])
    assert_allclose(components @ components.T, np.eye(6), atol=1e-12)


def test_normalize_signs_uses_first_tied_entry():
    assert normalize_signs(np.array([[-1, 1 + 1e-12], [1, -2]])).tolist() == [
        [1, -1 - 1e-12],
        [-1, 2],
    ]


@pytest.mark.parametrize(("n", "d"), [(40, 5), (5, 12)])
def test_whitening_invariant_to_column_scales(rng, n, d):
    X, query, units = rng.normal(size=(n, d)), rng.normal(size=d), np.logspace(-40, 40, d)
    unscaled, scaled = compute_whitening_matrix(X), compute_whitening_matrix(X * units)
    assert_allclose(compute_covariance(X @ unscaled), np.eye(min(n - 1, d)), atol=1e-10)
    assert np.linalg.norm(query * units @ scaled) == pytest.approx(np.linalg.norm(query @ unscaled))


@pytest.mark.parametrize(("dtype", "offset"), [(float, 0), (float, 1e10), (np.float32, 1e3)])
def test_whitening_drops_null_directions(dtype, offset):
    a = np.linspace(0, 6, 50)
    X = np.column_stack([a, np.sin(a), a + np.sin(a), 0 * a]) + offset
    assert compute_whitening_matrix(X.astype(dtype)).shape == (4, 2)
    assert compute_whitening_matrix(np.ones((3, 2))).shape == (2, 0)


@pytest.mark.parametrize(("n_pairs", "n_expected"), [(1, 1), (3, 4), (4, 4), (5, 5), (9, 5)])
def test_nonzero_eigenpairs_include_all_tied_eigenvalues(rng, n_pairs, n_expected):
    components, spectrum = np.linalg.qr(rng.normal(size=(200, 5)))[0], np.array([9, 4, 4, 4, 1])
    matrix = components * spectrum @ components.T
    values, actual = compute_nonzero_eigenpairs(matrix, n_pairs)
    assert_allclose(values, spectrum[:n_expected])
    assert_allclose(actual @ matrix, values[:, None] * actual, atol=1e-12)
