"""The loaded and split dataset that the later stages read, and its feature columns."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor

from binexp.core.outcomes import Outcome
from binexp.core.serialization import Artifact
from binexp.data.arrow_types import convert_to_floats, is_text
from binexp.options import HOLDOUT

MISSING_KEY = np.iinfo(np.int64).min


@dataclass(frozen=True, eq=False)
class FeatureColumn(Artifact):
    """One feature as arrays: an integer key for every value, and a float for numbers and times."""

    name: str
    kind: str  # "category", "number", "time", or "cycle:ENCODING" for a derived time feature
    # (row_count,) int64. Equal values have equal keys in any file and on any machine.
    keys: np.ndarray
    numbers: np.ndarray | None  # (row_count,) float64, NaN where missing; None for a category

    def is_integer_valued(self, row_slice: slice) -> bool:
        """Return whether this is a number column with no fractional value in `row_slice`."""
        if self.numbers is None or self.kind != "number":
            return False
        numbers = self.numbers[row_slice]
        return not (numbers > np.floor(numbers)).any()

    def __getitem__(self, row_selector: slice | np.ndarray) -> "FeatureColumn":
        numbers = None if self.numbers is None else self.numbers[row_selector]
        return FeatureColumn(self.name, self.kind, self.keys[row_selector], numbers)


@dataclass(frozen=True, eq=False, kw_only=True)
class Dataset(Artifact):
    """The inputs and outcomes of all splits.

    Rows are stored in split order (train, optional holdout, val, test), so each split is a slice.
    The rows of train and holdout are shuffled.
    """

    source_indices: np.ndarray  # each row's index in the source data
    block_edges: dict[str, np.ndarray]  # by split, the boundary row indices of its blocks
    outcomes: list[Outcome]  # the primary target is at index 0
    vectors: Tensor | None  # the user's embedding; None if the encoder computes it from `columns`
    columns: list[FeatureColumn] = field(default_factory=list)
    # For each test row, whether it has a discrete value that occurs in no training row.
    is_unseen: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.bool))
    # For each row, the source index of its first occurrence. None if no row is a copy.
    original_indices: np.ndarray | None = None

    options: dict[str, Any] = field(default_factory=dict)  # resolved data options, without paths
    embedding_columns: list[str] = field(default_factory=list)
    column_formats: dict[str, str] = field(default_factory=dict)  # as inferred by `TypedTable`

    user_predictions: dict[str, Tensor] = field(default_factory=dict)  # --baseline, by outcome
    user_neighbors: np.ndarray | None = None  # --ground-truth: row indices for each test row
    class_vectors: Tensor | None = None  # --class-vectors, for the classes of the primary target
    true_predictions: dict[str, Tensor] = field(default_factory=dict)  # simulated, by outcome

    @property
    def head_split(self) -> str:
        """The split that heads fit on. The encoder and the binarizer fit on `train`."""
        return HOLDOUT if HOLDOUT in self.block_edges else "train"

    @property
    def targets(self) -> list[Outcome]:
        """The outcomes that supervise the encoder and the binarizer, which probes do not."""
        return [outcome for outcome in self.outcomes if outcome.role == "target"]

    @property
    def copy_count(self) -> int:
        """The number of rows that are copies of an earlier row."""
        if self.original_indices is None:
            return 0
        return int(pd.Index(self.original_indices).duplicated().sum())

    def get_slice(self, split: str) -> slice:
        """Return the row range of `split`."""
        edges = self.block_edges[split]
        return slice(int(edges[0]), int(edges[-1]))

    def count_rows(self, split: str) -> int:
        edges = self.block_edges[split]
        return int(edges[-1] - edges[0])

    def merge_copies(self) -> Self:
        """Return a dataset in which the first of equal training rows has their total weight.

        The other copies get weight 0. The minimizer of the loss is unchanged, and an epoch sees
        the row once, so a model memorizes it no sooner than any other row.
        """
        if self.original_indices is None:
            return self
        train = self.get_slice("train")
        outcomes = []
        for outcome in self.outcomes:
            weights = outcome.weights.numpy().copy()
            frame = pd.DataFrame({"weight": weights[train], "index": np.arange(train.stop)})
            groups = frame.groupby([self.original_indices[train], outcome.values.numpy()[train]])
            first_indices = groups["index"].transform("min")
            weights[train] = np.bincount(first_indices, frame.weight, minlength=train.stop)
            outcomes.append(replace(outcome, weights=torch.from_numpy(weights)))
        return replace(self, outcomes=outcomes, original_indices=None)


def make_column(name: str, values: pa.Array, row_selector: np.ndarray | slice) -> FeatureColumn:
    """Convert `values[row_selector]` to a feature whose kind follows from the Arrow type."""
    if is_text(values) or pa.types.is_dictionary(values.type):
        return _make_category_column(name, values, row_selector)
    numbers = convert_to_floats(values)[row_selector]
    if pa.types.is_integer(values.type):  # Read directly: float64 cannot represent a long id.
        keys = values.fill_null(0).to_numpy().astype(np.int64)[row_selector]
    else:
        is_integer = (np.abs(numbers) < 2**63) & (numbers == np.floor(numbers))
        integers = np.where(is_integer, numbers, 0).astype(np.int64)
        keys = np.where(is_integer, integers, numbers.view(np.int64))
    keys[np.isnan(numbers)] = MISSING_KEY
    kind = "time" if pa.types.is_timestamp(values.type) else "number"
    return FeatureColumn(name, kind, keys, numbers)


def _make_category_column(
    name: str, values: pa.Array, row_selector: np.ndarray | slice
) -> FeatureColumn:
    encoded = values.dictionary_encode()
    texts = encoded.dictionary.fill_null("").to_numpy(zero_copy_only=False)
    text_hashes = pd.util.hash_array(texts, categorize=False).view(np.int64)
    dictionary_keys = np.append(text_hashes, MISSING_KEY)  # Index -1 is for null rows.
    dictionary_keys[np.flatnonzero(encoded.dictionary.is_null())] = MISSING_KEY
    dictionary_indices = encoded.indices.fill_null(-1).to_numpy()[row_selector]
    return FeatureColumn(name, "category", dictionary_keys[dictionary_indices], None)


def make_vector_columns(
    vectors: np.ndarray, row_selector: np.ndarray | slice
) -> list[FeatureColumn]:
    """Convert each coordinate of `vectors[row_selector]` to a feature, named x0, x1, and so on."""
    return [
        make_column(f"x{index}", pa.array(coordinate), row_selector)
        for index, coordinate in enumerate(vectors.T)
    ]


def find_unseen_rows(columns: list[FeatureColumn], train: slice, row_slice: slice) -> np.ndarray:
    """Return a mask of the rows in `row_slice` with a category or integer absent from `train`."""
    is_unseen = np.zeros(row_slice.stop - row_slice.start, dtype=bool)
    for column in columns:
        if column.kind == "category" or column.is_integer_valued(train):
            is_unseen |= ~pd.Index(column.keys[row_slice]).isin(pd.unique(column.keys[train]))
    return is_unseen
