import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.datasets import load_iris, make_blobs
from sklearn.exceptions import ConvergenceWarning

from oracles.editing import compute_inertia, compute_max_move_gain, compute_min_inertia
from separa import CMeans
from separa._engine.kmeans import partition
from separa._engine.kmeans.partition import sample_coreset

IRIS = load_iris().data


def assert_local_minimum(model, X):
    X = np.asarray(X, np.float64)
    assert np.bincount(model.labels_, minlength=model.n_clusters).all()
    assert model.inertia_ == pytest.approx(compute_inertia(X, model.labels_), rel=1e-7)
    assert compute_max_move_gain(X, model.labels_) <= 1e-9 * model.inertia_ / len(X)


def test_hartigan_move_improves_lloyd_fixed_point():
    model = CMeans(2, init=[[1], [3.5]]).fit([[0], [2], [3.5]])
    assert model.labels_.tolist() == [0, 1, 1]
    assert model.inertia_ == pytest.approx(1.125)
    np.testing.assert_allclose(model.cluster_centers_, [[0], [2.75]])


def test_inertia_matches_known_iris_minima():
    assert CMeans(3, random_state=0).fit(IRIS).inertia_ == pytest.approx(78.8514, abs=1e-4)
    model = CMeans(3, init=IRIS[[15, 41, 100]]).fit(IRIS)
    assert model.inertia_ == pytest.approx(142.7535, abs=1e-4)


@pytest.mark.vectors
@pytest.mark.filterwarnings("ignore:X has only")
@given(st.integers(0, 10**6), st.integers(1, 150), st.integers(1, 20), st.booleans(), st.data())
def test_fit_reaches_local_minimum(seed, n, d, on_lattice, data):
    X = np.random.default_rng(seed).standard_normal((n, d))
    X = np.round(X) if on_lattice else X
    assert_local_minimum(CMeans(data.draw(st.integers(1, n)), random_state=seed).fit(X), X)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_inertia_below_lloyd_on_large_clusters(rng, dtype):
    X = np.asfortranarray(rng.standard_normal((8000, 12)), dtype)
    model = CMeans(13, random_state=0).fit(X)
    assert_local_minimum(model, X)
    np.testing.assert_array_equal(model.predict(X), model.labels_)
    assert model.inertia_ < KMeans(13, random_state=0).fit(X).inertia_


def test_inertia_at_most_lloyd_from_same_init(rng):
    X = rng.random((600, 3))
    for start in X[:60].reshape(5, 12, 3):
        lloyd = KMeans(12, init=start, tol=0).fit(X)
        assert CMeans(12, init=start).fit(X).inertia_ <= lloyd.inertia_ * (1 + 1e-12)


@pytest.mark.parametrize("seed", range(4))
def test_single_start_recovers_many_clusters(seed):
    X, groups = make_blobs(4000, 16, centers=40, cluster_std=2.5, random_state=seed)
    model = CMeans(40, n_init=1, random_state=seed).fit(X)
    assert model.inertia_ <= compute_inertia(X, groups) * (1 + 1e-9)


@pytest.mark.parametrize("seed", range(4))
def test_fit_recovers_rare_clusters_and_outliers(seed):
    sizes = [20_000, 9000, 40, 5, 1]
    X, groups = make_blobs(sizes, 6, center_box=(-300, 300), random_state=seed)
    model = CMeans(len(sizes), random_state=seed).fit(X)
    assert model.inertia_ == pytest.approx(compute_inertia(X, groups), rel=1e-9)


@pytest.mark.vectors
@pytest.mark.parametrize("d", [1, 7, 8, 9, 21])
def test_fit_reaches_local_minimum_with_many_rows(rng, d):
    X = rng.standard_t(3, (4001, d))
    assert_local_minimum(CMeans(3, random_state=0).fit(X), X)


@pytest.mark.vectors
@pytest.mark.parametrize("distance", [0, 1, 1e4, 1e9])
def test_fit_reaches_local_minimum_with_many_features(rng, distance):
    groups = np.arange(70) % 4
    offsets = rng.standard_normal((4, 2500))[groups] + distance * (groups[:, None] // 2)
    X = rng.standard_normal((70, 2500)) + offsets
    model = CMeans(4, random_state=0).fit(X)
    assert_local_minimum(model, X)
    assert model.inertia_ == pytest.approx(compute_inertia(X, groups), rel=1e-6)


@pytest.mark.parametrize("shape", [(5, 40), (5000, 2)])
@pytest.mark.parametrize("n_distinct", [1, 2])
def test_fit_warns_on_few_distinct_rows_in_reduced_data(rng, shape, n_distinct):
    X = rng.standard_normal((n_distinct, shape[1]))[np.arange(shape[0]) % n_distinct]
    with pytest.warns(ConvergenceWarning, match=f"only {n_distinct} distinct"):
        model = CMeans(3, random_state=0).fit(X)
    assert model.inertia_ == 0
    assert set(model.labels_) == {0, 1, 2}


@pytest.mark.parametrize(("dtype", "square"), [(np.float32, 1e-45), (np.float64, 1e-312)])
def test_sample_coreset_stays_in_bounds_with_subnormal_distances(rng, dtype, square):
    squares, nearest, weights = np.full((3, 5000), [[square], [0], [1.375]], dtype)
    buffer = np.empty(5000, np.intp), np.empty(5000)
    uniforms = rng.random(5000)[:1000]
    assert 500 < sample_coreset(squares, nearest, weights, uniforms, np.zeros(1), *buffer) < 1000


@pytest.mark.vectors
def test_transposition_stays_within_block_buffer(rng, monkeypatch):
    fill_data = partition.fill_kmeans_data

    def fill_with_guard(X, indices, origin, scale, samples, block, first, stop):
        buffer = np.zeros((len(block) + 8, block.shape[1]), block.dtype)
        fill_data(X, indices, origin, scale, samples, buffer[: len(block)], first, stop)
        assert not buffer[len(block) :].any()

    monkeypatch.setattr(partition, "fill_kmeans_data", fill_with_guard)
    partition.build_kmeans_data(rng.standard_normal((100, 64)), np.float64)


@pytest.mark.vectors
def test_seeder_matches_naive_greedy_kmeans_plus_plus(rng):
    X = rng.standard_normal((203, 3))
    squares, expected = np.full(len(X), np.inf), []
    for uniforms in np.random.RandomState(0).random((6, 4)):
        cumulative = (squares if expected else np.ones(len(X))).cumsum()
        trials = X[cumulative.searchsorted(uniforms * cumulative[-1])]
        outcomes = np.minimum(squares, np.square(trials[:, None] - X).sum(axis=2))
        best = outcomes.sum(axis=1).argmin()
        squares = outcomes[best]
        expected.append(trials[best])
    data = partition.build_kmeans_data(X, np.float64)
    seeder = partition.KMeansPlusPlusSeeder(data, 6, np.random.RandomState(0))
    np.testing.assert_array_equal(seeder(), expected)


def test_fit_finds_global_minimum_of_small_input(rng):
    X = rng.standard_normal((8, 2))
    assert CMeans(3, random_state=0).fit(X).inertia_ == pytest.approx(compute_min_inertia(X, 3))


def test_inertia_decreases_to_zero_with_n_clusters(rng):
    X = rng.standard_normal((20, 2))
    errors = [CMeans(k, random_state=0).fit(X).inertia_ for k in range(1, 21)]
    assert (np.diff(errors) < 0).all()
    assert errors[0] == pytest.approx(20 * X.var(axis=0).sum())
    assert errors[-1] == 0


@pytest.mark.parametrize(("scale", "offset"), [(2.0**-400, 0), (2.0**400, 0), (1, 1.7e9)])
def test_fit_invariant_to_scale_and_offset(scale, offset):
    X = np.round(IRIS * 10)
    original = CMeans(5, random_state=1).fit(X)
    transformed = CMeans(5, random_state=1).fit(X * scale + offset)
    np.testing.assert_array_equal(transformed.labels_, original.labels_)
    assert transformed.inertia_ / scale**2 == pytest.approx(original.inertia_, rel=1e-12)


def test_fit_recovers_clusters_below_float32_resolution(rng):
    groups = np.arange(400) % 8
    X = 0.01 * rng.standard_normal((400, 2)) + np.column_stack([groups // 4 * 1e9 + groups % 4] * 2)
    model = CMeans(8, random_state=0).fit(X)
    assert model.inertia_ == pytest.approx(compute_inertia(X, groups), rel=1e-4)


def test_degenerate_init_leaves_no_cluster_empty():
    assert_local_minimum(CMeans(4, init=[IRIS[0], IRIS[0], [1e300] * 4, [-99] * 4]).fit(IRIS), IRIS)


def test_fit_warns_on_fewer_distinct_rows_than_clusters():
    with pytest.warns(ConvergenceWarning, match="only 2 distinct rows"):
        model = CMeans(4, random_state=0).fit([[0.1, 7]] * 30 + [[0.3, 7]] * 30)
    assert model.inertia_ == 0
    assert set(model.labels_) == {0, 1, 2, 3}


def test_n_iter_counts_passes_up_to_max_iter(rng):
    X = rng.random((3000, 5))
    with pytest.warns(ConvergenceWarning, match="Increase max_iter"):
        assert CMeans(20, max_iter=4, random_state=0).fit(X).n_iter_ == 4
    model = CMeans(20, random_state=0).fit(X)
    assert CMeans(20, init=model.cluster_centers_).fit(X).n_iter_ == 3 < model.n_iter_


def test_labels_invariant_to_thread_count(rng, monkeypatch):
    X = rng.standard_normal((20_000, 32)) + 3 * rng.integers(0, 2, (20_000, 32))
    parallel = CMeans(40, random_state=0).fit(X)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    np.testing.assert_array_equal(CMeans(40, random_state=0).fit(X).labels_, parallel.labels_)


def test_transform_predict_and_score_match_cdist(rng):
    frame, queries = pd.DataFrame(IRIS, columns=list("abcd")), 5 * rng.random((50, 4))
    model = CMeans(3, random_state=0).set_output(transform="pandas").fit(frame)
    expected = cdist(queries, model.cluster_centers_)
    queries = pd.DataFrame(queries, columns=list("abcd"))
    distances = model.transform(queries)
    assert distances.columns.tolist() == ["cmeans0", "cmeans1", "cmeans2"]
    np.testing.assert_allclose(distances, expected)
    np.testing.assert_array_equal(model.predict(queries), expected.argmin(axis=1))
    assert model.score(frame) == pytest.approx(-model.inertia_)


@pytest.mark.parametrize("scale", [1e-200, 1, 1e140])
def test_transform_is_accurate_at_extreme_scales(scale):
    model = CMeans(3, random_state=0).fit(IRIS * scale)
    queries = np.vstack([IRIS[:5] * scale, model.cluster_centers_, IRIS[:2] * 1e200])
    expected = np.hypot.reduce(queries[:, None] - model.cluster_centers_, axis=2)
    np.testing.assert_allclose(model.transform(queries), expected, rtol=1e-14)


@pytest.mark.parametrize(
    ("model", "X", "message"),
    [
        (CMeans(151), IRIS, "got n_clusters=151, n_samples=150"),
        (CMeans(3, init=IRIS[:2]), IRIS, r"init must have shape .* \(3, 4\); got \(2, 4\)"),
        (CMeans(1, init=[[np.nan] * 4]), IRIS, "init contains NaN"),
        (CMeans(3), IRIS * 1e200, "too large to square"),
    ],
)
def test_fit_rejects_invalid_input(model, X, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X)
