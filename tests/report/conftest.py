import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit


@pytest.fixture
def read_json(run_cli):
    """Return a function that runs a command with `--format json` and parses its output."""

    def read(command, *arguments):
        return json.loads(run_cli(command, *arguments, "--format", "json").stdout)

    return read


@pytest.fixture(scope="session")
def ledger_cache():
    """The contents of each ledger that `load_sweep` has created, by command."""
    return {}


@pytest.fixture
def load_sweep(ledger_cache, click_frame, run_cli, list_runs):
    """Return a function that creates the ledger of a command on log.csv and lists its runs.

    Each command trains once per session. Later tests get a copy of the ledger.
    """

    def load(command):
        path = Path("ledger.sqlite")
        if command in ledger_cache:
            path.write_bytes(ledger_cache[command])
        else:
            run_cli(command)
            ledger_cache[command] = path.read_bytes()
        return list_runs()

    return load


@pytest.fixture
def grid_runs(load_sweep):
    """A baseline and 8 codes with one seed, which are also in ledger.sqlite."""
    return load_sweep(
        "run --data log.csv --target click --probe buy "
        "--hashes 64,4 --l1 0,1e-3 --set bias=true,false"
    )


@pytest.fixture
def embedding_frame():
    """An embedding e0..e2 with binary outcomes, also saved as embedding.parquet.

    `y` depends strongly on e0. `weak` and `rare` depend weakly on e1, and `noise` is independent.
    """
    rng = np.random.default_rng(0)
    row_count = 10_000
    x = rng.normal(size=(row_count, 3))
    logits = {"y": 3 * x[:, 0], "weak": 0.45 * x[:, 1], "rare": 0.3 * x[:, 1] - 5, "noise": 0}
    frame = pd.DataFrame(x, columns=["e0", "e1", "e2"])
    for outcome, values in logits.items():
        frame[outcome] = (rng.random(row_count) < expit(values)).astype(int)
    frame["split"] = np.repeat(["train", "val", "test"], [5_000, 1_500, 3_500])
    frame.to_parquet("embedding.parquet")
    return frame


@pytest.fixture
def run_on_embedding(embedding_frame, run_cli):
    """Return a function that calls `binexp run` on embedding.parquet with additional flags."""
    command = "run --data embedding.parquet --embedding e? --no-retrieval --target y"
    return lambda flags: run_cli(f"{command} {flags}")
