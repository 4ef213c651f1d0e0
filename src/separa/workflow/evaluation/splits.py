"""Plan the train/test splits of an evaluation, and pass groups to splitters and estimators."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn import get_config
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.pipeline import Pipeline
from sklearn.utils import check_random_state
from sklearn.utils.metadata_routing import MetadataRouter, get_routing_for_object
from sklearn.utils.validation import has_fit_parameter

from separa._base.constraints import FRACTION, NONE, SEED, Constraint, IntegerRange, check_value
from separa._base.validation import check_multiple_classes, merge_groups
from separa._engine.duplicates import are_duplicates_frequent, are_matches_expected
from separa._engine.folds import assign_folds
from separa._runtime.arguments import format_argument
from separa._runtime.arrays import BoolArray, IntArray, LabelArray
from separa._runtime.text import format_count, format_quoted_list
from separa.workflow.evaluation.data import EvaluationData, prepare_test_data, prepare_training_data
from separa.workflow.group_inference import is_table

DEFAULT_FOLD_COUNT = 5

_SPLITTER_CONSTRAINT = Constraint(
    "a scikit-learn splitter, or pairs of training and test indices",
    lambda cv: not isinstance(cv, str) and (hasattr(cv, "split") or hasattr(cv, "__iter__")),
)


def is_group_splitter(splitter: Any) -> bool:
    """Return whether a splitter takes groups. scikit-learn's others warn if they get any."""
    if not hasattr(splitter, "get_metadata_routing"):
        return hasattr(splitter, "get_n_splits")
    return bool(splitter.get_metadata_routing().consumes("split", ["groups"]))


def get_group_keywords(estimator: Any, *, are_inferred: bool = False) -> list[str]:
    """Return the keywords of ``fit`` that pass groups to every inner step that takes them.

    Under metadata routing, a step that takes groups but has not set its request makes ``fit``
    raise scikit-learn's error. If the groups ``are_inferred``, the user had no reason to set one,
    so no groups are passed instead.
    """
    if get_config()["enable_metadata_routing"] and hasattr(estimator, "get_metadata_routing"):
        return ["groups"] if _should_route_groups(estimator, are_inferred) else []
    if isinstance(estimator, Pipeline):
        steps = estimator.steps
        return [f"{name}__{key}" for name, step in steps for key in get_group_keywords(step)]
    keys = ["groups"] if has_fit_parameter(estimator, "groups") else []
    if not keys and is_group_splitter(getattr(estimator, "cv", None)):
        keys.append("groups")
    if hasattr(estimator, "refit") and hasattr(estimator, "estimator"):
        # A parameter search keeps "groups" for its own splitter, and forwards the other keywords.
        keys += [key for key in get_group_keywords(estimator.estimator) if key != "groups"]
    return keys


def _check_groups_requests(router: Any, method: str) -> None:
    """Raise what routing groups to ``method`` would. ``route_params`` checks one level only."""
    if not isinstance(router, MetadataRouter):
        return
    router.route_params(caller=method, params={"groups": ()})
    for _, child in router:
        for caller, callee in child.mapping:
            if caller == method:
                _check_groups_requests(child.router, callee)


def _should_route_groups(estimator: Any, are_inferred: bool) -> bool:
    try:
        router = get_routing_for_object(estimator)
        _check_groups_requests(router, "fit")
    except UnsetMetadataPassedError:
        return not are_inferred
    except NotImplementedError:  # a meta-estimator without routing
        return False
    return bool(router.consumes("fit", ["groups"])) or has_fit_parameter(estimator, "groups")


class DuplicatePolicy(Enum):
    """The handling of duplicate rows in splits. Each value is the template of its note."""

    TOGETHER = "They were kept on one side of every split."
    WITHHELD = "They span groups, so each split trained without the duplicates of its test rows."
    SPLIT = (
        "The columns have low cardinality, so new data will repeat them too, and they were split "
        "like any others. If they are copies, remove them or pass {groups}."
    )


@dataclass(frozen=True)
class SplitPlan:
    """The splits of an evaluation.

    Attributes
    ----------
    training, testing : EvaluationData
        The same object, unless a test set was given.
    test_indices, train_indices : sequence of ndarray
        Each split's rows. If ``train_indices`` is None, a split trains on all its other rows.
    group_ids : ndarray of shape (n_test_samples,)
        Rows with the same id are not independent: they are duplicates or in one group.
    is_overlapping : ndarray of shape (n_test_samples,)
        Whether the row is tested by a model that was trained on a duplicate of it.
    protocol : str
        A description of the splits.
    notes : list of str
        Caveats for the user.
    """

    training: EvaluationData
    testing: EvaluationData
    test_indices: Sequence[IntArray]
    train_indices: Sequence[IntArray] | None
    group_ids: IntArray
    is_overlapping: BoolArray
    protocol: str
    notes: list[str]

    def iter_splits(self) -> Iterator[tuple[IntArray, IntArray]]:
        """Yield each split's training and test indices."""
        all_indices = np.arange(len(self.training.y_encoded))
        for i, test in enumerate(self.test_indices):
            train = self.train_indices[i] if self.train_indices else np.delete(all_indices, test)
            yield train, test

    @property
    def classes(self) -> LabelArray:
        return np.union1d(self.training.classes, self.testing.classes)


def make_split_plan(
    estimators: Sequence[Any],
    X: Any,
    y: ArrayLike,
    *,
    cv: Any,
    holdout: float | None,
    test: Any,
    groups: ArrayLike | None,
    repeats: int,
    random_state: Any,
) -> SplitPlan:
    """Check the arguments of ``evaluate`` or ``compare``, and draw the splits."""
    check_value("cv", cv, NONE, IntegerRange(2), _SPLITTER_CONSTRAINT)
    check_value("holdout", holdout, NONE, FRACTION)
    check_value("repeats", repeats, IntegerRange(1))
    check_value("random_state", random_state, SEED)
    if sum(choice is not None for choice in (cv, holdout, test)) > 1:
        raise ValueError("Pass only one of cv, holdout and test.")
    is_random = test is None and (cv is None or isinstance(cv, Integral))
    if repeats > 1 and not is_random:
        raise ValueError(
            f"{format_argument('repeats', repeats)} requires random splits: a number of folds or "
            f"{format_argument('holdout')}."
        )
    data = prepare_training_data(estimators, X, y, groups)
    check_multiple_classes(data.classes, "An evaluation")
    notes = [f"Column {key!r} was excluded: {reason}." for key, reason in data.identifiers.items()]
    if test is not None:
        return _plan_test_set(data, prepare_test_data(estimators, test, X, data), notes)
    if data.inferred_grouping and (is_random or is_group_splitter(cv)):
        notes.append(data.inferred_grouping.format_note())
    elif data.inferred_grouping:
        notes.append(
            f"The data has {data.inferred_grouping.description} that cv may split, which "
            "overestimates the accuracy. Pass a number of folds, or a splitter that takes groups."
        )
        data = replace(data, groups=None, inferred_grouping=None)
    if not is_random:
        return _plan_custom_splits(data, cv, notes)
    rng = check_random_state(random_state)
    return _plan_random_splits(data, cv or DEFAULT_FOLD_COUNT, holdout, repeats, rng, notes)


def _plan_random_splits(
    data: EvaluationData,
    n_folds: int,
    holdout: float | None,
    repeats: int,
    rng: Any,
    notes: list[str],
) -> SplitPlan:
    duplicate_ids = merge_groups(data.row_hashes)
    group_ids, policy = _resolve_split_groups(data, duplicate_ids)
    if n_duplicates := len(group_ids) - int(duplicate_ids.max()) - 1:
        handling = policy.value.format(groups=format_argument("groups"))
        notes.append(f"{n_duplicates:,} of {len(group_ids):,} rows are duplicates. {handling}")
    n_groups = int(group_ids.max()) + 1
    if n_groups < 2:
        raise ValueError(
            f"There is nothing to split: expected at least 2 groups, got {n_groups}. All rows are "
            "identical or of one group. Add independent samples, or pass a test set."
        )
    if holdout:
        fractions, test_folds = np.array([1 - holdout, holdout]), range(1, 2)
        protocol = f"a stratified {holdout * 100:g}% hold-out"
    else:
        if n_folds > n_groups:
            notes.append(f"Using {n_groups} folds: there are only that many independent groups.")
            n_folds = n_groups
        fractions, test_folds = np.full(n_folds, 1 / n_folds), range(n_folds)
        protocol = f"stratified {n_folds}-fold cross-validation"
    if data.groups is not None and (group_count := len(pd.unique(data.groups))) < len(group_ids):
        protocol += f" over {format_count(group_count, 'group')}"
    if repeats > 1:
        protocol += f", repeated {repeats} times"
    assignments = [assign_folds(data.y_encoded, group_ids, fractions, rng) for _ in range(repeats)]
    tests = [np.flatnonzero(folds == fold) for folds in assignments for fold in test_folds]
    trains, hashes = None, data.row_hashes
    if policy is DuplicatePolicy.WITHHELD:
        trains = [np.flatnonzero(~np.isin(hashes, hashes[test])) for test in tests]
        if not all(map(len, trains)):
            raise ValueError("Every training row duplicates a test row: the groups are identical.")
    is_overlapping = np.zeros(len(group_ids), bool)
    for test in tests if policy is DuplicatePolicy.SPLIT else ():
        is_overlapping[test] |= np.isin(hashes[test], np.delete(hashes, test))
    return SplitPlan(data, data, tests, trains, group_ids, is_overlapping, protocol, notes)


def _plan_custom_splits(data: EvaluationData, cv: Any, notes: list[str]) -> SplitPlan:
    n_samples = len(data.y_encoded)
    if hasattr(cv, "split"):
        uses_groups = data.groups is not None and is_group_splitter(cv)
        cv = cv.split(data.X, data.y, **({"groups": data.groups} if uses_groups else {}))
    trains, tests = [], []
    is_overlapping, is_group_split = np.zeros((2, n_samples), bool)
    groups = None if data.groups is None else merge_groups(data.groups)
    for split in cv:
        train, test = (np.arange(n_samples)[np.asarray(rows)] for rows in split)
        if not (len(train) and len(test)) or np.isin(test, train).any():
            raise ValueError("Each split of cv needs training and test rows, and none in both.")
        is_overlapping[test] |= np.isin(data.row_hashes[test], data.row_hashes[train])
        if groups is not None:
            is_group_split[test] |= np.isin(groups[test], groups[train])
        trains.append(train)
        tests.append(test)
    if not tests:
        raise ValueError("Expected at least 1 split from cv, got none.")
    if is_group_split.any():
        raise ValueError(
            "cv puts rows of one group on both sides of a split. Pass a number of folds, or a "
            "splitter that takes groups, such as GroupKFold."
        )
    protocol = format_count(len(tests), "given split")
    group_ids = _resolve_split_groups(data, merge_groups(data.row_hashes))[0]
    return SplitPlan(data, data, tests, trains, group_ids, is_overlapping, protocol, notes)


def _plan_test_set(
    training: EvaluationData, testing: EvaluationData, notes: list[str]
) -> SplitPlan:
    if training.groups is not None and testing.groups is not None:
        notes += _describe_shared_groups(training.groups, testing.groups)
    elif (inferred := training.inferred_grouping) and inferred.column in training.identifiers:
        values = [data.identifier_values[inferred.column].dropna() for data in (training, testing)]
        notes += _describe_shared_groups(*values)
    elif training.groups is not None and len(pd.unique(training.groups)) < len(training.y_encoded):
        notes.append("The test set has no groups, so it was not checked for shared ones.")
    trains, tests = [np.arange(len(training.y_encoded))], [np.arange(len(testing.y_encoded))]
    is_overlapping = np.isin(testing.row_hashes, training.row_hashes)
    group_ids = _resolve_split_groups(testing, merge_groups(testing.row_hashes))[0]
    protocol = "a given test set"
    return SplitPlan(training, testing, tests, trains, group_ids, is_overlapping, protocol, notes)


def _describe_shared_groups(training: Any, testing: Any) -> list[str]:
    training_groups = set(training.tolist())
    if not (shared := [group for group in pd.unique(testing).tolist() if group in training_groups]):
        return []
    return [
        f"The training and test sets share {format_count(len(shared), 'group')} "
        f"({format_quoted_list(shared)}), so the accuracy on new groups may be lower."
    ]


def _is_low_cardinality_table(X: Any, duplicate_ids: IntArray) -> bool:
    """Apply the label-free rule of `is_low_cardinality` to columns of any type."""
    if not is_table(X):
        return False
    columns = (
        (np.bincount(pd.factorize(column, use_na_sentinel=False)[0]), column.dtype.kind in "iuf")
        for _, column in pd.DataFrame(X, copy=False).items()
    )
    return are_duplicates_frequent(duplicate_ids) and are_matches_expected(len(X), columns)


def _resolve_split_groups(
    data: EvaluationData, duplicate_ids: IntArray
) -> tuple[IntArray, DuplicatePolicy]:
    """Return each row's group id, and the policy for duplicate rows."""
    groups = np.arange(len(duplicate_ids)) if data.groups is None else merge_groups(data.groups)
    if duplicate_ids.any() and _is_low_cardinality_table(data.X, duplicate_ids):
        return groups, DuplicatePolicy.SPLIT
    if groups.max() + 1 == len(groups):
        return duplicate_ids, DuplicatePolicy.TOGETHER
    merged = merge_groups(groups, duplicate_ids)
    # One row that is common everywhere, such as a blank reading, would chain all groups together.
    max_size = max(2 * int(np.bincount(groups).max()), len(duplicate_ids) / 10)
    has_few_groups = merged.max() < min(groups.max(), DEFAULT_FOLD_COUNT - 1)
    if has_few_groups or np.bincount(merged).max() > max_size:
        return groups, DuplicatePolicy.WITHHELD
    return merged, DuplicatePolicy.TOGETHER
