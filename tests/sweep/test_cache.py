"""Eviction from the cache directory, and `binexp cache`."""

import json
import os
from pathlib import Path

import pytest

RUN = "run --data log.csv --target click --drop buy --set encoder.epochs=3"

pytestmark = pytest.mark.usefixtures("click_frame")


def measure_cache_bytes():
    return sum(path.stat().st_size for path in Path(".binexp").glob("*.safetensors"))


def raise_permission_error(path, *_args, **_kwargs):
    raise PermissionError(13, "Permission denied", str(path))


def test_limit_evicts_least_recently_used_entries(run_cli, count_planned_tasks, monkeypatch):
    run_cli(f"{RUN} --seed 0")
    limit_bytes = 1.5 * measure_cache_bytes()
    monkeypatch.setenv("BINEXP_CACHE_GB", str(limit_bytes / 1e9))

    run_cli(f"{RUN} --seed 1")

    assert 0 < measure_cache_bytes() <= limit_bytes
    assert count_planned_tasks(f"{RUN} --seed 0 --hashes 9")["encoder"] == (1, 0)
    assert count_planned_tasks(f"{RUN} --seed 1 --hashes 9")["encoder"] == (0, 1)


def test_cache_command_lists_and_clears_only_entries(run_cli):
    run_cli(RUN)
    Path(".binexp/notes.txt").write_text("a user's file")
    stage_records = json.loads(run_cli("cache --format json").stdout)
    listed_megabytes = sum(record["megabytes"] for record in stage_records)
    assert listed_megabytes == pytest.approx(measure_cache_bytes() / 1e6)

    run_cli("cache --clear")

    assert {path.name for path in Path(".binexp").iterdir()} == {".gitignore", "notes.txt"}


def test_read_only_cache_is_reported_once_and_not_cleared(run_cli, list_runs, monkeypatch, caplog):
    run_cli(RUN)
    initial_bytes = measure_cache_bytes()
    monkeypatch.setattr(os, "access", lambda path, _mode: Path(path).name != ".binexp")
    monkeypatch.setattr("binexp.sweep.artifact_store.save_artifact", raise_permission_error)

    run_cli(f"{RUN} --hashes 8,16 --jobs 2")

    assert [run["status"] for run in list_runs()] == ["done"] * 4
    assert caplog.text.count("not cached") == 1
    assert "is read-only" in run_cli("cache --clear", status=2).stderr
    assert measure_cache_bytes() == initial_bytes


def test_clear_fails_on_entry_that_cannot_be_deleted(run_cli, monkeypatch):
    run_cli(RUN)
    monkeypatch.setattr(Path, "unlink", raise_permission_error)

    assert "Permission denied" in run_cli("cache --clear", status=2).stderr
