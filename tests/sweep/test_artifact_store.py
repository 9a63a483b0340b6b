"""Reading and writing of cache entries."""

import os
import stat
from pathlib import Path

import psutil
import pytest
import torch

from binexp.sweep import artifact_store
from binexp.sweep.artifact_store import ArtifactStore, Cache
from binexp.sweep.tasks import Task
from binexp.utils.arithmetic import ceil_div

RUN = "run --data log.csv --target click --probe buy"
METRIC_FIELDS = ["train_bss", "val_bss", "test_bss", "test_bss.buy", "best_epoch", "live_bits"]


def keep_file(path):
    pass


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-10])


def overwrite_last_quarter(path):
    content = path.read_bytes()
    byte_count = ceil_div(len(content), 4)
    path.write_bytes(content[:-byte_count] + b"1" * byte_count)


@pytest.mark.usefixtures("click_frame")
@pytest.mark.parametrize(
    "modify_entry", [keep_file, Path.unlink, truncate_file, overwrite_last_quarter]
)
def test_forced_run_scores_are_independent_of_cache_state(run_cli, list_runs, modify_entry):
    run_cli(RUN)
    entry_paths = list(Path(".binexp").glob("*.safetensors"))
    assert entry_paths
    for path in entry_paths:
        modify_entry(path)

    run_cli(f"{RUN} --force")

    runs = list_runs()
    metrics = [[run[name] for name in METRIC_FIELDS] for run in runs]
    assert metrics[:2] == metrics[2:]
    assert [run["current"] for run in runs] == [False, False, True, True]


@pytest.mark.usefixtures("click_frame")
@pytest.mark.parametrize("umask", [0o002, 0o027])
def test_entry_mode_follows_umask(run_cli, request, umask):
    previous_umask = os.umask(umask)
    request.addfinalizer(lambda: os.umask(previous_umask))

    run_cli(f"{RUN} --set encoder.epochs=3")

    modes = {stat.S_IMODE(path.stat().st_mode) for path in Path(".binexp").iterdir()}
    assert modes == {0o666 & ~umask}


@pytest.mark.skipif(not psutil.LINUX, reason="lists the memory mappings of the process")
@pytest.mark.parametrize(("element_count", "is_mapped"), [(10, False), (10_000, True)])
def test_store_memory_maps_only_large_results(monkeypatch, element_count, is_mapped):
    monkeypatch.setattr(artifact_store, "MAX_IN_MEMORY_BYTES", 10_000)
    cache = Cache(Path("cache").resolve())
    task = Task(stage="range", label="", function=torch.arange, arguments=(element_count,))

    value = ArtifactStore(cache).get_or_compute(task).get_value()

    assert value.tolist() == list(range(element_count))
    mapped_paths = {Path(mapping.path) for mapping in psutil.Process().memory_maps()}
    assert (cache.get_entry_path(task.key) in mapped_paths) == is_mapped
