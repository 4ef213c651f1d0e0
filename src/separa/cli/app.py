"""The list of commands, their help, and the progress, warnings and errors around each run."""

import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any
lazy from importlib.metadata import version

import typer
from typer.core import TyperCommand

from separa._runtime.arguments import use_argument_formatter
from separa.cli.compare import run_compare
from separa.cli.demo import run_demo
from separa.cli.density import run_density
from separa.cli.errors import format_error, format_option
from separa.cli.evaluate import run_evaluate
from separa.cli.fit import run_fit
from separa.cli.info import run_info
from separa.cli.options import flatten_option_groups
from separa.cli.predict import run_predict
from separa.cli.project import run_project
from separa.cli.select import run_select
from separa.cli.terminal import print_status, show_progress

COMMANDS: dict[str, Callable[..., None]] = {
    "demo": run_demo,
    "fit": run_fit,
    "predict": run_predict,
    "evaluate": run_evaluate,
    "compare": run_compare,
    "select": run_select,
    "project": run_project,
    "density": run_density,
    "info": run_info,
}

COMMAND_EXAMPLES = {
    "fit": (
        "wine.csv --target cultivar -o wine.separa",
        "wine.csv -t cultivar -o wine.separa --max-features 4",
        "wine.csv -t cultivar -o wine.separa --project lda --classifier parzen",
        "shapes --features hu -o shapes.separa",
    ),
    "predict": (
        "wine.separa wine.csv -o predictions.csv",
        "wine.separa wine.csv --probabilities --reject 0.9",
    ),
    "evaluate": (
        "wine.csv --target cultivar --report wine.html",
        "shapes --features hu --holdout 0.3",
    ),
    "compare": (
        "wine.csv --target cultivar -m knn -m lda+knn -m SVC",
        "wine.csv --target cultivar -m knn --sweep k=1..9",
    ),
    "select": (
        "wine.csv --target cultivar",
        "wine.csv --target cultivar --method forward -n 3 -o three.csv",
    ),
    "project": ("wine.csv --target cultivar --method lda -n 2 -o scores.csv",),
    "density": ("wine.csv --ignore cultivar --scale standard -o density.csv",),
}


def run(arguments: Sequence[str]) -> int:
    """Run one command line. Return 0, 1 for invalid input or a failed write, or 2 for misuse."""
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # Rich's help panels take longer to import than all the rest
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_run_root_command)
    # Typer takes a few milliseconds to inspect each command, so register only the requested one.
    for name in [name for name in arguments[:1] if name in COMMANDS] or COMMANDS:
        command = COMMANDS[name]
        app.command(
            name,
            cls=_Command,
            no_args_is_help=command is not run_demo,
            short_help=str(command.__doc__).partition("\n")[0],
        )(flatten_option_groups(command))
    try:
        with use_argument_formatter(format_option):  # for errors in parsing the options
            app(list(arguments), prog_name="separa")
    except SystemExit as system_exit:
        return int(system_exit.code or 0)
    except (ValueError, OSError, MemoryError) as error:
        for line in f"Error: {format_error(error)}".splitlines():
            print_status(line, style="red")
        return 1
    return 0


class _Command(TyperCommand):
    """A command with progress display, whose help has plain-text sections and examples."""

    def invoke(self, ctx: Any) -> None:
        flags = {flag for parameter in self.params for flag in parameter.opts}
        formatter = partial(format_option, command_flags=flags)
        with use_argument_formatter(formatter), warnings.catch_warnings(), show_progress():
            warnings.showwarning = lambda message, *_, **__: print_status(f"Warning: {message}")
            super().invoke(ctx)
        sys.stdout.flush()

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            default_title = "Arguments" if parameter.param_type_name == "argument" else "Options"
            title = getattr(parameter, "rich_help_panel", None) or default_title
            if record := parameter.get_help_record(ctx):
                sections.setdefault(title, []).append(record)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records, col_max=24)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        if examples := COMMAND_EXAMPLES.get(str(self.name)):
            with formatter.section("Examples"):
                formatter.write("".join(f"  separa {self.name} {line}\n" for line in examples))


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"separa {version('separa')}", flush=True)
        raise typer.Exit


def _run_root_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Train a classifier on labeled measurements or images, and estimate its accuracy.

    To get started, run: separa demo --samples DIRECTORY. Each command has its own --help.
    """
