"""Discretization, entropies of binned features, and the mutual information criterion.

Throughout, ``table[k]`` is k log₂ k, and a cell is one combination of bins of several features.
"""

import math

import numpy as np
lazy from scipy.special import xlogy

from separa._jit.compiler import Array, as_readonly_array, jit_entry_point, jit_helper
from separa._runtime.arrays import FloatArray, IntArray
from separa._runtime.threads import map_threads, split_range
from separa.selection.criteria.base import SelectionCriterion
from separa.selection.criteria.scatter import find_member_indices


@jit_entry_point
def sum_cell_xlogx(
    bins: Array, features: Array, order: Array, ends: Array, table: Array, counts: Array, out: Array
) -> None:
    """Sum ``table[count]`` over the (cell, bin) pairs of each of ``features``, into ``out``.

    Cell i has the samples ``order[ends[i - 1] : ends[i]]``. ``counts`` is zero on entry and exit.
    """
    for index in range(len(features)):
        column = bins[features[index]]
        total, start = 0.0, 0
        for end in ends:
            if end - start > 1:
                for i in range(start, end):
                    counts[column[order[i]]] += 1
                has_few_bins = len(counts) < end - start
                for i in range(len(counts) if has_few_bins else end - start):
                    bin_id = i if has_few_bins else column[order[start + i]]
                    total += table[counts[bin_id]]
                    counts[bin_id] = 0
            start = end
        out[index] = total


@jit_helper
def _sum_class_xlogx(counts: Array, table: Array) -> tuple[float, int]:
    """Return the sum of ``table[count]``, and the number of classes present."""
    total, n_present = 0.0, 0
    for count in counts:
        total += table[count]
        n_present += count > 0
    return total, n_present


@jit_helper
def _count_interval_classes(classes: Array, start: int, end: int, counts: Array) -> None:
    for label in range(len(counts)):
        counts[label] = 0
    for i in range(start, end):
        counts[classes[i]] += 1


@jit_helper
def _find_mdl_cut(
    values: Array, classes: Array, start: int, end: int, table: Array, left: Array, right: Array
) -> int:
    """Return the best cut index in the sorted range ``start:end``, or 0 if MDL rejects it."""
    _count_interval_classes(classes, start, end, right)
    _count_interval_classes(classes, start, start, left)
    sums, k = _sum_class_xlogx(right, table)
    n = end - start
    total_entropy = table[n] - sums
    best, cut, tolerance = total_entropy, 0, 1e-12 * table[n]
    for i in range(start + 1, end if k > 1 else start):
        label = classes[i - 1]
        a, b = left[label], right[label]
        sums += (table[a + 1] - table[a]) + (table[b - 1] - table[b])
        left[label], right[label] = a + 1, b - 1
        remaining = table[i - start] + table[end - i] - sums
        if (remaining < best - tolerance) & (values[i] > values[i - 1]):
            best, cut = remaining, i
    if not cut:
        return 0
    _count_interval_classes(classes, start, cut, left)
    _count_interval_classes(classes, cut, end, right)
    left_sums, left_k = _sum_class_xlogx(left, table)
    right_sums, right_k = _sum_class_xlogx(right, table)
    cost = math.log2(n - 1.0) + k * math.log2(3.0) + math.log2(1 - 2 * 3.0**-k)
    cost -= k * total_entropy / n
    cost += left_k * (table[cut - start] - left_sums) / (cut - start)
    cost += right_k * (table[end - cut] - right_sums) / (end - cut)
    return cut if total_entropy - best > cost else 0


@jit_entry_point
def assign_mdl_bins(
    columns: Array,
    orders: Array,
    y_encoded: Array,
    table: Array,
    counts: Array,
    classes: Array,
    values: Array,
    starts: Array,
    bins: Array,
) -> None:
    """Discretize each row of ``columns`` by Fayyad and Irani's minimum description length rule.

    ``orders`` has the argsort of each row. ``starts`` must be all False; it is set at the ranks
    where a bin after the first begins. ``bins`` receives the bin of each sample. ``counts``, of
    shape (2, n_classes), and ``classes`` and ``values``, of shape (n_samples,), are scratch.
    """
    n = columns.shape[1]
    for j in range(len(columns)):
        for i in range(n):
            classes[i], values[i] = y_encoded[orders[j, i]], columns[j, orders[j, i]]
        # ``starts`` serves as the stack: split the lowest open interval, or move to the next one.
        start, end, bin_id = 0, n, 0
        while start < n:
            cut = _find_mdl_cut(values, classes, start, end, table, counts[0], counts[1])
            if cut:
                starts[j, cut] = True
                end = cut
                continue
            for i in range(start, end):
                bins[j, orders[j, i]] = bin_id
            start, end, bin_id = end, end + 1, bin_id + 1
            while end < n and not starts[j, end]:
                end += 1


class BinnedFeatures:
    """Features as bin indices, of shape (n_features, n_samples)."""

    def __init__(self, bins: IntArray) -> None:
        self.bins = as_readonly_array(bins, np.int32)
        self._n_bins = int(bins.max(initial=0)) + 1
        self._table = build_xlogx_table(bins.shape[1])

    def compute_joint_entropies(self, cells: IntArray, features: IntArray) -> FloatArray:
        """Compute H(cell, feature) in bits for each feature, given the cell of each sample."""
        n = len(cells)
        order = as_readonly_array(np.argsort(cells, kind="stable"))
        ends = as_readonly_array(np.append(np.flatnonzero(np.diff(cells[order])) + 1, n))
        features, sums = as_readonly_array(features, np.intp), np.empty(len(features))

        def sum_batch(batch: slice) -> None:
            counts, out = np.zeros(self._n_bins, np.intp), sums[batch]
            sum_cell_xlogx(self.bins, features[batch], order, ends, self._table, counts, out)

        map_threads(sum_batch, split_range(len(features), 2**19 // n))
        return (self._table[n] - sums) / n


def build_xlogx_table(n: int) -> FloatArray:
    """Tabulate k log₂ k for k = 0 to n. For cell counts k that sum to N, N H = t[N] - Σ t[k]."""
    counts = np.arange(n + 1.0)
    return as_readonly_array(xlogy(counts, counts) / np.log(2))


def compute_entropy(cells: IntArray) -> float:
    """Compute the entropy in bits of non-negative integer labels."""
    probabilities = np.bincount(cells) / len(cells)
    return float(-xlogy(probabilities, probabilities).sum() / np.log(2))


def discretize_by_frequency(X: FloatArray, max_bins: int | None = None) -> IntArray:
    """Return bin indices of shape (n_features, n_samples), with one bin per distinct value.

    A feature with more than ``max_bins`` values gets that many equal-frequency bins. Values are
    assigned by their midrank, so that equal values share a bin.
    """
    n, d = X.shape
    bins = np.empty((d, n), np.int32)

    def discretize_batch(batch: slice) -> None:
        columns = np.ascontiguousarray(X[:, batch].T)
        order = columns.argsort(axis=1)
        rises = np.diff(np.take_along_axis(columns, order, axis=1), axis=1) > 0
        bin_ids = np.pad(rises, ((0, 0), (1, 0))).cumsum(axis=1)
        if max_bins is not None:
            ranks = np.arange(1, n)
            starts = np.maximum.accumulate(np.pad(rises * ranks, ((0, 0), (1, 0))), axis=1)
            ends = np.pad(np.where(rises, ranks, n), ((0, 0), (0, 1)), constant_values=n)
            ends = np.minimum.accumulate(ends[:, ::-1], axis=1)[:, ::-1]
            quantile_ids = (starts + ends) * max_bins // (2 * n)
            bin_ids = np.where(bin_ids[:, -1:] < max_bins, bin_ids, quantile_ids)
        np.put_along_axis(bins[batch], order, bin_ids, axis=1)

    map_threads(discretize_batch, split_range(d, 2**17 // n))
    return bins


def discretize_by_mdl(
    X: FloatArray, y_encoded: IntArray, skipped_features: IntArray | None = None
) -> tuple[IntArray, FloatArray, IntArray]:
    """Discretize each feature, except ``skipped_features``, by minimum description length.

    Returns
    -------
    bins : ndarray of shape (n_features, n_samples)
        The bin indices; 0 for skipped features.
    cuts : ndarray of shape (n_cuts.sum(),)
        The cut points of all features, concatenated.
    n_cuts : ndarray of shape (n_features,)
        The number of cut points of each feature.
    """
    n, d = X.shape
    bins, n_cuts = np.zeros((d, n), np.int32), np.zeros(d, np.intp)
    features = np.delete(np.arange(d), [] if skipped_features is None else skipped_features)
    y_encoded, n_classes = as_readonly_array(y_encoded, np.intp), int(y_encoded.max()) + 1
    table = build_xlogx_table(n)

    def discretize_batch(batch: slice) -> FloatArray:
        columns = np.ascontiguousarray(X.T[features[batch]], np.float64)
        orders = as_readonly_array(columns.argsort(axis=1))
        starts, batch_bins = np.zeros(columns.shape, bool), np.empty(columns.shape, np.int32)
        scratch = np.empty((2, n_classes), np.intp), np.empty(n, np.intp), np.empty(n)
        inputs = as_readonly_array(columns), orders, y_encoded, table
        assign_mdl_bins(*inputs, *scratch, starts, batch_bins)
        j, i = np.divmod(np.flatnonzero(starts), n)
        bins[features[batch]] = batch_bins
        n_cuts[features[batch]] = np.bincount(j, minlength=len(batch_bins))
        return columns[j, orders[j, i - 1]] / 2 + columns[j, orders[j, i]] / 2

    batches = split_range(len(features), 2**16 // n)
    cuts = map_threads(discretize_batch, batches, title="Discretizing")
    return bins, np.concatenate([np.empty(0), *cuts]), n_cuts


class EntropyCriterion(SelectionCriterion):
    """The mutual information H(class) - H(class | features), on bins fixed before the search."""

    def __init__(self, X: FloatArray, y_encoded: IntArray, n_bins: int | None) -> None:
        # Fine bins put every sample in a cell of its own after two or three features.
        n_bins = n_bins or int(np.clip(round(len(X) ** 0.25), 2, 10))
        self._binned, self._y = BinnedFeatures(discretize_by_frequency(X, n_bins)), y_encoded
        self._one_cell = np.zeros(len(X), np.intp)

    def score_subset(self, features: IntArray) -> float:
        return self._compute_mutual_information(self._compute_prefix_cells(features)[-1])

    def score_additions(self, features: IntArray, candidates: IntArray) -> FloatArray:
        cells = self._compute_prefix_cells(features)[-1]
        class_cells = _encode_label_pairs(cells, self._y)
        conditional_entropies = self._binned.compute_joint_entropies(class_cells, candidates)
        conditional_entropies -= self._binned.compute_joint_entropies(cells, candidates)
        return compute_entropy(self._y) - conditional_entropies

    def score_removals(self, features: IntArray, members: IntArray) -> FloatArray:
        prefixes = self._compute_prefix_cells(features)
        suffixes = self._compute_prefix_cells(features[::-1])[::-1]
        indices = find_member_indices(features, members)
        remaining = (_encode_label_pairs(prefixes[i], suffixes[i + 1]) for i in indices)
        return np.array([self._compute_mutual_information(cells) for cells in remaining])

    def estimate_step_seconds(self, size: int, n_candidates: int, removing: bool) -> float:
        n = len(self._y)
        n_sorts = 2 * (size + n_candidates) if removing else size + 3
        return n_sorts * (2e-5 + 2e-8 * n) + 4e-9 * n * n_candidates

    def _compute_prefix_cells(self, features: IntArray) -> list[IntArray]:
        """Return the cell of each sample under the first 0, 1, 2, … of ``features``."""
        prefixes: list[IntArray] = [self._one_cell]
        for j in features:
            prefixes.append(_encode_label_pairs(prefixes[-1], self._binned.bins[j]))
        return prefixes

    def _compute_mutual_information(self, cells: IntArray) -> float:
        class_cells = _encode_label_pairs(cells, self._y)
        return compute_entropy(self._y) + compute_entropy(cells) - compute_entropy(class_cells)


def _encode_label_pairs(first: IntArray, second: IntArray) -> IntArray:
    """Encode the distinct (first, second) pairs as consecutive integers from 0."""
    return np.unique(first * (int(second.max()) + 1) + second, return_inverse=True)[1]
