"""The range check and the warnings for prediction input."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn import config_context

from separa import FisherSelector, Recognizer, TableEncoder
from separa.preprocessing.ranges import InputSession, suspend_input_checks
from separa.preprocessing.selected_columns import SelectedColumns

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

LABELS = np.arange(200) % 2
DISTRIBUTIONS = {
    "normal": lambda rng: rng.normal(30 + 12 * LABELS, 4),
    "exponential": lambda rng: rng.exponential(10 + 5 * LABELS),
    "lognormal": lambda rng: rng.lognormal(LABELS / 2, 1),
    "sparse": lambda rng: rng.gamma(4, 5, 200) * (rng.random(200) < 0.25),
    "negative": lambda rng: rng.normal(-70 - 8 * LABELS, 5),
}


def make_frame(rng, distribution="normal"):
    return pd.DataFrame({"duration": DISTRIBUTIONS[distribution](rng), "z": rng.normal(size=200)})


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("factor", [60, 1 / 60, 1000, 1 / 1000])
def test_rescaled_column_raises(distribution, factor, rng):
    encoder = TableEncoder().fit(make_frame(rng, distribution), LABELS)
    with pytest.raises(ValueError, match=r"'duration'.*training range.*observed.*check_range=F"):
        encoder.transform(make_frame(rng, distribution) * [factor, 1])


@pytest.mark.parametrize("is_trained_on_logs", [True, False])
def test_logarithm_mismatch_raises(is_trained_on_logs, rng):
    raw = make_frame(rng)
    logged = raw.assign(duration=np.log(raw["duration"]))
    training, new = (logged, raw) if is_trained_on_logs else (raw, logged)
    with pytest.raises(ValueError, match="'duration'"):
        TableEncoder().fit(training).transform(new[:5])


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_one_class_drift_outlier_and_replicates_pass(distribution, rng):
    encoder = TableEncoder().fit(make_frame(rng, distribution), LABELS)
    new = make_frame(rng, distribution)
    outlier = new[:5].copy()
    outlier.iloc[0, 0] = 1e7
    replicates = new.loc[[new["duration"].abs().argsort()[8]] * 30]
    classes = new[LABELS == 0], new[LABELS == 1]
    for batch in (*classes, new * 1.3, new + new.std(), outlier, replicates):
        np.testing.assert_array_equal(encoder.transform(batch), batch)


@pytest.mark.parametrize("logarithm", [np.log, np.log2, np.log10])
def test_logarithm_inside_training_range_raises(logarithm, rng):
    encoder = TableEncoder().fit(rng.exponential(100, (200, 1)), LABELS)
    with pytest.raises(ValueError, match="Column 0"):
        encoder.transform(logarithm(rng.exponential(100, (60, 1))))


def test_rare_class_on_another_scale_passes(rng):
    labels = np.arange(1000) < 30
    X = rng.lognormal(8 * labels, 1)[:, None]
    new = rng.lognormal(8, 1, (100, 1))
    np.testing.assert_array_equal(TableEncoder().fit(X, labels).transform(new), new)


def test_single_outlier_row_warns(rng):
    encoder = TableEncoder().fit(X := make_frame(rng).to_numpy())
    with pytest.warns(UserWarning, match="Column 0 is mostly far outside"):
        encoder.transform(X[:1] * [60, 1])


@pytest.mark.parametrize(
    "model", [TableEncoder(), SelectedColumns(FisherSelector(1)), Recognizer(max_models=1)]
)
def test_check_range_can_be_disabled_after_fit(model, rng):
    model.set_params(check_range=True).fit(X := make_frame(rng), LABELS)
    method = getattr(model, "predict", None) or model.transform
    with pytest.raises(ValueError, match="far outside"):
        method(X * 60)
    with suspend_input_checks():
        assert len(method(X * 60)) == 200
    model.set_params(check_range=False)
    assert len(method(X * 60)) == 200


@pytest.mark.parametrize("batch_size", [1, 7, 200])
@pytest.mark.parametrize("outlier_count", [90, 110])
def test_session_result_is_independent_of_batch_size(batch_size, outlier_count, rng):
    encoder = TableEncoder().fit(X := make_frame(rng).to_numpy(copy=True))
    X[:outlier_count, 0] *= 60
    session = InputSession()
    with session.activate():
        for start in range(0, 200, batch_size):
            encoder.transform(X[start : start + batch_size])
    if outlier_count > 100:
        with pytest.raises(ValueError, match=f"to {X[:, 0].max():.6g}"):
            session.check_columns()
    else:
        session.check_columns()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"site": "west"}, "'site' has unseen categories 'west'"),
        ({"site": None}, "Every value is missing in column 'site'"),
        ({"duration": np.nan}, "Every value is missing in column 'duration'"),
    ],
)
def test_unseen_category_and_empty_column_warn(change, message, rng):
    X = make_frame(rng).assign(site=["north", "south"] * 100)
    encoder = TableEncoder().fit(X)
    with pytest.warns(UserWarning, match=message):
        expected = encoder.transform(X.assign(**change))
    with suspend_input_checks():
        np.testing.assert_array_equal(encoder.transform(X.assign(**change)), expected)


def test_recognizer_ignores_pandas_output_configuration(rng):
    X = make_frame(rng).assign(site=["north", "south", "south", "north"] * 50)
    expected = Recognizer(max_features=2).fit(X, LABELS).predict_proba(X)
    with config_context(transform_output="pandas"):
        actual = Recognizer(max_features=2).fit(X, LABELS).predict_proba(X)
        assert SelectedColumns(FisherSelector(1)).fit_transform(X, LABELS).shape == (200, 1)
    np.testing.assert_allclose(actual, expected)


def test_dask_example_row_does_not_warn(rng):
    X = make_frame(rng).assign(site=["north", "south", "south", "north"] * 50)
    encoder = TableEncoder().fit(X)
    np.testing.assert_array_equal(encoder.transform(dd.from_pandas(X, 2)), encoder.transform(X))


def test_two_rescaled_rows_raise_for_small_training_set(rng):
    encoder = TableEncoder().fit(make_frame(rng)[:12])
    with pytest.raises(ValueError, match="'duration'"):
        encoder.transform(make_frame(rng)[:2] * [60, 1])


def test_few_dark_pixels_warn_and_rescaled_images_raise(rng):
    pixels = rng.uniform(20, 240, (60, 200))
    pixels[:, :2] = rng.uniform(120, 200, (60, 2))
    encoder = TableEncoder().fit(pixels)
    pixels[:, :2] = 40
    with pytest.warns(UserWarning, match="Column 0"):
        encoder.transform(pixels[:10])
    with pytest.raises(ValueError, match="Column 0"):
        encoder.transform(pixels[:10] / 255)
