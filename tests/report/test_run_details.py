"""The output of `show` and `rerun`."""

import re
import shlex

import numpy as np
import pytest

from binexp.analysis.results import MIN_SHORT_ID_LENGTH

RUN_COMMAND = "run --data log.csv --target click --probe buy --set encoder.epochs=4"

pytestmark = pytest.mark.usefixtures("click_frame")


def test_show_prints_command_that_reproduces_run(run_cli, grid_runs):
    short_id = grid_runs[4]["id"][:MIN_SHORT_ID_LENGTH]
    command = run_cli("show", short_id).stdout.splitlines()[-1]

    result = run_cli("", *shlex.split(command)[1:])

    assert "0 to train" in result.stderr
    assert short_id in result.stdout


def test_rerun_retrains_and_reports_drift(run_cli, list_runs, monkeypatch):
    run_cli(f"{RUN_COMMAND} --l1 1e-3 --hashes 16")
    run = list_runs()[1]

    result = run_cli("rerun", run["id"])

    assert "no drift" in result.stdout
    assert "encoder: seed 0" in result.stderr
    assert list_runs()[-1]["key"] == run["key"]
    monkeypatch.setattr("binexp.encoders.mlp.DEFAULT_INIT_GAIN", 1)
    assert "drifted by up to" in run_cli("rerun", run["id"], status=1).stdout


@pytest.mark.parametrize("flag", ["--retrieval", "--no-retrieval"])
def test_rerun_and_shown_command_keep_retrieval_setting(run_cli, list_runs, click_frame, flag):
    np.save("x.npy", click_frame[["price", "day"]].to_numpy(np.float32))
    run_cli(f"run --data x.npy --labels log.csv --target click --hashes 8 {flag}")
    run = list_runs()[1]
    shown_command = re.search(r"binexp (run .*)", run_cli("show", run["id"]).stdout)[1]

    run_cli("rerun", run["id"])
    run_cli(shown_command, "--force")

    assert [repeat["key"] for repeat in list_runs()[1::2]] == [run["key"]] * 3


def test_rerun_names_changed_processor(run_cli, list_runs, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("binexp.sweep.tasks.describe_processor", lambda _: "old-cpu")
        run_cli(RUN_COMMAND)
    run_id = list_runs()[1]["id"]

    assert "Processor: old-cpu" in run_cli("show", run_id).stdout
    assert "the processor from old-cpu to " in run_cli("rerun", run_id).stdout
