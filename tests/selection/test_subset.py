from contextlib import contextmanager
from functools import cache
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer, load_digits, load_wine
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.exceptions import FitFailedWarning
from sklearn.feature_selection import SequentialFeatureSelector
from sklearn.model_selection import KFold
from sklearn.naive_bayes import GaussianNB
from sklearn.tree import DecisionTreeClassifier

from oracles import selection as oracle
from separa import SubsetSelector, separability
from separa._engine.scatter.statistics import compute_scatter
from separa._runtime import progress
from separa.selection.criteria.base import (
    CriterionData,
    CriterionOptions,
    MergedCovariances,
    WideCovariances,
)
from separa.selection.criteria.knn import compute_candidate_accuracies
from separa.selection.criteria.registry import CRITERIA
from separa.selection.search import optimal
from separa.selection.search.sequential import SearchResult
from separa.selection.subset import SUBSET_SEARCHES
from separa.selection.validation import sample_holdout_indices

OPTIONS = {"n_bins": 3, "n_neighbors": 3, "s": 0.3}
SCATTER_CRITERIA = [name for name, spec in CRITERIA.items() if spec.required_data != "rows"]
CRITERION_SEARCH_PAIRS = [
    (name, search)
    for name, spec in CRITERIA.items()
    for search in SUBSET_SEARCHES
    if (spec.monotone or search != "branch_and_bound") and (name, search) != ("j3", "backward")
]


@pytest.mark.parametrize(("name", "search"), CRITERION_SEARCH_PAIRS)
def test_search_matches_oracle(make_classes, name, search):
    X, y = make_classes(n=48, d=6, c=4)
    cached_score = cache(lambda subset: oracle.compute_criterion(name, X[:, list(subset)], y, 0.3))

    def score(features):
        return cached_score(tuple(sorted(features)))

    selector = SubsetSelector(3, criterion=name, search=search, **OPTIONS).fit(X, y)
    selected = selector.selected_.tolist()
    assert selector.criterion_value_ == pytest.approx(score(selected), rel=1e-6)
    assert selector.scores_ == pytest.approx([score([j]) for j in range(6)], rel=1e-6)
    current = set(range(6)) if search == "backward" else set()
    path = selector.path_features_, selector.path_values_, selector.path_sizes_
    for step in zip(*path, strict=True):
        current ^= {step[0]}
        assert step[1:] == pytest.approx((score(current), len(current)), rel=1e-6)
    assert current == set(selected)

    if search == "individual":
        assert selected == sorted(range(6), key=lambda j: -score([j]))[:3]
    elif search == "forward":
        assert selected == oracle.select_forward(score, 6, 3)
    elif search == "floating":
        assert score(selected) >= score(oracle.select_forward(score, 6, 3))
    elif search == "backward":
        assert score(selected) == pytest.approx(score(oracle.select_backward(score, 6, 3)))
    else:
        assert score(selected) == pytest.approx(max(map(score, combinations(range(6), 3))))


@pytest.mark.parametrize("name", ["j2", "j5", "divergence", "bhattacharyya", "entropy"])
@pytest.mark.parametrize("size", range(2, 11, 2))
def test_branch_and_bound_optimal_with_weak_bound(make_classes, monkeypatch, name, size):
    def select_last_features(problem, size):
        features = np.r_[problem.forced_features, problem.candidate_pool[::-1]][:size]
        return SearchResult.from_path(list(problem.iterate_additions(features)))

    monkeypatch.setattr(optimal, "run_floating_search", select_last_features)
    X, y = make_classes(d=11, seed=size)
    options = {"criterion": name, "multiclass": "min", "include": [4] if size == 6 else None}
    bounded, full = (
        SubsetSelector(size, search=search, **options).fit(X, y).criterion_value_
        for search in ("branch_and_bound", "exhaustive")
    )
    assert bounded == pytest.approx(full, rel=1e-10)


def test_search_reference_values_on_wine_and_breast_cancer():
    X, y = load_wine(return_X_y=True)
    forward = SubsetSelector(5).fit(X, y)
    assert forward.selected_.tolist() == [6, 9, 12, 0, 3]
    assert forward.criterion_value_ == pytest.approx(9.786492, abs=1e-6)
    for search in ("floating", "branch_and_bound", "exhaustive"):
        best = SubsetSelector(5, search=search).fit(X, y)
        assert best.get_support(indices=True).tolist() == [3, 6, 9, 11, 12]
        assert best.criterion_value_ == pytest.approx(9.796690, abs=1e-6)
    X, y = load_breast_cancer(return_X_y=True)
    bounded = SubsetSelector(12, search="branch_and_bound").fit(X, y)
    assert bounded.n_evaluations_ < 86_493_225 / 5000


@pytest.mark.parametrize("name", SCATTER_CRITERIA)
def test_scatter_criterion_matches_oracle_for_merged_and_wide_covariances(make_classes, name):
    X, y = make_classes(c=4)
    kind = CRITERIA[name].required_data
    first = compute_scatter(X[:30], y[:30], 4, covariance_type=kind)
    merged = first.merge(compute_scatter(X[30:], y[30:], 4, covariance_type=kind))
    expected = [oracle.compute_criterion(name, X[:, [3, 1, j]], y) for j in (0, 5)]
    for covariances in (MergedCovariances(merged), WideCovariances(X, y, kind == "per_class")):
        criterion = CRITERIA[name].build_criterion(CriterionData(covariances), CriterionOptions())
        actual = criterion.create_subset([3, 1]).score_additions(np.array([0, 5]))
        assert actual == pytest.approx(expected)


@pytest.mark.vectors
@pytest.mark.parametrize("removing", [False, True])
def test_knn_accuracies_match_oracle_with_ties_and_outliers(rng, removing):
    X, y = rng.integers(0, 5, (300, 11)).astype(float), rng.integers(0, 3, 300)
    X[:, 1], X[7, 2] = rng.random(300), 1e3
    selected = list(range(11)) if removing else [1, 2]
    values = compute_candidate_accuracies(X.T[selected], X.T, y, 4, removing=removing)
    for j in (0, 10):
        expected = oracle.compute_loo_accuracy(X[:, sorted(set(selected) ^ {j})], y, 4)
        assert values[j] == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize(
    ("name", "search"), [pair for pair in CRITERION_SEARCH_PAIRS if pair[0] != "j3"]
)
def test_duplicates_and_constants_selected_last(duplicate_column_data, name, search):
    X, y = duplicate_column_data
    X = np.c_[np.ones(8), X, 5 - X[:, 0] / 3]
    selector = SubsetSelector(2, criterion=name, search=search).fit(X, y)
    assert selector.reasons_.tolist() == ["constant", "kept", "redundant", "kept", "redundant"]
    assert selector.redundant_with_.tolist() == [-1, -1, 1, -1, 1]
    assert selector.set_params(n_features=4).fit(X, y).reasons_[0] == "constant"
    assert np.isfinite(selector.set_params(n_features=5).fit(X, y).path_values_).all()


@pytest.mark.parametrize("name", ["j2", "j5", "bhattacharyya", "divergence"])
@pytest.mark.parametrize("search", ["forward", "backward", "floating"])
def test_search_selects_perfect_feature_with_singular_scatter(rng, name, search):
    X, y = rng.standard_normal((14, 30)), np.arange(14) % 2
    X[:, 17], X[:, 3] = y, X[:, 1] + X[:, 2]
    for size in (3, 20):
        selector = SubsetSelector(size, criterion=name, search=search).fit(X, y)
        assert np.isfinite(selector.path_values_).all()
        assert size > 3 or 17 in selector.selected_


@pytest.mark.parametrize("name", ["j2", "j5", "bhattacharyya", "divergence"])
def test_backward_search_accurate_after_singular_start(make_classes, name):
    X, y = make_classes(n=30, d=40, c=2)
    selector = SubsetSelector(3, criterion=name, search="backward").fit(X, y)
    expected = oracle.compute_criterion(name, X[:, selector.selected_], y)
    assert selector.criterion_value_ == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("search", SUBSET_SEARCHES)
@pytest.mark.parametrize("n_features", [2, 4, "auto"])
def test_include_and_exclude_accept_names_and_indices(search, n_features):
    X, y = load_wine(return_X_y=True, as_frame=True)
    constraints = {"include": ["ash", 4], "exclude": ["flavanoids"]}
    selector = SubsetSelector(n_features, search=search, **constraints).fit(X, y)
    reasons = selector.explain()["reason"]
    assert reasons[["ash", "magnesium", "flavanoids"]].tolist() == ["kept", "kept", "excluded"]
    assert n_features in ("auto", len(selector.selected_))
    assert selector.criterion_value_ == pytest.approx(separability(selector.transform(X), y))
    assert selector.path_.iloc[-1]["n_features"] == len(selector.selected_)


@pytest.mark.parametrize("search", ["forward", "backward"])
def test_classifier_criterion_matches_sklearn(make_classes, search):
    X, y = make_classes(n=150, d=4)
    reference = SequentialFeatureSelector(
        GaussianNB(), n_features_to_select=2, direction=search, cv=3
    )
    selector = SubsetSelector(2, criterion=GaussianNB(), search=search, cv=3)
    assert (selector.fit(X, y).get_support() == reference.fit(X, y).get_support()).all()


def test_classifier_criterion_accepts_constant_column():
    X, y = load_digits(return_X_y=True)
    X = X[:, [0, 56, 21, 42]]  # constant; constant except in one row; two informative pixels
    selector = SubsetSelector(2, criterion=LinearDiscriminantAnalysis()).fit(X, y)
    assert sorted(selector.selected_) == [2, 3]


def test_classifier_criterion_raises_only_if_all_subsets_fail(make_classes):
    class NonNegativeNB(GaussianNB):
        def fit(self, X, y):
            if X.min() < 0:
                raise ValueError("negative input")
            return super().fit(X, y)

    X, y = make_classes(d=2)
    with pytest.warns(FitFailedWarning, match="negative input"):
        assert SubsetSelector(1, criterion=NonNegativeNB()).fit(np.c_[X, X**2], y).selected_ >= 2
    with pytest.raises(ValueError, match="negative input"):
        SubsetSelector(1, criterion=NonNegativeNB()).fit(X, y)


@pytest.mark.parametrize("criterion", ["knn", DecisionTreeClassifier()], ids=["knn", "tree"])
def test_groups_prevent_selection_of_group_id_feature(rng, criterion):
    groups = rng.permutation(200) % 20
    y = groups % 2
    X = np.c_[groups, y + 0.5 * rng.standard_normal(200)]
    selector = SubsetSelector(1, criterion=criterion)
    assert selector.fit(X, y).selected_ == 0
    assert selector.fit(X, y, groups).selected_ == 1
    with pytest.raises(ValueError, match="both sides"):
        SubsetSelector(cv=KFold()).fit(X, y, groups)


@pytest.mark.parametrize("name", ["j2", "bhattacharyya", "entropy", "knn"])
def test_auto_size_stops_after_informative_features(rng, name):
    y, counts = np.arange(400) % 4, []
    for _ in range(4):
        X = rng.standard_normal((400, 15))
        X[:, 3] += 5 * (y % 2)
        X[:, 8] += 5 * (y // 2)
        selector = SubsetSelector(criterion=name).fit(X, y)
        assert sorted(selector.selected_[:2]) == [3, 8]
        assert selector.validation_scores_[1] > 0.95 > selector.validation_scores_[0]
        counts.append(len(selector.selected_))
    # A noise feature occasionally exceeds the one-standard-error margin.
    assert sorted(counts) in ([2, 2, 2, 2], [2, 2, 2, 3])
    assert len(selector.set_params(max_features=1).fit(X, y).selected_) == 1


@pytest.mark.parametrize("name", ["j2", "bhattacharyya"])
def test_holdout_from_scatter_matches_holdout_from_rows(make_classes, name):
    X, y = make_classes(n=10_500)
    test = sample_holdout_indices(len(X))
    y[test[0]] = -1  # a class that is absent from the training samples
    from_scatter = SubsetSelector(criterion=name).fit(X, y)
    split = [(np.delete(np.arange(len(X)), test), test)]
    from_rows = SubsetSelector(criterion=name, cv=split).fit(X, y)
    assert from_scatter.validation_scores_ == pytest.approx(from_rows.validation_scores_)
    assert from_scatter.path_values_ == pytest.approx(from_rows.path_values_)


def test_auto_size_validation_unbiased_on_noise(rng):
    selector = SubsetSelector().fit(rng.standard_normal((60, 1000)), np.arange(60) % 2)
    assert selector.validation_scores_.mean() < 0.65


def test_knn_criterion_detects_interaction(rng):
    X = rng.standard_normal((300, 6))
    selector = SubsetSelector(2, criterion="knn", search="exhaustive").fit(X, X[:, 1] * X[:, 4] > 0)
    assert sorted(selector.selected_) == [1, 4]


def test_branch_and_bound_accepts_function_with_monotone_attribute(make_classes):
    def compute_total_variance(X, y):
        return X.var(axis=0).sum()

    X, y = make_classes()
    selector = SubsetSelector(3, criterion=compute_total_variance, search="branch_and_bound")
    with pytest.raises(ValueError, match="compute_total_variance is not monotone"):
        selector.fit(X, y)
    compute_total_variance.monotone = True
    assert set(selector.fit(X, y).selected_) == set(X.var(axis=0).argsort()[3:])


@pytest.mark.parametrize(
    ("d", "parameters", "message"),
    [
        (30, {"n_features": 12, "search": "exhaustive"}, "86,493,225 subsets.*floating"),
        (3000, {"n_features": 1500, "search": "exhaustive"}, r"10\^901 subsets"),
        (100, {"n_features": 20, "search": "branch_and_bound"}, r"10\^21 subsets.*floating"),
        (30_000, {"n_features": 5, "search": "backward"}, "GB.*forward"),
        (50, {"n_features": 20, "max_minutes": 1e-6}, "increase max_minutes"),
        (6, {"criterion": "j4", "search": "branch_and_bound"}, "'j4' is not monotone"),
        (6, {"n_features": 2, "criterion": "j3"}, "undefined beyond 1"),
        (6, {"include": ["x9"]}, "'x9', which is not a column"),
        (6, {"include": [6]}, "from 0 to 5"),
        (6, {"include": [1], "exclude": [1]}, "must be disjoint"),
        (6, {"n_features": 1, "include": [1, 2]}, "at most 1 feature"),
        (6, {"n_features": 6, "exclude": [1]}, "leaves 5"),
    ],
)
def test_infeasible_parameters_raise(rng, d, parameters, message):
    X = rng.standard_normal((150, d))
    X = pd.DataFrame(X).add_prefix("x") if d < 9 else X
    with pytest.raises(ValueError, match=message):
        SubsetSelector(**parameters).fit(X, np.arange(150) % 2)


@pytest.mark.parametrize("search", ["forward", "backward", "floating", "exhaustive"])
def test_progress_reaches_total(make_classes, search):
    remaining = {}

    @contextmanager
    def track_task(title, total):
        remaining[title] = total

        def advance(steps):
            remaining[title] -= steps

        yield advance

    with progress.use_display(track_task):
        SubsetSelector(2, search=search).fit(*make_classes())
    assert remaining[f"{search.capitalize()} search"] == 0
