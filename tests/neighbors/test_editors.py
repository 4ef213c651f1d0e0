import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from imblearn.pipeline import make_pipeline
from imblearn.under_sampling import EditedNearestNeighbours
from scipy.spatial.distance import cdist
from sklearn.model_selection import GridSearchCV

from oracles.editing import condense_hart, edit_wilson
from separa import HartCondenser, KNNClassifier, VoronoiEditor, WilsonEditor

EDITORS = [HartCondenser, VoronoiEditor, WilsonEditor]
SCIPY_METRICS = {
    "euclidean": {},
    "manhattan": {"metric": "cityblock"},
    "chebyshev": {"metric": "chebyshev"},
    "minkowski": {"metric": "minkowski", "p": 3},
    "mahalanobis": {"metric": "mahalanobis"},
    "angle": {"metric": "cosine"},
}


def make_overlapping_classes(rng, n=300, n_classes=2):
    y = rng.integers(0, n_classes, n)
    return rng.standard_normal((n, 3)) + y[:, None], y


@pytest.mark.parametrize("metric", SCIPY_METRICS)
@pytest.mark.parametrize("k", [1, 4])
def test_wilson_matches_oracle(rng, metric, k):
    X, y = make_overlapping_classes(rng, n_classes=3)
    actual = WilsonEditor(k, metric=metric, p=3).fit(X, y).sample_indices_
    assert actual.tolist() == edit_wilson(cdist(X, X, **SCIPY_METRICS[metric]), y, k)


def test_wilson_matches_imbalanced_learn(rng):
    X, y = make_overlapping_classes(rng)
    baseline = EditedNearestNeighbours(sampling_strategy="all", kind_sel="mode")
    baseline.fit_resample(X, y)
    np.testing.assert_array_equal(
        WilsonEditor().fit(X, y).sample_indices_, np.sort(baseline.sample_indices_)
    )


@pytest.mark.parametrize("metric", ["euclidean", "hamming"])
def test_wilson_invariant_to_row_order_and_relabeling(rng, metric):
    X, y, order = rng.random((200, 7)) < 0.5, rng.integers(0, 3, 200), rng.permutation(200)
    editor = WilsonEditor(2, metric=metric)
    expected = editor.fit(X, y).sample_indices_.tolist()
    renamed = np.array(["z", "a", "m"])[y]
    assert sorted(order[editor.fit(X[order], renamed[order]).sample_indices_]) == expected


def test_wilson_reports_removed_class_and_empty_result():
    X = np.arange(6.0)[:, None]
    with pytest.warns(UserWarning, match="every sample of 1 class.*'rare'"):
        WilsonEditor().fit(X, ["a", "a", "rare", "a", "a", "a"])
    with pytest.raises(ValueError, match="none would be kept"):
        WilsonEditor(1).fit(X, [0, 1] * 3)
    with pytest.raises(ValueError, match="got n_neighbors=6, n_samples = 6"):
        WilsonEditor(6).fit(X, [0, 1] * 3)


@pytest.mark.parametrize("metric", SCIPY_METRICS)
def test_hart_matches_oracle(rng, metric):
    X, y = make_overlapping_classes(rng, 700, 3)
    actual = HartCondenser(metric=metric, p=3).fit(X, y).sample_indices_
    assert actual.tolist() == condense_hart(cdist(X, X, **SCIPY_METRICS[metric]), y, range(700))


def test_hart_matches_oracle_with_ties_in_batch_search(rng):
    X = rng.integers(6, size=(2500, 5)).astype(np.float32)
    y = (X.sum(axis=1) + (rng.random(2500) < 0.05)) // 4
    actual = HartCondenser().fit(X, y).sample_indices_
    assert actual.tolist() == condense_hart(cdist(X, X), y, range(2500))


def test_hart_matches_oracle_with_ties_and_shuffling(rng):
    X = rng.random((700, 12)) < 0.5
    y = X[:, :3].sum(axis=1) + (rng.random(700) < 0.02)
    actual = HartCondenser(metric="hamming", random_state=4).fit(X, y).sample_indices_
    order = np.random.RandomState(4).permutation(700)
    assert actual.tolist() == condense_hart(cdist(X, X, "hamming"), y, order)


def test_hart_has_zero_training_error(rng):
    X, y = make_overlapping_classes(rng)
    condensed = HartCondenser().fit_resample(X, y)
    assert len(condensed[1]) < 200
    assert KNNClassifier(1).fit(*condensed).score(X, y) == 1


@given(st.integers(0, 10**6), st.integers(1, 4), st.integers(2, 600))
def test_hart_preserves_training_predictions(seed, d, n):
    rng = np.random.default_rng(seed)
    X = rng.integers(0, 6, (n, d)).astype(np.float32)
    y = (X[:, 0] + (rng.random(n) < 0.1) > 3).astype(int)
    y[:2] = 0, 1
    condensed = KNNClassifier(1).fit(*HartCondenser().fit_resample(X, y))
    full = KNNClassifier(1).fit(X, y)
    np.testing.assert_allclose(condensed.predict_proba(X), full.predict_proba(X), atol=1e-12)


def test_hart_keeps_one_sample_for_single_class(rng):
    assert HartCondenser().fit(rng.random((9, 2)), ["a"] * 9).sample_indices_.tolist() == [0]


@pytest.mark.parametrize("editor", EDITORS)
def test_fit_resample_preserves_input_types(rng, editor):
    X, y = make_overlapping_classes(rng)
    frame = pd.DataFrame(X, columns=list("abc"), index=np.arange(300)[::-1] * 2)
    frame = frame.assign(b=(frame.b * 100).astype(np.int16), c=frame.c.astype(np.float32))
    labels = pd.Series(np.array(["no", "yes"])[y], frame.index, "category", "answer")
    fitted = editor()
    X_kept, y_kept = fitted.fit_resample(frame, labels)
    kept = fitted.sample_indices_
    assert 0 < len(kept) < 300
    pd.testing.assert_frame_equal(X_kept, frame.iloc[kept])
    pd.testing.assert_series_equal(y_kept, labels.iloc[kept])
    assert editor().fit_resample(frame.to_numpy().tolist(), list(labels)) == (
        X_kept.to_numpy().tolist(),
        list(y_kept),
    )
    assert editor().fit_resample(np.asfortranarray(X, np.float32), y)[0].dtype == np.float32


@pytest.mark.parametrize("editor", EDITORS)
def test_editor_works_in_imbalanced_learn_pipeline(rng, editor):
    X, y = make_overlapping_classes(rng)
    pipeline = make_pipeline(editor(), KNNClassifier(1))
    grid = {f"{editor.__name__.lower()}__metric": ["euclidean", "mahalanobis"]}
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(X, y)
    expected = KNNClassifier(1).fit(*search.best_estimator_[0].fit_resample(X, y))
    np.testing.assert_array_equal(search.predict(X + 0.1), expected.predict(X + 0.1))


@pytest.mark.parametrize("editor", EDITORS)
def test_hamming_rejects_non_binary_input(editor):
    with pytest.raises(ValueError, match="needs 0s and 1s"):
        editor(metric="hamming").fit([[0], [1], [2], [1]], [0, 0, 1, 1])
