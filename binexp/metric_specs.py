"""The declaration of each metric. Record fields, table columns and `show` derive from it.

The numerical stages do not import this module, so editing a label makes no run stale.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from binexp.options import EVALUATION_SPLITS, NEIGHBOR_COUNT, RECALL_DEPTHS, SPLITS


@dataclass(frozen=True)
class MetricSpec:
    name: str  # the key under which a stage records it
    label: str  # in column headings; a line break marks where it may wrap
    number_format: str = ".4f"
    splits: tuple[str, ...] = ()  # each gives a field SPLIT_NAME; with none, the field is NAME
    title: str | None = None  # if set, `table --metric` offers a table of this metric alone
    cli_name: str | None = None  # that value of `--metric`, if it is not `name` with hyphens
    greater_is_better: bool = True
    ideal_value: float | None = None  # if set, a value closer to it is better
    summary_format: str | None = None  # replaces `number_format` in the summary of one run

    @property
    def field_names(self) -> list[str]:
        return [f"{split}_{self.name}" for split in self.splits] or [self.name]


def list_field_names(specs: Iterable[MetricSpec]) -> list[str]:
    return [name for spec in specs for name in spec.field_names]


def _index_by_name(*specs: MetricSpec) -> dict[str, MetricSpec]:
    return {spec.name: spec for spec in specs}


# Recorded for each outcome.
SKILL_METRICS = _index_by_name(
    MetricSpec("bss", "BSS", splits=SPLITS),
    MetricSpec("bss_se", "std err", splits=SPLITS),
)
HEAD_METRICS = _index_by_name(
    MetricSpec("best_epoch", "best\nepoch", ".0f"),
    MetricSpec("live_bits", "live\nbits", ",.0f", greater_is_better=False),
)
PREDICTION_METRICS = _index_by_name(
    MetricSpec("accuracy", "accuracy", splits=EVALUATION_SPLITS, title="Accuracy"),
    MetricSpec(
        "log_loss", "log loss", splits=EVALUATION_SPLITS, title="Log loss", greater_is_better=False
    ),
    MetricSpec("auc", "AUC", splits=EVALUATION_SPLITS, title="Area under the ROC curve"),
    MetricSpec(
        "mae",
        "MAE",
        "#.5g",
        splits=EVALUATION_SPLITS,
        title="Mean absolute error",
        greater_is_better=False,
    ),
    MetricSpec(
        "calibration_error",
        "calibration\nerror",
        splits=EVALUATION_SPLITS,
        title="Calibration error",
        cli_name="calibration",
        greater_is_better=False,
    ),
    MetricSpec(
        "calibration_ratio",
        "calibration\nratio",
        splits=EVALUATION_SPLITS,
        title="Mean prediction over mean outcome",
        ideal_value=1,
        summary_format=".3f",
    ),
    MetricSpec("seen_bss", "BSS, all\nseen", splits=("test",)),
    MetricSpec("unseen_bss", "BSS, some\nunseen", splits=("test",)),
)
OUTCOME_METRICS = SKILL_METRICS | HEAD_METRICS | PREDICTION_METRICS

# Recorded once for each run.
ENCODER_METRICS = _index_by_name(
    MetricSpec("parameters", "look-up\nparameters", ",.0f"),
    MetricSpec("encoder_parameters", "encoder\nparameters", ",.0f"),
    MetricSpec("pretrained_epochs", "pretrained\nepochs", ".0f"),
)
BIT_METRICS = _index_by_name(
    MetricSpec("explained_variance", "explained\nvariance", ".0%"),
    MetricSpec("bit_balance", "balance", ".2f"),
    MetricSpec("bit_correlation", "correlation", ".2f", greater_is_better=False),
    MetricSpec("dead_bits", "dead\nbits", ".0f", greater_is_better=False),
    MetricSpec("distinct_codes", "distinct\ncodes", ".0%"),
)
LEVEL_OF_BIN = MetricSpec("level_of_bin", "level\nof bin", ".2f")
SOFT_CODE_METRICS = _index_by_name(
    MetricSpec("soft_bss", "soft", splits=SPLITS),
    MetricSpec("rounded_bss", "rounded", splits=SPLITS),
)
# NAME is on test. The prefixes `val_` and `float_` select validation and float queries.
SEARCH_METRICS = _index_by_name(
    *(
        MetricSpec(name, f"{NEIGHBOR_COUNT}@{depth}", ".3f")
        for name, depth in RECALL_DEPTHS.items()
    ),
    MetricSpec("map", "mAP", ".3f"),
)
