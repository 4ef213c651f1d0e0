"""Frozen estimators, metadata routing, absent classes and failing models in an evaluation."""

import numpy as np
import pandas as pd
import pytest
from sklearn import config_context
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import AdaBoostClassifier, VotingClassifier
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.feature_selection import SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

from oracles.evaluation import SpyClassifier
from separa import LDA, PCA, FisherSelector, GaussianClassifier, SubsetSelector, compare, evaluate
from separa.workflow.evaluation.splits import get_group_keywords

X = np.random.default_rng(0).normal(size=(60, 4))
y = np.arange(60) % 2
GROUPS = np.arange(60) // 4


def fit_and_freeze(estimator):
    return FrozenEstimator(estimator.fit(X, y))


TREE = fit_and_freeze(DecisionTreeClassifier(random_state=0))


@pytest.mark.parametrize(
    "model",
    [
        TREE,
        make_pipeline("passthrough", TREE),
        CalibratedClassifierCV(TREE),
        VotingClassifier([("tree", TREE), ("bayes", GaussianNB())]),
        GridSearchCV(Pipeline([("last", GaussianNB())]), {"last": [TREE]}),
        fit_and_freeze(make_pipeline(StandardScaler(), GaussianNB())),
        make_pipeline(fit_and_freeze(SelectKBest(k=2)), GaussianNB()),
        make_pipeline(fit_and_freeze(FisherSelector(2)), GaussianNB()),
        make_pipeline(fit_and_freeze(make_pipeline(LDA(), StandardScaler())), GaussianNB()),
    ],
)
def test_frozen_supervised_estimator_requires_a_test_set(model):
    with pytest.raises(ValueError, match=r"FrozenEstimator.*test="):
        evaluate(model, X, y)
    with pytest.raises(ValueError, match=r"FrozenEstimator.*test="):
        compare([GaussianNB(), model], X, y, holdout=0.3)


def test_frozen_classifier_is_scored_on_a_test_set():
    assert evaluate(TREE, X, y, test=(-X, y)).accuracy == pytest.approx(TREE.score(-X, y))


def test_frozen_unsupervised_step_is_accepted():
    step = fit_and_freeze(make_pipeline(StandardScaler(), PCA(2)))
    result = evaluate(make_pipeline(step, GaussianNB()), X, y)
    assert result.accuracy == evaluate(GaussianNB(), step.transform(X), y).accuracy


def test_unset_groups_request_raises_the_scikit_learn_error():
    with config_context(enable_metadata_routing=True):
        for model in (
            make_pipeline(StandardScaler(), SpyClassifier([])),
            make_pipeline(make_pipeline(SubsetSelector(2)), GaussianNB()),
        ):
            with pytest.raises(UnsetMetadataPassedError, match="groups"):
                evaluate(model, X, y, groups=GROUPS)


@pytest.mark.parametrize(
    ("request_value", "expected_given", "expected_inferred"),
    [(None, ["groups"], []), (True, ["groups"], ["groups"]), (False, [], [])],
)
def test_inferred_groups_need_no_request(request_value, expected_given, expected_inferred):
    with config_context(enable_metadata_routing=True):
        model = make_pipeline(SubsetSelector(2).set_fit_request(groups=request_value), GaussianNB())
        assert get_group_keywords(model) == expected_given
        assert get_group_keywords(model, are_inferred=True) == expected_inferred


@pytest.mark.parametrize("model", [make_pipeline(PCA(), GaussianNB()), AdaBoostClassifier()])
def test_routing_passes_no_groups_to_a_model_that_takes_none(model):
    with config_context(enable_metadata_routing=True):
        assert get_group_keywords(model) == []


CLASSES = ["ash", "birch", "cedar"]
LABELS = np.array(["ash", "cedar"])[y].astype(object)
LABELS[7] = "birch"
COSTS = np.array([[0, 1, 9], [1, 0, 1], [1, 5, 0]])
COST_FRAME = pd.DataFrame(COSTS, CLASSES, CLASSES)


@pytest.mark.parametrize(
    ("model_class", "parameters", "expected_parameters"),
    [
        (GaussianClassifier, {"priors": [0.7, 0.2, 0.1]}, {"priors": [7, 1]}),
        (GaussianClassifier, {"priors": {"cedar": 1, "ash": 7, "birch": 2}}, {"priors": [7, 1]}),
        (GaussianClassifier, {"priors": pd.Series([1, 2, 7], CLASSES[::-1])}, {"priors": [7, 1]}),
        (GaussianClassifier, {"priors": [0, 1, 0]}, {"priors": "uniform"}),
        (GaussianClassifier, {"priors": "uniform"}, {"priors": "uniform"}),
        (GaussianClassifier, {"costs": COSTS.tolist()}, {"costs": [[0, 9], [1, 0]]}),
        (GaussianClassifier, {"costs": COST_FRAME[::-1]}, {"costs": [[0, 9], [1, 0]]}),
        (GaussianNB, {"priors": [0.7, 0.2, 0.1]}, {"priors": [0.875, 0.125]}),
    ],
)
def test_priors_and_costs_are_restricted_to_the_classes_of_a_training_fold(
    model_class, parameters, expected_parameters
):
    model = make_pipeline(StandardScaler(), model_class(**parameters))
    result = evaluate(model, X, LABELS, cv=[(np.arange(20, 60), np.arange(20))])
    expected = model_class(**expected_parameters).fit(X[20:], LABELS[20:]).predict(X[:20])
    assert result.predictions["predicted"].tolist() == expected.tolist()
    assert all(getattr(model[-1], name) is value for name, value in parameters.items())


@pytest.mark.parametrize(
    "parameters",
    [{"priors": {"ash": 1, "brich": 1, "cedar": 1}}, {"priors": [1] * 4}, {"costs": [[0, 1]]}],
)
def test_invalid_priors_and_costs_still_raise(parameters):
    with pytest.raises(ValueError, match=r"priors|costs"):
        evaluate(GaussianClassifier(**parameters), X, LABELS, cv=[(range(20, 60), range(20))])


@pytest.mark.parametrize("method", ["fit", "predict"])
@pytest.mark.parametrize("error_type", [RuntimeError, KeyError, OSError, AssertionError])
def test_any_exception_fails_only_its_own_model(error_type, method):
    def raise_error(self, X, y=None):
        raise error_type("diverged")

    failing = type("Failing", (GaussianNB,), {method: raise_error})()
    models = [make_pipeline(StandardScaler(), last) for last in (failing, GaussianNB())]
    result = compare(dict(zip(["failing", "working"], models, strict=True)), X, y)
    assert list(result.evaluations) == ["working"]
    assert result.failures == {"failing": f"{error_type.__name__}: {error_type('diverged')}"}
    with pytest.raises(error_type, match="diverged"):
        evaluate(failing, X, y)
