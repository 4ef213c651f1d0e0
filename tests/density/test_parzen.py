import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import gaussian_kde, kstest, qmc
from sklearn.neighbors import KernelDensity

from oracles.density import KERNEL_NAMES, compute_log_density, compute_loo_likelihood
from separa import ParzenDensity


def make_column(values):
    return np.array(values, float)[:, None]


def assert_logs_close(actual, expected, tolerance=1e-9):
    is_finite = np.isfinite(expected)
    assert_array_equal(actual[~is_finite], expected[~is_finite])
    actual, expected = actual[is_finite], expected[is_finite]
    errors = np.abs(actual - expected) / np.maximum(1, np.abs(expected))
    assert errors.max(initial=0) <= tolerance


@pytest.mark.vectors
@pytest.mark.parametrize("window", KERNEL_NAMES)
@given(
    seed=st.integers(0, 1000),
    n=st.integers(1, 150),
    d=st.sampled_from([1, 2, 5, 8, 20]),
    dtype=st.sampled_from([np.float32, np.float64]),
    offset=st.sampled_from([0, 1e4, 1.7e9]),
    separation=st.sampled_from([0, 30, 1e6]),
    h_factor=st.sampled_from([1, 0.02]),
    is_weighted=st.booleans(),
)
def test_score_samples_matches_oracle(
    window, seed, n, d, dtype, offset, separation, h_factor, is_weighted
):
    rng = np.random.default_rng(seed)
    scales = 10 ** rng.uniform(-3, 3, d)
    points = rng.normal(size=(n + 21, d)) + offset + separation * rng.integers(2, size=(n + 21, 1))
    points[-1] += 1e5
    X, queries = np.split((points * scales).astype(dtype), [n])
    h = scales * h_factor * (1 if window in ("gaussian", "exponential") else 3 * d**0.5)
    weights = 10 ** rng.uniform(-4, 4, n) if is_weighted else None
    model = ParzenDensity(bandwidth=h, window=window).fit(X, sample_weight=weights)
    queries = np.vstack([queries, X[:3]])
    expected = compute_log_density(X, queries, h, window, weights)
    assert_logs_close(model.score_samples(queries), expected, 1e-4 if dtype is np.float32 else 1e-9)


@pytest.mark.parametrize("window", KERNEL_NAMES)
@pytest.mark.parametrize("d", [2, 9])
def test_score_samples_matches_oracle_on_large_data(rng, window, d):
    X, queries = rng.normal(size=(17_000, d)), 1.5 * rng.normal(size=(400, d))
    X[:2000], queries[0] = X[0], 50
    h = np.linspace(0.05, 0.1, d) * (1 if d == 2 else 30)
    actual = ParzenDensity(bandwidth=h, window=window).fit(X).score_samples(queries)
    assert_logs_close(actual[::20], compute_log_density(X, queries[::20], h, window))


def test_float32_tolerance_holds_under_cancellation(rng):
    d, h = 100, 1e-4
    X = (3e-3 * rng.normal(size=(50, d))).astype(np.float32)
    steps = rng.normal(size=(50, d))
    length = h * np.sqrt(-2 * d * np.log(h * np.sqrt(2 * np.pi)) - 2 * np.log(50))
    queries = (X + length * steps / np.linalg.norm(steps, axis=1)[:, None]).astype(np.float32)
    expected = compute_log_density(X, queries, h)
    assert np.abs(expected).max() < 1
    assert_logs_close(ParzenDensity(bandwidth=h).fit(X).score_samples(queries), expected, 1e-4)


@pytest.mark.parametrize("d", [1, 8])
@pytest.mark.parametrize(("dtype", "scale"), [(float, 1e-250), (float, 1e250), (np.float32, 1e30)])
def test_extreme_scale_only_shifts_log_density(rng, d, dtype, scale):
    X = rng.normal(size=(40, d))
    original, scaled = ParzenDensity().fit(X), ParzenDensity().fit((X * scale).astype(dtype))
    assert_allclose(scaled.bandwidth_ / scale, original.bandwidth_, rtol=1e-4)
    log_densities = scaled.score_samples((X * scale).astype(dtype)) + d * np.log(scale)
    assert_allclose(log_densities, original.score_samples(X), atol=1e-3)


def test_score_samples_handles_squared_distance_overflow():
    X, queries = np.zeros((1, 8)), np.eye(8)[:1] * 1e200
    actual = ParzenDensity(bandwidth=1, window="exponential").fit(X).score_samples(queries)
    assert actual == pytest.approx(-1e200)
    assert ParzenDensity(bandwidth=1).fit(X).score_samples(queries) == -np.inf


def test_outlier_does_not_reduce_accuracy(rng):
    X = rng.normal(size=(100, 8)).astype(np.float32)
    X[7] = 1e30
    actual = ParzenDensity(bandwidth=0.5).fit(X).score_samples(X)
    assert_logs_close(actual, compute_log_density(X, X, 0.5), 1e-4)


@pytest.mark.parametrize("window", KERNEL_NAMES)
@pytest.mark.parametrize("d", range(1, 7))
def test_density_integrates_to_one(window, d):
    # Points are drawn from a logistic distribution, whose tails are heavier than any kernel's.
    scale = {"gaussian": 0.7, "exponential": 0.6 * (d + 1) ** 0.5}.get(window, 0.2)
    uniform = qmc.Sobol(d, seed=0).random(1 << 14)
    points = scale * np.log(uniform / (1 - uniform))
    log_densities = (
        ParzenDensity(bandwidth=1, window=window).fit(np.zeros((1, d))).score_samples(points)
    )
    proposal = (uniform * (1 - uniform) / scale).prod(axis=1)
    assert np.mean(np.exp(log_densities) / proposal) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(
    ("window", "kernel"),
    [("gaussian",) * 2, ("exponential",) * 2, ("triangular", "linear"), ("epanechnikov",) * 2],
)
def test_score_matches_sklearn(rng, window, kernel):
    X = rng.normal(size=(60, 3))
    expected = KernelDensity(bandwidth=1.5, kernel=kernel).fit(X).score(X)
    assert ParzenDensity(bandwidth=1.5, window=window).fit(X).score(X) == pytest.approx(expected)


def test_scott_rule_matches_scipy_in_one_dimension(rng):
    X, weights = rng.normal(size=(80, 1)), rng.uniform(size=80)
    actual = ParzenDensity(bandwidth="scott").fit(X, sample_weight=weights).score_samples(X)
    assert_allclose(actual, gaussian_kde(X.T, weights=weights).logpdf(X.T))


def test_score_matches_known_values():
    distant = ParzenDensity(bandwidth=1).fit(20 * np.eye(81))
    assert distant.score(np.zeros((1, 81))) == pytest.approx(-274.434, abs=1e-3)
    X = [[0, 5], [1, 5], [2, 5], [3, 5]]
    assert ParzenDensity(bandwidth=1).fit(X).score([[1, 5]]) == pytest.approx(-2.37044, abs=1e-5)
    anisotropic = ParzenDensity(bandwidth=(1, 10)).fit([[0, 0]])
    assert np.exp(anisotropic.score([[0, 0]])) == pytest.approx(0.0159155, abs=1e-7)
    cube = ParzenDensity(bandwidth=1, window="hypercube").fit([[0], [1]])
    assert np.exp(cube.score_samples([[0.5], [3]])).tolist() == [1, 0]


@pytest.mark.parametrize("h", [0.1, 0.3, 3, 49, 98])
def test_support_boundary_is_exact(h):
    def is_in_support(window, positions):
        model = ParzenDensity(bandwidth=h, window=window).fit([[0]])
        return np.isfinite(model.score_samples(make_column(positions))).tolist()

    assert is_in_support("hypercube", [h / 2, np.nextafter(h / 2, h)]) == [True, False]
    for window in ("triangular", "epanechnikov"):
        assert is_in_support(window, [h * (1 - 1e-13), h]) == [True, False]


def test_bandwidth_rules_match_known_values():
    X = make_column(range(5))
    assert ParzenDensity(bandwidth="scott").fit(X).bandwidth_ == pytest.approx(1.14598, abs=1e-5)
    model = ParzenDensity(bandwidth="schedule", first_bandwidth=(3, 6)).fit(np.eye(16, 2))
    assert_allclose(model.bandwidth_, [1.5, 3])


@pytest.mark.parametrize("bandwidth", ["auto", "scott", "schedule"])
class TestAutomaticBandwidth:
    def test_bandwidth_is_scale_equivariant(self, bandwidth):
        X = np.column_stack([range(5), [3, 1, 4, 1, 5]])
        original, scaled = (ParzenDensity(bandwidth=bandwidth).fit(X * s) for s in (1, [1000, 0.1]))
        assert_allclose(scaled.bandwidth_, original.bandwidth_ * [1000, 0.1])

    def test_bandwidth_is_positive_for_zero_variance(self, bandwidth):
        constant_feature = [[0, 5], [1, 5], [2, 5], [3, 5]]
        for X in ([[3]] * 7 + [[10]], [[3]] * 4, [[3]], constant_feature):
            model = ParzenDensity(bandwidth=bandwidth).fit(X)
            assert (model.bandwidth_ > 0.1).all()
            assert np.isfinite(model.score_samples(X)).all()

    def test_integer_weights_equal_repeats(self, rng, bandwidth):
        X, counts = rng.normal(size=(30, 2)), rng.integers(4, size=30)
        weighted = ParzenDensity(bandwidth=bandwidth).fit(X, sample_weight=counts)
        repeated = ParzenDensity(bandwidth=bandwidth).fit(X.repeat(counts, axis=0))
        assert_allclose(weighted.score_samples(X), repeated.score_samples(X))


@pytest.mark.parametrize("window", KERNEL_NAMES)
def test_candidate_scores_match_leave_one_out_oracle(rng, window):
    X = rng.uniform(size=(40, 2))
    X[:5] = X[5]
    candidates = [2, 0.7, 1]
    model = ParzenDensity(window=window, candidates=candidates).fit(X)
    expected = [compute_loo_likelihood(X, h, window) for h in model.candidates_]
    assert_allclose(model.leave_one_out_scores_, expected, atol=1e-9)
    assert model.bandwidth_.tolist() == [sorted(candidates)[np.argmax(expected)]] * 2


def test_largest_candidate_is_selected_if_all_scores_are_infinite():
    model = ParzenDensity(window="hypercube", candidates=[0.2, 0.1]).fit(make_column(range(5)))
    assert (model.bandwidth_, model.leave_one_out_score_) == (0.2, -np.inf)


@pytest.mark.parametrize("window", ["gaussian", "exponential", "epanechnikov"])
@pytest.mark.parametrize("d", [1, 10])
def test_auto_bandwidth_maximizes_leave_one_out_likelihood(rng, window, d):
    X = rng.uniform(size=(40, d)) * np.arange(1, d + 1)
    model = ParzenDensity(window=window).fit(X)
    narrower, selected, wider = (
        compute_loo_likelihood(X, model.bandwidth_ * f, window) for f in (0.9, 1, 1.1)
    )
    assert selected == pytest.approx(model.leave_one_out_score_)
    assert selected > max(narrower, wider)


@pytest.mark.parametrize("window", KERNEL_NAMES)
def test_duplicates_do_not_collapse_bandwidth(window):
    assert ParzenDensity(window=window).fit(make_column([0, 1, 2] * 6)).bandwidth_ > 0.5


@pytest.mark.parametrize("window", ["gaussian", "epanechnikov"])
def test_bandwidth_robust_to_outlier_distant_cluster_and_constant_feature(rng, window):
    X = rng.normal(size=(200, 1))
    expected = ParzenDensity(window=window).fit(X).bandwidth_[0]
    for changed in (np.vstack([X, [[1e9]]]), np.vstack([X, X + 1e6]), np.hstack([X, X * 0 + 7])):
        actual = ParzenDensity(window=window).fit(changed).bandwidth_
        assert actual == pytest.approx(expected, rel=0.2)


def test_subsampled_leave_one_out_invariant_to_row_order(rng):
    X = rng.normal(size=(20_000, 1)).astype(np.float32)
    forward, backward = (
        ParzenDensity(candidates=[0.002, 0.15, 1]).fit(rows) for rows in (X, X[::-1])
    )
    assert_allclose(forward.leave_one_out_scores_, backward.leave_one_out_scores_, rtol=1e-6)
    assert forward.bandwidth_ == 0.15
    assert forward.leave_one_out_score_ == pytest.approx(-np.log(2 * np.pi * np.e) / 2, abs=0.03)


@pytest.mark.parametrize("window", KERNEL_NAMES)
def test_samples_follow_density(window):
    model = ParzenDensity(bandwidth=(1, 2), window=window)
    samples = model.fit([[0, 0], [3, 1]], sample_weight=[3, 1]).sample(5000, random_state=0)
    grid = np.linspace(-12, 15, 540, endpoint=False) + 0.025
    log_densities = model.score_samples(np.dstack(np.meshgrid(grid, 2 * grid[::3])).reshape(-1, 2))
    cumulative = np.exp(log_densities).reshape(-1, len(grid)).sum(axis=0).cumsum()
    cumulative /= cumulative[-1]
    assert kstest(samples[:, 0], lambda x: np.interp(x, grid + 0.025, cumulative)).pvalue > 0.01
    assert np.isfinite(model.score_samples(samples)).all()
    assert_array_equal(samples, model.sample(5000, random_state=0))


def test_model_copies_training_data_and_pickles(rng):
    X = rng.normal(size=(30, 8))
    queries, model = X.copy(), ParzenDensity(bandwidth=1).fit(X)
    X[:] = 0
    restored = pickle.loads(pickle.dumps(model))
    assert_logs_close(restored.score_samples(queries), compute_log_density(queries, queries, 1))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        *(({"bandwidth": h}, "bandwidth must") for h in (0, -1, np.nan, np.inf, "wide", 1e-320)),
        *(({"bandwidth": h}, "positive numbers") for h in ([1, 0], [1, np.nan], [], ["a", "b"])),
        ({"bandwidth": [[1, 0.5], [0.5, 1]]}, "positive numbers"),
        ({"bandwidth": [1, 2, 3]}, "3 values, but X has 2"),
        ({"window": "cosine"}, "window must"),
        ({"candidates": [1, -1]}, "candidates must"),
        ({"candidates": [1, 2], "bandwidth": 1}, "no effect"),
        ({"first_bandwidth": 1}, "no effect"),
    ],
)
def test_invalid_bandwidth_parameters_raise(parameters, message):
    with pytest.raises(ValueError, match=message):
        ParzenDensity(**parameters).fit(np.eye(2))
