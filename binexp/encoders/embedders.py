"""The table-based compact embedders.

Each method is an `Embedder`, which holds the options, and the module that it builds. The module
composes a value's vector from rows of small tables that several values share.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from binexp.data.preprocessing import HASH_PRIME, Features
from binexp.encoders.base import Embedder, EmbeddingBudget
from binexp.fields import option
from binexp.utils.arithmetic import ceil_div


class UniversalHash(nn.Module):
    """`hash_count` functions `((a * id + b) mod HASH_PRIME) mod bucket_count` for each column.

    The coefficients are stored with the weights, so the hashes are the same in every process and on
    every machine.
    """

    column_indices: Tensor  # into the columns of `Features.ids`
    multipliers: Tensor  # a, of shape (hash_count, column_count)
    increments: Tensor  # b, of the same shape

    def __init__(
        self, column_indices: Tensor, hash_count: int, bucket_count: int, rng: torch.Generator
    ) -> None:
        super().__init__()
        self.bucket_count = bucket_count
        shape = (hash_count, len(column_indices))
        self.register_buffer("column_indices", column_indices)
        self.register_buffer("multipliers", torch.randint(1, HASH_PRIME, shape, generator=rng))
        self.register_buffer("increments", torch.randint(HASH_PRIME, shape, generator=rng))

    def forward(self, ids: Tensor) -> Tensor:
        """Return the bucket indices, of shape (row_count, hash_count, column_count)."""
        # The sum of two products of 31-bit integers fits in int64.
        selected_ids = ids.index_select(1, self.column_indices).long()[:, None]
        hashes = torch.addcmul(self.increments, selected_ids % HASH_PRIME, self.multipliers)
        if (
            ids.dtype == torch.int64
        ):  # Use a polynomial hash of the id's two digits in base HASH_PRIME.
            hashes.addcmul_(selected_ids // HASH_PRIME, self.multipliers.square() % HASH_PRIME)
        return hashes.fmod_(HASH_PRIME).fmod_(self.bucket_count)


class HashedEmbedding(nn.Module):
    """Sum the table rows that `hash_count` hashes of a value's id select."""

    def __init__(
        self,
        budget: EmbeddingBudget,
        hash_count: int,
        bucket_count: int,
        dimension: int,
        rng: torch.Generator,
    ) -> None:
        super().__init__()
        self.hasher = UniversalHash(budget.id_indices, hash_count, bucket_count, rng)
        self.tables = budget.build_tables(bucket_count, rng, dimension)

    def look_up_vectors(self, features: Features) -> Tensor:
        """Return the selected rows, of shape (row_count, hash_count, column_count, dimension)."""
        return self.tables(self.hasher(features.ids))

    def forward(self, features: Features) -> Tensor:
        return self.look_up_vectors(features).sum(dim=1)


@dataclass(frozen=True, kw_only=True)
class HashEmbedder(Embedder):
    """The hashing trick: one hash selects one row, which all colliding values share."""

    def build_module(self, budget: EmbeddingBudget, rng: torch.Generator) -> nn.Module:
        return HashedEmbedding(budget, 1, budget.table_row_count, budget.dimension, rng)


@dataclass(frozen=True, kw_only=True)
class BloomEmbedder(Embedder):
    """Bloom embeddings: the sum of several hashed rows of one table."""

    hashes: int = option(3, "Number of hashed table rows summed for each value.", low=1, high=16)

    def build_module(self, budget: EmbeddingBudget, rng: torch.Generator) -> nn.Module:
        return HashedEmbedding(budget, self.hashes, budget.table_row_count, budget.dimension, rng)


@dataclass(frozen=True, kw_only=True)
class DoubleHashEmbedder(Embedder):
    """Double hashing: one hashed row from each of two tables."""

    combine: str = option(
        "concatenate",
        "Concatenate two vectors of half the dimension, or sum two from tables of half the rows.",
        choices=("concatenate", "sum"),
    )

    def build_module(self, budget: EmbeddingBudget, rng: torch.Generator) -> nn.Module:
        is_concatenated = self.combine == "concatenate" and budget.dimension > 1
        if is_concatenated:
            bucket_count = budget.table_row_count
            dimensions = [budget.dimension // 2, ceil_div(budget.dimension, 2)]
        else:
            bucket_count = budget.table_row_count // 2
            dimensions = [budget.dimension] * 2
        branches = [
            HashedEmbedding(budget, 1, bucket_count, dimension, rng) for dimension in dimensions
        ]
        return DoubleHashEmbedding(branches, is_concatenated)


class DoubleHashEmbedding(nn.Module):
    """Concatenate or sum the vectors of two hashed embeddings."""

    def __init__(self, branches: list[HashedEmbedding], is_concatenated: bool) -> None:
        super().__init__()
        self.branches = nn.ModuleList(branches)
        self.is_concatenated = is_concatenated

    def forward(self, features: Features) -> Tensor:
        left, right = (branch(features) for branch in self.branches)
        return torch.cat([left, right], dim=2) if self.is_concatenated else left + right


@dataclass(frozen=True, kw_only=True)
class FrequencyEmbedder(Embedder):
    """Frequency hashing: dedicated rows for the most frequent values, hashing for the others."""

    share: float = option(
        0.5,
        "Fraction of the table rows dedicated to the most frequent values.",
        low=0.01,
        high=0.99,
    )
    hashes: int = option(
        1, "Number of hashed rows summed for each other value; 2 is hybrid hashing.", low=1, high=16
    )

    def build_module(self, budget: EmbeddingBudget, rng: torch.Generator) -> nn.Module:
        frequent_value_count = max(1, int(self.share * budget.table_row_count))
        return FrequencyEmbedding(budget, frequent_value_count, self.hashes, rng)


class FrequencyEmbedding(nn.Module):
    """Look up the `frequent_value_count` most frequent values by token, and hash the others."""

    token_indices: Tensor

    def __init__(
        self,
        budget: EmbeddingBudget,
        frequent_value_count: int,
        hash_count: int,
        rng: torch.Generator,
    ) -> None:
        super().__init__()
        self.frequent_value_count = frequent_value_count
        self.frequent_tables = budget.build_tables(frequent_value_count, rng)
        bucket_count = budget.table_row_count - frequent_value_count
        self.hashed_embedding = HashedEmbedding(
            budget, hash_count, bucket_count, budget.dimension, rng
        )
        self.register_buffer("token_indices", budget.token_indices)

    def forward(self, features: Features) -> Tensor:
        # Tokens are 1-based frequency ranks, and token 0 is for rare and unseen values.
        ranks = features.tokens.index_select(1, self.token_indices) - 1
        is_frequent = (ranks >= 0) & (ranks < self.frequent_value_count)
        frequent_vectors = self.frequent_tables(ranks * is_frequent)  # Masked to stay in range.
        hashed_vectors = self.hashed_embedding(features)
        return torch.where(is_frequent[:, :, None], frequent_vectors, hashed_vectors)


@dataclass(frozen=True, kw_only=True)
class WeightedHashEmbedder(Embedder):
    """Hash embeddings: a sum of hashed rows, with importance weights learned for each value.

    Svenstrup et al., 2017.
    """

    hashes: int = option(2, "Number of hashed table rows summed for each value.", low=1, high=16)

    def compute_min_table_row_count(self, budget: EmbeddingBudget) -> int:
        return 2 * ceil_div(self.hashes, budget.dimension)

    def build_module(self, budget: EmbeddingBudget, rng: torch.Generator) -> nn.Module:
        return WeightedHashEmbedding(budget, self.hashes, rng)


class WeightedHashEmbedding(nn.Module):
    """Sum `hash_count` component vectors, weighted by a hashed row of importance weights."""

    def __init__(self, budget: EmbeddingBudget, hash_count: int, rng: torch.Generator) -> None:
        super().__init__()
        # Use as many rows of weights as tokens, up to half of the parameter budget.
        weight_row_count = min(budget.max_token_count, budget.parameter_count // 2 // hash_count)
        self.importance_weights = HashedEmbedding(
            budget, hash_count=1, bucket_count=weight_row_count, dimension=hash_count, rng=rng
        )
        component_parameter_count = budget.parameter_count - weight_row_count * hash_count
        component_count = component_parameter_count // budget.dimension
        self.components = HashedEmbedding(
            budget, hash_count, component_count, budget.dimension, rng
        )

    def forward(self, features: Features) -> Tensor:
        # `weights` has shape (row_count, hash_count, column_count).
        weights = 1 + self.importance_weights(features).transpose(1, 2)
        return (weights[..., None] * self.components.look_up_vectors(features)).sum(dim=1)


@dataclass(frozen=True, kw_only=True)
class QuotientRemainderEmbedder(Embedder):
    """The row for `token % divisor`, times 1 plus the row for `token // divisor`, elementwise.

    No two tokens have the same pair of rows.
    """

    def compute_min_table_row_count(self, budget: EmbeddingBudget) -> int:
        return math.ceil(2 * math.sqrt(budget.max_token_count))

    def build_module(self, budget: EmbeddingBudget, rng: torch.Generator) -> nn.Module:
        divisor = _choose_divisor(budget.max_token_count, budget.table_row_count)
        return QuotientRemainderEmbedding(budget, divisor, rng)


def _choose_divisor(token_count: int, max_row_count: int) -> int:
    """Return the largest divisor whose remainder and quotient tables fit in `max_row_count`."""
    return next(
        divisor
        for divisor in range(max_row_count - 1, 0, -1)
        if divisor + ceil_div(token_count, divisor) <= max_row_count
    )


class QuotientRemainderEmbedding(nn.Module):
    """Multiply a token's remainder vector by 1 plus its quotient vector."""

    token_indices: Tensor

    def __init__(self, budget: EmbeddingBudget, divisor: int, rng: torch.Generator) -> None:
        super().__init__()
        self.divisor = divisor
        self.remainder_tables = budget.build_tables(divisor, rng)
        self.quotient_tables = budget.build_tables(ceil_div(budget.max_token_count, divisor), rng)
        self.register_buffer("token_indices", budget.token_indices)

    def forward(self, features: Features) -> Tensor:
        tokens = features.tokens.index_select(1, self.token_indices)
        remainder_vectors = self.remainder_tables(tokens % self.divisor)
        quotient_vectors = self.quotient_tables(tokens // self.divisor)
        # A product of two vectors near 0 has vanishing gradients, so one factor starts near 1.
        return remainder_vectors * (1 + quotient_vectors)
