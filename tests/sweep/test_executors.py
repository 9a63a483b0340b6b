"""The three executors give identical results. The Dask cluster listens only on 127.0.0.1."""

import logging
import multiprocessing
import os
import shutil
import signal
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster

import binexp
from binexp.core import memory
from binexp.ledger.database import Ledger
from binexp.sweep import artifact_store
from binexp.sweep.artifact_store import Cache
from binexp.sweep.executors import _find_mismatch, _get_versions

GRID = (
    "run --data log.csv --target click --probe buy --seed 0,1,2 --method lsh,distil --hashes 8,32"
)
SCORE_FIELDS = ("test_bss", "val_bss.buy", "kept")
FIRST_RUN_TIMEOUT_SECONDS = 60

pytestmark = pytest.mark.usefixtures("click_frame")


def index_scores(runs):
    """Return the `SCORE_FIELDS` of `runs` by run key, and assert that the keys are unique."""
    scores = {run["key"]: [run[name] for name in SCORE_FIELDS] for run in runs}
    assert len(scores) == len(runs), "a run was recorded twice"
    return scores


@pytest.fixture
def serial_scores(run_cli, list_runs):
    """The scores of `GRID` from the serial executor, with a separate ledger and cache."""
    Path("serial").mkdir()
    run_cli(f"{GRID} --jobs 1 --ledger serial/ledger.sqlite")
    return index_scores(list_runs("--ledger", "serial/ledger.sqlite"))


def call_after_first_run(callback):
    """Start and return a thread that calls `callback` once the ledger has a finished run."""
    ledger_path = Path("ledger.sqlite").resolve()
    deadline = time.monotonic() + FIRST_RUN_TIMEOUT_SECONDS

    def poll_ledger():
        while not Ledger(ledger_path).read_finished_runs() and time.monotonic() < deadline:
            time.sleep(0.01)
        callback()

    thread = threading.Thread(target=poll_ledger)
    thread.start()
    return thread


def start_cluster(worker_count):
    return LocalCluster(
        n_workers=worker_count,
        host="127.0.0.1",
        protocol="tcp://",
        processes=True,
        threads_per_worker=1,
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        silence_logs=logging.CRITICAL,
    )


def list_listening_addresses():
    """Return the IP addresses on which this process and its descendants listen."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return {
        connection.laddr.ip
        for process in processes
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }


def test_memory_mapped_arrays_match_in_memory_scores(
    run_cli, list_runs, serial_scores, monkeypatch
):
    scratch_shapes = []
    loaded_stages = set()
    original_memmap = np.memmap
    original_load_result = Cache.load_result

    class RecordingMemmap(original_memmap):
        def __new__(cls, *args, **kwargs):
            array = original_memmap(*args, **kwargs)
            scratch_shapes.append(array.shape)
            return array

    def load_and_record_result(cache, key):
        result = original_load_result(cache, key)
        if result is not None:
            loaded_stages.add(key.partition("-")[0])
        return result

    for module in (memory, artifact_store):  # `artifact_store` imports the constant by value
        monkeypatch.setattr(module, "MAX_IN_MEMORY_BYTES", 1_000)
    monkeypatch.setattr(np, "memmap", RecordingMemmap)
    monkeypatch.setattr(Cache, "load_result", load_and_record_result)

    run_cli(f"{GRID} --jobs 1")

    assert index_scores(list_runs()) == serial_scores
    assert scratch_shapes, "no array was allocated in a scratch file"
    # The cache was empty, so these results were mapped from it directly after they were saved.
    assert {"encoder", "code"} <= loaded_stages


def test_processes_match_serial_scores_and_train_each_encoder_once(
    run_cli, list_runs, serial_scores
):
    progress = run_cli(f"{GRID} --jobs 2").stderr

    assert index_scores(list_runs()) == serial_scores
    assert "2 jobs" in progress
    assert progress.count("encoder: ") == 3
    assert not multiprocessing.active_children()


def test_worker_crash_fails_only_dependent_runs(run_cli, list_runs, serial_scores):
    def kill_workers():
        for process in multiprocessing.active_children():
            process.kill()

    thread = call_after_first_run(kill_workers)
    run_cli(f"{GRID} --jobs 2", status=1)
    thread.join()

    runs = list_runs()
    failed_runs = [run for run in runs if run["status"] == "failed"]
    assert 0 < len(failed_runs) < len(runs) == len(serial_scores)
    assert all("the worker process exited with status" in run["error"] for run in failed_runs)

    run_cli(GRID)

    assert index_scores([run for run in list_runs() if run["current"]]) == serial_scores


def test_cluster_matches_serial_scores_after_worker_crash(
    run_cli, list_runs, serial_scores, tmp_path_factory
):
    worker_directory = tmp_path_factory.mktemp("workers")  # has no copy of the data
    with start_cluster(2) as cluster, Client(cluster, set_as_default=False) as client:
        client.run(os.chdir, worker_directory)
        worker_pids = list(client.run(os.getpid).values())
        listening_addresses = list_listening_addresses()
        thread = call_after_first_run(lambda: os.kill(worker_pids[0], signal.SIGKILL))

        progress = run_cli(GRID, "--scheduler", cluster.scheduler_address).stderr

        thread.join()
    assert index_scores(list_runs()) == serial_scores
    assert progress.count("encoder: ") == 3
    assert listening_addresses == {"127.0.0.1"}
    assert not list(worker_directory.iterdir())


def test_cluster_rejects_worker_with_different_source(run_cli, monkeypatch):
    shutil.copytree(Path(binexp.__file__).parent, "edited/binexp")
    edited_path = Path("edited/binexp/core/outcomes.py")
    edited_path.write_text(edited_path.read_text() + "# edited\n")
    monkeypatch.syspath_prepend(Path("edited").resolve())  # the workers inherit `sys.path`

    with start_cluster(1) as cluster:
        result = run_cli(GRID, "--scheduler", cluster.scheduler_address, status=2)

    assert "has different binexp source" in result.stderr
    assert not Path("ledger.sqlite").exists()


@pytest.mark.parametrize(
    ("thread_count", "driver_versions", "message"),
    [(2, {}, "--nthreads 1"), (1, {"numba": "0.1"}, "install the driver's 0.1")],
)
def test_find_mismatch_reports_thread_count_and_versions(thread_count, driver_versions, message):
    worker = SimpleNamespace(state=SimpleNamespace(nthreads=thread_count))

    assert message in _find_mismatch(_get_versions() | driver_versions, worker)
