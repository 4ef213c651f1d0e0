"""Every estimator with a device matches the CPU's results, and needs no GPU once it is fitted."""

import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from classifiers import test_knn, test_rce
from sklearn.base import clone
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import separa
from separa._backends import protocol

MODELS = [
    (separa.NearestNeighbors(3, metric="mahalanobis"), "kneighbors"),
    (separa.KNNClassifier(4, metric="angle"), "predict_proba"),
    (separa.KNNDensity(5), "score_samples"),
    (separa.ParzenDensity(bandwidth="scott"), "score_samples"),
    (separa.ParzenClassifier(bandwidth=4, window="epanechnikov"), "predict_proba"),
    (separa.PNNClassifier(sigma=0.5), "predict_proba"),
    (separa.RCEClassifier(), "predict_proba"),
    (separa.RBFNetworkClassifier(training="clustered", n_centers=5), "outputs"),
    (separa.LPP(2, 4), "transform"),
    (separa.SULPP(2, 4), "transform"),
]
parametrize_models = pytest.mark.parametrize(
    ("model", "method"), MODELS, ids=[type(model).__name__ for model, _ in MODELS]
)


class DeviceCheckMode(TorchFunctionMode):
    """A mode that rejects operations that work only if the device is the host."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        options, name = options or {}, function.__name__
        inputs = tree_leaves([arguments, options])
        result = function(*arguments, **options)
        if isinstance(result, torch.Tensor) and not any(map(torch.is_tensor, inputs)):
            assert "device" in options, f"{name} creates a tensor on the host"
        assert name == "tensor" or not any(isinstance(value, np.ndarray) for value in inputs)
        assert name != "__array__", "NumPy cannot read a tensor that is on the GPU"
        return result


@pytest.fixture
def data(rng):
    y = np.arange(45) % 3
    return rng.normal(size=(45, 7)) + y[:, None], y, rng.normal(size=(9, 7)) + 1


@parametrize_models
def test_results_match_cpu_and_model_loads_without_gpu(
    model, method, data, launch_counts, tmp_path, monkeypatch
):
    X, y, queries = data
    expected = getattr(clone(model).fit(X, y), method)(queries)
    with DeviceCheckMode():
        fitted = clone(model).set_params(device="cuda").fit(X, y)
        np.testing.assert_allclose(getattr(fitted, method)(queries), expected, atol=1e-8)

    separa.save(fitted, tmp_path / "model")
    pickled, n_launches = pickle.dumps(fitted), launch_counts.total()
    monkeypatch.setattr(protocol, "find_missing_cuda_requirement", lambda: "a GPU")
    for loaded in (separa.load(tmp_path / "model"), pickle.loads(pickled)):
        np.testing.assert_allclose(getattr(loaded, method)(queries), expected, atol=1e-8)
    assert launch_counts.total() == n_launches


def test_loaded_model_uses_gpu(data, launch_counts, tmp_path):
    X, y, queries = data
    fitted = separa.KNNClassifier(1, device="cuda").fit(X, y)
    separa.save(fitted, tmp_path / "model")
    for loaded in (separa.load(tmp_path / "model"), pickle.loads(pickle.dumps(fitted))):
        launch_counts.clear()
        loaded.predict(queries)
        assert launch_counts


def test_concurrent_predictions_match_cpu(data, launch_counts):
    X, y, queries = data
    model = separa.KNNClassifier(3, device="cuda").fit(X, y)
    with ThreadPoolExecutor(3) as pool:
        parts = list(pool.map(model.predict_proba, np.split(queries, 3)))
    expected = separa.KNNClassifier(3).fit(X, y).predict_proba(queries)
    np.testing.assert_array_equal(np.vstack(parts), expected)


def test_deleting_model_frees_shards_without_garbage_collection(data, launch_counts):
    model = separa.NearestNeighbors(device="cuda").fit(data[0])
    model.kneighbors(data[2])
    (shard,) = model._index._candidate_filter._shards._cached.values()
    cache_reference = weakref.ref(model._index._candidate_filter._shards)
    gc.disable()
    try:
        del model, shard
        assert cache_reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(("k", "weighted"), [(1, False), (7, True)])
def test_knn_posteriors_match_exact_arithmetic(patch_device, k, weighted):
    patch_device(test_knn, "KNNClassifier")
    test_knn.test_predict_proba_matches_exact_arithmetic.hypothesis.inner_test(
        0, k, weighted, weighted
    )


def test_rce_matches_definition(patch_device, rng):
    patch_device(test_rce, "RCEClassifier")
    X, queries = np.split(rng.integers(14, size=(110, 2)) + 1.7e9, [70])
    y = (X[:, 0] - 1.7e9 + 2 * rng.normal(size=70)) > 7
    queries += np.linspace(0, 3, 40)[:, None]
    _, statuses = test_rce.assert_matches_oracle(X, y, queries, max_radius=3)
    assert statuses == {"sure", "conflict", "uncovered"}
