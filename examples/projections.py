"""Five handwritten digits on the first two components of each projection.

python examples/projections.py projections.png

Each projection is fitted to half of the rows and drawn on the others. PCA and LPP are
unsupervised; LDA and SULPP are supervised.
"""

import sys

from matplotlib.figure import Figure
from sklearn.datasets import load_digits

from separa import LDA, LPP, PCA, SULPP, KNNClassifier

COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"]

X, y = load_digits(n_class=len(COLORS), return_X_y=True)
train, test = slice(0, None, 2), slice(1, None, 2)

figure = Figure(figsize=(11, 3.3), layout="constrained")
for axes, method in zip(figure.subplots(1, 4), (PCA, LPP, LDA, SULPP), strict=True):
    points = method(2).fit(X[train], y[train]).transform(X)
    accuracy = KNNClassifier(5).fit(points[train], y[train]).score(points[test], y[test])
    for digit, color in enumerate(COLORS):
        axes.scatter(*points[test][y[test] == digit].T, color=color, s=7, label=f"digit {digit}")
    axes.set(title=f"{method.__name__}: 5-NN accuracy {accuracy:.0%}", xticks=[], yticks=[])
entries = axes.get_legend_handles_labels()
figure.legend(*entries, loc="outside lower center", ncols=len(COLORS), frameon=False, markerscale=2)
figure.savefig(sys.argv[1], dpi=80)
