"""The assignment and update steps of k-means in several subspaces, 16 rows per SIMD vector."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from binexp.codes.simd import (
    LANE_COUNT,
    fill_lanes,
    load_lanes,
    multiply_add,
    round_up,
    select_if_less,
    store_lanes,
)
from binexp.core.jit import compile_kernel


class SubspaceVectors:
    """Vectors split into subspaces, and transposed once for repeated centroid assignment.

    `x` has the shape (row_count, subspace_count, subspace_dimension).
    """

    def __init__(self, x: Tensor) -> None:
        self.vectors = x.contiguous()
        padded = torch.nn.functional.pad(x, (0, 0, 0, 0, 0, round_up(len(x)) - len(x)))
        # (subspace_count, tile_count, subspace_dimension, LANES), with one row in each lane.
        self.tiles = padded.unflatten(0, (-1, LANE_COUNT)).permute(2, 0, 3, 1).contiguous().numpy()

    def assign_centroids(self, centroids: Tensor) -> Tensor:
        """Return the ids of the nearest centroids, of shape (row_count, subspace_count).

        `centroids` has the shape (subspace_count, centroid_count, subspace_dimension). A tie goes
        to the lowest id.
        """
        if (len(centroids), centroids.shape[2]) != self.vectors.shape[1:]:
            raise ValueError(
                f"centroids of shape {tuple(centroids.shape)} do not match the subspaces of "
                f"vectors of shape {tuple(self.vectors.shape)}"
            )
        centroid_ids = np.empty(
            (len(centroids), self.tiles.shape[1] * LANE_COUNT), dtype=np.float32
        )
        # |x - c|^2 = |x|^2 - 2 x.c + |c|^2, and the first term does not affect the argmin.
        slopes = (-2 * centroids).contiguous()
        offsets = centroids.square().sum(dim=2)
        _assign_tiles(self.tiles, slopes.numpy(), offsets.numpy(), centroid_ids)
        return torch.from_numpy(centroid_ids.T[: len(self.vectors)].astype(np.int64, order="C"))

    def sum_by_centroid(self, centroid_ids: Tensor, centroid_count: int) -> tuple[Tensor, Tensor]:
        """Return the sum and the count of the vectors that are assigned to each centroid.

        The shapes are (subspace_count, centroid_count, subspace_dimension) and
        (subspace_count, centroid_count, 1).
        """
        _, subspace_count, subspace_dimension = self.vectors.shape
        sums = torch.zeros(subspace_count, centroid_count, subspace_dimension)
        counts = torch.zeros(subspace_count, centroid_count)
        _accumulate_sums(self.vectors.numpy(), centroid_ids.numpy(), sums.numpy(), counts.numpy())
        return sums, counts[:, :, None]


@compile_kernel(parallel=True)
def _assign_tiles(
    tiles: np.ndarray, slopes: np.ndarray, offsets: np.ndarray, centroid_ids: np.ndarray
) -> None:
    for subspace in range(len(tiles)):
        for tile in prange(tiles.shape[1]):
            _assign_tile(
                tiles[subspace, tile],
                slopes[subspace],
                offsets[subspace],
                centroid_ids,
                subspace,
                LANE_COUNT * tile,
            )


@compile_kernel()
def _assign_tile(
    tile: np.ndarray,
    slopes: np.ndarray,
    offsets: np.ndarray,
    centroid_ids: np.ndarray,
    subspace: int,
    first_row: int,
) -> None:
    """Write the argmin of `slopes @ x + offsets` for each row x in the lanes of `tile`."""
    min_distances = fill_lanes(np.inf)
    nearest_ids = fill_lanes(0)
    last_id = len(slopes) - 1
    # Four independent sums hide the latency of the multiply-add. Ids past the end repeat `last_id`.
    for a in range(0, len(slopes), 4):
        b = min(a + 1, last_id)
        c = min(a + 2, last_id)
        d = min(a + 3, last_id)
        distances_a = fill_lanes(offsets[a])
        distances_b = fill_lanes(offsets[b])
        distances_c = fill_lanes(offsets[c])
        distances_d = fill_lanes(offsets[d])
        for k in range(len(tile)):
            values = load_lanes(tile, k, 0)
            distances_a = multiply_add(fill_lanes(slopes[a, k]), values, distances_a)
            distances_b = multiply_add(fill_lanes(slopes[b, k]), values, distances_b)
            distances_c = multiply_add(fill_lanes(slopes[c, k]), values, distances_c)
            distances_d = multiply_add(fill_lanes(slopes[d, k]), values, distances_d)
        candidates = ((a, distances_a), (b, distances_b), (c, distances_c), (d, distances_d))
        for centroid_id, distances in candidates:
            ids = fill_lanes(centroid_id)
            nearest_ids = select_if_less(distances, min_distances, ids, nearest_ids)
            min_distances = select_if_less(distances, min_distances, distances, min_distances)
    store_lanes(centroid_ids, subspace, first_row, nearest_ids)


@compile_kernel()
def _accumulate_sums(
    x: np.ndarray, centroid_ids: np.ndarray, sums: np.ndarray, counts: np.ndarray
) -> None:
    for row in range(len(x)):
        for subspace in range(x.shape[1]):
            centroid_id = centroid_ids[row, subspace]
            counts[subspace, centroid_id] += 1
            for k in range(x.shape[2]):
                sums[subspace, centroid_id, k] += x[row, subspace, k]
