"""Time the CUDA backend, fit plus query from host arrays, against blocked PyTorch.

It runs from a source tree with only NumPy, SciPy, scikit-learn, Numba, PyTorch and Triton. With
TRITON_INTERPRET=1 or TINY_SHAPES=1 it only checks the results, and its times are meaningless.
"""

import math
import os
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy.spatial.distance import cdist
from scipy.special import logsumexp
from sklearn.datasets import make_classification

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

from benchmarks.datasets import load_fashion_mnist
from benchmarks.measuring import print_times, run_jobs
from benchmarks.timers import measure_time
from separa import NearestNeighbors, ParzenDensity, RBFNetworkClassifier
from separa._backends.protocol import find_missing_cuda_requirement, is_triton_interpreted

K, N_CHECKED_QUERIES = 5, 50
DEVICE = "cpu" if is_triton_interpreted() else "cuda"
TINY = is_triton_interpreted() or os.environ.get("TINY_SHAPES") == "1"
# PyTorch's block shapes (queries, references): from one that fits the cache to 4 GB of float32.
BLOCK_SHAPES = [(2048, 4096), (16_384, 8192), (4096, 65_536), (256, 1 << 20), (1024, 1 << 20)]


def iterate_datasets(arguments):
    """Yield each dataset's name, float32 references and queries, and Gaussian bandwidth."""
    rng = np.random.default_rng(0)
    n, n_queries = (300, 9) if TINY else (1_000_000, 30_000)
    X, Q = np.split(rng.standard_normal((n + n_queries, 64), np.float32), [n])
    yield f"noise {n:,} × 64, {n_queries:,} queries", X, Q, 1.0

    n, n_queries = (100, 5) if TINY else (60_000, 10_000)
    if arguments.fashion.is_dir():
        X, _, Q, _ = load_fashion_mnist(arguments.fashion)
        name, X, Q = "Fashion-MNIST", X[:n] / 255, Q[:n_queries] / 255
    else:
        rows = rng.standard_normal((n + n_queries, 784), np.float32) * np.float32(0.1)
        rows += rng.standard_normal((len(rows), 30)) @ rng.normal(0, 0.05, (30, 784))
        name, (X, Q) = "noisy rank 30 (Fashion-MNIST was not found)", np.split(rows, [n])
    yield f"{name} {n:,} × 784, {n_queries:,} queries", X, Q, 1.0


def fit_neighbors(X):
    return partial(NearestNeighbors(K, device="cuda").fit(X).kneighbors, return_distance=False)


def fit_density(X, h):
    return ParzenDensity(bandwidth=h, device="cuda").fit(X).score_samples


def upload_array(array, pinned=False):
    tensor = torch.as_tensor(array)
    pinned = pinned and not tensor.is_cuda
    return (tensor.pin_memory() if pinned else tensor).to(DEVICE, non_blocking=pinned)


def find_torch_neighbors(X, Q, block, pinned=False):
    X, Q = upload_array(X, pinned), upload_array(Q, pinned)
    parts = list(zip(X.square().sum(1).split(block[1]), X.split(block[1]), strict=True))
    results = []
    for queries in Q.split(block[0]):
        nearest = [
            torch.addmm(squares, queries, rows.T, alpha=-2).topk(K, largest=False, sorted=False)
            for squares, rows in parts
        ]
        indices = torch.stack([part.indices for part in nearest], 1)
        indices += block[1] * torch.arange(len(parts), device=DEVICE)[:, None]
        ranks = torch.cat([part.values for part in nearest], 1).topk(K, largest=False).indices
        results.append(indices.flatten(1).gather(1, ranks))
    return torch.cat(results).cpu().numpy()


def compute_torch_densities(X, Q, block, pinned=False, *, h):
    X, Q = upload_array(X, pinned) / h, upload_array(Q, pinned) / h
    parts = list(zip((X.square().sum(1) / -2).split(block[1]), X.split(block[1]), strict=True))
    logs = []
    for queries in Q.split(block[0]):
        sums = [torch.addmm(offsets, queries, rows.T).logsumexp(1) for offsets, rows in parts]
        logs.append(torch.stack(sums).logsumexp(0))
    return (torch.cat(logs) - Q.square().sum(1) / 2).cpu().numpy() - compute_log_normalizer(X, h)


def compute_log_normalizer(X, h):
    return math.log(len(X)) + X.shape[1] * math.log(h * math.sqrt(2 * math.pi))


def time_warm_job(job, budget=1.0):
    """Time a warm job. Its results are on the host, so the GPU has finished when it returns."""
    job()
    return measure_time(job, repeats=1 if TINY else 9, budget=budget)


def compare_times(name, X, Q, fit, baseline, compute_error, tolerance):
    """Time separa, and PyTorch at its best block shape, with and without TF32 and pinned memory.

    Only separa's error must be within ``tolerance``. A second line reports later queries, with X
    already on the GPU.
    """
    name = f"{name}, {X.dtype}"
    seconds, result = time_warm_job(lambda: fit(X)(Q))
    if not (error := compute_error(result)) <= tolerance:
        raise SystemExit(f"{name}: expected an error of at most {tolerance}, got {error:.2g}")
    baseline_times, resident_times = {}, {}
    pinning = [False, True] if DEVICE == "cuda" else [False]
    for tf32 in (False, True) if X.dtype == np.float32 else (False,):
        torch.set_float32_matmul_precision("high" if tf32 else "highest")
        resident, trials = upload_array(X), []
        for block in BLOCK_SHAPES:
            try:
                trials.append((*time_warm_job(partial(baseline, resident, Q, block), 0.3), block))
            except torch.OutOfMemoryError:
                print(f"PyTorch ran out of memory with blocks of {block}")
        _, result, block = min(trials, key=lambda trial: trial[0])
        label = f"PyTorch{' TF32' * tf32} (error {compute_error(result):.2g}) in blocks of {block}"
        for times, rows in [(baseline_times, X), (resident_times, resident)]:
            jobs = (partial(baseline, rows, Q, block, pinned) for pinned in pinning)
            times[label] = min(time_warm_job(job)[0] for job in jobs)
    print_times(f"{name} (error {error:.2g})", seconds, baseline_times)
    seconds, _ = time_warm_job(partial(fit(X), Q))
    print_times("  later queries", seconds, {"PyTorch": min(resident_times.values())})


def compute_exact_squares(X, Q):
    """Return some query indices, and their squared distances from direct float64 differences."""
    indices = np.linspace(0, len(Q) - 1, N_CHECKED_QUERIES).astype(int)
    return indices, cdist(Q[indices], X, "sqeuclidean")


def compute_mismatch_rate(indices, expected, actual):
    return (actual[indices] != expected).mean()


def compute_relative_error(indices, expected, logs):
    return (abs(logs[indices] - expected) / np.maximum(1, abs(expected))).max()


def benchmark_neighbors(arguments):
    for name, X, Q, _ in iterate_datasets(arguments):
        indices, squares = compute_exact_squares(X, Q)
        expected = squares.argsort(kind="stable")[:, :K]
        compute_error = partial(compute_mismatch_rate, indices, expected)
        jobs = fit_neighbors, find_torch_neighbors
        compare_times(f"{K} neighbors, {name}", X, Q, *jobs, compute_error, 0)


def benchmark_densities(arguments):
    for name, X, Q, h in iterate_datasets(arguments):
        indices, squares = compute_exact_squares(X, Q)
        expected = logsumexp(squares / (-2 * h**2), axis=1) - compute_log_normalizer(X, h)
        compute_error = partial(compute_relative_error, indices, expected)
        jobs = partial(fit_density, h=h), partial(compute_torch_densities, h=h)
        for dtype, tolerance in [(np.float32, 1e-4), (np.float64, 1e-9)]:
            inputs = X.astype(dtype), Q.astype(dtype)
            compare_times(f"Gaussian sums, {name}", *inputs, *jobs, compute_error, tolerance)


def time_rbf_network(name, X, y, X_test, y_test):
    for device in ("cuda", "cpu"):
        model = RBFNetworkClassifier(device=device, random_state=0)
        # A smaller fit of the same width compiles the kernels.
        model.fit(X[:2000], y[:2000]).predict(X_test)
        fit_seconds, _ = measure_time(partial(model.fit, X, y), repeats=2, budget=5)
        predict_seconds, predicted = time_warm_job(partial(model.predict, X_test))
        print(
            f"RBF network, {name} {len(X):,} × {X.shape[1]}, {device}: fit {fit_seconds:.3g} s, "
            f"{len(X_test):,} predictions {predict_seconds:.3g} s, "
            f"{len(model.centers_):,} centers, accuracy {(predicted == y_test).mean():.2%}",
            flush=True,
        )


def benchmark_rbf(arguments):
    """Time the default RBF network on the GPU and on all CPU cores."""
    n_train, n_test = (60, 9) if TINY else (200_000, 30_000)
    X, y = make_classification(
        n_train + n_test, 32, n_informative=16, n_classes=4, n_clusters_per_class=4, random_state=0
    )
    time_rbf_network("synthetic", X[:n_train], y[:n_train], X[n_train:], y[n_train:])
    if arguments.fashion.is_dir() and not TINY:
        time_rbf_network("Fashion-MNIST", *load_fashion_mnist(arguments.fashion))


def profile_queries(arguments):
    """Print the time of the fit, which runs on the host, and a profile of the query on the GPU."""
    for name, X, Q, h in iterate_datasets(arguments):
        for job, fit in {"neighbors": fit_neighbors, "sums": partial(fit_density, h=h)}.items():
            fit(X)(Q)
            seconds, query = time_warm_job(partial(fit, X))
            with torch.profiler.profile() as trace:
                query(Q)
            print(f"{job}, {name}: the fit takes {seconds:.3g} s")
            print(trace.key_averages().table(sort_by="self_device_time_total", row_limit=8))


if __name__ == "__main__":
    if missing := find_missing_cuda_requirement():
        raise SystemExit(f"This benchmark needs {missing}.")
    gpu_name = "Triton's interpreter" if is_triton_interpreted() else torch.cuda.get_device_name()
    print(f"{gpu_name}, PyTorch {torch.__version__}, Triton {sys.modules['triton'].__version__}")
    jobs = {"neighbors": benchmark_neighbors, "densities": benchmark_densities}
    run_jobs(__doc__, jobs | {"rbf": benchmark_rbf, "profile": profile_queries})
