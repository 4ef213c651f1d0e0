"""Self-contained HTML reports of an evaluation, a comparison and a feature selection."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from separa._runtime.arrays import LabelArray
from separa._runtime.text import (
    format_count,
    format_percent,
    format_percent_range,
    format_quoted_list,
)
from separa.images.gray import validate_images
from separa.report.cards import Card, build_plot_card, encode_data_uri, write_page
from separa.report.overview import (
    build_overview_data,
    build_ranking_cards,
    build_structure_cards,
    compute_heatmap_size,
    compute_list_plot_height,
)
from separa.report.plots import (
    MAX_HEATMAP_CLASSES,
    MAX_PLOT_BARS,
    make_thumbnail,
    plot_comparison,
    plot_confusion,
    plot_path,
    plot_ranking,
    plot_rejection,
    plot_sweep,
    plot_validation,
    resolve_feature_names,
)
from separa.report.tables import (
    MAX_UNRANKED_CLASSES,
    TextTable,
    build_class_table,
    build_misclassified_table,
    build_ranking_table,
    format_interval_name,
)
from separa.selection.base import SELECTION_REASONS
from separa.selection.multivariate import MULTIVARIATE_SEARCHES
from separa.workflow.evaluation.comparison import Comparison
from separa.workflow.evaluation.results import Evaluation
from separa.workflow.evaluation.selection_accuracy import SelectionAccuracy
from separa.workflow.group_inference import is_image_sequence

_MAX_TABLE_ROWS, _MAX_GALLERY_IMAGES = 200, 48


def evaluation_report(
    path: str | os.PathLike[str],
    evaluation: Evaluation,
    X: Any,
    y: ArrayLike,
    *,
    groups: ArrayLike | None = None,
    features: Any = None,
    X_test: Any = None,
    row_names: Sequence[Any] | None = None,
    title: str | None = None,
    notes: Sequence[str] = (),
) -> None:
    """Write an HTML report with the metrics of an evaluation and plots of its data.

    The file is self-contained: it loads nothing from the network and runs no script.

    Parameters
    ----------
    path : str or path-like
        The output file, with the suffix ``.html``.
    evaluation : Evaluation
        The result of ``separa.evaluate``.
    X : array-like of shape (n_samples, n_features), or sequence of images
        The samples that the result was computed from.
    y : array-like of shape (n_samples,)
        Their class labels.
    groups : array-like of shape (n_samples,), optional
        Their group ids.
    features : transformer, optional
        Converts X to the features to plot, such as ``HuMoments()``. By default the columns of a
        table, or the pixels of an image.
    X_test : array-like or sequence of images, optional
        The separate test set, if there was one. Its misclassified images are shown.
    row_names : sequence of shape (n_test_samples,), optional
        The names of the tested samples. By default the image paths, the index of a data frame, or
        the zero-based row indices.
    title : str, optional
        The name of the data set, for the heading.
    notes : sequence of str, optional
        Notes to show before those of the result.

    See Also
    --------
    comparison_report : The report of ``separa.compare``.
    selection_report : The report of a fitted selector.

    Examples
    --------
    >>> import tempfile
    >>> from sklearn.datasets import load_iris
    >>> import separa
    >>> X, y = load_iris(return_X_y=True)
    >>> from separa.report.pages import evaluation_report
    >>> evaluation = separa.evaluate(separa.GaussianClassifier(), X, y)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     evaluation_report(f"{directory}/iris.html", evaluation, X, y, title="Iris")
    """
    write_page(
        path,
        "Evaluation",
        title,
        metrics=_format_headline_metrics(evaluation),
        summary=evaluation.summary(),
        notes=list(dict.fromkeys([*notes, *evaluation.notes])),
        sections={
            "Data": _build_data_cards(X, y, groups, features),
            "Results": _build_result_cards(evaluation, X, X_test, row_names),
        },
    )


def comparison_report(
    path: str | os.PathLike[str],
    comparison: Comparison,
    X: Any,
    y: ArrayLike,
    *,
    groups: ArrayLike | None = None,
    features: Any = None,
    X_test: Any = None,
    row_names: Sequence[Any] | None = None,
    title: str | None = None,
    notes: Sequence[str] = (),
) -> None:
    """Write an HTML report with a ranking of estimators, data plots and the best one's metrics.

    The file is self-contained: it loads nothing from the network and runs no script.

    Parameters
    ----------
    path : str or path-like
        The output file, with the suffix ``.html``.
    comparison : Comparison
        The result of ``separa.compare``.
    X : array-like of shape (n_samples, n_features), or sequence of images
        The samples that the result was computed from.
    y : array-like of shape (n_samples,)
        Their class labels.
    groups : array-like of shape (n_samples,), optional
        Their group ids.
    features : transformer, optional
        Converts X to the features to plot, such as ``HuMoments()``. By default the columns of a
        table, or the pixels of an image.
    X_test : array-like or sequence of images, optional
        The separate test set, if there was one. Its misclassified images are shown.
    row_names : sequence of shape (n_test_samples,), optional
        The names of the tested samples. By default the image paths, the index of a data frame, or
        the zero-based row indices.
    title : str, optional
        The name of the data set, for the heading.
    notes : sequence of str, optional
        Notes to show before those of the result.

    See Also
    --------
    evaluation_report : The report of ``separa.evaluate``.

    Examples
    --------
    >>> import tempfile
    >>> from sklearn.datasets import load_iris
    >>> import separa
    >>> X, y = load_iris(return_X_y=True)
    >>> from separa.report.pages import comparison_report
    >>> models = {"gaussian": separa.GaussianClassifier(), "knn": separa.KNNClassifier(5)}
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     comparison_report(f"{directory}/iris.html", separa.compare(models, X, y), X, y)
    """
    best = comparison[comparison.best]
    best_metric = "Best", best.name, f"of {format_count(len(comparison.table), 'method')}"
    write_page(
        path,
        "Comparison",
        title,
        metrics=[best_metric, *_format_headline_metrics(best)[:3]],
        summary=comparison.summary(),
        notes=list(dict.fromkeys([*notes, *comparison.notes])),
        sections={
            "Methods": _build_comparison_cards(comparison),
            "Data": _build_data_cards(X, y, groups, features),
            f"Results of {best.name}": _build_result_cards(best, X, X_test, row_names),
        },
    )


def selection_report(
    path: str | os.PathLike[str],
    selector: Any,
    X: ArrayLike,
    y: ArrayLike | None = None,
    *,
    groups: ArrayLike | None = None,
    feature_names: ArrayLike | None = None,
    stability: ArrayLike | None = None,
    accuracy: SelectionAccuracy | None = None,
    title: str | None = None,
    notes: Sequence[str] = (),
) -> None:
    """Write an HTML report with the selected features and the status of the others.

    The file is self-contained: it loads nothing from the network and runs no script.

    Parameters
    ----------
    path : str or path-like
        The output file, with the suffix ``.html``.
    selector : estimator
        A fitted separa selector.
    X : array-like of shape (n_samples, n_features)
        The samples that ``selector`` was fitted to.
    y : array-like of shape (n_samples,), optional
        Their class labels. Without them, the plots of the classes are omitted.
    groups : array-like of shape (n_samples,), optional
        Their group ids.
    feature_names : array-like of shape (n_features,), optional
        The feature names. By default those that ``selector`` was fitted with.
    stability : array-like of shape (n_features,), optional
        The fraction of resamples in which each feature was selected, as returned by
        ``separa.selection.stability.selection_frequencies``.
    accuracy : SelectionAccuracy, optional
        The held-out accuracies of the subset and of all features, as returned by
        ``separa.workflow.evaluation.selection_accuracy.evaluate_selection``.
    title : str, optional
        The name of the data set, for the heading.
    notes : sequence of str, optional
        Notes to show below the summary.

    See Also
    --------
    evaluation_report : The report of ``separa.evaluate``.

    Examples
    --------
    >>> import tempfile
    >>> from sklearn.datasets import load_iris
    >>> import separa
    >>> X, y = load_iris(return_X_y=True)
    >>> from separa.report.pages import selection_report
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     selection_report(f"{directory}/iris.html", separa.FisherSelector(2).fit(X, y), X, y)
    """
    names, selected = resolve_feature_names(selector, feature_names), selector.selected_
    reasons = pd.Series(selector.reasons_).value_counts().drop("kept", errors="ignore")
    summary = [
        f"{type(selector).__name__} kept {len(selected):,} of {format_count(len(names), 'feature')}"
        + (f": {format_quoted_list(names[selected].tolist(), 10)}." if len(selected) else ".")
    ]
    if search := MULTIVARIATE_SEARCHES.get(getattr(selector, "search_", "")):
        summary.append(f"The univariate filter lost signal, so {search.title} chose the features.")
    metrics = [("Kept", f"{len(selected):,}", f"of {len(names):,}")]
    if accuracy:
        labels = "Accuracy, selected features", "Accuracy, all features"
        for label, result in zip(labels, accuracy, strict=True):
            metrics.append(_format_metric(label, result, "accuracy"))
        summary.append(
            f"The accuracies are from {accuracy.selected.protocol}, with the selection repeated in "
            "each split and LDA or k-NN after it. The majority-class baseline is "
            f"{format_percent(accuracy.selected.baseline)}."
        )
    summary.append(
        "The features were selected on these samples, so an accuracy measured on the selected "
        "columns alone is optimistically biased. Evaluate a pipeline that includes the selector."
    )
    metrics += [(key.capitalize(), f"{n:,}", SELECTION_REASONS[key]) for key, n in reasons.items()]
    sections = {"Selection": _build_selection_cards(selector, names, stability)}
    if y is not None and len(selected):
        data = build_overview_data(np.asarray(X)[:, selected], y, groups, None)
        caveat = " The features were selected on all samples, so the separation is optimistic."
        projection_cards, separability_cards = build_structure_cards(data, caveat)
        sections["Classes in the selected features"] = projection_cards + separability_cards
    kind = "Feature selection"
    write_page(path, kind, title, metrics=metrics, summary=summary, notes=notes, sections=sections)


def _format_metric(label: str, result: Evaluation, name: str) -> tuple[str, str, str]:
    """Return ``label``, the value of the metric ``name``, and its confidence interval."""
    interval = format_percent_range(getattr(result, f"{name}_interval"))
    detail = f"{format_interval_name(result.level)} {interval}"
    return label, format_percent(getattr(result, name)), detail


def _format_headline_metrics(result: Evaluation) -> list[tuple[str, str, str]]:
    n_tested = format_count(result.n_rows, result.noun)
    return [
        _format_metric("Accuracy", result, "accuracy"),
        _format_metric("Balanced accuracy", result, "balanced_accuracy"),
        ("Majority-class baseline", format_percent(result.baseline), "accuracy"),
        ("Misclassified", f"{len(result.missed):,}", f"of {n_tested}"),
    ]


def _build_comparison_cards(comparison: Comparison) -> list[Card]:
    caption = "All methods use the same splits. Time is for fitting and prediction in all splits."
    cards = [Card("Ranking", caption, table=build_ranking_table(comparison), is_wide=True)]
    caption = (
        "Confidence intervals of the paired differences, corrected for multiple comparisons. Red "
        "intervals exclude zero: those methods are significantly worse."
    )
    draw = partial(plot_comparison, comparison)
    height = compute_list_plot_height(len(comparison.table))
    cards.append(build_plot_card("Paired differences", caption, draw, height))
    if comparison.parameter is not None:
        caption = "Bands are confidence intervals. Dashed lines are methods without the parameter."
        cards.append(build_plot_card("Parameter sweep", caption, partial(plot_sweep, comparison)))
    return cards


def _build_data_cards(X: Any, y: ArrayLike, groups: ArrayLike | None, features: Any) -> list[Card]:
    try:
        data = build_overview_data(X, y, groups, features)
    except ValueError as error:  # a third-party model may accept other input, such as text
        return [Card("No data plots", f"X could not be converted to numeric features. {error}")]
    projection_cards, separability_cards = build_structure_cards(data)
    return projection_cards + build_ranking_cards(data) + separability_cards


def _build_result_cards(result: Evaluation, X: Any, X_test: Any, row_names: Any) -> list[Card]:
    n_classes = len(result.classes)
    caption = "Correct predictions are blue, and errors are red."
    if len(result.predictions) > result.n_rows:
        caption += " The predictions of all repeats are counted."
    if n_classes > MAX_HEATMAP_CLASSES:
        caption += f" The {MAX_HEATMAP_CLASSES} most confused classes are shown."
    draw = partial(plot_confusion, result)
    cards = [build_plot_card("Confusion matrix", caption, draw, *compute_heatmap_size(n_classes))]
    if len(result.rejection_curve) > 1:
        caption = "The error rate that remains when the least confident predictions are rejected."
        draw = partial(plot_rejection, result)
        cards.append(build_plot_card("Error-reject curve", caption, draw))
    caption = (
        "Recall is the fraction of a class's samples that are classified correctly. Precision is "
        "the fraction of the predictions of a class that are correct. CI is the confidence "
        "interval of the recall."
    )
    if n_classes > MAX_UNRANKED_CLASSES:
        caption += " Classes are sorted by ascending recall."
    if n_classes > _MAX_TABLE_ROWS:
        caption += f" {_MAX_TABLE_ROWS} of {n_classes:,} are shown."
    table = build_class_table(result, _MAX_TABLE_ROWS)
    cards.append(Card("Per-class metrics", caption, table=table, is_wide=True))
    if X_test is None and not result.tested_given_set:
        X_test = X
    return [*cards, _build_misclassified_card(result, X_test, row_names)]


def _build_misclassified_card(result: Evaluation, X_test: Any, row_names: Any) -> Card:
    if not len(result.missed):
        return Card("Misclassified samples", "None: every prediction is correct.")
    if row_names is None:
        is_frame = isinstance(X_test, pd.DataFrame)
        row_names = X_test.index if is_frame else getattr(X_test, "paths", None)
    shows_images = X_test is not None and is_image_sequence(X_test)
    max_rows = _MAX_GALLERY_IMAGES if shows_images else _MAX_TABLE_ROWS
    table = build_misclassified_table(result, row_names, max_rows)
    caption = (
        f"{len(table.rows):,} of {len(result.missed):,}, the most confident errors first. "
        "Check them for label errors."
    )
    if not shows_images:
        return Card("Misclassified samples", caption, table=table)
    images, gallery = validate_images(X_test), []
    for row, (name, true, predicted, *_) in zip(result.missed["row"], table.rows, strict=False):
        uri = encode_data_uri(make_thumbnail(images[row]))
        gallery.append((uri, [name, f"true: {true}", f"predicted: {predicted}"]))
    return Card("Misclassified images", caption, gallery=gallery, is_wide=True)


def _build_selection_cards(
    selector: Any, names: LabelArray, stability: ArrayLike | None
) -> list[Card]:
    caption = "The univariate score of each feature. Selected features are blue."
    draw = partial(plot_ranking, selector, feature_names=names)
    height = compute_list_plot_height(min(len(names), MAX_PLOT_BARS))
    cards = [build_plot_card("Feature ranking", caption, draw, height)]
    if n_steps := len(getattr(selector, "path_values_", ())):
        caption = "From the top, the criterion after each feature was added (+) or removed (−)."
        draw = partial(plot_path, selector, feature_names=names)
        height = compute_list_plot_height(min(n_steps, MAX_PLOT_BARS))
        cards.append(build_plot_card("Selection path", caption, draw, height))
    if len(getattr(selector, "validation_sizes_", ())):
        caption = "These scores chose the subset size, so its score is optimistically biased."
        draw = partial(plot_validation, selector)
        cards.append(build_plot_card("Validation curve", caption, draw))

    indices = {name: j for j, name in enumerate(resolve_feature_names(selector, None))}
    order = selector.explain().index.map(indices).to_numpy()
    shown = order[: max(_MAX_TABLE_ROWS, len(selector.selected_))]
    columns = {
        "Feature": names[shown],
        "Status": [_describe_selection_reason(selector, names, feature) for feature in shown],
        "Score": [f"{score:.4g}" for score in selector.scores_[shown]],
    }
    if stability is not None:
        columns["Selection frequency"] = [f"{value:.0%}" for value in np.asarray(stability)[shown]]
    table = TextTable.from_columns(columns, first_numeric_column=2)
    caption = f"{len(shown):,} of {format_count(len(names), 'feature')}: "
    caption += "the selected ones, then the others by score."
    return [*cards, Card("Feature status", caption, table=table, is_wide=True)]


def _describe_selection_reason(selector: Any, names: LabelArray, feature: int) -> str:
    if (representative := selector.redundant_with_[feature]) >= 0:
        return f"redundant with {names[representative]} ({selector.similarity_[feature]:.2f})"
    return SELECTION_REASONS[selector.reasons_[feature]]
