"""The retrieval stage: score nearest-neighbor search with floats and with codes.

The queries are sampled from an evaluation split, and the database is all rows before that split.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from binexp.binarizers.base import EUCLIDEAN, HAMMING, FittedBinarizer
from binexp.codes.matmul import WORD_BITS
from binexp.codes.packed import Codes
from binexp.codes.simd import round_up
from binexp.core.device import to_device
from binexp.core.serialization import Artifact
from binexp.data.dataset import Dataset
from binexp.encoders.embedding import Embedding
from binexp.metrics.diagnostics import MetricSet
from binexp.metrics.retrieval import (
    NO_LABEL,
    RECALL_CURVE_DEPTHS,
    RECALL_CURVE_FIELD,
    RetrievalLabels,
    measure_search,
    scan_tiles,
    score_hamming_search,
    score_search,
    split_queries,
    summarize_search,
)
from binexp.neighbors.exact import ExactSearch, Ties, stack_neighbors
from binexp.neighbors.topk import TiledScan
from binexp.options import EVALUATION_SPLITS, NEIGHBOR_COUNT
from binexp.records import MetricValues
from binexp.stages.binarization import encode_vectors

METRIC_PREFIX_BY_SPLIT = {"val": "val_", "test": ""}


@dataclass(frozen=True, eq=False)
class QuerySet(Artifact):
    """The queries of one split, with their true neighbors."""

    row_indices: np.ndarray  # (query_count,) indices into the dataset
    database_size: int  # The database is this many leading rows of the dataset.
    neighbors: np.ndarray  # (query_count, neighbor_count) indices into the database
    ties: Ties
    exact_scores: MetricValues  # The scores of the exact Euclidean search.


@dataclass(frozen=True, eq=False)
class GroundTruth(Artifact):
    """The query set of each evaluation split."""

    query_sets: dict[str, QuerySet]


def find_ground_truth(max_query_count: int, dataset: Dataset, embedding: Embedding) -> GroundTruth:
    """Find the true neighbors of at most `max_query_count` evenly spaced rows of each split."""
    vectors = embedding.restore_outliers()

    def make_query_set(split: str) -> QuerySet:
        row_count = dataset.count_rows(split)
        query_count = min(max_query_count, row_count)
        offsets = np.arange(query_count) * row_count // query_count
        database_size = dataset.get_slice(split).start
        row_indices = database_size + offsets
        user_neighbors = None
        if split == "test" and dataset.user_neighbors is not None:
            user_neighbors = dataset.user_neighbors[offsets]
        labels = _get_retrieval_labels(dataset, row_indices, database_size)
        neighbors, ties, scores = search_exactly(
            vectors[:database_size], vectors[row_indices], user_neighbors, labels
        )
        return QuerySet(row_indices, database_size, neighbors, ties, scores)

    return GroundTruth({split: make_query_set(split) for split in EVALUATION_SPLITS})


def search_exactly(
    database: Tensor, queries: Tensor, user_neighbors: np.ndarray | None, labels: RetrievalLabels
) -> tuple[np.ndarray, Ties, MetricValues]:
    """Return the true neighbors, their ties, and the scores of the exact Euclidean search.

    `user_neighbors`, of shape (query_count, neighbor_count), replace the Euclidean neighbors of
    each query for which they differ. The exact search can then have a recall below 1.
    """
    neighbor_count = min(NEIGHBOR_COUNT, len(database))
    search = ExactSearch(database, neighbor_count)
    device_queries = to_device(queries)
    neighbors = []
    precisions = []
    for query_slice in split_queries(len(queries), len(database), labels):
        candidates, chunk_precisions = scan_tiles(search.scan, device_queries, query_slice, labels)
        neighbors += search.refine_neighbors(queries[query_slice], candidates)
        precisions += chunk_precisions
    max_recalls = np.minimum(np.array(RECALL_CURVE_DEPTHS) / neighbor_count, 1)
    recalls = max_recalls[:, None].repeat(len(queries), axis=1)

    if user_neighbors is not None:
        euclidean_neighbors, _ = stack_neighbors(neighbors)
        is_euclidean = search.match_true_neighbors(queries, user_neighbors, euclidean_neighbors)
        replaced_indices = np.flatnonzero(~is_euclidean)
        for index in replaced_indices:
            neighbors[index] = search.add_copy_ties(user_neighbors[index])
        if len(replaced_indices):
            replacements, ties = stack_neighbors([neighbors[index] for index in replaced_indices])
            recalls[:, replaced_indices], _ = measure_search(
                search.scan, device_queries[replaced_indices], replacements, None, ties
            )
    return *stack_neighbors(neighbors), summarize_search(recalls, precisions)


def score_float_search(ground_truth: GroundTruth) -> MetricSet:
    """Return the retrieval metrics of the baseline, which is the exact Euclidean search."""
    scores_by_split = {
        split: query_set.exact_scores for split, query_set in ground_truth.query_sets.items()
    }
    return _make_metric_set(scores_by_split, EUCLIDEAN)


def score_code_search(
    dataset: Dataset,
    ground_truth: GroundTruth,
    binarizer_model: FittedBinarizer,
    codes: Codes,
    embedding: Embedding,
) -> MetricSet:
    """Return the retrieval metrics of `codes`. Those of a float query have the prefix `float_`."""
    vectors = embedding.restore_outliers()
    if len(embedding.outlier_indices):
        # `codes` were computed from the imputed vectors, but retrieval uses the original ones.
        codes = encode_vectors(binarizer_model, vectors)

    scores_by_split = {}
    for split, query_set in ground_truth.query_sets.items():
        scores, float_scores = _score_query_set(query_set, dataset, binarizer_model, codes, vectors)
        prefixed_scores = {f"float_{name}": score for name, score in float_scores.items()}
        scores_by_split[split] = scores | prefixed_scores
    return _make_metric_set(scores_by_split, binarizer_model.distance)


def _score_query_set(
    query_set: QuerySet,
    dataset: Dataset,
    binarizer_model: FittedBinarizer,
    codes: Codes,
    vectors: Tensor,
) -> tuple[MetricValues, MetricValues]:
    """Return the scores under `binarizer_model.distance`, and the scores with a float query."""
    if binarizer_model.distance == EUCLIDEAN:  # The code is the vector, so its search is exact.
        return query_set.exact_scores, query_set.exact_scores
    neighbors = query_set.neighbors
    ties = query_set.ties
    database = codes[: query_set.database_size]
    labels = _get_retrieval_labels(dataset, query_set.row_indices, query_set.database_size)
    query_vectors = vectors[query_set.row_indices]
    float_scores = score_search(
        binarizer_model.make_float_scan(database), query_vectors, neighbors, labels, ties
    )
    if binarizer_model.distance != HAMMING:
        return float_scores, float_scores

    query_codes = codes.packed[query_set.row_indices]
    if labels:  # Average precision needs the distance to every row, which only a scan provides.
        scan = _make_hamming_scan(database)
        scores = score_search(scan, torch.from_numpy(query_codes), neighbors, labels, ties)
    else:
        scores = score_hamming_search(query_codes, database.packed, neighbors, ties)
    return scores, float_scores


def _make_metric_set(scores_by_split: dict[str, MetricValues], distance: str) -> MetricSet:
    """Return the scalar metrics of every split, and the recall curve of the test split."""
    metrics: MetricValues = {"distance": distance}
    for split, scores in scores_by_split.items():
        for name, score in scores.items():
            if not name.endswith(RECALL_CURVE_FIELD):
                metrics[METRIC_PREFIX_BY_SPLIT[split] + name] = score
    return MetricSet(metrics, {RECALL_CURVE_FIELD: scores_by_split["test"][RECALL_CURVE_FIELD]})


def _make_hamming_scan(database: Codes) -> TiledScan:
    """Return a scan that computes the Hamming distance minus the query's number of set bits.

    Each set bit of a database code adds -1 if the query's bit is also set, and 1 otherwise.
    """
    binary_codes = replace(database, cell_bits=1)
    padded_bit_count = round_up(database.bit_count, WORD_BITS)

    def make_query_weights(query_codes: Tensor) -> Tensor:
        bits = np.unpackbits(query_codes.numpy(), axis=1, count=padded_bit_count, bitorder="little")
        return to_device(1 - 2 * torch.from_numpy(bits.T.copy()).float())

    return TiledScan(
        make_query_weights,
        lambda row_slice: binary_codes[row_slice].to_operator().matmat,
        len(binary_codes.packed),
    )


def _get_retrieval_labels(
    dataset: Dataset, query_indices: np.ndarray, database_size: int
) -> RetrievalLabels:
    """Return the first target's class ids for the queries and the database, if it has classes."""
    if not dataset.outcomes or not dataset.outcomes[0].classes:
        return None
    target = dataset.outcomes[0]
    class_ids = target.values.where(target.weights > 0, NO_LABEL).int().numpy()
    return class_ids[query_indices], class_ids[:database_size]
