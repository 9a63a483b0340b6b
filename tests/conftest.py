import json
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
import torch

from binexp.binarizers import BINARIZERS
from binexp.binarizers.base import Inputs
from binexp.cli.main import invoke_command
from binexp.core.linalg import sample_rotation
from binexp.core.outcomes import MulticlassOutcome
from binexp.data.loading import prepare_dataset
from binexp.fields import build_options
from binexp.nn.layers import make_generator
from binexp.options import DataOptions, LabelCorruptionOptions, ReadOptions


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    """Run each test in its own directory, which receives the default ledger and cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")


@dataclass
class CliResult:
    exit_code: int
    stdout: str
    stderr: str


@pytest.fixture
def run_cli(capsys):
    """Return a function that runs a command in this process, and checks its exit status."""

    def run(command, *arguments, status=0):
        capsys.readouterr()
        exit_code = invoke_command([*command.split(), *map(str, arguments)])
        result = CliResult(exit_code, *capsys.readouterr())
        assert result.exit_code == status, result.stderr
        return result

    return run


@pytest.fixture
def list_runs(run_cli):
    return lambda *arguments: json.loads(run_cli("runs --format json", *arguments).stdout)


@pytest.fixture
def count_planned_tasks(run_cli):
    """Return a function that maps a command's stages to their (new, cached) task counts."""

    def count(command, *arguments):
        stage_table = run_cli(command, *arguments, "--dry-run").stdout.split("\n\n")[1]
        rows = (
            line.replace("-", "0").replace(",", "").split() for line in stage_table.splitlines()[2:]
        )
        return {stage: (int(new), int(cached)) for stage, new, cached in rows}

    return count


@pytest.fixture
def click_frame():
    """Return a small click log with a strong signal, and save it as log.csv."""
    rng = np.random.default_rng(0)
    row_count = 1_500
    site = rng.integers(6, size=row_count)
    price = rng.lognormal(size=row_count).round(2)
    logit = site - 3.5 + np.log(price + 0.01)
    frame = pd.DataFrame(
        {
            "site": [f"s{number}" for number in site],
            "price": price,
            "day": rng.integers(30, size=row_count),
            "click": (rng.random(row_count) < 1 / (1 + np.exp(-logit))).astype(int),
            "buy": (rng.random(row_count) < 1 / (1 + np.exp(1 - logit))).astype(int),
            "split": rng.choice(["train", "val", "test"], row_count, p=[0.6, 0.2, 0.2]),
        }
    )
    frame.to_csv("log.csv", index=False)
    return frame


@pytest.fixture
def load_dataset():
    """Return a function that prepares a dataset from a DataFrame or a path."""

    def load(source, **options):
        if isinstance(source, pd.DataFrame):
            source.to_parquet("frame.parquet")
            source = "frame.parquet"
        options["data"] = source
        return prepare_dataset(
            build_options(DataOptions, options),
            build_options(ReadOptions, options),
            build_options(LabelCorruptionOptions, options),
        )

    return load


@pytest.fixture(scope="session")
def labeled_vectors():
    """Return (1,500, 20) vectors with mean 1 and unequal variances, and labels of 3 classes."""
    rng = make_generator("vectors", 0)
    z = torch.randn(1_500, 20, generator=rng)
    scores = z[:, [0, 3, 7]] + 0.3 * torch.randn(1_500, 3, generator=rng)
    vectors = 1 + (z * 0.85 ** torch.arange(20)) @ sample_rotation(20, rng)
    return vectors, scores.argmax(dim=1)


@pytest.fixture(scope="session")
def inputs(labeled_vectors):
    """Return binarizer inputs: 1,000 training and 300 validation rows of `labeled_vectors`."""
    x, labels = labeled_vectors
    target = MulticlassOutcome(
        name="y",
        role="target",
        values=labels[:1_300].float(),
        weights=torch.ones(1_300),
        classes=["a", "b", "c"],
    )
    centered = x[:1_300] - 1
    logits = (
        6 * centered @ torch.linalg.lstsq(centered, target.get_y_true(slice(None)) - 1 / 3).solution
    )
    return Inputs(train=x[:1_000], val=x[1_000:1_300], targets=[target], logits={"y": logits})


@pytest.fixture(scope="session")
def held_out_vectors(labeled_vectors):
    return labeled_vectors[0][1_300:]


@pytest.fixture
def fit_method(inputs):
    """Return a function that fits a method by name, on `inputs` or on the vectors `train`."""

    def fit(name, hashes, train=None, seed=0, **options):
        fit_inputs = inputs if train is None else replace(inputs, train=train, val=train)
        return BINARIZERS[name](hashes=hashes, **options).fit(
            fit_inputs, make_generator("test", seed)
        )

    return fit
