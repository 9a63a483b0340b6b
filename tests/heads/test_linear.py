"""The linear optimizer and the least-squares solver, with scikit-learn as the oracle."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge

from binexp.heads.design import make_code_design
from binexp.heads.linear import DualAveragingOptimizer, solve_least_squares
from binexp.nn.layers import make_generator
from binexp.options import HeadOptions

CONVERGENCE_EPOCH_COUNT = 300


@pytest.fixture
def train_to_convergence(make_coded_dataset, bits):
    """Return a function from `(y, configs)` to `(weights, biases, (x, y, sample_weight))`."""

    def train_heads(y, configs):
        dataset, codes = make_coded_dataset(y)
        outcome = dataset.outcomes[0]
        optimizer = DualAveragingOptimizer(configs, make_code_design(codes, dataset), outcome)
        rng = make_generator("test", 0)
        for _ in range(CONVERGENCE_EPOCH_COUNT):
            optimizer.train_epoch(rng)
        train_slice = dataset.get_slice("train")
        training_data = (
            bits[dataset.source_indices[train_slice]],
            outcome.values[train_slice].numpy(),
            outcome.weights[train_slice].numpy(),
        )
        return optimizer.weights[: codes.bit_count], optimizer.biases, training_data

    return train_heads


def fit_logistic_oracle(config, x, y, sample_weight):
    """Fit scikit-learn's objective, C sum(loss) + l1_ratio |w| + (1 - l1_ratio) w^2 / 2."""
    strength = config.l1 + 2 * config.l2
    oracle = LogisticRegression(
        C=1 / (strength * len(x)) if strength else np.inf,
        l1_ratio=config.l1 / strength if strength else 0,
        fit_intercept=config.bias,
        solver="saga" if config.l1 else "newton-cg",
        tol=1e-7,
        max_iter=5_000,
        random_state=0,
    )
    return oracle.fit(x, y, sample_weight=sample_weight)


def test_binary_heads_converge_to_logistic_regression(train_to_convergence, binary_labels):
    configs = [
        HeadOptions(l2=1e-4),
        HeadOptions(l2=1e-2),
        HeadOptions(l1=2e-2),
        HeadOptions(l1=5e-3, l2=5e-3, bias=False),
    ]

    weights, biases, training_data = train_to_convergence(binary_labels, configs)

    for index, config in enumerate(configs):
        oracle = fit_logistic_oracle(config, *training_data)
        np.testing.assert_allclose(weights[:, index].T, oracle.coef_, atol=0.02)
        np.testing.assert_allclose(biases[index], oracle.intercept_, atol=0.02)
    is_nonzero = weights[:, 2, 0] != 0
    assert is_nonzero.tolist() == [True] * 4 + [False] * 8, "l1 must zero the noise bits exactly"


def test_multiclass_head_converges_to_logistic_regression(train_to_convergence, true_logits):
    noise = np.random.default_rng(2).logistic(size=len(true_logits))
    y = np.digitize(true_logits + noise, [-1, 1])
    config = HeadOptions(l2=1e-3)

    weights, _, training_data = train_to_convergence(y, [config])

    oracle = fit_logistic_oracle(config, *training_data)
    np.testing.assert_allclose(weights[:, 0].T, oracle.coef_, atol=0.02)


def test_numeric_head_converges_to_ridge_regression(train_to_convergence, true_logits):
    y = true_logits + np.random.default_rng(2).normal(size=len(true_logits))

    weights, _, (x, train_y, sample_weight) = train_to_convergence(y, [HeadOptions(l2=1e-2)])

    oracle = Ridge(alpha=2e-2 * len(x)).fit(x, train_y, sample_weight=sample_weight)
    np.testing.assert_allclose(weights[:, 0, 0], oracle.coef_, atol=0.02)


@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("output_count", [1, 20])
def test_least_squares_equals_linear_regression(
    make_coded_dataset, bits, true_logits, row_weights, has_bias, output_count
):
    dataset, codes = make_coded_dataset(true_logits > 0)
    row_indices = dataset.source_indices[dataset.get_slice("train")]
    offsets = np.arange(output_count) / 10
    targets = np.tanh(true_logits[row_indices, None] + offsets).astype(np.float32)

    actual = solve_least_squares(
        make_code_design(codes, dataset).warm_start_blocks,
        torch.from_numpy(targets),
        step_count=6,
        has_bias=has_bias,
        row_weights=torch.from_numpy(row_weights[row_indices]).float(),
    )

    oracle = LinearRegression(fit_intercept=has_bias)
    oracle.fit(bits[row_indices], targets, sample_weight=row_weights[row_indices])
    np.testing.assert_allclose(actual.weights[0][: codes.bit_count].T, oracle.coef_, atol=1e-3)
    np.testing.assert_allclose(actual.biases[0], oracle.intercept_, atol=1e-3)
