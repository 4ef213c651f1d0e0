"""The neighbor search against brute force, on data where the filters' bounds are weakest."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oracles import neighbors as naive
from separa._engine.neighbor_search import index as index_module
from separa._engine.neighbor_search.index import NeighborIndex

pytestmark = pytest.mark.vectors

METRICS = {2: "euclidean", 1: "manhattan", math.inf: "chebyshev", 1.5: "minkowski", 7: "minkowski"}


def _add_outlier(rng, rows):
    rows[len(rows) // 2] *= 1e12
    return rows


def _make_near_ties(rng, rows):
    """Put the rows on a shell far thinner than the filter's resolution, around 20 queries."""
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    rows *= 1 + 1e-11 * rng.random((len(rows), 1))
    rows[:20] *= 1e-13
    return rows


def _make_far_queries(rng, rows):
    rows[:40] *= np.logspace(0, 20, 40)[:, None]
    return rows


# Each transforms Gaussian noise into an adversarial data set, whose first 40 rows are the queries.
DISTRIBUTIONS = {
    "noise": lambda rng, rows: rows,
    "offset": lambda rng, rows: rows + 1.7e9,
    "far clusters": lambda rng, rows: rows + 1e7 * rng.integers(3, size=(len(rows), 1)),
    "outlier": _add_outlier,
    "mixed scales": lambda rng, rows: rows * np.logspace(-6, 6, rows.shape[1]),
    "heavy tails": lambda rng, rows: rows / rng.normal(size=rows.shape) ** 3,
    "near ties": _make_near_ties,
    "duplicates": lambda rng, rows: rows[rng.integers(9, size=len(rows))],
    "lattice": lambda rng, rows: np.round(rows),
    "all equal": lambda rng, rows: np.full_like(rows, 0.1),
    "far queries": _make_far_queries,
}


def assert_matches_brute_force(references, queries, k, power=2):
    distances, indices = NeighborIndex(references, power).find_nearest(queries, k)
    expected = naive.find_nearest(
        naive.compute_distances(queries, references, METRICS[power], power), k
    )
    np.testing.assert_array_equal(indices, expected[1])
    np.testing.assert_allclose(distances, expected[0], rtol=1e-14)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize(("n", "d"), [(700, 1), (1500, 3), (1301, 7), (4500, 33)])
@pytest.mark.parametrize("power", [2, 1, math.inf])
def test_nearest_exact_on_adversarial_data(rng, distribution, n, d, power):
    rows = DISTRIBUTIONS[distribution](rng, rng.normal(size=(n, d)))
    assert_matches_brute_force(rows[40:], rows[:40], 6, power)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_float32_references_get_float64_distances(rng, distribution):
    rows = DISTRIBUTIONS[distribution](rng, rng.normal(size=(900, 11))).astype(np.float32)
    assert_matches_brute_force(rows[40:], rows[:40], 6)


@pytest.mark.parametrize("power", [1.5, 7])
@pytest.mark.parametrize(
    "distribution", ["noise", "offset", "far clusters", "outlier", "duplicates"]
)
def test_nearest_exact_for_powers_without_dedicated_filter(rng, distribution, power):
    rows = DISTRIBUTIONS[distribution](rng, rng.normal(size=(900, 6)))
    assert_matches_brute_force(rows[40:], rows[:40], 6, power)


@given(st.integers(1, 400), st.integers(1, 70), st.integers(1, 9), st.data())
def test_nearest_exact_for_partial_panels(n, d, n_queries, data):
    rows = np.random.default_rng([n, d]).normal(size=(n + n_queries, d))
    assert_matches_brute_force(rows[:n], rows[n:], data.draw(st.just(n) | st.integers(1, n)))


def test_nearest_exact_with_worst_case_quantization_error():
    """Each coordinate is half a step from the grid, so the residuals reach their bound."""
    d = 64
    rng = np.random.default_rng(3)
    steps = np.floor(rng.uniform(3990, 4010, size=(600, d))) + rng.choice(
        [0.4999, 0.5001], (600, 1)
    )
    steps[:, 0] = np.sqrt(32000.0**2 - (steps[:, 1:] ** 2).sum(axis=1))
    references = steps[40:].copy()
    references[[len(references) // 4, len(references) // 2]] = 0  # sets the leaf's center
    assert_matches_brute_force(references, steps[:40], 3)


@pytest.mark.parametrize("power", [2, 1, math.inf, 3, 300])
@pytest.mark.parametrize("exponent", [-1000, -530, -100, 100, 530, 1000])
def test_nearest_invariant_to_data_scale(rng, power, exponent):
    rows = rng.normal(size=(400, 3))
    distances, indices = NeighborIndex(rows[9:], power).find_nearest(rows[:9], 4)
    rows = np.ldexp(rows, exponent)
    scaled_distances, scaled_indices = NeighborIndex(rows[9:], power).find_nearest(rows[:9], 4)
    np.testing.assert_array_equal(scaled_indices, indices)
    np.testing.assert_allclose(scaled_distances, np.ldexp(distances, exponent), rtol=1e-12)


def test_nearest_exact_when_coordinate_range_overflows():
    references = np.array([[-1.5e308], [1.5e308], [1.4e308], [0.0]])
    distances, indices = NeighborIndex(references).find_nearest(np.array([[1.49e308]]), 3)
    assert indices.tolist() == [[1, 2, 3]]
    np.testing.assert_allclose(distances, [[1e306, 9e306, 1.49e308]])


@pytest.mark.parametrize("n_words", [1, 3, 8])
def test_hamming_nearest_matches_brute_force(rng, n_words):
    bits = rng.random((1500, 32 * n_words)) < 0.2
    words = np.packbits(bits, axis=1).view(np.int32).astype(float)
    expected = naive.find_nearest(naive.compute_distances(bits[:30], bits[30:], "hamming"), 7)
    np.testing.assert_array_equal(
        NeighborIndex(words[30:], 0).find_nearest(words[:30], 7), expected
    )


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_nearest_exact_with_pca_bound(rng, distribution, monkeypatch):
    monkeypatch.setattr(index_module, "_estimate_search_costs", lambda *_: [0])  # force the basis
    low_rank = rng.normal(size=(4300, 5)) @ rng.normal(size=(5, 100))
    rows = DISTRIBUTIONS[distribution](rng, low_rank + 0.05 * rng.normal(size=low_rank.shape))
    index = NeighborIndex(rows[40:])
    assert (index._update_layout(10_000).basis is None) == (distribution == "all equal")
    expected = naive.find_nearest(naive.compute_distances(rows[:40], rows[40:]), 5)
    np.testing.assert_array_equal(index.find_nearest(rows[:40], 5), expected)


def test_pca_bound_unused_on_isotropic_noise(rng):
    assert NeighborIndex(rng.normal(size=(4200, 128)))._update_layout(10_000).basis is None


def test_pca_bound_handles_overflowing_squares(rng):
    rows = rng.normal(size=(4300, 4)) @ rng.normal(size=(4, 100))
    index = NeighborIndex(rows)
    assert index._update_layout(10_000).basis is not None
    assert index.find_nearest(rows[:1] * 1e200, 1)[0] == pytest.approx(
        np.linalg.norm(rows[0]) * 1e200
    )
    for outlier in (0, 17, 4299):
        references = rows.copy()
        references[outlier] *= 1e200
        index = NeighborIndex(references)
        index._update_layout(10_000)
        assert index.find_nearest(references[[outlier, 5]], 1)[1].tolist() == [[outlier], [5]]


def test_leave_one_out_keeps_duplicates(rng):
    rows = np.round(rng.normal(size=(500, 2)))
    all_distances = naive.compute_distances(rows, rows)
    np.fill_diagonal(all_distances, np.inf)
    np.testing.assert_array_equal(
        NeighborIndex(rows).find_nearest(None, 9), naive.find_nearest(all_distances, 9)
    )


def test_nearest_excludes_query_group(rng):
    rows, groups = rng.normal(size=(700, 4)), rng.integers(3, size=700)
    all_distances = np.where(groups[:, None] == groups, np.inf, naive.compute_distances(rows, rows))
    actual = NeighborIndex(rows).find_nearest(None, 2, groups=(groups, groups))
    np.testing.assert_array_equal(actual, naive.find_nearest(all_distances, 2))


def test_nearest_pads_result_when_too_few_references_are_eligible():
    groups = np.array([0, 0, 1])
    distances, indices = NeighborIndex(np.eye(3)).find_nearest(None, 2, groups=(groups, groups))
    assert indices.tolist() == [[2, 3], [2, 3], [0, 1]]
    assert np.isinf(distances[:2, 1]).all()


@pytest.mark.parametrize("distribution", ["noise", "lattice", "offset", "duplicates"])
def test_radius_search_includes_boundary(rng, distribution):
    rows = DISTRIBUTIONS[distribution](rng, rng.normal(size=(900, 4)))
    all_distances = naive.compute_distances(rows[:40], rows[40:])
    radii = np.sort(all_distances)[np.arange(40), np.arange(40) * 21]
    distances, indices = NeighborIndex(rows[40:]).find_within_radius(rows[:40], radii)
    for row, radius, actual_distances, actual in zip(
        all_distances, radii, distances, indices, strict=True
    ):
        expected = np.argsort(row, kind="stable")[: (row <= radius).sum()]
        np.testing.assert_array_equal(actual, expected)
        np.testing.assert_array_equal(actual_distances, row[expected])


def test_nearest_invariant_to_batch_size_threads_and_layout(rng, monkeypatch):
    references, queries = rng.normal(size=(9000, 9)).round(1), rng.normal(size=(9000, 9)).round(1)
    expected = NeighborIndex(references).find_nearest(queries, 4)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    index = NeighborIndex(np.asfortranarray(references))
    parts = [
        index.find_nearest(np.asfortranarray(part), 4) for part in np.split(queries, [1, 4, 700])
    ]
    np.testing.assert_array_equal(np.concatenate(parts, axis=1), expected)


@pytest.mark.parametrize("distribution", ["noise", "lattice", "far clusters", "duplicates"])
@pytest.mark.parametrize("k", [7, 31, 32, 100, 2100])
def test_nearest_exact_for_large_k(rng, distribution, k):
    rows = DISTRIBUTIONS[distribution](rng, rng.normal(size=(5000, 14)))
    assert_matches_brute_force(rows[40:], rows[:40], k)


@pytest.mark.parametrize("k", [1, 5, 40])
def test_nearest_exact_when_neighbors_share_one_lane(rng, k):
    """The per-lane minimum scores then estimate the k-th score poorly."""
    rows = rng.normal(size=(4000, 14))
    rows[::64] *= 0.01
    assert_matches_brute_force(rows, 0.01 * rng.normal(size=(37, 14)), k)


@pytest.mark.parametrize("k", [1, 5, 40])
@pytest.mark.parametrize("n_other_group", [3, 60, 1500])
def test_excluded_references_do_not_tighten_bound(rng, k, n_other_group):
    rows = rng.normal(size=(3001, 14))
    groups = (rng.permutation(len(rows)) < n_other_group).astype(int)
    rows[groups == 1] += 3
    all_distances = np.where(
        groups[:70, None] == groups, np.inf, naive.compute_distances(rows[:70], rows)
    )
    distances, indices = NeighborIndex(rows).find_nearest(
        rows[:70], k, groups=(groups[:70], groups)
    )
    expected = naive.find_nearest(all_distances, k)
    np.testing.assert_allclose(distances, expected[0], rtol=1e-14)
    np.testing.assert_array_equal(indices, np.where(expected[0] < np.inf, expected[1], len(rows)))


@pytest.mark.parametrize("d", [1, 2, 3])
def test_encoding_does_not_read_past_offsets_buffer(rng, monkeypatch, d):
    allocate = index_module.allocate_leaf_workspace

    def allocate_with_trailing_value(*arguments):
        scratch = allocate(*arguments)
        return scratch._replace(offsets=np.append(scratch.offsets, 0.1)[:-1])

    monkeypatch.setattr(index_module, "allocate_leaf_workspace", allocate_with_trailing_value)
    assert_matches_brute_force(rng.normal(size=(1000, d)), rng.normal(size=(200, d)), 5)
