"""Exact Euclidean neighbor search: the GPU filters the pairs, and the host evaluates the rest.

Tensor cores compute a lower bound on each query's distances to each block of consecutive
references. Blocks are then refined in float64, lowest bound first, until no bound is below the
query's threshold. Bounds and thresholds are squared distances, in units of the references' typical
size. A query skips the references of its own exclusion group.
"""

import math
import sys
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple, override

import numpy as np
import torch
import triton
import triton.language as tl

from separa._backends.cuda.memory import (
    DeviceShardCache,
    copy_to_device,
    copy_to_host,
    get_workspace_bytes,
    lock_device,
)
from separa._backends.cuda.tile import (
    FLOAT16_FORMAT,
    FMA_OPTIONS,
    QuantizedRows,
    clamp_indices,
    compute_tile_products,
    get_product_tile_config,
    load_query_tile,
    quantize_rows,
)
from separa._backends.protocol import CudaPickleMixin
from separa._engine.neighbor_search.index import ExclusionGroups, NeighborIndex, Traversal
from separa._engine.neighbor_search.reductions import compile_pair_reduction, fill_pair_distances
from separa._engine.sampling import take_strided_rows
from separa._jit.compiler import as_readonly_array
from separa._runtime import progress
from separa._runtime.arrays import FloatArray, IntArray
from separa._runtime.threads import map_threads, split_range

DeviceExclusionGroups = tuple[torch.Tensor, torch.Tensor] | tuple[None, None]

# Refined squared distances are clipped here, so that infinity can mean "skipped".
_MAX_SQUARED_DISTANCE = 2.0**1000
# One program reuses its query tile for this many references.
_REFERENCES_PER_PROGRAM = 4096
_PAIRS_PER_PROGRAM = 256
_LARGE_REFERENCE_BLOCK, _SMALL_REFERENCE_BLOCK = 128, 16
_NORMALIZATION_SAMPLE_ROWS = 101
# The sum of two of these is a finite float32 that is below every threshold.
_NO_LOWER_BOUND = -1e38
_UNDERFLOW_MARGIN = 1e-30
_MAX_CUDA_SEARCH_ROWS = 1 << 16
_REFINE_BLOCK_VALUES = 1 << 19


@triton.jit(
    do_not_specialize=["n_queries", "n_references", "n_blocks"],
    do_not_specialize_on_alignment=["query_scales", "query_squares", "query_groups"],
)
def _bound_blocks_kernel(
    queries: tl.tensor,
    query_scales: tl.tensor,
    query_squares: tl.tensor,
    references: tl.tensor,
    reference_scales: tl.tensor,
    reference_squares: tl.tensor,
    query_groups: tl.tensor,
    reference_groups: tl.tensor,
    lower_bounds: tl.tensor,
    n_queries: tl.tensor,
    n_references: tl.tensor,
    n_blocks: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    CACHED: tl.constexpr,
    QUERIES: tl.constexpr,
    REFERENCES: tl.constexpr,
    BLOCK: tl.constexpr,
    PROGRAM_REFERENCES: tl.constexpr,
) -> None:
    # Concurrent programs read the same references, which therefore stay in the cache.
    n_tiles = tl.cdiv(n_queries, QUERIES)
    rows = tl.program_id(0) % n_tiles * QUERIES + tl.arange(0, QUERIES)
    start = tl.program_id(0) // n_tiles * PROGRAM_REFERENCES
    query_ids = clamp_indices(rows, n_queries)
    query_tile = load_query_tile(queries, query_ids, PARTS, WIDTH, DEPTH, CACHED)
    row_scales = -2 * tl.load(query_scales + query_ids)
    row_squares = tl.load(query_squares + query_ids)
    if reference_groups is not None:
        row_groups = tl.load(query_groups + query_ids)

    for first in range(start, tl.minimum(start + PROGRAM_REFERENCES, n_references), REFERENCES):
        reference_ids = clamp_indices(first + tl.arange(0, REFERENCES), n_references)
        scores = compute_tile_products(
            query_tile, references, reference_ids, PARTS, WIDTH, DEPTH, CACHED, tl.float32
        )
        scores *= tl.load(reference_scales + reference_ids)[None, :]
        scores = scores * row_scales[:, None] + tl.load(reference_squares + reference_ids)[None, :]
        if reference_groups is not None:
            is_excluded = row_groups[:, None] == tl.load(reference_groups + reference_ids)[None, :]
            scores = tl.where(is_excluded, float("inf"), scores)
        if BLOCK == REFERENCES:
            minima = tl.min(scores, 1)[:, None]
        else:
            minima = tl.min(tl.reshape(scores, (QUERIES, REFERENCES // BLOCK, BLOCK)), 2)
        blocks = first // BLOCK + tl.arange(0, REFERENCES // BLOCK)
        tl.store(
            lower_bounds + query_ids[:, None] * n_blocks + blocks[None, :],
            minima + row_squares[:, None],
            (rows < n_queries)[:, None] & (blocks < n_blocks)[None, :],
        )


def compute_block_lower_bounds(
    queries: QuantizedRows,
    references: QuantizedRows,
    groups: DeviceExclusionGroups,
    block_size: int,
) -> torch.Tensor:
    """Compute the minimum of ‖q‖² + ‖r‖² - 2q·r over each block, of shape (n_queries, n_blocks).

    It is infinite where the query skips every reference of the block.
    """
    n_queries, n_references = len(queries.values), len(references.values)
    n_blocks = triton.cdiv(n_references, block_size)
    bounds = queries.squared_norms.new_empty((n_queries, n_blocks))
    tile = get_product_tile_config(queries)
    tile |= {"BLOCK": block_size, "PROGRAM_REFERENCES": _REFERENCES_PER_PROGRAM}
    n_query_tiles = triton.cdiv(n_queries, tile["QUERIES"])
    _bound_blocks_kernel[(n_query_tiles * triton.cdiv(n_references, _REFERENCES_PER_PROGRAM),)](
        *queries, *references, *groups, bounds, n_queries, n_references, n_blocks, **tile
    )
    return bounds


@triton.jit(do_not_specialize=["n_pairs", "n_blocks", "n_references"])
def _refine_blocks_kernel(
    queries: tl.tensor,
    references: tl.tensor,
    query_groups: tl.tensor,
    reference_groups: tl.tensor,
    query_indices: tl.tensor,
    blocks: tl.tensor,
    scale: tl.tensor,
    squares: tl.tensor,
    n_pairs: tl.tensor,
    n_blocks: tl.tensor,
    n_references: tl.tensor,
    n_features: tl.tensor,
    DEPTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PAIRS: tl.constexpr,
    MAX_SQUARE: tl.constexpr,
) -> None:
    pairs = tl.program_id(0).to(tl.int64) * PAIRS + tl.arange(0, PAIRS)
    slots = clamp_indices(pairs, n_pairs) // BLOCK
    query_ids = tl.load(query_indices + slots // n_blocks)
    reference_ids = tl.load(blocks + slots) * BLOCK + pairs % BLOCK
    valid = (reference_ids >= 0) & (reference_ids < n_references)
    if reference_groups is not None:
        row_groups = tl.load(query_groups + query_ids)
        valid &= row_groups != tl.load(reference_groups + reference_ids, valid, 0)

    factor = tl.load(scale)
    totals = tl.zeros((PAIRS, DEPTH), tl.float64)
    for start in range(0, n_features, DEPTH):
        features = start + tl.arange(0, DEPTH)[None, :]
        mask = valid[:, None] & (features < n_features)
        left = tl.load(queries + query_ids[:, None] * n_features + features, mask, 0.0)
        right = tl.load(references + reference_ids[:, None] * n_features + features, mask, 0.0)
        deltas = (left.to(tl.float64) - right.to(tl.float64)) * factor
        totals += deltas * deltas
    clipped = tl.minimum(tl.sum(totals, 1), tl.full((PAIRS,), MAX_SQUARE, tl.float64))
    tl.store(squares + pairs, tl.where(valid, clipped, float("inf")), pairs < n_pairs)


def compute_block_distances(
    queries: torch.Tensor,
    references: torch.Tensor,
    groups: DeviceExclusionGroups,
    query_indices: torch.Tensor,
    blocks: torch.Tensor,
    block_size: int,
    scale: torch.Tensor,
) -> torch.Tensor:
    """Compute (``scale`` × distance)² in float64, from each indexed query to its row of ``blocks``.

    The result is infinite for skipped references, past the last reference, and for the block -1.
    """
    n_rows, n_blocks = blocks.shape
    squares = scale.new_empty((n_rows, n_blocks * block_size))
    sizes = squares.numel(), n_blocks, *references.shape
    tile = {"BLOCK": block_size, "PAIRS": _PAIRS_PER_PROGRAM, "MAX_SQUARE": _MAX_SQUARED_DISTANCE}
    tile |= {"DEPTH": min(16, triton.next_power_of_2(references.shape[1])), "num_warps": 8}
    _refine_blocks_kernel[(triton.cdiv(squares.numel(), _PAIRS_PER_PROGRAM),)](
        queries,
        references,
        *groups,
        query_indices,
        blocks,
        scale,
        squares,
        *sizes,
        **tile,
        **FMA_OPTIONS,
    )
    return squares


class _DeviceRows(NamedTuple):
    exact: torch.Tensor
    quantized: QuantizedRows


class _DeviceQueryState(NamedTuple):
    """Queries, with the k smallest squared distances so far and the threshold for a candidate."""

    rows: _DeviceRows
    groups: torch.Tensor | None
    nearest: torch.Tensor
    thresholds: torch.Tensor


class CandidateFilter:
    """A filter of (query, reference) pairs on the device. Use it inside `lock_device`."""

    def __init__(self, references: FloatArray) -> None:
        self._references, (n_rows, n_features) = references, references.shape
        sample = take_strided_rows(references, _NORMALIZATION_SAMPLE_ROWS).astype(np.float64)
        center = np.quantile(sample, 0.5, axis=0, method="lower")
        with np.errstate(over="ignore"):
            sizes = np.abs(sample - center).max(axis=1)
        size = np.quantile(sizes[sizes > 0], 0.5, method="lower") if sizes.any() else 1.0
        # A power of two, so that multiplying by it is exact.
        self._scale = 2.0 ** -math.frexp(np.clip(size, 1e-300, 1e300))[1]
        self._center = copy_to_device(center)
        self._factors = copy_to_device(np.full(n_features, self._scale))
        row_bytes = (references.itemsize + 2) * n_features + 140
        self._shards: DeviceShardCache[_DeviceRows] = DeviceShardCache(n_rows, row_bytes)

    def iterate_candidate_pairs(
        self, queries: FloatArray, bounds: FloatArray, k: int, groups: ExclusionGroups | None
    ) -> Iterator[tuple[IntArray, IntArray]]:
        """Yield batches of query indices and reference indices, each pair at most once.

        The pairs include all within the query's distance bound or, if k > 0, the k nearest of
        those and their ties. Pairs in the same group are excluded.
        """
        thresholds = self._compute_thresholds(copy_to_device(bounds, np.float64) * self._scale)
        nearest = thresholds.new_full((len(queries), k), torch.inf)
        query_groups = None if groups is None else copy_to_device(groups[0], np.int32)
        state = _DeviceQueryState(self._upload_rows(queries), query_groups, nearest, thresholds)
        shards = self._shards.iterate_shards(lambda rows: self._upload_rows(self._references[rows]))
        for rows, shard in shards:
            shard_groups = None if groups is None else copy_to_device(groups[1][rows], np.int32)
            for query_indices, indices in self._filter_shard(state, shard, shard_groups):
                yield copy_to_host(query_indices), copy_to_host(indices + rows.start)

    def _upload_rows(self, X: FloatArray) -> _DeviceRows:
        """Upload and quantize X, reducing its squared norms by the maximum rounding error."""
        exact = copy_to_device(X)
        quantized = quantize_rows(exact, self._center, self._factors, FLOAT16_FORMAT)
        relative_error = 2.0**-10 + (X.shape[1] + 64) * 2.0**-22
        squares = quantized.squared_norms * (1 - relative_error) - _UNDERFLOW_MARGIN
        squares.masked_fill_(quantized.squared_norms == torch.inf, _NO_LOWER_BOUND)
        return _DeviceRows(exact, quantized._replace(squared_norms=squares))

    def _compute_thresholds(self, distances: torch.Tensor) -> torch.Tensor:
        """Bound the squared distance of any pair that the host finds within ``distances``."""
        margin = 1 + (self._references.shape[1] + 8) * 2.0**-50
        radii = distances.clamp(min=0) * margin + (2.0**-1072 * self._scale + 1e-150)
        # All distances that overflow are tied.
        max_radius = min(sys.float_info.max * self._scale, math.sqrt(_MAX_SQUARED_DISTANCE))
        return radii.square().masked_fill(radii >= max_radius, torch.inf)

    def _filter_shard(
        self, state: _DeviceQueryState, shard: _DeviceRows, groups: torch.Tensor | None
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yield the shard's candidate pairs, doubling the blocks per query in each round."""
        (n, d), (n_queries, k) = shard.exact.shape, state.nearest.shape
        n_initial, max_values = k or 4, get_workspace_bytes() // 8
        # Small blocks leave fewer pairs to refine, but more bounds to scan.
        is_large = n_initial * (d + 20) * 300 < n
        block_size = _LARGE_REFERENCE_BLOCK if is_large else _SMALL_REFERENCE_BLOCK
        n_blocks = -(-n // block_size)
        values_per_query = max(n_blocks // 2, block_size * min(n_initial, n_blocks))
        for batch in split_range(n_queries, max_values // values_per_query):
            queries = state.rows.quantized.slice_rows(batch)
            batch_groups = None if state.groups is None else state.groups[batch], groups
            bounds = compute_block_lower_bounds(queries, shard.quantized, batch_groups, block_size)
            active = torch.arange(batch.start, batch.stop, device=bounds.device)
            n_selected = n_initial
            while len(pending := (bounds.amin(1) < state.thresholds[active]).nonzero()[:, 0]):
                if len(pending) < len(active):
                    active, bounds = active[pending], bounds[pending]
                max_selected = max(1, max_values // (block_size * len(active)))
                n_selected = min(n_selected, n_blocks, max_selected)
                lowest, blocks = bounds.topk(n_selected, largest=False, sorted=False)
                bounds.scatter_(1, blocks, torch.inf)
                blocks.masked_fill_(lowest >= state.thresholds[active][:, None], -1)
                yield self._refine_blocks(state, active, shard, groups, blocks, block_size)
                n_selected *= 2

    def _refine_blocks(
        self,
        state: _DeviceQueryState,
        active: torch.Tensor,
        shard: _DeviceRows,
        groups: torch.Tensor | None,
        blocks: torch.Tensor,
        block_size: int,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Tighten the ``active`` queries' thresholds on ``blocks``; return the pairs below them."""
        scale = state.thresholds.new_full((1,), self._scale)
        squares = compute_block_distances(
            state.rows.exact, shard.exact, (state.groups, groups), active, blocks, block_size, scale
        )
        thresholds = state.thresholds[active]
        if k := state.nearest.shape[1]:
            merged = torch.cat([state.nearest[active], squares], 1)
            state.nearest[active] = nearest = merged.topk(k, largest=False, sorted=False).values
            thresholds = thresholds.minimum(self._compute_thresholds(nearest.amax(1).sqrt()))
            state.thresholds[active] = thresholds
        rows, slots = (squares < thresholds[:, None]).nonzero(as_tuple=True)
        return active[rows], blocks[rows, slots // block_size] * block_size + slots % block_size


class CudaNeighborIndex(CudaPickleMixin, NeighborIndex):
    """A Euclidean `NeighborIndex` that uploads its references at the first search."""

    @override
    def reduce_neighbors(
        self,
        queries: FloatArray | None,
        search: Callable[[IntArray, Traversal], None],
        *,
        groups: ExclusionGroups | None = None,
        min_node_size: int = 1,
        state_bytes: int = 0,
    ) -> None:
        """Call ``search(query_indices, traverse)`` for each block of queries, in this thread."""
        assert self.power == 2
        has_groups = queries is None or groups is not None
        queries, query_groups, reference_groups = self._resolve_queries(queries, groups)
        if reference_groups is None:
            reference_groups = query_groups
        query_bytes = 8 * queries.shape[1] + state_bytes + 128
        max_rows = min(get_workspace_bytes() // query_bytes, _MAX_CUDA_SEARCH_ROWS)
        dtype = np.float32 if queries.dtype == np.float32 else np.float64
        with progress.track_task("Searching for neighbors", len(queries)) as advance:
            for rows in split_range(len(queries), max_rows):
                block = as_readonly_array(queries[rows], dtype)
                block_groups = (query_groups[rows], reference_groups) if has_groups else None
                traverse = partial(self._search_block, block, min_node_size // 2, block_groups)
                search(np.arange(rows.start, rows.stop), traverse)
                advance(len(block))

    @cached_property
    def _candidate_filter(self) -> CandidateFilter:
        return CandidateFilter(self.references)

    def _search_block(
        self,
        queries: FloatArray,
        k: int,
        groups: ExclusionGroups | None,
        push: Any,
        state: Any,
        bounds: FloatArray,
    ) -> None:
        """Push each candidate pair, with its exact distance, into the reduction's ``state``."""
        bounds = np.array(bounds, np.float64)
        with lock_device():
            for pairs in self._candidate_filter.iterate_candidate_pairs(queries, bounds, k, groups):
                distances = self._compute_exact_distances(queries, *pairs)
                compile_pair_reduction(push)(state, *pairs, distances, bounds)

    def _compute_exact_distances(
        self, queries: FloatArray, query_indices: IntArray, indices: IntArray
    ) -> FloatArray:
        """Evaluate the pairs with the CPU's distance function, so results are bit-identical."""
        distances, n_features = np.empty(len(indices)), queries.shape[1]

        def fill_part(part: slice) -> None:
            pairs, out = (query_indices[part], indices[part]), distances[part]
            workspace = np.empty(n_features)
            fill_pair_distances(queries, self.references, self.power, *pairs, workspace, out)

        map_threads(fill_part, split_range(len(indices), _REFINE_BLOCK_VALUES // (n_features + 32)))
        return distances
