"""Select each query's k nearest rows from distances that are computed one tile at a time.

A tile has few enough rows and queries to stay in cache. The selection also counts the rows that tie
with the k-th distance, which an ordinary top-k would discard.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numba import prange
from torch import Tensor

from binexp.codes.matmul import pad_columns
from binexp.codes.simd import LANE_COUNT, compare_greater, count_trailing_zeros, load_lanes
from binexp.core.jit import compile_kernel

TILE_ROW_COUNT = 4_096
# A multiple of `LANE_COUNT`, but not a power of two: such a stride causes cache conflict misses.
TILE_QUERY_COUNT = 224

# Maps prepared queries to the distances of one tile, of shape (row_count, query_count). The result
# may have additional columns of padding.
DistanceFunction = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class SearchResult:
    """The k nearest rows of each query."""

    indices: np.ndarray  # (query_count, k), nearest first
    distances: np.ndarray  # (query_count, k)
    tie_counts: np.ndarray  # (query_count,): the rows beyond these k that are at the k-th distance

    def compute_ranks(self, distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return how many rows are closer than, and how many are exactly at, each of `distances`.

        `distances` and both results have the shape (query_count, n). The first count is at most k.
        """
        query_pairs = list(zip(self.distances, distances.astype(np.float32), strict=True))
        closer_counts = np.array(
            [top_k.searchsorted(values, "left") for top_k, values in query_pairs]
        )
        closer_or_equal_counts = np.array(
            [top_k.searchsorted(values, "right") for top_k, values in query_pairs]
        )
        is_kth_distance = distances == self.distances[:, -1:]
        excluded_counts = np.where(is_kth_distance, self.tie_counts[:, None], 0)
        return closer_counts, closer_or_equal_counts - closer_counts + excluded_counts


class TopKHeap:
    """A max-heap for each query that holds the `k` smallest distances added so far."""

    def __init__(self, query_count: int, k: int) -> None:
        self.indices = np.zeros((query_count, k), np.int64)  # the row of each entry of `heaps`
        self.heaps = np.full((query_count, k), np.inf, np.float32)
        self.tie_counts = np.zeros(query_count, np.int64)

    def add_distances(self, distances: np.ndarray, first_row: int) -> None:
        """Add the float32 `distances`, (row_count, query_count), of the rows from `first_row`."""
        if distances.shape[1] != len(self.heaps):
            raise ValueError(
                f"expected distances for {len(self.heaps)} queries, got {distances.shape[1]}"
            )
        padded = np.ascontiguousarray(pad_columns(distances, LANE_COUNT))
        _push_distances(padded, first_row, self.heaps, self.indices, self.tie_counts)

    def get_result(self) -> SearchResult:
        """Return the contents of the heaps, sorted by distance."""
        order = self.heaps.argsort(axis=1)
        return SearchResult(
            indices=np.take_along_axis(self.indices, order, axis=1),
            distances=np.take_along_axis(self.heaps, order, axis=1),
            tie_counts=self.tie_counts,
        )


@compile_kernel(parallel=True)
def _push_distances(
    distances: np.ndarray,
    first_row: int,
    heaps: np.ndarray,
    indices: np.ndarray,
    tie_counts: np.ndarray,
) -> None:
    for lane_group in prange(distances.shape[1] // LANE_COUNT):
        _push_lane_group(distances, first_row, LANE_COUNT * lane_group, heaps, indices, tie_counts)


@compile_kernel()
def _push_lane_group(
    distances: np.ndarray,
    first_row: int,
    first_query: int,
    heaps: np.ndarray,
    indices: np.ndarray,
    tie_counts: np.ndarray,
) -> None:
    """Push the distances of 16 queries. One SIMD comparison rejects a row for most of them."""
    max_distances = np.empty((1, LANE_COUNT), np.float32)
    for lane in range(LANE_COUNT):
        query = first_query + lane
        max_distances[0, lane] = heaps[query, 0] if query < len(heaps) else -np.inf
    for row in range(len(distances)):
        row_distances = load_lanes(distances, row, first_query)
        rejected_mask = compare_greater(row_distances, load_lanes(max_distances, 0, 0))
        candidate_mask = ~np.int64(rejected_mask) & ((1 << LANE_COUNT) - 1)
        while candidate_mask:
            lane = count_trailing_zeros(candidate_mask)
            candidate_mask &= candidate_mask - 1  # Clear the lowest set bit.
            query = first_query + lane
            if query < len(heaps):
                distance = distances[row, query]
                push_candidate(heaps, indices, tie_counts, query, distance, first_row + row)
                max_distances[0, lane] = heaps[query, 0]


@compile_kernel()
def push_candidate(
    heaps: np.ndarray,
    indices: np.ndarray,
    tie_counts: np.ndarray,
    query: int,
    distance: float,
    row: int,
) -> None:
    """Replace the root of `query`'s heap with `row` if `distance` is smaller, and count ties.

    The three arrays are the attributes of a `TopKHeap`.
    """
    max_distance = heaps[query, 0]
    heap_size = heaps.shape[1]
    if not distance < max_distance:
        tie_counts[query] += distance == max_distance
        return
    node = 0
    while 2 * node + 1 < heap_size:
        child = 2 * node + 1
        # Select the larger child without a branch.
        child += heaps[query, min(child + 1, heap_size - 1)] > heaps[query, child]
        if heaps[query, child] <= distance:
            break
        heaps[query, node] = heaps[query, child]
        indices[query, node] = indices[query, child]
        node = child
    heaps[query, node] = distance
    indices[query, node] = row
    # The evicted row is a tie if the new root has the same distance.
    tie_counts[query] = tie_counts[query] + 1 if heaps[query, 0] == max_distance else 0


class TiledScan:
    """A brute-force search by any distance, over tiles of `TILE_ROW_COUNT` database rows.

    Parameters
    ----------
    prepare_queries : callable
        Converts a batch of queries to the argument of the distance functions, once for all tiles.
    make_distance_function : callable
        Returns the `DistanceFunction` of a slice of the database rows.
    row_count : int
        The number of rows in the database.
    """

    def __init__(
        self,
        prepare_queries: Callable[[Tensor], Tensor],
        make_distance_function: Callable[[slice], DistanceFunction],
        row_count: int,
    ) -> None:
        self.prepare_queries = prepare_queries
        self.row_count = row_count
        self.distance_functions = {
            start: make_distance_function(slice(start, min(start + TILE_ROW_COUNT, row_count)))
            for start in range(0, row_count, TILE_ROW_COUNT)
        }

    def iterate_distances(self, queries: Tensor) -> Iterator[tuple[np.ndarray, int]]:
        """Yield each tile's distances, (tile_row_count, query_count), and its first row index."""
        prepared_queries = self.prepare_queries(queries)
        for first_row, compute_distances in self.distance_functions.items():
            yield compute_distances(prepared_queries).cpu().numpy()[:, : len(queries)], first_row

    def find_nearest_rows(self, queries: Tensor, k: int) -> np.ndarray:
        """Return the indices of each query's `min(k, row_count)` nearest rows, nearest first."""
        index_chunks = []
        for chunk in queries.split(TILE_QUERY_COUNT):
            top_k = TopKHeap(len(chunk), min(k, self.row_count))
            for distances, first_row in self.iterate_distances(chunk):
                top_k.add_distances(distances, first_row)
            index_chunks.append(top_k.get_result().indices)
        return np.concatenate(index_chunks)
