"""Drift detection: find an input column that is entirely empty, unseen or on another scale.

`profile_column` summarizes a column when a run is exported, and `DriftMonitor` compares new rows
with that profile.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from binexp.core.outliers import fit_interval
from binexp.core.serialization import Artifact
from binexp.data.dataset import MISSING_KEY, Dataset, FeatureColumn
from binexp.exceptions import InputError

# Vectors are profiled through their norm, under this column name. Bundles store the string.
VECTOR_NORM_COLUMN = "vector norm"

MIN_DRIFT_ROW_COUNT = 50  # A smaller input is never rejected.
MIN_EXPECTED_COUNT = 25  # The absence of values is significant only if this many were expected.
MAX_EMPTY_RATIO = 0.02  # A column is empty with at most this ratio of present to expected values.
MAX_UNSEEN_RATIO = 0.05  # A column is unseen with at most this ratio of seen to expected values.

MIN_RESCALING_FACTOR = 8  # The ratio to the training median at which a magnitude is rescaled.
TAIL_FRACTION = 0.05  # A larger segment of the training data never counts as rescaled.
# With a smaller fraction outside the training range, the input may be a subset of training data.
MIN_OUT_OF_RANGE_FRACTION = 0.01
MAX_ZERO_FRACTION = 0.01  # If zeros are more frequent in training, the scale profile omits them.
TREND_MARGIN_FACTOR = 30  # Widens the bounds of a trending column, such as a day number.
# If a larger fraction of a discrete column is unshifted, the shifted values are new ids.
MAX_UNSHIFTED_FRACTION = 0.03
DIVERSITY_SAMPLE_ROW_COUNT = 1_000  # The rows of each chunk whose distinct values are counted.


@dataclass(frozen=True, eq=False)
class ScaleProfile(Artifact):
    """The distribution of a numeric column's magnitudes (absolute values).

    Parameters
    ----------
    median
        The median magnitude.
    low, high
        The range of the magnitudes, without outliers.
    majority_low, majority_high
        An input is rescaled if most of its magnitudes are beyond one of these bounds.
    includes_zeros
        Whether zeros count as magnitudes.
    """

    median: float
    low: float
    high: float
    majority_low: float
    majority_high: float
    includes_zeros: bool


@dataclass(frozen=True, eq=False)
class ColumnProfile(Artifact):
    """The expected statistics of a column in new rows.

    Parameters
    ----------
    present_fraction
        The fraction of values that are not missing.
    is_discrete
        Whether the column holds categories or integers that the encoder looks up in a vocabulary.
    seen_fraction
        The fraction of the present validation values that are in that vocabulary.
    scale
        The magnitudes of a number or time column. None for any other column, for a row counter,
        and for a column with too few values.
    """

    present_fraction: float
    is_discrete: bool
    seen_fraction: float
    scale: ScaleProfile | None


def compute_norm_column(vectors: np.ndarray) -> FeatureColumn:
    """Return the norms of `vectors` as a column, in which a zero vector is a missing value."""
    norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors), dtype=np.float64)
    keys = np.where(norms > 0, 0, MISSING_KEY)
    return FeatureColumn(VECTOR_NORM_COLUMN, "number", keys, np.where(norms > 0, norms, np.nan))


def profile_column(
    column: FeatureColumn, vocabulary: np.ndarray | None, dataset: Dataset
) -> ColumnProfile:
    """Return the profile of `column`. `vocabulary` holds the keys that the encoder looks up."""
    train_slice = dataset.get_slice("train")
    val_slice = dataset.get_slice("val")
    is_present = column.keys != MISSING_KEY
    present_fraction = float(min(is_present[train_slice].mean(), is_present[val_slice].mean()))

    is_discrete = False
    seen_fraction = 0.0
    if vocabulary is not None and (
        column.kind == "category" or column.is_integer_valued(train_slice)
    ):
        is_discrete = True
        val_keys = column.keys[val_slice][is_present[val_slice]]
        seen_fraction = float(pd.Index(val_keys).isin(vocabulary).sum() / max(len(val_keys), 1))

    scale = None
    if column.kind in ("number", "time"):
        scale = _profile_scale(column, train_slice, val_slice)
    return ColumnProfile(present_fraction, is_discrete, seen_fraction, scale)


def _profile_scale(
    column: FeatureColumn, train_slice: slice, val_slice: slice
) -> ScaleProfile | None:
    numbers = column.numbers
    assert numbers is not None
    includes_zeros = bool((numbers[train_slice] == 0).mean() <= MAX_ZERO_FRACTION)
    train_magnitudes = _compute_magnitudes(numbers[train_slice], includes_zeros)
    if len(train_magnitudes) < MIN_DRIFT_ROW_COUNT:
        return None

    magnitudes = _compute_magnitudes(numbers, includes_zeros)
    magnitudes.sort()
    median, max_deviation = fit_interval(magnitudes)
    low = magnitudes[0]
    high = min(magnitudes[-1], median + max_deviation)
    is_dense_range = column.is_integer_valued(train_slice) and high - low < 2 * len(magnitudes)
    if is_dense_range and np.diff(magnitudes).all():  # Unique, nearly consecutive: a row counter.
        return None

    val_magnitudes = _compute_magnitudes(numbers[val_slice], includes_zeros)
    is_out_of_range = val_magnitudes < train_magnitudes.min()
    is_out_of_range |= val_magnitudes > train_magnitudes.max()
    has_trend = is_out_of_range.sum() > len(val_magnitudes) / 2
    if has_trend:
        majority_low = low / TREND_MARGIN_FACTOR
        majority_high = high * TREND_MARGIN_FACTOR
    else:
        lower_tail, upper_tail = np.quantile(magnitudes, [TAIL_FRACTION, 1 - TAIL_FRACTION])
        majority_low = max(min(median / MIN_RESCALING_FACTOR, lower_tail), low / 2)
        majority_high = min(max(median * MIN_RESCALING_FACTOR, upper_tail), high * 2)
    return ScaleProfile(
        median=median,
        low=float(low),
        high=float(high),
        majority_low=float(majority_low),
        majority_high=float(majority_high),
        includes_zeros=includes_zeros,
    )


def _compute_magnitudes(numbers: np.ndarray, includes_zeros: bool) -> np.ndarray:
    is_counted = np.isfinite(numbers)
    if not includes_zeros:
        is_counted &= numbers != 0
    return np.abs(numbers[is_counted])


class DriftMonitor:
    """Accumulates counts over all chunks of an input, and then checks them for drift.

    `profiles` and `vocabularies` are keyed by column name.
    """

    def __init__(
        self, profiles: Mapping[str, ColumnProfile], vocabularies: Mapping[str, pd.Index]
    ) -> None:
        self.profiles = profiles
        self.vocabularies = vocabularies
        self.counts_by_column: dict[str, Counter[str]] = defaultdict(Counter)

    def add_columns(self, columns: Iterable[FeatureColumn]) -> None:
        """Add the values of one chunk's `columns` to the counts."""
        for column in columns:
            profile = self.profiles.get(column.name)
            if profile is None:
                continue
            present_keys = column.keys[column.keys != MISSING_KEY]
            counts = self.counts_by_column[column.name]
            counts["total"] += len(column.keys)
            counts["present"] += len(present_keys)
            if profile.is_discrete:
                indices = self.vocabularies[column.name].get_indexer(pd.Index(present_keys))
                counts["seen"] += int((indices >= 0).sum())
            if profile.scale and column.numbers is not None:
                counts.update(_count_magnitudes(column.numbers, profile.scale))

    def check_drift(self) -> None:
        """Raise `InputError` for the first column that has drifted."""
        for name, counts in self.counts_by_column.items():
            if description := _describe_drift(self.profiles[name], counts):
                subject = "the vector norm" if name == VECTOR_NORM_COLUMN else f"column {name!r}"
                raise InputError(
                    f"{subject} {description}; if that is intended, pass --allow-drift"
                )


def _count_magnitudes(numbers: np.ndarray, scale: ScaleProfile) -> dict[str, int]:
    """Return how many magnitudes of one chunk lie beyond each bound of `scale`."""
    magnitudes = _compute_magnitudes(numbers, scale.includes_zeros)
    masks = {
        "below_range": magnitudes < scale.low,
        "above_range": magnitudes > scale.high,
        "below_median": magnitudes < scale.median,
        "above_median": magnitudes > scale.median,
        "below_majority": magnitudes < scale.majority_low,
        "above_majority": magnitudes > scale.majority_high,
    }
    counts = {name: int(mask.sum()) for name, mask in masks.items()}
    counts["magnitudes"] = len(magnitudes)
    counts["diverse_chunks"] = int(_is_diverse(numbers[:DIVERSITY_SAMPLE_ROW_COUNT]))
    return counts


def _is_diverse(numbers: np.ndarray) -> bool:
    """Return whether `numbers` are unsorted and have many distinct values.

    Otherwise they may be a slice of a sorted file or the rows of a few users, which can lie
    anywhere in the training range.
    """
    differences = np.diff(numbers)
    is_sorted = not ((differences > 0).any() and (differences < 0).any())
    return not is_sorted and len(np.unique(numbers)) >= MIN_EXPECTED_COUNT


def _describe_drift(profile: ColumnProfile, counts: Counter[str]) -> str | None:
    """Return the predicate of the error message, or None if the column has not drifted."""
    row_count = counts["total"]
    present_count = counts["present"]
    seen_count = counts["seen"]
    if row_count < MIN_DRIFT_ROW_COUNT:
        return None
    if _is_below_expected(present_count, profile.present_fraction * row_count, MAX_EMPTY_RATIO):
        return (
            f"is empty in {row_count - present_count:,} of {row_count:,} rows, compared with "
            f"{1 - profile.present_fraction:.0%} of the training rows"
        )
    direction = _detect_rescaling(counts, profile.is_discrete)
    if profile.scale and direction:
        return (
            f"is on another scale: its values are far {direction} than in training, where their "
            f"median magnitude was {profile.scale.median:.3g}; check the unit"
        )
    if _is_below_expected(seen_count, profile.seen_fraction * present_count, MAX_UNSEEN_RATIO):
        return (
            f"has values unseen in training in {present_count - seen_count:,} of "
            f"{present_count:,} rows, compared with {1 - profile.seen_fraction:.0%} of the "
            "validation rows; check their spelling, letter case and unit"
        )
    return None


def _is_below_expected(count: int, expected_count: float, max_ratio: float) -> bool:
    return expected_count >= MIN_EXPECTED_COUNT and count <= max_ratio * expected_count


def _detect_rescaling(counts: Counter[str], is_discrete: bool) -> str | None:
    """Return "smaller" or "larger" if the magnitudes are on another scale, else None."""
    magnitude_count = counts["magnitudes"]
    if magnitude_count < MIN_EXPECTED_COUNT:
        return None
    min_out_of_range_count = max(2, MIN_OUT_OF_RANGE_FRACTION * magnitude_count)
    for direction, shifted_count, out_of_range_count, unshifted_count in (
        ("smaller", counts["below_majority"], counts["below_range"], counts["above_median"]),
        ("larger", counts["above_majority"], counts["above_range"], counts["below_median"]),
    ):
        is_shifted = shifted_count > magnitude_count / 2
        is_subset = not counts["diverse_chunks"] and out_of_range_count < min_out_of_range_count
        has_seen_ids = is_discrete and unshifted_count > MAX_UNSHIFTED_FRACTION * magnitude_count
        if is_shifted and not (is_subset or has_seen_ids):
            return direction
    return None
