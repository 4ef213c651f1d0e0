"""The Parzen estimators' contract tests on the GPU, and the CUDA summations."""

import numpy as np
import pytest
from classifiers import test_parzen as classifier
from density import test_parzen as density

from oracles.density import KERNEL_NAMES, compute_log_density, compute_posteriors
from separa import ParzenClassifier, ParzenDensity
from separa._backends.cuda import kernel_density
from separa._backends.cuda.kernel_density import CudaDirectSummation, CudaExpandedSummation
from separa._backends.cuda.memory import copy_to_device, copy_to_host
from separa._backends.cuda.tile import QuantizedRows


@pytest.fixture(autouse=True)
def _patch_estimators(patch_device):
    patch_device(density, "ParzenDensity")
    patch_device(classifier, "ParzenClassifier", "PNNClassifier")


test_known_values = density.test_score_matches_known_values
test_support_boundary_is_exact = density.test_support_boundary_is_exact
test_float32_cancellation = density.test_float32_tolerance_holds_under_cancellation
test_distance_overflow = density.test_score_samples_handles_squared_distance_overflow
test_outlier_accuracy = density.test_outlier_does_not_reduce_accuracy
test_bandwidth_scores = density.test_candidate_scores_match_leave_one_out_oracle
test_bayes_rule = classifier.test_predict_proba_matches_bayes_rule_oracle
test_underflow = classifier.test_predict_is_correct_when_kernels_underflow
test_narrow_gaussians = classifier.test_tiny_bandwidth_matches_nearest_neighbor
test_query_outside_support = classifier.test_uncovered_query_uses_priors_or_is_rejected
test_zero_weight_class = classifier.test_zero_weight_class_has_zero_probability
test_pnn = classifier.test_pnn_matches_oracle_and_parzen_on_unit_vectors


@pytest.mark.parametrize("kernel", KERNEL_NAMES)
@pytest.mark.parametrize(
    ("n", "d", "dtype", "offset", "separation", "bandwidth_factor"),
    [
        (1, 1, np.float64, 0, 0, 1),
        (33, 2, np.float32, 1e4, 30, 0.02),
        (131, 8, np.float32, 0, 30, 1),
        (67, 20, np.float64, 1.7e9, 1e6, 1),
    ],
)
def test_log_density_matches_definition(kernel, n, d, dtype, offset, separation, bandwidth_factor):
    check = density.test_score_samples_matches_oracle.hypothesis.inner_test
    check(kernel, 0, n, d, dtype, offset, separation, bandwidth_factor, n > 50)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("d", [7, 64, 100])
def test_typical_data_uses_only_expanded_summation(rng, dtype, d):
    X, queries = np.split(rng.normal(size=(430, d)).astype(dtype) + 100, [300])
    model = ParzenDensity(bandwidth=1.0, device="cuda").fit(X)
    tolerance = 1e-5 if dtype is np.float32 else 1e-12
    density.assert_logs_close(
        model.score_samples(queries), compute_log_density(X, queries, 1), tolerance
    )
    assert list(map(type, model._index._summations.values())) == [CudaExpandedSummation]


def test_float64_exp2_is_accurate_until_underflow():
    """The nearest reference has no weight, so each sum is the other one's kernel value."""
    powers = np.r_[np.linspace(0, 1021, 50), 1023, 1e4, 2.0**52, 1e300, np.inf]
    distances = np.column_stack([np.zeros_like(powers), powers]).ravel()
    zeros = np.zeros((len(distances), 1, 16))
    rows = QuantizedRows(*map(copy_to_device, (zeros, np.ones_like(distances), distances)))
    weights = copy_to_device(np.tile([0.0, 1], len(powers)))
    class_offsets = copy_to_device(np.arange(0, len(distances) + 1, 2), np.int32)
    shard = kernel_density.ClassSortedShard(rows, weights, None, class_offsets, 2)
    query, gaussian = rows.slice_rows(slice(1)), kernel_density.DENSITY_KERNELS["gaussian"]
    _, sums = kernel_density.compute_cuda_kernel_sums(query, None, shard, gaussian, 1.0)
    expected = np.where(powers < 1022, np.exp2(-powers), 0)
    np.testing.assert_allclose(copy_to_host(sums)[:, 0], expected, rtol=4e-15)


@pytest.mark.parametrize("summation_class", [CudaDirectSummation, CudaExpandedSummation])
@pytest.mark.parametrize("separation", [0, 30, 3000])
def test_error_bounds_hold(rng, summation_class, separation):
    points = rng.normal(size=(100, 12)) + separation * rng.integers(2, size=(100, 1))
    X, queries = np.split(points.astype(np.float32), [60])
    summation = summation_class(ParzenDensity(bandwidth=1).fit(X)._index.references, np.float32)
    state, bounds = summation.compute_sums(queries, np.empty(0, int), np.ones(1))
    squares = np.square(queries.astype(float)[:, None] - X).sum(axis=2)
    assert (np.abs(state.min_distances - squares.min(axis=1, keepdims=True)) <= bounds).all()


@pytest.mark.parametrize(("kernel", "d"), [("gaussian", 7), ("gaussian", 2), ("triangular", 2)])
@pytest.mark.parametrize("streamed", [False, True])
def test_splits_and_shards_merge(rng, kernel, d, streamed, patch_free_memory, monkeypatch):
    monkeypatch.setattr(kernel_density, "_MIN_CLASS_SPLIT_ROWS", 30)
    X, y = rng.normal(size=(170, d)), np.repeat([2, 0, 1], [140, 29, 1])
    model = ParzenClassifier(bandwidth=1.5, window=kernel, device="cuda").fit(X, y)
    if streamed:
        patch_free_memory(220_000, 220_000, 100_000)
    queries = X[:2] + 0.1
    expected = compute_posteriors(X, y, queries, 1.5, kernel)
    np.testing.assert_allclose(model.predict_proba(queries), expected, atol=1e-12)
    (summation,) = model._index._summations.values()
    assert (len(summation._shards._row_slices) > 1 > len(summation._shards._cached)) == streamed


@pytest.mark.parametrize("d", [1, 7])
def test_selected_bandwidth_matches_cpu(rng, d):
    X, y = classifier.make_blobs(rng, 30, d)
    gpu, cpu = (ParzenClassifier(device=device).fit(X, y) for device in ("cuda", "cpu"))
    np.testing.assert_allclose(gpu.bandwidth_, cpu.bandwidth_)
    np.testing.assert_allclose(gpu.leave_one_out_proba(), cpu.leave_one_out_proba(), atol=1e-9)


def test_unsupported_kernel_profile_raises(monkeypatch):
    model = ParzenDensity(bandwidth=1, window="triangular", device="cuda").fit([[0]])
    assert model.score([[0]]) == 0
    monkeypatch.delitem(kernel_density._CUDA_KERNEL_MODES, model._index.references.kernel.profile)
    with pytest.raises(ValueError, match="GPU does not support this window"):
        model.score([[0]])
