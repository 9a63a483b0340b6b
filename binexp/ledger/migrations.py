"""Compatibility with ledgers that earlier releases wrote. Reading never modifies the file."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import Connection, NullPool, create_engine

from binexp.exceptions import InputError
from binexp.ledger.schema import FORMAT_VERSION
from binexp.records import DatasetInfo, RunDetails

# Maps a format version to the function that converts its tables to the next version.
SCHEMA_UPGRADES: dict[int, Callable[[Connection], None]] = {}


def check_format_version(version: int, path: Path) -> None:
    """Raise `InputError` unless `version` is current or `SCHEMA_UPGRADES` can convert it."""
    problem = f"{path} has ledger format {version} and this binexp reads format {FORMAT_VERSION}"
    if version > FORMAT_VERSION:
        raise InputError(f"{problem}; upgrade binexp")
    if any(step not in SCHEMA_UPGRADES for step in range(version, FORMAT_VERSION)):
        raise InputError(
            f"{problem}; there is no migration from format {version}, so open it with the "
            "release that wrote it or pass a different --ledger"
        )


def upgrade_schema(connection: Connection, version: int) -> None:
    """Convert the tables from format `version` to `FORMAT_VERSION`."""
    for step in range(version, FORMAT_VERSION):
        SCHEMA_UPGRADES[step](connection)
        connection.exec_driver_sql(f"PRAGMA user_version = {step + 1}")


@contextmanager
def open_upgraded_copy(connection: Connection, version: int) -> Iterator[Connection]:
    """Yield an in-memory copy of a ledger of format `version`, converted to `FORMAT_VERSION`."""
    with create_engine("sqlite://", poolclass=NullPool).begin() as copy_connection:
        connection.connection.backup(copy_connection.connection.driver_connection)
        upgrade_schema(copy_connection, version)
        yield copy_connection


def parse_dataset_info(text: str, dataset_id: str) -> DatasetInfo:
    """Parse `datasets.description`, with defaults for the keys that format 1 gained later."""
    info: DatasetInfo = json.loads(text)
    info.setdefault("unseen_ids", {})
    info.setdefault("unseen_share", None)
    info.setdefault("copies", 0)
    info.setdefault("identity", {})
    info.setdefault("source", dataset_id)
    return info


def parse_run_details(text: str) -> RunDetails:
    """Parse `details.details`, with defaults for the keys that format 1 gained later."""
    details: RunDetails = json.loads(text)
    details.setdefault("device", "cpu")
    details.setdefault("processors", [])
    return details
