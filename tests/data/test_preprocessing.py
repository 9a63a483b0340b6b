"""Numeric scalers are robust to outlier values."""

import numpy as np
import pyarrow as pa
import pytest
import torch

from binexp.data.dataset import make_column
from binexp.data.preprocessing import Preprocessor, fit_quantile_scaler, fit_standard_scaler

parametrize_scalers = pytest.mark.parametrize(
    "fit_scaler",
    [fit_standard_scaler, lambda values: fit_quantile_scaler(values, 16)],
    ids=["standard", "quantile"],
)


@pytest.fixture
def inliers():
    return np.random.default_rng(0).normal(size=(3_000, 16)).astype("f4")[:, 0].astype(float)


@parametrize_scalers
@pytest.mark.parametrize("outliers", [[9_999], [-1e300, 1e6, 500]])
def test_scaler_is_unchanged_by_outlier_values(inliers, fit_scaler, outliers):
    reference_scaler = fit_scaler(inliers)

    scaler = fit_scaler(np.append(inliers, outliers))

    np.testing.assert_allclose(scaler(inliers), reference_scaler(inliers), atol=0.05)


@parametrize_scalers
def test_scaler_separates_recurring_sentinel_from_inliers(inliers, fit_scaler):
    reference_scaler = fit_scaler(inliers)

    scaler = fit_scaler(np.append(inliers, [-9_999] * 15 + [-1e12]))

    scaled_sentinel = scaler(scaler.impute_outliers(np.array([-9_999.0])))[0]
    assert -20 < scaled_sentinel < scaler(inliers).min() - 0.9
    assert scaler(inliers).std() == pytest.approx(reference_scaler(inliers).std(), rel=0.1)


@pytest.mark.parametrize(("arrow_type", "expected"), [(pa.int64(), 500), (pa.timestamp("s"), 999)])
def test_preprocessor_imputes_outlier_number_but_clips_late_timestamp(arrow_type, expected):
    def make_columns(values):
        return [make_column("x", pa.array(values, arrow_type), slice(None))]

    (train_column,) = make_columns(range(1_000))
    preprocessor = Preprocessor({}, {"x": fit_standard_scaler(train_column.numbers)})

    actual = preprocessor.transform(make_columns([5_000, 999_999])).scaled_values

    assert torch.equal(actual, preprocessor.transform(make_columns([999, expected])).scaled_values)
