import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import nnls
from scipy.spatial.distance import pdist

from oracles import rbf as naive
from separa._engine.calibration import LogLossScorer, compute_softmax
from separa._engine.rbf.layer import RBF_KERNELS, RBFLayer
from separa._engine.rbf.metric_learning import DistanceCache, center_as_float32, learn_metric
from separa._engine.rbf.solvers import (
    MergedDuplicates,
    invert_cholesky_factor,
    solve_fixed_center_ridge,
    solve_kernel_ridge,
    solve_squared_hinge,
)
from separa._engine.rbf.training_set import RBFTrainingSet, ValidationFolds, build_training_set
from separa._engine.scaling import SCALINGS, fit_scaling, scale_along_components
from separa.classifiers.rbf.network import compute_loss_and_gradients
from separa.classifiers.rbf.tuning import RBFHyperparameters, RBFSearchSpace, RBFTuner


def make_samples(X, y, weights=None, groups=None):
    return build_training_set(X, y, int(y.max()) + 1, np.random.RandomState(0), weights, groups)


def make_weighted_samples(rng, group_ids):
    n = len(group_ids)
    X, y = rng.normal(size=(n, 3)), rng.integers(3, size=n)
    return RBFTrainingSet(X, np.arange(n), y, rng.uniform(0.5, 2, n), group_ids, 3)


GROUP_IDS = [np.arange(30), np.r_[:18, 18, 19, 18, 20, 21, 19, 22, 19, 23, 21, 24, 25]]


@pytest.mark.parametrize("kernel", RBF_KERNELS)
@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 9), st.sampled_from([0, 1.7e9]))
def test_activations_match_definition(kernel, n_queries, n_centers, d, offset):
    rng = np.random.default_rng(n_queries)
    queries, centers = (rng.normal(size=(n, d)) + offset for n in (n_queries, n_centers))
    bandwidths, weights = rng.uniform(0.5, 3, n_centers), rng.normal(size=(n_centers, 2))
    layer = pickle.loads(pickle.dumps(RBFLayer(centers, kernel, bandwidths)))
    expected = naive.compute_activations(queries, centers, bandwidths, kernel)
    assert_allclose(layer.compute_activations(queries), expected, rtol=1e-11)
    assert_array_equal(layer.compute_activation_matrix(queries), layer.compute_activations(queries))
    assert_allclose(layer.compute_outputs(queries, weights), expected @ weights, atol=1e-11)


def test_merged_normal_equations_match_full_data(rng):
    X, targets, weights = rng.normal(size=(5000, 3)), rng.random((5000, 2)), rng.random(5000)
    layer = RBFLayer(X[:7], "gaussian", 1.5)
    first, second = (
        layer.compute_normal_equations(X[part], targets[part], weights[part])
        for part in (slice(100), slice(100, None))
    )
    merged, Z = first.merge(second), naive.append_ones(naive.compute_activations(X, X[:7], 1.5))
    assert_allclose(merged.gram, np.tril(Z.T * weights @ Z))
    assert_allclose(merged.moments, Z.T * weights @ targets)


@pytest.mark.parametrize("group_ids", GROUP_IDS)
@pytest.mark.parametrize("n_held_out", [12, 30])
def test_held_out_outputs_match_refitting_without_each_group(rng, group_ids, n_held_out):
    samples = make_weighted_samples(rng, group_ids)
    X, targets, weights = samples.X, samples.build_targets(), samples.weights
    K, Z = naive.compute_activations(X, X, 1.2), naive.compute_activations(X, X[:6] + 0.1, 1.2)
    _, exact_outputs = solve_kernel_ridge(K.copy, samples, 0.1, n_held_out)
    layer = RBFLayer(X[:6] + 0.1, "gaussian", 1.2)
    _, fixed_center_outputs = solve_fixed_center_ridge(
        layer, fit_scaling(X, "none"), samples, 0.1, n_held_out
    )
    for index, row in enumerate(range(30 - n_held_out, 30)):
        train_indices = np.flatnonzero(group_ids != group_ids[row])
        refitted = naive.predict_kernel_ridge(K, targets, 0.1, weights, train_indices, [row])[0]
        assert_allclose(exact_outputs[index], refitted, atol=1e-9)
        refitted = naive.solve_ridge(
            Z[train_indices], targets[train_indices], 0.1, weights[train_indices]
        )
        assert_allclose(fixed_center_outputs[index], np.append(Z[row], 1) @ refitted, atol=1e-7)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_squared_hinge_matches_dual_and_active_set_leave_one_out(rng, n_classes):
    X, weights = rng.normal(size=(60, 2)), rng.uniform(0.5, 2, 60)
    y = np.digitize(X[:, 0] + 0.2 * rng.normal(size=60), [0, 0.8][: n_classes - 1])
    samples = RBFTrainingSet(X, np.arange(60), y, weights, np.arange(60), n_classes)
    K = naive.compute_activations(X, X, 1.2)
    actual, held_out = solve_squared_hinge(K.copy, samples, 0.1, 20)
    for label, signs in enumerate(2 * samples.build_targets().T - 1):
        # The dual: minimize a'Qa / 2 - sum(a) with a ≥ 0.
        cholesky_factor = np.linalg.cholesky(
            np.outer(signs, signs) * (K + 1) + np.diag(0.1 / weights)
        )
        dual = nnls(cholesky_factor.T, np.linalg.solve(cholesky_factor, np.ones(60)))[0]
        assert 0 < np.count_nonzero(dual) < 45
        outputs = naive.append_ones(K) @ actual[:, label]
        assert_allclose(2 * outputs - 1, (K + 1) @ (dual * signs), atol=1e-8)
        for row in range(40, 60):
            train_indices = np.setdiff1d(np.flatnonzero(dual), row)
            refitted = naive.predict_kernel_ridge(
                K, signs[:, None], 0.1, weights, train_indices, [row]
            )
            assert 2 * held_out[row - 40, label] - 1 == pytest.approx(refitted.item(), abs=1e-8)


def test_whitening_and_fisher_metrics_match_training_scatter(rng):
    y = np.arange(60) % 3
    X = center_as_float32(rng.normal(size=(60, 4)) @ rng.normal(size=(4, 4)) + y[:, None])
    samples = RBFTrainingSet(X, np.arange(60), y, np.ones(60), np.arange(60), 3)
    cache = DistanceCache(X, samples, 15)
    within = np.mean([np.cov(X[:45][y[:45] == k].T, bias=True) for k in range(3)], axis=0)
    inverse = np.linalg.inv(np.eye(4) + within / (0.3 * within.trace() / 4))
    whitened = pdist(cache.run_metric_iteration("whitened", 0).X_transformed)
    assert_allclose(whitened, pdist(X, "mahalanobis", VI=inverse), rtol=1e-4)
    total = X[:45].var(axis=0)
    scores = (total - within.diagonal()) / (within.diagonal() + 0.05 * total.mean())
    weights = cache.run_metric_iteration("fisher", 0).metric.weights
    assert_allclose(weights, scores / scores.max(), rtol=1e-3)


@pytest.mark.parametrize("metric", ["full", "whitened"])
def test_metric_invariant_to_row_space_projection(rng, metric):
    samples = make_samples(rng.normal(size=(30, 200)), np.arange(30) % 3)
    wide = DistanceCache(center_as_float32(samples.get_rows()), samples, n_held_out=6)
    assert wide.project_to_row_space().X_scaled.shape == (30, 30)
    distances = [
        pdist(cache.run_metric_iteration(metric, 0.03).X_transformed)
        for cache in (wide, wide.project_to_row_space())
    ]
    assert_allclose(*distances, rtol=1e-3)


@pytest.mark.parametrize("rank", [5, 30])
def test_learn_metric_in_row_space_matches_direct_iterations(rng, rank):
    X = rng.normal(size=(30, rank)) @ rng.normal(size=(rank, 200))
    samples = make_samples(X, np.arange(30) % 3)
    rows, queries = center_as_float32(samples.get_rows()), rng.normal(size=(9, 200))
    cache = DistanceCache(rows, samples, n_held_out=0)
    direct = cache.run_metric_iteration("full", 0.03).run_metric_iteration("full", 0.03).metric
    actual = scale_along_components(queries, *learn_metric(rows, samples, "full", 2, 0.03)[1:])
    assert_allclose(actual, scale_along_components(queries, *direct[1:]), atol=2e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [1, 64, 65, 301])
def test_invert_cholesky_factor_ignores_upper_triangle(rng, size, dtype):
    rows = rng.normal(size=(size, 2 * size))
    lower = np.linalg.cholesky(rows @ rows.T)
    actual = np.asfortranarray(lower + np.triu(rng.normal(size=lower.shape), 1), dtype)
    invert_cholesky_factor(actual)
    assert_allclose(actual @ lower, np.eye(size), atol=100 * np.finfo(dtype).eps)


@pytest.mark.parametrize("n_held_out", [0, 9, 120])
def test_merged_duplicates_match_leave_one_out(rng, n_held_out):
    X = rng.integers(3, size=(120, 2)).astype(float)
    samples = make_samples(X, rng.integers(3, size=120), rng.random(120))
    duplicates, rows = MergedDuplicates(samples, n_held_out), samples.get_rows()
    K = naive.compute_activations(rows, rows, 1.2)
    assert len(duplicates.samples) <= 27
    kernel = K[np.ix_(duplicates.kept_indices, duplicates.kept_indices)]
    weights, held_out = solve_kernel_ridge(
        kernel.copy, duplicates.samples, 0.1, duplicates.n_held_out
    )
    all_indices, oracle_args = np.arange(120), (K, samples.build_targets(), 0.1, samples.weights)
    outputs = naive.append_ones(K[:, duplicates.kept_indices]) @ weights
    assert_allclose(
        outputs, naive.predict_kernel_ridge(*oracle_args, all_indices, all_indices), atol=1e-9
    )
    held_out = duplicates.compute_held_out_outputs(weights, held_out, 0.1)
    for actual, row in zip(held_out, all_indices[120 - n_held_out :], strict=True):
        expected = naive.predict_kernel_ridge(*oracle_args, np.delete(all_indices, row), [row])[0]
        assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.parametrize("loss", ["squared", "hinge"])
@pytest.mark.parametrize("ridge", [0.001, 0.1])
def test_held_out_outputs_invariant_to_merging_duplicates(rng, loss, ridge):
    X = rng.integers(5, size=(150, 2)).astype(float)
    samples = make_samples(X, (X.sum(axis=1) > 4).astype(int))
    rows = center_as_float32(samples.get_rows())
    merged, unmerged = (
        DistanceCache(rows, variant, 50).compute_held_out_outputs("gaussian", 0.7, ridge, loss)
        for variant in (samples, replace(samples, duplicate_ids=None))
    )
    assert samples.duplicate_ids is not None
    assert_allclose(merged, unmerged, atol=1e-4)


def test_held_out_outputs_stay_accurate_with_many_merged_duplicates():
    rng = np.random.default_rng(0)
    X = (rng.random((900, 24)) < 0.045).astype(float)
    samples = make_samples(X, (rng.random(900) < 0.1 + 0.6 * X[:, 0]) * 1)
    rows = samples.get_rows()
    cache = DistanceCache(center_as_float32(rows), samples, 900)
    assert len(MergedDuplicates(samples, 900).samples) > 200
    K = naive.compute_activations(rows, rows, 2 * cache.get_distances("gaussian")[1])
    actual = cache.compute_held_out_outputs("gaussian", 2, 2e-4, "squared")
    assert_allclose(actual, solve_kernel_ridge(K.copy, samples, 2e-4, 900)[1], atol=0.02)


def test_selection_loss_corrects_optimistic_bias(rng):
    scorer = LogLossScorer(np.arange(50) % 2, np.ones(50), 2)
    scores = [scorer.calibrate_logits(rng.normal(size=(50, 2))) for _ in range(60)]
    min_loss = min(score.loss for score in scores)
    assert scorer.estimate_selection_loss(scores) > min_loss + 0.02
    assert scorer.estimate_selection_loss(scores[:1]) == pytest.approx(scores[0].loss)


def test_gradients_match_finite_differences(rng):
    X, targets, row_weights = rng.normal(size=(600, 3)), rng.random((600, 2)), rng.random(600) / 300
    parameters = [rng.normal(size=(4, 3)), rng.normal(size=4) / 4, rng.normal(size=(5, 2))]

    def compute_loss():
        return naive.compute_squared_loss(
            X, targets, row_weights, parameters[0], np.exp(parameters[1]), parameters[2], 0.01
        )

    value, *gradients = compute_loss_and_gradients(
        X, targets, row_weights, parameters[0], np.exp(parameters[1]), parameters[2], 0.01
    )
    assert value == pytest.approx(compute_loss())
    for part, gradient in zip(parameters, gradients, strict=True):
        for index in np.ndindex(part.shape):
            part[index] += 1e-6
            loss_above = compute_loss()
            part[index] -= 2e-6
            assert gradient[index] == pytest.approx((loss_above - compute_loss()) / 2e-6, abs=1e-7)
            part[index] += 1e-6


@pytest.mark.parametrize("metric", ["weighted", "full", "fisher", "whitened"])
def test_learned_metric_does_not_leak_labels(rng, metric):
    X, y = rng.normal(size=(120, 300)), np.arange(120) % 2
    folds = ValidationFolds(make_samples(X, y))
    params = RBFHyperparameters("standard", "exponential", 2.0, 0.005, metric, 3, 0.005)
    assert RBFTuner(folds, RBFSearchSpace()).run_trial(params).score.loss > 0.95 * np.log(2)


def test_folds_keep_groups_and_duplicates_together(rng):
    X, y = np.tile(rng.normal(size=(60, 2)), (2, 1)), rng.integers(2, size=120)
    groups = rng.integers(11, size=120)
    for groups_argument, expected in [(None, np.tile(np.arange(60), 2)), (groups, groups)]:
        folds = ValidationFolds(make_samples(X, y, groups=groups_argument))
        members = [set(expected[folds.samples.row_indices[part]]) for part in folds.fold_slices]
        assert len(members) == 5
        assert sum(map(len, members)) == len(set(expected))


def test_subset_keeps_rare_classes(rng):
    y = np.r_[np.zeros(3000, int), 1, 1, 1]
    samples = make_samples(rng.normal(size=(3003, 2)), y)
    assert_array_equal(np.bincount(samples.take_subset(100).y_encoded), [97, 3])


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_scaling_invariant_to_data_scale(rng, scaling, scale):
    X = np.column_stack([rng.lognormal(size=(40, 2)), np.full(40, 3.0)])
    expected, actual = (fit_scaling(rows, scaling)(rows) for rows in (X, X * scale))
    assert_allclose(actual / np.ptp(actual), expected / np.ptp(expected), atol=1e-12)


def test_calibration_recovers_inverse_temperature(rng):
    logits = rng.normal(size=(20000, 3))
    y = (2.5 * logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    scorer = LogLossScorer(y, np.ones(20000), 3)
    score = scorer.calibrate_logits(logits)
    assert score.inverse_temperature == pytest.approx(2.5, rel=0.04)
    assert_allclose(score.probabilities, compute_softmax(logits, score.inverse_temperature))
    assert scorer.compute_loss(score.probabilities) == pytest.approx(score.loss)
