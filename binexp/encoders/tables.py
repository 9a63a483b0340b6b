"""Embedding tables for single columns, and for feature crosses (pairs of columns)."""

from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from binexp.core.jit import compile_kernel
from binexp.data.preprocessing import Features, Preprocessor, get_column_indices

TABLE_INIT_STD = 0.01
MAX_LEVEL_COUNT = 64  # Per discretized column.
QUANTILE_LEVEL_COUNT = 8  # Per column that is discretized by quantile.


class EmbeddingTables(nn.Module):
    """One embedding table for each column, concatenated into one parameter.

    The backward pass adds the gradient of `penalty * |table|^2`. With `penalty = strength /
    training row count`, each vector costs `strength * |vector|^2` per epoch. That is `strength *
    |vector|^2 / token frequency` per lookup, so rare tokens are regularized most.
    """

    offsets: Tensor  # (column_count,): the index in `table` of each column's first row

    def __init__(
        self, row_counts: list[int], dimension: int, penalty: float, rng: torch.Generator
    ) -> None:
        super().__init__()
        table = TABLE_INIT_STD * torch.randn(sum(row_counts), dimension, generator=rng)
        self.table = nn.Parameter(table)
        self.penalty = penalty
        offsets = [0, *accumulate(row_counts)][:-1]
        self.register_buffer("offsets", torch.tensor(offsets, dtype=torch.int32))

    def forward(self, tokens: Tensor) -> Tensor:
        """Map `tokens` of shape (..., column_count) to shape (..., column_count, dimension)."""
        row_indices = (tokens + self.offsets).flatten()
        vectors = _PenalizedLookup.apply(self.table, row_indices, self.penalty)
        return vectors.view(*tokens.shape, self.table.shape[1])


class _PenalizedLookup(torch.autograd.Function):
    """A table lookup whose gradient includes the L2 penalty.

    torch's backward pass for a lookup sorts the indices, which takes a third of a training step.
    """

    @staticmethod
    def forward(context: Any, table: Tensor, row_indices: Tensor, penalty: float) -> Tensor:
        context.save_for_backward(table, row_indices)
        context.penalty = penalty
        return table.index_select(0, row_indices)

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor, None, None]:
        table, row_indices = context.saved_tensors
        gradient = table * (2 * context.penalty)
        if table.is_cpu:
            _add_rows(gradient.numpy(), row_indices.numpy(), output_gradient.contiguous().numpy())
        else:
            gradient.index_add_(0, row_indices, output_gradient)
        return gradient, None, None


@compile_kernel()
def _add_rows(destination: np.ndarray, row_indices: np.ndarray, source: np.ndarray) -> None:
    """Add `source[i]` to `destination[row_indices[i]]` in place, for each `i`."""
    for i in range(len(row_indices)):
        for j in range(destination.shape[1]):
            destination[row_indices[i], j] += source[i, j]


class Discretizer(nn.Module):
    """Map each of `column_names` to an integer level below `MAX_LEVEL_COUNT`.

    The level of a column in `binned_columns` is its quantile bin. In any other column, each of the
    most frequent values has a level and the remaining values share level 0. The attribute
    `column_names` gives the order of the outputs, in which the binned columns come last.
    """

    token_indices: Tensor  # into the columns of `Features.tokens`
    scaler_indices: Tensor  # into the columns of `Features.scaled_values`

    def __init__(
        self, preprocessor: Preprocessor, column_names: list[str], binned_columns: list[str]
    ) -> None:
        super().__init__()
        token_names = [name for name in column_names if name not in binned_columns]
        binned_names = [name for name in column_names if name in binned_columns]
        self.column_names = token_names + binned_names
        self.bin_count = preprocessor.bin_count
        self.level_counts = [
            min(preprocessor.token_counts[name], MAX_LEVEL_COUNT) for name in token_names
        ]
        self.level_counts += [QUANTILE_LEVEL_COUNT] * len(binned_names)
        token_indices = get_column_indices(token_names, preprocessor.vocabularies)
        scaler_indices = get_column_indices(binned_names, preprocessor.scalers)
        self.register_buffer("token_indices", token_indices)
        self.register_buffer("scaler_indices", scaler_indices)

    def forward(self, features: Features) -> Tensor:
        """Return the int32 levels, of shape (row_count, column_count)."""
        tokens = features.tokens.index_select(1, self.token_indices)
        token_levels = tokens * (tokens < MAX_LEVEL_COUNT)
        scaled_values = features.scaled_values.index_select(1, self.scaler_indices)
        quantiles = scaled_values / self.bin_count + 0.5
        bin_levels = (quantiles * QUANTILE_LEVEL_COUNT).int().clamp_(max=QUANTILE_LEVEL_COUNT - 1)
        return torch.cat([token_levels, bin_levels], dim=1)


class CrossEmbeddings(nn.Module):
    """A table for each pair in `preprocessor.crosses`, with a row per combination of levels."""

    # (2 * cross_count,) indices into the discretizer's outputs: all left columns, then all right
    pair_indices: Tensor
    strides: Tensor  # (cross_count,): the level count of each right column

    def __init__(
        self, preprocessor: Preprocessor, dimension: int, penalty: float, rng: torch.Generator
    ) -> None:
        super().__init__()
        crosses = preprocessor.crosses
        column_names = list(dict.fromkeys(name for pair in crosses for name in pair))
        self.discretizer = Discretizer(preprocessor, column_names, preprocessor.binned_columns)
        pair_indices = torch.stack(
            [get_column_indices(pair, self.discretizer.column_names) for pair in crosses]
        )
        level_counts = torch.tensor(self.discretizer.level_counts, dtype=torch.int32)[pair_indices]
        self.register_buffer("pair_indices", pair_indices.T.flatten())
        self.register_buffer("strides", level_counts[:, 1].clone())
        self.tables = EmbeddingTables(level_counts.prod(dim=1).tolist(), dimension, penalty, rng)

    def forward(self, features: Features) -> Tensor:
        """Return vectors of shape (row_count, cross_count, dimension)."""
        levels = self.discretizer(features).index_select(1, self.pair_indices)
        left_levels, right_levels = levels.chunk(2, dim=1)
        return self.tables(torch.addcmul(right_levels, left_levels, self.strides))
