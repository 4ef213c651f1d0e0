"""A trained RBF network, and its training methods.

`train_network` puts the centers at the samples. The three classical methods are given centers
(`fit_fixed_center_network`), k-means centers (`compute_kmeans_centers`) and gradient descent on
all parameters (`refine_with_lbfgs`).
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
lazy from scipy.optimize import OptimizeResult, minimize

from separa._backends.protocol import get_device_class
from separa._engine.calibration import DEFAULT_INVERSE_TEMPERATURE, convert_scores_to_logits
from separa._engine.duplicates import find_unique_rows
from separa._engine.kmeans.solver import run_kmeans
from separa._engine.rbf.layer import RBFLayer
from separa._engine.rbf.metric_learning import (
    MAX_MEAN_DISTANCE_ROWS,
    RBF_SOLVERS,
    center_as_float32,
    estimate_mean_distance,
    learn_metric,
)
from separa._engine.rbf.solvers import (
    MergedDuplicates,
    is_ridge_float32_safe,
    solve_fixed_center_ridge,
)
from separa._engine.rbf.training_set import RBFTrainingSet
from separa._engine.scaling import FeatureTransform, fit_scaling
from separa._runtime import progress
from separa._runtime.arguments import format_argument
from separa._runtime.arrays import FloatArray
from separa._runtime.memory import check_memory_available
from separa._runtime.threads import limit_blas_threads, map_threads, split_range
from separa.classifiers.rbf.tuning import RBFHyperparameters, RBFTrial, get_tuning_sample_sizes

# Up to this size every sample is a center, which is faster than fitting fewer centers.
_MAX_EXACT_ROWS = 10_000
_SAMPLES_PER_CENTER, _CENTER_COUNT_BOUNDS = 6, (4500, 9000)
_MAX_METRIC_LEARNING_ROWS = 3000
_MAX_PILOT_NETWORK_ROWS = 3000
_MAX_SCALING_VALUES = 2 * 10**7
_MAX_CALIBRATION_ROWS = 1000
# NumPy and SciPy each have a BLAS, whose idle threads spin. Short calls that alternate between the
# two spend more time waiting for a core than a second thread saves.
_MAX_SERIAL_BLAS_ROWS = 1000
# Log of the ratio between the hardest and the easiest sample's odds of becoming a center.
_HARD_EXAMPLE_LOG_RATIO = 8.0
_MAX_KMEANS_ROWS_PER_CENTER = 50
# Relative to the mean distance between samples.
_MIN_RELATIVE_BANDWIDTH = 1e-3
# L-BFGS may change a bandwidth by at most this factor.
_MAX_BANDWIDTH_CHANGE = 1e3


@dataclass(frozen=True)
class RBFNetwork:
    """A network with outputs ``activations(feature_transform(x)) @ weights[:-1] + weights[-1]``."""

    feature_transform: FeatureTransform
    kernel: str
    centers: FloatArray
    bandwidths: FloatArray
    weights: FloatArray
    ridge: float
    inverse_temperature: float


def train_network(
    samples: RBFTrainingSet,
    trial: RBFTrial,
    n_centers: int | None,
    bandwidth: float | None,
    device: str,
) -> RBFNetwork:
    """Train a network on all `samples`, with at most `n_centers` of them as centers.

    Parameters
    ----------
    samples : RBFTrainingSet
    trial : RBFTrial
        The hyperparameters, and the inverse temperature to use unless it is fitted again.
    n_centers : int or None
        None means all samples up to 10,000, and beyond that a sixth of them, from 4,500 to 9,000.
    bandwidth : float or None
        In scaled units. None means the trial's relative bandwidth times the mean distance.
    device : {"cpu", "cuda"}

    Returns
    -------
    RBFNetwork
    """
    (params, score), n_samples = trial, len(samples)
    n_centers = _resolve_center_count(n_samples, n_centers, params.loss)
    is_exact, n_held_out = n_centers == n_samples, 0
    # A network far larger than those of the search is more confident, so it is recalibrated.
    if not is_exact or n_samples >= 2 * get_tuning_sample_sizes(samples)[0]:
        samples, n_held_out = _hold_out_groups(samples, n_samples // (4 if is_exact else 12))
    train = samples[: n_samples - n_held_out]

    def build_layer(centers: FloatArray, allow_float32: bool = True) -> RBFLayer:
        # Use float32 where it saves time, and its rounding error is small relative to the ridge.
        is_safe = centers.dtype == np.float32 and params.ridge >= 1e-7 * len(centers)
        dtype = np.float32 if allow_float32 and is_safe and len(centers) > 500 else np.float64
        return get_device_class(RBFLayer, device)(centers, params.kernel, bandwidth, dtype)

    with limit_blas_threads() if n_samples <= _MAX_SERIAL_BLAS_ROWS else nullcontext():
        transform = _learn_feature_transform(train, params)
        if bandwidth is None:
            X_subset = transform(samples[:MAX_MEAN_DISTANCE_ROWS].get_rows())
            bandwidth = params.relative_bandwidth * estimate_mean_distance(X_subset, params.kernel)
        if is_exact:
            centers, weights, outputs = _fit_exact_network(
                samples, transform, build_layer, params, n_held_out
            )
            centers, weights = _prune_and_merge_centers(centers, weights)
        else:
            # A held-out sample must not be a center: its basis function would stay unconstrained.
            hard_examples = _sample_hard_examples(train, transform, build_layer, params, n_centers)
            centers = _build_centers(hard_examples, transform)
            centers = centers[np.sort(find_unique_rows(centers)[0])]
            layer = build_layer(centers)
            penalty = layer.compute_activations(centers)
            weights, outputs = solve_fixed_center_ridge(
                layer, transform, samples, params.ridge, n_held_out, penalty
            )
        beta = _fit_inverse_temperature(outputs, samples, score.inverse_temperature)
    bandwidths = np.full(len(centers), bandwidth)
    return RBFNetwork(transform, params.kernel, centers, bandwidths, weights, params.ridge, beta)


def fit_subsample_scaling(samples: RBFTrainingSet, scaling: str) -> FeatureTransform:
    """Fit `scaling` to all the samples or, for large data, to a subsample."""
    max_rows = max(_MAX_METRIC_LEARNING_ROWS, _MAX_SCALING_VALUES // samples.X.shape[1])
    return fit_scaling(samples.take_subset(max_rows).get_rows(), scaling)


def _resolve_center_count(n_samples: int, max_centers: int | None, loss: str) -> int:
    """Return the number of centers, after checking it against the loss and the free memory."""
    if max_centers is None and n_samples > _MAX_EXACT_ROWS:
        max_centers = int(np.clip(n_samples // _SAMPLES_PER_CENTER, *_CENTER_COUNT_BOUNDS))
    n_centers, name = min(max_centers or n_samples, n_samples), format_argument("n_centers")
    if loss == "hinge" and n_centers < n_samples:
        raise ValueError(
            f"{format_argument('loss', loss)} requires a center at each of the {n_samples:,} "
            f"samples; got {n_centers:,}. Increase {name} or use {format_argument('loss', 'auto')}."
        )
    n_bytes = (8 if n_centers == n_samples else 32) * n_centers**2
    check_memory_available(n_bytes, f"A network with {n_centers:,} centers", f"Reduce {name}.")
    return n_centers


def _hold_out_groups(samples: RBFTrainingSet, max_rows: int) -> tuple[RBFTrainingSet, int]:
    """Move complete groups of up to `max_rows` rows in total to the end; also return that total."""
    max_rows = min(max_rows, _MAX_CALIBRATION_ROWS)
    ids, first_indices, sizes = np.unique(samples.group_ids, return_index=True, return_counts=True)
    order = np.argsort(-first_indices)
    order = order[sizes[order] <= max_rows]
    is_held_out = np.isin(samples.group_ids, ids[order[sizes[order].cumsum() <= max_rows]])
    return samples[np.argsort(is_held_out, kind="stable")], int(is_held_out.sum())


def _fit_inverse_temperature(outputs: FloatArray, samples: RBFTrainingSet, default: float) -> float:
    """Calibrate the held-out `outputs` of the last samples; return `default` if none is scored."""
    scorer = samples[len(samples) - len(outputs) :].build_scorer(training_set=samples)
    if not scorer.n_rows:
        return default
    return scorer.calibrate_logits(convert_scores_to_logits(outputs)).inverse_temperature


def _learn_feature_transform(train: RBFTrainingSet, params: RBFHyperparameters) -> FeatureTransform:
    scaler = fit_subsample_scaling(train, params.scaling)
    if not params.n_metric_iterations:
        return scaler
    subset = train.take_subset(_MAX_METRIC_LEARNING_ROWS)
    X_scaled = center_as_float32(scaler(subset.get_rows()))
    weights, components, factors = learn_metric(
        X_scaled, subset, params.metric, params.n_metric_iterations, params.metric_ridge
    )
    # The components come from float32 rows, and may be a large array.
    weights, components = scaler.weights * weights, components.astype(np.float32)
    return replace(scaler, weights=weights, components=components, axis_scale_factors=factors)


def _build_centers(samples: RBFTrainingSet, transform: FeatureTransform) -> FloatArray:
    """Return the transformed rows, in float32 unless its rounding is large beside their range."""
    centers = transform(samples.get_rows())
    is_centered = np.abs(centers[0]).max() <= 10 * np.abs(centers[-1] - centers[0]).max()
    return centers.astype(np.float32) if is_centered and centers.size > 10**4 else centers


def _fit_exact_network(
    samples: RBFTrainingSet,
    transform: FeatureTransform,
    build_layer: Callable[..., RBFLayer],
    params: RBFHyperparameters,
    n_held_out: int,
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Fit with a center at every sample; return the centers, weights and held-out outputs."""
    merged = None if samples.duplicate_ids is None else MergedDuplicates(samples, n_held_out)
    if merged:
        samples, n_held_out = merged.samples, merged.n_held_out
    centers = _build_centers(samples, transform)
    layer = build_layer(centers, is_ridge_float32_safe(params.ridge, samples.weights))
    build_kernel = partial(layer.compute_activation_matrix, centers)
    weights, outputs = RBF_SOLVERS[params.loss](build_kernel, samples, params.ridge, n_held_out)
    if merged:
        outputs = merged.compute_held_out_outputs(weights, outputs, params.ridge)
    return centers, weights, outputs


def _prune_and_merge_centers(
    centers: FloatArray, weights: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Drop the centers with zero weights, and merge duplicate centers."""
    is_used = weights[:-1].any(axis=1)
    if is_used.any() and not is_used.all():
        centers, weights = centers[is_used], weights[np.append(is_used, True)]
    first_indices, duplicate_ids = find_unique_rows(centers)
    if len(first_indices) == len(centers):
        return centers, weights
    merged = np.zeros((len(first_indices) + 1, weights.shape[1]))
    np.add.at(merged, np.append(duplicate_ids, -1), weights)
    return centers[first_indices], merged


def _sample_hard_examples(
    samples: RBFTrainingSet,
    transform: FeatureTransform,
    build_layer: Callable[..., RBFLayer],
    params: RBFHyperparameters,
    size: int,
) -> RBFTrainingSet:
    """Draw `size` samples, favoring those with a small or negative margin in a pilot network."""
    pilot = samples.take_subset(min(size, _MAX_PILOT_NETWORK_ROWS))
    centers, weights, loo_outputs = _fit_exact_network(
        pilot, transform, build_layer, params, len(pilot)
    )
    outputs = weights[-1] + build_layer(centers).compute_outputs(
        samples.row_indices, weights[:-1], lambda rows: transform(samples.X[rows])
    )
    outputs[np.isin(samples.row_indices, pilot.row_indices)] = loo_outputs
    is_target = samples.build_targets() == 1
    margins = outputs[is_target] - np.where(is_target, -np.inf, outputs).max(axis=1)
    margin_quantiles = margins.argsort(kind="stable").argsort() / len(samples)
    # The samples are shuffled, so their indices serve as uniform random numbers.
    keys = np.arange(1, len(samples) + 1) * np.exp(_HARD_EXAMPLE_LOG_RATIO * margin_quantiles)
    return samples[np.sort(np.argsort(keys)[:size])]


def compute_kmeans_centers(
    samples: RBFTrainingSet,
    transform: FeatureTransform,
    n_centers: int | None,
    rng: np.random.RandomState,
) -> FloatArray:
    """Run k-means on up to 50 samples per center. `n_centers` defaults to max(n_classes, 2√n)."""
    n_centers = n_centers or max(samples.n_classes, int(np.ceil(2 * np.sqrt(len(samples)))))
    X = transform(samples.take_subset(_MAX_KMEANS_ROWS_PER_CENTER * n_centers).get_rows())
    return run_kmeans(X, min(n_centers, len(X)), rng, n_starts=1, max_passes=30).means


def fit_fixed_center_network(
    samples: RBFTrainingSet,
    transform: FeatureTransform,
    centers: FloatArray,
    bandwidths: FloatArray | None,
    kernel: str,
    ridge: float,
    device: str,
) -> RBFNetwork:
    """Merge duplicate basis functions, compute `bandwidths` if None, and fit the output weights."""
    keys = centers if bandwidths is None else np.column_stack([centers, bandwidths])
    unique_indices = np.sort(find_unique_rows(keys)[0])
    centers = centers[unique_indices]
    job = f"A network with {len(centers):,} centers"
    check_memory_available(32 * len(centers) ** 2, job, "Use fewer centers.")
    if bandwidths is None:
        X_subset = transform(samples[:MAX_MEAN_DISTANCE_ROWS].get_rows())
        bandwidths = _compute_neighbor_bandwidths(centers, kernel, X_subset)
    else:
        bandwidths = bandwidths[unique_indices]
    samples, n_held_out = _hold_out_groups(samples, len(samples))
    layer = get_device_class(RBFLayer, device)(centers, kernel, bandwidths)
    weights, outputs = solve_fixed_center_ridge(layer, transform, samples, ridge, n_held_out)
    beta = _fit_inverse_temperature(outputs, samples, DEFAULT_INVERSE_TEMPERATURE)
    return RBFNetwork(transform, kernel, centers, bandwidths, weights, ridge, beta)


def _compute_neighbor_bandwidths(centers: FloatArray, kernel: str, X: FloatArray) -> FloatArray:
    """Compute each center's RMS distance to its two nearest centers, with a floor set by `X`."""
    mean_distance = estimate_mean_distance(X, kernel)
    if len(centers) == 1:
        return np.array([mean_distance])
    layer = RBFLayer(centers, "manhattan" if kernel == "manhattan" else "exponential")
    distances = layer.compute_activations(centers)
    nearest = np.partition(distances, [0, min(2, len(centers) - 1)])[:, 1:3]
    return np.maximum(np.sqrt(np.mean(nearest**2, axis=1)), _MIN_RELATIVE_BANDWIDTH * mean_distance)


def refine_with_lbfgs(
    network: RBFNetwork, samples: RBFTrainingSet, max_iter: int
) -> tuple[RBFNetwork, int]:
    """Minimize the squared error over centers, bandwidths and weights; also return the iterations.

    The inverse temperature is unchanged: only the initial network has closed-form held-out outputs.
    """
    X, targets = network.feature_transform(samples.get_rows()), samples.build_targets()
    row_weights = samples.weights / samples.weights.sum()
    ridge = network.ridge / float(samples.weights.sum())
    # Lengths are in units of the mean bandwidth, which makes the result scale-invariant.
    origin, scale = X.mean(axis=0), network.bandwidths.mean()
    X, centers = (X - origin) / scale, (network.centers - origin) / scale
    log_bandwidths, weights = np.log(network.bandwidths / scale), network.weights
    start, stop = centers.size, centers.size + len(centers)  # of the log bandwidths, when packed
    bounds = np.tile([-np.inf, np.inf], (stop + weights.size, 1))
    max_change = np.log([1 / _MAX_BANDWIDTH_CHANGE, _MAX_BANDWIDTH_CHANGE])
    bounds[start:stop] = log_bandwidths[:, None] + max_change

    def unpack_parameters(packed: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        head, middle, tail = np.split(packed, [start, stop])
        return head.reshape(centers.shape), np.exp(middle), tail.reshape(weights.shape)

    def compute_objective(packed: FloatArray) -> tuple[float, FloatArray]:
        parameters = unpack_parameters(packed)
        loss, *gradients = compute_loss_and_gradients(X, targets, row_weights, *parameters, ridge)
        return loss, np.concatenate(gradients, axis=None)

    def run_lbfgs(*initial: FloatArray) -> OptimizeResult:
        with progress.track_task("Running L-BFGS", max_iter) as advance, limit_blas_threads():
            return minimize(
                compute_objective,
                np.concatenate(initial, axis=None),
                jac=True,
                method="L-BFGS-B",
                bounds=bounds,
                callback=lambda _: advance(1),
                options={"maxiter": max_iter},
            )

    result = run_lbfgs(centers, log_bandwidths, weights)
    # If all bandwidths grow, the network tends to a linear classifier: a local minimum, and a poor
    # one for a curved decision boundary.
    if (result.x[start:stop] > log_bandwidths).all():
        restart = run_lbfgs(centers, log_bandwidths - np.log(2), np.zeros_like(weights))
        result = restart if restart.fun < result.fun else result
    new_centers, bandwidths, new_weights = unpack_parameters(result.x)
    network = replace(network, centers=new_centers * scale + origin, bandwidths=bandwidths * scale)
    return replace(network, weights=new_weights), int(result.nit)


def compute_loss_and_gradients(
    X: FloatArray,
    targets: FloatArray,
    row_weights: FloatArray,
    centers: FloatArray,
    bandwidths: FloatArray,
    weights: FloatArray,
    ridge: float,
) -> tuple[float, FloatArray, FloatArray, FloatArray]:
    """Compute Σ row_weight ‖output - target‖² / 2 + ridge ‖B‖² / 2 for a Gaussian kernel.

    Also return its gradients in the centers, the log bandwidths, and the weights B with the bias.
    """
    layer = RBFLayer(centers, "gaussian", bandwidths)

    def compute_block(rows: slice) -> tuple[float, FloatArray, FloatArray, FloatArray]:
        activations = layer.compute_activations(X[rows])
        errors = activations @ weights[:-1] + weights[-1] - targets[rows]
        weighted_errors = errors * row_weights[rows, None]
        deltas = (weighted_errors @ weights[:-1].T) * activations
        totals, moments = deltas.sum(axis=0), deltas.T @ X[rows]
        squares = np.einsum("ij,ij->i", X[rows], X[rows]) @ deltas
        squares += np.einsum("jk,jk->j", centers, totals[:, None] * centers - 2 * moments)
        return (
            np.vdot(weighted_errors, errors) / 2,
            (moments - totals[:, None] * centers) / bandwidths[:, None] ** 2,
            squares / bandwidths**2,
            np.vstack([activations.T @ weighted_errors, weighted_errors.sum(axis=0)]),
        )

    blocks = split_range(len(X), max(256, 2**17 // len(centers)))
    terms = zip(*map_threads(compute_block, blocks, uses_blas=True), strict=True)
    loss, center_grad, bandwidth_grad, weight_grad = (np.sum(term, axis=0) for term in terms)
    weight_grad[:-1] += ridge * weights[:-1]
    loss += ridge * np.vdot(weights[:-1], weights[:-1]) / 2
    return float(loss), center_grad, bandwidth_grad, weight_grad
