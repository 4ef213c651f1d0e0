"""The decision regions of the nearest-mean, linear and quadratic classifiers.

python examples/gaussian_boundaries.py boundaries.png

Two classes have correlated features, which the nearest mean ignores. The third has a different
covariance, which only the quadratic classifier models.
"""

import sys

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from separa import GaussianClassifier, NearestMeanClassifier

COLORS = ["#0072b2", "#d55e00", "#009e73"]
COLORMAP = ListedColormap(["#b5d6ea", "#f5c9a6", "#b3e2d3"])
POOLED = [[2.0, 1.2], [1.2, 1.0]]
CLASSES = [
    ([-1.2, 0.4], POOLED),
    ([0.9, -0.6], POOLED),
    ([2.6, 1.9], [[0.12, 0], [0, 0.12]]),
]
MODELS = {
    "Nearest mean": NearestMeanClassifier(),
    "Linear": GaussianClassifier(),
    "Quadratic": GaussianClassifier(boundary="quadratic"),
}


def make_data(n_per_class, seed):
    rng = np.random.default_rng(seed)
    rows = [rng.multivariate_normal(mean, covariance, n_per_class) for mean, covariance in CLASSES]
    return np.concatenate(rows), np.repeat(range(len(CLASSES)), n_per_class)


(X, y), test_set = make_data(70, seed=0), make_data(3000, seed=1)
xx, yy = np.meshgrid(np.linspace(-5, 5, 300), np.linspace(-3.7, 3.7, 230))
grid = np.column_stack([xx.ravel(), yy.ravel()])

figure = Figure(figsize=(11, 3.1), layout="constrained")
for axes, (name, model) in zip(figure.subplots(1, 3), MODELS.items(), strict=True):
    axes.pcolormesh(xx, yy, model.fit(X, y).predict(grid).reshape(yy.shape), cmap=COLORMAP)
    axes.scatter(*X.T, c=np.take(COLORS, y), s=9)
    title = f"{name}: {model.score(*test_set):.0%} test accuracy"
    axes.set(title=title, aspect="equal", xlim=(-5, 5), ylim=(-3.7, 3.7), xticks=[], yticks=[])
figure.savefig(sys.argv[1], dpi=80)
