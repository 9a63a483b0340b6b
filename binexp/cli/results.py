"""The commands that print or plot a ledger's results, and `methods`. None writes the ledger."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from binexp.cli.console import print_lines, print_message, print_tables
from binexp.cli.params import DEFAULT_LEDGER, RUN_ID_HELP, FormatFlag, LedgerFlag, RunArgument
from binexp.exceptions import InputError
from binexp.options import DEFAULT_KEEP
from binexp.report.columns import TABLE_METRICS
from binexp.utils.io import check_output_path, stage_output

if TYPE_CHECKING:
    from binexp.analysis.grouping import DatasetResults
    from binexp.analysis.results import RunResults
    from binexp.records import FlatRecord

DEFAULT_DATASET_COUNT = 3  # in `table` and `report`, if no flag selects runs
DEFAULT_REPORT_PATH = Path("report.html")

FirstRunArgument = Annotated[str, typer.Argument(metavar="A", help=RUN_ID_HELP)]
SecondRunArgument = Annotated[str, typer.Argument(metavar="B", help=RUN_ID_HELP)]
PlotKindArgument = Annotated[
    str, typer.Argument(metavar="KIND", help="frontier, curves, reliability, level or recall.")
]
ExperimentFlag = Annotated[
    str | None,
    typer.Option("--experiment", metavar="NAME", help="Select the runs of this experiment."),
]
WhereFlag = Annotated[
    str,
    typer.Option(metavar="FILTER", help='Select runs, as in "hashes >= 512 and method = lsh".'),
]
AllDatasetsFlag = Annotated[
    bool, typer.Option("--all", help="Include every dataset, not only the most recent.")
]
EachFlag = Annotated[bool, typer.Option("--each", help="Do not average over seeds and splits.")]
KeepFlag = Annotated[
    float,
    typer.Option(
        metavar="FRACTION", help="The BSS fraction, or the recall, that a code must keep."
    ),
]
MetricFlag = Annotated[
    str, typer.Option("--metric", metavar="NAME", help=f"One of {', '.join(TABLE_METRICS)}.")
]
PivotRowsFlag = Annotated[
    str, typer.Option("--rows", metavar="OPTIONS", help="The options in a pivot table's rows.")
]
PivotColumnsFlag = Annotated[
    str, typer.Option("--cols", metavar="OPTIONS", help="The options in a pivot table's columns.")
]
StrictFlag = Annotated[
    bool, typer.Option("--strict", help="Exit with status 1 unless the verdict is confirmed.")
]
MeanFlag = Annotated[bool, typer.Option("--mean", help="Average the frontier over the datasets.")]
PlotOutputFlag = Annotated[
    Path | None,
    typer.Option("--output", "-o", help="The .png, .svg or .pdf to write; by default KIND.png."),
]
ReportOutputFlag = Annotated[Path, typer.Option("--output", "-o", help="The .html file to write.")]


def show_comparison_table(
    metric_name: MetricFlag = "bss",
    experiment_name: ExperimentFlag = None,
    where: WhereFlag = "",
    include_all: AllDatasetsFlag = False,
    each: EachFlag = False,
    pivot_rows: PivotRowsFlag = "",
    pivot_columns: PivotColumnsFlag = "",
    keep: KeepFlag = DEFAULT_KEEP,
    format_name: FormatFlag = "text",
    ledger_path: LedgerFlag = DEFAULT_LEDGER,
) -> None:
    """Compare codes with their baseline, in one table for each dataset.

    Example: binexp table --metric bss --where "hashes >= 512"
    """
    from binexp.report.comparison import make_comparison_tables

    results = _load_results(ledger_path)
    default_limit = None if include_all else DEFAULT_DATASET_COUNT
    selected, omitted = _select_datasets(results, experiment_name, where, default_limit, each=each)
    index_fields = _split_field_names(pivot_rows)
    column_fields = _split_field_names(pivot_columns)
    tables = make_comparison_tables(
        results, selected, metric_name, index_fields, column_fields, keep
    )
    print_tables(tables, format_name)
    _print_omitted_datasets(omitted, sys.stdout if format_name == "text" else sys.stderr)


def list_runs(
    experiment_name: ExperimentFlag = None,
    where: WhereFlag = "",
    format_name: FormatFlag = "text",
    ledger_path: LedgerFlag = DEFAULT_LEDGER,
) -> None:
    """List every recorded run, oldest first. JSON and CSV include all fields.

    Example: binexp runs --format json
    """
    from binexp.report.renderers import render_json
    from binexp.report.run_details import make_full_run_table, make_run_log_table

    results = _load_results(ledger_path, allow_empty=True)
    records = results.filter_runs(where, experiment_name)
    if format_name == "json":
        print(render_json(records))
    elif format_name == "csv":
        print_tables([make_full_run_table(records)], format_name)
    else:
        print_tables([make_run_log_table(records, results)], format_name, wrap_in_pipe=False)


def show_run(run_id: RunArgument, ledger_path: LedgerFlag = DEFAULT_LEDGER) -> None:
    """Show all details of one run, with the command that reproduces it.

    Example: binexp show 3fa9c1
    """
    from binexp.report import run_details

    record, results = load_run(ledger_path, run_id)
    run_record = results.records_by_id[record["id"]]
    dataset_info = results.get_dataset_info(record)
    details = results.ledger.read_details([run_record.id])[run_record.id]
    print_lines([*run_details.format_run_heading(record, dataset_info), ""])
    if run_record.is_done and dataset_info["outcomes"]:
        print_tables(run_details.make_score_tables(record, dataset_info, details))
        print()
    print_lines([*run_details.format_run_details(record, run_record, details), ""])
    print(run_details.format_run_command(record, results))


def list_methods(format_name: FormatFlag = "text") -> None:
    """List the binarizers and their options."""
    from binexp.cli.catalog import make_method_table

    print_tables([make_method_table()], format_name)


def show_run_difference(
    first_id: FirstRunArgument,
    second_id: SecondRunArgument,
    format_name: FormatFlag = "text",
    ledger_path: LedgerFlag = DEFAULT_LEDGER,
) -> None:
    """Test whether the scores of two runs differ by more than noise.

    Example: binexp compare 3fa9c1 07be52
    """
    from binexp.report.verdict import compare_runs

    results = _load_results(ledger_path)
    table = compare_runs(results, results.find_run(first_id), results.find_run(second_id))
    print_tables([table], format_name)


def show_best_code(
    keep: KeepFlag = DEFAULT_KEEP,
    strict: StrictFlag = False,
    experiment_name: ExperimentFlag = None,
    where: WhereFlag = "",
    include_all: AllDatasetsFlag = False,
    format_name: FormatFlag = "text",
    ledger_path: LedgerFlag = DEFAULT_LEDGER,
) -> None:
    """Select the shortest code that meets --keep, and check it on the test split.

    Example: binexp best --keep 0.99
    """
    from binexp.analysis.decision import choose_code
    from binexp.report.verdict import make_verdict_table, require_confirmed

    results = _load_results(ledger_path)
    default_limit = None if include_all else 1
    selected, omitted = _select_datasets(results, experiment_name, where, default_limit)
    decisions = [choose_code(dataset_results, keep, results) for dataset_results in selected]
    verdict_tables = [make_verdict_table(decision, results) for decision in decisions]
    print_tables(verdict_tables, format_name)
    _print_omitted_datasets(omitted, sys.stderr)
    if strict:
        require_confirmed(verdict_tables)


def write_plot(
    kind: PlotKindArgument = "frontier",
    output_path: PlotOutputFlag = None,
    mean: MeanFlag = False,
    keep: KeepFlag = DEFAULT_KEEP,
    experiment_name: ExperimentFlag = None,
    where: WhereFlag = "",
    include_all: AllDatasetsFlag = False,
    ledger_path: LedgerFlag = DEFAULT_LEDGER,
) -> None:
    """Write a plot, by default of the score against the number of bits.

    Example: binexp plot reliability -o reliability.svg
    """
    from binexp.analysis.decision import choose_code
    from binexp.report import plots

    results = _load_results(ledger_path)
    output_path = output_path or Path(f"{kind}.png")
    check_output_path(output_path, plots.IMAGE_SUFFIXES, [ledger_path])
    default_limit = None if include_all else 1
    selected, omitted = _select_datasets(results, experiment_name, where, default_limit)
    decisions = [choose_code(dataset_results, keep, results) for dataset_results in selected]
    image_format = output_path.suffix[1:].lower()
    image = plots.render_plot(kind, decisions, results, image_format, mean)
    if image is None:
        raise InputError(f"the selected runs have nothing to draw in the {kind} plot")
    _write_output(image, output_path)
    _print_omitted_datasets(omitted, sys.stderr)


def write_report(
    output_path: ReportOutputFlag = DEFAULT_REPORT_PATH,
    keep: KeepFlag = DEFAULT_KEEP,
    experiment_name: ExperimentFlag = None,
    where: WhereFlag = "",
    include_all: AllDatasetsFlag = False,
    ledger_path: LedgerFlag = DEFAULT_LEDGER,
) -> None:
    """Write one HTML page with the verdict, tables and plots.

    Example: binexp report --keep 0.98 -o report.html
    """
    from binexp.report.html import render_report

    results = _load_results(ledger_path)
    check_output_path(output_path, [".html", ".htm"], [ledger_path])
    default_limit = None if include_all else DEFAULT_DATASET_COUNT
    selected, omitted = _select_datasets(results, experiment_name, where, default_limit)
    _write_output(render_report(selected, keep, results).encode(), output_path)
    _print_omitted_datasets(omitted, sys.stderr)


def load_run(ledger_path: Path, id_prefix: str) -> tuple["FlatRecord", "RunResults"]:
    """Return the record whose id starts with `id_prefix`, and the results that relate to it."""
    from binexp.analysis.results import RunResults
    from binexp.ledger.database import Ledger

    results = RunResults.read_for_run(Ledger(ledger_path), id_prefix)
    return results.find_run(id_prefix), results


def _load_results(ledger_path: Path, *, allow_empty: bool = False) -> "RunResults":
    from binexp.analysis.results import RunResults
    from binexp.ledger.database import Ledger

    return RunResults(Ledger(ledger_path), allow_empty=allow_empty)


def _select_datasets(
    results: "RunResults",
    experiment_name: str | None,
    where: str,
    default_limit: int | None,
    *,
    each: bool = False,
) -> tuple[list["DatasetResults"], list["DatasetResults"]]:
    """Return the selected and the omitted datasets.

    Without `experiment_name` and `where`, only the `default_limit` most recent are selected.
    """
    from binexp.analysis.grouping import RunSelection, select_recent_datasets

    selection = RunSelection(experiment=experiment_name, where=where, separate_replicates=each)
    return select_recent_datasets(results, selection, default_limit)


def _print_omitted_datasets(omitted: list["DatasetResults"], stream: TextIO) -> None:
    if omitted:
        titles = [f"- {dataset_results.title}" for dataset_results in omitted]
        print_lines(["", "Not shown (see --all and --where):", *titles], stream)


def _split_field_names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _write_output(content: bytes, output_path: Path) -> None:
    with stage_output(output_path) as temporary_path:
        temporary_path.write_bytes(content)
    print_message(f"Wrote {output_path}.")
