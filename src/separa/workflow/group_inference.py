"""Infer groups from identifier columns and near-duplicate samples, for any input type."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
lazy from PIL import Image

from separa._base.validation import check_groups, convert_to_pandas, merge_groups
from separa._engine.near_duplicates import find_near_duplicates
from separa._runtime.arrays import FloatArray, IntArray
from separa._runtime.threads import map_threads
from separa.preprocessing.groups import (
    Grouping,
    find_column_groups,
    get_attached_grouping,
    has_multigroup_classes,
)
from separa.preprocessing.identifiers import get_dropped_columns, inspect_columns
from separa.preprocessing.label_dependence import get_level_examples, is_nested_in_classes
lazy from separa.images.gray import convert_to_gray

_COUNT_SKETCH_SIZE, _THUMBNAIL_SIZE = 256, 32


def is_image_sequence(X: Any) -> bool:
    """Return whether X is a sequence of images, and not a table."""
    return not hasattr(X, "columns") and not sparse.issparse(X) and np.ndim(next(iter(X))) > 1


def is_table(X: Any) -> bool:
    """Return whether X is a data frame or a dense array with two dimensions."""
    return getattr(X, "ndim", 0) == 2 and not sparse.issparse(X)


def compute_row_vectors(X: Any) -> FloatArray:
    """Map each sample to a vector that is close for near-duplicates. Columns keep their indices."""
    if sparse.issparse(X):
        rng, width = np.random.default_rng(0), X.shape[1]
        signs, buckets = rng.choice([-1.0, 1.0], width), rng.permutation(width) % _COUNT_SKETCH_SIZE
        return (X @ sparse.csr_array((signs, (range(width), buckets)))).toarray()  # a count sketch
    if is_image_sequence(X):
        return np.array(map_threads(lambda i: compute_thumbnail(X[i]), range(len(X))))
    if not is_table(X):
        return np.empty((len(X), 0))
    if not hasattr(X, "columns"):
        if X.dtype.kind in "biuf":
            return X
        X = pd.DataFrame(X).infer_objects()
    is_numeric = np.array([dtype.kind in "biuf" for dtype in X.dtypes], dtype=bool)
    if is_numeric.all():
        return X.to_numpy(np.float64, na_value=np.nan)
    vectors = np.empty(X.shape, order="F")
    vectors[:, is_numeric] = X.iloc[:, is_numeric].to_numpy(np.float64, na_value=np.nan)
    # Any two categories should be far apart, which an arbitrary coordinate for each achieves.
    for index in np.flatnonzero(~is_numeric):
        vectors[:, index] = pd.util.hash_pandas_object(X.iloc[:, index], index=False)
    return vectors


def compute_thumbnail(image: Any) -> FloatArray:
    """Return a small descriptor invariant to flips, quarter turns, brightness and contrast."""
    size, half = (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), _THUMBNAIL_SIZE // 2
    try:
        gray = np.nan_to_num(convert_to_gray(image).astype(np.float32))
    except ValueError:  # some other array, such as a multichannel time series
        gray = np.nan_to_num(np.asarray(image, np.float32).reshape(len(image), -1))
    thumbnail = np.asarray(Image.fromarray(gray).resize(size, Image.Resampling.BILINEAR))
    thumbnail = (thumbnail - thumbnail.mean()) / (thumbnail.std() or 1)
    quadrants = np.array([np.rot90(thumbnail, turns)[:half, :half] for turns in range(4)])
    # Sorting the eight pixels that the symmetries exchange makes their order irrelevant.
    orbits = np.sort(np.concatenate([quadrants, quadrants.transpose(0, 2, 1)]), axis=0)
    return orbits[:, *np.triu_indices(half)].ravel()


def infer_groups(X: Any, y: IntArray, groups: Any) -> Grouping | None:
    """Inspect the columns of X, which may hold identifiers, and call ``resolve_groups``."""
    X, declared = convert_to_pandas(X), None
    if isinstance(X, pd.DataFrame) and groups is None:
        findings = inspect_columns(X, y=y)
        declared = find_column_groups(X, findings, y)
        X = X.drop(columns=list(get_dropped_columns(findings)))
    elif not hasattr(X, "shape"):
        X = np.asarray(X)
    return resolve_groups(X, y, groups, declared)


def resolve_groups(
    X: Any, y: IntArray, groups: Any, declared: Grouping | None, vectors: Any = None
) -> Grouping | None:
    """Return the user's groups unchanged or, without any, those inferred from the data.

    Parameters
    ----------
    X : ndarray, sparse matrix, DataFrame or sequence of images
        Without the columns that are not measurements.
    y : ndarray of shape (n_samples,)
        Class indices.
    groups : array-like of shape (n_samples,), False or None
        The user's groups. False puts each row in its own group.
    declared : Grouping or None
        The groups that X's identifier columns define.
    vectors : ndarray of shape (n_samples, n_coordinates), optional
        The result of ``compute_row_vectors``, if it is already computed.

    Returns
    -------
    Grouping or None
        Its description is empty if the groups were not inferred.
    """
    given = None if groups is None else check_groups(groups, len(y))
    attached = get_attached_grouping(X, should_warn=given is None)
    if attached and not attached.description:
        return Grouping(attached.groups if given is None else given, "")
    declared = declared or attached
    # Groups from read_dataset that are passed back count as inferred, not as the user's.
    if given is not None and not (declared and np.array_equal(given, declared.groups)):
        return Grouping(given, "")
    vectors = compute_row_vectors(X) if vectors is None else vectors
    clusters = find_near_duplicates(vectors, y, scale=is_table(X))
    if clusters is None:
        return declared
    near_duplicates = Grouping(clusters, "near-duplicate samples")
    if declared is None:
        return near_duplicates
    declared_ids = pd.factorize(declared.groups)[0]
    merged = merge_groups(declared_ids, clusters)
    if merged.max() == declared_ids.max():
        return declared
    has_enough_groups = merged.max() >= min(declared_ids.max(), clusters.max()) / 2
    if has_enough_groups and has_multigroup_classes(merged, y):
        description = f"{declared.description.rstrip(',')}, and near-duplicate samples,"
        names = declared.groups[get_level_examples(merged, np.arange(len(y)))]
        return Grouping(names[merged], description, declared.column)
    # The groupings are crossed factors, as replicate numbers and specimens are.
    return declared if is_nested_in_classes(declared_ids, y) else near_duplicates
