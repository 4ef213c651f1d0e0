"""The arguments and input options that several commands share.

A group of options is a dataclass, and Typer derives each option's name from its field's name.
"""

import dataclasses
import glob
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from separa._runtime.text import format_suggestion
from separa.cli.terminal import print_status
lazy from separa.io.readers.contents import Dataset
lazy from separa.io.readers.dataset import read_dataset


def create_option(description: str, *flags: str, section: str | None = None, **more: Any) -> Any:
    """Create a Typer option that the help lists under the title ``section``."""
    return typer.Option(*flags, help=description, rich_help_panel=section, **more)


def _create_input_option(metavar: str | None, description: str, *flags: str) -> Any:
    return create_option(description, *flags, section="Input", metavar=metavar)


DATA_HELP = "A table (- reads standard input), or a directory or zip file of images."

DataPathArgument = Annotated[str, typer.Argument(metavar="DATA", help=DATA_HELP)]
ModelPathArgument = Annotated[Path, typer.Argument(metavar="MODEL", help="A file that fit wrote.")]
JsonOption = Annotated[bool, create_option("Print the result as JSON.", "--json")]
CsvPathOption = Annotated[
    Path | None, create_option("Default: standard output.", "-o", "--output", metavar="CSV")
]
ReportPathOption = Annotated[
    Path | None, create_option("Also write a report with plots.", "--report", metavar="FILE.html")
]
SchedulerOption = Annotated[
    str | None,
    _create_input_option("ADDRESS", "Use this Dask cluster. DATA is a directory of Parquet files."),
]


@dataclass
class FileFormatOptions:
    """The format of a data file, and its id column."""

    id: Annotated[
        str | None, _create_input_option("COLUMN", "Row ids: copied to the output, not a feature.")
    ] = None
    sheet: Annotated[str | None, _create_input_option("NAME", "A sheet's name or number.")] = None
    encoding: Annotated[
        str | None, _create_input_option("NAME", "The text encoding if not UTF-8, such as gbk.")
    ] = None
    separator: Annotated[str | None, _create_input_option("TEXT", "The field separator.")] = None
    decimal: Annotated[Literal[".", ","] | None, _create_input_option(None, "Decimal mark.")] = None
    header: Annotated[int | None, _create_input_option("ROW", "The header row; 0 for none.")] = None
    transpose: Annotated[
        bool | None, _create_input_option(None, "The samples are in columns. Default: detected.")
    ] = None
    missing: Annotated[
        list[str] | None, _create_input_option("TOKEN", "Also a missing value. Repeatable.")
    ] = None

    def get_format_keywords(self) -> dict[str, Any]:
        """Return the keyword arguments of ``read_batches`` and ``read_test_set``."""
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(FileFormatOptions)}


@dataclass
class _ColumnRoleOptions:
    target: Annotated[
        str | None,
        create_option(
            "The column of class labels: a name, a number from 1, first or last.",
            "-t",
            "--target",
            metavar="COLUMN",
        ),
    ] = None
    labels: Annotated[
        str | None, _create_input_option("FILE", "A table with the label of each id or file name.")
    ] = None
    allow_unused_labels: Annotated[
        bool,
        _create_input_option(None, "Accept labels of ids not in DATA.", "--allow-unused-labels"),
    ] = False
    group: Annotated[
        str | None,
        _create_input_option(
            "COLUMN",
            "Group ids (a patient, a batch): a group is never split across folds. For images, also "
            "a directory level or a regular expression on the file name.",
        ),
    ] = None
    ignore: Annotated[
        list[str] | None, _create_input_option("COLUMN", "Exclude this column. Repeatable.")
    ] = None
    keep: Annotated[
        list[str] | None,
        _create_input_option("COLUMN", "Use as a feature even if it looks like an id. Repeatable."),
    ] = None
    categorical: Annotated[
        list[str] | None, _create_input_option("COLUMN", "Treat as categorical. Repeatable.")
    ] = None


@dataclass
class InputOptions(FileFormatOptions, _ColumnRoleOptions):
    """The format of a data file, and the role of each column."""

    def read_data(self, path: str, **overrides: Any) -> Dataset:
        """Call ``read_dataset`` with these options and ``overrides``, and print its notes."""
        keywords = {k: value for k, value in dataclasses.asdict(self).items() if value is not None}
        return print_dataset_notes(read_dataset(path, **keywords | overrides))

    def list_input_paths(self, path: str) -> list[str | Path]:
        """Return ``path`` and the labels file's possible paths, which no output may replace."""
        if self.labels is None:
            return [path]
        labels, directory = Path(self.labels).expanduser(), Path(path).expanduser()
        if labels.exists() or labels.is_absolute() or not directory.is_dir():
            return [path, labels]
        return [path, *directory.rglob(glob.escape(self.labels))]


def print_dataset_notes(data: Dataset) -> Dataset:
    """Print the reader's notes on standard error, and return ``data``."""
    for note in data.notes:
        print_status(note)
    return data


def print_new_note(data: Dataset, note: str, style: str | None = None) -> None:
    """Print ``note`` on standard error, unless it was among the reader's notes on ``data``."""
    if note not in data.notes:
        print_status(note, style)


def flatten_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap ``command`` so that Typer sees the fields of each dataclass parameter as options."""
    declared = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {
        p.name: p.annotation for p in declared if dataclasses.is_dataclass(p.annotation)
    }
    parameters = [p for p in declared if p.name not in groups]
    for group in groups.values():
        parameters += inspect.signature(group).parameters.values()
    for parameter in parameters:
        _install_choice_parser(parameter.annotation)

    @wraps(command)
    def run_with_groups(**arguments: Any) -> None:
        for name, group in groups.items():
            values = {field.name: arguments.pop(field.name) for field in dataclasses.fields(group)}
            arguments[name] = group(**values)
        command(**arguments)

    keywords = [p.replace(kind=p.KEYWORD_ONLY) for p in parameters]
    run_with_groups.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    run_with_groups.__annotations__ = {p.name: p.annotation for p in parameters}
    return run_with_groups


def _install_choice_parser(annotation: Any) -> None:
    """Parse an option of a Literal type in any letter case, with a suggestion if it is unknown."""
    if get_origin(annotation) is Annotated:
        value_type, option = get_args(annotation)
        for member in (value_type, *get_args(value_type)):
            if get_origin(member) is Literal:
                option.parser = partial(_parse_choice, get_args(member))


def _parse_choice(choices: tuple[str, ...], text: str) -> str:
    if text.lower() not in choices:
        expected, suggestion = ", ".join(map(repr, choices)), format_suggestion(text, choices)
        raise typer.BadParameter(f"{text!r} is not one of {expected}.{suggestion}")
    return text.lower()
