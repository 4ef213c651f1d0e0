"""The benchmark data sets. Every shape but the tiny one is random."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

INPUT_TYPES = ("float64", "float32", "frame")


@dataclass(frozen=True)
class BenchmarkData:
    name: str
    X: Any
    y: np.ndarray
    queries: Any
    y_test: np.ndarray
    k: int = 5

    @property
    def n_features(self):
        return self.X.shape[1]

    @property
    def n_classes(self):
        return self.y.max() + 1

    @property
    def is_wide(self):
        return self.n_features > len(self.X)

    @property
    def n_outputs(self):
        """The number of components or features to request."""
        return min(self.n_features // 2, 10)

    @property
    def bandwidth(self):
        """A bandwidth of the order of the distance between near rows."""
        rows = np.asarray(self.X[:100], np.float64)
        distances = np.linalg.norm(rows[:, None] - rows[:20], axis=2)
        return float(np.quantile(distances[distances > 0], 0.1) / self.n_features**0.5)

    def truncate(self, n_rows=None, n_features=None):
        """Return a smaller data set, for a baseline that is too slow on the full one."""

        def slice_table(table, n_rows):
            if isinstance(table, pd.DataFrame):
                return table.iloc[:n_rows, :n_features].copy()
            return table[:n_rows, :n_features].copy()

        X, queries = slice_table(self.X, n_rows), slice_table(self.queries, n_rows and n_rows // 4)
        y_test = self.y_test[: len(queries)]
        return replace(self, X=X, y=self.y[:n_rows], queries=queries, y_test=y_test)

    def __str__(self):
        return f"{self.name} {len(self.X):,} × {self.n_features:,}"


def make_classes(rng, n_rows, n_features, n_classes):
    """Generate overlapping normal classes, with some correlation and unequal variances."""
    y = np.arange(n_rows) % n_classes
    means = rng.normal(size=(n_classes, n_features)) * rng.random(n_features) ** 2
    shared = rng.normal(size=(n_rows, 3)) @ rng.normal(size=(3, n_features))
    X = rng.normal(size=(n_rows, n_features)) + 0.4 * shared + 2 * means[y]
    return X * rng.uniform(0.7, 1.4, n_features), y


def split_data(name, X, y, input_type="float64", k=5):
    """Split off the last fifth of the rows, at most 2,000, as queries."""
    n = max(len(X) * 4 // 5, len(X) - 2000)
    parts = X[:n], X[n:]
    if input_type == "frame":
        parts = [pd.DataFrame(part).add_prefix("x") for part in parts]
    else:
        parts = [part.astype(input_type) for part in parts]
    return BenchmarkData(f"{name}, {input_type}", parts[0], y[:n], parts[1], y[n:], k)


def generate_datasets(seed):
    rng = np.random.default_rng(seed)

    def make_random(rows, features, labels=(2, 9)):
        return make_classes(rng, *(rng.integers(*limits) for limits in (rows, features, labels)))

    def make_medium():
        return make_random((4000, 10_000), (15, 70))

    for input_type in INPUT_TYPES:
        yield split_data("tiny", *make_classes(rng, 188, 4, 3), input_type)
        yield split_data("medium", *make_medium(), input_type)
        yield split_data("tall", *make_random((80_000, 200_000), (4, 14)), input_type)
        yield split_data("wide", *make_random((120, 400), (2000, 8000), (2, 5)), input_type)
    X, y = make_medium()
    yield split_data("heavy tails", X / np.sqrt(rng.chisquare(2, X.shape)), y)
    X, y = make_medium()
    repeated = rng.integers(len(X) // 20, size=len(X))
    yield split_data("duplicates", X[repeated], y[repeated])
    X, y = make_medium()
    centers = 1e4 * rng.normal(size=(5, X.shape[1]))
    yield split_data("far clusters", X + centers[rng.integers(5, size=len(X))], y)
    yield split_data("1,000 classes", *make_random((10_000, 15_000), (15, 70), (1000, 1001)))
    yield split_data("k = 100", *make_medium(), k=100)
