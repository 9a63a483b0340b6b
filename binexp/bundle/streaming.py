"""Streaming input and output for a bundle, with one chunk of rows in memory at a time.

`RowReader` parses new rows as the training data was parsed. `write_npy` and `write_table` write
the resulting codes and predictions.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
import torch

from binexp.bundle.drift import DriftMonitor, compute_norm_column
from binexp.bundle.model import Batch, BundleModel
from binexp.data.arrow_types import is_text
from binexp.data.dataset import FeatureColumn, make_column, make_vector_columns
from binexp.data.files import find_files
from binexp.data.parsing import ISO_FORMAT, find_inexact_integers
from binexp.data.tables import find_column, stream_table
from binexp.data.times import CYCLE_PREFIX, TimeFeatureReader
from binexp.data.typed_table import TypedTable
from binexp.data.vectors import (
    VECTOR_FILE_SUFFIXES,
    extract_vectors,
    open_vectors,
    validate_vectors,
)
from binexp.exceptions import InputError, format_name_list
from binexp.fields import build_options
from binexp.options import ReadOptions
from binexp.utils.formatting import FORMULA_ESCAPE, FORMULA_PATTERN, SIGNED_NUMBER_PATTERN

VECTOR_CHUNK_FLOAT_COUNT = 1 << 22
NORM_SAMPLE_ROW_COUNT = 256  # The maximum number of vectors per chunk that the drift check reads.
# The control characters that a terminal interprets, except tab and line breaks.
CONTROL_CHARACTER_PATTERN = r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]"


@dataclass(frozen=True)
class Chunk:
    """Consecutive input rows, with their values of the id column if one was requested."""

    batch: Batch
    ids: pa.Table | None = None


class RowReader:
    """Parses one input into chunks for a model, and adds each chunk to `drift_monitor`.

    Parameters
    ----------
    model
        The model that will read the chunks.
    run_options
        The options of the exported run.
    read_overrides
        Read options that replace those of the training data.
    id_column
        The name of a column to copy into each chunk's `ids`.
    """

    def __init__(
        self,
        model: BundleModel,
        run_options: Mapping[str, Any],
        read_overrides: Mapping[str, Any],
        id_column: str | None,
    ) -> None:
        self.input_schema = model.input_schema
        self.vocabularies = model.vocabulary_indexes
        self.run_options = run_options
        self.read_overrides = read_overrides
        self.id_column = id_column
        training_options = build_options(
            ReadOptions, {"header": True} | self.input_schema.read_options
        )
        read_options = ReadOptions(**(vars(training_options) | dict(read_overrides)))
        # The kinds of the required columns are stored, and the input may lack other columns.
        self.read_options = replace(read_options, categorical=(), numeric=())
        self.drift_monitor = DriftMonitor(self.input_schema.profiles, self.vocabularies)

    def read_files(self, pattern: str) -> Iterator[Chunk]:
        """Yield the chunks of the table or vector files that match `pattern`."""
        paths = find_files(pattern)
        if paths[0].suffix.lower() not in VECTOR_FILE_SUFFIXES:
            # Blank rows are kept, so that the output rows align with the input rows.
            tables = stream_table(
                pattern, self.read_options, keep_blank_rows=True, include_ancestors=True
            )
            first_table = next(tables)
            self._check_unexpected_header(first_table, pattern)
            yield from self.read_tables(chain([first_table], tables))
        elif self.id_column:
            raise InputError(
                f"--id {self.id_column} requires a table, but {paths[0]} contains only vectors"
            )
        else:
            for path in paths:
                yield from self.read_vectors(open_vectors(path)[0], str(path))

    def read_vectors(self, vectors: np.ndarray, source_name: str) -> Iterator[Chunk]:
        """Yield the chunks of `vectors`. `source_name` identifies them in error messages."""
        if not self.input_schema.vector_dimension:
            column_names = format_name_list(self.input_schema.input_kinds)
            raise InputError(
                f"the bundle requires a table with the columns {column_names}, not vectors"
            )
        chunk_row_count = max(1, VECTOR_CHUNK_FLOAT_COUNT // self.input_schema.vector_dimension)
        for start in range(0, max(len(vectors), 1), chunk_row_count):
            chunk_vectors = np.array(vectors[start : start + chunk_row_count])
            chunk_vectors = validate_vectors(chunk_vectors, source_name, start)
            yield Chunk(self._make_vector_batch(chunk_vectors))

    def read_tables(self, tables: Iterable[pa.Table]) -> Iterator[Chunk]:
        """Yield a chunk for each of `tables`, which are consecutive row ranges of one input."""
        input_schema = self.input_schema
        if input_schema.vector_dimension and not input_schema.embedding_columns:
            raise InputError(
                "the bundle requires vectors, not a table; pass a .npy, .npz or .fvecs file"
            )
        input_formats: dict[str, str] = {}  # The column formats of the chunks read so far.
        for table in tables:
            ids = self._select_ids(table)
            typed_table = TypedTable(
                self._select_columns(table),
                self.read_options,
                input_schema.column_formats | input_formats,
                normalizes_units=input_schema.normalizes_units,
            )
            if input_schema.embedding_columns:
                vectors = extract_vectors(typed_table, input_schema.embedding_columns)
                batch = self._make_vector_batch(vectors)
            else:
                batch = self._read_features(typed_table)
            _merge_column_formats(input_formats, typed_table.column_formats)
            yield Chunk(batch, ids)

    def _check_unexpected_header(self, table: pa.Table, pattern: str) -> None:
        """Reject a first row of 0, 1, 2... if the training data had no header.

        pandas writes those names when it saves a table that it read without a header.
        """
        if self.read_options.header is not False or "header" in self.read_overrides:
            return
        first_row = table.slice(0, 1).to_pylist()[0]
        numbered_names = [name for name in first_row if name.isdecimal()]
        if len(numbered_names) > 1 and all(first_row[name] == name for name in numbered_names):
            raise InputError(
                f"the training data had no header, but {pattern} starts with 0, 1, 2...; "
                "pass --header if those are column names, or --no-header if they are values"
            )

    def _select_ids(self, table: pa.Table) -> pa.Table | None:
        if not self.id_column:
            return None
        name = find_column(table.column_names, self.id_column)
        ids = table.select([name])
        if pa.types.is_null(ids[0].type):  # Later chunks may have non-null ids.
            return ids.cast(pa.schema({name: pa.large_string()}))
        return ids

    def _select_columns(self, table: pa.Table) -> pa.Table:
        """Return `table` with the required columns renamed to their exact training names."""
        input_names = table.column_names
        required_names = self.input_schema.embedding_columns or list(self.input_schema.input_kinds)
        if self.input_schema.embedding_columns:
            self._check_extra_embedding_columns(input_names)
        if set(required_names) <= set(input_names):
            return table
        normalized_names = {name.strip().casefold() for name in input_names}
        missing_names = [
            name for name in required_names if name.strip().casefold() not in normalized_names
        ]
        if missing_names:
            raise InputError(
                f"the bundle requires the columns {format_name_list(missing_names)}, which are "
                "missing from the input"
            )
        renames = {find_column(input_names, name): name for name in required_names}
        fields = [field.with_name(renames.get(field.name, field.name)) for field in table.schema]
        return pa.table(table.columns, schema=pa.schema(fields))

    def _check_extra_embedding_columns(self, input_names: list[str]) -> None:
        """Reject columns that match the `--embedding` pattern but were absent in training."""
        pattern = self.run_options["embedding"]
        allowed_names = [
            *self.input_schema.embedding_columns,
            *self.run_options.get("drop", []),
            self.id_column or "",
        ]
        normalized_names = {name.casefold() for name in allowed_names}
        extra_names = [
            name
            for name in input_names
            if fnmatchcase(name.casefold(), pattern.casefold())
            and name.casefold() not in normalized_names
        ]
        if extra_names:
            raise InputError(
                f"the bundle requires vectors of dimension {self.input_schema.vector_dimension} "
                f"from the columns {pattern!r}, but in this input that pattern also matches "
                f"{format_name_list(extra_names)}"
            )

    def _read_features(self, typed_table: TypedTable) -> list[FeatureColumn]:
        time_reader = TimeFeatureReader(typed_table)
        columns = []
        for name, kind in self.input_schema.kinds.items():
            if kind.startswith(CYCLE_PREFIX):
                column = time_reader.read_feature(name, kind)
                self.drift_monitor.add_columns([column])
            else:
                column = self._read_column(typed_table, name, kind)
            columns.append(column)
        return columns

    def _read_column(self, typed_table: TypedTable, name: str, kind: str) -> FeatureColumn:
        values = typed_table.read_as_kind(name, kind)
        column = make_column(name, values, slice(None))
        self.drift_monitor.add_columns([column])
        if kind == "category":
            null_label = typed_table.get_category_format(name).null_label
            if null_label:
                return make_column(name, values.fill_null(null_label), slice(None))
        if kind != "number" or name not in self.vocabularies:
            return column

        vocabulary = self.vocabularies[name]
        profile = self.input_schema.profiles.get(name)
        if not (profile and profile.is_discrete):
            return _round_to_vocabulary(column, vocabulary)
        unparsed_values = typed_table.table[name]
        is_stored_as_float = pa.types.is_floating(unparsed_values.type)
        _check_id_precision(name, unparsed_values if is_stored_as_float else values, vocabulary)
        return column

    def _make_vector_batch(self, vectors: np.ndarray) -> Batch:
        if vectors.shape[1] != self.input_schema.vector_dimension:
            raise InputError(
                f"the bundle requires vectors of dimension {self.input_schema.vector_dimension}, "
                f"not {vectors.shape[1]}"
            )
        if (
            self.input_schema.kinds
        ):  # With `--as-features`, each coordinate is a feature of the encoder.
            columns = make_vector_columns(vectors, slice(None))
            self.drift_monitor.add_columns(columns)
            return columns
        stride = 1 + len(vectors) // NORM_SAMPLE_ROW_COUNT
        self.drift_monitor.add_columns([compute_norm_column(vectors[::stride])])
        return torch.tensor(vectors)


def _merge_column_formats(input_formats: dict[str, str], chunk_formats: Mapping[str, str]) -> None:
    """Add `chunk_formats` to `input_formats`, and reject a format that differs between chunks."""
    for name, column_format in chunk_formats.items():
        if column_format == ISO_FORMAT:
            continue
        previous_format = input_formats.setdefault(name, column_format)
        if previous_format != column_format:
            raise InputError(
                f"the format of {name or 'numbers'!r} changes within the input, from "
                f"{previous_format!r} to {column_format!r}; pass --date-format or --decimal"
            )


def _check_id_precision(name: str, values: pa.Array, vocabulary: pd.Index) -> None:
    """Reject float `values` whose type cannot represent every integer id in `vocabulary`."""
    if not (pa.types.is_floating(values.type) and find_inexact_integers(values).any()):
        return
    ids = vocabulary.to_numpy()
    with np.errstate(over="ignore", invalid="ignore"):
        is_representable = ids.astype(values.type.to_pandas_dtype()).astype(np.int64) == ids
    if not is_representable.all():
        raise InputError(
            f"column {name!r} had large integer ids in training, but here it has floats, which "
            "round them; supply every id as an integer or a string"
        )


def _round_to_vocabulary(column: FeatureColumn, vocabulary: pd.Index) -> FeatureColumn:
    """Replace each unseen non-integer with the `vocabulary` value that equals it in float32.

    This matches numbers that were stored at a different precision than the training data.
    """
    assert column.numbers is not None
    is_unseen = vocabulary.get_indexer(pd.Index(column.keys)) < 0
    is_fractional = column.numbers > np.floor(column.numbers)
    row_indices = np.flatnonzero(is_unseen & is_fractional)
    if not len(row_indices):
        return column
    # The key of a non-integer is its float64 bit pattern.
    vocabulary_numbers = vocabulary.to_numpy().view(np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        rounded_vocabulary, first_indices = np.unique(
            vocabulary_numbers.astype(np.float32), return_index=True
        )
    rounded_numbers = pd.Index(column.numbers[row_indices].astype(np.float32))
    match_indices = pd.Index(rounded_vocabulary).get_indexer(rounded_numbers)
    has_match = match_indices >= 0
    row_indices = row_indices[has_match]
    vocabulary_indices = first_indices[match_indices[has_match]]
    keys = column.keys.copy()
    keys[row_indices] = vocabulary[vocabulary_indices]
    numbers = column.numbers.copy()
    numbers[row_indices] = vocabulary_numbers[vocabulary_indices]
    return replace(column, keys=keys, numbers=numbers)


def write_npy(chunks: Iterable[np.ndarray], path: Path) -> int:
    """Write the concatenation of the 2-D `chunks` to an .npy file, and return the row count."""
    row_count = 0
    with path.open("wb") as file:
        for chunk in map(np.ascontiguousarray, chunks):
            row_count += len(chunk)
            header = np.lib.format.header_data_from_array_1_0(chunk)
            header["shape"] = (row_count, chunk.shape[1])
            # numpy pads the header, so it can be rewritten in place as the row count grows.
            file.seek(0)
            np.lib.format.write_array_header_1_0(file, header)
            file.seek(0, os.SEEK_END)
            file.write(chunk.data)
    return row_count


def write_table(chunks: Iterable[pa.Table], path: Path) -> int:
    """Write `chunks` to a CSV or Parquet file, by the suffix of `path`, and return the row count.

    In a CSV file, spreadsheet formulas and control characters are escaped.
    """
    is_csv = path.suffix.lower() == ".csv"
    tables = map(_escape_table, chunks) if is_csv else iter(chunks)
    first_table = next(tables)
    writer_class = pyarrow.csv.CSVWriter if is_csv else pyarrow.parquet.ParquetWriter
    row_count = 0
    try:
        with writer_class(path, first_table.schema) as writer:
            for table in chain([first_table], tables):
                writer.write_table(table.cast(first_table.schema))
                row_count += len(table)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise InputError(f"cannot write the --id column to {path.name}: {error}") from None
    return row_count


def _escape_table(table: pa.Table) -> pa.Table:
    column_names = _escape_column(pa.array(table.column_names)).to_pylist()
    return pa.table([_escape_column(column) for column in table.columns], column_names)


def _escape_column(column: pa.Array) -> pa.Array:
    """Escape the control characters and spreadsheet formulas in a text `column`."""
    if not is_text(column):
        return column
    if pc.any(pc.match_substring_regex(column, CONTROL_CHARACTER_PATTERN)).as_py():
        texts = column.to_pylist()
        column = pa.array([None if text is None else _escape_controls(text) for text in texts])
    # The vectorized form of `escape_formula`.
    is_formula = pc.and_not(
        pc.match_substring_regex(column, FORMULA_PATTERN),
        pc.match_substring_regex(column, SIGNED_NUMBER_PATTERN),
    )
    return pc.if_else(is_formula, pc.utf8_replace_slice(column, 0, 0, FORMULA_ESCAPE), column)


def _escape_controls(text: str) -> str:
    return re.sub(
        CONTROL_CHARACTER_PATTERN, lambda match: match[0].encode("unicode_escape").decode(), text
    )
