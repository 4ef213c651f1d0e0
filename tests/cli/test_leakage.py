"""The commands infer groups of rows and images and report them, unless --group none is given."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.base import clone

from separa import FisherSelector, LayeredSelector, SubsetSelector, separability

ONE_NN_MODEL = "-k", "1", "--project", "none"
SUBJECTS = np.arange(180) // 3


@pytest.fixture
def replicates(rng):
    X = rng.normal(size=(60, 8))[SUBJECTS] + 0.02 * rng.normal(size=(180, 8))
    return pd.DataFrame(X).add_prefix("x").assign(label=np.array(["ill", "well"])[SUBJECTS % 2])


@pytest.mark.parametrize("has_ids", [False, True])
def test_commands_group_replicates_unless_disabled(has_ids, run_cli, replicates):
    if has_ids:
        replicates.insert(0, "Probe", [f"{700 + row // 3}_{row % 3}" for row in range(180)])
    replicates.to_csv("table.csv", index=False)
    for command in (["evaluate", *ONE_NN_MODEL], ["fit", "-o", "model.separa"], ["select"]):
        notes = " ".join(run_cli(*command, "table.csv").stderr.split())
        assert notes.count("stay in one fold (60 groups). To split them, use --group none") == 1
    grouped = json.loads(run_cli("evaluate", "table.csv", *ONE_NN_MODEL, "--json").stdout)
    ungrouped = run_cli("evaluate", "table.csv", *ONE_NN_MODEL, "--json", "--group", "none")
    assert grouped["accuracy"] < 0.7 < 0.95 < json.loads(ungrouped.stdout)["accuracy"]
    assert "one fold" not in ungrouped.stderr


@pytest.mark.parametrize(
    "path_format",
    ["{label}/case{subject}/{copy}.png", "{label}/img{subject}_aug{copy}.png", "{label}/{row}.png"],
)
def test_images_of_one_subject_stay_in_one_fold(path_format, run_cli, rng):
    originals = rng.integers(20, 235, (40, 12, 12))
    for row in range(120):
        subject, copy = divmod(row, 3)
        name = path_format.format(label="ab"[subject % 2], subject=subject, copy=copy, row=row)
        (path := Path("images", name)).parent.mkdir(parents=True, exist_ok=True)
        pixels = originals[subject] + rng.integers(-9, 9, (12, 12))
        Image.fromarray(pixels.astype("u1")).save(path)
    result = json.loads(run_cli("evaluate", "images", *ONE_NN_MODEL, "--json").stdout)
    assert "over 40 groups" in result["protocol"]
    assert result["accuracy"] < 0.75
    ungrouped = run_cli("evaluate", "images", *ONE_NN_MODEL, "--json", "--group", "none")
    assert json.loads(ungrouped.stdout)["accuracy"] > 0.9


def test_subject_column_of_a_labels_file_groups_images(run_cli, rng):
    Path("images").mkdir()
    for row in range(48):
        Image.fromarray(rng.integers(0, 255, (12, 12)).astype("u1")).save(f"images/{row}.png")
    rows = np.arange(48)
    labels = {"file": [f"{row}.png" for row in rows], "Tier": rows // 3, "label": rows // 24}
    pd.DataFrame(labels).to_csv("labels.csv", index=False)
    result = run_cli("evaluate", "images", "--labels", "labels.csv", *ONE_NN_MODEL, "--json")
    assert "over 16 groups" in json.loads(result.stdout)["protocol"]


def test_perfectly_separating_column_is_reported(run_cli, rng):
    table = pd.DataFrame(rng.normal(size=(80, 3)), columns=list("abc"))
    table.assign(label=table["b"] > 0).to_csv("table.csv", index=False)
    assert (
        "Column 'b' alone separates all classes"
        in run_cli("evaluate", "table.csv", *ONE_NN_MODEL).stderr
    )


def test_selectors_group_near_duplicates_as_if_given(replicates):
    X, y = replicates.iloc[:, :-1], replicates["label"]
    compute_score = partial(separability, X, y, "knn", n_neighbors=1)
    assert (
        compute_score() == compute_score(groups=SUBJECTS) < 0.7 < 0.95 < compute_score(groups=False)
    )
    for selector in (SubsetSelector(criterion="knn"), LayeredSelector(), FisherSelector()):
        inferred, given = clone(selector).fit(X, y), clone(selector).fit(X, y, SUBJECTS)
        assert inferred.selected_.tolist() == given.selected_.tolist()
        assert np.max(getattr(inferred, "validation_scores_", []), initial=0) < 0.75
