"""Radial basis functions and ridge regression, straight from their definitions."""

import numpy as np


def compute_activations(X, centers, widths, window="gaussian"):
    differences = X[:, None, :] - centers[None, :, :]
    if window == "manhattan":
        return np.exp(-np.abs(differences).sum(axis=2) / widths)
    distances = np.sqrt((differences**2).sum(axis=2))
    return np.exp(-((distances / widths) ** 2) / 2 if window == "gaussian" else -distances / widths)


def append_ones(Z):
    return np.column_stack([Z, np.ones(len(Z))])


def solve_ridge(Z, targets, ridge, weights):
    """Solve weighted ridge regression. The bias is the last row, and is not penalized."""
    sqrt_weights = np.sqrt(weights)[:, None]
    penalty = np.sqrt(ridge) * np.eye(Z.shape[1], Z.shape[1] + 1)
    rhs = np.vstack([targets * sqrt_weights, np.zeros((len(penalty), targets.shape[1]))])
    return np.linalg.lstsq(np.vstack([append_ones(Z) * sqrt_weights, penalty]), rhs)[0]


def predict_kernel_ridge(K, targets, ridge, weights, train, test):
    """Predict the rows `test` by kernel ridge regression on K + 1, fitted to the rows `train`."""
    system = K[np.ix_(train, train)] + 1 + np.diag(ridge / weights[train])
    return (K[np.ix_(test, train)] + 1) @ np.linalg.solve(system, targets[train])


def compute_squared_loss(X, targets, sample_weights, centers, widths, weights, ridge):
    errors = append_ones(compute_activations(X, centers, widths)) @ weights - targets
    return (sample_weights @ (errors**2).sum(axis=1) + ridge * (weights[:-1] ** 2).sum()) / 2
