"""The entry point: signal handlers, standard streams and the exit code."""

import gc
import io
import os
import signal
import sys
from contextlib import suppress
from typing import NoReturn

from separa.io.atomic import remove_temporary_files
lazy from separa.cli.app import run

# The imports create about 300,000 long-lived objects. One garbage collection over them would take
# a tenth of a short run.
_GC_THRESHOLD = 600_000


def main() -> NoReturn:
    """Run the command line of this process, and exit."""
    gc.set_threshold(_GC_THRESHOLD)
    # The handlers precede the lazy import of the commands, so an early Ctrl-C prints no traceback.
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        signal_number = getattr(signal, name, None)
        if signal_number and signal.getsignal(signal_number) != signal.SIG_IGN:  # as under nohup
            signal.signal(signal_number, _handle_stop_signal)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    exit_code = run(sys.argv[1:])
    try:
        sys.stdout.flush()
    except OSError:  # run has reported it; the interpreter's final flush must not fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    gc.freeze()  # exempts the same objects from the collections at shutdown
    sys.exit(exit_code)


def _handle_stop_signal(signal_number: int, _frame: object) -> NoReturn:
    # KeyboardInterrupt would wait for the other threads, and the compiler suppresses it.
    remove_temporary_files()
    with suppress(OSError):
        restore_cursor = b"\x1b[?25h\n" if os.isatty(2) else b""
        os.write(2, restore_cursor + b"Stopped.\n")
    if os.name == "posix":  # termination by the signal makes a shell exit its loop
        signal.signal(signal_number, signal.SIG_DFL)
        signal.raise_signal(signal_number)
    os._exit(128 + signal_number)
