"""Paths of the public datasets, and generators of the synthetic ones."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.pages import ROOT_DIRECTORY

DATA_DIRECTORY = ROOT_DIRECTORY / "data"
REFERENCE_LEDGER = ROOT_DIRECTORY / "experiments" / "reference.sqlite"
CLICK_GENERATOR = Path(__file__).parent / "yardstick" / "make_clicks.py"
CLICK_GENERATOR_SEED = 1

# The orders and the vectors are only timed. No default of binexp was tuned on them.
ROW_COUNTS = {"small": 5_000, "large": 300_000}
VECTOR_DIMENSION = 256
LATENT_DIMENSION = 48
CLUSTER_COUNT = 400


def list_ready_tables() -> list[Path]:
    """Return the public tables that have a binary column `y` and a column `split`."""
    return sorted(DATA_DIRECTORY.glob("ready/*.parquet"))


def generate_orders(row_count: int) -> pd.DataFrame:
    """Return a shop's orders, with ids, a timestamp, missing values and the target `returned`."""
    rng = np.random.default_rng(7)
    columns = {}
    logits = np.full(row_count, -1.5)
    cardinalities = {"buyer": row_count // 3, "item": row_count // 15, "brand": 300, "size": 9}
    for name, cardinality in cardinalities.items():
        ids = rng.zipf(1.15, row_count) % cardinality
        columns[name] = [f"{name}-{value:x}" for value in ids]
        logits += rng.normal(0, 0.5, cardinality)[ids]
    for name in ("price", "discount", "weight", "distance", "rating", "basket"):
        values = rng.gamma(2, 10, row_count).round(2)
        columns[name] = np.where(rng.random(row_count) < 0.03, np.nan, values)
        logits += 0.3 * np.cos(values / rng.uniform(4, 20))
    time_offsets = pd.to_timedelta(rng.integers(9e6, size=row_count), "s")
    columns["placed"] = pd.Timestamp("2024-01-01") + time_offsets
    columns["returned"] = np.where(rng.logistic(size=row_count) < logits, "yes", "no")
    return pd.DataFrame(columns)


def generate_vectors(row_count: int) -> np.ndarray:
    """Return unit vectors in overlapping clusters, which resemble sentence embeddings."""
    rng = np.random.default_rng(8)
    cluster_ids = rng.integers(CLUSTER_COUNT, size=row_count)
    centers = rng.normal(size=(CLUSTER_COUNT, LATENT_DIMENSION))
    latents = centers[cluster_ids] + rng.normal(size=(row_count, LATENT_DIMENSION))
    projection = rng.normal(0, 0.1, (LATENT_DIMENSION, VECTOR_DIMENSION))
    vectors = np.tanh(latents.astype(np.float32) @ projection.astype(np.float32))
    vectors += 0.2 * rng.standard_normal(vectors.shape, dtype=np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def write_orders(size: str, directory: Path) -> Path:
    """Write `ROW_COUNTS[size]` orders to a CSV file, unless it exists, and return its path."""
    path = directory / f"orders-{size}.csv"
    if not path.exists():
        generate_orders(ROW_COUNTS[size]).to_csv(path, index=False)
    return path


def write_vectors(size: str, directory: Path) -> Path:
    """Write `ROW_COUNTS[size]` vectors to a .npy file, unless it exists, and return its path."""
    path = directory / f"vectors-{size}.npy"
    if not path.exists():
        np.save(path, generate_vectors(ROW_COUNTS[size]))
    return path


def write_clicks(row_count: int, directory: Path) -> Path:
    """Write the yardstick's simulated log, with outcomes `click` and `buy`, and return its path."""
    path = directory / f"clicks-{row_count}.parquet"
    command = [sys.executable, CLICK_GENERATOR, str(row_count), str(CLICK_GENERATOR_SEED), path]
    subprocess.run(command, check=True)
    return path


def make_click_flags(path: Path) -> list[object]:
    """Return the flags that train on `click` in a file from `write_clicks`, without `buy`."""
    return ["--data", path, "--target", "click", "--drop", "buy"]
