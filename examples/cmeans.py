"""k-means on iris: the result depends on the initialization, and inertia falls with each cluster.

Run as `python examples/cmeans.py figure.png`.
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_iris

from separa import PCA, CMeans

COLORS = np.array(["#1f6fb4", "#d9730d", "#2e9e5b"])
X = load_iris().data
INITIAL_CENTERS = {
    "One flower of each species": X[[0, 50, 100]],
    "Three flowers of one species": X[[50, 60, 70]],
    "Two centers in the small group": X[[15, 41, 100]],
}


def draw_partition(axes, name, init, pca):
    model = CMeans(3, init=init).fit(X)
    axes.scatter(*pca.transform(X).T, c=COLORS[model.labels_], s=10, alpha=0.6, linewidths=0)
    before, after = pca.transform(init), pca.transform(model.cluster_centers_)
    for tail, head in zip(before, after, strict=True):
        axes.annotate("", head, tail, arrowprops={"arrowstyle": "->", "color": "0.2"})
    axes.scatter(*before.T, c="white", edgecolors="black", s=40, label="initial center")
    axes.scatter(*after.T, c=COLORS, edgecolors="black", marker="*", s=170, label="final center")
    axes.set(xticks=[], yticks=[], xlabel="PC1", ylabel="PC2")
    title = f"{name}\ninertia = {model.inertia_:.2f} after {model.n_iter_} passes"
    axes.set_title(title, fontsize=10)


def draw_inertia(left, right):
    n_distinct = len(np.unique(X, axis=0))
    counts = np.arange(1, n_distinct + 1)
    inertias = np.array([CMeans(count, random_state=0).fit(X).inertia_ for count in counts])
    left.plot(counts[:10], inertias[:10], "o-")
    left.set(xlabel="number of clusters", ylabel="inertia", xticks=counts[:10], ylim=0)
    left.set_title("The elbow suggests two or three clusters", fontsize=10)
    right.plot(counts, inertias)
    right.set_yscale("symlog", linthresh=1)
    right.set(xlabel="number of clusters", ylabel="inertia (logarithmic above 1)", ylim=0)
    right.set_title(
        f"Inertia is {inertias[-1]:g} with a cluster for each of {n_distinct} distinct flowers,\n"
        "so its minimum cannot select the number of clusters",
        fontsize=10,
    )


def main(path):
    figure = Figure(figsize=(11, 6.4), layout="constrained")
    top, bottom = figure.subfigures(2)
    pca = PCA(2).fit(X)
    for axes, (name, init) in zip(top.subplots(1, 3), INITIAL_CENTERS.items(), strict=True):
        draw_partition(axes, name, init, pca)
    top.axes[0].legend(loc="upper center", fontsize=9)
    draw_inertia(*bottom.subplots(1, 2))
    figure.savefig(path, dpi=80)


if __name__ == "__main__":
    main(sys.argv[1])
