"""Reference implementations in NumPy, SciPy and scikit-learn, and adapters for other libraries."""

import numpy as np
from scipy import linalg, sparse, special
from scipy.spatial import Delaunay, cKDTree
from sklearn.decomposition import PCA
from sklearn.feature_selection import f_classif
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler, normalize

from benchmarks.densities import map_query_blocks, score_density_numpy, sum_kernels_numpy
from benchmarks.projection import solve_sulpp_multiplier_form


class Baseline:
    """An estimator interface for `function(X, y, *arguments)`, which returns the result."""

    def __init__(self, function, *arguments):
        self.function, self.arguments = function, arguments

    def fit(self, X, y):
        self.result = self.function(np.asarray(X), y, *self.arguments)
        return self

    def query(self, queries):
        return self.result(np.asarray(queries)) if callable(self.result) else self.result


def choose_n_jobs(X):
    """Return -1 (all cores), unless X is too small to amortize starting the workers."""
    return -1 if X.size > 10_000 else 1


def encode_one_hot(y, dtype):
    return np.eye(y.max() + 1, dtype=dtype)[y]


def fit_faiss(X, y, k):
    import faiss

    index = faiss.IndexFlatL2(X.shape[1])
    index.add(np.asarray(X, np.float32))
    return lambda queries: np.sqrt(index.search(np.asarray(queries, np.float32), k)[0])


def fit_pykdtree(X, y, k):
    from pykdtree.kdtree import KDTree

    tree = KDTree(np.ascontiguousarray(X))
    return lambda queries: tree.query(np.ascontiguousarray(queries), k)[0]


def fit_scipy_tree(X, y, k):
    tree = cKDTree(X, balanced_tree=False, compact_nodes=False)
    return lambda queries: tree.query(queries, k, workers=choose_n_jobs(X))[0]


def fit_sklearn_search(X, y, k):
    search = NearestNeighbors(n_neighbors=k, n_jobs=choose_n_jobs(X)).fit(X)
    return lambda queries: search.kneighbors(queries)[0]


def fit_knn_density(X, y, search, k):
    n, d = X.shape
    distances = search(X, y, k)
    constant = np.log(k / n) + special.gammaln(d / 2 + 1) - d / 2 * np.log(np.pi)
    return lambda queries: constant - d * np.log(distances(queries)[:, -1])


def fit_parzen_density(X, y, h):
    return lambda queries: score_density_numpy(X, queries, h)


def fit_parzen_classifier(X, y, h):
    targets = encode_one_hot(y, X.dtype)
    return lambda queries: sum_kernels_numpy(X, queries, h, targets).argmax(axis=1)


def fit_pnn(X, y, sigma):
    predict = fit_parzen_classifier(normalize(X), y, sigma)
    return lambda queries: predict(normalize(queries))


def fit_rce(X, y):
    """Fit an RCE network that predicts -1 unless balls of exactly one class contain the query."""
    squared_norms = np.vecdot(X, X)

    def find_other_class(rows):
        distances = squared_norms - 2 * X[rows] @ X.T
        return distances.min(axis=1, where=y[rows, None] != y, initial=np.inf)

    # Shrink each radius, so that rounding cannot put the other-class neighbor inside the ball.
    radii = (map_query_blocks(find_other_class, np.arange(len(X)), 64) + squared_norms) * (1 - 1e-4)
    balls = np.column_stack([-2 * X, squared_norms - radii]).T.copy()
    targets = encode_one_hot(y, np.float32)

    def predict(part):
        scores = np.column_stack([part, np.ones(len(part), X.dtype)]) @ balls
        is_covered = (scores < -np.vecdot(part, part)[:, None]).astype(np.float32) @ targets > 0
        return np.where(is_covered.sum(axis=1) == 1, is_covered.argmax(axis=1), -1)

    return lambda queries: map_query_blocks(predict, queries, 64)


def fit_kl_transform(X, y, n_components):
    if X.shape[1] > len(X):
        components = X.T @ np.linalg.eigh(X @ X.T)[1][:, : -n_components - 1 : -1]
        components /= np.linalg.norm(components, axis=0)
    else:
        components = np.linalg.eigh(X.T @ X)[1][:, : -n_components - 1 : -1]
    return lambda queries: queries @ components


def build_heat_graph(X, members, k, weigh):
    """Connect each row to its k nearest neighbors within its own array of `members`."""
    scale, edges = 2 * X.var(axis=0, ddof=1).sum(), []
    for rows in members:
        search = NearestNeighbors(n_neighbors=min(k, len(rows) - 1), n_jobs=choose_n_jobs(X))
        distances, indices = search.fit(X[rows]).kneighbors()
        edges.append((distances.ravel(), rows.repeat(indices.shape[1]), rows[indices].ravel()))
    distances, *ends = map(np.concatenate, zip(*edges, strict=True))
    graph = sparse.csr_array((weigh(np.exp(-(distances**2) / scale)), ends), (len(X), len(X)))
    return graph.maximum(graph.T)


def solve_lpp(X, y, n_components):
    W = build_heat_graph(X, [np.arange(len(X))], 20, lambda heat: heat)
    left, singular_values, _ = np.linalg.svd(X - X.mean(axis=0), full_matrices=False)
    Z = (left * singular_values)[:, singular_values > 1e-5 * singular_values[0]].astype(np.float64)
    S_D = Z.T @ (Z * W.sum(axis=1)[:, None])
    S_L = S_D - Z.T @ (W @ Z)
    S_L += 0.1 * np.trace(S_L) / len(X) * np.eye(len(S_L))
    return linalg.eigh(S_L, S_D, subset_by_index=(0, n_components - 1))[0]


def solve_sulpp(X, y, n_components):
    members = [np.flatnonzero(y == label) for label in np.unique(y)]
    W = build_heat_graph(X, members, 20, lambda heat: heat * (1 + heat))
    return np.array(solve_sulpp_multiplier_form(X.astype(np.float64), W, n_components))


def select_by_f_score(X, y, n_selected):
    return np.argsort(-f_classif(X, y)[0])[:n_selected]


def select_with_fastcan(X, y, n_selected):
    from fastcan import FastCan

    return FastCan(n_selected, verbose=0).fit(X, encode_one_hot(y, X.dtype)[:, 1:]).indices_


def drop_correlated(X, y, n_selected, columns=None, limit=0):
    """Drop the weaker of the closest pair, until `n_selected` remain or none reaches `limit`."""
    scores = f_classif(X, y)[0]
    columns = np.argsort(-scores)[:columns]
    correlations = np.abs(np.corrcoef(X[:, columns], rowvar=False))
    # In this order, a feature is dropped when it is paired with a better one that is still kept.
    correlations, kept = np.tril(correlations, -1), np.ones(len(columns), bool)
    partners = correlations.argmax(axis=1)
    best = correlations.max(axis=1)
    while kept.sum() > n_selected and best.max() >= limit:
        dropped = best.argmax()
        kept[dropped], best[dropped], correlations[:, dropped] = False, -1, 0
        is_stale = kept & (partners == dropped)
        partners[is_stale] = correlations[is_stale].argmax(axis=1)
        best[is_stale] = correlations[is_stale].max(axis=1)
    return columns[kept][:n_selected]


def select_by_loadings(X, y, n_selected):
    loadings = PCA(n_selected).fit(StandardScaler().fit_transform(X)).components_
    selected = []
    for magnitudes in np.abs(loadings):
        magnitudes[selected] = -1
        selected.append(magnitudes.argmax())
    return np.array(selected)


def compute_entropy(counts):
    return special.entr(counts / counts.sum(axis=-1, keepdims=True)).sum(axis=-1) / np.log(2)


def find_mdl_cuts(values, one_hot):
    """Find Fayyad and Irani's cut points, for sorted values with one-hot classes."""
    n, ends = len(values), np.flatnonzero(np.diff(values))
    if not len(ends):
        return []
    cumulative = one_hot.cumsum(axis=0)
    left, right = cumulative[ends], cumulative[-1] - cumulative[ends]
    remaining = ((ends + 1) * compute_entropy(left) + (n - ends - 1) * compute_entropy(right)) / n
    best = remaining.argmin()
    counts = np.array([cumulative[-1], left[best], right[best]])
    present, bits = np.count_nonzero(counts, axis=1), compute_entropy(counts)
    mdl_cost = np.log2(n - 1) + np.log2(3.0 ** present[0] - 2) + (present * bits) @ [-1, 1, 1]
    if bits[0] - remaining[best] <= mdl_cost / n:
        return []
    cut = ends[best] + 1
    lower_cuts = find_mdl_cuts(values[:cut], one_hot[:cut])
    return [*lower_cuts, values[cut], *find_mdl_cuts(values[cut:], one_hot[cut:])]


def select_fcbf(X, y):
    def compute_uncertainty(a, b):
        total = compute_entropy(np.bincount(a)) + compute_entropy(np.bincount(b))
        return 2 - 2 * compute_entropy(np.bincount(a * (b.max() + 1) + b)) / total

    one_hot, orders = encode_one_hot(y, np.int32), X.argsort(axis=0).T
    bins = [
        np.digitize(column, find_mdl_cuts(column[order], one_hot[order]))
        for column, order in zip(X.T, orders, strict=True)
    ]
    relevance = np.array([compute_uncertainty(column, y) if column.any() else 0 for column in bins])
    pending, kept = [j for j in np.argsort(-relevance, stable=True) if relevance[j] > 0], []
    while pending:
        kept.append(pending.pop(0))
        last = bins[kept[-1]]
        pending = [j for j in pending if compute_uncertainty(last, bins[j]) < relevance[j] - 1e-11]
    return np.array(kept)


def edit_wilson(X, y):
    from imblearn.under_sampling import EditedNearestNeighbours

    editor = EditedNearestNeighbours(
        sampling_strategy="all", kind_sel="mode", n_jobs=choose_n_jobs(X)
    )
    editor.fit_resample(X, y)
    return editor.sample_indices_


def condense_hart(X, y):
    """Condense by Hart's rule, with one matrix-vector product for each kept row."""
    squared_norms, kept = np.vecdot(X, X), []
    min_distances, predictions = np.full(len(X), np.inf, X.dtype), np.full(len(X), -1)
    while (is_wrong := predictions != y).any():
        kept.append(is_wrong.argmax())
        distances = squared_norms + squared_norms[kept[-1]] - 2 * X @ X[kept[-1]]
        distances[kept[-1]] = -np.inf
        predictions[distances < min_distances] = y[kept[-1]]
        np.minimum(min_distances, distances, out=min_distances)
    return np.array(kept)


def edit_by_delaunay(X, y):
    simplices = Delaunay(X).simplices
    return np.unique(simplices[np.ptp(y[simplices], axis=1) > 0])
