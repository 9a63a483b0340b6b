"""Which runs a sweep skips, repeats or rejects."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from binexp import fingerprint
from binexp.sweep import planner

RUN = "run --data log.csv --target click --probe buy"
SHORT_RUN = "run --data log.csv --target click --drop buy --set encoder.epochs=3"
GRID = f"{RUN} --seed 0,1,2 --method lsh,distil --hashes 8,32"

pytestmark = pytest.mark.usefixtures("click_frame")


def test_plan_skips_finished_runs_with_equivalent_options(run_cli, list_runs):
    run_cli(f"{RUN} --l1 1e-4")
    shutil.copy("log.csv", "copy.csv")

    result = run_cli(
        "run --data copy.csv --target CLICK --probe buy --l1 0.0001 --split column:split"
    )

    assert "0 to train, 2 finished" in result.stderr
    assert "dense" in result.stdout
    assert len(list_runs()) == 2


def test_dry_run_writes_no_files_and_counts_cached_tasks(run_cli, count_planned_tasks):
    assert count_planned_tasks(RUN)["encoder"] == (1, 0)
    assert [path.name for path in Path().iterdir()] == ["log.csv"]

    run_cli(RUN)
    task_counts = count_planned_tasks(f"{RUN} --hashes 128,256 --l1 1e-3")

    assert task_counts["encoder"] == (0, 1)
    assert task_counts["code"] == (1, 1)
    assert task_counts["heads"] == (2, 0)


def test_source_edit_makes_only_dependent_runs_stale(run_cli, list_runs, monkeypatch, request):
    run_cli(RUN)
    shutil.copytree(fingerprint.PACKAGE_DIRECTORY, "edited")
    edited_path = Path("edited/codes/projection.py")  # imported by `lsh`, and not by the baseline
    edited_path.write_text(edited_path.read_text() + "EDITED = True\n")
    monkeypatch.setattr(fingerprint, "IMPORTED_SOURCE", fingerprint.SourceTree(Path("edited")))
    fingerprint.compute_fingerprint.cache_clear()
    request.addfinalizer(fingerprint.compute_fingerprint.cache_clear)

    assert [run["stale"] for run in list_runs()] == [False, True]
    assert "~ stale" in run_cli("table").stdout
    progress = run_cli(RUN).stderr
    assert "code: lsh" in progress
    assert "encoder:" not in progress
    assert "~" not in run_cli("table").stdout


def test_run_references_baseline_of_same_embedding(run_cli, list_runs, monkeypatch):
    run_cli(f"{SHORT_RUN} --hashes 8")
    run_cli(f"{SHORT_RUN} --hashes 9 --threads 1")
    run_cli("cache --clear")
    # Simulate a machine on which the same options give a different embedding.
    monkeypatch.setattr("binexp.encoders.mlp.DEFAULT_INIT_GAIN", 1)

    run_cli(f"{SHORT_RUN} --hashes 10")

    first_baseline, run_8_bits, run_9_bits, second_baseline, run_10_bits = list_runs()
    assert run_8_bits["baseline_run"] == run_9_bits["baseline_run"] == first_baseline["id"]
    assert run_10_bits["baseline_run"] == second_baseline["id"]


def test_insufficient_disk_space_is_rejected_before_training(run_cli, monkeypatch):
    monkeypatch.setattr(planner, "MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _path: SimpleNamespace(free=0))

    assert "GB of disk space" in run_cli(GRID, status=2).stderr
    assert not Path("ledger.sqlite").exists()


def test_insufficient_memory_is_rejected_before_training(run_cli, monkeypatch):
    memory_status = psutil.virtual_memory()._replace(available=200_000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory_status)

    assert "this sweep needs about" in run_cli(GRID, status=2).stderr
    assert "this simulated log needs about" in run_cli("run", status=2).stderr
    assert not Path("ledger.sqlite").exists()
