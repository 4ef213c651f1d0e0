"""A classifier that selects its own preprocessing, model and hyperparameters."""

from dataclasses import KW_ONLY, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn import config_context
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import validate_data

from separa._backends.protocol import check_device
from separa._base.classifier import Classifier, has_encoded_classes
from separa._base.column_names import record_column_names
from separa._base.constraints import (
    BOOLEAN,
    NONE,
    SEED,
    IntegerRange,
    check_parameters,
    fitted,
    parameter,
)
from separa._base.estimator import DeviceEstimator, estimator
from separa._base.validation import check_multiple_classes, encode_groups
from separa._engine.calibration import compute_softmax
from separa._engine.rbf.training_set import RBFTrainingSet, build_training_set
from separa._runtime.arrays import FloatArray, IntArray
from separa._runtime.threads import map_threads
from separa.preprocessing.encoder import TableEncoder
from separa.preprocessing.selected_columns import ScaledColumns
from separa.workflow.group_inference import infer_groups
from separa.workflow.model_search.protocol import Trial, apply_steps, compute_logits
from separa.workflow.model_search.search import (
    compute_ensemble_weights,
    search_models,
    summarize_model_search,
)

# On more samples, a second model costs more than it is likely to gain.
_MAX_ENSEMBLE_ROWS = 8000
# Each RBF network stores a copy of the rows: this bounds the number of values in all copies.
_MAX_ENSEMBLE_VALUES = 25_000_000
_MAX_FINAL_SELECTION_ROWS = 3000


@estimator
class Recognizer(Classifier, DeviceEstimator):
    """Classifier with automatic model selection.

    It selects the scaling, feature selection, projection, classifier and hyperparameters. RBF
    networks, Gaussian classifiers (LDA and QDA), k-NN and Parzen windows are compared by the log
    loss of their calibrated out-of-fold probabilities. X may be a data frame with missing values,
    categorical columns and identifier columns.

    Parameters
    ----------
    max_features : int, optional
        Maximum number of columns of X to use. A categorical column counts once.
    max_models : int, default=6
        Maximum size of the ensemble, which is used only if it lowers the validation loss. 1 selects
        a single model.
    random_state : int, RandomState or None, default=0
        Seed of the folds and subsamples.
    check_range : bool, default=True
        Whether prediction raises ValueError for a column that lies mostly far outside its training
        range, as one in other units does. It can be changed after `fit`.
    device : {"cpu", "cuda"}, default="cpu"
        Device for the selected RBF, k-NN and Parzen models. The search runs on the CPU.
    priors : "uniform", array-like of shape (n_classes,) or dict, optional
        Class priors at prediction time, if they differ from the training frequencies.
    costs : array-like of shape (n_classes, n_classes), optional
        ``costs[i, j]`` is the cost of predicting class j when the true class is i. `predict` then
        minimizes the expected cost.
    reject_label : str or number, optional
        Label that `predict` returns for a rejected sample. Without it, no sample is rejected.
    reject_threshold : float in [0, 1], optional
        Minimum probability of the predicted class. Requires `reject_label`.

    Attributes
    ----------
    summary_ : str
        Description of the selected models and the runner-up.
    columns_ : ndarray of shape (n_used,)
        Indices of the columns of X in use. A data frame passed to `predict` may omit the others.
    encoder_ : TableEncoder
        Encoder of X as a numeric matrix.
    models_ : list of Pipeline
        Selected models, best first. Each maps the encoder's output to indices into `classes_`.
    weights_ : ndarray of shape (n_models,)
        Ensemble weights, which sum to 1.
    sharpness_ : ndarray of shape (n_models,)
        Inverse temperature that calibrates each model.
    classes_ : ndarray of shape (n_classes,)
        Sorted class labels.
    class_shares_ : ndarray of shape (n_classes,)
        Class frequencies in the training set.
    n_features_in_ : int
        Number of columns seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Column names, if `fit` received a data frame.

    See Also
    --------
    RBFNetworkClassifier : The main candidate, with every hyperparameter exposed.
    TableEncoder : The handling of missing values, categories and identifiers.
    evaluate : An unbiased accuracy estimate, which repeats the search in each fold.

    Notes
    -----
    The probabilities are softmax(Σₘ wₘ βₘ zₘ(x)), where zₘ are the logits of model m, wₘ is its
    weight and βₘ its inverse temperature. wₘ is proportional to exp(-(Lₘ - L₁) / (0.8 s)), where
    Lₘ is the model's validation log loss, L₁ the lowest, and s = √(L₁ / n_validation). Models with
    less than a tenth of the largest weight are dropped. Above 8,000 samples, one model is used.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from separa import Recognizer
    >>> X, y = load_wine(return_X_y=True)
    >>> model = Recognizer().fit(X[::2], y[::2])
    >>> model.score(X[1::2], y[1::2]) > 0.9
    True
    """

    _: KW_ONLY
    max_features: int | None = parameter(None, NONE, IntegerRange(1))
    max_models: int = parameter(6, IntegerRange(1))
    random_state: Any = parameter(0, SEED)
    check_range: bool = parameter(True, BOOLEAN)

    encoder_: TableEncoder = fitted("estimator")
    models_: list[Pipeline] = fitted("estimator", "m")
    weights_: FloatArray = fitted("float", "m")
    sharpness_: FloatArray = fitted("float", "m")
    summary_: str = fitted("text")

    @property
    def columns_(self) -> IntArray:
        """Indices of the columns of X in use, of shape (n_used,)."""
        return np.unique(self.encoder_.sources_)

    _dask_hint = "Use RBFNetworkClassifier, KNNClassifier or GaussianClassifier."

    @config_context(transform_output="default")
    def fit(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Search the candidates, and fit the best ones on all the samples.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_columns)
            Training data, which may have missing values and categorical columns.
        y : array-like of shape (n_samples,)
            Class labels. There must be at least two classes.
        sample_weight : array-like of shape (n_samples,), optional
            Non-negative weights. A weight of 2 is equivalent to two identical rows.
        groups : array-like of shape (n_samples,) or False, optional
            Samples with the same value, such as a patient or a batch, are held out together, so
            that the selection and the calibration apply to new groups. By default, groups are
            inferred from identifier columns and near-duplicate rows. False disables that.

        Returns
        -------
        self : Recognizer
            The fitted estimator.
        """
        check_parameters(self)
        check_device(self.device)
        self._check_labels_given(y)
        self.encoder_ = TableEncoder().fit(X, y)
        X_encoded, y_encoded, weights = self._fit_classes(X, y, sample_weight)
        check_multiple_classes(self.classes_, "Recognizer")
        rng, n_classes = check_random_state(self.random_state), len(self.classes_)
        grouping = infer_groups(X, y_encoded, groups)
        group_ids = encode_groups(grouping.groups if grouping else None, len(X_encoded))
        samples = build_training_set(X_encoded, y_encoded, n_classes, rng, weights, group_ids)
        check_multiple_classes(self.classes_[np.unique(samples.y_encoded)], "Recognizer")

        sources = self.encoder_.sources_
        is_limited = self.max_features is not None and self.max_features < len(self.columns_)
        trials, scorer = search_models(samples, sources, self.max_features if is_limited else None)
        max_copies = max(1, _MAX_ENSEMBLE_VALUES // (len(samples) * len(sources)))
        max_models = min(self.max_models, max_copies if len(samples) <= _MAX_ENSEMBLE_ROWS else 1)
        scores = [trial.score for trial in trials[:max_models]]
        self.weights_ = compute_ensemble_weights(scores, scorer)

        selected = trials[: len(self.weights_)]
        samples, columns = self._drop_unused_columns(samples, selected)
        self.models_ = map_threads(
            lambda index: _fit_pipeline(selected[index], columns[index], samples, self.device),
            range(len(selected)),
            uses_blas=True,
        )
        self.sharpness_ = np.array([score.inverse_temperature for score in scores[: len(selected)]])
        for index, model in enumerate(self.models_):  # a classifier may have recalibrated itself
            self.sharpness_[index] = getattr(model[-1], "sharpness_", self.sharpness_[index])
        column_counts = len(self.columns_), self.n_features_in_
        self.summary_ = summarize_model_search(trials, self.weights_, scorer, *column_counts)
        if grouping and grouping.description:
            self.summary_ += f" {grouping.format_note()}"
        self._build_derived_state()
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _get_fitted_values(self) -> dict[str, Any]:
        values = super()._get_fitted_values()
        return values and self.encoder_._get_fitted_values() | values

    def _validate_fit_input(self, X: Any) -> FloatArray:
        validate_data(self, record_column_names(self, X), skip_check_array=True)
        return self.encoder_._encode_table(X, check_range=False, should_warn=False)

    def _validate_predict_input(self, X: Any) -> FloatArray:
        self._check_fitted()
        return self.encoder_._encode_table(X, check_range=self.check_range)

    def _drop_unused_columns(
        self, samples: RBFTrainingSet, trials: list[Trial]
    ) -> tuple[RBFTrainingSet, list[IntArray | None]]:
        """Drop the columns that no model uses; return each model's among the rest, None for all."""
        sources, subset = self.encoder_.sources_, samples.take_subset(_MAX_FINAL_SELECTION_ROWS)
        columns = {}
        for representation in {trial.representation for trial in trials}:
            selected = representation.select_columns(subset, sources)
            columns[representation] = np.arange(len(sources)) if selected is None else selected
        used = np.unique(np.concatenate(list(columns.values())))
        if len(used) < len(sources):
            self.encoder_._restrict_columns(sources[used])
            samples = replace(samples, X=samples.X[:, used])
        renumbered = [np.searchsorted(used, columns[trial.representation]) for trial in trials]
        return samples, [None if len(indices) == len(used) else indices for indices in renumbered]

    def _compute_posteriors(self, X: FloatArray) -> tuple[FloatArray, None]:
        logits = np.zeros((len(X), len(self.classes_)))
        for model, factor in zip(self.models_, self.weights_ * self.sharpness_, strict=True):
            classifier, X_transformed = model.steps[-1][1], apply_steps(model.steps[:-1], X)
            logits[:, classifier.classes_] += factor * compute_logits(classifier, X_transformed)
        logits[:, self.class_shares_ == 0] = -np.inf
        return compute_softmax(logits, 1), None

    def _build_derived_state(self) -> None:
        n_classes, weights = len(self.classes_), self.weights_
        if not isinstance(self.encoder_, TableEncoder):
            raise ValueError(
                f"encoder_ must be a TableEncoder; got {type(self.encoder_).__name__}."
            )
        for model in self.models_:
            if not (isinstance(model, Pipeline) and has_encoded_classes(model[-1], n_classes)):
                raise ValueError(f"models_ must be pipelines with labels in range({n_classes}).")
        if not (np.isclose(weights.sum(), 1) and weights.min() > 0):
            raise ValueError(f"weights_ must be positive and sum to 1; got {weights}.")
        if not np.isfinite(self.sharpness_).all():
            raise ValueError(f"sharpness_ must be finite; got {self.sharpness_}.")


def _fit_pipeline(
    trial: Trial, columns: IntArray | None, samples: RBFTrainingSet, device: str
) -> Pipeline:
    """Fit the trial's representation, scaler and classifier on all the samples."""
    candidate, steps = trial.candidate, trial.representation.fit_steps(samples)
    if columns is not None or not candidate.scales_input:
        scaling = "none" if candidate.scales_input else candidate.scaling
        scaler = ScaledColumns(columns=columns, scaling=scaling)
        steps.append(("scale", scaler.fit(apply_steps(steps, samples.get_rows()))))
    samples = replace(samples, X=apply_steps(steps, samples.X))
    return Pipeline([*steps, ("classify", candidate.fit_estimator(samples, device))])
