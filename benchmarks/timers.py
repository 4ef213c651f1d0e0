"""Timers that are used for both separa and the baselines."""

import time


def measure_time(job, repeats=5, budget=3.0):
    """Return the minimum time of up to `repeats` runs or `budget` seconds, and the result."""
    times = []
    while len(times) < repeats and sum(times) < budget:
        # Idle BLAS and OpenMP threads spin for a while, and would slow the next job.
        time.sleep(0.15 if not times else 0)
        start = time.perf_counter()
        result = job()
        times.append(time.perf_counter() - start)
    return min(times), result


def measure_steady_time(job, budget=0.12):
    """Return the minimum time and the result. `budget` outlasts the spinning of idle threads."""
    times = []
    while sum(times) < budget or (len(times) < 2 and times[0] < 0.3):
        start = time.perf_counter()
        result = job()
        times.append(time.perf_counter() - start)
    return min(times), result
