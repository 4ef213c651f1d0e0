"""Validate the input of an evaluation, and convert it to the form that splits operate on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse
lazy from sklearn.compose import ColumnTransformer  # it imports every linear model

from separa._backends.dask.inputs import is_dask
from separa._base.dispatch import reject_dask_input
from separa._base.validation import check_groups, convert_to_pandas, encode_labels, take_rows
from separa._engine.duplicates import compute_row_hashes
from separa._runtime.arrays import IntArray, LabelArray
from separa._runtime.threads import map_threads
from separa.preprocessing.encoder import TableEncoder
from separa.preprocessing.groups import Grouping, find_column_groups
from separa.preprocessing.identifiers import SharedColumnNames, get_dropped_columns, inspect_columns
from separa.preprocessing.label_dependence import find_separating_columns
from separa.preprocessing.notation import parse_number_columns
from separa.preprocessing.selected_columns import SelectedColumns
from separa.workflow.group_inference import (
    compute_row_vectors,
    compute_thumbnail,
    is_image_sequence,
    is_table,
    resolve_groups,
)
from separa.workflow.model_search.recognizer import Recognizer


def compute_sample_hashes(X: Any) -> IntArray:
    """Compute a 64-bit hash of each row or image. Hashes are comparable only within a process."""
    if is_table(X):
        return compute_row_hashes(compute_row_vectors(X)).view(np.int64)
    return np.fromiter(map(hash, _iter_hash_keys(X)), np.int64)


def _iter_hash_keys(X: Any) -> Iterator[Any]:
    """Yield a hashable key for each sample, equal where the values are equal."""
    if sparse.issparse(X):
        X = X.astype(np.float64)
        X.sum_duplicates()
        X.eliminate_zeros()
        columns = np.split(X.indices.astype(np.int64), X.indptr[1:-1])
        values = np.split(X.data, X.indptr[1:-1])
        return zip(map(np.ndarray.tobytes, columns), map(np.ndarray.tobytes, values), strict=True)
    return (
        int(compute_sample_hashes(array.reshape(1, -1))[0]) if array.ndim else repr(array.item())
        for array in map(np.asarray, X)
    )


@dataclass(frozen=True)
class EvaluationData:
    """Labeled rows or images.

    Attributes
    ----------
    X : ndarray, sparse matrix, DataFrame or sequence of images
        The estimators' input.
    classes : ndarray of shape (n_classes,)
        The sorted labels.
    y_encoded : ndarray of shape (n_samples,)
        Indices into ``classes``.
    groups : ndarray of shape (n_samples,) or None
    row_hashes : ndarray of shape (n_samples,)
        Equal for duplicate rows.
    identifiers : dict of column name to str
        The columns of a data frame that are not features, each with the reason.
    identifier_values : dict of column name to Series
        Those columns' values.
    inferred_grouping : Grouping or None
        The origin of ``groups``, if the user did not pass them.
    separating_columns : list
        The numeric columns that each separate all classes: names, or an array's indices.
    """

    X: Any
    classes: LabelArray
    y_encoded: IntArray
    groups: LabelArray | None
    row_hashes: IntArray
    identifiers: dict[Any, str]
    identifier_values: dict[Any, pd.Series]
    inferred_grouping: Grouping | None
    separating_columns: list[Any]

    @property
    def y(self) -> LabelArray:
        return self.classes[self.y_encoded]

    @property
    def noun(self) -> str:
        return "image" if is_image_sequence(self.X) else "row"


def prepare_training_data(
    estimators: Sequence[Any], X: Any, y: ArrayLike, groups: ArrayLike | None
) -> EvaluationData:
    """Validate X, y and groups. Identifiers are detected here, as a fold has less evidence."""
    X = _convert_to_indexable(X)
    classes, y_encoded = _encode_evaluation_labels(X, y)
    identifiers, declared, separating = {}, None, []
    if isinstance(X, pd.DataFrame):
        steps = list(_iter_nested_parameters(estimators))
        keep = [name for step in steps if isinstance(step, TableEncoder) for name in step.keep]
        findings = inspect_columns(X, keep, y_encoded)
        identifiers = get_dropped_columns(findings)
        declared = find_column_groups(X, findings, y_encoded)
        if isinstance(y, pd.Series) and y.name in X and X[y.name].tolist() == y.tolist():
            identifiers[y.name] = "it holds the labels"
        if len(identifiers) == X.shape[1]:
            raise ValueError(
                f"No feature column remains: all {X.shape[1]} columns of X are identifiers. To "
                "use one as a feature, pass an array or list it in X.attrs['keep']."
            )
        if any(isinstance(step, TableEncoder | Recognizer | SelectedColumns) for step in steps):
            # Whether a word is a token or a typing error depends on all rows, not on a fold's.
            X = parse_number_columns(X, skip_invalid=True)
    features = X.drop(columns=list(identifiers)) if identifiers else X
    if is_image_sequence(X):  # decode each image once
        pairs = map_threads(lambda i: _compute_image_signature(X[i]), range(len(y_encoded)))
        hashes, vectors = map(np.array, zip(*pairs, strict=True))
    else:
        vectors = compute_row_vectors(features)
        hashes = compute_sample_hashes(vectors if is_table(X) else X)
    if isinstance(features, pd.DataFrame):
        is_numeric = np.array([dtype.kind in "iuf" for dtype in features.dtypes], dtype=bool)
        indices = find_separating_columns(vectors, y_encoded, is_numeric)
        separating = features.columns[indices].tolist()
    elif is_table(X):
        is_numeric = np.full(X.shape[1], X.dtype.kind in "iuf")
        separating = find_separating_columns(vectors, y_encoded, is_numeric)
    grouping = resolve_groups(features, y_encoded, groups, declared, vectors)
    return EvaluationData(
        remove_columns(estimators, X, list(identifiers)),
        classes,
        y_encoded,
        grouping.groups if grouping else None,
        hashes,
        identifiers,
        {name: X[name] for name in identifiers},
        grouping if grouping and grouping.description else None,
        separating,
    )


def prepare_test_data(
    estimators: Sequence[Any], test: Any, X: Any, training: EvaluationData
) -> EvaluationData:
    """Validate a test set, and order its columns like those of the training table X."""
    if not isinstance(test, tuple | list) or len(test) not in (2, 3):
        raise ValueError("test must be (X_test, y_test) or (X_test, y_test, groups_test).")
    X, X_test = _convert_to_indexable(X), _convert_to_indexable(test[0])
    is_frame = isinstance(X, pd.DataFrame)
    if is_frame and isinstance(X_test, pd.DataFrame):
        if missing := [c for c in X.columns if c not in X_test and c not in training.identifiers]:
            raise ValueError(f"The test set lacks the column {missing[0]!r}.")
        X_test = X_test.reindex(columns=X.columns)
    elif getattr(X, "ndim", 0) == 2 and getattr(X_test, "shape", ())[1:] != X.shape[1:]:
        raise ValueError(
            f"Expected X_test to be a table of {X.shape[1]} columns, as X is; got "
            f"shape={getattr(X_test, 'shape', None)}."
        )
    elif is_frame:
        X_test = pd.DataFrame(X_test, columns=X.columns)
    classes, y_encoded = _encode_evaluation_labels(X_test, test[1])
    names = list(training.identifiers)
    groups = None if len(test) == 2 or test[2] is None else check_groups(test[2], len(y_encoded))
    if not set(classes.tolist()) & set(training.classes.tolist()):
        raise ValueError(
            f"The test set's labels, such as {classes.tolist()[0]!r}, are not among the "
            f"training labels, such as {training.classes.tolist()[0]!r}. Encode both the same way."
        )
    return replace(
        training,
        X=remove_columns(estimators, X_test, names),
        classes=classes,
        y_encoded=y_encoded,
        groups=groups,
        row_hashes=compute_sample_hashes(X_test.drop(columns=names) if names else X_test),
        identifier_values={name: X_test[name] for name in names},
    )


def remove_columns(estimators: Sequence[Any], X: Any, columns: list[Any]) -> Any:
    """Return X without the columns: names in a data frame, indices in an array."""
    is_frame = isinstance(X, pd.DataFrame)
    if columns and _has_column_transformer(estimators):
        # It selects columns by name or index, so they are zeroed instead of dropped.
        X = X.copy()
        X[columns if is_frame else np.s_[:, columns]] = 0
    elif columns:
        X = X.drop(columns=columns) if is_frame else np.delete(X, columns, axis=1)
    if is_frame:
        # A fold has less evidence than the full table, so it must not be inspected again.
        X = X.copy(deep=False)
        X.attrs["keep"] = SharedColumnNames(X.columns)
        X.attrs.pop("groups", None)
    return X


def take_samples(X: Any, indices: IntArray) -> Any:
    """Select samples from any type that ``EvaluationData.X`` may have. Lazy images stay lazy."""
    return take_rows(X, indices) if hasattr(X, "shape") else _LazySubset(X, indices)


class _LazySubset(Sequence):
    def __init__(self, items: Any, indices: IntArray) -> None:
        self._items, self._indices = items, indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        indices = self._indices[index]
        return _LazySubset(self._items, indices) if indices.ndim else self._items[int(indices)]


def _encode_evaluation_labels(X: Any, y: Any) -> tuple[LabelArray, IntArray]:
    if y is None:
        raise ValueError("y is None: an evaluation requires a class label for each row.")
    n_samples = X.shape[0] if hasattr(X, "shape") else len(X)
    if not n_samples:
        raise ValueError("Expected at least 1 row to evaluate on, got no rows.")
    # As objects, so that a list's NaN does not turn into the text "nan".
    return encode_labels(np.array(y, dtype=object) if isinstance(y, list) else y, n_samples)


def _compute_image_signature(image: Any) -> tuple[int, Any]:
    return compute_sample_hashes([image])[0], compute_thumbnail(image)


def _convert_to_indexable(X: Any) -> Any:
    if is_dask(X):
        reject_dask_input("An evaluation", "Fit on some partitions, and call score on the others.")
    X = convert_to_pandas(X)
    if isinstance(X, pd.DataFrame):
        return X
    if sparse.issparse(X):
        return X.tocsr()
    if hasattr(X, "__array__") and hasattr(X, "shape"):
        return np.asarray(X)
    if isinstance(X, str | bytes) or not hasattr(X, "__len__"):
        raise ValueError(
            f"X must be an array, a data frame or a sequence of images; got {type(X).__name__}. "
            "Read a file or directory with separa.read_dataset."
        )
    if len(X) and np.ndim(X[0]) < 2:
        array = np.asarray(X)
        return array if array.dtype.kind in "biuf" else np.asarray(X, dtype=object)
    return X


def _has_column_transformer(estimators: Sequence[Any]) -> bool:
    return any(isinstance(part, ColumnTransformer) for part in _iter_nested_parameters(estimators))


def _iter_nested_parameters(estimators: Sequence[Any]) -> Iterator[Any]:
    for estimator in estimators:
        yield estimator
        yield from estimator.get_params(deep=True).values()
