"""The progress output of a sweep, and the output of `--dry-run`."""

import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

RUN = "run --data log.csv --target click"

pytestmark = pytest.mark.usefixtures("click_frame")


def run_in_terminal(command):
    """Run `command` in a pseudoterminal, and return its output."""
    master_fd, terminal_fd = pty.openpty()
    arguments = [sys.executable, "-m", "binexp", *command.split()]
    environment = os.environ | {"TERM": "xterm", "PYTHONUTF8": "1"}
    output = b""
    with subprocess.Popen(arguments, stdout=terminal_fd, stderr=terminal_fd, env=environment):
        os.close(terminal_fd)
        with suppress(OSError):  # Linux raises EIO when the terminal closes
            while chunk := os.read(master_fd, 4096):
                output += chunk
    os.close(master_fd)
    return output.decode()


def test_progress_is_bar_on_terminal_and_lines_in_pipe(run_cli):
    terminal_output = run_in_terminal(RUN)
    pipe_output = run_cli(f"{RUN} --force").stderr

    assert "━" in terminal_output
    assert "[1/" not in terminal_output
    assert "[1/2] baseline" in pipe_output
    assert "\x1b" not in pipe_output


def test_dry_run_length_is_independent_of_grid_size(run_cli):
    command = f"{RUN} --probe buy --dry-run"

    small_output = run_cli(command).stdout
    large_output = run_cli(f"{command} --hashes 8,16,64,256 --seed 0,1,2 --l1 0,1e-4").stdout

    assert large_output.startswith("27 runs: 27 to train, 0 finished.")
    assert "8, 16, 64, 256" in large_output
    assert len(large_output.splitlines()) == len(small_output.splitlines())
