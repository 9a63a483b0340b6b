"""Encoders: the networks that map a table's rows to dense embeddings.

`EMBEDDERS` lists the compact embedders, which embed a high-cardinality column with fewer parameters
than a full embedding table.
"""

from binexp.encoders.base import Embedder
from binexp.encoders.dhe import DHE
from binexp.encoders.embedders import (
    BloomEmbedder,
    DoubleHashEmbedder,
    FrequencyEmbedder,
    HashEmbedder,
    QuotientRemainderEmbedder,
    WeightedHashEmbedder,
)

EMBEDDERS: dict[str, type[Embedder]] = {
    "hash": HashEmbedder,
    "double": DoubleHashEmbedder,
    "frequency": FrequencyEmbedder,
    "bloom": BloomEmbedder,
    "qr": QuotientRemainderEmbedder,
    "hash-embedding": WeightedHashEmbedder,
    "dhe": DHE,
}
