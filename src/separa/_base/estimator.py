"""The base of every estimator: declared parameters and fitted state, and validated input."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any, ClassVar, cast, dataclass_transform

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from separa._backends.dask.arrays import PartitionedArray
from separa._backends.protocol import (
    DEVICES,
    Backend,
    DaskRequirement,
    check_device,
    select_backend,
)
from separa._base.column_names import align_column_names, record_column_names
from separa._base.constraints import StringOptions, check_parameters, get_choices, parameter
from separa._base.dispatch import dispatch_standard_methods, reject_dask_input
from separa._base.display import FittedRepr, format_fitted_values, format_html, get_fitted_values
from separa._base.validation import encode_labels, is_all_finite
from separa._runtime.arrays import FloatArray, IntArray, LabelArray

_FAST_PATH_DTYPES = {np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.int64)}


@dataclass_transform(eq_default=False)
def estimator[Class: type](cls: Class) -> Class:
    """Generate the constructor from the class's `parameter` fields, inherited ones included.

    Also make a failed ``fit`` leave the estimator unchanged, and make ``fit``, ``transform`` and
    ``fit_transform`` dispatch Dask input. Other methods use the decorators of `dispatch`.
    """
    target: Any = cls
    dispatch_standard_methods(target)
    if "fit" in vars(cls):
        target.fit = _rollback_on_error(target.fit)
    return cast(Class, dataclass(eq=False, repr=False)(cls))


def _rollback_on_error(fit: Callable[..., Any]) -> Callable[..., Any]:
    """Restore the state after an error or Ctrl-C: a mix of old and new would predict wrongly."""

    @wraps(fit)
    def fit_atomically(self: Estimator, *args: Any, **kwargs: Any) -> Any:
        previous_state = vars(self).copy()
        try:
            return fit(self, *args, **kwargs)
        except BaseException:
            self.__dict__ = previous_state
            raise

    return fit_atomically


@estimator
class Estimator(BaseEstimator):
    """A scikit-learn estimator whose parameters and fitted state are declared as fields."""

    # Input of these dtypes is kept as it is; any other is converted to the first.
    _dtypes: ClassVar[tuple[type, ...]] = (np.float64, np.float32)
    # The alternative that `fit` suggests if it does not support Dask input.
    _dask_hint: ClassVar[str] = "Fit it on a subsample; its row-wise methods are then lazy."

    if not TYPE_CHECKING:  # with __setattr__, a type checker accepts any attribute name
        __repr__ = FittedRepr()

        def __setattr__(self, name: str, value: Any) -> None:
            """Store a named choice in lower case, and its original spelling for ``get_params``."""
            if choices := get_choices(type(self)).get(name):
                # A new dict, because shallow copies of the estimator share the old one.
                spellings = dict(vars(self).pop("_original_spellings", ()))
                spellings.pop(name, None)
                if isinstance(value, str) and value not in choices and value.lower() in choices:
                    spellings[name], value = value, value.lower()
                if spellings:
                    self._original_spellings = spellings
            super().__setattr__(name, value)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters, exactly as they were given.

        Parameters
        ----------
        deep : bool, default=True
            Whether to include the parameters of nested estimators, as ``outer__inner``.

        Returns
        -------
        dict
            The value of each parameter, by name.
        """
        spellings = vars(self).get("_original_spellings", {})
        return {name: spellings.get(name, v) for name, v in super().get_params(deep).items()}

    @cached_property
    def _backend(self) -> Backend[NDArray[Any]]:
        """The backend that ``fit`` selected; for a loaded model, that of its device."""
        return select_backend(device=getattr(self, "device", "cpu"))

    def _get_fitted_values(self) -> dict[str, Any]:
        """Return the values that a fitted estimator displays, by display name."""
        return get_fitted_values(self)

    def _html_repr(self) -> str:
        """Show the fitted values above scikit-learn's diagram, which collapses its attributes."""
        return format_html(format_fitted_values(self)) + super()._html_repr()

    def _build_derived_state(self) -> None:
        """Derive the private attributes from the declared state, after ``fit`` or ``load``.

        Raise ValueError if the state is inconsistent in a way that its shapes do not show.
        """

    def _get_dask_requirements(self) -> DaskRequirement:
        """Return what ``fit`` needs from the first pass over Dask input; raise if unsupported."""
        reject_dask_input(f"{type(self).__name__}.fit", self._dask_hint)

    def _get_holdout_sampler(self) -> Callable[[int], IntArray] | None:
        """Return a map from the row count of Dask input to the rows to hold out of its scatter."""
        return None

    def _validate_fit_input(self, X: ArrayLike) -> FloatArray:
        """Check the parameters, select the backend and record X's columns. Return finite rows.

        The rows may be the caller's own array, in any layout: copy them to keep them. For Dask
        input they are a `PartitionedArray`: use them through ``_backend`` and `map_partitions`.
        """
        check_parameters(self)
        self._backend = select_backend(X, getattr(self, "device", "cpu"))
        if isinstance(X, PartitionedArray):  # validated by `read_partitions`
            return cast(FloatArray, X)
        return self._validate_input(X, reset=True)

    def _validate_labeled_input(
        self, X: ArrayLike, y: ArrayLike | None
    ) -> tuple[FloatArray, LabelArray, IntArray]:
        """Return the result of `_validate_fit_input`, the sorted classes and the encoded labels."""
        y = self._check_labels_given(y)
        X = self._validate_fit_input(X)
        return X, *encode_labels(y, len(X))

    def _check_labels_given(self, y: ArrayLike | None) -> ArrayLike:
        if y is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None.")
        return y

    def _validate_predict_input(self, X: ArrayLike) -> FloatArray:
        """Return finite rows, of one of ``_dtypes``, with the columns seen in ``fit``."""
        self._check_fitted()
        return self._validate_input(X, reset=False)

    def _check_fitted(self) -> None:
        if "n_features_in_" not in vars(self):
            check_is_fitted(self, "n_features_in_")

    def _validate_input(self, X: Any, *, reset: bool) -> FloatArray:
        X = record_column_names(self, X) if reset else align_column_names(self, X)
        # scikit-learn's checks cost more than a small search, so numeric input bypasses them.
        if _is_numeric_frame(X) and is_all_finite(values := X.to_numpy()):
            self._check_column_names(X, reset=reset)
            return values if values.dtype.kind == "f" else values.astype(np.float64)
        if (
            type(X) is np.ndarray
            and X.ndim == 2
            and X.size
            and X.dtype in self._dtypes
            and "feature_names_in_" not in vars(self)
            and (reset or X.shape[1] == self.n_features_in_)
            and is_all_finite(X)
        ):
            self.n_features_in_: int = X.shape[1]
            return X
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                return validate_data(self, X, reset=reset, dtype=self._dtypes)
        except TypeError, ValueError:
            if hasattr(X, "iloc") and X.ndim == 2:
                _check_numeric_columns(X)
            raise

    def _check_column_names(self, frame: Any, *, reset: bool) -> None:
        names = frame.columns.tolist()
        if reset and set(map(type, names)) == {str} and len(set(names)) == len(names):
            self.feature_names_in_, self.n_features_in_ = np.array(names, object), len(names)
        elif reset or names != np.asarray(vars(self).get("feature_names_in_", ())).tolist():
            validate_data(self, frame, reset=reset, skip_check_array=True)


@estimator
class DeviceEstimator(Estimator):
    """An estimator that can run on a GPU.

    Fitting needs the device. A model that is loaded on a machine without it uses the CPU.

    Parameters
    ----------
    device : {"cpu", "cuda"}, default="cpu"
        "cuda" computes pairwise distances on an NVIDIA GPU, and needs PyTorch and Triton.
    """

    _: KW_ONLY
    device: str = parameter("cpu", StringOptions(*DEVICES))

    def _validate_fit_input(self, X: ArrayLike) -> FloatArray:
        check_device(self.device)
        return super()._validate_fit_input(X)


@estimator
class IndexEstimator(DeviceEstimator):
    """An estimator that predicts by querying an index of its training samples."""

    def _transform_for_metric(self, X: FloatArray) -> FloatArray:
        """Convert validated rows to the coordinates of the index."""
        return X

    def _validate_queries(self, X: ArrayLike) -> FloatArray:
        """Validate X, and convert it to the coordinates of the index."""
        return self._transform_for_metric(self._validate_predict_input(X))


def _check_numeric_columns(frame: Any) -> None:
    for name, column in frame.select_dtypes(exclude="number").items():
        try:
            column.dropna().astype(np.float64)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"Column {name!r} does not hold numbers ({error}). Drop it, or put TableEncoder "
                "before this step."
            ) from None


def _is_numeric_frame(X: Any) -> bool:
    """Test whether X is a pandas data frame of float32, float64 and int64 columns."""
    is_frame = hasattr(X, "iloc") and X.ndim == 2 and X.size
    return bool(is_frame) and set(X.dtypes.tolist()) <= _FAST_PATH_DTYPES
