"""Two-sided 95% confidence intervals and Welch's t-test.

A margin is half the width of an interval.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, variance

import numpy as np
from scipy.special import stdtr, stdtrit

UPPER_QUANTILE = 0.975
VARIANCE_EPSILON = 1e-150  # avoids 0 / 0 for a ratio without noise


@dataclass(frozen=True)
class RatioEstimates:
    """The result of `estimate_ratios`. Each array has one value per ratio."""

    estimate: np.ndarray
    margin: np.ndarray
    row_variance_fraction: np.ndarray  # the fraction of the variance that shrinks with more rows


def estimate_ratios(numerators: np.ndarray, denominators: np.ndarray) -> RatioEstimates:
    """Estimate `sum(numerators) / sum(denominators)`, with a margin by the delta method.

    Both arrays broadcast to (..., seed_count, block_count). Sums are over blocks and are averaged
    over seeds. Seeds and blocks are crossed random effects. Their interaction enters the sample
    variance of both, so it is subtracted once. The degrees of freedom are Satterthwaite's.
    """
    seed_count, block_count = numerators.shape[-2:]
    denominator = denominators.sum(axis=-1).mean(axis=-1)
    estimate = numerators.sum(axis=-1).mean(axis=-1) / denominator
    residuals = numerators - estimate[..., None, None] * denominators
    residuals = residuals / denominator[..., None, None]
    block_means = residuals.mean(axis=-2, keepdims=True)
    row_variance = block_count * block_means[..., 0, :].var(axis=-1, ddof=1)
    seed_variance = np.zeros_like(row_variance)
    if seed_count > 1:
        interaction = (residuals - block_means).var(axis=-1, ddof=1).mean(axis=-1)
        interaction_variance = block_count * interaction / (seed_count - 1)
        seed_mean_variance = residuals.sum(axis=-1).var(axis=-1, ddof=1) / seed_count
        seed_variance = np.maximum(seed_mean_variance - interaction_variance, 0)
    total_variance = row_variance + seed_variance
    row_fraction = (row_variance + VARIANCE_EPSILON) / (total_variance + VARIANCE_EPSILON)
    degrees_of_freedom = 1 / (
        row_fraction**2 / (block_count - 1) + (1 - row_fraction) ** 2 / max(seed_count - 1, 1)
    )
    margin = stdtrit(degrees_of_freedom, UPPER_QUANTILE) * np.sqrt(total_variance)
    return RatioEstimates(estimate, margin, row_fraction)


def compute_mean_margin(values: Sequence[float], test_train_ratio: float = 0) -> float:
    """Return the margin of Student's t interval for the mean of `values`.

    If `values` come from overlapping splits of one table, `test_train_ratio` is the number of test
    rows divided by the number of other rows (Nadeau and Bengio, 2003).
    """
    mean_variance = variance(values) * (1 / len(values) + test_train_ratio)
    return float(stdtrit(len(values) - 1, UPPER_QUANTILE) * mean_variance**0.5)


def compute_welch_p_value(sample_a: Sequence[float], sample_b: Sequence[float]) -> float:
    """Return the two-sided p-value of Welch's test for equal means."""
    # `scipy.stats.ttest_ind` is equivalent, but importing `scipy.stats` would slow down `table`.
    difference = fmean(sample_a) - fmean(sample_b)
    mean_variance_a = variance(sample_a) / len(sample_a)
    mean_variance_b = variance(sample_b) / len(sample_b)
    difference_variance = mean_variance_a + mean_variance_b
    if difference_variance == 0:
        return 1.0 if difference == 0 else 0.0
    degrees_of_freedom = difference_variance**2 / (
        mean_variance_a**2 / (len(sample_a) - 1) + mean_variance_b**2 / (len(sample_b) - 1)
    )
    return float(2 * stdtr(degrees_of_freedom, -abs(difference) / difference_variance**0.5))
