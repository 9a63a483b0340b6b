"""Methods that threshold each coordinate: `sign` and `threshold`."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from binexp.binarizers.base import Binarizer, FittedBinarizer, Inputs, check_bit_count
from binexp.codes.packed import Codes
from binexp.fields import option


@dataclass(frozen=True, eq=False)
class ThresholdHash(FittedBinarizer):
    """A model with one bit for each coordinate: `bits = x > thresholds`."""

    thresholds: Tensor  # (dimension,)

    def encode(self, x: Tensor) -> Codes:
        return Codes.from_bits((x > self.thresholds).numpy())

    def compute_scores(self, x: Tensor) -> Tensor:
        return x - self.thresholds


@dataclass(frozen=True, kw_only=True)
class Sign(Binarizer):
    """One bit for each coordinate, set if the coordinate is positive."""

    @staticmethod
    def get_default_bit_count(dimension: int) -> int:
        return dimension

    def check(self, dimension: int) -> None:
        check_bit_count(self.hashes, minimum=dimension, maximum=dimension)

    def fit(self, inputs: Inputs, rng: torch.Generator) -> ThresholdHash:
        return ThresholdHash(torch.zeros(self.hashes))


@dataclass(frozen=True, kw_only=True)
class Threshold(Sign):
    """One bit for each coordinate, thresholded at its median, its mean or a sigmoid level."""

    at: str = option(
        "median", "The threshold of each coordinate.", choices=("median", "mean", "sigmoid")
    )
    level: float = option(
        0.5,
        "A bit is set if sigmoid(x) > level.",
        low=1e-9,
        high=1 - 1e-9,
        only_if=("at", "sigmoid"),
    )

    def fit(self, inputs: Inputs, rng: torch.Generator) -> ThresholdHash:
        if self.at == "sigmoid":
            logit = math.log(self.level / (1 - self.level))
            return ThresholdHash(torch.full((self.hashes,), logit))
        if self.at == "mean":
            return ThresholdHash(inputs.train.mean(dim=0))
        thresholds = [_find_median_threshold(column) for column in inputs.train.T.numpy()]
        return ThresholdHash(torch.tensor(thresholds))


def _find_median_threshold(column: np.ndarray) -> float:
    """Return the midpoint of two consecutive distinct values that splits `column` most evenly.

    The median itself can equal many tied values, whose bits a rounding error would then flip.
    A constant column gets a threshold above its value.
    """
    values, counts = np.unique(column, return_counts=True)
    if len(values) == 1:
        constant = float(values[0])
        return constant + max(1, abs(constant))
    lower_index = np.abs(counts.cumsum()[:-1] - len(column) / 2).argmin()
    return (float(values[lower_index]) + float(values[lower_index + 1])) / 2
