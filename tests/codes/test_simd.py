"""Rerun the tests marked `kernel` on the code paths for CPUs without AVX-512."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.measurement import NO_AVX512

REPOSITORY_DIRECTORY = Path(__file__).parents[2]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 has AVX-512")
def test_kernel_tests_pass_without_avx512(tmp_path):
    process = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "kernel", "tests"],
        cwd=REPOSITORY_DIRECTORY,
        env=os.environ | NO_AVX512 | {"NUMBA_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )

    assert process.returncode == 0, process.stdout  # pytest exits with 5 if it selects no test.
