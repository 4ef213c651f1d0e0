"""Every operation of the backend protocol gives the CPU's results on the CUDA device."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from separa._backends.protocol import select_backend
from separa._engine.neighbor_search.index import ReferenceLabels

pytestmark = pytest.mark.usefixtures("launch_counts")

X, QUERIES = np.split(np.random.default_rng(0).normal(size=(50, 3)), [40])
Y, WEIGHTS = np.arange(40) % 3, np.linspace(1, 2, 40)
BACKENDS = select_backend(X, "cuda"), select_backend(X, "cpu")


def test_neighbor_search_and_coverage_match_cpu():
    def run_queries(backend):
        index, labels = backend.create_neighbor_index(X, 2.0), ReferenceLabels(Y, WEIGHTS, 3)
        yield from index.find_nearest(None, 3)
        yield index.map_nearest(
            QUERIES, 3, lambda heaps: heaps.indices, (3,), reference_labels=labels
        )
        yield from map(np.concatenate, index.find_within_radius(QUERIES, 1.0))
        yield (radii := index.compute_other_class_distances(Y))
        yield from backend.create_radius_coverage(index, radii, Y, 3).compute_votes(QUERIES)

    for actual, expected in zip(*map(run_queries, BACKENDS), strict=True):
        assert_array_equal(actual, expected, strict=True)


def test_kernel_sums_match_cpu():
    def run_queries(backend):
        index = backend.create_kernel_sum_index(X, np.ones(3), "gaussian", WEIGHTS, Y, 3)
        return index.compute_log_densities(QUERIES), *index.compute_posteriors(QUERIES)

    for actual, expected in zip(*map(run_queries, BACKENDS), strict=True):
        assert_allclose(actual, expected, rtol=1e-12, strict=True)


def test_rbf_layer_and_scatter_match_cpu():
    def run_queries(backend):
        layer = backend.create_rbf_layer(QUERIES, "gaussian", np.ones(10))
        yield layer.compute_outputs(X, QUERIES)
        yield layer.build_design_matrix(X, WEIGHTS)
        yield from layer.compute_normal_equations(X, X, WEIGHTS)
        yield backend.compute_scatter(X, Y, 3).means

    for actual, expected in zip(*map(run_queries, BACKENDS), strict=True):
        assert_allclose(actual, expected, atol=1e-12, strict=True)
