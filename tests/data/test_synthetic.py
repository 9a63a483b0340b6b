import numpy as np
import pytest
import torch

from binexp.data.synthetic import rotate_images, simulate_clicks
from binexp.nn.layers import make_generator


def test_simulate_clicks_is_seeded_and_calibrated():
    table, true_probabilities = simulate_clicks(60_000, 40_000, seed=0)

    assert table.equals(simulate_clicks(60_000, 40_000, seed=0)[0])
    assert not table.equals(simulate_clicks(60_000, 40_000, seed=1)[0])
    assert true_probabilities
    for name, probabilities in true_probabilities.items():
        residuals = table[name].to_numpy() - probabilities
        variances = probabilities * (1 - probabilities)
        is_low = probabilities < np.median(probabilities)
        for mask in (is_low, ~is_low):
            assert abs(residuals[mask].sum()) < 4 * np.sqrt(variances[mask].sum())


@pytest.mark.parametrize(
    ("target", "expected_outcomes"), [(None, ["lc120h", "pc48h"]), ("click", ["click"])]
)
def test_simulated_outcomes_are_never_features(load_dataset, target, expected_outcomes):
    dataset = load_dataset("clicks", target=target, simulated_rows=5_000)

    assert [outcome.name for outcome in dataset.outcomes] == expected_outcomes
    assert {column.name for column in dataset.columns}.isdisjoint({"lc120h", "pc48h", "click"})


def test_rotate_images_turns_counterclockwise():
    images = torch.rand(1, 8, 8, generator=make_generator("test", 0))

    actual = rotate_images(images, torch.tensor([90.0]))

    torch.testing.assert_close(actual, images.rot90(1, (1, 2)))
