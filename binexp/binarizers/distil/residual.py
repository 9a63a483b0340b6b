"""Residual binary quantization: each bit is the sign of a residual that the earlier bits leave.

A *level* thresholds projections of the current residuals, and subtracts the least-squares
reconstruction from its bits. `fit_greedy_levels` fits a sequence of levels, and `merge_levels`
converts it to the parameters of a `ResidualQuantizer`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from numba import prange
from torch import Tensor

from binexp.binarizers.base import FLOAT_QUERY, TruncatableModel
from binexp.binarizers.trainable import MLPHash
from binexp.codes.packed import Codes
from binexp.core.jit import compile_kernel
from binexp.core.linalg import CHUNK_ROW_COUNT, map_chunks
from binexp.neighbors.topk import DistanceFunction

CANDIDATE_AXIS_COUNT = 48  # A level selects among this many leading principal axes.
MIN_RELATIVE_GAIN = 0.4  # A level includes the axes with at least this fraction of the best gain.
# In units of a whitened coordinate's variance. A smaller gain is rounding error.
MIN_GAIN = 1e-5
BIT_VARIANCE_REGULARIZATION = 1e-6


@dataclass(frozen=True, eq=False)
class ResidualQuantizer(TruncatableModel):
    """A model whose bit j is `u @ normals[:, j] - bits[:j] @ feedback[:j, j] > thresholds[j]`.

    `u` is the result of `compute_quantizer_inputs`. The centered vector is reconstructed as
    `(bits - bit_means) @ decoder`, and a float query is compared with that reconstruction.
    """

    mean: Tensor  # (dimension,)
    student: MLPHash | None  # approximates the baseline's logits, unless they are linear in x
    normals: Tensor  # (input_count, bit_count)
    feedback: Tensor  # (bit_count, bit_count), strictly upper triangular
    thresholds: Tensor  # (bit_count,)
    bit_means: Tensor  # (bit_count,): the fraction of training rows in which each bit is set
    decoder: Tensor  # (bit_count, dimension)

    @property
    def distance(self) -> str:
        return FLOAT_QUERY

    def truncate(self, bit_count: int) -> "ResidualQuantizer":
        return replace(
            self,
            normals=self.normals[:, :bit_count].clone(),
            feedback=self.feedback[:bit_count, :bit_count].clone(),
            thresholds=self.thresholds[:bit_count],
            bit_means=self.bit_means[:bit_count],
            decoder=self.decoder[:bit_count],
        )

    def encode(self, x: Tensor) -> Codes:
        normals = self.normals.contiguous().numpy()
        feedback = self.feedback.contiguous().numpy()
        thresholds = self.thresholds.contiguous().numpy()

        def encode_chunk(chunk: Tensor) -> Codes:
            u = compute_quantizer_inputs(chunk, self.mean, self.student).numpy()
            return Codes.from_bits(_compute_bits(u, normals, feedback, thresholds))

        return Codes.concatenate(map(encode_chunk, x.split(CHUNK_ROW_COUNT)), len(x))

    def compute_scores(self, x: Tensor) -> Tensor:
        return 2 * (x - self.mean) @ self.decoder.T

    def make_distance_function(self, database: Codes) -> DistanceFunction:
        # For a centered query q and a reconstruction r, |q - r|^2 = |r|^2 - 2 <q, r> + constant.
        def compute_squared_norms(packed: Tensor) -> Tensor:
            bits = torch.from_numpy(Codes(packed.numpy(), database.bit_count).unpack_bits())
            return ((bits - self.bit_means) @ self.decoder).square().sum(dim=1)

        compute_cross_terms = super().make_distance_function(database)
        squared_norms = map_chunks(compute_squared_norms, torch.tensor(database.packed))
        return lambda query_weights: compute_cross_terms(query_weights).add_(squared_norms[:, None])


def compute_quantizer_inputs(x: Tensor, mean: Tensor, student: MLPHash | None) -> Tensor:
    """Return `x - mean`, followed by the columns of the student's logits if there is a student."""
    if student is None:
        return x - mean
    return torch.cat([x - mean, student.compute_scores(x)], dim=1)


@compile_kernel(parallel=True)
def _compute_bits(
    u: np.ndarray, normals: np.ndarray, feedback: np.ndarray, thresholds: np.ndarray
) -> np.ndarray:
    """Return the bits of a `ResidualQuantizer` as a (row_count, bit_count) boolean array.

    The summation order is fixed, so the bits of a row do not depend on the other rows of `u`.
    """
    bits = np.empty((len(u), len(thresholds)), dtype=np.bool_)
    for row in prange(len(u)):
        scores = -thresholds
        for k in range(u.shape[1]):
            _add_scaled(scores, u[row, k], normals[k])
        for bit in range(len(thresholds)):
            bits[row, bit] = scores[bit] > 0
            if bits[row, bit]:
                _add_scaled(scores[bit + 1 :], np.float32(-1), feedback[bit, bit + 1 :])
    return bits


@compile_kernel(inline="always")
def _add_scaled(total: np.ndarray, factor: np.floating, values: np.ndarray) -> None:
    for i in range(len(total)):
        total[i] += factor * values[i]


@dataclass(frozen=True)
class ResidualLevel:
    """A group of bits that are computed from the same residuals."""

    normals: Tensor  # (dimension, bit_count), scaled so that the scores have a variance of 1
    thresholds: Tensor  # (bit_count,)
    bit_means: Tensor  # (bit_count,)
    decoder: Tensor  # (bit_count, dimension)

    @property
    def bit_count(self) -> int:
        return len(self.thresholds)

    def compute_scores(self, residuals: Tensor) -> Tensor:
        """Return `residuals @ normals - thresholds`, which is positive where a bit is set."""
        return torch.addmm(self.thresholds, residuals, self.normals, beta=-1)

    def compute_bits(self, residuals: Tensor) -> Tensor:
        """Return the bits as floats, with shape (row_count, bit_count)."""
        return (self.compute_scores(residuals) > 0).float()

    def subtract_reconstruction(self, residuals: Tensor, bits: Tensor) -> Tensor:
        """Return the residuals of the next level: `residuals - (bits - bit_means) @ decoder`."""
        return torch.addmm(residuals, bits - self.bit_means, self.decoder, alpha=-1)


def count_bits(levels: list[ResidualLevel]) -> int:
    return sum(level.bit_count for level in levels)


def fit_greedy_levels(
    residuals: Tensor, fitted_bit_count: int, max_bit_count: int
) -> Iterator[ResidualLevel]:
    """Yield levels that extend a code from `fitted_bit_count` to at most `max_bit_count` bits.

    `residuals`, of shape (row_count, dimension), is the error of the bits that are already fitted.
    Each level takes the signs along the principal axes with the highest gain, which is the variance
    that a sign explains. Fitting stops early if no gain reaches `MIN_GAIN`. A level never crosses a
    power of two of bits, so a prefix of such a length consists of complete levels.
    """
    mean = residuals.mean(dim=0)
    residuals = residuals - mean
    row_count = len(residuals)
    covariance = (residuals.T @ residuals / row_count).double()
    while fitted_bit_count < max_bit_count:
        axes = torch.linalg.eigh(covariance).eigenvectors[:, -CANDIDATE_AXIS_COUNT:].float()
        projections = residuals @ axes
        bits = projections.sign().relu_()
        bit_means = bits.mean(dim=0)
        # Ranking by variance instead would assign many bits to an axis with a few outliers.
        bit_variances = bit_means * (1 - bit_means) + BIT_VARIANCE_REGULARIZATION
        gains = projections.relu().mean(dim=0).square() / bit_variances
        if gains.max() < MIN_GAIN:
            return

        next_power_of_two = 1 << fitted_bit_count.bit_length()
        capacity = min(next_power_of_two, max_bit_count) - fitted_bit_count
        eligible_count = int((gains >= MIN_RELATIVE_GAIN * gains.max()).sum())
        level_bit_count = min(eligible_count, capacity)
        axis_indices = gains.topk(level_bit_count).indices
        stds = projections.index_select(1, axis_indices).square().mean(dim=0).sqrt()
        normals = axes[:, axis_indices] / stds

        # The decoder is a ridge regression of the residuals on the centered bits.
        centered_bits = bits.index_select(1, axis_indices).sub_(bit_means[axis_indices])
        gram = centered_bits.T @ centered_bits / row_count
        gram += BIT_VARIANCE_REGULARIZATION * torch.eye(level_bit_count)
        decoder = torch.linalg.solve(gram, centered_bits.T @ residuals / row_count).contiguous()
        residuals.addmm_(centered_bits, decoder, alpha=-1)
        covariance -= decoder.T @ gram @ decoder
        fitted_bit_count += level_bit_count
        yield ResidualLevel(
            normals=normals,
            thresholds=mean @ normals,
            bit_means=bit_means[axis_indices],
            decoder=decoder,
        )


def merge_levels(
    levels: list[ResidualLevel], bit_count: int, dimension: int
) -> tuple[ResidualLevel, Tensor]:
    """Return `(merged, feedback)`, which compute the bits of `levels` from the original vectors.

    `feedback[i, j]` is the decrease in the score of bit j if bit i of an earlier level is set. If
    `levels` have fewer than `bit_count` bits, the code is padded with bits that are never set.
    """
    padding = bit_count - count_bits(levels)
    padding_level = ResidualLevel(
        normals=torch.zeros(dimension, padding),
        thresholds=torch.ones(padding),
        bit_means=torch.zeros(padding),
        decoder=torch.zeros(padding, dimension),
    )
    levels = [*levels, padding_level]
    normals = torch.cat([level.normals for level in levels], dim=1)
    thresholds = torch.cat([level.thresholds for level in levels])
    bit_means = torch.cat([level.bit_means for level in levels])
    decoder = torch.cat([level.decoder for level in levels])
    level_ids = torch.repeat_interleave(torch.tensor([level.bit_count for level in levels]))
    is_earlier_level = level_ids[:, None] < level_ids  # (bit_count, bit_count)
    feedback = decoder @ normals * is_earlier_level
    return ResidualLevel(normals, thresholds - bit_means @ feedback, bit_means, decoder), feedback
