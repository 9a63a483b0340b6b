"""Recall of the true neighbors and mean average precision (mAP) of labels, for any distance.

Both metrics are expectations over all orders of the database rows with tied distances.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import numpy as np
import torch
from numba import prange
from torch import Tensor

from binexp.codes.simd import LANE_COUNT
from binexp.core.jit import compile_kernel
from binexp.neighbors.exact import Ties
from binexp.neighbors.hamming import compute_paired_distances, find_nearest_codes
from binexp.neighbors.topk import TILE_QUERY_COUNT, SearchResult, TiledScan, TopKHeap
from binexp.options import RANKING_RECALL, RECALL_DEPTHS
from binexp.records import MetricValues

# The class ids of the queries and of the database rows, or None if there are no classes.
RetrievalLabels = tuple[np.ndarray, np.ndarray] | None

NO_LABEL = -1
UNLABELED_KEY = np.iinfo(np.int32).max  # Unlabeled rows sort last, and are excluded from mAP.
MAGNITUDE_MASK = 0x7FFF_FFFE  # the bits of a float32, without its sign bit and its lowest bit
KEY_BLOCK_ROW_COUNT = 32  # A block of distances stays in cache while each query reads its column.
MAX_SORT_KEY_COUNT = 1 << 25  # in memory at once
RECALL_CURVE_FIELD = "recall_by_depth"
RECALL_CURVE_DEPTHS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1_000)
MIN_STANDARD_ERROR_QUERY_COUNT = 30


class Rankings:
    """Collects the distances from each query to all database rows, to compute average precision.

    Each pair has an int32 sort key: the distance, with the row's relevance in the lowest bit. One
    sort thus orders both, and only distances that differ in their last bit become tied.
    """

    def __init__(self, query_labels: np.ndarray, database_labels: np.ndarray) -> None:
        self.query_labels = query_labels
        self.database_labels = database_labels
        self.sort_keys = np.empty((len(query_labels), len(database_labels)), np.int32)

    def add_distances(self, distances: np.ndarray, first_row: int) -> None:
        """Add a float32 tile of shape (row_count, query_count) that starts at `first_row`."""
        tile_labels = self.database_labels[first_row : first_row + len(distances)]
        expected_shape = (len(tile_labels), len(self.query_labels))
        if distances.shape != expected_shape:
            raise ValueError(f"distances has shape {distances.shape}; expected {expected_shape}")
        distance_bits = np.ascontiguousarray(distances).view(np.int32)
        _fill_sort_keys(self.sort_keys, first_row, distance_bits, self.query_labels, tile_labels)

    def compute_average_precisions(self) -> np.ndarray:
        """Return the average precision of each query that has a relevant database row."""
        harmonic_numbers = _compute_harmonic_numbers(len(self.database_labels))

        def score_query(sort_keys: np.ndarray) -> float:
            sort_keys.sort()
            return _compute_average_precision(sort_keys, harmonic_numbers)

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            precisions = np.fromiter(pool.map(score_query, self.sort_keys), float)
        return precisions[~np.isnan(precisions)]


@lru_cache(maxsize=1)  # Every chunk of queries has the same `count`.
def _compute_harmonic_numbers(count: int) -> np.ndarray:
    return np.append(0, np.cumsum(1 / np.arange(1, count + 1)))


@compile_kernel(parallel=True)
def _fill_sort_keys(
    sort_keys: np.ndarray,
    first_row: int,
    distance_bits: np.ndarray,
    query_labels: np.ndarray,
    tile_labels: np.ndarray,
) -> None:
    for block in prange((len(tile_labels) + KEY_BLOCK_ROW_COUNT - 1) // KEY_BLOCK_ROW_COUNT):
        row_slice = slice(block * KEY_BLOCK_ROW_COUNT, (block + 1) * KEY_BLOCK_ROW_COUNT)
        block_bits = distance_bits[row_slice]
        block_labels = tile_labels[row_slice]
        for query in range(len(query_labels)):
            output = sort_keys[query, first_row + row_slice.start :]
            query_label = query_labels[query]
            for row in range(len(block_bits)):
                # The magnitudes of floats have the same order as their bit patterns.
                magnitude = block_bits[row, query] & MAGNITUDE_MASK
                distance_key = -magnitude if block_bits[row, query] < 0 else magnitude
                key = distance_key | (block_labels[row] == query_label)
                output[row] = UNLABELED_KEY if block_labels[row] == NO_LABEL else key


@compile_kernel()
def _compute_average_precision(sorted_keys: np.ndarray, harmonic_numbers: np.ndarray) -> float:
    """Return the expected average precision of one query, or NaN if no row is relevant."""
    labeled_count = np.searchsorted(sorted_keys, UNLABELED_KEY)
    precision_sum = 0.0
    previous_hits = 0
    start = 0
    while start < labeled_count:
        # The rows from `start` to `stop` have tied distances, and `hits` of them are relevant.
        first_key = sorted_keys[start]
        hits = first_key & 1
        stop = start + 1
        while stop < labeled_count and sorted_keys[stop] >> 1 == first_key >> 1:
            hits += sorted_keys[stop] & 1
            stop += 1
        tie_count = stop - start
        inverse_rank_sum = harmonic_numbers[stop] - harmonic_numbers[start]
        if tie_count == 1:
            precision_sum += hits * (previous_hits + 1) * inverse_rank_sum
        else:
            # A hit at position t of the tie has rank start + t, and on average there are
            # previous_hits + 1 + (t - 1) * density hits up to it. The sum of their ratio over t
            # has a closed form in harmonic numbers.
            density = (hits - 1) / (tie_count - 1)
            intercept = previous_hits + 1 - density * (start + 1)
            precision_sum += hits * (density + intercept * inverse_rank_sum / tie_count)
        previous_hits += hits
        start = stop
    return precision_sum / previous_hits if previous_hits else np.nan


class PairDistances:
    """Collects the distance of each pair (`query_indices[i]`, `row_indices[i]`) during a scan."""

    def __init__(self, query_indices: np.ndarray, row_indices: np.ndarray) -> None:
        self.query_indices = query_indices
        self.row_indices = row_indices
        self.values = np.empty(len(row_indices), np.float32)

    def add_distances(self, distances: np.ndarray, first_row: int) -> None:
        """Read the pairs in a tile of shape (row_count, query_count) that starts at `first_row`."""
        stop_row = first_row + len(distances)
        in_tile = np.flatnonzero((self.row_indices >= first_row) & (self.row_indices < stop_row))
        tile_row_indices = self.row_indices[in_tile] - first_row
        self.values[in_tile] = distances[tile_row_indices, self.query_indices[in_tile]]


def split_queries(query_count: int, row_count: int, labels: RetrievalLabels) -> Iterator[slice]:
    """Return chunks of queries. With `labels`, their size also bounds the memory of `Rankings`."""
    chunk_size = TILE_QUERY_COUNT
    if labels:
        chunk_size = min(
            chunk_size, LANE_COUNT * max(1, MAX_SORT_KEY_COUNT // LANE_COUNT // row_count)
        )
    return (slice(start, start + chunk_size) for start in range(0, query_count, chunk_size))


def scan_tiles(
    tiles: TiledScan,
    queries: Tensor,
    query_slice: slice,
    labels: RetrievalLabels,
    on_tile: Callable[[np.ndarray, int], None] | None = None,
) -> tuple[SearchResult, list[float]]:
    """Return the nearest rows and the average precisions of `queries[query_slice]`.

    `on_tile` is called with each tile's distances and the index of its first database row.
    """
    heap = TopKHeap(len(queries[query_slice]), min(max(RECALL_CURVE_DEPTHS), tiles.row_count))
    rankings = None
    if labels:
        query_labels, database_labels = labels
        rankings = Rankings(query_labels[query_slice], database_labels)
    for distances, first_row in tiles.iterate_distances(queries[query_slice]):
        heap.add_distances(distances, first_row)
        if rankings:
            rankings.add_distances(distances, first_row)
        if on_tile:
            on_tile(distances, first_row)
    nearest = heap.get_result()
    precisions = list(rankings.compute_average_precisions()) if rankings else []
    return nearest, precisions


def measure_search(
    tiles: TiledScan,
    queries: Tensor,
    true_neighbors: np.ndarray,
    labels: RetrievalLabels,
    ties: Ties,
) -> tuple[np.ndarray, list[float]]:
    """Return the recalls, of shape (depth_count, query_count), and the average precisions.

    `true_neighbors` has shape (query_count, neighbor_count).
    """
    recalls = []
    precisions = []
    for query_slice in split_queries(len(queries), tiles.row_count, labels):
        chunk_neighbors = true_neighbors[query_slice]
        chunk_ties = ties.select_queries(query_slice)
        query_indices = np.arange(len(chunk_neighbors)).repeat(chunk_neighbors.shape[1])
        pairs = PairDistances(
            query_indices=np.append(query_indices, chunk_ties.query_indices),
            row_indices=np.append(chunk_neighbors, chunk_ties.row_indices),
        )
        nearest, chunk_precisions = scan_tiles(
            tiles, queries, query_slice, labels, on_tile=pairs.add_distances
        )
        neighbor_distances, tie_distances = np.split(pairs.values, [chunk_neighbors.size])
        neighbor_distances = neighbor_distances.reshape(chunk_neighbors.shape)
        recalls.append(_compute_recalls(nearest, neighbor_distances, chunk_ties, tie_distances))
        precisions += chunk_precisions
    return np.hstack(recalls), precisions


def score_search(
    tiles: TiledScan,
    queries: Tensor,
    true_neighbors: np.ndarray,
    labels: RetrievalLabels,
    ties: Ties | None = None,
) -> MetricValues:
    """Return the recall metrics of a search by the distances of `tiles`, and mAP with `labels`."""
    ties = ties or Ties.make_empty(len(queries))
    return summarize_search(*measure_search(tiles, queries, true_neighbors, labels, ties))


def score_hamming_search(
    queries: np.ndarray, database: np.ndarray, true_neighbors: np.ndarray, ties: Ties | None = None
) -> MetricValues:
    """Return the recall metrics of a Hamming search on packed codes.

    Without mAP, a top-k search suffices, which is faster than the full scan of `score_search`.
    """
    ties = ties or Ties.make_empty(len(queries))
    neighbor_distances = compute_paired_distances(queries[:, None], database[true_neighbors])
    tie_distances = compute_paired_distances(
        queries[ties.query_indices], database[ties.row_indices]
    )
    nearest = find_nearest_codes(queries, database, max(RECALL_CURVE_DEPTHS))
    return summarize_search(_compute_recalls(nearest, neighbor_distances, ties, tie_distances), [])


def _compute_recalls(
    nearest: SearchResult, neighbor_distances: np.ndarray, ties: Ties, tie_distances: np.ndarray
) -> np.ndarray:
    """Return the expected recalls at `RECALL_CURVE_DEPTHS`, of shape (depth_count, query_count).

    `neighbor_distances` and `tie_distances` are the search's distances to the true neighbors and
    to `ties.row_indices`.
    """
    closer_counts, equal_counts = nearest.compute_ranks(neighbor_distances)
    neighbor_count = neighbor_distances.shape[1]
    is_required = np.arange(neighbor_count) < neighbor_count - ties.slot_counts[:, None]

    def count_hits(depth: int) -> np.ndarray:
        probabilities = np.clip((depth - closer_counts) / np.maximum(equal_counts, 1), 0, 1)
        required_hits = (probabilities * is_required).sum(axis=1)
        return required_hits + ties.count_hits(nearest, tie_distances, depth)

    return np.stack([count_hits(depth) for depth in RECALL_CURVE_DEPTHS]) / neighbor_count


def summarize_search(recalls: np.ndarray, precisions: list[float]) -> MetricValues:
    """Average the results of `measure_search` over the queries, by metric field name."""
    recalls_by_depth = dict(zip(RECALL_CURVE_DEPTHS, recalls, strict=True))
    metrics: MetricValues = {
        name: float(recalls_by_depth[depth].mean()) for name, depth in RECALL_DEPTHS.items()
    }
    query_count = recalls.shape[1]
    if query_count >= MIN_STANDARD_ERROR_QUERY_COUNT:
        ranking_recalls = recalls_by_depth[RECALL_DEPTHS[RANKING_RECALL]]
        metrics[f"{RANKING_RECALL}_se"] = float(ranking_recalls.std(ddof=1) / query_count**0.5)
    metrics[RECALL_CURVE_FIELD] = [
        [depth, round(float(depth_recalls.mean()), 4)]
        for depth, depth_recalls in recalls_by_depth.items()
    ]
    if precisions:
        metrics["map"] = float(np.mean(precisions))
    return metrics
