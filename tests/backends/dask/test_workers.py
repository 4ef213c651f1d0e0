"""The thread count of tasks, and recovery from the loss of a worker."""

import os
import threading
import time
from unittest.mock import patch

import dask
import dask.array as da
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_info

from separa import LDA, NearestNeighbors
from separa._backends.dask.tasks import make_constant_tasks
from separa._runtime.threads import get_thread_count


def test_task_uses_one_thread_in_any_process(client, monkeypatch):
    def get_thread_counts(_):
        blas = {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}
        return {get_thread_count(), *blas}

    tasks = make_constant_tasks(range(4)).map(get_thread_counts)
    assert tasks.compute() == [{1}] * 4
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    before = get_thread_count()
    with dask.config.set(scheduler="synchronous"):
        assert tasks.compute() == [{1}] * 4
    assert get_thread_count() == before


@patch.dict(os.environ)  # starting the worker again sets thread limits
def test_results_invariant_to_a_killed_worker(client, table, tmp_path):
    X, y = table.to_arrays()
    search = NearestNeighbors(9).fit(X)
    first = search.references_.partitions.keys[0]
    killed_worker = next(worker for worker, keys in client.has_what().items() if first in keys)
    pid = client.run(os.getpid, workers=[killed_worker])[killed_worker]
    blocked = tmp_path / "blocked"

    def wait_until_blocked():
        deadline = time.monotonic() + 120
        while not blocked.exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def block_on_killed_worker(chunk):
        if os.getpid() == pid:
            blocked.touch()
            time.sleep(600)
        wait_until_blocked()  # or this worker might do all the tasks
        return chunk

    def kill_worker():
        wait_until_blocked()
        os.kill(pid, 9)

    killer = threading.Thread(target=kill_worker, daemon=True)
    killer.start()
    actual = LDA().fit(X.map_blocks(block_on_killed_worker, meta=np.empty((0, 0))), y)
    killer.join()
    assert killed_worker not in client.nthreads()
    assert_allclose(actual.components_, LDA().fit(table.X, table.y).components_, rtol=1e-9)
    expected = NearestNeighbors(9).fit(table.X).kneighbors(table.queries)
    assert_array_equal(da.compute(*search.kneighbors(table.make_lazy_queries())), expected)
    client.wait_for_workers(2, timeout=120)  # restore the cluster for other tests
