"""A sweep from planning to results, as both the command line and the Python API run it."""

import time
from collections import defaultdict
from collections.abc import Generator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from binexp.analysis.grouping import format_run_label, list_nondefault_options
from binexp.analysis.results import (
    CODE_FIELDS,
    EMPTY_RUN,
    ENCODER_FIELDS,
    OUTCOME_FIELDS,
    RunResults,
)
from binexp.ledger.database import Ledger
from binexp.ledger.schema import DONE
from binexp.records import FlatRecord
from binexp.sweep.artifact_store import ArtifactStore, Cache
from binexp.sweep.cache import get_cache_limit_bytes
from binexp.sweep.datasets import DatasetLoader
from binexp.sweep.entries import make_entries
from binexp.sweep.executors import (
    connect_to_cluster,
    run_in_processes,
    run_on_cluster,
    run_serially,
)
from binexp.sweep.experiment import Expectation, Experiment
from binexp.sweep.grid import ParameterGrid, get_all_option_specs
from binexp.sweep.planner import Plan, choose_job_count, make_plan
from binexp.sweep.resources import ExecutionOptions
from binexp.sweep.task_graph import Step, StepEvent, TaskGraph
from binexp.sweep.tasks import TaskResult
from binexp.utils.formatting import format_count

EVICTION_INTERVAL_SECONDS = 10


class Execution:
    """An iterable that executes a plan and yields its `StepEvent`s.

    Each task is computed once. Each run is recorded as soon as it and its baseline have finished,
    and only this process writes the ledger.

    Attributes
    ----------
    job_count
        The number of local processes that compute steps.
    run_ids
        The ledger id of each run, by run key. It is complete when the iteration ends.
    """

    def __init__(self, plan: Plan, experiment_name: str) -> None:
        self.plan = plan
        self.experiment_name = experiment_name
        self.job_count = choose_job_count(plan)
        scored_keys = {run.key for step in plan.steps for run in step.runs}
        self.run_ids = {
            key: run_id for key, run_id in plan.finished_ids.items() if key not in scored_keys
        }
        self._cache_limit_bytes = get_cache_limit_bytes()
        self._graph = TaskGraph(plan.uncached_steps)
        # The steps that finished before their baseline, by the baseline's run key.
        self._deferred_steps: dict[str, list[tuple[Step, TaskResult]]] = defaultdict(list)

    def __iter__(self) -> Generator[StepEvent, None, None]:
        with ExitStack() as stack:
            # An unusable cluster is rejected here, before the first write to the ledger.
            events = stack.enter_context(closing(self._start_executor(stack)))
            self._save_plan()
            last_evicted_at = time.monotonic()
            for event in events:
                if event.result and event.step.runs:
                    self._record_runs(event.step, event.result)
                if time.monotonic() > last_evicted_at + EVICTION_INTERVAL_SECONDS:
                    self._evict_cache_entries()
                    last_evicted_at = time.monotonic()
                yield event
        self._evict_cache_entries()

    def _start_executor(self, stack: ExitStack) -> Generator[StepEvent, None, None]:
        graph = self._graph
        store = self.plan.store
        options = self.plan.execution_options
        if options.scheduler and graph.steps:
            client = stack.enter_context(connect_to_cluster(options.scheduler))
            return run_on_cluster(graph, store, client)
        if self.job_count == 1:
            return run_serially(graph, store)
        if options.jobs:  # an explicit --jobs may oversubscribe the cores
            max_thread_count = self.job_count * max(step.thread_count for step in graph.steps)
        else:
            max_thread_count = options.core_count
        return run_in_processes(graph, store, self.job_count, max_thread_count)

    def _save_plan(self) -> None:
        """Write the run keys and datasets to the ledger, and dataset summaries to the cache."""
        plan = self.plan
        datasets = {dataset.id: (dataset.info, dataset.block_totals) for dataset in plan.datasets}
        plan.ledger.record_requests(self.experiment_name, [run.key for run in plan.runs], datasets)
        for dataset in plan.datasets:
            for summary_task in dataset.summary_tasks:
                plan.store.get_or_compute(summary_task)

    def _record_runs(self, step: Step, result: TaskResult) -> None:
        """Add `step.runs` to the ledger, or defer them until their baseline has an id."""
        baseline = step.runs[0].baseline
        if baseline and baseline.key not in self.run_ids:
            self._deferred_steps[baseline.key].append((step, result))
            return
        baseline_id = self.run_ids[baseline.key] if baseline else None
        entries = make_entries(step, result, baseline_id)
        run_ids = self.plan.ledger.add_entries(entries, allow_duplicates=self.plan.force)
        self.run_ids |= {run.key: run_id for run, run_id in zip(step.runs, run_ids, strict=True)}
        for deferred_step, deferred_result in self._deferred_steps.pop(step.runs[0].key, []):
            self._record_runs(deferred_step, deferred_result)

    def _evict_cache_entries(self) -> None:
        if cache := self.plan.store.cache:
            cache.evict_entries(self._cache_limit_bytes, self._graph.get_required_keys())


@dataclass(frozen=True)
class SweepResult:
    """The records of a finished sweep, and its failures."""

    results: RunResults
    records: list[FlatRecord]  # one for each run of the plan, in order
    failure_messages: list[str]  # messages about failed runs and failed expectations


class Sweep:
    """A planned sweep. Iterate over `execution` to run it, and then collect its `SweepResult`.

    Parameters
    ----------
    experiment
        The grids and expectations.
    overrides
        Options that take precedence over those of `experiment`.
    ledger_path
        The ledger file. The cache is in the same directory.
    execution_options
        The requested processes, threads and device.
    force
        Whether to repeat finished runs.
    names
        The name to record for each temporary data file, by path.

    Raises
    ------
    InputError
        If an option or the data is invalid. The constructor writes no files.
    """

    def __init__(
        self,
        experiment: Experiment,
        overrides: ParameterGrid,
        ledger_path: Path,
        execution_options: ExecutionOptions,
        *,
        force: bool = False,
        source_names: Mapping[str, str] | None = None,
    ) -> None:
        store = ArtifactStore(Cache.from_ledger_path(ledger_path))
        loader = DatasetLoader(store, ledger_path.parent, source_names or {})
        configs = experiment.expand_configs(overrides)
        self.plan = make_plan(configs, Ledger(ledger_path), loader, execution_options, force=force)
        self.expectations = experiment.get_applicable_expectations(overrides)
        _check_expectation_fields(self.expectations, self.plan)
        self.execution = Execution(self.plan, experiment.name)
        self._has_overrides = bool(overrides)

    def collect_result(self) -> SweepResult:
        """Read the executed runs from the ledger, and evaluate the expectations."""
        run_keys = [run.key for run in self.plan.runs]
        results = RunResults(self.plan.ledger, run_keys)
        records = [results.runs_by_id[self.execution.run_ids[key]] for key in run_keys]
        messages = []
        if errors := [record["error"] for record in records if record["status"] != DONE]:
            messages.append(f"{format_count(len(errors), 'run')} failed: {errors[0]}")
        for expectation in self.expectations:
            # Overrides may remove the runs that an expectation selects.
            messages += _list_violations(expectation, records, allow_no_match=self._has_overrides)
        return SweepResult(results, records, messages)


def _check_expectation_fields(expectations: list[Expectation], plan: Plan) -> None:
    """Raise `InputError` for an unknown field name in `expectations`, before any training."""
    outcome_names = {
        outcome["name"] for dataset in plan.datasets for outcome in dataset.info["outcomes"]
    }
    valid_fields = [
        *EMPTY_RUN,
        *get_all_option_specs(),
        *OUTCOME_FIELDS,
        *CODE_FIELDS,
        *ENCODER_FIELDS,
        "seconds",
        *(f"{metric}.{name}" for metric in OUTCOME_FIELDS for name in outcome_names),
    ]
    for expectation in expectations:
        expectation.where.validate_fields(valid_fields)
        expectation.require.validate_fields(valid_fields)


def _list_violations(
    expectation: Expectation, records: list[FlatRecord], *, allow_no_match: bool
) -> list[str]:
    """Return a message for each of `records` that violates `expectation`."""
    matching_records = [record for record in records if expectation.where.matches(record)]
    if not matching_records and not allow_no_match:
        return [f"no run matches `{expectation.where.text}`"]
    requirement = expectation.require
    messages = []
    for record in matching_records:
        if requirement.matches(record):
            continue
        label = format_run_label(record, list_nondefault_options(record), with_method=True)
        if record["hashes"]:
            label += f", {record['hashes']} bits"
        actual = ", ".join(
            f"{name} = {_format_field_value(record.get(name))}" for name in requirement.field_names
        )
        messages.append(f"expected `{requirement.text}`, but {label} has {actual}")
    return messages


def _format_field_value(value: object) -> str:
    if value is None:
        return "null"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
