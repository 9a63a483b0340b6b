"""Conversion of feature columns to the encoder's input: tokens, scaled numbers and ids.

Vocabularies and scalers are fitted on the training rows only. A scaler ignores isolated outliers.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from binexp.core.outliers import fit_group_limit, fit_interval
from binexp.core.serialization import Artifact
from binexp.data.dataset import FeatureColumn

HASH_PRIME = 2**31 - 1  # the modulus of ids and of their hash functions
MIN_RARE_ROW_COUNT = 16  # needed to train token 0, which represents rare and unseen values
EARLY_EXIT_ROW_COUNT = 4_096
# A number within this multiple of the outlier limit may be drift, so it is clipped, not imputed.
IMPUTATION_FACTOR = 10
EXTREME_SCORE_FACTOR = 4  # Recurring extreme values map up to this multiple of the largest z-score.


@dataclass(frozen=True, eq=False)
class Features:
    """A batch of encoder inputs."""

    # (row_count, vocabulary_count) int32: the frequency rank from 1, or 0 if out of vocabulary.
    tokens: Tensor
    scaled_values: Tensor  # (row_count, scaler_count) float32, centered on 0
    # (row_count, hashed_column_count): the key of any value, as an int32 modulo HASH_PRIME or an
    # int64 modulo HASH_PRIME**2.
    ids: Tensor

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.tokens, self.scaled_values, self.ids

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, row_selector: slice | Tensor) -> "Features":
        if isinstance(row_selector, slice):
            return Features(*(tensor[row_selector] for tensor in self.tensors))
        return Features(*(tensor.index_select(0, row_selector) for tensor in self.tensors))

    def __add__(self, appended: "Features") -> "Features":
        """Concatenate the rows of two batches."""
        return Features(*map(torch.cat, zip(self.tensors, appended.tensors, strict=True)))


@dataclass(frozen=True, eq=False)
class Scaler(Artifact):
    """A piecewise linear function from the increasing `input_knots` to `output_knots`."""

    input_knots: np.ndarray
    output_knots: np.ndarray
    missing_output: float  # the output for NaN
    median: float = 0.0
    max_deviation: float = math.inf  # from `median`

    def impute_outliers(self, numbers: np.ndarray) -> np.ndarray:
        """Replace the finite `numbers` that exceed `max_deviation` with `median`."""
        is_outlier = np.abs(numbers - self.median) > self.max_deviation
        return np.where(is_outlier & np.isfinite(numbers), self.median, numbers)

    def __call__(self, numbers: np.ndarray) -> np.ndarray:
        scaled_values = np.interp(numbers, self.input_knots, self.output_knots)
        return np.where(np.isnan(numbers), self.missing_output, scaled_values)


@dataclass(frozen=True, eq=False)
class Preprocessor(Artifact):
    """The fitted transformation from feature columns to `Features`. Dicts are by column name."""

    vocabularies: dict[str, np.ndarray]  # the keys that have a token, most frequent first
    scalers: dict[str, Scaler]
    hashed_columns: list[str] = field(default_factory=list)
    bin_count: int = 0  # the length of a quantile scaler's output range
    crosses: list[list[str]] = field(default_factory=list)  # pairs of column names
    binned_columns: list[str] = field(default_factory=list)  # crossed by quantile bin, not by token
    fallback_columns: list[str] = field(default_factory=list)  # with too few rows to train token 0
    has_wide_ids: bool = False  # whether `Features.ids` is int64
    id_columns: list[str] = field(default_factory=list)  # token 0 masks their scaled value

    @property
    def token_counts(self) -> dict[str, int]:
        """The number of tokens of each column, including token 0."""
        return {name: len(keys) + 1 for name, keys in self.vocabularies.items()}

    @property
    def column_names(self) -> set[str]:
        """The names of the columns that `transform` reads."""
        return {*self.vocabularies, *self.scalers, *self.hashed_columns}

    @cached_property
    def vocabulary_indexes(self) -> dict[str, pd.Index]:
        return {name: pd.Index(keys) for name, keys in self.vocabularies.items()}

    def transform(self, columns: list[FeatureColumn]) -> Features:
        """Compute the encoder's input from `columns`, which must include all `column_names`."""
        row_count = len(columns[0].keys)
        columns_by_name = {column.name: column for column in columns}

        tokens = np.empty((row_count, len(self.vocabularies)), dtype=np.int32)
        for index, (name, lookup) in enumerate(self.vocabulary_indexes.items()):
            tokens[:, index] = 1 + lookup.get_indexer(pd.Index(columns_by_name[name].keys))

        scaled_values = np.empty((row_count, len(self.scalers)), dtype=np.float32)
        for index, (name, scaler) in enumerate(self.scalers.items()):
            numbers = np.asarray(columns_by_name[name].numbers)
            if columns_by_name[name].kind != "time":  # New rows can have arbitrarily late times.
                numbers = scaler.impute_outliers(numbers)
            scaled_values[:, index] = scaler(numbers)

        id_type = np.int64 if self.has_wide_ids else np.int32
        modulus = HASH_PRIME**2 if self.has_wide_ids else HASH_PRIME
        ids = np.empty((row_count, len(self.hashed_columns)), dtype=id_type)
        for index, name in enumerate(self.hashed_columns):
            ids[:, index] = columns_by_name[name].keys % modulus
        return Features(*map(torch.from_numpy, (tokens, scaled_values, ids)))


def get_column_indices(names: Iterable[str], all_names: Iterable[str]) -> Tensor:
    """Return the index of each of `names` in `all_names`, as an int64 tensor."""
    index_by_name = {name: index for index, name in enumerate(all_names)}
    return torch.tensor([index_by_name[name] for name in names], dtype=torch.int64)


def fit_vocabulary(keys: np.ndarray, min_count: int) -> np.ndarray:
    """Return the distinct `keys` that occur at least `min_count` times, most frequent first.

    Ties are ordered by first appearance, so that renaming a column's values changes no result.
    """
    key_ids, distinct_keys = pd.factorize(keys)
    counts = np.bincount(key_ids)
    order = np.argsort(-counts, kind="stable")
    vocabulary_size = (counts >= min_count).sum()
    return np.asarray(distinct_keys)[order[:vocabulary_size]]


def has_enough_rare_rows(keys: np.ndarray, vocabulary: np.ndarray) -> bool:
    """Return whether enough of `keys` are outside `vocabulary` to train token 0."""
    for sample in (keys[:EARLY_EXIT_ROW_COUNT], keys):
        if (~pd.Index(sample).isin(vocabulary)).sum() >= MIN_RARE_ROW_COUNT:
            return True
    return False


def fit_quantile_scaler(numbers: np.ndarray, bin_count: int) -> Scaler | None:
    """Fit a scaler that maps distinct quantiles evenly onto [-bin_count / 2, bin_count / 2].

    If some `numbers` are missing, the lowest bin is reserved for them. Return None for a constant.
    """
    sorted_numbers = np.sort(numbers[np.isfinite(numbers)])
    if not len(sorted_numbers) or sorted_numbers[0] == sorted_numbers[-1]:
        return None
    median, outlier_limit = fit_interval(sorted_numbers)
    deviations = np.abs(sorted_numbers - median)
    # Recurring extreme values are kept, since their ranks are bounded.
    outlier_limit = max(outlier_limit, float(fit_group_limit(deviations)))
    sorted_numbers = sorted_numbers[deviations <= outlier_limit]
    has_missing = bool(np.isnan(numbers).any())
    value_bin_count = bin_count - 1 if has_missing else bin_count
    ranks = np.arange(value_bin_count + 1) * (len(sorted_numbers) - 1) // value_bin_count
    input_knots = np.unique(sorted_numbers[ranks])
    return Scaler(
        input_knots=input_knots,
        output_knots=np.linspace(bin_count / 2 - value_bin_count, bin_count / 2, len(input_knots)),
        # `code_version` hashes the stored value, so the sign of the zero must not change.
        missing_output=-bin_count / 2 if has_missing else -0.0,
        median=median,
        max_deviation=IMPUTATION_FACTOR * outlier_limit,
    )


def fit_standard_scaler(numbers: np.ndarray) -> Scaler | None:
    """Fit a scaler to z-scores that are clipped to the range of the inliers among `numbers`.

    Recurring extreme values are compressed into an extra segment at either end. Return None for a
    constant.
    """
    finite_numbers = numbers[np.isfinite(numbers)]
    if not len(finite_numbers) or finite_numbers.min() == finite_numbers.max():
        return None
    median, outlier_limit = fit_interval(np.sort(finite_numbers))
    deviations = np.abs(finite_numbers - median)
    inliers = finite_numbers[deviations <= outlier_limit]
    inlier_range = np.array([inliers.min(), inliers.max()])
    z_score_range = (inlier_range - inliers.mean()) / inliers.std()

    outlier_limit = max(outlier_limit, float(fit_group_limit(deviations)))
    kept_numbers = finite_numbers[deviations <= outlier_limit]
    max_output = EXTREME_SCORE_FACTOR * np.abs(z_score_range).max()
    # For a duplicate knot, `np.unique` returns the first index, which is in `inlier_range`.
    input_knots, indices = np.unique(
        [*inlier_range, kept_numbers.min(), kept_numbers.max()], return_index=True
    )
    return Scaler(
        input_knots=input_knots,
        output_knots=np.append(z_score_range, [-max_output, max_output])[indices],
        missing_output=0.0,
        median=median,
        max_deviation=IMPUTATION_FACTOR * outlier_limit,
    )
