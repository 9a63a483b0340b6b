"""Render tables as aligned text, Markdown, CSV, JSON, LaTeX or HTML.

Each format escapes user text, such as column names. Aligned text fits a terminal by wrapping cells
and by splitting a table into stacked panels; it never truncates a number. The layout is written by
hand because `rich.table` is slow to import and to render thousands of rows.
"""

import csv
import html
import io
import json
import re
import textwrap
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from rich.cells import cell_len

from binexp.exceptions import make_unknown_name_error
from binexp.records import FlatRecord
from binexp.report.table import Table, TableColumn, split_sections
from binexp.utils.formatting import escape_control_characters, escape_formula, format_value

# A column that can wrap shrinks to this width before the table is split into panels.
PREFERRED_WRAP_WIDTH = 20
# It shrinks further, down to this width, if a panel is still too wide.
MIN_WRAP_WIDTH = 10
PREFERRED_COLUMN_SPACING = 2
MIN_COLUMN_SPACING = 1

MARKDOWN_SPECIAL_PATTERN = re.compile(r"[\\`*\[\]<>|~&$#@]|(?<!\w)_|_(?![^\W_])|:(?=\S)")
LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"[": "{[}", "*": "{*}", "|": r"\textbar{}", "<": r"\textless{}", ">": r"\textgreater{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
)

ColumnTexts = dict[TableColumn, list[str]]  # the text of each cell, by column
ColumnWidths = dict[TableColumn, int]  # in terminal columns


def render_text(tables: list[Table], terminal_width: int | None = None) -> str:
    """Return `tables` as aligned text, separated by blank lines."""
    return "\n\n".join("\n".join(render_aligned(table, terminal_width)) for table in tables)


def render_aligned(table: Table, terminal_width: int | None = None) -> list[str]:
    """Return the lines of `table`. If `terminal_width` is None, each row is one line."""
    cell_texts = table.format_cells()
    texts: ColumnTexts = {}
    widths: ColumnWidths = {}
    for index, column in enumerate(table.visible_columns):
        column_texts = [row_texts[index] for row_texts in cell_texts]
        if column.heading or any(column_texts):
            texts[column] = column_texts
            widths[column] = max(map(cell_len, {*_split_heading(column), *column_texts}))
    notes = list(table.notes)
    if terminal_width is None:
        body_lines = _render_panel(texts, widths, PREFERRED_COLUMN_SPACING)
    else:
        body_lines, dropped_columns = _render_panels(texts, widths, terminal_width)
        if dropped_columns:
            labels = ", ".join(column.label for column in dropped_columns)
            notes.append(f"Omitted columns: {labels}. Widen the terminal, or pipe the output.")
    note_lines = [line for note in notes for line in wrap_text(note, terminal_width)]
    return [*wrap_text(table.title, terminal_width), *body_lines, *note_lines]


def wrap_text(text: str, terminal_width: int | None) -> list[str]:
    """Escape `text` and wrap it, unless `terminal_width` is None. Empty text has no lines."""
    text = escape_control_characters(text)
    if terminal_width is None:
        return [text] if text else []
    return textwrap.wrap(text, terminal_width, break_on_hyphens=False)


def _render_panels(
    texts: ColumnTexts, widths: ColumnWidths, terminal_width: int
) -> tuple[list[str], list[TableColumn]]:
    """Return lines that fit `terminal_width`, and the columns that were dropped."""
    min_widths = _shrink_widths(texts, widths, MIN_WRAP_WIDTH)
    preferred_widths = _shrink_widths(texts, widths, PREFERRED_WRAP_WIDTH)
    droppable_columns = [column for column in widths if column.drop_priority]
    dropped_columns = []
    for column in sorted(droppable_columns, key=attrgetter("drop_priority")):
        if _sum_widths(preferred_widths, MIN_COLUMN_SPACING) <= terminal_width:
            break
        dropped_columns.append(column)
        del preferred_widths[column]

    lines: list[str] = []
    for panel in _split_into_panels(preferred_widths, terminal_width):
        panel_widths = {column: widths[column] for column in panel}
        while _sum_widths(panel_widths, MIN_COLUMN_SPACING) > terminal_width:
            shrinkable = [column for column in panel if panel_widths[column] > min_widths[column]]
            if not shrinkable:
                break
            panel_widths[max(shrinkable, key=panel_widths.__getitem__)] -= 1
        column_spacing = PREFERRED_COLUMN_SPACING
        if _sum_widths(panel_widths, column_spacing) > terminal_width:
            column_spacing = MIN_COLUMN_SPACING
        if lines:
            lines.append("")
        lines += _render_panel(texts, panel_widths, column_spacing)
    return lines, dropped_columns


def _shrink_widths(texts: ColumnTexts, widths: ColumnWidths, wrap_width: int) -> ColumnWidths:
    """Return `widths` with each wrapping column at `wrap_width`, or at its longest word."""
    shrunk_widths = dict(widths)
    for column, width in widths.items():
        if column.is_wrappable:
            words = {word for text in set(texts[column]) for word in text.split()}
            shrunk_widths[column] = min(width, max([wrap_width, *map(cell_len, words)]))
    return shrunk_widths


def _sum_widths(widths: ColumnWidths, column_spacing: int) -> int:
    return sum(widths.values()) + column_spacing * (len(widths) - 1)


def _split_into_panels(widths: ColumnWidths, terminal_width: int) -> list[list[TableColumn]]:
    """Assign columns to panels from left to right. Each panel repeats the key columns."""
    spaced_widths = {column: width + MIN_COLUMN_SPACING for column, width in widths.items()}
    key_width = sum(width for column, width in spaced_widths.items() if column.is_key)
    capacity = terminal_width + MIN_COLUMN_SPACING - key_width
    panels: list[set[TableColumn]] = [set()]
    remaining_width = capacity
    for section in split_sections(widths):
        if sum(spaced_widths[column] for column in section) > remaining_width:
            remaining_width = 0  # start the section in a new panel
        for column in section:
            if spaced_widths[column] > remaining_width:
                if panels[-1]:
                    panels.append(set())
                remaining_width = capacity
            panels[-1].add(column)
            remaining_width -= spaced_widths[column]
    return [[column for column in widths if column.is_key or column in panel] for panel in panels]


def _render_panel(texts: ColumnTexts, widths: ColumnWidths, column_spacing: int) -> list[str]:
    """Return the heading, rule and rows of the columns in `widths`."""
    separator = " " * column_spacing

    def render_row(lines_by_cell: list[list[str]]) -> list[str]:
        height = max(map(len, lines_by_cell))
        padded_cells = [lines + [""] * (height - len(lines)) for lines in lines_by_cell]
        return [
            separator.join(map(_pad_text, line_texts, widths, widths.values())).rstrip()
            for line_texts in zip(*padded_cells, strict=True)
        ]

    lines = render_row([_split_heading(column) for column in widths])
    lines.append("-" * _sum_widths(widths, column_spacing))
    for row_texts in zip(*(texts[column] for column in widths), strict=True):
        lines += render_row(list(map(_wrap_cell, row_texts, widths.values())))
    return lines


def _split_heading(column: TableColumn) -> list[str]:
    return [escape_control_characters(line) for line in column.heading.split("\n", 1)]


def _wrap_cell(text: str, column_width: int) -> list[str]:
    if len(text) <= column_width:
        return [text]
    return textwrap.wrap(text, column_width, break_long_words=False, break_on_hyphens=False)


def _pad_text(text: str, column: TableColumn, column_width: int) -> str:
    if not text.isascii():  # a character can occupy 0 or 2 terminal columns
        column_width += len(text) - cell_len(text)
    return text.rjust(column_width) if column.is_numeric else text.ljust(column_width)


def _join_paragraphs(table: Table, body: str, escape: Callable[[str], str]) -> str:
    """Return `body` between the escaped title and notes of `table`."""
    return "\n\n".join(filter(None, [escape(table.title), body, *map(escape, table.notes)]))


def _escape_markdown(text: str) -> str:
    return MARKDOWN_SPECIAL_PATTERN.sub(r"\\\g<0>", escape_control_characters(text))


def _render_markdown_table(table: Table) -> str:
    columns = table.visible_columns
    cell_texts = [
        [_escape_markdown(column.label) for column in columns],
        ["--:" if column.is_numeric else ":--" for column in columns],
        *(list(map(_escape_markdown, row_texts)) for row_texts in table.format_cells()),
    ]
    body = "\n".join(f"| {' | '.join(row_texts)} |" for row_texts in cell_texts)
    return _join_paragraphs(table, body, _escape_markdown)


def _escape_latex(text: str) -> str:
    return escape_control_characters(text).translate(LATEX_ESCAPES)


def _render_latex_table(table: Table) -> str:
    def render_row(row_texts: list[str]) -> str:
        return " & ".join(map(_escape_latex, row_texts)) + r" \\"

    columns = table.visible_columns
    alignments = "".join("r" if column.is_numeric else "l" for column in columns)
    lines = [
        rf"\begin{{tabular}}{{{alignments}}}",
        render_row([column.label for column in columns]),
        r"\hline",
        *map(render_row, table.format_cells()),
        r"\end{tabular}",
    ]
    return _join_paragraphs(table, "\n".join(lines), _escape_latex)


def render_html_element(tag: str, text: str, attributes: str = "") -> str:
    """Return an element that contains the escaped `text`. `attributes` is not escaped."""
    return f"<{tag}{attributes}>{html.escape(escape_control_characters(text))}</{tag}>"


def render_html_table(table: Table) -> str:
    """Return a `<table>` element, followed by a paragraph for each note."""
    columns = table.visible_columns
    alignments = ["right" if column.is_numeric else "left" for column in columns]
    styles = [f' style="text-align:{alignment}"' for alignment in alignments]

    def render_row(tag: str, row_texts: list[str]) -> str:
        elements = [
            render_html_element(tag, text, style)
            for text, style in zip(row_texts, styles, strict=True)
        ]
        return f"<tr>{''.join(elements)}</tr>"

    caption = render_html_element("caption", table.title) if table.title else ""
    lines = [
        f"<table>{caption}",
        f"<thead>{render_row('th', [column.label for column in columns])}</thead>",
        *(render_row("td", row_texts) for row_texts in table.format_cells()),
        "</table>",
        *(render_html_element("p", note) for note in table.notes),
    ]
    return "\n".join(lines)


def convert_to_records(tables: list[Table]) -> list[FlatRecord]:
    """Return the rows of all `tables`, with their table's metadata and hidden columns."""
    return [
        table.metadata | {column.key: record.get(column.key) for column in table.columns}
        for table in tables
        for record in table.records
    ]


def render_json(records: list[FlatRecord]) -> str:
    """Return a JSON array with one record on each line."""
    return "[\n" + ",\n".join(map(json.dumps, records)) + "\n]"


def _convert_csv_value(value: Any) -> Any:
    """Return `value` as escaped text, unless it is a number, a boolean or None."""
    if isinstance(value, dict):
        value = json.dumps(value)
    if not isinstance(value, str | list):
        return value  # a negative score must not be escaped as a formula
    return escape_formula(escape_control_characters(format_value(value)))


def _render_csv(tables: list[Table]) -> str:
    fields: dict[str, None] = {}  # an ordered set
    for table in tables:
        fields |= dict.fromkeys([*table.metadata, *(column.key for column in table.columns)])
    buffer = io.StringIO()
    # Quoting keeps text in one cell even if a spreadsheet splits at semicolons.
    writer = csv.writer(buffer, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_convert_csv_value, fields))
    for record in convert_to_records(tables):
        writer.writerow([_convert_csv_value(record.get(field)) for field in fields])
    return buffer.getvalue().removesuffix("\n")


RENDERERS: dict[str, Callable[[list[Table]], str]] = {
    "text": render_text,
    "md": lambda tables: "\n\n".join(map(_render_markdown_table, tables)),
    "csv": _render_csv,
    "json": lambda tables: render_json(convert_to_records(tables)),
    "latex": lambda tables: "\n\n".join(map(_render_latex_table, tables)),
    "html": lambda tables: "\n".join(map(render_html_table, tables)),
}


def get_renderer(format_name: str) -> Callable[[list[Table]], str]:
    """Return the renderer for a value of `--format`, or raise `InputError`."""
    if format_name not in RENDERERS:
        raise make_unknown_name_error("format", format_name, RENDERERS)
    return RENDERERS[format_name]
