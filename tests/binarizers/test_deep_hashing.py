"""The losses of `dh`, `bdnn`, `dsh` and `spread`."""

import pytest
import torch
from torch.nn.functional import normalize

from binexp.binarizers.deep_hashing import (
    compute_class_separation,
    compute_contrastive_loss,
    compute_koleo_loss,
    update_auxiliary_bits,
)
from binexp.binarizers.trainable import compute_signs
from binexp.nn.layers import make_generator
from tests.binarizers.helpers import BATCH_SIZE, compute_batch_loss, make_layer, sample_normal


def test_sdh_loss_is_dh_loss_minus_class_separation(inputs):
    dh_layer = make_layer("dh", inputs)
    h = dh_layer(dh_layer.standardize(inputs.train[:BATCH_SIZE])).tanh()
    labels = inputs.targets[0].values[:BATCH_SIZE]
    is_similar = labels[:, None] == labels
    squared_distances = (h[:, None] - h).square().mean(dim=2)
    expected = squared_distances[~is_similar].mean() - squared_distances[is_similar].mean()

    separation = compute_class_separation(h, is_similar.float(), torch.ones(is_similar.shape))
    sdh_loss = compute_batch_loss(make_layer("dh", inputs, supervised=True))

    torch.testing.assert_close(separation, expected)
    torch.testing.assert_close(sdh_loss, compute_batch_loss(dh_layer) - expected / 2)


def test_bdnn_auxiliary_bits_converge_to_local_minimum():
    decoder = sample_normal(6, 9)
    linear_term = sample_normal(30, 6)
    bits = compute_signs(sample_normal(6, 30).T)

    def compute_objective(bits):
        return (bits @ decoder).square().sum(dim=1) / 2 - (bits * linear_term).sum(dim=1)

    for _ in range(20):
        previous_objective = compute_objective(bits)
        bits = update_auxiliary_bits(bits, linear_term, decoder)
        assert (compute_objective(bits) <= previous_objective + 1e-4).all()
    for single_bit_flip in 1 - 2 * torch.eye(6):
        assert (compute_objective(bits) <= compute_objective(bits * single_bit_flip) + 1e-4).all()


def test_dsh_loss_is_zero_at_margin():
    def compute_dissimilar_pair_loss(second_code):
        h = torch.tensor([[1.0, 1, 1, 1], second_code])
        return compute_contrastive_loss(h, torch.eye(2), torch.ones(2, 2), quantization_weight=0.01)

    assert compute_dissimilar_pair_loss([1, 1, -1, -1]) == 0
    # The margin is 8, the squared distance is 4, and half of the ordered pairs are dissimilar.
    assert compute_dissimilar_pair_loss([1, 1, 1, -1]) == pytest.approx((8 - 4) / 2 / 2)


def test_dsh_loss_and_gradient_match_pairwise_definition():
    rng = make_generator("test", 0)
    h = torch.randn(40, 6, generator=rng, requires_grad=True)
    row_weights = torch.rand(40, generator=rng)
    pair_weights = row_weights.outer(row_weights)
    labels = torch.arange(40) % 3
    is_similar = labels[:, None] == labels
    margin = 2 * h.shape[1]
    squared_distances = (h[:, None] - h).square().sum(dim=2)
    pair_losses = squared_distances.where(is_similar, (margin - squared_distances).relu())
    expected = (pair_weights * pair_losses).mean() / 2

    actual = compute_contrastive_loss(h, is_similar.float(), pair_weights, quantization_weight=0)

    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, h), torch.autograd.grad(expected, h))


def test_koleo_loss_is_negative_log_distance_to_nearest_neighbor():
    points = normalize(sample_normal(40, 5))
    min_distances = torch.cdist(points, points).fill_diagonal_(torch.inf).amin(dim=1)
    expected = float(-min_distances.log().mean())

    assert float(compute_koleo_loss(points)) == pytest.approx(expected, rel=1e-4)


def test_koleo_loss_increases_with_clustering_and_stays_finite():
    points = sample_normal(40, 5)

    uniform_loss = compute_koleo_loss(normalize(points))
    clustered_loss = compute_koleo_loss(normalize(points + 5))
    collapsed_loss = compute_koleo_loss(normalize(points[:1]).expand(40, 5))

    assert uniform_loss < clustered_loss < collapsed_loss < torch.inf
