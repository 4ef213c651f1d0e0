import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn import decomposition
from sklearn.datasets import load_iris

from oracles import scatter as oracle
from separa import LDA, PCA, KLTransform

SQRT_2 = np.sqrt(2)
ORTHOGONAL_MATRICES = ["covariance", "autocorrelation", "within", "between", "total"]


def test_kl_transform_known_values_for_diagonal_classes():
    X = [[-5, -5], [-5, -4], [-4, -5], [-5, -6], [-6, -5], [5, 5], [5, 6], [6, 5], [5, 4], [4, 5]]
    y = np.repeat([1, 2], 5)
    assert_allclose(KLTransform(matrix="autocorrelation").fit(X).eigenvalues_, [50.4, 0.4])
    model = KLTransform(1, matrix="autocorrelation").fit(X)
    assert_allclose(model.components_, [[1 / SQRT_2, 1 / SQRT_2]])
    assert_allclose(SQRT_2 * model.transform(X).ravel(), [-10, -9, -9, -11, -11, 10, 11, 11, 9, 9])
    assert model.truncation_error_ == pytest.approx(0.4)
    assert model.energy_kept_ == pytest.approx(50.4 / 50.8)
    assert_allclose(KLTransform(matrix="fisher", ridge=0).fit(X, y).eigenvalues_, [125])

    # Sw = 0.4 I has tied eigenvalues, so Sb determines the components.
    tied = KLTransform(matrix="within").fit(X, y)
    assert_allclose(tied.eigenvalues_, [0.4, 0.4])
    assert_allclose(SQRT_2 * tied.components_, [[1, 1], [1, -1]])


@pytest.mark.parametrize(
    ("points", "values", "outputs"),
    [([[1, 1], [2, 2]], [5, 0], [1, 2]), ([[2, 2], [1, -1]], [4, 1], [2, 0])],
)
def test_autocorrelation_known_values_for_symmetric_points(points, values, outputs):
    X = np.vstack([points, np.negative(points)])
    assert_allclose(KLTransform(2, matrix="autocorrelation").fit(X).eigenvalues_, values)
    model = KLTransform(1, matrix="autocorrelation").fit(X)
    assert_allclose(model.transform(points).ravel() / SQRT_2, outputs, atol=1e-12)
    assert model.truncation_error_ == pytest.approx(values[1])


def test_within_ranking_and_fisher_known_values():
    deviations = np.array([[1, 1], [-1, -1], [1, -1], [-1, 1]]) * np.sqrt([[5], [5], [2], [2]])
    X, y = np.vstack([deviations + np.array([4, 2]), deviations - [4, 2]]), np.repeat([0, 1], 4)
    assert_allclose(KLTransform(matrix="within").fit(X, y).eigenvalues_, [5, 2])
    fisher = KLTransform(matrix="fisher", ridge=0).fit(X, y)
    assert_allclose(fisher.eigenvalues_, [4.6])
    assert_allclose(fisher.components_, [[0.512878, 0.046625]], atol=1e-6)

    X = np.vstack([deviations + np.array([3, -3]), deviations])
    assert_allclose(KLTransform(matrix="within").fit(X, y).eigenvalues_, [2, 5])
    by_eigenvalue = KLTransform(matrix="within", ranking="eigenvalue")
    assert_allclose(by_eigenvalue.fit(X, y).eigenvalues_, [5, 2])


def test_autocorrelation_does_not_center():
    X = [[10, 1], [10, -1]]
    assert_allclose(KLTransform(1, matrix="autocorrelation").fit(X).components_, [[1, 0]])
    assert_allclose(KLTransform(1).fit(X).components_, [[0, 1]])


@pytest.mark.parametrize("matrix", ORTHOGONAL_MATRICES)
@given(st.integers(4, 12), st.integers(2, 12), st.integers(0, 99))
def test_orthogonal_transform_satisfies_eigen_equations(matrix, n, d, seed):
    X, y = np.random.default_rng(seed).normal(1, size=(n, d)), np.arange(n) % 3
    generator = {
        "autocorrelation": X.T @ X / n,
        "within": oracle.compute_within_scatter(X, y),
        "between": oracle.compute_between_scatter(X, y),
    }.get(matrix, oracle.compute_covariance(X))
    for n_components in (1, None):
        model = KLTransform(n_components, matrix=matrix).fit(X, y)
        T = model.components_
        assert_allclose(T @ T.T, np.eye(len(T)), atol=1e-9)
        assert_allclose(T @ generator, model.eigenvalues_[:, None] * T, atol=1e-9)
        assert_allclose(model.explained_variance_ratio_, model.eigenvalues_ / generator.trace())
        errors = X - model.inverse_transform(model.transform(X))
        assert model.truncation_error_ == pytest.approx((errors**2).sum() / n, abs=1e-9)


@pytest.mark.parametrize("shape", [(50, 6), (6, 50)])
@pytest.mark.parametrize("n_components", [3, 0.5, 0.9])
def test_pca_matches_scikit_learn(rng, shape, n_components):
    X = rng.normal(size=shape)
    model, reference = PCA(n_components).fit(X), decomposition.PCA(n_components).fit(X)
    assert_allclose(model.transform(X), reference.transform(X), atol=1e-10)
    assert_allclose(model.explained_variance_ratio_, reference.explained_variance_ratio_)


def test_pca_large_float32_matches_float64(rng):
    X = (rng.normal(size=(20000, 120)) * 0.9 ** np.arange(120) + 100).astype(np.float32)
    single, double = PCA(5).fit(X), PCA(5).fit(X.astype(float))
    assert_allclose(single.eigenvalues_, double.eigenvalues_, rtol=1e-6)
    assert_allclose(single.components_, double.components_, atol=1e-5)


@pytest.mark.parametrize(("dtype", "offset"), [(float, 0), (float, 1e10), (np.float32, 1e3)])
def test_whitening_outputs_zero_in_null_direction(dtype, offset):
    a = np.linspace(0, 6, 50)
    X = (np.column_stack([a, np.sin(a), a + np.sin(a)]) + offset).astype(dtype)
    model = PCA(whiten=True).fit(X)
    assert_allclose(oracle.compute_covariance(model.transform(X)), np.diag([1, 1, 0]), atol=1e-5)
    assert not model.transform(X + np.eye(50, 3))[:, 2].any()
    assert_allclose(model.inverse_transform(model.transform(X)), X, rtol=0, atol=1e-3)


def test_fisher_matrix_matches_lda_and_has_no_inverse():
    X, y = load_iris(return_X_y=True)
    model = KLTransform(matrix="fisher").fit(X, y)
    assert_allclose(model.components_, LDA().fit(X, y).components_)
    assert not hasattr(model, "inverse_transform")


def test_invalid_arguments_raise():
    X, y = load_iris(return_X_y=True)
    with pytest.raises(ValueError, match="requires y"):
        KLTransform(matrix="within").fit(X)
    with pytest.raises(ValueError, match=r"3 classes.*at most 2"):
        KLTransform(3, matrix="between").fit(X, y)
    with pytest.raises(ValueError, match="expects 2 column"):
        PCA(2).fit(X).inverse_transform(X)
