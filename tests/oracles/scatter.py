"""Scatter matrices from their definitions, one class at a time."""

import numpy as np


def compute_covariance(X, weights=None):
    return np.atleast_2d(np.cov(np.asarray(X, float).T, bias=True, aweights=weights))


def compute_within_scatter(X, y):
    return sum(np.mean(y == label) * compute_covariance(X[y == label]) for label in np.unique(y))


def compute_between_scatter(X, y):
    offsets = {label: X[y == label].mean(axis=0) - X.mean(axis=0) for label in np.unique(y)}
    return sum(np.mean(y == label) * np.outer(offset, offset) for label, offset in offsets.items())
