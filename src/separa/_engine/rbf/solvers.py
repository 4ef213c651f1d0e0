"""Solvers for an RBF network's output weights, under the squared or the squared hinge loss.

Each solver returns the weights, with the bias as their last row, and the outputs that the last
`n_held_out` samples would get from a fit without their own group, computed in closed form.
"""

import ctypes
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.linalg import get_lapack_funcs, solve_triangular

from separa._engine.rbf.layer import NormalEquations, RBFLayer
from separa._engine.rbf.training_set import RBFTrainingSet
from separa._engine.scaling import FeatureTransform
from separa._jit.intrinsics import load_lapack_routine
from separa._runtime.arguments import format_argument
from separa._runtime.arrays import FloatArray, IntArray

# Returns a new contiguous matrix, in the precision to work in. The caller may overwrite it.
type MatrixFactory = Callable[[], FloatArray]

# Without a ridge, duplicate rows with different labels make the kernel matrix singular.
_MIN_RIDGE = 1e-10
_MIN_FLOAT32_RIDGE = 5e-5
_MAX_NEWTON_STEPS = 20
# Newton's method stops when at most this fraction of the active set would change.
_ACTIVE_SET_TOLERANCE = 0.01


def solve_kernel_ridge(
    build_kernel: MatrixFactory, samples: RBFTrainingSet, ridge: float, n_held_out: int = 0
) -> tuple[FloatArray, FloatArray]:
    """Solve (K + 1 + ridge / w) B = T for a center at every sample; the 1 accounts for the bias."""
    lower = _factorize_kernel_matrix(build_kernel, samples.weights, ridge)
    targets, held_out = samples.build_targets(), slice(len(samples) - n_held_out, None)
    weights, outputs = _solve_cholesky(lower, targets), targets[held_out]
    if n_held_out:
        outputs -= _compute_held_out_residuals(lower, weights, samples.group_ids[held_out])
    return np.vstack([weights, weights.sum(axis=0)]), outputs


def solve_squared_hinge(
    build_kernel: MatrixFactory, samples: RBFTrainingSet, ridge: float, n_held_out: int = 0
) -> tuple[FloatArray, FloatArray]:
    """Minimize the squared hinge loss, with a center at every sample.

    The solution is the least-squares one on the active set, the samples within the margin, so
    Newton's method only has to find that set. With it fixed, leave-one-out has the same closed
    form. A sample beyond every output's margin gets zero weights.
    """
    kernel, signs = build_kernel(), 2 * samples.build_targets() - 1
    initial = _solve_cholesky(_factorize_kernel_matrix(kernel.copy, samples.weights, ridge), signs)
    weights, outputs = np.zeros(signs.shape), np.zeros(signs.shape)
    n_train, is_binary = len(samples) - n_held_out, samples.n_classes == 2
    for label in range(is_binary, samples.n_classes):
        initial_active = np.flatnonzero(initial[:, label] * signs[:, label] > 0)
        active, lower, solution, outputs[:, label] = _find_active_set(
            kernel, signs[:, label], samples.weights, ridge, initial_active
        )
        weights[active, label] = solution
        if len(held_out := active[active >= n_train]):
            group_ids = samples.group_ids[held_out]
            residuals = _compute_held_out_residuals(lower, solution[:, None], group_ids)
            outputs[held_out, label] = signs[held_out, label] - residuals[:, 0]
    if is_binary:
        weights[:, 0], outputs[:, 0] = -weights[:, 1], -outputs[:, 1]
    # Convert from targets of -1 and 1 to targets of 0 and 1.
    return np.vstack([weights, weights.sum(axis=0) + 1]) / 2, (outputs[n_train:] + 1) / 2


def _find_active_set(
    kernel: FloatArray, signs: FloatArray, row_weights: FloatArray, ridge: float, active: IntArray
) -> tuple[IntArray, FloatArray, FloatArray, FloatArray]:
    """Return one output's active set, its Cholesky factor and weights, and all samples' outputs."""
    best, min_loss = None, np.inf
    for _ in range(_MAX_NEWTON_STEPS):
        rows = kernel[active]
        build_block = partial(np.take, rows, active, axis=1)
        lower = _factorize_kernel_matrix(build_block, row_weights[active], ridge)
        solution = _solve_cholesky(lower, signs[active])
        outputs = solution.astype(rows.dtype) @ rows + solution.sum()
        slacks = np.maximum(1 - signs * outputs, 0)
        loss = row_weights @ slacks**2 + ridge * solution @ outputs[active]
        # Without a line search, a step may overshoot.
        if best is None or loss < min_loss:
            best, min_loss = (active, lower, solution, outputs), loss
        is_entering, is_staying = slacks > 0, solution * signs[active] > 0
        is_entering[active] = False
        if is_entering.sum() + (~is_staying).sum() <= _ACTIVE_SET_TOLERANCE * len(active):
            break
        active = np.union1d(np.flatnonzero(is_entering), active[is_staying])
    assert best is not None
    return best


def solve_fixed_center_ridge(
    layer: RBFLayer,
    transform: FeatureTransform,
    samples: RBFTrainingSet,
    ridge: float,
    n_held_out: int,
    penalty: FloatArray | None = None,
) -> tuple[FloatArray, FloatArray]:
    """Minimize the squared error plus ridge × B' penalty B, for any centers. None means I."""
    targets = samples.build_targets()
    equations = layer.compute_normal_equations(
        samples.row_indices, targets, samples.weights, lambda rows: transform(samples.X[rows])
    )
    weights, lower = solve_normal_equations(equations, ridge, penalty)
    if not n_held_out:
        return weights, targets[:0]
    held_out, targets = samples[-n_held_out:], targets[-n_held_out:]
    design = layer.build_design_matrix(transform(held_out.get_rows()), held_out.weights)
    sqrt_weights = design[:, -1:].copy()
    residuals = targets * sqrt_weights - design @ weights
    factor = solve_triangular(lower, design.T, lower=True, overwrite_b=True, check_finite=False).T
    errors = _solve_group_blocks(factor, residuals, held_out.group_ids, complement=True)
    return weights, targets - errors / sqrt_weights


def solve_normal_equations(
    equations: NormalEquations, ridge: float, penalty: FloatArray | None = None
) -> tuple[FloatArray, FloatArray]:
    """Return the weights and the Cholesky factor. `penalty` is added to `equations` in place."""
    if penalty is not None:
        equations.gram[:-1, :-1] += ridge * penalty.T
    diagonal = np.append(np.full(len(equations.gram) - 1, ridge if penalty is None else 0.0), 0)
    lower = _factorize_with_jitter(lambda: equations.gram.copy(order="F"), diagonal)
    return _solve_cholesky(lower, equations.moments), lower


def is_ridge_float32_safe(ridge: float, row_weights: FloatArray) -> bool:
    """Return whether ridge / w survives rounding. It alone weights conflicting duplicate rows."""
    return bool(ridge >= _MIN_FLOAT32_RIDGE * row_weights.max())


class MergedDuplicates:
    """Duplicate rows of low-cardinality data, merged for the solver but held out one at a time.

    Attributes
    ----------
    samples : RBFTrainingSet
        One sample for each set of equal rows of one class, with their total weight.
    kept_indices : ndarray of shape (n_merged,)
        Their indices in the original samples.
    n_held_out : int
        Number of trailing merged samples that represent the original held-out samples.
    """

    def __init__(self, samples: RBFTrainingSet, n_held_out: int) -> None:
        assert samples.duplicate_ids is not None
        set_ids = np.unique(samples.duplicate_ids, return_inverse=True)[1]
        last_indices = np.zeros(set_ids.max() + 1, np.intp)
        np.maximum.at(last_indices, set_ids, np.arange(len(samples)))
        self.kept_indices, n_train = np.sort(last_indices), len(samples) - n_held_out
        merged_indices = np.searchsorted(self.kept_indices, last_indices)[set_ids]
        totals = np.bincount(merged_indices, samples.weights)
        self.samples = replace(samples[self.kept_indices], weights=totals, duplicate_ids=None)
        self.n_held_out = int(np.count_nonzero(last_indices >= n_train))
        self._held_out_indices = merged_indices[n_train:]
        self._fractions = (samples.weights[n_train:] / totals[self._held_out_indices])[:, None]

    def compute_held_out_outputs(
        self, weights: FloatArray, outputs: FloatArray, ridge: float
    ) -> FloatArray:
        """Convert a solver's results on `samples` to each original row's leave-one-out outputs.

        The inverse of a residual is linear in the fraction of the sample's weight that is held out.
        """
        samples, indices = self.samples, self._held_out_indices
        targets = samples.build_targets()[indices]
        held_out_residuals = targets - outputs[indices - (len(samples) - self.n_held_out)]
        fit_residuals = weights[indices] * (max(ridge, _MIN_RIDGE) / samples.weights[indices, None])
        mixed = self._fractions * fit_residuals + (1 - self._fractions) * held_out_residuals
        # Beyond the hinge's margin a sample has zero weights, so holding it out changes nothing.
        is_active = (fit_residuals != 0) & (mixed != 0)
        ratios = np.divide(fit_residuals, mixed, np.ones(mixed.shape), where=is_active)
        return targets - held_out_residuals * ratios


def _compute_held_out_residuals(
    lower: FloatArray, weights: FloatArray, group_ids: IntArray
) -> FloatArray:
    """Compute the leave-group-out residuals of the last samples. This may overwrite `lower`."""
    # The last block of the inverse depends only on the last block of the factor.
    held_out = slice(-len(group_ids), None)
    inverse = np.asfortranarray(lower[held_out, held_out])
    invert_cholesky_factor(inverse)
    return _solve_group_blocks(inverse.T, weights[held_out], group_ids)


def _solve_group_blocks(
    factor: FloatArray, rhs: FloatArray, group_ids: IntArray, *, complement: bool = False
) -> FloatArray:
    """Solve each group's block of FF', or with `complement` of I - FF', for its rows of `rhs`."""
    jitter = 1e-9  # a row that alone determines a weight has leverage 1
    diagonal = np.einsum("ij,ij->i", factor, factor)
    solution = rhs / (np.maximum(1 - diagonal, jitter) if complement else diagonal)[:, None]
    group_sizes = np.bincount(group_ids)[group_ids]
    if group_sizes.max() == 1:
        return solution
    for size in np.unique(group_sizes[group_sizes > 1]):
        indices = np.flatnonzero(group_sizes == size)
        members = indices[np.argsort(group_ids[indices], kind="stable")].reshape(-1, size)
        rows = factor[members].astype(np.float64)
        blocks = rows @ rows.transpose(0, 2, 1)
        if complement:
            blocks = (1 + jitter) * np.eye(size) - blocks
        solution[members] = np.linalg.solve(blocks, rhs[members])
    return solution


def _factorize_kernel_matrix(
    build_kernel: MatrixFactory, row_weights: FloatArray, ridge: float
) -> FloatArray:
    """Return the Cholesky factor of K + 1 + ridge / w."""

    def build_matrix() -> FloatArray:
        matrix = build_kernel()
        matrix += 1
        return matrix.T

    return _factorize_with_jitter(build_matrix, max(ridge, _MIN_RIDGE) / row_weights)


def _factorize_with_jitter(build_matrix: MatrixFactory, ridges: FloatArray) -> FloatArray:
    """Factorize the matrix plus diag(ridges), raising them while rounding makes it indefinite.

    The factor overwrites the lower triangle, and the upper triangle is neither read nor changed.
    LAPACK is called through ctypes because SciPy's wrappers hold the GIL.
    """
    for jitter in 10.0 ** np.arange(1, 16):
        matrix, status = build_matrix(), ctypes.c_int()
        diagonal = np.einsum("ii->i", matrix)
        diagonal += np.maximum(ridges, jitter * np.finfo(matrix.dtype).eps * diagonal.max())
        size, potrf = _make_size_pointer(matrix), load_lapack_routine("potrf", matrix.dtype, 5)
        potrf(b"L", size, matrix.ctypes.data, size, ctypes.byref(status))
        if status.value == 0:
            return matrix
    name = format_argument("widths")
    raise ValueError(f"The RBF activations are not finite. Rescale the features or {name}.")


def _solve_cholesky(lower: FloatArray, rhs: FloatArray) -> FloatArray:
    potrs = get_lapack_funcs("potrs", [lower])
    return potrs(lower, rhs.astype(lower.dtype), lower=True)[0].astype(np.float64)


def invert_cholesky_factor(lower: FloatArray) -> None:
    """Invert the lower triangle of a column-major matrix in place, and zero its upper triangle.

    Recursing on halves puts the work in triangular products, which are two to four times as fast
    as LAPACK's inverse.
    """
    size, address, row_stride = _make_size_pointer(lower), lower.ctypes.data, lower.itemsize
    column_stride, constants = row_stride * len(lower), np.array([0, 1, -1], lower.dtype)
    zero, one, minus_one = (constants.ctypes.data + i * row_stride for i in range(3))
    trtri = load_lapack_routine("trtri", lower.dtype, 6)
    trmm = load_lapack_routine("trmm", lower.dtype, 11, "blas")
    laset = load_lapack_routine("laset", lower.dtype, 7)

    def invert_block(top: int, n: int) -> None:
        if n <= 64:
            trtri(b"L", b"N", _make_int_pointer(n), top, size, _make_int_pointer(0))
            return
        half = n // 32 * 16  # a multiple of the SIMD width
        corner, bottom = top + half * row_stride, top + half * (row_stride + column_stride)
        invert_block(top, half)
        invert_block(bottom, n - half)
        shape = _make_int_pointer(n - half), _make_int_pointer(half)
        trmm(b"R", b"L", b"N", b"N", *shape, one, top, size, corner, size)
        trmm(b"L", b"L", b"N", b"N", *shape, minus_one, bottom, size, corner, size)

    invert_block(address, len(lower))
    # The strict upper triangle is the upper triangle of all columns but the first.
    n_remaining = _make_int_pointer(len(lower) - 1)
    laset(b"U", n_remaining, n_remaining, zero, zero, address + column_stride, size)


def _make_int_pointer(value: int) -> object:
    return ctypes.byref(ctypes.c_int(value))


def _make_size_pointer(matrix: FloatArray) -> object:
    if not matrix.flags.f_contiguous or matrix.shape != (len(matrix), len(matrix)):
        layout = f"shape={matrix.shape}, strides={matrix.strides}"
        raise ValueError(f"matrix must be square and column-major; got {layout}.")
    return _make_int_pointer(len(matrix))
