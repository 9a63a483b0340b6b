"""Missing keys in ledgers of earlier releases get defaults, and older formats are converted."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from binexp.exceptions import InputError
from binexp.ledger.database import Ledger, open_transaction
from binexp.ledger.migrations import SCHEMA_UPGRADES
from binexp.records import DatasetInfo, RunDetails

FORMATS_DIRECTORY = Path(__file__).parents[1] / "formats"


@pytest.mark.parametrize(
    "path", sorted(FORMATS_DIRECTORY.rglob("*.sqlite")), ids=lambda path: path.parent.name
)
def test_released_ledger_has_every_required_key(path, tmp_path):
    ledger = Ledger(Path(shutil.copy(path, tmp_path)))

    contents = ledger.read_contents()

    assert contents.datasets
    assert contents.run_ids
    for info in contents.datasets.values():
        assert info.keys() == DatasetInfo.__required_keys__
    for details in ledger.read_details(contents.run_ids).values():
        assert RunDetails.__required_keys__ <= details.keys() <= RunDetails.__annotations__.keys()
    assert ledger.path.read_bytes() == path.read_bytes()


@pytest.fixture
def format_0_ledger(tmp_path):
    """A ledger of a hypothetical format 0, in which the `requests` table is named `old`."""
    path = Path(shutil.copy(FORMATS_DIRECTORY / "ledger-1.sqlite", tmp_path))
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript("ALTER TABLE requests RENAME TO old; PRAGMA user_version = 0")
    return Ledger(path)


def test_older_format_error_does_not_suggest_upgrade(format_0_ledger):
    with pytest.raises(InputError, match="no migration from format 0") as error:
        format_0_ledger.read_contents()

    assert "upgrade binexp" not in str(error.value)


def test_schema_upgrade_modifies_file_only_on_write(format_0_ledger, monkeypatch):
    def rename_table(connection):
        connection.exec_driver_sql("ALTER TABLE old RENAME TO requests")

    monkeypatch.setitem(SCHEMA_UPGRADES, 0, rename_table)
    original_bytes = format_0_ledger.path.read_bytes()

    expected = format_0_ledger.read_contents()
    assert expected.requests
    assert format_0_ledger.path.read_bytes() == original_bytes

    with open_transaction(format_0_ledger.path, write=True):
        pass
    monkeypatch.delitem(SCHEMA_UPGRADES, 0)
    assert format_0_ledger.read_contents() == expected
