"""The Delaunay triangulation of points in two or three dimensions, by the Bowyer-Watson method.

Each new point replaces the simplices whose circumspheres contain it. Each face of the convex hull
forms a simplex with a vertex at infinity, whose circumsphere is the outer half-space. Every
predicate that affects the result has a certified sign: if points are nearly cospherical or
coplanar, the triangulation aborts, and the caller uses the general method. That method and Qhull
each take at least five times as much CPU time on points in general position.
"""

from typing import NamedTuple

import numpy as np

from separa._jit.compiler import Array, jit_entry_point, jit_helper

# Relative to a determinant's terms: above their rounding error, and above a degenerate face.
_DETERMINANT_TOLERANCE, _MIN_DETERMINANT = 1e-11, 1e-280
# Typical data has under seven simplices per point, and small cavities. Beyond these, it aborts.
_MAX_SIMPLICES_PER_POINT, _MAX_CAVITY_VERTICES = 8, 1024
_N_USED, _N_FREE, _LAST_SIMPLEX = range(3)  # indices into ``DelaunayMesh.counters``
# For each dimension and pair of vertex slots, the first and last of the remaining slots.
_RIDGE_VERTEX_INDICES = np.array(
    [
        [[(min(rest := {*range(d + 1)} - {a, b}), max(rest)) for b in range(4)] for a in range(4)]
        for d in (2, 3)
    ],
    np.uint32,
)


class DelaunayMesh(NamedTuple):
    """Simplices, numbered from 1. A face's index is 4 × simplex + the opposite vertex's slot.

    Attributes
    ----------
    vertices, adjacent
        Per face: the opposite vertex (n at infinity), and the same face in the adjacent simplex.
    test_cache
        Per simplex: 2 × the last point tested against its circumsphere, plus 1 if it was inside.
    free, counters
        The free list of simplices; the numbers of used and of free simplices, and the last created.
    cavity, boundary, local_ids, ridges, operands
        The workspace of one insertion: the simplices to remove, their outer faces, a small id for
        each vertex of those, the unmatched new face at each pair of ids, and a predicate's points.
    """

    vertices: Array
    adjacent: Array
    test_cache: Array
    free: Array
    counters: Array
    cavity: Array
    boundary: Array
    local_ids: Array
    ridges: Array
    operands: Array


def create_delaunay_mesh(n: int, d: int) -> DelaunayMesh:
    """Create two simplices that join the first d points to infinity, one on each side."""
    capacity, max_ids = _MAX_SIMPLICES_PER_POINT * n + 256, min(n + 1, _MAX_CAVITY_VERTICES)
    vertices, adjacent = np.empty((2, 4 * capacity), np.uint32)
    first, mirrored = [*range(d), n], [1, 0, *range(2, d + 1)]
    vertices[4 : 5 + d], vertices[8 : 9 + d] = first, [first[slot] for slot in mirrored]
    adjacent[4 : 5 + d], adjacent[8 : 9 + d] = np.add.outer((8, 4), mirrored)
    test_cache, free = np.zeros((2, capacity), np.uint32)
    buffers = np.empty((2, min(capacity, 8 * _MAX_CAVITY_VERTICES)), np.uint32)
    ridges, operands = np.zeros(max_ids * (max_ids + 1) // 2, np.uint32), np.empty(5, np.uint32)
    local_ids, counters = np.zeros(n + 1, np.int64), np.array([3, 0, 1])
    workspace = *buffers, local_ids, ridges, operands
    return DelaunayMesh(vertices, adjacent, test_cache, free, counters, *workspace)


@jit_helper(forceinline=True)
def _compute_lifted_offset(points: Array, i: int, origin: int) -> tuple[float, float, float, float]:
    """Return three coordinates and the squared norm. In 2D the third is the squared norm too."""
    x, y = points[i, 0] - points[origin, 0], points[i, 1] - points[origin, 1]
    if points.shape[1] == 2:
        return x, y, x * x + y * y, x * x + y * y
    z = points[i, 2] - points[origin, 2]
    return x, y, z, x * x + y * y + z * z


@jit_helper(forceinline=True)
def _compute_det2(a: tuple[float, ...], b: tuple[float, ...]) -> tuple[float, float]:
    """Return a determinant, and the sum of the absolute values of its terms."""
    return a[0] * b[1] - a[1] * b[0], abs(a[0] * b[1]) + abs(a[1] * b[0])


@jit_helper(forceinline=True)
def _compute_det3(
    a: tuple[float, ...], b: tuple[float, ...], c: tuple[float, ...]
) -> tuple[float, float]:
    p, q, r = _compute_det2(b, c), _compute_det2(a, c), _compute_det2(a, b)
    magnitude = abs(a[2]) * p[1] + abs(b[2]) * q[1] + abs(c[2]) * r[1]
    return a[2] * p[0] - b[2] * q[0] + c[2] * r[0], magnitude


@jit_helper(forceinline=True)
def _compute_determinant(points: Array, operands: Array, order: int) -> tuple[float, float]:
    """Evaluate the orientation or in-sphere determinant, with operands[order] as the origin."""
    origin = operands[np.uint64(order)]
    a = _compute_lifted_offset(points, operands[0], origin)
    b = _compute_lifted_offset(points, operands[1], origin)
    if order == 2:
        return _compute_det2(a, b)
    c = _compute_lifted_offset(points, operands[2], origin)
    if order == 3:
        return _compute_det3(a, b, c)
    e = _compute_lifted_offset(points, operands[3], origin)
    p, q = _compute_det3(b, c, e), _compute_det3(a, c, e)
    r, s = _compute_det3(a, b, e), _compute_det3(a, b, c)
    magnitude = a[3] * p[1] + b[3] * q[1] + c[3] * r[1] + e[3] * s[1]
    return (b[3] * q[0] - a[3] * p[0]) + (e[3] * s[0] - c[3] * r[0]), magnitude


@jit_helper(forceinline=True)
def _compute_determinant_sign(points: Array, operands: Array, order: int) -> int:
    """Return the sign, or 0 if uncertain. A distant origin loses precision, so each is tried."""
    for attempt in range(order + 1):
        value, magnitude = _compute_determinant(points, operands, order)
        if abs(value) > _DETERMINANT_TOLERANCE * magnitude + _MIN_DETERMINANT:
            return (1 if value > 0 else -1) * (1 - 2 * (attempt % 2))
        operands[attempt], operands[order] = operands[order], operands[attempt]
    return 0


@jit_helper(forceinline=True)
def _compute_orientation(
    points: Array, mesh: DelaunayMesh, simplex: int, i: int, replaced: int
) -> int:
    """Return 1 if point i is inside the face opposite ``replaced``, -1 if outside, 0 if uncertain.

    If the simplex has no such vertex, the test is against its circumsphere.
    """
    d, order = points.shape[1], points.shape[1] + 1
    for slot in range(4):
        vertex = mesh.vertices[np.uint64(4 * simplex + slot)]
        is_replaced = (vertex == replaced) & (slot <= d)
        mesh.operands[slot] = i if is_replaced else vertex
        order -= is_replaced
    mesh.operands[np.uint64(d + 1)] = i
    return _compute_determinant_sign(points, mesh.operands, order)


@jit_helper(forceinline=True)
def _find_vertex_index(mesh: DelaunayMesh, simplex: int, vertex: int, d: int) -> int:
    found = -1
    for slot in range(d + 1):
        found = slot if mesh.vertices[np.uint64(4 * simplex + slot)] == vertex else found
    return found


@jit_helper
def _locate_simplex(points: Array, mesh: DelaunayMesh, i: int) -> int:
    """Walk from the last created simplex to one whose circumsphere should contain point i."""
    (n, d), simplex, entry_face = points.shape, mesh.counters[_LAST_SIMPLEX], -1
    for _ in range(mesh.counters[_N_USED]):
        exit_face, infinite_slot = -1, _find_vertex_index(mesh, simplex, n, d)
        stop = infinite_slot + 1 if infinite_slot >= 0 else d + 1
        for slot in range(max(infinite_slot, 0), stop):
            face = 4 * simplex + slot
            vertex = mesh.vertices[np.uint64(face)]
            if face != entry_face and _compute_orientation(points, mesh, simplex, i, vertex) < 0:
                exit_face = face
                break
        if exit_face < 0:
            break
        entry_face = int(np.int64(mesh.adjacent[np.uint64(exit_face)]))
        simplex = entry_face >> 2
    return simplex


@jit_helper
def _find_cavity(points: Array, mesh: DelaunayMesh, i: int, simplex: int) -> tuple[int, int]:
    """Fill ``cavity`` and ``boundary`` for point i, and return their sizes, or zeros to abort."""
    (n, d), cavity, boundary = points.shape, mesh.cavity, mesh.boundary
    n_removed = n_faces = face = n_visited = 0
    while True:
        index = np.uint64(simplex)
        if mesh.test_cache[index] >> 1 != i:
            side = _compute_orientation(points, mesh, simplex, i, n)
            if side == 0 or (side < 0 and not n_visited):
                return 0, 0
            mesh.test_cache[index], cavity[np.uint64(n_removed)] = 2 * i + (side > 0), simplex
            n_removed += side > 0
        boundary[np.uint64(n_faces)] = face
        n_faces += 1 - (mesh.test_cache[index] & 1)
        if max(n_removed, n_faces) == len(cavity):
            return 0, 0
        # Search breadth-first, through each face of each simplex in the cavity.
        if not n_visited or face & 3 == d:
            if n_visited == n_removed:
                return n_removed, n_faces
            face, n_visited = 4 * int(np.int64(cavity[np.uint64(n_visited)])), n_visited + 1
        else:
            face += 1
        simplex = int(np.int64(mesh.adjacent[np.uint64(face)] >> 2))


@jit_helper
def _triangulate_cavity(mesh: DelaunayMesh, d: int, i: int, n_faces: int) -> bool:
    """Join point i to each face of the boundary. Return False if a buffer is too small."""
    vertices, adjacent, _, free, counters, _, boundary, local_ids, ridges, slot_ids = mesh
    # A boundary of f triangles has f / 2 + 2 vertices, and one of f edges has f.
    n_vertices = n_faces // 2 + 2 if d == 3 else n_faces
    n_required = counters[_N_USED] + n_faces - counters[_N_FREE]
    if n_vertices > _MAX_CAVITY_VERTICES or n_required > len(free):
        return False
    first_id = next_id = i * 2 * _MAX_CAVITY_VERTICES
    for k in range(n_faces):
        if counters[_N_FREE]:
            counters[_N_FREE] -= 1
            new = np.int64(free[np.uint64(counters[_N_FREE])])
        else:
            new = counters[_N_USED]
            counters[_N_USED] += 1
        old, apex = np.int64(boundary[k] >> 2), np.int64(boundary[k] & 3)
        for slot in range(d + 1):
            vertex = vertices[np.uint64(4 * old + slot)]
            vertices[np.uint64(4 * new + slot)] = i if slot == apex else vertex
            local_id = local_ids[vertex]
            is_new = (local_id < first_id) & (slot != apex)
            local_id = next_id if is_new else local_id
            local_ids[vertex], slot_ids[slot] = local_id, local_id - first_id
            next_id += is_new
        outside = adjacent[boundary[k]]
        adjacent[np.uint64(4 * new + apex)], adjacent[outside] = outside, 4 * new + apex
        for step in range(d):
            slot = step + int(step >= apex)
            others = _RIDGE_VERTEX_INDICES[np.uint64(d - 2), np.uint64(apex), np.uint64(slot)]
            a, b = np.int64(slot_ids[others[0]]), np.int64(slot_ids[others[1]])
            ridge, face = np.uint64(max(a, b) * (max(a, b) + 1) // 2 + min(a, b)), 4 * new + slot
            # The first face at a ridge points to the dummy simplex 0 until the second is created.
            pending = ridges[ridge]
            adjacent[np.uint64(face)], adjacent[pending] = pending, face
            ridges[ridge] = 0 if pending else face
        counters[_LAST_SIMPLEX] = new
    return True


@jit_entry_point
def insert_delaunay_points(points: Array, mesh: DelaunayMesh, first: int, stop: int) -> bool:
    """Insert points first to stop, after all earlier ones. Return False on abort."""
    for i in range(first, stop):
        n_removed, n_faces = _find_cavity(points, mesh, i, _locate_simplex(points, mesh, i))
        if not (n_removed and _triangulate_cavity(mesh, points.shape[1], i, n_faces)):
            return False
        for k in range(n_removed):
            mesh.vertices[np.uint64(4 * mesh.cavity[k])] = len(points)  # marks it as deleted
            mesh.free[np.uint64(mesh.counters[_N_FREE] + k)] = mesh.cavity[k]
        mesh.counters[_N_FREE] += n_removed
    return True


@jit_entry_point
def mark_mixed_simplices(mesh: DelaunayMesh, d: int, labels: Array, kept: Array) -> None:
    """Set ``kept`` for the vertices of each finite simplex that has more than one label."""
    for simplex in range(1, mesh.counters[_N_USED]):
        if _find_vertex_index(mesh, simplex, len(labels), d) < 0:
            vertices, is_mixed = mesh.vertices[4 * simplex : 4 * simplex + d + 1], False
            for slot in range(d):
                is_mixed |= labels[vertices[slot]] != labels[vertices[d]]
            for slot in range(d + 1):
                kept[vertices[slot]] |= is_mixed
