"""The bases of the kernel density estimators: the references, their weights and the bandwidth."""

from dataclasses import KW_ONLY
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from separa._backends.dask.arrays import PartitionedArray, drop_zero_weight_rows, persist_rows
from separa._backends.dask.kernel_density import DaskBandwidthData
from separa._backends.protocol import DaskRequirement, get_device_class
from separa._base.constraints import ARRAY, NONE, POSITIVE, StringOptions, fitted, parameter
from separa._base.dispatch import reject_dask_input
from separa._base.estimator import IndexEstimator, estimator
from separa._engine.kernel_density.bandwidth import (
    BandwidthCriterion,
    BandwidthData,
    compute_scheduled_bandwidths,
    compute_scott_bandwidths,
    search_bandwidths,
    select_candidate_bandwidth,
)
from separa._engine.kernel_density.index import KernelSumIndex
from separa._engine.kernel_density.kernels import DENSITY_KERNELS
from separa._runtime.arguments import format_argument
from separa._runtime.arrays import FloatArray, IntArray

_MIN_BANDWIDTH, _MAX_BANDWIDTH = 1e-300, 1e300
_MAX_CANDIDATE_RATIO = 1e100


@estimator
class KernelEstimator(IndexEstimator):
    """An estimator that keeps the samples of positive weight, and their leave-one-out scores."""

    _: KW_ONLY
    candidates: ArrayLike | None = parameter(None, NONE, ARRAY)

    references_: FloatArray = fitted("float", "n", "m")
    sample_weight_: FloatArray | None = fitted("float", "n", optional=True)
    candidates_: FloatArray | None = fitted("float", "tried", optional=True)
    leave_one_out_scores_: FloatArray | None = fitted("float", "tried", optional=True)
    leave_one_out_score_: float | None = fitted("float", optional=True)

    def _get_dask_requirements(self) -> DaskRequirement:
        return "references"

    def _store_references(
        self,
        X: FloatArray,
        weights: FloatArray | None,
        labels: IntArray | None = None,
        n_classes: int = 1,
    ) -> BandwidthData | DaskBandwidthData:
        self.sample_weight_, rows, kept_labels = drop_zero_weight_rows(weights, X, labels)
        self.references_ = persist_rows(rows)
        self.candidates_ = self.leave_one_out_scores_ = self.leave_one_out_score_ = None
        data: tuple[Any, Any, Any, int]
        data = self.references_, self.sample_weight_, kept_labels, n_classes
        if isinstance(X, PartitionedArray):
            return DaskBandwidthData(*data)
        return BandwidthData(*data, get_device_class(KernelSumIndex, self.device))

    def _tune_bandwidth(
        self,
        data: BandwidthData | DaskBandwidthData,
        kernel: str,
        criterion: BandwidthCriterion,
        *,
        isotropic: bool,
    ) -> FloatArray:
        factor = 1.0
        if isinstance(data, DaskBandwidthData):
            data, factor = data.fetch_subsample()
        if self.candidates is None:
            result = search_bandwidths(data, kernel, criterion, isotropic=isotropic)
            result = result._replace(bandwidths=result.bandwidths * factor)
        else:
            candidates = check_bandwidths("candidates", self.candidates)
            if candidates.max() / _MAX_CANDIDATE_RATIO > candidates.min():
                raise ValueError(
                    f"candidates must be within a factor of {_MAX_CANDIDATE_RATIO:g}; got "
                    f"min={candidates.min():g}, max={candidates.max():g}."
                )
            result = select_candidate_bandwidth(data, kernel, criterion, candidates)
        bandwidths, self.candidates_, self.leave_one_out_scores_, self.leave_one_out_score_ = result
        return bandwidths

    def _get_local_index(self, method_name: str) -> KernelSumIndex:
        """Return the index, for a method that needs the references in memory."""
        self._check_fitted()
        if not isinstance(self._index, KernelSumIndex):
            hint = "Save the model and load it, which fetches its samples."
            reject_dask_input(f"{type(self).__name__}.{method_name}", hint)
        return self._index

    def _check_parameter_applies(self, name: str, bandwidth_name: str, rule: str) -> None:
        bandwidth = getattr(self, bandwidth_name)
        if getattr(self, name) is None or (isinstance(bandwidth, str) and bandwidth == rule):
            return
        required = format_argument(bandwidth_name, rule)
        raise ValueError(f"{name} has no effect unless {required}; omit one of them.")

    def _build_index(
        self,
        bandwidths: FloatArray,
        kernel: str,
        labels: IntArray | None = None,
        n_classes: int = 1,
    ) -> None:
        X, weights = self.references_, self.sample_weight_
        if not X.size or X.shape[1] != len(bandwidths):
            expected = f"(n_samples, {len(bandwidths)})"
            raise ValueError(f"references_ must have shape {expected}; got {X.shape}.")
        if isinstance(weights, np.ndarray) and not weights.min() > 0:
            raise ValueError(f"sample_weight_ must be positive; got min={weights.min():g}.")
        check_bandwidths("The fitted bandwidth", bandwidths)
        self._index = self._backend.create_kernel_sum_index(
            X, bandwidths, kernel, weights, labels, n_classes
        )


@estimator
class ParzenEstimator(KernelEstimator):
    """A `KernelEstimator` with a choice of kernel and of bandwidth rule."""

    _: KW_ONLY
    bandwidth: Any = parameter("auto", StringOptions("auto", "scott", "schedule"), POSITIVE, ARRAY)
    window: str = parameter("gaussian", StringOptions(*DENSITY_KERNELS))
    first_bandwidth: Any = parameter(None, NONE, POSITIVE, ARRAY)

    bandwidth_: FloatArray = fitted("float", "d")

    def _fit_bandwidth(
        self, data: BandwidthData | DaskBandwidthData, criterion: BandwidthCriterion
    ) -> None:
        self._check_parameter_applies("candidates", "bandwidth", "auto")
        self._check_parameter_applies("first_bandwidth", "bandwidth", "schedule")
        if not isinstance(self.bandwidth, str):
            self.bandwidth_ = self._broadcast_bandwidth("bandwidth")
        elif self.bandwidth == "scott":
            self.bandwidth_ = compute_scott_bandwidths(data)
        elif self.bandwidth == "schedule":
            is_given = self.first_bandwidth is not None
            first = self._broadcast_bandwidth("first_bandwidth") if is_given else None
            self.bandwidth_ = compute_scheduled_bandwidths(data, first)
        else:
            self.bandwidth_ = self._tune_bandwidth(data, self.window, criterion, isotropic=False)

    def _broadcast_bandwidth(self, name: str) -> FloatArray:
        bandwidths = check_bandwidths(name, getattr(self, name))
        if len(bandwidths) not in (1, self.n_features_in_):
            raise ValueError(
                f"{name} has {len(bandwidths)} values, but X has {self.n_features_in_} features. "
                "Pass one number, or one for each feature."
            )
        return np.full(self.n_features_in_, bandwidths)


def check_bandwidths(name: str, value: ArrayLike) -> FloatArray:
    """Validate a bandwidth or a flat list of them, and return a float64 array."""
    array = np.array(value, ndmin=1)
    is_numeric = array.dtype.kind in "iuf" and array.ndim == 1 and array.size
    if is_numeric and _MIN_BANDWIDTH <= float(array.min()) <= float(array.max()) <= _MAX_BANDWIDTH:
        return array.astype(np.float64)
    raise ValueError(
        f"{name} must hold positive numbers, from {_MIN_BANDWIDTH:g} to {_MAX_BANDWIDTH:g}; "
        f"got {value!r}."
    )
