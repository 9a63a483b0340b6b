"""Recall and mean average precision, compared with brute-force references."""

import json
from itertools import permutations

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score

from binexp.metrics.retrieval import NO_LABEL, Rankings, score_hamming_search, score_search
from binexp.neighbors.euclidean import find_nearest_rows
from binexp.neighbors.topk import TiledScan


@pytest.mark.kernel
def test_recall_equals_its_mean_over_random_tie_breaks():
    rng = np.random.default_rng(0)
    queries = rng.integers(256, size=(20, 1), dtype=np.uint8)
    database = rng.integers(256, size=(3_000, 1), dtype=np.uint8)
    distances = np.bitwise_count(queries ^ database.T).astype(int)
    true_neighbors = np.argsort(distances + rng.normal(0, 1, distances.shape))[:, :10]

    metrics = score_hamming_search(queries, database, true_neighbors)

    neighbor_ranks = []
    for _ in range(60):
        ranks = (distances + rng.random(distances.shape)).argsort().argsort()
        neighbor_ranks.append(np.take_along_axis(ranks, true_neighbors, axis=1))
    for depth in (10, 100, 1_000):
        expected = (np.stack(neighbor_ranks) < depth).mean()
        assert metrics[f"recall_10_at_{depth}"] == pytest.approx(expected, abs=0.01)
    constant_metrics = score_hamming_search(
        np.zeros_like(queries), np.zeros_like(database), true_neighbors
    )
    assert constant_metrics["recall_10_at_100"] == pytest.approx(100 / 3_000)


@pytest.mark.kernel
@pytest.mark.parametrize("distinct_distance_count", [3, 10_000])
def test_score_search_matches_a_full_sort(distinct_distance_count):
    rng = np.random.default_rng(0)
    distances = torch.from_numpy(rng.integers(distinct_distance_count, size=(300, 9_000))).float()
    noise = torch.from_numpy(rng.normal(0, 0.02 * distinct_distance_count, distances.shape))
    true_neighbors = (distances + noise).argsort()[:, :10]
    # A query is its row index in `distances`.
    tiles = TiledScan(
        lambda queries: distances[queries].T,
        lambda row_slice: lambda query_distances: query_distances[row_slice],
        9_000,
    )

    metrics = score_search(tiles, torch.arange(300), true_neighbors.numpy(), None)

    neighbor_distances = distances.gather(1, true_neighbors)[:, :, None]
    closer_counts = (distances[:, None] < neighbor_distances).sum(dim=2)
    equal_counts = (distances[:, None] == neighbor_distances).sum(dim=2)
    for depth in (10, 100, 1_000):
        expected = ((depth - closer_counts) / equal_counts).clamp(0, 1).mean().item()
        assert metrics[f"recall_10_at_{depth}"] == pytest.approx(expected, abs=1e-6)


# The shifts make distances negative, and -1 makes a tie of -0.0 and 0.0.
@pytest.mark.parametrize("shift", [0, -1, -9])
def test_average_precision_equals_its_mean_over_all_tie_orders(shift):
    distances = np.array([0, 1, 1, 1, 2, 2.0])
    is_relevant = np.array([0, 1, 1, 0, 1, 0], bool)
    # Only the first query has relevant rows, and the appended nearest row is unlabeled.
    rankings = Rankings(np.array([1, 2, NO_LABEL]), np.append(is_relevant, NO_LABEL))
    shifted_distances = np.append(distances + shift, -99).astype(np.float32)
    if shifted_distances[2] == 0:
        shifted_distances[2] = -0.0

    rankings.add_distances(shifted_distances[:, None].repeat(3, axis=1), 0)

    precisions = [
        average_precision_score(is_relevant, -distances - np.array(tie_breaks) / 10)
        for tie_breaks in permutations(range(6))
    ]
    assert rankings.compute_average_precisions() == pytest.approx([np.mean(precisions)])


def test_recorded_map_matches_sklearn(run_cli, list_runs, labeled_vectors, load_dataset):
    x, y = (tensor.numpy() for tensor in labeled_vectors)
    np.savez("x.npz", x=x, y=y)

    run_cli("run --data x.npz --method sign")

    dataset = load_dataset("x.npz")
    test_start = dataset.get_slice("test").start
    database_indices, query_indices = np.split(dataset.source_indices, [test_start])
    database = x[database_indices]
    rng = np.random.default_rng(0)

    def compute_distances(method, query):
        if method == "dense":
            return np.square(database - query).sum(axis=1)
        tie_breaks = rng.random(len(database))
        return ((database > 0) != (query > 0)).sum(axis=1) + tie_breaks

    runs = list_runs()
    assert {run["method"] for run in runs} == {"dense", "sign"}
    for run in runs:
        precisions = [
            average_precision_score(
                y[database_indices] == y[index], -compute_distances(run["method"], x[index])
            )
            for index in query_indices
        ]
        assert run["map"] == pytest.approx(np.mean(precisions), abs=2e-3)
    assert "mAP" in run_cli("table --metric map").stdout


def test_unlabeled_search_uses_supplied_queries_and_ground_truth(
    run_cli, list_runs, labeled_vectors
):
    queries, database = labeled_vectors[0].split([100, 1_400])
    true_neighbors = find_nearest_rows(queries, database, 12).numpy().astype("<i4")
    np.save("base.npy", database)
    np.save("queries.npy", queries)
    np.c_[np.full(100, 12, "<i4"), true_neighbors].tofile("correct.ivecs")
    np.save("wrong.npy", true_neighbors[::-1])
    command = "run --data base.npy --queries queries.npy --method itq"

    for flags in ("", "--ground-truth correct.ivecs", "--ground-truth wrong.npy"):
        assert "10@100" in run_cli(f"{command} {flags}").stdout

    default_run, correct_run, wrong_run = (run for run in list_runs() if run["method"] == "itq")
    field = "recall_10_at_100"
    assert default_run[field] == correct_run[field] > 0.6 > wrong_run[field]
    assert default_run["test_bss"] is None
    assert default_run["l1"] is None
    assert default_run["distance"] == "hamming"
    assert len(json.loads(run_cli("table --metric recall --format json").stdout)) == 6
    assert f"{field}=" in run_cli("show", default_run["id"]).stdout


def test_unlabeled_search_rejects_supervised_and_joint_training(run_cli, labeled_vectors):
    np.save("base.npy", labeled_vectors[0])

    supervised_result = run_cli("run --data base.npy --method ste", status=2)
    joint_result = run_cli("run --data base.npy --method dh --set dh.joint=true", status=2)

    assert "has no target" in supervised_result.stderr
    assert (
        "dh.joint=true trains the encoder, but precomputed vectors have no encoder"
        in joint_result.stderr
    )
