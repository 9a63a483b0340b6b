import random

import numpy as np
import pytest
import torch

from binexp.codes.packed import Codes
from binexp.utils.arithmetic import ceil_div
from tests.fuzzing import TRIAL_COUNT

ROW_COUNT = 40
SUBSPACE_COUNT = 3
OUTPUT_COUNT = 19


def test_from_bits_is_inverse_of_unpack_bits():
    bits = np.asfortranarray(np.random.default_rng(0).random((5, 12)) < 0.5)

    codes = Codes.from_bits(bits, cell_bits=4)

    assert np.array_equal(codes.unpack_bits(), bits)
    assert codes.cell_bits == 4
    assert codes.packed.flags.c_contiguous


@pytest.mark.kernel
@pytest.mark.parametrize("bits_per_id", [2, 5, 12])
def test_centroid_ids_round_trip_and_multiply_as_one_hot(bits_per_id):
    rng = np.random.default_rng(0)
    centroid_count = 1 << bits_per_id
    centroid_ids = rng.integers(centroid_count, size=(ROW_COUNT, SUBSPACE_COUNT))
    one_hot = (centroid_ids[:, :, None] == np.arange(centroid_count)).reshape(ROW_COUNT, -1)
    weights = rng.standard_normal((SUBSPACE_COUNT * centroid_count, OUTPUT_COUNT), np.float32)
    residuals = rng.standard_normal((ROW_COUNT, OUTPUT_COUNT), np.float32)

    codes = Codes.from_centroid_ids(centroid_ids, bits_per_id)

    assert np.array_equal(codes.get_centroid_ids(), centroid_ids)
    product = codes.to_operator().matmat(torch.from_numpy(weights))
    transposed_product = codes.to_operator().rmatmat(torch.from_numpy(residuals))
    np.testing.assert_allclose(product, one_hot @ weights, atol=1e-5)
    np.testing.assert_allclose(transposed_product, one_hot.T @ residuals, atol=1e-5)


def test_centroid_ids_pack_little_endian_and_round_trip():
    rng = random.Random(0)
    for _ in range(TRIAL_COUNT):
        bits_per_id = rng.randint(1, 12)
        subspace_count = rng.randint(1, 20)
        centroid_ids = [rng.getrandbits(bits_per_id) for _ in range(subspace_count)]

        codes = Codes.from_centroid_ids(np.array([centroid_ids]), bits_per_id)

        expected = sum(value << bits_per_id * index for index, value in enumerate(centroid_ids))
        byte_count = ceil_div(bits_per_id * subspace_count, 8)
        assert codes.packed.tobytes() == expected.to_bytes(byte_count, "little")
        assert codes.get_centroid_ids().tolist() == [centroid_ids]
