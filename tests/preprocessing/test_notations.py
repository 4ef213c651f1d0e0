"""TableEncoder learns each column's notation, tokens and missing-value codes."""

import numpy as np
import pandas as pd
import pytest

import separa
from separa import TableEncoder

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

MEASURED = ["4.5", "5.25", "6", "7.5", "6.5", "5"]


@pytest.fixture
def fit_encoder(tmp_path):
    """Fit an encoder to one column, and pass it through a model file."""

    def fit_and_reload(values):
        frame = values if isinstance(values, pd.DataFrame) else pd.DataFrame({"x": values})
        separa.save(TableEncoder().fit(frame), tmp_path / "model")
        return separa.load(tmp_path / "model")

    return fit_and_reload


def encode_values(encoder, values):
    return encoder.transform(pd.DataFrame({"x": values}))


@pytest.mark.parametrize(
    ("training", "new", "expected"),
    [
        ([11.5, 58, 20], ["55%", "15 %"], [55, 15]),
        ([0, 100, 20], ["55%"], [55]),
        ([0.115, 0.58, 0.2], ["55%", "15%"], [0.55, 0.15]),
        ([0.2, 0.9, 0.4], ["0.5%"], [0.5]),
        (["11%", "58%", "20%"], [55, 15], [0.55, 0.15]),
        (["11%", "58%", "20%"], [0.55, 0.15], [0.55, 0.15]),
        (["0%", "100%", "20%"], [0.55], [0.55]),
        ([1.007, 5.976, 2.5], ["5,500", "2"], [5.5, 2]),
        ([1007, 5976, 2500], ["5,500", "900"], [5500, 900]),
        (["1,5", "6,25", "2"], ["5,500"], [5.5]),
        (["1,5", "6,25", "2"], ["5.500"], [5.5]),
        ([True, False, True], [1, 0], [1, 0]),
        (["yes", "no", "no"], ["1.0", "0"], [1, 0]),
        (["Ja", "Nein", "Ja"], [True, False], [0, 1]),
        ([1, 0, 1], ["TRUE", "no"], [1, 0]),
    ],
)
def test_other_notation_gives_training_scale(training, new, expected, fit_encoder):
    np.testing.assert_allclose(encode_values(fit_encoder(training), new)[:, 0], expected)


@pytest.mark.parametrize(
    ("training", "new", "message"),
    [
        ([0, 0.9, 0.4], ["0.5%"], "'x' may hold fractions or percentage points"),
        ([1, 6000, 40], ["5,500"], "'x' has values such as '5,500'"),
        ([1, 6, 4], ["yes"], "'x' holds boolean words"),
        ([1, 6, 4], ["5", "fvie"], "Row 1, column 'x': 'fvie'"),
    ],
)
def test_ambiguous_notation_names_column(training, new, message, fit_encoder):
    with pytest.raises(ValueError, match=message):
        encode_values(fit_encoder(training), new)


def test_letter_category_is_not_boolean(fit_encoder):
    assert fit_encoder(["F", "M", "F"]).unseen_categories(pd.DataFrame({"x": [0]})) == {"x": ["0"]}


@pytest.mark.parametrize(
    ("token", "side"),
    [
        *[(token, -1) for token in ("<LOD", "< loq", "<0.1", "≤ 0,1", "n.d.", "none", "未检出")],
        *[("nicht nachweisbar", -1), (">100", 1), (">ULOQ", 1), ("Undetermined", 1)],
    ],
)
def test_token_lies_outside_measured_values(token, side, fit_encoder):
    measured = [text.replace(".", ",") for text in MEASURED] if "," in token else MEASURED
    encoder = fit_encoder(values := [*measured, *[token] * 30, None])
    encoded = encode_values(encoder, values)
    assert (side * (encoded[6, 0] - encoded[:6, 0]) > 0).all()
    np.testing.assert_array_equal(encode_values(encoder, [token.upper()] * 30), encoded[6:36])
    np.testing.assert_array_equal(encode_values(encoder, [4.5, 5.25]), encoded[:2])


def test_word_gets_indicator_column(fit_encoder):
    encoder = fit_encoder(["2", "keine", "3", "5", "keine", ""])
    assert encoder.get_feature_names_out().tolist() == ["x", "x=keine"]
    assert encode_values(encoder, ["keine", "4", ""]).tolist() == [[0, 1], [4, 0], [3, 0]]


def test_bound_spellings_are_interchangeable(fit_encoder):
    encoder = fit_encoder([*MEASURED, "<LOD"])
    assert encode_values(encoder, ["<0.1"] * 9 + ["<LOD"]).tolist() == [[2.25]] * 10
    assert encode_values(fit_encoder(MEASURED), ["<LOD"]).tolist() == [[2.25]]


def test_word_token_must_recur_in_table():
    frame = pd.DataFrame({"a": [*MEASURED, "spår"], "b": ["spår", *MEASURED]})
    assert TableEncoder().fit(frame).tokens_.tolist() == ["spår", "spår"]
    with pytest.raises(ValueError, match="Row 6, column 'a': 'spår'"):
        TableEncoder().fit(frame[["a"]])


@pytest.mark.parametrize("code", [-999, -9999, -99, 9999, -999.25, 999.9, -888])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_missing_code_equals_nan(code, dtype, rng):
    clean = rng.normal(10, 2, (40, 2)).astype(dtype)
    coded, empty = clean.copy(), clean.copy()
    coded[:3, 0], empty[:3, 0] = code, np.nan
    expected = TableEncoder().fit_transform(empty)
    np.testing.assert_array_equal(TableEncoder().fit_transform(coded), expected)
    encoder = TableEncoder().fit(clean)
    np.testing.assert_array_equal(encoder.transform(coded), encoder.transform(empty))


@pytest.mark.parametrize(
    "values", [[20, 45, 99, 99], [0, 700, 999], [-800, 5, -999], [0, 0, 999, 999], [1, 3, 2, 99]]
)
def test_plausible_nines_are_measurements(values):
    assert TableEncoder().fit_transform(np.c_[values])[:, 0].tolist() == values


@pytest.mark.parametrize("names", [[400, 410, 420], [1800.25, 1796.393, 1792.5], [2, 0, 1]])
def test_numeric_column_names_are_matched(names, fit_encoder, rng):
    frame = pd.DataFrame(rng.normal(size=(20, 3)), columns=names)
    encoder = fit_encoder(frame)
    np.testing.assert_array_equal(encoder.transform(frame.iloc[:, ::-1]), frame)
    as_text = frame.rename(columns="{:.6f}".format).iloc[:, ::-1]
    np.testing.assert_array_equal(encoder.transform(as_text), frame)
    np.testing.assert_array_equal(fit_encoder(as_text).transform(frame[names[::-1]]), as_text)


def test_default_column_names_are_matched(rng):
    frame = pd.DataFrame(rng.normal(size=(20, 3)))
    np.testing.assert_array_equal(TableEncoder().fit(frame).transform(frame[[2, 0, 1]]), frame)


def test_absent_numeric_column_raises(fit_encoder, rng):
    frame = pd.DataFrame(rng.normal(size=(20, 2)), columns=[400, 410])
    with pytest.raises(ValueError, match="lacks '410'"):
        fit_encoder(frame).transform(frame.set_axis([400, 411], axis=1))


@pytest.mark.parametrize(
    ("training", "new", "expected"),
    [
        ([11, 58, 20], ["55%", "12%", "13"], [55, 12, 13]),
        ([0, 100, 20], ["55%", "12", "13"], [55, 12, 13]),
        ([0.1, 0.9, 0.4], ["55%", "0.2", "0.3"], [0.55, 0.2, 0.3]),
        (["11%", "58%", "20%", "30"], ["55%", "12"], [0.55, 0.12]),
        ([-3, 3, 1], ["-₹1.09", "₩2"], [-1.09, 2]),
        ([0.2, 3, 1], ["ND (<0.1)", "<0.1 (LOD)", "1"], [0.05, 0.05, 1]),
        (["0.5", "1", "spår", "spår"], ["0.7"], [0.7]),
    ],
)
def test_mixed_notations_in_one_column(training, new, expected, fit_encoder):
    np.testing.assert_allclose(encode_values(fit_encoder(training), new)[:, 0], expected)


def test_small_percentage_points_are_not_read_as_fractions(fit_encoder):
    with pytest.raises(ValueError, match="'x' may hold fractions or percentage points"):
        encode_values(fit_encoder(["0%", "100%", "20%"]), [2, 1.5])


def test_booleans_for_other_categories_raise(fit_encoder):
    encoder = fit_encoder(["igen", "nem", "nem"])
    with pytest.raises(ValueError, match=r"'x' holds '0', '1'; expected .* 'igen', 'nem'"):
        encode_values(encoder, [1, 0])
    with pytest.warns(UserWarning, match="unseen categories"):
        encode_values(encoder.set_params(check_range=False), [1, 0])


def test_several_words_among_few_integers_are_categories(fit_encoder):
    assert fit_encoder([*"23456789JQKA"] * 3).is_categorical_.all()


@pytest.mark.parametrize(
    "values",
    [
        [*np.geomspace(1, 100, 40), 999],
        [*range(20), *[999] * 60],
        [0, 10, 100, 999] * 10,
    ],
    ids=["heavy tail", "saturated", "dose levels"],
)
def test_informative_nines_are_measurements(values):
    assert TableEncoder().fit_transform(np.c_[values])[:, 0].tolist() == values


@pytest.mark.parametrize(("low", "high", "code"), [(-300, 300, -999), (60, 400, 999)])
def test_recurring_code_near_wide_range_is_missing(low, high, code, fit_encoder):
    encoder = fit_encoder([*np.linspace(low, high, 41), *[code] * 4])
    assert encode_values(encoder, [code, low])[:, 0].tolist() == [(low + high) / 2, low]


@pytest.mark.parametrize(("maximum", "value"), [(255, 99), (4095, 999)])
def test_pixel_values_are_not_codes(maximum, value, rng, tmp_path):
    pixels = rng.integers(0, maximum, (40, 30))
    pixels[:, 0] = [*[0] * 35, 1, 3, 2, value, value]
    np.testing.assert_array_equal(TableEncoder().fit_transform(pixels), pixels)
    np.testing.assert_array_equal(TableEncoder().fit(pixels[:-2]).transform(pixels), pixels)
    frame = pd.DataFrame(pixels).add_prefix("p").assign(label=["a", "b"] * 20)
    frame.to_csv(tmp_path / "pixels.csv", index=False)
    np.testing.assert_array_equal(separa.read_dataset(tmp_path / "pixels.csv").X, pixels)
