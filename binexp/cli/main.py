"""The entry point: the registry of commands, and the conversion of errors to exit statuses."""

import gc
import sys
from typing import Annotated, Any

import typer

import binexp
from binexp.cli import bundle, maintenance, results, train
from binexp.cli.console import SignalInterrupt, configure_process, print_message
from binexp.exceptions import InputError, LedgerError, ScoreMismatchError, VerdictError

EXIT_FAILURE = 1
EXIT_INVALID_INPUT = 2
RESUMABLE_COMMANDS = ("run", "sweep")

# By help panel and then by command name. A function's docstring is the command's help text.
COMMANDS: dict[str, dict[str, Any]] = {
    "Training": {
        "run": train.run_grid,
        "sweep": train.run_experiment,
        "rerun": train.repeat_run,
        "methods": results.list_methods,
    },
    "Results": {
        "table": results.show_comparison_table,
        "runs": results.list_runs,
        "show": results.show_run,
        "compare": results.show_run_difference,
        "best": results.show_best_code,
        "plot": results.write_plot,
        "report": results.write_report,
    },
    "Deployment": {
        "export": bundle.export_bundle,
        "encode": bundle.write_codes,
        "predict": bundle.write_predictions,
    },
    "Maintenance": {
        "merge": maintenance.merge_ledger,
        "cache": maintenance.show_or_clear_cache,
    },
}

app = typer.Typer(
    help=binexp.__doc__,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for panel_title, panel_commands in COMMANDS.items():
    for command_name, command in panel_commands.items():
        app.command(name=command_name, rich_help_panel=panel_title)(command)


@app.callback(invoke_without_command=True)
def _handle_global_flags(
    context: typer.Context,
    show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    if show_version:
        print(f"binexp {binexp.__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())
        raise typer.Exit


def invoke_command(arguments: list[str]) -> int:
    """Run the command in `arguments`, print any error as one line, and return the exit status."""
    try:
        return int(app(arguments, prog_name="binexp", standalone_mode=False) or 0)
    except InputError as error:
        message = str(error)
        exit_status = EXIT_INVALID_INPUT
    except typer.TyperException as error:
        message = error.format_message()
        exit_status = EXIT_INVALID_INPUT
    except (LedgerError, ScoreMismatchError, VerdictError, ConnectionError) as error:
        message = str(error)
        exit_status = EXIT_FAILURE
    except SignalInterrupt as interrupt:
        message = "interrupted."
        if arguments and arguments[0] in RESUMABLE_COMMANDS:
            message += " Finished runs are in the ledger; repeat the command to resume."
        exit_status = interrupt.exit_status
    print_message(f"binexp: {message}")
    return exit_status


def main() -> None:
    configure_process()
    exit_status = invoke_command(sys.argv[1:])
    gc.freeze()  # skips the garbage collection at interpreter exit
    sys.exit(exit_status)
