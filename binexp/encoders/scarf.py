"""SCARF: contrastive pretraining that matches each row with its corrupted copy.

Bahri et al., 2022.
"""

import math
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from binexp.core.device import to_cpu, to_device, use_current_device
from binexp.core.serialization import Artifact
from binexp.data.dataset import Dataset
from binexp.data.preprocessing import Features, Preprocessor, get_column_indices
from binexp.encoders.base import Architecture, Body, Embedder
from binexp.exceptions import InputError
from binexp.fields import option
from binexp.nn.layers import Linear, make_generator
from binexp.nn.trainer import EarlyStopping, make_shuffled_batches, train_modules
from binexp.utils.arithmetic import ceil_div

MAX_CONTRAST_GROUP_SIZE = 128  # The paper's batch size.
MAX_EPOCH_ROW_COUNT = 65_536  # Resampled for each epoch, which bounds the time of an epoch.
MAX_VALIDATION_ROW_COUNT = 5_000
VALIDATION_PASS_COUNT = 10
PROJECTION_INIT_GAIN = 3**0.5  # Glorot initialization of a square layer.


class FeatureCorruptor:
    """Replace `corrupted_count` random columns of each row with values of random training rows."""

    def __init__(
        self,
        corrupted_count: int,
        dataset: Dataset,
        preprocessor: Preprocessor,
        features: Features,
        rng: torch.Generator,
    ) -> None:
        self.corrupted_count = corrupted_count
        self.features = features
        self.rng = rng
        self.column_count = len(dataset.columns)
        self.train_row_count = dataset.count_rows("train")
        # For each of `Features.tensors`, the dataset column of each of its columns. A column's
        # token, scaled value and id must all come from the same row.
        column_names = [column.name for column in dataset.columns]
        self.column_indices = [
            get_column_indices(preprocessor.vocabularies, column_names),
            get_column_indices(preprocessor.scalers, column_names),
            get_column_indices(preprocessor.hashed_columns, column_names),
        ]

    def sample_source_rows(self, row_indices: Tensor) -> Tensor:
        """Return the row index that supplies each value, of shape (row_count, column_count)."""
        priorities = torch.rand(len(row_indices), self.column_count, generator=self.rng)
        corrupted_columns = priorities.topk(self.corrupted_count, sorted=False).indices
        random_indices = torch.randint(
            self.train_row_count, corrupted_columns.shape, generator=self.rng
        )
        source_indices = row_indices[:, None].repeat(1, self.column_count)
        return source_indices.scatter_(1, corrupted_columns, random_indices)

    def corrupt_rows(self, row_indices: Tensor) -> Features:
        """Return a corrupted copy of the features of `row_indices`."""
        source_indices = self.sample_source_rows(row_indices)
        tensors = [
            tensor.gather(0, source_indices[:, indices])
            for tensor, indices in zip(self.features.tensors, self.column_indices, strict=True)
        ]
        return Features(*tensors)


def compute_info_nce_loss(clean: Tensor, corrupted: Tensor, temperature: float) -> Tensor:
    """Return the InfoNCE loss of matching each row of `clean` with the same row of `corrupted`.

    The loss is 0 if all rows are equal, and negative if matching rows are the most similar. Rows
    are compared only within equal groups of at most `MAX_CONTRAST_GROUP_SIZE`, because all pairs of
    a large batch would cost more than the network. Rows after the last full group are ignored.
    """
    group_count = ceil_div(len(clean), MAX_CONTRAST_GROUP_SIZE)
    group_size = len(clean) // group_count

    def normalize_and_group(outputs: Tensor) -> Tensor:
        unit_vectors = normalize(outputs[: group_count * group_size])
        return unit_vectors.unflatten(0, (group_count, group_size))

    cosines = (normalize_and_group(clean) @ normalize_and_group(corrupted).mT).flatten(0, 1)
    positive_indices = torch.arange(group_size).repeat(group_count)
    return cross_entropy(cosines / temperature, positive_indices) - math.log(group_size)


@dataclass(frozen=True, kw_only=True)
class Scarf:
    """The options and the training procedure of `--pretrain scarf`."""

    corruption: float = option(
        0.6, "Fraction of each row's columns replaced with random training values.", low=0, high=1
    )
    temperature: float = option(1.0, "Softmax temperature of the contrastive loss.", low=1e-3)
    epochs: int = option(30, "Maximum number of pretraining epochs.", low=1, high=100_000)
    patience: int = option(
        3, "Stop after this many epochs without a lower validation loss.", low=1, high=100_000
    )

    def count_corrupted_columns(self, column_count: int) -> int:
        """Return the number of columns to corrupt. Raise `InputError` if it is none or all."""
        corrupted_count = math.floor(round(self.corruption * column_count, 6))
        if not 0 < corrupted_count < column_count:
            raise InputError(
                f"scarf.corruption={self.corruption:g} corrupts {corrupted_count} of "
                f"{column_count} columns; scarf must corrupt at least one and keep at least one"
            )
        return corrupted_count

    def train_body(
        self,
        architecture: Architecture,
        body: Body,
        corruptor: FeatureCorruptor,
        dataset: Dataset,
        rng: torch.Generator,
    ) -> int:
        """Train `body` in place on the training rows, labeled or not, and return the best epoch."""
        features = corruptor.features
        dimension = architecture.options.width
        # The layers after `body` are the projection head, which is discarded after pretraining.
        model = nn.Sequential(
            body,
            Linear(dimension, dimension, rng, PROJECTION_INIT_GAIN),
            nn.ReLU(),
            Linear(dimension, dimension, rng, PROJECTION_INIT_GAIN),
        )
        train_row_count = dataset.count_rows("train")

        def make_batches() -> list[Tensor]:
            if train_row_count <= MAX_EPOCH_ROW_COUNT:
                row_indices = torch.arange(train_row_count)
            else:
                row_indices = torch.randperm(train_row_count, generator=rng)[:MAX_EPOCH_ROW_COUNT]
            return architecture.make_batches(row_indices, rng)

        def compute_loss(row_indices: Tensor) -> Tensor:
            # Adding `Features` concatenates their rows.
            outputs = model(features[row_indices] + corruptor.corrupt_rows(row_indices))
            clean, corrupted = outputs.chunk(2)
            return compute_info_nce_loss(clean, corrupted, self.temperature)

        permutation = torch.randperm(dataset.count_rows("val"), generator=rng)
        val_indices = dataset.get_slice("val").start + permutation[:MAX_VALIDATION_ROW_COUNT]
        # The corruptions and groups are sampled once, so that the scores of epochs are comparable.
        # Each pass is grouped separately, so that no group contains a row twice.
        validation_passes = []
        for _ in range(VALIDATION_PASS_COUNT):
            corrupted_features = corruptor.corrupt_rows(val_indices)
            positions = torch.arange(len(val_indices))
            groups = make_shuffled_batches(positions, MAX_CONTRAST_GROUP_SIZE, rng)
            validation_passes.append((corrupted_features, groups))

        def compute_validation_score() -> float:
            clean = model(features[val_indices])
            losses = []
            for corrupted_features, groups in validation_passes:
                corrupted = model(corrupted_features)
                losses += [
                    compute_info_nce_loss(clean[group], corrupted[group], self.temperature)
                    for group in groups
                ]
            return -fmean(map(float, losses))

        early_stopping = EarlyStopping(self.epochs, self.patience)
        train_modules(
            learning_rates={model: architecture.options.rate},
            make_batches=make_batches,
            compute_loss=compute_loss,
            compute_validation_score=compute_validation_score,
            early_stopping=early_stopping,
            optimizer_config=architecture.optimizer_config,
        )
        return early_stopping.best_epoch


@dataclass(frozen=True, eq=False)
class PretrainingResult(Artifact):
    """The initial weights of an encoder's body."""

    weights: dict[str, Tensor]  # The `state_dict` of a `Body`.
    best_epoch: int


def pretrain_encoder(
    scarf: Scarf, architecture: Architecture, embedder: Embedder | None, seed: int, dataset: Dataset
) -> PretrainingResult:
    """Pretrain a body. The loss uses no labels, so every objective can share the result."""
    preprocessor = architecture.fit_preprocessor(dataset, embedder)
    corrupted_count = scarf.count_corrupted_columns(len(dataset.columns))
    with use_current_device():
        rng = make_generator("pretraining", seed)
        features = to_device(preprocessor.transform(dataset.columns))
        row_loss_weight = 1 / dataset.count_rows("train")
        body = architecture.build_body(embedder, preprocessor, row_loss_weight, rng)
        corruptor = FeatureCorruptor(corrupted_count, dataset, preprocessor, features, rng)
        best_epoch = scarf.train_body(architecture, body, corruptor, dataset, rng)
    return to_cpu(PretrainingResult(body.state_dict(), best_epoch))
