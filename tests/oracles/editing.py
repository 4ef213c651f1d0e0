"""Editing and k-means as the textbooks state them."""

from itertools import product

import numpy as np
from scipy.optimize import linprog


def are_cells_adjacent(X, i, j):
    """Return whether some point is equidistant from i and j, and strictly farther from the rest."""
    offsets = (X - X[i]) / X.std(axis=0).max()
    others = np.delete(offsets, [i, j], axis=0)
    solution = linprog(
        c=[0] * X.shape[1] + [-1],
        A_ub=np.column_stack([2 * others, np.ones(len(others))]),
        b_ub=(others**2).sum(axis=1),
        A_eq=[[*2 * offsets[j], 0]],
        b_eq=[offsets[j] @ offsets[j]],
        bounds=[(None, None)] * X.shape[1] + [(None, 1)],
    )
    return -solution.fun > 1e-7


def edit_voronoi(X, y):
    kept = set()
    for i, j in zip(*np.nonzero(y[:, None] < y), strict=True):
        if not {i, j} <= kept and are_cells_adjacent(X, i, j):
            kept |= {i, j}
    return sorted(kept)


def edit_by_proximity_graph(squared_distances, y, graph):
    """Return the indices with an other-class graph neighbor, given the squared distances."""
    combine = {"gabriel": np.add, "relative": np.maximum}[graph]
    return [
        i
        for i, row in enumerate(squared_distances)
        if (~(combine(row, squared_distances) < row[:, None]).any(axis=1) & (y != y[i])).any()
    ]


def condense_hart(distances, y, order):
    kept, n_kept = [order[0]], 0
    while n_kept < len(kept):
        n_kept = len(kept)
        for i in order:
            row = distances[i, kept]
            if i not in kept and (y[kept][row == row.min()] != y[i]).any():
                kept.append(i)
    return sorted(kept)


def edit_wilson(distances, y, k):
    """Return the kept indices, for distinct distances. The nearest neighbor breaks tied votes."""
    kept = []
    for i, row in enumerate(distances):
        neighbor_labels = [y[j] for j in np.argsort(row) if j != i][:k]
        if max(neighbor_labels, key=neighbor_labels.count) == y[i]:
            kept.append(i)
    return kept


def compute_inertia(X, labels):
    return sum(((X[labels == c] - X[labels == c].mean(axis=0)) ** 2).sum() for c in set(labels))


def compute_max_move_gain(X, labels):
    """Return the largest decrease in inertia from moving one sample to another cluster."""
    counts = np.bincount(labels)
    means = np.array([X[labels == c].mean(axis=0) for c in range(len(counts))])
    squared_distances = ((X[:, None] - means) ** 2).sum(axis=2)
    assigned = np.arange(len(X)), labels
    sizes = counts[labels]
    savings = np.where(sizes > 1, squared_distances[assigned] * sizes / np.maximum(sizes - 1, 1), 0)
    costs = squared_distances * counts / (counts + 1)
    costs[assigned] = np.inf
    return (savings - costs.min(axis=1)).max()


def compute_min_inertia(X, n_clusters):
    partitions = product(range(n_clusters), repeat=len(X) - 1)
    return min(compute_inertia(X, np.array([0, *labels])) for labels in partitions)
