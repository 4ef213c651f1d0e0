"""Mahalanobis distances, log likelihoods and posteriors under Gaussian classes.

The compiled loops process a panel of rows at a time, with one row in each SIMD lane.
"""

import math
from typing import Any

import numpy as np

from separa._engine.distances.tile import add_squared_difference
from separa._engine.row_panels import (
    FEATURES_PER_BLOCK,
    LANE_INDICES,
    VECTORS_PER_BLOCK,
    allocate_workspace,
    copy_lanes_to_rows,
    fill_centered_columns,
    get_aligned_offset,
    get_contiguous_view,
    map_panels,
    multiply_four_rows,
    project_panel,
)
from separa._jit.compiler import Array, as_readonly_array, jit_entry_point, jit_helper
from separa._jit.intrinsics import load_scalar
from separa._jit.simd import (
    absolute,
    get_lane_count,
    load,
    make_zero_vector,
    minimum,
    multiply_add,
    select_less_equal,
    store,
)
from separa._runtime.arrays import FloatArray, IntArray
from separa.classifiers.gaussian.model import GaussianModel

AMBIGUOUS_CLASS = -1  # the class index of a row whose argmin could depend on rounding
_ZERO_CENTER = np.zeros(FEATURES_PER_BLOCK)


class GaussianScorer:
    """A scorer of rows under a `GaussianModel`. Each row's scores have an arbitrary offset."""

    def __init__(self, model: GaussianModel, priors: FloatArray) -> None:
        self.model, self._priors = model, priors
        self.is_quadratic = bool((model.pooling < 1).any())
        origin = model.means[priors.argmax()]
        self.center = origin + priors @ (model.means - origin)
        offsets = (model.means - self.center) * model.scales
        class_means = offsets @ model.components.T

        # In the null space of Sw every class has the variance γ, so the distances differ linearly.
        slopes = offsets - class_means @ model.components
        slopes[np.vecdot(slopes, slopes) < 1e-20 * np.vecdot(offsets, offsets)] = 0
        slopes /= model.shrinkage
        solved_means = (class_means / model.compute_shared_variances(1)) @ model.components
        self.pooled_coefficients = slopes + solved_means
        slopes = slopes if self.is_quadratic else self.pooled_coefficients
        matrix = -2 * slopes * model.scales
        if self.is_quadratic:
            matrix = np.vstack([matrix, model.components * model.scales])
        constants = np.vecdot(slopes, offsets)
        center, matrix, constants = map(as_readonly_array, (self.center, matrix, constants))
        self._linear_terms = center, matrix, constants

        self._precisions = 1 / model.compute_shared_variances(model.pooling[:, None])
        self._bounds = np.concatenate([[0], model.class_ranks.cumsum()])
        self._quadratic_terms = (
            as_readonly_array(class_means),
            as_readonly_array(self._precisions),
            as_readonly_array(model.class_factors, np.float64),
            as_readonly_array(self._bounds, np.intp),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # Unpickled arrays are writable, and would trigger another compilation of the loop.
        return GaussianScorer, (self.model, self._priors)

    def compute_log_likelihoods(self, X: FloatArray) -> FloatArray:
        """Compute ln p(x | j), of shape (n_rows, n_classes)."""
        log_likelihoods = self.compute_squared_distances(X)
        log_likelihoods += self.model.log_determinants
        log_likelihoods *= -0.5
        return log_likelihoods

    def compute_squared_distances(self, X: FloatArray) -> FloatArray:
        """Compute the squared Mahalanobis distances to the means, up to a constant for each row."""
        out = np.empty((len(X), len(self.model.means)))
        self._score_rows(X, np.zeros(out.shape[1]), out, np.empty(0, np.intp))
        return out

    def predict_class_indices(self, X: FloatArray, log_priors: FloatArray) -> IntArray | None:
        """Return each row's most probable class, or None if any row is ambiguous."""
        out = np.empty(len(X), np.intp)
        self._score_rows(X, self.model.log_determinants - 2 * log_priors, np.empty((0, 0)), out)
        return None if out.min(initial=0) == AMBIGUOUS_CLASS else out

    def _score_rows(
        self, X: FloatArray, penalties: FloatArray, distances: FloatArray, class_indices: IntArray
    ) -> None:
        matrix, rank = self._linear_terms[1], len(self.model.components)
        terms = *self._linear_terms, penalties, self._quadratic_terms

        def score_panel(rows: slice) -> None:
            view = get_contiguous_view(X, rows)
            workspace = allocate_workspace(len(matrix) + rank + 1, np.float64)
            score_gaussian_rows(*view, *terms, workspace, distances[rows], class_indices[rows])

        row_cost = matrix.size + 8 * X.shape[1] + self.model.class_factors.size // 2
        map_panels(score_panel, len(X), row_cost)

    def compute_squared_norms(self, vectors: FloatArray, class_index: int) -> FloatArray:
        """Compute v'Σj⁻¹v for each row v of ``vectors``, in the basis of the model's components."""
        start, stop = self._bounds[class_index : class_index + 2]
        projected = vectors @ self.model.class_factors[start:stop].T
        norms = np.einsum("ij,ij->i", projected, projected)
        if projected.shape == vectors.shape:
            return norms
        return np.square(vectors) @ self._precisions[class_index] - norms


def apply_bayes_rule(log_likelihoods: FloatArray, priors: FloatArray) -> FloatArray:
    """Convert ``log_likelihoods`` to posteriors, in place and without underflow."""
    with np.errstate(divide="ignore", invalid="ignore"):
        joint = np.add(log_likelihoods, np.log(priors), out=log_likelihoods)
    best = np.take_along_axis(joint, joint.argmax(axis=1)[:, None], axis=1)
    if not np.isfinite(best).all():
        raise ValueError(
            f"Row {np.isfinite(best).argmin()} (counting from 0) is too far from every class for "
            "float64 to compare them. Check its values and their units."
        )
    joint -= best
    np.exp(joint, out=joint)
    joint /= np.einsum("ij->i", joint)[:, None]
    return joint


@jit_entry_point
def score_gaussian_rows(
    table: Array,
    transposed: bool,
    first_row: int,
    center: Array,
    matrix: Array,
    constants: Array,
    penalties: Array,
    classes: tuple[Array, Array, Array, Array],
    workspace: Array,
    distances: Array,
    class_indices: Array,
) -> None:
    """Fill either ``distances``, or ``class_indices`` with each row's nearest class.

    The first n_classes rows of ``matrix`` and the ``constants`` give the linear terms. Any further
    rows project the sample to the point at which ``classes`` give the quadratic terms. The
    ``penalties`` are added last.
    """
    workspace = workspace[get_aligned_offset(workspace) :]
    width, n_classes = get_lane_count(workspace), len(constants)
    scores = workspace[VECTORS_PER_BLOCK * width :]
    points = workspace[(VECTORS_PER_BLOCK + n_classes) * width :]
    scratch = workspace[(VECTORS_PER_BLOCK + len(matrix)) * width :]
    n_rows = max(len(distances), len(class_indices))
    for start in range(0, n_rows, width):
        n_lanes = min(width, n_rows - start)
        project_panel(table, transposed, first_row + start, n_lanes, center, matrix, workspace)
        for k in range(n_classes):
            score = load(scores, k * width) + load_scalar(constants, k)
            if len(matrix) > n_classes:
                score = score + _compute_quadratic_term(points, classes, k, scratch)
            store(scores, k * width, score + load_scalar(penalties, k))
        if len(distances):
            copy_lanes_to_rows(scores, start, n_lanes, distances)
        else:
            _write_argmin_classes(scores, n_classes, class_indices[start : start + n_lanes])


@jit_entry_point
def assign_nearest_means(
    table: Array,
    transposed: bool,
    first_row: int,
    means: Array,
    factor: float,
    workspace: Array,
    class_indices: Array,
) -> None:
    """Write the index of each row's nearest mean. A score is ``factor`` × the squared distance."""
    workspace = workspace[get_aligned_offset(workspace) :]
    width, d = get_lane_count(workspace), means.shape[1]
    scores = workspace[VECTORS_PER_BLOCK * width :]
    for start in range(0, len(class_indices), width):
        n_lanes = min(width, len(class_indices) - start)
        for column in range(0, d, FEATURES_PER_BLOCK):
            n = min(FEATURES_PER_BLOCK, d - column)
            lanes, center = LANE_INDICES[:n_lanes], _ZERO_CENTER[:n]
            fill_centered_columns(
                table, transposed, first_row + start, lanes, column, center, workspace, width
            )
            for k in range(len(means)):
                total = load(scores, k * width) if column else make_zero_vector(workspace)
                for j in range(n):
                    mean = load_scalar(means, k * d + column + j)
                    total = add_squared_difference(total, load(workspace, j * width), mean)
                store(scores, k * width, total if column + n < d else total * factor)
        _write_argmin_classes(scores, len(means), class_indices[start : start + n_lanes])


@jit_helper(forceinline=True)
def _compute_quadratic_term(points: Array, classes: Any, k: int, differences: Array) -> Any:
    """Compute ‖Bv‖² for a square, lower triangular B, or else v'Pv - ‖Bv‖²; v = point - mean k."""
    class_means, precisions, factors, bounds = classes
    width, rank = get_lane_count(points), class_means.shape[1]
    start, stop = load_scalar(bounds, k), load_scalar(bounds, k + 1)
    is_square = stop - start == rank
    diagonal_term = norms = make_zero_vector(points)
    for j in range(rank):
        difference = load(points, j * width) - load_scalar(class_means, k * rank + j)
        store(differences, j * width, difference)
        if not is_square:
            precision = load_scalar(precisions, k * rank + j)
            diagonal_term = multiply_add(difference * difference, precision, diagonal_term)
    for row in range(start, stop, 4):
        n_columns = min(rank, row - start + 4) if is_square else rank
        a, b, c, d = multiply_four_rows(factors, row, stop, 0, n_columns, differences)
        norms = multiply_add(a, a, norms)
        if row + 1 < stop:
            norms = multiply_add(b, b, norms)
        if row + 2 < stop:
            norms = multiply_add(c, c, norms)
        if row + 3 < stop:
            norms = multiply_add(d, d, norms)
    return norms if is_square else diagonal_term - norms


@jit_helper
def _write_argmin_classes(scores: Array, n_classes: int, class_indices: Array) -> None:
    """Write the index of each lane's minimum score, or `AMBIGUOUS_CLASS`.

    A lane is ambiguous if another score is so close that the two probabilities might round to the
    same value, if any score is NaN, or if the minimum is infinite.
    """
    width, min_score = get_lane_count(scores), make_zero_vector(scores) + math.inf
    for k in range(n_classes):
        min_score = minimum(load(scores, k * width), min_score)
    # The last term is NaN if the minimum is infinite.
    limit = multiply_add(absolute(min_score), 1e-13, min_score) + 1e-9 + (min_score - min_score)
    # Each score below the limit adds n_classes + k, so total < 2 n_classes only if it is unique.
    total = make_zero_vector(scores)
    for k in range(n_classes):
        score = load(scores, k * width)
        total = select_less_equal(limit, score, total, total + (n_classes + k))
    argmin = select_less_equal(total, 2 * n_classes - 1, total - n_classes, AMBIGUOUS_CLASS)
    store(scores, 0, argmin)
    for i in range(len(class_indices)):
        class_indices[i] = load_scalar(scores, i)
