"""MLP heads: one hidden layer, trained with Adam."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from binexp.codes.packed import LinearOperator
from binexp.core.outcomes import Outcome
from binexp.data.dataset import Dataset
from binexp.heads.base import Head, HeadFit, MLPWarmStart, Validator
from binexp.heads.design import DesignMatrix, RowBlock
from binexp.heads.linear import solve_least_squares
from binexp.nn.layers import Dropout, Linear, make_generator
from binexp.nn.trainer import OptimizerConfig, train_modules
from binexp.options import HeadOptions

MLP_LEARNING_RATE = 3e-3
MLP_DROPOUT_RATE = 0.1
# Adam's step has the same size for every weight, so the change of a preactivation grows with the
# number of input columns. Above this count, the hidden layer's weights are scaled down.
MAX_UNSCALED_COLUMN_COUNT = 128
MLP_WARM_START_STEP_COUNT = 4  # Each step adds one search direction for each hidden unit.


class OperatorMatmul(torch.autograd.Function):
    """`operator @ weights`, differentiable with respect to `weights`."""

    @staticmethod
    def forward(context: Any, operator: LinearOperator, weights: Tensor) -> Tensor:
        context.operator = operator
        return operator.matmat(weights)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, context.operator.rmatmat(gradient)


class MLPHead(nn.Module):
    """A trainable head with `options.hidden` hidden units on the centered columns of `design`.

    If `options.bias` is set, the output bias starts at `prior_logits`, of shape (output_count,).
    """

    def __init__(
        self, design: DesignMatrix, prior_logits: Tensor, options: HeadOptions, rng: torch.Generator
    ) -> None:
        super().__init__()
        assert options.hidden
        self.column_means = design.compute_column_means()
        self.gain = min(1, MAX_UNSCALED_COLUMN_COUNT / design.column_count) ** 0.5
        self.hidden_layer = Linear(design.column_count, options.hidden, rng, gain=1 / self.gain)
        self.dropout = Dropout(MLP_DROPOUT_RATE, rng)
        self.output_layer = Linear(options.hidden, len(prior_logits), rng)
        self.output_layer.bias.requires_grad = options.bias
        if options.bias:
            self.output_layer.bias.data = prior_logits.clone()

    def load_head(self, head: Head) -> None:
        """Copy the weights of `head` and disable dropout, which would shift the optimum."""
        self.hidden_layer.weight.data = head.weights[0] / self.gain
        self.hidden_layer.bias.data = head.biases[0] + self.column_means @ head.weights[0]
        self.output_layer.weight.data = head.weights[1].clone()
        self.output_layer.bias.data = head.biases[1].clone()
        self.dropout.rate = 0

    def forward(self, operator: LinearOperator) -> Tensor:
        weights, bias = self._compute_hidden_parameters()
        activations = silu(OperatorMatmul.apply(operator, weights) + bias)
        return self.output_layer(self.dropout(activations))

    def compute_penalty(self, options: HeadOptions) -> Tensor | float:
        """Return the l1 and l2 penalty on the weights of both layers."""
        if not (options.l1 or options.l2):
            return 0.0
        layer_weights = (self.gain * self.hidden_layer.weight, self.output_layer.weight)
        return sum(
            options.l1 * weights.abs().sum() + options.l2 * weights.square().sum()
            for weights in layer_weights
        )

    @torch.no_grad()
    def to_head(self) -> Head:
        weights, bias = self._compute_hidden_parameters()
        return Head([weights, self.output_layer.weight.data], [bias, self.output_layer.bias.data])

    def _compute_hidden_parameters(self) -> tuple[Tensor, Tensor]:
        """Return the hidden layer's weights and bias, with the gain and the centering applied."""
        weights = self.gain * self.hidden_layer.weight
        return weights, self.hidden_layer.bias - self.column_means @ weights


def fit_mlp_heads(
    configs: list[HeadOptions],
    seed: int,
    design: DesignMatrix,
    outcome: Outcome,
    dataset: Dataset,
    warm_start: MLPWarmStart | None,
) -> Iterator[HeadFit]:
    """Yield a fit for each of `configs`. `warm_start` initializes the heads that have a bias."""
    transfer = _transfer_head(warm_start, design, outcome) if warm_start else None
    prior_logits = outcome.link(outcome.compute_mean(design.fit_slice)).float()
    for options in configs:
        rng = make_generator("layered head", seed)
        model = MLPHead(design, prior_logits, options, rng)
        if transfer and options.bias:
            initial_head, relative_error = transfer
            model.load_head(initial_head)
            # Adam's steps do not shrink with the gradient, so at the full learning rate they would
            # move the weights away from an exact initialization.
            learning_rate = MLP_LEARNING_RATE * min(relative_error, 1)
            optimizer_config = OptimizerConfig(weight_decay=0)
        else:
            learning_rate = MLP_LEARNING_RATE
            optimizer_config = OptimizerConfig()
        yield _train_head(
            model,
            options,
            learning_rate=learning_rate,
            optimizer_config=optimizer_config,
            rng=rng,
            design=design,
            outcome=outcome,
            val_slice=dataset.get_slice("val"),
        )


def _transfer_head(
    warm_start: MLPWarmStart, design: DesignMatrix, outcome: Outcome
) -> tuple[Head, float]:
    """Return a head on `design` that approximates `warm_start`, and its relative error.

    The hidden layer is the regression of `warm_start.preactivations` on `design`, and the output
    layer is copied. The error is the RMSE against the teacher, divided by that of a constant.
    """
    blocks = design.warm_start_blocks
    regression = solve_least_squares(blocks, warm_start.preactivations, MLP_WARM_START_STEP_COUNT)
    head = Head(
        weights=[*regression.weights, warm_start.output_weights],
        biases=[*regression.biases, warm_start.output_bias],
    )
    logits = torch.cat([head.compute_logits(operator) for _, operator in blocks])
    teacher_predictions = outcome.get_y_true(design.warm_start_slice)
    head_error = (outcome.inverse_link(logits) - teacher_predictions).norm()
    constant_error = (teacher_predictions - teacher_predictions.mean(dim=0)).norm()
    return head, float((head_error / constant_error).nan_to_num(0))


def _train_head(
    model: MLPHead,
    options: HeadOptions,
    *,
    learning_rate: float,
    optimizer_config: OptimizerConfig,
    rng: torch.Generator,
    design: DesignMatrix,
    outcome: Outcome,
    val_slice: slice,
) -> HeadFit:
    validator = Validator(outcome, val_slice)
    stopper = validator.make_early_stopping(options)
    curve: list[float] = []

    def sample_batches() -> list[RowBlock]:
        return design.sample_epoch_batches(rng)

    def compute_loss(batch: RowBlock) -> Tensor:
        row_slice, operator = batch
        loss = outcome.compute_mean_loss(model(operator), row_slice)
        return loss + model.compute_penalty(options)

    @torch.no_grad()
    def compute_logits(*splits: str) -> Tensor:
        return torch.cat([model(operator) for operator in design.iterate_operators(*splits)])

    def score_epoch() -> float:
        return validator.score_epoch(compute_logits("val"), curve)

    train_modules(
        {model: learning_rate}, sample_batches, compute_loss, score_epoch, stopper, optimizer_config
    )
    return HeadFit(compute_logits(), curve, stopper.best_epoch, head=model.to_head())
