"""Parsers for numbers, dates and durations in Arrow string arrays.

Numbers can have locale-specific separators and units: 1234.5, 1,234.5, 1.234,5, $12, 5%, (7).
A *decimal style* is a value of `--decimal`: "point" or "comma". All dates of a column must have one
format. A value with two valid interpretations, such as 1,234 or 01/02/2024, raises `InputError`.
Parameters called `name` are column names, for error messages.
"""

import warnings
from contextlib import suppress
from datetime import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from binexp.exceptions import InputError

INFERENCE_SAMPLE_ROW_COUNT = 2_000
DATE_FORMAT_SAMPLE_ROW_COUNT = 100

# The separators of each decimal style.
DECIMAL_SEPARATORS = {"point": ".", "comma": ","}
THOUSANDS_SEPARATORS = {"point": ",", "comma": "."}
# Spaces and apostrophes, which separate thousands in either style.
COMMON_THOUSANDS_SEPARATORS = " '\u2019\u00a0\u202f"
CURRENCY_SYMBOLS = "$€£¥"
UNICODE_MINUS = "\u2212"
UNIT_PATTERN = rf"[{CURRENCY_SYMBOLS}]\s*|\s*[{CURRENCY_SYMBOLS}%]$"
# Negative numbers in accounting notation: (12), $(12) and 12-. The groups omit the sign.
ACCOUNTING_NEGATIVE_PATTERN = rf"^(?:([{CURRENCY_SYMBOLS}]\s*)?\((.+)\)|(.+)-)$"
SIGNED_INTEGER_PATTERN = r"^[+-]?\d+$"
DIGITS_PATTERN = r"^\d+$"
MAX_EXACT_INTEGERS = {pa.float16(): 2**11, pa.float32(): 2**24, pa.float64(): 2**53}

MONTH_PATTERN = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATE_PATTERN = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?"  # 2024-01-31
    r"|\d\d?[-/.]\d\d?[-/.]\d{4}"  # 31/01/2024
    r"|\d\d?[-/]\d\d?[-/]\d\d"  # 1/31/24
    r"|\d\d\.\d\d\.\d\d"  # 31.01.24
    rf"|\d\d?[- ]{MONTH_PATTERN}[- ]\d\d(\d\d)?"  # 31-Jan-2024
    rf"|{MONTH_PATTERN} \d\d?,? \d{{4}}"  # January 31, 2024
)
TIME_PATTERN = r"\d+:[0-5]\d:[0-5]\d(\.\d+)?"
DURATION_PATTERN = (
    rf"^(-?\d+ days?(,? \+?{TIME_PATTERN})?"  # A timedelta as pandas and Python format it.
    rf"|{TIME_PATTERN}"  # A time of day.
    r"|-?P(\d+D)?T(\d+(\.\d+)?[HMS])+)$"  # ISO 8601.
)
# A value such as 2024-01 is a category, unless the caller expects a time.
YEAR_MONTH_PATTERN = r"^(19|20)\d\d-(0[1-9]|1[0-2])$"
ISO_FORMAT = "ISO8601"
# Every field has its maximum length, so this time gives the length of a format's output.
FULL_LENGTH_TIME = datetime(2000, 10, 10, 10, 10, 10)
# `guess_datetime_format` never returns a format with a two-digit year.
TWO_DIGIT_YEAR_FORMATS = [
    separator.join(directives) + time_format
    for directives in (["%d", "%m", "%y"], ["%m", "%d", "%y"], ["%d", "%b", "%y"])
    for separator in "/-."
    for time_format in ("", " %H:%M", " %H:%M:%S")
]


def matches_all(text: pa.Array, pattern: str) -> bool:
    """Return whether `text` has non-null values and all of them match the regex `pattern`."""
    return bool(pc.all(pc.match_substring_regex(text, pattern)).as_py())


def matches_any(text: pa.Array, pattern: str) -> bool:
    """Return whether any value of `text` matches the regex `pattern`."""
    return bool(pc.any(pc.match_substring_regex(text, pattern)).as_py())


def filter_matches(text: pa.Array, pattern: str) -> pa.Array:
    """Return the values of `text` that match the regex `pattern`."""
    return text.filter(pc.match_substring_regex(text, pattern))


def is_number(text: pa.Array) -> pa.Array:
    """Return a mask of the values that are numbers in either decimal style."""
    pattern = "|".join(map(_make_number_pattern, DECIMAL_SEPARATORS))
    return pc.match_substring_regex(_strip_units(text), pattern)


def _make_number_pattern(decimal_style: str) -> str:
    decimal = DECIMAL_SEPARATORS[decimal_style]
    thousands = THOUSANDS_SEPARATORS[decimal_style] + COMMON_THOUSANDS_SEPARATORS
    integer = rf"([1-9]\d{{0,2}}([{thousands}]\d{{3}})+|\d+)"
    mantissa = rf"({integer}([{decimal}]\d*)?|[{decimal}]\d+)"
    return rf"(?i)^[+-]?({mantissa}(e[+-]?\d+)?|inf|infinity)$"


def _normalize_signs(text: pa.Array) -> pa.Array:
    """Rewrite the Unicode minus and accounting notation with an ASCII minus before the digits."""
    ascii_text = pc.replace_substring(text, UNICODE_MINUS, "-")
    return pc.replace_substring_regex(ascii_text, ACCOUNTING_NEGATIVE_PATTERN, r"-\1\2\3")


def _strip_units(text: pa.Array) -> pa.Array:
    """Normalize the signs, and remove currency symbols and percent signs."""
    return pc.replace_substring_regex(_normalize_signs(text), UNIT_PATTERN, "")


def _find_valid_decimal_styles(text: pa.Array) -> list[str]:
    return [style for style in DECIMAL_SEPARATORS if matches_all(text, _make_number_pattern(style))]


def detect_decimal_style(columns: list[pa.Array]) -> str | None:
    """Return the decimal style of the unambiguous text `columns`, or None unless there is one."""
    detected_styles = set()
    for column in columns:
        styles = _find_valid_decimal_styles(_strip_units(column[:INFERENCE_SAMPLE_ROW_COUNT]))
        if len(styles) == 1:
            detected_styles.add(styles[0])
    return detected_styles.pop() if len(detected_styles) == 1 else None


def cast_exact_integers(values: pa.Array) -> pa.Array | None:
    """Cast text or decimals to int64, or else to uint64. Return None if both casts fail."""
    for integer_type in (pa.int64(), pa.uint64()):
        with suppress(pa.ArrowInvalid):
            return values.cast(integer_type)
    return None


def find_inexact_integers(floats: pa.Array) -> np.ndarray:
    """Return a mask of the values in the range of 64-bit ids that this float type can round."""
    magnitudes = np.abs(floats.to_numpy(zero_copy_only=False).astype(np.float64, copy=False))
    return (magnitudes > MAX_EXACT_INTEGERS[floats.type]) & (magnitudes <= 2.0**64)


def find_symbols(text: pa.Array, symbols: str) -> str:
    """Return the characters of `symbols` that occur in `text`."""
    return "".join(symbol for symbol in symbols if pc.any(pc.match_substring(text, symbol)).as_py())


def parse_numbers(
    name: str, text: pa.Array, default_style: str | None, *, scale_percentages: bool = True
) -> pa.Array:
    """Parse `text`, whose values all satisfy `is_number`, as int64, uint64 or float64.

    Integers beyond 64 bits are ids and stay text. `default_style` is the decimal style to use if
    the values are valid in both. If `scale_percentages` is true, 5% becomes 0.05.
    """
    is_percentage = pc.ends_with(_normalize_signs(text), "%")
    unitless_text = pc.utf8_ltrim(_strip_units(text), "+")
    numbers = _parse_unitless_numbers(name, unitless_text, default_style)
    if not (scale_percentages and pc.any(is_percentage).as_py()):
        return numbers
    floats = numbers.cast(pa.float64(), safe=False)
    # Decimal division, unlike float division, gives 0.7% the same float as 0.007.
    fractions = [
        None if value is None else float(Decimal(repr(value)) / 100) for value in floats.to_pylist()
    ]
    return pc.if_else(is_percentage, pa.array(fractions, pa.float64()), floats)


def _parse_unitless_numbers(name: str, text: pa.Array, default_style: str | None) -> pa.Array:
    if not matches_all(text, SIGNED_INTEGER_PATTERN):
        text = _normalize_separators(name, text, default_style)
        without_zero_fractions = pc.replace_substring_regex(text, r"(\d)\.0*$", r"\1")
        if not matches_all(without_zero_fractions, SIGNED_INTEGER_PATTERN):
            return text.cast(pa.float64())
        text = without_zero_fractions
    integers = cast_exact_integers(text)
    return text if integers is None else integers


def _normalize_separators(name: str, text: pa.Array, default_style: str | None) -> pa.Array:
    """Remove the thousands separators, and replace the decimal separator with a point."""
    styles = _find_valid_decimal_styles(text)
    if not styles:
        raise InputError(
            f"column {name!r} mixes decimal points and decimal commas; "
            f"use one decimal separator, or pass --categorical {name}"
        )
    if len(styles) > 1 and default_style is None and (example := find_ambiguous_number(text)):
        as_integer = example.replace(",", "").replace(".", "")
        as_decimal = example.replace(",", ".")
        raise InputError(
            f"ambiguous decimal separator in column {name!r}: {example!r} is {as_integer} or "
            f"{as_decimal}; pass --decimal point or --decimal comma"
        )
    style = default_style if default_style in styles else styles[0]
    thousands_pattern = f"[{THOUSANDS_SEPARATORS[style]}{COMMON_THOUSANDS_SEPARATORS}]"
    ungrouped_text = pc.replace_substring_regex(text, thousands_pattern, "")
    return pc.replace_substring(ungrouped_text, DECIMAL_SEPARATORS[style], ".")


def find_ambiguous_number(text: pa.Array) -> str | None:
    """Return a value whose separator may group thousands, or None. `text` is valid in both styles.

    1,234 is always ambiguous. 1.230 is ambiguous in a column that also has 523, because a writer
    that pads fractions with zeros would write 523.000.
    """
    pattern = ","
    has_short_integer = matches_any(text, r"^-?[1-9]\d{0,2}$")
    if has_short_integer and matches_all(text, r"^-?(0|[1-9]\d{0,2}([.,]\d{3})?)$"):
        pattern += r"|\.\d\d0$"
    ambiguous_values = filter_matches(text, pattern)
    return ambiguous_values[0].as_py() if len(ambiguous_values) else None


def is_date(text: pa.Array) -> pa.Array:
    """Return a mask of the values that look like a date, with an optional time."""
    return pc.match_substring_regex(text, rf"(?i)^({DATE_PATTERN})(,?[ T]\d\d?:.*)?$")


def is_duration(text: pa.Array) -> pa.Array:
    """Return a mask of the values that look like a duration or a time of day."""
    return pc.match_substring_regex(text, DURATION_PATTERN)


def parse_durations(name: str, text: pa.Array) -> pa.Array:
    """Parse `text`, whose values all satisfy `is_duration`, as an Arrow duration array."""
    try:
        return pa.array(pd.to_timedelta(pd.Series(text.to_pandas())))
    except ValueError as error:
        raise InputError(
            f"column {name!r} has an invalid duration ({error}); pass --categorical {name}"
        ) from None


def matches_date_format(text: pa.Array, date_format: str) -> bool:
    """Return whether all values have `date_format`. Digit-only values must have its full length."""
    if text.null_count == len(text):
        return False
    if matches_all(text, DIGITS_PATTERN):
        max_length = len(FULL_LENGTH_TIME.strftime(date_format))
        # An integer column loses the leading zero of the day or the month.
        min_length = max_length if date_format.startswith("%Y") else max(max_length - 1, 1)
        if not matches_all(text, rf"^\d{{{min_length},{max_length}}}$"):
            return False
    sample = text[:DATE_FORMAT_SAMPLE_ROW_COUNT]  # Tested first, to fail early.
    return all(
        _parse_with_formats(_make_padded_series(values, date_format), [date_format])
        for values in (sample, text)
    )


def parse_dates(
    name: str, text: pa.Array, user_format: str | None, training_format: str | None = None
) -> tuple[pa.Array, str]:
    """Parse `text` and return (UTC timestamps, format). A time without a zone is taken as UTC.

    Try `user_format`, then `training_format`, then formats inferred from the first value. Raise
    `InputError` if no format parses all values, or if two inferred formats give different times.
    """
    values = _make_padded_series(text, user_format)
    example = str(values.dropna().iloc[0])
    inferred_formats = _infer_date_formats(example)
    times_by_format = (
        _parse_with_formats(values, [user_format] if user_format else [])
        or _parse_with_formats(values, [training_format] if training_format else [])
        or _parse_with_formats(values, inferred_formats)
    )
    if not times_by_format:
        raise InputError(
            f"column {name!r} has dates such as {example!r}, but no single format parses all of "
            f"them; pass --date-format, or --categorical {name}"
        )
    date_format, times = next(iter(times_by_format.items()))
    if not all(map(times.equals, times_by_format.values())):
        raise InputError(
            f"ambiguous date format in column {name!r}: {example!r} can have the day or the month "
            "first; pass --date-format, such as %d/%m/%Y"
        )
    return pa.array(times), date_format


def _make_padded_series(text: pa.Array, date_format: str | None) -> pd.Series:
    """Convert `text` to pandas, and zero-pad digit-only values to the length of `date_format`."""
    if date_format and matches_all(text, DIGITS_PATTERN):
        text = pc.utf8_lpad(text, len(FULL_LENGTH_TIME.strftime(date_format)), "0")
    return pd.Series(text.to_pandas())


def _infer_date_formats(example: str) -> list[str]:
    """Return the candidate formats of `example`, both day-first and month-first."""
    if example[:4].isdigit():
        return [ISO_FORMAT]
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        date_formats = {
            guess_datetime_format(example, dayfirst=is_day_first) for is_day_first in (False, True)
        }
    return sorted(filter(None, date_formats)) or TWO_DIGIT_YEAR_FORMATS


def _parse_with_formats(values: pd.Series, date_formats: list[str]) -> dict[str, pd.Series]:
    """Return the parsed times for each of the `date_formats` that parses all `values`."""
    times_by_format = {}
    for date_format in date_formats:
        with suppress(ValueError):
            times_by_format[date_format] = pd.to_datetime(values, format=date_format, utc=True)
    return times_by_format
