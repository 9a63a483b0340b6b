"""Outputs are atomic and reproducible, and leave no temporary files."""

import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from binexp import InputError, load_bundle
from binexp.core.serialization import Artifact, load_artifact, save_artifact
from binexp.sweep.tasks import TaskResult
from binexp.utils.io import stage_output, write_atomically

KILLED_WRITER = """
import os, pathlib, signal
from binexp.utils.io import stage_output
with stage_output(pathlib.Path("output")) as staged_path:
    staged_path.write_text("partial")
    os.killpg(0, signal.SIGKILL)
"""


@pytest.fixture
def run_id(run_cli, list_runs, click_frame):
    run_cli("run --data log.csv --target click --set encoder.epochs=2")
    return list_runs()[1]["id"]


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def test_export_fills_working_directory(run_cli, run_id, click_frame, monkeypatch):
    Path("empty").mkdir()
    monkeypatch.chdir("empty")

    run_cli("export", run_id, ".", "--ledger", "../ledger.sqlite")

    assert set(read_files(".")) == {"bundle.json", "model.safetensors"}
    assert len(load_bundle(".").predict(click_frame)) == len(click_frame)


def test_export_is_byte_identical_with_or_without_cache(run_cli, run_id):
    run_cli("export", run_id, "first")
    run_cli("cache --clear")

    run_cli("export", run_id, "second")

    assert read_files("first") == read_files("second")


def test_save_writes_identical_bytes():
    artifact = TaskResult({'naïve "name"\n': np.arange(5)})
    Path("copies").mkdir()

    for index in range(20):
        save_artifact(artifact, Path(f"copies/{index}"))

    assert len(set(read_files("copies").values())) == 1
    np.testing.assert_equal(load_artifact(Path("copies/0")).value, artifact.value)


def test_default_schema_distinguishes_classes_with_one_name():
    classes = [
        dataclass(frozen=True, eq=False)(type("Duplicate", (Artifact,), {"__module__": module}))
        for module in ("first", "second")
    ]

    save_artifact(TaskResult([artifact_class() for artifact_class in classes]), Path("entry"))

    assert [type(artifact) for artifact in load_artifact(Path("entry")).value] == classes


def test_failed_atomic_write_keeps_original_and_removes_temporary_file():
    path = Path("output")
    temporary_path = Path("temporary")
    path.write_text("original")
    temporary_path.write_text("partial")

    with pytest.raises(RuntimeError), write_atomically(path, temporary_path):
        raise RuntimeError

    assert read_files(".") == {"output": b"original"}


@pytest.mark.parametrize("is_directory", [False, True])
def test_killed_writer_leaves_no_temporary_files(is_directory):
    if is_directory:
        Path("output").mkdir()
    initial_paths = list(Path().rglob("*"))

    # This returns once every process that inherited the pipes has exited.
    writer = subprocess.run(
        [sys.executable, "-c", KILLED_WRITER], capture_output=True, start_new_session=True
    )

    assert writer.returncode == -signal.SIGKILL
    assert list(Path().rglob("*")) == initial_paths


def test_directory_with_contents_is_not_replaced():
    Path("output").mkdir()
    Path("output/file").write_text("original")

    with (
        pytest.raises(InputError, match="cannot write"),
        stage_output(Path("output")) as staged_path,
    ):
        staged_path.mkdir()

    assert read_files("output") == {"file": b"original"}
    assert list(Path().iterdir()) == [Path("output")]
