"""The Python API: one function for each command. `docs/options.md` lists the options."""

import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from binexp.analysis.decision import choose_code
from binexp.analysis.grouping import DatasetResults, RunSelection, select_recent_datasets
from binexp.analysis.results import RunResults
from binexp.fingerprint import check_source_unchanged
from binexp.ledger.database import Ledger
from binexp.options import DEFAULT_KEEP, DEFAULT_LEDGER_PATH, IN_MEMORY_PREFIX
from binexp.report.comparison import make_comparison_tables
from binexp.report.renderers import convert_to_records
from binexp.report.verdict import compare_runs, make_verdict_table, require_confirmed
from binexp.utils.io import PathLike


def run(
    data: Any = None,
    *,
    labels: Any = None,
    experiment: PathLike | None = None,
    options: Mapping[str, Any] | None = None,
    ledger: PathLike = DEFAULT_LEDGER_PATH,
    force: bool = False,
    jobs: int = 1,
    threads: int | None = None,
    device: str | None = None,
    scheduler: str | None = None,
    **option_values: Any,
) -> pd.DataFrame:
    """Train and score a grid of runs, and record them in the ledger.

    Parameters
    ----------
    data
        A DataFrame, an array of shape (row_count, dimension), or any source that `--data` accepts.
        The default is the simulated click log.
    labels
        The outcomes of vectors: a DataFrame, a file, or a 1-d array, which becomes the target.
    experiment
        An experiment file or a bundled experiment's name. The other arguments override it.
    options
        Option values by name, for names that contain a dot. A list is a grid axis.
    ledger
        The path of the ledger.
    force
        Whether to repeat finished runs.
    jobs
        The number of processes. Above 1, the call needs an `if __name__ == "__main__":` guard.
    threads
        The number of threads per task. The default depends on the dataset's size.
    device
        "auto", "cpu", "cuda" or "cuda:N".
    scheduler
        The address of a Dask scheduler, which replaces `jobs`.
    **option_values
        Option values as keywords. A list is a grid axis.

    Returns
    -------
    DataFrame
        One record per run, including failed runs. Failures and skipped configurations also warn.

    Raises
    ------
    InputError
        If an option or the data is invalid. Nothing is recorded.
    """
    from binexp.core.device import use_torch_defaults
    from binexp.sweep.experiment import AD_HOC_NAME, Experiment, read_experiment
    from binexp.sweep.grid import make_grid
    from binexp.sweep.resources import ExecutionOptions
    from binexp.sweep.runner import Sweep

    experiment_config = read_experiment(Path(experiment)) if experiment else Experiment(AD_HOC_NAME)
    execution_options = ExecutionOptions(
        jobs=None if scheduler else jobs, threads=threads, device=device, scheduler=scheduler
    )
    Ledger(Path(ledger)).check_writable()
    with use_torch_defaults(), _save_as_files(data, labels) as (data_options, source_names):
        overrides = make_grid(data_options | dict(options or {}) | option_values)
        sweep = Sweep(
            experiment_config,
            overrides,
            Path(ledger),
            execution_options,
            force=force,
            source_names=source_names,
        )
        for _ in sweep.execution:
            pass
    result = sweep.collect_result()
    skipped = [f"skipped: {reason}" for reason in sweep.plan.skip_reasons]
    for message in [*skipped, *result.failure_messages]:
        warnings.warn(message, stacklevel=2)
    return pd.DataFrame(result.records)


def read_runs(
    ledger: PathLike = DEFAULT_LEDGER_PATH, *, where: str = "", experiment: str | None = None
) -> pd.DataFrame:
    """Read the recorded runs.

    Parameters
    ----------
    ledger
        The path of the ledger.
    where
        A filter on record fields, such as "hashes >= 512".
    experiment
        The name of an experiment whose runs to select.

    Returns
    -------
    DataFrame
        One record per run, with the fields of `binexp runs --format json`.
    """
    return pd.DataFrame(
        RunResults(Ledger(Path(ledger)), allow_empty=True).filter_runs(where, experiment)
    )


def table(
    metric: str = "bss",
    *,
    keep: float = DEFAULT_KEEP,
    ledger: PathLike = DEFAULT_LEDGER_PATH,
    where: str = "",
    experiment: str | None = None,
) -> pd.DataFrame:
    """Compare the recorded codes with their baselines.

    Parameters
    ----------
    metric
        A value of `binexp table --metric`.
    keep
        The fraction of the baseline's BSS, or the recall, that a code must reach.
    ledger
        The path of the ledger.
    where
        A filter on record fields, such as "hashes >= 512".
    experiment
        The name of an experiment whose runs to select.

    Returns
    -------
    DataFrame
        The rows of `binexp table --all`: means over seeds, with confidence intervals.
    """
    results, datasets = _select_datasets(ledger, where, experiment)
    return pd.DataFrame(
        convert_to_records(make_comparison_tables(results, datasets, metric, keep=keep))
    )


def best(
    keep: float = DEFAULT_KEEP,
    *,
    strict: bool = False,
    ledger: PathLike = DEFAULT_LEDGER_PATH,
    where: str = "",
    experiment: str | None = None,
) -> pd.DataFrame:
    """Choose the shortest code that reaches `keep` on validation, and check it on test.

    Without `where` or `experiment`, only the most recent dataset is used.

    Parameters
    ----------
    keep
        The fraction of the baseline's BSS, or the recall, that a code must reach.
    strict
        Whether to raise unless every verdict is `confirmed`.
    ledger
        The path of the ledger.
    where
        A filter on record fields, such as "hashes >= 512".
    experiment
        The name of an experiment whose runs to select.

    Returns
    -------
    DataFrame
        The verdict, with one row per outcome.

    Raises
    ------
    RuntimeError
        If `strict` is true and a verdict is not `confirmed`.
    """
    results, datasets = _select_datasets(ledger, where, experiment, default_limit=1)
    verdicts = [
        make_verdict_table(choose_code(dataset, keep, results), results) for dataset in datasets
    ]
    if strict:
        require_confirmed(verdicts)
    return pd.DataFrame(convert_to_records(verdicts))


def compare(a: str, b: str, *, ledger: PathLike = DEFAULT_LEDGER_PATH) -> pd.DataFrame:
    """Estimate the paired difference between two runs on the same test rows.

    Parameters
    ----------
    a, b
        Run ids, or unique prefixes of them.
    ledger
        The path of the ledger.

    Returns
    -------
    DataFrame
        The difference and its confidence interval, with one row per outcome.
    """
    results = RunResults(Ledger(Path(ledger)))
    return pd.DataFrame(
        convert_to_records([compare_runs(results, results.find_run(a), results.find_run(b))])
    )


def export(
    run: str,
    folder: PathLike,
    *,
    prune: bool = False,
    data: Any = None,
    labels: Any = None,
    ledger: PathLike = DEFAULT_LEDGER_PATH,
) -> dict[str, Any]:
    """Save a run as a bundle, and verify its scores against the ledger.

    Parameters
    ----------
    run
        A run id, or a unique prefix of one.
    folder
        The output directory, which must be new or empty.
    prune
        Whether to remove the bits that no head reads.
    data, labels
        The run's data. It is needed only if it is not cached, and was in memory or has moved.
    ledger
        The path of the ledger.

    Returns
    -------
    dict
        The bundle's manifest.

    Raises
    ------
    InputError
        If the run is unknown or failed, its data is unavailable, or `folder` is not empty.
    RuntimeError
        If the bundle does not reproduce the recorded scores. Nothing is written.
    """
    from binexp.core.device import use_torch_defaults
    from binexp.sweep.reproduce import export_run

    results = RunResults.read_for_run(Ledger(Path(ledger)), run)
    record = results.find_run(run)
    check_source_unchanged([*results.records_by_id[record["id"]].modules.split(), "binexp.bundle"])
    with use_torch_defaults(), _save_as_files(data, labels) as (data_options, _):
        data_options.pop("target", None)
        return export_run(record, results, Path(folder), prune=prune, path_overrides=data_options)


def _select_datasets(
    ledger: PathLike, where: str, experiment: str | None, default_limit: int | None = None
) -> tuple[RunResults, list[DatasetResults]]:
    results = RunResults(Ledger(Path(ledger)))
    selection = RunSelection(experiment=experiment, where=where)
    datasets, _ = select_recent_datasets(results, selection, default_limit)
    return results, datasets


@contextmanager
def _save_as_files(data: Any, labels: Any) -> Iterator[tuple[dict[str, Any], dict[str, str]]]:
    """Yield the options that name `data` and `labels`, and the ledger's name for each file path.

    An in-memory value is saved to a temporary file, so that it is read, digested and sent to
    workers like any other source.
    """
    from binexp.data.sources import save_in_memory_data

    options = {}
    source_names = {}
    with tempfile.TemporaryDirectory(prefix="binexp-") as directory:
        for name, value in (("data", data), ("labels", labels)):
            if isinstance(value, str | os.PathLike):
                options[name] = os.fspath(value)
            elif value is not None:
                path, target = save_in_memory_data(value, Path(directory) / name)
                options[name] = str(path)
                if target:
                    options["target"] = target
                source_names[str(path)] = f"{IN_MEMORY_PREFIX}{type(value).__name__}"
        yield options, source_names
