"""Pairwise wins of configurations over several datasets, counted as in the SCARF paper."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from binexp.analysis.grouping import DatasetResults, make_row_labels
from binexp.analysis.results import RunResults
from binexp.analysis.statistics import compute_welch_p_value
from binexp.options import LABEL_CORRUPTION_NAMES
from binexp.records import FlatRecord
from binexp.report.columns import TableMetric
from binexp.report.table import Table, TableColumn, make_shared_option_notes
from binexp.utils.formatting import format_option

WIN_SIGNIFICANCE_LEVEL = 0.05
GAIN_SIGNIFICANCE_LEVEL = 0.20
# With more configurations, only CSV and JSON include the pairwise columns.
MAX_VISIBLE_CONFIG_COUNT = 8


@dataclass(frozen=True)
class ConfigScores:
    """The scores of one configuration's replicates on each dataset. Greater is better."""

    run: FlatRecord  # any of its runs, for the label
    scores_by_dataset: dict[str, list[float]]  # by title


def make_win_tables(
    datasets: list[DatasetResults], metric: TableMetric, results: RunResults
) -> list[Table]:
    """Return a win matrix for each label corruption setting.

    A matrix needs at least two configurations that each have replicates on several datasets.
    """
    field = metric.primary_field
    configs_by_corruption: dict[str, dict[str, ConfigScores]] = defaultdict(dict)
    for dataset in datasets:
        options = dataset.dataset_info["options"]
        corruption_label = ", ".join(
            format_option(name, options[name]) for name in LABEL_CORRUPTION_NAMES if name in options
        )
        for group in dataset.groups:
            run = group.mean_run
            if len(group.runs) > 1 and run.get(field) is not None:
                key = results.get_config_key(run) + run["code_version"]
                configs_by_key = configs_by_corruption[corruption_label]
                config = configs_by_key.setdefault(key, ConfigScores(run, {}))
                scores = [metric.compute_score(replicate[field]) for replicate in group.runs]
                config.scores_by_dataset[dataset.title] = scores

    tables = []
    for corruption_label, configs_by_key in configs_by_corruption.items():
        configs = [
            config for config in configs_by_key.values() if len(config.scores_by_dataset) > 1
        ]
        if len(configs) > 1:
            tables.append(_make_win_table(configs, metric, corruption_label))
    return tables


def _make_win_table(
    configs: list[ConfigScores], metric: TableMetric, corruption_label: str
) -> Table:
    labels, shared_label = make_row_labels([config.run for config in configs])
    records = []
    for row_number, (config, label) in enumerate(zip(configs, labels, strict=True), start=1):
        record = {"row": row_number, "hashes": config.run["hashes"], "options": label}
        records.append(record | _compute_win_fields(config, configs))

    is_matrix_hidden = len(configs) > MAX_VISIBLE_CONFIG_COUNT
    columns = [
        TableColumn("row", "\nrow", "d", is_key=True),
        TableColumn("hashes", "\nhashes", "d"),
        TableColumn("options", "\noptions", is_wrappable=True),
        *(
            TableColumn(f"against_{number}", f"vs\n{number}", "", is_hidden=is_matrix_hidden)
            for number in range(1, len(configs) + 1)
        ),
        TableColumn("least", "least\nshare", ".2f"),
        TableColumn("gain", "gain on\nrow 1", "+.2%"),
        TableColumn("gain_sets", "in\nsets", "d"),
    ]
    dataset_count = len({title for config in configs for title in config.scores_by_dataset})
    criterion = metric.primary_field
    if metric.ideal_value is not None:
        criterion = f"closeness of {metric.primary_field} to {metric.ideal_value:g}"
    title = f"Wins by {criterion} over {dataset_count} data sets"
    if corruption_label:
        title += f", {corruption_label}"
    notes = [
        *make_shared_option_notes(shared_label),
        "Entries are wins/(wins + losses) over the datasets with Welch's "
        f"p < {WIN_SIGNIFICANCE_LEVEL:.2f}.",
        "The gain is the mean relative difference over those with "
        f"p < {GAIN_SIGNIFICANCE_LEVEL:.2f}.",
    ]
    return Table(columns, records, title, notes, metadata={"grid": title})


def _compute_win_fields(config: ConfigScores, opponents: list[ConfigScores]) -> FlatRecord:
    """Return the wins of `config` against each of `opponents`, and its gain over the first."""
    fields: FlatRecord = {}
    win_rates = []
    for number, opponent in enumerate(opponents, start=1):
        gains = _compute_significant_gains(config, opponent, WIN_SIGNIFICANCE_LEVEL)
        win_count = sum(gain > 0 for gain in gains)
        fields[f"against_{number}"] = None if opponent is config else f"{win_count}/{len(gains)}"
        if gains:
            win_rates.append(win_count / len(gains))
    fields["least"] = min(win_rates, default=None)
    gains = _compute_significant_gains(config, opponents[0], GAIN_SIGNIFICANCE_LEVEL)
    fields["gain"] = fmean(gains) if gains else None
    fields["gain_sets"] = len(gains) or None
    return fields


def _compute_significant_gains(
    config: ConfigScores, opponent: ConfigScores, significance_level: float
) -> list[float]:
    """Return the relative gain of `config` on each dataset where Welch's test is significant."""
    gains = []
    for title, scores in config.scores_by_dataset.items():
        opponent_scores = opponent.scores_by_dataset.get(title)
        if opponent_scores and compute_welch_p_value(scores, opponent_scores) < significance_level:
            opponent_mean = fmean(opponent_scores)
            gains.append((fmean(scores) - opponent_mean) / (abs(opponent_mean) or 1))
    return gains
