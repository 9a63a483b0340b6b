import numpy as np
import pandas as pd

from binexp.encoders.config import make_encoder_config


def test_preprocessor_maps_rare_and_unseen_values_to_token_zero(click_frame, load_dataset):
    train_indices = click_frame.index[click_frame.split == "train"]
    test_indices = click_frame.index[click_frame.split == "test"]
    click_frame.loc[train_indices[:2], "site"] = "rare"
    click_frame.loc[test_indices[:50], "site"] = "unseen"
    dataset = load_dataset(click_frame, target="click")

    preprocessor = make_encoder_config({}).fit_preprocessor(dataset)

    tokens = preprocessor.transform(dataset.columns).tokens[:, 0].numpy()
    sites = click_frame.site.to_numpy()[dataset.source_indices]
    assert np.array_equal(tokens == 0, np.isin(sites, ["rare", "unseen"]))
    assert len(set(tokens)) == 7


def test_default_mlp_distinguishes_missing_values_from_numbers(run_cli, list_runs):
    rng = np.random.default_rng(0)
    is_missing = rng.random(1_500) < 0.3
    x = np.where(is_missing, np.nan, rng.normal(size=1_500))
    is_flipped = rng.random(1_500) < 0.05
    pd.DataFrame({"x": x, "y": is_missing ^ is_flipped}).to_csv("x.csv")

    run_cli("run --data x.csv --target y --method dense")

    assert list_runs()[0]["test_accuracy"] > 0.92
