"""scikit-learn-intelex as a baseline.

It has no build for Python 3.15, so `make benchmark-tools` installs it under 3.14. A subprocess
runs this module there and does the timing, so that the data transfer is not timed.
"""

import pickle
import subprocess
import sys
import time
import warnings
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from pkgutil import resolve_name

ROOT = Path(__file__).resolve().parents[1]


@dataclass
class Intelex:
    """An `estimator`, such as "cluster:KMeans", and the `method` that takes the queries."""

    estimator: str
    method: str | None
    parameters: dict = field(default_factory=dict)

    def measure_remotely(self, timer, X, y, queries, *, with_fit=True):
        """Return the seconds and the result of `timer(job)`, run in the subprocess."""
        time.sleep(0.2)  # until this process's idle threads stop spinning
        pickle.dump((self, timer, X, y, queries, with_fit), _get_process().stdin)
        _get_process().stdin.flush()
        return pickle.load(_get_process().stdout)

    def measure_locally(self, timer, X, y, queries, with_fit):
        model = resolve_name(f"sklearnex.{self.estimator}")(**self.parameters).fit(X, y)

        def job():
            if with_fit:
                model.fit(X, y)
            return self.method and getattr(model, self.method)(queries)

        return timer(job)


@cache
def _get_process():
    python = ROOT / "build/intelex/bin/python"
    if not python.exists():
        sys.exit("scikit-learn-intelex is not installed. Run: make benchmark-tools")
    command = [python, "-m", "benchmarks.intelex"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    while sys.stdin.buffer.peek():
        baseline, *request = pickle.load(sys.stdin.buffer)
        pickle.dump(baseline.measure_locally(*request), sys.stdout.buffer)
        sys.stdout.buffer.flush()
