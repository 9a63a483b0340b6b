"""The commands that maintain a ledger and its cache: `merge` and `cache`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from binexp.cli.console import print_lines, print_tables
from binexp.cli.params import DEFAULT_LEDGER, FormatFlag, LedgerFlag
from binexp.report.table import Table, TableColumn
from binexp.utils.formatting import format_count

SourceLedgerArgument = Annotated[
    Path, typer.Argument(metavar="OTHER", help="The ledger to copy runs from.")
]
ClearFlag = Annotated[bool, typer.Option("--clear", help="Delete every cache entry.")]

CACHE_COLUMNS = [
    TableColumn("stage", "stage"),
    TableColumn("entries", "entries", ","),
    TableColumn("megabytes", "MB", ",.1f"),
]


def merge_ledger(
    source_path: SourceLedgerArgument, ledger_path: LedgerFlag = DEFAULT_LEDGER
) -> None:
    """Copy the runs of another ledger into this ledger, and report conflicts.

    Example: binexp merge from-server.sqlite
    """
    from binexp.ledger.database import Ledger
    from binexp.ledger.merge import merge_ledgers

    result = merge_ledgers(Ledger(ledger_path), Ledger(source_path))
    added_runs = format_count(result.added_count, "run")
    summary = f"Added {added_runs}; {result.existing_count:,} already in the ledger."
    print_lines([summary, *(f"Conflict: {conflict}." for conflict in result.conflicts)])


def show_or_clear_cache(
    clear: ClearFlag = False,
    format_name: FormatFlag = "text",
    ledger_path: LedgerFlag = DEFAULT_LEDGER,
) -> None:
    """Show the size of a ledger's cache by stage, or clear the cache.

    Example: binexp cache --clear
    """
    from binexp.sweep.cache import CACHE_LIMIT_OPTION, CacheDirectory, get_cache_limit_bytes

    cache = CacheDirectory.from_ledger_path(ledger_path)
    if clear:
        freed_bytes = cache.clear()
        print_lines([f"Freed {freed_bytes / 1e6:,.1f} MB in {cache.directory}."])
        return
    entry_counts: Counter[str] = Counter()
    byte_counts: Counter[str] = Counter()
    for entry in cache.list_entries():
        entry_counts[entry.stage] += 1
        byte_counts[entry.stage] += entry.byte_count
    records = [
        {"stage": stage, "entries": entry_counts[stage], "megabytes": byte_count / 1e6}
        for stage, byte_count in byte_counts.most_common()
    ]
    usage = f"{byte_counts.total() / 1e9:,.2f} of {get_cache_limit_bytes() / 1e9:,g} GB"
    title = f"{cache.directory}: {usage} ({CACHE_LIMIT_OPTION.name})"
    print_tables([Table(CACHE_COLUMNS, records, title)], format_name)
