"""The products `X @ W` and `X.T @ R`, where X is a 0/1 matrix that is stored as packed codes.

Each class implements `binexp.codes.packed.LinearOperator`. The CPU kernels process 16 columns of W
or R per SIMD vector.

- Packed bits: for each byte of the code, the 256 possible sums of its 8 weight rows go into a
  lookup table that stays in cache, so a row costs one lookup instead of 8 multiplications. The
  transposed product adds each row's residual to one of 256 buckets, then reduces them to 8 rows.
- Centroid ids: X is their one-hot encoding, so the products are a gather and a scatter.
- On a GPU the code stays packed in device memory, and is unpacked for each product.
"""

import numpy as np
import torch
from numba import carray, prange
from torch import Tensor
from torch.nn import functional

from binexp.codes.simd import (
    LANE_COUNT,
    allocate_stack_vectors,
    fill_lanes,
    load_lanes,
    round_up,
    store_lanes,
)
from binexp.core.device import to_device
from binexp.core.jit import compile_kernel
from binexp.utils.arithmetic import ceil_div

WORD_BITS = 32
WORD_BYTES = WORD_BITS // 8
TABLE_ROW_COUNT = WORD_BYTES * 256  # One table of 256 entries for each byte of a word.
MAX_UNPACKED_FLOAT_COUNT = 1 << 26  # per chunk of a `DeviceBitOperator`


def pad_columns(matrix: np.ndarray, multiple: int) -> np.ndarray:
    """Return `matrix` with zero columns appended up to a `multiple`; copy only if necessary."""
    padding = -matrix.shape[1] % multiple
    return np.pad(matrix, ((0, 0), (0, padding))) if padding else matrix


def _to_kernel_input(matrix: Tensor, row_count: int) -> np.ndarray:
    """Return `matrix` as a contiguous array, with its columns padded to a multiple of `LANE_COUNT`.

    Validate its row count and dtype here, because the kernels check no bounds.
    """
    if len(matrix) != row_count or matrix.dtype != torch.float32:
        raise ValueError(
            f"expected {row_count} rows of float32, got {len(matrix)} rows of {matrix.dtype}"
        )
    padding = -matrix.shape[1] % LANE_COUNT
    if padding:
        matrix = functional.pad(matrix, (0, padding))
    return matrix.detach().contiguous().numpy()


class PackedBitOperator:
    """Packed bits as a 0/1 matrix on the CPU, padded with zero columns to a multiple of 32.

    It keeps a transposed copy of `packed`, a (row_count, byte_count) uint8 array. The copy is
    written to `buffer` if that is passed: a (row_count, word_count) uint32 array.
    """

    def __init__(self, packed: np.ndarray, buffer: np.ndarray | None = None) -> None:
        words = pad_columns(packed, WORD_BYTES).view("<u4").T
        if buffer is None:
            buffer = np.empty(words.size, "<u4")
        self.words: np.ndarray = buffer.reshape(words.shape)  # (word_count, row_count)
        self.words[:] = words
        self.column_count = WORD_BITS * len(self.words)

    def matmat(self, weights: Tensor) -> Tensor:
        word_count, row_count = self.words.shape
        lane_group_count = ceil_div(weights.shape[1], LANE_COUNT)
        # With fewer lane groups than threads, also parallelize over shards of the words.
        shard_count = min(ceil_div(torch.get_num_threads(), lane_group_count), word_count)
        shard_sums = torch.empty(shard_count, row_count, lane_group_count * LANE_COUNT)
        _multiply_bits(self.words, _to_kernel_input(weights, self.column_count), shard_sums.numpy())
        sums = shard_sums.sum(dim=0) if shard_count > 1 else shard_sums[0]
        return sums[:, : weights.shape[1]]

    def rmatmat(self, residuals: Tensor) -> Tensor:
        sums = torch.empty(self.column_count, round_up(residuals.shape[1]))
        padded_residuals = _to_kernel_input(residuals, self.words.shape[1])
        _multiply_transposed_bits(self.words, padded_residuals, sums.numpy())
        return sums[:, : residuals.shape[1]]


@compile_kernel(parallel=True)
def _multiply_bits(words: np.ndarray, weights: np.ndarray, shard_sums: np.ndarray) -> None:
    """Set `shard_sums[i]` to the partial product over the i-th shard of `words`."""
    shard_count = len(shard_sums)
    for job in prange(shard_count * weights.shape[1] // LANE_COUNT):
        lane_group, shard = divmod(np.int64(job), shard_count)
        start_word = len(words) * shard // shard_count
        stop_word = len(words) * (shard + 1) // shard_count
        _sum_lookups(
            words, start_word, stop_word, weights, LANE_COUNT * lane_group, shard_sums[shard]
        )


@compile_kernel()
def _sum_lookups(
    words: np.ndarray,
    start_word: int,
    stop_word: int,
    weights: np.ndarray,
    column: int,
    sums: np.ndarray,
) -> None:
    """Set `sums[:, column : column + 16]` to the product over `words[start_word:stop_word]`."""
    tables = carray(allocate_stack_vectors(TABLE_ROW_COUNT), (TABLE_ROW_COUNT, LANE_COUNT))
    for row in range(len(sums)):
        store_lanes(sums, row, column, fill_lanes(0))
    for word in range(start_word, stop_word):
        for byte in range(WORD_BYTES):
            table_start = 256 * byte
            store_lanes(tables, table_start, 0, fill_lanes(0))
            # Each bit doubles the table: the new entries are the old ones plus the bit's weight.
            for bit in range(8):
                weight = load_lanes(weights, WORD_BITS * word + 8 * byte + bit, column)
                for entry in range(table_start, table_start + (1 << bit)):
                    entry_sum = load_lanes(tables, entry, 0) + weight
                    store_lanes(tables, entry + (1 << bit), 0, entry_sum)
        for row in range(len(sums)):
            code = words[word, row]
            low_sum = load_lanes(tables, code & 255, 0)
            low_sum = low_sum + load_lanes(tables, 256 + (code >> 8 & 255), 0)
            high_sum = load_lanes(tables, 512 + (code >> 16 & 255), 0)
            high_sum = high_sum + load_lanes(tables, 768 + (code >> 24), 0)
            store_lanes(sums, row, column, load_lanes(sums, row, column) + (low_sum + high_sum))


@compile_kernel(parallel=True)
def _multiply_transposed_bits(words: np.ndarray, residuals: np.ndarray, sums: np.ndarray) -> None:
    for word in prange(len(words)):
        for column in range(0, residuals.shape[1], LANE_COUNT):
            _sum_buckets(words[word], residuals, column, sums[WORD_BITS * word :])


@compile_kernel()
def _sum_buckets(codes: np.ndarray, residuals: np.ndarray, column: int, sums: np.ndarray) -> None:
    """Set `sums[:32, column : column + 16]` to the transposed product for one word of each row."""
    buckets = carray(allocate_stack_vectors(TABLE_ROW_COUNT), (TABLE_ROW_COUNT, LANE_COUNT))
    for entry in range(TABLE_ROW_COUNT):
        store_lanes(buckets, entry, 0, fill_lanes(0))
    for row in range(len(codes)):
        code = codes[row]
        residual = load_lanes(residuals, row, column)
        for byte in range(WORD_BYTES):
            entry = 256 * byte + (code >> 8 * byte & 255)
            store_lanes(buckets, entry, 0, load_lanes(buckets, entry, 0) + residual)
    for byte in range(WORD_BYTES):
        # The upper half of the buckets has the top bit set: sum it, then add it to the lower half.
        for bit in range(7, -1, -1):
            total = fill_lanes(0)
            for entry in range(256 * byte, 256 * byte + (1 << bit)):
                upper = load_lanes(buckets, entry + (1 << bit), 0)
                total = total + upper
                store_lanes(buckets, entry, 0, load_lanes(buckets, entry, 0) + upper)
            store_lanes(sums, 8 * byte + bit, column, total)


class OneHotOperator:
    """Centroid ids as a one-hot matrix on the CPU, with a column per centroid of each subspace.

    `centroid_ids` has the shape (row_count, subspace_count), and values below `centroid_count`.
    """

    def __init__(self, centroid_ids: np.ndarray, centroid_count: int) -> None:
        subspace_count = centroid_ids.shape[1]
        subspace_offsets = centroid_count * np.arange(subspace_count)
        self.column_indices = (centroid_ids + subspace_offsets).astype(np.uint32)
        self.column_count = centroid_count * subspace_count

    def matmat(self, weights: Tensor) -> Tensor:
        sums = torch.empty(len(self.column_indices), round_up(weights.shape[1]))
        padded_weights = _to_kernel_input(weights, self.column_count)
        _gather_weights(self.column_indices, padded_weights, sums.numpy())
        return sums[:, : weights.shape[1]]

    def rmatmat(self, residuals: Tensor) -> Tensor:
        sums = torch.zeros(self.column_count, round_up(residuals.shape[1]))
        padded_residuals = _to_kernel_input(residuals, len(self.column_indices))
        _scatter_residuals(self.column_indices, padded_residuals, sums.numpy())
        return sums[:, : residuals.shape[1]]


@compile_kernel(parallel=True)
def _gather_weights(indices: np.ndarray, weights: np.ndarray, sums: np.ndarray) -> None:
    """Set each `sums[row]` to the sum of `weights[indices[row]]`."""
    for lane_group in prange(sums.shape[1] // LANE_COUNT):
        _gather_lanes(indices, weights, LANE_COUNT * lane_group, sums)


@compile_kernel()
def _gather_lanes(indices: np.ndarray, weights: np.ndarray, column: int, sums: np.ndarray) -> None:
    for row in range(len(indices)):
        total = fill_lanes(0)
        for subspace in range(indices.shape[1]):
            total = total + load_lanes(weights, indices[row, subspace], column)
        store_lanes(sums, row, column, total)


@compile_kernel()
def _scatter_residuals(indices: np.ndarray, residuals: np.ndarray, sums: np.ndarray) -> None:
    """Add each `residuals[row]` to `sums[indices[row]]`."""
    for column in range(0, sums.shape[1], LANE_COUNT):
        for row in range(len(indices)):
            residual = load_lanes(residuals, row, column)
            for subspace in range(indices.shape[1]):
                index = indices[row, subspace]
                store_lanes(sums, index, column, load_lanes(sums, index, column) + residual)


class DeviceBitOperator:
    """The matrix of a `PackedBitOperator`, on the current device."""

    def __init__(self, packed: np.ndarray) -> None:
        # Always copy: `packed` may be read-only, which `torch.from_numpy` warns about.
        padded = np.pad(packed, ((0, 0), (0, -packed.shape[1] % WORD_BYTES)))
        self.packed = to_device(torch.from_numpy(padded))
        self.column_count = 8 * padded.shape[1]
        self.bit_masks = to_device(torch.from_numpy(1 << np.arange(8, dtype=np.uint8)))
        self.chunk_row_count = max(1, MAX_UNPACKED_FLOAT_COUNT // self.column_count)

    def _unpack_bits(self, packed: Tensor) -> Tensor:
        return (packed[:, :, None] & self.bit_masks).bool().flatten(1).float()

    def matmat(self, weights: Tensor) -> Tensor:
        chunks = self.packed.split(self.chunk_row_count)
        return torch.cat([self._unpack_bits(chunk) @ weights for chunk in chunks])

    def rmatmat(self, residuals: Tensor) -> Tensor:
        chunks = self.packed.split(self.chunk_row_count)
        residual_chunks = residuals.split(self.chunk_row_count)
        partial_sums = [
            self._unpack_bits(chunk).T @ residual_chunk
            for chunk, residual_chunk in zip(chunks, residual_chunks, strict=True)
        ]
        return torch.stack(partial_sums).sum(dim=0)


class DeviceOneHotOperator:
    """The matrix of a `OneHotOperator` with these attributes, on the current device."""

    def __init__(self, column_indices: np.ndarray, column_count: int) -> None:
        self.column_indices = to_device(torch.from_numpy(column_indices.astype(np.int32)))
        self.column_count = column_count

    def matmat(self, weights: Tensor) -> Tensor:
        return functional.embedding_bag(self.column_indices, weights.contiguous(), mode="sum")

    def rmatmat(self, residuals: Tensor) -> Tensor:
        repeated_residuals = residuals.repeat_interleave(self.column_indices.shape[1], dim=0)
        sums = residuals.new_zeros(self.column_count, residuals.shape[1])
        return sums.index_add_(0, self.column_indices.flatten(), repeated_residuals)
