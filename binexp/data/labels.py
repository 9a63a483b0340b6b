"""Conversion of a label column to an `Outcome`, label corruption, and class vectors."""

import re
import shlex
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from binexp.core.outcomes import BinaryOutcome, MulticlassOutcome, NumericOutcome, Outcome
from binexp.data.arrow_types import convert_to_floats, is_text
from binexp.data.splits import Split
from binexp.data.tables import read_table
from binexp.data.type_inference import FALSE_STRINGS, TRUE_STRINGS
from binexp.data.typed_table import TypedTable
from binexp.data.vectors import extract_vectors
from binexp.exceptions import InputError, format_name_list, make_unknown_name_error
from binexp.options import LabelCorruptionOptions, ReadOptions
from binexp.utils.hashing import derive_stage_seed

MAX_CLASS_COUNT = 1_000
MAX_INTEGER_CLASS_COUNT = 32  # A column with more distinct integers is a numeric outcome.
NUMERIC_STRATUM_COUNT = 10
# A third class this rare cannot occur in every split, and is treated as a data error.
MAX_SPURIOUS_CLASS_ROW_COUNT = 4
MAX_SPURIOUS_CLASS_FRACTION = 0.005
# The minority of two text classes is the positive class only if it meets both limits.
MAX_MINORITY_FRACTION = 0.4
MIN_MINORITY_Z_SCORE = 3


@dataclass(frozen=True)
class Labels:
    """A parsed label column, in source order."""

    name: str
    values: np.ndarray  # an index into `classes`, or the numeric label; NaN where unlabeled
    classes: list[str]  # empty for a numeric outcome
    is_ordered: bool = True  # whether the second of two classes is unambiguously the positive one

    def compute_strata(self) -> np.ndarray:
        """Return each row's stratum for a random split: its class or decile, or -1 if unlabeled."""
        is_labeled = ~np.isnan(self.values)
        if self.classes:
            return np.where(is_labeled, self.values, -1)
        quantiles = np.arange(1, NUMERIC_STRATUM_COUNT) / NUMERIC_STRATUM_COUNT
        edges = np.quantile(self.values[is_labeled], quantiles)
        return np.where(is_labeled, np.digitize(self.values, edges), -1)


def read_labels(table: TypedTable, name: str, task: str | None) -> Labels:
    """Parse column `name` as labels for `task`, or infer the task from the values if it is None."""
    column = table.read_parsed(name) if task == "numeric" else table.read_typed(name)
    if column.null_count == len(column):
        raise InputError(f"outcome {name!r} has no labels")
    if is_text(column):
        if task == "numeric":
            raise InputError(f"outcome {name!r} contains text, so it cannot be numeric")
        labels = _parse_text_labels(name, column)
        is_ambiguous = task is None and len(labels.classes) > MAX_INTEGER_CLASS_COUNT
        if (
            is_ambiguous
            and name not in table.categorical_columns
            and not is_text(table.read_parsed(name))
        ):
            raise InputError(
                f"outcome {name!r} contains {len(labels.classes):,} distinct numbers as text; "
                f"pass --numeric {name} for a quantity, or --categorical {name} for classes"
            )
    else:
        labels = _parse_number_labels(table, name, convert_to_floats(column), task)
    if task == "binary" and len(labels.classes) > 2:
        raise InputError(
            f"outcome {name!r} is not binary: its classes are {format_name_list(labels.classes)}"
        )
    if task is None and len(labels.classes) == 3:
        _check_spurious_class(labels)
    return labels


def _parse_text_labels(name: str, column: pa.Array) -> Labels:
    encoded = column.dictionary_encode()
    texts = encoded.dictionary.to_pylist()
    class_keys = [_normalize_boolean_label(text) for text in texts]
    is_boolean = set(class_keys) <= {"0", "1"}
    if not is_boolean:  # Among other letters, T and Y are different classes.
        class_keys = [_normalize_label(text) for text in texts]
    _, first_indices, class_ids = np.unique(class_keys, return_index=True, return_inverse=True)
    _check_class_count(name, len(first_indices))
    is_ordered = is_boolean
    if len(first_indices) == 2:
        with suppress(ValueError):  # If both classes are numbers, the larger is positive.
            first_value, second_value = (float(class_keys[index]) for index in first_indices)
            if first_value > second_value:
                first_indices = first_indices[::-1]
                class_ids = 1 - class_ids
            # Unlike `!=`, these comparisons are false for NaN.
            is_ordered = is_ordered or first_value < second_value or first_value > second_value
    values = convert_to_floats(pa.array(class_ids).take(encoded.indices))
    classes = [texts[index].removesuffix(".") for index in first_indices]
    return Labels(name, values, classes, is_ordered)


def _parse_number_labels(
    table: TypedTable, name: str, values: np.ndarray, task: str | None
) -> Labels:
    if np.isinf(values).any():
        raise InputError(f"outcome {name!r} is infinite in row {np.isinf(values).argmax() + 1:,}")
    distinct_values = np.unique(values)
    distinct_values = distinct_values[~np.isnan(distinct_values)]
    class_count = len(distinct_values)
    has_few_integers = class_count <= MAX_INTEGER_CLASS_COUNT and not (distinct_values % 1).any()
    if task == "numeric" or (task is None and class_count > 2 and not has_few_integers):
        return Labels(name, values, [])
    _check_class_count(name, class_count)
    class_ids = np.where(np.isnan(values), np.nan, np.searchsorted(distinct_values, values))
    first_indices = [int((class_ids == class_id).argmax()) for class_id in range(class_count)]
    classes = table.table[name].take(first_indices).cast(pa.string()).to_pylist()
    return Labels(name, class_ids, classes)


def _normalize_label(label: str) -> str:
    return label.casefold().removesuffix(".")


def _normalize_boolean_label(label: str) -> str:
    """Normalize `label`, and map boolean words such as `Yes`, `yes.` and `FALSE` to "1" or "0"."""
    normalized = _normalize_label(label)
    if normalized in TRUE_STRINGS:
        return "1"
    if normalized in FALSE_STRINGS:
        return "0"
    return normalized


def _normalize_integer_label(label: str) -> str:
    """Normalize `label`, and remove a zero fraction, so that `1.0` equals `1`."""
    return re.sub(r"^([+-]?\d+)\.0*$", r"\1", _normalize_label(label))


def _check_class_count(name: str, class_count: int) -> None:
    if class_count > MAX_CLASS_COUNT:
        raise InputError(
            f"outcome {name!r} has {class_count:,} classes; the limit is {MAX_CLASS_COUNT:,}"
        )


def _check_spurious_class(labels: Labels) -> None:
    """Raise `InputError` if a typo or a totals row may have added a class to a binary outcome."""
    max_row_count = np.clip(
        MAX_SPURIOUS_CLASS_FRACTION * len(labels.values), 1, MAX_SPURIOUS_CLASS_ROW_COUNT
    )
    for class_id, label in enumerate(labels.classes):
        row_indices = np.flatnonzero(labels.values == class_id)
        if len(row_indices) <= max_row_count:
            raise InputError(
                f"outcome {labels.name!r} is binary except for {label!r} in row "
                f"{row_indices[0] + 1:,}; correct that row, or pass --task"
            )


def make_outcome(
    labels: Labels,
    role: str,
    split: Split,
    row_weights: np.ndarray,
    positive: str | None = None,
    *,
    is_strict: bool = False,
) -> Outcome:
    """Build the outcome in split order. Its statistics are fitted on the training rows only.

    `row_weights` is in source order. If neither `positive` nor the labels determine the positive
    class, it is the second in alphabetical order, or `InputError` is raised if `is_strict`.
    """
    values = labels.values[split.order]
    weights = np.where(np.isnan(values), 0, row_weights[split.order])
    values = np.nan_to_num(values)
    for split_name, row_slice in split.slices.items():
        if row_slice.stop > row_slice.start:
            _check_labels_vary(labels, split_name, values[row_slice][weights[row_slice] > 0])
    train, *holdout_slices = split.fitted_slices
    weights /= weights[train].mean()
    for row_slice in holdout_slices:
        weights[row_slice] /= weights[row_slice].mean()

    def build_outcome(outcome_type: type[Outcome], values: np.ndarray, **fields: Any) -> Outcome:
        return outcome_type(
            name=labels.name,
            role=role,
            values=torch.from_numpy(values).float(),
            weights=torch.from_numpy(weights).float(),
            **fields,
        )

    if positive is not None and len(labels.classes) != 2:
        raise InputError(f"--positive requires a binary outcome, but {labels.name!r} is not binary")
    if not labels.classes:
        center = float(np.average(values[train], weights=weights[train]))
        scale = float(np.average((values[train] - center) ** 2, weights=weights[train]) ** 0.5)
        standardized = np.where(weights > 0, (values - center) / scale, 0)
        return build_outcome(NumericOutcome, standardized, classes=[], center=center, scale=scale)
    if len(labels.classes) > 2:
        return build_outcome(MulticlassOutcome, values, classes=labels.classes)
    if positive is not None:
        positive_index = _find_class_index(labels, positive)
    else:
        positive_index = _infer_positive_index(labels, values[train], weights[train], is_strict)
    if positive_index == 0:
        return build_outcome(BinaryOutcome, 1 - values, classes=labels.classes[::-1])
    return build_outcome(BinaryOutcome, values, classes=labels.classes)


def _check_labels_vary(labels: Labels, split_name: str, values: np.ndarray) -> None:
    if not len(values):
        raise InputError(
            f"outcome {labels.name!r} has no labeled {split_name} rows; "
            "remove the unlabeled rows, or pass --split random"
        )
    if values.min() == values.max():
        value = values[0]
        description = f"class {labels.classes[int(value)]!r}" if labels.classes else f"{value:g}"
        raise InputError(
            f"outcome {labels.name!r} is {description} in all {len(values):,} {split_name} rows, "
            "so its skill score is undefined; use more rows or another --split"
        )


def _find_class_index(labels: Labels, label: str) -> int:
    class_keys = [_normalize_boolean_label(name) for name in labels.classes]
    requested_key = _normalize_boolean_label(label)
    if requested_key not in class_keys:
        raise make_unknown_name_error(f"class of {labels.name!r}:", label, labels.classes)
    return class_keys.index(requested_key)


def _infer_positive_index(
    labels: Labels, values: np.ndarray, weights: np.ndarray, is_strict: bool
) -> int:
    """Return the index of the positive class. Of two unordered classes, it is the minority."""
    if labels.is_ordered:
        return 1
    second_fraction = np.average(values, weights=weights)
    standard_error = 0.5 * np.linalg.norm(weights) / weights.sum()
    min_imbalance = max(0.5 - MAX_MINORITY_FRACTION, MIN_MINORITY_Z_SCORE * standard_error)
    if abs(second_fraction - 0.5) >= min_imbalance:
        return int(second_fraction < 0.5)
    if is_strict:
        first_class, second_class = labels.classes
        flags = [f"--positive {shlex.quote(f'{labels.name}={name}')}" for name in labels.classes]
        raise InputError(
            f"ambiguous positive class: outcome {labels.name!r} is {first_class!r} in "
            f"{1 - second_fraction:.0%} of the training rows and {second_class!r} in "
            f"{second_fraction:.0%}; pass {' or '.join(flags)}"
        )
    return 1


def corrupt_labels(
    targets: list[Outcome], corruption: LabelCorruptionOptions, train: slice, seed: int
) -> list[Outcome]:
    """Subsample, unbalance and add noise to the labels in `train`. Other rows are unchanged.

    All targets keep the same rows, which are selected by the classes of the first target.
    """
    if corruption == LabelCorruptionOptions():
        return targets
    if not targets:
        raise InputError("label subsampling and label noise require labels; pass --target")
    rng = np.random.default_rng(derive_stage_seed("regime", seed))
    kept_indices = _sample_labeled_rows(targets[0], corruption, train, rng)
    corrupted = []
    for target in targets:
        subsampled = _keep_labels(target, kept_indices, train)
        corrupted.append(_add_label_noise(subsampled, corruption.label_noise, train, rng))
    return corrupted


def _sample_labeled_rows(
    target: Outcome, corruption: LabelCorruptionOptions, train: slice, rng: np.random.Generator
) -> np.ndarray:
    """Return the indices of the rows in `train` that keep their labels."""
    row_indices = rng.permutation(np.arange(train.start or 0, train.stop))
    row_indices = row_indices[: round(corruption.labelled * len(row_indices))]
    if corruption.labels_per_class is None and corruption.imbalance == 1:
        return row_indices
    if not target.classes:
        raise InputError(
            f"--labels-per-class and --imbalance require classes, but {target.name!r} is numeric"
        )
    row_indices = row_indices[target.weights.numpy()[row_indices] > 0]
    class_ids = target.values.numpy()[row_indices]
    kept_fractions = np.geomspace(1, 1 / corruption.imbalance, len(target.classes))
    kept_indices = []
    for class_id, fraction in enumerate(kept_fractions):
        class_indices = row_indices[class_ids == class_id][: corruption.labels_per_class]
        kept_count = max(1, round(fraction * len(class_indices)))
        kept_indices.append(class_indices[:kept_count])
    return np.concatenate(kept_indices)


def _keep_labels(target: Outcome, kept_indices: np.ndarray, train: slice) -> Outcome:
    """Set the weights in `train` to 0 except at `kept_indices`, and rescale them to mean 1."""
    weights = target.weights.clone()
    weights[train] = 0
    weights[kept_indices] = target.weights[kept_indices]
    weights[train] /= weights[train].mean().clamp(min=torch.finfo().tiny)
    return replace(target, weights=weights)


def _add_label_noise(
    target: Outcome, noise_fraction: float, train: slice, rng: np.random.Generator
) -> Outcome:
    """Resample `noise_fraction` of the labels in `train`.

    A class is drawn uniformly from all classes, including the current one. A numeric label is drawn
    from the labels in `train`.
    """
    labeled_indices = (train.start or 0) + np.flatnonzero(target.weights[train].numpy())
    labeled_indices = rng.permutation(labeled_indices)
    values = target.values.numpy().copy()
    population = np.arange(len(target.classes)) if target.classes else values[labeled_indices]
    noisy_indices = labeled_indices[: round(noise_fraction * len(labeled_indices))]
    values[noisy_indices] = rng.choice(population, len(noisy_indices))
    noisy_target = replace(target, values=torch.from_numpy(values))
    if not noisy_target.has_distinct_labels(train):
        raise InputError(
            f"too few training labels of {target.name!r} remain: "
            "at least two distinct values are required"
        )
    return noisy_target


def read_class_vectors(pattern: str, read_options: ReadOptions, target: Outcome) -> Tensor:
    """Read prior vectors for the classes of `target`, such as word vectors of their names.

    The table at `pattern` has the classes in a column named `class` or `target.name`, or else in
    its first column. The result has shape (class_count, dimension).
    """
    if not isinstance(target, MulticlassOutcome):
        raise InputError(
            f"--class-vectors requires three classes or more, but {target.name!r} is {target.kind}"
        )
    table_options = ReadOptions(encoding=read_options.encoding, decimal=read_options.decimal)
    table = TypedTable(read_table(pattern, table_options), table_options)
    if len(table.column_names) < 2:
        raise InputError(f"{pattern} must have a class column and at least one vector column")
    class_column_names = ("class", target.name.casefold())
    matching_names = [name for name in table.column_names if name.casefold() in class_column_names]
    class_column = (matching_names or table.column_names)[0]
    row_keys = [
        _normalize_integer_label(label or "") for label in table.read_text(class_column).to_pylist()
    ]
    unmatched_classes = [
        label for label in target.classes if row_keys.count(_normalize_integer_label(label)) != 1
    ]
    if unmatched_classes:
        raise InputError(
            f"{pattern} must have a header, and exactly one row for "
            f"{format_name_list(unmatched_classes)} in its column {class_column!r}"
        )
    vectors = extract_vectors(table, [name for name in table.column_names if name != class_column])
    row_indices = [row_keys.index(_normalize_integer_label(label)) for label in target.classes]
    return torch.from_numpy(vectors[row_indices])
