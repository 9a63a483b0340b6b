"""Time and memory on large data, with several workers, and with concurrent sweeps."""

import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.datasets import make_click_flags, write_clicks
from benchmarks.measurement import measure_process, run_binexp
from benchmarks.pages import Table

SEED_COUNT = 16
SHARING_REPEAT_COUNT = 3
SHARING_SCRIPT = (
    "import torch; torch.ones(10**6).sum(); import binexp; binexp.run(hashes=2048, l1=1e-4)"
)
# Each value holds the arguments of the Python interpreter.
SHARING_JOBS = {
    "`binexp run --hashes 2048 --l1 1e-4`": ["-m", "binexp", "run", "--hashes", 2048, "--l1", 1e-4],
    "the same from Python, with torch already in use": ["-c", SHARING_SCRIPT],
}


def write_random_vectors(directory: Path) -> Path:
    path = directory / "vectors.npy"
    np.save(path, np.random.default_rng(0).standard_normal((1_000_000, 128), dtype=np.float32))
    return path


def generate_scale_jobs(directory: Path) -> Iterator[tuple[str, list[object]]]:
    """Write each job's input, then yield its title and the arguments of `binexp`."""
    data_flags = make_click_flags(write_clicks(2_000_000, directory))
    yield "`sweep hashes`, 2,000,000 rows", ["sweep", "hashes", *data_flags]

    data_flags = make_click_flags(write_clicks(10_000_000, directory))
    yield "2,048 bits, 10,000,000 rows", ["run", "--hashes", 2_048, *data_flags]

    data_flags = ["--data", write_random_vectors(directory)]
    title = "retrieval, `itq` at 64 bits, 1,000,000 x 128"
    yield title, ["run", "--method", "itq", "--hashes", 64, *data_flags]

    seeds = ",".join(map(str, range(SEED_COUNT)))
    for job_count in (1, 2):
        title = f"{SEED_COUNT} seeds on 40,000 rows, `--jobs {job_count}`"
        yield title, ["run", "--set", "simulated_rows=40000", "--seed", seeds, "--jobs", job_count]


def measure_scale(directory: Path) -> Iterator[Table]:
    jobs = dict(generate_scale_jobs(directory))
    rows = []
    for title, arguments in jobs.items():
        with tempfile.TemporaryDirectory(dir=directory) as ledger_directory:
            ledger_path = Path(ledger_directory) / "ledger.sqlite"
            measurement = run_binexp(*arguments, "--ledger", ledger_path)
        memory_text = f"{measurement.peak_private_gigabytes:.2f} GB"
        rows.append([title, f"{measurement.seconds:.1f} s", memory_text])
    yield Table("scale", ["job", "time", "private memory"], rows)


def time_concurrent_runs(arguments: list[object], process_count: int, directory: Path) -> float:
    """Return the median seconds until the last of `process_count` processes has finished."""

    def time_process(_: int) -> float:
        working_directory = Path(tempfile.mkdtemp(dir=directory))
        return measure_process(sys.executable, *arguments, cwd=working_directory).seconds

    durations = []
    for _ in range(SHARING_REPEAT_COUNT):
        with ThreadPoolExecutor(process_count) as pool:
            durations.append(max(pool.map(time_process, range(process_count))))
    return median(durations)


def measure_sharing(directory: Path) -> Iterator[Table]:
    rows = []
    for title, arguments in SHARING_JOBS.items():
        single_seconds = time_concurrent_runs(arguments, 1, directory)
        concurrent_seconds = time_concurrent_runs(arguments, 2, directory)
        slowdown = concurrent_seconds / single_seconds
        rows.append(
            [title, f"{single_seconds:.1f} s", f"{concurrent_seconds:.1f} s", f"{slowdown:.1f}x"]
        )
    yield Table("sharing", ["job", "alone", "two at once", "slowdown"], rows)
