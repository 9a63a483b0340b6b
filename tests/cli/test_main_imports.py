"""Commands that only read the ledger do not import the slow libraries."""

import subprocess
import sys

import pytest


def list_imported_modules(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "binexp", *command.split()]
    process = subprocess.run(arguments, capture_output=True, text=True, check=True)
    return {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}


@pytest.mark.usefixtures("click_frame")
def test_read_only_commands_skip_slow_imports(run_cli, list_runs):
    run_cli("run --data log.csv --target click")
    run_id = list_runs()[0]["id"]

    for command in ("--help", "run --help", "table", "runs", f"show {run_id}"):
        modules = list_imported_modules(command)
        assert "typer" in modules
        assert not modules & {"torch", "numba", "pandas"}
        assert "numpy" not in modules or command == "table"
