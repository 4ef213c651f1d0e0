"""Temperature scaling of a classifier's scores, and their log loss on held-out samples.

Probabilities are softmax(inverse_temperature × logits), which preserves the order of the classes.
"""

from dataclasses import dataclass

import numpy as np

from separa._runtime.arrays import FloatArray, IntArray

# The arcsinh that makes logits is linear below these magnitudes, and logarithmic above them.
_SCORE_NOISE_SCALE = 0.1
_LOG_ODDS_SCALE = 3.0

DEFAULT_INVERSE_TEMPERATURE = 1.5
_MIN_INVERSE_TEMPERATURE, _MAX_INVERSE_TEMPERATURE = 0.05, 50.0


def convert_scores_to_logits(scores: FloatArray) -> FloatArray:
    """Convert probability estimates with additive noise, such as network outputs or votes."""
    return np.arcsinh(scores / _SCORE_NOISE_SCALE)


def convert_posteriors_to_logits(posteriors: FloatArray) -> FloatArray:
    """Convert a density model's posteriors, compressing their unreliable extreme log odds."""
    logs = np.log(np.maximum(posteriors, 1e-300))
    return np.arcsinh((logs - logs.max(axis=1, keepdims=True)) / _LOG_ODDS_SCALE)


def compute_softmax(logits: FloatArray, inverse_temperature: float) -> FloatArray:
    """Compute the row-wise softmax of ``inverse_temperature * logits``."""
    odds = np.exp(inverse_temperature * (logits - logits.max(axis=1, keepdims=True)))
    return odds / odds.sum(axis=1, keepdims=True)


@dataclass(frozen=True)
class CalibratedScore:
    """The result of calibrating held-out logits.

    Attributes
    ----------
    inverse_temperature : float
    probabilities : ndarray of shape (n_samples, n_classes)
    losses : ndarray of shape (n_samples,)
        Log loss of each sample.
    loss : float
        Weighted mean of `losses`.
    """

    inverse_temperature: float
    probabilities: FloatArray
    losses: FloatArray
    loss: float


class LogLossScorer:
    """A scorer of held-out predictions for fixed labels. Samples of weight 0 are ignored."""

    def __init__(self, y_encoded: IntArray, weights: FloatArray, n_classes: int) -> None:
        self.n_rows = int(np.count_nonzero(weights))
        self._weights = weights / (weights.sum() or 1)
        # Platt's label smoothing: n samples without an error do not imply an error rate of 0.
        smoothing = 1 / (self.n_rows + 1)
        self._targets = np.full((n_classes, len(y_encoded)), smoothing / n_classes)
        self._targets[y_encoded, np.arange(len(y_encoded))] += 1 - smoothing

    def calibrate_logits(self, logits: FloatArray) -> CalibratedScore:
        """Find the inverse temperature that minimizes the log loss, by Newton's method."""
        logits = np.array(logits.T, np.float64, order="C")  # sums over classes are then fast
        logits -= logits.max(axis=0)
        target_logits = np.einsum("ki,ki->i", self._targets, logits)
        step, beta, weights = 0.0, DEFAULT_INVERSE_TEMPERATURE, self._weights
        for _ in range(20):
            beta += step
            odds = np.exp(beta * logits)
            totals, weighted = odds.sum(axis=0), odds * logits
            means = weighted.sum(axis=0) / totals
            variances = np.einsum("ki,ki->i", weighted, logits) / totals - means**2
            update = beta + weights @ (target_logits - means) / (weights @ variances + 1e-12)
            update = min(max(update, beta / 3, _MIN_INVERSE_TEMPERATURE), _MAX_INVERSE_TEMPERATURE)
            step = update - beta
            if abs(step) < 0.01 * beta:
                break
        losses = np.log(totals) - beta * target_logits
        return CalibratedScore(float(beta), (odds / totals).T, losses, float(weights @ losses))

    def compute_loss(self, probabilities: FloatArray) -> float:
        """Compute the mean log loss of `probabilities`, of shape (n_samples, n_classes)."""
        logs = np.log(np.maximum(probabilities, 1e-300))
        return -float(self._weights @ np.einsum("ki,ik->i", self._targets, logs))

    def compute_baseline_loss(self) -> float:
        """Compute the log loss of predicting the class priors for every sample."""
        return self.compute_loss((self._targets @ self._weights)[None])

    def estimate_selection_loss(self, scores: list[CalibratedScore], n_folds: int = 5) -> float:
        """Estimate the loss of selecting the best of `scores`.

        The minimum loss is optimistically biased, so each fold of the samples is scored by the
        model that is best on the other folds.
        """
        folds = np.arange(len(self._weights)) % n_folds
        sums = np.array([np.bincount(folds, self._weights * score.losses) for score in scores])
        choices = (sums.sum(axis=1, keepdims=True) - sums).argmin(axis=0)
        return float(np.take_along_axis(sums, choices[None], axis=0).sum())

    def is_significantly_better(
        self, candidate: CalibratedScore, incumbent: CalibratedScore, margin: float = 2.0
    ) -> bool:
        """Return whether the candidate's loss is lower by `margin` paired standard errors."""
        gain = incumbent.loss - candidate.loss
        deviations = self._weights * (incumbent.losses - candidate.losses - gain)
        return bool(gain > margin * np.sqrt(deviations @ deviations))
