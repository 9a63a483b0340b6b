"""The datasets of a sweep. Each is read and validated once, and identified by its content."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from binexp.data.dataset import Dataset
from binexp.data.files import compute_source_digests
from binexp.data.loading import prepare_dataset, prepare_verified_dataset
from binexp.data.splits import SplitSpec
from binexp.encoders.config import EncoderConfig
from binexp.fields import build_options, options_to_dict
from binexp.metrics.dataset_info import DatasetSummary, summarize_dataset
from binexp.options import (
    LABEL_CORRUPTION_NAMES,
    PATH_NAMES,
    DataOptions,
    LabelCorruptionOptions,
    ReadOptions,
)
from binexp.paths import rebase_data_path
from binexp.records import BlockTotals, DatasetInfo, OptionValues
from binexp.sweep.artifact_store import ArtifactStore
from binexp.sweep.grid import Config
from binexp.sweep.tasks import Task, TaskResult
from binexp.utils.hashing import compute_digest


class DatasetOptions(NamedTuple):
    """The option groups that determine a dataset, in the order of `prepare_dataset`."""

    data: DataOptions
    read: ReadOptions
    label_corruption: LabelCorruptionOptions


@dataclass(frozen=True, eq=False)
class DatasetHandle:
    """The metadata of a dataset, and the tasks that load it.

    Attributes
    ----------
    id
        A digest of `identity` and of the test rows.
    task
        Loads the dataset.
    clean_task
        Loads the dataset without label corruption.
    info, block_totals
        The statistics that the ledger stores.
    check_encoder
        Raises an `InputError` if an encoder with that config cannot be built for the dataset.
    summary_tasks
        The summaries to save, so that the next sweep can be planned without parsing the files.
    """

    id: str
    task: Task[Dataset]
    clean_task: Task[Dataset]
    info: DatasetInfo
    block_totals: BlockTotals
    check_encoder: Callable[[EncoderConfig], None]
    summary_tasks: list[Task[DatasetSummary]] = field(default_factory=list)

    @property
    def options(self) -> OptionValues:
        """The resolved data options, with paths relative to the ledger."""
        return self.info["options"]

    @property
    def identity(self) -> OptionValues:
        """The resolved data options, with each path replaced by the digests of its files."""
        return self.info["identity"]


@dataclass
class DatasetLoader:
    """Creates one `DatasetHandle` for each distinct dataset of a sweep.

    It writes no files, so an invalid option later in the grid leaves the cache unchanged.

    Attributes
    ----------
    store
        Provides cached summaries, and receives the loaded datasets as `unsaved_results`.
    ledger_directory
        The directory to which recorded paths are relative.
    source_names
        The name to record for each temporary file, by path.
    """

    store: ArtifactStore
    ledger_directory: Path
    source_names: Mapping[str, str] = field(default_factory=dict)
    _handles_by_options: dict[DatasetOptions, DatasetHandle] = field(default_factory=dict)
    _handles_by_id: dict[str, DatasetHandle] = field(default_factory=dict)
    _digests_by_source: dict[str, Any] = field(default_factory=dict)

    def load_dataset(self, config: Config) -> DatasetHandle:
        """Return the dataset that the data options in `config` describe."""
        options = _build_dataset_options(config)
        if options not in self._handles_by_options:
            self._handles_by_options[options] = self._load_from_files(options)
        return self._handles_by_options[options]

    def find_cached_dataset(
        self, dataset_id: str, info: DatasetInfo, config: Config
    ) -> DatasetHandle | None:
        """Return a recorded dataset without reading its files, or None if it is not cached."""
        if not (info["identity"] and self.store.cache):
            return None
        options = _build_dataset_options(config)
        handle = self._make_handle(dataset_id, options, info, block_totals={})
        return handle if self.store.cache.has_entry(handle.task.key) else None

    def _load_from_files(self, options: DatasetOptions) -> DatasetHandle:
        user_options: OptionValues = {}
        for group in options:
            user_options |= options_to_dict(group)
        paths = {name: user_options[name] for name in PATH_NAMES if name in user_options}
        file_digests = {name: self._get_source_digests(path) for name, path in paths.items()}

        # Resolving the options requires the data, so the summary is keyed by the unresolved ones.
        unresolved_task = Task(
            stage="data",
            label="",
            function=prepare_dataset,
            arguments=options,
            identity=user_options | file_digests,
        )
        summary_task = Task(
            stage="summary", label="", function=summarize_dataset, inputs=(unresolved_task,)
        )
        started_at = perf_counter()
        dataset = None
        if cached_result := self.store.load_cached(summary_task):
            summary = cached_result.get_value()
        else:
            dataset = prepare_verified_dataset(*options, file_digests)
            summary = summarize_dataset(dataset)
            self.store.unsaved_results[summary_task.key] = TaskResult(summary)

        identity = summary["options"] | file_digests
        dataset_id = compute_digest(identity, summary["statistics"]["test_digest"])
        handle = self._handles_by_id.get(dataset_id)
        if handle is None:
            recorded_paths = {name: self._get_recorded_path(path) for name, path in paths.items()}
            info: DatasetInfo = {
                **summary["statistics"],
                "options": recorded_paths | summary["options"],
                "identity": identity,
                "source": compute_digest(identity | {"split_seed": None}),
            }
            handle = self._make_handle(dataset_id, options, info, summary["block_totals"])
            self._handles_by_id[dataset_id] = handle
            if dataset is not None:
                seconds = {"data": round(perf_counter() - started_at, 3)}
                self.store.unsaved_results[handle.task.key] = TaskResult(dataset, seconds)
        if dataset is not None:
            handle.summary_tasks.append(summary_task)
        return handle

    def _make_handle(
        self, dataset_id: str, options: DatasetOptions, info: DatasetInfo, block_totals: BlockTotals
    ) -> DatasetHandle:
        identity = info["identity"]
        task = _make_data_task(options, identity)
        clean_options = options._replace(label_corruption=LabelCorruptionOptions())

        @cache
        def check_encoder(encoder_config: EncoderConfig) -> None:
            encoder_config.check_dataset(self._get_dataset(task))

        return DatasetHandle(
            id=dataset_id,
            task=task,
            clean_task=_make_data_task(clean_options, _remove_label_corruption(identity)),
            info=info,
            block_totals=block_totals,
            check_encoder=check_encoder,
        )

    def _get_dataset(self, task: Task[Dataset]) -> Dataset:
        """Return the value of `task` without saving it to the cache."""
        result = self.store.unsaved_results.get(task.key) or self.store.load_cached(task)
        return result.get_value() if result else task.function(*task.arguments)

    def _get_source_digests(self, source: str) -> Any:
        if source not in self._digests_by_source:
            self._digests_by_source[source] = compute_source_digests(source)
        return self._digests_by_source[source]

    def _get_recorded_path(self, source: str) -> str:
        if source in self.source_names:
            return self.source_names[source]
        expanded_path = os.path.expanduser(source)  # noqa: PTH111 (Path would drop a leading "./")
        return rebase_data_path(expanded_path, Path(), self.ledger_directory)


def _build_dataset_options(config: Config) -> DatasetOptions:
    return DatasetOptions(
        data=build_options(DataOptions, config),
        read=build_options(ReadOptions, config),
        label_corruption=build_options(LabelCorruptionOptions, config),
    )


def _make_data_task(options: DatasetOptions, identity: OptionValues) -> Task[Dataset]:
    file_digests = {name: identity[name] for name in PATH_NAMES if name in identity}
    return Task(
        stage="data",
        label=options.data.data,
        function=prepare_verified_dataset,
        arguments=(*options, file_digests),
        identity=identity,
    )


def _remove_label_corruption(identity: OptionValues) -> OptionValues:
    """Return `identity` without the options that affect only label corruption."""
    removed_names = set(LABEL_CORRUPTION_NAMES)
    split_strategy = identity.get("split", "random").partition(":")[0]
    if not SplitSpec(split_strategy).is_seeded:
        removed_names.add("split_seed")
    return {name: value for name, value in identity.items() if name not in removed_names}
