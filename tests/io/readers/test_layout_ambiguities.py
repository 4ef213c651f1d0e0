"""Ordinary tables that resemble another layout, and transposed tables with numeric headers."""

import numpy as np
import pandas as pd
import pytest

from separa.io.readers.dataset import read_batches


def insert_after_header(text, lines):
    return text.replace("\n", f"\n{lines}\n", 1)


@pytest.mark.parametrize("row_count", [1, 30])
def test_apostrophes_in_two_fields_are_not_quotes(row_count, table, read_data):
    table.insert(0, "town", ["'t Zand"] * row_count + ["Ede"] * (30 - row_count))
    table["kind"] = ["5'", "3'"] * 15
    data = read_data(table)
    assert data.y.tolist() == table["kind"].tolist()
    np.testing.assert_array_equal(data.X["length"], table["length"])


def test_tab_separated_labels_keep_their_spaces(table, read_data, assert_same_data):
    table["kind"] = ["type 1", "type 2"] * 15
    assert_same_data(read_data(table.to_csv(sep="\t", index=False)))


@pytest.mark.parametrize("units", ["s,s,s,", "s,N,d,"])
def test_units_are_not_orange_types(units, table, read_data, assert_same_data):
    assert_same_data(read_data(insert_after_header(table.to_csv(index=False), units + "\n")))


def test_orange_header_is_detected_without_types(table, read_data):
    data = read_data(insert_after_header(table.to_csv(index=False), ",,,\n,meta,,class"), None)
    assert data.X.columns.tolist() == ["length", "legs"]


@pytest.mark.parametrize("names", [["C#m", "D#m", "F#m"], ["S#101", "S#102", "T#103"]])
def test_names_with_a_hash_are_not_orange_prefixes(names, table, read_data, assert_same_data):
    assert_same_data(read_data(table.set_axis([*names, "kind"], axis=1)), names)


def test_orange_prefixes_are_removed_at_prediction(table, read_data, write_data, assert_same_data):
    table_with_prefixes = table.set_axis(["C#length", "mass", "legs", "cD#kind"], axis=1)
    assert_same_data(data := read_data(table_with_prefixes, None))
    [batch] = read_batches(write_data(table_with_prefixes.iloc[:, :3]), data.schema)
    np.testing.assert_array_equal(batch.X, data.X)


def test_repeated_names_in_another_case_get_their_groups(table, read_data):
    rows = table[["length", "mass", "legs", "length", "kind"]].to_csv(index=False, header=False)
    data = read_data("L,,R,,\nArea,Width,area,width,kind\n" + rows)
    assert data.X.columns.tolist() == ["L Area", "L Width", "R area", "R width"]


def test_units_beside_an_even_first_column_are_not_classes(rng, read_data):
    frame = pd.DataFrame(rng.normal([5, 50, 9, 700], 1, (14, 4)), range(20, 90, 5), [*"abcd"])
    text = insert_after_header(frame.to_csv(index_label="Temperatur"), ",mm,g,mm,g")
    data = read_data(text, None, require_labels=False)
    assert (len(data.X), data.y) == (14, None)


def test_correlated_features_of_numbered_samples_are_not_spectra(rng, read_data):
    values = rng.normal(20, 5, (40, 1)) + rng.normal(0, 0.5, (40, 12))
    frame = pd.DataFrame(values, range(101, 141)).add_prefix("x")
    assert len(read_data(frame.to_csv(index_label="Topf"), None, require_labels=False).X) == 40


@pytest.mark.parametrize("labels", [["0", "1"] * 4, ["ill", "well"] * 4])
@pytest.mark.parametrize(
    "order", [("id", "kind", "x"), ("kind", "id", "x"), ("id", "x", "kind"), ("x", "kind")]
)
def test_transposed_numeric_ids_and_axis_are_not_data(order, labels, rng, read_data):
    values = rng.normal(size=(20, 8)).round(3)
    rows = {
        "id": [["Muestra", 17, 4, 92, 31, 55, 8, 60, 23]],
        "kind": [["kind", *labels]],
        "x": [[900.5 - 2 * index, *row] for index, row in enumerate(values)],
    }
    data = read_data("".join(",".join(map(str, row)) + "\n" for key in order for row in rows[key]))
    np.testing.assert_array_equal(data.X, values.T)
    assert data.y.tolist() == labels
