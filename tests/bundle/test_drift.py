"""`predict` and `encode` reject an input column that is entirely unseen, empty or rescaled."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import binexp
from binexp import InputError

ROW_COUNT = 3_000


def make_table(seed):
    """Return a random table. Tables of different seeds have disjoint `row_id` and `session`."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "row_id": seed * 10**6 + rng.permutation(ROW_COUNT),
            "session": [f"s{seed}-{index}" for index in range(ROW_COUNT)],
            "user": 1234567890123456000 + rng.integers(40, size=ROW_COUNT),
            "country": rng.choice(["US", "DE", "FR"], ROW_COUNT),
            "code": rng.choice(["007", "07", "7"], ROW_COUNT),
            "score": rng.normal(size=ROW_COUNT),
            "amount": rng.lognormal(3, 1.5, ROW_COUNT),
            "seconds": rng.integers(1, 600, ROW_COUNT),
            "rate": rng.random(ROW_COUNT),
            "count": np.ceil(rng.lognormal(3, 1, ROW_COUNT)),
            "note": np.where(rng.random(ROW_COUNT) < 0.003, "rare", None),
        }
    )
    logits = 3 * (table.user % 2) - 1.5 + table.score
    return table.assign(y=np.where(rng.logistic(size=ROW_COUNT) < logits, "yes", "no"))


@pytest.fixture(scope="module")
def bundle_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("drift")
    table = make_table(0)
    table.loc[5, "score"] = 9_999  # An outlier must not widen the accepted range.
    table.to_csv(directory / "train.csv", index=False)
    ledger_path = directory / "ledger.sqlite"
    runs = binexp.run(directory / "train.csv", target="y", ledger=ledger_path)
    binexp.export(runs.id.iloc[-1], directory / "model", ledger=ledger_path)
    return directory / "model"


@pytest.fixture
def bundle(bundle_directory):
    return binexp.load_bundle(bundle_directory)


@pytest.mark.parametrize(
    ("name", "transform", "message"),
    [
        ("country", lambda column: column.str.lower(), "unseen"),
        ("user", lambda column: column + 1_000, "unseen"),
        ("user", lambda column: None, "is empty"),
        ("score", lambda column: np.nan, "is empty"),
        ("score", lambda column: column * 10, "far larger"),
        ("score", lambda column: column / 100, "far smaller"),
        ("amount", lambda column: column * 100, "far larger"),
        ("amount", lambda column: column / 100, "far smaller"),
        ("seconds", lambda column: column * 1_000, "far larger"),
        ("rate", lambda column: column / 100, "far smaller"),
        ("count", lambda column: column * 10, "far larger"),
        ("amount", lambda column: 0, "far smaller"),
        ("seconds", lambda column: column / 60, "far smaller"),
    ],
)
def test_drifted_column_is_rejected_only_in_large_batch(bundle, name, transform, message):
    table = make_table(1).head(300)
    table[name] = transform(table[name])

    for method in (bundle.predict, bundle.encode):
        with pytest.raises(InputError, match=f"column '{name}' .*{message}.*--allow-drift"):
            method(table)
        assert len(method(table, allow_drift=True)) == 300
        assert len(method(table.head(20))) == 20


def test_batches_without_drift_are_accepted(bundle):
    training_table = make_table(0)
    new_table = make_table(1)
    mostly_new_users = new_table.user.where(new_table.index % 10 == 0, new_table.user + 1_000)
    batches = [new_table, new_table.assign(user=mostly_new_users), new_table.head(60)]
    batches += [
        training_table.sort_values(name, ascending=is_ascending).head(60)
        for name in ("row_id", "user", "country", "score", "amount", "seconds")
        for is_ascending in (True, False)
    ]
    sorted_table = training_table.sort_values("score")
    batches += [sorted_table[1_450:1_550], sorted_table.head(60).assign(score=0.01)]

    assert [len(bundle.predict(batch)) for batch in batches] == list(map(len, batches))


def test_drift_check_aggregates_all_chunks(bundle, monkeypatch):
    monkeypatch.setattr("binexp.bundle.bundle.DATAFRAME_CHUNK_ROW_COUNT", 100)
    table = make_table(1).head(500)
    table.loc[:199, "country"] = "XX"

    assert len(bundle.predict(table)) == 500
    with pytest.raises(InputError, match="unseen in training in 200 of 200 rows"):
        bundle.predict(table.head(200))


@pytest.mark.parametrize(
    ("dtypes", "message"), [({"user": float}, "round them"), ({"code": int}, "as strings")]
)
def test_lossy_id_dtype_is_rejected_in_any_batch(bundle, dtypes, message):
    with pytest.raises(InputError, match=message):
        bundle.predict(make_table(1).head(2).astype(dtypes), allow_drift=True)


def test_predict_command_names_positive_class_and_writes_nothing_on_drift(
    run_cli, bundle_directory
):
    make_table(1).assign(country="xx").to_csv("new.csv", index=False)
    arguments = ("predict", bundle_directory, "new.csv", "-o", "scores.csv")

    assert "'country'" in run_cli(*arguments, status=2).stderr
    assert not Path("scores.csv").exists()
    assert "probability of class yes, not no" in run_cli(*arguments, "--allow-drift").stderr
