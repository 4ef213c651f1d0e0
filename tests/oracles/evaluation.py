"""Test doubles: classifiers that record their input or return given predictions."""

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin


class SpyClassifier(ClassifierMixin, BaseEstimator):
    """A classifier that logs the first column of its training and test data, and its groups."""

    def __init__(self, log=None):
        self.log = log

    def __sklearn_clone__(self):
        return SpyClassifier(self.log)

    def fit(self, X, y, groups=None):
        self.classes_ = np.unique(y)
        self.trained_, self.groups_ = np.asarray(X)[:, 0].tolist(), groups
        return self

    def predict(self, X):
        self.log.append((self.trained_, np.asarray(X)[:, 0].tolist(), self.groups_))
        return np.full(len(X), self.classes_[0])


class ColumnClassifier(ClassifierMixin, BaseEstimator):
    """A classifier that predicts the value in `column`, so that a test sets every prediction."""

    def __init__(self, column=0):
        self.column = column

    def fit(self, X, y):
        self.classes_ = np.unique(y)
        return self

    def predict(self, X):
        return np.asarray(X)[:, self.column].astype(int)


def compute_reject_and_error_rates(confidence, is_correct, threshold):
    accepted = [
        hit for value, hit in zip(confidence, is_correct, strict=True) if value >= threshold
    ]
    return 1 - len(accepted) / len(is_correct), accepted.count(False) / len(accepted)
