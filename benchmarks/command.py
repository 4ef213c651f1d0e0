"""The command in a subprocess: held-out accuracy, startup time, run time and memory."""

import csv
import io
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from benchmarks.datasets import get_data_path, load_table
from benchmarks.measuring import collect_jobs, print_times, run_jobs
from benchmarks.reading import write_table
from benchmarks.timers import measure_time
from separa.cli.demo import draw_shapes
from separa.cli.terminal import COMPILING_MESSAGE

PIPELINES = {"SULPP + k-NN": ["--project", "sulpp", "--classifier", "knn"], "default": []}

# What a user would write without separa, for the work of `--project lda -k 5`.
BASELINE_FIT = """
import sys, joblib, pandas
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis as LDA
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
X = pandas.read_csv(sys.argv[1], engine="pyarrow")
y = X.pop("class")
model = make_pipeline(StandardScaler(), LDA(solver="eigen"), KNeighborsClassifier(n_jobs=-1))
joblib.dump(model.fit(X, y), sys.argv[2])
"""
BASELINE_PREDICT = """
import sys, joblib, pandas
X = pandas.read_csv(sys.argv[2], engine="pyarrow").drop(columns="class")
predictions = pandas.DataFrame({"prediction": joblib.load(sys.argv[1]).predict(X)})
print(predictions.to_csv(index=False), end="")
"""
# A child's peak memory starts from its parent's, so the parent must be small.
PEAK_MEMORY = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
unit = 1 if sys.platform == "darwin" else 1024
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit)
"""


def run_process(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    # An installed package has its bytecode.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | environment
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    if process.returncode:
        raise SystemExit(process.stderr)
    return process


def run_python(*arguments):
    return run_process(*arguments).stdout


def run_separa(*arguments):
    return run_python("-m", "separa", *arguments)


def fit_and_predict(directory, *options, train="train", test="test"):
    run_separa("fit", directory / train, "-o", directory / "model", *options)
    output = run_separa("predict", directory / "model", directory / test)
    return list(csv.DictReader(io.StringIO(output)))


def print_accuracy(job, pipeline, accuracies):
    mean = 100 * np.mean(accuracies)
    extremes = f" ({min(accuracies):.1%} to {max(accuracies):.1%})" if len(accuracies) > 1 else ""
    print(f"{job}, {pipeline}: {mean:.1f}%{extremes}", flush=True)


def benchmark_satimage(arguments):
    X, y, n_train = load_table(arguments.data, "satimage")
    frame = pd.DataFrame(X.astype(int)).add_prefix("band")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        frame.assign(soil=y)[:n_train].to_csv(directory / "train.csv", index=False)
        frame[n_train:].to_csv(directory / "test.csv", index=False)
        for pipeline, options in PIPELINES.items():
            files = {"train": "train.csv", "test": "test.csv"}
            rows = fit_and_predict(directory, "--target", "soil", *options, **files)
            is_correct = np.array([int(row["prediction"]) for row in rows]) == y[n_train:]
            print_accuracy("satimage, the standard split", pipeline, [is_correct.mean()])


def split_images(source, directory, seed):
    """Copy half of each class to train/CLASS and the rest to test/; return the test labels."""
    rng, test_labels = np.random.default_rng(seed), {}
    (directory / "test").mkdir()
    for label in sorted(path for path in source.iterdir() if path.is_dir()):
        (directory / "train" / label.name).mkdir(parents=True)
        files = rng.permutation(sorted(label.iterdir()))
        for file in files[: len(files) // 2]:
            shutil.copy(file, directory / "train" / label.name)
        for file in files[len(files) // 2 :]:
            name = f"{len(test_labels):04}{file.suffix}"
            shutil.copy(file, directory / "test" / name)
            test_labels[name] = label.name
    return test_labels


def score_images(data, source, features, n_splits):
    for pipeline, options in PIPELINES.items():
        accuracies = []
        for seed in range(n_splits):
            with tempfile.TemporaryDirectory() as name:
                test_labels = split_images(get_data_path(data, source), Path(name), seed)
                rows = fit_and_predict(Path(name), "--features", features, *options)
            assert len(rows) == len(test_labels)
            is_correct = [row["prediction"] == test_labels[row["path"]] for row in rows]
            accuracies.append(np.mean(is_correct))
        print_accuracy(f"{source}, {features}, {n_splits} half splits", pipeline, accuracies)


def benchmark_spacecraft(arguments):
    score_images(arguments.data, "spacecraft", "hu", 5)


def benchmark_faces(arguments):
    score_images(arguments.data, "orl_faces", "pixels", 10)


def compare_to_import(name, job, modules, n_rounds):
    """Time `job` and an import of `modules` alternately, so that system load affects both."""
    statement = f"import {modules}"
    jobs = (job, lambda: run_python("-c", statement))
    times = [[measure_time(each, 1)[0] for each in jobs] for _ in range(n_rounds)]
    seconds, baseline = np.min(times, axis=0)
    print(f"{name}: {seconds:.3f} s; {statement} {baseline:.3f} s; {seconds / baseline:.2f}×")


def benchmark_startup(arguments):
    compare_to_import("import separa", lambda: run_python("-c", "import separa"), "typer", 5)
    compare_to_import("separa --help", lambda: run_separa("--help"), "typer", 5)
    with tempfile.TemporaryDirectory() as name:
        data, model = Path(name, "data.csv"), Path(name, "model")
        write_table(data, 150, 4)
        for pipeline, options in PIPELINES.items():
            run_separa("fit", data, "-o", model, *options)
            job = f"predict, 150 rows, {pipeline}"
            compare_to_import(job, lambda: run_separa("predict", model, data), "sklearn, pandas", 4)


def benchmark_first_fit(arguments):
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_table(directory / "table.csv", 500, 20)
        for index, (image, label) in enumerate(zip(*draw_shapes(20), strict=True)):
            (directory / "shapes" / label).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(directory / "shapes" / label / f"{index}.png")
        jobs = {
            "a table": [directory / "table.csv"],
            "images, Hu moments": [directory / "shapes", "--features", "hu"],
            "images, pixels": [directory / "shapes"],
            "a table, SULPP + k-NN": [directory / "table.csv", *PIPELINES["SULPP + k-NN"]],
        }
        for job, options in jobs.items():
            command = ["-m", "separa", "fit", *options, "-o", directory / "model"]
            start = time.perf_counter()
            stderr = run_process(*command, NUMBA_CACHE_DIR=tempfile.mkdtemp(dir=directory)).stderr
            seconds = time.perf_counter() - start
            assert COMPILING_MESSAGE in stderr
            print(f"first fit, {job}: {seconds:.1f} s", flush=True)


def benchmark_memory(arguments):
    with tempfile.TemporaryDirectory() as name:
        data, model, output = (Path(name, file) for file in ("data.csv", "model", "output.csv"))
        write_table(data, 2_000, 50)
        run_separa("fit", data, "-o", model)
        run_separa("predict", model, data)  # compiling takes memory too
        for n_rows in (100_000, 1_000_000):
            write_table(data, n_rows, 50)
            command = [sys.executable, "-m", "separa", "predict", model, data, "-o", output]
            peak = int(run_python("-c", PEAK_MEMORY, *command))
            assert output.read_bytes().count(b"\n") == n_rows + 1
            print(f"predict, {n_rows:,} × 50: peak resident memory {peak / 1e6:.0f} MB")


def benchmark_speed(arguments):
    for n_train, n_test, n_features in ((150, 150, 4), (10_000, 1_000_000, 50)):
        with tempfile.TemporaryDirectory() as name:
            time_commands(Path(name), n_train, n_test, n_features)


def time_commands(directory, n_train, n_test, n_features):
    train, test, model, pickled = (
        directory / name for name in ("a.csv", "b.csv", "model", "pickle")
    )
    write_table(train, n_train, n_features)
    write_table(test, n_test, n_features)
    fit = ("fit", train, "-o", model, "--project", "lda", "-k", 5)
    run_separa(*fit)
    run_separa("predict", model, train)  # compilation is timed by first_fit
    seconds = measure_time(lambda: run_separa(*fit))[0]
    baseline = measure_time(lambda: run_python("-c", BASELINE_FIT, train, pickled))[0]
    print_times(f"fit, {n_train:,} × {n_features}", seconds, {"pandas and scikit-learn": baseline})
    seconds, predictions = measure_time(lambda: run_separa("predict", model, test))
    baseline, expected = measure_time(lambda: run_python("-c", BASELINE_PREDICT, pickled, test))
    assert np.mean(np.array(predictions.split()) == np.array(expected.split())) > 0.95
    print_times(
        f"predict, {n_test:,} × {n_features}", seconds, {"pandas and scikit-learn": baseline}
    )


if __name__ == "__main__":
    run_jobs(__doc__, collect_jobs(globals()))
