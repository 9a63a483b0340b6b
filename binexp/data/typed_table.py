"""Typed access to a table's columns as numbers, times or categories, with nulls where missing."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from binexp.data.arrow_types import (
    NOMINAL_METADATA,
    NUMERIC_METADATA,
    STRING_METADATA,
    convert_to_floats,
    convert_to_numbers,
    format_as_text,
    is_binary,
    is_numeric_type,
    is_text,
)
from binexp.data.parsing import (
    CURRENCY_SYMBOLS,
    INFERENCE_SAMPLE_ROW_COUNT,
    THOUSANDS_SEPARATORS,
    YEAR_MONTH_PATTERN,
    detect_decimal_style,
    find_symbols,
    is_number,
    matches_all,
    matches_date_format,
    parse_dates,
    parse_durations,
    parse_numbers,
)
from binexp.data.tables import find_column, find_columns
from binexp.data.type_inference import (
    CategoryFormat,
    cast_unambiguous_numbers,
    check_declared_strings,
    check_exact_ids,
    has_units,
    has_zero_padded_codes,
    infer_category_format,
    infer_text_kind,
    parse_booleans,
)
from binexp.exceptions import InputError
from binexp.options import ReadOptions

# Lowercase strings that denote a missing value.
MISSING_MARKERS = ["?", "na", "n/a", "#n/a", "nan", "<na>", "null", "\\n"]
# Lowercase strings that denote a missing number or time, but are valid category labels.
PLACEHOLDERS = ["none", "nat", "-", "--", "\u2013", "\u2014", "."]

# Keys of `TypedTable.column_formats`. Bundles store them, so the values must not change. The key
# of a date format is the column name itself.
DECIMAL_STYLE_KEY = ""  # No column has this name.
CATEGORY_KEY_PREFIX = "category:"  # The value is a `CategoryFormat` as JSON.
SYMBOLS_KEY_PREFIX = "symbols:"  # The value holds the currency symbol and thousands separator.


class TypedTable:
    """A table whose column types are inferred lazily, when a column is read.

    Parameters
    ----------
    table
        The columns, with their declared types in the field metadata (`binexp.data.arrow_types`).
    options
        The user's parsing options.
    training_formats
        For new rows, the `column_formats` of the training data, which resolve ambiguous values.
        None means that `table` is the training data.
    normalizes_units
        If false, read percentages, currencies, durations, float and binary categories, and
        numeric `--missing` values as they were read when bundles of format 1 were trained.

    Attributes
    ----------
    column_formats
        The decimal style, and the date, category and number formats of the columns read so far.
    """

    def __init__(
        self,
        table: pa.Table,
        options: ReadOptions,
        training_formats: Mapping[str, str] | None = None,
        *,
        normalizes_units: bool = True,
    ) -> None:
        self.table = table
        self.options = options
        self.training_formats = training_formats or {}
        self.is_training = training_formats is None
        self.normalizes_units = normalizes_units
        self.column_formats: dict[str, str] = {}
        self.column_names: list[str] = table.column_names
        self.numeric_columns = set(find_columns(self.column_names, options.numeric))
        self.categorical_columns = set(find_columns(self.column_names, options.categorical))
        if conflicts := self.numeric_columns & self.categorical_columns:
            raise InputError(f"column {min(conflicts)!r} is both --numeric and --categorical")
        self._field_metadata = {field.name: field.metadata for field in table.schema}
        self._missing_strings = ["", *(marker.lower() for marker in options.missing)]

    def find_column(self, requested_name: str) -> str:
        """Return the column name that matches `requested_name`, ignoring case if necessary."""
        return find_column(self.column_names, requested_name)

    def read_text(self, name: str) -> pa.Array:
        """Read column `name` as category labels."""
        return self._format_labels(name, self._encode_text(name)).dictionary_decode()

    def read_typed(self, name: str) -> pa.Array:
        """Read column `name` as its declared or inferred type: integer, float64, time or text."""
        return _decode_dictionary(self.read_encoded(name))

    def read_encoded(self, name: str) -> pa.Array:
        """Read column `name` as `read_typed` does, but return text dictionary-encoded.

        The dictionary can contain nulls and duplicates.
        """
        metadata = self._field_metadata[name]
        is_forced_categorical = name in self.categorical_columns
        is_declared_numeric = metadata == NUMERIC_METADATA and not is_forced_categorical
        if name in self.numeric_columns or is_declared_numeric:
            return self._require_parsed(name, "is numeric")
        if is_forced_categorical or metadata == NOMINAL_METADATA or is_binary(self.table[name]):
            return self._format_labels(name, self._encode_text(name))

        is_declared_string = metadata == STRING_METADATA
        column = None if is_declared_string else self._cast_column(name, self.options.date_format)
        if column is None:
            encoded = self._encode_text(name)
            if is_declared_string:
                values = self._parse_declared_strings(name, encoded)
            else:
                values = self._parse_untyped_text(name, encoded)
            if values is None:
                return self._format_labels(name, encoded)
            column = values.take(encoded.indices)
        check_exact_ids(name, column)
        return self._mask_missing_numbers(column)

    def read_parsed(self, name: str, *, use_date_format: bool = True) -> pa.Array:
        """Read column `name` as numbers or times if it parses as such, whatever its declared type.

        Otherwise return text. If `use_date_format` is false, digits that match `--date-format`
        stay numbers.
        """
        date_format = self.options.date_format if use_date_format else None
        column = self._cast_column(name, date_format)
        if column is None:
            encoded = self._encode_text(name)
            values = _mask_markers_and_placeholders(encoded.dictionary)
            kind = _infer_kind(name, values, date_format)
            if kind is None and matches_all(values, YEAR_MONTH_PATTERN):
                kind = "date"
            if kind is not None:
                values = self._parse_values(name, values, kind)
            column = values.take(encoded.indices)
        return self._mask_missing_numbers(column)

    def read_as_kind(self, name: str, kind: str) -> pa.Array:
        """Read column `name` as the `kind` it had in training: "category", "number" or "time"."""
        if kind == "category":
            return self.read_text(name)
        return self._require_parsed(name, f"contained {kind}s in training", is_time=kind == "time")

    def read_numbers(self, name: str, purpose: str) -> np.ndarray:
        """Read column `name` as float64, and raise `InputError` unless every value is finite.

        `purpose` names the column's role in error messages, such as "the weight".
        """
        values = convert_to_floats(
            self._require_parsed(name, f"must be numeric to serve as {purpose}")
        )
        invalid_indices = np.flatnonzero(~np.isfinite(values))
        if len(invalid_indices):
            raise InputError(
                f"column {name!r} ({purpose}) has a missing or infinite value "
                f"in row {invalid_indices[0] + 1:,}"
            )
        return values

    def get_category_format(self, name: str) -> CategoryFormat:
        """Return the format that column `name` had in the training data."""
        return CategoryFormat.from_json(self.training_formats.get(CATEGORY_KEY_PREFIX + name, "{}"))

    def _require_parsed(self, name: str, requirement: str, *, is_time: bool = False) -> pa.Array:
        """Read numbers, or timestamps if `is_time`, or raise an error that states `requirement`."""
        column = self.read_parsed(name, use_date_format=is_time)
        if column.null_count == len(column):
            return pa.nulls(len(column), pa.float64())
        if not is_text(column) and pa.types.is_timestamp(column.type) == is_time:
            return column
        invalid_values = column.drop_null()
        if is_text(column):
            non_numbers = invalid_values.filter(pc.invert(is_number(invalid_values)))
            if len(non_numbers):
                invalid_values = non_numbers
        example = str(invalid_values[0].as_py())
        raise InputError(
            f"column {name!r} {requirement}, but contains {example!r}; "
            "if that denotes a missing value, pass --missing"
        )

    def _get_scalar_column(self, name: str) -> pa.Array:
        """Return column `name` as one array without dictionary encoding, and reject lists."""
        column = self.table[name].combine_chunks()
        if pa.types.is_nested(column.type):
            raise InputError(
                f"column {name!r} contains lists; pass --embedding {name} or --drop {name}"
            )
        if pa.types.is_large_binary(column.type) and not self.normalizes_units:
            return column.cast(pa.large_string(), safe=False)
        return _decode_dictionary(column)

    def _encode_text(self, name: str) -> pa.DictionaryArray:
        """Dictionary-encode the column as normalized text, so that each value is parsed once."""
        column = self._get_scalar_column(name)
        if pa.types.is_floating(column.type) and not self.normalizes_units:
            column = column.cast(pa.large_string())
        elif not (is_text(column) or pa.types.is_integer(column.type)):
            column = format_as_text(name, column)
        encoded = column.dictionary_encode()
        labels = self._normalize_text(encoded.dictionary)
        return pa.DictionaryArray.from_arrays(encoded.indices, labels, safe=False)

    def _normalize_text(self, column: pa.Array) -> pa.Array:
        """Apply NFKC, trim whitespace, and replace empty and `--missing` strings with null."""
        text = pc.utf8_normalize(column.cast(pa.large_string()), "NFKC")
        return _mask_strings(pc.utf8_trim_whitespace(text), self._missing_strings)

    def _format_labels(self, name: str, encoded: pa.DictionaryArray) -> pa.DictionaryArray:
        """Apply the column's `CategoryFormat`, which is inferred and recorded during training."""
        labels = encoded.dictionary
        masked_labels = _mask_strings(labels, MISSING_MARKERS)
        if self.is_training:
            markers = pc.unique(labels.filter(masked_labels.is_null())).drop_null().to_pylist()
            category_format = infer_category_format(
                masked_labels,
                markers,
                is_declared=self._field_metadata[name] in (NOMINAL_METADATA, STRING_METADATA),
                has_nulls=bool(encoded.indices.null_count or labels.null_count),
            )
            if category_format != CategoryFormat():
                self.column_formats[CATEGORY_KEY_PREFIX + name] = category_format.to_json()
        else:
            category_format = self.get_category_format(name)
            category_format.check_type(name, self.table[name].type)
        is_literal = pc.is_in(labels, pa.array(category_format.literal_markers, labels.type))
        labels = category_format.format_labels(pc.if_else(is_literal, labels, masked_labels))
        return pa.DictionaryArray.from_arrays(encoded.indices, labels, safe=False)

    def _cast_column(self, name: str, date_format: str | None) -> pa.Array | None:
        """Convert a column of a numeric or time type, or of unambiguous numbers as text.

        This is the fast path. Return None if the column needs full type inference.
        """
        column = self._get_scalar_column(name)
        if date_format and (is_text(column) or pa.types.is_integer(column.type)):
            sample = self._normalize_text(column.drop_null()[:INFERENCE_SAMPLE_ROW_COUNT])
            if matches_date_format(_mask_markers_and_placeholders(sample), date_format):
                return None
        if is_binary(column):
            return None
        if not is_text(column):
            return convert_to_numbers(column, normalizes_units=self.normalizes_units)
        if self.options.missing:
            return None
        numbers = cast_unambiguous_numbers(column)
        is_float = numbers is not None and pa.types.is_floating(numbers.type)
        if is_float and self._decimal_style == "comma":  # The points separate thousands.
            return None
        return numbers

    def _parse_untyped_text(self, name: str, encoded: pa.DictionaryArray) -> pa.Array | None:
        """Parse the dictionary of an untyped text column. Return None if it holds categories."""
        values = _mask_markers_and_placeholders(encoded.dictionary)
        row_counts = np.bincount(encoded.indices.drop_null().to_numpy(), minlength=len(values))
        kind = _infer_kind(name, values, self.options.date_format, row_counts)
        if kind is None or (kind == "boolean" and _has_placeholders(encoded.dictionary)):
            return None
        parsed = self._parse_values(name, values, kind)
        has_codes = kind == "number" and has_zero_padded_codes(name, values, parsed)
        return None if has_codes or is_text(parsed) else parsed

    def _parse_declared_strings(self, name: str, encoded: pa.DictionaryArray) -> pa.Array | None:
        """Parse the dictionary of a declared string column. Return None if it holds categories.

        Numbers are parsed only if they have a unit. Dates, durations and booleans are parsed only
        if distinct strings give distinct values.
        """
        values = _mask_markers_and_placeholders(encoded.dictionary)
        kind = _infer_kind(name, values, self.options.date_format)
        if kind == "number" and has_units(values):
            return self._parse_values(name, values, kind)
        is_categorical_boolean = kind == "boolean" and _has_placeholders(encoded.dictionary)
        if kind is None or kind == "number" or is_categorical_boolean:
            check_declared_strings(name, values, len(encoded))
            return None
        with suppress(InputError):
            parsed = self._parse_values(name, values, kind)
            if pc.count_distinct(parsed) == pc.count_distinct(values):
                return parsed
        return None

    def _parse_values(self, name: str, values: pa.Array, kind: str) -> pa.Array:
        """Parse `values` as `kind`: "boolean", "duration", "date" or "number"."""
        match kind:
            case "boolean":
                return parse_booleans(values)
            case "duration":
                return convert_to_numbers(parse_durations(name, values))
            case "date":
                times, date_format = parse_dates(
                    name, values, self.options.date_format, self.training_formats.get(name)
                )
                self.column_formats[name] = date_format
                return times
        if not self.normalizes_units:
            return parse_numbers(name, values, self._decimal_style, scale_percentages=False)
        return parse_numbers(name, values, self._resolve_decimal_style(name, values))

    def _resolve_decimal_style(self, name: str, values: pa.Array) -> str | None:
        """Return the decimal style for ambiguous `values`, and check and record their symbols.

        The training style "comma" makes 1.234 equal to 1234 only if this column had thousands
        separators in training.
        """
        style = self._decimal_style
        training_symbols = self.training_formats.get(SYMBOLS_KEY_PREFIX + name, "")
        thousands_separator = THOUSANDS_SEPARATORS[style] if style else ""
        symbols = find_symbols(values, CURRENCY_SYMBOLS + thousands_separator)
        self._check_single_currency(name, symbols + training_symbols)
        if self.is_training and symbols:
            self.column_formats[SYMBOLS_KEY_PREFIX + name] = symbols
        if thousands_separator in symbols and thousands_separator not in training_symbols:
            return self._detected_decimal_style
        return style

    def _check_single_currency(self, name: str, symbols: str) -> None:
        currencies = sorted(set(CURRENCY_SYMBOLS) & set(symbols))
        if len(currencies) > 1:
            alternative = f", or pass --categorical {name}" if self.is_training else ""
            raise InputError(
                f"column {name!r} mixes the currencies {' and '.join(currencies)}; "
                f"convert the values to one currency{alternative}"
            )

    def _mask_missing_numbers(self, column: pa.Array) -> pa.Array:
        """Replace numbers that equal a `--missing` value with null, so -999 also masks -999.0."""
        if not (self.normalizes_units and is_numeric_type(column.type)):
            return column
        for marker in self.options.missing:
            with suppress(ValueError, OverflowError, pa.ArrowException):
                number = int(marker) if pa.types.is_integer(column.type) else float(marker)
                column = pc.if_else(pc.equal(column, pa.scalar(number, column.type)), None, column)
        return column

    @cached_property
    def _detected_decimal_style(self) -> str | None:
        """The value of `--decimal`, or else the style that this table's numbers imply."""
        if self.options.decimal:
            return self.options.decimal
        samples = []
        for column in self.table.slice(0, INFERENCE_SAMPLE_ROW_COUNT).columns:
            if is_text(column):
                text = self._normalize_text(column.combine_chunks())
                samples.append(_mask_strings(text, MISSING_MARKERS))
        return detect_decimal_style(samples)

    @cached_property
    def _decimal_style(self) -> str | None:
        """The detected style, or else the training style. Access records it in `column_formats`."""
        style = self._detected_decimal_style or self.training_formats.get(DECIMAL_STYLE_KEY)
        if style:
            self.column_formats[DECIMAL_STYLE_KEY] = style
        return style


def _infer_kind(
    name: str, values: pa.Array, date_format: str | None, row_counts: np.ndarray | None = None
) -> str | None:
    """Return "date" if all `values` have `date_format`, or else the result of `infer_text_kind`."""
    if date_format and matches_date_format(values, date_format):
        return "date"
    return infer_text_kind(name, values, row_counts)


def _decode_dictionary(column: pa.Array) -> pa.Array:
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def _mask_strings(text: pa.Array, lowercase_strings: list[str]) -> pa.Array:
    """Replace the values that equal one of `lowercase_strings`, ignoring case, with null."""
    return pc.if_else(pc.is_in(pc.utf8_lower(text), pa.array(lowercase_strings)), None, text)


def _mask_markers_and_placeholders(text: pa.Array) -> pa.Array:
    return _mask_strings(text, MISSING_MARKERS + PLACEHOLDERS)


def _has_placeholders(text: pa.Array) -> bool:
    """Return whether `text` has a value such as "none", which is a third class beside yes/no."""
    return bool(_mask_strings(text, PLACEHOLDERS).null_count > text.null_count)
