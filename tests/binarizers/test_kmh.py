"""`kmh` and `kmh-naive`."""

from itertools import permutations

import numpy as np
import pytest
import torch

from binexp.binarizers.kmh import compute_sqrt_hamming_distances
from binexp.binarizers.pq import project_to_subspaces, run_kmeans
from binexp.nn.layers import make_generator
from tests.binarizers.helpers import compute_quantization_error


def compute_affinity_error(centroids, cluster_fractions):
    """Return the affinity error of one subspace, at its optimal scale."""
    distances = torch.cdist(centroids, centroids)
    sqrt_hamming = compute_sqrt_hamming_distances(len(centroids).bit_length() - 1)
    weights = cluster_fractions.outer(cluster_fractions)
    scale = (weights * distances * sqrt_hamming).sum() / (weights * sqrt_hamming.square()).sum()
    return float((weights * (distances - scale * sqrt_hamming).square()).sum())


def compute_cluster_fractions(model, x):
    """Return the fraction of the rows of `x` in each cluster of the first subspace."""
    centroid_ids = torch.from_numpy(model.encode(x).get_centroid_ids()[:, 0].astype(int))
    return centroid_ids.bincount(minlength=model.centroids.shape[1]) / len(x)


def compute_model_affinity_error(model, x):
    return compute_affinity_error(model.centroids[0], compute_cluster_fractions(model, x))


def test_kmh_initialization_equals_pca_hashing(fit_method, inputs):
    expected = fit_method("pca", 4).encode(inputs.train).packed

    actual = fit_method("kmh", 4, start="pca", rounds=0).encode(inputs.train).packed

    assert np.array_equal(actual, expected)


def test_kmh_equals_kmeans_at_zero_affinity(fit_method, inputs):
    initial_model = fit_method("kmh", 4, start="pca", rounds=0)
    subvectors = project_to_subspaces(inputs.train, initial_model.mean, initial_model.basis)
    expected = run_kmeans(subvectors, initial_model.centroids, 5, make_generator("test", 0))

    actual = fit_method("kmh", 4, start="pca", rounds=5, affinity=0).centroids

    torch.testing.assert_close(actual, expected)


def test_kmh_affinity_trades_quantization_error_for_affinity_error(fit_method, inputs):
    models = [fit_method("kmh", 4, affinity=weight) for weight in (0, 10, 1e4)]

    quantization_errors = [compute_quantization_error(model, inputs.train) for model in models]
    affinity_errors = [compute_model_affinity_error(model, inputs.train) for model in models]

    assert quantization_errors[0] < quantization_errors[1] < quantization_errors[2]
    assert affinity_errors[0] > affinity_errors[1] > affinity_errors[2]
    assert affinity_errors[2] == pytest.approx(0, abs=1e-4)


def test_naive_kmh_selects_optimal_permutation_of_vq(fit_method, inputs):
    x = inputs.train
    vq_model = fit_method("vq", 2)
    cluster_fractions = compute_cluster_fractions(vq_model, x)
    min_affinity_error = min(
        compute_affinity_error(vq_model.centroids[0, order], cluster_fractions[order])
        for order in map(list, permutations(range(4)))
    )

    model = fit_method("kmh-naive", 2)

    assert compute_model_affinity_error(model, x) == pytest.approx(min_affinity_error)
    vq_error = compute_quantization_error(vq_model, x)
    assert compute_quantization_error(model, x) == pytest.approx(vq_error)
