"""The estimators on a Dask cluster of one single-threaded worker process for each core."""

import os
import resource
import tempfile
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import dask.array as da
import numpy as np
import pandas as pd
from distributed import Client, LocalCluster, wait

from benchmarks.measuring import collect_jobs, print_times, run_jobs
from benchmarks.timers import measure_time
from separa import LDA, LPP, PCA, KNNClassifier, ParzenDensity, RCEClassifier, SubsetSelector
from separa._runtime.threads import get_thread_count
from separa.cli.app import run as run_command

N_CLASSES = 5


@contextmanager
def start_cluster(**options):
    no_dashboard = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    options = {"n_workers": get_thread_count(), "threads_per_worker": 1} | options
    with patch.dict(os.environ):  # or Dask's limit of one thread would apply here too
        cluster = LocalCluster(host="127.0.0.1", scheduler_kwargs=no_dashboard, **options)
    with cluster, Client(cluster) as client:
        n_workers = len(client.nthreads())
        print(f"{n_workers} workers; {get_thread_count()} threads in memory", flush=True)
        yield client


def _generate_chunk(shape, dtype, distribution, block_id):
    rows = getattr(np.random.default_rng(block_id[0]), distribution)(shape, dtype)
    rows[:, :8] += np.arange(shape[0])[:, None] % N_CLASSES * np.linspace(0.5, 0.1, 8)
    return rows


def generate_data(n_chunks, shape, dtype=np.float64, distribution="standard_normal"):
    """Return a lazy X, whose chunks exist only while a task uses them, and y."""
    chunks = ((shape[0],) * n_chunks, shape[1:])
    meta = np.empty((0, 0), dtype)
    X = da.map_blocks(_generate_chunk, shape, dtype, distribution, chunks=chunks, meta=meta)
    return X, da.arange(len(X), chunks=shape[0]) % N_CLASSES


def persist_arrays(*arrays):
    arrays = [array.persist() for array in arrays]
    wait(arrays)
    return arrays


def _get_peak_bytes():
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def benchmark_larger_than_memory(arguments):
    with start_cluster(n_workers=2, memory_limit="1GB") as client:
        SubsetSelector().fit(*generate_data(8, (5000, 64)))
        for n_chunks in (25, 80, 250):
            X, y = generate_data(n_chunks, (62_500, 64), distribution="random")
            first_rows = X.map_blocks(lambda rows: rows[:1].copy(), meta=X._meta)
            jobs = {
                "data generation": first_rows.compute,
                "LDA": lambda X=X, y=y: LDA().fit(X, y),
                "forward J2": lambda X=X, y=y: SubsetSelector().fit(X, y),
            }
            times = (f"{name} {measure_time(job, 2)[0]:.3g} s" for name, job in jobs.items())
            print(f"{X.nbytes / 1e9:.2g} GB: {', '.join(times)}", flush=True)
        peaks = client.run(_get_peak_bytes).values()
        print(f"Peak memory of a worker limited to 1 GB: {max(peaks) / 1e9:.2f} GB")


def _compare_to_in_memory(title, model, method, X, y, queries):
    rows, labels = da.compute(X, y)

    def job(X, y):
        return getattr(model.fit(X, y), method)(queries)

    seconds, actual = measure_time(lambda: job(X, y), 3, budget=8)
    local, expected = measure_time(lambda: job(rows, labels), 3, budget=8)
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    print(f"{title}: {seconds:.3g} s; in memory {local:.3g} s; {seconds / local:.2f}× as long")


def benchmark_neighbors(arguments):
    queries = _generate_chunk((10_000, 32), np.float32, "standard_normal", (1000,))
    with start_cluster():
        for n in (200_000, 2_000_000):
            X, y = persist_arrays(*generate_data(8, (n // 8, 32), np.float32))
            title = f"5-NN, {n:,} × 32, 10,000 queries"
            _compare_to_in_memory(title, KNNClassifier(5), "predict", X, y, queries)


def benchmark_other_pairwise(arguments):
    with start_cluster():
        for model, method, n in [
            (ParzenDensity(bandwidth=1.0), "score_samples", 1_000_000),
            (RCEClassifier(), "predict", 100_000),
            (LPP(4), "transform", 100_000),
        ]:
            X, y = persist_arrays(*generate_data(4, (n // 4, 16), np.float32))
            queries = _generate_chunk((10_000, 16), np.float32, "standard_normal", (1000,))
            title = f"{type(model).__name__}, {n:,} × 16"
            _compare_to_in_memory(title, model, method, X, y, queries)


def benchmark_pca(arguments):
    from dask_ml.decomposition import PCA as DaskPCA

    with start_cluster():
        for dtype in (np.float64, np.float32):
            X, _ = persist_arrays(*generate_data(16, (62_500, 100), dtype))
            seconds, actual = measure_time(lambda X=X: PCA(10).fit(X), 3)
            baselines = {}
            for solver in ("full", "randomized"):
                baseline = DaskPCA(10, svd_solver=solver)
                baselines[f"dask-ml {solver}"], _ = measure_time(partial(baseline.fit, X), 2)
                if solver == "full":
                    expected = baseline.explained_variance_
                    np.testing.assert_allclose(actual.eigenvalues_, expected, 1e-3)
            print_times(f"PCA, {len(X):,} × 100 {dtype.__name__}", seconds, baselines)


def benchmark_commands(arguments):
    with tempfile.TemporaryDirectory() as directory, start_cluster() as client:
        parts, file, model = (Path(directory, name) for name in ("parts", "all.parquet", "model"))
        X, y = da.compute(*generate_data(8, (250_000, 32)))
        frame = pd.DataFrame(X).add_prefix("x").assign(label=y)
        frame.to_parquet(file)
        parts.mkdir()
        for start in range(0, len(frame), 250_000):
            frame[start : start + 250_000].to_parquet(parts / f"{start}.parquet")

        def time_command(line):
            with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
                elapsed, exit_code = measure_time(lambda: run_command(line.split()), 2, budget=10)
            assert exit_code == 0
            return elapsed

        for line in (
            f"fit DATA -o {model} --project lda --classifier gaussian",
            f"predict {model} DATA -o {directory}/predictions.csv",
        ):
            on_cluster = f"{parts} --scheduler {client.scheduler.address}"
            seconds = time_command(line.replace("DATA", on_cluster))
            local = time_command(line.replace("DATA", str(file)))
            title = f"separa {line.split()[0]}, {len(X):,} × 32"
            print(f"{title}: {seconds:.3g} s; one file {local:.3g} s")


if __name__ == "__main__":
    run_jobs(__doc__, collect_jobs(globals()))
