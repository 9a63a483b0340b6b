"""--holdout reserves training rows on which only the heads are fitted."""

import numpy as np
import pytest
from sklearn.metrics import d2_brier_score

import binexp

RUN_COMMAND = "run --data log.csv --target click --probe buy --set encoder.epochs=3"


def get_source_indices(dataset, split):
    return set(dataset.source_indices[dataset.get_slice(split)])


@pytest.mark.parametrize("split", ["random", "order", "time:day", "group:day", "column:split"])
def test_holdout_takes_only_training_rows(load_dataset, click_frame, split):
    reference = load_dataset(click_frame, target="click", split=split)

    dataset = load_dataset(click_frame, target="click", split=split, holdout=0.25)

    train_indices = get_source_indices(dataset, "train")
    holdout_indices = get_source_indices(dataset, "holdout")
    assert train_indices | holdout_indices == get_source_indices(reference, "train")
    assert len(holdout_indices) / reference.count_rows("train") == pytest.approx(0.25, abs=0.03)
    for name in ("val", "test"):
        assert get_source_indices(dataset, name) == get_source_indices(reference, name)
    train_days = click_frame.day[list(train_indices)]
    holdout_days = click_frame.day[list(holdout_indices)]
    if split == "time:day":
        assert train_days.max() < holdout_days.min()
    if split == "group:day":
        assert set(train_days).isdisjoint(holdout_days)


@pytest.mark.parametrize("flags", ["", "--embedding e?"])
def test_holdout_rows_affect_the_heads_but_not_the_code(run_cli, list_runs, click_frame, flags):
    click_frame = click_frame.drop(columns="split").assign(
        e0=click_frame.site.str[1].astype(int), e1=np.log1p(click_frame.price)
    )
    holdout = slice(735, 1_049)  # the last 30% of the first 70%; `loc` includes the stop
    altered_frame = click_frame.copy()
    altered_frame.loc[holdout, ["click", "buy"]] = 1 - click_frame.loc[holdout, ["click", "buy"]]
    altered_frame.loc[holdout, ["price", "e1"]] *= 1.1
    manifests = []

    for index, frame in enumerate((click_frame, altered_frame)):
        frame.to_csv("log.csv", index=False)
        run_cli(f"{RUN_COMMAND} --split order --holdout 0.3 --method distil --hashes 8 {flags}")
        manifests.append(binexp.export(list_runs()[-1]["id"], f"model-{index}"))

    assert manifests[0]["code_version"] == manifests[1]["code_version"]
    assert manifests[0]["test_bss"]["click"] > 0.3 > 0 > manifests[1]["test_bss"]["click"]
    code_run = list_runs()[2]
    predictions = binexp.load_bundle("model-0").predict(click_frame.loc[holdout]).click
    expected_bss = d2_brier_score(click_frame.click.loc[holdout], predictions)
    assert code_run["teacher"] == "labels"
    assert code_run["train_bss"] == pytest.approx(expected_bss)


@pytest.mark.usefixtures("click_frame")
def test_holdout_combines_with_joint_training_and_label_subsampling(run_cli, list_runs):
    flags = "--method float,ste --set ste.epochs=1 --set ste.joint=true --labelled 0.8 --retrieval"

    run_cli(f"{RUN_COMMAND} --holdout 0.4 --teacher dense {flags}")

    _, control_run, code_run = list_runs()
    assert (control_run["kept"], control_run["kept.buy"]) == pytest.approx((1, 1), abs=1e-3)
    assert code_run["kept"] > 0.9


@pytest.mark.usefixtures("click_frame")
def test_holdout_rejects_invalid_fractions_and_unlabeled_data(run_cli, labeled_vectors):
    np.save("x.npy", labeled_vectors[0])

    assert "leaves no holdout rows" in run_cli(f"{RUN_COMMAND} --holdout 1e-5", status=2).stderr
    assert "at most 0.99" in run_cli(f"{RUN_COMMAND} --holdout 30", status=2).stderr
    assert "contains no labels" in run_cli("run --data x.npy --holdout 0.3", status=2).stderr


def test_labels_per_class_applies_separately_to_train_and_holdout(load_dataset, click_frame):
    dataset = load_dataset(click_frame, target="click", holdout=0.2, labels_per_class=3)

    for split in ("train", "holdout"):
        assert dataset.outcomes[0].weights[dataset.get_slice(split)].count_nonzero() == 6
