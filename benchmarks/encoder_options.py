"""Scores of the encoder's options: compact embedders, SCARF pre-training and prototypes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

import binexp
from benchmarks.pages import ROOT_DIRECTORY, Table

# Each maps a dataset's title to its `data` value in the experiment file.
EMBEDDER_DATASETS = {
    "Criteo": "data/clicks/criteo-*.csv.gz",
    "MovieLens": "data/clicks/movielens.csv.gz",
}
SCARF_DATASETS = {
    "phoneme": "data/cc18/phoneme.arff.gz",
    "spambase": "data/cc18/spambase.arff.gz",
}
PROTOTYPE_DATASETS = {
    "letter": "data/cc18/letter.arff.gz",
    "MNIST": "data/images/mnist10k.npz",
}

EMBEDDER_BUDGETS = ["1/4", "1/8"]
# Test accuracy in percent as (control, SCARF), over 30 splits (Bahri et al., 2022).
SCARF_PAPER_ACCURACIES = {
    ("phoneme", "all"): (85.25, 87.55),
    ("phoneme", "30% noise"): (83.29, 85.39),
    ("phoneme", "25% labeled"): (81.95, 84.81),
    ("spambase", "all"): (93.40, 94.46),
    ("spambase", "30% noise"): (91.37, 93.21),
    ("spambase", "25% labeled"): (91.60, 93.60),
}
SCARF_SPLIT_SEEDS = [0, 1, 2, 3, 4]
OBJECTIVES = ["softmax", "prototypes"]
PROTOTYPE_CODES = [("lsh", 16), ("lsh", 64), ("distil", 16), ("distil", 64)]


def read_dataset_options(experiment: str, data: str) -> list[dict[str, Any]]:
    """Return the entries of the experiment's `datasets` list whose `data` option equals `data`."""
    path = ROOT_DIRECTORY / "experiments" / f"{experiment}.yaml"
    entries = yaml.safe_load(path.read_text("utf-8"))["datasets"]
    return [entry for entry in entries if entry["data"] == data]


def run_grid(directory: Path, dataset_options: dict[str, Any], **arguments: Any) -> pd.DataFrame:
    """Call `binexp.run` on one dataset, with one thread and a ledger in `directory`."""
    runs = binexp.run(
        options=dataset_options, ledger=directory / "ledger.sqlite", threads=1, **arguments
    )
    errors = runs.error.dropna()
    if not errors.empty:
        raise RuntimeError(f"a run on {dataset_options['data']} failed: {errors.iloc[0]}")
    return runs


def describe_labels(options: dict[str, Any] | pd.Series) -> str:
    """Return a row label for the label noise or subsampling that `options` selects."""
    options = pd.Series(options).dropna()
    if options.get("label_noise", 0) > 0:
        return f"{options['label_noise']:.0%} noise"
    if options.get("labelled", 1) < 1:
        return f"{options['labelled']:.0%} labeled"
    if options.get("labels_per_class"):
        return f"{options['labels_per_class']} per class"
    if options.get("imbalance", 1) > 1:
        return f"imbalanced, {options['imbalance']:.0f} to 1"
    return "all"


def format_difference(differences: pd.Series, decimal_count: int) -> str:
    """Return the mean of paired `differences` with its standard error."""
    return f"{differences.mean():+.{decimal_count}f} ± {differences.sem():.{decimal_count}f}"


def measure_embedders(directory: Path) -> Iterator[Table]:
    """Yield one table for each dataset, with a row for each embedder and budget."""
    header = ["embedder", "budget", "BSS", "BSS, unseen", "BSS, `lsh`"]
    for title, data in EMBEDDER_DATASETS.items():
        (dataset_options,) = read_dataset_options("embedders", data)
        runs = run_grid(directory, dataset_options, experiment="embedders", budget=EMBEDDER_BUDGETS)
        lsh_bss_by_baseline = runs[runs.method == "lsh"].set_index("baseline_run").test_bss
        rows = []
        for run in runs[runs.method == "dense"].itertuples():
            if run.embedder == "full":
                budget_text = f"{run.parameters:,.0f} parameters"
            else:
                budget_text = f"1/{1 / run.budget:.0f}"
            scores = [run.test_bss, run.test_unseen_bss, lsh_bss_by_baseline[run.id]]
            score_texts = [f"{score:.4f}" for score in scores]
            rows.append([f"`{run.embedder}`", budget_text, *score_texts])
        yield Table(f"embedders-{title.lower()}", header, rows)


def measure_scarf_accuracy(directory: Path) -> Table:
    """Compare the accuracy of the paper's network with and without pre-training."""
    rows = []
    for title, data in SCARF_DATASETS.items():
        (dataset_options,) = read_dataset_options("scarf", data)
        runs = run_grid(directory, dataset_options, experiment="scarf")
        for labels, group in runs.groupby(runs.apply(describe_labels, axis=1), sort=False):
            accuracies = group.pivot(index="split_seed", columns="pretrain", values="test_accuracy")
            percentages = 100 * accuracies
            paper_control, paper_scarf = SCARF_PAPER_ACCURACIES[title, labels]
            rows.append(
                [
                    title,
                    labels,
                    f"{percentages['none'].mean():.2f}",
                    format_difference(percentages["scarf"] - percentages["none"], 2),
                    f"{paper_control:.2f}",
                    f"{paper_scarf - paper_control:+.2f}",
                ]
            )
    header = ["data", "labels", "control", "gain", "paper: control", "paper: gain"]
    return Table("scarf-accuracy", header, rows)


def measure_scarf_codes(directory: Path) -> Table:
    """Measure the change in test BSS from pre-training the default encoder, on phoneme."""
    (dataset_options,) = read_dataset_options("scarf", SCARF_DATASETS["phoneme"])
    runs = run_grid(
        directory,
        dataset_options,
        pretrain=["none", "scarf"],
        method=["lsh", "distil"],
        hashes=64,
        split_seed=SCARF_SPLIT_SEEDS,
        labelled=[1, 0.25],
    )
    rows = []
    for labels, group in runs.groupby(runs.apply(describe_labels, axis=1), sort=False):
        bss = group.pivot(index="split_seed", columns=["pretrain", "method"], values="test_bss")
        gains = bss["scarf"] - bss["none"]
        gain_texts = [format_difference(gains[method], 3) for method in ("dense", "lsh", "distil")]
        rows.append([labels, *gain_texts])
    return Table("scarf-codes", ["labels", "dense", "`lsh`, 64 bits", "`distil`, 64 bits"], rows)


def measure_scarf(directory: Path) -> Iterator[Table]:
    yield measure_scarf_accuracy(directory)
    yield measure_scarf_codes(directory)


def measure_prototype_accuracy(directory: Path) -> Table:
    """Compare the test accuracy of both objectives, by embedding dimension."""
    rows = []
    for title, data in PROTOTYPE_DATASETS.items():
        for dataset_options in read_dataset_options("prototypes", data):
            runs = run_grid(directory, dataset_options, experiment="prototypes", method="dense")
            runs = runs[runs.method == "dense"]
            percentages = 100 * runs.pivot(
                index="encoder.output_width", columns="objective", values="test_accuracy"
            )
            cell_texts = [
                f"{row.softmax:.1f} / {row.prototypes:.1f}" for row in percentages.itertuples()
            ]
            rows.append([title, describe_labels(dataset_options), *cell_texts])
    dimension_titles = [f"{dimension} dimensions" for dimension in percentages.index]
    return Table("prototypes-accuracy", ["data", "labels", *dimension_titles], rows)


def measure_joint_prototypes(directory: Path) -> Table:
    """Compare both objectives on a class and a number that share three dimensions."""
    (dataset_options,) = read_dataset_options("prototypes", "rotated-digits")
    runs = run_grid(directory, dataset_options, experiment="prototypes", method="dense")
    rows = [
        [run["objective"], f"{run['test_accuracy']:.1%}", f"{run['test_mae.angle']:.1f}"]
        for run in runs[runs.method == "dense"].to_dict("records")
    ]
    return Table("prototypes-joint", ["objective", "accuracy", "angle MAE, degrees"], rows)


def measure_prototype_codes(directory: Path) -> Table:
    """Compare the test BSS of codes under both objectives, with all labels."""
    rows = []
    for title, data in PROTOTYPE_DATASETS.items():
        dataset_options = read_dataset_options("prototypes", data)[0]
        runs = run_grid(
            directory,
            dataset_options,
            objective=OBJECTIVES,
            method=["lsh", "distil"],
            hashes=[16, 64],
        )
        for objective, group in runs.groupby("objective", sort=False):
            code_bss = group.set_index(["method", "hashes"]).test_bss
            scores = [group[group.method == "dense"].test_bss.item()]
            scores += [code_bss[code] for code in PROTOTYPE_CODES]
            rows.append([title, objective, *(f"{score:.3f}" for score in scores)])
    code_titles = [f"`{method}`, {bit_count} bits" for method, bit_count in PROTOTYPE_CODES]
    return Table("prototypes-codes", ["data", "objective", "dense", *code_titles], rows)


def measure_prototypes(directory: Path) -> Iterator[Table]:
    yield measure_prototype_accuracy(directory)
    yield measure_joint_prototypes(directory)
    yield measure_prototype_codes(directory)
