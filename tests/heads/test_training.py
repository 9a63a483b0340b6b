import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import d2_brier_score

import binexp
from binexp.heads.base import BaselinePredictions
from binexp.heads.training import score_heads
from binexp.options import HeadOptions

EMPTY_BASELINE = BaselinePredictions(fits={}, calibrated_logits={}, warm_starts={})


def score_head(config, dataset, codes):
    (results,) = score_heads([config], 0, dataset, codes, EMPTY_BASELINE)
    return results["y"]


@pytest.mark.parametrize("hidden", [0, 8])
def test_scores_are_those_of_best_epoch(make_coded_dataset, binary_labels, hidden):
    dataset, codes = make_coded_dataset(binary_labels)
    config = HeadOptions(hidden=hidden)

    result = score_head(config, dataset, codes)

    expected = score_head(HeadOptions(hidden=hidden, epochs=result.best_epoch), dataset, codes)
    assert result.best_epoch == np.argmax(result.curve) + 1
    assert result.best_epoch == len(result.curve) - config.patience
    assert result.scores.metrics == expected.scores.metrics


def test_only_mlp_head_learns_xor(make_coded_dataset, bits):
    dataset, codes = make_coded_dataset(bits[:, 0] ^ bits[:, 1])

    linear_result = score_head(HeadOptions(), dataset, codes)
    mlp_result = score_head(HeadOptions(hidden=32, epochs=20, patience=10), dataset, codes)

    assert linear_result.scores.metrics["test"]["bss"] < 0.02
    assert mlp_result.scores.metrics["test"]["bss"] > 0.9


def test_training_preserves_global_random_state(make_coded_dataset, bits):
    dataset, codes = make_coded_dataset(bits[:, 0])
    expected = torch.get_rng_state()

    score_head(HeadOptions(hidden=4, epochs=1), dataset, codes)

    assert torch.equal(torch.get_rng_state(), expected)


def test_distilled_head_is_robust_to_outlier_row():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(5_000, 16)).astype(np.float32)
    x[7] = 70
    np.savez("outlier.npz", x=x, y=x[:, :2].sum(axis=1) + 0.2 * rng.normal(size=len(x)))

    runs = binexp.run("outlier.npz", method="distil", hashes=[16, 32], allow_outliers="y")

    assert runs.train_bss.min() < 0.9, "the outlier must be in the training split"
    assert runs.test_bss.min() > 0.95


@pytest.mark.parametrize("hidden_unit_count", [0, 8])
def test_dense_teacher_head_fits_predictions_instead_of_labels(
    run_cli, list_runs, click_frame, hidden_unit_count
):
    # The labels depend on site and price, but the baseline's predictions only on price.
    log_prices = np.log(click_frame.price + 0.01)
    site_ids = click_frame.site.str[1].astype(int)
    np.save("x.npy", np.c_[site_ids, log_prices])
    click_frame.assign(p=0.2 + 0.1 * np.tanh(log_prices)).to_parquet("labels.parquet")
    command = "run --data x.npy --labels labels.parquet --target click --baseline p --method offset"

    run_cli(f"{command} --teacher labels,dense --hidden {hidden_unit_count}")

    labels_run, dense_run = list_runs("--where", "method = offset")
    is_test = click_frame.split == "test"
    x_test = log_prices[is_test].to_frame()
    y_test = click_frame.click[is_test]
    price_model = LogisticRegression().fit(x_test, y_test)
    price_bss = d2_brier_score(y_test, price_model.predict_proba(x_test))
    assert dense_run["test_bss"] == pytest.approx(price_bss, abs=0.03)
    assert labels_run["test_bss"] > 0.3 > 2 * price_bss
