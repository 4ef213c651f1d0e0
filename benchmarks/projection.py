"""The projections and the Gaussian classifiers against scikit-learn and NumPy."""

from functools import partial

import numpy as np
from sklearn import decomposition
from sklearn.datasets import load_iris
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.neighbors import NearestCentroid

from benchmarks.datasets import load_fashion_mnist, load_table
from benchmarks.measuring import collect_jobs, measure_peak_bytes, print_times, run_jobs
from benchmarks.timers import measure_time
from separa import LDA, PCA, SULPP, GaussianClassifier, NearestMeanClassifier

DTYPES = (np.float32, np.float64)


def load_fashion_cases(arguments):
    for dtype in DTYPES:
        X, y, queries, _ = load_fashion_mnist(arguments.fashion, dtype)
        yield f"Fashion-MNIST {dtype.__name__}", X, y, queries


def make_shape_cases(_):
    X, y = load_iris(return_X_y=True)
    yield "iris", X, y, X
    rng = np.random.default_rng(0)
    for n, d, c, dtype in [
        (200_003, 31, 7, np.float32),
        (20_011, 301, 500, np.float64),
        (301, 2_003, 11, np.float64),
    ]:
        y = np.arange(n) % c
        X = (rng.normal(size=(n, d)) + rng.normal(size=(c, d))[y]) / np.r_[1 : d + 1]
        X = X.astype(dtype)
        yield f"{n:,} × {d:,}, {c} classes, {dtype.__name__}", X, y, X[: n // 6 + 1]


def compare_models(title, model, baselines, method, data):
    """Time `fit` plus `method`. Return the output of `model` and of the first baseline."""
    name, X, y, queries = data

    def time_model(estimator):
        repeats = 100 if X.size < 10_000 else 5
        return measure_time(
            lambda: getattr(estimator.fit(X, y), method)(queries), repeats, budget=3
        )

    getattr(model.fit(X[:150], y[:150]), method)(queries[:9])
    seconds, output = time_model(model)
    results = {solver: time_model(estimator) for solver, estimator in baselines.items()}
    print_times(
        f"{title}, {name}", seconds, {solver: result[0] for solver, result in results.items()}
    )
    return output, next(iter(results.values()))[1]


def assert_same_leading_output(actual, expected):
    assert abs(np.corrcoef(actual[:, 0], expected[:, 0])[0, 1]) > 0.99


def compare_lda(load_cases, arguments):
    for data in load_cases(arguments):
        n, d = data[1].shape
        # "lsqr" cannot project, "eigen" fails when d > n, and "svd" is far slower otherwise.
        solver = "svd" if d > n else "eigen"
        baselines = {solver: LinearDiscriminantAnalysis(solver=solver)}
        outputs = compare_models("LDA", LDA(), baselines, "transform", data)
        if d < n:  # otherwise the ridge decides, and scikit-learn has none
            assert_same_leading_output(*outputs)


def compare_pca(load_cases, arguments):
    for data in load_cases(arguments):
        n, d = data[1].shape
        model = PCA(min(50, d // 2))
        solvers = ("full", "randomized") if d > n else ("covariance_eigh",)
        baselines = {s: decomposition.PCA(model.n_components, svd_solver=s) for s in solvers}
        assert_same_leading_output(*compare_models("PCA", model, baselines, "transform", data))


def compare_classifiers(load_cases, arguments):
    for data in load_cases(arguments):
        _, X, y, _ = data
        model, baselines = NearestMeanClassifier(), {"NearestCentroid": NearestCentroid()}
        actual, expected = compare_models("Nearest mean", model, baselines, "predict", data)
        assert np.mean(actual == expected) > 0.999
        solver = "svd" if X.shape[1] > len(X) else "lsqr"
        model, baselines = GaussianClassifier(), {solver: LinearDiscriminantAnalysis(solver=solver)}
        actual, expected = compare_models("Linear Gaussian", model, baselines, "predict", data)
        assert np.mean(actual == expected) > 0.95
        if np.bincount(y).min() > X.shape[1]:
            qda = QuadraticDiscriminantAnalysis(solver="eigen", shrinkage=0.01, tol=0)
            model = GaussianClassifier(boundary="quadratic")
            compare_models("Quadratic Gaussian", model, {"eigen": qda}, "predict", data)


def solve_sulpp_multiplier_form(X, W, n_components):
    """Compute SULPP's eigenvalues from R(k) S_L φ = λ S_D φ, given the graph W."""
    left, singular_values, _ = np.linalg.svd(X - X.mean(axis=0), full_matrices=False)
    Z = (left * singular_values)[:, singular_values > 1e-7 * singular_values[0]]
    S_D = Z.T @ (Z * W.sum(axis=1)[:, None])
    S_L = S_D - Z.T @ (W @ Z)
    S_L += 0.1 * np.trace(S_L) / len(X) * np.eye(len(S_L))
    St, inverse = Z.T @ Z / len(X), np.linalg.inv(S_D)
    A, eigenvalues, Q = inverse @ S_L, [], np.empty((len(St), 0))
    for k in range(n_components):
        P = inverse @ Q
        values, vectors = np.linalg.eig(A - P @ np.linalg.solve(Q.T @ P, Q.T @ A))
        index = values.real.argsort()[k]
        eigenvalues.append(values.real[index])
        Q = np.column_stack([Q, St @ vectors[:, index].real])
    return eigenvalues


def benchmark_sulpp_coil(arguments):
    X, y, _ = load_table(arguments.data, "coil20_32")
    W = SULPP().neighbor_graph(X, y).similarity
    baseline_seconds, expected = measure_time(lambda: solve_sulpp_multiplier_form(X, W, 40))
    for rows in map(X.astype, DTYPES):
        SULPP().fit(rows[::20], y[::20])
        seconds, model = measure_time(lambda rows=rows: SULPP(40).fit(rows, y), budget=2)
        np.testing.assert_allclose(model.eigenvalues_, expected, rtol=1e-4)
        job = f"SULPP, 40 components of coil20_32, {rows.dtype}"
        print_times(job, seconds, {"R(k) form": baseline_seconds})


def benchmark_sulpp_fashion(arguments):
    for name, X, y, _ in load_fashion_cases(arguments):
        peak = measure_peak_bytes(lambda X=X, y=y: SULPP().fit(X, y))
        seconds, _ = measure_time(lambda X=X, y=y: SULPP().fit(X, y), repeats=1)
        print(f"SULPP, {name}: {seconds:.3g} s, {peak / 1e9:.2f} GB beyond the input")


if __name__ == "__main__":
    jobs = {}
    for compare in (compare_lda, compare_pca, compare_classifiers):
        name = compare.__name__.removeprefix("compare_")
        jobs[name] = partial(compare, load_fashion_cases)
        jobs[f"{name}_shapes"] = partial(compare, make_shape_cases)
    run_jobs(__doc__, jobs | collect_jobs(globals()))
