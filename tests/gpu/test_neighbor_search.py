"""The CPU search's contract tests on the CUDA index, and its filter, shards and batches."""

import numpy as np
import pytest
from engine import test_neighbor_search as contract

from oracles import neighbors as naive
from separa._backends.cuda import neighbor_search
from separa._backends.cuda.neighbor_search import CandidateFilter, CudaNeighborIndex
from separa._backends.protocol import is_triton_interpreted
from separa._engine.neighbor_search.index import NeighborIndex

SHAPES = [(300, 1), (171, 33)] if is_triton_interpreted() else [(700, 1), (1301, 7), (30_011, 33)]


@pytest.fixture(autouse=True)
def _patch_index_class(monkeypatch, launch_counts):
    monkeypatch.setattr(contract, "NeighborIndex", CudaNeighborIndex)


@pytest.fixture(params=[16, 128])
def block_size(request, monkeypatch):
    for name in ("_SMALL_REFERENCE_BLOCK", "_LARGE_REFERENCE_BLOCK"):
        monkeypatch.setattr(neighbor_search, name, request.param)


def assert_matches_cpu(references, queries, k):
    actual = CudaNeighborIndex(references).find_nearest(queries, k)
    np.testing.assert_array_equal(actual, NeighborIndex(references).find_nearest(queries, k))
    return actual


test_partial_tiles_are_exact = contract.test_nearest_exact_for_partial_panels
test_overflowing_range_is_exact = contract.test_nearest_exact_when_coordinate_range_overflows
test_leave_one_out_keeps_duplicates = contract.test_leave_one_out_keeps_duplicates
test_query_skips_its_group = contract.test_nearest_excludes_query_group
test_empty_slots = contract.test_nearest_pads_result_when_too_few_references_are_eligible


@pytest.mark.parametrize("distribution", contract.DISTRIBUTIONS)
@pytest.mark.parametrize(("n", "d"), SHAPES)
def test_edge_case_data_is_exact(rng, distribution, n, d):
    contract.test_nearest_exact_on_adversarial_data(rng, distribution, n, d, 2)


@pytest.mark.parametrize("distribution", ["noise", "outlier", "near ties"])
def test_float32_references_are_refined_in_float64(rng, distribution):
    contract.test_float32_references_get_float64_distances(rng, distribution)


@pytest.mark.parametrize("exponent", [-1000, -530, 530, 1000])
def test_any_finite_scale_is_exact(rng, exponent):
    contract.test_nearest_invariant_to_data_scale(rng, 2, exponent)


@pytest.mark.parametrize("distribution", ["noise", "lattice"])
def test_radius_search_includes_boundary(rng, distribution):
    contract.test_radius_search_includes_boundary(rng, distribution)


@pytest.mark.usefixtures("block_size")
@pytest.mark.parametrize(("n", "d"), [(4200, 64), (700, 130)])
def test_results_are_bit_identical_to_cpu(rng, n, d):
    references, queries = rng.normal(size=(n, d)).astype(np.float32), rng.normal(size=(9, d))
    assert_matches_cpu(references, queries[::-1], 3)


@pytest.mark.parametrize("scale", [5e-324, 1.7e308 / 20])
def test_ties_from_underflow_or_overflow_match_cpu(rng, scale):
    references = rng.integers(-20, 21, size=(200, 6)) * scale
    queries = rng.choice([-20, 20], size=(12, 6)) * scale
    assert_matches_cpu(references, queries, 5)


def test_rows_too_long_to_quantize_are_found(rng):
    X = rng.normal(size=(300, 3))
    X[::25] *= np.logspace(14, 300, 12)[:, None]
    _, indices = assert_matches_cpu(X, X[::25] * 1.01, 2)
    np.testing.assert_array_equal(indices[:, 0], range(0, 300, 25))


@pytest.mark.parametrize("offset", [0, 1.7e9])
def test_filter_refines_and_downloads_few_pairs(rng, offset, monkeypatch):
    references, queries = np.split(rng.normal(size=(3020, 16)) + offset, [3000])
    references[7] += 1e12
    refine, pair_counts = neighbor_search.compute_block_distances, []

    def count_pairs(*arguments):
        squares = refine(*arguments)
        pair_counts.append(int(squares.isfinite().sum()))
        return squares

    monkeypatch.setattr(neighbor_search, "compute_block_distances", count_pairs)
    pairs = CandidateFilter(references).iterate_candidate_pairs(
        queries, np.full(20, np.inf), 5, None
    )
    assert sum(len(indices) for _, indices in pairs) < 20 * 6
    assert sum(pair_counts) < 20 * 7 * 16


@pytest.mark.parametrize("n_cached", [0, 2, 4])
def test_shards_are_cached_up_to_memory_limit(rng, n_cached, patch_free_memory, monkeypatch):
    X, groups = rng.normal(size=(400, 4)).round(1), rng.integers(3, size=400)
    distances = np.where(groups[:30, None] == groups, np.inf, naive.compute_distances(X[:30], X))
    patch_free_memory(280_000)
    index, uploads, upload = CudaNeighborIndex(X), [], CandidateFilter._upload_rows
    assert len(index._candidate_filter._shards._row_slices) == 5

    def record_upload(self, block):
        device_rows = upload(self, block)
        if len(block) == 80:
            uploads.append(block)
            patch_free_memory(280_000 if len(uploads) <= n_cached else 120_000)
        return device_rows

    monkeypatch.setattr(CandidateFilter, "_upload_rows", record_upload)
    for part in (slice(4), slice(4, 8)):
        actual = index.find_nearest(X[part], 3, groups=(groups[part], groups))
        np.testing.assert_array_equal(actual, naive.find_nearest(distances[part], 3))
    assert len(uploads) == 10 - n_cached


def test_queries_are_batched_under_memory_limit(rng, patch_free_memory, launch_counts):
    patch_free_memory(200_000)
    assert_matches_cpu(rng.normal(size=(90, 2)).round(1), None, 4)
    assert launch_counts["_bound_blocks_kernel"] > 6
