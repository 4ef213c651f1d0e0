"""``--scheduler``: connecting to a Dask cluster, and reading a Parquet directory on its workers."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from operator import add, methodcaller
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from separa._backends.dask.arrays import split_indices_by_partition
from separa._backends.dask.tasks import make_constant_tasks
from separa._engine.sampling import draw_random_indices
from separa._runtime.arguments import use_argument_formatter
from separa._runtime.arrays import IntArray
from separa._runtime.progress import track_task
from separa._runtime.text import format_count
from separa.cli.errors import format_option
from separa.cli.info import get_required_schema
from separa.cli.options import InputOptions, print_dataset_notes
from separa.cli.terminal import print_status
from separa.io.model_file.persistence import SavedModel
from separa.io.readers.contents import Dataset
from separa.io.readers.labels import convert_to_label_array, read_labels
from separa.io.readers.parquet import add_path_to_errors, find_parquet_fragments, open_arrow
from separa.io.readers.prediction_input import read_prediction_table
from separa.io.readers.schema import Schema
from separa.io.readers.table import make_column_names
from separa.io.readers.training_input import ColumnRoles, read_training_table
from separa.workflow.cluster import ClusterTrainingData, apply_model_on_cluster, fit_on_cluster

_TIMEOUT_SECONDS = 10
_MAX_BATCH_VALUES = 2**23
_MAX_SAMPLE_ROWS, _MAX_SAMPLE_VALUES = 100_000, 2**24
# A row-counter column can be detected only in consecutive rows, so the sample consists of runs.
_SAMPLE_RUN_LENGTH = 50


@contextmanager
def open_cluster_table(
    address: str, path: str, *outputs: Path | None, labels: str | None = None
) -> Iterator[ClusterTable]:
    """Connect to the scheduler at ``address``, and yield the table at ``path``."""
    if labels:
        raise ValueError(
            "--labels does not apply with --scheduler. Put the labels in the Parquet files."
        )
    try:
        from distributed import Client, KilledWorker
    except ImportError as error:
        raise ValueError(
            '--scheduler needs Dask: in a clone of separa, run pip install ".[dask]"'
        ) from error
    directory = Path(path).expanduser().resolve()
    for output in filter(None, outputs):
        if str(output) != "-" and output.resolve().is_relative_to(directory):
            raise ValueError(f"The output {output} would be among DATA's files. Put it elsewhere.")
    table = ClusterTable(path)
    try:
        client = Client(address, timeout=_TIMEOUT_SECONDS)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"Cannot connect to a Dask scheduler at {address}. Start one with 'dask scheduler', "
            "and give the address that it prints."
        ) from error
    with client:
        try:
            client.wait_for_workers(1, timeout=_TIMEOUT_SECONDS)
        except TimeoutError as error:
            message = f"The cluster has no workers. Start some with 'dask worker {address}'."
            raise ValueError(message) from error
        try:
            yield table
        except KilledWorker as error:
            raise MemoryError(
                f"Dask workers were killed repeatedly on task {error.task}. Increase their memory "
                "limit, or write the files with smaller row groups."
            ) from error


@dataclass(frozen=True)
class RowGroupBatch:
    """Consecutive row groups of one Parquet file, or an Arrow table in memory."""

    source: Any
    schema: pa.Schema
    path: str
    first_row_number: int
    n_rows: int

    def __len__(self) -> int:
        return self.n_rows

    def read_arrow_table(self) -> pa.Table:
        """Read the columns in ``self.schema``."""
        if isinstance(self.source, pa.Table):
            return self.source
        with add_path_to_errors(self.path):
            return self.source.to_table(self.schema, use_threads=False)

    def read_samples(self, schema: Schema | None, ids: Sequence[str] = ()) -> Dataset:
        """Read the rows as ``separa predict`` reads a file."""
        if schema is None:
            raise ValueError("The model was trained on images, and --scheduler reads tables.")
        rows = self.read_arrow_table()
        with add_path_to_errors(self.path):
            table = open_arrow(
                self.schema,
                lambda _: [rows],
                self.first_row_number,
                is_prediction=True,
                expected_columns=schema.features,
            )
            [batch] = read_prediction_table(table, schema, ids, is_test_set=False)
        return batch

    def count_labels(self, schema: Schema) -> Counter[Any]:
        """Count the labels that `read_samples` would return, reading only the target column."""
        index = make_column_names(self.schema.names).index(str(schema.target))
        column = pa.schema([self.schema[index]])
        table = open_arrow(column, lambda _: [replace(self, schema=column).read_arrow_table()])
        [frame] = table.read_frames({0}, True)
        return Counter(convert_to_label_array(read_labels(frame.iloc[:, 0], [], schema.classes)))


class ClusterTable:
    """The Parquet files of a directory, in name order. Directories COLUMN=VALUE add columns."""

    def __init__(self, path: str) -> None:
        directory = Path(path).expanduser().absolute()
        directory.stat()  # raises FileNotFoundError with the path
        hint = " With --scheduler, DATA must hold Parquet files and nothing else."
        files, self.schema = find_parquet_fragments(directory, hint)
        self.batches = [batch for file in files for batch in _batch_row_groups(file, self.schema)]
        self.batch_sizes = np.array(list(map(len, self.batches)))
        rows = format_count(self.batch_sizes.sum(), "row")
        print_status(f"Found {rows} in {format_count(len(files), 'file')}.")

    def read_sample(self, options: InputOptions, *, require_labels: bool = True) -> Dataset:
        """Read enough rows, from all parts of the table, to infer each column's type and role."""
        if options.transpose:
            raise ValueError("--transpose reads the whole table into memory. Omit --scheduler.")
        n_rows = int(self.batch_sizes.sum())
        max_rows = min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_VALUES // len(self.schema))
        row_indices = _sample_row_runs(n_rows, math.ceil(max_rows / _SAMPLE_RUN_LENGTH))
        parts = self._take_rows(split_indices_by_partition(row_indices, self.batch_sizes))
        table = open_arrow(self.schema, lambda _: [pa.concat_tables(parts)])
        data = read_training_table(table, _build_column_roles(options), require_labels)
        if len(row_indices) < n_rows:
            print_status("Column types, categories and medians are inferred from a sample:")
        return print_dataset_notes(data)

    def fit_model(self, pipeline: Any, sample: Dataset) -> SavedModel:
        """Fit ``pipeline`` to all rows, and return it with the schema and the class sizes."""
        assert sample.schema is not None
        read_batch = partial(_read_training_batch, sample.schema)
        data = ClusterTrainingData(self.batches, read_batch, sample.X, sample.y, sample.groups)
        class_sizes: Counter[Any] = Counter()
        with track_task("Fitting"):
            fit_on_cluster(pipeline, data)
            if sample.y is not None:
                schemas = make_constant_tasks([sample.schema]).repeat(len(self.batches))
                counts = make_constant_tasks(self.batches).map(RowGroupBatch.count_labels, schemas)
                class_sizes = counts.reduce_tree(add).compute()[0]
        if n_unlabeled := class_sizes.pop(None, 0):
            print_status(f"Skipped {format_count(n_unlabeled, 'unlabeled row')} in all files.")
        schema = replace(sample.schema, classes=sorted(class_sizes))
        return SavedModel(pipeline, schema, dict(sorted(class_sizes.items())))

    def apply_model(
        self, saved: SavedModel, id_column: str | None, *, probabilities: bool = False
    ) -> Iterator[tuple[Dataset, pd.DataFrame]]:
        """Yield each batch with the model's results. Its features stay on the workers."""
        ids = [] if id_column is None else [id_column]
        read = methodcaller("read_samples", get_required_schema(saved), ids)
        [first_row] = self._take_rows([np.zeros(1, np.intp)])
        example = replace(self.batches[0], source=first_row, n_rows=1)
        return apply_model_on_cluster(
            saved.model, read, self.batches, example, probabilities, _run_on_worker
        )

    def _take_rows(self, indices_by_batch: list[IntArray]) -> list[pa.Table]:
        """Read the given rows of the leading batches on the workers."""
        nonempty = [i for i, indices in enumerate(indices_by_batch) if len(indices)]
        indices = make_constant_tasks(indices_by_batch)[nonempty]
        return make_constant_tasks(self.batches)[nonempty].map(_take_batch_rows, indices).compute()


def _batch_row_groups(file: Any, schema: pa.Schema) -> Iterator[RowGroupBatch]:
    ids, row_number, n_rows = [], 1, 0
    row_groups = [group for group in file.row_groups if group.num_rows]
    for group in row_groups:
        ids.append(group.id)
        n_rows += group.num_rows
        if group is row_groups[-1] or (n_rows + group.num_rows) * len(schema) > _MAX_BATCH_VALUES:
            source = file.subset(row_group_ids=ids)
            yield RowGroupBatch(source, schema, file.path, row_number, n_rows)
            ids, row_number, n_rows = [], row_number + n_rows, 0


def _build_column_roles(options: InputOptions) -> ColumnRoles:
    return ColumnRoles(
        target=[options.target] if options.target else [],
        id=[options.id] if options.id else [],
        group=[options.group] if options.group else [],
        ignore=options.ignore or [],
        keep=options.keep or [],
        categorical=options.categorical or [],
    )


def _sample_row_runs(n_rows: int, n_runs: int) -> IntArray:
    """Return the row indices of ``n_runs`` random runs, or all indices if they are no more."""
    if n_rows <= n_runs * _SAMPLE_RUN_LENGTH:
        return np.arange(n_rows)
    runs = np.sort(draw_random_indices(n_rows // _SAMPLE_RUN_LENGTH, n_runs))
    return (runs[:, None] * _SAMPLE_RUN_LENGTH + np.arange(_SAMPLE_RUN_LENGTH)).ravel()


def _take_batch_rows(batch: RowGroupBatch, indices: IntArray) -> pa.Table:
    return batch.read_arrow_table().take(indices)


# A worker process does not inherit the formatter that makes messages name options.
@use_argument_formatter(format_option)
def _read_training_batch(schema: Schema, batch: RowGroupBatch) -> tuple[pd.DataFrame, Any]:
    data = batch.read_samples(schema)
    return data.X, data.y


@use_argument_formatter(format_option)
def _run_on_worker(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)
