import json
import shlex

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from separa.workflow.pipeline_builder import SELECTORS

SELECT_WINE = "select", "wine.csv", "--target", "grower"


def test_output_has_names_search_path_and_reasons(run_cli, wine):
    wine.assign(duplicate=wine["flavanoids"] * 2).to_csv("wine.csv", index=False)
    stdout = run_cli(*SELECT_WINE, "--method", "forward", "-n", 5).stdout
    assert "Kept 5 of 14 features" in stdout
    assert "9.78649" in stdout
    assert "redundant with flavanoids (similarity 1.00)" in stdout


@pytest.mark.parametrize("method", SELECTORS)
def test_every_method_gives_json_and_text(run_cli, wine, method):
    arguments = *SELECT_WINE, "--method", method, "--max-features", 3
    result = run_cli(*arguments, "--json").parse_json()
    assert 1 <= len(result["selected"]) <= 3
    assert {feature["feature"] for feature in result["features"]} == set(wine) - {"grower"}
    assert all(name in run_cli(*arguments).stdout for name in result["selected"][:1])


def test_criterion_include_and_exclude_imply_forward_search(run_cli, wine):
    options = "--criterion", "knn", "--include", "ash", "--exclude", "flavanoids"
    result = run_cli(*SELECT_WINE, *options, "--json").parse_json()
    assert result["path"][0]["feature"] == "ash"
    assert "flavanoids" not in result["selected"]
    assert "k-NN" in result["score_name"]


def test_include_expands_categorical_column(run_cli, wine):
    wine.assign(cork=np.array(["oak", "wax", "tin"])[np.arange(178) % 3]).to_csv("wine.csv")
    selected = run_cli(*SELECT_WINE, "--include", "cork", "-n", 4, "--json").parse_json()[
        "selected"
    ]
    assert selected[:3] == ["cork=oak", "cork=tin", "cork=wax"]
    assert "the nearest is 'ash'" in run_cli(*SELECT_WINE, "--include", "ashe").stderr


def test_suggested_options_are_accepted_by_fit(run_cli, wine):
    result = run_cli(*SELECT_WINE, "--criterion", "j5", "--include", "ash", "-n", 2, "--json")
    options = shlex.split(result.stderr.rpartition("separa evaluate ")[2])
    assert run_cli("fit", *options, "--classifier", "knn", "-o", "model").exit_code == 0
    wine[result.parse_json()["selected"]].to_csv("two.csv", index=False)
    assert len(run_cli("predict", "model", "two.csv").parse_csv()) == 178


def test_selection_on_noise_warns(run_cli, wine):
    assert "may be noise" not in run_cli(*SELECT_WINE).stderr
    wine.assign(grower=np.array(["a", "b"])[np.arange(178) % 2]).to_csv("wine.csv", index=False)
    assert "may be noise" in run_cli(*SELECT_WINE).stderr


def test_reduced_table_keeps_ids_groups_missing_values_and_categories(run_cli, wine):
    frame = wine[["ash", "flavanoids", "grower"]].assign(
        bottle=[f"{i:04}" for i in range(178)], cellar=np.arange(178) % 9
    )
    frame["cork"] = np.where(frame["grower"] == "a", "oak", "=plastic")
    frame.loc[3, "flavanoids"] = np.nan
    frame.to_csv("wine.csv", index=False)
    options = "--id", "bottle", "--group", "cellar", "--method", "fisher", "-n", 2
    table = run_cli(*SELECT_WINE, *options, "-o", "-").parse_csv()
    assert table.columns.tolist() == ["bottle", "cellar", "flavanoids", "cork", "grower"]
    assert table.iloc[3].tolist() == ["0003", "3", "", "oak", "a"]
    assert table["cork"].iloc[-1] == "'=plastic"


def test_stability_appears_in_json_text_and_report(run_cli, wine, tmp_path):
    options = "--method", "fisher", "-n", 3, "--stability", "--resamples", 5
    result = run_cli(*SELECT_WINE, *options, "--json", "--report", "page.html").parse_json()
    frequencies = {feature["feature"]: feature["stability"] for feature in result["features"]}
    assert (frequencies["flavanoids"], frequencies["ash"]) == (1, 0)
    assert "flavanoids" in (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "100%" in run_cli(*SELECT_WINE, *options).stdout


def test_select_on_images_writes_pixel_columns(run_cli, tmp_path, rng):
    for i in range(12):
        directory = tmp_path / "images" / "ab"[i % 2]
        directory.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 50, (4, 4), np.uint8)
        pixels[1, 2] += 200 * (i % 2)
        Image.fromarray(pixels).save(directory / f"{i}.png")
    assert run_cli("select", "images", "-o", "small.csv").exit_code == 0
    assert pd.read_csv("small.csv").columns.tolist() == ["path", "pixel_1_2", "class"]


def test_infinite_score_gives_strict_json(run_cli, wine):
    wine.assign(leak=(wine["grower"] == "a") * 2.5).to_csv("wine.csv", index=False)
    result = json.loads(run_cli(*SELECT_WINE, "--json").stdout, parse_constant=pytest.fail)
    assert result["selected"][0] == "leak"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("-o", "wine.csv"), "one of the inputs"),
        (("-o", "same", "--report", "same"), "the same file"),
        (("-n", 14), "is too many: X has"),
        (("-n", 2, "--max-features", 2), "not both"),
        (("--method", "fcbf", "--criterion", "j2"), "does not apply"),
        (("--method", "branch-and-bound", "--criterion", "knn"), "'knn' is not monotone"),
        (("--method", "fcbf", "--set", "threshold=1", "-o", "out.csv"), "no table to write"),
    ],
)
def test_invalid_options_write_nothing(run_cli, wine, tmp_path, options, message):
    before = (tmp_path / "wine.csv").read_bytes()
    result = run_cli(*SELECT_WINE, *options)
    assert result.exit_code == 1
    assert message in result.stderr
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]
