"""Labeled cost matrices, StringDType labels, numeric column names and pandas output."""

import numpy as np
import pandas as pd
import pytest
from numpy.dtypes import StringDType
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.base import clone, is_classifier
from sklearn.pipeline import make_pipeline
from sklearn.utils import get_tags

import separa
from separa import LDA, GaussianClassifier, KNNClassifier
from separa.workflow.edited_classifier import EditedClassifier

CLASS_INDICES = np.arange(60) % 3
X = np.random.default_rng(0).normal(size=(60, 4)) + 3 * np.eye(4)[CLASS_INDICES]
y = np.array(["ash", "birch", "cedar"], dtype=object)[CLASS_INDICES]

PUBLIC_CLASSES = [cls for name in separa.__all__ if isinstance(cls := getattr(separa, name), type)]
# Recognizer and TableEncoder have their own column matching, and their own tests.
ESTIMATORS = [
    cls()
    for cls in PUBLIC_CLASSES
    if get_tags(cls()).input_tags.two_d_array
    and cls not in (separa.Recognizer, separa.TableEncoder)
] + [EditedClassifier(separa.WilsonEditor(), KNNClassifier(3))]
METHODS = ("predict_proba", "transform", "score_samples", "kneighbors")
PREDICTORS = [model for model in ESTIMATORS if any(hasattr(model, name) for name in METHODS)]


def parametrize_estimators(estimators):
    return pytest.mark.parametrize("model", estimators, ids=lambda model: type(model).__name__)


def fit_clone(model, X, y):
    model = clone(model)
    if "random_state" in model.get_params():
        model.set_params(random_state=0)
    return model.fit(X, y)


def compute_output(model, X):
    if hasattr(model, "sample_indices_") and not is_classifier(model):
        return model.sample_indices_
    return np.asarray(getattr(model, next(name for name in METHODS if hasattr(model, name)))(X))


@pytest.mark.parametrize(
    ("index", "columns"),
    [
        (["ash", "brich", "cedar"], ["ash", "birch", "cedar"]),
        (["ash", "birch", "cedar"], ["Cedar", "Birch", "Ash"]),
        (["ash", "ash", "cedar"], ["ash", "birch", "cedar"]),
        (None, ["cedar", "birch", "ash"]),
    ],
)
def test_cost_frame_with_unknown_labels_raises(index, columns):
    with pytest.raises(ValueError, match=r"costs.*\['ash', 'birch', 'cedar'\]"):
        GaussianClassifier(costs=pd.DataFrame(1 - np.eye(3), index, columns)).fit(X, y)


def test_unlabeled_cost_frame_is_positional_unless_ambiguous():
    costs = np.array([[0, 1, 1], [900, 0, 900], [1, 1, 0]])
    model = GaussianClassifier(costs=pd.DataFrame(costs))
    expected = GaussianClassifier(costs=costs).fit(X, y).predict(X)
    assert_array_equal(model.fit(X, y).predict(X), expected)
    with pytest.raises(ValueError, match=r"costs.*\[1, 2, 3\]"):
        model.fit(X, CLASS_INDICES + 1)


@parametrize_estimators([*ESTIMATORS, separa.Recognizer(max_models=1)])
def test_string_dtype_labels_equal_object_labels(model, tmp_path):
    labels = y.astype(StringDType())
    actual, expected = fit_clone(model, X, labels), fit_clone(model, X, y)
    separa.save(actual, tmp_path / "model")
    assert_allclose(compute_output(separa.load(tmp_path / "model"), X), compute_output(expected, X))
    if hasattr(model, "score"):
        assert actual.score(X, labels) == expected.score(X, y)


def test_string_dtype_labels_in_evaluation():
    labels, groups = y.astype(StringDType()), np.arange(60) // 2
    expected = separa.evaluate(GaussianClassifier(), X, y, groups=groups.astype(str)).accuracy
    groups = groups.astype(StringDType())
    assert separa.evaluate(GaussianClassifier(), X, labels, groups=groups).accuracy == expected
    assert separa.compare([GaussianClassifier()], X, y, test=(X + 0.1, labels)).table.accuracy.all()
    assert separa.separability(X, labels) == separa.separability(X, y)


@pytest.mark.parametrize("missing", [None, np.nan])
def test_missing_string_dtype_label_raises(missing):
    labels = np.array([*y[1:], missing], StringDType(na_object=missing))
    with pytest.raises(ValueError, match="without a label"):
        GaussianClassifier().fit(X, labels)


@parametrize_estimators(ESTIMATORS)
def test_pandas_transform_output_changes_no_result(model):
    expected = compute_output(fit_clone(model, X, y), X)
    with config_context(transform_output="pandas"):
        assert_allclose(compute_output(fit_clone(model, X, y), X), expected)


def test_pipeline_under_pandas_transform_output(tmp_path):
    model = make_pipeline(separa.FisherSelector(3), LDA(), KNNClassifier(3))
    expected = separa.evaluate(model, X, y).accuracy, model.fit(X, y).predict_proba(X)
    with config_context(transform_output="pandas"):
        assert separa.evaluate(model, X, y).accuracy == expected[0]
        separa.save(model.fit(X, y), tmp_path / "model")
    assert_allclose(separa.load(tmp_path / "model").predict_proba(X), expected[1])


@parametrize_estimators(PREDICTORS)
@pytest.mark.parametrize("columns", [None, [1800.25, 1700, 950.5, 4]])
@pytest.mark.filterwarnings("error")
def test_reordered_numeric_columns_are_matched_by_name(model, columns):
    frame = pd.DataFrame(X, columns=columns)
    model = fit_clone(model, frame, y)
    assert_allclose(compute_output(model, frame.iloc[:, ::-1]), compute_output(model, frame))


@pytest.mark.parametrize(
    "columns",
    [
        [3, 1, 0, 2],
        [400, 410, 420, 430],
        pd.date_range("2020-01-01", periods=4),
        pd.MultiIndex.from_product([["left", "right"], ["area", "width"]]),
    ],
)
def test_non_string_column_names_survive_save_and_load(columns, tmp_path):
    frame = pd.DataFrame(X, columns=columns)
    separa.save(GaussianClassifier().fit(frame, y), tmp_path / "model")
    actual = separa.load(tmp_path / "model").predict_proba(frame.iloc[:, [1, 2, 3, 0]])
    assert_allclose(actual, GaussianClassifier().fit(X, y).predict_proba(X))


def test_numeric_columns_match_numerically_equal_strings():
    model = GaussianClassifier().fit(pd.DataFrame(X, columns=["1.50", "2", "3e0", "4.0"]), y)
    actual = model.predict_proba(pd.DataFrame(X[:, ::-1], columns=[4, 3, 2, 1.5]))
    assert_allclose(actual, GaussianClassifier().fit(X, y).predict_proba(X))


def test_other_numeric_columns_raise():
    model = GaussianClassifier().fit(pd.DataFrame(X, columns=[400, 410, 420, 430]), y)
    with pytest.raises(ValueError, match=r"(?s)unseen at fit time.*440.*missing.*400"):
        model.predict(pd.DataFrame(X, columns=[410, 420, 430, 440]))


def test_reordered_column_indices_raise_for_a_model_without_names(tmp_path):
    frame = pd.DataFrame(X)
    separa.save(GaussianClassifier().fit(frame, y), tmp_path / "model")
    for model in (separa.load(tmp_path / "model"), GaussianClassifier().fit(frame, y).fit(X, y)):
        assert_array_equal(model.predict(frame), model.predict(X))
        with pytest.raises(ValueError, match="sort_index"):
            model.predict(frame.iloc[:, ::-1])
