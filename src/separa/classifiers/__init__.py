"""Classifiers: nearest mean, LDA and QDA, k-NN, kernel density, RCE and RBF networks."""

lazy from separa.classifiers.gaussian.classifier import GaussianClassifier as GaussianClassifier
lazy from separa.classifiers.knn import KNNClassifier as KNNClassifier
lazy from separa.classifiers.nearest_mean import NearestMeanClassifier as NearestMeanClassifier
lazy from separa.classifiers.parzen import ParzenClassifier as ParzenClassifier
lazy from separa.classifiers.parzen import PNNClassifier as PNNClassifier
lazy from separa.classifiers.rbf.classifier import RBFNetworkClassifier as RBFNetworkClassifier
lazy from separa.classifiers.rce import RCEClassifier as RCEClassifier

__all__ = [name for name in dir() if not name.startswith("_")]
