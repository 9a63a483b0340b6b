"""The content of the ledger entries that a sweep writes."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from binexp.ledger.database import Ledger


@pytest.mark.usefixtures("click_frame")
def test_stored_block_errors_reproduce_test_score(run_cli, list_runs):
    run_cli("run --data log.csv --target click --probe buy")
    run = list_runs()[1]
    ledger_path = Path("ledger.sqlite")

    with closing(sqlite3.connect(ledger_path)) as connection:
        (totals_json,) = connection.execute("SELECT blocks FROM datasets").fetchone()
    block_totals = json.loads(totals_json)["click"]
    error_bytes = Ledger(ledger_path).read_block_errors([run["id"]])[run["id"]]
    block_errors = np.frombuffer(error_bytes, "<f4")

    # The errors of the first outcome are stored for the validation blocks, then the test blocks.
    start = len(block_totals["val"]["rows"])
    stop = start + len(block_totals["test"]["rows"])
    squared_error = block_errors[start:stop].sum()
    test_totals = {name: np.sum(values) for name, values in block_totals["test"].items()}
    reference_error = test_totals["squares"] - test_totals["sum"] ** 2 / test_totals["weight"]
    assert 1 - squared_error / reference_error == pytest.approx(run["test_bss"], abs=1e-6)


@pytest.mark.usefixtures("click_frame")
def test_ledger_stores_no_absolute_paths(run_cli):
    run_cli("run --target click --data", Path("log.csv").resolve())

    assert str(Path.cwd()).encode() not in Path("ledger.sqlite").read_bytes()
