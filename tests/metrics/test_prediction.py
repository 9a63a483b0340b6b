"""Prediction metrics, compared with scikit-learn and with known values."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import accuracy_score, d2_brier_score, log_loss, r2_score, roc_auc_score

from binexp.exceptions import DivergenceError
from binexp.metrics.prediction import OutcomeEvaluator

ROW_COUNT = 4_000
WEIGHTS = np.random.default_rng(1).uniform(0.1, 5, ROW_COUNT)


@pytest.fixture
def load_weighted_labels(load_dataset):
    """Return a function that loads the labels `y` with `WEIGHTS` and a constant feature."""
    return lambda y: load_dataset(
        pd.DataFrame({"x": 0, "y": y, "w": WEIGHTS}), target="y", weight="w"
    )


def get_test_indices(dataset):
    return dataset.source_indices[dataset.get_slice("test")]


def compute_test_metrics(dataset, predictions):
    """Score `predictions`, of shape (row_count, output_count) and in source order."""
    evaluator = OutcomeEvaluator(dataset.outcomes[0], dataset)
    return evaluator(torch.from_numpy(predictions[dataset.source_indices])).metrics["test"]


@pytest.mark.parametrize("class_count", [2, 4])
def test_bss_and_accuracy_match_sklearn(load_weighted_labels, class_count):
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet(np.arange(1, class_count + 1), ROW_COUNT)
    y = rng.multinomial(1, probabilities).argmax(axis=1)
    dataset = load_weighted_labels(y)
    predictions = probabilities[:, 1:] if class_count == 2 else probabilities

    metrics = compute_test_metrics(dataset, predictions)

    indices = get_test_indices(dataset)
    weights = WEIGHTS[indices]
    expected_bss = d2_brier_score(y[indices], probabilities[indices], sample_weight=weights)
    predicted_classes = probabilities[indices].argmax(axis=1)
    expected_accuracy = accuracy_score(y[indices], predicted_classes, sample_weight=weights)
    assert metrics["bss"] == pytest.approx(expected_bss)
    assert metrics["accuracy"] == pytest.approx(expected_accuracy)


@pytest.mark.parametrize("class_count", [2, 4])
def test_log_loss_and_auc_match_sklearn(load_weighted_labels, class_count):
    rng = np.random.default_rng(0)
    y = rng.integers(class_count, size=ROW_COUNT)
    dataset = load_weighted_labels(y)
    # Small integer counts produce tied probabilities.
    counts = rng.integers(1, 4, size=(ROW_COUNT, class_count)) + np.eye(class_count)[y]
    probabilities = counts / counts.sum(axis=1, keepdims=True)
    predictions = probabilities[:, 1:] if class_count == 2 else probabilities

    metrics = compute_test_metrics(dataset, predictions)

    indices = get_test_indices(dataset)
    weights = WEIGHTS[indices]
    y_score = predictions[indices].squeeze()
    expected_log_loss = log_loss(y[indices], y_score, sample_weight=weights)
    expected_auc = roc_auc_score(y[indices], y_score, sample_weight=weights, multi_class="ovr")
    assert metrics["log_loss"] == pytest.approx(expected_log_loss)
    assert metrics["auc"] == pytest.approx(expected_auc)


@pytest.mark.parametrize("bias", [0, 0.2])
def test_calibration_error_equals_a_constant_bias(load_dataset, bias):
    rng = np.random.default_rng(0)
    probabilities = rng.choice([0.1, 0.5], 10 * ROW_COUNT)
    y = rng.random(len(probabilities)) < probabilities
    dataset = load_dataset(pd.DataFrame({"x": 0, "y": y}), target="y")

    metrics = compute_test_metrics(dataset, probabilities[:, None] + bias)

    assert metrics["calibration_error"] == pytest.approx(bias, abs=0.02)


def test_numeric_bss_equals_r_squared(load_weighted_labels):
    rng = np.random.default_rng(0)
    predictions = rng.normal(1e6, 50, ROW_COUNT)
    y = predictions + rng.normal(0, 50, ROW_COUNT)
    dataset = load_weighted_labels(y)
    outcome = dataset.outcomes[0]

    metrics = compute_test_metrics(dataset, (predictions[:, None] - outcome.center) / outcome.scale)

    indices = get_test_indices(dataset)
    expected = r2_score(y[indices], predictions[indices], sample_weight=WEIGHTS[indices])
    assert metrics["bss"] == pytest.approx(expected)


def test_bss_of_a_constant_is_not_positive(load_weighted_labels):
    dataset = load_weighted_labels(np.random.default_rng(0).random(ROW_COUNT) < 0.2)

    for constant in np.linspace(0.15, 0.25, 11):
        predictions = np.full((ROW_COUNT, 1), constant, dtype=np.float32)
        assert compute_test_metrics(dataset, predictions)["bss"] <= 0


def test_evaluator_rejects_nan_predictions(load_weighted_labels):
    dataset = load_weighted_labels(np.random.default_rng(0).random(ROW_COUNT) < 0.2)

    with pytest.raises(DivergenceError, match="predictions of 'y' are not finite"):
        compute_test_metrics(dataset, np.full((ROW_COUNT, 1), np.nan, dtype=np.float32))


def test_bss_standard_error_matches_the_std_over_samples(load_weighted_labels):
    sample_metrics = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        probabilities = rng.beta(1, 3, ROW_COUNT)
        dataset = load_weighted_labels(rng.random(ROW_COUNT) < probabilities)
        sample_metrics.append(compute_test_metrics(dataset, probabilities[:, None]))

    expected = np.std([metrics["bss"] for metrics in sample_metrics], ddof=1)
    actual = np.mean([metrics["bss_se"] for metrics in sample_metrics])
    assert actual == pytest.approx(expected, rel=0.3)
