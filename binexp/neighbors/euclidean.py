"""Brute-force nearest-neighbor search by Euclidean distance, in float32."""

from collections.abc import Callable

import numpy as np
import torch
from numba import carray, prange
from torch import Tensor

from binexp.codes.projection import (
    BLOCK_ROW_COUNT,
    BLOCK_VECTOR_COUNT,
    CACHED_ROW_COUNT,
    PANEL_COLUMN_COUNT,
    multiply_block,
    to_panels,
)
from binexp.codes.simd import (
    LANE_COUNT,
    allocate_stack_vectors,
    fill_lanes,
    load_lanes,
    store_lanes,
)
from binexp.core.jit import compile_kernel
from binexp.neighbors.topk import DistanceFunction, TiledScan

MAX_MEAN_SAMPLE_ROW_COUNT = 4_096
MAX_MEDIAN_SAMPLE_ROW_COUNT = 33
# The largest accepted distance between the mean and the median, as a multiple of the rows' median
# distance from the median. Only outliers shift a mean further.
MAX_MEAN_SHIFT_FACTOR = 3


def find_center(database: Tensor) -> Tensor:
    """Return the mean of a sample of `database`, or the median if outliers shift the mean.

    Distances are computed relative to this point. Far from the origin, float32 cancellation would
    erase the differences between rows.
    """
    mean = database[:: 1 + len(database) // MAX_MEAN_SAMPLE_ROW_COUNT].mean(dim=0)
    sample = database[:: 1 + len(database) // MAX_MEDIAN_SAMPLE_ROW_COUNT]
    median = sample.median(dim=0).values
    radius = (sample - median).norm(dim=1).median()
    return mean if (mean - median).norm() <= MAX_MEAN_SHIFT_FACTOR * radius else median


def make_euclidean_scan(
    database: Tensor,
    center: Tensor | None = None,
    *,
    transform_queries: Callable[[Tensor], Tensor] = lambda queries: queries,
) -> TiledScan:
    """Return a scan of `database` by the distance `|x - query|^2 - |query - center|^2`.

    The second term is constant for a query, so the order is the Euclidean one. `center` defaults to
    `find_center(database)`. `transform_queries` is applied to each batch of queries first, for
    example to change its device.
    """
    origin = find_center(database) if center is None else center

    def prepare_queries(queries: Tensor) -> Tensor:
        columns = 2 * (origin - transform_queries(queries)).T
        return torch.from_numpy(to_panels(columns)) if columns.is_cpu else columns

    def make_distance_function(row_slice: slice) -> DistanceFunction:
        return lambda queries: _compute_distances(database[row_slice], origin, queries)

    return TiledScan(prepare_queries, make_distance_function, len(database))


def find_nearest_rows(queries: Tensor, database: Tensor, k: int) -> Tensor:
    """Return the indices of each query's `k` nearest rows of `database`, nearest first."""
    row_indices = make_euclidean_scan(database).find_nearest_rows(queries, k)
    return torch.from_numpy(row_indices).to(queries.device)


def _compute_distances(x: Tensor, center: Tensor, prepared_queries: Tensor) -> Tensor:
    """Return `|x - center|^2 + (x - center) @ prepared_queries`, with a column per query."""
    if not x.is_cpu:
        centered = x - center
        return torch.addmm(centered.square().sum(dim=1, keepdim=True), centered, prepared_queries)
    output = x.new_empty(len(x), len(prepared_queries) * PANEL_COLUMN_COUNT)
    _fill_distances(
        x.contiguous().numpy(), center.numpy(), prepared_queries.numpy(), output.numpy()
    )
    return output


@compile_kernel(parallel=True)
def _fill_distances(
    x: np.ndarray, center: np.ndarray, panels: np.ndarray, output: np.ndarray
) -> None:
    for chunk in prange((len(x) + CACHED_ROW_COUNT - 1) // CACHED_ROW_COUNT):
        row_slice = slice(chunk * CACHED_ROW_COUNT, (chunk + 1) * CACHED_ROW_COUNT)
        _fill_chunk_distances(x[row_slice], center, panels, output[row_slice])


@compile_kernel()
def _fill_chunk_distances(
    x: np.ndarray, center: np.ndarray, panels: np.ndarray, output: np.ndarray
) -> None:
    centered = np.empty_like(x)
    squared_norms = np.empty(len(x), np.float32)
    for row in range(len(x)):
        for k in range(len(center)):
            centered[row, k] = x[row, k] - center[k]
        squared_norms[row] = _compute_squared_norm(centered, row)
    sums = carray(allocate_stack_vectors(BLOCK_VECTOR_COUNT), (BLOCK_ROW_COUNT, PANEL_COLUMN_COUNT))
    for panel in range(len(panels)):
        queries = panels[panel]
        for first_row in range(0, len(x), BLOCK_ROW_COUNT):
            multiply_block(centered, first_row, queries, sums)
            for offset in range(min(BLOCK_ROW_COUNT, len(x) - first_row)):
                row = first_row + offset
                for column in (0, LANE_COUNT):
                    distances = load_lanes(sums, offset, column) + fill_lanes(squared_norms[row])
                    store_lanes(output, row, PANEL_COLUMN_COUNT * panel + column, distances)


@compile_kernel(fastmath={"reassoc"})
def _compute_squared_norm(x: np.ndarray, row: int) -> np.float32:
    total = np.float32(0)
    for k in range(x.shape[1]):
        total += x[row, k] * x[row, k]
    return total
