"""A typed option value gives the same result or error as its text."""

import math
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from binexp.exceptions import InputError
from binexp.options import SHARED_OPTIONS

VALUES = [True, False, 0, 1, -1, 64.0, 0.5, -0.0, 1e-4, 10**20 + 1, 10**400, math.nan, math.inf]
VALUES += [np.int64(8), np.float32(0.1), np.float64(1e9), np.True_, Fraction(1, 4), Path("a"), None]


def get_repr_or_error(convert, value):
    try:
        return repr(convert(value))
    except InputError as error:
        return str(error)


@pytest.mark.parametrize("name", ["hashes", "l1", "labels_per_class", "bias", "target", "task"])
def test_validate_agrees_with_parse(name):
    option = SHARED_OPTIONS[name]
    for value in VALUES:
        assert get_repr_or_error(option.validate, value) == get_repr_or_error(
            option.parse, str(value)
        )
