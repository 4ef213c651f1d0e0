"""Dask data frames after a shuffle, a slice or a filter."""

import time

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from separa import LDA, GaussianClassifier, KNNClassifier, ParzenClassifier

FEATURES = ["a", "b"]
rng = np.random.default_rng(0)
FRAME = pd.DataFrame(rng.normal(size=(400, 2)), columns=FEATURES).assign(
    label=lambda frame: (frame["a"] > 0) * 1,
    weight=rng.random(400),
    site=rng.integers(12, size=400),
)
QUERIES = pd.DataFrame(rng.normal(size=(50, 2)), columns=FEATURES)
SITES = pd.DataFrame({"site": range(12), "altitude": range(12)})
SHUFFLES = {
    "set_index": lambda frame: frame.set_index("site"),
    "sort_values": lambda frame: frame.sort_values("site"),
    "merge": lambda frame: frame.merge(dd.from_pandas(SITES, 3), on="site", broadcast=False),
    "shuffle": lambda frame: frame.shuffle("site"),
}


def delay_randomly(partition):
    """Vary the order in which threads finish the partitions."""
    time.sleep(np.random.default_rng().uniform(0, 0.005))
    return partition


def create_frame():
    return dd.from_pandas(FRAME, 6).map_partitions(delay_randomly, meta=FRAME[:0])


@pytest.fixture(autouse=True)
def threaded_scheduler():
    with dask.config.set(scheduler="threads", num_workers=4):
        yield


@pytest.fixture(params=SHUFFLES)
def shuffled(request):
    return SHUFFLES[request.param](create_frame())


@pytest.mark.parametrize("model", [KNNClassifier(5), ParzenClassifier(bandwidth=0.3)], ids=type)
@pytest.mark.parametrize("as_arrays", [False, True])
@pytest.mark.filterwarnings("ignore:X has feature names")
def test_fit_and_score_after_a_shuffle_equal_those_in_memory(shuffled, model, as_arrays):
    columns = [FEATURES, "label", "weight"]
    in_memory = [FRAME[name] for name in columns]
    expected = model.fit(*in_memory).predict_proba(QUERIES), model.score(*in_memory)
    lazy = [shuffled[name].values if as_arrays else shuffled[name] for name in columns]
    assert_allclose(model.fit(*lazy).predict_proba(QUERIES), expected[0], atol=1e-9)
    assert model.score(*lazy) == pytest.approx(expected[1])


def test_predictions_after_a_shuffle_have_one_row_order(shuffled):
    model, X = GaussianClassifier().fit(FRAME[FEATURES], FRAME["label"]), shuffled[FEATURES]
    with pytest.warns(UserWarning, match="persist"):
        labels, probabilities = model.predict(X), model.predict_proba(X)
    assert_array_equal(labels.compute(), probabilities.compute().argmax(axis=1))


@pytest.mark.filterwarnings("error")
def test_predictions_align_with_a_persisted_frame(shuffled):
    model = GaussianClassifier().fit(FRAME[FEATURES], FRAME["label"])
    X = shuffled.persist()[FEATURES]
    assert_array_equal(model.predict(X).compute(), model.predict(X.compute()))


def test_labels_computed_separately_raise(shuffled):
    with pytest.raises(ValueError, match=r"X and y .*same data frame"):
        LDA().fit(shuffled[FEATURES], shuffled["label"].compute())


def test_labels_in_memory_are_accepted_after_a_sort_without_ties():
    X = create_frame().sort_values("weight")[FEATURES]
    actual = GaussianClassifier().fit(X, FRAME.sort_values("weight")["label"])
    assert_allclose(actual.means_, GaussianClassifier().fit(FRAME[FEATURES], FRAME["label"]).means_)


@pytest.mark.parametrize(
    "reorder",
    [
        lambda frame: frame.drop_duplicates("a"),
        lambda frame: frame.merge(dd.from_pandas(SITES, 3), on="site", broadcast=True),
    ],
)
def test_differently_partitioned_parquet_columns_raise(reorder, tmp_path):
    dd.from_pandas(FRAME, 8).to_parquet(tmp_path)
    frame = reorder(dd.read_parquet(tmp_path))
    assert LDA().fit(frame[FEATURES], frame["label"]).n_features_in_ == 2
    with pytest.raises(ValueError, match=r"X and y .*same data frame"):
        LDA().fit(frame[FEATURES], frame["label"].values)


def test_shuffle_on_a_cluster_is_shared_or_raises(client):
    frame = dd.from_pandas(FRAME, 4).shuffle("site", shuffle_method="p2p")
    actual = KNNClassifier(5).fit(frame[FEATURES], frame["label"])
    expected = KNNClassifier(5).fit(FRAME[FEATURES], FRAME["label"])
    assert_allclose(actual.predict_proba(QUERIES), expected.predict_proba(QUERIES))
    with pytest.raises(ValueError, match=r"X and y .*same data frame"):
        LDA().fit(frame[FEATURES].values, frame["label"].values)


@pytest.mark.parametrize("dtype", [int, str, "category"])
@pytest.mark.parametrize("model", [GaussianClassifier(), KNNClassifier(3)], ids=type)
def test_score_with_empty_partitions(model, dtype):
    frame = FRAME.assign(label=FRAME["label"].astype(dtype), row=range(400))
    lazy, frame = (data[data["row"] > 250] for data in (dd.from_pandas(frame, 4), frame))
    model.fit(lazy[FEATURES], lazy["label"])
    for names in ([FEATURES, "label"], [FEATURES, "label", "weight"]):
        expected = model.score(*(frame[name] for name in names))
        assert model.score(*(lazy[name] for name in names)) == pytest.approx(expected)


@pytest.mark.parametrize(
    "index", [np.arange(400), np.arange(400) / 8, pd.date_range("2020-01-01", periods=400)]
)
@pytest.mark.parametrize("bounds", [(130, 290), (210, 220), (0, 399)])
def test_loc_slice_equals_that_in_memory(index, bounds):
    frame, rows = FRAME.set_axis(index), slice(index[bounds[0]], index[bounds[1]])
    lazy, X, y = dd.from_pandas(frame, 4), frame.loc[rows, FEATURES], frame.loc[rows, "label"]
    model = GaussianClassifier().fit(X, y)
    projection = LDA().set_output(transform="pandas").fit(X, y)
    for lazy_X in (lazy[FEATURES].loc[rows], lazy.loc[rows][FEATURES], lazy.loc[rows, FEATURES]):
        assert_array_equal(model.predict(lazy_X).compute(), model.predict(X))
        assert_allclose(projection.transform(lazy_X).compute(), projection.transform(X))
        assert_allclose(
            GaussianClassifier().fit(lazy_X, lazy["label"].loc[rows]).means_, model.means_
        )


def test_numeric_column_names_are_matched():
    frame = FRAME[FEATURES].set_axis([400, 410], axis=1)
    model = GaussianClassifier().fit(dd.from_pandas(frame, 3), FRAME["label"])
    actual = model.predict(dd.from_pandas(frame[[410, 400]], 3)).compute()
    assert_array_equal(actual, model.predict(frame))
