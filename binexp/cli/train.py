"""The commands that train: `run`, `sweep` and `rerun`. They import `execution` to do the work."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from binexp.cli.console import enable_garbage_collection
from binexp.cli.params import (
    DEFAULT_LEDGER,
    DataOverrideFlag,
    LabelsOverrideFlag,
    LedgerFlag,
    OptionTexts,
    RunArgument,
    add_option_flags,
    make_path_overrides,
)
from binexp.cli.results import load_run
from binexp.options import GROUP_PREFIXES

if TYPE_CHECKING:
    from binexp.sweep.experiment import Experiment


def _make_execution_flag(metavar: str, help_text: str) -> Any:
    return typer.Option(metavar=metavar, help=help_text, rich_help_panel="Execution")


ExperimentArgument = Annotated[
    Path,
    typer.Argument(
        metavar="FILE", help="An experiment file, or a bundled experiment such as hashes or ctr."
    ),
]
DryRunFlag = Annotated[
    bool, typer.Option("--dry-run", help="Validate the data and print the plan, without training.")
]
ForceFlag = Annotated[bool, typer.Option("--force", help="Repeat finished runs.")]
JobsFlag = Annotated[int | None, _make_execution_flag("N", "Number of parallel processes.")]
ThreadsFlag = Annotated[int | None, _make_execution_flag("N", "Number of threads per task.")]
DeviceFlag = Annotated[str | None, _make_execution_flag("NAME", "auto, cpu, cuda or cuda:N.")]
SchedulerFlag = Annotated[
    str | None, _make_execution_flag("ADDRESS", "Run on the cluster of this Dask scheduler.")
]


@dataclass(frozen=True, kw_only=True)
class ExecutionFlags:
    """The flags of `run` and `sweep` that are not options of a run."""

    ledger_path: LedgerFlag = DEFAULT_LEDGER
    dry_run: DryRunFlag = False
    force: ForceFlag = False
    jobs: JobsFlag = None
    threads: ThreadsFlag = None
    device: DeviceFlag = None
    scheduler: SchedulerFlag = None


@add_option_flags(GROUP_PREFIXES)
def run_grid(*, flags: ExecutionFlags, option_texts: OptionTexts) -> None:
    """Train and score codes. Comma-separated values form a grid.

    Example: binexp run --hashes 128,2048 --l1 0,1e-4
    """
    from binexp.sweep.experiment import AD_HOC_NAME, Experiment

    _start_sweep(Experiment(AD_HOC_NAME), flags, option_texts)


@add_option_flags(GROUP_PREFIXES)
def run_experiment(
    experiment_path: ExperimentArgument, *, flags: ExecutionFlags, option_texts: OptionTexts
) -> None:
    """Run an experiment file. Flags override its options.

    Example: binexp sweep hashes --data log.csv --target click
    """
    from binexp.sweep.experiment import read_experiment

    _start_sweep(read_experiment(experiment_path), flags, option_texts)


def repeat_run(
    run_id: RunArgument,
    data_path: DataOverrideFlag = None,
    labels_path: LabelsOverrideFlag = None,
    ledger_path: LedgerFlag = DEFAULT_LEDGER,
) -> None:
    """Repeat a run from its data files, record it, and compare the scores.

    Example: binexp rerun 3fa9c1
    """
    record, results = load_run(ledger_path, run_id)

    from binexp.cli.execution import rerun_and_compare

    enable_garbage_collection()
    rerun_and_compare(record, results, make_path_overrides(data_path, labels_path))


def _start_sweep(
    experiment: "Experiment", flags: ExecutionFlags, option_texts: OptionTexts
) -> None:
    from binexp.sweep.forkserver import start_forkserver
    from binexp.sweep.grid import parse_grid

    # Reject an invalid grid, and start the fork server, before the slow import of torch.
    overrides = parse_grid(option_texts)
    experiment.check_size(overrides)
    if (flags.jobs or 1) > 1 and not flags.dry_run:
        start_forkserver()

    from binexp.cli.execution import run_sweep
    from binexp.sweep.resources import ExecutionOptions

    enable_garbage_collection()
    execution_options = ExecutionOptions(
        jobs=flags.jobs, threads=flags.threads, device=flags.device, scheduler=flags.scheduler
    )
    run_sweep(
        experiment,
        overrides,
        flags.ledger_path,
        execution_options,
        dry_run=flags.dry_run,
        force=flags.force,
    )
