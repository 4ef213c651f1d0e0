"""Small files that declare a huge size are rejected before memory is allocated."""

import gzip
import io
import json
import struct
import subprocess
import sys
import zipfile
import zlib

import numpy as np
import openpyxl
import pytest

from separa.io import limits
from separa.io.readers import sheets

LIMITED_READER_SCRIPT = """
import json, resource, sys
import psutil
from separa import HuMoments, read_dataset
from separa.io.readers import sheets

read_dataset(sys.argv[1])  # threads reserve address space as they start
process = psutil.Process()
resource.setrlimit(resource.RLIMIT_AS, (process.memory_info().vms + 2**31,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(sum(process.cpu_times()[:2])) + 20,) * 2)
for path in sys.argv[2:]:
    try:
        data = read_dataset(path, require_labels=False)
        print(json.dumps(f"read {HuMoments().transform(data.X) if data.is_images else data.X}"))
    except (ValueError, MemoryError) as error:
        print(json.dumps(str(error)))
"""


def make_png(width, height):
    def pack_chunk(content):
        return struct.pack(">I", len(content) - 4) + content + zlib.crc32(content).to_bytes(4)

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n" + pack_chunk(header) + pack_chunk(b"IDAT" + zlib.compress(bytes(99)))
    )


def make_npy(shape, dtype="<f8"):
    file = io.BytesIO()
    header = {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    return file.getvalue()


def make_zip(name, content, declared_size):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as members:
        members.writestr(name, content)
        members.getinfo(name).file_size = declared_size or len(content)
    return file.getvalue()


def make_workbook(far_cell):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.active["A1"] = book.active[far_cell] = 1
    book.save(file)
    return file.getvalue()


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux resource limits")
def test_oversized_files_raise_within_memory_and_cpu_limits(table, write_data):
    cases = {
        "wide.png": (make_png(13_000, 13_000), "150,000,000 pixels"),
        "huge.png": (make_png(10**6, 10**6), "150,000,000 pixels"),
        "many.zip": (make_zip("a.png", make_png(1, 1), 2**40), "uncompressed size"),
        "member.zip": (make_zip("a.png", make_png(1, 1), 2**31), "size of 'a.png'"),
        "ratio.zip": (make_zip("a.csv", b"1,2\n", 2**30), "compression ratio"),
        "ratio.gz": (gzip.compress(b"0.0000000000001,2\n" * 2**16) * 9000, "compression ratio"),
        "line.gz": (gzip.compress(bytes(2**20).replace(b"\0", b"7")) * 9000, "line length"),
        "values.npy": (make_npy((10**6, 10**6)), "number of values"),
        "memory.npy": (make_npy((10**6, 10**3)), "GB of memory"),
        "text.npy": (make_npy((10**4, 2), "<U1000000"), "GB of memory"),
        "values.npz": (make_zip("X.npy", make_npy((10**6, 10**6)), None), "number of values"),
        "index.svm": ("1 1:1\n2 2000000000:1\n", "number of columns"),
        "dense.svm": ("1 1:1 99999:1\n" * 30_000, "number of values"),
        "columns.csv": ("," * 2 * 10**6 + "1\n", "number of columns"),
        "corner.xlsx": (make_workbook("XFD1048576"), "cells in a sheet"),
    }
    paths = [write_data(content, name) for name, (content, _) in cases.items()]
    command = [sys.executable, "-c", LIMITED_READER_SCRIPT, write_data(table), *paths]
    child = subprocess.run(command, capture_output=True)
    assert child.returncode == 0, child.stderr.decode()
    for line, (name, (_, message)) in zip(child.stdout.splitlines(), cases.items(), strict=True):
        assert message in json.loads(line), name


@pytest.mark.parametrize("format_name", ["csv", "gzip", "parquet"])
def test_value_limit_is_enforced(format_name, table, read_data, monkeypatch):
    text = table.to_csv(index=False).encode()
    content = {"csv": text, "gzip": gzip.compress(text), "parquet": table.to_parquet()}[format_name]
    monkeypatch.setattr(limits, "MAX_TABLE_VALUES", 130)
    assert len(read_data(content).y) == 30
    monkeypatch.setattr(limits, "MAX_TABLE_VALUES", 110)
    with pytest.raises(ValueError, match="above the limit of 110"):
        read_data(content)


def test_distant_cell_is_counted_across_chunks(read_data, monkeypatch):
    monkeypatch.setattr(sheets, "_XML_CHUNK_BYTES", 7)
    with pytest.raises(ValueError, match="cells in a sheet is 702,000,000"):
        read_data(make_workbook("ZZ1000000"))
