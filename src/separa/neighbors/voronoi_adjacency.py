"""Finding the samples with an enemy (other-class) Voronoi neighbor, in any dimension.

With sample i as the origin, a point a bounds its cell by the bisector ``u'z <= h``, where
u = a/‖a‖ and h = ‖a‖/2. The cell shares a face with an enemy exactly when some enemy's bisector
cuts the cell that the same-class samples alone would define. By Farkas' lemma, a bisector does not
cut it when (u, -h) lies in the cone of (0, -1) and the same-class samples' (u, -h). Lawson and
Hanson's nonnegative least squares (NNLS) decides that. If it is outside the cone, the residual is a
witness: a point of the cell beyond the bisector. Only the nearest same-class samples are used,
until another is found nearer to a witness.
"""

import math
from typing import NamedTuple

import numpy as np

from separa._engine.distances.metrics import compute_distance
from separa._jit.compiler import Array, jit_entry_point, jit_helper
from separa.neighbors.proximity_graphs import LabeledTree, clamp, traverse_labeled_tree

# For vectors of about unit length: the residual and the gradient that count as rounding error.
_MIN_NNLS_RESIDUAL, _MIN_NNLS_GRADIENT = 1e-12, 1e-14
_MAX_CELL_EXTENT = 1e100
_MAX_BOX_DOUBLINGS = 6
# With more features, a box has more corners than a leaf has samples.
_MAX_CORNER_TEST_FEATURES = 5
# Indices into ``VoronoiCellState.ints`` and ``VoronoiCellState.floats``.
_N_BISECTORS, _N_BOX_BISECTORS, _N_TESTS, _NEW_NEIGHBOR = range(4)
_OFFSET_SCALE, _MAX_VIOLATION, _MIN_OFFSET = range(3)


class NNLSWorkspace(NamedTuple):
    """The cone's generators as rows, with the target, the residual and scratch space.

    The target's projection is the sum of ``weights`` times the generators indexed by ``basis``.
    ``q`` and ``r`` are the transposed QR factors of those generators.
    """

    generators: Array
    target: Array
    residual: Array
    basis: Array
    weights: Array
    trial: Array
    q: Array
    r: Array


def allocate_nnls_workspace(n_generators: int, n_dimensions: int) -> NNLSWorkspace:
    rank = min(n_generators, n_dimensions)
    generators, basis = np.empty((n_generators, n_dimensions)), np.empty(rank, np.intp)
    (target, residual), (weights, trial) = np.empty((2, n_dimensions)), np.empty((2, rank))
    q, r = np.empty((rank, n_dimensions)), np.empty((rank, rank))
    return NNLSWorkspace(generators, target, residual, basis, weights, trial, q, r)


@jit_helper(fastmath={"reassoc", "contract"}, forceinline=True)
def compute_dot_product(a: Array, b: Array) -> float:
    total = 0.0
    for k in range(len(a)):
        total += a[k] * b[k]
    return total


@jit_helper(forceinline=True)
def _orthogonalize_vector(
    q: Array, n_active: int, vector: Array, residual: Array, coefficients: Array
) -> float:
    """Split ``vector`` into coefficients on ``q[:n_active]`` and a residual; return its norm."""
    for k in range(len(vector)):
        residual[k] = vector[k]
    for a in range(n_active):
        coefficients[a] = 0.0
    for _ in range(2):  # the second round removes the rounding error of the first
        for a in range(n_active):
            coefficient = compute_dot_product(q[a], residual)
            coefficients[a] += coefficient
            for k in range(len(residual)):
                residual[k] -= coefficient * q[a, k]
    return math.sqrt(compute_dot_product(residual, residual))


@jit_helper(forceinline=True)
def _solve_passive_set(nnls: NNLSWorkspace, n_factored: int, n_active: int) -> float:
    """Solve least squares on the basis into ``trial`` and ``residual``; return its norm."""
    for a in range(n_factored, n_active):
        vector, column, generator = nnls.q[a], nnls.r[a], nnls.generators[nnls.basis[a]]
        column[a] = _orthogonalize_vector(nnls.q, a, generator, vector, column)
        for k in range(len(vector)):
            vector[k] /= column[a]
    length = _orthogonalize_vector(nnls.q, n_active, nnls.target, nnls.residual, nnls.trial)
    for a in range(n_active - 1, -1, -1):
        nnls.trial[a] /= nnls.r[a, a]
        for b in range(a):
            nnls.trial[b] -= nnls.trial[a] * nnls.r[a, b]
    return length


@jit_helper
def is_in_cone(nnls: NNLSWorkspace, n_generators: int) -> bool:
    """Return whether the target lies in the cone of the first ``n_generators`` generators.

    If not, ``residual`` is a unit vector that has a positive dot product with the target and with
    no generator.
    """
    weights, trial, basis = nnls.weights, nnls.trial, nnls.basis
    n_active = n_factored = 0
    # Rounding can cause cycling. The iteration limit then gives False, which only keeps a sample.
    for _ in range(100 + 20 * len(basis)):
        length = _solve_passive_set(nnls, n_factored, n_active)
        step, leaving = 1.0, -1
        for a in range(n_active):
            if trial[a] < 0 and weights[a] <= step * (weights[a] - trial[a]):
                step, leaving = weights[a] / (weights[a] - trial[a]), a
        for a in range(n_active):
            weights[a] += step * (trial[a] - weights[a])
        if leaving >= 0:
            n_active, n_factored = n_active - 1, leaving
            for a in range(leaving, n_active):
                basis[a], weights[a] = basis[a + 1], weights[a + 1]
            continue
        if length < _MIN_NNLS_RESIDUAL:
            return True
        max_gradient, entering = _MIN_NNLS_GRADIENT * length, -1
        for row in range(n_generators):
            gradient = compute_dot_product(nnls.generators[row], nnls.residual)
            if gradient > max_gradient:
                max_gradient, entering = gradient, row
        if entering < 0 or n_active == len(basis):
            break
        basis[n_active], weights[n_active] = entering, 0.0
        n_active, n_factored = n_active + 1, n_active
    length = math.sqrt(compute_dot_product(nnls.residual, nnls.residual))
    for k in range(len(nnls.residual)):
        nnls.residual[k] /= length
    return False


class VoronoiCellState(NamedTuple):
    """The workspace for testing the cell of one sample at a time.

    Attributes
    ----------
    rows, directions, offsets
        The same-class samples whose bisectors are active, with their u and h. The first bisector is
        the trivial constraint 0 <= 1.
    box
        Bounds on the cell's minimum and maximum coordinates.
    ints
        The number of bisectors, that number when ``box`` was computed, the number of tests since
        then, and a new same-class neighbor.
    floats
        The scale of h in the cone, the new neighbor's violation over h, and the minimum h among the
        enemies so far.
    """

    nnls: NNLSWorkspace
    rows: Array
    directions: Array
    offsets: Array
    box: Array
    ints: Array
    floats: Array
    stacks: Array


def create_voronoi_cell_state(tree: LabeledTree) -> VoronoiCellState:
    n, d = tree.points.shape
    rows, ints, stacks = np.empty(n, np.intp), np.zeros(4, np.intp), np.empty((2, 64), np.intp)
    directions, offsets = np.empty((n, d)), np.empty(n)
    rows[0], directions[0], offsets[0] = -1, 0.0, _MAX_CELL_EXTENT
    nnls, box = allocate_nnls_workspace(n, d + 1), np.empty((2, d))
    return VoronoiCellState(nnls, rows, directions, offsets, box, ints, np.zeros(3), stacks)


@jit_helper(forceinline=True)
def _compute_bisector(tree: LabeledTree, i: int, row: int, direction: Array) -> float:
    """Write the u of the bisector of two samples to ``direction``, and return its h."""
    length = compute_distance(tree.points[i], tree.points[row], 2.0)
    for k in range(tree.points.shape[1]):
        direction[k] = (tree.points[row, k] - tree.points[i, k]) / length
    return length / 2


@jit_helper(forceinline=True)
def _add_bisector(tree: LabeledTree, cell: VoronoiCellState, i: int, row: int) -> None:
    slot = cell.ints[_N_BISECTORS]
    cell.rows[slot] = row
    cell.offsets[slot] = _compute_bisector(tree, i, row, cell.directions[slot])
    cell.ints[_N_BISECTORS] += 1


@jit_helper
def _is_halfspace_implied(cell: VoronoiCellState, offset: float) -> bool:
    """Return whether the active bisectors imply the one with the target's u and h = offset."""
    generators, d = cell.nnls.generators, cell.directions.shape[1]
    # In units of ``offset``, and with generators of about unit length, one tolerance suffices.
    cell.nnls.target[d], cell.floats[_OFFSET_SCALE] = -1.0, offset
    for bisector in range(cell.ints[_N_BISECTORS]):
        factor = 1 / (offset + cell.offsets[bisector])
        for k in range(d):
            generators[bisector, k] = cell.directions[bisector, k] * (offset * factor)
        generators[bisector, d] = -cell.offsets[bisector] * factor
    return is_in_cone(cell.nnls, cell.ints[_N_BISECTORS])


@jit_helper(forceinline=True)
def _maximize_quadratic(low: float, high: float, slope: float, curvature: float) -> float:
    """Return the maximum of ``slope * a - curvature * a² / 2`` for low <= a <= high."""
    a = clamp(slope / curvature, low, high)
    return a * (slope - curvature * a / 2)


@jit_helper(forceinline=True)
def _has_no_violation(tree: LabeledTree, cell: VoronoiCellState, i: int, node: int) -> bool:
    point, witness, scale = tree.points[i], cell.nnls.residual, cell.floats[_OFFSET_SCALE]
    curvature, total, square = witness[len(point)] / scale, 0.0, 0.0
    curvature = curvature if curvature > 1e-200 else 1e-200
    for k in range(len(point)):
        low, high = tree.low[node, k] - point[k], tree.high[node, k] - point[k]
        total += _maximize_quadratic(low, high, witness[k], curvature)
        square += clamp(0.0, low, high) ** 2
    return total <= cell.floats[_MAX_VIOLATION] * square / 2 * (1 + math.sqrt(square) / 2 / scale)


@jit_helper(forceinline=True)
def _update_violation(tree: LabeledTree, cell: VoronoiCellState, i: int, row: int) -> bool:
    """Record the same-class sample whose bisector the witness violates most, relative to h."""
    if tree.labels[row] == tree.labels[i]:
        witness, direction = cell.nnls.residual, cell.directions[cell.ints[_N_BISECTORS]]
        offset, scale = _compute_bisector(tree, i, row, direction), cell.floats[_OFFSET_SCALE]
        projection = compute_dot_product(direction, witness)
        violation = (projection * scale - offset * witness[len(direction)]) / (scale + offset)
        if violation > 10 * _MIN_NNLS_GRADIENT and violation > cell.floats[_MAX_VIOLATION] * offset:
            cell.ints[_NEW_NEIGHBOR], cell.floats[_MAX_VIOLATION] = row, violation / offset
    return False


@jit_helper(forceinline=True)
def _is_box_separated(cell: VoronoiCellState, point: Array, low: Array, high: Array) -> bool:
    """Return whether the bisectors of all points in a box miss the cell's bounding box."""
    total = 0.0
    for k in range(len(point)):
        below = _maximize_quadratic(low[k] - point[k], high[k] - point[k], cell.box[0, k], 1.0)
        above = _maximize_quadratic(low[k] - point[k], high[k] - point[k], cell.box[1, k], 1.0)
        total += below if below > above else above
    return total < 0


@jit_helper
def _is_box_implied(cell: VoronoiCellState, point: Array, low: Array, high: Array) -> bool:
    """Return whether the active bisectors imply those of a whole box, even for an unbounded cell.

    The bisector of a is a'z <= ‖a‖²/2. With the right side lowered to its tangent at the box's
    center, the constraint is linear in a, and so follows from those of the corners.
    """
    target, d = cell.nnls.target, len(point)
    for corner in range(1 << d):
        tangent = square = 0.0
        for k in range(d):
            below, above = low[k] - point[k], high[k] - point[k]
            middle = (below + above) / 2
            # The nearest corner is tested first, because it is the most likely to fail.
            target[k] = below if (middle > 0) != bool(corner >> k & 1) else above
            tangent += middle * (target[k] - middle / 2)
            square += target[k] * target[k]
        if tangent < 1e-280:
            return False
        length = math.sqrt(square)
        for k in range(d):
            target[k] /= length
        if not _is_halfspace_implied(cell, tangent / length):
            return False
    return True


@jit_helper(forceinline=True)
def _should_prune_node(tree: LabeledTree, cell: VoronoiCellState, i: int, node: int) -> bool:
    point, low, high = tree.points[i], tree.low[node], tree.high[node]
    return _is_box_separated(cell, point, low, high) or (
        len(point) <= _MAX_CORNER_TEST_FEATURES and _is_box_implied(cell, point, low, high)
    )


@jit_helper
def _update_cell_bounds(cell: VoronoiCellState, min_offset: float) -> None:
    """Bound the cell along each axis, by doubling a trial bound from ``min_offset``."""
    cell.ints[_N_TESTS], cell.ints[_N_BOX_BISECTORS] = 0, cell.ints[_N_BISECTORS]
    target, d = cell.nnls.target, cell.box.shape[1]
    for side in range(2 * d):
        axis, sign = side // 2, 2.0 * (side % 2) - 1
        for k in range(d):
            target[k] = sign if k == axis else 0.0
        offset = min_offset
        for _ in range(_MAX_BOX_DOUBLINGS):
            if offset >= sign * cell.box[side % 2, axis]:
                break
            if _is_halfspace_implied(cell, offset):
                cell.box[side % 2, axis] = sign * offset * (1 + 1e-9)
                break
            offset *= 2


@jit_helper
def _is_cell_cut(tree: LabeledTree, cell: VoronoiCellState, i: int, j: int) -> bool:
    ints, stack = cell.ints, cell.stacks[1]
    if _is_box_separated(cell, tree.points[i], tree.points[j], tree.points[j]):
        return False
    offset = _compute_bisector(tree, i, j, cell.nnls.target)
    while not _is_halfspace_implied(cell, offset):
        ints[_NEW_NEIGHBOR], cell.floats[_MAX_VIOLATION] = -1, 0.0
        traverse_labeled_tree(_has_no_violation, _update_violation, tree, cell, stack, i, False)
        for bisector in range(ints[_N_BISECTORS]):
            if cell.rows[bisector] == ints[_NEW_NEIGHBOR]:  # -1, or a repeat caused by rounding
                return True
        _add_bisector(tree, cell, i, ints[_NEW_NEIGHBOR])
    if offset < cell.floats[_MIN_OFFSET]:
        cell.floats[_MIN_OFFSET] = offset
    ints[_N_TESTS] += 1
    # Bounding the cell takes a few tests per side, so it is deferred until enemies cost as much.
    if ints[_N_TESTS] >= cell.box.size and ints[_N_BISECTORS] > ints[_N_BOX_BISECTORS]:
        _update_cell_bounds(cell, 0.5 * cell.floats[_MIN_OFFSET] / math.sqrt(cell.box.shape[1]))
    return False


@jit_entry_point
def mark_voronoi_boundary(
    tree: LabeledTree,
    cell: VoronoiCellState,
    indices: Array,
    neighbors: Array,
    enemies: Array,
    kept: Array,
) -> None:
    """Set ``kept`` for the samples in ``indices`` whose cell an enemy's bisector cuts.

    ``neighbors`` holds their nearest neighbors. ``enemies`` holds each sample's nearest enemy, or
    -1 if that is unknown.
    """
    for query in range(len(indices)):
        i = indices[query]
        cell.ints[_N_BISECTORS], cell.ints[_N_BOX_BISECTORS], cell.ints[_N_TESTS] = 1, 0, 0
        cell.floats[_MIN_OFFSET] = math.inf
        for k in range(cell.box.shape[1]):
            cell.box[0, k], cell.box[1, k] = -_MAX_CELL_EXTENT, _MAX_CELL_EXTENT
        for k in range(neighbors.shape[1]):
            if tree.labels[neighbors[query, k]] == tree.labels[i]:
                _add_bisector(tree, cell, i, neighbors[query, k])
        enemy = enemies[query]
        if enemy < 0:
            _update_cell_bounds(cell, 1.5 * cell.offsets[cell.ints[_N_BISECTORS] - 1])
        kept[i] = (enemy >= 0 and _is_cell_cut(tree, cell, i, enemy)) or traverse_labeled_tree(
            _should_prune_node, _is_cell_cut, tree, cell, cell.stacks[0], i, True
        )
