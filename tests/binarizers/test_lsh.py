"""`lsh`, `offset` and `probit`."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

from binexp.nn.layers import make_generator
from tests.binarizers.helpers import compute_r2, encode_to_bits


def count_distinct_codes(model, x):
    return len(np.unique(model.encode(x).packed, axis=0))


@pytest.mark.parametrize("angle", [0.1, 1.0, math.pi / 2, 2.5])
def test_lsh_collision_rate_matches_angle_about_mean(fit_method, angle):
    mean = torch.full((12,), 5.0)
    offsets = torch.zeros(2, 12)
    offsets[0, 0] = 1
    offsets[1, :2] = 3 * torch.tensor([math.cos(angle), math.sin(angle)])

    model = fit_method("lsh", 16_384, train=torch.stack([mean + 1, mean - 1]))

    first_bits, second_bits = model.encode(mean + offsets).unpack_bits()
    assert (first_bits == second_bits).mean() == pytest.approx(1 - angle / math.pi, abs=0.012)


def test_lsh_orthogonal_normals_form_orthonormal_groups(fit_method):
    normals = fit_method("lsh", 50, orthogonal=True).normals

    for group in normals.split(20, dim=1):
        torch.testing.assert_close(group.T @ group, torch.eye(group.shape[1]))


@pytest.mark.parametrize("method_name", ["lsh", "offset"])
def test_short_code_is_prefix_of_long_code(fit_method, held_out_vectors, method_name):
    short_bits = encode_to_bits(fit_method(method_name, 13), held_out_vectors)
    long_bits = encode_to_bits(fit_method(method_name, 200), held_out_vectors)

    assert torch.equal(short_bits, long_bits[:, :13])


def test_offset_thresholds_lie_between_all_collinear_points(fit_method):
    positions = torch.arange(50.0).repeat(10)
    x = positions[:, None] * torch.randn(20, generator=make_generator("test", 0))

    planes = fit_method("offset", 512, train=x)

    assert count_distinct_codes(planes, x) == 50
    assert count_distinct_codes(fit_method("lsh", 512, train=x), x) == 2
    threshold_positions = planes.thresholds / (x[1] @ planes.normals)
    assert (threshold_positions % 1).median() == pytest.approx(0.5, abs=0.01)
    assert (threshold_positions - threshold_positions.round()).abs().min() > 0.4


def test_offset_whitening_encodes_low_variance_coordinates(fit_method, inputs):
    x = inputs.train * 0.8 ** torch.arange(20)
    low_variance_columns = x[:, 12:]

    default_bits = encode_to_bits(fit_method("offset", 128, train=x), x)
    whitened_bits = encode_to_bits(fit_method("offset", 128, train=x, whiten=True), x)

    default_r2 = compute_r2(default_bits, low_variance_columns)
    assert compute_r2(whitened_bits, low_variance_columns) > default_r2 + 0.1


def test_probit_transform_gives_standard_normal_columns(fit_method, inputs):
    x = inputs.train.exp()

    model = fit_method("probit", 64, train=x)

    for column in model.quantile_transform(x).T:
        assert stats.kstest(column, "norm").statistic < 0.01


def test_probit_is_invariant_to_monotone_transform(fit_method, inputs, held_out_vectors):
    expected = fit_method("probit", 64).encode(held_out_vectors).unpack_bits()

    model = fit_method("probit", 64, train=inputs.train.exp())

    actual = model.encode(held_out_vectors.exp()).unpack_bits()
    assert (actual == expected).mean() > 0.99


def test_probit_interpolates_between_mean_ranks_of_ties(fit_method, inputs, held_out_vectors):
    model = fit_method("probit", 8, train=(inputs.train - 1).relu())
    x = 3 * (held_out_vectors - 1)

    transformed = model.quantile_transform(x)

    for quantiles, column, actual in zip(model.quantiles, x.T, transformed.T, strict=True):
        normal_scores = stats.norm.ppf((stats.rankdata(quantiles) - 0.5) / len(quantiles))
        np.testing.assert_allclose(actual, np.interp(column, quantiles, normal_scores), atol=1e-6)
