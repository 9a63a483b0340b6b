"""The results of complete sweeps."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import d2_brier_score

from binexp.binarizers.lsh import LSH

RUN = "run --data log.csv --target click --probe buy"
METRIC_FIELDS = ["train_bss", "val_bss", "test_bss", "test_bss.buy", "best_epoch", "live_bits"]
TRAINING_FIELDS = ["train_bss", "val_bss", "val_bss.buy", "best_epoch", "live_bits"]

pytestmark = pytest.mark.usefixtures("click_frame")


def select_fields(run, field_names):
    return [run[name] for name in field_names]


def test_run_scores_are_independent_of_grid(run_cli, list_runs):
    run_cli(f"{RUN} --hashes 33,64 --l1 0,1e-4,1e-3,1e-2,1e-1 --l2 0,1e-3 --set bias=true,false")
    Path("single").mkdir()
    run_cli(f"{RUN} --hashes 64 --l1 1e-2 --l2 1e-3 --no-bias --ledger single/ledger.sqlite")

    single_run = list_runs("--ledger", "single/ledger.sqlite")[1]
    grid_runs = list_runs()
    (grid_run,) = [run for run in grid_runs if run["key"] == single_run["key"]]
    assert len(grid_runs) == 41
    expected = select_fields(single_run, METRIC_FIELDS)
    assert select_fields(grid_run, METRIC_FIELDS) == pytest.approx(expected, abs=1e-6)


def test_shuffled_test_labels_change_only_test_scores(run_cli, list_runs, click_frame):
    command = f"{RUN} --l1 1e-3 --hidden 0,8"
    run_cli(command)
    is_test = click_frame.split == "test"
    for name in ("click", "buy"):
        test_labels = click_frame[name][is_test]
        click_frame.loc[is_test, name] = np.random.default_rng(0).permutation(test_labels)
    click_frame.to_csv("log.csv", index=False)

    run_cli(command)

    runs = list_runs()
    for original, shuffled in zip(runs[:5], runs[5:], strict=True):
        assert select_fields(original, TRAINING_FIELDS) == select_fields(shuffled, TRAINING_FIELDS)
        assert original["test_bss"] > 0.2
        assert shuffled["test_bss"] < 0
    table_count = run_cli("table").stdout.count("Brier skill score")
    assert table_count == 2, "different test labels are a different dataset"


def test_failed_run_is_recorded_and_affects_no_other_run(run_cli, list_runs):
    result = run_cli(f"{RUN} --set encoder.rate=1e30,3e-3", status=1)

    assert [run["status"] for run in list_runs()] == ["failed", "failed", "done", "done"]
    assert "diverged" in list_runs()[1]["error"]
    assert "2 runs failed" in result.stdout

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LSH, "fit", lambda *_: 1 / 0)
        shutil.rmtree(".binexp")
        run_cli(f"{RUN} --force", status=1)
    assert list_runs()[-1]["status"] == "failed"
    assert list_runs()[3]["current"], "a failed repeat must not replace the finished run"


def test_user_baseline_is_scored_with_row_weights(run_cli, list_runs, click_frame):
    site_ids = click_frame.site.str[1].astype(int)
    np.save("x.npy", np.c_[site_ids, np.log(click_frame.price + 0.01)])
    click_frame["p"] = 0.05 + 0.1 * site_ids
    click_frame["w"] = np.where(click_frame.click, 1, 2)
    click_frame.to_parquet("labels.parquet")

    run_cli("run --data x.npy --labels labels.parquet --target click --baseline p --weight w")

    baseline_run, _control_run, code_run = list_runs()
    test_frame = click_frame[click_frame.split == "test"]
    expected = d2_brier_score(test_frame.click, test_frame.p, sample_weight=test_frame.w)
    assert baseline_run["test_bss"] == pytest.approx(expected)
    assert code_run["kept"] == pytest.approx(code_run["test_bss"] / baseline_run["test_bss"])
    assert code_run["encoder.width"] is None


@pytest.mark.parametrize(
    ("flags", "min_bss"),
    [
        ("--data sklearn:digits --hashes 512", 0.85),
        ("--data sklearn:diabetes", 0.3),
        ("--data log.csv --target click --also-target buy --hashes 1,16384", 0.15),
    ],
)
def test_sweep_learns_every_outcome_kind(run_cli, list_runs, flags, min_bss):
    run_cli(f"run {flags}")

    runs = list_runs()
    assert runs[0]["test_bss"] > min_bss
    assert runs[-1]["test_bss"] > min_bss


def test_kept_is_undefined_for_baseline_without_skill(run_cli, list_runs, click_frame):
    shuffled_labels = np.random.default_rng(1).permutation(click_frame.click)
    click_frame.assign(click=shuffled_labels).to_csv("log.csv", index=False)

    assert "BSS is not significantly above 0" in run_cli(RUN).stdout
    assert [run["kept"] for run in list_runs()] == [None, None]
