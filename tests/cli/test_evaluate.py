import numpy as np
import pandas as pd
import pytest
from PIL import Image

FAST_MODEL = ("--classifier", "gaussian", "--project", "none")


def test_json_has_accuracy_and_file_row_numbers_of_errors(run_cli, wine):
    wine.loc[9, "grower"] = "c"
    wine.insert(0, "sample id", [f"s{i}" for i in range(len(wine))])
    wine.to_csv("wine.csv", index=False)
    result = run_cli("evaluate", "wine.csv", *FAST_MODEL, "--json").parse_json()
    low, high = result["accuracy_interval"]
    assert 0.9 < low < result["accuracy"] < high <= 1
    assert result["accuracy"] == pytest.approx(np.trace(result["confusion"]) / 178)
    first_error = result["missed"][0]
    assert (first_error["row"], first_error["ids"], first_error["predicted"]) == (
        11,
        {"sample id": "s9"},
        "a",
    )


def test_default_model_is_recognizer(run_cli, wine):
    result = run_cli("evaluate", "wine.csv", "--holdout", 0.3, "--json").parse_json()
    assert result["name"] == "Recognizer"
    assert result["accuracy"] > 0.9


def test_terminal_output_escapes_labels(run_cli, wine):
    wine["grower"] = wine["grower"].map({"a": "[red]卫星", "b": "b\x1b[2J", "c": "c"})
    wine.iloc[:, [0, 1, -1]].to_csv("wine.csv", index=False)
    stdout = run_cli("evaluate", "wine.csv", *FAST_MODEL, "--reject", 0.6).stdout
    assert stdout.startswith("GaussianClassifier has a cross-validated accuracy of")
    titles = "Results by class", "Confusion matrix", "Error rate of accepted", "Misclassified"
    for expected in ("[red]卫星", "(rejected)", *titles):
        assert expected in stdout
    assert "\x1b" not in stdout


def test_group_option_prevents_leakage_between_folds(run_cli, rng):
    patients = np.arange(200) // 5
    frame = pd.DataFrame(rng.normal(size=(40, 4))[patients] + 0.01 * rng.normal(size=(200, 4)))
    frame = frame.add_prefix("x").assign(visit=patients, label=np.array(["u", "v"])[patients % 2])
    frame.to_csv("visits.csv", index=False)
    options = "evaluate", "visits.csv", "-k", 1, "--project", "none", "--json"
    assert run_cli(*options, "--ignore", "visit", "--group", "none").parse_json()["accuracy"] == 1
    grouped_result = run_cli(*options, "--group", "visit").parse_json()
    assert grouped_result["accuracy"] < 0.7
    assert "40 groups" in grouped_result["protocol"]
    frame[::2].to_csv("visits.csv", index=False)
    frame[1:20:2].to_csv("later.csv", index=False)
    assert "share 4 groups" in run_cli(*options, "--group", "visit", "--test", "later.csv").stderr


def test_test_set_overlap_is_reported(run_cli, wine):
    wine[::2].to_csv("train.csv", index=False)
    wine[::3].iloc[:, ::-1].to_csv("test.csv", index=False)
    result = run_cli("evaluate", "train.csv", "--test", "test.csv", *FAST_MODEL, "--json")
    assert result.parse_json()["n_overlapping"] == 30
    assert "30 of 60 test rows had an identical training row" in result.stderr


def test_image_report_shows_misclassified_image(run_cli, tmp_path):
    for i in range(24):
        directory = tmp_path / "shapes" / ("bar" if i % 2 or i == 4 else "block")
        directory.mkdir(parents=True, exist_ok=True)
        shape = np.pad(np.full((8 + i, (8 + i) * (1 + 3 * (i % 2))), 255, np.uint8), 4)
        Image.fromarray(shape).save(directory / f"{i}.png")
    options = "--features", "hu", "--project", "none", "-k", 3, "--report", "page.html", "--json"
    [error] = run_cli("evaluate", "shapes", *options).parse_json()["missed"]
    assert error["ids"] == {"path": "bar/4.png"}
    assert 'alt="bar/4.png"' in (tmp_path / "page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--folds 3 --holdout 0.2", "only one of --folds"),
        ("--holdout 30", "such as 0.3"),
        ("--test wine.csv --repeats 2", "--repeats"),
        ("--report wine.csv", "one of the inputs"),
        ("--report -", "cannot be written to standard output"),
        ("--report nowhere/page.html", "No such directory"),
    ],
)
def test_invalid_options_are_rejected_before_reading(run_cli, wine, options, message):
    result = run_cli("evaluate", "wine.csv", *options.split())
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr
    assert "Read 178" not in result.stderr
