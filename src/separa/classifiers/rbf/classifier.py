"""The radial basis function (RBF) network classifier, and its training steps for Dask input."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_array

from separa._backends.dask.arrays import (
    MAX_SUBSAMPLE_ROWS,
    PartitionedArray,
    PartitionedLabels,
    PartitionedWeights,
    fetch_rows,
    make_row_indices,
    select_row_indices,
)
from separa._backends.protocol import DaskRequirement
from separa._base.classifier import Classifier
from separa._base.constraints import (
    ARRAY,
    NONE,
    POSITIVE,
    SEED,
    IntegerRange,
    RealRange,
    StringOptions,
    fitted,
    parameter,
)
from separa._base.dispatch import dispatch_rows
from separa._base.estimator import DeviceEstimator, estimator
from separa._base.validation import check_multiple_classes
from separa._engine.calibration import compute_softmax, convert_scores_to_logits
from separa._engine.duplicates import rank_within_groups
from separa._engine.rbf.layer import RBF_KERNELS, NormalEquations, RBFLayer
from separa._engine.rbf.metric_learning import RBF_METRICS, RBF_SOLVERS
from separa._engine.rbf.solvers import solve_normal_equations
from separa._engine.rbf.training_set import RBFTrainingSet, build_training_set
from separa._engine.scaling import SCALINGS, FeatureTransform
from separa._runtime import progress
from separa._runtime.arguments import format_argument
from separa._runtime.arrays import BoolArray, FloatArray, IntArray
from separa._runtime.threads import split_range
from separa.classifiers.rbf.network import (
    RBFNetwork,
    compute_kmeans_centers,
    fit_fixed_center_network,
    fit_subsample_scaling,
    refine_with_lbfgs,
    train_network,
)
from separa.classifiers.rbf.tuning import RBFSearchSpace, RBFTrial, tune_rbf_hyperparameters

_AUTO_OPTION = StringOptions("auto")
_FIXED_CENTER_RIDGE = 1e-6
# A squared bandwidth and its inverse must be representable.
_MIN_BANDWIDTH, _MAX_BANDWIDTH = 1e-15, 1e15
# Outputs within this tolerance of the bias mean zero activation. The logits are then those at the
# nearest center, times the scale.
_ZERO_ACTIVATION_TOLERANCE, _FALLBACK_LOGIT_SCALE = 1e-9, 0.1
# A subsample of Dask input includes this many rows of even the rarest class.
_MIN_SUBSAMPLE_CLASS_ROWS = 10


@estimator
class RBFNetworkClassifier(Classifier, DeviceEstimator):
    """A radial basis function (RBF) network, with linear outputs fitted to one-hot targets.

    By default it has a center at each sample and tunes its own scaling, kernel, metric and ridge,
    so it needs neither a scaler nor a grid search.

    Parameters
    ----------
    training : {"auto", "samples", "given", "clustered", "gradient"}, default="auto"
        "samples" puts centers with one bandwidth at the samples, and tunes every "auto" parameter
        by closed-form leave-one-out. "given" uses ``centers``, and "clustered" finds them by
        k-means; both then fit B by least squares. "gradient" starts from either, and optimizes
        centers, bandwidths and B by L-BFGS. "auto" is "given" with ``centers``, else "samples".
    centers : array-like of shape (n_centers, n_features), optional
        The centers, in the data's units.
    n_centers : int, optional
        The maximum number of centers. For "samples", by default every sample up to 10,000, and
        beyond that 4,500 to 9,000, mostly hard examples. For k-means, max(n_classes, 2√n).
    widths : float or array-like of shape (n_centers,), optional
        The bandwidths σ, in scaled units; an array requires ``centers``. By default tuned for
        "samples", and otherwise the root-mean-square distance to the two nearest centers.
    window : {"auto", "gaussian", "exponential", "manhattan"}, default="auto"
        The kernel: φ(u) = exp(-u² / 2), exp(-u), or exp(-u) of the Manhattan distance. Except for
        "samples", "auto" is "gaussian", the only kernel that "gradient" supports.
    ridge : "auto" or float in [0, 1e12], default="auto"
        The regularization strength for B. Except for "samples", "auto" is 1e-6.
    scaling : {"auto", "standard", "arcsinh", "range", "none"}, default="auto"
        The feature scaling. "arcsinh" compresses the tails of skewed features. With ``centers`` or
        ``widths``, "auto" is "none"; otherwise, except for "samples", it is "standard".
    metric : {"auto", "fixed", "weighted", "full", "fisher", "whitened"}, default="auto"
        Metric learning, for "samples". "fixed" learns none. "weighted" and "full" learn feature
        weights or a matrix from the output gradients (a recursive feature machine). "fisher" uses
        Fisher scores as weights. "whitened" shrinks directions of large within-class variance. With
        ``widths``, "auto" is "fixed".
    loss : {"auto", "squared", "hinge"}, default="auto"
        The loss, for "samples". "hinge" is the squared hinge loss, which keeps only the centers
        within the margin. With ``widths``, "auto" is "squared".
    max_iter : int, default=100
        The maximum number of iterations for "gradient".
    random_state : int, RandomState or None, default=0
        The seed for folds, subsamples and the k-means initialization.
    device : {"cpu", "cuda"}, default="cpu"
        The device that computes the final network's activations. Tuning runs on the CPU.
    priors : "uniform", array-like of shape (n_classes,) or dict, optional
        The class priors in deployment, if they differ from those that the model assumes.
    costs : array-like of shape (n_classes, n_classes), optional
        ``costs[i, j]`` is the cost of predicting class j when the true class is i, in the order of
        ``classes_``. `predict` then minimizes the expected cost.
    reject_label : str or number, optional
        The prediction for a rejected sample. Without it, `predict` always returns a class.
    reject_threshold : float in [0, 1], optional
        Reject a sample whose highest probability is below this. Requires ``reject_label``.

    Attributes
    ----------
    centers_, widths_ : ndarray of shape (n_centers, n_features) and (n_centers,)
        w and σ, after scaling and under the metric. Duplicate centers are merged.
    weights_, bias_ : ndarray of shape (n_centers, n_classes) and (n_classes,)
        B and b.
    window_, scaling_ : str
        The kernel and the scaling in use.
    ridge_ : float
        The regularization strength in use.
    offsets_, scales_, feature_weights_ : ndarray of shape (n_features,)
        s = (x - offsets_) × scales_, then its arcsinh under that scaling, times feature_weights_.
    axes_, stretches_ : ndarray of shape (rank, n_features) and (rank,)
        The metric's components A and their scale factors: z = s + (s A' × stretches_) A. The rank
        is 0 unless the metric is "full" or "whitened".
    sharpness_ : float
        The inverse temperature, calibrated on held-out outputs.
    n_iter_ : int
        The number of iterations of "gradient"; 1 for the other training modes.
    classes_ : ndarray of shape (n_classes,)
        The sorted labels.
    class_shares_ : ndarray of shape (n_classes,)
        Each class's fraction of the training weight.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The feature names seen in `fit`, if X had string column names.

    See Also
    --------
    Recognizer : A model search that includes this network.
    ParzenClassifier : Kernel sums without fitted output weights.

    Notes
    -----
    With z the sample after scaling and under the metric, output k is

        fk = Σj Bjk φ(‖z - wj‖ / σj) + bk,

    and the probabilities are softmax(sharpness_ × arcsinh(10 f)). If all activations are zero, the
    logits are a tenth of those at the nearest center, and `predict` returns ``reject_label`` if
    set.

    References
    ----------
    D. Broomhead and D. Lowe, "Multivariable functional interpolation and adaptive networks", 1988.

    J. Moody and C. Darken, "Fast learning in networks of locally-tuned processing units", 1989.

    Examples
    --------
    >>> X, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    >>> model = RBFNetworkClassifier(centers=[[0, 0], [1, 1]], widths=0.7).fit(X, y)
    >>> model.predict(X).tolist()
    [0, 1, 1, 0]
    >>> model.outputs(X).shape
    (4, 2)
    """

    _: KW_ONLY
    training: str = parameter(
        "auto", StringOptions("auto", "samples", "given", "clustered", "gradient")
    )
    centers: ArrayLike | None = parameter(None, NONE, ARRAY)
    n_centers: int | None = parameter(None, NONE, IntegerRange(1))
    widths: Any = parameter(None, NONE, POSITIVE, ARRAY)
    window: str = parameter("auto", _AUTO_OPTION, StringOptions(*RBF_KERNELS))
    ridge: float | str = parameter("auto", _AUTO_OPTION, RealRange(0, 1e12))
    scaling: str = parameter("auto", _AUTO_OPTION, StringOptions(*SCALINGS))
    metric: str = parameter("auto", _AUTO_OPTION, StringOptions(*RBF_METRICS))
    loss: str = parameter("auto", _AUTO_OPTION, StringOptions(*RBF_SOLVERS))
    max_iter: int = parameter(100, IntegerRange(1))
    random_state: Any = parameter(0, SEED)

    scaling_: str = fitted("text")
    offsets_: FloatArray = fitted("float", "d")
    scales_: FloatArray = fitted("float", "d")
    feature_weights_: FloatArray = fitted("float", "d")
    axes_: FloatArray = fitted("float", "r", "d")
    stretches_: FloatArray = fitted("float", "r")
    window_: str = fitted("text")
    centers_: FloatArray = fitted("float", "m", "d")
    widths_: FloatArray = fitted("float", "m")
    weights_: FloatArray = fitted("float", "m", "c")
    bias_: FloatArray = fitted("float", "c")
    ridge_: float = fitted("float")
    sharpness_: float = fitted("float")
    n_iter_: int = fitted("int")

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Select the hyperparameters, train the network and calibrate its probabilities.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The training samples.
        y : array-like of shape (n_samples,)
            Their labels.
        sample_weight : array-like of shape (n_samples,), optional
            Non-negative weights. An integer weight is equivalent to repeating the sample.

        Returns
        -------
        self
            The fitted estimator.
        """
        X, y_encoded, weights = self._fit_classes(X, y, sample_weight)
        check_multiple_classes(self.classes_, "RBFNetworkClassifier")
        training = self._resolve_training_mode()
        rng = check_random_state(self.random_state)
        dask_trainer = None
        if isinstance(X, PartitionedArray):
            dask_trainer = DaskRBFTrainer(X, y_encoded, weights)
            X, y_encoded, weights = dask_trainer.fetch_subsample()
        samples = build_training_set(X, y_encoded, len(self.classes_), rng, weights)
        self.n_iter_ = 1
        with progress.track_task("Training the network"):
            if training == "samples":
                network = self._train_with_sample_centers(samples)
            else:
                network = self._train_with_fixed_centers(samples, rng)
        if training == "gradient":
            network, self.n_iter_ = refine_with_lbfgs(network, samples, self.max_iter)
        if dask_trainer:
            network = dask_trainer.refit_output_weights(
                network, len(samples), use_kernel_penalty=training == "samples"
            )
        return self._set_fitted_state(network)

    @dispatch_rows
    def outputs(self, X: ArrayLike) -> FloatArray:
        """Compute the uncalibrated output layer.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            The samples. A Dask array or data frame gives a lazy Dask array.

        Returns
        -------
        ndarray of shape (n_queries, n_classes)
            The outputs, whose targets are 1 for the true class and 0 for the others.
        """
        return self._compute_outputs(self._validate_predict_input(X))

    def _fit_with_hyperparameters(self, samples: RBFTrainingSet, trial: RBFTrial) -> Self:
        """Fit to a prepared training set, with the already tuned hyperparameters of ``trial``."""
        totals = np.bincount(samples.y_encoded, samples.weights, samples.n_classes)
        self.classes_, self.class_shares_ = np.arange(len(totals)), totals / totals.sum()
        self.n_features_in_, self.n_iter_ = samples.X.shape[1], 1
        network = train_network(samples, trial, self.n_centers, None, self.device)
        return self._set_fitted_state(network)

    def _get_dask_requirements(self) -> DaskRequirement:
        return "rows"

    def _resolve_training_mode(self) -> str:
        has_centers, training = self.centers is not None, self.training
        if training == "auto":
            training = "given" if has_centers else "samples"
        mode, centers = format_argument("training", training), format_argument("centers")
        if training == "given" and not has_centers:
            raise ValueError(f"{mode} needs {centers}.")
        if has_centers and training in ("samples", "clustered"):
            raise ValueError(f"{mode} selects the centers; omit {centers}.")
        if has_centers and self.n_centers is not None:
            raise ValueError(f"Set {centers} or {format_argument('n_centers')}, not both.")
        if not has_centers and np.ndim(self.widths):
            raise ValueError(f"An array of widths needs {centers}. Otherwise pass one number.")
        for name, allowed in (("metric", "fixed"), ("loss", "squared")):
            if training != "samples" and (value := getattr(self, name)) not in ("auto", allowed):
                required = format_argument("training", "samples")
                raise ValueError(f"{format_argument(name, value)} needs {required}; got {mode}.")
        if training == "gradient" and self.window not in ("auto", "gaussian"):
            required = format_argument("window", "gaussian")
            raise ValueError(f"{mode} needs {required}; got {self.window!r}.")
        return training

    def _train_with_sample_centers(self, samples: RBFTrainingSet) -> RBFNetwork:
        values: dict[str, Any] = {}
        if self.widths is not None or (self.n_centers or len(samples)) < len(samples):
            values["losses"] = ["squared"]
        if self.widths is not None:
            transform = fit_subsample_scaling(samples, self._resolve_scaling())
            bandwidth = float(self._validate_bandwidths(transform, 1)[0])
            values.update(scalings=[transform.scaling], metrics=["fixed"], bandwidth=bandwidth)
        names = "scalings", "kernels", "metrics", "losses", "ridges"
        requested = self.scaling, self.window, self.metric, self.loss, self.ridge
        values |= {name: [v] for name, v in zip(names, requested, strict=True) if v != "auto"}
        search_space = RBFSearchSpace(**values)
        trial = tune_rbf_hyperparameters(samples, search_space)
        return train_network(samples, trial, self.n_centers, search_space.bandwidth, self.device)

    def _train_with_fixed_centers(
        self, samples: RBFTrainingSet, rng: np.random.RandomState
    ) -> RBFNetwork:
        transform = fit_subsample_scaling(samples, self._resolve_scaling())
        if self.centers is None:
            centers = compute_kmeans_centers(samples, transform, self.n_centers, rng)
        else:
            centers = check_array(self.centers, dtype=np.float64, input_name="centers")
            if centers.shape[1] != self.n_features_in_:
                raise ValueError(
                    f"centers have {centers.shape[1]} features, but X has {self.n_features_in_}."
                )
            centers = transform(centers)
        bandwidths = None
        if self.widths is not None:
            bandwidths = self._validate_bandwidths(transform, len(centers))
        kernel = "gaussian" if self.window == "auto" else self.window
        ridge = _FIXED_CENTER_RIDGE if isinstance(self.ridge, str) else self.ridge
        return fit_fixed_center_network(
            samples, transform, centers, bandwidths, kernel, ridge, self.device
        )

    def _resolve_scaling(self) -> str:
        if self.scaling != "auto":
            return self.scaling
        return "standard" if self.centers is None and self.widths is None else "none"

    def _validate_bandwidths(self, transform: FeatureTransform, n_centers: int) -> FloatArray:
        bandwidths = np.asarray(self.widths, dtype=np.float64)
        if bandwidths.shape not in ((), (n_centers,)) or not (bandwidths > 0).all():
            raise ValueError(
                f"widths must be one positive number, or one for each of {n_centers} centers; "
                f"got {np.array2string(bandwidths, threshold=6)}."
            )
        if transform.scaling == "none":
            bandwidths = bandwidths * transform.scales[0]
        if not _MIN_BANDWIDTH <= bandwidths.min() <= bandwidths.max() <= _MAX_BANDWIDTH:
            raise ValueError(
                f"widths must be in [{_MIN_BANDWIDTH:g}, {_MAX_BANDWIDTH:g}] after scaling; got "
                f"min={bandwidths.min():g}, max={bandwidths.max():g}. Omit "
                f"{format_argument('widths')} to select them automatically."
            )
        return np.full(n_centers, bandwidths)

    def _set_fitted_state(self, network: RBFNetwork) -> Self:
        transform = network.feature_transform
        self.scaling_, self.offsets_ = transform.scaling, transform.offsets
        self.scales_, self.feature_weights_ = transform.scales, transform.weights
        self.axes_, self.stretches_ = transform.components, transform.axis_scale_factors
        self.window_ = network.kernel
        self.centers_, self.widths_ = network.centers, network.bandwidths
        self.weights_, self.bias_ = network.weights[:-1], network.weights[-1]
        self.ridge_, self.sharpness_ = float(network.ridge), network.inverse_temperature
        self._build_derived_state()
        return self

    def _build_derived_state(self) -> None:
        if self.window_ not in RBF_KERNELS or self.scaling_ not in SCALINGS:
            raise ValueError(f"Unknown window_={self.window_!r} or scaling_={self.scaling_!r}.")
        if not (len(self.widths_) and (self.widths_ > 0).all()):
            raise ValueError(f"widths_ must be non-empty and positive; got {self.widths_}.")
        scaling = self.scaling_, self.offsets_, self.scales_
        metric = self.feature_weights_, self.axes_, self.stretches_
        self._transform = FeatureTransform(*scaling, *metric)
        self._layer = self._backend.create_rbf_layer(self.centers_, self.window_, self.widths_)

    def _compute_outputs(self, X: FloatArray) -> FloatArray:
        return self._layer.compute_outputs(X, self.weights_, self._transform) + self.bias_

    def _compute_logits(self, X: FloatArray) -> tuple[FloatArray, BoolArray]:
        """Compute the logits and a mask of samples with zero activation."""
        outputs = self._compute_outputs(X)
        logits = convert_scores_to_logits(outputs)
        is_inactive = ~(np.abs(outputs - self.bias_).max(axis=1) > _ZERO_ACTIVATION_TOLERANCE)
        if is_inactive.any():
            logits[is_inactive] = self._compute_fallback_logits(X[is_inactive])
        return logits, is_inactive

    def _compute_fallback_logits(self, X: FloatArray) -> FloatArray:
        """Compute the attenuated logits at each row's nearest center."""
        distance_layer = RBFLayer(self.centers_, self.window_)
        nearest = [
            distance_layer.compute_activations(self._transform(X[block])).argmin(axis=1)
            for block in split_range(len(X), 1024)
        ]
        indices, inverse = np.unique(np.concatenate(nearest), return_inverse=True)
        outputs = self._layer.compute_outputs(self.centers_[indices], self.weights_) + self.bias_
        return _FALLBACK_LOGIT_SCALE * convert_scores_to_logits(outputs)[inverse]

    def _compute_posteriors(self, X: FloatArray) -> tuple[FloatArray, BoolArray]:
        logits, is_inactive = self._compute_logits(X)
        return compute_softmax(logits, self.sharpness_), is_inactive


@dataclass
class DaskRBFTrainer:
    """Training on Dask input: the centers come from a subsample, the weights from all rows."""

    X: PartitionedArray
    y_encoded: PartitionedLabels
    weights: PartitionedWeights | None

    def fetch_subsample(self) -> tuple[FloatArray, IntArray, FloatArray | None]:
        """Fetch the rows, encoded labels and weights of a subsample that covers every class."""
        indices = select_row_indices(self.X, MAX_SUBSAMPLE_ROWS)
        expected_counts = self.y_encoded.counts.sum(axis=0) * len(indices) / len(self.X)
        if len(indices) < len(self.X) and expected_counts.min() < 4 * _MIN_SUBSAMPLE_CLASS_ROWS:
            _, first_indices = self.y_encoded.reduce(
                _take_first_class_rows, _merge_first_class_rows, make_row_indices(self.y_encoded)
            )
            indices = np.union1d(indices, first_indices)
        X, y_encoded, weights = fetch_rows(indices, self.X, self.y_encoded, self.weights)
        self._n_sampled = len(indices) if weights is None else np.count_nonzero(weights)
        return X, y_encoded, weights

    def refit_output_weights(
        self, network: RBFNetwork, n_distinct: int, *, use_kernel_penalty: bool
    ) -> RBFNetwork:
        """Refit the output weights to all rows, by merging the partitions' normal equations.

        ``n_distinct`` counts the subsample's distinct rows, whose mean weight is 1 as in memory.
        """
        if len(self.X) <= MAX_SUBSAMPLE_ROWS:
            return network
        scale = n_distinct / self._n_sampled
        if self.weights is not None:
            scale *= self.weights.n_positive / self.weights.sum()
        layer = RBFLayer(network.centers, network.kernel, network.bandwidths)
        n_classes = self.y_encoded.max() + 1
        shared = self.X.broadcast((layer, network.feature_transform, n_classes, scale))
        arguments = self.y_encoded, self.weights, shared
        equations = self.X.reduce(_compute_partition_equations, NormalEquations.merge, *arguments)
        equations = equations._replace(gram=equations.gram.copy(order="F"))
        penalty = layer.compute_activations(network.centers) if use_kernel_penalty else None
        weights = solve_normal_equations(equations, network.ridge, penalty)[0]
        return replace(network, weights=weights)


def _take_first_class_rows(y_encoded: IntArray, indices: IntArray) -> tuple[IntArray, IntArray]:
    """Return the labels and indices of each class's first `_MIN_SUBSAMPLE_CLASS_ROWS` rows."""
    is_kept = rank_within_groups(y_encoded) < _MIN_SUBSAMPLE_CLASS_ROWS
    return y_encoded[is_kept], indices[is_kept]


def _merge_first_class_rows(first: Any, second: Any) -> tuple[IntArray, IntArray]:
    return _take_first_class_rows(*map(np.concatenate, zip(first, second, strict=True)))


def _compute_partition_equations(
    X: FloatArray,
    y_encoded: IntArray,
    weights: FloatArray | None,
    shared: tuple[RBFLayer, FeatureTransform, int, float],
) -> NormalEquations:
    layer, transform, n_classes, scale = shared
    weights = np.full(len(X), scale) if weights is None else weights * scale
    targets = y_encoded[:, None] == np.arange(n_classes)
    return layer.compute_normal_equations(X, targets, weights, transform)
