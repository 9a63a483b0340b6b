"""Scores of every method with its default options, compared with `lsh` at equal bit counts."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from benchmarks.datasets import DATA_DIRECTORY, list_ready_tables
from benchmarks.faiss_comparison import compare_recall
from benchmarks.measurement import list_runs, run_binexp
from benchmarks.pages import Table

SIFT_PATH = DATA_DIRECTORY / "vectors" / "sift10k.fvecs"
MNIST_PATH = DATA_DIRECTORY / "images" / "mnist10k.npz"
BIT_COUNT = 64
# Each string holds the flags of one `binexp run`.
NO_LABEL_FLAGS = [
    f"--hashes {BIT_COUNT} --method lsh,offset,distil,probit,pca,itq,spread,dh,bdnn,pq,opq,kmh",
    f"--hashes {BIT_COUNT} --set lsh.orthogonal=true",
]
SUPERVISED_FLAGS = [
    f"--hashes {BIT_COUNT} --method ssh,dsh,subic,ste,learnable,two-head",
    f"--hashes {BIT_COUNT} --method dh,bdnn --set dh.supervised=true --set bdnn.supervised=true",
]
DEFAULT_BIT_COUNT_FLAGS = ["--method sign,threshold,rabitq,vq,kmh-naive"]
ALL_FLAGS = NO_LABEL_FLAGS + SUPERVISED_FLAGS + DEFAULT_BIT_COUNT_FLAGS


@dataclass(frozen=True)
class MethodRuns:
    """The runs on one dataset."""

    by_title: dict[str, dict]
    lsh_by_bit_count: dict[int, dict]


def format_method_title(run: dict) -> str:
    """Return the run's method and the names of its non-default method options."""
    option_names = [option.partition(".")[2] for option in run["method_options"]]
    return ", ".join([f"`{run['method']}`", *option_names])


def run_methods(ledger_path: Path, flag_strings: list[str], *data_flags: object) -> MethodRuns:
    """Run each of `flag_strings`, then `lsh` at every bit count that they produced."""
    for flags in flag_strings:
        run_binexp("run", *flags.split(), *data_flags, "--ledger", ledger_path)
    runs = [run for run in list_runs(ledger_path) if run["current"] and run["hashes"]]
    runs = [run for run in runs if run["method"] != "lsh" or run["hashes"] == BIT_COUNT]
    bit_counts = sorted({run["hashes"] for run in runs})
    hashes_value = ",".join(map(str, bit_counts))
    run_binexp("run", "--hashes", hashes_value, *data_flags, "--ledger", ledger_path)
    lsh_runs = [run for run in list_runs(ledger_path) if run.get("lsh.orthogonal") is False]
    return MethodRuns(
        by_title={format_method_title(run): run for run in runs},
        lsh_by_bit_count={run["hashes"]: run for run in lsh_runs},
    )


def compare_prediction(directory: Path) -> Table:
    """Tabulate each method's `kept` by table, and its mean difference from `lsh` in points."""
    data_paths = list_ready_tables()
    results = [
        run_methods(directory / f"{path.stem}.sqlite", ALL_FLAGS, "--data", path, "--target", "y")
        for path in data_paths
    ]
    rows = []
    for title, first_run in results[0].by_title.items():
        bit_count = first_run["hashes"]
        runs = [result.by_title[title] for result in results]
        kept_texts = [f"{run['kept']:.1%}" for run in runs]
        mean_kept = fmean(run["kept"] for run in runs)
        lsh_mean_kept = fmean(result.lsh_by_bit_count[bit_count]["kept"] for result in results)
        difference_text = "" if title == "`lsh`" else f"{100 * (mean_kept - lsh_mean_kept):+z.1f}"
        level = fmean(run["level_of_bin"] for run in runs)
        level_text = "" if level == 1 else f"{level:.3f}"
        rows.append([title, bit_count, *kept_texts, difference_text, level_text])
    table_titles = [path.stem for path in data_paths]
    return Table(
        "prediction", ["method", "bits", *table_titles, "minus `lsh`", "level of bin"], rows
    )


def tabulate_retrieval(name: str, result: MethodRuns, extra_fields: dict[str, str]) -> Table:
    """Tabulate recall and `extra_fields` by bit count, with `lsh` first at each."""
    runs_by_id = {run["id"]: run for run in result.lsh_by_bit_count.values()}
    runs_by_id |= {run["id"]: run for run in result.by_title.values()}
    runs = sorted(runs_by_id.values(), key=lambda run: (run["hashes"] != BIT_COUNT, run["hashes"]))
    rows = []
    for run in runs:
        hamming_text = f"{run['recall_10_at_100']:.3f}" if run["distance"] == "hamming" else ""
        fields = ["float_recall_10_at_100", *extra_fields.values()]
        score_texts = [f"{run[field]:.3f}" for field in fields]
        rows.append([format_method_title(run), run["hashes"], hamming_text, *score_texts])
    header = ["method", "bits", "recall, Hamming", "recall, float query", *extra_fields]
    return Table(name, header, rows)


def measure_methods(directory: Path) -> Iterator[Table]:
    yield compare_prediction(directory)

    sift_flags = NO_LABEL_FLAGS + DEFAULT_BIT_COUNT_FLAGS
    sift_runs = run_methods(directory / "sift.sqlite", sift_flags, "--data", SIFT_PATH)
    yield tabulate_retrieval("retrieval-sift", sift_runs, {})

    mnist_runs = run_methods(directory / "mnist.sqlite", ALL_FLAGS, "--data", MNIST_PATH)
    yield tabulate_retrieval("retrieval-mnist", mnist_runs, {"mAP": "map", "BSS": "test_bss"})

    yield compare_recall(SIFT_PATH)
