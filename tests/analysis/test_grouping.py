import pytest

from binexp.analysis.grouping import RunSelection, format_baseline_label, make_row_labels


@pytest.mark.parametrize(
    ("baseline", "expected"),
    [
        ("p", "user model + dense"),
        ("p(a=1,b=2)", "user model + dense"),
        ("buy=p(a=1)", "user model + dense"),
        ("click=p,buy=q", "user model"),
    ],
)
def test_baseline_label_ignores_equals_signs_in_column_names(baseline, expected):
    run = {"baseline": baseline, "target": "click", "also_target": None, "probe": ["buy"]}

    assert format_baseline_label(run) == expected


def test_filtered_selection_keeps_baseline_and_labels_shared_options(load_results):
    selection = RunSelection(experiment="hashes", where="hashes >= 2048 and bias = false")

    (dataset,) = selection.select_datasets(load_results("ledger-1.sqlite"))

    runs = [group.mean_run for group in dataset.groups]
    assert [run["hashes"] for run in runs] == [None, 2048, 4096]
    row_labels, shared_label = make_row_labels(runs)
    assert row_labels == ["dense", "", ""]
    assert {"lsh", "l1=1e-4", "no bias"} <= set(shared_label.split(", "))
