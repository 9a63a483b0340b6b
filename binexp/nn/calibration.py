"""Calibration of a trained model's outputs: an intercept shift, and Platt scaling."""

import numpy as np
import torch
from torch import Tensor, nn

from binexp.core.outcomes import Outcome

MAX_SHIFT_ITERATION_COUNT = 25
SHIFT_TOLERANCE = 1e-3  # In logits: about the relative error of a rare event's mean prediction.
# L2 penalty, added to the sum of the row losses. It keeps the scale finite on separable data.
PLATT_RIDGE_PENALTY = 0.01


def fit_intercept_shift(outcome: Outcome, logits: Tensor, row_slice: slice) -> Tensor:
    """Return the shift of `logits` that makes the mean prediction equal the mean label.

    `logits` covers all rows, both means are over `row_slice`, and the result has shape
    (output_count,). Each step of iterative scaling adds the difference of the two means' logits. It
    never overshoots, and it barely changes a model whose predictions are already near 0 or 1.
    """
    observed_mean = outcome.compute_mean(row_slice).float()
    observed_logits = outcome.link(observed_mean)
    row_weights = outcome.weights[row_slice] / outcome.weights[row_slice].sum()
    class_weights = observed_mean if outcome.output_count > 1 else 1
    row_logits = logits[row_slice].contiguous()
    shift = torch.zeros_like(observed_mean)
    for _ in range(MAX_SHIFT_ITERATION_COUNT):
        predictions = outcome.inverse_link(row_logits + shift)
        predicted_mean = (predictions * row_weights[:, None]).sum(dim=0)
        step = observed_logits - outcome.link(predicted_mean)
        step_norm = (class_weights * step.abs()).sum()
        if not step_norm > SHIFT_TOLERANCE:  # The negation also stops on NaN.
            break
        shift += step
    return shift


class PlattScaling(nn.Module):
    """Map scores of shape (row_count, output_count) to `logits = scale * scores + biases`.

    All outputs share one scale. If `has_bias` is false, the biases stay 0.
    """

    coefficients: Tensor  # (1 + output_count,): the scale, then the biases

    def __init__(self, target: Outcome, has_bias: bool) -> None:
        super().__init__()
        self.target = target
        self.has_bias = has_bias
        self.register_buffer("coefficients", torch.zeros(1 + target.output_count))

    def forward(self, scores: Tensor) -> Tensor:
        return torch.addcmul(self.coefficients[1:], scores, self.coefficients[0])

    def fit(self, scores: Tensor, row_slice: slice) -> None:
        """Minimize the target's loss with L-BFGS. `scores` covers only the rows of `row_slice`."""
        from scipy.optimize import minimize  # Slow to import, and most runs do not need it.

        target = self.target
        x = scores.double()
        y_true = target.get_y_true(row_slice).double()
        weights = target.weights[row_slice].double()
        weights = weights / weights.mean()

        def compute_loss_and_gradient(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
            logits = x * coefficients[0] + torch.tensor(coefficients[1:])
            residuals = (target.inverse_link(logits) - y_true) * weights[:, None]
            scale_gradient = (residuals * x).sum()[None]
            bias_gradient = residuals.sum(dim=0)
            if not self.has_bias:
                bias_gradient.zero_()
            gradient = torch.cat([scale_gradient, bias_gradient]).cpu().numpy()
            penalty_gradient = PLATT_RIDGE_PENALTY * coefficients
            penalty = penalty_gradient @ coefficients / 2
            loss = float(weights @ target.compute_losses(logits, y_true)) + penalty
            return loss / len(x), (gradient + penalty_gradient) / len(x)

        initial_point = self.coefficients.double().cpu().numpy()
        result = minimize(compute_loss_and_gradient, initial_point, jac=True, method="L-BFGS-B")
        self.coefficients = torch.tensor(result.x).float()
