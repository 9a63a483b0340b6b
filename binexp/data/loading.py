"""The data stage: read the source, split it, validate it and build a `Dataset`."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from binexp.core.memory import concatenate_arrays
from binexp.core.outcomes import MulticlassOutcome, NumericOutcome, Outcome
from binexp.data.dataset import (
    Dataset,
    FeatureColumn,
    find_unseen_rows,
    make_column,
    make_vector_columns,
)
from binexp.data.duplicates import find_copies, hash_vectors
from binexp.data.files import compute_source_digests
from binexp.data.labels import Labels, corrupt_labels, make_outcome, read_class_vectors, read_labels
from binexp.data.leaks import MAX_LOW_CARDINALITY, check_leakage, check_split_copies
from binexp.data.outliers import (
    check_baseline_outliers,
    check_label_outliers,
    check_weight_outliers,
    find_isolated_values,
)
from binexp.data.roles import Roles, assign_roles
from binexp.data.sources import Source, load_source
from binexp.data.splits import (
    Split,
    SplitSpec,
    choose_default_times,
    make_training_split,
    split_rows,
)
from binexp.data.tables import find_columns
from binexp.data.times import (
    CYCLE_PREFIX,
    TimeColumn,
    derive_time_features,
    find_sorted_times,
    get_source_name,
    read_times,
)
from binexp.data.typed_table import TypedTable
from binexp.data.vectors import check_resolution, extract_vectors, validate_vectors
from binexp.exceptions import InputError
from binexp.fields import options_to_dict
from binexp.options import (
    PATH_NAMES,
    SIMULATOR,
    DataOptions,
    LabelCorruptionOptions,
    ReadOptions,
    select_key_options,
)

MAX_DISCRETE_COORDINATE_COUNT = 8  # With more, the embedding itself is treated as discrete.
COORDINATE_SAMPLE_ROW_COUNT = 200
REORDER_CHUNK_VALUE_COUNT = 1 << 22


def prepare_verified_dataset(
    options: DataOptions,
    read_options: ReadOptions,
    corruption: LabelCorruptionOptions,
    expected_digests: dict[str, Any],
) -> Dataset:
    """Call `prepare_dataset`, then check that the files still have `expected_digests`.

    Results are stored under these digests, which are keyed by the name of the path option.
    """
    dataset = prepare_dataset(options, read_options, corruption)
    for option_name, expected in expected_digests.items():
        path = getattr(options, option_name)
        if compute_source_digests(path) != expected:
            raise InputError(f"{path} changed while binexp was using it")
    return dataset


def prepare_dataset(
    options: DataOptions, read_options: ReadOptions, corruption: LabelCorruptionOptions
) -> Dataset:
    """Load, split and validate the data that `options` describes.

    Raise `InputError` for invalid input, including target leakage and outliers that would dominate
    a score.
    """
    # Read the inputs, in source order.
    source = load_source(options, read_options)
    table = TypedTable(source.table, read_options)
    roles = assign_roles(source, table, options)
    vectors = _read_vectors(source, table, roles, options)
    target = read_labels(table, roles.targets[0], options.task) if roles.targets else None
    columns = [make_column(name, table.read_encoded(name), slice(None)) for name in roles.features]

    # Split the rows.
    times = _find_split_times(table, roles, columns, options)
    if times:
        roles = replace(roles, split_spec=SplitSpec("time", times.name))
        columns = [column for column in columns if column.name != times.name]
    if target:
        strata = target.compute_strata()
        original_indices = _find_original_indices(table, roles, target, columns, vectors, times)
    else:
        strata = np.zeros(len(table.table) if vectors is None else len(vectors))
        original_indices = None
    split = split_rows(
        roles.split_spec,
        table,
        strata,
        options,
        times=times,
        original_indices=original_indices,
        query_count=source.query_count,
    )

    # Build the features, in split order.
    if times and _uses_time_features(options, roles, times) and vectors is None:
        columns += derive_time_features(times, split.order[split.slices["train"]])
    _reorder_columns_in_place(columns, split.order)
    if vectors is not None and options.as_features:
        columns = make_vector_columns(vectors, split.order)
    if vectors is None and not columns:
        raise InputError(
            f"{options.data} has no feature column other than that of --split {roles.split_spec}; "
            "pass --split random"
        )

    # Build the outcomes. Leakage is checked on the labels before they are corrupted.
    allowed_outliers = find_columns(table.column_names, options.allow_outliers)
    outcomes = _make_outcomes(table, roles, target, split, allowed_outliers) if target else []
    _check_input_leakage(table, roles, options, columns, vectors, outcomes, split, original_indices)
    targets = slice(len(roles.targets))
    for row_slice in split.fitted_slices:
        outcomes[targets] = corrupt_labels(
            outcomes[targets], corruption, row_slice, options.split_seed
        )

    user_predictions = _read_user_predictions(table, roles, outcomes, split, allowed_outliers)
    class_vectors = None
    if options.class_vectors:
        class_vectors = read_class_vectors(options.class_vectors, read_options, outcomes[0])
    return Dataset(
        options=_resolve_options(options, read_options, corruption, roles, outcomes, columns),
        source_indices=split.order,
        block_edges=split.block_edges,
        outcomes=outcomes,
        columns=columns,
        vectors=None if vectors is None or columns else _reorder_vectors(vectors, split.order),
        embedding_columns=roles.embedding,
        column_formats=table.column_formats,
        user_predictions=user_predictions,
        user_neighbors=_reindex_neighbors(source.neighbors, split),
        class_vectors=class_vectors,
        is_unseen=torch.from_numpy(
            find_unseen_rows(columns, split.slices["train"], split.slices["test"])
        ),
        original_indices=None if original_indices is None else original_indices[split.order],
        true_predictions=_select_true_predictions(source, roles, outcomes, split),
    )


def make_vector_dataset(x: np.ndarray, y: Any = None) -> Dataset:
    """Build a dataset for fitting only, with a train and a val split and no test rows.

    `x` has shape (row_count, dimension), and `y` is None or has one label for each row.
    """
    if y is not None and len(y) != len(x):
        raise InputError(f"y has {len(y):,} labels for {len(x):,} vectors")
    check_resolution(validate_vectors(x, "the array"))
    if y is None:
        split = make_training_split(np.zeros(len(x)), None)
        outcomes = []
    else:
        table = TypedTable(pa.table({"y": np.ravel(y)}), ReadOptions())
        labels = read_labels(table, "y", None)
        if not labels.classes:
            labels = _clip_outliers(labels)
        original_indices = find_copies([hash_vectors(x)], labels.values)
        split = make_training_split(labels.compute_strata(), original_indices)
        outcomes = [make_outcome(labels, "target", split, np.ones(len(x)))]
    return Dataset(
        source_indices=split.order,
        block_edges=split.block_edges,
        outcomes=outcomes,
        vectors=_reorder_vectors(x, split.order),
    )


def _clip_outliers(labels: Labels) -> Labels:
    """Clip isolated values to the range of the rest. Use only for labels that are never scored."""
    values = labels.values[~np.isnan(labels.values)]
    inliers = values[~find_isolated_values(values)]
    return replace(labels, values=labels.values.clip(inliers.min(), inliers.max()))


def _read_vectors(
    source: Source, table: TypedTable, roles: Roles, options: DataOptions
) -> np.ndarray | None:
    vectors = extract_vectors(table, roles.embedding) if roles.embedding else source.vectors
    if vectors is not None and not options.as_features:
        check_resolution(vectors)
    return vectors


def _find_split_times(
    table: TypedTable, roles: Roles, columns: list[FeatureColumn], options: DataOptions
) -> TimeColumn | None:
    """Return the column of a time split: the requested one, or one by which the file is sorted."""
    if roles.split_spec.strategy == "time":
        return read_times(table, str(roles.split_spec.column))
    times = choose_default_times(find_sorted_times(table, roles.time_candidates, columns))
    if times is None and options.time_features:
        raise InputError("--time-features requires a time split; pass --split time:COL")
    return times


def _uses_time_features(options: DataOptions, roles: Roles, times: TimeColumn) -> bool:
    is_enabled = options.split is None if options.time_features is None else options.time_features
    return is_enabled and times.name not in roles.dropped


def _find_original_indices(
    table: TypedTable,
    roles: Roles,
    target: Labels,
    columns: list[FeatureColumn],
    vectors: np.ndarray | None,
    times: TimeColumn | None,
) -> np.ndarray | None:
    """Return the result of `find_copies` on the inputs and any time or group split column."""
    spec = roles.split_spec
    compared = list(columns) if vectors is None else [hash_vectors(vectors)]
    if times:
        keys = times.values.view(np.int64)
        compared.append(FeatureColumn(times.name, "time", keys, times.values))
    elif spec.strategy == "group" and spec.column:
        compared.append(make_column(spec.column, table.read_typed(spec.column), slice(None)))
    return find_copies(compared, target.values, is_strict=spec.strategy == "column")


def _reorder_columns_in_place(columns: list[FeatureColumn], order: np.ndarray) -> None:
    """Replace one column at a time, so that peak memory grows by one column only.

    This holds only if `columns` has the only reference to each column.
    """
    for index, column in enumerate(columns):
        numbers = None if column.numbers is None else column.numbers.take(order)
        columns[index] = replace(column, keys=column.keys.take(order), numbers=numbers)


def _reorder_vectors(vectors: np.ndarray, order: np.ndarray) -> Tensor:
    """Return `vectors[order]`, copied in chunks."""
    index_chunks = np.array_split(order, 1 + vectors.size // REORDER_CHUNK_VALUE_COUNT)
    chunks = (vectors[row_indices] for row_indices in index_chunks)
    return torch.from_numpy(concatenate_arrays(chunks, len(order)))


def _reindex_neighbors(neighbors: np.ndarray | None, split: Split) -> np.ndarray | None:
    """Convert the rows and the values of `neighbors` from source order to split order."""
    if neighbors is None:
        return None
    test_start = split.block_edges["test"][0]
    query_indices = split.order[test_start:] - test_start
    return split.order.argsort()[neighbors[query_indices]]


def _make_outcomes(
    table: TypedTable, roles: Roles, target: Labels, split: Split, allowed_outliers: list[str]
) -> list[Outcome]:
    """Build the targets and probes. Columns in `allowed_outliers` skip the outlier check."""
    weights = _read_row_weights(table, roles.weight)
    if roles.weight and roles.weight not in allowed_outliers:
        check_weight_outliers(roles.weight, weights, target.compute_strata(), split)
    outcomes = []
    for name in roles.targets + roles.probes:
        labels = target if name == target.name else read_labels(table, name, None)
        if not labels.classes and name not in allowed_outliers:
            check_label_outliers(name, labels.values, weights, split)
        role = "target" if name in roles.targets else "probe"
        positive = roles.positive_labels.get(name)
        outcomes.append(make_outcome(labels, role, split, weights, positive, is_strict=True))
    return outcomes


def _read_row_weights(table: TypedTable, name: str | None) -> np.ndarray:
    if name is None:
        return np.ones(len(table.table))
    weights = table.read_numbers(name, "the weight")
    if weights.min() < 0:
        raise InputError(f"weight column {name!r} is negative in row {weights.argmin() + 1:,}")
    return weights


def _check_input_leakage(
    table: TypedTable,
    roles: Roles,
    options: DataOptions,
    columns: list[FeatureColumn],
    vectors: np.ndarray | None,
    outcomes: list[Outcome],
    split: Split,
    original_indices: np.ndarray | None,
) -> None:
    """Check the split column, the features and the embedding columns, except --allow-leak's."""
    names = table.column_names + [column.name for column in columns]
    allowed_leaks = find_columns(names, options.allow_leak)
    spec = roles.split_spec
    is_split_checked = spec.strategy == "column" and spec.column not in allowed_leaks
    if is_split_checked and original_indices is not None:
        check_split_copies(str(spec.column), outcomes[0], split, original_indices)
    candidates = [
        column
        for column in columns
        if get_source_name(column.name, column.kind) not in allowed_leaks
    ]
    if not options.as_features:
        candidates += _list_discrete_coordinates(roles.embedding, vectors, split, allowed_leaks)
    check_leakage(candidates, outcomes, split, original_indices)


def _list_discrete_coordinates(
    names: list[str], vectors: np.ndarray | None, split: Split, allowed_leaks: list[str]
) -> list[FeatureColumn]:
    """Return the low-cardinality embedding columns, which may be labels that the glob matched."""
    if vectors is None or len(names) < 2:
        return []
    sample = vectors[split.order[:COORDINATE_SAMPLE_ROW_COUNT]]
    indices = [i for i in range(len(names)) if len(np.unique(sample[:, i])) <= MAX_LOW_CARDINALITY]
    if len(indices) > MAX_DISCRETE_COORDINATE_COUNT:
        return []
    return [
        make_column(names[index], pa.array(vectors[:, index]), split.order)
        for index in indices
        if names[index] not in allowed_leaks
    ]


def _read_user_predictions(
    table: TypedTable,
    roles: Roles,
    outcomes: list[Outcome],
    split: Split,
    allowed_outliers: list[str],
) -> dict[str, Tensor]:
    """Return the --baseline predictions by outcome name."""
    predictions = {}
    for outcome in outcomes:
        if outcome.name in roles.baseline_patterns:
            pattern = roles.baseline_patterns[outcome.name]
            predictions[outcome.name] = _read_predictions(
                table, outcome, pattern, split, allowed_outliers
            )
    return predictions


def _read_predictions(
    table: TypedTable, outcome: Outcome, pattern: str, split: Split, allowed_outliers: list[str]
) -> Tensor:
    """Read predictions from the columns that match `pattern`, on the scale of `outcome.values`."""
    names = find_columns(table.column_names, [pattern])
    if isinstance(outcome, MulticlassOutcome):
        if "*" not in pattern:
            raise InputError(
                f"outcome {outcome.name!r} is multiclass; pass a pattern such as "
                "--baseline 'p_*', where * is the class"
            )
        names = [table.find_column(pattern.replace("*", label, 1)) for label in outcome.classes]
    elif len(names) > 1:
        raise InputError(
            f"the baseline of {outcome.name!r} must be one column, "
            f"but {pattern!r} matches {len(names)}"
        )
    values = np.stack([table.read_numbers(name, "the baseline") for name in names], axis=1)
    predictions = torch.from_numpy(values[split.order])
    if isinstance(outcome, NumericOutcome):
        if names[0] not in allowed_outliers:
            check_baseline_outliers(names[0], values[:, 0], outcome, split)
        return (predictions - outcome.center) / outcome.scale
    if predictions.min() < 0 or predictions.max() > 1:
        raise InputError(f"the baseline {pattern!r} must contain probabilities, from 0 to 1")
    return predictions


def _select_true_predictions(
    source: Source, roles: Roles, outcomes: list[Outcome], split: Split
) -> dict[str, Tensor]:
    """Return the simulator's probabilities for the outcomes whose positive class is 1."""
    predictions = {}
    for outcome in outcomes:
        name = outcome.name
        if name in source.true_probabilities and roles.positive_labels.get(name, "1") == "1":
            predictions[name] = torch.from_numpy(source.true_probabilities[name][split.order, None])
    return predictions


def _resolve_options(
    options: DataOptions,
    read_options: ReadOptions,
    corruption: LabelCorruptionOptions,
    roles: Roles,
    outcomes: list[Outcome],
    columns: list[FeatureColumn],
) -> dict[str, Any]:
    """Return the options in canonical form, so that equivalent commands identify one dataset."""
    target = outcomes[0] if outcomes else None
    has_time_features = any(column.kind.startswith(CYCLE_PREFIX) for column in columns)
    canonical_options = replace(
        options,
        target=target.name if target else None,
        also_target=tuple(roles.targets[1:]),
        probe=tuple(roles.probes),
        drop=tuple(sorted(roles.dropped)),
        weight=roles.weight,
        baseline=_format_by_outcome(roles.baseline_patterns, roles),
        holdout=options.holdout or None,
        task=target.kind if target else None,
        positive=_format_by_outcome(_get_positive_labels(roles, outcomes), roles),
        time_features=has_time_features or None,
        split=None if options.queries else str(roles.split_spec),
    )
    values = options_to_dict(canonical_options)
    values |= options_to_dict(read_options) | options_to_dict(corruption)
    values["simulated_users"] = values.pop("simulated_users")  # Ledgers and titles list it last.

    omitted_names = [*PATH_NAMES]
    if not roles.split_spec.is_seeded and corruption == LabelCorruptionOptions():
        omitted_names.append("split_seed")
    if roles.features:
        omitted_names.append("as_features")
    if options.data != SIMULATOR:
        omitted_names += ["simulated_rows", "simulated_users", "simulation_seed"]
    key_options = select_key_options(values)
    return {name: value for name, value in key_options.items() if name not in omitted_names}


def _get_positive_labels(roles: Roles, outcomes: list[Outcome]) -> dict[str, str]:
    """Return the positive class of the primary target and of each outcome named in --positive."""
    selected = outcomes[:1]
    selected += [outcome for outcome in outcomes[1:] if outcome.name in roles.positive_labels]
    return {outcome.name: outcome.classes[1] for outcome in selected if len(outcome.classes) == 2}


def _format_by_outcome(values: dict[str, str], roles: Roles) -> str | None:
    """Format `values` as `OUTCOME=VALUE,...`, or as `VALUE` if only the primary target has one."""
    if list(values) == roles.targets[:1]:
        return next(iter(values.values()), None)
    return ",".join(f"{name}={value}" for name, value in values.items()) or None
