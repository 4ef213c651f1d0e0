"""Growth of time and memory with ten times the rows or features, for every estimator's defaults.

python -m benchmarks.growth [rows] [features] [ESTIMATOR ...]
"""

import argparse
import math
import warnings
from functools import partial
from typing import NamedTuple

import numpy as np
from sklearn.utils import get_tags

import separa
from benchmarks.matrix.samples import make_classes
from benchmarks.measuring import describe_machine, measure_peak_bytes
from benchmarks.timers import measure_time

QUERY_METHODS = ("predict", "transform", "score_samples", "kneighbors")
# Exact Voronoi editing rejects sets of this size above a few dimensions.
PARAMETERS = {"VoronoiEditor": {"graph": "relative"}}


class Complexity(NamedTuple):
    """A method's inherent complexity, and its growth factors for ten times the size."""

    description: str = "linear"
    time: float = 10
    memory: float = 10


class Dimension(NamedTuple):
    small: tuple[int, int]
    large: tuple[int, int]
    complexities: dict[str, Complexity]


SORTING = Complexity("n log n", 10 * math.log(50_000) / math.log(5_000))
# In ten dimensions a tree rules out few pairs.
ALL_PAIRS = Complexity("quadratic: every row's neighbors", 100)
NETWORKS = ("RBFNetworkClassifier", "Recognizer")
DIMENSIONS = {
    "rows": Dimension(
        (5_000, 10),
        (50_000, 10),
        {
            **dict.fromkeys(("FCBFSelector", "TableEncoder"), SORTING),
            **dict.fromkeys(("NearestNeighbors", "KNNDensity"), SORTING),
            **dict.fromkeys(("LPP", "SULPP", "RCEClassifier"), ALL_PAIRS),
            **dict.fromkeys(("WilsonEditor", "HartCondenser", "VoronoiEditor"), ALL_PAIRS),
            "KNNClassifier": Complexity("n × rows left out, at most 10,000", 20),
            **dict.fromkeys(NETWORKS, Complexity("cubic: a center at every row", 1000, 100)),
        },
    ),
    "features": Dimension(
        (200, 1_000),
        (200, 10_000),
        dict.fromkeys(("FCBFSelector", "RedundancySelector"), Complexity("quadratic: pairs", 100)),
    ),
}
# One fit of 50,000 rows takes these from 20 s to a minute. A network then has a center for one row
# in six, and costs n × centers².
SHAPE_OVERRIDES = {
    ("rows", name): ((1_000, 10), (10_000, 10)) for name in (*NETWORKS, "VoronoiEditor")
}


def iterate_estimators():
    for name in separa.__all__:
        estimator_class = getattr(separa, name)
        if isinstance(estimator_class, type) and get_tags(estimator_class()).input_tags.two_d_array:
            yield name, estimator_class(**PARAMETERS.get(name, {}))


def fit_and_query(model, X, y):
    """Fit and query. The number of queries is fixed, so only the training size grows."""
    model.fit(X, y)
    for method in QUERY_METHODS:
        if hasattr(model, method):
            return getattr(model, method)(X[:200])
    return None


def measure_cost(model, shape):
    """Return seconds and megabytes. The latter include X, since the overhead can be near zero."""
    X, y = make_classes(np.random.default_rng(0), *shape, 3)
    job = partial(fit_and_query, model, X, y)
    job()  # loads the compiled code
    return measure_time(job, budget=0.2)[0], (X.nbytes + measure_peak_bytes(job)) / 1e6


def format_row(name, model, shapes, expected):
    (time, memory), (large_time, large_memory) = (measure_cost(model, shape) for shape in shapes)
    return (
        f"| `{name}` | {expected.description} | {expected.time:.0f}× "
        f"| {large_time / time:.1f}× ({time:.2g} to {large_time:.2g} s) | {expected.memory:.0f}× "
        f"| {large_memory / memory:.1f}× ({memory:.1f} to {large_memory:.0f} MB) |"
    )


def print_table(dimension, models):
    small, large, complexities = DIMENSIONS[dimension]
    print(f"\nFrom {small[0]:,} × {small[1]:,} to {large[0]:,} × {large[1]:,}:\n")
    print("| Estimator | Complexity | Expected time | Measured | Expected memory | Measured |")
    print("|---" * 6 + "|")
    for name, model in models.items():
        shapes = SHAPE_OVERRIDES.get((dimension, name), (small, large))
        expected = complexities.get(name, Complexity())
        if shapes[0] != small:
            sizes = f"{shapes[0][0]:,} to {shapes[1][0]:,} rows"
            expected = expected._replace(description=f"{expected.description}; {sizes}")
        print(format_row(name, model, shapes, expected), flush=True)


def main():
    models = dict(iterate_estimators())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join([*DIMENSIONS, *models])}")
    names = parser.parse_args().names
    if unknown := set(names) - {*DIMENSIONS, *models}:
        parser.error(f"unknown dimension or estimator: {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")
    print(describe_machine())
    for dimension in [name for name in names if name in DIMENSIONS] or DIMENSIONS:
        print_table(dimension, {name: models[name] for name in names if name in models} or models)


if __name__ == "__main__":
    main()
