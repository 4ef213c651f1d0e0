import numpy as np
import pytest
from scipy.stats import binomtest

from separa.workflow.evaluation.results import compute_difference_interval, compute_mean_interval


@pytest.mark.parametrize(
    ("n_correct", "n_rows"), [(0, 1), (1, 1), (0, 9), (3, 10), (147, 150), (5000, 5000)]
)
@pytest.mark.parametrize("level", [0.8, 0.95])
def test_interval_matches_clopper_pearson_for_independent_rows(n_correct, n_rows, level):
    scores = (np.arange(n_rows) < n_correct).astype(float)
    interval = compute_mean_interval(scores, np.ones(n_rows), np.arange(n_rows), level)
    assert interval == pytest.approx(
        tuple(binomtest(n_correct, n_rows).proportion_ci(level)), abs=1e-9
    )


def test_interval_invariant_to_duplicating_rows(rng):
    scores = (rng.random(30) < 0.8).astype(float)
    expected = compute_mean_interval(scores, np.ones(30), np.arange(30), 0.95)
    duplicated = compute_mean_interval(
        scores.repeat(50), np.ones(1500), np.arange(30).repeat(50), 0.95
    )
    assert duplicated == pytest.approx(expected)


@pytest.mark.parametrize("n_groups", [4, 15, 60])
@pytest.mark.parametrize("shape", [(0.18, 0.02), (4, 1), (40, 10)])
def test_interval_coverage_with_unequal_correlated_groups(rng, n_groups, shape):
    truth, covered = shape[0] / sum(shape), 0
    for _ in range(300):
        group_ids = np.arange(n_groups).repeat(rng.integers(2, 40, n_groups))
        scores = rng.random(len(group_ids)) < rng.beta(*shape, n_groups)[group_ids]
        low, high = compute_mean_interval(scores * 1.0, np.ones(len(group_ids)), group_ids, 0.95)
        covered += low <= truth <= high
    assert covered >= 0.93 * 300


@pytest.mark.parametrize("probabilities", [(0.02, 0.98, 0), (0.1, 0.8, 0.1), (0.05, 0.65, 0.3)])
def test_difference_interval_coverage(rng, probabilities):
    truth, covered = probabilities[2] - probabilities[0], 0
    for _ in range(400):
        differences = rng.choice([-1.0, 0, 1], 80, p=probabilities)
        low, high = compute_difference_interval(differences, np.ones(80), np.arange(80), 0.95, 1)
        covered += low <= truth <= high
    assert covered >= 0.93 * 400


def test_difference_interval_is_asymptotically_normal(rng):
    differences = rng.choice([-1.0, 0, 1], 100_000, p=[0.1, 0.7, 0.2])
    low, high = compute_difference_interval(
        differences, np.ones(len(differences)), np.arange(len(differences)), 0.95, 2
    )
    assert high - low == pytest.approx(
        2 * 1.96 * np.sqrt(2 * differences.var() / len(differences)), rel=0.01
    )
