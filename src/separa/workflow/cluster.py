"""Fitting and applying the pipelines of `pipeline_builder` on a Dask cluster."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

from separa._backends.dask.arrays import copy_without_graph, has_partitioned_state
from separa._backends.dask.inputs import DaskInput, map_blocks, open_dask_input
from separa._backends.dask.tasks import get_cluster_client, make_constant_tasks
from separa._backends.protocol import select_backend
from separa._base.estimator import Estimator
from separa._base.partitions import read_partitions
from separa._runtime.arguments import format_argument
from separa._runtime.arrays import FloatArray, LabelArray
from separa._runtime.progress import track_task
from separa.preprocessing.encoder import TableEncoder
from separa.preprocessing.selected_columns import SelectedColumns
from separa.workflow.pipeline_builder import PipelineSpec
from separa.workflow.prediction import (
    apply_model,
    build_density_frame,
    flatten_steps,
    transform_batch,
)

type DatasetReader = Callable[[Any], Any]
type BatchReader = Callable[[Any], tuple[pd.DataFrame, LabelArray | None]]

# Encoded rows below this fraction of the workers' memory are persisted, not decoded for each step.
_MAX_PERSIST_FRACTION = 0.2


@dataclass
class ClusterTrainingData:
    """A table that the workers read in batches, and a sample of its rows in memory.

    Attributes
    ----------
    batches : sequence
        Picklable references to consecutive rows. ``len(batch)`` is the number of rows.
    read_batch : callable
        Runs on a worker, and returns the features and the labels of one batch.
    X_sample : DataFrame of shape (n_sampled_rows, n_columns)
    y_sample, groups_sample : array of shape (n_sampled_rows,), or None
    """

    batches: Sequence[Any]
    read_batch: BatchReader
    X_sample: pd.DataFrame
    y_sample: LabelArray | None
    groups_sample: LabelArray | None


def get_cluster_defaults(spec: PipelineSpec) -> dict[str, str]:
    """Return replacements for the defaults of ``spec`` that need all rows in memory."""
    defaults = {}
    if spec.max_features and not spec.select:
        defaults["select"] = "forward"
    if not spec.classifier and spec.resolve_classifier() == "auto":
        defaults["classifier"] = "rbf"
    return defaults


def fit_on_cluster(pipeline: Pipeline, data: ClusterTrainingData) -> None:
    """Fit ``pipeline`` in place: the encoder and a robust scaler on the sample, the rest on all."""
    encoder, *steps = (step for _, step in pipeline.steps)
    selector = encoder.selector if isinstance(encoder, SelectedColumns) else None
    for step in steps if isinstance(encoder, TableEncoder) else (selector or encoder, *steps):
        _check_cluster_support(step)
    if selector is None:
        encoder.fit(data.X_sample)
    else:
        _fit_selected_columns(encoder, data)
    X, y = _encode_table(encoder, data)
    X_sample = encoder.transform(data.X_sample)
    for step in steps:
        if isinstance(step, Estimator):
            step.fit(X, y)
            X = X if step is steps[-1] else step.transform(X)
        else:
            X = _fit_transform_scaler(step, X, X_sample)


def apply_model_on_cluster(
    model: Any,
    read: DatasetReader,
    batches: Sequence[Any],
    example: Any,
    probabilities: bool,
    run: Callable[..., Any],
) -> Iterator[tuple[Any, pd.DataFrame]]:
    """Yield, in order, each ``read(batch)`` without its features, and its `apply_model` result.

    ``example`` is a small batch in memory, to which the model is applied in this process.
    ``run(function, *arguments)`` calls each step, so that it can set up a worker's context.
    """
    source = DaskInput(make_constant_tasks(batches), [math.nan] * len(batches), example)
    last, snapshot = flatten_steps(model)[-1][1], copy_without_graph(model)
    with track_task("Applying the model"):
        if has_partitioned_state(last) and hasattr(last, "score_samples"):
            X = map_blocks(partial(run, _read_and_transform, snapshot, read), source)
            results = source.chunks.map(
                partial(run, _pair_densities, read), last.score_samples(X).chunks
            )
        else:
            apply = partial(run, _read_and_apply, snapshot, read, probabilities)
            results = map_blocks(apply, source).chunks
        results = results.persist()
    for index in range(len(results)):
        yield results[[index]].compute()[0]


def _read_and_transform(model: Any, read: DatasetReader, batch: Any) -> FloatArray:
    return transform_batch(model, read(batch))


def _pair_densities(read: DatasetReader, batch: Any, log_density: FloatArray) -> tuple[Any, Any]:
    return replace(read(batch), X=pd.DataFrame()), build_density_frame(log_density)


def _read_and_apply(
    model: Any, read: DatasetReader, probabilities: bool, batch: Any
) -> tuple[Any, Any]:
    data = read(batch)
    return replace(data, X=pd.DataFrame()), apply_model(model, data, probabilities=probabilities)


def _check_cluster_support(step: Any) -> None:
    try:
        if isinstance(step, Estimator):
            step._get_dask_requirements()
    except ValueError as error:
        classifier, edit, select = map(format_argument, ("classifier", "edit", "select"))
        raise ValueError(
            f"This {type(step).__name__} cannot be fitted on a cluster. Use any {classifier} but "
            f"auto, without {edit}. For {select}, use fisher, pca or a search with a scatter "
            "criterion such as j2."
        ) from error


def _fit_selected_columns(step: SelectedColumns, data: ClusterTrainingData) -> None:
    """Fit the step's selector on all rows, and its encoder on the sample."""
    encoder, selector = TableEncoder().fit(data.X_sample), step.selector
    X, y = _encode_table(encoder, data)
    if step.scaler is not None:
        X = _fit_transform_scaler(step.scaler, X, encoder.transform(data.X_sample))
    parameters, groups = selector.get_params(), data.groups_sample
    cross_validates = parameters.get("n_features") == "auto" and "cv" in parameters
    keywords = {"groups": groups} if cross_validates and groups is not None else {}
    step.selector = FrozenEstimator(selector.fit(X, y, **keywords))
    step.fit(data.X_sample, data.y_sample)
    step.selector = selector


def _encode_table(encoder: Any, data: ClusterTrainingData) -> tuple[Any, Any]:
    """Return X and y as Dask arrays. If the table has labels, omit the rows that lack one."""
    n_batches, example = len(data.batches), encoder.transform(data.X_sample[:1])
    shared = make_constant_tasks([(encoder, data.read_batch)]).repeat(n_batches)
    partitions = make_constant_tasks(data.batches).map(_encode_batch, shared)
    n_bytes = example.nbytes * sum(map(len, data.batches))
    if n_bytes < _MAX_PERSIST_FRACTION * _get_cluster_memory():
        partitions = partitions.persist()
    sizes = [math.nan] * n_batches
    X = partitions.map(itemgetter(0)).to_dask_array(sizes, example)
    if data.y_sample is None:
        return X, None
    return X, partitions.map(itemgetter(1)).to_dask_array(sizes, data.y_sample)


def _encode_batch(batch: Any, shared: tuple[Any, BatchReader]) -> tuple[FloatArray, Any]:
    encoder, read_batch = shared
    frame, y = read_batch(batch)
    X = encoder.transform(frame)
    if y is None or (is_labeled := pd.notna(y)).all():
        return X, y
    return X[is_labeled], y[is_labeled]


def _get_cluster_memory() -> int:
    client = get_cluster_client()
    limits = [worker["memory_limit"] or 0 for worker in client.scheduler_info()["workers"].values()]
    return min(limits, default=0) * len(client.nthreads())


def _fit_transform_scaler(scaler: Any, X: Any, X_sample: FloatArray) -> Any:
    """Fit a scikit-learn scaler without gathering the Dask array X, and return X scaled.

    Two rows with the statistics of X give the same fit. Other scalers use ``X_sample``.
    """
    if isinstance(scaler, StandardScaler):
        rows = read_partitions(open_dask_input(X), None, None, "diagonal")[0]
        scatter = select_backend(rows).compute_scatter(rows, covariance_type="diagonal")
        X_sample = scatter.mean + np.outer([-1, 1], np.sqrt(scatter.compute_total_variances()))
    elif isinstance(scaler, MinMaxScaler):
        extremes = open_dask_input(X).chunks.map(_compute_extremes)
        X_sample = extremes.reduce_tree(_merge_extremes).compute()[0]
    return X.map_blocks(partial(_scale_partition, scaler.fit(X_sample)), meta=X._meta)


def _scale_partition(scaler: Any, X: FloatArray) -> FloatArray:
    return scaler.transform(X) if len(X) else X


def _compute_extremes(X: FloatArray) -> FloatArray:
    return np.array([X.min(axis=0), X.max(axis=0)]) if len(X) else X


def _merge_extremes(left: FloatArray, right: FloatArray) -> FloatArray:
    return _compute_extremes(np.vstack([left, right]))
