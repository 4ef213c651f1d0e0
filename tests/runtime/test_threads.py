import itertools
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from threadpoolctl import threadpool_info

from separa._engine.neighbor_search.index import NeighborIndex
from separa._runtime import progress
from separa._runtime.threads import get_thread_count, map_threads, split_range, split_range_balanced


def get_blas_thread_counts():
    import_module("scipy.linalg")  # otherwise its BLAS might load between two calls
    return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]


@given(st.integers(0, 500), st.integers(1, 600))
@pytest.mark.parametrize("split", [split_range, split_range_balanced])
def test_split_covers_range_once(split, n_items, max_size):
    parts = [range(n_items)[part] for part in split(n_items, max_size)]
    assert [i for part in parts for i in part] == list(range(n_items))
    assert all(0 < len(part) <= max_size for part in parts)


def test_map_threads_preserves_order_when_nested():
    actual = map_threads(lambda i: map_threads(lambda j: (i, j), range(5)), range(20))
    assert actual == [[(i, j) for j in range(5)] for i in range(20)]


def test_map_threads_respects_omp_num_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert get_thread_count() == 1
    assert set(map_threads(lambda _: threading.get_ident(), range(50))) == {threading.get_ident()}


def test_error_cancels_pending_items_and_restores_blas_threads():
    initial_counts, done = get_blas_thread_counts(), []

    def divide(i):
        time.sleep(0.001)
        done.append(1 / (i - 3))

    with pytest.raises(ZeroDivisionError):
        map_threads(divide, range(5000), uses_blas=True)
    assert len(done) < 2500
    assert get_blas_thread_counts() == initial_counts


@pytest.mark.skipif(get_thread_count() < 2, reason="needs two threads")
@pytest.mark.parametrize("mode", ["ignore", "raise"])
def test_workers_inherit_numpy_errstate(mode, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    both_started = threading.Barrier(2, timeout=120)

    def square_large_value(_):
        both_started.wait()
        try:
            return np.square(np.array([1e200])).item()
        except FloatingPointError:
            return "raised"

    with np.errstate(over=mode):
        actual = map_threads(square_large_value, range(2))
    assert actual == [np.inf if mode == "ignore" else "raised"] * 2


def test_progress_steps_sum_to_total():
    steps = []

    @contextmanager
    def display(title, total):
        yield steps.append
        assert (title, total) == ("Counting", sum(steps))

    with progress.use_display(display):
        map_threads(abs, range(30), title="Counting")
    assert len(steps) == 30


def test_interrupt_stops_search_and_leaves_index_usable(rng):
    X = rng.normal(size=(60_000, 16))
    index, visited, calls = NeighborIndex(X), [], itertools.count()

    def interrupt_once(block, _):
        visited.append(len(block))
        if next(calls) == 0:
            signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            index.visit_nearest(X, 3, interrupt_once)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert sum(visited) < len(X) / 2
    assert index.find_nearest(X[:900], 1)[1].ravel().tolist() == list(range(900))


def test_index_is_thread_safe(rng):
    X = rng.normal(size=(6000, 12))
    index = NeighborIndex(X)
    with ThreadPoolExecutor(6) as pool:
        parts = pool.map(lambda part: index.find_nearest(part, 1)[1], np.split(X, 6))
    assert np.concatenate(list(parts)).ravel().tolist() == list(range(6000))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_search_works_in_forked_child(rng):
    X = rng.normal(size=(6000, 12))
    index = NeighborIndex(X)
    expected = index.find_nearest(X, 3)

    def search():
        np.testing.assert_array_equal(index.find_nearest(X, 3), expected)

    child = multiprocessing.get_context("fork").Process(target=search, daemon=True)
    child.start()
    child.join(300)
    assert child.exitcode == 0
