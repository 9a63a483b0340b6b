"""Reproduction of a recorded run, to repeat it (`rerun`) or to write its bundle (`export`).

In this module, `path_overrides` maps an option name such as "data" to the new path of its file.
"""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from binexp.analysis.results import RunResults
from binexp.bundle.model import BundleModel, assemble_model, prune_model
from binexp.bundle.storage import check_output_directory, write_bundle
from binexp.data.dataset import Dataset
from binexp.exceptions import InputError, ScoreMismatchError
from binexp.ledger.schema import DONE
from binexp.metrics.prediction import BrierSkillScorer
from binexp.options import BASELINE, DATA_NAMES, PATH_NAMES
from binexp.records import FlatRecord
from binexp.sweep.artifact_store import ArtifactStore, Cache
from binexp.sweep.datasets import DatasetHandle, DatasetLoader
from binexp.sweep.experiment import AD_HOC_NAME
from binexp.sweep.grid import Config
from binexp.sweep.planner import make_plan
from binexp.sweep.resources import ExecutionOptions
from binexp.sweep.runner import Execution
from binexp.sweep.runs import Run, resolve_run
from binexp.sweep.tasks import Task

MAX_BSS_DIFFERENCE = 1e-4  # between the test scores of a bundle and of its ledger record

logger = logging.getLogger(__name__)


def plan_rerun(
    record: FlatRecord, results: RunResults, path_overrides: Mapping[str, str]
) -> Execution:
    """Return an execution that repeats `record` without the cache, as the last run of its plan."""
    ledger = results.ledger
    config = results.get_local_options(record) | dict(path_overrides)
    ledger.check_writable()
    loader = DatasetLoader(ArtifactStore(cache=None), ledger.path.parent)
    _reload_dataset(record, config, loader)
    execution_options = _get_recorded_execution_options(record, results)
    plan = make_plan([config], ledger, loader, execution_options, force=True)
    return Execution(plan, AD_HOC_NAME)


def export_run(
    record: FlatRecord,
    results: RunResults,
    output_directory: Path,
    *,
    prune: bool,
    path_overrides: Mapping[str, str],
) -> dict[str, Any]:
    """Rebuild the run of `record`, verify its test scores, and write it as a bundle.

    Parameters
    ----------
    record, results
        The run, and the ledger contents that include it.
    output_directory
        A new or empty directory.
    prune
        Whether to remove the bits that no head reads.
    path_overrides
        The new paths of data files, by option name.

    Returns
    -------
    dict
        The manifest of the bundle.

    Raises
    ------
    InputError
        If the run cannot be exported, or its data is neither cached nor readable.
    ScoreMismatchError
        If the rebuilt model does not reproduce the recorded scores.
    """
    if record["status"] != DONE:
        raise InputError(f"run {record['id']} failed, so there is nothing to export")
    if record["method"] == BASELINE and record["baseline"]:
        raise InputError(
            f"run {record['id']} scores the predictions passed with --baseline and has no model; "
            "export a run with a code"
        )
    check_output_directory(output_directory)
    cache = Cache.from_ledger_path(results.ledger.path)
    store = ArtifactStore(cache)
    run = _restore_run(record, results, store, path_overrides)
    for task in (run.tasks.embedding, run.tasks.binarizer_model):
        if task and task.is_cacheable and not cache.has_entry(task.key):
            logger.warning("the run is no longer in the cache; training it again")
            break

    assembly_result = store.get_or_compute(_make_assembly_task(run))
    if assembly_result.error:
        raise ScoreMismatchError(f"cannot rebuild run {record['id']}: {assembly_result.error}")
    model = assembly_result.get_value()
    if prune:
        model = prune_model(model)
    dataset = store.get_or_compute(run.dataset.task).get_value()
    test_scores = _compute_test_scores(model, dataset)
    _check_test_scores(test_scores, record)
    metadata = {
        "run": record["id"],
        "options": run.options,
        "test_bss": test_scores,
        "input_digests": _list_file_digests(run.dataset),
    }
    return write_bundle(model, metadata, output_directory)


def _restore_run(
    record: FlatRecord, results: RunResults, store: ArtifactStore, path_overrides: Mapping[str, str]
) -> Run:
    """Return the `Run` of `record`. Its dataset is taken from the cache if possible."""
    config = results.get_local_options(record) | dict(path_overrides)
    loader = DatasetLoader(store, results.ledger.path.parent)
    dataset = None
    if not path_overrides:
        dataset = loader.find_cached_dataset(
            record["dataset"], results.get_dataset_info(record), config
        )
    if dataset is None:
        dataset = _reload_dataset(record, config, loader)
    execution_options = _get_recorded_execution_options(record, results)
    return resolve_run(config, dataset, execution_options.get_compute_config(dataset.info))


def _get_recorded_execution_options(record: FlatRecord, results: RunResults) -> ExecutionOptions:
    """Return the recorded thread count and device, on which training results depend."""
    details = results.ledger.read_details([record["id"]])[record["id"]]
    return ExecutionOptions(jobs=1, threads=details["threads"], device=details["device"])


def _reload_dataset(record: FlatRecord, config: Config, loader: DatasetLoader) -> DatasetHandle:
    """Read the files in `config`. Raise `InputError` unless they are the dataset of `record`."""
    try:
        dataset = loader.load_dataset(config)
    except InputError as error:
        message = f"{error}; if the run's data has moved, pass its new path with --data"
        if record["stale"]:
            message += "; if only an earlier binexp version accepts it, use `binexp run`"
        raise InputError(message) from None
    if dataset.id == record["dataset"]:
        return dataset
    message = f"{config['data']} is not the data of this run; pass the original file with --data"
    if record["stale"]:
        if copy_count := dataset.info["copies"]:
            change = f"keeps its {copy_count:,} copied rows in one split"
        else:
            change = "reads or splits it differently"
        message += (
            f". If it is the original, binexp now {change}, "
            "so the run cannot be repeated; record a new one with `binexp run`"
        )
    raise InputError(message)


def _make_assembly_task(run: Run) -> Task[BundleModel]:
    tasks = run.tasks
    options = {name: value for name, value in run.options.items() if name not in DATA_NAMES}
    inputs = (
        run.dataset.task,
        tasks.embedding,
        tasks.baseline_predictions,
        tasks.binarizer_model,
        tasks.codes,
    )
    return Task(
        stage="bundle",
        label="",
        function=assemble_model,
        arguments=(options, run.head_options),
        inputs=tuple(filter(None, inputs)),
        is_cacheable=False,
    )


def _compute_test_scores(model: BundleModel, dataset: Dataset) -> dict[str, float]:
    """Return the test BSS of the predictions of `model`, by outcome name."""
    if not dataset.outcomes:
        return {}
    test_slice = dataset.get_slice("test")
    if dataset.vectors is None:
        predictions = model.predict_batch([column[test_slice] for column in dataset.columns])
    else:
        predictions = model.predict_batch(dataset.vectors[test_slice])
    return {
        outcome.name: BrierSkillScorer(outcome, test_slice)(predictions[outcome.name])
        for outcome in dataset.outcomes
    }


def _check_test_scores(test_scores: dict[str, float], record: FlatRecord) -> None:
    """Raise `ScoreMismatchError` unless `test_scores` confirm that `record` was reproduced."""
    if record["stale"]:
        cause = "binexp has changed since the run was recorded"
    else:
        cause = "floating-point results differ on this machine"
    remedy = f"`binexp rerun {record['id']}` records a run that can be exported"
    for outcome_name, score in test_scores.items():
        recorded_score = record[f"test_bss.{outcome_name}"]
        if abs(score - recorded_score) > MAX_BSS_DIFFERENCE:
            raise ScoreMismatchError(
                f"the rebuilt run has a test BSS of {score:.5f} for {outcome_name!r}, but the "
                f"ledger records {recorded_score:.5f}: {cause}. {remedy}"
            )
    if not test_scores and record["stale"]:
        raise ScoreMismatchError(f"{cause}, and the run has no BSS to check. {remedy}")


def _list_file_digests(dataset: DatasetHandle) -> list[str]:
    file_digests = []
    for name in PATH_NAMES:
        source_digests = dataset.identity.get(name)
        if isinstance(source_digests, list):  # a built-in source has no files
            file_digests += source_digests
    return file_digests
