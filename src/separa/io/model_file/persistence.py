"""Saving and loading fitted models. Loading runs no code from the file."""

import math
import os
import zipfile
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO

from separa._backends.protocol import DEVICES, check_device
from separa._base.constraints import StringOptions, check_value
from separa.io.atomic import open_atomic
from separa.io.model_file.archive import (
    MODEL_DOCUMENT_NAME,
    ModelArchive,
    UnsupportedModelError,
    write_model_archive,
)
from separa.io.model_file.serialization import ModelEncoder, decode_estimator, set_encoded_device
from separa.io.readers.schema import Schema

# Format 2 adds only optional attributes and keys with defaults, so one decoder reads both.
MODEL_FORMAT_VERSION = 2


@dataclass
class SavedModel:
    """A fitted model, and the command's metadata about its training data.

    Attributes
    ----------
    model : estimator
        The fitted model.
    schema : Schema or None
        The training table's columns; None for images, and for a model saved by ``save``.
    class_sizes : dict
        The number of training samples by class name.
    """

    model: Any
    schema: Schema | None = None
    class_sizes: dict[str, int] = field(default_factory=dict)


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a fitted model to a file that every later release can read.

    Parameters
    ----------
    model : estimator
        A fitted separa estimator; scikit-learn's ``StandardScaler``, ``RobustScaler``,
        ``MinMaxScaler`` or ``MaxAbsScaler``; or a ``Pipeline`` of these.
    path : str or path-like
        The file to write. An existing file is replaced atomically.

    Raises
    ------
    TypeError
        If the model holds an unsupported object, such as a function. Nothing is written.
    ValueError
        If the model is not fitted, has invalid fitted attributes, or exceeds the size limit.

    See Also
    --------
    load : Read a model file.

    Notes
    -----
    The file is a zip archive of JSON and ``.npy`` arrays, without pickles. Nearest-neighbor and
    kernel methods store training samples, so their files contain those samples.

    Examples
    --------
    >>> import tempfile
    >>> import separa
    >>> model = separa.NearestMeanClassifier().fit([[0], [1], [8], [9]], ["a", "a", "b", "b"])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     separa.save(model, f"{directory}/model.separa")
    """
    if isinstance(model, str | os.PathLike):
        raise TypeError(f"Expected save(model, path), but model is the path {model!r}.")
    write_model(SavedModel(model), path)


def load(path: str | os.PathLike[str], *, device: str | None = None) -> Any:
    """Read a model that ``save`` or ``separa fit`` wrote.

    Parameters
    ----------
    path : str or path-like
        The model file.
    device : {"cpu", "cuda"}, default=None
        The device that the model runs on. None uses the device that it was fitted on, or the CPU
        if there is no GPU.

    Returns
    -------
    model : estimator
        The fitted model.

    Raises
    ------
    ValueError
        If the file is not a model file, is corrupt or too large, or has a newer format.

    See Also
    --------
    save : Write a model file.

    Notes
    -----
    Nothing in the file is executed or imported, and all types, shapes and index ranges are checked.

    Examples
    --------
    >>> import tempfile
    >>> import separa
    >>> model = separa.NearestMeanClassifier().fit([[0], [1], [8], [9]], ["a", "a", "b", "b"])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     separa.save(model, f"{directory}/model.separa")
    ...     separa.load(f"{directory}/model.separa").predict([[7]]).tolist()
    ['b']
    """
    return read_model(path, device).model


def write_model(saved: SavedModel, path: str | os.PathLike[str]) -> None:
    """Write a model and its metadata atomically."""
    encoder = ModelEncoder()
    document = {
        "format": MODEL_FORMAT_VERSION,
        "written_by": f"separa {version('separa')}",
        "model": encoder.encode_estimator(saved.model, is_fitted=True),
        "schema": saved.schema and asdict(saved.schema),
        "class_sizes": saved.class_sizes,
    }
    with open_atomic(Path(path).expanduser()) as stream:
        write_model_archive(stream, document, encoder.arrays)


def read_model(path: str | os.PathLike[str], device: str | None = None) -> SavedModel:
    """Read a model and its metadata. Raise ValueError, naming the path, if the file is invalid."""
    if device is not None:
        device = check_value("device", device, StringOptions(*DEVICES))
    check_device(device or "cpu")
    with Path(path).expanduser().open("rb") as stream:
        try:
            saved = _read_model_stream(stream, device)
        except MemoryError, ImportError:
            raise
        except UnsupportedModelError as error:
            raise ValueError(f"{path}: {error}") from None
        except Exception as error:  # each of several parsers has its own exception types
            is_described = type(error) is ValueError
            reason = str(error).rstrip(".") if is_described else "a member is unreadable"
            raise ValueError(
                f"The model file {path} is corrupt: {reason}. Copy it again, or refit the model."
            ) from error
    if saved is None:
        raise ValueError(f"{path} is not a separa model file. Use a file that fit or save wrote.")
    return saved


def _read_model_stream(stream: BinaryIO, device: str | None) -> SavedModel | None:
    """Decode a model file, or return None if the stream is not one."""
    if not zipfile.is_zipfile(stream):
        stream.seek(0)
        if stream.read(2) == b"PK":
            raise ValueError("it is truncated")
        return None
    with zipfile.ZipFile(stream) as zip_file:
        if MODEL_DOCUMENT_NAME not in zip_file.namelist():
            return None
        archive = ModelArchive(zip_file, os.fstat(stream.fileno()).st_size)
        document = archive.read_document()
        if type(file_format := document["format"]) is not int or file_format < 1:
            raise ValueError("its format version is not a positive integer")
        if file_format > MODEL_FORMAT_VERSION:
            raise UnsupportedModelError(
                f"The model has format {file_format}, from a newer release. This release reads "
                f"up to format {MODEL_FORMAT_VERSION}; upgrade separa."
            )
        if device:
            set_encoded_device(document["model"], device)
        model = decode_estimator(document["model"], archive, is_fitted=True)
    sizes = document["class_sizes"]
    if not all(type(size) is int for size in sizes.values()):
        raise ValueError("class_sizes must hold integers")
    return SavedModel(model, _decode_schema(document["schema"]), sizes)


def _decode_schema(node: Any) -> Schema | None:
    if node is None:
        return None
    schema = Schema(**node)
    for field_name, value in vars(schema).items():
        if field_name == "notations":
            value = list(value)
        elif field_name in ("target", "decimal"):
            value = [] if value is None else [value]
        if not (isinstance(value, list) and all(isinstance(name, str) for name in value)):
            raise ValueError(f"the schema's {field_name} must hold strings")
    if not 0 < len(set(schema.features)) == len(schema.features):
        raise ValueError("the schema's features are empty or have duplicates")
    for notation in schema.get_notations().values():
        numbers = [*notation.token_values.values(), *notation.missing_codes]
        is_finite = all(type(value) in (int, float) and math.isfinite(value) for value in numbers)
        if not is_finite or notation.decimal not in (None, ".", ","):
            raise ValueError("a column's notation is invalid")
    return schema
