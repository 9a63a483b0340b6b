"""`sign` and `threshold`."""

import numpy as np
import torch


def test_sign_sets_bits_of_positive_coordinates(fit_method, held_out_vectors):
    bits = fit_method("sign", 20).encode(held_out_vectors).unpack_bits()

    assert np.array_equal(bits, held_out_vectors > 0)


def test_sigmoid_threshold_sets_bits_above_level(fit_method, held_out_vectors):
    model = fit_method("threshold", 20, at="sigmoid", level=0.7)

    bits = model.encode(held_out_vectors).unpack_bits()

    assert np.array_equal(bits, held_out_vectors.sigmoid() > 0.7)


def test_median_threshold_sets_each_bit_in_half_of_rows(fit_method, inputs):
    bits = fit_method("threshold", 20).encode(inputs.train).unpack_bits()

    assert (bits.mean(axis=0) == 0.5).all()


def test_median_threshold_differs_from_tied_values(fit_method, inputs):
    x = (inputs.train - 1.2).relu()

    thresholds = fit_method("threshold", 20, train=x).thresholds

    assert not (x == thresholds).any()


def test_mean_threshold_equals_training_mean(fit_method, inputs):
    thresholds = fit_method("threshold", 20, at="mean").thresholds

    torch.testing.assert_close(thresholds, inputs.train.mean(dim=0))
