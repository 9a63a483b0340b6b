"""Statistics of a code's bits."""

import numpy as np
import pytest

from binexp.codes.packed import Codes
from binexp.metrics.diagnostics import compute_bit_statistics


def test_bit_statistics_detect_correlated_and_constant_bits(click_frame, load_dataset):
    dataset = load_dataset(click_frame, target="click")
    parity = np.arange(len(click_frame)) % 2
    bits = np.stack([parity, 1 - parity, np.zeros_like(parity), np.ones_like(parity)], axis=1)
    codes = Codes(np.packbits(bits, axis=1, bitorder="little"), 4)

    actual = compute_bit_statistics(dataset, codes).values

    expected = {
        "bit_balance": 0.5,
        "bit_correlation": 1,
        "dead_bits": 2,
        "distinct_codes": 2 / dataset.count_rows("val"),
    }
    assert actual == pytest.approx(expected, abs=1e-3)
