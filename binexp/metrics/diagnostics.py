"""Statistics of a code's bits: balance, correlation, constant bits and distinct codes."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from binexp.codes.packed import Codes
from binexp.core.serialization import Artifact
from binexp.data.dataset import Dataset

SAMPLE_ROW_COUNT = 2_048
MAX_CORRELATION_BIT_COUNT = 256


@dataclass(frozen=True, eq=False)
class MetricSet(Artifact):
    """Metrics of a code or an encoder, by the field name under which each run records them."""

    values: dict[str, Any]
    curves: dict[str, Any] = field(default_factory=dict)  # shown in plots, not in tables


def compute_bit_statistics(dataset: Dataset, codes: Codes) -> MetricSet:
    """Compute the statistics of `codes`, which has a row for each row of `dataset`.

    Balance and correlation are measured on a sample of the training rows, constant (dead) bits on
    all training rows, and the fraction of distinct codes on the validation rows.
    """
    if codes.is_float:
        return MetricSet({"level_of_bin": None})
    train_codes = codes[dataset.get_slice("train")]
    val_codes = codes[dataset.get_slice("val")]
    varying_bit_count = _count_varying_bits(train_codes.packed[:SAMPLE_ROW_COUNT])
    if varying_bit_count < codes.bit_count:
        varying_bit_count = _count_varying_bits(train_codes.packed)
    sample_bits = train_codes[:SAMPLE_ROW_COUNT].unpack_bits()
    bit_means = sample_bits.mean(axis=0)
    distinct_code_count = len({code.tobytes() for code in val_codes.packed})
    return MetricSet(
        {
            "bit_balance": float(2 * np.minimum(bit_means, 1 - bit_means).mean()),
            "bit_correlation": _compute_mean_correlation(sample_bits, bit_means),
            "dead_bits": codes.bit_count - varying_bit_count,
            "distinct_codes": distinct_code_count / len(val_codes.packed),
        }
    )


def _count_varying_bits(packed: np.ndarray) -> int:
    varying_mask = np.bitwise_or.reduce(packed) & ~np.bitwise_and.reduce(packed)
    return int(np.bitwise_count(varying_mask).sum())


def _compute_mean_correlation(bits: np.ndarray, bit_means: np.ndarray) -> float | None:
    """Return the mean absolute correlation between varying bits, or None if under two vary."""
    bit_indices = np.flatnonzero((bit_means > 0) & (bit_means < 1))[:MAX_CORRELATION_BIT_COUNT]
    bit_count = len(bit_indices)
    if bit_count < 2:
        return None
    correlations = torch.from_numpy(bits[:, bit_indices]).float().T.corrcoef()
    return float(correlations.abs().sum() - bit_count) / (bit_count * (bit_count - 1))
