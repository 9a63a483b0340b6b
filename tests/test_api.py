import re
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import d2_brier_score
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks, get_tags
from sklearn.utils.estimator_checks import parametrize_with_checks

import binexp
from binexp.binarizers import BINARIZERS
from binexp.binarizers.trainable import Trainable

# Minimum fractions of the float vectors' accuracy above chance. These methods are weaker, because
# they store one centroid index or the signs of unrotated components.
MIN_GAIN_FRACTIONS = {"vq": 0.4, "kmh-naive": 0.4, "pca": 0.4}


def test_run_on_dataframe_matches_run_on_file(run_cli, list_runs, click_frame):
    run_cli("run --data log.csv --target click --drop buy --hashes 8,16 --set encoder.width=32")

    runs = binexp.run(
        click_frame, target="click", drop="buy", hashes=[8, 16], options={"encoder.width": 32}
    )

    assert runs.test_bss.tolist() == pytest.approx([run["test_bss"] for run in list_runs()[:3]])
    assert set(runs.data) == {"python:DataFrame"}
    repeated = binexp.run(
        click_frame.copy(), target="click", drop=["buy"], hashes=8, options={"encoder.width": 32}
    )
    assert repeated.id.tolist() == runs.id[:2].tolist(), "finished runs are skipped"
    assert binexp.read_runs(where="hashes = 8").id.tolist() == [list_runs()[1]["id"], runs.id[1]]


def test_run_best_and_export_on_arrays(labeled_vectors):
    x, y = (tensor.numpy() for tensor in labeled_vectors)
    runs = binexp.run(x, labels=y, method=["lsh", "distil"], hashes=[4, 64], split="order")

    verdict = binexp.best(keep=0.9).iloc[0]
    binexp.export(verdict.run, "model")

    assert verdict.answer == "confirmed"
    assert len(binexp.table()) == 5
    assert binexp.compare(runs.id[0], runs.id[1]).answer.tolist() == ["A is better"]
    predictions = binexp.load_bundle("model").predict(x[1_200:]).filter(like="y.")
    recorded_bss = runs.set_index("id").test_bss[verdict.run]
    assert d2_brier_score(y[1_200:], predictions) == pytest.approx(recorded_bss, abs=1e-4)


def test_export_without_cache_requires_dataframe(run_cli, click_frame):
    run_id = binexp.run(click_frame, target="click").id[1]
    run_cli("cache --clear")

    with pytest.raises(binexp.InputError, match="passed from Python as an in-memory object"):
        binexp.export(run_id, "model")
    binexp.export(run_id, "model", data=click_frame)

    assert binexp.load_bundle("model").predict(click_frame[5:9]).index.tolist() == [5, 6, 7, 8]


def test_run_raises_on_invalid_option_and_warns_on_failure(click_frame):
    with pytest.raises(binexp.InputError, match="did you mean 'hashes'"):
        binexp.run(click_frame, target="click", hashs=8)
    with pytest.warns(UserWarning, match="2 runs failed"):
        runs = binexp.run(click_frame, target="click", options={"encoder.rate": 1e30})
    assert set(runs.status) == {"failed"}


@pytest.mark.parametrize("name", BINARIZERS)
def test_estimator_supports_every_method(labeled_vectors, name):
    x, y = (tensor.numpy() for tensor in labeled_vectors)
    x = x - x.mean(axis=0)  # `sign` assumes centered vectors
    options = {"epochs": 1} if issubclass(BINARIZERS[name], Trainable) else {}
    bit_count = None
    if name in ("pq", "opq"):  # by default, there would be more one-hot columns than rows
        options = {"cell_bits": 4}
        bit_count = 40
    pipeline = make_pipeline(
        binexp.BinaryCoder(name, bit_count, options=options), LogisticRegression(max_iter=500)
    )

    pipeline.fit(x[:1_000], y[:1_000])

    baseline = LogisticRegression(max_iter=500).fit(x[:1_000], y[:1_000])
    chance_accuracy = np.bincount(y[1_000:]).max() / len(y[1_000:])
    baseline_gain = baseline.score(x[1_000:], y[1_000:]) - chance_accuracy
    gain = pipeline.score(x[1_000:], y[1_000:]) - chance_accuracy
    assert gain > MIN_GAIN_FRACTIONS.get(name, 0.6) * baseline_gain
    if name == "float":
        np.testing.assert_array_equal(pipeline[0].transform(x), x)
    else:
        assert set(np.unique(pipeline[0].transform(x))) == {0, 1}


@parametrize_with_checks([binexp.BinaryCoder(hashes=8)])
def test_estimator_passes_sklearn_check(estimator, check):
    check(estimator)


def test_supervised_estimator_rejects_missing_y():
    estimator_checks.check_requires_y_none("BinaryCoder", binexp.BinaryCoder("ssh", 1))

    with pytest.raises(binexp.InputError, match="requires y"):
        binexp.BinaryCoder("ssh", 1).fit(np.eye(20))


@pytest.mark.parametrize(
    ("method", "options", "is_required"),
    [("lsh", {}, False), ("ste", {}, True), *(("dh", {"supervised": s}, s) for s in (True, False))],
)
def test_estimator_tags_require_y_for_supervised_methods(method, options, is_required):
    assert get_tags(binexp.BinaryCoder(method, options=options)).target_tags.required == is_required


@pytest.mark.parametrize(
    "parameters", [{"hashes": [8, 16]}, {"seed": [0, 1]}, {"options": {"steps": [1, 2]}}]
)
def test_estimator_rejects_multiple_values(labeled_vectors, parameters):
    with pytest.raises(binexp.InputError, match="takes one value"):
        binexp.BinaryCoder("itq", **parameters).fit(labeled_vectors[0].numpy())


def test_estimator_accepts_numpy_integers(labeled_vectors):
    x = labeled_vectors[0].numpy()

    codes = binexp.BinaryCoder("lsh", np.int64(8), seed=np.int64(1)).fit_transform(x)

    assert np.array_equal(codes, binexp.BinaryCoder("lsh", 8, seed=1).fit_transform(x))
    assert not np.array_equal(codes, binexp.BinaryCoder("lsh", 8, seed=0).fit_transform(x))


def test_python_page_examples_run(click_frame, labeled_vectors):
    page = (Path(__file__).parents[1] / "docs/python.md").read_text()
    namespace = {
        "log": click_frame,
        "x": labeled_vectors[0].numpy(),
        "y": labeled_vectors[1].numpy(),
    }

    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, namespace)

    assert namespace["codes"].dtype == np.uint8
