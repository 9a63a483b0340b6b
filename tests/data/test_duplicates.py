"""Copies of a row stay in one split. Independent events with equal features are not copies."""

import numpy as np
import pandas as pd
import pytest

import binexp
from binexp.data.duplicates import find_copies
from binexp.data.loading import make_vector_dataset
from binexp.exceptions import InputError

ROW_COUNT = 1_000
EVENT_COUNT = 4_000
EXTRA_COLUMN_FACTORIES = {
    "source": lambda rng, size: rng.choice(list("abcdefghij"), size),
    "random number": lambda rng, size: rng.random(size),
    "export date": lambda rng, size: pd.date_range("2024-01-01", periods=4).repeat(size // 4),
}


def make_originals(kind):
    """Return rows with random labels. Column `origin` identifies a row, and must be dropped."""
    rng = np.random.default_rng(0)
    make_features = {
        "floats": lambda: {name: rng.normal(size=ROW_COUNT).round(3) for name in "abcdef"},
        "single float": lambda: {"a": rng.normal(size=ROW_COUNT)},
        "categories": lambda: {
            name: rng.integers(20, size=ROW_COUNT).astype(str) for name in "abc"
        },
        "low cardinality": lambda: {name: rng.integers(10, size=ROW_COUNT) for name in "abc"},
        "text": lambda: {
            "a": [f"query {index}" for index in range(ROW_COUNT)],
            "b": rng.integers(30, size=ROW_COUNT),
        },
    }[kind]
    frame = pd.DataFrame(make_features())
    return frame.assign(y=rng.integers(2, size=ROW_COUNT), origin=range(ROW_COUNT))


def add_copies(frame, subset):
    """Append copies of all rows, the first 60 rows or the positive rows, and shuffle."""
    copies = {
        "all": [frame] * 3,
        "head": [frame.head(60)],
        "positives": [frame[frame.y == 1]] * 5,
    }[subset]
    return pd.concat([frame, *copies]).sample(frac=1, random_state=0, ignore_index=True)


def make_events(kind, seed):
    """Return independent events, many of which have equal features."""
    rng = np.random.default_rng(seed)
    user = rng.integers(400, size=EVENT_COUNT)
    site = rng.integers(12, size=EVENT_COUNT)
    device = rng.integers(3, size=EVENT_COUNT)
    x = rng.normal(size=EVENT_COUNT)
    user_rate = np.abs(rng.integers(2, size=400) - 0.015)[user]  # 1.5% or 98.5%
    features, probability = {
        "few categories": ({"site": site, "device": device}, (site + device) / 14),
        "deterministic": ({"a": site, "b": device, "c": site // 3}, (site + device) % 2),
        "correlated": ({"u": user, "a": user % 40, "b": user % 7}, rng.beta(2, 2, 400)[user]),
        "users": ({"user": user, "country": user % 9, "age": user % 50}, user_rate),
        "users and devices": ({"user": user, "country": user % 9, "device": device}, user_rate),
        "users and numbers": ({"user": user, "x": x}, user_rate),
        "rare": ({"user": user, "site": site}, 0.02),
        "rounded": ({"x": x.round(3), "site": site}, 1 / (1 + np.exp(-4 * x))),
    }[kind]
    labels = (rng.random(EVENT_COUNT) < probability).astype(int)
    return pd.DataFrame(features).assign(row=range(EVENT_COUNT), y=labels)


def count_divided_origins(dataset, origins):
    """Count the `origins` that occur in more than one split or evaluation block."""
    fitted_splits = [split for split in ("train", "holdout") if split in dataset.block_edges]
    edges = [dataset.block_edges[split][-1] for split in fitted_splits]
    edges += [*dataset.block_edges["val"], *dataset.block_edges["test"]]
    block_ids = pd.Series(np.digitize(np.arange(len(origins)), edges))
    block_counts = block_ids.groupby(origins[dataset.source_indices]).nunique()
    return int((block_counts > 1).sum())


@pytest.mark.parametrize("has_row_id", [False, True])
@pytest.mark.parametrize(
    ("kind", "subset"),
    [
        *(
            (kind, subset)
            for kind in ("floats", "text", "categories", "low cardinality", "single float")
            for subset in ("all", "positives")
        ),
        ("floats", "head"),
        ("text", "head"),
    ],
)
def test_random_split_keeps_copies_in_one_block(load_dataset, kind, subset, has_row_id):
    frame = add_copies(make_originals(kind), subset)
    if has_row_id:
        frame = frame.assign(row=frame.index, key=[f"k{index}" for index in frame.index])

    dataset = load_dataset(frame, target="y", drop=("origin",), holdout=0.3)

    assert count_divided_origins(dataset, frame.origin.to_numpy()) == 0
    assert dataset.count_rows("test") / len(frame) == pytest.approx(0.2, abs=0.04)


@pytest.mark.parametrize("split", ["random", "order", "time:row", "group:row"])
def test_explicit_split_keeps_copies_in_one_block(load_dataset, split):
    frame = pd.concat([make_originals("floats")] * 4, ignore_index=True).reset_index(names="row")

    dataset = load_dataset(frame, target="y", drop=("origin",), split=split)

    assert count_divided_origins(dataset, frame.origin.to_numpy()) == 0
    assert dataset.count_rows("test") == pytest.approx(0.2 * len(frame), abs=8)


def test_column_split_rejects_copies_across_splits(load_dataset):
    frame = add_copies(make_originals("floats"), "positives").drop(columns="origin")
    frame["split"] = np.random.default_rng(0).choice(["train", "val", "test"], len(frame))

    with pytest.raises(InputError, match=r"copies of a row.*--split random, or --allow-leak split"):
        load_dataset(frame, target="y")
    dataset = load_dataset(frame, target="y", allow_leak=("split",))
    assert set(frame.split[dataset.source_indices[dataset.get_slice("test")]]) == {"test"}


def test_vector_split_keeps_copies_in_one_block(load_dataset):
    rng = np.random.default_rng(0)
    origins = rng.integers(300, size=1_500)
    x = rng.normal(size=(300, 24)).astype(np.float32)[origins]
    y = rng.normal(size=300)[origins]
    x[:, ::3] = 0  # These are the coordinates that `hash_vectors` hashes first.
    np.savez("x.npz", x=x, y=y)

    assert count_divided_origins(load_dataset("x.npz"), origins) == 0
    assert count_divided_origins(make_vector_dataset(x, y), origins) == 0


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "kind",
    [
        "few categories",
        "deterministic",
        "correlated",
        "rare",
        "rounded",
        "users",
        "users and devices",
        "users and numbers",
    ],
)
def test_independent_events_are_split_like_distinct_rows(load_dataset, kind, seed):
    frame = make_events(kind, seed)
    distinct_frame = frame.assign(noise=np.random.default_rng(seed).random(len(frame)))

    actual = load_dataset(frame, target="y").source_indices
    expected = load_dataset(distinct_frame, target="y").source_indices

    assert np.array_equal(actual, expected)


def test_find_copies_ignores_equal_rows_with_a_deterministic_label(load_dataset):
    rng = np.random.default_rng(0)
    row_count = 20_000
    is_new = rng.random(row_count) < 0.3  # New customers have equal features, and never buy.
    history = np.where(is_new[:, None], 0, rng.integers(1, 300, size=(row_count, 2)))
    frame = pd.DataFrame(history, columns=["a", "b"])
    frame["region"] = rng.integers(900, size=row_count)
    frame["y"] = ~is_new & (rng.random(row_count) < 0.1)

    assert load_dataset(frame, target="y").copy_count == 0


def test_find_copies_returns_first_occurrences(load_dataset):
    frame = add_copies(make_originals("floats"), "all")
    dataset = load_dataset(frame.drop(columns="origin"), target="y")
    origins = frame.origin[dataset.source_indices].tolist()

    original_indices = find_copies(dataset.columns, dataset.outcomes[0].values.numpy())

    assert original_indices.tolist() == [origins.index(origin) for origin in origins]


@pytest.mark.parametrize("kind", EXTRA_COLUMN_FACTORIES)
def test_find_copies_matches_measurements_despite_a_differing_column(load_dataset, kind):
    frame = pd.concat([make_originals("floats")] * 4, ignore_index=True)
    frame.loc[::3, list("abcdef")] = frame[list("abcdef")].astype("float32").astype(float)
    frame["extra"] = EXTRA_COLUMN_FACTORIES[kind](np.random.default_rng(1), len(frame))

    dataset = load_dataset(frame, target="y", drop=("origin",), split="random")

    assert count_divided_origins(dataset, frame.origin.to_numpy()) == 0


def test_find_copies_matches_vectors_that_differ_by_rounding():
    rng = np.random.default_rng(0)
    vectors = np.tile(rng.normal(size=(300, 64)), (4, 1)) + 1e-7 * rng.normal(size=(1_200, 64))

    dataset = make_vector_dataset(vectors.astype("float32"), np.tile(rng.integers(2, size=300), 4))

    val_origins = set(dataset.source_indices[dataset.get_slice("val")] % 300)
    assert len(val_origins) <= 33  # about 10% of the 300 originals


def test_find_copies_detects_a_table_concatenated_many_times(load_dataset):
    frame = pd.concat([make_originals("categories").head(200)] * 25, ignore_index=True)

    dataset = load_dataset(frame, target="y", drop=("origin",))

    assert count_divided_origins(dataset, frame.origin.to_numpy()) == 0


def test_merge_copies_preserves_total_weight_per_original(load_dataset):
    frame = add_copies(make_originals("floats"), "positives")
    dataset = load_dataset(frame, target="y", drop=("origin",))
    train = dataset.get_slice("train")
    origins = frame.origin.to_numpy()[dataset.source_indices[train]]

    weights = dataset.merge_copies().targets[0].weights.numpy()[train]

    assert np.array_equal(np.bincount(origins, weights), np.bincount(origins))
    assert np.count_nonzero(weights) == len(set(origins))


def test_cli_run_has_no_skill_on_copied_random_labels(run_cli, list_runs):
    add_copies(make_originals("floats"), "all").to_csv("data.csv", index=False)

    run_cli("run --data data.csv --target y --drop origin --method dense")

    assert list_runs()[0]["test_bss"] < 0.05


def test_api_run_has_no_skill_on_copied_random_labels():
    frame = add_copies(make_originals("floats"), "all")

    runs = binexp.run(frame, target="y", drop="origin", method="dense")

    assert abs(runs.test_bss[0]) < 0.05


def test_cli_run_reports_a_test_split_without_unseen_users(run_cli):
    frame = make_events("users and numbers", 0)
    frame.assign(user=frame.index % 400).to_csv("data.csv", index=False)
    command = "run --data data.csv --target y --method dense --set encoder.epochs=1 --split"

    assert "no rows with an unseen user" in " ".join(run_cli(command, "order").stdout.split())
    assert "unseen" not in run_cli(command, "group:user").stdout
