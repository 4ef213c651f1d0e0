"""The accuracies that separa select prints, and the evaluate command that it suggests."""

import shlex
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.base import clone

from separa.cli import evaluate as evaluate_module

SELECT_WINE = "select", "wine.csv", "--target", "grower"


def write_table(X, y, **columns):
    frame = pd.DataFrame(X).add_prefix("x").assign(label=np.array(["a", "b", "c"])[y], **columns)
    frame.to_csv("data.csv", index=False)


def get_suggested_arguments(result):
    assert result.exit_code == 0, result.stderr
    return shlex.split(result.stderr.rpartition("on this selection: separa ")[2])


def test_spectra_in_triplicate_keep_their_accuracy(run_cli, rng, tmp_path):
    specimens, axis = np.arange(135) // 3, np.linspace(0, 1, 80)
    y = specimens % 3
    X = rng.normal(size=(45, 2))[specimens] @ np.array([np.full(80, 5), 3 * axis])
    X += 0.2 * np.exp(-(((axis - np.array([0.2, 0.5, 0.7])[y, None]) / 0.03) ** 2))
    write_table(X + 0.02 * rng.normal(size=X.shape), y, specimen=specimens)
    arguments = "select", "data.csv", "-t", "label", "--group", "specimen"
    result = run_cli(*arguments, "--json").parse_json()
    accuracy = result["accuracy"]
    assert result["search"] == "forward"
    assert "45 groups" in accuracy["protocol"]
    assert min(accuracy["selected"]["accuracy"], accuracy["all_features"]["accuracy"]) >= 0.9

    result = run_cli(*arguments, "--report", "page.html")
    assert "Accuracy with the selected features: " in result.stdout
    assert "Accuracy with all features: " in result.stdout
    assert "forward search" in result.stdout
    assert "may be noise" not in result.stderr
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "Accuracy, selected features" in page
    assert "Accuracy, all features" in page
    assert run_cli(*get_suggested_arguments(result), "--json").parse_json()["accuracy"] >= 0.9


@pytest.mark.parametrize("options", [(), ("-n", 15), ("--method", "fcbf")], ids=str)
def test_accuracies_on_wide_noise_are_unbiased(run_cli, rng, options):
    accuracies = []
    for _ in range(3):
        write_table(rng.normal(size=(60, 500)), np.arange(60) % 2)
        result = run_cli("select", "data.csv", "-t", "label", *options, "--json").parse_json()[
            "accuracy"
        ]
        accuracies.append([result[name]["accuracy"] for name in ("selected", "all_features")])
    assert np.mean(accuracies, axis=0) == pytest.approx([0.5, 0.5], abs=0.12)


def test_accuracy_with_a_rare_class_reaches_the_baseline(run_cli, rng):
    y = (np.arange(600) % 15 == 0).astype(int)
    write_table(rng.normal(size=(600, 3)) + 0.7 * y[:, None], y)
    result = run_cli("select", "data.csv", "-t", "label", "--json").parse_json()["accuracy"]
    assert result["selected"]["accuracy"] > result["baseline"] - 0.02


@pytest.mark.parametrize(
    ("options", "is_expected"),
    [
        (("--no-accuracy",), False),
        (("--method", "exhaustive", "-n", 2), False),
        (("--method", "exhaustive", "-n", 2, "--accuracy"), True),
    ],
)
def test_accuracy_option_overrides_the_default(run_cli, wine, options, is_expected):
    assert ("accuracy" in run_cli(*SELECT_WINE, *options, "--json").parse_json()) == is_expected


def test_selection_is_printed_when_a_fold_cannot_repeat_it(run_cli, rng):
    write_table(rng.normal(size=(21, 4)), np.r_[np.arange(20) % 2, 2])
    result = run_cli("select", "data.csv", "-t", "label", "--criterion", "j3", "-n", 2, "--json")
    assert len(result.parse_json()["selected"]) == 2
    assert "could not be estimated" in result.stderr


def test_suggested_command_builds_the_same_experiment(run_cli, wine, monkeypatch):
    wine = wine.assign(cork=np.array(["oak", "it's wax"])[np.arange(178) % 2])
    wine["cellar no"] = np.arange(178) % 9
    wine.to_csv("my wine.csv", index=False, sep="\t")
    shared = ["--target", "grower", "--group", "cellar no", "--ignore", "ash", "--ignore", "hue"]
    shared += ["--missing", "-999", "--missing", "$n/a", "--scale", "range", "--seed", "7"]
    options = "--no-transpose", "--include", "cork", "--set", "max_features=4", "--criterion", "j4"
    result = run_cli("select", "my wine.csv", *shared, *options, "--separator", "\t", "--json")
    arguments = get_suggested_arguments(result)
    assert set(zip(shared[::2], shared[1::2], strict=True)) <= set(pairwise(arguments))
    assert "--no-transpose" in arguments

    evaluate, calls = evaluate_module.evaluate, []

    def record_call(model, X, y, **options):
        calls.append((clone(model[0]).fit(X, y, options["groups"]), options["random_state"]))
        return evaluate(model, X, y, **options)

    monkeypatch.setattr(evaluate_module, "evaluate", record_call)
    assert run_cli(*arguments, "--classifier", "gaussian").exit_code == 0
    [(step, seed)] = calls
    assert (set(step.get_feature_names_out()), seed) == (set(result.parse_json()["selected"]), 7)


def test_suggested_command_keeps_image_features(run_cli, tmp_path):
    for index in range(12):
        directory = tmp_path / "images" / "ab"[index % 2]
        directory.mkdir(parents=True, exist_ok=True)
        pixels = np.zeros((20, 20), np.uint8)
        pixels[2 : 5 + index, 2 : 5 + index + index % 2 * 3] = 255
        Image.fromarray(pixels).save(directory / f"{index}.png")
    arguments = get_suggested_arguments(run_cli("select", "images", "--features", "hu"))
    assert arguments == ["evaluate", "images", "--features", "hu", "--select", "layered"]
