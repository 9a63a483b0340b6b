"""The base classes of objectives, embedders and architectures, and the input embeddings."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor, nn

from binexp.core.outcomes import Outcome
from binexp.data.dataset import Dataset
from binexp.data.preprocessing import (
    Features,
    Preprocessor,
    get_column_indices,
    has_enough_rare_rows,
)
from binexp.encoders.tables import EmbeddingTables
from binexp.exceptions import InfeasibleConfigError
from binexp.nn.layers import LinearOutput, Objective
from binexp.nn.trainer import OptimizerConfig
from binexp.options import EncoderOptions

# By default, early stopping waits for as many epochs as it takes to train on this many rows.
PATIENCE_ROW_COUNT = 250_000
MIN_PATIENCE_EPOCH_COUNT = 2
MAX_PATIENCE_EPOCH_COUNT = 8


@dataclass(frozen=True, kw_only=True)
class ObjectiveFactory(ABC):
    """Base class of the values of `--objective`. It holds the options and builds the `Objective`.

    A subclass implements `build_objective` and is listed in `OBJECTIVES`. Users set the fields that
    it declares with `option` by `--set NAME.FIELD=VALUE`.

    Attributes
    ----------
    has_linear_logits : bool
        Equal to `has_linear_logits` of the `Objective` that it builds.
    needs_projection : bool
        Whether a linear layer must follow the body.
    reads_class_vectors : bool
        Whether it can use `--class-vectors`.
    """

    has_linear_logits: ClassVar[bool] = False
    needs_projection: ClassVar[bool] = False
    reads_class_vectors: ClassVar[bool] = False

    def check_dimension(self, targets: list[Outcome], dimension: int) -> None:  # noqa: B027
        """Check that the embedding is large enough. The default accepts every dimension.

        Parameters
        ----------
        targets : list of Outcome
            The outcomes that the encoder trains on.
        dimension : int
            The embedding dimension.

        Raises
        ------
        InfeasibleConfigError
            If `dimension` is too small for `targets`.
        """

    @abstractmethod
    def build_objective(
        self,
        targets: list[Outcome],
        train_slice: slice,
        class_vectors: Tensor | None,
        dimension: int,
        rng: torch.Generator,
    ) -> Objective:
        """Build the module that maps an embedding to logits and a loss.

        Parameters
        ----------
        targets : list of Outcome
            The outcomes that the encoder trains on.
        train_slice : slice
            The training rows.
        class_vectors : Tensor of shape (class_count, vector_dimension), or None
            The user's vector for each class of the first target.
        dimension : int
            The embedding dimension.
        rng : torch.Generator
            The source of the initial weights.

        Returns
        -------
        Objective
            The untrained module.
        """


@dataclass(frozen=True, kw_only=True)
class LinearObjectiveFactory(ObjectiveFactory):
    """The default objective: a linear output layer for each target."""

    has_linear_logits = LinearOutput.has_linear_logits

    def build_objective(
        self,
        targets: list[Outcome],
        train_slice: slice,
        class_vectors: Tensor | None,
        dimension: int,
        rng: torch.Generator,
    ) -> Objective:
        return LinearOutput(targets, train_slice, dimension, rng)


@dataclass(frozen=True)
class EmbeddingBudget:
    """The high-cardinality columns whose tables an embedder replaces, and its size limit."""

    preprocessor: Preprocessor
    column_names: list[str]
    table_row_count: int  # Each column may use as many parameters as a table with this many rows.
    dimension: int  # The length of each value's vector.
    penalty: float  # See `EmbeddingTables`.

    @property
    def parameter_count(self) -> int:
        """The maximum number of parameters for each column."""
        return self.table_row_count * self.dimension

    @property
    def max_token_count(self) -> int:
        """The number of tokens of the column with the largest vocabulary."""
        return max(self.preprocessor.token_counts[name] for name in self.column_names)

    @property
    def token_indices(self) -> Tensor:
        """The columns' indices in `Features.tokens`."""
        return get_column_indices(self.column_names, self.preprocessor.vocabularies)

    @property
    def id_indices(self) -> Tensor:
        """The columns' indices in `Features.ids`."""
        return get_column_indices(self.column_names, self.preprocessor.hashed_columns)

    def build_tables(
        self, row_count: int, rng: torch.Generator, dimension: int | None = None
    ) -> EmbeddingTables:
        """Build a table of `row_count` rows for each column, by default of `self.dimension`."""
        row_counts = [row_count] * len(self.column_names)
        return EmbeddingTables(row_counts, dimension or self.dimension, self.penalty, rng)


@dataclass(frozen=True, kw_only=True)
class Embedder(ABC):
    """Base class of the methods that embed high-cardinality columns within a parameter budget.

    A subclass implements `build_module` and is listed in `EMBEDDERS`. Users set the fields that it
    declares with `option` by `--set NAME.FIELD=VALUE`.

    Parameters
    ----------
    budget : float
        The maximum number of embedding parameters, as a fraction of those of full tables.

    Attributes
    ----------
    has_wide_ids : bool
        Whether `Features.ids` must be int64, so that distinct values do not share an id.
    """

    has_wide_ids: ClassVar[bool] = False

    budget: float

    def allocate_budget(
        self, preprocessor: Preprocessor, dimension: int, penalty: float
    ) -> EmbeddingBudget:
        """Select the columns to embed compactly, and divide the budget among them.

        In increasing order of size, a column keeps its full table if that fits in an equal fraction
        of the remaining budget. The other columns, at least one, divide the remainder equally.

        Parameters
        ----------
        preprocessor : Preprocessor
            Gives the token count of each column.
        dimension : int
            The length of each value's vector.
        penalty : float
            The coefficient of the L2 penalty on the tables.

        Returns
        -------
        EmbeddingBudget
            The selected columns and the size limit of each.

        Raises
        ------
        InfeasibleConfigError
            If no column has a table, or the limit is below `compute_min_table_row_count`.
        """
        token_counts = preprocessor.token_counts
        if not token_counts:
            raise InfeasibleConfigError("no column has an embedding table to replace")
        remaining_row_count = int(self.budget * sum(token_counts.values()))
        candidates = sorted(token_counts, key=token_counts.__getitem__)
        while len(candidates) > 1:
            min_token_count = token_counts[candidates[0]]
            if min_token_count * len(candidates) > remaining_row_count:
                break
            remaining_row_count -= min_token_count
            candidates.pop(0)
        budget = EmbeddingBudget(
            preprocessor=preprocessor,
            column_names=[name for name in token_counts if name in candidates],
            table_row_count=remaining_row_count // len(candidates),
            dimension=dimension,
            penalty=penalty,
        )
        min_row_count = self.compute_min_table_row_count(budget)
        if budget.table_row_count < min_row_count:
            raise InfeasibleConfigError(
                f"{self.min_module_description} needs {min_row_count * dimension:,} parameters for "
                f"column {candidates[-1]!r}, but the budget allows {budget.parameter_count:,}; "
                "pass a larger --budget"
            )
        return budget

    @property
    def min_module_description(self) -> str:
        """For error messages: the module that `compute_min_table_row_count` measures."""
        return "the smallest table"

    def find_columns_with_side_features(self, preprocessor: Preprocessor) -> list[str]:
        """Find the columns whose unseen values are embedded from other columns.

        Parameters
        ----------
        preprocessor : Preprocessor
            Its `hashed_columns` are the candidates.

        Returns
        -------
        list of str
            The names of the columns, which need no fallback vector. The default is none.
        """
        return []

    def compute_min_table_row_count(self, budget: EmbeddingBudget) -> int:
        """Compute the size of the smallest module that the method can build for one column.

        Parameters
        ----------
        budget : EmbeddingBudget
            The columns to embed. Its `table_row_count` does not affect the result.

        Returns
        -------
        int
            The size in table rows of `budget.dimension` parameters.
        """
        return 2

    @abstractmethod
    def build_module(self, budget: EmbeddingBudget, rng: torch.Generator) -> nn.Module:
        """Build the module that embeds `budget.column_names`.

        Parameters
        ----------
        budget : EmbeddingBudget
            The result of `allocate_budget`.
        rng : torch.Generator
            The source of the hash functions and the initial weights.

        Returns
        -------
        nn.Module
            Maps `Features` to shape (row_count, len(budget.column_names), budget.dimension), with
            at most `budget.parameter_count` parameters for each column.
        """


class ColumnEmbeddings(nn.Module):
    """Embed every column that has a vocabulary.

    `embedder`, if any, embeds the high-cardinality columns, and the others have full tables. In the
    output, the columns with full tables come first.
    """

    full_table_indices: Tensor  # into the columns of `Features.tokens`

    def __init__(
        self,
        embedder: Embedder | None,
        preprocessor: Preprocessor,
        dimension: int,
        penalty: float,
        rng: torch.Generator,
    ) -> None:
        super().__init__()
        budget = embedder.allocate_budget(preprocessor, dimension, penalty) if embedder else None
        compact_names = budget.column_names if budget else []
        token_counts = preprocessor.token_counts
        full_table_names = [name for name in token_counts if name not in compact_names]
        row_counts = [token_counts[name] for name in full_table_names]
        full_table_indices = get_column_indices(full_table_names, preprocessor.vocabularies)
        self.register_buffer("full_table_indices", full_table_indices)
        self.full_tables = EmbeddingTables(row_counts, dimension, penalty, rng)
        self.compact_embedding = None
        if embedder and budget:
            self.compact_embedding = embedder.build_module(budget, rng)
        self.fallbacks = None
        if preprocessor.fallback_columns:
            output_names = full_table_names + compact_names
            self.fallbacks = FallbackVectors(preprocessor, output_names, dimension)

    def forward(self, features: Features) -> Tensor:
        """Return vectors of shape (row_count, column_count, dimension)."""
        if self.compact_embedding is None:
            vectors = self.full_tables(features.tokens)
        else:
            tokens = features.tokens.index_select(1, self.full_table_indices)
            vectors = torch.cat([self.full_tables(tokens), self.compact_embedding(features)], dim=1)
        return self.fallbacks(vectors, features.tokens) if self.fallbacks else vectors


class FallbackVectors(nn.Module):
    """Replace the vector of token 0 (rare or unseen) in each of `Preprocessor.fallback_columns`.

    The module is the identity until `fit_fallbacks` has run.
    """

    vectors: Tensor  # (fallback_column_count, dimension)
    is_fitted: Tensor
    token_indices: Tensor  # into the columns of `Features.tokens`
    output_indices: Tensor  # into the output columns of `ColumnEmbeddings`

    def __init__(self, preprocessor: Preprocessor, output_names: list[str], dimension: int) -> None:
        super().__init__()
        names = preprocessor.fallback_columns
        self.register_buffer("vectors", torch.zeros(len(names), dimension))
        self.register_buffer("is_fitted", torch.tensor(False))
        self.register_buffer("token_indices", get_column_indices(names, preprocessor.vocabularies))
        self.register_buffer("output_indices", get_column_indices(names, output_names))

    def forward(self, vectors: Tensor, tokens: Tensor) -> Tensor:
        if not self.is_fitted:
            return vectors
        is_unseen = tokens.index_select(1, self.token_indices) == 0
        row_indices, fallback_indices = is_unseen.nonzero(as_tuple=True)
        if not len(row_indices):
            return vectors
        replacements = self.vectors.index_select(0, fallback_indices)
        return vectors.index_put((row_indices, self.output_indices[fallback_indices]), replacements)


class Body(nn.Module):
    """Base class of an encoder's layers, up to the optional projection and the objective.

    `forward` maps `Features` to shape (row_count, options.width). Pretraining trains exactly the
    layers that it applies.

    Attributes
    ----------
    column_embeddings : ColumnEmbeddings
        The embeddings of the columns that have a vocabulary.
    supervised_layer : nn.Module
        `EncoderNetwork` applies it to the result of `forward`, so only supervised training trains
        it. It preserves the shape.
    """

    column_embeddings: ColumnEmbeddings
    supervised_layer: nn.Module


@dataclass(frozen=True)
class Architecture(ABC):
    """Base class of the values of `encoder.preset`: preprocessing, layers and training settings.

    Parameters
    ----------
    options : EncoderOptions
        The user's `encoder.*` options.
    """

    options: EncoderOptions

    @property
    @abstractmethod
    def lookup_dimension(self) -> int:
        """The length of each vector of `ColumnEmbeddings`."""

    @property
    def optimizer_config(self) -> OptimizerConfig:
        """The optimizer settings for training and pretraining."""
        return OptimizerConfig(weight_decay=0.05)

    @property
    def uses_accuracy_for_stopping(self) -> bool:
        """Whether early stopping monitors the validation accuracy instead of the BSS."""
        return False

    @property
    def uses_feature_selection(self) -> bool:
        """Whether the preprocessor depends on the labels."""
        return True

    def choose_patience(self, row_count: int) -> int:
        """Choose the number of epochs without an improvement after which training stops.

        Parameters
        ----------
        row_count : int
            The number of labeled training rows.

        Returns
        -------
        int
            `options.patience` if it is set. The default is larger for small datasets, whose
            validation scores are noisy and whose epochs are short.
        """
        epoch_count = round(PATIENCE_ROW_COUNT / row_count)
        default = min(max(epoch_count, MIN_PATIENCE_EPOCH_COUNT), MAX_PATIENCE_EPOCH_COUNT)
        return self.options.patience or default

    def fit_preprocessor(self, dataset: Dataset, embedder: Embedder | None) -> Preprocessor:
        """Fit the base preprocessor, then add the hashed columns and the fallback columns.

        Parameters
        ----------
        dataset : Dataset
            Only its training rows are used.
        embedder : Embedder or None
            The compact embedder, or None for full tables.

        Returns
        -------
        Preprocessor
            Converts the dataset's columns to the input of the body.
        """
        preprocessor = self.fit_base_preprocessor(dataset)
        train_slice = dataset.get_slice("train")
        train_keys = {column.name: column.keys[train_slice] for column in dataset.columns}
        columns_with_side_features = []
        if embedder:
            preprocessor = replace(
                preprocessor, hashed_columns=list(train_keys), has_wide_ids=embedder.has_wide_ids
            )
            columns_with_side_features = embedder.find_columns_with_side_features(preprocessor)
        fallback_columns = [
            name
            for name, vocabulary in preprocessor.vocabularies.items()
            if name not in columns_with_side_features
            and not has_enough_rare_rows(train_keys[name], vocabulary)
        ]
        return replace(preprocessor, fallback_columns=fallback_columns)

    @abstractmethod
    def fit_base_preprocessor(self, dataset: Dataset) -> Preprocessor:
        """Fit the preprocessing that does not depend on the embedder.

        Parameters
        ----------
        dataset : Dataset
            Only its training rows may be used.

        Returns
        -------
        Preprocessor
            The vocabularies, the scalers and any feature crosses.
        """

    @abstractmethod
    def build_body(
        self,
        embedder: Embedder | None,
        preprocessor: Preprocessor,
        row_loss_weight: float,
        rng: torch.Generator,
    ) -> Body:
        """Build the layers.

        Parameters
        ----------
        embedder : Embedder or None
            The compact embedder, or None for full tables.
        preprocessor : Preprocessor
            The result of `fit_preprocessor`.
        row_loss_weight : float
            The weight of a typical training row in the mean loss of an epoch. It scales penalties.
        rng : torch.Generator
            The source of the initial weights and the dropout masks.

        Returns
        -------
        Body
            The untrained layers.
        """

    @abstractmethod
    def make_batches(self, row_indices: Tensor, rng: torch.Generator) -> list[Tensor]:
        """Make the batches of one epoch.

        Parameters
        ----------
        row_indices : Tensor of shape (row_count,)
            The rows to train on.
        rng : torch.Generator
            The source of the shuffle.

        Returns
        -------
        list of Tensor
            The row indices of each batch.
        """
