"""Feature selection against fastcan, scikit-learn, mlxtend and the Python FCBFs."""

import math
import warnings
from functools import partial

import numpy as np
import pandas as pd
from sklearn.datasets import load_breast_cancer, load_digits, load_iris
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_selection import SelectKBest, SequentialFeatureSelector, f_classif
from sklearn.model_selection import StratifiedKFold, train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.datasets import load_fashion_mnist, load_table
from benchmarks.matrix import reference
from benchmarks.measuring import collect_jobs, measure_peak_bytes, print_times, run_jobs
from benchmarks.timers import measure_time
from separa import FCBFSelector, FisherSelector, LayeredSelector, SubsetSelector, separability
from separa.selection.criteria.entropy import discretize_by_mdl


def score_subset(classifier, features, X, y, X_test, y_test):
    return classifier.fit(X[:, features], y).score(X_test[:, features], y_test)


def select_with_fastcan(X, y, n_selected, eta):
    from fastcan import FastCan

    targets = np.eye(y.max() + 1)[y][:, 1:]
    return FastCan(n_selected, eta=eta, verbose=0).fit(X, targets).indices_


def benchmark_forward_j2(arguments):
    split = X, y, _, _ = load_fashion_mnist(arguments.fashion, np.float64)
    seconds, selected = measure_time(lambda: SubsetSelector(50).fit(X, y).selected_)
    subsets, baselines = {"separa": selected}, {}
    # On tall data, eta=True gives the same subset in half the time.
    job = partial(select_with_fastcan, X, y, 50, eta=True)
    baselines["fastcan"], subsets["fastcan"] = measure_time(job, 1)
    subsets["separa, J5"] = SubsetSelector(50, criterion="j5").fit(X, y).selected_
    print_times("Forward J2, 50 of Fashion-MNIST's 784", seconds, baselines)
    for name, features in subsets.items():
        value = separability(X[:, features], y)
        linear = score_subset(LinearDiscriminantAnalysis(solver="lsqr"), features, *split)
        nearest = score_subset(KNeighborsClassifier(), features, *split)
        print(f"  {name}: J2 {value:.3f}; test accuracy {linear:.2%} (LDA), {nearest:.2%} (5-NN)")


def benchmark_forward_j2_shapes(arguments):
    for name, n_selected in (("usps", 30), ("isolet1", 50), ("madelon", 20), ("prostate", 20)):
        X, y, _ = load_table(arguments.data, name)
        seconds, _ = measure_time(partial(SubsetSelector(n_selected).fit, X, y))
        etas = (False, True) if len(X) > X.shape[1] else (False,)
        select = partial(select_with_fastcan, X, y, n_selected)
        jobs = {f"fastcan (eta={eta})": partial(select, eta) for eta in etas}
        baselines = {baseline: measure_time(job, 3, budget=1)[0] for baseline, job in jobs.items()}
        print_times(f"Forward J2, {n_selected} of {name}'s {X.shape[1]:,}", seconds, baselines)


def benchmark_forward_knn(arguments):
    from mlxtend.feature_selection import SequentialFeatureSelector as MlxtendSelector

    X, X_test, y, y_test = split_digits(0)
    knn = KNeighborsClassifier()
    seconds, selected = measure_time(
        lambda: SubsetSelector(10, criterion="knn").fit(X, y).selected_
    )
    jobs = {
        "scikit-learn": lambda: (
            SequentialFeatureSelector(knn, n_features_to_select=10, n_jobs=-1)
            .fit(X, y)
            .get_support(indices=True)
        ),
        "mlxtend": lambda: list(MlxtendSelector(knn, 10, n_jobs=-1).fit(X, y).k_feature_idx_),
    }
    subsets, baselines = {"separa": selected}, {}
    MlxtendSelector(knn, 1, n_jobs=-1).fit(X[:, 20:24], y)  # starts the worker processes
    for name, job in jobs.items():
        baselines[name], subsets[name] = measure_time(job, 1)
    print_times("Forward k-NN, 10 of digits' 64", seconds, baselines)
    for name, features in subsets.items():
        accuracy = score_subset(knn, features, X, y, X_test, y_test)
        print(f"  {name}: held-out accuracy {accuracy:.2%}")


def benchmark_knn_accuracy(arguments):
    """Compare subsets over 12 splits, since one split's 540 rows cannot distinguish them.

    The baselines' criterion, five-fold accuracy on raw pixels, runs on separa's engine to save
    time. It differs from theirs only in tie-breaking.
    """
    knn, accuracies = KNeighborsClassifier(), []
    for seed in range(12):
        X, X_test, y, y_test = split_digits(seed)
        folds = np.empty(len(y), int)
        for fold, (_, test) in enumerate(StratifiedKFold().split(X, y)):
            folds[test] = fold
        subsets = (
            SubsetSelector(10, criterion="knn").fit(X, y).selected_,
            SubsetSelector(10, criterion="knn", standardize=False).fit(X, y, folds).selected_,
        )
        accuracies.append([score_subset(knn, subset, X, y, X_test, y_test) for subset in subsets])
    accuracy, baseline_accuracy = np.mean(accuracies, axis=0)
    error = np.diff(accuracies).std(ddof=1) / math.sqrt(len(accuracies))
    scores = f"separa {accuracy:.2%}, the baselines' criterion {baseline_accuracy:.2%}"
    print(f"Digits, 12 splits: {scores}, ± {error:.2%}")


def split_digits(seed):
    X, y = load_digits(return_X_y=True)
    return train_test_split(X, y, test_size=0.3, stratify=y, random_state=seed)


def benchmark_branch_and_bound(arguments):
    X, y = load_breast_cancer(return_X_y=True)
    seconds, selector = measure_time(
        lambda: SubsetSelector(12, search="branch_and_bound").fit(X, y)
    )
    saving = math.comb(30, 12) / selector.n_evaluations_
    print(
        f"Branch and bound, 12 of 30: {seconds:.3g} s; J2 {selector.criterion_value_:.6f}; "
        f"{selector.n_evaluations_:,} evaluations, {saving:,.0f}× fewer than all"
    )


def benchmark_optimum(arguments):
    """Score all 86,493,225 subsets without separa, to verify branch and bound's result."""
    X, y = load_breast_cancer(return_X_y=True)
    X = X / X.std(axis=0)
    means = np.array([X[y == label].mean(axis=0) for label in (0, 1)])
    residuals = X - means[y]
    difference = (means[1] - means[0]) * y.std()
    bordered = np.block([[residuals.T @ residuals / len(X), difference[:, None]], [difference, 0]])

    def find_max_j2(matrices, n_required):
        """Return the maximum J2. A matrix holds the undecided features and, last, -J2 so far."""
        undecided = matrices.shape[1] - 1
        if n_required == 1:
            gains = matrices[:, -1, :-1] ** 2 / matrices.diagonal(0, 1, 2)[:, :-1]
            return (gains.max(axis=1) - matrices[:, -1, -1]).max()
        groups, value = {n_required: matrices}, 0
        while groups:
            next_groups = {}
            for n_remaining, stack in groups.items():
                if n_remaining == 1 or (len(stack) > 20_000 and len(groups) > 1):
                    value = max(value, find_max_j2(stack, n_remaining))
                    continue
                rest, row = stack[:, 1:, 1:], stack[:, :1, 1:]
                complement = rest - row.mT * row / stack[:, :1, :1]
                next_groups.setdefault(n_remaining - 1, []).append(complement)
                if undecided > n_remaining:
                    next_groups.setdefault(n_remaining, []).append(rest)
            groups = {n: np.concatenate(parts) for n, parts in next_groups.items()}
            undecided -= 1
        return value

    found_j2 = SubsetSelector(12, search="branch_and_bound").fit(X, y).criterion_value_
    max_j2 = find_max_j2(bordered[None], 12)
    print(f"Best J2 of all subsets of 12: {max_j2:.7f}; found {found_j2:.7f}")


def benchmark_fisher(arguments):
    rng = np.random.default_rng(0)
    X, y = rng.random((10_000, 20_000), np.float32), rng.integers(0, 10, 10_000)
    for rows in (X, X.astype(np.float64)):
        seconds, _ = measure_time(lambda rows=rows: FisherSelector(100).fit(rows, y), 3)
        baseline, _ = measure_time(lambda rows=rows: f_classif(rows, y), 2)
        print_times(
            f"Fisher scores, 10,000 × 20,000, {rows.dtype}", seconds, {"f_classif": baseline}
        )


def benchmark_fcbf(arguments):
    """Time FCBF. scikit-feature takes only categories, so it gets separa's bins, untimed."""
    from skfeature.function.information_theoretical_based.FCBF import fcbf as skfeature_fcbf

    for name in ("leukemia", "prostate"):
        X, y, _ = load_table(arguments.data, name)
        seconds, selector = measure_time(lambda X=X, y=y: FCBFSelector().fit(X, y))
        bins = discretize_by_mdl(X, y)[0].T
        baselines = {"scikit-feature": measure_time(lambda b=bins, y=y: skfeature_fcbf(b, y), 1)[0]}
        baselines["NumPy, with binning"], kept = measure_time(
            partial(reference.select_fcbf, X, y), 1
        )
        print_times(f"FCBF, {name}", seconds, baselines)
        print(f"  separa keeps {len(selector.selected_)} features, NumPy {len(kept)}")


def benchmark_fcbf_published(arguments):
    """Reproduce the README of shiralkarprashant/FCBF, on Hong and Yang's lung cancer data."""
    published = {39: 0.32054501, 19: 0.32017586, 55: 0.19562365, 1: 0.15251083, 9: 0.12478091}
    published[2] = 0.07640196
    rows = pd.read_csv(arguments.data / "files" / "lungcancer_imputed.csv", header=None).to_numpy()
    selector = FCBFSelector(threshold=0.05, discrete=True).fit(rows[:, :-1], rows[:, -1])
    scores = {int(j): round(float(selector.scores_[j]), 8) for j in selector.selected_}
    is_equal = list(scores.items()) == list(published.items())
    print(f"FCBF, lung cancer: {scores}; {'as' if is_equal else 'NOT as'} published")


def benchmark_wide(arguments):
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((200, 50_000)), np.arange(200) % 2
    X[:, :20] += y[:, None]
    selectors = SubsetSelector(20), SubsetSelector(), LayeredSelector(20), LayeredSelector()
    for selector in selectors:
        name = str(selector)  # a fitted selector also prints its selection
        seconds, _ = measure_time(lambda s=selector: s.fit(X, y), 3, budget=1)
        peak = measure_peak_bytes(lambda s=selector: s.fit(X, y)) + X.nbytes
        print(
            f"{name}, 200 × 50,000: {seconds:.3g} s; {peak / 1e6:.0f} MB with the data; "
            f"{np.sum(selector.selected_ < 20)} of {len(selector.selected_)} informative"
        )
    seconds, _ = measure_time(lambda: SubsetSelector(20).fit(X, y))
    baseline, _ = measure_time(lambda: select_with_fastcan(X, y, 20, eta=False), 2)
    print_times("Forward J2, 20 of 50,000", seconds, {"fastcan": baseline})


def benchmark_madelon(arguments):
    X, y, n_train = load_table(arguments.data, "madelon")
    n_train = n_train or 2000
    for selector in (SubsetSelector(criterion="knn", max_features=20), LayeredSelector()):
        name = str(selector)
        model = make_pipeline(selector, StandardScaler(), KNeighborsClassifier())
        seconds, _ = measure_time(partial(model.fit, X[:n_train], y[:n_train]), 2)
        print(
            f"madelon, {name}: {model.score(X[n_train:], y[n_train:]):.1%} on "
            f"{len(X) - n_train} held-out rows with {len(selector.selected_)} features, in "
            f"{seconds:.3g} s"
        )


def benchmark_small(arguments):
    X, y = load_iris(return_X_y=True)
    lda, knn = LinearDiscriminantAnalysis(), KNeighborsClassifier()
    jobs = {
        "Fisher": (FisherSelector(2), "SelectKBest", lambda: SelectKBest(k=2).fit(X, y)),
        "forward J2": (
            SubsetSelector(2),
            "fastcan",
            lambda: select_with_fastcan(X, y, 2, eta=False),
        ),
        "forward k-NN": (
            SubsetSelector(2, criterion="knn"),
            "scikit-learn",
            lambda: SequentialFeatureSelector(knn, n_features_to_select=2).fit(X, y),
        ),
        "forward with LDA as criterion": (
            SubsetSelector(2, criterion=lda),
            "scikit-learn",
            lambda: SequentialFeatureSelector(lda, n_features_to_select=2).fit(X, y),
        ),
    }
    for job, (selector, name, baseline) in jobs.items():
        seconds, _ = measure_time(lambda s=selector: s.fit(X, y), 30)
        print_times(f"Iris, {job}", seconds, {name: measure_time(baseline, 30, budget=0.5)[0]})


if __name__ == "__main__":
    warnings.filterwarnings("ignore", category=RuntimeWarning)
    run_jobs(__doc__, collect_jobs(globals()))
