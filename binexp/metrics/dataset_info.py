"""Aggregate statistics of a dataset, for the terminal and the ledger. They contain no data rows."""

import re
from typing import TypedDict

import numpy as np
import pandas as pd

from binexp.core.outcomes import NumericOutcome, Outcome
from binexp.data.dataset import MISSING_KEY, Dataset, FeatureColumn, find_unseen_rows
from binexp.metrics.prediction import OutcomeEvaluator
from binexp.options import EVALUATION_SPLITS
from binexp.records import (
    BlockTotals,
    ColumnInfo,
    DatasetStatistics,
    OptionValues,
    OutcomeInfo,
    SplitInfo,
)
from binexp.utils.hashing import compute_digest

ID_NAME_PATTERN = re.compile(r"(?i:(^|[\W_])u?id$|^(user|customer|account|item)(id)?$)|[a-z]I[dD]$")
# The number of distinct values of an id column, with and without a name that matches the pattern.
MIN_NAMED_ID_COUNT = 20
MIN_UNNAMED_ID_COUNT = 100
MIN_ROWS_PER_ID = 2  # This excludes a row id, whose test values are all unseen.


class DatasetSummary(TypedDict):
    """The dataset metadata for planning. It is cached, so that planning need not read the files."""

    options: OptionValues  # resolved, without the paths
    statistics: DatasetStatistics
    block_totals: BlockTotals


def summarize_dataset(dataset: Dataset) -> DatasetSummary:
    """Compute the options, statistics and block totals that the ledger stores for `dataset`."""
    # The cache and the ledger return lists for tuples, and a new summary must equal a stored one.
    options = {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in dataset.options.items()
    }
    return {
        "options": options,
        "statistics": _compute_statistics(dataset),
        "block_totals": _compute_block_totals(dataset),
    }


def _compute_statistics(dataset: Dataset) -> DatasetStatistics:
    train = dataset.get_slice("train")
    column_infos = [_describe_column(column, train) for column in dataset.columns]
    return {
        "rows": {split: dataset.count_rows(split) for split in dataset.block_edges},
        "outcomes": [_describe_outcome(outcome, dataset) for outcome in dataset.outcomes],
        "columns": column_infos,
        "unseen_ids": _count_unseen_ids(dataset, [info["distinct"] for info in column_infos]),
        "vector_width": None if dataset.vectors is None else dataset.vectors.shape[1],
        "unseen_share": float(dataset.is_unseen.double().mean()),
        "copies": dataset.copy_count,
        "simulated": bool(dataset.true_predictions),
        "test_digest": _compute_test_digest(dataset),
    }


def _compute_test_digest(dataset: Dataset) -> str:
    """Return a digest of the test split's source indices, blocks, labels and weights."""
    test = dataset.get_slice("test")
    arrays = [dataset.source_indices[test], dataset.block_edges["test"]]
    for outcome in dataset.outcomes:
        arrays += [outcome.values[test].numpy(), outcome.weights[test].numpy()]
    return compute_digest(*arrays)


def _describe_outcome(outcome: Outcome, dataset: Dataset) -> OutcomeInfo:
    split_infos: dict[str, SplitInfo] = {}
    for split in dataset.block_edges:
        row_slice = dataset.get_slice(split)
        is_labeled = outcome.weights[row_slice] > 0
        mean = outcome.compute_mean(row_slice)
        if isinstance(outcome, NumericOutcome):
            mean = outcome.center + outcome.scale * mean
        # The base rate is the fraction of the positive or the largest class, or the numeric mean.
        split_infos[split] = {"labelled": int(is_labeled.sum()), "base_rate": float(mean.max())}
        if outcome.kind == "binary":
            positive_count = outcome.values[row_slice][is_labeled].count_nonzero()
            split_infos[split]["positives"] = int(positive_count)
    true_predictions = dataset.true_predictions.get(outcome.name)
    if true_predictions is not None:
        scores = OutcomeEvaluator(outcome, dataset)(true_predictions)
        for split, metrics in scores.metrics.items():
            split_infos[split]["best_bss"] = metrics["bss"]
    return {
        "name": outcome.name,
        "kind": outcome.kind,
        "role": outcome.role,
        "classes": list(outcome.classes),
        "splits": split_infos,
    }


def _describe_column(column: FeatureColumn, train: slice) -> ColumnInfo:
    is_missing = column.keys[train] == MISSING_KEY
    return {
        "name": column.name,
        "kind": column.kind,
        "distinct": len(pd.unique(column.keys[train][~is_missing])),
        "missing": float(is_missing.mean()),
    }


def _count_unseen_ids(dataset: Dataset, distinct_counts: list[int]) -> dict[str, int]:
    """Return, by id column, the number of test rows whose value occurs in no training row.

    The id columns are those that match `ID_NAME_PATTERN`, or else the discrete column with the
    highest cardinality. `distinct_counts` has the cardinality of each of `dataset.columns`.
    """
    train = dataset.get_slice("train")
    test = dataset.get_slice("test")
    cardinalities = {
        column: count
        for column, count in zip(dataset.columns, distinct_counts, strict=True)
        if MIN_NAMED_ID_COUNT <= count <= train.stop / MIN_ROWS_PER_ID
        if column.kind == "category" or column.is_integer_valued(train)
    }
    id_columns = [column for column in cardinalities if ID_NAME_PATTERN.search(column.name)]
    has_named_ids = bool(id_columns)
    if not has_named_ids:
        candidates = [
            column for column, count in cardinalities.items() if count >= MIN_UNNAMED_ID_COUNT
        ]
        id_columns = sorted(candidates, key=cardinalities.__getitem__)[-1:]
    unseen_counts = {}
    for column in id_columns:
        unseen_count = int(find_unseen_rows([column], train, test).sum())
        # An integer column with unseen values and no id name is more likely a quantity.
        if has_named_ids or column.kind == "category" or not unseen_count:
            unseen_counts[column.name] = unseen_count
    return unseen_counts


def _compute_block_totals(dataset: Dataset) -> BlockTotals:
    """Return the label sums by outcome, split and block.

    They determine the error of the constant prediction on any resample of the blocks.
    """
    totals: BlockTotals = {}
    for outcome in dataset.outcomes:
        evaluator = OutcomeEvaluator(outcome, dataset)
        totals[outcome.name] = {}
        for split in EVALUATION_SPLITS:
            y_true = evaluator.skill_scorers[split].y_true
            weights = evaluator.skill_scorers[split].weights
            squares = y_true.square().sum(dim=1)
            totals[outcome.name][split] = {
                "rows": np.diff(dataset.block_edges[split]).tolist(),
                "weight": evaluator.sum_by_block(split, weights).tolist(),
                "sum": evaluator.sum_by_block(split, weights[:, None] * y_true).tolist(),
                "squares": evaluator.sum_by_block(split, weights * squares).tolist(),
            }
    return totals
