"""Checks for every public estimator: scikit-learn's, and those that it lacks."""

import dataclasses
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone, is_classifier
from sklearn.datasets import load_iris
from sklearn.utils import estimator_checks as checks
from sklearn.utils import get_tags

import separa
from separa._base.classifier import Classifier
from separa._base.constraints import get_fitted_specs

CLASSES = [cls for name in separa.__all__ if isinstance(cls := getattr(separa, name), type)]
TABULAR_ESTIMATORS = [cls() for cls in CLASSES if get_tags(cls()).input_tags.two_d_array]

EXPECTED_FAILURES = {
    "KNNClassifier": {
        "check_sample_weight_equivalence_on_dense_data": (
            "a weight scales a sample's vote; it does not repeat the row, which would count as "
            "several of the k neighbors"
        ),
    },
    "PNNClassifier": {
        "check_estimators_dtypes": "its integer data holds a row of zeros, which has no direction",
    },
}
# These match columns by name, whereas scikit-learn requires the same order.
NAME_MATCHING_ESTIMATORS = (separa.Recognizer, separa.TableEncoder)


def parametrize_estimators(estimators):
    return pytest.mark.parametrize("model", estimators, ids=lambda model: type(model).__name__)


@checks.parametrize_with_checks(
    TABULAR_ESTIMATORS,
    expected_failed_checks=lambda model: EXPECTED_FAILURES.get(type(model).__name__, {}),
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@parametrize_estimators(
    [model for model in TABULAR_ESTIMATORS if not isinstance(model, NAME_MATCHING_ESTIMATORS)]
)
def test_column_names_are_consistent(model):
    checks.check_dataframe_column_names_consistency(type(model).__name__, model)


@parametrize_estimators([cls() for cls in NAME_MATCHING_ESTIMATORS])
def test_columns_are_matched_by_name(model):
    X, y = load_iris(return_X_y=True, as_frame=True)
    model.fit(X, y)
    method = model.predict_proba if is_classifier(model) else model.transform
    assert list(model.feature_names_in_) == list(X.columns)
    np.testing.assert_array_equal(method(X.iloc[:, ::-1]), method(X))
    with pytest.raises(ValueError, match="petal width"):
        method(X.iloc[:, :3])


@parametrize_estimators([model for model in TABULAR_ESTIMATORS if hasattr(model, "transform")])
@pytest.mark.parametrize(
    "check",
    [
        checks.check_transformer_get_feature_names_out,
        checks.check_transformer_get_feature_names_out_pandas,
        checks.check_set_output_transform,
        checks.check_set_output_transform_pandas,
        checks.check_global_output_transform_pandas,
    ],
)
@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
def test_output_names(model, check):
    check(type(model).__name__, model)


@parametrize_estimators(TABULAR_ESTIMATORS)
def test_invalid_parameter_error_names_parameter(model):
    X, y = load_iris(return_X_y=True)
    for name in model.get_params(deep=False):
        with pytest.raises(ValueError, match=name):
            clone(model).set_params(**{name: object()}).fit(X, y)


@parametrize_estimators(TABULAR_ESTIMATORS)
def test_fitted_attributes_are_declared_and_do_not_alias_input(model):
    X, y = load_iris(return_X_y=True)
    model = clone(model).fit(X, y)
    fitted_names = {name for name in vars(model) if name.endswith("_") and name[0] != "_"}
    assert fitted_names - {"n_features_in_"} == set(get_fitted_specs(model))
    before = pickle.dumps([getattr(model, name) for name in sorted(fitted_names)])
    X[:], y[:] = 0, 0
    assert pickle.dumps([getattr(model, name) for name in sorted(fitted_names)]) == before


@pytest.mark.parametrize("cls", CLASSES)
def test_only_count_parameters_are_positional(cls):
    positional = [f.name for f in dataclasses.fields(cls) if f.init and not f.kw_only]
    assert set(positional) <= {"n_features", "n_components", "n_neighbors", "n_clusters"}


@parametrize_estimators([model for model in TABULAR_ESTIMATORS if isinstance(model, Classifier)])
def test_priors_costs_and_rejection_with_text_labels(model):
    X, y = load_iris(return_X_y=True, as_frame=True)
    y = pd.Series(np.array(["a", "b", "c"])[y])
    assert set(clone(model).set_params(priors=[1, 0, 1]).fit(X, y).predict(X)) == {"a", "c"}
    zero_cost_for_b = [[1, 0, 1]] * 3
    assert set(clone(model).set_params(costs=zero_cost_for_b).fit(X, y).predict(X)) == {"b"}
    rejecting = clone(model).set_params(reject_label=-1, reject_threshold=0.9).fit(X, y)
    midpoints = (X[50:100].reset_index(drop=True) + X[100:].reset_index(drop=True)) / 2
    is_ambiguous = rejecting.predict_proba(midpoints).max(axis=1) < 0.9
    assert is_ambiguous.any()
    assert (rejecting.predict(midpoints)[is_ambiguous] == -1).all()
