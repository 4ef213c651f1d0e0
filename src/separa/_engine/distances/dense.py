"""Dense pairwise distances and RBF activations: blocks of queries against all references."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from separa._engine.distances.metrics import check_feature_count
from separa._engine.distances.tile import (
    accumulate_tile,
    add_squared_difference,
    allocate_panels,
    fill_panels,
)
from separa._engine.neighbor_search.reductions import fill_pair_distances
from separa._jit.compiler import Array, as_readonly_array, jit_entry_point, jit_helper
from separa._jit.cpu_features import TILE_QUERIES
from separa._jit.simd import exp2, get_lane_count, load, sqrt, store
from separa._runtime.arrays import FloatArray, IntArray
from separa._runtime.threads import (
    compute_thread_block_size,
    map_threads,
    split_range,
    split_range_balanced,
)

_DENSE_BLOCK_BYTES = 1 << 21
_PACKING_BLOCK_VALUES = 1 << 17
# In pairs times features: enough to amortize a thread, and little enough to respond to Ctrl-C.
_MIN_DENSE_BLOCK_WORK, _MAX_DENSE_BLOCK_WORK = 3e7, 4e9
_MIN_SAFE_DISTANCE = 1e-140


@jit_helper(forceinline=True)
def _apply_rbf_activation(totals: Any, take_sqrt: bool, rates: Array, offset: int) -> Any:
    if take_sqrt:
        totals = sqrt(totals)
    if len(rates):
        totals = exp2(totals * load(rates, offset))
    return totals


@cache
def compile_rbf_activation(step: Any) -> Any:
    """Compile a loop that writes each pair's ``2 ** (rate * total)``; without rates, its total."""

    @jit_entry_point
    def fill_activations(
        panels: Array, queries: Array, take_sqrt: bool, rates: Array, out: Array
    ) -> None:
        width, stride = get_lane_count(panels), out.shape[1]
        for panel in range(len(panels)):
            offset = panel * width
            for first in range(0, len(queries), TILE_QUERIES):
                a, b, c, d = accumulate_tile(step, panels, panel, queries, first)
                index = first * stride + offset
                store(out, index, _apply_rbf_activation(a, take_sqrt, rates, offset))
                store(out, index + stride, _apply_rbf_activation(b, take_sqrt, rates, offset))
                store(out, index + 2 * stride, _apply_rbf_activation(c, take_sqrt, rates, offset))
                store(out, index + 3 * stride, _apply_rbf_activation(d, take_sqrt, rates, offset))

    return fill_activations


def pack_panels(X: FloatArray, dtype: DTypeLike, order: IntArray | None = None) -> FloatArray:
    """Pack ``X[order]`` into panels of shape (n_panels, n_features, n_lanes), padded with 0."""
    order = np.arange(len(X)) if order is None else order
    return pack_centered_panels(X, dtype, order, np.zeros(X.shape[1]), np.ones(X.shape[1]))[0]


def pack_centered_panels(
    X: FloatArray, dtype: DTypeLike, order: IntArray, center: FloatArray, scales: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Pack ``(X[order] - center) * scales``; return the panels and the float64 squared norms."""
    X, order, n_features = as_readonly_array(X), as_readonly_array(order, np.intp), X.shape[1]
    center, scales = as_readonly_array(center), as_readonly_array(scales)
    panels = allocate_panels(len(order), n_features, dtype)
    width = panels.shape[2]
    squared_norms = np.zeros((len(panels), width))

    def fill_block(part: slice) -> None:
        row_indices = order[part.start * width : part.stop * width]
        fill_panels(X, row_indices, center, scales, panels[part], squared_norms[part])

    map_threads(fill_block, split_range(len(panels), _PACKING_BLOCK_VALUES // (n_features * width)))
    return as_readonly_array(panels), squared_norms


def pad_to_tiles(queries: NDArray[Any], dtype: DTypeLike | None = None) -> NDArray[Any]:
    """Repeat the last query until the count is a multiple of ``TILE_QUERIES``."""
    if n_padding := -len(queries) % TILE_QUERIES:
        queries = queries.take(np.arange(len(queries) + n_padding), axis=0, mode="clip")
    return as_readonly_array(queries, dtype)


def split_queries(n_queries: int, work_per_query: float, state_bytes: float) -> list[slice]:
    """Split queries into thread blocks, given one query's work (pairs × features) and memory."""
    thread_limit = compute_thread_block_size(n_queries, _MIN_DENSE_BLOCK_WORK / work_per_query)
    limit = min(_DENSE_BLOCK_BYTES / state_bytes, _MAX_DENSE_BLOCK_WORK / work_per_query)
    size = min(thread_limit, max(limit, 16))
    tiles = split_range_balanced(-(-n_queries // TILE_QUERIES), int(size) // TILE_QUERIES)
    return [slice(t.start * TILE_QUERIES, min(t.stop * TILE_QUERIES, n_queries)) for t in tiles]


class DenseIndex:
    """Euclidean distances to all references, computed from direct differences.

    A pair's distance is the same in any batch, and 0 for equal rows.

    Parameters
    ----------
    references : ndarray of shape (n_references, n_features)
    dtype : dtype, default=np.float64
        The precision of the arithmetic; squared distances must be finite in it. Rows are rounded
        to it first, so center float64 rows before requesting float32.

    Examples
    --------
    >>> DenseIndex(np.array([[0.0, 0], [3, 4]])).compute_distances(np.zeros((1, 2))).tolist()
    [[0.0, 5.0]]
    """

    def __init__(self, references: FloatArray, dtype: DTypeLike = np.float64) -> None:
        self.n_rows, self.n_features = references.shape
        self.panels = pack_panels(references, dtype)
        self.n_lanes = self.panels.size // self.n_features
        self._no_rates = as_readonly_array(np.empty(0, dtype))

    def compute_distances(self, queries: FloatArray, *, squared: bool = False) -> FloatArray:
        """Compute a new, possibly strided, array of shape (n_queries, n_references)."""
        step = add_squared_difference
        return self.compute_pair_values(queries, step, not squared, self._no_rates)

    def compute_pair_values(
        self, queries: FloatArray, step: Any, take_sqrt: bool, rates: FloatArray
    ) -> FloatArray:
        """Compute a value for each pair of a query and a reference.

        Parameters
        ----------
        queries : ndarray of shape (n_queries, n_features)
        step : callable
            The tile step that accumulates a pair's total.
        take_sqrt : bool
            Whether to replace the total by its square root.
        rates : ndarray of shape (n_lanes,) or (0,)
            Unless it is empty, a pair's value is ``2 ** (rate * total)``.

        Returns
        -------
        ndarray of shape (n_queries, n_references)
            A new array, whose rows may be strided.
        """
        check_feature_count(queries, self.n_features)
        tiles, fill = pad_to_tiles(queries, self.panels.dtype), compile_rbf_activation(step)
        out = np.empty((len(tiles), self.n_lanes), self.panels.dtype)
        map_threads(
            lambda part: fill(self.panels, tiles[part], take_sqrt, rates, out[part]),
            self.plan_query_blocks(len(tiles), exponential=len(rates) > 0),
        )
        return out[: len(queries), : self.n_rows]

    def reduce_distances[Result](
        self,
        queries: FloatArray,
        reduction: Callable[[slice, FloatArray], Result],
        *,
        squared: bool = False,
        title: str | None = None,
    ) -> list[Result]:
        """Return ``reduction(rows, distances)`` for each block of queries, computed in threads."""

        def reduce_block(rows: slice) -> Result:
            return reduction(rows, self.compute_distances(queries[rows], squared=squared))

        blocks = self.plan_query_blocks(len(queries))
        return map_threads(reduce_block, blocks, title=title, uses_blas=True)

    def plan_query_blocks(self, n_queries: int, *, exponential: bool = False) -> list[slice]:
        """Split queries into thread blocks. A store costs as much as 8 features, as does exp."""
        row_bytes = (self.n_rows + self.n_features) * self.panels.itemsize
        work = self.n_rows * (self.n_features + 8 + 8 * exponential)
        return split_queries(n_queries, work, row_bytes)


def compute_safe_distances(queries: FloatArray, references: FloatArray) -> FloatArray:
    """Compute all float64 Euclidean distances, even where their squares overflow or underflow."""
    distances = np.ascontiguousarray(DenseIndex(references).compute_distances(queries))
    if not _MIN_SAFE_DISTANCE < distances.min() <= distances.max() < np.inf:
        unsafe = (distances <= _MIN_SAFE_DISTANCE) | (distances == np.inf)
        query_indices, indices = map(np.ascontiguousarray, np.nonzero(unsafe))
        exact, query_buffer = np.empty(len(indices)), np.empty(queries.shape[1])
        rows = as_readonly_array(queries, np.float64), as_readonly_array(references, np.float64)
        fill_pair_distances(*rows, 2.0, query_indices, indices, query_buffer, exact)
        distances[unsafe] = exact
    return distances
