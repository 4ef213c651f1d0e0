import json
import zipfile

import numpy as np
import pandas as pd
import pytest
from saved_models import DIRECTORIES, compute_outputs, fit_model, get_fitted_model, make_data
from sklearn.base import BaseEstimator, clone
from sklearn.decomposition import PCA as SklearnPCA
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import separa
from separa.io.model_file.persistence import MODEL_FORMAT_VERSION
from separa.io.model_file.serialization import IMAGE_KINDS, KINDS

X, y = make_data("arrays")


@pytest.fixture
def reload_model(tmp_path):
    def save_and_load(model):
        separa.save(model, tmp_path / "model")
        return separa.load(tmp_path / "model")

    return save_and_load


def assert_same_outputs(model, other, kind):
    expected = compute_outputs(model, kind)
    assert expected
    np.testing.assert_equal(compute_outputs(other, kind), expected)


def test_kinds_include_every_public_estimator():
    public = {name: getattr(separa, name) for name in separa.__all__}
    classes = {n for n, c in public.items() if isinstance(c, type) and issubclass(c, BaseEstimator)}
    assert classes <= set(KINDS)


GOLDEN_FILES = sorted(DIRECTORIES[1].glob("*.separa"))
GOLDEN_FILES += [DIRECTORIES[MODEL_FORMAT_VERSION] / f"{kind}.separa" for kind in KINDS]


@pytest.mark.parametrize("path", GOLDEN_FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_golden_file_reproduces_recorded_outputs(path):
    kind = path.stem
    assert path.exists(), "write it with: PYTHONPATH=tests python -m saved_models"
    model = separa.load(path)
    assert type(model).__name__ == kind
    outputs = compute_outputs(model, kind)
    recorded = json.loads(path.with_suffix(".json").read_text())
    assert recorded
    for name, expected in recorded.items():
        if outputs[name].dtype.kind == "f":
            np.testing.assert_allclose(outputs[name], expected, rtol=1e-5, atol=1e-8)
        else:
            assert outputs[name].tolist() == expected


def test_kinds_include_every_golden_file():
    paths = DIRECTORIES[1].parent.glob("format*/*.separa")
    assert {path.stem for path in paths} <= set(KINDS)


@pytest.mark.parametrize("kind", KINDS)
def test_round_trip_preserves_outputs_parameters_and_bytes(kind, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    separa.save(original := get_fitted_model(kind), first)
    model = separa.load(first)
    assert_same_outputs(original, model, kind)
    assert repr(model) == repr(original)
    separa.save(model, second)
    assert first.read_bytes() == second.read_bytes()
    assert_same_outputs(original, clone(model).fit(*make_data(kind)), kind)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", sorted(set(KINDS) - IMAGE_KINDS))
def test_round_trip_supports_degenerate_training_data(kind, reload_model):
    data, labels = make_data(kind)
    table = pd.DataFrame(data).iloc[np.r_[:24, :6]].reset_index(drop=True)
    labels = labels[np.r_[:24, :6]]
    table.iloc[:, 0] = 2.0 * np.unique(labels, return_inverse=True)[1]  # separates perfectly
    table.iloc[:, 2] = 7.0
    model = fit_model(kind, table if hasattr(data, "columns") else table.to_numpy(), labels)
    assert_same_outputs(model, reload_model(model), kind)


@pytest.mark.parametrize(
    "classes",
    [
        np.array(["NA", "01", "None"]),
        np.array(["a\0", "\udc80", "=1"], dtype=object),
        np.array([-1, 0, 2**62]),
        np.array([1, 2, 3], np.uint8),
        np.array([1.0, 2.0, 3.0], np.float32),
        np.array([True, False, True]),
        np.array([b"a", b"b", b"c"]),
    ],
    ids=lambda classes: str(classes.dtype),
)
def test_round_trip_preserves_label_dtype_and_values(classes, reload_model):
    model = separa.KNNClassifier(1).fit(X, np.resize(classes, len(X)))
    predictions = reload_model(model).predict(X)
    assert predictions.dtype == classes.dtype
    assert predictions.tolist() == np.resize(classes, len(X)).tolist()


@pytest.mark.parametrize(
    "parameters",
    [
        {"priors": {0: 0.5, np.int64(1): 0.25, 2: np.float32(0.25)}},
        {"priors": pd.Series([5, 1, 1], index=[2, 0, 1])},
        {"priors": (1, 2, 3), "costs": [[0, 1, 1], [9, 0, 1], [1, 1, 0]]},
        {"costs": pd.DataFrame(1 - np.eye(3)), "reject_label": -1, "reject_threshold": 0.9},
        {"metric": "minkowski", "p": np.inf, "n_neighbors": np.int64(4)},
    ],
)
def test_round_trip_preserves_parameters(parameters, reload_model):
    model = separa.KNNClassifier(9).set_params(**parameters).fit(X, np.arange(len(X)) % 3)
    assert_same_outputs(model, reload_model(model), "arrays")


def test_round_trip_preserves_random_state(reload_model):
    model = separa.CMeans(3, random_state=np.random.RandomState(3)).fit(X)
    model.random_state.normal()
    expected = reload_model(model).random_state.normal(size=3)
    np.testing.assert_array_equal(model.random_state.normal(size=3), expected)


def test_round_trip_supports_nested_pipeline_with_frames_and_passthrough(reload_model):
    frame = pd.DataFrame(X.astype(np.float32), columns=list("abcd"))
    inner = make_pipeline(MinMaxScaler((-1, 1)), "passthrough", separa.PCA(2))
    model = Pipeline([("first", inner), ("last", separa.KNNClassifier(3))])
    model.set_output(transform="pandas").fit(frame, y)
    loaded = reload_model(model)
    pd.testing.assert_frame_equal(loaded[:-1].transform(frame), model[:-1].transform(frame))
    np.testing.assert_array_equal(loaded.predict_proba(frame), model.predict_proba(frame))
    with pytest.raises(ValueError, match="feature names"):
        loaded.predict(frame[list("dcba")])


def test_round_trip_supports_scaler_without_statistics(reload_model):
    scaler = StandardScaler(with_mean=False, with_std=False).fit(X)
    np.testing.assert_array_equal(reload_model(scaler).transform(X), X)


class Subclass(separa.KNNClassifier):
    pass


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (make_pipeline(StandardScaler(), LogisticRegression()), "sklearn LogisticRegression"),
        (SklearnPCA(2), "sklearn PCA"),
        (Subclass(1), "Subclass"),
        (separa.SubsetSelector(1, criterion=lambda X, y: X.var()), "criterion, a function"),
    ],
)
def test_save_names_unsupported_object_and_keeps_existing_file(model, message, tmp_path):
    (tmp_path / "model").write_text("old")
    with pytest.raises(TypeError, match=message):
        separa.save(model.fit(X, y), tmp_path / "model")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("model", [separa.LDA(), StandardScaler(), make_pipeline(separa.PCA())])
def test_save_rejects_unfitted_model(model, tmp_path):
    with pytest.raises(ValueError, match="not fitted"):
        separa.save(model, tmp_path / "model")


def test_save_reports_swapped_arguments(tmp_path):
    with pytest.raises(TypeError, match=r"save\(model, path\)"):
        separa.save(tmp_path / "model", separa.PCA().fit(X))


def test_save_rejects_invalid_fitted_state(tmp_path):
    model = separa.PCA().fit(X)
    model.mean_[0] = np.nan
    with pytest.raises(ValueError, match="would not load: PCA's mean_"):
        separa.save(model, tmp_path / "model")


def test_model_file_holds_json_and_non_object_arrays(tmp_path):
    separa.save(get_fitted_model("Pipeline"), tmp_path / "model")
    with zipfile.ZipFile(tmp_path / "model") as archive:
        document, *arrays = archive.namelist()
        assert json.loads(archive.read(document))["format"] == 2
        assert all(np.load(archive.open(name)).dtype != object for name in arrays)
