"""Wall time and memory of child processes."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

STATEMENT_TIMER = Path(__file__).parent / "statement_timer.py"
MEMORY_SAMPLE_INTERVAL_SECONDS = 0.25
MAX_RSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024
# Environment variables that restrict each library to AVX2. numba selects a CPU model instead.
NO_AVX512 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "FAISS_SIMD_LEVEL": "AVX2",
}


@dataclass(frozen=True)
class Measurement:
    """The cost and output of one process."""

    seconds: float
    peak_rss_gigabytes: float
    peak_private_gigabytes: float  # Includes child processes and excludes file-backed pages.
    stdout: str


def measure_process(
    *command: object, env: dict[str, str] | None = None, cwd: Path | None = None
) -> Measurement:
    """Run `command` with `env` added to the environment. Exit with its stderr if it fails."""
    arguments = [str(argument) for argument in command]
    environment = os.environ | (env or {})
    exit_event = threading.Event()
    private_byte_counts = [0]
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start_time = time.perf_counter()
        process = subprocess.Popen(
            arguments, stdout=stdout, stderr=stderr, env=environment, cwd=cwd
        )
        sampler_arguments = (process.pid, exit_event, private_byte_counts)
        threading.Thread(target=_sample_memory, args=sampler_arguments, daemon=True).start()
        _, wait_status, usage = os.wait4(process.pid, 0)
        exit_event.set()
        seconds = time.perf_counter() - start_time
        # `wait4` has reaped the child, so `Popen` cannot read the status itself.
        process.returncode = os.waitstatus_to_exitcode(wait_status)
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            raise SystemExit(
                f"{' '.join(arguments)} exited with status {process.returncode}:\n{stderr.read()}"
            )
        return Measurement(
            seconds=seconds,
            peak_rss_gigabytes=usage.ru_maxrss * MAX_RSS_UNIT_BYTES / 1e9,
            peak_private_gigabytes=max(private_byte_counts) / 1e9,
            stdout=stdout.read(),
        )


def _sample_memory(pid: int, exit_event: threading.Event, private_byte_counts: list[int]) -> None:
    """Append the private memory of the process tree under `pid` until `exit_event` is set."""
    while not exit_event.wait(MEMORY_SAMPLE_INTERVAL_SECONDS):
        with suppress(psutil.Error):
            parent = psutil.Process(pid)
            processes = [parent, *parent.children(recursive=True)]
            usages = [process.memory_info() for process in processes]
            byte_count = sum(usage.rss - getattr(usage, "shared", 0) for usage in usages)
            private_byte_counts.append(byte_count)


def run_binexp(
    *arguments: object, env: dict[str, str] | None = None, cwd: Path | None = None
) -> Measurement:
    return measure_process(sys.executable, "-m", "binexp", *arguments, env=env, cwd=cwd)


def list_runs(ledger_path: Path) -> list[dict]:
    """Return the records of `binexp runs --format json`."""
    return json.loads(run_binexp("runs", "--format", "json", "--ledger", ledger_path).stdout)


def select_median(measurements: list[Measurement]) -> Measurement:
    """Return the measurement with the median wall time."""
    ordered = sorted(measurements, key=lambda measurement: measurement.seconds)
    return ordered[len(ordered) // 2]


def make_cold_jit_environment(directory: Path) -> dict[str, str]:
    """Return environment variables that select an empty numba cache, as after an installation."""
    return {"NUMBA_CACHE_DIR": tempfile.mkdtemp(dir=directory)}


def time_statements(directory: Path, setup: str, *statements: str) -> list[float]:
    """Return the seconds of each statement, run after `setup` in one process with a cold JIT."""
    measurement = measure_process(
        sys.executable,
        STATEMENT_TIMER,
        setup,
        *statements,
        env=make_cold_jit_environment(directory),
        cwd=directory,
    )
    return [float(line) for line in measurement.stdout.split()]
