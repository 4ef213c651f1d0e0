"""The backend protocol, its in-memory implementation, and the choice of a backend.

Four operations depend on where the data is: neighbor search, kernel sums, the RBF layer and
scatter. `LocalBackend` runs them on arrays, with the CPU engines or their CUDA subclasses, and
`DaskBackend` on partitions. PyTorch and Triton are imported only for ``device="cuda"``.
"""

import os
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, Literal, Protocol

from separa._backends.dask.arrays import PartitionedArray
from separa._engine.scatter.statistics import CovarianceType, Scatter, compute_scatter
from separa._runtime.arguments import format_argument
from separa._runtime.arrays import FloatArray, IntArray
lazy from separa._backends.cuda.kernel_density import CudaKernelSumIndex
lazy from separa._backends.cuda.neighbor_search import CudaNeighborIndex
lazy from separa._backends.cuda.rbf_layer import CudaRBFLayer
lazy from separa._backends.dask.backend import DaskBackend
lazy from separa._engine.kernel_density.index import KernelSumIndex
lazy from separa._engine.neighbor_search.index import NeighborIndex, NeighborSearch
lazy from separa._engine.neighbor_search.radius_coverage import RadiusCoverage
lazy from separa._engine.rbf.layer import RBFLayer

DEVICES = ("cpu", "cuda")
_MIN_COMPUTE_CAPABILITY = (8, 0)

# What `fit` needs from its first pass over Dask input: a type of scatter; "single", the pooled
# scatter in the input's own precision; "references", the rows persisted on the workers; or "rows",
# only their validation.
DaskRequirement = CovarianceType | Literal["single", "references", "rows"]


class KernelSums(Protocol):
    """The queries of a `KernelSumIndex` that every backend supports."""

    def compute_log_densities(self, queries: FloatArray) -> FloatArray:
        """Return the log densities, of shape (n_queries, 1)."""

    def compute_posteriors(self, queries: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the posteriors, of shape (n_queries, 1, n_classes), and their log normalizers."""


class CoverageVotes(Protocol):
    """The query of a `RadiusCoverage` that every backend supports."""

    def compute_votes(self, queries: FloatArray) -> tuple[FloatArray, IntArray]:
        """Return each class's fraction of the covering balls, and the number of such classes."""


class Backend[Rows](Protocol):
    """The operations on data of type ``Rows``, an array or a `PartitionedArray`."""

    def create_neighbor_index(self, references: Rows, power: float) -> NeighborSearch:
        """Index ``references`` under the Minkowski distance of this ``power``."""

    def create_radius_coverage(
        self, index: NeighborSearch, radii: Rows, labels: Rows, n_classes: int
    ) -> CoverageVotes:
        """Put a ball around each reference of a neighbor index from this backend."""

    def create_kernel_sum_index(
        self,
        X: Rows,
        bandwidths: FloatArray,
        kernel: str,
        weights: Rows | None,
        labels: Rows | None,
        n_classes: int,
    ) -> KernelSums:
        """Center a kernel on each row of X. ``weights`` must be positive."""

    def create_rbf_layer(
        self, centers: FloatArray, kernel: str, bandwidths: FloatArray
    ) -> RBFLayer:
        """Create a layer of radial basis functions. Its centers are always in memory."""

    def compute_scatter(
        self,
        X: Rows,
        y_encoded: Rows | None = None,
        n_classes: int | None = None,
        /,
        *,
        weights: Rows | None = None,
        covariance_type: CovarianceType = "pooled",
        allow_float32: bool = False,
    ) -> Scatter:
        """Compute the class counts, means and centered scatter of X."""


@dataclass(frozen=True)
class LocalBackend:
    """The `Backend` for arrays in memory. Scatter is computed on the CPU for either device."""

    device: str = "cpu"

    compute_scatter = staticmethod(compute_scatter)

    def create_neighbor_index(self, references: FloatArray, power: float) -> NeighborIndex:
        return get_device_class(NeighborIndex, self.device)(references, power)

    def create_radius_coverage(
        self, index: NeighborSearch, radii: FloatArray, labels: IntArray, n_classes: int
    ) -> RadiusCoverage:
        assert isinstance(index, NeighborIndex)
        return RadiusCoverage(index, radii, labels, n_classes)

    def create_kernel_sum_index(
        self,
        X: FloatArray,
        bandwidths: FloatArray,
        kernel: str,
        weights: FloatArray | None,
        labels: IntArray | None,
        n_classes: int,
    ) -> KernelSumIndex:
        index_class = get_device_class(KernelSumIndex, self.device)
        return index_class(X, bandwidths, kernel, weights, labels, n_classes)

    def create_rbf_layer(
        self, centers: FloatArray, kernel: str, bandwidths: FloatArray
    ) -> RBFLayer:
        return get_device_class(RBFLayer, self.device)(centers, kernel, bandwidths)


def select_backend(X: object = None, device: str = "cpu") -> Backend[Any]:
    """Return the Dask backend if X is partitioned, and otherwise the backend of ``device``."""
    return DaskBackend() if isinstance(X, PartitionedArray) else LocalBackend(device)


def get_device_class[Engine](cpu_class: type[Engine], device: str) -> type[Engine]:
    """Return the subclass of ``cpu_class`` that runs on ``device``.

    Without a GPU, return ``cpu_class``, so that a model fitted on one still loads and predicts.
    """
    if device == "cpu" or find_missing_cuda_requirement():
        return cpu_class
    return _get_cuda_class(cpu_class)


def _get_cuda_class(cpu_class: type) -> type:
    cuda_classes = CudaNeighborIndex, CudaKernelSumIndex, CudaRBFLayer
    return next(cls for cls in cuda_classes if issubclass(cls, cpu_class))


class CudaPickleMixin:
    """A mixin that pickles a CUDA engine so that it unpickles as the CPU engine without a GPU."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_cuda_engine, tuple(super().__reduce__())


def _unpickle_cuda_engine[Engine](cpu_class: type[Engine], arguments: tuple[Any, ...]) -> Engine:
    return get_device_class(cpu_class, "cuda")(*arguments)


def check_device(device: str) -> None:
    """Raise ValueError, naming the missing requirement, unless ``device`` can be used."""
    if device == "cuda" and (missing := find_missing_cuda_requirement()):
        fallback = format_argument("device", "cpu")
        raise ValueError(f"The device 'cuda' needs {missing}. Otherwise use {fallback}.")


def is_triton_interpreted() -> bool:
    """Test whether Triton's interpreter replaces the GPU, as it does in tests."""
    return os.environ.get("TRITON_INTERPRET") == "1"


@cache
def find_missing_cuda_requirement() -> str | None:
    """Describe the first CUDA requirement that this machine lacks, with a hint; None if none."""
    for module, name in (("torch", "PyTorch"), ("triton", "Triton")):
        try:
            import_module(module)
        except (ImportError, OSError) as error:
            hint = 'in a clone of separa, run pip install ".[gpu]"'
            return f"{name}, which cannot be imported ({error}): {hint}"
    torch = import_module("torch")
    if is_triton_interpreted():
        return None
    if torch.version.cuda is None:
        return f"a CUDA build of PyTorch, which {torch.__version__} is not: install one"
    if not torch.cuda.is_available():
        return "an NVIDIA GPU, and PyTorch finds none: check nvidia-smi and CUDA_VISIBLE_DEVICES"
    if torch.cuda.get_device_capability() < _MIN_COMPUTE_CAPABILITY:
        return f"compute capability 8.0 or later, which the {torch.cuda.get_device_name()} lacks"
    return None
