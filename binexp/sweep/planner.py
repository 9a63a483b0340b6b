"""Planning of a sweep: its runs, the steps that compute the new ones, and the job count."""

import shutil
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from binexp.core.memory import MAX_IN_MEMORY_BYTES, get_available_memory, require_memory
from binexp.encoders.config import OBJECTIVES
from binexp.exceptions import InfeasibleConfigError, InputError, UnsupportedBitCountError
from binexp.fingerprint import check_source_unchanged
from binexp.ledger.database import Ledger
from binexp.sweep.artifact_store import ArtifactStore
from binexp.sweep.datasets import DatasetHandle, DatasetLoader
from binexp.sweep.grid import Config
from binexp.sweep.resources import ExecutionOptions
from binexp.sweep.runs import (
    ControlCache,
    Run,
    build_code_options,
    get_embedding_dimension,
    resolve_run,
)
from binexp.sweep.task_graph import Step, make_steps
from binexp.utils.hashing import compute_digest

WORKER_OVERHEAD_BYTES = 4e8  # the memory of a worker process before it loads any data
DISK_COPY_COUNT = 3  # of a large array: in the cache, and in scratch files while it is in use
# The cost of a step is measured in rows of encoder training.
WORKER_STARTUP_COST = 40_000
MIN_COST_ROW_COUNT = 4_000  # a smaller dataset takes about as long as this one
ENCODER_TO_CODE_COST_RATIO = 16


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a sweep will compute.

    Attributes
    ----------
    runs
        All runs in the requested order, each after its baseline and its control.
    finished_ids
        The ledger ids of the runs that are already recorded and not stale, by run key.
    steps
        The steps of the remaining runs, in topological order.
    impossible
        The reasons why infeasible configs were skipped.
    force
        Whether finished runs are repeated.
    """

    ledger: Ledger
    store: ArtifactStore
    execution_options: ExecutionOptions
    runs: list[Run]
    finished_ids: dict[str, str]
    steps: list[Step]
    skip_reasons: list[str]
    force: bool

    @property
    def datasets(self) -> list[DatasetHandle]:
        return list(dict.fromkeys(run.dataset for run in self.runs))

    @property
    def uncached_steps(self) -> list[Step]:
        return [step for step in self.steps if not step.is_cached]


def make_plan(
    configs: list[Config],
    ledger: Ledger,
    loader: DatasetLoader,
    execution_options: ExecutionOptions,
    *,
    force: bool,
) -> Plan:
    """Validate `configs` and their data, and plan their runs. No file is written."""
    for config in configs:
        build_code_options(config)  # reject an unknown method before any data is loaded
    recorded_runs = ledger.read_finished_runs()
    runs, skip_reasons = _resolve_runs(configs, loader, execution_options)
    check_source_unchanged(module for run in runs for module in run.modules)

    finished_ids = {}
    runs_to_score: dict[str, Run] = {}
    for run in runs:
        run_id, code_version = recorded_runs.get(run.key, ("", None))
        if code_version == run.code_version and not force:
            finished_ids[run.key] = run_id
        else:
            # A finished baseline or control is scored again: its embedding may have differed.
            runs_to_score |= {required.key: required for required in _prepend_references(run)}
    return Plan(
        ledger=ledger,
        store=loader.store,
        execution_options=execution_options,
        runs=runs,
        finished_ids=finished_ids,
        steps=make_steps(runs_to_score.values(), loader.store.cache),
        skip_reasons=skip_reasons,
        force=force,
    )


def _resolve_runs(
    configs: list[Config], loader: DatasetLoader, execution_options: ExecutionOptions
) -> tuple[list[Run], list[str]]:
    """Return the distinct runs of `configs`, and the reasons why any configs are infeasible."""
    runs_by_key: dict[str, Run] = {}
    control_cache: ControlCache = {}
    baseline_columns: dict[str, str] = {}
    errors = []
    for config in configs:
        try:
            dataset = loader.load_dataset(config)
            run = resolve_run(
                config, dataset, execution_options.get_compute_config(dataset.info), control_cache
            )
        except InfeasibleConfigError as error:
            errors.append(error)
            continue
        if "baseline" in config and "=" not in config["baseline"]:
            _check_baseline_unambiguous(dataset, baseline_columns)
        for required in _prepend_references(run):
            runs_by_key.setdefault(required.key, required)
    skip_reasons = _summarize_errors(errors)
    if not runs_by_key:
        raise InfeasibleConfigError(skip_reasons[0])
    if any("class_vectors" in config for config in configs):
        _check_class_vectors_used(runs_by_key.values())
    return list(runs_by_key.values()), skip_reasons


def _prepend_references(run: Run) -> list[Run]:
    """Return the baseline and the control of `run`, if it has them, and then `run`."""
    return list(filter(None, (run.baseline, run.control, run)))


def _check_class_vectors_used(runs: Iterable[Run]) -> None:
    names = [name for name, factory in OBJECTIVES.items() if factory.reads_class_vectors]
    if not any(run.options.get("objective") in names for run in runs):
        raise InputError(f"--class-vectors requires --objective {' or '.join(names)}")


def _check_baseline_unambiguous(dataset: DatasetHandle, baseline_columns: dict[str, str]) -> None:
    """Reject `--baseline a,b` with several outcomes: it would score the first against both.

    `baseline_columns` maps each dataset seen so far, without its baseline, to that baseline.
    """
    outcome_names = [outcome["name"] for outcome in dataset.info["outcomes"]]
    column = dataset.options["baseline"]
    dataset_key = compute_digest(dataset.identity | {"baseline": None})
    first_column = baseline_columns.setdefault(dataset_key, column)
    if first_column != column and len(outcome_names) > 1:
        raise InputError(
            f"--baseline {first_column},{column} is ambiguous with several outcomes; name them, "
            f"as in --baseline {outcome_names[0]}={first_column},{outcome_names[1]}={column}"
        )


def _summarize_errors(errors: list[InfeasibleConfigError]) -> list[str]:
    """Return the distinct messages, with one for all the unsupported bit counts of a method."""
    bit_counts: dict[tuple[str, str, int | None], list[int]] = defaultdict(list)
    remaining_messages = []
    for error in errors:
        if isinstance(error, UnsupportedBitCountError):
            bit_counts[error.supported, error.method, error.dimension] += error.bit_counts
        else:
            remaining_messages.append(str(error))
    merged_messages = [
        str(UnsupportedBitCountError(counts, *key)) for key, counts in bit_counts.items()
    ]
    return list(dict.fromkeys([*merged_messages, *remaining_messages]))


def choose_job_count(plan: Plan) -> int:
    """Return the number of local processes. Raise `InputError` if memory or disk is too small."""
    runs = [run for step in plan.uncached_steps for run in step.runs]
    options = plan.execution_options
    if not runs or options.scheduler:
        return 1
    job_memory_bytes = max(map(_estimate_memory_bytes, runs))
    job_count = min(options.jobs or _get_default_job_count(plan), len(runs))
    if not (plan.store.cache and plan.store.cache.is_writable):
        job_count = 1  # processes exchange artifacts through the cache
    if not options.jobs:
        max_job_count = int(get_available_memory() / (WORKER_OVERHEAD_BYTES + job_memory_bytes))
        job_count = max(1, min(job_count, max_job_count))
    memory_bytes = job_count * job_memory_bytes + (job_count - 1) * WORKER_OVERHEAD_BYTES
    require_memory(memory_bytes, "this sweep")
    if disk_bytes := job_count * max(map(_estimate_disk_bytes, runs)):
        _require_disk_space(disk_bytes, plan.ledger)
    return job_count


def _get_default_job_count(plan: Plan) -> int:
    """Return the core count if cores would be idle and workers save time overall, or else 1."""
    core_count = plan.execution_options.core_count
    uncached_keys = {step.task.key for step in plan.uncached_steps}
    costs: list[float] = []  # of the steps that leave at least half of the cores idle
    for step in plan.uncached_steps:
        if not step.is_scoring:
            continue
        compute_config = step.task.compute_config
        if compute_config is None or compute_config.device != "cpu":
            return 1
        if 2 * step.thread_count > core_count:
            continue
        run = step.runs[0]
        row_count = max(_count_rows(run), MIN_COST_ROW_COUNT)
        if run.baseline:
            costs.append(row_count / ENCODER_TO_CODE_COST_RATIO)
        elif run.tasks.embedding.key in uncached_keys:
            costs.append(row_count)
    parallelizable_cost = sum(costs) - max(costs, default=0)
    return core_count if parallelizable_cost >= WORKER_STARTUP_COST else 1


def _count_rows(run: Run) -> int:
    return sum(run.dataset.info["rows"].values())


def _estimate_memory_bytes(run: Run) -> float:
    """Estimate features, labels and predictions. Large embeddings and codes are memory-mapped."""
    info = run.dataset.info
    output_counts = [
        len(outcome["classes"]) if outcome["kind"] == "multiclass" else 1
        for outcome in info["outcomes"]
    ]
    bytes_per_row = 8 * len(info["columns"]) + 48 * max(output_counts, default=0) + 64
    return _count_rows(run) * bytes_per_row


def _estimate_disk_bytes(run: Run) -> float:
    """Estimate the files of the embedding and the codes, if they are too large for memory."""
    row_count = _count_rows(run)
    embedding_bytes = 4 * get_embedding_dimension(run.tasks.encoder_config, run.dataset) * row_count
    code_bytes = run.options.get("hashes", 0) // 8 * row_count
    mapped_sizes = [size for size in (embedding_bytes, code_bytes) if size > MAX_IN_MEMORY_BYTES]
    return DISK_COPY_COUNT * sum(mapped_sizes)


def _require_disk_space(required_bytes: float, ledger: Ledger) -> None:
    free_bytes = shutil.disk_usage(ledger.path.parent).free
    if required_bytes > free_bytes:
        raise InputError(
            f"this sweep needs about {required_bytes / 1e9:,.1f} GB of disk space in the ledger's "
            f"directory, and {free_bytes / 1e9:,.1f} GB is free; `binexp cache --clear` may help"
        )
