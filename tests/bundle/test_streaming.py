"""Parsing new rows as the training data was parsed, and writing the output."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import binexp
from binexp import InputError

PREDICT_COMMAND = "predict model new.csv -o scores.csv"
# With blocks of 2,000 bytes, this row is far beyond the first chunk.
FIRST_INVALID_ROW_INDEX = 1_400


@pytest.fixture
def training_frame(run_cli, list_runs, click_frame):
    """A click log with day-first dates and text ids. The bundle trained on it is in model/."""
    offsets = pd.to_timedelta(click_frame.click * 9 + click_frame.day, "D")
    click_frame["when"] = (pd.Timestamp("2024-01-01") + offsets).dt.strftime("%d/%m/%Y")
    click_frame["shop"] = np.where(click_frame.buy, "007", np.where(click_frame.day % 2, "7", "x"))
    click_frame.to_csv("log.csv", index=False)
    run_cli("run --data log.csv --target click --drop buy")
    run_cli("export", list_runs()[-1]["id"], "model")
    return click_frame


@pytest.fixture
def predict_clicks(run_cli):
    """Return a function that saves `frame` as new.csv and predicts it with the command line."""

    def predict_frame(frame, *flags, **csv_options):
        frame.to_csv("new.csv", index=False, **csv_options)
        run_cli(PREDICT_COMMAND, *flags)
        return pd.read_csv("scores.csv").click.to_numpy()

    return predict_frame


def use_small_chunks(monkeypatch):
    monkeypatch.setattr("binexp.data.delimited.BLOCK_BYTES", 2_000)


def test_ambiguous_values_are_parsed_with_training_formats(training_frame, predict_clicks):
    expected = predict_clicks(training_frame)
    # Without the other rows, these dates could be month-first and these shops could be numbers.
    is_ambiguous = (training_frame.when.str[:2].astype(int) <= 12) & (training_frame.shop == "007")

    actual = predict_clicks(training_frame[is_ambiguous])

    assert is_ambiguous.any()
    assert actual == pytest.approx(expected[is_ambiguous])


def test_output_is_independent_of_dialect_column_order_and_chunk_size(
    run_cli, training_frame, predict_clicks, monkeypatch
):
    expected = predict_clicks(training_frame)
    use_small_chunks(monkeypatch)
    reordered_frame = training_frame[training_frame.columns[::-1]].rename(columns=str.upper)

    actual = predict_clicks(reordered_frame, sep=";", decimal=",")
    run_cli("encode model new.csv -o codes.npy")

    assert actual == pytest.approx(expected)
    assert np.array_equal(np.load("codes.npy"), binexp.load_bundle("model").encode(training_frame))


def test_blank_row_preserves_output_alignment(training_frame, predict_clicks):
    expected = predict_clicks(training_frame)
    frame = training_frame.astype(object)
    frame.iloc[3] = None

    actual = predict_clicks(frame)

    assert np.delete(actual, 3) == pytest.approx(np.delete(expected, 3))


def test_ids_are_copied_as_text_with_formulas_escaped(training_frame, predict_clicks):
    ids = ["0012", "12345678901234567890123", "-5", "=1+1", "@x"]

    predict_clicks(training_frame[:5].assign(key=ids), "--id", "key")

    assert pd.read_csv("scores.csv", dtype=str).key.tolist() == [*ids[:3], "'=1+1", "'@x"]


def replace_trailing_values(frame, name, value):
    return frame.assign(**{name: frame[name].where(frame.index < FIRST_INVALID_ROW_INDEX, value)})


@pytest.mark.parametrize(
    ("corrupt_frame", "message"),
    [
        (lambda frame: frame.drop(columns="price"), "requires the columns price"),
        (lambda frame: replace_trailing_values(frame, "price", "free"), "'free'"),
        (lambda frame: replace_trailing_values(frame, "when", "01/25/2024"), "date-format"),
    ],
    ids=["missing column", "text in a later chunk", "date format changes"],
)
def test_invalid_input_preserves_existing_output(
    run_cli, training_frame, monkeypatch, corrupt_frame, message
):
    use_small_chunks(monkeypatch)
    corrupt_frame(training_frame.astype({"price": object})).to_csv("new.csv", index=False)
    Path("scores.csv").write_text("previous output")
    expected_paths = set(Path().iterdir())

    result = run_cli(PREDICT_COMMAND, status=2)

    assert message in result.stderr
    assert Path("scores.csv").read_text() == "previous output"
    assert set(Path().iterdir()) == expected_paths


def test_embedding_columns_are_checked_for_dimension_and_scale():
    vectors = np.random.default_rng(0).normal(size=(400, 24))
    extended_frame = pd.DataFrame(vectors).add_prefix("emb_")
    frame = extended_frame.iloc[:, :12]
    binexp.export(binexp.run(frame, embedding="emb_*", hashes=16).id.iloc[-1], "model")
    bundle = binexp.load_bundle("model")

    with pytest.raises(InputError, match=r"dimension 12 .* also matches emb_12"):
        bundle.encode(extended_frame)
    with pytest.raises(InputError, match="vector norm is on another scale"):
        bundle.encode(vectors[:, :12] * 20)
    assert np.array_equal(bundle.encode(frame), bundle.encode(vectors[:, :12]))


def test_headerless_bundle_detects_header_and_escapes_control_characters(click_frame):
    frame = click_frame[["click", "site", "price", "day"]].head(600).set_axis(range(4), axis=1)
    frame.to_csv("train.csv", index=False, header=False)
    binexp.export(binexp.run("train.csv", header=False, target="0").id.iloc[-1], "model")
    bundle = binexp.load_bundle("model")
    escape_sequence = "\x1b[2J"
    frame.to_csv("new.csv", index=False)
    frame.assign(**{escape_sequence: 1}).to_csv("with_ids.csv", index=False)

    with pytest.raises(InputError, match="pass --header"):
        bundle.predict("new.csv")
    assert bundle.predict_to("with_ids.csv", "scores.csv", header=True, id=escape_sequence) == 600
    assert Path("scores.csv").read_text().startswith('"\\x1b[2J"')


def test_time_features_apply_to_future_times_in_any_representation():
    rng = np.random.default_rng(0)
    row_count = 3_000
    times = pd.Series(pd.date_range("2024-01-01", periods=row_count, freq="17min", unit="s"))
    is_daytime = times.dt.hour.between(8, 19)
    labels = rng.random(row_count) < np.where(is_daytime, 0.8, 0.2)
    frame = pd.DataFrame({"ts": times, "x": rng.normal(size=row_count), "y": labels})
    binexp.export(binexp.run(frame, target="y").id.iloc[-1], "model")
    bundle = binexp.load_bundle("model")
    future_frame = frame.assign(ts=times + pd.Timedelta(weeks=100))

    predictions = bundle.predict(future_frame).y

    assert bundle.manifest["inputs"] == {"x": "number", "ts": "time"}
    assert predictions[is_daytime].mean() > 0.7
    assert predictions[~is_daytime].mean() < 0.3
    for column in (future_frame.ts.astype(str), future_frame.ts.astype("int64") * 1_000):
        assert bundle.predict(future_frame.assign(ts=column)).y.equals(predictions)
    with pytest.raises(InputError, match="is empty"):
        bundle.predict(future_frame.assign(ts=None))
