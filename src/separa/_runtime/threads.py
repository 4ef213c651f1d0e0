"""The thread pool that all engines share.

Compiled loops are serial and release the GIL. Work is split into short blocks, so that Ctrl-C and
progress updates take effect between them. Numba's parallel loops are not used, because their
default threading layer kills a forked child.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import copy_context
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from joblib import cpu_count
from numpy.typing import DTypeLike, NDArray
from threadpoolctl import ThreadpoolController

from separa._runtime import progress

_get_core_count = cache(cpu_count)


@cache
def _get_blas_controller() -> ThreadpoolController:
    import_module("scipy.linalg")  # threadpoolctl finds SciPy's BLAS only once it is loaded
    return ThreadpoolController()


class _ThreadPoolState:
    """State shared by all threads. A forked child inherits no threads, so it creates its own."""

    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(_get_core_count(), thread_name_prefix="separa")
        self.thread_local = threading.local()
        self.blas_lock = threading.Lock()
        self.n_blas_users = 0
        self.blas_limit = ExitStack()


_pool_state = _ThreadPoolState()


def _reset_pool_state() -> None:
    global _pool_state
    _pool_state.blas_limit.close()
    _pool_state = _ThreadPoolState()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_pool_state)


class BlockBuffers(threading.local):
    """A thread-local buffer for one block of rows, reused for every block.

    Dask's workers return freed memory to the system at once, so each new array incurs page faults.
    """

    def __init__(self, dtype: DTypeLike) -> None:
        self._buffer = np.empty(0, dtype)

    def get_buffer_like(self, block: NDArray[Any]) -> NDArray[Any]:
        if len(self._buffer) < block.size:
            self._buffer = np.empty(block.size, self._buffer.dtype)
        return self._buffer[: block.size].reshape(block.shape)


def get_thread_count() -> int:
    """Return the usable core count, limited by ``OMP_NUM_THREADS``, which joblib and Dask set."""
    if getattr(_pool_state.thread_local, "is_serial", False):
        return 1
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(int(limit), _get_core_count())) if limit.isdecimal() else _get_core_count()


def split_range(n_items: int, max_size: int) -> list[slice]:
    """Split ``range(n_items)`` into nearly equal slices of at most ``max_size``."""
    if 0 < n_items <= max_size:
        return [slice(0, n_items)]
    n_blocks = -(-n_items // max(1, max_size))
    return [slice(n_items * i // n_blocks, n_items * (i + 1) // n_blocks) for i in range(n_blocks)]


def compute_thread_block_size(n_items: int, min_size: float) -> float:
    """Return the number of items per block, given that ``min_size`` items amortize a thread.

    Threads contend for the GIL between compiled calls, so a short task gets one block per thread.
    """
    per_thread = n_items / get_thread_count() + 4
    return max(per_thread / 8, min(per_thread, 8 * min_size), min_size, 32)


def split_range_balanced(n_items: int, max_size: int) -> list[slice]:
    """Split like ``split_range``, into the same number of blocks for each thread.

    Use it only where the result does not depend on the block boundaries.
    """
    n_blocks = -(-n_items // max(1, max_size))
    if n_blocks > 2 and n_blocks > (n_threads := get_thread_count()):
        max_size = -(-n_items // (n_blocks + -n_blocks % n_threads))
    return split_range(n_items, max_size)


def map_threads[Item, Result](
    function: Callable[[Item], Result],
    items: Sequence[Item],
    *,
    title: str | None = None,
    uses_blas: bool = False,
) -> list[Result]:
    """Compute ``[function(item) for item in items]`` on all cores. A nested call is serial.

    ``title`` names the task in the progress display. ``uses_blas`` limits BLAS to one thread
    meanwhile, so that the cores are not oversubscribed.
    """
    if len(items) == 1 and not (title and progress.has_display()):
        return [function(items[0])]
    results: list[Any] = [None] * len(items)
    pending = iter(range(len(items)))
    n_workers = min(get_thread_count(), len(items)) - 1

    def process_pending(advance: progress.ProgressCallback) -> None:
        for index in pending:
            results[index] = function(items[index])
            advance(1)

    def process_concurrently(advance: progress.ProgressCallback) -> None:
        try:
            with _disable_nested_threads():
                process_pending(advance)
        finally:
            for _ in pending:  # after an error or Ctrl-C, keep other threads from starting an item
                pass

    task = progress.track_task(title, len(items)) if title else nullcontext(lambda _: None)
    with task as advance:
        if n_workers < 1:
            process_pending(advance)
            return results
        with limit_blas_threads() if uses_blas else nullcontext():
            # The context holds `np.errstate`, which must not depend on which thread runs an item.
            futures = [
                _pool_state.pool.submit(copy_context().run, process_concurrently, advance)
                for _ in range(n_workers)
            ]
            try:
                process_concurrently(advance)
            finally:
                started = [future for future in futures if not future.cancel()]
                wait(started)
        for future in started:
            future.result()
    return results


@contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """Run this thread's work serially, for callers that already parallelize at a higher level."""
    with _disable_nested_threads(), limit_blas_threads():
        yield


@contextmanager
def _disable_nested_threads() -> Iterator[None]:
    local = _pool_state.thread_local
    previous, local.is_serial = getattr(local, "is_serial", False), True
    try:
        yield
    finally:
        local.is_serial = previous


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread. The limit is process-wide, so the last user to exit removes it."""
    state = _pool_state
    with state.blas_lock:
        if not state.n_blas_users:
            state.blas_limit.enter_context(_get_blas_controller().limit(limits=1, user_api="blas"))
        state.n_blas_users += 1
    try:
        yield
    finally:
        with state.blas_lock:
            state.n_blas_users -= 1
            if not state.n_blas_users:
                state.blas_limit.close()
