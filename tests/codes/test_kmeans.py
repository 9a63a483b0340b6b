"""The k-means kernels equal their dense equivalents."""

import pytest
import torch
from torch.nn.functional import one_hot

from binexp.codes.kmeans import SubspaceVectors
from binexp.nn.layers import make_generator


@pytest.mark.kernel
@pytest.mark.parametrize(("row_count", "centroid_count"), [(1, 1), (16, 4), (101, 7)])
def test_subspace_vectors_equal_dense_assignment_and_sums(row_count, centroid_count):
    # Distances between small integers are exact, and some of them tie.
    rng = make_generator("test", 0)
    x = torch.randint(-2, 3, (row_count, 3, 5), generator=rng).float()
    centroids = torch.randint(-2, 3, (3, centroid_count, 5), generator=rng).float()
    vectors = SubspaceVectors(x)

    centroid_ids = vectors.assign_centroids(centroids)
    sums, counts = vectors.sum_by_centroid(centroid_ids, centroid_count)

    expected_ids = (x[:, :, None] - centroids).square().sum(dim=3).argmin(dim=2)
    assignments = one_hot(expected_ids, centroid_count).float()
    assert torch.equal(centroid_ids, expected_ids)
    assert torch.equal(sums, torch.einsum("rsc,rsd->scd", assignments, x))
    assert torch.equal(counts[:, :, 0], assignments.sum(dim=0))
