"""A matrix with samples in columns, and its labels in a second file."""

import numpy as np
import pandas as pd
import pytest

from separa import read_dataset
from separa.io.readers.dataset import read_batches, read_test_set

CLASSES = ["ill", "well", "well"] * 4


@pytest.mark.parametrize("transpose", [None, True])
@pytest.mark.parametrize("gene_count", [5, 40])
@pytest.mark.parametrize(
    ("corner", "data_id", "label_id"),
    [
        ("gene", "P{}", "P{}"),
        ("", "bam/P{}.bam", "p{}"),
        ("Gen", "{}", "{}"),
        ("ID_REF", "10{}", "10{}"),
    ],
)
def test_ids_in_the_header_determine_the_orientation(
    corner, data_id, label_id, gene_count, transpose, rng, write_data
):
    numbers = range(1, 13)
    matrix = pd.DataFrame(
        rng.integers(30, size=(gene_count, 12)),
        index=pd.Index([f"TP{n}x" for n in range(gene_count)], name=corner),
        columns=map(data_id.format, numbers),
    )
    labels = pd.DataFrame({"Probe": map(label_id.format, numbers), "Befund": CLASSES})[::-1]
    path, labels_path = write_data(matrix.to_csv()), write_data(labels, "labels.csv")
    data = read_dataset(path, labels=labels_path, transpose=transpose)
    assert data.y.tolist() == CLASSES
    np.testing.assert_array_equal(data.X, matrix.T)
    assert read_test_set(path, data.schema, labels=labels_path).y.tolist() == CLASSES
    [batch] = read_batches(path, data.schema)
    np.testing.assert_array_equal(batch.X, matrix.T)
