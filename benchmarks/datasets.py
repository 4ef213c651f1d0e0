"""Loaders for the public data sets that the benchmarks use."""

import gzip

import numpy as np


def load_fashion_mnist(directory, dtype=np.float32):
    """Return X_train, y_train, X_test and y_test of Fashion-MNIST (Zalando Research)."""

    def read_idx(name, offset):
        data = gzip.decompress((directory / name).read_bytes())
        return np.frombuffer(data, np.uint8, offset=offset)

    parts = []
    for part in ("train", "t10k"):
        parts.append(read_idx(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 784).astype(dtype))
        parts.append(read_idx(f"{part}-labels-idx1-ubyte.gz", 8).astype(np.intp))
    return tuple(parts)


def get_data_path(directory, name):
    if directory is None:
        raise SystemExit("This job requires --data, the directory of public data sets.")
    return directory / name


def load_table(directory, name):
    """Return X as float64, y, and the size of the standard training set (None if undefined)."""
    with np.load(get_data_path(directory, f"{name}.npz")) as stored:
        X = stored["X"].astype(np.float64) / stored.get("divisor", 1)
        n_train = int(stored["n_train"]) if "n_train" in stored else None
        return X, stored["y"].astype(np.intp), n_train
