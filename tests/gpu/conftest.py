"""These tests run on the GPU or, where there is none, under Triton's interpreter."""

import os
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch

# Triton reads this at import, so the fixtures import the backend lazily.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture
def launch_counts(monkeypatch):
    """Count each kernel's launches. A test that launches none tested only the CPU, and fails."""
    from separa._backends.cuda import kernel_density, neighbor_search, rbf_layer, tile

    counts = Counter()

    def launch_kernel(name, run, *arguments, **options):
        assert all(a.is_contiguous() for a in arguments if isinstance(a, torch.Tensor))
        assert not any(isinstance(a, float | np.ndarray | np.generic) for a in arguments)
        assert 0 < options["grid"][0] < 2**31
        counts[name] += 1
        # The interpreter computes in NumPy, which warns of infinities where a GPU does not.
        with np.errstate(all="ignore"):
            return run(*arguments, **options)

    for kernel in [
        tile._quantize_rows_kernel,
        neighbor_search._bound_blocks_kernel,
        neighbor_search._refine_blocks_kernel,
        kernel_density._sum_densities_kernel,
        rbf_layer._write_activations_kernel,
        rbf_layer._write_outputs_kernel,
    ]:
        monkeypatch.setattr(kernel, "run", partial(launch_kernel, kernel.fn.__name__, kernel.run))
    yield counts
    assert counts


@pytest.fixture
def patch_device(monkeypatch, launch_counts):
    """Return a function that sets ``device="cuda"`` on the named estimators of a test module."""

    def patch_estimators(module, *names):
        for name in names:
            monkeypatch.setattr(module, name, partial(getattr(module, name), device="cuda"))

    return patch_estimators


@pytest.fixture
def patch_free_memory(monkeypatch):
    """Return a function that mocks the free device memory: each size in turn, then the last."""
    from separa._backends.cuda import memory

    def patch_sizes(*sizes):
        remaining = iter(sizes)
        monkeypatch.setattr(memory, "get_free_device_bytes", lambda: next(remaining, sizes[-1]))

    return patch_sizes
