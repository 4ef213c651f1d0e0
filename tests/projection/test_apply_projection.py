import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from separa.projection.base import apply_projection

pytestmark = pytest.mark.vectors


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 1e-4)])
@pytest.mark.parametrize(
    ("n", "d", "k"), [(1, 1, 1), (9, 3, 2), (131, 64, 4), (70, 203, 7), (40_001, 33, 5)]
)
def test_apply_projection_matches_numpy_and_is_batch_invariant(
    rng, order, dtype, tolerance, n, d, k
):
    X = (1e4 + rng.normal(size=(n, d))).astype(dtype, order)
    mean, components = 1e4 + rng.normal(size=d), rng.normal(size=(k, d))
    actual = apply_projection(X, mean, components, dtype)
    assert actual.dtype == dtype
    assert_allclose(actual, (X - mean) @ components.T, atol=tolerance)
    assert_array_equal(apply_projection(X[::-2], mean, components, dtype), actual[::-2])


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("d", [121, 128])
def test_apply_projection_accumulates_across_feature_blocks(rng, order, d):
    X, components = np.asarray(rng.normal(size=(20, d)), order=order), rng.normal(size=(2, d))
    assert_allclose(apply_projection(X, np.zeros(d), components), X @ components.T, atol=1e-12)


def test_apply_projection_feature_count_mismatch_raises():
    with pytest.raises(ValueError, match="number of features"):
        apply_projection(np.ones((2, 3)), np.zeros(3), np.ones((1, 2)))
