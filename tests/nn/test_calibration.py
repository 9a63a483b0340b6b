import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from binexp.nn.calibration import PlattScaling


def test_platt_scaling_matches_logistic_regression(load_dataset):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 3_000)
    frame = pd.DataFrame({"x": x, "y": 3 * x + rng.logistic(size=3_000) > 1})
    dataset = load_dataset(frame, target="y")
    (target,) = dataset.targets
    scores = x[dataset.source_indices, None]
    scaling = PlattScaling(target, has_bias=True)

    scaling.fit(torch.tensor(scores), slice(None))

    reference = LogisticRegression(C=1e6).fit(scores, target.values)
    expected = [*reference.coef_[0], *reference.intercept_]
    assert scaling.coefficients == pytest.approx(expected, abs=0.01)
