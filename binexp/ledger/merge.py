"""Merging of one ledger's runs into another ledger."""

import json
from dataclasses import dataclass, replace
from typing import Any

from sqlalchemy import Connection, Table, select
from sqlalchemy.dialects.sqlite import insert

from binexp.exceptions import InputError
from binexp.ledger import schema
from binexp.ledger.database import (
    Ledger,
    format_json,
    make_run_row,
    open_transaction,
    parse_run_row,
)
from binexp.ledger.schema import SCORE_TOLERANCE, RunRecord, select_current_records
from binexp.paths import rebase_path_options
from binexp.records import OptionValues


@dataclass(frozen=True)
class MergeResult:
    """The outcome of `merge_ledgers`."""

    added_count: int  # The number of runs that were copied.
    existing_count: int  # The number of source runs whose ids the destination already had.
    conflicts: list[str]  # One message for each conflict.


def merge_ledgers(destination: Ledger, source: Ledger) -> MergeResult:
    """Copy the rows of `source` that `destination` lacks, in one transaction.

    Existing rows of `destination` are not changed, and `source` is only read. Relative data paths
    are rebased to the directory of `destination`.
    """
    if not source.path.is_file():
        raise InputError(f"there is no ledger at {source.path}")
    destination.check_writable()
    with open_transaction(destination.path, write=False):
        pass  # Raises `InputError` if the destination is not a ledger.
    with open_transaction(source.path, write=False) as connection:
        if connection is None:
            return MergeResult(added_count=0, existing_count=0, conflicts=[])
        source_rows = {
            table: connection.execute(select(table)).all()
            for table in schema.metadata.sorted_tables
        }

    def rebase_paths(options: OptionValues) -> OptionValues:
        return options | rebase_path_options(options, source.path.parent, destination.path.parent)

    source_records = [parse_run_row(row) for row in source_rows[schema.runs]]
    source_records.sort(key=lambda record: record.finished)
    dataset_rows = []
    for dataset_id, description, blocks in source_rows[schema.datasets]:
        info = json.loads(description)  # Not migrated, so that the copy has only the stored keys.
        info["options"] = rebase_paths(info["options"])
        dataset_rows.append({"id": dataset_id, "description": format_json(info), "blocks": blocks})
    request_rows = [row._asdict() for row in source_rows[schema.requests]]

    with open_transaction(destination.path, write=True) as connection:
        assert connection is not None
        existing_rows = connection.execute(select(schema.runs).order_by("finished"))
        existing_records = [parse_run_row(row) for row in existing_rows]
        existing_ids = {record.id for record in existing_records}
        new_records = [
            replace(record, options=rebase_paths(record.options))
            for record in source_records
            if record.id not in existing_ids
        ]
        # Insert baselines first, because the other runs have a foreign key to them.
        new_records.sort(key=lambda record: record.baseline is not None)
        new_ids = {record.id for record in new_records}
        details_rows = [row._asdict() for row in source_rows[schema.details] if row.run in new_ids]
        _insert_new_rows(connection, schema.datasets, dataset_rows)
        _insert_new_rows(connection, schema.runs, [make_run_row(record) for record in new_records])
        _insert_new_rows(connection, schema.details, details_rows)
        _insert_new_rows(connection, schema.requests, request_rows)
    return MergeResult(
        added_count=len(new_records),
        existing_count=len(source_records) - len(new_records),
        conflicts=_find_conflicts(existing_records, source_records),
    )


def _insert_new_rows(
    connection: Connection, table: Table, table_rows: list[dict[str, Any]]
) -> None:
    """Insert the `table_rows` whose primary keys `table` lacks."""
    if table_rows:
        connection.execute(insert(table).on_conflict_do_nothing(), table_rows)


def _find_conflicts(
    existing_records: list[RunRecord], source_records: list[RunRecord]
) -> list[str]:
    """Describe the runs with equal ids and different content, or equal keys and unequal scores."""
    existing_by_id = {record.id: record for record in existing_records}
    current_by_key = select_current_records(existing_records)
    conflicts = []
    for record in source_records:
        if record.id in existing_by_id:
            # Ignore the options, because their paths are relative to each ledger.
            if replace(existing_by_id[record.id], options={}) != replace(record, options={}):
                conflicts.append(
                    f"run {record.id} differs between the ledgers; "
                    "the version in the destination ledger is kept"
                )
            continue
        current = current_by_key.get(record.key)
        if current is None or current.code != record.code:
            continue
        drift = record.compute_drift(current)
        if drift > SCORE_TOLERANCE:
            conflicts.append(
                f"runs {current.id} and {record.id} have the same options, data and code, but "
                f"their scores differ by {drift:.2g}; both are kept, and tables show the newer run"
            )
    return conflicts
