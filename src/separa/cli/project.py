"""``separa project``: dimensionality reduction. ``separa density`` shares its output options."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

lazy import pandas as pd

from separa.cli.fit import fit_model
from separa.cli.info import describe_step, format_step_settings
from separa.cli.model_options import DeviceOptions, ProjectionName
from separa.cli.options import (
    CsvPathOption,
    DataPathArgument,
    InputOptions,
    SchedulerOption,
    create_option,
)
from separa.cli.output import (
    check_model_output,
    check_text_output,
    prepend_id_columns,
    print_written_paths,
    write_csv,
)
from separa.cli.predict import apply_model_to_file
from separa.cli.terminal import print_status
from separa.workflow.pipeline_builder import build_projection_pipeline
lazy from separa.cli.cluster import ClusterTable, open_cluster_table
lazy from separa.io.model_file.persistence import SavedModel, write_model
lazy from separa.io.readers.contents import Dataset
lazy from separa.workflow.fitting import check_fit_memory
lazy from separa.workflow.prediction import apply_model


@dataclass
class OutputOptions:
    """The query rows of a projection or a density, and the output files."""

    output: CsvPathOption = None
    at: Annotated[
        str | None,
        create_option("Apply the model to these rows instead.", "--at", "--query", metavar="DATA"),
    ] = None
    save: Annotated[
        Path | None, create_option("Also save the model, for predict.", metavar="MODEL")
    ] = None
    scheduler: SchedulerOption = None

    def fit_and_write(
        self,
        path: str,
        options: InputOptions,
        build_pipeline: Callable[[Dataset], Any],
        require_labels: bool = False,
    ) -> None:
        """Read ``path``, fit ``build_pipeline(data)`` to it, and write the requested files."""
        inputs = self.at, *options.list_input_paths(path)
        check_text_output(self.output, *inputs)
        if self.save:
            check_model_output(self.save, *inputs)
            if self.output and self.output.resolve() == self.save.resolve():
                raise ValueError("--output and --save name the same file.")
        if self.scheduler is None:
            data = options.read_data(path, require_labels=require_labels)
            pipeline = build_pipeline(data)
            check_fit_memory(data.X)
            self._write_results(fit_model(pipeline, data), data, options, None)
            return
        outputs = self.output, self.save
        with open_cluster_table(self.scheduler, path, *outputs, labels=options.labels) as table:
            data = table.read_sample(options, require_labels=require_labels)
            self._write_results(table.fit_model(build_pipeline(data), data), data, options, table)

    def _write_results(
        self, saved: SavedModel, data: Dataset, options: InputOptions, table: ClusterTable | None
    ) -> None:
        step = describe_step(*saved.model.steps[-1])
        print_status(f"{step['method']}: {format_step_settings(step)}.")
        batches: Iterable[tuple[Dataset, pd.DataFrame]]
        if table and (not self.at or Path(self.at).expanduser().is_dir()):
            batches = (ClusterTable(self.at) if self.at else table).apply_model(saved, options.id)
        elif self.at:
            batches = apply_model_to_file(saved, self.at, options, self.output)
        else:
            batches = [(data, apply_model(saved.model, data))]
        target = (data.schema and data.schema.target) or "class"

        def get_ids(batch: Dataset) -> pd.DataFrame:
            return batch.ids if data.y is None else batch.ids.assign(**{target: batch.y})

        write_csv(self.output, (prepend_id_columns(get_ids(b), results) for b, results in batches))
        if self.save:
            write_model(saved, self.save)
        print_written_paths(self.output, self.save)


def run_project(
    data: DataPathArgument,
    output_options: OutputOptions,
    input_options: InputOptions,
    model_options: DeviceOptions,
    method: Annotated[
        ProjectionName | None,
        create_option("Default: sulpp, or pca without labels.", "--method", "--project"),
    ] = None,
    components: Annotated[
        int | None,
        create_option("The number of components.", "-n", "--components", metavar="N", min=1),
    ] = None,
) -> None:
    """Reduce the dimensionality, and write each row's component scores as CSV."""

    def build_pipeline(dataset: Dataset) -> Any:
        spec = model_options.create_spec(dataset, project=method, components=components)
        return build_projection_pipeline(spec, dataset.X, dataset.y)

    require_labels = method in ("sulpp", "lda")
    output_options.fit_and_write(data, input_options, build_pipeline, require_labels)
