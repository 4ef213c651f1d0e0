"""The regularized Gaussian classifier with full d × d matrices."""

import numpy as np
from scipy.special import softmax
from scipy.stats import multivariate_normal


def compute_posteriors(X, y, queries, shrinkage, pooling, counts=None):
    """Compute the posteriors. `counts` replaces the class sizes in priors and covariances."""
    classes = [X[y == label] for label in np.unique(y)]
    counts = np.array([len(rows) for rows in classes] if counts is None else counts)
    sums = [(rows - rows.mean(axis=0)).T @ (rows - rows.mean(axis=0)) for rows in classes]
    pooled = sum(sums) / counts.sum()
    scores = []
    for j, weight in enumerate(np.broadcast_to(pooling, len(classes))):
        mixed = (1 - weight) * sums[j] / counts[j] + weight * pooled
        covariance = (1 - shrinkage) * mixed + shrinkage * np.diag(np.diag(pooled))
        density = multivariate_normal(classes[j].mean(axis=0), covariance)
        scores.append(np.log(counts[j]) + density.logpdf(queries))
    return softmax(np.column_stack(scores), axis=1)
