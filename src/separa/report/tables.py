"""Text tables of results, shared by the HTML report and the terminal output."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from separa._runtime.text import argsort_naturally, format_percent, format_percent_range
from separa.workflow.evaluation.comparison import Comparison
from separa.workflow.evaluation.results import Evaluation

MAX_UNRANKED_CLASSES = 16


@dataclass(frozen=True)
class TextTable:
    """A table of text. The columns from ``first_numeric_column`` on are numeric."""

    headers: Sequence[Any]
    rows: Sequence[Sequence[Any]]
    first_numeric_column: int = 1

    @classmethod
    def from_columns(cls, columns: dict[str, Any], first_numeric_column: int) -> TextTable:
        """Build a table from a mapping of header to column values."""
        return cls(list(columns), list(zip(*columns.values(), strict=True)), first_numeric_column)


def format_interval_name(level: float) -> str:
    """Format the name of a confidence interval, such as "95% CI"."""
    return f"{100 * level:g}% CI"


def get_prediction_label(predicted: Any) -> Any:
    """Return the predicted class, or "(rejected)" for None."""
    return "(rejected)" if predicted is None else predicted


def build_class_table(evaluation: Evaluation, max_rows: int) -> TextTable:
    """Tabulate per-class metrics; above 16 classes, the ``max_rows`` of lowest recall."""
    classes = evaluation.per_class.iloc[argsort_naturally(evaluation.classes.tolist())]
    if len(classes) > MAX_UNRANKED_CLASSES:
        classes = classes.sort_values(["recall", "precision"], kind="stable").head(max_rows)
    rows = [
        [
            row.Index,
            f"{row.rows:,}",
            format_percent(row.recall),
            format_percent_range((row.recall_low, row.recall_high)) if row.rows else "–",
            format_percent(row.precision),
            format_percent(row.f1),
        ]
        for row in classes.itertuples()
    ]
    interval_header = format_interval_name(evaluation.level)
    return TextTable(["Class", "Support", "Recall", interval_header, "Precision", "F1"], rows)


def build_misclassified_table(
    evaluation: Evaluation, row_names: Sequence[Any] | None, max_rows: int
) -> TextTable:
    """Tabulate the first ``max_rows`` misclassified samples, by name or else by index."""
    errors = evaluation.missed.head(max_rows)
    names = None if row_names is None else np.asarray(row_names, dtype=object)
    columns = {
        "Row": errors["row"] if names is None else names[errors["row"]],
        "True": errors["true"],
        "Predicted": map(get_prediction_label, errors["predicted"]),
    }
    if errors["confidence"].notna().any():
        columns["Confidence"] = (f"{value:.2f}" for value in errors["confidence"])
    if (errors["times"] > 1).any():
        columns["Error count"] = errors["times"]
    return TextTable.from_columns(columns, first_numeric_column=3)


def build_ranking_table(comparison: Comparison) -> TextTable:
    """Tabulate the estimators of a comparison by descending score."""
    scoring, rows = comparison.scoring, []
    other = "balanced_accuracy" if scoring == "accuracy" else "accuracy"
    for name, row in comparison.table.iterrows():
        points, low, high = 100 * row[["difference", "difference_low", "difference_high"]]
        cells = [
            name,
            format_percent(row[scoring]),
            format_percent_range((row[f"{scoring}_low"], row[f"{scoring}_high"])),
            format_percent(row[other]),
            "–" if name == comparison.best else f"{points:+z.1f} ({low:+z.1f} to {high:+z.1f})",
            f"{row.fit_seconds + row.predict_seconds:,.2f} s",
        ]
        rows.append(cells)
    titles = {"accuracy": "Accuracy", "balanced_accuracy": "Balanced"}
    score_headers = titles[scoring], format_interval_name(comparison.level), titles[other]
    return TextTable(["Method", *score_headers, "Difference (points)", "Time"], rows)
