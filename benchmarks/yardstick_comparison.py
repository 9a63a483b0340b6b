"""Speed and skill compared with the yardstick, the same sweep in plain PyTorch."""

import json
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from benchmarks.datasets import list_ready_tables, make_click_flags, write_clicks
from benchmarks.measurement import (
    NO_AVX512,
    Measurement,
    list_runs,
    make_cold_jit_environment,
    measure_process,
    run_binexp,
    select_median,
)
from benchmarks.pages import Table

YARDSTICK_SCRIPT = Path(__file__).parent / "yardstick" / "plain_sweep.py"
CLICK_ROW_COUNT = 200_000
REPEAT_COUNT = 3
SKILL_BIT_COUNT = 2_048


@dataclass(frozen=True)
class SweepGrid:
    """One grid, as binexp's experiment and as the yardstick's `--grid`."""

    title: str
    experiment: str | Path
    yardstick_name: str


@dataclass(frozen=True)
class SweepCase:
    """A grid and the state of the caches in which binexp starts it."""

    title: str
    grid: SweepGrid
    has_cached_encoder: bool = False
    has_cold_jit: bool = False


WIDE_GRID = SweepGrid("`wide`", Path(__file__).parent / "wide.yaml", "wide")
HASHES_GRID = SweepGrid("`hashes`", "hashes", "seed")
SWEEP_CASES = [
    SweepCase("`wide` sweep", WIDE_GRID),
    SweepCase("the same, encoder cached", WIDE_GRID, has_cached_encoder=True),
    SweepCase("the same, with JIT compilation", WIDE_GRID, has_cold_jit=True),
    SweepCase("`hashes` sweep", HASHES_GRID),
]


def run_yardstick(data_path: Path, target: str, *flags: str) -> Measurement:
    return measure_process(sys.executable, YARDSTICK_SCRIPT, data_path, target, *flags)


def parse_yardstick_runs(measurement: Measurement) -> list[dict]:
    """Return the yardstick's runs, with the test score under binexp's field name."""
    runs = [json.loads(line) for line in measurement.stdout.splitlines()]
    return [{"hashes": run["hashes"], "test_bss": run["test"]} for run in runs]


def select_test_bss(runs: list[dict], bit_count: int | None) -> list[float]:
    """Return the test BSS of the runs with `bit_count` bits; None selects the dense baseline."""
    return [run["test_bss"] for run in runs if run["hashes"] == bit_count]


def time_sweep(
    case: SweepCase, data_path: Path, env: dict[str, str], directory: Path
) -> tuple[Measurement, Path]:
    """Return the median of `REPEAT_COUNT` sweeps on new ledgers, and the last ledger's path."""
    measurements = []
    for _ in range(REPEAT_COUNT):
        ledger_path = Path(tempfile.mkdtemp(dir=directory)) / "ledger.sqlite"
        flags = [*make_click_flags(data_path), "--ledger", ledger_path]
        if case.has_cached_encoder:
            run_binexp("run", "--method", "dense", *flags, env=env)
        sweep_env = env
        if case.has_cold_jit:
            sweep_env = env | make_cold_jit_environment(directory)
        measurements.append(run_binexp("sweep", case.grid.experiment, *flags, env=sweep_env))
    return select_median(measurements), ledger_path


def format_cost(measurement: Measurement) -> str:
    return f"{measurement.seconds:.1f} s, {measurement.peak_rss_gigabytes:.1f} GB"


def format_speedup(peer_seconds: float, binexp_seconds: float) -> str:
    return f"{peer_seconds / binexp_seconds:.1f}x"


def time_faiss_jobs() -> Iterator[list[object]]:
    """Yield a row of the headline table for each job of `benchmarks.faiss_comparison`."""
    command = [sys.executable, "-m", "benchmarks.faiss_comparison"]
    native_seconds = json.loads(measure_process(*command).stdout)
    avx2_seconds = json.loads(measure_process(*command, env=NO_AVX512).stdout)
    for title, (faiss_seconds, binexp_seconds) in native_seconds.items():
        yield [
            title,
            f"{faiss_seconds:.3f} s",
            f"{binexp_seconds:.3f} s",
            format_speedup(faiss_seconds, binexp_seconds),
            format_speedup(*avx2_seconds[title]),
        ]


def tabulate_sweep_skill(
    yardstick_measurements: dict[SweepGrid, Measurement], ledger_paths: dict[SweepGrid, Path]
) -> Table:
    """Tabulate the mean test BSS by grid and bit count. The grids share one dense baseline."""
    rows_by_key = {}
    for grid, ledger_path in ledger_paths.items():
        yardstick_runs = parse_yardstick_runs(yardstick_measurements[grid])
        binexp_runs = list_runs(ledger_path)
        for bit_count in dict.fromkeys(run["hashes"] for run in binexp_runs):
            key = (grid.title, f"{bit_count:,}") if bit_count else ("both", "dense")
            yardstick_bss = fmean(select_test_bss(yardstick_runs, bit_count))
            binexp_bss = fmean(select_test_bss(binexp_runs, bit_count))
            rows_by_key[key] = [*key, f"{yardstick_bss:.4f}", f"{binexp_bss:.4f}"]
    return Table("sweep-skill", ["grid", "bits", "yardstick", "binexp"], [*rows_by_key.values()])


def measure_headline(directory: Path) -> Iterator[Table]:
    """Time sweeps against the yardstick and single jobs against faiss, natively and with AVX2."""
    data_path = write_clicks(CLICK_ROW_COUNT, directory)
    yardstick_measurements = {}
    ledger_paths = {}
    rows = []
    for case in SWEEP_CASES:
        peer_text = ""
        if case.grid not in yardstick_measurements:
            flags = ["--drop", "buy", "--grid", case.grid.yardstick_name]
            yardstick_measurements[case.grid] = run_yardstick(data_path, "click", *flags)
            peer_text = format_cost(yardstick_measurements[case.grid])
        peer_seconds = yardstick_measurements[case.grid].seconds
        avx2_measurement, _ = time_sweep(case, data_path, NO_AVX512, directory)
        native_measurement, ledger_paths[case.grid] = time_sweep(case, data_path, {}, directory)
        rows.append(
            [
                case.title,
                peer_text,
                format_cost(native_measurement),
                format_speedup(peer_seconds, native_measurement.seconds),
                format_speedup(peer_seconds, avx2_measurement.seconds),
            ]
        )
    rows.extend(time_faiss_jobs())
    yield Table("headline", ["job", "peer", "binexp", "speedup", "speedup, AVX2 only"], rows)
    yield tabulate_sweep_skill(yardstick_measurements, ledger_paths)


def compare_skill(data_path: Path, ledger_path: Path) -> list[object]:
    """Return a row of binexp's test BSS minus the yardstick's, on the `hashes` grid."""
    run_binexp("sweep", "hashes", "--data", data_path, "--target", "y", "--ledger", ledger_path)
    binexp_runs = list_runs(ledger_path)
    yardstick_runs = parse_yardstick_runs(run_yardstick(data_path, "y"))

    def subtract_scores(bit_count: int | None) -> list[float]:
        pairs = zip(
            select_test_bss(binexp_runs, bit_count),
            select_test_bss(yardstick_runs, bit_count),
            strict=True,
        )
        return [binexp_bss - yardstick_bss for binexp_bss, yardstick_bss in pairs]

    (dense_difference,) = subtract_scores(None)
    code_differences = subtract_scores(SKILL_BIT_COUNT)
    differences = [dense_difference, fmean(code_differences), min(code_differences)]
    return [data_path.stem, *(f"{difference:+.4f}" for difference in differences)]


def measure_skill(directory: Path) -> Iterator[Table]:
    rows = [compare_skill(path, directory / f"{path.stem}.sqlite") for path in list_ready_tables()]
    code_titles = [f"{SKILL_BIT_COUNT:,} bits, {statistic}" for statistic in ("mean", "minimum")]
    yield Table("skill", ["table", "dense", *code_titles], rows)
