"""Atomic writes of files and directories, and validation of output paths."""

import os
import secrets
import shutil
import subprocess
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from binexp.exceptions import InputError

PathLike = str | os.PathLike[str]


# The watchdog process runs this script. Its stdin closes when the parent process dies.
CLEANUP_SCRIPT = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1], True)"


@contextmanager
def write_atomically(path: Path, temporary_path: Path) -> Iterator[None]:
    """Rename `temporary_path`, which the block writes, to `path`. Remove it on failure.

    If `temporary_path` is a directory below `path`, its entries are moved into `path` instead.
    """
    try:
        yield
        if temporary_path.is_dir() and temporary_path.is_relative_to(path):
            for child in list(temporary_path.iterdir()):
                child.rename(path / child.name)
        else:
            temporary_path.replace(path)
    finally:
        shutil.rmtree(temporary_path, ignore_errors=True)
        with suppress(OSError):
            temporary_path.unlink()


@contextmanager
def stage_output(path: Path, *, make_parents: bool = False) -> Iterator[Path]:
    """Yield a path to write to, which replaces `path` on success.

    An existing empty directory is filled instead: it may be a working directory or a mount point.
    """
    try:
        target = path.resolve()
        if target.exists() and not (target.is_file() or target.is_dir()):
            raise InputError(f"{path} is not a regular file or directory")
        if make_parents:
            target.parent.mkdir(parents=True, exist_ok=True)
        is_empty_directory = target.is_dir() and not any(target.iterdir())
        staging_parent = target if is_empty_directory else target.parent
        with _create_staging_directory(staging_parent) as staging_directory:
            temporary_path = staging_directory / target.name
            with write_atomically(target, temporary_path):
                yield temporary_path
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None


@contextmanager
def _create_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield a temporary directory. After a SIGKILL, a watchdog process removes it."""
    directory = parent / f".binexp-{secrets.token_hex(8)}"
    command = [sys.executable, "-I", "-S", "-c", CLEANUP_SCRIPT, str(directory)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as watchdog:
        try:
            directory.mkdir()
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)
            watchdog.kill()


def check_output_path(path: Path, suffixes: Collection[str], inputs: Iterable[Path] = ()) -> None:
    """Raise `InputError` unless `path` has one of `suffixes` and is none of the files `inputs`."""
    if path.suffix.lower() not in suffixes:
        raise InputError(f"the name of the output must end in {' or '.join(suffixes)}: {path}")
    if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
        raise InputError(f"{path} is an input; name another output")
