import csv
import io
import re
from pathlib import Path

import pytest

from binexp.analysis.grouping import RunSelection
from binexp.analysis.results import RunResults
from binexp.ledger.database import Ledger
from binexp.report.columns import TABLE_METRICS
from binexp.report.comparison import make_comparison_tables
from binexp.report.renderers import RENDERERS, render_aligned
from binexp.report.run_details import make_run_log_table
from binexp.report.table import Table, TableColumn


def list_numbers(lines):
    return sorted(re.findall(r"\d\.\d+", "\n".join(lines)))


def test_formats_contain_same_scores(run_cli, grid_runs):
    scores = [run["test_bss"] for run in grid_runs]

    for format_name in ("text", "md", "latex", "html"):
        output = run_cli(f"table --format {format_name}").stdout
        assert all(f"{score:.4f}" in output for score in scores)
    records = csv.DictReader(io.StringIO(run_cli("table --format csv").stdout))
    assert sorted(float(record["test_bss"]) for record in records) == sorted(scores)


@pytest.mark.usefixtures("grid_runs")
def test_render_aligned_splits_into_panels_and_keeps_every_number():
    results = RunResults(Ledger(Path("ledger.sqlite")))
    (table,) = make_comparison_tables(results, RunSelection().select_datasets(results))
    expected_numbers = list_numbers(render_aligned(table))

    for terminal_width in range(45, 121):
        lines = render_aligned(table, terminal_width)
        assert max(map(len, lines)) <= terminal_width
        assert list_numbers(lines) == expected_numbers


def test_render_aligned_names_dropped_columns(grid_runs):
    table = make_run_log_table(grid_runs, RunResults(Ledger(Path("ledger.sqlite"))))

    lines = render_aligned(table, terminal_width=72)

    assert max(map(len, lines)) <= 72
    assert "finished" not in lines[0]
    assert "Omitted columns: finished (UTC)" in " ".join(lines)


def test_piped_output_fits_80_columns(run_cli, grid_runs):
    commands = [f"table --metric {metric_name}" for metric_name in TABLE_METRICS]
    commands += ["table --rows hashes --cols l1,bias", "best", "methods"]
    commands.append(f"compare {grid_runs[1]['id']} {grid_runs[2]['id']}")

    for command in commands:
        assert max(map(len, run_cli(command).stdout.splitlines())) <= 80, command


@pytest.mark.parametrize(
    ("format_name", "text", "escaped_text"),
    [
        ("text", "a\x1b[31m\n[/x]", r"a\x1b[31m\n[/x]"),
        ("md", "a|<b>*c*", r"a\|\<b\>\*c\*"),
        ("html", "<script>", "&lt;script&gt;"),
        ("latex", r"\input{x}_%", r"\textbackslash{}input\{x\}\_\%"),
        ("csv", "=1+1", '"\'=1+1",-0.5'),
    ],
)
def test_renderer_escapes_user_text(format_name, text, escaped_text):
    table = Table(
        columns=[TableColumn("a", text), TableColumn("b", "b", ".1f")],
        records=[{"a": text, "b": -0.5}],
        title=text,
        notes=[text],
    )

    output = RENDERERS[format_name]([table])

    assert escaped_text in output
    assert text not in output.replace(escaped_text, "")
