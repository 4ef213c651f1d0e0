"""Neighbor search, fit plus query, against faiss, scikit-learn(-intelex), SciPy and pykdtree."""

from functools import partial

import numpy as np
from scipy.spatial import cKDTree
from scipy.spatial.distance import cdist
from sklearn import neighbors

from benchmarks.datasets import load_fashion_mnist
from benchmarks.intelex import Intelex
from benchmarks.measuring import collect_jobs, measure_peak_bytes, print_times, run_jobs
from benchmarks.timers import measure_time
from separa import KNNClassifier, NearestNeighbors

DTYPES = (np.float32, np.float64)
CHECKED_QUERIES = 40


def search_separa(X, Q, k, metric="euclidean"):
    return NearestNeighbors(k, metric=metric).fit(X).kneighbors(Q)[1]


def search_faiss_flat(X, Q, k, metric="METRIC_L2"):
    import faiss

    # faiss has float32 only, so its time for float64 input includes the conversion.
    index = faiss.IndexFlat(X.shape[1], getattr(faiss, metric))
    index.add(np.asarray(X, np.float32))
    return index.search(np.asarray(Q, np.float32), k)[1]


def search_faiss_manhattan(X, Q, k):
    return search_faiss_flat(X, Q, k, "METRIC_L1")


def search_faiss_binary(X, Q, k):
    import faiss

    index = faiss.IndexBinaryFlat(X.shape[1])
    index.add(np.packbits(X, axis=1))
    return index.search(np.packbits(Q, axis=1), k)[1]


def make_intelex(k, algorithm="brute"):
    settings = {"n_neighbors": k, "algorithm": algorithm}
    return Intelex("neighbors:NearestNeighbors", "kneighbors", settings)


def make_intelex_tree(k):
    return make_intelex(k, "kd_tree")


def search_scikit_learn(X, Q, k):
    search = neighbors.NearestNeighbors(n_neighbors=k, algorithm="brute", n_jobs=-1)
    return search.fit(X).kneighbors(Q)[1]


def search_scipy_tree(X, Q, k):
    return cKDTree(X, balanced_tree=False, compact_nodes=False).query(Q, k, workers=-1)[1]


def search_pykdtree(X, Q, k):
    from pykdtree.kdtree import KDTree

    return KDTree(X).query(Q, k)[1]


FLAT = (search_faiss_flat, make_intelex, search_scikit_learn)
TREES = (search_pykdtree, search_scipy_tree, make_intelex_tree)


def time_baseline(baseline, X, Q, k):
    timer = partial(measure_time, budget=1.5)
    if baseline in (make_intelex, make_intelex_tree):
        seconds, (_, indices) = baseline(k).measure_remotely(timer, X, None, Q)
        return seconds, indices
    baseline(X[:1000], Q[:100], k)
    return timer(lambda: baseline(X, Q, k))


def compare_searches(name, X, Q, baselines, k=5, metric="euclidean"):
    """Time all searches. Our indices must equal brute force's; a baseline's distances be close."""
    exact = cdist(Q[:CHECKED_QUERIES], X, {"manhattan": "cityblock"}.get(metric, metric))
    expected = np.argsort(exact, axis=1, kind="stable")[:, :k]
    search_separa(X[:9000], Q[:2000], k, metric)  # loads the compiled code
    seconds, actual = measure_time(lambda: search_separa(X, Q, k, metric))
    np.testing.assert_array_equal(actual[:CHECKED_QUERIES], expected)
    times = {}
    for baseline in baselines:
        library = baseline.__name__.partition("_")[2]
        times[library], actual = time_baseline(baseline, X, Q, k)
        actual = actual[:CHECKED_QUERIES].reshape(-1, k).astype(np.intp)
        distances = [np.take_along_axis(exact, indices, axis=1) for indices in (actual, expected)]
        if not np.allclose(*distances, rtol=1e-3):
            print(f"  ({library} returned wrong neighbors)")
    shape = f"{len(X):,} × {X.shape[1]}, {len(Q):,} queries, k = {k}, {X.dtype}"
    print_times(f"{name} {shape}", seconds, times)


def make_noise(n, d, n_queries, dtype):
    rows = np.random.default_rng(n + d).standard_normal((n + n_queries, d), dtype)
    return rows[:n], rows[n:]


def benchmark_medium(_):
    for dtype in DTYPES:
        compare_searches("Noise", *make_noise(100_000, 32, 10_000, dtype), FLAT)


def benchmark_wide(_):
    for dtype in DTYPES:
        compare_searches("Noise", *make_noise(50_000, 256, 4_000, dtype), FLAT)


def benchmark_fashion(arguments):
    for dtype in DTYPES:
        X, _, Q, _ = load_fashion_mnist(arguments.fashion, dtype)
        compare_searches("Fashion-MNIST", X, Q, FLAT)


def benchmark_odd_shapes(_):
    for n, d, n_queries, k in [
        (77_777, 21, 6_001, 1),
        (130_003, 45, 3_333, 17),
        (31_111, 131, 5_003, 3),
        (20_011, 517, 1_777, 10),
        (60_001, 50, 4_001, 100),
    ]:
        compare_searches("Noise", *make_noise(n, d, n_queries, np.float32), FLAT[:2], k=k)


def benchmark_ill_conditioned(_):
    rng = np.random.default_rng(1)
    rows = rng.standard_normal((65_000, 40))
    outlier = rows.copy()
    outlier[123] *= 1e9
    for name, data in {
        "One outlier": outlier,
        "Far clusters": rows + 1e6 * rng.standard_normal((7, 40))[rng.integers(7, size=len(rows))],
        "Heavy tails": rng.standard_cauchy(rows.shape),
        "Mixed scales": rows * np.logspace(-3, 4, 40),
        "Duplicates": rows[rng.integers(200, size=len(rows))],
    }.items():
        compare_searches(name, data[5000:], data[:5000], FLAT[:2])


def benchmark_low_dimensions(_):
    for dtype in DTYPES:
        compare_searches("Noise", *make_noise(100_000, 8, 10_000, dtype), (*TREES, make_intelex))
        compare_searches("Noise", *make_noise(1_000_000, 3, 10_000, dtype), TREES)
        compare_searches("Noise", *make_noise(1_000_000, 3, 500_000, dtype), TREES)


def benchmark_other_metrics(_):
    for dtype in DTYPES:
        X, Q = make_noise(100_000, 32, 10_000, dtype)
        compare_searches("Manhattan", X, Q, [search_faiss_manhattan], metric="manhattan")
    X, Q = ((rows > 0).view(np.uint8) for rows in make_noise(100_000, 256, 10_000, np.float32))
    compare_searches("Hamming", X, Q, [search_faiss_binary], metric="hamming")


def benchmark_classifier(_):
    for n, d, n_queries in [(150, 4, 50), (3_000, 20, 1_000), (100_000, 32, 10_000)]:
        X, Q = make_noise(n, d, n_queries, np.float64)
        y = (X[:, 0] > 0).astype(int)
        models = [KNNClassifier(5), neighbors.KNeighborsClassifier(5)]
        for name, job in {
            "fit and predict": lambda model, X=X, y=y, Q=Q: model.fit(X, y).predict(Q),
            "one-row predict": lambda model, Q=Q: model.predict(Q[:1]),
        }.items():
            (seconds, predictions), (baseline, expected) = (
                measure_time(lambda model=model, job=job: job(model), 20, 1.5) for model in models
            )
            np.testing.assert_array_equal(predictions, expected)
            print_times(f"KNNClassifier {name}, {n:,} × {d}", seconds, {"scikit-learn": baseline})


def benchmark_memory(arguments):
    X, _, Q, _ = load_fashion_mnist(arguments.fashion)
    for references, queries in [
        (X, Q),
        make_noise(20_000, 32, 10_000, np.float32),
        make_noise(20_000, 32, 200_000, np.float32),
        make_noise(200_000, 32, 10_000, np.float32),
        make_noise(1_000_000, 3, 500_000, np.float32),
    ]:
        search_separa(references[:9000], queries[:2000], 5)
        output_bytes = 5 * 16 * len(queries)
        peak = measure_peak_bytes(partial(search_separa, references, queries, 5)) - output_bytes
        print(
            f"Memory, {references.shape}, {len(queries):,} queries: {peak / 1e6:.1f} MB beyond the "
            f"input and the output, {peak / references.nbytes:.2f} times the references"
        )


if __name__ == "__main__":
    run_jobs(__doc__, collect_jobs(globals()))
