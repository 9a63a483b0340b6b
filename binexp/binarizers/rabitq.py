"""RaBitQ (Gao and Long, 2024): sign bits with an unbiased distance estimator.

Let z and q be a database vector and a query, both centered and randomly rotated. Then

    |z - q|^2 = |z|^2 + |q|^2 - 2 <z, q>,  and  <z, q> is about scale * <sign(z), q>,

where scale = |z|^2 / |z|_1. A code stores sign(z), and the squared norm and scale as side values.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from binexp.binarizers.base import FLOAT_QUERY, Binarizer, FittedBinarizer, Inputs, check_bit_count
from binexp.binarizers.planes import Planes, planes_through
from binexp.codes.packed import Codes
from binexp.codes.simd import round_up
from binexp.core.linalg import fit_pca, map_chunks, sample_rotation
from binexp.neighbors.topk import DistanceFunction

SIDE_VALUE_BIT_COUNT = 64  # two float32 values
MAX_SIGN_BIT_COUNT = 4_096


@dataclass(frozen=True, eq=False)
class RaBitQModel(FittedBinarizer):
    """A model that stores sign(z) of the rotated vector z, |x - mean|^2 and |z|^2 / |z|_1."""

    mean: Tensor  # (dimension,)
    planes: Planes  # Its scores are z.

    @property
    def distance(self) -> str:
        return FLOAT_QUERY

    def encode(self, x: Tensor) -> Codes:
        return replace(self.planes.encode(x), side_values=map_chunks(self._compute_side_values, x))

    def _compute_side_values(self, x: Tensor) -> Tensor:
        z = self.compute_scores(x)
        squared_norms = (x - self.mean).square().sum(dim=1)
        scales = z.square().sum(dim=1) / z.abs().sum(dim=1).clamp(min=torch.finfo().tiny)
        return torch.stack([squared_norms, scales], dim=1)

    def compute_scores(self, x: Tensor) -> Tensor:
        return self.planes.compute_scores(x)

    def make_distance_function(self, database: Codes) -> DistanceFunction:
        assert database.side_values is not None
        compute_bit_products = super().make_distance_function(database)
        squared_norms, scales = database.side_values.split(1, dim=1)

        def compute_distances(query_weights: Tensor) -> Tensor:
            # The weights are -q, and sign(z) = 2 * bits - 1, so this is -<sign(z), q> / 2.
            sign_products = compute_bit_products(query_weights).sub_(query_weights.sum(dim=0) / 2)
            return torch.addcmul(squared_norms, scales, sign_products, value=4)

        return compute_distances


@dataclass(frozen=True, kw_only=True)
class RaBitQ(Binarizer):
    """RaBitQ: randomly rotated signs and two floats, which give unbiased distance estimates.

    With fewer sign bits than dimensions, it keeps the leading principal components, and the
    estimate is unbiased only within their subspace.
    """

    @staticmethod
    def get_default_bit_count(dimension: int) -> int:
        return min(round_up(dimension, 64), MAX_SIGN_BIT_COUNT) + SIDE_VALUE_BIT_COUNT

    def check(self, dimension: int) -> None:
        check_bit_count(
            self.hashes,
            minimum=SIDE_VALUE_BIT_COUNT + 1,
            maximum=SIDE_VALUE_BIT_COUNT + MAX_SIGN_BIT_COUNT,
            note=f"including {SIDE_VALUE_BIT_COUNT} for two float32 values",
        )

    def fit(self, inputs: Inputs, rng: torch.Generator) -> RaBitQModel:
        pca = fit_pca(inputs.train)
        sign_bit_count = self.hashes - SIDE_VALUE_BIT_COUNT
        components = pca.components[:, :sign_bit_count]
        # With more bits than dimensions, omitting rows of the rotation is equal to zero-padding x.
        rotation = sample_rotation(sign_bit_count, rng)[: components.shape[1]]
        return RaBitQModel(pca.mean, planes_through(pca.mean, components @ rotation))
