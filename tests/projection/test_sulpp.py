import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_breast_cancer, load_iris, load_wine
from sklearn.neighbors import KNeighborsClassifier, NearestCentroid
from sklearn.preprocessing import normalize, scale

from oracles import projection as oracle
from oracles.scatter import compute_covariance
from separa import LDA, LPP, SULPP


@pytest.fixture(params=[(60, 8), (15, 40)], ids=["tall", "wide"])
def data(request, rng):
    n, d = request.param
    y = np.arange(n) % 3
    return rng.normal(size=(n, d)) + rng.normal(size=(3, d))[y], y


def test_sulpp_matches_lagrange_multiplier_solution(data):
    X, y = data
    values, components = oracle.fit_sulpp(X, oracle.build_graph(X, 4, y), 8)
    model = SULPP(8, 4, scaling="degree").fit(X, y)
    assert_allclose(model.eigenvalues_, values, rtol=1e-9)
    assert_allclose(model.components_, components, atol=1e-10)
    assert_allclose(
        SULPP(8, 4).fit(X, y).components_, components / np.sqrt(values)[:, None], atol=1e-9
    )


def test_lpp_matches_generalized_eigenproblem(data):
    X, _ = data
    values, components = oracle.fit_lpp(X, oracle.build_graph(X, 4), 5)
    model = LPP(5, 4, scaling="degree").fit(X)
    assert_allclose(model.eigenvalues_, values, rtol=1e-9)
    assert_allclose(model.components_, components, atol=1e-10)


def test_sulpp_matches_oracle_with_multiple_row_blocks(rng):
    X, y = rng.normal(size=(2100, 70)), np.arange(2100) % 3
    W = SULPP().neighbor_graph(X, y).similarity.toarray()
    assert_allclose(SULPP(1).fit(X, y).eigenvalues_, oracle.fit_lpp(X, W, 1)[0])


def test_sulpp_known_eigenvalues_on_wine():
    X, y = load_wine(return_X_y=True)
    model = SULPP().fit(scale(X), y)
    assert model.n_components_ == 10
    assert_allclose(model.eigenvalues_[:4], [0.058155, 0.130010, 0.551120, 0.627498], atol=1e-6)


def test_sulpp_outputs_uncorrelated_with_mixed_scales():
    X, y = load_breast_cancer(return_X_y=True)
    model = SULPP(30).fit(X, y)
    assert_allclose(compute_covariance(scale(model.transform(X))), np.eye(30), atol=1e-6)
    assert (np.diff(model.eigenvalues_) >= 0).all()


def test_sulpp_first_component_matches_lpp_on_same_graph(data):
    X, y = data
    lpp = LPP(1).fit(X, graph=SULPP().neighbor_graph(X, y))
    assert_allclose(SULPP().fit(X, y).components_[:1], lpp.components_)


def test_sulpp_class_graph_matches_lda():
    X, y = load_wine(return_X_y=True)
    model = SULPP(2, ridge=0).fit(scale(X), y, graph=(y[:, None] == y) / np.bincount(y)[y])
    lda = LDA(ridge=0).fit(scale(X), y)
    assert_allclose(normalize(model.components_), normalize(lda.components_))
    assert_allclose(model.eigenvalues_, 1 / (1 + lda.eigenvalues_))


@pytest.mark.parametrize(
    ("rule", "reference"), [("neighbor", KNeighborsClassifier(1)), ("mean", NearestCentroid())]
)
def test_predict_matches_minimum_distance_classifier(rng, rule, reference):
    X, y = load_iris(return_X_y=True)
    y, queries = np.array(["c", "a", "b"])[y], X + rng.normal(size=X.shape)
    model = SULPP(rule=rule).fit(X, y)
    expected = reference.fit(model.transform(X), y).predict(model.transform(queries))
    assert_array_equal(model.predict(queries), expected)


def test_sulpp_degenerate_problems_raise(rng):
    with pytest.raises(ValueError, match="all equal"):
        SULPP().fit(np.ones((4, 2)), [0, 0, 1, 1])
    X, y = rng.normal(size=(6, 9)), np.arange(6) % 2
    with pytest.raises(ValueError, match="positive ridge"):
        SULPP(ridge=0).fit(X, y)
    assert SULPP(ridge=0, scaling="degree").fit(X, y).eigenvalues_[0] < 1e-12


def test_predict_votes_among_tied_prototypes():
    assert SULPP().fit([[0], [0], [0], [5], [6]], list("abbaa")).predict([[0.1]]) == ["b"]
