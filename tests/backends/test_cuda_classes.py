"""Each engine resolves to its CUDA subclass. PyTorch and Triton are mocked."""

import subprocess
import sys

SCRIPT = """
import sys
from unittest.mock import MagicMock
from separa._backends import protocol
from separa._engine.rbf.layer import RBFLayer
from separa._engine.neighbor_search.index import NeighborIndex
from separa._engine.kernel_density.index import KernelSumIndex

for name in ("torch", "triton", "triton.language"):
    sys.modules[name] = MagicMock()
sys.modules["triton"].language = sys.modules["triton.language"]
sys.modules["triton.language"].constexpr = lambda value: MagicMock(value=value)
protocol.find_missing_cuda_requirement = lambda: None
for cpu_class in (NeighborIndex, KernelSumIndex, RBFLayer):
    cuda_class = protocol.get_device_class(cpu_class, "cuda")
    print(cuda_class.__bases__ == (protocol.CudaPickleMixin, cpu_class))
"""


def test_each_engine_has_a_cuda_subclass():
    assert subprocess.check_output([sys.executable, "-c", SCRIPT]).split() == [b"True"] * 3
