"""The `distil` method, and the fit of its residual quantizer to logits and embedding.

The quantizer's regression targets are the baseline's logits, followed by the whitened embedding.
The logits are scaled up, so the greedy fit assigns the first bits to them. Those first bits are
then fine-tuned on the prediction loss, and the others are fitted to the remaining residuals.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from binexp.binarizers.base import Inputs, NestedBinarizer, TruncatableModel
from binexp.binarizers.distil.networks import NeighborDistillationLayer, fit_logit_model
from binexp.binarizers.distil.residual import (
    ResidualLevel,
    ResidualQuantizer,
    compute_quantizer_inputs,
    count_bits,
    fit_greedy_levels,
    merge_levels,
)
from binexp.binarizers.trainable import apply_straight_through, train_layer
from binexp.core.linalg import fit_pca, solve_ridge
from binexp.core.outcomes import Outcome
from binexp.fields import option
from binexp.nn.trainer import EarlyStopping, OptimizerConfig, train_modules

# Sampling.
UNIFORM_TRAIN_ROW_COUNT = 12_288
UNIFORM_VAL_ROW_COUNT = 4_096
IMPORTANCE_SAMPLE_FRACTION = 0.25  # Its maximum size, relative to the uniform sample.
MAX_IMPORTANCE_COPY_COUNT = 16  # for one row
MAX_IMPORTANCE_CANDIDATE_COUNT = 1 << 20

# Regression targets.
EMBEDDING_WHITENING_REGULARIZATION = 1e-5
# Each logit is scaled to a standard deviation of `max(LOGIT_STD / logit_count, MIN_LOGIT_STD)`,
# against 1 for a whitened coordinate. The embedding therefore gets bits only when the relative
# error of the logits has fallen to the reciprocal of that value.
LOGIT_STD = 100
MIN_LOGIT_STD = 20

# Fine-tuning. After this many bits, the logit error is small and least squares is equally good.
MAX_FINE_TUNED_BIT_COUNT = 16
FINE_TUNING_EPOCH_COUNT = 3
FINE_TUNING_STEPS_PER_EPOCH = 30
FINE_TUNING_BATCH_SIZE = 256
FINE_TUNING_LEARNING_RATE = 1e-2
RECONSTRUCTION_LOSS_WEIGHT = 1e-3  # of the embedding's squared error; the prediction loss has 1

# Training without labels.
NEIGHBOR_PATIENCE_EPOCH_COUNT = 4
NEIGHBOR_LEARNING_RATE = 5e-3


@dataclass(frozen=True, kw_only=True)
class Distil(NestedBinarizer):
    """A nested code of the baseline's predictions and the embedding, or of nearest neighbors.

    With a target, it fits a `ResidualQuantizer`. Without one, or with `learn="neighbours"`, it
    trains a `NeighborDistillationLayer`.
    """

    uses_device = True

    learn: str = option(
        "both",
        "What the bits encode: the predictions and the embedding (both), only the predictions "
        "(forecast), or nearest neighbors (neighbours, also used without labels).",
        choices=("both", "forecast", "neighbours"),
    )
    hidden: int = option(
        1_024, "Number of hidden units, when it learns neighbors.", low=1, high=8_192
    )
    epochs: int = option(
        12,
        "Maximum number of epochs, of 100 steps each, when it learns neighbors.",
        low=1,
        high=100_000,
    )

    @property
    def needs_labels(self) -> bool:
        return self.learn == "forecast"

    @property
    def reads_labels(self) -> bool:
        return self.learn != "neighbours"

    def fit_longest_code(self, inputs: Inputs, rng: torch.Generator) -> TruncatableModel:
        if self.learn == "neighbours" or not inputs.targets:
            layer = NeighborDistillationLayer(inputs, self.hidden, self.max_hashes, rng)
            early_stopping = EarlyStopping(self.epochs, NEIGHBOR_PATIENCE_EPOCH_COUNT)
            return train_layer(layer, early_stopping, NEIGHBOR_LEARNING_RATE)
        return fit_residual_quantizer(
            self.max_hashes, inputs, rng, includes_embedding=self.learn == "both"
        )


def fit_residual_quantizer(
    bit_count: int, inputs: Inputs, rng: torch.Generator, *, includes_embedding: bool
) -> ResidualQuantizer:
    """Fit `bit_count` bits to the logits and, if `includes_embedding`, the whitened embedding."""
    # The rows of x are the uniform training sample, the importance sample and validation rows.
    val_start = len(inputs.train)
    val_slice = slice(val_start, val_start + len(inputs.val))
    train_indices = sample_by_importance(inputs, slice(0, val_start), UNIFORM_TRAIN_ROW_COUNT)
    val_indices = sample_by_importance(inputs, val_slice, UNIFORM_VAL_ROW_COUNT)
    x = torch.cat([inputs.train[train_indices], inputs.val[val_indices]])
    dimension = x.shape[1]
    train_row_count = len(train_indices)
    uniform_slice = slice(min(len(inputs.train), UNIFORM_TRAIN_ROW_COUNT))

    pca = fit_pca(inputs.train[uniform_slice])
    student, logit_weights, logits = fit_logit_model(inputs, pca, x, train_indices, rng)
    mean = x[:train_row_count].mean(dim=0)
    u = compute_quantizer_inputs(x, mean, student)  # (row_count, input_count)

    # The regression targets are linear in u: logits / logit_scale, then the whitened embedding.
    scaled_logit_std = max(LOGIT_STD / logits.shape[1], MIN_LOGIT_STD)
    logit_scale = logits[uniform_slice].var(dim=0).mean().sqrt() / scaled_logit_std
    component_count = dimension if includes_embedding else 0
    whitening = pca.compute_whitening(EMBEDDING_WHITENING_REGULARIZATION)[:, :component_count]
    embedding_weights = nn.functional.pad(whitening, (0, 0, 0, u.shape[1] - dimension))
    scaled_logit_weights = logit_weights / logit_scale.clamp(min=1e-6)
    target_weights = torch.cat([scaled_logit_weights, embedding_weights], dim=1)
    regression_targets = u @ target_weights

    leading_bit_count = min(bit_count, MAX_FINE_TUNED_BIT_COUNT)
    levels = list(fit_greedy_levels(regression_targets[:train_row_count], 0, leading_bit_count))
    if levels:
        trainable_levels = TrainableLevels(
            levels,
            regression_targets=regression_targets,
            logits=logits,
            logit_scale=logit_scale,
            targets=inputs.targets,
            train_row_count=train_row_count,
        )
        levels = trainable_levels.fine_tune(rng)

    # The later bits reconstruct the embedding, for which all rows are equally important.
    residuals = regression_targets[uniform_slice]
    for level in levels:
        residuals = level.subtract_reconstruction(residuals, level.compute_bits(residuals))
    levels.extend(fit_greedy_levels(residuals, count_bits(levels), bit_count))

    merged, feedback = merge_levels(levels, bit_count, regression_targets.shape[1])
    # Maps the regression targets back to centered vectors.
    vector_weights = solve_ridge(regression_targets[uniform_slice], u[uniform_slice, :dimension])
    return ResidualQuantizer(
        mean=mean,
        student=student,
        normals=target_weights @ merged.normals,
        feedback=feedback,
        thresholds=merged.thresholds,
        bit_means=merged.bit_means,
        decoder=merged.decoder @ vector_weights,
    )


def sample_by_importance(inputs: Inputs, row_slice: slice, uniform_row_count: int) -> Tensor:
    """Return indices, relative to `row_slice`, of a uniform sample and then an importance sample.

    The uniform sample is the first `uniform_row_count` rows. In the importance sample, a row's
    frequency is proportional to its contribution to the BSS: the squared distance of its predicted
    probabilities from their mean. For a rare event, a few rows with high predictions account for
    nearly all of the BSS, and a uniform sample has too few of them for the bits to cover their
    range. Numeric targets are ignored: their predictions are unbounded, so outliers would dominate.
    """
    uniform_indices = torch.arange(min(row_slice.stop - row_slice.start, uniform_row_count))
    importances_by_target = []
    for target in inputs.targets:
        if not target.classes:
            continue
        logits = inputs.logits[target.name][row_slice][:MAX_IMPORTANCE_CANDIDATE_COUNT]
        probabilities = target.inverse_link(logits)
        deviations = probabilities - probabilities.mean(dim=0)
        contributions = deviations.square().sum(dim=1).double() + 1e-30
        importances_by_target.append(contributions / contributions.sum())
    if not importances_by_target:
        return uniform_indices

    importances = torch.stack(importances_by_target).mean(dim=0)
    copy_counts = IMPORTANCE_SAMPLE_FRACTION * len(uniform_indices) * importances
    cumulative_counts = copy_counts.clamp(max=MAX_IMPORTANCE_COPY_COUNT).cumsum(dim=0)
    # Systematic sampling: select the rows at equally spaced values of the cumulative count.
    sample_points = torch.arange(int(cumulative_counts[-1])) + 0.5
    return torch.cat([uniform_indices, torch.searchsorted(cumulative_counts, sample_points)])


class TrainableLevels(nn.Module):
    """The first levels of a residual quantizer, for fine-tuning with a straight-through estimator.

    The loss is averaged over the prefixes of 4, 8, ... bits and the full code.

    Parameters
    ----------
    levels : list[ResidualLevel]
        The initial values.
    regression_targets : Tensor of shape (row_count, logit_count + component_count)
        The vectors that the levels quantize. The first columns are the scaled logits.
    logits : Tensor of shape (row_count, logit_count)
        The logits to reproduce.
    logit_scale : Tensor
        The scalar that converts an error in the first columns to an error in `logits`.
    targets : list[Outcome]
        The outcomes that the logits predict, which define the prediction loss.
    train_row_count : int
        The number of leading rows that are used for training. The others are used for validation.
    """

    def __init__(
        self,
        levels: list[ResidualLevel],
        *,
        regression_targets: Tensor,
        logits: Tensor,
        logit_scale: Tensor,
        targets: list[Outcome],
        train_row_count: int,
    ) -> None:
        super().__init__()
        self.initial_levels = levels
        self.regression_targets = regression_targets
        self.logits = logits
        self.logit_scale = logit_scale
        self.targets = targets
        self.train_row_count = train_row_count
        # The bits encode only deviations from this mean.
        self.mean = regression_targets[:train_row_count].mean(dim=0)
        # A bit's parameters are in units of its quantization step, which halves from bit to bit.
        self.step_sizes = 1 / torch.cat([level.normals.norm(dim=0) for level in levels])[:, None]
        normals = torch.cat([level.normals.T for level in levels])
        decoder = torch.cat([level.decoder for level in levels])
        self.unit_normals = nn.Parameter(normals * self.step_sizes)
        self.unit_decoder = nn.Parameter(decoder / self.step_sizes)
        self.thresholds = nn.Parameter(torch.cat([level.thresholds for level in levels]))

    def build_levels(self) -> list[ResidualLevel]:
        """Return the levels as differentiable functions of the current parameters."""
        bit_counts = [level.bit_count for level in self.initial_levels]
        normals = (self.unit_normals / self.step_sizes).split(bit_counts)
        thresholds = self.thresholds.split(bit_counts)
        decoders = (self.unit_decoder * self.step_sizes).split(bit_counts)
        return [
            replace(level, normals=normals[i].T, thresholds=thresholds[i], decoder=decoders[i])
            for i, level in enumerate(self.initial_levels)
        ]

    def compute_prefix_errors(self, row_indices: Tensor) -> list[Tensor]:
        """Return the errors in the regression targets for each prefix that the loss includes."""
        residuals = self.regression_targets.index_select(0, row_indices)
        prefix_bit_count = 0
        prefix_errors = []
        for level in self.build_levels():
            scores = level.compute_scores(residuals)
            bits = apply_straight_through((scores > 0).float(), (2 * scores).sigmoid())
            residuals = level.subtract_reconstruction(residuals, bits)
            prefix_bit_count += level.bit_count
            is_power_of_two = (prefix_bit_count & (prefix_bit_count - 1)) == 0
            if (is_power_of_two and prefix_bit_count >= 4) or prefix_bit_count == len(
                self.thresholds
            ):
                prefix_errors.append(residuals - self.mean)
        return prefix_errors

    def compute_loss(self, row_indices: Tensor) -> Tensor:
        """Return the prediction loss of the decoded logits, plus the embedding's weighted error."""
        prefix_errors = self.compute_prefix_errors(row_indices)
        logits = self.logits[row_indices].repeat(len(prefix_errors), 1)
        errors = torch.cat(prefix_errors)
        logit_errors, embedding_errors = errors.tensor_split([logits.shape[1]], dim=1)
        decoded_logits = logits - self.logit_scale * logit_errors

        output_counts = [target.output_count for target in self.targets]
        decoded_by_target = decoded_logits.split(output_counts, dim=1)
        teacher_by_target = logits.split(output_counts, dim=1)
        prediction_loss = sum(
            target.compute_losses(decoded, target.inverse_link(teacher)).mean()
            for target, decoded, teacher in zip(
                self.targets, decoded_by_target, teacher_by_target, strict=True
            )
        )
        weighted_error = RECONSTRUCTION_LOSS_WEIGHT * embedding_errors.square().sum()
        return prediction_loss + weighted_error / max(embedding_errors.numel(), 1)

    def fine_tune(self, rng: torch.Generator) -> list[ResidualLevel]:
        """Train the parameters, and return the levels with the lowest validation loss."""
        val_indices = torch.arange(self.train_row_count, len(self.regression_targets))
        epoch_shape = (FINE_TUNING_STEPS_PER_EPOCH, FINE_TUNING_BATCH_SIZE)
        train_modules(
            {self: FINE_TUNING_LEARNING_RATE},
            lambda: torch.randint(self.train_row_count, epoch_shape, generator=rng),
            self.compute_loss,
            lambda: -float(self.compute_loss(val_indices)),
            EarlyStopping(FINE_TUNING_EPOCH_COUNT, FINE_TUNING_EPOCH_COUNT),
            OptimizerConfig(weight_decay=0, ema_step_count=FINE_TUNING_STEPS_PER_EPOCH // 2),
        )
        return self.requires_grad_(False).build_levels()
