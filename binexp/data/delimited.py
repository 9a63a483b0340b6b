"""Reader for delimited text files such as CSV and TSV.

`detect_layout` finds the separator, the header and the first data row in a sample of lines. Arrow
then reads every field as text; `binexp.data.typed_table` infers the column types later. If a value
contains a line break, `check_quotes` distinguishes a multi-line field from an unbalanced quote,
which would silently merge the following rows into one field.
"""

import atexit
import csv
import itertools
import re
import time
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from binexp.data.files import check_column_count, open_bytes, open_text
from binexp.exceptions import InputError, format_name_list
from binexp.options import ReadOptions

# The first separator wins a tie. The comma is last because it is also a decimal separator.
SEPARATORS = {"tab": "\t", "semicolon": ";", "pipe": "|", "comma": ","}
NUMBER_PATTERN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)

BLOCK_BYTES = 1 << 22  # Arrow's block size, which is also the maximum size of a row.
MAX_FIELD_LENGTH = 2**31 - 1
MAX_ROW_EXCERPT_LENGTH = 80
LAYOUT_SAMPLE_LINE_COUNT = 200
EXIT_TIMEOUT_SECONDS = 0.2
# Fewer numbers than this are often in ascending order by chance, so they do not imply a header.
MIN_SORTED_NAME_COUNT = 6
# A column whose values all occur at least this often has a fixed set of labels.
MIN_LABEL_OCCURRENCE_COUNT = 5
# Up to this many lines of a multi-line field can have the field count of a row by coincidence.
MAX_COINCIDENT_LINE_COUNT = 4

Record = list[str]  # The fields of one row.
NumberedRecords = list[tuple[int, Record]]  # (1-based number of the record's last line, record)

_objects_held_by_arrow: weakref.WeakSet[object] = weakref.WeakSet()


@dataclass(frozen=True)
class FileLayout:
    """The structure of a delimited file."""

    separator: str
    names: list[str]  # One for each field of a row. A field with an empty name is ignored.
    skipped_line_count: int  # The number of lines before the first data row.
    has_trailing_separator: bool = False  # The data rows end with a separator; the header does not.


def stream_delimited(path: Path, options: ReadOptions) -> Iterator[pa.Table]:
    """Yield the rows of `path` as chunks of text, including rows that have only separators."""
    layout = detect_layout(path, options)
    if layout is None:
        return
    named_indices = [index for index, name in enumerate(layout.names) if name]
    is_quote_check_pending = options.quoting is not False
    for batch in _read_batches(path, layout, options):
        if is_quote_check_pending and any(map(_has_line_break, batch.columns)):
            check_quotes(path, layout.separator, options)
            is_quote_check_pending = False
        columns = [pc.utf8_trim_whitespace(column) for column in batch.columns]
        if layout.has_trailing_separator and pc.any(pc.not_equal(columns[-1], "")).as_py():
            raise InputError(
                f"the rows of {path} have {len(columns)} fields and its header has "
                f"{len(columns) - 1}; add the missing column name"
            )
        yield pa.table(columns, names=layout.names).select(named_indices)


def _read_batches(path: Path, layout: FileLayout, options: ReadOptions) -> Iterator[pa.RecordBatch]:
    """Yield Arrow's record batches, and translate its parse errors to errors with a cause."""
    field_names = [str(index) for index in range(len(layout.names))]
    invalid_rows = []

    def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
        if not row.text.strip(f"{layout.separator} \t\x1a"):  # 0x1A is the DOS end-of-file marker.
            return "skip"
        invalid_rows.append(row)
        return "error"

    read_options = pyarrow.csv.ReadOptions(
        column_names=field_names,
        skip_rows=layout.skipped_line_count,
        encoding=options.encoding,
        block_size=BLOCK_BYTES,
    )
    parse_options = pyarrow.csv.ParseOptions(
        delimiter=layout.separator,
        quote_char=False if options.quoting is False else '"',
        newlines_in_values=True,
        # In a single-column file, an empty line is a missing value.
        ignore_empty_lines=len(field_names) > 1,
        invalid_row_handler=handle_invalid_row,
    )
    column_types = dict.fromkeys(field_names, pa.large_string())
    convert_options = pyarrow.csv.ConvertOptions(column_types=column_types)
    try:
        with open_bytes(path) as file:
            _objects_held_by_arrow.update([file, handle_invalid_row])
            yield from pyarrow.csv.open_csv(file, read_options, parse_options, convert_options)
    except pa.ArrowInvalid as error:
        message = str(error)
        if "invalid UTF8" in message:
            raise UnicodeError("invalid UTF-8") from None
        if "Empty CSV file" in message or "Could not skip initial" in message:
            return  # The file has only a header.
        check_quotes(path, layout.separator, options)
        if invalid_rows:
            row = invalid_rows[0]
            raise InputError(
                f"{path} has a row of {row.actual_columns} fields, expected {len(field_names)}: "
                f"{row.text[:MAX_ROW_EXCERPT_LENGTH]!r}{_format_escape_hint(row.text)}"
            ) from None
        if "straddl" in message:  # Arrow reports a row that straddles two block boundaries.
            raise InputError(f"{path} has a row over the limit of {BLOCK_BYTES:,} bytes") from None
        raise


@atexit.register
def _wait_for_arrow_threads() -> None:
    """Wait until Arrow's threads have released their Python objects.

    A thread that releases one during interpreter shutdown aborts the process.
    """
    deadline = time.monotonic() + EXIT_TIMEOUT_SECONDS
    while _objects_held_by_arrow and time.monotonic() < deadline:
        time.sleep(0.001)


def _parse_records(
    lines: Iterable[str], separator: str, options: ReadOptions, *, is_strict: bool = False
) -> Iterator[tuple[int, Record]]:
    """Parse `lines` with the `csv` module, and yield (number of the last line, record)."""
    csv.field_size_limit(MAX_FIELD_LENGTH)
    quote_character = None if options.quoting is False else '"'
    reader = csv.reader(lines, delimiter=separator, quotechar=quote_character, strict=is_strict)
    return ((reader.line_num, record) for record in reader)


def detect_layout(path: Path, options: ReadOptions) -> FileLayout | None:
    """Detect the layout from the first lines of `path`. Return None if they are all blank."""
    separator, records = _detect_separator(path, options)
    if not records:
        return None
    field_count = _find_modal_field_count(records)
    check_column_count(field_count, path)
    if options.header is False:
        names = [str(index) for index in range(field_count)]
        return FileLayout(separator, names, _count_title_lines(records, field_count))

    table_records = list(
        itertools.dropwhile(lambda item: not _is_header_candidate(item[1], field_count), records)
    )
    if not table_records:
        raise InputError(f"cannot find the header of {path}: every line has mostly empty fields")
    skipped_line_count, names = table_records[0]
    data_records = [record for _, record in table_records[1:] if len(record) == field_count]
    if len(names) == field_count:
        if options.header is None and data_records and _is_data_row(names, data_records):
            raise InputError(
                f"the first row of {path} looks like data ({format_name_list(names)}); pass "
                "--no-header to name the columns 0, 1, 2..., or --header if these are the "
                "column names"
            )
        return FileLayout(separator, names, skipped_line_count)
    # The header is one field short.
    if any(record[-1] for record in data_records):  # R and pandas omit the name of the row index.
        return FileLayout(separator, ["", *names], skipped_line_count)
    return FileLayout(separator, [*names, ""], skipped_line_count, has_trailing_separator=True)


def _detect_separator(path: Path, options: ReadOptions) -> tuple[str, NumberedRecords]:
    """Return the separator that gives the most records of equal length, and the sample records."""
    with open_text(path, options.encoding) as file:
        lines = list(itertools.islice(file, LAYOUT_SAMPLE_LINE_COUNT))
    candidates = [SEPARATORS[options.separator]] if options.separator else SEPARATORS.values()
    try:
        records_by_separator = {
            candidate: _parse_nonblank_records(lines, candidate, options)
            for candidate in candidates
        }
    except csv.Error as error:
        raise InputError(f"cannot read {path} as a table: {error}") from None
    return max(records_by_separator.items(), key=lambda item: _count_regular_records(item[1]))


def _parse_nonblank_records(
    lines: list[str], separator: str, options: ReadOptions
) -> NumberedRecords:
    records = []
    for line_number, record in _parse_records(lines, separator, options):
        stripped_record = [field.strip() for field in record]
        if any(stripped_record):
            records.append((line_number, stripped_record))
    return records


def _find_modal_field_count(records: NumberedRecords) -> int:
    """Return the most frequent record length, or 0. In a tie, the later record wins."""
    field_counts = Counter(len(record) for _, record in reversed(records))
    return field_counts.most_common(1)[0][0] if field_counts else 0


def _count_regular_records(records: NumberedRecords) -> int:
    """Count the records that have the modal field count. Return 0 if that count is at most 1."""
    field_count = _find_modal_field_count(records)
    if field_count <= 1:
        return 0
    return sum(len(record) == field_count for _, record in records)


def _count_title_lines(records: NumberedRecords, field_count: int) -> int:
    """Count the leading lines of free text that cannot be rows of `field_count` fields."""
    line_count = 0
    for line_number, record in records:
        is_title = len(record) == 1 < field_count and not NUMBER_PATTERN.fullmatch(record[0])
        if not is_title:
            break
        line_count = line_number
    return line_count


def _is_header_candidate(record: Record, field_count: int) -> bool:
    """Return whether `record` names most of the `field_count` columns, unlike a title or a note."""
    if field_count <= 2:
        return len(record) == field_count and bool(record[-1])
    nonempty_count = sum(map(bool, record))
    has_row_length = len(record) in (field_count - 1, field_count)
    return has_row_length and nonempty_count >= max(2, field_count / 2)


def _is_data_row(names: Record, data_records: list[Record]) -> bool:
    """Return whether the supposed header `names` looks like another of the `data_records`.

    Numbers in sequence, such as indices or years, are accepted as column names.
    """
    column_values = zip(*data_records, strict=True)
    columns = list(zip(names, column_values, strict=True))
    numeric_names = []
    has_name_among_values = False
    for name, values in columns:
        if not name:
            continue
        if NUMBER_PATTERN.fullmatch(name):
            numeric_names.append(float(name.replace(",", ".")))
        elif name in values:
            has_name_among_values = True
        elif any(map(NUMBER_PATTERN.fullmatch, values)) or _has_fixed_labels(values):
            return False
    if not numeric_names:
        return all(name in values for name, values in columns)
    is_sorted = len(numeric_names) >= MIN_SORTED_NAME_COUNT and (np.diff(numeric_names) > 0).all()
    is_consecutive = (np.diff(sorted(numeric_names)) == 1).all()
    return has_name_among_values or not (is_sorted or is_consecutive)


def _has_fixed_labels(values: tuple[str, ...]) -> bool:
    """Return whether all `values` are so frequent that any other string is a column name."""
    return all(values) and min(Counter(values).values()) >= MIN_LABEL_OCCURRENCE_COUNT


def check_quotes(path: Path, separator: str, options: ReadOptions) -> None:
    """Raise `InputError` for a multi-line field that is malformed or whose lines could be rows.

    In a file with other multi-line text, up to `MAX_COINCIDENT_LINE_COUNT` lines with the field
    count of a row are a coincidence, unless they also have numbers in the same columns.
    """
    # (first line number, lines) of the records whose lines could be rows, and probably are rows.
    ambiguous_records = []
    probable_row_records = []
    has_multiline_text = False
    for line_number, lines, record in _read_multiline_records(path, separator, options):
        if record is None:
            remedy = "; remove it, or pass --no-quoting if quotes are literal characters"
            raise InputError(
                f"{path}, line {line_number:,}: a double quote opens a field and is not closed "
                f"at the end of the field{_format_escape_hint(lines[0]) or remedy}"
            )
        line_records = [line.split(separator) for line in lines if line.strip()]
        field_counts = [len(line_record) for line_record in line_records]
        if len(line_records) < 2 or min(field_counts) < len(record):
            has_multiline_text = True
            continue
        ambiguous_records.append((line_number, lines))
        has_many_row_lines = field_counts.count(len(record)) > MAX_COINCIDENT_LINE_COUNT
        if has_many_row_lines or _has_same_numeric_columns(line_records, record):
            probable_row_records.append((line_number, lines))

    rejected_records = probable_row_records if has_multiline_text else ambiguous_records
    if rejected_records and not options.quoting:
        line_number, lines = rejected_records[0]
        remedy = "; pass --no-quoting if they are rows, or --quoting if they are one field"
        raise InputError(
            f"{path}, line {line_number:,}: a double quote opens a field that spans lines "
            f"which could also be rows{_format_escape_hint(lines[0]) or remedy}"
        )


def _format_escape_hint(line: str) -> str:
    """Return an error message suffix, which is empty unless `line` has an escaped quote."""
    if '\\"' not in line:
        return ""
    return (
        '; the row escapes a quote as \\", as Spark does by default, but CSV requires "": '
        "write the file with Spark's option escape='\"', or as Parquet"
    )


def _has_line_break(column: pa.Array) -> bool:
    """Return whether any value of the string `column` contains CR or LF."""
    characters = np.frombuffer(column.buffers()[2] or b"", np.uint8)
    control_characters = characters[characters <= ord("\r")]
    return bool(np.isin(control_characters, list(b"\r\n")).any())


def _has_same_numeric_columns(line_records: list[Record], record: Record) -> bool:
    """Return whether `record` has numbers, and all `line_records` have numbers at those indices."""
    numeric_indices = [
        index for index, field in enumerate(record) if NUMBER_PATTERN.fullmatch(field.strip())
    ]
    return bool(numeric_indices) and all(
        NUMBER_PATTERN.fullmatch(line_record[index].strip())
        for line_record in line_records
        for index in numeric_indices
    )


def _read_multiline_records(
    path: Path, separator: str, options: ReadOptions
) -> Iterator[tuple[int, list[str], Record | None]]:
    """Yield (first line number, lines, record) for each record that spans several lines.

    The record is None if its quoting is malformed.
    """
    with open_text(path, options.encoding) as file:
        numbered_lines = enumerate(file, start=1)
        for line_number, line in numbered_lines:
            if '"' not in line:
                continue
            lines = [line]
            _, record = next(
                _parse_records(_collect_lines(lines, numbered_lines), separator, options)
            )
            if len(lines) > 1:
                is_valid = _is_valid_record(lines, separator, options)
                yield line_number, lines, record if is_valid else None


def _collect_lines(lines: list[str], numbered_lines: Iterator[tuple[int, str]]) -> Iterator[str]:
    """Yield `lines[0]` and then `numbered_lines`, and append each consumed line to `lines`."""
    yield lines[0]
    for _, line in numbered_lines:
        lines.append(line)
        yield line
    lines.append("")  # The file ends inside a quoted field.


def _is_valid_record(lines: list[str], separator: str, options: ReadOptions) -> bool:
    try:
        next(_parse_records(lines, separator, options, is_strict=True))
    except csv.Error:
        return False
    return True
