"""The tiled Euclidean scan, compared with scikit-learn and torch."""

import numpy as np
import pytest
import torch
from sklearn.neighbors import NearestNeighbors

from binexp.neighbors.euclidean import find_nearest_rows, make_euclidean_scan

pytestmark = pytest.mark.kernel


def test_find_nearest_rows_matches_sklearn_far_from_the_origin(labeled_vectors):
    vectors = labeled_vectors[0] + 100_000
    queries = vectors[:50]
    database = vectors[50:]

    actual = find_nearest_rows(queries, database, 10).numpy()

    reference = NearestNeighbors(n_neighbors=10).fit(database.double())
    _, expected = reference.kneighbors(queries.double())
    assert (actual == expected).mean() > 0.99


@pytest.mark.parametrize(
    ("row_count", "dimension", "query_count"), [(1, 1, 1), (197, 5, 33), (4_103, 70, 17)]
)
def test_euclidean_scan_returns_squared_distances_up_to_a_query_offset(
    row_count, dimension, query_count
):
    rng = np.random.default_rng(row_count)
    database = torch.from_numpy(rng.random((row_count, dimension), np.float32))
    queries = torch.from_numpy(rng.random((query_count, dimension), np.float32))

    scan = make_euclidean_scan(database)
    actual = np.vstack([tile for tile, _ in scan.iterate_distances(queries)])

    expected = torch.cdist(database.double(), queries.double()).square().numpy()
    np.testing.assert_allclose(actual - actual[0], expected - expected[0], atol=1e-4)
