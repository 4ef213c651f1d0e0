"""The disk cache, seen from fresh processes that use a copy of the package."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import separa

ENTRY_POINT = """
from separa._jit.compiler import jit_entry_point
from separa._jit.probe_helper import constant

def make(add):
    @jit_entry_point
    def probe():
        return add()
    return probe

probe = make(constant)
"""
HELPER = """
from separa._jit.compiler import jit_helper

@jit_helper
def constant():
    return {}
"""
RUN = "from separa._jit.probe import probe; print(probe(), len(probe.stats.cache_hits))"


@pytest.fixture
def jit_directory(tmp_path):
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(separa.__file__).parent, tmp_path / "separa", ignore=ignore)
    directory = tmp_path / "separa" / "_jit"
    (directory / "probe.py").write_text(ENTRY_POINT)
    (directory / "probe_helper.py").write_text(HELPER.format(1))
    return directory


def run_probe(jit_directory, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    output = subprocess.check_output(
        [sys.executable, "-c", RUN], cwd=jit_directory.parents[1], env=inherited | environment
    )
    return tuple(map(int, output.split()))


def test_cache_is_invalidated_by_helper_in_another_file(jit_directory):
    assert run_probe(jit_directory) == (1, 0)
    assert run_probe(jit_directory) == (1, 1)
    (jit_directory / "probe_helper.py").write_text(HELPER.format(22))
    assert run_probe(jit_directory) == (22, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="sets Linux's cache directory")
def test_cache_falls_back_for_read_only_install(jit_directory, tmp_path):
    # Unlike permissions, a file at the directory's path stops root too.
    blocked = jit_directory / "__pycache__"
    blocked.touch()
    assert run_probe(jit_directory, XDG_CACHE_HOME=str(blocked)) == (1, 0)
    assert run_probe(jit_directory, XDG_CACHE_HOME=str(tmp_path / "cache")) == (1, 0)
    assert run_probe(jit_directory, XDG_CACHE_HOME=str(tmp_path / "cache")) == (1, 1)


def capture_terminal_output(jit_directory, script):
    reader, terminal = os.openpty()
    command = [sys.executable, "-c", script]
    subprocess.run(command, cwd=jit_directory.parents[1], stderr=terminal, check=True)
    os.write(terminal, b".")  # so that there is something to read
    with os.fdopen(reader, "rb", 0) as screen, os.fdopen(terminal):
        return screen.read(4096).decode()


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_notice_is_shown_on_terminal_for_first_compilation_only(jit_directory, monkeypatch):
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    unrelated_script = "import separa._jit.probe, numba; numba.njit(lambda: 1)()"
    assert capture_terminal_output(jit_directory, unrelated_script) == "."
    assert capture_terminal_output(jit_directory, RUN).count("compiling") == 1
    assert capture_terminal_output(jit_directory, RUN) == "."


def test_notice_is_not_written_to_redirected_stderr(jit_directory):
    command = [sys.executable, "-c", RUN]
    result = subprocess.run(command, cwd=jit_directory.parents[1], capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.parametrize("change", ["sys.stderr.close()", "sys.stderr = Writer()"])
def test_compilation_works_with_closed_or_replaced_stderr(jit_directory, change):
    script = f"import sys\nclass Writer: write = flush = print\n{change}\n{RUN}"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=jit_directory.parents[1])
    assert output.split()[0] == b"1"


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_notice_is_not_shown_by_worker_processes(jit_directory):
    script = f"from joblib import Parallel, delayed; Parallel(2)([delayed(exec)({RUN!r}, {{}})])"
    assert "compiling" not in capture_terminal_output(jit_directory, script)
