"""Labels files and test directories in the commands."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

FAST_MODEL = ("--classifier", "nearest-mean", "--project", "none")


@pytest.fixture
def frame(tmp_path, rng):
    """Write data.csv and labels.csv, with train_ and test_ parts of each."""
    frame = pd.DataFrame({"name": [f"S{n}" for n in range(40)], "state": ["ill", "well"] * 20})
    frame["a"], frame["b"] = rng.normal(size=(2, 40)) + 9 * (frame["state"] == "ill").to_numpy()
    for prefix, rows in {"": frame, "train_": frame[:30], "test_": frame[30:]}.items():
        rows.drop(columns="state").to_csv(tmp_path / f"{prefix}data.csv", index=False)
        rows[["name", "state"]][::-1].to_csv(tmp_path / f"{prefix}labels.csv", index=False)
    frame[30:].to_csv(tmp_path / "test_labeled.csv", index=False)
    return frame


@pytest.fixture
def split_images(tmp_path, rng):
    """Write parts/train and parts/test, in which the classes have swapped brightness."""
    for split, names in {"train": "ab", "test": "ba"}.items():
        for level, name in zip((0, 200), names, strict=True):
            (directory := tmp_path / "parts" / split / name).mkdir(parents=True)
            for n in range(6 if split == "train" else 2):
                pixels = (level + rng.integers(50, size=(4, 4))).astype(np.uint8)
                Image.fromarray(pixels).save(directory / f"{n}.png")


def test_model_predicts_without_the_labels_file(run_cli, frame, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(Path("data.csv").read_bytes())))
    assert run_cli("fit", "-", "--labels", "labels.csv", "-o", "model", *FAST_MODEL).exit_code == 0
    predictions = run_cli("predict", "model", "data.csv").parse_csv()
    assert predictions.to_numpy().tolist() == frame[["name", "state"]].to_numpy().tolist()


@pytest.mark.parametrize(
    "options",
    [
        "--labels labels.csv --test test_data.csv",
        "--labels train_labels.csv --test test_data.csv --test-labels test_labels.csv",
        "--labels train_labels.csv --test test_labeled.csv",
    ],
)
def test_test_set_labels_are_read_from_each_source(options, run_cli, frame):
    result = run_cli(
        "evaluate", "train_data.csv", *options.split(), *FAST_MODEL, "--json"
    ).parse_json()
    assert (result["accuracy"], np.sum(result["confusion"])) == (1, 10)


@pytest.mark.parametrize("test_path", ["test_data.csv", "train_data.csv"])
def test_test_set_without_its_own_ids_needs_test_labels(test_path, run_cli, frame):
    result = run_cli(
        "evaluate", "train_data.csv", "--labels", "train_labels.csv", "--test", test_path
    )
    assert result.exit_code == 1
    assert "--test-labels" in result.stderr


@pytest.mark.parametrize("command", ["fit -o", "project -o", "density --save", "select -o"])
def test_output_does_not_replace_the_labels_file(command, run_cli, frame):
    name, option = command.split()
    expected = Path("labels.csv").read_bytes()
    result = run_cli(name, "data.csv", "--labels", "labels.csv", option, "./labels.csv")
    assert (result.exit_code, Path("labels.csv").read_bytes()) == (1, expected)


@pytest.mark.parametrize(
    "options",
    [
        "select --labels labels.html",
        "evaluate --labels labels.html",
        "compare --labels labels.csv --test test_data.csv --test-labels labels.html",
    ],
)
def test_report_does_not_replace_the_labels_file(options, run_cli, frame):
    Path("labels.csv").copy("labels.html")
    result = run_cli(*options.split(), "data.csv", "--report", "labels.html")
    assert "one of the inputs" in result.stderr


def test_output_does_not_replace_a_labels_file_among_the_images(run_cli, split_images):
    Path("parts/train/list.csv").write_text("file,label\n")
    result = run_cli("project", "parts", "--labels", "list.csv", "-o", "parts/train/list.csv")
    assert "one of the inputs" in result.stderr


def test_commands_train_on_the_training_directory(run_cli, split_images):
    model = run_cli("fit", "parts", "-o", "model", *FAST_MODEL, "--json").parse_json()
    assert model["class_sizes"] == {"a": 6, "b": 6}
    for options, expected in ("", (0, 4)), ("--folds 3", (1, 12)), ("--test parts/test", (0, 4)):
        result = run_cli("evaluate", "parts", *options.split(), *FAST_MODEL, "--json").parse_json()
        assert (result["accuracy"], np.sum(result["confusion"])) == expected
    assert "Testing on the 4 images" in run_cli("compare", "parts", "-m", "nearest-mean").stderr
    assert (
        run_cli("project", "parts", "--method", "pca").parse_csv()["path"].str[:5].eq("train").all()
    )
