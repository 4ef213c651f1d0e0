"""``separa demo``: compare the projections on data that needs no download."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

lazy import numpy as np
lazy from numpy.typing import NDArray
lazy from PIL import Image, ImageDraw
lazy from sklearn import datasets
lazy from sklearn.model_selection import StratifiedKFold, cross_val_predict
lazy from sklearn.pipeline import make_pipeline

from separa._runtime.progress import track_task
from separa.cli.options import create_option
from separa.cli.output import write_csv
from separa.cli.terminal import print_result, show_table
from separa.workflow.pipeline_builder import (
    CLASSIFIERS,
    FEATURE_EXTRACTORS,
    PROJECTIONS,
    SCALERS,
    create_estimator,
)

_DEMO_PROJECTIONS = ("pca", "lda", "lpp", "sulpp")
_FOLD_COUNT = 5
_SHAPE_IMAGE_SIZE = 96
_VERTEX_NOISE_STD = 0.07
_SHAPE_OUTLINES = {
    "arrow": [(-1, -0.2), (0.2, -0.2), (0.2, -0.6), (1, 0), (0.2, 0.6), (0.2, 0.2), (-1, 0.2)],
    "boot": [(-0.6, -0.9), (0, -0.9), (0, 0.3), (0.7, 0.3), (0.7, 0.8), (-0.6, 0.8)],
    "house": [(-0.6, 0.8), (-0.6, -0.1), (0, -1), (0.6, -0.1), (0.6, 0.8)],
    "kite": [(0, -1), (0.5, -0.4), (0, 1), (-0.5, -0.4)],
    "wedge": [(-0.8, 0.6), (0.9, 0.5), (-0.5, -0.7)],
}


def run_demo(
    samples: Annotated[
        Path | None,
        create_option("Also write sample data to this new directory.", metavar="DIRECTORY"),
    ] = None,
) -> None:
    """Compare the projections on bundled tables and on synthetic shapes."""
    if samples:
        write_demo_data(samples)
    rows, named_datasets = [], list(_load_datasets())
    with track_task("Cross-validating", len(named_datasets)) as advance:
        for name, X, y in named_datasets:
            accuracies = [_compute_accuracy(X, y, method) for method in (None, *_DEMO_PROJECTIONS)]
            rows.append([name, *X.shape, len(set(y)), *(f"{a:.1%}" for a in accuracies)])
            advance(1)
    headers = ["data", "samples", "features", "classes", "raw", *map(str.upper, _DEMO_PROJECTIONS)]
    show_table(headers, rows, "Cross-validated accuracy of k-NN on raw and projected features")
    print_result()
    print_result(f"{_FOLD_COUNT}-fold cross-validation, with every step refitted in each fold.")
    print_result("The tables come with scikit-learn. The shapes' features are Hu moments.")
    print_result()
    if samples:
        table_path = samples / "wine.csv"
        print_result(f"Now try:  separa fit {table_path} --target cultivar -o wine.separa")
        print_result(f"          separa evaluate {samples / 'shapes'} --features hu")
    else:
        print_result("Now try:  separa fit YOUR.csv --target COLUMN -o model.separa")
        print_result("          separa predict model.separa NEW.csv")


def write_demo_data(directory: Path) -> None:
    """Write wine.csv and the images in shapes/ to a new or empty ``directory``."""
    if directory.is_dir() and any(directory.iterdir()):
        raise ValueError(f"{directory} is not empty. Give --samples a new directory.")
    for index, (image, label) in enumerate(zip(*draw_shapes(), strict=True)):
        (class_directory := directory / "shapes" / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(class_directory / f"{index:03}.png")
    wine = datasets.load_wine(as_frame=True)
    write_csv(directory / "wine.csv", [wine.data.assign(cultivar=wine.target_names[wine.target])])


def draw_shapes(n_per_class: int = 60) -> tuple[NDArray[np.uint8], NDArray[np.str_]]:
    """Return seeded images of noisy white polygons on black, and their labels."""
    rng = np.random.default_rng(0)
    labels = np.repeat(list(_SHAPE_OUTLINES), n_per_class)
    return np.stack([_draw_shape(np.array(_SHAPE_OUTLINES[name]), rng) for name in labels]), labels


def _draw_shape(outline: NDArray[np.float64], rng: np.random.Generator) -> NDArray[np.uint8]:
    """Draw a polygon with vertex noise, at a random scale, rotation and position."""
    vertices = (outline + rng.normal(0, _VERTEX_NOISE_STD, outline.shape)) @ np.array([1, 1j])
    vertices *= rng.uniform(0.18, 0.3) * np.exp(2j * np.pi * rng.random())
    vertices = _SHAPE_IMAGE_SIZE * (vertices + complex(*rng.uniform(0.4, 0.6, 2)))
    image = Image.new("L", (_SHAPE_IMAGE_SIZE, _SHAPE_IMAGE_SIZE))
    ImageDraw.Draw(image).polygon([(z.real, z.imag) for z in vertices], fill=255)
    return np.asarray(image)


def _load_datasets() -> Iterator[tuple[str, Any, Any]]:
    for name in ("iris", "wine", "breast_cancer", "digits"):
        X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        yield name.replace("_", " "), X, y
    images, labels = draw_shapes()
    yield "shapes", create_estimator(FEATURE_EXTRACTORS, "hu").fit_transform(images), labels


def _compute_accuracy(X: Any, y: Any, projection: str | None) -> float:
    model = make_pipeline(
        create_estimator(SCALERS, "standard"),
        projection and create_estimator(PROJECTIONS, projection),
        create_estimator(CLASSIFIERS, "knn"),
    )
    folds = StratifiedKFold(_FOLD_COUNT, shuffle=True, random_state=0)
    return float((cross_val_predict(model, X, y, cv=folds) == y).mean())
