"""Density estimators, kernel classifiers and RCE against SciPy, scikit-learn and NumPy."""

from functools import partial

import numpy as np
from scipy.spatial import cKDTree
from scipy.stats import gaussian_kde
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KernelDensity, NearestNeighbors

from benchmarks.measuring import collect_jobs, measure_peak_bytes, print_times, run_jobs
from benchmarks.timers import measure_time
from separa import KNNDensity, ParzenClassifier, ParzenDensity, PNNClassifier, RCEClassifier
from separa._runtime.threads import get_thread_count, map_threads


def make_classes(n_rows, n_features, dtype=np.float64, seed=0, separation=3):
    """Generate three Gaussian classes with collinear means, `separation` deviations apart."""
    rng = np.random.default_rng(seed)
    y = rng.integers(3, size=n_rows)
    X = rng.normal(size=(n_rows, n_features)) + separation * y[:, None] / n_features**0.5
    return X.astype(dtype), y


def make_problem(n_rows, n_features, n_queries, dtype=np.float64):
    """Generate X, y and queries from the same distribution."""
    queries, _ = make_classes(n_queries, n_features, dtype, seed=1)
    return *make_classes(n_rows, n_features, dtype), queries


def map_query_blocks(score, queries, block_size=None):
    """Apply `score` to blocks of queries in threads, for serial baselines that release the GIL."""
    n_blocks = len(queries) // block_size + 1 if block_size else get_thread_count()
    return np.concatenate(map_threads(score, np.array_split(queries, n_blocks), uses_blas=True))


def sum_kernels_numpy(X, queries, h, targets):
    """Compute log kernel sums with one matrix product per block. An offset increases the error."""
    rows = np.column_stack([X / h**2, np.vecdot(X, X) / (-2 * h**2)]).T.copy()

    def score(block):
        logs = np.column_stack([block, np.ones(len(block), X.dtype)]) @ rows
        peaks = logs.max(axis=1, keepdims=True)
        logs -= peaks
        # Without the lower bound, the exponential slows down on underflow.
        np.exp(np.maximum(logs, -80, out=logs), out=logs)
        with np.errstate(divide="ignore"):
            return np.log(logs @ targets) + peaks - np.vecdot(block, block)[:, None] / (2 * h**2)

    return map_query_blocks(score, queries, block_size=32 if X.shape[1] < 100 else 256)


def assert_close(actual, expected, tolerance):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def score_density_numpy(X, queries, h):
    sums = sum_kernels_numpy(X, queries, h, np.ones((len(X), 1), X.dtype))[:, 0]
    return sums - np.log(len(X)) - X.shape[1] * np.log(h * np.sqrt(2 * np.pi))


def score_density_sklearn(X, queries, **parameters):
    model = KernelDensity(breadth_first=False, **parameters).fit(X)
    return map_query_blocks(model.score_samples, queries)


def benchmark_gaussian(_):
    """Time fit and query on whitened data, where SciPy's kernel equals the others'."""
    rng, h = np.random.default_rng(0), 50_000 ** (-1 / 20)
    X, queries = rng.normal(size=(50_000, 16)), rng.normal(size=(5000, 16))
    X = X @ np.linalg.inv(np.linalg.cholesky(np.cov(X.T))).T
    scipy, exact = measure_time(lambda: np.log(gaussian_kde(X.T)(queries.T)), 1)
    kde = gaussian_kde(X.T)
    threaded = measure_time(lambda: map_query_blocks(lambda part: kde(part.T), queries), 1)[0]
    score_subsample = partial(score_density_sklearn, X, queries[::10], bandwidth=h, leaf_size=2000)
    sklearn = 10 * measure_time(score_subsample, 1)[0]
    for dtype, tolerance in ((np.float64, 1e-9), (np.float32, 1e-4)):
        rows, points = X.astype(dtype), queries.astype(dtype)
        seconds, logs = measure_time(partial(score_density, rows, points, bandwidth=h), 9)
        assert_close(logs, exact, tolerance)
        numpy, logs = measure_time(partial(score_density_numpy, rows, points, h), 2)
        assert_close(logs, exact, tolerance)
        job = f"Gaussian 50,000 × 16, 5,000 queries, {dtype.__name__}"
        print_times(job, seconds, {"SciPy": scipy})
        print_times(
            job, seconds, {"SciPy in threads": threaded, "scikit-learn, 10 × a tenth": sklearn}
        )
        print_times(job, seconds, {"blocked NumPy in threads": numpy})
        min_seconds = len(points) * rows.size / measure_blas_rate(dtype)
        print(f"  at BLAS's best rate, the dot products alone take {min_seconds:.3g} s")


def measure_blas_rate(dtype):
    square = np.ones((2000, 2000), dtype)
    return 2000**3 / measure_time(lambda: square @ square)[0]


def score_density(X, queries, **parameters):
    return ParzenDensity(**parameters).fit(X).score_samples(queries)


def benchmark_bandwidths(_):
    """Time leave-one-out bandwidth selection against a grid search with only five folds.

    The grid search costs about the same at any bandwidth, so it is timed on every fifth.
    """
    X, candidates = np.random.default_rng(0).normal(size=(10_000, 16)), np.geomspace(0.1, 3, 20)
    seconds = measure_time(lambda: ParzenDensity(candidates=candidates).fit(X))[0]
    baseline = KernelDensity(breadth_first=False, leaf_size=2000)
    search = GridSearchCV(baseline, {"bandwidth": candidates[2::5]}, n_jobs=-1, refit=False)
    GridSearchCV(baseline, {"bandwidth": [1, 2]}, n_jobs=-1).fit(X[:50])  # starts the workers
    baseline_seconds = 5 * measure_time(lambda: search.fit(X), 1)[0]
    print_times(
        "20 bandwidths, 10,000 × 16", seconds, {"GridSearchCV, 5 × a fifth": baseline_seconds}
    )


def benchmark_shapes(_):
    """Time other kernels, sizes and dimensions."""
    for n_rows, n_features, n_queries, kernel, h in (
        (150, 4, 150, "gaussian", 0.5),
        (200_000, 2, 2000, "gaussian", 0.1),
        (1_000_000, 2, 10_000, "epanechnikov", 0.05),
        (20_000, 16, 2000, "exponential", 0.2),
        (20_000, 784, 1000, "gaussian", 1),
    ):
        X, _, queries = make_problem(n_rows, n_features, n_queries)
        score = partial(score_density, X, queries, bandwidth=h, window=kernel)
        seconds, logs = measure_time(score, 5, 1)
        name, baseline = "blocked NumPy", partial(score_density_numpy, X, queries, h)
        if kernel != "gaussian":
            parameters = {"bandwidth": h, "kernel": kernel, "leaf_size": 40 * n_features}
            name = "scikit-learn"
            baseline = partial(score_density_sklearn, X, queries, **parameters)
        baseline_seconds, expected = measure_time(baseline, 5, 1)
        assert_close(np.median(logs), np.median(expected), 1e-6)
        job = f"{kernel} {n_rows:,} × {n_features}, {n_queries:,} queries"
        print_times(job, seconds, {name: baseline_seconds})


def predict_parzen_numpy(X, y, queries, h):
    return sum_kernels_numpy(X, queries, h, np.eye(3, dtype=X.dtype)[y]).argmax(axis=1)


def count_rce_balls_numpy(X, y, queries):
    """Count the balls of each class that contain each query, with blocked matrix products."""
    squared_norms = np.vecdot(X, X)
    radii = np.empty(len(X), X.dtype)

    def augment(rows):
        return np.column_stack([-2 * rows, np.ones(len(rows), X.dtype)])

    for label in range(3):
        other_class = np.column_stack([X, squared_norms])[y != label].T.copy()
        nearest = partial(lambda other_class, part: (part @ other_class).min(axis=1), other_class)
        mask = y == label
        radii[mask] = map_query_blocks(nearest, augment(X[mask]), 64) + squared_norms[mask]
    balls = np.column_stack([X, squared_norms - radii]).T.copy()
    targets = np.eye(3, dtype=np.float32)[y]

    def count_balls(part):
        inside = augment(part) @ balls < -np.vecdot(part, part)[:, None]
        return inside.astype(np.float32) @ targets

    return map_query_blocks(count_balls, queries, 64)


def fit_and_predict(model, X, y, queries):
    return model.fit(X, y).predict(queries)


def benchmark_classifiers(_):
    for n_rows, n_queries in ((150, 150), (30_000, 5000)):
        for dtype in (np.float64, np.float32):
            X, y, queries = make_problem(n_rows, 16, n_queries, dtype)
            size = f"{n_rows:,} × 16, {n_queries:,} queries, {dtype.__name__}"
            model = ParzenClassifier(bandwidth=0.6)
            seconds, predictions = measure_time(partial(fit_and_predict, model, X, y, queries))
            numpy, expected = measure_time(
                partial(predict_parzen_numpy, X, y, queries, 0.6), 5, 0.5
            )
            assert (predictions == expected).mean() > 0.999
            print_times(f"ParzenClassifier {size}", seconds, {"blocked NumPy": numpy})
            seconds = measure_time(
                partial(fit_and_predict, RCEClassifier(), X, y, queries), 5, 0.5
            )[0]
            numpy = measure_time(partial(count_rce_balls_numpy, X, y, queries), 5, 0.5)[0]
            print_times(f"RCEClassifier {size}", seconds, {"blocked NumPy": numpy})


def benchmark_knn_density(_):
    for n_rows, n_features, n_queries in ((100_000, 2, 20_000), (50_000, 16, 2000)):
        X, _, queries = make_problem(n_rows, n_features, n_queries)
        k = round(n_rows**0.5)
        seconds = measure_time(lambda X=X, Q=queries: KNNDensity().fit(X).score_samples(Q), 3, 1)[0]
        tree = partial(lambda X, Q, k: cKDTree(X, 32).query(Q, [k], workers=-1), X, queries, k)
        search = NearestNeighbors(n_neighbors=k, algorithm="brute").fit(X)
        brute = partial(search.kneighbors, queries)
        name, baseline = ("SciPy", tree) if n_features < 10 else ("scikit-learn", brute)
        job = f"KNNDensity {n_rows:,} × {n_features}, {n_queries:,} queries, k = {k}"
        print_times(job, seconds, {name: measure_time(baseline, 3, 1)[0]})


def benchmark_defaults(_):
    """Time a fit with automatic bandwidth selection."""
    for n_rows, n_features in ((150, 4), (10_000, 16), (100_000, 2), (100_000, 16)):
        X, y = make_classes(n_rows, n_features)
        X *= np.linspace(1, 2, n_features)
        for model in (ParzenDensity(), ParzenClassifier(), PNNClassifier()):
            seconds = measure_time(partial(model.fit, X, y), 5, 0.3)[0]
            print(f"{model} on {n_rows:,} × {n_features}: fit {seconds:.3g} s", flush=True)


def fit_and_query(model, X, y, queries):
    model.fit(X, y)
    return model.predict(queries) if hasattr(model, "predict") else model.score_samples(queries)


def benchmark_memory(_):
    """Measure the peak memory, excluding the data, of a fit and a tenth as many queries."""
    for estimator_class in (
        ParzenDensity,
        KNNDensity,
        ParzenClassifier,
        PNNClassifier,
        RCEClassifier,
    ):
        peaks = []
        for n_rows in (20_000, 20_000, 200_000):  # the first loads the compiled code
            job = partial(fit_and_query, estimator_class(), *make_problem(n_rows, 8, n_rows // 10))
            peaks.append(measure_peak_bytes(job) / 1e6)
        name = estimator_class.__name__
        print(f"{name}: {peaks[1]:.1f} MB at 20,000 × 8, {peaks[2]:.1f} MB at 200,000 × 8")


if __name__ == "__main__":
    run_jobs(__doc__, collect_jobs(globals()))
