"""The Recognizer and the default RBF network, against a tuned SVM and two other baselines.

python -m benchmarks.recognizer --data DATA_DIRECTORY [small] [large] [others] [fashion] [latency]
"""

import resource
import warnings
from collections import defaultdict
from functools import partial

import numpy as np
from sklearn import datasets
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import separa
from benchmarks.datasets import load_fashion_mnist, load_table
from benchmarks.measuring import collect_jobs, print_times, run_jobs
from benchmarks.timers import measure_time

SMALL = (
    *("iris", "wine", "breast_cancer", "sonar", "ionosphere"),
    *("colon", "leukemia", "prostate", "lung_discrete", "orl_32"),
    *("digits", "coil20_32", "isolet1", "madelon"),
)
LARGE = ("satimage", "letter", "usps")
BASELINE = "tuned SVC"


def make_search(model, **grid):
    return make_pipeline(StandardScaler(), GridSearchCV(model, grid, cv=3, n_jobs=-1))


def make_tuned_svc(n_features):
    return make_search(SVC(), C=[1, 10, 100], gamma=np.array([0.25, 1, 4]) / n_features)


MAIN = {
    "Recognizer": lambda _: separa.Recognizer(),
    "RBF network": lambda _: separa.RBFNetworkClassifier(),
    BASELINE: make_tuned_svc,
}
OTHERS = {
    "boosting": lambda _: HistGradientBoostingClassifier(random_state=0),
    "tuned k-NN": lambda _: make_search(KNeighborsClassifier(), n_neighbors=[1, 3, 5, 9, 15]),
}


def generate_splits(directory, name):
    """Yield 70/30 splits: five for a table with under 1,000 rows, and one for any other."""
    bundled = getattr(datasets, f"load_{name}", None)
    X, y = bundled(return_X_y=True) if bundled else load_table(directory, name)[:2]
    for seed in range(5 if len(y) < 1000 else 1):
        yield train_test_split(X, y, test_size=0.3, stratify=y, random_state=seed)


def score_model(model, X, X_test, y, y_test):
    """Return the accuracy and mean confidence in percent, and the fit time in seconds."""
    seconds, _ = measure_time(lambda: model.fit(X, y), repeats=1)
    if not hasattr(model, "predict_proba"):
        return 100 * model.score(X_test, y_test), np.nan, seconds
    probabilities = model.predict_proba(X_test)
    is_correct = model.classes_[probabilities.argmax(axis=1)] == y_test
    return 100 * is_correct.mean(), 100 * probabilities.max(axis=1).mean(), seconds


def compare_models(directory, names, factories):
    """Print a line for each table. Return each model's mean results, one row per table."""
    X, y = datasets.load_digits(return_X_y=True)
    for make_model in factories.values():  # starts the workers and loads the compiled code
        make_model(X.shape[1]).fit(X[:300], y[:300])
    results = defaultdict(list)
    for name in names:
        for title, make_model in factories.items():
            splits = generate_splits(directory, name)
            runs = [score_model(make_model(split[0].shape[1]), *split) for split in splits]
            results[title].append(np.mean(runs, axis=0))
        latest = {title: rows[-1] for title, rows in results.items()}
        fields = [f"{title} {row[0]:.2f}% {row[2]:.3g} s" for title, row in latest.items()]
        print(f"{name}: {'; '.join(fields)}", flush=True)
    return {title: np.array(rows) for title, rows in results.items()}


def benchmark_small(arguments):
    results = compare_models(arguments.data, SMALL, MAIN)
    baseline = results.pop(BASELINE)
    for title, (accuracy, confidence, seconds) in ((t, rows.T) for t, rows in results.items()):
        gains = accuracy - baseline[:, 0]
        print(
            f"{title}: mean {accuracy.mean():.2f}% against {baseline[:, 0].mean():.2f}%; without "
            f"madelon {np.delete(gains, SMALL.index('madelon')).mean():+.2f} points; at worst "
            f"{gains.min():+.2f}; confidence is {np.abs(confidence - accuracy).mean():.1f} points "
            "from accuracy"
        )
        print_times(f"{title}, total", seconds.sum(), {BASELINE: baseline[:, 2].sum()})


def benchmark_large(arguments):
    compare_models(arguments.data, LARGE, MAIN)


def benchmark_others(arguments):
    for title, rows in compare_models(arguments.data, SMALL, OTHERS).items():
        print(f"{title}: mean {rows[:, 0].mean():.2f}%, {rows[:, 2].sum():.3g} s in all")
    compare_models(arguments.data, LARGE, OTHERS)


def benchmark_fashion(arguments):
    """Fit Fashion-MNIST. Run this job alone: it reports the peak memory of the process."""
    X, y, X_test, y_test = load_fashion_mnist(arguments.fashion)
    model = separa.Recognizer()
    accuracy, confidence, seconds = score_model(model, X, X_test, y, y_test)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    scores = f"{accuracy:.2f}% (confidence {confidence:.1f}%)"
    print(f"Fashion-MNIST: {scores}, {seconds:.0f} s, {peak:.2f} GB\n{model.summary_}")


def benchmark_latency(arguments):
    for name in ("wine", "digits"):
        X, X_test, y, _ = next(generate_splits(arguments.data, name))
        seconds = {}
        for title, make_model in MAIN.items():
            model = make_model(X.shape[1]).fit(X, y)
            seconds[title] = measure_time(partial(model.predict, X_test[:1]), repeats=200)[0]
        baseline = {BASELINE: seconds.pop(BASELINE)}
        for title, elapsed in seconds.items():
            print_times(f"{title}, one row of {name}", elapsed, baseline)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "The least populated class")
    run_jobs(__doc__, collect_jobs(globals()))
