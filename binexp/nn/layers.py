"""Network layers, and the output layers (objectives) that train on the targets.

Every layer draws random numbers from its `rng` argument, never from torch's global generator.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from statistics import fmean

import torch
from torch import Tensor, nn

from binexp.core.device import has_native_bfloat16
from binexp.core.outcomes import Outcome
from binexp.metrics.prediction import BrierSkillScorer
from binexp.nn.calibration import fit_intercept_shift
from binexp.utils.hashing import derive_stage_seed

DROPOUT_OFFSET_COUNT = 1 << 16  # The number of distinct masks in a `Dropout` buffer.


def make_generator(stage: str, seed: int) -> torch.Generator:
    """Return a generator on the default device, seeded from the stream name `stage` and `seed`."""
    return torch.Generator(torch.get_default_device()).manual_seed(derive_stage_seed(stage, seed))


def autocast_bfloat16(x: Tensor) -> torch.autocast:
    """Return a context that multiplies matrices in bfloat16 if `x` is on a CPU that supports it.

    Native bfloat16 products are about four times faster than float32 products.
    """
    return torch.autocast("cpu", enabled=x.is_cpu and has_native_bfloat16())


def find_labeled_rows(targets: list[Outcome], train_slice: slice) -> Tensor:
    """Return the indices within `train_slice` of the rows that have a label for any target."""
    weights = torch.stack([target.weights[train_slice] for target in targets])
    return weights.any(dim=0).nonzero()[:, 0]


class Linear(nn.Module):
    """An affine layer whose `weight` has shape (input_count, output_count).

    The weights start uniform within `gain / sqrt(input_count)` of 0, and the biases start at 0.
    """

    def __init__(
        self, input_count: int, output_count: int, rng: torch.Generator, gain: float = 1
    ) -> None:
        super().__init__()
        bound = gain / max(input_count, 1) ** 0.5
        weight = torch.empty(input_count, output_count).uniform_(-bound, bound, generator=rng)
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(torch.zeros(output_count))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addmm(self.bias, x, self.weight)


class BatchNorm(nn.BatchNorm1d):
    """Batch normalization that uses its running statistics for a one-row batch (zero variance)."""

    def forward(self, x: Tensor) -> Tensor:
        uses_batch_statistics = self.training and len(x) > 1
        return nn.functional.batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, uses_batch_statistics
        )


class Dropout(nn.Module):
    """Dropout whose masks are slices, at random offsets, of one buffer that is drawn once.

    On a CPU, drawing a new mask costs as much as the matrix product before it.
    """

    def __init__(self, rate: float, rng: torch.Generator) -> None:
        super().__init__()
        self.rate = rate
        self.rng = rng
        self.mask_buffer = torch.empty(0)

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.rate):
            return x
        buffer_size = x.numel() + DROPOUT_OFFSET_COUNT
        if len(self.mask_buffer) < buffer_size:
            is_kept = torch.rand(buffer_size, generator=self.rng) >= self.rate
            self.mask_buffer = (is_kept / (1 - self.rate)).to(x)
        offset = int(torch.randint(DROPOUT_OFFSET_COUNT, (), generator=self.rng))
        return x * self.mask_buffer[offset : offset + x.numel()].view_as(x)


class Objective(nn.Module, ABC):
    """Base class of the output layers that map an embedding to logits and to a training loss.

    Attributes
    ----------
    has_linear_logits : bool
        Whether the logits are an affine function of the embedding.
    """

    has_linear_logits = False

    @abstractmethod
    def forward(self, embeddings: Tensor) -> Iterator[tuple[Outcome, Tensor]]:
        """Compute the logits of every target.

        Parameters
        ----------
        embeddings : Tensor of shape (row_count, dimension)
            The result of `to_embedding`.

        Returns
        -------
        iterator of (Outcome, Tensor)
            Each target with its logits, of shape (row_count, output_count).
        """

    @abstractmethod
    def compute_loss(self, embeddings: Tensor, row_indices: Tensor) -> Tensor:
        """Compute the training loss of a batch.

        Parameters
        ----------
        embeddings : Tensor of shape (row_count, dimension)
            The embeddings of the batch.
        row_indices : Tensor of shape (row_count,)
            The batch's indices in the dataset, which select its labels and weights.

        Returns
        -------
        Tensor
            The scalar loss, summed over the targets.
        """

    def to_embedding(self, activations: Tensor) -> Tensor:
        """Convert the previous layer's output to the embedding. The default is the identity.

        Parameters
        ----------
        activations : Tensor of shape (row_count, dimension)
            The output of the previous layer.

        Returns
        -------
        Tensor of shape (row_count, dimension)
            The input of the other methods.
        """
        return activations

    def calibrate(self, embeddings: Tensor, row_slice: slice) -> None:
        """Fit the coefficients that the loss does not train. The default does nothing.

        Parameters
        ----------
        embeddings : Tensor of shape (row_count, dimension)
            The embeddings of the rows in `row_slice`.
        row_slice : slice
            The validation rows.
        """

    def calibrate_intercepts(self, logits: dict[str, Tensor], row_slice: slice) -> None:
        """Shift the trained intercepts to match the mean labels. The default does nothing.

        Parameters
        ----------
        logits : dict of str to Tensor
            The logits of all rows, by target name. They are shifted in place.
        row_slice : slice
            The rows on which the mean prediction must equal the mean label.
        """

    def compute_skill(self, embeddings: Tensor, row_slice: slice) -> float:
        """Compute the Brier skill score (BSS).

        Parameters
        ----------
        embeddings : Tensor of shape (row_count, dimension)
            The embeddings of the rows in `row_slice`.
        row_slice : slice
            The rows to score.

        Returns
        -------
        float
            The mean over the targets.
        """
        return fmean(
            BrierSkillScorer(target, row_slice)(target.inverse_link(logits))
            for target, logits in self(embeddings)
        )

    def compute_accuracy(self, embeddings: Tensor, row_slice: slice) -> float:
        """Compute the classification accuracy.

        Parameters
        ----------
        embeddings : Tensor of shape (row_count, dimension)
            The embeddings of the rows in `row_slice`.
        row_slice : slice
            The rows to score.

        Returns
        -------
        float
            The mean over the targets. A numeric target contributes its BSS instead.
        """
        scores = []
        for target, logits in self(embeddings):
            scorer = BrierSkillScorer(target, row_slice)
            predictions = target.inverse_link(logits)
            if target.classes:
                scores.append(scorer.compute_accuracy(predictions))
            else:
                scores.append(scorer(predictions))
        return fmean(scores)


class LinearOutput(Objective):
    """One linear layer for all targets. Its biases start at the logits of their training means."""

    has_linear_logits = True

    def __init__(
        self,
        targets: list[Outcome],
        train_slice: slice,
        dimension: int,
        rng: torch.Generator,
        gain: float = 1,
    ) -> None:
        super().__init__()
        self.targets = targets
        self.output_counts = [target.output_count for target in targets]
        self.linear = Linear(dimension, sum(self.output_counts), rng, gain)
        prior_logits = [target.link(target.compute_mean(train_slice)) for target in targets]
        self.linear.bias.data = torch.cat(prior_logits).float()

    def forward(self, embeddings: Tensor) -> Iterator[tuple[Outcome, Tensor]]:
        logits = self.linear(embeddings).split(self.output_counts, dim=1)
        return zip(self.targets, logits, strict=True)

    def compute_loss(self, embeddings: Tensor, row_indices: Tensor) -> Tensor:
        losses = [
            target.compute_mean_loss(logits, row_indices) for target, logits in self(embeddings)
        ]
        return torch.stack(losses).sum()

    def calibrate_intercepts(self, logits: dict[str, Tensor], row_slice: slice) -> None:
        intercepts = self.linear.bias.data.split(self.output_counts)
        for target, intercept in zip(self.targets, intercepts, strict=True):
            shift = fit_intercept_shift(target, logits[target.name], row_slice)
            intercept += shift
            logits[target.name] += shift
