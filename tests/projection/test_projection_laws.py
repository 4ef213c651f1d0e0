"""Properties that hold for every projection."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.neighbors import KNeighborsClassifier

from separa import LDA, LPP, PCA, SULPP, KLTransform

DISCRIMINATIVE_MODELS = [LDA(), SULPP(), KLTransform(matrix="within")]
CENTERED_MODELS = [
    KLTransform(matrix="between"),
    PCA(),
    PCA(whiten=True),
    LPP(),
    *DISCRIMINATIVE_MODELS,
]
ALL_MODELS = [*CENTERED_MODELS, KLTransform(matrix="autocorrelation")]


@pytest.mark.parametrize("model", CENTERED_MODELS, ids=repr)
@pytest.mark.parametrize("shape", [(90, 4), (9, 20)])
@pytest.mark.parametrize(("dtype", "offset"), [(np.float64, 1e9), (np.float32, 1e6)])
def test_projection_invariant_to_offset_and_row_order(rng, model, shape, dtype, offset):
    X, y = rng.integers(0, 6, shape).astype(float), np.arange(shape[0]) % 3
    order = rng.permutation(len(X))
    shifted = (X[order] + offset).astype(dtype)
    first, second = clone(model).fit(X, y), clone(model).fit(shifted, y[order])
    assert_allclose(second.eigenvalues_, first.eigenvalues_, rtol=1e-6)
    assert_allclose(second.components_, first.components_, atol=1e-6)
    assert_allclose(second.transform(shifted), first.transform(X)[order], atol=1e-4)
    assert second.transform(shifted).dtype == dtype


def test_pca_tied_eigenvalues_give_coordinate_axes(rng):
    X = np.vstack([np.eye(3), -np.eye(3)]) @ np.linalg.qr(rng.normal(size=(3, 3)))[0]
    assert_allclose(PCA(2).fit(X).components_, np.eye(2, 3), atol=1e-12)


@pytest.mark.parametrize("model", [LDA(ridge=0), *DISCRIMINATIVE_MODELS], ids=repr)
@pytest.mark.parametrize(
    "X", [[[0, 0], [0, 2], [0, 4], [1, 1], [1, 3], [1, 5]], [[2], [2], [7], [7]]]
)
def test_perfectly_separating_direction_is_first(model, X):
    y = np.repeat([0, 1], len(X) // 2)
    outputs = clone(model).set_params(n_components=1).fit_transform(X, y)
    assert KNeighborsClassifier(2).fit(outputs, y).score(outputs, y) == 1


@pytest.mark.parametrize("model", [LDA(ridge=0), SULPP(edges="similar"), *ALL_MODELS], ids=repr)
@given(arrays(float, st.tuples(st.integers(3, 8), st.integers(1, 9)), elements=st.integers(0, 2)))
def test_degenerate_data_gives_finite_results(model, X):
    X[0, 0] = 3
    fitted = clone(model).fit(X, np.arange(len(X)) % 3)
    assert fitted.n_components_ > 0
    assert np.isfinite(fitted.transform(X + 1)).all()
    assert (fitted.eigenvalues_ >= 0).all()


@pytest.mark.parametrize(
    "model", [model for model in ALL_MODELS if "n_neighbors" not in vars(model)], ids=repr
)
@pytest.mark.parametrize("shape", [(30, 4), (9, 20)])
def test_sample_weight_equivalent_to_duplicate_rows(rng, model, shape):
    X, y = rng.normal(size=shape), np.arange(shape[0]) % 3
    weights = np.resize([1, 0, 2, 3], len(X))
    weighted = clone(model).fit(X, y, sample_weight=weights)
    repeated = clone(model).fit(X.repeat(weights, axis=0), y.repeat(weights))
    assert_allclose(weighted.transform(X), repeated.transform(X), atol=1e-8)


@pytest.mark.parametrize("model", ALL_MODELS, ids=repr)
def test_pandas_output_has_feature_names_and_index(model):
    X, y = load_iris(return_X_y=True, as_frame=True)
    model = clone(model).set_params(n_components=2).set_output(transform="pandas")
    outputs = model.fit_transform(X[::2], y[::2].map("abc".__getitem__))
    prefix = type(model).__name__.lower()
    assert list(outputs.columns) == [f"{prefix}0", f"{prefix}1"]
    pd.testing.assert_index_equal(outputs.index, X.index[::2])


@pytest.mark.parametrize("model", ALL_MODELS, ids=repr)
@pytest.mark.parametrize(
    ("n_components", "message"), [(5, "too many.*at most"), (0, "must be"), (1.5, "must be")]
)
def test_invalid_n_components_raises(model, n_components, message):
    with pytest.raises(ValueError, match=message):
        clone(model).set_params(n_components=n_components).fit(*load_iris(return_X_y=True))


@pytest.mark.parametrize("model", [LDA(), SULPP()], ids=repr)
@pytest.mark.parametrize(("n", "d"), [(600, 20), (90, 200)])
def test_ridge_bounded_with_dominant_directions(rng, model, n, d):
    y = np.arange(2 * n) % 3
    X = rng.normal(size=(2 * n, d)) + 2 * rng.normal(size=(3, d))[y]
    X += 1e3 * rng.normal(size=(2 * n, 3)) @ rng.normal(size=(3, d))
    outputs = clone(model).fit(X[:n], y[:n]).transform(X)
    assert KNeighborsClassifier().fit(outputs[:n], y[:n]).score(outputs[n:], y[n:]) > 0.95


@pytest.mark.parametrize("model", [LDA(), SULPP(2)], ids=repr)
def test_ridge_unaffected_by_rounding_in_collinear_columns(rng, model):
    y = np.arange(90) % 3
    X = (rng.normal(size=(90, 3)) + np.eye(3)[y]) @ rng.normal(size=(3, 12)) + 30
    exact, rounded = (clone(model).fit(data, y) for data in (X, X.astype(np.float32)))
    assert_allclose(rounded.eigenvalues_, exact.eigenvalues_, rtol=1e-4)
