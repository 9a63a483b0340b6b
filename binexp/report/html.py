"""The self-contained HTML page of `binexp report`: verdict, tables, plots and a glossary."""

import base64
from dataclasses import replace

from binexp.analysis.decision import Candidate, Decision, choose_code
from binexp.analysis.grouping import DatasetResults, format_baseline_label
from binexp.analysis.results import RunResults
from binexp.metric_specs import OUTCOME_METRICS
from binexp.options import CONTROL, RANKING_RECALL
from binexp.records import FlatRecord
from binexp.report.columns import KEPT_FORMAT, TABLE_METRICS, make_summary_column
from binexp.report.comparison import make_dataset_table
from binexp.report.plots import render_plot
from binexp.report.renderers import render_html_element, render_html_table
from binexp.report.run_details import make_data_summary
from binexp.report.table import Table, TableColumn, has_values, split_sections
from binexp.report.verdict import FLOAT32_BYTES, make_verdict_table
from binexp.report.win_matrix import make_win_tables

# The definitions follow docs/concepts.md.
GLOSSARY = {
    "outcome, target, probe": (
        "An outcome is a column to predict. The encoder and the binarizer are trained on targets. "
        "Only heads are trained on a probe, so it shows how well the code serves a model that is "
        "built later."
    ),
    "train, val, test, holdout": (
        "Models are fitted on the training split. The validation split (val) stops training and "
        "selects the code. The test split only checks that selection. Holdout rows are withheld "
        "from the encoder and the binarizer, and the heads are fitted on them."
    ),
    "base rate": "The fraction of rows in the positive class.",
    "hashes": "The code length in bits.",
    "head, teacher": (
        "A head is a small model that predicts one outcome from a code. Its teacher is what it is "
        "trained to predict: the baseline's predictions (dense), or the labels."
    ),
    "baseline, dense, user model": (
        "The predictions that a code should match: those of the full embedding (dense), or of "
        "your own model (user model)."
    ),
    "control, float": (
        "The unquantized embedding, read by the same head and teacher as the codes. It separates "
        "the loss due to the head from the loss due to the code."
    ),
    "BSS": (
        "Brier skill score: 1 minus the squared error of the predictions divided by that of "
        "predicting the base rate. 0 is no skill and 1 is perfect. For a numeric outcome it is R²."
    ),
    "kept": (
        "A code's BSS divided by that of its baseline. If the sweep has a control, the verdict "
        "divides by the control's BSS instead."
    ),
    "95% from, to, ±": (
        "A 95% confidence interval. It includes the sampling noise of the test split and, with "
        "several seeds (n), the noise of training."
    ),
    "confirmed, unconfirmed, refuted, unreached": (
        "The test interval of every covered outcome is at or above --keep (confirmed), one "
        "contains --keep (unconfirmed), or one is entirely below it (refuted). If no code reaches "
        "--keep on validation, the verdict is unreached."
    ),
    "explained variance": (
        "The fraction of the whitened embedding's variance that a linear map recovers from the "
        "code. A value near 0 with a high kept means that the code is only a quantized prediction."
    ),
    "AUC": "The probability that a positive row ranks above a negative row. 0.5 is chance.",
    "log loss": "The mean negative log probability of the observed label. Lower is better.",
    "MAE": "The mean absolute error of a numeric outcome, in the outcome's unit.",
    "calibration ratio": (
        "The mean prediction divided by the observed mean; 1 is calibrated. For a multiclass "
        "outcome, it is that of the class with the largest difference."
    ),
    "best epoch": (
        "The epoch (pass over the training rows) with the best validation BSS or, with the dense "
        "teacher, the best agreement with it. All scores use its weights."
    ),
    "level of bin": (
        "How binary the soft bits p of a trainable method are: the mean of abs(2p - 1). It is 0 "
        "if every p is 0.5, and 1 if every p is 0 or 1."
    ),
    "recall 10 at R": "The fraction of a query's 10 true neighbors among its R nearest codes.",
}
PLOT_CAPTIONS = {
    "frontier": "Score against code length",
    "curves": "Learning curves",
    "reliability": "Reliability",
    "level": "Level of bin by epoch",
    "recall": "Recall against the number of candidates",
}
STORAGE_COLUMNS = [
    TableColumn("name", "embedding"),
    TableColumn("bytes", "bytes per row", ","),
    TableColumn("gigabytes", "GB per 100 million rows", ",.1f"),
    TableColumn("ratio", "compression", ""),
]
PAGE_HEADER = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>binexp report</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2128; background: #fff;
  max-width: 80rem; margin: 2rem auto; padding: 0 1rem; }
h2 { margin-top: 3rem; border-bottom: 1px solid #ccc; overflow-wrap: anywhere; }
section { overflow-x: auto; margin: 1.5rem 0; }
section p { color: #57606a; font-size: 13px; margin: .4rem 0; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
caption { text-align: left; font-weight: 600; padding-bottom: .4rem; }
th, td { padding: .2rem .6rem; border-bottom: 1px solid #e4e7eb; vertical-align: bottom; }
section[class] { padding: .7rem 1rem; border-left-width: 4px; border-left-style: solid; }
.confirmed { border-color: #1a7f37; background: #f0faf2; }
.unconfirmed { border-color: #bf8700; background: #fffaeb; }
.refuted, .unreached { border-color: #cf222e; background: #fff4f4; }
section[class] table { width: 100%; }
figure { margin: 1.5rem 0; } figcaption { font-weight: 600; } img { max-width: 100%; }
dt { font-weight: 600; margin-top: .6rem; } dd { margin: 0; max-width: 50rem; }
</style>
<h1>Which binary code should replace the embedding?</h1>
<p>The <a href="#terms">terms</a> are defined at the end.</p>"""


def render_report(datasets: list[DatasetResults], keep: float, results: RunResults) -> str:
    """Return the HTML page, with a section for each of `datasets`."""
    elements = [PAGE_HEADER]
    for dataset in datasets:
        elements += _render_dataset(choose_code(dataset, keep, results), results)
    win_tables = make_win_tables(datasets, TABLE_METRICS["bss"], results)
    if win_tables:
        elements += ["<h2>Over all datasets</h2>", *map(_render_section, win_tables)]
    elements += ['<h2 id="terms">Terms</h2>', "<dl>"]
    for term, definition in GLOSSARY.items():
        elements.append(render_html_element("dt", term) + render_html_element("dd", definition))
    elements += ["</dl>", "</html>"]
    return "\n".join(filter(None, elements)) + "\n"


def _render_dataset(decision: Decision, results: RunResults) -> list[str]:
    dataset = decision.dataset
    verdict = make_verdict_table(decision, results)
    elements = [
        render_html_element("h2", dataset.title),
        _render_section(verdict, css_class=verdict.metadata["answer"]),
    ]
    if decision.selected_replicate:
        elements.append(_render_section(_make_storage_table(verdict.metadata)))
        if dataset.outcomes:
            score_table = _make_score_table(decision.selected_replicate, dataset.outcomes)
            elements.append(_render_section(score_table))
    elements.append(_render_section(make_data_summary(dataset.dataset_info)))
    elements += ["<h3>All codes</h3>", _render_figure("frontier", decision, results)]
    for metric_name in _list_metric_names(dataset):
        table = make_dataset_table(decision, TABLE_METRICS[metric_name], results)
        elements += map(_render_section, _split_last_section(table))
    for kind in PLOT_CAPTIONS:
        if kind != "frontier":
            elements.append(_render_figure(kind, decision, results))
    return elements


def _list_metric_names(dataset: DatasetResults) -> list[str]:
    """Return the `--metric` values whose tables the report shows for `dataset`."""
    names = ["bss"] if dataset.outcomes else []
    if any(outcome["classes"] for outcome in dataset.dataset_info["outcomes"]):
        names += ["auc", "log-loss"]
    if any(RANKING_RECALL in group.mean_run for group in dataset.groups):
        names.append("recall")
    return names


def _make_storage_table(verdict_metadata: FlatRecord) -> Table:
    """Compare the size of the selected code with that of the embedding."""
    embedding_bytes = verdict_metadata["float_bytes"]
    embedding_name = f"before: {embedding_bytes // FLOAT32_BYTES:,} float32 values"
    code_name = f"after: {verdict_metadata['options']} at {verdict_metadata['hashes']:,} bits"
    bytes_by_name = {embedding_name: embedding_bytes, code_name: verdict_metadata["bytes"]}
    records = [
        {
            "name": name,
            "bytes": byte_count,
            "gigabytes": byte_count / 10,  # 1e8 rows / 1e9 bytes
            "ratio": f"{embedding_bytes / byte_count:,.1f}x",
        }
        for name, byte_count in bytes_by_name.items()
    ]
    return Table(STORAGE_COLUMNS, records, "Storage")


def _make_score_table(replicate: Candidate, outcomes: list[str]) -> Table:
    """List the test scores of the single run in `replicate`, its baseline and any control."""
    (run,) = replicate.group.runs
    (baseline,) = replicate.group.baselines
    (reference,) = replicate.references
    runs_by_name = {f"baseline ({format_baseline_label(run)})": baseline}
    if reference["method"] == CONTROL:
        runs_by_name[f"control ({CONTROL})"] = reference
    runs_by_name["code"] = run
    columns = [
        _make_score_column("bss"),
        TableColumn("kept", "kept of the baseline", KEPT_FORMAT),
        *map(_make_score_column, ("auc", "log_loss", "mae", "calibration_ratio")),
    ]
    records = []
    for outcome in outcomes:
        for name, model_run in runs_by_name.items():
            scores = {column.key: model_run.get(f"{column.key}.{outcome}") for column in columns}
            records.append({"outcome": outcome, "model": name} | scores)
    key_columns = [TableColumn("outcome", "outcome"), TableColumn("model", "model")]
    score_columns = [column for column in columns if has_values(column, records)]
    return Table([*key_columns, *score_columns], records, "Test scores of the selected run")


def _make_score_column(metric_name: str) -> TableColumn:
    spec = OUTCOME_METRICS[metric_name]
    return replace(make_summary_column(spec), heading=spec.label.replace("\n", " "))


def _split_last_section(table: Table) -> list[Table]:
    """Move the last section of `table` to a second table. Both start with the key columns."""
    key_columns = [column for column in table.visible_columns if column.is_key]
    *leading_sections, last_section = split_sections(table.visible_columns)
    leading_columns = [column for section in leading_sections for column in section]
    tables = [
        Table([*key_columns, *columns], table.records)
        for columns in (leading_columns, last_section)
        if columns
    ]
    metric_title, _, _ = table.title.partition(":")  # the page's heading names the dataset
    tables[0] = replace(tables[0], title=metric_title)
    tables[-1] = replace(tables[-1], notes=table.notes)
    return tables


def _render_section(table: Table, css_class: str = "") -> str:
    attributes = f' class="{css_class}"' if css_class else ""
    return f"<section{attributes}>\n{render_html_table(table)}\n</section>"


def _render_figure(kind: str, decision: Decision, results: RunResults) -> str:
    """Return a `<figure>` that embeds the plot `kind`, or "" if the runs lack its data."""
    svg = render_plot(kind, [decision], results, "svg")
    if svg is None:
        return ""
    caption = PLOT_CAPTIONS[kind]
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    return (
        f'<figure><figcaption>{caption}</figcaption><img alt="{caption}" src="{source}"></figure>'
    )
