import numpy as np
import pandas as pd
import pytest

from binexp.exceptions import InputError

ROW_COUNT = 4_000


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def resample_fraction(values, fraction, rng):
    return np.where(rng.random(len(values)) < fraction, rng.permutation(values), values)


def make_revenue(y, rng):
    revenue = y * rng.lognormal(3, 1, len(y))
    revenue[np.flatnonzero(y)[:3]] = 0
    return revenue


BINARY_LEAK_FACTORIES = {
    "missing text": lambda y, rng: np.where(y, [f"order-{i}" for i in range(len(y))], None),
    "missing number": lambda y, rng: np.where(y, np.nan, rng.normal(size=len(y))),
    "revenue": make_revenue,
    "noisy copy": lambda y, rng: resample_fraction(y, 0.02, rng),
    "partly missing copy": lambda y, rng: np.where(rng.random(len(y)) < 0.15, np.nan, y),
    "noisy float": lambda y, rng: y + 0.1 * rng.normal(size=len(y)),
    "status": lambda y, rng: np.char.add("s", (3 * y + rng.integers(3, size=len(y))).astype(str)),
    "row id": lambda y, rng: y.argsort(kind="stable").argsort(),
}


@pytest.mark.parametrize("positive_rate", [0.01, 0.2, 0.8])
@pytest.mark.parametrize("kind", BINARY_LEAK_FACTORIES)
def test_check_leakage_rejects_a_binary_leak(load_dataset, rng, kind, positive_rate):
    y = (rng.random(ROW_COUNT) < positive_rate).astype(int)
    frame = pd.DataFrame({"x": rng.normal(size=ROW_COUNT), "y": y})
    frame["leak"] = BINARY_LEAK_FACTORIES[kind](y, rng)

    with pytest.raises(InputError, match=r"'leak' determines target 'y'.*--allow-leak leak"):
        load_dataset(frame, target="y")
    assert len(load_dataset(frame, target="y", allow_leak=("leak",)).columns) == 2


@pytest.mark.parametrize(("option", "role"), [("probe", "probe"), ("also_target", "target")])
@pytest.mark.parametrize("kind", ["classes", "number", "heavy tail", "zero-inflated"])
def test_check_leakage_rejects_a_noisy_copy_of_any_outcome(load_dataset, rng, kind, option, role):
    z = {
        "classes": rng.integers(7, size=ROW_COUNT),
        "number": rng.normal(size=ROW_COUNT),
        "heavy tail": rng.lognormal(0, 2, ROW_COUNT),
        "zero-inflated": rng.lognormal(size=ROW_COUNT) * (rng.random(ROW_COUNT) < 0.1),
    }[kind]
    leak = resample_fraction(z, 0.005, rng) * rng.normal(3, 0.03, ROW_COUNT)
    frame = pd.DataFrame({"y": rng.integers(2, size=ROW_COUNT), "z": z, "leak": leak})

    with pytest.raises(InputError, match=f"'leak' determines {role} 'z'"):
        load_dataset(frame, target="y", **{option: ("z",)})


def test_check_leakage_accepts_strong_features(load_dataset, rng):
    x, noise = rng.normal(size=(2, ROW_COUNT))
    spend = (x > 2) * rng.lognormal(size=ROW_COUNT)
    frame = pd.DataFrame({"x": x + 0.2 * noise, "y": x > 0, "number": x, "spend": spend})

    with pytest.raises(InputError, match="'bought' determines probe 'spend'"):
        load_dataset(frame.assign(bought=spend > 0), target="y", probe=("number", "spend"))
    has_visited = (spend > 0) | (rng.random(ROW_COUNT) < 0.2)
    dataset = load_dataset(frame.assign(visited=has_visited), target="y", probe=("number", "spend"))

    assert [column.name for column in dataset.columns] == ["x", "visited"]


def test_check_leakage_reads_only_training_rows(load_dataset, rng):
    y = rng.integers(2, size=ROW_COUNT)
    is_train = np.arange(ROW_COUNT) < 0.7 * ROW_COUNT
    frame = pd.DataFrame({"y": y, "a": np.where(is_train, y, 0), "b": np.where(is_train, 0, y)})

    with pytest.raises(InputError, match="'a' determines target 'y'"):
        load_dataset(frame, target="y", split="order")
    assert len(load_dataset(frame.drop(columns="a"), target="y", split="order").columns) == 1


def test_check_leakage_rejects_a_label_among_embedding_columns(load_dataset, rng):
    frame = pd.DataFrame(rng.normal(size=(ROW_COUNT, 4))).add_prefix("emb_")
    frame["y"] = rng.integers(2, size=ROW_COUNT)
    frame["emb_4"] = frame["y"]

    with pytest.raises(InputError, match="--drop emb_4"):
        load_dataset(frame, target="y", embedding="emb_*")
    assert load_dataset(frame, target="y", embedding="emb_*", drop=("emb_4",)).vectors.shape[1] == 4


@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "digits", "diabetes"])
def test_input_checks_accept_sklearn_datasets(load_dataset, name):
    datasets = [load_dataset(f"sklearn:{name}", split_seed=seed) for seed in range(5)]

    assert all(dataset.columns for dataset in datasets)


@pytest.mark.parametrize(
    "make_leak",
    [
        lambda frame: np.where(frame.click, "bought", "left"),
        lambda frame: np.where(frame.click, frame.index + 0.5, np.nan),
        lambda frame: frame.click * (frame.index + 1),
    ],
    ids=["category", "missing if negative", "zero if negative"],
)
def test_leaking_feature_is_rejected_unless_allowed(click_frame, load_dataset, make_leak):
    row_ids = np.random.default_rng(0).permutation(len(click_frame))
    frame = click_frame.assign(leak=make_leak(click_frame), id=row_ids)

    with pytest.raises(InputError, match="'leak' determines target 'click'"):
        load_dataset(frame, target="click")
    dataset = load_dataset(frame, target="click", allow_leak=("leak",))
    assert dataset.columns[-2].name == "leak"
