"""The family-wise error rate and the power of ``compare``, by seeded simulation."""

import numpy as np
import pytest
from scipy.stats import norm

from oracles.evaluation import ColumnClassifier
from separa import compare
from separa.workflow.evaluation.comparison import _compute_pairwise_level

N_ROWS = 500
LABELS = np.arange(N_ROWS) % 2


def compare_error_patterns(is_wrong):
    """Return the table for one model for each column of ``is_wrong``."""
    predictions = np.c_[LABELS[:, None] ^ is_wrong, range(N_ROWS)]
    models = {str(index): ColumnClassifier(index) for index in range(is_wrong.shape[1])}
    test = predictions, LABELS
    return compare(models, predictions[:2] + 0.5, LABELS[:2], test=test).table


@pytest.mark.parametrize("n_models", [2, 3, 10, 40, 200])
def test_critical_value_is_exact_for_normal_scores(n_models):
    scores = np.random.default_rng(0).normal(size=(20_000, n_models))
    critical_value = norm.isf((1 - _compute_pairwise_level(0.95, n_models)) / 2)
    error_rate = np.mean(np.ptp(scores, axis=1) / np.sqrt(2) > critical_value)
    assert error_rate == pytest.approx(0.05, abs=0.005)


def test_familywise_error_rate_is_bounded_for_forty_models():
    rng = np.random.default_rng(0)
    tables = [compare_error_patterns(rng.random((N_ROWS, 40)) < 0.3) for _ in range(60)]
    assert np.mean([table["clearly_worse"].any() for table in tables]) <= 0.05


def test_inferior_model_is_flagged_among_forty():
    error_rates = np.r_[0.45, np.full(39, 0.3)]
    table = compare_error_patterns(np.random.default_rng(0).random((N_ROWS, 40)) < error_rates)
    assert table.index[table["clearly_worse"]].tolist() == ["0"]


def test_duplicate_models_do_not_widen_the_intervals():
    is_wrong = np.random.default_rng(0).random((N_ROWS, 3)) < [0.2, 0.3, 0.4]
    expected = compare_error_patterns(is_wrong)["difference_high"]
    actual = compare_error_patterns(np.tile(is_wrong, 10))["difference_high"]
    assert actual[expected.index].tolist() == expected.tolist()
