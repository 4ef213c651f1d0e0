"""Tests that need a physical GPU: tensor-core rounding, data races and memory exhaustion."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from density.test_parzen import assert_logs_close
from engine.test_neighbor_search import DISTRIBUTIONS
from gpu.test_tile import make_worst_case_rows
from sklearn.base import clone

import separa
from oracles.density import KERNEL_NAMES, compute_log_density
from separa._backends.cuda.kernel_density import CudaExpandedSummation
from separa._backends.cuda.memory import copy_to_host
from separa._backends.cuda.neighbor_search import CandidateFilter, compute_block_lower_bounds

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def limited_memory():
    """Limit PyTorch to 200 MB more than it has reserved."""
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 200e6
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


def fit_on_both_devices(model, X, y=None):
    return [clone(model).set_params(device=device).fit(X, y) for device in ("cuda", "cpu")]


def make_blobs(rng, n, d, dtype=np.float64):
    y = rng.integers(3, size=n)
    return (rng.normal(size=(n, d)) + rng.normal(size=(3, d))[y] * 2 / d**0.5).astype(dtype), y


@pytest.mark.parametrize("d", [2, 64, 784, 5000])
def test_lower_bounds_hold_on_tensor_cores(rng, d):
    """Each row fills a block, and the bound on its distance to itself must not be positive."""
    X, candidate_filter = make_worst_case_rows(rng, d), CandidateFilter(np.zeros((1, d)))
    queries, references = (candidate_filter._upload_rows(X.repeat(n, 0)).quantized for n in (1, 16))
    bounds = compute_block_lower_bounds(queries, references, (None, None), 16).diagonal()
    ratios = copy_to_host(bounds) / np.square(X * candidate_filter._scale).sum(axis=1)
    assert -1e-2 < ratios.min() <= ratios.max() < 0


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("d", [7, 64, 784, 1400])
def test_expanded_error_bounds_hold_on_tensor_cores(rng, d, dtype):
    """Each row's minimum distance is 0, to itself."""
    rows = make_worst_case_rows(rng, d).astype(dtype)
    X = np.vstack([np.zeros((2 * len(rows), d), dtype), rows])
    references = separa.ParzenDensity(bandwidth=1).fit(X)._index.references
    summation = CudaExpandedSummation(references, dtype)
    state, bounds = summation.compute_sums(rows, np.empty(0, int), np.ones(1))
    assert (np.abs(state.min_distances) <= bounds).all()


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize(("n", "d", "k"), [(200_003, 19, 5), (20_011, 301, 40)])
def test_neighbors_match_cpu_on_large_grid(rng, launch_counts, distribution, n, d, k):
    queries, X = np.split(DISTRIBUTIONS[distribution](rng, rng.normal(size=(n, d))), [301])
    gpu, cpu = fit_on_both_devices(separa.NearestNeighbors(k), X)
    np.testing.assert_array_equal(gpu.kneighbors(queries), cpu.kneighbors(queries))


@pytest.mark.parametrize("kernel", KERNEL_NAMES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float64, 1e-9)])
def test_densities_are_accurate_and_deterministic_on_large_grid(
    rng, launch_counts, kernel, dtype, tolerance
):
    queries, X = np.split(make_blobs(rng, 150_001, 9, dtype)[0] + 1000, [1001])
    model = separa.ParzenDensity(bandwidth=2.5, window=kernel, device="cuda").fit(X)
    logs = model.score_samples(queries)
    assert_logs_close(logs[::50], compute_log_density(X, queries[::50], 2.5, kernel), tolerance)
    np.testing.assert_array_equal(model.score_samples(queries), logs)


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (separa.KNNClassifier(), "predict_proba"),
        (separa.RCEClassifier(), "predict_proba"),
        (separa.ParzenClassifier(), "predict_proba"),
        (separa.RBFNetworkClassifier(n_centers=300, random_state=0), "outputs"),
        (separa.SULPP(2, 7), "transform"),
    ],
)
def test_tuned_models_match_cpu(rng, launch_counts, model, method):
    X, y = make_blobs(rng, 5003, 13)
    gpu, cpu = (
        getattr(fitted, method)(X[:999]) for fitted in fit_on_both_devices(model, X[999:], y[999:])
    )
    np.testing.assert_allclose(gpu, cpu, atol=1e-4 if method == "outputs" else 1e-8)


@pytest.mark.usefixtures("limited_memory")
def test_data_larger_than_device_memory_is_streamed(rng, launch_counts):
    queries, X = np.split(rng.standard_normal((2_000_301, 40), np.float32), [301])
    gpu, cpu = fit_on_both_devices(separa.NearestNeighbors(), X)
    np.testing.assert_array_equal(gpu.kneighbors(queries), cpu.kneighbors(queries))
    del gpu
    gpu, cpu = fit_on_both_devices(separa.ParzenDensity(bandwidth=1.0), X)
    assert_logs_close(gpu.score_samples(queries), cpu.score_samples(queries.astype(float)), 1e-4)


def test_command_fits_on_gpu_and_predicts_without_it(rng, tmp_path):
    X, y = make_blobs(rng, 500, 8)
    header = ",".join([*"abcdefgh", "label"])
    np.savetxt(tmp_path / "t.csv", np.c_[X, y], "%g", ",", header=header, comments="")

    def run_command(line, **environment):
        arguments = [sys.executable, "-m", "separa", *line.split()]
        options = {"env": os.environ | environment, "cwd": tmp_path}
        return subprocess.run(arguments, capture_output=True, text=True, **options)

    fit_result = run_command("fit t.csv --target label --classifier knn --device cuda -o model")
    assert fit_result.returncode == 0, fit_result.stderr
    gpu_result = run_command("predict model t.csv --device cuda")
    assert len(gpu_result.stdout.splitlines()) == 501
    assert run_command("predict model t.csv", CUDA_VISIBLE_DEVICES="").stdout == gpu_result.stdout
    error_result = run_command("predict model t.csv --device cuda", CUDA_VISIBLE_DEVICES="")
    assert "an NVIDIA GPU" in " ".join(error_result.stderr.split())
