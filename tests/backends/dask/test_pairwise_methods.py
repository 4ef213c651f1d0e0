"""Estimators with partitioned references give the in-memory results, ties included."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from separa import (
    LPP,
    SULPP,
    KNNClassifier,
    KNNDensity,
    NearestNeighbors,
    ParzenClassifier,
    ParzenDensity,
    PNNClassifier,
    RBFNetworkClassifier,
    RCEClassifier,
)
from separa._backends.dask import kernel_density, pairwise
from separa._backends.dask import neighbor_search as search
from separa.classifiers.rbf import classifier as rbf_classifier


def fit_dask_and_local(model, table, *columns):
    columns = columns or (table.X, table.y)
    return clone(model).fit(*table.to_arrays(*columns)), clone(model).fit(*columns)


def test_neighbors_equal_those_in_memory(client, table):
    actual, expected = fit_dask_and_local(NearestNeighbors(40), table)
    lazy = actual.kneighbors(table.make_lazy_queries())
    for result in (actual.kneighbors(table.queries), da.compute(*lazy)):
        assert_array_equal(result, expected.kneighbors(table.queries))
    assert_array_equal(da.compute(*actual.kneighbors()), expected.kneighbors())
    columns = zip(
        actual.radius_neighbors(table.queries),
        expected.radius_neighbors(table.queries),
        strict=True,
    )
    for actual_value, expected_value in columns:
        assert [list(row) for row in actual_value] == [list(row) for row in expected_value]


@pytest.mark.parametrize("metric", ["manhattan", "angle", "hamming", "mahalanobis"])
def test_non_euclidean_metrics_equal_those_in_memory(no_cluster, table, metric):
    X, queries = table.X, table.queries
    if metric == "hamming":
        X, queries = X > 2, queries > 2
    actual, expected = fit_dask_and_local(NearestNeighbors(7, metric=metric), table, X)
    assert_allclose(actual.kneighbors(queries)[0], expected.kneighbors(queries)[0], atol=1e-12)
    actual, expected = fit_dask_and_local(KNNDensity(metric=metric), table, X)
    assert_allclose(actual.score_samples(queries), expected.score_samples(queries), rtol=1e-9)
    assert_allclose(actual.score_samples().compute(), expected.score_samples(), rtol=1e-9)


@pytest.mark.parametrize(
    "model",
    [
        KNNClassifier(),
        ParzenClassifier(),
        PNNClassifier(keep_length=True),
        RCEClassifier(reject_label="rejected"),
    ],
    ids=repr,
)
def test_classifiers_on_frames_equal_those_in_memory(client, table, model):
    X, y = table.to_frames()
    frame = table.frame()[table.names]
    actual, expected = clone(model).fit(X, y), clone(model).fit(frame, table.y)
    shifted = frame + 0.5 * (table.X[::-1] > 2)
    assert_allclose(actual.predict_proba(shifted), expected.predict_proba(shifted), atol=1e-9)
    assert_array_equal(actual.predict(X).compute(), expected.predict(frame))


@pytest.mark.parametrize(
    "model",
    [
        KNNClassifier(),
        KNNClassifier(9, weights="distance", priors="uniform"),
        ParzenClassifier(bandwidth="scott"),
        ParzenClassifier(bandwidth=0.6, window="hypercube"),
        ParzenClassifier(bandwidth=0.01),
        PNNClassifier(),
        RBFNetworkClassifier(training="clustered"),
    ],
    ids=repr,
)
def test_weighted_classifiers_equal_those_in_memory(no_cluster, table, model):
    actual, expected = fit_dask_and_local(model, table, table.X, table.y, table.weights)
    queries = np.vstack([table.queries, 100 * table.queries])
    assert_allclose(actual.predict_proba(queries), expected.predict_proba(queries), atol=1e-8)


def test_tied_votes_equal_those_in_memory_for_every_k(no_cluster, table):
    actual, expected = fit_dask_and_local(KNNClassifier(), table)
    assert_allclose(
        actual.leave_one_out_accuracies_, expected.leave_one_out_accuracies_, atol=1e-12
    )
    for k in (1, 2, 6, 150):
        actual.n_neighbors_ = expected.n_neighbors_ = k
        assert_array_equal(
            actual.predict_proba(table.queries), expected.predict_proba(table.queries)
        )


@pytest.mark.parametrize("bandwidth", ["auto", 0.05])
def test_parzen_density_equals_that_in_memory(client, table, bandwidth):
    actual, expected = fit_dask_and_local(
        ParzenDensity(bandwidth=bandwidth), table, table.X, table.y, table.weights
    )
    log_densities = actual.score_samples(table.make_lazy_queries()).compute()
    assert_allclose(log_densities, expected.score_samples(table.queries), rtol=1e-9)


def test_knn_density_on_collinear_features_equals_that_in_memory(no_cluster, table):
    X = np.column_stack([table.X, table.X @ [1, 2, 0, 1]])
    actual, expected = fit_dask_and_local(KNNDensity(metric="mahalanobis"), table, X)
    assert actual.score(*table.to_arrays(X)) == pytest.approx(expected.score(X), rel=1e-9)


def test_rce_radii_and_statuses_equal_those_in_memory(no_cluster, table):
    actual, expected = fit_dask_and_local(RCEClassifier(), table)
    assert_array_equal(actual.radii_.to_dask().compute(), expected.radii_)
    statuses = expected.predict_status(table.queries)
    assert set(statuses) == {"sure", "conflict", "uncovered"}
    assert_array_equal(actual.predict_status(table.make_lazy_queries()).compute(), statuses)
    actual, expected = fit_dask_and_local(
        RCEClassifier(max_radius=1), table, table.X, np.zeros(150)
    )
    assert_array_equal(actual.predict_status(table.queries), expected.predict_status(table.queries))


def test_kernel_sums_raise_if_scaled_distances_overflow(no_cluster, table):
    model = ParzenClassifier(bandwidth=1e-200).fit(*table.to_arrays())
    with pytest.raises(ValueError, match="larger bandwidth"):
        model.predict(table.queries)


@pytest.mark.parametrize("model", [LPP(2, 4), SULPP(2, 4)], ids=repr)
def test_graph_projections_equal_those_in_memory(client, table, model):
    actual, expected = fit_dask_and_local(model, table)
    assert_allclose(actual.components_, expected.components_, rtol=1e-8)
    assert_allclose(actual.eigenvalues_, expected.eigenvalues_, rtol=1e-8)


@pytest.mark.parametrize(
    "model", [SULPP(), SULPP(2, 60, rule="mean"), SULPP(3, 5, edges="nearest")], ids=repr
)
def test_sulpp_handles_a_singleton_class_and_an_outlier(no_cluster, table, model):
    X, y = table.X.copy(), table.y.copy()
    y[40], X[50] = "yew", 40
    actual, expected = fit_dask_and_local(model, table, X, y)
    assert_allclose(actual.components_, expected.components_, rtol=1e-7)
    queries = table.queries + 0.123
    assert_array_equal(
        actual.predict(da.from_array(queries, 25)).compute(), expected.predict(queries)
    )


def test_rbf_output_weights_use_every_row(client, table, rng, monkeypatch):
    monkeypatch.setattr(rbf_classifier, "MAX_SUBSAMPLE_ROWS", 20)
    X, y = table.X + rng.normal(size=table.X.shape), table.y.copy()
    y[77] = "yew"
    network = RBFNetworkClassifier(centers=X[::15], widths=2.0, ridge=0.1)
    actual, expected = fit_dask_and_local(network, table, X, y, table.weights + 0.5)
    assert_allclose(actual.outputs(table.queries), expected.outputs(table.queries), atol=1e-9)


def test_subsample_bandwidth_is_near_that_in_memory(no_cluster, rng, monkeypatch):
    monkeypatch.setattr(kernel_density, "MAX_SUBSAMPLE_ROWS", 400)
    X = rng.normal(size=(3000, 2))
    actual = ParzenDensity().fit(da.from_array(X, (700, 2))).bandwidth_
    assert_allclose(actual, ParzenDensity().fit(X).bandwidth_, rtol=0.3)
    assert_array_equal(actual, ParzenDensity().fit(da.from_array(X, (1100, 2))).bandwidth_)


def test_shard_is_built_once_for_any_query_partitions(no_cluster, table, monkeypatch):
    row_counts, build = [], search.build_eager_index

    def record_build(rows, power):
        row_counts.append(len(rows))
        return build(rows, power)

    monkeypatch.setattr(search, "build_eager_index", record_build)
    monkeypatch.setattr(pairwise, "_MAX_REDUCTION_STATE_BYTES", 2000)
    actual, expected = fit_dask_and_local(KNNClassifier(5), table)
    for result in (
        actual.predict(table.make_lazy_queries()).compute(),
        actual.predict(table.queries),
    ):
        assert_array_equal(result, expected.predict(table.queries))
    assert sorted(size for size in row_counts if size > 1) == [30, 49, 70]
