"""Output files: checks that protect the inputs, and CSV with escaped spreadsheet formulas."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

lazy import pandas as pd
lazy import pyarrow as pa
lazy import pyarrow.compute as pc
lazy from PIL import Image

from separa.cli.terminal import print_status
from separa.io.atomic import check_html_suffix, check_text_suffix, check_writable, open_atomic

# A spreadsheet evaluates a field that starts with one of these signs, unless it is only a number
# (-1) or only signs (+, +/-). Text that already looks escaped is escaped again, so that removing
# one apostrophe from each field that matches this pattern restores every value.
_FORMULA_PREFIX_REGEX = r"^'*\s*[-+=@＝＋－＠]"
_SAFE_FORMULA_REGEX = r"^([-+](\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?%?|[-+/]+|[=@])$"
_QUOTED_CHARACTER_REGEX = r'[",;\t\r\n]'
_CSV_CONTROL_REGEX = r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]"
_CSV_BLOCK_VALUES = 2**20


def check_text_output(output: Path | None, *inputs: str | Path | None) -> None:
    """Raise, before any work, for a text output that is unwritable, misnamed or also an input."""
    if output is not None and str(output) != "-":
        _check_output_path(output, inputs)
        check_text_suffix(output)


def check_report_output(report: Path | None, *inputs: str | Path | None) -> None:
    """Raise, before any work, for a report that is unwritable, misnamed or also an input."""
    if str(report) == "-":
        raise ValueError("A report cannot be written to standard output. Give a file name.")
    if report is not None:
        _check_output_path(report, inputs)
        check_html_suffix(report)


def check_model_output(output: Path, *inputs: str | Path | None) -> None:
    """Raise, before any work, for a model file that is unwritable or also an input."""
    if str(output) == "-":
        raise ValueError("A model cannot be written to standard output. Give a file name.")
    _check_output_path(output, inputs)


def write_csv(output: Path | None, frames: Iterable[pd.DataFrame]) -> None:
    """Write frames of the same columns as one UTF-8 CSV, to a file or to standard output.

    The file appears only when the last frame is written.
    """
    path = None if str(output) == "-" else output
    sys.stdout.flush()
    with open_atomic(path) if path else nullcontext(sys.stdout.buffer) as stream:
        for block in _iter_csv_blocks(frames, replace_controls=path is None or stream.isatty()):
            stream.write(block)
            stream.flush()


def print_written_paths(*outputs: Path | None) -> None:
    """Print a status line for each output that is a file."""
    for output in outputs:
        if output and str(output) != "-":
            print_status(f"Wrote {output}.")


def prepend_id_columns(ids: pd.DataFrame, results: pd.DataFrame) -> pd.DataFrame:
    """Join ``ids`` and ``results``. An id column with a result's name gets the suffix _id."""
    renamed = ids.rename(columns={name: f"{name}_id" for name in ids if name in results})
    return pd.concat([renamed.reset_index(drop=True), results.reset_index(drop=True)], axis=1)


def _check_output_path(output: Path, inputs: Iterable[str | Path | None]) -> None:
    check_writable(output)
    for source in inputs:
        if source is not None and output.is_file() and _is_input_file(output, Path(source)):
            raise ValueError(f"The output {output} is one of the inputs. Choose another name.")


def _is_input_file(output: Path, source: Path) -> bool:
    with suppress(OSError):  # the reader reports a missing input
        if str(source) == "-":
            return os.path.samestat(output.stat(), os.fstat(0))
        if not source.is_dir():
            return output.samefile(source)
        if output.resolve().is_relative_to(source.resolve()):
            return output.suffix.lower() in Image.registered_extensions()
    return False


def _iter_csv_blocks(frames: Iterable[pd.DataFrame], replace_controls: bool) -> Iterator[bytes]:
    for index, frame in enumerate(frames):
        if index == 0:
            names = _format_csv_fields(pd.Series(frame.columns, dtype=object), replace_controls)
            yield (",".join(names.to_pylist()) + "\n").encode()
        block_rows = max(1, _CSV_BLOCK_VALUES // frame.shape[1])
        for start in range(0, len(frame), block_rows):
            yield _format_csv_rows(frame.iloc[start : start + block_rows], replace_controls)


def _format_csv_rows(frame: pd.DataFrame, replace_controls: bool) -> bytes:
    columns = [_format_csv_fields(column, replace_controls) for _, column in frame.items()]
    lines = pc.binary_join_element_wise(*columns, ",").to_pylist()
    return "\n".join([*lines, ""]).encode()


def _format_csv_fields(column: pd.Series, replace_controls: bool) -> Any:
    """Format ``column`` as an Arrow array of CSV fields. A missing value is an empty field."""
    if column.dtype.kind in "iuf":
        return pa.array(column, from_pandas=True).cast(pa.string()).fill_null("")
    indices, values = pd.factorize(column)
    # A file name may contain bytes that are not valid UTF-8.
    encoded = [str(value).encode(errors="backslashreplace") for value in values.tolist()]
    texts = pa.array([*encoded, b""], pa.string())
    if replace_controls:
        texts = pc.replace_substring_regex(texts, _CSV_CONTROL_REGEX, "\ufffd")
    is_formula = pc.and_not(
        pc.match_substring_regex(texts, _FORMULA_PREFIX_REGEX),
        pc.match_substring_regex(texts, _SAFE_FORMULA_REGEX),
    )
    texts = pc.if_else(is_formula, pc.binary_join_element_wise("'", texts, ""), texts)
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(texts, '"', '""'), '"', "")
    texts = pc.if_else(pc.match_substring_regex(texts, _QUOTED_CHARACTER_REGEX), quoted, texts)
    return texts.take(indices % len(texts))
