"""Applying a fitted estimator or pipeline to new data, one batch at a time."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, pairwise
from typing import Any, Protocol

import numpy as np
import pandas as pd

from separa._base.classifier import is_argmax_classifier
from separa._runtime.arrays import FloatArray, IntArray
from separa._runtime.text import format_quoted_list
from separa.preprocessing.encoder import TableEncoder
from separa.preprocessing.notation import get_notations, set_notations
from separa.preprocessing.ranges import InputSession


class Batch(Protocol):
    """Consecutive samples of a file."""

    @property
    def X(self) -> Any:
        """A data frame, or a sequence of images."""

    @property
    def rows(self) -> IntArray:
        """Each sample's row number in the file, for error messages."""


def flatten_steps(model: Any) -> list[tuple[str, Any]]:
    """Return the named steps of a pipeline and its nested pipelines, or ``model`` as one step."""
    if not hasattr(model, "steps"):
        return [("model", model)]
    steps: list[tuple[str, Any]] = []
    for name, step in model.steps:
        if step != "passthrough":
            steps += flatten_steps(step) if hasattr(step, "steps") else [(name, step)]
    return steps


def get_encoder(step: Any) -> Any:
    """Return the encoder inside ``step``, or ``step`` if it has none."""
    return getattr(step, "encoder_", step)


def disable_range_checks(model: Any) -> None:
    """Set ``check_range=False`` in every step that has the parameter."""
    for _, step in flatten_steps(model):
        if hasattr(step, "check_range"):
            step.set_params(check_range=False)


def apply_model(model: Any, batch: Batch, *, probabilities: bool = False) -> pd.DataFrame:
    """Compute predictions, densities or coordinates, depending on the last step of ``model``."""
    name, last = flatten_steps(model)[-1]
    if probabilities and not hasattr(last, "predict_proba"):
        raise ValueError(f"{type(last).__name__} does not predict probabilities.")
    X = transform_batch(model, batch)
    if hasattr(last, "predict") and name != "project":  # SULPP both predicts and transforms
        return _build_prediction_frame(last, X, probabilities)
    if hasattr(last, "score_samples"):
        return build_density_frame(last.score_samples(X))
    if hasattr(last, "transform"):
        return pd.DataFrame(np.asarray(last.transform(X)), columns=last.get_feature_names_out())
    raise ValueError(
        f"{type(last).__name__} has no predict, score_samples or transform. Use it from Python."
    )


def transform_batch(model: Any, batch: Batch) -> Any:
    """Apply every step of ``model`` but the last."""
    steps = flatten_steps(model)
    X = _prepare_input(steps[0][1], batch)
    for _, step in steps[:-1]:
        X = step.transform(X)
    return X


def build_density_frame(log_density: FloatArray) -> pd.DataFrame:
    """Return the columns ``log_density`` and ``density``."""
    with np.errstate(over="ignore"):
        return pd.DataFrame({"log_density": log_density, "density": np.exp(log_density)})


def apply_model_to_batches[B: Batch](
    model: Any, batches: Iterable[B], report_note: Callable[[str], None], probabilities: bool
) -> Iterator[tuple[B, pd.DataFrame]]:
    """Yield each batch, in order, with its `apply_model` result.

    The range check covers all batches together, and raises before the last one is yielded.
    ``report_note`` is called once for each column that has unseen categories.
    """
    steps = flatten_steps(model)
    encoder, last = get_encoder(steps[0][1]), steps[-1][1]
    is_density = hasattr(last, "score_samples") and not hasattr(last, "predict")
    reported: set[str] = set()
    session = None
    for batch, next_batch in pairwise(chain(batches, [None])):
        assert batch is not None
        if session is None:
            # Image features have no units, and a density may be evaluated at any point.
            session = InputSession(check_range=isinstance(batch.X, pd.DataFrame) and not is_density)
        with session.activate():
            results = apply_model(model, batch, probabilities=probabilities)
        if next_batch is None:
            session.check_columns()
        if isinstance(encoder, TableEncoder):
            unseen = encoder.unseen_categories(_prepare_input(encoder, batch))
            for name in [name for name in unseen if name not in reported]:
                report_note(
                    f"Column {name!r} has unseen categories {format_quoted_list(unseen[name])}; "
                    "they are treated as missing values."
                )
            reported.update(unseen)
        yield batch, results


def _prepare_input(step: Any, batch: Batch) -> Any:
    """Return ``batch.X`` as the first step expects it, or raise for values that it cannot take."""
    X, encoder = batch.X, get_encoder(step)
    if not isinstance(X, pd.DataFrame):
        return X
    if not hasattr(encoder, "medians_") and (is_missing := X.isna().to_numpy()).any():
        row, column = np.argwhere(is_missing)[0]
        raise ValueError(
            f"Row {batch.rows[row]}, column {X.columns[column]!r} is empty, and this model does "
            "not impute missing values. Fill it in, or fit a model that begins with a TableEncoder."
        )
    notations = get_notations(X)
    if not isinstance(encoder, TableEncoder):
        for name, notation in notations.items():
            if notation.token_values:
                raise ValueError(
                    f"Column {name!r} holds {format_quoted_list(notation.token_values)}; this model"
                    " expects numbers. Replace them, or fit one that begins with a TableEncoder."
                )
        return X if hasattr(step, "feature_names_in_") else X.to_numpy()
    if hasattr(step, "feature_names_in_"):
        return X
    # Unlike an array, a frame with default column names keeps the notations.
    renamed = X.set_axis(range(X.shape[1]), axis=1)
    set_notations(renamed, {X.columns.get_loc(name): value for name, value in notations.items()})
    return renamed


def _build_prediction_frame(classifier: Any, X: Any, probabilities: bool) -> pd.DataFrame:
    posteriors = classifier.predict_proba(X) if probabilities else None
    if posteriors is not None and is_argmax_classifier(classifier):
        columns = {"prediction": classifier.classes_[posteriors.argmax(axis=1)]}
    else:
        columns = {"prediction": classifier.predict(X)}
    if hasattr(classifier, "predict_status"):
        columns["status"] = classifier.predict_status(X)
    if posteriors is not None:
        names = [f"probability_{label}" for label in classifier.classes_]
        columns |= dict(zip(names, posteriors.T, strict=True))
    return pd.DataFrame(columns)
