"""Skill of heads that learn what the encoder did not see: a probe outcome, or holdout rows."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import binexp
from benchmarks.datasets import DATA_DIRECTORY, write_clicks
from benchmarks.measurement import list_runs, run_binexp
from benchmarks.pages import Table

SEEDS = [0, 1, 2]

PROBE_ROW_COUNT = 1_000_000
PROBE_METHOD_FLAGS = [
    "--method float,lsh,distil --hashes 64,256",
    "--method offset --hashes 256 --set offset.whiten=false,true",
    "--method distil --hashes 16 --set distil.learn=forecast",
]
PROBE_FIELDS = {
    "`click`": "kept.click",
    "`buy`": "kept.buy",
    "explained variance": "explained_variance",
}

HOLDOUT_DATASETS = {
    "simulator": {"target": "lc120h", "drop": "pc48h"},
    "Criteo": {"data": DATA_DIRECTORY / "ready" / "criteo.parquet", "target": "y"},
    "KuaiRand": {
        "data": DATA_DIRECTORY / "clicks" / "kuairand.parquet",
        "target": "is_click",
        "drop": ["long_view", "is_like", "is_profile_enter", "is_comment", "is_follow"],
        "split": "time:time_ms",
    },
}


def format_code_title(run: dict) -> str:
    """Return the run's method and the values of its non-default method options."""
    settings = [f"{option}={str(run[option]).lower()}" for option in run["method_options"]]
    return ", ".join(f"`{text}`" for text in [run["method"], *settings])


def measure_probes(directory: Path) -> Iterator[Table]:
    """Measure the BSS kept of the target `click` and the probe `buy`, averaged over seeds."""
    ledger_path = directory / "probes.sqlite"
    data_path = write_clicks(PROBE_ROW_COUNT, directory)
    common_flags = ["--data", data_path, "--target", "click", "--probe", "buy"]
    common_flags += ["--seed", ",".join(map(str, SEEDS)), "--ledger", ledger_path]
    for method_flags in PROBE_METHOD_FLAGS:
        run_binexp("run", *common_flags, *method_flags.split())

    runs_by_code = defaultdict(list)
    for run in list_runs(ledger_path):
        if run["method"] != "dense":
            runs_by_code[format_code_title(run), run["hashes"]].append(run)
    rows = []
    for (title, bit_count), runs in runs_by_code.items():
        means = [fmean(run[field] for run in runs) for field in PROBE_FIELDS.values()]
        rows.append([title, f"{bit_count:,}", *(f"{mean:.1%}" for mean in means)])
    yield Table("probes", ["code", "bits", *PROBE_FIELDS], rows)


def format_holdout_column(ledger_path: Path) -> dict[tuple[str, str], str]:
    """Map (bits, options) to `kept` and its paired gain over the unpenalized head of equal bits."""
    cell_texts = {}
    unpenalized_run_ids = {}
    results = binexp.table(ledger=ledger_path, experiment="holdout")
    for row in results.dropna(subset="hashes").itertuples():
        text = f"{row.kept:.1%}"
        if not row.options:
            unpenalized_run_ids[row.hashes] = row.run
        elif row.options != "float":
            reference_id = unpenalized_run_ids[row.hashes]
            comparison = binexp.compare(row.run, reference_id, ledger=ledger_path).iloc[0]
            points_per_bss = 100 * row.kept / row.test_bss  # Percentage points of `kept`.
            gain = points_per_bss * comparison.difference
            margin = points_per_bss * (comparison.high - comparison.low) / 2
            text += f" ({gain:+.1f} ± {margin:.1f})"
        cell_texts[f"{int(row.hashes):,}", row.options] = text
    return cell_texts


def measure_holdout(directory: Path) -> Iterator[Table]:
    """Run `experiments/holdout.yaml` on each of `HOLDOUT_DATASETS`."""
    columns = []
    for title, options in HOLDOUT_DATASETS.items():
        ledger_path = directory / f"{title}.sqlite"
        binexp.run(experiment="holdout", seed=SEEDS, ledger=ledger_path, **options)
        columns.append(format_holdout_column(ledger_path))
    rows = [[*key, *(column[key] for column in columns)] for key in columns[0]]
    yield Table("holdout", ["bits", "options", *HOLDOUT_DATASETS], rows)
