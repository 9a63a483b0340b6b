"""Allocate large arrays in memory-mapped files, and measure the available memory.

An array above `MAX_IN_MEMORY_BYTES` is backed by a temporary file, which the operating system pages
in and out. The available memory respects Linux control groups (containers, Slurm jobs).
"""

import math
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor

from binexp.exceptions import InputError


class CgroupInterface(NamedTuple):
    """The names under which one cgroup version reports memory."""

    limit_file: str
    usage_file: str
    statistic_prefix: str  # of the keys in memory.stat


MAX_IN_MEMORY_BYTES = 1 << 27  # per array
CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")
CGROUP_MOUNT_DIRECTORY = Path("/sys/fs/cgroup")
# By controller name, which is "" in cgroup v2.
CGROUP_INTERFACES = {
    "": CgroupInterface("memory.max", "memory.current", ""),
    "memory": CgroupInterface("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}

# The directory of the backing files. The caller of a stage sets it, because the system's temporary
# directory may itself be in memory (tmpfs).
scratch_directory: ContextVar[Path | None] = ContextVar("scratch_directory", default=None)


def allocate_array(shape: tuple[int, ...], dtype: np.dtype | type = np.float32) -> np.ndarray:
    """Return an uninitialized array, memory-mapped if it exceeds `MAX_IN_MEMORY_BYTES`."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    if byte_count <= MAX_IN_MEMORY_BYTES:
        return np.empty(shape, dtype)
    with tempfile.TemporaryFile(dir=scratch_directory.get()) as file:
        # Reserve the blocks now, so that a full disk raises OSError instead of a later SIGBUS.
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, byte_count)
        return np.asarray(np.memmap(file, dtype, "w+", shape=shape))


def concatenate_arrays(chunks: Iterable[np.ndarray], row_count: int) -> np.ndarray:
    """Concatenate `chunks`, of `row_count` rows in total, holding one chunk in memory at a time.

    A chunk that has all the rows is returned without a copy.
    """
    start = 0
    for chunk in chunks:
        if len(chunk) == row_count:
            result = chunk
            start = row_count
            continue
        if start == 0:
            result = allocate_array((row_count, *chunk.shape[1:]), chunk.dtype)
        result[start : start + len(chunk)] = chunk
        start += len(chunk)
    return result


def concatenate_tensors(chunks: Iterable[Tensor], row_count: int) -> Tensor:
    """Concatenate `chunks` from any device into a CPU tensor, as `concatenate_arrays` does."""
    arrays = (chunk.cpu().numpy() for chunk in chunks)
    return torch.from_numpy(concatenate_arrays(arrays, row_count))


def get_available_memory() -> int:
    """Return the bytes that this process can allocate, on the host and in its cgroups."""
    return min([psutil.virtual_memory().available, *_iterate_cgroup_available_bytes()])


def require_memory(byte_count: float, purpose: str) -> None:
    """Raise an `InputError` that names `purpose` unless `byte_count` bytes are available."""
    available_bytes = get_available_memory()
    if byte_count > available_bytes:
        raise InputError(
            f"{purpose} needs about {byte_count / 1e9:,.1f} GB of memory, "
            f"but only {available_bytes / 1e9:,.1f} GB is available"
        )


def _iterate_cgroup_available_bytes() -> Iterator[int]:
    """Yield the bytes available under each limit of this process's cgroup and of its ancestors."""
    if not CGROUP_MEMBERSHIP_PATH.exists():
        return
    for line in CGROUP_MEMBERSHIP_PATH.read_text().splitlines():
        _, controller, group = line.split(":", 2)
        if controller not in CGROUP_INTERFACES:
            continue
        group_path = Path(group.lstrip("/"))
        for ancestor in (group_path, *group_path.parents):
            directory = CGROUP_MOUNT_DIRECTORY / controller / ancestor
            with suppress(OSError, ValueError):  # The group is not mounted, or its limit is "max".
                yield _read_available_bytes(directory, CGROUP_INTERFACES[controller])


def _read_available_bytes(directory: Path, interface: CgroupInterface) -> int:
    """Return one cgroup's limit minus its usage, not counting the reclaimable page cache."""
    limit_bytes = int((directory / interface.limit_file).read_text())
    usage_bytes = int((directory / interface.usage_file).read_text())
    statistics = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
    page_cache_bytes = sum(
        int(statistics.get(interface.statistic_prefix + key, 0))
        for key in ("active_file", "inactive_file")
    )
    return max(0, limit_bytes - usage_bytes + page_cache_bytes)
