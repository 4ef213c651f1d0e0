"""One small model of every kind, and the golden files that keep each format readable.

    PYTHONPATH=tests python -m saved_models

writes the files that are missing. Never rewrite a file of a released format.
"""

from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import RobustScaler, StandardScaler

import separa
from separa.io.model_file.persistence import MODEL_FORMAT_VERSION
from separa.io.model_file.serialization import IMAGE_KINDS, resolve_model_class

DIRECTORIES = {number: Path(__file__).with_name(f"format{number}") for number in (1, 2)}
CURRENT_DIRECTORY = DIRECTORIES[MODEL_FORMAT_VERSION]

_TABLE_KINDS = {"TableEncoder", "SelectedColumns", "Recognizer", "Pipeline"}
_METHODS = ("predict", "predict_proba", "transform", "score_samples", "kneighbors")


def make_data(kind, n_rows=24, phase=0.0):
    """Return input for a kind, and labels. A formula is used, since random streams may change."""
    y_encoded = np.arange(n_rows) % 3
    labels = np.array(["ash", "01", "榆"], dtype=object)[y_encoded]
    if kind in IMAGE_KINDS:
        y, x = np.ogrid[-4:5, -5:5]
        shapes = [(x - y / 3) ** 2 / (4 + i + phase) + y**2 / 5 < 1 for i in range(n_rows)]
        return np.array(shapes, np.uint8) * 255, labels
    noise = np.sin(np.outer(np.arange(1, n_rows + 1) ** 2, [0.7, 1.9, 3.1, 4.3]) + phase)
    X = noise + np.outer(y_encoded, [1.5, 0, -1, 0]) + np.outer(y_encoded == 1, [0, 2, 0, 0])
    if kind not in _TABLE_KINDS:
        return X, labels
    table = pd.DataFrame(X, columns=list("abcd"))
    table.loc[1, "b"] = np.nan
    return table.assign(bark=np.array(["rough", "smooth", "flaky", "rough"])[y_encoded]), labels


def _make_estimator(kind):
    factories = {
        "Pipeline": lambda cls: make_pipeline(
            separa.TableEncoder(), StandardScaler(), separa.SULPP(2), separa.KNNClassifier()
        ),
        "EditedClassifier": lambda cls: cls(separa.WilsonEditor(), separa.KNNClassifier(1)),
        "SelectedColumns": lambda cls: cls(separa.FisherSelector(3), scaler=RobustScaler()),
        "NearestNeighbors": lambda cls: cls(2, metric="mahalanobis"),
        "KNNClassifier": lambda cls: cls(priors={"ash": 2, "01": 1, "榆": 1}, reject_label="?"),
        "GaussianClassifier": lambda cls: cls(boundary="quadratic", costs=1 - np.eye(3)),
        "CMeans": lambda cls: cls(3),
    }
    model = factories.get(kind, lambda cls: cls())(resolve_model_class(kind))
    if "random_state" in model.get_params():
        model.set_params(random_state=0)
    return model


def fit_model(kind, X, y):
    return _make_estimator(kind).fit(X, y)


@cache
def get_fitted_model(kind):
    return fit_model(kind, *make_data(kind))


def compute_outputs(model, kind):
    """Return the result of each of the model's methods on a few new samples, by name."""
    queries = make_data(kind, 4, phase=0.5)[0]
    outputs = {name: getattr(model, name)(queries) for name in _METHODS if hasattr(model, name)}
    if hasattr(model, "sample_indices_"):
        outputs["sample_indices_"] = model.sample_indices_
    return {name: np.asarray(output) for name, output in outputs.items()}
