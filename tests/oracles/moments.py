"""Hu's invariants, term by term as he wrote them."""

import numpy as np


def compute_hu_moments(image):
    f = np.asarray(image, float)
    y, x = np.indices(f.shape)
    mass = f.sum()
    x, y = x - (x * f).sum() / mass, y - (y * f).sum() / mass

    def eta(p, q):
        return (x**p * y**q * f).sum() / mass ** (1 + (p + q) / 2)

    a, b = eta(3, 0) + eta(1, 2), eta(2, 1) + eta(0, 3)
    u, v = eta(3, 0) - 3 * eta(1, 2), 3 * eta(2, 1) - eta(0, 3)
    d = eta(2, 0) - eta(0, 2)
    return np.array(
        [
            eta(2, 0) + eta(0, 2),
            d**2 + 4 * eta(1, 1) ** 2,
            u**2 + v**2,
            a**2 + b**2,
            u * a * (a**2 - 3 * b**2) + v * b * (3 * a**2 - b**2),
            d * (a**2 - b**2) + 4 * eta(1, 1) * a * b,
            v * a * (a**2 - 3 * b**2) - u * b * (3 * a**2 - b**2),
        ]
    )
