"""Tables that are read from the reference ledger, without training."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import binexp
from benchmarks.datasets import REFERENCE_LEDGER
from benchmarks.measurement import run_binexp
from benchmarks.pages import CodeBlock, Table

KUAIRAND_OUTCOMES = ["is_click", "long_view", "is_like", "is_profile_enter"]
# Both are keyed by the title of the outcomes that the encoder and the code were trained on.
TRAINING_FILTERS = {"all four": "also_target != null", "`is_click`": "probe != null"}
HEADLINE_CODES = {
    "all four": [("distil", 8), ("distil", 32), ("offset", 256), ("lsh", 256)],
    "`is_click`": [("distil", 8), ("distil", 256)],
}


def make_frontier_table() -> Table:
    """Tabulate the mean `kept` by method, teacher and bit count, with each run capped at 1."""
    runs = binexp.read_runs(REFERENCE_LEDGER, experiment="frontier", where="method != dense")
    is_code = runs.method != "float"
    runs["capped_kept"] = runs.kept.clip(upper=1)
    runs["column"] = runs.hashes.map("{:,}".format).where(is_code, "floats")
    bit_counts = sorted(set(runs[is_code].hashes))
    columns = [*(f"{bit_count:,}" for bit_count in bit_counts), "floats"]

    cell_texts = defaultdict(dict)
    for (teacher, method, column), group in runs.groupby(["teacher", "method", "column"]):
        cell_texts[teacher, method][column] = f"{group.capped_kept.mean():.2%}"
    rows = [
        [f"`{method}`", teacher, *(texts.get(column, "") for column in columns)]
        for (teacher, method), texts in cell_texts.items()
    ]
    return Table("kept", ["method", "teacher", *columns], rows)


def make_outcome_table(name: str, codes: dict[str, list[tuple[str, int]]] | None) -> Table:
    """Tabulate `kept` on KuaiRand for the (method, bit count) pairs in `codes`, or for all."""
    rows = []
    for training_title, where in TRAINING_FILTERS.items():
        means = binexp.table("kept", ledger=REFERENCE_LEDGER, experiment="outcomes", where=where)
        means = means.rename(columns={"kept": "kept.is_click"}).dropna(subset="hashes")
        records = {(row["options"], int(row["hashes"])): row for row in means.to_dict("records")}
        selected_codes = codes[training_title] if codes else records
        for method, bit_count in selected_codes:
            record = records[method, bit_count]
            kept_texts = [f"{record[f'kept.{outcome}']:.1%}" for outcome in KUAIRAND_OUTCOMES]
            variance_text = f"{record['explained_variance']:.0%}"
            rows.append([training_title, f"`{method}`", bit_count // 8, *kept_texts, variance_text])
    outcome_titles = [f"`{outcome}`" for outcome in KUAIRAND_OUTCOMES]
    return Table(name, ["trained on", "code", "bytes", *outcome_titles, "explained variance"], rows)


def tabulate_reference_ledger(_: Path) -> Iterator[Table | CodeBlock]:
    arguments = ["table", "--experiment", "hashes", "--ledger", REFERENCE_LEDGER]
    yield CodeBlock("hashes", run_binexp(*arguments, env={"COLUMNS": "80"}).stdout)
    yield make_outcome_table("outcomes-headline", HEADLINE_CODES)
    yield make_outcome_table("outcomes", None)
    yield make_frontier_table()
