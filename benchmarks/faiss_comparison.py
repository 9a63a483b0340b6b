"""Speed and recall compared with faiss, in one process and with equal thread counts.

Run as a module, it prints a JSON object that maps each job to [faiss seconds, binexp seconds].
"""

import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import faiss
import numpy as np
import torch

from benchmarks.pages import Table
from binexp.binarizers import BINARIZERS
from binexp.binarizers.base import Inputs
from binexp.data.vectors import read_vectors
from binexp.metrics.retrieval import score_hamming_search
from binexp.neighbors.euclidean import find_nearest_rows
from binexp.neighbors.hamming import find_nearest_codes
from binexp.nn.layers import make_generator

REPEAT_COUNT = 3
DIMENSION = 128
BIT_COUNT = 64
VALIDATION_ROW_COUNT = 1_000
QUERY_COUNT = 1_000
NEIGHBOR_COUNT = 10
CANDIDATE_COUNT = 100
# Each is (bit count, row count).
HAMMING_INDEX_SHAPES = [(64, 1_000_000), (256, 1_000_000), (2_048, 100_000)]
FAISS_FACTORY_STRINGS = {"pca": "PCA64,LSH", "itq": "ITQ64,LSH"}


class Job(NamedTuple):
    """One operation, as each library performs it."""

    run_faiss: Callable[[], object]
    run_binexp: Callable[[], object]


def time_function(function: Callable[[], object]) -> float:
    """Return the minimum seconds of `REPEAT_COUNT` calls, after one warm-up call."""
    function()
    durations = []
    for _ in range(REPEAT_COUNT):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def fit_binarizer(method: str, bit_count: int, vectors: torch.Tensor) -> Any:
    inputs = Inputs(train=vectors, val=vectors[:VALIDATION_ROW_COUNT], targets=[], logits={})
    return BINARIZERS[method](hashes=bit_count).fit(inputs, make_generator("benchmark", 0))


def train_faiss_pq(vectors: np.ndarray) -> faiss.IndexPQ:
    """Return an empty product quantizer index with 8 subspaces of 8 bits."""
    index = faiss.IndexPQ(DIMENSION, 8, 8)
    index.pq.cp.min_points_per_centroid = 1  # Suppresses a warning; training is unchanged.
    index.train(vectors)
    return index


def make_lsh_jobs(rng: np.random.Generator) -> dict[str, Job]:
    array = rng.standard_normal((131_072, 64), dtype=np.float32)
    tensor = torch.from_numpy(array)
    index = faiss.IndexLSH(64, 2_048)
    model = fit_binarizer("lsh", 2_048, tensor)
    job = Job(partial(index.sa_encode, array), partial(model.encode, tensor))
    return {"LSH encoding, 131,072 x 64 to 2,048 bits": job}


def make_vector_jobs(rng: np.random.Generator) -> dict[str, Job]:
    """Return the jobs on 100,000 Gaussian vectors whose i-th coordinate has variance 1 / i."""
    inverse_stds = np.arange(1, DIMENSION + 1, dtype=np.float32) ** 0.5
    array = rng.standard_normal((100_000, DIMENSION), dtype=np.float32) / inverse_stds
    tensor = torch.from_numpy(array)
    pq_index = train_faiss_pq(array)
    pq_index.add(array)
    pq_model = fit_binarizer("pq", BIT_COUNT, tensor)
    pq_codes = pq_model.encode(tensor)
    query_array = array[:QUERY_COUNT]
    query_tensor = tensor[:QUERY_COUNT]
    return {
        "ITQ fit, 100,000 x 128 to 64 bits": Job(
            lambda: faiss.ITQTransform(DIMENSION, BIT_COUNT, True).train(array),
            lambda: fit_binarizer("itq", BIT_COUNT, tensor),
        ),
        "PQ fit, 100,000 x 128 to 8 x 8 bits": Job(
            lambda: train_faiss_pq(array),
            lambda: fit_binarizer("pq", BIT_COUNT, tensor),
        ),
        "PQ encoding, the same": Job(
            lambda: pq_index.sa_encode(array),
            lambda: pq_model.encode(tensor),
        ),
        "PQ top 10, 1,000 queries in those": Job(
            lambda: pq_index.search(query_array, NEIGHBOR_COUNT),
            lambda: pq_model.make_float_scan(pq_codes).find_nearest_rows(
                query_tensor, NEIGHBOR_COUNT
            ),
        ),
        "exact top 10, 1,000 queries in those vectors": Job(
            lambda: faiss.knn(query_array, array, NEIGHBOR_COUNT),
            lambda: find_nearest_rows(query_tensor, tensor, NEIGHBOR_COUNT),
        ),
    }


def make_hamming_jobs(rng: np.random.Generator) -> dict[str, Job]:
    jobs = {}
    for bit_count, row_count in HAMMING_INDEX_SHAPES:
        codes = rng.integers(256, size=(QUERY_COUNT + row_count, bit_count // 8), dtype=np.uint8)
        query_codes, database_codes = np.split(codes, [QUERY_COUNT])
        index = faiss.IndexBinaryFlat(bit_count)
        index.add(database_codes)
        title = f"Hamming top 10, 1,000 queries in {row_count:,} codes of {bit_count:,} bits"
        jobs[title] = Job(
            partial(index.search, query_codes, NEIGHBOR_COUNT),
            partial(find_nearest_codes, query_codes, database_codes, NEIGHBOR_COUNT),
        )
    return jobs


def compare_recall(vectors_path: Path) -> Table:
    """Tabulate faiss's recall of 10 neighbors among 100 candidates, and binexp's difference."""
    vectors = torch.from_numpy(read_vectors([vectors_path])[0].copy())
    vectors = vectors[torch.randperm(len(vectors), generator=make_generator("benchmark", 0))]
    vectors = vectors - vectors[QUERY_COUNT:].mean(dim=0)
    queries = vectors[:QUERY_COUNT]
    database = vectors[QUERY_COUNT:]
    true_neighbors = find_nearest_rows(queries, database, NEIGHBOR_COUNT).numpy()

    def compute_hamming_recall(query_codes: np.ndarray, database_codes: np.ndarray) -> float:
        return score_hamming_search(query_codes, database_codes, true_neighbors)["recall_10_at_100"]

    def compute_candidate_recall(candidates: np.ndarray) -> float:
        return (candidates[:, :, None] == true_neighbors[:, None]).any(axis=1).mean()

    def format_row(method: str, faiss_recall: float, binexp_recall: float) -> list[object]:
        return [f"`{method}`", f"{faiss_recall:.3f}", f"{binexp_recall - faiss_recall:+z.3f}"]

    rows = []
    for method, factory_string in FAISS_FACTORY_STRINGS.items():
        index = faiss.index_factory(DIMENSION, factory_string)
        index.train(database.numpy())
        faiss_recall = compute_hamming_recall(
            index.sa_encode(queries.numpy()), index.sa_encode(database.numpy())
        )
        model = fit_binarizer(method, BIT_COUNT, database)
        binexp_recall = compute_hamming_recall(
            model.encode(queries).packed, model.encode(database).packed
        )
        rows.append(format_row(method, faiss_recall, binexp_recall))

    index = train_faiss_pq(database.numpy())
    index.add(database.numpy())
    _, faiss_candidates = index.search(queries.numpy(), CANDIDATE_COUNT)
    model = fit_binarizer("pq", BIT_COUNT, database)
    database_codes = model.encode(database)
    binexp_candidates = model.make_float_scan(database_codes).find_nearest_rows(
        queries, CANDIDATE_COUNT
    )
    faiss_recall = compute_candidate_recall(faiss_candidates)
    rows.append(format_row("pq", faiss_recall, compute_candidate_recall(binexp_candidates)))
    return Table("faiss-recall", ["method", "faiss", "binexp minus faiss"], rows)


def main() -> None:
    faiss.omp_set_num_threads(torch.get_num_threads())
    rng = np.random.default_rng(0)
    jobs = make_lsh_jobs(rng) | make_vector_jobs(rng) | make_hamming_jobs(rng)
    durations = {
        title: [time_function(job.run_faiss), time_function(job.run_binexp)]
        for title, job in jobs.items()
    }
    print(json.dumps(durations))


if __name__ == "__main__":
    main()
