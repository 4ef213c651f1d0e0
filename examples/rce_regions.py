"""The balls of an RCE network, and the regions of each prediction status.

python examples/rce_regions.py rce.png

Each ball extends to the nearest sample of the other class. Where balls of both classes overlap,
the status is "conflict". `max_radius` reduces conflicts and extrapolation, and covers less space.
"""

import sys

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Circle, Patch
from sklearn.datasets import make_moons

from separa import RCEClassifier

COLORS = ["#0072b2", "#d55e00"]
REGIONS = {
    "sure: class 0": "#b5d6ea",
    "sure: class 1": "#f5c9a6",
    "conflict": "#8c8c8c",
    "uncovered": "white",
}

X, y = make_moons(36, noise=0.17, random_state=3)
xx, yy = np.meshgrid(np.linspace(-2.2, 3.2, 400), np.linspace(-1.8, 2.3, 300))
grid = np.column_stack([xx.ravel(), yy.ravel()])

figure = Figure(figsize=(10, 4.4), layout="constrained")
for axes, max_radius in zip(figure.subplots(1, 2), (None, 0.4), strict=True):
    model = RCEClassifier(max_radius=max_radius).fit(X, y)
    status = model.predict_status(grid)
    regions = np.select([status == "conflict", status == "uncovered"], [2, 3], model.predict(grid))
    colormap = ListedColormap(list(REGIONS.values()))
    axes.pcolormesh(xx, yy, regions.reshape(yy.shape), cmap=colormap, vmin=0, vmax=3)
    for center, radius, label in zip(X, model.radii_, y, strict=True):
        axes.add_artist(Circle(center, radius, fill=False, color=COLORS[label], linewidth=0.5))
    axes.scatter(*X.T, c=np.take(COLORS, y), s=16, zorder=3)
    axes.set(title=f"max_radius = {max_radius}", aspect="equal", xticks=[], yticks=[])
patches = [Patch(facecolor=color, edgecolor="0.5", label=name) for name, color in REGIONS.items()]
figure.legend(handles=patches, loc="outside lower center", ncols=4, frameon=False)
figure.savefig(sys.argv[1], dpi=80)
