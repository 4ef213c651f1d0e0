"""Timing of one comparison, and the summary table of many."""

from collections import defaultdict
from functools import partial
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.intelex import Intelex
from benchmarks.matrix.reference import Baseline
from benchmarks.timers import measure_steady_time


class Timing(NamedTuple):
    method: str
    job: str
    seconds: float
    baseline: str
    baseline_seconds: float
    is_correct: bool

    @property
    def speedup(self):
        return self.baseline_seconds / self.seconds

    def __str__(self):
        suffix = "" if self.is_correct else "; INCORRECT RESULT"
        return (
            f"{self.speedup:7.2f}×  {self.method}: {self.job}: separa {self.seconds * 1e3:.3g} ms, "
            f"{self.baseline} {self.baseline_seconds * 1e3:.3g} ms{suffix}"
        )


def time_job(method, job, subject, baselines, check, timer=measure_steady_time):
    """Time `subject` and each of `baselines`; `timer` returns the seconds and the output."""
    seconds, output = timer(subject)
    results = {name: timer(baseline) for name, baseline in baselines.items()}
    fastest = min(results, key=lambda name: results[name][0])
    is_correct = bool(check(output, next(iter(results.values()))[1]))
    return Timing(method, job, seconds, fastest, results[fastest][0], is_correct)


def run_comparison(method, comparison):
    """Time a fit plus the first query, which includes any lazy index; then a query alone."""
    data, takes_queries = comparison.data, isinstance(comparison.output, str)

    def query(model):
        if isinstance(model, Baseline):
            return model.query(data.queries)
        if takes_queries:
            return getattr(model, comparison.output)(data.queries)
        return comparison.output(model)

    def time_model(model, with_fit):
        if isinstance(model, Intelex):
            arrays = data.X, data.y, data.queries
            return model.measure_remotely(measure_steady_time, *arrays, with_fit=with_fit)
        return measure_steady_time(lambda: query(model.fit(data.X, data.y) if with_fit else model))

    def time_phase(phase, with_fit):
        job, timer = f"{phase}, {data}", partial(time_model, with_fit=with_fit)
        model, baselines = comparison.model, comparison.baselines
        return time_job(method, job, model, baselines, comparison.check, timer)

    query(comparison.model.fit(data.X, data.y))  # loads the compiled code
    yield time_phase("fit", with_fit=True)
    if takes_queries:
        yield time_phase(comparison.output, with_fit=False)


def print_summary(timings):
    groups = defaultdict(list)
    for each in timings:
        groups[each.method].append(each)
    groups["**All library baselines**"] = [each for each in timings if each.baseline != "NumPy"]
    groups["**All**"] = timings
    print("\n| Method | Cases | Geometric mean | Slower cases | Worst case |")
    print("|---" * 5 + "|")
    for method, group in groups.items():
        if group:
            worst = min(group, key=lambda each: each.speedup)
            speedups = [each.speedup for each in group]
            print(
                f"| {method} | {len(group)} | {geometric_mean(speedups):.1f}× "
                f"| {sum(speedup < 1 for speedup in speedups)} "
                f"| {worst.speedup:.2f}× {worst.baseline}: {worst.job} |"
            )
