"""The ledger's SQL tables, and `RunRecord`, a row of the `runs` table.

`docs/operations.md` describes the JSON columns. Table and column names are part of the file format.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from sqlalchemy import (
    CheckConstraint,
    Column,
    Float,
    ForeignKey,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
)

from binexp.fingerprint import compute_fingerprint
from binexp.options import BASELINE, RECALL_DEPTHS
from binexp.records import OptionValues, RunSummary, get_run_metrics, get_split_scores

APPLICATION_ID = int.from_bytes(b"bexp", "big")
FORMAT_VERSION = 1

# The values of `runs.status`.
DONE = "done"
FAILED = "failed"

SCORE_TOLERANCE = 1e-6  # Scores that differ by at most this much count as equal.

# A SQLite migration rebuilds the table, and only named constraints can be carried over.
metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "ix": "ix_%(table_name)s_%(column_0_name)s",
        "ck": "ck_%(table_name)s_%(constraint_name)s",
    }
)

datasets = Table(
    "datasets",
    metadata,
    Column("id", Text, primary_key=True),
    Column("description", Text, nullable=False),
    Column("blocks", Text, nullable=False),
)

runs = Table(
    "runs",
    metadata,
    Column("id", Text, primary_key=True),
    Column("key", Text, nullable=False, index=True),
    Column("dataset", ForeignKey("datasets.id"), nullable=False),
    Column("baseline", ForeignKey("runs.id")),
    Column("status", Text, nullable=False),
    Column("error", Text),
    Column("finished", Float, nullable=False),
    Column("code", Text, nullable=False),
    Column("modules", Text, nullable=False),
    Column("options", Text, nullable=False),
    Column("summary", Text, nullable=False),
    CheckConstraint("status IN ('done', 'failed')", name="status"),
)

# Separate from `runs`, so that listing runs does not read the pages of the learning curves.
details = Table(
    "details",
    metadata,
    Column("run", ForeignKey("runs.id"), primary_key=True),
    Column("details", Text, nullable=False),
    Column("block_errors", LargeBinary, nullable=False),
)

# The run keys that each experiment requested, with order and time. Experiments can share a run.
requests = Table(
    "requests",
    metadata,
    Column("experiment", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("position", Integer, nullable=False),
    Column("requested", Float, nullable=False),
)


@dataclass(frozen=True, slots=True)
class RunRecord:
    """A row of the `runs` table. The fields have the names and the order of its columns.

    Attributes
    ----------
    id
        The unique id of the run.
    key
        The run key, which is equal for runs with the same options and data.
    dataset
        The id of the dataset.
    baseline
        The id of the dense baseline run, or None if this run is a baseline.
    status
        `DONE` or `FAILED`.
    error
        The error message of a failed run.
    finished
        The completion time, as Unix time in seconds.
    code
        The fingerprint of the source code of `modules` at the time of the run.
    modules
        The names of the modules that determine the result, separated by spaces.
    options
        The option values, by option name.
    summary
        The values that result tables show, such as the scores by outcome, split and metric.
    """

    id: str
    key: str
    dataset: str
    baseline: str | None
    status: str
    error: str | None
    finished: float
    code: str
    modules: str
    options: OptionValues
    summary: RunSummary

    @property
    def is_done(self) -> bool:
        return self.status == DONE

    @property
    def is_baseline(self) -> bool:
        return bool(self.options["method"] == BASELINE)

    @property
    def is_stale(self) -> bool:
        """Whether the source code of `modules` has changed since the run."""
        return compute_fingerprint(tuple(self.modules.split())) != self.code

    @property
    def scores(self) -> dict[str, float]:
        """The recall metrics by name, and each Brier skill score as `<split>_bss.<outcome>`."""
        metrics = get_run_metrics(self.summary)
        scores = {name: metrics[name] for name in RECALL_DEPTHS if name in metrics}
        for name, outcome in self.summary.get("outcomes", {}).items():
            for split, split_scores in get_split_scores(outcome).items():
                scores[f"{split}_bss.{name}"] = split_scores["bss"]
        return scores

    def compute_drift(self, reference: "RunRecord") -> float:
        """Return the maximum absolute difference from the `scores` of `reference`.

        Both runs must use the same dataset. Return 0 if they have no score in common.
        """
        scores = self.scores
        reference_scores = reference.scores
        common_names = scores.keys() & reference_scores.keys()
        return max((abs(scores[name] - reference_scores[name]) for name in common_names), default=0)


def select_current_records(records: Iterable[RunRecord]) -> dict[str, RunRecord]:
    """Return the newest successful run of each key, or else its newest failed run.

    `records` must be sorted oldest first.
    """
    current_by_key: dict[str, RunRecord] = {}
    for record in records:
        current = current_by_key.get(record.key)
        if record.is_done or current is None or not current.is_done:
            current_by_key[record.key] = record
    return current_by_key
