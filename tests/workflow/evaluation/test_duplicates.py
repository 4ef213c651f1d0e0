import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from separa._base.validation import merge_groups
from separa._engine.duplicates import is_low_cardinality
from separa.workflow.evaluation.data import compute_sample_hashes
from separa.workflow.evaluation.splits import _is_low_cardinality_table

ROWS = np.array([[0.0, np.nan], [1, 2], [-0.0, -np.nan], [2, 1], [1, 2], [1, np.nextafter(2, 3)]])


@pytest.mark.parametrize(
    "X",
    [
        ROWS,
        np.asfortranarray(ROWS),
        ROWS.astype(object),
        ROWS[:, :, None],
        [row[None] for row in ROWS],
        pd.Series([np.pad(row[None], 20) for row in ROWS]).to_numpy(),
        np.array([{"word": letter} for letter in "abacbd"]),
        pd.DataFrame(ROWS, index=list("abcdef")),
        pd.DataFrame({"kind": ["a", "b", "a", None, "b", "b"], "size": [1, 2, 1, 2, 2, 3]}),
        pd.DataFrame({"kind": pd.Categorical(list("abacbd"))}),
        sparse.csr_array(np.nan_to_num(ROWS)),
    ],
)
def test_sample_hashes_equal_iff_values_equal(X):
    assert merge_groups(compute_sample_hashes(X)).tolist() == [0, 1, 0, 2, 1, 3]


def test_merge_groups_is_transitive_across_keys():
    group_ids = merge_groups(np.array(list("aabbcc")), np.array([0, 1, 1, 2, 3, 4]))
    assert group_ids.tolist() == [0, 0, 0, 0, 1, 1]


def test_low_cardinality_distinguishes_copies_from_chance_matches(rng):
    def has_low_cardinality(X):
        duplicate_ids = merge_groups(compute_sample_hashes(X))
        result = is_low_cardinality(X, duplicate_ids)
        assert _is_low_cardinality_table(pd.DataFrame(X), duplicate_ids) == result
        return result

    assert has_low_cardinality(rng.integers(0, 2, (500, 4)))
    assert has_low_cardinality(np.eye(10)[rng.integers(0, 10, 500)])
    assert not has_low_cardinality(rng.normal(size=(25, 3)).repeat(8, axis=0))
    assert not has_low_cardinality(rng.normal(size=(50, 1)).repeat(8, axis=0))
    assert not has_low_cardinality(rng.integers(0, 2, (50, 40)).repeat(8, axis=0))


def test_level_limit_applies_to_numeric_columns_only():
    levels = np.arange(50).repeat(8)
    assert _is_low_cardinality_table(pd.DataFrame({"name": levels.astype(str)}), levels)
    assert not _is_low_cardinality_table(pd.DataFrame({"value": levels}), levels)
