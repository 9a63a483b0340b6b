import numpy as np
import pandas as pd
import pytest
import torch

from binexp.data.preprocessing import HASH_PRIME
from binexp.encoders.config import make_encoder_config
from binexp.encoders.dhe import BUCKET_COUNT, DHE, ENCODING_TRANSFORMS
from binexp.encoders.embedders import UniversalHash
from binexp.nn.layers import make_generator


@pytest.mark.parametrize(("encoding_name", "variance"), [("uniform", 1 / 3), ("gaussian", 1)])
def test_dense_encoding_has_the_four_properties_of_the_paper(encoding_name, variance):
    id_count = 2_000
    hash_count = 1_024
    hasher = UniversalHash(torch.tensor([0]), hash_count, BUCKET_COUNT, make_generator("test", 0))
    hashes = hasher(torch.arange(id_count)[:, None])[:, :, 0]

    encodings = ENCODING_TRANSFORMS[encoding_name](hashes)

    assert len(encodings.unique(dim=0)) == id_count, "uniqueness"

    relative_distances = torch.pdist(encodings[:200]).square() / hash_count / (2 * variance)
    assert 0.8 < relative_distances.min() < relative_distances.max() < 1.2, "equal similarity"

    assert torch.linalg.matrix_rank(encodings) == hash_count, "high dimensionality"

    bin_edges = encodings.flatten().quantile(torch.arange(1, 16) / 16)
    bins = torch.bucketize(encodings, bin_edges)
    probabilities = torch.stack([column.bincount(minlength=16) for column in bins.T]) / id_count
    entropies = -(probabilities * probabilities.log2()).nansum(dim=1)
    assert entropies.mean() > 3.9, "high entropy: at most 4 bits in each dimension"

    assert encodings.mean().abs() < 0.01
    assert encodings.var() == pytest.approx(variance, rel=0.01)


def test_dhe_decodes_each_distinct_id_once(build_embeddings, make_id_features):
    embeddings = build_embeddings(DHE(budget=1 / 4))
    user_ids = torch.tensor([5, 9, 5, 5, 2, 9])
    batch_sizes = []
    embeddings.compact_embedding[0].layers.register_forward_hook(
        lambda module, arguments, output: batch_sizes.append(len(output))
    )

    actual = embeddings(make_id_features(user_ids))

    assert batch_sizes == [3]
    expected = torch.cat([embeddings(make_id_features(batch)) for batch in user_ids.split(1)])
    torch.testing.assert_close(actual, expected)


def test_dhe_hash_count_decreases_with_budget(build_embeddings):
    def count_hashes(budget):
        return build_embeddings(DHE(budget=budget)).compact_embedding[0].encoding.dimension

    assert count_hashes(1 / 2) > count_hashes(1 / 4) > count_hashes(1 / 16) >= 64


def test_dhe_encoding_separates_ids_equal_modulo_prime(load_dataset, build_embeddings):
    user_ids = 7 + HASH_PRIME * np.arange(-750, 750)
    frame = pd.DataFrame({"user": user_ids.repeat(4), "y": np.arange(6_000) // 4 % 2})
    frame["x"] = np.random.default_rng(0).normal(size=len(frame))
    dataset = load_dataset(frame, target="y", allow_leak=("user",))
    config = make_encoder_config({"embedder": "dhe"})  # Uses the default budget.
    preprocessor = config.fit_preprocessor(dataset)
    (decoder,) = build_embeddings(config.embedder, preprocessor).compact_embedding
    features = preprocessor.transform(dataset.columns)

    encodings = decoder.encoding(features)
    unique_indices, _ = decoder.encoding.find_unique_rows(features)

    assert len(encodings.unique(dim=0)) == len(user_ids)
    assert len(unique_indices) == len(user_ids)
