"""Transformers that keep a subset of a table's columns."""

from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import TransformerMixin, clone
from sklearn.utils.validation import check_is_fitted, has_fit_parameter, validate_data

from separa._base.column_names import record_column_names
from separa._base.constraints import ARRAY, BOOLEAN, NONE, StringOptions, fitted, parameter
from separa._base.estimator import Estimator, estimator
from separa._engine.scaling import SCALINGS, FeatureTransform, fit_scaling
from separa._runtime.arrays import FloatArray, IntArray, LabelArray
from separa.preprocessing.encoder import TableEncoder

# Scaled training values are near 1. Later steps must be able to square an extreme query value.
_MAX_SCALED_MAGNITUDE = 1e15


@estimator
class SelectedColumns(TransformerMixin, Estimator):
    """Transformer that encodes a table and selects among the encoded features.

    Unlike a pipeline of the same steps, it transforms a data frame that lacks the other columns.

    Parameters
    ----------
    selector : estimator
        An unfitted feature selector with a ``get_support`` method. It is cloned.
    scaler : estimator, default=None
        A scaler for the selector's input. The output is not scaled.
    check_range : bool, default=True
        Whether ``transform`` raises ValueError for a column far outside its training range.

    Attributes
    ----------
    encoder_ : TableEncoder
        The fitted encoder, with every unselected column in its ``dropped_``.
    outputs_ : ndarray of shape (n_selected,)
        The indices of the selected outputs of ``encoder_``. A categorical column has several.
    n_features_in_ : int
        The number of input columns.

    See Also
    --------
    separa.TableEncoder : The encoding step.

    Examples
    --------
    >>> import pandas as pd
    >>> from separa import FisherSelector
    >>> X = pd.DataFrame({"a": [0.1, 0.3, 2.2, 2.1], "b": [1.5, 0.2, 1.4, 0.4]})
    >>> model = SelectedColumns(FisherSelector(1)).fit(X, [0, 0, 1, 1])
    >>> model.transform(X[["a"]]).shape
    (4, 1)
    """

    selector: Any = parameter(None)
    _: KW_ONLY
    scaler: Any = parameter(None)
    check_range: bool = parameter(True, BOOLEAN)

    encoder_: TableEncoder = fitted("estimator")
    outputs_: IntArray = fitted("int", "selected")

    def fit(self, X: Any, y: ArrayLike | None = None, groups: ArrayLike | None = None) -> Self:
        """Fit the encoder, the scaler and the selector.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            The training table.
        y : array-like of shape (n_samples,), default=None
            Class labels.
        groups : array-like of shape (n_samples,), default=None
            Group labels, for a selector that cross-validates its selection.

        Returns
        -------
        self : SelectedColumns
            The fitted transformer.
        """
        validate_data(self, record_column_names(self, X), skip_check_array=True)
        encoder = TableEncoder()
        X_encoded = encoder.fit(X, y)._encode_table(X, check_range=False, should_warn=False)
        if self.scaler is not None:
            X_encoded = np.asarray(clone(self.scaler).fit_transform(X_encoded))
        frame = pd.DataFrame(X_encoded, columns=encoder.get_feature_names_out(), copy=False)
        fit_params = {"groups": groups} if has_fit_parameter(self.selector, "groups") else {}
        is_selected = clone(self.selector).fit(frame, y, **fit_params).get_support()
        if not is_selected.any():
            raise ValueError(
                f"{type(self.selector).__name__} found no feature that separates the classes. "
                "Use a selector that keeps a fixed number of features, such as FisherSelector."
            )
        sources = encoder.sources_[is_selected]
        self.outputs_ = np.flatnonzero(is_selected[np.isin(encoder.sources_, sources)])
        encoder._restrict_columns(sources)
        self.encoder_ = encoder
        return self

    def transform(self, X: Any) -> FloatArray:
        """Encode a table and return the selected features.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            The table to encode. A data frame needs only the selected columns.

        Returns
        -------
        X_selected : ndarray of shape (n_samples, n_selected)
            The selected features, unscaled.
        """
        check_is_fitted(self, "outputs_")
        return self.encoder_._encode_table(X, check_range=self.check_range)[:, self.outputs_]

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> LabelArray:
        """Return the names of the selected features.

        Parameters
        ----------
        input_features : array-like of shape (n_features_in_,), default=None
            The input column names. They must equal ``feature_names_in_`` if that is defined.

        Returns
        -------
        names : ndarray of shape (n_selected,)
            The names that the encoder gives to the selected outputs.
        """
        check_is_fitted(self, "outputs_")
        return self.encoder_.get_feature_names_out(input_features)[self.outputs_]

    def _build_derived_state(self) -> None:
        if not isinstance(self.encoder_, TableEncoder):
            raise ValueError(
                f"encoder_ must be a TableEncoder, got {type(self.encoder_).__name__}."
            )
        if not np.isin(self.outputs_, np.arange(len(self.encoder_.sources_))).all():
            raise ValueError(f"outputs_ must be in [0, {len(self.encoder_.sources_)}).")


@estimator
class ScaledColumns(TransformerMixin, Estimator):
    """Transformer that keeps and scales some columns: the first step of a Recognizer's model.

    Parameters
    ----------
    columns : array-like of int, default=None
        The indices of the columns to keep. None keeps all.
    scaling : {"standard", "arcsinh", "range", "none"}, default="standard"
        "standard" scales by the standard deviation, and "range" by the range. "arcsinh" also
        compresses heavy tails. "none" keeps the relative scales of the columns.

    Attributes
    ----------
    columns_ : ndarray of shape (n_selected,)
        The indices of the kept columns.
    offsets_, scales_, weights_ : ndarray of shape (n_selected,)
        The parameters of each kept column's scaling.
    n_features_in_ : int
        The number of input columns.

    Examples
    --------
    >>> ScaledColumns(columns=[1]).fit_transform([[5.0, 1.0], [7.0, 3.0]]).shape
    (2, 1)
    """

    _: KW_ONLY
    columns: ArrayLike | None = parameter(None, NONE, ARRAY)
    scaling: str = parameter("standard", StringOptions(*SCALINGS))

    columns_: IntArray = fitted("int", "k", indexes="d")
    offsets_: FloatArray = fitted("float", "k")
    scales_: FloatArray = fitted("float", "k")
    weights_: FloatArray = fitted("float", "k")

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Learn the scaling of the kept columns.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The training samples.
        y : None
            Ignored.

        Returns
        -------
        self : ScaledColumns
            The fitted transformer.
        """
        X = self._validate_fit_input(X)
        indices = np.arange(X.shape[1])
        self.columns_ = indices if self.columns is None else indices[np.asarray(self.columns)]
        scaler = fit_scaling(X[:, self.columns_], self.scaling)
        self.offsets_, self.scales_, self.weights_ = scaler.offsets, scaler.scales, scaler.weights
        if self.scaling == "none":
            self.offsets_ = X[0, self.columns_].astype(np.float64)
        return self

    def transform(self, X: ArrayLike) -> FloatArray:
        """Scale the kept columns.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The samples to transform.

        Returns
        -------
        X_scaled : ndarray of shape (n_samples, n_selected)
            The scaled columns, clipped to ±1e15.
        """
        X = self._validate_predict_input(X).take(self.columns_, axis=1)
        parameters = self.scaling, self.offsets_, self.scales_, self.weights_
        scaler = FeatureTransform(*parameters, X[:0], X[0, :0])
        return np.clip(scaler(X), -_MAX_SCALED_MAGNITUDE, _MAX_SCALED_MAGNITUDE)
