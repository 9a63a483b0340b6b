from statistics import fmean

import pytest

from binexp.report.columns import TABLE_METRICS

# For each value of `--metric`, fields that its table must show as means over the seeds.
EXPECTED_FIELDS = {
    "bss": ["test_bss", "val_bss", "train_bss", "test_bss.price", "best_epoch"],
    "accuracy": ["test_accuracy", "val_accuracy"],
    "log-loss": ["test_log_loss", "val_log_loss"],
    "auc": ["test_auc", "val_auc"],
    "mae": ["test_mae.price"],
    "calibration": ["test_calibration_error", "val_calibration_error"],
    "calibration-ratio": ["test_calibration_ratio", "val_calibration_ratio"],
    "unseen": ["test_bss", "parameters"],
    "live-bits": ["live_bits", "test_bss"],
    "bits": ["distinct_codes", "bit_balance", "bit_correlation", "explained_variance"],
    "time": ["seconds", "encoder_seconds"],
    "recall": ["recall_10_at_10", "recall_10_at_100", "val_recall_10_at_100"],
    "map": ["map", "val_map", "float_map"],
}


@pytest.fixture
def runs(load_sweep):
    return load_sweep(
        "run --data log.csv --target click --probe price --retrieval "
        "--hashes 2,16 --seed 0,1 --set encoder.epochs=4"
    )


def compute_mean(runs, bit_count, field):
    return fmean(run[field] for run in runs if run["hashes"] == bit_count)


@pytest.mark.parametrize("metric_name", sorted(TABLE_METRICS.keys() - {"kept"}))
def test_metric_table_shows_means_over_seeds(read_json, runs, metric_name):
    records = read_json("table --metric", metric_name)

    assert [record["hashes"] for record in records] == [None, 2, 16]
    for record in records[1:]:
        for field in EXPECTED_FIELDS[metric_name]:
            expected = compute_mean(runs, record["hashes"], field)
            assert record[field] == pytest.approx(expected), field


@pytest.mark.parametrize(("field", "bss_field"), [("kept", "test_bss"), ("val_kept", "val_bss")])
def test_kept_table_shows_ratio_of_means(read_json, runs, field, bss_field):
    records = read_json("table --metric kept")

    baseline_bss = compute_mean(runs, None, bss_field)
    expected = [compute_mean(runs, bits, bss_field) / baseline_bss for bits in (None, 2, 16)]
    assert [record[field] for record in records] == pytest.approx(expected)
