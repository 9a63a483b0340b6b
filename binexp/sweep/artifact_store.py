"""Lookup of task results: in memory, then in the disk cache, and otherwise by computing them.

Every cache entry can be recomputed, so deleting the cache directory loses no results.
"""

import logging
import os
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from safetensors import SafetensorError

from binexp.core.memory import MAX_IN_MEMORY_BYTES, scratch_directory
from binexp.core.serialization import has_layout, load_artifact, save_artifact
from binexp.sweep.cache import PARTIAL_SUFFIX, CacheDirectory
from binexp.sweep.tasks import Task, TaskResult, ValueT
from binexp.utils.io import write_atomically

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cache(CacheDirectory):
    """Task results on disk, by task key."""

    write_errors: list[str] = field(default_factory=list, compare=False)  # only the first is logged

    def has_entry(self, key: str) -> bool:
        """Check only the header of the entry. `load_result` also detects corrupt tensors."""
        return has_layout(self.get_entry_path(key))

    def load_result(self, key: str) -> TaskResult | None:
        """Return the memory-mapped result, or None if its entry is missing or corrupt."""
        path = self.get_entry_path(key)
        try:
            result = load_artifact(path)
        except (OSError, SafetensorError, ValueError, KeyError, TypeError):
            return None
        with suppress(OSError):
            os.utime(path)  # eviction orders entries by modification time
        return result

    def save_result(self, key: str, result: TaskResult) -> int:
        """Write `result` atomically, and return the size of its entry in bytes.

        If the write fails, as on a full disk, log a warning and return 0.
        """
        temporary_path = self.directory / f"{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
        try:
            self.create_directory()
            with write_atomically(self.get_entry_path(key), temporary_path):
                save_artifact(result, temporary_path)
                byte_count = temporary_path.stat().st_size
        except (OSError, SafetensorError) as error:
            if not self.write_errors:
                logger.warning("results are not cached in %s: %s", self.directory, error)
            self.write_errors.append(str(error))
            return 0
        return byte_count


@dataclass
class ArtifactStore:
    """The task results available to one process.

    Attributes
    ----------
    cache
        The disk cache, or None to compute every task.
    memory_cache
        The results that this process holds, by task key. The executor evicts them.
    unsaved_results
        The results computed during planning, by task key. Planning writes no files, so each is
        saved to `cache` when it is first requested.
    """

    cache: Cache | None
    memory_cache: dict[str, TaskResult] = field(default_factory=dict)
    unsaved_results: dict[str, TaskResult] = field(default_factory=dict)

    def get_or_compute(self, task: Task[ValueT]) -> TaskResult[ValueT]:
        """Return the result of `task`, computing it and its dependencies if necessary."""
        if task.key not in self.memory_cache:
            # An entry that existed during planning may have been deleted since.
            self.memory_cache[task.key] = self.load_cached(task) or self._compute_and_save(task)
        return self.memory_cache[task.key]

    def load_cached(self, task: Task[ValueT]) -> TaskResult[ValueT] | None:
        """Return the result of `task` from the disk cache, or None if it is not there."""
        return self.cache.load_result(task.key) if self.cache and task.is_cacheable else None

    def _compute_and_save(self, task: Task[ValueT]) -> TaskResult[ValueT]:
        result = self.unsaved_results.pop(task.key, None) or self._compute_result(task)
        if self.cache and task.is_cacheable and not result.error:
            byte_count = self.cache.save_result(task.key, result)
            if byte_count > MAX_IN_MEMORY_BYTES:
                # The memory-mapped copy occupies only page cache, which the kernel can reclaim.
                return self.load_cached(task) or result
        return result

    def _compute_result(self, task: Task[ValueT]) -> TaskResult[ValueT]:
        dependency_results = [self.get_or_compute(dependency) for dependency in task.dependencies]
        token = scratch_directory.set(self._create_scratch_directory())
        try:
            return task.compute(*dependency_results)
        finally:
            scratch_directory.reset(token)

    def _create_scratch_directory(self) -> Path | None:
        """Return the directory for file-backed arrays, or None for the system's default."""
        if self.cache and self.cache.is_writable:
            with suppress(OSError):
                self.cache.create_directory()
                return self.cache.directory
        return None
