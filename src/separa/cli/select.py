"""``separa select``: feature selection, with the reason why each other feature was dropped."""

import os
import shlex
from collections import Counter
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Annotated, Any
lazy import subprocess

import typer
lazy import numpy as np
lazy import pandas as pd

from separa._runtime.text import format_list, format_percent, format_percent_range
from separa.cli.model_options import PreprocessingOptions, SelectorName, split_setting
from separa.cli.options import (
    DataPathArgument,
    InputOptions,
    JsonOption,
    ReportPathOption,
    create_option,
    print_new_note,
)
from separa.cli.output import (
    check_report_output,
    check_text_output,
    prepend_id_columns,
    print_written_paths,
    write_csv,
)
from separa.cli.terminal import print_result, print_status, show_json, show_section
from separa.workflow.pipeline_builder import build_selection_pipeline, resolve_parameter
lazy from separa.io.readers.contents import Dataset
lazy from separa.report.pages import selection_report
lazy from separa.selection.base import SELECTION_REASONS
lazy from separa.selection.multivariate import MULTIVARIATE_SEARCHES
lazy from separa.selection.stability import selection_frequencies
lazy from separa.workflow.evaluation.selection_accuracy import SelectionAccuracy, evaluate_selection
lazy from separa.workflow.fitting import (
    fit_selection_pipeline,
    has_significant_signal,
    resolve_fit_groups,
)

# Repeating these in every fold could take an hour.
_OPTIMAL_SEARCH_METHODS = ("branch-and-bound", "exhaustive")
_MAX_TABLE_ROWS = 15

_create_option = partial(create_option, section="Selection")


@dataclass
class SelectionOptions(PreprocessingOptions):
    """A feature selector, and the preprocessing before it."""

    method: Annotated[
        SelectorName | None,
        _create_option(
            "Default: layered, but forward with --criterion, --include or --exclude.",
            "--method",
            "--select",
        ),
    ] = None
    n_features: Annotated[
        int | None,
        _create_option("Keep N. Default: automatic.", "-n", "--n-features", metavar="N", min=1),
    ] = None
    max_features: Annotated[int | None, _create_option("Keep at most N.", metavar="N", min=1)] = (
        None
    )
    criterion: Annotated[
        str | None,
        _create_option(
            "The search criterion, such as j2 (default), j5, bhattacharyya or knn.", metavar="NAME"
        ),
    ] = None
    include: Annotated[
        list[str] | None, _create_option("A search must keep it. Repeatable.", metavar="FEATURE")
    ] = None
    exclude: Annotated[
        list[str] | None, _create_option("A search must drop it. Repeatable.", metavar="FEATURE")
    ] = None

    @property
    def method_name(self) -> str:
        """``method``, or its default."""
        is_search = self.criterion or self.include or self.exclude
        return self.method or ("forward" if is_search else "layered")

    def get_selector_parameters(self) -> dict[str, Any]:
        """Return the given options that are parameters of the selector."""
        names = "n_features", "criterion", "include", "exclude"
        return {name: value for name in names if (value := getattr(self, name))}

    def build_pipeline(self, data: Dataset) -> Any:
        """Build the unfitted pipeline for ``data``, which ends in the selector."""
        if self.n_features and self.max_features:
            raise ValueError("Give --n-features or --max-features, not both.")
        spec = self.create_spec(data, select=self.method_name)
        return build_selection_pipeline(spec, data.X, **self.get_selector_parameters())

    def format_evaluate_options(self, pipeline: Any) -> list[str]:
        """Return the options with which fit and evaluate build the selector of ``pipeline``."""
        options = ["--select", self.method_name]
        if self.max_features:
            options += ["--max-features", str(self.max_features)]
        for name in self.get_selector_parameters():
            options += ["--set", f"select.{name}={getattr(pipeline[-1], name)}"]
        # Without a step prefix, a name could also match a parameter of the classifier.
        for key, text in map(split_setting, self.settings or ()):
            step, name = resolve_parameter(pipeline.named_steps, key)
            options += ["--set", f"{step}.{name}={text}"]
        return options


def run_select(
    context: typer.Context,
    path: DataPathArgument,
    input_options: InputOptions,
    options: SelectionOptions,
    output: Annotated[
        Path | None,
        create_option("Write a table of the selected columns.", "-o", "--output", metavar="CSV"),
    ] = None,
    stability: Annotated[
        bool, create_option("Show each feature's selection frequency in resamples.", "--stability")
    ] = False,
    resamples: Annotated[
        int, create_option("The number of resamples for --stability.", metavar="N", min=2)
    ] = 20,
    accuracy: Annotated[
        bool | None,
        create_option(
            "Cross-validate the selection against all features, which repeats it five times. "
            "Default: yes, but not for branch-and-bound and exhaustive."
        ),
    ] = None,
    show_all: Annotated[bool, create_option("List every dropped feature.", "--all")] = False,
    report: ReportPathOption = None,
    as_json: JsonOption = False,
) -> None:
    """Select the features that separate the classes, and explain why the others were dropped."""
    inputs, method = input_options.list_input_paths(path), options.method_name
    check_text_output(output, *inputs)
    check_report_output(report, *inputs)
    if output and report and output.resolve() == report.resolve():
        raise ValueError("--output and --report name the same file.")
    if str(output) == "-" and as_json:
        raise ValueError("The table and the JSON cannot share standard output. Give -o a file.")
    is_supervised = method not in ("redundancy", "pca")
    data = input_options.read_data(path, require_labels=is_supervised)
    pipeline, y = options.build_pipeline(data), data.y
    groups = resolve_fit_groups(data.X, y, data.groups, partial(print_new_note, data))
    features, selector = fit_selection_pipeline(pipeline, data.X, y, groups), pipeline[-1]

    estimate = frequencies = None
    if y is not None and (method not in _OPTIMAL_SEARCH_METHODS if accuracy is None else accuracy):
        try:
            estimate = evaluate_selection(selector, features, y, groups, options.seed)
        except ValueError as error:  # the selection is valid even if a fold is too small for it
            print_status(f"The accuracy could not be estimated. {error}", style="yellow")
    if is_supervised and not has_significant_signal(features, y, groups, estimate):
        print_status("No feature separates the classes significantly; the selection may be noise.")
    if stability:
        frequencies = selection_frequencies(
            selector, features, y, groups, n_resamples=resamples, random_state=options.seed
        )

    if output:
        write_csv(output, [_build_reduced_table(data, features.columns, pipeline)])
    if report:
        selection_report(
            report,
            selector,
            features,
            y,
            groups=groups,
            stability=frequencies,
            accuracy=estimate,
            title=Path(path).name,
            notes=data.notes,
        )
    result = {"method": method} | _describe_selection(selector, frequencies)
    if estimate:
        result["accuracy"] = _describe_accuracy(estimate)
    if as_json:
        show_json(result)
    elif str(output) != "-":
        _show_selection(result, show_all)
    print_written_paths(output, report)
    if is_supervised:
        command = _format_evaluate_command(context, path, options.format_evaluate_options(pipeline))
        print_status(f"To test a full model on this selection: {command}")
        if output:
            print_status(
                "An accuracy on the reduced table would be optimistically biased, because its "
                "columns were selected on the same rows."
            )


def _format_evaluate_command(context: typer.Context, path: str, selector_options: list[str]) -> str:
    """Quote, for this platform's shell, an evaluate command with the same input and selector."""
    names = {field.name for cls in (InputOptions, PreprocessingOptions) for field in fields(cls)}
    names.remove("settings")  # selector_options has them, with step prefixes
    arguments = ["separa", "evaluate", f"./{path}" if path[:1] == "-" and path != "-" else path]
    for parameter in context.command.params:
        value = context.params.get(str(parameter.name))
        if parameter.name not in names or value is None or value == parameter.default:
            continue
        flag = max(parameter.opts, key=len)
        if isinstance(value, bool):
            arguments.append(flag if value else parameter.secondary_opts[0])
        else:
            for item in value if parameter.multiple else [value]:
                arguments += [flag, str(item)]
    arguments += selector_options
    return subprocess.list2cmdline(arguments) if os.name == "nt" else shlex.join(arguments)


def _build_reduced_table(data: Dataset, feature_names: pd.Index, pipeline: Any) -> pd.DataFrame:
    """Join the ids and groups, the selected columns without encoding, and the labels."""
    encoder, is_selected = pipeline[0], pipeline[-1].get_support()
    if not is_selected.any():
        raise ValueError(
            "No feature separates the classes, so there is no table to write. "
            "For the N best regardless, give --method fisher --n-features N."
        )
    if isinstance(data.X, pd.DataFrame):
        table = data.X.iloc[:, np.unique(encoder.sources_[is_selected])]
    else:
        values = encoder.transform(data.X)[:, is_selected]
        table = pd.DataFrame(values, columns=feature_names[is_selected])
    ids = data.ids
    if data.groups is not None and len(set(data.groups)) < len(data.groups):
        names = data.schema.group if data.schema else []
        ids = ids.assign(**{names[0] if names else "group": data.groups})
    if data.y is not None:
        target = (data.schema and data.schema.target) or "class"
        table = pd.concat([table, pd.Series(data.y, table.index, name=target)], axis=1)
    return prepend_id_columns(ids, table)


def _describe_selection(selector: Any, frequencies: Any) -> dict[str, Any]:
    """Return the JSON values of a fitted selector, with any selection frequencies."""
    table, names = selector.explain(), selector.feature_names_in_
    if frequencies is not None:
        table["stability"] = pd.Series(frequencies, names)
    result = {
        "selected": names[selector.selected_].tolist(),
        "score_name": selector.score_name,
        "features": table.reset_index().to_dict("records"),
    }
    if search := getattr(selector, "search_", None):
        result["search"] = search
    if hasattr(selector, "path_values_"):
        result["criterion_value"] = selector.criterion_value_
        result["n_evaluations"] = selector.n_evaluations_
        result["path"] = selector.path_.to_dict("records")
    if len(getattr(selector, "validation_sizes_", ())) > 1:
        curve = zip(selector.validation_sizes_, selector.validation_scores_, strict=True)
        result["validation"] = [{"n_features": size, "accuracy": score} for size, score in curve]
    if hasattr(selector, "components_"):
        components = zip(selector.eigenvalues_, selector.key_features(), strict=True)
        result["components"] = [{"eigenvalue": v, "features": list(f)} for v, f in components]
    return result


def _describe_accuracy(accuracy: SelectionAccuracy) -> dict[str, Any]:
    """Return the held-out accuracies of the subset and of all features, as JSON values."""
    keys = "accuracy", "accuracy_interval", "balanced_accuracy", "balanced_accuracy_interval"
    result = {"protocol": accuracy.selected.protocol, "baseline": accuracy.selected.baseline}
    return result | {
        name: {key: getattr(evaluation, key) for key in keys}
        for name, evaluation in accuracy._asdict().items()
    }


def _show_selection(result: dict[str, Any], show_all: bool) -> None:
    """Print the JSON values as text. Long tables are truncated unless ``show_all``."""
    features, n_kept = result["features"], len(result["selected"])
    max_rows = None if show_all else _MAX_TABLE_ROWS
    print_result(f"Kept {n_kept:,} of {len(features):,} features ({result['method']})", "bold")
    if "accuracy" in result:
        _show_accuracy(result["accuracy"])
    if search := MULTIVARIATE_SEARCHES.get(result.get("search", "")):
        print_result(f"The univariate filter lost signal, so {search.title} chose the features.")
    print_result(f"Univariate score: {result['score_name']}.")
    if result["method"] in ("fisher", "fcbf"):
        print_result("To find feature interactions, give --criterion knn instead.")
    if "validation" in result:
        max_count = result["validation"][-1]["n_features"]
        print_result(f"Cross-validation chose the feature count, from at most {max_count:,}.")
    if n_kept:
        _show_features("Kept", features[:n_kept])

    if path := result.get("path"):
        steps = path if show_all else path[-max(n_kept, _MAX_TABLE_ROWS) :]
        title = "Search path"
        if len(steps) < len(path):
            title += f": the last {len(steps)} steps"
        keys = "step", "action", "feature", "n_features"
        rows = [[*map(step.get, keys), f"{step['value']:.6g}"] for step in steps]
        show_section(title, ["step", "action", "feature", "features", "criterion"], rows)
        value, n_evaluations = result["criterion_value"], result["n_evaluations"]
        print_result(f"Criterion value {value:.6g}, after {n_evaluations:,} evaluations.")
    if components := result.get("components"):
        rows = [
            [number, f"{component['eigenvalue']:.4g}", format_list(component["features"])]
            for number, component in enumerate(components[:max_rows], 1)
        ]
        show_section("Leading components", ["component", "eigenvalue", "key features"], rows)
    if dropped := features[n_kept:]:
        counts = Counter(feature["reason"] for feature in dropped).most_common()
        title = "Dropped: " + ", ".join(f"{count:,} {reason}" for reason, count in counts)
        shown = sorted(dropped, key=lambda feature: -feature.get("stability", 0))[:max_rows]
        _show_features(title, shown, with_reasons=True)
        if len(shown) < len(dropped):
            print_result(f"and {len(dropped) - len(shown):,} more; --all lists them.")


def _show_accuracy(accuracy: dict[str, Any]) -> None:
    for key, label in (("selected", "the selected features"), ("all_features", "all features")):
        print_result(
            f"Accuracy with {label}: {format_percent(accuracy[key]['accuracy'])} "
            f"(95% CI {format_percent_range(accuracy[key]['accuracy_interval'])})"
        )
    print_result(
        f"By {accuracy['protocol']}, with the selection repeated in each split and LDA or k-NN "
        f"after it. The majority-class baseline is {format_percent(accuracy['baseline'])}."
    )


def _show_features(title: str, features: list[dict[str, Any]], with_reasons: bool = False) -> None:
    columns = {
        "feature": [feature["feature"] for feature in features],
        "score": [f"{feature['score']:.4g}" for feature in features],
    }
    if "stability" in features[0]:
        columns["selection frequency"] = [f"{feature['stability']:.0%}" for feature in features]
    if with_reasons:
        columns["reason"] = [_format_drop_reason(feature) for feature in features]
    show_section(title, list(columns), zip(*columns.values(), strict=True))


def _format_drop_reason(feature: dict[str, Any]) -> str:
    if (reason := feature["reason"]) != "redundant":
        return f"{reason}: {SELECTION_REASONS[reason]}"
    return f"redundant with {feature['redundant_with']} (similarity {feature['similarity']:.2f})"
