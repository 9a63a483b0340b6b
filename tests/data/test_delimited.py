"""Every row of a delimited file is read, or the file is rejected with the cause."""

import csv
import io
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pytest

from binexp.data.tables import read_table
from binexp.exceptions import InputError
from binexp.options import ReadOptions

TEXT_TOKENS = ["a", "b c", ",", ";", "\t", '"', "\n", "\r\n", "é", "1", "|"]


def read_records(pattern, **options):
    table = read_table(pattern, ReadOptions(**options), keep_blank_rows=True)
    return [list(record.values()) for record in table.to_pylist()]


def write_lines(file_name, lines):
    Path(file_name).write_text("\n".join(lines) + "\n")


@pytest.mark.parametrize("separator", [",", "\t", ";"])
def test_reader_round_trips_csv_module_output(separator):
    rng = random.Random(0)
    for _ in range(30):
        records = []
        for index in range(rng.randint(30, 300)):
            text = "".join(rng.choices(TEXT_TOKENS, k=rng.randint(0, 4)))
            records.append([str(index), f"x{text}x", "0.5"])
        buffer = io.StringIO()
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        writer = csv.writer(buffer, delimiter=separator, quoting=quoting)
        writer.writerows([["a", "b", "c"], *records])
        Path("table.csv").write_text(buffer.getvalue(), newline="")

        assert read_records("table.csv") == records


@pytest.mark.parametrize("separator", [",", "\t"])
def test_unbalanced_quotes_never_drop_rows(separator, monkeypatch):
    rng = random.Random(0)
    rejected_count = 0
    for _ in range(150):
        monkeypatch.setattr("binexp.data.delimited.BLOCK_BYTES", rng.choice([1_000, 1 << 22]))
        records = [[f"w{index}", f"v{index}", "t"] for index in range(rng.choice([5, 400]))]
        for _ in range(rng.randint(1, 3)):
            record = rng.choice(records)
            index = rng.choice([0, 0, 1, 2, 2])
            record[index] = rng.choice(['"' + record[index], record[index] + '"'])
        write_lines("table.txt", [separator.join(record) for record in [["a", "b", "c"], *records]])

        assert read_records("table.txt", quoting=False) == records
        try:
            assert len(read_records("table.txt")) == len(records)
        except InputError:
            rejected_count += 1

    assert 30 < rejected_count < 140


@pytest.mark.parametrize("closing_line", ["w\t1", 'tv 55"\t1'], ids=["unclosed", "closed later"])
def test_unbalanced_quote_error_names_line_and_option(closing_line):
    lines = ["w\t1"] * 1_000
    lines[500] = '"red shoes\t1'
    lines[700] = closing_line
    write_lines("table.tsv", ["query\ty", *lines])

    with pytest.raises(InputError, match=r"line 502: a double quote .*--no-quoting"):
        read_records("table.tsv")


@pytest.mark.parametrize("closing_index", [501, 900])
def test_unbalanced_quote_is_rejected_despite_valid_multiline_field(closing_index):
    lines = ["w,0.1,1"] * 1_000
    lines[10] = '"two\nlines",0,1'
    lines[500] = '"red,0,1'
    lines[closing_index] = 'tv 55",0,1'
    write_lines("table.csv", ["query,x,y", *lines])

    with pytest.raises(InputError, match="line 503"):
        read_records("table.csv")


@pytest.mark.parametrize(
    "line",
    [r'"tv 55\"",1', r'"say \"a, b\" twice",1'],
    ids=["unclosed field", "extra field"],
)
def test_backslash_escaped_quote_error_names_spark_option(line):
    write_lines("table.csv", ["query,y", *["w,1"] * 9, line, *["w,1"] * 9])

    with pytest.raises(InputError, match=r"escapes a quote as \\\", as Spark does.*escape='\"'"):
        read_records("table.csv")


def test_quoting_option_accepts_field_whose_lines_look_like_rows():
    write_lines("table.csv", ["y,text", '1,"hello', 'big, world"', "0,unquoted"])

    assert read_records("table.csv", quoting=True) == [
        ["1", "hello\nbig, world"],
        ["0", "unquoted"],
    ]


@pytest.mark.parametrize("first_line", ["1,,,,,", ",,,,,", ",,,,,2"])
def test_headerless_file_keeps_sparse_first_row(first_line):
    write_lines("table.csv", [first_line, *["1,2,3,4,5,6"] * 9])

    assert read_records("table.csv", header=False)[0] == first_line.split(",")


def test_single_column_keeps_empty_lines():
    pyarrow.csv.write_csv(pa.table({"x": [None, 1.5, None, 2.5, None]}), "table.csv")

    assert read_records("table.csv") == [[""], ["1.5"], [""], ["2.5"], [""]]


def test_trailing_separator_does_not_shift_columns():
    write_lines("table.csv", ["id,x,y", *(f"{index},0.5,1," for index in range(300))])

    assert read_records("table.csv")[7] == ["7", "0.5", "1"]


def test_value_after_trailing_separator_is_rejected():
    write_lines("table.csv", ["id,x,y", *["1,0.5,1,"] * 300, "1,0.5,1,9"])

    with pytest.raises(InputError, match="have 4 fields and its header has 3"):
        read_records("table.csv")


@pytest.mark.parametrize("first_line", ["0,0.126,-0.132", "0,12,63", "0,US,x", "yes,US,x"])
def test_header_that_looks_like_data_requires_header_option(first_line):
    write_lines("table.csv", [first_line, first_line.replace("6", "7"), first_line])

    with pytest.raises(InputError, match="--no-header"):
        read_records("table.csv")
    assert len(read_records("table.csv", header=False)) == 3
    assert len(read_records("table.csv", header=True)) == 2


@pytest.mark.parametrize("header", ["0,1,2", "2,0,1", "y,400.5,402.5", "2021,2022,2023"])
def test_header_of_sequential_numbers_is_accepted(header):
    write_lines("table.csv", [header, "1,0.5,7", "0,0.25,8"])

    assert read_table("table.csv", ReadOptions()).column_names == header.split(",")


def test_numeric_header_with_named_label_column_is_accepted():
    write_lines("table.csv", ["400,500,600,label", *["1,2,3,cat", "4,5,6,dog"] * 9])

    assert len(read_records("table.csv")) == 18


def test_reader_accepts_long_field():
    write_lines("table.csv", ["a,b", "1," + "x" * 200_000])

    assert len(read_records("table.csv")[0][1]) == 200_000


def test_column_count_error_names_limit():
    write_lines("table.csv", [",".join(f"c{index}" for index in range(200_000))] * 2)

    with pytest.raises(InputError, match="200,000 columns; the limit"):
        read_records("table.csv")
