"""The design matrix of a head: its input rows, stored as blocks of linear operators."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from binexp.codes.packed import Codes, DenseOperator, LinearOperator
from binexp.core.device import to_device
from binexp.core.memory import allocate_array
from binexp.data.dataset import Dataset
from binexp.nn.trainer import choose_batch_size, count_epoch_passes
from binexp.utils.arithmetic import ceil_div

MAX_BLOCK_ROW_COUNT = 2_048
MAX_WARM_START_ROW_COUNT = 32_768
# A lower frequency would allow a step size at which gradient noise dominates.
MIN_CENTROID_FREQUENCY = 0.25
MIN_MEAN_SQUARED_NORM = 1e-6

RowBlock = tuple[slice, LinearOperator]  # A range of dataset rows, and the matrix of those rows.
OperatorFactory = Callable[[slice], LinearOperator]


@dataclass(frozen=True)
class DesignMatrix:
    """A head's input for every row of a dataset, in fixed blocks.

    Parameters
    ----------
    blocks
        The blocks of each split, in row order.
    fit_split
        The split that heads train on. Its rows are already shuffled, so each block is a batch.
    mean_squared_norm
        An upper bound on the second moment of the rows in any direction. It sets the step size.
    make_operator
        Returns the operator of any row slice.
    is_whitened
        Whether the columns are whitened floats.
    """

    blocks: dict[str, list[RowBlock]]
    fit_split: str
    mean_squared_norm: float
    make_operator: OperatorFactory
    is_whitened: bool = False

    @property
    def batches(self) -> list[RowBlock]:
        return self.blocks[self.fit_split]

    @property
    def fit_slice(self) -> slice:
        """The rows of `fit_split`."""
        first_slice, _ = self.batches[0]
        last_slice, _ = self.batches[-1]
        return slice(first_slice.start, last_slice.stop)

    @property
    def fit_row_count(self) -> int:
        return self.fit_slice.stop - self.fit_slice.start

    @property
    def column_count(self) -> int:
        _, operator = self.batches[0]
        return operator.column_count

    @property
    def warm_start_slice(self) -> slice:
        """The rows of the least-squares fit that initializes a distilled head."""
        start = self.fit_slice.start
        return slice(start, start + min(self.fit_row_count, MAX_WARM_START_ROW_COUNT))

    @cached_property
    def warm_start_blocks(self) -> list[RowBlock]:
        return make_row_blocks(self.make_operator, self.warm_start_slice)

    def sample_epoch_batches(self, rng: torch.Generator) -> list[RowBlock]:
        """Return the batches of one epoch: one random permutation for each pass over the data."""
        batch_count = len(self.batches)
        pass_count = count_epoch_passes(batch_count)
        permutations = [torch.randperm(batch_count, generator=rng) for _ in range(pass_count)]
        return [self.batches[index] for index in torch.cat(permutations).tolist()]

    def iterate_operators(self, *splits: str) -> Iterator[LinearOperator]:
        """Yield the operators of `splits`, or of all splits by default, in row order."""
        for split in splits or self.blocks:
            for _, operator in self.blocks[split]:
                yield operator

    def compute_column_means(self) -> Tensor:
        """Return the mean of each column over the rows of `fit_split`."""
        batch_sums = [
            operator.rmatmat(torch.ones(row_slice.stop - row_slice.start, 1))
            for row_slice, operator in self.batches
        ]
        return torch.cat(batch_sums, dim=1).sum(dim=1) / self.fit_row_count


def make_code_design(codes: Codes, dataset: Dataset) -> DesignMatrix:
    """Return the design matrix whose columns are the bits, or one-hot centroid ids, of `codes`."""
    sample = codes[dataset.get_slice(dataset.head_split)][:MAX_BLOCK_ROW_COUNT]
    mean_squared_norm = _estimate_second_moment_bound(sample)
    row_count, byte_count = codes.packed.shape
    buffer = allocate_array((row_count, ceil_div(byte_count, 4)), np.uint32)

    def make_buffered_operator(row_slice: slice) -> LinearOperator:
        return codes[row_slice].to_operator(buffer[row_slice])

    return DesignMatrix(
        blocks=_make_split_blocks(make_buffered_operator, dataset, dataset.head_split),
        fit_split=dataset.head_split,
        mean_squared_norm=max(mean_squared_norm, MIN_MEAN_SQUARED_NORM),
        make_operator=lambda row_slice: codes[row_slice].to_operator(),
    )


def _estimate_second_moment_bound(codes: Codes) -> float:
    if codes.cell_bits == 1:
        return float(np.bitwise_count(codes.packed).sum() / len(codes.packed))
    # The centroids of one subspace are mutually exclusive, so the frequency of the most frequent
    # one bounds the second moment in that subspace.
    max_frequencies = [
        float(np.bincount(centroid_ids).max() / len(centroid_ids))
        for centroid_ids in codes.get_centroid_ids().T
    ]
    return sum(max(frequency, MIN_CENTROID_FREQUENCY) for frequency in max_frequencies)


def make_float_design(vectors: Tensor, dataset: Dataset, fit_split: str) -> DesignMatrix:
    """Return the design matrix of `vectors`, of shape (row_count, dimension)."""

    def make_operator(row_slice: slice) -> LinearOperator:
        return DenseOperator(to_device(vectors[row_slice]))

    mean_squared_norm = float(vectors[dataset.get_slice(fit_split)].norm(dim=1).square().mean())
    return DesignMatrix(
        blocks=_make_split_blocks(make_operator, dataset, fit_split),
        fit_split=fit_split,
        mean_squared_norm=max(mean_squared_norm, MIN_MEAN_SQUARED_NORM),
        make_operator=make_operator,
    )


def _make_split_blocks(
    make_operator: OperatorFactory, dataset: Dataset, fit_split: str
) -> dict[str, list[RowBlock]]:
    max_row_counts = dict.fromkeys(dataset.block_edges, MAX_BLOCK_ROW_COUNT)
    batch_size = choose_batch_size(dataset.count_rows(fit_split), MAX_BLOCK_ROW_COUNT)
    max_row_counts[fit_split] = batch_size
    return {
        split: make_row_blocks(make_operator, dataset.get_slice(split), max_row_count)
        for split, max_row_count in max_row_counts.items()
    }


def make_row_blocks(
    make_operator: OperatorFactory, row_slice: slice, max_row_count: int = MAX_BLOCK_ROW_COUNT
) -> list[RowBlock]:
    """Partition `row_slice` into blocks of nearly equal size, at most `max_row_count` each."""
    row_count = row_slice.stop - row_slice.start
    block_count = ceil_div(row_count, max_row_count)
    starts = [row_slice.start + row_count * index // block_count for index in range(block_count)]
    block_slices = [slice(start, stop) for start, stop in pairwise([*starts, row_slice.stop])]
    return [(block_slice, make_operator(block_slice)) for block_slice in block_slices]
