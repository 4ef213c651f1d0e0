"""Memory measurement, output and argument parsing, shared by all benchmarks."""

import argparse
import os
import platform
import tracemalloc
from pathlib import Path

from separa._jit.cpu_features import VECTOR_BITS
from separa._runtime.threads import get_thread_count


def measure_peak_bytes(job):
    """Return the peak bytes that `job` allocates through Python and NumPy."""
    tracemalloc.start()
    try:
        job()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def print_times(job, seconds, baselines):
    """Print separa's time, each baseline's time, and the speedup over the fastest baseline."""
    speedup = min(baselines.values()) / seconds
    timings = ", ".join(f"{name} {elapsed:.3g} s" for name, elapsed in baselines.items())
    print(f"{job}: separa {seconds:.3g} s; {timings}; {speedup:.2f}×", flush=True)


def describe_machine():
    core_type = os.environ.get("OPENBLAS_CORETYPE")
    warning = f"; OPENBLAS_CORETYPE={core_type} may slow the baselines" if core_type else ""
    return f"{platform.machine()}, {get_thread_count()} threads, {VECTOR_BITS}-bit vectors{warning}"


def collect_jobs(namespace):
    """Return the functions in `namespace` that are named benchmark_JOB, keyed by JOB."""
    names = [name for name in namespace if name.startswith("benchmark_")]
    return {name.removeprefix("benchmark_"): namespace[name] for name in names}


def run_jobs(description, jobs):
    """Run the jobs named on the command line, or all. Each is called with the arguments."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("jobs", nargs="*", help=f"any of: {', '.join(jobs)}")
    parser.add_argument("--data", type=Path, help="the directory of public data sets")
    parser.add_argument(
        "--fashion",
        type=Path,
        default=Path("/usr/share/datasets/fashion-mnist"),
        help="the directory of Fashion-MNIST's four .gz files (Debian: dataset-fashion-mnist)",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.jobs) - set(jobs):
        parser.error(f"unknown job: {', '.join(sorted(unknown))}")
    print(describe_machine())
    for name in arguments.jobs or jobs:
        jobs[name](arguments)
