"""``separa predict``: apply a saved model to each row or image."""

import glob
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer
lazy import pandas as pd

from separa._runtime.progress import track_task
from separa.cli.info import get_required_schema
from separa.cli.model_options import DecisionOptions, DeviceName
from separa.cli.options import (
    DATA_HELP,
    CsvPathOption,
    FileFormatOptions,
    ModelPathArgument,
    SchedulerOption,
    create_option,
    print_dataset_notes,
)
from separa.cli.output import check_text_output, prepend_id_columns, print_written_paths, write_csv
from separa.cli.terminal import print_status
lazy from separa.cli.cluster import open_cluster_table
lazy from separa.io.model_file.persistence import SavedModel, read_model
lazy from separa.io.readers.contents import Dataset
lazy from separa.io.readers.dataset import read_batches
lazy from separa.io.readers.images import Images
lazy from separa.workflow.prediction import (
    apply_model_to_batches,
    disable_range_checks,
    flatten_steps,
)


def run_predict(
    model: ModelPathArgument,
    data: Annotated[list[str], typer.Argument(metavar="DATA", help=f"{DATA_HELP} Or image files.")],
    format_options: FileFormatOptions,
    decision_options: DecisionOptions,
    output: CsvPathOption = None,
    probabilities: Annotated[
        bool, create_option("Add the probability of each class.", "--probabilities", "--proba")
    ] = False,
    skip_range_check: Annotated[
        bool, create_option("Accept columns far outside their training range.", "--no-check-range")
    ] = False,
    device: Annotated[
        DeviceName | None, create_option("Default: that of the fit, or cpu if there is no GPU.")
    ] = None,
    scheduler: SchedulerOption = None,
) -> None:
    """Write a model's prediction for each row or image, as CSV.

    Columns are matched by name. The labels and unused columns may be absent.
    """
    paths = expand_wildcards(data)
    check_text_output(output, model, *paths)
    source = paths[0] if len(paths) == 1 else Images.from_files(paths)
    saved = read_model(model, device)
    if skip_range_check:
        disable_range_checks(saved.model)
    last = flatten_steps(saved.model)[-1][1]
    if decision_options.has_decision_rule():
        if "reject_label" not in last.get_params():
            raise ValueError(f"{type(last).__name__} does not support priors, costs or rejection.")
        decision_options.apply_decision_rule(last, last.classes_.tolist())
    counts: Counter[str] = Counter()

    def build_frames(batches: Iterable[tuple[Dataset, pd.DataFrame]]) -> Iterator[pd.DataFrame]:
        for batch, results in batches:
            if "prediction" in results:
                counts.update(_count_outcomes(results["prediction"], batch.y, saved, last))
            yield prepend_id_columns(batch.ids, results)

    if scheduler is None:
        batches = apply_model_to_file(saved, source, format_options, output, probabilities)
        write_csv(output, build_frames(batches))
    else:
        with open_cluster_table(scheduler, paths[0], output) as table:
            batches = table.apply_model(saved, format_options.id, probabilities=probabilities)
            write_csv(output, build_frames(batches))
    print_written_paths(output)
    if counts["rejected"]:
        print_status(f"Rejected {counts['rejected']:,} of {counts['total']:,} samples.")
    if counts["known_class"]:
        n_correct, n_labeled = counts["correct"], counts["labeled"]
        print_status(
            f"{n_correct:,} of {n_labeled:,} predictions ({n_correct / n_labeled:.1%}) match the "
            "given labels. This is a test accuracy only if the model was not trained on them."
        )


def apply_model_to_file(
    saved: SavedModel,
    source: str | Images,
    options: FileFormatOptions,
    output: Path | None,
    probabilities: bool = False,
) -> Iterator[tuple[Dataset, pd.DataFrame]]:
    """Yield each batch of ``source``, in order, with the model's results."""
    # A progress bar would be interleaved with the rows.
    writes_to_terminal = str(output or "-") == "-" and sys.stdout.isatty()
    with nullcontext() if writes_to_terminal else track_task("Applying the model"):
        batches = read_batches(source, get_required_schema(saved), **options.get_format_keywords())
        yield from apply_model_to_batches(
            saved.model, map(print_dataset_notes, batches), print_status, probabilities
        )


def _count_outcomes(
    predictions: pd.Series, y: Any, saved: SavedModel, classifier: Any
) -> dict[str, int]:
    labels = pd.Series(y, predictions.index, dtype=object)
    return {
        "total": len(predictions),
        "rejected": int((predictions == getattr(classifier, "reject_label", None)).sum()),
        "labeled": int(labels.count()),
        "known_class": int(labels.isin(list(saved.class_sizes)).sum()),
        "correct": int((predictions.astype(object) == labels).sum()),
    }


def expand_wildcards(paths: Iterable[str]) -> list[str]:
    """Replace each name with ``*`` or ``?`` by its sorted matches, unless a file has that name.

    Windows shells leave this to the program. Typer's own expansion would also rewrite option
    values, such as the token in ``--missing ?``.
    """
    return [match for path in paths for match in _find_wildcard_matches(path) or [path]]


def _find_wildcard_matches(path: str) -> list[str]:
    if set(path).isdisjoint("*?") or os.path.lexists(path):
        return []
    pattern = os.path.expanduser(path).replace("[", "[[]")  # noqa: PTH111
    return sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
