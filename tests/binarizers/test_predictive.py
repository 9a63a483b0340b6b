"""`learnable`, `two-head` and `subic`."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from binexp.binarizers.predictive import compute_binarization_loss, compute_block_entropies
from binexp.binarizers.trainable import compute_level_of_bin
from tests.binarizers.helpers import compute_batch_loss, make_layer, sample_normal


def test_learnable_schedule_increases_level_of_bin(fit_method, held_out_vectors):
    def compute_level(schedule, epoch_count):
        model = fit_method("learnable", 8, schedule=schedule, epochs=epoch_count)
        return compute_level_of_bin(model.compute_soft_code(held_out_vectors), 1)

    assert compute_level("none", 3) < compute_level("fixed", 3) < 0.98 < compute_level("rising", 40)


def test_binarization_loss_matches_definitions():
    outputs = 3 * sample_normal(50, 4)
    probabilities = outputs.sigmoid()
    expected_distance = torch.minimum(probabilities, 1 - probabilities).mean()
    expected_entropy = torch.distributions.Bernoulli(probabilities).entropy().mean()

    torch.testing.assert_close(compute_binarization_loss(outputs, "distance"), expected_distance)
    torch.testing.assert_close(compute_binarization_loss(outputs, "entropy"), expected_entropy)


@pytest.mark.usefixtures("click_frame")
def test_learnable_inactive_weight_option_adds_no_run(run_cli, list_runs):
    run_cli(
        "run --data log.csv --target click --method learnable --set learnable.epochs=1 "
        "--set learnable.schedule=none --set learnable.weight=0.1,1"
    )

    assert [run["method"] for run in list_runs()] == ["dense", "learnable"]


def test_learnable_dense_teacher_replaces_labels(inputs):
    correct_logits = 50 * inputs.targets[0].get_y_true(slice(None))

    def compute_loss(logits, **options):
        layer = make_layer("learnable", replace(inputs, logits={"y": logits}), **options)
        return compute_batch_loss(layer)

    label_loss = compute_loss(-correct_logits, teacher="labels")

    torch.testing.assert_close(compute_loss(correct_logits), label_loss)
    assert not torch.isclose(compute_loss(-correct_logits), label_loss)


@pytest.mark.parametrize("is_straight_through", [True, False])
def test_two_head_hard_loss_has_gradient_only_with_straight_through(inputs, is_straight_through):
    layer = make_layer("two-head", inputs, through=is_straight_through)
    layer.soft_predictor.linear.weight.data.zero_()  # Blocks the gradient of the soft bits' loss.

    (gradient,) = torch.autograd.grad(compute_batch_loss(layer), layer.linear_layers[0].weight)

    assert gradient.any() == is_straight_through


@pytest.mark.parametrize(
    ("logits", "expected"),
    [
        pytest.param(100 * torch.eye(4), [0, 1], id="one-hot-balanced"),
        pytest.param(100 * torch.eye(4)[[0, 0, 0, 0]], [0, 0], id="one-hot-collapsed"),
        pytest.param(torch.zeros(4, 4), [1, 1], id="uniform"),
    ],
)
def test_subic_block_entropies_reach_bounds(logits, expected):
    row_entropy, batch_entropy = compute_block_entropies(logits[:, None].log_softmax(dim=2))

    np.testing.assert_allclose([float(row_entropy), float(batch_entropy)], expected, atol=1e-6)
