"""Compile numba kernels and cache their machine code."""

from collections.abc import Callable
from typing import Any

from numba import njit

from binexp.fingerprint import compute_fingerprint


def compile_kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that compiles a cached kernel. `options` go to `numba.njit`."""

    def decorate(function: Callable[..., Any]) -> Any:
        # numba validates a cached kernel against its source file only, not against code inlined
        # from other modules. It names the cache file after `__qualname__`, so a fingerprint of the
        # module and its imports in that name invalidates the cache when any of them changes.
        function.__qualname__ += f"_{compute_fingerprint((function.__module__,))}"
        return njit(cache=True, nogil=True, **options)(function)

    return decorate
