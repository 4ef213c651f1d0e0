import io
from pathlib import Path
from typing import get_args

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import separa
from separa._engine.distances.metrics import DISTANCE_METRICS
from separa.cli import model_options
from separa.cli.demo import draw_shapes
from separa.workflow import pipeline_builder

FIT = ("fit", "wine.csv", "--target", "grower", "-o", "model")
KNN = (*FIT, "--classifier", "knn")


@pytest.fixture
def held_out(wine, tmp_path):
    """Keep two thirds in wine.csv, and write the rest to new.csv without labels."""
    wine.drop(wine.index[::3]).to_csv(tmp_path / "wine.csv", index=False)
    wine[::3].drop(columns="grower").to_csv(tmp_path / "new.csv", index=False)
    return wine[::3].reset_index(drop=True)


def compute_accuracy(run_cli, held_out):
    return (run_cli("predict", "model", "new.csv").parse_csv().prediction == held_out.grower).mean()


def get_step_methods(result):
    return [step["method"] for step in result.parse_json()["steps"]]


def test_default_model_is_recognizer(run_cli, held_out):
    assert get_step_methods(run_cli(*FIT, "--json")) == ["Recognizer"]
    assert compute_accuracy(run_cli, held_out) > 0.93


def test_fixed_pipeline_matches_library(run_cli, wine, held_out):
    assert run_cli(*KNN).exit_code == 0
    training = wine.drop(wine.index[::3])
    pipeline = make_pipeline(StandardScaler(), separa.SULPP(), separa.KNNClassifier())
    pipeline.fit(training.iloc[:, :-1], training.grower)
    table = run_cli("predict", "model", "new.csv", "--probabilities").parse_csv()
    assert list(table) == ["prediction", "probability_a", "probability_b", "probability_c"]
    assert table.prediction.tolist() == pipeline.predict(held_out.iloc[:, :-1]).tolist()
    np.testing.assert_allclose(
        table.iloc[:, 1:].astype(float), pipeline.predict_proba(held_out.iloc[:, :-1])
    )


@pytest.mark.parametrize(
    "options",
    [
        *(f"--classifier {name}" for name in pipeline_builder.CLASSIFIERS),
        *(f"--project {name}" for name in get_args(model_options.OptionalProjectionName)),
        *(f"--metric {name}" for name in DISTANCE_METRICS if name != "hamming"),
        *(f"--edit {name} --project lda" for name in pipeline_builder.EDITORS),
        *(f"--select {name} --max-features 5 -k 3" for name in pipeline_builder.SELECTORS),
        *(f"--scale {name} -k 3" for name in pipeline_builder.SCALERS),
    ],
)
def test_every_method_predicts_after_saving(options, run_cli, held_out):
    fitted = run_cli(*FIT, *options.split())
    assert fitted.exit_code == 0, fitted.stderr
    assert run_cli("info", "model").exit_code == 0
    assert compute_accuracy(run_cli, held_out) > 0.8


@pytest.mark.parametrize(
    ("choices", "registry"),
    [
        (model_options.FeatureExtractorName, pipeline_builder.FEATURE_EXTRACTORS),
        (model_options.ScalerName, [*pipeline_builder.SCALERS, "none"]),
        (model_options.SelectorName, pipeline_builder.SELECTORS),
        (model_options.ProjectionName, pipeline_builder.PROJECTIONS),
        (model_options.EditorName, pipeline_builder.EDITORS),
        (model_options.ClassifierName, pipeline_builder.CLASSIFIERS),
        (model_options.DensityEstimatorName, pipeline_builder.DENSITY_ESTIMATORS),
    ],
)
def test_option_choices_match_registries(choices, registry):
    assert set(get_args(choices)) == set(registry)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--project lda", ["LDA", "KNNClassifier"]),
        ("--classifier parzen", ["SULPP", "ParzenClassifier"]),
        ("--metric manhattan", ["KNNClassifier"]),
        ("--edit hart", ["SULPP", "HartCondenser", "KNNClassifier"]),
        ("--metric manhattan --project pca", ["PCA", "KNNClassifier"]),
    ],
)
def test_default_steps_depend_on_given_options(options, expected, run_cli, wine):
    steps = get_step_methods(run_cli(*FIT, *options.split(), "--json"))
    assert steps == ["TableEncoder", "StandardScaler", *expected]


def test_hamming_metric_disables_scaling(run_cli):
    Path("bits.csv").write_text("u,v,w,class\n" + "0,0,1,a\n0,1,1,a\n1,1,0,b\n1,0,0,b\n" * 3)
    run_cli("fit", "bits.csv", "-o", "model", "--metric", "hamming")
    assert "".join(run_cli("predict", "model", "bits.csv").parse_csv().prediction) == "aabb" * 3


def test_set_option_sets_step_parameters(run_cli, wine):
    run_cli(*KNN, "--set", "weights=distance", "--set", "project.n_neighbors=7", "--components", 3)
    model = separa.load("model")
    assert model["classifier"].weights == "distance"
    assert (model["project"].n_neighbors, model["project"].n_components_) == (7, 3)


@pytest.mark.parametrize("options", ["-k 3 --select forward", "-k 3", "--select fisher", ""])
def test_model_with_selection_requires_only_selected_columns(options, run_cli, held_out):
    columns = run_cli(*FIT, "--max-features", 3, *options.split(), "--json").parse_json()["columns"]
    assert 1 <= len(columns) <= 3
    expected = run_cli("predict", "model", "new.csv").parse_csv().prediction.tolist()
    held_out[columns[::-1]].to_csv("few.csv", index=False)
    assert run_cli("predict", "model", "few.csv").parse_csv().prediction.tolist() == expected
    assert separa.load("model").predict(held_out[columns]).tolist() == expected


def test_selected_columns_match_by_index_without_header(run_cli, wine):
    wine.to_csv("headerless.csv", index=False, header=False)
    wine.iloc[:, :-1].to_csv("new.csv", index=False, header=False)
    run_cli("fit", "headerless.csv", "-t", "last", "-o", "model", "--max-features", 4, "-k", 1)
    assert compute_accuracy(run_cli, wine) == 1


def test_predict_matches_columns_by_name_and_copies_ids(run_cli, wine):
    with_ids = wine.assign(cask=[f"00{i}" for i in range(len(wine))])
    with_ids.to_csv("wine.csv", index=False)
    run_cli(*FIT, "--id", "cask", "-k", 1)
    with_ids.iloc[::-1, ::-1].assign(extra=1).to_csv("new.csv", index=False, sep=";", decimal=",")
    result = run_cli("predict", "model", "new.csv")
    expected = with_ids[["cask", "grower"]][::-1].to_numpy().tolist()
    assert result.parse_csv().to_numpy().tolist() == expected
    assert "178 of 178" in result.stderr


def test_predict_concatenates_batches(run_cli, wine):
    run_cli(*FIT, "-k", 1)
    pd.concat([wine] * 1500).to_csv("many.csv", index=False)
    assert run_cli("predict", "model", "many.csv", "-o", "out.csv").stdout == ""
    assert "".join(pd.read_csv("out.csv").prediction) == "".join(wine.grower) * 1500


def test_predict_reads_standard_input(run_cli, wine, monkeypatch):
    run_cli(*FIT, "-k", 1)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(Path("wine.csv").read_bytes())))
    assert run_cli("predict", "model", "-").parse_csv().prediction.tolist() == wine.grower.tolist()


@pytest.mark.parametrize("command", ["fit", "predict"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], "x:1"),
        (["--priors", "x:1=0.1, y,2=0.9"], "y,2"),
        (["--costs", "y,2:x:1=3"], "y,2"),
        (["--costs", "x:1:y,2=3"], "x:1"),
        (["--reject", 0.7], "rejected"),
        (["--reject", 0.7, "--reject-label", "?"], "?"),
        (["--reject", 0.6], "x:1"),
    ],
)
def test_decision_options_apply_in_fit_and_predict(command, options, expected, run_cli):
    rows = [(0.1, "x:1"), (0.2, "x:1"), (0.3, "y,2"), (7.5, "y,2"), (8.1, "y,2"), (9.9, "x:1")]
    pd.DataFrame(rows, columns=["size", "class"]).to_csv("data.csv", index=False)
    Path("new.csv").write_text("size\n0.2\n")
    fit_options, predict_options = (options, []) if command == "fit" else ([], options)
    run_cli("fit", "data.csv", "-o", "model", "-k", 3, "--project", "none", *fit_options)
    assert run_cli(
        "predict", "model", "new.csv", *predict_options
    ).parse_csv().prediction.tolist() == [expected]


def test_rce_predictions_have_status_column(run_cli):
    Path("data.csv").write_text("size,class\n0.5,a\n0.7,a\n3.5,b\n3.6,b\n")
    Path("new.csv").write_text("size\n0.6\n90.5\n")
    run_cli("fit", "data.csv", "-o", "model", "--classifier", "rce", "--project", "none")
    table = run_cli("predict", "model", "new.csv", "--reject-label", "?").parse_csv()
    assert table.to_numpy().tolist() == [["a", "sure"], ["?", "uncovered"]]


@pytest.mark.parametrize("options", [[], ["-k", 3], ["--classifier", "parzen"]])
def test_fit_prints_no_accuracy(options, run_cli, wine):
    text, json_result = run_cli(*FIT, *options), run_cli(*FIT, *options, "--json")
    assert "%" not in text.stdout + text.stderr + json_result.stdout
    assert "separa evaluate" in text.stderr
    assert json_result.parse_json() == run_cli("info", "model", "--json").parse_json()
    assert json_result.parse_json()["class_sizes"] == {"a": 59, "b": 71, "c": 48}


def test_model_file_is_deterministic(run_cli, wine):
    run_cli(*FIT)
    first = Path("model").read_bytes()
    run_cli(*FIT)
    assert Path("model").read_bytes() == first


@pytest.mark.parametrize("as_frame", [True, False])
def test_predict_accepts_model_saved_from_python(as_frame, run_cli, wine):
    X = wine.drop(columns="grower")
    model = separa.KNNClassifier(1).fit(X if as_frame else X.to_numpy(), wine.grower)
    separa.save(model, "model")
    X.to_csv("new.csv", index=False)
    assert compute_accuracy(run_cli, wine) == 1
    assert run_cli("info", "model", "--json").parse_json()["classes"] == ["a", "b", "c"]
    X.loc[4, "ash"] = np.nan
    X.to_csv("new.csv", index=False)
    assert "Row 6, column" in run_cli("predict", "model", "new.csv").stderr


@pytest.mark.parametrize(("features", "min_accuracy"), [("hu", 0.85), ("pixels", 0.2)])
def test_predict_reads_image_directories_and_files(features, min_accuracy, run_cli):
    images, names = draw_shapes(16)
    Path("flat").mkdir()
    for i, (image, name) in enumerate(zip(images, names, strict=True)):
        Path("shapes", name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"shapes/{name}/{i:02}.png" if i % 4 else f"flat/{i:02}.png")
    run_cli("fit", "shapes", "-o", "model", "--features", features, "-k", 1)
    nested = run_cli("predict", "model", "shapes").parse_csv()
    assert nested.path.tolist() == sorted(nested.path)
    assert nested.prediction.tolist() == [Path(path).parent.name for path in nested.path]
    flat = run_cli("predict", "model", "flat").parse_csv()
    assert [Path(path).name for path in flat.path] == [f"{i:02}.png" for i in range(0, 80, 4)]
    assert (flat.prediction == names[::4]).mean() >= min_accuracy
    by_path = run_cli("predict", "model", "flat/76.png", "flat/00.png").parse_csv()
    assert by_path.path.tolist() == ["flat/76.png", "flat/00.png"]
    assert by_path.prediction.tolist() == flat.prediction[[19, 0]].tolist()
    result = run_cli("predict", "model", "flat/00.png", "shapes")
    assert "'shapes' is not an image file" in result.stderr


def test_predict_reports_unseen_categories(run_cli, wine):
    wine.assign(cask=["oak", "steel"] * 89).to_csv("wine.csv", index=False)
    wine.assign(cask=["Oak", "clay"] * 89).to_csv("new.csv", index=False)
    run_cli("fit", "wine.csv", "-t", "grower", "--classifier", "nearest-mean", "-o", "m")
    assert "'cask' has unseen categories 'clay'; they" in run_cli("predict", "m", "new.csv").stderr
