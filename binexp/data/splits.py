"""Assignment of rows to the train, val and test splits, and to blocks for resampling.

A split id is an index into `SPLITS`. A unit is a set of rows that must stay in one block, such as
the rows of one group, of one time, or the copies of one row. `unit_keys` has one key for each row.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from binexp.data.arrow_types import convert_to_floats
from binexp.data.parsing import parse_dates
from binexp.data.times import TIMESTAMP_ENCODING, TimeColumn, decode_times, is_nearly_sorted
from binexp.data.typed_table import TypedTable
from binexp.exceptions import InputError, make_unknown_name_error
from binexp.options import EVALUATION_SPLITS, HOLDOUT, SPLITS, DataOptions
from binexp.utils.hashing import derive_stage_seed

TRAIN_ID, VAL_ID, TEST_ID = range(len(SPLITS))
VAL_START_QUANTILE = 0.7
TEST_START_QUANTILE = 0.8
MAX_BLOCK_COUNT = 200  # in each split
MIN_COPY_FRACTION = 0.02  # of a stratum; fewer copies change its score by less than this
# A time split is the default only if train, val and test get these fractions of the rows.
MIN_TIME_SPLIT_FRACTIONS = (0.3, 0.02, 0.02)
TIME_SPLIT_SAMPLE_ROW_COUNT = 100_000
COLUMN_STRATEGIES = ("time", "group", "column")  # written as STRATEGY:COL
STRATEGIES = ("random", "order", *COLUMN_STRATEGIES)
SPLIT_ID_BY_NAME = {
    "train": TRAIN_ID,
    "training": TRAIN_ID,
    "val": VAL_ID,
    "valid": VAL_ID,
    "validation": VAL_ID,
    "dev": VAL_ID,
    "test": TEST_ID,
    "testing": TEST_ID,
}


@dataclass(frozen=True)
class SplitSpec:
    """A parsed --split option."""

    strategy: str
    column: str | None = None

    def __str__(self) -> str:
        return f"{self.strategy}:{self.column}" if self.column else self.strategy

    @property
    def is_seeded(self) -> bool:
        """Whether the split depends on --split-seed."""
        return self.strategy in ("random", "group")


@dataclass(frozen=True)
class Split:
    """A permutation of the source rows in which each split is contiguous."""

    order: np.ndarray  # source indices: train and any holdout, each shuffled, then val, then test
    block_edges: dict[str, np.ndarray]  # by split, the boundaries of its blocks in `order`

    @property
    def slices(self) -> dict[str, slice]:
        """The range of each split in `order`."""
        return {
            name: slice(int(edges[0]), int(edges[-1])) for name, edges in self.block_edges.items()
        }

    @property
    def fitted_slices(self) -> list[slice]:
        """The ranges of train and of any holdout."""
        return [
            row_slice for name, row_slice in self.slices.items() if name not in EVALUATION_SPLITS
        ]


def find_split_column(table: TypedTable) -> str | None:
    """Return the column named `split`, in any case, if one of its values is a split name."""
    for name in table.column_names:
        if name.casefold() != "split":
            continue
        if (_parse_split_ids(table.read_text(name).unique()) >= 0).any():
            return name
    return None


def choose_split_spec(
    options: DataOptions, table: TypedTable, group_column: str | None
) -> SplitSpec:
    """Parse --split. The default is a `split` column, else `group_column`, else a random split."""
    if options.split is None:
        if split_column := find_split_column(table):
            return SplitSpec("column", split_column)
        return SplitSpec("group" if group_column else "random", group_column)
    strategy, _, column = options.split.partition(":")
    if strategy not in STRATEGIES:
        choices = [_format_split_syntax(name) for name in STRATEGIES]
        raise make_unknown_name_error("split", strategy, choices)
    if (strategy in COLUMN_STRATEGIES) != bool(column):
        syntax = _format_split_syntax(strategy)
        raise InputError(f"invalid split {options.split!r}; pass --split {syntax}")
    return SplitSpec(strategy, table.find_column(column) if column else None)


def _format_split_syntax(strategy: str) -> str:
    return f"{strategy}:COL" if strategy in COLUMN_STRATEGIES else strategy


def choose_default_times(candidates: list[TimeColumn]) -> TimeColumn | None:
    """Return the highest-resolution column of `candidates` that gives each split enough rows."""
    for times in sorted(candidates, key=lambda times: -np.count_nonzero(np.diff(times.values))):
        sample = times.values[:: 1 + len(times.values) // TIME_SPLIT_SAMPLE_ROW_COUNT]
        split_ids = _split_by_time(sample[np.isfinite(sample)])
        fractions = np.bincount(split_ids, minlength=len(SPLITS)) / len(split_ids)
        if (fractions >= MIN_TIME_SPLIT_FRACTIONS).all():
            return times
    return None


def split_rows(
    spec: SplitSpec,
    table: TypedTable,
    strata: np.ndarray,
    options: DataOptions,
    *,
    times: TimeColumn | None = None,
    original_indices: np.ndarray | None = None,
    query_count: int = 0,
) -> Split:
    """Split the rows according to `spec`. A time split requires `times`.

    A random split is stratified by `strata`, and takes the last `query_count` rows, if any, as the
    test rows. A copy gets the split of its row in `original_indices`, except in a column split.
    """
    if options.cuts and spec.strategy != "time":
        raise InputError("--cuts requires --split time:COL")
    seed = options.split_seed if spec.is_seeded else 0
    rng = np.random.default_rng(derive_stage_seed("split", seed))
    row_count = len(strata)
    unit_keys = np.arange(row_count) if spec.strategy == "order" else rng.permutation(row_count)
    if original_indices is not None:
        is_copy = original_indices != np.arange(row_count)
        if spec.strategy != "column" or options.holdout or _has_many_copies(is_copy, strata):
            unit_keys = unit_keys[original_indices]

    match spec.strategy, spec.column:
        case "time", _:
            assert times is not None
            unit_keys = _compute_time_keys(times, strata, original_indices)
            if options.cuts:
                split_ids = _split_at_cuts(
                    unit_keys, times, options.cuts, table.options.date_format
                )
            else:
                split_ids = _split_by_time(unit_keys)
        case "group", str(name):
            unit_keys = _draw_group_keys(table, name, original_indices, rng)
            split_ids = _split_in_order(unit_keys)
        case "column", str(name):
            split_ids = _read_split_ids(table, name)
        case "order", _:
            split_ids = _split_in_order(unit_keys)
        case _ if query_count:
            is_val = _split_stratified(strata[:-query_count], rng) == VAL_ID
            split_ids = np.append(np.where(is_val, VAL_ID, TRAIN_ID), np.full(query_count, TEST_ID))
        case _:
            split_ids = _split_stratified(strata, rng, original_indices)

    indices_by_split = _group_rows_by_split(split_ids, unit_keys, options.holdout)
    for split_name, row_indices in indices_by_split.items():
        if not len(row_indices):
            holdout = f" with --holdout {options.holdout:g}" if options.holdout else ""
            reason = "" if original_indices is None else ", as copies of a row stay in one split"
            raise InputError(f"--split {spec}{holdout} leaves no {split_name} rows{reason}")
    return _order_rows(indices_by_split, unit_keys, rng)


def make_training_split(strata: np.ndarray, original_indices: np.ndarray | None) -> Split:
    """Return a stratified split with 90% of the rows in train, 10% in val and none in test."""
    rng = np.random.default_rng(derive_stage_seed("split", 0))
    is_val = _split_stratified(strata, rng, original_indices) == VAL_ID
    if not is_val.any():
        raise InputError(f"{len(strata)} sample(s) are too few for a validation split")
    train_indices = rng.permutation(np.flatnonzero(~is_val))
    val_indices = rng.permutation(np.flatnonzero(is_val))
    edges = np.array([0, len(train_indices), len(strata), len(strata)])
    return Split(
        order=np.concatenate([train_indices, val_indices]),
        block_edges={name: edges[index : index + 2] for index, name in enumerate(SPLITS)},
    )


def _group_rows_by_split(
    split_ids: np.ndarray, unit_keys: np.ndarray, holdout_fraction: float | None
) -> dict[str, np.ndarray]:
    """Return the source indices of each split. The holdout takes the last units of train."""
    train_indices = np.flatnonzero(split_ids == TRAIN_ID)
    indices_by_split = {"train": train_indices}
    if holdout_fraction and len(train_indices):
        is_holdout = _compute_quantiles(unit_keys[train_indices]) > 1 - holdout_fraction
        indices_by_split["train"] = train_indices[~is_holdout]
        indices_by_split[HOLDOUT] = train_indices[is_holdout]
    indices_by_split["val"] = np.flatnonzero(split_ids == VAL_ID)
    indices_by_split["test"] = np.flatnonzero(split_ids == TEST_ID)
    return indices_by_split


def _order_rows(
    indices_by_split: dict[str, np.ndarray], unit_keys: np.ndarray, rng: np.random.Generator
) -> Split:
    """Shuffle train and holdout, sort val and test by unit, and divide each split into blocks."""
    ordered_indices = []
    block_edges = {}
    start = 0
    for split_name, row_indices in indices_by_split.items():
        if split_name in EVALUATION_SPLITS:
            permutation = np.argsort(unit_keys[row_indices], kind="stable")
            sorted_keys = unit_keys[row_indices[permutation]]
        else:
            permutation = _draw_permutation(len(row_indices), rng)
            sorted_keys = np.arange(len(row_indices))
        ordered_indices.append(row_indices[permutation])
        block_edges[split_name] = start + _compute_block_edges(sorted_keys)
        start += len(row_indices)
    return Split(np.concatenate(ordered_indices), block_edges)


def _compute_block_edges(sorted_keys: np.ndarray) -> np.ndarray:
    """Return the boundaries of nearly equal blocks that keep equal keys together."""
    uniform_starts = np.arange(MAX_BLOCK_COUNT) * len(sorted_keys) // MAX_BLOCK_COUNT
    starts = np.searchsorted(sorted_keys, sorted_keys[uniform_starts])
    return np.append(np.unique(starts), len(sorted_keys))


def _draw_permutation(count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `rng.permutation(count).argsort()`, in linear time."""
    permutation = np.empty(count, dtype=np.int64)
    permutation[rng.permutation(count)] = np.arange(count)
    return permutation


def _has_many_copies(is_copy: np.ndarray, strata: np.ndarray) -> bool:
    """Return whether a stratum has enough copies to override a time or split column."""
    return bool(pd.Series(is_copy).groupby(strata).mean().max() >= MIN_COPY_FRACTION)


def _split_by_quantile(quantiles: np.ndarray) -> np.ndarray:
    return np.digitize(quantiles, [VAL_START_QUANTILE, TEST_START_QUANTILE])


def _split_in_order(unit_keys: np.ndarray) -> np.ndarray:
    return _split_by_quantile(_compute_quantiles(unit_keys))


def _compute_quantiles(unit_keys: np.ndarray) -> np.ndarray:
    """Return for each row the quantile of its unit's middle row, so that no unit is divided."""
    _, unit_ids, counts = np.unique(unit_keys, return_inverse=True, return_counts=True)
    return ((counts.cumsum() - counts / 2) / len(unit_keys))[unit_ids]


def _split_stratified(
    strata: np.ndarray, rng: np.random.Generator, original_indices: np.ndarray | None = None
) -> np.ndarray:
    """Return random split ids that have the same proportions in each stratum."""
    if original_indices is not None:
        distinct_indices, inverse = np.unique(original_indices, return_inverse=True)
        return _split_stratified(strata[distinct_indices], rng)[inverse]
    permutation = _draw_permutation(len(strata), rng)
    stratum_ids = (strata - strata.min()).astype(np.int16)  # NumPy sorts int16 in linear time.
    order = permutation[np.argsort(stratum_ids[permutation], kind="stable")]
    counts = np.bincount(stratum_ids)
    starts = counts.cumsum() - counts
    ranks_in_stratum = np.arange(len(strata)) - starts.repeat(counts)
    split_ids = np.empty(len(strata), dtype=np.int64)
    split_ids[order] = _split_by_quantile((ranks_in_stratum + 0.5) / counts.repeat(counts))
    return split_ids


def _draw_group_keys(
    table: TypedTable, name: str, original_indices: np.ndarray | None, rng: np.random.Generator
) -> np.ndarray:
    """Return unit keys that put the groups of column `name` in random order."""
    values = table.read_typed(name)
    _check_no_missing_values(values, name)
    group_ids = values.dictionary_encode().indices.to_numpy()
    if original_indices is not None:
        group_ids = _merge_groups(group_ids, original_indices)
    return rng.permutation(group_ids.max() + 1)[group_ids]


def _merge_groups(group_ids: np.ndarray, original_indices: np.ndarray) -> np.ndarray:
    """Renumber `group_ids` so that groups with copies of the same row get the same id."""
    from scipy.sparse import coo_array, csgraph  # Slow to import, and rarely needed.

    group_count = group_ids.max() + 1
    edges = (group_ids, group_ids[original_indices])
    adjacency = coo_array((np.ones(len(group_ids)), edges), shape=(group_count, group_count))
    _, component_ids = csgraph.connected_components(adjacency, directed=False)
    return component_ids[group_ids]


def _compute_time_keys(
    times: TimeColumn, strata: np.ndarray, original_indices: np.ndarray | None
) -> np.ndarray:
    """Return each row's time, or its earliest copy's if many copies have different times."""
    values = _fill_missing_times(times)
    if original_indices is None:
        return values
    earliest = pd.Series(values).groupby(original_indices).transform("min").to_numpy()
    return earliest if _has_many_copies(earliest != values, strata) else values


def _fill_missing_times(times: TimeColumn) -> np.ndarray:
    """Fill each missing time from an adjacent row, which requires a sorted column."""
    is_missing = np.isnan(times.values)
    if not is_missing.any():
        return times.values
    if not is_nearly_sorted(times.values):
        raise _make_missing_value_error(times.name, int(is_missing.argmax()))
    return pd.Series(times.values).ffill().bfill().to_numpy()


def _split_by_time(time_keys: np.ndarray) -> np.ndarray:
    """Split as `_split_in_order` does, but give each split a distinct time if there are three."""
    distinct_times, counts = np.unique(time_keys, return_counts=True)
    split_ids = _split_by_quantile((counts.cumsum() - counts / 2) / len(time_keys))
    if len(distinct_times) < len(SPLITS):
        return split_ids[np.searchsorted(distinct_times, time_keys)]
    test_start = np.clip(np.searchsorted(split_ids, TEST_ID), 2, len(distinct_times) - 1)
    val_start = np.clip(np.searchsorted(split_ids, VAL_ID), 1, test_start - 1)
    return np.digitize(time_keys, distinct_times[[val_start, test_start]])


def _split_at_cuts(
    time_keys: np.ndarray, times: TimeColumn, cuts: tuple[str, ...], date_format: str | None
) -> np.ndarray:
    """Return split ids such that val starts at `cuts[0]` and test at `cuts[1]`."""
    boundaries = _parse_cuts(times, cuts, date_format)
    if len(boundaries) != 2 or boundaries[0] >= boundaries[1]:
        raise InputError(
            f"--cuts requires two increasing values of {times.name!r}: "
            "the start of val and the start of test"
        )
    if boundaries[0] <= time_keys.min() or boundaries[1] > time_keys.max():
        time_range = [time_keys.min(), time_keys.max()]
        first, last = pd.to_datetime(time_range, unit="s") if times.encoding else time_range
        raise InputError(f"--cuts must be within the range of {times.name!r}, {first} to {last}")
    return np.digitize(time_keys, boundaries)


def _parse_cuts(times: TimeColumn, cuts: tuple[str, ...], date_format: str | None) -> np.ndarray:
    """Convert `cuts` (dates, or numbers in the column's encoding) to the scale of `times`."""
    try:
        numbers = np.array(cuts, dtype=np.float64)
    except ValueError:
        if times.encoding is None:
            raise InputError(
                f"column {times.name!r} contains numbers, not dates; pass --cuts as numbers"
            ) from None
        try:
            return convert_to_floats(parse_dates("--cuts", pa.array(cuts), date_format)[0])
        except InputError:
            raise InputError(
                "--cuts contains an invalid or ambiguous date; use the format YYYY-MM-DD"
            ) from None
    if times.encoding is None:
        return numbers
    encoding = date_format if times.encoding == TIMESTAMP_ENCODING else times.encoding
    decoded = decode_times("--cuts", numbers, encoding)
    if decoded.encoding is None and times.encoding != TIMESTAMP_ENCODING:
        raise InputError(f"column {times.name!r} contains dates; pass --cuts as valid dates")
    return decoded.values


def _read_split_ids(table: TypedTable, name: str) -> np.ndarray:
    texts = table.read_text(name)
    _check_no_missing_values(texts, name)
    split_ids = _parse_split_ids(texts)
    invalid_indices = np.flatnonzero(split_ids < 0)
    if len(invalid_indices):
        invalid_text = texts[invalid_indices[0]].as_py()
        raise make_unknown_name_error(f"split in column {name!r}:", invalid_text, SPLITS)
    return split_ids


def _parse_split_ids(texts: pa.Array) -> np.ndarray:
    """Return the split id of each text, or -1 if it is not in `SPLIT_ID_BY_NAME`."""
    indices = pc.index_in(pc.utf8_lower(texts), pa.array(list(SPLIT_ID_BY_NAME))).fill_null(-1)
    return np.array([*SPLIT_ID_BY_NAME.values(), -1])[indices.to_numpy()]


def _check_no_missing_values(values: pa.Array, name: str) -> None:
    if values.null_count:
        raise _make_missing_value_error(name, pc.index(values.is_null(), True).as_py())


def _make_missing_value_error(name: str, row_index: int) -> InputError:
    return InputError(f"cannot split by column {name!r}: row {row_index + 1:,} has a missing value")
