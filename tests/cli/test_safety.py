"""Error messages for invalid input, escaping of user text, and preservation of old outputs."""

import csv
import io
import os
import threading
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from separa._runtime.progress import track_task
from separa.cli import terminal
from separa.cli.output import write_csv

FIT = "fit wine.csv -t grower -o out"


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("fit absent.csv -o out", "absent.csv"),
        ("fit wine.csv -t maker -o out", "'maker'"),
        ("fit one.csv -t grower -o out", "only one class, a"),
        ("fit typo.csv -t grower -o out", "Row 7, column 'ash'"),
        ("fit wine.csv -t grower -o nowhere/out", "No such directory"),
        ("fit wine.csv -t grower -o -", "standard output"),
        (f"{FIT} --features hu", "for images"),
        (f"{FIT} --project lda --components 3", "--components 3 is too many"),
        (f"{FIT} --select branch-and-bound --set criterion=knn", "Use --select floating"),
        (f"{FIT} --classifier rbf --set training=given", "--set training=given needs"),
        (f"{FIT} --project none --components 3", "--components is for the project step"),
        (f"{FIT} --classifier gaussian -k 3", "does not apply to GaussianClassifier"),
        (f"{FIT} --metric hamming", "0s and 1s"),
        (f"{FIT} --metric cosine", "'angle'"),
        (f"{FIT} -k 1000", "n_neighbors=1000"),
        (f"{FIT} -k 1 --set n_neighbors=3", "project.n_neighbors or classifier.n_neighbors"),
        (f"{FIT} -k 1 --set classifier.wieghts=distance", "weights"),
        (f"{FIT} -k 1 --set weights=heavy", "'uniform' or 'distance'"),
        (f"{FIT} -k 1 --set weights", "STEP.NAME=VALUE"),
        (f"{FIT} -k 1 --set edit.metric=angle", "no step 'edit'"),
        (f"{FIT} --priors a=1,b=2", "missing: c"),
        (f"{FIT} --priors a=1,b=2,d=1", "unknown: d"),
        (f"{FIT} --priors a=-1", "CLASS=P"),
        (f"{FIT} --costs a:z=2", "'a:z'"),
        (f"{FIT} -k 1 --reject-label a", "one of the classes"),
        ("predict model short.csv -o out", "lacks: 'ash'"),
        ("predict model typo.csv -o out", "Row 7, column 'ash'"),
        ("predict truncated wine.csv -o out", "truncated"),
        ("predict wine.csv model -o out", "not a separa model"),
        ("info absent", "absent"),
        ("density wine.csv -t grower --bandwidth -1 -o out", "bandwidth must be"),
        ("project wine.csv -o out --save out", "the same file"),
    ],
)
def test_invalid_input_is_reported_and_writes_nothing(command_line, expected, run_cli, wine):
    run_cli("fit", "wine.csv", "-t", "grower", "-o", "model", "-k", 1)
    Path("truncated").write_bytes(Path("model").read_bytes()[:-100])
    wine[:20].to_csv("one.csv", index=False)
    wine.drop(columns="ash").to_csv("short.csv", index=False)
    with_typo = wine.ash.astype(str).mask(wine.index == 5, "2.o4")
    wine.assign(ash=with_typo).to_csv("typo.csv", index=False)
    Path("out").write_text("old")
    before = set(Path().iterdir())
    result = run_cli(*command_line.split())
    assert (result.exit_code, result.stdout) == (1, "")
    assert expected in result.stderr.partition("Error: ")[2]
    assert (Path("out").read_text(), set(Path().iterdir())) == ("old", before)


@pytest.mark.parametrize(
    "command_line",
    [
        "fit wine.csv -o ./wine.csv",
        "fit wine.csv -o soft",
        "fit wine.csv -o hard",
        "predict model wine.csv -o model",
        "project other.csv --at wine.csv -o wine.csv",
        "density wine.csv --save wine.csv",
        "fit images -o images/a.png",
    ],
)
def test_output_that_is_an_input_is_rejected(command_line, run_cli, wine):
    Path("soft").symlink_to("wine.csv")
    os.link("wine.csv", "hard")
    Path("model").touch()
    Path("images").mkdir()
    Image.new("L", (4, 4)).save("images/a.png")
    assert "is one of the inputs" in run_cli(*command_line.split()).stderr


@pytest.mark.parametrize("command", ["fit -o out", "evaluate", "project -o out"])
def test_insufficient_memory_is_reported_before_fitting(command, run_cli, monkeypatch):
    # Small as a file, but each of these columns becomes twenty features.
    categories = [f"kind {i % 20}" for i in range(12_000)]
    table = pd.DataFrame(
        dict.fromkeys("abcdefghijklmnopqrst", categories[::-1]) | {"class": categories}
    )
    table.to_csv("wide.csv", index=False)
    monkeypatch.setattr("separa._runtime.memory.get_available_memory", lambda: 70 * 10**6)
    result = run_cli(*command.split(), "wide.csv", "--target", "class")
    assert result.exit_code == 1
    assert "Fitting 12,000 rows of 400 features needs about 0.1 GB" in result.stderr
    assert not Path("out").exists()


def test_usage_error_exits_with_2(run_cli):
    assert run_cli("fit", "wine.csv", "-o", "model", "--classifier", "tree").exit_code == 2


def test_terminal_output_escapes_markup_and_control_characters(run_cli, wine):
    labels = {"a": "[bold red]a[/]", "b": "\x1b]0;title\x07b", "c": ":smile:\u202e榆"}
    special = wine.assign(grower=wine.grower.map(labels)).rename(
        columns={"ash": "[/ash]\x1b[2J\x9b"}
    )
    special.to_csv("special.csv", index=False)
    fitted = run_cli("fit", "special.csv", "-t", "grower", "-o", "model", "-k", 1)
    assert all(text in fitted.stdout for text in ("[bold red]a[/]", "[/ash]\\x1b", ":smile:", "榆"))
    other_commands = [
        "info model",
        "info model --json",
        "predict model wine.csv",
        "predict model special.csv",
    ]
    for result in [fitted, *(run_cli(*command_line.split()) for command_line in other_commands)]:
        assert not set(result.stdout + result.stderr) & set("\x1b\x07\x9b")


def round_trip_csv(values, directory):
    frame = pd.DataFrame({"id": 1, "=name": pd.Series(values, dtype=object)})
    write_csv(directory / "out.csv", [frame])
    text = (directory / "out.csv").read_bytes().decode()
    header, *rows = csv.reader(io.StringIO(text, newline=""))
    assert header == ["id", "'=name"]
    return [value for _, value in rows]


def test_csv_escapes_formulas_but_not_labels(tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", "-ve", "＝1", "-1\n=2"]
    labels = ["-1", "+1", "-0.5", "-1e-3", "01", "NA", "None", "+", "-", "+/-", "A+", "a=b", "榆"]
    assert (
        round_trip_csv(formulas + labels, tmp_path) == [f"'{value}" for value in formulas] + labels
    )


@given(st.lists(st.text("a,;\"'\r\n\t \x1bé"), min_size=1))
def test_csv_round_trips_other_text(tmp_path_factory, values):
    assert round_trip_csv(values, tmp_path_factory.mktemp("csv")) == values


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_only_slow_tasks(is_terminal, monkeypatch):
    is_shown = threading.Event()

    class Stream(io.StringIO):
        def isatty(self):
            return is_terminal

        def write(self, text):
            if "[b]Slow" in text:
                is_shown.set()
            return super().write(text)

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr", stream := Stream())
    with terminal.show_progress():
        with track_task("Fast"):
            pass
        monkeypatch.setattr(terminal, "_BAR_DELAY_SECONDS", 0)
        monkeypatch.setattr(terminal, "_LOG_DELAY_SECONDS", 0)
        with track_task("[b]Slow", 2) as advance:
            advance(1)
            assert is_shown.wait(30)
    assert "Fast" not in stream.getvalue()
    assert ("50%" in stream.getvalue()) == is_terminal


def test_progress_shows_compilation_once(capsys):
    import numba

    with terminal.show_progress():
        numba.njit(lambda x: x + 1)(1)
    assert capsys.readouterr().err.count(terminal.COMPILING_MESSAGE) == 1
