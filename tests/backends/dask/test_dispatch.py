"""Each public method declares how it handles Dask input, and runs each query step once."""

import inspect

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone

import separa
from separa._backends.dask.backend import DaskBackend
from separa._backends.protocol import LocalBackend
from separa._base.dispatch import reject_dask

PUBLIC_CLASSES = [cls for name in separa.__all__ if isinstance(cls := getattr(separa, name), type)]
# These pass X to fit before they read it.
FIT_DELEGATES = {"fit_predict", "fit_resample"}
DISPATCH_CODE = reject_dask(len).__code__


def has_dask_dispatch(method):
    outermost = inspect.unwrap(method, stop=lambda function: function.__code__ is DISPATCH_CODE)
    return outermost.__code__ is DISPATCH_CODE


@pytest.mark.parametrize("cls", PUBLIC_CLASSES)
def test_every_method_that_takes_samples_dispatches(cls):
    for name, method in inspect.getmembers(cls, inspect.isfunction):
        if name[0] != "_" and list(inspect.signature(method).parameters)[1:2] == ["X"]:
            assert name in FIT_DELEGATES or has_dask_dispatch(method), name
            assert method.__name__ == name


def test_backend_follows_the_latest_fit_and_is_local_after_load(no_cluster, table, tmp_path):
    model = separa.KNNClassifier(3).fit(*table.to_arrays())
    assert isinstance(model._backend, DaskBackend)
    separa.save(model, tmp_path / "model")
    assert separa.load(tmp_path / "model")._backend == LocalBackend("cpu")
    assert model.fit(table.X, table.y)._backend == LocalBackend("cpu")


def test_failed_fit_leaves_the_model_unchanged(no_cluster, table):
    model = separa.LDA().fit(table.X, table.y)
    expected = model.transform(table.queries)
    with pytest.raises(ValueError, match="two classes"):
        model.fit(*table.to_arrays(table.X[:, :3], np.zeros(150)))
    assert_array_equal(model.transform(table.queries), expected)


def test_lazy_query_prepares_each_partition_once(no_cluster, table, monkeypatch):
    model, row_counts = separa.KNNClassifier(3).fit(*table.to_arrays()), []
    validate = separa.KNNClassifier._validate_predict_input

    def record_validation(self, X):
        row_counts.append(len(X))
        return validate(self, X)

    monkeypatch.setattr(separa.KNNClassifier, "_validate_predict_input", record_validation)
    model.predict(table.make_lazy_queries()).compute()
    assert sorted(count for count in row_counts if count > 1) == [15, 25]


def test_lazy_queries_accept_positional_and_keyword_options(no_cluster, table):
    model = separa.NearestNeighbors()
    actual, expected = clone(model).fit(*table.to_arrays(table.X)), model.fit(table.X)
    queries = table.make_lazy_queries()
    indices = actual.kneighbors(X=queries, n_neighbors=2, return_distance=False)
    assert_array_equal(indices.compute(), expected.kneighbors(table.queries, 2, False))
    columns = da.compute(*actual.radius_neighbors(queries, 1.5))
    for left, right in zip(columns, expected.radius_neighbors(table.queries, 1.5), strict=True):
        assert [row.tolist() for row in left] == [row.tolist() for row in right]


def test_clustering_score_sums_over_partitions(no_cluster, table):
    model = separa.CMeans(3).fit(table.X)
    assert model.score(table.make_lazy_queries()) == pytest.approx(model.score(table.queries))
    with pytest.raises(ValueError, match="does not support Dask input"):
        model.fit_predict(table.make_lazy_queries())
