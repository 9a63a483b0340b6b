"""Trainable methods whose bits predict the targets: `ste`, `learnable`, `two-head` and `subic`.

Each trains one linear layer and a linear predictor on its code. They differ in how the gradient of
the prediction loss passes through the binarization.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import softplus

from binexp.binarizers.base import Inputs, check_bit_count
from binexp.binarizers.trainable import (
    PARTIAL_WHITENING,
    Layer,
    SupervisedBinarizer,
    apply_straight_through,
    binarize_scores,
    compute_level_of_bin,
    compute_signs,
    split_into_blocks,
)
from binexp.fields import option
from binexp.nn.layers import LinearOutput, find_labeled_rows

# The `rising` schedule of `Learnable`.
WEIGHT_GROWTH_PER_EPOCH = 1.5
MAX_WEIGHT_GROWTH = 1e6  # Above this, the prediction loss's gradient is lost to rounding.
MAX_GROWTH_EXPONENT = 100  # Prevents an overflow in long runs.
MIN_LEVEL_OF_BIN = 0.99  # From this level, the bits count as binary.

MAX_SUBIC_OUTPUT_COUNT = 4_096


class PredictiveLayer(Layer):
    """A linear layer with `output_count` outputs, and a `predictor` that reads their indicators.

    It trains on the labeled rows, and its score is the validation BSS of the rounded code.
    """

    soft_bit_function = "sigmoid"

    def __init__(
        self, inputs: Inputs, output_count: int, rng: torch.Generator, cell_bits: int = 1
    ) -> None:
        super().__init__(
            inputs,
            [output_count],
            rng,
            whitening_regularization=PARTIAL_WHITENING,
            cell_bits=cell_bits,
        )
        self.predictor = self.make_predictor(output_count)
        if cell_bits == 1:
            # Start each hyperplane at a random training row. An embedding is often nearly
            # one-dimensional, and all hyperplanes through its mean would split it at one point.
            (linear,) = self.linear_layers
            anchor_indices = torch.randint(len(inputs.train), (output_count,), generator=rng)
            anchors = self.standardize(inputs.train[anchor_indices])
            linear.bias.data = -(anchors * linear.weight.data.T).sum(dim=1)

    def make_predictor(self, input_count: int) -> LinearOutput:
        """Return a new linear map from `input_count` features to the logits of all targets."""
        return LinearOutput(self.inputs.targets, self.train_slice, input_count, self.rng, gain=0.3)

    def center_indicators(self, indicators: Tensor) -> Tensor:
        """Subtract the mean that `indicators` have if all codes are equally likely."""
        return indicators - 0.5**self.cell_bits

    def get_training_indices(self) -> Tensor:
        return find_labeled_rows(self.inputs.targets, self.train_slice)

    def score(self, val_vectors: Tensor) -> float:
        indicators = binarize_scores(self(self.standardize(val_vectors)), self.cell_bits)
        return self.predictor.compute_skill(self.center_indicators(indicators), self.val_slice)


@dataclass(frozen=True, kw_only=True)
class STE(SupervisedBinarizer):
    """Sign bits, trained on the prediction loss with a straight-through estimator.

    Greedy Hash (Su et al., 2018). For outputs h, the loss is the prediction loss of sign(h) plus
    weight * mean |h - sign(h)|^3. The backward pass treats sign as the identity.
    """

    weight: float = option(0.01, "Weight of the penalty mean |output - sign(output)|^3.", low=0)

    def layer(self, inputs: Inputs, rng: torch.Generator) -> "STELayer":
        return STELayer(self, inputs, rng)


class STELayer(PredictiveLayer):
    """The network of `STE`."""

    soft_bit_function = "signs"

    def __init__(self, method: STE, inputs: Inputs, rng: torch.Generator) -> None:
        super().__init__(inputs, method.hashes, rng)
        self.quantization_weight = method.weight

    def loss(self, z: Tensor, row_indices: Tensor) -> Tensor:
        outputs = self(z)
        signs = compute_signs(outputs)
        centered_bits = apply_straight_through(signs, outputs) / 2
        prediction_loss = self.predictor.compute_loss(centered_bits, row_indices)
        quantization_error = (outputs - signs).abs().pow(3).mean()
        return prediction_loss + self.quantization_weight * quantization_error


@dataclass(frozen=True, kw_only=True)
class Learnable(SupervisedBinarizer):
    """Sigmoid bits with learned thresholds, driven toward 0 and 1 by a binarization loss.

    The loss is the prediction loss of the soft bits, plus a scheduled weight times
    `compute_binarization_loss`.
    """

    schedule: str = option(
        "rising",
        "Schedule of the binarization loss's weight: zero, constant, or 50% more per epoch.",
        choices=("none", "fixed", "rising"),
    )
    weight: float = option(
        0.1,
        "Initial weight of the binarization loss.",
        low=0,
        only_if=("schedule", "fixed", "rising"),
    )
    extra: str = option(
        "entropy",
        "The binarization loss: distance to 0 or 1, or binary entropy.",
        choices=("distance", "entropy"),
        only_if=("schedule", "fixed", "rising"),
    )
    teacher: str = option(
        "dense",
        "Training targets of the bits: the baseline's predictions (dense) or the labels.",
        choices=("dense", "labels"),
    )

    def layer(self, inputs: Inputs, rng: torch.Generator) -> "LearnableLayer":
        if self.teacher == "dense":
            soft_targets = [
                target.with_soft_targets(inputs.logits[target.name][: len(inputs.train)])
                for target in inputs.targets
            ]
            inputs = replace(inputs, targets=soft_targets)
        return LearnableLayer(self, inputs, rng)


class LearnableLayer(PredictiveLayer):
    """The network of `Learnable`."""

    def __init__(self, method: Learnable, inputs: Inputs, rng: torch.Generator) -> None:
        super().__init__(inputs, method.hashes, rng)
        self.method = method
        # With a trainable scale, the bits can saturate without moving their thresholds away from
        # the data.
        self.log_scale.requires_grad = True

    @property
    def binarization_weight(self) -> float:
        """The weight of the binarization loss in the current epoch."""
        if self.method.schedule == "none":
            return 0.0
        if self.method.schedule == "fixed":
            return self.method.weight
        growth = WEIGHT_GROWTH_PER_EPOCH ** min(self.epoch - 1, MAX_GROWTH_EXPONENT)
        return self.method.weight * min(growth, MAX_WEIGHT_GROWTH)

    def loss(self, z: Tensor, row_indices: Tensor) -> Tensor:
        outputs = self(z)
        centered_bits = self.center_indicators(outputs.sigmoid())
        prediction_loss = self.predictor.compute_loss(centered_bits, row_indices)
        binarization_loss = compute_binarization_loss(outputs, self.method.extra)
        return prediction_loss + self.binarization_weight * binarization_loss

    def score(self, val_vectors: Tensor) -> float:
        soft_bits = self(self.standardize(val_vectors)).sigmoid()
        if self.method.schedule != "rising":
            return self.predictor.compute_skill(self.center_indicators(soft_bits), self.val_slice)
        # A rising weight must end in binary bits. Epochs that are not yet binary are ranked by
        # their level, below 1, and the others by their BSS, shifted to at least 1.
        level_of_bin = compute_level_of_bin(soft_bits, 1)
        if level_of_bin < MIN_LEVEL_OF_BIN:
            return level_of_bin
        return 2 + max(super().score(val_vectors), -1)


def compute_binarization_loss(outputs: Tensor, loss_name: str) -> Tensor:
    """Return a mean penalty that is 0 if `sigmoid(outputs)` is binary.

    `loss_name` is "distance" for the distance to 0 or 1, or "entropy" for the entropy in nats.
    """
    distances = (-outputs.abs()).sigmoid()
    if loss_name == "distance":
        return distances.mean()
    return (softplus(-outputs.abs()) + outputs.abs() * distances).mean()


@dataclass(frozen=True, kw_only=True)
class TwoHead(SupervisedBinarizer):
    """A sigmoid layer with two prediction losses: on its soft bits and on its rounded bits."""

    through: bool = option(
        True, "Backpropagate the rounded bits' loss with a straight-through estimator."
    )

    def layer(self, inputs: Inputs, rng: torch.Generator) -> "TwoHeadLayer":
        return TwoHeadLayer(self, inputs, rng)


class TwoHeadLayer(PredictiveLayer):
    """The network of `TwoHead`. `predictor` reads rounded bits, and `soft_predictor` soft bits."""

    def __init__(self, method: TwoHead, inputs: Inputs, rng: torch.Generator) -> None:
        super().__init__(inputs, method.hashes, rng)
        self.is_straight_through = method.through
        self.soft_predictor = self.make_predictor(method.hashes)

    def loss(self, z: Tensor, row_indices: Tensor) -> Tensor:
        outputs = self(z)
        soft_bits = outputs.sigmoid()
        hard_bits = binarize_scores(outputs, 1)
        if self.is_straight_through:
            hard_bits = apply_straight_through(hard_bits, soft_bits)
        soft_loss = self.soft_predictor.compute_loss(self.center_indicators(soft_bits), row_indices)
        hard_loss = self.predictor.compute_loss(self.center_indicators(hard_bits), row_indices)
        return soft_loss + hard_loss


@dataclass(frozen=True, kw_only=True)
class SUBIC(SupervisedBinarizer):
    """Supervised structured binary code: softmax blocks, trained to be one-hot and uniformly used.

    Jain et al., 2017. The loss is

        prediction loss / log(class_count) + one_hot * row entropy - spread * batch entropy,

    with the entropies of `compute_block_entropies`.
    """

    cell_bits: int = option(
        4, "Number of bits for each block of 2^cell_bits outputs.", low=2, high=10
    )
    one_hot: float = option(1.0, "Weight of the penalty on each row's entropy.", low=0)
    spread: float = option(1.0, "Weight of the reward for the batch mean's entropy.", low=0)
    rate: float = option(3e-3, "Learning rate of AdamW.", low=1e-8)

    def check(self, dimension: int) -> None:
        max_block_count = MAX_SUBIC_OUTPUT_COUNT >> self.cell_bits
        max_bit_count = self.cell_bits * max_block_count
        check_bit_count(self.hashes, maximum=max_bit_count, multiple_of=self.cell_bits)

    def layer(self, inputs: Inputs, rng: torch.Generator) -> "SUBICLayer":
        return SUBICLayer(self, inputs, rng)


class SUBICLayer(PredictiveLayer):
    """The network of `SUBIC`."""

    def __init__(self, method: SUBIC, inputs: Inputs, rng: torch.Generator) -> None:
        block_count = method.hashes // method.cell_bits
        block_size = 1 << method.cell_bits
        super().__init__(inputs, block_count * block_size, rng, method.cell_bits)
        self.method = method
        self.log_class_count = math.log(max(2, len(inputs.targets[0].classes)))

    def loss(self, z: Tensor, row_indices: Tensor) -> Tensor:
        log_probabilities = split_into_blocks(self(z), self.cell_bits).log_softmax(dim=2)
        row_entropy, batch_entropy = compute_block_entropies(log_probabilities)
        centered_codes = self.center_indicators(log_probabilities.exp().flatten(1))
        prediction_loss = self.predictor.compute_loss(centered_codes, row_indices)
        return (
            prediction_loss / self.log_class_count
            + self.method.one_hot * row_entropy
            - self.method.spread * batch_entropy
        )


def compute_block_entropies(log_probabilities: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean entropy of the rows' blocks, and the mean entropy of their batch means.

    `log_probabilities` has shape (row_count, block_count, block_size). Both entropies are divided
    by log(block_size), so they are in [0, 1].
    """
    probabilities = log_probabilities.exp()
    batch_means = probabilities.mean(dim=0)
    batch_entropy = -(batch_means * (batch_means + 1e-12).log()).sum(dim=1).mean()
    row_entropy = -(probabilities * log_probabilities).sum(dim=2).mean()
    max_entropy = math.log(log_probabilities.shape[2])
    return row_entropy / max_entropy, batch_entropy / max_entropy
