"""Lists of Dask tasks, and the row order of shuffles. Dask is imported at the first use.

A shuffle runs in set_index, sort_values, merge and shuffle. Dask appends rows to its output
partitions in the order in which tasks finish, so two runs of one shuffle disagree, and features and
labels from separate runs would be paired wrongly. `order_disk_shuffles` makes that order fixed.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import batched, islice
from typing import Any
from uuid import uuid4

lazy import dask.array as da
lazy import dask.dataframe as dd
lazy from dask import threaded
lazy from dask._task_spec import convert_legacy_task
lazy from dask.base import get_scheduler
lazy from dask.core import flatten
lazy from dask.optimization import cull
lazy from dask.task_spec import Alias, DataNode, Task, TaskRef
lazy from dask.utils import funcname

from separa._runtime.threads import limit_to_one_thread

TaskGraph = dict[Any, Any]

# How dask.dataframe names a disk shuffle's store and the tasks that write to it.
_SHUFFLE_STORE_PREFIX, _SHUFFLE_WRITER_PREFIX = "zpartd-", "shuffle-partition-"
_SOURCE_COLUMN = "__separa_source_partition__"
_REDUCTION_FAN_IN = 4


@dataclass(frozen=True)
class TaskList:
    """Values that are not yet computed, or that a cluster holds: ``keys`` in a task ``graph``.

    A lost task is run again, so no function may mutate its arguments.
    """

    graph: TaskGraph
    keys: list[Any]

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, indices: Iterable[int]) -> TaskList:
        return TaskList(self.graph, [self.keys[index] for index in indices])

    def repeat(self, n_repeats: int) -> TaskList:
        """Return this list concatenated ``n_repeats`` times, without new tasks."""
        return TaskList(self.graph, self.keys * n_repeats)

    def map(self, function: Callable[..., Any], *others: TaskList | None) -> TaskList:
        """Apply ``function`` to each value and the matching ones of ``others``, or None."""
        columns = [self, *(o or make_constant_tasks([None]).repeat(len(self)) for o in others)]
        arguments = zip(*(column.keys for column in columns), strict=True)
        return _add_task_layer(function, arguments, concatenate_tasks(columns).graph)

    def map_groups(self, function: Callable[..., Any], lengths: Iterable[int]) -> TaskList:
        """Apply ``function`` to each group of consecutive values, of the given ``lengths``."""
        keys = iter(self.keys)
        return _add_task_layer(function, [list(islice(keys, n)) for n in lengths], self.graph)

    def reduce_tree(self, merge: Callable[[Any, Any], Any], n_groups: int = 1) -> TaskList:
        """Reduce each of ``n_groups`` equal consecutive groups by an order-preserving tree."""
        tasks = self
        while (length := len(tasks) // n_groups) > 1:
            lengths = list(map(len, batched(range(length), _REDUCTION_FAN_IN, strict=False)))
            tasks = tasks.map_groups(partial(_reduce_states, merge), lengths * n_groups)
        return tasks

    def compute(self) -> list[Any]:
        """Compute the values, and return them to this process."""
        return list((get_scheduler() or threaded.get)(self._cull_graph(), self.keys))

    def persist(self) -> TaskList:
        """Compute the values once, and keep them on the cluster. Their errors are raised here."""
        if (client := get_cluster_client()) is None:
            return make_constant_tasks(self.compute())
        futures = client.get(self._cull_graph(), self.keys, sync=False)
        persisted = TaskList(dict(zip(self.keys, futures, strict=True)), self.keys)
        persisted.map(id).compute()
        return persisted

    def to_dask_array(self, sizes: Sequence[float], example: Any) -> Any:
        """Return a Dask array of these chunks, with the dtype and row shape of ``example``."""
        name, origin = f"separa-{uuid4().hex}", (0,) * (example.ndim - 1)
        graph = self._cull_graph() | {(name, i, *origin): key for i, key in enumerate(self.keys)}
        chunks = (tuple(sizes), *((length,) for length in example.shape[1:]))
        return da.Array(graph, name, chunks, meta=example[:0])

    def to_dask_frame(self, divisions: Sequence[Any], example: Any) -> Any:
        """Return a Dask data frame of these partitions, with the columns of ``example``."""
        return dd.from_graph(self._cull_graph(), example[:0], tuple(divisions), self.keys, "separa")

    def _cull_graph(self) -> TaskGraph:
        graph = cull(self.graph, self.keys)[0]
        futures = (value for value in graph.values() if hasattr(type(value), "client"))
        if any(future.client.status != "running" for future in futures):
            raise ValueError(
                "These rows are on a Dask cluster whose client has closed. Fit the model "
                "again; to keep it for later, call separa.save while connected."
            )
        return graph


def get_partition_tasks(collection: Any) -> TaskList:
    """Return the partitions of a Dask data frame, or of an array that is chunked only by rows."""
    # Optimizing would fuse X's and y's partitions differently, and read their source twice.
    if hasattr(collection, "lower_once"):
        lowered = collection.expr.lower_completely()
        graph, keys = dict(lowered.__dask_graph__()), list(lowered.__dask_keys__())
    else:
        graph, keys = dict(collection.__dask_graph__()), list(flatten(collection.__dask_keys__()))
    # The aliases of a .loc slice carry their target's key, which breaks the array optimizer.
    graph |= {key: Alias(key, task.target) for key, task in graph.items() if type(task) is Alias}
    return TaskList(order_disk_shuffles(graph), keys)


def make_constant_tasks(values: Iterable[Any]) -> TaskList:
    """Embed local values in a graph, so that the loss of a worker cannot lose them."""
    name = f"constant-{uuid4().hex}"
    graph = {(name, i): DataNode((name, i), value) for i, value in enumerate(values)}
    return TaskList(graph, list(graph))


def concatenate_tasks(lists: Sequence[TaskList]) -> TaskList:
    """Concatenate task lists, and merge their graphs."""
    graph: TaskGraph = {}
    for tasks in lists:
        graph |= tasks.graph
    return TaskList(graph, [key for tasks in lists for key in tasks.keys])


def map_cartesian_product(
    function: Callable[..., Any], left: Sequence[TaskList], right: Sequence[TaskList]
) -> TaskList:
    """Apply ``function`` to each index of ``left`` with each of ``right``, in row-major order."""
    n_left, n_right = len(left[0]), len(right[0])
    indices = range(n_left * n_right)
    columns = [tasks[(i // n_right for i in indices)] for tasks in left]
    columns += [tasks[(i % n_right for i in indices)] for tasks in right]
    return columns[0].map(function, *columns[1:])


def get_cluster_client() -> Any:
    """Return the ``distributed.Client`` that Dask would use, or None for a local scheduler."""
    return getattr(get_scheduler(), "__self__", None)


def _add_task_layer(
    function: Callable[..., Any], arguments: Iterable[Any], graph: TaskGraph
) -> TaskList:
    # The scheduler estimates durations by task name.
    named = function
    if isinstance(function, partial) and function.func is _reduce_states:
        named = function.args[0]
    name = f"{funcname(named).strip('_')}-{uuid4().hex}"
    run = partial(_run_single_threaded, function)
    layer = {
        (name, i): Task((name, i), run, *map(TaskRef, keys)) for i, keys in enumerate(arguments)
    }
    return TaskList(graph | layer, list(layer))


def _run_single_threaded(function: Callable[..., Any], *values: Any) -> Any:
    """Call ``function`` on one thread, because Dask already runs a task on each core."""
    with limit_to_one_thread():
        return function(*values)


def _reduce_states(merge: Callable[[Any, Any], Any], *states: Any) -> Any:
    return reduce(merge, states)


@dataclass(frozen=True)
class _OrderedShuffleStore:
    """A disk shuffle's store that returns rows in the order of their source partitions."""

    store: Any
    is_ascending: bool = True
    source_index: int = 0

    def bind_source(self, source_index: int) -> _OrderedShuffleStore:
        return _OrderedShuffleStore(self.store, self.is_ascending, source_index)

    def append(self, frames: dict[int, Any], **options: Any) -> None:
        column = {_SOURCE_COLUMN: self.source_index}
        self.store.append({key: frame.assign(**column) for key, frame in frames.items()}, **options)

    def get(self, key: int) -> Any:
        frame = self.store.get(key)
        if not len(frame):
            return frame
        frame = frame.sort_values(_SOURCE_COLUMN, ascending=self.is_ascending, kind="stable")
        return frame.drop(columns=_SOURCE_COLUMN)

    def drop(self) -> None:
        self.store.drop()


def order_disk_shuffles(graph: TaskGraph) -> TaskGraph:
    """Return the graph with a reproducible row order in each disk shuffle.

    That is the method without a cluster. Replacing it by the task-based method would hold the
    whole frame in memory, and is not possible once a frame has become an array.
    """
    changes: TaskGraph = {}
    for store_key in find_disk_shuffles(graph):
        if getattr(graph[store_key], "func", None) is _OrderedShuffleStore:
            continue
        store_task = convert_legacy_task(store_key, graph[store_key], graph)
        changes[store_key] = Task(store_key, _OrderedShuffleStore, store_task)
        token = store_key[0].removeprefix(_SHUFFLE_STORE_PREFIX)
        for key in (key for key in graph if _get_task_name(key) == _SHUFFLE_WRITER_PREFIX + token):
            bound_key = f"bind-source-{token}", key[1]
            bind = _OrderedShuffleStore.bind_source
            changes[bound_key] = Task(bound_key, bind, TaskRef(store_key), key[1])
            writer_task = convert_legacy_task(key, graph[key], graph)
            changes[key] = writer_task.substitute({store_key: bound_key})
    return graph | changes


def reverse_disk_shuffles(graph: TaskGraph) -> TaskGraph:
    """Return a result of ``order_disk_shuffles`` with the source partitions in reverse order."""
    return graph | {
        key: Task(key, _OrderedShuffleStore, graph[key].args[0], False)
        for key in find_disk_shuffles(graph)
    }


def find_disk_shuffles(graph: TaskGraph) -> list[Any]:
    """Return the key of each disk shuffle's store."""
    return [key for key in graph if _get_task_name(key).startswith(_SHUFFLE_STORE_PREFIX)]


def find_cluster_shuffles(graph: TaskGraph) -> set[Any]:
    """Return the key of each peer-to-peer shuffle's barrier. Their row order cannot be fixed."""
    return {
        key
        for key, task in graph.items()
        if type(getattr(task, "spec", None)).__name__ == "DataFrameShuffleSpec"
    }


def is_order_projection_dependent(graph: TaskGraph) -> bool:
    """Test whether the row order can depend on which columns are selected.

    Dask merges Parquet partitions when few columns are read, and the order after any shuffle or
    broadcast join depends on the number of partitions.
    """
    names = " ".join({_get_task_name(key) for key in graph})
    return "read_parquet" in names and ("shuffle-" in names or "broadcastjoin" in names)


def _get_task_name(key: Any) -> str:
    return str(key[0] if isinstance(key, tuple) else key)
