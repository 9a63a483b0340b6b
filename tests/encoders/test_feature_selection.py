import numpy as np
import pandas as pd
import pytest

from binexp.encoders.config import make_encoder_config

ROW_COUNT = 6_000


def make_frame(outcome_kind, effect_columns):
    """Return a table whose label depends on `size` and on each combination of `effect_columns`."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "month": [f"{month}m" for month in rng.integers(12, size=ROW_COUNT)],
            "day": rng.integers(28, size=ROW_COUNT),
            "shop": rng.integers(200, size=ROW_COUNT),
            "size": rng.normal(size=ROW_COUNT).round(1),
        }
    )
    effects = 0
    if effect_columns:
        group_ids = frame.groupby(effect_columns).ngroup()
        effects = rng.normal(0, 2, ROW_COUNT)[group_ids]
    logits = effects + 1.5 * frame["size"] + rng.logistic(size=ROW_COUNT)
    labels = {
        "binary": logits > 0,
        "numeric": 100 * logits,
        "multiclass": np.digitize(logits, [-1, 1]),
    }
    return frame.assign(y=labels[outcome_kind])


@pytest.mark.parametrize("outcome_kind", ["binary", "numeric", "multiclass"])
@pytest.mark.parametrize(
    ("effect_columns", "expected_vocabularies", "expected_crosses"),
    [
        ([], {"month"}, []),
        (["shop"], {"month", "shop"}, []),
        (["month", "day"], {"month", "day"}, [{"month", "day"}]),
    ],
    ids=["no-effect", "id-effect", "interaction"],
)
def test_select_features_adds_tables_only_for_ids_and_interactions(
    load_dataset, outcome_kind, effect_columns, expected_vocabularies, expected_crosses
):
    dataset = load_dataset(make_frame(outcome_kind, effect_columns), target="y")

    preprocessor = make_encoder_config({}).fit_preprocessor(dataset)

    assert set(preprocessor.vocabularies) == expected_vocabularies
    assert [set(pair) for pair in preprocessor.crosses] == expected_crosses


@pytest.mark.parametrize(
    ("compute_trend", "expected_id_columns"),
    [
        (np.zeros_like, ["age"]),
        (lambda ages: ages / 20 - 2.5, []),
        (lambda ages: 2 * np.cos(ages / 8), []),
    ],
    ids=["none", "linear", "periodic"],
)
def test_select_features_treats_integers_as_ids_only_without_trend(
    load_dataset, compute_trend, expected_id_columns
):
    rng = np.random.default_rng(0)
    ages = rng.integers(100, size=ROW_COUNT)
    logits = compute_trend(ages) + rng.normal(size=100)[ages]
    frame = pd.DataFrame({"age": ages, "y": logits > rng.logistic(size=ROW_COUNT)})

    preprocessor = make_encoder_config({}).fit_preprocessor(load_dataset(frame, target="y"))

    assert "age" in preprocessor.vocabularies
    assert preprocessor.id_columns == expected_id_columns


def test_crosses_improve_bss_on_interaction(run_cli, list_runs):
    make_frame("binary", ["month", "day"]).to_csv("days.csv", index=False)

    run_cli("run --data days.csv --target y --method dense --set encoder.crosses=0,8")

    run_without_crosses, run_with_crosses = list_runs()
    assert run_with_crosses["test_bss"] > run_without_crosses["test_bss"] + 0.02
