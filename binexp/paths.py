"""Data paths, which a ledger stores relative to its own directory."""

import os
from pathlib import Path

from binexp.options import PATH_NAMES, is_built_in_source
from binexp.records import OptionValues


def rebase_data_path(path: str, old_base: Path, new_base: Path | None = None) -> str:
    """Convert `path` from relative to `old_base` to relative to `new_base`.

    Without `new_base`, the result is valid in the working directory, and absolute if `old_base` is.
    A built-in source is returned unchanged, and a file with the name of one gets the prefix `./`.
    """
    if is_built_in_source(path):
        return path
    joined = old_base / path
    rebased = os.path.normpath(joined) if new_base is None else os.path.relpath(joined, new_base)
    rebased = Path(rebased).as_posix()
    return f"./{rebased}" if is_built_in_source(rebased) else rebased


def rebase_path_options(
    options: OptionValues, old_base: Path, new_base: Path | None = None
) -> dict[str, str]:
    """Return only the path options in `options`, each converted by `rebase_data_path`."""
    return {
        name: rebase_data_path(options[name], old_base, new_base)
        for name in PATH_NAMES
        if name in options
    }
