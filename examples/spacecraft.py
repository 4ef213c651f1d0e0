"""SULPP against LDA and LPP, on images of spacecraft, faces and household objects.

    python examples/spacecraft.py DATA_DIRECTORY OUTPUT_DIRECTORY

DATA_DIRECTORY contains spacecraft/ (one subdirectory of views per class), orl_32.npz and
coil20_32.npz (arrays X and y). Prints tables and writes two figures, in a few minutes.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.spatial.distance import pdist, squareform
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

import separa
from separa.report.plots import plot_sweep

CLASSIFIERS = {"1-NN": separa.KNNClassifier(1), "nearest mean": separa.NearestMeanClassifier()}
COMPONENT_COUNTS = [2, 4, 6, 9, 14, 19, 29, 39, 59, 79]


class SmallestWeightSULPP(separa.SULPP):
    """SULPP as its description reads literally: each sample joins its k least similar."""

    def fit(self, X, y):
        squared_distances = pdist(X, "sqeuclidean")
        heat = np.exp(-squareform(squared_distances) / squared_distances.mean())
        weights = heat * (1 + np.where(y[:, None] == y, heat, -heat))
        # A sample's weight with itself is the largest possible, so it never chooses itself.
        is_edge = weights.argsort(axis=1).argsort(axis=1) < self.n_neighbors
        return super().fit(X, y, graph=weights * (is_edge | is_edge.T))


def make_projections():
    return {"LDA": separa.LDA(), "LPP": separa.LPP(), "SULPP": separa.SULPP()}


def make_graph_variants(axes=None):
    return {
        "classmates": separa.SULPP(axes),
        "nearest": separa.SULPP(axes, edges="nearest"),
        "most similar": separa.SULPP(axes, edges="similar"),
        "smallest weights": SmallestWeightSULPP(axes),
    }


def compare_moments(moments, y, methods, rule, sweep=None):
    scale, classify = ("scale", StandardScaler()), ("rule", CLASSIFIERS[rule])
    models = {name: Pipeline([scale, ("project", methods[name]), classify]) for name in methods}
    return separa.compare(models, moments, y, holdout=0.5, repeats=20, sweep=sweep)


def run_spacecraft(directory, figure_path):
    views = separa.read_dataset(directory / "spacecraft")
    methods = {"raw": "passthrough"} | make_projections()
    # An image's moments depend on no other image, so they may be computed before splitting.
    silhouette_moments = separa.HuMoments().fit_transform(views.X)
    gray_moments = separa.HuMoments(silhouette=False).fit_transform(views.X)
    for moment_type, moments in {"silhouette": silhouette_moments, "gray": gray_moments}.items():
        for rule in CLASSIFIERS:
            result = compare_moments(moments, views.y, methods, rule)
            title = f"spacecraft, {moment_type} moments, {rule}"
            print_differences(title, result, list(methods), "SULPP")
    # With all seven components a projection only reweights directions; with three it must choose.
    for rule in CLASSIFIERS:
        result = compare_moments(silhouette_moments, views.y, make_graph_variants(3), rule)
        title = f"spacecraft, three components, {rule}"
        print_differences(title, result, list(make_graph_variants()), "classmates")

    figure = Figure((10, 8), layout="constrained")
    sweep = {"project__n_neighbors": range(1, 41)}
    panels = {"Projections": methods, "SULPP's graphs": make_graph_variants()}
    for row, (title, candidates) in zip(figure.subplots(2, 2), panels.items(), strict=True):
        for ax, rule in zip(row, CLASSIFIERS, strict=True):
            result = compare_moments(silhouette_moments, views.y, candidates, rule, sweep)
            draw_sweep(ax, result, f"{title}, {rule}", "Neighbors in the graph")
            print_curves(f"spacecraft, {rule}, by neighbors", result, [1, 2, 5, 10, 20, 40])
    figure.savefig(figure_path, dpi=90)


class Truncator(BaseEstimator):
    """A selector of the first `axes` columns. It raises if X has fewer, which ends its curve."""

    def __init__(self, axes=1):
        self.axes = axes

    def fit(self, X, y):
        if self.axes > X.shape[1]:
            raise ValueError(f"Expected axes <= {X.shape[1]}, got {self.axes}.")
        return self

    def transform(self, X):
        return X[:, : self.axes]


def run_pixels(directory, figure_path):
    figure = Figure((10, 8), layout="constrained")
    training_sizes = {"orl_32": 5, "coil20_32": 10}
    methods = {
        "LDA": separa.LDA(),
        "LPP": separa.LPP(max(COMPONENT_COUNTS)),
        "SULPP": separa.SULPP(max(COMPONENT_COUNTS)),
        "PCA": separa.PCA(max(COMPONENT_COUNTS)),
        "smallest weights": SmallestWeightSULPP(max(COMPONENT_COUNTS)),
    }
    for row, (name, size) in zip(figure.subplots(2, 2), training_sizes.items(), strict=True):
        with np.load(directory / f"{name}.npz") as arrays:
            X, y = arrays["X"].astype(np.float32), arrays["y"]
        n_classes = len(set(y))
        for ax, (rule, classifier) in zip(row, CLASSIFIERS.items(), strict=True):
            # Earlier components do not depend on later ones, so one shared fit serves every count.
            models = {"raw": classifier} | {
                label: Pipeline([("project", method), ("keep", Truncator()), ("rule", classifier)])
                for label, method in methods.items()
            }
            holdout = 1 - size * n_classes / len(y)
            sweep = {"axes": COMPONENT_COUNTS}
            result = separa.compare(models, X, y, holdout=holdout, repeats=10, sweep=sweep)
            draw_sweep(ax, result, f"{name}, {size} training images a class, {rule}", "Components")
            ax.set_ylim(0.4, 1)
            print_curves(f"{name}, {rule}, by components", result, COMPONENT_COUNTS)
            names = ["raw", *(f"{label}, axes={n_classes - 1}" for label in methods)]
            print_differences(f"{name}, {rule}", result, names, names[3])
    figure.savefig(figure_path, dpi=90)


def draw_sweep(ax, result, title, xlabel):
    plot_sweep(result, ax).set_xlabel(xlabel)
    ax.set_title(title, loc="left", pad=40)


def print_differences(title, result, names, reference):
    print(f"\n{title}: accuracy in %, and {reference} minus each, with 95% intervals")
    for name in names:
        score, (low, high) = result[name].accuracy, result[name].accuracy_interval
        difference, (lower, upper) = result.difference(reference, name)
        print(
            f"  {name:26} {100 * score:.1f} ({100 * low:.1f} to {100 * high:.1f})"
            f"  {100 * difference:+.1f} ({100 * lower:+.1f} to {100 * upper:+.1f})"
        )


def print_curves(title, result, values):
    print(f"\n{title}: accuracy in %\n  {'':16}" + "".join(f"{value:6}" for value in values))
    curves = {}
    for label, (name, value) in result.swept.items():
        if value in values and label in result.evaluations:
            curves.setdefault(name, []).append(f"{100 * result[label].accuracy:6.1f}")
    for name, fields in curves.items():
        print(f"  {name:16}" + "".join(fields), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    run_spacecraft(arguments.data, arguments.output / "spacecraft-neighbors.png")
    run_pixels(arguments.data, arguments.output / "spacecraft-axes.png")
