import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_iris
from sklearn.model_selection import cross_val_score
from sklearn.naive_bayes import GaussianNB

from oracles import selection as oracle
from oracles.scatter import compute_between_scatter, compute_within_scatter
from separa import separability
from separa.selection.criteria.registry import CRITERIA

DISTANCES = ["mahalanobis", "chernoff", "bhattacharyya", "divergence"]
UNBOUNDED_CRITERIA = [name for name in CRITERIA if name != "j3"]
SCALE_INVARIANT_CRITERIA = [name for name in CRITERIA if name not in ("j1", "j4")]
OPTIONS = {"n_bins": 3, "n_neighbors": 3, "s": 0.3}


def test_separability_matches_closed_form():
    X, y = np.array([[-1.0], [1], [0], [4]]), [0, 0, 1, 1]  # N(0, 1) against N(2, 4)
    assert separability(X, y, "bhattacharyya") == pytest.approx(0.311572, abs=1e-6)
    assert separability(X, y, "chernoff", s=0.3) == pytest.approx(0.334035, abs=1e-6)
    assert separability(X, y, "divergence") == pytest.approx(3.625)
    X, y = load_iris(return_X_y=True)
    assert separability(X, y) == pytest.approx(32.477320, abs=1e-6)
    assert separability(X, y, "j5") == pytest.approx(3.753370, abs=1e-6)


@pytest.mark.parametrize("name", CRITERIA)
@pytest.mark.parametrize(("c", "multiclass"), [(2, "sum"), (4, "sum"), (4, "min")])
def test_separability_matches_oracle(make_classes, name, c, multiclass):
    X, y = make_classes(d=c - 1 if name == "j3" else 5, c=c)
    expected = oracle.compute_criterion(name, X, y, 0.3, multiclass)
    value = separability(X, y, name, multiclass=multiclass, **OPTIONS)
    assert value == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize("name", UNBOUNDED_CRITERIA)
def test_pairwise_matrix_matches_two_class_values(make_classes, name):
    X, y = make_classes()
    matrix = separability(X, np.array(list("abc"))[y], name, pairwise=True, **OPTIONS)
    expected = oracle.compute_criterion(name, X[y != 1], y[y != 1], 0.3)
    if name == "mahalanobis":
        expected = oracle.compute_class_distance(
            name, X[y == 0], X[y == 2], compute_within_scatter(X, y), None
        )
    assert matrix[0, 2] == matrix[2, 0] == pytest.approx(expected)
    assert not matrix.diagonal().any()


@pytest.mark.parametrize("name", SCALE_INVARIANT_CRITERIA)
def test_separability_invariant_to_scale_offset_and_row_order(make_classes, rng, name):
    X, y = make_classes(d=2 if name == "j3" else 5)
    X, order = X.round(), rng.permutation(len(X))
    transformed = (X + 1e9)[order] * 2.0 ** rng.integers(-300, 300, X.shape[1])
    expected = separability(X, y, name)
    assert separability(transformed, y[order], name) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("name", [*DISTANCES, "j5"])
def test_determinants_do_not_underflow(make_classes, name):
    X, y = make_classes(n=600, d=100, c=2)
    assert separability(X * 1e-8, y, name) == pytest.approx(
        oracle.compute_criterion(name, X, y), rel=1e-6
    )


@pytest.mark.parametrize("name", ["j2", "j5", *DISTANCES])
def test_separability_invariant_to_constant_and_collinear_columns(make_classes, name):
    X, y = make_classes()
    padded = np.c_[X, np.full(len(X), 7.0), -3 * X[:, 0], X[:, 1] + X[:, 2]]
    assert separability(padded, y, name) == pytest.approx(separability(X, y, name), rel=1e-3)


@pytest.mark.parametrize("name", UNBOUNDED_CRITERIA)
def test_separability_finite_on_degenerate_data(rng, name):
    y = np.r_[np.arange(11) % 2, 2]  # class 2 has one sample
    for X in (rng.random((12, 40)), rng.random((12, 20_000)), np.ones((12, 3)), np.c_[y, y]):
        if name != "entropy" or X.shape[1] < 100:
            assert np.isfinite(separability(X, y, name))


@pytest.mark.parametrize("name", ["j2", "j4", "j5", *DISTANCES])
def test_perfect_feature_scores_above_strong_feature(rng, name):
    y = np.arange(40) % 2
    strong = y + 0.01 * rng.standard_normal(40)
    assert separability(y[:, None], y, name) > separability(strong[:, None], y, name)


def test_ridge_on_wide_data_matches_full_matrices(rng):
    X, y = rng.standard_normal((20, 300)), np.arange(20) % 3
    Sw = compute_within_scatter(X, y)
    expected = np.trace(
        np.linalg.solve(Sw + 0.1 * np.diag(Sw.diagonal()), compute_between_scatter(X, y))
    )
    assert separability(X, y, ridge=0.1) == pytest.approx(expected)


@pytest.mark.parametrize("name", UNBOUNDED_CRITERIA)
def test_monotone_flag_matches_behavior(make_classes, name):
    decreases = False
    for seed in range(4):
        X, y = make_classes(seed=seed)
        values = [separability(X[:, :size], y, name) for size in range(1, 7)]
        decreases |= bool((np.diff(values) < -1e-9).any())
    assert CRITERIA[name].monotone != decreases


@pytest.mark.parametrize("name", CRITERIA)
def test_additive_flag_matches_behavior(rng, name):
    # In each class, the samples form a Cartesian grid, so the features are independent.
    grids = [np.meshgrid(*rng.normal(rng.normal(0, 1, (2, 1)), 1, (2, 6))) for _ in range(3)]
    X, y = np.vstack([np.c_[a.ravel(), b.ravel()] for a, b in grids]), np.repeat([0, 1, 2], 36)
    parts = separability(X[:, :1], y, name) + separability(X[:, 1:], y, name)
    assert CRITERIA[name].additive == (separability(X, y, name) == pytest.approx(parts))


@given(
    st.integers(0, 10**6), st.integers(4, 40), st.integers(1, 4), st.integers(1, 7), st.booleans()
)
def test_knn_matches_oracle_with_ties_and_groups(seed, n, d, k, grouped):
    rng = np.random.default_rng(seed)
    X, y = rng.integers(0, 4, (n, d)) / 10, rng.permutation(n) % 3
    groups = np.arange(n) // 2 if grouped else None
    k = min(k, n - 1)
    value = separability(X, y, "knn", n_neighbors=k, standardize=False, groups=groups)
    assert value == pytest.approx(oracle.compute_loo_accuracy(X, y, k, groups), abs=1e-7)


def test_criterion_accepts_classifier_and_function(make_classes):
    X, y = make_classes()
    expected = cross_val_score(GaussianNB(), X, y, cv=3).mean()
    assert separability(X, y, GaussianNB(), cv=3) == pytest.approx(expected)
    assert separability(X, y + 5, lambda X, y: X.shape[1] * y.max()) == 42


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"criterion": "j3"}, "undefined beyond 2 feature"),
        ({"criterion": "j6"}, "criterion must be 'j1'"),
        ({"criterion": GaussianNB}, "criterion must be"),
        ({"criterion": lambda X, y: np.nan}, "one finite number"),
        ({"s": 1}, "s must be"),
        ({"groups": [1, 2]}, "one for each of 90"),
        ({"y": np.zeros(90)}, "two classes"),
    ],
)
def test_invalid_arguments_raise(make_classes, arguments, message):
    X, y = make_classes()
    with pytest.raises(ValueError, match=message):
        separability(**{"X": X, "y": y} | arguments)
