"""Time reading and `evaluate` against release 0.2.0, which lacks the checks for data leakage.

    python -m benchmarks.checks PYTHON_WITH_0_2_0 [ROW_COUNT ...]

The two versions run alternately, each in its own process. The minimum time is reported.
"""

import json
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from sklearn.pipeline import make_pipeline

import separa

ROW_COUNTS, FEATURE_COUNT, ROUND_COUNT = (150, 10_000, 1_000_000), 20, 2


def make_tables(row_count):
    """Return the labels, and tables of numbers, of mixed columns, and of triplicates."""
    rng = np.random.default_rng(row_count)
    subjects = np.arange(row_count) // 3
    y = rng.integers(0, 3, row_count)[subjects]
    noise = rng.normal(size=(row_count, FEATURE_COUNT))
    numbers = pd.DataFrame(noise + 0.3 * y[:, None]).add_prefix("x").round(4)
    mixed = numbers.iloc[:, 4:].assign(
        sample_id=[f"S{row}" for row in rng.permutation(row_count)],
        age=rng.integers(18, 90, row_count),
        cells=rng.poisson(300, row_count),
        site=pd.Categorical(rng.choice(["north", "south", "east", "west"], row_count)),
    )
    triplicates = numbers.iloc[subjects * 3].reset_index(drop=True) + 0.02 * noise
    return np.array(list("abc"))[y], {
        "numbers": numbers,
        "mixed": mixed,
        "triplicates": triplicates,
    }


def measure_seconds(job):
    """Return the best time of at least two runs, and of as many as fit into a second."""
    times, deadline = [], time.perf_counter() + 1
    while len(times) < 2 or (time.perf_counter() < deadline or (len(times) < 5 and min(times) < 1)):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return min(times)


def measure_jobs(row_count, directory):
    y, tables = make_tables(row_count)
    gaussian = make_pipeline(separa.TableEncoder(), separa.GaussianClassifier())
    jobs = {}
    for name in ("numbers", "mixed"):
        if not (path := Path(directory, f"{name}{row_count}.csv")).exists():
            tables[name].assign(label=y).to_csv(path, index=False)
        jobs[f"read_dataset, {name}"] = partial(separa.read_dataset, path)
    X = tables["numbers"].to_numpy()
    jobs["evaluate Gaussian, array"] = partial(separa.evaluate, gaussian[-1], X, y)
    for name, table in tables.items():
        jobs[f"evaluate Gaussian, {name}"] = partial(separa.evaluate, gaussian, table, y)
    if row_count <= 10_000:
        command = [sys.executable, "-m", "separa", "evaluate", path, "--classifier", "gaussian"]
        jobs["separa evaluate, Gaussian, mixed"] = partial(
            subprocess.run, command, check=True, capture_output=True
        )
        jobs["evaluate Recognizer, mixed"] = partial(
            separa.evaluate, separa.Recognizer(), tables["mixed"], y
        )
    return {name: measure_seconds(job) for name, job in jobs.items()}


def main(baseline_python, *row_counts):
    print("| Job | Rows | 0.2.0 | Now | Change |\n|---|---|---|---|---|")
    for row_count in map(int, row_counts or ROW_COUNTS):
        with TemporaryDirectory() as directory:
            runs = [
                json.loads(
                    subprocess.check_output(
                        [python, __file__, "--measure", str(row_count), directory]
                    )
                )
                for python in [baseline_python, sys.executable] * ROUND_COUNT
            ]
        for name in runs[0]:
            before, after = (min(run[name] for run in runs[side::2]) for side in (0, 1))
            print(
                f"| {name} | {row_count:,} | {before * 1e3:,.1f} ms | {after * 1e3:,.1f} ms "
                f"| {after / before - 1:+.0%} |",
                flush=True,
            )


if __name__ == "__main__":
    if sys.argv[1] == "--measure":
        sys.path.pop(0)  # the benchmarks' own modules would shadow others
        print(json.dumps(measure_jobs(int(sys.argv[2]), sys.argv[3])))
    else:
        main(*sys.argv[1:])
