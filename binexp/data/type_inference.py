"""Type inference for text columns, and normalization of category labels.

A column with two plausible types raises `InputError`. `CategoryFormat` records how the training
data formats its labels, so that equal values match across files and file formats. Parameters
called `name` are column names, for error messages.
"""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from binexp.data.arrow_types import is_numeric_type
from binexp.data.parsing import (
    CURRENCY_SYMBOLS,
    DIGITS_PATTERN,
    INFERENCE_SAMPLE_ROW_COUNT,
    filter_matches,
    find_ambiguous_number,
    find_inexact_integers,
    is_date,
    is_duration,
    is_number,
    matches_all,
    matches_any,
)
from binexp.exceptions import InputError

TRUE_STRINGS = ["true", "t", "yes", "y"]
FALSE_STRINGS = ["false", "f", "no", "n"]
BOOLEAN_LITERALS = ["true", "false"]
MATCHERS_BY_KIND = {"number": is_number, "date": is_date, "duration": is_duration}

# pandas writes 63.0 for the integers of a column with missing values.
INTEGER_LABEL_PATTERN = r"^-?\d+(\.0+)?$"
SCIENTIFIC_INTEGER_PATTERN = r"^\d(\.\d{1,3})?e\+(0[5-9]|1[0-4])$"  # R writes 100000 as 1e+05.
DECIMAL_LABEL_PATTERN = r"^-?\d+\.\d+$"
FRACTIONAL_NUMBER_PATTERN = r"^[+-]?[\d.,]*[.,]\d+([eE].*)?$"
HEXADECIMAL_ID_PATTERN = "^[0-9a-fA-F]{6,}$"
# In a column of regions or country codes, NA is North America or Namibia, not a missing value.
REGION_PATTERN = r"(?i)^(EU|EUR|Europe|Asia|APAC|APJ|EMEA|MEA|LATAM|Africa|Oceania)$"
COUNTRY_CODE_PATTERN = r"^[A-Z]{2}$"
MIN_COUNTRY_COUNT = 2

# If this fraction of the rows parses and only a few distinct values do not, those values are
# errors in a typed column. Hexadecimal ids have many distinct values that do not parse.
MIN_PARSED_FRACTION = 0.9
MAX_INVALID_VALUE_COUNT = 10
# Decimals with more distinct values than both of these limits are measurements, not codes.
MAX_CODE_COUNT = 200
MAX_CODES_PER_ROW = 0.05
# A column looks like 64-bit ids if at least this fraction of its floats can be rounded integers.
MIN_LONG_ID_FRACTION = 0.1
# If at least this fraction of the values is distinct, rounding has not merged ids.
MIN_DISTINCT_ID_FRACTION = 0.9


@dataclass(frozen=True)
class CategoryFormat:
    """The formatting of one column's category labels in the training data.

    Bundles store this as JSON, so the field names must not change.

    Attributes
    ----------
    literal_markers
        The missing-value markers, such as NA, that are categories in this column.
    null_label
        The label that pandas reads as null, if the training data had no null.
    boolean_labels
        The labels true and false, in the letter case of the training data.
    digit_count
        The length to which integers are zero-padded. None leaves integers unchanged.
    integer_suffix
        The text that follows each integer, such as ".0".
    needs_text
        Whether a numeric type would merge distinct categories, such as 007 and 7.
    """

    literal_markers: list[str] = field(default_factory=list)
    null_label: str | None = None
    boolean_labels: list[str] = field(default_factory=list)
    digit_count: int | None = None
    integer_suffix: str = ""
    needs_text: bool = False

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**json.loads(text))

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def check_type(self, name: str, column_type: pa.DataType) -> None:
        """Raise `InputError` if `column_type` cannot distinguish the training categories."""
        if self.needs_text and is_numeric_type(column_type):
            raise InputError(
                f"column {name!r} has type {column_type}, but its training categories differ in "
                "leading or trailing zeros; supply the values as strings"
            )

    def format_labels(self, labels: pa.Array) -> pa.Array:
        """Format the integers and booleans among `labels` as in the training data."""
        for label in self.boolean_labels:
            labels = pc.if_else(pc.equal(pc.utf8_lower(labels), label.lower()), label, labels)
        if self.digit_count is None:
            return labels

        is_scientific = pc.match_substring_regex(labels, SCIENTIFIC_INTEGER_PATTERN)
        if pc.any(is_scientific).as_py():
            integers = pc.if_else(is_scientific, labels, None).cast(pa.float64()).cast(pa.int64())
            labels = pc.coalesce(integers.cast(labels.type), labels)
        is_integer = pc.match_substring_regex(labels, INTEGER_LABEL_PATTERN)
        stripped = pc.replace_substring_regex(labels, r"^(-?)0*(\d+)(\.0+)?$", r"\1\2")
        padded = pc.utf8_lpad(stripped, self.digit_count, "0")
        padded = pc.if_else(pc.starts_with(stripped, "-"), stripped, padded)
        suffix = pa.scalar(self.integer_suffix, labels.type)
        separator = pa.scalar("", labels.type)
        formatted = pc.binary_join_element_wise(padded, suffix, separator)
        return pc.if_else(is_integer, formatted, labels)


def infer_category_format(
    labels: pa.Array, markers: list[str], *, is_declared: bool, has_nulls: bool
) -> CategoryFormat:
    """Infer the format of a column from its distinct `labels` and its missing-value `markers`.

    `is_declared` means that the source declares the column as strings or categories. In such a
    column every marker is a category, unless all `labels` are numbers.
    """
    labels = labels.drop_null()
    numeric_labels = filter_matches(labels, f"{INTEGER_LABEL_PATTERN}|{DECIMAL_LABEL_PATTERN}")
    has_only_numbers = 0 < len(numeric_labels) == len(labels)
    if is_declared and not has_only_numbers:
        literal_markers = markers
    elif not is_declared and "NA" in markers and _is_geographic(labels):
        literal_markers = ["NA"]
    else:
        literal_markers = []

    null_labels = literal_markers + labels.filter(pc.equal(labels, "None")).to_pylist()
    has_unique_null_label = len(null_labels) == 1 and not has_nulls and literal_markers == markers
    is_boolean = pc.is_in(pc.utf8_lower(labels), pa.array(BOOLEAN_LITERALS))
    boolean_labels = labels.filter(is_boolean).to_pylist()
    has_consistent_case = len({label.lower() for label in boolean_labels}) == len(boolean_labels)
    category_format = CategoryFormat(
        literal_markers=literal_markers,
        null_label=null_labels[0] if has_unique_null_label else None,
        boolean_labels=boolean_labels if has_consistent_case else [],
    )
    if not len(numeric_labels):
        return category_format
    return _infer_integer_format(category_format, numeric_labels, is_declared)


def _is_geographic(labels: pa.Array) -> bool:
    """Return whether `labels` include a region name, or are all two-letter country codes."""
    if matches_any(labels, REGION_PATTERN):
        return True
    return len(labels) >= MIN_COUNTRY_COUNT and matches_all(labels, COUNTRY_CODE_PATTERN)


def _infer_integer_format(
    base_format: CategoryFormat, numeric_labels: pa.Array, is_declared: bool
) -> CategoryFormat:
    """Return `base_format` with the padding and suffix that reproduce the integer labels.

    If no single padding and suffix does, set `needs_text` instead.
    """
    is_integer = pc.match_substring_regex(numeric_labels, INTEGER_LABEL_PATTERN)
    integer_labels = numeric_labels.filter(is_integer)
    is_padded_fraction = pc.and_not(pc.ends_with(numeric_labels, "0"), is_integer)
    base_format = replace(base_format, needs_text=pc.any(is_padded_fraction).as_py())
    if not len(integer_labels):
        return base_format

    _, point, zeros = integer_labels[0].as_py().partition(".")
    suffix = point + zeros
    if not pc.all(pc.ends_with(integer_labels, suffix)).as_py():
        suffix = ""
    padded_labels = filter_matches(integer_labels, r"^0\d")
    digit_count = len(padded_labels[0].as_py().partition(".")[0]) if len(padded_labels) else 1
    candidate_format = replace(base_format, digit_count=digit_count, integer_suffix=suffix)
    expected = integer_labels
    if not (is_declared or suffix):  # In untyped text, 7.0 among integers is 7.
        expected = pc.replace_substring_regex(integer_labels, r"\.0+$", "")
    if candidate_format.format_labels(integer_labels).equals(expected):
        return candidate_format
    return replace(base_format, needs_text=True)


def infer_text_kind(name: str, values: pa.Array, row_counts: np.ndarray | None) -> str | None:
    """Return the kind of all distinct `values`: "boolean", "number", "date", "duration" or None.

    If `row_counts` holds the number of rows of each value, raise `InputError` for a column that
    is of one kind except for a few invalid values.
    """
    if values.null_count == len(values):
        return None
    lowercase_values = pc.utf8_lower(values.drop_null())
    if pc.all(pc.is_in(lowercase_values, pa.array(TRUE_STRINGS + FALSE_STRINGS))).as_py():
        return "boolean"
    sample = values[:INFERENCE_SAMPLE_ROW_COUNT]
    for kind, is_of_kind in MATCHERS_BY_KIND.items():
        if len(_find_mismatch_indices(is_of_kind(sample))) > MAX_INVALID_VALUE_COUNT:
            continue
        invalid_indices = _find_mismatch_indices(is_of_kind(values))
        if not len(invalid_indices):
            return kind
        if row_counts is None or len(invalid_indices) > MAX_INVALID_VALUE_COUNT:
            continue
        non_null_count = row_counts[values.is_valid().to_numpy(zero_copy_only=False)].sum()
        parsed_fraction = 1 - row_counts[invalid_indices].sum() / non_null_count
        is_mostly_parsed = parsed_fraction >= MIN_PARSED_FRACTION
        if is_mostly_parsed and not matches_all(values, HEXADECIMAL_ID_PATTERN):
            invalid_value = values[invalid_indices[0]].as_py()
            raise InputError(
                f"column {name!r} contains {kind}s, but also {invalid_value!r}; "
                f"pass --missing {invalid_value!r}, or --categorical {name}"
            )
    return None


def _find_mismatch_indices(is_match: pa.Array) -> np.ndarray:
    """Return the indices at which `is_match` is false. A null counts as a match."""
    return np.flatnonzero(~is_match.fill_null(True).to_numpy(zero_copy_only=False))


def parse_booleans(text: pa.Array) -> pa.Array:
    """Return an int64 array with 1 for `TRUE_STRINGS` and 0 for the other non-null values."""
    is_true = pc.is_in(pc.utf8_lower(text), pa.array(TRUE_STRINGS))
    return pc.if_else(text.is_valid(), is_true.cast(pa.int64()), None)


def cast_unambiguous_numbers(text: pa.Array) -> pa.Array | None:
    """Cast `text` directly to int64 or float64, or return None if it needs full type inference.

    This fast path accepts integers without leading zeros, and decimals with more than
    `MAX_CODE_COUNT` distinct values. An empty string is a missing value.
    """
    # Arrow reports a failed cast only after it has processed all values, so try a sample first.
    sample = _mask_empty_strings(text[:INFERENCE_SAMPLE_ROW_COUNT])
    if sample.null_count == len(sample):
        return None

    with suppress(pa.ArrowInvalid):
        sample.cast(pa.int64())
        values = _mask_empty_strings(text)
        is_padded = pc.and_(pc.starts_with(values, "0"), pc.not_equal(values, "0"))
        return None if pc.any(is_padded).as_py() else values.cast(pa.int64())

    with suppress(pa.ArrowInvalid):
        sample.cast(pa.float64())
        if pc.count_distinct(sample).as_py() <= MAX_CODE_COUNT or find_ambiguous_number(sample):
            return None
        numbers = _mask_empty_strings(text).cast(pa.float64())
        has_fractions = pc.any(pc.not_equal(numbers, pc.floor(numbers))).as_py()
        if has_fractions and not pc.any(pc.is_nan(numbers)).as_py():
            return numbers
    return None


def _mask_empty_strings(text: pa.Array) -> pa.Array:
    is_empty = pc.equal(text, "")
    return pc.if_else(is_empty, None, text) if pc.any(is_empty).as_py() else text


def has_units(text: pa.Array) -> bool:
    """Return whether any value contains a currency symbol or a percent sign."""
    return matches_any(text, f"[{CURRENCY_SYMBOLS}%]")


def check_declared_strings(name: str, values: pa.Array, row_count: int) -> None:
    """Raise `InputError` if the distinct `values` of a string column look like measurements."""
    max_code_count = max(MAX_CODE_COUNT, MAX_CODES_PER_ROW * row_count)
    if len(values) <= max_code_count:
        return
    decimals = filter_matches(values, FRACTIONAL_NUMBER_PATTERN)
    decimals = decimals.filter(is_number(decimals))
    if len(decimals) > max_code_count:
        raise InputError(
            f"column {name!r} is declared as strings, but contains {len(decimals):,} distinct "
            f"decimals such as {decimals[0].as_py()!r}; "
            f"pass --numeric {name}, or --categorical {name}"
        )


def has_zero_padded_codes(name: str, text: pa.Array, numbers: pa.Array) -> bool:
    """Return whether two values of `text` that are equal as `numbers` differ in leading zeros.

    Values that differ in trailing zeros, such as the versions 1.1 and 1.10, are ambiguous and
    raise `InputError`.
    """
    if _find_collision(text, numbers, padded_pattern=r"^0\d+$", pattern=DIGITS_PATTERN):
        return True
    if len(text) > MAX_CODE_COUNT:
        return False
    pair = _find_collision(
        text, numbers, padded_pattern=r"^\d+\.\d*[1-9]0+$", pattern=r"^\d+\.\d+$"
    )
    if pair:
        raise InputError(
            f"column {name!r} contains both {pair[0]!r} and {pair[1]!r}; pass --categorical {name} "
            f"if they differ, or --numeric {name} if they are equal"
        )
    return False


def _find_collision(
    text: pa.Array, numbers: pa.Array, *, padded_pattern: str, pattern: str
) -> list[str] | None:
    """Return two strings that match `pattern` and parse to the same number, or None.

    Only the numbers of strings that match `padded_pattern` are considered.
    """
    if not matches_any(text, padded_pattern):
        return None
    table = pa.table({"text": text, "number": numbers})
    frame = table.filter(pc.match_substring_regex(text, pattern)).to_pandas().drop_duplicates()
    padded_numbers = frame.number[frame.text.str.match(padded_pattern)]
    collisions = frame[frame.number.duplicated(keep=False) & frame.number.isin(padded_numbers)]
    return collisions.sort_values(["number", "text"]).text.head(2).tolist() or None


def check_exact_ids(name: str, numbers: pa.Array) -> None:
    """Raise `InputError` if `numbers` look like 64-bit ids that float64 has rounded."""
    if numbers.type != pa.float64():
        return
    sample_indices = np.linspace(0, len(numbers) - 1, INFERENCE_SAMPLE_ROW_COUNT, dtype=np.int64)
    sample = numbers.take(sample_indices).drop_null()
    if not len(sample) or find_inexact_integers(sample).mean() < MIN_LONG_ID_FRACTION:
        return
    if pc.count_distinct(numbers).as_py() < MIN_DISTINCT_ID_FRACTION * pc.count(numbers).as_py():
        raise InputError(
            f"column {name!r} contains integers too long for float64, and some are floats "
            "(such as 1.23457E+18), so ids would be rounded; supply every id as an integer or a "
            f"string, or pass --numeric {name} if the column is a quantity"
        )
