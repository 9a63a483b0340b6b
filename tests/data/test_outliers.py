"""Isolated labels, weights and baseline values are rejected, and heavy tails are accepted."""

import numpy as np
import pandas as pd
import pytest

from binexp.data.loading import make_vector_dataset
from binexp.data.outliers import find_isolated_values
from binexp.exceptions import InputError

ROW_COUNT = 4_000
LIGHT_TAIL_SAMPLERS = {
    "normal": lambda rng, size: rng.normal(50, 11, size),
    "lognormal": lambda rng, size: rng.lognormal(0, 1, size),
    "zero-inflated": lambda rng, size: rng.lognormal(2, 0.7, size) * (rng.random(size) < 0.05),
    "ratings": lambda rng, size: rng.integers(1, 11, size) / 2,
}
HEAVY_TAIL_SAMPLERS = {
    "wide lognormal": lambda rng, size: rng.lognormal(0, 2.5, size),
    "pareto": lambda rng, size: rng.pareto(1.1, size),
    "student": lambda rng, size: rng.standard_t(5, size),
    "cauchy": lambda rng, size: rng.standard_cauchy(size),
    "rare counts": lambda rng, size: rng.geometric(0.97, size) - 1.0,
    "price tiers": lambda rng, size: rng.choice([0, 9.99, 99.99], size, p=[0.9, 0.095, 0.005]),
    "bimodal": lambda rng, size: rng.lognormal(8 * (rng.random(size) < 0.03), 0.5),
}
ALL_SAMPLERS = LIGHT_TAIL_SAMPLERS | HEAVY_TAIL_SAMPLERS


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("kind", ALL_SAMPLERS)
def test_find_isolated_values_has_a_low_false_positive_rate(rng, kind):
    draw_sample = ALL_SAMPLERS[kind]

    is_flagged = [find_isolated_values(draw_sample(rng, 2_000)).any() for _ in range(300)]

    assert np.mean(is_flagged) <= 0.01


@pytest.mark.parametrize(
    "row_indices", [[0], [2_900], [3_999], [5, 900, 2_000, 3_000, 3_500, 3_600]]
)
@pytest.mark.parametrize("value", [9999, -999, 123_456.7])
@pytest.mark.parametrize("kind", LIGHT_TAIL_SAMPLERS)
def test_label_outlier_error_names_the_row(load_dataset, rng, kind, value, row_indices):
    frame = pd.DataFrame({"x": rng.random(ROW_COUNT)})
    frame["y"] = LIGHT_TAIL_SAMPLERS[kind](rng, ROW_COUNT)
    frame.loc[row_indices, "y"] = value
    row_pattern = "|".join(f"{index + 1:,}" for index in row_indices)

    with pytest.raises(InputError, match=f"in row ({row_pattern})[ ,].*--allow-outliers y"):
        load_dataset(frame, target="y", split="order")
    dataset = load_dataset(frame, target="y", split="order", allow_outliers=("y",))
    assert dataset.count_rows("test") == 800


@pytest.mark.parametrize("option", ["weight", "baseline"])
def test_weight_or_baseline_outlier_error_names_the_row(load_dataset, rng, option):
    frame = pd.DataFrame(rng.uniform(1, 2, (ROW_COUNT, 3)), columns=["x", "y", "extra"])
    frame.loc[17, "extra"] = 5_000

    with pytest.raises(InputError, match=f"{option} 'extra' is 5000 in row 18,"):
        load_dataset(frame, target="y", **{option: "extra"})
    assert load_dataset(frame, target="y", allow_outliers=("extra",), **{option: "extra"}).columns


@pytest.mark.parametrize(
    ("name", "row_selector", "value", "message"),
    [
        ("w", [3_900], 1e4, "--allow-outliers w"),
        ("number", [5], 1.797e308, "--allow-outliers number"),
        ("number", slice(None, None, 16), -999, "--allow-outliers number"),
        ("y", [5, 6], -1, "binary except for '-1' in row 6;"),
    ],
)
def test_input_checks_reject_extreme_weights_sentinels_and_spurious_classes(
    load_dataset, rng, name, row_selector, value, message
):
    frame = pd.DataFrame(rng.normal(size=(ROW_COUNT, 2)), columns=["x", "number"])
    frame = frame.assign(w=1.0, y=rng.integers(2, size=ROW_COUNT))
    frame.loc[row_selector, name] = value

    with pytest.raises(InputError, match=message):
        load_dataset(frame, target="y", probe=("number",), weight="w")


def test_check_weight_outliers_accepts_class_balancing_weights(load_dataset, rng):
    y = np.arange(ROW_COUNT) < 20
    frame = pd.DataFrame({"x": rng.random(ROW_COUNT), "y": y, "w": np.where(y, 199, 1)})

    outcome = load_dataset(frame, target="y", weight="w").outcomes[0]

    assert outcome.compute_mean(slice(None)).item() == pytest.approx(0.5)


def test_make_vector_dataset_clips_a_label_outlier(rng):
    x = rng.normal(size=(500, 4))
    y = rng.normal(size=500)
    expected_scale = y.std()
    y[3] = 1e6

    assert make_vector_dataset(x, y).outcomes[0].scale == pytest.approx(expected_scale, rel=0.05)
