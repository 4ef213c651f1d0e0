"""The comparison for each estimator: the model, its baselines, and the check of its output."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist
from sklearn import cluster, decomposition, discriminant_analysis, neighbors
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import separa
from benchmarks.cmeans import compute_inertia
from benchmarks.intelex import Intelex
from benchmarks.matrix import reference
from benchmarks.matrix.reference import Baseline, choose_n_jobs


@dataclass
class Comparison:
    """A model, its baselines, and the data on which they are timed.

    `output` is the name of the method that takes queries, or a function of the fitted model.
    `check(actual, expected)` must hold for the first baseline, which is the most accurate.
    """

    data: object
    model: object
    baselines: dict
    output: str | Callable
    check: Callable


def make_closeness_check(tolerance):
    """Require 98% of the values to be close: the baselines lose digits by cancellation."""
    return lambda actual, expected: np.isclose(actual, expected, tolerance, tolerance).mean() > 0.98


def has_same_labels(actual, expected):
    return np.mean(actual == expected) > 0.97


def make_accuracy_check(data):
    """Require an accuracy within sampling error, for rules that differ by design."""
    margin = 0.01 + 1.5 / len(data.y_test) ** 0.5
    return lambda actual, expected: (
        np.mean(actual == data.y_test) >= np.mean(expected == data.y_test) - margin
    )


def has_same_first_component(actual, expected):
    return abs(np.corrcoef(actual[:, 0], expected[:, 0])[0, 1]) > 0.95


def make_overlap_check(fraction=1.0):
    return lambda actual, expected: (
        len({*actual} & {*expected}) >= fraction * max(len(actual), len(expected))
    )


def make_searches(data, *wrapper):
    """Build the search baselines, wrapped in `wrapper`. Trees are used only in low dimensions."""
    functions = {"scikit-learn": reference.fit_sklearn_search}
    if len(data.X) > 10_000 and data.n_features < 15:
        # There scikit-learn's own tree takes many times as long as either of these.
        functions = {"SciPy": reference.fit_scipy_tree}
    if data.n_features < 15:
        functions["pykdtree"] = reference.fit_pykdtree
    functions["faiss"] = reference.fit_faiss
    baselines = {name: Baseline(*wrapper, search, data.k) for name, search in functions.items()}
    if data.n_features >= 15:
        parameters = {"n_neighbors": data.k, "n_jobs": choose_n_jobs(data.X)}
        baselines["intelex"] = Intelex("neighbors:NearestNeighbors", "kneighbors", parameters)
    return baselines


def compare_search(data):
    exact = np.sort(cdist(data.queries[:20], data.X))[:, : data.k]
    model, baselines = separa.NearestNeighbors(data.k), make_searches(data)
    return Comparison(
        data, model, baselines, "kneighbors", lambda actual, _: np.allclose(actual[0][:20], exact)
    )


def compare_knn_density(data):
    exact = np.sort(cdist(data.queries[:20], data.X))[:, data.k - 1] > 0
    baselines = make_searches(data, reference.fit_knn_density)

    def check(actual, expected):
        return np.allclose(actual[:20][exact], expected[:20][exact], 1e-3)

    return Comparison(data, separa.KNNDensity(data.k), baselines, "score_samples", check)


def compare_knn_classifier(data):
    baselines = {
        "scikit-learn": neighbors.KNeighborsClassifier(data.k, n_jobs=choose_n_jobs(data.X)),
        "intelex": Intelex("neighbors:KNeighborsClassifier", "predict", {"n_neighbors": data.k}),
    }
    model = separa.KNNClassifier(data.k)
    return Comparison(data, model, baselines, "predict", make_accuracy_check(data))


def compare_nearest_mean(data):
    baselines = {"scikit-learn": neighbors.NearestCentroid()}
    return Comparison(data, separa.NearestMeanClassifier(), baselines, "predict", has_same_labels)


def make_sklearn_lda(data, solver, **parameters):
    solver = "svd" if data.is_wide else solver
    return discriminant_analysis.LinearDiscriminantAnalysis(solver=solver, **parameters)


def compare_linear_gaussian(data):
    model, baselines = separa.GaussianClassifier(), {"scikit-learn": make_sklearn_lda(data, "lsqr")}
    return Comparison(data, model, baselines, "predict", make_accuracy_check(data))


def compare_quadratic_gaussian(data):
    # scikit-learn holds and factors a d × d matrix for each class.
    data = data.truncate(n_features=600)
    baseline = discriminant_analysis.QuadraticDiscriminantAnalysis(
        solver="eigen", shrinkage=0.01, tol=0
    )
    model = separa.GaussianClassifier(boundary="quadratic", shrinkage=0.01, pooling=0)
    return Comparison(data, model, {"scikit-learn": baseline}, "predict", make_accuracy_check(data))


def compare_parzen_density(data):
    data = data.truncate(30_000)
    baselines = {"NumPy": Baseline(reference.fit_parzen_density, data.bandwidth)}
    model = separa.ParzenDensity(bandwidth=data.bandwidth)
    return Comparison(data, model, baselines, "score_samples", make_closeness_check(1e-3))


def compare_parzen_classifier(data):
    data = data.truncate(30_000)
    baselines = {"NumPy": Baseline(reference.fit_parzen_classifier, data.bandwidth)}
    model = separa.ParzenClassifier(bandwidth=data.bandwidth)
    return Comparison(data, model, baselines, "predict", has_same_labels)


def compare_pnn(data):
    data = data.truncate(30_000)
    baselines = {"NumPy": Baseline(reference.fit_pnn, 0.1)}
    return Comparison(data, separa.PNNClassifier(sigma=0.1), baselines, "predict", has_same_labels)


def compare_rce(data):
    data, model = data.truncate(20_000), separa.RCEClassifier(reject_label=-1)
    baselines = {"NumPy": Baseline(reference.fit_rce)}
    return Comparison(data, model, baselines, "predict", has_same_labels)


def compare_to_svm(estimator_class, data):
    if data.n_classes > 100 or data.k > 5:  # an SVC for each pair of classes; no k
        return None
    data = data.truncate(2000)
    grid = {"C": [1, 10, 100], "gamma": np.array([0.25, 1, 4]) / data.n_features}
    search = GridSearchCV(SVC(), grid, cv=3, n_jobs=choose_n_jobs(data.X))
    baselines = {"tuned SVC": make_pipeline(StandardScaler(), search)}
    return Comparison(data, estimator_class(), baselines, "predict", make_accuracy_check(data))


def compare_pca(data):
    baselines = {
        "scikit-learn": decomposition.PCA(data.n_outputs),
        "intelex": Intelex("decomposition:PCA", "transform", {"n_components": data.n_outputs}),
    }
    if data.is_wide:  # intelex would form the d × d matrix
        del baselines["intelex"]
    model = separa.PCA(data.n_outputs)
    return Comparison(data, model, baselines, "transform", has_same_first_component)


def compare_kl_transform(data):
    baselines = {"NumPy": Baseline(reference.fit_kl_transform, data.n_outputs)}
    model = separa.KLTransform(data.n_outputs, matrix="autocorrelation")
    return Comparison(data, model, baselines, "transform", has_same_first_component)


def compare_lda(data):
    def check(actual, expected):
        # When d > n the ridge decides, and scikit-learn has none: compare the separation.
        scores = [separa.separability(projected, data.y_test) for projected in (actual, expected)]
        return scores[0] >= 0.9 * scores[1]

    baselines = {"scikit-learn": make_sklearn_lda(data, "eigen")}
    return Comparison(data, separa.LDA(), baselines, "transform", check)


def compare_graph_projection(estimator_class, solve, data):
    data = data.truncate(30_000)
    baselines = {"NumPy": Baseline(solve, data.n_outputs)}
    model, check = estimator_class(data.n_outputs), make_closeness_check(0.03)
    return Comparison(data, model, baselines, attrgetter("eigenvalues_"), check)


def compare_selectors(data, model, name, baseline, check):
    return Comparison(data, model, {name: baseline}, attrgetter("selected_"), check)


def compare_fisher(data):
    baseline = Baseline(reference.select_by_f_score, data.n_outputs)
    model = separa.FisherSelector(data.n_outputs)
    return compare_selectors(data, model, "f_classif", baseline, make_overlap_check())


def make_separability_check(data):
    def compute_j2(columns):
        return separa.separability(np.asarray(data.X)[:, columns], data.y)

    return lambda actual, expected: compute_j2(actual) >= 0.9 * compute_j2(expected)


def compare_forward_j2(data):
    if data.n_classes > 100:  # fastcan takes minutes over 999 targets
        return None
    model = separa.SubsetSelector(data.n_outputs)
    baseline = Baseline(reference.select_with_fastcan, data.n_outputs)
    return compare_selectors(data, model, "fastcan", baseline, make_separability_check(data))


def compare_fcbf(data):
    if data.n_classes > 100:  # the baseline holds rows × classes for each feature
        data = data.truncate(n_features=4)
    model, baseline = separa.FCBFSelector(), Baseline(reference.select_fcbf)
    return compare_selectors(data, model, "NumPy", baseline, make_overlap_check(0.9))


def compare_redundancy(data):
    baseline = Baseline(reference.drop_correlated, data.n_outputs)
    model = separa.RedundancySelector(data.n_outputs)
    return compare_selectors(data, model, "NumPy", baseline, make_overlap_check(0.8))


def compare_layered(data):
    baseline = Baseline(reference.drop_correlated, data.n_outputs, 1000, 0.9)
    model = separa.LayeredSelector(data.n_outputs, max_correlation=0.9, multivariate=False)
    return compare_selectors(data, model, "NumPy", baseline, make_separability_check(data))


def compare_pca_selector(data):
    model = separa.PCASelector(data.n_outputs, method="b4", n_components=data.n_outputs)
    baseline = Baseline(reference.select_by_loadings, data.n_outputs)
    # scikit-learn's randomized solver gets only the leading components right.
    return compare_selectors(data, model, "scikit-learn", baseline, make_overlap_check(0.2))


def compare_editors(data, model, name, baseline, check):
    return Comparison(data, model, {name: Baseline(baseline)}, attrgetter("sample_indices_"), check)


def compare_wilson(data):
    data = data.truncate(30_000)

    def check(actual, expected):
        # Where three neighbors have three classes, imbalanced-learn takes the lowest label.
        return len({*actual} ^ {*expected}) <= 0.2 * len(data.y)

    baseline = reference.edit_wilson
    return compare_editors(data, separa.WilsonEditor(), "imbalanced-learn", baseline, check)


def compare_hart(data):
    data = data.truncate(20_000)
    X = np.asarray(data.X)

    def check(kept, _):
        return (data.y[kept][cdist(X[:200], X[kept]).argmin(axis=1)] == data.y[:200]).all()

    return compare_editors(data, separa.HartCondenser(), "NumPy", reference.condense_hart, check)


def compare_voronoi(data):
    data = data.truncate(30_000, 3)
    X = np.asarray(data.X)

    def check(kept, _):
        distances = cdist(data.queries[:200], X)
        return (data.y[kept][distances[:, kept].argmin(1)] == data.y[distances.argmin(1)]).all()

    return compare_editors(data, separa.VoronoiEditor(), "Qhull", reference.edit_by_delaunay, check)


def compare_cmeans(data):
    n_clusters, X = min(data.n_classes, 50), np.asarray(data.X)
    baselines = {
        "scikit-learn": cluster.KMeans(n_clusters, random_state=0),
        "intelex": Intelex("cluster:KMeans", None, {"n_clusters": n_clusters, "random_state": 0}),
    }

    def check(actual, expected):
        return compute_inertia(X, actual) <= 1.02 * compute_inertia(X, expected)

    model = separa.CMeans(n_clusters, random_state=0)
    return Comparison(data, model, baselines, attrgetter("labels_"), check)


def compare_table_encoder(data):
    if not isinstance(data.X, pd.DataFrame):
        return None
    model, baselines = separa.TableEncoder(), {"SimpleImputer": SimpleImputer(strategy="median")}
    return Comparison(data, model, baselines, "transform", make_closeness_check(1e-9))


def compare_evaluation(data):
    data = data.truncate(30_000)
    baseline = neighbors.KNeighborsClassifier(data.k)
    folds = StratifiedKFold(5, shuffle=True, random_state=0)

    def run_separa(X, y):
        return separa.evaluate(separa.KNNClassifier(data.k), X, y, cv=5).accuracy

    def run_baseline(X, y):
        return cross_val_score(baseline, X, y, cv=folds, n_jobs=choose_n_jobs(X)).mean()

    def check(actual, expected):
        # Only separa keeps identical rows on one side of a split.
        return data.name.startswith("duplicates") or actual > expected - 1 / len(data.y) ** 0.5

    baselines = {"cross_val_score": Baseline(run_baseline)}
    return Comparison(data, Baseline(run_separa), baselines, attrgetter("result"), check)


METHODS = {
    "NearestNeighbors": compare_search,
    "KNNClassifier": compare_knn_classifier,
    "KNNDensity": compare_knn_density,
    "NearestMeanClassifier": compare_nearest_mean,
    "GaussianClassifier": compare_linear_gaussian,
    "GaussianClassifier-quadratic": compare_quadratic_gaussian,
    "ParzenDensity": compare_parzen_density,
    "ParzenClassifier": compare_parzen_classifier,
    "PNNClassifier": compare_pnn,
    "RCEClassifier": compare_rce,
    "RBFNetworkClassifier": partial(compare_to_svm, separa.RBFNetworkClassifier),
    "Recognizer": partial(compare_to_svm, separa.Recognizer),
    "PCA": compare_pca,
    "KLTransform": compare_kl_transform,
    "LDA": compare_lda,
    "LPP": partial(compare_graph_projection, separa.LPP, reference.solve_lpp),
    "SULPP": partial(compare_graph_projection, separa.SULPP, reference.solve_sulpp),
    "FisherSelector": compare_fisher,
    "SubsetSelector": compare_forward_j2,
    "FCBFSelector": compare_fcbf,
    "RedundancySelector": compare_redundancy,
    "LayeredSelector": compare_layered,
    "PCASelector": compare_pca_selector,
    "WilsonEditor": compare_wilson,
    "HartCondenser": compare_hart,
    "VoronoiEditor": compare_voronoi,
    "CMeans": compare_cmeans,
    "TableEncoder": compare_table_encoder,
    "evaluate": compare_evaluation,
}
