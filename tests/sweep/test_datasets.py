"""Datasets are identified by their content and by their resolved options."""

import os
from pathlib import Path

import pytest

from binexp.data import loading

RUN = "run --data log.csv --target click --drop buy --set encoder.epochs=3"

pytestmark = pytest.mark.usefixtures("click_frame")


def test_loader_detects_edit_with_unchanged_size_and_mtime(run_cli, list_runs):
    run_cli(RUN)
    path = Path("log.csv")
    original_status = path.stat()
    path.write_text(path.read_text().replace("s5", "s0"))
    os.utime(path, ns=(original_status.st_atime_ns, original_status.st_mtime_ns))

    run_cli(RUN)
    run_cli(f"{RUN} --missing s1,s4")

    baseline_scores = [run["test_bss"] for run in list_runs()[::2]]
    assert baseline_scores[0] > baseline_scores[1] > baseline_scores[2]


def test_loader_rejects_file_modified_during_read(run_cli, click_frame, monkeypatch):
    original_load_source = loading.load_source

    def modify_and_load_source(*options):
        click_frame[1:].to_csv("log.csv", index=False)
        return original_load_source(*options)

    monkeypatch.setattr(loading, "load_source", modify_and_load_source)

    assert "changed while" in run_cli(RUN, status=2).stderr


def test_equivalent_data_options_share_cached_encoder(run_cli, count_planned_tasks):
    run_cli(RUN)

    task_counts = count_planned_tasks(f"{RUN} --split column:split --task binary --hashes 8")

    assert task_counts["encoder"] == (0, 1)
