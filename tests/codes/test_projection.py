"""The fused projection kernel equals a dense product and comparison."""

import numpy as np
import pytest
import torch

from binexp.codes.projection import project_and_pack


@pytest.mark.kernel
@pytest.mark.parametrize("bit_count", [1, 7, 8, 9, 31, 32, 33, 100, 257, 2049])
@pytest.mark.parametrize("row_count", [1, 3, 261])
def test_project_and_pack_equals_dense_comparison(bit_count, row_count):
    # Products of small integers are exact, and some projections equal their threshold.
    rng = np.random.default_rng(bit_count)
    x = rng.integers(-3, 4, (row_count, 5))
    normals = rng.integers(-3, 4, (5, bit_count))
    thresholds = rng.integers(-3, 4, bit_count)

    actual = project_and_pack(*map(torch.from_numpy, (x, normals, thresholds)))

    expected = np.packbits(x @ normals > thresholds, axis=1, bitorder="little")
    assert np.array_equal(actual, expected)
