"""True neighbors and tie-aware recall, against float64 distances and simulated tie orders."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

import binexp
from binexp.metrics.retrieval import score_hamming_search, score_search
from binexp.neighbors.topk import TiledScan
from binexp.stages.retrieval import search_exactly

QUERY_COUNT = 40
ROW_COUNT = 5_000


def make_vectors(kind):
    """Return `(queries, database)` with the ties or rounding problems that `kind` names."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(QUERY_COUNT + ROW_COUNT, 8))
    is_selected = rng.random((len(x), 1)) < 0.3
    variants = {
        "zeros": x * ~is_selected,  # more copies than a top-k heap holds, with both 0.0 and -0.0
        "copies": x[rng.integers(700, size=len(x))],
        "integers": x.round(),
        "distant clusters": x + 30_000 * is_selected,
        "outlier": np.where(np.arange(len(x))[:, None] == QUERY_COUNT, 1e12, x),
    }
    return torch.from_numpy(variants[kind].astype("f4")).split([QUERY_COUNT, ROW_COUNT])


def make_precomputed_scan(distances):
    """Return a scan whose queries are indices into `distances`, (query_count, row_count)."""
    distances_by_row = torch.from_numpy(distances).T
    return TiledScan(
        prepare_queries=lambda query_indices: distances_by_row[:, query_indices],
        make_distance_function=lambda row_slice: lambda columns: columns[row_slice],
        row_count=len(distances_by_row),
    )


def simulate_recall(true_distances, code_distances, depth):
    """Return the mean recall of 10 at `depth` over random orders of equal `code_distances`.

    A tied row can replace only a neighbor at the tenth true distance.
    """
    rng = np.random.default_rng(0)
    tenth_distances = np.sort(true_distances)[:, 9:10]
    slot_counts = 10 - (true_distances < tenth_distances).sum(axis=1)
    hit_counts = []
    for _ in range(40):
        jittered_distances = code_distances + rng.random(code_distances.shape)
        row_indices = jittered_distances.argpartition(depth)[:, :depth]
        retrieved_distances = np.take_along_axis(true_distances, row_indices, axis=1)
        tied_counts = np.minimum((retrieved_distances == tenth_distances).sum(axis=1), slot_counts)
        hit_counts.append((retrieved_distances < tenth_distances).sum(axis=1) + tied_counts)
    return np.mean(hit_counts) / 10


@pytest.mark.parametrize("kind", ["zeros", "copies", "integers", "distant clusters", "outlier"])
def test_exact_search_finds_float64_neighbors(kind):
    queries, database = make_vectors(kind)
    distances = cdist(queries, database, "sqeuclidean")

    neighbors, ties, _ = search_exactly(database, queries, None, None)

    expected = np.sort(distances)[:, :10]
    np.testing.assert_allclose(np.sort(np.take_along_axis(distances, neighbors, 1)), expected)
    extra_counts = np.bincount(ties.query_indices, ties.copy_counts, QUERY_COUNT) - ties.slot_counts
    assert np.array_equal(10 + extra_counts, (distances <= expected[:, -1:]).sum(axis=1))


@pytest.mark.parametrize("bit_count", [0, 2, 8])
@pytest.mark.parametrize("kind", ["zeros", "copies", "integers"])
def test_recall_with_ties_equals_simulation(kind, bit_count):
    queries, database = make_vectors(kind)
    neighbors, ties, _ = search_exactly(database, queries, None, None)
    bits = [(x.numpy() > 0) & (np.arange(8) < bit_count) for x in (queries, database)]
    distances = cdist(*bits, "cityblock").astype("f4")
    scan = make_precomputed_scan(distances)

    scores = score_hamming_search(*(np.packbits(x, axis=1) for x in bits), neighbors, ties)

    assert scores == score_search(scan, torch.arange(QUERY_COUNT), neighbors, None, ties)
    for depth in (10, 100, 1_000):
        expected = simulate_recall(cdist(queries, database, "sqeuclidean"), distances, depth)
        assert scores[f"recall_10_at_{depth}"] == pytest.approx(expected, abs=0.012)


def test_exact_search_keeps_ties_that_float32_rounding_breaks():
    queries, database = make_vectors("integers")

    _, expected, _ = search_exactly(database, queries, None, None)
    _, actual, _ = search_exactly(database * 0.1, queries * 0.1, None, None)

    assert np.array_equal(actual.slot_counts, expected.slot_counts)
    assert np.array_equal(actual.query_indices, expected.query_indices)


@pytest.mark.parametrize(
    ("kind", "metric"), [("integers", "euclidean"), ("zeros", "euclidean"), ("copies", "cosine")]
)
def test_ground_truth_recall_is_independent_of_tie_order(kind, metric):
    queries, database = make_vectors(kind)
    distances = cdist(queries, database, metric)
    codes = [np.packbits(x.numpy() > 0, axis=1) for x in (queries, database)]
    recalls = []

    for order in (np.arange(ROW_COUNT), np.arange(ROW_COUNT)[::-1]):
        ground_truth = order[distances[:, order].argsort(kind="stable")[:, :10]]
        neighbors, ties, scores = search_exactly(database, queries, ground_truth, None)
        recalls.append(score_hamming_search(*codes, neighbors, ties)["recall_10_at_10"])
        assert (scores["recall_10_at_10"] == 1) == (metric == "euclidean")

    expected = simulate_recall(distances, cdist(queries > 0, database > 0, "cityblock"), 10)
    assert recalls == pytest.approx([expected] * 2, abs=0.012)


def test_best_confirms_code_despite_zero_vectors():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3_000, 16)).astype("f4")
    x[rng.random(len(x)) < 0.1] = 0

    runs = binexp.run(x, method=["float", "pq"], hashes=64).set_index("method")

    assert runs.recall_10_at_10[["dense", "float"]].tolist() == [1, 1]
    assert binexp.best().iloc[0][["answer", "run"]].tolist() == ["confirmed", runs.id["pq"]]
