"""Atomic output files, and checks of their paths and suffixes."""

import errno
import os
import secrets
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO
lazy import tempfile
lazy from mimetypes import MimeTypes

_WRITE_PERMISSION_BITS = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH
# Table formats that have no entry in the standard library's media types.
_BINARY_TABLE_SUFFIXES = {".parquet", ".feather", ".npy", ".npz", ".mat"}

_pending_temporary_files: set[Path] = set()


@contextmanager
def open_atomic(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a binary file that replaces ``path`` when the ``with`` block ends without an error.

    A symbolic link is followed, and an existing file's permissions are kept. A device or a pipe is
    written directly, since it must not be replaced. A path of an open descriptor, such as
    /dev/stdout, is written through that descriptor, so a shell's ``>>`` appends.
    """
    path = Path(path)
    check_writable(path)
    if path.is_file() and (descriptor := _find_file_descriptor(path)) is not None:
        # Buffered, since a zip writer seeks, which a descriptor in append mode ignores.
        with tempfile.TemporaryFile() as buffer:
            yield buffer
            buffer.seek(0)
            sys.stdout.flush()
            with open(descriptor, "wb", closefd=False) as stream:
                shutil.copyfileobj(buffer, stream)
        return
    if path.exists() and not path.is_file():
        with path.open("wb") as stream:
            yield stream
        return
    target = path.resolve()
    temporary_path = target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}.part")
    _pending_temporary_files.add(temporary_path)
    try:
        with temporary_path.open("xb") as stream:
            if target.exists():
                shutil.copymode(target, temporary_path)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        temporary_path.replace(target)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary_path)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        temporary_path.unlink(missing_ok=True)
        _pending_temporary_files.discard(temporary_path)


def check_writable(path: Path) -> None:
    """Raise OSError if ``open_atomic(path)`` would, so that a caller can fail before long work."""
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "Expected a file path, got a directory", str(path))
    if path.exists():
        if _find_file_descriptor(path) is not None:
            return
        # os.access lets root write to any file, but missing write bits are deliberate.
        if not (os.access(path, os.W_OK) and path.stat().st_mode & _WRITE_PERMISSION_BITS):
            raise PermissionError(errno.EACCES, "This file is read-only", str(path))
        if not path.is_file():
            return
    directory = path.resolve().parent
    if not directory.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such directory", str(path.parent))
    if not os.access(directory, os.W_OK):
        raise PermissionError(errno.EACCES, "This directory is not writable", str(directory))


def _find_file_descriptor(path: Path) -> int | None:
    """Return the descriptor of this process that an existing path names, through any links."""
    if path.name.isdecimal() and path.parent.resolve() == Path("/dev/fd").resolve():
        return int(path.name)
    return _find_file_descriptor(path.parent / path.readlink()) if path.is_symlink() else None


def remove_temporary_files() -> None:
    """Remove the pending temporary files, for a process that is about to exit without cleanup."""
    for temporary_path in list(_pending_temporary_files):
        temporary_path.unlink(missing_ok=True)


def check_html_suffix(path: Path) -> None:
    """Raise ValueError unless the name has no suffix, or that of an HTML file."""
    if path.suffix.lower() not in ("", ".html", ".htm"):
        raise ValueError(
            f"A report is an HTML file, so its name must end in .html; got {path.name!r}. "
            "For a PDF, print the page from a browser."
        )


def check_text_suffix(path: Path) -> None:
    """Raise ValueError if the suffix is that of a binary, compressed or structured format."""
    media_type, compression = MimeTypes().guess_file_type(path.name.lower())
    is_text = (media_type or "text/").startswith("text/") and not compression
    if not is_text or path.suffix.lower() in _BINARY_TABLE_SUFFIXES:
        raise ValueError(
            f"Tables are written as CSV, not as {path.suffix}; got {path.name!r}. Use a name that "
            "ends in .csv."
        )
