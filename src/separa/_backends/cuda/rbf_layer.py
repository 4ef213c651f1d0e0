"""The RBF layer on a GPU: the activations, or their product with the output weights.

The centers stay on the device, and queries are uploaded one block at a time.
"""

from functools import cached_property
from typing import Any, NamedTuple, override

import numpy as np
import torch
import triton
import triton.language as tl

from separa._backends.cuda.memory import (
    copy_to_device,
    copy_to_host,
    get_workspace_bytes,
    lock_device,
)
from separa._backends.cuda.tile import (
    DIRECT_TILE_CONFIG,
    SUM_OF_ABSOLUTES,
    SUM_OF_SQUARES,
    clamp_indices,
    compute_tile_distances,
)
from separa._backends.protocol import CudaPickleMixin
from separa._engine.rbf.layer import NormalEquations, RBFLayer
from separa._runtime import progress
from separa._runtime.arrays import FloatArray
from separa._runtime.threads import map_threads, split_range

# Each RBF kernel's reduction, and whether the square root of the total is taken.
_CUDA_RBF_MODES = {
    "gaussian": (SUM_OF_SQUARES, False),
    "exponential": (SUM_OF_SQUARES, True),
    "manhattan": (SUM_OF_ABSOLUTES, False),
}
_MAX_TILE_OUTPUTS = 16
_MAX_CUDA_RBF_ROWS = 1 << 15


class DeviceCenters(NamedTuple):
    """Feature-major centers. An activation is 2^(rate × total), or the total if rates is None."""

    centers: torch.Tensor
    rates: torch.Tensor | None
    kernel: str


@triton.jit
def _compute_activation_tile(
    queries: tl.tensor,
    centers: tl.tensor,
    rates: tl.tensor,
    query_ids: tl.tensor,
    center_ids: tl.tensor,
    sizes: tl.tuple,
    REDUCTION: tl.constexpr,
    SQRT: tl.constexpr,
) -> tl.tensor:
    """Compute a (centers, queries) tile. ``sizes`` is (n_queries, n_centers, n_features)."""
    totals = compute_tile_distances(
        queries, centers, None, None, query_ids, center_ids, *sizes, REDUCTION
    )
    if SQRT:
        totals = tl.sqrt(totals)
    if rates is not None:
        totals = tl.exp2(totals * tl.load(rates + center_ids)[:, None])
    return totals


@triton.jit(do_not_specialize=["n_queries", "n_centers", "n_features"])
def _write_activations_kernel(
    out: tl.tensor,
    queries: tl.tensor,
    centers: tl.tensor,
    rates: tl.tensor,
    n_queries: tl.tensor,
    n_centers: tl.tensor,
    n_features: tl.tensor,
    REDUCTION: tl.constexpr,
    SQRT: tl.constexpr,
    QUERIES: tl.constexpr,
    REFERENCES: tl.constexpr,
) -> None:
    n_tiles, sizes = tl.cdiv(n_queries, QUERIES), (n_queries, n_centers, n_features)
    rows = tl.program_id(0) % n_tiles * QUERIES + tl.arange(0, QUERIES)
    columns = tl.program_id(0) // n_tiles * REFERENCES + tl.arange(0, REFERENCES)
    query_ids, center_ids = clamp_indices(rows, n_queries), clamp_indices(columns, n_centers)
    tl.store(
        out + query_ids[None, :] * n_centers + columns[:, None],
        _compute_activation_tile(
            queries, centers, rates, query_ids, center_ids, sizes, REDUCTION, SQRT
        ),
        (rows < n_queries)[None, :] & (columns < n_centers)[:, None],
    )


@triton.jit(do_not_specialize=["n_outputs", "n_queries", "n_centers", "n_features"])
def _write_outputs_kernel(
    out: tl.tensor,
    weights: tl.tensor,
    n_outputs: tl.tensor,
    queries: tl.tensor,
    centers: tl.tensor,
    rates: tl.tensor,
    n_queries: tl.tensor,
    n_centers: tl.tensor,
    n_features: tl.tensor,
    REDUCTION: tl.constexpr,
    SQRT: tl.constexpr,
    QUERIES: tl.constexpr,
    REFERENCES: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    n_tiles, sizes = tl.cdiv(n_queries, QUERIES), (n_queries, n_centers, n_features)
    rows = tl.program_id(0) % n_tiles * QUERIES + tl.arange(0, QUERIES)
    start = tl.program_id(0) // n_tiles * OUTPUTS
    outputs = start + tl.arange(0, OUTPUTS)[:, None]
    query_ids = clamp_indices(rows, n_queries)
    sums = tl.zeros((OUTPUTS, QUERIES), out.dtype.element_ty)
    for first in range(0, n_centers, REFERENCES):
        indices = first + tl.arange(0, REFERENCES)
        center_ids = clamp_indices(indices, n_centers)
        values = _compute_activation_tile(
            queries, centers, rates, query_ids, center_ids, sizes, REDUCTION, SQRT
        )
        for output in range(start, tl.minimum(start + OUTPUTS, n_outputs)):
            column = tl.load(weights + center_ids * n_outputs + output, indices < n_centers, 0.0)
            sums += tl.where(outputs == output, tl.sum(values * column[:, None], 0)[None, :], 0.0)
    mask = (rows < n_queries)[None, :] & (outputs < n_outputs)
    tl.store(out + query_ids[None, :] * n_outputs + outputs, sums, mask)


def compute_cuda_activations(queries: torch.Tensor, layer: DeviceCenters) -> torch.Tensor:
    """Compute the activations of feature-major ``queries``, of shape (n_queries, n_centers)."""
    out = queries.new_empty((queries.shape[1], layer.centers.shape[1]))
    n_tiles = triton.cdiv(out.shape[1], DIRECT_TILE_CONFIG["REFERENCES"])
    _launch_rbf_kernel(_write_activations_kernel, n_tiles, queries, layer, out)
    return out


def compute_cuda_outputs(
    queries: torch.Tensor, layer: DeviceCenters, weights: torch.Tensor
) -> torch.Tensor:
    """Compute ``compute_cuda_activations(queries, layer) @ weights`` without storing the matrix."""
    n_outputs = weights.shape[1]
    out = queries.new_empty((queries.shape[1], n_outputs))
    n_tiles = triton.cdiv(n_outputs, _MAX_TILE_OUTPUTS)
    arguments = queries, layer, out, weights, n_outputs
    _launch_rbf_kernel(_write_outputs_kernel, n_tiles, *arguments, OUTPUTS=_MAX_TILE_OUTPUTS)
    return out


def _launch_rbf_kernel(
    kernel: Any, n_tiles: int, queries: torch.Tensor, layer: DeviceCenters, *args: Any, **tile: int
) -> None:
    """Launch ``n_tiles`` programs for each tile of queries. ``args`` are the first arguments."""
    (n_features, n_queries), n_centers = queries.shape, layer.centers.shape[1]
    reduction, applies_sqrt = _CUDA_RBF_MODES[layer.kernel]
    tile |= DIRECT_TILE_CONFIG | {"REDUCTION": reduction.value, "SQRT": applies_sqrt}
    kernel[(triton.cdiv(n_queries, tile["QUERIES"]) * n_tiles,)](
        *args, queries, layer.centers, layer.rates, n_queries, n_centers, n_features, **tile
    )


class CudaRBFLayer(CudaPickleMixin, RBFLayer):
    """An `RBFLayer` that uploads its centers at the first use."""

    @override
    def compute_activations(self, queries: FloatArray) -> FloatArray:
        """Return a contiguous array of shape (n_queries, n_centers)."""
        activations = np.empty((len(queries), self.n_centers), self._dtype)
        with lock_device():
            for part in self._plan_device_blocks(len(queries), self.n_centers):
                activations[part] = copy_to_host(self._compute_device_activations(queries[part]))
        return activations

    compute_activation_matrix = compute_activations

    @override
    def compute_outputs(
        self, queries: FloatArray, weights: FloatArray, prepare: Any = np.asarray
    ) -> FloatArray:
        """Compute ``compute_activations(prepare(queries)) @ weights``, one block at a time."""

        def compute_block(part: slice) -> FloatArray:
            block = prepare(queries[part])
            with lock_device():
                columns = self._upload_transposed(block)
                uploaded = copy_to_device(weights, self._dtype)
                return copy_to_host(compute_cuda_outputs(columns, self._device_centers, uploaded))

        parts = self._plan_device_blocks(len(queries), weights.shape[1])
        return np.concatenate(map_threads(compute_block, parts, uses_blas=True))

    @override
    def compute_normal_equations(
        self, rows: Any, targets: FloatArray, row_weights: FloatArray, prepare: Any = np.asarray
    ) -> NormalEquations:
        """Accumulate the weighted least-squares equations on the device, in float64."""
        size = self.n_centers + 1
        with lock_device(), progress.track_task("Fitting the output weights", len(rows)) as advance:
            moments = copy_to_device(np.zeros((size, targets.shape[1])))
            gram = moments.new_zeros((size, size))
            for part in self._plan_device_blocks(len(rows), size + targets.shape[1]):
                roots = copy_to_device(row_weights[part], np.float64).sqrt()[:, None]
                activations = self._compute_device_activations(prepare(rows[part]))
                design = torch.cat([activations.double() * roots, roots], 1)
                gram.addmm_(design.T, design)
                moments.addmm_(design.T, copy_to_device(targets[part], np.float64) * roots)
                advance(len(design))
            return NormalEquations(copy_to_host(gram.triu_()).T, copy_to_host(moments))

    @cached_property
    def _device_centers(self) -> DeviceCenters:
        centers, kernel = self._arguments[:2]
        rates = copy_to_device(self._rates[: self.n_centers]) if len(self._rates) else None
        return DeviceCenters(self._upload_transposed(centers), rates, kernel)

    def _compute_device_activations(self, queries: FloatArray) -> torch.Tensor:
        return compute_cuda_activations(self._upload_transposed(queries), self._device_centers)

    def _upload_transposed(self, X: FloatArray) -> torch.Tensor:
        if X.shape[1] != self.n_features:
            raise ValueError(f"Expected queries with {self.n_features} features, got {X.shape[1]}.")
        return copy_to_device(X, self._dtype).T.contiguous()

    def _plan_device_blocks(self, n_rows: int, n_results: int) -> list[slice]:
        max_rows = get_workspace_bytes() // (8 * (self.n_features + n_results))
        return split_range(n_rows, min(max_rows, _MAX_CUDA_RBF_ROWS))
