"""Held-out accuracy against the number of features, for every selector, and for PCA and LDA.

    python examples/selection_experiment.py DATA_DIRECTORY figure.png

DATA_DIRECTORY contains colon.npz, leukemia.npz, prostate.npz and isolet1.npz, each with arrays
X and y. Scaling and selection are fitted inside each fold. The tables go to standard output.
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.model_selection import RepeatedStratifiedKFold
from sklearn.preprocessing import StandardScaler

from separa import (
    LDA,
    PCA,
    FCBFSelector,
    FisherSelector,
    KNNClassifier,
    LayeredSelector,
    PCASelector,
    RedundancySelector,
    SubsetSelector,
)

REPEATS = {"colon": 2, "leukemia": 2, "prostate": 2, "isolet1": 1}
SIZES = [1, 2, 5, 10, 20, 40]
TABLE_SIZES = [5, 20, 40]
# For these selectors, the subset of size k is the first k features of any larger subset.
NESTED = {
    "Fisher": FisherSelector(),
    "Forward J2": SubsetSelector(),
    "Forward J2, ridge 0.5": SubsetSelector(ridge=0.5),
    "Forward k-NN": SubsetSelector(criterion="knn"),
}
AUTOMATIC = {
    "FCBF": FCBFSelector(),
    "Layered, automatic": LayeredSelector(),
    "Forward J2, automatic": SubsetSelector(),
}


def generate_subsets(X, y):
    """Yield each selector's name, the requested size and the selected columns."""
    for name, selector in NESTED.items():
        order = selector.set_params(n_features=SIZES[-1]).fit(X, y).selected_
        yield from ((name, size, order[:size]) for size in SIZES)
    relevant = FisherSelector(200).fit(X, y).selected_
    for size in SIZES:
        yield "Layered", size, LayeredSelector(size, multivariate=False).fit(X, y).selected_
        yield "PCASelector", size, PCASelector(size).fit(X).selected_
        distinct = RedundancySelector(size).fit(X[:, relevant], y).selected_
        yield "Redundancy, of Fisher's 200", size, relevant[distinct]
    for name, selector in AUTOMATIC.items():
        yield name, None, selector.fit(X, y).selected_
    yield "All features", None, np.arange(X.shape[1])


def generate_reductions(train, y, test):
    """Yield each method's name, the requested size, and the reduced training and test sets."""
    for name, size, columns in generate_subsets(train, y):
        yield name, size, train[:, columns], test[:, columns]
    pca = PCA(SIZES[-1]).fit(train)
    projected = pca.transform(train), pca.transform(test)
    yield from (("PCA", size, *(part[:, :size] for part in projected)) for size in SIZES)
    lda = LDA().fit(train, y)
    yield "LDA", None, lda.transform(train), lda.transform(test)


def cross_validate(X, y, repeats):
    """Return the mean accuracy in percent and the mean size, by method and requested size."""
    results = defaultdict(list)
    for train, test in RepeatedStratifiedKFold(n_repeats=repeats, random_state=0).split(X, y):
        scaler = StandardScaler().fit(X[train])
        parts = scaler.transform(X[train]), y[train], scaler.transform(X[test])
        for name, size, X_train, X_test in generate_reductions(*parts):
            accuracy = KNNClassifier(3).fit(X_train, y[train]).score(X_test, y[test])
            results[name, size].append((100 * accuracy, X_train.shape[1]))
    return {key: np.mean(values, axis=0) for key, values in results.items()}


def print_table(results):
    print("| Method |", " | ".join(results), "|\n|---|" + "---|" * len(results))
    first = next(iter(results.values()))
    for name in dict.fromkeys(name for name, _ in first):
        if (name, None) in first:
            fields = ["{:.1f} ({:,.0f})".format(*scores[name, None]) for scores in results.values()]
        else:
            fields = [
                " / ".join(f"{scores[name, size][0]:.1f}" for size in TABLE_SIZES)
                for scores in results.values()
            ]
        print(f"| {name} |", " | ".join(fields), "|")


def draw_curves(results, path):
    figure = Figure(figsize=(9, 6.4), layout="constrained")
    for axes, (title, scores) in zip(figure.subplots(2, 2).flat, results.items(), strict=True):
        markers, dashes = iter("*Ds"), {"All features": "--", "LDA": ":"}
        for name in dict.fromkeys(name for name, _ in scores):
            if name in dashes:
                axes.axhline(scores[name, None][0], c="0.3", ls=dashes[name], lw=1, label=name)
            elif (name, None) in scores:
                accuracy, size = scores[name, None]
                axes.plot(size, accuracy, next(markers), c="k", ms=6, label=name, zorder=3)
            else:
                axes.plot(SIZES, [scores[name, count][0] for count in SIZES], ".-", label=name)
        axes.set(title=title, xscale="log", xlabel="features or components", ylabel="accuracy, %")
        axes.set_xticks([*SIZES, 100], map(str, [*SIZES, 100]))
        axes.minorticks_off()
    legend_entries = axes.get_legend_handles_labels()
    figure.legend(*legend_entries, loc="outside lower center", ncols=4, fontsize=9)
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    results = {}
    for name, repeats in REPEATS.items():
        with np.load(Path(sys.argv[1]) / f"{name}.npz") as stored:
            results[name] = cross_validate(stored["X"].astype(float), stored["y"], repeats)
    print_table(results)
    draw_curves(results, sys.argv[2])
