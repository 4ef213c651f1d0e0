"""Centering and projecting rows in panels, with one row in each SIMD lane.

A few rows at a time are transposed into centered columns that stay in cache, so no centered copy of
X is made. A vector then holds one feature of many rows: its lanes are full however few the
features, and a row's result does not depend on the other rows. Compiled loops take X as ``table``,
which is X itself or, if ``transposed`` is set, the transpose of a column-major X.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from separa._jit.compiler import Array, as_readonly_array, jit_entry_point, jit_helper
from separa._jit.cpu_features import PANEL_BYTES
from separa._jit.intrinsics import load_scalar, store_eight, store_scalar, transpose_8x8
from separa._jit.simd import get_lane_count, load, load_eight, make_zero_vector, multiply_add, store
from separa._runtime.threads import map_threads

# Extra elements in each workspace, so that its start can be aligned to a cache line.
ALIGNMENT_PADDING = 16
# A panel of this many features fills half of the smallest L1 caches.
FEATURES_PER_BLOCK = 64
# The block is filled eight rows at a time, so a vector of four lanes overruns into the next one.
VECTORS_PER_BLOCK = FEATURES_PER_BLOCK + 1
LANE_INDICES = np.arange(PANEL_BYTES // 4)
# This many multiplications take longer than waking a thread.
_MIN_MULTIPLIES_PER_THREAD = 2**22
_MAX_PANEL_LANES = 64


def get_contiguous_view(X: Array, row_slice: slice) -> tuple[Array, bool, int]:
    """Return the ``table`` that holds ``X[row_slice]``, ``transposed``, and its first row index."""
    flags = X.flags
    if X.dtype.char not in "fd":
        return as_readonly_array(X[row_slice], np.float64), False, 0
    if flags.f_contiguous and flags.aligned and not flags.c_contiguous:
        return as_readonly_array(X.T), True, row_slice.start
    return as_readonly_array(X[row_slice]), False, 0


@jit_helper(forceinline=True)
def get_aligned_offset(workspace: Array) -> int:
    return (64 - (workspace.ctypes.data & 63)) // workspace.itemsize


@jit_helper
def fill_centered_columns(
    table: Array,
    transposed: bool,
    first_row: int,
    indices: Array,
    first_column: int,
    center: Array,
    block: Array,
    stride: int,
) -> None:
    """Set ``block[j * stride + i] = X[first_row + indices[i], first_column + j] - center[j]``.

    The difference is computed in float64. ``indices`` must be ascending. ``block`` must have space
    for rows and columns up to a multiple of eight, which other values of X may overwrite. With a
    ``stride`` under eight, that extends past the end of the last column.
    """
    n, d, length = len(indices), len(center), table.shape[1]
    step, column_step = (1, length) if transposed else (length, 1)
    origin, last = first_row * step + first_column * column_step, n - 1
    # Vector loads read up to seven extra values, which is safe except at the end of the table.
    is_in_bounds = origin + indices[last] * step + (d - 1) * column_step + 8 <= table.size
    if is_in_bounds and not transposed:
        for i in range(0, n, 8):
            for j in range(0, d, 8):
                offset = origin + j
                columns = transpose_8x8(
                    (
                        load_eight(table, offset + _load_clamped(indices, i) * step),
                        load_eight(table, offset + _load_clamped(indices, i + 1) * step),
                        load_eight(table, offset + _load_clamped(indices, i + 2) * step),
                        load_eight(table, offset + _load_clamped(indices, i + 3) * step),
                        load_eight(table, offset + _load_clamped(indices, i + 4) * step),
                        load_eight(table, offset + _load_clamped(indices, i + 5) * step),
                        load_eight(table, offset + _load_clamped(indices, i + 6) * step),
                        load_eight(table, offset + _load_clamped(indices, i + 7) * step),
                    )
                )
                for k in range(8):
                    centered = columns[k] - _load_clamped(center, j + k)
                    store_eight(block, (j + k) * stride + i, centered)
    elif is_in_bounds and indices[last] - indices[0] == last:
        for j in range(d):
            offset, shift = origin + indices[0] + j * column_step, center[j]
            for i in range(0, n, 8):
                store_eight(block, j * stride + i, load_eight(table, offset + i) - shift)
    else:
        for j in range(d):
            offset, shift = origin + j * column_step, center[j]
            for i in range(n):
                value = load_scalar(table, offset + indices[i] * step)
                store_scalar(block, j * stride + i, value - shift)


@jit_helper(forceinline=True)
def _load_clamped(values: Array, index: int) -> Any:
    return load_scalar(values, min(index, len(values) - 1))


def allocate_workspace(n_vectors: int, dtype: DTypeLike) -> Array:
    """Allocate the block of ``project_panel``, then ``n_vectors`` padded to a multiple of four."""
    size = (VECTORS_PER_BLOCK + n_vectors + 3) * PANEL_BYTES // np.dtype(dtype).itemsize
    return np.zeros(size + ALIGNMENT_PADDING, dtype)


@jit_helper(forceinline=True)
def multiply_four_rows(
    matrix: Array, row: int, stop: int, column: int, n: int, panel: Array
) -> Any:
    """Multiply ``matrix[row : row + 4, column : column + n]`` by a panel, giving four vectors.

    Row indices are clamped to ``stop - 1``, so rows from ``stop`` on are not read.
    """
    length, last = matrix.shape[1], stop - 1
    first, second = row * length + column, min(row + 1, last) * length + column
    third, fourth = min(row + 2, last) * length + column, min(row + 3, last) * length + column
    a = b = c = d = make_zero_vector(panel)
    for j in range(n):
        values = load(panel, j * get_lane_count(panel))
        a = multiply_add(values, load_scalar(matrix, first + j), a)
        b = multiply_add(values, load_scalar(matrix, second + j), b)
        c = multiply_add(values, load_scalar(matrix, third + j), c)
        d = multiply_add(values, load_scalar(matrix, fourth + j), d)
    return a, b, c, d


@jit_helper
def project_panel(
    table: Array, transposed: bool, start: int, n: int, center: Array, matrix: Array, buffer: Array
) -> None:
    """Project n rows from ``start``. In ``buffer``, one vector per component follows the block."""
    n_lanes, lanes = get_lane_count(buffer), LANE_INDICES[:n]
    for column in range(0, len(center), FEATURES_PER_BLOCK):
        shifts = center[column : column + FEATURES_PER_BLOCK]
        fill_centered_columns(table, transposed, start, lanes, column, shifts, buffer, n_lanes)
        for row in range(0, len(matrix), 4):
            a, b, c, d = multiply_four_rows(matrix, row, len(matrix), column, len(shifts), buffer)
            offset = (VECTORS_PER_BLOCK + row) * n_lanes
            if column:
                a, b = a + load(buffer, offset), b + load(buffer, offset + n_lanes)
                c = c + load(buffer, offset + 2 * n_lanes)
                d = d + load(buffer, offset + 3 * n_lanes)
            store(buffer, offset, a)
            store(buffer, offset + n_lanes, b)
            store(buffer, offset + 2 * n_lanes, c)
            store(buffer, offset + 3 * n_lanes, d)


@jit_helper
def copy_lanes_to_rows(vectors: Array, first_row: int, n_rows: int, out: Array) -> None:
    """Copy the lanes of a panel to ``n_rows`` rows of ``out``."""
    n_columns = out.shape[1]
    for i in range(n_rows):
        for j in range(n_columns):
            value = load_scalar(vectors, j * get_lane_count(vectors) + i)
            store_scalar(out, (first_row + i) * n_columns + j, value)


@jit_entry_point
def fill_projected_rows(
    table: Array,
    transposed: bool,
    first: int,
    center: Array,
    matrix: Array,
    buffer: Array,
    out: Array,
) -> None:
    """Set ``out = (X[first:][: len(out)] - center) @ matrix.T``, multiplying in matrix.dtype."""
    buffer, n_lanes = buffer[get_aligned_offset(buffer) :], get_lane_count(buffer)
    for start in range(0, len(out), n_lanes):
        n_rows = min(n_lanes, len(out) - start)
        project_panel(table, transposed, first + start, n_rows, center, matrix, buffer)
        copy_lanes_to_rows(buffer[VECTORS_PER_BLOCK * n_lanes :], start, n_rows, out)


def map_panels(function: Callable[[slice], None], n_rows: int, row_cost: int) -> None:
    """Call ``function`` on blocks of full panels, in parallel. ``row_cost`` is in multiplies."""
    size = (_MIN_MULTIPLIES_PER_THREAD // (row_cost * _MAX_PANEL_LANES) + 1) * _MAX_PANEL_LANES
    if n_rows < 2 * size:
        function(slice(0, n_rows))
    else:
        map_threads(function, [slice(start, start + size) for start in range(0, n_rows, size)])
