"""A layer of radial basis functions: its activations, outputs and normal equations."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from scipy.linalg import blas

from separa._engine.distances.dense import DenseIndex
from separa._engine.distances.tile import add_absolute_difference, add_squared_difference
from separa._jit.compiler import as_readonly_array
from separa._runtime import progress
from separa._runtime.arrays import FloatArray
from separa._runtime.threads import map_threads, split_range

_ROWS_PER_GRAM_UPDATE = 2048


class RBFKernelSpec(NamedTuple):
    """The basis function exp(-t / (power * bandwidth ** power)), where t = distance ** power."""

    step: Any
    applies_sqrt: bool
    power: int

    def compute_decay_rates(self, bandwidths: Any) -> Any:
        """Compute the factor of t in the exponent, for each bandwidth."""
        return -1 / (self.power * bandwidths**self.power)


RBF_KERNELS = {
    "gaussian": RBFKernelSpec(add_squared_difference, applies_sqrt=False, power=2),
    "exponential": RBFKernelSpec(add_squared_difference, applies_sqrt=True, power=1),
    "manhattan": RBFKernelSpec(add_absolute_difference, applies_sqrt=False, power=1),
}


class NormalEquations(NamedTuple):
    """Z'WZ (lower triangle, column-major) and Z'WT, for the design matrix Z and targets T."""

    gram: FloatArray
    moments: FloatArray

    def merge(self, other: NormalEquations) -> NormalEquations:
        """Return the equations of both sets of rows."""
        return NormalEquations(self.gram + other.gram, self.moments + other.moments)


class RBFLayer:
    """Radial basis functions, computed from direct differences and thus the same in any batch.

    Parameters
    ----------
    centers : ndarray of shape (n_centers, n_features)
    kernel : {"gaussian", "exponential", "manhattan"}
    bandwidths : float or ndarray of shape (n_centers,), optional
        Without them, an activation is the distance raised to the kernel's ``power``.
    dtype : dtype, default=np.float64
        The precision of the activations.
    """

    def __init__(
        self,
        centers: FloatArray,
        kernel: str,
        bandwidths: Any = None,
        dtype: DTypeLike = np.float64,
    ) -> None:
        self._arguments = (centers, kernel, bandwidths, dtype)
        self.n_centers, self.n_features = centers.shape
        self._kernel = RBF_KERNELS[kernel]
        self._index, self._dtype = DenseIndex(centers, dtype), np.dtype(dtype)
        rates = np.zeros(0 if bandwidths is None else self._index.n_lanes, dtype)
        if bandwidths is not None:
            rates[: self.n_centers] = self._kernel.compute_decay_rates(bandwidths) * np.log2(np.e)
        self._rates = as_readonly_array(rates)

    def __reduce__(self) -> tuple[Any, ...]:
        # Panels depend on the processor, so they are not pickled.
        return RBFLayer, self._arguments

    def compute_activations(self, queries: FloatArray) -> FloatArray:
        """Compute a new, possibly strided, array of shape (n_queries, n_centers)."""
        step, take_sqrt, _ = self._kernel
        return self._index.compute_pair_values(queries, step, take_sqrt, self._rates)

    def compute_activation_matrix(self, queries: FloatArray) -> FloatArray:
        """Compute the activations as one contiguous array, without a temporary of that size."""
        matrix = np.empty((len(queries), self.n_centers), self._dtype)
        map_threads(
            lambda rows: np.copyto(matrix[rows], self.compute_activations(queries[rows])),
            self._plan_query_blocks(len(queries)),
        )
        return matrix

    def compute_outputs(
        self, queries: Any, weights: FloatArray, prepare: Any = np.asarray
    ) -> FloatArray:
        """Compute ``compute_activations(prepare(queries)) @ weights``, in blocks."""
        weights = weights.astype(self._dtype, copy=False)
        parts = map_threads(
            lambda rows: self.compute_activations(prepare(queries[rows])) @ weights,
            self._plan_query_blocks(len(queries)),
            uses_blas=True,
        )
        return np.concatenate(parts)

    def build_design_matrix(self, queries: FloatArray, row_weights: FloatArray) -> FloatArray:
        """Build the float64 activations and a column of ones, each row times sqrt(weight)."""
        sqrt_weights = np.sqrt(row_weights)[:, None]
        design = np.empty((len(queries), self.n_centers + 1))
        np.multiply(self.compute_activations(queries), sqrt_weights, out=design[:, :-1])
        design[:, -1:] = sqrt_weights
        return design

    def compute_normal_equations(
        self, rows: Any, targets: FloatArray, row_weights: FloatArray, prepare: Any = np.asarray
    ) -> NormalEquations:
        """Accumulate the least-squares equations for ``targets`` of shape (n_rows, n_outputs)."""
        size = self.n_centers + 1
        gram, moments = np.zeros((size, size), order="F"), np.zeros((size, targets.shape[1]))
        with progress.track_task("Fitting the output weights", len(rows)) as advance:
            for part in split_range(len(rows), _ROWS_PER_GRAM_UPDATE):
                design = self.build_design_matrix(prepare(rows[part]), row_weights[part])
                gram = blas.dsyrk(1.0, design.T, 1.0, gram, lower=True, overwrite_c=True)
                moments += blas.dgemm(1.0, design.T, targets[part] * design[:, -1:])
                advance(len(design))
        return NormalEquations(gram, moments)

    def _plan_query_blocks(self, n_queries: int) -> list[slice]:
        return self._index.plan_query_blocks(n_queries, exponential=True)
