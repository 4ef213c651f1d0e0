"""Criteria, searches and filters from their definitions, with nothing shared or updated."""

import math
from collections import Counter
from fractions import Fraction
from itertools import combinations

import numpy as np

from oracles.scatter import compute_between_scatter, compute_covariance, compute_within_scatter


def compute_log_det(matrix):
    return np.linalg.slogdet(matrix)[1]


def compute_class_distance(name, first, second, pooled, s):
    delta, C1, C2 = (
        first.mean(axis=0) - second.mean(axis=0),
        compute_covariance(first),
        compute_covariance(second),
    )
    inv = np.linalg.inv
    if name == "mahalanobis":
        return delta @ inv(pooled) @ delta
    if name == "divergence":
        traces = np.trace(inv(C1) @ C2 + inv(C2) @ C1)
        return traces / 2 - len(delta) + delta @ (inv(C1) + inv(C2)) @ delta / 2
    s = 0.5 if name == "bhattacharyya" else s
    M = (1 - s) * C1 + s * C2
    log_det_term = compute_log_det(M) - (1 - s) * compute_log_det(C1) - s * compute_log_det(C2)
    return s * (1 - s) * delta @ inv(M) @ delta / 2 + log_det_term / 2


def compute_criterion(name, X, y, s=0.5, multiclass="sum"):
    """Compute a criterion, with three bins for "entropy" and three neighbors for "knn"."""
    if name == "entropy":
        cells = list(zip(*(bin_by_frequency(column, 3) for column in X.T), strict=True))
        return (
            compute_entropy(y)
            + compute_entropy(cells)
            - compute_entropy(zip(cells, y, strict=True))
        )
    if name == "knn":
        return compute_loo_accuracy(X / X.std(axis=0), y, 3)
    Sw, Sb = compute_within_scatter(X, y), compute_between_scatter(X, y)
    formulas = {
        "j1": lambda: np.trace(Sw + Sb),
        "j2": lambda: np.trace(np.linalg.inv(Sw) @ Sb),
        "j3": lambda: compute_log_det(Sb) - compute_log_det(Sw),
        "j4": lambda: np.trace(Sb) / np.trace(Sw),
        "j5": lambda: compute_log_det(Sw + Sb) - compute_log_det(Sw),
    }
    if name in formulas:
        return formulas[name]()
    pairs = list(combinations(np.unique(y), 2))
    values = [compute_class_distance(name, X[y == a], X[y == b], Sw, s) for a, b in pairs]
    if len(pairs) == 1 or multiclass == "min":
        return min(values)
    return np.dot([np.mean(y == a) * np.mean(y == b) for a, b in pairs], values)


def compute_loo_accuracy(X, y, k, groups=None):
    """Compute k-NN accuracy. Ties at the k-th distance split votes; the nearer class wins ties."""
    groups, total = np.arange(len(X)) if groups is None else groups, Fraction(0)
    for row, label, group in zip(X, y, groups, strict=True):
        others = groups != group
        distances = np.array([float(f"{d:.10e}") for d in ((X[others] - row) ** 2).sum(axis=1)])
        n_votes = min(k, len(distances))
        kth, votes = np.sort(distances)[n_votes - 1], {}
        tie_weight = Fraction(n_votes - int((distances < kth).sum()), int((distances == kth).sum()))
        for other in set(y[others]):
            to_class = distances[y[others] == other]
            n_nearer, n_tied = int((to_class < kth).sum()), int((to_class == kth).sum())
            votes[other] = n_nearer + tie_weight * n_tied, -to_class.min()
        winners = [other for other in votes if votes[other] == max(votes.values())]
        total += Fraction(int(label in winners), len(winners))
    return float(total / len(X))


def select_forward(score, d, size):
    selected = []
    while len(selected) < size:
        remaining = [j for j in range(d) if j not in selected]
        selected.append(max(remaining, key=lambda j: round(score([*selected, j]), 10)))
    return selected


def select_backward(score, d, size):
    kept = list(range(d))
    while len(kept) > size:
        after = {j: round(score([i for i in kept if i != j]), 10) for j in kept}
        kept.remove(max(kept, key=lambda j: (after[j], -score([j]))))
    return kept


def compute_entropy(labels):
    counts = Counter(labels).values()
    return -sum(count / sum(counts) * math.log2(count / sum(counts)) for count in counts)


def bin_by_frequency(column, n_bins):
    if len(set(column)) <= n_bins:
        return list(column)
    ranks = [np.sum(column < value) + np.sum(column <= value) for value in column]
    return [rank * n_bins // (2 * len(column)) for rank in ranks]


def find_mdl_cuts(column, y):
    values, n = np.unique(column), len(y)

    def compute_gain(cut):
        halves = y[column < cut], y[column > cut]
        return round(
            compute_entropy(y) - sum(len(half) / n * compute_entropy(half) for half in halves), 11
        )

    if len(values) < 2 or len(set(y)) < 2:
        return []
    cut = max((values[1:] + values[:-1]) / 2, key=compute_gain)
    low, high = column < cut, column > cut
    k, k1, k2 = (len(set(part)) for part in (y, y[low], y[high]))
    cost = math.log2(n - 1) + math.log2(3**k - 2) - k * compute_entropy(y)
    if (
        compute_gain(cut)
        <= (cost + k1 * compute_entropy(y[low]) + k2 * compute_entropy(y[high])) / n
    ):
        return []
    return [*find_mdl_cuts(column[low], y[low]), cut, *find_mdl_cuts(column[high], y[high])]


def compute_uncertainty(a, b):
    total = compute_entropy(a) + compute_entropy(b)
    return round(2 * (total - compute_entropy(zip(a, b, strict=True))) / total, 11) if total else 0


def select_fcbf(columns, y):
    relevance = [compute_uncertainty(column, y) for column in columns]
    kept = []
    for q in sorted(range(len(columns)), key=lambda j: -relevance[j]):
        is_predominant = all(
            compute_uncertainty(columns[p], columns[q]) < relevance[q] for p in kept
        )
        if relevance[q] > 0 and is_predominant:
            kept.append(q)
    return kept, relevance


def drop_closest_pairs(X, scores, method, size):
    """Drop one feature of each closest pair of unstandardized features, until `size` remain.

    Without `scores`, drop the one that is closer to the remaining features.
    """
    C, kept = compute_covariance(X), list(range(X.shape[1]))

    def compute_distance(i, j):
        block = C[np.ix_([i, j], [i, j])]
        r = abs(block[0, 1]) / math.sqrt(block[0, 0] * block[1, 1])
        if method == "compression":
            return np.linalg.eigvalsh(block)[0]
        dropped = min(i, j, key=lambda f: C[f, f] if scores is None else scores[f])
        return 1 - r if method == "correlation" else C[dropped, dropped] * (1 - r * r)

    distances = {(i, j): compute_distance(i, j) for i in kept for j in kept if i != j}
    while len(kept) > size:
        pair = min(combinations(kept, 2), key=distances.get)
        next_distances = {i: min(distances[i, j] for j in kept if j not in pair) for i in pair}
        kept.remove(min(pair, key=next_distances.get if scores is None else scores.__getitem__))
    return kept
