import numpy as np
import pytest
from sklearn.datasets import load_wine

from separa import PCASelector

METHODS = ["pfa", "b4", "b2", "iterated_b2"]


def compute_loadings(X):
    """Compute the absolute loadings, one row per component, by descending eigenvalue."""
    return np.abs(np.linalg.eigh(np.corrcoef(X.T))[1].T[::-1])


def test_b4_and_b2_match_definitions():
    X = load_wine().data
    b4_features, b2_features, iterated = [], list(range(13)), list(range(13))
    for component in compute_loadings(X)[:5]:
        b4_features.append(max(set(range(13)) - set(b4_features), key=component.__getitem__))
    for component in compute_loadings(X)[:4:-1]:
        b2_features.remove(max(b2_features, key=component.__getitem__))
        iterated.pop(compute_loadings(X[:, iterated])[-1].argmax())
    assert PCASelector(5, method="b4").fit(X).selected_.tolist() == b4_features
    assert sorted(PCASelector(5, method="b2").fit(X).selected_) == b2_features
    assert sorted(PCASelector(5, method="iterated_b2").fit(X).selected_) == iterated


@pytest.mark.parametrize(
    "selector",
    [PCASelector(4, similarity=name) for name in ("euclidean", "cosine", "correlation")]
    + [PCASelector(), PCASelector(4, method="iterated_b2")],
    ids=repr,
)
def test_selector_keeps_one_feature_per_signal(make_redundant_data, selector):
    for seed in range(10):
        assert sorted(selector.fit(make_redundant_data(seed)[0]).selected_ // 3) == [0, 1, 2, 3]


def test_key_features_have_largest_loadings():
    X = load_wine(as_frame=True).data
    selector = PCASelector().fit(X)
    values = np.linalg.eigvalsh(X.corr())[::-1]
    assert values[:7].sum() < 0.9 * 13 < values[:8].sum()
    assert selector.eigenvalues_ == pytest.approx(values[:8])
    expected = X.columns.to_numpy()[np.argsort(-compute_loadings(X.to_numpy())[:8])[:, :2]]
    assert (selector.key_features(2) == expected).all()


@pytest.mark.parametrize("method", METHODS)
def test_selected_features_linearly_independent_on_wide_data(rng, method):
    X = rng.standard_normal((15, 400))
    for n_features in (6, 30):
        X_selected = PCASelector(n_features, method=method).fit_transform(X)
        assert X_selected.shape[1] == n_features
        assert np.linalg.matrix_rank(X_selected - X_selected.mean(axis=0)) == min(n_features, 14)
