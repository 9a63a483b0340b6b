"""Fingerprints follow every edit that can change a result, and no other."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from binexp import fingerprint
from binexp.fingerprint import SourceTree, parse_units
from binexp.sweep.artifact_store import ArtifactStore
from binexp.sweep.datasets import DatasetLoader
from binexp.sweep.resources import ComputeConfig
from binexp.sweep.runs import resolve_run
from binexp.sweep.tasks import Task

CONFIGS = {
    "dense": {"method": "dense"},
    "lsh": {"method": "lsh"},
    "pca": {"method": "pca"},
    "offset": {"method": "offset"},
    "qr": {"method": "dense", "embedder": "qr", "budget": 1},
}
ALL_NAMES = set(CONFIGS)
KERNEL_SOURCE = """
from binexp.codes.simd import compare_greater, fill_lanes
from binexp.core.jit import compile_kernel

@compile_kernel()
def compare(a, b):
    return compare_greater(fill_lanes(a), fill_lanes(b))
"""


@pytest.fixture
def package():
    """Return a copy of the package, with its parse cache and without compiled kernels."""
    fingerprint.compute_fingerprint(("binexp.options",))
    ignore = shutil.ignore_patterns("*.nb?", "*.pyc")
    return shutil.copytree(fingerprint.PACKAGE_DIRECTORY, Path("copy/binexp"), ignore=ignore)


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def append_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(f"{text}\n")


@pytest.fixture
def find_stale_runs(package, click_frame):
    """Return a function that names the `CONFIGS` that edits to `package` have made stale."""
    loader = DatasetLoader(ArtifactStore(cache=None), Path())
    runs = {}
    for name, overrides in CONFIGS.items():
        config = {"data": "log.csv", "target": "click"} | overrides
        runs[name] = resolve_run(config, loader.load_dataset(config), ComputeConfig(1, "cpu"))

    def find():
        tree = SourceTree(package)
        return {
            name
            for name, run in runs.items()
            if tree.compute_fingerprint(run.modules) != run.code_version
        }

    return find


@pytest.mark.parametrize(
    ("file", "old", "new", "expected"),
    [
        ("options.py", "NEIGHBOR_COUNT = ", "NEIGHBOR_COUNT = 1 + ", ALL_NAMES),
        ("options.py", '3, "Stop after', '4, "Stop after', ALL_NAMES),
        ("options.py", "DEFAULT_KEEP = ", "DEFAULT_KEEP = 0.5 * ", set()),
        ("options.py", "Stop after", "Halt after", set()),
        ("fields.py", "default=default", "default=None", ALL_NAMES),
        ("binarizers/pca.py", "\nclass ", "\nEDITED = 1\nclass ", {"pca"}),
        ("binarizers/__init__.py", '    "lsh":', '    "new": New,\n"lsh":', set()),
        ("binarizers/__init__.py", "\nBINARIZERS", "\nfrom .new import New\nBINARIZERS", set()),
        ("encoders/embedders.py", "\nclass ", "\nEDITED = 1\nclass ", {"qr"}),
        ("sweep/runs.py", "(seed,)", "(seed + 1,)", ALL_NAMES),
        ("report/html.py", "\ndef ", "\ninvalid syntax\ndef ", set()),
    ],
)
def test_edit_makes_only_dependent_runs_stale(package, find_stale_runs, file, old, new, expected):
    replace_text(package / file, old, new)

    assert find_stale_runs() == expected


def test_constant_outside_run_key_makes_its_reader_stale(package, find_stale_runs):
    replace_text(package / "options.py", "MAX_HASHES = ", "MAX_HASHES = 1 + ")

    assert "offset" in find_stale_runs()


@pytest.mark.parametrize(
    ("statement", "reexport"),
    [
        ("import binexp.extra.used", ""),
        ("import binexp.extra.used as alias", ""),
        ("from binexp.extra import used", ""),
        ("from binexp.extra.used import (\n    VALUE,  # a comment (with parentheses)\n)", ""),
        ("def load():\n    from binexp.extra.used import VALUE", ""),
        ("from binexp.extra import VALUE", "from binexp.extra.used import VALUE"),
        ("from binexp.extra import ALIAS", "from .used import VALUE as ALIAS"),
        ("from binexp.extra import VALUE", "from binexp.extra.used import *"),
        ("from binexp.extra import TWICE", "from .used import VALUE\nTWICE = 2 * VALUE"),
        ("from binexp.extra import ALL", "from . import used\nALL = {}\nALL[0] = used.VALUE"),
    ],
)
def test_fingerprint_follows_import(package, statement, reexport):
    append_text(package / "stage.py", statement)
    append_text(package / "extra/__init__.py", f"from .unused import OTHER\n{reexport}")
    fingerprints = []
    for name, text in [("used", "VALUE = 1"), ("unused", "OTHER = 1"), ("used", "VALUE = 2")]:
        append_text(package / f"extra/{name}.py", text)
        fingerprints.append(SourceTree(package).compute_fingerprint(["binexp.stage"]))

    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


@pytest.mark.parametrize(
    ("first", "second", "is_equal"),
    [
        ("def f(x): return x", 'def f(\n  x,\n):\n  """Doc."""\n  # note\n  return (x)', True),
        ("x = 'ab', 1000, f'{y}z'", 'x = (u"a" "b", 1_000, f"{y}" "" "z")', True),
        ("class A: pass", '"""Doc."""\nclass A:\n  """Doc."""', True),
        ("x = 1", "x = 1.0", False),
        ("x = 0", "x = False", False),
        ("x = ''", "x = None", False),
        ("x = y[1:]", "x = y[:1]", False),
        ("x = f'{y!r}'", "x = f'{y}'", False),
        ("def f(*, a=1, b): pass", "def f(*, a, b=1): pass", False),
        ("if x:\n  f()\n  g()", "if x:\n  f()\ng()", False),
    ],
)
def test_syntax_digest_ignores_only_comments_and_formatting(first, second, is_equal):
    units = [parse_units(s.encode(), "m", "", by_statement=False) for s in (first, second)]

    assert (units[0] == units[1]) == is_equal


def test_parse_cache_tolerates_corruption_and_read_only_install(package, monkeypatch):
    expected = fingerprint.compute_fingerprint(("binexp.core.linalg",))
    monkeypatch.setattr(os, "access", lambda *_: False)
    monkeypatch.setenv("XDG_CACHE_HOME", "user")
    append_text(Path("user/binexp/fingerprints.json"), '{"truncated')

    assert SourceTree(package).compute_fingerprint(["binexp.core.linalg"]) == expected
    monkeypatch.delattr(fingerprint, "parse_units")
    assert SourceTree(package).compute_fingerprint(["binexp.core.linalg"]) == expected


def test_cached_kernel_follows_edit_in_another_file(package):
    def run_kernel():
        script = "from binexp.kernel import compare as f; print(f(2, 1), len(f.stats.cache_hits))"
        command = [sys.executable, "-c", script]
        return subprocess.check_output(command, cwd=package.parent, text=True).split()

    append_text(package / "kernel.py", KERNEL_SOURCE)
    assert run_kernel() == [str(0xFFFF), "0"]
    append_text(package / "codes/simd.py", "# a comment")
    assert run_kernel() == [str(0xFFFF), "1"]

    replace_text(package / "codes/simd.py", 'fcmp_ordered(">"', 'fcmp_ordered("<="')

    assert run_kernel() == ["0", "0"]


@pytest.mark.usefixtures("click_frame")
def test_run_rejects_source_edited_after_import(run_cli, list_runs, package, monkeypatch):
    monkeypatch.setattr(fingerprint, "IMPORTED_SOURCE", SourceTree(package))
    run = "run --data log.csv --target click --set encoder.epochs=1"
    append_text(package / "binarizers/lsh.py", "# a comment")
    append_text(package / "binarizers/pca.py", "EDITED = 1")

    run_cli(run)

    assert "restart Python" in run_cli(f"{run} --method pca", status=2).stderr
    assert len(list_runs()) == 2


def test_worker_with_other_source_fails_task(monkeypatch):
    task = Task("stage", "", abs, (-1,))
    assert task.key
    received = pickle.loads(pickle.dumps(task))
    assert received.compute().value == 1

    monkeypatch.setattr("binexp.sweep.tasks.compute_fingerprint", lambda _: "edited")

    assert "different binexp source" in received.compute().error
