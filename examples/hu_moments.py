"""The demo's shapes, at random positions, sizes and angles, and two of their Hu moments.

python examples/hu_moments.py moments.png

The moments are invariant to pose. The variance within a class comes from random distortions.
"""

import sys

import numpy as np
from matplotlib.figure import Figure

from separa import HuMoments
from separa.cli.demo import draw_shapes

COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"]
N_SHOWN = 6

images, labels = draw_shapes()
moments = HuMoments().transform(images)
classes = np.unique(labels)

figure = Figure(figsize=(10, 4), layout="constrained")
left, right = figure.subplots(1, 2)
left.imshow(np.block([list(images[labels == label][:N_SHOWN]) for label in classes]), cmap="gray_r")
left.set_xticks([])
left.set_yticks((np.arange(len(classes)) + 0.5) * images.shape[1], classes)
for label, color in zip(classes, COLORS, strict=True):
    right.scatter(*moments[labels == label][:, [0, 2]].T, color=color, s=10, label=label)
right.set(xlabel="h1", ylabel="square root of h3")
right.legend(frameon=False)
figure.savefig(sys.argv[1], dpi=80)
