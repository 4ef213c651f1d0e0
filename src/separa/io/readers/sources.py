"""Format detection: opens a path as a table or as images by its content, not its extension."""

import bz2
import gzip
import io
import lzma
import re
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import IO, Any
from zipfile import ZIP_BZIP2, ZIP_DEFLATED, ZIP_LZMA, ZIP_STORED, ZIP_ZSTANDARD

from separa._runtime.arguments import format_argument
from separa._runtime.text import format_quoted_list
from separa.io import limits
from separa.io.readers.arff import open_arff
from separa.io.readers.delimited import open_delimited
from separa.io.readers.images import Images, is_hidden_path, is_image_name
from separa.io.readers.matrices import open_libsvm, open_mat, open_npy, open_npz
from separa.io.readers.parquet import (
    PARQUET_SIGNATURE,
    is_parquet_directory,
    open_parquet,
    open_parquet_directory,
)
from separa.io.readers.table import ReaderOptions, SourceTable
lazy from separa.io.readers.sheets import check_workbook_size, open_sheet

_TEXT_BLOCK_LENGTH = 2**20
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
_DECOMPRESSION_ERRORS = (zipfile.BadZipFile, gzip.BadGzipFile, EOFError, zlib.error, lzma.LZMAError)
_BINARY_SIGNATURE = re.compile(rb"PK\x03\x04|PK\x05\x06|\x93NUMPY|MATLAB \d\.\d MAT|\xd0\xcf")
_SUPPORTED_ZIP_METHODS = (ZIP_STORED, ZIP_DEFLATED, ZIP_BZIP2, ZIP_LZMA, ZIP_ZSTANDARD)
_UNSUPPORTED_ZIP_METHODS = {9: "Deflate64", 95: "XZ", 98: "PPMd"}
_ARFF_SIGNATURE = re.compile(r"^[ \t]*@relation\s", re.IGNORECASE | re.MULTILINE)
_MARKUP_SIGNATURE = re.compile(
    r'\s*(?:\[?\s*\{\s*"|<(?:\?xml|!doctype|html|table)\b)', re.IGNORECASE
)
_LIBSVM_LINE = re.compile(r"[^\s,;]+(?: (?:\d+|qid):[-+.\deE]+)+(?: #|$)")


@contextmanager
def open_source(path: Path, options: ReaderOptions) -> Iterator[SourceTable | Images]:
    """Open a file, a directory or "-" (standard input) as a table or as images."""
    if path.is_dir() and is_parquet_directory(path):
        yield replace(open_parquet_directory(path, options), missing_tokens=options.missing)
        return
    if path.is_dir() or (is_image_name(path.name) and path.is_file()):
        yield Images.from_path(path)
        return
    with ExitStack() as stack:
        file = sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb"))
        try:
            source = _open_stream(file, path if path.is_file() else None, options)
            if isinstance(source, SourceTable):
                source.missing_tokens = options.missing
            yield source
        except UnicodeError as error:
            raise ValueError(
                f"The file is not valid {options.encoding or 'UTF-8'} text. Set "
                f"{format_argument('encoding')} to its encoding, such as cp1252 (Western Windows), "
                "gbk (Chinese) or utf-16, or save it again as UTF-8."
            ) from error
        except _DECOMPRESSION_ERRORS as error:
            raise ValueError(f"The file is corrupt or truncated: {error}") from error


class CountingReader(io.RawIOBase):
    """A raw stream that counts its bytes and limits its expansion over ``compressed``."""

    def __init__(self, stream: Any, compressed: CountingReader | None = None) -> None:
        self.stream, self.compressed, self.byte_count = stream, compressed, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = self.stream.readinto(buffer)
        self.byte_count += size
        if self.compressed:
            limits.check_compression_ratio(self.byte_count, self.compressed.byte_count)
        return size


def _open_stream(
    file: IO[bytes], path: Path | None, options: ReaderOptions
) -> SourceTable | Images:
    stream = io.BufferedReader(counter := CountingReader(file))
    for signature, decompress in _DECOMPRESSORS.items():
        if re.match(signature, stream.peek()):
            stream, path = io.BufferedReader(CountingReader(decompress(stream), counter)), None
    prefix = stream.peek()
    if not (_BINARY_SIGNATURE.match(prefix) or PARQUET_SIGNATURE.match(prefix)):
        return _open_text(stream, path.stat().st_size if path else 0, options)
    if path is None:
        file = io.BytesIO(stream.read())
    file.seek(0)
    if prefix.startswith(b"PK"):
        return _open_zip(file, path, options)
    if prefix.startswith(b"PAR1"):
        return open_parquet(file, options)
    if prefix.startswith(b"\x93"):
        return open_npy(file, options)
    if prefix.startswith(b"MATLAB"):
        return open_mat(file, options)
    return open_sheet(file, options)


def _open_zip(file: IO[bytes], path: Path | None, options: ReaderOptions) -> SourceTable | Images:
    encoding = options.encoding or "utf-8"  # macOS writes UTF-8 names without the flag
    archive = zipfile.ZipFile(file, metadata_encoding=encoding)
    members = [m for m in archive.infolist() if not m.is_dir() and not is_hidden_path(m.filename)]
    names = [member.filename for member in members]
    size, hint = sum(member.file_size for member in members), "Extract it first."
    limits.check_limit(size, limits.MAX_UNCOMPRESSED_BYTES, "The uncompressed size", hint)
    if any(member.flag_bits & 1 for member in members):
        raise ValueError(f"The archive is password-protected. {hint}")
    if methods := {member.compress_type for member in members}.difference(_SUPPORTED_ZIP_METHODS):
        method = _UNSUPPORTED_ZIP_METHODS.get(min(methods), f"method {min(methods)}")
        raise ValueError(
            f"The archive is compressed with {method}, which is not supported. Extract it first, "
            "or create it again with Deflate compression."
        )
    if {"[Content_Types].xml", "content.xml"} & set(names):
        check_workbook_size(archive)
        file.seek(0)
        return open_sheet(file, options)
    if any(map(is_image_name, names)):
        return Images.from_zip(path or file, encoding)
    if names and all(name.endswith(".npy") for name in names):
        return open_npz(archive, options)
    if len(members) != 1:
        listing = format_quoted_list(names)
        raise ValueError(f"Expected images or one table in the archive; got [{listing}]. {hint}")
    limits.check_compression_ratio(size, members[0].compress_size)
    if names[0].lower().endswith((".zip", ".gz")):
        raise ValueError(f"The archive contains another archive. {hint}")
    return _open_stream(archive.open(members[0]), None, options)


def _open_text(stream: IO[bytes], size: int, options: ReaderOptions) -> SourceTable:
    blocks = _read_text_blocks(io.TextIOWrapper(stream, options.encoding or "utf-8"))
    first_block = next(blocks, "")
    blocks, prefix = chain([first_block], blocks), first_block[: 2**16]
    if prefix.count("\0") > len(prefix) / 4:
        raise UnicodeError
    if _MARKUP_SIGNATURE.match(prefix):
        raise ValueError("JSON, HTML and XML are not supported. Save the table as CSV or xlsx.")
    lines = [line for line in prefix.split("\n", 50)[:50] if line.strip() and line[0] != "#"]
    libsvm_count = sum(bool(_LIBSVM_LINE.match(" ".join(line.split()[:4]))) for line in lines)
    is_arff = _ARFF_SIGNATURE.search(prefix)
    if is_arff or 2 * libsvm_count >= len(lines) > 0:
        if options.transpose:
            argument = format_argument("transpose", True)
            raise ValueError(f"ARFF and libsvm files have one sample per row. Omit {argument}.")
        return open_arff("".join(blocks)) if is_arff else open_libsvm(blocks, options)
    return open_delimited(blocks, size, options)


def _read_text_blocks(text: IO[str]) -> Iterator[str]:
    """Yield blocks of complete lines that do not end inside a quoted field."""

    def read_line() -> str:
        line = text.readline(limits.MAX_LINE_LENGTH + 1)
        limits.check_limit(len(line), limits.MAX_LINE_LENGTH, "The line length", "Is this a table?")
        return line

    while block := text.read(_TEXT_BLOCK_LENGTH):
        parts = [block := block + read_line()]
        # A quote after a letter closes a field, which usually makes counting unnecessary.
        last_quote = block.rfind('"')
        n_quotes = 0 if last_quote < 0 or block[last_quote - 1].isalnum() else block.count('"')
        # An unpaired quote, as in 5", is never closed.
        while n_quotes % 2 and len(parts) < 1000 and (line := read_line()):
            parts.append(line)
            n_quotes += line.count('"')
        yield "".join(parts).replace("\ufeff", "")  # concatenated files have a BOM each
