"""Thread counts and devices of tasks, and the throttling of OpenMP's spin-wait.

By default a waiting libgomp thread spins 300,000 times, and occupies a core that the thread it
waits for needs, so processes that share cores starve each other. `OMP_WAIT_POLICY` is read once,
when torch is imported, so a library cannot set it. But libgomp spins only 100 times while it
manages more threads than there are CPUs (see GOMP_SPINCOUNT in its manual). `limit_spin_wait`
creates that condition with an additional, sleeping thread pool. That costs about 5% on an idle
machine, so the pool starts only when this process's threads have to wait for a CPU.
"""

import ctypes
import math
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import joblib
import numba
import torch
from threadpoolctl import ThreadpoolController

from binexp.core.device import current_device, use_torch_defaults
from binexp.exceptions import InputError
from binexp.records import DatasetInfo

MAX_JOB_OR_THREAD_COUNT = 1_024
# Training rows times columns. Up to this size, matrix products are too small to parallelize.
MAX_SMALL_TABLE_VALUE_COUNT = 600_000

POLL_INTERVAL_SECONDS = 0.05
MAX_QUEUED_FRACTION = 0.2  # of the polling interval, summed over the threads
THROTTLE_SECONDS = 2.0  # after contention, further tasks start throttled for this long
THREADS_DIRECTORY = Path("/proc/self/task")

_last_contention_time = -math.inf


@dataclass(frozen=True)
class ComputeConfig:
    """The thread count and the device of a task.

    Floating-point results depend on both, and on the processor and the library versions.
    """

    thread_count: int
    device: str

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Use this thread count and device inside the context, and restore the previous ones."""
        previous_torch_count = torch.get_num_threads()
        previous_numba_count = numba.get_num_threads()
        numba_count = min(self.thread_count, numba.config.NUMBA_NUM_THREADS)
        _set_thread_counts(self.thread_count, numba_count)
        token = current_device.set(torch.device(self.device))
        try:
            with limit_spin_wait(self.thread_count), use_torch_defaults():
                yield
        finally:
            current_device.reset(token)
            _set_thread_counts(previous_torch_count, previous_numba_count)


def _set_thread_counts(torch_count: int, numba_count: int) -> None:
    numba.set_num_threads(numba_count)
    torch.set_num_threads(torch_count)


def count_cores() -> int:
    """Return torch's thread count, limited by a container's CPU quota, which torch ignores."""
    return min(torch.get_num_threads(), joblib.cpu_count())


@dataclass(frozen=True, kw_only=True)
class ExecutionOptions:
    """The values of `--jobs`, `--threads`, `--device` and `--scheduler`. None means automatic."""

    jobs: int | None = None
    threads: int | None = None
    device: str | None = None
    scheduler: str | None = None
    core_count: int = field(default_factory=count_cores)

    def __post_init__(self) -> None:
        for name, value in (("jobs", self.jobs), ("threads", self.threads)):
            if value is not None and not 1 <= value <= MAX_JOB_OR_THREAD_COUNT:
                raise InputError(
                    f"{name} must be from 1 to {MAX_JOB_OR_THREAD_COUNT:,}, not {value}"
                )
        if self.scheduler and self.jobs:
            raise InputError("--jobs sets local processes, and cannot be used with --scheduler")
        if self.device is None or self.device in ("auto", "cpu"):
            return
        match = re.fullmatch(r"cuda(?::(\d+))?", self.device)
        if not match:
            raise InputError(f"--device takes auto, cpu, cuda or cuda:N, not {self.device!r}")
        device_index = int(match[1] or 0)
        if not self.scheduler and device_index >= torch.cuda.device_count():
            raise InputError(
                f"torch {torch.__version__} finds no device {self.device} on this machine"
            )

    def get_compute_config(self, info: DatasetInfo) -> ComputeConfig:
        """Return the thread count and the device for the tasks of the dataset `info`.

        The defaults do not depend on the grid, so a run has the same result in any sweep.
        """
        value_count = info["rows"]["train"] * len(info["columns"])
        is_small_table = 0 < value_count <= MAX_SMALL_TABLE_VALUE_COUNT
        if is_small_table or self.scheduler:
            default_thread_count = 1
            is_gpu_allowed = False
        else:
            default_thread_count = max(1, self.core_count // (self.jobs or 1))
            is_gpu_allowed = True
        device = self.device or "auto"
        if device == "auto":
            device = "cuda" if is_gpu_allowed and torch.cuda.is_available() else "cpu"
        return ComputeConfig(self.threads or default_thread_count, device)


@contextmanager
def limit_spin_wait(thread_count: int) -> Iterator[None]:
    """Throttle the spin-wait of `thread_count` OpenMP threads while the CPUs are contended."""
    if thread_count == 1:
        yield
        return
    is_finished = threading.Event()
    monitor = threading.Thread(target=_throttle_on_contention, args=(is_finished,), daemon=True)
    monitor.start()
    try:
        yield
    finally:
        is_finished.set()
        monitor.join()


def _throttle_on_contention(is_finished: threading.Event) -> None:
    """Poll the scheduler statistics until `is_finished`, and start idle pools on contention."""
    global _last_contention_time
    is_throttled = False
    queued_seconds = _read_queued_seconds()
    while True:
        if not is_throttled and time.monotonic() < _last_contention_time + THROTTLE_SECONDS:
            _start_idle_pools()
            is_throttled = True
        if is_finished.wait(POLL_INTERVAL_SECONDS):
            return
        previous_seconds = queued_seconds
        queued_seconds = _read_queued_seconds()
        queued_fraction = (queued_seconds - previous_seconds) / POLL_INTERVAL_SECONDS
        if math.isnan(queued_fraction) or queued_fraction > MAX_QUEUED_FRACTION:
            _last_contention_time = time.monotonic()


def _read_queued_seconds() -> float:
    """Return the time that this process's threads have waited for a CPU, or NaN if unknown."""
    nanoseconds = []
    for path in THREADS_DIRECTORY.glob("*/schedstat"):
        with suppress(OSError):  # the thread has exited
            nanoseconds.append(int(path.read_bytes().split()[1]))
    return sum(nanoseconds) / 1e9 if nanoseconds else math.nan


def _start_idle_pools() -> None:
    """Run an empty parallel region. Its pool then sleeps until the calling thread exits."""
    for runtime in _find_gnu_runtimes():
        runtime.GOMP_parallel(runtime.omp_get_thread_num, None, os.cpu_count() or 1, 0)


@cache
def _find_gnu_runtimes() -> list[ctypes.CDLL]:
    controllers = ThreadpoolController().select(prefix="libgomp").lib_controllers
    return [controller.dynlib for controller in controllers]
