"""LPP and SULPP as the textbook writes them, with dense n × n matrices."""

import numpy as np
import scipy.linalg


def build_graph(X, k, y=None, edges="classmates"):
    """Build W for LPP (y=None) or SULPP. Distances must be distinct."""
    n = len(X)
    squared_distances = ((X[:, None] - X[None]) ** 2).sum(axis=2)
    weights = np.exp(-squared_distances / (squared_distances.sum() / (n * (n - 1))))
    if y is not None:
        weights = np.where(y[:, None] == y, weights * (1 + weights), weights * (1 - weights))
    W = np.zeros((n, n))
    for i in range(n):
        others = [j for j in range(n) if j != i]
        if y is not None and edges == "classmates":
            others = [j for j in others if y[j] == y[i]]
        costs = -weights[i] if edges == "similar" else squared_distances[i]
        for j in sorted(others, key=costs.__getitem__)[:k]:
            W[i, j] = W[j, i] = weights[i, j]
    return W


def compute_matrices(X, W, ridge):
    """Return a basis of the centered data, and St, S_L and S_D in that basis."""
    centered = X - X.mean(axis=0)
    basis = scipy.linalg.orth(centered.T, rcond=1e-10)
    Z, D = centered @ basis, np.diag(W.sum(axis=1))
    S_L = Z.T @ (D - W) @ Z
    S_L += ridge * np.trace(S_L) / len(X) * np.eye(len(S_L))
    return basis, Z.T @ Z / len(X), S_L, Z.T @ D @ Z


def fit_lpp(X, W, n_components, ridge=0.1):
    basis, _, S_L, S_D = compute_matrices(X, W, ridge)
    values, vectors = scipy.linalg.eig(S_L, S_D)
    order = values.real.argsort()[:n_components]
    return values.real[order], _normalize_components(vectors.real[:, order], S_D, basis)


def fit_sulpp(X, W, n_components, ridge=0.1):
    """Solve R(k) S_L φ = λ S_D φ for each component, skipping its k - 1 spurious zeros."""
    basis, St, S_L, S_D = compute_matrices(X, W, ridge)
    inverse = np.linalg.inv(S_D)
    eigenvalues, components = [], np.empty((len(St), 0))
    for k in range(n_components):
        Q = St @ components
        R = np.eye(len(St)) - Q @ np.linalg.solve(Q.T @ inverse @ Q, Q.T @ inverse)
        values, vectors = np.linalg.eig(inverse @ R @ S_L)
        index = values.real.argsort()[k]
        eigenvalues.append(values.real[index])
        components = np.column_stack([components, vectors.real[:, index]])
    return np.array(eigenvalues), _normalize_components(components, S_D, basis)


def _normalize_components(columns, S_D, basis):
    """Return the components as rows, with φ'S_Dφ = 1 and the largest entry positive."""
    components = [basis @ phi / np.sqrt(phi @ S_D @ phi) for phi in columns.T]
    return np.array([phi * np.sign(phi[np.abs(phi).argmax()]) for phi in components])
