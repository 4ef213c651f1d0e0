"""Hu moments against OpenCV, decoding from disk, and recognition of the public image sets."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from sklearn.model_selection import StratifiedShuffleSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.datasets import get_data_path
from benchmarks.measuring import collect_jobs, measure_peak_bytes, print_times, run_jobs
from benchmarks.timers import measure_time
from separa import SULPP, HuMoments, KNNClassifier, read_dataset
from separa._runtime.threads import get_thread_count, split_range
from separa.images.pixels import Pixels


def make_images(n_images, height, width, dtype=np.uint8):
    """Generate images of two overlapping shaded ellipses on black."""
    rng = np.random.default_rng(0)
    templates = np.zeros((min(n_images, 100), height, width), np.uint8)
    side = min(height, width)
    for image in templates:
        for _ in range(2):
            center = (rng.uniform(0.45, 0.55, 2) * (width, height)).astype(int).tolist()
            axes = (rng.uniform(0.12, 0.35, 2) * side).astype(int).tolist()
            cv2.ellipse(image, center, axes, rng.uniform(0, 180), 0, 360, rng.uniform(90, 255), -1)
    if dtype == np.uint16:
        templates = templates.astype(dtype) * 257
    elif dtype != np.uint8:
        templates = (templates / 255).astype(dtype)
    return templates[np.arange(n_images) % len(templates)]


def time_opencv(images, silhouette):
    """Time OpenCV in a serial and a threaded loop; return both times and the moments."""

    def compute_moments(part):
        return [cv2.HuMoments(cv2.moments(image, silhouette))[:, 0] for image in images[part]]

    def compute_in_threads():
        with ThreadPoolExecutor(get_thread_count()) as pool:
            return list(pool.map(compute_moments, split_range(len(images), 256)))

    serial_seconds, moments = measure_time(lambda: compute_moments(slice(None)), budget=0.7)
    threaded_seconds, _ = measure_time(compute_in_threads, budget=0.7)
    return {"OpenCV loop": serial_seconds, "on all cores": threaded_seconds}, np.array(moments)


def benchmark_hu(arguments):
    jobs = [
        (10_000, 128, 128, np.uint8),
        (10_000, 128, 128, np.float32),
        (5_000, 128, 128, np.float64),
        (5_000, 128, 128, np.uint16),
        (7_001, 97, 131, np.uint8),
        (50_000, 28, 28, np.uint8),
        (300, 600, 801, np.uint8),
    ]
    for n_images, height, width, dtype in jobs:
        stack = make_images(n_images, height, width, dtype)
        compare_moments(stack, f"{n_images:,} × {height} × {width} {stack.dtype}")
    stack = make_images(7_001, 150, 150)
    cropped = [image[i % 13 :, i % 17 :].copy() for i, image in enumerate(stack)]
    compare_moments(cropped, "a list of 7,001 of mixed sizes near 140 × 140")


def compare_moments(images, job):
    for silhouette in (True, False):
        baselines, expected = time_opencv(images, silhouette)
        if not silhouette and images[0].dtype.kind == "u":
            expected *= float(np.iinfo(images[0].dtype).max) ** np.array([1, 2, 3, 3, 6, 4, 6])
        model = HuMoments(silhouette=silhouette, roots=False, mirror_invariant=False)
        model.transform(images[:2])
        seconds, actual = measure_time(partial(model.transform, images), budget=0.5)
        assert (np.abs(actual - expected) <= 1e-6 * np.abs(expected).max(axis=0)).all()
        print_times(f"Hu, {'silhouettes' if silhouette else 'gray'}, {job}", seconds, baselines)


def benchmark_files(arguments):
    compare_files(make_images(600, 256, 256))
    compare_files(make_images(40, 1200, 1600))


def compare_files(stack):
    with tempfile.TemporaryDirectory() as name:
        for index, image in enumerate(stack):
            cv2.imwrite(str(Path(name, f"{'ab'[index % 2]}-{index}.png")), image)

        def run_separa(n_images=None):
            return HuMoments().transform(read_dataset(name).X[:n_images])

        def run_opencv():
            images = (cv2.imread(str(path), 0) for path in sorted(Path(name).iterdir()))
            return [cv2.HuMoments(cv2.moments(image, True))[0, 0] for image in images]

        run_separa(2)
        seconds, actual = measure_time(run_separa, 2)
        baseline_seconds, expected = measure_time(run_opencv, 2)
        np.testing.assert_allclose(actual[:, 0], expected)
        os.environ["OMP_NUM_THREADS"] = "1"
        serial_seconds = measure_time(run_separa, 2)[0]
        del os.environ["OMP_NUM_THREADS"]
        job = "Hu, {:,} PNG files of {} × {}".format(*stack.shape)
        print_times(job, seconds, {"OpenCV loop": baseline_seconds})
        print(f"  on one core {serial_seconds:.3g} s")
        peak = measure_peak_bytes(run_separa)
        print(f"  peak {peak / 1e6:.1f} MB, of {stack.nbytes / 1e6:.0f} MB of pixels")


def benchmark_recognition(arguments):
    for name, features in (("spacecraft", HuMoments()), ("orl_faces", Pixels())):
        data = read_dataset(get_data_path(arguments.data, name))
        model = make_pipeline(StandardScaler(), SULPP(), KNNClassifier())
        splits = StratifiedShuffleSplit(10, test_size=0.5, random_state=0)
        scores = cross_val_score(model, features.fit_transform(data.X), data.y, cv=splits)
        print(f"{name}, {features}, ten half splits: {scores.mean():.1%}, min {scores.min():.1%}")


if __name__ == "__main__":
    run_jobs(__doc__, collect_jobs(globals()))
