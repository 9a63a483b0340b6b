"""The top-k Hamming search, compared with faiss."""

import faiss
import numpy as np
import pytest

from binexp.neighbors.hamming import find_nearest_codes

pytestmark = pytest.mark.kernel


def search_with_faiss(queries, database, k):
    """Return the `k` smallest Hamming distances of each query."""
    index = faiss.IndexBinaryFlat(8 * database.shape[1])
    index.add(database)
    distances, _ = index.search(queries, k)
    return distances


def make_codes_of_all_densities(row_count, byte_count, rng):
    """Return packed codes whose fractions of set bits range from 0 to 1."""
    uniform_values = rng.random((row_count, 8 * byte_count))
    densities = rng.permutation(np.linspace(0, 1, row_count))
    return np.packbits(uniform_values < densities[:, None], axis=1)


@pytest.mark.parametrize("byte_count", [1, 8, 9, 33])
@pytest.mark.parametrize("row_count", [5, 20_001])
def test_find_nearest_codes_matches_faiss_and_counts_ties(byte_count, row_count):
    rng = np.random.default_rng(byte_count)
    queries = rng.integers(256, size=(7, byte_count), dtype=np.uint8)
    database = rng.integers(256, size=(row_count, byte_count), dtype=np.uint8)

    result = find_nearest_codes(queries, database, 10)

    result_count = min(10, row_count)
    distances = np.unpackbits(queries[:, None] ^ database, axis=2).sum(axis=2, dtype=int)
    assert np.array_equal(result.distances, search_with_faiss(queries, database, result_count))
    assert np.array_equal(result.distances, np.take_along_axis(distances, result.indices, axis=1))
    within_radius_counts = (distances <= result.distances[:, -1:]).sum(axis=1)
    assert np.array_equal(result.tie_counts, within_radius_counts - result_count)


@pytest.mark.parametrize(
    ("byte_count", "query_count", "k"), [(8, 1, 3), (16, 40, 700), (520, 300, 5)]
)
def test_find_nearest_codes_matches_faiss_at_all_bit_densities(byte_count, query_count, k):
    rng = np.random.default_rng(byte_count)
    queries = make_codes_of_all_densities(query_count, byte_count, rng)
    database = make_codes_of_all_densities(1_100, byte_count, rng)

    result = find_nearest_codes(queries, database, k)

    sorted_distances = search_with_faiss(queries, database, len(database))
    expected_tie_counts = (sorted_distances[:, k:] == sorted_distances[:, k - 1 : k]).sum(axis=1)
    assert np.array_equal(result.distances, sorted_distances[:, :k])
    assert np.array_equal(result.tie_counts, expected_tie_counts)
