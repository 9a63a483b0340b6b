"""Transactions on a ledger file, and the `Ledger` class that reads and writes runs."""

import json
import os
import sqlite3
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from sqlalchemy import (
    Column,
    ColumnElement,
    Connection,
    NullPool,
    Row,
    Select,
    Table,
    create_engine,
    func,
    select,
)
from sqlalchemy.dialects.sqlite import insert
from sqlalchemy.exc import DBAPIError

from binexp.exceptions import InputError, LedgerError
from binexp.ledger import schema
from binexp.ledger.migrations import (
    check_format_version,
    open_upgraded_copy,
    parse_dataset_info,
    parse_run_details,
    upgrade_schema,
)
from binexp.ledger.schema import APPLICATION_ID, DONE, FORMAT_VERSION, SCORE_TOLERANCE, RunRecord
from binexp.records import BlockTotals, DatasetInfo, RunDetails

LOCK_TIMEOUT_SECONDS = 60  # The maximum wait for a lock that another process holds.
# SQLite waits in C, where Python cannot handle Ctrl-C, so each attempt to lock is short.
BUSY_TIMEOUT_SECONDS = 0.2


@dataclass(frozen=True)
class RunRequest:
    """A row of the `requests` table. The field names are the column names."""

    experiment: str
    key: str  # The run key.
    position: int  # The index of the run in the sweep.
    requested: float  # Unix time in seconds.


@dataclass(frozen=True)
class LedgerContents:
    """The data that result tables need, read in one transaction."""

    records: list[RunRecord] = field(default_factory=list)  # Oldest first.
    datasets: dict[str, DatasetInfo] = field(default_factory=dict)  # By dataset id.
    requests: list[RunRequest] = field(default_factory=list)
    run_ids: Sequence[
        str
    ] = ()  # The ids of all runs in the ledger, including those not in `records`.


@dataclass(frozen=True)
class LedgerEntry:
    """A run to write: its rows in the `runs` and `details` tables."""

    record: RunRecord
    details: RunDetails
    block_errors: bytes


@dataclass(frozen=True)
class Ledger:
    """The ledger file at `path`, which the first write creates.

    Each method opens one short transaction, so several processes can use the same file.
    """

    path: Path

    def __post_init__(self) -> None:
        if str(self.path) == ":memory:":
            raise InputError("--ledger takes a file, not :memory:; use a temporary directory")

    def check_writable(self) -> None:
        """Raise `InputError` if the directory is missing, or if it or the file is read-only."""
        directory = self.path.parent
        if not directory.is_dir():
            raise InputError(f"the ledger directory {directory} does not exist")
        for path in (directory, self.path):
            if path.exists() and not os.access(path, os.W_OK):
                raise InputError(f"the ledger {self.path} is read-only")

    def read_contents(self, keys: Collection[str] | None = None) -> LedgerContents:
        """Read all datasets, and the runs and requests with the run `keys` (all if None)."""

        def select_by_key(table: Table) -> Select:
            if keys is None:
                return select(table)
            return select(table).where(_make_in_clause(table.c.key, keys))

        with open_transaction(self.path, write=False) as connection:
            if connection is None:
                return LedgerContents()
            run_rows = connection.execute(select_by_key(schema.runs).order_by("finished")).all()
            dataset_rows = connection.execute(select(*schema.datasets.c["id", "description"])).all()
            request_rows = connection.execute(select_by_key(schema.requests)).all()
            run_ids = connection.scalars(select(schema.runs.c.id)).all()
        # Parse the JSON after the transaction, because its lock blocks writers.
        return LedgerContents(
            records=[parse_run_row(row) for row in run_rows],
            datasets={
                dataset_id: parse_dataset_info(description, dataset_id)
                for dataset_id, description in dataset_rows
            },
            requests=[RunRequest(*row) for row in request_rows],
            run_ids=run_ids,
        )

    def find_keys_by_id_prefix(self, id_prefix: str) -> set[str]:
        """Return the keys of the runs whose ids start with `id_prefix`, and of their baselines."""
        columns = schema.runs.c
        # Unlike LIKE, BETWEEN uses the index. "~" sorts after every character of an id.
        has_prefix = columns.id.between(id_prefix, id_prefix + "~")
        is_baseline = columns.id.in_(select(columns.baseline).where(has_prefix))
        with open_transaction(self.path, write=False) as connection:
            if connection is None:
                return set()
            return set(connection.scalars(select(columns.key).where(has_prefix | is_baseline)))

    def read_finished_runs(self) -> dict[str, tuple[str, str]]:
        """Return (run id, code fingerprint) of the newest successful run of each key."""
        columns = schema.runs.c
        query = select(*columns["key", "id", "code"]).where(columns.status == DONE)
        with open_transaction(self.path, write=False) as connection:
            if connection is None:
                return {}
            run_rows = connection.execute(query.order_by("finished")).all()
        return {key: (run_id, fingerprint) for key, run_id, fingerprint in run_rows}

    def read_details(self, run_ids: Collection[str]) -> dict[str, RunDetails]:
        """Return the details of `run_ids`, by run id."""
        texts = self._read_column(schema.details.c.details, schema.details.c.run, run_ids)
        return {run_id: parse_run_details(text) for run_id, text in texts.items()}

    def read_block_errors(self, run_ids: Collection[str]) -> dict[str, bytes]:
        """Return the serialized per-block errors of `run_ids`, by run id."""
        return self._read_column(schema.details.c.block_errors, schema.details.c.run, run_ids)

    def read_block_totals(self, dataset_id: str) -> BlockTotals:
        """Return the per-block totals of the dataset `dataset_id`."""
        texts = self._read_column(schema.datasets.c.blocks, schema.datasets.c.id, [dataset_id])
        return json.loads(texts[dataset_id])

    def _read_column(
        self, value_column: Column, id_column: Column, ids: Collection[str]
    ) -> dict[str, Any]:
        """Return `value_column` by id, for the rows whose `id_column` is in `ids`."""
        query = select(id_column, value_column).where(_make_in_clause(id_column, ids))
        with open_transaction(self.path, write=False) as connection:
            assert connection is not None
            return {row[0]: row[1] for row in connection.execute(query)}

    def record_requests(
        self,
        experiment: str,
        keys: Sequence[str],
        datasets: dict[str, tuple[DatasetInfo, BlockTotals]],
    ) -> None:
        """Record that `experiment` requests the run `keys`, and store its `datasets` by id."""
        requested_at = time.time()
        request_rows = [
            vars(RunRequest(experiment, key, position, requested_at))
            for position, key in enumerate(keys)
        ]
        dataset_rows = [
            {"id": dataset_id, "description": format_json(info), "blocks": format_json(totals)}
            for dataset_id, (info, totals) in datasets.items()
        ]
        insert_dataset = insert(schema.datasets)
        # The description is updated because it contains the data path, which can change.
        upsert_dataset = insert_dataset.on_conflict_do_update(
            index_elements=["id"], set_={"description": insert_dataset.excluded.description}
        )
        with open_transaction(self.path, write=True) as connection:
            assert connection is not None
            for dataset_row in dataset_rows:
                connection.execute(upsert_dataset, dataset_row)
            connection.execute(insert(schema.requests).prefix_with("OR REPLACE"), request_rows)

    def add_entries(self, entries: Sequence[LedgerEntry], *, allow_duplicates: bool) -> list[str]:
        """Insert `entries` in one transaction, and return their run ids.

        Unless `allow_duplicates` is true, a run that another process has finished in the meantime
        is not inserted, and the id of the existing run is returned for it.
        """
        # Serialize the JSON before the transaction, because its lock blocks other processes.
        run_rows = [make_run_row(entry.record) for entry in entries]
        details_rows = [
            {
                "run": entry.record.id,
                "details": format_json(entry.details),
                "block_errors": entry.block_errors,
            }
            for entry in entries
        ]
        run_ids = []
        with open_transaction(self.path, write=True) as connection:
            assert connection is not None
            for entry, run_row, details_row in zip(entries, run_rows, details_rows, strict=True):
                duplicate_id = (
                    None if allow_duplicates else _find_duplicate_id(connection, entry.record)
                )
                if duplicate_id is None:
                    connection.execute(insert(schema.runs), run_row)
                    connection.execute(insert(schema.details), details_row)
                run_ids.append(duplicate_id or entry.record.id)
        return run_ids


@contextmanager
def open_transaction(path: Path, *, write: bool) -> Iterator[Connection | None]:
    """Yield a connection to the ledger at `path`, inside a transaction that holds its lock.

    A writer creates or upgrades the tables first. A reader never modifies the file: it gets None
    if the ledger is missing or empty, and an upgraded in-memory copy if the format is older.
    Database errors become `LedgerError` for a writer and `InputError` for a reader.
    """
    if not (write or path.exists()):
        yield None
        return

    def create_connection() -> sqlite3.Connection:
        # With an isolation level, sqlite3 would begin transactions implicitly.
        connection = sqlite3.connect(
            path.absolute(), timeout=BUSY_TIMEOUT_SECONDS, isolation_level=None
        )
        connection.execute("PRAGMA foreign_keys = ON")
        return connection

    engine = create_engine("sqlite://", creator=create_connection, poolclass=NullPool)
    try:
        with engine.begin() as connection:
            _begin_transaction(connection, write=write)
            version = _read_format_version(connection, path)
            if write:
                _prepare_schema(connection, version)
                yield connection
            elif version is None:
                yield None
            elif version == FORMAT_VERSION:
                yield connection
            else:
                with open_upgraded_copy(connection, version) as upgraded_connection:
                    yield upgraded_connection
    except DBAPIError as error:
        if write:
            raise LedgerError(f"cannot write to the ledger {path}: {error.orig}") from None
        raise InputError(f"cannot read {path} as a binexp ledger: {error.orig}") from None


def _begin_transaction(connection: Connection, *, write: bool) -> None:
    """Begin a transaction and acquire its lock now, so that no later statement has to wait."""
    if write:
        locking_statement = "BEGIN EXCLUSIVE"
    else:
        connection.exec_driver_sql("BEGIN")
        locking_statement = "PRAGMA schema_version"  # The first read acquires the shared lock.
    deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
    while True:
        try:
            connection.exec_driver_sql(locking_statement)
            return
        except DBAPIError as error:
            is_busy = getattr(error.orig, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY
            if not is_busy or time.monotonic() > deadline:
                raise


def _read_format_version(connection: Connection, path: Path) -> int | None:
    """Return the ledger's format version, or None if the database is empty."""
    application_id, version, object_count = connection.exec_driver_sql(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    ).one()
    # SQLite treats any file of one byte as an empty database.
    if not (application_id or version or object_count or path.stat().st_size == 1):
        return None
    if application_id != APPLICATION_ID:
        raise InputError(f"{path} is not a binexp ledger")
    check_format_version(version, path)
    return version


def _prepare_schema(connection: Connection, version: int | None) -> None:
    """Create the tables if `version` is None, or else convert them to `FORMAT_VERSION`."""
    if version is not None:
        upgrade_schema(connection, version)
        return
    schema.metadata.create_all(connection)
    connection.exec_driver_sql(f"PRAGMA application_id = {APPLICATION_ID}")
    connection.exec_driver_sql(f"PRAGMA user_version = {FORMAT_VERSION}")


def _make_in_clause(column: ColumnElement, values: Collection[str]) -> ColumnElement[bool]:
    """Return `column IN values` with one JSON parameter, because SQLite limits their number."""
    value_table = func.json_each(json.dumps(list(values))).table_valued("value")
    return column.in_(select(value_table.c.value))


def _find_duplicate_id(connection: Connection, record: RunRecord) -> str | None:
    """Return the id of the newest successful run with `record.key`, if it duplicates `record`."""
    columns = schema.runs.c
    query = select(schema.runs).where(columns.key == record.key, columns.status == DONE)
    row = connection.execute(query.order_by(columns.finished.desc())).first()
    if row is None:
        return None
    existing = parse_run_row(row)
    if existing.code != record.code or existing.baseline != record.baseline:
        return None
    # A baseline with different scores, as another thread count can give, has a different
    # embedding. It is inserted, so that the runs that binarize this embedding can refer to it.
    if record.is_baseline and record.is_done and record.compute_drift(existing) > SCORE_TOLERANCE:
        return None
    return existing.id


def parse_run_row(row: Row) -> RunRecord:
    """Convert a row of the `runs` table, whose columns are in the field order of `RunRecord`."""
    options = json.loads(row[-2])
    summary = json.loads(row[-1])
    return RunRecord(*row[:-2], options, summary)  # type: ignore[call-arg]


def make_run_row(record: RunRecord) -> dict[str, Any]:
    """Convert `record` to a row of the `runs` table, by column name."""
    row = {column.name: getattr(record, column.name) for column in fields(record)}
    row["options"] = format_json(record.options)
    row["summary"] = format_json(record.summary)
    return row


def format_json(value: Mapping[str, object]) -> str:
    """Return `value` as compact JSON. NaN and infinity raise `ValueError`."""
    return json.dumps(value, allow_nan=False, separators=(",", ":"))
