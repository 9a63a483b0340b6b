"""Type inference preserves values across CSV, Parquet and DataFrame sources."""

import uuid
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

from binexp.data.dataset import make_column
from binexp.data.sources import save_in_memory_data
from binexp.data.tables import read_table
from binexp.data.typed_table import TypedTable
from binexp.exceptions import InputError
from binexp.options import ReadOptions

LONG_ID = 1234567890123456000
EXAMPLE_UUID = uuid.UUID(int=5)
JANUARY_FIRST = pd.Timestamp("2024-01-01")


def read_values(path, **options):
    """Return the typed values of column "v" of the file at `path`."""
    read_options = ReadOptions(**options)
    typed_table = TypedTable(read_table(str(path), read_options), read_options)
    return typed_table.read_typed("v").to_pylist()


def round_trip_csv(values, **options):
    pd.DataFrame({"v": values, "constant": "x"}).to_csv("table.csv", index=False)
    return read_values("table.csv", **options)


def round_trip_parquet(values, **options):
    pyarrow.parquet.write_table(pa.table({"v": values}), "table.parquet")
    return read_values("table.parquet", **options)


def round_trip_dataframe(values, **options):
    path, _ = save_in_memory_data(pd.DataFrame({"v": values}), Path("frame"))
    return read_values(path, **options)


def make_typed_table(values, training_formats=None):
    return TypedTable(pa.table({"v": values}), ReadOptions(), training_formats)


@pytest.mark.parametrize("round_trip", [round_trip_parquet, round_trip_dataframe])
@pytest.mark.parametrize(
    "values",
    [["1.1", "1.10"], ["007", "7"], ["NA", "us", None], ["1", "1.0"], ["Y", "yes", "no"], ["1e3"]],
    ids=str,
)
def test_declared_strings_stay_text(round_trip, values):
    assert round_trip(values) == values


def test_integer_categorical_stays_nominal():
    values = pd.Categorical([3, 1, None])
    pd.DataFrame({"v": values}).to_parquet("pandas.parquet")

    assert round_trip_dataframe(values) == ["3", "1", None]
    assert read_values("pandas.parquet") == ["3", "1", None]


def test_declared_strings_that_look_like_measurements_require_type_option():
    numbers = (np.arange(1, 400) / 8).tolist()
    strings = [str(number) for number in numbers]

    with pytest.raises(InputError, match="--numeric v, or --categorical v"):
        round_trip_dataframe(strings)
    assert round_trip_dataframe(strings, numeric=("v",)) == numbers


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["007", "07", "7"], ["007", "07", "7"]),
        (["007", "012", ""], [7, 12, None]),
        (["NA", "EU", "APAC", ""], ["NA", "EU", "APAC", None]),
        (["NA", "EU", "Asia"], ["NA", "EU", "Asia"]),
        (["NA", "PASS", "FAIL"], [None, "PASS", "FAIL"]),
        (["NA", "red", "blue"], [None, "red", "blue"]),
        (["NA", "YES", "NO"], [None, 1, 0]),
        ([str(LONG_ID + 1), "7.0", f"{LONG_ID + 3}.0"], [LONG_ID + 1, 7, LONG_ID + 3]),
        ([str(2**64 - 1), "1"], [2**64 - 1, 1]),
        (["0.7%", "35%", "0.5", ""], [0.007, 0.35, 0.5, None]),
        (["0 days 00:05:03", "1 days", "00:00:01.5", "PT2M"], [303, 86_400, 1.5, 120]),
        (["0x1F", "0x20"], ["0x1F", "0x20"]),
    ],
    ids=str,
)
def test_untyped_text_gets_inferred_type(values, expected):
    assert round_trip_csv(values) == expected


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([*(str(LONG_ID + index) for index in range(300)), "1.23457E+18"], "would be rounded"),
        ([*(str(LONG_ID + index) for index in range(300)), "0.5"], "would be rounded"),
        (["1.1", "1.10", "1.2"], "both '1.1' and '1.10'"),
        (["$1", "€1"], "mixes the currencies"),
        (["523", "1.230", "4.567"], "ambiguous decimal separator .*'1.230' is 1230 or 1.230"),
    ],
    ids=["exponent", "fraction", "versions", "currencies", "thousands"],
)
def test_ambiguous_text_is_rejected_unless_categorical(values, message):
    with pytest.raises(InputError, match=message):
        round_trip_csv(values)
    assert round_trip_csv(values, categorical=("v",)) == values


def test_long_ids_as_floats_are_rejected():
    values = [float(LONG_ID), None, float(LONG_ID + 1)]

    for options in ({}, {"categorical": ("v",)}):
        with pytest.raises(InputError, match="string"):
            round_trip_dataframe(values, **options)
    assert round_trip_dataframe(values, numeric=("v",)) == values


def test_distinct_large_floats_are_accepted():
    assert round_trip_csv(["1.5e+19", "8.6e+18"]) == [1.5e19, 8.6e18]


def test_column_of_missing_values_is_all_null():
    assert round_trip_csv(["?", ""]) == [None, None]
    assert round_trip_csv(["?", ""], numeric=("v",)) == [None, None]


@pytest.mark.parametrize(
    ("training_values", "new_values", "expected"),
    [
        (["-1", "100000", "x"], ["-1.0", "1e+05", "100000.00"], ["-1", "100000", "100000"]),
        (["-1.0", "63.0"], [-1, 63], ["-1.0", "63.0"]),
        (["007", "-1", "X5"], [7, -1], ["007", "-1"]),
        (["True", "False"], [True, False], ["True", "False"]),
    ],
)
def test_new_categories_get_training_format(training_values, new_values, expected):
    training_table = make_typed_table(training_values)
    training_table.read_text("v")

    new_table = make_typed_table(new_values, training_table.column_formats)

    assert new_table.read_text("v").to_pylist() == expected


def test_new_numbers_use_training_currency_and_separators():
    def parse_number(training_value, new_value):
        training_table = make_typed_table([training_value])
        training_table.read_typed("v")
        new_table = make_typed_table([new_value], training_table.column_formats)
        return new_table.read_as_kind("v", "number")[0].as_py()

    assert parse_number("0,5", "1.234") == 1.234
    assert parse_number("1.000,5", "1.234") == 1_234
    with pytest.raises(InputError, match="mixes the currencies"):
        parse_number("$12", "¥12")


def test_missing_number_applies_to_every_type():
    assert round_trip_csv(["-999.0", "1.5"], missing=("-999",)) == [None, 1.5]
    assert round_trip_parquet([-999, 1], missing=("-999",)) == [None, 1]


def test_date_format_parses_digits_in_any_type():
    expected = [pd.Timestamp(day, tz="UTC") for day in ("2024-02-01", "2024-01-31")]

    assert round_trip_csv(["01022024", "31012024"], date_format="%d%m%Y") == expected
    assert round_trip_parquet([1022024, 31012024], date_format="%d%m%Y") == expected
    assert round_trip_parquet([12, 99022024], date_format="%d%m%Y") == [12, 99022024]


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (pa.array([Decimal(LONG_ID + 1)], pa.decimal128(38, 0)), LONG_ID + 1),
        (pa.array([Decimal(10**30 + 1)], pa.decimal128(38, 0)), str(10**30 + 1)),
        (pa.array([Decimal("0.35")]), 0.35),
        (pa.array([EXAMPLE_UUID.bytes], pa.uuid()), str(EXAMPLE_UUID)),
        (pa.array(['{"a": 1}'], pa.json_()), '{"a": 1}'),
        (pa.array([b"\xff\x00"], pa.large_binary()), "ff00"),
        (pa.array([1_500], pa.time32("ms")), 1.5),
        (pa.array([1_500_000], pa.duration("us")), 1.5),
        (pa.array(pd.period_range("2024-01", periods=1, freq="M")), JANUARY_FIRST),
        (pa.array(["007"], pa.string_view()), "007"),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_arrow_type_conversion_preserves_value(array, expected):
    assert round_trip_parquet(array) == [expected]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (pd.Series([1, "a", None]), ["1", "a", None]),
        (pd.Series([12, "?", 7]), [12, None, 7]),
        (["0", "1", "nan"], ["0", "1", None]),
        (pd.Series([10**25, 1]), [str(10**25), "1"]),
        (pd.cut([1, 3], [0, 2, 4]), ["(0, 2]", "(2, 4]"]),
        (pd.arrays.SparseArray([0, 1.5]), [0, 1.5]),
        (pd.Series([EXAMPLE_UUID]), [str(EXAMPLE_UUID)]),
        (["2024-01-01"], [JANUARY_FIRST.tz_localize("UTC")]),
        (["$2", "$1.50"], [2, 1.5]),
    ],
    ids=["mixed", "marker", "digits", "long", "intervals", "sparse", "uuid", "dates", "currency"],
)
def test_pandas_type_conversion_preserves_values(values, expected):
    assert round_trip_dataframe(values) == expected


def test_timestamp_values_do_not_depend_on_unit():
    milliseconds = np.random.default_rng(0).integers(10**12, 2 * 10**12, 500)
    times = pa.array(milliseconds, pa.timestamp("ms"))

    for unit in ("us", "ns"):
        column = make_column("t", times.cast(pa.timestamp(unit)), slice(None))
        assert np.array_equal(column.numbers, milliseconds / 1_000)
