"""Content digests: the keys of runs and tasks, and the seeds of stages."""

import hashlib
import json
from pathlib import Path

import numpy as np

KEY_LENGTH = 32


def compute_digest(*values: object) -> str:
    """Return a hexadecimal digest of JSON `values` and arrays that is equal on every machine."""
    sha256 = hashlib.sha256()
    for value in values:
        if isinstance(value, np.ndarray):
            sha256.update(f"{value.dtype.str}{value.shape}".encode() + value.tobytes())
        else:
            sha256.update(json.dumps(value, sort_keys=True).encode() + b"\n")
    return sha256.hexdigest()[:KEY_LENGTH]


def compute_file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def derive_stage_seed(stage: str, seed: int) -> int:
    """Return the seed of the random stream `stage`, which is independent of other streams."""
    return int(compute_digest(stage, seed)[:15], 16)
