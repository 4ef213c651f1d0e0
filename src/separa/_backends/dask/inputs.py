"""Dask arrays and data frames as partitions of full rows, with aligned labels and weights."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from sklearn import config_context, get_config
lazy from dask.tokenize import tokenize

from separa._backends.dask.tasks import (
    TaskList,
    find_cluster_shuffles,
    find_disk_shuffles,
    get_partition_tasks,
    is_order_projection_dependent,
    make_constant_tasks,
    reverse_disk_shuffles,
)


class DaskInput(NamedTuple):
    """Unvalidated partitions, their row counts (NaN if unknown), and a placeholder of one row."""

    chunks: TaskList
    sizes: list[Any]
    example: Any

    def to_dask(self, divisions: Any = None) -> Any:
        """Return a Dask array, a tuple of them or a Dask data frame, following ``example``."""
        chunks, sizes, example = self
        if isinstance(example, tuple):
            return tuple(
                chunks.map(itemgetter(i)).to_dask_array(sizes, e) for i, e in enumerate(example)
            )
        if hasattr(example, "columns"):
            return chunks.to_dask_frame(divisions or [None] * (len(chunks) + 1), example)
        return chunks.to_dask_array(sizes, example)


def open_dask_input(X: Any) -> DaskInput:
    """Return the partitions of a Dask array or data frame, without computing any."""
    if hasattr(type(X), "divisions"):
        return DaskInput(get_partition_tasks(X), [math.nan] * X.npartitions, _make_example_frame(X))
    if not hasattr(type(X), "chunks") or not X.ndim:
        raise ValueError(f"Expected a Dask array or data frame with rows; got {type(X).__name__}.")
    if np.isnan(X.shape[1:]).any():
        raise ValueError("The number of columns is unknown. Call X.compute_chunk_sizes() first.")
    if X.npartitions > X.numblocks[0]:
        # Full rows are wider than these chunks, so take fewer rows to keep about the same size.
        row_chunks = {} if math.isnan(X.shape[0]) or X.dtype == object else {0: "auto"}
        X = X.rechunk(dict.fromkeys(range(1, X.ndim), -1) | row_chunks)
    return DaskInput(get_partition_tasks(X), list(X.chunks[0]), np.ones((1, *X.shape[1:]), X.dtype))


def is_dask(value: object) -> bool:
    """Test whether ``value`` is a Dask collection, without importing Dask."""
    return type(value).__module__.startswith("dask.")


def map_blocks(function: Callable[[Any], object], X: DaskInput) -> DaskInput:
    """Apply a row-wise function lazily to each partition, under scikit-learn's current config."""
    # The example's values are placeholders, so a warning about them would be false.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        example = function(X.example)
    functions = make_constant_tasks([function]).repeat(len(X.chunks))
    results = functions.map(partial(_apply_to_partition, get_config(), X.example), X.chunks)
    return DaskInput(results, X.sizes, example)


def slice_rows(rows: slice, value: Any) -> Any:
    """Slice an array or a data frame, or each member of a tuple of them."""
    return tuple(array[rows] for array in value) if isinstance(value, tuple) else value[rows]


def compute_partition_sizes(X: DaskInput) -> list[int]:
    """Return the row count of each partition. Unknown counts cost a pass over the data."""
    return X.chunks.map(len).compute() if np.isnan(X.sizes).any() else X.sizes


def align_partitions(X: DaskInput, **columns: Any) -> list[Any]:
    """Partition each of ``columns``, which have a value for each row, like X. None stays None.

    If neither has known sizes and their partition counts are equal, as with two columns of one
    data frame, the sizes are assumed to match: call `check_partition_lengths` on each partition.
    """
    aligned: list[TaskList | None] = []
    for name, values in columns.items():
        if values is None or np.isscalar(values):
            aligned.append(None if values is None else make_constant_tasks([values] * len(X.sizes)))
            continue
        column = open_dask_input(values) if is_dask(values) else _make_single_partition(values)
        are_unknown = np.isnan(X.sizes).any() and np.isnan(column.sizes).any()
        if column.sizes == X.sizes or (are_unknown and len(column.sizes) == len(X.sizes)):
            _check_row_order(X.chunks, column.chunks, name, is_paired=is_dask(values))
            aligned.append(column.chunks)
            continue
        X, sizes = X._replace(sizes=compute_partition_sizes(X)), compute_partition_sizes(column)
        if sum(sizes) != sum(X.sizes):
            raise ValueError(
                f"Found inconsistent numbers of samples: X has {sum(X.sizes)} rows, "
                f"{name} {sum(sizes)}."
            )
        is_paired = is_dask(values) and sizes == X.sizes
        _check_row_order(X.chunks, column.chunks, name, is_paired=is_paired)
        if is_dask(values):
            array = column.chunks.map(_flatten_column).to_dask_array(sizes, np.empty(1))
            aligned.append(get_partition_tasks(array.rechunk((tuple(X.sizes),), method="tasks")))
        else:
            aligned.append(make_constant_tasks(np.split(column.example, np.cumsum(X.sizes)[:-1])))
    return aligned


def check_partition_lengths(X: Any, column: Any, name: str) -> None:
    """Raise ValueError unless a partition of X and that of ``column`` have the same length."""
    if np.ndim(column) and len(column) != len(X):
        raise ValueError(
            f"A partition of X has {len(X)} rows, and that of {name} has {len(column)}. Take both "
            "from one data frame, or pass arrays after compute_chunk_sizes()."
        )


def _apply_to_partition(
    config: dict[str, Any], example: Any, function: Callable[[Any], object], X: Any
) -> object:
    with config_context(**config):
        # No estimator accepts an empty partition, so the example supplies the result's type.
        return function(X) if len(X) else slice_rows(slice(0), function(example))


def _check_row_order(X: TaskList, column: TaskList, name: str, *, is_paired: bool) -> None:
    """Raise ValueError if a shuffle leaves no way to pair the rows with a column by position."""
    if not _has_pairable_rows(X, column, is_paired):
        raise ValueError(
            f"The rows of X and {name} cannot be paired: set_index, sort_values, merge or shuffle "
            "gives another row order each time that Dask computes it. Pass both as columns of the "
            "same data frame, as in frame[features] and frame[column]; or call "
            f"frame = frame.persist() before taking X and {name} from it."
        )


def _has_pairable_rows(X: TaskList, column: TaskList, is_paired: bool) -> bool:
    """Test for a common row order. ``is_paired``: both are Dask input with equal partitions."""
    if find_cluster_shuffles(X.graph) != find_cluster_shuffles(column.graph):
        return False
    if not is_paired and is_order_projection_dependent(X.graph | column.graph):
        return False
    shuffled = [tasks for tasks in (X, column) if find_disk_shuffles(tasks.graph)]
    return (is_paired and len(shuffled) == 2) or all(map(_has_unique_order, shuffled))


def _has_unique_order(partitions: TaskList) -> bool:
    """Test whether the values determine the row order, as after a sort without ties."""
    reordered = TaskList(reverse_disk_shuffles(partitions.graph), partitions.keys)
    return partitions.map(tokenize).compute() == reordered.map(tokenize).compute()


def _make_example_frame(X: Any) -> Any:
    example = X._meta_nonempty[:1]
    if example.ndim == 1:
        return example
    # A model may expect a number where the placeholder is text; a missing value fits any column.
    return example.where(np.array([[dtype.kind in "biuf" for dtype in example.dtypes]]))


def _make_single_partition(column: Any) -> DaskInput:
    values = np.asarray(column, dtype=object if isinstance(column, list | tuple) else None)
    return DaskInput(make_constant_tasks([values]), [len(values)], values)


def _flatten_column(column: Any) -> Any:
    values = np.asarray(column)
    return values[:, 0] if values.shape[1:] == (1,) else values
