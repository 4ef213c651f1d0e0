"""Bias and interval coverage of `evaluate` (noise, coverage), and its cost (speed, sweep)."""

from functools import partial

import numpy as np
from sklearn.datasets import load_iris, make_classification
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import (
    GridSearchCV,
    StratifiedGroupKFold,
    StratifiedKFold,
    cross_validate,
)
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

import separa
from benchmarks.measuring import collect_jobs, print_times, run_jobs
from benchmarks.timers import measure_time
from separa.workflow.evaluation.results import compute_mean_interval

N_EXPERIMENTS = 300


def benchmark_noise(_):
    """Evaluate on labels that are independent of the features: an unbiased estimate is 50%."""
    y = np.arange(60) % 2
    tables = [np.random.default_rng(seed).normal(size=(60, 1500)) for seed in range(10)]
    models = {
        "Recognizer": separa.Recognizer(random_state=0),
        "best 15 by Fisher score, then 3-NN": make_pipeline(
            separa.FisherSelector(15), separa.KNNClassifier(3)
        ),
    }
    for name, model in models.items():
        results = [separa.evaluate(model, X, y) for X in tables]
        n_covering = sum(r.accuracy_interval[0] <= 0.5 <= r.accuracy_interval[1] for r in results)
        mean = np.mean([result.accuracy for result in results])
        print(f"{name}: {mean:.1%}; {n_covering} of 10 intervals contain 50%", flush=True)
    leaked = [separa.FisherSelector(15).fit_transform(X, y) for X in tables]
    mean = np.mean([separa.evaluate(separa.KNNClassifier(3), X, y).accuracy for X in leaked])
    print(f"the same, but selecting before the split: {mean:.1%}")


def make_data(rng, n, d, distance, prior=0.5, group_size=1, n_copies=1):
    """Generate two Gaussian classes `distance` apart. A group shares its class and most noise."""
    y = (rng.random(n // group_size) < prior).repeat(group_size).astype(int)
    X = rng.normal(size=(n // group_size, d)).repeat(group_size, axis=0)
    if group_size > 1:
        X += 0.5 * rng.normal(size=X.shape)
    X[:, :2] += distance / np.sqrt(2) * y[:, None]
    groups = np.arange(n) // group_size if group_size > 1 else None
    return X.repeat(n_copies, axis=0), y.repeat(n_copies), groups


def benchmark_coverage(_):
    """Measure how often 95% intervals contain the true accuracy of the model fitted to all rows."""
    nearest, linear = separa.KNNClassifier(1), separa.NearestMeanClassifier()
    tree = DecisionTreeClassifier(random_state=0)
    selecting = make_pipeline(separa.FisherSelector(10), linear)
    scenarios = {
        "noise, 1-NN": (nearest, linear, {"n": 200, "d": 20, "distance": 0}),
        "noise, nearest mean": (linear, nearest, {"n": 200, "d": 20, "distance": 0}),
        "30 rows": (linear, nearest, {"n": 30, "d": 4, "distance": 2}),
        "tree, 300 rows": (tree, nearest, {"n": 300, "d": 4, "distance": 1.5}),
        "selection, 60 × 200": (selecting, linear, {"n": 60, "d": 200, "distance": 1.5}),
        "a class of 8%": (nearest, linear, {"n": 150, "d": 4, "distance": 3, "prior": 0.08}),
        "20 groups of 10": (nearest, linear, {"n": 200, "d": 4, "distance": 2, "group_size": 10}),
        "every row 4 times": (nearest, linear, {"n": 80, "d": 4, "distance": 2, "n_copies": 4}),
    }
    print("scenario: accuracy, balanced accuracy, paired difference; naive binomial interval")
    for name, (model, other, shape) in scenarios.items():
        rng = np.random.default_rng(0)
        X_new, y_new, _ = make_data(rng, **shape | {"n": 5000, "n_copies": 1})
        covered = []
        for _ in range(N_EXPERIMENTS):
            X, y, groups = make_data(rng, **shape)
            comparison = separa.compare({"model": model, "other": other}, X, y, groups=groups)
            result, is_correct = comparison["model"], model.fit(X, y).predict(X_new) == y_new
            balanced = (is_correct[y_new == 0].mean() + is_correct[y_new == 1].mean()) / 2
            difference = is_correct.mean() - other.fit(X, y).score(X_new, y_new)
            hits = 1.0 * (np.arange(len(y)) >= len(result.missed))
            binomial = compute_mean_interval(hits, np.ones(len(y)), np.arange(len(y)), 0.95)
            intervals = [
                (is_correct.mean(), result.accuracy_interval),
                (balanced, result.balanced_accuracy_interval),
                (difference, comparison.difference("model", "other")[1]),
                (is_correct.mean(), binomial),
            ]
            covered.append([low <= true_value <= high for true_value, (low, high) in intervals])
        rates = np.mean(covered, axis=0)
        print("{}: {:.1%}, {:.1%}, {:.1%}; {:.1%}".format(name, *rates), flush=True)


def benchmark_speed(_):
    """Time `evaluate` against `cross_validate`, which returns only each fold's accuracy."""
    X, y = make_classification(30_000, 32, n_informative=12, n_classes=5, random_state=0)
    wide = np.random.default_rng(0).random((30_000, 784), np.float32)
    knn = separa.KNNClassifier(5), KNeighborsClassifier(5)
    linear = separa.GaussianClassifier(), LinearDiscriminantAnalysis(solver="lsqr")
    groups = np.arange(30_000) // 10
    jobs = {
        "5-NN, 150 × 4": (*knn, *load_iris(return_X_y=True), None),
        "5-NN, 30,000 × 32": (*knn, X, y, None),
        "linear Gaussian, 30,000 × 784 float32": (*linear, wide, y, None),
        "GaussianNB on both sides, 30,000 × 32": (GaussianNB(), GaussianNB(), X, y, None),
        "the same, 3,000 groups": (GaussianNB(), GaussianNB(), X, y, groups),
    }
    for name, job in jobs.items():
        print_times(name, *_time_evaluation(*job))


def _time_evaluation(pipeline, baseline, X, y, groups):
    cv = (StratifiedKFold if groups is None else StratifiedGroupKFold)(shuffle=True, random_state=0)
    separa.evaluate(pipeline, X[::5], y[::5])
    seconds = measure_time(lambda: separa.evaluate(pipeline, X, y, groups=groups), budget=1)[0]
    job = partial(cross_validate, baseline, X, y, cv=cv, groups=groups)
    return seconds, _time_baselines(lambda n_jobs: job(n_jobs=n_jobs))


def benchmark_sweep(_):
    """Time `compare` against `GridSearchCV`: scaling, LDA and k-NN at eight values of k."""
    X, y = make_classification(
        5000, 200, n_informative=12, n_redundant=0, n_classes=5, random_state=0
    )
    cv, values = StratifiedKFold(shuffle=True, random_state=0), list(range(1, 16, 2))
    pipeline = make_pipeline(StandardScaler(), separa.LDA(), separa.KNNClassifier())
    lda = LinearDiscriminantAnalysis(solver="eigen")
    baseline = make_pipeline(StandardScaler(), lda, KNeighborsClassifier())
    grid = {"kneighborsclassifier__n_neighbors": values}
    make_search = partial(GridSearchCV, baseline, grid, cv=cv, refit=False)
    baselines = _time_baselines(lambda n_jobs: make_search(n_jobs=n_jobs).fit(X, y))
    candidates = {
        "separa's steps": (pipeline, None),
        "scikit-learn's steps, n_jobs=-1": (baseline, -1),
    }
    for name, (model, n_jobs) in candidates.items():
        job = partial(separa.compare, model, X, y, sweep={"n_neighbors": values}, n_jobs=n_jobs)
        job()
        print_times(f"5,000 × 200, {name}", measure_time(job, budget=2)[0], baselines)


def _time_baselines(job):
    # Starting the worker processes is not counted.
    cross_validate(GaussianNB(), *load_iris(return_X_y=True), n_jobs=-1)
    return {
        f"scikit-learn, n_jobs={jobs}": measure_time(partial(job, jobs), budget=2)[0]
        for jobs in (1, -1)
    }


if __name__ == "__main__":
    run_jobs(__doc__, collect_jobs(globals()))
