"""Detect and impute outliers: isolated values or vectors far beyond the tail of the data."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from binexp.core.jit import compile_kernel
from binexp.core.serialization import Artifact

# A tier is (row count, factor): up to that many rows are outliers if their distance is at least
# `factor` times that of the next row. A larger group needs a larger factor, because it may be a
# rare class.
MAX_ISOLATED_COUNT = 5
ISOLATED_FACTOR = 3.0
FIXED_COUNT_TIERS = ((MAX_ISOLATED_COUNT, ISOLATED_FACTOR), (30, 30.0))
# The last tier is (fraction of the rows, factor), and depends on the kind of data.
SCALAR_TIER = (0.02, 1_000.0)
VECTOR_TIER = (0.05, 100.0)

FALSE_POSITIVE_COUNT = 0.002  # Expected number of rows beyond the limit, under a Pareto tail.
MIN_ROW_COUNT = 10  # With fewer nonzero distances, no row is an outlier.
SAMPLE_ROW_COUNT = 512  # Training rows that estimate the median and the scale of each coordinate.
SCALE_QUANTILE = 0.9
# A row with a larger fraction of extreme coordinates is an outlier vector, and is not compressed.
MAX_EXTREME_COORDINATE_FRACTION = 0.25
# Compression starts at this multiple of a typical row's largest deviation.
COMPRESSION_THRESHOLD_FACTOR = 2
# A compressed deviation is at most this multiple of that threshold.
MAX_COMPRESSED_FACTOR = 8


def fit_limit(distances: np.ndarray, last_tier: tuple[float, float] = SCALAR_TIER) -> float:
    """Return the distance beyond which a row is an outlier, or infinity if there is none.

    The limit is the smallest over `FIXED_COUNT_TIERS` and `last_tier`, a (row fraction, factor)
    pair. It also exceeds a Pareto extrapolation of the tail, so heavy tails are not outliers.
    """
    descending_distances = np.sort(distances[distances > 0])[::-1]
    row_count = len(descending_distances)
    if row_count < MIN_ROW_COUNT:
        return math.inf

    def extrapolate_tail(outlier_count: int, min_factor: float) -> float:
        rank = 1 + min(outlier_count, row_count // 10)
        inner_rank = min(10 * rank, row_count // 2)
        distance, inner_distance = descending_distances[[rank - 1, inner_rank - 1]]
        exponent = math.log(rank / FALSE_POSITIVE_COUNT) / math.log(inner_rank / rank)
        with np.errstate(over="ignore"):
            return float(distance * max(min_factor, (distance / inner_distance) ** exponent))

    fraction, factor = last_tier
    large_group_tier = math.ceil(fraction * row_count), factor
    return min(extrapolate_tail(*tier) for tier in (*FIXED_COUNT_TIERS, large_group_tier))


def fit_interval(sorted_values: np.ndarray) -> tuple[float, float]:
    """Return the median of the finite `sorted_values`, and the largest deviation of an inlier."""
    median = float(sorted_values[len(sorted_values) // 2])
    return median, fit_limit(np.abs(sorted_values - median))


def fit_group_limit(deviations: np.ndarray) -> np.ndarray:
    """Return for each column a limit that only isolated absolute `deviations` exceed.

    If it exceeds the result of `fit_limit`, the extreme values between the two limits recur, and
    may be signal.
    """
    if len(deviations) <= MAX_ISOLATED_COUNT:
        return np.zeros(deviations.shape[1:])
    index = -1 - MAX_ISOLATED_COUNT
    with np.errstate(over="ignore"):
        return ISOLATED_FACTOR * np.partition(deviations, index, axis=0)[index]


@dataclass(frozen=True, eq=False)
class Compressor(Artifact):
    """Maps recurring extreme values to a moderate range, and preserves their order."""

    column_indices: Tensor  # int64: the indices of the coordinates that have such values
    # For each of `columns`, float64 absolute deviations from the median:
    thresholds: Tensor  # Smaller deviations are unchanged.
    maxima: Tensor  # Larger deviations are clipped.

    def compress(self, vectors: Tensor, median: Tensor) -> Tensor:
        """Return a copy of `vectors` with deviations above `thresholds` shrunk linearly."""
        values = vectors[:, self.column_indices]
        centers = median[self.column_indices]
        deviations = values.double() - centers
        excess = deviations.abs().minimum(self.maxima) - self.thresholds
        slopes = (MAX_COMPRESSED_FACTOR - 1) * self.thresholds / (self.maxima - self.thresholds)
        magnitudes = self.thresholds + slopes.clamp(max=1) * excess
        compressed = (centers + magnitudes.copysign(deviations)).to(vectors.dtype)
        return vectors.index_copy(
            1, self.column_indices, torch.where(excess > 0, compressed, values)
        )


@dataclass(frozen=True, eq=False)
class Imputer(Artifact):
    """Treats an outlier as missing: replaces a coordinate, or an entire vector, by the median."""

    median: Tensor  # (dimension,)
    coordinate_limits: Tensor  # (dimension,) float64: the largest absolute deviation from `median`
    radius: Tensor  # float64 scalar: the largest Euclidean distance from `median`
    compressor: Compressor | None = None  # Applied before the limits are tested.

    def compress(self, vectors: Tensor) -> Tensor:
        """Return `vectors` with recurring extreme values compressed, except in outlier rows."""
        if self.compressor is None:
            return vectors
        is_extreme = (vectors - self.median).abs() > self.coordinate_limits
        is_outlier_vector = _find_outlier_vectors(is_extreme)
        compressed = self.compressor.compress(vectors, self.median)
        return torch.where(is_outlier_vector[:, None], vectors, compressed)

    def impute(self, vectors: Tensor) -> Tensor:
        """Return the compressed `vectors`, with the remaining outliers replaced by `median`."""
        vectors = self.compress(vectors)
        deviations = vectors.double() - self.median
        is_outlier = deviations.abs() > self.coordinate_limits
        distances = deviations.masked_fill_(is_outlier, 0).norm(dim=1, keepdim=True)
        return torch.where(is_outlier | (distances > self.radius), self.median, vectors)


def fit_imputer(vectors: Tensor, train: slice, val: slice) -> tuple[Imputer, Tensor]:
    """Return an imputer, and the indices of all rows of `vectors` that it changes.

    The limits also cover the rows of `val`, so that drift after the rows of `train` does not count
    as outliers.
    """
    x = vectors.numpy()
    fit_indices = np.r_[train, val]
    sample = x[train][:SAMPLE_ROW_COUNT]  # The training rows are shuffled.
    median = np.sort(sample, axis=0)[len(sample) // 2].copy()
    scales = _estimate_scales(np.abs(sample.astype(np.float64) - median))
    distances = _compute_distances(np.ascontiguousarray(x), median, 1 / scales)
    compressor = _fit_compressor(x, median, scales, fit_indices, distances[1, fit_indices])
    is_changed = np.zeros(len(x), dtype=bool)
    if compressor:
        compressed = compressor.compress(vectors, torch.from_numpy(median)).contiguous().numpy()
        is_changed = (compressed != x).any(axis=1)
        distances = _compute_distances(compressed, median, 1 / scales)
    limits = np.array([fit_limit(norms[fit_indices], VECTOR_TIER) for norms in distances])
    is_changed |= (distances > limits[:, None]).any(axis=0)
    euclidean_limit, chebyshev_limit = limits
    imputer = Imputer(
        median=torch.from_numpy(median),
        coordinate_limits=torch.from_numpy(chebyshev_limit * scales),
        radius=torch.from_numpy(np.array(euclidean_limit)),
        compressor=compressor,
    )
    return imputer, torch.from_numpy(np.flatnonzero(is_changed))


def _fit_compressor(
    x: np.ndarray,
    median: np.ndarray,
    scales: np.ndarray,
    row_indices: np.ndarray,
    distances: np.ndarray,
) -> Compressor | None:
    """Return a compressor for the coordinates with recurring extreme values, or None if none has.

    `distances` are the Chebyshev distances of `x[row_indices]` from `median`, in units of `scales`.
    """
    limit = fit_limit(distances, VECTOR_TIER)
    min_extreme_deviation = limit / ISOLATED_FACTOR
    extreme_vectors = x[row_indices[distances > min_extreme_deviation]]
    deviations = np.abs(extreme_vectors.astype(np.float64) - median) / scales
    is_outlier_vector = _find_outlier_vectors(torch.from_numpy(deviations > min_extreme_deviation))
    deviations = deviations[~is_outlier_vector.numpy()]
    group_limits = fit_group_limit(deviations)
    column_indices = np.flatnonzero(group_limits > limit)
    if not len(column_indices):
        return None
    typical_distance = np.quantile(distances[distances > 0], SCALE_QUANTILE, method="lower")
    threshold = COMPRESSION_THRESHOLD_FACTOR * typical_distance
    maxima = np.where(deviations <= group_limits, deviations, 0).max(axis=0)
    return Compressor(
        column_indices=torch.from_numpy(column_indices),
        thresholds=torch.from_numpy(threshold * scales[column_indices]),
        maxima=torch.from_numpy((maxima * scales)[column_indices]),
    )


def _find_outlier_vectors(is_extreme: Tensor) -> Tensor:
    """Return a mask of the rows of `is_extreme` that have too many extreme coordinates."""
    max_extreme_count = max(1, MAX_EXTREME_COORDINATE_FRACTION * is_extreme.shape[1])
    return is_extreme.sum(dim=1) > max_extreme_count


def _estimate_scales(deviations: np.ndarray) -> np.ndarray:
    """Return the `SCALE_QUANTILE` quantile of each column of the absolute `deviations`.

    A sparse coordinate gets the largest scale, because its quantiles do not reflect its range.
    """
    sorted_deviations = np.sort(deviations, axis=0)
    scales = sorted_deviations[int(SCALE_QUANTILE * len(sorted_deviations))]
    is_sparse = sorted_deviations[len(sorted_deviations) // 2] == 0
    return np.where(is_sparse, scales.max() or 1.0, scales)


@compile_kernel(fastmath={"reassoc", "nnan", "nsz"})
def _compute_distances(x: np.ndarray, median: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the Euclidean and the weighted Chebyshev distances from `median`: (2, row_count)."""
    distances = np.empty((2, len(x)))
    for row in range(len(x)):
        squared_sum = 0.0
        max_deviation = 0.0
        for column in range(len(median)):
            deviation = abs(np.float64(x[row, column]) - median[column])
            squared_sum += deviation * deviation
            max_deviation = max(max_deviation, deviation * weights[column])
        distances[0, row] = math.sqrt(squared_sum)
        distances[1, row] = max_deviation
    return distances
