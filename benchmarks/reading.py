"""Reading a large CSV against pandas."""

import tempfile
from pathlib import Path
from timeit import timeit

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from benchmarks.measuring import collect_jobs, print_times, run_jobs
from separa import read_dataset


def write_table(path, n_rows, n_features, style="plain"):
    """Write a CSV of six-digit numbers and a text label. Rows repeat after 10,000."""
    rng = np.random.default_rng(0)
    n_distinct = min(n_rows, 10_000)
    classes = rng.integers(3, size=n_distinct)
    X = (rng.normal(size=(n_distinct, n_features)) + classes[:, None]).round(5)
    if style == "missing":
        X[rng.random(X.shape) < 0.01] = np.nan
    columns = {f"x{j}": pa.array(X[:, j], from_pandas=True) for j in range(n_features)}
    table = pa.table(columns | {"class": np.array(["ant", "bee", "fly"])[classes]})
    sink = pa.BufferOutputStream()
    quoting = "needed" if style == "quoted" else "none"
    pa.csv.write_csv(table, sink, pa.csv.WriteOptions(include_header=False, quoting_style=quoting))
    header, rows = (",".join(table.column_names) + "\n").encode(), sink.getvalue().to_pybytes()
    if style == "european":
        translation = bytes.maketrans(b",.", b";,")
        header = header.translate(translation)
        rows = rows.translate(translation).replace(b"\n", b"\r\n")
    with path.open("wb") as file:
        file.writelines([header, *[rows] * (n_rows // n_distinct)])


def benchmark_large(arguments):
    compare_reading(1_000_000, 50, "plain")


def benchmark_others(arguments):
    for style in ("missing", "quoted", "european"):
        compare_reading(200_000, 50, style)
    compare_reading(2_000_000, 4, "plain")
    compare_reading(200, 5_000, "plain")
    compare_reading(150, 4, "plain")


def compare_reading(n_rows, n_features, style):
    options = {"sep": ";", "decimal": ","} if style == "european" else {}
    with tempfile.TemporaryDirectory() as directory:
        write_table(path := Path(directory, "table.csv"), n_rows, n_features, style)
        readers = {
            "separa": lambda: read_dataset(path, "class"),
            "pandas pyarrow": lambda: pd.read_csv(path, engine="pyarrow", **options),
            "pandas c": lambda: pd.read_csv(path, engine="c", **options),
        }
        data, frame = readers["separa"](), readers["pandas c"]()
        assert np.array_equal(data.X, frame.iloc[:, :-1], equal_nan=True)
        assert (data.y == frame["class"]).all()
        del data, frame
        # Alternate the readers, since the first to touch new memory incurs the page faults.
        rounds = [[timeit(reader, number=1) for reader in readers.values()] for _ in range(3)]
    times = dict(zip(readers, np.min(rounds, axis=0), strict=True))
    job = f"CSV, {n_rows:,} × {n_features:,}, {style}"
    print_times(job, times.pop("separa"), times)


if __name__ == "__main__":
    run_jobs(__doc__, collect_jobs(globals()))
