"""Linear heads: a least-squares solver, and a gradient optimizer that trains heads in groups.

Both access the design matrix only through `matmat` and `rmatmat`, so codes stay packed.
"""

import logging
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from binexp.codes.packed import LinearOperator
from binexp.codes.simd import LANE_COUNT
from binexp.core.memory import concatenate_tensors
from binexp.core.outcomes import Outcome
from binexp.data.dataset import Dataset
from binexp.heads.base import Head, HeadFit, Validator
from binexp.heads.design import DesignMatrix, RowBlock
from binexp.nn.layers import make_generator
from binexp.options import HeadOptions

# Least squares.
MIN_EIGENVALUE_RATIO = 1e-7  # Search directions below this ratio are float32 rounding error.
RESIDUAL_TOLERANCE = 1e-10  # A squared norm, relative to that of the initial residual.

# Dual averaging.
MOMENTUM = 0.9
# The step size, in units of 1 / trace(Hessian). The trace bounds the largest eigenvalue, and with
# this momentum steps up to 38 are stable, so one value suits every code, bit count and base rate.
STEP_SCALE = 15.0
# The step size is halved after this many epochs and decays as 1 / epoch, which ensures convergence.
STEP_HALVING_EPOCH_COUNT = 3
CURVATURE_BATCH_COUNT = 4  # The last batches of an epoch set the step size of the next epoch.
# The intercept is updated like a feature whose square is this fraction of `mean_squared_norm`.
BIAS_NORM_FRACTION = 0.5
MIN_CURVATURE_FRACTION = 0.05  # Of the loss's curvature at the constant prediction.
LINEAR_WARM_START_STEP_COUNT = 6
MIN_ROW_WEIGHT = 0.1  # Relative to the mean weight, so that confident rows still affect the fit.

logger = logging.getLogger(__name__)


def solve_least_squares(
    blocks: list[RowBlock],
    targets: Tensor,
    step_count: int,
    *,
    has_bias: bool = True,
    row_weights: Tensor | None = None,
) -> Head:
    """Fit a linear map from the rows of `blocks` to `targets` by block conjugate gradients.

    `targets` has shape (row_count, output_count), and `row_weights` shape (row_count,). All
    outputs use the same search directions (O'Leary, 1980), so each step adds at least `LANE_COUNT`
    dimensions to the Krylov subspace. A small `step_count` also regularizes long codes.
    """
    row_counts = [row_slice.stop - row_slice.start for row_slice, _ in blocks]
    operators = [operator for _, operator in blocks]
    output_count = targets.shape[1]
    row_weights = torch.ones(len(targets), 1) if row_weights is None else row_weights[:, None]

    def compute_intercept(values: Tensor) -> Tensor:
        if not has_bias:
            return values.new_zeros(values.shape[1])
        return (row_weights * values).sum(dim=0) / row_weights.sum()

    def matmat(weights: Tensor) -> Tensor:
        return torch.cat([operator.matmat(weights) for operator in operators])

    def weighted_rmatmat(values: Tensor) -> Tensor:
        weighted_values = (values - compute_intercept(values)) * row_weights
        pairs = zip(operators, weighted_values.split(row_counts), strict=True)
        block_products = [operator.rmatmat(block_values) for operator, block_values in pairs]
        return torch.stack(block_products).sum(dim=0)

    # The kernels compute `LANE_COUNT` columns at once. Random right-hand sides fill the unused
    # columns, and deflate the largest eigenvalues at no cost.
    generator = torch.Generator(torch.get_default_device()).manual_seed(0)
    padding = torch.randn(len(targets), -output_count % LANE_COUNT, generator=generator)
    residuals = weighted_rmatmat(torch.cat([targets, padding], dim=1))
    tolerance = RESIDUAL_TOLERANCE * residuals[:, :output_count].square().sum()
    weights = torch.zeros_like(residuals)
    directions = residuals
    for _ in range(step_count):
        if residuals[:, :output_count].square().sum() <= tolerance:
            break
        directions = torch.linalg.qr(directions).Q.contiguous()
        products = weighted_rmatmat(matmat(directions))
        eigenvalues, eigenvectors = torch.linalg.eigh(directions.double().T @ products.double())
        is_significant = eigenvalues > MIN_EIGENVALUE_RATIO * eigenvalues[-1].abs()
        normalization = (eigenvectors * eigenvalues.rsqrt().where(is_significant, 0)).float()
        directions = directions @ normalization
        products = products @ normalization
        step = directions.T @ residuals
        weights = weights + directions @ step
        residuals = residuals - products @ step
        directions = residuals - directions @ (products.T @ residuals)
    weights = weights[:, :output_count].contiguous()
    return Head([weights], [compute_intercept(targets - matmat(weights))])


class DualAveragingOptimizer:
    """Momentum descent with a cumulative l1 threshold, for a group of heads on one design matrix.

    The weights are the running sum of the steps, soft-thresholded by the running sum of the l1
    steps (dual averaging). Unlike thresholding after each step, this lets gradient noise cancel,
    so zero weights stay zero. The heads read the same batches but are otherwise independent.

    Attributes
    ----------
    weights
        Of shape (column_count, head_count, output_count).
    biases
        Of shape (head_count, output_count).
    """

    def __init__(
        self, configs: Sequence[HeadOptions], design: DesignMatrix, outcome: Outcome
    ) -> None:
        self.design = design
        self.outcome = outcome
        self.epoch_count = 0

        coefficients = torch.tensor([[config.l1, 2 * config.l2, config.bias] for config in configs])
        # Each has shape (head_count, 1).
        self.l1, self.weight_decay, self.bias_mask = coefficients.float().split(1, dim=1)

        prior = outcome.compute_mean(design.fit_slice).float()
        prior_logits = outcome.link(prior) * self.bias_mask
        if outcome.teacher_logits is None:
            self.weights = torch.zeros(design.column_count, len(configs), outcome.output_count)
            self.biases = prior_logits
        else:
            self.weights, self.biases = self._fit_warm_start(outcome.teacher_logits, configs)
        self.dual_weights = self.weights.clone()  # The weights before soft-thresholding.
        self.l1_threshold = torch.zeros_like(self.l1)
        self.weight_velocity = torch.zeros_like(self.weights)
        self.bias_velocity = torch.zeros_like(self.biases)

        self.min_curvature = MIN_CURVATURE_FRACTION * outcome.compute_curvature(prior).max()
        prior_predictions = outcome.inverse_link(prior_logits[None])
        self.curvature = self._compute_curvature(prior_predictions, torch.ones(1))
        # The gradient noise of a small or unevenly weighted batch limits the step size.
        batch_size = design.fit_row_count / len(design.batches)
        mean_squared_weight = float(outcome.weights[design.fit_slice].square().mean())
        self.step_scale = min(STEP_SCALE, batch_size / mean_squared_weight / 3)

    def _fit_warm_start(
        self, teacher_logits: Tensor, configs: Sequence[HeadOptions]
    ) -> tuple[Tensor, Tensor]:
        """Return the weights and biases of the least-squares fit of `teacher_logits`.

        The gradient vanishes at a confident prediction, so descent alone would not recover its
        logit. Rows are weighted by the loss's curvature, as in a Newton step. Whitened floats need
        no weights: their fit is exact, and weights would only slow its convergence.
        """
        row_slice = self.design.warm_start_slice
        targets = teacher_logits[row_slice]
        if targets.shape[1] > 1:  # Softmax is invariant to the mean of a row's logits.
            targets = targets - targets.mean(dim=1, keepdim=True)
        row_weights = None
        if not self.design.is_whitened:
            y_true = self.outcome.get_y_true(row_slice)
            curvature = self.outcome.compute_curvature(y_true).sum(dim=1)
            mean_curvature = curvature.mean().clamp(min=torch.finfo().tiny)
            row_weights = curvature / mean_curvature + MIN_ROW_WEIGHT
        solutions = {
            has_bias: solve_least_squares(
                self.design.warm_start_blocks,
                targets,
                LINEAR_WARM_START_STEP_COUNT,
                has_bias=has_bias,
                row_weights=row_weights,
            )
            for has_bias in {config.bias for config in configs}
        }
        weights = torch.stack([solutions[config.bias].weights[0] for config in configs], dim=1)
        biases = torch.stack([solutions[config.bias].biases[0] for config in configs])
        return weights, biases

    def train_epoch(self, rng: torch.Generator) -> None:
        """Update every head with one epoch of batches, in an order drawn from `rng`."""
        loss_trace = self.curvature * self.design.mean_squared_norm * (1 + BIAS_NORM_FRACTION)
        hessian_trace = loss_trace + self.weight_decay
        step_divisor = 1 + self.epoch_count / STEP_HALVING_EPOCH_COUNT
        initial_rate = self.step_scale / step_divisor / hessian_trace
        batches = self.design.sample_epoch_batches(rng)
        curvatures = []
        for batch_index, (row_slice, operator) in enumerate(batches):
            logits = _compute_group_logits(operator, self.weights, self.biases)
            predictions = self.outcome.inverse_link(logits)
            row_weights = self.outcome.weights[row_slice] / len(predictions)
            if batch_index >= len(batches) - CURVATURE_BATCH_COUNT:
                curvatures.append(self._compute_curvature(predictions, row_weights))
            residuals = predictions.sub_(self.outcome.get_y_true(row_slice)[:, None])
            residuals.mul_(row_weights[:, None, None])
            gradient = operator.rmatmat(residuals.flatten(1)).unflatten(1, self.biases.shape)
            # The rate decays to zero within each epoch, so that its final weights are not noisy.
            learning_rate = initial_rate * (1 - batch_index / len(batches))
            self._apply_gradients(gradient, residuals.sum(dim=0), learning_rate)
        self.curvature = torch.stack(curvatures).mean(dim=0)
        self.epoch_count += 1

    def _apply_gradients(
        self, weight_gradient: Tensor, bias_gradient: Tensor, learning_rate: Tensor
    ) -> None:
        weight_gradient.addcmul_(self.weights, self.weight_decay)
        self.weight_velocity.lerp_(weight_gradient, 1 - MOMENTUM)
        self.dual_weights.addcmul_(self.weight_velocity, learning_rate, value=-1)
        self.l1_threshold.addcmul_(self.l1, learning_rate)
        shrinkage = self.dual_weights.clamp(-self.l1_threshold, self.l1_threshold)
        torch.sub(self.dual_weights, shrinkage, out=self.weights)

        self.bias_velocity.lerp_(bias_gradient * self.bias_mask, 1 - MOMENTUM)
        bias_scale = BIAS_NORM_FRACTION * self.design.mean_squared_norm
        self.biases.addcmul_(self.bias_velocity, learning_rate, value=-bias_scale)

    def _compute_curvature(self, predictions: Tensor, row_weights: Tensor) -> Tensor:
        """Return the weighted loss curvature of each head's worst output, shape (head_count, 1)."""
        curvatures = self.outcome.compute_curvature(predictions) * row_weights[:, None, None]
        return curvatures.sum(dim=0).amax(dim=1, keepdim=True).clamp(min=self.min_curvature)


def _compute_group_logits(operator: LinearOperator, weights: Tensor, biases: Tensor) -> Tensor:
    """Return the logits of a group of heads, of shape (row_count, head_count, output_count)."""
    return operator.matmat(weights.flatten(1)).unflatten(1, biases.shape).add_(biases)


def fit_linear_heads(
    configs: Sequence[HeadOptions],
    seed: int,
    design: DesignMatrix,
    outcome: Outcome,
    dataset: Dataset,
) -> Iterator[HeadFit]:
    """Yield a fit for each of `configs`. Heads train in groups that fill the SIMD lanes."""
    group_size = max(1, LANE_COUNT // outcome.output_count)
    for start in range(0, len(configs), group_size):
        group_configs = configs[start : start + group_size]
        yield from _fit_group(group_configs, group_size, seed, design, outcome, dataset)


def _fit_group(
    configs: Sequence[HeadOptions],
    group_size: int,
    seed: int,
    design: DesignMatrix,
    outcome: Outcome,
    dataset: Dataset,
) -> Iterator[HeadFit]:
    """Train the heads of `configs` together, with separate early stopping for each."""
    head_count = len(configs)
    # Pad the group to `group_size` heads. Fixed tensor shapes fix the floating-point reduction
    # order, so a head's result does not depend on the other heads.
    padding = [configs[0]] * (group_size - head_count)
    optimizer = DualAveragingOptimizer([*configs, *padding], design, outcome)
    best_weights = optimizer.weights.clone()
    best_biases = optimizer.biases.clone()
    validator = Validator(outcome, dataset.get_slice("val"))
    stoppers = [validator.make_early_stopping(config) for config in configs]
    curves: list[list[float]] = [[] for _ in configs]
    rng = make_generator("head", seed)

    def iterate_logits(weights: Tensor, biases: Tensor, *splits: str) -> Iterator[Tensor]:
        """Yield the logits of each block of `splits`, without those of the padding heads."""
        for operator in design.iterate_operators(*splits):
            yield _compute_group_logits(operator, weights, biases)[:, :head_count]

    while not all(stopper.is_done for stopper in stoppers):
        optimizer.train_epoch(rng)
        val_logits = torch.cat(list(iterate_logits(optimizer.weights, optimizer.biases, "val")))
        for index, stopper in enumerate(stoppers):
            if stopper.is_done:
                continue
            score = validator.score_epoch(val_logits[:, index].contiguous(), curves[index])
            is_best = stopper.record_score(score)
            if is_best:
                best_weights[:, index] = optimizer.weights[:, index]
                best_biases[index] = optimizer.biases[index]
        logger.debug("%s, epoch %d", outcome.name, optimizer.epoch_count)

    nonzero_counts = torch.count_nonzero(best_weights.any(dim=2), dim=0)
    logits = concatenate_tensors(iterate_logits(best_weights, best_biases), len(outcome.values))
    for index in range(head_count):
        yield HeadFit(
            logits=logits[:, index],
            curve=curves[index],
            best_epoch=stoppers[index].best_epoch,
            live_bits=int(nonzero_counts[index]),
            head=Head([best_weights[:, index].clone()], [best_biases[index].clone()]),
        )
