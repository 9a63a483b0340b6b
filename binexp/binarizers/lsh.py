"""Random hyperplane methods: `lsh`, `offset` and `probit`."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numba import prange
from torch import Tensor

from binexp.binarizers.base import Binarizer, FittedBinarizer, Inputs
from binexp.binarizers.planes import Planes, planes_through
from binexp.codes.packed import Codes
from binexp.core.jit import compile_kernel
from binexp.core.linalg import CHUNK_ROW_COUNT, fit_pca, sample_rotation
from binexp.fields import option
from binexp.options import MAX_HASHES

OFFSET_SAMPLE_ROW_COUNT = 4_096
OFFSET_CHUNK_PLANE_COUNT = 512
# With less regularization, too few hyperplanes would split the first principal component.
OFFSET_WHITENING_REGULARIZATION = 0.02
# Projections are tied if they differ by at most this fraction of the largest absolute projection.
RELATIVE_TIE_TOLERANCE = 1e-5

PROBIT_SAMPLE_ROW_COUNT = 65_536
PROBIT_QUANTILE_COUNT = 256


@dataclass(frozen=True, kw_only=True)
class LSH(Binarizer):
    """Locality-sensitive hashing: random hyperplanes through the training mean.

    Charikar, 2002. Two vectors at an angle theta about the mean agree in a bit with probability
    1 - theta / pi.
    """

    orthogonal: bool = option(False, "Sample the normals in orthogonal groups, for lower variance.")

    def fit(self, inputs: Inputs, rng: torch.Generator) -> Planes:
        normals = self.sample_normals(inputs.train.shape[1], rng)
        return planes_through(inputs.train.mean(dim=0), normals)

    def sample_normals(self, dimension: int, rng: torch.Generator) -> Tensor:
        """Return random normal vectors of shape (dimension, hashes).

        They are sampled sequentially, so that a shorter code is a prefix of a longer one.
        """
        if self.orthogonal:
            groups = [sample_rotation(dimension, rng) for _ in range(0, self.hashes, dimension)]
            return torch.cat(groups, dim=1)[:, : self.hashes]
        normals = [torch.randn(dimension, generator=rng) for _ in range(self.hashes)]
        return torch.stack(normals, dim=1)


@dataclass(frozen=True, kw_only=True)
class Offset(LSH):
    """Random hyperplanes, each shifted to pass near a random training row.

    The embedding of a click model is nearly one-dimensional, so all hyperplanes through its mean
    split it at the same point. The thresholds of this method follow the data's distribution.
    """

    whiten: bool = option(False, "Whiten the data, so that low-variance directions get more bits.")

    def fit(self, inputs: Inputs, rng: torch.Generator) -> Planes:
        sample = inputs.train[:OFFSET_SAMPLE_ROW_COUNT]
        # Always draw `MAX_HASHES` indices, so that a shorter code is a prefix of a longer one.
        anchor_indices = torch.randint(len(sample), (MAX_HASHES,), generator=rng)[: self.hashes]
        normals = self.sample_normals(sample.shape[1], rng)
        if self.whiten:
            whitening = fit_pca(sample).compute_whitening(OFFSET_WHITENING_REGULARIZATION)
            normals = (whitening.double() @ normals.double()).float()

        normal_chunks = normals.split(OFFSET_CHUNK_PLANE_COUNT, dim=1)
        anchor_chunks = anchor_indices.split(OFFSET_CHUNK_PLANE_COUNT)
        thresholds = []
        for normal_chunk, anchor_chunk in zip(normal_chunks, anchor_chunks, strict=True):
            projections = normal_chunk.T.double() @ sample.T.double()
            thresholds.append(_compute_anchor_thresholds(projections, anchor_chunk))
        return Planes(normals, torch.cat(thresholds).float())


def _compute_anchor_thresholds(projections: Tensor, anchor_indices: Tensor) -> Tensor:
    """Return, for each hyperplane, the midpoint of its anchor's projection and the next larger one.

    `projections` has shape (plane_count, row_count), and `anchor_indices` selects one row for each
    hyperplane. If no projection is larger, the next smaller one is used. If all are tied, the
    threshold is 0.5 above them.
    """
    anchor_projections = projections.gather(1, anchor_indices[:, None])
    differences = projections - anchor_projections
    tolerance = RELATIVE_TIE_TOLERANCE * projections.abs().amax(dim=1, keepdim=True)
    to_next_larger = differences.masked_fill(differences <= tolerance, torch.inf).amin(dim=1)
    to_next_smaller = differences.masked_fill(differences >= -tolerance, -torch.inf).amax(dim=1)
    to_neighbor = to_next_larger.where(to_next_larger.isfinite(), to_next_smaller)
    return anchor_projections[:, 0] + to_neighbor.nan_to_num(neginf=1) / 2


class QuantileTransform:
    """A piecewise-linear map of each coordinate to a standard normal distribution.

    `quantiles` has shape (dimension, quantile_count). A quantile of rank r maps to the normal score
    probit((r - 0.5) / quantile_count). Tied quantiles, such as the zeros after a ReLU, get their
    mean rank.
    """

    def __init__(self, quantiles: np.ndarray) -> None:
        self.quantiles = np.ascontiguousarray(quantiles)
        knots = torch.from_numpy(self.quantiles)
        less_counts = torch.searchsorted(knots, knots)
        less_or_equal_counts = torch.searchsorted(knots, knots, right=True)
        probabilities = (less_counts + less_or_equal_counts).double() / 2 / knots.shape[1]
        self.normal_scores = torch.special.ndtri(probabilities).numpy()

    def __call__(self, x: Tensor) -> Tensor:
        dimension = len(self.quantiles)
        if x.shape[1] != dimension:
            raise ValueError(f"expected vectors of dimension {dimension}, got {x.shape[1]}")
        values = x.contiguous().numpy()
        return torch.from_numpy(_interpolate_columns(values, self.quantiles, self.normal_scores))


@compile_kernel(parallel=True)
def _interpolate_columns(x: np.ndarray, knots: np.ndarray, knot_values: np.ndarray) -> np.ndarray:
    """Compute `np.interp(x[:, j], knots[j], knot_values[j])` for each column j.

    The binary search is branchless; that of `np.interp` mispredicts half of its branches.
    """
    result = np.empty(x.shape, np.float32)
    last_index = knots.shape[1] - 1
    for row in prange(len(x)):
        indices = np.zeros(len(knots), np.uint32)
        span = knots.shape[1]
        while span > 1:
            half = span // 2
            for column in range(len(knots)):
                indices[column] += half * (knots[column, indices[column] + half] <= x[row, column])
            span -= half
        for column in range(len(knots)):
            low = indices[column]
            high = min(low + 1, last_index)
            start = np.float64(knots[column, low])
            end = np.float64(knots[column, high])
            fraction = max(x[row, column] - start, 0) / (end - start) if end > start else 0
            difference = knot_values[column, high] - knot_values[column, low]
            result[row, column] = knot_values[column, low] + fraction * difference
    return result


@dataclass(frozen=True, eq=False)
class ProbitHash(FittedBinarizer):
    """A model that applies a `QuantileTransform`, then `planes`."""

    quantiles: np.ndarray  # (dimension, PROBIT_QUANTILE_COUNT)
    planes: Planes

    @cached_property
    def quantile_transform(self) -> QuantileTransform:
        return QuantileTransform(self.quantiles)

    def encode(self, x: Tensor) -> Codes:
        chunks = map(self.quantile_transform, x.split(CHUNK_ROW_COUNT))
        return Codes.concatenate(map(self.planes.encode, chunks), len(x))

    def compute_scores(self, x: Tensor) -> Tensor:
        return self.planes.compute_scores(self.quantile_transform(x))


@dataclass(frozen=True, kw_only=True)
class Probit(LSH):
    """Random hyperplanes after a quantile transform of each coordinate to a standard normal."""

    def fit(self, inputs: Inputs, rng: torch.Generator) -> ProbitHash:  # type: ignore[override]
        sample = inputs.train[:PROBIT_SAMPLE_ROW_COUNT]
        bin_centers = np.arange(PROBIT_QUANTILE_COUNT) + 0.5
        quantile_indices = (bin_centers * len(sample) / PROBIT_QUANTILE_COUNT).astype(int)
        quantiles = np.sort(sample.T.contiguous().numpy())[:, quantile_indices]
        mean = QuantileTransform(quantiles)(sample).mean(dim=0)  # Nonzero if values are tied.
        return ProbitHash(quantiles, planes_through(mean, self.sample_normals(len(mean), rng)))
