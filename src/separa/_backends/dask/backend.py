"""The implementation of the backend protocol for partitioned data."""

from functools import partial

from separa._backends.dask.arrays import PartitionedArray, PartitionedLabels
from separa._backends.dask.kernel_density import DaskKernelSumIndex
from separa._backends.dask.neighbor_search import DaskNeighborIndex, DaskRadiusCoverage
from separa._engine.rbf.layer import RBFLayer
from separa._engine.scatter.statistics import CovarianceType, Scatter, compute_scatter
from separa._runtime.arrays import FloatArray, IntArray


class DaskBackend:
    """The `Backend` that runs the CPU engines on each partition, and merges their results."""

    create_neighbor_index = DaskNeighborIndex
    create_radius_coverage = DaskRadiusCoverage
    create_kernel_sum_index = DaskKernelSumIndex
    # A layer is small, so it is sent to each partition, and the normal equations are merged.
    create_rbf_layer = RBFLayer

    def compute_scatter(
        self,
        X: PartitionedArray,
        y_encoded: PartitionedArray | None = None,
        n_classes: int | None = None,
        *,
        weights: PartitionedArray | None = None,
        covariance_type: CovarianceType = "pooled",
        allow_float32: bool = False,
    ) -> Scatter:
        """Return the scatter from the first pass over X, or compute it in another, in float64."""
        key = covariance_type, y_encoded, weights
        if key not in X.scatter_cache:
            if n_classes is None:
                n_classes = y_encoded.max() + 1 if isinstance(y_encoded, PartitionedLabels) else 1
            initialize = partial(_compute_partition_scatter, n_classes, covariance_type)
            X.scatter_cache[key] = X.reduce(initialize, Scatter.merge, y_encoded, weights)
        return X.scatter_cache[key]


def _compute_partition_scatter(
    n_classes: int,
    covariance_type: CovarianceType,
    X: FloatArray,
    labels: IntArray | None,
    weights: FloatArray | None,
) -> Scatter:
    return compute_scatter(X, labels, n_classes, weights=weights, covariance_type=covariance_type)
