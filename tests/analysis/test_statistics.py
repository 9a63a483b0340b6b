import numpy as np
import pytest
from scipy import stats

from binexp.analysis.statistics import compute_mean_margin, compute_welch_p_value, estimate_ratios


def test_welch_p_value_matches_scipy():
    rng = np.random.default_rng(0)
    sample_a = rng.normal(0, 1, 5).tolist()
    sample_b = rng.normal(1, 3, 8).tolist()

    expected = stats.ttest_ind(sample_a, sample_b, equal_var=False).pvalue

    assert compute_welch_p_value(sample_a, sample_b) == pytest.approx(expected)


def test_welch_p_value_handles_zero_variance():
    assert compute_welch_p_value([1, 1], [1, 1]) == 1
    assert compute_welch_p_value([1, 1], [2, 2]) == 0


def test_mean_margin_matches_scipy():
    sample = np.random.default_rng(0).normal(0, 1, 5).tolist()

    expected_high = stats.ttest_1samp(sample, 0).confidence_interval().high

    assert np.mean(sample) + compute_mean_margin(sample) == pytest.approx(expected_high)


def test_ratio_margin_of_one_seed_matches_paired_bootstrap():
    rng = np.random.default_rng(0)
    block_count = 200
    denominators = rng.gamma(5, size=block_count)
    numerators = 0.2 * denominators + rng.normal(size=block_count)
    indices = rng.integers(block_count, size=(20_000, block_count))
    resampled_ratios = numerators[indices].sum(axis=1) / denominators[indices].sum(axis=1)
    low, high = np.quantile(resampled_ratios, [0.025, 0.975])

    ratio = estimate_ratios(numerators[None], denominators[None])

    assert ratio.margin == pytest.approx((high - low) / 2, rel=0.03)


@pytest.mark.parametrize("seed_count", [3, 10])
@pytest.mark.parametrize(
    ("block_std", "seed_std", "interaction_std"),
    [(1, 0, 0), (1, 0, 1), (0, 0, 1), (1, 0.1, 1), (0.1, 1, 0.1)],
)
def test_ratio_interval_has_nominal_coverage(seed_count, block_std, seed_std, interaction_std):
    rng = np.random.default_rng(0)
    trial_count = 3_000
    block_count = 100
    true_ratio = 0.3
    noise = (
        block_std * rng.normal(size=(trial_count, 1, block_count))
        + seed_std * rng.normal(size=(trial_count, seed_count, 1))
        + interaction_std * rng.normal(size=(trial_count, seed_count, block_count))
    )

    ratios = estimate_ratios(true_ratio + noise, np.ones((1, block_count)))

    coverage = (abs(ratios.estimate - true_ratio) <= ratios.margin).mean()
    assert 0.925 < coverage < 0.985
