"""95% confidence intervals of scores, from the ledger's sums over blocks of held-out rows."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean
from typing import NamedTuple

import numpy as np

from binexp.analysis.data_warnings import MIN_SAMPLE_SIZE, is_sample_too_small
from binexp.analysis.grouping import count_splits
from binexp.analysis.results import RunResults
from binexp.analysis.statistics import compute_mean_margin, estimate_ratios
from binexp.options import EVALUATION_SPLITS
from binexp.records import FlatRecord

# The values of the output field `noise`, which names the variation that an interval includes.
TEST_NOISE = "test noise only"
TEST_AND_SEED_NOISE = "test and seed noise"
SEED_NOISE = "seed noise only"
SPLIT_NOISE = "noise over splits"
INSUFFICIENT_DATA = "too little data"

# The number of intervals that are vectorized together. Their arrays fit in the CPU cache.
INTERVAL_BATCH_SIZE = 128

Runs = Sequence[FlatRecord]
RunPair = tuple[Runs, Runs]  # replicates, and either no references or one for each replicate


@dataclass(frozen=True)
class Interval:
    """A symmetric confidence interval. `margin` is None if there is too little data."""

    estimate: float
    margin: float | None
    noise: str

    @property
    def low(self) -> float | None:
        return None if self.margin is None else self.estimate - self.margin

    @property
    def high(self) -> float | None:
        return None if self.margin is None else self.estimate + self.margin


class OutcomeBlocks(NamedTuple):
    """The blocks of one outcome in one split."""

    block_slice: slice  # into a run's array of block errors
    null_errors: np.ndarray  # (block_count,) squared errors of predicting the split's mean


class BlockErrors:
    """The squared errors of `runs` in each block of the held-out `split`.

    If `ignore_seed_noise` is true, intervals on one dataset include only the noise of its rows.
    """

    def __init__(
        self,
        results: RunResults,
        runs: Iterable[FlatRecord],
        split: str = "test",
        *,
        ignore_seed_noise: bool = False,
    ) -> None:
        self.results = results
        self.split = split
        self.ignore_seed_noise = ignore_seed_noise
        self._buffers_by_run_id = results.ledger.read_block_errors({run["id"] for run in runs})
        self._get_blocks = cache(self._read_blocks)

    def get_null_errors(self, run: FlatRecord, outcome: str) -> np.ndarray:
        """Return the squared error of the best constant prediction in each block."""
        return self._get_blocks(run["dataset"])[outcome].null_errors

    def compute_error_reductions(self, runs: Runs, outcome: str) -> np.ndarray:
        """Return the null errors minus the errors of `runs`, of shape (run_count, block_count).

        A run's BSS is the sum of its reductions divided by the sum of the null errors.
        """
        reductions = []
        for run in runs:
            block_slice, null_errors = self._get_blocks(run["dataset"])[outcome]
            errors = np.frombuffer(self._buffers_by_run_id[run["id"]], "<f4")
            reductions.append(null_errors - errors[block_slice])
        return np.array(reductions)

    def has_insufficient_data(self, run: FlatRecord, outcome: str) -> bool:
        """Return whether the dataset of `run` has too few blocks or rows for an interval."""
        block_count = int(np.count_nonzero(self.get_null_errors(run, outcome)))
        if block_count < MIN_SAMPLE_SIZE:
            return True
        return is_sample_too_small(self.results.get_dataset_info(run), outcome, self.split)

    def estimate_differences(
        self, pairs: Sequence[RunPair], outcome: str, reference_scale: float = 1
    ) -> list[Interval]:
        """Return the interval of `BSS(runs) - reference_scale * BSS(references)` for each pair.

        If a pair has no references, the interval is that of `BSS(runs)`.
        """
        bss_field = f"{self.split}_bss.{outcome}"
        intervals = {}
        indices_by_shape = defaultdict(list)
        for index, (runs, references) in enumerate(pairs):
            if count_splits(runs) == 1:
                indices_by_shape[runs[0]["dataset"], len(runs), len(references)].append(index)
                continue
            differences = np.array([run[bss_field] for run in runs])
            if references:
                differences -= [reference_scale * run[bss_field] for run in references]
            intervals[index] = estimate_replicate_mean(runs, differences.tolist(), self.results)
        for indices in indices_by_shape.values():
            for start in range(0, len(indices), INTERVAL_BATCH_SIZE):
                batch_indices = indices[start : start + INTERVAL_BATCH_SIZE]
                batch = [pairs[index] for index in batch_indices]
                batch_intervals = self._estimate_batch(batch, outcome, reference_scale)
                intervals.update(zip(batch_indices, batch_intervals, strict=True))
        return [intervals[index] for index in range(len(pairs))]

    def _estimate_batch(
        self, pairs: list[RunPair], outcome: str, reference_scale: float
    ) -> list[Interval]:
        """Vectorize `estimate_differences` over `pairs` of the same dataset and lengths."""
        bss_field = f"{self.split}_bss.{outcome}"
        estimates = []
        for runs, references in pairs:
            estimate = fmean([run[bss_field] for run in runs])
            if references:
                estimate -= reference_scale * fmean([run[bss_field] for run in references])
            estimates.append(estimate)
        first_runs, _ = pairs[0]
        if self.has_insufficient_data(first_runs[0], outcome):
            return [Interval(estimate, None, INSUFFICIENT_DATA) for estimate in estimates]

        all_runs = [run for runs, _ in pairs for run in runs]
        all_references = [run for _, references in pairs for run in references]
        reductions = self.compute_error_reductions(all_runs, outcome)
        if all_references:
            reductions -= reference_scale * self.compute_error_reductions(all_references, outcome)
        reductions = reductions.reshape(len(pairs), len(first_runs), -1)
        if self.ignore_seed_noise:
            reductions = reductions.mean(axis=1, keepdims=True)
        null_errors = self.get_null_errors(first_runs[0], outcome)
        margins = estimate_ratios(reductions, null_errors[None]).margin.tolist()
        noise = get_noise_label(first_runs)
        return [
            Interval(estimate, margin, noise)
            for estimate, margin in zip(estimates, margins, strict=True)
        ]

    def _read_blocks(self, dataset_id: str) -> dict[str, OutcomeBlocks]:
        """Return the blocks of `split` by outcome. Errors are stored by outcome, then by split."""
        blocks = {}
        offset = 0
        for outcome, totals_by_split in self.results.ledger.read_block_totals(dataset_id).items():
            slices = {}
            for split in EVALUATION_SPLITS:
                block_count = len(totals_by_split[split]["rows"])
                slices[split] = slice(offset, offset + block_count)
                offset += block_count
            totals = totals_by_split[self.split]
            weights = np.array(totals["weight"])
            sums = np.array(totals["sum"])
            squares = np.array(totals["squares"])
            mean = sums.sum(axis=0) / weights.sum()
            null_errors = squares - 2 * sums @ mean + weights * (mean @ mean)
            blocks[outcome] = OutcomeBlocks(slices[self.split], null_errors)
        return blocks


def get_noise_label(runs: Runs) -> str:
    """Return the `noise` value of an interval over the test rows that `runs` share."""
    return TEST_AND_SEED_NOISE if len(runs) > 1 else TEST_NOISE


def estimate_replicate_mean(runs: Runs, values: Sequence[float], results: RunResults) -> Interval:
    """Return the interval of the mean of `values`, which has one item for each of `runs`.

    The margin comes from the variance over splits or, if there is only one split, over seeds.
    """
    values_by_dataset = defaultdict(list)
    for run, value in zip(runs, values, strict=True):
        values_by_dataset[run["dataset"]].append(value)
    if len(values_by_dataset) == 1:
        return Interval(fmean(values), compute_mean_margin(values), SEED_NOISE)
    row_counts = results.get_dataset_info(runs[0])["rows"]
    test_train_ratio = row_counts["test"] / (sum(row_counts.values()) - row_counts["test"])
    split_means = [fmean(split_values) for split_values in values_by_dataset.values()]
    return Interval(fmean(values), compute_mean_margin(split_means, test_train_ratio), SPLIT_NOISE)
