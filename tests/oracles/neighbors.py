"""Distances, neighbors and votes, by brute force."""

from fractions import Fraction

import numpy as np


def compute_distances(queries, references, metric="euclidean", p=2):
    references = np.asarray(references, np.float64)
    queries = np.asarray(queries, np.float64)
    return np.array([_compute_query_distances(query, references, metric, p) for query in queries])


def _compute_query_distances(query, references, metric, p):
    differences = np.abs(references - query)
    if metric == "euclidean":
        return np.sqrt((differences**2).sum(axis=1))
    if metric == "manhattan":
        return differences.sum(axis=1)
    if metric == "chebyshev":
        return differences.max(axis=1)
    if metric == "minkowski":
        return (differences**p).sum(axis=1) ** (1 / p)
    if metric == "hamming":
        return (differences > 0).sum(axis=1).astype(float)
    if metric == "mahalanobis":
        inverse = np.linalg.inv(np.atleast_2d(np.cov(references.T, bias=True)))
        return np.sqrt([(row - query) @ inverse @ (row - query) for row in references])
    assert metric == "angle"
    cosines = references @ query / np.linalg.norm(references, axis=1) / np.linalg.norm(query)
    return np.arccos(np.clip(cosines, -1, 1))


def find_nearest(distance_matrix, k):
    """Return the k smallest values in each row of `distance_matrix`, and their indices."""
    indices = np.argsort(distance_matrix, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(distance_matrix, indices, axis=1), indices


def count_votes(row, labels, k, weights=None, by_distance=False):
    """Count one query's exact votes by label. Ties at the k-th distance split the last votes."""
    kth_distance = sorted(row)[k - 1]
    tie_weight = Fraction(k - int((row < kth_distance).sum()), int((row == kth_distance).sum()))
    weights = np.ones(len(row)) if weights is None else weights
    totals = dict.fromkeys(sorted(set(labels)), Fraction(0))
    for distance, label, weight in zip(row, labels, weights, strict=True):
        if distance <= kth_distance:
            vote = Fraction(weight) * (tie_weight if distance == kth_distance else 1)
            if by_distance:
                vote *= int(distance == 0) if min(row) == 0 else 1 / Fraction(distance)
            totals[label] += vote
    return totals


def find_winning_labels(row, labels, k):
    """Return the labels with the most votes and, among those, the nearest member."""
    totals = count_votes(row, labels, k)
    top_labels = [label for label, vote in totals.items() if vote == max(totals.values())]
    min_distances = {label: row[np.asarray(labels) == label].min() for label in top_labels}
    return [label for label in top_labels if min_distances[label] == min(min_distances.values())]


def compute_loo_accuracy(X, labels, k):
    n_correct = 0
    for i, row in enumerate(compute_distances(X, X)):
        best = find_winning_labels(np.delete(row, i), np.delete(labels, i), k)
        n_correct += (labels[i] in best) / len(best)
    return n_correct / len(X)
