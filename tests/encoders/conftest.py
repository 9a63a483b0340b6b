import numpy as np
import pytest
import torch

from binexp.data.preprocessing import Features, Preprocessor
from binexp.encoders.base import ColumnEmbeddings
from binexp.nn.layers import make_generator

VOCABULARY_SIZES = {"user": 20_000, "item": 6_000, "device": 4}


@pytest.fixture
def id_preprocessor():
    """A preprocessor of two high-cardinality columns and one low-cardinality column."""
    vocabularies = {name: np.arange(size) for name, size in VOCABULARY_SIZES.items()}
    return Preprocessor(vocabularies, {}, list(VOCABULARY_SIZES))


@pytest.fixture
def build_embeddings(id_preprocessor):
    """A function that builds 16-dimensional `ColumnEmbeddings` in eval mode for an embedder."""

    def build_module(embedder, preprocessor=id_preprocessor):
        rng = make_generator("test", 0)
        return ColumnEmbeddings(embedder, preprocessor, dimension=16, penalty=0.0, rng=rng).eval()

    return build_module


@pytest.fixture
def make_id_features():
    """A function that makes the `Features` of `id_preprocessor`, with a row for each user id."""

    def make_features(user_ids):
        ids = torch.stack([user_ids, user_ids % 7, user_ids % 4], dim=1).int()
        return Features(ids + 1, torch.empty(len(user_ids), 0), ids)

    return make_features
