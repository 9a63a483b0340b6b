"""Wall time of each command, Python function, method and encoder option."""

import secrets
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import binexp
from benchmarks.datasets import ROW_COUNTS, write_orders, write_vectors
from benchmarks.measurement import (
    list_runs,
    make_cold_jit_environment,
    run_binexp,
    select_median,
    time_statements,
)
from benchmarks.pages import Table
from binexp.binarizers import BINARIZERS, make_binarizer
from binexp.exceptions import UnsupportedBitCountError
from binexp.ledger.database import Ledger, LedgerEntry
from binexp.options import COMPACT_EMBEDDERS

ATTEMPTS = ("first", "second")
SIZE_AND_ATTEMPT_TITLES = [f"{size}, {attempt}" for size in ROW_COUNTS for attempt in ATTEMPTS]

# Placeholders in braces are keys of the dictionary that `create_fixture` returns.
ORDER_FLAGS = "--data {orders} --target returned"
COMPUTE_COMMANDS = {
    "`run --dry-run`": f"run {ORDER_FLAGS} --dry-run",
    "`run --hashes 2048`": f"run {ORDER_FLAGS} --hashes 2048",
    "`sweep hashes`": f"sweep hashes {ORDER_FLAGS}",
    "`run --method itq`, vectors": "run --data {vectors} --method itq --hashes 64",
    "`rerun`": "rerun {code_run} --ledger {ledger}",
    "`export`": "export {code_run} model --ledger {ledger}",
    "`encode`": "encode {bundle} {orders} -o codes.npy",
    "`predict`": "predict {bundle} {orders} -o scores.csv",
}
QUERY_COMMANDS = [
    "--help",
    "methods",
    "run",
    "table",
    "best",
    "runs --format json",
    "show A",
    "compare A B",
    "plot",
    "report",
    "merge OTHER",
    "cache",
]
LEDGER_RUN_COUNTS = (2, 2_000, 30_000)
QUERY_REPEAT_COUNT = 3

CALL_SETUP = """
import tempfile, numpy, pandas, binexp
orders = pandas.read_csv({orders!r})
vectors = numpy.load({vectors!r})
ledger = {ledger!r}
code_run = {code_run!r}
dense_run = {dense_run!r}
bundle_path = {bundle!r}

def make_path(name):
    return tempfile.mkdtemp(dir=".") + "/" + name
"""
BUNDLE_SETUP = "bundle = binexp.load_bundle(bundle_path)"
INDEX_SETUP = f"""{BUNDLE_SETUP}
codes = numpy.random.default_rng(0).integers(256, size=(len(orders), 32), dtype="uint8")
"""
# Each value is (additional setup, timed statement).
CALLS = {
    "`run`, a DataFrame": ("", "binexp.run(orders, target='returned', ledger=make_path('ledger'))"),
    "`run`, an array": (
        "",
        "binexp.run(vectors, method='itq', hashes=64, ledger=make_path('ledger'))",
    ),
    "`read_runs`": ("", "binexp.read_runs(ledger)"),
    "`table`": ("", "binexp.table(ledger=ledger)"),
    "`best`": ("", "binexp.best(ledger=ledger)"),
    "`compare`": ("", "binexp.compare(code_run, dense_run, ledger=ledger)"),
    "`export`": ("", "binexp.export(code_run, make_path('model'), ledger=ledger)"),
    "`load_bundle`": ("", BUNDLE_SETUP),
    "`encode`": (BUNDLE_SETUP, "bundle.encode(orders)"),
    "`predict`": (BUNDLE_SETUP, "bundle.predict(orders)"),
    "`search`, 1,000 queries": (INDEX_SETUP, "bundle.search(orders[:1000], codes)"),
    "`faiss_index`": (INDEX_SETUP, "bundle.faiss_index(codes)"),
    "`BinaryCoder('itq').fit_transform`": ("", "binexp.BinaryCoder('itq').fit_transform(vectors)"),
}

STAGE_SETUP = "import binexp.sweep.runner"
STAGE_BIT_COUNT = 64
EMBEDDING_DIMENSION = 128
# The sizes of the tables that one process runs in turn. The first call includes JIT compilation.
STAGE_SIZES = {"small, first": "small", "small, second": "small", "large": "large"}
ENCODER_OPTIONS = {
    "the default": {"seed": 1},  # The cache holds the encoder of seed 0.
    **{f"`--embedder {name}`": {"embedder": name, "budget": 1} for name in COMPACT_EMBEDDERS},
    "`--pretrain scarf`": {"pretrain": "scarf"},
    "`--objective prototypes`": {"objective": "prototypes"},
}


def create_fixture(size: str, directory: Path) -> dict[str, str]:
    """Create inputs of `size`, a ledger with one run and its bundle; return their paths and ids."""
    orders_path = write_orders(size, directory)
    run_directory = directory / size
    run_directory.mkdir()
    run_flags = ["--data", orders_path, "--target", "returned", "--hashes", 256]
    run_binexp("run", *run_flags, cwd=run_directory)
    ledger_path = run_directory / "ledger.sqlite"
    dense_run, code_run = list_runs(ledger_path)
    run_binexp("export", code_run["id"], "model", cwd=run_directory)
    return {
        "orders": str(orders_path),
        "vectors": str(write_vectors(size, directory)),
        "ledger": str(ledger_path),
        "dense_run": dense_run["id"],
        "code_run": code_run["id"],
        "bundle": str(run_directory / "model"),
    }


def time_compute_commands(directory: Path) -> Table:
    """Time each command twice in an empty directory; the first attempt has a cold JIT."""
    rows = {title: [title] for title in COMPUTE_COMMANDS}
    working_directory = directory / "empty"
    for size in ROW_COUNTS:
        fixture = create_fixture(size, directory)
        for title, command in COMPUTE_COMMANDS.items():
            arguments = [template.format(**fixture) for template in command.split()]
            env = make_cold_jit_environment(directory)
            for _ in ATTEMPTS:
                working_directory.mkdir()
                measurement = run_binexp(*arguments, env=env, cwd=working_directory)
                rows[title].append(f"{measurement.seconds:.1f}")
                shutil.rmtree(working_directory)
    return Table("commands", ["seconds", *SIZE_AND_ATTEMPT_TITLES], [*rows.values()])


def fill_ledger(ledger: Ledger, run_count: int) -> None:
    """Copy the ledger's second run under other options until it holds `run_count` runs."""
    records = ledger.read_contents().records
    template = records[1]
    details = ledger.read_details([template.id])[template.id]
    block_errors = ledger.read_block_errors([template.id])[template.id]
    copies = []
    for index in range(len(records), run_count):
        penalty_index, bit_count_index = divmod(index, 10)
        overrides = {"hashes": 8 * 2**bit_count_index, "l1": (penalty_index + 1) / 1e6}
        copies.append(
            replace(
                template,
                id=secrets.token_hex(8),
                key=secrets.token_hex(16),
                options=template.options | overrides,
            )
        )
    if copies:
        ledger.add_entries(
            [LedgerEntry(copy, details, block_errors) for copy in copies], allow_duplicates=True
        )
        ledger.record_requests("copies", [copy.key for copy in copies], {})


def time_query_commands(directory: Path) -> Table:
    """Time the commands that train nothing, on ledgers of each size in `LEDGER_RUN_COUNTS`."""
    run_binexp("run", cwd=directory)
    ledger_path = directory / "ledger.sqlite"
    dense_run, code_run = list_runs(ledger_path)
    placeholders = {
        "A": dense_run["id"],
        "B": code_run["id"],
        "OTHER": shutil.copy(ledger_path, directory / "other.sqlite"),
    }
    rows = {command: [f"`{command}`"] for command in QUERY_COMMANDS}
    for run_count in LEDGER_RUN_COUNTS:
        fill_ledger(Ledger(ledger_path), run_count)
        for command, row in rows.items():
            arguments = [placeholders.get(token, token) for token in command.split()]
            measurements = [
                run_binexp(*arguments, cwd=directory) for _ in range(QUERY_REPEAT_COUNT)
            ]
            row.append(f"{select_median(measurements).seconds:.1f}")
    ledger_titles = [f"{run_count:,} runs" for run_count in LEDGER_RUN_COUNTS]
    return Table("ledgers", ["seconds", *ledger_titles], [*rows.values()])


def measure_commands(directory: Path) -> Iterator[Table]:
    yield time_compute_commands(directory)
    yield time_query_commands(directory)


def measure_calls(directory: Path) -> Iterator[Table]:
    """Time the first and the second call of each Python function in a new process."""
    rows = {title: [title] for title in CALLS}
    for size in ROW_COUNTS:
        common_setup = CALL_SETUP.format(**create_fixture(size, directory))
        for title, (call_setup, statement) in CALLS.items():
            durations = time_statements(directory, common_setup + call_setup, statement, statement)
            rows[title] += [f"{seconds:.2f}" for seconds in durations]
    yield Table("calls", ["seconds", *SIZE_AND_ATTEMPT_TITLES], [*rows.values()])


def cache_baseline(run_directory: Path, data_path: Path, target: str | None) -> dict:
    """Train the dense baseline in a new ledger, and return the options that reuse it."""
    run_directory.mkdir()
    options = {"data": str(data_path), "target": target, "ledger": str(run_directory / "ledger")}
    binexp.run(method="dense", **options)
    return options


def time_runs(directory: Path, datasets: list[dict], options: dict) -> list[str]:
    """Return the formatted seconds of `binexp.run` with `options` on each of `datasets`."""
    statements = [f"binexp.run(**{dataset | options!r})" for dataset in datasets]
    return [f"{seconds:.1f}" for seconds in time_statements(directory, STAGE_SETUP, *statements)]


def choose_bit_count(method: str) -> int | None:
    """Return `STAGE_BIT_COUNT` if `method` supports it, else None for the method's default."""
    try:
        return make_binarizer(method, {"hashes": STAGE_BIT_COUNT}, EMBEDDING_DIMENSION).hashes
    except UnsupportedBitCountError:
        return None


def time_methods(directory: Path, table_datasets: list[dict]) -> Table:
    vectors_path = write_vectors("large", directory)
    vector_dataset = cache_baseline(directory / "vectors", vectors_path, None)
    rows = []
    for method, binarizer_class in BINARIZERS.items():
        options = {"method": method, "hashes": choose_bit_count(method)}
        if binarizer_class(hashes=1).needs_labels:
            cell_texts = [*time_runs(directory, table_datasets, options), ""]
        else:
            cell_texts = time_runs(directory, [*table_datasets, vector_dataset], options)
        rows.append([f"`{method}`", *cell_texts])
    return Table("methods-time", ["seconds", *STAGE_SIZES, "large vectors"], rows)


def time_encoders(directory: Path, table_datasets: list[dict]) -> Table:
    rows = []
    for title, encoder_options in ENCODER_OPTIONS.items():
        options = encoder_options | {"method": "dense"}
        if options.get("embedder") == "dhe":
            # The small table's parameter budget is below the minimum size of a DHE decoder.
            cell_texts = ["", "", *time_runs(directory, table_datasets[-1:], options)]
        else:
            cell_texts = time_runs(directory, table_datasets, options)
        rows.append([title, *cell_texts])
    return Table("encoders-time", ["seconds", *STAGE_SIZES], rows)


def measure_stages(directory: Path) -> Iterator[Table]:
    """Time each method and encoder option on data whose default baseline is cached."""
    table_datasets = [
        cache_baseline(directory / f"table-{index}", write_orders(size, directory), "returned")
        for index, size in enumerate(STAGE_SIZES.values())
    ]
    yield time_methods(directory, table_datasets)
    yield time_encoders(directory, table_datasets)
