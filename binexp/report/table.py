"""A table that is independent of the output format."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from binexp.records import FlatRecord
from binexp.utils.formatting import escape_control_characters

SELECTED_MARK = "*"
STALE_MARK = "~"
STALE_NOTE = (
    f"{STALE_MARK} stale: binexp has changed since the run; repeat it to update the scores."
)


@dataclass(frozen=True)
class TableColumn:
    """The definition of a column."""

    key: str  # the field that it reads, and its name in CSV and JSON
    heading: str  # a line break splits it into two lines in text output
    number_format: str | None = None  # a format specification; None for left-aligned text
    _: KW_ONLY
    drop_priority: int = 0  # a narrow terminal drops the lowest first; 0 is never dropped
    is_key: bool = False  # it identifies the row, so each panel of a wide table repeats it
    starts_section: bool = False  # a wide table is preferably split before it
    is_wrappable: bool = False  # a cell may wrap onto several lines
    is_optional: bool = False  # a comparison table omits it if no row has a value
    is_hidden: bool = False  # it appears only in CSV and JSON

    @property
    def label(self) -> str:
        """The heading on one line."""
        return escape_control_characters(" ".join(filter(None, self.heading.split("\n", 1))))

    @property
    def is_numeric(self) -> bool:
        return self.number_format is not None

    def format_cell(self, value: Any) -> str:
        """Return `value` as text. A missing value is `-`, or empty if the column has no heading."""
        if value is None or value == "":
            return "-" if self.heading else ""
        if isinstance(value, str):
            return escape_control_characters(value)
        return format(value, self.number_format or "")


@dataclass(frozen=True)
class Table:
    """Columns, one record for each row, and the text above and below them."""

    columns: list[TableColumn]
    records: list[FlatRecord]
    title: str = ""
    notes: list[str] = field(default_factory=list)
    # CSV and JSON have no title, and add these fields to each record instead.
    metadata: FlatRecord = field(default_factory=dict)

    @property
    def visible_columns(self) -> list[TableColumn]:
        return [column for column in self.columns if not column.is_hidden]

    def format_cells(self) -> list[list[str]]:
        """Return the text of each visible cell, by row and then by column."""
        columns = self.visible_columns
        return [
            [column.format_cell(record.get(column.key)) for column in columns]
            for record in self.records
        ]


def make_shared_option_notes(shared_label: str) -> list[str]:
    """Return a note on the options that all rows share, or no note if `shared_label` is empty."""
    return [f"Shared options: {shared_label}."] if shared_label else []


def has_values(column: TableColumn, records: Iterable[FlatRecord]) -> bool:
    """Return whether any of `records` has a value for `column`."""
    return any(record.get(column.key) is not None for record in records)


def split_sections(columns: Iterable[TableColumn]) -> list[list[TableColumn]]:
    """Return the non-key `columns`, split before each one that has `starts_section`."""
    sections: list[list[TableColumn]] = [[]]
    for column in columns:
        if column.starts_section:
            sections.append([])
        if not column.is_key:
            sections[-1].append(column)
    return sections
