"""The user's model as the baseline of each outcome, and the calibration of predictions."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import d2_brier_score

import binexp

FLAGS = "--data rows.parquet --embedding e? --no-retrieval --target click --hashes 64"
RUN_COMMAND = f"run {FLAGS}"


@pytest.fixture(autouse=True)
def frame():
    """A click log, saved as rows.parquet. Its user model reads a feature that the vectors lack."""
    rng = np.random.default_rng(0)
    row_count = 20_000
    x = rng.normal(size=(row_count, 4))
    click_logits = x[:, 0] + rng.normal(size=row_count) - 1
    like_logits = 1.5 * x[:, 1] - 3
    frame = pd.DataFrame(x, columns=["e0", "e1", "e2", "e3"]).assign(
        click=(rng.random(row_count) < expit(click_logits)).astype(int),
        like=(rng.random(row_count) < expit(like_logits)).astype(int),
        spend=30 + 5 * x[:, 2] + rng.normal(size=row_count),
        p_click=expit(click_logits),
        p_like=expit(like_logits),
        p_spend=45 + 5 * x[:, 2],
        inflated=expit(click_logits + np.log(1.6)),
        downsampled=expit(click_logits + np.log(50)),
        overconfident=expit(3 * click_logits),
        split=rng.choice(["train", "val", "test"], row_count, p=[0.5, 0.1, 0.4]),
    )
    frame.to_parquet("rows.parquet")
    return frame


@pytest.mark.parametrize("column", ["inflated", "downsampled", "overconfident"])
def test_biased_baseline_yields_calibrated_heads(run_cli, list_runs, frame, column):
    run_cli(f"{RUN_COMMAND} --method distil --baseline p_click,{column}")
    *_, unbiased_code_run, baseline_run, _, code_run = list_runs()
    run_cli("export", code_run["id"], "model")
    test_frame = frame[frame.split == "test"]

    predictions = binexp.load_bundle("model").predict(test_frame)

    actual_ratio = predictions.click.mean() / test_frame.click.mean()
    assert actual_ratio == pytest.approx(1, abs=0.05)
    assert code_run["test_calibration_ratio"] == pytest.approx(actual_ratio, abs=1e-4)
    assert code_run["test_bss"] == pytest.approx(unbiased_code_run["test_bss"], rel=0.02)
    expected_baseline_ratio = test_frame[column].mean() / test_frame.click.mean()
    assert baseline_run["test_calibration_ratio"] == pytest.approx(expected_baseline_ratio)


def test_numeric_baseline_is_calibrated_in_outcome_units(run_cli, list_runs):
    run_cli(f"{RUN_COMMAND} --probe spend --baseline spend=p_spend")

    baseline_run, _, code_run = list_runs()

    assert baseline_run["test_calibration_ratio.spend"] == pytest.approx(1.5, abs=0.01)
    assert code_run["test_calibration_ratio.spend"] == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    "flags", ["--teacher labels", "--teacher labels --hidden 8", "--method dense"]
)
def test_mean_prediction_equals_training_base_rate(run_cli, list_runs, frame, flags):
    single_epoch_flags = "--set encoder.epochs=1 --set epochs=1"
    run_cli(f"{RUN_COMMAND} --probe like --as-features {single_epoch_flags} {flags}")
    run_cli("export", list_runs()[-1]["id"], "model")
    train_frame = frame[frame.split == "train"]

    actual = binexp.load_bundle("model").predict(train_frame).mean()

    np.testing.assert_allclose(actual, train_frame[["click", "like"]].mean(), rtol=2e-3)


def test_baseline_column_is_assigned_per_outcome(run_cli, list_runs, frame):
    result = run_cli(f"{RUN_COMMAND} --also-target like --baseline like=p_like,click=p_click")

    output = result.stdout
    baseline_run = list_runs()[0]
    test_frame = frame[frame.split == "test"]
    for outcome in ("click", "like"):
        expected = d2_brier_score(test_frame[outcome], test_frame[f"p_{outcome}"])
        assert baseline_run[f"test_bss.{outcome}"] == pytest.approx(expected)
    assert "user model" in output
    assert "dense" not in output


def test_equivalent_baseline_syntaxes_have_same_run_ids(run_cli, list_runs):
    run_cli(f"{RUN_COMMAND} --probe like --baseline click=p_click,like=p_like")
    expected = [run["id"] for run in list_runs()]
    Path("study.yaml").write_text("grid: {baseline: {like: p_like, click: p_click}}")

    run_cli(f"sweep study.yaml {FLAGS} --probe like")
    run_cli(f"{RUN_COMMAND} --probe like --baseline p_click --baseline like=p_like")
    binexp.run(
        "rows.parquet",
        embedding="e?",
        retrieval=False,
        target="click",
        probe="like",
        baseline={"click": "p_click", "like": "p_like"},
        hashes=64,
    )

    assert [run["id"] for run in list_runs()] == expected


@pytest.mark.parametrize(
    ("baseline", "message"),
    [
        ("p_click,p_like", "--baseline click=p_click,like=p_like"),
        ("spend=p_spend", "not a target or a probe"),
        ("click=p_click,click=p_like", "exactly one column"),
        ("click=", "exactly one column"),
        ("like=p_lik", "did you mean 'p_like'"),
    ],
)
def test_invalid_baseline_is_rejected(run_cli, baseline, message):
    result = run_cli(f"{RUN_COMMAND} --also-target like --baseline {baseline}", status=2)

    assert message in result.stderr
    assert not Path("ledger.sqlite").exists()


def test_best_separates_embedding_loss_from_code_loss(run_cli, list_runs):
    run_cli(f"{RUN_COMMAND} --method distil --baseline p_click")
    baseline_run, control_run, code_run = list_runs()

    (verdict,) = json.loads(run_cli("best --strict --keep 0.95 --format json").stdout)

    control_bss = control_run["test_bss"]
    assert code_run["kept"] < 0.6
    assert verdict["answer"] == "confirmed"
    assert verdict["reference"] == "float"
    assert verdict["kept"] == pytest.approx(code_run["test_bss"] / control_bss)
    assert verdict["float_of_baseline"] == pytest.approx(control_bss / baseline_run["test_bss"])
    assert verdict["code_of_baseline"] == pytest.approx(code_run["kept"])
