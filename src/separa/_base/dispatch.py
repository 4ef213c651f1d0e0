"""The decorators that declare what a public method does with Dask input.

`dispatch_rows` maps the method over the partitions, and `dispatch_query` also lets it query an
index on the workers through `run_query`. `dispatch_accuracy` and `dispatch_sum` reduce a score,
and `reject_dask` raises. ``@estimator`` decorates ``fit``, ``transform`` and ``fit_transform``.
"""

import inspect
import warnings
from collections.abc import Callable
from copy import copy
from functools import partial, wraps
from operator import add
from pathlib import Path
from typing import Any, NoReturn, cast

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import get_tags
from sklearn.utils.validation import validate_data

from separa._backends.dask.arrays import copy_without_graph, has_partitioned_state, is_partitioned
from separa._backends.dask.inputs import (
    DaskInput,
    align_partitions,
    check_partition_lengths,
    is_dask,
    map_blocks,
    open_dask_input,
)
from separa._backends.dask.pairwise import build_finalize_tasks, build_query_tasks
from separa._backends.dask.tasks import find_cluster_shuffles, find_disk_shuffles
from separa._base.column_names import record_column_names
from separa._base.constraints import check_parameters
from separa._base.partitions import read_partitions, validate_partition_weights
from separa._base.validation import check_weights
from separa._runtime.arguments import format_argument
from separa._runtime.arrays import FloatArray, LabelArray
lazy from separa._base.estimator import Estimator

type Method = Callable[..., Any]

_PACKAGE_DIRECTORY = str(Path(__file__).parents[1])
_UNSUPPORTED_FIT_ARGUMENTS = {
    "groups": "Omit them, and set n_features to an integer.",
    "graph": "Omit it: the neighbor graph is built on the partitions.",
}


def dispatch_rows[M: Method](method: M) -> M:
    """Declare a method whose result has a row for each row of X, computed from that row alone."""
    return _add_dask_handler(method, partial(_predict_partitions, _map_method))


def dispatch_query[M: Method](method: M) -> M:
    """Declare a row-wise method that calls `run_query` if its model's index is partitioned."""
    return _add_dask_handler(method, partial(_predict_partitions, _query_partitions))


def dispatch_standard_methods(cls: Any) -> None:
    """Make the ``fit`` and ``transform`` that ``cls`` defines, and ``fit_transform``, accept Dask.

    ``fit`` then receives partitioned proxies for X, y and ``sample_weight``. ``transform`` is like
    `dispatch_rows` without the warning about shuffled input: its result usually feeds another
    estimator, which checks the row order against y itself.
    """
    if "fit" in vars(cls):
        cls.fit = _add_dask_handler(cls.fit, _fit_partitions)
    if "transform" in vars(cls):
        # A decorator in the class body would be inside scikit-learn's set_output wrapper, which
        # would then compute the lazy result.
        cls.transform = _add_dask_handler(cls.transform, _transform_partitions)
        cls.fit_transform = _add_dask_handler(cls.fit_transform, _fit_transform_partitions)


def dispatch_accuracy[M: Method](method: M) -> M:
    """Declare a ``score`` that is the weighted accuracy of ``predict``."""
    return _add_dask_handler(method, _compute_accuracy)


def dispatch_sum[M: Method](method: M) -> M:
    """Declare a ``score`` that is a sum over the rows of X."""
    return _add_dask_handler(method, _sum_scores)


def reject_dask[M: Method](method: M) -> M:
    """Declare a method that raises ValueError for Dask input, instead of gathering it."""
    return _add_dask_handler(method, _reject_call)


def reject_dask_input(operation: str, hint: str) -> NoReturn:
    """Raise ValueError because ``operation`` does not support Dask input."""
    raise ValueError(
        f"{operation} does not support Dask input. {hint} Or pass rows that fit in memory, such "
        "as X[::100].compute()."
    )


def run_query[Queries, Reduced, Result](
    X: Any,
    prepare: Callable[[Any], Queries],
    reduce: Callable[[Queries], Reduced],
    finalize: Callable[[Reduced], Result],
) -> Result:
    """Return ``finalize(reduce(prepare(X)))``: the steps of a method that queries an index.

    ``prepare`` validates and transforms X, and ``reduce`` only passes the queries to the index.
    For Dask input, ``prepare`` and ``finalize`` run on the workers, on a copy of the model without
    its partitions. So they must be functions, bound methods or partials of those, not closures.
    """
    if isinstance(X, DaskInput):
        return cast(Result, build_query_tasks(X, prepare, reduce, finalize))
    reduced = reduce(prepare(X))
    # Leave-one-out on partitioned references has a lazy result too.
    if X is None and is_partitioned(reduced[0] if isinstance(reduced, tuple) else reduced):
        return build_finalize_tasks(finalize, reduced).to_dask()
    return finalize(reduced)


def _add_dask_handler[M: Method](method: M, handler: Method) -> M:
    """Return the method, with calls on Dask input sent to ``handler(method, model, X, ...)``."""

    @wraps(method)
    def dispatch_call(model: Estimator, /, *args: Any, **kwargs: Any) -> Any:
        if is_dask(args[0] if args else kwargs.get("X")):
            return handler(method, model, *args, **kwargs)
        return method(model, *args, **kwargs)

    return cast(M, dispatch_call)


def _map_method(model: Estimator, name: str, X: DaskInput, *args: Any, **kwargs: Any) -> DaskInput:
    # A copy, so that a later fit does not change results that are not yet computed.
    snapshot = copy_without_graph(model) if has_partitioned_state(model) else copy(model)
    return map_blocks(partial(_call_method, snapshot, name, args, kwargs), X)


def _call_method(model: Estimator, name: str, args: Any, kwargs: Any, X: Any) -> Any:
    return getattr(model, name)(X, *args, **kwargs)


def _query_partitions(
    model: Estimator, name: str, X: DaskInput, *args: Any, **kwargs: Any
) -> DaskInput:
    if has_partitioned_state(model):
        return _call_method(model, name, args, kwargs, X)
    return _map_method(model, name, X, *args, **kwargs)


def _predict_partitions(
    build_tasks: Method, method: Method, model: Estimator, X: Any, *args: Any, **kwargs: Any
) -> Any:
    results = build_tasks(model, method.__name__, open_dask_input(X), *args, **kwargs)
    if find_disk_shuffles(results.chunks.graph) or find_cluster_shuffles(results.chunks.graph):
        warnings.warn(
            "X comes from set_index, sort_values, merge or shuffle, so the result of "
            f"{method.__name__} may be in another row order than a separate computation of X. To "
            "pair them by position, call X = X.persist() first.",
            skip_file_prefixes=(_PACKAGE_DIRECTORY,),
        )
    return results.to_dask(getattr(X, "divisions", None))


def _transform_partitions(method: Method, model: Estimator, X: Any) -> Any:
    results = _map_method(model, method.__name__, open_dask_input(X))
    return results.to_dask(getattr(X, "divisions", None))


def _fit_partitions(fit: Method, model: Estimator, X: Any, *args: Any, **kwargs: Any) -> Any:
    # By name, because the third positional argument is sample_weight, groups or graph.
    arguments = inspect.signature(fit).bind(model, X, *args, **kwargs).arguments
    check_parameters(model)
    tags = get_tags(model)
    if not tags.requires_fit:
        return fit(model, X, *args, **kwargs)
    requirement = model._get_dask_requirements()
    if (device := getattr(model, "device", "cpu")) != "cpu":
        hint = f"Use {format_argument('device', 'cpu')}."
        reject_dask_input(format_argument("device", device), hint)
    for name, hint in _UNSUPPORTED_FIT_ARGUMENTS.items():
        if arguments.get(name) is not None:
            reject_dask_input(f"{type(model).__name__}.fit with {name}", hint)
    y = None
    if tags.target_tags.required:
        y = model._check_labels_given(arguments.get("y"))
    source, weights = open_dask_input(X), arguments.get("sample_weight")
    X, y, weights = read_partitions(
        source, y, weights, requirement, model._dtypes, model._get_holdout_sampler()
    )
    validate_data(model, record_column_names(model, source.example), skip_check_array=True)
    return fit(model, X, y, **({} if weights is None else {"sample_weight": weights}))


def _fit_transform_partitions(
    _: Method, model: Estimator, X: Any, y: Any = None, **fit_params: Any
) -> Any:
    return model.fit(X, y, **fit_params).transform(X)


def _compute_accuracy(
    _: Method, model: Estimator, X: Any, y: Any, sample_weight: Any = None
) -> float:
    predictions = _query_partitions(model, "predict", open_dask_input(X))
    weights = 1.0 if sample_weight is None else sample_weight
    columns = align_partitions(predictions, y=y, sample_weight=weights)
    sums = predictions.chunks.map(_sum_correct_weights, *columns)
    correct, total = sums.reduce_tree(add).compute()[0]
    check_weights(total, 1)
    return float(correct / total)


def _sum_correct_weights(predictions: LabelArray, y: Any, weights: Any) -> NDArray[Any]:
    """Return the weight of the correct predictions, and the total weight."""
    check_partition_lengths(predictions, y, "y")
    weights = validate_partition_weights(weights, predictions)
    is_correct = predictions.astype(object) == np.asarray(y, dtype=object).ravel()
    return np.array([weights @ is_correct, weights.sum()])


def _sum_scores(_: Method, model: Estimator, X: Any, y: Any = None) -> float:
    source = open_dask_input(X)
    if hasattr(model, "score_samples"):
        scores = _query_partitions(model, "score_samples", source).chunks.map(np.sum)
    else:
        scores = source.chunks.map(partial(_score_partition, model))
    return float(scores.reduce_tree(add).compute()[0])


def _score_partition(model: Estimator, X: FloatArray) -> float:
    return model.score(X) if len(X) else 0.0


def _reject_call(method: Method, model: Estimator, *_: Any, **__: Any) -> NoReturn:
    hint = "Use a row-wise method, such as transform, predict or kneighbors."
    reject_dask_input(f"{type(model).__name__}.{method.__name__}", hint)
