import numpy as np
import pandas as pd
import pytest
import torch

import binexp
from binexp.encoders.config import make_encoder_config
from binexp.encoders.model import train_encoder
from binexp.options import COMPACT_EMBEDDERS

ROW_COUNT = 6_000
USER_COUNT = 100


def test_train_encoder_ignores_test_rows_and_probes(click_frame, load_dataset):
    config = make_encoder_config({"encoder.epochs": 3, "encoder.dropout": 0.1})
    options = {"target": "click", "probe": ("buy",)}
    expected = train_encoder(config, 0, load_dataset(click_frame, **options)).encoder
    rng = np.random.default_rng(0)
    is_test = click_frame.split == "test"
    click_frame.loc[is_test, "click"] = rng.permutation(click_frame.click[is_test])
    click_frame.loc[is_test, ["site", "price"]] = ["new", 1e9]
    click_frame["buy"] = rng.permutation(click_frame.buy)

    actual = train_encoder(config, 0, load_dataset(click_frame, **options)).encoder

    torch.testing.assert_close(actual.weights, expected.weights, rtol=0, atol=0)


def make_frame(rare_row_count):
    """Return a table in which each user has a different positive rate, mostly near 0.

    Each of the first `rare_row_count` rows has a user that occurs only once.
    """
    rng = np.random.default_rng(0)
    user_ids = rng.integers(USER_COUNT, size=ROW_COUNT)
    is_positive = rng.random(ROW_COUNT) < rng.beta(0.2, 1.5, USER_COUNT)[user_ids]
    user_ids[:rare_row_count] = USER_COUNT + np.arange(rare_row_count)
    user_names = [f"u{user_id}" for user_id in user_ids]
    return pd.DataFrame({"user": user_names, "x": rng.normal(size=ROW_COUNT), "y": is_positive})


@pytest.mark.parametrize(
    ("options", "rare_row_count"),
    [
        *(({"embedder": name, "budget": 1}, 0) for name in ("full", *COMPACT_EMBEDDERS)),
        ({"embedder": "qr", "budget": 1}, 3),
        ({"encoder.preset": "scarf"}, 0),
    ],
    ids=str,
)
def test_bundle_predicts_base_rate_for_unseen_and_missing_values(options, rare_row_count):
    frame = make_frame(rare_row_count)
    runs = binexp.run(frame, target="y", method="dense", options=options | {"encoder.epochs": 8})
    binexp.export(runs.id[0], "model")
    bundle = binexp.load_bundle("model")
    sample = frame.tail(1_000)
    batch = pd.concat([frame.head(2_000), sample.assign(user="new"), sample.assign(user=None)])

    predictions = bundle.predict(batch).y.to_numpy()

    unseen_predictions, missing_predictions = predictions[2_000:].reshape(2, -1)
    assert runs.test_bss[0] > 0.1
    assert unseen_predictions.mean() == pytest.approx(frame.y.mean(), abs=0.025)
    assert missing_predictions.mean() == pytest.approx(frame.y.mean(), abs=0.025)


def test_preprocessor_omits_fallback_for_column_with_rare_rows_or_side_features(load_dataset):
    frame = make_frame(rare_row_count=100).assign(day=["a", "b", "c"] * 2_000)
    dataset = load_dataset(frame, target="y")
    default_config = make_encoder_config({})
    side_feature_config = make_encoder_config({"embedder": "dhe", "dhe.side": ("day:x",)})

    assert default_config.fit_preprocessor(dataset).fallback_columns == ["day"]
    assert side_feature_config.fit_preprocessor(dataset).fallback_columns == []


@pytest.mark.parametrize("embedder_name", ["full", "qr"])
def test_bundle_predicts_base_rate_for_unseen_integer_ids(embedder_name):
    rng = np.random.default_rng(0)
    user_ids = rng.integers(USER_COUNT, size=4_000)
    rates = rng.beta(0.5, 0.5, USER_COUNT)
    # A numeric encoding would extrapolate these extreme rates to ids outside the training range.
    rates[:3] = 0
    rates[-3:] = 1
    frame = pd.DataFrame({"user": user_ids, "y": rng.random(4_000) < rates[user_ids]})
    runs = binexp.run(frame, target="y", method="dense", embedder=embedder_name)
    binexp.export(runs.id[0], "model")

    predictions = binexp.load_bundle("model").predict(pd.DataFrame({"user": [-1, 500, 777]})).y

    assert runs.test_bss[0] > 0.3
    assert predictions.tolist() == pytest.approx([frame.y.mean()] * 3, abs=0.05)
