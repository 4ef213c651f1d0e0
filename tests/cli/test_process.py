"""Behavior that needs a subprocess: signals, a closed pipe, a full disk, imports and exit."""

import re
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

COMMAND = sys.executable, "-m", "separa"
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


@pytest.fixture
def predict_command(run_cli, wine):
    """Write a model, many.csv and an old out.csv, and return the start of a command line."""
    run_cli("fit", "wine.csv", "-o", "model", "--classifier", "nearest-mean", "--project", "lda")
    header, rows = Path("wine.csv").read_text().split("\n", 1)
    Path("many.csv").write_text(f"{header}\n{rows * 100}")
    Path("out.csv").write_text("old")
    return [*COMMAND, "predict", "model", "--probabilities"]


def list_temporary_files():
    return list(Path().glob(".out.csv*"))


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_signal_preserves_old_output(signal_number, predict_command):
    def reset_sigint():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    arguments = [*predict_command, "-", "-o", "out.csv"]
    with subprocess.Popen(
        arguments, stdin=subprocess.PIPE, preexec_fn=reset_sigint, **PIPES
    ) as process:
        while not list_temporary_files():  # it then waits for its input
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.02)
        process.send_signal(signal_number)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == -signal_number
    assert Path("out.csv").read_text() == "old"
    assert signal_number == signal.SIGKILL or not list_temporary_files()


def test_closed_pipe_prints_no_error(predict_command):
    with subprocess.Popen([*predict_command, "many.csv"], **PIPES) as process:
        assert process.stdout.readline().startswith("prediction,")
        process.stdout.close()
        stderr = process.stderr.read()
    assert not any(word in stderr for word in ("Error", "Exception", "Traceback"))
    assert process.returncode != 0


def test_full_disk_preserves_old_output(predict_command):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))

    process = subprocess.run(
        [*predict_command, "many.csv", "-o", "out.csv"], preexec_fn=limit_file_size, **PIPES
    )
    assert process.returncode == 1
    assert process.stderr.endswith("Error: File too large: out.csv\n")
    assert (Path("out.csv").read_text(), list_temporary_files()) == ("old", [])


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_full_standard_output_prints_one_error_line():
    with Path("/dev/full").open("w") as full:
        process = subprocess.run([*COMMAND, "--version"], **PIPES | {"stdout": full})
    assert (process.returncode, process.stderr) == (1, "Error: No space left on device\n")


def test_help_imports_no_numerical_library():
    arguments = [sys.executable, "-X", "importtime", "-m", "separa", "--help"]
    process = subprocess.run(arguments, check=True, **PIPES)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "separa.cli.fit" in imported
    assert not imported & {"numpy", "pandas", "scipy", "sklearn", "numba", "matplotlib", "PIL"}
    assert all(name in process.stdout for name in ("demo", "fit", "predict", "evaluate", "select"))


def test_predict_skips_unused_libraries(predict_command):
    executable, *arguments = predict_command
    process = subprocess.run([executable, "-X", "importtime", *arguments, "wine.csv"], **PIPES)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert len(process.stdout.splitlines()) == 179
    assert not imported & {"matplotlib", "PIL", "sklearn.linear_model", "dask"}


@pytest.mark.parametrize(
    "command_line",
    [
        "fit wine.csv -o model --select forward --json",
        "select wine.csv --method layered --json",
        "compare wine.csv -m knn -m SVC -m DecisionTreeClassifier --json",
    ],
)
def test_subprocess_output_matches_in_process_output(run_cli, wine, command_line):
    def remove_timings(text):
        return re.sub(r'seconds": [\d.e-]+', "", text)

    process = subprocess.run([*COMMAND, *command_line.split()], check=True, **PIPES)
    assert remove_timings(process.stdout) == remove_timings(run_cli(*command_line.split()).stdout)


def test_exit_handlers_run_and_their_output_is_flushed():
    script = """
import atexit
from separa.cli import main
main.run = lambda _: atexit.register(print, "cleanup", end="") and 3
main.main()
"""
    process = subprocess.run([sys.executable, "-c", script], **PIPES)
    assert (process.returncode, process.stdout) == (3, "cleanup")
