"""Readers for formats that store a matrix and separate labels: npy, npz, MATLAB and libsvm."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from io import BytesIO
from itertools import chain
from tokenize import TokenError
from typing import IO, Any
from zipfile import ZipFile

import numpy as np
import pandas as pd
lazy from scipy.io import loadmat, matlab, whosmat
lazy from scipy.sparse import load_npz
lazy from sklearn.datasets import load_svmlight_file

from separa._runtime.arguments import format_argument
from separa._runtime.memory import check_memory_available
from separa._runtime.text import format_quoted_list
from separa.io.limits import check_column_count, check_table_size
from separa.io.readers.labels import has_label_name
from separa.io.readers.table import (
    MAX_BATCH_VALUES,
    ReaderOptions,
    SourceTable,
    describe_items,
    make_column_names,
    set_row_numbers,
)
from separa.preprocessing.identifier_rules import is_unnamed_column
from separa.preprocessing.value_parsing import normalize_text

_FEATURE_ARRAY_NAMES = (
    *("x", "data", "fea", "features", "meas", "samples", "images", "inputs"),
    *("arr 0", "x train", "xtrain"),
)
_LABEL_ARRAY_NAMES = ("y", "gnd", "species", "arr 1", "y train", "ytrain")

ArrayShapes = dict[str, tuple[int, ...]]


def open_npy(file: IO[bytes], options: ReaderOptions) -> SourceTable:
    """Open one array as a table without a header."""
    _check_array_size(_read_npy_header(file)[0])
    array = _read_npy_array(file)
    if array.dtype.names:
        return _build_frame_table(pd.DataFrame(array))
    return _build_matrix_table(array.T if options.transpose else array, None, None)


def open_npz(archive: ZipFile, options: ReaderOptions) -> SourceTable:
    """Open an archive of named arrays, or a SciPy sparse matrix."""
    shapes = {}
    for name in archive.namelist():
        if name.endswith(".npy"):
            with archive.open(name) as member:
                shapes[name.removesuffix(".npy")] = _read_npy_header(member)[0]

    def load_array(name: str) -> Any:
        with archive.open(f"{name}.npy") as member:
            return _read_npy_array(member)

    if {"format", "shape", "data"} <= shapes.keys():
        return _open_sparse_npz(archive, shapes, options)
    return _open_named_arrays(shapes, load_array, options, index_base=0)


def _open_sparse_npz(archive: ZipFile, shapes: ArrayShapes, options: ReaderOptions) -> SourceTable:
    """Open a matrix that ``scipy.sparse.save_npz`` wrote. Like npy, it has no separate labels."""
    for shape in shapes.values():
        _check_array_size(shape)
    assert archive.fp is not None
    archive.fp.seek(0)
    try:
        matrix = load_npz(archive.fp)
        matrix = matrix.T if options.transpose else matrix
        check_table_size(matrix.shape[0], 1)
        check_column_count(matrix.shape[-1])
        if hasattr(matrix, "check_format"):  # SciPy trusts the indices otherwise
            matrix.check_format()
    except (ValueError, KeyError, NotImplementedError) as error:
        raise ValueError(f"The SciPy sparse matrix cannot be read: {error}") from error
    return _build_matrix_table(matrix.tocsr(), None, None)


def open_mat(file: IO[bytes], options: ReaderOptions) -> SourceTable:
    """Open the matrix and the labels in a MATLAB file of version 7 or earlier."""

    def load_array(name: str) -> Any:
        value = loadmat(file, variable_names=[name], spmatrix=False)[name]
        if value.dtype == object:  # a cell array of strings
            return np.array([np.squeeze(cell).tolist() for cell in value.ravel()], dtype=str)
        return value.toarray() if hasattr(value, "toarray") else value

    try:
        variables, objects = _list_mat_variables(file)
        shapes = {name: shape for name, shape, kind in variables if kind != "struct"}
        requested = {*map(normalize_text, options.expected_columns), *_LABEL_ARRAY_NAMES}
        labels = [n for n in objects if has_label_name(n) or normalize_text(n) in requested]
        if objects and not shapes:
            raise _make_mat_object_error(objects)
        if not shapes:
            raise ValueError("The MATLAB file holds no matrix. For a struct, use save -struct.")
        table = _open_named_arrays(shapes, load_array, options, index_base=1)
        if labels and not options.is_prediction:
            label = "" if table.label_index is None else table.column_names[table.label_index]
            if not (has_label_name(label) or normalize_text(label) in requested):
                raise _make_mat_object_error(labels)
        table.notes += describe_items("Skipped", objects, "MATLAB object", "(such as strings)")
        return table
    except NotImplementedError as error:
        raise ValueError("MATLAB's v7.3 format is not supported; save with -v7.") from error
    except (matlab.MatReadError, TypeError, IndexError, OSError) as error:
        raise ValueError(f"The MATLAB file is corrupt or has no numeric array: {error}") from error


def _list_mat_variables(file: IO[bytes]) -> tuple[list[tuple[str, Any, str]], list[str]]:
    """Return the name, shape and class of each array, and the names of the opaque objects."""
    with suppress(TypeError):  # whosmat fails on an object, which has no shape
        return whosmat(file), []
    variables: list[tuple[str, Any, str]] = []
    objects = []
    for name, single_file in matlab.varmats_from_mat(file):
        try:
            variables += whosmat(single_file) if name else []  # the unnamed one is object data
        except TypeError:
            objects.append(name)
    return variables, objects


def _make_mat_object_error(names: list[str]) -> ValueError:
    return ValueError(
        "MATLAB string, categorical and table variables cannot be read: "
        f"{format_quoted_list(names)}. Convert them with cellstr or table2array, and save again."
    )


def open_libsvm(blocks: Iterator[str], options: ReaderOptions) -> SourceTable:
    """Open lines of ``label index:value ...``. An omitted index means zero."""
    lines = chain.from_iterable(block.removesuffix("\n").split("\n") for block in blocks)
    rows = {n: line for n, line in enumerate(lines, 1) if line.partition("#")[0].strip()}
    tokens = (line.split(None, 1)[0] for line in rows.values())
    labels = np.array(["" if ":" in token else token for token in tokens], dtype=object)
    # scikit-learn requires numeric labels, and would not preserve their text.
    pairs = zip(rows.values(), labels, strict=True)
    text = "\n".join("0 " + line.lstrip().removeprefix(label) for line, label in pairs)
    try:
        sparse = load_svmlight_file(BytesIO(text.encode()), zero_based=True)[0]
    except (ValueError, OverflowError) as error:
        raise ValueError(f"The libsvm file cannot be read: {error}") from error
    # Columns are named by their index, so that two files agree whichever indices they use.
    expected = [int(n.split()[1]) for n in filter(is_unnamed_column, options.expected_columns)]
    first = 0 if 0 in expected or 0 in sparse.indices else 1
    stop = max(sparse.shape[1], max(expected, default=0) + 1)
    check_column_count(stop)
    sparse.resize(len(labels), stop)
    names = [f"column {index}" for index in range(first, stop)]
    return _build_matrix_table(sparse[:, first:], names, ("label", labels), np.array(list(rows)))


def _open_named_arrays(
    shapes: ArrayShapes, load_array: Callable[[str], Any], options: ReaderOptions, index_base: int
) -> SourceTable:
    """Select the feature matrix and the labels among named arrays.

    ``feature_names``, ``class_names``, ``target_names`` and ``divisor`` are applied if present.
    """

    def read_array(name: str) -> Any:
        _check_array_size(shapes[name])
        return load_array(name)

    matrices = [name for name, shape in shapes.items() if sum(n > 1 for n in shape) > 1]
    conventional = [name for name in shapes if normalize_text(name) in _FEATURE_ARRAY_NAMES]
    lengths = {key: math.prod(shape) for key, shape in shapes.items() if math.prod(shape) > 1}
    if not matrices and not conventional and len(set(lengths.values())) == 1:
        return _build_frame_table(pd.DataFrame({key: read_array(key).ravel() for key in lengths}))
    if len(conventional or matrices) != 1:
        listing = format_quoted_list(shapes)
        raise ValueError(f"Cannot infer which of {listing} holds the features. Name that array X.")
    name = (conventional or matrices)[0]
    shape = shapes[name]
    aligned = [key for key in shapes if key != name and max(shapes[key], default=0) in shape[:2]]
    expected = set(map(normalize_text, options.expected_columns))
    requested = [key for key in aligned if normalize_text(key) in expected]
    known = [k for k in aligned if has_label_name(k) or normalize_text(k) in _LABEL_ARRAY_NAMES]
    others = [key for key in aligned if math.prod(shapes[key]) == shape[0] and "name" not in key]
    label = next(iter(requested or known or (others if len(others) == 1 else [])), None)

    matrix, labels, notes = read_array(name), None, []
    if unused := [key for key in matrices if key not in (name, label)]:
        notes.append(f"Read {name!r} as the features, and skipped {format_quoted_list(unused)}.")
    if options.transpose:
        matrix = matrix.T
    if label is not None:
        values = read_array(label)
        values = _decode_one_hot(values, label) if label in matrices else values.ravel()
        if len(values) != len(matrix):
            if options.transpose is not None:
                raise ValueError(
                    f"{label!r} has {len(values):,} labels for {len(matrix):,} samples in "
                    f"{name!r}. Omit {format_argument('transpose', options.transpose)}."
                )
            matrix = matrix.T
            notes.append(f"Read each column of {name!r} as a sample, to match {label!r}.")
        for key in {"class_names", "target_names"} & set(shapes):
            base = 0 if label in matrices else index_base
            values = _map_class_names(values, read_array(key).ravel(), base, notes)
        labels = label, values
    if "divisor" in shapes:
        matrix = matrix / read_array("divisor")
    names = read_array("feature_names").ravel().tolist() if "feature_names" in shapes else None
    table = _build_matrix_table(matrix, names, labels)
    table.notes += notes
    return table


def _map_class_names(values: Any, class_names: Any, index_base: int, notes: list[str]) -> Any:
    """Replace class numbers by names. ``index_base`` applies if they could count from 0 or 1."""
    if values.dtype.kind not in "iuf" or not np.isfinite(values).all() or (values % 1).any():
        return values
    bases = [b for b in (0, 1) if b <= values.min() and values.max() < len(class_names) + b]
    if not bases:
        return values
    base = index_base if index_base in bases else bases[0]
    if len(bases) > 1:
        notes.append(
            f"Some class names are unused. Counted the labels from {base}, the format's "
            f"convention, so label 1 is {str(class_names[1 - base]).strip()!r}."
        )
    return class_names[values.astype(np.intp) - base]


def _decode_one_hot(one_hot: Any, name: str) -> Any:
    """Return the index of each sample's 1. The samples lie along the longer axis."""
    one_hot = one_hot if len(one_hot) >= one_hot.shape[1] else one_hot.T
    if one_hot.ndim > 2 or not np.isin(one_hot, (0, 1)).all() or (one_hot.sum(axis=1) != 1).any():
        raise ValueError(f"{name!r} must give each sample one label, or a single 1 among zeros.")
    return one_hot.argmax(axis=1)


def _build_frame_table(frame: pd.DataFrame) -> SourceTable:
    names = make_column_names(frame.columns.tolist())
    return SourceTable(names, lambda *_: iter([set_row_numbers(frame)]))


def _build_matrix_table(
    matrix: Any, names: list[str] | None, labels: tuple[str, Any] | None, rows: Any = None
) -> SourceTable:
    if not matrix.ndim or not math.prod(matrix.shape):
        raise ValueError("The file holds no rows of numbers.")
    matrix = matrix.reshape(matrix.shape[0], -1)
    matrix = matrix.astype(np.uint8) if matrix.dtype == bool else matrix
    n_rows, width = matrix.shape
    headers = names if names and len(names) == width else [""] * width
    rows = np.arange(1, n_rows + 1) if rows is None else rows

    def read_frames(text_indices: set[int], read_all: bool) -> Iterator[pd.DataFrame]:
        batch_size = n_rows if read_all else max(1, MAX_BATCH_VALUES // width)
        check_table_size(min(batch_size, n_rows), width, bytes_per_value=8)
        for start in range(0, n_rows, batch_size):
            part = matrix[start : start + batch_size]
            part = part.toarray() if hasattr(part, "toarray") else part
            native = part.astype(part.dtype.newbyteorder("="), copy=False)
            frame = pd.DataFrame(native, rows[start : start + batch_size], copy=False)
            if labels is not None:
                frame[width] = labels[1][start : start + batch_size]
            yield frame

    if labels is None:
        return SourceTable(make_column_names(headers), read_frames)
    names = make_column_names([*headers, labels[0]])
    return SourceTable(
        names, read_frames, label_index=width, is_matrix=True, is_sparse=hasattr(matrix, "toarray")
    )


def _read_npy_array(file: IO[bytes]) -> Any:
    shape, _, dtype = _read_npy_header(file)
    n_bytes = math.prod(shape) * dtype.itemsize
    check_memory_available(n_bytes, "Reading the array", "Use a sample of the rows.")
    file.seek(0)
    try:
        return np.lib.format.read_array(file, allow_pickle=False)
    except ValueError as error:
        raise ValueError(
            "An array is corrupt, or holds Python objects, which are not safe to load. "
            "Save text with .astype(str)."
        ) from error


def _read_npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return a stored array's shape, Fortran-order flag and dtype."""
    file.seek(0)
    try:
        if np.lib.format.read_magic(file) == (1, 0):
            return np.lib.format.read_array_header_1_0(file)
        return np.lib.format.read_array_header_2_0(file)
    except (ValueError, TokenError) as error:
        raise ValueError(f"An array's header is corrupt: {error}") from error


def _check_array_size(shape: tuple[int, ...]) -> None:
    if sum(n > 1 for n in shape) > 1:
        check_table_size(shape[0], math.prod(shape[1:]), bytes_per_value=8)
    else:
        check_table_size(math.prod(shape), 1, bytes_per_value=8)
