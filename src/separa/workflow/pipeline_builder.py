"""Building scikit-learn pipelines from method names, such as "fisher", "lda" and "knn".

The command's help lists these names, so importing this module must load no numerical library.
"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

lazy import pandas as pd
lazy from sklearn.pipeline import Pipeline

from separa._runtime.arguments import format_argument
from separa._runtime.text import format_suggestion
lazy from separa.preprocessing.encoder import TableEncoder
lazy from separa.preprocessing.selected_columns import SelectedColumns
lazy from separa.workflow.edited_classifier import EditedClassifier

# Maps a method name to the import path of a class and its constructor arguments.
type MethodRegistry = Mapping[str, tuple[str, dict[str, Any]]]
# Maps a step name to its estimator, in pipeline order.
type Steps = dict[str, Any]

FEATURE_EXTRACTORS: MethodRegistry = {
    "pixels": ("separa.images.pixels:Pixels", {}),
    "hu": ("separa:HuMoments", {}),
}
SCALERS: MethodRegistry = {
    "standard": ("sklearn.preprocessing:StandardScaler", {}),
    "robust": ("sklearn.preprocessing:RobustScaler", {}),
    "range": ("sklearn.preprocessing:MinMaxScaler", {}),
}
SELECTORS: MethodRegistry = {
    "layered": ("separa:LayeredSelector", {}),
    "fisher": ("separa:FisherSelector", {}),
    "fcbf": ("separa:FCBFSelector", {}),
    "redundancy": ("separa:RedundancySelector", {}),
    "pca": ("separa:PCASelector", {}),
    "individual": ("separa:SubsetSelector", {"search": "individual"}),
    "forward": ("separa:SubsetSelector", {"search": "forward"}),
    "backward": ("separa:SubsetSelector", {"search": "backward"}),
    "floating": ("separa:SubsetSelector", {"search": "floating"}),
    "branch-and-bound": ("separa:SubsetSelector", {"search": "branch_and_bound"}),
    "exhaustive": ("separa:SubsetSelector", {"search": "exhaustive"}),
}
PROJECTIONS: MethodRegistry = {
    "sulpp": ("separa:SULPP", {}),
    "lda": ("separa:LDA", {}),
    "lpp": ("separa:LPP", {}),
    "pca": ("separa:PCA", {"n_components": 0.95}),
    "kl": ("separa:KLTransform", {}),
}
EDITORS: MethodRegistry = {
    "wilson": ("separa:WilsonEditor", {}),
    "hart": ("separa:HartCondenser", {}),
    "voronoi": ("separa:VoronoiEditor", {}),
}
CLASSIFIERS: MethodRegistry = {
    "auto": ("separa:Recognizer", {}),
    "knn": ("separa:KNNClassifier", {}),
    "nearest-mean": ("separa:NearestMeanClassifier", {}),
    "gaussian": ("separa:GaussianClassifier", {}),
    "parzen": ("separa:ParzenClassifier", {}),
    "pnn": ("separa:PNNClassifier", {}),
    "rbf": ("separa:RBFNetworkClassifier", {}),
    "rce": ("separa:RCEClassifier", {}),
}
DENSITY_ESTIMATORS: MethodRegistry = {
    "parzen": ("separa:ParzenDensity", {}),
    "knn": ("separa:KNNDensity", {}),
}

_HU_MOMENT_COUNT = 7


class AmbiguousParameterError(ValueError):
    """A parameter name without a step prefix matches several steps."""


@dataclass(frozen=True, kw_only=True)
class PipelineSpec:
    """The methods and parameters of a pipeline. None selects a default that suits the others.

    Attributes
    ----------
    features : str or None
        A key of `FEATURE_EXTRACTORS`. For images only.
    scale, project : str or None
        A key of `SCALERS` or `PROJECTIONS`, or "none".
    select, edit : str or None
        A key of `SELECTORS` or `EDITORS`.
    classifier : str, type or None
        A key of `CLASSIFIERS`, or a scikit-learn classifier class.
    max_features : int or None
        The maximum number of selected features.
    components : int or None
        The projection's ``n_components``.
    neighbors : int or None
        The classifier's ``n_neighbors``.
    metric : str or None
        The ``metric`` of the editor and the classifier.
    parameters : sequence of (str, object)
        Values to set last. A key is ``STEP.NAME``, or a ``NAME`` that only one step has.
    check_range : bool
        Whether the steps reject new data far outside the training range.
    device : str or None
        The ``device`` of every step that has one.
    seed : int
        The ``random_state`` of every step that has one.
    """

    features: str | None = None
    scale: str | None = None
    select: str | None = None
    project: str | None = None
    edit: str | None = None
    classifier: str | type | None = None
    max_features: int | None = None
    components: int | None = None
    neighbors: int | None = None
    metric: str | None = None
    parameters: Sequence[tuple[str, Any]] = ()
    check_range: bool = True
    device: str | None = None
    seed: int = 0

    def resolve_classifier(self) -> str | type:
        """Return ``classifier``. The default is "auto", or "knn" if a field rules out a search."""
        is_fixed = any((self.project, self.components, self.neighbors, self.metric, self.edit))
        return self.classifier or ("knn" if is_fixed else "auto")


def build_classifier_pipeline(spec: PipelineSpec, X: Any) -> Pipeline:
    """Build an unfitted pipeline for X, a data frame or images, that ends in "classifier"."""
    steps = _create_classifier_steps(spec, X)
    _configure_steps(spec, steps)
    if "edit" in steps:
        steps["classifier"] = EditedClassifier(steps.pop("edit"), steps["classifier"])
    if "select" in steps and "encode" in steps:
        # As in build_selection_pipeline, the selector gets scaled features only on request.
        steps["encode"] = SelectedColumns(
            steps.pop("select"),
            scaler=steps.get("scale") if spec.scale else None,
            check_range=steps["encode"].check_range,
        )
    return Pipeline(list(steps.items()))


def build_selection_pipeline(spec: PipelineSpec, X: Any, **parameters: Any) -> Pipeline:
    """Build an unfitted pipeline that ends in "select", with the ``parameters`` that are set."""
    steps = _create_preprocessing_steps(spec, X, "none")  # only J1 and J4 depend on the scale
    steps["select"] = _create_selector(spec, spec.select or "layered", X)
    return _assemble_pipeline(spec, steps, parameters)


def build_projection_pipeline(spec: PipelineSpec, X: Any, y: Any) -> Pipeline:
    """Build an unfitted pipeline that ends in "project": by default SULPP, or unsupervised PCA."""
    steps = _create_preprocessing_steps(spec, X, "standard")
    has_classes = y is not None and (y != y[0]).any()
    method = spec.project or ("sulpp" if has_classes else "pca")
    steps["project"] = create_estimator(PROJECTIONS, method)
    return _assemble_pipeline(spec, steps, {"components": spec.components})


def build_density_pipeline(
    spec: PipelineSpec, X: Any, method: str | None, **parameters: Any
) -> Pipeline:
    """Build an unfitted pipeline that ends in "density", with the ``parameters`` that are set."""
    steps = _create_preprocessing_steps(spec, X, "none")
    method = method or ("knn" if spec.neighbors else "parzen")
    steps["density"] = create_estimator(DENSITY_ESTIMATORS, method)
    return _assemble_pipeline(spec, steps, parameters | {"neighbors": spec.neighbors})


def create_estimator(registry: MethodRegistry, name: str) -> Any:
    """Create the estimator that ``registry`` lists under ``name``."""
    import_path, parameters = registry[name]
    return resolve_name(import_path)(**parameters)


def resolve_parameter(steps: Mapping[str, Any], key: str) -> tuple[str, str]:
    """Return the step and the parameter for ``STEP.NAME``, or a ``NAME`` that one step has."""
    step, _, name = key.strip().replace("-", "_").replace("__", ".").rpartition(".")
    if step and step not in steps:
        raise ValueError(f"This model has no step {step!r}. Its steps are {', '.join(steps)}.")
    known = {s: steps[s].get_params(deep=False) for s in ([step] if step else steps)}
    matches = [s for s, names in known.items() if name in names]
    if not matches:
        listing = "; ".join(f"{s} has {', '.join(names) or 'none'}" for s, names in known.items())
        suggestion = format_suggestion(name, [n for names in known.values() for n in names])
        raise ValueError(f"There is no parameter {key!r}: {listing}.{suggestion}")
    if len(matches) > 1:
        qualified_names = " or ".join(f"{match}.{name}" for match in matches)
        raise AmbiguousParameterError(f"{name} is ambiguous. Use {qualified_names}.")
    return matches[0], name


def _create_preprocessing_steps(spec: PipelineSpec, X: Any, default_scale: str) -> Steps:
    """Create the step "encode" for a table or "features" for images, then any "scale" step."""
    if isinstance(X, pd.DataFrame):
        if spec.features:
            raise ValueError(f"{format_argument('features')} is for images; got a table.")
        steps = {"encode": TableEncoder()}
    else:
        steps = {"features": create_estimator(FEATURE_EXTRACTORS, spec.features or "pixels")}
        if spec.features != "hu":  # pixels have a common scale, and scaling would amplify noise
            default_scale = "none"
    if (scale := spec.scale or default_scale) != "none":
        steps["scale"] = create_estimator(SCALERS, scale)
    return steps


def _create_classifier_steps(spec: PipelineSpec, X: Any) -> Steps:
    classifier = spec.resolve_classifier()
    learns_metric = classifier in ("auto", "rbf") and not spec.edit
    # An explicit metric refers to the input features, so no default projection precedes it.
    skips_projection = (spec.metric or learns_metric) and not spec.components
    projection = spec.project or ("none" if skips_projection else "sulpp")
    is_unscaled = str(spec.metric).lower() == "hamming" or (learns_metric and projection == "none")
    steps = _create_preprocessing_steps(spec, X, "none" if is_unscaled else "standard")

    # As the only step, Recognizer encodes the table and applies max_features itself.
    is_only_step = classifier == "auto" and is_unscaled and not (spec.select or "scale" in steps)
    selector = spec.select or ("layered" if spec.max_features and not is_only_step else None)
    if is_only_step:
        steps.pop("encode", None)
    if selector:
        steps["select"] = _create_selector(spec, selector, X)
    if projection != "none":
        steps["project"] = create_estimator(PROJECTIONS, projection)
    if spec.edit:
        steps["edit"] = create_estimator(EDITORS, spec.edit)
    steps["classifier"] = (
        create_estimator(CLASSIFIERS, classifier) if isinstance(classifier, str) else classifier()
    )
    if classifier == "knn" and spec.edit not in (None, "wilson"):
        steps["classifier"].n_neighbors = 1  # a condensed set is consistent for 1-NN only

    _set_step_parameter(steps, "project", "components", spec.components)
    _set_step_parameter(steps, "classifier", "neighbors", spec.neighbors)
    for step in steps.keys() & {"edit", "classifier"}:
        _set_step_parameter(steps, step, "metric", spec.metric)
    if not selector:
        _set_step_parameter(steps, "classifier", "max_features", spec.max_features)
    return steps


def _create_selector(spec: PipelineSpec, name: str, X: Any) -> Any:
    """Create the selector ``name``, limited to ``spec.max_features``."""
    if not (max_features := spec.max_features):
        return create_estimator(SELECTORS, name)
    if name in ("layered", "fcbf"):  # these choose their own feature count
        layered = create_estimator(SELECTORS, "layered").set_params(max_features=max_features)
        if name == "fcbf":  # no multivariate search may replace an explicit method
            layered.set_params(redundancy="fcbf", multivariate=False)
        return layered
    if isinstance(X, pd.DataFrame):
        max_features = min(max_features, X.shape[1])
    elif spec.features == "hu":
        max_features = min(max_features, _HU_MOMENT_COUNT)
    return create_estimator(SELECTORS, name).set_params(n_features=max_features)


def _set_step_parameter(steps: Steps, step: str, field: str, value: Any) -> None:
    """Set the parameter of ``step`` that corresponds to ``field``, unless ``value`` is None."""
    if value is None:
        return
    name = f"n_{field}" if field in ("components", "neighbors") else field
    argument = format_argument(field)
    if step not in steps:
        raise ValueError(f"{argument} is for the {step} step, which this model does not have.")
    if name not in steps[step].get_params():
        raise ValueError(f"{argument} does not apply to {type(steps[step]).__name__}.")
    steps[step].set_params(**{name: value})


def _configure_steps(spec: PipelineSpec, steps: Steps) -> None:
    """Apply the fields that concern every step, and then ``spec.parameters``."""
    shared: dict[str, Any] = {"random_state": spec.seed}
    if spec.device:
        shared["device"] = spec.device
    if not spec.check_range:
        shared["check_range"] = False
    supports_device = False
    for estimator in steps.values():
        names = shared.keys() & estimator.get_params(deep=False)
        estimator.set_params(**{name: shared[name] for name in names})
        supports_device |= "device" in names
    if spec.device not in (None, "cpu") and not supports_device:
        method, device = type([*steps.values()][-1]), format_argument("device", spec.device)
        warnings.warn(f"{method.__name__} does not support {device}; using the CPU.", stacklevel=1)
    for key, value in spec.parameters:
        step, name = resolve_parameter(steps, key)
        steps[step].set_params(**{name: value})


def _assemble_pipeline(spec: PipelineSpec, steps: Steps, parameters: dict[str, Any]) -> Pipeline:
    """Set ``parameters`` on the last step, configure all steps, and join them."""
    for field, value in parameters.items():
        _set_step_parameter(steps, [*steps][-1], field, value)
    _configure_steps(spec, steps)
    return Pipeline(list(steps.items()))
