"""``separa fit``: train a classifier, and save it."""

from collections import Counter
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from separa.cli.info import show_model
from separa.cli.model_options import ModelOptions
from separa.cli.options import (
    DataPathArgument,
    InputOptions,
    JsonOption,
    SchedulerOption,
    create_option,
    print_new_note,
)
from separa.cli.output import check_model_output
from separa.cli.terminal import print_status
lazy from separa.cli.cluster import open_cluster_table
lazy from separa.io.model_file.persistence import SavedModel, write_model
lazy from separa.io.readers.contents import Dataset
lazy from separa.workflow.cluster import get_cluster_defaults
lazy from separa.workflow.fitting import fit_pipeline


def run_fit(
    data: DataPathArgument,
    output: Annotated[
        Path, create_option("The model file to write.", "-o", "--output", metavar="MODEL")
    ],
    input_options: InputOptions,
    model_options: ModelOptions,
    scheduler: SchedulerOption = None,
    as_json: JsonOption = False,
) -> None:
    """Train a classifier on labeled data, and save it.

    By default it searches for the best model. An explicit projection or classifier gives a fixed
    pipeline.
    """
    check_model_output(output, *input_options.list_input_paths(data))
    if scheduler is None:
        dataset = input_options.read_data(data)
        write_model(saved := fit_model(model_options.build_model(dataset), dataset), output)
    else:
        with open_cluster_table(scheduler, data, output, labels=input_options.labels) as table:
            sample = table.read_sample(input_options)
            defaults = get_cluster_defaults(model_options.create_spec(sample))
            pipeline = model_options.build_model(sample, **defaults)
            if "classifier" in defaults:
                print_status(
                    f"Using {defaults['classifier']}, the default on a cluster. "
                    "--classifier gaussian --project lda is much faster."
                )
            write_model(saved := table.fit_model(pipeline, sample), output)
    show_model(saved, output, as_json)
    if scheduler is None:
        print_status(
            "To estimate the accuracy, run separa evaluate with the same data and options."
        )


def fit_model(pipeline: Any, data: Dataset) -> SavedModel:
    """Fit ``pipeline`` to ``data``, and return it with the schema and the class sizes."""
    fit_pipeline(pipeline, data.X, data.y, data.groups, partial(print_new_note, data))
    class_sizes = {} if data.y is None else dict(sorted(Counter(data.y).items()))
    return SavedModel(pipeline, data.schema, class_sizes)
