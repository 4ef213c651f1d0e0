import numpy as np
import pytest
from numba import njit
from scipy.spatial.distance import cdist

from separa._engine.distances.dense import DenseIndex
from separa._jit.simd import exp2, fast_exp2, get_lane_count, load, store

pytestmark = pytest.mark.vectors


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 3e-7), (np.float64, 4e-15)])
def test_exp2_accurate_over_full_range(rng, dtype, rtol):
    def apply_in_place(values):
        for i in range(0, len(values), get_lane_count(values)):
            store(values, i, exp2(load(values, i)))

    limits = np.finfo(dtype)
    powers = rng.uniform(limits.minexp + 1, limits.maxexp - 1, 1 << 14).astype(dtype)
    powers[::2] = rng.uniform(-2, 2, 1 << 13)
    powers[:4] = 0, -np.inf, np.nan, limits.minexp - 2
    values = powers.copy()
    njit(apply_in_place)(values)
    assert values[:4].tolist() == [1, 0, 0, 0]
    np.testing.assert_allclose(values[4:], np.exp2(powers[4:].astype(float)), rtol=rtol)


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 8e-6), (np.float64, 3e-12)])
def test_fast_exp2_accurate_down_to_minimum_exponent(dtype, rtol):
    def apply_in_place(values):
        for i in range(0, len(values), get_lane_count(values)):
            store(values, i, fast_exp2(load(values, i)))

    powers = np.linspace(-80, 0, 1 << 12, dtype=dtype)
    values = np.concatenate([powers, [-np.inf] * 64], dtype=dtype)
    njit(apply_in_place)(values)
    np.testing.assert_allclose(values[:-64], np.exp2(powers.astype(float)), rtol=rtol)
    assert 0 < values[-1] <= 2.0**-80


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 64, 3), (501, 1030, 17)])
def test_dense_distances_match_direct_differences(rng, dtype, shape):
    n_queries, n_rows, n_features = shape
    references = (1000 + rng.normal(size=(n_rows, n_features))).astype(dtype)
    queries = (1000 + rng.normal(size=(n_queries, n_features))).astype(dtype)
    index, expected = DenseIndex(references, dtype), cdist(queries, references)
    rtol = 10 * np.finfo(dtype).eps
    np.testing.assert_allclose(index.compute_distances(queries), expected, rtol=rtol)
    parts = index.reduce_distances(queries, lambda rows, block: block, squared=True)
    np.testing.assert_allclose(np.vstack(parts), expected**2, rtol=rtol)
