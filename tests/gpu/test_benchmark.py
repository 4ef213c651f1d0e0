"""The benchmark runs with only the dependencies that its docstring lists."""

import os
import re
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu.py"
BLOCKED_MODULES = "pandas rich typer psutil pyarrow PIL matplotlib jinja2 python_calamine dask"
LAUNCHER = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({BLOCKED_MODULES.split()}))
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def test_benchmark_runs_without_unlisted_dependencies(tmp_path):
    jobs = ["neighbors", "densities", "--fashion", tmp_path / "none"]
    command = [sys.executable, "-c", LAUNCHER, SCRIPT, *jobs]
    environment = os.environ | {"TINY_SHAPES": "1", "PYTHONUTF8": "1"}
    output = subprocess.check_output(command, env=environment, cwd=tmp_path, encoding="utf-8")
    errors = [float(error) for error in re.findall(r"PyTorch \(error (\S+)\)", output)]
    assert len(errors) == 6
    assert max(errors) < 1e-4
