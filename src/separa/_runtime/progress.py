"""Progress reporting. Nothing is shown unless the command installs a display."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

ProgressCallback = Callable[[int], None]
ProgressDisplay = Callable[[str, int | None], AbstractContextManager[ProgressCallback]]

_active_display: ContextVar[ProgressDisplay | None] = ContextVar("display", default=None)


def track_task(title: str, total: int | None = None) -> AbstractContextManager[ProgressCallback]:
    """Open a task. The context yields a callback that takes the number of steps just completed."""
    display = _active_display.get()
    return display(title, total) if display else nullcontext(lambda steps: None)


def has_display() -> bool:
    return _active_display.get() is not None


@contextmanager
def use_display(display: ProgressDisplay | None) -> Iterator[None]:
    """Send the tasks of this thread and its workers to ``display``, or hide them with None."""
    token = _active_display.set(display)
    try:
        yield
    finally:
        _active_display.reset(token)
