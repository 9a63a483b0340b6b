"""Loading of the source that `--data` names: files, a synthetic dataset, scikit-learn or OpenML.

scikit-learn takes about a second to import, so only the functions that use it import it.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from binexp.core.memory import require_memory
from binexp.data import synthetic
from binexp.data.arrow_types import mark_declared_types
from binexp.data.files import find_files
from binexp.data.tables import convert_dataframe, drop_blank_rows, read_table
from binexp.data.vectors import VECTOR_FILE_SUFFIXES, read_neighbors, read_vectors, validate_vectors
from binexp.exceptions import InputError, make_unknown_name_error
from binexp.options import (
    IN_MEMORY_PREFIX,
    OPENML_PREFIX,
    ROTATED_DIGITS,
    SIMULATOR,
    SKLEARN_PREFIX,
    DataOptions,
    ReadOptions,
)

SKLEARN_DATASET_NAMES = ("breast_cancer", "diabetes", "digits", "iris", "wine")


@dataclass(frozen=True)
class Source:
    """The raw content of a data source, with its default column roles.

    Attributes
    ----------
    table
        The columns. It is empty for vectors without labels.
    vectors
        The vectors, of shape (row_count, dimension), if the source is a vector file.
    target
        The default target, which is never a feature.
    probes
        The default probes of `target`.
    additional_targets
        The outcomes that are trained together with `target` by default.
    group_column
        A column of groups, each of which the default split assigns to a single split.
    true_probabilities
        For simulated data, the true probability of each row, by outcome name.
    query_count
        The number of trailing `vectors` that are the user's queries.
    neighbors
        The indices of each query's nearest vectors, of shape (query_count, NEIGHBOR_COUNT).
    """

    table: pa.Table
    vectors: np.ndarray | None = None
    target: str | None = None
    probes: tuple[str, ...] = ()
    additional_targets: tuple[str, ...] = ()
    group_column: str | None = None
    true_probabilities: dict[str, np.ndarray] = field(default_factory=dict)
    query_count: int = 0
    neighbors: np.ndarray | None = None


def load_source(options: DataOptions, read_options: ReadOptions) -> Source:
    """Load `options.data`, together with `options.queries` or `options.labels` if one is set."""
    if options.images and options.data != ROTATED_DIGITS:
        raise InputError(f"--images requires --data {ROTATED_DIGITS}")
    source = _load_data(options, read_options)
    if options.queries:
        return _append_queries(source, options, options.queries)
    if options.ground_truth:
        raise InputError("--ground-truth requires --queries")
    if options.labels is None:
        return source

    if source.vectors is None:
        raise InputError(
            "--labels requires --data to be a vector file; a table has its outcomes as columns"
        )
    labels = read_table(options.labels, read_options, keep_blank_rows=True)
    if len(labels) > len(source.vectors):  # The blank rows are padding, not missing labels.
        labels = drop_blank_rows(labels)
    if len(labels) != len(source.vectors):
        raise InputError(
            f"{options.labels} has {len(labels):,} rows, "
            f"but {options.data} has {len(source.vectors):,} vectors"
        )
    return Source(labels, source.vectors)


def _load_data(options: DataOptions, read_options: ReadOptions) -> Source:
    if options.data.startswith(IN_MEMORY_PREFIX):
        raise InputError("the data was passed from Python as an in-memory object and has no file")
    if options.data == SIMULATOR:
        return _load_simulated_clicks(options)
    if options.data.startswith(SKLEARN_PREFIX):
        return _load_sklearn_dataset(options.data.removeprefix(SKLEARN_PREFIX))
    if options.data.startswith(OPENML_PREFIX):
        return _fetch_openml_dataset(options.data.removeprefix(OPENML_PREFIX))
    if options.data == ROTATED_DIGITS:
        table = synthetic.make_rotated_digits(options.images)
        return Source(table, target="digit", additional_targets=("angle",), group_column="image")
    paths = find_files(options.data)
    if paths[0].suffix.lower() not in VECTOR_FILE_SUFFIXES:
        return Source(read_table(options.data, read_options))
    vectors, labels = read_vectors(paths)
    if labels is None:
        return Source(pa.table({}), vectors)
    return Source(mark_declared_types(pa.table({"y": labels})), vectors, target="y")


def _load_simulated_clicks(options: DataOptions) -> Source:
    require_memory(synthetic.PEAK_BYTES_PER_ROW * options.simulated_rows, "this simulated log")
    table, true_probabilities = synthetic.simulate_clicks(
        options.simulated_rows, options.simulated_users, options.simulation_seed
    )
    return Source(
        table,
        target=synthetic.TARGET_COLUMN,
        probes=(synthetic.PROBE_COLUMN,),
        true_probabilities=true_probabilities,
    )


def _load_sklearn_dataset(name: str) -> Source:
    if name not in SKLEARN_DATASET_NAMES:
        raise make_unknown_name_error("scikit-learn dataset", name, SKLEARN_DATASET_NAMES)
    from sklearn import datasets

    load_dataset = getattr(datasets, f"load_{name}")
    return Source(convert_dataframe(load_dataset(as_frame=True).frame), target="target")


def _fetch_openml_dataset(dataset_id: str) -> Source:
    """Download an OpenML dataset, or read it from scikit-learn's download cache."""
    if not dataset_id.isdecimal():
        raise InputError(
            f"{OPENML_PREFIX} requires a numeric dataset id, such as 1590, not {dataset_id!r}"
        )
    from sklearn.datasets import fetch_openml

    try:
        # The faster pandas parser fails on categories that look like numbers.
        dataset = fetch_openml(data_id=int(dataset_id), as_frame=True, parser="liac-arff")
    except Exception as error:  # The ARFF parser's errors have no public base class.
        raise InputError(f"cannot fetch OpenML dataset {dataset_id}: {error}") from None
    if len(dataset.target_names) > 1:  # As features, the remaining targets would leak the target.
        raise InputError(
            f"OpenML dataset {dataset_id} has {len(dataset.target_names)} targets; "
            "save it as a file and pass that as --data"
        )
    target = dataset.target_names[0] if dataset.target_names else None
    return Source(convert_dataframe(dataset.frame), target=target)


def _append_queries(source: Source, options: DataOptions, query_pattern: str) -> Source:
    """Return a source whose vectors are `source.vectors` followed by the query vectors."""
    if source.vectors is None or options.target or options.labels or options.split:
        raise InputError(
            "--queries requires --data to be a vector file, and cannot be combined with "
            "--target, --labels or --split"
        )
    queries, _ = read_vectors(find_files(query_pattern))
    database_size, dimension = source.vectors.shape
    if queries.shape[1] != dimension:
        raise InputError(
            f"--queries has dimension {queries.shape[1]}, but --data has dimension {dimension}"
        )
    neighbors = None
    if options.ground_truth:
        path = find_files(options.ground_truth)[0]
        neighbors = read_neighbors(path, len(queries), database_size)
    vectors = np.concatenate([source.vectors, queries])
    return Source(pa.table({}), vectors, query_count=len(queries), neighbors=neighbors)


def save_in_memory_data(data: Any, path_stem: Path) -> tuple[Path, str | None]:
    """Write `data` to `path_stem` plus a suffix, and return (path, label column name).

    A DataFrame or a one-dimensional array of labels is written as Parquet, and a matrix as .npy.
    The column name is None unless `data` is one-dimensional.
    """
    label_column = None
    if not isinstance(data, pd.DataFrame) and np.ndim(data) == 1:
        label_column = str(getattr(data, "name", None) or "y")
        data = pd.DataFrame({label_column: data})
    if isinstance(data, pd.DataFrame):
        # A DatetimeIndex is used only for a time split, so an unsorted index is dropped.
        if not (data.index.is_monotonic_increasing or data.index.is_monotonic_decreasing):
            data = data.reset_index(drop=True)
        # Without the pandas schema metadata, equal frames have equal file digests.
        table = convert_dataframe(data).replace_schema_metadata()
        path = path_stem.with_suffix(".parquet")
        pyarrow.parquet.write_table(table, path)
    else:
        path = path_stem.with_suffix(".npy")
        np.save(path, validate_vectors(np.asarray(data), "the array"))
    return path, label_column
