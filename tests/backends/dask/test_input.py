"""Lazy results, irregular input, unsupported operations and saving."""

import pickle
import subprocess
import sys

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pytest
from distributed import Client
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from sklearn.pipeline import make_pipeline

import separa
from separa import LDA, PCA, GaussianClassifier, KNNClassifier, SubsetSelector
from separa._runtime import memory


def forbid_computation():
    def raise_on_compute(*_, **__):
        raise AssertionError("computed")

    return dask.config.set(scheduler=raise_on_compute)


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (LDA(), "transform"),
        (PCA(), "inverse_transform"),
        (separa.FCBFSelector(), "transform"),
        (separa.CMeans(3), "predict"),
        (GaussianClassifier(reject_label=-1, reject_threshold=0.7), "predict"),
        (KNNClassifier(3), "predict_proba"),
        (separa.ParzenDensity(bandwidth=1), "score_samples"),
    ],
)
def test_model_fitted_in_memory_predicts_lazily(no_cluster, table, model, method):
    predict = getattr(model.fit(table.X, table.y), method)
    with forbid_computation():
        lazy = predict(table.make_lazy_queries())
    expected = predict(table.queries)
    assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
    assert_same = assert_allclose if expected.dtype.kind == "f" else assert_array_equal
    assert_same(lazy.compute(), expected)


def test_lazy_prediction_is_unaffected_by_a_later_fit(client, table):
    model = KNNClassifier(3).fit(*table.to_arrays())
    expected = model.predict(table.queries)
    with forbid_computation():
        lazy = model.predict(table.make_lazy_queries())
    model.fit(table.X[::-1], table.y)
    assert_array_equal(lazy.compute(), expected)


def test_recognizer_predicts_lazily_with_missing_values_and_categories(client, table):
    frame = table.frame()[table.names].assign(kind=np.where(table.X[:, 2] > 2, "wet", "dry"))
    frame.loc[::9, "a"] = np.nan
    model = separa.Recognizer(max_models=1).fit(frame[::2], table.y[::2])
    with forbid_computation():
        lazy = model.predict_proba(dd.from_pandas(frame, 3))
    assert_allclose(lazy.compute(), model.predict_proba(frame), atol=1e-12)


def test_hu_moments_rechunk_to_full_images(no_cluster, rng):
    images = rng.random((9, 12, 12))
    with forbid_computation():
        lazy = separa.HuMoments().fit_transform(da.from_array(images, (4, 5, 12)))
    assert_allclose(lazy.compute(), separa.HuMoments().transform(images))


def test_pipeline_on_parquet_supports_pandas_output(no_cluster, table, tmp_path):
    in_memory = table.frame()
    dd.from_pandas(in_memory, 6).to_parquet(tmp_path)
    frame = dd.read_parquet(tmp_path)
    frame, in_memory = frame[frame["a"] > 1], in_memory[in_memory["a"] > 1]

    def fit_pipeline(data):
        steps = separa.FisherSelector(3), LDA(), GaussianClassifier()
        pipeline = make_pipeline(*steps).set_output(transform="pandas")
        return pipeline.fit(data[table.names], data["label"])

    actual, expected = fit_pipeline(frame), fit_pipeline(in_memory)
    points = actual[:-1].transform(frame[table.names]).compute()
    assert_frame_equal(
        points, expected[:-1].transform(in_memory[table.names]), check_index_type=False
    )
    accuracy = actual.score(frame[table.names], frame["label"])
    assert accuracy == pytest.approx(expected.score(in_memory[table.names], in_memory["label"]))


@pytest.mark.parametrize("label_type", ["list", "series", "other chunks", "categories", "column"])
def test_labels_may_be_partitioned_differently(no_cluster, table, label_type):
    labels = table.frame()["label"]
    y = {
        "list": list(labels),
        "series": labels,
        "other chunks": da.from_array(table.y, 40),
        "categories": dd.from_pandas(labels.astype("category"), 2),
        "column": dd.from_pandas(labels.to_frame(), 2),
    }[label_type]
    actual = GaussianClassifier().fit(table.to_frames()[0], y)
    expected = GaussianClassifier().fit(table.X, table.y)
    assert_array_equal(actual.classes_, expected.classes_)
    assert_allclose(actual.means_, expected.means_)


def test_fit_accepts_unknown_chunk_sizes_and_small_integers(no_cluster, table):
    X, y = table.to_arrays(table.X.astype(np.uint8), table.y == "ash")
    kept, lazy = table.X[:, 0] > 1, X[:, 0] > 1
    actual = KNNClassifier(5).fit(X[lazy], y[lazy])
    expected = KNNClassifier(5).fit(table.X[kept], (table.y == "ash")[kept])
    assert_array_equal(actual.predict(X[lazy]).compute(), expected.predict(table.X[kept]))
    assert actual.classes_.dtype == bool


def test_invalid_input_raises_with_its_cause(no_cluster, table):
    X, y = table.to_arrays()
    missing = table.y.copy()
    missing[30] = None
    mixed = np.where(np.arange(150) < 30, 7, table.y)
    for arguments, cause in [
        ((da.where(X == 4, np.nan, X), y), "NaN"),
        ((X, y[:-1]), "inconsistent numbers"),
        ((X, None), "requires y"),
        ((X, missing), "without a label"),
        ((X, mixed), "mixes text"),
        ((X[:0], y[:0]), "no rows"),
        ((X[:30], y[:30]), "two classes"),
        ((X[:, 0], y), "2D array"),
        ((X, y, np.zeros(150)), "Every sample weight is zero"),
        ((X, y, -table.weights), "Negative"),
        ((table.to_frames()[0], dd.from_pandas(table.frame()["label"], 5)), "one data frame"),
        ((dask.delayed(table.X), y), "array or data frame"),
    ]:
        with pytest.raises(ValueError, match=cause):
            LDA().fit(*arguments)
    with pytest.raises(ValueError, match="expecting 4 features"):
        LDA().fit(X, y).transform(X[:, :3])


def test_unsupported_operations_raise_without_computing(table):
    X, y = table.to_arrays()
    fitted = GaussianClassifier().fit(table.X, table.y)
    unsupported = ["FCBFSelector", "RedundancySelector", "LayeredSelector", "Recognizer", "CMeans"]
    for call, hint in [
        *(
            (getattr(separa, name)().fit, "Use |subsample")
            for name in [*unsupported, "TableEncoder"]
        ),
        (separa.WilsonEditor().fit_resample, "KNNClassifier"),
        (SubsetSelector(criterion="knn").fit, "j2"),
        (lambda X, y: SubsetSelector().fit(X, y, groups=y), "n_features"),
        (KNNClassifier(search="nearest_group").fit, "exact"),
        (separa.SULPP(edges="similar").fit, "classmates"),
        (separa.SULPP().neighbor_graph, "transform"),
        (fitted.leave_one_out_proba, "predict"),
        (lambda X, y: separa.separability(X, y, "entropy"), "j2"),
        (lambda X, y: separa.evaluate(fitted, X, y), "score"),
    ]:
        with forbid_computation(), pytest.raises(ValueError, match=f"Dask input.*({hint})"):
            call(X, y)


@pytest.mark.parametrize(
    "model", [KNNClassifier(5), separa.ParzenClassifier(bandwidth=1), separa.RCEClassifier()]
)
def test_save_fetches_the_references(no_cluster, table, tmp_path, model):
    model.fit(*table.to_arrays())
    with pytest.raises(TypeError, match="one machine"):
        np.asarray(model.references_)
    with pytest.raises(TypeError, match=r"separa\.save"):
        pickle.dumps(model)
    separa.save(model, tmp_path / "model")
    loaded = separa.load(tmp_path / "model")
    assert_array_equal(loaded.references_, table.X)
    assert_allclose(loaded.predict_proba(table.queries), model.predict_proba(table.queries))


def test_save_raises_if_references_exceed_memory(no_cluster, table, tmp_path, monkeypatch):
    model = KNNClassifier(5).fit(*table.to_arrays())
    monkeypatch.setattr(memory, "_MAX_UNCHECKED_BYTES", 0)
    monkeypatch.setattr(memory, "get_available_memory", lambda: 1000)
    with pytest.raises(MemoryError, match="150 samples from their partitions"):
        separa.save(model, tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_save_raises_after_the_client_closes(cluster, table, tmp_path):
    with Client(cluster.scheduler.address):
        model = KNNClassifier(5).fit(*table.to_arrays())
    with pytest.raises(ValueError, match="while connected"):
        separa.save(model, tmp_path / "model")


def test_dask_is_not_imported_for_other_input():
    code = "import sys, separa; separa.SULPP, separa.SubsetSelector, separa.ParzenDensity; "
    code += "sys.exit('dask' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
