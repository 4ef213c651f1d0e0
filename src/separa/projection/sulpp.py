"""Supervised uncorrelated locality preserving projection."""

from dataclasses import KW_ONLY
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin

from separa._backends.dask.arrays import make_uniform_weights, map_partitions, persist_rows
from separa._backends.protocol import DaskRequirement, select_backend
from separa._base.constraints import StringOptions, fitted, parameter
from separa._base.dispatch import (
    dispatch_accuracy,
    dispatch_query,
    reject_dask,
    reject_dask_input,
    run_query,
)
from separa._base.estimator import estimator
from separa._base.validation import check_multiple_classes, convert_string_dtype
from separa._engine.neighbor_search.index import ReferenceLabels
from separa._engine.neighbor_search.votes import compute_knn_probabilities
from separa._runtime.arguments import format_argument
from separa._runtime.arrays import FloatArray, IntArray, LabelArray
from separa.projection.base import apply_projection
from separa.projection.graph import Graph
from separa.projection.lpp import GraphProjection, compute_uncorrelated_components


@estimator
class SULPP(ClassifierMixin, GraphProjection):
    """Supervised uncorrelated locality preserving projection, with a minimum-distance classifier.

    Parameters
    ----------
    n_components : int, optional
        The number of components, at most the rank of the centered data. By default
        min(rank, max(2 * n_classes, 10)).
    n_neighbors : int, default 20
        The number of neighbors that each sample selects, or all if there are fewer.
    ridge : float, default 0.1
        Adds ``ridge * tr(X'LX) / n_samples`` to the diagonal of X'LX. The trace counts as at most
        100 times what the median eigenvalue implies, in case a few directions dominate it.
    scaling : {"eigenvalue", "degree"}, default "eigenvalue"
        "degree" normalizes each component φ to φ'X'DXφ = 1. "eigenvalue" also divides it by √λ, so
        that components that preserve locality poorly contribute less to distances.
    device : {"cpu", "cuda"}, default "cpu"
        "cuda" runs the neighbor search on an NVIDIA GPU.
    edges : {"classmates", "nearest", "similar"}, default "classmates"
        The neighbors that a sample selects: the nearest of the same class, the nearest of any
        class, or those of any class with the largest weights. Dask input excludes "similar".
    rule : {"neighbor", "mean"}, default "neighbor"
        Whether `predict` returns the class of the nearest training sample or the nearest class
        mean.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The components φ. The largest entry of each is positive.
    mean_ : ndarray of shape (n_features,)
        The mean of the training samples.
    eigenvalues_ : ndarray of shape (n_components,)
        The ratios λ, in ascending order.
    n_components_ : int
        The number of components.
    classes_ : ndarray of shape (n_classes,)
        The sorted labels.
    prototypes_ : ndarray of shape (n_prototypes, n_components)
        The projected training samples or class means.
    prototype_classes_ : ndarray of shape (n_prototypes,)
        The index in ``classes_`` of each prototype's class.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The feature names seen in `fit`, if X had string column names.

    See Also
    --------
    LPP : The unsupervised variant, without the constraint.
    LDA : A supervised projection with at most n_classes - 1 components.

    Notes
    -----
    1. Connect each sample to ``n_neighbors`` others. With e = exp(-‖xi - xj‖² / t), where t is the
       mean squared distance between samples, an edge has weight e(1 + e) within a class and
       e(1 - e) between classes.
    2. Form the symmetric weight matrix W, the diagonal matrix D of its row sums, and L = D - W.
    3. Compute the components in sequence. For centered X, each minimizes λ = φ'X'LXφ / φ'X'DXφ,
       subject to its output being uncorrelated with those of the earlier components.
    4. Classify by minimum distance in the projected space.

    The weight in step 1 is a reconstruction: the publication names it but gives no formula. The
    ridge and the division by √λ are additions. Standardize features of different units first.

    References
    ----------
    Chinese patent publication CN101515328, 2009.

    X. He and P. Niyogi, "Locality preserving projections", NIPS, 2003.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from separa import SULPP
    >>> X, y = load_iris(return_X_y=True)
    >>> sulpp = SULPP(2).fit(X[::2], y[::2])
    >>> sulpp.transform(X[1::2]).shape
    (75, 2)
    >>> sulpp.predict(X[[1, 51, 101]]).tolist()
    [0, 1, 2]
    """

    _: KW_ONLY
    edges: str = parameter("classmates", StringOptions("classmates", "nearest", "similar"))
    rule: str = parameter("neighbor", StringOptions("neighbor", "mean"))

    classes_: LabelArray = fitted("label", "c")
    prototypes_: FloatArray = fitted("float", "p", "k")
    prototype_classes_: IntArray = fitted("int", "p", indexes="c")

    def fit(self, X: ArrayLike, y: ArrayLike, graph: Any = None) -> Self:
        """Build the neighbor graph, and compute the components and the prototypes.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The training samples.
        y : array-like of shape (n_samples,)
            The class labels.
        graph : Graph, or dense or sparse matrix of shape (n_samples, n_samples), optional
            Non-negative weights W to use instead of the neighbor graph. They are symmetrized as
            max(W[i, j], W[j, i]).

        Returns
        -------
        self : object
            The fitted estimator.
        """
        X, classes, y_encoded = self._validate_labeled_input(X, y)
        check_multiple_classes(classes, "SULPP")
        problem = self._build_locality_problem(X, graph, y_encoded, self.edges)
        n_components = self._resolve_n_components(problem, max(2 * len(classes), 10))
        self._set_components(problem, compute_uncorrelated_components(problem, n_components))

        project = partial(apply_projection, mean=self.mean_, components=self.components_)
        prototypes = map_partitions(project, X)
        if self.rule == "mean":
            scatter = self._backend.compute_scatter(
                prototypes, y_encoded, covariance_type="diagonal"
            )
            prototypes, y_encoded = scatter.means, np.arange(len(classes))
            self._backend = select_backend(prototypes, self.device)  # the means are in memory
        self.classes_, self.prototype_classes_ = classes, y_encoded
        self.prototypes_ = persist_rows(prototypes, copy=False)
        self._build_derived_state()
        return self

    @dispatch_query
    def predict(self, X: ArrayLike) -> LabelArray:
        """Predict the class of the nearest prototype in the projected space.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            The samples. A Dask array or data frame gives a lazy Dask array.

        Returns
        -------
        ndarray of shape (n_queries,)
            The class labels. Prototypes that are tied for nearest vote.
        """
        return run_query(X, self._project_queries, self._compute_votes, self._choose_labels)

    def _project_queries(self, X: ArrayLike) -> FloatArray:
        return apply_projection(self._validate_predict_input(X), self.mean_, self.components_)

    def _compute_votes(self, queries: FloatArray) -> FloatArray:
        return compute_knn_probabilities(self._index, queries, 1, self._reference_labels)

    def _choose_labels(self, votes: FloatArray) -> LabelArray:
        return self.classes_[votes.argmax(axis=1)]

    @reject_dask
    def neighbor_graph(self, X: ArrayLike, y: ArrayLike) -> Graph:
        """Build the graph that `fit` would use. The estimator need not be fitted.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The training samples.
        y : array-like of shape (n_samples,)
            The class labels.

        Returns
        -------
        Graph
            ``similarity`` (W) and ``laplacian`` (L) are sparse, of shape (n_samples, n_samples).
            ``degrees`` is the diagonal of D, of shape (n_samples,).
        """
        return self._validate_and_build_graph(X, y, self.edges)

    def _get_dask_requirements(self) -> DaskRequirement:
        if self.edges == "similar":
            hint = f"Use {format_argument('edges', 'classmates')}, whose graph rarely differs."
            reject_dask_input(format_argument("edges", "similar"), hint)
        return super()._get_dask_requirements()

    @dispatch_accuracy
    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Compute the accuracy of `predict`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The test samples.
        y : array-like of shape (n_samples,)
            Their true labels.
        sample_weight : array-like of shape (n_samples,), optional
            Their non-negative weights.

        Returns
        -------
        float
            The weighted fraction of correct predictions.
        """
        return super().score(X, convert_string_dtype(y), sample_weight)

    def _build_derived_state(self) -> None:
        if not self.prototypes_.size:
            raise ValueError(f"prototypes_ must be non-empty; got shape {self.prototypes_.shape}.")
        self._index = self._backend.create_neighbor_index(self.prototypes_, 2)
        labels, weights = self.prototype_classes_, make_uniform_weights(self.prototype_classes_)
        self._reference_labels = ReferenceLabels(labels, weights, len(self.classes_))

    def _is_supervised(self) -> bool:
        return True
