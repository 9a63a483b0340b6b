"""Find the shortest binary code that can replace a dense embedding."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import binexp.fingerprint  # noqa: F401  (reads the source before any other module is imported)

if TYPE_CHECKING:
    from binexp.api import best, compare, export, read_runs, run, table
    from binexp.bundle.bundle import Bundle, load_bundle
    from binexp.estimator import BinaryCoder
    from binexp.exceptions import InputError

__version__ = "0.6.0"
__all__ = [
    "BinaryCoder",
    "Bundle",
    "InputError",
    "best",
    "compare",
    "export",
    "load_bundle",
    "read_runs",
    "run",
    "table",
]
# The module of each public name that is not in `api`.
_MODULES = {
    "BinaryCoder": "estimator",
    "Bundle": "bundle.bundle",
    "InputError": "exceptions",
    "load_bundle": "bundle.bundle",
}


def __getattr__(name: str) -> Any:
    """Import the public name `name` on first use, so that the command line starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'binexp' has no attribute {name!r}")
    return getattr(import_module(f"binexp.{_MODULES.get(name, 'api')}"), name)
