"""The cache directory: listing, clearing and evicting its files. This module imports no torch."""

import os
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from binexp.exceptions import InputError
from binexp.fields import OptionSpec

CACHE_DIRECTORY_NAME = ".binexp"
ENTRY_SUFFIX = ".safetensors"
PARTIAL_SUFFIX = ".partial"
SAFETENSORS_TEMPORARY_PREFIX = ".tmp"  # safetensors writes through a second temporary file
# An older temporary file is assumed to belong to a killed process.
MAX_TEMPORARY_FILE_AGE_SECONDS = 3_600
# Read from the environment variable of this name.
CACHE_LIMIT_OPTION = OptionSpec("BINEXP_CACHE_GB", float, 20, "", is_list=False, low=0)


def get_cache_limit_bytes() -> float:
    text = os.environ.get(CACHE_LIMIT_OPTION.name, str(CACHE_LIMIT_OPTION.default))
    return 1e9 * CACHE_LIMIT_OPTION.parse(text)


@dataclass(frozen=True)
class CacheEntry:
    """A file in the cache: a complete task result, or a temporary file."""

    path: Path
    byte_count: int
    last_used_at: float  # seconds since the epoch

    @property
    def is_complete(self) -> bool:
        return self.path.suffix == ENTRY_SUFFIX

    @property
    def stage(self) -> str:
        return self.path.name.partition("-")[0] if self.is_complete else "unfinished"


@dataclass(frozen=True)
class CacheDirectory:
    """The files of a cache, one for each task key. `Cache` reads and writes their content."""

    directory: Path

    @classmethod
    def from_ledger_path(cls, ledger_path: Path) -> Self:
        """Return the cache in the same directory as `ledger_path`."""
        return cls(ledger_path.parent / CACHE_DIRECTORY_NAME)

    @property
    def is_writable(self) -> bool:
        existing_directory = self.directory if self.directory.exists() else self.directory.parent
        return os.access(existing_directory, os.W_OK)

    def get_entry_path(self, key: str) -> Path:
        return self.directory / f"{key}{ENTRY_SUFFIX}"

    def create_directory(self) -> None:
        """Create the directory, with a `.gitignore` because entries contain the user's data."""
        self.directory.mkdir(exist_ok=True)
        gitignore_path = self.directory / ".gitignore"
        if not gitignore_path.exists():
            gitignore_path.write_text("*\n")

    def list_entries(self) -> list[CacheEntry]:
        """Return the complete and the temporary files, least recently used first."""
        entries = []
        for path in self.directory.glob("*"):
            has_cache_suffix = path.suffix in (ENTRY_SUFFIX, PARTIAL_SUFFIX)
            if has_cache_suffix or path.name.startswith(SAFETENSORS_TEMPORARY_PREFIX):
                with suppress(FileNotFoundError):  # another process may have evicted it
                    file_status = path.stat()
                    entries.append(CacheEntry(path, file_status.st_size, file_status.st_mtime))
        return sorted(entries, key=lambda entry: entry.last_used_at)

    def clear(self) -> int:
        """Delete every entry and return the bytes freed. Raise `InputError` if any remains."""
        if self.directory.exists() and not self.is_writable:
            raise InputError(f"cannot clear the cache {self.directory}: it is read-only")
        entries = self.list_entries()
        for entry in entries:
            try:
                entry.path.unlink(missing_ok=True)
            except OSError as error:
                raise InputError(f"cannot delete {entry.path}: {error.strerror}") from None
        return sum(entry.byte_count for entry in entries)

    def evict_entries(self, max_bytes: float, required_keys: Collection[str] = ()) -> None:
        """Delete the least recently used entries until at most `max_bytes` remain.

        The entries of `required_keys` are kept even if the cache then exceeds `max_bytes`. A
        temporary file is deleted only if it is abandoned, or if `max_bytes` is 0.
        """
        entries = self.list_entries()
        excess_bytes = sum(entry.byte_count for entry in entries) - max_bytes
        for entry in entries:
            if entry.is_complete:
                is_evictable = excess_bytes > 0 and entry.path.stem not in required_keys
            else:
                age_seconds = time.time() - entry.last_used_at
                is_evictable = max_bytes == 0 or age_seconds > MAX_TEMPORARY_FILE_AGE_SECONDS
            if is_evictable:
                with suppress(OSError):
                    entry.path.unlink()
                    excess_bytes -= entry.byte_count
