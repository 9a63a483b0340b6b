import math

import numpy as np
import pandas as pd
import pytest
import torch

from binexp.encoders.config import make_encoder_config
from binexp.encoders.scarf import FeatureCorruptor, Scarf, compute_info_nce_loss
from binexp.nn.layers import make_generator

RUN_COMMAND = "run --data log.csv --target click --drop buy --method dense --pretrain scarf"


def test_info_nce_loss_is_zero_for_equal_rows():
    outputs = torch.ones(128, 8)

    assert compute_info_nce_loss(outputs, outputs, temperature=1.0) == pytest.approx(0, abs=1e-6)


def test_info_nce_loss_matches_closed_form_for_orthogonal_rows():
    actual = compute_info_nce_loss(torch.eye(128), 3 * torch.eye(128), temperature=1.0)

    assert actual == pytest.approx(math.log((math.e + 127) / 128) - 1, abs=1e-6)


def test_info_nce_loss_averages_groups_of_large_batch():
    clean, corrupted = torch.randn(2, 384, 8, generator=make_generator("test", 0))

    actual = compute_info_nce_loss(clean, corrupted, temperature=0.5)

    groups = zip(clean.split(128), corrupted.split(128), strict=True)
    group_losses = [compute_info_nce_loss(*group, temperature=0.5) for group in groups]
    torch.testing.assert_close(actual, torch.stack(group_losses).mean())


def test_feature_corruptor_samples_values_from_training_rows(load_dataset):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(2_000, 4)), columns=["a", "b", "c", "d"])
    frame["e"] = rng.choice(["x", "z"], 2_000, p=[0.9, 0.1])
    frame["y"] = rng.random(2_000) < 0.5
    dataset = load_dataset(frame, target="y")
    preprocessor = make_encoder_config({"encoder.preset": "scarf"}).fit_preprocessor(dataset)
    features = preprocessor.transform(dataset.columns)
    corrupted_count = Scarf().count_corrupted_columns(5)
    corruptor = FeatureCorruptor(
        corrupted_count, dataset, preprocessor, features, make_generator("test", 0)
    )
    test_indices = torch.arange(1_600, 2_000)
    repeated_indices = test_indices.repeat(10)

    source_indices = corruptor.sample_source_rows(test_indices)
    corrupted = corruptor.corrupt_rows(repeated_indices)

    is_corrupted = source_indices != test_indices[:, None]
    assert is_corrupted.sum(dim=1).unique().tolist() == [3]
    assert is_corrupted.float().mean(dim=0) == pytest.approx([0.6] * 5, abs=0.08)
    assert source_indices[is_corrupted].max() < dataset.count_rows("train")
    for clean_column, corrupted_column in zip(
        features.scaled_values.T, corrupted.scaled_values.T, strict=True
    ):
        is_changed = corrupted_column != clean_column[repeated_indices]
        assert is_changed.float().mean() == pytest.approx(0.6, abs=0.08)
        assert torch.isin(corrupted_column[is_changed], clean_column[:1_400]).all()
    # Corruption preserves the marginal distribution, in which "x" (token 1) has probability 0.9.
    assert (corrupted.tokens == 1).float().mean() == pytest.approx(0.9, abs=0.03)


def test_pretraining_improves_accuracy_on_clusters_with_few_labels(run_cli, list_runs):
    rng = np.random.default_rng(0)
    cluster_ids = rng.integers(4, size=3_000)
    signal = rng.normal(size=(4, 12))[cluster_ids] + rng.normal(size=(3_000, 12))
    noise = rng.normal(size=(3_000, 40))
    frame = pd.DataFrame(np.hstack([signal, noise])).add_prefix("x")
    frame.assign(y=cluster_ids).to_parquet("clusters.parquet")

    run_cli(
        "run --data clusters.parquet --target y --method dense --labels-per-class 4"
        " --pretrain none,scarf --set encoder.preset=scarf --set scarf.epochs=10"
    )

    control_run, pretrained_run = list_runs()
    assert pretrained_run["test_accuracy"] > control_run["test_accuracy"] + 0.05
    assert control_run["pretrained_epochs"] is None
    assert pretrained_run["pretrained_epochs"] > 1


@pytest.mark.usefixtures("click_frame")
def test_pretraining_is_shared_across_label_fractions_without_feature_selection(
    count_planned_tasks,
):
    command = f"{RUN_COMMAND} --labelled 1,0.25 --set"

    assert count_planned_tasks(command, "encoder.preset=scarf")["pretraining"] == (1, 0)
    assert count_planned_tasks(command, "encoder.preset=none")["pretraining"] == (2, 0)


@pytest.mark.usefixtures("click_frame")
def test_pretraining_combines_with_embedder_prototypes_and_joint_training(run_cli, list_runs):
    run_cli(
        f"{RUN_COMMAND} --embedder bloom --budget 1 --objective prototypes --method ste"
        " --set scarf.epochs=2 --set encoder.min_count=1 --set ste.joint=true --set ste.epochs=2"
    )

    runs = list_runs()
    assert len(runs) == 3
    for run in runs:
        assert run["test_bss"] > 0.25


@pytest.mark.usefixtures("click_frame")
def test_pretraining_rejects_single_column(run_cli):
    result = run_cli(f"{RUN_COMMAND} --drop price,day", status=2)

    assert "scarf.corruption=0.6 corrupts 0 of 1 columns" in result.stderr


def test_pretraining_rejects_vector_input(run_cli, labeled_vectors):
    np.save("x.npy", labeled_vectors[0])

    assert "vectors have none" in run_cli("run --data x.npy --pretrain scarf", status=2).stderr
