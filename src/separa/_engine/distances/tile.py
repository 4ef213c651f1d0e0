"""The pairwise tile: four queries against one panel of references, accumulated in registers.

A *panel* stores one reference per SIMD lane, feature by feature, so ``panels`` has the shape
(n_panels, n_features, n_lanes). A *step*, ``step(totals, references, query)``, adds one feature's
term to a vector of running totals. Every loop over pairs is `accumulate_tile` with some step.
"""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from separa._jit.compiler import Array, jit_entry_point, jit_helper
from separa._jit.cpu_features import PANEL_BYTES
from separa._jit.simd import (
    absolute,
    dot_int16_pairs,
    get_lane_count,
    load,
    make_zero_vector,
    maximum,
    multiply_add,
    popcount_xor,
)

_CACHE_LINE_BYTES = 64


def get_panel_width(dtype: DTypeLike) -> int:
    """Return the number of references in a panel of ``dtype``."""
    return PANEL_BYTES // np.dtype(dtype).itemsize


def allocate_panels(n_rows: int, n_features: int, dtype: DTypeLike) -> Array:
    """Allocate zeroed panels for ``n_rows`` references, aligned to a cache line."""
    width = get_panel_width(dtype)
    size = -(-n_rows // width) * n_features * PANEL_BYTES
    buffer = np.zeros(size + _CACHE_LINE_BYTES, np.uint8)
    start = -buffer.__array_interface__["data"][0] % _CACHE_LINE_BYTES
    return np.ndarray((size // (n_features * PANEL_BYTES), n_features, width), dtype, buffer, start)


@jit_helper(forceinline=True)
def accumulate_tile(step: Any, panels: Array, panel: int, queries: Array, first: int) -> Any:
    """Return four vectors: the totals of queries ``first`` to ``first + 3``, which must exist."""
    n_features, width = panels.shape[1], get_lane_count(panels)
    row0, row1 = np.uint64(first), np.uint64(first + 1)  # unsigned: no negative-index check
    row2, row3 = np.uint64(first + 2), np.uint64(first + 3)
    a = b = c = d = make_zero_vector(panels)
    for j in range(n_features):
        references = load(panels, (panel * n_features + j) * width)
        a = step(a, references, queries[row0, j])
        b = step(b, references, queries[row1, j])
        c = step(c, references, queries[row2, j])
        d = step(d, references, queries[row3, j])
    return a, b, c, d


@jit_helper(forceinline=True)
def add_squared_difference(totals: Any, references: Any, query: Any) -> Any:
    differences = references - query
    return multiply_add(differences, differences, totals)


@jit_helper(forceinline=True)
def add_absolute_difference(totals: Any, references: Any, query: Any) -> Any:
    return totals + absolute(references - query)


@jit_helper(forceinline=True)
def update_max_difference(totals: Any, references: Any, query: Any) -> Any:
    return maximum(totals, absolute(references - query))


@jit_helper(forceinline=True)
def add_pair_products(totals: Any, references: Any, query: Any) -> Any:
    return totals + dot_int16_pairs(references, query)


@jit_helper(forceinline=True)
def add_differing_bits(totals: Any, references: Any, query: Any) -> Any:
    return totals + popcount_xor(references, query)


# This many features of a panel stay in the L1 cache while its lanes are written.
_PACKING_BLOCK_FEATURES = 64


@jit_entry_point
def fill_panels(
    X: Array, order: Array, center: Array, scales: Array, panels: Array, squared_norms: Array
) -> None:
    """Write ``(X[order] - center) * scales`` to ``panels``, and accumulate the squared norms."""
    width = panels.shape[2]
    for panel in range(len(panels)):
        row_indices, totals = order[panel * width : (panel + 1) * width], squared_norms[panel]
        for start in range(0, X.shape[1], _PACKING_BLOCK_FEATURES):
            features = slice(start, start + _PACKING_BLOCK_FEATURES)
            values, origin, factors = panels[panel, features], center[features], scales[features]
            for lane in range(len(row_indices)):
                row, total = X[np.uint64(row_indices[lane]), features], totals[lane]
                for j in range(len(row)):
                    values[j, lane] = value = (row[j] - origin[j]) * factors[j]
                    total += value * value
                totals[lane] = total
