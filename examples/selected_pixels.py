"""Ten of the digits' 64 pixels, as four selectors choose them, and their held-out accuracy.

Run as `python examples/selected_pixels.py figure.png`.
"""

import sys

from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from separa import FisherSelector, KNNClassifier, LayeredSelector, SubsetSelector

SELECTORS = {
    "Fisher: each pixel alone": FisherSelector(10),
    "Layered: no close pairs": LayeredSelector(10, multivariate=False),
    "Forward search, J2": SubsetSelector(10),
    "Forward search, k-NN": SubsetSelector(10, criterion="knn"),
}


def draw_selections(path):
    X, y = load_digits(return_X_y=True)
    X, X_test, y, y_test = train_test_split(X, y, test_size=0.5, stratify=y, random_state=0)
    scores = FisherSelector().fit(X, y).scores_.reshape(8, 8)
    figure = Figure(figsize=(10, 2.9), layout="constrained")
    panels = figure.subplots(1, 4)
    for axes, (title, selector) in zip(panels, SELECTORS.items(), strict=True):
        selected = selector.fit(X, y).selected_
        accuracy = KNNClassifier(5).fit(X[:, selected], y).score(X_test[:, selected], y_test)
        image = axes.imshow(scores, cmap="Blues")
        circle = {"boxstyle": "circle,pad=0.2", "facecolor": "white", "edgecolor": "#d9730d"}
        for rank, pixel in enumerate(selected, 1):
            axes.text(pixel % 8, pixel // 8, rank, ha="center", va="center", size=8, bbox=circle)
        axes.set(xticks=[], yticks=[], xlabel=f"held-out accuracy {accuracy:.1%}")
        axes.set_title(title, fontsize=10)
    figure.colorbar(image, ax=panels, label="Fisher score", shrink=0.75)
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    draw_selections(sys.argv[1])
