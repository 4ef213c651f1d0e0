import numpy as np
import pytest

from oracles.density import KERNEL_NAMES
from separa._engine.kernel_density.index import KernelSumIndex
from separa._engine.kernel_density.summation import ClassBlocks, DirectSummation, ExpandedSummation

pytestmark = pytest.mark.vectors

FACTORS = np.array([0.3, 1, 4])


def compute_sums(X, queries, kernel="gaussian", algorithm=DirectSummation, dtype=np.float64):
    labels = np.arange(len(X)) % 2
    references = KernelSumIndex(
        X, np.ones(X.shape[1]), kernel, labels=labels, n_classes=2
    ).references
    summation = algorithm(
        references, ClassBlocks(X, references.class_members, references.bandwidths, dtype), dtype
    )
    return summation.compute_sums(queries, np.empty(0, int), FACTORS)


@pytest.mark.parametrize("kernel", KERNEL_NAMES)
def test_merged_states_match_full_data(rng, kernel):
    X, queries = rng.normal(size=(300, 2)), 3 * rng.normal(size=(20, 2))
    first, second, last, full = (
        compute_sums(part, queries, kernel)[0] for part in (*np.split(X, [100, 298]), X)
    )
    merged = first.merge(second).merge(last)
    for actual, expected in zip(merged.finalize(), full.finalize(), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-11, atol=1e-300)


@pytest.mark.parametrize("algorithm", [DirectSummation, ExpandedSummation])
@pytest.mark.parametrize("separation", [0, 30, 3000])
def test_float32_errors_within_bounds(rng, algorithm, separation):
    points = rng.normal(size=(600, 30)) + separation * rng.integers(2, size=(600, 1))
    X, queries = np.split(points.astype(np.float32), [500])

    def compute_log_sums(state):
        totals, log_factors = state.finalize()
        return np.log(totals.sum(axis=2)) + log_factors

    float32_state, bounds = compute_sums(X, queries, algorithm=algorithm, dtype=np.float32)
    errors = np.abs(compute_log_sums(float32_state) - compute_log_sums(compute_sums(X, queries)[0]))
    assert (errors <= bounds / float32_state.decay_scales).all()
