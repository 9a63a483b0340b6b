"""The shared training loop: minibatch AdamW with early stopping.

Each epoch is validated on an exponential moving average (EMA) of the weights.
"""

import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.swa_utils import get_ema_multi_avg_fn

from binexp.exceptions import DivergenceError
from binexp.utils.arithmetic import ceil_div

TARGET_EPOCH_STEP_COUNT = 64
MIN_BATCH_SIZE = 32

Batch = TypeVar("Batch")

logger = logging.getLogger(__name__)


def choose_batch_size(row_count: int, max_batch_size: int) -> int:
    """Return the power of two that splits `row_count` into about `TARGET_EPOCH_STEP_COUNT` batches.

    The result is clipped to `[MIN_BATCH_SIZE, max_batch_size]`.
    """
    ideal_size = max(row_count / TARGET_EPOCH_STEP_COUNT, MIN_BATCH_SIZE)
    return min(2 ** round(math.log2(ideal_size)), max_batch_size)


def count_epoch_passes(batch_count: int) -> int:
    """Return the number of passes, of `batch_count` batches each, that make up one epoch.

    On a few hundred rows, one pass has too few steps to change the validation score reliably.
    """
    return max(1, round(TARGET_EPOCH_STEP_COUNT / 2 / batch_count))


def make_shuffled_batches(
    row_indices: Tensor, max_batch_size: int, rng: torch.Generator
) -> list[Tensor]:
    """Shuffle `row_indices` and split them into batches whose sizes differ by at most 1."""
    shuffled_indices = row_indices[torch.randperm(len(row_indices), generator=rng)]
    return list(shuffled_indices.tensor_split(ceil_div(len(row_indices), max_batch_size)))


@dataclass
class EarlyStopping:
    """Track one model's validation scores, where higher is better, and decide when to stop."""

    max_epochs: int
    patience: int  # The number of epochs without an improvement after which training stops.
    tolerance: float = 0.0  # Only a relative gain above this counts as an improvement.
    curve: list[float] = field(default_factory=list)  # The score of each epoch.
    best_epoch: int = 0  # 1-based; 0 before the first score.
    last_improvement_epoch: int = 0

    def record_score(self, score: float) -> bool:
        """Record an epoch's score and return whether it is the best so far.

        Raise `DivergenceError` if `score` is not finite.
        """
        if not math.isfinite(score):
            raise DivergenceError(
                f"training diverged in epoch {len(self.curve) + 1}: the validation score is {score}"
            )
        self.curve.append(score)
        if self.best_epoch and score <= self.curve[self.best_epoch - 1]:
            return False
        self.best_epoch = len(self.curve)
        gain = score - self.curve[self.last_improvement_epoch - 1]
        if not self.last_improvement_epoch or gain > self.tolerance * abs(score):
            self.last_improvement_epoch = self.best_epoch
        return True

    @property
    def is_done(self) -> bool:
        return len(self.curve) >= min(self.max_epochs, self.last_improvement_epoch + self.patience)


@dataclass(frozen=True)
class OptimizerConfig:
    """The settings of `AveragedAdamW`, other than the learning rate."""

    weight_decay: float = 0.3
    ema_step_count: int = 100  # The EMA's time constant; 1 disables averaging.


class AveragedAdamW:
    """AdamW that also keeps an EMA of the parameters.

    It calls torch's fused update directly, because the first use of `torch.optim.AdamW` imports
    torch's compiler, which is slow.
    """

    def __init__(self, module: nn.Module, learning_rate: float, config: OptimizerConfig) -> None:
        self.learning_rate = learning_rate
        self.config = config
        self.step_count = 0
        self.parameters: list[Tensor] = [
            parameter for parameter in module.parameters() if parameter.requires_grad
        ]
        self.first_moments = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.second_moments = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.step_counters = [torch.zeros(()) for _ in self.parameters]
        self.averages = [parameter.detach().clone() for parameter in self.parameters]

    @torch.no_grad()
    def step(self) -> None:
        """Update the parameters and their EMA, then clear the gradients."""
        self.step_count += 1
        gradients = [
            torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            for parameter in self.parameters
        ]
        adamw(
            self.parameters,
            gradients,
            self.first_moments,
            self.second_moments,
            [],
            self.step_counters,
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=self.learning_rate,
            weight_decay=self.config.weight_decay,
            eps=1e-8,
            maximize=False,
        )
        # Warm-up: a larger weight in the first steps removes the initialization from the EMA.
        ema_weight = max(1 / self.config.ema_step_count, 4 / (self.step_count + 3))
        update_averages = get_ema_multi_avg_fn(decay=1 - ema_weight)
        update_averages(self.averages, self.parameters, self.step_count)
        for parameter in self.parameters:
            parameter.grad = None

    def swap_averages(self) -> None:
        """Exchange the module's parameters with their EMA. A second call restores them."""
        for index, parameter in enumerate(self.parameters):
            parameter.data, self.averages[index] = self.averages[index], parameter.data


def train_modules(
    learning_rates: dict[nn.Module, float],
    make_batches: Callable[[], Iterable[Batch]],
    compute_loss: Callable[[Batch], Tensor],
    compute_validation_score: Callable[[], float],
    early_stopping: EarlyStopping,
    optimizer_config: OptimizerConfig,
) -> None:
    """Train modules in place, and leave them in eval mode with the best epoch's EMA weights.

    Parameters
    ----------
    learning_rates : dict of nn.Module to float
        The modules to train, each with its learning rate.
    make_batches : callable
        Returns the batches of one epoch.
    compute_loss : callable
        Returns the scalar loss of a batch.
    compute_validation_score : callable
        Returns a score, where higher is better. It is called after each epoch, in eval mode,
        without gradients and with the EMA weights.
    early_stopping : EarlyStopping
        Records the scores and ends training.
    optimizer_config : OptimizerConfig
        The optimizer settings of all modules.

    Raises
    ------
    DivergenceError
        If a validation score is not finite.
    """
    model = nn.ModuleList(learning_rates)
    optimizers = [
        AveragedAdamW(module, learning_rate, optimizer_config)
        for module, learning_rate in learning_rates.items()
    ]
    while not early_stopping.is_done:
        model.train()
        for batch in make_batches():
            compute_loss(batch).backward()
            for optimizer in optimizers:
                optimizer.step()

        model.eval()
        for optimizer in optimizers:
            optimizer.swap_averages()
        with torch.no_grad():
            score = compute_validation_score()
            if early_stopping.record_score(score):
                best_weights = {name: value.clone() for name, value in model.state_dict().items()}
        for optimizer in optimizers:
            optimizer.swap_averages()
        logger.debug("epoch %d, validation score %.4f", len(early_stopping.curve), score)
    model.load_state_dict(best_weights)
