"""A classifier fitted to the samples that an instance selection method keeps."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone

from separa._base.classifier import Classifier, has_encoded_classes
from separa._base.constraints import fitted, parameter
from separa._base.estimator import estimator
from separa._runtime.arrays import BoolArray, FloatArray, IntArray


@estimator
class EditedClassifier(Classifier):
    """Instance selection (editing or condensing) followed by a classifier.

    A scikit-learn pipeline cannot drop rows, so this estimator combines both steps. Set priors,
    costs and rejection here, not on the inner classifier.

    Parameters
    ----------
    editor : WilsonEditor, HartCondenser or VoronoiEditor
        Instance selection method. It is cloned before fitting.
    classifier : separa classifier
        Classifier for the samples that are kept. It is cloned before fitting.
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
    sample_indices_ : ndarray of shape (n_kept,)
        Indices of the training samples that were kept.
    classifier_ : separa classifier
        Classifier fitted to those samples, with indices into `classes_` as labels.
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
    WilsonEditor : Removal of the samples that their neighbors misclassify.
    HartCondenser : A subset that classifies all training samples correctly.
    VoronoiEditor : The samples that define the 1-NN decision boundary.

    Notes
    -----
    A class whose samples are all removed has probability 0.

    Examples
    --------
    >>> from separa import KNNClassifier, WilsonEditor
    >>> from separa.workflow.edited_classifier import EditedClassifier
    >>> X, y = [[0], [1], [2], [3], [4], [10], [11], [12]], list("aabaabbb")
    >>> model = EditedClassifier(WilsonEditor(3), KNNClassifier(1)).fit(X, y)
    >>> model.predict([[2], [11]]).tolist()
    ['a', 'b']
    """

    editor: Any = parameter(None)
    classifier: Any = parameter(None)

    sample_indices_: IntArray = fitted("int", "kept")
    classifier_: Any = fitted("estimator")

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Select training samples with the editor, and fit the classifier to them.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Training data.
        y : array-like of shape (n_samples,)
            Class labels.

        Returns
        -------
        self : EditedClassifier
            The fitted estimator.
        """
        X_train, y_encoded, _ = self._fit_classes(X, y)
        editor = clone(self.editor)
        self.classifier_ = clone(self.classifier).fit(*editor.fit_resample(X_train, y_encoded))
        self.sample_indices_ = editor.sample_indices_
        self._build_derived_state()
        return self

    def _build_derived_state(self) -> None:
        inner, n_classes, n_features = self.classifier_, len(self.classes_), self.n_features_in_
        if not has_encoded_classes(inner, n_classes) or inner.n_features_in_ != n_features:
            raise ValueError(
                f"classifier must be a separa classifier with {n_features} features and labels in "
                f"range({n_classes}); got a {type(inner).__name__}."
            )

    def _compute_posteriors(self, X: FloatArray) -> tuple[FloatArray, BoolArray | None]:
        # Editing may remove an entire class, whose probability is then 0.
        inner_posteriors, is_rejected = self.classifier_._compute_posteriors(X)
        posteriors = np.zeros((len(X), len(self.classes_)))
        posteriors[:, self.classifier_.classes_] = self.classifier_._apply_priors(inner_posteriors)
        return posteriors, is_rejected
