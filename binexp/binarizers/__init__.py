"""Binarization methods, which map float vectors to binary codes.

A `Binarizer` holds the options of a method, and its `fit` returns an immutable `FittedBinarizer`
that encodes and searches. Each family of methods has a module, and each method has an entry in
`BINARIZERS`. The package imports no dataset, encoder or head.
"""

from collections.abc import Mapping
from typing import Any

from binexp.binarizers.base import Binarizer
from binexp.binarizers.control import Float
from binexp.binarizers.deep_hashing import BDNN, DH, DSH, Spread
from binexp.binarizers.distil.method import Distil
from binexp.binarizers.kmh import KMH, NaiveKMH
from binexp.binarizers.lsh import LSH, Offset, Probit
from binexp.binarizers.pca import ITQ, PCA, SSH
from binexp.binarizers.pq import OPQ, PQ, VQ
from binexp.binarizers.predictive import STE, SUBIC, Learnable, TwoHead
from binexp.binarizers.rabitq import RaBitQ
from binexp.binarizers.threshold import Sign, Threshold
from binexp.exceptions import UnsupportedBitCountError, make_unknown_name_error
from binexp.fields import build_options

BINARIZERS: dict[str, type[Binarizer]] = {
    "float": Float,
    "lsh": LSH,
    "offset": Offset,
    "distil": Distil,
    "sign": Sign,
    "threshold": Threshold,
    "probit": Probit,
    "pca": PCA,
    "itq": ITQ,
    "spread": Spread,
    "dh": DH,
    "bdnn": BDNN,
    "rabitq": RaBitQ,
    "vq": VQ,
    "pq": PQ,
    "opq": OPQ,
    "kmh": KMH,
    "kmh-naive": NaiveKMH,
    "ssh": SSH,
    "dsh": DSH,
    "subic": SUBIC,
    "ste": STE,
    "learnable": Learnable,
    "two-head": TwoHead,
}


def make_binarizer(method_name: str, option_values: Mapping[str, Any], dimension: int) -> Binarizer:
    """Build and validate the binarizer that is registered as `method_name`.

    Parameters
    ----------
    method_name : str
        A key of `BINARIZERS`.
    option_values : Mapping[str, Any]
        Values by public option name, such as `hashes` and `itq.steps`. Without `hashes`, the
        method's default bit count applies.
    dimension : int
        The dimension of the vectors to encode.

    Returns
    -------
    Binarizer
        The unfitted method.

    Raises
    ------
    InputError
        If `method_name` is unknown or an option value is invalid.
    UnsupportedBitCountError
        If the method does not support `hashes` bits at this `dimension`.
    """
    if method_name not in BINARIZERS:
        raise make_unknown_name_error("method", method_name, BINARIZERS)
    method_class = BINARIZERS[method_name]
    requested_bit_count = option_values.get("hashes") if method_class.accepts_hashes else None
    bit_count = requested_bit_count or method_class.get_default_bit_count(dimension)
    method = build_options(method_class, option_values, f"{method_name}.", hashes=bit_count)
    try:
        method.check(dimension)
    except UnsupportedBitCountError as error:
        raise UnsupportedBitCountError(
            error.bit_counts, error.supported, method_name, dimension
        ) from None
    return method
