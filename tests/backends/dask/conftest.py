"""One real cluster for all these tests, and a table with irregular partitions."""

import os
from unittest.mock import patch

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster


@pytest.fixture(scope="session")
def cluster():
    """Two worker processes of one thread each, reachable from this machine alone."""
    low_overhead = {
        "distributed.worker.profile.enabled": False,
        "distributed.admin.tick.interval": "1s",
    }
    no_dashboard = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with dask.config.set(low_overhead):
        with patch.dict(os.environ):  # or Dask's one-thread limit would apply to later tests
            local_cluster = LocalCluster(
                n_workers=2, threads_per_worker=1, host="127.0.0.1", scheduler_kwargs=no_dashboard
            )
        with local_cluster, Client(local_cluster, set_as_default=False) as client:
            yield client


@pytest.fixture
def client(cluster):
    with cluster.as_current(), dask.config.set(scheduler="distributed"):
        yield cluster


@pytest.fixture
def no_cluster():
    with dask.config.set(scheduler="synchronous"):
        yield


class Table:
    """Low-cardinality rows with many ties and duplicates, and string labels.

    One partition is empty, one has a single row, and the first has only one class.
    """

    sizes = (30, 0, 1, 70, 49)

    def __init__(self):
        rng = np.random.default_rng(0)
        y_encoded = np.r_[np.full(30, 2), rng.integers(3, size=120)]
        self.X = rng.integers(1, 4, (150, 4)) + np.eye(4)[y_encoded]
        self.y = np.array(["ash", "birch", "cedar"], dtype=object)[y_encoded]
        self.weights = np.r_[np.zeros(31), rng.integers(0, 4, 119) / 2]
        self.queries = rng.integers(2, 9, (40, 4)) / 2
        self.names = list("abcd")

    def to_arrays(self, *columns):
        columns = columns or (self.X, self.y)
        return [da.from_array(column, (self.sizes, *column.shape[1:])) for column in columns]

    def frame(self):
        return pd.DataFrame(self.X, columns=self.names).assign(label=self.y)

    def to_frames(self):
        """Return X and y from one Dask data frame, whose partitions' sizes are unknown."""
        frame_in_memory, stops = self.frame(), np.cumsum(self.sizes)
        partitions = [
            frame_in_memory[stop - size : stop]
            for stop, size in zip(stops, self.sizes, strict=True)
        ]
        frame = dd.from_map(pd.DataFrame.copy, partitions, meta=frame_in_memory[:0])
        return frame[self.names], frame["label"]

    def make_lazy_queries(self):
        return da.from_array(self.queries, ((25, 0, 15), 4))


@pytest.fixture
def table():
    return Table()
