"""Searching a bundle's codes with `Bundle.search` and with faiss."""

import faiss
import numpy as np
import pytest

import binexp

QUERY_COUNT = 100


@pytest.fixture
def queries(labeled_vectors):
    vectors, _ = labeled_vectors
    return vectors[:QUERY_COUNT].numpy()


@pytest.fixture
def database(labeled_vectors):
    vectors, _ = labeled_vectors
    return vectors[QUERY_COUNT:].numpy()


@pytest.fixture
def export_bundle(queries, database):
    """Return a function that runs a method on `database` and returns its bundle and its record."""
    np.save("queries.npy", queries)

    def export_method(method, hashes, **options):
        runs = binexp.run(
            database, queries="queries.npy", method=method, hashes=hashes, options=options
        )
        run = runs.iloc[-1]
        binexp.export(run.id, "model")
        return binexp.load_bundle("model"), run

    return export_method


@pytest.mark.parametrize(
    ("method", "hashes"), [("itq", 20), ("kmh", 20), ("pq", 24), ("rabitq", 84)]
)
def test_search_recall_equals_recorded_recall(export_bundle, queries, database, method, hashes):
    bundle, run = export_bundle(method, hashes)
    _, true_neighbors = faiss.knn(queries, database, 10)

    neighbors = bundle.search(queries, bundle.encode(database), k=10)

    recall = (neighbors[:, :, None] == true_neighbors[:, None]).any(axis=1).mean()
    # The tolerance allows for the order of tied distances.
    assert recall == pytest.approx(run.recall_10_at_10, abs=0.03)


@pytest.mark.parametrize(
    ("method", "hashes", "options"),
    [("pq", 24, {}), ("opq", 15, {"opq.cell_bits": 5}), ("pq", 20, {"pq.cell_bits": 1})],
)
def test_quantizer_faiss_index_has_same_codes_and_neighbors(
    export_bundle, queries, database, method, hashes, options
):
    bundle, _ = export_bundle(method, hashes, **options)
    codes = bundle.encode(database)

    index = faiss.deserialize_index(faiss.serialize_index(bundle.faiss_index(codes)))

    assert (index.sa_encode(database) == codes).mean() > 0.999
    _, faiss_neighbors = index.search(queries, 1)
    bundle_neighbors = bundle.search(queries, codes, k=1)
    assert np.array_equal(codes[faiss_neighbors], codes[bundle_neighbors])


def test_hamming_faiss_index_has_same_distances(export_bundle, database):
    bundle, _ = export_bundle("lsh", 61)
    codes = bundle.encode(database)

    faiss_distances, _ = bundle.faiss_index(codes).search(codes[:5], 3)

    neighbors = bundle.search(database[:5], codes, k=3)
    bundle_distances = np.bitwise_count(codes[:5, None] ^ codes[neighbors]).sum(axis=2)
    assert np.array_equal(bundle_distances, faiss_distances)


def test_search_rejects_invalid_codes_and_k(export_bundle, database):
    bundle, _ = export_bundle("lsh", 61)
    codes = bundle.encode(database)

    for invalid_codes in (codes[:, 1:], codes[0], codes[:0], database):
        with pytest.raises(binexp.InputError, match=r"uint8 array of shape \(row_count, 8\)"):
            bundle.search(database, invalid_codes)
    with pytest.raises(binexp.InputError, match="k must be at least 1, not 0"):
        bundle.search(database, codes, k=0)


def test_float_bundle_stores_and_searches_vectors(labeled_vectors):
    x = labeled_vectors[0].numpy()
    binexp.export(binexp.run(x, method="float").id.iloc[-1], "model")
    bundle = binexp.load_bundle("model")
    oracle = faiss.IndexFlatL2(x.shape[1])
    oracle.add(x)

    codes = bundle.encode(x)

    np.testing.assert_array_equal(codes.view("<f4"), x)
    _, expected = oracle.search(x[:9], 5)
    _, faiss_neighbors = bundle.faiss_index(codes).search(x[:9], 5)
    np.testing.assert_array_equal(bundle.search(x[:9], codes, 5), expected)
    np.testing.assert_array_equal(faiss_neighbors, expected)


def test_encode_command_output_loads_into_faiss(run_cli, list_runs, labeled_vectors):
    x = labeled_vectors[0].numpy()
    np.save("x.npy", x)
    run_cli("run --data x.npy --method offset --hashes 100")
    run_cli("export", list_runs()[-1]["id"], "model")

    run_cli("encode model x.npy -o codes.npy")

    codes = np.load("codes.npy")
    index = faiss.IndexBinaryFlat(8 * codes.shape[1])
    index.add(codes)
    _, candidates = index.search(codes[:200], 30)
    # Column 0 is the query itself.
    true_neighbors = np.linalg.norm(x[:200, None] - x, axis=2).argsort(axis=1)[:, 1]
    assert codes.shape == (1_500, 13)
    assert (candidates == true_neighbors[:, None]).any(axis=1).mean() > 0.8
    assert "can only encode" in run_cli("predict model x.npy -o scores.csv", status=2).stderr
