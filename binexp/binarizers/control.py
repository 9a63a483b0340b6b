"""The lossless control, which separates the loss due to the protocol from that due to a code."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from binexp.binarizers.base import EUCLIDEAN, Binarizer, FittedBinarizer, Inputs
from binexp.codes.packed import FLOAT_BITS, Codes
from binexp.core.device import to_device
from binexp.neighbors.euclidean import make_euclidean_scan
from binexp.neighbors.topk import TiledScan


@dataclass(frozen=True, eq=False)
class IdentityModel(FittedBinarizer):
    """A model whose code is the vector itself, as little-endian float32."""

    @property
    def distance(self) -> str:
        return EUCLIDEAN

    def encode(self, x: Tensor) -> Codes:
        return Codes.from_floats(x)

    def compute_scores(self, x: Tensor) -> Tensor:
        return x

    def make_float_scan(self, database: Codes) -> TiledScan:
        return make_euclidean_scan(to_device(database.to_floats()), transform_queries=to_device)

    def to_faiss(self, database: Codes) -> Any:
        import faiss  # optional dependency

        vectors = database.to_floats().numpy()
        index = faiss.IndexFlatL2(vectors.shape[1])
        index.add(vectors)
        return index


@dataclass(frozen=True, kw_only=True)
class Float(Binarizer):
    """The control: the unquantized embedding, with the same head and teacher as a code."""

    accepts_hashes = False

    @staticmethod
    def get_default_bit_count(dimension: int) -> int:
        return FLOAT_BITS * dimension

    def fit(self, inputs: Inputs, rng: torch.Generator) -> IdentityModel:
        return IdentityModel()
