"""Detection of leakage: a feature that determines an outcome, or copies of a row across splits.

A typical leaking feature is the time of the conversion. Each test estimates an error: the fraction
of the outcome's variance that the feature leaves unexplained. It is 1 - BSS for classes, and
1 - R² of the ranks for a numeric outcome.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from binexp.core.outcomes import Outcome
from binexp.data.dataset import MISSING_KEY, FeatureColumn
from binexp.data.splits import Split
from binexp.data.times import get_source_name
from binexp.exceptions import InputError
from binexp.options import EVALUATION_SPLITS

# A screening test on a sample excludes nearly every column at little cost.
SCREENING_ROW_COUNT = 2_000
MAX_SCREENING_ERROR = 0.6
MAX_SCREENING_TIE_ERROR = MAX_SCREENING_ERROR / 4  # between rows with equal values
MIN_SCREENING_TIE_COUNT = 5
MIN_TOTAL_ENTROPY_NATS = 15  # of all labels; with less, a column can match them by chance
MIN_ROWS_PER_VALUE = 5  # Rarer values are pooled, as each would determine the label by chance.
MAX_LOW_CARDINALITY = 32
# The errors up to which a feature is a leak. An id with a nearly constant label, and a measurement
# that predicts a number closely, are legitimate features.
MAX_LOW_CARDINALITY_ERROR = 0.1
MAX_HIGH_CARDINALITY_ERROR = 0.01
MAX_ORDER_ERROR = 0.05
MAX_NUMERIC_ERROR = 0.005
# A non-default value is a leak if it predicts the minority class this well.
MIN_PRECISION = 0.99
MIN_RECALL = 0.8
MIN_PRESENT_FRACTION = 0.5  # of a column that is tested without its missing values
MIN_MODE_FRACTION = 0.5  # of a zero-inflated outcome
TRIMMED_LOSS_FRACTION = 0.04  # This fraction of a numeric outcome's largest losses is ignored.
MAX_COPIED_VARIANCE_FRACTION = 0.02  # This bounds the BSS that copies of training rows can add.


@dataclass(frozen=True)
class LabelSample:
    """The labels of an outcome on a subset of the training rows."""

    row_indices: np.ndarray  # in random order
    labels: np.ndarray  # the index of a class, or the rank among the distinct numbers
    label_counts: np.ndarray
    is_numeric: bool

    @property
    def chance_loss(self) -> float:
        """The mean of `compute_losses` over random pairs of rows."""
        if self.is_numeric:
            return 2 * float(self.labels.var())
        return 1 - float(np.square(self.label_counts / len(self.row_indices)).sum())

    def compute_losses(self, order: np.ndarray) -> np.ndarray:
        """Return the loss of predicting each label from the preceding one in `order`."""
        differences = np.diff(self.labels[order]).astype(np.float64)
        return differences**2 if self.is_numeric else np.abs(np.sign(differences))


def check_split_copies(
    column_name: str, target: Outcome, split: Split, original_indices: np.ndarray
) -> None:
    """Raise `InputError` if copies across the splits of `column_name` could change a score.

    `original_indices` is the result of `find_copies`, in source order.
    """
    original_indices = original_indices[split.order]
    values = target.values.numpy()
    weights = target.weights.numpy()
    # The squared errors of a constant prediction.
    if target.classes:
        class_ids = values.astype(np.int64)
        class_fractions = np.bincount(class_ids, weights) / weights.sum()
        errors = 1 - 2 * class_fractions[class_ids] + class_fractions @ class_fractions
    else:
        errors = values**2
    errors = errors * weights
    for split_name in EVALUATION_SPLITS:
        row_slice = split.slices[split_name]
        is_copy = np.isin(original_indices[row_slice], original_indices[: row_slice.start])
        if errors[row_slice] @ is_copy > MAX_COPIED_VARIANCE_FRACTION * errors[row_slice].sum():
            row_number = split.order[row_slice][is_copy].min() + 1
            raise InputError(
                f"column {column_name!r} assigns copies of a row to different splits: "
                f"{is_copy.sum():,} {split_name} rows are copies, the first in row {row_number:,}; "
                f"pass --split random, or --allow-leak {column_name}"
            )


def check_leakage(
    columns: list[FeatureColumn],
    outcomes: list[Outcome],
    split: Split,
    original_indices: np.ndarray | None,
) -> None:
    """Raise `InputError` if one of `columns`, in split order, determines one of `outcomes`.

    Only labeled training rows are used, and only one of each set of copies.
    """
    if not columns:
        return
    train_indices = np.arange(split.slices["train"].stop)
    if original_indices is not None:
        is_copy = pd.Index(original_indices[split.order[train_indices]]).duplicated()
        train_indices = train_indices[~is_copy]
    for outcome in outcomes:
        row_indices = train_indices[outcome.weights.numpy()[train_indices] > 0]
        column = _find_leaking_column(columns, outcome, row_indices)
        if column is not None:
            name = get_source_name(column.name, column.kind)
            raise InputError(
                f"target leakage: column {name!r} determines {outcome.role} {outcome.name!r} on "
                f"the training split; pass --drop {name} to exclude it, "
                f"or --allow-leak {name} to keep it"
            )


def _find_leaking_column(
    columns: list[FeatureColumn], outcome: Outcome, row_indices: np.ndarray
) -> FeatureColumn | None:
    screening_sample = _make_sample(outcome, _choose_balanced_rows(outcome, row_indices))
    if len(screening_sample.label_counts) < 2:
        return None
    candidates = [column for column in columns if _is_leak_candidate(column, screening_sample)]
    if not candidates:
        return None
    full_sample = _make_sample(outcome, row_indices)
    for column in candidates:
        if _is_leak(column, full_sample) or _is_leak_where_present(column, outcome, row_indices):
            return column
    return None


def _make_sample(outcome: Outcome, row_indices: np.ndarray) -> LabelSample:
    values = outcome.values.numpy()[row_indices]
    _, labels, label_counts = np.unique(values, return_inverse=True, return_counts=True)
    return LabelSample(row_indices, labels, label_counts, is_numeric=not outcome.classes)


def _choose_balanced_rows(outcome: Outcome, row_indices: np.ndarray) -> np.ndarray:
    """Return up to `SCREENING_ROW_COUNT` rows with the modal label, and as many without it."""
    values = outcome.values.numpy()[row_indices]
    is_mode = values == pd.Series(values[:SCREENING_ROW_COUNT]).mode()[0]
    samples = [row_indices[mask][:SCREENING_ROW_COUNT] for mask in (is_mode, ~is_mode)]
    return np.random.default_rng(0).permutation(np.concatenate(samples))


def _argsort_sample(column: FeatureColumn, sample: LabelSample) -> np.ndarray:
    values = column.keys if column.numbers is None else column.numbers
    return np.argsort(values[sample.row_indices], kind="stable")


def _is_leak_candidate(column: FeatureColumn, sample: LabelSample) -> bool:
    """Return whether rows with adjacent values, or with equal values, have similar labels."""
    order = _argsort_sample(column, sample)
    losses = sample.compute_losses(order)
    chance_loss = sample.chance_loss
    if losses.mean() < MAX_SCREENING_ERROR * chance_loss:
        return True
    keys = column.keys[sample.row_indices[order]]
    tie_losses = losses[keys[1:] == keys[:-1]]
    if len(tie_losses) < MIN_SCREENING_TIE_COUNT:
        return False
    return bool(tie_losses.mean() < MAX_SCREENING_TIE_ERROR * chance_loss)


def _is_leak_where_present(
    column: FeatureColumn, outcome: Outcome, row_indices: np.ndarray
) -> bool:
    """Return whether `column` has missing values, and determines `outcome` in the other rows."""
    present_indices = row_indices[column.keys[row_indices] != MISSING_KEY]
    if not MIN_PRESENT_FRACTION * len(row_indices) <= len(present_indices) < len(row_indices):
        return False
    sample = _make_sample(outcome, present_indices)
    return len(sample.label_counts) > 1 and _is_leak(column, sample)


def _is_leak(column: FeatureColumn, sample: LabelSample) -> bool:
    """Return whether `column` determines the labels by its order, its values or its presence."""
    row_count = len(sample.row_indices)
    total_entropy = -sample.label_counts @ np.log(sample.label_counts / row_count)
    if total_entropy < MIN_TOTAL_ENTROPY_NATS:
        return False
    if column.numbers is not None and _is_order_leak(column, sample):
        return True

    value_ids = pd.factorize(column.keys[sample.row_indices])[0]
    value_counts = np.bincount(value_ids)
    is_rare = value_counts[value_ids] < MIN_ROWS_PER_VALUE
    group_ids = pd.factorize(np.where(is_rare, -1, value_ids))[0]
    group_error = _compute_group_error(group_ids, sample)
    is_non_default = value_ids != value_counts.argmax()
    if sample.is_numeric:
        if group_error <= MAX_NUMERIC_ERROR:
            return True
        # For a zero-inflated outcome such as revenue, test the event that it differs from its mode.
        is_event = (sample.labels != sample.label_counts.argmax()).astype(np.int64)
        events = LabelSample(sample.row_indices, is_event, np.bincount(is_event), is_numeric=False)
        is_inflated = events.label_counts[0] >= MIN_MODE_FRACTION * row_count
        return is_inflated and _is_presence_leak(is_non_default, events)

    class_count = len(sample.label_counts)
    if column.numbers is None:
        max_cardinality = max(MAX_LOW_CARDINALITY, 2 * class_count)
    else:
        max_cardinality = class_count + 2
    has_low_cardinality = group_ids.max() < max_cardinality
    max_error = MAX_LOW_CARDINALITY_ERROR if has_low_cardinality else MAX_HIGH_CARDINALITY_ERROR
    if group_error <= max_error:
        return True
    return class_count == 2 and _is_presence_leak(is_non_default, sample)


def _is_order_leak(column: FeatureColumn, sample: LabelSample) -> bool:
    """Return whether the label is a smooth or stepwise function of `column`, such as a row id."""
    losses = sample.compute_losses(_argsort_sample(column, sample))
    total_chance_loss = sample.chance_loss * len(losses)
    if sample.is_numeric:
        non_mode_count = len(sample.row_indices) - sample.label_counts.max()
        kept_count = len(losses) - int(TRIMMED_LOSS_FRACTION * non_mode_count)
        return bool(np.sort(losses)[:kept_count].sum() <= MAX_NUMERIC_ERROR * total_chance_loss)
    # The boundaries between classes are not errors. The margin covers a small table's noise.
    error_count = losses.sum() - (len(sample.label_counts) - 1)
    return bool(error_count + 2 * np.sqrt(error_count) <= MAX_ORDER_ERROR * total_chance_loss)


def _is_presence_leak(is_non_default: np.ndarray, sample: LabelSample) -> bool:
    """Return whether any value but the default (often missing or 0) predicts a binary label."""
    if not is_non_default.any():
        return False
    if _compute_group_error(is_non_default.astype(np.int64), sample) <= MAX_LOW_CARDINALITY_ERROR:
        return True
    minority_label = sample.label_counts.argmin()
    true_positive_count = np.count_nonzero(sample.labels[is_non_default] == minority_label)
    has_high_precision = true_positive_count >= MIN_PRECISION * is_non_default.sum()
    has_high_recall = true_positive_count >= MIN_RECALL * sample.label_counts[minority_label]
    return bool(has_high_precision and has_high_recall)


def _compute_group_error(group_ids: np.ndarray, sample: LabelSample) -> float:
    """Return the unbiased within-group variance of the labels, over their total variance."""
    sizes = np.bincount(group_ids)
    if sample.is_numeric:
        labels = sample.labels.astype(np.float64)
        sums = np.bincount(group_ids, labels)
        sums_of_squares = np.bincount(group_ids, labels**2) - sums**2 / sizes
    else:
        class_count = len(sample.label_counts)
        pair_ids, counts = np.unique(group_ids * class_count + sample.labels, return_counts=True)
        sums_of_squares = (sizes - np.bincount(pair_ids // class_count, counts**2) / sizes) / 2
    within_variance = sums_of_squares @ (sizes / np.maximum(sizes - 1, 1)) / len(group_ids)
    return float(2 * within_variance / sample.chance_loss)
