"""Recovery from a corrupt, unwritable or concurrently written compile cache."""

import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import FunctionType

import numba
import numpy as np
import pytest

from separa._engine import duplicates as hashing
from separa._jit.compiler import jit_entry_point

INTEGERS, FLOATS = np.array([3, 4]), np.array([0.5, 0.25])


def sum_pair(values):
    return values[0] + values[1]


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def create_entry_point():
    """Return a dispatcher with no compiled code in memory, as a new process has."""
    function = FunctionType(sum_pair.__code__, {"__name__": hashing.__name__})
    return jit_entry_point(function)


def run_new_entry_point(values):
    compiled = create_entry_point()
    return compiled(values), len(compiled.stats.cache_hits)


def list_cache_files(directory):
    paths = [path for path in directory.rglob("*") if path.is_file()]
    assert paths
    return paths


def flip_middle_bit(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@pytest.mark.parametrize(
    "corrupt",
    [lambda _: b"", lambda data: data[:-40], lambda data: bytes(len(data)), flip_middle_bit],
    ids=["empty", "truncated", "zeroed", "flipped_bit"],
)
def test_corrupt_cache_file_is_recompiled_and_replaced(cache_directory, corrupt):
    assert run_new_entry_point(INTEGERS) == (7, 0)
    for path in list_cache_files(cache_directory):
        path.write_bytes(corrupt(path.read_bytes()))
    assert run_new_entry_point(INTEGERS) == (7, 0)
    assert run_new_entry_point(INTEGERS) == (7, 1)


def test_unreadable_and_unwritable_cache_file_is_a_miss(cache_directory):
    run_new_entry_point(INTEGERS)
    for path in list_cache_files(cache_directory):
        path.unlink()
        path.mkdir()  # unlike permissions, this stops root too
    assert run_new_entry_point(INTEGERS) == (7, 0)


def test_full_disk_leaves_no_file(cache_directory, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", raise_disk_full)
    assert run_new_entry_point(INTEGERS) == (7, 0)
    assert not list(cache_directory.rglob("*.nb*"))


def test_code_of_another_signature_is_never_loaded(cache_directory):
    run_new_entry_point(INTEGERS)
    run_new_entry_point(FLOATS)
    first, second = cache_directory.rglob("*.nbc")
    first_content = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(first_content)
    assert [run_new_entry_point(INTEGERS), run_new_entry_point(FLOATS)] == [(7, 0), (0.75, 0)]


def test_concurrent_saves_of_different_signatures_both_survive(cache_directory, monkeypatch):
    compiled = create_entry_point()
    compiled(INTEGERS), compiled(FLOATS)
    for path in list_cache_files(cache_directory):
        path.unlink()
    barrier, replace = threading.Barrier(2, timeout=60), os.replace

    def replace_in_lockstep(*paths):
        barrier.wait()
        replace(*paths)

    def save_overload(item):
        create_entry_point()._cache.save_overload(*item)

    with monkeypatch.context() as patch, ThreadPoolExecutor(2) as pool:
        patch.setattr(os, "replace", replace_in_lockstep)
        list(pool.map(save_overload, compiled.overloads.items()))
    assert [run_new_entry_point(INTEGERS), run_new_entry_point(FLOATS)] == [(7, 1), (0.75, 1)]
