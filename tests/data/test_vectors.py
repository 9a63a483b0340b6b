"""Vectors from files and from table columns."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

from binexp.data.tables import read_table
from binexp.data.typed_table import TypedTable
from binexp.data.vectors import extract_vectors
from binexp.exceptions import InputError
from binexp.options import ReadOptions


def test_all_vector_formats_give_equal_vectors(click_frame, load_dataset):
    row_count = len(click_frame)
    dimension = 3
    vectors = np.random.default_rng(0).normal(size=(row_count, dimension)).astype(np.float32)
    np.save("x.npy", vectors)
    np.savez("x.npz", x=vectors)
    np.c_[np.full(row_count, dimension, np.int32), vectors.view(np.int32)].tofile("x.fvecs")
    click_frame.assign(emb=vectors.tolist()).to_csv("lists.csv", index=False)
    list_frame = click_frame.assign(emb=list(vectors))
    coordinate_frame = click_frame.join(pd.DataFrame(vectors).add_prefix("emb_"))

    datasets = [
        load_dataset("x.npy", labels="log.csv", target="click"),
        load_dataset("x.npz", labels="log.csv", target="click"),
        load_dataset("x.fvecs", labels="log.csv", target="click"),
        load_dataset(list_frame, embedding="emb", target="click"),
        load_dataset("lists.csv", embedding="emb", target="click"),
        load_dataset(coordinate_frame, embedding="emb_*", target="click"),
    ]

    for dataset in datasets:
        assert np.array_equal(dataset.vectors, vectors[dataset.source_indices])
        assert not dataset.columns


def test_extract_vectors_reads_tensor_column():
    vectors = np.arange(12, dtype=np.float32).reshape(4, 3)
    table = pa.table({"v": pa.FixedShapeTensorArray.from_numpy_ndarray(vectors)})
    pyarrow.parquet.write_table(table, "table.parquet")
    typed_table = TypedTable(read_table("table.parquet", ReadOptions()), ReadOptions())

    assert np.array_equal(extract_vectors(typed_table, ["v"]), vectors)


@pytest.mark.parametrize(
    ("scale", "offset", "message"),
    [(1e20, 0, "beyond the limit"), (1e-25, 0, "multiply them"), (1, 1e6, "subtract their mean")],
)
def test_vectors_beyond_float32_resolution_are_rejected(load_dataset, scale, offset, message):
    np.save("x.npy", np.random.default_rng(0).normal(size=(200, 4)) * scale + offset)

    with pytest.raises(InputError, match=message):
        load_dataset("x.npy")
