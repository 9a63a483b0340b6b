"""The implementation of `run`, `sweep` and `rerun`: plan summaries, progress and results.

This module imports torch, so `train` imports it only after the flags are parsed.
"""

import sys
from collections import Counter, defaultdict
from contextlib import closing
from pathlib import Path

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from binexp.analysis.grouping import USER_MODEL, RunSelection
from binexp.analysis.results import RunResults
from binexp.cli.console import (
    get_terminal_width,
    print_lines,
    print_message,
    print_tables,
    print_warnings,
)
from binexp.ledger.database import Ledger
from binexp.ledger.schema import SCORE_TOLERANCE
from binexp.options import BASELINE
from binexp.records import FlatRecord
from binexp.report.comparison import make_comparison_tables
from binexp.report.renderers import render_text
from binexp.report.run_details import make_data_summary, make_drift_table
from binexp.report.table import Table, TableColumn
from binexp.sweep.experiment import Experiment
from binexp.sweep.grid import ParameterGrid
from binexp.sweep.planner import Plan
from binexp.sweep.reproduce import plan_rerun
from binexp.sweep.resources import ExecutionOptions
from binexp.sweep.runner import Execution, Sweep
from binexp.sweep.runs import Run
from binexp.sweep.tasks import Task
from binexp.utils.formatting import escape_control_characters, format_count

MAX_LISTED_BIT_COUNTS = 8
METHOD_COLUMNS = [
    TableColumn("method", "method"),
    TableColumn("hashes", "hashes", is_wrappable=True),
    TableColumn("runs", "runs", ","),
    TableColumn("new", "to train", ","),
]
STAGE_COLUMNS = [
    TableColumn("stage", "stage"),
    TableColumn("new", "to compute", ","),
    TableColumn("cached", "from the cache", ","),
]


def run_sweep(
    experiment: Experiment,
    overrides: ParameterGrid,
    ledger_path: Path,
    execution_options: ExecutionOptions,
    *,
    dry_run: bool,
    force: bool,
) -> None:
    """Plan and execute a sweep, and print its results. Exit with 1 if a run or expectation fails.

    With `dry_run`, print the plan and write no files.
    """
    if not dry_run:
        Ledger(ledger_path).check_writable()
    sweep = Sweep(experiment, overrides, ledger_path, execution_options, force=force)
    plan = sweep.plan
    _print_dataset_summaries(plan)
    print_lines([f"Skipped: {reason}." for reason in plan.skip_reasons], sys.stderr)
    if dry_run:
        print_tables(summarize_plan(plan))
        return

    plan_summary = _format_run_counts(plan)
    if sweep.execution.job_count > 1:
        plan_summary += f" {sweep.execution.job_count} jobs."
    print_message(plan_summary)
    run_with_progress(sweep.execution)

    sweep_result = sweep.collect_result()
    results = sweep_result.results
    dataset_results = RunSelection(keys=[run.key for run in plan.runs]).select_datasets(results)
    print(file=sys.stderr)
    print_tables(make_comparison_tables(results, dataset_results))
    if experiment.expectations and not sweep.expectations:
        print_message("The `expect:` bounds were not checked, because flags override the data.")
    for message in sweep_result.failure_messages:
        print_message(f"binexp: {message}")
    if sweep_result.failure_messages:
        raise typer.Exit(1)


def rerun_and_compare(
    record: FlatRecord, results: RunResults, path_overrides: dict[str, str]
) -> None:
    """Repeat the run of `record` and print both scores. Exit with 1 if it fails or they differ."""
    execution = plan_rerun(record, results, path_overrides)
    run_with_progress(execution)
    original = results.records_by_id[record["id"]]
    repeat_id = execution.run_ids[execution.plan.runs[-1].key]
    repeat = RunResults.read_for_run(results.ledger, repeat_id).records_by_id[repeat_id]
    if not repeat.is_done:
        print_message(f"binexp: the repeated run {repeat.id} failed: {repeat.error}")
        raise typer.Exit(1)
    details = results.ledger.read_details([original.id, repeat.id])
    print_tables([make_drift_table(original, repeat, details)])
    if original.compute_drift(repeat) > SCORE_TOLERANCE:
        raise typer.Exit(1)


def run_with_progress(execution: Execution) -> None:
    """Iterate over `execution`, with a progress bar on a terminal and a line per step elsewhere."""
    is_terminal = sys.stderr.isatty()
    step_count = len(execution.plan.uncached_steps)
    progress = Progress(
        BarColumn(bar_width=16),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}  {task.fields[status]}", markup=False),
        console=Console(stderr=True, emoji=False),
        transient=True,
        disable=not is_terminal,
    )
    bar_id = progress.add_task("", total=step_count, status="")

    def show_status(text: str) -> None:
        progress.update(bar_id, status=escape_control_characters(text))

    finished_count = 0
    printed_errors = set()  # the dependents of a failed task repeat its error
    with print_warnings(show_status), progress, closing(iter(execution)) as events:
        for event in events:
            task = event.step.task
            task_name = _format_task_name(task)
            result = event.result
            if result is not None:
                finished_count += 1
            progress.update(bar_id, description=task_name, completed=finished_count, status="")
            if result is None:
                continue
            line = f"[{finished_count}/{step_count}] {task_name}"
            if result.error and result.error not in printed_errors:
                printed_errors.add(result.error)
                print_message(f"{line} failed: {result.error}")
            elif not result.error and not is_terminal:
                print_message(f"{line} ({result.seconds.get(task.stage, 0):.1f} s)")


def summarize_plan(plan: Plan) -> list[Table]:
    """Return the tables of `--dry-run`: run counts by method, and task counts by stage."""
    runs_by_method: dict[str, list[Run]] = defaultdict(list)
    for run in plan.runs:
        method_name = run.non_data_options["method"]
        is_user_model = method_name == BASELINE and "baseline" in run.dataset.options
        runs_by_method[USER_MODEL if is_user_model else method_name].append(run)
    method_records = [
        {
            "method": method_name,
            "hashes": _format_bit_counts(runs),
            "runs": len(runs),
            "new": sum(run.key not in plan.finished_ids for run in runs),
        }
        for method_name, runs in runs_by_method.items()
    ]
    stage_counts: dict[str, Counter[str]] = defaultdict(Counter)
    for step in plan.steps:
        stage_counts[step.task.stage]["cached" if step.is_cached else "new"] += 1
    stage_records = [{"stage": stage, **counts} for stage, counts in stage_counts.items()]
    return [
        Table(METHOD_COLUMNS, method_records, _format_run_counts(plan)),
        Table(STAGE_COLUMNS, stage_records),
    ]


def _print_dataset_summaries(plan: Plan) -> None:
    """Print one summary for all the datasets of `plan` that differ only in `split_seed`."""
    infos_by_source = {dataset.info["source"]: dataset.info for dataset in plan.datasets}
    for info in infos_by_source.values():
        summary = render_text([make_data_summary(info)], get_terminal_width(sys.stderr))
        print(summary + "\n", file=sys.stderr)


def _format_run_counts(plan: Plan) -> str:
    run_count = len(plan.runs)
    finished_count = len(plan.finished_ids)
    new_count = run_count - finished_count
    return f"{format_count(run_count, 'run')}: {new_count:,} to train, {finished_count:,} finished."


def _format_bit_counts(runs: list[Run]) -> str:
    bit_counts = sorted({run.non_data_options["hashes"] for run in runs if run.baseline})
    if len(bit_counts) > MAX_LISTED_BIT_COUNTS:
        return f"{len(bit_counts):,} values from {bit_counts[0]} to {bit_counts[-1]}"
    return ", ".join(map(str, bit_counts))


def _format_task_name(task: Task) -> str:
    return escape_control_characters(f"{task.stage}: {task.label}" if task.label else task.stage)
