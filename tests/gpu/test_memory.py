"""Host transfers, and the accounting of free device memory."""

import numpy as np
import pytest
import torch

from separa._backends.cuda import memory

X = np.arange(6.0).reshape(2, 3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "array",
    [X.T, X[::-1], X[::-1][:1], X[0, ::-1][:1], np.broadcast_to(1.5, 4), np.array(2.0)],
)
@pytest.mark.parametrize("buffer_bytes", [16, 1000])
def test_upload_of_any_layout_is_a_contiguous_copy(monkeypatch, array, buffer_bytes):
    monkeypatch.setattr(memory, "_STAGING_BUFFER_BYTES", buffer_bytes)
    tensor = memory.copy_to_device(array)
    assert tensor.is_contiguous()
    np.testing.assert_array_equal(memory.copy_to_host(tensor), array, strict=True)
    assert not np.shares_memory(memory.copy_to_host(tensor), array)


@pytest.mark.parametrize(("fraction", "expected"), [(1.0, 45), (0.25, 10)])
def test_free_bytes_include_cache_and_respect_process_limit(monkeypatch, fraction, expected):
    memory.get_cuda_device()
    monkeypatch.setattr(memory, "is_triton_interpreted", lambda: False)
    reserved, allocated = ({"all": {"current": size}} for size in (20, 15))
    for name, value in [
        ("mem_get_info", (40, 100)),
        ("memory_stats_as_nested_dict", {"reserved_bytes": reserved, "allocated_bytes": allocated}),
        ("get_per_process_memory_fraction", fraction),
    ]:
        monkeypatch.setattr(torch.cuda, name, lambda _, value=value: value)
    assert memory.get_free_device_bytes() == expected
