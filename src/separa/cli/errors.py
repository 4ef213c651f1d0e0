"""Formatting the library's errors, and the parameters that they name, for the command line."""

import shlex
from collections.abc import Collection
from types import EllipsisType

# The option that sets each library parameter; --set sets all others. n_neighbors is absent because
# --neighbors sets only the classifier's, and a message may concern the projection's.
PARAMETER_OPTIONS = {
    name: f"--{name.replace('_', '-')}"
    for names in (
        "target id group ignore keep categorical labels allow_unused_labels",
        "sheet encoding separator decimal header transpose missing",
        "features scale select max_features project components classifier neighbors metric edit",
        "device seed priors costs reject_label holdout repeats test sweep scoring",
        "n_features criterion include exclude bandwidth window probabilities",
    )
    for name in names.split()
} | {
    "check_range": "--no-check-range",
    "cv": "--folds",
    "groups": "--group",
    "n_components": "--components",
    "n_resamples": "--resamples",
    "random_state": "--seed",
    "reject_threshold": "--reject",
    "search": "--select",
}

# Values, and one class name, that the command line spells differently.
_SPECIAL_VALUES: dict[tuple[str, object], str] = {
    ("LayeredSelector", ...): "separa select -o",
    ("check_range", False): "--no-check-range",
    ("check_range", True): "--set check_range=true",
    ("group", False): "--group none",
    ("groups", False): "--group none",
    ("n_features", "auto"): "--set n_features=auto",
    ("scoring", "balanced_accuracy"): "--scoring balanced",
    ("search", "branch_and_bound"): "--select branch-and-bound",
    ("search", "nearest_group"): "--set search=nearest_group",
    ("transpose", False): "--no-transpose",
}


def format_option(name: str, value: object, command_flags: Collection[str] = ()) -> str:
    """Return the option that sets a library parameter, with its value unless that is ``...``.

    ``command_flags`` are the options of the running command. If they include ``--set`` but not the
    parameter's own option, the result uses ``--set``.
    """
    if isinstance(value, str | bool | EllipsisType) and (name, value) in _SPECIAL_VALUES:
        return _SPECIAL_VALUES[name, value]
    option = PARAMETER_OPTIONS.get(name)
    if (
        option is None
        or value is None
        or ("--set" in command_flags and option not in command_flags)
    ):
        return f"--set {name if value is ... else shlex.quote(f'{name}={value}')}"
    if value is ... or value is True:
        return option
    items = value if isinstance(value, list | tuple) else [value]
    return " ".join(f"{option} {shlex.quote(str(item))}" for item in items)


def format_error(error: Exception) -> str:
    """Return the message of ``error``, without the errno prefix of an OSError."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    return f"Not enough memory. {error}" if isinstance(error, MemoryError) else str(error)
