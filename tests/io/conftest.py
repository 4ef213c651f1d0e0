import numpy as np
import pandas as pd
import pytest

from separa import read_dataset


@pytest.fixture
def table(rng):
    """Thirty rows sorted by the labels in "kind": two float features and an integer one."""
    return pd.DataFrame(
        {
            "length": rng.normal(5, 1, 30).round(2),
            "mass": rng.normal(1500, 400, 30).round(1),
            "legs": rng.integers(0, 9, 30),
            "kind": np.repeat(["ant", "bee", "fly"], 10),
        }
    )


@pytest.fixture
def write_data(tmp_path):
    """A function that writes bytes, text or a frame (as CSV) and returns the path."""

    def write_file(content, name="data"):
        if isinstance(content, pd.DataFrame):
            content = content.to_csv(index=False)
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture
def read_data(write_data):
    """`read_dataset` applied to its argument, with "kind" as the default target."""
    return lambda content, target="kind", **options: read_dataset(
        write_data(content), target, **options
    )


@pytest.fixture
def assert_same_data(table):
    def assert_data_equal(data, names=("length", "mass", "legs")):
        np.testing.assert_array_equal(data.X, table.iloc[:, :3])
        assert data.y.tolist() == table["kind"].tolist()
        if names:
            assert data.X.columns.tolist() == list(names)

    return assert_data_equal
