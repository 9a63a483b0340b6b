"""Detection and decoding of time columns, and the cyclic features derived from them.

A time column contains timestamps, Unix epoch numbers, Excel serial dates or digit-only dates.

The column of a time split is not itself a feature, because every held-out value is outside the
training range. Its features are its phase in each cycle that the training rows cover. Such a
feature has the name `COLUMN:CYCLE` and the kind `cycle:ENCODING`.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from binexp.data.arrow_types import convert_to_floats, is_text
from binexp.data.dataset import FeatureColumn, make_column
from binexp.data.typed_table import TypedTable
from binexp.exceptions import InputError

SECONDS_PER_HOUR = 3_600
SECONDS_PER_DAY = 86_400
SECONDS_PER_YEAR = 31_556_952

# Encodings. Their names are stored in the kinds of derived features.
TIMESTAMP_ENCODING = "timestamp"
EXCEL_ENCODING = "excel"
EPOCH_UNITS_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
YEAR_LAST_ENCODINGS = ("%d%m%Y", "%m%d%Y")
SIX_DIGIT_ENCODINGS = ("%Y%m", "%y%m%d", "%d%m%y", "%m%d%y")
# In order of precedence: 2024010100 is also a valid epoch number. A group has equal precedence.
ENCODING_GROUPS = [
    ("%Y%m%d",),
    YEAR_LAST_ENCODINGS,
    ("%y%m%d%H",),
    ("%Y%m%d%H",),
    ("%Y%m%d%H%M",),
    ("%Y%m%d%H%M%S",),
    SIX_DIGIT_ENCODINGS,
    tuple(EPOCH_UNITS_PER_SECOND),
    (EXCEL_ENCODING,),
]
EXCEL_UNIX_EPOCH_DAY = 25_569  # the serial number of 1970-01-01
MIN_ENCODED_VALUE = 10_000  # No encoding has a smaller valid value.
# The range of valid times, in seconds since 1970.
MIN_DIGIT_DATE_SECONDS = -70 * SECONDS_PER_YEAR
MIN_SERIAL_TIME_SECONDS = 3 * SECONDS_PER_YEAR  # for epoch numbers and Excel dates
MAX_TIME_SECONDS = 130 * SECONDS_PER_YEAR

# Detection of a sorted column.
SAMPLE_ROW_COUNT = 500
MAX_MISSING_FRACTION = 0.05
MIN_ORDERED_PAIR_FRACTION = 0.95
MIN_ORDERED_STEP_FRACTION = 0.99
MIN_STEP_COUNT = 100

# Words of a column name that distinguish a time from an id or a quantity.
TIME_WORDS = {"t", "ts", "dt", "at", "time", "timestamp", "date", "datetime", "epoch", "hour"}
TIME_WORDS |= {"day", "week", "month", "created", "updated"}
ID_WORDS = {"id", "uid", "key", "no", "num", "number", "code", "index", "phone"}
ID_WORDS |= {"user", "userid", "account", "customer", "item"}
QUANTITY_WORDS = {"spent", "per", "duration", "elapsed", "since", "until", "total", "avg", "mean"}
# With such a name, any number is a time, for example the index of a day.
TIME_INDEX_NAME_PATTERN = re.compile(
    r"(event |log )?(ts|time|timestamp|date|datetime|day|week|month|year)"
    r"( (block )?(index|idx|id|s|ms|num|number))?"
)
# Limits for a column whose name has none of these words. Ids typically span a wider range.
MIN_UNNAMED_TIME_SECONDS = 25 * SECONDS_PER_YEAR
MAX_UNNAMED_TIME_SECONDS = 70 * SECONDS_PER_YEAR
MAX_UNNAMED_SPAN_SECONDS = 10 * SECONDS_PER_YEAR

# Derived features.
CYCLE_PREFIX = "cycle:"
CYCLE_SECONDS = {"hour": SECONDS_PER_DAY, "weekday": 7 * SECONDS_PER_DAY, "month": SECONDS_PER_YEAR}
MIN_CYCLE_COUNT = 1.9  # Within a single cycle, the phase is equivalent to the absolute time.


@dataclass(frozen=True)
class TimeColumn:
    """A column decoded as points in time."""

    name: str
    values: np.ndarray  # seconds since 1970, or raw numbers if `encoding` is None; NaN if missing
    encoding: str | None


def read_times(table: TypedTable, name: str, encoding: str | None = None) -> TimeColumn:
    """Read column `name`. Its numbers are decoded with `encoding` if they are valid in it."""
    values = table.read_parsed(name)
    if is_text(values):
        example = values.drop_null()[0].as_py()
        raise InputError(
            f"column {name!r} must contain times, but {example!r} cannot be parsed as a number or "
            "a date; if it is a date, pass --date-format"
        )
    if pa.types.is_timestamp(values.type):
        return TimeColumn(name, convert_to_floats(values), TIMESTAMP_ENCODING)
    return decode_times(name, convert_to_floats(values), encoding, table.options.date_format)


def decode_times(name: str, numbers: np.ndarray, *preferred_encodings: str | None) -> TimeColumn:
    """Decode `numbers` with the first valid one of `preferred_encodings` and `ENCODING_GROUPS`.

    If none is valid, the result has the raw `numbers` and no encoding.
    """
    preferred_groups = [
        (encoding,)
        for encoding in preferred_encodings
        if encoding and encoding != TIMESTAMP_ENCODING
    ]
    sample = _sample_finite_values(numbers)
    for encodings in preferred_groups + ENCODING_GROUPS:
        candidates = []
        for encoding in encodings:
            if _decode_seconds(sample, encoding) is None:
                continue
            seconds = _decode_seconds(numbers, encoding)
            if seconds is not None:
                candidates.append(TimeColumn(name, seconds, encoding))
        if encodings == YEAR_LAST_ENCODINGS and len(candidates) > 1:
            _check_same_order(*candidates)
        if candidates:
            # Choose the shortest span: a two-digit day that is misread as the year spans decades.
            return min(
                candidates, key=lambda times: np.nanmax(times.values) - np.nanmin(times.values)
            )
    return TimeColumn(name, numbers, None)


def _decode_seconds(numbers: np.ndarray, encoding: str) -> np.ndarray | None:
    """Return seconds since 1970, or None if any of `numbers` is invalid in `encoding`."""
    is_present = ~np.isnan(numbers)
    if not is_present.any():
        return None
    if encoding in EPOCH_UNITS_PER_SECOND:
        seconds = numbers / EPOCH_UNITS_PER_SECOND[encoding]
    elif encoding == EXCEL_ENCODING:
        seconds = ((numbers - EXCEL_UNIX_EPOCH_DAY) * SECONDS_PER_DAY).round(3)
    else:
        digit_count = len(pd.Timestamp(0).strftime(encoding))
        values = numbers[is_present]
        # A number omits the leading zero of its first field, so it may be one digit short.
        has_valid_length = (
            values.min() >= 10 ** (digit_count - 2) and values.max() < 10**digit_count
        )
        if not has_valid_length or (values % 1).any():
            return None
        value_ids, distinct_values = pd.factorize(values.astype(np.int64))
        texts = pc.utf8_lpad(pa.array(distinct_values).cast(pa.string()), digit_count, "0")
        timestamps = pc.strptime(texts, encoding, "s", error_is_null=True)
        seconds = np.full(len(numbers), np.nan)
        seconds[is_present] = convert_to_floats(timestamps)[value_ids]
    min_seconds = MIN_DIGIT_DATE_SECONDS if "%" in encoding else MIN_SERIAL_TIME_SECONDS
    is_valid = (seconds >= min_seconds) & (seconds <= MAX_TIME_SECONDS)
    return seconds if np.array_equal(is_valid, is_present) else None


def _check_same_order(day_first: TimeColumn, month_first: TimeColumn) -> None:
    """Raise `InputError` if two decodings of a column sort its rows differently."""
    if (np.diff(month_first.values[np.argsort(day_first.values)]) < 0).any():
        raise InputError(
            f"ambiguous date format in column {day_first.name!r}: the day or the month may be "
            f"first; pass --date-format {' or '.join(YEAR_LAST_ENCODINGS)}"
        )


def _sample_finite_values(values: np.ndarray) -> np.ndarray:
    """Return the finite values of an evenly spaced sample, or all finite values if it has none."""
    sample = values[:: 1 + len(values) // SAMPLE_ROW_COUNT]
    if not np.isfinite(sample).any():
        sample = values
    return sample[np.isfinite(sample)]


def find_sorted_times(
    table: TypedTable, names: list[str], parsed_columns: list[FeatureColumn]
) -> list[TimeColumn]:
    """Return the time columns among `names` by which the rows are sorted.

    Columns that are in `parsed_columns` are not parsed again.
    """
    numeric_columns = {
        column.name: column for column in parsed_columns if column.numbers is not None
    }
    table_head = TypedTable(table.table.slice(0, SAMPLE_ROW_COUNT), table.options)
    sorted_columns = []
    for name in names:
        with suppress(InputError):  # A column that cannot be parsed is not a time column.
            if name in numeric_columns:
                times = _decode_column(numeric_columns[name])
            else:
                times = read_times(table, name) if _may_contain_times(table_head, name) else None
            if times and _is_time_column(times) and is_nearly_sorted(times.values):
                sorted_columns.append(times)
    return sorted_columns


def is_nearly_sorted(values: np.ndarray) -> bool:
    """Return whether `values` are nearly ascending or descending, overall or within long runs."""
    is_finite = np.isfinite(values)
    if is_finite.mean() < 1 - MAX_MISSING_FRACTION:
        return False
    sample = _sample_finite_values(values)
    pair_signs = np.sign(np.triu(sample - sample[:, None]))
    if pair_signs.any() and _compute_majority_fraction(pair_signs) >= MIN_ORDERED_PAIR_FRACTION:
        return True
    step_signs = np.sign(np.diff(values[is_finite]))
    if np.count_nonzero(step_signs) < MIN_STEP_COUNT:
        return False
    return _compute_majority_fraction(step_signs) >= MIN_ORDERED_STEP_FRACTION


def _compute_majority_fraction(signs: np.ndarray) -> float:
    """Return the fraction of the nonzero `signs` that have the more frequent sign."""
    return float(0.5 + abs(signs.sum()) / (2 * max(int(np.count_nonzero(signs)), 1)))


def _decode_column(column: FeatureColumn) -> TimeColumn | None:
    """Decode a numeric `column`, or return None if a sample shows that it is not a time column."""
    assert column.numbers is not None
    if column.kind == "time":
        return TimeColumn(column.name, column.numbers, TIMESTAMP_ENCODING)
    has_small_values = (column.numbers[:SAMPLE_ROW_COUNT] < MIN_ENCODED_VALUE).any()
    if has_small_values and not _is_time_index_name(column.name):
        return None
    sample = decode_times(column.name, _sample_finite_values(column.numbers))
    return decode_times(column.name, column.numbers) if _is_time_column(sample) else None


def _may_contain_times(table_head: TypedTable, name: str) -> bool:
    if name in table_head.categorical_columns:
        return False
    try:
        table_head.read_parsed(name)
    except InputError:  # Later rows may resolve whether the day or the month is first.
        return True
    return bool(read_times(table_head, name).encoding) or _is_time_index_name(name)


def _is_time_column(times: TimeColumn) -> bool:
    """Return whether the name or the values rule out a sorted id or quantity."""
    if times.encoding == TIMESTAMP_ENCODING or _is_time_index_name(times.name):
        return True
    words = _split_words(times.name)
    if times.encoding is None or QUANTITY_WORDS.intersection(words):
        return False
    if TIME_WORDS.intersection(words):
        return True
    if ID_WORDS.intersection(words) or times.encoding in (EXCEL_ENCODING, *SIX_DIGIT_ENCODINGS):
        return False
    start = np.nanmin(times.values)
    stop = np.nanmax(times.values)
    is_counter = stop - start <= max(len(times.values), SECONDS_PER_DAY)
    max_stop = min(MAX_UNNAMED_TIME_SECONDS, start + MAX_UNNAMED_SPAN_SECONDS)
    return bool(start > MIN_UNNAMED_TIME_SECONDS and stop < max_stop and not is_counter)


def _is_time_index_name(name: str) -> bool:
    return bool(TIME_INDEX_NAME_PATTERN.fullmatch(" ".join(_split_words(name))))


def _split_words(name: str) -> list[str]:
    """Return the lowercase words of a snake_case or camelCase `name`."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def derive_time_features(times: TimeColumn, train_indices: np.ndarray) -> list[FeatureColumn]:
    """Return, in source order, the cyclic features that vary within `train_indices`."""
    if times.encoding is None:
        return []
    finite_indices = train_indices[np.isfinite(times.values[train_indices])]
    span_seconds = np.ptp(times.values[finite_indices])
    features = []
    for cycle, period_seconds in CYCLE_SECONDS.items():
        if span_seconds >= MIN_CYCLE_COUNT * period_seconds:
            feature = _make_cycle_feature(times, cycle)
            if np.ptp(feature.keys[finite_indices]):
                features.append(feature)
    return features


def get_source_name(name: str, kind: str) -> str:
    """Return the name of the input column from which the feature `name` is computed."""
    return name.rpartition(":")[0] if kind.startswith(CYCLE_PREFIX) else name


class TimeFeatureReader:
    """Computes the time features of new rows, and decodes each source column of `table` once."""

    def __init__(self, table: TypedTable) -> None:
        self._table = table
        self._cache: dict[tuple[str, str], TimeColumn] = {}  # by source column name and encoding

    def read_feature(self, name: str, kind: str) -> FeatureColumn:
        """Compute the feature `name`, whose `kind` starts with `CYCLE_PREFIX`."""
        source_name, _, cycle = name.rpartition(":")
        key = (source_name, kind.removeprefix(CYCLE_PREFIX))
        if key not in self._cache:
            self._cache[key] = self._read_source(*key)
        return _make_cycle_feature(self._cache[key], cycle)

    def _read_source(self, source_name: str, encoding: str) -> TimeColumn:
        times = read_times(self._table, self._table.find_column(source_name), encoding)
        if times.encoding is None and not np.isnan(times.values).all():
            raise InputError(
                f"column {source_name!r} contained times in training, but its values here, such as "
                f"{np.nanmin(times.values):.15g}, are not valid times; "
                "pass --date-format or --missing"
            )
        return TimeColumn(source_name, times.values, encoding)


def _make_cycle_feature(times: TimeColumn, cycle: str) -> FeatureColumn:
    """Return the phase of `times` in `cycle`, in UTC. Phase 0 is midnight, Monday or January."""
    is_missing = ~np.isfinite(times.values)
    seconds = np.where(is_missing, 0, np.floor(times.values)).astype(np.int64)
    if cycle == "hour":
        phases = seconds // SECONDS_PER_HOUR % 24
    elif cycle == "weekday":
        phases = (seconds // SECONDS_PER_DAY + 3) % 7  # 1970-01-01 was a Thursday.
    else:
        phases = seconds.astype("datetime64[s]").astype("datetime64[M]").astype(np.int64) % 12
    column = make_column(f"{times.name}:{cycle}", pa.array(phases, mask=is_missing), slice(None))
    return replace(column, kind=f"{CYCLE_PREFIX}{times.encoding}")
