"""Dask input to ``fit``: one pass that validates it and finds its classes and its scatter."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils.validation import check_array

from separa._backends.dask.arrays import (
    PartitionedArray,
    PartitionedLabels,
    PartitionedWeights,
    split_indices_by_partition,
)
from separa._backends.dask.inputs import (
    DaskInput,
    align_partitions,
    check_partition_lengths,
    compute_partition_sizes,
)
from separa._backends.dask.tasks import (
    TaskList,
    concatenate_tasks,
    get_cluster_client,
    make_constant_tasks,
)
from separa._backends.protocol import DaskRequirement
from separa._base.validation import check_weights, encode_labels, is_all_finite
from separa._engine.scatter.statistics import Scatter, compute_scatter, should_use_float32
from separa._runtime import progress
from separa._runtime.arrays import FloatArray, IntArray, LabelArray
from separa._runtime.memory import check_memory_available

DaskTrainingData = tuple[PartitionedArray, PartitionedLabels | None, PartitionedWeights | None]


def read_partitions(
    X: DaskInput,
    y: Any,
    sample_weight: Any,
    requirement: DaskRequirement,
    dtypes: tuple[type, ...] = (np.float64, np.float32),
    sample_holdout: Callable[[int], IntArray] | None = None,
) -> DaskTrainingData:
    """Return proxies for the validated rows, encoded labels and weights, without empty partitions.

    The scatter that ``requirement`` names is cached on the rows. ``sample_holdout`` maps the row
    count to the indices of rows to fetch, and to exclude from that scatter.
    """
    example = check_array(X.example, dtype=dtypes, ensure_all_finite=False, input_name="X")
    if requirement in ("pooled", "single", "per_class"):
        check_memory_available(
            32 * example.size**2,
            f"The scatter matrix of {example.size:,} features",
            "Select fewer with FisherSelector first, or fit on an array in memory.",
        )
    holdout = None
    if sample_holdout:
        X = X._replace(sizes=compute_partition_sizes(X))
        indices = split_indices_by_partition(sample_holdout(sum(X.sizes)), np.array(X.sizes))
        holdout = make_constant_tasks(indices)
    labels, weights = align_partitions(X, y=y, sample_weight=sample_weight)
    rows = X.chunks.map(partial(_validate_partition_rows, example.dtype))
    labels = labels and labels.map(_encode_partition_labels)
    weights = weights and weights.map(validate_partition_weights, rows)

    with progress.track_task("Reading partitions"):
        if requirement == "references" and get_cluster_client():
            # Together, so that a source which they share is read once.
            graph = concatenate_tasks(list(filter(None, (rows, labels, weights)))).persist().graph
            rows, labels, weights = (t and TaskList(graph, t.keys) for t in (rows, labels, weights))
        states = rows.map(partial(_compute_statistics, requirement), labels, weights, holdout)
        statistics: ChunkStatistics = states.reduce_tree(ChunkStatistics.merge).compute()[0]
    if statistics.first_row is None:
        raise ValueError("X has no rows: every partition is empty.")
    check_weights(statistics.max_weight, 1)
    data = _build_proxies(statistics, rows, labels, weights)
    if statistics.held_out is not None:
        y_encoded = np.searchsorted(statistics.classes, statistics.held_out[1])
        data[0].held_out = statistics.held_out[0], y_encoded, statistics.scatter
    elif statistics.scatter is not None:
        for covariance_type in ("diagonal", "pooled" if requirement == "single" else requirement):
            data[0].scatter_cache[covariance_type, *data[1:]] = statistics.scatter
    if requirement == "references":
        for proxy in filter(None, data):
            proxy.partitions = proxy.persist().partitions
    return data


def validate_partition_weights(weights: Any, X: NDArray[Any]) -> FloatArray:
    """Validate one partition's weights. Unlike all the weights together, they may all be zero."""
    check_partition_lengths(X, weights, "sample_weight")
    checked = check_weights(weights, len(X)) if len(X) and np.any(weights) else None
    return np.zeros(len(X)) if checked is None else checked


@dataclass(frozen=True)
class ChunkStatistics:
    """Mergeable statistics of consecutive partitions. Without labels, all rows have one class.

    Attributes
    ----------
    classes : ndarray of shape (n_classes,)
        The sorted labels; empty if all the partitions are.
    counts : ndarray of shape (n_partitions, n_classes)
        The row count of each class in each partition.
    totals : ndarray of shape (n_classes,)
        Each class's total weight.
    first_row : ndarray of shape (1, n_features), or None
        None if all the partitions are empty.
    held_out : tuple or None
        The rows that were excluded from ``scatter``, and their labels.
    """

    classes: LabelArray
    counts: IntArray
    totals: FloatArray
    max_weight: float = 0.0
    n_positive: int = 0
    first_row: FloatArray | None = None
    scatter: Scatter | None = None
    held_out: tuple[NDArray[Any], ...] | None = None

    def merge(self, other: ChunkStatistics) -> ChunkStatistics:
        """Return the statistics of these partitions followed by those of ``other``."""
        present = [side.classes for side in (self, other) if len(side.classes)] or [self.classes]
        if len({classes.dtype.kind in "iuf" for classes in present}) > 1:
            present = [classes.astype(object) for classes in present]
        classes, indices = _encode_partition_labels(np.concatenate(present))
        left = self._reindex_classes(indices[: len(self.classes)], len(classes))
        right = other._reindex_classes(indices[len(self.classes) :], len(classes))
        held_out = self.held_out or other.held_out
        if self.held_out and other.held_out:
            held_out = tuple(map(np.concatenate, zip(self.held_out, other.held_out, strict=True)))
        return ChunkStatistics(
            classes,
            np.vstack([left[0], right[0]]),
            left[1] + right[1],
            max(self.max_weight, other.max_weight),
            self.n_positive + other.n_positive,
            other.first_row if self.first_row is None else self.first_row,
            left[2].merge(right[2]) if left[2] and right[2] else left[2] or right[2],
            held_out,
        )

    def __sizeof__(self) -> int:
        # Dask spills and transfers results by their size.
        products = self.scatter.cross_products if self.scatter else None
        arrays = self.counts, products, *(self.held_out or ())
        return sum(array.nbytes for array in arrays if array is not None)

    def _reindex_classes(
        self, indices: IntArray, n_classes: int
    ) -> tuple[IntArray, FloatArray, Scatter | None]:
        """Return the counts, totals and scatter with these classes at ``indices`` among more."""

        def expand_classes(values: NDArray[Any]) -> NDArray[Any]:
            result = np.zeros((n_classes, *values.shape[1:]), values.dtype)
            result[indices] = values
            return result

        scatter = self.scatter
        if scatter is not None and len(indices) < n_classes:
            scatter = scatter.map_classes(expand_classes)
        return expand_classes(self.counts.T).T, expand_classes(self.totals), scatter


def _compute_statistics(
    requirement: DaskRequirement,
    X: FloatArray,
    labels: tuple[LabelArray, IntArray] | None,
    weights: FloatArray | None,
    holdout: IntArray | None,
) -> ChunkStatistics:
    if labels is not None:
        check_partition_lengths(X, labels[1], "y")
    if not len(X):
        return ChunkStatistics(np.empty(0, np.intp), np.zeros((1, 0), np.intp), np.zeros(0))
    classes, y_encoded = labels or (np.zeros(1, np.intp), np.zeros(len(X), np.intp))
    scatter, scatter_weights = None, weights
    if holdout is not None:
        scatter_weights = np.ones(len(X))
        scatter_weights[holdout] = 0
    if requirement not in ("rows", "references"):
        scatter = compute_scatter(
            X,
            y_encoded,
            len(classes),
            weights=scatter_weights,
            covariance_type="pooled" if requirement == "single" else requirement,
            allow_float32=requirement == "single" and should_use_float32(X),
        )
    return ChunkStatistics(
        classes,
        np.bincount(y_encoded)[None],
        np.bincount(y_encoded, weights).astype(np.float64),
        1.0 if weights is None else float(weights.max()),
        len(X) if weights is None else int(np.count_nonzero(weights)),
        X[:1].copy(),
        scatter,
        None if holdout is None else (X[holdout], classes[y_encoded[holdout]]),
    )


def _build_proxies(
    statistics: ChunkStatistics, rows: TaskList, labels: TaskList | None, weights: TaskList | None
) -> DaskTrainingData:
    nonempty = np.flatnonzero(statistics.counts.any(axis=1))
    counts, classes = statistics.counts[nonempty], statistics.classes
    sizes, reindex = counts.sum(axis=1), partial(_reindex_partition_labels, classes)
    summary = statistics.totals, statistics.max_weight, statistics.n_positive
    return (
        PartitionedArray(rows[nonempty], sizes, statistics.first_row),
        PartitionedLabels(labels[nonempty].map(reindex), counts, classes) if labels else None,
        PartitionedWeights(weights[nonempty], sizes, *summary) if weights else None,
    )


def _validate_partition_rows(dtype: np.dtype, X: Any) -> FloatArray:
    if type(X) is np.ndarray and X.dtype == dtype and is_all_finite(X):
        return X
    with np.errstate(over="ignore", invalid="ignore"):
        return check_array(X, dtype=dtype, ensure_min_samples=0, input_name="X")


def _encode_partition_labels(y: Any) -> tuple[LabelArray, IntArray]:
    return encode_labels(y, len(y))


def _reindex_partition_labels(classes: LabelArray, labels: tuple[LabelArray, IntArray]) -> IntArray:
    """Convert indices in one partition's classes to indices in ``classes``."""
    return np.searchsorted(classes, labels[0])[labels[1]]
