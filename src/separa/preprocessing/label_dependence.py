"""Statistics of how one column's values relate to the classes and to the other columns.

``levels`` is each row's index among a column's distinct values, and ``y`` its class index.
"""

import numpy as np
import pandas as pd
from scipy.special import entr, gammaln

from separa._engine.near_duplicates import sample_row_indices
from separa._engine.sampling import draw_random_indices
from separa._runtime.arrays import BoolArray, FloatArray, IntArray

_EFFECT_PAIR_COUNT, _MAX_EFFECT_COLUMNS = 1000, 200
_SEPARATION_SCREENING_ROWS = 48


def compute_impurity(y: IntArray) -> float:
    """Return the Gini impurity: the probability that two random rows differ in class."""
    return 1 - float(np.square(np.bincount(y) / len(y)).sum())


def get_level_examples(levels: IntArray, values: IntArray) -> IntArray:
    """Return the value of one row of each level."""
    examples = np.zeros(levels.max() + 1, values.dtype)
    examples[levels] = values
    return examples


def is_nested_in_classes(
    levels: IntArray, y: IntArray, min_evidence: float = 4, tolerance: float = 0.1
) -> bool:
    """Return whether each level lies in one class, except for a few mislabeled rows.

    Under independence, at least ``min_evidence`` conflicting rows must be expected. The fraction
    ``tolerance`` of the expected number may occur.
    """
    expected = (len(y) - levels.max() - 1) * compute_impurity(y)
    if expected < min_evidence:
        return False
    conflict_count = np.count_nonzero(get_level_examples(levels, y)[levels] != y)
    return bool(conflict_count <= expected * tolerance)


def is_function_of_class(levels: IntArray, y: IntArray, column_count: int) -> bool:
    """Return whether each class has a single level, in more rows than chance explains."""
    if (get_level_examples(y, levels)[y] != levels).any():
        return False
    information = len(y) * entr(np.bincount(levels) / len(y)).sum()
    return bool(information > gammaln(levels.max() + 2) + np.log(1000 * column_count))


def count_class_changes(values: FloatArray, y: IntArray) -> int:
    """Count the changes of class along the sorted values. Ties are in random order."""
    shuffled = draw_random_indices(len(y), len(y))
    return int(np.count_nonzero(np.diff(y[shuffled[values[shuffled].argsort(kind="stable")]])))


def has_class_runs(values: FloatArray, y: IntArray) -> bool:
    """Return whether sorting by the values gives long runs of one class."""
    expected = len(y) * compute_impurity(y)
    return expected >= 6 and count_class_changes(values, y) <= expected / 2.5


def has_level_effects(levels: IntArray, y: IntArray, features: FloatArray) -> bool:
    """Return whether the rows of one level are as similar as the replicates of a subject.

    They must be more similar than rows of adjacent levels of their class, and those no more similar
    than rows of any two levels. A measurement that the features vary with fails the second test.
    """
    rng, counts = np.random.default_rng(0), np.bincount(levels)
    classes = get_level_examples(levels, y)
    order, starts = levels.argsort(), counts.cumsum() - counts
    by_class = classes.argsort(kind="stable")
    ranks = np.flatnonzero((np.diff(classes[by_class]) == 0) & (counts[by_class[:-1]] > 1))
    if not len(ranks) or not features.shape[1]:
        return False
    ranks = rng.choice(ranks, _EFFECT_PAIR_COUNT)
    base, adjacent = by_class[ranks], by_class[ranks + 1]
    class_start = classes[by_class].searchsorted(classes[base], "left")
    class_stop = classes[by_class].searchsorted(classes[base], "right")
    other_ranks = rng.integers(class_start, class_stop - 1)
    other = by_class[other_ranks + (other_ranks >= ranks)]
    offsets = rng.integers(counts[base])
    partners = [
        starts[base] + (offsets + rng.integers(1, counts[base])) % counts[base],
        starts[adjacent] + rng.integers(counts[adjacent]),
        starts[other] + rng.integers(counts[other]),
    ]
    features = features[:, :: -(-features.shape[1] // _MAX_EFFECT_COLUMNS)]
    X_base = features[order[starts[base] + offsets]]
    same, near, far = (np.nansum(abs(features[order[p]] - X_base), axis=0) for p in partners)
    if not (is_varying := (near > 0) & (far > 0)).any():
        return False
    pair_count = min(len(y) - len(counts), _EFFECT_PAIR_COUNT)
    same, near, far = same[is_varying], near[is_varying], far[is_varying]
    standard_error = 1 / np.sqrt(pair_count * min(len(same), 4))
    is_similar = np.median(same / near) < 1 - max(0.1, 4 * standard_error)
    return bool(is_similar and np.median(near / far) > 0.8)


def has_shared_effects(levels: IntArray, y: IntArray, features: FloatArray) -> bool:
    """Return whether a level shifts the features equally in every class, as a batch does.

    Subjects that are numbered separately in each class share a number and no effect.
    """
    means = pd.DataFrame(features).groupby([levels, y]).mean()
    residuals = means - means.groupby(level=1).transform("mean")
    explained = (residuals.groupby(level=0).transform("mean") ** 2).sum() / (residuals**2).sum()
    expected = (levels.max() + 1) / len(means)
    return bool(explained.median() > (1 + expected) / 2)


def find_separating_columns(X: FloatArray, y: IntArray, is_candidate: BoolArray) -> list[int]:
    """Return the candidate columns that each separate all classes alone."""
    class_count, expected = int(y.max()) + 1, len(y) * compute_impurity(y)
    if expected < 2 * class_count:
        return []
    # More than one interval a class, as from two runs of acquisition, needs more rows to show.
    max_changes = max(class_count - 1, min(2 * class_count - 1, expected // 10))
    columns = np.flatnonzero(is_candidate)
    # A sample cannot have more changes than all rows, so it excludes most columns.
    for size in (_SEPARATION_SCREENING_ROWS + 4 * class_count, 2000, len(y)):
        rows = sample_row_indices(len(y), size) if size < len(y) else np.arange(len(y))
        values = X[np.ix_(rows, columns)].T
        order = values.argsort(axis=1)
        ordered = np.take_along_axis(values, order, axis=1)
        changes = (np.diff(y[rows][order], axis=1) != 0) & ~np.isnan(ordered[:, 1:])
        has_shared_value = (changes & (ordered[:, 1:] == ordered[:, :-1])).any(axis=1)
        is_sparse = np.isnan(ordered[:, len(rows) * 3 // 4])
        columns = columns[(changes.sum(axis=1) <= max_changes) & ~has_shared_value & ~is_sparse]
        if not len(columns) or len(rows) == len(y):
            break
    return columns.tolist()
