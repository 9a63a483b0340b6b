"""Detection of copied rows, as opposed to independent events that have equal features.

Equal rows are copies if the value frequencies of the columns do not explain their number, and if
their labels conflict far less often than those of independent rows would.

A group is a set of rows that are equal in the compared columns. A measurement is a continuous
column: non-integer numbers, or hashed vectors.
"""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from binexp.data.dataset import FeatureColumn
from binexp.utils.arithmetic import ceil_div

HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
COLUMN_SAMPLE_ROW_COUNT = 50_000

# Hashing of vectors.
VECTOR_KIND = "vector"  # the `kind` of a column of hashed vectors
SCALE_SAMPLE_ROW_COUNT = 512
PREFILTER_COORDINATE_COUNT = 8
HASH_CHUNK_VALUE_COUNT = 1 << 22
VECTOR_RESOLUTION_BITS = 128  # for all coordinates together
MIN_BITS_PER_COORDINATE = 4
MAX_BITS_PER_COORDINATE = 24

# Selection of the compared columns.
MIN_MEASUREMENT_COPY_FRACTION = 1e-4  # With fewer duplicates, the search is skipped.
MAX_MEASUREMENT_MATCH_COUNT = 0.1  # rows expected to equal a row in all measurements by chance
# A column is treated as a row id if a row's value occurs in fewer other rows than this, on average.
# The thresholds are tried in order; the first also excludes an index that restarts.
ROW_ID_MATCH_THRESHOLDS = (1.0, 0.01, 0.0)

# Tests on the group sizes.
MIN_REPLICATED_GROUP_COUNT = 30  # All their sizes are even by chance with a probability of 1e-9.
# With a larger mean group size, the table is an event log of a few categories.
MAX_DISCRETE_GROUP_SIZE = 20
MAX_CONTINUOUS_GROUP_SIZE = 100
MAX_ENTITY_DISTINCT_FRACTION = 0.95  # A single measurement with fewer distinct values is an id.
# The observed number of equal pairs must exceed the expected number by this much.
MIN_EXCESS_RATIO = 1.5
MIN_EXCESS_Z_SCORE = 6
MIN_MAJORITY_EXCESS_RATIO = 100  # if nearly all repeated rows have the majority label
LOG2_BUCKET_OFFSET = 40  # Bucket 0 is for an expected match count of 2**-40 or less.

# Tests on the labels. A conflict ratio is observed conflicts over those expected by chance.
MAX_CONFLICT_RATIO = 0.25
MAX_SUBSET_CONFLICT_RATIO = 0.1
MAX_ENTITY_CONFLICT_RATIO = 0.02
MIN_SUBSET_EXPECTED_CONFLICT_COUNT = 30
MIN_REPEATED_MINORITY_RATIO = 0.5  # minority fraction of repeated groups over that of all groups
MAX_MINORITY_FRACTION = 0.3


def find_copies(
    columns: list[FeatureColumn], labels: np.ndarray, *, is_strict: bool = False
) -> np.ndarray | None:
    """Return the index of each row's first occurrence, or None if no row is a copy.

    With `is_strict`, equal rows are copies only if almost none of their `labels` conflict.
    """
    original_indices = _find_measurement_copies(columns, labels)
    if original_indices is not None:
        return original_indices
    for subset in _list_column_subsets(columns):
        hashes = _hash_columns(subset)
        if not _count_duplicates(hashes):
            return None
        ignores_time = _count_time_columns(subset) < _count_time_columns(columns)
        original_indices = _match_copies(subset, hashes, labels, is_strict or ignores_time)
        if original_indices is not None:
            return original_indices
    return None


def hash_vectors(vectors: np.ndarray) -> FeatureColumn:
    """Return a column whose keys are equal for vectors that differ at most by rounding."""
    dimension = vectors.shape[1]
    sample = vectors[:: 1 + len(vectors) // SCALE_SAMPLE_ROW_COUNT].astype(np.float64)
    deviations = np.abs(sample - np.median(sample, axis=0))
    scales = np.median(deviations, axis=0)
    scales = np.where(scales > 0, scales, deviations.mean(axis=0))
    bit_count = np.clip(
        VECTOR_RESOLUTION_BITS // dimension, MIN_BITS_PER_COORDINATE, MAX_BITS_PER_COORDINATE
    )
    inverse_steps = 2.0**bit_count / np.where(scales > 0, scales, 1)

    def hash_coordinates(x: np.ndarray, coordinates: slice) -> np.ndarray:
        # Adding 0.0 converts -0.0 to 0.0.
        rounded = np.rint(x[:, coordinates] * inverse_steps[coordinates]) + 0.0
        return _hash_rows(rounded.view(np.int64).T)

    # Hash a few coordinates first, then all coordinates of the rows that collide.
    stride = ceil_div(dimension, PREFILTER_COORDINATE_COUNT)
    keys = hash_coordinates(vectors, slice(None, None, stride))
    colliding_indices = np.flatnonzero(pd.Index(keys).duplicated(keep=False))
    chunk_count = 1 + len(colliding_indices) * dimension // HASH_CHUNK_VALUE_COUNT
    for row_indices in np.array_split(colliding_indices, chunk_count):
        keys[row_indices] = hash_coordinates(vectors[row_indices], slice(None))
    return FeatureColumn(VECTOR_KIND, VECTOR_KIND, keys.view(np.int64), None)


def _find_measurement_copies(columns: list[FeatureColumn], labels: np.ndarray) -> np.ndarray | None:
    """Find copies by their measurements alone, even if a source or an export date differs."""
    measurements = _select_measurements(columns)
    if not 0 < len(measurements) < len(columns):
        return None
    hashes = _hash_columns(measurements)
    # Equal zeros and missing values are no evidence, so a row needs two other values, or a vector.
    nonzero_counts = sum(
        2 if column.numbers is None else np.abs(column.numbers) > 0 for column in measurements
    )
    is_sparse = np.less(nonzero_counts, 2)
    if np.any(is_sparse):
        hashes[is_sparse] = _hash_columns([column[is_sparse] for column in columns])
    if _count_duplicates(hashes) <= MIN_MEASUREMENT_COPY_FRACTION * len(hashes):
        return None
    return _match_copies(measurements, hashes, labels, is_strict=True)


def _select_measurements(columns: list[FeatureColumn]) -> list[FeatureColumn]:
    """Return the continuous columns with repeated values, if they rarely all match by chance."""
    match_counts = {
        column: _estimate_match_count(column) for column in columns if _is_continuous(column)
    }
    measurements = [
        column for column, count in match_counts.items() if count or _count_duplicates(column.keys)
    ]
    if any(column.kind == VECTOR_KIND for column in measurements):
        return measurements
    if len(measurements) < 2:
        return []
    row_count = len(columns[0].keys)
    match_probability = np.prod([match_counts[column] / row_count for column in measurements])
    return measurements if row_count * match_probability <= MAX_MEASUREMENT_MATCH_COUNT else []


def _list_column_subsets(columns: list[FeatureColumn]) -> list[list[FeatureColumn]]:
    """Return growing subsets of `columns`, each of which omits fewer possible row ids."""
    # A measurement is never a row id.
    match_counts = {
        column: np.inf if _is_continuous(column) else _estimate_match_count(column)
        for column in columns
    }
    subsets = [[column for column in columns if match_counts[column] >= ROW_ID_MATCH_THRESHOLDS[0]]]
    for threshold in ROW_ID_MATCH_THRESHOLDS:
        subset = [
            column
            for column in columns
            if match_counts[column] >= threshold or column.kind == "time"
        ]
        subsets.append(subset)
    # The subsets are nested, so those of equal size are equal.
    return list({len(subset): subset for subset in subsets if subset}.values())


def _is_continuous(column: FeatureColumn) -> bool:
    if column.kind == VECTOR_KIND:
        return True
    return column.kind == "number" and not column.is_integer_valued(slice(COLUMN_SAMPLE_ROW_COUNT))


def _count_time_columns(columns: list[FeatureColumn]) -> int:
    return sum(column.kind == "time" for column in columns)


def _estimate_match_count(column: FeatureColumn) -> float:
    """Estimate the mean number of other rows that have a row's value."""
    row_count = len(column.keys)
    sample = column.keys
    if row_count > COLUMN_SAMPLE_ROW_COUNT:
        sample = np.random.default_rng(0).choice(sample, COLUMN_SAMPLE_ROW_COUNT, replace=False)
    _, counts = np.unique(sample, return_counts=True)
    return float(counts @ (counts - 1) * row_count / len(sample) ** 2)


def _hash_columns(columns: list[FeatureColumn]) -> np.ndarray:
    """Hash each row. Measurements are rounded to float32, as a copy may have been stored so."""
    with np.errstate(over="ignore"):
        return _hash_rows(
            column.numbers.astype(np.float32).view(np.int32)
            if column.numbers is not None and _is_continuous(column)
            else column.keys
            for column in columns
        )


def _hash_rows(key_columns: Iterable[np.ndarray]) -> np.ndarray:
    hashes = np.zeros(1, dtype=np.uint64)
    for keys in key_columns:
        hashes = hashes ^ keys.astype(np.int64, copy=False).view(np.uint64)
        hashes *= HASH_MULTIPLIER
        hashes ^= hashes >> np.uint64(32)
    return hashes


def _count_duplicates(hashes: np.ndarray) -> int:
    return int(np.count_nonzero(np.diff(np.sort(hashes)) == 0))


def _find_first_indices(ids: np.ndarray) -> np.ndarray:
    """Return the first index of each id. `ids` must be numbered in order of first appearance."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(ids), prepend=-1))


def _match_copies(
    columns: list[FeatureColumn], hashes: np.ndarray, labels: np.ndarray, is_strict: bool
) -> np.ndarray | None:
    """Test whether rows with equal `hashes` are copies, and return as `find_copies` does."""
    group_ids = pd.factorize(hashes)[0]
    group_sizes = np.bincount(group_ids)
    first_indices = _find_first_indices(group_ids)
    has_measurement = any(map(_is_continuous, columns))
    max_mean_size = MAX_CONTINUOUS_GROUP_SIZE if has_measurement else MAX_DISCRETE_GROUP_SIZE
    has_large_groups = group_sizes.mean() > max_mean_size
    if has_large_groups and np.gcd.reduce(group_sizes) == 1:
        return None
    class_ids = pd.factorize(labels, use_na_sentinel=False)[0]
    if has_large_groups and not _is_replicated(group_ids, class_ids):
        return None

    group_classes = class_ids[first_indices]
    has_conflict = np.bincount(group_ids, class_ids != group_classes[group_ids]) > 0
    class_fractions = np.bincount(class_ids) / len(class_ids)
    conflict_probabilities = 1 - class_fractions[group_classes] ** (group_sizes - 1)
    expected_matches, has_entities = _compute_expected_matches(columns, first_indices)
    # Repeated events of one entity, or at different times, are copies only if no label changes.
    max_ratio = MAX_ENTITY_CONFLICT_RATIO if has_entities or is_strict else MAX_CONFLICT_RATIO
    has_copies = _has_excess_consistent_pairs(
        group_sizes=group_sizes,
        group_classes=group_classes,
        expected_matches=expected_matches,
        has_conflict=has_conflict,
        conflict_probabilities=conflict_probabilities,
        max_conflict_ratio=max_ratio,
    )
    if not (has_copies or _is_replicated(group_ids, class_ids)):
        return None

    # A large group that chance explains, or whose labels conflict, consists of independent events.
    is_independent = (group_sizes > MAX_DISCRETE_GROUP_SIZE) & (2 * expected_matches > group_sizes)
    is_independent |= (group_sizes > MAX_CONTINUOUS_GROUP_SIZE) & has_conflict
    return np.where(is_independent[group_ids], np.arange(len(group_ids)), first_indices[group_ids])


def _has_excess_consistent_pairs(
    *,
    group_sizes: np.ndarray,
    group_classes: np.ndarray,
    expected_matches: np.ndarray,
    has_conflict: np.ndarray,
    conflict_probabilities: np.ndarray,
    max_conflict_ratio: float,
) -> bool:
    """Return whether there are more equal pairs, with fewer label conflicts, than by chance.

    Each array has shape (group_count,). Independent events can outnumber the copies, so the test
    is repeated on nested subsets, from the groups with the lowest `expected_matches` to all groups.
    """
    log_matches = np.log2(expected_matches + 2.0**-LOG2_BUCKET_OFFSET)
    bucket_ids = log_matches.astype(np.int64) + LOG2_BUCKET_OFFSET

    def sum_by_subset(values: np.ndarray) -> np.ndarray:
        return np.bincount(bucket_ids, values).cumsum()

    observed_pairs = sum_by_subset(group_sizes * (group_sizes - 1))
    expected_pairs = sum_by_subset(group_sizes * expected_matches)
    margin = MIN_EXCESS_Z_SCORE * np.sqrt(2 * expected_pairs)
    is_excess = observed_pairs > MIN_EXCESS_RATIO * expected_pairs + margin

    is_consistent = has_conflict.sum() <= max_conflict_ratio * conflict_probabilities.sum()
    # The features can determine the majority label, so its groups alone are weak evidence.
    is_minority = group_classes != np.bincount(group_classes).argmax()
    minority_fraction = is_minority.mean()
    repeated_fraction = is_minority[group_sizes > 1].mean()
    if repeated_fraction / MIN_REPEATED_MINORITY_RATIO < minority_fraction < MAX_MINORITY_FRACTION:
        is_consistent &= observed_pairs[-1] > MIN_MAJORITY_EXCESS_RATIO * expected_pairs[-1]

    observed_conflicts = sum_by_subset(has_conflict * is_minority)
    expected_conflicts = sum_by_subset(conflict_probabilities * is_minority)
    max_subset_ratio = min(max_conflict_ratio, MAX_SUBSET_CONFLICT_RATIO)
    is_subset_consistent = observed_conflicts <= max_subset_ratio * expected_conflicts
    is_subset_consistent &= expected_conflicts >= MIN_SUBSET_EXPECTED_CONFLICT_COUNT
    return bool((is_excess & (is_consistent | is_subset_consistent)).any())


def _is_replicated(group_ids: np.ndarray, class_ids: np.ndarray) -> bool:
    """Return whether the group sizes of some class have a common divisor, as after tiling."""
    group_count = group_ids.max() + 1
    pair_ids, sizes = np.unique(class_ids * group_count + group_ids, return_counts=True)
    class_starts = np.flatnonzero(np.diff(pair_ids // group_count, prepend=-1))
    has_enough_groups = np.diff(class_starts, append=len(pair_ids)) >= MIN_REPLICATED_GROUP_COUNT
    return bool((np.gcd.reduceat(sizes, class_starts)[has_enough_groups] > 1).any())


def _compute_expected_matches(
    columns: list[FeatureColumn], first_indices: np.ndarray
) -> tuple[np.ndarray, bool]:
    """Return how many other rows would equal each group if the columns were independent.

    `first_indices` has the first row of each group. Also return whether the groups could be
    entities, that is, whether the columns are an id and its attributes.
    """
    group_count = len(first_indices)
    if any(column.kind == VECTOR_KIND for column in columns):
        return np.zeros(group_count), False
    row_count = len(columns[0].keys)
    # The column with the highest cardinality is the possible entity id.
    id_column = max(
        columns, key=lambda column: len(pd.unique(column.keys[:COLUMN_SAMPLE_ROW_COUNT]))
    )
    is_single_measurement = len(columns) == 1 and _is_continuous(id_column)
    if is_single_measurement and group_count <= MAX_ENTITY_DISTINCT_FRACTION * row_count:
        return np.zeros(group_count), True
    entity_ids = pd.factorize(id_column.keys)[0]
    entity_first_indices = _find_first_indices(entity_ids)[entity_ids]
    is_group_key = entity_ids.max() + 1 == group_count
    expected_matches = np.bincount(entity_ids)[entity_ids[first_indices]] - 1.0
    for column in columns:
        keys = column.keys
        # An attribute of the entity, such as a user's country, makes no match less probable.
        is_attribute = all(
            np.array_equal(keys[:stop], keys[entity_first_indices[:stop]])
            for stop in (COLUMN_SAMPLE_ROW_COUNT, None)
        )
        if column is not id_column and (is_group_key or not is_attribute):
            has_small_keys = keys.min() >= 0 and keys.max() < row_count  # No hash table is needed.
            value_ids = keys if has_small_keys else pd.factorize(keys)[0]
            match_probabilities = (np.bincount(value_ids) - 1) / (row_count - 1)
            expected_matches *= match_probabilities[value_ids[first_indices]]
    return expected_matches, bool(is_group_key and not _is_continuous(id_column))
