"""Reading and validation of dense vectors from .npy, .npz and .fvecs files or table columns."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from binexp.data.arrow_types import is_text
from binexp.data.files import translate_read_errors
from binexp.data.typed_table import TypedTable
from binexp.exceptions import InputError, format_name_list
from binexp.options import NEIGHBOR_COUNT
from binexp.utils.formatting import format_count

VECTOR_FILE_SUFFIXES = {".npy", ".npz", ".fvecs"}
RESOLUTION_SAMPLE_ROW_COUNT = 256
# Within these three limits, squared distances are accurate in float32.
MAX_MAGNITUDE = 1e15  # Of any coordinate.
MIN_RADIUS = 1e-12  # The radius is the median distance from the median vector.
MAX_RELATIVE_OFFSET = 3e4  # The norm of the median vector, divided by the radius.


def read_vectors(paths: Sequence[Path]) -> tuple[np.ndarray, np.ndarray | None]:
    """Read and concatenate the vector files `paths`, and return (vectors, labels).

    The vectors are float32 of shape (row_count, dimension). The labels have shape (row_count,),
    and are None unless every file has labels.
    """
    vector_shards = []
    label_shards = []
    for path in paths:
        vectors, labels = _read_shard(path)
        vector_shards.append(vectors)
        if labels is not None:
            label_shards.append(labels)
    dimensions = sorted({shard.shape[1] for shard in vector_shards})
    if len(dimensions) > 1:
        raise InputError(
            f"{paths[0]} and the other vector files differ in dimension: "
            f"{format_name_list(dimensions)}"
        )
    # A single file is not copied, so that it stays memory-mapped.
    vectors = vector_shards[0] if len(paths) == 1 else np.concatenate(vector_shards)
    labels = np.concatenate(label_shards) if len(label_shards) == len(paths) else None
    return vectors, labels


def _read_shard(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    vectors, labels = open_vectors(path)
    vectors = validate_vectors(vectors, str(path))
    if labels is None:
        return vectors, None
    row_count = len(vectors)
    if labels.shape not in ((row_count,), (row_count, 1)):
        raise InputError(
            f"array y in {path} has shape {labels.shape}; expected ({row_count},), "
            "one label for each row of x"
        )
    return vectors, labels.ravel()


def open_vectors(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """Return (vectors, labels) without validation. All formats but .npz are memory-mapped.

    Only an .npz file has labels: its array `x` holds the vectors, and the optional `y` the labels.
    """
    with translate_read_errors(path):
        if path.suffix.lower() == ".fvecs":
            return _map_vecs_file(path).view("<f4"), None
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            return np.atleast_1d(content), None
        with content:
            if "x" not in content:
                raise InputError(
                    f"{path} must contain an array named x; it has {format_name_list(content)}"
                )
            return np.atleast_1d(content["x"]), content.get("y")


def _map_vecs_file(path: Path) -> np.ndarray:
    """Memory-map an .fvecs or .ivecs file as int32 of shape (row_count, dimension).

    Each row is stored as its dimension, an int32, followed by that many 4-byte values.
    """
    words = np.memmap(path, dtype="<i4", mode="r")
    dimension = int(words[0])
    row_length = dimension + 1
    if dimension < 1 or len(words) % row_length or (words[::row_length] != dimension).any():
        raise InputError(f"{path} is truncated, or is not a valid {path.suffix} file")
    return words.reshape(-1, row_length)[:, 1:]


def read_neighbors(path: Path, query_count: int, database_size: int) -> np.ndarray:
    """Read the database indices of each query's nearest neighbors from an .ivecs or .npy file.

    Return int64 of shape (query_count, NEIGHBOR_COUNT), with the nearest neighbor first.
    """
    with translate_read_errors(path):
        if path.suffix.lower() == ".ivecs":
            indices = np.asarray(_map_vecs_file(path))
        else:
            indices = np.asarray(np.load(path, allow_pickle=False))
    if (
        indices.dtype.kind not in "iu"
        or indices.ndim != 2
        or len(indices) != query_count
        or indices.shape[1] < NEIGHBOR_COUNT
    ):
        raise InputError(
            f"{path} must contain at least {NEIGHBOR_COUNT} integer indices for each of "
            f"{query_count:,} queries, not {indices.dtype} of shape {indices.shape}"
        )
    indices = indices[:, :NEIGHBOR_COUNT].astype(np.int64)
    if indices.min() < 0 or indices.max() >= database_size:
        raise InputError(
            f"{path} has neighbor indices outside the range 0 to {database_size - 1:,}"
        )
    return indices


def extract_vectors(typed_table: TypedTable, column_names: list[str]) -> np.ndarray:
    """Return float32 of shape (row_count, dimension) from one list column or numeric columns."""
    column = typed_table.table[column_names[0]].combine_chunks()
    is_list_column = len(column_names) == 1 and (pa.types.is_nested(column.type) or is_text(column))
    if not is_list_column:
        coordinates = [typed_table.read_numbers(name, "an embedding") for name in column_names]
        return validate_vectors(np.stack(coordinates, axis=1), column_names[0])

    source = f"column {column_names[0]!r}"
    try:
        if is_text(column):  # pandas writes a list to CSV as "[1.0, 2.0]".
            column = pc.split_pattern_regex(pc.utf8_trim(column, "[]() \n"), r"[,\s]+")
        lengths = pc.unique(pc.list_value_length(column)).to_pylist()
        values = column.flatten().cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)
    except (pa.ArrowException, TypeError) as error:
        raise InputError(f"{source} does not contain lists of numbers: {error}") from None
    if len(lengths) > 1 or not lengths[0]:
        raise InputError(
            f"{source} contains lists of lengths {format_name_list(lengths)}; "
            "all lists must have the same nonzero length"
        )
    return validate_vectors(values.reshape(len(column), -1), source)


def validate_vectors(vectors: np.ndarray, source: str, row_offset: int = 0) -> np.ndarray:
    """Return `vectors` as float32, if they are a nonempty matrix within `MAX_MAGNITUDE`.

    Otherwise raise `InputError`, which names `source`. If `vectors` is a chunk of that source,
    `row_offset` is the index of its first row.
    """
    if vectors.ndim != 2 or 0 in vectors.shape or vectors.dtype.kind not in "biuf":
        raise InputError(
            f"{source} must be a nonempty numeric matrix, "
            f"not {vectors.dtype} of shape {vectors.shape}"
        )
    with np.errstate(over="ignore"):
        vectors = vectors.astype(np.float32, copy=False)
    if vectors.min() >= -MAX_MAGNITUDE and vectors.max() <= MAX_MAGNITUDE:  # False for NaN.
        return vectors

    problem = "NaN or infinity"
    is_valid = np.isfinite(vectors).all(axis=1)
    if is_valid.all():
        problem = f"values beyond the limit of ±{MAX_MAGNITUDE:g}"
        is_valid = (np.abs(vectors) <= MAX_MAGNITUDE).all(axis=1)
    row_numbers = row_offset + 1 + np.flatnonzero(~is_valid)
    raise InputError(
        f"{source} has {problem} in {format_count(len(row_numbers), 'row')}, "
        f"starting at row {row_numbers[0]:,}"
    )


def check_resolution(vectors: np.ndarray) -> None:
    """Raise `InputError` if float32 distances would be lost to underflow or to cancellation."""
    stride = 1 + len(vectors) // RESOLUTION_SAMPLE_ROW_COUNT
    sample = vectors[::stride].astype(np.float64)
    center = np.median(sample, axis=0)
    distances = np.linalg.norm(sample - center, axis=1)
    if not distances.any():
        return
    radius = np.median(distances[distances > 0])
    offset = np.linalg.norm(center)
    if radius < MIN_RADIUS:
        raise InputError(
            f"the vectors are about {radius:.1g} from their median, below the limit of "
            f"{MIN_RADIUS:g}; multiply them by a constant"
        )
    if offset > MAX_RELATIVE_OFFSET * radius:
        raise InputError(
            f"the vectors are about {radius:.1g} from their median and {offset:.1g} from the "
            "origin, which float32 cannot resolve; subtract their mean"
        )
