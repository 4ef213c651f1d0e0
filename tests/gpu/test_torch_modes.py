"""PyTorch's thread-local modes, which a caller may have enabled, do not change the results."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from gpu.test_estimators import parametrize_models
from sklearn.base import clone

from separa._backends.cuda import memory


def map_in_new_thread(function, items):
    """Run every item off the calling thread, whatever the core count and the scheduling."""
    with ThreadPoolExecutor(1) as pool:
        return list(pool.map(function, items))


@pytest.fixture(autouse=True)
def _upload_from_worker_thread(monkeypatch):
    monkeypatch.setattr(memory, "_STAGING_BUFFER_BYTES", 512)
    monkeypatch.setattr(memory, "map_threads", map_in_new_thread)


def test_parallel_upload_under_inference_mode(rng):
    array = rng.normal(size=(100, 7))
    with torch.inference_mode():
        tensor = memory.copy_to_device(array)
    np.testing.assert_array_equal(memory.copy_to_host(tensor), array)


@parametrize_models
@pytest.mark.parametrize(
    "enable_mode",
    [torch.inference_mode, partial(torch.autocast, memory.get_cuda_device().type)],
    ids=["inference_mode", "autocast"],
)
def test_model_first_used_under_mode_matches_cpu(rng, launch_counts, model, method, enable_mode):
    y = np.arange(45) % 3
    X, queries = rng.normal(size=(45, 7)) + y[:, None], rng.normal(size=(12, 7)) + 1
    expected = getattr(clone(model).fit(X, y), method)(queries)
    with enable_mode():
        predict = getattr(clone(model).set_params(device="cuda").fit(X, y), method)
        np.testing.assert_allclose(predict(queries), expected, atol=1e-8)
    # The cached references were created under the mode, and are now used outside it.
    np.testing.assert_allclose(predict(queries), expected, atol=1e-8)
