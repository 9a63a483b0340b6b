"""Outlier vectors are imputed, and leave fitted models and scores unchanged."""

import numpy as np
import pandas as pd
import pytest
import torch

import binexp
from binexp.core.outliers import fit_imputer
from binexp.data.loading import make_vector_dataset
from binexp.encoders.embedding import make_user_embedding
from binexp.heads.base import BaselinePredictions, HeadFit
from binexp.stages.binarization import fit_binarizer

ROW_COUNT = 3_000
DIMENSION = 16
TRAIN_SLICE = slice(0, 2_000)
VAL_SLICE = slice(2_000, 2_500)


@pytest.fixture
def x():
    return np.random.default_rng(0).normal(size=(ROW_COUNT, DIMENSION)).astype("f4")


def add_outliers(x):
    """Return a copy with each kind of outlier in each split of `--split order` and in a holdout."""
    x = x.copy()
    x[[5, 1_900, 2_300, 2_900]] = 9_999
    x[[6, 2_301]] *= 1e6
    x[[7, 1_901, 2_302, 2_901], 0] = -500
    return x


@pytest.mark.parametrize("kind", ["lognormal norms", "cauchy", "sparse", "rare cluster", "drift"])
def test_imputer_changes_no_clean_vector(x, kind):
    rng = np.random.default_rng(1)
    indices = np.arange(ROW_COUNT)[:, None]
    variants = {
        "lognormal norms": x * rng.lognormal(0, 2, (ROW_COUNT, 1)),
        "cauchy": rng.standard_cauchy(x.shape),
        "sparse": 255 * (x > np.linspace(0, 3.5, DIMENSION)),
        "rare cluster": x + 20 * (indices % 200 == 0),
        "drift": x + indices / 10,
    }
    vectors = torch.from_numpy(variants[kind].astype("f4"))

    imputer, changed_indices = fit_imputer(vectors, TRAIN_SLICE, VAL_SLICE)

    assert changed_indices.tolist() == []
    assert torch.equal(imputer.impute(vectors), vectors)


@pytest.mark.parametrize("outlier_count", [1, 4, 5])
def test_imputer_replaces_only_outlier_coordinates(x, outlier_count):
    x[:, 1] *= 1e6  # With this scale, the outliers barely change a norm.
    expected_indices = np.linspace(0, ROW_COUNT - 1, outlier_count).astype(int)
    x[expected_indices, 0] = 9_999

    imputer, changed_indices = fit_imputer(torch.from_numpy(x), TRAIN_SLICE, VAL_SLICE)
    imputed = imputer.impute(torch.from_numpy(x)).numpy()

    assert changed_indices.tolist() == expected_indices.tolist()
    assert np.array_equal(imputed != x, x == 9_999)
    assert imputed[expected_indices, 0] == pytest.approx(np.median(x[:, 0]), abs=0.2)


@pytest.mark.parametrize("outlier_count", [10, 25, 100])
def test_imputer_compresses_recurring_extreme_coordinate_in_order(x, outlier_count):
    extreme_indices = np.linspace(1, ROW_COUNT - 1, outlier_count).astype(int)
    x[extreme_indices, 0] = np.linspace(9_000, 5_000, outlier_count)
    x[2, 0] = 1e9  # an isolated value in the compressed coordinate
    x[3, 1] = 1e9  # an isolated value in another coordinate
    x[4] = 1e9  # an outlier vector

    imputer, changed_indices = fit_imputer(torch.from_numpy(x), TRAIN_SLICE, VAL_SLICE)
    imputed = imputer.impute(torch.from_numpy(x)).numpy()

    assert changed_indices.tolist() == sorted([2, 3, 4, *extreme_indices])
    assert changed_indices.tolist() == np.flatnonzero((imputed != x).any(axis=1)).tolist()
    assert (np.diff(imputed[extreme_indices, 0]) < 0).all()
    assert 10 < imputed[extreme_indices, 0].min() < imputed[2, 0] == imputed.max()
    scales = np.quantile(np.abs(x), 0.9, axis=0)
    typical_deviation = scales[0] * np.quantile((np.abs(x) / scales).max(axis=1), 0.9)
    assert imputed.max() == pytest.approx(16 * typical_deviation, rel=0.1)
    assert np.abs([imputed[3, 1], *imputed[4]]).max() < 0.2


def test_select_inliers_keeps_compressed_rows(x):
    x[::100, 0] = 9_999
    x[1] = 9_999
    dataset = make_vector_dataset(x, None)
    embedding = make_user_embedding(dataset)
    train_slice = dataset.get_slice("train")

    indices, _ = embedding.select_inliers(train_slice)

    is_outlier_vector = (dataset.vectors[train_slice] == 9_999).all(dim=1)
    assert indices.unique().tolist() == (~is_outlier_vector).nonzero()[:, 0].tolist()
    assert torch.equal(embedding.restore_outliers(), dataset.vectors)


def test_run_learns_from_rare_extreme_coordinate(x):
    y = np.arange(ROW_COUNT) % 100 == 0
    x[:, 0] = y * np.random.default_rng(1).uniform(100, 500, ROW_COUNT)

    runs = binexp.run(x, labels=y, method="dense", split="order")

    assert runs.test_auc[0] == pytest.approx(1)
    assert runs.test_bss[0] > 0.5  # The uncompressed vectors score 0.66.


@pytest.mark.parametrize(("outlier_count", "value"), [(35, -999), (90, 9_999)])
def test_run_recall_is_unchanged_by_large_group_of_outlier_vectors(x, outlier_count, value):
    options = {"method": ["lsh", "itq"], "hashes": 16, "split": "order"}
    expected = binexp.run(x, **options)
    x[:outlier_count] = value

    actual = binexp.run(x, **options)

    np.testing.assert_allclose(actual.recall_10_at_100, expected.recall_10_at_100, atol=0.03)


def test_imputer_is_independent_of_test_rows(x):
    expected, _ = fit_imputer(torch.from_numpy(x), TRAIN_SLICE, VAL_SLICE)
    x[VAL_SLICE.stop :] *= 100

    actual, _ = fit_imputer(torch.from_numpy(x), TRAIN_SLICE, VAL_SLICE)

    torch.testing.assert_close(vars(actual), vars(expected), rtol=0, atol=0)


def test_fit_binarizer_passes_only_inliers_with_aligned_labels(x):
    class SpyBinarizer:
        """Returns its inputs as the fitted model."""

        uses_device = False

        def fit(self, inputs, rng):
            return inputs

    dataset = make_vector_dataset(add_outliers(x), (x[:, 1] > 0).astype(int))
    baseline = BaselinePredictions({"y": HeadFit(dataset.vectors[:, 1:2])}, {}, {})

    inputs = fit_binarizer(SpyBinarizer(), 0, dataset, make_user_embedding(dataset), baseline)

    vectors = torch.cat([inputs.train, inputs.val])
    inliers = x[(add_outliers(x) == x).all(axis=1)]
    assert {*map(tuple, vectors.tolist())} == {*map(tuple, inliers.tolist())}
    assert torch.equal(inputs.targets[0].values > 0, vectors[:, 1] > 0)
    assert torch.equal(inputs.logits["y"], vectors[:, 1:2])


@pytest.mark.parametrize(("task", "holdout"), [("numeric", 0), ("binary", 0.3), ("nonlinear", 0)])
def test_run_scores_are_unchanged_by_outlier_vectors(x, task, holdout):
    signal = x[:, 0] + x[:, 1] + np.random.default_rng(1).normal(0, 0.3, ROW_COUNT)
    y = {"numeric": signal, "binary": signal > 0, "nonlinear": np.abs(signal)}[task]
    options = {"method": ["float", "lsh", "distil"], "hashes": 16, "split": "order"}
    expected = binexp.run(x, labels=y, holdout=holdout, **options).set_index("method")

    actual = binexp.run(add_outliers(x), labels=y, holdout=holdout, **options).set_index("method")

    fields = ["val_bss", "test_bss", "recall_10_at_10", "recall_10_at_100", "explained_variance"]
    pd.testing.assert_frame_equal(actual[fields], expected[fields], atol=0.04)
    assert actual.test_bss["float"] == pytest.approx(actual.test_bss["dense"], abs=0.02)
    assert actual.recall_10_at_10["float"] == 1


def test_run_recall_is_unchanged_by_outlier_vectors(x):
    options = {"method": ["itq", "pq"], "hashes": 16, "split": "order"}
    expected = binexp.run(x, **options)

    actual = binexp.run(add_outliers(x), **options)

    np.testing.assert_allclose(actual.recall_10_at_100, expected.recall_10_at_100, atol=0.02)


def test_binary_coder_is_unchanged_by_outlier_vectors(x):
    expected = binexp.BinaryCoder("lsh", 64).fit(x).transform(x)

    actual = binexp.BinaryCoder("lsh", 64).fit(add_outliers(x)).transform(x)

    assert (actual == expected).mean() > 0.99
