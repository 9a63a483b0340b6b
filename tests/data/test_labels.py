import numpy as np
import pandas as pd
import pytest
import torch

from binexp.data.loading import make_vector_dataset
from binexp.exceptions import InputError

ROW_COUNT = 4_000


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def make_text_labels(rng, first_fraction, classes=("clicked", "ignored")):
    return np.where(rng.random(ROW_COUNT) < first_fraction, *classes)


def get_positive_classes(dataset):
    return [outcome.classes[1] for outcome in dataset.outcomes]


@pytest.mark.parametrize("first_fraction", [0.45, 0.55])
def test_positive_class_must_be_named_for_balanced_text_labels(load_dataset, rng, first_fraction):
    frame = pd.DataFrame({name: make_text_labels(rng, first_fraction) for name in "abc"})
    frame["x"], frame["p"] = rng.random((2, ROW_COUNT))
    options = {"target": "a", "also_target": ("b",), "probe": ("c",)}

    with pytest.raises(InputError, match="--positive a=clicked or --positive a=ignored"):
        load_dataset(frame, **options)
    with pytest.raises(InputError, match="--positive b=clicked"):
        load_dataset(frame, positive="clicked", **options)
    with pytest.raises(InputError, match="--positive c=clicked"):
        load_dataset(frame, positive="a=clicked,b=ignored", **options)
    dataset = load_dataset(frame, positive="B=ignored,a=clicked,c=ignored", **options)
    assert get_positive_classes(dataset) == ["clicked", "ignored", "ignored"]
    assert np.array_equal(dataset.outcomes[0].values, frame.a[dataset.source_indices] == "clicked")
    assert dataset.options["positive"] == "a=clicked,b=ignored,c=ignored"
    vector_dataset = make_vector_dataset(frame[["x"]].to_numpy(), frame.a)
    assert get_positive_classes(vector_dataset) == ["ignored"]


@pytest.mark.parametrize(
    ("classes", "first_fraction", "positive", "expected"),
    [
        (("clicked", "ignored"), 0.2, None, "clicked"),
        (("clicked", "ignored"), 0.8, None, "ignored"),
        (("9", "10"), 0.2, None, "10"),
        (("1", "2"), 0.5, None, "2"),
        (("<=50K", ">50K"), 0.5, "<=50K", "<=50K"),
        (("<=50K", ">50K"), 0.5, "y=<=50K", "<=50K"),
    ],
)
def test_positive_class_is_the_named_larger_or_minority_class(
    load_dataset, rng, classes, first_fraction, positive, expected
):
    frame = pd.DataFrame({"x": rng.random(ROW_COUNT)})
    frame["y"] = make_text_labels(rng, first_fraction, classes)

    dataset = load_dataset(frame, target="y", positive=positive, categorical=("y",))

    assert np.array_equal(dataset.outcomes[0].values, frame.y[dataset.source_indices] == expected)


def test_make_outcome_gives_unlabeled_rows_zero_weight(click_frame, load_dataset):
    is_unlabeled = click_frame.day < 5
    click_frame["click"] = click_frame.click.mask(is_unlabeled)

    dataset = load_dataset(click_frame, target="click")

    assert np.array_equal(dataset.outcomes[0].weights == 0, is_unlabeled[dataset.source_indices])


def test_binary_target_with_totals_row_is_rejected(click_frame, load_dataset):
    totals_row = click_frame.iloc[0].to_dict() | {"click": click_frame.click.sum()}
    click_frame.loc[len(click_frame)] = totals_row

    with pytest.raises(InputError, match=r"binary except for .* in row 1,501"):
        load_dataset(click_frame, target="click")


def test_target_of_many_numeric_strings_requires_type_option(load_dataset):
    numbers = np.random.default_rng(0).integers(40, size=800)
    frame = pd.DataFrame({"x": np.arange(800) % 7, "y": numbers.astype(str)})

    with pytest.raises(InputError, match="--numeric y"):
        load_dataset(frame, target="y")
    assert load_dataset(frame, target="y", numeric=("y",)).outcomes[0].kind == "numeric"
    assert load_dataset(frame, target="y", categorical=("y",)).outcomes[0].kind == "multiclass"


def test_label_corruption_changes_only_training_labels(load_dataset):
    clean_dataset = load_dataset("sklearn:digits")
    clean_labels = clean_dataset.outcomes[0].values
    train_slice = clean_dataset.get_slice("train")
    train_row_count = clean_dataset.count_rows("train")
    held_out_slice = slice(train_row_count, None)

    def load_training_labels(**corruption_options):
        (target,) = load_dataset("sklearn:digits", **corruption_options).outcomes
        assert torch.equal(target.values[held_out_slice], clean_labels[held_out_slice])
        assert target.weights[held_out_slice].all()
        is_labeled = target.weights[train_slice] > 0
        return target.values[train_slice][is_labeled].long()

    is_changed = load_training_labels(label_noise=0.3) != clean_labels[train_slice]
    # A resampled label equals the true class with probability 0.1.
    assert is_changed.float().mean() == pytest.approx(0.3 * 0.9, abs=0.015)
    assert len(load_training_labels(labelled=0.25)) == round(train_row_count / 4)
    assert load_training_labels(labels_per_class=5).bincount().tolist() == [5] * 10
    class_counts = load_training_labels(labels_per_class=100, imbalance=10).bincount()
    assert class_counts[[0, -1]].tolist() == [100, 10]
