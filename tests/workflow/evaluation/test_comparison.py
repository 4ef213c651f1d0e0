import json

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.datasets import load_wine
from sklearn.naive_bayes import CategoricalNB, GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Binarizer, StandardScaler

from oracles.evaluation import ColumnClassifier, SpyClassifier
from separa import LDA, PCA, GaussianClassifier, compare, evaluate

X, y = load_wine(return_X_y=True)
SCALED_KNN = make_pipeline(StandardScaler(), KNeighborsClassifier())


def test_compare_shares_splits_without_seed():
    first, second = [], []
    compare(
        [SpyClassifier(first), SpyClassifier(second)],
        np.arange(40)[:, None],
        np.arange(40) % 2,
        random_state=None,
    )
    assert len(first) == 5
    assert first == second


def test_compare_results_match_evaluate():
    models = {"raw": KNeighborsClassifier(), "scaled": SCALED_KNN, "gaussian": GaussianClassifier()}
    result = compare(models, X, y, repeats=2)
    for name, model in models.items():
        expected = evaluate(model, X, y, repeats=2)
        assert result[name].accuracy_interval == expected.accuracy_interval
        assert result.table.loc[name, "difference"] == pytest.approx(
            expected.accuracy - result[result.best].accuracy
        )
    assert result.table["accuracy"].is_monotonic_decreasing
    assert result.table.index[result.table["clearly_worse"]].tolist() == ["raw"]
    assert (result.table[["fit_seconds", "predict_seconds"]] > 0).all(axis=None)
    assert "optimistically biased" in str(result)


def test_paired_difference_significant_despite_overlapping_intervals():
    labels = np.arange(400) % 2
    predictions = np.c_[
        labels ^ (np.arange(400) < 100), labels ^ (np.arange(400) < 120), range(400)
    ]
    result = compare({"a": ColumnClassifier(0), "b": ColumnClassifier(1)}, predictions, labels)
    difference, (low, high) = result.difference("a", "b")
    assert result["b"].accuracy_interval[1] > result["a"].accuracy
    assert 0 < low < difference == pytest.approx(0.05)
    assert result.difference("b", "a")[1] == pytest.approx((-high, -low))


def test_compare_rarely_flags_equal_models(rng):
    labels, n_flagged = np.arange(100) % 2, 0
    for _ in range(25):
        predictions = np.c_[labels[:, None] ^ (rng.random((100, 8)) < 0.3), range(100)]
        result = compare(
            ColumnClassifier(),
            predictions + 0.5,
            labels,
            sweep={"column": range(8)},
            test=(predictions, labels),
        )
        n_flagged += result.table["clearly_worse"].any()
    assert n_flagged <= 3


def test_balanced_scoring_changes_best_model():
    labels = (np.arange(100) < 10) * 1
    predictions = np.c_[np.zeros(100), np.arange(100) < 25, range(100)]
    models = {"majority": ColumnClassifier(0), "sensitive": ColumnClassifier(1)}
    assert compare(models, predictions, labels).best == "majority"
    assert compare(models, predictions, labels, scoring="balanced_accuracy").best == "sensitive"


def test_sweep_resolves_parameter_in_pipeline():
    models = {"knn": SCALED_KNN, "bayes": GaussianNB()}
    result = compare(models, X, y, sweep={"n_neighbors": np.array([1, 99])})
    assert list(result.evaluations) == ["knn, n_neighbors=1", "knn, n_neighbors=99", "bayes"]
    direct = make_pipeline(StandardScaler(), KNeighborsClassifier(99))
    assert result["knn, n_neighbors=99"].accuracy == evaluate(direct, X, y).accuracy
    assert SCALED_KNN[-1].n_neighbors == 5
    document = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert {row.get("value") for row in document["results"]} == {1, 99, None}


def test_compare_reports_failure_and_continues():
    result = compare(SCALED_KNN, X, y, sweep={"n_neighbors": [3, 5000]})
    assert len(result.table) == len(result.failures) == 1
    assert "n_neighbors=5000 failed" in str(result)
    with pytest.raises(ValueError, match="n_neighbors"):
        compare(SCALED_KNN, X, y, sweep={"n_neighbors": [5000]})


def test_unseen_category_fails_only_its_model():
    result = compare([CategoricalNB(), GaussianNB()], X, y)
    assert (list(result.failures), result.best) == (["CategoricalNB"], "GaussianNB")
    with pytest.raises(ValueError, match="not in the training rows"):
        evaluate(CategoricalNB(), X, y)


@pytest.mark.parametrize(
    ("models", "sweep", "message"),
    [
        ([], None, "nothing to compare"),
        ([GaussianNB(), "svm"], None, "Expected a classifier"),
        (SCALED_KNN, {"k": [1]}, "They have: .*n_neighbors"),
        (SCALED_KNN, {"n_neighbors": 3}, "list of values"),
        (SCALED_KNN, {"p": [1], "n_neighbors": [3]}, "one parameter"),
        (make_pipeline(PCA(), LDA(), GaussianNB()), {"n_components": [1]}, "pca__n_components"),
    ],
)
def test_invalid_input_raises_descriptive_error(models, sweep, message):
    with pytest.raises(ValueError, match=message):
        compare(models, X, y, sweep=sweep)


class CountedScaler(StandardScaler):
    fit_count = 0

    def fit(self, X, y=None):
        CountedScaler.fit_count += 1
        return super().fit(X, y)


@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame])
def test_shared_steps_fit_once_and_preserve_predictions(convert, monkeypatch):
    overwriting = Binarizer(copy=False)
    middle_steps = [
        [overwriting],
        [PCA(2)],
        [PCA(2), overwriting],
        [PCA(99)],
        [PCA(2)],
        [PCA(3)],
        [],
    ]
    models = [
        make_pipeline("passthrough", CountedScaler(), *steps, GaussianNB())
        for steps in middle_steps
    ]
    monkeypatch.setattr(CountedScaler, "fit_count", 0)
    result = compare(dict(zip("abcdefg", models, strict=True)), convert(X), y, cv=2)
    assert CountedScaler.fit_count == 2
    assert list(result.failures) == ["d"]
    for name, shared in result.evaluations.items():
        expected = evaluate(models["abcdefg".index(name)], X, y, cv=2)
        pd.testing.assert_frame_equal(shared.predictions, expected.predictions)


def test_shared_step_receives_training_groups():
    groups = np.arange(len(y)) // 6
    models = [make_pipeline(GroupChecker(), last) for last in (GaussianNB(), GaussianClassifier())]
    assert not compare(models, np.c_[groups, X], y, groups=groups, cv=2).failures


class GroupChecker(BaseEstimator):
    def fit(self, X, y, groups):
        assert X[:, 0].tolist() == groups.tolist()
        return self

    def transform(self, X):
        return X[:, 1:]


def test_unsupported_sparse_input_fails_only_its_model():
    result = compare([GaussianNB(), KNeighborsClassifier()], sparse.csr_array(X), y, cv=2)
    assert (list(result.failures), result.best) == (["GaussianNB"], "KNeighborsClassifier")
