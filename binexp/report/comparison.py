"""The tables that `binexp table` prints for each dataset.

A comparison table has a row for each configuration, with the baselines first. A pivot table has
options on both axes and one metric in its cells.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

from binexp.analysis.data_warnings import get_data_warnings
from binexp.analysis.decision import Decision, choose_code
from binexp.analysis.grouping import (
    DatasetResults,
    ReplicateGroup,
    format_dataset_name,
    make_row_labels,
)
from binexp.analysis.intervals import INSUFFICIENT_DATA, BlockErrors, estimate_replicate_mean
from binexp.analysis.results import RunResults, collect_field_names
from binexp.exceptions import make_unknown_name_error
from binexp.ledger.schema import FAILED
from binexp.options import BASELINE, CONTROL, DEFAULT_KEEP
from binexp.records import DatasetInfo, FlatRecord
from binexp.report.columns import TABLE_METRICS, TableMetric, get_metric, resolve_metric
from binexp.report.table import (
    SELECTED_MARK,
    STALE_MARK,
    STALE_NOTE,
    Table,
    TableColumn,
    has_values,
    make_shared_option_notes,
)
from binexp.report.win_matrix import make_win_tables
from binexp.utils.formatting import format_count, format_value

UPPER_BOUND_LABEL = "best possible"
MAX_ERROR_NOTE_COUNT = 3


def make_comparison_tables(
    results: RunResults,
    datasets: list[DatasetResults],
    metric_name: str = "bss",
    index_fields: Sequence[str] = (),
    column_fields: Sequence[str] = (),
    keep: float = DEFAULT_KEEP,
) -> list[Table]:
    """Return a comparison table for each of `datasets`, followed by any win matrices.

    If `index_fields` (`--rows`) or `column_fields` (`--cols`) is set, return pivot tables instead.
    """
    metric = get_metric(metric_name)
    if index_fields or column_fields:
        if not index_fields and "hashes" not in column_fields:
            index_fields = ["hashes"]
        return [
            make_pivot_table(dataset, metric, index_fields, column_fields) for dataset in datasets
        ]
    tables = [
        make_dataset_table(choose_code(dataset, keep, results), metric, results)
        for dataset in datasets
    ]
    return tables + make_win_tables(datasets, metric, results)


def make_dataset_table(decision: Decision, metric: TableMetric, results: RunResults) -> Table:
    """Return the comparison table of `decision.dataset`, with the selected code marked."""
    dataset = decision.dataset
    metric = resolve_metric(metric, dataset.outcomes)
    metric_columns = metric.make_columns(dataset.outcomes)
    intervals = _compute_interval_fields(dataset, metric, results)
    labels, shared_label = make_row_labels([group.mean_run for group in dataset.groups])
    marked_run = decision.selected_run if len(decision.scores) > 1 else None

    records = []
    for group, label in zip(dataset.groups, labels, strict=True):
        run = group.mean_run
        record: FlatRecord = {column.key: run.get(column.key) for column in metric_columns}
        record |= intervals.get(group, {})
        if not group.is_done:
            record[metric.primary_field] = FAILED
        record["hashes"] = run["hashes"]
        record["options"] = label
        record["n"] = len(group.runs)
        if marked_run and group.has_run(marked_run):
            record["run"] = results.get_short_id(marked_run)
            record["mark"] = SELECTED_MARK
        else:
            record["run"] = results.get_short_id(run)
            record["mark"] = ""
        if run["stale"]:
            record["mark"] += STALE_MARK
        records.append(record)

    notes = make_shared_option_notes(shared_label)
    if marked_run:
        status = "selected" if decision.is_reached else "closest"
        notes.append(f"{SELECTED_MARK} {status} on validation by `best --keep {decision.keep:g}`.")
    notes += _make_legend_notes(dataset.groups, records)
    notes += _make_failure_notes(dataset.groups)
    notes += _make_data_notes(dataset, metric)
    if metric is TABLE_METRICS["bss"] and dataset.split_count == 1:
        upper_bounds = _get_bss_upper_bounds(dataset.dataset_info)
        if upper_bounds:
            records.append({"options": UPPER_BOUND_LABEL} | upper_bounds)
    return Table(
        columns=_make_columns(metric_columns, metric, records),
        records=records,
        title=f"{metric.title}: {dataset.title}",
        notes=notes,
        metadata=_make_metadata(dataset),
    )


def _make_metadata(dataset: DatasetResults) -> FlatRecord:
    return {
        "data": format_dataset_name(dataset.dataset_info),
        "target": dataset.groups[0].mean_run["target"],
        "grid": dataset.title,
    }


def _make_columns(
    metric_columns: list[TableColumn], metric: TableMetric, records: list[FlatRecord]
) -> list[TableColumn]:
    has_replicates = any(record.get("n", 1) > 1 for record in records)
    columns = [
        TableColumn("hashes", "\nhashes", "d", is_key=True),
        TableColumn("options", "\noptions", is_wrappable=True, is_key=True),
        TableColumn("n", "\nn", "d", is_hidden=not has_replicates),
    ]
    for column in metric_columns:
        if not column.is_optional or has_values(column, records):
            columns.append(column)
        if column.key == metric.primary_field and has_replicates:
            columns.append(TableColumn("margin", "\n±", column.number_format))
    return [
        *columns,
        TableColumn("noise", "noise", is_hidden=True),
        TableColumn("run", "\nrun", is_key=True),
        TableColumn("mark", "", is_key=True),
    ]


def _compute_interval_fields(
    dataset: DatasetResults, metric: TableMetric, results: RunResults
) -> dict[ReplicateGroup, FlatRecord]:
    """Return the margin of each group's mean and, for BSS, its difference from the baseline."""
    field = metric.primary_field
    scored_groups = [group for group in dataset.groups if group.mean_run.get(field) is not None]
    averaged_groups = [group for group in scored_groups if len(group.runs) > 1]
    fields_by_group: dict[ReplicateGroup, FlatRecord] = defaultdict(dict)
    if metric is not TABLE_METRICS["bss"]:
        for group in averaged_groups:
            mean = estimate_replicate_mean(group.runs, [run[field] for run in group.runs], results)
            fields_by_group[group] = {"margin": mean.margin, "noise": mean.noise}
        return fields_by_group

    target = dataset.outcomes[0]
    all_runs = [run for group in scored_groups for run in (*group.runs, *group.baselines)]
    block_errors = BlockErrors(results, all_runs)
    unpaired_runs = [(group.runs, ()) for group in averaged_groups]
    means = block_errors.estimate_differences(unpaired_runs, target)
    for group, mean in zip(averaged_groups, means, strict=True):
        fields_by_group[group] = {"margin": mean.margin, "noise": mean.noise}

    paired_groups = [
        group for group in scored_groups if group.is_paired and group.mean_run["method"] != BASELINE
    ]
    paired_runs = [(group.runs, group.baselines) for group in paired_groups]
    differences = block_errors.estimate_differences(paired_runs, target)
    for group, difference in zip(paired_groups, differences, strict=True):
        fields_by_group[group] |= {
            "difference": difference.estimate,
            "difference_margin": difference.margin,
            "noise": difference.noise,
        }
    return fields_by_group


def _get_bss_upper_bounds(dataset_info: DatasetInfo) -> FlatRecord:
    """Return the BSS fields of a simulator's true probabilities; real data has none."""
    bounds: FlatRecord = {}
    for outcome in dataset_info["outcomes"]:
        for split, split_info in outcome["splits"].items():
            if "best_bss" in split_info:
                bounds[f"{split}_bss.{outcome['name']}"] = split_info["best_bss"]
                bounds.setdefault(f"{split}_bss", split_info["best_bss"])
    return bounds


def _make_legend_notes(groups: list[ReplicateGroup], records: list[FlatRecord]) -> list[str]:
    """Explain the controls, margins, stale marks and missing values in `records`."""
    notes = []
    if any(group.mean_run["method"] == CONTROL for group in groups):
        notes.append(f"{CONTROL} is the control: the unquantized embedding with the same head.")
    notes += _make_margin_notes(records)
    if any(group.mean_run["stale"] for group in groups):
        notes.append(STALE_NOTE)
    kept_fields = [field for field in records[0] if field.partition(".")[0] == "kept"]
    done_records = [record for group, record in zip(groups, records, strict=True) if group.is_done]
    if any(record[field] is None for record in done_records for field in kept_fields):
        notes.append("`kept` is undefined where the baseline's BSS is not significantly above 0.")
    return notes


def _make_margin_notes(records: list[FlatRecord]) -> list[str]:
    run_counts = {record["noise"]: record["n"] for record in records if "noise" in record}
    if not run_counts:
        return []
    if INSUFFICIENT_DATA in run_counts:
        return [f"No confidence interval: {INSUFFICIENT_DATA}."]
    descriptions = list(run_counts)
    if len(run_counts) > 1:
        descriptions = [
            f"{noise} if n = 1" if run_count == 1 else f"{noise} if n > 1"
            for noise, run_count in run_counts.items()
        ]
    return [f"± is the 95% margin: {', '.join(descriptions)}."]


def _make_failure_notes(groups: list[ReplicateGroup]) -> list[str]:
    error_counts: Counter[str] = Counter()
    for group in groups:
        if error := group.mean_run["error"]:
            error_counts[error] += len(group.runs)
    return [
        f"{format_count(run_count, 'run')} failed: {error}"
        for error, run_count in error_counts.most_common(MAX_ERROR_NOTE_COUNT)
    ]


def _make_data_notes(dataset: DatasetResults, metric: TableMetric) -> list[str]:
    runs = [group.mean_run for group in dataset.groups]
    baseline = next((run for run in runs if run["method"] == BASELINE), None)
    notes = get_data_warnings(dataset.dataset_info, baseline)
    is_metric_missing = all(run.get(metric.primary_field) is None for run in runs)
    if is_metric_missing and all(group.is_done for group in dataset.groups):
        notes.append(
            f"No run has {metric.primary_field}. Some metrics need a binary or multiclass "
            "outcome, and retrieval metrics need --retrieval."
        )
    unseen_fraction = dataset.dataset_info["unseen_share"]
    if metric is TABLE_METRICS["unseen"] and unseen_fraction is not None:
        notes.append(f"{unseen_fraction:.1%} of test rows have an unseen value.")
    return notes


def make_pivot_table(
    dataset: DatasetResults,
    metric: TableMetric,
    index_fields: Sequence[str],
    column_fields: Sequence[str],
) -> Table:
    """Pivot the primary field of `metric`, with `index_fields` as rows.

    Runs that differ in an option on neither axis keep separate rows, and are not averaged.
    """
    metric = resolve_metric(metric, dataset.outcomes)
    runs = [group.mean_run for group in dataset.groups]
    axis_fields = [*index_fields, *column_fields]
    valid_fields = collect_field_names(runs)
    for field in axis_fields:
        if field not in valid_fields:
            raise make_unknown_name_error("field", field, valid_fields)
    metric_columns = metric.make_columns(dataset.outcomes)
    value_column = next(column for column in metric_columns if column.key == metric.primary_field)
    labels, shared_label = make_row_labels(runs, excluded_options=axis_fields)

    records: dict[tuple[str, ...], FlatRecord] = {}  # by index values and label items
    sort_keys: dict[str, list[tuple[bool, object]]] = {}  # by column heading
    notes = make_shared_option_notes(shared_label)
    for group, label in zip(dataset.groups, labels, strict=True):
        run = group.mean_run
        value = run.get(metric.primary_field) if group.is_done else FAILED
        if run["method"] == BASELINE and any(run.get(field) is None for field in column_fields):
            notes.append(f"{label}: {value_column.format_cell(value)}.")
            continue
        heading = ", ".join(f"{field}={_format_field(run, field)}" for field in column_fields)
        heading = heading or metric.primary_field
        sort_keys[heading] = [(run.get(name) is not None, run.get(name)) for name in column_fields]
        index_values = [_format_field(run, field) for field in index_fields]
        label_items = [label, STALE_MARK] if run["stale"] else [label]
        # A configuration is two groups with one label if only some of its seeds failed.
        while heading in records.get((*index_values, *label_items), {}):
            label_items.append("other seeds")
        record = records.setdefault((*index_values, *label_items), {})
        record.update(zip(index_fields, index_values, strict=True))
        record["options"] = ", ".join(filter(None, label_items))
        record[heading] = value
    if any(run["stale"] for run in runs):
        notes.append(STALE_NOTE)

    columns = [TableColumn(field, field, "", is_key=True) for field in index_fields]
    if any(record["options"] for record in records.values()):
        columns.append(TableColumn("options", "options", is_wrappable=True, is_key=True))
    for heading in sorted(sort_keys, key=sort_keys.__getitem__):
        columns.append(TableColumn(heading, heading, value_column.number_format))
    return Table(
        columns=columns,
        records=list(records.values()),
        title=f"{metric.title} ({metric.primary_field}): {dataset.title}",
        notes=notes,
        metadata=_make_metadata(dataset),
    )


def _format_field(run: FlatRecord, field: str) -> str:
    return "-" if run.get(field) is None else format_value(run[field])
