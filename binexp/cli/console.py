"""Terminal output and process setup. Results go to stdout, and all other messages to stderr."""

import gc
import logging
import os
import shutil
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import TextIO

from binexp.report.renderers import get_renderer, render_text, wrap_text
from binexp.report.table import Table
from binexp.utils.formatting import escape_control_characters

DEFAULT_TERMINAL_WIDTH = 80


def get_terminal_width(stream: TextIO) -> int | None:
    """Return the column count of `stream`, or None if it is not a terminal."""
    if not stream.isatty():
        return None
    return os.get_terminal_size(stream.fileno()).columns or DEFAULT_TERMINAL_WIDTH


def print_tables(
    tables: list[Table], format_name: str = "text", *, wrap_in_pipe: bool = True
) -> None:
    """Print `tables` to stdout.

    Text is wrapped to $COLUMNS, or else to the terminal, or else to 80 columns. Without
    `wrap_in_pipe`, it is wrapped only on a terminal.
    """
    if format_name != "text":
        print(get_renderer(format_name)(tables))
    elif wrap_in_pipe:
        print(render_text(tables, shutil.get_terminal_size().columns))
    else:
        print(render_text(tables, get_terminal_width(sys.stdout)))


def print_lines(lines: list[str], stream: TextIO | None = None) -> None:
    """Print `lines` to `stream`, by default stdout. They are wrapped only on a terminal."""
    stream = stream or sys.stdout
    for line in lines:
        print("\n".join(wrap_text(line, get_terminal_width(stream))), file=stream)


def print_message(message: str) -> None:
    """Print `message` to stderr as one line, with control characters escaped."""
    print(escape_control_characters(" ".join(message.splitlines())), file=sys.stderr)


class _ConsoleLogHandler(logging.Handler):
    def __init__(self, on_status: Callable[[str], None] | None) -> None:
        super().__init__()
        self.on_status = on_status

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            print_message(f"warning: {record.getMessage()}")
        elif self.on_status:
            self.on_status(record.getMessage())


@contextmanager
def print_warnings(on_status: Callable[[str], None] | None = None) -> Iterator[None]:
    """Print binexp's logged warnings, and pass lower levels, such as epochs, to `on_status`."""
    logger = logging.getLogger("binexp")
    handler = _ConsoleLogHandler(on_status)
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


class SignalInterrupt(BaseException):
    """Raised on SIGINT or SIGTERM, in place of `KeyboardInterrupt`, which typer suppresses."""

    def __init__(self, signal_number: int) -> None:
        self.exit_status = 128 + signal_number


def _raise_signal_interrupt(signal_number: int, _frame: FrameType | None) -> None:
    raise SignalInterrupt(signal_number)


def configure_process() -> None:
    """Install the signal handlers, and disable garbage collection.

    Imports and ledger records create many objects and no cyclic garbage, so collection only costs
    time. A command that trains or encodes calls `enable_garbage_collection` after its imports.
    """
    gc.disable()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, _raise_signal_interrupt)


def enable_garbage_collection() -> None:
    """Enable garbage collection for the objects that are created from now on."""
    gc.freeze()
    gc.enable()
