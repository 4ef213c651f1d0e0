from itertools import product

import numpy as np
import pytest
from scipy.integrate import quad
from scipy.special import gammaln

from oracles.density import compute_distances
from separa import KNNDensity


@pytest.mark.parametrize(
    "metric", ["euclidean", "manhattan", "chebyshev", "minkowski", "mahalanobis"]
)
def test_density_is_k_over_n_times_ball_volume(rng, metric):
    X = rng.normal(size=(90, 3)) @ [[0.5, 0.2, 0], [0, 0.7, 0], [0, 0.1, 0.6]]
    queries = rng.normal(size=(11, 3))
    probes = rng.uniform(-1.5, 1.5, (100_000, 3))

    if metric == "mahalanobis":
        lengths = np.sqrt(np.vecdot(probes @ np.linalg.inv(np.cov(X.T, bias=True)), probes))
    else:
        lengths = compute_distances(np.zeros((1, 3)), probes, metric)
    radii = np.sort(compute_distances(X, queries, metric))[:, 4]
    densities = np.exp(KNNDensity(5, metric=metric, p=3).fit(X).score_samples(queries))
    unit_volumes = 5 / (90 * densities * radii**3)
    np.testing.assert_allclose(unit_volumes, unit_volumes[0], rtol=1e-10)
    assert unit_volumes[0] == pytest.approx(27 * np.mean(lengths < 1), rel=0.05)


@pytest.mark.parametrize("k", [1, 2, 37, 999, 2000])
def test_kth_distance_is_exact_with_ties(rng, k):
    X, queries = rng.integers(20, size=(2000, 2)) * 1.0, rng.integers(20, size=(50, 2)) + 0.5
    radii = np.sort(compute_distances(X, queries, "euclidean"))[:, k - 1]
    densities = np.exp(KNNDensity(k).fit(X).score_samples(queries))
    np.testing.assert_allclose(densities, k / (2000 * np.pi * radii**2), rtol=1e-12)


def test_score_samples_matches_known_values():
    model = KNNDensity(2).fit([[0], [1], [3], [3]])
    np.testing.assert_allclose(np.exp(model.score_samples([[0.25], [3]])), [1 / 3, np.inf])
    np.testing.assert_allclose(np.exp(model.score_samples()), [1 / 9, 1 / 6, 1 / 6, 1 / 6])
    single_sample = KNNDensity(1).fit([[1.7e9, 0]])
    assert single_sample.score([[1.7e9 + 3, 4]]) == pytest.approx(-np.log(25 * np.pi))


def test_default_n_neighbors_is_sqrt_n_and_converges(rng):
    model = KNNDensity().fit(rng.uniform(0, 2, (10_000, 2)))
    assert model.n_neighbors_ == 100
    densities = np.exp(model.score_samples(rng.uniform(0.3, 1.7, (200, 2))))
    assert densities.mean() == pytest.approx(0.25, rel=0.05)


def test_high_dimensional_volume_does_not_overflow(rng):
    X = rng.normal(size=(20, 800))
    original, scaled = (KNNDensity(3).fit(X * scale).score_samples() for scale in (1, 1e-200))
    np.testing.assert_allclose(scaled - original, 800 * np.log(1e200))


def test_mahalanobis_density_is_restricted_to_span_of_collinear_features(rng):
    x = rng.normal(size=(30, 1))
    expected = KNNDensity(3).fit(5 * x).score_samples()
    actual = KNNDensity(3, metric="mahalanobis").fit(x * [3, 4, 0] + 7).score_samples()
    np.testing.assert_allclose(actual, expected)


@pytest.mark.parametrize("d", [2, 3, 10, 784, 5000])
@pytest.mark.parametrize("angle", [1e-200, 1e-9, 0.3, 0.9, 1.5, 3])
def test_angle_density_matches_spherical_cap_area(d, angle):
    sample, query = np.zeros((2, 1, d))
    sample[0, 0], query[0, :2] = 7, (np.cos(angle), np.sin(angle))
    peak = np.sin(min(angle, np.pi / 2))
    integral = quad(lambda t: (np.sin(t * angle) / peak) ** (d - 2), 0, 1, epsabs=0)[0]
    log_equator_area = np.log(2) + (d - 1) / 2 * np.log(np.pi) - gammaln((d - 1) / 2)
    log_area = log_equator_area + np.log(integral * angle) + (d - 2) * np.log(peak)
    assert KNNDensity(1, metric="angle").fit(sample).score(query) == pytest.approx(-log_area, 1e-9)


@pytest.mark.parametrize("k", [1, 9, 60])
def test_hamming_density_is_sample_fraction_over_pattern_count(rng, k):
    X, patterns = rng.random((60, 6)) < 0.3, np.array(list(product([0, 1], repeat=6)))
    distances = compute_distances(X, patterns, "hamming")
    radii = np.sort(distances)[:, k - 1 : k]
    pattern_counts = (compute_distances(patterns, patterns, "hamming") <= radii).sum(axis=1)
    actual = np.exp(KNNDensity(k, metric="hamming").fit(X).score_samples(patterns))
    np.testing.assert_allclose(actual, (distances <= radii).mean(axis=1) / pattern_counts)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (KNNDensity(4), "n_samples = 3"),
        (KNNDensity(0), "n_neighbors must"),
        (KNNDensity(metric="angle"), "at least two features"),
        (KNNDensity(metric="hamming"), "0s and 1s"),
    ],
)
def test_invalid_parameters_raise(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit([[1], [2], [3]])
