"""Property test: a random table has the same codes in every file format, dialect and unit."""

import csv
from decimal import Decimal
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import binexp

ROW_COUNT = 900
CATEGORIES = ["NA", "EU", "APAC"]
PHRASES = ["plain", "a, b", 'tv 55"', '"open', "two\nlines", "x;y", "tab\there", "é"]


def make_table(seed):
    """Return a table in which every column affects the label, so that the encoder reads all."""
    rng = np.random.default_rng(seed)
    logits = np.zeros(ROW_COUNT)

    def sample_column(values):
        indices = rng.integers(len(values), size=ROW_COUNT)
        logits[:] += rng.permutation(np.resize([-1.5, 1.5], len(values)))[indices]
        return pd.Series(values).take(indices).reset_index(drop=True)

    table = pd.DataFrame(
        {
            "long_id": sample_column(
                pd.array([*(2**62 + rng.permutation(20)[:9]), None], dtype="Int64")
            ),
            "small_id": sample_column(pd.array([*rng.permutation(99)[:9], None], dtype="Int64")),
            "zip": sample_column([f"{number:05}" for number in rng.permutation(20_000)[:8]]),
            "region": sample_column(CATEGORIES),
            "phrase": sample_column([*PHRASES, None]),
            "price": sample_column(rng.integers(1, 10**5, size=12) / 100),
            "rate": sample_column(rng.integers(1, 1_000, size=12) / 1_000),
            "dwell": sample_column(rng.integers(1, 10**6, size=12).astype("timedelta64[s]")),
            "when": sample_column(np.datetime64("2024-01-20", "s") + rng.integers(10**7, size=12)),
            "flag": sample_column([True, False]),
        }
    )
    return table.assign(y=(rng.logistic(size=ROW_COUNT) < logits).astype(int))


def write_csv(table, path="table.csv", **csv_options):
    table.to_csv(path, index=False, **csv_options)
    return path


def write_parquet(table, **dtypes):
    table.astype(dtypes).to_parquet("table.parquet")
    return "table.parquet"


def write_partitions(table):
    table = table.assign(shard=np.arange(len(table)) // 80)
    table.to_parquet("log", partition_cols=["shard"], existing_data_behavior="delete_matching")
    return "log"


def write_arff(table):
    def quote_value(value):
        escaped = str(value).replace("\n", "\\n").replace("\t", "\\t")
        return "?" if pd.isna(value) else f"'{escaped}'"

    table = table.assign(dwell=table.dwell.dt.total_seconds(), flag=table.flag.astype(int))
    kinds = dict.fromkeys(table, "numeric") | dict.fromkeys(["zip", "phrase"], "string")
    kinds |= {"region": f"{{{','.join(CATEGORIES)}}}", "when": 'date "yyyy-MM-dd HH:mm:ss"'}
    header_lines = [f"@attribute {name} {kind}" for name, kind in kinds.items()]
    data_lines = (",".join(map(quote_value, record)) for record in table.itertuples(index=False))
    Path("table.arff").write_text("\n".join([*header_lines, "@data", *data_lines]))
    return "table.arff"


def write_csv_with_units(table):
    prices = table.price.map("${:,.2f}".format)
    rates = table.rate.map("{:.1%}".format)
    return write_csv(table.assign(price=prices, rate=rates))


def convert_to_decimals(table):
    return table.assign(
        long_id=table.long_id.astype(object).map(Decimal, na_action="ignore"),
        price=table.price.map(str).map(Decimal),
    )


def reread_with_pandas(table):
    """Round-trip `table`: `zip` loses leading zeros, `small_id` is float, region "NA" is NaN."""
    return pd.read_csv(write_csv(table), dtype={"long_id": "Int64"})


# Each function maps a table to a data source: a path or a DataFrame.
CONVERTERS = {
    "parquet": write_parquet,
    "csv": write_csv,
    "tsv.gz": partial(write_csv, path="table.tsv.gz", sep="\t"),
    "arff": write_arff,
    "data frame": lambda table: table,
    "european": partial(write_csv, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M:%S"),
    "windows": partial(
        write_csv, encoding="utf-8-sig", lineterminator="\r\n", quoting=csv.QUOTE_ALL
    ),
    "units": write_csv_with_units,
    "float ids": lambda table: write_csv(table.astype({"small_id": float})),
    "milliseconds": partial(write_parquet, dwell="timedelta64[ms]", when="datetime64[ms]"),
    "nanoseconds": partial(write_parquet, dwell="timedelta64[ns]", when="datetime64[ns]"),
    "single precision": partial(write_parquet, price="float32", rate="float32", small_id="float32"),
    "categoricals": partial(write_parquet, small_id="category", region="category", zip="category"),
    "strings": partial(write_parquet, long_id=str, small_id=str, when=str, flag=str),
    "time zone": lambda table: table.assign(
        when=table.when.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    ),
    "decimals": convert_to_decimals,
    "partitions": write_partitions,
    "pandas defaults": reread_with_pandas,
}
TRAINING_FORMATS = ["parquet", "csv", "arff", "data frame", "units", "categoricals"]


@pytest.mark.parametrize(("seed", "training_format"), list(enumerate(TRAINING_FORMATS)))
def test_codes_are_independent_of_input_format(seed, training_format):
    table = make_table(seed)
    training_source = CONVERTERS[training_format](table)
    runs = binexp.run(training_source, target="y", options={"encoder.epochs": 2})
    binexp.export(runs.id.iloc[-1], "model")
    bundle = binexp.load_bundle("model")
    expected = bundle.encode(table)

    assert list(bundle.manifest["inputs"]) == list(table)[:-1]
    assert len(np.unique(expected, axis=0)) > 0.9 * ROW_COUNT
    for format_name, convert_table in CONVERTERS.items():
        actual = bundle.encode(convert_table(table))
        assert actual.shape == expected.shape, format_name
        assert np.array_equal(actual, expected), format_name
