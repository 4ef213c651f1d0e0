"""An RBF network's centers and decision boundary under three training methods.

python examples/rbf_trainings.py rbf.png

Clustering places five centers where the samples are. Gradient training moves and resizes them to
fit the boundary. The default uses each sample as a center, and selects the width by leave-one-out.
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from sklearn.datasets import make_moons

from separa import RBFNetworkClassifier

COLORS = ["#0072b2", "#d55e00"]
TRAINING_METHODS = {"clustered": {"n_centers": 5}, "gradient": {"n_centers": 5}, "samples": {}}

X, y = make_moons(160, noise=0.2, random_state=1)
X_test, y_test = make_moons(4000, noise=0.2, random_state=2)
xx, yy = np.meshgrid(np.linspace(-1.8, 2.8, 200), np.linspace(-1.6, 2.1, 160))
grid = np.column_stack([xx.ravel(), yy.ravel()])

figure = Figure(figsize=(11, 3.4), layout="constrained")
for axes, (training, options) in zip(figure.subplots(1, 3), TRAINING_METHODS.items(), strict=True):
    model = RBFNetworkClassifier(training=training, scaling="none", **options).fit(X, y)
    probabilities = model.predict_proba(grid)[:, 1].reshape(yy.shape)
    axes.pcolormesh(xx, yy, probabilities, cmap="RdBu_r", vmin=-0.8, vmax=1.8)
    axes.contour(xx, yy, probabilities, [0.5], colors="black", linewidths=1)
    axes.scatter(*X.T, c=np.take(COLORS, y), s=10)
    if training != "samples":
        for center, width in zip(model.centers_, model.widths_, strict=True):
            axes.add_artist(Circle(center, width, fill=False, color="0.3", linestyle=":"))
            axes.plot(*center, "k+", markersize=10, scalex=False, scaley=False)
    title = f'"{training}": {model.score(X_test, y_test):.1%} test accuracy'
    axes.set(title=title, aspect="equal", xticks=[], yticks=[], xlim=(-1.8, 2.8), ylim=(-1.6, 2.1))
figure.savefig(sys.argv[1], dpi=80)
