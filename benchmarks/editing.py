"""Wilson, Hart and Voronoi editing: time against imbalanced-learn and Qhull, and memory."""

from functools import partial

import numpy as np
from imblearn.under_sampling import CondensedNearestNeighbour, EditedNearestNeighbours
from scipy.spatial import Delaunay
from sklearn.neighbors import NearestNeighbors

from benchmarks.datasets import load_table
from benchmarks.measuring import collect_jobs, measure_peak_bytes, print_times, run_jobs
from benchmarks.timers import measure_time
from separa import HartCondenser, VoronoiEditor, WilsonEditor


def make_two_classes(n, d):
    """Generate normal samples, labeled by a hyperplane with a little noise."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, d))
    return X, (X[:, 0] + 0.1 * rng.standard_normal(n) > 0).astype(int)


def time_sampler(sampler, X, y, **limits):
    seconds, (_, n_kept) = measure_time(lambda: sampler.fit_resample(X, y), **limits)
    return seconds, len(n_kept)


def benchmark_wilson(arguments):
    X, y, _ = load_table(arguments.data, "letter")
    for rows in (X, X.astype(np.float32)):
        seconds, n_kept = time_sampler(WilsonEditor(3), rows, y)
        baselines = {}
        for algorithm in ("brute", "kd_tree"):
            search = NearestNeighbors(n_neighbors=4, algorithm=algorithm, n_jobs=-1)
            baseline = EditedNearestNeighbours(
                sampling_strategy="all", n_neighbors=search, kind_sel="mode"
            )
            name = f"imbalanced-learn ({algorithm})"
            baselines[name], _ = time_sampler(baseline, rows, y, budget=1)
        print_times(f"Wilson, letter, {rows.dtype}, {n_kept} kept", seconds, baselines)


def benchmark_hart(arguments):
    X, y, _ = load_table(arguments.data, "letter")
    baseline = CondensedNearestNeighbour(sampling_strategy="all", random_state=0)
    seconds, n_kept = time_sampler(HartCondenser(), X, y)
    baseline_seconds, _ = time_sampler(baseline, X, y, repeats=1)
    print_times(f"Hart, letter, {n_kept} kept", seconds, {"imbalanced-learn": baseline_seconds})


def benchmark_voronoi(arguments):
    def edit_by_delaunay(X, y):
        simplices = Delaunay(X).simplices
        return np.unique(simplices[np.ptp(y[simplices], axis=1) > 0])

    for n, d in [(150, 4), (200_000, 2), (50_000, 3), (3000, 5)]:
        X, y = make_two_classes(n, d)
        seconds, n_kept = time_sampler(VoronoiEditor(), X, y, budget=1)
        baseline_seconds, expected = measure_time(lambda X=X, y=y: edit_by_delaunay(X, y), budget=1)
        job = f"Voronoi, {n} × {d}, {n_kept} kept ({len(expected)} by Qhull)"
        print_times(job, seconds, {"Qhull": baseline_seconds})


def benchmark_graphs(arguments):
    X, y, _ = load_table(arguments.data, "letter")
    for graph, n in [("voronoi", 10_000), ("gabriel", len(X)), ("relative", len(X))]:
        seconds, n_kept = time_sampler(VoronoiEditor(graph=graph), X[:n], y[:n], budget=1)
        print(f"{graph}, {n} rows of letter: {seconds:.3g} s, {n_kept} kept", flush=True)


def benchmark_memory(arguments):
    editors = {
        "Wilson": (WilsonEditor(), 8),
        "Hart": (HartCondenser(), 8),
        "Gabriel": (VoronoiEditor(graph="gabriel"), 4),
        "relative": (VoronoiEditor(graph="relative"), 4),
        "Voronoi": (VoronoiEditor(), 2),
    }
    for name, (editor, d) in editors.items():
        editor.fit(*make_two_classes(500, d))
        peaks = []
        for n in (20_000, 200_000):
            peaks.append(measure_peak_bytes(partial(editor.fit, *make_two_classes(n, d))) / 1e6)
        print(f"{name}, {d} features: {peaks[0]:.1f} MB at 20,000 rows, {peaks[1]:.1f} at 200,000")


if __name__ == "__main__":
    run_jobs(__doc__, collect_jobs(globals()))
