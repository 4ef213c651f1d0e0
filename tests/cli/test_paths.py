"""Output destinations, output suffixes, formula escaping and wildcards."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from separa.cli.output import write_csv
from separa.cli.predict import expand_wildcards
from separa.io.atomic import open_atomic

requires_descriptor_paths = pytest.mark.skipif(os.name != "posix", reason="needs /dev/fd")
MODEL_OPTIONS = ("--classifier", "nearest-mean", "--project", "none")


@requires_descriptor_paths
def test_output_to_dev_stdout_appends(run_cli, wine):
    run_cli("fit", "wine.csv", "-t", "grower", *MODEL_OPTIONS, "-o", "model")
    expected = run_cli("predict", "model", "wine.csv").stdout
    Path("log").write_text("earlier\n")
    with Path("log").open("a") as log:
        command = [sys.executable, "-m", "separa", "predict", "model", "wine.csv"]
        subprocess.run([*command, "-o", "/dev/stdout"], stdout=log, check=True)
        log.write("later\n")
    assert Path("log").read_text() == f"earlier\n{expected}later\n"


@requires_descriptor_paths
def test_descriptor_receives_a_complete_zip_or_nothing(tmp_path):
    def write_zip(path, member):
        with open_atomic(path) as stream, zipfile.ZipFile(stream, "w") as archive:
            archive.writestr("member", member)

    with (tmp_path / "out").open("ab") as output:
        (link := tmp_path / "link").symlink_to(f"/dev/fd/{output.fileno()}")
        with pytest.raises(TypeError):
            write_zip(link, None)
        assert (tmp_path / "out").read_bytes() == b""
        write_zip(link, "content")
    with zipfile.ZipFile(tmp_path / "out") as archive:
        assert archive.read("member") == b"content"


@pytest.mark.parametrize("command", ["fit -o", "select -o", "evaluate --report"])
def test_write_protected_output_is_rejected_before_reading(run_cli, command):
    Path("result").write_text("old")
    Path("result").chmod(0o444)
    result = run_cli(*command.split(), "result", "absent.csv")
    assert (result.exit_code, Path("result").read_text()) == (1, "old")
    assert "read-only" in result.stderr


@pytest.mark.parametrize("command", ["evaluate", "compare", "select"])
@pytest.mark.parametrize("name", ["a.pdf", "a.DOCX", "a.txt"])
def test_report_with_another_suffix_is_rejected_before_reading(run_cli, command, name):
    result = run_cli(command, "absent.csv", "--report", name)
    assert (result.exit_code, Path(name).exists()) == (1, False)
    assert f"must end in .html; got {name!r}" in result.stderr


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet", "a.csv.gz", "a.JSON", "a.pdf"])
def test_table_with_another_suffix_is_rejected_before_reading(run_cli, name):
    assert "written as CSV" in run_cli("predict", "absent", "absent.csv", "-o", name).stderr


@given(st.lists(st.text("'+-=@ v1", min_size=1), min_size=1))
@example(["+ve", "-ve", "'+ve", "''-ve", "-1", "'-1", "'tis", "+", "'+"])
def test_documented_expression_reverses_formula_escaping(tmp_path_factory, labels):
    path = tmp_path_factory.mktemp("csv") / "out.csv"
    write_csv(path, [pd.DataFrame({"id": 1, "label": labels})])
    fields = pd.read_csv(path, dtype=str, keep_default_na=False)["label"]
    assert not fields.str.match(r"\s*[-+=@].*v").any()
    assert fields.str.replace(r"^'('*\s*[-+=@＝＋－＠])", r"\1", regex=True).tolist() == labels


def test_predict_expands_wildcards(run_cli, rng):
    for name, brightness in [("dark", 0), ("light", 200)]:
        Path("images", name).mkdir(parents=True)
        for index in range(4):
            pixels = brightness + rng.integers(50, size=(8, 8), dtype=np.uint8)
            Image.fromarray(pixels).save(f"images/{name}/{name}{index}.png")
    run_cli("fit", "images", "--features", "pixels", *MODEL_OPTIONS, "-o", "model")
    expected = run_cli("predict", "model", *sorted(Path().glob("images/*/*.png"))).parse_csv()
    assert len(expected) == 8
    assert run_cli("predict", "model", "images/*/*.png").parse_csv().equals(expected)
    assert "*.jpg" in run_cli("predict", "model", "images/*.jpg").stderr


def test_brackets_are_not_wildcards(tmp_path):
    for name in ("scan[1]b.png", "scan[1]a.png", "scan1a.png"):
        (tmp_path / name).touch()
    actual = expand_wildcards([str(tmp_path / "scan[1]?.png"), "-"])
    assert [Path(path).name for path in actual] == ["scan[1]a.png", "scan[1]b.png", "-"]
