"""What the bits of `distil` encode, and how its fit is reused between bit counts."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import norm

from binexp.binarizers.base import Inputs
from binexp.binarizers.distil.method import Distil
from binexp.core.outcomes import BinaryOutcome, NumericOutcome
from binexp.nn.layers import make_generator
from tests.binarizers.helpers import compute_r2, encode_to_bits


def compute_gaussian_residual_r2(bit_count):
    """Return the R² of `bit_count` successive signs of a standard normal's residual."""
    residuals = norm.ppf(np.linspace(0, 1, 100_001)[1:-1])
    for _ in range(bit_count):
        is_positive = residuals > 0
        positive_mean = residuals[is_positive].mean()
        negative_mean = residuals[~is_positive].mean()
        residuals -= np.where(is_positive, positive_mean, negative_mean)
    return 1 - residuals.var()


@pytest.mark.parametrize("options", [{}, {"learn": "neighbours", "epochs": 1, "hidden": 8}])
def test_distil_short_code_is_prefix_of_long_code(fit_method, held_out_vectors, options):
    short_bits = encode_to_bits(fit_method("distil", 13, **options), held_out_vectors)
    long_bits = encode_to_bits(fit_method("distil", 64, **options), held_out_vectors)

    assert torch.equal(short_bits, long_bits[:, :13])


def test_distil_encodes_logits_before_embedding(fit_method, inputs):
    x = inputs.train
    logits = inputs.logits["y"][: len(x)]
    logits = logits - logits.mean(dim=1, keepdim=True)
    whitened = (x - x.mean(dim=0)) @ torch.linalg.inv(torch.linalg.cholesky(x.T.cov())).T

    bits = encode_to_bits(fit_method("distil", 128, learn="both"), x)
    logit_only_bits = encode_to_bits(fit_method("distil", 128, learn="forecast"), x)

    assert compute_r2(bits[:, :16], logits) > 0.97
    # The logits take at most 32 bits, which leaves at least 4 bits for each of the 20 coordinates,
    # for an expected R² of 0.967. The tolerance is two standard errors of an R² on 1,000 rows.
    assert compute_r2(bits, whitened) > compute_gaussian_residual_r2(bit_count=4) - 0.004
    assert compute_r2(logit_only_bits, whitened) < 0.3


@pytest.mark.usefixtures("click_frame")
def test_distil_grid_fits_once_and_retains_bss(run_cli, list_runs):
    command = "run --data log.csv --target click --probe buy --method distil --hashes"

    progress = run_cli(f"{command} 8,16,64").stderr

    assert progress.count("binarizer: distil") == 1
    # The baseline and three bit counts.
    assert [run["kept"] for run in list_runs()] == pytest.approx([1] * 4, abs=0.02)
    assert "256 bits, the value of max_hashes" in run_cli(f"{command} 512", status=2).stderr


def test_distil_resolves_rare_high_predictions_in_eight_bits():
    rng = make_generator("test", 0)
    x = torch.randn(60_000, 6, generator=rng)
    is_rare = torch.rand(len(x), generator=rng) < 0.002
    x[is_rare, 0] += 9
    logits = x[:, :1] - 9
    labels = torch.bernoulli(logits.sigmoid(), generator=rng)[:, 0]
    target = BinaryOutcome(
        name="y", role="target", values=labels, weights=torch.ones_like(labels), classes=["0", "1"]
    )
    inputs = Inputs(train=x[:50_000], val=x[50_000:], targets=[target], logits={"y": logits})

    model = Distil(hashes=8, max_hashes=8).fit(inputs, rng)

    probabilities = pd.Series(logits.sigmoid()[:, 0].numpy())
    means_by_code = probabilities.groupby(model.encode(x).packed[:, 0]).transform("mean")
    assert means_by_code.var() > 0.98 * probabilities.var()


def test_distil_first_bits_are_robust_to_numeric_outlier():
    rng = make_generator("test", 0)
    x = torch.randn(5_000, 16, generator=rng)
    outlier_index = 7
    x[outlier_index] *= 100
    y = x[:, :2].sum(dim=1)
    target = NumericOutcome(
        name="y", role="target", values=y, weights=torch.ones_like(y), classes=[], center=0, scale=1
    )
    inputs = Inputs(train=x[:4_000], val=x[4_000:], targets=[target], logits={"y": y[:, None]})

    model = Distil(hashes=8, max_hashes=8).fit(inputs, rng)

    inlier_slice = slice(outlier_index + 1, None)
    assert compute_r2(encode_to_bits(model, x[inlier_slice]), y[inlier_slice, None]) > 0.9
