"""The compiled loops that accumulate class moments and scatter matrices.

A class mean is stored as an origin, which is one of the class's rows, plus an offset. Subtracting
the origin first is exact for nearby values, so data far from zero loses no precision, and a
constant column gives exact zeros.
"""

import math
from typing import Any

import numpy as np

from separa._engine.row_panels import ALIGNMENT_PADDING, fill_centered_columns, get_aligned_offset
from separa._jit.compiler import Array, jit_entry_point, jit_helper
from separa._jit.cpu_features import PANEL_BYTES
from separa._jit.intrinsics import (
    FLOAT64_REGISTER_LANES,
    create_zero_register,
    load_register,
    load_scalar,
    store_scalar,
    sum_lanes_unordered,
)
from separa._jit.simd import get_lane_count, load, make_zero_vector, multiply_add, store

_SCATTER_BLOCK_ROWS = 256
# Columns a power of two apart would map to the same cache sets.
_COLUMN_STRIDE = _SCATTER_BLOCK_ROWS + 8
# The workspace holds a block's weights, then their square roots, then its columns.
_SQRT_WEIGHTS_OFFSET = _SCATTER_BLOCK_ROWS + PANEL_BYTES // 8
_COLUMNS_OFFSET = 2 * _SQRT_WEIGHTS_OFFSET


@jit_entry_point
def accumulate_moments(
    X: Array,
    first_column: int,
    labels: Array,
    weights: Array,
    origins: Array,
    counts: Array,
    offsets: Array,
    sum_squares: Array,
) -> None:
    """Apply Welford's update to the rows of X, for as many columns as ``origins`` has."""
    for i in range(len(X)):
        weight, label = weights[i], labels[i]
        if weight == 0:
            continue
        prior_weight = counts[label]
        counts[label] = prior_weight + weight
        fraction = weight / counts[label]
        factor = prior_weight * fraction
        row = X[i, first_column:]
        origin, offset, sum_square = origins[label], offsets[label], sum_squares[label]
        for j in range(len(origin)):
            delta = (row[j] - origin[j]) - offset[j]
            offset[j] += fraction * delta
            sum_square[j] += factor * delta * delta


@jit_entry_point
def fill_centered_rows(
    X: Array, labels: Array, weights: Array, origins: Array, offsets: Array, out: Array
) -> None:
    """Write each row's deviation from its class mean, times the square root of its weight."""
    for i in range(len(X)):
        row, target, sqrt_weight = X[i], out[i], math.sqrt(weights[i])
        origin, offset = origins[labels[i]], offsets[labels[i]]
        for j in range(len(row)):
            target[j] = sqrt_weight * ((row[j] - origin[j]) - offset[j])


def allocate_scatter_workspace(n_features: int) -> Array:
    """Allocate the buffer of `accumulate_scatter`."""
    return np.zeros(_COLUMNS_OFFSET + (n_features + 7) * _COLUMN_STRIDE + ALIGNMENT_PADDING)


@jit_entry_point
def accumulate_scatter(
    storage: Array,
    by_columns: bool,
    first: int,
    labels: Array,
    weights: Array,
    order: Array,
    stops: Array,
    buffer: Array,
    state: tuple[Array, Array, Array, Array],
    products: Array,
) -> None:
    """Accumulate the scatter of ``len(order)`` rows with few columns, in one pass.

    Each block of one class's rows is centered on its own mean while it is in the cache, which
    avoids cancellation. BLAS would need a centered copy, and is slow on so few columns.

    ``labels`` and ``weights`` may be empty. ``stops`` (one per class), ``state`` and ``products``
    must be zeroed. ``products`` stacks no matrix, one, or one per class.
    """
    counts, origins, offsets, sum_squares = state
    buffer, d = buffer[get_aligned_offset(buffer) :], origins.shape[1]
    block = buffer[_COLUMNS_OFFSET:]
    _sort_by_class(labels, weights, order, stops)
    for label in range(len(counts)):
        class_start = stops[label - 1] if label else 0
        if class_start < stops[label]:
            for j in range(d):
                row = first + order[class_start]
                origins[label, j] = storage[j, row] if by_columns else storage[row, j]
        for start in range(class_start, stops[label], _SCATTER_BLOCK_ROWS):
            rows = order[start : min(start + _SCATTER_BLOCK_ROWS, stops[label])]
            fill_centered_columns(
                storage, by_columns, first, rows, 0, origins[label], block, _COLUMN_STRIDE
            )
            n, weight = len(rows), _fill_block_weights(weights, rows, buffer)
            _center_block(buffer, n, weight, counts[label], offsets[label], sum_squares[label])
            counts[label] += weight
            if len(products):
                _add_cross_products(block, n, products[min(label, len(products) - 1)])
    for matrix in range(len(products)):
        for i in range(d):
            for j in range(i):
                products[matrix, j, i] = products[matrix, i, j]


@jit_helper
def _sort_by_class(labels: Array, weights: Array, order: Array, stops: Array) -> None:
    """Counting-sort the rows of nonzero weight into ``order``, with class ends in ``stops``."""
    if not len(labels) and not len(weights):
        for i in range(len(order)):
            store_scalar(order, i, i)
        for label in range(len(stops)):
            stops[label] = len(order)
        return
    for i in range(len(order)):
        if not len(weights) or load_scalar(weights, i):
            stops[load_scalar(labels, i) if len(labels) else 0] += 1
    start = 0
    for label in range(len(stops)):
        start, stops[label] = start + stops[label], start
    for i in range(len(order)):
        if not len(weights) or load_scalar(weights, i):
            label = load_scalar(labels, i) if len(labels) else 0
            store_scalar(order, load_scalar(stops, label), i)
            store_scalar(stops, label, load_scalar(stops, label) + 1)


@jit_helper(forceinline=True)
def _fill_block_weights(weights: Array, rows: Array, buffer: Array) -> float:
    """Store the block's weights, padded with 0 to a full vector; return their sum."""
    n, total = len(rows), 0.0
    if len(weights):
        for i in range(n):
            weight = load_scalar(weights, load_scalar(rows, i))
            total += weight
            store_scalar(buffer, i, weight)
            store_scalar(buffer, _SQRT_WEIGHTS_OFFSET + i, math.sqrt(weight))
    else:
        total += n
        for i in range(0, n, get_lane_count(buffer)):
            store(buffer, i, make_zero_vector(buffer) + 1)
            store(buffer, _SQRT_WEIGHTS_OFFSET + i, make_zero_vector(buffer) + 1)
    store(buffer, n, make_zero_vector(buffer))
    store(buffer, _SQRT_WEIGHTS_OFFSET + n, make_zero_vector(buffer))
    return total


@jit_helper(forceinline=True)
def _center_block(
    buffer: Array, n: int, weight: float, prior_weight: float, offset: Array, sum_square: Array
) -> None:
    """Center and weight the block's columns, and merge their moments into the class's.

    The center is displaced from the block's mean by exactly the amount that adds, to the squares
    and products, the term for the difference between that mean and the earlier rows' mean.
    """
    total_weight = prior_weight + weight
    fraction, correction = weight / total_weight, math.sqrt(prior_weight / total_weight)
    for j in range(len(offset)):
        index, sums = _COLUMNS_OFFSET + j * _COLUMN_STRIDE, make_zero_vector(buffer)
        for i in range(0, n, get_lane_count(buffer)):
            sums = multiply_add(load(buffer, index + i), load(buffer, i), sums)
        mean = sum_lanes_unordered(sums) / weight
        delta = mean - load_scalar(offset, j)
        store_scalar(offset, j, load_scalar(offset, j) + fraction * delta)
        center, sums = mean - correction * delta, make_zero_vector(buffer)
        for i in range(0, n, get_lane_count(buffer)):
            values = (load(buffer, index + i) - center) * load(buffer, _SQRT_WEIGHTS_OFFSET + i)
            store(buffer, index + i, values)
            sums = multiply_add(values, values, sums)
        store_scalar(sum_square, j, load_scalar(sum_square, j) + sum_lanes_unordered(sums))


@jit_helper(forceinline=True)
def _add_cross_products(block: Array, n: int, products: Array) -> None:
    """Add the columns' dot products to the lower triangle, in tiles of 4 × 2 columns."""
    d = len(products)
    for j in range(0, d, 4):
        for k in range(0, min(j + 4, d), 2):
            a = b = c = e = f = g = h = m = create_zero_register()
            for i in range(0, n, FLOAT64_REGISTER_LANES):
                left, right = j * _COLUMN_STRIDE + i, k * _COLUMN_STRIDE + i
                u, v = (load_register(block, right), load_register(block, right + _COLUMN_STRIDE))
                x = load_register(block, left)
                a, b = multiply_add(x, u, a), multiply_add(x, v, b)
                x = load_register(block, left + _COLUMN_STRIDE)
                c, e = multiply_add(x, u, c), multiply_add(x, v, e)
                x = load_register(block, left + 2 * _COLUMN_STRIDE)
                f, g = multiply_add(x, u, f), multiply_add(x, v, g)
                x = load_register(block, left + 3 * _COLUMN_STRIDE)
                h, m = multiply_add(x, u, h), multiply_add(x, v, m)
            _add_product_pair(products, j, k, a, b)
            _add_product_pair(products, j + 1, k, c, e)
            _add_product_pair(products, j + 2, k, f, g)
            _add_product_pair(products, j + 3, k, h, m)


@jit_helper(forceinline=True)
def _add_product_pair(products: Array, row: int, column: int, first: Any, second: Any) -> None:
    d = len(products)
    if row < d:
        index = row * d + column
        store_scalar(products, index, load_scalar(products, index) + sum_lanes_unordered(first))
        if column < row:
            total = load_scalar(products, index + 1) + sum_lanes_unordered(second)
            store_scalar(products, index + 1, total)
