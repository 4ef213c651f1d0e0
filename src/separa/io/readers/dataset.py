"""The entry points for reading tables and images, for training, testing and prediction."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

from separa.io.readers.contents import Dataset
from separa.io.readers.image_dataset import read_image_batches, read_images, read_test_images
from separa.io.readers.images import Images, is_image_name
from separa.io.readers.labeled_table import read_labeled_table, read_labeled_test_set, spool_stream
from separa.io.readers.labels_file import LabelsFile
from separa.io.readers.prediction_input import read_prediction_table
from separa.io.readers.schema import Schema
from separa.io.readers.sources import open_source
from separa.io.readers.table import ReaderOptions, SourceTable
from separa.io.readers.training_input import (
    ColumnKey,
    ColumnRoles,
    get_named_columns,
    read_training_table,
)

__all__ = ["Dataset", "Schema", "read_batches", "read_dataset", "read_test_set"]

ColumnSelection = ColumnKey | Iterable[ColumnKey] | None
LabelsPath = str | PathLike[str] | LabelsFile | None


def read_dataset(
    path: str | PathLike[str],
    target: ColumnKey | None = None,
    *,
    id: ColumnSelection = None,
    group: ColumnKey | None = None,
    ignore: ColumnSelection = (),
    keep: ColumnSelection = (),
    categorical: ColumnSelection = (),
    labels: LabelsPath = None,
    allow_unused_labels: bool = False,
    require_labels: bool = True,
    sheet: str | int | None = None,
    encoding: str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    header: int | None = None,
    transpose: bool | None = None,
    missing: str | float | Iterable[str | float] | None = (),
) -> Dataset:
    r"""Read labeled data from a table, or from a directory or zip archive of images.

    The format, separator, decimal mark, header, orientation and column types are detected from the
    content. A *column* below is a name in any letter case, a number from 1 (-1 is the last),
    ``"first"`` or ``"last"``.

    Parameters
    ----------
    path : str or path-like
        CSV, TSV or space-separated text (optionally compressed), xlsx, xls, ods, Parquet, npy, npz,
        ARFF, MATLAB, libsvm or a GEO series matrix; or images whose subdirectory or name prefix is
        the class. ``"-"`` is standard input.
    target : column, optional
        The class labels. The default is the format's own label field, a column named class, label
        or target, or the last column if it is the only categorical one. For images: a column of
        ``labels``, or without that file a directory level or regular expression, as in ``group``.
    id : column or list of columns, optional
        The sample identifiers, which are not features. Evident identifiers are detected without it.
    group : column, optional
        The groups of dependent samples, such as one patient's; not a feature. ``"none"`` or False
        disables the detection of groups. For images: a directory level from 1 (-1 is the image's
        own directory), a regular expression on the file name, or a column of ``labels``.
    ignore : column or list of columns, optional
        Columns to drop.
    keep : column or list of columns, optional
        Columns to use as features although they resemble identifiers.
    categorical : column or list of columns, optional
        Columns to read as categories although they hold numbers.
    labels : str or path-like, optional
        A table that gives the label of each id or file name. It may be stored among the images.
        ``target`` and ``group`` may name its columns, which are never features.
    allow_unused_labels : bool, default=False
        Whether ``labels`` may have ids that the data lacks.
    require_labels : bool, default=True
        Whether data without labels is an error. If False, such data has ``y=None``.
    sheet : str or int, optional
        A sheet's name, or its number from 1. The default is the first with the named columns.
    encoding : str, optional
        The text encoding. The default is UTF-8.
    separator : str, optional
        The field separator: one character, ``"tab"`` or ``"space"``. Detected by default.
    decimal : {".", ","}, optional
        The decimal mark. Detected by default.
    header : int, optional
        The header's row number from 1, or 0 if there is no header. Detected by default.
    transpose : bool, optional
        Whether the samples are the file's columns. Detected by default.
    missing : str, number or list of them, optional
        Additional tokens that mean a missing value.

    Returns
    -------
    Dataset
        ``X`` and ``y`` of the labeled samples, and ``notes`` on what was read. For images in
        ``train/`` and ``test/`` it holds the former, and its attribute ``test`` holds the latter.

    Raises
    ------
    ValueError
        If the file is ambiguous, corrupt or above a size limit. The message gives a remedy.

    See Also
    --------
    TableEncoder : Impute missing values and encode the categorical columns of ``X``.
    evaluate : Estimate a classifier's accuracy on ``X`` and ``y``.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> from separa import read_dataset
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "insects.csv")
    ...     _ = path.write_text("length;mass;kind\n5,1;9;ant\n4,8;7;ant\n9,5;31;bee\n")
    ...     data = read_dataset(path, target="kind")
    >>> data.X["length"].tolist()
    [5.1, 4.8, 9.5]
    >>> data.y.tolist()
    ['ant', 'ant', 'bee']
    """
    roles = ColumnRoles(*map(_convert_to_list, (target, id, group, ignore, keep, categorical)))
    tokens = list(map(str, _convert_to_list(missing)))
    options = ReaderOptions(sheet, encoding, separator, decimal, header, roles.get_column_names())
    options = replace(options, transpose=transpose, missing=tokens)
    path = Path(path).expanduser()
    if labels is None:
        with open_source(path, options) as source:
            if isinstance(source, SourceTable):
                return read_training_table(source, roles, require_labels)
            return read_images(source, roles, None, require_labels)
    labels_file = _convert_to_labels_file(labels)
    with spool_stream(path) as path:
        if images := _open_images(path, options):
            target_names = get_named_columns(roles.target)
            labels_file.load_table(replace(options, expected_columns=target_names), images)
            data: Dataset = read_images(images, roles, labels_file, require_labels)
        else:
            data = read_labeled_table(path, options, roles, labels_file, require_labels)
    if not allow_unused_labels:
        labels_file.check_all_ids_used()
    return data


def read_batches(
    path: str | PathLike[str] | Images,
    schema: Schema | None,
    *,
    id: ColumnSelection = None,
    **options: Any,
) -> Iterator[Dataset]:
    """Read every sample for a fitted model, in file order, a batch at a time.

    Parameters
    ----------
    path : str, path-like or Images
        The data, in any format that `read_dataset` supports.
    schema : Schema or None
        The training table's schema, or None for a model of images.
    id : column or list of columns, optional
        The sample identifiers. The default is the training table's.
    **options
        `read_dataset`'s ``sheet``, ``encoding``, ``separator``, ``decimal``, ``header``,
        ``transpose`` and ``missing``.

    Yields
    ------
    Dataset
        One batch. ``y`` is None if the file has no labels, and holds None for an unlabeled sample.
    """
    if isinstance(path, Images):
        _check_input_type(True, schema)
        yield from read_image_batches(path)
        return
    with open_source(Path(path).expanduser(), _build_reader_options(schema, options)) as source:
        if isinstance(source, Images):
            yield from read_batches(source, schema)
            return
        _check_input_type(False, schema)
        assert schema is not None
        yield from read_prediction_table(source, schema, _convert_to_list(id), is_test_set=False)


def read_test_set(
    path: str | PathLike[str],
    schema: Schema | None,
    *,
    id: ColumnSelection = None,
    labels: LabelsPath = None,
    target: ColumnKey | None = None,
    group: ColumnKey | None = None,
    **options: Any,
) -> Dataset:
    """Read the labeled samples of a test set into one `Dataset`.

    Parameters
    ----------
    path : str or path-like
        The data, in any format that `read_dataset` supports.
    schema : Schema or None
        The training table's schema, or None for a model of images.
    id : column or list of columns, optional
        The sample identifiers. The default is the training table's.
    labels : str, path-like or LabelsFile, optional
        A table that gives the label of each id or file name. It may have other ids too.
    target, group : str or int, optional
        For images only: a column of ``labels``, a directory level or a regular expression.
    **options
        `read_dataset`'s ``sheet``, ``encoding``, ``separator``, ``decimal``, ``header``,
        ``transpose`` and ``missing``.

    Returns
    -------
    Dataset
        The samples that have a label, with the features of ``schema``.
    """
    path, ids = Path(path).expanduser(), _convert_to_list(id)
    table_options = _build_reader_options(schema, options)
    roles = ColumnRoles(_convert_to_list(target), ids if labels else (), _convert_to_list(group))
    if labels is None:
        with open_source(path, table_options) as source:
            _check_input_type(isinstance(source, Images), schema)
            if isinstance(source, Images):
                return read_test_images(source, roles, None)
            assert schema is not None
            [data] = read_prediction_table(source, schema, ids, is_test_set=True)
            return data
    labels_file = _convert_to_labels_file(labels)
    with spool_stream(path) as path:
        images = _open_images(path, table_options)
        _check_input_type(images is not None, schema)
        if images:
            labels_file.load_table(table_options, images)
            return read_test_images(images, roles, labels_file)
        assert schema is not None
        return read_labeled_test_set(path, table_options, schema, ids, labels_file)


def _build_reader_options(schema: Schema | None, options: dict[str, Any]) -> ReaderOptions:
    options["missing"] = list(map(str, _convert_to_list(options.get("missing"))))
    return ReaderOptions(
        **options,
        expected_columns=[*schema.features, *_convert_to_list(schema.target)] if schema else [],
        expected_decimal=schema.decimal if schema else None,
        is_prediction=True,
    )


def _check_input_type(is_images: bool, schema: Schema | None) -> None:
    if is_images and schema is not None:
        raise ValueError("The model was trained on a table, but the input is images.")
    if not is_images and schema is None:
        raise ValueError("The model was trained on images. Pass a directory or zip of images.")


def _open_images(path: Path, options: ReaderOptions) -> Images | None:
    """Return the images at ``path``, or None for a table."""
    if path.is_file() and not (is_zipfile(path) or is_image_name(path.name)):
        return None
    with open_source(path, replace(options, transpose=False)) as source:
        return source if isinstance(source, Images) else None


def _convert_to_labels_file(labels: str | PathLike[str] | LabelsFile) -> LabelsFile:
    return labels if isinstance(labels, LabelsFile) else LabelsFile(Path(labels))


def _convert_to_list(columns: Any) -> list:
    if columns is None:
        return []
    is_collection = isinstance(columns, Iterable) and not isinstance(columns, str)
    return list(columns) if is_collection else [columns]
