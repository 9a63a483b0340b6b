"""The fitted model of all hyperplane methods."""

from dataclasses import dataclass

from torch import Tensor

from binexp.binarizers.base import FittedBinarizer
from binexp.codes.packed import Codes
from binexp.codes.projection import project_and_pack


@dataclass(frozen=True, eq=False)
class Planes(FittedBinarizer):
    """A model with one hyperplane for each bit: `bits = x @ normals > thresholds`.

    Attributes
    ----------
    normals : Tensor of shape (dimension, bit_count)
        The normal vectors of the hyperplanes. They need not have unit length.
    thresholds : Tensor of shape (bit_count,)
        The projection above which each bit is set.
    """

    normals: Tensor
    thresholds: Tensor

    def encode(self, x: Tensor) -> Codes:
        packed = project_and_pack(x, self.normals, self.thresholds)
        return Codes(packed, bit_count=len(self.thresholds))

    def compute_scores(self, x: Tensor) -> Tensor:
        return x @ self.normals - self.thresholds

    def select_bits(self, bit_indices: Tensor, indicator_indices: Tensor) -> "Planes":
        return Planes(self.normals[:, bit_indices], self.thresholds[bit_indices])


def planes_through(point: Tensor, normals: Tensor) -> Planes:
    """Build the hyperplanes that have `normals` and pass through `point`.

    Parameters
    ----------
    point : Tensor of shape (dimension,)
        A point on every hyperplane, typically the training mean.
    normals : Tensor of shape (dimension, bit_count)
        The normal vectors.

    Returns
    -------
    Planes
        The model whose bits are `(x - point) @ normals > 0`.
    """
    return Planes(normals, thresholds=(point.double() @ normals.double()).float())
