"""Datasets of several files: directories, globs and Hive partitions."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from binexp.data.files import compute_source_digests
from binexp.data.tables import read_table
from binexp.exceptions import InputError
from binexp.options import ReadOptions


def read_records(pattern):
    table = read_table(pattern, ReadOptions(), keep_blank_rows=True)
    return [list(record.values()) for record in table.to_pylist()]


def write_file(file_name, text):
    path = Path(file_name)
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)


@pytest.fixture
def partitioned_frame():
    """A frame that is also saved in the directory `log`, partitioned by `day`."""
    frame = pd.DataFrame({"x": np.arange(60) / 2, "day": ["a b", "c/d", None] * 20})
    frame.to_parquet("log", partition_cols=["day"])
    Path("log/_SUCCESS").touch()
    return frame


def test_directory_follows_symlinks_and_glob_does_not_recurse():
    write_file("log/a.csv", "a,b\n1,2\n")
    write_file("external/b.csv", "a,b\n1,2\n")
    Path("log/link").symlink_to("../external")

    assert len(read_records("log")) == 2
    assert len(read_records("log/*")) == 1


@pytest.mark.parametrize("pattern", ["log", "log/*", "log/**/*.parquet"])
@pytest.mark.parametrize("extra_columns", [{}, {"day": 4}])
def test_partitioned_directory_keeps_all_rows_and_keys(partitioned_frame, pattern, extra_columns):
    pd.DataFrame({"x": [100.0]} | extra_columns).to_parquet("log/unpartitioned.parquet")
    frame_with_none = partitioned_frame.astype(object).where(partitioned_frame.notna(), None)
    unpartitioned_record = [100.0, "4" if extra_columns else None]
    expected = [*frame_with_none.to_numpy().tolist(), unpartitioned_record]

    assert sorted(read_records(pattern)) == expected


@pytest.mark.usefixtures("partitioned_frame")
def test_source_digests_depend_on_partition_values():
    original_digests = compute_source_digests("log")

    Path("log/day=a%20b").rename("log/day=a")

    assert compute_source_digests("log") != original_digests


def test_files_without_rows_are_skipped():
    write_file("log/part-0.csv", "a,b\n")
    write_file("log/part-1.csv", "")
    write_file("log/part-2.csv", "a,b\n1,2\n")

    assert read_records("log") == [["1", "2"]]


def test_delta_table_is_rejected():
    write_file("log/part-0.csv", "a,b\n1,2\n")
    Path("log/_delta_log").mkdir()

    with pytest.raises(InputError, match="is a Delta or Hudi table"):
        read_records("log")
