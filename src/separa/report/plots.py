"""Matplotlib plots of data, fitted projections and selectors, evaluations and comparisons.

Each ``plot_*`` function draws on the axes ``ax``, or on a new figure, and returns the axes.
"""

import math
from numbers import Real
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import ArrayLike
from PIL import Image, ImageOps
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

from separa._base.validation import encode_labels, get_input_names
from separa._runtime.arrays import IntArray, LabelArray
from separa._runtime.text import argsort_naturally
from separa.images.gray import convert_to_gray, get_white_level, validate_images
from separa.report.style import (
    BLUE,
    GRAY,
    N_SERIES_STYLES,
    RED,
    add_legend,
    get_literal_text_properties,
    get_series_style,
    prepare_axes,
    set_tick_labels,
    truncate_labels,
)
from separa.report.tables import get_prediction_label
from separa.workflow.evaluation.comparison import Comparison
from separa.workflow.evaluation.results import Evaluation

MAX_PLOT_BARS = 20
MAX_HEATMAP_CLASSES = 50
MAX_THUMBNAIL_SIZE = 128
_MAX_PLOT_EIGENVALUES = 40


def plot_scatter(points: ArrayLike, y: ArrayLike, ax: Axes | None = None) -> Axes:
    """Draw a scatter plot of the first two columns, with a color and a marker for each class.

    A single column is plotted against the sample index. Classes beyond the 40 largest are gray.

    Parameters
    ----------
    points : array-like of shape (n_samples, n_components)
        The projected samples, such as ``LDA().fit(X_train, y_train).transform(X_test)``.
    y : array-like of shape (n_samples,)
        The class labels.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default a new figure is created.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes with the plot.

    See Also
    --------
    plot_spectrum : The scree plot of a projection.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> import separa
    >>> X, y = load_iris(return_X_y=True)
    >>> from separa.report import plots
    >>> ax = plots.plot_scatter(separa.LDA().fit_transform(X, y), y)
    """
    X = check_array(points)
    classes, y_encoded = encode_labels(y, len(X))
    ax = prepare_axes(ax)
    xy = X[:, :2] if X.shape[1] > 1 else np.c_[X, np.arange(len(X))]
    styled = np.argsort(-np.bincount(y_encoded), kind="stable")[:N_SERIES_STYLES]
    styled = styled[argsort_naturally(classes[styled].tolist())]
    size = float(np.clip(100 / len(X) ** 0.5, 2.5, 6))
    dots: dict[str, Any] = {"linestyle": "", "markersize": size, "markeredgewidth": 0, "alpha": 0.8}
    if (is_unstyled := ~np.isin(y_encoded, styled)).any():
        ax.plot(*xy[is_unstyled].T, color="#d5d9de", marker="o", **dots)
    handles = [
        ax.plot(*xy[y_encoded == label].T, **get_series_style(index), **dots)[0]
        for index, label in enumerate(styled)
    ]
    add_legend(ax, handles, classes[styled].tolist(), markerscale=6 / size)
    ax.set(xlabel="Component 1", ylabel="Component 2" if X.shape[1] > 1 else "Sample index")
    return ax


def plot_spectrum(projection: Any, ax: Axes | None = None) -> Axes:
    """Draw the scree plot of the first 40 components of a projection.

    Parameters
    ----------
    projection : estimator
        A fitted projection. Its ``explained_variance_ratio_`` is plotted with the cumulative sum;
        if it has none, its ``eigenvalues_`` are plotted.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default a new figure is created.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes with the plot.

    See Also
    --------
    plot_scatter : The projected samples.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> import separa
    >>> X, y = load_iris(return_X_y=True)
    >>> from separa.report import plots
    >>> ax = plots.plot_spectrum(separa.PCA().fit(X))
    """
    check_is_fitted(projection)
    ax, ratios = prepare_axes(ax), getattr(projection, "explained_variance_ratio_", None)
    values = (projection.eigenvalues_ if ratios is None else ratios)[:_MAX_PLOT_EIGENVALUES]
    positions = np.arange(1, len(values) + 1)
    bars = ax.bar(positions, values, color=BLUE)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="Component", ylabel="Eigenvalue", xlim=(0.4, len(values) + 0.6))
    if ratios is not None:
        [cumulative] = ax.plot(positions, values.cumsum(), ".-", color=RED)
        add_legend(ax, [bars, cumulative], ["Per component", "Cumulative"])
        ax.yaxis.set_major_formatter(PercentFormatter(1))
        ax.set_ylabel("Explained variance ratio")
    return ax


def plot_ranking(
    selector: Any, ax: Axes | None = None, *, feature_names: ArrayLike | None = None
) -> Axes:
    """Draw up to 20 univariate scores: selected features in blue, the best others in gray.

    Parameters
    ----------
    selector : estimator
        A fitted selector with ``scores_``.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default a new figure is created.
    feature_names : array-like of shape (n_features,), optional
        The feature names. By default those that ``selector`` was fitted with.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes with the plot.

    See Also
    --------
    plot_path : The criterion value of each subset in a search.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> import separa
    >>> X, y = load_iris(return_X_y=True)
    >>> from separa.report import plots
    >>> ax = plots.plot_ranking(separa.FisherSelector(2).fit(X, y))
    """
    names = resolve_feature_names(selector, feature_names)
    scores, is_selected = selector.scores_, selector.get_support()
    shown = np.lexsort((-scores, ~is_selected))[:MAX_PLOT_BARS]
    shown = shown[np.argsort(-scores[shown], kind="stable")]
    ax, values = prepare_axes(ax), scores[shown]
    max_score = np.abs(values[np.isfinite(values)]).max(initial=0) or 1
    lengths = np.nan_to_num(values, posinf=1.15 * max_score, neginf=0)
    colors = np.where(is_selected[shown], BLUE, GRAY).tolist()
    bars = ax.barh(range(len(shown)), lengths, color=colors)
    ax.bar_label(bars, [f"{value:.3g}".replace("inf", "∞") for value in values], padding=2)
    set_tick_labels(ax.yaxis, names[shown])
    ax.margins(x=0.15)
    ax.set_ylim(len(shown) - 0.4, -0.6)
    _set_score_label(ax, selector)
    return ax


def plot_pixel_scores(scores: ArrayLike, ax: Axes | None = None) -> Axes:
    """Draw per-pixel scores as a heatmap, which shows where the classes differ.

    Parameters
    ----------
    scores : array-like of shape (height, width)
        The scores, such as a selector's ``scores_`` reshaped to the ``size_`` of ``Pixels``.
        Infinite scores get the color of the largest finite one.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default a new figure is created.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes with the plot.

    See Also
    --------
    plot_ranking : Scores as a bar chart.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> import separa
    >>> X, y = load_iris(return_X_y=True)
    >>> from separa.report import plots
    >>> ax = plots.plot_pixel_scores(separa.FisherSelector().fit(X, y).scores_.reshape(2, 2))
    """
    ax, matrix = prepare_axes(ax), check_array(scores, ensure_all_finite=False)
    vmax = matrix[np.isfinite(matrix)].max(initial=0) or 1
    image = ax.imshow(np.minimum(matrix, vmax), cmap="viridis", interpolation="none")
    ax.figure.colorbar(image, ax=ax, label="Score")
    ax.set(xlabel="Column", ylabel="Row")
    return ax


def plot_path(
    selector: Any, ax: Axes | None = None, *, feature_names: ArrayLike | None = None
) -> Axes:
    """Draw the criterion value after each feature that a search added (+) or removed (−).

    If the path has more than 20 steps, 20 evenly spaced ones are labeled.

    Parameters
    ----------
    selector : SubsetSelector
        A fitted selector.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default a new figure is created.
    feature_names : array-like of shape (n_features,), optional
        The feature names. By default those that ``selector`` was fitted with.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes with the plot.

    See Also
    --------
    plot_validation : The validation accuracy of each subset size.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> import separa
    >>> X, y = load_iris(return_X_y=True)
    >>> from separa.report import plots
    >>> ax = plots.plot_path(separa.SubsetSelector(3).fit(X, y))
    """
    names = resolve_feature_names(selector, feature_names)
    if not hasattr(selector, "path_values_"):
        name = type(selector).__name__
        raise ValueError(f"selector must be a SubsetSelector; {name} has no search path.")
    ax, values = prepare_axes(ax), selector.path_values_
    ax.plot(values, range(len(values)), "o-", color=BLUE, markersize=4)
    steps = np.linspace(0, len(values) - 1, min(len(values), MAX_PLOT_BARS)).round().astype(int)
    signs = np.where(selector.path_added_[steps], "+", "−")
    labels = truncate_labels(names[selector.path_features_[steps]])
    texts = [f"{sign} {label}" for sign, label in zip(signs, labels, strict=True)]
    ax.set_yticks(steps, texts, **get_literal_text_properties(texts))
    ax.set_ylim(len(values) - 0.4, -0.6)
    ax.grid(axis="y", color="#e8ebee")
    _set_score_label(ax, selector)
    return ax


def plot_validation(selector: Any, ax: Axes | None = None) -> Axes:
    """Draw the validation accuracy against the number of features, and mark the selected one.

    Parameters
    ----------
    selector : SubsetSelector or LayeredSelector
        A selector that was fitted with ``n_features="auto"``.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default a new figure is created.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes with the plot.

    See Also
    --------
    plot_path : The criterion value of each subset in a search.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> import separa
    >>> X, y = load_iris(return_X_y=True)
    >>> from separa.report import plots
    >>> ax = plots.plot_validation(separa.SubsetSelector().fit(X, y))
    """
    if not len(getattr(selector, "validation_sizes_", ())):
        raise ValueError("selector has no validation_sizes_. Fit it with n_features='auto'.")
    ax = prepare_axes(ax)
    ax.plot(selector.validation_sizes_, selector.validation_scores_, ".-", color=BLUE)
    add_legend(ax, [ax.axvline(len(selector.selected_), color=RED, linestyle=":")], ["Selected"])
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.set(xlabel="Number of features", ylabel="Validation accuracy")
    return ax


def resolve_feature_names(selector: Any, feature_names: ArrayLike | None) -> LabelArray:
    """Return ``feature_names`` if given, else the selector's input names, else x0, x1, ..."""
    check_is_fitted(selector)
    d = selector.n_features_in_
    if feature_names is None:
        return get_input_names(selector)
    names = np.array(feature_names, dtype=object)
    if names.shape != (d,):
        raise ValueError(f"feature_names must have shape ({d},); got {names.shape}.")
    return names


def _set_score_label(ax: Axes, selector: Any) -> None:
    [text] = truncate_labels([getattr(selector, "score_name", "Score")], 44)
    ax.set_xlabel(text[:1].upper() + text[1:], **get_literal_text_properties([text]))


def plot_confusion(evaluation: Evaluation, ax: Axes | None = None) -> Axes:
    """Draw the confusion matrix, with correct predictions in blue and errors in red.

    The color intensity is the square root of the row-normalized count. Rejections form a last
    column. Of more than 50 classes, the 50 with the most errors are shown.

    Parameters
    ----------
    evaluation : Evaluation
        The result of ``separa.evaluate``.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default a new figure is created.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes with the plot.

    See Also
    --------
    plot_rejection : The error-reject curve.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> import separa
    >>> X, y = load_iris(return_X_y=True)
    >>> from separa.report import plots
    >>> ax = plots.plot_confusion(separa.evaluate(separa.GaussianClassifier(), X, y))
    """
    ax, counts = prepare_axes(ax), evaluation.confusion
    errors = counts.sum(axis=0) + counts.sum(axis=1) - 2 * counts.diagonal()
    shown = _select_top_classes(errors, evaluation.classes)
    totals = counts.sum(axis=1) + evaluation.rejections
    counts, names = counts[np.ix_(shown, shown)], evaluation.classes[shown].tolist()
    columns = names
    if evaluation.rejected:
        counts, columns = np.c_[counts, evaluation.rejections[shown]], [*names, "(rejected)"]
    # The square root keeps small error rates visible.
    intensity = np.sqrt(counts / np.maximum(totals[shown, None], 1))
    intensity = np.where(np.eye(len(names), len(columns)) > 0, intensity, -intensity)
    colors = colormaps["RdBu"].with_extremes(bad="#edf0f3")
    masked = np.ma.masked_equal(intensity, 0)
    ax.imshow(masked, cmap=colors, vmin=-1.2, vmax=1.2, interpolation="none", aspect="auto")
    texts = np.where(counts > 0, counts.astype(str), "")
    _annotate_heatmap(ax, names, columns, texts, np.abs(intensity) > 0.7)
    ax.set(xlabel="Predicted class", ylabel="True class")
    return ax


def plot_separability(
    values: ArrayLike, classes: ArrayLike, ax: Axes | None = None, *, far: float = 0
) -> Axes:
    """Draw the separability of each pair of classes as a heatmap. The closest pairs are darkest.

    Of more than 50 classes, the 50 that are closest to another class are shown.

    Parameters
    ----------
    values : array-like of shape (n_classes, n_classes)
        The symmetric matrix, such as ``separability(X, y, pairwise=True)``.
    classes : array-like of shape (n_classes,)
        The class names, in the same (sorted) order.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default a new figure is created.
    far : float, default=0
        The color scale runs from 0 to the greater of this and the largest finite value.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes with the plot.

    See Also
    --------
    plot_confusion : The errors of a classifier for each pair of classes.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> import separa
    >>> X, y = load_iris(return_X_y=True)
    >>> from separa.report import plots
    >>> ax = plots.plot_separability(separa.separability(X, y, pairwise=True), [0, 1, 2])
    """
    grid, names = np.array(values, dtype=np.float64), np.asarray(classes)
    if grid.shape != (len(names), len(names)) or len(names) < 2:
        raise ValueError(
            "values must have shape (n_classes, n_classes) with n_classes >= 2; got shape "
            f"{grid.shape} for {len(names)} classes."
        )
    np.fill_diagonal(grid, np.nan)
    ax, shown = prepare_axes(ax), _select_top_classes(-np.nanmin(grid, axis=1), names)
    # The matrix is symmetric, so only its lower triangle is drawn.
    grid = grid[np.ix_(shown[1:], shown[:-1])]
    grid[np.triu_indices(len(grid), 1)] = np.nan
    vmax = grid[np.isfinite(grid)].max(initial=far) or 1
    image = ax.imshow(grid, cmap="YlOrBr_r", vmin=0, vmax=vmax, interpolation="none", aspect="auto")
    is_annotated = ~np.isnan(grid) & (len(grid) <= 10)
    texts = np.where(is_annotated, np.strings.mod("%.3g", grid), "")
    labels = names[shown].tolist()
    _annotate_heatmap(ax, labels[1:], labels[:-1], texts, grid < 0.4 * vmax)
    if len(grid) > 10:
        ax.figure.colorbar(image, cax=ax.inset_axes((0.9, 0.55, 0.025, 0.4)))
    return ax


def _select_top_classes(weights: Any, names: LabelArray) -> IntArray:
    chosen = np.argsort(-weights, kind="stable")[:MAX_HEATMAP_CLASSES]
    return chosen[argsort_naturally(names[chosen].tolist())]


def _annotate_heatmap(
    ax: Axes, rows: list[Any], columns: list[Any], texts: Any, is_dark: Any
) -> None:
    size = "medium" if len(columns) <= 12 else "small"
    set_tick_labels(ax.yaxis, rows, fontsize=size)
    set_tick_labels(ax.xaxis, columns, fontsize=size)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    # Grid lines make it easier to match an element to its row and column labels.
    lines: dict[str, Any] = {"colors": "white", "linewidths": 1.2}
    ax.hlines(np.arange(1, len(rows)) - 0.5, -0.5, len(columns) - 0.5, **lines)
    ax.vlines(np.arange(1, len(columns)) - 0.5, -0.5, len(rows) - 0.5, **lines)
    if len(columns) * np.strings.str_len(texts).max() > 100:
        size = "xx-small"
    for row, column in np.argwhere(texts != ""):
        color = "white" if is_dark[row, column] else "black"
        text = ax.text(column, row, texts[row, column], ha="center", va="center")
        text.set(color=color, fontsize=size, in_layout=False)


def plot_rejection(evaluation: Evaluation, ax: Axes | None = None) -> Axes:
    """Draw the error-reject curve: the error rate of accepted samples against the rejection rate.

    The least confident predictions are rejected first.

    Parameters
    ----------
    evaluation : Evaluation
        The result of ``separa.evaluate``.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default a new figure is created.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes with the plot.

    See Also
    --------
    plot_confusion : The confusion matrix.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> import separa
    >>> X, y = load_iris(return_X_y=True)
    >>> from separa.report import plots
    >>> ax = plots.plot_rejection(separa.evaluate(separa.GaussianClassifier(), X, y))
    """
    ax, curve = prepare_axes(ax), evaluation.rejection_curve
    ax.plot(curve["rejected"], curve["error"], ".-", color=BLUE, markersize=4)
    # The x axis ends shortly after the error rate reaches zero.
    end = curve["rejected"][curve["error"] > 0].to_numpy().max(initial=0)
    ax.set(xlabel="Rejection rate", ylabel="Error rate of accepted samples")
    ax.set_xlim(0, min(1, 1.25 * end + 0.05))
    ax.set_ylim(curve["error"].to_numpy().max(initial=0.01) * np.array([-0.02, 1.08]))
    ax.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    return ax


def plot_missed(evaluation: Evaluation, images: Any, ax: Axes | None = None) -> Axes:
    """Draw the 12 most confidently misclassified images, with their true and predicted classes.

    Parameters
    ----------
    evaluation : Evaluation
        The result of ``separa.evaluate``.
    images : sequence of n_samples images
        The tested images, in the order of the evaluation's samples.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default a new figure is created.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes with the plot.

    See Also
    --------
    plot_confusion : The confusion matrix.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> import separa
    >>> from separa.report import plots
    >>> X, y = load_digits(return_X_y=True)
    >>> evaluation = separa.evaluate(separa.GaussianClassifier(), X, y)
    >>> ax = plots.plot_missed(evaluation, X.reshape(-1, 8, 8))
    """
    ax, errors, images = prepare_axes(ax), evaluation.missed.head(12), validate_images(images)
    for index, error in enumerate(errors.itertuples()):
        top, left = 1.45 * (index // 4), 1.1 * (index % 4)
        image = make_thumbnail(images[error.row])
        image = ImageOps.pad(image, (MAX_THUMBNAIL_SIZE, MAX_THUMBNAIL_SIZE), color=255)
        ax.imshow(image, cmap="gray", vmin=0, vmax=255, extent=(left, left + 1, top + 1, top))
        text = "\n→ ".join(truncate_labels([error.true, get_prediction_label(error.predicted)], 14))
        properties = get_literal_text_properties(text.split("\n"))
        ax.text(left + 0.5, top + 1.04, text, ha="center", va="top", **properties)
    ax.set(xlim=(0, 4.3), ylim=(1.45 * max(1, -(-len(errors) // 4)), 0))
    ax.set_axis_off()
    return ax


def plot_comparison(comparison: Comparison, ax: Axes | None = None) -> Axes:
    """Draw each estimator's score minus the best score, with its paired confidence interval.

    Estimators that are significantly worse than the best are red.

    Parameters
    ----------
    comparison : Comparison
        The result of ``separa.compare``.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default a new figure is created.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes with the plot.

    See Also
    --------
    plot_sweep : The scores against a swept parameter.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> import separa
    >>> X, y = load_iris(return_X_y=True)
    >>> from separa.report import plots
    >>> models = {"gaussian": separa.GaussianClassifier(), "knn": separa.KNNClassifier(5)}
    >>> ax = plots.plot_comparison(separa.compare(models, X, y))
    """
    ax, table = prepare_axes(ax), comparison.table
    colors = np.where(table["clearly_worse"], RED, BLUE).tolist()
    positions = np.arange(len(table))
    ax.axvline(0, color=GRAY, linewidth=1)
    ax.hlines(positions, 100 * table["difference_low"], 100 * table["difference_high"], colors)
    ax.scatter(100 * table["difference"], positions, c=colors, s=24, zorder=3)
    set_tick_labels(ax.yaxis, table.index, width=30)
    ax.set(xlabel="Difference from the best (points)", ylim=(len(table) - 0.4, -0.6))
    return ax


def plot_sweep(comparison: Comparison, ax: Axes | None = None) -> Axes:
    """Draw each estimator's score against the swept parameter, with a confidence band.

    Estimators without the parameter are dashed horizontal lines.

    Parameters
    ----------
    comparison : Comparison
        The result of ``separa.compare`` with ``sweep``.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default a new figure is created.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes with the plot.

    See Also
    --------
    plot_comparison : The paired differences from the best estimator.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> import separa
    >>> X, y = load_iris(return_X_y=True)
    >>> from separa.report import plots
    >>> sweep = {"n_neighbors": [1, 5, 15]}
    >>> ax = plots.plot_sweep(separa.compare({"knn": separa.KNNClassifier()}, X, y, sweep=sweep))
    """
    if comparison.parameter is None:
        raise ValueError("comparison has no swept parameter. Pass sweep to compare().")
    ax, scoring = prepare_axes(ax), comparison.scoring
    positions = _configure_sweep_axis(ax, [value for _, value in comparison.swept.values()])
    series: dict[str, list[str]] = {}
    for name in comparison.evaluations:
        series.setdefault(comparison.swept.get(name, (name,))[0], []).append(name)
    handles = []
    for index, names in enumerate(series.values()):
        scores = comparison.table.loc[names, [scoring, f"{scoring}_low", f"{scoring}_high"]]
        color = get_series_style(index)["color"]
        if names[0] not in comparison.swept:
            handles.append(ax.axhline(scores.iloc[0, 0], color=color, linestyle="--"))
            continue
        x = np.array([positions[repr(comparison.swept[name][1])] for name in names])
        score, low, high = scores.to_numpy()[x.argsort()].T
        ax.fill_between(np.sort(x), low, high, color=color, alpha=0.07, linewidth=0)
        size = 4 if len(names) < 20 else 2
        handles += ax.plot(np.sort(x), score, markersize=size, **get_series_style(index))
    add_legend(ax, handles, series)
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.set_xlabel(comparison.parameter, **get_literal_text_properties([comparison.parameter]))
    ax.set_ylabel(scoring.replace("_", " ").capitalize())
    return ax


def make_thumbnail(image: Any) -> Image.Image:
    """Convert ``image`` to 8-bit grayscale, with at most 128 pixels per side."""
    gray = convert_to_gray(image)
    levels = np.nan_to_num(gray.astype(np.float32))
    # Images with over 8 bits rarely fill their range, and would be nearly black without rescaling.
    low = min(0, float(levels.min()))
    high = get_white_level(gray) if gray.dtype == np.uint8 else levels.max()
    result = Image.fromarray(np.rint(255 * (levels - low) / (high - low or 1)).astype(np.uint8))
    result.thumbnail((MAX_THUMBNAIL_SIZE, MAX_THUMBNAIL_SIZE))
    return result


def _configure_sweep_axis(ax: Axes, values: list[Any]) -> dict[str, float]:
    """Configure the x axis for ``values``, and return their coordinates keyed by repr."""
    distinct = {repr(value): value for value in values}
    is_numeric = all(isinstance(value, Real) and not isinstance(value, bool) for value in values)
    if not is_numeric or not all(map(math.isfinite, values)):
        set_tick_labels(ax.xaxis, distinct.values())
        return {key: index for index, key in enumerate(distinct)}
    if min(values) > 0 and max(values) >= 100 * min(values):
        ax.set_xscale("log")
    elif all(value == int(value) for value in values):
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return distinct
