"""Declarations of parameters with their constraints, and of fitted attributes.

The model file saves and checks exactly the declared attributes.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np

from separa._runtime.text import format_suggestion


@dataclass(frozen=True)
class Constraint:
    """A set of valid values: a description for error messages, a test, and any named choices."""

    description: str
    is_satisfied_by: Callable[[Any], bool]
    choices: tuple[str, ...] = ()


def parameter(default: Any, *constraints: Constraint) -> Any:
    """Declare a constructor parameter. At ``fit``, it must satisfy one of ``constraints``."""
    return field(default=default, metadata={"constraints": constraints})


def check_parameters(estimator: Any) -> None:
    """Raise ValueError for the first parameter that satisfies none of its constraints."""
    cls: type = type(estimator)
    for name, default, constraints in _list_declared_parameters(cls):
        value = getattr(estimator, name)
        if value is not default:
            check_value(f"{cls.__name__}'s {name}", value, *constraints)


@cache
def _list_declared_parameters(cls: Any) -> list[tuple[str, Any, tuple[Constraint, ...]]]:
    declared = ((f.name, f.default, f.metadata.get("constraints")) for f in fields(cls))
    return [(name, default, constraints) for name, default, constraints in declared if constraints]


@cache
def get_choices(cls: Any) -> dict[str, frozenset[str]]:
    """Return the named values of each parameter of an estimator class that has any."""
    return {
        name: choices
        for name, _, constraints in _list_declared_parameters(cls)
        if (choices := frozenset(choice for c in constraints for choice in c.choices))
    }


def check_value(name: str, value: Any, *constraints: Constraint) -> Any:
    """Return ``value``, in lower case if it is a named choice. Raise ValueError if invalid."""
    for constraint in constraints:
        if constraint.is_satisfied_by(value):
            return value.lower() if constraint.choices else value
    expected = ", or ".join(constraint.description for constraint in constraints)
    suggestion = format_suggestion(value, [choice for c in constraints for choice in c.choices])
    raise ValueError(f"{name} must be {expected}; got {value!r}.{suggestion}")


def IntegerRange(minimum: int) -> Constraint:
    """Accept an integer, other than a bool, of at least ``minimum``."""
    return Constraint(
        f"an integer of at least {minimum}",
        lambda v: _is_finite_real(v) and isinstance(v, (int, Integral)) and int(v) >= minimum,
    )


def RealRange(minimum: float, maximum: float = math.inf) -> Constraint:
    """Accept a finite number in the closed interval from ``minimum`` to ``maximum``."""
    limits = (
        f"of at least {minimum:g}" if maximum == math.inf else f"from {minimum:g} to {maximum:g}"
    )
    return Constraint(
        f"a number {limits}", lambda v: _is_finite_real(v) and minimum <= v <= maximum
    )


def StringOptions(*options: str) -> Constraint:
    """Accept any of the lower-case ``options``, in any letter case."""
    return Constraint(
        " or ".join(map(repr, options)),
        lambda value: isinstance(value, str) and value.lower() in options,
        options,
    )


def _is_finite_real(value: Any) -> bool:
    # The built-in types come first, because testing for an abstract one is slow.
    return (
        isinstance(value, (int, float, Real))
        and not isinstance(value, bool)
        and math.isfinite(value)
    )


NONE = Constraint("None", lambda value: value is None)
BOOLEAN = Constraint("True or False", lambda value: isinstance(value, bool | np.bool_))
POSITIVE = Constraint("a positive number", lambda value: _is_finite_real(value) and value > 0)
FRACTION = Constraint("a fraction between 0 and 1", lambda v: _is_finite_real(v) and 0 < v < 1)
ARRAY = Constraint("an array", lambda value: isinstance(value, list | tuple) or np.ndim(value) > 0)
MAPPING = Constraint("a dict", lambda value: isinstance(value, Mapping))
SEED = Constraint(
    "None, an integer or a RandomState",
    lambda value: value is None or isinstance(value, Integral | np.random.RandomState),
)


AttributeKind = Literal["float", "int", "bool", "text", "label", "estimator"]


@dataclass(frozen=True)
class FittedAttributeSpec:
    """The type and shape of one fitted attribute.

    Attributes
    ----------
    kind : str
        The type of its elements. A "label" is a string, a number or a bool.
    shape : tuple of str or int
        Empty for a scalar. A name denotes the same length throughout one estimator; "d" is
        ``n_features_in_``. Estimators with one dimension are a list.
    indexes : str or None
        For integers, the name of the dimension that they index.
    optional : bool
        Whether it may be None.
    """

    kind: AttributeKind
    shape: tuple[str | int, ...]
    indexes: str | None
    optional: bool


def fitted(
    kind: AttributeKind, *shape: str | int, indexes: str | None = None, optional: bool = False
) -> Any:
    """Declare an attribute that ``fit`` sets. The arguments are those of `FittedAttributeSpec`."""
    spec = FittedAttributeSpec(kind, shape, indexes, optional)
    return field(init=False, metadata={"fitted": spec})


def get_fitted_specs(estimator: Any) -> dict[str, FittedAttributeSpec]:
    """Return the declared fitted attributes of an estimator or its class, by name."""
    return {f.name: f.metadata["fitted"] for f in fields(estimator) if "fitted" in f.metadata}
