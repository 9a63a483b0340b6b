"""Brute-force nearest-neighbor search by Hamming distance.

If a query and a code have s set bits in common, their distance is `|query| + |code| - 2 s`, where
`|.|` is the popcount. The scan transposes a tile of 512 codes into bit planes (see `bitslice`), and
computes s for the entire tile by adding the planes of the query's set bits. Only the few codes
within the query's current k-th distance are then compared individually.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numba import types
from numba.extending import intrinsic

from binexp.codes.matmul import pad_columns
from binexp.codes.simd import count_trailing_zeros
from binexp.core.jit import compile_kernel
from binexp.neighbors.bitslice import (
    PLANE_BIT_COUNT,
    PLANE_WORD_COUNT,
    TREE_PLANE_COUNT,
    add_planes,
    allocate_planes,
    compare_greater_equal,
    transpose_codes,
)
from binexp.neighbors.topk import SearchResult, TopKHeap, push_candidate

MIN_BITSLICED_QUERY_COUNT = 2  # Fewer queries do not amortize the transposition.
BATCH_WORD_COUNT = 1 << 13  # Approximate total size of the queries in one pass over the database.


def find_nearest_codes(queries: np.ndarray, database: np.ndarray, k: int) -> SearchResult:
    """Return each query's `min(k, row_count)` nearest rows of `database` by Hamming distance.

    Both arrays are packed uint8, of shapes (query_count, byte_count) and (row_count, byte_count).
    """
    if queries.shape[1] != database.shape[1]:
        raise ValueError(
            f"the queries have {queries.shape[1]} bytes per code, "
            f"but the database has {database.shape[1]}"
        )
    query_words = _to_words(queries)
    database_words = _to_words(database)
    top_k = TopKHeap(len(queries), min(k, len(database)))

    def scan_batch(batch: np.ndarray, *heap_arrays: np.ndarray) -> None:
        if len(batch) < MIN_BITSLICED_QUERY_COUNT:
            _scan_rows(batch, database_words, *heap_arrays)
            return
        buffers = _allocate_buffers(bit_count=64 * batch.shape[1])
        _scan_planes(batch, *_list_plane_offsets(batch), database_words, buffers, *heap_arrays)

    thread_count = torch.get_num_threads()
    batches_per_thread = 1 + query_words.size // thread_count // BATCH_WORD_COUNT
    batch_count = max(1, min(len(queries), thread_count * batches_per_thread))
    batched_arrays = [
        np.array_split(array, batch_count)
        for array in (query_words, top_k.heaps, top_k.indices, top_k.tie_counts)
    ]
    with ThreadPoolExecutor(thread_count) as pool:  # `prange` would take twice as long to compile.
        list(pool.map(scan_batch, *batched_arrays))
    return top_k.get_result()


def compute_paired_distances(left_codes: np.ndarray, right_codes: np.ndarray) -> np.ndarray:
    """Return the Hamming distances between two broadcastable arrays of packed codes."""
    return np.bitwise_count(left_codes ^ right_codes).sum(axis=-1, dtype=np.int64)


def _to_words(packed: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(pad_columns(packed, 8)).view(np.int64)


def _allocate_buffers(bit_count: int) -> tuple[np.ndarray, ...]:
    """Return the `buffers` argument of `_scan_planes`."""
    digit_count = bit_count.bit_length() + 1
    planes = allocate_planes(bit_count + 1)  # The last plane stays zero, for padding.
    zeros = allocate_planes(digit_count)
    base = allocate_planes(digit_count)
    total = allocate_planes(digit_count)
    candidates = allocate_planes(1)
    return planes, zeros, base, total, candidates


def _list_plane_offsets(queries: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `(offsets, list_ends, popcounts)`, which list the planes of each query's set bits.

    `offsets` concatenates lists of word offsets into the planes, and `list_ends` has the end of
    each. List 0 has every plane, and list i + 1 belongs to query i. Each list is padded with the
    zero plane to a positive multiple of `TREE_PLANE_COUNT`. `popcounts` has an entry per query.
    """
    bits = np.unpackbits(queries.view(np.uint8), axis=1, bitorder="little").view(bool)
    bits = np.pad(bits, ((1, 0), (0, 0)), constant_values=True)
    list_count, bit_count = bits.shape
    popcounts = bits.sum(axis=1)
    padding_counts = np.where(popcounts, -popcounts % TREE_PLANE_COUNT, TREE_PLANE_COUNT)
    is_listed = np.hstack([bits, np.arange(TREE_PLANE_COUNT) < padding_counts[:, None]])
    plane_indices = np.arange(is_listed.shape[1], dtype=np.int32).clip(max=bit_count)
    offsets = np.tile(PLANE_WORD_COUNT * plane_indices, list_count).compress(is_listed.ravel())
    return offsets, np.cumsum(popcounts + padding_counts), popcounts[1:]


@intrinsic
def _count_set_bits(typing_context: Any, word: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, signature, args: builder.ctpop(*args)


@compile_kernel()
def _compute_distance(queries: np.ndarray, query: int, codes: np.ndarray, row: int) -> np.float32:
    distance = 0
    for word in range(codes.shape[1]):
        distance += _count_set_bits(codes[row, word] ^ queries[query, word])
    return np.float32(distance)


@compile_kernel()
def _scan_rows(
    queries: np.ndarray,
    codes: np.ndarray,
    heaps: np.ndarray,
    indices: np.ndarray,
    tie_counts: np.ndarray,
) -> None:
    """Update the heaps by comparing each query with each code."""
    for query in range(len(queries)):
        for row in range(len(codes)):
            distance = _compute_distance(queries, query, codes, row)
            if distance <= heaps[query, 0]:
                push_candidate(heaps, indices, tie_counts, query, distance, row)


@compile_kernel()
def _scan_planes(
    queries: np.ndarray,
    offsets: np.ndarray,
    list_ends: np.ndarray,
    popcounts: np.ndarray,
    codes: np.ndarray,
    buffers: tuple[np.ndarray, ...],
    heaps: np.ndarray,
    indices: np.ndarray,
    tie_counts: np.ndarray,
) -> None:
    """Update the heaps with the bit-sliced scan that the module docstring describes."""
    planes, zeros, base, total, candidates = buffers
    bit_count = len(planes) - 1
    digit_count = len(total)
    # Adding s to an integer without its lowest digit adds 2 s to the integer.
    half_base = base[1:]
    half_total = total[1:]
    for start in range(0, len(codes), PLANE_BIT_COUNT):
        transpose_codes(codes[start : start + PLANE_BIT_COUNT], planes)
        # base = bias - |code| and total = base + 2 s, so neither is ever negative.
        bias = (1 << (digit_count - 1)) - 1
        add_planes(zeros, planes, offsets, (0, list_ends[0]), base, digit_count)
        for word in range(PLANE_WORD_COUNT):
            for digit in range(digit_count - 1):
                base[digit, word] ^= -1
            total[0, word] = base[0, word]
        for query in range(len(queries)):
            span = (list_ends[query], list_ends[query + 1])
            add_planes(half_base, planes, offsets, span, half_total, digit_count - 1)
            pending_word_mask = (1 << PLANE_WORD_COUNT) - 1
            max_distance = -1
            while pending_word_mask:
                # Recompute the candidates whenever the query's k-th distance has changed.
                if max_distance != int(min(heaps[query, 0], bit_count)):
                    max_distance = int(min(heaps[query, 0], bit_count))
                    min_total = popcounts[query] + bias - max_distance
                    pending_word_mask &= compare_greater_equal(
                        total, digit_count, min_total, candidates
                    )
                    continue
                word = count_trailing_zeros(pending_word_mask)
                pending_word_mask &= pending_word_mask - 1  # Clear the lowest set bit.
                row_mask = candidates[0, word]
                while row_mask:
                    row = start + 64 * word + count_trailing_zeros(row_mask)
                    row_mask &= row_mask - 1
                    if row < len(codes):
                        distance = _compute_distance(queries, query, codes, row)
                        push_candidate(heaps, indices, tie_counts, query, distance, row)
