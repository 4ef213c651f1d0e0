"""CMeans against scikit-learn's KMeans, both with default parameters."""

import numpy as np
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits, load_iris, make_blobs

from benchmarks.measuring import collect_jobs, print_times, run_jobs
from benchmarks.timers import measure_time
from separa import CMeans


def compute_inertia(X, labels):
    """Compute the inertia of a partition, in the same way for both libraries."""
    clusters = (X[labels == label].astype(np.float64) for label in np.unique(labels))
    return sum(((rows - rows.mean(axis=0)) ** 2).sum() for rows in clusters)


def compare_fits(name, X, n_clusters, seeds=(0, 1, 2), repeats=1):
    def time_fit(estimator_class, seed):
        model = estimator_class(n_clusters, random_state=seed)
        seconds, _ = measure_time(lambda: model.fit(X), repeats)
        return seconds, compute_inertia(X, model.labels_)

    for estimator_class in (CMeans, KMeans):  # loads code and starts threads
        estimator_class(3, random_state=0).fit(X[:1000])
    for seed in seeds:
        seconds, inertia = time_fit(CMeans, seed)
        baseline_seconds, baseline_inertia = time_fit(KMeans, seed)
        job = f"{name}, {X.dtype}, seed {seed}, inertia ratio {inertia / baseline_inertia:.5f}"
        print_times(job, seconds, {"scikit-learn": baseline_seconds})


def benchmark_large(arguments):
    """Cluster 100,000 × 32 into 50 clusters."""
    tables = {
        "50 distinct groups": make_blobs(100_000, 32, centers=50, random_state=0)[0],
        "50 touching groups": make_blobs(100_000, 32, centers=50, cluster_std=6, random_state=0)[0],
        "200 groups": make_blobs(100_000, 32, centers=200, cluster_std=2, random_state=0)[0],
        "no groups": np.random.default_rng(0).standard_normal((100_000, 32)),
    }
    for name, X in tables.items():
        compare_fits(name, X.astype(np.float32), 50)
        compare_fits(name, X, 50, seeds=[3])


def benchmark_shapes(arguments):
    rng = np.random.default_rng(0)
    compare_fits("iris, 3 clusters", load_iris().data, 3, [0], repeats=20)
    compare_fits("digits, 10 clusters", load_digits().data, 10, [0], repeats=10)
    compare_fits("500,000 × 3 uniform, 16 clusters", rng.random((500_000, 3)), 16, [0])
    compare_fits("2,000 × 1,000 noise, 10 clusters", rng.standard_normal((2000, 1000)), 10, [0])
    compare_fits("20,000 × 16 noise, 1,000 clusters", rng.standard_normal((20_000, 16)), 1000, [0])


if __name__ == "__main__":
    run_jobs(__doc__, collect_jobs(globals()))
