"""Reader for Weka's dense ARFF format, which keeps the column types that the header declares."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pandas as pd
import pyarrow as pa

from binexp.data.arrow_types import NOMINAL_METADATA, NUMERIC_METADATA, STRING_METADATA
from binexp.data.files import open_text
from binexp.data.parsing import ISO_FORMAT
from binexp.exceptions import InputError, format_name_list
from binexp.options import ReadOptions

WEIGHT_COLUMN = "{weight}"  # The column of instance weights, present if any row has a weight.
CHUNK_VALUE_COUNT = 1 << 20

QUOTED_PATTERN = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
# Groups: name, nominal values, type, date pattern.
ATTRIBUTE_PATTERN = re.compile(
    rf"@attribute\s+({QUOTED_PATTERN}|[^\s{{]+)\s*"
    rf"(?:\{{(.*)\}}|(numeric|real|integer|string|date)\b\s*({QUOTED_PATTERN}|[^\s%]*))",
    re.IGNORECASE,
)
# Groups: value, separator (empty after the last field).
FIELD_PATTERN = re.compile(rf" *({QUOTED_PATTERN}|[^,\t%]*) *(\s*,\s*|\t\s*|)")
WEIGHT_PATTERN = re.compile(r"[,\s]+\{([^{}'\"]*)\}$")

ESCAPED_CHARACTERS = {"n": "\n", "r": "\r", "t": "\t"}
METADATA_BY_KIND = {"nominal": NOMINAL_METADATA, "string": STRING_METADATA}
# The `strptime` directive for each token of Java's `SimpleDateFormat`.
DATE_DIRECTIVES = {
    "yyyy": "%Y",
    "yy": "%y",
    "MMMM": "%B",
    "MMM": "%b",
    "MM": "%m",
    "M": "%m",
    "dd": "%d",
    "d": "%d",
    "HH": "%H",
    "H": "%H",
    "hh": "%I",
    "h": "%I",
    "a": "%p",
    "mm": "%M",
    "ss": "%S",
    "SSS": "%f",
    "Z": "%z",
    "X": "%z",
    "XXX": "%z",
}

NumberedLines = Iterator[tuple[int, str]]  # (1-based line number, line)


@dataclass(frozen=True)
class Attribute:
    """A column as an `@attribute` line declares it."""

    name: str
    kind: str  # "nominal", "string", "date", "numeric", "real" or "integer"
    categories: frozenset[str | None] = frozenset()  # The valid nominal values, including None.
    date_format: str = ISO_FORMAT


def stream_arff(path: Path, options: ReadOptions) -> Iterator[pa.Table]:
    """Yield the rows of `path` in chunks of about `CHUNK_VALUE_COUNT` values.

    Dates become timestamps. All other columns are text, with the declared type in the field's
    metadata.
    """
    lines = _read_lines(path, options)
    attributes = _parse_header(path, lines)
    attribute_count = len(attributes)
    has_weights = _has_instance_weights(path, options)
    if has_weights:
        attributes.append(Attribute(WEIGHT_COLUMN, "numeric"))

    chunk_row_count = 1 + CHUNK_VALUE_COUNT // (1 + attribute_count)
    while chunk := list(islice(lines, chunk_row_count)):
        line_numbers = [line_number for line_number, _ in chunk]
        records = (
            _parse_row(path, line_number, line, attribute_count, has_weights)
            for line_number, line in chunk
        )
        columns = zip(*records, strict=True)
        fields = []
        arrays = []
        for attribute, values in zip(attributes, columns, strict=True):
            field, array = _convert_column(path, attribute, values, line_numbers)
            fields.append(field)
            arrays.append(array)
        yield pa.table(arrays, schema=pa.schema(fields))


def _read_lines(path: Path, options: ReadOptions) -> NumberedLines:
    """Yield the stripped lines that are neither blank nor comments."""
    with open_text(path, options.encoding) as file:
        for line_number, raw_line in enumerate(file, start=1):
            line = raw_line.strip()
            if line and line[0] != "%":
                yield line_number, line


def _has_instance_weights(path: Path, options: ReadOptions) -> bool:
    return any(line.endswith("}") and line[0] != "@" for _, line in _read_lines(path, options))


def _parse_header(path: Path, lines: NumberedLines) -> list[Attribute]:
    """Consume `lines` up to and including `@data`, and return the declared attributes."""
    attributes: list[Attribute] = []
    for line_number, line in lines:
        if line.lower().startswith("@data"):
            return attributes
        if line.lower().startswith("@relation"):
            continue
        match = ATTRIBUTE_PATTERN.match(line)
        if not match:
            raise InputError(
                f"{path}, line {line_number:,}: expected @data, or an @attribute of type "
                "numeric, nominal, string or date"
            )
        name, category_list, kind, date_pattern = match.groups()
        if category_list is not None:
            categories = frozenset([*_split_fields(category_list.strip()), None])
            attributes.append(Attribute(_remove_quotes(name), "nominal", categories))
        else:
            date_format = _translate_date_pattern(_remove_quotes(date_pattern)) or ISO_FORMAT
            attribute = Attribute(_remove_quotes(name), kind.lower(), date_format=date_format)
            attributes.append(attribute)
    raise InputError(f"{path} has no @data line")


def _translate_date_pattern(pattern: str) -> str:
    """Translate a pattern of Java's `SimpleDateFormat` to a `strptime` format."""

    def translate_token(token: re.Match[str]) -> str:
        quoted_literal = token[1]
        return quoted_literal or DATE_DIRECTIVES.get(token[0], token[0])

    return re.sub(r"'([^']+)'|([A-Za-z])\2*", translate_token, pattern)


def _parse_row(
    path: Path, line_number: int, line: str, attribute_count: int, has_weights: bool
) -> list[str | None]:
    """Return the values of a data line, followed by its weight (default 1) if `has_weights`."""
    if line.startswith("{"):
        raise InputError(f"{path} is sparse ARFF; only dense ARFF is supported")
    weight_match = WEIGHT_PATTERN.search(line) if has_weights else None
    values = _split_fields(line[: weight_match.start()] if weight_match else line)
    if len(values) != attribute_count:
        raise InputError(
            f"{path}, line {line_number:,}: {len(values)} values for {attribute_count} attributes"
        )
    if has_weights:
        values.append(weight_match[1] if weight_match else "1")
    return values


def _split_fields(line: str) -> list[str | None]:
    """Split `line` at commas and tabs. Only an unquoted question mark is a missing value."""
    if not re.search("['\"%\t ?]", line):  # Fast path: nothing to unquote, strip or mask.
        return list(line.split(","))
    values = []
    for match in FIELD_PATTERN.finditer(line):
        raw_text, separator = match.groups()
        text = raw_text.strip()
        values.append(None if text == "?" else _remove_quotes(text))
        if not separator:
            break
    return values


def _remove_quotes(text: str) -> str:
    """Strip the enclosing quotes of `text`, if it has any, and resolve its backslash escapes."""
    if not re.fullmatch(QUOTED_PATTERN, text):
        return text
    return re.sub(r"\\(.)", lambda match: ESCAPED_CHARACTERS.get(match[1], match[1]), text[1:-1])


def _convert_column(
    path: Path, attribute: Attribute, values: tuple[str | None, ...], line_numbers: list[int]
) -> tuple[pa.Field, pa.Array]:
    """Convert one attribute's `values` to Arrow, and reject undeclared nominal values."""
    if attribute.kind == "date":
        times = pa.array(pd.to_datetime(pd.Series(values), format=attribute.date_format, utc=True))
        return pa.field(attribute.name, times.type), times
    if attribute.kind == "nominal" and not attribute.categories.issuperset(values):
        index = next(i for i, value in enumerate(values) if value not in attribute.categories)
        declared_values = sorted(filter(None, attribute.categories))
        raise InputError(
            f"{path}, line {line_numbers[index]:,}: {values[index]!r} is not a declared value of "
            f"attribute {attribute.name!r} ({format_name_list(declared_values)})"
        )
    metadata = METADATA_BY_KIND.get(attribute.kind, NUMERIC_METADATA)
    field = pa.field(attribute.name, pa.large_string(), metadata=metadata)
    return field, pa.array(values, field.type)
