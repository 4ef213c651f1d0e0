import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose
from sklearn.datasets import load_iris, load_wine
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from oracles import scatter as oracle
from separa import LDA


@pytest.mark.parametrize(("n", "d", "c"), [(60, 5, 4), (12, 30, 3), (60, 2, 20)])
def test_lda_solves_regularized_eigenproblem(rng, n, d, c):
    X, y = rng.normal(size=(n, d)) * rng.uniform(1, 9, d), np.arange(n) % c
    within, variances = oracle.compute_within_scatter(X, y), X.var(axis=0)
    within += 0.1 * (within.diagonal() / variances).sum() / n * np.diag(variances)
    values, vectors = scipy.linalg.eigh(oracle.compute_between_scatter(X, y), within)
    model, n_components = LDA().fit(X, y), min(c - 1, d)
    assert_allclose(model.eigenvalues_, values[::-1][:n_components])
    assert_allclose(abs(model.components_), abs(vectors.T[::-1][:n_components]), atol=1e-10)


def test_lda_without_ridge_matches_scikit_learn():
    X, y = load_iris(return_X_y=True)
    model, reference = LDA(ridge=0).fit(X, y), LinearDiscriminantAnalysis(solver="eigen").fit(X, y)
    assert model.eigenvalues_.sum() == pytest.approx(32.477320)
    assert_allclose(abs(model.components_), abs(reference.scalings_.T[:2]))
    assert LDA(0.99).fit(X, y).n_components_ == 1
    assert LDA(0.999).fit(X, y).n_components_ == 2


@pytest.mark.parametrize("ridge", [0, 0.1])
def test_lda_invariant_to_scale_and_constant_columns(ridge):
    X, y = load_wine(return_X_y=True)
    rescaled = np.column_stack([X * np.logspace(-60, 60, 13), np.full(len(X), 0.1)])
    outputs = [LDA(ridge=ridge).fit_transform(data, y) for data in (X, rescaled)]
    assert_allclose(*np.abs(outputs), atol=1e-9)


def test_lda_duplicate_columns_have_equal_loadings():
    X, y = load_iris(return_X_y=True)
    components = LDA(ridge=0).fit(X[:, [0, 1, 2, 3, 3]], y).components_
    assert_allclose(components[:, 3], components[:, 4])


def test_lda_collinear_means_keep_requested_shape():
    cross = np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])
    X, y = np.vstack([cross, cross + 5, cross + 10]), np.repeat([0, 1, 2], 4)
    model = LDA(2, ridge=0).fit(X, y)
    assert model.eigenvalues_[1] == 0
    assert_allclose(oracle.compute_within_scatter(model.transform(X), y), np.eye(2), atol=1e-9)


def test_lda_single_class_raises():
    with pytest.raises(ValueError, match="only one class"):
        LDA().fit([[0], [1]], ["a", "a"])
