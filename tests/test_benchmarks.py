import pkgutil

import pytest

from benchmarks.__main__ import PARTS


@pytest.mark.parametrize("name", PARTS)
def test_benchmark_part_is_importable(name):
    if name == "encoder":
        pytest.importorskip("catboost")

    assert callable(pkgutil.resolve_name(PARTS[name]))
