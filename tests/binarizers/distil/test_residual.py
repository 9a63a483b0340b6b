"""The greedy fit and the encoding kernel of the residual quantizer."""

import pytest
import torch

from binexp.binarizers.distil.residual import ResidualQuantizer, fit_greedy_levels, merge_levels
from binexp.nn.layers import make_generator
from tests.binarizers.helpers import encode_to_bits


def test_merged_levels_encode_like_sequential_levels(inputs):
    x = inputs.train
    dimension = x.shape[1]
    levels = list(fit_greedy_levels(x, fitted_bit_count=0, max_bit_count=40))
    residuals = x
    bits_by_level = []
    for level in levels:
        bits = level.compute_bits(residuals)
        residuals = level.subtract_reconstruction(residuals, bits)
        bits_by_level.append(bits)
    expected = torch.cat(bits_by_level, dim=1)

    merged, feedback = merge_levels(levels, bit_count=40, dimension=dimension)
    quantizer = ResidualQuantizer(
        mean=torch.zeros(dimension),
        student=None,
        normals=merged.normals,
        feedback=feedback,
        thresholds=merged.thresholds,
        bit_means=merged.bit_means,
        decoder=merged.decoder,
    )

    assert (encode_to_bits(quantizer, x) == expected).float().mean() > 0.999


def test_greedy_levels_approach_lloyd_max_error_on_normal_data():
    residuals = torch.randn(20_000, 8, generator=make_generator("test", 0))
    errors = []
    for level in fit_greedy_levels(residuals, fitted_bit_count=0, max_bit_count=16):
        residuals = level.subtract_reconstruction(residuals, level.compute_bits(residuals))
        errors.append(float(residuals.var(dim=0).mean()))

    assert errors == sorted(errors, reverse=True)
    # 0.1175 is the mean squared error of the optimal 2-bit quantizer of a standard normal.
    assert errors[-1] == pytest.approx(0.1175, abs=0.02)
