"""The steps that --device reaches. The CUDA results are tested in tests/gpu."""

import pytest

import separa
from separa._backends import protocol as devices
from separa._engine.kernel_density.index import KernelSumIndex
from separa._engine.neighbor_search.index import NeighborIndex
from separa._engine.rbf.layer import RBFLayer

FIT = ("fit", "wine.csv", "-o", "model")


@pytest.fixture
def gpu(monkeypatch):
    """Mock a GPU that computes on the CPU, and return the CPU classes of the engines it creates."""
    created_classes = []

    def create_mock_class(cpu_class):
        class MockEngine(cpu_class):
            def __init__(self, *args, **kwargs):
                created_classes.append(cpu_class)
                super().__init__(*args, **kwargs)

        return MockEngine

    monkeypatch.setattr(devices, "find_missing_cuda_requirement", lambda: None)
    for cpu_class in (NeighborIndex, KernelSumIndex, RBFLayer):
        # setattr would resolve the lazy import, which needs PyTorch.
        name = f"Cuda{cpu_class.__name__}"
        monkeypatch.setitem(vars(devices), name, create_mock_class(cpu_class))
    return created_classes


@pytest.mark.parametrize(
    "command_line",
    ["fit absent -o model", "evaluate absent", "density absent", "predict absent absent"],
)
def test_missing_gpu_is_reported_before_reading(command_line, run_cli, monkeypatch):
    monkeypatch.setattr(devices, "find_missing_cuda_requirement", lambda: "a card")
    result = run_cli(*command_line.split(), "--device", "cuda")
    assert result.exit_code == 1
    assert "'cuda' needs a card" in result.stderr


def test_device_is_set_on_all_steps_and_overridden_on_load(run_cli, wine, gpu):
    assert run_cli(*FIT, "--edit", "wilson", "--device", "cuda").exit_code == 0
    for device, expected in ((None, "cuda"), ("cpu", "cpu")):
        model = separa.load("model", device=device)
        assert model["project"].device == model["classifier"].classifier_.device == expected


def test_predict_device_overrides_saved_device(run_cli, wine, gpu):
    run_cli(*FIT, "-k", 3)
    expected = run_cli("predict", "model", "wine.csv").stdout
    assert not gpu
    assert run_cli("predict", "model", "wine.csv", "--device", "cuda").stdout == expected
    assert NeighborIndex in gpu


def test_method_without_cuda_support_warns(run_cli, wine, gpu):
    result = run_cli(*FIT, "--classifier", "gaussian", "--project", "lda", "--device", "cuda")
    assert result.exit_code == 0
    assert "GaussianClassifier does not support --device cuda" in result.stderr


def test_load_rejects_unknown_device():
    with pytest.raises(ValueError, match="'cpu' or 'cuda'; got 'gpu'"):
        separa.load("model", device="gpu")
