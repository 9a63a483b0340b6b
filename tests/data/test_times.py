"""Time splits: the default for a sorted file, numeric time encodings, and cyclic features."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from binexp.data.sources import save_in_memory_data
from binexp.data.times import TimeFeatureReader
from binexp.data.typed_table import TypedTable
from binexp.exceptions import InputError
from binexp.options import SPLITS, ReadOptions

ROW_COUNT = 3_000
START_TIME = pd.Timestamp("2024-01-01")


def make_digit_encoder(pattern):
    return lambda times: times.dt.strftime(pattern).astype("int64")


DATETIME_ENCODERS = {
    "timestamp": lambda times: times,
    "text": lambda times: times.dt.strftime("%Y-%m-%d %H:%M:%S"),
    "seconds": lambda times: (times - pd.Timestamp(0)) // pd.Timedelta("1s"),
    "milliseconds": lambda times: (times - pd.Timestamp(0)) // pd.Timedelta("1ms"),
    "excel": lambda times: (times - pd.Timestamp("1899-12-30")) / pd.Timedelta("1D"),
    **{
        pattern: make_digit_encoder(pattern) for pattern in ("%y%m%d%H", "%Y%m%d%H", "%Y%m%d%H%M%S")
    },
}
DATE_ENCODERS = {
    pattern: make_digit_encoder(pattern)
    for pattern in ("%Y%m%d", "%d%m%Y", "%m%d%Y", "%y%m%d", "%d%m%y")
}
ALL_ENCODERS = DATETIME_ENCODERS | DATE_ENCODERS


def make_event_log(day_count=90):
    """Return a frame with random labels, and a sorted time for each of its rows."""
    rng = np.random.default_rng(0)
    seconds = np.sort(rng.integers(day_count * 86_400, size=ROW_COUNT))
    frame = pd.DataFrame({"x": rng.normal(size=ROW_COUNT), "y": rng.integers(2, size=ROW_COUNT)})
    return frame, pd.Series(START_TIME + pd.to_timedelta(seconds, "s"))


def split_times(dataset, times):
    """Return the `times` of the train, val and test rows."""
    return [times.iloc[dataset.source_indices[dataset.get_slice(split)]] for split in SPLITS]


def is_chronological(dataset, times):
    train, val, test = split_times(dataset, times)
    return train.max() < val.min() and val.max() < test.min()


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("encoding", ALL_ENCODERS)
def test_default_split_uses_a_sorted_time_column(load_dataset, encoding, step):
    frame, times = make_event_log()
    frame["logged_at"] = ALL_ENCODERS[encoding](times)

    dataset = load_dataset(frame[::step], target="y")

    assert dataset.options["split"] == "time:logged_at"
    assert is_chronological(dataset, times[::step])
    features = {column.name: column.numbers for column in dataset.columns}
    expected_times = times[::step].iloc[dataset.source_indices].dt
    assert np.array_equal(features.pop("logged_at:weekday"), expected_times.day_of_week)
    if encoding in DATETIME_ENCODERS:
        assert np.array_equal(features.pop("logged_at:hour"), expected_times.hour)
    assert list(features) == ["x"]


def test_default_split_uses_nearly_sorted_times_with_missing_values(load_dataset):
    frame, times = make_event_log()
    times += pd.to_timedelta(np.random.default_rng(1).integers(36_000, size=ROW_COUNT), "s")
    times[::100] = pd.NaT

    assert is_chronological(load_dataset(frame.assign(ts=times), target="y"), times)


@pytest.mark.parametrize("options", [{"drop": ("ts",)}, {"embedding": "x"}])
def test_default_split_uses_a_time_column_that_is_not_a_feature(load_dataset, options):
    frame, times = make_event_log()
    frame["ts"] = DATETIME_ENCODERS["text"](times)

    dataset = load_dataset(frame, target="y", **options)

    assert is_chronological(dataset, times)
    assert {column.name for column in dataset.columns} <= {"x"}


def test_default_split_uses_months_and_a_datetime_index(load_dataset):
    frame, times = make_event_log(day_count=600)
    frame.assign(period=times.dt.strftime("%Y-%m")).to_csv("months.csv", index=False)
    path, _ = save_in_memory_data(frame.set_index(times), Path("indexed"))

    assert load_dataset("months.csv", target="y").options["split"] == "time:period"
    assert load_dataset(str(path), target="y").options["split"] == "time:index"


@pytest.mark.parametrize(
    ("day_count", "expected_split"), [(1, "random"), (2, "random"), (4, "time:date")]
)
def test_default_split_requires_three_distinct_times(load_dataset, day_count, expected_split):
    frame, times = make_event_log(day_count)

    dataset = load_dataset(frame.assign(date=times.dt.floor("D")), target="y")

    assert dataset.options["split"] == expected_split


def test_default_split_ignores_counters_and_unsorted_times(load_dataset):
    frame, times = make_event_log()
    frame["ts"] = times.sample(frac=1, random_state=0).to_numpy()
    frame["order_id"] = DATETIME_ENCODERS["seconds"](times)
    frame["serial"] = 1_500_000_000 + frame.index
    frame["price"] = 30_000 + 7 * frame.index

    assert load_dataset(frame, target="y").options["split"] == "random"


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [("userid", 10**9, 2 * 10**9), ("tweet", 10**9, 2 * 10**9), ("time_spent_ms", 30_000, 60_000)],
)
def test_default_split_ignores_a_sorted_id_or_quantity(load_dataset, name, low, high):
    frame, _ = make_event_log()
    frame[name] = np.sort(np.random.default_rng(1).integers(low, high, ROW_COUNT))

    assert load_dataset(frame, target="y").options["split"] == "random"


@pytest.mark.parametrize("encoding", ALL_ENCODERS)
def test_cuts_accept_dates_for_any_encoding(load_dataset, encoding):
    frame, times = make_event_log()
    times = times.sample(frac=1, random_state=0, ignore_index=True)
    frame["ts"] = ALL_ENCODERS[encoding](times)
    cuts = ("2024-02-14", "2024-03-13")

    dataset = load_dataset(frame, target="y", split="time:ts", cuts=cuts)

    _, val, test = split_times(dataset, times)
    assert (str(val.min().date()), str(test.min().date())) == cuts
    assert is_chronological(dataset, times)
    assert [column.name for column in dataset.columns] == ["x"]


def test_time_split_errors_name_their_cause(load_dataset):
    frame, times = make_event_log()
    ambiguous_dates = DATE_ENCODERS["%d%m%Y"](times.where(times.dt.day <= 12, START_TIME))
    frame = frame.assign(counter=frame.index, ambiguous=ambiguous_dates, ts=times)

    with pytest.raises(InputError, match="'counter' contains numbers, not dates"):
        load_dataset(frame, target="y", split="time:counter", cuts=("2024-02-10", "2024-02-20"))
    with pytest.raises(InputError, match="within the range of 'ts', 2024-01-01"):
        load_dataset(frame, target="y", split="time:ts", cuts=("2025-02-10", "2025-02-20"))
    with pytest.raises(InputError, match="--date-format"):
        load_dataset(frame, target="y", split="time:ambiguous")


@pytest.mark.parametrize("encoding", DATETIME_ENCODERS)
def test_time_feature_reader_accepts_any_encoding_of_new_rows(load_dataset, encoding):
    frame, times = make_event_log()
    frame["ts"] = DATETIME_ENCODERS["milliseconds"](times)
    hour_column = load_dataset(frame, target="y").columns[1]
    table = TypedTable(pa.table({"ts": DATETIME_ENCODERS[encoding](times)}), ReadOptions())

    feature = TimeFeatureReader(table).read_feature(hour_column.name, hour_column.kind)

    assert np.array_equal(feature.numbers, times.dt.hour)


def test_time_features_are_learned_in_run_and_rerun(run_cli, list_runs):
    frame, times = make_event_log()
    probability = np.where(times.dt.hour < 8, 0.9, 0.2)
    frame["y"] = (np.random.default_rng(1).random(ROW_COUNT) < probability).astype(int)
    frame.assign(ts=times).to_csv("data.csv", index=False)
    best_bss = probability.var() / frame.y.var()

    run_cli("run --data data.csv --target y --method dense")
    run_cli("rerun", list_runs()[0]["id"])

    assert [run["test_bss"] for run in list_runs()] == pytest.approx([best_bss] * 2, abs=0.1)
