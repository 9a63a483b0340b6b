"""Discovery, hashing and decompression of a dataset's files."""

import codecs
import glob
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

import pyarrow as pa

from binexp.exceptions import InputError, format_name_list, make_unknown_name_error
from binexp.options import MAX_COLUMN_COUNT, is_built_in_source
from binexp.utils.hashing import KEY_LENGTH, compute_digest, compute_file_sha256

TRANSACTION_LOG_NAMES = ("_delta_log", ".hoodie")  # Delta Lake and Apache Hudi.
ARROW_CODECS_BY_SUFFIX = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
# The exceptions that an unreadable, truncated or corrupt file can raise.
READ_ERRORS = (
    ValueError,
    OSError,
    EOFError,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    pa.ArrowException,
)

PartitionValues = dict[str, str | None]  # The value of each Hive partition key.


def find_files(pattern: str) -> list[Path]:
    """Return the data files that `pattern` matches, in natural order (part-2 before part-10).

    `pattern` is a file name, a glob or a directory, which is searched recursively. A directory
    that a glob matches is searched only if it is a Hive partition or the glob matches no file.
    Raise `InputError` if there is no data file.
    """
    path = Path(pattern).expanduser()
    if path.is_file():
        return [path]
    names = [str(path)] if path.is_dir() else glob.glob(str(path), recursive=True)  # noqa: PTH207
    matches = set(map(Path, names))
    has_file_match = any(match.is_file() for match in matches)
    candidates = set(matches)
    for match in matches:
        if match.is_dir() and ("=" in match.name or not has_file_match):
            candidates.update(_list_tree(match))

    base_directory = _find_base_directory(path)
    files = []
    for candidate in candidates:
        if candidate.name in TRANSACTION_LOG_NAMES:
            raise InputError(
                f"{candidate.parent} is a Delta or Hudi table, whose files can contain superseded "
                "rows; export it to Parquet, or select the current files with a glob"
            )
        if not candidate.is_file():
            continue
        if not _is_metadata_file(candidate.relative_to(base_directory), candidate in matches):
            files.append(candidate)
    if files:
        return sorted(files, key=_make_natural_sort_key)

    sibling_names = [str(sibling) for sibling in path.parent.glob("*") if sibling.is_file()]
    if sibling_names and not matches and not glob.has_magic(pattern):
        raise make_unknown_name_error("file", pattern, sibling_names)
    raise InputError(f"no file matches {pattern!r}")


def _list_tree(directory: Path) -> list[Path]:
    """List all paths under `directory`. Unlike `Path.rglob`, this follows symbolic links."""
    names = glob.glob("**", root_dir=directory, recursive=True, include_hidden=True)  # noqa: PTH207
    return [directory / name for name in names]


def _is_metadata_file(relative_path: Path, is_glob_match: bool) -> bool:
    """Return whether the path is job metadata, such as Spark's _SUCCESS, _temporary/ or .crc files.

    For a file with a suffix that the glob matched directly, only the directories are tested.
    """
    is_explicit_data_file = is_glob_match and bool(relative_path.suffix)
    names = relative_path.parent.parts if is_explicit_data_file else relative_path.parts
    return any(name.startswith((".", "_")) and "=" not in name for name in names)


def _find_base_directory(path: Path) -> Path:
    """Return the longest prefix of a path or glob that is an existing directory."""
    return next(prefix for prefix in (path, *path.parents) if prefix.is_dir())


def _make_natural_sort_key(path: Path) -> list[Any]:
    tokens = re.split(r"([0-9]+)", str(path))  # The digit runs are at the odd indices.
    return [(int(token), token) if index % 2 else token for index, token in enumerate(tokens)]


def find_partitions(
    pattern: str, *, include_ancestors: bool = False
) -> dict[Path, PartitionValues]:
    """Map each file of `pattern` to the Hive partition values (`day=1`) in its directory names.

    Only the directories below the base directory of `pattern` count, unless `include_ancestors`
    is true. Every file has every key, with the value None if its path lacks the key.
    """
    base_directory = _find_base_directory(Path(pattern).expanduser())
    directories = {}
    default_values: PartitionValues = {}
    for path in find_files(pattern):
        directory = path.parent if include_ancestors else path.relative_to(base_directory).parent
        directories[path] = directory
        for segment in directory.parts:
            if "=" in segment:
                key = unquote(segment.partition("=")[0])
                default_values[key] = None
    if not default_values:
        return {path: {} for path in directories}

    from pyarrow import dataset  # Imported only for partitioned data, to save start-up time.

    partitioning = dataset.HivePartitioning(pa.schema(dict.fromkeys(default_values, pa.string())))
    partitions = {}
    for path, directory in directories.items():
        expression = partitioning.parse(f"/{directory.as_posix()}/")
        partitions[path] = default_values | dataset.get_partition_keys(expression)
    return partitions


def compute_file_digest(path: Path) -> str:
    """Return the first `KEY_LENGTH` hexadecimal digits of the file's SHA-256."""
    with translate_read_errors(path):
        return compute_file_sha256(path)[:KEY_LENGTH]


def compute_source_digests(source: str) -> str | list[str]:
    """Return the value that identifies `source` in run keys.

    That is the name of a built-in source, or else the digest of each file, followed by a digest
    of the partition values if there are any.
    """
    if is_built_in_source(source):
        return source
    partitions = find_partitions(source)
    digests = [compute_file_digest(path) for path in partitions]
    if any(partitions.values()):
        digests.append(compute_digest(*partitions.values()))
    return digests


def open_bytes(path: Path) -> IO[bytes]:
    """Open `path` for binary reading, with the decompression that its suffix implies."""
    suffix = path.suffix.lower()
    if suffix == ".xz":
        return lzma.open(path)
    if suffix == ".zip":
        return _open_zip_member(path)
    return pa.input_stream(path, compression=ARROW_CODECS_BY_SUFFIX.get(suffix))


def _open_zip_member(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        names = [
            name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name
        ]
        if len(names) != 1:
            raise InputError(
                f"{path} must contain exactly 1 file, not {len(names)}: {format_name_list(names)}"
            )
        return archive.open(names[0])


def open_text(path: Path, encoding: str) -> IO[str]:
    """Open `path` as decompressed text in `encoding`, and skip a UTF-8 byte order mark."""
    try:
        is_utf8 = codecs.lookup(encoding).name == "utf-8"
        return io.TextIOWrapper(open_bytes(path), "utf-8-sig" if is_utf8 else encoding)
    except LookupError:
        raise InputError(f"unknown encoding {encoding!r}") from None


def check_column_count(column_count: int, source: Path | str) -> None:
    """Raise `InputError` if `column_count` exceeds `MAX_COLUMN_COUNT`."""
    if column_count > MAX_COLUMN_COUNT:
        raise InputError(
            f"{source} has {column_count:,} columns; the limit is {MAX_COLUMN_COUNT:,}"
        )


@contextmanager
def translate_read_errors(source: Path | str) -> Iterator[None]:
    """Re-raise decoding errors and `READ_ERRORS` as an `InputError` that names `source`."""
    try:
        yield
    except InputError:
        raise
    except UnicodeError as error:
        raise InputError(f"cannot decode {source} ({error}); pass --encoding") from None
    except READ_ERRORS as error:
        raise InputError(f"cannot read {source}: {error}") from None
