"""How a Parzen estimate depends on the kernel, the bandwidth and the number of samples.

python examples/window_widths.py bandwidths.png

Top: five kernels, each with its leave-one-out bandwidth, give similar estimates.
Bottom: the bandwidth matters far more. With h = h₁/√n every column converges, but slowly: a
small h₁ has high variance, and a large h₁ has high bias.
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import norm

from separa import ParzenDensity

KERNELS = ["gaussian", "hypercube", "exponential", "triangular", "epanechnikov"]
SAMPLE_SIZES, FIRST_BANDWIDTHS = [1, 16, 256, 16_384], [0.25, 1, 4, 16]

rng = np.random.default_rng(0)
size = (max(SAMPLE_SIZES), 1)
X = np.where(rng.random(size) < 0.4, rng.normal(-2, 0.5, size), rng.normal(1, 1, size))
grid = np.linspace(-5, 5, 600)
true_density = 0.4 * norm.pdf(grid, -2, 0.5) + 0.6 * norm.pdf(grid, 1, 1)


def draw_estimate(axes, model, n, title):
    estimate = np.exp(model.fit(X[:n]).score_samples(grid[:, None]))
    axes.fill_between(grid, true_density, color="0.87")
    axes.plot(grid, estimate, linewidth=1)
    axes.set_title(f"{title}, h = {model.bandwidth_[0]:.2g}", fontsize=9)
    axes.set(xticks=[], yticks=[], xlim=(-5, 5), ylim=(0, 0.55))


figure = Figure(figsize=(10, 7.5), layout="constrained")
top, bottom = figure.subfigures(2, height_ratios=[1, 3.6])
top.suptitle("The kernel matters little (64 samples; the true density is gray)")
for axes, kernel in zip(top.subplots(1, 5), KERNELS, strict=True):
    draw_estimate(axes, ParzenDensity(window=kernel), 64, kernel)

bottom.suptitle("The bandwidth matters a lot (Gaussian kernel, h = h₁/√n)")
for row, n in zip(bottom.subplots(4, 5), SAMPLE_SIZES, strict=True):
    row[0].set_ylabel(f"n = {n:,}")
    for axes, h1 in zip(row[:-1], FIRST_BANDWIDTHS, strict=True):
        model = ParzenDensity(bandwidth="schedule", first_bandwidth=h1)
        draw_estimate(axes, model, n, f"h₁ = {h1}")
    draw_estimate(row[-1], ParzenDensity(), n, "default")
figure.savefig(sys.argv[1], dpi=80)
