from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from binexp.data.tables import read_table
from binexp.data.typed_table import TypedTable
from binexp.exceptions import InputError
from binexp.options import ReadOptions
from tests.fuzzing import assert_raises_only_input_errors

VALID_TEXTS = {
    "table.csv": 'n;when;x;id\n1,5;13/01/2024;"a";7\n1.234,5;02/01/2024;?;8\n$3;;yes;9\n',
    "table.arff": "@relation r\n@attribute 'a b' real\n@attribute c {x,y}\n@data\n1.5,'x'\n?,y\n",
}


def format_csv(frame, **options):
    return frame.to_csv(index=False, **options)


def format_csv_with_inconsistent_yes(frame):
    positive_labels = np.where(frame.day < 9, "yes", "Yes.")
    return format_csv(frame.assign(click=np.where(frame.click, positive_labels, "no")))


CSV_FORMATTERS = {
    "default": format_csv,
    "semicolons and decimal commas": lambda frame: format_csv(frame, sep=";", decimal=","),
    "tabs": lambda frame: format_csv(frame, sep="\t"),
    "BOM and CRLF": lambda frame: "\ufeff" + format_csv(frame, lineterminator="\r\n"),
    "all quoted": lambda frame: format_csv(frame, quoting=1),
    "padded fields": lambda frame: format_csv(frame).replace(",", " , "),
    "title lines": lambda frame: "Clicks by day\n\nExported 2024,,,,,,\n" + format_csv(frame),
    "blank rows": lambda frame: format_csv(frame).replace("\n", "\n\n,,,,,,\n", 5),
    "blank column": lambda frame: format_csv(frame).replace("\n", ",\n"),
    "row names": lambda frame: frame.to_csv(index_label=False),
    "unnamed index": lambda frame: frame.to_csv(),
    "uppercase": lambda frame: format_csv(frame).upper(),
    "missing markers": lambda frame: format_csv(frame, na_rep="n/a"),
    "thousands separators": lambda frame: format_csv(frame, float_format="{:,.2f}".format),
    "currency": lambda frame: format_csv(frame, float_format="${:.2f}".format),
    "day first": lambda frame: format_csv(frame, date_format="%d.%m.%Y"),
    "month first": lambda frame: format_csv(frame, date_format="%m/%d/%y"),
    "boolean target": lambda frame: format_csv(
        frame.assign(click=frame.click.map({0: "FALSE", 1: "TRUE"}))
    ),
    "inconsistent yes": format_csv_with_inconsistent_yes,
}


@pytest.fixture
def frame(click_frame):
    """The click log with a date column, and with missing prices and prices above 1,000."""
    click_frame["when"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(click_frame.day, "D")
    click_frame["price"] = (click_frame.price * 1000.5).round(2).mask(click_frame.day == 3)
    return click_frame


@pytest.fixture
def load_content(load_dataset):
    """Return a function that loads a dataset as lists, independent of how labels are formatted."""

    def load_as_lists(source, **options):
        dataset = load_dataset(source, target="click", **options)
        columns = []
        for column in dataset.columns:
            category_ids = pd.factorize(column.keys)[0].tolist()
            numbers = None
            if column.numbers is not None:
                numbers = np.nan_to_num(column.numbers, nan=-1).tolist()
            columns.append((column.kind, category_ids, numbers))
        return dataset.source_indices.tolist(), dataset.outcomes[0].values.tolist(), columns

    return load_as_lists


@pytest.mark.parametrize("variant", CSV_FORMATTERS)
def test_csv_variant_equals_parquet(frame, load_content, variant):
    Path("table.csv").write_bytes(CSV_FORMATTERS[variant](frame).encode())

    assert load_content("table.csv") == load_content(frame)


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zip"])
def test_compressed_files_concatenate_in_natural_order(frame, load_content, suffix):
    frame[:700].to_csv(f"part-2.csv.{suffix}", index=False)
    frame[700:].iloc[:, ::-1].to_csv(f"part-10.csv.{suffix}", index=False)

    assert load_content("part-*") == load_content(frame)


@pytest.mark.parametrize(
    ("encode_frame", "message", "options"),
    [
        (
            lambda frame: format_csv(frame, na_rep="unknown").encode(),
            "pass --missing 'unknown'",
            {"missing": ("unknown",)},
        ),
        (
            lambda frame: format_csv(frame).encode("utf-16"),
            "pass --encoding",
            {"encoding": "utf-16"},
        ),
        (
            lambda frame: format_csv(frame).replace("s1", "é").encode("cp1252"),
            "pass --encoding",
            {"encoding": "cp1252"},
        ),
    ],
    ids=["missing marker", "utf-16", "cp1252"],
)
def test_ambiguous_csv_error_names_option(frame, load_content, encode_frame, message, options):
    Path("table.csv").write_bytes(encode_frame(frame))

    with pytest.raises(InputError, match=message):
        load_content("table.csv")
    assert load_content("table.csv", **options) == load_content(frame)


def test_ambiguous_day_and_month_require_date_format(frame, load_content):
    frame = frame[frame.day < 12]
    frame.to_csv("table.csv", index=False, date_format="%d/%m/%Y")

    with pytest.raises(InputError, match="day or the month first; pass --date-format"):
        load_content("table.csv")
    assert load_content("table.csv", date_format="%d/%m/%Y") == load_content(frame)


@pytest.mark.parametrize(("decimal_style", "expected"), [("comma", 1.234), ("point", 1234)])
def test_comma_before_three_digits_requires_decimal_option(
    click_frame, load_dataset, decimal_style, expected
):
    click_frame.assign(price="1,234").to_csv("table.csv", index=False)

    with pytest.raises(InputError, match=r"'1,234' is 1234 or 1\.234; pass --decimal"):
        load_dataset("table.csv", target="click")
    dataset = load_dataset("table.csv", target="click", decimal=decimal_style)
    assert dataset.columns[1].numbers[0] == expected


@pytest.mark.parametrize("min_id", [2**62, 10**25])
def test_long_ids_are_not_rounded(click_frame, load_dataset, min_id):
    ids = ["" if day == 0 else str(min_id + day) for day in click_frame.day.tolist()]
    click_frame.assign(site=ids).to_csv("table.csv", index=False)

    assert len(set(load_dataset("table.csv", target="click").columns[0].keys)) == 30


def test_truncated_file_is_rejected(click_frame, load_dataset):
    Path("truncated.csv").write_text(format_csv(click_frame)[:-9])
    gzip_path = Path("truncated.csv.gz")
    click_frame.to_csv(gzip_path)
    gzip_path.write_bytes(gzip_path.read_bytes()[:-50])

    with pytest.raises(InputError, match=r"has a row of \d fields, expected 6"):
        load_dataset("truncated.csv", target="click")
    with pytest.raises(InputError, match=r"cannot read truncated\.csv\.gz"):
        load_dataset("truncated.csv.gz", target="click")


@pytest.mark.parametrize("file_name", VALID_TEXTS)
def test_read_table_raises_only_input_errors(file_name):
    def read_columns(text):
        Path(file_name).write_text(text)
        typed_table = TypedTable(read_table(file_name, ReadOptions()), ReadOptions())
        return [typed_table.read_typed(name) for name in typed_table.column_names]

    assert_raises_only_input_errors(read_columns, VALID_TEXTS[file_name])
