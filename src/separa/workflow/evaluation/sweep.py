"""Expanding the candidates of a comparison over the values of one parameter."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def expand_sweep[T](
    candidates: Mapping[str, T],
    parameter: str,
    values: Sequence[Any],
    variant_factories: Mapping[str, Callable[[Any], T]],
) -> tuple[dict[str, T], dict[str, tuple[str, Any]]]:
    """Replace each candidate that has a variant factory by one variant for each value.

    Parameters
    ----------
    candidates : dict of str to object
    parameter : str
        The parameter's name in the variants' labels, as in "knn, k=3".
    values : sequence
    variant_factories : dict of str to callable
        For each candidate that has the parameter, a function from a value to the variant.

    Returns
    -------
    expanded : dict of str to object
        The variants and the other candidates, in the order of ``candidates``.
    swept : dict of str to (str, object)
        The candidate's name and the value, for each variant's label.
    """
    expanded, swept = {}, {}
    for name, candidate in candidates.items():
        if name not in variant_factories:
            expanded[name] = candidate
            continue
        labels = deduplicate_names([f"{name}, {parameter}={value}" for value in values])
        for label, value in zip(labels, values, strict=True):
            expanded[label], swept[label] = variant_factories[name](value), (name, value)
    return expanded, swept


def deduplicate_names(names: list[str]) -> list[str]:
    """Append " (1)", " (2)" and so on to the names that occur more than once."""
    counts = Counter(names)
    return [
        f"{name} ({names[: index + 1].count(name)})" if counts[name] > 1 else name
        for index, name in enumerate(names)
    ]
