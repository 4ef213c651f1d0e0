"""``separa compare``: evaluate several methods on the same splits."""

import re
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Literal

lazy from sklearn.utils import all_estimators

from separa._runtime.text import format_suggestion
from separa.cli.evaluate import EvaluationInput, ValidationOptions
from separa.cli.model_options import ModelOptions, parse_setting_value, split_setting
from separa.cli.options import (
    DataPathArgument,
    InputOptions,
    JsonOption,
    ReportPathOption,
    create_option,
)
from separa.cli.terminal import print_result, print_status, print_summary, show_json, show_table
from separa.workflow import pipeline_builder
lazy from separa.io.readers.contents import Dataset
lazy from separa.report.pages import comparison_report
lazy from separa.report.tables import build_ranking_table
lazy from separa.workflow.evaluation.comparison import compare
lazy from separa.workflow.evaluation.sweep import expand_sweep

_DEFAULT_METHODS = "auto, knn, lda+knn, sulpp+knn, nearest-mean, gaussian, parzen, rbf"
_MAX_SWEEP_VALUES = 1000
_SWEEP_RANGE_PATTERN = re.compile(r"(\d+)\.\.(\d+)(?:\.\.([1-9]\d*))?")

# The first match counts, so "pca" is the projection and not the selector.
_METHODS_BY_STEP = {
    "classifier": pipeline_builder.CLASSIFIERS,
    "project": pipeline_builder.PROJECTIONS,
    "select": pipeline_builder.SELECTORS,
    "edit": pipeline_builder.EDITORS,
}
# Options that apply to some methods only. --sweep accepts their names, and max-features.
_METHOD_SPECIFIC_OPTIONS = ("neighbors", "components", "metric")


def run_compare(
    data: DataPathArgument,
    input_options: InputOptions,
    model_options: ModelOptions,
    validation_options: ValidationOptions,
    methods: Annotated[
        list[str] | None,
        create_option(
            "A classifier after any selector, projection and editor, as in fisher+lda+knn; or a "
            f"scikit-learn class name, as in SVC. Repeatable. Default: {_DEFAULT_METHODS}.",
            "-m",
            "--method",
            metavar="STEP+STEP",
        ),
    ] = None,
    sweep: Annotated[
        str | None,
        create_option(
            "Evaluate each value of one parameter, as in k=1,3,5 or project.n_neighbors=5..40..5.",
            metavar="NAME=VALUES",
        ),
    ] = None,
    scoring: Annotated[
        Literal["accuracy", "balanced"], create_option("The metric to rank by.")
    ] = "accuracy",
    report: ReportPathOption = None,
    as_json: JsonOption = False,
) -> None:
    """Evaluate several methods on the same splits, and test which differences are significant."""
    validation_options.check_options(data, input_options, report)
    inputs = EvaluationInput(data, input_options, validation_options)
    candidates = _build_candidates(methods or [], model_options, inputs.data)
    swept: dict[str, tuple[str, Any]] = {}
    parameter = None
    if sweep is not None:
        parameter, texts = _parse_sweep(sweep)
        is_default = not methods and not model_options.classifier
        candidates, swept = _sweep_candidates(candidates, parameter, texts, inputs.data, is_default)
    models = {name: candidate.build_model(inputs.data) for name, candidate in candidates.items()}
    metric = "balanced_accuracy" if scoring == "balanced" else scoring
    result = inputs.run_validation(compare, models, scoring=metric, random_state=model_options.seed)
    result.parameter, result.swept = parameter, swept
    if as_json:
        show_json(result.to_dict())
    else:
        table = build_ranking_table(result)
        show_table(table.headers, table.rows)
        print_result()
        print_summary(result.summary())
    if report is not None:
        inputs.save_report(comparison_report, report, result, model_options.features)


@dataclass(frozen=True)
class Candidate:
    """The options of one method. ``sklearn_class`` replaces their classifier if it is set."""

    options: ModelOptions
    sklearn_class: type | None = None

    def add_setting(self, key: str, text: str) -> Candidate:
        """Return a copy in which the option or parameter ``key`` has the value ``text``."""
        option = "neighbors" if key == "k" else key.replace("-", "_")
        if option in (*_METHOD_SPECIFIC_OPTIONS, "max_features"):
            if option != "metric" and not (text.isdecimal() and int(text)):
                raise ValueError(f"{key} must be an integer of at least 1; got {text!r}.")
            change = {option: parse_setting_value(text)}
        else:
            change = {"settings": [*(self.options.settings or []), f"{key}={text}"]}
        return replace(self, options=replace(self.options, **change))

    def build_model(self, data: Dataset) -> Any:
        """Build the unfitted pipeline for ``data``."""
        options = self.options
        if self.sklearn_class is None:
            return options.build_model(data)
        if options.neighbors or options.metric:
            raise ValueError(f"Give {self.sklearn_class.__name__} its parameters with --set.")
        if options.edit or options.has_decision_rule():
            raise ValueError("Editing, priors, costs and rejection are for separa's classifiers.")
        return options.build_model(data, classifier=self.sklearn_class)


def _build_candidates(
    methods: list[str], options: ModelOptions, data: Dataset
) -> dict[str, Candidate]:
    """Return the candidates by name, each with the method-specific options that apply to it."""
    settings = [(k, str(value)) for k in _METHOD_SPECIFIC_OPTIONS if (value := getattr(options, k))]
    settings += map(split_setting, options.settings or [])
    options = replace(options, settings=None, neighbors=None, components=None, metric=None)
    if data.is_images and not options.features:
        options.create_spec(data)  # prints the note on the default features, once
        options = replace(options, features="pixels")

    names = [name.strip() for joined in methods for name in joined.split(",")]
    if not names and not options.classifier:
        names = [n for n in _DEFAULT_METHODS.split(", ") if not (options.project and "+" in n)]
    candidates = {name: _parse_candidate(name, options) for name in names}
    candidates = candidates or {str(options.classifier): Candidate(options)}
    for key, text in settings:
        for name in _find_candidates_with_parameter(candidates, key, text, data):
            candidates[name] = candidates[name].add_setting(key, text)
    return candidates


def _sweep_candidates(
    candidates: dict[str, Candidate], key: str, texts: list[str], data: Dataset, is_default: bool
) -> tuple[dict[str, Candidate], dict[str, tuple[str, Any]]]:
    """Expand the candidates that have the parameter. Default methods without it are dropped."""
    names = _find_candidates_with_parameter(candidates, key, texts[0], data, quiet=is_default)
    # A tie goes to the earlier candidate, so those without the parameter come first.
    ordered = [name for name in candidates if name not in names and not is_default] + names
    factories = {name: partial(candidates[name].add_setting, key) for name in names}
    expanded, swept = expand_sweep({n: candidates[n] for n in ordered}, key, texts, factories)
    return expanded, {label: (name, parse_setting_value(t)) for label, (name, t) in swept.items()}


def _parse_candidate(name: str, options: ModelOptions) -> Candidate:
    steps: dict[str, Any] = {}
    sklearn_class = None
    for word in map(str.strip, name.split("+")):
        step = next((s for s, methods in _METHODS_BY_STEP.items() if word.lower() in methods), None)
        if step is None:
            sklearn_class, step = _find_sklearn_classifier(word), "classifier"
        if step in steps:
            raise ValueError(f"The method {name!r} has two {step} steps; give at most one of each.")
        steps[step] = word.lower()
    steps.setdefault("project", options.project or "none")
    steps.setdefault("classifier", options.classifier or "knn")
    return Candidate(replace(options, **steps), sklearn_class)


def _find_sklearn_classifier(word: str) -> type:
    classes = dict(all_estimators("classifier"))
    cls = next((cls for name, cls in classes.items() if name.lower() == word.lower()), None)
    if cls is None:
        names = dict.fromkeys(name for methods in _METHODS_BY_STEP.values() for name in methods)
        suggestion = format_suggestion(word, [*names, *classes])
        raise ValueError(
            f"There is no method {word!r}. Join with + any of {', '.join(names)}; or name a "
            f"scikit-learn classifier, such as SVC or RandomForestClassifier.{suggestion}"
        )
    try:
        is_standalone = hasattr(cls(), "predict")
    except TypeError:
        is_standalone = False
    if not is_standalone:
        raise ValueError(f"{word} wraps other estimators; compare it from Python.")
    return cls


def _find_candidates_with_parameter(
    candidates: dict[str, Candidate], key: str, text: str, data: Dataset, quiet: bool = False
) -> list[str]:
    """Return the names of the candidates that accept the setting. Raise ValueError if none does."""
    errors = {}
    for name, candidate in candidates.items():
        try:
            candidate.add_setting(key, text).build_model(data)
        except ValueError as error:
            errors[name] = error
    if len(errors) == len(candidates):
        raise errors.get("knn", next(iter(errors.values())))
    for name, cause in () if quiet else errors.items():
        is_ambiguous = isinstance(cause, pipeline_builder.AmbiguousParameterError)
        print_status(f"{key} is not set for {name}." + (f" {cause}" if is_ambiguous else ""))
    return [name for name in candidates if name not in errors]


def _parse_sweep(sweep: str) -> tuple[str, list[str]]:
    """Split the argument of ``--sweep`` into the key and the distinct values, as text."""
    key, _, text = sweep.partition("=")
    values: list[str] = []
    for item in map(str.strip, text.split(",")):
        if match := _SWEEP_RANGE_PATTERN.fullmatch(item):
            first, last, step = map(int, match.groups("1"))
            values += map(str, range(first, last + 1, step)[: _MAX_SWEEP_VALUES + 1])
        elif item:
            values.append(item)
    if not 0 < len(values) <= _MAX_SWEEP_VALUES:
        raise ValueError(
            f"--sweep takes a name and up to {_MAX_SWEEP_VALUES:,} values, as in k=1,3,5 or "
            f"k=1..20; got {sweep!r}."
        )
    return key.strip(), list(dict.fromkeys(values))
