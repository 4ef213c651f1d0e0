"""Locality preserving projection, and the eigensolvers that it shares with SULPP."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.linalg import blas, cholesky, lapack
from sklearn.utils.validation import check_array

from separa._backends.dask.arrays import PartitionedArray
from separa._backends.protocol import Backend, DaskRequirement, check_device
from separa._base.constraints import (
    NONE,
    IntegerRange,
    RealRange,
    StringOptions,
    check_parameters,
    parameter,
)
from separa._base.dispatch import reject_dask
from separa._base.estimator import DeviceEstimator, estimator
from separa._base.validation import encode_labels
from separa._engine.scatter.eigen import (
    DEFAULT_RIDGE,
    FLOAT64_EPSILON,
    compute_eigenvalues,
    compute_factor_eigenpairs,
    compute_inverse_std,
    compute_nonzero_eigenpairs,
    compute_ridge_term,
    compute_rounding_variances,
    compute_top_eigenpairs,
    compute_trace_fraction,
    limit_solver_threads,
    normalize_signs,
    solve_lower_triangular,
)
from separa._engine.scatter.statistics import Scatter
from separa._runtime import progress
from separa._runtime.arguments import format_argument
from separa._runtime.arrays import FloatArray, IntArray
from separa.projection.base import (
    Projection,
    apply_projection,
    check_n_components,
    choose_covariance_type,
)
from separa.projection.dask_graph import compute_dask_graph_scatter
from separa.projection.graph import (
    Graph,
    build_heat_kernel_graph,
    build_supervised_graph,
    check_nonzero_variance,
    compute_graph_scatter,
    validate_graph,
)

# Maps samples and their mean to S_L and S_D, stacked, under a fixed graph.
GraphScatterFunction = Callable[[FloatArray, FloatArray], FloatArray]


@dataclass(frozen=True)
class LocalityProblem:
    """The matrices of the eigenproblem, in the basis of the r nonzero principal components.

    Attributes
    ----------
    mean : ndarray of shape (d,)
        The mean of the samples.
    basis : ndarray of shape (r, d)
        The principal components. Restriction to them removes the singularity when d > n.
    variances : ndarray of shape (r,)
        The total scatter St, which is diagonal in this basis.
    laplacian_scatter, degree_scatter : ndarray of shape (r, r)
        S_L = X'LX plus the ridge term, and S_D = X'DX, for centered X.
    """

    mean: FloatArray
    basis: FloatArray
    variances: FloatArray
    laplacian_scatter: FloatArray
    degree_scatter: FloatArray


def build_locality_problem(
    backend: Backend[NDArray[Any]], X: FloatArray, graph_scatter: GraphScatterFunction, ridge: float
) -> LocalityProblem:
    """Compute St, S_L and S_D of the samples X under the graph of ``graph_scatter``."""
    n = len(X)
    scatter = backend.compute_scatter(X, covariance_type=choose_covariance_type(X))
    check_nonzero_variance(float(scatter.sum_squares.sum()), n)
    if scatter.cross_products is None:  # wide data
        variances, basis = compute_factor_eigenpairs(scatter.compute_deviations(X) / np.sqrt(n))
        matrices = graph_scatter(apply_projection(X, scatter.mean, basis), np.zeros(len(basis)))
    else:
        variances, basis = compute_nonzero_eigenpairs(scatter.compute_within_scatter())
        matrices = basis @ graph_scatter(X, scatter.mean) @ basis.T
    laplacian_scatter, degree_scatter = (matrices + matrices.transpose(0, 2, 1)) / 2
    # If edges connect only equal samples, S_L is zero, and the ridge alone ranks the components.
    trace = max(np.trace(laplacian_scatter), 1e-12 * np.trace(degree_scatter))
    if ridge and compute_trace_fraction(variances) < 1:
        trace *= _compute_standardized_trace_fraction(laplacian_scatter, basis, scatter, X.dtype)
    laplacian_scatter[np.diag_indices(len(basis))] += compute_ridge_term(trace, n, ridge)
    return LocalityProblem(scatter.mean, basis, variances, laplacian_scatter, degree_scatter)


def _compute_standardized_trace_fraction(
    matrix: FloatArray, basis: FloatArray, scatter: Scatter, dtype: np.dtype
) -> float:
    """Apply `compute_trace_fraction` to a matrix in ``basis``, with standardized features."""
    scales = compute_inverse_std(scatter.compute_within_variances())
    triangle = np.linalg.qr((basis * scales).T, mode="r")
    values = compute_eigenvalues(triangle @ matrix @ triangle.T)
    noise = (compute_rounding_variances(scatter, dtype) * scales**2).max()
    return compute_trace_fraction(values, noise * values.sum() / np.count_nonzero(scales))


def compute_lpp_components(problem: LocalityProblem, n_components: int) -> FloatArray:
    """Solve S_L φ = λ S_D φ, and return the eigenvectors of the smallest λ as rows."""
    with limit_solver_threads(len(problem.basis)):
        lower, reduced = _reduce_to_standard_form(problem)
        return solve_lower_triangular(compute_top_eigenpairs(reduced, n_components)[1], lower)


def compute_uncorrelated_components(problem: LocalityProblem, n_components: int) -> FloatArray:
    """Minimize φ'S_L φ / φ'S_D φ repeatedly, subject to φ'St ψ = 0 for every earlier component ψ.

    A Householder reflection maps each constraint onto the first coordinate, which is then deleted.
    That leaves a standard symmetric eigenproblem with one dimension fewer.
    """
    rank = len(problem.basis)
    reflections: list[FloatArray] = []
    components = np.zeros((n_components, rank))
    task = progress.track_task("Computing uncorrelated components", n_components)
    with limit_solver_threads(rank), task as advance:
        lower, reduced = _reduce_to_standard_form(problem)
        for index, component in enumerate(components):
            component[index:] = compute_top_eigenpairs(reduced, 1)[1][0]
            for start in reversed(range(index)):
                _reflect_vector(component[start:], reflections[start])
            component[:] = solve_lower_triangular(component[None], lower)

            constraint = problem.variances * component[None]
            constraint = solve_lower_triangular(constraint, lower, transposed=True)[0]
            for start in range(index):
                _reflect_vector(constraint[start:], reflections[start])
            reflections.append(_compute_householder_vector(constraint[index:]))
            reduced = _reflect_symmetric_matrix(reduced, reflections[-1])[1:, 1:]
            advance(1)
    return components


def _reduce_to_standard_form(problem: LocalityProblem) -> tuple[FloatArray, FloatArray]:
    """Return C with CC' = S_L + S_D, and the lower triangle of C⁻¹ S_D C⁻ᵀ.

    The eigenvalues of the latter are 1 / (1 + λ), so the required ones are the largest. Whitening
    S_D alone would lose them to rounding beside the huge λ of directions with almost no variance.
    """
    total = problem.laplacian_scatter + problem.degree_scatter
    # Rounding can make the smallest eigenvalue slightly negative.
    total[np.diag_indices_from(total)] += len(total) * FLOAT64_EPSILON * total.diagonal().max()
    lower = cholesky(total, lower=True, check_finite=False)
    return lower, lapack.dsygst(problem.degree_scatter, lower, lower=True)[0]


def _compute_householder_vector(vector: FloatArray) -> FloatArray:
    """Compute the unit vector v for which I - 2vv' maps ``vector`` onto the first axis."""
    normal = vector / np.abs(vector).max()
    normal[0] += np.copysign(np.linalg.norm(normal), normal[0])
    return normal / np.linalg.norm(normal)


def _reflect_vector(vector: FloatArray, normal: FloatArray) -> None:
    vector -= 2 * (normal @ vector) * normal


def _reflect_symmetric_matrix(matrix: FloatArray, normal: FloatArray) -> FloatArray:
    """Compute HAH for H = I - 2vv', as a rank-two update of the lower triangle of A."""
    matrix = np.asfortranarray(matrix)
    product = blas.dsymv(1, matrix, normal, lower=True)
    product -= (normal @ product) * normal
    return blas.dsyr2(-2, normal, product, a=matrix, lower=True, overwrite_a=True)


@estimator
class GraphProjection(Projection, DeviceEstimator):
    """A projection that minimizes the distances between neighbors in a graph."""

    n_components: int | None = parameter(None, NONE, IntegerRange(1))
    n_neighbors: int = parameter(20, IntegerRange(1))
    _: KW_ONLY
    ridge: float = parameter(DEFAULT_RIDGE, RealRange(0))
    scaling: str = parameter("eigenvalue", StringOptions("eigenvalue", "degree"))

    def _get_dask_requirements(self) -> DaskRequirement:
        return "references"

    def _build_graph(self, X: FloatArray, y_encoded: Any, edges: str) -> Graph:
        if y_encoded is None:
            return build_heat_kernel_graph(X, self.n_neighbors, self.device)
        return build_supervised_graph(X, y_encoded, self.n_neighbors, edges, self.device)

    def _validate_and_build_graph(self, X: ArrayLike, y: Any, edges: str = "nearest") -> Graph:
        """Validate the input and build the graph, without changing the fitted state."""
        check_parameters(self)
        check_device(self.device)
        X_checked = check_array(X, dtype=(np.float64, np.float32))
        y_encoded = encode_labels(y, len(X_checked))[1] if self._is_supervised() else None
        return self._build_graph(X_checked, y_encoded, edges)

    def _build_locality_problem(
        self, X: FloatArray, graph: Any, y_encoded: IntArray | None = None, edges: str = "nearest"
    ) -> LocalityProblem:
        """Compute the matrices under ``graph`` or, if it is None, under the neighbor graph."""
        if isinstance(X, PartitionedArray):
            k, same_class_only = self.n_neighbors, edges == "classmates"
            graph_scatter = partial(compute_dask_graph_scatter, y_encoded, k, same_class_only)
        elif graph is None:
            graph_scatter = partial(compute_graph_scatter, self._build_graph(X, y_encoded, edges))
        else:
            graph_scatter = partial(compute_graph_scatter, validate_graph(graph, len(X)))
        return build_locality_problem(self._backend, X, graph_scatter, self.ridge)

    def _resolve_n_components(self, problem: LocalityProblem, default: int) -> int:
        rank = len(problem.basis)
        if self.n_components is None:
            return min(rank, default)
        reason = (
            f"X, with {self.n_features_in_} feature(s), has rank {rank} after centering "
            "(standardize the features if their scales differ by orders of magnitude)"
        )
        return check_n_components(self.n_components, rank, reason)

    def _set_components(self, problem: LocalityProblem, components: FloatArray) -> None:
        """Normalize the components, and store them in the coordinates of the input."""
        degree_forms = np.vecdot(components @ problem.degree_scatter, components)
        laplacian_forms = np.vecdot(components @ problem.laplacian_scatter, components)
        laplacian_forms = np.maximum(laplacian_forms, 0)
        values = laplacian_forms / degree_forms
        if self.scaling == "eigenvalue" and not self.ridge and values.min() < 1e-11:
            ridge, scaling = format_argument("ridge"), format_argument("scaling", "degree")
            raise ValueError(
                f"scaling='eigenvalue' divides by √λ, but λ = {values.min():.1g}: all neighbors "
                f"coincide along a component. Use {scaling} or a positive {ridge}."
            )
        lengths = np.sqrt(laplacian_forms if self.scaling == "eigenvalue" else degree_forms)
        self.components_ = normalize_signs((components / lengths[:, None]) @ problem.basis)
        self.mean_, self.eigenvalues_ = problem.mean, values


@estimator
class LPP(GraphProjection):
    """Locality preserving projection: an unsupervised linear map that keeps neighbors close.

    Parameters
    ----------
    n_components : int, optional
        The number of components, at most the rank of the centered data. By default min(rank, 10).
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
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The feature names seen in `fit`, if X had string column names.

    See Also
    --------
    SULPP : The supervised variant, with uncorrelated outputs.
    PCA : Preserves variance instead of neighborhoods.

    Notes
    -----
    Each sample is connected to its ``n_neighbors`` nearest neighbors with the heat kernel weight
    W_ij = exp(-‖xi - xj‖² / t), where t is the mean squared distance between samples. An edge
    exists if either endpoint selects it. With the diagonal matrix D of the row sums of W, the
    Laplacian L = D - W and centered X, the components are the solutions with the smallest λ of::

        X'LX φ = λ X'DX φ

    Standardize features of different units first.

    References
    ----------
    X. He and P. Niyogi, "Locality preserving projections", NIPS, 2003.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from separa import LPP
    >>> LPP(2, n_neighbors=10).fit_transform(load_iris().data).shape
    (150, 2)
    """

    def fit(self, X: ArrayLike, y: object = None, graph: Any = None) -> Self:
        """Build the neighbor graph, and compute the components.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The training samples.
        y : None
            Ignored.
        graph : Graph, or dense or sparse matrix of shape (n_samples, n_samples), optional
            Non-negative weights W to use instead of the neighbor graph. They are symmetrized as
            max(W[i, j], W[j, i]).

        Returns
        -------
        self : object
            The fitted estimator.
        """
        problem = self._build_locality_problem(self._validate_fit_input(X), graph)
        n_components = self._resolve_n_components(problem, 10)
        self._set_components(problem, compute_lpp_components(problem, n_components))
        return self

    @reject_dask
    def neighbor_graph(self, X: ArrayLike) -> Graph:
        """Build the graph that `fit` would use. The estimator need not be fitted.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The training samples.

        Returns
        -------
        Graph
            ``similarity`` (W) and ``laplacian`` (L) are sparse, of shape (n_samples, n_samples).
            ``degrees`` is the diagonal of D, of shape (n_samples,).
        """
        return self._validate_and_build_graph(X, None)
