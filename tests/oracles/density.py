"""Kernel density estimates, leave-one-out and the RCE network, from their definitions."""

import numpy as np
from scipy.integrate import quad
from scipy.spatial.distance import cdist
from scipy.special import gammaln, logsumexp

KERNEL_NAMES = ["gaussian", "hypercube", "exponential", "triangular", "epanechnikov"]

_LOG_PROFILES = {
    "gaussian": lambda r: -(r**2) / 2,
    "exponential": lambda r: -r,
    "triangular": lambda r: np.log(np.maximum(1 - r, 0)),
    "epanechnikov": lambda r: np.log(np.maximum(1 - r**2, 0)),
}


def compute_log_kernels(X, queries, h, window):
    """Compute log K((q - x) / h) / Π h for every pair, normalized by numerical integration."""
    d = X.shape[1]
    h = np.broadcast_to(np.asarray(h, float), d)
    u = (np.asarray(queries, float)[:, None] - np.asarray(X, float)) / h
    with np.errstate(divide="ignore"):
        if window == "hypercube":
            return np.log((np.abs(u) <= 0.5).all(axis=2) * 1.0) - np.log(h).sum()
        profile = _LOG_PROFILES[window]
        end = {"gaussian": 40, "exponential": 200}.get(window, 1)
        radial = quad(lambda r: np.exp(profile(r)) * r ** (d - 1), 0, end, epsrel=1e-12)[0]
        sphere = np.log(2) + d / 2 * np.log(np.pi) - gammaln(d / 2)
        return profile(np.linalg.norm(u, axis=2)) - sphere - np.log(radial) - np.log(h).sum()


def compute_log_density(X, queries, h, window="gaussian", weights=None):
    weights = np.ones(len(X)) if weights is None else weights
    return logsumexp(
        compute_log_kernels(X, queries, h, window) + np.log(weights / weights.sum()), axis=1
    )


def compute_posteriors(
    X, y, queries, h, window="gaussian", weights=None, *, exclude_duplicates=False
):
    weights = np.ones(len(X)) if weights is None else weights
    log_terms = compute_log_kernels(X, queries, h, window) + np.log(weights)
    if exclude_duplicates:
        log_terms[(queries[:, None] == X).all(axis=2)] = -np.inf
    joint = np.column_stack([logsumexp(log_terms[:, y == label], axis=1) for label in np.unique(y)])
    joint[np.isinf(joint).all(axis=1)] = np.log([weights[y == c].sum() for c in np.unique(y)])
    return np.exp(joint - logsumexp(joint, axis=1, keepdims=True))


def compute_loo_likelihood(X, h, window="gaussian"):
    return np.mean([compute_log_density(X[(x != X).any(axis=1)], x[None], h, window) for x in X])


def compute_pnn_posteriors(X, y, queries, sigma):
    X, queries = (rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in (X, queries))
    outputs = np.exp((queries @ X.T - 1) / sigma**2)
    sums = np.column_stack([outputs[:, y == label].sum(axis=1) for label in np.unique(y)])
    return sums / sums.sum(axis=1, keepdims=True)


def compute_distances(X, queries, metric, p=3):
    if metric == "mahalanobis":
        return cdist(queries, X, metric, VI=np.linalg.inv(np.cov(X.T, bias=True)))
    if metric == "angle":
        return np.arccos(np.clip(1 - cdist(queries, X, "cosine"), -1, 1))
    if metric == "minkowski":
        return cdist(queries, X, metric, p=p)
    return cdist(queries, X, "cityblock" if metric in ("manhattan", "hamming") else metric)


def compute_rce_coverage(X, y, queries, metric="euclidean", cap=np.inf):
    """Return the radii, and the number of balls of each class that contain each query."""
    other_class_distances = np.where(y[:, None] != y, compute_distances(X, X, metric), np.inf)
    radii = np.minimum(cap, other_class_distances.min(axis=1) * (1 - 1e-9))
    is_inside = compute_distances(X, queries, metric) < radii
    return radii, np.column_stack([is_inside[:, y == label].sum(axis=1) for label in np.unique(y)])
