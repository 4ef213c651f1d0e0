"""Class counts, means and scatter matrices, as a mergeable state.

`compute_scatter` creates a state from rows, `Scatter.merge` combines the states of two sets of
rows, and the other methods derive statistics. Sw, Sb and St are the within-class, between-class
and total scatter. All results are float64, and covariances divide by the count, not by n - 1.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Literal

import numpy as np

from separa._engine.row_panels import get_contiguous_view
from separa._engine.scatter.loops import (
    accumulate_moments,
    accumulate_scatter,
    allocate_scatter_workspace,
    fill_centered_rows,
)
from separa._jit.compiler import as_readonly_array
from separa._runtime import progress
from separa._runtime.arrays import FloatArray, IntArray
from separa._runtime.threads import BlockBuffers, get_thread_count, map_threads, split_range

CovarianceType = Literal["diagonal", "pooled", "per_class"]

# Below this many multiplications, float64 products are too cheap for float32 to matter.
_MIN_FLOAT32_SCATTER_WORK = 2**28
# Beyond this many columns BLAS is about as fast, even with the centered copy that it needs.
_MAX_NARROW_FEATURES = 128
# Longer rows fill SIMD vectors, so without cross products they need not be transposed.
_MAX_NARROW_DIAGONAL_FEATURES = 48
_EMPTY_LABELS, _EMPTY_WEIGHTS = as_readonly_array([], np.intp), as_readonly_array([], np.float64)


@dataclass(frozen=True)
class Scatter:
    """The first and second moments of c classes in d features.

    Attributes
    ----------
    counts : ndarray of shape (c,)
        Each class's total weight. An empty class has zero mean and scatter.
    reference_points, mean_offsets : ndarray of shape (c, d)
        A row of each class, and the class mean minus that row. They are stored separately so that
        differences of means keep their precision when the data is far from zero.
    sum_squares : ndarray of shape (c, d)
        Sums of squared deviations from the class mean; exactly zero for a constant feature.
    cross_products : None, or ndarray of shape (d, d) or (c, d, d)
        Sums of products of those deviations, for the diagonal, pooled or per-class type.
    """

    counts: FloatArray
    reference_points: FloatArray
    mean_offsets: FloatArray
    sum_squares: FloatArray
    cross_products: FloatArray | None = None

    def merge(self, other: Scatter) -> Scatter:
        """Return the state of both sets of rows, which have the same type and class indices."""
        counts = self.counts + other.counts
        origins = np.where(self.counts[:, None] > 0, self.reference_points, other.reference_points)
        deltas = (other.reference_points - origins) + (other.mean_offsets - self.mean_offsets)
        fractions = _divide_by_counts(other.counts, counts)[:, None]
        scaled = deltas * np.sqrt(self.counts[:, None] * fractions)
        products = None
        if self.cross_products is not None and other.cross_products is not None:
            if self.cross_products.ndim == 2:
                products = scaled.T @ scaled
            else:
                products = scaled[:, :, None] * scaled[:, None, :]
            products += self.cross_products
            products += other.cross_products
        squares = self.sum_squares + other.sum_squares + scaled * scaled
        return Scatter(counts, origins, self.mean_offsets + fractions * deltas, squares, products)

    def map_classes(self, function: Callable[[FloatArray], FloatArray]) -> Scatter:
        """Return the state with ``function`` applied to each array that has a class axis."""
        products = self.cross_products
        if products is not None and products.ndim == 3:
            products = function(products)
        arrays = self.counts, self.reference_points, self.mean_offsets, self.sum_squares
        return replace(Scatter(*map(function, arrays)), cross_products=products)

    def rescale_weights(self, total: float) -> Scatter:
        """Return the state with all weights scaled to sum to ``total``."""
        factor = total / self.counts.sum()
        products = None if self.cross_products is None else self.cross_products * factor
        counts, squares = self.counts * factor, self.sum_squares * factor
        return replace(self, counts=counts, sum_squares=squares, cross_products=products)

    @property
    def priors(self) -> FloatArray:
        """Each class's fraction of the total weight, of shape (c,)."""
        return self.counts / self.counts.sum()

    @property
    def means(self) -> FloatArray:
        """The class means, of shape (c, d)."""
        return self.reference_points + self.mean_offsets

    @property
    def mean(self) -> FloatArray:
        """The overall mean, of shape (d,)."""
        if len(self.counts) == 1:
            return self.reference_points[0] + self.mean_offsets[0]
        origin = self.reference_points[self.counts.argmax()]
        return origin + self.priors @ ((self.reference_points - origin) + self.mean_offsets)

    def compute_centered_means(self) -> FloatArray:
        """Compute the class means minus the overall mean, (c, d), without cancellation."""
        largest = self.counts.argmax()
        means = self.reference_points - self.reference_points[largest]
        means += self.mean_offsets - self.mean_offsets[largest]
        return means - self.priors @ means

    def compute_between_factor(self) -> FloatArray:
        """Compute G of shape (c, d), such that Sb = G'G."""
        return np.sqrt(self.priors)[:, None] * self.compute_centered_means()

    def compute_within_variances(self) -> FloatArray:
        """Compute the diagonal of Sw."""
        return self.sum_squares.sum(axis=0) / self.counts.sum()

    def compute_between_variances(self) -> FloatArray:
        """Compute the diagonal of Sb."""
        return self.priors @ self.compute_centered_means() ** 2

    def compute_total_variances(self) -> FloatArray:
        """Compute the diagonal of St."""
        return self.compute_within_variances() + self.compute_between_variances()

    def compute_within_scatter(self) -> FloatArray:
        """Compute Sw, of shape (d, d). Requires the pooled or per-class type."""
        products = self.cross_products
        assert products is not None
        return (products if products.ndim == 2 else products.sum(axis=0)) / self.counts.sum()

    def compute_total_scatter(self) -> FloatArray:
        """Compute St = Sw + Sb, of shape (d, d). Requires the pooled or per-class type."""
        factor = self.compute_between_factor()
        return self.compute_within_scatter() + factor.T @ factor

    def compute_class_covariances(self) -> FloatArray:
        """Compute the class covariances, of shape (c, d, d). Requires the per-class type."""
        assert self.cross_products is not None
        assert self.cross_products.ndim == 3
        return _divide_by_counts(self.cross_products, self.counts[:, None, None])

    def compute_deviations(
        self,
        X: FloatArray,
        y_encoded: IntArray | None = None,
        weights: FloatArray | None = None,
        out: FloatArray | None = None,
    ) -> FloatArray:
        """Compute D = sqrt(weight) * (row - class mean), such that Sw = D'D / sum(counts)."""
        out = np.empty(X.shape) if out is None else out
        origins, offsets = map(as_readonly_array, (self.reference_points, self.mean_offsets))
        labels, weights = _prepare_labels_and_weights(len(X), y_encoded, weights)
        fill_centered_rows(as_readonly_array(X), labels, weights, origins, offsets, out)
        return out


def compute_scatter(
    X: FloatArray,
    y_encoded: IntArray | None = None,
    n_classes: int | None = None,
    *,
    weights: FloatArray | None = None,
    covariance_type: CovarianceType = "pooled",
    allow_float32: bool = False,
) -> Scatter:
    """Compute the class counts, means and scatter of ``X``.

    Parameters
    ----------
    X : ndarray of shape (n_samples, n_features)
        Finite float32 or float64 values, in any memory layout.
    y_encoded : ndarray of shape (n_samples,), optional
        Class indices. By default all rows are one class.
    n_classes : int, optional
        By default ``y_encoded.max() + 1``.
    weights : ndarray of shape (n_samples,), optional
        A weight of 2 counts as two copies of the row.
    covariance_type : {"diagonal", "pooled", "per_class"}, default="pooled"
        "diagonal" allocates no d × d matrix.
    allow_float32 : bool, default=False
        Whether blocks of centered rows may be multiplied in float32, and summed in float64. With
        many columns that is twice as fast, and accurate to 7 digits: too few to determine a rank.

    Returns
    -------
    Scatter

    Examples
    --------
    >>> scatter = compute_scatter(np.array([[0.0], [2], [10], [12]]), np.array([0, 0, 1, 1]))
    >>> scatter.means.tolist(), scatter.compute_within_variances().tolist()
    ([[1.0], [11.0]], [1.0])
    """
    n_classes = n_classes or (1 if y_encoded is None else int(y_encoded.max()) + 1)
    is_row_wise = covariance_type == "diagonal" and X.flags.c_contiguous
    if X.shape[1] <= (_MAX_NARROW_DIAGONAL_FEATURES if is_row_wise else _MAX_NARROW_FEATURES):
        scatter = _compute_narrow_scatter(X, y_encoded, weights, n_classes, covariance_type)
        return _check_scatter_range(scatter, X)
    y_encoded, weights = _prepare_labels_and_weights(len(X), y_encoded, weights)
    moments = _check_scatter_range(_compute_class_moments(X, y_encoded, weights, n_classes), X)
    if covariance_type == "diagonal":
        return moments

    d = X.shape[1]
    squares = moments.sum_squares[moments.sum_squares > 0]
    allow_float32 = allow_float32 and bool(np.all((squares > 1e-20) & (squares < 1e30)))

    buffers = BlockBuffers(np.float32 if allow_float32 else np.float64)

    def compute_product(rows: slice | IntArray) -> FloatArray:
        block = X[rows]
        out = buffers.get_buffer_like(block)
        deviations = moments.compute_deviations(block, y_encoded[rows], weights[rows], out)
        return deviations.T @ deviations

    def compute_class_product(members: IntArray) -> FloatArray:
        blocks = [members[rows] for rows in split_row_blocks(len(members), d)]
        return sum_block_products(compute_product, blocks, d)

    if covariance_type == "pooled":
        pooled = sum_block_products(compute_product, split_row_blocks(len(X), d), d)
        return replace(moments, cross_products=pooled)
    classes = split_indices_by_class(y_encoded, n_classes)
    if len(X) * d * d < n_classes * 2**20 or n_classes < 2 * get_thread_count():
        products = [compute_class_product(members) for members in classes]
    else:
        products = map_threads(compute_class_product, classes, uses_blas=True)
    return replace(moments, cross_products=np.array(products))


def should_use_float32(X: FloatArray) -> bool:
    """Return whether X is float32, and large enough that float32 products save time."""
    return X.dtype == np.float32 and X.size * X.shape[1] > _MIN_FLOAT32_SCATTER_WORK


def center_rows(X: FloatArray, mean: FloatArray) -> FloatArray:
    """Compute ``X - mean`` in float64."""
    out, origins = np.empty(X.shape), as_readonly_array(mean[None], np.float64)
    offsets = as_readonly_array(np.zeros(origins.shape))
    labels, weights = _prepare_labels_and_weights(len(X), None, None)
    fill_centered_rows(as_readonly_array(X), labels, weights, origins, offsets, out)
    return out


def split_indices_by_class(y_encoded: IntArray, n_classes: int) -> list[IntArray]:
    """Return the ascending row indices of each class."""
    order = np.argsort(y_encoded.astype(np.min_scalar_type(n_classes)), kind="stable")
    return np.split(order, np.bincount(y_encoded, minlength=n_classes).cumsum()[:-1])


def split_row_blocks(n_rows: int, n_columns: int) -> list[slice]:
    """Split rows into at least one block, each large enough for an efficient matrix product."""
    return split_range(n_rows, max(2048, 2**17 // max(1, n_columns))) or [slice(0, 0)]


def sum_block_products[Block](
    compute_product: Callable[[Block], FloatArray], blocks: Sequence[Block], d: int
) -> FloatArray:
    """Sum d × d products, or stacks of them, computed in threads and added in a fixed order."""
    if len(blocks) == 1:
        return compute_product(blocks[0]).astype(np.float64, copy=False)
    total: Any = np.float64(0)
    batch_size = get_thread_count() * max(1, 2**22 // (d * d))
    with progress.track_task("Summing scatter", len(blocks)) as advance:
        for start in range(0, len(blocks), batch_size):
            batch = blocks[start : start + batch_size]
            for part in map_threads(compute_product, batch, uses_blas=True):
                total += part
                advance(1)
    return total


def _compute_narrow_scatter(
    X: FloatArray,
    y_encoded: IntArray | None,
    weights: FloatArray | None,
    n_classes: int,
    covariance_type: CovarianceType,
) -> Scatter:
    n, d = X.shape
    n_matrices = {"diagonal": 0, "pooled": 1, "per_class": n_classes}[covariance_type]
    labels = _EMPTY_LABELS if y_encoded is None else as_readonly_array(y_encoded, np.intp)
    row_weights = _EMPTY_WEIGHTS if weights is None else as_readonly_array(weights, np.float64)

    def compute_block(rows: slice) -> Scatter:
        state = np.zeros(n_classes), *np.zeros((3, n_classes, d))
        products = np.zeros((n_matrices, d, d))
        order, stops = np.empty(rows.stop - rows.start, np.int32), np.zeros(n_classes, np.intp)
        inputs = *get_contiguous_view(X, rows), labels[rows], row_weights[rows]
        accumulate_scatter(*inputs, order, stops, allocate_scatter_workspace(d), state, products)
        if covariance_type == "diagonal":
            return Scatter(*state)
        products = products[0] if covariance_type == "pooled" else products
        return replace(Scatter(*state), cross_products=products)

    # A block is read once per class, so it should fit in the cache. It also has a separate state,
    # which must be far smaller than its rows.
    block_rows = max(2**19 // max(d, 1), 64 * n_classes + 16 * d * n_matrices)
    if n <= block_rows:
        return compute_block(slice(0, n))
    blocks = split_range(n, block_rows)
    return _merge_scatters(map_threads(compute_block, blocks, title="Summing scatter"))


def _merge_scatters(states: Iterable[Scatter]) -> Scatter:
    with np.errstate(over="ignore", invalid="ignore"):
        return reduce(Scatter.merge, states)


def _compute_class_moments(
    X: FloatArray, y_encoded: IntArray, weights: FloatArray, n_classes: int
) -> Scatter:
    n, d = X.shape
    origin_indices = np.full(n_classes, -1)
    weighted = np.flatnonzero(weights)
    origin_indices[y_encoded[weighted]] = weighted
    origins = np.where(origin_indices[:, None] < 0, 0.0, X[origin_indices].astype(np.float64))

    # Other layouts are copied one tile at a time, and transposing is fast only for narrow tiles.
    in_place = X.flags.c_contiguous
    column_blocks = split_range(d, 2048 if in_place else 64)
    # Each block of rows has separate sums for every class, so blocks have many rows.
    row_blocks = split_range(n, max(2**21 // column_blocks[0].stop, 64 * n_classes))
    counts = np.zeros((len(row_blocks), n_classes))
    offsets, squares = np.empty((2, len(row_blocks), n_classes, d))

    def accumulate_block(task: tuple[int, slice]) -> None:
        i, columns = task
        rows, points = row_blocks[i], as_readonly_array(origins[:, columns])
        source, first = (X[rows], columns.start) if in_place else (X[rows, columns], 0)
        source = as_readonly_array(source)
        sums = np.zeros(n_classes), np.zeros(points.shape), np.zeros(points.shape)
        accumulate_moments(source, first, y_encoded[rows], weights[rows], points, *sums)
        counts[i], offsets[i, :, columns], squares[i, :, columns] = sums

    tasks = [(i, columns) for i in range(len(row_blocks)) for columns in column_blocks]
    map_threads(accumulate_block, tasks)
    return _merge_scatters(
        map(Scatter, counts, [origins] * len(row_blocks), offsets, squares, strict=True)
    )


def _check_scatter_range(moments: Scatter, X: FloatArray) -> Scatter:
    """Return ``moments``; raise ValueError if the squares overflowed or underflowed."""
    origins, largest = moments.reference_points, moments.sum_squares.max(initial=0)
    if 1e-280 < largest < 1e280 and np.abs(origins).max() < 1e140:
        return moments
    with np.errstate(over="ignore", invalid="ignore"):
        overflows = ~np.isfinite(moments.sum_squares.sum(axis=0) + 4 * (origins**2).sum(axis=0))
    if overflows.any():
        raise ValueError(
            f"The values of column {overflows.argmax()} (counting from 0) are too large to square "
            "in float64. Divide the column by a constant."
        )
    if largest < 1e-280 and X.size and 0 < np.ptp(X, axis=0).max() < 1e-150:
        raise ValueError(
            "The differences between rows are too small to square in float64. Multiply the data "
            "by a constant."
        )
    return moments


def _prepare_labels_and_weights(
    n: int, y_encoded: IntArray | None, weights: FloatArray | None
) -> tuple[IntArray, FloatArray]:
    return (
        as_readonly_array(np.zeros(n, np.intp) if y_encoded is None else y_encoded, np.intp),
        as_readonly_array(np.ones(n) if weights is None else weights, np.float64),
    )


def _divide_by_counts(values: FloatArray, counts: FloatArray) -> FloatArray:
    return values / np.where(counts > 0, counts, 1)
