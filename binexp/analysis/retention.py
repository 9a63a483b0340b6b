"""Confidence intervals of `kept` on the test split, used to confirm the selected code."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist, fmean
from typing import NamedTuple

import numpy as np

from binexp.analysis.decision import Candidate
from binexp.analysis.grouping import ReplicateGroup, count_splits
from binexp.analysis.intervals import (
    INSUFFICIENT_DATA,
    SPLIT_NOISE,
    BlockErrors,
    estimate_replicate_mean,
    get_noise_label,
)
from binexp.analysis.results import RunResults
from binexp.analysis.statistics import UPPER_QUANTILE, estimate_ratios
from binexp.options import CONTROL, RANKING_RECALL

# An interval that extends further than this from its estimate is unbounded on that side.
MAX_BOUND_DISTANCE = 100.0
BISECTION_STEP_COUNT = 40


@dataclass(frozen=True, kw_only=True)
class RetentionInterval:
    """The interval of `kept`. A bound is None if it is infinite or cannot be estimated."""

    estimate: float | None
    noise: str  # the variation that the interval includes, or the reason why there is none
    low: float | None = None
    high: float | None = None
    # The factor by which the test split must grow for the interval to exclude `keep`. It is
    # infinite if seed noise alone prevents that, and None if there is no interval.
    required_row_factor: float | None = None


class Difference(NamedTuple):
    """A code's score minus a required score."""

    estimate: float
    margin: float
    row_variance_fraction: float  # the fraction of the variance that shrinks with more test rows


def estimate_skill_retention(
    candidate: Candidate, outcome: str, keep: float, block_errors: BlockErrors
) -> RetentionInterval:
    """Return Fieller's interval of the test BSS of `candidate` divided by that of its references.

    It contains each k for which the interval of `BSS - k * reference BSS` contains 0. Unlike a
    symmetric margin around the ratio, it keeps its coverage if the reference BSS is noisy.
    """
    runs = candidate.group.runs
    estimate = candidate.compute_kept(outcome, "test")
    if estimate is None:
        reference_name = (
            "control's" if candidate.references[0]["method"] == CONTROL else "baseline's"
        )
        reason = f"the {reference_name} BSS is not significantly above 0"
        return RetentionInterval(estimate=None, noise=reason)
    if block_errors.has_insufficient_data(runs[0], outcome):
        return RetentionInterval(estimate=estimate, noise=INSUFFICIENT_DATA)
    if count_splits(runs) > 1:
        noise = SPLIT_NOISE
        estimate_difference = _make_split_estimator(candidate, outcome, block_errors.results)
    else:
        noise = get_noise_label(runs)
        estimate_difference = _make_block_estimator(candidate, outcome, block_errors)

    def is_in_interval(k: float) -> bool:
        difference = estimate_difference(k)
        return abs(difference.estimate) <= difference.margin

    return RetentionInterval(
        estimate=estimate,
        noise=noise,
        low=_find_bound(is_in_interval, estimate, estimate - MAX_BOUND_DISTANCE),
        high=_find_bound(is_in_interval, estimate, estimate + MAX_BOUND_DISTANCE),
        required_row_factor=_compute_required_row_factor(estimate_difference(keep)),
    )


def estimate_recall_retention(
    group: ReplicateGroup, keep: float, results: RunResults
) -> RetentionInterval:
    """Return the interval of the recall of `group`. That is `kept`, as exact search scores 1."""
    runs = group.runs
    estimate = group.mean_run[RANKING_RECALL]
    error_field = f"{RANKING_RECALL}_se"
    if group.mean_run.get(error_field) is None:
        return RetentionInterval(estimate=estimate, noise=INSUFFICIENT_DATA)
    query_margin = NormalDist().inv_cdf(UPPER_QUANTILE) * fmean(run[error_field] for run in runs)
    seed_margin = 0.0
    if len(runs) > 1:
        recalls = [run[RANKING_RECALL] for run in runs]
        seed_margin = estimate_replicate_mean(runs, recalls, results).margin or 0
    margin = math.hypot(query_margin, seed_margin)
    row_variance_fraction = (query_margin / margin) ** 2 if margin else 1
    difference = Difference(estimate - keep, margin, row_variance_fraction)
    return RetentionInterval(
        estimate=estimate,
        noise=get_noise_label(runs),
        low=estimate - margin,
        high=min(estimate + margin, 1),
        required_row_factor=_compute_required_row_factor(difference),
    )


def _make_split_estimator(
    candidate: Candidate, outcome: str, results: RunResults
) -> Callable[[float], Difference]:
    """Return a function from k to `BSS - k * reference BSS`, with its noise over splits."""
    runs = candidate.group.runs
    code_bss = np.array([run[f"test_bss.{outcome}"] for run in runs])
    reference_bss = np.array([run[f"test_bss.{outcome}"] for run in candidate.references])

    def estimate_difference(k: float) -> Difference:
        interval = estimate_replicate_mean(runs, (code_bss - k * reference_bss).tolist(), results)
        return Difference(interval.estimate, interval.margin or 0, row_variance_fraction=1)

    return estimate_difference


def _make_block_estimator(
    candidate: Candidate, outcome: str, block_errors: BlockErrors
) -> Callable[[float], Difference]:
    """Return a function from k to `BSS - k * reference BSS`, with its test and seed noise."""
    code_reductions = block_errors.compute_error_reductions(candidate.group.runs, outcome)
    reference_reductions = block_errors.compute_error_reductions(candidate.references, outcome)
    null_errors = block_errors.get_null_errors(candidate.group.runs[0], outcome)

    def estimate_difference(k: float) -> Difference:
        ratio = estimate_ratios(code_reductions - k * reference_reductions, null_errors[None])
        return Difference(
            estimate=float(ratio.estimate),
            margin=float(ratio.margin),
            row_variance_fraction=float(ratio.row_variance_fraction),
        )

    return estimate_difference


def _find_bound(
    is_in_interval: Callable[[float], bool], inside: float, outside: float
) -> float | None:
    """Return the bound between `inside` and `outside`, or None if both are in the interval."""
    # `scipy.optimize.bisect` would do, but importing `scipy.optimize` would slow down `best`.
    if is_in_interval(outside):
        return None
    for _ in range(BISECTION_STEP_COUNT):
        midpoint = (inside + outside) / 2
        if is_in_interval(midpoint):
            inside = midpoint
        else:
            outside = midpoint
    return inside


def _compute_required_row_factor(difference: Difference) -> float:
    """Return the multiple of the test rows at which the margin would equal `abs(estimate)`."""
    estimate, margin, row_variance_fraction = difference
    allowed_squared_row_margin = estimate**2 - (1 - row_variance_fraction) * margin**2
    if allowed_squared_row_margin > 0:
        return row_variance_fraction * margin**2 / allowed_squared_row_margin
    return math.inf
