"""`pca`, `itq` and `ssh`."""

from itertools import pairwise

import numpy as np
import torch
from sklearn.decomposition import PCA


def assert_bits_equal_up_to_inversion(actual, expected):
    """Assert that each column of `actual` is over 99% equal, or opposite, to that of `expected`."""
    agreement_rates = (actual == expected).mean(axis=0)
    assert (np.abs(agreement_rates - 0.5) > 0.49).all()


def test_pca_matches_scikit_learn(fit_method, inputs, held_out_vectors):
    expected = PCA(8).fit(inputs.train.numpy()).transform(held_out_vectors.numpy()) > 0

    actual = fit_method("pca", 8).encode(held_out_vectors).unpack_bits()

    assert_bits_equal_up_to_inversion(actual, expected)


def test_itq_loss_decreases_under_orthogonal_rotation(fit_method, inputs):
    models = [fit_method("itq", 8, steps=step_count) for step_count in range(12)]

    losses = [(model.compute_scores(inputs.train).abs() - 1).square().mean() for model in models]

    assert all(current <= previous + 1e-6 for previous, current in pairwise(losses))
    assert losses[-1] < losses[0]
    normals = models[-1].normals
    torch.testing.assert_close(normals.T @ normals, torch.eye(8))


def test_ssh_equals_pca_at_zero_weight(fit_method, held_out_vectors):
    expected = fit_method("pca", 3).encode(held_out_vectors).unpack_bits()

    actual = fit_method("ssh", 3, weight=0).encode(held_out_vectors).unpack_bits()

    assert_bits_equal_up_to_inversion(actual, expected)


def test_ssh_pairs_increase_class_separation(fit_method, labeled_vectors, held_out_vectors):
    labels = labeled_vectors[1][-len(held_out_vectors) :].numpy()
    is_similar = labels[:, None] == labels

    def compute_separation(weight):
        bits = fit_method("ssh", 3, weight=weight).encode(held_out_vectors).unpack_bits()
        distances = (bits[:, None] != bits).sum(axis=2)
        return distances[~is_similar].mean() - distances[is_similar].mean()

    assert compute_separation(weight=0.2) > 1.2 * compute_separation(weight=0)
