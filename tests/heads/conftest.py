"""A synthetic problem for heads: random bits, row weights, and labels that depend on the bits."""

import numpy as np
import pandas as pd
import pytest

from binexp.codes.packed import Codes

ROW_COUNT = 3_000
BIT_COUNT = 12


@pytest.fixture
def bits():
    return np.random.default_rng(0).integers(2, size=(ROW_COUNT, BIT_COUNT))


@pytest.fixture
def row_weights():
    return np.random.default_rng(1).choice([1.0, 3.0], ROW_COUNT)


@pytest.fixture
def true_logits(bits):
    """A linear function of the first 4 bits. The other bits are noise."""
    return bits[:, :4] @ [2.0, -1.5, 1.0, 0.7] - 1.5


@pytest.fixture
def binary_labels(true_logits):
    return np.random.default_rng(2).random(ROW_COUNT) < 1 / (1 + np.exp(-true_logits))


@pytest.fixture
def make_coded_dataset(load_dataset, bits, row_weights):
    """Return a function from labels `y` to a weighted dataset and its codes, which are `bits`."""

    def make_dataset(y):
        frame = pd.DataFrame({"x": 0, "y": y, "w": row_weights})
        dataset = load_dataset(frame, target="y", weight="w")
        return dataset, Codes.from_bits(bits[dataset.source_indices])

    return make_dataset
