import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits, load_wine, make_moons
from sklearn.model_selection import train_test_split

from oracles import rbf as naive
from separa import RBFNetworkClassifier

KERNELS = ["gaussian", "exponential", "manhattan"]
TRAINING_METHODS = ["samples", "clustered", "gradient"]


def split_in_half(X, y):
    return train_test_split(X, y, test_size=0.5, stratify=y, random_state=0)


def make_xor(rng, n, d):
    X = rng.normal(size=(n, d))
    return X, X[:, 0] * X[:, 1] > 0


@pytest.mark.parametrize("kernel", KERNELS)
def test_given_centers_get_least_squares_weights(rng, kernel):
    X, y, queries = rng.normal(size=(80, 3)), rng.integers(3, size=80), rng.normal(size=(9, 3))
    centers, widths, weights = rng.normal(size=(6, 3)), rng.uniform(1, 2, 6), rng.random(80)
    weights /= weights.mean()
    model = RBFNetworkClassifier(centers=centers, widths=widths, window=kernel, ridge=0.1)
    model.fit(X, y, weights)
    expected = naive.solve_ridge(
        naive.compute_activations(X, centers, widths, kernel), np.eye(3)[y], 0.1, weights
    )
    outputs = (
        naive.append_ones(naive.compute_activations(queries, centers, widths, kernel)) @ expected
    )
    assert_array_equal(model.centers_, centers)
    assert_allclose(model.outputs(queries), outputs, atol=1e-9)
    assert_array_equal(model.predict(queries), outputs.argmax(axis=1))


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("has_centers", [False, True])
def test_outputs_interpolate_without_ridge(rng, kernel, has_centers):
    X, y = rng.normal(size=(40, 4)), rng.integers(3, size=40)
    centers = X if has_centers else None
    model = RBFNetworkClassifier(centers=centers, widths=0.7, window=kernel, ridge=0)
    assert_allclose(model.fit(X, y).outputs(X), np.eye(3)[y], atol=1e-7)


@pytest.mark.parametrize(
    "options",
    [{}, {"ridge": 0}, {"centers": [[0], [0], [1]]}, {"training": "gradient", "n_centers": 3}],
)
def test_duplicate_centers_are_merged(options):
    model = RBFNetworkClassifier(**options).fit([[0], [0], [1]], ["a", "a", "b"])
    assert len(model.centers_) == 2
    assert list(model.predict([[0], [1]])) == ["a", "b"]


def test_zero_activation_uses_nearest_center_or_rejects():
    model = RBFNetworkClassifier(widths=1.0, window="gaussian").fit([[0], [100]], ["a", "b"])
    assert list(model.predict([[70], [30], [1e6]])) == ["b", "a", "b"]
    assert list(model.set_params(reject_label="?").predict([[70], [99]])) == ["?", "b"]


def test_predict_proba_invariant_to_relabeling_with_conflicting_duplicates(rng):
    y, order = np.arange(45) % 3, rng.permutation(45)
    X = rng.normal(size=(45, 4)) + 2 * np.eye(4)[y] > 0.7
    expected = RBFNetworkClassifier().fit(X, y).predict_proba(X)
    renamed = RBFNetworkClassifier().fit(X[order], -y[order]).predict_proba(X)
    assert_allclose(renamed[:, ::-1], expected, atol=1e-4)


def test_confidence_is_calibrated_on_noisy_binary_features(rng):
    y = np.arange(2300) % 10
    X = (rng.random((10, 7)) < 0.5)[y] ^ (rng.random((2300, 7)) < 0.1)
    model = RBFNetworkClassifier().fit(X[:300], y[:300])
    confidence = model.predict_proba(X[300:]).max(axis=1).mean()
    assert confidence == pytest.approx(model.score(X[300:], y[300:]), abs=0.05)


def test_outputs_match_class_frequencies_of_conflicting_duplicates():
    model = RBFNetworkClassifier(ridge=0, widths=1.0).fit([[0]] * 4 + [[3]], [0, 0, 0, 1, 1])
    assert_allclose(model.outputs([[0], [3]]), [[0.75, 0.25], [0, 1]], atol=0.02)


def test_default_bandwidth_is_rms_distance_to_two_nearest_centers():
    model = RBFNetworkClassifier(centers=[[0], [1], [3], [7]]).fit([[0], [7]], [0, 1])
    assert_allclose(model.widths_**2, [5, 2.5, 6.5, 26])


@pytest.mark.parametrize(("training", "min_accuracy"), [("samples", 0.98), ("clustered", 0.92)])
def test_accuracy_on_digits(training, min_accuracy):
    X, X_test, y, y_test = split_in_half(*load_digits(return_X_y=True))
    assert RBFNetworkClassifier(training=training).fit(X, y).score(X_test, y_test) >= min_accuracy


def test_gradient_training_lowers_initial_error():
    X, y = make_moons(300, noise=0.1, random_state=0)
    ratios = []
    for seed in range(5):  # an initialization may be near a poor local minimum
        initial, refined = (
            RBFNetworkClassifier(training=training, n_centers=4, random_state=seed).fit(X, y)
            for training in ("clustered", "gradient")
        )
        errors = [np.mean((model.outputs(X) - np.eye(2)[y]) ** 2) for model in (initial, refined)]
        ratios.append(errors[1] / errors[0])
        assert not np.allclose(initial.centers_, refined.centers_)
        assert not np.allclose(initial.widths_, refined.widths_)
    assert max(ratios) < 0.6


@pytest.mark.parametrize("as_weights", [False, True])
def test_frequent_row_keeps_class_frequencies_among_rare_rows(as_weights):
    rng = np.random.default_rng(0)
    X = np.unique(rng.random((700, 24)) < 0.3, axis=0).astype(float)
    X, y = np.vstack([X[0], X]), np.r_[0, 1, rng.integers(2, size=len(X) - 1)]
    counts = np.r_[900, 100, np.ones(len(X) - 2, int)]
    model = RBFNetworkClassifier(
        ridge=2e-4, widths=1.0, window="gaussian", scaling="none", metric="fixed", loss="squared"
    )
    if as_weights:
        model.fit(X, y, counts)
    else:  # a second conflicting duplicate marks the data as low-cardinality
        counts[2:4], X[3], y[2:4] = 2, X[2], (0, 1)
        model.fit(X.repeat(counts, axis=0), y.repeat(counts))
    assert_allclose(model.outputs(X[:1]), [[0.9, 0.1]], atol=1e-3)


def test_feature_weights_find_interacting_features(rng):
    X, X_test, y, y_test = split_in_half(*make_xor(rng, 800, 20))
    model = RBFNetworkClassifier().fit(X, y)
    assert set(np.argsort(model.feature_weights_ * model.scales_)[-2:]) == {0, 1}
    assert model.score(X_test, y_test) > 0.92
    assert RBFNetworkClassifier(metric="fixed").fit(X, y).score(X_test, y_test) < 0.8


def test_full_metric_finds_rotated_subspace(rng):
    X, y = make_xor(rng, 1000, 20)
    X, X_test, y, y_test = split_in_half(X @ np.linalg.qr(rng.normal(size=(20, 20)))[0], y)
    model = RBFNetworkClassifier().fit(X, y)
    assert len(model.axes_)
    assert model.score(X_test, y_test) > 0.9


def test_hinge_loss_is_sparse_and_separates_narrow_class(rng):
    X = rng.integers(1, 12, size=(500, 3))
    X, X_test, y, y_test = split_in_half(X, np.sign(X @ [1, 1, -2]))
    model = RBFNetworkClassifier(loss="hinge", metric="fixed").fit(X, y)
    assert len(model.centers_) < 0.6 * len(X)
    assert model.score(X_test, y_test) > 0.98


def test_limited_centers_stay_calibrated_with_small_ridge(rng):
    X = rng.random((3000, 4))
    X, X_test, y, y_test = split_in_half(X, (X[:, :3] > 0.5) @ [1, 2, 4])
    options = {"window": "exponential", "ridge": 1e-4, "scaling": "none", "metric": "fixed"}
    model = RBFNetworkClassifier(n_centers=500, **options).fit(X, y)
    confidence = model.predict_proba(X_test).max(axis=1).mean()
    assert confidence == pytest.approx(model.score(X_test, y_test), abs=0.04)


def test_limited_centers_are_accurate_and_calibrated():
    X, X_test, y, y_test = split_in_half(*make_moons(8000, noise=0.3, random_state=0))
    model = RBFNetworkClassifier(n_centers=60, metric="fixed", window="gaussian").fit(X, y)
    assert len(model.centers_) == 60
    assert model.score(X_test, y_test) > 0.9
    confidence = model.predict_proba(X_test).max(axis=1).mean()
    assert confidence == pytest.approx(model.score(X_test, y_test), abs=0.02)


def test_predict_proba_invariant_to_replicated_rows():
    X, y = make_moons(150, noise=0.3, random_state=0)
    original = RBFNetworkClassifier().fit(X, y)
    replicated = RBFNetworkClassifier().fit(np.tile(X, (3, 1)), np.tile(y, 3))
    assert_allclose(replicated.predict_proba(X + 0.1), original.predict_proba(X + 0.1))


def test_confidence_is_high_on_low_cardinality_data(rng):
    X = rng.integers(2, size=(200, 2))
    model = RBFNetworkClassifier().fit(X, X[:, 0] ^ X[:, 1])
    assert len(model.centers_) == 4
    assert model.predict_proba([[0, 1], [1, 0]])[:, 1].min() > 0.95


@pytest.mark.parametrize("training", TRAINING_METHODS)
def test_predict_proba_invariant_to_row_order_and_relabeling(rng, training):
    X, y = load_wine(return_X_y=True)
    order, model = rng.permutation(len(X)), RBFNetworkClassifier(training=training, max_iter=10)
    expected = model.fit(X, y).predict_proba(X * 1.1)
    model.fit(X[order], np.array(["z", "y", "x"])[y[order]])
    assert_allclose(model.predict_proba(X * 1.1)[:, ::-1], expected, atol=1e-4)


@pytest.mark.parametrize("training", TRAINING_METHODS)
@pytest.mark.parametrize(
    "transform", [lambda X: X + 1.7e9, lambda X: X * 1e200, lambda X: X * 1e-200]
)
def test_accuracy_invariant_to_offset_scale_and_constant_columns(training, transform):
    X, y = make_moons(300, noise=0.1, random_state=0)
    X, X_test, y, y_test = split_in_half(transform(np.column_stack([X, X[:, 0], np.ones(300)])), y)
    model = RBFNetworkClassifier(training=training, max_iter=10).fit(X, y)
    assert model.score(X_test, y_test) > 0.97
    assert_allclose(model.predict_proba(np.full((1, 4), 1e308)).sum(), 1)


@pytest.mark.parametrize("training", TRAINING_METHODS)
def test_fit_accepts_singleton_classes_and_identical_rows(training):
    model = RBFNetworkClassifier(training=training)
    assert_array_equal(model.fit(np.eye(3), [0, 1, 2]).predict(np.eye(3)), [0, 1, 2])
    assert_array_equal(model.fit(np.ones((4, 2)), [0, 1, 1, 1]).predict([[1, 1]]), [1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"training": "given"}, "needs centers"),
        ({"training": "clustered", "centers": [[0, 0]]}, "selects the centers"),
        ({"centers": [[0, 0]], "n_centers": 1}, "not both"),
        ({"centers": [[0, 0, 0]]}, "3 features"),
        ({"centers": [[0, np.nan]]}, "NaN"),
        ({"centers": [[0, 0]], "widths": [1, 2]}, "one for each of 1"),
        ({"centers": [[0, 0]], "widths": [-1]}, "positive"),
        ({"widths": [1, 2]}, "needs centers"),
        ({"widths": 0}, "positive"),
        ({"widths": 1e-200}, r"in \[1e-15, 1e\+15\] after scaling"),
        ({"training": "clustered", "metric": "full"}, "metric='full' needs training='samples'"),
        ({"training": "clustered", "loss": "hinge"}, "needs training"),
        ({"n_centers": 1, "loss": "hinge"}, "a center at each"),
        ({"training": "gradient", "window": "manhattan"}, "needs window"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        RBFNetworkClassifier(**options).fit(np.eye(2), [0, 1])
