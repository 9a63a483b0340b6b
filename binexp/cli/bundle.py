"""The commands that write and apply a bundle: `export`, `encode` and `predict`."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from binexp.cli.console import enable_garbage_collection, print_lines, print_message, print_warnings
from binexp.cli.params import (
    DEFAULT_LEDGER,
    DataOverrideFlag,
    LabelsOverrideFlag,
    LedgerFlag,
    OptionTexts,
    RunArgument,
    add_option_flags,
    make_path_overrides,
)
from binexp.cli.results import load_run
from binexp.exceptions import InputError
from binexp.fields import get_option_specs
from binexp.options import ReadOptions
from binexp.utils.formatting import format_count

SHORT_CODE_VERSION_LENGTH = 12

BundleArgument = Annotated[Path, typer.Argument(metavar="DIR", help="The bundle's directory.")]
OutputDirectoryArgument = Annotated[
    Path, typer.Argument(metavar="DIR", help="A new or empty directory for the bundle.")
]
SourceArgument = Annotated[
    str, typer.Argument(metavar="FILE", help="The input rows: a file, a glob or a directory.")
]
PruneFlag = Annotated[bool, typer.Option("--prune", help="Remove the bits that no head reads.")]
CodesOutputFlag = Annotated[Path, typer.Option("--output", "-o", help="The .npy file to write.")]
PredictionsOutputFlag = Annotated[
    Path, typer.Option("--output", "-o", help="The .csv or .parquet file to write.")
]
IdColumnFlag = Annotated[
    str | None, typer.Option("--id", metavar="COL", help="An input column to copy to the output.")
]
AllowDriftFlag = Annotated[
    bool,
    typer.Option(
        "--allow-drift", help="Accept columns that are empty, rescaled or full of unseen values."
    ),
]


def export_bundle(
    run_id: RunArgument,
    output_directory: OutputDirectoryArgument,
    prune: PruneFlag = False,
    data_path: DataOverrideFlag = None,
    labels_path: LabelsOverrideFlag = None,
    ledger_path: LedgerFlag = DEFAULT_LEDGER,
) -> None:
    """Save a run as a bundle, and verify its test score against the ledger.

    Example: binexp export 3fa9c1 model --prune
    """
    record, results = load_run(ledger_path, run_id)
    path_overrides = make_path_overrides(data_path, labels_path)

    from binexp.sweep.reproduce import export_run

    enable_garbage_collection()
    with print_warnings():
        manifest = export_run(
            record, results, output_directory, prune=prune, path_overrides=path_overrides
        )
    lines = [f"Exported run {record['id']} to {output_directory}."]
    if code := manifest["code"]:
        size = f"{format_count(code['bits'], 'bit')} in {format_count(code['bytes'], 'byte')}"
        short_version = manifest["code_version"][:SHORT_CODE_VERSION_LENGTH]
        lines.append(f"Code {short_version}: {size}, searched by {code['distance']}.")
    for outcome_name, score in manifest["test_bss"].items():
        lines.append(f"Test BSS of {outcome_name}: {score:.4f}, as in the ledger.")
    print_lines(lines + _describe_positive_classes(manifest))


@add_option_flags({ReadOptions: ""})
def write_codes(
    bundle_directory: BundleArgument,
    source: SourceArgument,
    output_path: CodesOutputFlag,
    allow_drift: AllowDriftFlag = False,
    *,
    option_texts: OptionTexts,
) -> None:
    """Encode new rows with a bundle, and write their codes.

    Example: binexp encode model new.csv -o codes.npy
    """
    read_options = _parse_read_options(option_texts)

    from binexp.bundle.bundle import load_bundle

    enable_garbage_collection()
    with print_warnings():
        bundle = load_bundle(bundle_directory)
        row_count = bundle.encode_to(source, output_path, allow_drift=allow_drift, **read_options)
    print_message(f"Wrote {format_count(row_count, 'row')} to {output_path}.")


@add_option_flags({ReadOptions: ""})
def write_predictions(
    bundle_directory: BundleArgument,
    source: SourceArgument,
    output_path: PredictionsOutputFlag,
    id_column: IdColumnFlag = None,
    allow_drift: AllowDriftFlag = False,
    *,
    option_texts: OptionTexts,
) -> None:
    """Write a bundle's predictions for new rows.

    Example: binexp predict model new.csv -o scores.csv --id user
    """
    read_options = _parse_read_options(option_texts)

    from binexp.bundle.bundle import load_bundle

    enable_garbage_collection()
    with print_warnings():
        bundle = load_bundle(bundle_directory)
        row_count = bundle.predict_to(
            source, output_path, id=id_column, allow_drift=allow_drift, **read_options
        )
    summary = f"Wrote {format_count(row_count, 'row')} to {output_path}."
    print_lines([summary, *_describe_positive_classes(bundle.manifest)], sys.stderr)


def _describe_positive_classes(manifest: Mapping[str, Any]) -> list[str]:
    return [
        f"{name} is the probability of class {outcome['classes'][1]}, not {outcome['classes'][0]}."
        for name, outcome in manifest["outcomes"].items()
        if outcome["kind"] == "binary"
    ]


def _parse_read_options(option_texts: OptionTexts) -> dict[str, Any]:
    from binexp.sweep.grid import parse_grid

    read_option_names = get_option_specs(ReadOptions).keys()
    read_options = {}
    for name, values in parse_grid(option_texts).items():
        if name not in read_option_names:
            valid_names = ", ".join(read_option_names)
            raise InputError(f"{name} is not a read option; this command accepts {valid_names}")
        if len(values) > 1:
            raise InputError(f"{name} takes one value in this command, not {len(values)}")
        read_options[name] = values[0]
    return read_options
