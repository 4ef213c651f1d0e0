"""The feature subset search problem, and the searches that add or remove one feature a step."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from separa._runtime import progress
from separa._runtime.arguments import format_argument
from separa._runtime.arrays import BoolArray, FloatArray, IntArray
from separa.selection.criteria.base import FeatureSubset, SelectionCriterion

# Criterion values within this relative difference are tied.
_SCORE_TIE_TOLERANCE = 1e-12
_MAX_SEARCH_BYTES = 6e9
_MAX_SEQUENTIAL_MINUTES = 120
_SECONDS_PER_UNIT = {"years": 3.156e7, "days": 86400, "hours": 3600, "minutes": 60}
# The best subset of a size is often found only by removals from a larger one.
_FLOATING_SEARCH_OVERSHOOT = 3


def format_prefilter_hint() -> str:
    """Return the advice to filter the features before a search."""
    return f"reduce the features first with {format_argument('LayeredSelector')}"


class SearchStep(NamedTuple):
    """One feature addition or removal, and the criterion value after it."""

    feature: int
    is_addition: bool
    value: float


class SearchResult(NamedTuple):
    """The selected features, their criterion value, and the steps that led to them."""

    features: IntArray
    value: float
    path: list[SearchStep]

    @classmethod
    def from_path(cls, path: list[SearchStep]) -> SearchResult:
        """Build the result of a path that consists of additions only."""
        return cls(np.array([step.feature for step in path], np.intp), path[-1].value, path)


@dataclass
class SearchProblem:
    """A criterion and the features to search.

    Searches score candidates through this class, so that it can count the evaluations.

    Attributes
    ----------
    criterion : SelectionCriterion
        The function to maximize.
    forced_features : ndarray of int
        The features that every subset contains.
    candidate_pool : ndarray of int
        The features to choose from, in ascending order.
    max_minutes : float or None
        The limit on the estimated run time. None uses each search's default.
    n_evaluations : int
        The number of subsets scored so far.
    """

    criterion: SelectionCriterion
    forced_features: IntArray
    candidate_pool: IntArray
    max_minutes: float | None = None
    n_evaluations: int = field(default=0, init=False)

    @classmethod
    def from_allowed_features(
        cls,
        criterion: SelectionCriterion,
        duplicate_ids: IntArray,
        forced: IntArray,
        allowed: BoolArray,
        max_minutes: float | None,
    ) -> SearchProblem:
        """Build a problem with one feature per group of duplicates: a forced one, or the first."""
        if len(forced):
            allowed = allowed & ~np.isin(duplicate_ids, duplicate_ids[forced])
        free = allowed.nonzero()[0]
        pool = free[find_duplicate_representatives(duplicate_ids[free])]
        return cls(criterion, forced, pool, max_minutes)

    @cached_property
    def all_features(self) -> IntArray:
        """The forced features, followed by the candidates."""
        return np.concatenate([self.forced_features, self.candidate_pool])

    @cached_property
    def univariate_scores(self) -> FloatArray:
        """The criterion value of each single feature, by column index; 0 for excluded columns."""
        features = self.all_features
        values = np.zeros(features.max(initial=-1) + 1)
        if len(values):
            values[features] = self.criterion.create_subset().score_additions(features)
        self.n_evaluations += len(features)
        return values

    def score_additions(self, subset: FeatureSubset, candidates: IntArray) -> FloatArray:
        """Return the criterion value after adding each of ``candidates`` to ``subset``."""
        if not len(subset):
            return self.univariate_scores[candidates]
        self.n_evaluations += len(candidates)
        return subset.score_additions(candidates)

    def score_removals(self, subset: FeatureSubset, members: IntArray) -> FloatArray:
        """Return the criterion value after removing each of ``members`` from ``subset``."""
        self.n_evaluations += len(members)
        return subset.score_removals(members)

    def iterate_additions(
        self, features: IntArray, start: Iterable[int] = ()
    ) -> Iterator[SearchStep]:
        """Yield the steps that add ``features`` to ``start``, in the given order."""
        subset = self.criterion.create_subset(start)
        for index, feature in enumerate(features):
            self.n_evaluations += 1
            yield SearchStep(feature, True, subset.score_additions(features[index : index + 1])[0])
            subset = subset.add_feature(feature)

    def check_memory_available(self, subset_size: int, removing: bool) -> None:
        """Raise ValueError if the criterion is undefined or too large at ``subset_size``."""
        check_criterion_defined(self.criterion, subset_size)
        n_bytes = self.criterion.estimate_memory_bytes(subset_size, removing)
        if n_bytes > _MAX_SEARCH_BYTES:
            raise ValueError(
                f"Subsets of {subset_size:,} features need about {n_bytes / 1e9:,.0f} GB; the "
                f"limit is {_MAX_SEARCH_BYTES / 1e9:g} GB. "
                f"Use {format_argument('criterion', 'j2')} with "
                f"{format_argument('search', 'forward')}, or {format_prefilter_hint()}."
            )

    def check_time_limit(
        self, seconds: float, default_minutes: float, task: str, hint: str
    ) -> None:
        """Raise ValueError if ``seconds`` exceeds ``max_minutes``, or else ``default_minutes``."""
        max_seconds = 60 * (self.max_minutes or default_minutes)
        if seconds > max_seconds:
            raise ValueError(
                f"{task}. The estimated time is {_format_duration(seconds)}; the limit is "
                f"{_format_duration(max_seconds)}. {hint}, or increase "
                f"{format_argument('max_minutes')}."
            )


def find_duplicate_representatives(group_ids: IntArray) -> IntArray:
    """Return the index of the first occurrence of each non-negative id, in ascending order."""
    if np.count_nonzero(np.bincount(group_ids)) == len(group_ids):
        return np.arange(len(group_ids))
    return np.sort(np.unique(group_ids, return_index=True)[1])


def check_criterion_defined(criterion: SelectionCriterion, subset_size: int) -> None:
    """Raise ValueError if ``subset_size`` exceeds ``criterion.max_features``."""
    if subset_size > criterion.max_features:
        raise ValueError(
            f"J3 is undefined beyond {criterion.max_features} feature(s), which is n_classes - 1; "
            f"got a subset of {subset_size}. Use {format_argument('criterion', 'j5')}, "
            f"{format_argument('criterion', 'j2')} or fewer features."
        )


def argmax_with_tolerance(values: FloatArray) -> int:
    """Return the index of the first value that equals the maximum within rounding error."""
    best = values.max()
    return int((values >= best - _SCORE_TIE_TOLERANCE * abs(best)).argmax())


def add_tolerance(value: float) -> float:
    """Return the threshold above which a score exceeds ``value`` by more than rounding error."""
    return value + _SCORE_TIE_TOLERANCE * abs(value) if math.isfinite(value) else value


def _format_duration(seconds: float) -> str:
    for unit, unit_seconds in _SECONDS_PER_UNIT.items():
        if seconds >= 2 * unit_seconds:
            return f"{format_large_count(seconds / unit_seconds)} {unit}"
    return f"{seconds:.3g} seconds"


def format_large_count(value: float) -> str:
    """Format a count with all its digits, or as a power of ten from 1e15."""
    return f"{round(value):,}" if value < 1e15 else f"10^{math.log10(value):.0f}"


def run_individual_search(problem: SearchProblem, subset_size: int) -> SearchResult:
    """Select the ``subset_size`` features with the highest univariate scores."""
    check_forward_search_cost(problem, subset_size, 1)
    features = rank_by_univariate_score(problem)[:subset_size]
    return SearchResult.from_path(list(problem.iterate_additions(features)))


def run_forward_search(problem: SearchProblem, subset_size: int) -> SearchResult:
    """Run sequential forward selection (SFS): add the best feature at each step."""
    check_forward_search_cost(problem, subset_size, len(problem.candidate_pool))
    path = []
    with progress.track_task("Forward search", subset_size) as advance:
        for step in islice(iterate_forward_steps(problem), subset_size):
            path.append(step)
            advance(1)
    return SearchResult.from_path(path)


def run_backward_search(problem: SearchProblem, subset_size: int) -> SearchResult:
    """Run sequential backward selection (SBS): remove the least useful feature at each step."""
    criterion, d = problem.criterion, len(problem.all_features)
    problem.check_memory_available(d, removing=True)
    problem.check_time_limit(
        sum(criterion.estimate_step_seconds(k, k, True) for k in range(subset_size + 1, d + 1)),
        _MAX_SEQUENTIAL_MINUTES,
        f"Backward search would score {(d - subset_size) * (d + subset_size + 1) // 2:,} subsets",
        f"Use {format_argument('search', 'forward')}, {format_prefilter_hint()}",
    )
    subset, path = criterion.create_subset(problem.all_features), []
    # Reversed, so that a tie removes the feature with the lowest univariate score.
    pool = rank_by_univariate_score(problem)[len(problem.forced_features) :][::-1]
    with progress.track_task("Backward search", d - subset_size) as advance:
        while len(subset) > subset_size:
            values = problem.score_removals(subset, pool)
            is_perfect = np.isin(pool, list(criterion.perfect_features))
            eligible = values if is_perfect.all() else np.where(is_perfect, -np.inf, values)
            index = argmax_with_tolerance(eligible)
            path.append(SearchStep(pool[index], False, values[index]))
            subset, pool = subset.remove_feature(pool[index]), np.delete(pool, index)
            advance(1)
    value = path[-1].value if path else criterion.score_subset(subset.features)
    return SearchResult(subset.features, value, path)


def run_floating_search(problem: SearchProblem, subset_size: int) -> SearchResult:
    """Run sequential floating forward selection (SFFS) of Pudil, Novovičová and Kittler.

    After each addition, features are removed while that improves on the best subset of the smaller
    size. SFFS can end below forward selection, so the better of the two results is returned.
    """
    size_limit = min(len(problem.all_features), problem.criterion.max_features)
    max_size = int(min(subset_size + _FLOATING_SEARCH_OVERSHOOT, size_limit))
    check_forward_search_cost(problem, max_size, 3 * len(problem.candidate_pool))
    problem.check_memory_available(max_size, removing=True)
    best, n_forced = run_forward_search(problem, subset_size), len(problem.forced_features)
    subset = problem.criterion.create_subset(problem.forced_features)
    path = best.path[:n_forced]
    best_values = dict.fromkeys(range(max_size + 1), -math.inf)

    def record_step(step: SearchStep) -> None:
        nonlocal best
        path.append(step)
        best_values[len(subset)] = max(best_values[len(subset)], step.value)
        if len(subset) == subset_size and step.value > add_tolerance(best.value):
            best = SearchResult(subset.features, step.value, path.copy())

    with progress.track_task("Floating search", max_size - n_forced) as advance:
        while len(subset) < max_size:
            candidates = problem.candidate_pool[~np.isin(problem.candidate_pool, subset.features)]
            values = problem.score_additions(subset, candidates)
            index = argmax_with_tolerance(values)
            subset = subset.add_feature(candidates[index])
            advance(best_values[len(subset)] == -math.inf)
            record_step(SearchStep(candidates[index], True, values[index]))
            while len(subset) > n_forced + 2:
                members = subset.features[n_forced:]
                values = problem.score_removals(subset, members)
                index = argmax_with_tolerance(values)
                # Undoing the previous step can appear to improve the value only by rounding.
                is_undo = members[index] == path[-1].feature
                if is_undo or values[index] <= add_tolerance(best_values[len(subset) - 1]):
                    break
                subset = subset.remove_feature(members[index])
                record_step(SearchStep(members[index], False, values[index]))
    return best


def rank_by_univariate_score(problem: SearchProblem) -> IntArray:
    """Return the forced features, then the candidates by descending univariate score."""
    order = np.argsort(-problem.univariate_scores[problem.candidate_pool], kind="stable")
    return np.concatenate([problem.forced_features, problem.candidate_pool[order]])


def iterate_forward_steps(problem: SearchProblem) -> Iterator[SearchStep]:
    """Yield the steps of forward selection until the candidates are exhausted."""
    yield from problem.iterate_additions(problem.forced_features)
    subset, pool = problem.criterion.create_subset(problem.forced_features), problem.candidate_pool
    while len(pool):
        values = problem.score_additions(subset, pool)
        index = argmax_with_tolerance(values)
        yield SearchStep(pool[index], True, values[index])
        subset, pool = subset.add_feature(pool[index]), pool[pool != pool[index]]


def check_forward_search_cost(problem: SearchProblem, subset_size: int, n_candidates: int) -> None:
    """Raise ValueError if steps of ``n_candidates`` each would exceed the time or memory limit."""
    problem.check_memory_available(subset_size, removing=False)
    step_seconds = problem.criterion.estimate_step_seconds(subset_size // 2, n_candidates, False)
    task = f"The search would score about {subset_size * n_candidates:,} subsets"
    j2 = format_argument("criterion", "j2")
    hint = f"Select fewer features, use {j2} or fewer samples, {format_prefilter_hint()}"
    problem.check_time_limit(subset_size * step_seconds, _MAX_SEQUENTIAL_MINUTES, task, hint)
