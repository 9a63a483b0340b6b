"""Invalid input gives one line on stderr and exit status 2, and changes no file."""

import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

RUN = "run --data log.csv --target click"


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def assert_input_error(run_cli):
    def check_command(command, expected_message):
        initial_files = read_all_files()
        result = run_cli(command, status=2)
        assert expected_message in result.stderr
        assert result.stderr.count("\n") == 1
        assert result.stdout == ""
        assert read_all_files() == initial_files

    return check_command


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("run --hashs 8", "--hashes"),
        ("run --set hashs=8", "did you mean 'hashes'"),
        ("run --set encoder.widht=8", "did you mean 'encoder.width'"),
        ("run --method lhs", "did you mean 'lsh'"),
        ("run --hashes 0", "at least 1"),
        ("run --hashes 16385", "at most 16,384"),
        ("run --l1 nan", "takes a number"),
        ("run --data sklearn:irs", "did you mean 'iris'"),
        ("run --data logs.csv", "did you mean 'log.csv'"),
        ("run --data log.csv", "--target"),
        (f"{RUN},clik", "did you mean 'click'"),
        (f"{RUN} --drop pric", "did you mean 'price'"),
        (f"{RUN} --probe click", "both a target and a probe"),
        (f"{RUN} --split tim:day", "did you mean 'time:COL'"),
        (f"{RUN} --split time:click", "no val rows"),
        (f"{RUN} --weight site", "must be numeric to serve as the weight"),
        (f"{RUN} --baseline price", "probabilities"),
        (f"{RUN} --ledger missing/ledger.sqlite", "does not exist"),
        (f"{RUN} --ledger log.csv", "binexp ledger"),
        ("table --ledger log.csv", "binexp ledger"),
        ("table", "there is no ledger"),
        ("sweep missing.yaml", "unknown experiment"),
        ("encode model log.csv -o codes.npy --set hashes=8", "hashes is not a read option"),
        ("tabel", "table"),
    ],
)
@pytest.mark.usefixtures("click_frame")
def test_invalid_option_is_rejected(assert_input_error, command, expected_message):
    assert_input_error(command, expected_message)


def test_invalid_input_leaves_existing_ledger_unchanged(run_cli, assert_input_error, click_frame):
    run_cli(RUN)
    labels = click_frame.click.where(click_frame.split != "val", 0)
    click_frame.assign(click=labels).to_csv("single_class.csv", index=False)
    np.save("x.npy", np.where(click_frame.index == 6, np.nan, 1.0)[:, None])

    assert_input_error("run --data single_class.csv --target click", "is class '0' in all")
    assert_input_error(
        "run --data x.npy --labels log.csv --target click",
        "NaN or infinity in 1 row, starting at row 7",
    )
    assert_input_error("table --metric bs", "did you mean 'bss'")
    assert_input_error("table --where hashs>1", "did you mean 'hashes'")
    assert_input_error("table --format xml", "unknown format")
    assert_input_error("show zzz", "no run id starts with 'zzz'")


@pytest.mark.usefixtures("click_frame")
def test_foreign_database_and_newer_ledger_are_rejected(run_cli, assert_input_error):
    run_cli(RUN)
    statements = {
        "other.sqlite": "CREATE TABLE t (a)",
        "ledger.sqlite": "PRAGMA user_version = 99",
    }
    for file_name, statement in statements.items():
        with closing(sqlite3.connect(file_name, isolation_level=None)) as connection:
            connection.execute(statement)

    assert_input_error(f"{RUN} --ledger other.sqlite", "is not a binexp ledger")
    assert_input_error(RUN, "upgrade binexp")


def test_oversized_grid_is_rejected(assert_input_error):
    values = ",".join(map(str, range(1, 1_000)))
    command = f"run --hashes {values} --seed {values} --l1 {values}"

    assert_input_error(command, "the limit is 100,000")
