import re
from statistics import fmean

import pytest

from binexp.binarizers.lsh import LSH

RUN_COMMAND = "run --data log.csv --target click --probe buy --set encoder.epochs=4"

pytestmark = pytest.mark.usefixtures("click_frame")


@pytest.mark.usefixtures("grid_runs")
def test_table_lists_baseline_first_and_marks_selected_code(read_json):
    records = read_json("table")

    assert [record["hashes"] for record in records] == [None, 4, 4, 4, 4, 64, 64, 64, 64]
    labels = [record["options"] for record in records[:5]]
    assert labels == ["dense", "", "no bias", "l1=1e-3", "l1=1e-3, no bias"]
    (marked_record,) = [record for record in records if record["mark"]]
    assert read_json("best")[0]["run"].startswith(marked_record["run"])


@pytest.mark.usefixtures("grid_runs")
def test_table_filter_keeps_baseline(read_json):
    records = read_json("table --where", "hashes >= 8 and bias = false")

    assert [record["options"] for record in records] == ["dense", "", "l1=1e-3"]


def test_table_labels_option_that_another_row_leaves_unset(run_cli, read_json):
    run_cli(f"{RUN_COMMAND} --hidden 4")
    run_cli(RUN_COMMAND)

    labels = [record["options"] for record in read_json("table")]

    assert labels == ["dense", "float, hidden=4", "hidden=4", ""]


def test_table_averages_seeds_with_paired_intervals(run_cli, list_runs, read_json):
    run_cli(f"{RUN_COMMAND} --hashes 2 --seed 0,1,2")
    run_cli(f"{RUN_COMMAND} --hashes 64 --seed 1")
    bss = {(run["hashes"], run["seed"]): run["test_bss"] for run in list_runs()}

    baseline, short_code, long_code = read_json("table")

    assert [record["n"] for record in (baseline, short_code, long_code)] == [3, 3, 1]
    assert short_code["test_bss"] == pytest.approx(fmean(bss[2, seed] for seed in range(3)))
    assert short_code["kept"] == pytest.approx(short_code["test_bss"] / baseline["test_bss"])
    # A code is compared with the baseline of its seed, not with the mean baseline.
    assert long_code["difference"] == pytest.approx(bss[64, 1] - bss[None, 1])
    assert short_code["noise"] == "test and seed noise"
    assert long_code["noise"] == "test noise only"
    # Pairing cancels the noise that a code shares with its baseline.
    assert 0 < long_code["difference_margin"] < baseline["margin"]
    assert sorted(record["test_bss"] for record in read_json("table --each")) == sorted(
        bss.values()
    )


def test_table_keeps_failed_seed_in_separate_row(run_cli, read_json, monkeypatch):
    run_cli(f"{RUN_COMMAND} --seed 0,1")
    monkeypatch.setattr(LSH, "fit", lambda *_: 1 / 0)
    run_cli(f"{RUN_COMMAND} --seed 2", status=1)

    _, done_record, failed_record = read_json("table")

    assert done_record["n"] == 2
    assert isinstance(done_record["test_bss"], float)
    assert failed_record["n"] == 1
    assert failed_record["test_bss"] == "failed"
    assert "failed" in run_cli("table --rows hashes --cols l1").stdout


def test_table_shows_recent_datasets_and_names_omitted_ones(run_cli):
    for target in ("click", "buy", "site", "price", "click"):
        run_cli(f"run --data log.csv --method dense --target {target}")

    tables, footer = run_cli("table").stdout.split("Not shown")

    assert re.findall(r"target (\w+)", tables) == ["click", "price", "site"]
    assert re.findall(r"target (\w+)", footer) == ["buy"]


def test_table_labels_simulated_data_and_shows_upper_bound(run_cli):
    output = run_cli("run --set simulated_rows=5000").stdout

    assert "clicks (simulated)" in output
    assert re.search(r"best possible +-?0\.\d{4}", output)


def test_pivot_table_has_cell_for_every_run(read_json, grid_runs):
    headings = {0: "l1=0", 1e-3: "l1=1e-3"}
    expected = {
        (str(run["hashes"]), "" if run["bias"] else "no bias", run["l1"]): run["test_bss"]
        for run in grid_runs[1:]
    }

    records = read_json("table --rows hashes --cols l1")

    actual = {
        (record["hashes"], record["options"], l1): record[heading]
        for record in records
        for l1, heading in headings.items()
    }
    assert actual == expected
