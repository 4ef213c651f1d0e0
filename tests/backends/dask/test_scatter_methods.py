"""Estimators that merge scatter give the in-memory result, from one pass over the data."""

from collections import Counter

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from separa import (
    LDA,
    PCA,
    FisherSelector,
    GaussianClassifier,
    KLTransform,
    NearestMeanClassifier,
    PCASelector,
    SubsetSelector,
    separability,
)
from separa._base.constraints import get_fitted_specs

MATRICES = ("autocorrelation", "within", "between", "fisher")
CLASSIFIERS = [NearestMeanClassifier(), GaussianClassifier(boundary="quadratic")]
SELECTORS = [FisherSelector(), PCASelector(), SubsetSelector()]
WEIGHTED = [
    PCA(),
    PCA(2, whiten=True),
    LDA(),
    *(KLTransform(2, matrix=matrix) for matrix in MATRICES),
    GaussianClassifier(),
    *CLASSIFIERS,
]
MODELS = [*WEIGHTED, *SELECTORS, SubsetSelector(2)]
CRITERIA = ["j1", "j2", "j3", "j4", "j5", "mahalanobis", "bhattacharyya", "chernoff", "divergence"]


def assert_same_state(actual, expected):
    for name in get_fitted_specs(expected):
        actual_value, expected_value = getattr(actual, name), getattr(expected, name)
        if np.asarray(expected_value).dtype.kind == "f":
            assert_allclose(actual_value, expected_value, rtol=1e-8, atol=1e-10, err_msg=name)
        else:
            assert_array_equal(actual_value, expected_value, err_msg=name)


@pytest.mark.parametrize(
    "model", [PCA(), LDA(), KLTransform(2, matrix="within"), *CLASSIFIERS, *SELECTORS], ids=repr
)
def test_state_from_frames_equals_that_in_memory(client, table, model):
    actual = clone(model).fit(*table.to_frames())
    assert_same_state(actual, clone(model).fit(table.X, table.y))
    assert list(actual.feature_names_in_) == table.names


@pytest.mark.parametrize("model", WEIGHTED, ids=repr)
def test_weighted_state_handles_zero_weights_and_a_large_offset(no_cluster, table, model):
    X = table.X + (0 if model.get_params().get("matrix") == "autocorrelation" else 1e5)
    actual = clone(model).fit(*table.to_arrays(X, table.y, table.weights))
    assert_same_state(actual, clone(model).fit(X, table.y, table.weights))


@pytest.mark.parametrize("criterion", CRITERIA)
def test_scatter_criteria_equal_those_in_memory(no_cluster, table, criterion):
    selector = SubsetSelector(2, criterion=criterion, search="floating")
    assert_same_state(clone(selector).fit(*table.to_arrays()), selector.fit(table.X, table.y))
    X = table.X[:, :2]
    actual = separability(*table.to_arrays(X, table.y), criterion)
    assert actual == pytest.approx(separability(X, table.y, criterion), rel=1e-9)


@pytest.mark.parametrize("criterion", ["j2", "bhattacharyya"])
def test_holdout_feature_count_equals_that_in_memory(client, rng, criterion):
    y = rng.integers(3, size=12_000)
    X = rng.normal(size=(12_000, 6)) + y[:, None] * [1, 0, 0.6, 0, 0, 0.5]
    selector = SubsetSelector(criterion=criterion)
    actual = clone(selector).fit(da.from_array(X, (3500, 6)), da.from_array(y, 3500))
    assert_same_state(actual, selector.fit(X, y))


@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_each_partition_is_read_once(no_cluster, table, model):
    read_counts = Counter()

    def count_read(chunk, block_id):
        read_counts[block_id] += 1
        return chunk

    (source,) = table.to_arrays(np.column_stack([table.X, table.y == "ash"]))
    source = source.map_blocks(count_read, meta=np.empty((0, 0)))
    model = clone(model)
    if "n_components" in model.get_params():
        model.set_params(n_components=1)
    model.fit(source[:, :-1], source[:, -1])
    assert list(read_counts.values()) == [1] * len(table.sizes)


@pytest.mark.parametrize("model", [PCA(5), LDA(), FisherSelector(4), SubsetSelector(3)], ids=repr)
def test_wide_data_equals_that_in_memory(no_cluster, rng, model):
    X, y = rng.normal(size=(12, 300)), np.arange(12) % 3
    actual = clone(model).fit(da.from_array(X, (5, 100)), y).transform(X)
    assert_allclose(actual, clone(model).fit(X, y).transform(X), rtol=1e-6, atol=1e-8)
