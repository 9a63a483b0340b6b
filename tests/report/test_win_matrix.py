import json
import sqlite3
from contextlib import closing
from statistics import fmean

import pytest
from scipy import stats

RUN_COMMAND = "run --data log.csv --target click,buy"


@pytest.fixture(autouse=True)
def _drop_split_column(click_frame):
    """Make the split random, so that it depends on `--split-seed`."""
    click_frame.drop(columns="split").to_csv("log.csv", index=False)


def test_win_matrix_counts_significant_differences_over_splits(run_cli, list_runs, read_json):
    run_cli(f"{RUN_COMMAND} --hashes 1 --split-seed 0,1,2,3 --set encoder.epochs=3")
    expected_gains = []
    for target in ("click", "buy"):
        runs = [run for run in list_runs() if run["target"] == target]
        baseline_bss = [run["test_bss"] for run in runs if run["hashes"] is None]
        code_bss = [run["test_bss"] for run in runs if run["hashes"] == 1]
        assert stats.ttest_ind(baseline_bss, code_bss, equal_var=False).pvalue < 0.05
        expected_gains.append(fmean(code_bss) / fmean(baseline_bss) - 1)

    *dataset_records, baseline, code = read_json("table")

    assert [record["n"] for record in dataset_records] == [4] * 4
    assert {record["noise"] for record in dataset_records} == {"noise over splits"}
    assert baseline["against_2"] == "2/2"
    assert code["against_1"] == "0/2"
    assert code["least"] == 0
    assert code["gain"] == pytest.approx(fmean(expected_gains))


def test_win_matrix_ranks_calibration_ratio_by_distance_from_one(run_cli, read_json):
    run_cli(f"{RUN_COMMAND} --hashes 1,2 --split-seed 0,1 --set encoder.epochs=1 --set epochs=1")
    ratios_by_bit_count = {None: 1.01, 1: 0.9, 2: 1.5}
    with closing(sqlite3.connect("ledger.sqlite")) as connection, connection:
        stored_runs = connection.execute("SELECT id, options, summary FROM runs").fetchall()
        for index, (run_id, options_json, summary_json) in enumerate(stored_runs):
            options = json.loads(options_json)
            summary = json.loads(summary_json)
            # The offset gives the replicates a nonzero variance.
            ratio = ratios_by_bit_count[options.get("hashes")] + 1e-4 * index
            summary["outcomes"][options["target"]]["test"]["calibration_ratio"] = ratio
            connection.execute(
                "UPDATE runs SET summary = ? WHERE id = ?", [json.dumps(summary), run_id]
            )

    baseline, low_ratio, high_ratio = read_json("table --metric calibration-ratio")[-3:]

    assert baseline["against_2"] == "2/2"
    assert baseline["against_3"] == "2/2"
    assert low_ratio["against_3"] == "2/2"
    assert high_ratio["gain"] < low_ratio["gain"] < 0
