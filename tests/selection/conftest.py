import numpy as np
import pytest


@pytest.fixture
def make_classes():
    """Return a factory of Gaussian classes with unequal sizes and covariances."""

    def generate(n=90, d=6, c=3, seed=0):
        rng = np.random.default_rng(seed)
        y = np.r_[np.arange(n - n // 5) % c, np.zeros(n // 5, int)]
        mixing = np.eye(d) + 0.6 / np.sqrt(d) * rng.standard_normal((c, d, d))
        X = np.einsum("ni,nij->nj", rng.standard_normal((n, d)), mixing[y])
        return (X + 0.7 * rng.standard_normal((c, d))[y]) * rng.uniform(0.5, 3, d), y

    return generate


@pytest.fixture
def make_redundant_data():
    """Return a factory of 12 features; column j is signal j // 3, scaled, with a sign and noise."""

    def generate(seed):
        rng = np.random.default_rng(seed)
        signals = rng.standard_normal((400, 4))
        X = np.repeat(signals, 3, axis=1) + 0.05 * rng.standard_normal((400, 12))
        scales = rng.choice([-1, 1], 12) * 10 ** rng.uniform(-2, 2, 12)
        return X * scales, (signals.sum(axis=1) > 0).astype(int)

    return generate


@pytest.fixture
def duplicate_column_data():
    """Return X with a strong feature, its duplicate and a weak feature, and y."""
    a, b = [0, 1, 0, 1, 10, 11, 10, 11], [0, 0, 2, 2, 1, 1, 3, 3]
    return np.array([a, a, b], float).T, np.repeat([0, 1], 4)
