"""The output of `best` and `compare`."""

from statistics import fmean

import numpy as np
import pytest
from scipy.special import expit

import binexp

RUN_COMMAND = "run --data log.csv --target click --probe buy --set encoder.epochs=4"


def get_min_val_kept(run):
    return min(run["val_kept.click"], run["val_kept.buy"])


@pytest.mark.usefixtures("click_frame")
def test_best_selects_on_validation_for_every_outcome(run_cli, list_runs, read_json):
    run_cli(f"{RUN_COMMAND} --hashes 1,2,4,8,32,128")
    _, *code_runs = list_runs()

    for keep in (0.3, 0.6, 0.9):
        checks = read_json("best --keep", keep)
        sufficient_runs = [run for run in code_runs if get_min_val_kept(run) >= keep]
        assert checks[0]["hashes"] == min(run["hashes"] for run in sufficient_runs)
        assert all(check["low"] < check["kept"] < check["high"] for check in checks)
        is_confirmed = all(check["low"] >= keep for check in checks)
        assert checks[0]["answer"] == ("confirmed" if is_confirmed else "unconfirmed")
    closest = read_json("best --keep 0.99 --where", "hashes <= 2")[0]
    assert closest["answer"] == "unreached"
    assert closest["run"] == max(code_runs[:2], key=get_min_val_kept)["id"]


@pytest.mark.usefixtures("grid_runs")
def test_best_rejects_keep_above_one(run_cli):
    result = run_cli("best --keep 99", status=2)

    assert "--keep must be above 0 and at most 1, such as 0.99, not 99" in result.stderr


def test_best_uses_recall_without_target(run_cli, list_runs, read_json, labeled_vectors):
    np.save("x.npy", labeled_vectors[0])
    run_cli("run --data x.npy --hashes 4,256,512")

    (check,) = read_json("best --keep 0.9")

    assert check["hashes"] == 256
    assert check["answer"] == "confirmed"
    assert check["kept"] == list_runs()[2]["recall_10_at_100"]


def test_best_does_not_rank_by_noisy_outcomes(run_cli, run_on_embedding, read_json):
    flags = "--method lsh,distil --hashes 2,8,32"
    run_on_embedding(flags)
    (expected,) = read_json("best")
    run_on_embedding(f"{flags} --probe rare,noise")

    checks = read_json("best")

    assert checks[0]["options"] == expected["options"]
    assert checks[0]["hashes"] == expected["hashes"]
    assert [check["is_noisy"] for check in checks] == [False, True, True]
    assert [check["is_covered"] for check in checks] == [True, False, False]
    output = run_cli("best --strict").stdout
    assert "Too noisy on validation to rank the codes: rare, noise." in output
    assert "The verdict covers y and no other outcome." in output


def test_best_rejects_code_with_significant_loss_on_noisy_outcome(
    run_on_embedding, read_json, list_runs
):
    run_on_embedding("--probe weak --method distil --hashes 4,32")
    _, short_code, _ = list_runs()

    target_check, probe_check = read_json("best --keep 0.95")

    # The 4-bit code is only a quantized logit of the target.
    assert short_code["val_kept"] > 0.95
    assert short_code["val_kept.weak"] < 0.1
    assert short_code["explained_variance"] < 0.4
    assert target_check["hashes"] == 32
    assert target_check["explained_variance"] > 0.6
    assert probe_check["is_noisy"]


def test_best_refutes_on_test_without_selecting_again(
    run_cli, run_on_embedding, read_json, embedding_frame
):
    # The magnitude of e0 varies only in the test split, so `sign` loses BSS only there.
    rng = np.random.default_rng(1)
    frame = embedding_frame
    frame["e0"] = np.where(frame.split == "test", 2 * frame.e0, 2 * np.sign(frame.e0))
    frame["y"] = (rng.random(len(frame)) < expit(frame.e0)).astype(int)
    frame.to_parquet("embedding.parquet")
    run_on_embedding("--method sign,distil")

    (check,) = read_json("best --keep 0.95")

    assert check["hashes"] == 3
    assert check["answer"] == "refuted"
    assert check["finding"] == "falls short"
    assert check["high"] < 0.95
    assert "is refuted" in run_cli("best --keep 0.95 --strict", status=1).stderr
    with pytest.raises(RuntimeError, match="is refuted"):
        binexp.best(0.95, strict=True)
    assert read_json(f"best --keep {check['kept']}")[0]["answer"] == "unconfirmed"
    run_cli(f"best --strict --keep {check['kept']}", status=1)
    run_cli("best --strict --keep 0.5")


def test_best_names_seed_with_highest_validation_bss(run_on_embedding, read_json, list_runs):
    run_on_embedding("--hashes 2 --seed 0,1,2,3")
    runs = list_runs("--where", "method = lsh")
    expected = max(runs, key=lambda run: run["val_bss"])

    (check,) = read_json("best --keep 0.01")

    assert expected is not runs[0]
    assert check["run"] == expected["id"]
    assert check["run_kept"] == pytest.approx(expected["kept"])


@pytest.mark.usefixtures("click_frame")
def test_best_penalizes_code_of_weak_encoder(run_cli, read_json, list_runs):
    command = "run --data log.csv --target click --method distil --drop buy"
    run_cli(f"{command} --hashes 16")
    run_cli(f"{command} --hashes 8 --set encoder.epochs=2 --set encoder.rate=3e-4")
    strong_baseline, strong_code, weak_baseline, weak_code = list_runs()

    (check,) = read_json("best --keep 0.95")

    assert weak_code["val_kept"] > 0.95
    assert weak_baseline["val_bss"] / strong_baseline["val_bss"] < 0.95
    assert check["run"] == strong_code["id"]
    assert read_json("best --keep 0.95 --where hashes=8")[0]["run"] == weak_code["id"]


def test_best_distinguishes_control_loss_from_noise(run_on_embedding, read_json, embedding_frame):
    embedding_frame["nonlinear"] = (embedding_frame.e1.abs() > 0.7).astype(int)
    embedding_frame.to_parquet("embedding.parquet")
    run_on_embedding("--probe nonlinear --hidden 0 --method distil --hashes 16")

    _, probe_check = read_json("best")

    assert probe_check["finding"] == "even the floats lose it"
    assert not probe_check["is_noisy"]
    assert probe_check["float_of_baseline"] < 0.05
    assert "no finished code, only" in read_json("best --where method=float")[0]["finding"]


@pytest.mark.usefixtures("click_frame")
def test_compare_pairs_seeds_and_rejects_different_test_rows(run_cli, list_runs, read_json):
    run_cli(f"{RUN_COMMAND} --hashes 1,64 --seed 0,1,2")
    runs = {(run["hashes"], run["seed"]): run for run in list_runs()}
    long_code_id = runs[64, 0]["id"]
    short_code_id = runs[1, 2]["id"]
    run_cli(f"{RUN_COMMAND} --split random")
    other_split_id = list_runs()[-1]["id"]

    click_record, buy_record = read_json("compare", long_code_id, short_code_id)

    expected = fmean(runs[64, seed]["test_bss"] - runs[1, seed]["test_bss"] for seed in range(3))
    assert click_record["difference"] == pytest.approx(expected)
    assert 0 < click_record["low"] < click_record["difference"]
    assert click_record["answer"] == "A is better"
    assert click_record["differing"] == {"hashes": [64, 1]}
    assert buy_record["seeds"] == 3
    self_record = read_json("compare", long_code_id, long_code_id)[0]
    assert self_record["low"] == self_record["high"] == 0
    assert self_record["answer"] == "within noise"
    result = run_cli("compare", long_code_id, other_split_id, status=2)
    assert "they have different test rows or labels" in result.stderr
