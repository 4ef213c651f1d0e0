"""Report cards that describe the data, independently of any classifier.

A supervised projection can separate pure noise on its training samples. Unless there are many
samples per feature, LDA is therefore fitted to one half and plotted on the other.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import clone
from sklearn.utils import check_array

from separa._base.validation import merge_groups
from separa._engine.folds import assign_folds
from separa._engine.scatter.eigen import compute_inverse_std
from separa._engine.scatter.statistics import compute_scatter
from separa._runtime.arrays import BoolArray, FloatArray, IntArray, LabelArray
from separa._runtime.text import format_count
from separa.images.pixels import Pixels
from separa.preprocessing.encoder import TableEncoder
from separa.projection.kl import PCA
from separa.projection.lda import LDA
from separa.report.cards import CARD_WIDTH_INCHES, Card, build_plot_card
from separa.report.plots import (
    MAX_HEATMAP_CLASSES,
    MAX_PLOT_BARS,
    plot_path,
    plot_pixel_scores,
    plot_ranking,
    plot_scatter,
    plot_separability,
    plot_spectrum,
)
from separa.selection.class_separability import separability
from separa.selection.fisher import FisherSelector
from separa.selection.subset import SubsetSelector
from separa.workflow.evaluation.data import prepare_training_data, take_samples
from separa.workflow.group_inference import is_image_sequence

# More samples do not improve the plots, and for wide data the cost is cubic in their number.
_MAX_OVERVIEW_ROWS, _MAX_WIDE_OVERVIEW_ROWS = 4000, 1000
_MIN_GROUPS_PER_FEATURE = 20
_MAX_OVERVIEW_PATH_STEPS = 10
_CLASS_OVERLAP_DISTANCE = 4


@dataclass(frozen=True)
class OverviewData:
    """The standardized, non-constant features of a subsample of the data.

    If the features are pixels, ``pixel_mask`` has the image's shape and marks those retained.
    """

    X: FloatArray
    feature_names: LabelArray
    classes: LabelArray
    y_encoded: IntArray
    group_ids: IntArray
    n_total_samples: int
    noun: str
    pixel_mask: BoolArray | None

    @property
    def sample_description(self) -> str:
        """A phrase such as "all 150 rows" or "a sample of 4,000 rows"."""
        n = len(self.X)
        prefix = "all" if n == self.n_total_samples else "a sample of"
        return f"{prefix} {format_count(n, self.noun)}"


def build_overview_data(
    X: Any, y: ArrayLike, groups: ArrayLike | None, features: Any
) -> OverviewData:
    """Subsample X, encode it with ``features`` or the default encoder, and standardize it."""
    samples = prepare_training_data([], X, y, groups)
    X, n = samples.X, len(samples.y_encoded)
    is_wide = is_image_sequence(X) or X.shape[1:] > (_MAX_WIDE_OVERVIEW_ROWS,)
    max_rows = _MAX_WIDE_OVERVIEW_ROWS if is_wide else _MAX_OVERVIEW_ROWS
    indices = np.arange(n)
    if n > max_rows:
        indices = np.flatnonzero(_sample_stratified_mask(samples.y_encoded, indices, max_rows / n))
        X = take_samples(X, indices)
    default_encoder = Pixels if is_image_sequence(X) else TableEncoder
    encoder = default_encoder() if features is None else clone(features)
    values = _densify_if_sparse(encoder.fit_transform(_densify_if_sparse(X)))
    values = check_array(values, dtype=(np.float64, np.float32))
    moments = compute_scatter(values, covariance_type="diagonal")
    scales = compute_inverse_std(moments.compute_total_variances())
    present, y_encoded = np.unique(samples.y_encoded[indices], return_inverse=True)
    key = samples.row_hashes if samples.groups is None else samples.groups
    return OverviewData(
        (moments.compute_deviations(values) * scales)[:, scales > 0],
        np.asarray(encoder.get_feature_names_out())[scales > 0],
        samples.classes[present],
        y_encoded,
        merge_groups(key[indices]),
        n,
        samples.noun,
        (scales > 0).reshape(encoder.size_) if isinstance(encoder, Pixels) else None,
    )


def build_structure_cards(data: OverviewData, caveat: str = "") -> tuple[list[Card], list[Card]]:
    """Build the LDA and scree cards and, given enough samples, the class separability card."""
    n, d = data.X.shape
    if not d:
        return [], []
    pca = PCA().fit(data.X)
    caption = (
        f"PCA of the standardized features, on {data.sample_description}. PC1 explains "
        f"{pca.explained_variance_ratio_[0]:.1%} of the variance. A steep decline means that a few "
        "components explain most of it."
    )
    scree = build_plot_card("Scree plot", caption, partial(_plot_pca_scree, pca))
    train = test = np.ones(n, bool)
    source = f"on {data.sample_description}"
    if data.group_ids.max() + 1 < _MIN_GROUPS_PER_FEATURE * d and d > 1:
        test = _sample_stratified_mask(data.y_encoded, data.group_ids, 0.5)
        train, source = ~test, f"fitted to half of the {data.noun}s and shown on the held-out half"
    if len(np.unique(data.y_encoded[train])) < 2:
        return [scree], []
    lda = LDA().fit(data.X[train], data.y_encoded[train])
    points = plotted = lda.transform(data.X[test])
    labels = data.classes[data.y_encoded[test]]
    ratios = enumerate(lda.explained_variance_ratio_[:2], 1)
    axis_labels = [f"LD{i} ({ratio:.1%} of between-class variance)" for i, ratio in ratios]
    caption = f"Linear discriminant analysis, {source}."
    if points.shape[1] == 1 < d:
        plotted = np.c_[points, _compute_residual_component(data.X[test], points[:, 0])]
        ratio = plotted[:, 1].var() / (data.X[test].var(axis=0).sum() or 1)
        axis_labels.append(f"Residual PC1 ({ratio:.1%} of variance)")
        caption += " Only LD1 separates the classes; the vertical axis is PC1 of the residuals."
    c = len(data.classes)
    size = (5.5, 9) if c > 12 else (3.8 + 0.08 * c, CARD_WIDTH_INCHES)
    draw = partial(_plot_lda_scores, plotted, labels, axis_labels=axis_labels)
    scatter = build_plot_card("LDA scores", caption + caveat, draw, *size)
    return [scatter, scree], _build_separability_cards(points, labels, f"{source}.{caveat}")


def build_ranking_cards(data: OverviewData) -> list[Card]:
    """Build the cards of the Fisher scores and of a forward selection."""
    n, d = data.X.shape
    if not d or len(data.classes) < 2:
        return []
    fisher = FisherSelector(min(d, MAX_PLOT_BARS)).fit(data.X, data.y_encoded)
    n_steps = max(1, min(d, _MAX_OVERVIEW_PATH_STEPS, (n - len(data.classes)) // 2))
    forward = SubsetSelector(n_steps, criterion="j2", search="forward").fit(data.X, data.y_encoded)
    cards = []
    if data.pixel_mask is not None:
        scores = np.zeros(data.pixel_mask.shape)
        scores[data.pixel_mask] = fisher.scores_
        caption = (
            "The Fisher score of each pixel. High scores in the background suggest that the "
            "classes differ in imaging conditions."
        )
        cards.append(build_plot_card("Pixel scores", caption, partial(plot_pixel_scores, scores)))
    caption = (
        "The Fisher score of each feature (between-class over within-class variance), on "
        f"{data.sample_description}."
    )
    draw = partial(plot_ranking, fisher, feature_names=data.feature_names)
    height = compute_list_plot_height(min(d, MAX_PLOT_BARS))
    cards.append(build_plot_card("Feature ranking", caption, draw, height))
    caption = (
        "Forward selection by J2, from the top. The criterion increases even on noise, so look "
        "for where it levels off."
    )
    draw = partial(plot_path, forward, feature_names=data.feature_names)
    height = compute_list_plot_height(n_steps)
    return [*cards, build_plot_card("Selection path", caption, draw, height)]


def compute_list_plot_height(n_lines: int) -> float:
    """Compute the height in inches of a plot with ``n_lines`` labeled rows."""
    return max(2, 0.8 + 0.22 * n_lines)


def compute_heatmap_size(n_classes: int) -> tuple[float, float]:
    """Compute the height and width in inches of a class-by-class heatmap."""
    if n_classes <= 12:
        return min(4.6, 1.8 + 0.4 * n_classes), CARD_WIDTH_INCHES
    return 2.5 + 0.16 * min(n_classes, MAX_HEATMAP_CLASSES), 10


def _build_separability_cards(points: FloatArray, labels: LabelArray, source: str) -> list[Card]:
    classes, counts = np.unique(labels, return_counts=True)
    n, dof = len(labels), len(labels) - len(classes)
    k = min(points.shape[1], (dof - 1) // 3)
    if k < 1 or len(classes) < 2:
        return []
    squared = separability(points[:, :k], labels, "mahalanobis", pairwise=True)
    # Sampling error inflates the squared distance; this is its unbiased estimate.
    squared = squared * (dof - k - 1) / n - k * (1 / counts + 1 / counts[:, None])
    height, width = compute_heatmap_size(len(classes))
    caption = (
        f"The Mahalanobis distance between class means in the LDA subspace, {source} Classes less "
        f"than {_CLASS_OVERLAP_DISTANCE} standard deviations apart overlap."
    )
    if len(classes) > MAX_HEATMAP_CLASSES:
        caption += f" The {MAX_HEATMAP_CLASSES} closest classes are shown."
    distances = np.sqrt(np.maximum(squared, 0))
    draw = partial(plot_separability, distances, classes, far=2 * _CLASS_OVERLAP_DISTANCE)
    height = height if len(classes) > 2 else 1.2
    return [build_plot_card("Class separability", caption, draw, height, width)]


def _plot_pca_scree(pca: PCA, ax: Axes) -> None:
    plot_spectrum(pca, ax).set_xlabel("Principal component")


def _plot_lda_scores(points: FloatArray, y: LabelArray, ax: Axes, axis_labels: list[str]) -> None:
    plot_scatter(points, y, ax).set(**dict(zip(("xlabel", "ylabel"), axis_labels, strict=False)))


def _compute_residual_component(X: FloatArray, scores: FloatArray) -> FloatArray:
    """Compute the first principal component of the residuals of X regressed on ``scores``."""
    basis = np.c_[np.ones(len(scores)), scores]
    residuals = X - basis @ np.linalg.lstsq(basis, X)[0]
    return PCA(1).fit_transform(residuals) if len(X) > 2 and residuals.any() else np.zeros(len(X))


def _densify_if_sparse(X: Any) -> Any:
    return X.toarray() if sparse.issparse(X) else X


def _sample_stratified_mask(y: IntArray, group_ids: IntArray, fraction: float) -> BoolArray:
    if not group_ids.any():
        group_ids = np.arange(len(group_ids))
    fractions = np.array([1 - fraction, fraction])
    return assign_folds(y, group_ids, fractions, np.random.RandomState(0)) == 1
