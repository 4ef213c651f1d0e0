"""Named option values in any letter case."""

import pickle
from copy import copy

import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

import separa
from separa._base.constraints import get_choices

X, Y = load_iris(return_X_y=True)
CLASSES = [cls for name in separa.__all__ if isinstance(cls := getattr(separa, name), type)]


@pytest.mark.parametrize("cls", CLASSES)
def test_every_choice_is_case_insensitive_and_get_params_keeps_the_spelling(cls):
    for name, choices in get_choices(cls).items():
        for choice in choices:
            spelling = choice.upper()
            model = cls(**{name: spelling})
            assert model.get_params()[name] is spelling
            assert getattr(clone(model), name) == choice


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (separa.SubsetSelector, {"criterion": "J2", "search": "Floating", "n_features": "Auto"}),
        (separa.KNNClassifier, {"metric": "Manhattan", "weights": "Distance", "device": "CPU"}),
        (separa.GaussianClassifier, {"boundary": "Quadratic", "priors": "Uniform"}),
        (separa.ParzenClassifier, {"window": "Triangular", "bandwidth": "Scott"}),
        (separa.KLTransform, {"matrix": "Within", "ranking": "EIGENVALUE"}),
    ],
)
def test_results_equal_those_of_lower_case_also_after_loading(cls, options, tmp_path):
    method = "predict_proba" if hasattr(cls, "predict_proba") else "transform"
    reference = cls(**{name: value.lower() for name, value in options.items()}).fit(X, Y)
    model = cls(**options).fit(X, Y)
    separa.save(model, tmp_path / "model.separa")
    loaded = separa.load(tmp_path / "model.separa")
    for actual in (model, loaded, pickle.loads(pickle.dumps(model))):
        assert_array_equal(getattr(actual, method)(X), getattr(reference, method)(X))
        assert options.items() <= actual.get_params().items()


@estimator_checks.parametrize_with_checks([separa.LPP(scaling="Degree", device="CPU")])
def test_scikit_learn_checks_pass_with_upper_case(estimator, check):
    check(estimator)


def test_set_params_replaces_the_spelling_and_leaves_copies_unchanged():
    model = separa.KNNClassifier(n_neighbors="Auto", metric="Angle")
    duplicate, pipeline = copy(model), make_pipeline(model)
    pipeline.set_params(knnclassifier__n_neighbors=3, knnclassifier__metric="Euclidean")
    assert pipeline.get_params()["knnclassifier__metric"] == "Euclidean"
    assert model.get_params()["n_neighbors"] == 3
    assert repr(duplicate) == "KNNClassifier(metric='Angle', n_neighbors='Auto')"


def test_labels_keep_their_case():
    labels = [("Auto", "auto", "Uniform")[index] for index in Y]
    model = separa.GaussianClassifier(reject_label="AUTO", reject_threshold=0.99).fit(X, labels)
    assert set(model.predict(X)) == {"Auto", "auto", "Uniform", "AUTO"}


def test_function_options_are_case_insensitive():
    expected = separa.separability(X, Y, "mahalanobis", multiclass="min")
    assert separa.separability(X, Y, "Mahalanobis", multiclass="MIN") == expected
    result = separa.compare(separa.NearestMeanClassifier(), X, Y, scoring="Balanced_Accuracy")
    assert result.scoring == "balanced_accuracy"
    search = separa.NearestNeighbors().fit(X)
    assert_array_equal(
        search.kneighbors_graph(mode="Distance").data, search.kneighbors()[0].ravel()
    )


def test_load_accepts_an_upper_case_device(tmp_path):
    separa.save(separa.KNNClassifier(3).fit(X, Y), tmp_path / "model.separa")
    assert separa.load(tmp_path / "model.separa", device="CPU").get_params()["device"] == "cpu"
