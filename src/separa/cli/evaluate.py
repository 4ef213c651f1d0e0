"""``separa evaluate``: estimate a classifier's accuracy. ``separa compare`` shares its input."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

lazy import numpy as np

from separa._runtime.progress import track_task
from separa._runtime.text import argsort_naturally, format_percent
from separa.cli.model_options import ModelOptions
from separa.cli.options import (
    DataPathArgument,
    InputOptions,
    JsonOption,
    ReportPathOption,
    create_option,
    print_dataset_notes,
    print_new_note,
)
from separa.cli.output import check_report_output
from separa.cli.terminal import print_status, print_summary, show_json, show_section
from separa.workflow.pipeline_builder import FEATURE_EXTRACTORS, create_estimator
lazy from separa.io.readers.contents import Dataset
lazy from separa.io.readers.dataset import read_test_set
lazy from separa.io.readers.image_dataset import ImageDataset
lazy from separa.io.readers.labels_file import LabelsFile, UnmatchedIdsError
lazy from separa.report.pages import evaluation_report
lazy from separa.report.tables import (
    MAX_UNRANKED_CLASSES,
    build_class_table,
    build_misclassified_table,
)
lazy from separa.workflow.evaluation.cross_validation import evaluate, get_estimator_name
lazy from separa.workflow.evaluation.results import Evaluation

_MAX_CONFUSION_CLASSES, _MAX_TABLE_ROWS = 10, 10

_create_option = partial(create_option, section="Validation")


@dataclass
class ValidationOptions:
    """The split into training and test samples."""

    folds: Annotated[
        int | None, _create_option("Cross-validate in N folds. Default: 5.", metavar="N", min=2)
    ] = None
    holdout: Annotated[
        float | None,
        _create_option("Test on this fraction of rows instead, such as 0.3.", metavar="FRACTION"),
    ] = None
    test: Annotated[
        str | None, _create_option("Train on all of DATA, and test on this set.", metavar="DATA")
    ] = None
    test_labels: Annotated[
        str | None, _create_option("The labels file of --test. Default: --labels.", metavar="FILE")
    ] = None
    repeats: Annotated[int, _create_option("Repeat with N random splits.", metavar="N", min=1)] = 1

    def check_options(self, path: str, options: InputOptions, report: Path | None) -> None:
        """Raise ValueError for conflicting options, or a ``report`` that would replace an input."""
        inputs = options.list_input_paths(path)
        if self.test is not None:
            inputs += replace(options, labels=self.test_labels).list_input_paths(self.test)
        check_report_output(report, *inputs)
        if sum(choice is not None for choice in (self.folds, self.holdout, self.test)) > 1:
            raise ValueError("Give only one of --folds, --holdout and --test.")
        if self.holdout is not None and not 0 < self.holdout < 1:
            raise ValueError(f"--holdout must be in (0, 1), such as 0.3; got {self.holdout:g}.")
        if self.test is not None and self.repeats > 1:
            raise ValueError("--repeats does not apply to --test, which is a fixed split.")
        if self.test_labels is not None and self.test is None:
            raise ValueError("--test-labels gives the labels of --test, which is missing.")

    def read_datasets(self, path: str, options: InputOptions) -> tuple[Dataset, Dataset]:
        """Read the data and the test set, which is the same object if the data is to be split."""
        if self.test is not None:
            return self._read_with_test_set(path, self.test, options)
        data = options.read_data(path)
        if isinstance(data, ImageDataset) and data.test is not None:
            if not (self.folds or self.holdout or self.repeats > 1):
                return data, print_dataset_notes(data.test)
            print_status("Splitting the training images as requested; the test set is not used.")
        return data, data

    def _read_with_test_set(
        self, path: str, test_path: str, options: InputOptions
    ) -> tuple[Dataset, Dataset]:
        """Read both sets. If they share a labels file, together they must use all its ids."""
        labels, test_labels = (
            LabelsFile(Path(name)) if name else None for name in (options.labels, self.test_labels)
        )
        is_shared = labels is not None and test_labels is None
        allow_unused = options.allow_unused_labels or is_shared
        data = options.read_data(path, labels=labels, allow_unused_labels=allow_unused)
        print_status(f"Test set {test_path}:")
        read = partial(read_test_set, test_path, data.schema, **options.get_format_keywords())
        test_labels = test_labels or labels
        test_data: Dataset | None = None
        try:
            test_data = read(labels=test_labels, target=options.target, group=options.group)
        except UnmatchedIdsError as error:
            if not is_shared:
                raise
            with suppress(ValueError):
                test_data = read()  # the test set may contain its own labels
            if test_data is None or not _has_common_class(data, test_data):
                raise ValueError(f"{error} For a separate file, give --test-labels.") from error
        if test_labels and not options.allow_unused_labels:
            test_labels.check_all_ids_used()
        return data, print_dataset_notes(test_data)


class EvaluationInput:
    """The data of an evaluation or a comparison. Without a test set, ``test_data is data``."""

    def __init__(self, path: str, options: InputOptions, validation: ValidationOptions) -> None:
        self.title, self.validation = Path(path).resolve().name, validation
        self.data, self.test_data = validation.read_datasets(path, options)

    def run_validation(self, function: Any, model: Any, **keywords: Any) -> Any:
        """Call ``evaluate`` or ``compare`` with the requested split, and print the notes."""
        data, test = self.data, self.test_data
        result = function(
            model,
            data.X,
            data.y,
            cv=self.validation.folds,
            holdout=self.validation.holdout,
            test=None if test is data else (test.X, test.y, test.groups),
            groups=data.groups,
            repeats=self.validation.repeats,
            **keywords,
        )
        for note in result.notes:
            print_new_note(data, note, style="yellow")
        return result

    def get_row_names(self) -> Any:
        """Return each test image's path, or each test row's number with any id."""
        ids, row_numbers = self.test_data.ids, self.test_data.rows
        if self.test_data.is_images:
            return ids.iloc[:, 0]
        if not ids.shape[1]:
            return row_numbers
        return row_numbers.astype(str).astype(object) + " (" + ids.iloc[:, 0].fillna("") + ")"

    def save_report(self, write_report: Any, path: Path, result: Any, features: str | None) -> None:
        """Write ``result`` to ``path`` with ``evaluation_report`` or ``comparison_report``."""
        with track_task("Rendering the report"):
            write_report(
                path,
                result,
                self.data.X,
                self.data.y,
                groups=self.data.groups,
                features=create_estimator(FEATURE_EXTRACTORS, features) if features else None,
                X_test=self.test_data.X,
                row_names=self.get_row_names(),
                title=self.title,
                notes=self.data.notes,
            )
        print_status(f"Wrote {path}.")


def run_evaluate(
    data: DataPathArgument,
    input_options: InputOptions,
    model_options: ModelOptions,
    validation_options: ValidationOptions,
    report: ReportPathOption = None,
    as_json: JsonOption = False,
) -> None:
    """Estimate the accuracy on new data of the model that fit would train.

    Every step, including the model search, is refitted on each training split.
    """
    validation_options.check_options(data, input_options, report)
    inputs = EvaluationInput(data, input_options, validation_options)
    model = model_options.build_model(inputs.data)
    name = _format_model_name(model)
    result = inputs.run_validation(evaluate, model, name=name, random_state=model_options.seed)
    if as_json:
        show_json(_build_evaluation_json(result, inputs.test_data))
    else:
        _show_evaluation(result, inputs)
    if report is not None:
        inputs.save_report(evaluation_report, report, result, model_options.features)


def _has_common_class(data: Dataset, test: Dataset) -> bool:
    return data.y is not None and test.y is not None and not set(data.y).isdisjoint(test.y)


def _format_model_name(pipeline: Any) -> str:
    """Join the names of the pipeline's methods, except encoding and scaling."""
    estimators = []
    for name, step in pipeline.steps:
        if hasattr(step, "selector") or hasattr(step, "editor"):
            inner = step.get_params(deep=False)
            estimators += [inner[k] for k in ("selector", "editor", "classifier") if k in inner]
        elif name not in ("encode", "scale"):
            estimators.append(step)
    return " + ".join(map(get_estimator_name, estimators))


def _build_evaluation_json(result: Evaluation, test_data: Dataset) -> dict[str, Any]:
    """Return ``result.to_dict()``, with the row number and ids of each misclassified sample."""
    document, indices = result.to_dict(), result.missed["row"].to_numpy()
    names, ids = test_data.ids.columns.tolist(), test_data.ids.iloc[indices].to_numpy().tolist()
    row_numbers = test_data.rows[indices].tolist()
    for record, row_number, values in zip(document["missed"], row_numbers, ids, strict=True):
        record.update(row=row_number, ids=dict(zip(names, values, strict=True)))
    return document


def _show_evaluation(result: Evaluation, inputs: EvaluationInput) -> None:
    print_summary(result.summary())
    table, title = build_class_table(result, _MAX_TABLE_ROWS), "Results by class"
    if (n_classes := len(result.classes)) > MAX_UNRANKED_CLASSES:
        title = f"The {_MAX_TABLE_ROWS} least accurate of {n_classes:,} classes"
    show_section(title, table.headers, table.rows)
    if n_errors := len(result.missed):
        _show_confusion_matrix(result)
        _show_rejection_curve(result)
        table = build_misclassified_table(result, inputs.get_row_names(), _MAX_TABLE_ROWS)
        title = f"Misclassified: {len(table.rows)} of {n_errors:,}, the most confident first"
        show_section(title, table.headers, table.rows)


def _show_confusion_matrix(result: Evaluation) -> None:
    order = argsort_naturally(result.classes.tolist())
    classes, counts = result.classes[order].tolist(), result.confusion[np.ix_(order, order)]
    if len(classes) <= _MAX_CONFUSION_CLASSES:
        headers = ["True \\ predicted", *classes]
        if result.rejected:
            counts, headers = np.c_[counts, result.rejections[order]], [*headers, "(rejected)"]
        rows = [[label, *row] for label, row in zip(classes, counts, strict=True)]
        show_section("Confusion matrix", headers, rows)
        return
    pairs = [(i, j) for i, j in np.argwhere(counts) if i != j]
    pairs.sort(key=lambda pair: -counts[pair])
    if rows := [[classes[i], classes[j], counts[i, j]] for i, j in pairs[:_MAX_TABLE_ROWS]]:
        show_section("Most frequent confusions", ["True", "Predicted", "Rows"], rows)


def _show_rejection_curve(result: Evaluation) -> None:
    curve = result.rejection_curve
    indices = sorted(set(curve["rejected"].searchsorted([0, 0.05, 0.1, 0.25])) - {len(curve)})
    rows = []
    for threshold, rejected, error in curve.iloc[indices].to_numpy():
        n_digits = 12 if 0.9995 <= threshold < 1 else 4  # so that it does not round to 1
        rows.append([f"{threshold:.{n_digits}g}", format_percent(rejected), format_percent(error)])
    if len(rows) > 1:
        headers = ["Confidence threshold", "Rejected", "Error rate of accepted"]
        show_section("Error-reject trade-off", headers, rows)
