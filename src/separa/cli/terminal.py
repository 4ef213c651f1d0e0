"""Terminal output: lines, tables, JSON and progress.

All text is printed literally: markup is not interpreted, and control characters are escaped.
"""

import json
import math
import re
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

lazy from rich import box
lazy from rich.console import Console
lazy from rich.progress import (
    BarColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
)
lazy from rich.table import Table

from separa._runtime.progress import ProgressCallback, use_display
from separa._runtime.text import escape_control_characters
lazy from separa._jit.compiler import observe_compilation

_NUMERIC_FIELD_PATTERN = re.compile(r"[-+−]?(\d|inf|∞)[-+\d.,e%×± ]*(s|ms)?|[-–]?")
# A longer list gets one line for each item: indenting within them takes five times as long.
_MAX_INDENTED_JSON_ITEMS = 1000

COMPILING_MESSAGE = "Compiling for this processor (first use only)"

# Tasks that finish within these delays are not shown.
_BAR_DELAY_SECONDS = 0.5
_LOG_DELAY_SECONDS = 2.0
_REFRESH_INTERVAL_SECONDS = 0.1


def _create_console(*, stderr: bool = False) -> Console:
    """Create a console on the current stream. Lines to a file or a pipe are not wrapped."""
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else 10_000
    return Console(file=stream, width=width, markup=False, emoji=False, highlight=False)


def print_result(line: object = "", style: str | None = None) -> None:
    """Print one line of the result, on standard output."""
    _create_console().print(escape_control_characters(line), style=style, soft_wrap=True)


def print_status(line: object, style: str | None = None) -> None:
    """Print one line of diagnostics, on standard error."""
    _create_console(stderr=True).print(escape_control_characters(line), style=style, soft_wrap=True)


def print_summary(sentences: Iterable[str]) -> None:
    """Print one sentence on each line of standard output, the first in bold."""
    for index, sentence in enumerate(sentences):
        print_result(sentence, style=None if index else "bold")


def show_section(title: str, headers: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    """Print an empty line, ``title`` and a table on standard output."""
    print_result()
    show_table(headers, rows, title)


def show_table(
    headers: Sequence[object], rows: Iterable[Sequence[object]], title: str | None = None
) -> None:
    """Print a table on standard output. Columns of numbers are aligned on the right."""
    text_rows = [[escape_control_characters(value) for value in row] for row in rows]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, header in enumerate(map(escape_control_characters, headers)):
        is_numeric = all(_NUMERIC_FIELD_PATTERN.fullmatch(row[index]) for row in text_rows)
        table.add_column(header, justify="right" if is_numeric else "left", overflow="fold")
    for row in text_rows:
        table.add_row(*row)
    if title:
        print_result(title, style="bold")
    console = _create_console()
    with console.capture() as capture:
        console.print(table)
    print(re.sub(" +\n", "\n", capture.get()), end="")


def show_json(result: Mapping[str, Any]) -> None:
    """Print strict JSON on standard output. Arrays become lists; NaN and infinity become null."""
    entries = []
    for key, value in _convert_to_json_value(result).items():
        if isinstance(value, list) and len(value) > _MAX_INDENTED_JSON_ITEMS:
            text = "[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n]"
        else:
            text = json.dumps(value, indent=2)
        entries.append(f"\n{json.dumps(key)}: {text}".replace("\n", "\n  "))
    print("{" + ",".join(entries) + "\n}")


def _convert_to_json_value(value: Any) -> Any:
    if value is None or isinstance(value, (int, str)):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): _convert_to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_json_value(item) for item in value]
    if hasattr(value, "tolist") and type(native := value.tolist()) is not type(value):
        return _convert_to_json_value(native)
    return str(value)


@contextmanager
def show_progress() -> Iterator[None]:
    """Show long tasks and compilations on standard error: bars in a terminal, else log lines."""
    display = _ProgressDisplay()
    poller = threading.Thread(target=display.poll_tasks, daemon=True)
    poller.start()
    try:
        with (
            use_display(display.track_task),
            observe_compilation(display.begin_compilation, display.end_compilation),
        ):
            yield
    finally:
        display.finished.set()
        poller.join()


class _ProgressDisplay:
    def __init__(self) -> None:
        self.finished = threading.Event()
        self._lock = threading.RLock()
        self._is_terminal = sys.stderr.isatty()
        self._logged: set[str] = set()
        self._compilations: list[AbstractContextManager[ProgressCallback] | None] = []
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            console=_create_console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
        )

    @contextmanager
    def track_task(self, title: str, total: int | None) -> Iterator[ProgressCallback]:
        bars = self._bars
        with self._lock:
            bar = bars.add_task(escape_control_characters(title), total=total, visible=False)
        try:
            yield lambda steps: bars.advance(bar, steps)
        finally:
            with self._lock:
                bars.remove_task(bar)
                # Clear the bars now, before the command prints its result.
                if bars.live.is_started and not any(task.visible for task in bars.tasks):
                    bars.stop()

    def begin_compilation(self) -> None:
        with self._lock:
            outermost = None if self._compilations else self.track_task(COMPILING_MESSAGE, None)
            self._compilations.append(outermost)
            if outermost:
                outermost.__enter__()
                if not self._is_terminal:  # many short compilations add up to a long delay
                    self._log_title(COMPILING_MESSAGE)

    def end_compilation(self) -> None:
        with self._lock:
            if outermost := self._compilations.pop():
                outermost.__exit__(None, None, None)

    def poll_tasks(self) -> None:
        with suppress(OSError):  # standard error is closed
            while not self.finished.wait(_REFRESH_INTERVAL_SECONDS):
                with self._lock:
                    self._show_slow_tasks()

    def _show_slow_tasks(self) -> None:
        delay = _BAR_DELAY_SECONDS if self._is_terminal else _LOG_DELAY_SECONDS
        slow_tasks = [task for task in self._bars.tasks if (task.elapsed or 0) >= delay]
        for task in slow_tasks:
            if self._is_terminal:
                self._bars.update(task.id, visible=True)
            else:
                self._log_title(task.description)
        if slow_tasks and self._is_terminal:
            self._bars.start()
            self._bars.refresh()

    def _log_title(self, title: str) -> None:
        if title not in self._logged:
            self._logged.add(title)
            print_status(f"{title}...")
