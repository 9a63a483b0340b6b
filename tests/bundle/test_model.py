"""An exported model reproduces the scores in the ledger, for every kind of run."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import d2_brier_score, r2_score

import binexp
from binexp.binarizers import BINARIZERS
from binexp.binarizers.trainable import Trainable
from binexp.options import COMPACT_EMBEDDERS

RUN_COMMAND = "run --data log.csv --target click --probe buy --set encoder.epochs=3"
# The heads of `float` read every coordinate, and the other two codes are a single centroid id.
UNPRUNABLE_METHODS = ["float", "vq", "kmh-naive"]


@pytest.fixture
def export_and_verify(run_cli, list_runs):
    """Return a function that exports the last run, verifies it, and returns the manifest.

    It writes the predictions for the test split of `frame` to scores.csv, and asserts that their
    BSS equals that in the ledger.
    """

    def export_last_run(frame, *flags, outcomes=("click", "buy")):
        run = list_runs()[-1]
        test_frame = frame[frame.split == "test"]
        test_frame.drop(columns=list(outcomes)).to_csv("new.csv", index=False)
        shutil.rmtree("model", ignore_errors=True)
        run_cli("export", run["id"], "model", *flags)
        run_cli("predict model new.csv -o scores.csv")
        predictions = pd.read_csv("scores.csv")
        for name in outcomes:
            actual_bss = d2_brier_score(test_frame[name], predictions[name])
            assert actual_bss == pytest.approx(run[f"test_bss.{name}"], abs=1e-4)
        return json.loads(Path("model/bundle.json").read_text())

    return export_last_run


def run_with_l1_penalty(run_cli, method):
    flags = []
    if issubclass(BINARIZERS[method], Trainable):
        flags += ["--set", f"{method}.epochs=1"]
    run_cli(f"{RUN_COMMAND} --set encoder.width=24 --l1 0.02 --method {method}", *flags)


def count_code_bits(directory):
    """Return the number of bits in the bundle's code, without side values."""
    return binexp.load_bundle(directory).model.make_sample_code().bit_count


@pytest.mark.parametrize("method", [name for name in BINARIZERS if name not in UNPRUNABLE_METHODS])
def test_pruning_removes_bits_and_preserves_scores(run_cli, export_and_verify, click_frame, method):
    run_with_l1_penalty(run_cli, method)
    full_manifest = export_and_verify(click_frame)
    full_bit_count = count_code_bits("model")

    pruned_manifest = export_and_verify(click_frame, "--prune")

    assert count_code_bits("model") < full_bit_count
    assert pruned_manifest["code"]["bits"] < full_manifest["code"]["bits"]
    assert pruned_manifest["code_version"] != full_manifest["code_version"]


@pytest.mark.parametrize("method", UNPRUNABLE_METHODS)
def test_pruning_preserves_unprunable_code(run_cli, export_and_verify, click_frame, method):
    run_with_l1_penalty(run_cli, method)
    full_manifest = export_and_verify(click_frame)

    pruned_manifest = export_and_verify(click_frame, "--prune")

    assert pruned_manifest["code"] == full_manifest["code"]
    assert pruned_manifest["code_version"] == full_manifest["code_version"]


def test_pruned_bit_count_equals_live_bits(run_cli, list_runs, export_and_verify, click_frame):
    run_cli("run --data log.csv --target click --drop buy --hashes 512 --l1 0.02")

    manifest = export_and_verify(click_frame, "--prune", outcomes=["click"])

    assert manifest["code"]["bits"] == list_runs()[-1]["live_bits"] < 400


@pytest.mark.parametrize("embedder", COMPACT_EMBEDDERS)
def test_embedder_reproduces_scores_with_unseen_and_missing_values(
    run_cli, export_and_verify, click_frame, embedder
):
    user_ids = np.random.default_rng(0).integers(9_000, size=len(click_frame))
    click_frame["user"] = [f"u{user_id}" for user_id in user_ids]
    click_frame.loc[::7, ["user", "price"]] = np.nan
    click_frame.to_csv("log.csv", index=False)

    run_cli(f"{RUN_COMMAND} --set encoder.min_count=1 --budget 1 --embedder {embedder}")

    export_and_verify(click_frame)


@pytest.mark.parametrize(
    "flags",
    [
        "--method dense",
        "--hidden 8",
        "--objective prototypes --pretrain scarf --set scarf.epochs=1",
        "--set encoder.preset=scarf",
        "--method ste --set ste.joint=true --set ste.epochs=1",
    ],
)
def test_model_variant_reproduces_scores(run_cli, export_and_verify, click_frame, flags):
    run_cli(f"{RUN_COMMAND} {flags}")

    export_and_verify(click_frame)


def test_model_reproduces_scores_with_outlier_vectors():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2_000, 8)).astype(np.float32)
    y = x[:, 0] + x[:, 1] + rng.normal(0, 0.3, len(x))
    x[[5, 1_990]] = 9_999
    test_slice = slice(-400, None)
    runs = binexp.run(x, labels=y, method=["float", "lsh"], split="order")

    for run in runs.itertuples():
        binexp.export(run.id, run.method)
        predictions = binexp.load_bundle(run.method).predict(x).iloc[:, 0]
        actual_bss = r2_score(y[test_slice], predictions[test_slice])
        assert actual_bss == pytest.approx(run.test_bss, abs=1e-4)
        assert run.test_bss > 0.8
    assert np.array_equal(binexp.load_bundle("float").encode(x).view("<f4"), x)


def test_predictions_use_original_units_and_class_names(run_cli, list_runs, click_frame):
    run_cli("run --data log.csv --target price --also-target site --set encoder.epochs=3")
    run = list_runs()[-1]
    test_frame = click_frame[click_frame.split == "test"]
    test_frame.to_parquet("new.parquet")

    run_cli("export", run["id"], "model")
    run_cli("predict model new.parquet -o scores.parquet --id day")

    predictions = pd.read_parquet("scores.parquet")
    probability_columns = [f"site.s{index}" for index in range(6)]
    assert list(predictions) == ["day", "price", "site", *probability_columns]
    assert predictions.day.tolist() == test_frame.day.tolist()
    price_bss = r2_score(test_frame.price, predictions.price)
    assert price_bss == pytest.approx(run["test_bss"], abs=1e-4)
    site_accuracy = (predictions.site == test_frame.site.values).mean()
    assert site_accuracy == pytest.approx(run["test_accuracy.site"])
    site_bss = d2_brier_score(test_frame.site, predictions[probability_columns])
    assert site_bss == pytest.approx(run["test_bss.site"], abs=1e-4)


@pytest.mark.parametrize("flags", ["--method dense", "--method distil", "--as-features"])
def test_vector_file_and_embedding_columns_yield_same_predictions(
    run_cli, export_and_verify, click_frame, flags
):
    click_frame["e0"] = click_frame.site.str[1].astype(int)
    click_frame["e1"] = np.log(click_frame.price + 0.01)
    click_frame.to_csv("log.csv", index=False)
    run_cli(f"{RUN_COMMAND} --embedding e? {flags}")
    export_and_verify(click_frame)
    np.save("new.npy", click_frame[click_frame.split == "test"][["e0", "e1"]])

    run_cli("predict model new.npy -o vector_scores.csv")

    assert Path("vector_scores.csv").read_text() == Path("scores.csv").read_text()


def test_export_requires_cache_or_data(run_cli, list_runs, export_and_verify, click_frame):
    run_cli(RUN_COMMAND)
    run_id = list_runs()[-1]["id"]
    Path("log.csv").rename("moved.csv")
    cached_manifest = export_and_verify(click_frame)
    run_cli("cache --clear")
    click_frame.assign(day=1).to_csv("edited.csv", index=False)

    missing_data_result = run_cli(f"export {run_id} new_model", status=2)
    edited_data_result = run_cli(f"export {run_id} new_model --data edited.csv", status=2)
    retrained_manifest = export_and_verify(click_frame, "--data", "moved.csv")

    assert "pass its new path with --data" in missing_data_result.stderr
    assert "not the data of this run" in edited_data_result.stderr
    assert retrained_manifest["code_version"] == cached_manifest["code_version"]


@pytest.mark.usefixtures("click_frame")
def test_export_fails_if_score_differs_from_ledger(run_cli, list_runs, monkeypatch):
    run_cli(RUN_COMMAND)
    monkeypatch.setattr("binexp.heads.linear.STEP_SCALE", 0.01)

    result = run_cli("export", list_runs()[-1]["id"], "model", status=1)

    assert "the ledger records" in result.stderr
    assert not Path("model").exists()
