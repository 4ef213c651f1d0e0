"""The k-nearest-neighbor rule with a k that is too small, chosen by leave-one-out, and too large.

python examples/neighbor_counts.py counts.png
"""

import sys

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from sklearn.datasets import make_moons

from separa import KNNClassifier

COLORS = ["#0072b2", "#d55e00"]
COLORMAP = ListedColormap(["#b5d6ea", "#f5c9a6"])

X, y = make_moons(200, noise=0.3, random_state=0)
test_set = make_moons(10_000, noise=0.3, random_state=1)
xx, yy = np.meshgrid(np.linspace(-1.8, 2.8, 300), np.linspace(-1.5, 2, 230))
grid = np.column_stack([xx.ravel(), yy.ravel()])

figure = Figure(figsize=(11, 3.1), layout="constrained")
for axes, k in zip(figure.subplots(1, 3), (1, "auto", 120), strict=True):
    model = KNNClassifier(k).fit(X, y)
    axes.pcolormesh(xx, yy, model.predict(grid).reshape(yy.shape), cmap=COLORMAP)
    axes.scatter(*X.T, c=np.take(COLORS, y), s=9)
    k_label = f"{model.n_neighbors_} (auto)" if k == "auto" else k
    title = f"k = {k_label}: {model.score(*test_set):.0%} test accuracy"
    axes.set(title=title, aspect="equal", xticks=[], yticks=[])
figure.savefig(sys.argv[1], dpi=80)
