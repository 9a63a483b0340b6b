"""Test BSS of the default encoder compared with CatBoost."""

from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import pandas as pd
from sklearn.metrics import d2_brier_score

import binexp
from benchmarks.datasets import DATA_DIRECTORY, REFERENCE_LEDGER, list_ready_tables
from benchmarks.pages import Table
from binexp.data.loading import prepare_dataset
from binexp.options import DataOptions, LabelCorruptionOptions, ReadOptions

NUMERIC_TABLES = ("phoneme", "spambase")
SPLIT_SEEDS = range(5)


def score_catboost(data_path: Path, target: str, split_seed: int) -> float:
    """Return CatBoost's test BSS, trained and scored on the rows of binexp's split."""
    from catboost import CatBoostClassifier

    options = DataOptions(data=str(data_path), target=target, split_seed=split_seed)
    dataset = prepare_dataset(options, ReadOptions(), LabelCorruptionOptions())
    features = pd.DataFrame(
        {
            column.name: column.keys if column.numbers is None else column.numbers
            for column in dataset.columns
        }
    )
    labels = dataset.outcomes[0].values.numpy()
    train_slice, val_slice, test_slice = map(dataset.get_slice, dataset.block_edges)
    model = CatBoostClassifier(
        iterations=600,
        learning_rate=0.08,
        early_stopping_rounds=50,
        cat_features=[column.name for column in dataset.columns if column.numbers is None],
        verbose=0,
        allow_writing_files=False,
    )
    validation_set = (features[val_slice], labels[val_slice])
    model.fit(features[train_slice], labels[train_slice], eval_set=validation_set)
    probabilities = model.predict_proba(features[test_slice])[:, 1]
    return d2_brier_score(labels[test_slice], probabilities)


def format_row(title: str, catboost_bss: float, binexp_bss: float) -> list[object]:
    return [title, f"{catboost_bss:.4f}", f"{binexp_bss:.4f}", f"{binexp_bss / catboost_bss:.3f}"]


def measure_encoder(directory: Path) -> Iterator[Table]:
    """Average the reference ledger's seeds on tables with a fixed split, else `SPLIT_SEEDS`."""
    rows = []
    baselines = binexp.read_runs(REFERENCE_LEDGER, experiment="frontier", where="method = dense")
    for data_path in list_ready_tables():
        binexp_bss = baselines[baselines.data.str.endswith(data_path.name)].test_bss.mean()
        rows.append(format_row(data_path.stem, score_catboost(data_path, "y", 0), binexp_bss))

    ledger_path = directory / "ledger.sqlite"
    for title in NUMERIC_TABLES:
        data_path = DATA_DIRECTORY / "cc18" / f"{title}.arff.gz"
        runs = binexp.run(
            data_path, target="class", method="dense", split_seed=SPLIT_SEEDS, ledger=ledger_path
        )
        catboost_bss = fmean(score_catboost(data_path, "class", seed) for seed in SPLIT_SEEDS)
        rows.append(format_row(title, catboost_bss, runs.test_bss.mean()))
    yield Table("catboost", ["table", "CatBoost", "binexp", "ratio"], rows)
