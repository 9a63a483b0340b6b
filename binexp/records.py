"""The types of the JSON documents in a ledger. `docs/operations.md` describes their contents."""

from typing import Any, NotRequired, TypedDict

OptionValues = dict[str, Any]  # by option name
MetricValues = dict[str, Any]  # by field name
# A run or a table row as it is filtered and printed. Its fields depend on the outcomes' names.
FlatRecord = dict[str, Any]
Manifest = dict[str, Any]  # the contents of `bundle.json`


class SplitInfo(TypedDict):
    """The labels of one outcome in one split."""

    labelled: int
    base_rate: float  # the fraction of the positive or largest class, or a numeric mean
    positives: NotRequired[int]  # for a binary outcome
    best_bss: NotRequired[float]  # of a simulator's true probabilities


class OutcomeInfo(TypedDict):
    name: str
    kind: str
    role: str
    classes: list[str]
    splits: dict[str, SplitInfo]


class ColumnInfo(TypedDict):
    name: str
    kind: str
    distinct: int
    missing: float  # fraction of the training rows


class DatasetStatistics(TypedDict):
    """The keys of `DatasetInfo` that are computed from the rows."""

    rows: dict[str, int]  # by split
    outcomes: list[OutcomeInfo]
    columns: list[ColumnInfo]
    unseen_ids: dict[str, int]  # by id column, the number of test rows with an unseen value
    vector_width: int | None  # None for tabular data
    unseen_share: float | None  # None if the ledger predates it
    copies: int
    simulated: bool
    test_digest: str


class DatasetInfo(DatasetStatistics):
    """The `datasets.description` column."""

    options: OptionValues  # resolved, with paths relative to the ledger
    identity: OptionValues  # `options` with file digests for paths; empty if the ledger predates it
    source: str  # equal for datasets that differ only in `split_seed`


class SplitTotals(TypedDict):
    """Sums over each block of a held-out split."""

    rows: list[int]
    weight: list[float]
    sum: list[list[float]]  # (block_count, output_count)
    squares: list[float]


BlockTotals = dict[str, dict[str, SplitTotals]]  # `datasets.blocks`: by outcome, then by split


class OutcomeScores(TypedDict):
    """One run's results for one outcome. Each split maps metric names to values."""

    train: dict[str, float]
    val: dict[str, float]
    test: dict[str, float]
    best_epoch: int | None
    live_bits: int | None


class RunSummary(TypedDict):
    """The `runs.summary` column. It also holds the fields that `get_run_metrics` returns."""

    method_options: list[str]  # the names of those that differ from their defaults
    outcomes: NotRequired[dict[str, OutcomeScores]]  # absent if the run failed
    level_of_bin: NotRequired[float | None]


class OutcomeCurves(TypedDict):
    curve: list[float]  # validation BSS by epoch
    reliability: list[list[float]]  # [weight, mean prediction, mean label] of each test bin


class RunDetails(TypedDict):
    """The `details.details` column."""

    seconds: dict[str, float]  # by stage
    threads: int
    device: str
    versions: dict[str, str | None]  # by package, with `python` and `commit`
    processors: list[str]
    outcomes: NotRequired[dict[str, OutcomeCurves]]  # absent if the run failed
    level_by_epoch: NotRequired[list[float]]
    recall_by_depth: NotRequired[list[list[float]]]  # [depth, recall]


def get_split_scores(scores: OutcomeScores) -> dict[str, dict[str, float]]:
    """Return the metrics in `scores` by split."""
    return {"train": scores["train"], "val": scores["val"], "test": scores["test"]}


def get_run_metrics(summary: RunSummary) -> MetricValues:
    """Return the fields of `summary` that belong to no outcome: code metrics and timings."""
    metrics: MetricValues = dict(summary)
    metrics.pop("outcomes", None)
    return metrics
