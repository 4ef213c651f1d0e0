import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.impute import SimpleImputer

from separa import TableEncoder


@pytest.fixture
def frame():
    return pd.DataFrame(
        {
            "size": [1.0, np.nan, 3.0, 10.0],
            "color": ["red", "blue", "green", "red"],
            "wet": [True, False, False, False],
            "typed": [" 1,5", "?", "2,5", "4"],
        }
    )


def test_transform_matches_hand_computed_values(frame):
    encoder = TableEncoder().fit(frame)
    expected_names = ["size", "color=blue", "color=green", "color=red", "wet=True", "typed"]
    assert encoder.get_feature_names_out().tolist() == expected_names
    assert encoder.transform(frame)[:2].tolist() == [[1, 0, 0, 1, 1, 1.5], [3, 1, 0, 0, 0, 2.5]]
    assert encoder.sources_.tolist() == [0, 1, 1, 1, 2, 3]


def test_transform_imputes_from_training_statistics(frame):
    new = pd.DataFrame(
        {"typed": 7, "extra": 0, "wet": None, "color": ["pink", None, "RED "], "size": np.nan}
    )
    imputed = [3, 0.25, 0.25, 0.5, 0.25, 7]
    expected = [imputed, imputed, [3, 0, 0, 1, 0.25, 7]]
    assert TableEncoder().fit(frame).transform(new).tolist() == expected


@given(st.integers(2, 40), st.integers(1, 40))
def test_imputation_matches_scikit_learn(n_rows, n_columns):
    rng = np.random.default_rng(n_rows * n_columns)
    X = rng.normal(size=(n_rows, n_columns))
    X[1:][rng.random(X[1:].shape) < 0.4] = np.nan
    expected = SimpleImputer(strategy="median").fit_transform(X)
    np.testing.assert_allclose(TableEncoder().fit_transform(X), expected)


@pytest.mark.parametrize(
    "convert",
    [
        pd.DataFrame.convert_dtypes,
        lambda frame: frame.astype({"color": "category"}),
        lambda frame: frame.astype(object),
        lambda frame: frame.to_numpy(),
        pa.Table.from_pandas,
    ],
)
def test_fit_transform_invariant_to_table_type(convert, frame):
    expected = TableEncoder().fit_transform(frame)
    np.testing.assert_array_equal(TableEncoder().fit_transform(convert(frame)), expected)


def test_finite_floats_are_not_copied(rng):
    X = rng.normal(size=(9, 3)).astype(np.float32)
    assert np.shares_memory(TableEncoder().fit_transform(X), X)


def test_fit_drops_identifiers_and_empty_columns(rng):
    frame = pd.DataFrame({"n": range(20), "x": rng.normal(size=20), "empty": np.nan})
    encoder = TableEncoder().fit(frame)
    np.testing.assert_array_equal(encoder.transform(frame[["x"]]), frame[["x"]])
    assert TableEncoder(keep=["n"]).fit(frame).dropped_.tolist() == [2]
    assert TableEncoder().fit(frame.to_numpy()).dropped_.tolist() == [2]
    with pytest.raises(ValueError, match="'n': it counts the rows"):
        TableEncoder().fit(frame[["n"]])


def test_single_category_differs_from_missing_value():
    marks = pd.DataFrame({"checked": ["x", None, "x", ""]})
    assert TableEncoder().fit_transform(marks)[:, 0].tolist() == [1, 0, 1, 0]


def test_indicators_limited_to_most_frequent_categories():
    towns = pd.DataFrame({"town": [f"town {n}x" for n in [*range(150)] * 2 + [149]]})
    names = TableEncoder().fit(towns).get_feature_names_out()
    assert len(names) == 100
    assert "town=town 149x" in names


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frame: frame.assign(size=[1, 2, "3o", 4]), "Row 2, column 'size': '3o'"),
        (lambda frame: frame.assign(size=[1, np.inf, 3, 4]), "Row 1, column 'size' holds infinity"),
        (lambda frame: frame.set_axis(list("aabc"), axis=1), "Two columns are named 'a'"),
        (lambda frame: frame[:0], "at least one row"),
    ],
)
def test_invalid_table_raises(change, message, frame):
    with pytest.raises(ValueError, match=message):
        TableEncoder().fit(change(frame))
    with pytest.raises(ValueError, match=message):
        TableEncoder().fit(frame).transform(change(frame))


def test_transform_error_names_absent_column(frame):
    with pytest.raises(ValueError, match="lacks 'color'"):
        TableEncoder().fit(frame).transform(frame.drop(columns="color"))


def test_category_matches_without_leading_zero():
    encoder = TableEncoder().fit(pd.DataFrame({"lot": ["01", "02", "A3"] * 3}, dtype="category"))
    new = pd.DataFrame({"lot": [2, 4, np.nan]})
    assert encoder.transform(new)[0].tolist() == [0, 1, 0]
    assert encoder.unseen_categories(new) == {"lot": ["4"]}


def test_finite_array_skips_data_frame_conversion(rng, monkeypatch):
    encoder = TableEncoder().fit(X := rng.normal(size=(9, 3)))
    monkeypatch.setattr("separa.preprocessing.encoder.convert_to_frame", None)
    np.testing.assert_array_equal(encoder.transform(X), X)
