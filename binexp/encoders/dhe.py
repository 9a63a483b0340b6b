"""Deep Hash Embeddings (DHE): a network decodes many hashes of an id into its vector.

Kang et al., 2021.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from binexp.data.preprocessing import Features, Preprocessor, get_column_indices
from binexp.data.tables import find_column
from binexp.encoders.base import Embedder, EmbeddingBudget
from binexp.encoders.embedders import UniversalHash
from binexp.exceptions import InputError
from binexp.fields import option
from binexp.nn.layers import BatchNorm, Linear
from binexp.utils.arithmetic import ceil_div

BUCKET_COUNT = 1_000_000
MIN_HIDDEN_UNIT_COUNT = 8
MAX_HASHES_PER_HIDDEN_UNIT = 2
SIDE_FEATURE_HASH_COUNT = 16
HIDDEN_INIT_GAIN = 6**0.5  # He initialization.
OUTPUT_INIT_GAIN = 0.03  # The output vectors start as small as the rows of an embedding table.


@dataclass(frozen=True, kw_only=True)
class DHE(Embedder):
    """A fixed dense encoding of each value, and an MLP decoder for each high-cardinality column."""

    has_wide_ids = True

    encoding: str = option(
        "uniform", "Distribution of the encoded hash values.", choices=("uniform", "gaussian")
    )
    hashes: int = option(
        1_024, "Maximum number of hashes; also limited to 2 per hidden unit.", low=2, high=16_384
    )
    width: int = option(
        160,
        "Maximum number of units in each hidden layer; training time grows with it.",
        low=MIN_HIDDEN_UNIT_COUNT,
        high=4_096,
    )
    layers: int = option(5, "Number of hidden layers in the decoder.", low=1, high=16)
    activation: str = option(
        "mish", "Activation function of the hidden layers.", choices=("mish", "relu")
    )
    batch_norm: bool = option(True, "Apply batch normalization before each activation.")
    side: tuple[str, ...] = option(
        (), "Side features, each as ID:COL: the decoder of column ID also reads column COL."
    )

    @property
    def min_module_description(self) -> str:
        return f"a decoder with {MIN_HIDDEN_UNIT_COUNT} units per hidden layer"

    def compute_min_table_row_count(self, budget: EmbeddingBudget) -> int:
        side_features = self.parse_side_features(budget.preprocessor)
        max_side_count = max(len(side_features[name]) for name in budget.column_names)
        parameter_count = self._count_parameters(
            MIN_HIDDEN_UNIT_COUNT, max_side_count, budget.dimension
        )
        return ceil_div(parameter_count, budget.dimension)

    def parse_side_features(self, preprocessor: Preprocessor) -> dict[str, list[str]]:
        """Return the names of the side feature columns of every hashed column."""
        names = preprocessor.hashed_columns
        side_features: dict[str, list[str]] = {name: [] for name in names}
        for pair in self.side:
            id_name, _, side_name = pair.partition(":")
            if not side_name:
                raise InputError(
                    f"dhe.side must have the form ID:COL, such as movieId:genres; got {pair!r}"
                )
            side_features[find_column(names, id_name)].append(find_column(names, side_name))
        return side_features

    def find_columns_with_side_features(self, preprocessor: Preprocessor) -> list[str]:
        side_features = self.parse_side_features(preprocessor)
        return [name for name, side_names in side_features.items() if side_names]

    def build_module(self, budget: EmbeddingBudget, rng: torch.Generator) -> nn.Module:
        side_features = self.parse_side_features(budget.preprocessor)
        decoders = []
        for name in budget.column_names:
            hidden_unit_count = self._choose_hidden_unit_count(budget, len(side_features[name]))
            hash_count = self._choose_hash_count(hidden_unit_count)
            encoding = DenseHashEncoding(self, budget.preprocessor, name, hash_count, rng)
            decoders.append(HashDecoder(self, encoding, hidden_unit_count, budget.dimension, rng))
        return ColumnDecoders(decoders)

    def _choose_hidden_unit_count(self, budget: EmbeddingBudget, side_count: int) -> int:
        """Return the largest hidden layer size whose decoder fits in `budget`."""
        return max(
            count
            for count in range(MIN_HIDDEN_UNIT_COUNT, self.width + 1)
            if self._count_parameters(count, side_count, budget.dimension) <= budget.parameter_count
        )

    def _choose_hash_count(self, hidden_unit_count: int) -> int:
        """Return an even count, because the Gaussian transform takes pairs of hashes."""
        return min(self.hashes, MAX_HASHES_PER_HIDDEN_UNIT * hidden_unit_count) // 2 * 2

    def _count_parameters(self, hidden_unit_count: int, side_count: int, dimension: int) -> int:
        """Return a decoder's parameter count if its `side_count` side features are all numeric."""
        input_count = self._choose_hash_count(hidden_unit_count)
        input_count += side_count * (SIDE_FEATURE_HASH_COUNT + 1)
        parameter_count = (input_count + 1) * hidden_unit_count
        parameter_count += (self.layers - 1) * (hidden_unit_count + 1) * hidden_unit_count
        parameter_count += (hidden_unit_count + 1) * dimension
        if self.batch_norm:
            parameter_count += 2 * self.layers * hidden_unit_count
        return parameter_count


def transform_to_uniform(hashes: Tensor) -> Tensor:
    """Map hashes in `[0, BUCKET_COUNT)` linearly to `[-1, 1]`."""
    return hashes.float().mul_(2 / (BUCKET_COUNT - 1)).sub_(1)


def transform_to_gaussian(hashes: Tensor) -> Tensor:
    """Map pairs of hashes in each row to standard normal values by the Box-Muller transform."""
    u1, u2 = ((hashes.float() + 0.5) / BUCKET_COUNT).chunk(2, dim=1)
    radius = (-2 * u1.log()).sqrt()
    angle = 2 * math.pi * u2
    return torch.cat([radius * angle.cos(), radius * angle.sin()], dim=1)


ENCODING_TRANSFORMS = {"uniform": transform_to_uniform, "gaussian": transform_to_gaussian}


class DenseHashEncoding(nn.Module):
    """The decoder input for one column, which has no trainable parameters.

    It concatenates `hash_count` hashes of the id, `SIDE_FEATURE_HASH_COUNT` hashes of each side
    feature, and the scaled value of each numeric side feature.
    """

    def __init__(
        self,
        embedder: DHE,
        preprocessor: Preprocessor,
        column_name: str,
        hash_count: int,
        rng: torch.Generator,
    ) -> None:
        super().__init__()
        side_names = embedder.parse_side_features(preprocessor)[column_name]
        id_indices = get_column_indices([column_name, *side_names], preprocessor.hashed_columns)
        self.id_hasher = UniversalHash(id_indices[:1], hash_count, BUCKET_COUNT, rng)
        self.side_hasher = UniversalHash(id_indices[1:], SIDE_FEATURE_HASH_COUNT, BUCKET_COUNT, rng)
        scaler_names = list(preprocessor.scalers)
        self.scaler_indices = [
            scaler_names.index(name) for name in side_names if name in scaler_names
        ]
        self.transform = ENCODING_TRANSFORMS[embedder.encoding]
        side_dimension = SIDE_FEATURE_HASH_COUNT * len(side_names) + len(self.scaler_indices)
        self.dimension = hash_count + side_dimension

    def find_unique_rows(self, features: Features) -> tuple[Tensor, Tensor]:
        """Return `(unique_indices, inverse_indices)` for the id and its side features.

        `unique_indices` holds one row index for each distinct combination of their values. Row `i`
        has the same combination as row `unique_indices[inverse_indices[i]]`.
        """
        inverse_indices = torch.zeros(len(features), dtype=torch.int64)
        for column_index in (*self.id_hasher.column_indices, *self.side_hasher.column_indices):
            _, ranks = features.ids[:, column_index].unique(return_inverse=True)
            keys = (inverse_indices << 31) | ranks
            unique_keys, inverse_indices = keys.unique(return_inverse=True)
        row_indices = torch.arange(len(features))
        unique_indices = torch.empty_like(unique_keys).scatter_(0, inverse_indices, row_indices)
        return unique_indices, inverse_indices

    def forward(self, features: Features) -> Tensor:
        """Return the encodings, of shape (row_count, self.dimension)."""
        id_encodings = self.transform(self.id_hasher(features.ids).flatten(1))
        if not len(self.side_hasher.column_indices):
            return id_encodings
        side_encodings = transform_to_uniform(self.side_hasher(features.ids).flatten(1))
        side_values = features.scaled_values[:, self.scaler_indices]
        return torch.cat([id_encodings, side_encodings, side_values], dim=1)


class HashDecoder(nn.Module):
    """The MLP that maps one column's encoding to vectors of length `dimension`."""

    def __init__(
        self,
        embedder: DHE,
        encoding: DenseHashEncoding,
        hidden_unit_count: int,
        dimension: int,
        rng: torch.Generator,
    ) -> None:
        super().__init__()
        self.encoding = encoding
        self.layers = nn.Sequential()
        for input_count in [encoding.dimension] + [hidden_unit_count] * (embedder.layers - 1):
            self.layers.append(Linear(input_count, hidden_unit_count, rng, HIDDEN_INIT_GAIN))
            if embedder.batch_norm:
                self.layers.append(BatchNorm(hidden_unit_count))
            self.layers.append(nn.Mish() if embedder.activation == "mish" else nn.ReLU())
        self.layers.append(Linear(hidden_unit_count, dimension, rng, OUTPUT_INIT_GAIN))

    def forward(self, features: Features) -> Tensor:
        """Return vectors of shape (row_count, dimension), decoding each distinct input once."""
        unique_indices, inverse_indices = self.encoding.find_unique_rows(features)
        unique_vectors = self.layers(self.encoding(features[unique_indices]))
        return unique_vectors.index_select(0, inverse_indices)


class ColumnDecoders(nn.ModuleList):
    """One `HashDecoder` for each column."""

    def forward(self, features: Features) -> Tensor:
        """Return vectors of shape (row_count, column_count, dimension)."""
        return torch.stack([decoder(features) for decoder in self], dim=1)
