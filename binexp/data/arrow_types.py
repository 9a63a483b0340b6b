"""Conversion of Arrow and pandas columns to numbers or text, independent of type and time unit.

The type that a source declares for a column is recorded in the metadata of its Arrow field. A
string field without metadata is untyped text, as read from a CSV file, and its type is inferred.
"""

from collections.abc import Collection

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from binexp.data.parsing import cast_exact_integers, find_inexact_integers
from binexp.exceptions import InputError

NOMINAL_METADATA = {b"kind": b"nominal"}  # Categories, even if the values look like numbers.
STRING_METADATA = {b"kind": b"string"}  # Text in which digits alone do not imply a number.
NUMERIC_METADATA = {b"kind": b"numeric"}  # Text that must be parsed as numbers.
UNTYPED_METADATA = {b"kind": b"untyped"}  # Untyped text that stays untyped in a Parquet file.

TICKS_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}

# pandas registers its period and interval types with Arrow when it first converts one.
pa.array(pd.PeriodIndex([], freq="D"))


def is_text(column: pa.Array | pa.Field) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def is_binary(column: pa.Array) -> bool:
    return (
        pa.types.is_binary(column.type)
        or pa.types.is_large_binary(column.type)
        or pa.types.is_fixed_size_binary(column.type)
    )


def is_numeric_type(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is an integer or a floating-point type."""
    return pa.types.is_integer(data_type) or pa.types.is_floating(data_type)


def mark_declared_types(table: pa.Table, categorical_names: Collection[str] = ()) -> pa.Table:
    """Return `table` with basic Arrow types, and with the declared types in the field metadata.

    Dictionary columns and the columns in `categorical_names` are marked as nominal.
    """
    columns = []
    fields = []
    for field, source_column in zip(table.schema, table.columns, strict=True):
        column = _convert_to_basic_type(source_column)
        if pa.types.is_dictionary(field.type) or field.name in categorical_names:
            metadata = NOMINAL_METADATA
        elif field.metadata in (NOMINAL_METADATA, UNTYPED_METADATA):
            metadata = field.metadata
        elif is_text(column):
            metadata = STRING_METADATA
        else:
            metadata = None
        columns.append(column)
        fields.append(pa.field(field.name, column.type, metadata=metadata))
    return pa.table(columns, schema=pa.schema(fields))


def _convert_to_basic_type(column: pa.ChunkedArray) -> pa.ChunkedArray | pa.Array:
    """Replace a dictionary, view or extension type with one that compute functions accept."""
    if pa.types.is_dictionary(column.type):
        return _convert_to_basic_type(column.cast(column.type.value_type))
    if pa.types.is_string_view(column.type):
        return column.cast(pa.large_string())
    if pa.types.is_binary_view(column.type):
        return column.cast(pa.binary())
    if not isinstance(column.type, pa.BaseExtensionType):
        return column
    match column.type.extension_name:
        case "pandas.period":
            return pa.array(column.to_pandas().dt.to_timestamp())
        case "pandas.interval":
            return _convert_to_strings(column.to_pandas())
        case "arrow.uuid":
            return _convert_to_strings(pd.Series(column.to_pylist(), dtype=object))
    return column.combine_chunks().storage


def convert_series(series: pd.Series) -> tuple[pa.Field, pa.Array]:
    """Convert a DataFrame column to Arrow. Mixed or unknown object types become untyped text."""
    metadata = NOMINAL_METADATA if series.dtype == "category" else None
    if isinstance(series.dtype, pd.SparseDtype):
        series = series.astype(series.dtype.subtype)
    try:
        array = pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        array = _convert_to_strings(series)
        metadata = metadata or UNTYPED_METADATA
    if pa.types.is_dictionary(array.type):  # Arrow cannot cast a dictionary of extension values.
        array = array.dictionary.take(array.indices)
        metadata = NOMINAL_METADATA
    return pa.field(str(series.name), array.type, metadata=metadata), array


def _convert_to_strings(series: pd.Series) -> pa.Array:
    return pa.array(series.astype(object).map(str, na_action="ignore"), pa.large_string())


def convert_to_numbers(column: pa.Array, *, normalizes_units: bool = True) -> pa.Array:
    """Convert a non-text `column` to integers, float64 or timestamps, with null in place of NaN.

    Times of day become seconds. If `normalizes_units` is true, durations also become seconds, and
    integer decimals beyond 64 bits become text, because they are ids.
    """
    column_type = column.type
    if pa.types.is_integer(column_type) or pa.types.is_timestamp(column_type):
        return column
    if pa.types.is_date(column_type):
        return column.cast(pa.timestamp("ms"))
    if pa.types.is_boolean(column_type):
        return column.cast(pa.int64())
    if pa.types.is_time(column_type):
        return _convert_to_seconds(column.cast(pa.time64("ns")))
    if pa.types.is_duration(column_type):
        return _convert_to_seconds(column) if normalizes_units else column.cast(pa.int64())
    if pa.types.is_decimal(column_type):
        integers = cast_exact_integers(column)
        if integers is not None:
            return integers
        column = column.cast(pa.large_string())  # A direct cast to float is not correctly rounded.
        if column_type.scale <= 0 and normalizes_units:
            return column
    column = column.cast(pa.float64())
    return pc.if_else(pc.is_nan(column), None, column)


def _convert_to_seconds(column: pa.Array) -> pa.Array:
    ticks = column.cast(pa.int64()).cast(pa.float64(), safe=False)
    return pc.divide(ticks, float(TICKS_PER_SECOND[column.type.unit]))


def convert_to_floats(column: pa.Array) -> np.ndarray:
    """Return `column` as float64, with timestamps in Unix seconds and NaN for missing values."""
    if pa.types.is_timestamp(column.type):
        if column.type.unit == "ns":  # float64 cannot represent Unix nanoseconds exactly.
            column = column.cast(pa.timestamp("us", column.type.tz), safe=False)
        column = _convert_to_seconds(column)
    return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def format_as_text(name: str, column: pa.Array) -> pa.Array:
    """Format each value as a category label: bytes as hexadecimal, and the float 7.0 as "7".

    Raise `InputError`, which names the column `name`, if its floats may be rounded 64-bit ids.
    """
    if is_binary(column):
        labels = [None if value is None else value.hex() for value in column.to_pylist()]
        return pa.array(labels, pa.large_string())
    if not pa.types.is_floating(column.type):
        return column.cast(pa.large_string())
    is_inexact = find_inexact_integers(column)
    if is_inexact.any():
        example = column[is_inexact.argmax()].as_py()
        raise InputError(
            f"column {name!r} has categories stored as floats, such as {example:g}, whose last "
            "digits are lost; supply them as integers or strings"
        )
    floats = convert_to_numbers(column)
    is_integer = pc.and_(pc.equal(floats, pc.floor(floats)), pc.less(pc.abs(floats), 2.0**63))
    integers = pc.if_else(is_integer, floats, 0.0).cast(pa.int64())
    return pc.if_else(is_integer, integers.cast(pa.large_string()), column.cast(pa.large_string()))
