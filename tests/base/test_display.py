"""The text and HTML of fitted estimators and results."""

from html import escape

import pytest
from sklearn.base import BaseEstimator, clone
from sklearn.datasets import load_iris
from sklearn.pipeline import make_pipeline

import separa

MARKUP = "<img src=x>"
X, Y_ENCODED = load_iris(return_X_y=True, as_frame=True)
X.columns = ["a", "b", MARKUP, "d\x1b[2J"]
Y = Y_ENCODED.map({0: MARKUP, 1: "b", 2: "c"})


@pytest.mark.parametrize(
    ("model", "template"),
    [
        (separa.KNNClassifier(), "n_neighbors_: {0.n_neighbors_}"),
        (separa.ParzenDensity(), "bandwidth_: [{0.bandwidth_[0]:.4g}, "),
        (separa.PCA(0.95), "n_components_: 2"),
        (separa.FisherSelector(2), f"selected 2 of 4 columns: '{MARKUP}', 'd\\x1b[2J'"),
        (separa.Recognizer(max_models=1), "summary_: {0.summary_}"),
    ],
)
def test_fitted_estimator_displays_selected_values(model, template):
    unfitted_text = repr(model)
    assert unfitted_text == BaseEstimator.__repr__(model)
    expected = template.format(model := clone(model).fit(X, Y))
    assert repr(model).startswith(unfitted_text + "\n  ")
    assert expected.replace("\n", "\n  ") in repr(model)
    for html in (model._repr_html_(), model._repr_mimebundle_()["text/html"]):
        assert all(f"<p>{escape(line)}" in html for line in expected.splitlines())
        assert MARKUP not in html


def test_long_parameter_lists_wrap_and_pipelines_print_parameters_only():
    model = separa.KNNClassifier(3, metric="manhattan", weights="distance", priors="uniform", p=1)
    assert repr(model).splitlines()[1] == " " * 14 + "weights='distance')"
    pipeline = make_pipeline(model)
    assert repr(clone(pipeline).fit(X, Y)) == repr(pipeline)


def test_results_display_escaped_tables():
    comparison = separa.compare({MARKUP: separa.NearestMeanClassifier()}, X, Y)
    for result in (comparison, comparison[MARKUP]):
        html = result._repr_html_()
        assert escape(result.summary()[0]) in html
        assert f"<th>{escape(MARKUP)}</th>" in html
        assert MARKUP not in html


def test_sweep_labels_omit_fitted_values():
    pipeline = make_pipeline(separa.PCA(), separa.NearestMeanClassifier())
    result = separa.compare({"model": pipeline}, X, Y, sweep={"pca": [separa.PCA().fit(X)]})
    assert result.best == "model, pca=PCA()"
