"""The split strategies: random, order, time, group and column."""

import numpy as np
import pytest

from binexp.exceptions import InputError
from binexp.options import SPLITS


def split_frame(dataset, frame):
    """Return the train, val and test rows of `frame`."""
    return [frame.iloc[dataset.source_indices[dataset.get_slice(split)]] for split in SPLITS]


@pytest.mark.parametrize("split", ["random", "order", "time:day", "group:day", "column:split"])
def test_split_partitions_rows_and_excludes_its_column(click_frame, load_dataset, split):
    dataset = load_dataset(click_frame, target="click", split=split)

    assert sorted(dataset.source_indices) == list(range(len(click_frame)))
    assert np.array_equal(dataset.outcomes[0].values, click_frame.click[dataset.source_indices])
    feature_names = {column.name for column in dataset.columns}
    assert feature_names.isdisjoint({"split", "click", split.partition(":")[2]})


def test_random_split_is_stratified_and_seeded(click_frame, load_dataset):
    frame = click_frame.drop(columns="split")

    dataset = load_dataset(frame, target="click")

    for subset, fraction in zip(split_frame(dataset, frame), (0.7, 0.1, 0.2), strict=True):
        assert len(subset) == pytest.approx(fraction * len(frame), abs=2)
        assert subset.click.sum() == pytest.approx(fraction * frame.click.sum(), abs=1)
    repeated = load_dataset(frame, target="click")
    reseeded = load_dataset(frame, target="click", split_seed=1)
    assert np.array_equal(dataset.source_indices, repeated.source_indices)
    assert not np.array_equal(dataset.source_indices, reseeded.source_indices)


def test_default_split_uses_a_column_named_split(click_frame, load_dataset):
    dataset = load_dataset(click_frame, target="click")

    actual = [set(subset.split) for subset in split_frame(dataset, click_frame)]
    assert actual == [{"train"}, {"val"}, {"test"}]


def test_time_split_is_chronological(click_frame, load_dataset):
    dataset = load_dataset(click_frame, target="click", split="time:day")

    train, val, test = split_frame(dataset, click_frame)
    assert train.day.max() < val.day.min() <= val.day.max() < test.day.min()


def test_order_split_follows_row_order(click_frame, load_dataset):
    dataset = load_dataset(click_frame, target="click", split="order")

    train, val, test = split_frame(dataset, click_frame)
    assert (train.index.max(), val.index.max(), test.index.min()) == (1049, 1199, 1200)


def test_cuts_set_the_start_of_val_and_test(click_frame, load_dataset):
    click_frame["date"] = [f"2024-03-{day + 1:02}" for day in click_frame.day]
    cuts = ("2024-03-11", "2024-03-21")

    dataset = load_dataset(click_frame, target="click", split="time:date", cuts=cuts)

    subsets = split_frame(dataset, click_frame)
    day_ranges = [(subset.day.min(), subset.day.max()) for subset in subsets]
    assert day_ranges == [(0, 9), (10, 19), (20, 29)]


def test_group_split_keeps_each_group_in_one_block(click_frame, load_dataset):
    dataset = load_dataset(click_frame, target="click", split="group:day")

    days = click_frame.day.to_numpy()[dataset.source_indices]
    edges = [*dataset.block_edges["val"], *dataset.block_edges["test"][1:-1]]
    assert sum(len(set(block)) for block in np.split(days, edges)) == 30


def test_unknown_split_error_lists_column_syntax(load_dataset, click_frame):
    with pytest.raises(InputError, match=r"unknown split 'ts'; choose from .*time:COL, group:COL"):
        load_dataset(click_frame, target="click", split="ts")
