"""Conversion of estimators to and from JSON and arrays.

``KINDS`` is the closed list of what a model file can hold: a file names a kind, never a module.
None, booleans, numbers, strings and lists are stored as JSON values. Any other value is a JSON
object with a ``type`` key. Decoding trusts nothing in the file, and checks fitted attributes
against their specs before any compiled loop can read them.
"""

import math
from collections.abc import Mapping
from dataclasses import is_dataclass
from itertools import pairwise
from pkgutil import resolve_name
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import BaseEstimator

from separa._backends.dask.arrays import gather_partitions
from separa._base.constraints import FittedAttributeSpec, check_parameters, get_fitted_specs
from separa.io.model_file.archive import MAX_DIMENSION_LENGTH, STORABLE_DTYPE_KINDS, ModelArchive

_PUBLIC_MODEL_KINDS = (
    *("SubsetSelector", "FisherSelector", "FCBFSelector", "RedundancySelector"),
    *("LayeredSelector", "PCASelector", "KLTransform", "PCA", "LDA", "LPP", "SULPP"),
    *("ParzenDensity", "KNNDensity", "NearestNeighbors", "CMeans"),
    *("VoronoiEditor", "WilsonEditor", "HartCondenser"),
    *("KNNClassifier", "NearestMeanClassifier", "GaussianClassifier", "ParzenClassifier"),
    *("PNNClassifier", "RBFNetworkClassifier", "RCEClassifier"),
    *("HuMoments", "TableEncoder", "Recognizer"),
)
_PER_FEATURE_SPEC = FittedAttributeSpec("float", ("d",), None, False)
_OPTIONAL_PER_FEATURE_SPEC = FittedAttributeSpec("float", ("d",), None, True)
# What scikit-learn's scalers need in order to transform, and to transform back.
_SCALER_ATTRIBUTE_SPECS = {
    "StandardScaler": dict.fromkeys(("mean_", "var_", "scale_"), _OPTIONAL_PER_FEATURE_SPEC),
    "RobustScaler": dict.fromkeys(("center_", "scale_"), _OPTIONAL_PER_FEATURE_SPEC),
    "MaxAbsScaler": dict.fromkeys(("max_abs_", "scale_"), _PER_FEATURE_SPEC),
    "MinMaxScaler": dict.fromkeys(
        ("min_", "scale_", "data_min_", "data_max_", "data_range_"), _PER_FEATURE_SPEC
    ),
}

# Each kind's name in a file, which never changes, and the module that has the class.
KINDS = {
    **dict.fromkeys(_PUBLIC_MODEL_KINDS, "separa"),
    "Pixels": "separa.images.pixels",
    "EditedClassifier": "separa.workflow.edited_classifier",
    "SelectedColumns": "separa.preprocessing.selected_columns",
    "ScaledColumns": "separa.preprocessing.selected_columns",
    "Pipeline": "sklearn.pipeline",
    **dict.fromkeys(_SCALER_ATTRIBUTE_SPECS, "sklearn.preprocessing"),
}
# These take images, so they have no n_features_in_.
IMAGE_KINDS = frozenset({"HuMoments", "Pixels"})
_MT19937_STATE_WORDS = 624


def resolve_model_class(kind: str) -> Any:
    """Import and return the class of a kind. Raise ValueError if it is not in ``KINDS``."""
    if kind not in KINDS:
        raise ValueError(f"the model kind {kind[:60]!r} is unknown to this release")
    return resolve_name(f"{KINDS[kind]}:{kind}")


def get_model_kind(estimator: object) -> str | None:
    """Return the kind, or None unless the class is exactly the one that loading would build."""
    kind = type(estimator).__name__
    return kind if kind in KINDS and resolve_model_class(kind) is type(estimator) else None


def get_saved_attribute_specs(estimator: Any) -> dict[str, FittedAttributeSpec]:
    """Return the specs of the fitted attributes to save, by name."""
    if is_dataclass(estimator):
        return get_fitted_specs(estimator)
    return _SCALER_ATTRIBUTE_SPECS[type(estimator).__name__]


# Infinity is valid in these: the score of a perfect separation, or an unbounded radius.
_UNBOUNDED_ATTRIBUTES = frozenset(
    {"scores_", "path_values_", "criterion_value_", "leave_one_out_scores_", "leave_one_out_score_"}
    | {"radii_"}
)
_ATTRIBUTE_DTYPE_KINDS = {
    "float": "f",
    "int": "iu",
    "bool": "b",
    "text": "UO",
    "label": STORABLE_DTYPE_KINDS + "O",
}


def check_fitted_state(
    kind: str, specs: Mapping[str, FittedAttributeSpec], state: Mapping[str, Any]
) -> None:
    """Raise ValueError unless every attribute has its type, shape, and range."""
    lengths = _get_feature_dimension(kind, state)
    present = {name: spec for name, spec in specs.items() if state.get(name) is not None}
    if missing := [name for name in specs if name not in present and not specs[name].optional]:
        raise ValueError(f"{kind} lacks {missing[0]}")
    for name, spec in present.items():
        is_bounded = name not in _UNBOUNDED_ATTRIBUTES
        shape = _get_validated_shape(state[name], spec, is_bounded=is_bounded)
        if shape is None:
            finite = "finite " * (spec.kind == "float")
            raise ValueError(f"{kind}'s {name} does not hold {finite}{spec.kind} values")
        expected = [
            lengths.setdefault(dimension, length) if isinstance(dimension, str) else dimension
            for dimension, length in zip(spec.shape, shape, strict=False)
        ]
        if len(shape) != len(spec.shape) or list(shape) != expected:
            raise ValueError(f"{kind}'s {name} has shape {shape}, inconsistent with the model")
    for name, spec in present.items():
        if spec.indexes:
            indices, end = np.asarray(state[name]), lengths.get(spec.indexes, MAX_DIMENSION_LENGTH)
            if ((indices < 0) | (indices >= end)).any():
                raise ValueError(f"{kind}'s {name} has indices outside [0, {end})")
    if "classes_" in present and not 0 < len(set(state["classes_"])) == len(state["classes_"]):
        raise ValueError(f"{kind}'s classes_ is empty or has duplicates")


def _get_feature_dimension(kind: str, state: Mapping[str, Any]) -> dict[str, int]:
    """Validate ``n_features_in_`` and the names, and return the length of dimension "d"."""
    if "n_features_in_" not in state:
        return {}
    count = state["n_features_in_"]
    if not (isinstance(count, int | np.integer) and 0 < count <= MAX_DIMENSION_LENGTH):
        raise ValueError(f"{kind}'s n_features_in_ must be an integer in [1, 2**31)")
    if "feature_names_in_" in state:
        spec = FittedAttributeSpec("text", ("d",), None, False)
        if _get_validated_shape(state["feature_names_in_"], spec, is_bounded=True) != (count,):
            raise ValueError(f"{kind}'s feature_names_in_ must hold {count} strings")
    return {"d": int(count)}


def _get_validated_shape(
    value: Any, spec: FittedAttributeSpec, *, is_bounded: bool
) -> tuple[int, ...] | None:
    """Return the value's shape, or None if its elements do not have the spec's kind."""
    if spec.kind == "estimator":
        parts = value if isinstance(value, list) else [value]
        if not all(isinstance(part, BaseEstimator) for part in parts):
            return None
        return (len(parts),) if parts is value else ()
    if not (isinstance(value, np.ndarray) if spec.shape else np.isscalar(value)):
        return None
    array = np.asarray(value)
    if spec.kind == "float" and not spec.shape and array.dtype.kind == "i":
        return ()  # Python writes 0 for 0.0
    if array.dtype.kind not in _ATTRIBUTE_DTYPE_KINDS[spec.kind]:
        return None
    if array.dtype == object and not all(isinstance(item, str) for item in array.flat):
        return None
    if spec.kind == "float" and array.dtype not in (np.float32, np.float64):
        return None
    if array.dtype.kind == "f" and array.size:
        extremes = np.array([array.min(), array.max()])
        if np.isnan(extremes).any() or (is_bounded and np.isinf(extremes).any()):
            return None
    return array.shape


class ModelEncoder:
    """Encoder of JSON values, which collects in ``arrays`` those stored as archive members."""

    def __init__(self) -> None:
        self.arrays: dict[str, NDArray[Any]] = {}

    def encode_estimator(self, model: Any, *, is_fitted: bool) -> dict[str, Any]:
        """Return the JSON node of an estimator: its parameters and, if ``is_fitted``, state."""
        kind = get_model_kind(model)
        if kind is None:
            raise TypeError(
                f"A model file cannot hold {_describe_type(model)}. It supports separa's "
                "estimators, and scikit-learn's Pipeline and scalers. For others, use pickle or "
                "skops."
            )
        if kind == "Pipeline":
            steps = [[name, self._encode_step(step, is_fitted)] for name, step in model.steps]
            return {"type": "estimator", "kind": kind, "steps": steps}
        parameters = self._encode_parameters(model, kind)
        node = {"type": "estimator", "kind": kind, "parameters": parameters}
        return node | ({"state": self._encode_fitted_state(model, kind)} if is_fitted else {})

    def _encode_step(self, step: Any, is_fitted: bool) -> dict[str, Any] | None:
        is_skipped = step in (None, "passthrough")
        return None if is_skipped else self.encode_estimator(step, is_fitted=is_fitted)

    def _encode_parameters(self, model: Any, kind: str) -> dict[str, Any]:
        parameters = model.get_params(deep=False)
        if is_dataclass(model):
            check_parameters(model)
        else:  # omit defaults: the scikit-learn that loads the file may lack those parameters
            defaults = type(model)().get_params()
            parameters = {k: v for k, v in parameters.items() if not np.all(v == defaults[k])}
        encoded = {}
        for name, value in parameters.items():
            try:
                encoded[name] = self._encode_value(value, is_fitted=False)
            except TypeError:
                raise TypeError(
                    f"A model file cannot hold {kind}'s {name}, {_describe_type(value)}. If only "
                    f"fit needs it, replace it with set_params({name}=...), then save."
                ) from None
        return encoded

    def _encode_fitted_state(self, model: Any, kind: str) -> dict[str, Any]:
        specs = get_saved_attribute_specs(model)
        names = list(specs) if kind in IMAGE_KINDS else ["n_features_in_", *specs]
        if not all(hasattr(model, name) for name in names):
            raise ValueError(f"This {kind} is not fitted yet. Call fit, then save.")
        if kind not in IMAGE_KINDS and hasattr(model, "feature_names_in_"):
            names.append("feature_names_in_")
        state = {name: gather_partitions(getattr(model, name)) for name in names}
        try:
            check_fitted_state(kind, specs, state)
        except ValueError as error:
            raise ValueError(f"The model is not saved, as it would not load: {error}.") from None
        return {name: self._encode_value(value, is_fitted=True) for name, value in state.items()}

    def _encode_value(self, value: Any, *, is_fitted: bool) -> Any:
        def encode_items(items: Any) -> list[Any]:
            return [self._encode_value(item, is_fitted=is_fitted) for item in items]

        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {"type": "float", "value": repr(value)}
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, list | range):
            return encode_items(value)
        if isinstance(value, tuple):
            return {"type": "tuple", "items": encode_items(value)}
        if isinstance(value, Mapping | pd.Series):
            node_type = "dict" if isinstance(value, Mapping) else "series"
            return {"type": node_type, "items": encode_items(map(list, value.items()))}
        if isinstance(value, np.random.RandomState):
            state = value.get_state(legacy=False)
            if state["bit_generator"] == "MT19937":
                return {"type": "random_state", "items": encode_items(value.get_state())}
        if isinstance(value, pd.DataFrame):
            parts = [value.to_numpy(), value.index.tolist(), value.columns.tolist()]
            return {"type": "frame", "items": encode_items(parts)}
        if isinstance(value, np.ndarray | pd.Index):
            array = np.asarray(value)
            if array.dtype.kind in "OT":
                items = encode_items(array.flat)
                return {"type": "objects", "shape": list(array.shape), "items": items}
            if array.dtype.kind in STORABLE_DTYPE_KINDS:
                name = f"arrays/{len(self.arrays)}.npy"
                self.arrays[name] = array
                return {"type": "array", "file": name}
        return self.encode_estimator(value, is_fitted=is_fitted)


def _describe_type(value: object) -> str:
    package, name = type(value).__module__.partition(".")[0], type(value).__name__
    return f"a {name}" if package == "builtins" else f"a {package} {name}"


def decode_estimator(node: Any, archive: ModelArchive, *, is_fitted: bool) -> Any:
    """Build an estimator from its JSON node. A malformed node can raise any exception."""
    kind = node["kind"]
    cls = resolve_model_class(kind)
    if kind == "Pipeline":
        return _decode_pipeline(cls, node["steps"], archive, is_fitted)
    # A parameter that the file lacks was added later, and its default is the old behavior.
    names = cls().get_params(deep=False)
    model = cls(**_decode_attributes(node["parameters"], names, kind, archive, is_fitted=False))
    if is_dataclass(model):
        check_parameters(model)
    if is_fitted:
        _decode_fitted_state(model, kind, node["state"], archive)
    return model


def set_encoded_device(node: Any, device: str) -> None:
    """Change the device of every estimator at or below a node, before it is decoded."""
    if isinstance(node, dict):
        if "device" in node.get("parameters", ()):
            node["parameters"]["device"] = device
        node = list(node.values())
    for child in node if isinstance(node, list) else ():
        set_encoded_device(child, device)


def _decode_pipeline(cls: Any, nodes: Any, archive: ModelArchive, is_fitted: bool) -> Any:
    steps = [
        (name, decode_estimator(node, archive, is_fitted=is_fitted) if node else "passthrough")
        for name, node in nodes
    ]
    estimators: list[Any] = [step for _, step in steps if step != "passthrough"]
    if not estimators or not all(isinstance(name, str) for name, _ in steps):
        raise ValueError("a pipeline has no steps, or a step has no name")
    for step, following in pairwise(estimators):
        if not hasattr(step, "transform"):
            raise ValueError(f"a pipeline's {type(step).__name__} has no transform method")
        if hasattr(following, "feature_names_in_"):  # so it was given a data frame
            step.set_output(transform="pandas")
    return cls(steps)


def _decode_fitted_state(model: Any, kind: str, nodes: Any, archive: ModelArchive) -> None:
    specs = get_saved_attribute_specs(model)
    columns = () if kind in IMAGE_KINDS else ("n_features_in_", "feature_names_in_")
    state = _decode_attributes(nodes, [*specs, *columns], kind, archive, is_fitted=True)
    if columns and "n_features_in_" not in state:
        raise ValueError(f"{kind} lacks n_features_in_")
    check_fitted_state(kind, specs, state)
    names = state.pop("feature_names_in_", None)
    vars(model).update(dict.fromkeys(specs) | state)
    if not hasattr(model, "_build_derived_state"):
        _check_scaler_output(model)
    if names is not None:
        model.feature_names_in_ = names
    if hasattr(model, "_build_derived_state"):
        model._build_derived_state()


def _check_scaler_output(scaler: Any) -> None:
    with np.errstate(all="ignore"):
        if not np.isfinite(scaler.transform(np.zeros((1, scaler.n_features_in_)))).all():
            raise ValueError(f"{type(scaler).__name__} has a scale of zero")


def _decode_attributes(
    nodes: Any, valid_names: Any, kind: str, archive: ModelArchive, *, is_fitted: bool
) -> dict[str, Any]:
    if unknown := [name for name in nodes if name not in valid_names]:
        raise ValueError(f"{kind}'s attribute {unknown[0][:60]!r} is unknown to this release")
    return {name: _decode_value(node, archive, is_fitted) for name, node in nodes.items()}


def _decode_value(node: Any, archive: ModelArchive, is_fitted: bool) -> Any:
    if isinstance(node, list):
        return [_decode_value(item, archive, is_fitted) for item in node]
    if not isinstance(node, dict):
        return node
    items = _decode_value(node.get("items"), archive, is_fitted)
    match node["type"]:
        case "estimator":
            return decode_estimator(node, archive, is_fitted=is_fitted)
        case "array":
            return archive.read_array(node["file"])
        case "objects":
            return np.fromiter(items, object, len(items)).reshape(node["shape"])
        case "float":
            return float(node["value"])
        case "tuple":
            return tuple(items)
        case "dict":
            return dict(items)
        case "series":
            return pd.Series(dict(items))
        case "frame":
            return pd.DataFrame(items[0], index=items[1], columns=items[2])
        case "random_state":
            return _decode_random_state(items)
    raise ValueError(f"the value type {str(node['type'])[:60]!r} is unknown to this release")


def _decode_random_state(state: list[Any]) -> np.random.RandomState:
    if not 0 <= state[2] <= _MT19937_STATE_WORDS or not state[1].any():  # NumPy checks neither
        raise ValueError("a random state is invalid")
    generator = np.random.RandomState()
    generator.set_state(tuple(state))
    return generator
