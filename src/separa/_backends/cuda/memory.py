"""Device memory: host transfers, workspace sizes, and the cache of reference shards."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from separa._backends.protocol import is_triton_interpreted
from separa._runtime.threads import map_threads, split_range

_MAX_WORKSPACE_BYTES = 1 << 28
# Half of the free memory is kept for about ten workspace arrays, or for a shard being built.
_WORKSPACE_DIVISOR, _WORKSPACES_PER_SHARD = 32, 2
# One core cannot saturate the bus, so threads upload large arrays through page-locked buffers.
_STAGING_BUFFER_BYTES = 1 << 22
_cuda_lock = threading.RLock()


@cache
def get_cuda_device() -> torch.device:
    """Return the device that was current in PyTorch at the first call."""
    if is_triton_interpreted():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


@contextmanager
def lock_device() -> Iterator[None]:
    """Serialize device work, so that two threads do not budget the same free memory."""
    with _cuda_lock, ExitStack() as stack:
        if not is_triton_interpreted():
            # Triton launches on the thread's current device, wherever the tensors are.
            stack.enter_context(torch.cuda.device(get_cuda_device()))
            # The upload threads use this stream too.
            stack.enter_context(torch.cuda.stream(torch.cuda.default_stream()))
        yield


def copy_to_device(array: Any, dtype: DTypeLike | None = None) -> torch.Tensor:
    """Return a contiguous copy of ``array`` on the device."""
    array = np.asarray(array, dtype)
    values, device = array.ravel(), get_cuda_device()
    if array.nbytes <= _STAGING_BUFFER_BYTES:
        return torch.tensor(values, device=device).view(array.shape)
    tensor = torch.empty(len(values), dtype=getattr(torch, array.dtype.name), device=device)

    # Inference mode is thread-local, and only inside it can a worker write to an inference tensor.
    @torch.inference_mode()
    def upload_part(part: slice) -> None:
        size = part.stop - part.start
        staged = torch.empty(size, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
        np.copyto(staged.numpy(), values[part])
        tensor[part].copy_(staged)

    map_threads(upload_part, split_range(len(values), _STAGING_BUFFER_BYTES // array.itemsize))
    return tensor.view(array.shape)


def copy_to_host(tensor: torch.Tensor) -> NDArray[Any]:
    """Wait for ``tensor`` to be computed, and return it as a NumPy array."""
    return tensor.contiguous().cpu().numpy()


def get_free_device_bytes() -> int:
    """Return the number of bytes that PyTorch can still allocate, including its cached blocks."""
    if is_triton_interpreted():
        return _WORKSPACE_DIVISOR * _MAX_WORKSPACE_BYTES
    free, total = torch.cuda.mem_get_info(get_cuda_device())
    limit = torch.cuda.get_per_process_memory_fraction(get_cuda_device()) * total
    # ``memory_reserved`` and ``memory_allocated`` would each flatten and sort all the statistics.
    statistics = torch.cuda.memory_stats_as_nested_dict(get_cuda_device())
    reserved = statistics["reserved_bytes"]["all"]["current"]
    allocated = statistics["allocated_bytes"]["all"]["current"]
    return int(min(free + reserved, limit) - allocated)


def get_workspace_bytes() -> int:
    """Return the maximum size of one workspace array."""
    return max(1, min(get_free_device_bytes() // _WORKSPACE_DIVISOR, _MAX_WORKSPACE_BYTES))


class DeviceShardCache[Shard]:
    """Ranges of references, cached on the device while memory allows and otherwise streamed."""

    def __init__(self, n_rows: int, row_bytes: int) -> None:
        self._workspace_bytes = workspace_bytes = get_workspace_bytes()
        self._row_slices = split_range(n_rows, _WORKSPACES_PER_SHARD * workspace_bytes // row_bytes)
        self._cached: dict[int, Shard] = {}

    def iterate_shards(self, build: Callable[[slice], Shard]) -> Iterator[tuple[slice, Shard]]:
        """Yield each row slice with its shard, calling ``build`` for those that are not cached."""
        # Storing ``build`` would create a cycle, and hold the memory until a garbage collection.
        for rows in self._row_slices:
            if rows.start in self._cached:
                yield rows, self._cached[rows.start]
                continue
            shard = build(rows)
            if get_free_device_bytes() > _WORKSPACE_DIVISOR // 2 * self._workspace_bytes:
                self._cached[rows.start] = shard
            yield rows, shard
