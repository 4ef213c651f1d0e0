"""Two ways to use p = k / (nV): Parzen fixes the volume V, and k-NN fixes the count k.

python examples/parzen_and_knn.py densities.png

No single bandwidth suits both the narrow mode and the broad one, so the Parzen estimate
oversmooths the first and undersmooths the second. The k-NN radius adapts, but its estimate is
not smooth, and its tails decay so slowly that its integral is infinite.
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import norm

from separa import KNNDensity, ParzenDensity

SAMPLE_SIZES = [16, 256, 16_384]

rng = np.random.default_rng(1)
size = (max(SAMPLE_SIZES), 1)
X = np.where(rng.random(size) < 0.3, rng.normal(-2, 0.15, size), rng.normal(2, 1.2, size))
grid = np.linspace(-6, 8, 900)
true_density = 0.3 * norm.pdf(grid, -2, 0.15) + 0.7 * norm.pdf(grid, 2, 1.2)

figure = Figure(figsize=(10, 5), layout="constrained")
figure.suptitle("Parzen and k-NN estimates, on a logarithmic scale (the true density is gray)")
panels = figure.subplots(2, 3, sharex=True, sharey=True)
for column, n in zip(panels.T, SAMPLE_SIZES, strict=True):
    parzen, knn = ParzenDensity().fit(X[:n]), KNNDensity().fit(X[:n])
    titles = f"Parzen, h = {parzen.bandwidth_[0]:.2g}", f"k-NN, k = {knn.n_neighbors_}"
    for axes, model, title, color in zip(column, (parzen, knn), titles, ("C0", "C1"), strict=True):
        axes.fill_between(grid, true_density, color="0.87")
        axes.plot(grid, np.exp(model.score_samples(grid[:, None])), color, linewidth=1)
        axes.set(title=f"{title}, n = {n:,}", yscale="log", xlim=(-6, 8), ylim=(5e-4, 3))
figure.savefig(sys.argv[1], dpi=80)
