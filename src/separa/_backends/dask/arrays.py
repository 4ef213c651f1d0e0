"""Proxies for partitioned arrays, and the row operations that accept a proxy or an array."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from operator import getitem
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from separa._backends.dask.tasks import (
    TaskList,
    concatenate_tasks,
    get_cluster_client,
    make_constant_tasks,
)
from separa._engine.sampling import draw_random_indices, select_subsample
from separa._engine.scatter.statistics import Scatter
from separa._runtime import progress
from separa._runtime.arrays import FloatArray, IntArray, LabelArray
from separa._runtime.memory import check_memory_available
from separa._runtime.threads import map_threads, split_range

# The maximum number of rows that are fetched to tune a parameter.
MAX_SUBSAMPLE_ROWS = 20_000
# The key by which `copy_without_graph` marks the memo of its deep copy.
_DETACH_MEMO_KEY = -1
_COPY_BLOCK_VALUES = 1 << 19


class PartitionedArray:
    """One value for each partition of the rows: the rows themselves, or something derived.

    It has an array's ``shape`` and ``dtype``, but conversion to an array raises, so no step can
    gather it by accident.

    Attributes
    ----------
    partitions : TaskList
        The task of each partition.
    sizes : ndarray of shape (n_partitions,)
        Each partition's row count. For training data, none is 0; for queries, it may be NaN.
    example : object
        The value for a partition of one row. Running a step on it gives the step's types.
    scatter_cache : dict
        The scatters already computed, by covariance type, labels and weights.
    held_out : tuple or None
        If the estimator requested them: some rows, their encoded labels, and the others' scatter.
    """

    def __init__(self, partitions: TaskList, sizes: IntArray, example: Any) -> None:
        self.partitions, self.sizes, self.example = partitions, sizes, example
        self.scatter_cache: dict[tuple[object, ...], Scatter] = {}
        self.held_out: Any = None

    def __len__(self) -> int:
        return int(self.sizes.sum())

    def __bool__(self) -> bool:
        return True  # without `len`, which fails for unknown sizes

    def __repr__(self) -> str:
        return f"<{self.sizes.sum():,} rows in {len(self.sizes):,} Dask partitions>"

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.example.shape[1:]

    @property
    def size(self) -> int:
        return len(self) * self.example.size

    @property
    def nbytes(self) -> int:
        return len(self) * getattr(self.example, "nbytes", 0)

    @property
    def dtype(self) -> np.dtype:
        return self.example.dtype

    @property
    def row_offsets(self) -> IntArray:
        """The index of each partition's first row."""
        return self.sizes.cumsum() - self.sizes

    def map(
        self, function: Callable[..., object], *others: PartitionedArray | None
    ) -> PartitionedArray:
        """Apply ``function`` lazily to each partition and the matching ones of ``others``."""
        example = function(self.example, *(other and other.example for other in others))
        return PartitionedArray(self._build_tasks(function, others), self.sizes, example)

    def reduce[State](
        self,
        initialize: Callable[..., State],
        merge: Callable[[State, State], State],
        *others: PartitionedArray | None,
    ) -> State:
        """Compute a state for each partition with ``initialize``, and merge the states."""
        with progress.track_task("Processing partitions"):
            return self._build_tasks(initialize, others).reduce_tree(merge).compute()[0]

    def align_chunks(self, values: NDArray[Any]) -> PartitionedArray:
        """Assign one of ``values`` to each partition."""
        return PartitionedArray(make_constant_tasks(values), self.sizes, values[0])

    def broadcast(self, value: object) -> PartitionedArray:
        """Assign the same value to every partition. It is sent once."""
        tasks = make_constant_tasks([value]).repeat(len(self.sizes))
        return PartitionedArray(tasks, self.sizes, value)

    def persist(self) -> PartitionedArray:
        """Compute the partitions now, and keep them on the workers."""
        if get_cluster_client() is None:
            hint = "Start a distributed.Client, whose workers spill to disk."
            check_memory_available(self.nbytes, "Persisting these rows", hint)
        with progress.track_task("Processing partitions"):
            return PartitionedArray(self.partitions.persist(), self.sizes, self.example)

    def to_dask(self) -> Any:
        """Return these rows as a Dask array."""
        return self.partitions.to_dask_array(self.sizes.tolist(), self.example)

    def _build_tasks(
        self, function: Callable[..., object], others: Sequence[PartitionedArray | None]
    ) -> TaskList:
        return self.partitions.map(function, *(o.partitions if o else None for o in others))

    def __getitem__(self, indices: IntArray) -> NDArray[Any]:
        return fetch_rows(indices, self)[0]

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            "This operation does not support Dask input: it would gather all rows on one machine. "
            "Fit on an array in memory, or save the model with separa.save and load it."
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        if "partitions" in vars(self):
            raise TypeError(
                "This model's samples are in Dask partitions, which cannot be pickled. "
                "separa.save(model, path) fetches them and writes a file that needs no cluster."
            )
        return super().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        if _DETACH_MEMO_KEY not in memo:
            return self
        copy = object.__new__(type(self))
        omitted = "partitions", "scatter_cache"
        vars(copy).update({name: v for name, v in vars(self).items() if name not in omitted})
        return copy


class PartitionedLabels(PartitionedArray):
    """Each row's index in ``classes``, with ``counts`` of shape (n_partitions, n_classes)."""

    def __init__(self, partitions: TaskList, counts: IntArray, classes: LabelArray) -> None:
        super().__init__(partitions, counts.sum(axis=1), np.zeros(1, np.intp))
        self.counts, self.classes = counts, classes

    def max(self) -> int:
        return len(self.classes) - 1


class PartitionedWeights(PartitionedArray):
    """Each row's weight, with the ``totals`` by class, the maximum, and the count of nonzeros."""

    def __init__(
        self, tasks: TaskList, sizes: IntArray, totals: FloatArray, maximum: float, n_positive: int
    ) -> None:
        super().__init__(tasks, sizes, np.array([maximum]))
        self.totals, self.max_weight, self.n_positive = totals, maximum, n_positive

    def sum(self) -> float:
        return float(self.totals.sum())

    def max(self) -> float:
        return self.max_weight


type Rows = NDArray[Any] | PartitionedArray


def is_partitioned(X: object) -> bool:
    """Test whether X is a proxy for rows on Dask's workers."""
    return isinstance(X, PartitionedArray)


def map_partitions(function: Callable[..., object], X: Rows, *others: Any) -> Any:
    """Apply a row-wise function: immediately to arrays, and lazily to each partition."""
    return X.map(function, *others) if isinstance(X, PartitionedArray) else function(X, *others)


def persist_rows(X: Rows, *, copy: bool = True) -> Any:
    """Return contiguous rows for a model to keep. Partitions are immutable, so none is copied."""
    if isinstance(X, PartitionedArray):
        return X.map(np.ascontiguousarray).persist()
    if not copy and X.flags.c_contiguous:
        return X
    result = np.empty(X.shape, X.dtype)
    blocks = split_range(len(X), max(16, _COPY_BLOCK_VALUES * len(X) // max(1, X.size)))
    map_threads(lambda rows: np.copyto(result[rows], X[rows]), blocks)
    return result


def make_uniform_weights(X: Rows) -> Any:
    """Return a weight of 1 for each row, partitioned like X."""
    return X.map(make_uniform_weights) if isinstance(X, PartitionedArray) else np.ones(len(X))


def make_single_class_labels(X: Rows) -> Any:
    """Return the encoded label 0 for each row, partitioned like X."""
    if isinstance(X, PartitionedArray):
        return X.map(make_single_class_labels)
    return np.zeros(len(X), np.intp)


def make_row_indices(X: Rows) -> Any:
    """Return the indices 0 to n - 1, partitioned like X."""
    if isinstance(X, PartitionedArray):
        return X.map(_make_partition_indices, X.align_chunks(X.row_offsets))
    return np.arange(len(X))


def select_row_indices(X: Rows, max_rows: int, y_encoded: IntArray | None = None) -> IntArray:
    """Return the ascending indices of a reproducible subsample of at most ``max_rows`` rows.

    An array is sampled by `select_subsample`. Partitioned rows are sampled by index, which needs
    no pass over them and does not depend on the partition sizes.
    """
    if not isinstance(X, PartitionedArray):
        return select_subsample(X, max_rows, y_encoded)
    return np.sort(draw_random_indices(len(X), min(len(X), max_rows)))


def is_wide_matrix(X: Rows) -> bool:
    """Test whether n × n matrices are cheaper than d × d ones. Partitions always merge as d × d."""
    return X.shape[1] > len(X) and not isinstance(X, PartitionedArray)


def sum_class_weights(y_encoded: IntArray, weights: Any) -> NDArray[Any]:
    """Return each class's total weight, or its row count if ``weights`` is None."""
    if not isinstance(y_encoded, PartitionedLabels):
        return np.bincount(y_encoded, weights)
    return y_encoded.counts.sum(axis=0) if weights is None else weights.totals


def count_effective_samples(n_rows: int, weights: FloatArray | PartitionedWeights | None) -> int:
    """Count integer weights as repeated rows, and fractional weights as one row each."""
    if weights is None:
        return n_rows
    if isinstance(weights, PartitionedWeights):
        return max(round(weights.sum()), weights.n_positive)
    return max(round(weights.sum()), int(np.count_nonzero(weights)))


def drop_zero_weight_rows(weights: Any, *arrays: Any) -> list[Any]:
    """Return the weights and each array without the rows of weight 0. None stays None."""
    if not isinstance(weights, PartitionedWeights):
        if weights is None or weights.all():
            return [weights, *arrays]
        return [None if array is None else array[weights > 0] for array in (weights, *arrays)]
    if weights.n_positive == len(weights):
        return [weights, *arrays]
    sizes = np.array(weights.partitions.map(np.count_nonzero).compute())
    nonempty = np.flatnonzero(sizes)

    def filter_rows(array: PartitionedArray) -> PartitionedArray:
        tasks = array.partitions.map(_filter_partition_rows, weights.partitions)[nonempty]
        return PartitionedArray(tasks, sizes[nonempty], array.example).persist()

    summary = weights.totals, weights.max_weight, weights.n_positive
    positive = PartitionedWeights(filter_rows(weights).partitions, sizes[nonempty], *summary)
    return [positive, *(array and filter_rows(array) for array in arrays)]


def split_indices_by_partition(indices: IntArray, sizes: IntArray) -> list[IntArray]:
    """Convert ascending row indices to indices within each partition."""
    offsets = sizes.cumsum() - sizes
    groups = np.split(indices, np.searchsorted(indices, offsets[1:]))
    return [group - offset for group, offset in zip(groups, offsets, strict=True)]


def fetch_rows(indices: IntArray, X: PartitionedArray, *others: Any) -> list[Any]:
    """Fetch the rows at ascending ``indices`` from each array, in one pass. None stays None."""
    local_indices = split_indices_by_partition(indices, X.sizes)
    needed = [i for i, subset in enumerate(local_indices) if len(subset)]
    index_tasks = make_constant_tasks(local_indices[i] for i in needed)
    tasks = [a.partitions[needed].map(getitem, index_tasks) for a in (X, *others) if a]
    blocks = iter(concatenate_tasks(tasks).compute())
    return [array and np.concatenate([next(blocks) for _ in needed]) for array in (X, *others)]


def gather_partitions(value: Any) -> Any:
    """Fetch a `PartitionedArray` as one array, on the user's request. Return others as is."""
    if not isinstance(value, PartitionedArray):
        return value
    check_memory_available(
        2 * value.nbytes,
        f"Fetching the model's {len(value):,} samples from their partitions",
        "Fit again where the model is needed, or choose one that keeps no samples, such as "
        "GaussianClassifier or RBFNetworkClassifier.",
    )
    return np.concatenate(value.partitions.compute())


def has_partitioned_state(model: object) -> bool:
    """Test whether a fitted attribute of ``model`` is kept on Dask's workers."""
    return any(map(is_partitioned, vars(model).values()))


def copy_without_graph[Value](value: Value) -> Value:
    """Return a deep copy that can be sent to a worker: its proxies lack their partitions."""
    return deepcopy(value, {_DETACH_MEMO_KEY: None})


def _make_partition_indices(partition: NDArray[Any], offset: int) -> IntArray:
    return np.arange(offset, offset + len(partition))


def _filter_partition_rows(partition: NDArray[Any], weights: FloatArray) -> NDArray[Any]:
    return partition[weights != 0]
