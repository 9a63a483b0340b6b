"""Conversion of a scoring task's result to ledger entries."""

import platform
import secrets
import subprocess
import time
from functools import cache
from pathlib import Path
from typing import cast

import numba
import numpy as np
import torch

import binexp
from binexp.heads.base import OutcomeResult, OutcomeResults
from binexp.ledger.database import LedgerEntry
from binexp.ledger.schema import DONE, FAILED, RunRecord
from binexp.options import TIMED_STAGES
from binexp.records import MetricValues, OutcomeCurves, OutcomeScores, RunDetails, RunSummary
from binexp.sweep.runs import Run
from binexp.sweep.task_graph import Step
from binexp.sweep.tasks import TaskResult


def make_entries(
    step: Step, result: TaskResult[list[OutcomeResults | str]], baseline_id: str | None
) -> list[LedgerEntry]:
    """Return a ledger entry for each of `step.runs`, from the `result` of their scoring task."""
    compute_config = step.task.compute_config
    assert compute_config is not None
    details: RunDetails = {
        "seconds": result.seconds,
        "threads": compute_config.thread_count,
        "device": compute_config.device,
        "versions": _get_versions(),
        "processors": result.processors,
    }
    if result.error:
        return [_make_entry(run, result.error, {}, details, baseline_id) for run in step.runs]

    metrics = {
        f"{stage}_seconds": result.seconds[stage]
        for stage in TIMED_STAGES
        if stage in result.seconds
    }
    metrics["seconds"] = round(sum(metrics.values()), 3)
    for metric_set in result.metric_sets:
        metrics |= metric_set.values
        details = cast(RunDetails, {**details, **metric_set.curves})
    return [
        _make_entry(run, outcome_results, metrics, details, baseline_id)
        for run, outcome_results in zip(step.runs, result.get_value(), strict=True)
    ]


def _make_entry(
    run: Run,
    outcome_results: OutcomeResults | str,
    metrics: MetricValues,
    details: RunDetails,
    baseline_id: str | None,
) -> LedgerEntry:
    """Return the entry of `run`. If the run failed, `outcome_results` is its error message."""
    summary: RunSummary = {"method_options": list(run.changed_option_names)}
    if isinstance(outcome_results, str):
        status = FAILED
        error = outcome_results
        block_errors = b""
    else:
        status = DONE
        error = None
        block_errors = _serialize_block_errors(outcome_results)
        summary["outcomes"] = {
            name: _make_outcome_scores(result) for name, result in outcome_results.items()
        }
        summary["level_of_bin"] = 1.0 if run.baseline else None  # `metrics` has it for soft codes
        summary = cast(RunSummary, {**summary, **metrics})
        curves: dict[str, OutcomeCurves] = {
            name: {"curve": result.curve, "reliability": result.scores.reliability}
            for name, result in outcome_results.items()
        }
        details = {**details, "outcomes": curves}
    record = RunRecord(
        id=secrets.token_hex(8),
        key=run.key,
        dataset=run.dataset.id,
        baseline=baseline_id,
        status=status,
        error=error,
        finished=time.time(),
        code=run.code_version,
        modules=" ".join(run.modules),
        options=run.options,
        summary=summary,
    )
    return LedgerEntry(record, details, block_errors)


def _serialize_block_errors(outcome_results: OutcomeResults) -> bytes:
    """Concatenate the block errors as little-endian float32, by outcome and then by split."""
    return b"".join(
        split_errors.astype("<f4").tobytes()
        for result in outcome_results.values()
        for split_errors in result.scores.block_errors.values()
    )


def _make_outcome_scores(result: OutcomeResult) -> OutcomeScores:
    metrics = result.scores.metrics
    return {
        "train": metrics["train"],
        "val": metrics["val"],
        "test": metrics["test"],
        "best_epoch": result.best_epoch,
        "live_bits": result.live_bits,
    }


@cache
def _get_versions() -> dict[str, str | None]:
    versions = {module.__name__: module.__version__ for module in (binexp, torch, numba, np)}
    return versions | {"python": platform.python_version(), "commit": _get_git_commit()}


def _get_git_commit() -> str | None:
    """Return binexp's commit, or None if it does not run from a git clone."""
    repository = Path(binexp.__file__).parent.parent
    if not (repository / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    try:
        process = subprocess.run(
            command, cwd=repository, capture_output=True, text=True, check=True
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    return process.stdout.strip()
