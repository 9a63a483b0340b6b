"""Detection of a few extreme labels, weights or baseline values that would dominate a score.

A heavy tail is accepted. In a Pareto tail, j times the j-th log-spacing of the sorted values is
exponentially distributed, and its mean is Hill's estimate of the tail index. Values are isolated if
the spacing that separates them from the rest is improbable under that estimate.
"""

import re
from statistics import NormalDist

import numpy as np

from binexp.core.outcomes import NumericOutcome
from binexp.data.splits import Split
from binexp.exceptions import InputError

MAX_P_VALUE = 1e-3
# The number of rows used for Hill's estimate.
MIN_TAIL_ROW_COUNT = 5
MAX_TAIL_ROW_COUNT = 100
# Lower bounds on the estimate, which is 0 for a bounded tail. A tail of a few tiers, such as
# prices, has wide spacings by design.
MIN_TAIL_INDEX = 0.15
MIN_TIERED_TAIL_INDEX = 0.35
MAX_TIER_COUNT = 10
# The test for a normal tail.
MIN_NORMAL_TEST_ROW_COUNT = 500
NORMAL_IQR = 1.349  # in standard deviations
NORMAL_TEST_RANK_COUNT = 20
MAX_NORMAL_TAIL_RATIO = 1.1
# More distinct extreme values than this fraction of the rows are a mode of the distribution. The
# resulting limit is clipped to the range below.
MAX_OUTLIER_VALUE_FRACTION = 0.005
MIN_OUTLIER_COUNT_LIMIT = 5
MAX_OUTLIER_COUNT_LIMIT = 50
MAX_OUTLIER_ROW_FRACTION = 0.05  # including the repetitions of each extreme value
MAX_WEIGHT_RATIO = 100  # to the largest inlier weight; needed since equal weights have no tail
# Outliers with a smaller fraction of a split's sum of squares or weights cannot dominate a score.
MIN_CONTRIBUTION_FRACTION = 0.03
SENTINEL_PATTERN = re.compile(r"-9{2,}|9{4,}")  # codes for a missing value, such as -99 and 9999


def find_isolated_values(
    values: np.ndarray, max_row_fraction: float = MAX_OUTLIER_ROW_FRACTION
) -> np.ndarray:
    """Return a mask of the `values` that are isolated at either end of their distribution."""
    row_count = len(values)
    sorted_values = np.sort(values)
    first_quartile, median, third_quartile = sorted_values[np.arange(1, 4) * row_count // 4]
    robust_std = (third_quartile - first_quartile) / NORMAL_IQR
    max_row_count = max(MIN_OUTLIER_COUNT_LIMIT, int(max_row_fraction * row_count))
    max_value_count = np.clip(
        int(MAX_OUTLIER_VALUE_FRACTION * row_count),
        MIN_OUTLIER_COUNT_LIMIT,
        MAX_OUTLIER_COUNT_LIMIT,
    )
    # Each tail starts with its most extreme value.
    upper_tail = sorted_values[np.searchsorted(sorted_values, median, "right") :][::-1]
    lower_tail = sorted_values[: np.searchsorted(sorted_values, median)]
    is_isolated = np.zeros(row_count, dtype=bool)
    for tail, opposite_tail, sign in ((upper_tail, lower_tail, 1), (lower_tail, upper_tail, -1)):
        if _starts_with_sentinel(tail, median):
            is_isolated |= values == tail[0]
        deviations = np.abs(tail[: max_row_count + MAX_TAIL_ROW_COUNT] - median)
        opposite_deviations = np.abs(opposite_tail[:MAX_TAIL_ROW_COUNT] - median)
        # The end of each run of equal values is a possible number of isolated rows.
        run_ends = 1 + np.flatnonzero(np.diff(deviations, append=0))[:max_value_count]
        for rank, run_end in enumerate(run_ends[run_ends <= max_row_count], 1):
            inner_deviations = deviations[run_end : run_end + MAX_TAIL_ROW_COUNT]
            if len(inner_deviations) < MIN_TAIL_ROW_COUNT:
                # The tail is too short, like the lower tail of a zero-inflated outcome.
                inner_deviations = np.sort(np.append(inner_deviations, opposite_deviations))[::-1]
            if len(inner_deviations) < MIN_TAIL_ROW_COUNT:
                continue
            tail_index = _estimate_tail_index(inner_deviations, run_end, row_count, robust_std)
            if _is_spacing_improbable(deviations[run_end - 1], inner_deviations, rank, tail_index):
                is_isolated |= sign * values >= sign * tail[run_end - 1]
    return is_isolated


def _starts_with_sentinel(tail: np.ndarray, median: float) -> bool:
    """Return whether `tail[0]` is a sentinel, with over twice the deviation of any other value."""
    if not len(tail) or not SENTINEL_PATTERN.fullmatch(f"{tail[0]:.15g}"):
        return False
    deviations = np.abs(tail - median)
    return bool(deviations[0] > 2 * deviations[tail != tail[0]].max(initial=0))


def _estimate_tail_index(
    deviations: np.ndarray, outer_row_count: int, row_count: int, robust_std: float
) -> float:
    """Return the tail index of the descending `deviations`, which follow `outer_row_count` rows."""
    hill_estimate = np.log(deviations[:-1] / deviations[-1]).mean()
    if outer_row_count > MAX_TIER_COUNT or len(np.unique(deviations)) <= MAX_TIER_COUNT:
        return max(hill_estimate, MIN_TIERED_TAIL_INDEX)
    # Hill's estimate is too large for a normal tail, whose log-spacing at z is 1 / z².
    if row_count >= MIN_NORMAL_TEST_ROW_COUNT:
        largest = deviations[:NORMAL_TEST_RANK_COUNT]
        z_scores = [-NormalDist().inv_cdf((rank + 0.5) / row_count) for rank in range(len(largest))]
        if largest.sum() <= MAX_NORMAL_TAIL_RATIO * robust_std * sum(z_scores):
            return 1 / z_scores[0] ** 2
    return max(hill_estimate, MIN_TAIL_INDEX)


def _is_spacing_improbable(
    deviation: float, inner_deviations: np.ndarray, rank: int, tail_index: float
) -> bool:
    """Test the spacing from the `rank`-th largest distinct `deviation` to `inner_deviations[0]`."""
    resolution = np.diff(np.unique(np.append(inner_deviations, 0))).min()  # 1 for counts
    scaled_spacing = rank * max(np.log(deviation / (inner_deviations[0] + resolution)), 0)
    spacing_count = len(inner_deviations) - 1
    p_value = (1 + scaled_spacing / (spacing_count * tail_index)) ** -spacing_count
    # The factor corrects for multiple tests, as the sum of 1 / rank² is bounded.
    return bool(p_value * rank**2 < MAX_P_VALUE)


def check_label_outliers(name: str, values: np.ndarray, weights: np.ndarray, split: Split) -> None:
    """Raise `InputError` if isolated numeric labels would dominate a score.

    `values` and `weights` are in source order. `values` is NaN in unlabeled rows.
    """
    is_labeled = ~np.isnan(values) & (weights > 0)
    is_isolated = np.zeros(len(values), dtype=bool)
    is_isolated[is_labeled] = find_isolated_values(values[is_labeled])
    if is_isolated.any():
        deviations = np.nan_to_num(values - values[is_labeled & ~is_isolated].mean())
        squares = (weights * (deviations / np.abs(deviations).max()) ** 2)[split.order]
        _check_contribution("outcome", name, values, is_isolated, squares, squares, split)


def check_weight_outliers(name: str, weights: np.ndarray, strata: np.ndarray, split: Split) -> None:
    """Raise `InputError` if isolated weights would dominate a score, unless they balance a class.

    `weights` and `strata` are in source order.
    """
    is_isolated = find_isolated_values(weights, MAX_OUTLIER_VALUE_FRACTION)
    is_isolated &= weights > weights.mean()
    if weights.any():
        quantile = 1 - MAX_OUTLIER_VALUE_FRACTION
        max_inlier_weight = np.quantile(weights[weights > 0], quantile, method="lower")
        is_isolated |= weights > MAX_WEIGHT_RATIO * max_inlier_weight
    if is_isolated.any() and np.isin(strata[is_isolated], strata[~is_isolated]).any():
        terms = weights[split.order]
        _check_contribution("weight", name, weights, is_isolated, terms, terms, split)


def check_baseline_outliers(
    name: str, predictions: np.ndarray, outcome: NumericOutcome, split: Split
) -> None:
    """Raise `InputError` if isolated `predictions`, in source order, would dominate a score."""
    is_isolated = find_isolated_values(predictions)
    if is_isolated.any():
        labels = outcome.values.double().numpy()
        weights = outcome.weights.numpy()
        standardized = (predictions[split.order] - outcome.center) / outcome.scale
        errors = weights * (standardized - labels) ** 2
        squares = weights * labels**2
        _check_contribution("baseline", name, predictions, is_isolated, errors, squares, split)


def _check_contribution(
    role: str,
    name: str,
    values: np.ndarray,
    is_isolated: np.ndarray,
    terms: np.ndarray,
    reference_terms: np.ndarray,
    split: Split,
) -> None:
    """Raise `InputError` if the isolated rows' `terms` are large in any split.

    Their sum is compared with the sum of all `reference_terms`. `values` and `is_isolated` are in
    source order, and both arrays of terms are in split order.
    """
    isolated_terms = terms * is_isolated[split.order]
    for row_slice in split.slices.values():
        max_contribution = MIN_CONTRIBUTION_FRACTION * reference_terms[row_slice].sum()
        if isolated_terms[row_slice].sum() > max_contribution:
            row_index = split.order[isolated_terms.argmax()]
            inliers = values[~is_isolated]
            outlier_count = is_isolated.sum()
            count_note = f" (one of {outlier_count:,} outliers)" if outlier_count > 1 else ""
            raise InputError(
                f"{role} {name!r} is {values[row_index]:.10g} in row {row_index + 1:,}"
                f"{count_note}, while the other values range from {np.nanmin(inliers):.4g} to "
                f"{np.nanmax(inliers):.4g}, so that row would dominate the scores; "
                f"correct it, or pass --allow-outliers {name}"
            )
