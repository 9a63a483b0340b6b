"""The values of `table --metric`, and the columns that each one shows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from binexp.exceptions import make_unknown_name_error
from binexp.metric_specs import (
    BIT_METRICS,
    ENCODER_METRICS,
    HEAD_METRICS,
    LEVEL_OF_BIN,
    PREDICTION_METRICS,
    SEARCH_METRICS,
    SKILL_METRICS,
    SOFT_CODE_METRICS,
    MetricSpec,
)
from binexp.options import RANKING_RECALL, RECALL_DEPTHS, TIMED_STAGES
from binexp.report.table import TableColumn

SCORE_FORMAT = ".4f"
DIFFERENCE_FORMAT = "+.4f"
KEPT_FORMAT = ".1%"
SECONDS_FORMAT = ".2f"


@dataclass(frozen=True, kw_only=True)
class TableMetric:
    """A value of `table --metric`."""

    title: str
    # Takes the names of the outcomes, with the first target first.
    make_columns: Callable[[list[str]], list[TableColumn]]
    primary_field: str  # the field for intervals, pivot tables and win matrices
    requires_outcome: bool = True
    greater_is_better: bool = True
    ideal_value: float | None = None  # if set, a value closer to it is better

    def compute_score(self, value: float) -> float:
        """Return a `value` of `primary_field` on a scale where greater is better."""
        if self.ideal_value is not None:
            return -abs(value - self.ideal_value)
        return value if self.greater_is_better else -value


def make_metric_column(
    spec: MetricSpec, split: str | None = None, *, is_optional: bool = False
) -> TableColumn:
    """Return the column of `spec` on `split`, which is None for a metric that has no splits."""
    key = f"{split}_{spec.name}" if split else spec.name
    heading = spec.label if "\n" in spec.label else f"{split or ''}\n{spec.label}"
    return TableColumn(key, heading, spec.number_format, is_optional=is_optional)


def make_summary_column(spec: MetricSpec) -> TableColumn:
    """Return the test column of `spec` for the summary of one run."""
    column = make_metric_column(spec, "test")
    return replace(column, number_format=spec.summary_format or spec.number_format)


def _make_outcome_columns(
    spec: MetricSpec, outcomes: list[str], target_splits: tuple[str, ...] = ("test", "val")
) -> list[TableColumn]:
    """Return a test column for each secondary outcome, then the first target's `target_splits`."""
    target, *secondary_outcomes = outcomes
    columns = [
        TableColumn(f"test_{spec.name}.{outcome}", f"test\n{outcome}", spec.number_format)
        for outcome in secondary_outcomes
    ]
    columns += [
        TableColumn(f"{split}_{spec.name}", f"{split}\n{target}", spec.number_format)
        for split in target_splits
    ]
    return columns


def _make_bss_columns(outcomes: list[str]) -> list[TableColumn]:
    target, *secondary_outcomes = outcomes
    return [
        *_make_outcome_columns(SKILL_METRICS["bss"], outcomes, ("test", "val", "train")),
        make_metric_column(SOFT_CODE_METRICS["soft_bss"], "test", is_optional=True),
        make_metric_column(HEAD_METRICS["best_epoch"]),
        make_metric_column(LEVEL_OF_BIN, is_optional=True),
        TableColumn(
            "difference",
            "minus\nbaseline",
            DIFFERENCE_FORMAT,
            is_optional=True,
            starts_section=True,
        ),
        TableColumn("difference_margin", "paired\n±", SCORE_FORMAT, is_optional=True),
        TableColumn("kept", f"kept\n{target}", KEPT_FORMAT, starts_section=True),
        *(TableColumn(f"kept.{name}", f"kept\n{name}", KEPT_FORMAT) for name in secondary_outcomes),
        make_metric_column(BIT_METRICS["explained_variance"], is_optional=True),
    ]


def _make_kept_columns(outcomes: list[str]) -> list[TableColumn]:
    target, *secondary_outcomes = outcomes
    return [
        *(TableColumn(f"kept.{name}", f"test\n{name}", KEPT_FORMAT) for name in secondary_outcomes),
        TableColumn("kept", f"test\n{target}", KEPT_FORMAT),
        TableColumn("val_kept", f"val\n{target}", KEPT_FORMAT),
        make_metric_column(BIT_METRICS["explained_variance"], is_optional=True),
    ]


def _make_unseen_columns(_outcomes: list[str]) -> list[TableColumn]:
    return [
        make_metric_column(ENCODER_METRICS["parameters"]),
        make_metric_column(SKILL_METRICS["bss"], "test"),
        TableColumn("test_seen_bss", "all values\nseen", SCORE_FORMAT),
        TableColumn("test_unseen_bss", "some\nunseen", SCORE_FORMAT),
    ]


def _make_live_bit_columns(_outcomes: list[str]) -> list[TableColumn]:
    return [
        make_metric_column(HEAD_METRICS["live_bits"]),
        make_metric_column(SKILL_METRICS["bss"], "test"),
    ]


def _make_bit_columns(_outcomes: list[str]) -> list[TableColumn]:
    return [
        make_metric_column(spec, is_optional=spec.name == "explained_variance")
        for spec in (*BIT_METRICS.values(), LEVEL_OF_BIN)
    ]


def _make_time_columns(_outcomes: list[str]) -> list[TableColumn]:
    stage_columns = [
        TableColumn(f"{stage}_seconds", f"\n{stage}", SECONDS_FORMAT, is_optional=True)
        for stage in TIMED_STAGES
    ]
    return [*stage_columns, TableColumn("seconds", "all\nstages", SECONDS_FORMAT)]


def _make_search_columns(test_fields: list[str], primary_field: str) -> list[TableColumn]:
    """Return columns for `test_fields`, and for `primary_field` on val and with float queries."""
    specs = [SEARCH_METRICS[field] for field in test_fields]
    primary = SEARCH_METRICS[primary_field]
    return [
        TableColumn("distance", "\ndistance"),
        *(TableColumn(spec.name, f"test\n{spec.label}", spec.number_format) for spec in specs),
        make_metric_column(primary, "val"),
        TableColumn(
            f"float_{primary.name}", f"float query\n{primary.label}", primary.number_format
        ),
    ]


def _make_prediction_metrics() -> dict[str, TableMetric]:
    """Return a `TableMetric` for each titled prediction metric, by its `--metric` value."""
    metrics = {}
    for spec in PREDICTION_METRICS.values():
        if spec.title:
            metrics[spec.cli_name or spec.name.replace("_", "-")] = TableMetric(
                title=spec.title,
                make_columns=partial(_make_outcome_columns, spec),
                primary_field=f"test_{spec.name}",
                greater_is_better=spec.greater_is_better,
                ideal_value=spec.ideal_value,
            )
    return metrics


TABLE_METRICS = {
    "bss": TableMetric(
        title="Brier skill score",
        make_columns=_make_bss_columns,
        primary_field="test_bss",
    ),
    "kept": TableMetric(
        title="Fraction of the baseline's BSS",
        make_columns=_make_kept_columns,
        primary_field="kept",
    ),
    **_make_prediction_metrics(),
    "unseen": TableMetric(
        title="BSS on rows with and without unseen values",
        make_columns=_make_unseen_columns,
        primary_field="test_bss",
    ),
    "live-bits": TableMetric(
        title="Live bits",
        make_columns=_make_live_bit_columns,
        primary_field="live_bits",
        greater_is_better=False,
    ),
    "bits": TableMetric(
        title="Code metrics",
        make_columns=_make_bit_columns,
        primary_field="distinct_codes",
        requires_outcome=False,
    ),
    "time": TableMetric(
        title="Seconds",
        make_columns=_make_time_columns,
        primary_field="seconds",
        requires_outcome=False,
        greater_is_better=False,
    ),
    "recall": TableMetric(
        title="Recall",
        make_columns=lambda _outcomes: _make_search_columns([*RECALL_DEPTHS], RANKING_RECALL),
        primary_field=RANKING_RECALL,
        requires_outcome=False,
    ),
    "map": TableMetric(
        title="Mean average precision",
        make_columns=lambda _outcomes: _make_search_columns(["map"], "map"),
        primary_field="map",
        requires_outcome=False,
    ),
}


def get_metric(name: str) -> TableMetric:
    """Return the metric `name`, ignoring case and treating `_` as `-`, or raise `InputError`."""
    normalized_name = name.lower().replace("_", "-")
    if normalized_name not in TABLE_METRICS:
        raise make_unknown_name_error("metric", name, TABLE_METRICS)
    return TABLE_METRICS[normalized_name]


def resolve_metric(metric: TableMetric, outcomes: list[str]) -> TableMetric:
    """Return `metric`, or recall if `metric` requires an outcome and `outcomes` is empty."""
    if metric.requires_outcome and not outcomes:
        return TABLE_METRICS["recall"]
    return metric
