"""The container of the model file: a zip archive of one JSON document and its arrays."""

import json
import math
import zipfile
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from separa._runtime.memory import check_memory_available
from separa.io.limits import MAX_COMPRESSION_RATIO, MIN_RATIO_CHECK_BYTES

MODEL_DOCUMENT_NAME = "model.json"
MAX_MODEL_BYTES = 2**35
MAX_DOCUMENT_BYTES = 2**27
MAX_DIMENSION_LENGTH = 2**31 - 1
# Booleans, numbers, text and dates: nothing that holds a pointer.
STORABLE_DTYPE_KINDS = "biufUSM"


class UnsupportedModelError(ValueError):
    """Error for a model that may be valid, but exceeds a size limit or has a newer format."""


def write_model_archive(stream: BinaryIO, document: Any, arrays: dict[str, NDArray[Any]]) -> None:
    """Write the archive. Members have a fixed date, so equal models give identical files."""
    text = json.dumps(document, indent=1, allow_nan=False).encode()
    _check_model_size(len(text), len(text) + sum(array.nbytes for array in arrays.values()))
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr(zipfile.ZipInfo(MODEL_DOCUMENT_NAME), text, zipfile.ZIP_DEFLATED)
        for name, array in arrays.items():
            # Measurements compress poorly, and deflating is ten times slower than storing.
            with archive.open(zipfile.ZipInfo(name), "w", force_zip64=array.nbytes > 2**30) as out:
                npy.write_array(out, array, version=(1, 0), allow_pickle=False)


class ModelArchive:
    """Reader that returns each member once, after a size check, which bounds the memory use."""

    def __init__(self, archive: zipfile.ZipFile, file_size: int) -> None:
        self._archive = archive
        self._unread = {member.filename: member for member in archive.infolist()}
        total = sum(member.file_size for member in self._unread.values())
        _check_model_size(self._unread[MODEL_DOCUMENT_NAME].file_size, total)
        if total > max(MIN_RATIO_CHECK_BYTES, MAX_COMPRESSION_RATIO * file_size):
            raise UnsupportedModelError(
                f"The model would decompress to {total:,} bytes, which exceeds the limit of "
                f"{MAX_COMPRESSION_RATIO} times the file size."
            )
        check_memory_available(total, "Loading the model", "Use a machine with more memory.")

    def read_document(self) -> Any:
        """Read and parse the JSON document."""
        member = self._pop_member(MODEL_DOCUMENT_NAME)
        with self._archive.open(member) as stream:
            return json.loads(stream.read(member.file_size))

    def read_array(self, name: str) -> NDArray[Any]:
        """Read an array in native byte order. Its header is validated before allocation."""
        member = self._pop_member(name)
        with self._archive.open(member) as stream:
            npy.read_magic(stream)
            shape, _, dtype = npy.read_array_header_1_0(stream)
            if dtype.kind not in STORABLE_DTYPE_KINDS or not dtype.itemsize:
                raise ValueError(f"{name} must hold numbers or text, got dtype {dtype}")
            is_valid = all(0 <= length <= MAX_DIMENSION_LENGTH for length in shape)
            byte_count = member.file_size - stream.tell()
            if not is_valid or math.prod(shape) * dtype.itemsize != byte_count:
                raise ValueError(f"{name} declares shape {shape}, but holds {byte_count:,} bytes")
        with self._archive.open(member) as stream:
            array = npy.read_array(stream, allow_pickle=False)
        array = array.astype(dtype.newbyteorder("="), copy=False)
        if dtype.kind == "U" and (array.ravel().view(np.uint32) > 0x10FFFF).any():
            raise ValueError(f"{name} holds invalid Unicode code points")
        return array

    def _pop_member(self, name: str) -> zipfile.ZipInfo:
        if name not in self._unread:
            raise ValueError(f"the member {name[:60]!r} is missing")
        member = self._unread.pop(name)
        # The other decompressors cannot be limited to the declared size.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"the member {name[:60]!r} has an unsupported compression method")
        return member


def _check_model_size(document_size: int, total_size: int) -> None:
    for subject, size, limit in (
        ("The model's metadata", document_size, MAX_DOCUMENT_BYTES),
        ("The model", total_size, MAX_MODEL_BYTES),
    ):
        if size > limit:
            raise UnsupportedModelError(f"{subject} has {size:,} bytes; the limit is {limit:,}.")
