"""The `merge` command."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

RUN_COMMAND = "run --data log.csv --target click --set encoder.epochs=2"
SOURCE_LEDGER = "source/ledger.sqlite"

pytestmark = pytest.mark.usefixtures("click_frame")


@pytest.fixture(autouse=True)
def _create_source_directory():
    Path(SOURCE_LEDGER).parent.mkdir()


def execute_in_source(statement):
    with closing(sqlite3.connect(SOURCE_LEDGER, isolation_level=None)) as connection:
        connection.execute(statement)


def get_scores(runs):
    return [(run["id"], run["test_bss"]) for run in runs]


def test_merge_is_idempotent(run_cli, list_runs):
    run_cli(f"{RUN_COMMAND} --hashes 8")
    run_cli(f"{RUN_COMMAND} --hashes 16 --ledger {SOURCE_LEDGER}")
    source_bytes = Path(SOURCE_LEDGER).read_bytes()

    first_output = run_cli("merge", SOURCE_LEDGER).stdout
    merged_runs = list_runs()
    second_output = run_cli("merge", SOURCE_LEDGER).stdout

    assert first_output == "Added 2 runs; 0 already in the ledger.\n"
    assert second_output == "Added 0 runs; 2 already in the ledger.\n"
    assert list_runs() == merged_runs
    assert Path(SOURCE_LEDGER).read_bytes() == source_bytes
    # Data paths are relative to the destination ledger.
    assert {run["data"] for run in merged_runs} == {"log.csv"}
    assert "0 to train" in run_cli(f"{RUN_COMMAND} --hashes 8,16").stderr
    assert "no drift" in run_cli("rerun", merged_runs[-1]["id"]).stdout


def test_merge_reports_conflicts_and_keeps_all_runs(run_cli, list_runs, monkeypatch):
    run_cli(RUN_COMMAND)
    shutil.copy("ledger.sqlite", SOURCE_LEDGER)
    # First conflict: an equal id with different content.
    execute_in_source("UPDATE runs SET finished = 1 WHERE baseline IS NULL")
    # Second conflict: an equal key and fingerprint with different scores.
    monkeypatch.setattr("binexp.heads.linear.STEP_SCALE", 0.01)
    run_cli(f"{RUN_COMMAND} --force --ledger {SOURCE_LEDGER}")
    original_runs = list_runs()

    output = run_cli("merge", SOURCE_LEDGER).stdout

    merged_runs = list_runs()
    assert output.count("Conflict") == 2
    assert f"run {original_runs[0]['id']} differs" in output
    assert "their scores differ by" in output
    assert get_scores(merged_runs[:2]) == get_scores(original_runs)
    assert len(merged_runs) == 4


def test_merge_rejects_unsupported_source(run_cli):
    run_cli(f"{RUN_COMMAND} --ledger {SOURCE_LEDGER}")
    execute_in_source("PRAGMA user_version = 99")

    assert "upgrade binexp" in run_cli("merge", SOURCE_LEDGER, status=2).stderr
    assert "binexp ledger" in run_cli("merge log.csv", status=2).stderr
    assert not Path("ledger.sqlite").exists()
