"""The model in a bundle: inference, assembly from a run's artifacts, and pruning."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import pad

from binexp.binarizers.base import FittedBinarizer
from binexp.bundle.drift import ColumnProfile, compute_norm_column, profile_column
from binexp.codes.matmul import WORD_BITS
from binexp.codes.packed import Codes, DenseOperator
from binexp.codes.simd import round_up
from binexp.core.outcomes import Outcome
from binexp.core.outliers import Imputer
from binexp.core.serialization import Artifact
from binexp.data.dataset import Dataset, FeatureColumn
from binexp.data.times import CYCLE_PREFIX, get_source_name
from binexp.encoders.config import make_encoder_config
from binexp.encoders.embedding import Embedding, FittedEncoder
from binexp.encoders.model import EncoderNetwork
from binexp.exceptions import InputError
from binexp.fields import get_option_specs
from binexp.heads.base import BaselinePredictions, Head
from binexp.heads.training import fit_heads
from binexp.options import HeadOptions, ReadOptions

INFERENCE_CHUNK_ROW_COUNT = 4_096

# The feature columns of a model with an encoder, or else vectors of shape (row_count, dimension).
Batch = list[FeatureColumn] | Tensor


@dataclass(frozen=True, eq=False)
class InputSchema(Artifact):
    """How the training data was parsed, so that new rows are parsed in the same way.

    Parameters
    ----------
    kinds
        The kind of each feature that the encoder reads, by feature name.
    vector_dimension
        The dimension of the input vectors, or None if the input is a table of features.
    embedding_columns
        The table columns that held the input vectors, if any.
    read_options
        The values of `ReadOptions` in training.
    column_formats
        The date formats, decimal mark and other formats that were inferred in training.
    profiles
        The statistics for the drift check, by feature name. Format 1 has none.
    normalizes_units
        The argument of that name for `TypedTable`. False in format 1.
    """

    kinds: dict[str, str]
    vector_dimension: int | None
    embedding_columns: list[str]
    read_options: dict[str, Any]
    column_formats: dict[str, str]
    profiles: dict[str, ColumnProfile] = field(default_factory=dict)
    normalizes_units: bool = False

    @property
    def input_kinds(self) -> dict[str, str]:
        """The kind of each input column from which the features are computed."""
        return {
            get_source_name(name, kind): "time" if kind.startswith(CYCLE_PREFIX) else kind
            for name, kind in self.kinds.items()
        }


@dataclass(frozen=True, eq=False)
class BundleModel(Artifact):
    """The fitted pipeline of a run: encoder, binarizer and heads.

    Parameters
    ----------
    input_schema
        How to parse new rows.
    options
        The run's options, without those of the data.
    encoder
        None if the input vectors are the embedding.
    binarizer_model
        None for a baseline.
    outcomes
        The outcomes, each with one placeholder row instead of its labels.
    heads
        The head of each outcome, by name. A baseline has none for the outcomes that its encoder
        predicts.
    embedding_mean
        If not None, it is subtracted from the embedding before a baseline's heads read it. Only
        older bundles have one.
    imputer
        Replaces outlier vectors before prediction. `encode_batch` does not apply it.
    """

    input_schema: InputSchema
    options: dict[str, Any]
    encoder: FittedEncoder | None
    binarizer_model: FittedBinarizer | None
    outcomes: list[Outcome]
    heads: dict[str, Head]
    embedding_mean: Tensor | None
    imputer: Imputer | None = None

    @property
    def vocabulary_indexes(self) -> dict[str, pd.Index]:
        """The keys in the encoder's vocabulary, by column name."""
        return self.encoder.preprocessor.vocabulary_indexes if self.encoder else {}

    @cached_property
    def _network(self) -> EncoderNetwork:
        assert self.encoder is not None
        encoder_config = make_encoder_config(self.options)
        targets = [outcome for outcome in self.outcomes if outcome.role == "target"]
        network = EncoderNetwork(
            encoder_config, self.encoder.preprocessor, targets, slice(1), torch.Generator()
        )
        network.load_state_dict(self.encoder.weights)
        return network.eval().requires_grad_(False)

    def embed_batch(self, batch: Batch) -> Tensor:
        """Return the embedding of `batch`, of shape (row_count, dimension)."""
        return torch.cat(list(self._iterate_embedding_chunks(batch)))

    def encode_batch(self, batch: Batch) -> Codes:
        """Return the code of each row of `batch`."""
        assert self.binarizer_model is not None
        row_count = len(batch) if isinstance(batch, Tensor) else len(batch[0].keys)
        chunks = self._iterate_embedding_chunks(batch)
        return Codes.concatenate(map(self.binarizer_model.encode, chunks), row_count)

    def predict_batch(self, batch: Batch) -> dict[str, Tensor]:
        """Return the predictions, of shape (row_count, output_count), by outcome name."""
        chunk_logits = [
            self._compute_logits(vectors) for vectors in self._iterate_embedding_chunks(batch)
        ]
        predictions = {}
        for outcome in self.outcomes:
            logits = torch.cat([chunk[outcome.name] for chunk in chunk_logits])
            predictions[outcome.name] = outcome.inverse_link(logits)
        return predictions

    def make_sample_code(self) -> Codes:
        """Return the code of a zero vector, which has the layout of all of this model's codes."""
        assert self.binarizer_model is not None
        if self.encoder:
            dimension = make_encoder_config(self.options).dimension
        else:
            dimension = self.input_schema.vector_dimension or 0
        return self.binarizer_model.encode(torch.zeros(1, dimension))

    def _iterate_embedding_chunks(self, batch: Batch) -> Iterator[Tensor]:
        if isinstance(batch, Tensor):
            return iter(batch.split(INFERENCE_CHUNK_ROW_COUNT))
        assert self.encoder is not None
        return self._network.embed_chunks(self.encoder.preprocessor.transform(batch))

    def _compute_logits(self, vectors: Tensor) -> dict[str, Tensor]:
        """Return the logits of the embedding `vectors`, by outcome name."""
        if self.imputer:
            vectors = self.imputer.impute(vectors)
        logits = {}
        if self.binarizer_model:
            operator = self.binarizer_model.encode(vectors).to_operator()
        else:
            operator = DenseOperator(
                vectors if self.embedding_mean is None else vectors - self.embedding_mean
            )
            if self.encoder:
                for target, target_logits in self._network.objective(vectors):
                    logits[target.name] = target_logits
        for name, head in self.heads.items():
            logits[name] = head.compute_logits(operator)
        return logits


def assemble_model(
    options: dict[str, Any],
    head_options: HeadOptions | None,
    dataset: Dataset,
    embedding: Embedding,
    baseline: BaselinePredictions,
    binarizer_model: FittedBinarizer | None = None,
    codes: Codes | None = None,
) -> BundleModel:
    """Build the model of a run from its artifacts. A baseline has no `binarizer_model` or `codes`.

    The heads of a code are trained again, because a sweep stores only their scores.
    """
    fits = {} if binarizer_model else baseline.fits
    if head_options and codes:
        outcome_fits = fit_heads([head_options], options["seed"], dataset, codes, baseline)
        fits = {outcome.name: fit for outcome, (fit,) in outcome_fits}
    return BundleModel(
        input_schema=_make_input_schema(dataset, embedding),
        options=options,
        encoder=embedding.encoder,
        binarizer_model=binarizer_model,
        outcomes=[_strip_labels(outcome) for outcome in dataset.outcomes],
        heads={name: fit.head for name, fit in fits.items() if fit.head},
        embedding_mean=None,
        imputer=embedding.imputer,
    )


def _strip_labels(outcome: Outcome) -> Outcome:
    return replace(outcome, values=outcome.values.new_zeros(1), weights=outcome.weights.new_ones(1))


def _make_input_schema(dataset: Dataset, embedding: Embedding) -> InputSchema:
    if embedding.encoder:
        preprocessor = embedding.encoder.preprocessor
        # A batch needs at least one column to define its row count.
        used_names = preprocessor.column_names or {dataset.columns[0].name}
        columns = [column for column in dataset.columns if column.name in used_names]
        kinds = {column.name: column.kind for column in columns}
        vector_dimension = len(dataset.columns) if dataset.options.get("as_features") else None
        vocabularies = preprocessor.vocabularies
    else:
        columns = [compute_norm_column(embedding.vectors.numpy())]
        kinds = {}
        vector_dimension = embedding.vectors.shape[1]
        vocabularies = {}
    read_options = {
        name: dataset.options[name]
        for name in get_option_specs(ReadOptions)
        if name in dataset.options
    }
    profiles = {
        column.name: profile_column(column, vocabularies.get(column.name), dataset)
        for column in columns
    }
    return InputSchema(
        kinds=kinds,
        vector_dimension=vector_dimension,
        embedding_columns=dataset.embedding_columns,
        read_options=read_options,
        column_formats=dataset.column_formats,
        profiles=profiles,
        normalizes_units=True,
    )


def prune_model(model: BundleModel) -> BundleModel:
    """Return `model` without the bits, or quantizer subspaces, whose head weights are all zero.

    Side values are dropped too, since no head reads them. Predictions do not change.
    """
    if model.binarizer_model is None or not model.heads:
        raise InputError(
            "--prune removes the bits that no head reads, so it requires a run with a binary code "
            "and a target"
        )
    sample_code = model.make_sample_code()
    if sample_code.is_float:  # Heads are trained on whitened floats, so they read every coordinate.
        return model

    # A symbol is the unit of pruning: one bit, or the centroid id of one subspace.
    symbol_bit_count = sample_code.cell_bits
    symbol_count = sample_code.bit_count // symbol_bit_count
    symbol_input_count = 1 if symbol_bit_count == 1 else 1 << symbol_bit_count
    weights = torch.cat([head.weights[0] for head in model.heads.values()], dim=1)
    symbol_weights = weights[: symbol_count * symbol_input_count].reshape(symbol_count, -1)
    used_symbols = symbol_weights.any(dim=1).nonzero()[:, 0]
    if not len(used_symbols):  # A code cannot be empty.
        used_symbols = torch.zeros(1, dtype=torch.int64)
    if len(used_symbols) == symbol_count and sample_code.side_values is None:
        return model

    bit_indices = _expand_indices(used_symbols, symbol_bit_count)
    input_indices = _expand_indices(used_symbols, symbol_input_count)
    padding_count = 0
    if symbol_bit_count == 1:  # The operator of packed bits has a multiple of `WORD_BITS` columns.
        padding_count = round_up(len(input_indices), WORD_BITS) - len(input_indices)

    def prune_head(head: Head) -> Head:
        input_weights = pad(head.weights[0][input_indices], (0, 0, 0, padding_count))
        return replace(head, weights=[input_weights, *head.weights[1:]])

    return replace(
        model,
        binarizer_model=model.binarizer_model.select_bits(bit_indices, input_indices),
        heads={name: prune_head(head) for name, head in model.heads.items()},
    )


def _expand_indices(group_indices: Tensor, group_size: int) -> Tensor:
    """Return the indices of the elements of the contiguous groups at `group_indices`."""
    return (group_size * group_indices[:, None] + torch.arange(group_size)).flatten()
