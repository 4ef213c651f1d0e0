"""The command with --scheduler gives the same results as for the same rows in one file."""

import io

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from separa.cli import cluster as cluster_module
from separa.cli.app import run
from separa.io.model_file.persistence import read_model


@pytest.fixture
def run_cli(cluster, capsys, tmp_path, monkeypatch):
    """Return a function that runs a command line; @ expands to the directory and --scheduler."""
    monkeypatch.chdir(tmp_path)

    def run_command(line, expected_code=0):
        arguments = line.replace("@", f"parts --scheduler {cluster.scheduler.address}").split()
        exit_code, (out, err) = run(arguments), capsys.readouterr()
        assert exit_code == expected_code, err
        return " ".join(err.split()) if expected_code else out

    return run_command


@pytest.fixture
def rows(table, rng, tmp_path):
    """Write parts/ and all.parquet: ids, a category, missing values and one unlabeled row."""
    frame = table.frame()
    frame[table.names] += rng.normal(size=table.X.shape) / 3
    frame.insert(0, "sample_id", np.arange(150) + 10**17)
    frame["kind"] = np.where(table.X[:, 2] > 2, "wet", "dry")
    frame.loc[::9, "a"] = frame.loc[60, "label"] = None
    frame.to_parquet(tmp_path / "all.parquet")
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "_SUCCESS").touch()
    for index, part in {2: slice(30), 9: slice(0), 10: slice(30, 150)}.items():
        frame[part].to_parquet(tmp_path / "parts" / f"part.{index}.parquet", index=False)
    return frame


def assert_same_csv(actual, expected):
    assert_frame_equal(*(pd.read_csv(io.StringIO(text)) for text in (actual, expected)), atol=1e-7)


@pytest.mark.parametrize(
    "model",
    [
        "--classifier gaussian --project lda --select forward --max-features 3",
        "--project none -k 5 --scale range",
    ],
)
def test_fit_and_predict_match_local(run_cli, rows, model):
    run_cli(f"fit @ -o cluster.separa {model}")
    run_cli(f"fit all.parquet -o local.separa {model}")
    actual, expected = read_model("cluster.separa"), read_model("local.separa")
    assert (actual.schema, actual.class_sizes) == (expected.schema, expected.class_sizes)
    assert_same_csv(
        run_cli("predict cluster.separa @ --probabilities"),
        run_cli("predict local.separa all.parquet --probabilities"),
    )


def test_knn_density_matches_local(run_cli, rows):
    options = "-k 4 --ignore label"
    assert_same_csv(run_cli(f"density @ {options}"), run_cli(f"density all.parquet {options}"))


def test_default_is_rbf_and_project_at_matches_local(run_cli, rows):
    run_cli("fit @ -o model.separa")
    assert type(read_model("model.separa").model[-1]).__name__ == "RBFNetworkClassifier"
    actual = run_cli("project @ --method lda --at parts")
    assert_same_csv(actual, run_cli("project all.parquet --method lda --at all.parquet"))


def test_schema_uses_sample_and_model_uses_all_rows(run_cli, rng, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster_module, "_MAX_SAMPLE_ROWS", 200)
    monkeypatch.setattr(cluster_module, "_MAX_BATCH_VALUES", 1000)
    frame = pd.DataFrame(
        {"n": np.arange(900), "x": rng.normal(size=900), "label": np.arange(900) // 450}
    )
    frame.to_parquet(tmp_path / "parts", partition_cols=["label"], row_group_size=200)
    run_cli("fit @ -t label -o model.separa --classifier nearest-mean --project none --scale none")
    saved = read_model("model.separa")
    assert (saved.schema.features, saved.class_sizes) == (["x"], {"0": 450, "1": 450})
    assert saved.model[-1].means_[:, 0] == pytest.approx(frame.groupby("label")["x"].mean())


def test_invalid_input_is_reported(run_cli, rows, tmp_path):
    assert "any --classifier but auto" in run_cli("fit @ -o m --classifier auto", 1)
    assert "among DATA's files" in run_cli("fit @ -o parts/part.2.parquet", 1)
    rows.assign(b=np.inf)[:3].to_parquet(tmp_path / "parts" / "part.11.parquet")
    run_cli("fit all.parquet -o m --classifier gaussian --project none")
    assert "part.11.parquet" in run_cli("predict m @", 1)
    rows.drop(columns="b").to_parquet(tmp_path / "parts" / "part.11.parquet")
    assert "differ in their columns: 'b'" in run_cli("fit @ -o m", 1)
    (tmp_path / "parts" / "part.11.parquet").write_text("notes")
    assert "Parquet files and nothing else" in run_cli("fit @ -o m", 1)
