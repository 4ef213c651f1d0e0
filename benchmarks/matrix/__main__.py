"""python -m benchmarks.matrix [METHOD ...] [--seed N] [--only WORD]"""

import argparse
import sys
import warnings

from benchmarks.matrix.comparison import print_summary, run_comparison
from benchmarks.matrix.interfaces import benchmark_commands, benchmark_hu_moments, benchmark_one_row
from benchmarks.matrix.methods import METHODS
from benchmarks.matrix.samples import generate_datasets
from benchmarks.measuring import describe_machine

OTHERS = {
    "one-row": benchmark_one_row,
    "HuMoments": benchmark_hu_moments,
    "commands": benchmark_commands,
}


def run_method(method, datasets, seed):
    if method in OTHERS:
        yield from OTHERS[method](datasets, seed)
        return
    for comparison in filter(None, map(METHODS[method], datasets)):
        yield from run_comparison(method, comparison)


def main():
    known = [*METHODS, *OTHERS]
    parser = argparse.ArgumentParser(description=sys.modules[__package__].__doc__)
    parser.add_argument("methods", nargs="*", help=f"any of: {', '.join(known)}")
    parser.add_argument("--seed", type=int, default=0, help="seeds the shapes and the data")
    parser.add_argument("--only", default="", help="a word in the data sets' names, such as tiny")
    arguments = parser.parse_args()
    if unknown := set(arguments.methods) - set(known):
        parser.error(f"unknown method: {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")
    print(f"{describe_machine()}; seed {arguments.seed}")
    datasets = [data for data in generate_datasets(arguments.seed) if arguments.only in data.name]
    timings = []
    for method in arguments.methods or known:
        for timing in run_method(method, datasets, arguments.seed):
            print(timing, flush=True)
            timings.append(timing)
    print_summary(timings)
    if incorrect := [str(timing) for timing in timings if not timing.is_correct]:
        sys.exit("\n".join(["Incorrect results:", *incorrect]))


main()
