"""The binarizer interface: `Binarizer.fit` takes `Inputs` and returns a `FittedBinarizer`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from binexp.codes.packed import Codes
from binexp.core.device import to_cpu, to_device
from binexp.core.outcomes import Outcome
from binexp.core.serialization import Artifact
from binexp.exceptions import InputError, UnsupportedBitCountError
from binexp.fields import option
from binexp.neighbors.hamming import find_nearest_codes
from binexp.neighbors.topk import DistanceFunction, TiledScan
from binexp.options import CodeOptions

# The values of `FittedBinarizer.distance`. Bundles store them, so they must not change.
HAMMING = "hamming"  # The query is encoded too.
FLOAT_QUERY = "float query"  # Asymmetric distance: the query is not quantized.
EUCLIDEAN = "euclidean"  # Neither the query nor the database is quantized.

# Maps query vectors, (query_count, dimension), to database row indices, (query_count, k).
NeighborSearch = Callable[[Tensor], np.ndarray]


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """The data that a binarizer is fitted on. It contains no holdout row, test row or probe.

    Attributes
    ----------
    train : Tensor of shape (train_row_count, dimension)
        The training vectors. They are shuffled, so any prefix is a uniform sample.
    val : Tensor of shape (val_row_count, dimension)
        The validation vectors.
    targets : list[Outcome]
        The labels of the training rows, followed by those of the validation rows. The list is
        empty for unlabeled data.
    logits : dict[str, Tensor]
        The baseline's logits by target name, each of shape
        (train_row_count + val_row_count, output_count) and in the row order of `targets`.
    """

    train: Tensor
    val: Tensor
    targets: list[Outcome]
    logits: dict[str, Tensor]


@dataclass(frozen=True, eq=False)
class FittedBinarizer(Artifact, ABC):
    """An immutable model that encodes vectors and searches their codes.

    A subclass is a frozen dataclass of tensors that implements `encode` and `compute_scores`. To
    be exported in a bundle, it also needs an entry in `binexp.bundle.schema`.

    An *indicator* is a binary feature of a code, as a head reads it: one for each bit, or, if the
    code consists of `cell_bits`-bit indices, one for each value of each index (one-hot).
    """

    @property
    def distance(self) -> str:
        """The distance that `make_search` ranks by: `HAMMING`, `FLOAT_QUERY` or `EUCLIDEAN`."""
        return HAMMING

    @abstractmethod
    def encode(self, x: Tensor) -> Codes:
        """Encode each row of `x`, independently of the other rows.

        Parameters
        ----------
        x : Tensor of shape (row_count, dimension)
            Float32 vectors on the CPU.

        Returns
        -------
        Codes
            One packed code for each row.
        """

    @abstractmethod
    def compute_scores(self, x: Tensor) -> Tensor:
        """Compute the real-valued score of each indicator, before quantization.

        Parameters
        ----------
        x : Tensor of shape (row_count, dimension)
            Float32 vectors.

        Returns
        -------
        Tensor of shape (row_count, indicator_count)
            Element (i, j) is the amount by which setting indicator j reduces the distance from
            `x[i]` to a code.
        """

    def prepare_float_queries(self, x: Tensor) -> Tensor:
        """Convert unquantized queries to the argument of a `DistanceFunction`.

        Parameters
        ----------
        x : Tensor of shape (query_count, dimension)
            The query vectors.

        Returns
        -------
        Tensor of shape (indicator_count, query_count)
            The query weights: the negated scores, with one column for each query.
        """
        return self.compute_scores(x).neg().T.contiguous()

    def make_distance_function(self, database: Codes) -> DistanceFunction:
        """Build the function that computes float-query distances to `database`.

        Parameters
        ----------
        database : Codes
            Codes from this model's `encode`.

        Returns
        -------
        DistanceFunction
            Maps the result of `prepare_float_queries` to distances of shape
            (database_row_count, query_count), up to an additive constant for each query.
        """
        operator = database.to_operator()

        def compute_distances(query_weights: Tensor) -> Tensor:
            padding = operator.column_count - len(query_weights)
            if padding:
                query_weights = torch.nn.functional.pad(query_weights, (0, 0, 0, padding))
            return to_cpu(operator.matmat(to_device(query_weights)))

        return compute_distances

    def make_float_scan(self, database: Codes) -> TiledScan:
        """Build an exhaustive scan of `database` for unquantized queries.

        Parameters
        ----------
        database : Codes
            Codes from this model's `encode`.

        Returns
        -------
        TiledScan
            Computes the distances one tile of database rows at a time.
        """
        return TiledScan(
            self.prepare_float_queries,
            lambda row_slice: self.make_distance_function(database[row_slice]),
            len(database.packed),
        )

    def make_search(self, database: Codes, k: int) -> NeighborSearch:
        """Build a k-nearest-neighbor search of `database` by `distance`.

        Parameters
        ----------
        database : Codes
            Codes from this model's `encode`.
        k : int
            The number of neighbors for each query.

        Returns
        -------
        NeighborSearch
            Maps query vectors to database row indices of shape (query_count, k), nearest first.

        Raises
        ------
        InputError
            If the model is pruned and `distance` is not `HAMMING`.
        """
        if self.distance == HAMMING:
            return lambda x: find_nearest_codes(self.encode(x).packed, database.packed, k).indices
        scan = self.make_float_scan(database)
        return lambda x: scan.find_nearest_rows(x, k)

    def to_faiss(self, database: Codes) -> Any:
        """Build a faiss index that holds `database` and ranks it by `distance`.

        Parameters
        ----------
        database : Codes
            Codes from this model's `encode`.

        Returns
        -------
        faiss.IndexBinary or faiss.Index
            A binary index, queried with packed codes, if `distance` is `HAMMING`. Otherwise, an
            index that is queried with float vectors.

        Raises
        ------
        InputError
            If faiss has no index for this model's distance.
        """
        import faiss  # optional dependency

        if self.distance != HAMMING:
            raise InputError(
                "faiss has no index for this method's float-query distance; "
                "call the bundle's `search` method instead"
            )
        index = faiss.IndexBinaryFlat(8 * database.packed.shape[1])
        index.add(database.packed)
        return index

    def select_bits(self, bit_indices: Tensor, indicator_indices: Tensor) -> "FittedBinarizer":
        """Return a model whose codes have only the bits at `bit_indices`.

        Parameters
        ----------
        bit_indices : Tensor of shape (selected_bit_count,)
            The indices of the bits to keep.
        indicator_indices : Tensor of shape (selected_indicator_count,)
            The indices of the indicators that those bits determine.

        Returns
        -------
        FittedBinarizer
            The pruned model.
        """
        return PrunedModel(self, bit_indices, indicator_indices)


@dataclass(frozen=True, eq=False)
class PrunedModel(FittedBinarizer):
    """A model that encodes with `base_model`, then selects a subset of the bits."""

    base_model: FittedBinarizer
    bit_indices: Tensor  # indices of the selected bits
    indicator_indices: Tensor  # indices of the indicators that those bits determine

    @property
    def distance(self) -> str:
        return self.base_model.distance

    def encode(self, x: Tensor) -> Codes:
        codes = self.base_model.encode(x)
        return Codes.from_bits(codes.unpack_bits()[:, self.bit_indices.numpy()], codes.cell_bits)

    def compute_scores(self, x: Tensor) -> Tensor:
        return self.base_model.compute_scores(x)[:, self.indicator_indices]

    def make_search(self, database: Codes, k: int) -> NeighborSearch:
        self._check_searchable()
        return super().make_search(database, k)

    def to_faiss(self, database: Codes) -> Any:
        self._check_searchable()
        return super().to_faiss(database)

    def _check_searchable(self) -> None:
        if self.distance != HAMMING:
            raise InputError(
                "a float query requires all bits of the code, but this model is pruned; "
                "export it without --prune"
            )


class TruncatableModel(FittedBinarizer):
    """A model for which each prefix of a code is also a valid code."""

    @abstractmethod
    def truncate(self, bit_count: int) -> FittedBinarizer:
        """Return the model that produces the first `bit_count` bits of this model's codes."""


@dataclass(frozen=True, kw_only=True)
class Binarizer(ABC):
    """A binarization method and its options.

    A subclass is a frozen, keyword-only dataclass that implements `fit`. Each field declared with
    `option` can be set with `--set METHOD.FIELD=VALUE`. `binexp methods` prints the first line of
    the subclass's docstring.

    Parameters
    ----------
    hashes : int
        The number of bits that are stored for each row.

    Attributes
    ----------
    uses_device : bool
        Whether `fit` runs on the GPU, if there is one. Otherwise its inputs are on the CPU.
    accepts_hashes : bool
        Whether the user can choose `hashes`. Otherwise it is always the default bit count.
    has_soft_codes : bool
        Whether `fit` returns an `MLPHash` whose soft codes are scored too.
    """

    uses_device: ClassVar[bool] = False
    accepts_hashes: ClassVar[bool] = True
    has_soft_codes: ClassVar[bool] = False

    hashes: int

    @staticmethod
    def get_default_bit_count(dimension: int) -> int:
        """Return the value of `hashes` that applies if the user sets none.

        Parameters
        ----------
        dimension : int
            The dimension of the vectors to encode.

        Returns
        -------
        int
            The default bit count.
        """
        return CodeOptions.hashes

    @property
    def needs_labels(self) -> bool:
        """Whether `fit` requires at least one target in `Inputs.targets`."""
        return False

    @property
    def reads_labels(self) -> bool:
        """Whether `fit` uses the targets if there are any."""
        return self.needs_labels

    @property
    def trains_encoder(self) -> bool:
        """Whether `fit` takes a `JointEncoder` as its third argument, and trains it."""
        return False

    def get_shared_fit_config(self) -> "Binarizer | None":
        """Return the configuration whose fit can be shared by all values of `hashes`.

        Returns
        -------
        Binarizer or None
            A method that fits a `TruncatableModel`, whose first `hashes` bits are this method's
            code. None if each bit count needs a separate fit.
        """
        return None

    def check(self, dimension: int) -> None:  # noqa: B027
        """Validate `hashes`. Override this to restrict the bit counts, with `check_bit_count`.

        Parameters
        ----------
        dimension : int
            The dimension of the vectors to encode.

        Raises
        ------
        UnsupportedBitCountError
            If the method does not support `hashes` bits at this `dimension`.
        """

    @abstractmethod
    def fit(self, inputs: Inputs, rng: torch.Generator) -> FittedBinarizer:
        """Fit a model that encodes a vector in `hashes` bits.

        Parameters
        ----------
        inputs : Inputs
            The training and validation data, which must not be modified.
        rng : torch.Generator
            The only source of randomness, so that the same seed gives the same codes.

        Returns
        -------
        FittedBinarizer
            The fitted model.
        """


@dataclass(frozen=True, kw_only=True)
class ProjectionBinarizer(Binarizer):
    """A method that produces at most one bit for each dimension."""

    @staticmethod
    def get_default_bit_count(dimension: int) -> int:
        return min(CodeOptions.hashes, dimension)

    def check(self, dimension: int) -> None:
        check_bit_count(self.hashes, maximum=dimension)


@dataclass(frozen=True, kw_only=True)
class NestedBinarizer(Binarizer):
    """A method whose shorter codes are prefixes of its longest, so that a grid fits it once."""

    max_hashes: int = option(
        256, "Number of bits that are fitted; shorter codes are prefixes.", low=1, high=1_024
    )

    def check(self, dimension: int) -> None:
        check_bit_count(self.hashes, maximum=self.max_hashes, note="the value of max_hashes")

    def get_shared_fit_config(self) -> Binarizer:
        return replace(self, hashes=self.max_hashes)

    @abstractmethod
    def fit_longest_code(self, inputs: Inputs, rng: torch.Generator) -> TruncatableModel:
        """Fit a model of `max_hashes` bits. The parameters are those of `fit`."""

    def fit(self, inputs: Inputs, rng: torch.Generator) -> FittedBinarizer:
        return self.fit_longest_code(inputs, rng).truncate(self.hashes)


def check_bit_count(
    bit_count: int, *, maximum: int, minimum: int = 1, multiple_of: int = 1, note: str = ""
) -> None:
    """Raise `UnsupportedBitCountError` unless `minimum <= bit_count <= maximum`.

    `bit_count` must also be divisible by `multiple_of`. `note` explains the bounds in the message.
    """
    if minimum <= bit_count <= maximum and bit_count % multiple_of == 0:
        return
    if multiple_of > 1:
        supported = f"multiples of {multiple_of} bits up to {maximum:,}"
    elif minimum == maximum:
        supported = f"exactly {maximum:,} bits"
    else:
        supported = f"{minimum:,} to {maximum:,} bits"
    if note:
        supported = f"{supported}, {note}"
    raise UnsupportedBitCountError([bit_count], supported)
