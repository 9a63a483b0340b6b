"""The training code that all `Trainable` methods use."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from binexp.binarizers.trainable import apply_straight_through, compute_signs
from tests.binarizers.helpers import make_layer, sample_normal


@pytest.mark.parametrize(
    ("method_name", "options"),
    [
        ("dsh", {}),
        ("subic", {}),
        ("ste", {}),
        ("learnable", {}),
        ("learnable", {"extra": "distance"}),
        ("two-head", {}),
        ("dh", {"supervised": True}),
        ("bdnn", {"supervised": True}),
    ],
)
def test_supervised_code_is_more_accurate_than_itq(
    fit_method, inputs, labeled_vectors, method_name, options
):
    x, labels = labeled_vectors
    train_row_count = len(inputs.train)

    def compute_accuracy(model):
        operator = model.encode(x).to_operator()
        indicators = operator.matmat(torch.eye(operator.column_count)).numpy()
        classifier = LogisticRegression()
        classifier.fit(indicators[:train_row_count], labels[:train_row_count])
        return classifier.score(indicators[train_row_count:], labels[train_row_count:])

    model = fit_method(method_name, 4, epochs=12, rate=1e-2, **options)

    assert compute_accuracy(model) > compute_accuracy(fit_method("itq", 4)) + 0.05


def test_to_model_reproduces_layer_outputs(inputs, held_out_vectors):
    layer = make_layer("dh", inputs)
    layer.log_scale.data += 0.1
    expected = layer(layer.standardize(held_out_vectors))

    actual = layer.to_model().compute_scores(held_out_vectors)

    torch.testing.assert_close(actual, expected)


def test_straight_through_has_hard_values_and_identity_gradient():
    outputs = torch.tensor([-0.3, 0.0, 1e-3, 7.1], requires_grad=True)
    output_gradient = sample_normal(4)

    signs = apply_straight_through(compute_signs(outputs), outputs)

    assert signs.tolist() == [-1, -1, 1, 1]
    (gradient,) = torch.autograd.grad(signs, outputs, output_gradient)
    assert torch.equal(gradient, output_gradient)


def test_joint_training_preserves_baseline_and_ignores_test_labels(click_frame, run_cli, list_runs):
    command = "run --data log.csv --target click --drop buy --method ste --hashes 32"
    run_cli(f"{command} --set ste.epochs=3 --set ste.joint=true,false")
    is_test = click_frame.split == "test"
    shuffled_labels = np.random.default_rng(0).permutation(click_frame.click[is_test])
    click_frame.loc[is_test, "click"] = shuffled_labels
    click_frame.to_csv("log.csv", index=False)
    run_cli(f"{command} --set ste.epochs=3 --set ste.joint=false,true")

    baseline, joint_run, frozen_run, *shuffled_runs = list_runs()
    assert joint_run["baseline_run"] == frozen_run["baseline_run"] == baseline["id"]
    assert joint_run["val_bss"] != frozen_run["val_bss"]
    assert joint_run["val_bss"] > 0.8 * baseline["val_bss"]
    expected = [run["val_bss"] for run in (baseline, frozen_run, joint_run)]
    assert [run["val_bss"] for run in shuffled_runs] == expected
