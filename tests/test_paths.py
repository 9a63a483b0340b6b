from pathlib import Path

import pytest

from binexp.paths import rebase_data_path


@pytest.mark.parametrize(
    ("path", "old_base", "new_base", "expected"),
    [
        ("log.csv", "a", Path("b"), "../a/log.csv"),
        ("../log.csv", "/a/b", None, "/a/log.csv"),
        ("clicks", "a", Path("b"), "clicks"),
        ("./clicks", "a", Path("a"), "./clicks"),
        ("../clicks", "a", None, "./clicks"),
    ],
)
def test_rebase_data_path(path, old_base, new_base, expected):
    assert rebase_data_path(path, Path(old_base), new_base) == expected
