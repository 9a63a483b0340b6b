"""k-means, `vq`, `pq` and `opq`."""

from itertools import pairwise

import faiss
import numpy as np
import pytest
import torch
from sklearn.cluster import KMeans

from binexp.binarizers.pq import make_balanced_basis, run_kmeans
from binexp.codes.kmeans import SubspaceVectors
from binexp.core.linalg import PCAModel
from binexp.nn.layers import make_generator
from tests.binarizers.helpers import compute_quantization_error, decode_codes


@pytest.mark.kernel
def test_k_means_equals_scikit_learn(inputs):
    x = inputs.train
    initial_centroids = x[:7]
    reference = KMeans(7, init=initial_centroids.numpy(), n_init=1, max_iter=10, tol=0)
    expected = reference.fit(x.numpy()).cluster_centers_

    (actual,) = run_kmeans(
        SubspaceVectors(x[:, None]),
        initial_centroids[None].clone(),
        step_count=10,
        rng=make_generator("test", 0),
    )

    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_vq_code_is_index_of_nearest_centroid(fit_method, held_out_vectors):
    model = fit_method("vq", 5)
    expected = torch.cdist(held_out_vectors - model.mean, model.centroids[0]).argmin(dim=1)

    actual = model.encode(held_out_vectors).get_centroid_ids()[:, 0]

    assert np.array_equal(actual, expected)


@pytest.mark.parametrize("cell_bits", [1, 3, 4])
def test_pq_float_query_distance_equals_distance_to_reconstruction(
    fit_method, held_out_vectors, cell_bits
):
    # 3 subspaces do not divide 20 dimensions, so the basis is padded.
    model = fit_method("pq", 3 * cell_bits, cell_bits=cell_bits)
    codes = model.encode(held_out_vectors)
    expected = torch.cdist(held_out_vectors, decode_codes(model, codes)).square()

    actual = model.make_distance_function(codes)(model.prepare_float_queries(held_out_vectors)).T

    # They differ by a constant for each query.
    assert (actual - expected).std(dim=1).max() < 1e-4


def test_pq_error_matches_faiss(fit_method, inputs):
    x = inputs.train.numpy()
    reference = faiss.ProductQuantizer(20, 4, 4)
    reference.train(x)
    expected = np.square(reference.decode(reference.compute_codes(x)) - x).sum(axis=1).mean()

    actual = compute_quantization_error(fit_method("pq", 16, cell_bits=4), inputs.train)

    assert actual == pytest.approx(expected, rel=0.03)


def test_pq_codes_match_faiss_with_same_centroids(fit_method, held_out_vectors):
    model = fit_method("pq", 16, cell_bits=4)
    reference = faiss.ProductQuantizer(20, 4, 4)
    faiss.copy_array_to_vector(model.centroids.flatten().numpy(), reference.centroids)
    expected = reference.compute_codes((held_out_vectors - model.mean).numpy())

    assert np.array_equal(model.encode(held_out_vectors).packed, expected)


def test_opq_error_decreases_below_pq_error(fit_method, inputs):
    pq_error = compute_quantization_error(fit_method("pq", 16, cell_bits=4), inputs.train)

    models = [fit_method("opq", 16, cell_bits=4, rounds=round_count) for round_count in range(6)]

    errors = [compute_quantization_error(model, inputs.train) for model in models]
    assert all(current <= previous + 1e-6 for previous, current in pairwise(errors))
    assert errors[-1] < errors[0]
    assert errors[-1] < 0.8 * pq_error


def test_balanced_basis_distributes_leading_components():
    variances = torch.tensor([8.0, 4, 2, 1]) / 1_000  # All their logarithms are negative.
    pca = PCAModel(torch.zeros(4), variances, torch.eye(4))

    basis = make_balanced_basis(pca, subspace_count=2)

    assert basis.argmax(dim=0).tolist() == [[0, 3], [1, 2]]
