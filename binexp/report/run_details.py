"""Descriptions of single runs and datasets.

This is the output of `show`, `runs` and `rerun`, and the data summary that precedes a sweep.
"""

import shlex
from collections.abc import Mapping

from binexp.analysis.grouping import (
    format_dataset_name,
    format_dataset_title,
    format_run_label,
    list_nondefault_options,
)
from binexp.analysis.results import (
    BIT_FIELDS,
    ENCODER_FIELDS,
    SOFT_CODE_FIELDS,
    TEST_SEARCH_FIELDS,
    RunResults,
    collect_field_names,
)
from binexp.ledger.schema import SCORE_TOLERANCE, RunRecord
from binexp.metric_specs import HEAD_METRICS, PREDICTION_METRICS, SKILL_METRICS
from binexp.options import CONTROL, SHARED_OPTIONS, SPLITS, get_preset_defaults
from binexp.records import ColumnInfo, DatasetInfo, FlatRecord, OutcomeInfo, RunDetails
from binexp.report.columns import KEPT_FORMAT, SCORE_FORMAT, make_metric_column, make_summary_column
from binexp.report.table import STALE_MARK, STALE_NOTE, Table, TableColumn, has_values
from binexp.utils.formatting import escape_control_characters, format_count, format_value

METRIC_FIELDS_BY_HEADING = {
    "Encoder": ENCODER_FIELDS,
    "Code": ["level_of_bin", *BIT_FIELDS, *SOFT_CODE_FIELDS, "distance"],
    "Search on test": TEST_SEARCH_FIELDS,
    "With a float query": [f"float_{name}" for name in TEST_SEARCH_FIELDS],
    "Search on val": [f"val_{name}" for name in TEST_SEARCH_FIELDS],
}
SPARKLINE_CHARACTERS = "▁▂▃▄▅▆▇█"
# In a reliability bin with a smaller fraction of the weight, the observed mean is mostly noise.
MIN_BIN_FRACTION = 0.005
# These three map the kind of an outcome or feature column to text.
CALIBRATION_TITLE_SUFFIXES = {
    "multiclass": ", for the most probable class",
    "numeric": ", standardized",
}
BASE_RATE_HEADINGS = {"binary": "base rate", "multiclass": "top class", "numeric": "mean"}
FEATURE_HEADINGS = {
    "category": "Categories",
    "number": "Numbers",
    "time": "Times",
    "cycle": "Cycles",
}
MAX_LISTED_COLUMN_COUNT = 200  # for each kind of feature

RUN_LOG_COLUMNS = [
    TableColumn("run", "run"),
    TableColumn("finished", "finished (UTC)", drop_priority=1),
    TableColumn("status", "status"),
    TableColumn("data", "data", drop_priority=3),
    TableColumn("target", "target", drop_priority=2),
    TableColumn("hashes", "hashes", "d"),
    TableColumn("options", "options", is_wrappable=True),
    TableColumn("val_bss", "val BSS", SCORE_FORMAT, drop_priority=4),
    TableColumn("test_bss", "test BSS", SCORE_FORMAT),
]
CALIBRATION_COLUMNS = [
    TableColumn("mean_predicted", "predicted", SCORE_FORMAT),
    TableColumn("mean_observed", "observed", SCORE_FORMAT),
    TableColumn("row_fraction", "of rows", ".1%"),
]
DRIFT_COLUMNS = [
    TableColumn("metric", "metric"),
    TableColumn("original", "original", ".6f"),
    TableColumn("rerun", "rerun", ".6f"),
    TableColumn("drift", "drift", "+.6f"),
]


def format_run_heading(run: FlatRecord, dataset_info: DatasetInfo) -> list[str]:
    """Return the first lines of `show`: the status, dataset and any error of `run`."""
    status_items = [run["status"], run["finished"]]
    if run["stale"]:
        status_items.append("stale")
    if not run["current"]:
        status_items.append("superseded")
    lines = [
        f"Run {run['id']}: {', '.join(status_items)}",
        f"Data: {format_dataset_title(dataset_info)}",
    ]
    if run["error"]:
        lines.append(f"Error: {run['error']}")
    return lines


def make_score_tables(
    run: FlatRecord, dataset_info: DatasetInfo, details: RunDetails
) -> list[Table]:
    """Return tables of the BSS, the other prediction metrics and the calibration of `run`."""
    skill_columns = [
        *(make_metric_column(SKILL_METRICS["bss"], split) for split in SPLITS),
        make_metric_column(SKILL_METRICS["bss_se"], "test"),
        TableColumn("kept", "\nkept", KEPT_FORMAT),
        *map(make_metric_column, HEAD_METRICS.values()),
    ]
    prediction_columns = [make_summary_column(spec) for spec in PREDICTION_METRICS.values()]
    target = dataset_info["outcomes"][0]
    return [
        _make_outcome_table(skill_columns, run, dataset_info),
        _make_outcome_table(prediction_columns, run, dataset_info),
        _make_calibration_table(target, details["outcomes"][target["name"]]["reliability"]),
    ]


def _make_outcome_table(
    columns: list[TableColumn], run: FlatRecord, dataset_info: DatasetInfo
) -> Table:
    """Return a table with a row for each outcome, and those `columns` that have a value."""
    records = []
    for outcome in dataset_info["outcomes"]:
        record = {column.key: run.get(f"{column.key}.{outcome['name']}") for column in columns}
        records.append(record | {"outcome": outcome["name"]})
    columns = [column for column in columns if has_values(column, records)]
    return Table([TableColumn("outcome", "\noutcome", is_key=True), *columns], records)


def drop_small_bins(bins: list[list[float]]) -> list[tuple[float, float, float]]:
    """Return `(weight fraction, mean predicted, mean observed)` for each large reliability bin."""
    total_weight = sum(weight for weight, _, _ in bins)
    return [
        (weight / total_weight, mean_predicted, mean_observed)
        for weight, mean_predicted, mean_observed in bins
        if weight >= MIN_BIN_FRACTION * total_weight
    ]


def _make_calibration_table(outcome: OutcomeInfo, bins: list[list[float]]) -> Table:
    records = [
        {"row_fraction": fraction, "mean_predicted": predicted, "mean_observed": observed}
        for fraction, predicted, observed in drop_small_bins(bins)
    ]
    suffix = CALIBRATION_TITLE_SUFFIXES.get(outcome["kind"], "")
    return Table(CALIBRATION_COLUMNS, records, f"Calibration of {outcome['name']} on test{suffix}")


def format_run_details(run: FlatRecord, record: RunRecord, details: RunDetails) -> list[str]:
    """Return the lines of `show` on learning curves, code metrics, options and the environment."""
    lines = [
        f"Validation BSS of {outcome} by epoch: {_format_sparkline(curves['curve'])}"
        for outcome, curves in details.get("outcomes", {}).items()
        if curves["curve"]
    ]
    for heading, fields in METRIC_FIELDS_BY_HEADING.items():
        text = format_assignments({field: _round_float(run.get(field)) for field in fields})
        if text:
            lines.append(f"{heading}: {text}")
    lines.append(f"Options: {format_assignments(record.options)}")
    if run["baseline_run"] not in (None, run["id"]):
        lines.append(f"Baseline: run {run['baseline_run']}")
    if run["experiments"]:
        lines.append(f"Experiments: {', '.join(run['experiments'])}")
    thread_text = format_count(details["threads"], "thread")
    lines.append(f"Seconds, on {thread_text}: {format_assignments(details['seconds'])}")
    if details["processors"]:
        lines.append(f"Processor: {'; '.join(details['processors'])}")
    lines.append(f"Versions: {format_assignments(details['versions'])}")
    return lines


def _round_float(value: object) -> object:
    return round(value, 4) if isinstance(value, float) else value


def format_assignments(values: Mapping[str, object]) -> str:
    """Return `name=value` for each value that is not None, separated by spaces."""
    return " ".join(
        f"{name}={format_value(value)}" for name, value in values.items() if value is not None
    )


def _format_sparkline(scores: list[float]) -> str:
    min_score = min(scores)
    max_score = max(scores)
    score_range = (max_score - min_score) or 1
    max_level = len(SPARKLINE_CHARACTERS) - 1
    levels = [round((score - min_score) / score_range * max_level) for score in scores]
    sparkline = "".join(SPARKLINE_CHARACTERS[level] for level in levels)
    return f"{sparkline} ({min_score:{SCORE_FORMAT}} to {max_score:{SCORE_FORMAT}})"


def format_run_command(run: FlatRecord, results: RunResults) -> str:
    """Return the shell command that reproduces `run`."""
    record = results.records_by_id[run["id"]]
    preset_defaults = get_preset_defaults(record.options)
    arguments = ["binexp", "run"]
    for name, value in results.get_local_options(run).items():
        spec = SHARED_OPTIONS.get(name)
        if name == "hashes":  # its default depends on the method, and the control ignores it
            is_omitted = run["method"] == CONTROL
        elif spec:
            is_omitted = value == preset_defaults.get(name, spec.default)
        else:
            is_omitted = name not in record.summary["method_options"]
        if is_omitted:
            continue
        items = value if isinstance(value, list) else [value]
        text = ",".join(format_value(item).replace(",", "\\,") for item in items)
        if spec and spec.flag:
            arguments += [f"--{name.replace('_', '-')}", text]
        else:
            arguments += ["--set", f"{name}={text}"]
    return escape_control_characters(shlex.join(arguments))


def make_full_run_table(runs: list[FlatRecord]) -> Table:
    """Return a table with every field of `runs`, for `runs --format csv`."""
    return Table([TableColumn(field, field) for field in collect_field_names(runs)], runs)


def make_run_log_table(runs: list[FlatRecord], results: RunResults) -> Table:
    """Return the table that `binexp runs` prints, with one row for each of `runs`."""
    records = [
        {
            "run": results.get_short_id(run),
            "finished": run["finished"][: len("YYYY-MM-DDThh:mm")].replace("T", " "),
            "status": run["status"] + STALE_MARK if run["stale"] else run["status"],
            "data": format_dataset_name(results.get_dataset_info(run)),
            "target": run["target"],
            "hashes": run["hashes"],
            "options": format_run_label(run, list_nondefault_options(run), with_method=True),
            "val_bss": run["val_bss"],
            "test_bss": run["test_bss"],
        }
        for run in runs
    ]
    notes = [STALE_NOTE] if any(run["stale"] for run in runs) else []
    return Table(RUN_LOG_COLUMNS, records, notes=notes)


def make_drift_table(
    original: RunRecord, rerun: RunRecord, details_by_id: dict[str, RunDetails]
) -> Table:
    """Compare the scores of `rerun` with those of `original`, and list what has changed."""
    original_scores = original.scores
    records = []
    for name, score in rerun.scores.items():
        record = {"metric": name, "original": original_scores.get(name), "rerun": score}
        if name in original_scores:
            record["drift"] = score - original_scores[name]
        records.append(record)
    max_drift = original.compute_drift(rerun)
    if not original.is_done:
        summary = "the original failed"
    elif max_drift > SCORE_TOLERANCE:
        summary = f"drifted by up to {max_drift:.2g}"
    else:
        summary = "no drift"
    changes = _list_changes(original, rerun, details_by_id)
    notes = [f"Changed since the original: {', '.join(changes)}."] if changes else []
    return Table(DRIFT_COLUMNS, records, f"Rerun of {original.id} as {rerun.id}: {summary}", notes)


def _list_changes(
    original: RunRecord, rerun: RunRecord, details_by_id: dict[str, RunDetails]
) -> list[str]:
    """Describe the differences in source code, options, package versions and processors."""
    old_details = details_by_id[original.id]
    new_details = details_by_id[rerun.id]
    changes = []
    if original.code != rerun.code:
        changes.append("binexp's source code")
    old_values = original.options | old_details["versions"]
    new_values = rerun.options | new_details["versions"]
    for name, value in new_values.items():
        if old_values.get(name) != value and name != "commit":
            old_text = format_value(old_values.get(name, "none"))
            changes.append(f"{name} from {old_text} to {format_value(value)}")
    old_processors = "; ".join(old_details["processors"])
    new_processors = "; ".join(new_details["processors"])
    if old_processors and old_processors != new_processors:
        changes.append(f"the processor from {old_processors} to {new_processors}")
    return changes


def make_data_summary(dataset_info: DatasetInfo) -> Table:
    """Return the row count and base rates of each split, with notes on outcomes and features."""
    columns = [TableColumn("split", "\nsplit", is_key=True), TableColumn("rows", "\nrows", ",")]
    records: list[FlatRecord] = [
        {"split": split, "rows": row_count} for split, row_count in dataset_info["rows"].items()
    ]
    for index, outcome in enumerate(dataset_info["outcomes"]):
        key = str(index)  # the outcome's name could be "split" or "rows"
        heading = f"{BASE_RATE_HEADINGS[outcome['kind']]}\n{outcome['name']}"
        number_format = ".6g" if outcome["kind"] == "numeric" else ".2%"
        columns.append(TableColumn(key, heading, number_format))
        for record in records:
            record[key] = outcome["splits"][record["split"]]["base_rate"]
    split_strategy = dataset_info["options"].get("split", "by --queries")
    title = f"{format_dataset_name(dataset_info)}, split {split_strategy}"
    notes = [_describe_outcome(outcome, dataset_info) for outcome in dataset_info["outcomes"]]
    return Table(columns, records, title, notes + _describe_inputs(dataset_info))


def _describe_outcome(outcome: OutcomeInfo, dataset_info: DatasetInfo) -> str:
    description = outcome["kind"]
    if outcome["kind"] == "binary":
        description = f"binary, positive class {outcome['classes'][1]}"
    elif outcome["kind"] == "multiclass":
        description = f"{len(outcome['classes']):,} classes"
    labeled_count = sum(split_info["labelled"] for split_info in outcome["splits"].values())
    unlabeled_count = sum(dataset_info["rows"].values()) - labeled_count
    if unlabeled_count:
        description += f"; {unlabeled_count:,} rows have no label or no weight"
    return f"{outcome['role'].capitalize()} {outcome['name']}: {description}."


def _describe_inputs(dataset_info: DatasetInfo) -> list[str]:
    """Return a line for each kind of feature, and for columns with other roles."""
    lines = []
    if dimension := dataset_info["vector_width"]:
        lines.append(f"Vectors of dimension {dimension:,}; no encoder is trained.")
    for kind, heading in FEATURE_HEADINGS.items():
        columns = [column for column in dataset_info["columns"] if column["kind"].startswith(kind)]
        if not columns:
            continue
        text = ", ".join(map(_describe_column, columns[:MAX_LISTED_COLUMN_COUNT]))
        if len(columns) > MAX_LISTED_COLUMN_COUNT:
            text += f" and {len(columns) - MAX_LISTED_COLUMN_COUNT:,} more"
        lines.append(f"{heading}: {text}.")
    if copy_count := dataset_info["copies"]:
        lines.append(f"Copies of an earlier row: {copy_count:,}.")
    options = dataset_info["options"]
    for name in ("weight", "baseline"):
        if name in options:
            lines.append(f"{name.capitalize()}: {options[name]}.")
    if "drop" in options:
        lines.append(f"Dropped: {', '.join(options['drop'])}.")
    return lines


def _describe_column(column: ColumnInfo) -> str:
    details = []
    if column["kind"] == "category":
        details.append(f"{column['distinct']:,} values")
    if column["missing"]:
        details.append(f"{_format_percentage(column['missing'])} missing")
    return f"{column['name']} ({', '.join(details)})" if details else column["name"]


def _format_percentage(fraction: float) -> str:
    """Format a positive `fraction` without rounding it to 0% or 100%."""
    if fraction < 0.01:
        return "<1%"
    if 0.99 < fraction < 1:
        return ">99%"
    return f"{fraction:.0%}"
