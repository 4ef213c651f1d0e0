"""The CPU layer's contract tests on the CUDA layer, and its blocked evaluation."""

import numpy as np
import pytest
from engine import test_rbf as contract
from numpy.testing import assert_allclose

from oracles import rbf as naive
from separa._backends.cuda.rbf_layer import CudaRBFLayer
from separa._engine.rbf.layer import RBF_KERNELS, RBFLayer


@pytest.fixture(autouse=True)
def _patch_layer_class(monkeypatch, launch_counts):
    monkeypatch.setattr(contract, "RBFLayer", CudaRBFLayer)


test_normal_equations_merge = contract.test_merged_normal_equations_match_full_data


@pytest.mark.parametrize("kernel", RBF_KERNELS)
@pytest.mark.parametrize("sizes", [(1, 1, 1, 0), (130, 17, 3, 1.7e9)])
def test_activations_match_definition(kernel, sizes):
    contract.test_activations_match_definition.hypothesis.inner_test(kernel, *sizes)


@pytest.mark.parametrize("kernel", RBF_KERNELS)
def test_distances_without_bandwidths_match_cpu(rng, kernel):
    centers, queries = rng.normal(size=(20, 3)), rng.normal(size=(5, 3))
    expected = RBFLayer(centers, kernel).compute_activations(queries)
    actual = CudaRBFLayer(centers, kernel).compute_activations(queries)
    assert_allclose(actual, expected, rtol=1e-14)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 1e-5)])
def test_blocked_outputs_match_definition(rng, dtype, tolerance, patch_free_memory, launch_counts):
    patch_free_memory(40_000)
    centers, queries, weights = (rng.normal(size=shape) for shape in [(19, 2), (17, 2), (19, 18)])
    layer = CudaRBFLayer(centers, "gaussian", 1.5, dtype)
    activations = naive.compute_activations(2 * queries, centers, 1.5)
    outputs = layer.compute_outputs(queries, weights, lambda rows: 2 * rows)
    assert_allclose(outputs, activations @ weights, atol=tolerance)
    assert_allclose(layer.compute_activation_matrix(2 * queries), activations, atol=tolerance)
    equations = layer.compute_normal_equations(2 * queries, queries, np.ones(17))
    assert_allclose(equations.moments, naive.append_ones(activations).T @ queries, atol=tolerance)
    assert equations.gram.flags.f_contiguous
    assert launch_counts["_write_outputs_kernel"] == 3
