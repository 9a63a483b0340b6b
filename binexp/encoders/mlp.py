"""The two encoder architectures.

The default feeds embedding tables and piecewise linear encodings of quantiles to two SiLU layers.
The `scarf` preset follows the SCARF paper: one-hot categories and z-scores, ReLU layers, and Adam
without weight decay or averaging.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from binexp.data.dataset import Dataset
from binexp.data.preprocessing import (
    Features,
    Preprocessor,
    fit_quantile_scaler,
    fit_standard_scaler,
    fit_vocabulary,
    get_column_indices,
)
from binexp.encoders.base import Architecture, Body, ColumnEmbeddings, Embedder
from binexp.encoders.feature_selection import select_features
from binexp.encoders.tables import CrossEmbeddings
from binexp.nn.layers import Dropout, Linear
from binexp.nn.trainer import (
    OptimizerConfig,
    choose_batch_size,
    count_epoch_passes,
    make_shuffled_batches,
)
from binexp.options import EncoderOptions
from binexp.utils.arithmetic import ceil_div

MAX_BATCH_SIZE = 1_024
MAX_LARGE_DATASET_BATCH_SIZE = 4_096  # Reached at about 600,000 rows.

# The default bin count is `TARGET_TOTAL_BIN_COUNT / column_count`, clipped to these bounds.
TARGET_TOTAL_BIN_COUNT = 192
MIN_DEFAULT_BIN_COUNT = 16
MAX_DEFAULT_BIN_COUNT = 32
# These two limits also apply to `encoder.bins`.
MAX_TOTAL_BIN_COUNT = 1_024  # Over all numeric columns.
MIN_ROWS_PER_BIN = 64

# With smaller weights SiLU stays nearly linear, and training stops before it finds interactions.
DEFAULT_INIT_GAIN = 3

SCARF_BATCH_SIZE = 128
SCARF_INIT_GAIN = 3**0.5  # Glorot initialization of a square layer.


@dataclass(frozen=True)
class DefaultArchitecture(Architecture):
    """The architecture of `encoder.preset=none`, with feature selection and a `DefaultMLP`."""

    @property
    def lookup_dimension(self) -> int:
        return self.options.lookup_width

    def _choose_bin_count(self, dataset: Dataset) -> int:
        numeric_column_count = sum(column.numbers is not None for column in dataset.columns)
        max_bin_count = min(
            MAX_TOTAL_BIN_COUNT // max(numeric_column_count, 1),
            dataset.count_rows("train") // MIN_ROWS_PER_BIN,
        )
        default = TARGET_TOTAL_BIN_COUNT // len(dataset.columns)
        default = min(max(default, MIN_DEFAULT_BIN_COUNT), MAX_DEFAULT_BIN_COUNT)
        return max(2, min(self.options.bins or default, max_bin_count))

    def fit_base_preprocessor(self, dataset: Dataset) -> Preprocessor:
        train_slice = dataset.get_slice("train")
        bin_count = self._choose_bin_count(dataset)
        min_count = self.options.min_count
        vocabularies = {}
        scalers = {}
        for column in dataset.columns:
            vocabularies[column.name] = fit_vocabulary(column.keys[train_slice], min_count)
            if column.numbers is None:
                continue
            scaler = fit_quantile_scaler(column.numbers[train_slice], bin_count)
            if scaler is not None:
                scalers[column.name] = scaler
        full_preprocessor = Preprocessor(vocabularies, scalers, bin_count=bin_count)
        return select_features(full_preprocessor, self.options.crosses, dataset)

    def build_body(
        self,
        embedder: Embedder | None,
        preprocessor: Preprocessor,
        row_loss_weight: float,
        rng: torch.Generator,
    ) -> Body:
        penalty = self.options.rarity_penalty * row_loss_weight
        embeddings = ColumnEmbeddings(embedder, preprocessor, self.lookup_dimension, penalty, rng)
        return DefaultMLP(embeddings, preprocessor, penalty, self.options, rng)

    def make_batches(self, row_indices: Tensor, rng: torch.Generator) -> list[Tensor]:
        row_count = len(row_indices)
        # The size exceeds `MAX_BATCH_SIZE` only if an epoch still has 3 times the target steps.
        batch_size = max(
            choose_batch_size(row_count, MAX_BATCH_SIZE),
            choose_batch_size(row_count // 3, MAX_LARGE_DATASET_BATCH_SIZE),
        )
        batches = []
        for _ in range(count_epoch_passes(ceil_div(row_count, batch_size))):
            batches += make_shuffled_batches(row_indices, batch_size, rng)
        return batches


class DefaultMLP(Body):
    """Two SiLU layers on the column embeddings, the cross embeddings and the numeric encodings."""

    def __init__(
        self,
        column_embeddings: ColumnEmbeddings,
        preprocessor: Preprocessor,
        penalty: float,
        options: EncoderOptions,
        rng: torch.Generator,
    ) -> None:
        super().__init__()
        bin_count = preprocessor.bin_count
        id_columns = preprocessor.id_columns
        self.column_embeddings = column_embeddings
        self.bin_centers = torch.arange(bin_count) + (1 - bin_count) / 2
        self.id_token_indices = get_column_indices(id_columns, preprocessor.vocabularies)
        self.id_scaler_indices = get_column_indices(id_columns, preprocessor.scalers)
        self.cross_embeddings = None
        if preprocessor.crosses:
            self.cross_embeddings = CrossEmbeddings(
                preprocessor, options.lookup_width, penalty, rng
            )
        self.input_counts = [
            options.lookup_width * len(preprocessor.vocabularies),
            options.lookup_width * len(preprocessor.crosses),
            bin_count * len(preprocessor.scalers),
        ]
        self.input_layer = Linear(sum(self.input_counts), options.hidden, rng, DEFAULT_INIT_GAIN)
        self.hidden_layers = nn.Sequential(
            nn.SiLU(),
            Dropout(options.dropout, rng),
            Linear(options.hidden, options.width, rng, DEFAULT_INIT_GAIN),
            nn.SiLU(),
        )
        self.supervised_layer = nn.Identity()

    def _encode_numeric_columns(self, features: Features) -> Tensor:
        """Return the piecewise linear encodings, of shape (row_count, scaler_count * bin_count).

        A bin's component rises linearly from -1/2 to 1/2 as the scaled value crosses the bin.
        """
        encodings = (features.scaled_values[:, :, None] - self.bin_centers).clamp_(-0.5, 0.5)
        if len(self.id_token_indices):
            # An unseen id is unrelated to numerically close ids, so it gets the mean encoding.
            is_unseen = features.tokens[:, self.id_token_indices, None] == 0
            mean_encoding = -self.bin_centers / len(self.bin_centers)
            id_encodings = encodings[:, self.id_scaler_indices]
            encodings[:, self.id_scaler_indices] = mean_encoding.where(is_unseen, id_encodings)
        return encodings.flatten(1)

    def forward(self, features: Features) -> Tensor:
        # One matrix product for each kind of input avoids concatenating the inputs, and avoids
        # computing a gradient for the numeric encodings.
        layer = self.input_layer
        column_weights, cross_weights, numeric_weights = layer.weight.split(self.input_counts)
        hidden = torch.addmm(layer.bias, self._encode_numeric_columns(features), numeric_weights)
        if self.cross_embeddings:
            hidden.addmm_(self.cross_embeddings(features).flatten(1), cross_weights)
        hidden.addmm_(self.column_embeddings(features).flatten(1), column_weights)
        return self.hidden_layers(hidden)


@dataclass(frozen=True)
class ScarfArchitecture(Architecture):
    """The architecture of `encoder.preset=scarf`, with a `ScarfMLP`."""

    @property
    def lookup_dimension(self) -> int:
        """The first layer's size, since multiplying a one-hot input looks up one of its rows."""
        return self.options.hidden

    @property
    def optimizer_config(self) -> OptimizerConfig:
        return OptimizerConfig(weight_decay=0, ema_step_count=1)

    @property
    def uses_accuracy_for_stopping(self) -> bool:
        return True

    @property
    def uses_feature_selection(self) -> bool:
        return False

    def fit_base_preprocessor(self, dataset: Dataset) -> Preprocessor:
        train_slice = dataset.get_slice("train")
        min_count = self.options.min_count
        vocabularies = {}
        scalers = {}
        for column in dataset.columns:
            if column.numbers is None:
                vocabularies[column.name] = fit_vocabulary(column.keys[train_slice], min_count)
                continue
            scaler = fit_standard_scaler(column.numbers[train_slice])
            if scaler is not None:
                scalers[column.name] = scaler
        return Preprocessor(vocabularies, scalers)

    def build_body(
        self,
        embedder: Embedder | None,
        preprocessor: Preprocessor,
        row_loss_weight: float,
        rng: torch.Generator,
    ) -> Body:
        embeddings = ColumnEmbeddings(
            embedder, preprocessor, self.lookup_dimension, penalty=0.0, rng=rng
        )
        return ScarfMLP(embeddings, len(preprocessor.scalers), self.options, rng)

    def make_batches(self, row_indices: Tensor, rng: torch.Generator) -> list[Tensor]:
        return make_shuffled_batches(row_indices, SCARF_BATCH_SIZE, rng)


class ScarfMLP(Body):
    """The paper's encoder f. `supervised_layer` is the first layer of its classifier h."""

    def __init__(
        self,
        column_embeddings: ColumnEmbeddings,
        scaler_count: int,
        options: EncoderOptions,
        rng: torch.Generator,
    ) -> None:
        super().__init__()

        def build_layer(input_count: int, output_count: int) -> nn.Module:
            linear = Linear(input_count, output_count, rng, SCARF_INIT_GAIN)
            return nn.Sequential(Dropout(options.dropout, rng), linear, nn.ReLU())

        self.column_embeddings = column_embeddings
        glorot_gain = (6 * scaler_count / (scaler_count + options.hidden)) ** 0.5
        self.input_layer = Linear(scaler_count, options.hidden, rng, glorot_gain)
        self.hidden_layers = nn.Sequential(
            nn.ReLU(),
            build_layer(options.hidden, options.hidden),
            build_layer(options.hidden, options.hidden),
            build_layer(options.hidden, options.width),
        )
        self.supervised_layer = build_layer(options.width, options.width)

    def forward(self, features: Features) -> Tensor:
        numeric_term = self.input_layer(features.scaled_values)
        categorical_term = self.column_embeddings(features).sum(dim=1)
        return self.hidden_layers(numeric_term + categorical_term)
