"""Requesting a GPU that is unavailable. PyTorch and Triton are mocked."""

from types import SimpleNamespace

import numpy as np
import pytest

import separa
from separa._backends import protocol as devices

X, Y = np.random.default_rng(0).normal(size=(12, 2)), np.arange(12) % 2
DEVICE_ESTIMATORS = [
    "NearestNeighbors",
    "KNNClassifier",
    "KNNDensity",
    "ParzenDensity",
    "ParzenClassifier",
    "PNNClassifier",
    "RCEClassifier",
    "RBFNetworkClassifier",
    "LPP",
    "SULPP",
]


def mock_torch(cuda="13.0", available=True, capability=(9, 0)):
    gpu = SimpleNamespace(
        is_available=lambda: available,
        get_device_capability=lambda: capability,
        get_device_name=lambda: "Tesla T4",
    )
    return SimpleNamespace(__version__="2.11", version=SimpleNamespace(cuda=cuda), cuda=gpu)


@pytest.fixture
def patch_modules(monkeypatch):
    def patch_imports(torch, triton="present"):
        def import_module(name):
            if (module := {"torch": torch, "triton": triton}[name]) is None:
                raise ImportError(f"No module named {name!r}")
            return module

        monkeypatch.setattr(devices, "import_module", import_module)

    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(
        devices, "find_missing_cuda_requirement", devices.find_missing_cuda_requirement.__wrapped__
    )
    return patch_imports


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ((None,), r'PyTorch.*pip install "\.\[gpu\]"'),
        ((mock_torch(), None), r'Triton.*pip install "\.\[gpu\]"'),
        ((mock_torch(cuda=None),), "a CUDA build of PyTorch"),
        ((mock_torch(available=False),), "an NVIDIA GPU"),
        ((mock_torch(capability=(7, 5)),), "8.0 or later, which the Tesla T4 lacks"),
    ],
)
def test_check_device_names_the_missing_requirement(patch_modules, modules, message):
    patch_modules(*modules)
    with pytest.raises(ValueError, match=message):
        devices.check_device("cuda")


def test_recent_gpu_satisfies_all_requirements(patch_modules):
    patch_modules(mock_torch())
    assert devices.find_missing_cuda_requirement() is None


@pytest.mark.parametrize("name", DEVICE_ESTIMATORS)
def test_fit_raises_without_a_gpu(patch_modules, name):
    patch_modules(None)
    with pytest.raises(ValueError, match="'cuda' needs PyTorch"):
        getattr(separa, name)(device="cuda").fit(X, Y)


@pytest.mark.parametrize("metric", ["manhattan", "chebyshev", "minkowski", "hamming"])
def test_unsupported_gpu_metric_raises(patch_modules, metric):
    patch_modules(mock_torch())
    with pytest.raises(ValueError, match=f"GPU does not support metric='{metric}'"):
        separa.NearestNeighbors(metric=metric, p=3, device="cuda").fit(X > 0)


def test_cpu_device_skips_gpu_detection(monkeypatch):
    monkeypatch.setattr(devices, "find_missing_cuda_requirement", pytest.fail)
    assert separa.KNNClassifier(1).fit(X, Y).score(X, Y) == 1
