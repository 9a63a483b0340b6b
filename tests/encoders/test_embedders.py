import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

from binexp.data.preprocessing import HASH_PRIME, Features, Preprocessor
from binexp.encoders import EMBEDDERS
from binexp.encoders.base import EmbeddingBudget
from binexp.encoders.embedders import QuotientRemainderEmbedder, UniversalHash
from binexp.nn.layers import make_generator
from binexp.options import COMPACT_EMBEDDERS

RUN_COMMAND = "run --data ids.csv --target y --method dense --set encoder.min_count=1"


@pytest.fixture
def _write_id_table():
    """Write ids.csv, in which 30 users have 70% of the rows and every other user has one row."""
    rng = np.random.default_rng(0)
    row_count = 4_000
    is_frequent = rng.random(row_count) < 0.7
    user_ids = np.where(is_frequent, rng.integers(30, size=row_count), np.arange(row_count) + 30)
    logits = rng.normal(0, 2, 5_000)[user_ids] + user_ids % 3
    frame = pd.DataFrame(
        {
            "user": [f"u{user_id}" for user_id in user_ids],
            "kind": np.array(["a", "b", "c"])[user_ids % 3],
            "y": logits + rng.logistic(size=row_count) > 1,
        }
    )
    frame.to_csv("ids.csv", index=False)


@pytest.mark.parametrize("budget", [1 / 4, 1 / 8])
@pytest.mark.parametrize("embedder_name", COMPACT_EMBEDDERS)
def test_embedder_uses_most_of_budget_without_exceeding_it(
    embedder_name, budget, id_preprocessor, build_embeddings, make_id_features
):
    embeddings = build_embeddings(EMBEDDERS[embedder_name](budget=budget))

    parameter_count = sum(parameter.numel() for parameter in embeddings.parameters())

    max_parameter_count = budget * 16 * sum(id_preprocessor.token_counts.values())
    assert 0.93 < parameter_count / max_parameter_count <= 1
    assert embeddings.full_tables.table.shape == (5, 16), "'device' must keep its full table"
    assert embeddings(make_id_features(torch.arange(9))).shape == (9, 3, 16)


@pytest.mark.parametrize(
    ("dtype", "ids"),
    [
        (torch.int32, [0, 1, 12_345, HASH_PRIME - 1]),
        (torch.int64, [0, 12_345, HASH_PRIME, HASH_PRIME**2 - 1]),
    ],
    ids=["int32", "int64"],
)
def test_universal_hash_matches_exact_integer_arithmetic(dtype, ids):
    hasher = UniversalHash(
        torch.tensor([0]), hash_count=64, bucket_count=1_000, rng=make_generator("test", 0)
    )
    multipliers = hasher.multipliers[:, 0].tolist()
    increments = hasher.increments[:, 0].tolist()

    def compute_reference_hashes(value):
        return [
            (a * a * (value // HASH_PRIME) + a * value + b) % HASH_PRIME % 1_000
            for a, b in zip(multipliers, increments, strict=True)
        ]

    actual = hasher(torch.tensor(ids, dtype=dtype)[:, None])[:, :, 0]

    assert actual.tolist() == [compute_reference_hashes(value) for value in ids]


@pytest.mark.usefixtures("_write_id_table")
def test_universal_hash_is_reproducible_across_processes(run_cli, list_runs, tmp_path_factory):
    command = f"{RUN_COMMAND} --embedder bloom"
    ledger_path = tmp_path_factory.mktemp("subprocess") / "ledger.sqlite"
    run_cli(command)

    arguments = [sys.executable, "-m", "binexp", *command.split(), "--ledger", ledger_path]
    subprocess.run(arguments, env=os.environ | {"PYTHONHASHSEED": "7"}, check=True)

    (expected,) = list_runs()
    (actual,) = list_runs("--ledger", ledger_path)
    assert actual["test_bss"] == pytest.approx(expected["test_bss"])


@pytest.mark.parametrize("row_count", [200, 201, 999])
def test_quotient_remainder_embeds_every_token_distinctly_within_budget(row_count):
    token_count = 10_000  # 200 rows are the minimum: two tables of 100.
    preprocessor = Preprocessor({"user": np.arange(token_count - 1)}, {}, ["user"])
    budget = EmbeddingBudget(preprocessor, ["user"], row_count, dimension=16, penalty=0.0)
    module = QuotientRemainderEmbedder(budget=1).build_module(budget, make_generator("test", 0))
    tokens = torch.arange(token_count, dtype=torch.int32)[:, None]

    vectors = module(Features(tokens, torch.empty(token_count, 0), tokens))

    assert len(vectors.detach().unique(dim=0)) == token_count
    assert sum(parameter.numel() for parameter in module.parameters()) <= row_count * 16


@pytest.mark.usefixtures("_write_id_table")
def test_embedders_learn_seen_values_and_report_unseen_bss(run_cli, list_runs):
    embedder_names = ",".join(("full", *COMPACT_EMBEDDERS))

    run_cli(
        f"{RUN_COMMAND} --embedder {embedder_names} --budget 1"
        " --set dhe.side=user:kind --set encoder.epochs=6"
    )

    full_table_run, *compact_runs = list_runs()
    assert len(compact_runs) == len(COMPACT_EMBEDDERS)
    for run in compact_runs:
        assert run["parameters"] <= full_table_run["parameters"]
        assert run["test_seen_bss"] > 0.6 * full_table_run["test_seen_bss"]
        assert run["test_seen_bss"] > run["test_unseen_bss"]
    assert "of test rows have an unseen value." in run_cli("table --metric unseen").stdout


@pytest.mark.usefixtures("_write_id_table")
def test_insufficient_budget_fails_single_run(run_cli):
    result = run_cli(f"{RUN_COMMAND} --embedder dhe --budget 1/32", status=2)

    assert "dhe with budget=0.03125: a decoder with 8 units per hidden layer" in result.stderr


@pytest.mark.usefixtures("_write_id_table")
def test_insufficient_budget_is_skipped_in_grid(run_cli):
    result = run_cli(f"{RUN_COMMAND} --embedder dhe,hash --budget 1/32 --dry-run")

    assert "Skipped: dhe" in result.stderr
