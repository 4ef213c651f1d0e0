"""Naming a parameter in a message, in the syntax of the interface that the user called.

The library names only Python parameters. The command installs a formatter that maps each to its
option, so errors, warnings and notes all read correctly, and neither side parses the other's text.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

ArgumentFormatter = Callable[[str, object], str]


def format_keyword(name: str, value: object) -> str:
    """Return ``name=value`` as Python spells it, or ``name`` if the value is ``...``."""
    return name if value is ... else f"{name}={value!r}"


_active_formatter: ContextVar[ArgumentFormatter] = ContextVar("formatter", default=format_keyword)


def format_argument(name: str, value: object = ...) -> str:
    """Return a parameter, with its value if one is given, as the user would write it."""
    return _active_formatter.get()(name, value)


@contextmanager
def use_argument_formatter(formatter: ArgumentFormatter) -> Iterator[None]:
    """Make ``format_argument`` call ``formatter`` in this thread and its worker threads."""
    token = _active_formatter.set(formatter)
    try:
        yield
    finally:
        _active_formatter.reset(token)
