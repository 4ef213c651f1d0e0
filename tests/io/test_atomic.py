import errno
import os
import stat

import pytest

from separa.io.atomic import open_atomic


def write_bytes(path, content):
    with open_atomic(path) as stream:
        stream.write(content)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "Full")])
def test_failed_write_leaves_only_existing_file(error, tmp_path):
    def write_partially():
        with open_atomic(tmp_path / "out") as stream:
            stream.write(b"half")
            raise error

    write_bytes(tmp_path / "out", b"old")
    with pytest.raises(type(error)):
        write_partially()
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_write_preserves_symlink_and_permissions(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    write_bytes(link, b"new")
    assert link.is_symlink()
    assert (target.read_bytes(), stat.S_IMODE(target.stat().st_mode)) == (b"new", 0o600)


def test_write_does_not_replace_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_bytes(pipe, b"new")
        assert reader.read() == b"new"
    assert pipe.is_fifo()


def test_write_supports_maximum_name_length(tmp_path):
    write_bytes(path := tmp_path / ("榆" * 85), b"new")
    assert path.read_bytes() == b"new"


def test_write_rejects_missing_parent_and_directory_path(tmp_path):
    with pytest.raises(FileNotFoundError, match="No such directory"):
        write_bytes(tmp_path / "missing" / "out", b"")
    with pytest.raises(IsADirectoryError, match="got a directory"):
        write_bytes(tmp_path, b"")
