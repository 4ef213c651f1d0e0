"""The options that describe a model, and their translation to a `PipelineSpec`."""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

from separa._runtime.text import format_list
from separa.cli.options import create_option
from separa.cli.terminal import print_status
from separa.workflow import pipeline_builder
from separa.workflow.pipeline_builder import PipelineSpec, build_classifier_pipeline
lazy from separa._backends.protocol import check_device
lazy from separa.io.readers.contents import Dataset
lazy from separa.workflow.fitting import check_fit_memory

# Typer offers a Literal's values as an option's choices. A type checker cannot evaluate these.
if TYPE_CHECKING:
    type FeatureExtractorName = str
    type ScalerName = str
    type SelectorName = str
    type ProjectionName = str
    type OptionalProjectionName = str
    type EditorName = str
    type ClassifierName = str
    type DensityEstimatorName = str
else:
    FeatureExtractorName = Literal[*pipeline_builder.FEATURE_EXTRACTORS]
    ScalerName = Literal[*pipeline_builder.SCALERS, "none"]
    SelectorName = Literal[*pipeline_builder.SELECTORS]
    ProjectionName = Literal[*pipeline_builder.PROJECTIONS]
    OptionalProjectionName = Literal[*pipeline_builder.PROJECTIONS, "none"]
    EditorName = Literal[*pipeline_builder.EDITORS]
    ClassifierName = Literal[*pipeline_builder.CLASSIFIERS]
    DensityEstimatorName = Literal[*pipeline_builder.DENSITY_ESTIMATORS]
DeviceName = Literal["cpu", "cuda"]

_DEFAULT_REJECT_LABEL = "rejected"
_KEYWORD_LITERALS = {"none": None, "true": True, "false": False}
# A class name may contain commas and equals signs, so an entry is delimited by its final number.
_CLASS_VALUE_PATTERN = re.compile(
    r"\s*(.+?)\s*=\s*((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(?:,|$)"
)

_create_model_option = partial(create_option, section="Model")
_create_decision_option = partial(create_option, section="Decisions")


@dataclass
class PreprocessingOptions:
    """Feature extraction, scaling, and the options that concern every step."""

    features: Annotated[
        FeatureExtractorName | None,
        _create_model_option("Image features: pixels (the default), or silhouette Hu moments."),
    ] = None
    scale: Annotated[
        ScalerName | None,
        _create_model_option("Feature scaling. Default: depends on the data and the method."),
    ] = None
    settings: Annotated[
        list[str] | None,
        _create_model_option(
            "Set any parameter, such as weights=distance. Repeatable.",
            "--set",
            metavar="STEP.NAME=VALUE",
        ),
    ] = None
    skip_range_check: Annotated[
        bool,
        _create_model_option("Accept new data far outside the training range.", "--no-check-range"),
    ] = False
    seed: Annotated[int, _create_model_option("The random seed.", metavar="N", min=0)] = 0

    def create_spec(self, data: Dataset, **overrides: Any) -> PipelineSpec:
        """Copy these options, then ``overrides``, to the spec's fields of the same name."""
        if data.is_images and not self.features:
            print_status(
                "Using pixels. For invariance to position, scale and rotation, give --features hu."
            )
        names = {field.name for field in fields(PipelineSpec)} & vars(self).keys()
        settings = map(split_setting, self.settings or ())
        spec = PipelineSpec(
            parameters=[(key, parse_setting_value(text)) for key, text in settings],
            check_range=not self.skip_range_check,
            **{name: getattr(self, name) for name in names},
        )
        return replace(spec, **overrides)


@dataclass
class DeviceOptions(PreprocessingOptions):
    """The preprocessing options and ``--device``, for models that compute distances."""

    device: Annotated[
        DeviceName, _create_model_option("With cuda, distances are computed on an NVIDIA GPU.")
    ] = "cpu"

    def __post_init__(self) -> None:
        if self.device != "cpu":  # fail before the data is read
            check_device(self.device)


@dataclass
class DecisionOptions:
    """The rule that turns posterior probabilities into predictions: priors, costs and rejection."""

    priors: Annotated[
        str | None, _create_decision_option("The class priors, or uniform.", metavar="CLASS=P,...")
    ] = None
    costs: Annotated[
        str | None,
        _create_decision_option(
            "Misclassification costs. Default: 1 each.", metavar="TRUE:PREDICTED=COST,..."
        ),
    ] = None
    reject: Annotated[
        float | None,
        _create_decision_option(
            "Reject samples whose highest class probability is below P.", metavar="P", min=0, max=1
        ),
    ] = None
    reject_label: Annotated[
        str | None,
        _create_decision_option(
            f"The label of rejected samples. Default: {_DEFAULT_REJECT_LABEL}.", metavar="TEXT"
        ),
    ] = None

    def has_decision_rule(self) -> bool:
        """Return whether any of these options was given."""
        return any(getattr(self, field.name) is not None for field in fields(DecisionOptions))

    def apply_decision_rule(self, classifier: Any, classes: Sequence[Any]) -> None:
        """Set the given options on ``classifier``, whose class order is that of ``classes``."""
        if self.priors is not None:
            classifier.set_params(priors=_parse_priors(self.priors, classes))
        if self.costs is not None:
            classifier.set_params(costs=_parse_costs(self.costs, list(map(str, classes))))
        if self.reject is not None:
            classifier.set_params(reject_threshold=self.reject)
            if classifier.reject_label is None:
                classifier.set_params(reject_label=_DEFAULT_REJECT_LABEL)
        if self.reject_label is not None:
            classifier.set_params(reject_label=self.reject_label)


@dataclass
class ModelOptions(DecisionOptions, DeviceOptions):
    """A complete classifier: `Recognizer`, or a pipeline of explicit methods."""

    select: Annotated[SelectorName | None, _create_model_option("Feature selection method.")] = None
    max_features: Annotated[
        int | None, _create_model_option("Use at most N columns.", metavar="N", min=1)
    ] = None
    project: Annotated[
        OptionalProjectionName | None,
        _create_model_option(
            "Dimensionality reduction. Default: sulpp, but none for auto, rbf and --metric."
        ),
    ] = None
    components: Annotated[
        int | None, _create_model_option("The number of components.", metavar="N", min=1)
    ] = None
    classifier: Annotated[
        ClassifierName | None,
        _create_model_option(
            "Default: auto, which selects every step from the data; but knn with --project, "
            "--components, -k, --metric or --edit."
        ),
    ] = None
    neighbors: Annotated[
        int | None,
        _create_model_option(
            "The k of k-NN. Default: by leave-one-out.", "-k", "--neighbors", metavar="K", min=1
        ),
    ] = None
    metric: Annotated[
        str | None,
        _create_model_option(
            "The distance metric: euclidean (the default), manhattan, chebyshev, minkowski, "
            "mahalanobis, angle or hamming.",
            metavar="NAME",
        ),
    ] = None
    edit: Annotated[
        EditorName | None, _create_model_option("Instance selection before the classifier.")
    ] = None

    def build_model(self, data: Dataset, **overrides: Any) -> Any:
        """Build the unfitted pipeline for ``data``. ``overrides`` are fields of `PipelineSpec`."""
        classes = sorted(set(() if data.y is None else data.y))
        if len(classes) < 2:
            raise ValueError(
                f"The data has only one class, {format_list(classes)}. A classifier needs at least "
                "two; for one class, use separa density."
            )
        check_fit_memory(data.X)
        pipeline = build_classifier_pipeline(self.create_spec(data, **overrides), data.X)
        self.apply_decision_rule(pipeline[-1], classes)
        return pipeline


def split_setting(setting: str) -> tuple[str, str]:
    """Split the argument of ``--set`` into the key and the value's text."""
    key, separator, text = setting.partition("=")
    if not separator:
        raise ValueError(f"--set takes STEP.NAME=VALUE; got {setting!r}.")
    return key, text


def parse_setting_value(text: str) -> Any:
    """Parse a Python literal, true, false or none. Return any other text unchanged."""
    text = text.strip()
    try:
        return ast.literal_eval(text)
    except ValueError, SyntaxError, TypeError:
        return _KEYWORD_LITERALS.get(text.lower(), text)


def _parse_priors(text: str, classes: Sequence[Any]) -> str | dict[Any, float]:
    if text.strip().lower() == "uniform":
        return "uniform"
    usage = "--priors takes uniform, or CLASS=P for each class, such as a=0.9,b=0.1"
    priors, names = _parse_class_values(text, usage), list(map(str, classes))
    unknown, missing = sorted(priors.keys() - names), sorted(names - priors.keys())
    if unknown or missing:
        problem = (
            f"unknown: {format_list(unknown)}" if unknown else f"missing: {format_list(missing)}"
        )
        raise ValueError(
            f"--priors must name each of the classes ({format_list(names)}) and nothing else; "
            f"{problem}."
        )
    return {label: priors[str(label)] for label in classes}


def _parse_costs(text: str, names: list[str]) -> list[list[float]]:
    usage = "--costs takes TRUE:PREDICTED=COST, such as ill:well=10"
    costs = [[float(true != predicted) for predicted in names] for true in names]
    for key, cost in _parse_class_values(text, usage).items():
        # A class name may contain colons, so try a split at each.
        splits = [(key[: m.start()].strip(), key[m.end() :].strip()) for m in re.finditer(":", key)]
        pairs = [pair for pair in splits if set(pair) <= set(names)]
        if len(pairs) != 1:
            raise ValueError(f"{usage}, with two of the classes {format_list(names)}; got {key!r}.")
        true_index, predicted_index = map(names.index, pairs[0])
        costs[true_index][predicted_index] = cost
    return costs


def _parse_class_values(text: str, usage: str) -> dict[str, float]:
    if not text.strip() or _CLASS_VALUE_PATTERN.sub("", text).strip():
        raise ValueError(f"{usage}; got {text!r}.")
    return {name: float(number) for name, number in _CLASS_VALUE_PATTERN.findall(text)}
