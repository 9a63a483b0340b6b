"""Resolution of configs to runs."""

from pathlib import Path

import pytest

from binexp.sweep.artifact_store import ArtifactStore
from binexp.sweep.datasets import DatasetLoader
from binexp.sweep.resources import ComputeConfig
from binexp.sweep.runs import resolve_run

RUN = "run --data log.csv --target click --probe buy"

pytestmark = pytest.mark.usefixtures("click_frame")


def test_inapplicable_options_yield_one_run(run_cli, list_runs):
    run_cli(f"{RUN} --method dense --hashes 8,16 --l1 0,1e-4 --split-seed 1,2")

    (run,) = list_runs()
    assert run["method"] == "dense"
    assert run["hashes"] is None
    assert run["l1"] is None


def test_control_is_shared_only_for_same_baseline_and_protocol():
    base_config = {"data": "log.csv", "target": "click", "teacher": "labels"}
    dataset = DatasetLoader(ArtifactStore(cache=None), Path()).load_dataset(base_config)
    control_cache = {}

    def resolve_control(**options):
        config = base_config | options
        return resolve_run(config, dataset, ComputeConfig(1, "cpu"), control_cache).control

    control = resolve_control(hashes=8)

    assert control.options["method"] == "float"
    assert resolve_control(hashes=16, l1=1e-3) is control
    assert resolve_control(seed=1).key != control.key
    assert resolve_control(hidden=4).key != control.key
