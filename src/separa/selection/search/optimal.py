"""Optimal feature subset searches: exhaustive search, and branch and bound."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from separa._runtime import progress
from separa._runtime.arguments import format_argument
from separa._runtime.arrays import FloatArray, IntArray
from separa.selection.criteria.base import FeatureSubset
from separa.selection.search.sequential import (
    SearchProblem,
    SearchResult,
    add_tolerance,
    argmax_with_tolerance,
    format_large_count,
    format_prefilter_hint,
    run_floating_search,
    run_forward_search,
)

_MAX_OPTIMAL_SEARCH_MINUTES = 10
_N_TREE_PROBES = 24
# The approximate number of features up to which branch and bound prunes effectively.
_MAX_PRUNABLE_FEATURES = 40


def run_exhaustive_search(problem: SearchProblem, subset_size: int) -> SearchResult:
    """Score every subset, in batches of those that differ only in their last feature."""
    criterion, pool, d = problem.criterion, problem.candidate_pool, len(problem.all_features)
    n_required = subset_size - len(problem.forced_features)
    if n_required in (0, len(pool)):
        return _order_by_forward_search(problem, problem.all_features[:subset_size])
    removing = 2 * n_required > len(pool) and d <= criterion.max_features
    n_changes = len(pool) - n_required if removing else n_required
    n_subsets, n_steps = math.comb(len(pool), n_changes), math.comb(len(pool), n_changes - 1)
    problem.check_memory_available(d if removing else subset_size, removing)
    batch_size = max(1, n_subsets // n_steps)
    step_seconds = criterion.estimate_step_seconds(subset_size, batch_size, removing)
    task = f"Exhaustive search for {subset_size} of {d:,} features would score "
    task += f"{format_large_count(n_subsets)} subsets"
    _check_time_limit(problem, min(n_steps, 10**300) * step_seconds, task, is_exhaustive=True)
    score = problem.score_removals if removing else problem.score_additions
    # The first of tied subsets is kept, so removals start from the highest feature index.
    root = criterion.create_subset(problem.all_features if removing else problem.forced_features)
    stack = [(root, pool[::-1] if removing else pool, n_changes)]
    best, best_value = root, -math.inf
    with progress.track_task("Exhaustive search", n_subsets) as advance:
        while stack:
            subset, candidates, n_left = stack.pop()
            change = subset.remove_feature if removing else subset.add_feature
            if n_left > 1:
                if len(candidates) > n_left:
                    stack.append((subset, candidates[1:], n_left))
                stack.append((change(candidates[0]), candidates[1:], n_left - 1))
                continue
            values = score(subset, candidates)
            if values.max() > add_tolerance(best_value):
                index = argmax_with_tolerance(values)
                best, best_value = change(candidates[index]), values[index]
            advance(len(candidates))
    return _order_by_forward_search(problem, best.features)


def run_branch_and_bound(problem: SearchProblem, subset_size: int) -> SearchResult:
    """Run Narendra and Fukunaga's branch and bound, which requires a monotone criterion.

    A floating search supplies the initial bound.
    """
    d, n_required = len(problem.all_features), subset_size - len(problem.forced_features)
    # Bounds from sets far larger than the subset would prune almost nothing.
    has_weak_bounds = n_required <= 3 and d > _MAX_PRUNABLE_FEATURES
    if n_required in (0, 1, len(problem.candidate_pool)) or has_weak_bounds:
        return run_exhaustive_search(problem, subset_size)
    n_subsets = math.comb(len(problem.candidate_pool), n_required)
    step_seconds = problem.criterion.estimate_step_seconds((d + subset_size) // 2, 1 + d // 4, True)
    task = f"Branch and bound for {subset_size} of {d:,} features cannot prune enough of the "
    task += f"{format_large_count(n_subsets)} subsets"
    problem.check_memory_available(d, removing=True)
    _check_time_limit(problem, 4 * (d - subset_size) * step_seconds, task)
    start = run_floating_search(problem, subset_size)
    tree = _BranchAndBoundTree(problem, subset_size, start.features, start.value)
    full_set = problem.criterion.create_subset(problem.all_features)
    root = _BranchNode(full_set, problem.candidate_pool)
    with progress.track_task("Branch and bound") as advance:
        for n_steps, _ in enumerate(tree.traverse_nodes(root), 1):
            advance(1)
            # Probing costs evaluations too, so a search that ends within a second skips it.
            if n_steps == int(0.5 / step_seconds) + 1:
                for estimate in tree.estimate_node_counts(root):
                    # The estimate has high variance, so only a threefold excess is rejected.
                    _check_time_limit(problem, estimate / 3 * step_seconds, task)
            _check_time_limit(problem, n_steps * step_seconds, task)
    return _order_by_forward_search(problem, tree.best)


def _check_time_limit(
    problem: SearchProblem, seconds: float, task: str, is_exhaustive: bool = False
) -> None:
    floating = format_argument("search", "floating")
    hint = f"Use {floating}, {format_prefilter_hint()}"
    if is_exhaustive and len(problem.all_features) <= _MAX_PRUNABLE_FEATURES:
        hint = f"Use {format_argument('search', 'branch_and_bound')} (also exact) or {floating}"
    problem.check_time_limit(seconds, _MAX_OPTIMAL_SEARCH_MINUTES, task, hint)


@dataclass
class _BranchNode:
    """The subsets obtained from ``subset`` by removing features in ``removable``."""

    subset: FeatureSubset
    removable: IntArray


@dataclass
class _BranchAndBoundTree:
    """The search tree, with the incumbent subset ``best`` and its criterion value."""

    problem: SearchProblem
    subset_size: int
    best: IntArray
    best_value: float

    def traverse_nodes(self, root: _BranchNode) -> Iterator[None]:
        """Traverse depth first, the smallest criterion loss first, and yield after each node."""
        stack = [iter([root])]
        while stack:
            if (node := next(stack[-1], None)) is None:
                stack.pop()
                continue
            ordered, values, n_children = self._expand_node(node)
            stack.append(self._iterate_children(node.subset, ordered, values, n_children))
            yield

    def estimate_node_counts(self, root: _BranchNode) -> Iterator[float]:
        """Yield the increasing partial sums of Knuth's tree size estimate from random descents."""
        rng, total = np.random.default_rng(0), 0.0
        for _ in range(_N_TREE_PROBES):
            node, weight = root, 1.0
            while True:
                total += weight / _N_TREE_PROBES
                yield total
                ordered, _, n_children = self._expand_node(node)
                if not n_children:
                    break
                # The children with the most removable features hold most of the tree.
                weights = np.arange(1.0, n_children + 1) ** 2
                child = rng.choice(n_children, p=weights / weights.sum())
                weight = min(weight * weights.sum() / weights[child], 1e300)
                index = len(ordered) - n_children + child
                node = _BranchNode(node.subset.remove_feature(ordered[index]), ordered[:index])

    def _expand_node(self, node: _BranchNode) -> tuple[IntArray, FloatArray, int]:
        """Return the unpruned removals by descending value, their values, and the child count.

        Each child removes one of the last ``n_children`` features. Its descendants remove only
        features that precede that one.
        """
        problem, subset, removable = self.problem, node.subset, node.removable
        n_excess = len(subset) - self.subset_size
        if n_excess > 1 and len(removable) <= n_excess + 1:
            self._score_leaves(node, len(removable) - n_excess)
            return removable, np.empty(0), 0
        values = problem.score_removals(subset, removable)
        order = np.argsort(-values, kind="stable")
        order = order[values[order] > add_tolerance(self.best_value)]
        if n_excess == 1 and len(order):
            self.best = subset.features[subset.features != removable[order[0]]]
            self.best_value = values[order[0]]
            order = order[:0]
        return removable[order], values[order], max(0, len(order) - n_excess + 1)

    def _iterate_children(
        self, subset: FeatureSubset, ordered: IntArray, values: FloatArray, n_children: int
    ) -> Iterator[_BranchNode]:
        for index in range(len(ordered) - n_children, len(ordered)):
            if values[index] > add_tolerance(self.best_value):
                yield _BranchNode(subset.remove_feature(ordered[index]), ordered[:index])

    def _score_leaves(self, node: _BranchNode, n_retained: int) -> None:
        """Score the subsets that retain ``n_retained`` (0 or 1) removable features directly."""
        features = node.subset.features
        fixed = features[(features[:, None] != node.removable).all(axis=1)]
        fixed, candidates = (fixed, node.removable) if n_retained else (fixed[:-1], fixed[-1:])
        self.problem.n_evaluations += len(candidates)
        values = self.problem.criterion.score_additions(fixed, candidates)
        index = argmax_with_tolerance(values)
        if values[index] > add_tolerance(self.best_value):
            self.best, self.best_value = np.append(fixed, candidates[index]), values[index]


def _order_by_forward_search(problem: SearchProblem, features: IntArray) -> SearchResult:
    """Order ``features`` by forward selection, so that the path shows the gain from each."""
    restricted = replace(problem, candidate_pool=np.setdiff1d(features, problem.forced_features))
    result = run_forward_search(restricted, len(features))
    problem.n_evaluations += restricted.n_evaluations
    return result
