"""The fork server, which imports the stages once and then forks each worker process.

The driver cannot fork workers itself, because its thread pools would not survive a fork.
"""

import multiprocessing
from typing import Any

HAS_FORKSERVER = "forkserver" in multiprocessing.get_all_start_methods()
PRELOADED_MODULES = ["binexp.sweep.runs", "binexp.sweep.executors"]


def get_process_context() -> Any:
    """Return the `multiprocessing` context for workers: "forkserver" if available, or "spawn"."""
    if not HAS_FORKSERVER:
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    return context


def start_forkserver() -> None:
    """Start the server now, so that its imports run concurrently with the driver's."""
    if HAS_FORKSERVER:
        from multiprocessing import forkserver

        get_process_context()  # sets the modules to preload
        forkserver.ensure_running()
