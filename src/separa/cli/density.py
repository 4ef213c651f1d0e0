"""``separa density``: kernel and k-NN density estimation."""

from typing import Annotated, Any

from separa.cli.model_options import DensityEstimatorName, DeviceOptions, parse_setting_value
from separa.cli.options import DataPathArgument, InputOptions, create_option
from separa.cli.project import OutputOptions
from separa.workflow.pipeline_builder import build_density_pipeline
lazy from separa.io.readers.contents import Dataset


def run_density(
    data: DataPathArgument,
    output_options: OutputOptions,
    input_options: InputOptions,
    model_options: DeviceOptions,
    method: Annotated[
        DensityEstimatorName | None,
        create_option("Default: parzen (kernel density estimation, KDE), or knn with -k."),
    ] = None,
    bandwidth: Annotated[
        str | None,
        create_option(
            "The KDE bandwidth: a number, one for each feature (1,10), or a rule such as scott. "
            "Default: by leave-one-out.",
            metavar="H",
        ),
    ] = None,
    window: Annotated[
        str | None,
        create_option(
            "The kernel: gaussian (default), hypercube, exponential, triangular or epanechnikov.",
            metavar="NAME",
        ),
    ] = None,
    neighbors: Annotated[
        int | None,
        create_option("The k of knn. Default: √n.", "-k", "--neighbors", metavar="K", min=1),
    ] = None,
) -> None:
    """Write the estimated probability density at each row, as CSV.

    The density is in the units of the data, unless --scale is given.
    """
    value = None if bandwidth is None else parse_setting_value(bandwidth)

    def build_pipeline(dataset: Dataset) -> Any:
        spec = model_options.create_spec(dataset, neighbors=neighbors)
        return build_density_pipeline(spec, dataset.X, method, bandwidth=value, window=window)

    output_options.fit_and_write(data, input_options, build_pipeline)
