"""``separa info``: describe a model file."""

from dataclasses import replace
from pathlib import Path
from typing import Any

lazy from rich.filesize import decimal

from separa._runtime.text import format_count, format_list
from separa.cli.options import JsonOption, ModelPathArgument
from separa.cli.terminal import print_result, show_json, show_table
lazy from separa.io.model_file.persistence import SavedModel, read_model
lazy from separa.io.model_file.serialization import IMAGE_KINDS
lazy from separa.io.readers.schema import Schema
lazy from separa.workflow.prediction import flatten_steps, get_encoder

# The JSON key of each fitted attribute that is shown. No training accuracy is among them.
_FITTED_VALUE_KEYS = {
    "size_": "size",
    "n_components_": "n_components",
    "n_neighbors_": "n_neighbors",
    "bandwidth_": "bandwidth",
    "sigma_": "sigma",
    "shrinkage_": "shrinkage",
    "scaling_": "scaling",
    "window_": "window",
}
_FITTED_COUNT_KEYS = {
    "centers_": "n_centers",
    "selected_": "n_features",
    "outputs_": "n_features",
    "sample_indices_": "samples_kept",
}


def run_info(model: ModelPathArgument, as_json: JsonOption = False) -> None:
    """Show a model's steps, its classes and its required columns."""
    show_model(read_model(model), model, as_json, max_names=100)


def show_model(saved: SavedModel, path: Path, as_json: bool, max_names: int = 10) -> None:
    """Print a description of ``saved``, whose file is ``path``."""
    summary = {"model": str(path), "bytes": path.stat().st_size, **_describe_model(saved)}
    if as_json:
        show_json(summary)
        return
    print_result(f"{path} ({decimal(summary['bytes'])})", style="bold")
    if sizes := summary["class_sizes"]:
        classes = format_list([f"{name} ({size:,})" for name, size in sizes.items()], max_names)
        print_result(f"Trained on {sum(sizes.values()):,} samples: {classes}")
    elif summary["classes"]:
        print_result(f"Classes: {format_list(summary['classes'], max_names)}")
    if (columns := summary["columns"]) is None:
        print_result("Input: images")
    else:
        names = format_list(columns, max_names)
        print_result(f"Requires {format_count(len(columns), 'column')}: {names}")
    print_result()
    rows = [(step["name"], step["method"], format_step_settings(step)) for step in summary["steps"]]
    show_table(("step", "method", "settings"), rows)
    if summary["explanation"]:
        print_result()
    for line in summary["explanation"]:
        print_result(line)


def get_required_schema(saved: SavedModel) -> Schema | None:
    """Return the columns that the model requires, or None if it takes images."""
    first = flatten_steps(saved.model)[0][1]
    if type(first).__name__ in IMAGE_KINDS:
        return None
    schema = saved.schema or Schema.from_model(first)
    encoder = get_encoder(first)
    if not (hasattr(encoder, "dropped_") and hasattr(encoder, "feature_names_in_")):
        return schema
    unused = set(encoder.feature_names_in_[encoder.dropped_])
    return replace(
        schema,
        features=[name for name in schema.features if name not in unused],
        categorical=[name for name in schema.categorical if name not in unused],
    )


def _describe_model(saved: SavedModel) -> dict[str, Any]:
    schema, steps = get_required_schema(saved), flatten_steps(saved.model)
    last = steps[-1][1]
    return {
        "input": "table" if schema else "images",
        "target": schema and schema.target,
        "columns": schema and schema.features,
        "classes": last.classes_.tolist() if hasattr(last, "classes_") else [],
        "class_sizes": saved.class_sizes,
        "steps": [part for name, step in steps for part in _describe_substeps(name, step)],
        "explanation": getattr(last, "summary_", "").splitlines(),
    }


def _describe_substeps(name: str, step: Any) -> list[dict[str, Any]]:
    """Describe a step, or the two steps that SelectedColumns or EditedClassifier wraps."""
    outer = describe_step(name, step)
    if outer["method"] == "SelectedColumns":
        selector = describe_step("select", step.selector) | {"learned": outer["learned"]}
        return [describe_step(name, step.encoder_), selector]
    if outer["method"] == "EditedClassifier":
        classifier = describe_step(name, step.classifier_)
        for key, value in outer["parameters"].items():
            if key not in ("editor", "classifier"):
                classifier["parameters"][key] = value
        return [describe_step("edit", step.editor) | {"learned": outer["learned"]}, classifier]
    return [outer]


def describe_step(name: str, step: Any) -> dict[str, Any]:
    """Return a step's class name, its non-default parameters and its main fitted values."""
    defaults = type(step)().get_params(deep=False)
    parameters = {
        key: value
        for key, value in step.get_params(deep=False).items()
        if repr(value) != repr(defaults[key])
    }
    learned = {
        key: len(value) if attribute in _FITTED_COUNT_KEYS else value
        for attribute, key in (_FITTED_COUNT_KEYS | _FITTED_VALUE_KEYS).items()
        if (value := getattr(step, attribute, None)) is not None
    }
    method = type(step).__name__
    return {"name": name, "method": method, "parameters": parameters, "learned": learned}


def format_step_settings(step: dict[str, Any]) -> str:
    """Format the parameters and fitted values in a result of `describe_step`."""
    settings = step["parameters"] | step["learned"]
    return ", ".join(f"{name}={_format_setting_value(value)}" for name, value in settings.items())


def _format_setting_value(value: Any) -> str:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list):
        return f"[{format_list([_format_setting_value(item) for item in value], 4)}]"
    return f"{value:.4g}" if isinstance(value, float) else " ".join(str(value).split())
