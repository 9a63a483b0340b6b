"""The public interface of an exported run: encoding, prediction and search."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from torch import Tensor

from binexp.binarizers.base import FittedBinarizer
from binexp.bundle.model import BundleModel
from binexp.bundle.storage import (
    MANIFEST_FILE_NAME,
    MODEL_FILE_NAME,
    is_training_file,
    read_bundle,
)
from binexp.bundle.streaming import Chunk, RowReader, write_npy, write_table
from binexp.codes.packed import Codes
from binexp.core.device import use_torch_defaults
from binexp.core.outcomes import NumericOutcome, Outcome
from binexp.data.files import find_files
from binexp.data.tables import concatenate_chunks, convert_dataframe
from binexp.exceptions import InputError
from binexp.utils.io import PathLike, check_output_path, stage_output

DATAFRAME_CHUNK_ROW_COUNT = 65_536

RowSource = pd.DataFrame | np.ndarray | PathLike


@use_torch_defaults()
def load_bundle(folder: PathLike) -> "Bundle":
    """Load a bundle that `export` wrote, and verify its checksums.

    Parameters
    ----------
    folder : str or os.PathLike
        The bundle's directory.

    Returns
    -------
    Bundle
        The exported run.

    Raises
    ------
    InputError
        If `folder` is not a bundle, is damaged, or has a newer format than this version reads.
    """
    directory = Path(folder)
    model, manifest = read_bundle(directory)
    return Bundle(directory, model, manifest)


@dataclass(frozen=True)
class Bundle:
    """An exported run, which encodes new rows, predicts their outcomes and searches codes.

    Create one with `load_bundle`.

    Attributes
    ----------
    directory : pathlib.Path
        The directory that the bundle was loaded from.
    model : BundleModel
        The fitted encoder, binarizer and heads. It is not part of the public API.
    manifest : Mapping
        The content of `bundle.json`.

    Notes
    -----
    The methods that read rows run a drift check: they reject an input of at least 50 rows in which
    an entire feature column is empty, has only unseen values, or is on another scale.
    """

    directory: Path
    model: BundleModel
    manifest: Mapping[str, Any]

    @use_torch_defaults()
    def encode(self, rows: RowSource, *, allow_drift: bool = False, **read: Any) -> np.ndarray:
        """Return the code of each row.

        Parameters
        ----------
        rows : pandas.DataFrame, numpy.ndarray, str or os.PathLike
            A table, vectors of shape (row_count, dimension), or a file, glob or directory.
        allow_drift : bool, default False
            Whether to skip the drift check.
        **read
            Parsing options, such as `encoding`. They default to those of the training data.

        Returns
        -------
        numpy.ndarray
            Packed uint8 codes of shape (row_count, byte_count), in faiss's bit order. A baseline
            has no code, and returns its float32 embedding of shape (row_count, dimension).

        Raises
        ------
        InputError
            If `rows` cannot be read as the training data was, or fails the drift check.
        """
        chunks = self._read_chunks(rows, read, allow_drift=allow_drift)
        return np.concatenate(list(self._encode_chunks(chunks)))

    @use_torch_defaults()
    def predict(
        self, rows: RowSource, *, id: str | None = None, allow_drift: bool = False, **read: Any
    ) -> pd.DataFrame:
        """Return the prediction of every outcome for each row.

        Parameters
        ----------
        rows : pandas.DataFrame, numpy.ndarray, str or os.PathLike
            A table, vectors of shape (row_count, dimension), or a file, glob or directory.
        id : str, optional
            An input column to copy to the first column of the result.
        allow_drift : bool, default False
            Whether to skip the drift check.
        **read
            Parsing options, such as `encoding`. They default to those of the training data.

        Returns
        -------
        pandas.DataFrame
            One row for each input row, in order, with the index of `rows` if that is a DataFrame.
            Each outcome's column holds the probability of the positive class, the predicted
            number, or the most probable class. A multiclass outcome also has the probability of
            each class, in a column `<outcome>.<class>`.

        Raises
        ------
        InputError
            If the run had no target, or if `rows` cannot be read as the training data was or
            fails the drift check.
        """
        chunks = self._read_chunks(rows, read, id_column=id, allow_drift=allow_drift)
        table = concatenate_chunks(list(self._predict_chunks(chunks)), "the ids")
        predictions = table.to_pandas(integer_object_nulls=True)
        if isinstance(rows, pd.DataFrame):
            return predictions.set_axis(rows.index)
        return predictions

    @use_torch_defaults()
    def encode_to(
        self, rows: RowSource, output: PathLike, *, allow_drift: bool = False, **read: Any
    ) -> int:
        """Stream the result of `encode` to a file, one chunk at a time.

        Parameters
        ----------
        rows : pandas.DataFrame, numpy.ndarray, str or os.PathLike
            A table, vectors of shape (row_count, dimension), or a file, glob or directory.
        output : str or os.PathLike
            The `.npy` file to write. An existing file is replaced only on success.
        allow_drift : bool, default False
            Whether to skip the drift check.
        **read
            Parsing options, such as `encoding`. They default to those of the training data.

        Returns
        -------
        int
            The number of rows written.

        Raises
        ------
        InputError
            In the same cases as `encode`, and if `output` has another suffix or is an input file,
            a file of the bundle or training data.
        """
        output_path = Path(output)
        self._check_output(output_path, [".npy"], rows)
        with stage_output(output_path) as temporary_path:
            chunks = self._read_chunks(rows, read, allow_drift=allow_drift)
            return write_npy(self._encode_chunks(chunks), temporary_path)

    @use_torch_defaults()
    def predict_to(
        self,
        rows: RowSource,
        output: PathLike,
        *,
        id: str | None = None,
        allow_drift: bool = False,
        **read: Any,
    ) -> int:
        """Stream the result of `predict` to a file, one chunk at a time.

        Parameters
        ----------
        rows : pandas.DataFrame, numpy.ndarray, str or os.PathLike
            A table, vectors of shape (row_count, dimension), or a file, glob or directory.
        output : str or os.PathLike
            The `.csv` or `.parquet` file to write. An existing file is replaced only on success.
        id : str, optional
            An input column to copy to the first column of the output.
        allow_drift : bool, default False
            Whether to skip the drift check.
        **read
            Parsing options, such as `encoding`. They default to those of the training data.

        Returns
        -------
        int
            The number of rows written.

        Raises
        ------
        InputError
            In the same cases as `predict`, and if `output` has another suffix or is an input file,
            a file of the bundle or training data.
        """
        output_path = Path(output)
        self._check_output(output_path, [".csv", ".parquet"], rows)
        with stage_output(output_path) as temporary_path:
            chunks = self._read_chunks(rows, read, id_column=id, allow_drift=allow_drift)
            return write_table(self._predict_chunks(chunks), temporary_path)

    @use_torch_defaults()
    def search(
        self,
        queries: RowSource,
        codes: np.ndarray,
        k: int = 10,
        *,
        allow_drift: bool = False,
        **read: Any,
    ) -> np.ndarray:
        """Find the `k` nearest codes of each query, by the distance that recall was measured with.

        Parameters
        ----------
        queries : pandas.DataFrame, numpy.ndarray, str or os.PathLike
            A table, vectors of shape (query_count, dimension), or a file, glob or directory.
        codes : numpy.ndarray
            The database: a result of `encode`.
        k : int, default 10
            The number of neighbors for each query.
        allow_drift : bool, default False
            Whether to skip the drift check of `queries`.
        **read
            Parsing options, such as `encoding`. They default to those of the training data.

        Returns
        -------
        numpy.ndarray
            Row indices into `codes`, of shape (query_count, k), nearest first.

        Raises
        ------
        InputError
            If the run is a baseline, `codes` has the wrong dtype or shape, `k` is less than 1, or
            the distance takes a float query and the bundle is pruned. Also if `queries` cannot be
            read as the training data was or fails the drift check.
        """
        binarizer_model = self._get_binarizer_model()
        database = self._parse_codes(codes)
        if k < 1:
            raise InputError(f"k must be at least 1, not {k}")
        find_neighbors = binarizer_model.make_search(database, k)
        chunks = self._read_chunks(queries, read, allow_drift=allow_drift)
        neighbors = [find_neighbors(self.model.embed_batch(chunk.batch)) for chunk in chunks]
        return np.concatenate(neighbors)

    @use_torch_defaults()
    def faiss_index(self, codes: np.ndarray) -> Any:
        """Return a faiss index that contains `codes`. This requires the faiss package.

        Parameters
        ----------
        codes : numpy.ndarray
            A result of `encode`.

        Returns
        -------
        faiss.IndexBinary or faiss.Index
            A binary index for Hamming codes, which is queried with codes. For `vq`, `pq`, `opq`
            and `float`, an index that is queried with vectors.

        Raises
        ------
        InputError
            If the run is a baseline, `codes` has the wrong dtype or shape, the distance takes a
            float query and the bundle is pruned, or faiss has no index for the distance.
        """
        return self._get_binarizer_model().to_faiss(self._parse_codes(codes))

    def _get_binarizer_model(self) -> FittedBinarizer:
        if self.model.binarizer_model is None:
            raise InputError("this bundle is a baseline, which has no binary codes to search")
        return self.model.binarizer_model

    def _parse_codes(self, code_bytes: np.ndarray) -> Codes:
        """Validate a result of `encode`, and convert it to `Codes`."""
        code_bytes = np.asarray(code_bytes)
        sample_code = self.model.make_sample_code()
        byte_count = sample_code.to_bytes().shape[1]
        has_valid_shape = code_bytes.shape[1:] == (byte_count,) and len(code_bytes) > 0
        if code_bytes.dtype != np.uint8 or not has_valid_shape:
            raise InputError(
                f"codes must be a non-empty uint8 array of shape (row_count, {byte_count}), "
                f"not {code_bytes.dtype} of shape {code_bytes.shape}"
            )
        return sample_code.with_bytes(code_bytes)

    def _check_output(self, output_path: Path, suffixes: list[str], source: RowSource) -> None:
        """Reject an `output_path` that lacks one of `suffixes` or would overwrite an input."""
        input_paths = [self.directory / MANIFEST_FILE_NAME, self.directory / MODEL_FILE_NAME]
        if isinstance(source, str | os.PathLike):
            input_paths = [*find_files(os.fspath(source)), *input_paths]
        check_output_path(output_path, suffixes, input_paths)
        if is_training_file(output_path, self.manifest, self.directory):
            raise InputError(
                f"{output_path} is training data of this bundle; pass a different output path"
            )

    def _read_chunks(
        self,
        source: RowSource,
        read_overrides: dict[str, Any],
        *,
        id_column: str | None = None,
        allow_drift: bool,
    ) -> Iterator[Chunk]:
        """Yield the chunks of `source`. The drift check runs after the last one."""
        reader = RowReader(self.model, self.manifest["options"], read_overrides, id_column)
        if isinstance(source, pd.DataFrame):
            yield from reader.read_tables(_split_dataframe(source))
        elif isinstance(source, str | os.PathLike):
            yield from reader.read_files(os.fspath(source))
        else:
            yield from reader.read_vectors(np.atleast_1d(source), "the array")
        if not allow_drift:
            reader.drift_monitor.check_drift()

    def _encode_chunks(self, chunks: Iterable[Chunk]) -> Iterator[np.ndarray]:
        for chunk in chunks:
            if self.model.binarizer_model:
                yield self.model.encode_batch(chunk.batch).to_bytes()
            else:
                yield self.model.embed_batch(chunk.batch).numpy()

    def _predict_chunks(self, chunks: Iterable[Chunk]) -> Iterator[pa.Table]:
        if not self.model.outcomes:
            raise InputError("this bundle was trained without a target, so it can only encode")
        for chunk in chunks:
            predictions = self.model.predict_batch(chunk.batch)
            columns = {} if chunk.ids is None else {chunk.ids.column_names[0]: chunk.ids[0]}
            for outcome in self.model.outcomes:
                outcome_columns = _make_prediction_columns(outcome, predictions[outcome.name])
                if duplicate_names := columns.keys() & outcome_columns.keys():
                    raise InputError(
                        f"the output would have two columns named {duplicate_names.pop()!r}"
                    )
                columns |= outcome_columns
            yield pa.table(columns)


def _split_dataframe(frame: pd.DataFrame) -> Iterator[pa.Table]:
    """Yield the chunks of `frame` as Arrow tables. An empty frame yields one empty table."""
    for start in range(0, max(len(frame), 1), DATAFRAME_CHUNK_ROW_COUNT):
        yield convert_dataframe(frame.iloc[start : start + DATAFRAME_CHUNK_ROW_COUNT])


def _make_prediction_columns(outcome: Outcome, predictions: Tensor) -> dict[str, Any]:
    """Return the output columns, by name, for `predictions` of shape (row_count, output_count)."""
    values = predictions.numpy()
    if isinstance(outcome, NumericOutcome):
        return {outcome.name: outcome.center + outcome.scale * values[:, 0].astype(np.float64)}
    if outcome.output_count == 1:
        return {outcome.name: values[:, 0]}
    columns = {outcome.name: pa.array(outcome.classes).take(values.argmax(axis=1))}
    for class_name, probabilities in zip(outcome.classes, values.T, strict=True):
        columns[f"{outcome.name}.{class_name}"] = probabilities
    return columns
