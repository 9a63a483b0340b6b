"""Find the true Euclidean neighbors of queries, and the rows that tie with the last neighbor.

The search runs in float32. Rows within its rounding error of the last neighbor are reranked in
float64. `Ties` lets recall credit any of several equidistant rows.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from binexp.core.device import to_device
from binexp.core.jit import compile_kernel
from binexp.core.serialization import Artifact
from binexp.neighbors.euclidean import find_center, make_euclidean_scan
from binexp.neighbors.topk import SearchResult, TiledScan
from binexp.options import NEIGHBOR_COUNT

# Squared distances that differ by less than this fraction are equal up to the rounding of the
# vectors to float32.
TIE_TOLERANCE = 1e-6
# Multiplied by `sqrt(dimension) + 4` and by the squared norms, this bounds the rounding error of
# the float32 search.
ROUNDING_ERROR = 4 * float(np.finfo(np.float32).eps)
RESCAN_QUERY_COUNT = 96  # per batch
NEGATIVE_ZERO_BITS = 0x80000000  # -0.0 as a float32


@dataclass(frozen=True, eq=False)
class Ties(Artifact):
    """The tied rows of each query, any of which can fill its last `slot_counts` true neighbors.

    The other three arrays have an entry for each tied row of each query, in query order.
    """

    slot_counts: np.ndarray  # (query_count,); 0 if no row beyond the neighbors ties
    query_indices: np.ndarray
    row_indices: np.ndarray
    copy_counts: np.ndarray  # the number of identical vectors that the entry represents

    @staticmethod
    def make_empty(query_count: int) -> "Ties":
        """Return an instance in which none of the `query_count` queries has ties."""
        return Ties(np.zeros(query_count, np.int64), *np.empty((3, 0), np.int64))

    def select_queries(self, query_slice: slice) -> "Ties":
        """Return the ties of the queries in `query_slice`, renumbered from 0."""
        start, stop = self.query_indices.searchsorted([query_slice.start, query_slice.stop])
        return Ties(
            slot_counts=self.slot_counts[query_slice],
            query_indices=self.query_indices[start:stop] - query_slice.start,
            row_indices=self.row_indices[start:stop],
            copy_counts=self.copy_counts[start:stop],
        )

    def count_hits(self, result: SearchResult, distances: np.ndarray, depth: int) -> np.ndarray:
        """Return how many slots of each query the first `depth` rows of `result` fill.

        `distances` has the search's distance for each entry. The count is the expectation over
        every order of the rows at the cutoff distance, which is hypergeometric.
        """
        hit_counts = np.zeros(len(self.slot_counts))
        has_ties = self.slot_counts > 0
        if not has_ties.any():
            return hit_counts
        depth = min(depth, result.distances.shape[1])
        cutoffs = result.distances[:, depth - 1 : depth]
        closer_counts, cutoff_counts = result.compute_ranks(cutoffs)
        population_sizes = cutoff_counts[has_ties]
        draw_counts = depth - closer_counts[has_ties]

        def count_copies(is_selected: np.ndarray) -> np.ndarray:
            counts = np.bincount(self.query_indices, np.where(is_selected, self.copy_counts, 0))
            return counts[has_ties.nonzero()]

        entry_cutoffs = cutoffs[self.query_indices, 0]
        certain_hit_counts = count_copies(distances < entry_cutoffs)
        success_counts = count_copies(distances == entry_cutoffs)[:, None]
        success_counts = np.minimum(success_counts, population_sizes)
        k = np.arange(NEIGHBOR_COUNT)  # the possible numbers of tied rows among the draws
        probabilities = np.exp(
            _compute_log_binomial(success_counts, k)
            + _compute_log_binomial(population_sizes - success_counts, draw_counts - k)
            - _compute_log_binomial(population_sizes, draw_counts)
        )
        slot_counts = self.slot_counts[has_ties]
        miss_counts = ((slot_counts - certain_hit_counts)[:, None] - k).clip(min=0)
        hit_counts[has_ties] = slot_counts - (probabilities * miss_counts).sum(axis=1)
        return hit_counts.clip(min=0)


def _compute_log_binomial(n: np.ndarray, k: np.ndarray) -> np.ndarray:
    """Return log C(n, k), which is -inf unless 0 <= k <= n."""
    log_ratio = _compute_log_factorial(n) - _compute_log_factorial(k)
    return (log_ratio - _compute_log_factorial(n - k)).numpy()


def _compute_log_factorial(n: np.ndarray) -> Tensor:
    return torch.from_numpy(n + 1.0).lgamma()


@dataclass(frozen=True)
class TrueNeighbors:
    """The true neighbors of one query.

    Any of `tied_indices` can replace one of the last `slot_count` of `row_indices`.
    """

    row_indices: np.ndarray
    slot_count: int
    tied_indices: np.ndarray
    copy_counts: np.ndarray  # the number of identical vectors for each of `tied_indices`

    @staticmethod
    def make_without_ties(row_indices: np.ndarray) -> "TrueNeighbors":
        return TrueNeighbors(row_indices.copy(), 0, *np.empty((2, 0), np.int64))


def stack_neighbors(neighbors: list[TrueNeighbors]) -> tuple[np.ndarray, Ties]:
    """Return the row indices of all queries, (query_count, neighbor_count), and their ties."""
    tied_counts = [len(entry.tied_indices) for entry in neighbors]
    ties = Ties(
        slot_counts=np.array([entry.slot_count for entry in neighbors]),
        query_indices=np.repeat(np.arange(len(neighbors)), tied_counts),
        row_indices=np.concatenate([entry.tied_indices for entry in neighbors]),
        copy_counts=np.concatenate([entry.copy_counts for entry in neighbors]),
    )
    return np.stack([entry.row_indices for entry in neighbors]), ties


class ExactSearch:
    """Finds the `neighbor_count` true neighbors of queries in `database`, a CPU tensor."""

    def __init__(self, database: Tensor, neighbor_count: int) -> None:
        self.database = database.contiguous()
        self.neighbor_count = neighbor_count
        self.center = find_center(database)
        self.scan = make_euclidean_scan(to_device(database), to_device(self.center))

    def refine_neighbors(self, queries: Tensor, result: SearchResult) -> list[TrueNeighbors]:
        """Return the true neighbors of `queries`, from the `result` of their float32 scan."""
        top_indices = result.indices[:, : self.neighbor_count]
        limits = self._compute_limits(queries, top_indices)
        is_candidate = result.distances <= limits[:, None]
        is_ambiguous = is_candidate.sum(axis=1) > self.neighbor_count
        # If the last row of a result is a candidate, further candidates may lie beyond it.
        is_truncated = is_candidate[:, -1] & (result.indices.shape[1] < len(self.database))

        neighbors = [TrueNeighbors.make_without_ties(row_indices) for row_indices in top_indices]
        for query_index in np.flatnonzero(is_ambiguous & ~is_truncated):
            row_indices = result.indices[query_index, is_candidate[query_index]]
            neighbors[query_index] = self._rank_candidates(
                queries[query_index], row_indices, np.ones_like(row_indices)
            )
        truncated_indices = np.flatnonzero(is_truncated)
        for start in range(0, len(truncated_indices), RESCAN_QUERY_COUNT):
            query_indices = truncated_indices[start : start + RESCAN_QUERY_COUNT]
            candidates = self._find_candidates(queries[query_indices], limits[query_indices])
            for query_index, row_indices in zip(query_indices, candidates, strict=True):
                neighbors[query_index] = self._rank_candidates(
                    queries[query_index], row_indices, self._copy_counts[row_indices]
                )
        return neighbors

    def match_true_neighbors(
        self, queries: Tensor, row_indices: np.ndarray, true_indices: np.ndarray
    ) -> np.ndarray:
        """Return whether each query's `row_indices` equal its `true_indices` up to ties."""
        actual = np.sort(self._compute_distances(queries, row_indices))
        expected = np.sort(self._compute_distances(queries, true_indices))
        return np.isclose(actual, expected, rtol=2 * TIE_TOLERANCE, atol=0).all(axis=1)

    def add_copy_ties(self, row_indices: np.ndarray) -> TrueNeighbors:
        """Return one query's neighbors, `row_indices`, with the copies of the last one as ties.

        This is for neighbors by an unknown distance, under which only identical vectors must tie.
        """
        first_copy_index = self._first_copy_indices[row_indices[-1]]
        is_tied = self._first_copy_indices[row_indices] == first_copy_index
        if self._copy_counts[first_copy_index] <= is_tied.sum():
            return TrueNeighbors.make_without_ties(row_indices)
        tied_indices = np.array([first_copy_index])
        return TrueNeighbors(
            row_indices=row_indices[is_tied.argsort(kind="stable")],
            slot_count=int(is_tied.sum()),
            tied_indices=tied_indices,
            copy_counts=self._copy_counts[tied_indices],
        )

    def _compute_distances(self, queries: Tensor, row_indices: np.ndarray) -> np.ndarray:
        """Return the float64 squared distances from each query to its `row_indices`."""
        return _compute_squared_distances(
            queries.contiguous().numpy(), self.database.numpy(), np.ascontiguousarray(row_indices)
        )

    def _compute_limits(self, queries: Tensor, top_indices: np.ndarray) -> np.ndarray:
        """Return for each query the largest float32 distance that a true neighbor can have."""
        radii = np.sqrt(self._compute_distances(queries, top_indices).max(axis=1))
        norms = (queries.double() - self.center).norm(dim=1).numpy()
        errors = ROUNDING_ERROR * (queries.shape[1] ** 0.5 + 4) * (norms + radii) ** 2
        return radii**2 * (1 + TIE_TOLERANCE) - norms**2 + errors

    def _find_candidates(self, queries: Tensor, limits: np.ndarray) -> list[np.ndarray]:
        """Return the indices of each query's rows within its limit, one per distinct vector."""
        distinct_indices, scan = self._distinct_scan
        limits = limits.astype(np.float32)
        flat_indices = []  # into the distance matrix of shape (distinct_count, query_count)
        for distances, first_row in scan.iterate_distances(to_device(queries)):
            flat_indices.append(first_row * len(queries) + np.flatnonzero(distances <= limits))
        scan_indices, query_indices = np.divmod(np.concatenate(flat_indices), len(queries))
        return [distinct_indices[scan_indices[query_indices == i]] for i in range(len(queries))]

    def _rank_candidates(
        self, query: Tensor, row_indices: np.ndarray, copy_counts: np.ndarray
    ) -> TrueNeighbors:
        """Return the nearest of `row_indices` in float64. Each represents `copy_counts` rows."""
        distances = self._compute_distances(query[None], row_indices[None])[0]
        order = distances.argsort(kind="stable")[: self.neighbor_count]
        order = order.repeat(copy_counts[order].clip(max=self.neighbor_count))
        order = order[: self.neighbor_count]
        last_distance = distances[order[-1]]
        is_tied = np.abs(distances - last_distance) <= TIE_TOLERANCE * last_distance
        slot_count = int(is_tied[order].sum())
        if copy_counts[is_tied].sum() == slot_count:
            return TrueNeighbors.make_without_ties(row_indices[order])
        return TrueNeighbors(
            row_indices=row_indices[order],
            slot_count=slot_count,
            tied_indices=row_indices[is_tied],
            copy_counts=copy_counts[is_tied],
        )

    @cached_property
    def _first_copy_indices(self) -> np.ndarray:
        """For each row, the index of the first row with the same vector."""
        group_ids, _ = pd.factorize(_hash_rows(self.database.numpy().view(np.uint32)))
        _, first_indices = np.unique(group_ids, return_index=True)
        return first_indices[group_ids]

    @cached_property
    def _copy_counts(self) -> np.ndarray:
        """The number of rows with each vector, at the index of the first; 0 at the others."""
        return np.bincount(self._first_copy_indices, minlength=len(self.database))

    @cached_property
    def _distinct_scan(self) -> tuple[np.ndarray, TiledScan]:
        """The row indices of the distinct vectors, and a scan of those rows."""
        row_indices = np.flatnonzero(self._copy_counts)
        scan = make_euclidean_scan(to_device(self.database[row_indices]), to_device(self.center))
        return row_indices, scan


@compile_kernel(fastmath={"reassoc"})
def _compute_squared_distances(
    queries: np.ndarray, database: np.ndarray, row_indices: np.ndarray
) -> np.ndarray:
    distances = np.empty(row_indices.shape)
    for query in range(len(row_indices)):
        for index, row in enumerate(row_indices[query]):
            total = 0.0
            for column in range(database.shape[1]):
                total += (np.float64(queries[query, column]) - database[row, column]) ** 2
            distances[query, index] = total
    return distances


@compile_kernel()
def _hash_rows(words: np.ndarray) -> np.ndarray:
    """Return a 64-bit multiply-xorshift hash of each row of float32 bits; -0.0 hashes as 0.0."""
    hashes = np.empty(len(words), np.uint64)
    for row in range(len(words)):
        state = np.uint64(1)
        for word in words[row]:
            state ^= np.uint64(0 if word == NEGATIVE_ZERO_BITS else word)
            state *= np.uint64(0x9E3779B97F4A7C15)
            state ^= state >> np.uint64(29)
        hashes[row] = state
    return hashes
