"""Fault injection: signals, concurrent processes, a full disk, and a locked or read-only ledger."""

import json
import os
import random
import resource
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from binexp.cli.console import SignalInterrupt
from binexp.ledger.database import Ledger

RUN = "run --data log.csv --target click --drop buy --set encoder.epochs=3"
SWEEP = f"{RUN} --seed 0,1,2,3 --method lsh,offset --hashes 8,16,32 --l1 0,1e-3 --jobs 1"
LEDGER_PATH = Path("ledger.sqlite")
KILL_COUNT = int(os.environ.get("BINEXP_KILLS", "3"))
MAX_FILE_BYTES = 150_000  # simulates a full disk

pytestmark = pytest.mark.usefixtures("click_frame")


def start_process(command, **popen_options):
    return subprocess.Popen(
        [sys.executable, "-m", "binexp", *command.split()],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **popen_options,
    )


def wait_for_stderr(process, text):
    assert any(text in line for line in process.stderr), f"the process exited before {text!r}"


def read_verified_runs():
    """Assert the ledger's integrity, and return (key, outcomes) of its finished runs, by id."""
    if not LEDGER_PATH.exists():
        return {}
    with closing(sqlite3.connect(LEDGER_PATH)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchone() == ("ok",)
        if not connection.execute("SELECT * FROM sqlite_master").fetchall():
            return {}
        query = "SELECT id, key, summary FROM runs JOIN details ON run = id WHERE status = 'done'"
        records = connection.execute(query).fetchall()
    return {run_id: (key, json.loads(summary)["outcomes"]) for run_id, key, summary in records}


def index_by_key(runs):
    """Return the outcomes of `runs` by run key, and assert that the keys are unique."""
    outcomes_by_key = dict(runs.values())
    assert len(outcomes_by_key) == len(runs), "a run was recorded twice"
    return outcomes_by_key


def count_reported_runs(progress_lines):
    """Count the runs of `SWEEP` that were reported as finished. A "heads" task scores two."""
    baseline_count = sum("baseline: " in line for line in progress_lines)
    heads_count = sum("heads: " in line for line in progress_lines)
    return baseline_count + 2 * heads_count


def delete_ledger_and_cache(run_cli):
    LEDGER_PATH.unlink()
    run_cli("cache --clear")


@pytest.fixture
def reference_results(run_cli):
    """The outcomes of an uninterrupted `SWEEP` by run key. Its ledger and cache are deleted."""
    run_cli(SWEEP)
    results = index_by_key(read_verified_runs())
    delete_ledger_and_cache(run_cli)
    return results


def test_killed_sweep_keeps_finished_runs_and_resumes(run_cli, reference_results):
    rng = random.Random(0)
    for _ in range(KILL_COUNT):
        with start_process(SWEEP) as process:
            wait_for_stderr(process, "to train")
            progress_lines = [process.stderr.readline() for _ in range(rng.randrange(100))]
            time.sleep(rng.random() / 100)
            process.kill()
        committed_runs = read_verified_runs()
        assert count_reported_runs(progress_lines) <= len(committed_runs) < len(reference_results)

        run_cli(SWEEP)

        final_runs = read_verified_runs()
        assert committed_runs.items() <= final_runs.items()
        assert index_by_key(final_runs) == reference_results
        delete_ledger_and_cache(run_cli)


@pytest.mark.parametrize(
    ("signal_number", "job_count"), [(signal.SIGINT, 1), (signal.SIGTERM, 2), (signal.SIGKILL, 2)]
)
def test_signal_stops_driver_and_workers(signal_number, job_count):
    long_training = "--set encoder.epochs=99999 --set encoder.patience=99999"
    with start_process(f"{RUN} --seed 0,1 {long_training} --jobs {job_count}") as process:
        wait_for_stderr(process, "baseline: ")
        child_processes = psutil.Process(process.pid).children(recursive=True)

        process.send_signal(signal_number)

        # The workers inherit the pipes, so this returns only after all of them have exited.
        _, stderr = process.communicate(timeout=30)
    if signal_number != signal.SIGKILL:
        assert process.returncode == 128 + signal_number
        assert stderr.endswith("repeat the command to resume.\n")
    assert bool(child_processes) == (job_count > 1)
    read_verified_runs()


def test_concurrent_writers_and_reader_share_ledger(run_cli, list_runs):
    processes = []
    expected_runs = set()  # (hashes, seed)
    for index in range(8):
        bit_count = 16 + index % 4
        seed = index % 2
        processes.append(start_process(f"{RUN} --hashes 8,{bit_count} --seed {seed},2"))
        for hashes in (None, 8, bit_count):
            expected_runs |= {(hashes, seed), (hashes, 2)}

    while any(process.poll() is None for process in processes):
        if LEDGER_PATH.exists() and list_runs():
            run_cli("table")
        time.sleep(0.05)

    stderr_texts = [process.communicate()[1] for process in processes]
    assert [process.returncode for process in processes] == [0] * 8
    assert not any("warning" in text for text in stderr_texts)
    assert len(index_by_key(read_verified_runs())) == len(expected_runs)
    assert {(run["hashes"], run["seed"]) for run in list_runs()} == expected_runs


def test_full_disk_leaves_ledger_and_cache_valid(run_cli, reference_results):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (MAX_FILE_BYTES, MAX_FILE_BYTES))

    with start_process(SWEEP, preexec_fn=limit_file_size) as process:
        _, stderr = process.communicate()

    assert process.returncode == 1
    assert "not cached" in stderr
    assert "cannot write to the ledger" in stderr.splitlines()[-1]
    assert 0 < len(read_verified_runs()) < len(reference_results)
    run_cli(SWEEP)
    assert index_by_key(read_verified_runs()) == reference_results


def test_read_only_ledger_allows_reads_and_rejects_writes(run_cli, monkeypatch):
    def check_owner_permission(path, mode):
        return (Path(path).stat().st_mode >> 6) & mode

    run_cli(RUN)
    LEDGER_PATH.chmod(0o444)
    initial_content = LEDGER_PATH.read_bytes()
    if os.geteuid() == 0:  # for root, `os.access` ignores the permission bits
        monkeypatch.setattr(os, "access", check_owner_permission)

    assert "is read-only" in run_cli(f"{RUN} --hashes 8", status=2).stderr
    assert "dense" in run_cli("table").stdout
    assert LEDGER_PATH.read_bytes() == initial_content


@pytest.mark.parametrize("lock_script", ["BEGIN EXCLUSIVE", "BEGIN; SELECT * FROM runs"])
def test_signal_interrupts_wait_for_locked_ledger(run_cli, request, lock_script):
    def raise_interrupt(signal_number, _frame):
        raise SignalInterrupt(signal_number)

    run_cli(RUN)
    previous_handler = signal.signal(signal.SIGUSR1, raise_interrupt)
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR1, previous_handler))
    ledger = Ledger(LEDGER_PATH)
    with closing(sqlite3.connect(LEDGER_PATH, check_same_thread=False)) as lock_holder:
        lock_holder.executescript(lock_script)
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGUSR1]).start()
        unlock_timer = threading.Timer(10, lock_holder.rollback)
        unlock_timer.start()

        with pytest.raises(SignalInterrupt):
            ledger.record_requests("experiment", ["key"], {})

        unlock_timer.cancel()
        assert lock_holder.in_transaction


def test_reader_waits_for_locked_ledger_until_timeout(run_cli, monkeypatch):
    run_cli(RUN)
    with closing(sqlite3.connect(LEDGER_PATH, check_same_thread=False)) as lock_holder:
        lock_holder.execute("BEGIN EXCLUSIVE")
        with monkeypatch.context() as patch:
            patch.setattr("binexp.ledger.database.LOCK_TIMEOUT_SECONDS", 0)
            assert "locked" in run_cli("table", status=2).stderr
        threading.Timer(0.5, lock_holder.rollback).start()

        assert "dense" in run_cli("table").stdout


def test_ledger_is_never_in_memory_database(run_cli):
    assert "takes a file" in run_cli(f"{RUN} --ledger :memory:", status=2).stderr

    run_cli(f"{RUN} --ledger file:runs?mode=memory")

    assert len(Ledger(Path("file:runs?mode=memory")).read_finished_runs()) == 2
