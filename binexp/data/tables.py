"""Reading of Arrow tables from files or DataFrames, and lookup of their columns by name."""

from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import reduce
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from binexp.core.memory import require_memory
from binexp.data.arff import stream_arff
from binexp.data.arrow_types import convert_series, is_text, mark_declared_types
from binexp.data.delimited import stream_delimited
from binexp.data.files import (
    PartitionValues,
    check_column_count,
    find_partitions,
    translate_read_errors,
)
from binexp.exceptions import InputError, format_name_list, make_unknown_name_error
from binexp.options import ReadOptions

PARQUET_SUFFIXES = {".parquet", ".pq"}
PARQUET_SIGNATURE = b"PAR1\x15"  # The magic bytes, then the first field of a page header.
PARQUET_BUFFER_BYTES = 1 << 20
# Lower bounds on the memory that loading a dataset requires.
MIN_BYTES_PER_TEXT_BYTE = 3
MIN_BYTES_PER_PARQUET_VALUE = 24


def read_table(pattern: str, options: ReadOptions, *, keep_blank_rows: bool = False) -> pa.Table:
    """Read all files that match `pattern` into one table. See `stream_table` for the details."""
    partitions = find_partitions(pattern)
    require_memory(sum(map(_estimate_memory_bytes, partitions)), f"reading {pattern}")
    chunks = list(_stream_partitions(partitions, pattern, options, keep_blank_rows))
    return concatenate_chunks(chunks, pattern)


def _estimate_memory_bytes(path: Path) -> int:
    """Return a lower bound on the memory to load `path`. It is far too low for compressed text."""
    with translate_read_errors(path):
        if not _is_parquet(path):
            return MIN_BYTES_PER_TEXT_BYTE * path.stat().st_size
        metadata = pyarrow.parquet.read_metadata(path)
        return MIN_BYTES_PER_PARQUET_VALUE * metadata.num_rows * metadata.num_columns


def concatenate_chunks(chunks: list[pa.Table], source: str) -> pa.Table:
    """Concatenate tables whose columns may differ in type, with no loss of precision."""
    with translate_read_errors(source):
        return pa.concat_tables(_unify_text_columns(chunks), promote_options="permissive")


def _unify_text_columns(chunks: list[pa.Table]) -> Iterator[pa.Table]:
    """Cast a column to text in all `chunks` if it is text in any, as a partition key can be."""
    schemas = {chunk.schema for chunk in chunks}
    text_fields = {field.name: field for schema in schemas for field in schema if is_text(field)}
    for chunk in chunks:
        fields = [text_fields.get(field.name, field) for field in chunk.schema]
        yield chunk.cast(pa.schema(fields)) if len(schemas) > 1 else chunk


def stream_table(
    pattern: str,
    options: ReadOptions,
    *,
    keep_blank_rows: bool = False,
    include_ancestors: bool = False,
) -> Iterator[pa.Table]:
    """Yield the rows of all files that match `pattern`, in chunks.

    All files must have the same columns, in any order. Hive partition keys become columns; see
    `find_partitions` for `include_ancestors`. Rows of a text file that have only separators are
    dropped, unless `keep_blank_rows` is true.
    """
    partitions = find_partitions(pattern, include_ancestors=include_ancestors)
    yield from _stream_partitions(partitions, pattern, options, keep_blank_rows)


def _stream_partitions(
    partitions: dict[Path, PartitionValues],
    pattern: str,
    options: ReadOptions,
    keep_blank_rows: bool,
) -> Iterator[pa.Table]:
    first_path = None
    expected_names: set[str] = set()
    for path, partition_values in partitions.items():
        with translate_read_errors(path):
            for chunk in _stream_file(path, options, keep_blank_rows):
                _check_column_names(chunk.column_names, path)
                if not len(chunk):
                    continue
                chunk = _append_partition_columns(chunk, partition_values)
                if first_path is None:
                    first_path = path
                    expected_names = set(chunk.column_names)
                differing_names = sorted(expected_names ^ set(chunk.column_names))
                if differing_names:
                    raise InputError(
                        f"{path} and {first_path} differ in the columns "
                        f"{format_name_list(differing_names)}; "
                        "if the files have no header, pass --no-header"
                    )
                yield chunk
    if first_path is None:
        raise InputError(f"{pattern} has no rows")


def _append_partition_columns(chunk: pa.Table, partition_values: PartitionValues) -> pa.Table:
    """Append a constant text column for each partition key that `chunk` lacks."""
    for key, value in partition_values.items():
        if key not in chunk.column_names:
            column = pa.repeat(pa.scalar(value, pa.large_string()), len(chunk))
            chunk = chunk.append_column(key, column)
    return chunk


def _stream_file(path: Path, options: ReadOptions, keep_blank_rows: bool) -> Iterator[pa.Table]:
    if _is_parquet(path):
        return _stream_parquet(path)
    if ".arff" in (suffix.lower() for suffix in path.suffixes[-2:]):
        return stream_arff(path, options)
    chunks = stream_delimited(path, options)
    return chunks if keep_blank_rows else map(drop_blank_rows, chunks)


def _is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        if path.suffix.lower() in PARQUET_SUFFIXES:
            return True
        # Hive and Athena write Parquet files without a suffix.
        return file.read(len(PARQUET_SIGNATURE)) == PARQUET_SIGNATURE


def _stream_parquet(path: Path) -> Iterator[pa.Table]:
    with pyarrow.parquet.ParquetFile(
        path, pre_buffer=False, buffer_size=PARQUET_BUFFER_BYTES
    ) as file:
        schema = file.schema_arrow
        _check_column_names(schema.names, path)
        # pandas stores the index of a filtered frame. As a feature, it would leak the row order.
        names = [name for name in schema.names if not name.startswith("__index_level_")]
        # Parquet keeps the dictionary type only for strings; pandas lists all categoricals.
        categorical_names = {
            column["field_name"]
            for column in (schema.pandas_metadata or {}).get("columns", [])
            if column["pandas_type"] == "categorical"
        }
        for batch in file.iter_batches():
            yield mark_declared_types(pa.table(batch).select(names), categorical_names)


def drop_blank_rows(table: pa.Table) -> pa.Table:
    """Drop the rows that have only empty strings, which spreadsheets save around a table."""
    if not (table.num_columns and all(map(is_text, table.schema))):
        return table
    if pc.all(pc.not_equal(table[0], "")).as_py():  # Fast path: the first column has no blank.
        return table
    nonempty_masks = (pc.not_equal(column, "") for column in table.columns)
    return table.filter(reduce(pc.or_, nonempty_masks))


def convert_dataframe(frame: pd.DataFrame) -> pa.Table:
    """Convert `frame` to Arrow. A DatetimeIndex becomes a column; any other index is dropped."""
    if isinstance(frame.index, pd.DatetimeIndex) and (frame.index.name or "index") not in frame:
        frame = frame.reset_index()
    _check_column_names([str(name) for name in frame.columns], "the DataFrame")
    if frame.empty:
        raise InputError("the DataFrame has no rows")
    fields = []
    columns = []
    with translate_read_errors("the DataFrame"):
        for _, series in frame.items():
            field, column = convert_series(series)
            fields.append(field)
            columns.append(column)
        return mark_declared_types(pa.table(columns, schema=pa.schema(fields)))


def _check_column_names(names: list[str], source: Path | str) -> None:
    """Raise `InputError` if there are too many `names` or if one is repeated."""
    check_column_count(len(names), source)
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(
                f"{source} has {count} columns named {name!r}; "
                "if it has no header, pass --no-header"
            )


def find_column(names: Sequence[str], requested_name: str) -> str:
    """Return the element of `names` that equals `requested_name`, or else its only loose match.

    A loose match ignores letter case and the whitespace around the column name. Raise
    `InputError` if there is no exact match and no unique loose match.
    """
    if requested_name in names:
        return requested_name
    matches = [name for name in names if name.strip().casefold() == requested_name.casefold()]
    if len(matches) != 1:
        raise make_unknown_name_error("column", requested_name, names)
    return matches[0]


def find_columns(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """Return the distinct `names` that match `patterns`: column names, or globs such as `emb_*`."""
    selected_names = []
    for pattern in patterns:
        if pattern in names:
            selected_names.append(pattern)
            continue
        matches = [name for name in names if fnmatchcase(name, pattern)]
        selected_names += matches or [find_column(names, pattern)]
    return list(dict.fromkeys(selected_names))
