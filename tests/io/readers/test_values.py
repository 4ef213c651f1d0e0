"""Tokens, missing-value codes, label spellings and declared categories in files."""

import numpy as np
import pandas as pd
import pytest

from separa import Recognizer, TableEncoder, evaluate
from separa.io.readers.dataset import read_test_set
from separa.io.readers.prediction_input import read_prediction_table
from separa.io.readers.table import SourceTable
from separa.io.readers.training_input import ColumnRoles, read_training_table


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-$1.09", -1.09),
        ("<0.5", 0.25),
        *[(text, np.nan) for text in ("-nan", "-nan(ind)", "#SPILL!", "#WERT!", "#¡VALOR!", "#NV")],
    ],
)
def test_value_is_parsed(text, expected, table, read_data):
    lengths = table["length"].astype(object)
    lengths[6] = text
    np.testing.assert_equal(read_data(table.assign(length=lengths)).X["length"][6], expected)


@pytest.mark.parametrize("token", ["<LOD", "<0.1", "n.d.", "none", "negativ"])
def test_token_column_is_numeric_below_detected_values(token, table, read_data, write_data):
    data = read_data(table.assign(legs=[token] * 24 + [2, 3, 5] * 2))
    assert data.X["legs"].dtype == np.float64
    assert (data.X["legs"][:24] < 2).all()
    test_set = read_test_set(write_data(table.assign(legs=token), "new"), data.schema)
    assert (test_set.X["legs"] == data.X["legs"][0]).all()


@pytest.mark.parametrize("token", ["<LOD", "Undetermined", "未检出"])
def test_token_predicts_class_from_file_and_frame(token, read_data, rng):
    y = np.array(["ill", "well"] * 20)
    X = pd.DataFrame({"ct": rng.normal(27, 2, 40).round(2).astype(str)})
    X.loc[y == "well", "ct"] = token
    X["noise"] = rng.normal(size=40)
    for features in (X, read_data(X.assign(kind=y)).X):
        assert evaluate(Recognizer(max_models=1), features, y, cv=2).accuracy == 1


def test_missing_code_equals_empty_field(table, read_data, write_data):
    is_missing = table.index % 9 == 2
    coded = table.assign(length=table["length"].mask(is_missing, -999))
    empty = table.assign(length=table["length"].mask(is_missing))
    expected, data = read_data(empty).X, read_data(coded)
    pd.testing.assert_frame_equal(data.X, expected)
    assert "Read '-999' as missing in 'length'." in data.notes
    pd.testing.assert_frame_equal(read_test_set(write_data(coded), data.schema).X, expected)


def test_unsigned_maximum_is_not_a_missing_code(table, read_data):
    counts = np.array([*range(400, 980, 20), 999], np.uint16)[np.arange(30) * 7 % 30]
    assert read_data(table.assign(legs=counts).to_parquet(), keep="legs").X["legs"].max() == 999


def test_missing_argument_applies_to_numbers_and_categories(table, read_data):
    table = table.assign(site=["a", "b", "unk"] * 10, legs=[-1, 2, 4] * 10)
    data = read_data(table, missing=["unk", -1])
    assert data.X.isna().sum().tolist() == [0, 0, 10, 10]


def test_parsed_features_keep_notations_in_parquet(table, read_data, tmp_path):
    X = read_data(table.assign(legs=["n.d.", 2, 4] * 10)).X
    X.to_parquet(tmp_path / "features")
    assert TableEncoder().fit(pd.read_parquet(tmp_path / "features")).tokens_.tolist() == ["nd"]


def test_integer_label_spellings_are_one_class(table, read_data, write_data):
    data = read_data(table.assign(kind=["1", "1.0", "+1", "01", "-1", "-1.0"] * 5))
    assert data.y[:6].tolist() == ["1", "1", "1", "01", "-1", "-1"]
    assert set(read_test_set(write_data(table.assign(kind="+1.0")), data.schema).y) == {"1"}


def test_label_with_decimal_comma_is_the_integer(table, read_data):
    assert set(read_data(table.assign(kind=["1", "1,0", "2,00"] * 10)).y) == {"1", "2,00"}


def test_declared_categories_stay_as_declared():
    frame = pd.DataFrame(
        {
            "finish": pd.Categorical(["?", "NA", None, *["CO"] * 11, "Co", "?"]),
            "class": pd.Categorical(["?", "NA", "NA", *["CO"] * 11, "Co", None]),
        }
    )

    def open_table():
        return SourceTable(list(frame), lambda *_: iter([frame.copy()]), categorical=list(frame))

    data = read_training_table(open_table(), ColumnRoles(), True)
    assert data.y.tolist() == frame["class"][:-1].tolist()
    encoder = TableEncoder().fit(data.X)
    assert encoder.categories_.tolist() == ["?", "CO", "Co", "NA"]
    [batch] = read_prediction_table(open_table(), data.schema, [], is_test_set=True)
    assert batch.y.tolist() == data.y.tolist()
    encoded = encoder.transform(batch.X)
    assert encoded[[0, 3, 14, 1]].tolist() == np.eye(4).tolist()
    np.testing.assert_allclose(encoded[2], encoder.category_shares_)
