"""Voronoi cells before and after editing.

Run as `python examples/voronoi_editing.py figure.png`.
"""

import sys

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from scipy.spatial import Voronoi, voronoi_plot_2d
from sklearn.datasets import make_moons

from separa import HartCondenser, KNNClassifier, VoronoiEditor, WilsonEditor

COLORS = np.array(["#1f6fb4", "#d9730d"])
COLORMAP = ListedColormap(["#dcebf7", "#fde9d3"])
EDITORS = {
    "Voronoi editing": VoronoiEditor(),
    "Gabriel graph": VoronoiEditor(graph="gabriel"),
    "Relative-neighborhood graph": VoronoiEditor(graph="relative"),
    "Hart's condensing": HartCondenser(),
    "Wilson's editing": WilsonEditor(),
}

X, y = make_moons(200, noise=0.23, random_state=3)
xx, yy = np.meshgrid(np.linspace(-1.7, 2.7, 440), np.linspace(-1.3, 1.8, 310))
grid = np.column_stack([xx.ravel(), yy.ravel()])


def predict_grid(kept):
    return KNNClassifier(1).fit(X[kept], y[kept]).predict(grid).reshape(xx.shape)


def draw_cells(axes, name, kept, before):
    after = predict_grid(kept)
    extent = (xx.min(), xx.max(), yy.min(), yy.max())
    axes.imshow(after, extent=extent, origin="lower", cmap=COLORMAP, interpolation="nearest")
    # Four far points close the outer cells, whose edges would otherwise be dashed rays.
    corners = [(-99, -99), (-99, 99), (99, -99), (99, 99)]
    cells = Voronoi([*X[kept], *corners])
    voronoi_plot_2d(
        cells, axes, show_points=False, show_vertices=False, line_colors="0.6", line_width=0.5
    )
    axes.contour(xx, yy, before, [0.5], colors="black", linewidths=1)
    axes.scatter(*X[kept].T, c=COLORS[y[kept]], s=9, zorder=3)
    title = f"{name}\n{len(kept)} samples; {np.mean(after != before):.1%} of the area changes class"
    axes.set(xlim=extent[:2], ylim=extent[2:], xticks=[], yticks=[])
    axes.set_title(title, fontsize=10)


def main(path):
    figure = Figure(figsize=(11, 6.2), layout="constrained")
    figure.suptitle("Color: the 1-NN decision from the kept samples. Black: the original boundary.")
    subsets = {"Before editing": np.arange(len(X))}
    subsets |= {name: editor.fit(X, y).sample_indices_ for name, editor in EDITORS.items()}
    before = predict_grid(subsets["Before editing"])
    for axes, (name, kept) in zip(figure.subplots(2, 3).flat, subsets.items(), strict=True):
        draw_cells(axes, name, kept, before)
    figure.savefig(path, dpi=80)


if __name__ == "__main__":
    main(sys.argv[1])
