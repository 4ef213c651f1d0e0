"""Benchmarks other than a fit on a table: one-row predictions, images and commands."""

import io
import json
import tempfile
from functools import partial
from pathlib import Path

import cv2
import joblib
import numpy as np
import pandas as pd
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.command import BASELINE_FIT, BASELINE_PREDICT, run_python, run_separa
from benchmarks.images import make_images
from benchmarks.matrix.comparison import time_job
from separa import LDA, HuMoments, KNNClassifier

PRELUDE = """
import json, sys, pandas
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis as LDA
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KernelDensity, KNeighborsClassifier, NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
X = pandas.read_csv(sys.argv[1], engine="pyarrow")
y = X.pop("class")
def accuracy(*steps):
    return cross_val_score(make_pipeline(StandardScaler(), *steps), X, y, cv=5).mean()
"""


def benchmark_one_row(datasets, _):
    for data in datasets:
        solver = "svd" if data.is_wide else "eigen"
        pipelines = {"k-NN": (KNNClassifier(data.k), KNeighborsClassifier(data.k))}
        pipelines["scaling, LDA, k-NN"] = (
            make_pipeline(StandardScaler(), LDA(), KNNClassifier(data.k)),
            make_pipeline(
                StandardScaler(),
                LinearDiscriminantAnalysis(solver=solver),
                KNeighborsClassifier(data.k),
            ),
        )
        for name, models in pipelines.items():
            for model in models:
                model.fit(data.X, data.y)
            rows, labels = data.queries[:200], data.y_test[:200]
            scores = [model.score(rows, labels) for model in models]
            predict, baseline_predict = (partial(model.predict, rows[:1]) for model in models)
            is_correct = scores[0] >= scores[1] - 0.1
            job, baselines = f"{name}, {data}", {"scikit-learn": baseline_predict}
            yield time_job("one-row predict", job, predict, baselines, lambda *_, ok=is_correct: ok)


def benchmark_hu_moments(_, seed):
    rng = np.random.default_rng(seed)
    model = HuMoments(roots=False, mirror_invariant=False)
    for n_images, sides in ((10, (20, 60)), (3000, (60, 200)), (100, (500, 1000))):
        for dtype in (np.uint8, np.float32):
            stack = make_images(n_images, *rng.integers(*sides, size=2), dtype)

            def run_opencv(stack=stack):
                return np.array([cv2.HuMoments(cv2.moments(image, True))[:, 0] for image in stack])

            model.transform(stack)
            job = f"{' × '.join(map(str, stack.shape))}, {stack.dtype}"
            transform = partial(model.transform, stack)
            yield time_job("HuMoments", job, transform, {"OpenCV": run_opencv}, np.allclose)


def _parse_output(text):
    """Return the last column of a command's CSV output, ignoring the `density` column."""
    return pd.read_csv(io.StringIO(text)).drop(columns="density", errors="ignore").iloc[:, -1]


def _has_same_predictions(pickle_path, queries, actual, expected):
    """Compare predictions, except on tied votes, which scikit-learn gives to the lowest label."""
    X = pd.read_csv(queries).drop(columns="class")
    votes = np.sort(joblib.load(pickle_path).predict_proba(X))
    is_equal = _parse_output(actual) == _parse_output(expected)
    return np.mean(is_equal[votes[:, -1] > votes[:, -2]]) > 0.9


def _is_proportional(actual, expected):
    return abs(_parse_output(actual).corr(_parse_output(expected))) > 0.99


def _contains_words(actual, expected):
    return all(name in actual for name in expected.split())


def _is_as_accurate(n_rows, actual, expected):
    """Compare accuracies within sampling error, since the folds differ."""
    result = json.loads(actual)
    accuracy = max(each["accuracy"] for each in result.get("results", [result]))
    return accuracy > float(expected) - 1.5 / n_rows**0.5


def benchmark_commands(datasets, _):
    """Time each command against an equivalent script that uses pandas and scikit-learn."""
    for data in datasets:
        if data.name in ("tiny, frame", "tall, frame"):
            with tempfile.TemporaryDirectory() as directory:
                yield from _time_commands(data, Path(directory))


def _time_commands(data, directory):
    train_path, model, pickle_path = (directory / name for name in ("data.csv", "model", "pickle"))
    data.X.round(5).assign(**{"class": data.y}).to_csv(train_path, index=False)
    queries = directory / "queries.csv"
    data.queries[:500].round(5).assign(**{"class": 0}).to_csv(queries, index=False)
    solver = "svd" if data.is_wide else "eigen"
    options = ["--project", "lda", "-k", 5]
    baseline_steps = f"LDA(solver={solver!r}), KNeighborsClassifier()"
    as_accurate = partial(_is_as_accurate, len(data.y))

    def make_script(text):
        return ["-c", PRELUDE + text, train_path, queries]

    jobs = [
        (
            ["fit", train_path, "-o", model, *options],
            ["-c", BASELINE_FIT.replace("eigen", solver), train_path, pickle_path],
            lambda *_: model.exists(),
        ),
        (
            ["predict", model, queries],
            ["-c", BASELINE_PREDICT, pickle_path, queries],
            partial(_has_same_predictions, pickle_path, queries),
        ),
        (
            ["info", model],
            ["-c", "import sys, joblib; print(*joblib.load(sys.argv[1]).classes_)", pickle_path],
            _contains_words,
        ),
        (
            ["project", train_path, "--method", "pca", "-n", 1, "--scale", "none"],
            make_script(
                "from sklearn.decomposition import PCA\n"
                "print(pandas.DataFrame(PCA(1).fit_transform(X)).to_csv(index=False))"
            ),
            _is_proportional,
        ),
        (
            ["density", train_path, "--at", queries, "--bandwidth", data.bandwidth],
            make_script(
                "Q = pandas.read_csv(sys.argv[2], engine='pyarrow').drop(columns='class')\n"
                f"model = KernelDensity(bandwidth={data.bandwidth}, breadth_first=False).fit(X)\n"
                "print(pandas.DataFrame(model.score_samples(Q)).to_csv(index=False))"
            ),
            _is_proportional,
        ),
        (
            ["select", train_path, "--method", "fisher", "-n", 2],
            make_script(
                "from sklearn.feature_selection import SelectKBest\n"
                "print(*SelectKBest(k=2).fit(X, y).get_feature_names_out())"
            ),
            _contains_words,
        ),
        (
            ["evaluate", train_path, "--json", *options],
            make_script(f"print(accuracy({baseline_steps}))"),
            as_accurate,
        ),
        (
            ["compare", train_path, "--json", "-m", "nearest-mean", "-m", "gaussian"],
            make_script(
                f"print(max(accuracy(NearestCentroid()), accuracy(LDA(solver={solver!r}))))"
            ),
            as_accurate,
        ),
    ]
    for arguments, baseline_arguments, check in jobs:
        if len(data.y) < 1000:
            run_separa(*arguments)  # compiles
        baselines = {"pandas and scikit-learn": partial(run_python, *baseline_arguments)}
        job = f"{arguments[0]}, {data}"
        yield time_job("commands", job, partial(run_separa, *arguments), baselines, check)
