"""Coverage of the confidence intervals and error rate of the verdict `confirmed`.

Each trial trains on a new simulated log. A run's true BSS is computed by applying its bundle to an
independent sample, whose true probabilities the simulator provides.
"""

import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

import binexp
from benchmarks.pages import Table
from binexp.data.synthetic import simulate_clicks
from binexp.options import DataOptions

TARGET = "click"
TRIAL_COUNT = 40
LOG_ROW_COUNT = 120_000
EVALUATION_ROW_COUNT = 150_000
EVALUATION_SEED = 10**6
BIT_COUNTS = {"lsh": 32, "offset": 128, "distil": 16}
KEEP = 0.97
KEEP_INCREMENT = 1e-4


@dataclass(frozen=True)
class TrialResult:
    """The intervals and verdicts of one code in one trial, checked against its true skill."""

    true_kept: float
    is_difference_covered: bool
    is_kept_covered: bool | None  # None if `best` gives no interval.
    is_falsely_confirmed: bool
    is_confirmed: bool


def compute_true_bss(predictions: np.ndarray, true_probabilities: np.ndarray) -> float:
    """Return the BSS of `predictions`, in expectation over labels from `true_probabilities`."""
    label_variances = true_probabilities * (1 - true_probabilities)
    brier_score = ((predictions - true_probabilities) ** 2 + label_variances).mean()
    base_rate = true_probabilities.mean()
    return 1 - brier_score / (base_rate * (1 - base_rate))


def run_trial(simulation_seed: int) -> dict[str, TrialResult]:
    """Return the result of each method in `BIT_COUNTS` on the log of `simulation_seed`."""
    torch.set_num_threads(1)
    evaluation_table, true_probabilities = simulate_clicks(
        EVALUATION_ROW_COUNT, DataOptions.simulated_users, seed=EVALUATION_SEED
    )
    evaluation_frame = evaluation_table.to_pandas()
    results = {}
    with tempfile.TemporaryDirectory() as scratch_directory:
        ledger_path = Path(scratch_directory) / "ledger.sqlite"

        def train_and_score(method: str, bit_count: int | None) -> tuple[str, float]:
            """Return the id and the true BSS of a new run."""
            runs = binexp.run(
                method=method,
                hashes=bit_count,
                target=TARGET,
                simulated_rows=LOG_ROW_COUNT,
                simulation_seed=simulation_seed,
                ledger=ledger_path,
            )
            run_id = runs.id.iloc[-1]
            bundle_directory = Path(scratch_directory) / run_id
            binexp.export(run_id, bundle_directory, ledger=ledger_path)
            predictions = binexp.load_bundle(bundle_directory).predict(evaluation_frame)[TARGET]
            return run_id, compute_true_bss(predictions.to_numpy(), true_probabilities[TARGET])

        baseline_id, baseline_bss = train_and_score("dense", None)
        for method, bit_count in BIT_COUNTS.items():
            run_id, code_bss = train_and_score(method, bit_count)
            true_difference = code_bss - baseline_bss
            true_kept = code_bss / baseline_bss
            # The lowest threshold that the code misses is the most likely to be falsely confirmed.
            missed_keep = min(max(true_kept, 0) + KEEP_INCREMENT, 1)

            where = f"method = {method}"
            comparison = binexp.compare(run_id, baseline_id, ledger=ledger_path).iloc[0]
            verdict = binexp.best(KEEP, ledger=ledger_path, where=where).iloc[0]
            missed_verdict = binexp.best(missed_keep, ledger=ledger_path, where=where).iloc[0]
            is_kept_covered = None
            if verdict.get("low") is not None:
                is_kept_covered = verdict.low <= true_kept <= verdict.high
            results[method] = TrialResult(
                true_kept=true_kept,
                is_difference_covered=comparison.low <= true_difference <= comparison.high,
                is_kept_covered=is_kept_covered,
                is_falsely_confirmed=missed_verdict.answer == "confirmed" and true_kept < 1,
                is_confirmed=verdict.answer == "confirmed",
            )
    return results


def measure_coverage(_: Path) -> Iterator[Table]:
    with ProcessPoolExecutor(torch.get_num_threads(), get_context("spawn")) as pool:
        trials = list(pool.map(run_trial, range(TRIAL_COUNT)))
    rows = []
    for method, bit_count in BIT_COUNTS.items():
        results = [trial[method] for trial in trials]
        with_interval = [result for result in results if result.is_kept_covered is not None]
        fractions = [
            fmean(result.true_kept for result in results),
            fmean(result.is_difference_covered for result in results),
            fmean(result.is_kept_covered for result in with_interval),
            fmean(result.is_falsely_confirmed for result in results),
            fmean(result.is_confirmed for result in results),
        ]
        fraction_texts = [f"{fraction:.1%}" for fraction in fractions]
        rows.append([f"`{method}`, {bit_count} bits", *fraction_texts])
    header = [
        f"{TRIAL_COUNT} trials",
        "true `kept`",
        "difference covered",
        "`kept` covered",
        "falsely confirmed",
        f"confirmed at {KEEP}",
    ]
    yield Table("intervals", header, rows)
