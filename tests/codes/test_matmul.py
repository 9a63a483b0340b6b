"""Products with packed codes equal the products with the dense matrices."""

import numpy as np
import pytest
import torch

from binexp.codes.matmul import DeviceBitOperator, DeviceOneHotOperator, PackedBitOperator
from binexp.codes.packed import Codes
from binexp.nn.layers import make_generator


@pytest.mark.kernel
@pytest.mark.parametrize("bit_count", [1, 7, 8, 9, 31, 32, 33, 100, 257, 2049])
@pytest.mark.parametrize(("row_count", "output_count"), [(1, 1), (37, 16), (300, 35)])
def test_packed_bit_operator_equals_dense_products(bit_count, row_count, output_count):
    rng = np.random.default_rng(bit_count)
    bits = rng.integers(2, size=(row_count, bit_count))
    operator = PackedBitOperator(np.packbits(bits, axis=1, bitorder="little"))
    weights = rng.normal(size=(operator.column_count, output_count)).astype(np.float32)
    residuals = rng.normal(size=(row_count, output_count)).astype(np.float32)

    product = operator.matmat(torch.from_numpy(weights))
    transposed_product = operator.rmatmat(torch.from_numpy(residuals))

    np.testing.assert_allclose(product, bits @ weights[:bit_count], atol=1e-4)
    np.testing.assert_allclose(transposed_product[:bit_count], bits.T @ residuals, atol=1e-4)
    assert not transposed_product[bit_count:].any()


def test_packed_bit_operator_rejects_wrong_row_count():
    operator = PackedBitOperator(np.zeros((4, 1), np.uint8))

    with pytest.raises(ValueError, match="expected 32 rows of float32, got 8 rows"):
        operator.matmat(torch.zeros(8, 16))


@pytest.mark.kernel
@pytest.mark.parametrize("cell_bits", [1, 4])
def test_device_operators_equal_cpu_kernels(cell_bits, monkeypatch):
    monkeypatch.setattr("binexp.codes.matmul.MAX_UNPACKED_FLOAT_COUNT", 1_000)  # several chunks
    row_count = 300
    centroid_ids = np.random.default_rng(0).integers(1 << cell_bits, size=(row_count, 37))
    codes = Codes.from_centroid_ids(centroid_ids, cell_bits)
    cpu_operator = codes.to_operator()
    if cell_bits == 1:
        operator = DeviceBitOperator(codes.packed)
    else:
        operator = DeviceOneHotOperator(cpu_operator.column_indices, cpu_operator.column_count)
    rng = make_generator("test", 0)
    weights = torch.randn(cpu_operator.column_count, 5, generator=rng)
    residuals = torch.randn(row_count, 5, generator=rng)

    product = operator.matmat(weights)
    transposed_product = operator.rmatmat(residuals)

    tolerance = {"atol": 1e-4, "rtol": 0}
    torch.testing.assert_close(product, cpu_operator.matmat(weights), **tolerance)
    torch.testing.assert_close(transposed_product, cpu_operator.rmatmat(residuals), **tolerance)
