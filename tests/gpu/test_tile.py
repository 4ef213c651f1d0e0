"""Error bounds under a worst-case model of tensor cores, and offsets beyond 2³¹.

The interpreter rounds more accurately than tensor cores, so it cannot test the bounds itself.
"""

import numpy as np
import pytest
import torch

from separa._backends.cuda.kernel_density import (
    ClassSortedShard,
    CudaExpandedSummation,
    TransposedRows,
    compute_cuda_kernel_sums,
)
from separa._backends.cuda.memory import copy_to_device, copy_to_host, get_cuda_device
from separa._backends.cuda.neighbor_search import CandidateFilter, compute_block_distances
from separa._backends.cuda.tile import SPLIT_FLOAT16_FORMAT, QuantizedRows, quantize_rows
from separa._engine.kernel_density.index import KernelSumIndex
from separa._engine.kernel_density.kernels import DENSITY_KERNELS

# A tensor of this shape has over 2³¹ elements. The host commits only the pages that are written.
N, D = 2**31 // 64 + 128, 64
GAUSSIAN = DENSITY_KERNELS["gaussian"]


def quantize_split(X):
    center, factors = np.zeros(X.shape[1]), np.ones(X.shape[1])
    return quantize_rows(*map(copy_to_device, (X, center, factors)), SPLIT_FLOAT16_FORMAT)


def truncate_terms(terms):
    """Truncate each row to 24 bits of its largest term."""
    step = np.ldexp(1.0, np.frexp(abs(terms).max(axis=1, keepdims=True))[1] - 24)
    return np.trunc(terms / step) * step


def simulate_dot_products(left, right):
    """Multiply matching rows, truncating each eight products together with the running sum."""
    left, right = (np.where(abs(v) < 2.0**-14, 0, v).astype(float) for v in (left, right))
    totals = np.zeros((len(left), 1))
    for start in range(0, left.shape[1], 8):
        terms = np.hstack([totals, left[:, start : start + 8] * right[:, start : start + 8]])
        totals = truncate_terms(truncate_terms(terms).sum(axis=1, keepdims=True))
    return totals[:, 0].astype(np.float32)


def simulate_self_distances(rows):
    """Compute each row's squared distance to itself in float32, as the kernels do."""
    values, scales, squares = map(copy_to_host, rows)
    terms = ([0], [0]) if values.shape[1] == 1 else ([0, 1, 1], [1, 0, 1])
    left, right = (values[:, parts].reshape(len(values), -1) for parts in terms)
    return simulate_dot_products(left, right) * scales * (-2 * scales) + squares + squares


def make_worst_case_rows(rng, d):
    """Make equal coordinates, which all round one way, and a large one that truncates them."""
    two_valued = np.ones((3000, d))
    two_valued[:, 0] = np.geomspace(1e-2, 1e5, 3000)
    return np.vstack([two_valued, rng.normal(size=(200, d))])


def make_large_tensor(last_rows):
    tensor = torch.empty((N, *last_rows.shape[1:]), dtype=last_rows.dtype, device=get_cuda_device())
    tensor[-len(last_rows) :] = last_rows
    return tensor


@pytest.mark.parametrize("d", [2, 64, 784])
def test_lower_bounds_are_valid_and_tight(rng, d):
    X, candidate_filter = make_worst_case_rows(rng, d), CandidateFilter(np.zeros((1, d)))
    squared_norms = np.square(X * candidate_filter._scale).sum(axis=1)
    bounds = simulate_self_distances(candidate_filter._upload_rows(X).quantized) / squared_norms
    assert -5e-3 < bounds.min() <= bounds.max() < 0
    assert bounds.max() > -1.5e-3


@pytest.mark.parametrize("d", [7, 64, 784])
def test_split_float16_error_is_within_bound(rng, d):
    rows = quantize_split(make_worst_case_rows(rng, d))
    references = KernelSumIndex(np.zeros((1, d)), np.ones(d), "gaussian").references
    relative_error = CudaExpandedSummation(references, np.float32).relative_error
    bounds = relative_error * 4 * copy_to_host(rows.squared_norms)
    assert 0.05 < (abs(simulate_self_distances(rows)) / bounds).max() < 1


def test_block_distances_use_64_bit_offsets(rng, launch_counts):
    points = copy_to_device(rng.normal(size=(16, D)), "float16")
    X = make_large_tensor(points)
    query_indices, blocks, scale = map(copy_to_device, ([N - 1], [[N // 16 - 1]], [1.0]))
    squares = compute_block_distances(X, X, (None, None), query_indices, blocks, 16, scale)
    expected = (points.double() - points[-1]).square().sum(1)
    assert copy_to_host(squares[0]) == pytest.approx(copy_to_host(expected))


def test_tile_products_use_64_bit_offsets(rng, launch_counts):
    queries = quantize_split(rng.normal(size=(5, D // 2)))
    references = QuantizedRows(*map(make_large_tensor, queries))
    weights = make_large_tensor(torch.ones_like(queries.scales))
    shard = ClassSortedShard(references, weights, None, copy_to_device([N - 5, N], "int32"), 5)
    minima, _ = compute_cuda_kernel_sums(queries, None, shard, GAUSSIAN, 1.0)
    assert copy_to_host(minima[0]) == pytest.approx(-copy_to_host(queries.squared_norms), rel=1e-2)


def test_tile_distances_use_64_bit_offsets(rng, launch_counts):
    points = copy_to_device(rng.normal(size=(D + 1, 3)), "float16")
    columns = torch.empty((D + 1, N), dtype=torch.float16, device=get_cuda_device())
    columns[:, -3:] = points
    weights = make_large_tensor(copy_to_device([1, 1, 1], "float32"))
    class_offsets = copy_to_device([N - 3, N], "int32")
    shard = ClassSortedShard(TransposedRows(columns), weights, None, class_offsets, 3)
    origin = TransposedRows(weights.new_zeros((D + 1, 1)))
    minima, _ = compute_cuda_kernel_sums(origin, None, shard, GAUSSIAN, 1.0)
    assert float(minima) == pytest.approx(float(points.double().square().sum(0).min()), rel=1e-5)
